//! The cause `NodeLost`: a member or the master of a group is on a NotReady node.
//!
//! It reads the pod's tolerations and its workload's spec, to say whether and when the pod will be
//! replaced. It precedes every other cause, because the status of such a pod is stale.

use std::time::Duration;

use humantime::format_duration;
use serde_json::Value;

use super::cause::{Cause, Diagnosis};
use super::snapshot::Snapshot;
use super::waiting::WaitingGroup;
use crate::operator::k8s::names::JOB_LABEL;
use crate::operator::k8s::pod::Pod;
use crate::operator::model::group::Group;
use crate::operator::model::pod_state::PodState;

const UNREACHABLE_TAINT: &str = "node.kubernetes.io/unreachable";

/// Reports the group's master, another member or an earlier master that is on a NotReady node.
pub fn diagnose_lost_node(
    group: &Group,
    waiting: &WaitingGroup<'_>,
    snapshot: &Snapshot,
) -> Option<Diagnosis> {
    // The pod behind the group's address may belong to another group.
    let needs_master = group
        .pods()
        .any(|pod| pod.is_live() || !pod.has_passed_waiter());
    let lost_master = waiting
        .master
        .map(|pod| snapshot.get_pod_state(pod).as_ref())
        .filter(|pod| needs_master && pod.is_lost());
    let Some(pod) = lost_master.or_else(|| group.find_lost_pod()) else {
        let pod = waiting.find_lost_earlier_master()?;
        let outcome = "It has been replaced, but DNS still gives its address. The operator deletes \
                       it once Kubernetes has evicted it, if a worker waits.";
        return Some(build_diagnosis("earlier master's pod", pod, outcome));
    };
    let is_master = lost_master.is_some() || pod.record.is_master;
    let role = if is_master { "master's pod" } else { "pod" };
    let outcome = match group.find_replacement(pod) {
        Some(replacement) => format!(
            "The pod {0} replaces it, but has no node yet: read kubectl describe pod {0}.",
            replacement.name
        ),
        None => describe_replacement(pod, snapshot.find_pod(&pod.name)?, snapshot),
    };
    Some(build_diagnosis(role, pod, &outcome))
}

fn build_diagnosis(role: &str, pod: &PodState, outcome: &str) -> Diagnosis {
    let (name, node_name) = (&pod.name, &pod.node_name);
    Diagnosis::new(
        Cause::NodeLost,
        format!("the {role} {name} is on the node {node_name}, which is NotReady"),
        format!(
            "{outcome} Repair the node, or if it is powered off, run kubectl taint node \
             {node_name} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute."
        ),
    )
}

/// Says when Kubernetes or the operator deletes the lost `pod`, and whether its owner replaces it.
fn describe_replacement(state: &PodState, pod: &Pod, snapshot: &Snapshot) -> String {
    let eviction = if state.deleting {
        "The pod is Terminating".to_owned()
    } else if let Some(delay) = get_eviction_delay(pod) {
        let delay = format_duration(delay);
        format!("Kubernetes evicts the pod when the node has been NotReady for {delay}")
    } else {
        "The pod tolerates that, so Kubernetes never evicts it".to_owned()
    };
    let Some(owner) = &state.owner else {
        return format!("{eviction}. It has no controller, so nothing replaces it.");
    };
    let owner_name = format!("{} {}", owner.kind, owner.name);
    let workload = snapshot.find_workload(&owner.uid);
    let mut failures = ["FailureTarget", "Failed"].into_iter();
    if workload.is_some_and(|job| failures.any(|kind| job.find_true_condition(kind).is_some())) {
        return format!("{eviction}. The {owner_name} has failed, so nothing replaces it.");
    }
    if let Some(delay) = state.get_force_delete_delay() {
        return format!(
            "If the other ranks wait for the pod, the operator deletes it when the node has been \
             NotReady for {}, so that the {owner_name} can replace it.",
            format_duration(delay)
        );
    }
    if !state.deleting && get_eviction_delay(pod).is_none() {
        return format!("{eviction}, and the {owner_name} does not replace it.");
    }
    let waits_for_termination =
        workload.is_some_and(|job| job.spec.pod_replacement_policy == "Failed");
    let outcome = match owner.kind.as_str() {
        _ if state.labels.contains_key(JOB_LABEL) => {
            "The RendezvousJob restarts after the pod's grace period".to_owned()
        }
        "Job" if waits_for_termination => format!(
            "The {owner_name} does not replace a Terminating pod, because its \
             podReplacementPolicy is Failed, as with any podFailurePolicy"
        ),
        "Job" => format!("The {owner_name} replaces an evicted pod if its backoffLimit allows"),
        "ReplicaSet" => format!("The {owner_name} replaces an evicted pod"),
        "StatefulSet" => format!("The {owner_name} does not replace a Terminating pod"),
        _ => format!("The {owner_name} may not replace a Terminating pod"),
    };
    format!("{eviction}. {outcome}.")
}

/// The `tolerationSeconds` of the first toleration that matches the taint of an unreachable node.
/// Returns `None` if the pod tolerates the taint without a time limit.
fn get_eviction_delay(pod: &Pod) -> Option<Duration> {
    let matches_taint = |toleration: &&Value| {
        let get_field = |name: &str| toleration[name].as_str().unwrap_or_default();
        ["", UNREACHABLE_TAINT].contains(&get_field("key"))
            && ["", "NoExecute"].contains(&get_field("effect"))
    };
    let Some(toleration) = pod.spec.tolerations.iter().find(matches_taint) else {
        return Some(Duration::ZERO);
    };
    let seconds = toleration["tolerationSeconds"].as_i64()?;
    Some(Duration::from_secs(seconds.try_into().unwrap_or(0)))
}
