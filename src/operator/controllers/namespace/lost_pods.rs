//! Decides which pods on NotReady nodes to force-delete. It reads a [`NamespaceView`] and the probes'
//! Events, and does no I/O; `lost_pod_writes` applies the result.
//!
//! Kubernetes keeps such a pod until its node returns, and most controllers do not replace it
//! before then. There are two cases, and both need the Node's own `Ready` condition:
//!
//! 1. A group with `max-restarts` waits for the pod, and the pod's waiter has stopped its trainer.
//! 2. The pod is an evicted master that has a replacement, and its DNS record blocks the workers.
//!
//! In case 1, a pod's status does not prove that its waiter still waits: the status stays unchanged
//! if its node loses the API server, or if the kubelet drops the Event that ends the wait. So the
//! deletion needs an Event from a probe that ran after all other conditions were met.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use humantime::format_duration;
use k8s_openapi::jiff::Timestamp;

use super::view::{AddressTarget, NamespaceView};
use crate::common::master_status::MAX_EVICTED_ADDRESSES;
use crate::common::supervision::{LONG_WAIT, MemberState};
use crate::operator::controllers::probe_events::ProbeEvent;
use crate::operator::controllers::queue::RequeueDeadline;
use crate::operator::k8s::objects::NodeReadiness;
use crate::operator::model::failure::FailureKind;
use crate::operator::model::group::Group;
use crate::operator::model::pod_state::PodState;

/// An older Event is ignored. This allows for its delivery, and for the offset of the node's clock.
const MAX_EVENT_AGE: Duration = Duration::from_secs(10);

pub type GetReadiness<'a> = &'a dyn Fn(&str) -> Option<NodeReadiness>;

/// The latest Event of each pod, by the pod's uid, unless it is older than [`MAX_EVENT_AGE`].
type RecentEvents<'a> = HashMap<&'a str, &'a ProbeEvent>;

pub struct ForceDeletion {
    pub pod: Arc<PodState>,
    /// For the Event and the pod's `DisruptionTarget` condition. Empty if the pod has it already.
    pub message: String,
}

/// A pod to delete, once its node has been NotReady for its force-delete delay.
struct Candidate<'a> {
    pod: &'a Arc<PodState>,
    reason: String,
    not_before: Timestamp,
    /// The latest time at which `reason` is known to have been true.
    observed_at: Timestamp,
}

/// Evidence that `member` waited for its group from `start` until at least `observed_at`.
struct GroupWait<'a> {
    member: &'a PodState,
    start: Timestamp,
    observed_at: Timestamp,
}

/// Returns the pods to delete now, and advances `deadline` to when another may become eligible.
pub fn select_force_deletions(
    view: &NamespaceView,
    get_readiness: GetReadiness<'_>,
    events: &[Arc<ProbeEvent>],
    deadline: &mut RequeueDeadline,
) -> Vec<ForceDeletion> {
    // For these pods, the previous reconcile was interrupted between its two writes.
    let interrupted = view.groups.pods().filter(|pod| pod.needs_force_deletion);
    let mut deletions = Vec::from_iter(interrupted.map(|pod| ForceDeletion {
        pod: Arc::clone(pod),
        message: String::new(),
    }));
    let mut selected_uids = HashSet::new();
    for candidate in list_candidates(view, get_readiness, events) {
        let Candidate { pod, reason, .. } = &candidate;
        let readiness = get_readiness(&pod.node_name);
        let Some(not_ready_since) = readiness.and_then(NodeReadiness::not_ready_since) else {
            continue;
        };
        let delay = pod.get_force_delete_delay().unwrap_or_default();
        let eligible_at = add_duration(not_ready_since, delay).max(candidate.not_before);
        if view.now < eligible_at {
            deadline.advance_to(eligible_at);
        } else if candidate.observed_at >= eligible_at && selected_uids.insert(pod.uid.clone()) {
            let message = format!(
                "deleted the pod {}: its node {} has been NotReady since {not_ready_since}, and {reason}",
                pod.name, pod.node_name
            );
            let pod = Arc::clone(pod);
            deletions.push(ForceDeletion { pod, message });
        }
    }
    deletions
}

fn list_candidates<'a>(
    view: &'a NamespaceView,
    get_readiness: GetReadiness<'_>,
    events: &[Arc<ProbeEvent>],
) -> Vec<Candidate<'a>> {
    let recent_events = index_recent_events(events, view.now);
    let mut candidates = Vec::new();
    for group in view.groups.iter() {
        if group.pods().any(|pod| pod.is_lost())
            && let Some(wait) = find_group_wait(view, group, get_readiness, &recent_events)
        {
            candidates.extend(select_awaited_members(group, &wait));
        }
    }
    if view.groups.pods().any(|pod| is_evicted_and_lost(pod)) {
        let groups = view.groups.iter();
        candidates.extend(groups.flat_map(|group| select_replaced_masters(view, group)));
    }
    candidates
}

fn index_recent_events(events: &[Arc<ProbeEvent>], now: Timestamp) -> RecentEvents<'_> {
    let mut recent = Vec::from_iter(events.iter().map(Arc::as_ref));
    recent.retain(|event| now <= add_duration(event.time, MAX_EVENT_AGE));
    recent.sort_by_key(|event| event.time);
    HashMap::from_iter(
        recent
            .into_iter()
            .map(|event| (event.pod_uid.as_str(), event)),
    )
}

/// Returns the latest evidence that a member on a Ready node waits for the barrier of `group`, or
/// `None` if there is none or such a member is training.
fn find_group_wait<'a>(
    view: &'a NamespaceView,
    group: &'a Group,
    get_readiness: GetReadiness<'_>,
    events: &RecentEvents<'_>,
) -> Option<GroupWait<'a>> {
    let (mut members, mut last_node_transition) = (Vec::new(), Timestamp::MIN);
    for pod in list_barrier_members(view, group) {
        // A pod that 0.3.0 injected has no stop timeout, and reports no wait.
        if pod.is_live() && pod.record.stop_timeout_seconds.is_some() {
            let readiness = get_readiness(&pod.node_name);
            if let Some(NodeReadiness::Ready(since) | NodeReadiness::NotReady(since)) = readiness {
                last_node_transition = since.max(last_node_transition);
            }
            if let Some(NodeReadiness::Ready(since)) = readiness {
                members.push((pod, since));
            }
        }
    }
    if members.iter().any(|(pod, _)| is_training(pod, events)) {
        return None;
    }
    // A pod that has never joined counts only if no member has. Otherwise it may be the replacement
    // of a pod that was evicted from a node which has lost nothing but the API server.
    if !members.iter().any(|(pod, _)| pod.has_passed_waiter()) {
        return find_initial_wait(&members, view.now);
    }
    let waits = members.into_iter().filter_map(|(member, _)| {
        let event = events.get(member.uid.as_str())?;
        Some(GroupWait {
            member,
            start: event.get_wait_start(view.now)?,
            observed_at: event.time,
        })
    });
    // An earlier Event may have been outweighed by a member whose node has since become NotReady.
    waits
        .filter(|wait| wait.observed_at >= last_node_transition)
        .max_by_key(|wait| (wait.observed_at, Reverse(wait.start)))
}

/// Whether our readiness probe shows that the trainer of `pod` runs, so that the group is intact.
/// A pod stays Ready for the first 15 to 20 s of a wait, but its Events show the wait after 5 s.
fn is_training(pod: &PodState, events: &RecentEvents<'_>) -> bool {
    let event = events.get(pod.uid.as_str());
    pod.record.has_group_readiness_probe
        && pod.has_passed_waiter()
        && !pod.is_waiting_for_group()
        && event.is_none_or(|event| event.status.state != MemberState::Waiting)
}

/// Returns the longest wait of a waiter that has not started its trainer yet. The kubelet runs only
/// its startup probe, so its status is the only evidence. Each of `members` is paired with the time
/// at which its node became Ready, for some seconds after which that status is stale.
fn find_initial_wait<'a>(
    members: &[(&'a PodState, Timestamp)],
    now: Timestamp,
) -> Option<GroupWait<'a>> {
    let waiting = members.iter().filter(|(pod, _)| pod.is_waiting_for_group());
    let waits = waiting.filter_map(|&(member, ready_since)| {
        Some(GroupWait {
            member,
            start: member.waiter_start_time?.max(ready_since),
            observed_at: now,
        })
    });
    waits.min_by_key(|wait| wait.start)
}

/// Returns the pods of `group` and of every other workload that shares its barrier.
fn list_barrier_members<'a>(view: &'a NamespaceView, group: &'a Group) -> Vec<&'a PodState> {
    let pods = view
        .list_barrier_groups(group)
        .into_iter()
        .flat_map(Group::pods);
    pods.map(Arc::as_ref).collect()
}

/// Case 1: returns the lost pods of `group` that a controller would replace.
fn select_awaited_members<'a>(group: &'a Group, wait: &GroupWait<'_>) -> Vec<Candidate<'a>> {
    let is_replaceable = |pod: &&Arc<PodState>| pod.get_force_delete_delay().is_some();
    let lost = group.pods().filter(|pod| pod.is_lost());
    let build_candidate = |pod: &'a Arc<PodState>| {
        // If the node was NotReady before the partition began, the pod's waiter started to stop
        // its trainer no earlier than the waiting member did.
        let stop_timeout = Duration::from_secs(pod.record.stop_timeout_seconds.unwrap_or(0));
        let required_wait = LONG_WAIT.max(stop_timeout);
        Candidate {
            pod,
            reason: format!(
                "the pod {} has waited for its group for at least {} (max-restarts)",
                wait.member.name,
                format_duration(required_wait)
            ),
            not_before: add_duration(wait.start, required_wait),
            observed_at: wait.observed_at,
        }
    };
    lost.filter(is_replaceable).map(build_candidate).collect()
}

/// Case 2: returns the evicted masters whose DNS records block a worker of `group`.
fn select_replaced_masters<'a>(view: &'a NamespaceView, group: &Group) -> Vec<Candidate<'a>> {
    let is_waiting_worker =
        |pod: &&Arc<PodState>| pod.is_worker() && !pod.is_lost() && pod.is_blocked_in_waiter();
    let Some(worker) = group.live_pods().find(is_waiting_worker) else {
        return Vec::new();
    };
    let master = match view.find_address_target(worker) {
        AddressTarget::Pods(pods) => pods,
        // With a cluster IP, DNS gives no pod's address.
        AddressTarget::Service { pods, cluster_ips } if cluster_ips.is_empty() => pods,
        _ => return Vec::new(),
    };
    let Some(replacement) = master.get_reachable_pod() else {
        return Vec::new();
    };
    let is_blocking = |pod: &&&PodState| {
        let is_in_dns = !pod.ips.is_empty() && view.publishes_earlier_master(worker, pod);
        is_evicted_and_lost(pod) && !pod.is_worker() && is_in_dns
    };
    let build_candidate = |pod: &&PodState| {
        Some(Candidate {
            pod: view.groups.get_pod(&pod.name)?,
            reason: format!(
                "Kubernetes has evicted it and replaced it with {}, but the pod {} waits because \
                 DNS still gives the old master's address",
                replacement.name, worker.name
            ),
            not_before: Timestamp::MIN,
            observed_at: view.now,
        })
    };
    let blocking = master.earlier.iter().filter(is_blocking);
    blocking.filter_map(build_candidate).collect()
}

fn is_evicted_and_lost(pod: &PodState) -> bool {
    let failure_kind = pod.failure.as_ref().map(|failure| failure.kind);
    pod.is_lost() && pod.deleting && failure_kind == Some(FailureKind::Disrupted)
}

/// `duration` may come from a pod's record, which anyone can write.
fn add_duration(time: Timestamp, duration: Duration) -> Timestamp {
    time.checked_add(duration).unwrap_or(Timestamp::MAX)
}

/// Returns the addresses that the barrier of `group` must reject, so that an evicted pod does not
/// rejoin when its partition heals. `previous` is the last result, which alone has force-deleted pods.
pub fn list_evicted_addresses(
    view: &NamespaceView,
    group: &Group,
    previous: &[IpAddr],
) -> Vec<IpAddr> {
    let members = list_barrier_members(view, group);
    let evicted = members
        .iter()
        .filter(|pod| pod.deleting && pod.node_lost_since.is_some());
    let mut addresses = previous.to_vec();
    addresses.extend(
        evicted
            .flat_map(|pod| &pod.ips)
            .filter(|ip| !previous.contains(ip)),
    );
    // A new member may reuse an address, and with `hostNetwork` members share one.
    if !addresses.is_empty() {
        let live_members = members.iter().filter(|pod| pod.is_live());
        let live_ips = HashSet::<_>::from_iter(live_members.flat_map(|pod| &pod.ips));
        addresses.retain(|ip| !live_ips.contains(ip));
    }
    if addresses.len() > MAX_EVICTED_ADDRESSES {
        // Choosing by order of arrival would change the result, and the master status, in every reconcile.
        addresses.sort_unstable();
        addresses.truncate(MAX_EVICTED_ADDRESSES);
    }
    addresses
}

/// Returns the injected pods whose `NODE_LOST` annotation is stale, each with its correct value.
pub fn select_annotation_updates<'a>(
    view: &'a NamespaceView,
    get_readiness: GetReadiness<'_>,
) -> Vec<(&'a Arc<PodState>, Option<Timestamp>)> {
    let pods = view.groups.pods().filter(|pod| {
        let is_affected = pod.node_lost_since.or(pod.node_lost_annotation).is_some();
        is_affected && pod.is_marked() && !pod.has_ended()
    });
    pods.filter_map(|pod| {
        let expected = get_readiness(&pod.node_name).and_then(NodeReadiness::not_ready_since);
        (expected != pod.node_lost_annotation).then_some((pod, expected))
    })
    .collect()
}

#[cfg(test)]
mod tests;
