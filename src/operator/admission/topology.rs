//! Determines a pod's rank, its job's size and the framework whose variables it gets.
//!
//! Reads the trainer's own variables, the workload, and the Service behind the master's address.

use super::member::Member;
use crate::common::framework::Framework;
use crate::common::scalar::{parse_count, parse_index};
use crate::common::target::Host;
use crate::common::topology::{RANK_VARIABLES, SIZE_VARIABLES};
use crate::operator::api::warning::{Warning, WarningCode};
use crate::operator::k8s::objects::Service;
use crate::operator::workloads::kubernetes::selects_first_pod;
use crate::operator::workloads::variables::{self, Operand, read_first_operand};

pub struct Topology {
    pub rank: Option<Operand<u32>>,
    /// The number of pods. `None` for an elastic job.
    pub size: Option<Operand<u32>>,
    /// The number of pods if it is known at admission, even for an elastic job.
    pub pod_count: Option<u32>,
    /// The job's pods may join and leave, so the workload gives them no rank or size.
    pub is_elastic: bool,
    /// The workload's indexes are ranks. In a plain Job or StatefulSet, that holds only if the first
    /// pod is the master.
    pub is_workload_ranked: bool,
    pub framework: Framework,
    /// The trainer's rank and size variables whose values are not numbers.
    pub invalid_variables: Vec<&'static str>,
}

impl Topology {
    /// `service` is the Service that publishes the master's address, if it was read and exists.
    pub fn find(member: &Member<'_>, service: Option<&Service>) -> Self {
        let (trainer, workload) = (&member.trainer, &member.job.workload);
        let container = trainer.container;
        let is_elastic = variables::is_elastic(container);
        let is_workload_ranked = !workload.is_plain || is_first_pod_master(member, service);
        let from_workload = |number: Option<u32>| {
            let number = number.filter(|_| is_workload_ranked && !is_elastic);
            number.map(Operand::Known)
        };
        let may_be_number = |name: &&str| {
            let value = trainer.env.get(name);
            value.is_none_or(|value| parse_index(value).is_ok())
        };

        let rank_variables = RANK_VARIABLES.into_iter().filter(may_be_number);
        let rank = read_first_operand(container, rank_variables, parse_index)
            .or_else(|| from_workload(workload.rank));

        // The workload's size takes precedence, as `WORLD_SIZE` may count processes.
        let may_count_gpus =
            |name: &str| name == "WORLD_SIZE" && workload.is_plain && container.count_gpus() > 1;
        let size_variables = SIZE_VARIABLES
            .into_iter()
            .filter(|name| may_be_number(name) && !may_count_gpus(name));
        let size = from_workload(workload.size)
            .or_else(|| read_first_operand(container, size_variables, parse_count))
            .filter(|_| !is_elastic);

        // The waiter recognizes an elastic job by the range in `PET_NNODES`, so that one is valid.
        let invalid_variables = RANK_VARIABLES
            .into_iter()
            .chain(SIZE_VARIABLES)
            .filter(|name| !(may_be_number(name) || (is_elastic && *name == "PET_NNODES")));
        Self {
            pod_count: match size {
                Some(Operand::Known(size)) => Some(size),
                _ => workload.size.filter(|_| is_workload_ranked),
            },
            rank,
            size,
            is_elastic,
            is_workload_ranked,
            framework: match member.job.settings.framework {
                Some(framework) => framework,
                None if workload.is_plain => Framework::Pytorch,
                None => Framework::None,
            },
            invalid_variables: invalid_variables.collect(),
        }
    }

    pub fn has_rank_and_size(&self) -> bool {
        self.rank.is_some() && self.size.is_some()
    }

    /// Returns a warning if the framework needs a rank or size that is unknown.
    pub fn check_rank_and_size(&self) -> Option<Warning> {
        if self.has_rank_and_size() || self.is_elastic || self.framework == Framework::None {
            return None;
        }
        let (code, cause) = if self.is_workload_ranked {
            (WarningCode::NoRankOrSize, "")
        } else {
            let cause =
                ", as the master is not known to be the workload's first pod, which waits too";
            (WarningCode::MasterUnidentified, cause)
        };
        Some(code.with_message(format!(
            "no rank or size is set{cause}; set RANK and WORLD_SIZE, or the framework none"
        )))
    }
}

/// Whether the master's address names the workload's first pod, or a `service` that selects only it.
fn is_first_pod_master(member: &Member<'_>, service: Option<&Service>) -> bool {
    let workload = &member.job.workload;
    let Some(Host::Name(first_pod)) = &workload.master else {
        return false;
    };
    let service = service.filter(|_| member.get_service_name().is_some());
    service.is_some_and(|service| selects_first_pod(service, member.pod, workload))
        || member.address_matches_host(first_pod.first_label())
}
