//! Reads the labels of a KubeRay cluster's pods, whose master is the head node.

use super::system::{Attempt, PodContext, Workload, WorkloadSystem};

const RAY_PORT: u16 = 6379;
const NODE_TYPE: &str = "ray.io/node-type";

pub const SYSTEM: WorkloadSystem = WorkloadSystem {
    marker_key: NODE_TYPE,
    owner_depth: 0,
    read_workload,
    get_attempt: Attempt::from_owner,
};

/// A worker's `ray start` uses `FQ_RAY_IP`, whatever its user put into `RAY_ADDRESS`.
fn read_workload(context: &PodContext<'_>) -> Workload {
    let node_type = context.pod.get_annotation_or_label(NODE_TYPE);
    Workload {
        master_variables: &[("FQ_RAY_IP", Some("RAY_PORT")), ("RAY_ADDRESS", None)],
        port: Some(RAY_PORT),
        is_master: node_type == Some("head"),
        // For example, the pod that cleans up Redis after the head is deleted.
        is_auxiliary: !matches!(node_type, Some("head" | "worker")),
        ..Workload::default()
    }
}
