//! Resolves a master's address to pods, and selects the one that is the master of a given attempt.
//!
//! It reads only [`Groups`]. Admission, the controllers and the diagnosis all call
//! [`resolve_master`], so that they agree on which pod is the master.

use std::net::IpAddr;
use std::sync::Arc;

use super::address::Address;
use super::group::{Group, Groups};
use super::pod_state::PodState;
use crate::operator::k8s::pod::Labels;
use crate::operator::workloads::system::{Attempt, are_different_attempts};

/// Returns the pods that `address` refers to, partitioned from the point of view of `attempt`.
///
/// `service_selector` is the selector of the Service that `address` names, if the caller knows of
/// one. Without it, the result has the pods whose own DNS name or IP address is `address`.
pub fn resolve_master<'a>(
    groups: &'a Groups,
    address: &Address,
    service_selector: Option<&Labels>,
    attempt: Option<&Attempt>,
) -> MasterPods<'a> {
    let pods = match service_selector {
        Some(selector) => groups.find_pods_by_selector(selector),
        None => groups.find_pods_by_address(address),
    };
    MasterPods::from_pods(pods, attempt)
}

/// The pods that a master's address refers to.
#[derive(Default)]
pub struct MasterPods<'a> {
    /// The pods of the given attempt that are not being deleted. They may have ended.
    pub current: Vec<&'a PodState>,
    /// The pods of other attempts, and the pods that are being deleted.
    pub earlier: Vec<&'a PodState>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MasterState<'a> {
    Absent,
    Starting(&'a PodState),
    Running(&'a PodState),
    /// The pod has ended, and has no replacement.
    Finished(&'a PodState),
}

impl<'a> MasterPods<'a> {
    pub fn from_pods(
        pods: impl IntoIterator<Item = &'a PodState>,
        attempt: Option<&Attempt>,
    ) -> Self {
        let (current, earlier) = pods.into_iter().partition(|pod| {
            !pod.deleting && !are_different_attempts(pod.attempt.as_ref(), attempt)
        });
        Self { current, earlier }
    }

    /// Iterates over the current pods, and then over the earlier ones.
    pub fn pods(&self) -> impl Iterator<Item = &'a PodState> {
        self.current.iter().chain(&self.earlier).copied()
    }

    /// Iterates over the current pods that have not ended.
    pub fn live_pods(&self) -> impl Iterator<Item = &'a PodState> {
        self.current.iter().copied().filter(|pod| pod.is_live())
    }

    /// Iterates over the earlier pods that have not ended, whose addresses DNS may still return.
    fn running_earlier_pods(&self) -> impl Iterator<Item = &'a PodState> {
        self.earlier.iter().copied().filter(|pod| !pod.has_ended())
    }

    /// Whether an earlier master is still running.
    pub fn has_earlier(&self) -> bool {
        self.running_earlier_pods().next().is_some()
    }

    /// Returns the only live pod, if its node is not lost and it has an IP address of its own. With
    /// `hostNetwork`, an earlier master that is still running can have the same address.
    pub fn get_reachable_pod(&self) -> Option<&'a PodState> {
        let mut live_pods = self.live_pods();
        let (Some(pod), None) = (live_pods.next(), live_pods.next()) else {
            return None;
        };
        let is_shared = |ip| {
            self.running_earlier_pods()
                .any(|other| other.ips.contains(ip))
        };
        let has_own_ip = !pod.ips.is_empty() && !pod.ips.iter().any(is_shared);
        (has_own_ip && !pod.is_lost()).then_some(pod)
    }

    /// Returns the pod that is likeliest to be the master. That is an earlier pod if there is no
    /// current one, or if only the current one is a worker.
    pub fn get_likeliest_pod(&self) -> Option<&'a PodState> {
        let current = select_likeliest_pod(&self.current);
        let earlier = select_likeliest_pod(&self.earlier);
        earlier
            .filter(|pod| current.is_none_or(PodState::is_worker) && !pod.is_worker())
            .or(current)
            .or(earlier)
    }

    /// Returns the state of the current attempt's master.
    pub fn get_state(&self) -> MasterState<'a> {
        let Some(pod) = select_likeliest_pod(&self.current) else {
            return MasterState::Absent;
        };
        // A waiting worker that the Service also selects is not the master. But admission can't
        // always read the Service, so the only pod that it selects may be an unmarked master.
        if pod.awaits_master() && self.live_pods().count() > 1 {
            MasterState::Absent
        } else if pod.has_ended() {
            MasterState::Finished(pod)
        } else if pod.is_running() && !pod.is_lost() {
            MasterState::Running(pod)
        } else {
            MasterState::Starting(pod)
        }
    }
}

/// Ranks `pods` by role, then by progress, then by creation time, and returns the highest.
fn select_likeliest_pod<'a>(pods: &[&'a PodState]) -> Option<&'a PodState> {
    pods.iter().copied().max_by_key(|pod| {
        let role = (pod.is_live() && !pod.is_worker(), pod.record.is_master);
        let progress = (
            pod.is_live(),
            !pod.awaits_master(),
            pod.is_running(),
            pod.is_ready,
        );
        (role, progress, !pod.is_worker(), pod.created)
    })
}

/// The state of a new pod's master and group, at the time of its admission.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MasterSnapshot {
    /// An earlier master is still running.
    pub has_earlier_master: bool,
    /// A pod of this attempt is marked as the master, and its trainer has started.
    pub has_started: bool,
    /// The IP addresses of the pod that has the master's DNS name. Empty unless its trainer has
    /// started and no earlier master is running.
    pub addresses: Vec<IpAddr>,
    /// Some pod of this attempt will never join a barrier.
    pub barrier_is_off: bool,
}

impl MasterSnapshot {
    /// Builds the snapshot for a pod of `attempt` whose master has `address`. `is_node_lost` says
    /// whether a pod's Node is NotReady.
    pub fn from_groups(
        groups: &Groups,
        address: &str,
        attempt: Option<&Attempt>,
        is_node_lost: impl Fn(&PodState) -> bool,
    ) -> Self {
        // If `address` names a Service, only the injection records identify the master here.
        let marked_pods = groups
            .find_by_master(address)
            .flat_map(Group::marked_masters);
        let marked = MasterPods::from_pods(marked_pods.map(Arc::as_ref), attempt);
        let resolved = resolve_master(groups, &Address::parse(address), None, attempt);
        let has_earlier_master = marked.has_earlier() || resolved.has_earlier();
        let has_started =
            |pod: &&PodState| !has_earlier_master && pod.has_started_trainer && !is_node_lost(pod);
        let blocks_barrier = |group: &Group| {
            let group_attempt = group.key.attempt.as_ref();
            if group_attempt == attempt {
                group.past_barrier_count + group.barrier_absent_count > 0
            } else {
                group.past_barrier_count > 0 && !are_different_attempts(group_attempt, attempt)
            }
        };
        let started_pod = resolved.get_reachable_pod().filter(has_started);
        Self {
            has_earlier_master,
            has_started: marked.get_reachable_pod().filter(has_started).is_some(),
            addresses: started_pod.map(|pod| pod.ips.clone()).unwrap_or_default(),
            barrier_is_off: groups.find_by_master(address).any(blocks_barrier),
        }
    }
}
