//! A group with `--max-restarts` that waits for a lost or slow rank: no trainer runs alone or beside
//! a previous attempt, and the wait is bounded.

use std::time::Duration;

use crate::waiter::barrier::job::Job;
use crate::waiter::restarts::group::Group;

#[test]
fn next_attempt_waits_until_a_terminating_rank_has_saved() {
    let group = Group::new(2);
    let save_on_term = "trap 'echo >saving; until [ -e saved ]; do sleep 0.02; done; exit 0' TERM";
    let terminating = group.start_with_options(1, "--max-restarts 1", save_on_term);
    let mut master = group.start(0, 1);
    group.wait_for_trainer(1, 0);
    terminating.send_signal("TERM");
    group.wait_for_file("saving");
    group.exit_trainer(0, 0, 1);
    master.wait_for_stderr("the group restarts");
    let mut replacement = group.start(1, 1);
    replacement.wait_for_stderr("reason=rank-taken");
    assert!(!group.has_trainer_started(0, 1));
    group.job.sandbox.write_file("saved", "");
    terminating.wait_for_exit().assert_exit_code(143);
    (0..2).for_each(|rank| group.exit_trainer(rank, 1, 0));
    master.wait_for_exit().assert_exit_code(0);
    replacement.wait_for_exit().assert_exit_code(0);
}

#[test]
fn replacement_without_max_restarts_never_runs_alone() {
    for (replaced_rank, survivor_rank) in [(1, 0), (0, 1)] {
        let group = Group::new(2);
        let (mut survivor, lost) = (group.start(survivor_rank, 1), group.start(replaced_rank, 1));
        (0..2).for_each(|rank| drop(group.wait_for_trainer(rank, 0)));
        drop(lost);
        survivor.wait_for_stderr("the group restarts");
        let mut unsupervised = group.job.start(replaced_rank, "-- echo ran");
        unsupervised.wait_for_stderr("reason=rank-taken");
        survivor.wait_for_stderr("reason=rank-taken");
        unsupervised.send_signal("TERM");
        assert_eq!(
            unsupervised.wait_for_exit().assert_exit_code(143).stdout,
            ""
        );

        let replacement = group.start(replaced_rank, 1);
        (0..2).for_each(|rank| group.exit_trainer(rank, 1, 0));
        survivor.wait_for_exit().assert_exit_code(0);
        replacement.wait_for_exit().assert_exit_code(0);
    }
}

#[test]
fn timeout_starts_again_for_each_attempt() {
    let group = Group::new(2);
    let (master, worker) = (
        group.start_with_options(0, "--max-restarts 1 --stop-timeout 100ms -t 31", ""),
        group.start(1, 1),
    );
    group.wait_for_trainer(1, 0);
    std::thread::sleep(Duration::from_secs(1));
    drop(worker);
    let output = master
        .wait_for_exit()
        .assert_exit_code(124)
        .assert_stderr_contains("missing 1 of 2: 1");
    assert!(output.elapsed >= Duration::from_secs(32));
}

#[test]
fn first_wait_keeps_a_timeout_below_the_stop_timeout() {
    let job = Job::new(2);
    job.start(0, "--max-restarts 1 --timeout 1s -- true")
        .wait_for_exit()
        .assert_exit_code(124)
        .assert_stderr_contains("timed out after 1s");
}

#[test]
fn timeout_below_the_stop_timeout_does_not_fail_a_restart() {
    let group = Group::new(2);
    let options = "--max-restarts 1 --stop-timeout 10s --timeout 5s";
    let master = group.start_with_options(0, options, "");
    let worker = group.start_with_options(1, options, "trap '' TERM");
    group.wait_for_trainer(1, 0);
    group.exit_trainer(0, 0, 1);
    (0..2).for_each(|rank| group.exit_trainer(rank, 1, 0));
    master.wait_for_exit().assert_exit_code(0);
    worker.wait_for_exit().assert_exit_code(0);
}

#[test]
fn timeout_below_another_ranks_backoff_does_not_fail_a_restart() {
    let group = Group::new(2);
    let start = |rank| group.start_with_options(rank, "--max-restarts 5 --timeout 5s", "");
    let (master, worker) = (start(0), start(1));
    (0..2).for_each(|attempt| group.exit_trainer(1, attempt, 1));
    group.wait_for_trainer(1, 2);
    drop(worker);
    // The replacement's backoff starts again, so before attempt 5 it is 2 s and the master's is 8 s.
    let replacement = start(1);
    (3..5).for_each(|attempt| group.exit_trainer(1, attempt, 1));
    (0..2).for_each(|rank| group.exit_trainer(rank, 5, 0));
    master.wait_for_exit().assert_exit_code(0);
    replacement.wait_for_exit().assert_exit_code(0);
}

#[test]
fn final_master_status_stops_a_waiting_rank_without_running_its_trainer() {
    for (master_status, code, message) in [
        ("succeeded", 0, "the group has already succeeded"),
        ("failed", 1, "nothing will replace it"),
    ] {
        for rank in [0, 1] {
            let group = Group::new(2);
            group.job.sandbox.write_file("master", "pending");
            let mut waiter =
                group.start_with_options(rank, "--max-restarts 1 --master-file master", "");
            waiter.wait_for_stderr("not ready");
            group
                .job
                .sandbox
                .write_file("master", format!("{master_status} barrier=off"));
            waiter
                .wait_for_exit()
                .assert_exit_code(code)
                .assert_stderr_contains(message);
            assert!(
                group
                    .job
                    .sandbox
                    .read_file(&format!("env-{rank}"))
                    .is_none()
            );
        }
    }
}

#[test]
fn survivors_fail_when_the_lost_rank_will_not_be_replaced() {
    for (master_status, message) in [
        ("failed", "nothing will replace it"),
        ("pending barrier=off", "the group can't restart"),
    ] {
        let group = Group::new(3);
        group.job.sandbox.write_file("master", "127.0.0.7");
        let start =
            |rank| group.start_with_options(rank, "--max-restarts 1 --master-file master", "");
        let (survivors, lost) = ([0, 1].map(start), start(2));
        (0..3).for_each(|rank| drop(group.wait_for_trainer(rank, 0)));
        drop(lost);
        group.job.sandbox.write_file("master", master_status);
        for waiter in survivors {
            waiter
                .wait_for_exit()
                .assert_exit_code(1)
                .assert_stderr_contains(message);
        }
        assert!(!group.has_trainer_started(0, 1) && !group.has_trainer_started(1, 1));
    }
}

#[test]
fn new_rank_runs_unsupervised_if_its_first_barrier_is_cancelled() {
    let job = Job::new(3);
    job.sandbox.write_file("master", "127.0.0.7");
    let mut waiter = job.start(2, "--max-restarts 1 --master-file master -- echo ran");
    waiter.wait_for_stderr("reason=no-barrier");
    job.sandbox.write_file("master", "127.0.0.7 barrier=off");
    waiter
        .wait_for_exit()
        .assert_stdout_line("ran")
        .assert_stderr_contains("no restarts in place");
}
