//! Combines a RendezvousJob's status, Jobs and pods into the facts that `lifecycle` decides by.
//!
//! A Job counts an evicted pod that exits with 0 as succeeded. So `status.succeededIndexes` lists
//! the pods that the controller itself observed succeeding without a disruption, and only those
//! count.
//!
//! While the operator is down or busy, it can miss three things:
//!
//! - A pod that fails and is deleted still restarts the job, but `lastFailure` may not name it.
//! - A pod that exits with 0 and is deleted may have been evicted, so it counts as a disruption.
//! - A Job that is deleted before `status.roles` shows its pods counts as never started. It is
//!   recreated, and the other roles do not restart.
//!
//! Kubernetes takes minutes to evict a pod from a lost node, and a peer that crashes before then is
//! a failure. The evicted pod stays Terminating, so it counts as ended once its grace period is
//! over.

use std::collections::HashSet;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::children::format_job_name;
use super::kueue::WorkloadState;
use super::state::{ChildJob, JobState};
use crate::operator::api::job::{
    JobPhase, RendezvousJobSpec, RendezvousJobStatus, Role, RoleStatus,
};
use crate::operator::k8s::formats::{Indexes, format_indexes, parse_indexes};
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::pod_state::PodState;

/// The objects that a RendezvousJob owns.
#[derive(Clone, Debug, Default)]
pub struct OwnedResources {
    pub children: Vec<Arc<ChildJob>>,
    /// All pods with the job's label, including those whose Job is deleted.
    pub pods: Vec<Arc<PodState>>,
    pub workload: Option<Arc<WorkloadState>>,
}

/// A RendezvousJob and its resources at the time `now`.
pub struct ObservedJob<'a> {
    pub job: &'a JobState,
    pub spec: &'a RendezvousJobSpec,
    pub owned: &'a OwnedResources,
    pub roles: Vec<ObservedRole<'a>>,
    pub now: Timestamp,
}

/// One role in the current attempt.
pub struct ObservedRole<'a> {
    pub role: &'a Role,
    pub child: Option<&'a Arc<ChildJob>>,
    pub pods: Vec<&'a PodState>,
    pub succeeded: Indexes,
    /// The role's entry in the stored `status.roles`.
    stored_counts: RoleStatus,
}

impl<'a> ObservedRole<'a> {
    fn new(job: &JobState, role: &'a Role, owned: &'a OwnedResources) -> Self {
        let name = format_job_name(&job.owner.name, role);
        let mut children = owned.children.iter();
        let child =
            children.find(|child| child.name == name && child.attempt == Some(job.status.attempt));
        let mut pods: Vec<&PodState> = owned.pods.iter().map(Arc::as_ref).collect();
        pods.retain(|pod| child.is_some_and(|child| pod.is_owned_by(&child.uid)));
        let counts = job.status.roles.get(&role.name);
        let mut observed = Self {
            role,
            child,
            pods,
            succeeded: Indexes::new(),
            stored_counts: counts.copied().unwrap_or_default(),
        };
        observed.succeeded = observed.get_stored_succeeded_indexes(&job.status);
        for pod in &observed.pods {
            if pod.has_succeeded_undisturbed()
                && let Some(index @ 0..) = pod.index
                && index < role.replicas
            {
                observed.succeeded.insert(index);
            }
        }
        observed
    }

    /// The indexes that `status` records as succeeded. They stay so after their pod or Job is
    /// deleted.
    fn get_stored_succeeded_indexes(&self, status: &RendezvousJobStatus) -> Indexes {
        let replicas = self.role.replicas;
        match status.succeeded_indexes.get(&self.role.name) {
            Some(stored) => parse_indexes(stored, replicas),
            // A status that 0.1.0 stored has only the count, which must not be reset.
            None if self.stored_counts.succeeded >= replicas => (0..replicas).collect(),
            None => Indexes::new(),
        }
    }

    fn get_job_completed_indexes(&self) -> Indexes {
        let indexes = self.child.map_or("", |child| &child.completed_indexes);
        parse_indexes(indexes, self.role.replicas)
    }

    pub fn has_succeeded(&self) -> bool {
        self.succeeded.len() as i32 == self.role.replicas
    }

    pub fn needs_job(&self) -> bool {
        self.child.is_none() && !self.has_succeeded()
    }

    /// Whether every pod of the role is Ready or has succeeded.
    pub fn has_started(&self) -> bool {
        let is_ready = |child: &Arc<ChildJob>| {
            !child.suspended && child.ready + child.counts.succeeded >= self.role.replicas
        };
        self.has_succeeded() || self.child.is_some_and(is_ready)
    }

    /// Whether the Job counts an index as completed whose pod was deleted before it was observed.
    pub fn has_unobserved_completion(&self) -> bool {
        let present: HashSet<i32> = self.pods.iter().filter_map(|pod| pod.index).collect();
        let completed = self.get_job_completed_indexes();
        let mut unconfirmed = completed.difference(&self.succeeded);
        unconfirmed.any(|index| !present.contains(index))
    }

    /// Uses only the Job's status, so it also covers deleted pods.
    pub fn may_have_been_disrupted(&self) -> bool {
        let is_disrupted = self.child.is_some_and(|child| child.disrupted);
        !self.has_succeeded() && (is_disrupted || self.has_unobserved_completion())
    }

    /// Whether the role's Job has finished, or will finish without being deleted.
    pub fn is_finishing(&self) -> bool {
        let has_failed = |pod: &&PodState| pod.phase == Phase::Failed && !pod.deleting;
        self.has_succeeded()
            || self
                .child
                .is_some_and(|child| child.complete || child.failed)
            || self.pods.iter().any(has_failed)
    }

    fn count_pods(&self) -> RoleStatus {
        let succeeded = self.succeeded.len() as i32;
        let Some(child) = self.child else {
            return RoleStatus {
                active: 0,
                succeeded,
                ..self.stored_counts
            };
        };
        RoleStatus {
            active: child.counts.active.min(self.role.replicas - succeeded),
            succeeded,
            failed: child.counts.failed,
        }
    }
}

impl<'a> ObservedJob<'a> {
    pub fn new(
        job: &'a JobState,
        spec: &'a RendezvousJobSpec,
        owned: &'a OwnedResources,
        now: Timestamp,
    ) -> Self {
        let roles = spec.roles.iter();
        Self {
            job,
            spec,
            owned,
            roles: roles
                .map(|role| ObservedRole::new(job, role, owned))
                .collect(),
            now,
        }
    }

    /// The Jobs of the current attempt.
    pub fn list_current_children(&self) -> impl Iterator<Item = &'a Arc<ChildJob>> {
        self.roles.iter().filter_map(|role| role.child)
    }

    /// The Jobs of other attempts.
    pub fn list_stale_children(&self) -> impl Iterator<Item = &'a Arc<ChildJob>> {
        let children = self.owned.children.iter();
        children.filter(|child| child.attempt != Some(self.job.status.attempt))
    }

    /// The roles that must succeed for the job to succeed.
    pub fn list_success_roles(&self) -> impl Iterator<Item = &ObservedRole<'a>> {
        let roles = self.roles.iter();
        roles.filter(|role| self.spec.is_required_for_success(role.role))
    }

    pub fn was_running(&self) -> bool {
        self.job.status.phase == JobPhase::Running
    }

    /// Whether `role` has or had a pod in the current attempt.
    pub fn had_pods(&self, role: &ObservedRole<'_>) -> bool {
        self.was_running() || role.stored_counts != RoleStatus::default() || !role.pods.is_empty()
    }

    /// Whether the current attempt has a Job, or has had a pod.
    pub fn has_attempt_started(&self) -> bool {
        let mut roles = self.roles.iter();
        roles.any(|role| role.child.is_some() || self.had_pods(role))
    }

    /// A role that had pods and has not succeeded, and whose Job was deleted.
    pub fn find_role_with_deleted_job(&self) -> Option<&Role> {
        let observed_role = self.roles.iter().find(|role| {
            let is_deleted = role.child.is_none_or(|child| child.deleting);
            is_deleted && self.had_pods(role) && !role.has_succeeded()
        });
        observed_role.map(|observed_role| observed_role.role)
    }

    /// A role whose Job another controller or a user has suspended.
    pub fn find_suspended_role(&self) -> Option<&ObservedRole<'a>> {
        self.roles.iter().find(|role| {
            let is_suspended = role.child.is_some_and(|job| job.suspended && !job.deleting);
            is_suspended && !role.has_succeeded()
        })
    }

    /// The highest attempt of a Job, if it exceeds `status.attempt`. Then either the cached status
    /// is stale and its write will fail, or a restore from backup lost the status.
    pub fn find_newer_attempt(&self) -> Option<i32> {
        let attempts = self.owned.children.iter().filter_map(|child| child.attempt);
        attempts
            .filter(|&attempt| attempt > self.job.status.attempt)
            .max()
    }

    pub fn has_live_pods(&self) -> bool {
        self.owned.pods.iter().any(|pod| self.may_be_running(pod))
    }

    /// False for a pod that has ended, or whose node is NotReady and whose grace period is over.
    fn may_be_running(&self, pod: &PodState) -> bool {
        let is_overdue = pod.deletion_deadline.is_some_and(|end| end <= self.now);
        !(pod.has_ended() || (pod.is_lost() && is_overdue))
    }

    /// The Jobs whose foreground deletion waits only for pods on NotReady nodes.
    pub fn list_blocked_children(&self) -> impl Iterator<Item = &'a Arc<ChildJob>> {
        self.owned.children.iter().filter(|child| {
            let list_pods = || {
                self.owned
                    .pods
                    .iter()
                    .filter(|pod| pod.is_owned_by(&child.uid))
            };
            child.deleting
                && list_pods().any(|pod| pod.is_lost())
                && !list_pods().any(|pod| self.may_be_running(pod))
        })
    }

    /// When the grace period of a pod on a NotReady node ends next. No watch event shows that.
    pub fn get_next_lost_pod_deadline(&self) -> Option<Timestamp> {
        let lost = self.owned.pods.iter().filter(|pod| pod.is_lost());
        let deadlines = lost.filter_map(|pod| pod.deletion_deadline);
        deadlines.filter(|deadline| self.now < *deadline).min()
    }

    pub fn has_no_jobs_or_pods(&self) -> bool {
        self.owned.children.is_empty() && !self.has_live_pods()
    }

    /// Whether another attempt still has a Job, or a running pod whose Job may be deleted.
    pub fn has_old_pods(&self) -> bool {
        let mut earlier_pods = self.list_earlier_pods();
        self.list_stale_children().next().is_some()
            || earlier_pods.any(|pod| self.may_be_running(pod))
    }

    /// The pods that no Job of the current attempt owns.
    pub fn list_earlier_pods(&self) -> impl Iterator<Item = &PodState> {
        let pods = self.owned.pods.iter().map(Arc::as_ref);
        pods.filter(|pod| {
            !self
                .list_current_children()
                .any(|child| pod.is_owned_by(&child.uid))
        })
    }

    /// A Job that has fewer pods than its role's `replicas`.
    pub fn find_child_missing_pods(&self) -> Option<&'a Arc<ChildJob>> {
        let incomplete_role = self.roles.iter().find(|role| {
            let is_active = role.child.is_some_and(|child| !child.suspended);
            is_active && !role.has_started() && (role.pods.len() as i32) < role.role.replicas
        });
        incomplete_role?.child
    }

    /// The stored status, with `roles` and `succeededIndexes` recomputed from the current pods.
    pub fn recount_status(&self) -> RendezvousJobStatus {
        let mut status = self.job.status.clone();
        status.roles.clear();
        status.succeeded_indexes.clear();
        for role in &self.roles {
            let name = &role.role.name;
            status.roles.insert(name.clone(), role.count_pods());
            if !role.succeeded.is_empty() {
                let indexes = format_indexes(&role.succeeded);
                status.succeeded_indexes.insert(name.clone(), indexes);
            }
        }
        status
    }
}
