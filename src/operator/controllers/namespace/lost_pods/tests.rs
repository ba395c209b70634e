use serde_json::{Value, json};

use super::*;
use crate::common::supervision::GroupStatus;
use crate::operator::controllers::namespace::fixtures::{
    ViewBuilder, modify_pod, to_lookup, to_timestamp,
};
use crate::operator::k8s::names::RECORD;
use crate::operator::k8s::objects::build_owner_reference;
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::failure::Failure;
use crate::operator::model::progress::{Progress, WaiterState};

mod partitions;

/// The node of the lost pods, which is NotReady from second 0. All other nodes are Ready.
const LOST_NODE: &str = "lost";

/// A rank of an Indexed Job with `max-restarts`, whose trainer runs.
fn build_member(rank: u8, node_name: &str) -> PodState {
    let mut pod = PodState {
        name: format!("j-{rank}-{node_name}"),
        uid: format!("uid-{rank}-{node_name}"),
        labels: [(RECORD.to_owned(), "true".to_owned())].into(),
        owner: Some(build_owner_reference("batch/v1", "Job", "j", "uid-j")),
        hostname: format!("j-{rank}"),
        subdomain: "j".into(),
        ips: vec![[10, 0, node_name.len() as u8, rank].into()],
        node_name: node_name.into(),
        node_lost_since: (node_name == LOST_NODE).then(|| to_timestamp(0)),
        phase: Phase::Running,
        progress: Progress::Started,
        waiter: WaiterState::Passed,
        waiter_start_time: Some(to_timestamp(0)),
        has_started_trainer: true,
        ..PodState::default()
    };
    pod.record.master = Some("j-0.j".into());
    pod.record.is_master = rank == 0;
    pod.record.waiter = Some("trainer".into());
    pod.record.wrapped = true;
    pod.record.restarts_in_place = true;
    pod.record.has_group_readiness_probe = true;
    pod.record.stop_timeout_seconds = Some(10);
    pod
}

fn build_waiting_member(rank: u8) -> PodState {
    let mut pod = build_member(rank, "healthy");
    pod.group_wait_since = Some(to_timestamp(0));
    pod
}

fn with_version_0_3_0(mut pod: PodState) -> PodState {
    pod.record.has_group_readiness_probe = false;
    pod.record.stop_timeout_seconds = None;
    pod
}

fn without_max_restarts(pod: PodState) -> PodState {
    modify_pod(with_version_0_3_0(pod), |pod| {
        pod.record.restarts_in_place = false;
    })
}

fn with_blocking_waiter(pod: PodState) -> PodState {
    modify_pod(pod, |pod| pod.waiter = WaiterState::Blocking)
}

fn with_deletion(mut pod: PodState, kind: FailureKind) -> PodState {
    pod.deleting = true;
    pod.failure = Some(Failure::new(kind, to_timestamp(0), String::new()));
    pod
}

fn build_view(pods: &[PodState], second: i64) -> NamespaceView {
    let mut view = ViewBuilder::new(Value::Null, pods).build();
    view.now = to_timestamp(second);
    view
}

fn get_readiness(node_name: &str) -> Option<NodeReadiness> {
    Some(match node_name {
        LOST_NODE => NodeReadiness::NotReady(to_timestamp(0)),
        _ => NodeReadiness::Ready(to_timestamp(0)),
    })
}

/// Builds the Event of a probe that ran at `second`, in a wait that began at `wait_start`.
fn build_wait_event(pod: &PodState, wait_start: i64, second: i64) -> Arc<ProbeEvent> {
    Arc::new(ProbeEvent {
        pod_uid: pod.uid.clone(),
        time: to_timestamp(second),
        status: GroupStatus {
            state: MemberState::Waiting,
            waited: Duration::from_secs((second - wait_start).unsigned_abs()),
            ..GroupStatus::default()
        },
    })
}

fn count_deletions(pods: &[PodState], events: &[Arc<ProbeEvent>], second: i64) -> usize {
    let (view, deadline) = (build_view(pods, second), &mut RequeueDeadline::default());
    select_force_deletions(&view, &get_readiness, events, deadline).len()
}

/// Reconciles each second, with a new Event from each pod that has `group_wait_since`. Returns the
/// second of the first deletion.
fn find_deletion_second(pods: &[PodState], get_readiness: GetReadiness<'_>) -> Option<i64> {
    let mut had_deadline = true;
    (0..400).find(|&second| {
        let (view, mut deadline) = (build_view(pods, second), RequeueDeadline::default());
        let events = Vec::from_iter(pods.iter().filter_map(|pod| {
            let wait_start = pod.group_wait_since?.as_second();
            (wait_start <= second).then(|| build_wait_event(pod, wait_start, second))
        }));
        let is_triggered = had_deadline || events.iter().any(|event| event.is_long_wait());
        let deletions = select_force_deletions(&view, get_readiness, &events, &mut deadline);
        assert!(
            deletions
                .iter()
                .all(|deletion| deletion.pod.node_name == LOST_NODE)
        );
        assert!(deletions.len() <= 1);
        assert!(
            deletions.is_empty() || is_triggered,
            "no requeue before {second}"
        );
        had_deadline = deadline.get_remaining_time().is_some();
        !deletions.is_empty()
    })
}

#[test]
fn awaited_member_is_deleted_after_both_delays() {
    let with_stop_timeout = |pod| modify_pod(pod, |pod| pod.record.stop_timeout_seconds = Some(60));
    let other_workload = modify_pod(build_waiting_member(0), |pod| {
        pod.owner = Some(build_owner_reference(
            "batch/v1",
            "Job",
            "other",
            "uid-other",
        ));
    });
    let lost = || build_member(1, LOST_NODE);
    let evicted = with_deletion(lost(), FailureKind::Disrupted);
    let before_first_attempt = with_blocking_waiter(build_member(0, "healthy"));
    for (mut pods, wait_start, expected) in [
        ([build_waiting_member(0), lost()], 0, 30),
        ([build_waiting_member(0), lost()], 100, 110),
        ([build_waiting_member(1), build_member(0, LOST_NODE)], 0, 30),
        ([build_waiting_member(0), evicted], 0, 30),
        ([before_first_attempt, lost()], 0, 30),
        ([other_workload, lost()], 0, 30),
        ([build_waiting_member(0), with_stop_timeout(lost())], 0, 80),
        (
            [build_waiting_member(0), with_stop_timeout(lost())],
            100,
            160,
        ),
    ] {
        if let Some(since) = &mut pods[0].group_wait_since {
            *since = to_timestamp(wait_start);
        }
        let second = find_deletion_second(&pods, &get_readiness);
        assert_eq!(second, Some(expected), "{pods:#?}");
    }
}

#[test]
fn member_is_kept_unless_every_condition_holds() {
    let lost = || build_member(1, LOST_NODE);
    let waiting = || build_waiting_member(0);
    let blocking = || with_blocking_waiter(build_member(0, "healthy"));
    let other_job = modify_pod(waiting(), |pod| pod.record.master = Some("k-0.k".into()));
    for (description, pods) in [
        ("nobody waits", vec![build_member(0, "healthy"), lost()]),
        (
            "only a replacement waits",
            vec![
                build_member(0, "healthy"),
                with_deletion(lost(), FailureKind::Disrupted),
                with_blocking_waiter(build_member(1, "healthy")),
            ],
        ),
        (
            "only a replacement waits, and the master reports by Event",
            vec![
                modify_pod(build_member(0, "healthy"), |pod| {
                    pod.record.has_group_readiness_probe = false;
                }),
                with_deletion(lost(), FailureKind::Disrupted),
                with_blocking_waiter(build_member(1, "healthy")),
            ],
        ),
        (
            "another member is Ready",
            vec![waiting(), lost(), build_member(2, "healthy")],
        ),
        (
            "only a lost member waits",
            vec![with_blocking_waiter(build_member(0, LOST_NODE)), lost()],
        ),
        ("another job waits", vec![other_job, lost()]),
        (
            "0.3.0 pods",
            vec![with_version_0_3_0(blocking()), with_version_0_3_0(lost())],
        ),
        (
            "a lost 0.3.0 pod",
            vec![waiting(), with_version_0_3_0(lost())],
        ),
        (
            "no max-restarts",
            vec![
                without_max_restarts(blocking()),
                without_max_restarts(lost()),
            ],
        ),
        (
            "no controller",
            vec![waiting(), modify_pod(lost(), |pod| pod.owner = None)],
        ),
        (
            "it has succeeded",
            vec![
                waiting(),
                modify_pod(lost(), |pod| pod.phase = Phase::Succeeded),
            ],
        ),
    ] {
        let second = find_deletion_second(&pods, &get_readiness);
        assert_eq!(second, None, "{description}");
    }
    let hide_lost_node = |name: &str| get_readiness(name).filter(|_| name != LOST_NODE);
    let second = find_deletion_second(&[waiting(), lost()], &hide_lost_node);
    assert_eq!(second, None, "the Node is unknown");
}

#[test]
fn evicted_master_is_deleted_only_if_replaced_and_blocking_a_worker() {
    let build_pod = |rank, node_name| without_max_restarts(build_member(rank, node_name));
    let evicted = |rank| with_deletion(build_pod(rank, LOST_NODE), FailureKind::Disrupted);
    let deleted = with_deletion(build_pod(0, LOST_NODE), FailureKind::Failed);
    let drained = with_deletion(build_pod(0, "draining"), FailureKind::Disrupted);
    let master = || build_pod(0, "healthy");
    let unscheduled_master = modify_pod(master(), |pod| pod.ips.clear());
    let build_worker = || with_blocking_waiter(build_pod(1, "healthy"));
    let supervised = with_deletion(build_member(0, LOST_NODE), FailureKind::Disrupted);
    for (pods, expected) in [
        (vec![evicted(0), master(), build_worker()], Some(0)),
        (vec![supervised, master(), build_worker()], Some(30)),
        (vec![evicted(0), build_worker()], None),
        (vec![evicted(0), unscheduled_master, build_worker()], None),
        (vec![evicted(0), master(), build_pod(1, "healthy")], None),
        (vec![evicted(1), master(), build_worker()], None),
        (
            vec![build_pod(0, LOST_NODE), master(), build_worker()],
            None,
        ),
        (vec![deleted, master(), build_worker()], None),
        (vec![drained, master(), build_worker()], None),
    ] {
        let second = find_deletion_second(&pods, &get_readiness);
        assert_eq!(second, expected, "{pods:#?}");
    }
}

#[test]
fn evicted_master_is_kept_if_its_service_omits_terminating_pods() {
    let build_pod = |rank, node_name| without_max_restarts(build_member(rank, node_name));
    let pods = [
        with_deletion(build_pod(0, LOST_NODE), FailureKind::Disrupted),
        build_pod(0, "healthy"),
        with_blocking_waiter(build_pod(1, "healthy")),
    ];
    for (is_published, expected_count) in [(true, 1), (false, 0)] {
        let service = to_lookup(json!({"spec": {"publishNotReadyAddresses": is_published}}));
        let builder = ViewBuilder::new(Value::Null, pods.clone());
        let view = builder.with_object("Service", "j", service).build();
        let deadline = &mut RequeueDeadline::default();
        let deletions = select_force_deletions(&view, &get_readiness, &[], deadline);
        assert_eq!(deletions.len(), expected_count);
    }
}

#[test]
fn interrupted_deletion_is_resumed() {
    let failed = modify_pod(build_member(1, LOST_NODE), |pod| {
        (pod.phase, pod.needs_force_deletion) = (Phase::Failed, true);
    });
    assert_eq!(find_deletion_second(&[failed], &get_readiness), Some(0));
}

#[test]
fn container_that_is_unready_for_one_probe_period_causes_no_deletion() {
    for second in 100..200 {
        let master = match second % 20 {
            0..=5 => build_waiting_member(0),
            _ => build_member(0, "healthy"),
        };
        assert_eq!(
            count_deletions(&[master, build_member(1, LOST_NODE)], &[], second),
            0
        );
    }
}

/// In each case the member's status still shows a wait that began at second 0.
#[test]
fn wait_counts_only_with_a_recent_event_from_after_the_fencing_delay() {
    for has_group_readiness_probe in [true, false] {
        let mut member = build_waiting_member(0);
        member.record.has_group_readiness_probe = has_group_readiness_probe;
        let pods = [member, build_member(1, LOST_NODE)];
        for (event_second, now, expected_count) in [
            (29, 30, 0),
            (29, 200, 0),
            (30, 30, 1),
            (30, 40, 1),
            (30, 41, 0),
        ] {
            let events = [build_wait_event(&pods[0], 0, event_second)];
            let count = count_deletions(&pods, &events, now);
            assert_eq!(count, expected_count, "{event_second} {now}");
        }
    }
}

#[test]
fn ready_worker_prevents_a_deletion_only_until_its_event_shows_a_wait() {
    let pods = [
        build_waiting_member(0),
        build_member(1, LOST_NODE),
        build_member(2, "healthy"),
    ];
    let events = [
        build_wait_event(&pods[0], 20, 30),
        build_wait_event(&pods[2], 20, 26),
    ];
    assert_eq!(count_deletions(&pods, &events[..1], 30), 0);
    assert_eq!(count_deletions(&pods, &events, 30), 1);
}

#[test]
fn stale_wait_of_a_master_does_not_let_a_replacement_cause_a_deletion() {
    let master = modify_pod(build_waiting_member(0), |pod| {
        pod.record.has_group_readiness_probe = false;
    });
    let evicted = with_deletion(build_member(1, LOST_NODE), FailureKind::Disrupted);
    let replacement = with_blocking_waiter(build_member(1, "healthy"));
    assert_eq!(
        count_deletions(&[master, evicted, replacement], &[], 100),
        0
    );
}

#[test]
fn barrier_refuses_an_evicted_address_until_a_live_member_has_it() {
    let evicted = with_deletion(build_member(1, LOST_NODE), FailureKind::Disrupted);
    let (ips, master) = (evicted.ips.clone(), build_member(0, "healthy"));
    let successor = modify_pod(build_member(1, "healthy"), |pod| pod.ips = ips.clone());
    for (pods, previous, expected) in [
        (
            vec![master.clone(), build_member(1, LOST_NODE)],
            &[][..],
            &[][..],
        ),
        (vec![master.clone(), evicted.clone()], &[], &ips),
        (vec![master.clone(), evicted], &ips, &ips),
        (vec![master.clone()], &ips, &ips),
        (vec![master, successor], &ips, &[]),
    ] {
        let view = build_view(&pods, 0);
        let group = view.groups.iter().next().unwrap();
        assert_eq!(list_evicted_addresses(&view, group, previous), expected);
    }
}

#[test]
fn annotation_follows_the_node() {
    let since = Some(to_timestamp(0));
    for (node_name, annotation, expected) in [
        (LOST_NODE, None, vec![since]),
        (LOST_NODE, since, vec![]),
        ("healthy", since, vec![None]),
        ("healthy", None, vec![]),
    ] {
        let mut pod = build_member(0, node_name);
        pod.node_lost_annotation = annotation;
        let view = build_view(&[pod], 0);
        let updates = select_annotation_updates(&view, &get_readiness);
        let values = Vec::from_iter(updates.into_iter().map(|(_, value)| value));
        assert_eq!(values, expected, "{node_name} {annotation:?}");
    }
}
