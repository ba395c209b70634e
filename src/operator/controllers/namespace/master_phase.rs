//! Determines the [`MasterPhase`] of a group: whether its master is starting, has started, or has
//! ended for good. It reads the master's pods and their owners' statuses, and does no I/O.
//! `master_status` adapts the result to each pod and writes it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::view::{AddressTarget, NamespaceView, get_owner_reference};
use crate::common::master_status::{MasterPhase, MasterStatus};
use crate::operator::api::rendezvous::Reference;
use crate::operator::controllers::queue::RequeueDeadline;
use crate::operator::k8s::formats::parse_indexes;
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::group::Group;
use crate::operator::model::master::{MasterPods, MasterState};
use crate::operator::model::pod_state::PodState;

/// After a master has ended, its workers keep waiting for this long, so that the job's controller
/// can restart the job and create a new master.
pub const RESTART_GRACE_PERIOD: SignedDuration = SignedDuration::from_secs(15);
/// The fields that show that the owner of a failed pod will not replace it.
pub const OWNER_FAILURE_FIELDS: [&str; 2] = ["status.conditions", "status.failedIndexes"];
/// The fields that show how an index of a Job ended, even after its pod is deleted.
pub const JOB_INDEX_FIELDS: [&str; 2] = ["status.completedIndexes", "status.failedIndexes"];
/// The limit of an Indexed Job. Anyone can write a pod's index.
const MAX_INDEX: i32 = 100_000;

/// The state of one group's master.
#[derive(Default)]
pub struct GroupMaster<'a> {
    /// The status for a pod that needs only the master's address.
    pub status: MasterStatus,
    /// The master's pod, if `status.phase` is `Started`.
    pub reachable_pod: Option<&'a PodState>,
    /// The master's pod, if it is live and its trainer has not started.
    pub unstarted_pod: Option<&'a PodState>,
    /// The pods that the Service selects, if the address names a Service.
    pub selected_pods: Vec<&'a PodState>,
}

impl<'a> GroupMaster<'a> {
    /// Returns `None` if a Service has not been read yet. `worker` is the newest pod of `group`
    /// that needs a status.
    pub fn from_view(
        view: &'a NamespaceView,
        group: &Group,
        worker: &PodState,
        deadline: &mut RequeueDeadline,
    ) -> Option<Self> {
        let mut result = Self::default();
        let (master, cluster_ips) = match view.find_address_target(worker) {
            AddressTarget::Unknown => return None,
            AddressTarget::External => {
                result.status.phase = MasterPhase::Untraceable;
                return Some(result);
            }
            AddressTarget::Pods(pods) => (pods, Vec::new()),
            AddressTarget::Service { pods, cluster_ips } => {
                result.selected_pods = pods.pods().collect();
                (pods, cluster_ips)
            }
        };
        let is_peer_worker = |pod: &&PodState| {
            let is_worker = pod.is_live() && pod.is_worker() && !pod.record.may_be_master;
            is_worker && pod.record.master == worker.record.master
        };
        if master.live_pods().count() > 1 || result.selected_pods.iter().any(is_peer_worker) {
            result.status.phase = MasterPhase::Untraceable;
        } else if let Some((phase, since)) = find_final_phase(view, group, &master, worker) {
            result.status.phase = apply_grace_period(phase, since, view.now, deadline);
        } else if let Some(pod) = master.get_reachable_pod() {
            result.status = build_started_status(pod, cluster_ips);
            result.reachable_pod = Some(pod);
        }
        result.unstarted_pod = master.live_pods().find(|pod| !pod.has_started_trainer);
        // Behind a cluster IP, a lost pod is not in DNS and accepts no connection.
        let has_cluster_ip = result.status.pod_ip.is_some();
        result.status.has_previous_master = master.earlier.iter().any(|pod| {
            view.publishes_earlier_master(worker, pod) && !(has_cluster_ip && pod.is_lost())
        });
        result.status.skips_wait = match result.status.phase {
            // The master's name is published only after its workers have started.
            MasterPhase::Started(_) => result.awaits_workers() && view.hides_unready_pods(worker),
            MasterPhase::Failed => {
                worker.record.has_independent_index && find_master_job(worker).is_some()
            }
            _ => false,
        };
        Some(result)
    }

    /// Whether the master's init container or hook may be waiting for the workers' trainers.
    pub fn awaits_workers(&self) -> bool {
        self.unstarted_pod
            .is_some_and(|pod| pod.record.awaits_workers)
    }
}

/// With `cluster_ips`, DNS returns those instead of the addresses of `master`.
fn build_started_status(master: &PodState, cluster_ips: Vec<IpAddr>) -> MasterStatus {
    if cluster_ips.is_empty() {
        return MasterPhase::Started(master.ips.clone()).into();
    }
    MasterStatus {
        pod_ip: master.ips.first().copied(),
        ..MasterPhase::Started(cluster_ips).into()
    }
}

/// `Succeeded` or `Failed`, and the start of its [`RESTART_GRACE_PERIOD`] if it has one.
type FinalPhase = (MasterPhase, Option<Timestamp>);

/// Returns `None` unless the master of `worker` has ended and will not be replaced.
fn find_final_phase(
    view: &NamespaceView,
    group: &Group,
    master: &MasterPods<'_>,
    worker: &PodState,
) -> Option<FinalPhase> {
    if let Some(time) = master.live_pods().find_map(|pod| pod.trainer_failure_time) {
        return Some((MasterPhase::Failed, Some(time)));
    }
    if let MasterState::Finished(pod) = master.get_state()
        && master.get_reachable_pod().is_none()
    {
        return classify_ended_master(view, group, pod, worker);
    }
    if master.pods().next().is_some() {
        return None;
    }
    // The master's pod has been deleted, or has not been created yet.
    let job = view.get_object(&find_master_job(worker)?)?;
    if has_index(job, "completedIndexes", 0) {
        return Some((MasterPhase::Succeeded, None));
    }
    has_index(job, "failedIndexes", 0).then_some((MasterPhase::Failed, None))
}

/// Returns `None` if the ended pod `master` belongs to an earlier job, or may still be replaced.
fn classify_ended_master(
    view: &NamespaceView,
    group: &Group,
    master: &PodState,
    worker: &PodState,
) -> Option<FinalPhase> {
    let is_same_attempt = master.attempt.is_some() && master.attempt == worker.attempt;
    let failure_time = master.failure.as_ref().map(|failure| failure.time);
    let end_time = failure_time.unwrap_or(master.finished);
    let is_other_job = !is_same_attempt && master.owner.is_some() && master.owner != worker.owner;
    if is_other_job && group.pods().all(|pod| pod.created > end_time) {
        return None;
    }
    if master.has_succeeded_undisturbed() {
        let may_be_earlier_run = !is_same_attempt && master.finished < worker.created;
        let grace_start = may_be_earlier_run.then_some(worker.created);
        return Some((MasterPhase::Succeeded, grace_start));
    }
    (master.phase == Phase::Failed && !may_be_replaced(view, master))
        .then(|| (MasterPhase::Failed, failure_time.max(Some(worker.created))))
}

/// Returns `Starting` instead of `phase` until [`RESTART_GRACE_PERIOD`] after `grace_start`.
fn apply_grace_period(
    phase: MasterPhase,
    grace_start: Option<Timestamp>,
    now: Timestamp,
    deadline: &mut RequeueDeadline,
) -> MasterPhase {
    let grace_end = grace_start.map(|start| start.checked_add(RESTART_GRACE_PERIOD));
    match grace_end.map(|end| end.unwrap_or(Timestamp::MAX)) {
        Some(end) if now < end => {
            deadline.advance_to(end);
            MasterPhase::Starting
        }
        _ => phase,
    }
}

/// Whether the failed `pod` has an owner whose status does not rule out a replacement.
fn may_be_replaced(view: &NamespaceView, pod: &PodState) -> bool {
    let Some(reference) = get_owner_reference(pod) else {
        return false;
    };
    let Some(owner) = view.get_object(&reference) else {
        return true;
    };
    let conditions = owner["status"]["conditions"].as_array();
    let is_failed =
        |condition: &Value| condition["type"] == "Failed" && condition["status"] == "True";
    let has_failed_index = pod
        .index
        .is_some_and(|index| has_index(owner, "failedIndexes", index));
    !has_failed_index && !conditions.into_iter().flatten().any(is_failed)
}

/// Whether the list of indexes in `status_field` of `job` contains `index`.
fn has_index(job: &Value, status_field: &str, index: i32) -> bool {
    let indexes = job["status"][status_field].as_str().unwrap_or_default();
    parse_indexes(indexes, index.clamp(0, MAX_INDEX) + 1).contains(&index)
}

/// Returns the Job that owns `pod`, if the pod's master is index 0 of that Job.
pub fn find_master_job(pod: &PodState) -> Option<Reference> {
    let owner = get_owner_reference(pod);
    let job = owner.filter(|owner| owner.kind == "Job" && pod.record.master_is_sibling)?;
    let host = pod.record.master.as_ref()?.split('.').next()?;
    (host.strip_suffix("-0") == Some(&job.name)).then_some(job)
}

/// Returns the Jobs of the pods with `max-restarts`, whose `status.failedIndexes` [`GroupOutcome`]
/// reads.
pub fn list_supervised_jobs(group: &Group) -> BTreeSet<Reference> {
    let supervised = group.pods().filter(|pod| pod.record.restarts_in_place);
    let owners = supervised.filter_map(|pod| get_owner_reference(pod));
    owners.filter(|owner| owner.kind == "Job").collect()
}

/// Whether a group with `max-restarts` has ended. Its waiters must learn that, or they would wait
/// for a rank that will never join, or run a trainer alone.
pub struct GroupOutcome {
    /// For each owner of a pod whose waiter saw the whole group succeed, when that pod finished.
    success_times: BTreeMap<Option<Reference>, Timestamp>,
    has_succeeded_pod: bool,
    /// A Job has exhausted `backoffLimitPerIndex` for a rank, and will not replace its pod.
    has_failed_index: bool,
}

impl GroupOutcome {
    pub fn from_group(view: &NamespaceView, group: &Group) -> Self {
        let has_failed_index = |job: &Reference| {
            view.get_object(job)
                .and_then(|job| job["status"]["failedIndexes"].as_str())
                .is_some_and(|indexes| !indexes.is_empty())
        };
        // If any rank can't restart in place, none is supervised.
        let is_supervised = group.pods().all(|pod| pod.record.restarts_in_place);
        Self {
            success_times: group
                .pods()
                .filter(|pod| is_supervised && pod.proves_group_success())
                .map(|pod| (get_owner_reference(pod), pod.finished))
                .collect(),
            has_succeeded_pod: group.pods().any(|pod| pod.phase == Phase::Succeeded),
            has_failed_index: list_supervised_jobs(group).iter().any(has_failed_index),
        }
    }

    /// Returns the phase that replaces `master_phase` for `pod`, if any does.
    ///
    /// On `Succeeded` the waiter exits with code 0 without running its trainer. So that requires a
    /// succeeded pod of the same run, and not one of an earlier stage or one that ran unsupervised.
    pub fn get_phase_override(
        &self,
        pod: &PodState,
        master_phase: &MasterPhase,
    ) -> Option<MasterPhase> {
        if !pod.record.restarts_in_place {
            return None;
        }
        if self.success_times.contains_key(&get_owner_reference(pod))
            || self.success_times.values().any(|time| pod.created < *time)
        {
            return Some(MasterPhase::Succeeded);
        }
        if *master_phase == MasterPhase::Succeeded {
            let is_from_job_status = find_master_job(pod).is_some() && !self.has_succeeded_pod;
            return Some(if is_from_job_status {
                MasterPhase::Succeeded
            } else {
                MasterPhase::Failed
            });
        }
        self.has_failed_index.then_some(MasterPhase::Failed)
    }
}
