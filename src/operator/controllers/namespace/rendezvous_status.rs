//! Computes and writes the status of each Rendezvous: the counts of its workers, and a `Ready`
//! condition that says what they wait for. A change of that condition's reason is also an Event.

use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use k8s_openapi::jiff::Timestamp;

use super::services::ServiceErrors;
use super::view::NamespaceView;
use super::warnings::UninjectedPods;
use crate::operator::api::rendezvous::{Reference, RendezvousStatus, WorkerCounts};
use crate::operator::api::warning::join_messages;
use crate::operator::config::checked_rendezvous::CheckedRendezvous;
use crate::operator::controllers::cluster::{Cluster, RendezvousState};
use crate::operator::controllers::conditions::{
    Subject, build_condition, is_new_reason, replace_status,
};
use crate::operator::controllers::events::PendingEvent;
use crate::operator::controllers::owned::CreateError;
use crate::operator::controllers::reasons::{Reason, RendezvousReason};
use crate::operator::k8s::client::Unavailable;
use crate::operator::k8s::gate::CONCURRENCY;
use crate::operator::k8s::names::{INJECT_LABEL, build_master_service_name};
use crate::operator::model::group::GroupKey;
use crate::operator::model::master::MasterState;
use crate::operator::model::pod_state::PodState;

const MAX_NAMES_SHOWN: usize = 3;

/// The reason and message of the `Ready` condition.
type ReadyReason = (RendezvousReason, String);

/// What the status of one Rendezvous depends on, besides the view.
struct StatusInputs<'a> {
    /// The pods that it selected. A master is included only while it is gated and has no workers.
    workers: Vec<&'a PodState>,
    /// The number of pods that it should have selected, but that the webhook missed.
    missed_count: usize,
    service_error: Option<&'a CreateError>,
    cluster_domain: &'a str,
}

/// Updates every Rendezvous in `view`, even if some writes fail, and returns the first error.
pub async fn update_rendezvous_statuses(
    cluster: &Cluster,
    view: &NamespaceView,
    uninjected_pods: &UninjectedPods,
    service_errors: &ServiceErrors,
) -> Result<(), String> {
    let config = cluster.config();
    let mut workers = group_workers_by_rendezvous(view);
    let missed_counts = uninjected_pods.count_missed_pods();
    let mut updates = Vec::new();
    for rendezvous in &view.rendezvous {
        if rendezvous.deleting {
            continue;
        }
        let owner = &rendezvous.owner;
        let inputs = StatusInputs {
            workers: workers.remove(owner.uid.as_str()).unwrap_or_default(),
            missed_count: missed_counts.get(owner.uid.as_str()).copied().unwrap_or(0),
            service_error: service_errors.get(&build_master_service_name(&owner.name)),
            cluster_domain: &config.cluster_domain,
        };
        updates.push(update_status(cluster, view, rendezvous, inputs));
    }
    let results: Vec<_> = stream::iter(updates)
        .buffer_unordered(CONCURRENCY)
        .collect()
        .await;
    results.into_iter().collect()
}

/// Writes the status if it has changed, and publishes an Event if its reason has.
async fn update_status(
    cluster: &Cluster,
    view: &NamespaceView,
    rendezvous: &RendezvousState,
    inputs: StatusInputs<'_>,
) -> Result<(), String> {
    let (namespace, owner) = (&view.namespace, &rendezvous.owner);
    let (mut status, (reason, message)) = build_status(rendezvous, view, &inputs);
    let subject = Subject::Rendezvous(namespace.clone(), owner.uid.clone());
    let previous = &rendezvous.status.conditions;
    let diagnoses = &cluster.diagnoses;
    diagnoses.add_stuck_condition(subject, previous, &mut status.conditions);
    if status == rendezvous.status {
        return Ok(());
    }
    let api = cluster.get_rendezvous_api(namespace);
    let write = replace_status(&api, &owner.name, &rendezvous.resource_version, &status);
    let Some(version) = write.await? else {
        return Ok(());
    };
    cluster.rendezvous.wait_for_version(version).await;
    if is_new_reason(previous, reason.into()) {
        let event = PendingEvent {
            involved_object: owner.clone(),
            reason: Reason::Rendezvous(reason),
            message,
        };
        event
            .publish(&cluster.scope, namespace, Some(version))
            .await;
    }
    Ok(())
}

/// Returns [`StatusInputs::workers`] for each Rendezvous, by its uid.
fn group_workers_by_rendezvous(view: &NamespaceView) -> HashMap<&str, Vec<&PodState>> {
    let mut workers: HashMap<&str, Vec<&PodState>> = HashMap::new();
    for pod in view.groups.pods().filter(|pod| !pod.deleting) {
        if let Some(uid) = &pod.record.rendezvous {
            workers.entry(uid).or_default().push(pod);
        }
    }
    for pods in workers.values_mut() {
        let has_workers = pods.iter().any(|pod| !pod.record.is_master);
        pods.retain(|pod| !pod.record.is_master || (pod.gated && !has_workers));
    }
    workers
}

fn build_status(
    rendezvous: &RendezvousState,
    view: &NamespaceView,
    inputs: &StatusInputs<'_>,
) -> (RendezvousStatus, ReadyReason) {
    let counts = count_workers(inputs);
    let (reason, message) = match &rendezvous.rule {
        Ok(rule) => find_configuration_error(rule, view, inputs)
            .or_else(|| describe_waiting_workers(rule, view, &inputs.workers))
            .unwrap_or_else(|| describe_outcome(rule, &inputs.workers, counts)),
        Err(error) => (RendezvousReason::InvalidSpec, error.clone()),
    };
    let is_ready = reason == RendezvousReason::AllJoined;
    let (previous, generation) = (&rendezvous.status.conditions, rendezvous.generation);
    let ready = build_condition(
        previous,
        "Ready",
        is_ready,
        reason.into(),
        &message,
        generation,
    );
    let status = RendezvousStatus {
        observed_generation: generation,
        phase: if is_ready { "Ready" } else { "Waiting" }.to_owned(),
        master_address: find_master_address(rendezvous, inputs),
        workers: counts,
        conditions: vec![ready],
    };
    (status, (reason, message))
}

fn count_workers(inputs: &StatusInputs<'_>) -> WorkerCounts {
    let mut counts = WorkerCounts {
        missed: inputs.missed_count as i32,
        ..WorkerCounts::default()
    };
    for pod in &inputs.workers {
        if pod.has_passed_waiter() {
            counts.joined += i32::from(!pod.record.skipped);
        } else if pod.is_live() && pod.gated {
            counts.gated += 1;
        } else if pod.is_live() {
            counts.waiting += 1;
        }
    }
    counts
}

/// Returns the address in the spec, or else the one in a worker's injection record.
fn find_master_address(rendezvous: &RendezvousState, inputs: &StatusInputs<'_>) -> Option<String> {
    if let Some(rule) = rendezvous.get_valid_rule()
        && let Some(host) = rule.build_settings(inputs.cluster_domain).master
    {
        return Some(host.to_string());
    }
    let mut workers = inputs.workers.iter();
    workers.find_map(|pod| pod.record.master.clone())
}

/// Checks the namespace's label, the master's Service, the target workload and the gate's resources.
fn find_configuration_error(
    rule: &CheckedRendezvous,
    view: &NamespaceView,
    inputs: &StatusInputs<'_>,
) -> Option<ReadyReason> {
    if !view.is_enabled && inputs.workers.is_empty() {
        let remedy = format!(
            "label the namespace, or else the pods, {INJECT_LABEL}=true; the operator must also serve the namespace"
        );
        return Some((RendezvousReason::NamespaceNotEnabled, remedy));
    }
    if let Some(error) = inputs.service_error
        && let Some(reason) = error.to_rendezvous_reason()
    {
        return Some((reason, error.message().to_owned()));
    }
    let target = rule.target.as_ref().filter(|_| rule.needs_replica_count());
    if let Some(target) = target
        && let Some(workload) = view.get_object(target)
        && let Err(error) = rule.count_replicas(workload)
    {
        let message = format!("{target}: {error}");
        return Some((RendezvousReason::ReplicasPathMissing, message));
    }
    let resources = rule.gate.iter().flat_map(|gate| &gate.resources);
    let mut references = target.into_iter().chain(resources);
    references.find_map(|reference| find_lookup_error(reference, view))
}

fn find_lookup_error(reference: &Reference, view: &NamespaceView) -> Option<ReadyReason> {
    let error = view.objects.get(reference)?.as_ref().err()?;
    let reason = match error {
        Unavailable::Forbidden => RendezvousReason::Forbidden,
        Unavailable::NoSuchKind => RendezvousReason::UnknownKind,
        Unavailable::Syncing | Unavailable::Error(_) => RendezvousReason::Unreadable,
    };
    Some((reason, format!("{reference}: {error}")))
}

/// Returns what the blocked `workers` wait for, or `None` if none is blocked.
fn describe_waiting_workers(
    rule: &CheckedRendezvous,
    view: &NamespaceView,
    workers: &[&PodState],
) -> Option<ReadyReason> {
    let mut blocked = workers.to_vec();
    blocked.retain(|pod| pod.is_live() && !pod.has_passed_waiter());
    let first = blocked.first()?;
    let names = format_names(&blocked);

    let missing = rule
        .gate
        .iter()
        .flat_map(|gate| view.list_missing_resources(gate));
    let missing: Vec<String> = missing.map(ToString::to_string).collect();
    if !missing.is_empty() && blocked.iter().any(|pod| pod.gated) {
        let message = format!("{names}: waiting for {}", missing.join(", "));
        return Some((RendezvousReason::WaitingForResources, message));
    }

    let address = first.record.master.as_deref().unwrap_or("the master");
    let waiting = format!("{names}: waiting for {address}");
    Some(match view.get_master_state(&GroupKey::from_pod(first)) {
        MasterState::Absent => (
            RendezvousReason::WaitingForMaster,
            format!("{waiting}, which has no known pod"),
        ),
        MasterState::Starting(pod) => (
            RendezvousReason::WaitingForMaster,
            format!("{waiting}, whose pod {} is not Running", pod.name),
        ),
        MasterState::Running(_) => (
            RendezvousReason::WorkersStarting,
            format!("{names}: starting, as the master is Running"),
        ),
        MasterState::Finished(pod) => (
            RendezvousReason::MasterFinished,
            format!("{waiting}, whose pod {} has {:?}", pod.name, pod.phase),
        ),
    })
}

/// Returns the reason for when none of `workers` is blocked.
fn describe_outcome(
    rule: &CheckedRendezvous,
    workers: &[&PodState],
    WorkerCounts { joined, missed, .. }: WorkerCounts,
) -> ReadyReason {
    let failed = list_unreplaced_failures(workers);
    if !failed.is_empty() {
        let mut message = format!("{}: ended without joining", format_names(&failed));
        if let Some(first) = failed.iter().filter_map(|pod| pod.failure.as_ref()).min() {
            message = format!("{message}; {}", first.message);
        }
        return (RendezvousReason::WorkersFailed, message);
    }
    let mut skipped = workers.to_vec();
    skipped.retain(|pod| pod.record.skipped);
    if let Some(first) = skipped.first() {
        let warnings = join_messages(&first.record.warnings);
        let message = format!("{}: {warnings}", format_names(&skipped));
        return (RendezvousReason::PodsSkipped, message);
    }
    if missed > 0 {
        let message =
            format!("{missed} missed by the webhook; delete them so that they are recreated");
        return (RendezvousReason::PodsMissed, message);
    }
    if joined > 0 {
        let message = format!("{joined} joined, and none waits");
        return (RendezvousReason::AllJoined, message);
    }
    let target = rule.target.as_ref().map(|target| format!(" of {target}"));
    let message = format!(
        "it has selected no worker{}; it affects only pods created after it",
        target.unwrap_or_default()
    );
    (RendezvousReason::NoPods, message)
}

/// Returns the `workers` that ended without passing their waiter, except those that a later pod of
/// the same slot, or a later workload, has replaced.
fn list_unreplaced_failures<'a>(workers: &[&'a PodState]) -> Vec<&'a PodState> {
    let (mut failed, others): (Vec<&PodState>, Vec<&PodState>) = workers
        .iter()
        .partition(|pod| pod.has_ended() && !pod.has_passed_waiter());
    let (mut newest_by_slot, mut oldest_by_owner) = (HashMap::new(), HashMap::new());
    for pod in others {
        let Some(slot) = get_slot(pod) else { continue };
        let newest = newest_by_slot.entry(slot).or_insert(pod.created);
        *newest = pod.created.max(*newest);
        let oldest = oldest_by_owner.entry(slot.0).or_insert(pod.created);
        *oldest = pod.created.min(*oldest);
    }
    let latest_workload = oldest_by_owner.into_iter().max_by_key(|(_, start)| *start);
    failed.retain(|pod| {
        let Some(slot) = get_slot(pod) else {
            return true;
        };
        let is_after_failure = |created: Timestamp| {
            let failure = pod.failure.as_ref();
            created > pod.created && failure.is_none_or(|failure| created >= failure.time)
        };
        let is_retried = newest_by_slot
            .get(&slot)
            .copied()
            .is_some_and(is_after_failure);
        let is_superseded = latest_workload
            .is_some_and(|(owner_uid, start)| owner_uid != slot.0 && is_after_failure(start));
        !is_retried && !is_superseded
    });
    failed
}

/// Returns what a pod shares with its retry: its owner's uid, and in an Indexed Job its hostname.
fn get_slot(pod: &PodState) -> Option<(&str, Option<&str>)> {
    let hostname = (pod.hostname != pod.name).then_some(pod.hostname.as_str());
    Some((&pod.owner.as_ref()?.uid, hostname))
}

/// Formats the names of `pods`, as in `a, b, c and 2 more`.
fn format_names(pods: &[&PodState]) -> String {
    let shown = Vec::from_iter(
        pods.iter()
            .take(MAX_NAMES_SHOWN)
            .map(|pod| pod.name.as_str()),
    );
    match pods.len() - shown.len() {
        0 => shown.join(", "),
        hidden_count => format!("{} and {hidden_count} more", shown.join(", ")),
    }
}

#[cfg(test)]
mod tests;
