//! Finds why one pod has not started, from its status and Events: scheduling, images, volumes, the
//! sandbox, and containers that crash.

use k8s_openapi::api::core::v1::ContainerStateTerminated;
use k8s_openapi::jiff::SignedDuration;

use super::cause::{Cause, Diagnosis};
use super::snapshot::Snapshot;
use super::workloads::diagnose_pod_group;
use crate::operator::k8s::names::GATE;
use crate::operator::k8s::pod::Pod;
use crate::operator::k8s::pod_status::{ContainerStatus, Phase};
use crate::operator::model::progress::TIMEOUT_EXIT_CODE;
use crate::operator::workloads::gangs::{get_volcano_group, is_blocked_by_gang, is_in_native_gang};

/// The reasons of the kubelet's Events before a pod has an IP. The last two show progress, and
/// supersede an earlier failure.
pub const POD_EVENTS: [&str; 6] = [
    "FailedAttachVolume",
    "FailedMount",
    "FailedMapVolume",
    "FailedCreatePodSandBox",
    "SuccessfulAttachVolume",
    "Pulling",
];
const IMAGE_ERROR_REASONS: [&str; 7] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "ImageInspectError",
    "RegistryUnavailable",
    "SignatureValidationFailed",
];
const CONFIG_ERROR_REASONS: [&str; 3] = [
    "CreateContainerConfigError",
    "CreateContainerError",
    "RunContainerError",
];
/// A container that has run for this long since its last crash has recovered.
const CRASH_RECOVERY_TIME: SignedDuration = SignedDuration::from_secs(60);

/// Returns `None` if `pod` runs, or is blocked only by its waiter. `pod_description` is the subject
/// of the message.
pub fn diagnose_pod_startup(
    snapshot: &Snapshot,
    pod: &Pod,
    pod_description: &str,
) -> Option<Diagnosis> {
    if let Some(deadline) = &pod.metadata.deletion_timestamp {
        if snapshot.is_stalled_since(deadline.0) {
            return Some(Diagnosis::new(
                Cause::StuckTerminating,
                format!("{pod_description} is still Terminating after its grace period"),
                "Check its node and its finalizers.",
            ));
        }
        return Some(Diagnosis::starting(format!(
            "{pod_description} is being deleted"
        )));
    }
    if let Some(diagnosis) = diagnose_scheduling(snapshot, pod, pod_description) {
        return Some(diagnosis);
    }
    if pod.status.is_restarting_all_containers() {
        return Some(Diagnosis::starting(format!(
            "{pod_description} is restarting all its containers"
        )));
    }
    let waiter = snapshot.find_waiter(pod.name());
    let waiter_name = waiter.as_ref().map(|waiter| &waiter.args.container);
    for status in pod.status.containers() {
        let exit_code = status.get_last_termination().map(|end| end.exit_code);
        let only_timed_out =
            waiter_name == Some(&status.name) && exit_code == Some(TIMEOUT_EXIT_CODE);
        if !only_timed_out
            && let Some(diagnosis) = diagnose_container(snapshot, pod, status, pod_description)
        {
            return Some(diagnosis);
        }
    }
    let is_waiting = waiter.is_some_and(|waiter| waiter.get_wait_start_time().is_some());
    if pod.status.phase != Phase::Pending || is_waiting {
        return None;
    }
    Some(diagnose_pending_pod(snapshot, pod, pod_description))
}

/// Returns `None` if `pod` has a node and no scheduling gate.
fn diagnose_scheduling(snapshot: &Snapshot, pod: &Pod, pod_description: &str) -> Option<Diagnosis> {
    let gates = &pod.spec.scheduling_gates;
    if let Some(gate) = gates
        .iter()
        .find(|gate| gate.name != GATE)
        .or(gates.first())
    {
        let remedy = if gate.name == GATE {
            "kubectl get rendezvous shows what the gate waits for."
        } else {
            "Ask the controller that set the gate, such as a queue, why it holds the pod."
        };
        let message = format!(
            "{pod_description} is held by the scheduling gate {}",
            gate.name
        );
        return Some(Diagnosis::new(Cause::Gated, message, remedy));
    }
    if !pod.spec.node_name.is_empty() || pod.has_ended() {
        return None;
    }
    let Some(condition) = pod.status.find_condition("PodScheduled") else {
        return diagnose_pod_queue(snapshot, pod).or_else(|| {
            Some(diagnose_missing_scheduler_condition(
                snapshot,
                pod,
                pod_description,
            ))
        });
    };
    if is_blocked_by_gang(pod) {
        let message = format!("{pod_description} waits for the rest of its gang to fit");
        let remedy = "Free or add nodes. kubectl describe podgroup shows what the gang lacks.";
        let diagnosis = Diagnosis::new(Cause::Unschedulable, message, remedy);
        return diagnose_pod_queue(snapshot, pod)
            .or(Some(diagnosis.with_detail(&condition.message)));
    }
    let (cause, remedy) = if condition
        .message
        .to_lowercase()
        .contains("persistentvolume")
    {
        let remedy = "Create the claim, or see why it is not bound: kubectl describe pvc.";
        (Cause::VolumeFailed, remedy)
    } else {
        let remedy = "Free or add such a node, or change the pod's requests, selector or \
                      tolerations.";
        (Cause::Unschedulable, remedy)
    };
    let message = format!("{pod_description} can't be scheduled");
    Some(Diagnosis::new(cause, message, remedy).with_detail(&condition.message))
}

/// Reports the pod's Volcano PodGroup, if that is Pending.
fn diagnose_pod_queue(snapshot: &Snapshot, pod: &Pod) -> Option<Diagnosis> {
    let name = get_volcano_group(pod)?;
    let mut pod_groups = snapshot.pod_groups.iter();
    diagnose_pod_group(
        pod_groups.find(|pod_group| pod_group.metadata.name.as_deref() == Some(name))?,
    )
}

/// For a pod without a `PodScheduled` condition. The default scheduler is assumed to run, and only
/// to lag behind a large job.
fn diagnose_missing_scheduler_condition(
    snapshot: &Snapshot,
    pod: &Pod,
    pod_description: &str,
) -> Diagnosis {
    // kube-scheduler sets no condition until the gang's pod group and `minCount` pods exist.
    if is_in_native_gang(pod) && snapshot.is_stalled_since(pod.creation_time()) {
        return Diagnosis::new(
            Cause::Unschedulable,
            format!("{pod_description} waits for the rest of its gang to be created"),
            "Check that its pod group exists, and that the job has at least minCount pods.",
        );
    }
    let scheduler = &pod.spec.scheduler_name;
    if scheduler == "default-scheduler" || !snapshot.is_stalled_since(pod.creation_time()) {
        return Diagnosis::starting(format!("{pod_description} is being scheduled"));
    }
    Diagnosis::new(
        Cause::Unschedulable,
        format!("{pod_description} has not been processed by the scheduler {scheduler}"),
        "Check that this scheduler runs, and that it has admitted the pod's group.",
    )
}

/// Finds an image or configuration error, or a crash from which the container has not recovered.
fn diagnose_container(
    snapshot: &Snapshot,
    pod: &Pod,
    status: &ContainerStatus,
    pod_description: &str,
) -> Option<Diagnosis> {
    let name = &status.name;
    let waiting = status.state.waiting.clone().unwrap_or_default();
    let reason = waiting.reason.unwrap_or_default();
    let detail = waiting.message.unwrap_or_default();
    // The kubelet's rate limit on pulls is transient.
    if IMAGE_ERROR_REASONS.contains(&reason.as_str()) && !detail.contains("pull QPS exceeded") {
        let message = format!("{pod_description} can't pull the image of its container {name}");
        let remedy = "Check the image's name and tag, and the pod's imagePullSecrets.";
        return Some(Diagnosis::new(Cause::ImagePullFailed, message, remedy).with_detail(&detail));
    }
    if CONFIG_ERROR_REASONS.contains(&reason.as_str()) {
        return Some(build_misconfigured_diagnosis(pod_description, name).with_detail(&detail));
    }
    let end = status.get_last_termination()?;
    let is_still_failing = match status.running_since() {
        Some(since) => {
            status.restart_count >= 2 && snapshot.now.duration_since(since) < CRASH_RECOVERY_TIME
        }
        None => true,
    };
    if end.exit_code == 0 && reason != "CrashLoopBackOff" || !is_still_failing {
        return None;
    }
    diagnose_crash(pod, status, end, pod_description)
}

fn build_misconfigured_diagnosis(pod_description: &str, container: &str) -> Diagnosis {
    Diagnosis::new(
        Cause::ContainerMisconfigured,
        format!("{pod_description} can't start its container {container}"),
        "Create what the container refers to, or correct its spec.",
    )
}

/// Classifies the container's last termination, `end`. Returns `None` for an app container that
/// does not restart, which `diagnose_failed_rank` reports.
fn diagnose_crash(
    pod: &Pod,
    status: &ContainerStatus,
    end: &ContainerStateTerminated,
    pod_description: &str,
) -> Option<Diagnosis> {
    let (name, code) = (&status.name, end.exit_code);
    let previous = match status.state.terminated {
        Some(_) => "",
        None => " --previous",
    };
    let read_log = format!("Read kubectl logs {} -c {name}{previous}.", pod.name());
    // The kubelet stops a sidecar with a signal once the pod's own containers have ended.
    let app_statuses = &pod.status.container_statuses;
    let app_has_run = app_statuses
        .iter()
        .any(|status| status.get_last_termination().is_some());
    let is_init = app_statuses.iter().all(|status| status.name != *name) && !app_has_run;
    let diagnosis = match end.reason.as_deref() {
        Some("OOMKilled") => Diagnosis::new(
            Cause::OutOfMemory,
            format!("{pod_description} ran out of memory in its container {name} (OOMKilled)"),
            "Raise that container's memory limit.",
        ),
        Some("StartError") => build_misconfigured_diagnosis(pod_description, name),
        _ if is_init => Diagnosis::new(
            Cause::InitContainerFailed,
            format!("{pod_description} fails in its init container {name}, with exit code {code}"),
            read_log,
        ),
        _ if pod.has_ended() || status.restart_count == 0 => return None,
        _ => Diagnosis::new(
            Cause::CrashLoop,
            format!(
                "{pod_description} keeps restarting its container {name}, which exits with code {code}"
            ),
            read_log,
        ),
    };
    Some(diagnosis.with_detail(end.message.as_deref().unwrap_or_default()))
}

/// For a Pending pod on a node, none of whose containers shows a fault.
fn diagnose_pending_pod(snapshot: &Snapshot, pod: &Pod, pod_description: &str) -> Diagnosis {
    let mut init = pod.status.init_container_statuses.iter();
    if let Some(running) = init.rfind(|status| status.state.running.is_some() && !status.ready) {
        return Diagnosis::starting(format!(
            "{pod_description} runs its init container {}",
            running.name
        ));
    }
    let starting = Diagnosis::starting(format!("{pod_description} is starting"));
    let Some(event) = snapshot.find_latest_event(pod.uid(), &POD_EVENTS) else {
        return starting;
    };
    let diagnosis = match event.reason.as_str() {
        "Pulling" => starting,
        // A pod with an IP has its volumes and its sandbox, so the Event is stale.
        _ if !pod.status.pod_ip.is_empty() => return starting,
        "SuccessfulAttachVolume" => return starting,
        "FailedCreatePodSandBox" => Diagnosis::new(
            Cause::SandboxFailed,
            format!(
                "{pod_description} can't create its sandbox on the node {}",
                pod.spec.node_name
            ),
            "Check that node's network plugin and container runtime.",
        ),
        _ => Diagnosis::new(
            Cause::VolumeFailed,
            format!("{pod_description} can't mount a volume"),
            "Create what the volume refers to, or repair its storage.",
        ),
    };
    diagnosis.with_detail(&event.message)
}

/// For a master whose pod has ended.
pub fn diagnose_finished_master(pod: &Pod, pod_description: &str) -> Diagnosis {
    let mut message = format!("{pod_description} has {:?}", pod.status.phase);
    let reason = pod.status.reason.as_deref().unwrap_or_default();
    let mut detail = format!("{reason} {}", pod.status.message);
    let app_statuses = pod.status.container_statuses.iter();
    if let Some(end) = app_statuses
        .filter_map(ContainerStatus::get_last_termination)
        .next()
    {
        message = format!("{message}, with exit code {}", end.exit_code);
        detail = format!("{detail} {}", end.message.as_deref().unwrap_or_default());
    }
    let remedy = format!("Read kubectl logs {}, and restart the job.", pod.name());
    Diagnosis::new(Cause::MasterFinished, message, remedy).with_detail(&detail)
}
