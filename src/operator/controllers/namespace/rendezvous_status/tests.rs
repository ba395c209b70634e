use RendezvousReason::*;
use serde_json::json;

use super::*;
use crate::operator::api::warning::Warning;
use crate::operator::controllers::namespace::fixtures::*;
use crate::operator::k8s::objects::build_owner_reference;
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::progress::WaiterState;

fn compute_status(
    builder: ViewBuilder,
    modify: impl FnOnce(&mut StatusInputs<'_>),
) -> (RendezvousStatus, ReadyReason) {
    let view = builder.build();
    let workers = group_workers_by_rendezvous(&view).remove(RENDEZVOUS_UID);
    let mut inputs = StatusInputs {
        workers: workers.unwrap_or_default(),
        missed_count: 0,
        service_error: None,
        cluster_domain: "cluster.local",
    };
    modify(&mut inputs);
    build_status(&view.rendezvous[0], &view, &inputs)
}

#[track_caller]
fn assert_reason(builder: ViewBuilder, expected: RendezvousReason) {
    let (status, (reason, message)) = compute_status(builder, |_| {});
    assert_eq!(reason, expected, "{message}");
    assert_eq!(status.phase == "Ready", expected == AllJoined);
    assert_eq!(status.conditions[0].status == "True", expected == AllJoined);
}

fn build_joined_worker() -> PodState {
    modify_pod(build_worker(), |pod| pod.waiter = WaiterState::Passed)
}

#[test]
fn reason_follows_the_pods() {
    let failed = modify_pod(build_worker(), |pod| pod.phase = Phase::Failed);
    for (pods, expected) in [
        (vec![], NoPods),
        (vec![build_master(Phase::Running)], NoPods),
        (vec![build_worker()], WaitingForMaster),
        (
            vec![build_master(Phase::Pending), build_worker()],
            WaitingForMaster,
        ),
        (
            vec![
                build_master(Phase::Running),
                build_joined_worker(),
                build_worker(),
            ],
            WorkersStarting,
        ),
        (
            vec![build_master(Phase::Failed), build_worker()],
            MasterFinished,
        ),
        (vec![build_joined_worker(), failed], WorkersFailed),
        (vec![build_joined_worker()], AllJoined),
    ] {
        assert_reason(ViewBuilder::new(json!({}), pods), expected);
    }
}

#[test]
fn reason_shows_why_a_gate_resource_is_missing() {
    let spec = json!({"gate": {"resources": [build_reference("ConfigMap", "data")]}});
    for (lookup, expected) in [
        (to_lookup(json!({})), WaitingForMaster),
        (Ok(None), WaitingForResources),
        (Err(Unavailable::Forbidden), Forbidden),
        (Err(Unavailable::NoSuchKind), UnknownKind),
        (Err(Unavailable::Error("down".into())), Unreadable),
    ] {
        assert_reason(
            ViewBuilder::new(spec.clone(), [build_gated_worker()]).with_object(
                "ConfigMap",
                "data",
                lookup,
            ),
            expected,
        );
    }
}

#[test]
fn configuration_error_takes_precedence_over_pod_states() {
    assert_reason(
        ViewBuilder::new(json!({"timeout": "soon"}), [build_joined_worker()]),
        InvalidSpec,
    );
    let counted = json!({
        "targetRef": build_reference("Set", "s"),
        "targetFilter": {"replicasPathList": ["spec.size"]},
    });
    for (workload, expected) in [
        (to_lookup(json!({"spec": {"size": 2}})), AllJoined),
        (to_lookup(json!({"spec": {}})), ReplicasPathMissing),
        (Err(Unavailable::Forbidden), Forbidden),
    ] {
        assert_reason(
            ViewBuilder::new(counted.clone(), [build_joined_worker()])
                .with_object("Set", "s", workload),
            expected,
        );
    }
    let mut unlabelled = ViewBuilder::new(json!({}), []);
    unlabelled.is_enabled = false;
    assert_reason(unlabelled, NamespaceNotEnabled);
}

#[test]
fn missed_pod_or_permanent_service_error_prevents_ready() {
    static NAME_TAKEN: CreateError = CreateError::NameTaken(String::new());
    static TRANSIENT: CreateError = CreateError::Transient(String::new());
    for (missed, service, expected) in [
        (1, None, PodsMissed),
        (0, Some(&NAME_TAKEN), NameTaken),
        (0, Some(&TRANSIENT), AllJoined),
    ] {
        let (_, (reason, _)) = compute_status(
            ViewBuilder::new(json!({}), [build_joined_worker()]),
            |inputs| {
                inputs.missed_count = missed;
                inputs.service_error = service;
            },
        );
        assert_eq!(reason, expected);
    }
}

#[test]
fn status_counts_the_workers_and_names_a_few() {
    let pods = [
        build_master(Phase::Pending),
        build_joined_worker(),
        build_gated_worker(),
        build_gated_worker(),
        build_worker(),
        build_worker(),
        build_worker(),
    ];
    let (status, (_, message)) = compute_status(ViewBuilder::new(json!({}), pods), |_| {});
    let WorkerCounts {
        gated,
        waiting,
        joined,
        ..
    } = status.workers;
    assert_eq!((gated, waiting, joined), (2, 3, 1));
    assert_eq!(status.master_address.as_deref(), Some("master"));
    assert_eq!(
        message,
        "worker-2, worker-3, worker-4 and 2 more: waiting for master, whose pod master is not Running"
    );
}

#[test]
fn skipped_pod_has_not_joined() {
    let skipped = modify_pod(build_joined_worker(), |pod| {
        pod.record.skipped = true;
        pod.record.warnings.push(Warning::not_injected("a reason"));
    });
    let (status, (reason, message)) = compute_status(
        ViewBuilder::new(json!({}), [build_joined_worker(), skipped]),
        |_| {},
    );
    assert_eq!((reason, status.workers.joined), (PodsSkipped, 1));
    assert_eq!(message, "worker-1: not injected: a reason");
}

#[test]
fn master_is_counted_only_while_gated_without_workers() {
    let spec = json!({"gate": {"resources": [build_reference("ConfigMap", "data")]}});
    let as_master = |pod| modify_pod(pod, |pod| pod.record.is_master = true);
    for (pods, expected) in [
        (
            vec![as_master(build_gated_worker())],
            (WaitingForResources, 1),
        ),
        (
            vec![as_master(build_gated_worker()), build_gated_worker()],
            (WaitingForResources, 1),
        ),
        (vec![as_master(build_joined_worker())], (NoPods, 0)),
    ] {
        let builder =
            ViewBuilder::new(spec.clone(), pods).with_object("ConfigMap", "data", Ok(None));
        let (status, (reason, _)) = compute_status(builder, |_| {});
        assert_eq!((reason, status.workers.gated), expected);
    }
}

#[test]
fn failed_worker_is_replaced_only_by_its_retry_or_a_later_run() {
    let build_pod = |job: &str, index: u32, second: i64, phase: Phase| PodState {
        name: format!("{job}-{index}-{second}"),
        hostname: format!("{job}-{index}"),
        owner: Some(build_owner_reference("batch/v1", "Job", job, job)),
        created: to_timestamp(second),
        waiter: if phase == Phase::Running {
            WaiterState::Passed
        } else {
            WaiterState::Blocking
        },
        phase,
        ..PodState::default()
    };
    for (job, index, second, expected_count) in [
        ("a", 1, 9, 0),
        ("b", 0, 9, 0),
        ("a", 2, 9, 1),
        ("b", 0, 5, 1),
    ] {
        let pods = [
            build_pod("a", 1, 5, Phase::Failed),
            build_pod(job, index, second, Phase::Running),
        ];
        assert_eq!(
            list_unreplaced_failures(&[&pods[0], &pods[1]]).len(),
            expected_count,
            "{}",
            pods[1].name
        );
    }
}
