//! `--barrier`: joining, refusals, timeouts and the release.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use crate::harness::sandbox::{
    BINARY, Sandbox, WaiterOutput, WaiterProcess, bind_listener, find_closed_port,
};
use crate::waiter::barrier::job::{GREETING, Job, Peer};

fn get_last_log_line(output: WaiterOutput) -> String {
    output.stderr.lines().last().unwrap().to_owned()
}

fn is_running(waiter: &mut WaiterProcess) -> bool {
    waiter.child.try_wait().unwrap().is_none()
}

#[test]
fn no_rank_starts_until_all_have_joined_and_all_get_the_same_hostfile() {
    let job = Job::new(4);
    let start = |rank: u32| {
        job.start(
            rank,
            &format!("--hostfile - --slots {} -- echo ran", rank + 1),
        )
    };
    let mut waiters = vec![start(2)];
    waiters[0].wait_for_stderr("reason=no-barrier");
    waiters.extend([start(0), start(1)]);
    for waiter in &mut waiters {
        waiter.wait_for_stderr("missing 1 of 4: 3");
        assert!(is_running(waiter));
    }
    waiters.push(start(3));
    for waiter in waiters {
        assert_eq!(
            waiter.wait_for_exit().assert_exit_code(0).stdout,
            "127.0.0.7 slots=1\n127.0.0.1 slots=2\n127.0.0.1 slots=3\n127.0.0.1 slots=4\nran\n"
        );
    }
}

#[test]
fn masters_timeout_makes_every_rank_exit_124_and_list_the_missing_ranks() {
    let job = Job::new(8);
    let workers = [1, 3, 4, 7].map(|rank| job.start(rank, "--env-file env -- echo ran"));
    let master = job.start(0, "-t 4");
    for waiter in workers.into_iter().chain([master]) {
        let output = waiter.wait_for_exit().assert_exit_code(124);
        assert_eq!(output.stdout, "");
        let line = get_last_log_line(output);
        assert!(line.ends_with("missing 3 of 8: 2, 5-6"), "{line}");
    }
    assert_eq!(job.sandbox.read_file("env"), None);
}

#[test]
fn worker_that_times_out_leaves_the_barrier() {
    let job = Job::new(3);
    let mut master = job.start(0, "");
    master.wait_for_stderr("missing 2 of 3: 1-2");
    let line = get_last_log_line(job.start(1, "-t 2").wait_for_exit().assert_exit_code(124));
    assert!(line.ends_with("the barrier: missing 1 of 3: 2"), "{line}");
    let mut other = job.start(2, "");
    other.wait_for_stderr("missing 1 of 3: 1, joined and then disconnected");
    for waiter in [job.start(1, ""), other, master] {
        waiter.wait_for_exit().assert_exit_code(0);
    }
}

#[test]
fn duplicate_rank_and_wrong_size_or_job_id_are_refused_with_distinct_reasons() {
    let job = Job::new(3);
    let mut master = job.start(0, "--job-id a");
    let mut first = job.start(1, "--job-id a");
    first.wait_for_stderr("missing 1 of 3: 2");
    for (rank, options, reason) in [
        (1, "--job-id a", "rank-taken"),
        (0, "--job-id a --role worker", "rank-taken"),
        (2, "--job-id a --world-size 4", "other-size"),
        (2, "--job-id b", "other-job"),
        (2, "", "other-job"),
    ] {
        let reason = format!("reason={reason}");
        job.start(rank, options).wait_for_stderr(&reason);
        master.wait_for_stderr(&reason);
    }
    assert_eq!(master.read_stderr().matches("refused a waiter").count(), 3);
    assert!(is_running(&mut master) && is_running(&mut first));
    for waiter in [job.start(2, "--job-id a"), first, master] {
        waiter.wait_for_exit().assert_exit_code(0);
    }
}

#[test]
fn workers_rejoin_a_restarted_master() {
    let job = Job::new(3);
    let (master, mut worker) = (job.start(0, ""), job.start(1, ""));
    worker.wait_for_stderr("missing 1 of 3: 2");
    master.send_signal("TERM");
    master
        .wait_for_exit()
        .assert_exit_code(143)
        .assert_stderr_contains("the barrier: missing 1 of 3: 2");
    worker.wait_for_stderr("reason=barrier-lost");
    for waiter in [job.start(0, ""), job.start(2, ""), worker] {
        waiter.wait_for_exit().assert_exit_code(0);
    }
}

#[test]
fn unresponsive_rank_is_not_counted_and_is_disconnected() {
    let job = Job::new(2);
    let mut master = job.start(0, "");
    let mut unresponsive = job.join(1);
    master.wait_for_stderr("missing 1 of 2: 1, joined but not responding");
    let replacement = job.start(1, "");
    replacement
        .wait_for_exit()
        .assert_exit_code(0)
        .assert_stderr_contains("reason=rank-taken");
    master.wait_for_exit().assert_exit_code(0);
    assert!(unresponsive.read_line().starts_with("call "));
    assert_eq!(unresponsive.read_line(), "");
}

#[test]
fn reply_to_an_earlier_heartbeat_does_not_open_the_barrier() {
    let job = Job::new(3);
    let master = job.start(0, "-t 4");
    let mut unresponsive = job.join(1);
    assert_eq!(unresponsive.read_line(), "call missing 1 of 3: 2");
    unresponsive.write_line("here");
    for waiter in [job.start(2, ""), master] {
        waiter
            .wait_for_exit()
            .assert_exit_code(124)
            .assert_stderr_contains("1, joined but not responding");
    }
}

#[test]
fn rank_is_missing_until_its_other_targets_are_ready() {
    let (job, store_port) = (Job::new(2), find_closed_port());
    for (late_rank, ready_rank) in [(0, 1), (1, 0)] {
        let late = job.start(late_rank, &format!("store:{store_port}"));
        let mut ready = job.start(ready_rank, "");
        ready.wait_for_stderr(&format!("missing 1 of 2: {late_rank}"));
        let _store = TcpListener::bind(("127.0.0.7", store_port)).unwrap();
        late.wait_for_exit().assert_exit_code(0);
        ready.wait_for_exit().assert_exit_code(0);
    }
}

#[test]
fn masters_port_is_probed_only_with_probe_and_after_the_barrier() {
    let (job, port) = (Job::new(3), find_closed_port());
    let start = |rank, options| {
        job.sandbox.start(&format!(
            "m:{port} {} {options}",
            job.format_arguments(rank)
        ))
    };
    let (master, non_probing, mut probing) = (start(0, ""), start(1, ""), start(2, "--probe"));
    master.wait_for_exit().assert_exit_code(0);
    non_probing.wait_for_exit().assert_exit_code(0);
    probing.wait_for_stderr("reason=refused");
    let _trainer = TcpListener::bind(("127.0.0.7", port)).unwrap();
    probing.wait_for_exit().assert_ready_at("127.0.0.7");
}

#[test]
fn worker_sends_nothing_without_the_expected_greeting() {
    for banner in ["", "SSH-2.0-OpenSSH\r\n", "wait-for-master barrier 2\n"] {
        let (other, port) = bind_listener("127.0.0.7");
        let job = Job {
            port,
            ..Job::new(2)
        };
        let mut worker = job.start(1, "--attempt-timeout 300ms");
        let (mut stream, _) = other.accept().unwrap();
        stream.write_all(banner.as_bytes()).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
        worker.wait_for_stderr("reason=not-a-barrier");
    }
}

#[test]
fn worker_is_not_released_by_an_invalid_host_list() {
    for host_lines in [
        "127.0.0.1 slots=1\n",
        "127.0.0.1 slots=1\n-oProxyCommand slots=1\n",
    ] {
        let (master, port) = bind_listener("127.0.0.7");
        let job = Job {
            port,
            ..Job::new(2)
        };
        let mut worker = job.start(1, "--hostfile list");
        let mut peer = Peer::new(master.accept().unwrap().0);
        peer.write_line(GREETING);
        assert_eq!(peer.read_line(), "join 1 2 127.0.0.1 1 true");
        peer.write_line(&format!("go\n{}", host_lines.trim_end()));
        drop(peer);
        worker.wait_for_stderr("reason=barrier-lost");
        assert_eq!(job.sandbox.read_file("list"), None);
    }
}

#[test]
fn idle_and_invalid_connections_neither_join_nor_block_the_master() {
    let job = Job::new(2);
    let script = format!("ulimit -n 128; exec $0 m {}", job.format_arguments(0));
    let mut master = job.sandbox.spawn(
        job.sandbox
            .build_command("sh")
            .args(["-c", &script, BINARY]),
    );
    let idle_connections: Vec<Peer> = (0..400).map(|_| job.connect()).collect();
    for invalid_line in [
        "here",
        "GET / HTTP/1.1\r\n\r",
        "join 1 2 127.0.0.1 0 false ",
        "join 4294967296 2 127.0.0.1 1 false ",
        "join 1 2 127.0.0.1 1 false \x1b[2J",
        &"j".repeat(1 << 20),
    ] {
        let mut client = job.connect();
        client.write_line(invalid_line);
        assert_eq!(client.read_line(), "");
    }
    let mut out_of_range = job.join(2);
    assert_eq!(out_of_range.read_line(), "other-size 2");
    assert!(is_running(&mut master));
    job.start(1, "").wait_for_exit().assert_exit_code(0);
    master.wait_for_exit().assert_exit_code(0);
    drop(idle_connections);
}

#[test]
fn master_times_out_during_a_stream_of_refused_joins() {
    let job = Job::new(2);
    let mut master = job.start(0, "-t 2");
    drop(job.connect());
    while is_running(&mut master) {
        if let Ok(mut stream) = TcpStream::connect(("127.0.0.1", job.port)) {
            let _ = stream.write_all(b"join 1 3 127.0.0.1 1 false \n");
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    let line = get_last_log_line(master.wait_for_exit().assert_exit_code(124));
    assert!(line.ends_with("missing 1 of 2: 1"), "{line}");
}

#[test]
fn late_rank_is_refused_by_the_masters_sidecar_even_after_its_restart() {
    let job = Job::new(2);
    let sidecar = |rank: u32| {
        job.start(
            rank,
            &format!("--watch --env-file env-{rank} --hostfile list-{rank}"),
        )
    };
    for _ in 0..2 {
        let mut sidecars = [sidecar(0), sidecar(1)];
        sidecars
            .iter_mut()
            .for_each(|waiter| waiter.wait_for_stderr("INFO  ready "));
        job.start(1, "")
            .wait_for_exit()
            .assert_exit_code(1)
            .assert_stderr_contains("already opened");
        job.start(1, "--lenient")
            .wait_for_exit()
            .assert_exit_code(0)
            .assert_stderr_contains("already opened");
        assert_eq!(job.sandbox.read_file("list-0").unwrap().lines().count(), 2);
    }
}

#[test]
fn listener_on_the_masters_port_does_not_open_the_barrier() {
    let (job, (_listener, port)) = (Job::new(2), bind_listener("127.0.0.7"));
    let arguments = format!("m:{port} {} --lenient -t 2", job.format_arguments(1));
    job.sandbox.run(&arguments).assert_timed_out("no-barrier");
}

#[test]
fn last_rank_to_join_does_not_log_not_ready() {
    let job = Job::new(2);
    let mut master = job.start(0, "");
    master.wait_for_stderr("missing 1 of 2");
    let log = job.start(1, "").wait_for_exit().assert_exit_code(0).stderr;
    assert!(!log.contains("not ready"), "{log}");
}

#[test]
fn open_file_limit_is_raised_for_the_barrier_but_not_for_the_command() {
    let job = Job::new(1);
    let run = |limit: &str, options: &str| {
        let script = format!(
            "ulimit {limit}; exec $0 m {} {options}",
            job.format_arguments(0)
        );
        job.sandbox
            .spawn(
                job.sandbox
                    .build_command("sh")
                    .args(["-c", &script, BINARY]),
            )
            .wait_for_exit()
    };
    run("-Sn 64", "-- sh -c 'ulimit -Sn'").assert_stdout_line("64");
    run("-Sn 64", "--world-size 100 -t 200ms").assert_exit_code(124);
    run("-n 64", "--world-size 100")
        .assert_exit_code(1)
        .assert_stderr_contains("needs 120 open files");
}

#[test]
fn barrier_works_over_ipv6() {
    let job = Job::new(2);
    let start = |rank| {
        job.sandbox
            .start(&format!("::1 {} --hostfile -", job.format_arguments(rank)))
    };
    for waiter in [start(0), start(1)] {
        assert_eq!(
            waiter.wait_for_exit().assert_exit_code(0).stdout,
            "::1 slots=1\n::1 slots=1\n"
        );
    }
}

#[test]
fn invalid_barrier_options_fail_immediately() {
    let sandbox = Sandbox::with_all_names();
    for (arguments, expected_error) in [
        ("m --barrier --rank 1", "give --world-size"),
        ("m --barrier --world-size 2", "give --rank"),
        (
            "m --barrier --rank 1 --world-size 100001",
            "the limit is 100000",
        ),
        (
            "--barrier --lenient --rank 1 --world-size 2",
            "the master is unknown",
        ),
        ("m --job-id é", "printable ASCII"),
        ("m --hostfile f --env-file f", "the env file too"),
    ] {
        sandbox
            .run(arguments)
            .assert_exit_code(2)
            .assert_stderr_contains(expected_error);
    }
    let (_listener, port) = bind_listener("127.0.0.1");
    let job = Job {
        port,
        ..Job::new(2)
    };
    job.start(0, "")
        .wait_for_exit()
        .assert_exit_code(1)
        .assert_stderr_contains("another --barrier-port");
}

#[test]
fn job_completion_index_is_the_default_rank_at_a_barrier() {
    let job = Job::new(2);
    let start = |index: &str| {
        let mut command = job.sandbox.build_command(BINARY);
        command.env("JOB_COMPLETION_INDEX", index);
        command.args([
            "m",
            "--barrier",
            "--world-size=2",
            &format!("--barrier-port={}", job.port),
        ]);
        job.sandbox.spawn(&mut command)
    };
    for waiter in [start("0"), start("1")] {
        waiter.wait_for_exit().assert_exit_code(0);
    }
}
