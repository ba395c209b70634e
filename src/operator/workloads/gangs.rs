//! Recognizes gang-scheduled pods, which a scheduler binds either all together or not at all.
//!
//! A scheduling gate on some pods of a gang would also block the others, including the master.

use crate::operator::k8s::pod::Pod;

/// The keys of the labels and annotations that assign a pod to a gang. The first two are Volcano's.
const GANG_KEYS: [&str; 7] = [
    "scheduling.k8s.io/group-name",
    "scheduling.volcano.sh/group-name",
    "scheduling.x-k8s.io/pod-group",
    "pod-group.scheduling.sigs.k8s.io",
    "pod-group-name",
    "gang.scheduling.koordinator.sh/name",
    "yunikorn.apache.org/task-group-name",
];
/// These schedulers treat all pods of one owner as a gang by default, and label them only after
/// admission.
const GANG_SCHEDULERS: [&str; 3] = ["volcano", "kai-scheduler", "runai-scheduler"];

pub fn is_in_gang(pod: &Pod) -> bool {
    GANG_KEYS.iter().any(|key| pod.has_annotation_or_label(key))
        || GANG_SCHEDULERS.contains(&pod.spec.scheduler_name.as_str())
        || is_in_native_gang(pod)
}

/// Whether the pod belongs to one of kube-scheduler's built-in pod groups.
pub fn is_in_native_gang(pod: &Pod) -> bool {
    !pod.spec.workload_ref.is_null() || !pod.spec.scheduling_group.is_null()
}

/// Returns the name of the pod's Volcano PodGroup.
pub fn get_volcano_group(pod: &Pod) -> Option<&str> {
    GANG_KEYS[..2].iter().find_map(|key| pod.annotation(key))
}

/// Whether the scheduler rejects the pod only because of other pods in its gang.
pub fn is_blocked_by_gang(pod: &Pod) -> bool {
    let gang_messages = [
        // Volcano, for a pod that fits and for one that it has not tried.
        "can possibly be assigned",
        "pod group is not ready",
        // kube-scheduler, from Kubernetes 1.35.
        "plugin GangScheduling",
        "pods from a gang",
        "pod group is unschedulable",
        "minCount (",
    ];
    let condition = pod.status.find_condition("PodScheduled");
    condition.is_some_and(|condition| {
        gang_messages
            .iter()
            .any(|text| condition.message.contains(text))
    })
}
