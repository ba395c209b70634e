//! Computes the [`MasterStatus`] of each pod whose waiter reads one, and writes it to the pod's
//! annotation. The waiter reads that through a downward API volume.
//!
//! The status combines the master's phase from `master_phase`, whether the group's barrier can
//! still open, and a renewal count that keeps the status from expiring.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::lost_pods::list_evicted_addresses;
use super::master_phase::{GroupMaster, GroupOutcome};
use super::view::{NamespaceView, get_owner_reference};
use crate::common::master_status::{MasterPhase, MasterStatus, compute_renewal};
use crate::operator::controllers::cluster::Cluster;
use crate::operator::controllers::pod_writes::{AnnotationUpdate, patch_annotations};
use crate::operator::controllers::queue::RequeueDeadline;
use crate::operator::k8s::names::MASTER_STATUS;
use crate::operator::model::group::{Group, GroupKey};
use crate::operator::model::pod_state::PodState;
use crate::operator::model::progress::Progress;

/// The desired number of pods of a StatefulSet and of a Job.
pub const OWNER_SIZE_FIELDS: [&str; 2] = ["spec.replicas", "spec.completions"];
/// A barrier is cancelled only after it has been unable to open for this long. When it opens, or
/// when its job restarts, the pods' updates arrive one by one, which looks the same for a moment.
const BARRIER_CANCEL_DELAY: SignedDuration = SignedDuration::from_secs(3);
const REVISION_LABEL: &str = "controller-revision-hash";

/// A pod, and the status to write to it.
pub type StatusUpdate = (Arc<PodState>, MasterStatus);

/// Whether the waiter of `pod` reads its current status, and would start the trainer because of it.
pub fn has_releasing_status(pod: &PodState) -> bool {
    pod.reads_master_status()
        && pod.parse_master_status().is_some_and(|status| {
            status.is_barrier_cancelled || matches!(status.phase, MasterPhase::Started(_))
        })
}

/// Whether the status of `pod` must be kept up to date. That of an unscheduled pod may change
/// again before the waiter starts, so it is only corrected if it would start the trainer.
pub fn needs_master_status(pod: &PodState) -> bool {
    match pod.progress {
        Progress::Unscheduled | Progress::WaitingForGang => has_releasing_status(pod),
        _ => pod.reads_master_status(),
    }
}

/// Whether `status` withdraws the master's addresses or the barrier's cancellation from `pod`.
pub fn is_revocation(pod: &PodState, status: &MasterStatus) -> bool {
    pod.parse_master_status().is_some_and(|current| {
        let has_started = matches!(current.phase, MasterPhase::Started(_));
        (has_started && current.phase != status.phase)
            || (current.is_barrier_cancelled && !status.is_barrier_cancelled)
    })
}

pub async fn patch_master_statuses(
    cluster: &Cluster,
    namespace: &str,
    updates: Vec<StatusUpdate>,
) -> Result<(), String> {
    let annotations = updates
        .into_iter()
        .map(|(pod, status)| AnnotationUpdate::new(&pod, MASTER_STATUS, Some(status)));
    patch_annotations(cluster, namespace, Vec::from_iter(annotations)).await
}

/// Returns the statuses that differ from the pods' annotations, and advances `deadline` to the next
/// renewal or timeout. It does no I/O.
pub fn plan_master_statuses(
    view: &NamespaceView,
    barriers: &mut BarrierTracker,
    deadline: &mut RequeueDeadline,
) -> Vec<StatusUpdate> {
    barriers.start_reconcile();
    let mut updates = Vec::new();
    for group in view.groups.iter() {
        let readers = Vec::from_iter(group.pods().filter(|pod| needs_master_status(pod)));
        let newest = readers.iter().max_by_key(|pod| pod.created);
        let Some(master) =
            newest.and_then(|pod| GroupMaster::from_view(view, group, pod, deadline))
        else {
            continue;
        };
        let barrier = if readers.iter().any(|pod| pod.needs_barrier()) {
            barriers.update_state(view, group, master.reachable_pod, deadline)
        } else {
            BarrierState::CanOpen
        };
        let outcome = GroupOutcome::from_group(view, group);
        for pod in readers {
            let current = pod.parse_master_status();
            let mut status = build_pod_status(pod, current.as_ref(), &master, barrier);
            if let Some(phase) = outcome.get_phase_override(pod, &master.status.phase) {
                (status.phase, status.is_barrier_cancelled) = (phase, false);
            }
            status.skips_barrier = match &current {
                Some(current) if pod.has_passed_waiter() => current.skips_barrier,
                _ => status.is_barrier_cancelled && pod.record.restarts_in_place,
            };
            if pod.record.is_master && pod.needs_barrier() {
                let previous = current
                    .as_ref()
                    .map_or(&[][..], |current| &current.evicted_addresses);
                status.evicted_addresses = list_evicted_addresses(view, group, previous);
            }
            status.renewal_count = compute_renewal_count(pod, &status, view.now, deadline)
                .unwrap_or(current.as_ref().map_or(0, |current| current.renewal_count));
            if current.as_ref() != Some(&status) {
                updates.push((Arc::clone(pod), status));
            }
        }
    }
    updates
}

/// Adapts the group's status to `pod`, whose annotation is `current`.
fn build_pod_status(
    pod: &PodState,
    current: Option<&MasterStatus>,
    master: &GroupMaster<'_>,
    barrier: BarrierState,
) -> MasterStatus {
    let is_this_pod = |selected: &&PodState| selected.uid == pod.uid;
    if pod.record.may_be_master && master.selected_pods.iter().any(is_this_pod) {
        return MasterPhase::ThisPod.into();
    }
    let is_master_outdated = master
        .unstarted_pod
        .is_some_and(|master| has_newer_revision(pod, master));
    if is_master_outdated && !pod.has_passed_waiter() {
        return MasterPhase::Outdated.into();
    }
    let is_barrier_cancelled = match barrier {
        _ if !pod.has_barrier() => false,
        BarrierState::CanOpen if pod.needs_barrier() => false,
        BarrierState::Cancelled if pod.needs_barrier() => true,
        _ => current.is_some_and(|current| current.is_barrier_cancelled),
    };
    // At a barrier, the master's trainer starts only after the workers have joined. A pod that has
    // passed its waiter needs only the address.
    let joins_barrier = pod.has_barrier() && !is_barrier_cancelled;
    let requires_started_trainer = pod.record.awaits_start
        && !pod.has_passed_waiter()
        && !joins_barrier
        && !master.awaits_workers();
    let status = match master.reachable_pod {
        Some(master) if requires_started_trainer && !master.has_started_trainer => {
            MasterPhase::Starting.into()
        }
        _ => master.status.clone(),
    };
    // Any other pod sends no DNS query anyway, so `has_previous_master` would only cost a write.
    let may_query_dns = pod.record.is_master || matches!(status.phase, MasterPhase::Started(_));
    let restart_time = pod.waiter_restart_time.filter(|_| !pod.has_passed_waiter());
    MasterStatus {
        has_previous_master: master.status.has_previous_master && may_query_dns,
        skips_wait: status.skips_wait && !joins_barrier && !pod.record.restarts_in_place,
        is_barrier_cancelled,
        run_id: restart_time
            .map(Timestamp::as_second)
            .or(current.and_then(|current| current.run_id)),
        ..status
    }
}

/// Whether `pod` has a later revision of the StatefulSet that also owns `master`.
fn has_newer_revision(pod: &PodState, master: &PodState) -> bool {
    pod.owner == master.owner
        && pod.created > master.created
        && pod.labels.get(REVISION_LABEL) != master.labels.get(REVISION_LABEL)
}

/// Returns the renewal count for the time that `pod` has waited, and advances `deadline` to the
/// next renewal. Each renewal is a write, so it returns `None` if `status` may expire harmlessly.
fn compute_renewal_count(
    pod: &PodState,
    status: &MasterStatus,
    now: Timestamp,
    deadline: &mut RequeueDeadline,
) -> Option<u32> {
    let must_not_expire = match status.phase {
        MasterPhase::Failed if pod.record.restarts_in_place => true,
        // Otherwise the waiter would query DNS, which would cache the address of a lost master.
        MasterPhase::Starting if pod.is_waiting_for_group() => true,
        // A partition can heal at any time, and a master ignores an expired list.
        _ if !status.evicted_addresses.is_empty() => true,
        _ if pod.has_passed_waiter() => status.has_previous_master,
        MasterPhase::Succeeded | MasterPhase::Outdated | MasterPhase::ThisPod => false,
        MasterPhase::Untraceable => pod.has_barrier(),
        MasterPhase::Starting | MasterPhase::Started(_) | MasterPhase::Failed => true,
    };
    let wait_start = pod.waiter_restart_time.or(pod.start_time);
    let wait_start = wait_start.filter(|_| must_not_expire)?;
    let waited = now.duration_since(wait_start).try_into();
    let (renewal_count, next_renewal) = compute_renewal(waited.unwrap_or_default());
    if let Ok(time) = wait_start.checked_add(next_renewal) {
        deadline.advance_to(time);
    }
    Some(renewal_count)
}

#[derive(Clone, Copy)]
enum BarrierState {
    CanOpen,
    /// It can't open now, but [`BARRIER_CANCEL_DELAY`] has not passed. Each pod keeps its value.
    Undecided,
    Cancelled,
}

/// Since when each group's barrier has been unable to open.
#[derive(Default)]
pub struct BarrierTracker {
    current: BTreeMap<GroupKey, Timestamp>,
    previous: BTreeMap<GroupKey, Timestamp>,
}

impl BarrierTracker {
    /// Drops the groups whose barrier was not blocked in the last reconcile.
    fn start_reconcile(&mut self) {
        self.previous = std::mem::take(&mut self.current);
    }

    fn update_state(
        &mut self,
        view: &NamespaceView,
        group: &Group,
        master: Option<&PodState>,
        deadline: &mut RequeueDeadline,
    ) -> BarrierState {
        if !is_barrier_blocked(view, group, master) {
            return BarrierState::CanOpen;
        }
        let blocked_since = self.previous.get(&group.key).copied().unwrap_or(view.now);
        self.current.insert(group.key.clone(), blocked_since);
        let cancel_time = blocked_since + BARRIER_CANCEL_DELAY;
        if view.now < cancel_time {
            deadline.advance_to(cancel_time);
            return BarrierState::Undecided;
        }
        BarrierState::Cancelled
    }
}

/// Whether some rank will never join the barrier of `group`.
fn is_barrier_blocked(view: &NamespaceView, group: &Group, master: Option<&PodState>) -> bool {
    let attempt = group.key.attempt.as_ref();
    let ends_with_master = attempt.is_some_and(|attempt| attempt.ends_with_master);
    let own_master = group.live_pods().find(|pod| pod.record.is_master);
    let is_current_attempt = |pod: &PodState| {
        !ends_with_master || own_master.is_some_and(|master| pod.created >= master.created)
    };
    let will_not_join = |pod: &PodState| {
        (pod.is_past_barrier() || pod.never_joins_barrier()) && is_current_attempt(pod)
    };
    // A job may consist of several workloads.
    let has_passed_elsewhere =
        |other: &Group| other.key != group.key && other.past_barrier_count > 0;
    master.is_some_and(|master| master.has_started_trainer && !master.has_barrier())
        || group
            .pods()
            .any(|pod| will_not_join(pod) || is_workload_resized(view, pod))
        || view
            .list_barrier_groups(group)
            .into_iter()
            .any(has_passed_elsewhere)
}

/// Whether the size of the pod's workload differs from the size at the pod's admission.
fn is_workload_resized(view: &NamespaceView, pod: &PodState) -> bool {
    let Some(expected) = pod.record.replicas.filter(|_| pod.is_live()) else {
        return false;
    };
    let Some(owner) = get_owner_reference(pod).and_then(|owner| view.get_object(&owner)) else {
        return false;
    };
    let spec = &owner["spec"];
    let size = spec["replicas"].as_u64().or(spec["completions"].as_u64());
    size.is_some_and(|size| size != u64::from(expected))
}

#[cfg(test)]
mod tests;
