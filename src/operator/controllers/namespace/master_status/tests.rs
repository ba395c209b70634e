use serde_json::{Value, json};

use super::*;
use crate::operator::api::record::MasterStatusWatch;
use crate::operator::controllers::namespace::fixtures::*;
use crate::operator::controllers::namespace::view::LookupResult;
use crate::operator::k8s::client::Unavailable;
use crate::operator::k8s::objects::build_owner_reference;
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::progress::WaiterState;

const MASTER_ADDRESS: &str = "master.job";
const OLD_IP: &str = "10.0.0.1";
const NEW_IP: &str = "10.0.0.2";

fn build_master_with_ip(ip: &str, run_id: &str) -> PodState {
    modify_pod(with_attempt(build_master(Phase::Running), run_id), |pod| {
        pod.subdomain = "job".into();
        pod.record.master = Some(MASTER_ADDRESS.into());
        pod.ips = ip.parse().into_iter().collect();
        pod.labels.insert("role".into(), "master".into());
        pod.has_started_trainer = true;
        pod.waiter = WaiterState::Passed;
    })
}

fn build_started_master() -> PodState {
    build_master_with_ip(NEW_IP, "new")
}

fn build_unstarted_master() -> PodState {
    modify_pod(build_started_master(), |pod| {
        pod.has_started_trainer = false
    })
}

fn build_terminating_master(ip: &str) -> PodState {
    modify_pod(build_master_with_ip(ip, "new"), |pod| pod.deleting = true)
}

fn build_ended_master(phase: Phase) -> PodState {
    modify_pod(build_master_with_ip(OLD_IP, "new"), |pod| pod.phase = phase)
}

fn with_status(pod: PodState, address: &str, annotation: &str) -> PodState {
    modify_pod(with_attempt(pod, "new"), |pod| {
        pod.subdomain = "job".into();
        pod.record.master = Some(address.into());
        pod.record.master_status_watch = Some(MasterStatusWatch::UntilJoined);
        pod.record.awaits_start = true;
        pod.master_status = annotation.into();
        pod.progress = Progress::Scheduled;
    })
}

fn build_waiting_worker() -> PodState {
    with_status(build_worker(), MASTER_ADDRESS, "")
}

/// Runs one reconcile, and joins the statuses that it would write.
fn format_updates(view: &NamespaceView, barriers: &mut BarrierTracker) -> String {
    let updates = plan_master_statuses(view, barriers, &mut RequeueDeadline::default());
    Vec::from_iter(updates.iter().map(|(_, status)| status.to_string())).join("; ")
}

/// Returns the statuses that a second reconcile writes, after [`BARRIER_CANCEL_DELAY`].
fn plan_updates(builder: ViewBuilder) -> String {
    let (mut view, mut barriers) = (builder.build(), BarrierTracker::default());
    format_updates(&view, &mut barriers);
    view.now = to_timestamp(63);
    format_updates(&view, &mut barriers)
}

fn build_namespace(mut pods: Vec<PodState>, pod: PodState) -> ViewBuilder {
    pods.push(pod);
    ViewBuilder::new(Value::Null, pods)
}

#[test]
fn worker_gets_only_the_address_of_a_started_master_of_its_own_attempt() {
    let old = || build_master_with_ip(OLD_IP, "old");
    for (masters, expected) in [
        (vec![], "pending"),
        (vec![build_master_with_ip("", "new")], "pending"),
        (vec![build_unstarted_master()], "pending"),
        (vec![build_started_master()], NEW_IP),
        (vec![old()], "pending"),
        (vec![build_terminating_master(OLD_IP)], "pending"),
        (
            vec![old(), build_started_master()],
            "10.0.0.2 earlier=present",
        ),
        (
            vec![build_terminating_master(NEW_IP), build_started_master()],
            "pending",
        ),
        (
            vec![build_ended_master(Phase::Failed), build_started_master()],
            NEW_IP,
        ),
        (vec![build_ended_master(Phase::Failed)], "failed"),
        (vec![build_ended_master(Phase::Succeeded)], "succeeded"),
        (
            vec![modify_pod(old(), |pod| pod.phase = Phase::Succeeded)],
            "pending",
        ),
        (
            vec![build_started_master(), build_master_with_ip(OLD_IP, "new")],
            "untraceable",
        ),
    ] {
        assert_eq!(
            plan_updates(build_namespace(masters, build_waiting_worker())),
            expected
        );
    }
}

fn build_service(publishes_unready: bool) -> LookupResult {
    to_lookup(
        json!({"spec": {"publishNotReadyAddresses": publishes_unready, "selector": {"a": "b"}}}),
    )
}

#[test]
fn terminating_master_delays_queries_only_if_its_service_publishes_it() {
    for (publishes_unready, expected) in [(true, "10.0.0.2 earlier=present"), (false, NEW_IP)] {
        let builder = build_namespace(
            vec![build_terminating_master(OLD_IP), build_started_master()],
            build_waiting_worker(),
        );
        assert_eq!(
            plan_updates(builder.with_object("Service", "job", build_service(publishes_unready))),
            expected
        );
    }
    let new_master = modify_pod(
        with_status(build_unstarted_master(), MASTER_ADDRESS, ""),
        |pod| pod.waiter = WaiterState::default(),
    );
    assert_eq!(
        plan_updates(build_namespace(
            vec![build_terminating_master(OLD_IP)],
            new_master
        )),
        "pending earlier=present"
    );
}

#[test]
fn lost_master_behind_a_cluster_ip_does_not_block_workers() {
    let spec = json!({"clusterIPs": ["10.96.0.9"], "publishNotReadyAddresses": true, "selector": {"role": "master"}});
    for (node_lost_since, expected) in [
        (None, "10.96.0.9 pod=10.0.0.2 earlier=present"),
        (Some(to_timestamp(0)), "10.96.0.9 pod=10.0.0.2"),
    ] {
        let old = modify_pod(build_terminating_master(OLD_IP), |pod| {
            pod.node_lost_since = node_lost_since
        });
        let builder = build_namespace(
            vec![old, build_started_master()],
            with_status(build_worker(), "master", ""),
        );
        assert_eq!(
            plan_updates(builder.with_object(
                "Service",
                "master",
                to_lookup(json!({"spec": spec}))
            )),
            expected
        );
    }
}

#[test]
fn master_that_awaits_its_workers_does_not_block_them() {
    for (publishes_unready, expected) in [(true, NEW_IP), (false, "10.0.0.2 wait=off")] {
        let master = modify_pod(build_unstarted_master(), |pod| {
            pod.record.awaits_workers = true
        });
        let builder = build_namespace(vec![master], build_waiting_worker());
        assert_eq!(
            plan_updates(builder.with_object("Service", "job", build_service(publishes_unready))),
            expected
        );
    }
}

#[test]
fn until_resolves_needs_only_the_masters_address() {
    let worker = modify_pod(build_waiting_worker(), |pod| {
        pod.record.awaits_start = false
    });
    assert_eq!(
        plan_updates(build_namespace(vec![build_unstarted_master()], worker)),
        NEW_IP
    );
}

#[test]
fn failed_master_ends_the_wait_only_if_its_owner_will_not_replace_it() {
    let owned = || {
        modify_pod(build_ended_master(Phase::Failed), |pod| {
            pod.owner = Some(build_owner_reference("v1", "Job", "j", "uid"));
            pod.index = Some(0);
        })
    };
    for (status, created, expected) in [
        (json!({}), 0, "pending"),
        (json!({"failedIndexes": "1-3"}), 0, "pending"),
        (json!({"failedIndexes": "0,2"}), 0, "failed"),
        (
            json!({"conditions": [{"type": "Failed", "status": "True"}]}),
            0,
            "failed",
        ),
        // It may belong to a new run, whose master is still to come.
        (json!({"failedIndexes": "0"}), 55, "pending"),
    ] {
        let worker = modify_pod(build_waiting_worker(), |pod| {
            pod.created = to_timestamp(created)
        });
        let job = to_lookup(json!({"status": status}));
        assert_eq!(
            plan_updates(build_namespace(vec![owned()], worker).with_object("Job", "j", job)),
            expected
        );
    }
}

#[test]
fn status_is_rewritten_only_on_a_change_or_a_renewal() {
    for (masters, annotation, start_second, expected) in [
        (vec![build_started_master()], NEW_IP, 60, ""),
        (vec![build_started_master()], OLD_IP, 60, NEW_IP),
        (vec![], NEW_IP, 60, "pending"),
        (vec![], "pending", 60, ""),
        (vec![], "pending", 40, "pending renewal=1"),
        (vec![], "pending renewal=1", 10, ""),
        (
            vec![build_ended_master(Phase::Succeeded)],
            "succeeded",
            0,
            "",
        ),
    ] {
        let worker = modify_pod(
            with_status(build_worker(), MASTER_ADDRESS, annotation),
            |pod| pod.start_time = Some(to_timestamp(start_second)),
        );
        assert_eq!(
            plan_updates(build_namespace(masters, worker)),
            expected,
            "{annotation}"
        );
    }
}

#[test]
fn restarted_waiter_gets_a_new_run_id() {
    let restarted = modify_pod(with_status(build_worker(), MASTER_ADDRESS, NEW_IP), |pod| {
        pod.waiter = WaiterState::BlockingAfterRestart;
        pod.waiter_restart_time = Some(to_timestamp(59));
    });
    assert_eq!(
        plan_updates(build_namespace(vec![build_started_master()], restarted)),
        "10.0.0.2 run=59"
    );
}

#[test]
fn passed_pod_is_updated_only_if_its_waiter_still_watches() {
    for (watch, expected) in [
        (None, ""),
        (Some(MasterStatusWatch::UntilJoined), ""),
        (Some(MasterStatusWatch::Always), NEW_IP),
    ] {
        let joined = modify_pod(with_status(build_worker(), MASTER_ADDRESS, OLD_IP), |pod| {
            pod.waiter = WaiterState::Passed;
            pod.record.master_status_watch = watch;
        });
        assert_eq!(
            plan_updates(build_namespace(vec![build_unstarted_master()], joined)),
            expected
        );
    }
}

#[test]
fn service_resolves_to_the_one_pod_that_it_selects() {
    let service =
        |ip: &str, selector| to_lookup(json!({"spec": {"clusterIPs": [ip], "selector": selector}}));
    for (lookup, expected) in [
        (service("None", json!({"role": "master"})), NEW_IP),
        (service("None", json!({"role": "later"})), "pending"),
        (service("None", Value::Null), "untraceable"),
        (
            service("10.96.0.9", json!({"role": "master"})),
            "10.96.0.9 pod=10.0.0.2",
        ),
        (Ok(None), NEW_IP),
        (Err(Unavailable::Syncing), ""),
        (Err(Unavailable::Forbidden), "untraceable"),
    ] {
        let builder = build_namespace(
            vec![build_started_master()],
            with_status(build_worker(), "master", ""),
        );
        assert_eq!(
            plan_updates(builder.with_object("Service", "master", lookup)),
            expected
        );
    }
}

#[test]
fn pod_that_a_late_service_selects_gets_the_phase_this_pod() {
    let selected = modify_pod(with_status(build_worker(), "head", ""), |pod| {
        pod.labels.insert("index".into(), "0".into());
        pod.record.may_be_master = true;
    });
    let service = to_lookup(json!({"spec": {"selector": {"index": "0"}}}));
    assert_eq!(
        plan_updates(build_namespace(vec![], selected).with_object("Service", "head", service)),
        "this-pod"
    );
}

#[test]
fn missing_service_is_awaited_only_for_a_cluster_name() {
    for (address, expected) in [("store", "untraceable"), ("store.ns.svc", "pending")] {
        let builder = build_namespace(vec![], with_status(build_worker(), address, ""))
            .with_object("Service", "store", Ok(None));
        assert_eq!(plan_updates(builder), expected, "{address}");
    }
}

#[test]
fn unscheduled_pod_is_not_updated() {
    let unscheduled = modify_pod(build_waiting_worker(), |pod| {
        pod.progress = Progress::Unscheduled
    });
    assert_eq!(
        plan_updates(build_namespace(vec![build_started_master()], unscheduled)),
        ""
    );
}

fn with_barrier(pod: PodState) -> PodState {
    modify_pod(pod, |pod| {
        (pod.record.barrier, pod.record.has_rank) = (Some(true), true)
    })
}

fn build_master_at_barrier() -> PodState {
    modify_pod(with_barrier(build_unstarted_master()), |pod| {
        pod.waiter = WaiterState::Blocking
    })
}

#[test]
fn barrier_is_cancelled_once_some_rank_will_never_join() {
    let peer = |modify: fn(&mut PodState)| {
        let passed = modify_pod(with_barrier(build_waiting_worker()), |pod| {
            pod.waiter = WaiterState::Passed
        });
        vec![build_master_at_barrier(), modify_pod(passed, modify)]
    };
    for (others, expected) in [
        (vec![build_master_at_barrier()], NEW_IP),
        (
            vec![with_barrier(build_started_master())],
            "10.0.0.2 barrier=off",
        ),
        (vec![build_started_master()], "10.0.0.2 barrier=off"),
        (peer(|_| {}), "pending barrier=off"),
        (
            peer(|pod| pod.phase = Phase::Succeeded),
            "pending barrier=off",
        ),
        (peer(|pod| pod.record.barrier = None), "pending barrier=off"),
        (peer(|pod| pod.phase = Phase::Failed), NEW_IP),
        (peer(|pod| pod.deleting = true), NEW_IP),
        (
            peer(|pod| pod.attempt.as_mut().unwrap().run_id = "old".into()),
            NEW_IP,
        ),
    ] {
        assert_eq!(
            plan_updates(build_namespace(
                others,
                with_barrier(build_waiting_worker())
            )),
            expected
        );
    }
}

#[test]
fn barrier_that_has_just_opened_is_not_cancelled() {
    let view = build_namespace(
        vec![with_barrier(build_started_master())],
        with_barrier(build_waiting_worker()),
    )
    .build();
    assert_eq!(
        format_updates(&view, &mut BarrierTracker::default()),
        NEW_IP
    );
}

#[test]
fn barrier_is_cancelled_if_its_workload_has_been_scaled() {
    for (replicas, expected) in [(3, NEW_IP), (2, "pending barrier=off")] {
        let worker = modify_pod(with_barrier(build_waiting_worker()), |pod| {
            pod.owner = Some(build_owner_reference("v1", "StatefulSet", "s", "uid"));
            pod.record.replicas = Some(3);
        });
        let set = to_lookup(json!({"spec": {"replicas": replicas}}));
        let builder = build_namespace(vec![build_master_at_barrier()], worker).with_object(
            "StatefulSet",
            "s",
            set,
        );
        assert_eq!(plan_updates(builder), expected);
    }
}

#[test]
fn unstarted_master_of_an_older_revision_is_outdated() {
    for (master, expected) in [
        (build_unstarted_master(), "outdated"),
        (build_started_master(), NEW_IP),
    ] {
        let newer = modify_pod(build_waiting_worker(), |pod| {
            pod.created = to_timestamp(50);
            pod.labels
                .insert("controller-revision-hash".into(), "2".into());
        });
        assert_eq!(plan_updates(build_namespace(vec![master], newer)), expected);
    }
}

#[test]
fn master_phase_follows_its_trainer_and_its_job_status() {
    let crashed = modify_pod(build_unstarted_master(), |pod| {
        pod.trainer_failure_time = Some(to_timestamp(0))
    });
    assert_eq!(
        plan_updates(build_namespace(vec![crashed], build_waiting_worker())),
        "failed"
    );
    for (status, expected) in [
        (json!({"completedIndexes": "1"}), "pending"),
        (json!({"completedIndexes": "0-1"}), "succeeded"),
        (json!({"failedIndexes": "0"}), "failed"),
    ] {
        let worker = modify_pod(with_status(build_worker(), "j-0.job", ""), |pod| {
            pod.owner = Some(build_owner_reference("v1", "Job", "j", "uid"));
            pod.record.master_is_sibling = true;
        });
        let job = to_lookup(json!({"status": status}));
        assert_eq!(
            plan_updates(build_namespace(vec![], worker).with_object("Job", "j", job)),
            expected
        );
    }
}

#[test]
fn ended_master_of_an_earlier_job_is_ignored() {
    for (created, expected) in [(0, "succeeded"), (20, "pending")] {
        let master = modify_pod(build_ended_master(Phase::Succeeded), |pod| {
            (pod.attempt, pod.finished) = (None, to_timestamp(10));
            pod.owner = Some(build_owner_reference("v1", "Job", "run-1", "uid"));
        });
        let worker = modify_pod(build_waiting_worker(), |pod| {
            pod.created = to_timestamp(created)
        });
        assert_eq!(
            plan_updates(build_namespace(vec![master], worker)),
            expected
        );
    }
}

fn with_restarts(pod: PodState) -> PodState {
    modify_pod(with_barrier(pod), |pod| {
        pod.record.restarts_in_place = true;
        pod.owner = Some(build_owner_reference("v1", "Job", "j", "uid"));
    })
}

#[test]
fn replacement_gets_succeeded_only_if_a_supervised_peer_succeeded() {
    let build_peer = |modify: fn(&mut PodState)| {
        modify_pod(with_restarts(build_ended_master(Phase::Succeeded)), modify)
    };
    for (peer, expected) in [
        (build_peer(|_| {}), "succeeded"),
        (
            build_peer(|pod| pod.subdomain = "not-the-master".into()),
            "succeeded",
        ),
        (
            build_peer(|pod| pod.master_status = "pending trainer=unsupervised".into()),
            "failed",
        ),
        (
            build_peer(|pod| pod.master_status = "pending barrier=off".into()),
            "failed",
        ),
        (
            build_peer(|pod| pod.record.restarts_in_place = false),
            "failed",
        ),
        (build_peer(|pod| pod.attempt = None), "failed"),
        (build_peer(|pod| pod.owner = None), "failed"),
    ] {
        assert_eq!(
            plan_updates(build_namespace(
                vec![peer],
                with_restarts(build_waiting_worker())
            )),
            expected
        );
    }
}

#[test]
fn supervised_group_fails_once_any_index_has_failed_permanently() {
    for (failed_indexes, expected) in [("", NEW_IP), ("2", "failed")] {
        let job = to_lookup(json!({"status": {"failedIndexes": failed_indexes}}));
        let builder = build_namespace(
            vec![build_master_at_barrier()],
            with_restarts(build_waiting_worker()),
        );
        assert_eq!(plan_updates(builder.with_object("Job", "j", job)), expected);
    }
}

#[test]
fn barrier_is_cancelled_beside_a_peer_that_runs_unsupervised() {
    for (annotation, expected) in [
        ("pending barrier=off", NEW_IP),
        (
            "pending barrier=off trainer=unsupervised",
            "10.0.0.2 barrier=off trainer=unsupervised",
        ),
    ] {
        let peer = modify_pod(with_restarts(build_started_master()), |pod| {
            pod.master_status = annotation.into()
        });
        assert_eq!(
            plan_updates(build_namespace(
                vec![peer],
                with_restarts(build_waiting_worker())
            )),
            expected
        );
    }
}

#[test]
fn master_on_a_lost_node_stays_pending_while_a_worker_waits() {
    let lost = modify_pod(build_started_master(), |pod| {
        pod.node_lost_since = Some(to_timestamp(50));
        (pod.record.restarts_in_place, pod.record.barrier) = (true, Some(true));
    });
    let released = modify_pod(with_status(build_worker(), MASTER_ADDRESS, NEW_IP), |pod| {
        pod.start_time = Some(to_timestamp(0))
    });
    let restarting = modify_pod(released.clone(), |pod| {
        (pod.progress, pod.waiter) = (Progress::Started, WaiterState::Passed);
        (pod.record.restarts_in_place, pod.record.barrier) = (true, Some(true));
        pod.group_wait_since = Some(to_timestamp(50));
    });
    for worker in [released, restarting] {
        let builder = build_namespace(vec![lost.clone()], worker);
        assert_eq!(plan_updates(builder), "pending renewal=2");
    }
}

#[test]
fn masters_list_of_evicted_addresses_is_renewed() {
    let master = modify_pod(
        with_status(
            build_started_master(),
            MASTER_ADDRESS,
            &format!("{NEW_IP} evicted={OLD_IP}"),
        ),
        |pod| {
            (pod.record.restarts_in_place, pod.record.barrier) = (true, Some(true));
            pod.start_time = Some(to_timestamp(0));
        },
    );
    let view = build_namespace(Vec::new(), master).build();
    let writes = plan_master_statuses(
        &view,
        &mut BarrierTracker::default(),
        &mut RequeueDeadline::default(),
    );
    let (_, renewed) = &writes[0];
    assert_eq!(
        renewed.evicted_addresses,
        [OLD_IP.parse::<std::net::IpAddr>().unwrap()]
    );
    assert_eq!(renewed.renewal_count, 2);
}
