//! The fields of a pod that the operator reads. They take less memory than k8s-openapi's `Pod`.
//!
//! These types are never written back, so a patch leaves unknown fields unchanged. For the same
//! reason, fields that admission copies between containers are `Value`s.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::env::Env;
use super::meshes::find_mesh_proxy;
use super::names::{GATE, INJECT_LABEL};
use super::pod_status::PodStatus;
use super::resources::{Quantity, count_accelerators};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::Pod)]
#[serde(default)]
pub struct Pod {
    #[serde(deserialize_with = "deserialize_metadata")]
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub volumes: Vec<Volume>,
    pub image_pull_secrets: Vec<Named>,
    pub scheduling_gates: Vec<Named>,
    pub hostname: String,
    /// Replaces the hostname in the kernel and in `/etc/hosts`, but not in DNS.
    pub hostname_override: String,
    pub subdomain: String,
    #[serde(rename = "setHostnameAsFQDN")]
    pub set_hostname_as_fqdn: bool,
    pub node_name: String,
    pub scheduler_name: String,
    pub runtime_class_name: String,
    pub node_selector: Labels,
    pub tolerations: Vec<Value>,
    pub host_network: bool,
    pub dns_policy: String,
    pub restart_policy: String,
    pub os: Named,
    pub security_context: Value,
    pub resources: Resources,
    pub resource_claims: Vec<ResourceClaim>,
    pub workload_ref: Value,
    pub scheduling_group: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub image: String,
    pub image_pull_policy: Option<String>,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub env: Env,
    pub env_from: Vec<Value>,
    pub volume_mounts: Vec<Mount>,
    pub ports: Vec<ContainerPort>,
    pub resources: Resources,
    pub security_context: Value,
    pub restart_policy: String,
    pub liveness_probe: Option<Present>,
    pub readiness_probe: Option<Present>,
    pub startup_probe: Option<Present>,
    pub lifecycle: Lifecycle,
    pub termination_message_path: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Lifecycle {
    pub post_start: Option<LifecycleHandler>,
    pub pre_stop: Option<LifecycleHandler>,
    pub stop_signal: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct LifecycleHandler {
    pub exec: k8s_openapi::api::core::v1::ExecAction,
    pub sleep: k8s_openapi::api::core::v1::SleepAction,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Resources {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, Value>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: BTreeMap<String, Value>,
    #[serde(skip_serializing)]
    pub claims: Vec<ResourceClaim>,
}

/// An entry of a pod's `spec.resourceClaims`, or of a container's `resources.claims`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ResourceClaim {
    pub name: String,
    pub request: String,
    pub resource_claim_name: String,
    pub resource_claim_template_name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: String,
    pub container_port: i32,
    pub host_port: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub name: String,
    pub empty_dir: Option<EmptyDir>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EmptyDir {
    pub medium: String,
    pub size_limit: Value,
}

/// An object whose fields are ignored, because only its presence matters.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Present {}

/// An object of which only the field `name` is read.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Named {
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mount {
    pub name: String,
    pub mount_path: String,
    pub read_only: bool,
}

impl Pod {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn creation_time(&self) -> Timestamp {
        let created = self.metadata.creation_timestamp.as_ref();
        created.map(|time| time.0).unwrap_or_default()
    }

    pub fn labels(&self) -> &Labels {
        kube::ResourceExt::labels(self)
    }

    pub fn annotations(&self) -> &Labels {
        kube::ResourceExt::annotations(self)
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels().get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations().get(key).map(String::as_str)
    }

    /// Returns the annotation `key`, or else the label `key`.
    pub fn get_annotation_or_label(&self, key: &str) -> Option<&str> {
        self.annotation(key).or_else(|| self.label(key))
    }

    pub fn has_annotation_or_label(&self, key: &str) -> bool {
        self.labels().contains_key(key) || self.annotations().contains_key(key)
    }

    /// Returns the value of [`INJECT_LABEL`], if it is `true` or `false`.
    pub fn get_inject_label(&self) -> Option<bool> {
        self.label(INJECT_LABEL)?.parse().ok()
    }

    /// Whether the pod has the operator's scheduling gate.
    pub fn is_gated(&self) -> bool {
        self.spec
            .scheduling_gates
            .iter()
            .any(|gate| gate.name == GATE)
    }

    /// The first label of the pod's DNS name. `spec.hostnameOverride` does not change it.
    pub fn hostname(&self) -> &str {
        if self.spec.hostname.is_empty() {
            self.name()
        } else {
            &self.spec.hostname
        }
    }

    /// Whether the containers' hostname, and their entry in `/etc/hosts`, is [`Self::hostname`].
    pub fn has_default_hostname(&self) -> bool {
        !self.spec.host_network && self.spec.hostname_override.is_empty()
    }

    /// Whether `dnsPolicy` resolves cluster names. The policy `None` is assumed to, as its
    /// `dnsConfig` may name the cluster's DNS.
    pub fn uses_cluster_dns(&self) -> bool {
        match self.spec.dns_policy.as_str() {
            "Default" => false,
            "" | "ClusterFirst" => !self.spec.host_network,
            _ => true,
        }
    }

    pub fn is_deleting(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether the phase is `Succeeded` or `Failed`.
    pub fn has_ended(&self) -> bool {
        self.status.phase.has_ended()
    }

    pub fn is_live(&self) -> bool {
        !self.is_deleting() && !self.has_ended()
    }

    /// Returns the value that the downward API will give for the `fieldRef` `path`, if it is known.
    pub fn resolve_field_ref(&self, path: &str) -> Option<&str> {
        /// For a field that may not be set yet, and whose value is never a number.
        const PLACEHOLDER: &str = "?";
        match path {
            "metadata.namespace" => return Some(self.namespace()),
            "metadata.name" if !self.name().is_empty() => return Some(self.name()),
            "metadata.name" | "metadata.uid" | "status.podIP" | "status.hostIP" => {
                return Some(PLACEHOLDER);
            }
            _ => {}
        }
        match path.strip_suffix("']")?.split_once("['")? {
            ("metadata.annotations", key) => self.annotation(key),
            ("metadata.labels", key) => self.label(key),
            _ => None,
        }
    }

    /// Returns the init containers and then the regular containers, which is their start order.
    pub fn containers(&self) -> impl Iterator<Item = &Container> {
        let spec = &self.spec;
        spec.init_containers.iter().chain(&spec.containers)
    }

    pub fn find_named_port(&self, name: &str) -> Option<i32> {
        let mut ports = self.containers().flat_map(|container| &container.ports);
        Some(ports.find(|port| port.name == name)?.container_port)
    }

    /// Counts the accelerators that the regular containers request from device plugins, such as
    /// `nvidia.com/gpu`.
    pub fn count_gpus(&self) -> u32 {
        let counts = self.spec.containers.iter().map(Container::count_gpus);
        counts.fold(0, u32::saturating_add)
    }

    /// Returns the regular containers other than mesh proxies, each with its index in
    /// `spec.containers`.
    pub fn app_containers(&self) -> impl Iterator<Item = (usize, &Container)> {
        self.spec
            .containers
            .iter()
            .enumerate()
            .filter(|(_, container)| !container.is_mesh_proxy())
    }
}

impl Container {
    /// Returns `command` followed by `args`. The image's `ENTRYPOINT` and `CMD` are not in the pod,
    /// and are not included.
    pub fn iter_argv(&self) -> impl Iterator<Item = &str> {
        self.command.iter().chain(&self.args).map(String::as_str)
    }

    /// Returns an owned copy of [`Self::iter_argv`].
    pub fn to_argv(&self) -> Vec<String> {
        self.iter_argv().map(str::to_owned).collect()
    }

    /// Counts the accelerators in `resources.limits`.
    pub fn count_gpus(&self) -> u32 {
        let counts = self.resources.limits.iter().filter_map(|(name, amount)| {
            Some(count_accelerators(
                name,
                Quantity::parse(amount)?.to_units(),
            ))
        });
        counts.fold(0, u32::saturating_add)
    }

    pub fn is_mesh_proxy(&self) -> bool {
        find_mesh_proxy(&self.name).is_some()
    }

    /// Whether this init container is a native sidecar, which keeps running beside the regular
    /// containers.
    pub fn is_sidecar(&self) -> bool {
        self.restart_policy == "Always"
    }
}

impl Resources {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.limits.is_empty()
    }

    /// Returns the request for the resource `name`, which defaults to its limit.
    pub fn get_request(&self, name: &str) -> Option<Quantity> {
        Quantity::parse(self.requests.get(name).or(self.limits.get(name))?)
    }

    pub fn get_limit(&self, name: &str) -> Option<Quantity> {
        Quantity::parse(self.limits.get(name)?)
    }

    /// Sets the request and limit for the resource `name`. `None` removes the entry.
    pub fn set(&mut self, name: &str, request: Option<&Value>, limit: Option<&Value>) {
        for (amounts, amount) in [(&mut self.requests, request), (&mut self.limits, limit)] {
            match amount {
                Some(amount) => amounts.insert(name.to_owned(), amount.clone()),
                None => amounts.remove(name),
            };
        }
    }
}

/// Whether `labels` contains every key and value of `required`.
pub fn has_labels(labels: &Labels, required: &Labels) -> bool {
    required
        .iter()
        .all(|(key, value)| labels.get(key) == Some(value))
}

/// Deserializes only the metadata fields that the operator reads. It skips `managedFields`, which
/// is most of a pod's JSON.
pub fn deserialize_metadata<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct UsedFields {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        deletion_grace_period_seconds: Option<i64>,
        labels: Option<Labels>,
        annotations: Option<Labels>,
        owner_references: Option<Vec<OwnerReference>>,
    }
    let fields = UsedFields::deserialize(deserializer)?;
    Ok(ObjectMeta {
        name: fields.name,
        namespace: fields.namespace,
        uid: fields.uid,
        resource_version: fields.resource_version,
        creation_timestamp: fields.creation_timestamp,
        deletion_timestamp: fields.deletion_timestamp,
        deletion_grace_period_seconds: fields.deletion_grace_period_seconds,
        labels: fields.labels,
        annotations: fields.annotations,
        owner_references: fields.owner_references,
        ..ObjectMeta::default()
    })
}
