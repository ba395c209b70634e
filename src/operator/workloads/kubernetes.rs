//! Reads the pods of Indexed Jobs and StatefulSets. These specify no master, so the pod with the
//! first index is used.

use super::system::{
    Attempt, COMPLETION_INDEX, PodContext, Workload, WorkloadSystem, parse_ordinal,
};
use crate::common::target::Host;
use crate::operator::k8s::names::build_service_name;
use crate::operator::k8s::objects::{Service, find_controller};
use crate::operator::k8s::pod::Pod;

pub const POD_NAME: &str = "statefulset.kubernetes.io/pod-name";
const POD_INDEX: &str = "apps.kubernetes.io/pod-index";

const ORDERED_READY_REASON: &str =
    "the StatefulSet makes each pod only once the last is Ready; set podManagementPolicy: Parallel";

pub const INDEXED_JOB: WorkloadSystem = WorkloadSystem {
    marker_key: COMPLETION_INDEX,
    owner_depth: 1,
    read_workload: read_indexed_job,
    get_attempt: Attempt::from_owner,
};

pub const STATEFUL_SET: WorkloadSystem = WorkloadSystem {
    marker_key: POD_NAME,
    owner_depth: 1,
    read_workload: read_stateful_set,
    get_attempt: Attempt::from_owner,
};

fn read_indexed_job(context: &PodContext<'_>) -> Workload {
    let index = context.get_number(COMPLETION_INDEX);
    let job = find_controller(&context.pod.metadata);
    let (Some(job), Some(size)) = (job, context.get_owner_number("/spec/completions")) else {
        return Workload {
            index,
            is_plain: true,
            ..Workload::default()
        };
    };
    let pod_subdomain = &context.pod.spec.subdomain;
    let subdomain = pod_subdomain
        .is_empty()
        .then(|| build_service_name(&job.uid));
    let master_name = format!("{}-0", job.name);
    let master = context.build_fqdn(&master_name, subdomain.as_ref().unwrap_or(pod_subdomain));
    Workload {
        subdomain,
        replicas: Some(size),
        skip_reason: context.describe_low_parallelism(size),
        ..Workload::from_index(master, index, size)
    }
}

fn read_stateful_set(context: &PodContext<'_>) -> Workload {
    let pod = context.pod;
    let start = context
        .get_owner_number("/spec/ordinals/start")
        .unwrap_or(0);
    let ordinal = context
        .get_number(POD_INDEX)
        .or_else(|| parse_ordinal(pod.name()));
    let index = ordinal.and_then(|ordinal| ordinal.checked_sub(start));
    match (find_controller(&pod.metadata), context.get_owner(0)) {
        (Some(set), Some(object)) => {
            let master = context.build_fqdn(&format!("{}-{start}", set.name), &pod.spec.subdomain);
            let size = context.get_owner_number("/spec/replicas").unwrap_or(1);
            let is_ordered = object["spec"]["podManagementPolicy"] != "Parallel";
            Workload {
                replicas: Some(size),
                ordered_start_reason: is_ordered.then_some(ORDERED_READY_REASON),
                ..Workload::from_index(master, index, size)
            }
        }
        _ => Workload {
            is_plain: true,
            ..Workload::default()
        },
    }
}

/// Whether `service` selects the master of the pod's Job or StatefulSet by its name or index, and
/// therefore no other pod.
pub fn selects_first_pod(service: &Service, pod: &Pod, workload: &Workload) -> bool {
    let Some(Host::Name(master_name)) = workload.master.as_ref().filter(|_| workload.is_plain)
    else {
        return false;
    };
    let master_name = master_name.first_label();
    let get_master_label = |key: &str| match key {
        POD_NAME => Some(master_name),
        POD_INDEX | COMPLETION_INDEX => master_name.rsplit('-').next(),
        _ => None,
    };
    let selector = &service.spec.selector;
    let matches =
        |(key, value): (&String, &String)| get_master_label(key).or(pod.label(key)) == Some(value);
    selector.keys().any(|key| get_master_label(key).is_some()) && selector.iter().all(matches)
}
