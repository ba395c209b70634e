//! For two minutes, `node2` is cut off from everything, and `node3` only from the API server.

use serde_json::json;

use crate::namespace::{Namespace, as_str};
use crate::node_faults::{
    poll_until, read_uptime, run_cluster_command, set_api_server_blocked, sleep_until_uptime,
    wait_for_node,
};
use crate::plugin::get_first_wait;
use crate::training_job::WorkloadKind::{Job, StatefulSet};
use crate::training_job::{TrainingJob, get_latest_time};
use crate::workloads::{add_startup_delay, get_name};
use crate::{Fault, Scenario, lock_cluster, print_seconds, run_scenarios};

const PARTITION_SECONDS: f64 = 120.0;
/// How long a scenario watches for a restart that must not happen.
const OBSERVATION_SECONDS: f64 = 15.0;

const SCENARIOS: &[Scenario] = &[
    ("no API server, worker", |namespace, fault| {
        assert_run_continues(namespace, fault, ["node", "node3"])
    }),
    ("no API server, master", |namespace, fault| {
        assert_run_continues(namespace, fault, ["node3", "node"])
    }),
    ("isolated worker", |namespace, fault| {
        assert_isolated_trainer_stops_first(namespace, fault, ["node", "node2"])
    }),
    ("isolated master", |namespace, fault| {
        assert_isolated_trainer_stops_first(namespace, fault, ["node2", "node"])
    }),
    ("evicted worker", evicted_pod_does_not_rejoin),
    ("barrier", isolated_barrier_master_does_not_start),
];

#[test]
fn partitions_do_not_restart_a_healthy_job() {
    let _guard = lock_cluster();
    let partition = || {
        run_cluster_command("disconnect 2");
        set_api_server_blocked(3, true);
    };
    let heal = |fault_time| {
        sleep_until_uptime(fault_time + PARTITION_SECONDS);
        run_cluster_command("reconnect 2");
        set_api_server_blocked(3, false);
    };
    let failed = run_scenarios(SCENARIOS, partition, heal);
    assert!(failed.is_empty(), "failed scenarios: {failed:?}");
}

/// Waits until the node is Ready again, and then for `OBSERVATION_SECONDS`.
fn observe_after_repair(node_name: &str, fault_time: f64) {
    sleep_until_uptime(fault_time + PARTITION_SECONDS);
    wait_for_node(node_name, true);
    sleep_until_uptime(read_uptime() + OBSERVATION_SECONDS);
}

fn assert_run_continues(namespace: &Namespace, fault: Fault<'_>, node_names: [&str; 2]) {
    let mut job = TrainingJob::new(namespace, "j", "max-restarts: 3");
    job.create(StatefulSet, &node_names);
    job.wait_for_trainers(0.0);
    let fault_time = fault.wait_for_injection();
    wait_for_node("node3", false);
    assert_eq!(
        get_first_wait(namespace, "statefulset/j")["cause"],
        "NodeLost"
    );
    observe_after_repair("node3", fault_time);

    let heartbeats = job.read_heartbeats();
    assert!(
        heartbeats
            .iter()
            .all(|heartbeat| heartbeat.process_start_time < fault_time)
    );
    for rank in 0..2 {
        let last = heartbeats
            .iter()
            .rfind(|heartbeat| heartbeat.rank == rank)
            .unwrap();
        assert!(last.time > fault_time + PARTITION_SECONDS, "{last:?}");
        let pod = job.get_first_pod(rank).unwrap();
        assert!(pod["metadata"]["deletionTimestamp"].is_null());
        assert!(pod["metadata"]["annotations"]["internal.wait-for-master.io/node-lost"].is_null());
    }
    assert_ne!(
        get_first_wait(namespace, "statefulset/j")["cause"],
        "NodeLost"
    );
}

/// The trainer ignores TERM, and Kubernetes replaces its pod as early as it can.
fn assert_isolated_trainer_stops_first(
    namespace: &Namespace,
    fault: Fault<'_>,
    node_names: [&str; 2],
) {
    let mut job = TrainingJob::new(namespace, "j", "max-restarts: 3");
    job.set_toleration_seconds(0);
    let script = &mut job.get_trainer_mut()["command"][2];
    *script = format!("trap '' TERM; {}", as_str(script)).into();
    job.create(Job, &node_names);
    job.wait_for_trainers(0.0);
    let fault_time = fault.wait_for_injection();
    let restarted = job.wait_for_trainers(fault_time);
    job.print_logs();
    observe_after_repair("node2", fault_time);

    let (isolated, others): (Vec<_>, Vec<_>) = job
        .read_heartbeats()
        .into_iter()
        .partition(|heartbeat| heartbeat.node_name == "node2");
    let stop_time = get_latest_time(&isolated);
    print_seconds("until the isolated trainer stopped", stop_time - fault_time);
    print_seconds(
        "until every trainer runs",
        get_latest_time(&restarted) - fault_time,
    );
    assert!(
        stop_time > fault_time + 30.0,
        "the partition killed no process"
    );
    assert!(
        restarted
            .iter()
            .all(|heartbeat| heartbeat.process_start_time > stop_time),
        "{restarted:?}"
    );
    assert_eq!(
        others.iter().map(|heartbeat| heartbeat.attempt).max(),
        Some(1)
    );
}

/// The replacement fits on no node until the partition heals, so the barrier still lacks its rank.
fn evicted_pod_does_not_rejoin(namespace: &Namespace, fault: Fault<'_>) {
    let mut job = TrainingJob::new(namespace, "j", "max-restarts: 3");
    job.set_toleration_seconds(5);
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "j"}}});
    job.template["spec"]["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    job.create(Job, &["node", "node2"]);
    job.wait_for_trainers(0.0);
    let fault_time = fault.wait_for_injection();
    observe_after_repair("node2", fault_time);
    poll_until("the replacement to be Ready", || {
        (namespace.get("jobs/j")?["status"]["ready"] == 2).then_some(())
    });
    job.wait_for_trainers(fault_time);
    assert!(job.get_first_pod(1).is_none());
    let attempts = job
        .read_heartbeats()
        .into_iter()
        .map(|heartbeat| heartbeat.attempt);
    assert_eq!(attempts.max(), Some(1));
}

fn isolated_barrier_master_does_not_start(namespace: &Namespace, fault: Fault<'_>) {
    let mut job = TrainingJob::new(namespace, "j", "barrier: true");
    add_startup_delay(&mut job.template, 2, 3600);
    job.create(Job, &["node2", "node", "node"]);
    poll_until("the master to wait at the barrier", || {
        let log = namespace.read_log(get_name(&job.pods[0]), "wait-for-master");
        log.contains("barrier").then_some(())
    });
    observe_after_repair("node2", fault.wait_for_injection());
    let heartbeats = job.read_heartbeats();
    assert!(heartbeats.is_empty(), "{heartbeats:?}");
    assert!(job.get_first_pod(0).is_some());
}
