//! Reads a group's restarts in place from a pod's termination message and annotations.
//!
//! The waiter reports them in its termination message, and in Events, which expire after an hour.
//! So `controllers::restarts` copies the latest restart into an annotation on a few of the group's
//! pods.

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::common::args::WRAPPED_PREFIX;
use crate::common::supervision::{GroupStatus, MemberState, RankFailure};
use crate::operator::api::record::InjectionRecord;
use crate::operator::k8s::names::LAST_RESTART;
use crate::operator::k8s::pod::Pod;

/// One restart of a group. It is stored on running pods, so fields may only be added.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupRestart {
    /// The restarts used, including this one.
    pub count: u32,
    pub max_restarts: u32,
    /// When the rank failed, by the clock of the node that reported it.
    pub unix_time: u64,
    /// The rank, pod and node that failed first, and how.
    pub cause: String,
}

impl GroupRestart {
    pub fn from_pod(pod: &Pod) -> Option<Self> {
        serde_json::from_str(pod.annotation(LAST_RESTART)?).ok()
    }

    pub fn get_sort_key(&self) -> (u64, u32) {
        (self.unix_time, self.count)
    }
}

/// The status in the termination message of a waiter's latest finished run.
#[derive(Clone, Debug, PartialEq)]
pub struct ExitReport {
    pub status: GroupStatus,
    pub peer_failure: Option<RankFailure>,
    pub container_started: Timestamp,
}

impl ExitReport {
    pub fn from_pod(pod: &Pod, record: &InjectionRecord) -> Option<Self> {
        let waiter = record
            .waiter
            .as_ref()
            .filter(|_| record.restarts_in_place)?;
        let termination = pod.status.find_container(waiter)?.get_last_termination()?;
        let message = termination.message.as_deref()?;
        Some(Self {
            status: GroupStatus::find(message)?,
            peer_failure: find_peer_failure(message),
            container_started: termination
                .started_at
                .as_ref()
                .map_or(pod.creation_time(), |time| time.0),
        })
    }
}

/// Returns the failure that ended the group, if a waiter's termination `message` attributes it to
/// another rank. The failure of an earlier attempt counts only if the group never started again.
pub fn find_peer_failure(message: &str) -> Option<RankFailure> {
    let status = GroupStatus::find(message)?;
    let last = status.failures.last()?;
    let has_ended_group = last.attempt == status.restarts || message.starts_with(WRAPPED_PREFIX);
    let is_peer = last.failure.rank != status.rank;
    (status.state == MemberState::Failed && has_ended_group && is_peer).then_some(last.failure)
}
