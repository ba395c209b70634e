//! Simulates the cluster around one job: the API server, the Job controller, the kubelet, Kueue,
//! and an operator with stale caches. Each of them acts only on a [`ClusterEvent`].

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{Step, decide_next_step};
use crate::operator::api::job::{RendezvousJobSpec, RendezvousJobStatus};
use crate::operator::controllers::job::children::format_job_name;
use crate::operator::controllers::job::failures::FailureTracker;
use crate::operator::controllers::job::kueue::{WorkloadAction, WorkloadState};
use crate::operator::controllers::job::observed::{ObservedJob, OwnedResources};
use crate::operator::controllers::job::state::{ChildJob, JobState};
use crate::operator::k8s::formats::{format_indexes, parse_indexes};
use crate::operator::k8s::objects::build_owner_reference;
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::failure::{Failure, FailureKind};
use crate::operator::model::pod_state::PodState;

/// A `usize` selects one of the existing pods or Jobs, modulo their count.
#[derive(Clone, Copy, Debug)]
pub enum ClusterEvent {
    /// A reconcile that is interrupted after this many writes.
    Reconcile(usize),
    /// A bit mask of the caches that sync: the job, its Jobs, its pods and its Workload.
    CachesSync(u8),
    NewLeader,
    JobControllerSyncs(usize),
    PodExits(usize, i32),
    PodIsEvicted(usize),
    PodIsDeleted(usize),
    GarbageCollectorRuns,
    JobIsDeleted(usize),
    JobIsSuspended(usize, bool),
    Suspend(bool),
    KueueAdmits,
    KueueEvicts,
    ClockAdvances,
}

/// An attempt, the name of a Job, and an index.
pub type PodId = (i32, String, i32);

pub struct Pod {
    pub id: PodId,
    pub state: PodState,
    /// The Job controller has counted the pod. Until then, its finalizer blocks deletion.
    is_counted: bool,
}

pub struct Simulation {
    pub job: JobState,
    pub children: Vec<ChildJob>,
    pub pods: Vec<Pod>,
    pub workload: Option<WorkloadState>,
    pub finished_undisturbed: BTreeSet<PodId>,
    /// The attempts in which a pod crashed or a user deleted one.
    pub failed_attempts: BTreeSet<i32>,
    pub now: Timestamp,
    cached_job: JobState,
    cached: OwnedResources,
    failures: FailureTracker,
    has_created_jobs: bool,
    uid_counter: u32,
}

impl Simulation {
    /// A master, two workers and a parameter server.
    pub fn new(mut spec: Value, labels: Value) -> Self {
        spec["roles"] = json!([
            {"name": "master", "template": {}},
            {"name": "worker", "replicas": 2, "template": {}},
            {"name": "ps", "template": {}},
        ]);
        let object = json!({"metadata": {"name": "j", "labels": labels}, "spec": spec});
        let object: kube::api::DynamicObject = serde_json::from_value(object).unwrap();
        let job = JobState::from(object);
        Self {
            cached_job: job.clone(),
            job,
            children: Vec::new(),
            pods: Vec::new(),
            workload: None,
            finished_undisturbed: BTreeSet::new(),
            failed_attempts: BTreeSet::new(),
            now: Timestamp::UNIX_EPOCH,
            cached: OwnedResources::default(),
            failures: FailureTracker::default(),
            has_created_jobs: false,
            uid_counter: 0,
        }
    }

    pub fn get_spec(&self) -> &RendezvousJobSpec {
        self.job.spec.as_ref().unwrap()
    }

    pub fn get_status(&self) -> &RendezvousJobStatus {
        &self.job.status
    }

    pub fn list_live_pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| !pod.state.has_ended())
    }

    pub fn apply_event(&mut self, event: ClusterEvent) {
        let select_pod = |choice: usize| choice.checked_rem(self.pods.len());
        let select_child = |choice: usize| choice.checked_rem(self.children.len());
        match event {
            ClusterEvent::Reconcile(writes) => self.reconcile(writes),
            ClusterEvent::CachesSync(cache_mask) => self.sync_caches(cache_mask),
            ClusterEvent::NewLeader => {
                (self.failures, self.has_created_jobs) = (FailureTracker::default(), false);
                self.sync_caches(u8::MAX);
            }
            ClusterEvent::JobControllerSyncs(index) => select_child(index)
                .into_iter()
                .for_each(|index| self.sync_job(index)),
            ClusterEvent::PodExits(index, code) => select_pod(index)
                .into_iter()
                .for_each(|index| self.exit_pod(index, code)),
            ClusterEvent::PodIsEvicted(index) => {
                if let Some(index) = select_pod(index) {
                    self.pods[index].start_deletion(FailureKind::Disrupted, self.now);
                }
            }
            ClusterEvent::PodIsDeleted(index) => {
                if let Some(index) = select_pod(index) {
                    self.failed_attempts.insert(self.pods[index].id.0);
                    self.pods[index].start_deletion(FailureKind::Failed, self.now);
                }
            }
            ClusterEvent::GarbageCollectorRuns => self.collect_garbage(),
            ClusterEvent::JobIsDeleted(index) => {
                drop(select_child(index).map(|index| self.children.remove(index)))
            }
            ClusterEvent::JobIsSuspended(index, is_suspended) => {
                if let Some(index) = select_child(index) {
                    // If it is resumed before a reconcile, only its deleted pods are observed.
                    self.failed_attempts.extend(self.children[index].attempt);
                    self.children[index].suspended = is_suspended;
                }
            }
            ClusterEvent::Suspend(is_suspended) => {
                self.job.spec.as_mut().unwrap().suspend = is_suspended
            }
            ClusterEvent::KueueAdmits => {
                if let Some(workload) = &mut self.workload {
                    workload.admitted = !workload.must_release_quota;
                }
            }
            ClusterEvent::KueueEvicts => {
                if let Some(workload) = self.workload.as_mut().filter(|workload| workload.admitted)
                {
                    (workload.admitted, workload.must_release_quota) = (false, true);
                }
            }
            ClusterEvent::ClockAdvances => self.now += SignedDuration::from_mins(5),
        }
    }

    /// Runs all controllers repeatedly. The clock does not advance, and only deleted pods exit.
    pub fn run_until_stable(&mut self) {
        for _ in 0..12 {
            self.sync_caches(u8::MAX);
            self.reconcile(usize::MAX);
            (0..self.children.len()).for_each(|child| self.sync_job(child));
            for pod in 0..self.pods.len() {
                if self.pods[pod].state.deleting {
                    self.exit_pod(pod, 0);
                }
            }
            self.collect_garbage();
        }
    }
}

/// The simulated operator.
impl Simulation {
    fn list_owned_resources(&self) -> OwnedResources {
        let pods = self.pods.iter().map(|pod| pod.state.clone());
        OwnedResources {
            children: self.children.iter().cloned().map(Arc::new).collect(),
            pods: pods.map(Arc::new).collect(),
            workload: self.workload.clone().map(Arc::new),
        }
    }

    fn sync_caches(&mut self, cache_mask: u8) {
        let live = self.list_owned_resources();
        if cache_mask & 1 != 0 {
            self.cached_job = self.job.clone();
        }
        if cache_mask & 2 != 0 {
            self.cached.children = live.children;
        }
        if cache_mask & 4 != 0 {
            self.cached.pods = live.pods;
        }
        if cache_mask & 8 != 0 {
            self.cached.workload = live.workload;
        }
    }

    fn decide_step(&mut self, owned: &OwnedResources) -> Step {
        let job = &self.cached_job;
        let observed = ObservedJob::new(job, job.spec.as_ref().unwrap(), owned, self.now);
        self.failures.update(&observed);
        decide_next_step(&observed, self.failures.get_first_failure())
    }

    /// Writes in the controller's order: deletions, the Workload, creations, status.
    fn reconcile(&mut self, mut writes: usize) {
        let mut step = self.decide_step(&self.cached.clone());
        self.has_created_jobs |= !self.cached.children.is_empty();
        if step.needs_live_read(&self.cached_job.status, self.has_created_jobs) {
            step = self.decide_step(&self.list_owned_resources());
        }
        let mut may_write = || writes.checked_sub(1).map(|left| writes = left).is_some();
        for target in &step.delete {
            let child = self
                .children
                .iter_mut()
                .find(|child| child.uid == target.uid);
            if may_write()
                && let Some(child) = child
            {
                child.deleting = true;
            }
        }
        if let Some(action) = step.workload_action
            && may_write()
        {
            self.apply_workload_action(action);
        }
        for &role_index in step.create.iter().flatten() {
            if may_write() {
                self.create_job(role_index);
            }
        }
        if may_write() && self.cached_job == self.job {
            self.job.status = step.build_status(&self.job);
        }
    }

    fn apply_workload_action(&mut self, action: WorkloadAction) {
        match action {
            WorkloadAction::Create | WorkloadAction::ReleaseQuota => {
                self.workload = Some(Default::default())
            }
            WorkloadAction::SetPodsReady { ready } => {
                self.workload.as_mut().unwrap().pods_ready = ready
            }
            WorkloadAction::Delete => self.workload = None,
        }
    }

    fn create_job(&mut self, role_index: usize) {
        let name = format_job_name("j", &self.get_spec().roles[role_index]);
        self.has_created_jobs = true;
        if self.children.iter().all(|child| child.name != name) {
            self.uid_counter += 1;
            self.children.push(ChildJob {
                name,
                uid: self.uid_counter.to_string(),
                attempt: Some(self.cached_job.status.attempt),
                ..ChildJob::default()
            });
        }
    }
}

/// The simulated Job controller, kubelet and garbage collector.
impl Simulation {
    fn sync_job(&mut self, child_index: usize) {
        let name = &self.children[child_index].name;
        let mut roles = self.get_spec().roles.iter();
        let replicas = roles
            .find(|role| format_job_name("j", role) == *name)
            .unwrap()
            .replicas;
        let child = &mut self.children[child_index];
        let mut completed = parse_indexes(&child.completed_indexes, replicas);
        let mut absent: BTreeSet<i32> = (0..replicas).collect();
        child.counts.active = 0;
        for pod in self
            .pods
            .iter_mut()
            .filter(|pod| pod.state.is_owned_by(&child.uid))
        {
            absent.remove(&pod.id.2);
            if !pod.is_counted && pod.state.has_ended() {
                pod.is_counted = true;
                if pod.state.phase == Phase::Succeeded {
                    // Also if the pod was evicted and then exited with 0.
                    completed.insert(pod.id.2);
                } else {
                    child.failed = true;
                    child.disrupted |= pod.get_failure_kind() == Some(FailureKind::Disrupted);
                }
            }
            if !pod.state.has_ended() && (child.failed || child.suspended) {
                pod.is_counted = true;
                pod.start_deletion(FailureKind::Failed, self.now);
            }
            child.counts.active += i32::from(!pod.state.has_ended() && !pod.state.deleting);
        }
        if !child.failed && !child.suspended && !child.deleting {
            for &index in absent.difference(&completed) {
                self.pods.push(Pod::new(child, index));
                child.counts.active += 1;
            }
        }
        child.ready = child.counts.active;
        child.counts.succeeded = completed.len() as i32;
        child.complete = child.counts.succeeded == replicas;
        child.completed_indexes = format_indexes(&completed);
    }

    fn exit_pod(&mut self, pod_index: usize, code: i32) {
        let pod = &mut self.pods[pod_index];
        if pod.state.has_ended() {
            return;
        }
        pod.state.finished = self.now;
        pod.state.phase = if code == 0 {
            Phase::Succeeded
        } else {
            Phase::Failed
        };
        match (pod.get_failure_kind(), code) {
            (None, 0) => drop(self.finished_undisturbed.insert(pod.id.clone())),
            (None, _) => {
                self.failed_attempts.insert(pod.id.0);
                pod.set_failure(FailureKind::Failed, self.now);
            }
            (Some(FailureKind::Failed), 0) => {
                pod.set_failure(FailureKind::UncertainSuccess, self.now)
            }
            (Some(_), _) => {}
        }
    }

    fn collect_garbage(&mut self) {
        for pod in &mut self.pods {
            let mut children = self.children.iter();
            if !children.any(|child| pod.state.is_owned_by(&child.uid) && !child.deleting) {
                pod.is_counted = true;
                pod.start_deletion(FailureKind::Failed, self.now);
            }
        }
        self.pods
            .retain(|pod| !(pod.state.deleting && pod.state.has_ended() && pod.is_counted));
        self.children.retain(|child| {
            !child.deleting
                || self
                    .pods
                    .iter()
                    .any(|pod| pod.state.is_owned_by(&child.uid))
        });
    }
}

impl Pod {
    fn new(child: &ChildJob, index: i32) -> Self {
        Self {
            id: (child.attempt.unwrap(), child.name.clone(), index),
            state: PodState {
                owner: Some(build_owner_reference(
                    "batch/v1",
                    "Job",
                    &child.name,
                    &child.uid,
                )),
                index: Some(index),
                phase: Phase::Running,
                ..PodState::default()
            },
            is_counted: false,
        }
    }

    fn get_failure_kind(&self) -> Option<FailureKind> {
        self.state.failure.as_ref().map(|failure| failure.kind)
    }

    fn set_failure(&mut self, kind: FailureKind, now: Timestamp) {
        self.state.failure = Some(Failure::new(kind, now, format!("{:?}", self.id)));
    }

    fn start_deletion(&mut self, kind: FailureKind, now: Timestamp) {
        if self.state.deleting {
            return;
        }
        self.state.deleting = true;
        if self.state.phase == Phase::Succeeded && kind == FailureKind::Failed {
            self.set_failure(FailureKind::UncertainSuccess, now);
        } else {
            self.set_failure(kind, now);
        }
    }
}
