//! Collects evidence of a job's failures that the current status of its pods and Jobs lacks.
//!
//! | type | reads | finds |
//! |---|---|---|
//! | [`FailureTracker`] | the pods of each reconcile | the first failure, even after its pod is deleted |
//! | [`StopEvents`] | `Evicted` and `Killing` Events | pods that exited with 0 because the kubelet stopped them |
//! | [`MissingPodTracker`] | `FailedCreate` Events | why a Job can't create its pods |

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::observed::ObservedJob;
use super::state::ChildJob;
use crate::operator::diagnosis::workloads::{
    find_latest_failed_create, is_rejection, is_superseded,
};
use crate::operator::k8s::client::{Scope, describe_error};
use crate::operator::k8s::collection::Collection;
use crate::operator::k8s::limits::RawObject;
use crate::operator::k8s::objects::Event;
use crate::operator::model::failure::Failure;
use crate::operator::model::pod_state::PodState;

/// Keeps the first pod failure of each Job across reconciles, as the pod may be deleted meanwhile.
#[derive(Default)]
pub struct FailureTracker {
    first_by_job_uid: HashMap<String, TrackedFailure>,
    reconcile_count: u64,
}

struct TrackedFailure {
    failure: Failure,
    /// The pod's completion index. `None` if the pod was still running, so that a later success of
    /// that index does not discard the failure.
    index: Option<i32>,
    reconcile_number: u64,
}

impl FailureTracker {
    /// Records the failures among the pods in `observed`, and drops those of deleted Jobs.
    pub fn update(&mut self, observed: &ObservedJob<'_>) {
        self.reconcile_count += 1;
        let mut previous = std::mem::take(&mut self.first_by_job_uid);
        for role in &observed.roles {
            let Some(child) = role.child.filter(|child| !child.deleting) else {
                continue;
            };
            let current = role.pods.iter().filter_map(|pod| {
                Some(TrackedFailure {
                    failure: pod.failure.clone()?,
                    index: pod.index.filter(|_| pod.has_ended()),
                    reconcile_number: self.reconcile_count,
                })
            });
            // Deleting a pod that has already succeeded is no failure.
            let first = (previous.remove(&child.uid).into_iter().chain(current))
                .filter(|tracked| {
                    !tracked
                        .index
                        .is_some_and(|index| role.succeeded.contains(&index))
                })
                .min_by_key(TrackedFailure::get_sort_key);
            self.first_by_job_uid
                .extend(first.map(|tracked| (child.uid.clone(), tracked)));
        }
    }

    pub fn get_first_failure(&self) -> Option<&Failure> {
        let first = self
            .first_by_job_uid
            .values()
            .min_by_key(|tracked| tracked.get_sort_key());
        first.map(|tracked| &tracked.failure)
    }
}

impl TrackedFailure {
    /// Kubernetes timestamps are whole seconds, so `reconcile_number` breaks a tie. Pods that opt
    /// out of injection come from a separate watch, so they can be observed slightly out of order.
    fn get_sort_key(&self) -> impl Ord + use<> {
        (self.failure.kind, self.failure.time, self.reconcile_number)
    }
}

const EVICTED: &str = "Evicted";
const KILLING: &str = "Killing";

/// By pod uid, the Event with which the kubelet stopped a pod whose status may not show the stop.
/// The kubelet emits it before the stop, so each pod needs one lookup.
///
/// Events can be dropped, so they only add to the failures that `model` finds in pod statuses. They
/// give no cause, so a stop counts as a failure if the pod has a liveness or startup probe, or a
/// storage limit.
#[derive(Default)]
pub struct StopEvents(HashMap<String, Option<Event>>);

impl StopEvents {
    /// Sets `failure` on each of `pods` that has such an Event. Lists Events only if a pod is new.
    pub async fn annotate_stopped_pods(
        &mut self,
        scope: &Scope,
        namespace: &str,
        pods: &mut [Arc<PodState>],
    ) -> Result<(), String> {
        if let Some(mut updated) = self.track_new_pods(pods) {
            // `Evicted` has the more specific message, and the first Event of a pod is kept.
            for reason in [EVICTED, KILLING] {
                let selector = format!("reason={reason}");
                for_each_event(scope, namespace, &selector, |event| {
                    updated.record_event(event)
                })
                .await?;
            }
            *self = updated;
        }
        self.set_pod_failures(pods);
        Ok(())
    }

    /// A copy with an entry for each of `pods` that needs a lookup, or `None` if none of them is
    /// new.
    fn track_new_pods(&self, pods: &[Arc<PodState>]) -> Option<Self> {
        let list_uids = || {
            pods.iter()
                .filter_map(|pod| pod.unreported_stop.and(Some(&pod.uid)))
        };
        let get_entry = |uid: &String| (uid.clone(), self.0.get(uid).cloned().flatten());
        list_uids()
            .any(|uid| !self.0.contains_key(uid))
            .then(|| Self(list_uids().map(get_entry).collect()))
    }

    fn record_event(&mut self, mut event: Event) {
        // Sidecars and debug containers are stopped at the end of every pod.
        let field_path = &event.involved_object.field_path;
        if event.reason == KILLING && !field_path.starts_with("spec.containers{") {
            return;
        }
        if let Some(entry @ None) = self.0.get_mut(&event.involved_object.uid) {
            event.message = format!("{:.300}", event.message.trim());
            *entry = Some(event);
        }
    }

    fn set_pod_failures(&self, pods: &mut [Arc<PodState>]) {
        for pod in pods.iter_mut().filter(|pod| pod.failure.is_none()) {
            if let Some(kind) = pod.unreported_stop
                && let Some(Some(event)) = self.0.get(&pod.uid)
            {
                let name = &pod.name;
                let description = match event.reason.as_str() {
                    EVICTED => format!("pod {name} was evicted: {}", event.message),
                    _ => format!("pod {name} was stopped by the kubelet"),
                };
                Arc::make_mut(pod).failure =
                    Some(Failure::new(kind, event.get_last_time(), description));
            }
        }
    }
}

/// The delay before a rejected child is created again, and before the Events of a Job that creates
/// no more pods are read.
pub const RETRY_INTERVAL: SignedDuration = SignedDuration::from_secs(10);

/// Tracks how long a Job has gone without creating a pod.
#[derive(Default)]
pub struct MissingPodTracker {
    child_uid: String,
    pod_count: usize,
    unchanged_since: Timestamp,
}

pub struct PodCreateFailure {
    pub message: String,
    /// Admission or validation rejected the pod, as opposed to a transient error.
    pub is_rejection: bool,
}

impl MissingPodTracker {
    /// The current `FailedCreate` Event of `child`, once the count of the job's `pods` has been
    /// constant for `RETRY_INTERVAL`. A large Job takes minutes to create its pods, and one failed
    /// creation during that time does not mean that it is stuck.
    pub async fn find_create_failure(
        &mut self,
        scope: &Scope,
        namespace: &str,
        child: &ChildJob,
        pods: &[Arc<PodState>],
    ) -> Result<Option<PodCreateFailure>, String> {
        let now = Timestamp::now();
        if self.child_uid != child.uid || self.pod_count != pods.len() {
            (self.child_uid, self.pod_count, self.unchanged_since) =
                (child.uid.clone(), pods.len(), now);
        }
        if now < self.unchanged_since + RETRY_INTERVAL {
            return Ok(None);
        }
        let selector = format!("involvedObject.uid={},reason=FailedCreate", child.uid);
        let mut latest: Option<Event> = None;
        let keep_latest = |event| {
            latest = find_latest_failed_create(latest.take().into_iter().chain([event]));
        };
        for_each_event(scope, namespace, &selector, keep_latest).await?;
        let current = latest.filter(|event| !is_superseded(event, &child.uid, pods));
        Ok(current.map(|event| PodCreateFailure {
            is_rejection: is_rejection(&event),
            message: format!("Job {}: {:.2000}", child.name, event.message),
        }))
    }
}

/// Calls `visit` with each Event of `namespace` that matches the field `selector`.
async fn for_each_event(
    scope: &Scope,
    namespace: &str,
    selector: &str,
    mut visit: impl FnMut(Event),
) -> Result<(), String> {
    let api = scope.namespaced_api::<k8s_openapi::api::core::v1::Event>(namespace);
    let events = Collection::from_api(&api).with_fields(selector);
    let decode = |raw: RawObject| raw.decode().into_iter().for_each(&mut visit);
    let result = events.for_each(decode).await;
    result.map_err(|error| format!("can't list Events: {}", describe_error(&error)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::model::failure::FailureKind;
    use serde_json::json;

    fn build_succeeded_pod(uid: &str) -> Arc<PodState> {
        let pod = format!(
            "{{metadata: {{name: p, uid: {uid}, labels: {{wait-for-master.io/job: j}}}}, \
             spec: {{containers: [{{livenessProbe: {{}}}}]}}, status: {{phase: Succeeded}}}}"
        );
        Arc::new(PodState::from_pod(&serde_saphyr::from_str(&pod).unwrap()))
    }

    #[test]
    fn pod_that_exits_with_zero_after_a_kubelet_stop_counts_as_failed() {
        let evicted = (EVICTED, "", "too full. ");
        let stopped = (KILLING, "spec.containers{c}", "Stopping");
        let sidecar = (KILLING, "spec.initContainers{c}", "Stopping");
        for (events, expected) in [
            (
                vec![evicted, stopped],
                Some((FailureKind::Failed, "evicted: too full.")),
            ),
            (vec![stopped], Some((FailureKind::Failed, "by the kubelet"))),
            (vec![sidecar], None),
        ] {
            let mut pods = [build_succeeded_pod("a"), build_succeeded_pod("b")];
            let mut stop_events = StopEvents::default().track_new_pods(&pods).unwrap();
            for (reason, field_path, message) in events {
                let involved_object = json!({"uid": "a", "fieldPath": field_path});
                let event = json!({"involvedObject": involved_object, "reason": reason, "message": message});
                stop_events.record_event(serde_json::from_value(event).unwrap());
            }
            stop_events.set_pod_failures(&mut pods);

            assert_eq!(pods[0].has_succeeded_undisturbed(), expected.is_none());
            if let (Some(failure), Some((kind, suffix))) = (&pods[0].failure, expected) {
                assert_eq!(failure.kind, kind);
                assert!(failure.message.ends_with(suffix), "{failure:?}");
            }
            assert!(pods[1].has_succeeded_undisturbed());
            assert!(stop_events.track_new_pods(&pods).is_none());
        }
    }
}
