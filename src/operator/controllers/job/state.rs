//! Converts RendezvousJobs and their Jobs to the fields that the caches keep, and validates the
//! spec.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::DynamicObject;
use kube::{Resource, ResourceExt};
use serde::Deserialize;
use serde_json::Value;

use super::children::VOLCANO_QUEUE;
use super::kueue::{QUEUE_LABEL, is_read_by_kueue};
use crate::operator::api::job::{
    MAX_PODS, RendezvousJob, RendezvousJobSpec, RendezvousJobStatus, RoleStatus, Template,
};
use crate::operator::k8s::limits::get_truncation_reason;
use crate::operator::k8s::names::ATTEMPT;
use crate::operator::k8s::objects::{build_owner_reference, find_controller};
use crate::operator::k8s::pod::Labels;

/// The cached fields of a RendezvousJob.
#[derive(Clone, PartialEq)]
pub struct JobState {
    /// A reference to this job, for its children and Events.
    pub owner: OwnerReference,
    pub resource_version: String,
    pub generation: Option<i64>,
    pub deleting: bool,
    /// The Kueue queue that its label names.
    pub queue: Option<String>,
    /// Its labels for Kueue's priority and execution time.
    pub kueue_labels: Labels,
    /// The Volcano queue that its annotation names.
    pub volcano_queue: Option<String>,
    pub spec: Result<RendezvousJobSpec, String>,
    /// The message for a size limit that `spec` exceeds. The pod templates are then dropped.
    pub exceeded_limit: Option<String>,
    pub status: RendezvousJobStatus,
}

impl From<DynamicObject> for JobState {
    fn from(object: DynamicObject) -> Self {
        let uid = object.uid().unwrap_or_default();
        let queue = object.labels().get(QUEUE_LABEL);
        let mut labels = object.labels().clone();
        labels.retain(|key, _| is_read_by_kueue(key));
        let mut spec = match get_truncation_reason(&object.metadata) {
            Some(message) => Err(message.to_owned()),
            None => parse_spec(&object.data["spec"]),
        };
        let mut exceeded_limit = None;
        if let Ok(spec) = &mut spec
            && let Err(limit) = check_limits(spec, &object.data["spec"])
        {
            exceeded_limit = Some(limit);
            for role in &mut spec.roles {
                role.template = Template::default();
            }
        }
        Self {
            owner: build_owner_reference(
                &RendezvousJob::api_version(&()),
                &RendezvousJob::kind(&()),
                &object.name_any(),
                &uid,
            ),
            resource_version: object.resource_version().unwrap_or_default(),
            generation: object.metadata.generation,
            deleting: object.metadata.deletion_timestamp.is_some(),
            queue: queue.filter(|name| !name.is_empty()).cloned(),
            kueue_labels: labels,
            volcano_queue: object.annotations().get(VOLCANO_QUEUE).cloned(),
            spec,
            exceeded_limit,
            status: RendezvousJobStatus::deserialize(&object.data["status"]).unwrap_or_default(),
        }
    }
}

/// Repeats the checks of the CRD's schema, because the controller relies on them and an admin can
/// edit the CRD.
fn parse_spec(spec: &Value) -> Result<RendezvousJobSpec, String> {
    let spec = RendezvousJobSpec::deserialize(spec).map_err(|error| format!("spec: {error}"))?;
    let mut replicas = spec.roles.iter().map(|role| role.replicas);
    if !(1..=32).contains(&spec.roles.len())
        || !replicas.all(|count| (1..=100_000).contains(&count))
    {
        return Err("spec.roles: expected 1 to 32 roles, each with 1 to 100000 replicas".into());
    }
    if !spec
        .roles
        .iter()
        .any(|role| spec.is_required_for_success(role))
    {
        return Err("spec.succeedsWith: it names no role".into());
    }
    Ok(spec)
}

/// The cached fields of the Indexed Job of one role.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChildJob {
    pub name: String,
    pub uid: String,
    pub owner: OwnerReference,
    pub attempt: Option<i32>,
    pub deleting: bool,
    pub counts: RoleStatus,
    pub ready: i32,
    pub complete: bool,
    pub failed: bool,
    /// The Job failed by its `podFailurePolicy`, whose only rule matches disrupted pods.
    pub disrupted: bool,
    pub suspended: bool,
    pub completed_indexes: String,
}

impl ChildJob {
    /// Returns `None` if the Job has no controller reference.
    pub fn from_job(job: &DynamicObject) -> Option<Self> {
        let status = &job.data["status"];
        let counts = RoleStatus::deserialize(status).unwrap_or_default();
        let conditions = || status["conditions"].as_array().into_iter().flatten();
        let is_true = |condition_type: &str| {
            conditions().any(|condition| {
                condition["type"] == condition_type && condition["status"] == "True"
            })
        };
        Some(Self {
            name: job.name_any(),
            uid: job.uid()?,
            owner: find_controller(&job.metadata)?.clone(),
            attempt: job
                .annotations()
                .get(ATTEMPT)
                .and_then(|attempt| attempt.parse().ok()),
            deleting: job.metadata.deletion_timestamp.is_some(),
            counts,
            ready: i32::deserialize(&status["ready"]).unwrap_or(0),
            complete: is_true("Complete"),
            failed: counts.failed > 0 || is_true("FailureTarget") || is_true("Failed"),
            disrupted: conditions().any(|condition| condition["reason"] == "PodFailurePolicy"),
            suspended: job.data["spec"]["suspend"] == true,
            completed_indexes: String::deserialize(&status["completedIndexes"]).unwrap_or_default(),
        })
    }
}

/// In bytes of JSON, for all roles together. `docs/limits.md` lists these four limits.
const MAX_TEMPLATE_BYTES: usize = 512 * 1024;
/// The deepest field of a real pod is at depth 12 or so.
const MAX_TEMPLATE_DEPTH: usize = 32;
/// A small JSON value takes about 100 times its size in memory once it is parsed.
const MAX_TEMPLATE_VALUES: usize = 10_000;
/// The controller adds variables to each container.
const MAX_TEMPLATE_CONTAINERS: usize = 100;

/// Returns a message that names the first size limit which `spec` exceeds. `raw_spec` is its JSON.
pub fn check_limits(spec: &RendezvousJobSpec, raw_spec: &Value) -> Result<(), String> {
    let pod_count: i32 = spec.roles.iter().map(|role| role.replicas).sum();
    if pod_count > MAX_PODS {
        return Err(format!(
            "spec.roles: {pod_count} pods, and the limit on a job's pods is {MAX_PODS}"
        ));
    }
    let size: usize = spec.roles.iter().map(|role| role.template.size()).sum();
    if size > MAX_TEMPLATE_BYTES {
        return Err(format!(
            "spec.roles: {size} bytes of templates, and the limit on their size is \
             {MAX_TEMPLATE_BYTES}; put scripts and data in a ConfigMap or the image"
        ));
    }
    for role_index in 0..spec.roles.len() {
        check_template_limits(&raw_spec["roles"][role_index]["template"])
            .map_err(|problem| format!("spec.roles[{role_index}].template: {problem}"))?;
    }
    Ok(())
}

fn check_template_limits(template: &Value) -> Result<(), String> {
    let (depth, values) = measure_template(template);
    let count_items = |list: &str| template["spec"][list].as_array().map_or(0, Vec::len);
    let containers = count_items("initContainers") + count_items("containers");
    for (quantity, actual, limit) in [
        ("levels of nesting", depth, MAX_TEMPLATE_DEPTH),
        ("containers", containers, MAX_TEMPLATE_CONTAINERS),
        ("values", values, MAX_TEMPLATE_VALUES),
    ] {
        if actual > limit {
            return Err(format!(
                "{actual} {quantity}, and the limit on a template's {quantity} is {limit}"
            ));
        }
    }
    Ok(())
}

/// Returns the nesting depth of `template` and its total number of JSON values.
fn measure_template(template: &Value) -> (usize, usize) {
    let (mut max_depth, mut value_count) = (0, 0);
    let mut pending = vec![(template, 1)];
    while let Some((value, depth)) = pending.pop() {
        value_count += 1;
        match value {
            Value::Array(items) => pending.extend(items.iter().map(|child| (child, depth + 1))),
            Value::Object(fields) => {
                pending.extend(fields.values().map(|child| (child, depth + 1)))
            }
            _ => continue,
        }
        max_depth = max_depth.max(depth);
    }
    (max_depth, value_count)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde::Deserialize;
    use serde_json::json;

    #[test]
    fn job_at_each_limit_is_accepted_and_above_it_is_rejected() {
        type Role = fn(usize) -> Value;
        let cases: [(&str, usize, Role); 5] = [
            (
                "job's pods is 16384",
                16_384,
                |count| json!({"replicas": count, "template": {}}),
            ),
            (
                "size is 524288",
                524_288,
                |size| json!({"template": {"a": "x".repeat(size - r#"{"a":""}"#.len())}}),
            ),
            (
                "nesting is 32",
                32,
                |depth| json!({"template": (0..depth).fold(json!(1), |inner, _| json!({"a": inner}))}),
            ),
            ("containers is 100", 100, |count| {
                let containers = vec![json!({}); count - 1];
                json!({"template": {"spec": {"initContainers": [{}], "containers": containers}}})
            }),
            (
                "values is 10000",
                10_000,
                |count| json!({"template": {"a": vec![0; count - 2]}}),
            ),
        ];
        for (name, limit, role) in cases {
            let check_amount = |amount| {
                let mut raw = json!({"roles": [role(amount)]});
                raw["roles"][0]["name"] = "a".into();
                check_limits(&RendezvousJobSpec::deserialize(&raw).unwrap(), &raw)
            };
            assert_eq!(check_amount(limit), Ok(()), "{name}");
            let error = check_amount(limit + 1).unwrap_err();
            assert!(error.contains(name), "{error}");
        }
    }
}
