//! The RendezvousJob state machine: takes an [`ObservedJob`] and returns the [`Step`] to apply,
//! with no I/O.
//!
//! An attempt is one run of all roles, and each child Job is annotated with its attempt number.
//! Ending an attempt only increments `status.attempt`, in one conditional write. Later reconciles
//! delete the Jobs of other attempts, and create the current attempt's Jobs once those are gone. So
//! a reconcile can be interrupted at any point and repeated.
//!
//! Deleting a role's Job restarts the job, unless that role has succeeded. If another controller
//! suspends a role's Job, the other roles are stopped until it is resumed or deleted.
//!
//! Restarts that don't count against `backoffLimit` are delayed by an exponential backoff.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::children::format_job_name;
use super::kueue::{WorkloadAction, WorkloadState};
use super::observed::{ObservedJob, ObservedRole};
use super::state::{ChildJob, JobState};
use crate::operator::api::job::{
    Backoff, JobPhase, RendezvousJobSpec, RendezvousJobStatus, RoleStatus,
};
use crate::operator::controllers::conditions::build_condition;
use crate::operator::controllers::reasons::JobReason;
use crate::operator::k8s::text::strip_control_sequences;
use crate::operator::metrics::RestartCause;
use crate::operator::model::failure::{Failure, FailureKind};

const STARTING_MESSAGE: &str = "not every pod is Ready yet";
/// The reasons for which an attempt ends. The `Running` condition keeps them until the next attempt
/// starts.
const ATTEMPT_END_REASONS: [JobReason; 7] = [
    JobReason::Restarting,
    JobReason::Disrupted,
    JobReason::BackingOff,
    JobReason::NameTaken,
    JobReason::Refused,
    JobReason::PodsRefused,
    JobReason::UnknownKind,
];

/// When `ttlSecondsAfterFinished` expires, or `None` if it is unset or the job has not finished.
pub fn get_expiry_time(
    spec: &RendezvousJobSpec,
    status: &RendezvousJobStatus,
) -> Option<Timestamp> {
    let ttl = Duration::from_secs(spec.ttl_seconds_after_finished?.try_into().ok()?);
    status.completion_time.as_ref()?.0.checked_add(ttl).ok()
}

/// Decides what this reconcile does. `failure` is the first pod failure of the current attempt.
///
/// A step that changes the phase or attempt only writes the status. The next reconcile acts on the
/// stored status.
pub fn decide_next_step(observed: &ObservedJob<'_>, failure: Option<&Failure>) -> Step {
    let mut status = observed.recount_status();
    if matches!(status.phase, JobPhase::Succeeded | JobPhase::Failed) {
        return observed.clean_up_finished_job(status);
    }
    status.phase = JobPhase::Pending;
    if let Some(newer) = observed.find_newer_attempt() {
        increment_attempt(&mut status);
        status.attempt = newer;
        return Step::new(status, JobReason::Starting, STARTING_MESSAGE);
    }
    if observed.has_succeeded(failure) {
        return observed.finish_job(status, JobPhase::Succeeded);
    }
    if let Some(step) = observed.handle_interruption(&status, failure) {
        return step;
    }
    if let Some(step) = observed.reject_oversized_job(&status) {
        return step;
    }
    if observed.spec.suspend {
        return observed.suspend_job(status);
    }
    if let Some(step) = observed.wait_for_kueue_admission(&status) {
        return step;
    }
    observed.run_attempt(status)
}

/// Ends an attempt that can't create all its pods, so that the existing pods release their GPUs.
pub fn abort_attempt(observed: &ObservedJob<'_>, reason: JobReason, message: &str) -> Step {
    let mut status = observed.recount_status();
    increment_attempt(&mut status);
    let backoff = compute_rejection_backoff(status.backoff.as_ref(), observed.now);
    status.backoff = Some(backoff);
    Step::new(status, reason, message)
}

/// Ending an attempt.
impl ObservedJob<'_> {
    /// Whether every pod of the success roles succeeded before any pod was disrupted. The order
    /// matters because a launcher may exit with 0 when its workers are evicted.
    fn has_succeeded(&self, failure: Option<&Failure>) -> bool {
        if self.is_suspended_by_child()
            || !self.list_success_roles().all(ObservedRole::has_succeeded)
        {
            return false;
        }
        let Some(disruption) = failure.filter(|failure| failure.kind == FailureKind::Disrupted)
        else {
            // If the disrupted pod is already deleted, the order is unknown.
            return !self.roles.iter().any(ObservedRole::may_have_been_disrupted);
        };
        let mut pods = self.list_success_roles().flat_map(|role| &role.pods);
        pods.all(|pod| pod.finished < disruption.time)
    }

    /// Ends or suspends the attempt after a Kueue eviction, a suspended or deleted Job, or a pod
    /// failure. Pod failures come last, because each of the other events also terminates pods.
    fn handle_interruption(
        &self,
        status: &RendezvousJobStatus,
        failure: Option<&Failure>,
    ) -> Option<Step> {
        let mut status = status.clone();
        if status.queue.is_some() && !self.is_admitted() && self.has_attempt_started() {
            let workload = self.owned.workload.as_ref();
            let detail = workload.map_or("its Workload was deleted", |workload| &workload.message);
            let cause = format!("Kueue revoked the job's admission: {detail}");
            record_disruption(&mut status, &cause);
            let step = Step::new(status, JobReason::Disrupted, &cause);
            return Some(step.with_restart(RestartCause::Disruption));
        }
        let suspended = self.find_suspended_role();
        if self.is_suspended_by_child() || suspended.is_some_and(|role| self.had_pods(role)) {
            return Some(self.handle_suspended_child(status));
        }
        // New pods could not join those that are running.
        if let Some(role) = self.find_role_with_deleted_job() {
            increment_attempt(&mut status);
            let name = format_job_name(&self.job.owner.name, role);
            let message = format!("the Job {name} was deleted, so all roles restart");
            let step = Step::new(status, JobReason::JobDeleted, &message);
            return Some(step.with_restart(RestartCause::JobDeleted));
        }
        match self.find_restart_cause(failure)? {
            (FailureKind::Failed | FailureKind::FailedWithPeer, cause) => {
                Some(self.restart_or_fail(status, cause))
            }
            (FailureKind::Disrupted | FailureKind::UncertainSuccess, cause) => {
                Some(self.restart_after_disruption(status, &cause))
            }
        }
    }

    /// The most severe of `failure` and the failures that the Jobs' statuses show for deleted pods,
    /// with its message.
    fn find_restart_cause(&self, failure: Option<&Failure>) -> Option<(FailureKind, String)> {
        let mut causes =
            Vec::from_iter(failure.map(|failure| (failure.kind, failure.format_with_log())));
        for role in &self.roles {
            let (Some(child), false) = (role.child, role.has_succeeded()) else {
                continue;
            };
            let (kind, description) = if child.disrupted {
                (FailureKind::Disrupted, "was disrupted")
            } else if child.failed {
                (FailureKind::Failed, "failed or was deleted")
            } else if role.has_unobserved_completion() {
                (
                    FailureKind::UncertainSuccess,
                    "was deleted before its result was observed",
                )
            } else {
                continue;
            };
            causes.push((
                kind,
                format!("a pod of the Job {} {description}", child.name),
            ));
        }
        causes.into_iter().min_by_key(|(kind, _)| *kind)
    }

    /// Counts a failure against `backoffLimit`, and fails the job if the limit is reached.
    fn restart_or_fail(&self, mut status: RendezvousJobStatus, cause: String) -> Step {
        status.last_failure = Some(cause);
        if status.restarts >= self.spec.backoff_limit {
            return self.finish_job(status, JobPhase::Failed);
        }
        status.restarts += 1;
        increment_attempt(&mut status);
        let (restarts, limit) = (status.restarts, self.spec.backoff_limit);
        let message = format!(
            "restart {restarts} of {limit}: {}",
            get_failure_summary(&status)
        );
        Step::new(status, JobReason::Restarting, &message).with_restart(RestartCause::Failure)
    }

    /// Restarts the job after a backoff, without counting against `backoffLimit`.
    fn restart_after_disruption(&self, mut status: RendezvousJobStatus, cause: &str) -> Step {
        record_disruption(&mut status, cause);
        let backoff = compute_disruption_backoff(status.backoff.as_ref(), self.now);
        let (count, until) = (backoff.count, backoff.until.0);
        status.backoff = Some(backoff);
        let step = if count == 1 {
            let message = format!("restarting without counting against backoffLimit: {cause}");
            Step::new(status, JobReason::Disrupted, &message)
        } else {
            let message =
                format!("restarted {count} consecutive times; backing off until {until}: {cause}");
            Step::new(status, JobReason::BackingOff, &message)
        };
        step.with_restart(RestartCause::Disruption)
    }

    fn finish_job(&self, mut status: RendezvousJobStatus, phase: JobPhase) -> Step {
        status.phase = phase;
        status.completion_time = Some(Time(self.now));
        self.build_final_step(status)
    }

    /// The step that reports the terminal phase in `status`.
    fn build_final_step(&self, status: RendezvousJobStatus) -> Step {
        if status.phase == JobPhase::Failed {
            let cause = get_failure_summary(&status).to_owned();
            return Step::new(status, JobReason::BackoffLimitExceeded, &cause);
        }
        let message = match &self.spec.succeeds_with {
            Some(roles) => format!("every pod of {} has succeeded", roles.join(" and ")),
            None => "every role has succeeded".to_owned(),
        };
        Step::new(status, JobReason::Succeeded, &message)
    }

    /// Deletes the Jobs that still run, and then the Workload. Finished Jobs stay, for their logs.
    fn clean_up_finished_job(&self, status: RendezvousJobStatus) -> Step {
        let unfinished = self.roles.iter().filter(|role| !role.is_finishing());
        let running: Vec<_> = unfinished.filter_map(|role| role.child).collect();
        let step = self.build_final_step(status);
        if running.is_empty() && !self.has_live_pods() && self.owned.workload.is_some() {
            return step.with_workload_action(WorkloadAction::Delete);
        }
        step.with_deletions(running.into_iter().chain(self.list_stale_children()))
    }
}

/// Jobs that must not run now.
impl ObservedJob<'_> {
    /// Ends the attempt of a job that exceeds a size limit, and creates no further Jobs.
    fn reject_oversized_job(&self, status: &RendezvousJobStatus) -> Option<Step> {
        let message = self.job.exceeded_limit.as_ref()?;
        let mut status = status.clone();
        if self.has_attempt_started() {
            increment_attempt(&mut status);
        }
        Some(
            Step::new(status, JobReason::TooLarge, message)
                .with_deletions(self.list_stale_children()),
        )
    }

    /// Handles `spec.suspend`: ends the attempt, then deletes the Jobs and the Workload.
    fn suspend_job(&self, mut status: RendezvousJobStatus) -> Step {
        if self.has_attempt_started() {
            increment_attempt(&mut status);
        }
        status.phase = JobPhase::Suspended;
        status.backoff = None;
        let step = Step::new(status, JobReason::Suspended, "spec.suspend is true");
        if self.has_no_jobs_or_pods() && self.owned.workload.is_some() {
            return step.with_workload_action(WorkloadAction::Delete);
        }
        step.with_deletions(self.list_stale_children())
    }

    /// Whether the stored status says that another controller suspended one of the Jobs.
    fn is_suspended_by_child(&self) -> bool {
        self.job.status.phase == JobPhase::Suspended
            && self.get_stored_message(JobReason::JobSuspended).is_some()
    }

    /// Keeps the suspended Job, as recreating it would override whoever suspended it, and deletes
    /// the others, which can't run without it. Starts a new attempt once it is resumed or deleted.
    fn handle_suspended_child(&self, mut status: RendezvousJobStatus) -> Step {
        if self.spec.suspend {
            increment_attempt(&mut status);
            status.phase = JobPhase::Suspended;
            return Step::new(status, JobReason::Suspended, "spec.suspend is true");
        }
        let Some(suspended) = self.find_suspended_role() else {
            increment_attempt(&mut status);
            return Step::new(status, JobReason::Starting, STARTING_MESSAGE);
        };
        status.phase = JobPhase::Suspended;
        let step = self.report_suspended_child(status, suspended);
        if !self.is_suspended_by_child() {
            return step;
        }
        step.with_deletions(
            self.list_current_children()
                .filter(|child| !child.suspended),
        )
    }

    fn report_suspended_child(&self, status: RendezvousJobStatus, role: &ObservedRole<'_>) -> Step {
        let name = format_job_name(&self.job.owner.name, role.role);
        let message = format!("a user or another controller has suspended the Job {name}");
        Step::new(status, JobReason::JobSuspended, &message)
    }

    /// Whether Kueue has admitted the job's Workload.
    fn is_admitted(&self) -> bool {
        self.owned
            .workload
            .as_ref()
            .is_some_and(|workload| workload.admitted)
    }

    /// Returns `None` if the job has no queue or is admitted. Quota is requested and released only
    /// while the job has no Jobs and no running pods.
    fn wait_for_kueue_admission(&self, status: &RendezvousJobStatus) -> Option<Step> {
        let mut status = status.clone();
        let workload: Option<&WorkloadState> = self.owned.workload.as_deref();
        if status.queue != self.job.queue
            && self.has_no_jobs_or_pods()
            && !self.has_attempt_started()
        {
            if workload.is_some() {
                let step = Step::new(
                    status,
                    JobReason::Queued,
                    "deleting its Workload, as its queue label has changed",
                );
                return Some(step.with_workload_action(WorkloadAction::Delete));
            }
            status.queue.clone_from(&self.job.queue);
            return Some(Step::new(status, JobReason::Starting, STARTING_MESSAGE));
        }
        let queue = status.queue.as_ref()?;
        if self.is_admitted() {
            return None;
        }
        if !self.has_no_jobs_or_pods() {
            return Some(self.wait_for_next_attempt(status));
        }
        let detail = workload.map_or(WorkloadState::UNPROCESSED_MESSAGE, |workload| {
            &workload.message
        });
        let message = format!("in the queue {queue}: {detail}");
        let step = Step::new(status, JobReason::Queued, &message);
        Some(match workload {
            None => step.with_workload_action(WorkloadAction::Create),
            Some(workload) if workload.must_release_quota => {
                step.with_workload_action(WorkloadAction::ReleaseQuota)
            }
            Some(_) => step,
        })
    }

    /// The message of the stored `Running` condition, if that has `reason`.
    fn get_stored_message(&self, reason: JobReason) -> Option<&str> {
        let running = self.job.status.conditions.first()?;
        (running.reason == reason.as_str()).then_some(&running.message)
    }

    /// Deletes the Jobs of other attempts, and keeps reporting why the last attempt ended.
    fn wait_for_next_attempt(&self, status: RendezvousJobStatus) -> Step {
        let mut reasons = ATTEMPT_END_REASONS.into_iter();
        let (reason, message) = reasons
            .find_map(|reason| Some((reason, self.get_stored_message(reason)?)))
            .unwrap_or((
                JobReason::AwaitingOldPods,
                "the pods of an earlier attempt are still terminating",
            ));
        Step::new(status, reason, message).with_deletions(self.list_stale_children())
    }
}

/// Running an attempt.
impl ObservedJob<'_> {
    /// Creates the missing Jobs once the backoff has expired and earlier pods are gone, and reports
    /// whether all pods have started.
    fn run_attempt(&self, mut status: RendezvousJobStatus) -> Step {
        let roles = self.roles.iter().enumerate();
        let missing_roles: Vec<usize> = roles
            .filter(|(_, role)| role.needs_job())
            .map(|(role_index, _)| role_index)
            .collect();
        let until = status.backoff.as_ref().map(|backoff| backoff.until.0);
        let backoff_deadline = until.filter(|until| self.now < *until);
        if !missing_roles.is_empty() && (backoff_deadline.is_some() || self.has_old_pods()) {
            return Step {
                requeue_at: backoff_deadline,
                ..self.wait_for_next_attempt(status)
            };
        }
        // A pod that stops being Ready is still running.
        let has_started = self.was_running() || self.roles.iter().all(ObservedRole::has_started);
        let mut step = if let Some(role) = self.find_suspended_role() {
            // The Job was suspended at creation, as by a queue that admits each Job separately.
            self.report_suspended_child(status, role)
        } else if has_started {
            status.phase = JobPhase::Running;
            Step::new(status, JobReason::Running, "every pod has started")
        } else {
            Step::new(status, JobReason::Starting, STARTING_MESSAGE)
        };
        let workload = self.owned.workload.as_ref();
        if workload.is_some_and(|workload| workload.pods_ready != has_started) {
            step.workload_action = Some(WorkloadAction::SetPodsReady { ready: has_started });
        }
        step.create = Some(missing_roles);
        step.with_deletions(self.list_stale_children())
    }
}

/// Ends the current attempt, and resets its phase and pod counts.
fn increment_attempt(status: &mut RendezvousJobStatus) {
    status.attempt = status.attempt.saturating_add(1);
    status.phase = JobPhase::Pending;
    status.succeeded_indexes.clear();
    for counts in status.roles.values_mut() {
        *counts = RoleStatus::default();
    }
}

fn record_disruption(status: &mut RendezvousJobStatus, cause: &str) {
    status.disruptions = status.disruptions.saturating_add(1);
    status.last_failure = Some(cause.to_owned());
    increment_attempt(status);
}

/// The first line of `status.lastFailure`, without the log excerpt, for a condition's message.
fn get_failure_summary(status: &RendezvousJobStatus) -> &str {
    let failure = status.last_failure.as_deref().unwrap_or_default();
    failure.lines().next().unwrap_or_default()
}

/// The writes that one reconcile makes for a RendezvousJob.
pub struct Step {
    pub status: RendezvousJobStatus,
    /// The reason and message of the status conditions.
    pub reason: JobReason,
    pub message: String,
    /// Set if this step ends an attempt and another will follow. It labels the restart metric.
    pub restart: Option<RestartCause>,
    pub delete: Vec<Arc<ChildJob>>,
    /// The indexes of the roles whose Jobs to create. `None` if the job must not run now.
    pub create: Option<Vec<usize>>,
    pub workload_action: Option<WorkloadAction>,
    /// When to reconcile again if no watched object changes.
    pub requeue_at: Option<Timestamp>,
}

impl Step {
    /// A step that only writes the status.
    pub fn new(status: RendezvousJobStatus, reason: JobReason, message: &str) -> Self {
        Self {
            status,
            reason,
            message: message.to_owned(),
            restart: None,
            delete: Vec::new(),
            create: None,
            workload_action: None,
            requeue_at: None,
        }
    }

    pub fn with_deletions<'a>(mut self, children: impl Iterator<Item = &'a Arc<ChildJob>>) -> Self {
        self.delete = children.filter(|child| !child.deleting).cloned().collect();
        self
    }

    pub fn with_restart(mut self, cause: RestartCause) -> Self {
        self.restart = Some(cause);
        self
    }

    pub fn with_workload_action(mut self, action: WorkloadAction) -> Self {
        self.workload_action = Some(action);
        self
    }

    /// Whether the step depends on an object's absence, or on the order of changes to several
    /// kinds. Caches can prove neither, so such a step is decided again from a read of the API
    /// server. A first start and a success need no such read.
    pub fn needs_live_read(&self, stored: &RendezvousJobStatus, has_made_jobs: bool) -> bool {
        let status = &self.status;
        let is_stopped = matches!(status.phase, JobPhase::Failed | JobPhase::Suspended);
        let creates_jobs = self.create.as_ref().is_some_and(|roles| !roles.is_empty());
        let is_first_start = !has_made_jobs && stored.attempt == 0 && stored.queue.is_none();
        status.attempt != stored.attempt
            || (is_stopped && status.phase != stored.phase)
            || (creates_jobs && !is_first_start)
            || (stored.completion_time.is_some() && !self.delete.is_empty())
            || status.queue != stored.queue
            || self.workload_action.is_some()
    }

    /// The status to store, with its conditions and `observedGeneration`.
    pub fn build_status(&self, job: &JobState) -> RendezvousJobStatus {
        let (old_conditions, reason) = (&job.status.conditions, self.reason.as_str());
        let build_condition = |condition_type, is_true| {
            build_condition(
                old_conditions,
                condition_type,
                is_true,
                reason,
                &self.message,
                job.generation,
            )
        };
        let mut conditions = vec![build_condition(
            "Running",
            self.status.phase == JobPhase::Running,
        )];
        match self.status.phase {
            JobPhase::Succeeded => conditions.push(build_condition("Succeeded", true)),
            JobPhase::Failed => conditions.push(build_condition("Failed", true)),
            JobPhase::Pending | JobPhase::Running | JobPhase::Suspended => {}
        }
        RendezvousJobStatus {
            observed_generation: job.generation,
            conditions,
            last_failure: self
                .status
                .last_failure
                .as_deref()
                .map(strip_control_sequences),
            ..self.status.clone()
        }
    }
}

const INITIAL_DELAY: SignedDuration = SignedDuration::from_secs(10);
const MAX_DELAY: SignedDuration = SignedDuration::from_mins(5);
/// An attempt that runs for this long resets the count of consecutive backoffs.
const RESET_INTERVAL: SignedDuration = SignedDuration::from_mins(10);

/// The backoff after a pod was evicted or preempted. The first disruption has no delay.
pub fn compute_disruption_backoff(previous: Option<&Backoff>, now: Timestamp) -> Backoff {
    let count = get_next_count(previous, now);
    Backoff {
        count,
        until: truncate_to_seconds(now + compute_delay(count - 1)),
    }
}

/// The backoff after the API server rejected a child or its pods.
pub fn compute_rejection_backoff(previous: Option<&Backoff>, now: Timestamp) -> Backoff {
    let count = get_next_count(previous, now);
    Backoff {
        count,
        until: truncate_to_seconds(now + compute_delay(count)),
    }
}

fn get_next_count(previous: Option<&Backoff>, now: Timestamp) -> i32 {
    match previous {
        Some(previous) if now.duration_since(previous.until.0) < RESET_INTERVAL => {
            previous.count.clamp(0, 9999) + 1
        }
        _ => 1,
    }
}

/// 0, then `INITIAL_DELAY`, doubling up to `MAX_DELAY`.
fn compute_delay(delay_count: i32) -> SignedDuration {
    if delay_count == 0 {
        return SignedDuration::ZERO;
    }
    MAX_DELAY.min(INITIAL_DELAY * (1 << (delay_count - 1).min(10)))
}

/// The API server stores whole seconds, so this value equals the one that is read back.
fn truncate_to_seconds(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
