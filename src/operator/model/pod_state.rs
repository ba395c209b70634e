//! Reduces a Pod to the fields that the operator's decisions read.
//!
//! The index stores only this. An update of the Pod that leaves its [`PodState`] equal triggers no
//! reconcile.

use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::Timestamp;

use super::failure::{Failure, FailureKind, get_operator_disruption};
use super::progress::{
    Progress, WaiterState, get_group_wait_start, get_waiter_restart_time, get_waiter_start_time,
    has_started_trainer,
};
use super::rank_settings::RankSettings;
use super::restarts::{ExitReport, GroupRestart};
use crate::common::master_status::MasterStatus;
use crate::common::supervision::{RankFailure, compute_fencing_delay};
use crate::operator::api::record::{InjectionRecord, MasterStatusWatch};
use crate::operator::k8s::names::{MASTER_STATUS, NODE_LOST, RECORD};
use crate::operator::k8s::objects::{build_owner_reference, find_controller};
use crate::operator::k8s::pod::{Labels, Pod};
use crate::operator::k8s::pod_status::{Phase, PodStatus};
use crate::operator::workloads::get_attempt;
use crate::operator::workloads::system::{Attempt, COMPLETION_INDEX};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodState {
    pub name: String,
    pub uid: String,
    pub created: Timestamp,
    pub labels: Labels,
    pub owner: Option<OwnerReference>,
    /// The completion index, in an Indexed Job.
    pub index: Option<i32>,
    pub rank_settings: RankSettings,
    pub gpus: u32,
    pub hostname: String,
    pub subdomain: String,
    /// One address per IP family. Empty while the pod's sandbox is being recreated.
    pub ips: Vec<IpAddr>,
    pub attempt: Option<Attempt>,
    /// The text of the annotation [`MASTER_STATUS`], which the pod's waiter reads.
    pub master_status: String,
    pub phase: Phase,
    pub progress: Progress,
    /// `status.startTime`: when the kubelet accepted the pod.
    pub start_time: Option<Timestamp>,
    /// When the waiter's container started, if it is running.
    pub waiter_start_time: Option<Timestamp>,
    /// The same, but only if this is not the container's first run.
    pub waiter_restart_time: Option<Timestamp>,
    /// Set while the waiter has stopped the trainer and waits for the group to restart.
    pub group_wait_since: Option<Timestamp>,
    /// The group's latest restart in place. Only a few pods of a group store it.
    pub last_restart: Option<Box<GroupRestart>>,
    pub exit_report: Option<Box<ExitReport>>,
    pub has_started_trainer: bool,
    /// When the trainer's container failed permanently. Another container may keep the pod running.
    pub trainer_failure_time: Option<Timestamp>,
    pub is_ready: bool,
    pub deleting: bool,
    /// The end of the grace period, if the pod is being deleted.
    pub deletion_deadline: Option<Timestamp>,
    /// Empty until the pod is scheduled.
    pub node_name: String,
    /// Since when the pod's node has been NotReady. See [`super::nodes`].
    pub node_lost_since: Option<Timestamp>,
    /// The value of the annotation [`NODE_LOST`].
    pub node_lost_annotation: Option<Timestamp>,
    /// The operator has set the pod's phase to `Failed`, and has not yet deleted it.
    pub needs_force_deletion: bool,
    /// The pod has our scheduling gate.
    pub gated: bool,
    pub waiter: WaiterState,
    pub record: InjectionRecord,
    /// When the last app container exited, or the Unix epoch if none has.
    pub finished: Timestamp,
    pub failure: Option<Failure>,
    /// Set if the pod has succeeded, but an Event may still show that the kubelet stopped it.
    pub unreported_stop: Option<FailureKind>,
    /// The spec and metadata of a live pod that admission did not mutate but perhaps should have.
    /// The namespace controller runs admission on it to find the reason.
    pub uninjected_pod: Option<Box<Pod>>,
}

impl PodState {
    pub fn from_pod(pod: &Pod) -> Self {
        Self::from_pod_and_record(pod, InjectionRecord::from_pod(pod).unwrap_or_default())
    }

    /// Uses `record` instead of the pod's own, which a pod with a hand-written waiter lacks.
    pub fn from_pod_and_record(pod: &Pod, record: InjectionRecord) -> Self {
        let trainer_failure = Failure::from_failed_trainer(pod, &record);
        Self {
            name: pod.name().to_owned(),
            uid: pod.uid().to_owned(),
            created: pod.creation_time(),
            labels: pod.labels().clone(),
            owner: find_controller(&pod.metadata).cloned(),
            index: pod
                .annotation(COMPLETION_INDEX)
                .and_then(|index| index.parse().ok()),
            rank_settings: RankSettings::from_pod(pod, &record),
            gpus: pod.count_gpus(),
            hostname: pod.hostname().to_owned(),
            subdomain: pod.spec.subdomain.clone(),
            ips: parse_pod_ips(&pod.status),
            attempt: get_attempt(pod),
            master_status: pod.annotation(MASTER_STATUS).unwrap_or_default().to_owned(),
            phase: pod.status.phase,
            progress: Progress::from_pod(pod, &record),
            start_time: pod.status.start_time.as_ref().map(|time| time.0),
            waiter_start_time: get_waiter_start_time(pod, &record),
            waiter_restart_time: get_waiter_restart_time(pod, &record),
            group_wait_since: get_group_wait_start(pod, &record),
            last_restart: GroupRestart::from_pod(pod).map(Box::new),
            exit_report: ExitReport::from_pod(pod, &record).map(Box::new),
            has_started_trainer: has_started_trainer(pod, &record),
            trainer_failure_time: trainer_failure.map(|failure| failure.time),
            is_ready: pod.status.is_ready(),
            deleting: pod.is_deleting(),
            deletion_deadline: pod.metadata.deletion_timestamp.as_ref().map(|time| time.0),
            node_name: pod.spec.node_name.clone(),
            node_lost_since: infer_node_loss(pod),
            node_lost_annotation: parse_node_lost_annotation(pod),
            needs_force_deletion: get_operator_disruption(pod).is_some()
                && pod.metadata.deletion_grace_period_seconds != Some(0),
            gated: pod.is_gated(),
            waiter: WaiterState::from_pod(pod, &record),
            record,
            finished: get_finish_time(&pod.status),
            failure: Failure::from_pod(pod),
            unreported_stop: Failure::get_unreported_stop_kind(pod),
            uninjected_pod: None,
        }
    }

    /// Like [`Self::from_pod`], but also sets `uninjected_pod` if the pod is live.
    pub fn from_uninjected_pod(mut pod: Pod) -> Self {
        let mut state = Self::from_pod(&pod);
        if state.is_live() {
            // These fields change often, and admission does not read them.
            pod.status = PodStatus::default();
            pod.metadata.resource_version = None;
            state.uninjected_pod = Some(Box::new(pod));
        }
        state
    }

    pub fn to_reference(&self) -> OwnerReference {
        build_owner_reference("v1", "Pod", &self.name, &self.uid)
    }

    pub fn is_owned_by(&self, uid: &str) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.uid == uid)
    }

    /// Whether admission has mutated the pod, and so given it the label [`RECORD`].
    pub fn is_marked(&self) -> bool {
        self.labels.contains_key(RECORD)
    }

    pub fn is_worker(&self) -> bool {
        !self.record.is_master && self.record.waiter.is_some()
    }

    /// Whether the phase is `Succeeded` or `Failed`.
    pub fn has_ended(&self) -> bool {
        self.phase.has_ended()
    }

    /// Whether the pod has not ended and is not being deleted.
    pub fn is_live(&self) -> bool {
        !self.deleting && !self.has_ended()
    }

    pub fn is_running(&self) -> bool {
        self.phase == Phase::Running && !self.deleting
    }

    /// Whether the pod is `Succeeded`, with no deletion or disruption. Timestamps can't show
    /// whether a deletion preceded the exit: they are whole seconds, and the kubelet's final delete
    /// request changes `deletionTimestamp`.
    pub fn has_succeeded_undisturbed(&self) -> bool {
        self.phase == Phase::Succeeded && self.failure.is_none()
    }

    /// Whether the pod has not ended and its node is NotReady, so that its status is stale.
    pub fn is_lost(&self) -> bool {
        self.node_lost_since.is_some() && !self.has_ended()
    }

    /// Returns how long the pod's node must be NotReady before the operator may delete the pod so
    /// that its group can restart. Returns `None` if the pod has no `max-restarts` or no controller.
    pub fn get_force_delete_delay(&self) -> Option<Duration> {
        let stop_timeout = Duration::from_secs(self.record.stop_timeout_seconds?);
        let is_replaceable = self.record.restarts_in_place && self.owner.is_some();
        is_replaceable.then(|| compute_fencing_delay(stop_timeout))
    }

    pub fn has_passed_waiter(&self) -> bool {
        self.waiter.has_passed()
    }

    /// Whether the pod is a worker that its scheduling gate or its waiter blocks until the master
    /// has started.
    pub fn awaits_master(&self) -> bool {
        self.is_live() && self.is_worker() && !self.has_passed_waiter()
    }

    /// Whether the trainer is waiting to start, for the first time or after a restart in place.
    pub fn is_blocked(&self) -> bool {
        !self.has_passed_waiter() || self.group_wait_since.is_some()
    }

    /// Whether the waiter is running on a node and blocks the trainer.
    pub fn is_blocked_in_waiter(&self) -> bool {
        let is_waiter_running = matches!(self.progress, Progress::Waiting | Progress::Started);
        is_waiter_running && self.is_live() && self.is_blocked()
    }

    /// Whether the pod has `max-restarts`, and its running waiter waits for the other ranks.
    pub fn is_waiting_for_group(&self) -> bool {
        self.record.restarts_in_place && self.is_blocked_in_waiter()
    }

    pub fn has_barrier(&self) -> bool {
        self.record.barrier == Some(true)
    }

    /// Whether the pod has passed a barrier and will not join it again. A wrapped trainer that is
    /// about to restart, and a supervised one, will join it again.
    pub fn is_past_barrier(&self) -> bool {
        let will_rejoin =
            (self.record.wrapped && !self.has_started_trainer) || self.is_supervised();
        self.has_barrier() && self.is_live() && self.waiter == WaiterState::Passed && !will_rejoin
    }

    /// Whether the pod is waiting at a barrier, or may do so later.
    pub fn needs_barrier(&self) -> bool {
        self.has_barrier() && (!self.has_passed_waiter() || self.record.restarts_in_place)
    }

    /// Whether the barrier of the pod's attempt expects its rank, but the pod has already succeeded
    /// or was injected without the barrier.
    pub fn never_joins_barrier(&self) -> bool {
        if self.phase == Phase::Succeeded {
            let has_completed = self.attempt.is_some() && self.failure.is_none();
            return self.has_barrier() && has_completed && !self.is_supervised();
        }
        self.is_live()
            && (self.record.has_rank || self.record.barrier.is_some())
            && !self.has_barrier()
    }

    pub fn parse_master_status(&self) -> Option<MasterStatus> {
        MasterStatus::parse(&self.master_status)
    }

    /// Whether the waiter is running or about to run, and would act on a new [`MasterStatus`].
    pub fn reads_master_status(&self) -> bool {
        let is_watching = match self.record.master_status_watch {
            None => false,
            Some(MasterStatusWatch::Always) if !self.record.is_master => true,
            Some(_) => !self.has_passed_waiter() || self.needs_barrier(),
        };
        is_watching && self.is_live() && !self.gated
    }

    /// Whether the waiter keeps running to restart the trainer. One that skipped the barrier does not.
    pub fn is_supervised(&self) -> bool {
        self.record.restarts_in_place
            && self
                .parse_master_status()
                .is_none_or(|status| !status.skips_barrier)
    }

    /// Whether the pod's success implies that of its whole group. A supervising waiter exits with
    /// code 0 only then.
    pub fn proves_group_success(&self) -> bool {
        self.has_succeeded_undisturbed()
            && self.attempt.is_some()
            && self.is_supervised()
            && self
                .parse_master_status()
                .is_none_or(|status| !status.is_barrier_cancelled)
    }

    /// Returns the failure of another rank that caused the waiter's last exit.
    pub fn get_peer_failure(&self) -> Option<RankFailure> {
        self.exit_report.as_ref()?.peer_failure
    }
}

fn parse_pod_ips(status: &PodStatus) -> Vec<IpAddr> {
    if status.lacks_sandbox() && !status.phase.has_ended() {
        return Vec::new();
    }
    let listed = status.pod_ips.iter().map(|entry| &entry.ip);
    let texts = [&status.pod_ip].into_iter().chain(listed);
    let mut ips: Vec<IpAddr> = texts.filter_map(|text| text.parse().ok()).collect();
    ips.dedup();
    ips
}

fn get_finish_time(status: &PodStatus) -> Timestamp {
    let containers = status.container_statuses.iter();
    let exit_times = containers
        .filter_map(|container| Some(container.state.terminated.as_ref()?.finished_at.as_ref()?.0));
    exit_times.max().unwrap_or_default()
}

/// Returns since when the pod's node has been NotReady, from the pod's conditions and annotations.
fn infer_node_loss(pod: &Pod) -> Option<Timestamp> {
    // The kubelet sets a reason, such as ReadinessGatesNotReady. The node lifecycle controller
    // sets none.
    let ready = pod.status.find_condition("Ready");
    let revoked = ready.filter(|ready| ready.status == "False" && ready.reason.is_empty());
    let has_ready_containers = pod.status.get_true_since("ContainersReady").is_some();
    let revoked_at = revoked
        .filter(|_| has_ready_containers)
        .and_then(|ready| Some(ready.last_transition_time.as_ref()?.0));
    revoked_at.or_else(|| parse_node_lost_annotation(pod))
}

fn parse_node_lost_annotation(pod: &Pod) -> Option<Timestamp> {
    pod.annotation(NODE_LOST)?.parse().ok()
}
