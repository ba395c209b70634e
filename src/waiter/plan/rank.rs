//! Determines this process's rank, the world size, and whether this process is the master.
//!
//! The rank and the size come from `--rank` and `--world-size`, else from variables such as `RANK`,
//! else from the task of `srun` or `mpirun`, else from an index such as `JOB_COMPLETION_INDEX`.
//! Rank 0 from a task or an index does not by itself make this process the master, because the
//! target may be another service, such as a database.

use std::fs;
use std::net::UdpSocket;

use super::targets::TargetList;
use crate::common::args::{Args, Role};
use crate::common::launcher::LauncherArgs;
use crate::common::target::Host;
use crate::common::topology::{Task, is_first_task_on_later_node, is_multi_node_batch_script};
use crate::waiter::wait::spec::MasterTarget;

/// How the variables of Slurm, Open MPI, an Indexed Job and JAX are used.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TaskPolicy {
    /// Ignore the task. An index is the rank, if another source gives the world size.
    IndexOnly,
    /// Use the task's rank and size too, but wait for the target even at rank 0.
    RankAndSize,
    /// The target is known to be rank 0, so that rank does not wait for it.
    RankZeroIsMaster,
}

pub struct RankInfo {
    pub rank: Option<u32>,
    pub world_size: Option<u32>,
    /// Set if both `rank` and `world_size` are this task's.
    pub task: Option<Task>,
    /// The target is rank 0 in the numbering of `rank`.
    is_rank_trusted: bool,
}

impl RankInfo {
    pub fn from_args(args: &Args, targets: &TargetList) -> Result<Self, String> {
        let policy = select_task_policy(args, targets);
        let rank = args.rank.or_else(|| args.environment.find_rank());
        let world_size = args
            .world_size
            .or_else(|| args.environment.find_world_size());
        // If both come from variables, one may count processes and the other pods.
        if let (Some(rank), Some(size)) = (rank, world_size)
            && rank >= size
            && (args.rank.is_some() || args.world_size.is_some())
        {
            args.warn_if_lenient(format!(
                "rank {rank} is not below world-size {size}; ranks start at 0, and both count pods"
            ))?;
        }
        let mut info = Self {
            rank,
            world_size,
            task: None,
            is_rank_trusted: rank.is_some() || policy == TaskPolicy::RankZeroIsMaster,
        };
        if policy != TaskPolicy::IndexOnly
            && let Some(task) = Task::from_environment(&args.environment)
        {
            info.apply_task(args, task)?;
        }
        // A rank with no world size would make a single torchrun wait for peers.
        if let (None, Some(size)) = (info.rank, info.world_size) {
            info.rank = args.environment.find_index().filter(|index| *index < size);
        }
        Ok(info)
    }

    /// Fills in from `task` what the options and the other variables have not set.
    fn apply_task(&mut self, args: &Args, task: Task) -> Result<(), String> {
        let task_count = (!args.environment.is_elastic()).then_some(task.size);
        if self.rank == Some(0) && args.rank.is_none() && task.rank > 0 {
            // A batch script has exported its own `$SLURM_PROCID`, so every task would be the master.
            tracing::warn!("a variable gives task {} the rank 0; unset it", task.rank);
            self.rank = Some(task.rank);
        }
        if self.world_size.is_some_and(|size| size < task.size) && args.world_size.is_none() {
            tracing::warn!("a variable gives a size below the {} tasks", task.size);
        }
        if self.rank.is_some() {
            self.world_size = self.world_size.or(task_count);
            return Ok(());
        }
        // A batch script often exports a `WORLD_SIZE` that counts all of torchrun's processes.
        self.world_size = args.world_size.or(task_count);
        match self.world_size {
            Some(size) if size < task.size => args.warn_if_lenient(format!(
                "world-size {size} is below the {} tasks that were started; leave it out",
                task.size
            ))?,
            Some(size) if task.rank < size => {
                self.rank = Some(task.rank);
                self.task = (size == task.size).then_some(task);
            }
            _ => {}
        }
        Ok(())
    }

    /// Returns the rank, if it determines whether this process is the master.
    pub fn get_trusted_rank(&self) -> Option<u32> {
        self.rank.filter(|_| self.is_rank_trusted)
    }
}

fn select_task_policy(args: &Args, targets: &TargetList) -> TaskPolicy {
    if is_master_first_slurm_node(args, targets) || args.get_barrier_option().is_some() {
        return TaskPolicy::RankZeroIsMaster;
    }
    let Some(master) = &targets.master else {
        return TaskPolicy::IndexOnly;
    };
    // A launcher gets the target as its master, and with no rank it would train alone.
    let has_peers = Task::from_environment(&args.environment).is_some_and(|task| task.size > 1);
    let needs_rank = has_peers
        && LauncherArgs::parse(args.get_utf8_command().iter().map(String::as_str)).has_launcher();
    if needs_rank && is_local_address(&master.target.host) {
        return TaskPolicy::RankZeroIsMaster;
    }
    if needs_rank || !targets.is_master_explicit {
        return TaskPolicy::RankAndSize;
    }
    if has_peers && args.environment.find_rank().is_none() && !args.is_explicit("rank") {
        tracing::warn!(
            "this task gets no rank, as the target may be no part of the job; \
             if it is the master, leave it out, or pass --rank and --world-size"
        );
    }
    TaskPolicy::IndexOnly
}

/// Compares names without their domains.
fn is_master_first_slurm_node(args: &Args, targets: &TargetList) -> bool {
    let (Some(master), Ok(Some(node))) = (&targets.master, args.environment.find_slurm_master())
    else {
        return false;
    };
    match (&master.target.host, &node.host) {
        (Host::Name(master), Host::Name(node)) => master
            .first_label()
            .eq_ignore_ascii_case(node.first_label()),
        (master, node) => master == node,
    }
}

/// Whether `host` is an address of this machine, other than loopback.
fn is_local_address(host: &Host) -> bool {
    matches!(host, Host::Ip(ip) if !ip.is_loopback() && UdpSocket::bind((*ip, 0)).is_ok())
}

/// Decides whether the master is this process, which then does not wait for itself.
pub fn locate_master(
    args: &Args,
    targets: &TargetList,
    rank_info: &RankInfo,
) -> Result<MasterTarget, String> {
    let Some(master) = targets.master.clone() else {
        return Ok(MasterTarget::Unknown);
    };
    let inputs = RoleInputs {
        role: args.role,
        explicit_rank: args.rank,
        is_tensorflow_master: args.environment.is_tensorflow_master(),
        trusted_rank: rank_info.get_trusted_rank(),
        master_host: &master.target.host,
        hostname: &fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default(),
    };
    let Some(because) = inputs.find_master_reason() else {
        return Ok(MasterTarget::Remote(master));
    };
    if is_master_first_slurm_node(args, targets) {
        validate_slurm_master(args, targets, rank_info)?;
    }
    Ok(MasterTarget::ThisProcess {
        because,
        own: master,
    })
}

/// Fails for a master that the Slurm job's other tasks would never join.
fn validate_slurm_master(
    args: &Args,
    targets: &TargetList,
    rank_info: &RankInfo,
) -> Result<(), String> {
    let only_starts_command = targets.others.is_empty() && !args.command.is_empty();
    let error = match &rank_info.task {
        Some(task) if is_first_task_on_later_node(&args.environment, task) => {
            "task 0 is not on Slurm's first node; set MASTER_ADDR to the node that it is on"
        }
        None if rank_info.rank.is_none()
            && only_starts_command
            && is_multi_node_batch_script(&args.environment) =>
        {
            "Slurm runs a job's script on its first node only; put srun before wait-for-master"
        }
        _ => return Ok(()),
    };
    args.warn_if_lenient(error.into())
}

struct RoleInputs<'a> {
    role: Role,
    /// From `--rank`.
    explicit_rank: Option<u32>,
    is_tensorflow_master: bool,
    trusted_rank: Option<u32>,
    master_host: &'a Host,
    hostname: &'a str,
}

impl RoleInputs<'_> {
    /// Returns why this process is the master, or `None` if it is a worker. Options take
    /// precedence over variables, and variables over the host name.
    fn find_master_reason(&self) -> Option<&'static str> {
        if self.role != Role::Auto {
            return (self.role == Role::Master).then_some("its role is master");
        }
        if self.explicit_rank.is_none() && self.is_tensorflow_master {
            return Some("TF_CONFIG says so");
        }
        if let Some(rank) = self.explicit_rank.or(self.trusted_rank) {
            return (rank == 0).then_some("its rank is 0");
        }
        let short_hostname = self.hostname.trim().split('.').next()?;
        matches!(self.master_host, Host::Name(name) if name.first_label().eq_ignore_ascii_case(short_hostname))
            .then_some("it has no rank, and the target starts with this host's name")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Role::{Auto, Master, Worker};

    #[test]
    fn options_precede_variables_and_variables_precede_the_hostname() {
        for case in [
            // --role, --rank, TF_CONFIG's chief, RANK, target, why it is the master
            (Master, Some(1), false, Some(1), "other", Some("role")),
            (Worker, Some(0), true, Some(0), "own", None),
            (Auto, Some(0), false, Some(1), "other", Some("rank is 0")),
            (Auto, Some(1), true, Some(0), "own", None),
            (Auto, None, true, Some(1), "other", Some("TF_CONFIG")),
            (Auto, None, false, Some(0), "other", Some("rank is 0")),
            (Auto, None, false, Some(1), "own.job", None),
            (Auto, None, false, None, "OWN.job", Some("host's name")),
            (Auto, None, false, None, "own-0.job", None),
            (Auto, None, false, None, "job.own", None),
            (Auto, None, false, None, "127.0.0.1", None),
        ] {
            let (role, explicit_rank, is_tensorflow_master, trusted_rank, master, expected) = case;
            let inputs = RoleInputs {
                role,
                explicit_rank,
                is_tensorflow_master,
                trusted_rank,
                master_host: &master.parse().unwrap(),
                hostname: "own.lab\n",
            };
            match (inputs.find_master_reason(), expected) {
                (Some(reason), Some(expected)) if reason.contains(expected) => {}
                (None, None) => {}
                (reason, _) => panic!("{case:?} gave {reason:?}"),
            }
        }
    }
}
