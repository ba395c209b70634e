//! Recognizes the system that created a pod, such as JobSet or Kubeflow, and derives the pod's job,
//! master, rank and size from its labels, annotations and owners. It does no I/O.
//!
//! To support another system, add a file for it and an entry in [`SYSTEMS`].

pub mod gangs;
mod job_set;
mod kubeflow;
mod kuberay;
pub mod kubernetes;
mod leader_worker_set;
mod rendezvous_job;
mod startup_order;
pub mod system;
pub mod variables;
mod volcano;
pub mod wait_loops;

use crate::operator::k8s::objects::Owner;
use crate::operator::k8s::pod::Pod;
use system::{Attempt, PodContext, Workload, WorkloadSystem};

/// The first match wins, so a system comes before those that it builds on.
const SYSTEMS: &[WorkloadSystem] = &[
    rendezvous_job::SYSTEM,
    kubeflow::TRAINING_OPERATOR,
    kubeflow::PYTORCH_OPERATOR,
    job_set::SYSTEM,
    leader_worker_set::SYSTEM,
    kuberay::SYSTEM,
    volcano::SYSTEM,
    kubernetes::INDEXED_JOB,
    kubernetes::STATEFUL_SET,
];

fn find_system(pod: &Pod) -> Option<&'static WorkloadSystem> {
    SYSTEMS
        .iter()
        .find(|system| pod.has_annotation_or_label(system.marker_key))
}

/// Returns the number of the pod's owners that [`recognize_workload`] needs.
pub fn get_owner_depth(pod: &Pod) -> usize {
    find_system(pod).map_or(0, |system| system.owner_depth)
}

/// Returns `None` if no known system created the pod. `owners` starts with the pod's controller.
pub fn recognize_workload(pod: &Pod, owners: &[Owner], cluster_domain: &str) -> Option<Workload> {
    let context = PodContext {
        pod,
        owners,
        cluster_domain,
    };
    find_system(pod).map(|system| (system.read_workload)(&context))
}

pub fn get_attempt(pod: &Pod) -> Option<Attempt> {
    match find_system(pod) {
        Some(system) => (system.get_attempt)(pod),
        None => Attempt::from_owner(pod),
    }
}

/// Whether a training operator created the pod, as opposed to a user or a built-in controller.
pub fn is_from_training_operator(pod: &Pod) -> bool {
    recognize_workload(pod, &[], "").is_some_and(|workload| !workload.is_plain)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::system::are_different_attempts;
    use super::*;
    use crate::operator::k8s::names::{ATTEMPT, FIRST_RANK, JOB_LABEL};

    const LWS: &str = "leaderworkerset.sigs.k8s.io/name";
    const LWS_LEADER: &str = "leaderworkerset.sigs.k8s.io/leader-name";

    fn build_attempt(labels: &Value, kind: &str, uid: &str) -> Option<Attempt> {
        let api_version = if kind == "PyTorchJob" {
            "kubeflow.org/v1"
        } else {
            "v1"
        };
        let owner = json!({"apiVersion": api_version, "kind": kind, "name": "j", "uid": uid});
        let pod = json!({"metadata": {"name": "p", "labels": labels, "ownerReferences": [owner]}});
        get_attempt(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn attempts_are_distinguished_by_each_systems_own_keys() {
        let job_set_labels = |uid: &str, restarts: &str| {
            json!({
                "jobset.sigs.k8s.io/jobset-name": "s",
                "jobset.sigs.k8s.io/jobset-uid": uid,
                "jobset.sigs.k8s.io/restart-attempt": restarts,
            })
        };
        let rendezvous_job_labels =
            |number: &str| json!({JOB_LABEL: "j", FIRST_RANK: "0", ATTEMPT: number});
        let (leader, worker) = (json!({LWS: "s"}), json!({LWS: "s", LWS_LEADER: "p"}));
        // The two pods' owners always have the same name and different uids.
        for (kind, left, right, expected) in [
            (
                "Job",
                job_set_labels("a", "0"),
                job_set_labels("a", "0"),
                false,
            ),
            (
                "Job",
                job_set_labels("a", "0"),
                job_set_labels("a", "1"),
                true,
            ),
            (
                "Job",
                job_set_labels("a", "0"),
                job_set_labels("b", "0"),
                true,
            ),
            (
                "Job",
                rendezvous_job_labels("1"),
                rendezvous_job_labels("1"),
                false,
            ),
            (
                "Job",
                rendezvous_job_labels("1"),
                rendezvous_job_labels("2"),
                true,
            ),
            ("StatefulSet", leader, worker, false),
            ("StatefulSet", json!({}), json!({}), true),
            ("Job", json!({}), json!({}), true),
            ("PyTorchJob", json!({}), json!({}), true),
        ] {
            let (left, right) = (
                build_attempt(&left, kind, "1"),
                build_attempt(&right, kind, "2"),
            );
            assert_eq!(
                are_different_attempts(left.as_ref(), right.as_ref()),
                expected,
                "{left:?}"
            );
            assert_eq!(left.unwrap().id() != right.unwrap().id(), expected);
        }
        let different_jobs = [
            build_attempt(&job_set_labels("a", "0"), "Job", "1"),
            build_attempt(&json!({}), "Job", "2"),
        ];
        assert!(!are_different_attempts(
            different_jobs[0].as_ref(),
            different_jobs[1].as_ref()
        ));
        assert_eq!(build_attempt(&json!({}), "ReplicaSet", "1"), None);
    }
}
