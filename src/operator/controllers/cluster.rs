//! The caches that all controllers share, and the routing of their changes to the work queues.
//!
//! It watches our Services, all Rendezvous, the labelled Namespaces and the probes' Events, and
//! subscribes to the pod index. It writes nothing. A replica creates a new [`Cluster`] whenever its
//! role changes.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::watcher;
use kube::{Api, Resource, ResourceExt};
use serde::Deserialize;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{broadcast, watch};

use super::conditions::{DiagnosisStore, Subject};
use super::probe_events::{ProbeEvent, watch_probe_events};
use super::queue::QueueSender;
use super::services::ServiceState;
use crate::operator::admission::ClusterObjects;
use crate::operator::api::rendezvous::{Rendezvous, RendezvousStatus};
use crate::operator::config::Config;
use crate::operator::config::checked_rendezvous::CheckedRendezvous;
use crate::operator::k8s::cache::{Cache, Change, Key, select_by_labels};
use crate::operator::k8s::client::{Scope, Unavailable};
use crate::operator::k8s::names::{INJECT_LABEL, JOB_LABEL, MANAGED_BY, NAME};
use crate::operator::k8s::objects::build_owner_reference;
use crate::operator::model::index::Index;
use crate::operator::model::pod_state::PodState;

/// A receiver that lags by more messages assumes that one was for its namespace.
const MASTER_UPDATE_CAPACITY: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum ReplicaRole {
    Leader,
    /// Another replica holds the Lease, or none does.
    Standby,
}

pub struct Cluster {
    pub scope: Scope,
    pub role: ReplicaRole,
    pub objects: Arc<ClusterObjects>,
    config: watch::Receiver<Arc<Config>>,
    pub services: Cache<ServiceState>,
    pub rendezvous: Cache<RendezvousState>,
    /// The namespaces in `scope` that have [`INJECT_LABEL`].
    pub enabled_namespaces: Cache<()>,
    /// Only the leader watches these.
    probe_events: Option<Cache<ProbeEvent>>,
    pub queues: QueueSenders,
    pub diagnoses: DiagnosisStore,
}

impl Cluster {
    /// Starts the watches, and returns when they and the pod index have synced.
    pub async fn watch(
        scope: &Scope,
        objects: &Arc<ClusterObjects>,
        config: &watch::Receiver<Arc<Config>>,
        queues: QueueSenders,
        role: ReplicaRole,
    ) -> Arc<Self> {
        let pod_queues = queues.clone();
        let index = &objects.index;
        index.set_listener(move |namespace, pod| pod_queues.enqueue_pod(namespace, pod));
        let cluster = Self {
            services: Cache::start(
                scope.scoped_api(),
                select_by_labels(&format!("{MANAGED_BY}={NAME}")),
                ServiceState::from_service,
                queues.build_change_handler(|service: &ServiceState| service.job_name.as_ref()),
            ),
            rendezvous: Cache::start(
                scope.dynamic_api(&ApiResource::erase::<Rendezvous>(&()), None),
                watcher::Config::default(),
                |object: DynamicObject| Some(object.into()),
                queues.build_change_handler(|_| None),
            ),
            enabled_namespaces: watch_enabled_namespaces(scope, queues.clone()),
            probe_events: (role == ReplicaRole::Leader).then(|| {
                let queues = queues.clone();
                watch_probe_events(scope, move |namespace, event| {
                    queues.enqueue_probe_event(namespace, event)
                })
            }),
            scope: scope.clone(),
            role,
            objects: Arc::clone(objects),
            config: config.clone(),
            queues,
            diagnoses: DiagnosisStore::default(),
        };
        tokio::join!(
            index.wait_until_synced(),
            cluster.services.wait_until_synced(),
            cluster.rendezvous.wait_until_synced(),
            cluster.enabled_namespaces.wait_until_synced()
        );
        Arc::new(cluster)
    }

    pub fn index(&self) -> &Index {
        &self.objects.index
    }

    pub fn config(&self) -> Arc<Config> {
        Arc::clone(&self.config.borrow())
    }

    /// Returns `None` until the first list has finished, and on a standby replica.
    pub fn list_probe_events(&self, namespace: &str) -> Option<Vec<Arc<ProbeEvent>>> {
        let cache = self.probe_events.as_ref()?;
        (cache.check_availability() != Err(Unavailable::Syncing)).then(|| cache.list(namespace))
    }

    pub fn get_rendezvous_api(&self, namespace: &str) -> Api<DynamicObject> {
        let resource = ApiResource::erase::<Rendezvous>(&());
        self.scope.dynamic_api(&resource, Some(namespace))
    }
}

fn watch_enabled_namespaces(scope: &Scope, queues: QueueSenders) -> Cache<()> {
    let served = scope.clone();
    Cache::start(
        Api::<Namespace>::all(scope.client.clone()),
        select_by_labels(&format!("{INJECT_LABEL}=true")),
        move |namespace| (!served.excludes(&namespace.name_any())).then_some(()),
        move |change| {
            if let Some(((_, name), ())) = change.get_object() {
                queues.enqueue(name, None);
            }
        },
    )
}

/// The input of each controller's work queue. A `String` key is a namespace.
#[derive(Clone)]
pub struct QueueSenders {
    pub namespace: QueueSender<String>,
    pub diagnosis: QueueSender<String>,
    pub restarts: QueueSender<String>,
    pub jobs: QueueSender<Key>,
    /// Receives the namespace of each update of a master that has started or joined a barrier.
    pub master_updates: broadcast::Sender<String>,
}

pub struct QueueReceivers {
    pub namespace: UnboundedReceiver<String>,
    pub diagnosis: UnboundedReceiver<String>,
    pub restarts: UnboundedReceiver<String>,
    pub jobs: UnboundedReceiver<Key>,
}

pub fn create_queues() -> (QueueSenders, QueueReceivers) {
    let (namespace, diagnosis) = (unbounded_channel(), unbounded_channel());
    let (restarts, jobs) = (unbounded_channel(), unbounded_channel());
    let senders = QueueSenders {
        namespace: namespace.0,
        diagnosis: diagnosis.0,
        restarts: restarts.0,
        jobs: jobs.0,
        master_updates: broadcast::Sender::new(MASTER_UPDATE_CAPACITY),
    };
    let receivers = QueueReceivers {
        namespace: namespace.1,
        diagnosis: diagnosis.1,
        restarts: restarts.1,
        jobs: jobs.1,
    };
    (senders, receivers)
}

impl QueueSenders {
    /// Triggers the controller that writes the status of `subject`.
    pub fn enqueue_subject(&self, subject: Subject) {
        match subject {
            Subject::Rendezvous(namespace, _) => drop(self.namespace.send(namespace)),
            Subject::Job(namespace, name) => drop(self.jobs.send((namespace, name))),
        }
    }

    /// Triggers the namespace controller, and the job controller if `job_name` is set.
    fn enqueue(&self, namespace: &str, job_name: Option<&String>) {
        let _ = self.namespace.send(namespace.to_owned());
        if let Some(job_name) = job_name {
            let _ = self.jobs.send((namespace.to_owned(), job_name.clone()));
        }
    }

    /// Triggers every controller that reads `pod`.
    fn enqueue_pod(&self, namespace: &str, pod: &PodState) {
        self.enqueue(namespace, pod.labels.get(JOB_LABEL));
        let _ = self.diagnosis.send(namespace.to_owned());
        let may_have_started =
            pod.has_started_trainer || (pod.has_barrier() && !pod.ips.is_empty());
        if pod.record.is_master && may_have_started {
            let _ = self.master_updates.send(namespace.to_owned());
        }
        if pod.record.restarts_in_place {
            let _ = self.restarts.send(namespace.to_owned());
        }
    }

    /// Triggers the restarts controller, and the namespace controller if `event` may allow it to
    /// delete a lost pod.
    fn enqueue_probe_event(&self, namespace: &str, event: &ProbeEvent) {
        let _ = self.restarts.send(namespace.to_owned());
        if event.is_long_wait() {
            self.enqueue(namespace, None);
        }
    }

    /// Returns a cache callback that enqueues a changed object's namespace and RendezvousJob.
    fn build_change_handler<T>(
        &self,
        get_job_name: fn(&T) -> Option<&String>,
    ) -> impl Fn(Change<'_, T>) + use<T> {
        let queues = self.clone();
        move |change| {
            if let Some(((namespace, _), object)) = change.get_object() {
                queues.enqueue(namespace, get_job_name(object));
            }
        }
    }
}

/// The fields of a Rendezvous that the cache stores.
#[derive(PartialEq)]
pub struct RendezvousState {
    /// A reference to the Rendezvous itself, for its Service and its Events.
    pub owner: OwnerReference,
    pub resource_version: String,
    pub generation: Option<i64>,
    pub deleting: bool,
    /// The validated spec, or the validation error.
    pub rule: Result<Arc<CheckedRendezvous>, String>,
    pub status: RendezvousStatus,
}

impl RendezvousState {
    pub fn get_valid_rule(&self) -> Option<&CheckedRendezvous> {
        self.rule.as_deref().ok()
    }
}

impl From<DynamicObject> for RendezvousState {
    fn from(object: DynamicObject) -> Self {
        Self {
            owner: build_owner_reference(
                &Rendezvous::api_version(&()),
                &Rendezvous::kind(&()),
                &object.name_any(),
                &object.uid().unwrap_or_default(),
            ),
            resource_version: object.resource_version().unwrap_or_default(),
            generation: object.metadata.generation,
            deleting: object.metadata.deletion_timestamp.is_some(),
            rule: CheckedRendezvous::parse(&object).map(Arc::new),
            status: RendezvousStatus::deserialize(&object.data["status"]).unwrap_or_default(),
        }
    }
}
