//! The cause `RankFailed`: finds the rank that failed first, from pod statuses and Job conditions.
//! The other ranks usually fail or hang as a consequence.

use std::sync::Arc;

use super::cause::{Cause, Diagnosis, LogSource, sanitize_line};
use super::snapshot::Snapshot;
use crate::common::supervision::RankFailure;
use crate::operator::k8s::objects::Workload;
use crate::operator::k8s::pod::Pod;
use crate::operator::model::failure::{Failure, FailureKind};
use crate::operator::model::group::Group;
use crate::operator::model::pod_state::PodState;

/// The reasons of a Job's `Failed` condition that mean that a pod failed.
const POD_FAILURE_REASONS: [&str; 4] = [
    "BackoffLimitExceeded",
    "FailedIndexes",
    "MaxFailedIndexesExceeded",
    "PodFailurePolicy",
];

/// Reports the earliest failure among the group's failed pods and its running pods whose trainer
/// has exited. Returns `None` if that pod's Job has completed.
pub fn diagnose_failed_rank(group: &Group, snapshot: &Snapshot) -> Option<Diagnosis> {
    let ended = group
        .find_first_failed_pod()
        .and_then(|pod| Some((pod, pod.failure.clone()?)));
    let running_with_failed_trainer = group.live_pods().filter_map(|pod| {
        Some((
            pod.as_ref(),
            Failure::from_failed_trainer(snapshot.find_pod(&pod.name)?, &pod.record)?,
        ))
    });
    let failures = ended.into_iter().chain(running_with_failed_trainer);
    let (pod, failure) = failures.min_by_key(|(_, failure)| (failure.kind, failure.time))?;
    let workload = pod
        .owner
        .as_ref()
        .and_then(|owner| snapshot.find_workload(&owner.uid));
    if workload.is_some_and(|job| job.find_true_condition("Complete").is_some()) {
        return None;
    }
    if failure.kind == FailureKind::FailedWithPeer
        && let Some(first) = pod.get_peer_failure()
    {
        return Some(diagnose_peer_failure(first, group, snapshot));
    }
    // The completion index is certain to be the rank only in a Job that has no owner.
    let is_standalone_job = workload.is_some_and(|job| job.metadata.owner_references.is_none());
    let index = pod
        .index
        .filter(|_| is_standalone_job)
        .and_then(|index| index.try_into().ok());
    let failed_in_same_second = |other: &&Arc<PodState>| {
        let is_same_failure = |other_failure: &Failure| {
            (other_failure.kind, other_failure.time) == (failure.kind, failure.time)
        };
        other.uid != pod.uid
            && other.has_passed_waiter()
            && other.failure.as_ref().is_some_and(is_same_failure)
    };
    let message = match pod.record.rank.or(pod.rank_settings.rank).or(index) {
        // Kubernetes' times are whole seconds.
        Some(rank) => match group.pods().find(failed_in_same_second) {
            Some(other) => format!(
                "rank {rank} failed first, or else {} in the same second",
                other.name
            ),
            None => format!("rank {rank} failed first"),
        },
        None => "a rank failed".to_owned(),
    };
    let log = snapshot.find_pod(&pod.name).and_then(find_failed_container);
    let remedy = match &log {
        Some(log) => format!("Read {log}, and restart the job."),
        None => format!(
            "Read kubectl describe pod {}, and restart the job.",
            pod.name
        ),
    };
    let message = format!("{message}: {}", sanitize_line(&failure.message));
    Some(Diagnosis {
        log,
        ..Diagnosis::new(Cause::RankFailed, message, remedy)
    })
}

/// For a group whose failed pods all name another rank. That rank's pod may be terminating or gone.
fn diagnose_peer_failure(first: RankFailure, group: &Group, snapshot: &Snapshot) -> Diagnosis {
    let mut pods = group
        .pods()
        .filter(|pod| pod.record.rank == Some(first.rank));
    let log = pods.find_map(|pod| {
        let waiter = snapshot
            .find_waiter(&pod.name)
            .filter(|_| pod.has_passed_waiter())?;
        Some(LogSource::new(waiter.pod, &waiter.args.container))
    });
    let remedy = match &log {
        Some(log) => format!("Read {log}, and restart the job."),
        None => {
            "Its pod is gone, so read its log where your cluster keeps logs, and restart the job."
                .into()
        }
    };
    let message = format!("the group failed, as {first}");
    Diagnosis {
        log,
        ..Diagnosis::new(Cause::RankFailed, message, remedy)
    }
}

/// The log of the container of `pod` that failed first.
fn find_failed_container(pod: &Pod) -> Option<LogSource> {
    let statuses = pod
        .status
        .container_statuses
        .iter()
        .chain(&pod.status.init_container_statuses);
    let failures =
        statuses.filter_map(|status| Some((Failure::from_container(pod, status)?.time, status)));
    let (_, first) = failures.min_by_key(|(at, _)| *at)?;
    Some(LogSource::new(pod, &first.name))
}

/// For a failed Job whose failed pods have all been deleted.
pub fn diagnose_failed_job_without_pods(job: &Workload) -> Option<Diagnosis> {
    let failed = job
        .find_true_condition("Failed")
        .filter(|condition| POD_FAILURE_REASONS.contains(&condition.reason.as_str()))?;
    Some(Diagnosis::new(
        Cause::RankFailed,
        format!(
            "the Job {} has failed ({}), and the pod that failed is gone",
            job.name(),
            failed.reason
        ),
        "To keep such a pod and its log, set restartPolicy: Never.",
    ))
}
