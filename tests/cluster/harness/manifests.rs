//! Pods and Rendezvous for tests to create.

use serde_json::{Value, json};

use crate::namespace::{Namespace, build_restricted_pod};
use crate::operator::INJECT;

pub const WORKERS: &str = "targetFilter: {selector: {matchLabels: {role: worker}}}";
pub const ON_CONFIG_MAP: &str =
    "gate: {resources: [{apiVersion: v1, kind: ConfigMap, name: data}]}";

/// A pod that is never scheduled, so that only the operator modifies it.
pub fn build_idle_pod(name: &str) -> Value {
    let mut pod = build_restricted_pod(name, "true");
    pod["metadata"]["labels"] = json!({"role": "worker"});
    pod["spec"]["schedulerName"] = "nobody".into();
    pod
}

pub fn add_config_map(namespace: &Namespace, name: &str) {
    namespace.create(
        "configmaps",
        &json!({"metadata": {"name": name}, "data": {"key": "value"}}),
    );
}

/// A labelled pod that waits for `master`.
pub fn build_worker(name: &str, master: &str) -> Value {
    let mut pod = build_restricted_pod(name, "cat /run/rendezvous/env");
    pod["metadata"]["labels"] = json!({INJECT.0: INJECT.1});
    pod["metadata"]["annotations"] = json!({"wait-for-master.io/master": master});
    pod
}

/// A labelled worker that is never scheduled, and so puts no load on the kubelet.
pub fn build_idle_worker(name: &str) -> Value {
    let mut pod = build_worker(name, "master");
    pod["spec"]["schedulerName"] = "nobody".into();
    pod
}

pub fn build_rendezvous(name: &str, spec: &str) -> Value {
    let spec = crate::namespace::parse_yaml(&format!("{{{spec}}}"));
    json!({"apiVersion": "wait-for-master.io/v1alpha1", "kind": "Rendezvous", "metadata": {"name": name}, "spec": spec})
}

pub fn is_gated(pod: &Value) -> bool {
    crate::namespace::get_names(&pod["spec"]["schedulingGates"])
        .contains(&"wait-for-master.io/rendezvous")
}

/// A worker pod as Kubeflow's training operator creates it, without the inject label.
pub fn build_pytorch_job_worker(name: &str) -> Value {
    let mut pod = build_restricted_pod(name, "echo started");
    pod["metadata"]["labels"] = json!({"training.kubeflow.org/job-name": "mnist", "training.kubeflow.org/replica-type": "worker"});
    pod["spec"]["containers"][0]["env"] =
        json!([{"name": "MASTER_ADDR", "value": "mnist-master-0"}, {"name": "RANK", "value": "1"}]);
    let script = "until nslookup mnist-master-0; do sleep 2; done";
    pod["spec"]["initContainers"] = json!([{"name": "init-pytorch", "image": crate::namespace::BUSYBOX, "command": ["sh", "-c", script]}]);
    pod
}

/// An Indexed Job with the inject label, whose pods are never scheduled.
pub fn build_idle_indexed_job(name: &str, pods: usize) -> Value {
    let template = json!({"metadata": {"labels": {INJECT.0: INJECT.1, "role": "worker"}}, "spec": build_idle_pod("")["spec"]});
    let spec = json!({"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": template});
    json!({"metadata": {"name": name}, "spec": spec})
}
