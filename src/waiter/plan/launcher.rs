//! Applies [`crate::common::launcher`]'s adjustments to the env file's variables and to COMMAND.
//!
//! Reads COMMAND, the environment, and the accelerator devices in `/dev`.

use std::ffi::OsString;
use std::path::Path;

use super::rank::RankInfo;
use crate::common::args::Args;
use crate::common::launcher::{Trainer, compute_adjustments};
use crate::common::topology::Environment;
use crate::waiter::output::trainer_env::TrainerEnv;
use crate::waiter::wait::spec::MasterTarget;

/// NVIDIA, AMD, WSL, Gaudi, Ascend and Trainium.
const ACCELERATOR_DEVICES: [&str; 6] = [
    "/dev/nvidiactl",
    "/dev/kfd",
    "/dev/dxg",
    "/dev/accel",
    "/dev/davinci_manager",
    "/dev/neuron0",
];
const MAX_GPUS: u32 = 32;

/// Adds to and removes from `trainer_env` what COMMAND's launcher requires. Returns the new
/// COMMAND, if that needs more flags.
pub fn apply_adjustments(
    args: &Args,
    master: &MasterTarget,
    rank_info: &RankInfo,
    trainer_env: &mut TrainerEnv,
) -> Option<Vec<OsString>> {
    let get_own_variable = |name: &str| args.environment.get(name).map(str::to_owned);
    let adjustments = compute_adjustments(&Trainer {
        framework: args.framework,
        command: &args.get_utf8_command(),
        get_own_variable: &get_own_variable,
        get_variable: &|name| trainer_env.get_value(name).map(str::to_owned),
        pod_count: rank_info.world_size,
        // Only a rank guarantees that exactly one process of the job gets `true`.
        is_master: match (master, rank_info.get_trusted_rank()) {
            (MasterTarget::ThisProcess { .. }, Some(0)) => Some(true),
            (MasterTarget::Remote(_), Some(1..)) => Some(false),
            _ => None,
        },
        gpu_count: count_gpus(&args.environment),
        shares_ports: false,
        // A user who puts the waiter in front of a command expects the waiter's variables.
        has_own_topology: false,
        has_only_our_address: args.command.is_empty(),
    });
    if let Some(warning) = &adjustments.warning {
        tracing::warn!("{warning}");
    }
    trainer_env.remove(|name| adjustments.withheld.contains(&name));
    // A single task gets no `LOCAL_RANK`, as Lightning would then start no worker processes.
    let task = rank_info
        .task
        .as_ref()
        .filter(|task| task.size > 1 && args.framework.is_pytorch());
    let local_rank = task.and_then(|task| Some(("LOCAL_RANK", task.local_rank?.to_string())));
    for (name, value) in local_rank.into_iter().chain(adjustments.variables) {
        if get_own_variable(name).is_none() {
            trainer_env.add(name, value);
        }
    }
    Some(
        adjustments
            .command?
            .into_iter()
            .map(OsString::from)
            .collect(),
    )
}

/// Returns `None` if there are accelerators that can't be counted.
fn count_gpus(environment: &Environment) -> Option<u32> {
    let mut devices = ACCELERATOR_DEVICES.iter();
    if !devices.any(|path| Path::new(path).exists()) {
        return Some(0);
    }
    let count = match environment.get("CUDA_VISIBLE_DEVICES") {
        Some("-1") => return Some(0),
        Some(list) => list.split(',').count(),
        None => (0..MAX_GPUS)
            .filter(|index| Path::new(&format!("/dev/nvidia{index}")).exists())
            .count(),
    };
    (count > 0).then_some(count as u32)
}
