//! Computes what torchrun, accelerate and deepspeed need, beyond a framework's fixed variables, to
//! train as one group.
//!
//! Reads the trainer's command as [`LauncherArgs`], and its variables. Returns [`Adjustments`]: the
//! variables to add or withhold, accelerate's flags, and a warning. Admission applies them to a
//! container, and the waiter to its COMMAND.

mod accelerate;
pub mod args;
#[cfg(test)]
mod tests;
pub mod tokens;
mod torchrun;
mod trainer;

use super::framework::Framework;
pub use args::LauncherArgs;
use args::{Launch, Launcher, get_file_name};
use tokens::Reference;
use torchrun::TorchrunOptions;
pub use trainer::{Adjustments, RDZV_ENDPOINT, Trainer, VariableLookup};

/// How many of the references in a command are looked up in the trainer's variables.
const MAX_REFERENCES: usize = 64;

pub fn compute_adjustments(trainer: &Trainer<'_>) -> Adjustments {
    let mut args = LauncherArgs::parse(trainer.command.iter().map(String::as_str));
    let values = find_referenced_values(trainer, &args);
    values.iter().for_each(|value| args.scan_value(value));
    let runs = TorchrunOptions::find_all(trainer, &args);

    let mut adjustments = Adjustments::default();
    if trainer.framework.is_pytorch() {
        torchrun::add_adjustments(trainer, &args, &runs, &mut adjustments);
    }
    if trainer.framework == Framework::Accelerate {
        accelerate::add_adjustments(trainer, &args, &mut adjustments);
    } else if trainer.framework.is_pytorch()
        // With several GPUs, `LOCAL_RANK` would stop Lightning from starting its worker processes.
        && trainer.gpu_count == Some(1)
        && !trainer.has_own_topology
        && (trainer.get_variable)("RANK").is_some()
    {
        adjustments.variables.push(("LOCAL_RANK", "0".into()));
    }
    if let Some(pod_count @ 2..) = trainer.pod_count
        && let Some(cause) = explain_isolation(trainer, &args, &runs, &adjustments)
    {
        adjustments.warning = Some(format!(
            "each of the {pod_count} pods may train alone: {cause}"
        ));
    }
    adjustments
}

/// Returns the values of the trainer's own variables that its command refers to.
fn find_referenced_values(trainer: &Trainer<'_>, args: &LauncherArgs<'_>) -> Vec<String> {
    let mut names = Vec::new();
    for reference in args
        .tokens
        .iter()
        .flat_map(|token| Reference::find_all(token))
    {
        if names.len() < MAX_REFERENCES && !names.contains(&reference.name) {
            names.push(reference.name);
        }
    }
    names
        .into_iter()
        .filter_map(trainer.get_own_variable)
        .collect()
}

/// Returns why the pods will not form one group, if that holds for every launch in the command.
fn explain_isolation(
    trainer: &Trainer<'_>,
    args: &LauncherArgs<'_>,
    runs: &[TorchrunOptions],
    adjustments: &Adjustments,
) -> Option<&'static str> {
    let get_variable =
        |name| (trainer.get_variable)(name).filter(|_| !adjustments.withheld.contains(&name));
    if args.launches.is_empty() {
        // A launcher in a script file would set `WORLD_SIZE` again for the program that it starts.
        let is_python = get_file_name(trainer.command.first()?).starts_with("python");
        let is_size_one = get_variable("WORLD_SIZE").is_some_and(|size| size == "1");
        return (is_python && is_size_one && trainer.framework.is_pytorch())
            .then_some("the container's own WORLD_SIZE is 1; leave that out");
    }
    let has_size = trainer.framework.is_pytorch() && get_variable("PET_NNODES").is_some();
    let mut runs = runs.iter();
    let explain_launch = |launch: &Launch<'_>| match launch.launcher {
        _ if !launch.is_literal() => None,
        Launcher::Torchrun => runs.next()?.explain_isolation(trainer, has_size),
        Launcher::DeepSpeed => (!launch.has_any_flag(&["hostfile", "H", "num-nodes", "include"]))
            .then_some(
                "deepspeed finds the others only in a hostfile; give --hostfile, or use torchrun",
            ),
        Launcher::Accelerate if trainer.framework == Framework::Accelerate => {
            (trainer.gpu_count.is_none() && !accelerate::selects_hardware(launch))
                .then_some("its GPUs can't be counted; give accelerate launch --multi_gpu or --cpu")
        }
        Launcher::Accelerate => match launch.get_flag("num-machines") {
            Some(count) => count == "1",
            None => !launch.has_any_flag(&["machine-rank", "config-file"]),
        }
        .then_some("nothing tells accelerate launch of the others; set the framework accelerate"),
    };
    let causes: Option<Vec<&str>> = args.launches.iter().map(explain_launch).collect();
    causes?.first().copied()
}
