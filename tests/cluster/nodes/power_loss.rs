//! `node2` loses power, and stays off until every scenario has ended.

use serde_json::{Value, json};

use crate::namespace::{BUSYBOX, Namespace, as_str, parse_yaml};
use crate::node::{call_api, get_cluster_directory};
use crate::node_faults::{
    bind_pods, convert_to_uptime, poll_until, run_cluster_command, sleep_until_uptime,
    wait_for_node,
};
use crate::plugin::get_first_wait;
use crate::training_job::WorkloadKind::{
    self, Job, JobWithFailurePolicy, JobWithFullQuota, RendezvousJob, StatefulSet,
};
use crate::training_job::{Heartbeat, TrainingJob, get_latest_time};
use crate::workloads::{get_name, read_case};
use crate::{Fault, Scenario, lock_cluster, operator, print_seconds, run_scenarios};

const WORKER_LOST: [&str; 2] = ["node", "node2"];
const MASTER_LOST: [&str; 2] = ["node2", "node3"];

const SCENARIOS: &[Scenario] = &[
    ("Job, worker", |namespace, fault| {
        assert_group_recovers(namespace, fault, Job, WORKER_LOST)
    }),
    ("Job, master", |namespace, fault| {
        assert_group_recovers(namespace, fault, Job, MASTER_LOST)
    }),
    ("podFailurePolicy, worker", |namespace, fault| {
        assert_group_recovers(namespace, fault, JobWithFailurePolicy, WORKER_LOST)
    }),
    ("podFailurePolicy, master", |namespace, fault| {
        assert_group_recovers(namespace, fault, JobWithFailurePolicy, MASTER_LOST)
    }),
    ("StatefulSet, worker", |namespace, fault| {
        assert_group_recovers(namespace, fault, StatefulSet, WORKER_LOST)
    }),
    ("StatefulSet, master", |namespace, fault| {
        assert_group_recovers(namespace, fault, StatefulSet, MASTER_LOST)
    }),
    ("full quota, worker", |namespace, fault| {
        assert_group_recovers(namespace, fault, JobWithFullQuota, WORKER_LOST)
    }),
    ("evicted, own probe", evicted_pod_with_own_probe_is_replaced),
    ("PyTorch", pytorch_resumes_from_its_checkpoint),
    ("NodeLost", running_job_reports_node_lost),
    ("unstarted master", unstarted_master_is_reported),
    ("no max-restarts", evicted_pod_without_max_restarts_is_kept),
    ("new worker", new_worker_waits_for_a_lost_master),
    ("new master", |namespace, fault| {
        assert_worker_meets_new_master(namespace, fault, "")
    }),
    ("new master, barrier", |namespace, fault| {
        assert_worker_meets_new_master(namespace, fault, "barrier: true")
    }),
    ("RendezvousJob, eviction", rendezvous_job_restarts),
    (
        "RendezvousJob, failed peer",
        rendezvous_job_restarts_before_the_eviction,
    ),
];

#[test]
fn jobs_report_and_survive_a_power_loss() {
    let _guard = lock_cluster();
    let failed = run_scenarios(SCENARIOS, || run_cluster_command("power-off 2"), |_| {});
    run_cluster_command("power-on 2");
    let _ = call_api("DELETE", "/api/v1/nodes/powered-off", &Value::Null);
    assert!(failed.is_empty(), "failed scenarios: {failed:?}");
}

/// `kubectl apply` first downloads the OpenAPI schema, which times out while many pods start.
fn create_case(namespace: &Namespace, case_name: &str) {
    for object in serde_saphyr::from_multiple::<Value>(&read_case(case_name)).unwrap() {
        let path = match as_str(&object["kind"]) {
            "Node" => "/api/v1/nodes".to_owned(),
            kind => namespace.build_path(&format!("{}s", kind.to_lowercase())),
        };
        call_api("POST", &path, &object).unwrap();
    }
}

fn wait_for_event(namespace: &Namespace, object_name: &str, reason: &str) -> Value {
    poll_until(&format!("the Event {reason} on {object_name}"), || {
        namespace.list_events(object_name, reason).pop()
    })
}

/// Asserts that `why` gives `NodeLost` with `expected` in its text, for an admin and for a viewer.
fn assert_why_reports_node_lost(namespace: &Namespace, subject: &str, expected: &str) {
    let binding = format!("view-{:08x}", fastrand::u32(..));
    namespace.kubectl(&format!(
        "create rolebinding {binding} --clusterrole=view --serviceaccount={}:default",
        namespace.name
    ));
    let mut config =
        parse_yaml(&std::fs::read_to_string(get_cluster_directory().join("kubeconfig")).unwrap());
    config["users"][0]["user"] = json!({"token": namespace.kubectl("create token default").trim()});
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    for flags in [
        String::new(),
        format!("--kubeconfig {}", file.path().display()),
    ] {
        let wait = get_first_wait(namespace, &format!("{subject} {flags}"));
        let words = format!("{} {}", as_str(&wait["message"]), as_str(&wait["remedy"]));
        assert_eq!(wait["cause"], "NodeLost", "{flags} {wait}");
        assert!(words.contains(expected), "{flags} {wait}");
    }
}

fn assert_group_recovers(
    namespace: &Namespace,
    fault: Fault<'_>,
    kind: WorkloadKind,
    node_names: [&str; 2],
) {
    let mut job = TrainingJob::new(namespace, "j", "max-restarts: 3");
    job.create(kind, &node_names);
    assert_one_restart(namespace, fault, &job);
}

/// Returns the first heartbeats of attempt 1.
///
/// The time until the deletion is ours and Kubernetes'. What follows depends on the machine's
/// speed, so only the benchmark `node-loss` bounds the total.
fn assert_one_restart(
    namespace: &Namespace,
    fault: Fault<'_>,
    job: &TrainingJob<'_>,
) -> Vec<Heartbeat> {
    let mut first_attempt = job.wait_for_trainers(0.0).into_iter();
    let lost_rank = first_attempt
        .position(|heartbeat| heartbeat.node_name == "node2")
        .unwrap();
    let fault_time = fault.wait_for_injection();
    let not_ready_time = wait_for_node("node2", false);
    let heartbeats = job.wait_for_trainers(fault_time);
    job.print_logs();
    assert!(
        heartbeats.iter().all(|heartbeat| heartbeat.attempt == 1),
        "{heartbeats:?}"
    );

    let event = wait_for_event(namespace, "j", "LostPodDeleted");
    let deletion_time = convert_to_uptime(&event["firstTimestamp"]);
    print_seconds("until NotReady", not_ready_time - fault_time);
    print_seconds("until the deletion", deletion_time - fault_time);
    print_seconds(
        "until every trainer runs",
        get_latest_time(&heartbeats) - fault_time,
    );
    assert!(deletion_time - not_ready_time > 29.5, "{event}");
    assert!(deletion_time - fault_time < 90.0, "{event}");
    let message = as_str(&event["message"]);
    assert!(
        message.contains(get_name(&job.pods[lost_rank])),
        "{message}"
    );
    assert!(message.contains("node2 has been NotReady"), "{message}");
    for rank in 0..job.pods.len() {
        assert_eq!(job.get_first_pod(rank).is_none(), rank == lost_rank);
    }
    heartbeats
}

/// The survivor reports its wait only by Event, and the lost pod is already Terminating.
fn evicted_pod_with_own_probe_is_replaced(namespace: &Namespace, fault: Fault<'_>) {
    let mut job = TrainingJob::new(namespace, "j", "max-restarts: 3");
    job.get_trainer_mut()["readinessProbe"] = json!({"exec": {"command": ["true"]}});
    job.set_toleration_seconds(20);
    job.create(JobWithFailurePolicy, &WORKER_LOST);
    assert_one_restart(namespace, fault, &job);
}

fn pytorch_resumes_from_its_checkpoint(namespace: &Namespace, fault: Fault<'_>) {
    let mut job = TrainingJob::new(namespace, "j", "max-restarts: 3");
    job.use_pytorch(&[]);
    job.create(Job, &["node2", "node", "node3"]);
    poll_until("step 3", || {
        job.read_heartbeats()
            .into_iter()
            .find(|heartbeat| heartbeat.step >= 3)
    });
    let resumed = assert_one_restart(namespace, fault, &job);
    let mut saved = job.read_heartbeats().into_iter();
    let last_saved = saved.rfind(|heartbeat| heartbeat.attempt == 0 && heartbeat.rank == 0);
    let last_step = last_saved.unwrap().step;
    // The power may fail between a checkpoint and its heartbeat.
    let expected = last_step + 1..=last_step + 2;
    assert!(
        resumed
            .iter()
            .all(|heartbeat| expected.contains(&heartbeat.step)),
        "{last_step} {resumed:?}"
    );
}

fn running_job_reports_node_lost(namespace: &Namespace, fault: Fault<'_>) {
    create_case(namespace, "node-lost");
    let pods = bind_pods(namespace, "lost", &WORKER_LOST);
    poll_until("both pods to be Ready", || {
        (namespace.get("jobs/lost")?["status"]["ready"] == 2).then_some(())
    });
    fault.wait_for_injection();
    let not_ready_time = wait_for_node("node2", false);
    let event = wait_for_event(namespace, "lost", "NodeLost");
    let delay = convert_to_uptime(&event["firstTimestamp"]) - not_ready_time;
    print_seconds("from NotReady to the Event", delay);
    assert!(delay <= 15.0, "{event}");
    let expected = format!("{} is on the node node2", get_name(&pods[1]));
    assert!(as_str(&event["message"]).contains(&expected), "{event}");
    let labels = [namespace.name.as_str(), "NodeLost"];
    assert_eq!(
        operator::find_leader().get_metric("waiting_pods", &labels),
        Some(1.0)
    );
    assert_why_reports_node_lost(namespace, "job/lost", "NotReady for 5m");
}

/// The master's status shows nothing, so a viewer depends on the operator's annotation.
fn unstarted_master_is_reported(namespace: &Namespace, fault: Fault<'_>) {
    create_case(namespace, "master-not-started");
    bind_pods(namespace, "silent-worker", &["node"]);
    fault.wait_for_injection();
    wait_for_node("powered-off", false);
    wait_for_event(namespace, "silent-worker", "NodeLost");
    let expected = "the master's pod silent-master is on the node powered-off";
    assert_why_reports_node_lost(namespace, "pod/silent-worker", expected);
}

fn evicted_pod_without_max_restarts_is_kept(namespace: &Namespace, fault: Fault<'_>) {
    let mut job = TrainingJob::new(namespace, "j", "");
    job.set_toleration_seconds(5);
    job.create(StatefulSet, &MASTER_LOST);
    job.wait_for_trainers(0.0);
    fault.wait_for_injection();
    sleep_until_uptime(wait_for_node("node2", false) + 45.0);
    let master = job.get_first_pod(0).unwrap();
    assert!(master["metadata"]["deletionTimestamp"].is_string());
    assert_eq!(master["status"]["phase"], "Running");
    wait_for_event(namespace, "j", "NodeLost");
    let expected = "The StatefulSet j does not replace a Terminating pod";
    assert_why_reports_node_lost(namespace, "statefulset/j", expected);
}

fn new_worker_waits_for_a_lost_master(namespace: &Namespace, fault: Fault<'_>) {
    let mut job = TrainingJob::new(namespace, "j", "");
    job.create(StatefulSet, &MASTER_LOST);
    job.wait_for_trainers(0.0);
    let fault_time = fault.wait_for_injection();
    let not_ready_time = wait_for_node("node2", false);
    namespace.delete("pods/j-1");
    poll_until("the new worker to wait", || {
        let log = namespace.read_log("j-1", "wait-for-master");
        log.contains("master-starting").then_some(())
    });
    sleep_until_uptime(not_ready_time + 45.0);
    let mut heartbeats = job.read_heartbeats();
    heartbeats.retain(|heartbeat| heartbeat.process_start_time > fault_time);
    assert!(heartbeats.is_empty(), "{heartbeats:?}");
    assert!(job.get_first_pod(0).is_some());
}

/// The first master has an address, and is still in an init container when its node fails.
fn assert_worker_meets_new_master(namespace: &Namespace, fault: Fault<'_>, settings: &str) {
    let mut job = TrainingJob::new(namespace, "j", settings);
    job.set_toleration_seconds(5);
    let env = job.get_trainer_mut()["env"].clone();
    let command = ["sh", "-c", "[ $NODE_NAME != node2 ] || sleep 3600"];
    job.template["spec"]["initContainers"] =
        json!([{"name": "download", "image": BUSYBOX, "env": env, "command": command}]);
    job.create(Job, &MASTER_LOST);
    poll_until("both pods to have addresses", || {
        let has_address = |rank| job.get_first_pod(rank).unwrap()["status"]["podIP"].is_string();
        (has_address(0) && has_address(1)).then_some(())
    });
    let fault_time = fault.wait_for_injection();
    let heartbeats = job.wait_for_trainers(fault_time);
    job.print_logs();
    print_seconds(
        "until every trainer runs",
        get_latest_time(&heartbeats) - fault_time,
    );
    assert!(job.get_first_pod(0).is_none() && job.get_first_pod(1).is_some());
    let event = wait_for_event(namespace, get_name(&job.pods[0]), "LostPodDeleted");
    assert!(as_str(&event["message"]).contains("DNS"), "{event}");
}

fn rendezvous_job_restarts(namespace: &Namespace, fault: Fault<'_>) {
    let mut job = TrainingJob::new(namespace, "j", "");
    job.set_toleration_seconds(20);
    job.create(RendezvousJob, &MASTER_LOST);
    job.wait_for_trainers(0.0);
    let fault_time = fault.wait_for_injection();
    let get_status = || namespace.get("rendezvousjobs/j").unwrap()["status"].take();
    poll_until("the condition Stuck", || {
        (get_status()["conditions"][1]["reason"] == "NodeLost").then_some(())
    });
    let heartbeats = job.wait_for_trainers(fault_time);
    job.print_logs();
    print_seconds(
        "until every trainer runs",
        get_latest_time(&heartbeats) - fault_time,
    );
    assert!(
        heartbeats.iter().all(|heartbeat| heartbeat.attempt == 1),
        "{heartbeats:?}"
    );
    let status = get_status();
    assert_eq!(
        (&status["disruptions"], &status["restarts"]),
        (&json!(1), &json!(0))
    );
}

/// The old master is never evicted, so nothing deletes it, and DNS must not give its address.
fn rendezvous_job_restarts_before_the_eviction(namespace: &Namespace, fault: Fault<'_>) {
    let mut job = TrainingJob::new(namespace, "j", "");
    job.set_toleration_seconds(3600);
    job.create(RendezvousJob, &MASTER_LOST);
    job.wait_for_trainers(0.0);
    let fault_time = fault.wait_for_injection();
    namespace.delete(&format!("pods/{}", get_name(&job.pods[1])));
    let heartbeats = job.wait_for_trainers(fault_time);
    job.print_logs();
    print_seconds(
        "until every trainer runs",
        get_latest_time(&heartbeats) - fault_time,
    );
    assert!(
        heartbeats.iter().all(|heartbeat| heartbeat.attempt == 1),
        "{heartbeats:?}"
    );
    assert!(job.get_first_pod(0).is_some());
}
