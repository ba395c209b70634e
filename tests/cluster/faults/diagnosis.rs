//! The plugin's diagnosis during an operator outage, and for a Volcano PodGroup.

use serde_json::{Value, json};

use crate::lock_cluster;
use crate::manifests::build_idle_indexed_job;
use crate::namespace::Namespace;
use crate::node::call_api;
use crate::operator::{self, define_kind};
use crate::plugin::{run_why, wait_for_cause};

#[test]
fn plugin_distinguishes_a_webhook_outage_from_an_uninstalled_operator() {
    let _guard = lock_cluster();
    operator::install("");
    let namespace = Namespace::new(&[]);
    operator::stop();
    namespace.create("jobs", &build_idle_indexed_job("refused", 2));
    wait_for_cause(
        &namespace,
        "job/refused",
        "PodsRefused",
        "the webhook of wait-for-master is down",
    );
    assert!(run_why(&namespace, "").unwrap().contains("Job/refused"));
    namespace.delete("jobs/refused");

    operator::start();
    operator::uninstall();
    namespace.create("jobs", &build_idle_indexed_job("missed", 2));
    wait_for_cause(
        &namespace,
        "job/missed",
        "NotInjected",
        "that the operator is installed",
    );
    operator::install("");
    wait_for_cause(
        &namespace,
        "job/missed",
        "NotInjected",
        "created without the webhook",
    );
}

/// The test simulates Volcano. It is in this suite because a cluster test needs the kind to be
/// unknown.
#[test]
fn gang_names_its_queue_and_then_the_pod_that_does_not_fit() {
    let _guard = lock_cluster();
    operator::install("");
    let namespace = Namespace::new(&[]);
    define_kind("scheduling.volcano.sh", "v1beta1", "PodGroup");
    let path = format!(
        "/apis/scheduling.volcano.sh/v1beta1/namespaces/{}/podgroups",
        namespace.name
    );
    let pod_group = json!({
        "apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "metadata": {"name": "g"},
        "spec": {"queue": "research"}, "status": {"phase": "Pending"},
    });
    call_api("POST", &path, &pod_group).unwrap();
    let mut job = build_idle_indexed_job("gang", 3);
    job["spec"]["template"]["metadata"]["annotations"] =
        json!({"scheduling.k8s.io/group-name": "g"});
    namespace.create("jobs", &job);
    wait_for_cause(
        &namespace,
        "job/gang",
        "Queued",
        "the Volcano queue research",
    );

    let fits = "Pod can possibly be assigned to node, once minAvailable is satisfied";
    let pods = namespace.wait_for_pods("role=worker", 3);
    for (pod, message) in
        pods.iter()
            .zip([fits, fits, "0/1 nodes are unavailable: 1 Insufficient cpu"])
    {
        let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
        namespace.patch(
            &format!("pods/{pod}/status"),
            &json!({"status": {"conditions": [condition]}}),
        );
    }
    call_api("DELETE", &format!("{path}/g"), &Value::Null).unwrap();
    wait_for_cause(&namespace, "job/gang", "Unschedulable", &pods[2]);
    assert!(
        namespace
            .wait_for_event("gang", "Unschedulable")
            .contains(&pods[2])
    );
}
