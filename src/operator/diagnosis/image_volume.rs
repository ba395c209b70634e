//! Finds that the cluster does not support the image volume from which a pod runs its waiter, and
//! names the operator's setting `imageVolume` in the remedy. A job's author did not add that volume,
//! and can't find it in the pod template.
//!
//! | what rejects the volume | symptom |
//! |---|---|
//! | an admission policy | a `FailedCreate` Event on the workload |
//! | an API server without the `ImageVolume` feature gate | it removes the volume, with no error |
//! | a kubelet without that gate | a `FailedMount` Event, or a container that lacks the waiter |
//! | a runtime without image volumes | the container can't be created, or lacks the waiter |

use super::cause::{Cause, Diagnosis};
use super::snapshot::Snapshot;
use crate::operator::admission::BINARY_PATH;
use crate::operator::k8s::names::{IMAGE_VOLUME, INSTALLER};
use crate::operator::k8s::pod::{Container, Pod};
use crate::operator::k8s::pod_status::{ContainerStatus, Phase};

const DISABLE_SETTING: &str =
    "set the operator's imageVolume (chart value waiter.imageVolume) to false";
/// Substrings of the container errors that the volume causes.
const CONTAINER_ERROR_MARKERS: [&str; 5] = [
    IMAGE_VOLUME,
    // The mount is missing or empty, so the runtime can't exec the waiter.
    BINARY_PATH,
    "image volume",
    // containerd before 2.1, and CRI-O before 1.31, take it for a bind mount without a host path.
    r#"failed to mkdir """#,
    "HostPath is empty",
];

/// The remedy for a rejected pod creation whose `error` may be about our image volume. The rejected
/// pod is not stored, and a policy's text need not name the volume, so the remedy can be conditional.
pub fn suggest_rejection_remedy(error: &str) -> Option<String> {
    if error.contains(IMAGE_VOLUME) {
        return Some(format!(
            "Ask the cluster's admin to allow image volumes, or to {DISABLE_SETTING}."
        ));
    }
    // PodSecurity and API validation would have named our volume.
    let is_custom_policy = !error.contains("violates PodSecurity") && !error.contains("is invalid");
    (is_custom_policy && error.to_lowercase().contains("volume")).then(|| {
        format!(
            "Correct its pod template. If the policy rejects the waiter's image volume, ask the \
             cluster's admin to {DISABLE_SETTING}."
        )
    })
}

/// Returns `VolumeFailed` if `pod` runs its waiter from an image volume that the API server removed
/// or its node can't mount.
pub fn diagnose_image_volume(snapshot: &Snapshot, pod: &Pod) -> Option<Diagnosis> {
    let container = find_container_needing_volume(snapshot, pod)?;
    let name = pod.name();
    if !pod
        .spec
        .volumes
        .iter()
        .any(|volume| volume.name == IMAGE_VOLUME)
    {
        return Some(Diagnosis::new(
            Cause::VolumeFailed,
            format!("the API server removed the waiter's image volume from the pod {name}"),
            format!(
                "Ask the cluster's admin to enable the ImageVolume feature gate, or to \
                 {DISABLE_SETTING}. Then create the job again."
            ),
        ));
    }
    let status = pod.status.find_container(&container.name);
    let error = status
        .and_then(find_container_error)
        .or_else(|| find_mount_error(snapshot, pod))?;
    let node_name = &pod.spec.node_name;
    let diagnosis = Diagnosis::new(
        Cause::VolumeFailed,
        format!("the node {node_name} can't mount the waiter's image volume in the pod {name}"),
        format!(
            "Ask the cluster's admin to upgrade that node's kubelet and container runtime, or to \
             {DISABLE_SETTING}. Then create the job again."
        ),
    );
    Some(diagnosis.with_detail(error))
}

/// The container that admission made run `BINARY_PATH`, if no installer writes that file.
fn find_container_needing_volume<'a>(snapshot: &Snapshot, pod: &'a Pod) -> Option<&'a Container> {
    let has_installer = pod
        .containers()
        .any(|container| container.name == INSTALLER);
    if has_installer || pod.is_deleting() || !snapshot.get_pod_state(pod).is_marked() {
        return None;
    }
    pod.containers().find(|container| {
        container
            .command
            .first()
            .is_some_and(|path| path == BINARY_PATH)
    })
}

/// The error with which the runtime failed to create or start the container, if the volume caused it.
fn find_container_error(status: &ContainerStatus) -> Option<&str> {
    let is_runtime_error =
        |reason: &str| reason.starts_with("CreateContainer") || reason == "RunContainerError";
    let error = match &status.state.waiting {
        Some(waiting) if waiting.reason.as_deref().is_some_and(is_runtime_error) => {
            &waiting.message
        }
        _ if status.state.running.is_some() => return None,
        _ => {
            let termination = status.get_last_termination();
            &termination
                .filter(|end| end.reason.as_deref() == Some("StartError"))?
                .message
        }
    };
    let is_about_volume = |error: &&str| {
        CONTAINER_ERROR_MARKERS
            .iter()
            .any(|marker| error.contains(marker))
    };
    error.as_deref().filter(is_about_volume)
}

/// The message of a current `FailedMount` Event for the volume. A message about another volume can
/// list ours too, but without quotes.
fn find_mount_error<'a>(snapshot: &'a Snapshot, pod: &Pod) -> Option<&'a str> {
    let event = snapshot.find_latest_event(pod.uid(), &["FailedMount"])?;
    let is_current = pod.status.phase == Phase::Pending && pod.status.pod_ip.is_empty();
    let names_volume = event.message.contains(&format!("\"{IMAGE_VOLUME}\""));
    (is_current && names_volume).then_some(&event.message)
}
