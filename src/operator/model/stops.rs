//! Detects from a pod's status that the kubelet stopped one of its containers.
//!
//! The kubelet stops a container whose sandbox has died, whose probe has failed, or whose pod has
//! exceeded its storage limit, and sets no condition or reason on the pod. If the container exits
//! with code 0 on SIGTERM, the pod is `Succeeded` like any other. But the kubelet runs a `preStop`
//! hook first, and never runs it for a container that exits by itself. So a RendezvousJob's
//! containers get a hook that writes [`STOP_MARKER`] to the termination message, or sleeps.

use std::ops::Range;

use k8s_openapi::jiff::Timestamp;

use crate::operator::k8s::pod::{Container, Pod};
use crate::operator::k8s::pod_status::{ContainerStatus, SANDBOX_READY};

pub const STOP_MARKER: &str = "wait-for-master.io: stopped by the kubelet";
/// Status timestamps are whole seconds, so this delay orders a container's exit after its cause.
pub const PRE_STOP_DELAY_SECONDS: i64 = 1;

/// Whether `container` has a probe whose failure makes the kubelet stop it.
pub fn has_fatal_probe(container: &Container) -> bool {
    container.liveness_probe.is_some() || container.startup_probe.is_some()
}

/// Whether `pod` has a storage limit that the kubelet enforces by eviction. A memory-backed
/// `emptyDir` does not count, because it can't grow beyond its size.
pub fn has_storage_limit(pod: &Pod) -> bool {
    let spec = &pod.spec;
    let mut containers = spec.init_containers.iter().chain(&spec.containers);
    let volumes = spec.volumes.iter();
    let mut empty_dirs = volumes.filter_map(|volume| volume.empty_dir.as_ref());
    containers.any(|container| container.resources.limits.contains_key("ephemeral-storage"))
        || empty_dirs.any(|volume| volume.medium.is_empty() && !volume.size_limit.is_null())
}

pub fn has_fatal_probe_or_storage_limit(pod: &Pod) -> bool {
    has_storage_limit(pod) || pod.spec.containers.iter().any(has_fatal_probe)
}

/// Returns since when the pod has had no sandbox, as it also has before it starts and after it ends.
fn get_sandbox_unready_time(pod: &Pod) -> Option<Timestamp> {
    let condition = pod.status.find_condition(SANDBOX_READY);
    let condition = condition.filter(|condition| condition.status == "False")?;
    Some(condition.last_transition_time.as_ref()?.0)
}

/// Returns the interval from the container's start to its exit, or `None` if it never ran.
fn get_lifetime(container: &ContainerStatus) -> Option<Range<Timestamp>> {
    if let Some(running) = &container.state.running {
        return Some(running.started_at.as_ref()?.0..Timestamp::MAX);
    }
    let termination = container.state.terminated.as_ref()?;
    // For a container that could not start, `startedAt` is the Unix epoch.
    let start = termination.started_at.as_ref()?.0;
    (start > Timestamp::UNIX_EPOCH).then_some(start..termination.finished_at.as_ref()?.0)
}

/// Returns when the sandbox died, if a container was running then. Init containers count only
/// until an app container has started, because a sidecar also outlives a normal completion.
pub fn get_sandbox_loss_time(pod: &Pod) -> Option<Timestamp> {
    let unready_time = get_sandbox_unready_time(pod)?;
    let app_containers = &pod.status.container_statuses;
    let is_initializing = app_containers.iter().all(|app| app.state.waiting.is_some());
    let init_containers = pod.status.init_container_statuses.iter();
    let containers = init_containers
        .filter(|_| is_initializing)
        .chain(app_containers);
    containers
        .filter_map(get_lifetime)
        .any(|lifetime| lifetime.contains(&unready_time))
        .then_some(unready_time)
}

/// Returns the name and exit time of a container whose termination message has [`STOP_MARKER`].
pub fn find_container_with_stop_marker(pod: &Pod) -> Option<(&str, Timestamp)> {
    pod.status.container_statuses.iter().find_map(|container| {
        let termination = container.state.terminated.as_ref()?;
        let has_marker = termination.message.as_ref()?.contains(STOP_MARKER);
        let exit_time = termination.finished_at.as_ref().map(|time| time.0);
        has_marker.then(|| (container.name.as_str(), exit_time.unwrap_or_default()))
    })
}

/// Whether the kubelet could have stopped a container without the status showing it, as when the
/// image has no shell or the `preStop` hook is the user's.
pub fn may_have_unreported_stop(pod: &Pod) -> bool {
    let has_pre_stop_delay = |container: &Container| {
        let hook = container.lifecycle.pre_stop.as_ref();
        hook.is_some_and(|hook| hook.sleep.seconds >= PRE_STOP_DELAY_SECONDS)
    };
    let unready_time = get_sandbox_unready_time(pod);
    let containers = pod.status.container_statuses.iter();
    let exited_with_sandbox = containers
        .filter_map(get_lifetime)
        .any(|lifetime| unready_time.is_none_or(|time| time == lifetime.end));
    has_fatal_probe_or_storage_limit(pod)
        || (exited_with_sandbox && !pod.spec.containers.iter().all(has_pre_stop_delay))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn format_time(second: i64) -> Value {
        json!(Timestamp::from_second(second).unwrap().to_string())
    }

    fn build_terminated_state(start: i64, end: i64) -> Value {
        json!({"terminated": {"exitCode": 0, "startedAt": format_time(start), "finishedAt": format_time(end)}})
    }

    /// The pod has had no sandbox since second 20.
    fn build_pod(container: Value, init_state: Value, state: Value) -> Pod {
        let lost = json!({"type": SANDBOX_READY, "status": "False", "lastTransitionTime": format_time(20)});
        let status = json!({
            "conditions": [lost],
            "initContainerStatuses": [{"state": init_state}],
            "containerStatuses": [{"state": state}],
        });
        let pod = json!({"spec": {"containers": [container]}, "status": status});
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn sandbox_is_lost_only_if_a_container_outlived_it() {
        let running = |start| json!({"running": {"startedAt": format_time(start)}});
        let waiting = json!({"waiting": {}});
        for (init, main, is_lost) in [
            (
                build_terminated_state(1, 2),
                build_terminated_state(10, 21),
                true,
            ),
            (build_terminated_state(1, 2), running(10), true),
            (running(10), waiting.clone(), true),
            (
                build_terminated_state(1, 2),
                build_terminated_state(10, 20),
                false,
            ),
            (
                build_terminated_state(1, 2),
                build_terminated_state(10, 19),
                false,
            ),
            (running(1), build_terminated_state(10, 19), false),
            // The condition is still that of the pod's start.
            (waiting.clone(), waiting, false),
            (
                build_terminated_state(21, 22),
                build_terminated_state(23, 24),
                false,
            ),
            (json!({}), build_terminated_state(0, 21), false),
        ] {
            let pod = build_pod(json!({}), init.clone(), main.clone());
            assert_eq!(
                get_sandbox_loss_time(&pod).is_some(),
                is_lost,
                "{init} {main}"
            );
        }
    }

    #[test]
    fn stop_may_be_unreported_only_if_the_status_is_inconclusive() {
        let with_sleep_hook = json!({"lifecycle": {"preStop": {"sleep": {"seconds": 1}}}});
        let with_limit = |name: &str| json!({"resources": {"limits": {name: "1Gi"}}});
        for (container, end, expected) in [
            (with_sleep_hook, 20, false),
            (json!({}), 20, true),
            (json!({}), 19, false),
            (json!({"livenessProbe": {}}), 19, true),
            (with_limit("ephemeral-storage"), 19, true),
            (with_limit("memory"), 19, false),
        ] {
            let pod = build_pod(
                container.clone(),
                json!({}),
                build_terminated_state(10, end),
            );
            assert_eq!(
                may_have_unreported_stop(&pod),
                expected,
                "{container} {end}"
            );
        }
    }
}
