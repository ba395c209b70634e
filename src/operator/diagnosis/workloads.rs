//! Finds why a workload has too few pods: it is suspended, the API server rejects its pods, or
//! Volcano has queued it. The RendezvousJob controller also uses the checks of `FailedCreate`
//! Events.
//!
//! Volcano's causes are tested with its real messages and a fake PodGroup. The operator may read
//! PodGroups only if the chart's `jobs.enabled` is on.

use std::borrow::Borrow;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::SignedDuration;

use super::cause::{Cause, Diagnosis};
use super::image_volume::suggest_rejection_remedy;
use super::snapshot::Snapshot;
use crate::operator::k8s::objects::{Event, PodGroup, Workload};
use crate::operator::model::pod_state::PodState;

/// A controller that still can't create a pod has retried, and emitted an Event, within this time.
const MAX_CONTROLLER_BACKOFF: SignedDuration = SignedDuration::from_mins(20);

/// Finds why `owner`, of any kind, has too few pods.
pub fn diagnose_owner_missing_pods(
    snapshot: &Snapshot,
    owner: &OwnerReference,
) -> Option<Diagnosis> {
    let pod_groups = snapshot.pod_groups.iter();
    let mut owned_pod_groups =
        pod_groups.filter(|pod_group| snapshot.is_part_of(&pod_group.metadata, &owner.uid));
    snapshot
        .list_owned_workloads(&owner.uid)
        .find_map(|workload| diagnose_workload_missing_pods(snapshot, workload))
        .or_else(|| diagnose_recent_failed_create(snapshot, owner))
        .or_else(|| owned_pod_groups.find_map(diagnose_pod_group))
}

/// Reports a Pending PodGroup. Until its queue admits it, Volcano schedules none of its pods, and a
/// Volcano Job creates none.
pub fn diagnose_pod_group(
    PodGroup {
        metadata,
        spec,
        status,
    }: &PodGroup,
) -> Option<Diagnosis> {
    if status.phase != "Pending" {
        return None;
    }
    let (name, queue) = (
        metadata.name.as_deref()?,
        spec.queue.as_deref().unwrap_or("default"),
    );
    let diagnosis = Diagnosis::new(
        Cause::Queued,
        format!("the PodGroup {name} is Pending in the Volcano queue {queue}"),
        format!("Check that the queue is open and has capacity: kubectl describe queue {queue}."),
    );
    Some(
        diagnosis.with_detail(
            status
                .conditions
                .last()
                .map_or("", |condition| &condition.message),
        ),
    )
}

/// Finds why an unfinished Job or StatefulSet has too few pods.
pub fn diagnose_workload_missing_pods(
    snapshot: &Snapshot,
    workload: &Workload,
) -> Option<Diagnosis> {
    if has_finished(workload) {
        return None;
    }
    let description = format!("the {} {}", workload.kind, workload.name());
    if workload.spec.suspend {
        return Some(Diagnosis::new(
            Cause::WorkloadSuspended,
            format!("{description} is suspended, so it has no pods"),
            "Set its spec.suspend to false, or see why its queue has not admitted it.",
        ));
    }
    if workload.spec.replicas == Some(0) {
        let message = format!("{description} is scaled to 0");
        return Some(Diagnosis::new(
            Cause::WorkloadSuspended,
            message,
            "Scale it up.",
        ));
    }
    if !is_missing_pods(workload) {
        return None;
    }
    let event = find_current_failed_create(snapshot, workload.uid())?;
    Some(diagnose_failed_create(&description, event))
}

/// For an `owner` that is not a Job or StatefulSet, whose expected pod count is unknown.
pub fn diagnose_recent_failed_create(
    snapshot: &Snapshot,
    owner: &OwnerReference,
) -> Option<Diagnosis> {
    if snapshot.find_workload(&owner.uid).is_some() {
        return None;
    }
    let event = find_current_failed_create(snapshot, &owner.uid)?;
    if snapshot.now.duration_since(event.get_last_time()) > MAX_CONTROLLER_BACKOFF {
        return None;
    }
    Some(diagnose_failed_create(
        &format!("the {} {}", owner.kind, owner.name),
        event,
    ))
}

/// The owner's latest `FailedCreate` Event, unless it has created a pod since.
fn find_current_failed_create<'a>(snapshot: &'a Snapshot, owner_uid: &str) -> Option<&'a Event> {
    let event = find_latest_failed_create(snapshot.events.get(owner_uid)?)?;
    (!is_superseded(event, owner_uid, snapshot.list_owned_pods(owner_uid))).then_some(event)
}

pub fn has_finished(workload: &Workload) -> bool {
    workload
        .find_true_condition("Complete")
        .or(workload.find_true_condition("Failed"))
        .is_some()
}

/// Whether the workload's status counts fewer active pods than its spec requires.
pub fn is_missing_pods(Workload { spec, status, .. }: &Workload) -> bool {
    if let Some(replicas) = spec.replicas {
        return status.replicas < replicas;
    }
    let parallelism = spec.parallelism.unwrap_or(1);
    let completions = spec.completions.unwrap_or(parallelism);
    status.active < parallelism.min(completions.saturating_sub(status.succeeded))
}

/// A pod that a quota or admission rejects leaves only an Event on its owner. Kubernetes'
/// controllers use the first reason, and Kubeflow's the second.
pub const FAILED_CREATE_REASONS: [&str; 2] = ["FailedCreate", "FailedCreatePod"];

/// `events` are those of one owner. On equal timestamps, the later one in the list wins.
pub fn find_latest_failed_create<E: Borrow<Event>>(
    events: impl IntoIterator<Item = E>,
) -> Option<E> {
    events
        .into_iter()
        .filter(|event| FAILED_CREATE_REASONS.contains(&event.borrow().reason.as_str()))
        .max_by_key(|event| event.borrow().get_last_time())
}

/// Whether the owner with `owner_uid` has created one of `pods` since the refusal `event`.
///
/// Timestamps are whole seconds, and a quota rejects a pod in the second in which it admitted the
/// previous one. So a creation in the same second does not count.
pub fn is_superseded<'a>(
    event: &Event,
    owner_uid: &str,
    pods: impl IntoIterator<Item = &'a Arc<PodState>>,
) -> bool {
    let mut pods = pods.into_iter();
    pods.any(|pod| pod.is_owned_by(owner_uid) && pod.created > event.get_last_time())
}

/// Whether admission or validation rejected the pod, as opposed to a transient error such as a
/// webhook timeout.
pub fn is_rejection(event: &Event) -> bool {
    let markers = ["is forbidden", "is invalid", "denied"];
    markers.iter().any(|marker| event.message.contains(marker))
}

/// The cause `PodsRefused`, with a remedy that depends on the API server's error in `event`.
fn diagnose_failed_create(owner_description: &str, event: &Event) -> Diagnosis {
    let mut message = format!("{owner_description} can't create its pods");
    let image_volume_remedy = suggest_rejection_remedy(&event.message);
    let remedy = match parse_failed_webhook(&event.message) {
        Some(name) if name.ends_with(".wait-for-master.io") => {
            message += ", as the webhook of wait-for-master is down";
            "Ask the cluster's admin to check the operator's pods, and the API server's connection to them."
        }
        Some(_) => {
            message += ", as an admission webhook is down";
            "Ask the cluster's admin to check that webhook."
        }
        None if event.message.contains("exceeded quota") => {
            "Free or raise the quota: kubectl describe resourcequota."
        }
        None if is_rejection(event) => image_volume_remedy
            .as_deref()
            .unwrap_or("Correct its pod template."),
        None => {
            "Its controller tries again. If this lasts, show the message to the cluster's admin."
        }
    };
    Diagnosis::new(Cause::PodsRefused, message, remedy).with_detail(&event.message)
}

/// The name of the webhook that the API server could not call, according to `message`.
fn parse_failed_webhook(message: &str) -> Option<&str> {
    let (_, rest) = message.split_once("failed calling webhook \"")?;
    rest.split('"').next()
}
