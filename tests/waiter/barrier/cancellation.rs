//! A barrier with `--master-file`: the master status gives the master's address, lists evicted pods
//! and can cancel the barrier.

use std::net::TcpListener;

use crate::harness::name_server::Response;
use crate::harness::sandbox::{WaiterProcess, bind_listener, find_closed_port};
use crate::waiter::barrier::job::{GREETING, Job, Peer};

const MASTER_IP: &str = "127.0.0.7";

fn start_rank(job: &Job, rank: u32) -> WaiterProcess {
    job.start(
        rank,
        &format!("--master-file master --hostfile list-{rank}"),
    )
}

#[test]
fn workers_join_at_the_pod_ip_before_the_masters_name_resolves() {
    let job = Job::new(2);
    job.sandbox.dns.set_handler(|_| Response::NxDomain);
    job.sandbox
        .write_file("master", format!("10.96.0.9 pod={MASTER_IP}"));
    let (master, mut worker) = (start_rank(&job, 0), start_rank(&job, 1));
    master.wait_for_exit().assert_exit_code(0);
    worker.wait_for_stderr("no-such-name");
    job.sandbox
        .dns
        .set_handler(|_| Response::Addresses(vec!["10.96.0.9"]));
    worker.wait_for_exit().assert_ready_at("10.96.0.9");
    assert_eq!(job.sandbox.read_file("list-1").unwrap().lines().count(), 2);
}

#[test]
fn cancellation_releases_waiting_ranks_with_a_warning_and_no_hostfile() {
    let job = Job::new(3);
    job.sandbox.write_file("master", MASTER_IP);
    let mut waiters = [start_rank(&job, 0), start_rank(&job, 1)];
    waiters[1].wait_for_stderr("missing 1 of 3");
    job.sandbox
        .write_file("master", format!("{MASTER_IP} barrier=off"));
    for (rank, waiter) in waiters.into_iter().enumerate() {
        waiter
            .wait_for_exit()
            .assert_exit_code(0)
            .assert_stderr_contains("WARN  going on without the barrier");
        assert_eq!(job.sandbox.read_file(&format!("list-{rank}")), None);
    }
}

#[test]
fn worker_still_waits_for_its_master_after_a_cancellation() {
    let job = Job::new(2);
    job.sandbox.write_file("master", "pending barrier=off");
    let output = job.start(1, "--master-file master -t 1").wait_for_exit();
    output.assert_timed_out("master-starting");
}

#[test]
fn expired_master_status_does_not_cancel_the_barrier() {
    let job = Job::new(3);
    job.sandbox.write_file("master", MASTER_IP);
    let mut waiters = vec![start_rank(&job, 0), start_rank(&job, 1)];
    waiters[1].wait_for_stderr("missing 1 of 3");
    job.sandbox.set_file_age("master", 600);
    waiters.push(start_rank(&job, 2));
    for waiter in waiters {
        assert!(
            !waiter
                .wait_for_exit()
                .assert_exit_code(0)
                .stderr
                .contains("without the barrier")
        );
    }
}

#[test]
fn hostfile_is_written_if_the_master_succeeds_before_its_name_resolves() {
    let job = Job::new(2);
    job.sandbox.dns.set_handler(|_| Response::NxDomain);
    job.sandbox.write_file("master", MASTER_IP);
    let (_master, mut worker) = (start_rank(&job, 0), start_rank(&job, 1));
    worker.wait_for_stderr("no-such-name");
    job.sandbox.write_file("master", "succeeded");
    worker.wait_for_exit().assert_exit_code(0);
    assert_eq!(job.sandbox.read_file("list-1").unwrap().lines().count(), 2);
}

#[test]
fn other_targets_are_awaited_if_the_barrier_or_master_is_skipped() {
    for (rank, master_status, message) in [
        (0, "127.0.0.7 barrier=off", "going on without the barrier"),
        (1, "127.0.0.7 barrier=off", "going on without the barrier"),
        (1, "succeeded", "already succeeded"),
    ] {
        let (job, port) = (Job::new(2), find_closed_port());
        job.sandbox.write_file("master", "127.0.0.7");
        let mut waiter = job.start(rank, &format!("store:{port} --master-file master"));
        waiter.wait_for_stderr("reason=refused");
        job.sandbox.write_file("master", master_status);
        waiter.wait_for_stderr(message);
        let store = TcpListener::bind(("127.0.0.7", port)).unwrap();
        waiter.wait_for_exit().assert_exit_code(0);
        store.set_nonblocking(true).unwrap();
        assert!(
            store.accept().is_ok(),
            "rank {rank} did not probe the store"
        );
    }
}

/// The timeout exceeds the master status's TTL of 45 s, after which DNS alone would count.
#[test]
fn isolated_ranks_do_not_start_alone_after_the_master_status_expires() {
    let waiters = [0, 1].map(|rank| {
        let job = Job::new(2);
        job.sandbox.write_file("master", MASTER_IP);
        job.sandbox.set_file_age("master", 600);
        (job.start(rank, "--master-file master --lenient -t 47"), job)
    });
    for (waiter, _job) in waiters {
        waiter.wait_for_exit().assert_exit_code(124);
    }
}

#[test]
fn evicted_pod_is_removed_from_the_barrier_and_cannot_rejoin() {
    let job = Job::new(3);
    job.sandbox.write_file("master", MASTER_IP);
    let (mut master, mut evicted) = (start_rank(&job, 0), start_rank(&job, 1));
    evicted.wait_for_stderr("missing 1 of 3: 2");
    job.sandbox
        .write_file("master", format!("{MASTER_IP} evicted=127.0.0.1"));
    evicted.wait_for_stderr("reason=rank-taken");
    master.wait_for_stderr("more disconnected: 1");
    drop(evicted);
    // A partition may heal long after the master status was written.
    job.sandbox.set_file_age("master", 600);
    start_rank(&job, 1).wait_for_stderr("reason=rank-taken");
    job.sandbox.write_file("master", MASTER_IP);
    for waiter in [start_rank(&job, 1), start_rank(&job, 2), master] {
        waiter.wait_for_exit().assert_exit_code(0);
    }
}

#[test]
fn waiting_worker_joins_a_replaced_master_once_the_old_trainer_has_exited() {
    let (old_listener, port) = bind_listener("127.0.0.7");
    let new_listener = TcpListener::bind(("127.0.0.8", port)).unwrap();
    let mut job = Job::new(3);
    job.port = port;
    job.sandbox.write_file("master", "127.0.0.7");
    let mut worker = start_rank(&job, 1);
    let exchange = |peer: &mut Peer, line: &str| {
        peer.write_line(line);
        peer.read_line()
    };
    let accept_join = |listener: &TcpListener| {
        let mut peer = Peer::new(listener.accept().unwrap().0);
        let join = exchange(&mut peer, GREETING);
        assert!(join.starts_with("join 1 3 "), "{join}");
        peer
    };
    let mut old_master = accept_join(&old_listener);
    job.sandbox.write_file("master", "127.0.0.8");
    for _ in 0..2 {
        let heartbeat = "call missing 2 of 3: 0, 2; the master is restarting";
        assert_eq!(exchange(&mut old_master, heartbeat), "here");
    }
    exchange(&mut old_master, "call missing 1 of 3: 2");
    worker.wait_for_stderr("reason=earlier-master");
    accept_join(&new_listener);
}
