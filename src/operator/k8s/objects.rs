//! The fields that the operator reads of a pod's owners, Node, Services and Events, and of other
//! objects related to a pod.
//!
//! These types are smaller in memory than k8s-openapi's, and are never written back.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ServicePort;
use k8s_openapi::api::networking::v1::NetworkPolicySpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta, OwnerReference, Time};
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::pod::{Labels, Named, deserialize_metadata, has_labels};
use super::pod_status::Condition;

/// One object in a pod's chain of owner references.
pub struct Owner {
    pub reference: OwnerReference,
    /// `None` if the object does not exist, or the operator may not read it.
    pub object: Option<Arc<Value>>,
}

/// Returns the owner reference with `controller: true`, or else the first one.
pub fn find_controller(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    let owners = metadata.owner_references.as_deref()?;
    owners
        .iter()
        .find(|owner| owner.controller == Some(true))
        .or(owners.first())
}

/// Returns a controller reference without `blockOwnerDeletion`, which would need the permission to
/// update the owner's finalizers.
pub fn build_owner_reference(
    api_version: &str,
    kind: &str,
    name: &str,
    uid: &str,
) -> OwnerReference {
    OwnerReference {
        api_version: api_version.to_owned(),
        kind: kind.to_owned(),
        name: name.to_owned(),
        uid: uid.to_owned(),
        controller: Some(true),
        block_owner_deletion: None,
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Service {
    pub metadata: Named,
    pub spec: ServiceSpec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    #[serde(rename = "clusterIP")]
    pub cluster_ip: String,
    pub external_name: String,
    pub selector: Labels,
    pub publish_not_ready_addresses: bool,
    pub ports: Vec<ServicePort>,
}

impl Service {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn is_headless(&self) -> bool {
        self.spec.cluster_ip == "None"
    }

    /// Whether the Service selects a pod with these `labels`. An empty selector selects none.
    pub fn selects(&self, labels: &Labels) -> bool {
        !self.spec.selector.is_empty() && has_labels(labels, &self.spec.selector)
    }

    /// Returns `spec.selector` in the syntax of a label selector, such as `a=b,c=d`.
    pub fn format_selector(&self) -> String {
        let pairs = self.spec.selector.iter();
        let pairs: Vec<String> = pairs.map(|(key, value)| format!("{key}={value}")).collect();
        pairs.join(",")
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct EndpointSlice {
    #[serde(deserialize_with = "deserialize_metadata")]
    pub metadata: ObjectMeta,
    pub endpoints: Option<Vec<IgnoredAny>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NetworkPolicy {
    pub metadata: Named,
    pub spec: NetworkPolicySpec,
}

/// A Job or a StatefulSet.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Workload {
    /// The items of a list have no `kind`, so the caller sets it.
    pub kind: String,
    #[serde(deserialize_with = "deserialize_metadata")]
    pub metadata: ObjectMeta,
    pub spec: WorkloadSpec,
    pub status: WorkloadStatus,
}

impl Workload {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn to_owner_reference(&self) -> OwnerReference {
        let api_version = if self.kind == "Job" {
            "batch/v1"
        } else {
            "apps/v1"
        };
        build_owner_reference(api_version, &self.kind, self.name(), self.uid())
    }

    /// Returns the condition of type `condition_type`, if its status is `True`.
    pub fn find_true_condition(&self, condition_type: &str) -> Option<&Condition> {
        let mut conditions = self.status.conditions.iter();
        conditions.find(|condition| condition.type_ == condition_type && condition.status == "True")
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadSpec {
    pub suspend: bool,
    pub replicas: Option<u32>,
    pub parallelism: Option<u32>,
    pub completions: Option<u32>,
    pub completion_mode: String,
    pub pod_management_policy: String,
    pub pod_replacement_policy: String,
    pub template: Template,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Template {
    #[serde(deserialize_with = "deserialize_metadata")]
    pub metadata: ObjectMeta,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadStatus {
    pub observed_generation: i64,
    pub replicas: u32,
    pub active: u32,
    pub succeeded: u32,
    pub conditions: Vec<Condition>,
}

/// A PodGroup of the Volcano scheduler.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodGroup {
    #[serde(deserialize_with = "deserialize_metadata")]
    pub metadata: ObjectMeta,
    pub spec: PodGroupSpec,
    pub status: PodGroupStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodGroupSpec {
    pub queue: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodGroupStatus {
    pub phase: String,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Event {
    pub involved_object: InvolvedObject,
    pub reason: String,
    pub message: String,
    pub last_timestamp: Option<Time>,
    pub event_time: Option<MicroTime>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InvolvedObject {
    pub uid: String,
    pub field_path: String,
}

impl Event {
    /// Returns `lastTimestamp`, or else `eventTime`.
    pub fn get_last_time(&self) -> Timestamp {
        let first = self.event_time.as_ref().map(|time| time.0);
        let last = self.last_timestamp.as_ref().map(|time| time.0);
        last.or(first).unwrap_or_default()
    }
}

/// A Node, of which only the `Ready` condition is used.
#[derive(Clone, Debug, Default, Deserialize, kube::Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::Node)]
#[serde(default)]
pub struct Node {
    #[serde(deserialize_with = "deserialize_metadata")]
    metadata: ObjectMeta,
    status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    conditions: Vec<Condition>,
}

/// Each variant has the time of the `Ready` condition's last transition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeReadiness {
    Ready(Timestamp),
    /// The condition is `False` or `Unknown`.
    NotReady(Timestamp),
}

impl Node {
    /// Returns `None` for a new Node that has no `Ready` condition yet.
    pub fn get_readiness(&self) -> Option<NodeReadiness> {
        let mut conditions = self.status.conditions.iter();
        let ready = conditions.find(|condition| condition.type_ == "Ready")?;
        let since = ready.last_transition_time.as_ref()?.0;
        Some(match ready.status.as_str() {
            "True" => NodeReadiness::Ready(since),
            _ => NodeReadiness::NotReady(since),
        })
    }
}

impl NodeReadiness {
    pub fn not_ready_since(self) -> Option<Timestamp> {
        match self {
            Self::Ready(_) => None,
            Self::NotReady(since) => Some(since),
        }
    }
}
