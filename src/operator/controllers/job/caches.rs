//! Reads RendezvousJobs and the objects that they own, from watch caches or from the API server.
//!
//! A change to a cached Job, Kueue Workload or PodGroup enqueues the RendezvousJob that owns it.
//! Pods come from the pod index, which all controllers share.

use std::sync::{Arc, OnceLock};

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DynamicObject, PatchParams};
use kube::runtime::watcher;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

use super::children::{build_label_patch, get_pod_group_resource};
use super::kueue::{WorkloadState, format_workload_name, get_workload_resource};
use super::observed::OwnedResources;
use super::state::{ChildJob, JobState};
use crate::operator::api::job::{Gang, RendezvousJob};
use crate::operator::controllers::cluster::Cluster;
use crate::operator::controllers::queue::QueueSender;
use crate::operator::k8s::cache::{self, Cache, Change, Key};
use crate::operator::k8s::client::{Scope, describe_error};
use crate::operator::k8s::collection::Collection;
use crate::operator::k8s::limits::RawObject;
use crate::operator::k8s::names::JOB_LABEL;
use crate::operator::k8s::objects::find_controller;
use crate::operator::k8s::pod::Pod;
use crate::operator::metrics::Metrics;
use crate::operator::model::pod_state::PodState;

/// The state that all [`JobReconciler`](super::JobReconciler)s share.
pub struct JobCaches {
    pub(super) cluster: Arc<Cluster>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) jobs: Cache<JobState>,
    pub(super) children: Cache<ChildJob>,
    /// The watch starts when a job first names a Kueue queue.
    workloads: OnceLock<Cache<WorkloadState>>,
    /// The owner of each PodGroup, indexed by `Gang`. Each watch starts when a job first uses it.
    pod_groups: [OnceLock<Cache<OwnerReference>>; 2],
    queue: QueueSender<Key>,
}

impl JobCaches {
    /// Returns once the caches have synced.
    pub async fn watch(
        cluster: Arc<Cluster>,
        queue: QueueSender<Key>,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        let scope = &cluster.scope;
        let jobs = Cache::start(
            scope.dynamic_api(&ApiResource::erase::<RendezvousJob>(&()), None),
            watcher::Config::default(),
            |job: DynamicObject| Some(job.into()),
            build_change_handler(&queue, |job: &JobState| &job.owner.name),
        );
        let children = Cache::start(
            scope.dynamic_api(&ApiResource::erase::<Job>(&()), None),
            cache::select_by_labels(JOB_LABEL),
            |job| ChildJob::from_job(&job),
            build_change_handler(&queue, |child: &ChildJob| &child.owner.name),
        );
        tokio::join!(jobs.wait_until_synced(), children.wait_until_synced());
        Arc::new(Self {
            cluster,
            metrics,
            jobs,
            children,
            workloads: OnceLock::new(),
            pod_groups: Default::default(),
            queue,
        })
    }

    pub(super) fn get_workloads(&self) -> &Cache<WorkloadState> {
        self.workloads.get_or_init(|| {
            Cache::start_optional(
                self.cluster
                    .scope
                    .dynamic_api(&get_workload_resource(), None),
                cache::select_by_labels(JOB_LABEL),
                |workload| WorkloadState::from_workload(&workload),
                build_change_handler(&self.queue, |workload: &WorkloadState| &workload.job_name),
            )
        })
    }

    pub(super) fn get_pod_groups(&self, gang: Gang) -> &Cache<OwnerReference> {
        self.pod_groups[gang as usize].get_or_init(|| {
            Cache::start_optional(
                self.cluster
                    .scope
                    .dynamic_api(&get_pod_group_resource(gang), None),
                cache::select_by_labels(JOB_LABEL),
                |group| find_controller(&group.metadata).cloned(),
                build_change_handler(&self.queue, |owner: &OwnerReference| &owner.name),
            )
        })
    }
}

/// Returns a cache callback that enqueues the RendezvousJob which `get_job_name` names.
fn build_change_handler<T>(
    queue: &QueueSender<Key>,
    get_job_name: fn(&T) -> &String,
) -> impl Fn(Change<'_, T>) + use<T> {
    let queue = queue.clone();
    move |change| {
        if let Some(((namespace, _), object)) = change.get_object() {
            let _ = queue.send((namespace.clone(), get_job_name(object).clone()));
        }
    }
}

/// Reads the Jobs, pods and Workload of `job` from the caches.
pub async fn read_cached_resources(
    caches: &JobCaches,
    namespace: &str,
    job: &JobState,
) -> OwnedResources {
    let name = &job.owner.name;
    let mut workload = None;
    if job.status.queue.is_some() {
        // `read_live_resources` reports the error if Workloads can't be read.
        let _ = caches.get_workloads().wait_for_first_list().await;
        workload = caches
            .get_workloads()
            .get(namespace, &format_workload_name(&job.owner));
    }
    let mut children = caches.children.list_with_prefix(namespace, name);
    children.retain(|child| child.owner.uid == job.owner.uid);
    let index = &caches.cluster.objects.index;
    let pods = index.read(namespace, |groups| groups.list_rendezvous_job_pods(name));
    OwnedResources {
        children,
        pods,
        workload,
    }
}

/// Reads the Jobs, pods and Workload of `job` from the API server, and restores the Workload's job
/// label.
///
/// Jobs are listed before pods, so a pod that a Job has counted is either terminated or deleted.
pub async fn read_live_resources(
    scope: &Scope,
    namespace: &str,
    job: &JobState,
) -> Result<OwnedResources, String> {
    let format_error = |error| {
        format!(
            "can't read the job's Jobs, pods or Workload: {}",
            describe_error(&error)
        )
    };
    let selector = format!("{JOB_LABEL}={}", job.owner.name);
    let jobs = scope.dynamic_api(&ApiResource::erase::<Job>(&()), Some(namespace));
    let children = list_by_selector(&jobs, &selector, |job| ChildJob::from_job(&job)).await;
    let mut children = children.map_err(format_error)?;
    children.retain(|child| child.owner.uid == job.owner.uid);
    let pods = scope.namespaced_api::<Pod>(namespace);
    let pods = list_by_selector(&pods, &selector, |pod| Some(PodState::from_pod(&pod))).await;
    let pods = pods.map_err(format_error)?;
    let workload = match job.status.queue {
        Some(_) => read_workload(scope, namespace, job)
            .await
            .map_err(format_error)?,
        None => None,
    };
    Ok(OwnedResources {
        children,
        pods,
        workload: workload.map(Arc::new),
    })
}

/// Reads the Workload of `job`, and restores its job label. Without the label it leaves the cache,
/// but still holds the job's quota.
async fn read_workload(
    scope: &Scope,
    namespace: &str,
    job: &JobState,
) -> kube::Result<Option<WorkloadState>> {
    let api = scope.dynamic_api(&get_workload_resource(), Some(namespace));
    let name = format_workload_name(&job.owner);
    let Some(mut workload) = api.get_opt(&name).await? else {
        return Ok(None);
    };
    let labels = [(JOB_LABEL.to_owned(), job.owner.name.clone())].into();
    if find_controller(&workload.metadata).is_some_and(|owner| owner.uid == job.owner.uid)
        && let Some(patch) = build_label_patch(&workload, &labels)
    {
        workload = api.patch(&name, &PatchParams::default(), &patch).await?;
    }
    Ok(WorkloadState::from_workload(&workload))
}

/// Lists the objects that match the label `selector`, and keeps only what `convert` returns.
async fn list_by_selector<K: Resource + Clone + DeserializeOwned, T>(
    api: &Api<K>,
    selector: &str,
    convert: fn(K) -> Option<T>,
) -> kube::Result<Vec<Arc<T>>> {
    let collection = Collection::from_api(api).with_labels(selector);
    let mut objects = Vec::new();
    let add_object =
        |raw: RawObject| objects.extend(raw.decode().ok().and_then(convert).map(Arc::new));
    collection.for_each(add_object).await?;
    Ok(objects)
}
