//! Runs the checks on each group of pods in a [`Snapshot`] in order of priority, and selects the
//! groups that belong to an object or have a cause.

use std::collections::HashSet;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::cause::{Cause, Diagnosis};
use super::failed_rank::{diagnose_failed_job_without_pods, diagnose_failed_rank};
use super::image_volume::diagnose_image_volume;
use super::injection::{
    diagnose_requested_pod, diagnose_uninjected_group, diagnose_uninjected_job,
};
use super::lost_node::diagnose_lost_node;
use super::mismatch::diagnose_mismatch;
use super::snapshot::Snapshot;
use super::waiter::Waiter;
use super::waiting::WaitingGroup;
use super::workloads::{
    diagnose_owner_missing_pods, diagnose_pod_group, diagnose_workload_missing_pods,
};
use crate::common::target::Target;
use crate::operator::k8s::names::INJECT_LABEL;
use crate::operator::k8s::objects::{Workload, find_controller};
use crate::operator::k8s::pod::Pod;
use crate::operator::model::group::{Group, GroupKey, Groups};

/// Causes that an uninjected pod of the job explains better: such a pod lacks our subdomain, and
/// never joins the barrier.
const UNINJECTED_POD_SYMPTOMS: [Cause; 3] = [
    Cause::WrongSubdomain,
    Cause::MasterMissing,
    Cause::Unexplained,
];

/// One group of pods, and its diagnosis.
#[derive(Default)]
pub struct GroupDiagnosis<'a> {
    /// The topmost owner in the snapshot.
    pub owner: Option<OwnerReference>,
    pub target: Option<Target>,
    /// The group's pods in the snapshot, except failed pods that have been replaced.
    pub pods: Vec<&'a Pod>,
    /// The live pods that have a waiter. If none is live, those that failed before their waiter
    /// passed.
    pub waiters: Vec<Waiter<'a>>,
    pub master: Option<&'a Pod>,
    pub is_injected: bool,
    /// `None` if all pods have started, and no check finds a fault.
    pub diagnosis: Option<Diagnosis>,
}

/// Diagnoses `group`, of whose pods `snapshot` may hold only a sample. Returns `None` for pods that
/// neither have a waiter nor were meant to have one.
pub fn diagnose_group<'a>(group: &Group, snapshot: &'a Snapshot) -> Option<GroupDiagnosis<'a>> {
    let current = group.unreplaced_pods();
    let pods = Vec::from_iter(current.filter_map(|pod| snapshot.find_pod(&pod.name)));
    let owner = snapshot.list_owners(&pods.first()?.metadata).last();
    if !pods.iter().any(|pod| snapshot.is_injected(pod)) {
        return Some(GroupDiagnosis {
            diagnosis: Some(diagnose_uninjected_group(group, snapshot)?),
            owner: owner.cloned(),
            pods,
            ..GroupDiagnosis::default()
        });
    }
    let waiting = WaitingGroup::new(group, &pods, owner, snapshot);
    Some(GroupDiagnosis {
        diagnosis: diagnose_lost_node(group, &waiting, snapshot)
            // A trainer that lacks its waiter fails, and would be reported as `RankFailed`.
            .or_else(|| {
                pods.iter()
                    .find_map(|pod| diagnose_image_volume(snapshot, pod))
            })
            .or_else(|| find_primary_cause(group, &waiting, snapshot)),
        owner: owner.cloned(),
        master: waiting.master,
        target: waiting.target,
        waiters: waiting.waiters,
        pods,
        is_injected: true,
    })
}

/// The result of the first check that finds a cause.
fn find_primary_cause(
    group: &Group,
    waiting: &WaitingGroup<'_>,
    snapshot: &Snapshot,
) -> Option<Diagnosis> {
    let diagnose_failure = || diagnose_failed_rank(group, snapshot);
    let has_ended = group.live_pods().next().is_none();
    // If the first failure was a waiter's timeout, the cause of that wait is more informative.
    let has_trained = group
        .find_first_failed_pod()
        .is_some_and(|pod| pod.has_passed_waiter() || pod.get_peer_failure().is_some());
    if has_ended && (has_trained || waiting.waiters.is_empty()) {
        return diagnose_failure();
    }
    let diagnosis = waiting
        .diagnose_fault()
        .or_else(|| diagnose_failure().filter(|_| !has_ended))
        .or_else(|| waiting.diagnose_missing_ranks())
        .or_else(|| waiting.diagnose_network_policies())
        .or_else(|| {
            select_more_urgent(
                diagnose_mismatch(group, waiting.owner, snapshot),
                diagnose_delay(waiting),
            )
        })
        .or_else(diagnose_failure)
        .or_else(|| diagnose_uninjected_group(group, snapshot))?;
    if UNINJECTED_POD_SYMPTOMS.contains(&diagnosis.cause) {
        return diagnose_uninjected_job(group, snapshot).or(Some(diagnosis));
    }
    Some(diagnosis)
}

/// For a group in which no object shows an error: finds the step that is in progress or has stalled.
fn diagnose_delay(waiting: &WaitingGroup<'_>) -> Option<Diagnosis> {
    waiting
        .diagnose_unpublished_master()
        .or_else(|| waiting.diagnose_missing_service_port())
        .or_else(|| waiting.startup_diagnoses.first().cloned())
        .or_else(|| waiting.diagnose_stalled_waiter())
        .or_else(|| waiting.diagnose_recent_wait())
}

/// Prefers a diagnosis that needs action, then a rollout, then `delay`.
fn select_more_urgent(
    mut mismatch: Option<Diagnosis>,
    mut delay: Option<Diagnosis>,
) -> Option<Diagnosis> {
    mismatch
        .take_if(|diagnosis| diagnosis.needs_action())
        .or_else(|| delay.take_if(|diagnosis| diagnosis.needs_action()))
        .or_else(|| mismatch.take_if(|diagnosis| diagnosis.is_rollout))
        .or(delay)
        .or(mismatch)
}

/// Diagnoses every group in `snapshot`, except attempts that have ended and been replaced.
pub fn diagnose_all_groups(snapshot: &Snapshot) -> Vec<GroupDiagnosis<'_>> {
    let is_live = |group: &&Group| group.live_pods().next().is_some();
    let live = snapshot.groups.iter().filter(is_live);
    // Each rollout of a Deployment has a separate ReplicaSet, so the topmost owner identifies the job.
    let get_job_key = |group: &'_ Group| {
        let pod = group
            .pods()
            .next()
            .and_then(|pod| snapshot.find_pod(&pod.name));
        let topmost = pod
            .and_then(|pod| snapshot.list_owners(&pod.metadata).last())
            .filter(|_| group.key.attempt.is_none());
        let job = topmost
            .map(|owner| owner.uid.as_str())
            .or(group.key.get_job_id());
        (job.map(str::to_owned), group.key.master.clone())
    };
    let live: HashSet<_> = live.map(get_job_key).collect();
    let is_current = |group: &&Group| is_live(group) || !live.contains(&get_job_key(group));
    let mut results = Vec::new();
    for group in snapshot.groups.iter().filter(is_current) {
        if group.key != GroupKey::default() {
            results.extend(diagnose_group(group, snapshot));
            continue;
        }
        // Pods with no owner and no known master have nothing in common.
        for pod in group.pods() {
            let single_pod_group = Groups::new(&snapshot.namespace, [Arc::clone(pod)]);
            results.extend(
                single_pod_group
                    .iter()
                    .filter_map(|group| diagnose_group(group, snapshot)),
            );
        }
    }
    // An uninjected pod is a separate group. Drop that group if an injected one reports the pod.
    let get_injection_message = |result: &GroupDiagnosis<'_>| {
        let diagnosis = result.diagnosis.as_ref()?;
        (diagnosis.cause == Cause::NotInjected).then(|| diagnosis.message.clone())
    };
    let injected = results.iter().filter(|result| result.is_injected);
    let reported: HashSet<String> = injected.filter_map(get_injection_message).collect();
    results.retain(|result| {
        result.is_injected
            || get_injection_message(result).is_none_or(|message| !reported.contains(&message))
    });
    results
}

/// Diagnoses the groups that `object` owns or selects, or whose master it owns. If it has no such
/// group, diagnoses why it has no pods or why they have no waiter.
pub fn diagnose_object<'a>(
    snapshot: &'a Snapshot,
    object: &OwnerReference,
) -> Vec<GroupDiagnosis<'a>> {
    let belongs_to_object = |pod: &Pod| {
        let selected_by = snapshot.get_pod_state(pod).record.rendezvous.as_ref();
        snapshot.is_part_of(&pod.metadata, &object.uid) || selected_by == Some(&object.uid)
    };
    let mut results = diagnose_all_groups(snapshot);
    results.retain(|result| {
        result
            .pods
            .iter()
            .chain(&result.master)
            .any(|pod| belongs_to_object(pod))
    });
    let is_informative = |result: &GroupDiagnosis<'_>| {
        result.diagnosis.is_some() || result.pods.iter().any(|pod| pod.is_live())
    };
    if results.iter().any(is_informative) {
        return results;
    }
    let uninjected_pods = Vec::from_iter(
        snapshot
            .list_pods()
            .filter(|pod| results.is_empty() && belongs_to_object(pod)),
    );
    let mut workloads = snapshot.list_owned_workloads(&object.uid);
    let diagnosis = diagnose_owner_missing_pods(snapshot, object)
        .or_else(|| diagnose_failed_pods(&uninjected_pods, snapshot))
        .or_else(|| workloads.find_map(diagnose_failed_job_without_pods))
        .or_else(|| diagnose_requested_pod(uninjected_pods.first()?, snapshot));
    results.extend(diagnosis.map(|diagnosis| GroupDiagnosis {
        pods: uninjected_pods,
        ..build_podless_diagnosis(object, diagnosis)
    }));
    results
}

/// Finds the first failed rank among `pods`, which need not be injected.
fn diagnose_failed_pods(pods: &[&Pod], snapshot: &Snapshot) -> Option<Diagnosis> {
    let states = pods
        .iter()
        .map(|pod| Arc::clone(snapshot.get_pod_state(pod)));
    let groups = Groups::new(&snapshot.namespace, states);
    groups
        .iter()
        .find_map(|group| diagnose_failed_rank(group, snapshot))
}

/// Returns every group that has a cause, and every labelled workload or PodGroup whose cause leaves
/// it without pods.
pub fn diagnose_namespace(snapshot: &Snapshot) -> Vec<GroupDiagnosis<'_>> {
    let mut results = diagnose_all_groups(snapshot);
    results.retain(|result| result.diagnosis.is_some());
    let owners = results.iter().filter_map(|result| result.owner.as_ref());
    let mut listed_uids: HashSet<String> = owners.map(|owner| owner.uid.clone()).collect();
    let mut add_podless_owner = |owner: &OwnerReference, diagnosis: Option<Diagnosis>| {
        if let Some(diagnosis) = diagnosis
            && listed_uids.insert(owner.uid.clone())
        {
            results.push(build_podless_diagnosis(owner, diagnosis));
        }
    };
    for workload in snapshot
        .list_workloads()
        .filter(|workload| has_inject_label(workload))
    {
        // A workload that is suspended or scaled to 0 is intentional, so it is not listed.
        let refused = diagnose_workload_missing_pods(snapshot, workload)
            .filter(|diagnosis| diagnosis.cause == Cause::PodsRefused);
        let reference = workload.to_owner_reference();
        let owner = snapshot
            .list_owners(&workload.metadata)
            .last()
            .unwrap_or(&reference);
        add_podless_owner(
            owner,
            refused.or_else(|| diagnose_failed_job_without_pods(workload)),
        );
    }
    for pod_group in &snapshot.pod_groups {
        if let Some(owner) = find_controller(&pod_group.metadata)
            && snapshot.list_owned_pods(&owner.uid).next().is_none()
        {
            add_podless_owner(owner, diagnose_pod_group(pod_group));
        }
    }
    results
}

fn has_inject_label(workload: &Workload) -> bool {
    let labels = workload.spec.template.metadata.labels.as_ref();
    labels
        .and_then(|labels| labels.get(INJECT_LABEL))
        .is_some_and(|value| value == "true")
}

fn build_podless_diagnosis<'a>(owner: &OwnerReference, diagnosis: Diagnosis) -> GroupDiagnosis<'a> {
    GroupDiagnosis {
        owner: Some(owner.clone()),
        diagnosis: Some(diagnosis),
        ..GroupDiagnosis::default()
    }
}
