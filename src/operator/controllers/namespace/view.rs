//! The state of one namespace at the start of a reconcile, and the lookups in it that several
//! decisions share. It does no I/O; `observe` builds it.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use crate::operator::api::rendezvous::Reference;
use crate::operator::config::checked_rendezvous::CheckedGate;
use crate::operator::controllers::cluster::RendezvousState;
use crate::operator::k8s::client::Unavailable;
use crate::operator::k8s::pod::Labels;
use crate::operator::model::address::Address;
use crate::operator::model::group::{Group, GroupKey, Groups};
use crate::operator::model::master::{MasterPods, MasterState, resolve_master};
use crate::operator::model::pod_state::PodState;
use crate::operator::workloads::system::are_different_attempts;

/// The requested fields of an object, or `Ok(None)` if the object does not exist.
pub type LookupResult = Result<Option<Arc<Value>>, Unavailable>;
pub type LookupResults = BTreeMap<Reference, LookupResult>;

pub struct NamespaceView {
    pub namespace: String,
    pub now: Timestamp,
    /// The namespace has our injection label.
    pub is_enabled: bool,
    /// Every watch that `groups` and `objects` need has finished its first list.
    pub is_complete: bool,
    pub groups: Groups,
    pub rendezvous: Vec<Arc<RendezvousState>>,
    /// The resources that gates wait for, the pods' owners, and the Services in masters' addresses.
    pub objects: LookupResults,
}

/// What the master's address of a pod refers to.
pub enum AddressTarget<'a> {
    /// Pods, by their own DNS name. There are none if the master has not been created yet.
    Pods(MasterPods<'a>),
    /// The pods that a Service selects. `cluster_ips` is empty if the Service is headless.
    Service {
        pods: MasterPods<'a>,
        cluster_ips: Vec<IpAddr>,
    },
    /// No pod of this namespace, as far as the operator can tell.
    External,
    /// A Service has not been read yet.
    Unknown,
}

impl NamespaceView {
    /// Returns the requested fields of `reference`, if it exists and is readable.
    pub fn get_object(&self, reference: &Reference) -> Option<&Value> {
        self.objects.get(reference)?.as_ref().ok()?.as_deref()
    }

    /// Returns the resources of `gate` that do not exist or can't be read.
    pub fn list_missing_resources<'a>(&self, gate: &'a CheckedGate) -> Vec<&'a Reference> {
        let resources = gate.resources.iter();
        Vec::from_iter(resources.filter(|resource| self.get_object(resource).is_none()))
    }

    /// Iterates over the Rendezvous that are not being deleted.
    pub fn live_rendezvous(&self) -> impl Iterator<Item = &Arc<RendezvousState>> {
        self.rendezvous.iter().filter(|state| !state.deleting)
    }

    /// Returns `group` and the groups of other workloads that join the same barrier.
    pub fn list_barrier_groups<'a>(&'a self, group: &'a Group) -> Vec<&'a Group> {
        let Some(address) = &group.key.master else {
            return vec![group];
        };
        let attempt = group.key.attempt.as_ref();
        self.groups
            .find_by_master(address)
            .filter(|other| !are_different_attempts(other.key.attempt.as_ref(), attempt))
            .collect()
    }

    pub fn get_master_state(&self, group: &GroupKey) -> MasterState<'_> {
        let Some(address) = group.master.as_deref().map(Address::parse) else {
            return MasterState::Absent;
        };
        let (selector, attempt) = (self.get_service_selector(&address), group.attempt.as_ref());
        resolve_master(&self.groups, &address, selector.as_ref(), attempt).get_state()
    }

    /// Returns the selector of the Service that `address` names, if that has been read and has one.
    pub fn get_service_selector(&self, address: &Address) -> Option<Labels> {
        let name = address.get_service_name(&self.namespace)?;
        parse_selector(self.get_object(&build_service_reference(name))?)
    }

    /// Predicts what cluster DNS resolves the master's address in the record of `pod` to.
    pub fn find_address_target(&self, pod: &PodState) -> AddressTarget<'_> {
        let namespace = self.namespace.as_str();
        let address = pod.record.master.as_deref().map(Address::parse);
        let Some(address) = address.filter(|address| address.may_be_in_namespace(namespace)) else {
            return AddressTarget::External;
        };
        let resolve = |selector: Option<&Labels>| {
            resolve_master(&self.groups, &address, selector, pod.attempt.as_ref())
        };
        if is_sibling_address(pod, &address, namespace) {
            return AddressTarget::Pods(resolve(None));
        }
        for reference in list_candidate_services(&address, namespace) {
            let service = match self.objects.get(&reference) {
                None | Some(Err(Unavailable::Syncing)) => return AddressTarget::Unknown,
                Some(Err(_)) => return AddressTarget::External,
                Some(Ok(None)) => continue,
                Some(Ok(Some(service))) => service,
            };
            let Some(selector) = parse_selector(service) else {
                return AddressTarget::External;
            };
            return if address.get_service_name(namespace) == Some(&reference.name) {
                AddressTarget::Service {
                    pods: resolve(Some(&selector)),
                    cluster_ips: parse_cluster_ips(service),
                }
            } else if has_dashed_ip_hostname(&address) {
                AddressTarget::External
            } else {
                AddressTarget::Pods(resolve(None))
            };
        }
        // The Service does not exist yet. Only a name with `.svc` is certain to be in the cluster.
        let is_cluster_name = match &address {
            Address::Service { namespace, .. } => namespace.is_some(),
            other => matches!(other, Address::Pod { .. }),
        };
        let master = resolve(None);
        if is_cluster_name || master.pods().next().is_some() {
            AddressTarget::Pods(master)
        } else {
            AddressTarget::External
        }
    }

    /// Whether the Service that `worker` resolves is known to omit unready and terminating pods.
    pub fn hides_unready_pods(&self, worker: &PodState) -> bool {
        let (Some(address), None) = (&worker.record.master, &worker.record.master_service) else {
            return false;
        };
        list_candidate_services(&Address::parse(address), &self.namespace)
            .find_map(|reference| self.get_object(&reference))
            .is_some_and(|service| service["spec"]["publishNotReadyAddresses"] != true)
    }

    /// Whether the Service that `worker` resolves still has an endpoint for `earlier_master`.
    pub fn publishes_earlier_master(&self, worker: &PodState, earlier_master: &PodState) -> bool {
        let is_selected = match worker.record.master_service {
            // Each workload has its own Service.
            Some(_) => earlier_master.owner == worker.owner,
            None => !(earlier_master.deleting && self.hides_unready_pods(worker)),
        };
        is_selected && !earlier_master.has_ended()
    }
}

/// Whether `address` is that of a pod of the same job as `pod`, so that no Service has to be read.
pub fn is_sibling_address(pod: &PodState, address: &Address, namespace: &str) -> bool {
    let target = address.get_hostname_and_subdomain(namespace);
    pod.record.master_is_sibling || target.is_some_and(|(_, subdomain)| subdomain == pod.subdomain)
}

/// Returns the Service that `address` may name, and the one that may be its subdomain.
pub fn list_candidate_services(
    address: &Address,
    namespace: &str,
) -> impl Iterator<Item = Reference> {
    let target = address.get_hostname_and_subdomain(namespace);
    let subdomain = target.map(|(_, subdomain)| subdomain);
    let names = address.get_service_name(namespace).into_iter();
    names.chain(subdomain).map(build_service_reference)
}

pub fn build_service_reference(name: &str) -> Reference {
    Reference {
        api_version: "v1".into(),
        kind: "Service".into(),
        name: name.to_owned(),
    }
}

pub fn get_owner_reference(pod: &PodState) -> Option<Reference> {
    let owner = pod.owner.as_ref()?;
    Some(Reference {
        api_version: owner.api_version.clone(),
        kind: owner.kind.clone(),
        name: owner.name.clone(),
    })
}

fn parse_selector(service: &Value) -> Option<Labels> {
    let selector = Labels::deserialize(&service["spec"]["selector"]).ok()?;
    (!selector.is_empty()).then_some(selector)
}

fn parse_cluster_ips(service: &Value) -> Vec<IpAddr> {
    let texts = Vec::<String>::deserialize(&service["spec"]["clusterIPs"]).unwrap_or_default();
    texts.iter().filter_map(|text| text.parse().ok()).collect()
}

/// Whether the first label is like `10-0-0-1`, the DNS name of a pod without `spec.hostname`.
fn has_dashed_ip_hostname(address: &Address) -> bool {
    let label = address.get_first_label().unwrap_or_default();
    label.replace('-', ".").parse::<Ipv4Addr>().is_ok()
}
