//! Resolves a master's address to its pod through the snapshot's Services, or diagnoses why it
//! resolves to none.

use std::net::IpAddr;

use super::cause::{Cause, Diagnosis};
use super::snapshot::Snapshot;
use crate::operator::k8s::objects::{EndpointSlice, Service};
use crate::operator::k8s::pod::Pod;
use crate::operator::model::address::Address;
use crate::operator::model::master::{MasterPods, resolve_master};
use crate::operator::model::pod_state::PodState;
use crate::operator::workloads::system::Attempt;

pub enum Resolution<'a> {
    /// The address resolves to at least one pod, through this Service if any.
    Master(MasterPods<'a>, Option<&'a Service>),
    /// No pod has the address. A workload that can't create its pods would be a better diagnosis.
    NoPod(Diagnosis),
    /// The master's pod exists, but the address does not resolve to it.
    WrongAddress(Diagnosis),
    /// The address is outside the namespace.
    External,
    /// The Services or EndpointSlices could not be read.
    Unknown,
}

/// The name of the Service that `address` depends on, which may be in another namespace.
pub fn get_service_name(address: &Address) -> Option<&str> {
    match address {
        Address::Service { name, .. }
        | Address::Pod {
            subdomain: name, ..
        } => Some(name),
        Address::Ip(_) | Address::Ambiguous { .. } | Address::External => None,
    }
}

/// Resolves `address` for a group of pods in `attempt`.
pub fn resolve_address<'a>(
    snapshot: &'a Snapshot,
    address: &Address,
    attempt: Option<&Attempt>,
) -> Resolution<'a> {
    if let Some(namespace) = address.get_namespace()
        && namespace != snapshot.namespace
    {
        return resolve_other_namespace(snapshot, address, namespace);
    }
    match address {
        Address::Ip(ip) => resolve_ip(snapshot, *ip, attempt),
        Address::Service { name, .. } => resolve_service(snapshot, address, name, attempt),
        Address::Pod {
            host, subdomain, ..
        } => resolve_pod_name(snapshot, address, host, subdomain, attempt),
        Address::Ambiguous { .. } | Address::External => Resolution::External,
    }
}

/// An address in another `namespace` is probably a mistake if this one has a Service of that name.
fn resolve_other_namespace<'a>(
    snapshot: &Snapshot,
    address: &Address,
    namespace: &str,
) -> Resolution<'a> {
    let Some(service) = get_service_name(address).and_then(|name| snapshot.find_service(name))
    else {
        return Resolution::External;
    };
    Resolution::WrongAddress(Diagnosis::new(
        Cause::WrongNamespace,
        format!(
            "the master's address names the namespace {namespace}, but a Service {} is here in {}",
            service.name(),
            snapshot.namespace
        ),
        "If that Service is the master's, correct the namespace in the address.",
    ))
}

pub fn describe_master(pod: &Pod) -> String {
    format!("the master's pod {}", pod.name())
}

fn resolve_ip<'a>(snapshot: &'a Snapshot, ip: IpAddr, attempt: Option<&Attempt>) -> Resolution<'a> {
    let address = Address::Ip(ip);
    if let Some(service) = snapshot.find_service_by_ip(ip) {
        return resolve_service(snapshot, &address, service.name(), attempt);
    }
    // Pods on the host's network share its address.
    let mut pods = snapshot.groups.find_pods_by_address(&address);
    pods.retain(|pod| !snapshot.get_full_pod(pod).spec.host_network);
    if pods.is_empty() {
        return Resolution::External;
    }
    Resolution::Master(MasterPods::from_pods(pods, attempt), None)
}

/// Resolves an `address` that is the name or cluster IP of the Service `name`.
fn resolve_service<'a>(
    snapshot: &'a Snapshot,
    address: &Address,
    name: &str,
    attempt: Option<&Attempt>,
) -> Resolution<'a> {
    let Some(service) = snapshot.find_service(name) else {
        return diagnose_missing_service(snapshot, name);
    };
    if service.spec.selector.is_empty() {
        return resolve_selectorless_service(snapshot, service);
    }
    let master = resolve_master(
        &snapshot.groups,
        address,
        Some(&service.spec.selector),
        attempt,
    );
    match master.get_likeliest_pod() {
        Some(_) => Resolution::Master(master, Some(service)),
        None => Resolution::NoPod(Diagnosis::new(
            Cause::NoEndpoints,
            format!(
                "the Service {name} selects no pod, as none has the labels {}",
                service.format_selector()
            ),
            "Create the master, or make the Service's selector match its labels.",
        )),
    }
}

/// A Service without a selector is external if it has an `externalName` or endpoints.
fn resolve_selectorless_service<'a>(snapshot: &Snapshot, service: &Service) -> Resolution<'a> {
    if !service.spec.external_name.is_empty() {
        return Resolution::External;
    }
    let Some(slices) = &snapshot.endpoint_slices else {
        return Resolution::Unknown;
    };
    let name = service.name();
    let has_endpoints = |slice: &EndpointSlice| {
        let owner = slice
            .metadata
            .labels
            .as_ref()
            .and_then(|labels| labels.get("kubernetes.io/service-name"));
        owner.is_some_and(|owner| owner == name) && slice.endpoints.iter().flatten().count() > 0
    };
    if slices.iter().any(has_endpoints) {
        return Resolution::External;
    }
    Resolution::NoPod(Diagnosis::new(
        Cause::NoEndpoints,
        format!("the Service {name} has no selector and no endpoints"),
        "Give it a selector that matches the master's labels.",
    ))
}

fn diagnose_missing_service<'a>(snapshot: &Snapshot, name: &str) -> Resolution<'a> {
    let Some(services) = &snapshot.services else {
        return Resolution::Unknown;
    };
    let mut message = format!("there is no Service {name} in {}", snapshot.namespace);
    let mut remedy = "Create a headless Service of that name for the master, or correct the \
                      master's address.";
    if let Some(similar) = find_similar_name(name, services.keys().map(String::as_str)) {
        message = format!("{message}; the nearest is {similar}");
        remedy = "Correct the master's address, or create that Service.";
    } else if snapshot.groups.get_pod(name).is_some() {
        message = format!("{message}, and the name of the pod {name} is not in DNS without one");
    }
    Resolution::NoPod(Diagnosis::new(Cause::NoSuchService, message, remedy))
}

/// Resolves an address of the form `host.subdomain`.
fn resolve_pod_name<'a>(
    snapshot: &'a Snapshot,
    address: &Address,
    host: &str,
    subdomain: &str,
    attempt: Option<&Attempt>,
) -> Resolution<'a> {
    let service = snapshot.find_service(subdomain);
    let master_pods = resolve_master(&snapshot.groups, address, None, attempt);
    let Some(master) = master_pods.get_likeliest_pod() else {
        // A pod with that host name under another Service may belong to another job.
        let is_candidate = |pod: &&PodState| {
            pod.is_live() && service.is_none_or(|service| service.selects(&pod.labels))
        };
        let candidates = snapshot
            .groups
            .find_pods_by_hostname(host)
            .filter(is_candidate);
        return match MasterPods::from_pods(candidates, attempt).get_likeliest_pod() {
            Some(pod) => Resolution::WrongAddress(diagnose_wrong_subdomain(pod, subdomain)),
            None => diagnose_missing_host(snapshot, host, subdomain),
        };
    };
    let master = snapshot.get_full_pod(master);
    let description = describe_master(master);
    if master.spec.hostname != host {
        return Resolution::WrongAddress(Diagnosis::new(
            Cause::WrongHostname,
            format!("{description} is not in DNS as {host}, since that is not its spec.hostname"),
            "Make its spec.hostname and the master's address agree.",
        ));
    }
    match service {
        None if snapshot.services.is_some() => diagnose_missing_service(snapshot, subdomain),
        Some(service) if service.spec.selector.is_empty() => {
            resolve_selectorless_service(snapshot, service)
        }
        Some(service) if !service.selects(master.labels()) => {
            Resolution::WrongAddress(Diagnosis::new(
                Cause::NoEndpoints,
                format!(
                    "the Service {subdomain} does not select {description}, which lacks the labels {}",
                    service.format_selector()
                ),
                "Make the Service's selector match the master's labels.",
            ))
        }
        _ => Resolution::Master(master_pods, service),
    }
}

fn diagnose_wrong_subdomain(pod: &PodState, expected: &str) -> Diagnosis {
    let actual = match pod.subdomain.as_str() {
        "" => "no subdomain".to_owned(),
        subdomain => format!("the subdomain {subdomain}"),
    };
    Diagnosis::new(
        Cause::WrongSubdomain,
        format!(
            "the master's address has the subdomain {expected}, but its pod {} has {actual}",
            pod.name
        ),
        "Make the address, the pod's spec.subdomain and a headless Service's name agree.",
    )
}

/// For an address whose `host` no pod has.
fn diagnose_missing_host<'a>(snapshot: &Snapshot, host: &str, subdomain: &str) -> Resolution<'a> {
    let list_subdomain_pods = || {
        snapshot
            .list_pods()
            .filter(|pod| pod.spec.subdomain == subdomain)
    };
    if snapshot.find_service(subdomain).is_none() {
        let names = snapshot.list_services().map(Service::name);
        // If no pod or Service here has a similar name, the second label may be a namespace.
        if list_subdomain_pods().count() == 0 && find_similar_name(subdomain, names).is_none() {
            return Resolution::External;
        }
        return diagnose_missing_service(snapshot, subdomain);
    }
    let message = format!("no pod has the host name {host} in the subdomain {subdomain}");
    Resolution::NoPod(
        match find_similar_name(
            host,
            list_subdomain_pods().map(|pod| pod.spec.hostname.as_str()),
        ) {
            Some(similar) => Diagnosis::new(
                Cause::WrongHostname,
                format!("{message}; the nearest is {similar}"),
                "Correct the master's address.",
            ),
            None => Diagnosis::new(
                Cause::MasterMissing,
                message,
                "Create the master, or correct its address.",
            ),
        },
    )
}

/// The one of `names` that `expected` is most likely a typo of. A name that differs only in digits
/// is another replica, and does not count.
fn find_similar_name<'a>(expected: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let strip_digits = |name: &str| name.replace(|c: char| c.is_ascii_digit(), "");
    let expected_letters = strip_digits(expected);
    let max_distance = (expected.len() / 3).clamp(1, 3);
    let others = names.filter(|name| strip_digits(name) != expected_letters);
    let (distance, name) = others
        .map(|name| (strsim::osa_distance(expected, name), name))
        .min()?;
    (distance <= max_distance).then_some(name)
}
