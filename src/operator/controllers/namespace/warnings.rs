//! Decides which Warning Events the pods of a namespace get: the warnings in their injection
//! records, the end of a master that they still wait for, and the reason why a pod has no waiter.
//!
//! For the last, it runs admission on the existing pod, without applying the result.

use std::collections::HashMap;
use std::sync::Arc;

use super::master_phase::RESTART_GRACE_PERIOD;
use super::view::NamespaceView;
use crate::operator::admission::{AdmissionError, admit};
use crate::operator::api::warning::Warning;
use crate::operator::config::checked_rendezvous::CheckedRendezvous;
use crate::operator::controllers::cluster::Cluster;
use crate::operator::controllers::events::PendingEvent;
use crate::operator::controllers::queue::RequeueDeadline;
use crate::operator::controllers::reasons::PodReason;
use crate::operator::k8s::client::{describe_error, get_status_code};
use crate::operator::k8s::collection::Collection;
use crate::operator::k8s::limits::get_truncation_reason;
use crate::operator::k8s::pod::Pod;
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::group::Group;
use crate::operator::model::master::MasterState;

/// The number of a group's pods that get the Event `MasterFinished`.
pub const MAX_MASTER_FINISHED_EVENTS: usize = 10;
/// Admission never adds this many, but anyone can write a pod's injection record.
const MAX_WARNINGS_PER_POD: usize = 16;
const MISSED_MESSAGE: &str = "this pod was created without the webhook, or before it was \
                              selected; delete it so that it is recreated";

/// Returns the Events `InjectionWarning` and `MasterFinished`.
pub fn plan_pod_warnings(
    view: &NamespaceView,
    deadline: &mut RequeueDeadline,
) -> Vec<PendingEvent> {
    let mut events = Vec::new();
    for group in view.groups.iter() {
        for pod in group.live_pods() {
            for warning in pod.record.warnings.iter().take(MAX_WARNINGS_PER_POD) {
                let reason = PodReason::InjectionWarning;
                events.push(PendingEvent::for_pod(pod, reason, &warning.message));
            }
        }
        events.extend(plan_master_finished_events(view, group, deadline));
    }
    events
}

fn plan_master_finished_events(
    view: &NamespaceView,
    group: &Group,
    deadline: &mut RequeueDeadline,
) -> Vec<PendingEvent> {
    let mut workers = group.pods().filter(|pod| pod.awaits_master()).peekable();
    let master_state = workers.peek().map(|_| view.get_master_state(&group.key));
    let Some(MasterState::Finished(master)) = master_state else {
        return Vec::new();
    };
    // The job's controller may be about to restart the job.
    if group.key.attempt.is_some()
        && master.phase == Phase::Failed
        && let Some(failure) = &master.failure
        && let Ok(grace_end) = failure.time.checked_add(RESTART_GRACE_PERIOD)
        && view.now < grace_end
    {
        deadline.advance_to(grace_end);
        return Vec::new();
    }
    let message = format!(
        "the master's pod {} has {:?}, and this pod has not joined it",
        master.name, master.phase
    );
    workers
        .take(MAX_MASTER_FINISHED_EVENTS)
        .map(|pod| PendingEvent::for_pod(pod, PodReason::MasterFinished, &message))
        .collect()
}

/// Why a pod has no waiter.
enum UninjectedReason {
    NotNeeded,
    /// Admission declines to inject the pod, with this message.
    Skipped(String),
    /// Admission would inject the pod, so the webhook did not receive it or it predates its selection.
    Missed {
        rendezvous_uid: Option<String>,
    },
}

/// The reason for each uninjected pod, by the pod's uid, so that admission runs once per pod.
#[derive(Default)]
pub struct UninjectedPods(HashMap<String, UninjectedReason>);

impl UninjectedPods {
    /// Finds the reason for each new uninjected pod in `view`, and drops the pods that are gone.
    /// An error for one pod does not stop the others.
    pub async fn update(&mut self, cluster: &Cluster, view: &NamespaceView) -> Result<(), String> {
        let mut previous = std::mem::take(&mut self.0);
        let mut result = Ok(());
        for state in view.groups.pods() {
            let Some(pod) = &state.uninjected_pod else {
                continue;
            };
            let reason = match previous.remove(&state.uid) {
                Some(reason) => Ok(reason),
                None => find_uninjected_reason(cluster, view, pod).await,
            };
            match reason {
                Ok(reason) => drop(self.0.insert(state.uid.clone(), reason)),
                Err(error) => result = Err(error),
            }
        }
        result
    }

    /// Returns the Events `InjectionSkipped` and `InjectionMissed`.
    pub fn plan_events(&self, view: &NamespaceView) -> Vec<PendingEvent> {
        let events = view.groups.pods().filter_map(|pod| {
            let (reason, message) = match self.0.get(&pod.uid)? {
                UninjectedReason::NotNeeded => return None,
                UninjectedReason::Skipped(message) => {
                    (PodReason::InjectionSkipped, message.as_str())
                }
                UninjectedReason::Missed { .. } => (PodReason::InjectionMissed, MISSED_MESSAGE),
            };
            Some(PendingEvent::for_pod(pod, reason, message))
        });
        events.collect()
    }

    /// Returns how many pods each Rendezvous should have selected, by its uid.
    pub fn count_missed_pods(&self) -> HashMap<&str, usize> {
        let mut counts = HashMap::new();
        for reason in self.0.values() {
            if let UninjectedReason::Missed {
                rendezvous_uid: Some(uid),
            } = reason
            {
                *counts.entry(uid.as_str()).or_default() += 1;
            }
        }
        counts
    }
}

/// Runs admission on `pod`, with the Rendezvous that existed at its creation.
async fn find_uninjected_reason(
    cluster: &Cluster,
    view: &NamespaceView,
    pod: &Pod,
) -> Result<UninjectedReason, String> {
    // The cache may have truncated the pod only because its namespace exceeded the byte quota.
    let complete_pod: Pod;
    let mut pod = pod;
    if get_truncation_reason(&pod.metadata).is_some() {
        let pods = Collection::from_api(&cluster.scope.namespaced_api::<Pod>(pod.namespace()));
        let response = pods.get_raw(pod.name()).await;
        complete_pod = match response.map(|object| object.decode_complete()) {
            Ok(Ok(pod)) => pod,
            Ok(Err(limit)) => {
                return Ok(UninjectedReason::Skipped(
                    Warning::not_injected(&limit).message,
                ));
            }
            Err(error) if get_status_code(&error) == Some(404) => {
                return Ok(UninjectedReason::NotNeeded);
            }
            Err(error) => return Err(format!("can't read a pod: {}", describe_error(&error))),
        };
        pod = &complete_pod;
    }
    let rules: Vec<Arc<CheckedRendezvous>> = view
        .rendezvous
        .iter()
        .filter_map(|state| state.rule.clone().ok())
        .filter(|rule| rule.creation_time <= pod.creation_time())
        .collect();
    match admit(pod, &cluster.config(), &rules, &*cluster.objects).await {
        Ok(plan) if !plan.patch.is_empty() => Ok(UninjectedReason::Missed {
            rendezvous_uid: plan.rendezvous_uid,
        }),
        Ok(plan) => match plan.warnings.into_iter().next() {
            Some(warning) => Ok(UninjectedReason::Skipped(warning.message)),
            None => Ok(UninjectedReason::NotNeeded),
        },
        Err(AdmissionError::Denied(message)) => Ok(UninjectedReason::Skipped(message)),
        Err(AdmissionError::Unavailable(error)) => Err(error),
    }
}
