//! The controller that reports restarts in place, which leave a pod's `restartCount` at 0.
//!
//! It reads the status lines of waiters with `max-restarts`, from their probes' Events and their
//! termination messages. It writes:
//!
//! - the Event `GroupRestarted` and the metric `group_restarts_total`, once for each restart;
//! - the annotation `LAST_RESTART` on a few pods, from which `why` and the next leader read the
//!   count after the Events have expired;
//! - the annotation `GROUP_WAIT_START` on a pod that waits for its group, if its readiness can't
//!   show that.

mod tracker;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::json;
use tokio::sync::mpsc::UnboundedReceiver;

use super::cluster::Cluster;
use super::events::PendingEvent;
use super::pod_writes::{AnnotationUpdate, patch_annotations};
use super::probe_events::ProbeEvent;
use super::queue::{self, Reconciler, Requeue, RequeueDeadline};
use super::reasons::PodReason;
use crate::operator::admission::ObjectSource;
use crate::operator::k8s::names::{GROUP_WAIT_START, LAST_RESTART};
use crate::operator::k8s::pod::Pod;
use crate::operator::metrics::Metrics;
use crate::operator::model::group::GroupKey;
use crate::operator::model::pod_state::PodState;
use crate::operator::model::restarts::GroupRestart;
use tracker::{NewRestart, Report, RestartTracker};

const WORKER_COUNT: u32 = 4;
/// In each group, this many pods get the annotation `LAST_RESTART`, as some may be deleted.
const ANNOTATED_POD_COUNT: usize = 3;
const SYNC_POLL_INTERVAL: SignedDuration = SignedDuration::from_secs(1);
/// Keeps a namespace's counters from expiring while it has pods with `max-restarts`.
const METRIC_REFRESH_INTERVAL: SignedDuration = SignedDuration::from_mins(30);

/// Keyed by the pod's uid.
type EventsByPod<'a> = HashMap<&'a str, Vec<&'a ProbeEvent>>;

pub async fn run(keys: UnboundedReceiver<String>, cluster: &Arc<Cluster>, metrics: &Arc<Metrics>) {
    let context = Arc::new(Context {
        cluster: Arc::clone(cluster),
        metrics: Arc::clone(metrics),
    });
    queue::run::<RestartsReconciler>(keys, context, WORKER_COUNT, Arc::clone(metrics)).await;
}

struct Context {
    cluster: Arc<Cluster>,
    metrics: Arc<Metrics>,
}

/// Identifies the pods that join one barrier. They may belong to several workloads and groups.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum BarrierKey {
    MasterAddress(String),
    Group(GroupKey),
}

struct RestartsReconciler {
    namespace: String,
    context: Arc<Context>,
    trackers: BTreeMap<BarrierKey, RestartTracker>,
    pod_count: usize,
}

impl Reconciler for RestartsReconciler {
    const NAME: &'static str = "restarts";
    type Key = String;
    type Context = Context;

    fn new(namespace: String, context: Arc<Context>) -> Self {
        Self {
            namespace,
            context,
            trackers: BTreeMap::new(),
            pod_count: 0,
        }
    }

    fn get_object_count(&self) -> usize {
        self.pod_count
    }

    async fn reconcile(&mut self) -> Result<Requeue, String> {
        let (now, pods_by_barrier) = (Timestamp::now(), self.list_pods_by_barrier());
        if pods_by_barrier.is_empty() {
            return Ok(Requeue::Never);
        }
        let Some(all_events) = self.context.cluster.list_probe_events(&self.namespace) else {
            return Ok(Requeue::at(Some(now + SYNC_POLL_INTERVAL)));
        };
        self.pod_count = pods_by_barrier.values().map(Vec::len).sum();
        self.trackers
            .retain(|key, _| pods_by_barrier.contains_key(key));
        self.context.metrics.keep_group_restarts(&self.namespace);

        let mut events = EventsByPod::new();
        for event in &all_events {
            events.entry(&event.pod_uid).or_default().push(event);
        }
        let (mut restarts, mut annotations, mut deadline) =
            (Vec::new(), Vec::new(), RequeueDeadline::default());
        deadline.advance_to(now + METRIC_REFRESH_INTERVAL);
        for (key, pods) in &pods_by_barrier {
            let tracker = self.trackers.entry(key.clone()).or_default();
            let reports = collect_reports(pods, &events);
            restarts.extend(tracker.find_new_restarts(pods, &reports, now));
            if let Some(latest) = &tracker.latest {
                annotations.extend(plan_restart_annotations(latest, &reports));
            }
            for pod in pods {
                annotations.extend(plan_wait_annotation(pod, &events, now, &mut deadline));
            }
        }
        let result = patch_annotations(&self.context.cluster, &self.namespace, annotations).await;
        for restart in restarts {
            self.publish_restart(restart).await;
        }
        result.map(|()| deadline.to_requeue())
    }
}

impl RestartsReconciler {
    fn list_pods_by_barrier(&self) -> BTreeMap<BarrierKey, Vec<Arc<PodState>>> {
        let index = self.context.cluster.index();
        let pods: Vec<_> = index.read(&self.namespace, |groups| {
            let supervised = groups.pods().filter(|pod| pod.record.restarts_in_place);
            supervised.cloned().collect()
        });
        let mut pods_by_barrier: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for pod in pods {
            let key = match &pod.record.master {
                Some(address) => BarrierKey::MasterAddress(address.clone()),
                None => BarrierKey::Group(GroupKey::from_pod(&pod)),
            };
            pods_by_barrier.entry(key).or_default().push(pod);
        }
        pods_by_barrier
    }

    /// Counts the restart in the metric, and publishes its Events.
    async fn publish_restart(&self, NewRestart { restart, exit, pod }: NewRestart) {
        let Context {
            cluster, metrics, ..
        } = &*self.context;
        metrics.count_group_restart(&self.namespace, exit);
        let (count, max_restarts) = (restart.count, restart.max_restarts);
        let message = format!(
            "{}; restart {count} of {max_restarts}, {} left",
            restart.cause,
            max_restarts.saturating_sub(count)
        );
        for target in self.find_event_targets(&pod).await {
            PendingEvent::for_object(target, PodReason::GroupRestarted, &message)
                .publish(&cluster.scope, &self.namespace, Some(restart.unix_time))
                .await;
        }
    }

    /// Returns the pod's owner and its topmost owner, or the pod itself if it has none.
    async fn find_event_targets(&self, pod: &PodState) -> Vec<OwnerReference> {
        let Some(owner) = &pod.owner else {
            return vec![pod.to_reference()];
        };
        let child = Pod {
            metadata: ObjectMeta {
                namespace: Some(self.namespace.clone()),
                owner_references: Some(vec![owner.clone()]),
                ..ObjectMeta::default()
            },
            ..Pod::default()
        };
        let chain = self
            .context
            .cluster
            .objects
            .get_owners(&child, |_| false)
            .await;
        let topmost = chain.unwrap_or_default().into_iter().skip(1).next_back();
        let targets = std::iter::once(owner.clone());
        targets.chain(topmost.map(|top| top.reference)).collect()
    }
}

/// Returns the status lines in the Events and termination messages of `pods`.
fn collect_reports<'a>(pods: &'a [Arc<PodState>], events: &EventsByPod<'a>) -> Vec<Report<'a>> {
    let mut reports = Vec::new();
    for pod in pods {
        let own_events = events.get(pod.uid.as_str()).into_iter().flatten();
        reports.extend(own_events.map(|event| Report {
            pod,
            status: &event.status,
            container_started: pod.waiter_restart_time.unwrap_or(pod.created),
        }));
        reports.extend(pod.exit_report.iter().map(|exit| Report {
            pod,
            status: &exit.status,
            container_started: exit.container_started,
        }));
    }
    reports
}

/// Stores `latest` on [`ANNOTATED_POD_COUNT`] pods of each group. Only a pod that has reported the
/// restart is annotated, so that a later job with the same master does not inherit it.
fn plan_restart_annotations(
    latest: &GroupRestart,
    reports: &[Report<'_>],
) -> Vec<AnnotationUpdate> {
    let mut groups: BTreeMap<GroupKey, BTreeMap<&str, &Arc<PodState>>> = BTreeMap::new();
    for Report { pod, status, .. } in reports {
        if status.restarts >= latest.count && !pod.deleting {
            let reporters = groups.entry(GroupKey::from_pod(pod)).or_default();
            reporters.insert(&pod.name, pod);
        }
    }
    let (value, mut annotations) = (json!(latest), Vec::new());
    for reporters in groups.into_values() {
        let (annotated, others): (Vec<_>, Vec<_>) = reporters
            .into_values()
            .partition(|pod| pod.last_restart.as_deref() == Some(latest));
        let missing_count = ANNOTATED_POD_COUNT.saturating_sub(annotated.len());
        let chosen = others.into_iter().take(missing_count);
        annotations
            .extend(chosen.map(|pod| AnnotationUpdate::new(pod, LAST_RESTART, Some(&value))));
    }
    annotations
}

/// Sets or removes [`GROUP_WAIT_START`] on a pod without our readiness probe, from its latest Event.
fn plan_wait_annotation(
    pod: &Arc<PodState>,
    events: &EventsByPod<'_>,
    now: Timestamp,
    deadline: &mut RequeueDeadline,
) -> Option<AnnotationUpdate> {
    if pod.record.has_group_readiness_probe || !pod.is_running() || !pod.has_passed_waiter() {
        return None;
    }
    let own_events = events.get(pod.uid.as_str()).into_iter().flatten();
    let latest = own_events.max_by_key(|event| event.time);
    let start = latest.and_then(|event| event.get_wait_start(now));
    let start = start.filter(|start| {
        pod.waiter_restart_time
            .is_none_or(|restarted_at| *start >= restarted_at)
    });
    if let Some(event) = latest.filter(|_| start.is_some()) {
        deadline.advance_to(event.get_expiry());
    }
    (start.is_some() != pod.group_wait_since.is_some())
        .then(|| AnnotationUpdate::new(pod, GROUP_WAIT_START, start))
}
