//! Makes sure that the master's name will resolve.
//!
//! Reads the master's address, the Service that should publish it, and the pod's DNS settings. If we
//! derived the name from the workload, the pod may get the name of our Service instead, a
//! `subdomain`, or another `dnsPolicy`. If the user chose the name, the pod gets only a warning.

use super::member::{AddressTarget, Member};
use super::plan::PatchBuilder;
use super::role::PodRole;
use super::start_order::names_workers_before_start;
use super::topology::Topology;
use crate::common::target::Host;
use crate::operator::api::warning::{Warning, WarningCode};
use crate::operator::k8s::formats::is_domain;
use crate::operator::k8s::names::{
    FIRST_RANK, JOB_UID, MANUAL_JOB_UID, build_service_name, is_our_service,
};
use crate::operator::k8s::objects::{Service, find_controller};
use crate::operator::k8s::pod::Pod;
use crate::operator::model::address::Address;
use crate::operator::workloads::is_from_training_operator;
use crate::operator::workloads::variables::{MasterAddress, Operand};

/// The kernel's limit.
const MAX_HOSTNAME_BYTES: usize = 64;

pub struct MasterName {
    /// What the waiter and the trainer resolve.
    pub address: MasterAddress,
    /// The name by which the controllers group the job's pods. It differs from `address` only if
    /// that names our Service in place of the first pod, which each pod decides separately.
    pub group_host: Option<Host>,
    /// It can only name a pod of this job.
    pub is_sibling: bool,
    /// DNS publishes this pod's IP address under it, even before the pod is Ready.
    pub resolves_to_pod: bool,
    /// An init container or hook of this pod names the job's workers, so the master starts late.
    pub awaits_workers: bool,
    /// The subdomain that the name relies on, if the pod has none yet.
    pub added_subdomain: Option<String>,
    /// We chose the name, and the pod's `dnsPolicy` does not resolve cluster names.
    needs_cluster_dns: bool,
    /// This pod's fully qualified name, with `added_subdomain`.
    pod_fqdn: String,
}

/// Returns the name of the Service that publishes the master's address, if that Service decides who
/// the master is, or when its name is published.
pub fn find_service_to_read<'a>(member: &'a Member<'_>) -> Option<&'a str> {
    let role = PodRole::decide(member, &Topology::find(member, None), None);
    let is_plain = member.job.workload.is_plain;
    let name = match member.get_service_name() {
        Some(name) if role.may_be_master || role.is_sole_master || is_plain => name,
        None if relies_on_pod_subdomain(member) => &member.pod.spec.subdomain,
        None if role.is_sole_master => {
            let (_, subdomain) = member.get_hostname_and_subdomain()?;
            Some(subdomain).filter(|name| !is_our_service(name))?
        }
        _ => return None,
    };
    // The API server validates the pod only after admission.
    Some(name).filter(|name| is_domain(name))
}

impl MasterName {
    /// `service` is the one that [`find_service_to_read`] named, if it exists.
    pub fn decide(member: &Member<'_>, service: Option<&Service>, cluster_domain: &str) -> Self {
        let (pod, workload) = (member.pod, &member.job.workload);
        let awaits_workers = names_workers_before_start(pod, workload);
        let master_service = choose_master_service(member, service, awaits_workers, cluster_domain);
        let is_our_choice = is_derived_from_workload(member)
            || pod.has_annotation_or_label(FIRST_RANK)
            || member.get_service_name().is_some_and(is_our_service);
        let is_published_before_ready = match service {
            Some(service) => {
                service.spec.publish_not_ready_addresses && publishes_pod(service, pod)
            }
            // A Service that is missing now will appear only if a controller creates it.
            None => {
                is_our_choice
                    || (is_from_training_operator(pod) && !workload.publishes_only_ready_pods)
            }
        };
        let group_host = member.address.known_host().cloned();
        let is_first_pod_name = group_host.is_some() && group_host == workload.master;
        let added_subdomain = workload.subdomain.clone().filter(|_| is_first_pod_name);
        let subdomain = added_subdomain.as_ref().unwrap_or(&pod.spec.subdomain);
        let (hostname, namespace) = (pod.hostname(), pod.namespace());
        Self {
            pod_fqdn: format!("{hostname}.{subdomain}.{namespace}.svc.{cluster_domain}"),
            resolves_to_pod: address_names_pod(member, service)
                && (is_published_before_ready || master_service.is_some())
                && (is_our_choice || pod.uses_cluster_dns()),
            address: match master_service {
                Some(host) => MasterAddress::Host(Operand::Known(host)),
                None => member.address.clone(),
            },
            group_host,
            is_sibling: member.is_sibling_address(),
            awaits_workers,
            added_subdomain,
            needs_cluster_dns: is_our_choice && !pod.uses_cluster_dns(),
        }
    }

    /// Returns the name of our Service that selects the master, if it replaces the first pod's name.
    pub fn get_master_service(&self) -> Option<&Host> {
        let host = self.address.known_host();
        host.filter(|host| Some(*host) != self.group_host.as_ref())
    }

    /// Returns the host as an argument or a variable's value, with any trailing dot.
    pub fn format_host(&self) -> Option<String> {
        match &self.address {
            MasterAddress::Host(Operand::Known(host)) => Some(host.to_resolvable_string()),
            MasterAddress::Host(variable) => Some(variable.to_string()),
            MasterAddress::EndpointVariable(_) => None,
        }
    }

    /// Whether the kubelet writes the master's name into the `/etc/hosts` of `pod`.
    pub fn is_in_hosts_file(&self, pod: &Pod) -> bool {
        self.format_host().is_some_and(|name| {
            name == pod.spec.hostname_override
                || (pod.has_default_hostname() && (name == pod.hostname() || name == self.pod_fqdn))
        })
    }

    /// Sets the `dnsPolicy`, `subdomain` and label that the name relies on.
    pub fn apply(&self, pod: &Pod, patch: &mut PatchBuilder<'_>) {
        if self.needs_cluster_dns {
            patch.set("/spec/dnsPolicy", "ClusterFirstWithHostNet");
        }
        if let Some(subdomain) = &self.added_subdomain {
            patch.set("/spec/subdomain", subdomain);
        }
        // Our Services select a Job's pods by its uid, which is in no label under `manualSelector`.
        if (self.added_subdomain.is_some() || self.get_master_service().is_some())
            && let Some(job) = find_controller(&pod.metadata).filter(|owner| owner.kind == "Job")
            && pod.label(JOB_UID).is_none()
        {
            patch.set_label(MANUAL_JOB_UID, &job.uid);
        }
    }

    /// Turns `setHostnameAsFQDN` off if only our subdomain gives it an effect, or if a
    /// RendezvousJob's subdomain makes the hostname longer than the kubelet accepts.
    pub fn keep_short_hostname(&self, pod: &Pod, patch: &mut PatchBuilder<'_>) {
        let is_too_long =
            pod.has_annotation_or_label(FIRST_RANK) && self.pod_fqdn.len() > MAX_HOSTNAME_BYTES;
        if pod.spec.set_hostname_as_fqdn && (self.added_subdomain.is_some() || is_too_long) {
            patch.set("/spec/setHostnameAsFQDN", false);
        }
    }

    /// Returns a warning if `pod` keeps a `dnsPolicy` that does not resolve cluster names.
    pub fn check_dns_policy(&self, pod: &Pod) -> Option<Warning> {
        let is_cluster_name = match self.address.known_host().map(Address::from_host) {
            Some(Address::Pod { .. }) => true,
            Some(Address::Service { namespace, .. }) => namespace.is_some(),
            _ => false,
        };
        let cause = match pod.spec.dns_policy.as_str() {
            _ if self.needs_cluster_dns => return None,
            "" | "ClusterFirst" if pod.spec.host_network => "hostNetwork",
            "Default" if is_cluster_name => "the dnsPolicy Default",
            _ => return None,
        };
        Some(WarningCode::NoClusterDns.with_message(format!(
            "with {cause}, the pod can't resolve cluster names; \
             set dnsPolicy: ClusterFirstWithHostNet"
        )))
    }
}

/// Whether the address is only our convention for a plain workload, which may run without it.
fn is_derived_from_workload(member: &Member<'_>) -> bool {
    let job = member.job;
    job.settings.master.is_none() && member.declared_master.is_none() && job.workload.is_plain
}

/// Whether we derived the address from the `subdomain` that a Job or StatefulSet already has.
fn relies_on_pod_subdomain(member: &Member<'_>) -> bool {
    let workload = &member.job.workload;
    is_derived_from_workload(member) && workload.replicas.is_some() && workload.subdomain.is_none()
}

/// Whether `service` gives `pod` a DNS record, at the latest when the pod is Ready.
fn publishes_pod(service: &Service, pod: &Pod) -> bool {
    service.is_headless() && service.selects(pod.labels())
}

/// Returns the name of our Service that selects the master, if we derived the master's name from the
/// pod's subdomain and `service` will not have published it when the master's trainer starts.
fn choose_master_service(
    member: &Member<'_>,
    service: Option<&Service>,
    awaits_workers: bool,
    cluster_domain: &str,
) -> Option<Host> {
    let pod = member.pod;
    // The master has the same containers as this pod.
    let is_ready_at_start = !awaits_workers
        && pod.containers().all(|container| {
            container.readiness_probe.is_none() && container.startup_probe.is_none()
        });
    let is_published_in_time = service.is_some_and(|service| {
        (service.spec.publish_not_ready_addresses || is_ready_at_start)
            && publishes_pod(service, pod)
    });
    if !relies_on_pod_subdomain(member) || is_published_in_time {
        return None;
    }
    let owner = find_controller(&pod.metadata)
        .filter(|owner| ["batch/v1", "apps/v1"].contains(&owner.api_version.as_str()))?;
    let (name, namespace) = (build_service_name(&owner.uid), pod.namespace());
    let fqdn = format!("{name}.{namespace}.svc.{cluster_domain}");
    fqdn.parse().ok()
}

/// Whether the master's address names this pod. A rank of 0 is no proof, as the address may be that
/// of a store or of another workload.
fn address_names_pod(member: &Member<'_>, service: Option<&Service>) -> bool {
    let pod = member.pod;
    match member.get_service_name() {
        // Another webhook may still set the pod's subdomain.
        None if member.has_pod_address_form() => {
            member.get_master_hostname() == Some(pod.hostname())
        }
        Some(name) if !member.is_sibling_address() => {
            if is_our_service(name) {
                member.is_selected_as_master() || pod.has_annotation_or_label(FIRST_RANK)
            } else {
                service.is_some_and(|service| publishes_pod(service, pod))
            }
        }
        _ => member.classify_address() == AddressTarget::ThisPod,
    }
}
