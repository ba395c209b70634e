//! The Rendezvous custom resource, which configures injection for an existing workload's pods.
//!
//! These types define its schema. `config` validates what the schema can't.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::waiter_settings::{DURATION_PATTERN, WaiterSettings};

/// The pods to select, the master that they wait for, and when and where they are scheduled.
#[derive(Clone, Debug, Default, PartialEq, CustomResource, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "wait-for-master.io",
    version = "v1alpha1",
    kind = "Rendezvous",
    plural = "rendezvous",
    shortname = "rdzv"
)]
#[kube(namespaced, status = "RendezvousStatus")]
#[kube(
    doc = "Makes the pods of an existing workload wait for their master, without changes to the workload's manifest. It applies only to pods created after it. If several match a pod, the oldest applies."
)]
#[kube(printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#)]
#[kube(printcolumn = r#"{"name":"Master","type":"string","jsonPath":".status.masterAddress"}"#)]
#[kube(printcolumn = r#"{"name":"Gated","type":"integer","jsonPath":".status.workers.gated"}"#)]
#[kube(printcolumn = r#"{"name":"Waiting","type":"integer","jsonPath":".status.workers.waiting"}"#)]
#[kube(printcolumn = r#"{"name":"Joined","type":"integer","jsonPath":".status.workers.joined"}"#)]
#[kube(printcolumn = r#"{"name":"Missed","type":"integer","jsonPath":".status.workers.missed"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[kube(
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.targetRef) || has(self.targetFilter) && has(self.targetFilter.selector)",
     "message": "give targetRef, targetFilter.selector, or both"},
    {"rule": "has(self.targetRef) || !has(self.targetFilter) || !has(self.targetFilter.replicasPathList)",
     "message": "targetFilter.replicasPathList needs targetRef"},
    {"rule": "has(self.targetRef) || !has(self.subsets) || self.subsets.all(s, !has(s.maxReplicas) || type(s.maxReplicas) == int)",
     "message": "a percentage in subsets.maxReplicas needs targetRef"},
]))]
pub struct RendezvousSpec {
    /// The workload: a pod, or any direct or indirect owner of pods. Optional if targetFilter has a selector.
    pub target_ref: Option<Reference>,
    /// Selects a subset of the workload's pods.
    pub target_filter: Option<TargetFilter>,
    /// The master that the pods wait for. If omitted, it is detected from each pod. If none is detected, only gate and subsets apply.
    pub master: Option<Master>,
    /// The master's port. If omitted, it is detected from each pod.
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<i32>,
    /// The framework whose environment variables are added to the app containers. Default: pytorch for a plain Indexed Job or StatefulSet, else none.
    #[schemars(extend("enum" = ["pytorch", "accelerate", "jax", "none"]))]
    pub framework: Option<String>,
    #[serde(flatten)]
    pub waiter: WaiterSettings,
    /// A scheduling gate that keeps the pods unscheduled, with no GPU allocated, until its conditions are met.
    pub gate: Option<Gate>,
    /// Assigns pods to groups of nodes by their index in their role. Subsets are filled in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self.all(s, has(s.maxReplicas) || s.name == self[size(self) - 1].name)",
        "message": "only the last subset may omit maxReplicas",
    }]))]
    pub subsets: Vec<Subset>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Reference {
    /// The object's group and version, such as batch/v1.
    #[schemars(length(max = 317), pattern(r"^([a-z0-9][a-z0-9.-]*/)?[a-z0-9]+$"))]
    pub api_version: String,
    /// The object's kind, such as Job.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// The object's name, in this namespace.
    #[schemars(length(max = 253), pattern(r"^[^/%,=\\\s]+$"))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TargetFilter {
    /// The labels of the pods to select. If omitted, all of the workload's pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "build_selector_schema")]
    pub selector: Option<LabelSelector>,
    /// Dot paths to numbers in the workload, where a number indexes a list. Their sum is the base of percentages,
    /// in place of spec.replicas.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        length(max = 32),
        inner(length(max = 253), pattern(r"^[^.]+(\.[^.]+)*$"))
    )]
    pub replicas_path_list: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.address) != has(self.selector)", "message": "give either address or selector"},
]))]
pub struct Master {
    /// A DNS name or an IP address, with no port.
    #[schemars(length(max = 254), extend("x-kubernetes-validations" = [{
        "rule": r"isIP(self) || self.matches('^([A-Za-z0-9_][A-Za-z0-9_-]{0,62}([.]|$))+$') && !self.matches('^[0-9.]+$')",
        "message": "must be a DNS name or an IP address",
    }]))]
    pub address: Option<String>,
    /// The master's pod, for which the operator creates a headless Service.
    pub selector: Option<MasterSelector>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MasterSelector {
    /// The labels of the master's pod.
    #[schemars(extend("minProperties" = 1))]
    pub match_labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Gate {
    /// Wait until the master's pod is Running. Ignored for gang-scheduled pods, which it would deadlock.
    #[serde(default)]
    pub master: bool,
    /// Wait until these objects exist in this namespace.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub resources: Vec<Reference>,
    /// Remove a pod's gate this long after its creation, even if the conditions are not met; 0s disables the timeout. Default: 30m.
    #[schemars(pattern(DURATION_PATTERN))]
    pub timeout: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Subset {
    /// The subset's name, which must be unique.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// The maximum number of pods in this subset: a number, or a percentage of the workload's replicas, rounded up. Only the last may omit it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "build_max_replicas_schema")]
    pub max_replicas: Option<IntOrString>,
    /// Added to each pod's nodeSelector. For a key that both have, the pod's own value takes precedence.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// Added to each pod's tolerations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
}

/// The state that the operator last observed.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RendezvousStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: Option<i64>,
    /// Ready once there are workers and none is gated, waiting or has failed to join; otherwise Waiting.
    pub phase: String,
    /// The address that the workers wait for.
    pub master_address: Option<String>,
    /// The numbers of selected pods in each state, excluding the master.
    pub workers: WorkerCounts,
    /// The condition Ready. Its reason and message say what the pods are waiting for, or what is wrong.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct WorkerCounts {
    /// Pods that have the scheduling gate.
    pub gated: i32,
    /// Pods without the scheduling gate whose waiter has not finished.
    pub waiting: i32,
    /// Pods that have finished waiting.
    pub joined: i32,
    /// Pods that should have been selected, but were created while the webhook was unavailable.
    pub missed: i32,
}

/// Returns the schema of `maxReplicas`: a non-negative integer or a percentage.
fn build_max_replicas_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({
        "x-kubernetes-int-or-string": true,
        "maxLength": 4,
        "x-kubernetes-validations": [{
            "rule": "type(self) == int ? self >= 0 && self <= 2147483647 : self.matches('^(100|[1-9]?[0-9])%$')",
            "message": "must be a number from 0, or a percentage up to 100%",
        }],
    })
}

/// Returns Kubernetes' schema for a label selector, with the validation that the API server does in
/// code for built-in kinds.
fn build_selector_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
    let mut schema = LabelSelector::json_schema(generator);
    if let Some(expressions) = schema.pointer_mut("/properties/matchExpressions") {
        expressions["maxItems"] = 32.into();
        expressions["items"]["properties"]["operator"]["enum"] =
            serde_json::json!(["In", "NotIn", "Exists", "DoesNotExist"]);
        expressions["items"]["x-kubernetes-validations"] = serde_json::json!([{
            "rule": "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
            "message": "values must be given for In and NotIn, and only for them",
        }]);
    }
    schema
}
