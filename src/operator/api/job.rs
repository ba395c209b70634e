//! The RendezvousJob custom resource, from which the operator creates an Indexed Job for each role.
//!
//! These types define its schema, including the CEL rules that the API server enforces.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::waiter_settings::WaiterSettings;

/// The pods of this role never exit, so by default the job succeeds without them.
const PARAMETER_SERVER: &str = "ps";
/// The limit on the sum of all roles' replicas.
pub const MAX_PODS: i32 = 16_384;
const MUTABLE_FIELDS: [&str; 3] = ["backoffLimit", "suspend", "ttlSecondsAfterFinished"];

/// The job's roles, and how it runs. Only backoffLimit, suspend and ttlSecondsAfterFinished can be
/// changed.
#[derive(Clone, Debug, PartialEq, CustomResource, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "wait-for-master.io",
    version = "v1alpha1",
    kind = "RendezvousJob",
    shortname = "rjob"
)]
#[kube(namespaced, status = "RendezvousJobStatus")]
#[kube(
    doc = "A distributed job, for clusters with no training operator. Kubernetes' Job controller runs its pods."
)]
#[kube(printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#)]
#[kube(printcolumn = r#"{"name":"Restarts","type":"integer","jsonPath":".status.restarts"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[kube(
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Running\")].message"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct RendezvousJobSpec {
    /// The master's port.
    #[serde(default = "default_port")]
    #[schemars(range(min = 1, max = 65535))]
    pub port: i32,
    /// The framework whose environment variables the pods get: pytorch, accelerate, jax, tensorflow (TF_CONFIG) or none.
    #[serde(default)]
    pub framework: JobFramework,
    #[serde(flatten)]
    pub waiter: WaiterSettings,
    /// Creates a PodGroup for this gang scheduler: volcano or coscheduling.
    pub gang: Option<Gang>,
    /// The maximum number of restarts of the whole job after a pod fails. A disruption, such as an eviction, does not count.
    #[serde(default = "default_backoff_limit")]
    #[schemars(range(min = 0))]
    pub backoff_limit: i32,
    /// Stops all pods. Resuming recreates every role's Job, and does not count as a restart.
    #[serde(default)]
    pub suspend: bool,
    /// Deletes the job this long after it succeeded or failed. If omitted, the job is not deleted.
    #[schemars(range(min = 0))]
    pub ttl_seconds_after_finished: Option<i32>,
    /// The first pod of the first role is the master, and ranks follow this order.
    #[schemars(length(min = 1, max = 32), extend("x-kubernetes-validations" = [
        {"rule": "self.all(a, self.exists_one(b, b.name == a.name))", "message": "each role's name must be unique"},
        {"rule": "self.exists(role, role.name != 'ps')", "message": "there must be a role other than ps"},
    ]))]
    pub roles: Vec<Role>,
    /// The job has succeeded when these roles have, and the others are then stopped.
    /// Default: every role but ps.
    #[schemars(length(min = 1, max = 32), inner(length(max = 59)))]
    pub succeeds_with: Option<Vec<String>>,
}

impl RendezvousJobSpec {
    /// Whether `role` must succeed for the job to succeed.
    pub fn is_required_for_success(&self, role: &Role) -> bool {
        match &self.succeeds_with {
            Some(names) => names.contains(&role.name),
            None => role.name != PARAMETER_SERVER,
        }
    }
}

fn default_port() -> i32 {
    crate::common::framework::DEFAULT_PORT.into()
}

fn default_backoff_limit() -> i32 {
    3
}

fn default_replicas() -> i32 {
    1
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum JobFramework {
    #[default]
    Pytorch,
    Accelerate,
    Jax,
    Tensorflow,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Gang {
    Volcano,
    Coscheduling,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Role {
    /// The role's name. Its Job is named <job>-<role>.
    #[schemars(length(max = 59), pattern(r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"))]
    pub name: String,
    /// The number of pods.
    #[serde(default = "default_replicas")]
    #[schemars(range(min = 1, max = 100_000))]
    pub replicas: i32,
    /// The pods' template, as in a Job. Its restartPolicy is always Never, and its subdomain is the job's Service.
    #[schemars(schema_with = "build_any_object_schema")]
    pub template: Template,
}

/// A pod template, kept as text: parsed, it takes up to a hundred times the memory.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(from = "Value", into = "Value")]
pub struct Template(Box<str>);

impl Template {
    /// Returns the length of its JSON in bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Returns null for the default value, which replaces a template that exceeds the size limit.
    pub fn parse(&self) -> Value {
        serde_json::from_str(&self.0).unwrap_or_default()
    }
}

impl From<Value> for Template {
    fn from(template: Value) -> Self {
        Self(template.to_string().into())
    }
}

impl From<Template> for Value {
    fn from(template: Template) -> Self {
        template.parse()
    }
}

/// The state that the operator last observed.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RendezvousJobStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: Option<i64>,
    /// Pending, Running, Suspended, Succeeded or Failed.
    pub phase: JobPhase,
    /// The number of restarts caused by a failure.
    pub restarts: i32,
    /// The number of restarts caused by a disruption, such as an eviction.
    pub disruptions: i32,
    /// The delay before the next attempt, after one that was disrupted or that the API server rejected.
    pub backoff: Option<Backoff>,
    /// The Kueue queue that the job is in.
    pub queue: Option<String>,
    /// The number of the current attempt, from 0. It increases whenever the roles' Jobs are recreated.
    pub attempt: i32,
    /// The first pod that failed or was disrupted in the latest attempt that had one, with the cause and the end of its log.
    pub last_failure: Option<String>,
    /// When the job succeeded or failed.
    pub completion_time: Option<Time>,
    /// The current attempt's pods, by role.
    pub roles: BTreeMap<String, RoleStatus>,
    /// The indexes of the current attempt's pods that succeeded without being deleted or evicted, by role, such as 0-3,7.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub succeeded_indexes: BTreeMap<String, String>,
    /// The condition Running, whose reason and message say what the job is doing, and finally Succeeded or Failed.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Backoff {
    /// The number of consecutive attempts that were disrupted or rejected.
    pub count: i32,
    /// No attempt starts before this time.
    pub until: Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum JobPhase {
    #[default]
    Pending,
    Running,
    Suspended,
    Succeeded,
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct RoleStatus {
    /// Pods that are pending or running.
    pub active: i32,
    /// Pods that have succeeded.
    pub succeeded: i32,
    /// Pods that have failed.
    pub failed: i32,
}

/// Returns a schema that accepts any object, so that the API server prunes no field of a newer
/// Kubernetes version.
fn build_any_object_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// Returns the CRD, with the CEL rules that attributes can't express: those generated for each
/// field, and those that use `metadata.name`.
pub(super) fn build_crd() -> Value {
    let mut crd = json!(RendezvousJob::crd());
    let schema = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    let spec = &mut schema["properties"]["spec"];
    let fields = spec["properties"]
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.keys());
    let immutable_fields = fields.filter(|field| !MUTABLE_FIELDS.contains(&field.as_str()));
    let succeeds_with_rule = json!({
        "rule": "!has(self.succeedsWith) || \
                 self.succeedsWith.all(name, self.roles.exists(role, role.name == name))",
        "fieldPath": ".succeedsWith",
        "message": "must name only roles of this job",
    });
    // This applies only on creation, so that a stored job over the limit can still get its status
    // and be deleted.
    let max_pods_rule = json!({
        "rule": format!("oldSelf.hasValue() || self.roles.map(r, r.replicas).sum() <= {MAX_PODS}"),
        "optionalOldSelf": true,
        "fieldPath": ".roles",
        "message": format!("the limit on a job's pods is {MAX_PODS}"),
    });
    let rules = immutable_fields
        .map(|field| build_immutability_rule(field))
        .chain([succeeds_with_rule, max_pods_rule]);
    spec["x-kubernetes-validations"] = rules.collect();
    schema["x-kubernetes-validations"] = json!([
        {
            "rule": "self.metadata.name.matches('^[a-z]([a-z0-9-]*[a-z0-9])?$')",
            "message": "metadata.name must start with a letter and hold no dot, as it also names a Service",
        },
        {
            "rule": "self.spec.roles.all(r, size(self.metadata.name) + size(r.name) + size(string(r.replicas - 1)) + 2 <= 63)",
            "fieldPath": ".spec.roles",
            "message": "<job>-<role>-<index> is a host name, so it must have at most 63 characters",
        },
    ]);
    crd
}

/// Returns a CEL rule that rejects any change to `field` of the spec.
fn build_immutability_rule(field: &str) -> Value {
    let (new, old) = (format!("self.{field}"), format!("oldSelf.{field}"));
    json!({
        "rule": format!("has({new}) ? has({old}) && {new} == {old} : !has({old})"),
        "fieldPath": format!(".{field}"),
        "message": format!("can't be changed; only {} can", MUTABLE_FIELDS.join(", ")),
    })
}
