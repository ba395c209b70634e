//! The diagnosis controller: reports why groups of pods are stuck.
//!
//! It reads the pod index, and a sample of each group's pods and related objects from the API
//! server. It writes Warning Events, the metrics of waiting pods, and the diagnoses from which the
//! other controllers set the `Stuck` condition.
//!
//! ```text
//! pod index -> groups that are due -> read a sample of each -> diagnose_group -> publish
//! ```
//!
//! It has its own work queue, because its reads can take seconds and must never delay the release
//! of a worker. It starts no watch, and its requests do not grow with the size of a job.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use tokio::sync::mpsc::UnboundedReceiver;

use super::cluster::Cluster;
use super::conditions::Subject;
use super::events::PendingEvent;
use super::queue::{self, Reconciler, Requeue};
use super::reasons::Reason;
use crate::operator::diagnosis::cause::{Cause, Diagnosis};
use crate::operator::diagnosis::groups::diagnose_group;
use crate::operator::diagnosis::read::SnapshotReader;
use crate::operator::k8s::names::JOB_LABEL;
use crate::operator::metrics::Metrics;
use crate::operator::model::address::Address;
use crate::operator::model::group::{Group, GroupKey, Groups};
use crate::operator::model::master::{MasterPods, resolve_master};
use crate::operator::model::pod_state::PodState;
use crate::operator::model::progress::Progress;

/// No reconcile is urgent, and this bounds the requests in flight.
const THREADINESS: u32 = 4;
/// The time that a new leader needs to confirm the previous leader's diagnoses.
const LEADER_HANDOVER_DELAY: Duration = Duration::from_secs(40);

/// Reconciles each namespace that the channel receives.
pub async fn run(
    namespace_rx: UnboundedReceiver<String>,
    cluster: &Arc<Cluster>,
    metrics: &Arc<Metrics>,
) {
    let shared = Arc::new((Arc::clone(cluster), Arc::clone(metrics)));
    let workers =
        queue::run::<DiagnosisReconciler>(namespace_rx, shared, THREADINESS, Arc::clone(metrics));
    let clear_inherited_diagnoses = async {
        tokio::time::sleep(LEADER_HANDOVER_DELAY).await;
        for subject in cluster.diagnoses.discard_inherited() {
            cluster.queues.enqueue_subject(subject);
        }
    };
    tokio::join!(workers, clear_inherited_diagnoses);
}

/// With `MIN_READ_INTERVAL`, this bounds one namespace's load on the API server.
const MAX_GROUPS_PER_RECONCILE: usize = 32;
const MIN_READ_INTERVAL: SignedDuration = SignedDuration::from_secs(3);

/// Diagnoses the groups of one namespace.
struct DiagnosisReconciler {
    namespace: String,
    cluster: Arc<Cluster>,
    histories: BTreeMap<GroupKey, GroupHistory>,
    metrics: WaitMetrics,
    /// The Rendezvous and RendezvousJobs that have a published diagnosis.
    stuck_subjects: HashSet<Subject>,
    next_read_at: Timestamp,
    pod_count: usize,
}

impl Reconciler for DiagnosisReconciler {
    const NAME: &'static str = "stuck";
    type Key = String;
    type Context = (Arc<Cluster>, Arc<Metrics>);

    fn new(namespace: String, shared: Arc<Self::Context>) -> Self {
        let (cluster, metrics) = (*shared).clone();
        Self {
            metrics: WaitMetrics::new(namespace.clone(), metrics),
            namespace,
            cluster,
            histories: BTreeMap::new(),
            stuck_subjects: HashSet::new(),
            next_read_at: Timestamp::UNIX_EPOCH,
            pod_count: 0,
        }
    }

    fn get_object_count(&self) -> usize {
        self.pod_count
    }

    async fn reconcile(&mut self) -> Result<Requeue, String> {
        let now = Timestamp::now();
        let groups = self.cluster.index().copy_groups(&self.namespace);
        self.pod_count = groups.pods().len();
        self.metrics.record_wait_durations(&groups, now);
        let is_tracked = |group: &Group| needs_diagnosis(group, &groups);
        let live = Vec::from_iter(groups.iter().filter(|group| is_tracked(group)));
        self.histories
            .retain(|key, _| groups.get(key).is_some_and(is_tracked));
        for group in &live {
            let history = self.histories.entry(group.key.clone());
            history
                .or_insert_with(|| GroupHistory::new(now))
                .observe_pods(group, now);
        }

        let due = self.select_due_groups(now, &live);
        let result = self.diagnose_groups(&due, &groups).await;
        self.publish_diagnoses(&live);
        result?;
        self.publish_events(&due).await;

        if live.is_empty() {
            return Ok(Requeue::Never);
        }
        let due = self
            .histories
            .values()
            .filter_map(GroupHistory::get_due_time)
            .min();
        Ok(Requeue::at(due.map(|due| due.max(self.next_read_at))))
    }
}

impl DiagnosisReconciler {
    /// The groups whose diagnosis is due at `now`, the most overdue first.
    fn select_due_groups<'a>(&self, now: Timestamp, live: &[&'a Group]) -> Vec<&'a Group> {
        if now < self.next_read_at {
            return Vec::new();
        }
        let get_due_time = |group: &&Group| self.histories[&group.key].get_due_time();
        let mut due = live.to_vec();
        due.retain(|group| get_due_time(group).is_some_and(|due| due <= now));
        due.sort_by_key(get_due_time);
        due.truncate(MAX_GROUPS_PER_RECONCILE);
        due
    }

    /// Reads one snapshot with a sample of each of the `due` groups, and records their diagnoses.
    async fn diagnose_groups(&mut self, due: &[&Group], groups: &Groups) -> Result<(), String> {
        if due.is_empty() {
            return Ok(());
        }
        let mut names = BTreeSet::new();
        for group in due {
            let pods = sample_pods_by_state(group)
                .into_iter()
                .chain(select_master_candidates(group, groups));
            names.extend(
                pods.chain(select_notable_pods(group, groups))
                    .map(|pod| pod.name.clone()),
            );
        }
        let reader = SnapshotReader::new(&self.cluster.scope.client, &self.namespace);
        let snapshot = reader.read_sample(names.into_iter().collect()).await;
        let now = Timestamp::now();
        self.next_read_at = now + MIN_READ_INTERVAL;
        let mut snapshot = snapshot?;
        snapshot.apply_nodes(|name| self.cluster.index().nodes.get_readiness(name));
        for group in due {
            // For a waiter that a user wrote, the group's key differs in the snapshot.
            let sampled_pod = group.pods().find_map(|pod| {
                let sampled = snapshot.groups.get_pod(&pod.name);
                sampled.filter(|sampled| sampled.uid == pod.uid)
            });
            let sampled_group =
                sampled_pod.and_then(|pod| snapshot.groups.get(&GroupKey::from_pod(pod)));
            // Ranks and failures are compared among all the pods, which only the index holds.
            let full_group = sampled_group.map(|sampled| {
                if sampled.key == group.key {
                    *group
                } else {
                    sampled
                }
            });
            let result = full_group.and_then(|full_group| diagnose_group(full_group, &snapshot));
            // The namespace controller reports pods that have no waiter.
            let result = result.filter(|result| result.is_injected);
            let owner = result.as_ref().and_then(|result| result.owner.clone());
            if let Some(history) = self.histories.get_mut(&group.key) {
                history.record_diagnosis(result.and_then(|result| result.diagnosis), owner, now);
            }
        }
        Ok(())
    }

    /// Updates the metrics, and enqueues each Rendezvous or RendezvousJob whose `Stuck` condition
    /// changes.
    fn publish_diagnoses(&mut self, live: &[&Group]) {
        let mut counts: BTreeMap<Cause, usize> = BTreeMap::new();
        let mut idle_gpus: BTreeMap<Cause, u64> = BTreeMap::new();
        let mut diagnoses: HashMap<Subject, &Diagnosis> = HashMap::new();
        for group in live {
            let history = &self.histories[&group.key];
            let waiting_pods = group.pods().filter(|pod| pod.is_blocked_in_waiter());
            *idle_gpus.entry(history.get_metric_cause()).or_default() +=
                waiting_pods.map(|pod| u64::from(pod.gpus)).sum::<u64>();
            // Some pod waits throughout a rolling update, which must not fire an alert.
            if history.is_rolling_out() {
                continue;
            }
            let waiting = group.live_pods().filter(|pod| pod.is_blocked());
            *counts.entry(history.get_metric_cause()).or_default() += waiting.count();
            if history.get_metric_cause() == Cause::NodeLost {
                let is_uncounted = |pod: &&Arc<PodState>| pod.deleting || !pod.is_blocked();
                let lost = group.pods().filter(|pod| pod.is_lost());
                *counts.entry(Cause::NodeLost).or_default() += lost.filter(is_uncounted).count();
            }
            let Some(confirmed) = &history.confirmed else {
                continue;
            };
            let namespace = || self.namespace.clone();
            for uid in list_rendezvous_uids(group) {
                diagnoses.insert(Subject::Rendezvous(namespace(), uid.clone()), confirmed);
            }
            if let Some(name) = group.pods().find_map(|pod| pod.labels.get(JOB_LABEL)) {
                diagnoses.insert(Subject::Job(namespace(), name.clone()), confirmed);
            }
        }
        for subject in self.stuck_subjects.iter().chain(diagnoses.keys()) {
            if self
                .cluster
                .diagnoses
                .set(subject, diagnoses.get(subject).copied())
            {
                self.cluster.queues.enqueue_subject(subject.clone());
            }
        }
        self.stuck_subjects = diagnoses.into_keys().collect();
        self.metrics.set_waiting_pods(counts);
        self.metrics.record_idle_gpus(idle_gpus, Timestamp::now());
    }

    /// Publishes the new Events of the `diagnosed` groups sequentially, as nothing waits for them.
    async fn publish_events(&mut self, diagnosed: &[&Group]) {
        let cluster = &self.cluster;
        for group in diagnosed {
            let Some(history) = self.histories.get_mut(&group.key) else {
                continue;
            };
            let (uids, all_rendezvous) = (
                list_rendezvous_uids(group),
                cluster.rendezvous.list(&self.namespace),
            );
            let selected = all_rendezvous
                .iter()
                .filter(|rendezvous| uids.contains(&rendezvous.owner.uid));
            let rendezvous = selected
                .map(|rendezvous| rendezvous.owner.clone())
                .collect();
            for (event, generation) in history.take_new_events(group, rendezvous) {
                event
                    .publish(&cluster.scope, &self.namespace, Some(generation))
                    .await;
            }
        }
    }
}

/// Whether the group has a live injected pod, or only evicted ones that no later attempt replaces.
fn needs_diagnosis(group: &Group, groups: &Groups) -> bool {
    let is_live = |group: &Group| group.live_pods().any(|pod| pod.is_marked());
    let is_successor =
        |other: &Group| other.key.get_job_id() == group.key.get_job_id() && is_live(other);
    let has_lost_pod = || group.pods().any(|pod| pod.is_lost() && pod.is_marked());
    is_live(group) || (has_lost_pod() && !groups.iter().any(is_successor))
}

/// The uids of the Rendezvous objects that selected the group's live pods.
fn list_rendezvous_uids(group: &Group) -> BTreeSet<&String> {
    let pods = group.live_pods();
    pods.filter_map(|pod| pod.record.rendezvous.as_ref())
        .collect()
}

/// The delay before a group's first diagnosis, and between the two that must agree on a cause. So a
/// job whose objects are created a few seconds apart gets no warning.
const FAST_INTERVAL: SignedDuration = SignedDuration::from_secs(10);
/// The interval for a group whose pods have not changed for `IDLE_THRESHOLD`. Services and
/// NetworkPolicies are not watched, so this bounds the delay of their Events to a minute.
const SLOW_INTERVAL: SignedDuration = SignedDuration::from_secs(30);
const IDLE_THRESHOLD: SignedDuration = SignedDuration::from_secs(60);

/// The past diagnoses of one group, which decide when to diagnose it again and which Events to
/// publish.
struct GroupHistory {
    /// A hash that changes when a pod is added, is removed or makes progress.
    fingerprint: u64,
    has_started: bool,
    changed_at: Timestamp,
    /// The time of the last diagnosis, or else when the group was first observed.
    diagnosed_at: Timestamp,
    has_undiagnosed_change: bool,
    latest_cause: Option<Cause>,
    /// A warning whose cause two consecutive diagnoses found.
    confirmed: Option<Diagnosis>,
    /// The topmost owner that the last diagnosis showed.
    owner: Option<OwnerReference>,
    /// Incremented for each newly confirmed cause, so that a recurring cause gets a new Event.
    event_generation: u64,
    /// The objects that already have this generation's Event.
    notified_uids: HashSet<String>,
}

impl GroupHistory {
    fn new(now: Timestamp) -> Self {
        Self {
            fingerprint: 0,
            has_started: false,
            changed_at: now,
            diagnosed_at: now,
            has_undiagnosed_change: true,
            latest_cause: None,
            confirmed: None,
            owner: None,
            event_generation: 0,
            notified_uids: HashSet::new(),
        }
    }

    /// Records whether the pods of `group` have changed since the last call.
    fn observe_pods(&mut self, group: &Group, now: Timestamp) {
        let mut hasher = DefaultHasher::new();
        for pod in group.pods().filter(|pod| pod.is_live() || pod.is_lost()) {
            (pod.is_lost(), pod.deleting).hash(&mut hasher);
            (&pod.uid, pod.progress, pod.is_blocked()).hash(&mut hasher);
        }
        let fingerprint = hasher.finish();
        if fingerprint != self.fingerprint {
            (self.fingerprint, self.changed_at) = (fingerprint, now);
            self.has_undiagnosed_change = true;
            self.has_started = group
                .live_pods()
                .all(|pod| pod.progress == Progress::Started && !pod.is_blocked());
        }
    }

    /// When the next diagnosis is due. `None` for a running job without a cause, until one of its
    /// pods changes.
    fn get_due_time(&self) -> Option<Timestamp> {
        if self.has_started && !self.has_undiagnosed_change && self.latest_cause.is_none() {
            return None;
        }
        let is_idle = self.diagnosed_at.duration_since(self.changed_at) >= IDLE_THRESHOLD;
        // `Starting` can become a warning by a timeout alone, with no change to any pod.
        let is_starting = self.latest_cause == Some(Cause::Starting);
        let interval = if is_idle && !is_starting && !self.has_unconfirmed_cause() {
            SLOW_INTERVAL
        } else {
            FAST_INTERVAL
        };
        Some(self.diagnosed_at + interval)
    }

    /// Whether the latest warning differs from the confirmed one.
    fn has_unconfirmed_cause(&self) -> bool {
        let warning = self.latest_cause.filter(|cause| cause.is_warning());
        warning != self.confirmed.as_ref().map(|confirmed| confirmed.cause)
    }

    /// Stores the `result` of a diagnosis, and confirms a warning whose cause equals the previous
    /// one.
    fn record_diagnosis(
        &mut self,
        result: Option<Diagnosis>,
        owner: Option<OwnerReference>,
        now: Timestamp,
    ) {
        let cause = result.as_ref().map(|diagnosis| diagnosis.cause);
        // Kubernetes has already waited 40 s before it marks a Node NotReady.
        let is_confirmed = cause == self.latest_cause || cause == Some(Cause::NodeLost);
        (self.latest_cause, self.owner) = (cause, owner);
        (self.diagnosed_at, self.has_undiagnosed_change) = (now, false);
        match result.filter(|diagnosis| diagnosis.cause.is_warning()) {
            None => self.confirmed = None,
            Some(diagnosis) if is_confirmed => {
                if self.has_unconfirmed_cause() {
                    self.event_generation += 1;
                    self.notified_uids.clear();
                }
                self.confirmed = Some(diagnosis);
            }
            Some(_) => {}
        }
    }

    fn is_rolling_out(&self) -> bool {
        self.confirmed
            .as_ref()
            .is_some_and(|diagnosis| diagnosis.is_rollout)
    }

    /// The `reason` of the group's pods in the metric.
    fn get_metric_cause(&self) -> Cause {
        match (&self.confirmed, self.latest_cause) {
            (Some(confirmed), _) => confirmed.cause,
            (None, Some(Cause::Queued)) => Cause::Queued,
            (None, _) => Cause::Starting,
        }
    }

    /// The Events for the confirmed cause that have not been returned before, each with its
    /// generation. They go to the group's owners, its `rendezvous` objects and a few of its pods.
    fn take_new_events(
        &mut self,
        group: &Group,
        rendezvous: Vec<OwnerReference>,
    ) -> Vec<(PendingEvent, u64)> {
        let (Some(confirmed), false) = (&self.confirmed, self.has_unconfirmed_cause()) else {
            return Vec::new();
        };
        let mut objects = Vec::from_iter(self.owner.clone().into_iter().chain(rendezvous));
        for pod in select_event_targets(group) {
            objects.extend(pod.owner.clone());
            // The namespace controller publishes `MasterFinished` on the pods, without a delay.
            if confirmed.cause != Cause::MasterFinished {
                objects.push(pod.to_reference());
            }
        }
        let already_notified = std::mem::take(&mut self.notified_uids);
        let mut new_events = Vec::new();
        for object in objects {
            if self.notified_uids.insert(object.uid.clone())
                && !already_notified.contains(&object.uid)
            {
                let event = PendingEvent {
                    involved_object: object,
                    reason: Reason::Stuck(confirmed.cause),
                    message: confirmed.to_string(),
                };
                new_events.push((event, self.event_generation));
            }
        }
        new_events
    }
}

const MAX_PODS_WITH_EVENTS: usize = 10;

fn list_live_pods_oldest_first(group: &Group) -> Vec<&PodState> {
    let mut pods: Vec<&PodState> = group.live_pods().map(AsRef::as_ref).collect();
    pods.sort_by_key(|pod| pod.created);
    pods
}

/// The pods that get an Event: blocked pods first, and workers before the master.
fn select_event_targets(group: &Group) -> Vec<&PodState> {
    let mut pods = list_live_pods_oldest_first(group);
    pods.sort_by_key(|pod| (!pod.is_blocked(), pod.record.is_master));
    pods.truncate(MAX_PODS_WITH_EVENTS);
    pods
}

/// The oldest worker and the oldest master in each distinct start-up state. The state includes
/// `is_blocked`, because a wrapped pod waits while it is Running.
fn sample_pods_by_state(group: &Group) -> Vec<&PodState> {
    let (mut pods, mut seen) = (list_live_pods_oldest_first(group), BTreeSet::new());
    pods.retain(|pod| {
        seen.insert((
            pod.progress,
            pod.has_passed_waiter(),
            pod.is_blocked(),
            pod.is_ready,
            pod.record.is_master,
        ))
    });
    pods
}

/// The rank that failed first, a pod on a lost node, the newest pod, which may supersede a
/// `FailedCreate` Event, and one pod that may belong to the same job from outside the group.
fn select_notable_pods<'a>(
    group: &'a Group,
    groups: &'a Groups,
) -> impl Iterator<Item = &'a PodState> {
    let related = groups
        .find_related_groups(group)
        .find_map(|other| other.live_pods().next());
    group
        .find_first_failed_pod()
        .into_iter()
        .chain(group.find_lost_pod())
        .chain(
            group
                .pods()
                .max_by_key(|pod| pod.created)
                .map(AsRef::as_ref),
        )
        .chain(related.map(AsRef::as_ref))
}

/// The pod that has the master's address, the best pod with its host name but possibly a wrong
/// subdomain, and an earlier master on a lost node. They may have ended, or belong to another job.
fn select_master_candidates<'a>(group: &Group, groups: &'a Groups) -> Vec<&'a PodState> {
    let Some(address) = group.key.master.as_deref().map(Address::parse) else {
        return Vec::new();
    };
    let attempt = group.key.attempt.as_ref();
    let by_address = resolve_master(groups, &address, None, attempt);
    let hostname = address.get_first_label().unwrap_or_default();
    let by_hostname = MasterPods::from_pods(groups.find_pods_by_hostname(hostname), attempt);
    let candidates = [
        by_address.get_likeliest_pod(),
        by_hostname.get_likeliest_pod(),
        groups
            .find_pods_by_address(&address)
            .into_iter()
            .find(|pod| pod.is_lost()),
    ];
    let mut masters = Vec::from_iter(candidates.into_iter().flatten());
    masters.dedup_by_key(|pod| pod.name.clone());
    masters
}

/// One namespace's series of the metrics of waiting. Dropping it removes its gauges, so that a
/// replica which is no longer the leader reports none.
///
/// A gauge of 0 waiting pods is omitted. A counter of idle GPU seconds is removed after an hour
/// without an increase. A worker that times out is not in the histogram of wait durations.
struct WaitMetrics {
    namespace: String,
    metrics: Arc<Metrics>,
    counts: BTreeMap<Cause, usize>,
    /// The GPU counts of the last `record_idle_gpus` call, and its time.
    idle_gpus: (BTreeMap<Cause, u64>, Timestamp),
    /// The uids of the workers that were last seen waiting.
    waiting_uids: HashSet<String>,
}

impl WaitMetrics {
    fn new(namespace: String, metrics: Arc<Metrics>) -> Self {
        Self {
            namespace,
            metrics,
            counts: BTreeMap::new(),
            idle_gpus: Default::default(),
            waiting_uids: HashSet::new(),
        }
    }

    fn set_waiting_pods(&mut self, counts: BTreeMap<Cause, usize>) {
        for cause in self.counts.keys().chain(counts.keys()) {
            let pod_count = counts.get(cause).copied().unwrap_or(0);
            self.metrics
                .set_waiting_pods(&self.namespace, cause.as_str(), pod_count);
        }
        self.counts = counts;
    }

    /// Adds the GPU seconds since the last call to the counters, and stores `gpus` for the next.
    fn record_idle_gpus(&mut self, mut gpus: BTreeMap<Cause, u64>, now: Timestamp) {
        gpus.retain(|_, count| *count > 0);
        // A series that starts at 0 lets Prometheus see its first increase.
        for cause in gpus.keys() {
            self.metrics
                .add_idle_gpu_seconds(&self.namespace, cause.as_str(), 0.0);
        }
        let (previous, since) = std::mem::replace(&mut self.idle_gpus, (gpus, now));
        let seconds = now.duration_since(since).as_secs_f64().max(0.0);
        for (cause, count) in previous {
            self.metrics.add_idle_gpu_seconds(
                &self.namespace,
                cause.as_str(),
                count as f64 * seconds,
            );
        }
    }

    /// Records the wait of each worker that has passed since the last call.
    fn record_wait_durations(&mut self, groups: &Groups, now: Timestamp) {
        let mut previous_uids = std::mem::take(&mut self.waiting_uids);
        for pod in groups.pods().filter(|pod| !pod.record.is_master) {
            let previous_uid = previous_uids.take(&pod.uid);
            if pod.has_passed_waiter() && previous_uid.is_some() {
                let waited = now.duration_since(pod.created).as_secs_f64();
                self.metrics.wait_seconds.observe(waited.max(0.0));
            } else if !pod.has_passed_waiter() && pod.is_live() {
                let uid = previous_uid.unwrap_or_else(|| pod.uid.clone());
                self.waiting_uids.insert(uid);
            }
        }
    }
}

impl Drop for WaitMetrics {
    fn drop(&mut self) {
        self.set_waiting_pods(BTreeMap::new());
    }
}

#[cfg(test)]
mod tests;
