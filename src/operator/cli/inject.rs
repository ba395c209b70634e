//! `inject -f FILE`: runs admission on the pods and pod templates in a manifest file, and prints
//! the mutated pods. The file's other objects stand in for the cluster, which is never contacted.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use futures_util::FutureExt;
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::{Value, json};

use super::args::Options;
use crate::common::config::read_text;
use crate::operator::admission::{AdmissionError, Manifests, admit, is_injected};
use crate::operator::config::Config;
use crate::operator::config::checked_rendezvous::CheckedRendezvous;
use crate::operator::k8s::formats::drop_nulls;
use crate::operator::k8s::names::{INJECT_LABEL, JOB_UID};
use crate::operator::k8s::pod::Pod;
use crate::operator::workloads;
use crate::operator::workloads::system::COMPLETION_INDEX;

const MAX_BYTES: u64 = 16 << 20;

/// Returns the YAML of each pod in `file` after admission, and logs its warnings. `index` selects
/// the pod of a Job or StatefulSet.
pub fn render_injected_pods(
    options: &Options,
    file: &Path,
    index: Option<u32>,
) -> Result<String, String> {
    let config = options.get_config_source().load()?;
    let with_file_name = |message: String| format!("{}: {message}", file.display());
    let namespace = options.get_namespace().unwrap_or("default");
    let objects = read_objects(file, namespace).map_err(with_file_name)?;
    let manifests = Manifests::new(&objects);
    let mut rendezvous_by_namespace = HashMap::new();
    let mut documents = Vec::new();
    for object in &objects {
        let Some(pod) = build_pod(object, index.unwrap_or_else(|| get_default_index(object)))
        else {
            continue;
        };
        let namespace = get_str(&object["metadata"]["namespace"]);
        let rendezvous = rendezvous_by_namespace
            .entry(namespace)
            .or_insert_with(|| parse_rendezvous(&objects, namespace));
        let rendezvous = rendezvous
            .as_ref()
            .map_err(|error| with_file_name(format!("Rendezvous: {error}")))?;
        let (kind, metadata) = (get_str(&object["kind"]), &object["metadata"]);
        let name = get_str(metadata.get("name").unwrap_or(&metadata["generateName"]));
        let with_object_name = |message| with_file_name(format!("{kind} {name}: {message}"));
        let (yaml, warnings) =
            inject_pod(pod, &config, rendezvous, &manifests).map_err(with_object_name)?;
        for warning in warnings {
            tracing::warn!("{}", with_object_name(warning));
        }
        documents.push(yaml);
    }
    if documents.is_empty() {
        let error = "it holds no Pod, and no workload with a spec.template";
        return Err(with_file_name(error.into()));
    }
    Ok(documents.join("---\n"))
}

/// Validates the Rendezvous objects of `namespace`.
fn parse_rendezvous(
    objects: &[Value],
    namespace: &str,
) -> Result<Vec<Arc<CheckedRendezvous>>, String> {
    let is_selected = |object: &&Value| {
        object["kind"] == "Rendezvous" && object["metadata"]["namespace"] == namespace
    };
    let parse = |object: &Value| {
        let object = DynamicObject::deserialize(object).map_err(|error| error.to_string())?;
        CheckedRendezvous::parse(&object).map(Arc::new)
    };
    objects.iter().filter(is_selected).map(parse).collect()
}

/// Runs admission on `pod_json`. Returns the mutated pod as YAML, and the warnings for it.
fn inject_pod(
    mut pod_json: Value,
    config: &Config,
    rendezvous: &[Arc<CheckedRendezvous>],
    manifests: &Manifests<'_>,
) -> Result<(String, Vec<String>), String> {
    let pod = Pod::deserialize(&pod_json).map_err(|error| error.to_string())?;
    if pod.spec.containers.is_empty() {
        return Err("it has no containers".into());
    }
    let result = admit(&pod, config, rendezvous, manifests).now_or_never();
    let plan = match result.expect("a lookup in the manifests never blocks") {
        Ok(plan) => plan,
        Err(AdmissionError::Denied(reason)) => return Err(format!("it would be denied: {reason}")),
        Err(AdmissionError::Unavailable(error)) => return Err(error),
    };
    let mut warnings = Vec::from_iter(plan.warnings.iter().map(ToString::to_string));
    if pod.get_inject_label().is_none() && warnings.is_empty() && !is_injected(&pod) {
        let condition = if plan.patch.is_empty() {
            "not injected: add"
        } else {
            "injected only if it or its namespace has"
        };
        warnings.push(format!("{condition} the label {INJECT_LABEL}=true"));
    }
    let owners = manifests.find_owners(&pod);
    let lacks_owner = owners.first().is_none_or(|owner| owner.object.is_none());
    if workloads::get_owner_depth(&pod) > 0 && lacks_owner {
        let warning =
            "its owner is not in the file, so its master, rank and size may differ in a cluster";
        warnings.push(warning.into());
    }
    json_patch::patch(&mut pod_json, &plan.patch).map_err(|error| error.to_string())?;
    let yaml = serde_saphyr::to_string(&pod_json).map_err(|error| error.to_string())?;
    Ok((yaml, warnings))
}

fn get_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Every object in the file, with the namespace and uid that the API server would give it.
fn read_objects(file: &Path, namespace: &str) -> Result<Vec<Value>, String> {
    let path = if file == Path::new("-") {
        Path::new("/dev/stdin")
    } else {
        file
    };
    let content = read_text(path, MAX_BYTES).map_err(|error| error.to_string())?;
    let documents: Vec<Value> = serde_saphyr::from_multiple(&content)
        .map_err(|error| error.without_snippet().to_string())?;
    let mut objects = Vec::new();
    for mut document in documents {
        drop_nulls(&mut document);
        match document.get_mut("items").map(Value::take) {
            Some(Value::Array(items)) => objects.extend(items),
            _ => objects.push(document),
        }
    }
    for object in &mut objects {
        if !object["kind"].is_string() || !object["metadata"].is_object() {
            return Err("expected Kubernetes objects, each with a kind and metadata".into());
        }
        let uid = format!(
            "{}/{}",
            get_str(&object["kind"]),
            get_str(&object["metadata"]["name"])
        );
        let is_pod = object["kind"] == "Pod";
        let metadata = object["metadata"].as_object_mut().expect("checked above");
        metadata.entry("namespace").or_insert(namespace.into());
        if !is_pod {
            metadata.entry("uid").or_insert(uid.into());
        }
    }
    Ok(objects)
}

/// The index of the first worker, or 0 for a workload whose only pod is the master.
fn get_default_index(object: &Value) -> u32 {
    let spec = &object["spec"];
    let pod_count = spec["completions"].as_u64().or(spec["replicas"].as_u64());
    u32::from(pod_count.is_some_and(|pod_count| pod_count > 1))
}

/// `object` if it is a Pod, or else the pod with `index` that Kubernetes would create from its
/// `spec.template`. Returns `None` if it has none.
fn build_pod(object: &Value, index: u32) -> Option<Value> {
    if object["kind"] == "Pod" {
        return Some(object.clone());
    }
    let (metadata, spec) = (&object["metadata"], &object["spec"]);
    let name = get_str(&metadata["name"]);
    let owner = json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "name": name, "uid": metadata["uid"], "controller": true});
    let kind_fields = match get_str(&object["kind"]) {
        "Job" if spec["completionMode"] == "Indexed" => json!({
            "metadata": {"generateName": format!("{name}-{index}-"), "annotations": {COMPLETION_INDEX: index.to_string()},
                "labels": {COMPLETION_INDEX: index.to_string(), "job-name": name, "batch.kubernetes.io/job-name": name}},
            "spec": {"hostname": format!("{name}-{index}")},
        }),
        "StatefulSet" => {
            let start = spec["ordinals"]["start"].as_u64().unwrap_or(0);
            let ordinal = start.saturating_add(index.into()).to_string();
            let pod = format!("{name}-{ordinal}");
            json!({
                "metadata": {"name": pod, "labels": {"statefulset.kubernetes.io/pod-name": pod, "apps.kubernetes.io/pod-index": ordinal}},
                "spec": {"hostname": pod, "subdomain": spec["serviceName"]},
            })
        }
        _ => json!({"metadata": {"generateName": format!("{name}-")}}),
    };
    let mut pod = spec.get("template")?.clone();
    let common_fields = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": metadata["namespace"], "ownerReferences": [owner]}});
    json_patch::merge(&mut pod, &kind_fields);
    json_patch::merge(&mut pod, &common_fields);
    if object["kind"] == "Job" && spec["manualSelector"] != true {
        let labels = json!({"metadata": {"labels": {JOB_UID: metadata["uid"]}}});
        json_patch::merge(&mut pod, &labels);
    }
    Some(pod)
}
