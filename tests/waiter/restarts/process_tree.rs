//! How a waiter with `--max-restarts` forwards signals to its trainer, and stops all of its processes.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use crate::harness::sandbox::{BINARY, wait_until};
use crate::waiter::barrier::job::Job;
use crate::waiter::restarts::group::{Group, is_alive};

#[test]
fn killed_waiter_leaves_no_process_and_its_replacement_keeps_the_attempt_number() {
    let group = Group::new(2);
    let start = |rank| {
        group.start_with_options(
            rank,
            "--max-restarts 2",
            "(setsid sleep 600 & echo $! >child-$RANK-$RENDEZVOUS_ATTEMPT)",
        )
    };
    let mut waiters = [0, 1].map(start);
    for (attempt, rank) in [(0, 1), (1, 0)] {
        group.wait_for_trainer(1 - rank, attempt);
        let pids = [
            group.wait_for_trainer(rank, attempt),
            group.wait_for_file(&format!("child-{rank}-{attempt}")),
        ];
        waiters[rank as usize].send_signal("KILL");
        wait_until("the process tree to exit", || {
            (!pids.iter().any(|pid| is_alive(pid))).then_some(())
        });
        waiters[1 - rank as usize].wait_for_stderr(&format!("rank {rank} was lost"));
        waiters[rank as usize] = start(rank);
    }
    (0..2).for_each(|rank| group.exit_trainer(rank, 2, 0));
    for waiter in waiters {
        waiter.wait_for_exit().assert_exit_code(0);
    }
}

#[test]
fn daemon_that_ignores_term_is_killed_before_the_next_attempt() {
    let group = Group::new(2);
    let daemon = "(trap '' TERM; setsid sleep 600 & echo $! >daemon-$RANK-$RENDEZVOUS_ATTEMPT)";
    let waiters = [0, 1].map(|rank| {
        group.start_with_options(rank, "--max-restarts 1 --stop-timeout 500ms", daemon)
    });
    let daemon = group.wait_for_file("daemon-1-0");
    group.exit_trainer(0, 0, 1);
    group.wait_for_trainer(0, 1);
    assert!(!is_alive(&daemon));
    (0..2).for_each(|rank| group.exit_trainer(rank, 1, 0));
    for waiter in waiters {
        waiter
            .wait_for_exit()
            .assert_exit_code(0)
            .assert_stderr_contains("outlasted --stop-timeout");
    }
}

#[test]
fn restart_terminates_a_daemon_without_reading_unrelated_processes() {
    const UNRELATED_COUNT: usize = 200;
    let group = Group::new(1);
    let sandbox = &group.job.sandbox;
    let start_unrelated = |_| sandbox.spawn(sandbox.build_command("sleep").arg("600"));
    let _unrelated = Vec::from_iter((0..UNRELATED_COUNT).map(start_unrelated));
    let daemon =
        "setsid sh -c 'trap \"echo >terminated; exit\" TERM; echo >ready; sleep 600 & wait' &";
    let waiter = group.start_with_options(0, "--max-restarts 1 --stop-timeout 10m", daemon);
    let count_reads = || {
        let path = format!("/proc/{0}/task/{0}/io", waiter.child.id());
        let text = fs::read_to_string(path).ok()?;
        let count = text.lines().find_map(|line| line.strip_prefix("syscr: "));
        count?.parse::<usize>().ok()
    };
    group.wait_for_file("ready");
    let initial_count = count_reads();
    group.exit_trainer(0, 0, 1);
    group.wait_for_trainer(0, 1);
    assert!(sandbox.read_file("terminated").is_some());
    // Both files depend on the kernel's build options.
    if let Some((initial, current)) = initial_count.zip(count_reads())
        && Path::new("/proc/thread-self/children").exists()
    {
        assert!(current - initial < UNRELATED_COUNT, "{initial} {current}");
    }
}

#[test]
fn inherited_child_process_survives_a_restart() {
    let job = Job::new(1);
    let script = format!(
        "sleep 600 & echo $! >other; exec $0 m {} --max-restarts 1 -- sh -c 'test $RENDEZVOUS_ATTEMPT = 1 && kill $(cat other)'",
        job.format_arguments(0)
    );
    job.sandbox
        .spawn(
            job.sandbox
                .build_command("sh")
                .args(["-c", &script, BINARY]),
        )
        .wait_for_exit()
        .assert_exit_code(0);
}

#[test]
fn children_of_a_successful_command_get_the_stop_timeout_to_finish() {
    let job = Job::new(1);
    let run = |stop_timeout: &str, script: &str| {
        let options = format!(
            "m {} --max-restarts 0 --stop-timeout {stop_timeout}",
            job.format_arguments(0)
        );
        let mut command = job.sandbox.build_command(BINARY);
        command
            .args(options.split(' '))
            .args(["--", "bash", "-c", script]);
        job.sandbox
            .spawn(&mut command)
            .wait_for_exit()
            .assert_exit_code(0);
    };
    run("10m", "seq 1000 > >(sleep 1; cat >log)");
    assert_eq!(job.sandbox.read_file("log").unwrap().lines().count(), 1000);
    run("100ms", "sleep 600 & echo -n $! >daemon");
    assert!(!is_alive(&job.sandbox.read_file("daemon").unwrap()));
}

/// Needs root and the cgroup v1 freezer, because cgroup v2 lets KILL through to a frozen process.
#[test]
fn process_that_survives_kill_fails_the_waiter_with_its_pid() {
    let Ok(cgroup) = tempfile::tempdir_in("/sys/fs/cgroup/freezer") else {
        // Unlike eprintln, this is shown for a test that passes.
        let notice = b"SKIPPED a process that survives KILL: no writable cgroup v1 freezer\n";
        return std::io::stderr().write_all(notice).unwrap();
    };
    let write_control =
        |name: &str, value: &str| fs::write(cgroup.path().join(name), value).unwrap();
    let group = Group::new(2);
    let start = |rank| group.start_with_options(rank, "--max-restarts 1 --stop-timeout 100ms", "");
    let (_master, worker) = (start(0), start(1));
    let pid = group.wait_for_trainer(1, 0);
    write_control("cgroup.procs", &pid);
    write_control("freezer.state", "FROZEN");
    group.exit_trainer(0, 0, 1);
    let output = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| worker.wait_for_exit()));
    write_control("freezer.state", "THAWED");
    wait_until("the cgroup to empty", || fs::remove_dir(cgroup.path()).ok());
    output
        .unwrap()
        .assert_exit_code(1)
        .assert_stderr_contains(&format!("30s after KILL (pid {pid}"));
    assert!(!group.has_trainer_started(0, 1));
}

#[test]
fn failed_rank_is_logged_before_a_trainer_that_ignores_term_has_exited() {
    for max_restarts in [0, 1] {
        let group = Group::new(2);
        let options = format!("--max-restarts {max_restarts} --stop-timeout 10m");
        let mut master = group.start_with_options(0, &options, "trap '' TERM");
        let _worker = group.start(1, max_restarts);
        let trainer = group.wait_for_trainer(0, 0);
        group.exit_trainer(1, 0, 9);
        master.wait_for_stderr("rank 1 exited with code 9");
        assert!(is_alive(&trainer));
        drop(master);
        wait_until("the guard to kill the trainer", || {
            (!is_alive(&trainer)).then_some(())
        });
    }
}

#[test]
fn term_is_forwarded_without_a_timeout_and_never_yields_exit_code_0() {
    let group = Group::new(2);
    let traps = "trap 'echo >term-$RANK' TERM; trap 'echo >usr1-$RANK' USR1";
    let worker = group.start_with_options(1, "--max-restarts 0 --stop-timeout 100ms", traps);
    let master = group.start(0, 0);
    let command = group.wait_for_trainer(1, 0);
    for (signal, file) in [("USR1", "usr1-1"), ("TERM", "term-1")] {
        worker.send_signal(signal);
        group.wait_for_file(file);
    }
    group.exit_trainer(0, 0, 0);
    std::thread::sleep(Duration::from_secs(2));
    assert!(is_alive(&command));
    group.exit_trainer(1, 0, 0);
    worker.wait_for_exit().assert_exit_code(143);
    master
        .wait_for_exit()
        .assert_exit_code(1)
        .assert_stderr_contains("rank 1 was lost");
}

#[test]
fn trainer_started_by_a_shell_has_no_timeout_after_term() {
    let group = Group::new(1);
    let child = "(trap 'sleep 1; echo >saved; exit' TERM; echo >up; sleep 600 & wait) &";
    let waiter = group.start_with_options(0, "--max-restarts 0 --stop-timeout 100ms", child);
    group.wait_for_file("up");
    waiter.send_signal("TERM");
    waiter.wait_for_exit().assert_exit_code(143);
    assert!(group.job.sandbox.read_file("saved").is_some());
}

#[test]
fn stop_signal_stops_a_running_or_waiting_rank() {
    let group = Group::new(2);
    let options = "--max-restarts 2 --stop-signal SIGUSR1";
    let start = |rank| group.start_with_options(rank, options, "trap 'exit 3' USR1");
    let (mut master, worker) = (start(0), start(1));
    (0..2).for_each(|rank| drop(group.wait_for_trainer(rank, 0)));
    worker.send_signal("USR1");
    worker
        .wait_for_exit()
        .assert_exit_code(3)
        .assert_stderr_contains("stopped by signal 10");
    master.wait_for_stderr("rank 1 was lost");
    master.send_signal("USR1");
    master
        .wait_for_exit()
        .assert_stderr_contains("stopped by signal 10");
    let mut replacement = start(1);
    replacement.wait_for_stderr("reason=no-barrier");
    replacement.send_signal("USR1");
    replacement.wait_for_exit().assert_exit_code(138);
    assert!(!group.has_trainer_started(0, 1));
}
