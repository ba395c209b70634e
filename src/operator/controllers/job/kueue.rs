//! Queues a RendezvousJob in Kueue, as one Workload with a pod set for each role.
//!
//! This is Kueue's protocol for external kinds: Kueue sets the Workload's conditions, and the job's
//! controller starts and stops the pods.
//!
//! ```text
//! controller:  Create ---------> create Jobs --------> delete Jobs, ReleaseQuota --> ... --> Delete
//! Kueue:              Admitted                Evicted                         Admitted
//! ```
//!
//! Pods get the node labels and tolerations of their ResourceFlavors. The labels for priority and
//! execution time are read when the Workload is created, and a changed queue applies from the next
//! attempt. The Workload is deleted when the job finishes or is suspended.
//!
//! Each function that writes the Workload returns its resource version, or 0 if it wrote nothing.

use std::collections::BTreeSet;

use k8s_openapi::api::scheduling::v1::PriorityClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use kube::api::{
    ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams,
};
use kube::{Api, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::children::{ChildBuilder, build_label_patch};
use super::template::build_pod_template;
use crate::operator::controllers::conditions;
use crate::operator::controllers::owned::{CreateError, ensure_owned};
use crate::operator::k8s::client::{Scope, get_status_code};
use crate::operator::k8s::collection::get_resource_version;
use crate::operator::k8s::formats::drop_nulls;
use crate::operator::k8s::names::compute_short_hash;
use crate::operator::k8s::objects::find_controller;
use crate::operator::k8s::pod::Labels;

pub const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";
const GROUP: &str = "kueue.x-k8s.io";
const PRIORITY_LABEL: &str = "kueue.x-k8s.io/priority-class";
const TIME_LIMIT_LABEL: &str = "kueue.x-k8s.io/max-exec-time-seconds";
/// The status field that counts the seconds which earlier admissions used of that limit.
const PAST_EXECUTION_TIME_FIELD: &str = "accumulatedPastExecutionTimeSeconds";
const TOPOLOGY_ANNOTATION_PREFIX: &str = "kueue.x-k8s.io/podset-";

/// A write to the job's Workload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkloadAction {
    Create,
    /// Kueue counts an evicted Workload's quota as used until its `admission` is cleared.
    ReleaseQuota,
    /// Kueue's `waitForPodsReady` evicts a Workload whose `PodsReady` condition stays false.
    SetPodsReady {
        ready: bool,
    },
    Delete,
}

/// The cached fields of a Workload.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WorkloadState {
    /// The RendezvousJob's name, from the owner reference, as the job label can be changed.
    pub job_name: String,
    pub admitted: bool,
    /// The conditions `Evicted` and `QuotaReserved` are both true.
    pub must_release_quota: bool,
    pub pods_ready: bool,
    /// Kueue's explanation of why the Workload is not admitted.
    pub message: String,
}

impl WorkloadState {
    pub const UNPROCESSED_MESSAGE: &str = "Kueue has not processed the Workload yet";

    /// Returns `None` if the Workload has no controller reference.
    pub fn from_workload(workload: &DynamicObject) -> Option<Self> {
        let is_true = |kind| is_condition_true(workload, kind);
        let is_stopped = is_true("Evicted") || is_true("Finished");
        let must_release_quota = is_true("Evicted") && is_true("QuotaReserved");
        let message_source = if is_true("Finished") {
            "Finished"
        } else if must_release_quota {
            "Evicted"
        } else {
            "QuotaReserved"
        };
        let message = find_condition(workload, message_source)
            .and_then(|condition| condition["message"].as_str());
        Some(Self {
            job_name: find_controller(&workload.metadata)?.name.clone(),
            admitted: is_true("Admitted") && !is_stopped,
            must_release_quota,
            pods_ready: is_true("PodsReady"),
            message: format!("{:.1000}", message.unwrap_or(Self::UNPROCESSED_MESSAGE)),
        })
    }
}

fn find_condition<'a>(workload: &'a DynamicObject, condition_type: &str) -> Option<&'a Value> {
    let conditions = workload.data["status"]["conditions"].as_array()?;
    conditions
        .iter()
        .find(|condition| condition["type"] == condition_type)
}

fn is_condition_true(workload: &DynamicObject, condition_type: &str) -> bool {
    find_condition(workload, condition_type).is_some_and(|condition| condition["status"] == "True")
}

fn get_kueue_resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, "v1beta2", kind))
}

pub fn get_workload_resource() -> ApiResource {
    get_kueue_resource("Workload")
}

/// Includes a hash of the job's uid, so that a recreated job does not inherit the old one's quota.
pub fn format_workload_name(job: &OwnerReference) -> String {
    format!(
        "rendezvousjob-{}-{}",
        job.name,
        compute_short_hash(&job.uid)
    )
}

pub fn is_read_by_kueue(label: &str) -> bool {
    [PRIORITY_LABEL, TIME_LIMIT_LABEL].contains(&label)
}

/// Creates the job's Workload in the LocalQueue `queue`.
pub async fn create_workload(
    scope: &Scope,
    builder: &ChildBuilder<'_>,
    queue: &str,
    job_labels: &Labels,
) -> Result<u64, CreateError> {
    let pod_sets = build_pod_sets(builder)?;
    let mut spec = json!({"queueName": queue});
    if let Some(seconds) = job_labels.get(TIME_LIMIT_LABEL) {
        let to_error =
            |_| CreateError::Refused(format!("{TIME_LIMIT_LABEL}: expected a whole number"));
        spec["maximumExecutionTimeSeconds"] = seconds.parse::<i32>().map_err(to_error)?.into();
    }
    if let Some((class, object)) = resolve_priority_class(scope, builder, job_labels).await? {
        let name = &object.metadata.name;
        spec["priority"] = object.data["value"].clone();
        spec["priorityClassRef"] = json!({"group": class.group, "kind": class.kind, "name": name});
    }
    spec["podSets"] = pod_sets.into();
    let (resource, name) = (get_workload_resource(), format_workload_name(builder.owner));
    let mut workload = DynamicObject::new(&name, &resource).data(json!({}));
    workload.data["spec"] = spec;
    workload.metadata = builder.build_metadata(name.clone());
    let api = scope.dynamic_api(&resource, Some(builder.namespace));
    let result = api.create(&PostParams::default(), &workload).await;
    if result
        .as_ref()
        .is_err_and(|error| get_status_code(error) == Some(404))
    {
        return Err(CreateError::NoSuchKind(format!(
            "the job has a queue label, but {} Workload is not installed",
            resource.api_version
        )));
    }
    let repair = |live: &DynamicObject| build_label_patch(live, workload.labels());
    ensure_owned(
        &api,
        "Workload",
        &workload,
        std::future::ready(result),
        repair,
    )
    .await
}

/// One pod set for each role. Fails if a template requests a topology, which is not supported.
fn build_pod_sets(builder: &ChildBuilder<'_>) -> Result<Vec<Value>, CreateError> {
    let mut pod_sets = Vec::new();
    for (role_index, role) in builder.spec.roles.iter().enumerate() {
        let template = build_pod_template(builder, role_index).map_err(CreateError::Refused)?;
        let annotations = template["metadata"]["annotations"].as_object();
        let mut keys = annotations
            .into_iter()
            .flat_map(|annotations| annotations.keys());
        if let Some(key) = keys.find(|key| key.starts_with(TOPOLOGY_ANNOTATION_PREFIX)) {
            return Err(CreateError::Refused(format!(
                "spec.roles[{role_index}].template: a RendezvousJob can't ask Kueue for a \
                 topology; remove the annotation {key}"
            )));
        }
        pod_sets.push(json!({"name": role.name, "count": role.replicas, "template": template}));
    }
    Ok(pod_sets)
}

/// Follows Kueue's order for its built-in kinds: the job's priority label, the pods'
/// `priorityClassName`, then the cluster's default PriorityClass.
async fn resolve_priority_class(
    scope: &Scope,
    builder: &ChildBuilder<'_>,
    job_labels: &Labels,
) -> Result<Option<(ApiResource, DynamicObject)>, CreateError> {
    let pod_priority_class = ApiResource::erase::<PriorityClass>(&());
    let (kind, name) = if let Some(name) = job_labels.get(PRIORITY_LABEL) {
        (get_kueue_resource("WorkloadPriorityClass"), name.clone())
    } else if let Some(name) = builder.find_priority_class() {
        (pod_priority_class, name)
    } else {
        let api: Api<DynamicObject> = Api::all_with(scope.client.clone(), &pod_priority_class);
        let classes = api.list(&ListParams::default()).await;
        let classes = classes.map_err(|error| {
            CreateError::from_api_error(&pod_priority_class.kind, "list", &error)
        })?;
        let defaults = classes
            .into_iter()
            .filter(|class| class.data["globalDefault"] == true);
        let lowest = defaults.min_by_key(|class| class.data["value"].as_i64());
        return Ok(lowest.map(|class| (pod_priority_class, class)));
    };
    let class = get_cluster_scoped_object(scope, &kind, &name).await?;
    Ok(Some((kind, class)))
}

async fn get_cluster_scoped_object(
    scope: &Scope,
    resource: &ApiResource,
    name: &str,
) -> Result<DynamicObject, CreateError> {
    let kind = &resource.kind;
    // `name` is user input, and becomes part of a URL path.
    let is_name_character = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.');
    if !name.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !name.chars().all(is_name_character)
    {
        return Err(CreateError::Refused(format!(
            "{name:.100} is not a valid {kind} name"
        )));
    }
    let api: Api<DynamicObject> = Api::all_with(scope.client.clone(), resource);
    api.get(name)
        .await
        .map_err(|error| match get_status_code(&error) {
            Some(404) => CreateError::Refused(format!("there is no {kind} named {name:.253}")),
            _ => CreateError::from_api_error(kind, name, &error),
        })
}

/// Tells Kueue that the pods of an evicted Workload are gone. Returns the Workload's new resource
/// version, or 0 if nothing was written.
pub async fn release_quota(api: &Api<DynamicObject>, name: &str) -> Result<u64, CreateError> {
    patch_workload_status(api, name, |workload| {
        build_quota_release_patch(workload, Timestamp::now())
    })
    .await
}

/// The status patch that Kueue applies to an evicted Workload of its built-in kinds. Returns `None`
/// if the Workload holds no quota to release.
fn build_quota_release_patch(workload: &DynamicObject, now: Timestamp) -> Option<Value> {
    if !WorkloadState::from_workload(workload)?.must_release_quota {
        return None;
    }
    let evicted = find_condition(workload, "Evicted")?;
    let (reason, message) = (evicted["reason"].as_str()?, evicted["message"].as_str()?);
    // After any other eviction, Kueue sets `Requeued` itself.
    let is_requeued = matches!(reason, "Preempted" | "NodeFailures");
    let conditions = merge_conditions(
        workload,
        &[
            ("QuotaReserved", false, "Pending", message),
            ("Admitted", false, "NoReservation", message),
            ("Requeued", is_requeued, reason, message),
            ("PodsReady", false, "WaitForStart", "no pod runs"),
        ],
    );
    let past_seconds = workload.data["status"][PAST_EXECUTION_TIME_FIELD]
        .as_i64()
        .unwrap_or(0);
    let total_seconds =
        past_seconds.saturating_add(get_seconds_since_admission(workload, now).unwrap_or(0));
    Some(
        json!({"admission": null, "conditions": conditions, PAST_EXECUTION_TIME_FIELD: total_seconds}),
    )
}

fn get_seconds_since_admission(workload: &DynamicObject, now: Timestamp) -> Option<i64> {
    let admitted =
        find_condition(workload, "Admitted").filter(|condition| condition["status"] == "True")?;
    let since: Timestamp = admitted["lastTransitionTime"].as_str()?.parse().ok()?;
    Some(now.duration_since(since).as_secs().max(0))
}

/// Sets the Workload's `PodsReady` condition to `ready`.
pub async fn set_pods_ready(
    api: &Api<DynamicObject>,
    name: &str,
    ready: bool,
) -> Result<u64, CreateError> {
    let (reason, message) = if ready {
        ("Started", "every pod has started")
    } else {
        ("WaitForRecovery", "the job is restarting")
    };
    patch_workload_status(api, name, |workload| {
        let conditions = merge_conditions(workload, &[("PodsReady", ready, reason, message)]);
        Some(json!({"conditions": conditions}))
    })
    .await
}

/// The Workload's conditions with `changes` applied. Each change is (type, status, reason,
/// message).
fn merge_conditions(
    workload: &DynamicObject,
    changes: &[(&str, bool, &str, &str)],
) -> Vec<Condition> {
    let old = Vec::<Condition>::deserialize(&workload.data["status"]["conditions"]);
    let old = old.unwrap_or_default();
    let generation = workload.metadata.generation;
    let mut new = old.clone();
    for &(condition_type, is_true, reason, message) in changes {
        new.retain(|condition| condition.type_ != condition_type);
        new.push(conditions::build_condition(
            &old,
            condition_type,
            is_true,
            reason,
            message,
            generation,
        ));
    }
    new
}

/// Reads the Workload and applies the status patch from `build_patch`, conditional on the resource
/// version that was read.
async fn patch_workload_status(
    api: &Api<DynamicObject>,
    name: &str,
    build_patch: impl Fn(&DynamicObject) -> Option<Value>,
) -> Result<u64, CreateError> {
    let to_error = |error| CreateError::from_api_error("Workload", name, &error);
    let workload = api.get(name).await.map_err(to_error)?;
    let Some(status) = build_patch(&workload) else {
        return Ok(0);
    };
    let version = &workload.metadata.resource_version;
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version}, "status": status}));
    let written = api
        .patch_status(name, &PatchParams::default(), &patch)
        .await;
    Ok(get_resource_version(&written.map_err(to_error)?))
}

/// Adds to `template` the node selector, tolerations and scheduling gate that Kueue's admission of
/// `workload` requires for the role.
pub async fn apply_pod_set_assignment(
    scope: &Scope,
    workload: &DynamicObject,
    role_name: &str,
    template: &mut Value,
) -> Result<(), CreateError> {
    let status = &workload.data["status"];
    let mut assignments = iter_array(&status["admission"]["podSetAssignments"]);
    let Some(assignment) = assignments.find(|pod_set| pod_set["name"] == role_name) else {
        return Err(CreateError::Transient(format!(
            "the Workload has no pod set assignment for the role {role_name}"
        )));
    };
    let flavors = assignment["flavors"].as_object().into_iter().flatten();
    let flavors: BTreeSet<&str> = flavors.filter_map(|(_, name)| name.as_str()).collect();
    for name in flavors {
        let flavor =
            get_cluster_scoped_object(scope, &get_kueue_resource("ResourceFlavor"), name).await?;
        let spec = &flavor.data["spec"];
        merge_without_nulls(
            template,
            json!({"spec": {"nodeSelector": spec["nodeLabels"]}}),
        );
        append_to_spec_list(template, "tolerations", &spec["tolerations"]);
    }
    // An admission check, such as the cluster autoscaler's, may add fields.
    let updates = iter_array(&status["admissionChecks"])
        .flat_map(|check| iter_array(&check["podSetUpdates"]));
    for update in updates.filter(|update| update["name"] == role_name) {
        let metadata = json!({"labels": update["labels"], "annotations": update["annotations"]});
        let spec = json!({"nodeSelector": update["nodeSelector"]});
        merge_without_nulls(template, json!({"metadata": metadata, "spec": spec}));
        append_to_spec_list(template, "tolerations", &update["tolerations"]);
    }
    // With topology-aware scheduling, Kueue chooses each pod's node and then removes this gate.
    if !assignment["topologyAssignment"].is_null() {
        let metadata = json!({
            "labels": {"kueue.x-k8s.io/podset": role_name},
            "annotations": {
                "kueue.x-k8s.io/workload": workload.name_any(),
                "kueue.x-k8s.io/podset-unconstrained-topology": "true",
            },
        });
        merge_without_nulls(template, json!({"metadata": metadata}));
        let gates = json!([{"name": "kueue.x-k8s.io/topology"}]);
        append_to_spec_list(template, "schedulingGates", &gates);
    }
    Ok(())
}

fn iter_array(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Merges `additions` into `template`. Nulls are skipped, as a merge patch would delete those
/// fields.
fn merge_without_nulls(template: &mut Value, mut additions: Value) {
    drop_nulls(&mut additions);
    json_patch::merge(template, &additions);
}

fn append_to_spec_list(template: &mut Value, field: &str, additions: &Value) {
    let combined: Vec<&Value> = iter_array(&template["spec"][field])
        .chain(iter_array(additions))
        .collect();
    if !combined.is_empty() {
        template["spec"][field] = json!(combined);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eviction_releases_quota_once_and_accumulates_execution_time() {
        for (reason, requeued) in [("Preempted", "True"), ("PodsReadyTimeout", "False")] {
            let conditions = ["QuotaReserved", "Admitted", "Evicted"].map(|kind| {
                json!({
                    "type": kind, "status": "True", "reason": reason, "message": "m",
                    "lastTransitionTime": "1970-01-01T00:00:10Z",
                })
            });
            let status =
                json!({"admission": {}, "conditions": conditions, PAST_EXECUTION_TIME_FIELD: 100});
            let owner = json!({"apiVersion": "v1", "kind": "RendezvousJob", "name": "j", "uid": "u", "controller": true});
            let workload = json!({"metadata": {"ownerReferences": [owner]}, "status": status});
            let mut workload: DynamicObject = serde_json::from_value(workload).unwrap();
            let now = Timestamp::from_second(40).unwrap();
            let change = build_quota_release_patch(&workload, now).unwrap();
            json_patch::merge(&mut workload.data["status"], &change);

            let status = &workload.data["status"];
            assert_eq!(
                (status.get("admission"), &status[PAST_EXECUTION_TIME_FIELD]),
                (None, &json!(130))
            );
            assert_eq!(
                find_condition(&workload, "Requeued").unwrap()["status"],
                requeued
            );
            assert_eq!(build_quota_release_patch(&workload, now), None);
        }
    }
}
