//! Reads the rank, size and attempt that the RendezvousJob controller writes into its pods'
//! templates.

use super::system::{Attempt, COMPLETION_INDEX, PodContext, Workload, WorkloadSystem};
use crate::operator::k8s::names;
use crate::operator::k8s::pod::Pod;

pub const SYSTEM: WorkloadSystem = WorkloadSystem {
    marker_key: names::FIRST_RANK,
    owner_depth: 0,
    read_workload,
    get_attempt,
};

fn get_attempt(pod: &Pod) -> Option<Attempt> {
    let name = pod.label(names::JOB_LABEL)?;
    Some(Attempt::from_keys(
        pod,
        "RendezvousJob",
        name,
        &[names::ATTEMPT],
    ))
}

fn read_workload(context: &PodContext<'_>) -> Workload {
    let index = context.get_number(COMPLETION_INDEX);
    let rank = context
        .get_number(names::FIRST_RANK)
        .zip(index)
        .and_then(|(first_rank, index)| first_rank.checked_add(index));
    Workload {
        is_master: rank == Some(0),
        index,
        rank,
        size: context.get_number(names::WORLD_SIZE),
        needs_variables: true,
        ..Workload::default()
    }
}
