//! The JSON record that admission writes into an annotation of each pod that it mutates.
//!
//! The controllers and the diagnosis read it, so that they need not repeat admission's decisions.

use serde::{Deserialize, Serialize};

use super::warning::{self, Warning};
use crate::operator::k8s::names::RECORD;
use crate::operator::k8s::pod::{Container, Pod};

/// Running pods keep their record through an upgrade, so fields may only be added.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InjectionRecord {
    /// The master's address, if it is known at admission.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub master: Option<String>,
    /// The FQDN of the operator's Service that selects the master, if the pod uses it in place of
    /// `master`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub master_service: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_master: bool,
    /// The master's address can only resolve to a pod of the same job.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub master_is_sibling: bool,
    /// The Service in the master's address did not exist at admission. The pod is the master if
    /// that Service selects it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_be_master: bool,
    /// The waiter waits until the master's trainer has started, and not only until its address
    /// resolves.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub awaits_start: bool,
    /// The pod is a master whose init container or hook may wait for the workers' trainers.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub awaits_workers: bool,
    /// The pod's Job has `backoffLimitPerIndex`, so the failure of index 0 does not fail the Job.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_independent_index: bool,
    /// The name of the training container, if the pod has several containers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trainer: Option<String>,
    /// The pod has a rank, so its job's barrier waits for it.
    #[serde(rename = "ranked", skip_serializing_if = "std::ops::Not::not")]
    pub has_rank: bool,
    /// For a pod with a barrier: its Job's `completions` or its StatefulSet's `replicas` at
    /// admission.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<u32>,
    /// The name of the container that runs the waiter. It is an init container unless `wrapped` is
    /// set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiter: Option<String>,
    /// The waiter runs in the training container, and executes the trainer's command.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub wrapped: bool,
    /// Whether the pod joins the barrier. `None` if no barrier was requested.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub barrier: Option<bool>,
    /// The waiter supervises the trainer, and rejoins the barrier whenever a rank fails.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub restarts_in_place: bool,
    /// Admission added the trainer's readiness probe, which fails while the waiter waits for the
    /// group.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_group_readiness_probe: bool,
    /// With `restarts_in_place`: the pod's rank, if it is known at admission.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    /// With `max-restarts`, the waiter's `--stop-timeout`. Absent if 0.3.0 injected the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_timeout_seconds: Option<u64>,
    /// The namespace in which the pod was injected. A copy of the pod may be in another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Injection was requested but skipped. `warnings` has the reason.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    /// `None` if the waiter does not read the master status annotation.
    #[serde(rename = "follows", skip_serializing_if = "Option::is_none")]
    pub master_status_watch: Option<MasterStatusWatch>,
    /// The uid of the Rendezvous that selected the pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rendezvous: Option<String>,
    /// The pod's scheduling gate is removed only when the master is running.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub gated_on_master: bool,
    /// Admission warnings reach only the controller that created the pod, so they become Events too.
    #[serde(flatten, with = "warning")]
    pub warnings: Vec<Warning>,
}

impl InjectionRecord {
    /// Returns `None` if the annotation is absent or malformed.
    pub fn from_pod(pod: &Pod) -> Option<Self> {
        serde_json::from_str(pod.annotation(RECORD)?).ok()
    }

    /// Returns the container named by `trainer`, or else the first that is no mesh proxy.
    pub fn find_trainer<'a>(&self, pod: &'a Pod) -> Option<&'a Container> {
        let mut apps = pod.app_containers().map(|(_, container)| container);
        apps.find(|app| self.trainer.as_ref().is_none_or(|name| *name == app.name))
    }
}

/// How long a pod's waiter reads the master status annotation, and so how long the controller must
/// update it.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum MasterStatusWatch {
    /// Until the waiter has finished waiting.
    UntilJoined,
    /// The waiter is a sidecar. A pod of 0.3.0 that updates its hosts file has this value too.
    Always,
}
