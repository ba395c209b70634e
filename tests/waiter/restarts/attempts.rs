//! `--max-restarts`: the ranks fail, restart and succeed together, as the job's policies say.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use wait_for_master::common::supervision::{GroupStatus, MemberState};

use crate::harness::sandbox::{BINARY, Sandbox, find_closed_port, wait_until};
use crate::waiter::barrier::job::Job;
use crate::waiter::restarts::group::{Group, TRAINER_SCRIPT, is_alive, list_failures};

#[test]
fn crash_restarts_every_rank_and_all_exit_0_only_once_all_have_succeeded() {
    let group = Group::new(3);
    let mut waiters = [0, 1, 2].map(|rank| group.start(rank, 1));
    let first_pids = [0, 1, 2].map(|rank| group.wait_for_trainer(rank, 0));
    group.exit_trainer(1, 0, 0);
    group.exit_trainer(2, 0, 9);
    group.exit_trainer(0, 1, 0);
    group.exit_trainer(1, 1, 0);
    assert!(!first_pids.iter().any(|pid| is_alive(pid)));
    std::thread::sleep(Duration::from_millis(300));
    assert!(
        waiters
            .iter_mut()
            .all(|waiter| waiter.child.try_wait().unwrap().is_none())
    );
    group.exit_trainer(2, 1, 0);
    for waiter in waiters {
        waiter
            .wait_for_exit()
            .assert_exit_code(0)
            .assert_stderr_contains("the group restarts, as rank 2 exited with code 9");
    }
    assert!(
        group
            .job
            .sandbox
            .read_file("env-1")
            .unwrap()
            .contains("RENDEZVOUS_ATTEMPT='1'")
    );
}

#[test]
fn with_no_restart_left_all_exit_with_the_first_failures_code() {
    for max_restarts in [0, 2] {
        let group = Group::new(3);
        let waiters = [0, 1, 2].map(|rank| group.start(rank, max_restarts));
        (0..=max_restarts).for_each(|attempt| group.exit_trainer(1, attempt, 42));
        for waiter in waiters {
            let stderr = waiter.wait_for_exit().assert_exit_code(42).stderr;
            assert!(stderr.ends_with("rank 1 exited with code 42\n"), "{stderr}");
        }
        let message = group.job.sandbox.read_file("termination-log").unwrap();
        assert!(message.starts_with("the group has failed"), "{message}");
        let status = GroupStatus::find(&message).unwrap();
        assert_eq!(
            (status.state, status.restarts),
            (MemberState::Failed, max_restarts)
        );
        assert_eq!(
            list_failures(&status),
            vec!["rank 1 exited with code 42"; max_restarts as usize + 1]
        );
    }
}

#[test]
fn stopped_waiters_invalid_clients_and_a_duplicate_rank_cause_no_restart() {
    let group = Group::new(2);
    let waiters = [0, 1].map(|rank| group.start_with_options(rank, "--max-restarts 0 -t 10", ""));
    group.wait_for_trainer(1, 0);
    for bytes in [
        "",
        "exited 1\n",
        "lost\n",
        "attempt 9 join 1 2 127.0.0.1 1 false \nexited 1\n",
        "\0\u{ff}\n",
    ] {
        let mut client = TcpStream::connect(("127.0.0.1", group.job.port)).unwrap();
        client.write_all(bytes.as_bytes()).unwrap();
    }
    let duplicate = group.start_with_options(1, "--max-restarts 0 --lenient -t 1", "");
    duplicate.wait_for_exit().assert_timed_out("rank-taken");
    // This exceeds both `--timeout` and the heartbeat timeout.
    waiters.iter().for_each(|waiter| waiter.send_signal("STOP"));
    std::thread::sleep(Duration::from_secs(11));
    waiters.iter().for_each(|waiter| waiter.send_signal("CONT"));
    (0..2).for_each(|rank| group.exit_trainer(rank, 0, 0));
    for waiter in waiters {
        waiter.wait_for_exit().assert_exit_code(0);
    }
}

#[test]
fn first_barrier_with_a_rank_without_max_restarts_disables_restarts() {
    for unsupervised_rank in [0, 1] {
        let job = Job::new(2);
        let (supervised, _unsupervised) = (
            job.start(1 - unsupervised_rank, "--max-restarts 1 -- false"),
            job.start(unsupervised_rank, ""),
        );
        supervised
            .wait_for_exit()
            .assert_exit_code(1)
            .assert_stderr_contains("no restarts in place");
    }
}

#[test]
fn attempt_number_continues_from_the_inherited_one_and_a_command_is_required() {
    let job = Job::new(1);
    let arguments = format!("m {} --max-restarts 1", job.format_arguments(0));
    let output = job.sandbox.run_with_env(
        &[("RENDEZVOUS_ATTEMPT", "4")],
        &format!("{arguments} --export=false -- printenv RENDEZVOUS_ATTEMPT ABSENT"),
    );
    assert_eq!(output.assert_exit_code(1).stdout, "4\n5\n");
    Sandbox::with_no_names()
        .run(&arguments)
        .assert_exit_code(2)
        .assert_stderr_contains("no COMMAND to restart");
}

#[test]
fn group_fails_if_a_command_is_missing_or_the_probed_port_never_opens() {
    for (port, commands, code) in [
        ("", ["sleep 600", "./absent"], 127),
        (":1", ["false", "sleep 600"], 1),
    ] {
        let job = Job::new(2);
        let start = |rank: u32| {
            let options = format!(
                "m{port} {} --max-restarts 2 --probe={}",
                job.format_arguments(rank),
                !port.is_empty()
            );
            job.sandbox
                .start(&format!("{options} -- {}", commands[rank as usize]))
        };
        for waiter in [0, 1].map(start) {
            waiter
                .wait_for_exit()
                .assert_exit_code(code)
                .assert_stderr_contains("no restart left");
        }
    }
}

#[test]
fn max_restarts_implies_a_barrier_that_does_not_probe_the_masters_port() {
    let (job, port) = (Job::new(2), find_closed_port());
    let start = |rank| {
        let options = job.format_arguments(rank).replace("--barrier ", "");
        job.sandbox
            .start(&format!("m:{port} {options} --max-restarts 0 -- echo ran"))
    };
    for waiter in [0, 1].map(start) {
        waiter.wait_for_exit().assert_stdout_line("ran");
    }
}

#[test]
fn backoff_survives_a_fault_of_six_seconds() {
    let group = Group::new(2);
    let script = "[ -e start-$RANK ] || date +%s%N >start-$RANK
        exit $(( $(date +%s%N) - $(cat start-$RANK) < 6000000000 ))";
    for waiter in [0, 1].map(|rank| group.start_with_options(rank, "--max-restarts 5", script)) {
        let output = waiter
            .wait_for_exit()
            .assert_exit_code(0)
            .assert_stderr_contains("restart=1 of=5 backoff=0s");
        output.assert_stderr_contains("restart=2 of=5 backoff=1s");
    }
}

#[test]
fn fatal_exit_code_fails_the_group_without_a_restart() {
    let group = Group::new(2);
    let options = "--max-restarts 5 --fatal-exit-codes 1,40-42";
    let mut waiters = [0, 1].map(|rank| group.start_with_options(rank, options, ""));
    // A lost rank has exit code 1, but is never fatal.
    group.wait_for_trainer(1, 0);
    waiters[1].send_signal("KILL");
    waiters[1] = group.start_with_options(1, options, "");
    group.exit_trainer(1, 1, 43);
    group.exit_trainer(1, 2, 42);
    for waiter in waiters {
        waiter
            .wait_for_exit()
            .assert_exit_code(42)
            .assert_stderr_contains("a fatal exit code: rank 1 exited with code 42");
    }
    assert!(!group.has_trainer_started(0, 3));
    let invalid = group.job.sandbox.run("m --fatal-exit-codes 0");
    invalid
        .assert_exit_code(2)
        .assert_stderr_contains("from 1 to 255");
}

#[test]
fn success_policy_stops_the_remaining_trainers() {
    let group = Group::new(3);
    let options = "--max-restarts 1 --success-policy 0 --stop-timeout 10m";
    let waiters = [0, 1, 2].map(|rank| group.start_with_options(rank, options, ""));
    let server_pid = group.wait_for_trainer(2, 0);
    group.exit_trainer(1, 0, 0);
    group.exit_trainer(0, 0, 0);
    for waiter in waiters {
        waiter.wait_for_exit().assert_exit_code(0);
    }
    assert!(!is_alive(&server_pid) && !group.has_trainer_started(0, 1));
}

#[test]
fn group_restarts_although_the_masters_standard_error_is_full() {
    let group = Group::new(2);
    let (_reader, mut stderr) = UnixStream::pair().unwrap();
    stderr.set_nonblocking(true).unwrap();
    while stderr.write(b"x").is_ok() {}
    stderr.set_nonblocking(false).unwrap();
    let options = format!(
        "m {} --max-restarts 1 -- sh -c",
        group.job.format_arguments(0)
    );
    let mut command = group.job.sandbox.build_command(BINARY);
    command
        .args(options.split(' '))
        .arg(format!("exec 2>/dev/null; {TRAINER_SCRIPT}"));
    let mut master = command
        .stderr(std::os::fd::OwnedFd::from(stderr))
        .spawn()
        .unwrap();
    let worker = group.start(1, 1);
    group.exit_trainer(1, 0, 9);
    (0..2).for_each(|rank| group.exit_trainer(rank, 1, 0));
    worker.wait_for_exit().assert_exit_code(0);
    assert!(wait_until("the master to exit", || master.try_wait().unwrap()).success());
}
