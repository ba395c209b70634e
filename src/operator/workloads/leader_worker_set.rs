//! Reads the labels and annotations of a LeaderWorkerSet's pods. Each of its groups is a separate
//! job, whose master is the leader.

use super::system::{Attempt, PodContext, Workload, WorkloadSystem, parse_ordinal};
use crate::operator::k8s::pod::Pod;

const WORKER_INDEX: &str = "leaderworkerset.sigs.k8s.io/worker-index";
const LEADER_NAME: &str = "leaderworkerset.sigs.k8s.io/leader-name";
/// `HOST.SUBDOMAIN.NAMESPACE`, on workers.
const LEADER_ADDRESS: &str = "leaderworkerset.sigs.k8s.io/leader-address";
const SUBDOMAIN_POLICY: &str = "leaderworkerset.sigs.k8s.io/subdomainPolicy";
const LEADER_READY_REASON: &str =
    "with the startupPolicy LeaderReady, the workers are made only once their leader is Ready";

pub const SYSTEM: WorkloadSystem = WorkloadSystem {
    marker_key: "leaderworkerset.sigs.k8s.io/name",
    // The longest chain is a worker's with `groupIdentity: Hash`: its StatefulSet, the leader's
    // pod, a ReplicaSet, a Deployment and the set.
    owner_depth: 5,
    read_workload,
    get_attempt,
};

/// Workers are created after their leader and deleted with it, so the current leader is always
/// theirs.
fn get_attempt(pod: &Pod) -> Option<Attempt> {
    let (leader, _) = find_leader(pod)?;
    Some(Attempt {
        ends_with_master: true,
        ..Attempt::from_keys(pod, "LeaderWorkerSet", leader, &[])
    })
}

/// Returns the hostname and subdomain of the pod's leader.
///
/// With `groupIdentity: Hash`, the leader's pod name is generated, and differs from its hostname.
/// The set's webhook assigns that hostname, and the API server then reinvokes ours.
fn find_leader(pod: &Pod) -> Option<(&str, &str)> {
    if let Some(address) = pod.annotation(LEADER_ADDRESS) {
        let mut labels = address.split('.');
        return labels.next().zip(labels.next());
    }
    let hostname = pod
        .get_annotation_or_label(LEADER_NAME)
        .unwrap_or(pod.hostname());
    let subdomain = match pod.annotation(SUBDOMAIN_POLICY) {
        Some("UniquePerReplica") => hostname,
        _ => &pod.spec.subdomain,
    };
    (!hostname.is_empty()).then_some((hostname, subdomain))
}

/// The set's webhook may add the `LWS_*` variables, a worker's index and a leader's subdomain after
/// ours has run, so they are derived here and not read.
fn read_workload(context: &PodContext<'_>) -> Workload {
    let pod = context.pod;
    let is_leader = context.get_number(WORKER_INDEX) == Some(0);
    let has_known_leader = is_leader
        || pod.has_annotation_or_label(LEADER_NAME)
        || pod.has_annotation_or_label(LEADER_ADDRESS);
    let leader = find_leader(pod).filter(|_| has_known_leader);
    let rank = if is_leader {
        Some(0)
    } else {
        parse_ordinal(pod.name())
    };
    let size = context.get_number("leaderworkerset.sigs.k8s.io/size");
    let address = leader.map(|(host, subdomain)| format!("{host}.{subdomain}.{}", pod.namespace()));
    let expected_variables = [
        ("LWS_LEADER_ADDRESS", address),
        ("LWS_WORKER_INDEX", rank.map(|rank| rank.to_string())),
        ("LWS_GROUP_SIZE", size.map(|size| size.to_string())),
    ];
    let mut owners = context.owners.iter();
    let set = owners.find(|owner| owner.reference.kind == "LeaderWorkerSet");
    Workload {
        expected_variables: expected_variables
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect(),
        master: leader.and_then(|(host, subdomain)| context.build_fqdn(host, subdomain)),
        is_master: is_leader,
        // A leader that has no hostname yet is injected at the reinvocation.
        is_auxiliary: is_leader && leader.is_none(),
        ordered_start_reason: set
            .and_then(|set| set.object.as_deref())
            .filter(|set| set["spec"]["startupPolicy"] == "LeaderReady")
            .and(Some(LEADER_READY_REASON)),
        index: rank.map(|rank| rank.saturating_sub(1)),
        rank,
        size,
        ..Workload::default()
    }
}
