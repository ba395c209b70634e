//! `why` names `imageVolume` for each way in which a cluster rejects the waiter's image volume.

use serde_json::{Value, json};

use super::snapshots::build_snapshot;
use crate::operator::diagnosis::cause::Cause;
use crate::operator::diagnosis::groups::diagnose_object;
use crate::operator::k8s::names::{IMAGE_VOLUME, INSTALLER, RECORD};
use crate::operator::k8s::objects::build_owner_reference;

const MISSING_WAITER: &str = r#"unable to start container process: exec: "/run/rendezvous/.bin/wait-for-master": no such file or directory"#;

/// Returns the cause for the Job `j`, and whether its remedy names the setting.
fn diagnose_job(pods: &[Value], event: Value) -> (Cause, bool) {
    let job = json!({"kind": "Job", "metadata": {"name": "j", "uid": "j"}});
    let pods = Value::from_iter(pods.iter().map(|pod| ("pod", pod.clone())));
    let objects = json!({"pods": pods, "workloads": {"j": job}, "events": {"event": event}});
    let snapshot = build_snapshot(&objects);
    let mut results = diagnose_object(
        &snapshot,
        &build_owner_reference("batch/v1", "Job", "j", "j"),
    );
    let diagnosis = results.remove(0).diagnosis.unwrap();
    (diagnosis.cause, diagnosis.remedy.contains("imageVolume"))
}

/// A worker whose waiter runs from the image volume, in a container with `state`.
fn build_pod(is_wrapped: bool, state: Value) -> Value {
    let record = json!({"master": "m", "waiter": "waiter", "wrapped": is_wrapped});
    let phase = if state["terminated"].is_object() {
        "Failed"
    } else {
        "Pending"
    };
    let mut pod = json!({
        "metadata": {
            "name": "p", "uid": "p", "labels": {RECORD: "true"},
            "annotations": {RECORD: record.to_string()},
            "ownerReferences": [build_owner_reference("batch/v1", "Job", "j", "j")],
        },
        "spec": {"nodeName": "n", "containers": [{"name": "app"}], "volumes": [{"name": IMAGE_VOLUME}]},
        "status": {"phase": phase},
    });
    let (containers, statuses) = if is_wrapped {
        ("containers", "containerStatuses")
    } else {
        ("initContainers", "initContainerStatuses")
    };
    let command = ["/run/rendezvous/.bin/wait-for-master", "m"];
    pod["spec"][containers] = json!([{"name": "waiter", "command": command}]);
    pod["status"][statuses] = json!([{"name": "waiter", "state": state}]);
    pod
}

fn build_waiting_state(reason: &str, message: &str) -> Value {
    json!({"waiting": {"reason": reason, "message": message}})
}

#[test]
fn container_error_names_the_setting_only_if_the_volume_causes_it() {
    let start_error =
        json!({"terminated": {"exitCode": 128, "reason": "StartError", "message": MISSING_WAITER}});
    let create_error = |message| build_waiting_state("CreateContainerError", message);
    let config_error = |message| build_waiting_state("CreateContainerConfigError", message);
    let (by_volume, by_spec) = (
        (Cause::VolumeFailed, true),
        (Cause::ContainerMisconfigured, false),
    );
    for (state, expected) in [
        (start_error, by_volume),
        (
            build_waiting_state("RunContainerError", MISSING_WAITER),
            by_volume,
        ),
        (
            create_error(r#"failed to apply OCI options: failed to mkdir "": mkdir"#),
            by_volume,
        ),
        (
            create_error("failed to mount image volume: not found"),
            by_volume,
        ),
        (create_error("mount.HostPath is empty"), by_volume),
        (
            config_error(r#"cannot find volume "wait-for-master-image""#),
            by_volume,
        ),
        (config_error(r#"secret "token" not found"#), by_spec),
    ] {
        for is_wrapped in [false, true] {
            let pod = build_pod(is_wrapped, state.clone());
            assert_eq!(diagnose_job(&[pod], json!({})), expected, "{state}");
        }
    }
}

#[test]
fn volume_that_the_api_server_removed_is_reported_unless_the_pod_has_an_installer() {
    let mut pod = build_pod(true, json!({}));
    assert_eq!(
        diagnose_job(&[pod.clone()], json!({})),
        (Cause::Starting, false)
    );
    pod["spec"]["volumes"] = json!([]);
    assert_eq!(
        diagnose_job(&[pod.clone()], json!({})),
        (Cause::VolumeFailed, true)
    );
    pod["spec"]["initContainers"] = json!([{"name": INSTALLER}]);
    assert_eq!(diagnose_job(&[pod], json!({})), (Cause::Starting, false));
}

#[test]
fn failed_mount_names_the_setting_only_for_our_volume() {
    for (volume, names_setting) in [(IMAGE_VOLUME, true), ("data", false)] {
        let message = format!(
            "unattached volumes=[data {IMAGE_VOLUME}]: failed to get Plugin from volumeSpec for \
             volume \"{volume}\" err=no volume plugin matched"
        );
        let event =
            json!({"involvedObject": {"uid": "p"}, "reason": "FailedMount", "message": message});
        let actual = diagnose_job(&[build_pod(false, json!({}))], event);
        assert_eq!(actual, (Cause::VolumeFailed, names_setting), "{volume}");
    }
}

#[test]
fn rejected_pod_names_the_setting_if_the_policy_may_mean_our_volume() {
    for (error, names_setting) in [
        ("denied request: image volumes are not allowed", true),
        ("only these Volume types may be used: configMap", true),
        (
            r#"violates PodSecurity: volume "wait-for-master-image" uses restricted volume type"#,
            true,
        ),
        (
            r#"violates PodSecurity: volume "data" uses restricted volume type "hostPath""#,
            false,
        ),
        ("denied request: the label team is required", false),
        ("exceeded quota: volumes", false),
    ] {
        let message = format!("pods \"p\" is forbidden: {error}");
        let event =
            json!({"involvedObject": {"uid": "j"}, "reason": "FailedCreate", "message": message});
        assert_eq!(
            diagnose_job(&[], event),
            (Cause::PodsRefused, names_setting),
            "{error}"
        );
    }
}
