//! The cause `GroupMismatch`: the pods run, but their ranks, sizes or revisions can't form one
//! group.
//!
//! The checks compare the values that the trainers receive, whoever set them. They find:
//!
//! - two pods with the same rank, unless c10d assigns ranks, or with different sizes;
//! - a size that the job can't reach after it has had all its pods for 30 s;
//! - a StatefulSet that delays its next pod until the previous one is Ready, has pods of two
//!   revisions, or has a worker that joined an earlier master.

use std::collections::HashMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::cause::{Cause, Diagnosis};
use super::snapshot::Snapshot;
use super::workloads::{diagnose_recent_failed_create, is_missing_pods};
use crate::operator::k8s::objects::Workload;
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::group::Group;
use crate::operator::model::pod_state::PodState;

const REVISION_LABEL: &str = "controller-revision-hash";
/// A rolling update that has created no pod for this long has stalled.
const ROLLOUT_STALL_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);
const RESTART_ALL_REMEDY: &str =
    "Delete all the job's pods together, so that they start as one group.";

/// The user-facing name of a group size, and its getter.
type SizeSetting = (&'static str, fn(&PodState) -> Option<u32>);
const WORLD_SIZE: SizeSetting = ("WORLD_SIZE", |pod| pod.rank_settings.world_size);
const NNODES: SizeSetting = ("nnodes", |pod| pod.rank_settings.node_count);

struct Members<'a> {
    snapshot: &'a Snapshot,
    group: &'a Group,
    owner: Option<&'a OwnerReference>,
    live: Vec<&'a PodState>,
    /// `None` if the master is not a live member of the group.
    master: Option<&'a PodState>,
}

/// Returns the first mismatch. Its cause is `Starting` while pods that would resolve it may still
/// be created.
pub fn diagnose_mismatch(
    group: &Group,
    owner: Option<&OwnerReference>,
    snapshot: &Snapshot,
) -> Option<Diagnosis> {
    let live: Vec<&PodState> = group.live_pods().map(AsRef::as_ref).collect();
    let master = live.iter().copied().find(|pod| pod.record.is_master);
    let first = live.first()?;
    let has_one_owner = first.owner.is_some() && live.iter().all(|pod| pod.owner == first.owner);
    // Without a master or a common owner, these may be separate jobs with the same target.
    if group.key.master.is_none() || (master.is_none() && !has_one_owner) {
        return None;
    }
    let members = Members {
        snapshot,
        group,
        owner,
        live,
        master,
    };
    members
        .check_revisions()
        .or_else(|| members.check_duplicate_ranks())
        .or_else(|| members.check_sizes_agree(WORLD_SIZE))
        .or_else(|| members.check_sizes_agree(NNODES))
        .or_else(|| members.check_ordered_ready_deadlock())
        .or_else(|| members.check_size_against_pod_count())
        .or_else(|| members.check_workers_older_than_master())
}

fn build_mismatch_diagnosis(message: String, remedy: &str) -> Diagnosis {
    Diagnosis::new(Cause::GroupMismatch, message, remedy)
}

impl<'a> Members<'a> {
    fn get_latest_creation_time(&self) -> Timestamp {
        self.live
            .iter()
            .map(|pod| pod.created)
            .max()
            .unwrap_or_default()
    }

    fn find_master_stateful_set(&self) -> Option<&'a Workload> {
        let owner = self
            .snapshot
            .find_workload(&self.master?.owner.as_ref()?.uid)?;
        (owner.kind == "StatefulSet").then_some(owner)
    }

    fn get_trainer_start_time(&self, state: &PodState) -> Option<Timestamp> {
        let pod = self.snapshot.find_pod(&state.name)?;
        pod.status
            .find_container(&state.record.find_trainer(pod)?.name)?
            .running_since()
    }

    /// Finds a pod whose StatefulSet revision differs from the master's.
    fn check_revisions(&self) -> Option<Diagnosis> {
        let master = self.master?;
        let master_revision = master.labels.get(REVISION_LABEL)?;
        let siblings = self.live.iter().filter(|pod| pod.owner == master.owner);
        let mut revisions =
            siblings.filter_map(|pod| Some((&pod.name, pod.labels.get(REVISION_LABEL)?)));
        let (name, other) = revisions.find(|(_, revision)| *revision != master_revision)?;
        let message = format!(
            "the pod {name} has the revision {other}, but the master's pod {} has {master_revision}",
            master.name
        );
        Some(Diagnosis {
            is_rollout: self
                .snapshot
                .now
                .duration_since(self.get_latest_creation_time())
                < ROLLOUT_STALL_TIMEOUT,
            ..build_mismatch_diagnosis(
                message,
                &format!("A rolling update replaces the master last. {RESTART_ALL_REMEDY}"),
            )
        })
    }

    /// Finds a worker whose trainer started before the master's pod was created, as a rolling
    /// update leaves if workers don't restart when they lose their master. Wrapped workers are
    /// skipped, as their restarts may not be visible.
    fn check_workers_older_than_master(&self) -> Option<Diagnosis> {
        let master = self.master?;
        self.find_master_stateful_set()
            .filter(|set| set.status.observed_generation > 1)?;
        let worker = self.live.iter().find(|pod| {
            let is_older = self
                .get_trainer_start_time(pod)
                .is_some_and(|since| since < master.created);
            is_older && pod.is_worker() && pod.rank_settings.rank.is_some() && !pod.record.wrapped
        })?;
        let message = format!(
            "the pod {} joined an earlier master: it has run since before the master's pod {} was created",
            worker.name, master.name
        );
        Some(build_mismatch_diagnosis(message, RESTART_ALL_REMEDY))
    }

    fn check_duplicate_ranks(&self) -> Option<Diagnosis> {
        let mut pod_names_by_rank = HashMap::new();
        let has_peers = |pod: &&&PodState| {
            ![pod.rank_settings.node_count, pod.rank_settings.world_size].contains(&Some(1))
        };
        self.live.iter().filter(has_peers).find_map(|pod| {
            let rank = pod.rank_settings.rank?;
            let first = pod_names_by_rank.insert(rank, &pod.name)?;
            Some(build_mismatch_diagnosis(
                format!("the pods {first} and {} both have rank {rank}", pod.name),
                "Give each pod a unique rank, or remove the rank from the template.",
            ))
        })
    }

    fn check_sizes_agree(&self, (name, get_size): SizeSetting) -> Option<Diagnosis> {
        let mut sizes = self
            .live
            .iter()
            .filter_map(|pod| Some((&pod.name, get_size(pod)?)));
        let (first, size) = sizes.next()?;
        let (second, other) = sizes.find(|(_, other)| *other != size)?;
        Some(build_mismatch_diagnosis(
            format!("the pod {first} has {name} {size}, but {second} has {other}"),
            "If the job was scaled, delete all its pods together. If not, give them all one size.",
        ))
    }

    /// Detects an `OrderedReady` StatefulSet whose running pod is not Ready, and so blocks the
    /// creation of the peers that it may be waiting for.
    fn check_ordered_ready_deadlock(&self) -> Option<Diagnosis> {
        let set = self.find_master_stateful_set()?;
        if set.spec.pod_management_policy != "OrderedReady"
            || !is_missing_pods(set)
            || set.metadata.owner_references.is_some()
        {
            return None;
        }
        let pod = self
            .live
            .iter()
            .find(|pod| !pod.is_ready && pod.has_passed_waiter() && pod.is_running())?;
        let message = format!(
            "the StatefulSet {} creates its next pod only once {} is Ready",
            set.name(),
            pod.name
        );
        let since = self.get_trainer_start_time(pod);
        if !since.is_some_and(|since| self.snapshot.is_stalled_since(since)) {
            return Some(Diagnosis::starting(message));
        }
        Some(build_mismatch_diagnosis(
            format!("{message}, and that pod may be waiting for the others"),
            "Create the StatefulSet again with podManagementPolicy: Parallel.",
        ))
    }

    /// Finds an `nnodes` or `WORLD_SIZE` that the job's pods can't add up to. Requires that
    /// `check_sizes_agree` has passed.
    fn check_size_against_pod_count(&self) -> Option<Diagnosis> {
        let (master, pod_count) = (self.master?, self.live.len() as u32);
        let get_common_size = |size: &SizeSetting| {
            let is_known = self.live.iter().all(|pod| size.1(pod).is_some());
            size.1(master).filter(|size| is_known && *size > 1)
        };
        let has_surplus = |size: u32| {
            self.live
                .iter()
                .any(|pod| pod.rank_settings.rank >= Some(size))
                && size < pod_count
        };
        let nodes =
            get_common_size(&NNODES).filter(|nodes| *nodes > pod_count || has_surplus(*nodes));
        let processes = get_common_size(&WORLD_SIZE)
            .filter(|size| has_surplus(*size) || self.is_process_count_impossible(*size));
        let (name, size) = nodes
            .map(|size| (NNODES.0, size))
            .or(processes.map(|size| (WORLD_SIZE.0, size)))?;
        // The workers of a single master pod are usually in another workload.
        if pod_count < 2 || !self.has_all_job_pods() {
            return None;
        }
        let message = format!(
            "the pod {} and its peers have {name} {size}, but the job has {pod_count} pods",
            master.name
        );
        if !self
            .snapshot
            .is_stalled_since(self.get_latest_creation_time())
        {
            return Some(Diagnosis::starting(format!("{message} so far")));
        }
        Some(build_mismatch_diagnosis(
            message,
            "If the job was scaled, delete all its pods together. If not, make the size and the number of pods agree.",
        ))
    }

    /// A pod runs at most one process for each GPU. Pods without GPUs may run any number, but all
    /// run the same number.
    fn is_process_count_impossible(&self, process_count: u32) -> bool {
        let pod_count = self.live.len() as u32;
        if self.live.iter().any(|pod| pod.gpus == 0) {
            let has_gpus = self.live.iter().any(|pod| pod.gpus > 0);
            return !has_gpus
                && process_count > pod_count
                && !process_count.is_multiple_of(pod_count);
        }
        u64::from(process_count) > self.live.iter().map(|pod| u64::from(pod.gpus)).sum::<u64>()
    }

    /// Whether no pod has ended, none is still to be created, and none is in another group.
    fn has_all_job_pods(&self) -> bool {
        let (snapshot, group) = (self.snapshot, self.group);
        let has_left = |pod: &PodState| pod.deleting || pod.phase == Phase::Succeeded;
        let lacks_pods = self.owner.is_some_and(|owner| {
            snapshot
                .list_owned_workloads(&owner.uid)
                .any(is_missing_pods)
                || diagnose_recent_failed_create(snapshot, owner).is_some()
        });
        !lacks_pods
            && group.find_first_failed_pod().is_none()
            && !group.pods().any(|pod| has_left(pod))
            && snapshot.groups.find_related_groups(group).next().is_none()
    }
}
