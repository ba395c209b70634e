//! Reads from a pod's status how far its startup has got, and whether its waiter still blocks its
//! trainer. The results are fields of `PodState`.

use k8s_openapi::api::core::v1::ContainerStateTerminated;
use k8s_openapi::jiff::Timestamp;

use crate::common::args::{Mode, WRAPPED_PREFIX};
use crate::common::supervision::LONG_WAIT;
use crate::operator::api::record::InjectionRecord;
use crate::operator::k8s::names::{GROUP_WAIT_START, INSTALLER, RECORD};
use crate::operator::k8s::pod::Pod;
use crate::operator::k8s::pod_status::{ContainerStatus, Phase, RESTARTING_ALL};
use crate::operator::workloads::gangs::is_blocked_by_gang;

/// The waiter's exit code when `--timeout` expires.
pub const TIMEOUT_EXIT_CODE: i32 = 124;
/// The waiter's exit codes when the wait has succeeded but the trainer's command can't be executed.
const EXEC_FAILURE_EXIT_CODES: [i32; 2] = [126, 127];
/// The kubelet's termination reasons for a container whose program may never have run.
const START_FAILURE_REASONS: [&str; 2] = ["StartError", "ContainerStatusUnknown"];
/// The reasons of a container's `waiting` state that indicate no error.
const NORMAL_WAITING_REASONS: [&str; 3] = ["ContainerCreating", "PodInitializing", RESTARTING_ALL];

/// The stage of a pod's startup. Pods of one job that are stuck at the same stage usually have the
/// same cause, so the diagnosis samples one pod per stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Progress {
    /// The pod has a scheduling gate, ours or another.
    Gated,
    #[default]
    Unscheduled,
    /// The pod is unscheduled only because another pod of its gang is.
    WaitingForGang,
    /// A container can't start, or has failed.
    ContainerError,
    /// The pod has a node, but no IP address yet.
    Scheduled,
    /// The pod is `Pending` with an IP address, and its waiter is not running.
    Initializing,
    /// The waiter is running as an init container.
    Waiting,
    /// The pod is no longer `Pending`.
    Started,
}

impl Progress {
    pub fn from_pod(pod: &Pod, record: &InjectionRecord) -> Self {
        let status = &pod.status;
        let is_blocking_waiter = |container: &ContainerStatus| {
            record.waiter.as_ref() == Some(&container.name)
                && container.state.running.is_some()
                && !container.ready
        };
        if !pod.spec.scheduling_gates.is_empty() {
            Self::Gated
        } else if pod.spec.node_name.is_empty() && is_blocked_by_gang(pod) {
            Self::WaitingForGang
        } else if pod.spec.node_name.is_empty() {
            Self::Unscheduled
        } else if status.containers().any(has_container_error) {
            Self::ContainerError
        } else if status.phase != Phase::Pending {
            Self::Started
        } else if status
            .init_container_statuses
            .iter()
            .any(is_blocking_waiter)
        {
            Self::Waiting
        } else if status.pod_ip.is_empty() {
            Self::Scheduled
        } else {
            Self::Initializing
        }
    }
}

fn has_container_error(container: &ContainerStatus) -> bool {
    let (waiting, terminated) = (&container.state.waiting, &container.state.terminated);
    let reason = waiting.as_ref().and_then(|state| state.reason.as_deref());
    terminated
        .as_ref()
        .is_some_and(|state| state.exit_code != 0)
        || reason.is_some_and(|reason| !NORMAL_WAITING_REASONS.contains(&reason))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WaiterState {
    /// Our scheduling gate or the waiter blocks the trainer or will block it, or the waiter failed.
    #[default]
    Blocking,
    /// The waiter passed before, and blocks again because its container or its pod has restarted.
    BlockingAfterRestart,
    /// The waiter wraps the trainer without our startup probe, so the pod's status is the same
    /// before and after the wait.
    Unobservable,
    /// The wait has succeeded, or the pod has no waiter.
    Passed,
}

impl WaiterState {
    pub fn from_pod(pod: &Pod, record: &InjectionRecord) -> Self {
        if pod.is_gated() {
            return Self::Blocking;
        }
        let Some(waiter_name) = &record.waiter else {
            return Self::Passed;
        };
        let has_run = matches!(pod.status.phase, Phase::Running | Phase::Succeeded);
        if has_run && is_reinitializing(pod, waiter_name) {
            return Self::BlockingAfterRestart;
        }
        if record.wrapped {
            return Self::from_wrapped_container(pod, waiter_name);
        }
        // A sidecar never exits. It becomes ready when its wait has succeeded.
        let has_passed = |waiter: &ContainerStatus| match &waiter.state.terminated {
            Some(termination) => termination.exit_code == 0,
            None => waiter.ready,
        };
        if has_run
            || pod
                .status
                .find_container(waiter_name)
                .is_some_and(has_passed)
        {
            return Self::Passed;
        }
        Self::Blocking
    }

    /// Returns the state of a waiter that runs in the trainer's container `name`.
    fn from_wrapped_container(pod: &Pod, name: &str) -> Self {
        let empty_status = ContainerStatus::default();
        let status = pod.status.find_container(name).unwrap_or(&empty_status);
        let is_running = status.started || status.state.running.is_some();
        let container = pod.containers().find(|container| container.name == name);
        let mode_flag = format!("--mode={}", Mode::Wrapped);
        let has_mode_flag = container.is_some_and(|spec| spec.command.contains(&mode_flag));
        let last_termination = status.get_last_termination();
        let trainer_exited = last_termination.map(|state| is_trainer_exit(state, has_mode_flag));
        // Our startup probe succeeds when the wait has succeeded.
        let has_our_probe = pod.has_annotation_or_label(RECORD)
            && container.is_some_and(|spec| spec.startup_probe.is_some());
        match trainer_exited {
            Some(true) if !is_running => Self::Passed,
            Some(false) if !is_running => Self::Blocking,
            _ if !has_our_probe && (is_running || pod.status.phase == Phase::Running) => {
                Self::Unobservable
            }
            _ if status.started => Self::Passed,
            Some(true) => Self::BlockingAfterRestart,
            Some(false) | None => Self::Blocking,
        }
    }

    /// An unobservable waiter is assumed to have passed.
    pub fn has_passed(self) -> bool {
        matches!(self, Self::Passed | Self::Unobservable)
    }
}

/// Whether `termination` came after the wait had succeeded. With `--mode=wrapped`, which
/// `has_mode_flag` reports, the waiter starts its own termination message with [`WRAPPED_PREFIX`].
fn is_trainer_exit(termination: &ContainerStateTerminated, has_mode_flag: bool) -> bool {
    let reason = termination.reason.as_deref().unwrap_or_default();
    let message = termination.message.as_deref().unwrap_or_default();
    match termination.exit_code {
        _ if START_FAILURE_REASONS.contains(&reason) => false,
        code if code == 0 || EXEC_FAILURE_EXIT_CODES.contains(&code) => true,
        TIMEOUT_EXIT_CODE => false,
        _ => has_mode_flag && !message.starts_with(WRAPPED_PREFIX),
    }
}

/// Whether the pod's sandbox or one of our init containers is starting again. The pod's phase may
/// stay `Running` meanwhile, as it does when a sidecar restarts.
fn is_reinitializing(pod: &Pod, waiter_name: &str) -> bool {
    let init_containers = pod.status.init_container_statuses.iter();
    let mut our_containers = init_containers
        .filter(|container| container.name == waiter_name || container.name == INSTALLER);
    !pod.has_ended() && (pod.status.lacks_sandbox() || our_containers.any(is_incomplete))
}

/// Whether an init container has not exited, or a sidecar is not ready.
fn is_incomplete(init_container: &ContainerStatus) -> bool {
    init_container.state.terminated.is_none() && !init_container.ready
}

/// Whether the trainer's container is running or has succeeded. If `record` names no trainer, any
/// app container counts.
pub fn has_started_trainer(pod: &Pod, record: &InjectionRecord) -> bool {
    let is_initializing = pod.status.init_container_statuses.iter().any(is_incomplete);
    let is_started_trainer = |container: &ContainerStatus| {
        let trainer_name = record.trainer.as_ref();
        let last_termination = container.get_last_termination();
        let has_succeeded = last_termination.is_some_and(|state| state.exit_code == 0);
        trainer_name.is_none_or(|name| *name == container.name)
            && (container.state.running.is_some() || (has_succeeded && !is_initializing))
    };
    !pod.status.lacks_sandbox() && pod.status.container_statuses.iter().any(is_started_trainer)
}

/// Returns when the waiter's container started, if it is running.
pub fn get_waiter_start_time(pod: &Pod, record: &InjectionRecord) -> Option<Timestamp> {
    pod.status
        .find_container(record.waiter.as_ref()?)?
        .running_since()
}

/// Returns when the waiter's container started, if it is running and this is not its first run.
pub fn get_waiter_restart_time(pod: &Pod, record: &InjectionRecord) -> Option<Timestamp> {
    let waiter = pod.status.find_container(record.waiter.as_ref()?)?;
    let has_restarted = waiter.restart_count > 0
        || WaiterState::from_pod(pod, record) == WaiterState::BlockingAfterRestart;
    waiter.running_since().filter(|_| has_restarted)
}

/// Returns since when a waiter that has already started its trainer has been waiting for its group
/// to restart, by the node's clock. Our readiness probe shows that, or else the annotation
/// [`GROUP_WAIT_START`].
///
/// It is also `Some` briefly after the first start, until the readiness probe's first success.
pub fn get_group_wait_start(pod: &Pod, record: &InjectionRecord) -> Option<Timestamp> {
    if !record.restarts_in_place || !pod.is_live() {
        return None;
    }
    let waiter = pod.status.find_container(record.waiter.as_ref()?)?;
    let started_at = waiter.running_since().filter(|_| waiter.started)?;
    if !record.has_group_readiness_probe {
        let start: Timestamp = pod.annotation(GROUP_WAIT_START)?.parse().ok()?;
        return (start >= started_at).then_some(start);
    }
    let condition = pod.status.find_condition("ContainersReady");
    let unready_at = condition.and_then(|condition| condition.last_transition_time.as_ref());
    let start = unready_at.and_then(|time| time.0.checked_sub(LONG_WAIT).ok());
    (!waiter.ready).then(|| start.unwrap_or(started_at).max(started_at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrapped_trainer_has_passed_even_if_it_has_crashed_since() {
        use WaiterState::{Blocking, BlockingAfterRestart, Passed, Unobservable};
        let record = InjectionRecord {
            waiter: Some("app".into()),
            wrapped: true,
            ..InjectionRecord::default()
        };
        let crash = "{terminated: {exitCode: 1}}";
        let stopped = "exitCode: 143, message: 'wait-for-master: stopped by signal 15'";
        for (probe, status, expected) in [
            ("{}", "state: {running: {}}".into(), Blocking),
            ("{}", "state: {running: {}}, started: true".into(), Passed),
            ("{}", format!("state: {crash}"), Passed),
            (
                "{}",
                format!("state: {{waiting: {{}}}}, lastState: {crash}"),
                Passed,
            ),
            (
                "{}",
                format!("state: {{running: {{}}}}, lastState: {crash}"),
                BlockingAfterRestart,
            ),
            (
                "{}",
                "state: {terminated: {exitCode: 124}}".into(),
                Blocking,
            ),
            (
                "{}",
                format!("state: {{terminated: {{{stopped}}}}}"),
                Blocking,
            ),
            (
                "{}",
                "state: {terminated: {exitCode: 128, reason: StartError}}".into(),
                Blocking,
            ),
            (
                "null",
                "state: {running: {}}, started: true".into(),
                Unobservable,
            ),
            (
                "null",
                "state: {terminated: {exitCode: 124}}".into(),
                Blocking,
            ),
        ] {
            let pod = format!(
                "{{metadata: {{labels: {{{RECORD}: 'true'}}}},
                   spec: {{containers: [{{name: app, command: [--mode=wrapped], startupProbe: {probe}}}]}},
                   status: {{phase: Running, containerStatuses: [{{name: app, {status}}}]}}}}"
            );
            let pod: Pod = serde_saphyr::from_str(&pod).unwrap();
            assert_eq!(
                WaiterState::from_pod(&pod, &record),
                expected,
                "{probe} {status}"
            );
        }
    }

    #[test]
    fn group_wait_starts_when_our_readiness_probe_fails() {
        let running = "state: {running: {startedAt: '1970-01-01T00:00:10Z'}}";
        for (has_group_readiness_probe, status, expected) in [
            (true, format!("{running}, started: true"), Some(40)),
            (false, format!("{running}, started: true"), None),
            (true, format!("{running}, started: true, ready: true"), None),
            (true, running.to_owned(), None),
            (true, "state: {terminated: {exitCode: 1}}".into(), None),
        ] {
            let record = InjectionRecord {
                waiter: Some("app".into()),
                restarts_in_place: true,
                has_group_readiness_probe,
                ..InjectionRecord::default()
            };
            let pod = format!(
                "status: {{phase: Running, containerStatuses: [{{name: app, {status}}}],
                   conditions: [{{type: ContainersReady, lastTransitionTime: '1970-01-01T00:00:50Z'}}]}}"
            );
            let pod: Pod = serde_saphyr::from_str(&pod).unwrap();
            let start = get_group_wait_start(&pod, &record);
            assert_eq!(start.map(Timestamp::as_second), expected, "{status}");
        }
    }

    #[test]
    fn progress_distinguishes_container_errors_from_waiting() {
        let record = InjectionRecord {
            waiter: Some("w".into()),
            ..InjectionRecord::default()
        };
        let build_scheduled_pod =
            |status: &str| format!("{{spec: {{nodeName: node}}, status: {{{status}}}}}");
        let build_pod_with_init_state = |state: &str| {
            build_scheduled_pod(&format!(
                "podIP: 10.0.0.1, initContainerStatuses: [{{name: w, state: {{{state}}}}}]"
            ))
        };
        for (pod, expected) in [
            (
                "spec: {schedulingGates: [{name: q}]}".into(),
                Progress::Gated,
            ),
            ("spec: {}".into(), Progress::Unscheduled),
            (build_scheduled_pod(""), Progress::Scheduled),
            (
                build_pod_with_init_state("waiting: {reason: PodInitializing}"),
                Progress::Initializing,
            ),
            (
                build_pod_with_init_state("waiting: {reason: ErrImagePull}"),
                Progress::ContainerError,
            ),
            (
                build_pod_with_init_state("terminated: {exitCode: 1}"),
                Progress::ContainerError,
            ),
            (build_pod_with_init_state("running: {}"), Progress::Waiting),
            (
                build_pod_with_init_state("terminated: {exitCode: 0}"),
                Progress::Initializing,
            ),
            (build_scheduled_pod("phase: Running"), Progress::Started),
        ] {
            let parsed: Pod = serde_saphyr::from_str(&pod).unwrap();
            assert_eq!(Progress::from_pod(&parsed, &record), expected, "{pod}");
        }
    }
}
