//! Reads from a pod's status and metadata when and why the pod failed. The controllers and the
//! diagnosis compare the results to find the failure that caused the others.

use k8s_openapi::api::core::v1::ContainerStateTerminated;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::restarts::find_peer_failure;
use super::stops;
use crate::common::supervision::GroupStatus;
use crate::operator::api::record::InjectionRecord;
use crate::operator::k8s::pod::{Container, Pod};
use crate::operator::k8s::pod_status::{Condition, ContainerStatus, Phase};
use crate::operator::k8s::text::strip_control_sequences;

/// The condition that Kubernetes sets on a pod that it evicts, preempts or finds on a lost node.
pub const DISRUPTION_TARGET: &str = "DisruptionTarget";
/// The reason of that condition on a pod that the operator force-deletes.
pub const DISRUPTION_REASON: &str = "DeletionByWaitForMaster";
const MAX_DETAIL_CHARS: usize = 500;
/// The kubelet keeps this much of a log, and twice as much of a termination message.
const MAX_LOG_BYTES: usize = 2048;

/// Why a pod will not complete its work. The minimum of several failures is their root cause.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Failure {
    pub kind: FailureKind,
    pub time: Timestamp,
    /// A single line.
    pub message: String,
    /// The tail of the failed container's termination message, which may be its log.
    log: String,
}

/// Ordered from the likeliest root cause to the least likely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FailureKind {
    /// Kubernetes stopped the pod. Its peers then fail too, possibly with earlier timestamps.
    Disrupted,
    /// The pod crashed, failed a probe, exceeded a storage limit, or was deleted.
    Failed,
    /// The pod's waiter exited because another rank of its group had failed.
    FailedWithPeer,
    /// The pod exited with code 0, but possibly only in response to SIGTERM, as the peers of a
    /// failed pod do.
    UncertainSuccess,
}

impl Failure {
    pub fn new(kind: FailureKind, time: Timestamp, message: String) -> Self {
        Self {
            kind,
            time,
            message,
            log: String::new(),
        }
    }

    pub fn from_pod(pod: &Pod) -> Option<Self> {
        find_disruption(pod)
            .or_else(|| find_sandbox_loss(pod))
            .or_else(|| match pod.status.phase {
                Phase::Failed => find_first_failure(pod),
                Phase::Succeeded => find_uncertain_success(pod),
                _ => find_deletion(pod),
            })
    }

    /// Returns the failure of a trainer container that will not restart. Another container may
    /// keep the pod `Running`.
    pub fn from_failed_trainer(pod: &Pod, record: &InjectionRecord) -> Option<Self> {
        if pod.status.is_restarting_all_containers() {
            return None;
        }
        let never_restarts = |container: &&Container| {
            pod.spec.restart_policy == "Never" && container.restart_policy.is_empty()
        };
        let trainer = record.find_trainer(pod).filter(never_restarts)?;
        Self::from_container(pod, pod.status.find_container(&trainer.name)?)
    }

    /// Returns `None` unless `container` is terminated with a non-zero exit code.
    pub fn from_container(pod: &Pod, container: &ContainerStatus) -> Option<Self> {
        let termination = container.state.terminated.as_ref();
        let termination = termination.filter(|termination| termination.exit_code != 0)?;
        let finished_at = termination.finished_at.as_ref();
        Some(Self {
            kind: match termination.message.as_deref().and_then(find_peer_failure) {
                Some(_) => FailureKind::FailedWithPeer,
                None => FailureKind::Failed,
            },
            time: finished_at.map_or(pod.creation_time(), |time| time.0),
            message: format!(
                "pod {} failed: container {} exited with code {}{}",
                pod.name(),
                container.name,
                termination.exit_code,
                format_exit_detail(termination)
            ),
            log: get_log_tail(termination),
        })
    }

    /// For a `Succeeded` pod whose status can't rule out that the kubelet stopped it, returns the
    /// kind of failure that such a stop would be. A failed probe or an exceeded storage limit is
    /// no disruption, because it would recur in every attempt.
    pub fn get_unreported_stop_kind(pod: &Pod) -> Option<FailureKind> {
        if pod.status.phase != Phase::Succeeded || !stops::may_have_unreported_stop(pod) {
            return None;
        }
        Some(if stops::has_fatal_probe_or_storage_limit(pod) {
            FailureKind::Failed
        } else {
            FailureKind::Disrupted
        })
    }

    pub fn format_with_log(&self) -> String {
        if self.log.is_empty() {
            return self.message.clone();
        }
        format!("{}\n{}", self.message, self.log)
    }
}

/// Returns the `DisruptionTarget` condition of a pod whose phase the operator has set to `Failed`.
pub fn get_operator_disruption(pod: &Pod) -> Option<&Condition> {
    let condition = pod.status.find_condition(DISRUPTION_TARGET)?;
    (pod.has_ended() && condition.reason == DISRUPTION_REASON).then_some(condition)
}

fn find_disruption(pod: &Pod) -> Option<Failure> {
    // An eviction may be cancelled after the condition is set.
    if !pod.has_ended() && !pod.is_deleting() {
        return None;
    }
    let condition = pod.status.find_condition(DISRUPTION_TARGET);
    let condition = condition.filter(|condition| condition.status == "True")?;
    let transition_time = condition.last_transition_time.as_ref();
    let reason = if condition.reason.is_empty() {
        DISRUPTION_TARGET
    } else {
        &condition.reason
    };
    Some(Failure::new(
        FailureKind::Disrupted,
        transition_time.map_or(pod.creation_time(), |time| time.0),
        format!("pod {} was disrupted: {reason:.100}", pod.name()),
    ))
}

fn find_sandbox_loss(pod: &Pod) -> Option<Failure> {
    let time = stops::get_sandbox_loss_time(pod)?;
    let message = format!("pod {} was disrupted: its sandbox died", pod.name());
    Some(Failure::new(FailureKind::Disrupted, time, message))
}

/// Returns the earliest of a `Failed` pod's deletion and container failures. A pod that the kubelet
/// rejects has neither, so its creation time is used: it fails before any of its peers.
fn find_first_failure(pod: &Pod) -> Option<Failure> {
    let containers = pod.status.containers();
    let crashes = containers.filter_map(|container| Failure::from_container(pod, container));
    let failures = find_deletion(pod).into_iter().chain(crashes);
    let first = failures.min_by_key(|failure| failure.time);
    // `status.reason`, such as Evicted, is more specific than the exit codes that result from it.
    let Some(reason) = &pod.status.reason else {
        return first;
    };
    Some(Failure {
        kind: FailureKind::Failed,
        time: first
            .as_ref()
            .map_or(pod.creation_time(), |first| first.time),
        message: format!("pod {} failed: {reason}", pod.name()),
        log: first.map(|first| first.log).unwrap_or_default(),
    })
}

/// Returns a failure if a `Succeeded` pod was deleted, or the kubelet stopped one of its containers.
fn find_uncertain_success(pod: &Pod) -> Option<Failure> {
    if let Some(time) = &pod.metadata.deletion_timestamp {
        let message = format!("pod {} was deleted, and may not have finished", pod.name());
        return Some(Failure::new(FailureKind::UncertainSuccess, time.0, message));
    }
    let (container, time) = stops::find_container_with_stop_marker(pod)?;
    let message = format!(
        "pod {} failed: the kubelet stopped container {container}, for a probe or a storage limit",
        pod.name()
    );
    Some(Failure::new(FailureKind::Failed, time, message))
}

/// The failure's time is that of the delete request: `deletionTimestamp` minus the grace period.
fn find_deletion(pod: &Pod) -> Option<Failure> {
    let deadline = pod.metadata.deletion_timestamp.as_ref()?.0;
    let grace_seconds = pod.metadata.deletion_grace_period_seconds.unwrap_or(0);
    let requested_at = deadline.checked_sub(SignedDuration::from_secs(grace_seconds));
    Some(Failure::new(
        FailureKind::Failed,
        requested_at.unwrap_or(deadline),
        format!("pod {} was deleted", pod.name()),
    ))
}

fn get_log_tail(termination: &ContainerStateTerminated) -> String {
    let log = strip_control_sequences(termination.message.as_deref().unwrap_or_default());
    let log = log.trim();
    // A waiter's last line is its machine-readable status, which users need not see.
    let log = match log.rsplit_once('\n') {
        Some((before, last_line)) if GroupStatus::find(last_line).is_some() => before,
        _ => log,
    };
    log[log.ceil_char_boundary(log.len().saturating_sub(MAX_LOG_BYTES))..].to_owned()
}

/// Formats the termination's reason and last log line as a suffix in parentheses.
fn format_exit_detail(termination: &ContainerStateTerminated) -> String {
    let log = get_log_tail(termination);
    let detail = match (termination.reason.as_deref(), log.lines().last()) {
        (None, None) => return String::new(),
        (Some(reason), None) => reason.to_owned(),
        (None | Some("Error"), Some(last_line)) => last_line.to_owned(),
        (Some(reason), Some(last_line)) => format!("{reason}: {last_line}"),
    };
    format!(" ({detail:.MAX_DETAIL_CHARS$})")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn trainer_killed_by_restart_all_containers_has_not_failed() {
        for (restarting, expected) in [("True", false), ("False", true)] {
            let pod = json!({
                "spec": {"restartPolicy": "Never", "containers": [{"name": "c"}]},
                "status": {
                    "conditions": [{"type": "AllContainersRestarting", "status": restarting}],
                    "containerStatuses": [{"name": "c", "state": {"terminated": {"exitCode": 137}}}],
                },
            });
            let pod = serde_json::from_value(pod).unwrap();
            let failure = Failure::from_failed_trainer(&pod, &InjectionRecord::default());
            assert_eq!(failure.is_some(), expected);
        }
    }

    #[test]
    fn long_log_is_truncated_to_its_tail_and_the_reason_is_kept() {
        let log = format!("{}\r\x1b[31mfinal line\n\x1b[0m", "é".repeat(3000));
        let termination = json!({"exitCode": 137, "reason": "OOMKilled", "message": log});
        let statuses = json!([{"name": "c", "state": {"terminated": termination}}]);
        let pod = json!({"status": {"phase": "Failed", "containerStatuses": statuses}});
        let actual = Failure::from_pod(&serde_json::from_value(pod).unwrap());
        let actual = actual.unwrap();
        assert!(actual.message.ends_with("code 137 (OOMKilled: final line)"));
        assert!(actual.format_with_log().ends_with("éé\nfinal line"));
        assert_eq!(actual.log.len(), MAX_LOG_BYTES - 1);
    }

    #[test]
    fn earliest_failure_of_a_pod_is_reported() {
        let build_exited_status = |name: &str, code: i32, second: u32| {
            let time = format!("1970-01-01T00:00:{second}Z");
            let termination = json!({"exitCode": code, "reason": "Error", "finishedAt": time});
            json!({"name": name, "state": {"terminated": termination}})
        };
        let statuses = json!([
            build_exited_status("late", 1, 30),
            build_exited_status("ok", 0, 10),
            build_exited_status("early", 2, 20)
        ]);
        let crash = "pod p failed: container early exited with code 2 (Error)";
        let (kept, deleted) = (Value::Null, json!("1970-01-01T00:00:45Z"));
        for (phase, reason, deletion, expected) in [
            ("Running", None, &kept, None),
            ("Running", None, &deleted, Some((15, "pod p was deleted"))),
            (
                "Succeeded",
                None,
                &deleted,
                Some((45, "pod p was deleted, and may not have finished")),
            ),
            ("Failed", None, &kept, Some((20, crash))),
            ("Failed", None, &deleted, Some((15, "pod p was deleted"))),
            (
                "Failed",
                Some("Evicted"),
                &kept,
                Some((20, "pod p failed: Evicted")),
            ),
        ] {
            let pod = json!({
                "metadata": {
                    "name": "p",
                    "deletionTimestamp": deletion,
                    "deletionGracePeriodSeconds": 30,
                },
                "status": {"phase": phase, "reason": reason, "containerStatuses": statuses},
            });
            let actual = Failure::from_pod(&serde_json::from_value(pod).unwrap());
            let actual = actual
                .as_ref()
                .map(|failure| (failure.time.as_second(), failure.message.as_str()));
            assert_eq!(actual, expected, "{phase} {reason:?} {deletion}");
        }
    }

    #[test]
    fn exit_code_zero_is_success_only_without_deletion_or_disruption() {
        use FailureKind::{Disrupted, Failed, UncertainSuccess};
        for (phase, is_deleted, target, kind) in [
            ("Succeeded", false, "False", None),
            ("Succeeded", true, "False", Some(UncertainSuccess)),
            ("Succeeded", true, "True", Some(Disrupted)),
            ("Succeeded", false, "True", Some(Disrupted)),
            ("Failed", false, "True", Some(Disrupted)),
            ("Running", true, "True", Some(Disrupted)),
            ("Running", true, "False", Some(Failed)),
            ("Running", false, "True", None),
        ] {
            let deletion = is_deleted.then_some("1970-01-01T00:00:45Z");
            let conditions = json!([{"type": DISRUPTION_TARGET, "status": target}]);
            let pod = json!({
                "metadata": {"deletionTimestamp": deletion},
                "status": {"phase": phase, "conditions": conditions},
            });
            let actual = Failure::from_pod(&serde_json::from_value(pod).unwrap());
            let actual = actual.map(|failure| failure.kind);
            assert_eq!(actual, kind, "{phase} {is_deleted} {target}");
        }
    }
}
