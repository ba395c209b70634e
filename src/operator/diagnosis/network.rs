//! Finds why a worker can't reach a master that runs: a NetworkPolicy drops its packets, or the
//! master's Service lacks the port or does not publish the pod.
//!
//! A policy rule that depends on data outside the snapshot, such as namespace labels, is assumed to
//! allow the packets. So a reported policy does select them, though the cluster may not enforce it.

use std::net::IpAddr;

use k8s_openapi::api::networking::v1::{IPBlock, NetworkPolicyPeer, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{Selector, SelectorExt};

use super::cause::{Cause, Diagnosis};
use super::resolution::describe_master;
use super::snapshot::Snapshot;
use super::waiting::WaitingGroup;
use crate::common::target::Host;
use crate::operator::k8s::objects::{NetworkPolicy, Service};
use crate::operator::k8s::pod::{Labels, Pod, has_labels};
use crate::operator::model::address::Address;

const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";
/// OpenShift's DNS pods listen on 5353.
const DNS_PORTS: [i32; 2] = [53, 5353];
const MAX_POLICY_NAMES: usize = 3;

#[derive(Clone, Copy, Debug)]
enum Direction {
    Ingress,
    Egress,
}

/// An ingress or egress rule. An empty list allows everything.
struct Rule<'a> {
    peers: &'a [NetworkPolicyPeer],
    ports: &'a [NetworkPolicyPort],
}

impl<'a> WaitingGroup<'a> {
    /// Finds a NetworkPolicy that blocks a worker's DNS queries, or its connections to the master.
    pub fn diagnose_network_policies(&self) -> Option<Diagnosis> {
        if let Some((waiter, _)) = self.find_longest_waiter()
            && !self
                .target
                .as_ref()
                .is_some_and(|target| matches!(target.host, Host::Ip(_)))
            && let Some(diagnosis) = diagnose_blocked_dns(self.snapshot, waiter.pod)
        {
            return Some(diagnosis);
        }
        let master = self.master?;
        if !master.is_live() {
            return None;
        }
        let port = self.resolve_container_port(master);
        self.list_workers().find_map(|worker| {
            let check_port = |port| diagnose_blocked_port(self.snapshot, worker.pod, master, port);
            check_port(port.filter(|_| !worker.args.is_port_assumed))
                .or_else(|| check_port(Some(worker.args.barrier_port?)))
        })
    }

    /// The master's port that the target's port leads to. A ClusterIP Service may map it to
    /// another.
    fn resolve_container_port(&self, master: &Pod) -> Option<i32> {
        let port = self.get_target_port()?;
        let Some(service) = self.get_cluster_ip_service() else {
            return Some(port);
        };
        let entry = service
            .spec
            .ports
            .iter()
            .find(|service_port| service_port.port == port)?;
        match &entry.target_port {
            Some(IntOrString::Int(number)) => Some(*number),
            Some(IntOrString::String(name)) => master.find_named_port(name),
            None => Some(port),
        }
    }

    /// The master's Service, if connections go through its cluster IP.
    fn get_cluster_ip_service(&self) -> Option<&'a Service> {
        let service = self.get_service()?;
        let resolves_to_pod_ip =
            service.is_headless() || matches!(self.address, Some(Address::Pod { .. }));
        (!resolves_to_pod_ip).then_some(service)
    }

    pub fn diagnose_missing_service_port(&self) -> Option<Diagnosis> {
        let (service, port) = (self.get_cluster_ip_service()?, self.get_target_port()?);
        if service
            .spec
            .ports
            .iter()
            .any(|service_port| service_port.port == port)
        {
            return None;
        }
        Some(Diagnosis::new(
            Cause::PortClosed,
            format!("the Service {} has no port {port}", service.name()),
            "Add the port to the Service, or make the Service headless.",
        ))
    }

    /// Detects a running master that is not Ready, and whose Service does not publish unready pods.
    pub fn diagnose_unpublished_master(&self) -> Option<Diagnosis> {
        let (master, service) = (self.master?, self.get_service()?);
        if master.status.is_ready() || service.spec.publish_not_ready_addresses {
            return None;
        }
        // The barrier needs no name, and its master is not Ready before it opens.
        let waiter = self.snapshot.find_waiter(master.name());
        if waiter.is_some_and(|waiter| waiter.state.has_barrier() && !waiter.has_passed()) {
            return None;
        }
        let since = self.get_master_start_time()?;
        let description = describe_master(master);
        if !self.snapshot.is_stalled_since(since) {
            return Some(Diagnosis::starting(format!(
                "{description} is not Ready yet"
            )));
        }
        if !self.has_blocked_waiter() && !self.has_waiter_in_unknown_state() {
            return None;
        }
        let name = service.name();
        let detail = master
            .status
            .find_condition("Ready")
            .map_or("", |ready| &ready.message);
        let diagnosis = Diagnosis::new(
            Cause::MasterNotPublished,
            format!("the Service {name} does not publish {description}, which is not Ready"),
            format!("Set publishNotReadyAddresses: true on the Service {name}."),
        );
        Some(diagnosis.with_detail(detail))
    }
}

/// Checks the master's ingress and the worker's egress for TCP to the container port `port`. If
/// that is `None`, a rule for any TCP port allows the connection.
fn diagnose_blocked_port(
    snapshot: &Snapshot,
    worker: &Pod,
    master: &Pod,
    port: Option<i32>,
) -> Option<Diagnosis> {
    if worker.spec.host_network || master.spec.host_network {
        return None;
    }
    for (direction, selected_pod, peer_pod) in [
        (Direction::Ingress, master, worker),
        (Direction::Egress, worker, master),
    ] {
        let is_peer = |peer: &NetworkPolicyPeer| matches_peer(snapshot, peer, peer_pod);
        let is_port = |allowed: &NetworkPolicyPort| match (&allowed.port, port) {
            _ if get_protocol(allowed) != "TCP" => false,
            (Some(IntOrString::String(name)), Some(port)) => {
                master.find_named_port(name) == Some(port)
            }
            (_, Some(port)) => matches_port(allowed, port),
            (_, None) => true,
        };
        let Some(policies) =
            find_blocking_policies(snapshot, selected_pod, direction, is_peer, is_port)
        else {
            continue;
        };
        let port = port.map_or("its port".to_owned(), |port| format!("TCP port {port}"));
        return Some(Diagnosis::new(
            Cause::PortBlocked,
            format!(
                "the NetworkPolicy {policies} would drop connections from {} to the master's pod \
                 {} on {port}",
                worker.name(),
                master.name()
            ),
            format!("Add an {direction:?} rule that lets the job's pods reach each other."),
        ));
    }
    None
}

/// Checks the worker's egress for UDP to a DNS port.
fn diagnose_blocked_dns(snapshot: &Snapshot, worker: &Pod) -> Option<Diagnosis> {
    if worker.spec.host_network {
        return None;
    }
    // The DNS server's location is unknown, but it is outside the worker's namespace.
    let is_peer =
        |peer: &NetworkPolicyPeer| peer.ip_block.is_some() || peer.namespace_selector.is_some();
    let is_port = |allowed: &NetworkPolicyPort| {
        get_protocol(allowed) == "UDP" && DNS_PORTS.iter().any(|port| matches_port(allowed, *port))
    };
    let policies = find_blocking_policies(snapshot, worker, Direction::Egress, is_peer, is_port)?;
    Some(Diagnosis::new(
        Cause::DnsBlocked,
        format!(
            "the NetworkPolicy {policies} would drop the DNS queries of {}",
            worker.name()
        ),
        "Add an Egress rule for port 53, over UDP and TCP, to the cluster's DNS.",
    ))
}

/// The names of the policies that isolate `pod` in `direction`. Returns `None` if there are none,
/// or if one has a rule that matches both `is_peer` and `is_port`.
fn find_blocking_policies(
    snapshot: &Snapshot,
    pod: &Pod,
    direction: Direction,
    is_peer: impl Fn(&NetworkPolicyPeer) -> bool,
    is_port: impl Fn(&NetworkPolicyPort) -> bool,
) -> Option<String> {
    let allows = |rule: &Rule<'_>| {
        (rule.peers.is_empty() || rule.peers.iter().any(&is_peer))
            && (rule.ports.is_empty() || rule.ports.iter().any(&is_port))
    };
    let mut names = Vec::new();
    for policy in &snapshot.policies {
        if !is_pod_isolated(policy, pod, direction) {
            continue;
        }
        if list_rules(policy, direction).iter().any(allows) {
            return None;
        }
        names.push(policy.metadata.name.as_str());
    }
    names.truncate(MAX_POLICY_NAMES);
    (!names.is_empty()).then(|| names.join(" and "))
}

fn is_pod_isolated(policy: &NetworkPolicy, pod: &Pod, direction: Direction) -> bool {
    let types = policy.spec.policy_types.as_deref().unwrap_or_default();
    matches_selector(policy.spec.pod_selector.as_ref(), pod.labels())
        && types.contains(&format!("{direction:?}"))
}

fn list_rules(policy: &NetworkPolicy, direction: Direction) -> Vec<Rule<'_>> {
    let ingress = policy.spec.ingress.iter().flatten().map(|rule| Rule {
        peers: rule.from.as_deref().unwrap_or_default(),
        ports: rule.ports.as_deref().unwrap_or_default(),
    });
    let egress = policy.spec.egress.iter().flatten().map(|rule| Rule {
        peers: rule.to.as_deref().unwrap_or_default(),
        ports: rule.ports.as_deref().unwrap_or_default(),
    });
    match direction {
        Direction::Ingress => ingress.collect(),
        Direction::Egress => egress.collect(),
    }
}

/// An absent or invalid `selector` matches all labels.
fn matches_selector(selector: Option<&LabelSelector>, labels: &Labels) -> bool {
    let Some(selector) = selector else {
        return true;
    };
    // This runs for every pod and policy, and rejects most pairs without the clone below.
    if selector
        .match_labels
        .as_ref()
        .is_some_and(|expected| !has_labels(labels, expected))
    {
        return false;
    }
    Selector::try_from(selector.clone()).map_or(true, |selector| selector.matches(labels))
}

fn matches_peer(snapshot: &Snapshot, peer: &NetworkPolicyPeer, pod: &Pod) -> bool {
    if let Some(block) = &peer.ip_block {
        return match pod.status.pod_ip.parse() {
            Ok(ip) => is_in_block(block, ip),
            Err(_) => true,
        };
    }
    // Of a namespace's labels, only this one is known.
    let mut namespaces = peer.namespace_selector.clone().unwrap_or_default();
    if let Some(labels) = &mut namespaces.match_labels {
        labels.retain(|key, _| key == NAMESPACE_NAME_LABEL);
    }
    if let Some(expressions) = &mut namespaces.match_expressions {
        expressions.retain(|expression| expression.key == NAMESPACE_NAME_LABEL);
    }
    let known = Labels::from([(NAMESPACE_NAME_LABEL.to_owned(), snapshot.namespace.clone())]);
    matches_selector(Some(&namespaces), &known)
        && matches_selector(peer.pod_selector.as_ref(), pod.labels())
}

fn is_in_block(block: &IPBlock, ip: IpAddr) -> bool {
    let contains_ip = |cidr: &String| {
        cidr.parse()
            .is_ok_and(|net: ipnet::IpNet| net.contains(&ip))
    };
    contains_ip(&block.cidr) && !block.except.iter().flatten().any(contains_ip)
}

fn get_protocol(allowed: &NetworkPolicyPort) -> &str {
    allowed.protocol.as_deref().unwrap_or("TCP")
}

/// A named port is assumed to match.
fn matches_port(allowed: &NetworkPolicyPort, port: i32) -> bool {
    match allowed.port {
        Some(IntOrString::Int(first)) => {
            (first..=allowed.end_port.unwrap_or(first)).contains(&port)
        }
        Some(IntOrString::String(_)) | None => true,
    }
}
