//! Objects that are expensive for the operator to parse, store or reconcile.

use serde_json::{Value, json};

use crate::jobs::{build_idle_job, build_rendezvous_job};
use crate::manifests::{WORKERS, build_idle_pod, build_rendezvous};
use crate::namespace::Namespace;
use crate::node::call_api_raw;

/// A placeholder for [`build_nested_json`], which exceeds the recursion limit of `serde_json`.
pub const NESTED_PLACEHOLDER: &str = "DEEP";

fn build_nested_json() -> String {
    format!("{}{{}}{}", r#"{"f:a":"#.repeat(130), "}".repeat(130))
}

/// Creates an object under this name, without reading the reply.
pub fn create_named(
    namespace: &Namespace,
    resource: &str,
    name: &str,
    mut object: Value,
) -> Result<(), String> {
    object["metadata"]["name"] = name.into();
    let body = object
        .to_string()
        .replace(&format!("{NESTED_PLACEHOLDER:?}"), &build_nested_json());
    call_api_raw("POST", &namespace.build_path(resource), &body).map(drop)
}

pub fn with_deep_managed_fields(mut object: Value, api_version: &str) -> Value {
    object["metadata"]["managedFields"] = json!([
        {"manager": "m", "operation": "Apply", "apiVersion": api_version, "fieldsType": "FieldsV1", "fieldsV1": NESTED_PLACEHOLDER},
    ]);
    object
}

pub fn build_job_with_field(field: Value) -> Value {
    let mut job = build_idle_job("suspend: true");
    job["spec"]["roles"][0]["template"]["spec"]["extra"] = field;
    job
}

/// A job of 1.2 MB of JSON, which takes about 100 times that in memory when parsed.
pub fn build_many_objects_job() -> Value {
    build_job_with_field(vec![json!({"a": 1}); 150_000].into())
}

/// A job with one string of 1.2 MB.
pub fn build_long_string_job() -> Value {
    build_job_with_field("x".repeat(1_200_000).into())
}

pub fn build_tensorflow_job(roles: usize, replicas: u32) -> Value {
    let names: Vec<String> = (0..roles).map(|number| format!("worker{number}")).collect();
    let mut roles: Vec<_> = names
        .iter()
        .map(|name| (name.as_str(), replicas, "true"))
        .collect();
    roles[0].0 = "worker";
    build_rendezvous_job("framework: tensorflow", &roles)
}

/// A Rendezvous that gates on 32 ConfigMaps, whose names include `number`.
pub fn build_gating_rendezvous(number: usize) -> Value {
    let mut object = build_rendezvous(
        "",
        "targetFilter: {selector: {matchLabels: {gated: 'yes'}}}",
    );
    let resource = |index| json!({"apiVersion": "v1", "kind": "ConfigMap", "name": format!("c-{number}-{index}")});
    object["spec"]["gate"] = json!({"resources": Vec::from_iter((0..32).map(resource))});
    object
}

/// A Rendezvous and a pod that it selects, each with this many tolerations.
pub fn build_with_tolerations(count: usize) -> (Value, Value) {
    let list = |prefix: &str| {
        Value::from_iter(
            (0..count)
                .map(|index| json!({"key": format!("{prefix}{index}"), "operator": "Exists"})),
        )
    };
    let mut object = build_rendezvous("", WORKERS);
    object["spec"]["subsets"] = json!([{"name": "all", "tolerations": list("a")}]);
    let mut pod = build_idle_pod("tolerant");
    pod["metadata"]["labels"]["training.kubeflow.org/job-name"] = "j".into();
    pod["metadata"]["labels"]["training.kubeflow.org/replica-index"] = "0".into();
    pod["spec"]["tolerations"] = list("b");
    (object, pod)
}
