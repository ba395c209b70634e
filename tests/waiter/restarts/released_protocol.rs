//! A master with a worker that behaves as 0.3.0 does: it never acknowledges a failed attempt.

use std::io::Write;
use std::time::Duration;

use socket2::{SockFilter, SockRef};

use crate::waiter::barrier::job::Peer;
use crate::waiter::restarts::group::Group;

/// Joins as rank 1 of 2, and returns once the barrier has opened.
fn join_as_released_worker(group: &Group, attempt: u32) -> Peer {
    let mut worker = group.job.connect();
    worker.write_line(&format!("attempt {attempt} join 1 2 127.0.0.1 1 false "));
    let mut line = worker.read_line();
    while line.starts_with("call ") {
        worker.write_line("here");
        line = worker.read_line();
    }
    assert_eq!(line, format!("go {attempt}"));
    worker
}

#[test]
fn master_restarts_a_released_worker_that_keeps_its_previous_connection() {
    let group = Group::new(2);
    let master = group.start(0, 1);
    let mut workers = Vec::new();
    for (attempt, code, outcome) in [(0, 9, "failed 1 exited 9"), (1, 0, "succeeded")] {
        let mut worker = join_as_released_worker(&group, attempt);
        group.exit_trainer(0, attempt, 0);
        worker.write_line(&format!("exited {code}"));
        assert_eq!(worker.read_line(), outcome);
        workers.push(worker);
    }
    master.wait_for_exit().assert_exit_code(0);
}

#[test]
fn released_worker_keeps_its_rank_until_it_disconnects() {
    let group = Group::new(2);
    let master = group.start(0, 1);
    let mut worker = join_as_released_worker(&group, 0);
    group.exit_trainer(0, 0, 1);
    assert_eq!(worker.read_line(), "failed 0 exited 1");
    let mut replacement = group.start(1, 1);
    replacement.wait_for_stderr("reason=rank-taken");
    // This exceeds the master's acknowledgement timeout of 15 s.
    std::thread::sleep(Duration::from_secs(20));
    assert!(!group.has_trainer_started(0, 1) && !group.has_trainer_started(1, 1));
    drop(worker);
    (0..2).for_each(|rank| group.exit_trainer(rank, 1, 0));
    master.wait_for_exit().assert_exit_code(0);
    replacement.wait_for_exit().assert_exit_code(0);
}

#[test]
fn unreachable_host_loses_its_rank_well_before_the_connection_timeout() {
    /// The BPF instruction `ret #0`, with which the socket drops every packet that it receives.
    const DROP_ALL: SockFilter = SockFilter::new(6, 0, 0, 0);
    let group = Group::new(2);
    let _master = group.start(0, 1);
    let worker = join_as_released_worker(&group, 0);
    if SockRef::from(worker.get_stream())
        .attach_filter(&[DROP_ALL])
        .is_err()
    {
        // Unlike eprintln, this is shown for a test that passes.
        let notice = b"SKIPPED an unreachable host: this user may not attach a socket filter\n";
        return std::io::stderr().write_all(notice).unwrap();
    }
    group.exit_trainer(0, 0, 1);
    let replacement = group.start(1, 1);
    group.wait_for_trainer(1, 1);
    let elapsed = replacement.start_time.elapsed();
    assert!((10..50).contains(&elapsed.as_secs()), "{elapsed:?}");
}
