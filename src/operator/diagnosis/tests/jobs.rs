//! Diagnoses the three-pod jobs of `jobs.yaml`, by object and by namespace, as `why` does.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::snapshots::{apply_patch, build_snapshot, parse_yaml};
use crate::operator::diagnosis::groups::{diagnose_namespace, diagnose_object};
use crate::operator::diagnosis::snapshot::Snapshot;
use crate::operator::diagnosis::timeline::Timeline;
use crate::operator::k8s::names::{INJECT_LABEL, RECORD};
use crate::operator::k8s::objects::build_owner_reference;
use crate::operator::workloads::system::COMPLETION_INDEX;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Row {
    pub cause: Option<String>,
    /// A substring of the message or remedy.
    contains: String,
    rollout: bool,
    /// Whether `diagnose_namespace` includes the job. By default it does if the job has a cause.
    listed: Option<bool>,
    /// The workload is a StatefulSet, and not a Job.
    set: bool,
    injected: Option<bool>,
    /// `#` stands for the pod's index.
    env: Option<String>,
    script: String,
    gpus: u32,
    /// The second at which each of these pods failed.
    failed: BTreeMap<String, i64>,
    /// Patches for each pod's record, for each pod, and for all the objects.
    record: String,
    each: String,
    patch: String,
}

pub fn load_rows() -> Vec<Row> {
    Vec::deserialize(parse_yaml(include_str!("jobs.yaml"))).unwrap()
}

fn format_time(second: i64) -> String {
    Timestamp::from_second(second).unwrap().to_string()
}

fn build_terminated_status(name: &str, from: i64, to: i64) -> Value {
    let end = json!({"exitCode": 0, "startedAt": format_time(from), "finishedAt": format_time(to)});
    json!({"name": name, "state": {"terminated": end}})
}

fn build_running_status(name: &str, from: i64) -> Value {
    json!({"name": name, "state": {"running": {"startedAt": format_time(from)}}})
}

impl Row {
    fn get_kind(&self) -> &'static str {
        if self.set { "StatefulSet" } else { "Job" }
    }

    fn build_pod(&self, index: u32) -> Value {
        let name = format!("j-{index}");
        let env = self
            .env
            .as_deref()
            .unwrap_or("RANK=# WORLD_SIZE=3")
            .replace('#', &index.to_string());
        let env = env.split(' ').filter_map(|pair| pair.split_once('='));
        let env = Vec::from_iter(env.map(|(name, value)| json!({"name": name, "value": value})));
        let resources = json!({"limits": {"nvidia.com/gpu": self.gpus}});
        let app = json!({"name": "app", "command": ["sh", "-c", self.script], "env": env, "resources": resources});
        let condition =
            |kind| json!({"type": kind, "status": "True", "lastTransitionTime": format_time(2)});
        let mut pod = json!({
            "metadata": {
                "name": name, "uid": name, "creationTimestamp": format_time(0),
                "ownerReferences": [build_owner_reference("batch/v1", self.get_kind(), "j", "j")],
                "labels": {INJECT_LABEL: "true", "app": "j", "controller-revision-hash": "old"},
                "annotations": {COMPLETION_INDEX: index.to_string()},
            },
            "spec": {"nodeName": "n", "hostname": name, "subdomain": "j", "restartPolicy": "Never", "containers": [app]},
            "status": {"phase": "Running", "conditions": [condition("PodScheduled"), condition("Ready")], "containerStatuses": [build_running_status("app", 20)]},
        });
        if self.injected != Some(false) {
            self.add_injection_record(&mut pod, index == 0);
        }
        if let Some(second) = self.failed.get(&name) {
            let end = json!({"exitCode": 1, "finishedAt": format_time(*second), "message": "step 1\n\x1b[31mCUDA error"});
            pod["status"]["phase"] = "Failed".into();
            pod["status"]["containerStatuses"][0]["state"] = json!({"terminated": end});
        }
        apply_patch(&mut pod, &self.each);
        pod
    }

    /// The master gets no waiter.
    fn add_injection_record(&self, pod: &mut Value, is_master: bool) {
        let waiter = (!is_master).then_some("wait-for-master");
        let mut record = json!({"master": "j-0.j", "isMaster": is_master, "waiter": waiter});
        apply_patch(&mut record, &self.record);
        if record["waiter"].is_string() {
            pod["spec"]["initContainers"] = json!([{"name": waiter, "args": ["j-0.j"]}]);
            pod["status"]["initContainerStatuses"] =
                json!([build_terminated_status("wait-for-master", 5, 19)]);
        }
        pod["metadata"]["labels"][RECORD] = "true".into();
        pod["metadata"]["annotations"][RECORD] = record.to_string().into();
    }

    fn build_snapshot(&self) -> Snapshot {
        let mut spec = json!({"completionMode": "Indexed", "completions": 3, "parallelism": 3});
        if self.set {
            spec = json!({"replicas": 3, "podManagementPolicy": "Parallel"});
        }
        spec["template"] = json!({"metadata": {"labels": {INJECT_LABEL: "true"}}});
        let mut objects = json!({
            "pods": {"j-0": self.build_pod(0), "j-1": self.build_pod(1), "j-2": self.build_pod(2)},
            "services": {"j": {"metadata": {"name": "j"}, "spec": {"clusterIP": "None", "selector": {"app": "j"}, "publishNotReadyAddresses": true}}},
            "workloads": {"j": {"kind": self.get_kind(), "metadata": {"name": "j", "uid": "j"}, "spec": spec, "status": {"active": 3, "replicas": 3}}},
        });
        apply_patch(&mut objects, &self.patch);
        build_snapshot(&objects)
    }
}

#[test]
fn broken_job_gets_its_cause_and_a_healthy_one_gets_none() {
    let mut mismatches = Vec::new();
    for row in load_rows() {
        let snapshot = row.build_snapshot();
        let results = diagnose_object(
            &snapshot,
            &build_owner_reference("batch/v1", row.get_kind(), "j", "j"),
        );
        let actual = results.first().and_then(|result| result.diagnosis.as_ref());
        let listed = diagnose_namespace(&snapshot)
            .pop()
            .and_then(|result| result.diagnosis);
        let is_expected = results.len() == 1
            && actual.map(|diagnosis| diagnosis.cause.as_str()) == row.cause.as_deref()
            && actual.is_none_or(|diagnosis| {
                diagnosis.to_string().contains(&row.contains) && diagnosis.is_rollout == row.rollout
            })
            && listed.as_ref() == actual.filter(|_| row.listed != Some(false));
        if !is_expected {
            mismatches.push(format!(
                "{row:?}\n  gave {} waits, {actual:?}\n  listed {listed:?}",
                results.len()
            ));
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
fn timeline_names_the_pod_that_the_others_waited_for_and_its_stage() {
    let status = |init: Value, app: Value| json!({"status": {"initContainerStatuses": init, "containerStatuses": [app]}});
    let build_waiter_status = |until| {
        status(
            json!([build_terminated_status("wait-for-master", 5, until)]),
            build_running_status("app", until + 1),
        )
    };
    let unscheduled = json!({"status": {"conditions": [], "containerStatuses": []}});
    let mut sidecar = status(
        json!([build_running_status("wait-for-master", 5)]),
        build_running_status("app", 200),
    );
    sidecar["spec"] =
        json!({"initContainers": [{"name": "wait-for-master", "restartPolicy": "Always"}]});
    let mut restarted = build_running_status("app", 250);
    restarted["restartCount"] = 1.into();
    restarted["lastState"] = build_terminated_status("app", 20, 240)["state"].take();
    for (pods, expected_max_seconds, slowest) in [
        (json!({}), [2, 18, 0, 14], ("j-0", "pulling", 18)),
        (
            json!({"j-0": status(json!([]), restarted)}),
            [2, 18, 0, 14],
            ("j-0", "pulling", 18),
        ),
        (
            json!({"j-0": status(json!([build_terminated_status("fetch", 4, 94)]), build_terminated_status("app", 95, 200)), "j-1": build_waiter_status(96)}),
            [2, 4, 90, 91],
            ("j-0", "initContainers", 90),
        ),
        (
            json!({"j-0": unscheduled}),
            [300, 4, 0, 14],
            ("j-0", "scheduling", 300),
        ),
        (
            json!({"j-2": build_waiter_status(105)}),
            [2, 18, 0, 100],
            ("j-2", "waiting", 100),
        ),
        (
            json!({"j-2": sidecar}),
            [2, 18, 0, 195],
            ("j-2", "waiting", 195),
        ),
    ] {
        let row = Row {
            patch: format!("pods: {pods}"),
            ..Row::default()
        };
        let snapshot = row.build_snapshot();
        let timeline =
            Timeline::from_pods(&Vec::from_iter(snapshot.list_pods()), &snapshot).unwrap();
        let actual = Vec::from_iter(timeline.stages.iter().map(|time| time.max_seconds));
        assert_eq!(actual, expected_max_seconds, "{pods}");
        let (pod, stage, seconds) = slowest;
        assert_eq!(
            json!(timeline.slowest),
            json!({"pod": pod, "stage": stage, "seconds": seconds})
        );
    }
}
