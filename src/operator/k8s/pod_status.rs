//! The parts of a pod's status that the operator reads.

use k8s_openapi::api::core::v1::{ContainerState, ContainerStateTerminated, PodIP};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;

pub const SANDBOX_READY: &str = "PodReadyToStartContainers";
/// The kubelet's reason for a container that a `RestartAllContainers` rule has removed.
pub const RESTARTING_ALL: &str = "RestartingAllContainers";

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: Phase,
    pub reason: Option<String>,
    pub message: String,
    pub start_time: Option<Time>,
    #[serde(rename = "podIP")]
    pub pod_ip: String,
    pub conditions: Vec<Condition>,
    #[serde(rename = "podIPs")]
    pub pod_ips: Vec<PodIP>,
    pub init_container_statuses: Vec<ContainerStatus>,
    pub container_statuses: Vec<ContainerStatus>,
}

/// An entry of `status.conditions`, in a pod or any other object.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub type_: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Option<Time>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Phase {
    Running,
    Succeeded,
    Failed,
    #[default]
    #[serde(other)]
    Pending,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: String,
    pub ready: bool,
    /// The container is running, and its startup probe has passed.
    pub started: bool,
    pub restart_count: u32,
    pub state: ContainerState,
    pub last_state: ContainerState,
}

impl PodStatus {
    pub fn find_condition(&self, condition_type: &str) -> Option<&Condition> {
        self.conditions
            .iter()
            .find(|condition| condition.type_ == condition_type)
    }

    /// Returns the `lastTransitionTime` of the condition `condition_type`, if its status is `True`.
    pub fn get_true_since(&self, condition_type: &str) -> Option<Timestamp> {
        let condition = self
            .find_condition(condition_type)
            .filter(|condition| condition.status == "True")?;
        Some(condition.last_transition_time.as_ref()?.0)
    }

    pub fn is_ready(&self) -> bool {
        let ready = self.find_condition("Ready");
        ready.is_some_and(|ready| ready.status == "True")
    }

    /// Whether the pod has no sandbox: before it starts, after it ends, or while the sandbox is
    /// recreated.
    pub fn lacks_sandbox(&self) -> bool {
        let ready = self.find_condition(SANDBOX_READY);
        ready.is_some_and(|ready| ready.status == "False")
    }

    /// Whether the kubelet is killing every container for a `RestartAllContainers` rule.
    pub fn is_restarting_all_containers(&self) -> bool {
        let restarting = self.find_condition("AllContainersRestarting");
        restarting.is_some_and(|condition| condition.status == "True")
    }

    /// Returns the statuses of the init containers and then of the regular containers.
    pub fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        let init = self.init_container_statuses.iter();
        init.chain(&self.container_statuses)
    }

    pub fn find_container(&self, name: &str) -> Option<&ContainerStatus> {
        self.containers().find(|status| status.name == name)
    }
}

impl Phase {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

impl ContainerStatus {
    pub fn running_since(&self) -> Option<Timestamp> {
        Some(self.state.running.as_ref()?.started_at.as_ref()?.0)
    }

    /// Returns the start time of the current run, whether it is running or has terminated.
    pub fn started_at(&self) -> Option<Timestamp> {
        let get_terminated_start = || Some(self.state.terminated.as_ref()?.started_at.as_ref()?.0);
        self.running_since().or_else(get_terminated_start)
    }

    /// Whether the container has restarted, or has terminated and is waiting to restart.
    pub fn has_restarted(&self) -> bool {
        self.restart_count > 0 || self.last_state.terminated.is_some()
    }

    /// Returns the termination of the current run, or else of the previous one. The exit code 137
    /// that the kubelet records for `RestartAllContainers` is a placeholder, and is ignored.
    pub fn get_last_termination(&self) -> Option<&ContainerStateTerminated> {
        let previous = self.last_state.terminated.as_ref();
        let previous =
            previous.filter(|termination| termination.reason.as_deref() != Some(RESTARTING_ALL));
        self.state.terminated.as_ref().or(previous)
    }
}
