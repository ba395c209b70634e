//! Reconciles one RendezvousJob: reads its resources, gets a [`Step`] from `lifecycle`, and writes
//! that step's deletions, Workload, children, status and Event.

use std::sync::Arc;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{ApiResource, DeleteParams, DynamicObject, Preconditions};

use super::caches::{JobCaches, read_cached_resources, read_live_resources};
use super::children::ChildBuilder;
use super::create::{WrittenVersions, create_children};
use super::failures::{FailureTracker, MissingPodTracker, RETRY_INTERVAL, StopEvents};
use super::kueue::{self, WorkloadAction, format_workload_name, get_workload_resource};
use super::lifecycle::{Step, abort_attempt, decide_next_step, get_expiry_time};
use super::observed::{ObservedJob, OwnedResources};
use super::state::{ChildJob, JobState};
use crate::operator::api::job::{JobPhase, RendezvousJob, RendezvousJobSpec};
use crate::operator::controllers::conditions::{Subject, is_new_reason, replace_status};
use crate::operator::controllers::events::PendingEvent;
use crate::operator::controllers::owned::CreateError;
use crate::operator::controllers::queue::{Reconciler, Requeue};
use crate::operator::controllers::reasons::{JobReason, Reason};
use crate::operator::k8s::cache::Key;
use crate::operator::k8s::client::{Scope, describe_error, get_status_code};
use crate::operator::k8s::collection::Collection;

const EXCLUDED_NAMESPACE_MESSAGE: &str = "the webhook skips kube-system and the operator's \
    namespace, so it can't assign ranks to pods in this namespace";

/// Reconciles the RendezvousJob `name` in `namespace`, and keeps state between reconciles.
pub struct JobReconciler {
    namespace: String,
    name: String,
    caches: Arc<JobCaches>,
    failures: FailureTracker,
    stop_events: StopEvents,
    missing_pods: MissingPodTracker,
    /// Whether this leader or an earlier one is known to have created a child Job.
    has_created_jobs: bool,
    /// The previous reconcile's writes, which the caches must contain before the next one reads
    /// them.
    written: WrittenVersions,
    /// When the API server last rejected a child, and its error. The message may differ on each
    /// try, so without a delay every retry would write the status and trigger another reconcile.
    last_rejection: Option<(Timestamp, CreateError)>,
}

impl Reconciler for JobReconciler {
    const NAME: &'static str = "job";
    type Key = Key;
    type Context = JobCaches;

    fn new((namespace, name): Key, caches: Arc<JobCaches>) -> Self {
        Self {
            namespace,
            name,
            caches,
            failures: FailureTracker::default(),
            stop_events: StopEvents::default(),
            missing_pods: MissingPodTracker::default(),
            has_created_jobs: false,
            written: WrittenVersions::default(),
            last_rejection: None,
        }
    }

    fn get_object_count(&self) -> usize {
        let job = self.caches.jobs.get(&self.namespace, &self.name);
        job.iter()
            .flat_map(|job| job.status.roles.values())
            .map(|role| role.active as usize)
            .sum()
    }

    async fn reconcile(&mut self) -> Result<Requeue, String> {
        let written = std::mem::take(&mut self.written);
        tokio::join!(
            self.caches
                .cluster
                .services
                .wait_for_version(written.service),
            self.caches.children.wait_for_version(written.job)
        );
        let job = match self.caches.jobs.get(&self.namespace, &self.name) {
            Some(job) if !job.deleting => job,
            _ => return Ok(Requeue::Never),
        };
        let spec = match &job.spec {
            Ok(spec) => spec,
            Err(error) => {
                return self
                    .report_unrunnable_job(&job, JobReason::InvalidSpec, error)
                    .await;
            }
        };
        if self.get_scope().excludes(&self.namespace) {
            return self
                .report_unrunnable_job(
                    &job,
                    JobReason::NamespaceNotEnabled,
                    EXCLUDED_NAMESPACE_MESSAGE,
                )
                .await;
        }
        // A job that is deleted and recreated under its name may reuse this reconciler.
        if job.status.conditions.is_empty() {
            self.last_rejection = None;
        }
        if get_expiry_time(spec, &job.status).is_some_and(|expiry| expiry <= Timestamp::now()) {
            self.delete_expired(&job).await?;
            return Ok(Requeue::OnChange);
        }
        self.reconcile_job(&job, spec).await
    }
}

impl JobReconciler {
    fn get_scope(&self) -> &Scope {
        &self.caches.cluster.scope
    }

    fn get_api<K: kube::Resource<DynamicType = ()>>(&self) -> Api<DynamicObject> {
        let resource = ApiResource::erase::<K>(&());
        self.get_scope()
            .dynamic_api(&resource, Some(&self.namespace))
    }

    /// Decides the next step for a job with a valid `spec`, and applies it.
    async fn reconcile_job(
        &mut self,
        job: &JobState,
        spec: &RendezvousJobSpec,
    ) -> Result<Requeue, String> {
        let mut owned = read_cached_resources(&self.caches, &self.namespace, job).await;
        self.annotate_pods(job, &mut owned).await?;
        let mut observed = ObservedJob::new(job, spec, &owned, Timestamp::now());
        let mut step = self.decide_step(&observed);
        self.has_created_jobs |= !owned.children.is_empty();
        if step.needs_live_read(&job.status, self.has_created_jobs) {
            owned = read_live_resources(self.get_scope(), &self.namespace, job).await?;
            self.annotate_pods(job, &mut owned).await?;
            observed = ObservedJob::new(job, spec, &owned, Timestamp::now());
            step = self.decide_step(&observed);
        }

        for child in &step.delete {
            // Foreground deletion keeps the Job until its pods are deleted.
            self.delete_child(child, DeleteParams::foreground()).await?;
        }
        for child in observed.list_blocked_children() {
            self.delete_child(child, DeleteParams::background()).await?;
        }
        if let Err(error) = self.apply_step_with_backoff(&observed, &step).await {
            self.report_create_error(&observed, step, &error).await?;
            return Err(error.message().to_owned());
        }
        if self.written.job > 0 {
            // In a burst of new jobs, create the children of all before writing any status.
            return Ok(Requeue::AfterOtherKeys);
        }
        if step.create.is_some() && step.status.phase == JobPhase::Pending {
            step = self.diagnose_missing_pods(&observed, step).await?;
        }
        let requeue_at = step.requeue_at.or(get_expiry_time(spec, &job.status));
        let requeue_at = requeue_at
            .into_iter()
            .chain(observed.get_next_lost_pod_deadline())
            .min();
        self.update_status(job, step).await?;
        Ok(Requeue::at(requeue_at))
    }

    /// Adds what the pods' statuses lack: NotReady nodes, and stops by the kubelet.
    async fn annotate_pods(
        &mut self,
        job: &JobState,
        owned: &mut OwnedResources,
    ) -> Result<(), String> {
        let nodes = &self.caches.cluster.index().nodes;
        for pod in &mut owned.pods {
            *pod = nodes.update_pod(Arc::clone(pod));
        }
        if job.status.phase == JobPhase::Succeeded {
            return Ok(());
        }
        let (scope, pods) = (&self.caches.cluster.scope, &mut owned.pods);
        self.stop_events
            .annotate_stopped_pods(scope, &self.namespace, pods)
            .await
    }

    fn decide_step(&mut self, observed: &ObservedJob<'_>) -> Step {
        self.failures.update(observed);
        decide_next_step(observed, self.failures.get_first_failure())
    }

    /// Calls `apply_step`, but returns the last rejection instead until `RETRY_INTERVAL` has
    /// passed.
    async fn apply_step_with_backoff(
        &mut self,
        observed: &ObservedJob<'_>,
        step: &Step,
    ) -> Result<(), CreateError> {
        let creates_objects =
            step.create.is_some() || step.workload_action == Some(WorkloadAction::Create);
        if let Some((rejected_at, rejection)) = &self.last_rejection
            && creates_objects
            && observed.now < *rejected_at + RETRY_INTERVAL
        {
            return Err(rejection.clone());
        }
        let result = self.apply_step(observed, step).await;
        if let Err(rejection @ CreateError::Refused(_)) = &result {
            self.last_rejection = Some((observed.now, rejection.clone()));
        }
        result
    }

    /// Applies the Workload action of `step`, and creates its children.
    async fn apply_step(
        &mut self,
        observed: &ObservedJob<'_>,
        step: &Step,
    ) -> Result<(), CreateError> {
        let (job, config) = (observed.job, self.caches.cluster.config());
        let builder = ChildBuilder {
            owner: &job.owner,
            namespace: &self.namespace,
            spec: observed.spec,
            attempt: job.status.attempt,
            has_earlier_pods: observed.list_earlier_pods().any(|pod| !pod.has_ended()),
            cluster_domain: &config.cluster_domain,
            volcano_queue: job.volcano_queue.as_deref(),
        };
        if let Some(action) = step.workload_action {
            let version = self.apply_workload_action(action, job, &builder).await?;
            self.caches.get_workloads().wait_for_version(version).await;
        }
        let Some(missing_roles) = &step.create else {
            return Ok(());
        };
        let mut workload = None;
        if job.status.queue.is_some() && !missing_roles.is_empty() {
            let name = format_workload_name(&job.owner);
            let result = self.get_workload_api().get(&name).await;
            workload = Some(
                result.map_err(|error| CreateError::from_api_error("Workload", &name, &error))?,
            );
        }
        self.has_created_jobs |= !missing_roles.is_empty();
        let (workload, written) = (workload.as_ref(), &mut self.written);
        create_children(&self.caches, &builder, missing_roles, workload, written).await
    }

    fn get_workload_api(&self) -> Api<DynamicObject> {
        let resource = get_workload_resource();
        self.get_scope()
            .dynamic_api(&resource, Some(&self.namespace))
    }

    /// Returns the Workload's new resource version, or 0.
    async fn apply_workload_action(
        &self,
        action: WorkloadAction,
        job: &JobState,
        builder: &ChildBuilder<'_>,
    ) -> Result<u64, CreateError> {
        let (api, name) = (self.get_workload_api(), format_workload_name(&job.owner));
        match action {
            WorkloadAction::Create => {
                let queue = job.status.queue.as_deref().unwrap_or_default();
                kueue::create_workload(self.get_scope(), builder, queue, &job.kueue_labels).await
            }
            WorkloadAction::ReleaseQuota => kueue::release_quota(&api, &name).await,
            WorkloadAction::SetPodsReady { ready } => {
                kueue::set_pods_ready(&api, &name, ready).await
            }
            WorkloadAction::Delete => {
                let deleted = delete_if_present(&api, &name, &DeleteParams::background()).await;
                deleted.map(|()| 0).map_err(CreateError::Transient)
            }
        }
    }

    /// Writes a non-transient `error` to the status. Aborts the attempt if only some roles have a
    /// Job.
    async fn report_create_error(
        &self,
        observed: &ObservedJob<'_>,
        mut step: Step,
        error: &CreateError,
    ) -> Result<(), String> {
        let Some(reason) = error.to_job_reason() else {
            return Ok(());
        };
        let has_missing_role = step.create.as_ref().is_some_and(|roles| !roles.is_empty());
        if has_missing_role && (self.written.job > 0 || observed.has_attempt_started()) {
            step = abort_attempt(observed, reason, error.message());
        } else {
            step.reason = reason;
            step.message = error.message().to_owned();
        }
        self.update_status(observed.job, step).await
    }

    /// Changes `step` to report `PodsRefused` if a Job can't create its pods. If the pods are
    /// rejected while others run, the returned step aborts the attempt.
    async fn diagnose_missing_pods(
        &mut self,
        observed: &ObservedJob<'_>,
        mut step: Step,
    ) -> Result<Step, String> {
        let Some(child) = observed.find_child_missing_pods() else {
            return Ok(step);
        };
        step.requeue_at = Some(observed.now + RETRY_INTERVAL);
        let (scope, pods) = (&self.caches.cluster.scope, &observed.owned.pods);
        let failure = self
            .missing_pods
            .find_create_failure(scope, &self.namespace, child, pods);
        let Some(failure) = failure.await? else {
            return Ok(step);
        };
        if failure.is_rejection && observed.has_live_pods() {
            return Ok(abort_attempt(
                observed,
                JobReason::PodsRefused,
                &failure.message,
            ));
        }
        step.reason = JobReason::PodsRefused;
        step.message = failure.message;
        Ok(step)
    }

    async fn delete_child(&self, child: &ChildJob, params: DeleteParams) -> Result<(), String> {
        let params = params.preconditions(Preconditions {
            uid: Some(child.uid.clone()),
            resource_version: None,
        });
        delete_if_present(&self.get_api::<Job>(), &child.name, &params).await
    }

    /// Deletes a job whose `ttlSecondsAfterFinished` has expired.
    async fn delete_expired(&self, job: &JobState) -> Result<(), String> {
        // The precondition fails if the TTL was raised since the job was read.
        let params = DeleteParams::background().preconditions(Preconditions {
            uid: None,
            resource_version: Some(job.resource_version.clone()),
        });
        delete_if_present(&self.get_api::<RendezvousJob>(), &self.name, &params).await
    }

    /// Writes `reason` and `message` to the status, and leaves the job's children unchanged.
    async fn report_unrunnable_job(
        &self,
        job: &JobState,
        reason: JobReason,
        message: &str,
    ) -> Result<Requeue, String> {
        let step = Step::new(job.status.clone(), reason, message);
        self.update_status(job, step).await?;
        Ok(Requeue::OnChange)
    }

    /// Writes the status if it has changed, and an Event if its reason has.
    async fn update_status(&self, job: &JobState, step: Step) -> Result<(), String> {
        let mut status = step.build_status(job);
        if matches!(step.reason, JobReason::Starting | JobReason::Running) {
            let subject = Subject::Job(self.namespace.clone(), self.name.clone());
            let diagnoses = &self.caches.cluster.diagnoses;
            diagnoses.add_stuck_condition(subject, &job.status.conditions, &mut status.conditions);
        }
        if status == job.status {
            return Ok(());
        }
        // The write is conditional on the resource version, so even two leaders count a failure once.
        let api = self.get_api::<RendezvousJob>();
        let Some(version) =
            replace_status(&api, &self.name, &job.resource_version, &status).await?
        else {
            return Ok(());
        };
        if let Some(cause) = step.restart {
            self.caches.metrics.count_job_restart(cause);
        }
        let needs_event =
            is_new_reason(&job.status.conditions, step.reason.as_str()) || step.restart.is_some();
        if needs_event && !step.reason.is_routine() {
            let event = PendingEvent {
                involved_object: job.owner.clone(),
                reason: Reason::Job(step.reason),
                message: step.message,
            };
            event
                .publish(self.get_scope(), &self.namespace, Some(version))
                .await;
        }
        self.caches.jobs.wait_for_version(version).await;
        Ok(())
    }
}

/// Ignores NotFound, and the Conflict of a failed precondition.
async fn delete_if_present(
    api: &Api<DynamicObject>,
    name: &str,
    params: &DeleteParams,
) -> Result<(), String> {
    match Collection::from_api(api).delete(name, params).await {
        Err(error) if !matches!(get_status_code(&error), Some(404 | 409)) => {
            Err(format!("can't delete {name}: {}", describe_error(&error)))
        }
        _ => Ok(()),
    }
}
