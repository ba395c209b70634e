//! Adds flags to `accelerate launch`, which reads flags and a config file but no variable.
//!
//! The config file is the user's, and is not changed. What accelerate starts does read variables:
//!
//! | the pod has | accelerate starts | which joins the group by |
//! |---|---|---|
//! | several GPUs | torchrun | the `PET_` variables |
//! | one GPU | the script | `RANK` and `WORLD_SIZE`, if there is a `LOCAL_RANK` |
//! | none | the script, told not to use the CPU | nothing, so this takes flags |

use super::args::{InsertionPoint, Launch, Launcher, LauncherArgs};
use super::trainer::{Adjustments, Trainer};

/// With one of these flags, the user has chosen a distributed type other than DeepSpeed.
const NON_DEEPSPEED_FLAGS: [&str; 5] = ["cpu", "multi-gpu", "tpu", "use-fsdp", "use-megatron-lm"];

/// Adds accelerate's variables, and inserts flags after each `accelerate launch`.
pub fn add_adjustments(
    trainer: &Trainer<'_>,
    args: &LauncherArgs<'_>,
    adjustments: &mut Adjustments,
) {
    if (trainer.get_variable)("PET_NODE_RANK").is_none() || trainer.pod_count == Some(1) {
        return;
    }
    adjustments.variables.push(("LOCAL_RANK", "0".into()));
    let launches = args.iter_launches(Launcher::Accelerate);
    let launches = Vec::from_iter(launches.filter(|launch| launch.insertion_point.is_some()));
    if launches.iter().any(|launch| trains_on_cpu(trainer, launch)) {
        adjustments
            .variables
            .push(("ACCELERATE_USE_CPU", "true".into()));
    }
    // Our flags precede the user's, which therefore win. The last launch is edited first, so that
    // the earlier insertion points stay valid.
    for launch in launches.iter().rev() {
        let command = adjustments
            .command
            .get_or_insert_with(|| trainer.command.to_vec());
        let flags = build_flags(trainer, launch);
        match launch.insertion_point {
            Some(InsertionPoint::Script { argument, offset }) => {
                command[argument].insert_str(offset, &format!(" {}", flags.join(" ")));
            }
            Some(InsertionPoint::Argument(index)) => drop(command.splice(index..index, flags)),
            None => {}
        }
    }
}

/// Whether the user's flags select the CPU, GPUs or a distributed type.
pub fn selects_hardware(launch: &Launch<'_>) -> bool {
    launch.has_any_flag(&NON_DEEPSPEED_FLAGS) || launch.has_any_flag(&["gpu-ids", "use-deepspeed"])
}

fn trains_on_cpu(trainer: &Trainer<'_>, launch: &Launch<'_>) -> bool {
    trainer.gpu_count == Some(0) && !selects_hardware(launch)
}

/// Returns the flags that tell `launch` its rank, its master and the number of machines.
fn build_flags(trainer: &Trainer<'_>, launch: &Launch<'_>) -> Vec<String> {
    let build_flag = |name: &str, variable: &str| {
        let value = (trainer.get_variable)(variable)?;
        Some(match launch.insertion_point {
            Some(InsertionPoint::Argument(_)) => format!("--{name}={value}"),
            // A value must never become part of a script. The `PET_` form may be withheld.
            _ => format!("--{name}=${}", variable.trim_start_matches("PET_")),
        })
    };
    // These override a config file, which is the same in every pod.
    let mut flags = vec![
        build_flag("machine_rank", "PET_NODE_RANK"),
        build_flag("main_process_ip", "PET_MASTER_ADDR"),
        build_flag("main_process_port", "PET_MASTER_PORT"),
    ];
    let machines = build_flag("num_machines", "PET_NNODES");
    let is_on_cpu = trains_on_cpu(trainer, launch);
    match (launch.get_flag("num-processes"), is_on_cpu) {
        (Some("1"), true) => flags.push(Some("--cpu".into())),
        // On one machine, accelerate runs alone if the master's port is in use.
        (None, false) if trainer.shares_ports => {
            if let Some((pods, gpus @ 1..)) = trainer.pod_count.zip(trainer.gpu_count) {
                let processes = u64::from(pods) * u64::from(gpus);
                flags.extend([machines, Some(format!("--num_processes={processes}"))]);
            }
        }
        (Some("1") | None, false) => {}
        // `--num_processes` counts the processes of all machines.
        (Some(_), false) => flags.push(machines),
        // `--multi_gpu` only selects torchrun. `--cpu` would skip the default config.
        (_, true) => flags.extend([
            Some("--multi_gpu".into()),
            machines,
            build_flag("num_processes", "PET_NNODES"),
        ]),
    }
    // The default is pdsh, under which each pod trains alone. A config file may select DeepSpeed too.
    if launch.has_any_flag(&["use-deepspeed"])
        || !(is_on_cpu || launch.has_any_flag(&NON_DEEPSPEED_FLAGS))
    {
        flags.push(Some("--deepspeed_multinode_launcher=standard".into()));
    }
    flags.into_iter().flatten().collect()
}
