//! Reads the labels of pods from Kubeflow's training operator, and from its predecessor, the
//! PyTorch operator. Both put the master's address into the pod's variables.

use super::system::{Attempt, HostnamePattern, PodContext, Workload, WorkloadSystem};

/// Kubeflow's default port for a PyTorch master.
pub const PORT: u16 = 23456;
const JOB_NAME: &str = "training.kubeflow.org/job-name";

pub const TRAINING_OPERATOR: WorkloadSystem = WorkloadSystem {
    marker_key: JOB_NAME,
    owner_depth: 0,
    read_workload: read_training_operator_workload,
    get_attempt: Attempt::from_owner,
};

pub const PYTORCH_OPERATOR: WorkloadSystem = WorkloadSystem {
    marker_key: "pytorch-job-name",
    owner_depth: 0,
    read_workload: read_pytorch_operator_workload,
    get_attempt: Attempt::from_owner,
};

fn read_training_operator_workload(context: &PodContext<'_>) -> Workload {
    let is_mpi = context
        .pod
        .get_annotation_or_label("training.kubeflow.org/operator-name")
        .is_some_and(|name| name.starts_with("mpi"));
    let get_jax_number = |name| {
        context
            .pod
            .app_containers()
            .find_map(|(_, container)| container.env.get_literal(name)?.parse().ok())
    };
    Workload {
        master_variables: &[("PADDLE_MASTER", None)],
        hostname_pattern: HostnamePattern::from_job_key(context.pod, JOB_NAME),
        publishes_only_ready_pods: true,
        roles_with_services: &["master", "chief", "worker", "ps"],
        is_master: context
            .pod
            .get_annotation_or_label("training.kubeflow.org/job-role")
            == Some("master"),
        index: context.get_number("training.kubeflow.org/replica-index"),
        rank: get_jax_number("PROCESS_ID"),
        size: get_jax_number("NUM_PROCESSES"),
        skip_reason: is_mpi.then(|| {
            "an MPI launcher waits for its workers, so making them wait could deadlock".into()
        }),
        ..Workload::default()
    }
}

fn read_pytorch_operator_workload(context: &PodContext<'_>) -> Workload {
    Workload {
        port: Some(PORT),
        is_master: context.pod.get_annotation_or_label("job-role") == Some("master"),
        index: context.get_number("pytorch-replica-index"),
        publishes_only_ready_pods: true,
        ..Workload::default()
    }
}
