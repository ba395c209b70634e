//! Reads the labels of a Volcano Job's pods, and the `dependsOn` of its tasks.

use serde_json::Value;

use super::kubeflow;
use super::startup_order::{Dependency, StartupOrder};
use super::system::{Attempt, HostnamePattern, PodContext, Workload, WorkloadSystem, get_items};
use crate::operator::k8s::pod::Pod;

pub const JOB_NAME: &str = "volcano.sh/job-name";

pub const SYSTEM: WorkloadSystem = WorkloadSystem {
    marker_key: JOB_NAME,
    owner_depth: 1,
    read_workload,
    get_attempt,
};

/// Volcano increments `job-version` when it restarts the whole job.
fn get_attempt(pod: &Pod) -> Option<Attempt> {
    let mut attempt = Attempt::from_owner(pod)?;
    if let Some(version) = pod
        .get_annotation_or_label("volcano.sh/job-version")
        .filter(|text| *text != "0")
    {
        attempt.run_id += &format!("/{version}");
    }
    Some(attempt)
}

fn read_workload(context: &PodContext<'_>) -> Workload {
    let tasks = &context.get_owner(0).unwrap_or(&Value::Null)["spec"]["tasks"];
    let mut dependencies = Vec::new();
    for task in get_items(tasks) {
        let earlier = get_items(&task["dependsOn"]["name"])
            .iter()
            .filter_map(Value::as_str);
        dependencies.extend(earlier.map(|earlier| Dependency {
            later: task["name"].as_str().unwrap_or_default(),
            earlier,
            until_complete: false,
        }));
    }
    let task_name = context
        .pod
        .get_annotation_or_label("volcano.sh/task-spec")
        .unwrap_or_default();
    let order = StartupOrder(dependencies);
    let absent = order.find_absent_at_start(task_name);
    Workload {
        port: Some(kubeflow::PORT),
        index: context.get_number("volcano.sh/task-index"),
        hostname_pattern: HostnamePattern::from_job_key(context.pod, JOB_NAME),
        publishes_only_ready_pods: true,
        ordered_start_reason: order.describe_ready_dependency(task_name),
        absent_roles: absent.into_iter().map(str::to_owned).collect(),
        ..Workload::default()
    }
}
