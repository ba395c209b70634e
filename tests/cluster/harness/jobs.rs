//! RendezvousJobs for tests to create, and checks on their history.

use serde_json::{Value, json};

use crate::namespace::{Namespace, as_str, build_restricted_pod, parse_yaml};
use crate::node::connect_to_api;

pub const JOB: &str = "rendezvousjobs/j";
pub const JOB_POD_SELECTOR: &str = "wait-for-master.io/job=j";

/// Each role is its name, its replicas and its script.
pub fn build_rendezvous_job(spec: &str, roles: &[(&str, u32, &str)]) -> Value {
    let role = |&(name, replicas, script): &(&str, u32, &str)| json!({"name": name, "replicas": replicas, "template": {"spec": build_restricted_pod("", script)["spec"]}});
    let mut spec = parse_yaml(&format!("{{prepull: false, {spec}}}"));
    spec["roles"] = roles.iter().map(role).collect();
    json!({"apiVersion": "wait-for-master.io/v1alpha1", "kind": "RendezvousJob", "metadata": {"name": "j"}, "spec": spec})
}

pub fn build_idle_job(spec: &str) -> Value {
    let mut job = build_rendezvous_job(spec, &[("master", 1, "true"), ("worker", 2, "true")]);
    job["spec"]["roles"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|role| role["template"]["spec"]["schedulerName"] = "nobody".into());
    job
}

/// A script that exits when the test creates /dev/shm/done in its container.
pub const WAIT_FOR_DONE_FILE: &str = "until [ -e /dev/shm/done ]; do sleep 0.2; done";

pub fn finish_pods(namespace: &Namespace) {
    for pod in namespace.wait_for_pods(JOB_POD_SELECTOR, 3) {
        namespace.kubectl(&format!("exec {pod} -c trainer -- touch /dev/shm/done"));
    }
}

/// Replays the pod events since the resource `version`. Asserts that there were `expected` attempts
/// of three pods, and that none started while a pod of an earlier one was running.
#[track_caller]
pub fn assert_attempts_never_overlapped(namespace: &Namespace, version: &Value, expected: usize) {
    let path = namespace.build_path(&format!(
        "pods?watch=true&timeoutSeconds=1&resourceVersion={}",
        as_str(version)
    ));
    let mut live: Vec<Value> = Vec::new();
    let mut made = 0;
    for event in connect_to_api().unwrap().watch(&path) {
        let event: Value = serde_json::from_str(&event).unwrap();
        let pod = &event["object"];
        live.retain(|other| other["metadata"]["uid"] != pod["metadata"]["uid"]);
        if event["type"] == "ADDED" {
            assert!(
                live.len() <= made % 3,
                "{} was made while an earlier attempt still ran",
                pod["metadata"]["name"]
            );
            made += 1;
        }
        if event["type"] != "DELETED"
            && !["Succeeded", "Failed"].contains(&as_str(&pod["status"]["phase"]))
        {
            live.push(pod.clone());
        }
    }
    assert_eq!(made, 3 * expected);
}
