//! The cause `NotInjected`: explains why a pod has no waiter, from its labels, its owners and the
//! operator's Events.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::cause::{Cause, Diagnosis};
use super::snapshot::Snapshot;
use crate::operator::api::warning::{Warning, WarningCode};
use crate::operator::k8s::names::{INJECT_LABEL, MASTER_ANNOTATION, PREFIX};
use crate::operator::k8s::objects::find_controller;
use crate::operator::k8s::pod::Pod;
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::group::Group;
use crate::operator::workloads::variables::find_master_in_env;
use crate::operator::workloads::{is_from_training_operator, recognize_workload};

const SKIPPED_REASON: &str = "InjectionSkipped";
/// The reasons of the operator's Events on a pod that has no waiter.
pub const INJECTION_EVENTS: [&str; 2] = [SKIPPED_REASON, "InjectionMissed"];
const ADD_LABEL_REMEDY: &str = "Add the label wait-for-master.io/inject: \"true\" to the pod template, and create the job again.";
const CHECK_OPERATOR_REMEDY: &str = "Check that the operator is installed, runs and serves this namespace. Then delete the pod, so that its controller recreates it.";

/// Diagnoses the first pod of `group` that was meant to have a waiter and has none.
pub fn diagnose_uninjected_group(group: &Group, snapshot: &Snapshot) -> Option<Diagnosis> {
    let current = group.unreplaced_pods();
    current
        .filter_map(|pod| snapshot.find_pod(&pod.name))
        .filter(|pod| pod.status.phase != Phase::Succeeded && !pod.is_deleting())
        .filter(|pod| !snapshot.is_injected(pod))
        .find_map(|pod| diagnose_uninjected_pod(pod, snapshot))
}

/// Diagnoses the uninjected pods of the same job and attempt as `group`.
pub fn diagnose_uninjected_job(group: &Group, snapshot: &Snapshot) -> Option<Diagnosis> {
    diagnose_uninjected_group(snapshot.groups.get(&group.key.without_master()?)?, snapshot)
}

/// Explains why a pod that the user named has no waiter, even if nothing shows that it should have
/// one.
pub fn diagnose_requested_pod(pod: &Pod, snapshot: &Snapshot) -> Option<Diagnosis> {
    let is_bystander =
        recognize_workload(pod, &[], "").is_some_and(|workload| workload.is_auxiliary);
    if is_bystander || snapshot.get_pod_state(pod).is_marked() {
        return None;
    }
    diagnose_uninjected_pod(pod, snapshot).or_else(|| {
        Some(match pod.get_inject_label() {
            Some(true) => build_not_injected_diagnosis(pod, "admission has not changed it, though it has the label", CHECK_OPERATOR_REMEDY),
            Some(false) => build_not_injected_diagnosis(pod, &format!("its label {INJECT_LABEL} is false"), ADD_LABEL_REMEDY),
            None => build_not_injected_diagnosis(
                pod,
                &format!("it lacks the label {INJECT_LABEL}"),
                &format!("{ADD_LABEL_REMEDY} If its namespace has the label, check that the operator runs."),
            ),
        })
    })
}

/// Returns `None` unless the pod's record, labels, annotations or Events show that it was meant to
/// have a waiter.
fn diagnose_uninjected_pod(pod: &Pod, snapshot: &Snapshot) -> Option<Diagnosis> {
    let state = snapshot.get_pod_state(pod);
    if state.record.skipped {
        return Some(build_skipped_diagnosis(pod, state.record.warnings.first()?));
    }
    if state.is_marked() || pod.get_inject_label() == Some(false) {
        return None;
    }
    let diagnose_from_event = || {
        let event = snapshot.find_latest_event(pod.uid(), &INJECTION_EVENTS)?;
        Some(match event.reason.as_str() {
            SKIPPED_REASON => {
                build_skipped_diagnosis(pod, &WarningCode::NotInjected.with_message(&event.message))
            }
            _ => build_not_injected_diagnosis(
                pod,
                "it was created without the webhook, or before it was selected",
                "Delete the pod, so that its controller recreates it.",
            ),
        })
    };
    if pod.get_inject_label() == Some(true) {
        return diagnose_from_event().or_else(|| diagnose_labelled_pod(pod, snapshot));
    }
    diagnose_misplaced_label(pod, snapshot).or_else(diagnose_from_event)
}

fn build_skipped_diagnosis(pod: &Pod, warning: &Warning) -> Diagnosis {
    let message = format!("the pod {} has no waiter", pod.name());
    Diagnosis::new(
        Cause::NotInjected,
        message,
        "Correct that, and create the job again.",
    )
    .with_warning(warning)
}

fn build_not_injected_diagnosis(pod: &Pod, reason: &str, remedy: &str) -> Diagnosis {
    let message = format!("the pod {} has no waiter, as {reason}", pod.name());
    Diagnosis::new(Cause::NotInjected, message, remedy)
}

/// For a pod with the inject label and no Event, which has expired or was never recorded.
fn diagnose_labelled_pod(pod: &Pod, snapshot: &Snapshot) -> Option<Diagnosis> {
    // Such a job may have stages that need no master, which only admission can determine.
    if is_from_training_operator(pod) {
        return None;
    }
    let mut containers = pod.app_containers();
    let names_a_master = pod.has_annotation_or_label(MASTER_ANNOTATION)
        || containers.any(|(_, container)| !matches!(find_master_in_env(container, &[]), Ok(None)));
    let job = find_controller(&pod.metadata).and_then(|owner| snapshot.find_workload(&owner.uid));
    let job = job.filter(|job| job.kind == "Job").map(|job| &job.spec);
    let is_indexed = job.is_some_and(|job| job.completion_mode == "Indexed");
    Some(match job {
        Some(job) if is_indexed && job.parallelism < job.completions => {
            build_not_injected_diagnosis(
                pod,
                "its Job's parallelism is below its completions",
                "Make them equal, and create the job again.",
            )
        }
        Some(_) if !is_indexed && !names_a_master => build_not_injected_diagnosis(
            pod,
            "its Job is not Indexed, and it names no master",
            &format!(
                "Set completionMode: Indexed or the annotation {MASTER_ANNOTATION}, and create the job again."
            ),
        ),
        _ if !names_a_master && recognize_workload(pod, &[], "").is_none() => {
            build_not_injected_diagnosis(
                pod,
                "it names no master",
                &format!("Set the annotation {MASTER_ANNOTATION}, and create it again."),
            )
        }
        _ => build_not_injected_diagnosis(
            pod,
            "admission has not changed it, though it has the label",
            CHECK_OPERATOR_REMEDY,
        ),
    })
}

/// Detects an inject label that has a wrong value, is an annotation, is on an owner, or is missing
/// beside our annotations.
fn diagnose_misplaced_label(pod: &Pod, snapshot: &Snapshot) -> Option<Diagnosis> {
    let has_settings = pod.annotations().keys().any(|key| key.starts_with(PREFIX));
    let reason = if let Some(value) = pod.label(INJECT_LABEL) {
        format!("its label {INJECT_LABEL} is {value:?}, and not \"true\"")
    } else if pod
        .annotation(INJECT_LABEL)
        .is_some_and(|value| value != "false")
    {
        format!("{INJECT_LABEL} is an annotation there, and not a label")
    } else if let Some(owner) = find_labelled_owner(pod, snapshot) {
        format!("{INJECT_LABEL} is on the {owner}, and not on its pod template")
    } else if has_settings
        && !is_from_training_operator(pod)
        && !pod.has_annotation_or_label(INJECT_LABEL)
    {
        format!("it has our annotations, but not the label {INJECT_LABEL}")
    } else {
        return None;
    };
    Some(build_not_injected_diagnosis(pod, &reason, ADD_LABEL_REMEDY))
}

/// The kind and name of an owner of `pod` that has the inject label. Returns `None` if that owner
/// has an injected pod, as its other pods are then uninjected on purpose.
fn find_labelled_owner(pod: &Pod, snapshot: &Snapshot) -> Option<String> {
    let has_inject_key = |metadata: &ObjectMeta| {
        let mut maps = metadata.labels.iter().chain(&metadata.annotations);
        maps.any(|map| map.get(INJECT_LABEL).is_some_and(|value| value == "true"))
    };
    let mut owners = snapshot.list_owners(&pod.metadata);
    let owner = owners.find(|owner| {
        snapshot
            .find_owner_metadata(&owner.uid)
            .is_some_and(has_inject_key)
    })?;
    (!snapshot.owns_injected_pod(&owner.uid)).then(|| format!("{} {}", owner.kind, owner.name))
}
