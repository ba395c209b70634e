//! The exec probe that reports restarts and waits to the kubelet.

use wait_for_master::common::supervision::{GroupStatus, MemberState};

use crate::waiter::restarts::group::{Group, list_failures};

#[test]
fn probe_reports_short_restarts_once_and_repeats_the_report_once() {
    let group = Group::new(2);
    let waiters = [0, 1].map(|rank| group.start(rank, 5));
    let probes = [(0, "liveness"), (1, "readiness")];
    for (rank, kind) in probes {
        group.wait_for_trainer(rank, 0);
        assert_eq!(group.run_probe(rank, kind), None);
    }
    group.exit_trainer(1, 0, 9);
    group.exit_trainer(0, 1, 7);
    for (rank, kind) in probes {
        group.wait_for_trainer(rank, 2);
        let status = group.run_probe(rank, kind).unwrap();
        assert_eq!((status.state, status.rank), (MemberState::Running, rank));
        assert_eq!((status.restarts, status.max_restarts), (2, 5));
        let expected = ["rank 1 exited with code 9", "rank 0 exited with code 7"];
        assert_eq!(list_failures(&status), expected);
        for (age, expected) in [(60, None), (310, Some(status)), (310, None)] {
            group.set_file_age(&format!(".env-{rank}.reported"), age);
            assert_eq!(group.run_probe(rank, kind), expected);
        }
    }
    group.job.sandbox.write_file("termination-log", "loss=0.1");
    (0..2).for_each(|rank| group.exit_trainer(rank, 2, 0));
    for waiter in waiters {
        waiter.wait_for_exit().assert_exit_code(0);
    }
    let message = group.job.sandbox.read_file("termination-log").unwrap();
    assert!(message.starts_with("loss=0.1\n"), "{message}");
    let status = GroupStatus::find(&message).unwrap();
    assert_eq!((status.state, status.restarts), (MemberState::Succeeded, 2));
}

#[test]
fn probes_keep_failing_during_a_wait_but_the_liveness_probe_only_for_90_seconds() {
    let group = Group::new(3);
    let (_survivors, lost) = ([0, 1].map(|rank| group.start(rank, 1)), group.start(2, 1));
    (0..3).for_each(|rank| drop(group.wait_for_trainer(rank, 0)));
    drop(lost);
    let probes = [(0, "liveness"), (1, "readiness")];
    for (rank, kind) in probes {
        group.wait_for_state(rank, MemberState::Waiting);
        group.set_file_age(&format!(".env-{rank}.status"), 12);
        let status = group.run_probe(rank, kind).unwrap();
        assert!(status.waited.as_secs() >= 12);
        assert_eq!(list_failures(&status), ["rank 2 was lost"]);
        assert!(group.run_probe(rank, kind).is_some());
        group.set_file_age(&format!(".env-{rank}.status"), 90);
        assert_eq!(group.run_probe(rank, kind).is_some(), kind == "readiness");
    }
    let _replacement = group.start(2, 1);
    for (rank, kind) in probes {
        group.wait_for_trainer(rank, 1);
        // The readiness probe passes once before it reports, so that the pod becomes Ready.
        if kind == "readiness" {
            group.set_file_age(".env-1.reported", 0);
            assert_eq!(group.run_probe(rank, kind), None);
            group.set_file_age(".env-1.reported", 10);
        }
        assert_eq!(
            group.run_probe(rank, kind).unwrap().state,
            MemberState::Running
        );
        assert_eq!(group.run_probe(rank, kind), None);
    }
}
