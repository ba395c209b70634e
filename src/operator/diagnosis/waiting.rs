//! Finds why a group's pods are blocked at their waiters or have not reached them, from the
//! master's address and the start-up state of each pod.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::Timestamp;

use super::cause::{Cause, Diagnosis, LogSource};
use super::resolution::{Resolution, describe_master, resolve_address};
use super::snapshot::Snapshot;
use super::startup::{diagnose_finished_master, diagnose_pod_startup};
use super::waiter::Waiter;
use super::workloads::{diagnose_owner_missing_pods, diagnose_workload_missing_pods};
use crate::common::target::Target;
use crate::operator::k8s::names::GATE;
use crate::operator::k8s::objects::{Service, Workload};
use crate::operator::k8s::pod::Pod;
use crate::operator::k8s::pod_status::{ContainerStatus, Phase};
use crate::operator::model::address::Address;
use crate::operator::model::group::Group;
use crate::operator::model::master::MasterPods;
use crate::operator::model::pod_state::PodState;
use crate::operator::workloads::gangs::is_blocked_by_gang;

/// A group's pods, with its master's address resolved.
pub struct WaitingGroup<'a> {
    pub snapshot: &'a Snapshot,
    pub owner: Option<&'a OwnerReference>,
    pub target: Option<Target>,
    /// The live pods. If none is live, those that failed before their waiter passed.
    pods: Vec<&'a Pod>,
    /// Those of them that have a waiter.
    pub waiters: Vec<Waiter<'a>>,
    pub address: Option<Address>,
    resolution: Resolution<'a>,
    /// The pod that the master's address most likely refers to, which may have ended.
    pub master: Option<&'a Pod>,
    /// Why individual pods have not started, the most relevant first.
    pub startup_diagnoses: Vec<Diagnosis>,
}

impl<'a> WaitingGroup<'a> {
    pub fn new(
        group: &Group,
        group_pods: &[&'a Pod],
        owner: Option<&'a OwnerReference>,
        snapshot: &'a Snapshot,
    ) -> Self {
        let mut pods = group_pods.to_vec();
        if pods.iter().any(|pod| pod.is_live()) {
            pods.retain(|pod| pod.is_live());
        } else {
            pods.retain(|pod| {
                pod.status.phase == Phase::Failed
                    && !snapshot.get_pod_state(pod).has_passed_waiter()
            });
        }
        let find_waiter = |pod: &&Pod| snapshot.find_waiter(pod.name());
        let target = match pods.iter().chain(group_pods).find_map(find_waiter) {
            Some(first) => first.args.target.clone(),
            None => group.key.master.as_ref().and_then(|host| host.parse().ok()),
        };
        let address = target
            .as_ref()
            .map(|target| snapshot.classify_address(&target.host));
        let attempt = group.key.attempt.as_ref();
        let mut resolution = match &address {
            Some(address) => resolve_address(snapshot, address, attempt),
            None => Resolution::Unknown,
        };
        let mut states = pods.iter().map(|pod| snapshot.get_pod_state(pod).as_ref());
        if let Resolution::Unknown = resolution
            && let Some(master) = states.find(|state| state.record.is_master)
        {
            resolution = Resolution::Master(MasterPods::from_pods([master], attempt), None);
        }
        let master = match &resolution {
            Resolution::Master(master_pods, _) => master_pods.get_likeliest_pod(),
            _ => None,
        };
        let mut waiting = Self {
            snapshot,
            master: master.map(|pod| snapshot.get_full_pod(pod)),
            owner,
            target,
            waiters: pods.iter().filter_map(find_waiter).collect(),
            pods,
            address,
            resolution,
            startup_diagnoses: Vec::new(),
        };
        waiting.startup_diagnoses = waiting.diagnose_pod_startups();
        waiting
    }

    /// Finds a wrong address, a pod that can't start, or a master that has terminated.
    pub fn diagnose_fault(&self) -> Option<Diagnosis> {
        let fault = self
            .startup_diagnoses
            .iter()
            .find(|diagnosis| diagnosis.cause.is_warning());
        // Until a waiter has tried the address, it may resolve in a way that the snapshot lacks.
        let is_only_starting = fault.is_none()
            && self.find_longest_waiter().is_none()
            && self
                .startup_diagnoses
                .first()
                .is_none_or(|diagnosis| diagnosis.cause != Cause::Queued);
        let has_tried_address = !is_only_starting && self.has_blocked_waiter();
        if (has_tried_address || self.has_waiter_in_unknown_state())
            && let Some(diagnosis) = self.diagnose_address()
        {
            return Some(diagnosis);
        }
        match fault {
            Some(fault) => Some(self.reclassify_fully_gated_group(fault.clone())),
            None => self.diagnose_terminated_master(),
        }
    }

    /// An earlier master on a NotReady node, whose DNS record makes a pod of this group wait.
    pub fn find_lost_earlier_master(&self) -> Option<&'a PodState> {
        let Resolution::Master(master, Some(service)) = &self.resolution else {
            return None;
        };
        let is_blocking = service.spec.publish_not_ready_addresses && self.has_blocked_waiter();
        let mut earlier = master.earlier.iter().copied();
        earlier.find(|pod| is_blocking && pod.is_lost() && !pod.is_worker() && !pod.ips.is_empty())
    }

    /// The Service through which the master's address resolves.
    pub fn get_service(&self) -> Option<&'a Service> {
        match self.resolution {
            Resolution::Master(_, service) => service,
            _ => None,
        }
    }

    pub fn get_target_port(&self) -> Option<i32> {
        Some(self.target.as_ref()?.port?.get().into())
    }

    pub fn has_blocked_waiter(&self) -> bool {
        self.waiters.iter().any(|waiter| !waiter.has_passed())
    }

    pub fn has_waiter_in_unknown_state(&self) -> bool {
        self.list_workers()
            .any(|worker| worker.is_state_unknown() && worker.pod.status.phase == Phase::Running)
    }

    /// The waiter that has waited longest, and since when. Workers come first, as a master waits
    /// only at the barrier.
    pub fn find_longest_waiter(&self) -> Option<(&Waiter<'a>, Timestamp)> {
        let waiters = self.waiters.iter();
        waiters
            .filter_map(|waiter| Some((waiter, waiter.get_wait_start_time()?)))
            .min_by_key(|(waiter, since)| (waiter.is_master(), *since))
    }

    pub fn list_workers(&self) -> impl Iterator<Item = &Waiter<'a>> {
        let master = self.master.map(Pod::name);
        let waiters = self.waiters.iter();
        waiters.filter(move |waiter| Some(waiter.pod.name()) != master)
    }

    /// Diagnoses each pod's start-up. The master comes first, and pods that failed with a peer or
    /// only wait for their gang come last.
    fn diagnose_pod_startups(&self) -> Vec<Diagnosis> {
        let mut diagnoses = Vec::new();
        if let Some(master) = self.master
            && (master.is_live() || self.has_blocked_waiter())
            && let Some(diagnosis) =
                diagnose_pod_startup(self.snapshot, master, &describe_master(master))
        {
            diagnoses.push((master, self.add_init_deadlock_remedy(master, diagnosis)));
        }
        // A waiter exits with an error when its master terminates, which is not a separate fault.
        let has_ended = self.master.is_some_and(Pod::has_ended);
        let has_failed_with_master = |waiter: Waiter<'_>| {
            has_ended
                && !waiter.has_passed()
                && waiter
                    .get_container_status()
                    .is_some_and(|status| status.get_last_termination().is_some())
        };
        for &pod in &self.pods {
            let is_master = self.master.map(Pod::name) == Some(pod.name());
            if is_master
                || self
                    .snapshot
                    .find_waiter(pod.name())
                    .is_some_and(has_failed_with_master)
            {
                continue;
            }
            let diagnosis =
                diagnose_pod_startup(self.snapshot, pod, &format!("the pod {}", pod.name()));
            diagnoses.extend(diagnosis.map(|diagnosis| (pod, reclassify_own_gate(pod, diagnosis))));
        }
        let has_failed_with_peer = |pod: &Pod| {
            self.snapshot
                .get_pod_state(pod)
                .get_peer_failure()
                .is_some()
        };
        diagnoses.sort_by_key(|(pod, _)| (is_blocked_by_gang(pod), has_failed_with_peer(pod)));
        diagnoses
            .into_iter()
            .map(|(_, diagnosis)| diagnosis)
            .collect()
    }

    /// Suggests `until: resolves` if the master's init container has stalled, as it may be waiting
    /// for workers that wait for the master's start. No object shows whether it does.
    fn add_init_deadlock_remedy(&self, master: &Pod, mut diagnosis: Diagnosis) -> Diagnosis {
        let master_waiter = self.snapshot.find_waiter(master.name());
        let is_user_container = |status: &&ContainerStatus| {
            master_waiter.is_none_or(|waiter| waiter.args.container != status.name)
        };
        let init = master
            .status
            .init_container_statuses
            .iter()
            .filter(|status| !status.ready);
        let mut since = init
            .filter(is_user_container)
            .filter_map(ContainerStatus::running_since);
        let awaits_start =
            |worker: &Waiter<'_>| worker.state.record.awaits_start && !worker.has_passed();
        if diagnosis.cause == Cause::Starting
            && since.any(|since| self.snapshot.is_stalled_since(since))
            && self.list_workers().any(awaits_start)
        {
            diagnosis.remedy = "Wait. If that container waits for the workers, give them the \
                                annotation wait-for-master.io/until: resolves."
                .into();
        }
        diagnosis
    }

    /// Changes `Gated` to `Queued` if every pod is gated, as the group then occupies no node.
    fn reclassify_fully_gated_group(&self, mut diagnosis: Diagnosis) -> Diagnosis {
        let is_gated = |pod: &&Pod| !pod.spec.scheduling_gates.is_empty();
        if diagnosis.cause == Cause::Gated && self.pods.iter().all(is_gated) {
            diagnosis.cause = Cause::Queued;
        }
        diagnosis
    }

    /// Reports an address that resolves to no pod, or prefers the reason why that pod was not
    /// created.
    fn diagnose_address(&self) -> Option<Diagnosis> {
        match &self.resolution {
            Resolution::WrongAddress(diagnosis) => Some(diagnosis.clone()),
            Resolution::NoPod(diagnosis) => {
                self.diagnose_master_workload().or(Some(diagnosis.clone()))
            }
            Resolution::Master(..) | Resolution::External | Resolution::Unknown => None,
        }
    }

    /// Finds why the workload that should create the master's pod has not.
    fn diagnose_master_workload(&self) -> Option<Diagnosis> {
        let workloads = self.snapshot.list_workloads();
        workloads
            .filter(|workload| self.is_master_workload(workload))
            .find_map(|workload| diagnose_workload_missing_pods(self.snapshot, workload))
            .or_else(|| diagnose_owner_missing_pods(self.snapshot, self.owner?))
    }

    /// Whether the master's address would resolve to a pod of `workload`.
    fn is_master_workload(&self, workload: &Workload) -> bool {
        match &self.address {
            Some(Address::Pod { host, .. }) => {
                host.rsplit_once('-').map(|(name, _)| name) == Some(workload.name())
            }
            Some(Address::Service { name, .. }) => {
                let labels = workload.spec.template.metadata.labels.as_ref();
                let service = self.snapshot.find_service(name);
                service
                    .zip(labels)
                    .is_some_and(|(service, labels)| service.selects(labels))
            }
            _ => false,
        }
    }

    /// Reports a master that has ended while a worker still waits, or the reason why it is not
    /// replaced.
    fn diagnose_terminated_master(&self) -> Option<Diagnosis> {
        let master = self
            .master
            .filter(|pod| pod.has_ended() && !pod.is_deleting() && self.has_blocked_waiter())?;
        let replacement = self.diagnose_master_workload();
        replacement.or_else(|| Some(diagnose_finished_master(master, &describe_master(master))))
    }

    /// Finds why a workload of the group's owner has too few pods.
    pub fn diagnose_missing_ranks(&self) -> Option<Diagnosis> {
        self.snapshot
            .list_owned_workloads(&self.owner?.uid)
            // A role may be empty on purpose.
            .filter(|workload| workload.spec.replicas != Some(0))
            .find_map(|workload| diagnose_workload_missing_pods(self.snapshot, workload))
    }

    /// When the master's first app container started, or else its waiter.
    pub fn get_master_start_time(&self) -> Option<Timestamp> {
        let master = self.master?;
        let app_statuses = master.status.container_statuses.iter();
        let started = app_statuses
            .filter_map(ContainerStatus::running_since)
            .min();
        started.or_else(|| {
            self.snapshot
                .find_waiter(master.name())?
                .get_wait_start_time()
        })
    }

    /// For a waiter that has stalled or failed although no other check found a fault.
    pub fn diagnose_stalled_waiter(&self) -> Option<Diagnosis> {
        let (waiter, since) = self.find_longest_waiter()?;
        let since = since.max(self.get_master_start_time().unwrap_or(since));
        if waiter.pod.is_live() && !self.snapshot.is_stalled_since(since) {
            return None;
        }
        let name = waiter.pod.name();
        let mut warnings = waiter.state.record.warnings.iter();
        if !matches!(self.resolution, Resolution::External)
            && let Some(warning) = warnings.find(|warning| warning.code.can_block_waiter())
        {
            let message = format!("{name} is still blocked at its waiter, and admission warned");
            let remedy = "Correct that, and create the job again.";
            return Some(
                Diagnosis::new(Cause::InjectionWarning, message, remedy).with_warning(warning),
            );
        }
        let log = LogSource::new(waiter.pod, &waiter.args.container);
        let diagnosis = match (self.master, &self.target, self.get_target_port()) {
            (Some(_), ..) if waiter.args.barrier_port.is_some() => Diagnosis::new(
                Cause::Unexplained,
                format!("{name} waits at the barrier, and no pod that exists shows a fault"),
                format!("Read {log}, which names the missing ranks."),
            ),
            (Some(master), _, Some(port)) if waiter.args.probes => Diagnosis::new(
                Cause::PortClosed,
                format!(
                    "{} runs, but {name} can't connect to its port {port}",
                    describe_master(master)
                ),
                format!(
                    "If {log} says refused, make the master listen on that port, on all \
                     addresses. If it says connect-timeout, look for a firewall."
                ),
            ),
            (_, Some(target), _) if matches!(self.resolution, Resolution::External) => {
                Diagnosis::new(
                    Cause::MasterElsewhere,
                    format!(
                        "{name} waits for {}, which resolves to no pod of the namespace {}",
                        target.host, self.snapshot.namespace
                    ),
                    format!("Check the address, and the master where it runs. Read {log}."),
                )
            }
            _ => Diagnosis::new(
                Cause::Unexplained,
                format!("{name} is still blocked at its waiter, and no object shows why"),
                format!("Read {log}."),
            ),
        };
        let end = waiter
            .get_container_status()
            .and_then(ContainerStatus::get_last_termination);
        Some(diagnosis.with_detail(end.and_then(|end| end.message.as_deref()).unwrap_or("")))
    }

    /// Reports `Starting` if any waiter is running.
    pub fn diagnose_recent_wait(&self) -> Option<Diagnosis> {
        self.find_longest_waiter()?;
        Some(Diagnosis::starting(
            "the waiter has just started".to_owned(),
        ))
    }
}

/// Changes `Gated` to `Queued` if the only gate is ours, which is one way in which a worker waits.
fn reclassify_own_gate(worker: &Pod, mut diagnosis: Diagnosis) -> Diagnosis {
    let gates = &worker.spec.scheduling_gates;
    if diagnosis.cause == Cause::Gated && gates.iter().all(|gate| gate.name == GATE) {
        diagnosis.cause = Cause::Queued;
    }
    diagnosis
}
