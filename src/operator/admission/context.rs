//! Collects everything that the injection of one pod depends on. All later steps are free of I/O.
//!
//! Reads, concurrently and only if the pod needs them: the Service behind the master's address, the
//! namespace's LimitRanges, the ConfigMaps in `envFrom` and the trainer's DRA claims.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::try_join_all;
use serde::Deserialize;
use serde_json::Value;

use super::job::Job;
use super::master_name::{MasterName, find_service_to_read};
use super::member::Member;
use super::objects::ObjectSource;
use super::plan::AdmissionError;
use super::port::find_master_port;
use super::role::PodRole;
use super::topology::Topology;
use super::trainer::{Trainer, count_claimed_gpus};
use crate::common::target::{Port, join_host_port};
use crate::common::topology::TF_CONFIG;
use crate::operator::config::Config;
use crate::operator::k8s::formats::is_domain;
use crate::operator::k8s::objects::Service;
use crate::operator::k8s::pod::{Container, Pod};
use crate::operator::model::master::MasterSnapshot;
use crate::operator::workloads::variables::{MasterAddress, Operand};

/// Each ConfigMap costs a request to the API server.
const MAX_CONFIG_MAPS: usize = 16;

pub struct Context<'a> {
    pub pod: &'a Pod,
    pub config: &'a Config,
    pub job: &'a Job,
    pub trainer: Trainer<'a>,
    pub topology: Topology,
    pub role: PodRole,
    pub master_name: MasterName,
    pub master_port: Option<Operand<Port>>,
    pub master_snapshot: MasterSnapshot,
    /// The items of every LimitRange's `spec.limits`.
    pub limit_range_items: Vec<Value>,
    /// The GPUs in the trainer's DRA claims. `None` if they can't be counted.
    pub claimed_gpu_count: Option<u32>,
    /// By the name of each ConfigMap in an `envFrom`. The operator may not read Secrets.
    config_map_keys: BTreeMap<&'a str, BTreeSet<String>>,
}

impl<'a> Context<'a> {
    pub async fn read(
        member: Member<'a>,
        config: &'a Config,
        objects: &impl ObjectSource,
    ) -> Result<Self, AdmissionError> {
        let pod = member.pod;
        let master_snapshot = match member.address.known_host() {
            Some(host) => objects.get_master_snapshot(pod, &host.to_string()),
            None => MasterSnapshot::default(),
        };
        let (service, limit_range_items, config_map_keys, claimed_gpu_count) = tokio::try_join!(
            read_service(pod, find_service_to_read(&member), objects),
            read_limit_range_items(pod, objects),
            read_config_map_keys(pod, objects),
            count_claimed_gpus(pod, member.trainer.container, objects)
        )
        .map_err(AdmissionError::Unavailable)?;
        let topology = Topology::find(&member, service.as_ref());
        Ok(Self {
            pod,
            config,
            job: member.job,
            role: PodRole::decide(&member, &topology, service.as_ref()),
            master_name: MasterName::decide(&member, service.as_ref(), &config.cluster_domain),
            master_port: find_master_port(&member, &topology),
            trainer: member.trainer,
            topology,
            master_snapshot,
            limit_range_items,
            claimed_gpu_count,
            config_map_keys,
        })
    }

    /// Whether the waiter will know the master's port.
    pub fn has_master_port(&self) -> bool {
        self.master_port.is_some()
            || matches!(self.master_name.address, MasterAddress::EndpointVariable(_))
    }

    /// Returns `HOST[:PORT]` as an argument, or `None` for `TF_CONFIG`, which the waiter reads itself.
    pub fn format_target(&self) -> Option<String> {
        if let MasterAddress::EndpointVariable(name) = self.master_name.address {
            return (name != TF_CONFIG).then(|| format!("$({name})"));
        }
        let host = self.master_name.format_host()?;
        Some(match &self.master_port {
            Some(port) => join_host_port(&host, port),
            None => host,
        })
    }

    /// Returns the names of the ConfigMaps from which the `envFrom` of `container` imports `variable`.
    pub fn find_env_from_sources<'b>(
        &'b self,
        container: &'b Container,
        variable: &'b str,
    ) -> impl Iterator<Item = &'b str> {
        let config_map_keys: &BTreeMap<&str, _> = &self.config_map_keys;
        container.env_from.iter().filter_map(move |source| {
            let name = get_config_map_name(source)?;
            let key = variable.strip_prefix(source["prefix"].as_str().unwrap_or_default())?;
            config_map_keys.get(name)?.contains(key).then_some(name)
        })
    }

    /// Whether the `envFrom` of `container` imports `variable` from a ConfigMap.
    pub fn is_imported(&self, container: &Container, variable: &str) -> bool {
        let mut sources = self.find_env_from_sources(container, variable);
        sources.next().is_some()
    }
}

async fn read_service(
    pod: &Pod,
    name: Option<&str>,
    objects: &impl ObjectSource,
) -> Result<Option<Service>, String> {
    let Some(name) = name else { return Ok(None) };
    let services = objects.read_objects(pod.namespace(), "Service", Some(name));
    let service = services
        .await?
        .first()
        .map(Service::deserialize)
        .transpose();
    service.map_err(|error| format!("can't read the Service {name}: {error}"))
}

async fn read_limit_range_items(
    pod: &Pod,
    objects: &impl ObjectSource,
) -> Result<Vec<Value>, String> {
    // A LimitRange that bounds a resource has given every container a default before webhooks run.
    let mut containers = pod.spec.containers.iter();
    if pod.spec.resources.is_empty() && containers.all(|container| container.resources.is_empty()) {
        return Ok(Vec::new());
    }
    let ranges = objects.read_objects(pod.namespace(), "LimitRange", None);
    let ranges = ranges.await?;
    let lists = ranges
        .iter()
        .filter_map(|range| range["spec"]["limits"].as_array());
    Ok(lists.flatten().cloned().collect())
}

async fn read_config_map_keys<'a>(
    pod: &'a Pod,
    objects: &impl ObjectSource,
) -> Result<BTreeMap<&'a str, BTreeSet<String>>, String> {
    let mut names = BTreeSet::new();
    for (_, app) in pod.app_containers() {
        names.extend(app.env_from.iter().filter_map(get_config_map_name));
    }
    // The API server validates the pod only after admission.
    names.retain(|name| is_domain(name));
    let mut reads = Vec::new();
    for name in names.iter().take(MAX_CONFIG_MAPS) {
        reads.push(objects.read_objects(pod.namespace(), "ConfigMap", Some(name)));
    }
    let results = try_join_all(reads).await?;
    let mut keys = BTreeMap::new();
    for (name, config_maps) in names.iter().zip(results) {
        if let Some(data) = config_maps.first().and_then(|map| map["data"].as_object()) {
            keys.insert(*name, data.keys().cloned().collect());
        }
    }
    Ok(keys)
}

/// `source` is an item of `envFrom`.
fn get_config_map_name(source: &Value) -> Option<&str> {
    source["configMapRef"]["name"].as_str()
}
