//! Splits the start-up time of a job's pods into stages, from the timestamps in their statuses,
//! which are whole seconds.

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::snapshot::Snapshot;
use crate::operator::k8s::names::INSTALLER;
use crate::operator::k8s::pod::Pod;
use crate::operator::k8s::pod_status::ContainerStatus;
use crate::operator::model::pod_state::PodState;

/// A wait that exceeds the slowest pod's start-up by at most this much is attributed to that pod.
const RELEASE_SECONDS: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    Scheduling,
    /// On a node with nothing running: image pulls, volumes, the sandbox and the kubelet's pauses.
    Pulling,
    /// The user's init containers, without ours.
    InitContainers,
    Waiting,
}

const STAGES: [Stage; 4] = [
    Stage::Scheduling,
    Stage::Pulling,
    Stage::InitContainers,
    Stage::Waiting,
];

#[derive(Debug, Serialize)]
pub struct Timeline {
    /// The longest time from a pod's creation to its trainer's start, or until now.
    pub seconds: u64,
    pub stages: Vec<StageTime>,
    /// The pod that the others waited for, and its longest stage.
    pub slowest: SlowestPod,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StageTime {
    pub stage: Stage,
    pub median_seconds: u64,
    pub max_seconds: u64,
}

#[derive(Debug, Serialize)]
pub struct SlowestPod {
    pub pod: String,
    pub stage: Stage,
    pub seconds: u64,
}

/// One pod's seconds in each stage, from its creation until `clock`.
struct PodTimes<'a> {
    name: &'a str,
    seconds: [u64; STAGES.len()],
    clock: Timestamp,
}

impl Timeline {
    /// Returns `None` if no pod's status shows its first start.
    pub fn from_pods(pods: &[&Pod], snapshot: &Snapshot) -> Option<Self> {
        let measure_pod = |pod| PodTimes::from_pod(pod, snapshot.get_pod_state(pod), snapshot.now);
        let pod_times = Vec::from_iter(pods.iter().copied().filter_map(measure_pod));
        let slowest = find_slowest_pod(&pod_times)?;
        let summarize_stage = |stage: Stage| {
            let mut seconds =
                Vec::from_iter(pod_times.iter().map(|pod| pod.get_stage_seconds(stage)));
            seconds.sort_unstable();
            StageTime {
                stage,
                median_seconds: seconds[(seconds.len() - 1) / 2],
                max_seconds: seconds[seconds.len() - 1],
            }
        };
        Some(Self {
            seconds: pod_times.iter().map(PodTimes::get_total_seconds).max()?,
            stages: STAGES.map(summarize_stage).into(),
            slowest,
        })
    }
}

/// The pod with the longest start-up outside its waiter, or the pod with the longest wait if that
/// start-up does not explain the wait.
fn find_slowest_pod(pod_times: &[PodTimes<'_>]) -> Option<SlowestPod> {
    let get_startup_seconds =
        |pod: &&PodTimes<'_>| pod.get_total_seconds() - pod.get_stage_seconds(Stage::Waiting);
    let latest = pod_times.iter().max_by_key(get_startup_seconds)?;
    let longest_wait = pod_times
        .iter()
        .max_by_key(|pod| pod.get_stage_seconds(Stage::Waiting))?;
    let (pod, stage) = if longest_wait.get_stage_seconds(Stage::Waiting)
        > get_startup_seconds(&latest) + RELEASE_SECONDS
    {
        (longest_wait, Stage::Waiting)
    } else {
        let startup_stages = STAGES.into_iter().filter(|stage| *stage != Stage::Waiting);
        (
            latest,
            startup_stages.max_by_key(|stage| latest.get_stage_seconds(*stage))?,
        )
    };
    Some(SlowestPod {
        pod: pod.name.to_owned(),
        stage,
        seconds: pod.get_stage_seconds(stage),
    })
}

impl<'a> PodTimes<'a> {
    /// Returns `None` if all containers have restarted, as the status then lacks the first start.
    fn from_pod(pod: &'a Pod, state: &PodState, now: Timestamp) -> Option<Self> {
        let has_restarted = ContainerStatus::has_restarted;
        let mut finished_init = pod
            .status
            .init_container_statuses
            .iter()
            .filter(|status| status.state.terminated.is_some());
        if pod.status.container_statuses.iter().any(has_restarted)
            && finished_init.any(has_restarted)
        {
            return None;
        }
        let mut times = Self {
            name: pod.name(),
            seconds: Default::default(),
            clock: pod.creation_time(),
        };
        if let Err(stage) = times.add_stages(pod, state)
            && pod.is_live()
        {
            times.add_stage_time(stage, now);
        }
        Some(times)
    }

    /// Adds each stage that `pod` has completed. The error is the stage that it is still in.
    fn add_stages(&mut self, pod: &Pod, state: &PodState) -> Result<(), Stage> {
        let scheduled = pod
            .status
            .get_true_since("PodScheduled")
            .or(state.start_time);
        self.add_stage_time(Stage::Scheduling, scheduled.ok_or(Stage::Scheduling)?);
        for status in &pod.status.init_container_statuses {
            self.add_init_container(pod, state, status)?;
        }
        let trainer = state.record.find_trainer(pod).ok_or(Stage::Pulling)?;
        let status = pod
            .status
            .find_container(&trainer.name)
            .ok_or(Stage::Pulling)?;
        if status.has_restarted() {
            self.add_stage_time(
                Stage::Pulling,
                get_first_start_time(status).unwrap_or(self.clock),
            );
            return Ok(());
        }
        self.add_stage_time(Stage::Pulling, status.started_at().ok_or(Stage::Pulling)?);
        if !state.record.wrapped {
            return Ok(());
        }
        if !state.has_passed_waiter() {
            return Err(Stage::Waiting);
        }
        // Our startup probe makes it Ready. Nothing else shows when a wrapped wait ended.
        if trainer.readiness_probe.is_none() && trainer.startup_probe.is_some() {
            let ready = pod.status.get_true_since("ContainersReady");
            self.add_stage_time(Stage::Waiting, ready.unwrap_or(self.clock));
        }
        Ok(())
    }

    /// Adds the time before and in one init container. The error is the stage that the pod is still
    /// in.
    fn add_init_container(
        &mut self,
        pod: &Pod,
        state: &PodState,
        status: &ContainerStatus,
    ) -> Result<(), Stage> {
        let stage = match &status.name {
            name if state.record.waiter.as_ref() == Some(name) => Stage::Waiting,
            name if name == INSTALLER => Stage::Pulling,
            _ => Stage::InitContainers,
        };
        let is_sidecar = pod
            .containers()
            .any(|container| container.name == status.name && container.is_sidecar());
        // The time before a restarted container's last run counts for its own stage, not as a pull.
        if !status.has_restarted() {
            self.add_stage_time(Stage::Pulling, status.started_at().ok_or(Stage::Pulling)?);
        }
        if is_sidecar {
            let mut later = pod
                .status
                .containers()
                .skip_while(|other| other.name != status.name)
                .skip(1);
            let next = later.find_map(get_first_start_time);
            let passed = [next, pod.status.get_true_since("Initialized")]
                .into_iter()
                .flatten()
                .min();
            let passed = passed.or(status.started.then_some(self.clock));
            self.add_stage_time(stage, passed.ok_or(stage)?);
            return Ok(());
        }
        let end = status.state.terminated.as_ref().ok_or(stage)?;
        self.add_stage_time(
            stage,
            end.finished_at.as_ref().map_or(self.clock, |time| time.0),
        );
        if end.exit_code == 0 {
            Ok(())
        } else {
            Err(stage)
        }
    }

    /// Adds the time from `clock` to `until` to `stage`. A negative time counts as 0, as the API
    /// server's clock and a node's may differ.
    fn add_stage_time(&mut self, stage: Stage, until: Timestamp) {
        let seconds = until.duration_since(self.clock).as_secs();
        self.seconds[stage as usize] += u64::try_from(seconds).unwrap_or(0);
        self.clock = self.clock.max(until);
    }

    fn get_stage_seconds(&self, stage: Stage) -> u64 {
        self.seconds[stage as usize]
    }

    fn get_total_seconds(&self) -> u64 {
        self.seconds.iter().sum()
    }
}

/// Returns `None` after a second restart, as a status holds only the last two runs.
fn get_first_start_time(status: &ContainerStatus) -> Option<Timestamp> {
    let Some(previous_run) = &status.last_state.terminated else {
        return status.started_at().filter(|_| status.restart_count == 0);
    };
    // `restartCount` is incremented only when the next run starts.
    let earlier_runs = status.restart_count + u32::from(status.state.waiting.is_some());
    previous_run
        .started_at
        .as_ref()
        .filter(|_| earlier_runs == 1)
        .map(|time| time.0)
}
