//! Builds the manifests that the tests pass to `inject -f`. Arguments are YAML in flow style.

use serde_json::{Value, json};

/// The content of the spec of an Indexed Job with four pods.
pub const INDEXED: &str = "completionMode: Indexed, completions: 4, parallelism: 4";

pub fn parse_yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// Returns a pod with one container, with the merge patch `changes` applied. The patch's key
/// `container` applies to that container.
pub fn build_pod(changes: &str) -> Value {
    let mut changes = parse_yaml(changes);
    let mut container = json!({"name": "app", "image": "trainer:1"});
    json_patch::merge(
        &mut container,
        &changes
            .as_object_mut()
            .unwrap()
            .remove("container")
            .unwrap_or(json!({})),
    );
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "namespace": "ns"}, "spec": {"containers": [container]}});
    json_patch::merge(&mut pod, &changes);
    pod
}

/// Like [`build_pod`], with the inject label and, unless `changes` sets another, the master `m`.
pub fn build_worker(changes: &str) -> Value {
    let mut worker = build_pod(changes);
    worker["metadata"]["labels"]["wait-for-master.io/inject"] = "true".into();
    let master = &mut worker["metadata"]["annotations"]["wait-for-master.io/master"];
    if master.is_null() {
        *master = "m".into();
    }
    worker
}

/// Returns a Job or StatefulSet named `w`. `spec` is the content of its spec, and `template` is as
/// for [`build_pod`].
pub fn build_workload(kind: &str, spec: &str, template: &str) -> Value {
    let group = if kind == "Job" { "batch" } else { "apps" };
    let mut workload = parse_yaml(&format!(
        "{{apiVersion: {group}/v1, kind: {kind}, metadata: {{name: w}}, spec: {{{spec}}}}}"
    ));
    let mut template = build_pod(template);
    template["metadata"]["name"].take();
    template["metadata"]["labels"]["wait-for-master.io/inject"] = "true".into();
    workload["spec"]["template"] = template;
    workload
}

/// `spec` is the content of the Rendezvous' spec.
pub fn build_rendezvous(spec: &str) -> Value {
    parse_yaml(&format!(
        "{{apiVersion: wait-for-master.io/v1alpha1, kind: Rendezvous, metadata: {{name: r}}, spec: {{{spec}}}}}"
    ))
}

/// Returns the changes for [`build_pod`] that make a pod of the Kubeflow job `j`.
pub fn format_kubeflow_pod(role: &str, index: u32, env: &str) -> String {
    let master = if ["master", "chief"].contains(&role) {
        ", training.kubeflow.org/job-role: master"
    } else {
        ""
    };
    format!(
        "{{metadata: {{name: j-{role}-{index}, labels: {{training.kubeflow.org/job-name: j, training.kubeflow.org/replica-type: {role},
           training.kubeflow.org/replica-index: '{index}'{master}}}}}, container: {{env: [{env}]}}}}"
    )
}

/// Converts space-separated `NAME=value` assignments to the items of an `env` list.
pub fn format_env(assignments: &str) -> String {
    let format_variable = |pair: &str| {
        pair.split_once('=')
            .map(|(name, value)| format!("{{name: {name}, value: '{value}'}}"))
            .unwrap()
    };
    assignments
        .split(' ')
        .map(format_variable)
        .collect::<Vec<_>>()
        .join(", ")
}
