//! The namespace controller. Each reconcile handles all groups and Rendezvous of one namespace.
//!
//! ```text
//! pod index, caches, on-demand watches -> NamespaceView -> decisions without I/O -> writes
//! ```
//!
//! | module | writes |
//! |---|---|
//! | [`gates`] | the removal of our scheduling gate |
//! | [`services`] | the headless Services that select masters |
//! | [`lost_pods`] | the deletion of pods on NotReady nodes |
//! | [`master_status`] | the annotation that tells each waiter the state of its master |
//! | [`rendezvous_status`] | the status of each Rendezvous |
//! | [`warnings`] | Warning Events on pods |
//!
//! A standby replica runs the same reconciler, but only revokes master statuses that have become
//! false. The leader may have died, and its Lease takes seconds to expire.

#[cfg(test)]
mod fixtures;
mod gates;
mod lost_pod_writes;
mod lost_pods;
mod master_phase;
mod master_status;
mod observe;
mod rendezvous_status;
mod services;
#[cfg(test)]
mod tests;
mod view;
mod warnings;
mod watches;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::sync::broadcast;

use super::cluster::{Cluster, ReplicaRole};
use super::events::{PendingEvent, publish_all};
use super::queue::{Reconciler, Requeue, RequeueDeadline};
use gates::{plan_gates, remove_gates};
use lost_pod_writes::reconcile_lost_pods;
use master_status::{
    BarrierTracker, has_releasing_status, is_revocation, patch_master_statuses,
    plan_master_statuses,
};
use observe::build_view;
use rendezvous_status::update_rendezvous_statuses;
use services::{InvalidOwners, ensure_services, plan_services};
use warnings::{UninjectedPods, plan_pod_warnings};
use watches::Watches;

/// Keeps a reconcile short, so that Events do not delay the next gate removal or master status.
const MAX_EVENTS_PER_RECONCILE: usize = 64;
/// A standby replica waits this long before it writes, so that a live leader writes first.
const STANDBY_WRITE_DELAY: Duration = Duration::from_millis(250);

pub struct NamespaceReconciler {
    namespace: String,
    cluster: Arc<Cluster>,
    master_updates: broadcast::Receiver<String>,
    watches: Watches,
    barriers: BarrierTracker,
    uninjected_pods: UninjectedPods,
    invalid_owners: InvalidOwners,
    /// The names of the published Events that the last reconcile still requested.
    published_events: HashSet<String>,
    /// In standby mode: the last reconcile found a status to revoke.
    has_pending_revocation: bool,
    deadline: RequeueDeadline,
    pod_count: usize,
}

impl Reconciler for NamespaceReconciler {
    const NAME: &'static str = "namespace";
    type Key = String;
    type Context = Cluster;

    fn new(namespace: String, cluster: Arc<Cluster>) -> Self {
        Self {
            namespace,
            master_updates: cluster.queues.master_updates.subscribe(),
            cluster,
            watches: Watches::default(),
            barriers: BarrierTracker::default(),
            uninjected_pods: UninjectedPods::default(),
            invalid_owners: InvalidOwners::default(),
            published_events: HashSet::new(),
            has_pending_revocation: false,
            deadline: RequeueDeadline::default(),
            pod_count: 0,
        }
    }

    async fn reconcile(&mut self) -> Result<Requeue, String> {
        self.deadline = RequeueDeadline::default();
        self.master_updates = self.master_updates.resubscribe();
        match self.cluster.role {
            ReplicaRole::Leader => self.reconcile_namespace().await,
            ReplicaRole::Standby => self.revoke_stale_statuses().await,
        }
    }

    fn get_object_count(&self) -> usize {
        self.pod_count
    }

    fn get_time_until_deadline(&self) -> Option<Duration> {
        self.deadline.get_remaining_time()
    }

    /// A master's update is urgent, because its workers start only after the next reconcile.
    async fn wait_for_urgent_change(&mut self) {
        while let Ok(namespace) = self.master_updates.recv().await
            && namespace != self.namespace
        {}
    }
}

impl NamespaceReconciler {
    /// Runs every step even if an earlier one fails, so that a rejected Service leaves no pod
    /// gated. Returns the first error.
    async fn reconcile_namespace(&mut self) -> Result<Requeue, String> {
        let (cluster, namespace) = (&*self.cluster, self.namespace.as_str());
        let deadline = &mut self.deadline;
        let mut view = build_view(cluster, namespace, &mut self.watches, deadline).await;
        self.pod_count = view.groups.pods().len();

        let mut events = plan_pod_warnings(&view, deadline);
        let gate_plan = plan_gates(&view, &mut events, deadline);
        let gate_result = remove_gates(cluster, namespace, gate_plan).await;
        let (services, owners) = (plan_services(&view), &mut self.invalid_owners);
        let service_errors =
            ensure_services(cluster, namespace, services, owners, &mut events).await;
        let lost_pod_result = reconcile_lost_pods(cluster, &mut view, deadline).await;
        let updates = plan_master_statuses(&view, &mut self.barriers, deadline);
        let master_status_result = patch_master_statuses(cluster, namespace, updates).await;
        let uninjected_result = self.uninjected_pods.update(cluster, &view).await;
        events.extend(self.uninjected_pods.plan_events(&view));

        // A gate removal makes `view` stale, and the pod's update triggers another reconcile.
        let has_removed_gates = gate_result.as_ref().is_ok_and(|count| *count > 0);
        let status_result = if view.is_complete && !has_removed_gates {
            update_rendezvous_statuses(cluster, &view, &self.uninjected_pods, &service_errors).await
        } else {
            Ok(())
        };
        self.publish_new_events(events).await;

        gate_result
            .and(lost_pod_result)
            .and(master_status_result)
            .and(uninjected_result)
            .and(status_result)?;
        if let Some(error) = service_errors.values().next() {
            return Err(error.message().to_owned());
        }
        let is_idle = !view.is_enabled && view.groups.is_empty() && view.rendezvous.is_empty();
        Ok(match self.deadline.to_requeue() {
            Requeue::OnChange if is_idle => Requeue::Never,
            requeue => requeue,
        })
    }

    /// Overwrites each master status that would start a trainer but is no longer true, unless the
    /// leader does so within [`STANDBY_WRITE_DELAY`].
    async fn revoke_stale_statuses(&mut self) -> Result<Requeue, String> {
        let (cluster, namespace) = (&*self.cluster, self.namespace.as_str());
        let (pod_count, has_revocable_status) = cluster.index().read(namespace, |groups| {
            (
                groups.pods().len(),
                groups.pods().any(|pod| has_releasing_status(pod)),
            )
        });
        self.pod_count = pod_count;
        if pod_count == 0 {
            return Ok(Requeue::Never);
        }
        if !has_revocable_status {
            self.watches = Watches::default();
            return Ok(Requeue::OnChange);
        }
        let view = build_view(cluster, namespace, &mut self.watches, &mut self.deadline).await;
        // Only the leader renews statuses, so their deadlines are discarded.
        let renewal_deadline = &mut RequeueDeadline::default();
        let mut updates = plan_master_statuses(&view, &mut self.barriers, renewal_deadline);
        updates.retain(|(pod, status)| view.is_complete && is_revocation(pod, status));
        if std::mem::replace(&mut self.has_pending_revocation, !updates.is_empty()) {
            patch_master_statuses(cluster, namespace, updates).await?;
        } else if !updates.is_empty() {
            tokio::time::sleep(STANDBY_WRITE_DELAY).await;
            return Ok(Requeue::After(Duration::ZERO));
        }
        Ok(self.deadline.to_requeue())
    }

    /// Publishes those of `events` that the previous reconcile did not, and requeues at once if
    /// there are more than [`MAX_EVENTS_PER_RECONCILE`].
    async fn publish_new_events(&mut self, events: Vec<PendingEvent>) {
        let previous = std::mem::take(&mut self.published_events);
        let mut new_events = Vec::new();
        for event in events {
            let name = event.compute_name(None);
            if !previous.contains(&name) {
                if new_events.len() == MAX_EVENTS_PER_RECONCILE {
                    self.deadline.advance_to(Timestamp::now());
                    continue;
                }
                new_events.push(event);
            }
            self.published_events.insert(name);
        }
        publish_all(&self.cluster.scope, &self.namespace, new_events).await;
    }
}
