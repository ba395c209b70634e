//! Builds the [`Plan`] for one run from the options and the environment.
//!
//! It decides what to wait for (`targets`), this process's rank and whether it is the master
//! (`rank`), and which variables COMMAND's launcher needs (`launcher`). Every usage error is
//! reported here, before the wait starts.

mod launcher;
mod rank;
mod targets;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::barrier::protocol::{BarrierSettings, MAX_RANKS};
use super::output::file::Destination;
use super::output::trainer_env::{ATTEMPT_VARIABLE, TrainerEnv, VariableSources};
use super::output::{Outputs, RetainedFiles};
use super::process::UserCommand;
use super::supervisor::restart_policy::{RestartOptions, RestartPolicy};
use super::wait::settings::WaitSettings;
use super::wait::spec::{MasterTarget, Targets};
use crate::common::args::{Args, DEFAULT_BARRIER_PORT, Mode, parse_job_id};
use crate::common::topology::{Task, get_slurm_job_id};
use rank::RankInfo;
use targets::TargetList;

/// What follows a successful wait.
pub enum PostWaitAction {
    Exit,
    Exec(UserCommand),
    Watch,
}

pub struct Plan {
    pub targets: Targets,
    pub timeout: Option<Duration>,
    pub wait: WaitSettings,
    pub master_file: Option<PathBuf>,
    /// The operator has added this waiter to its pod.
    pub is_injected: bool,
    /// Set for a master whose trainer resolves its own name through DNS.
    pub awaits_own_name: bool,
    pub barrier: Option<BarrierSettings>,
    pub outputs: Outputs,
    pub post_wait_action: PostWaitAction,
    pub restarts: Option<RestartOptions>,
}

impl Plan {
    pub fn from_args(args: &Args) -> Result<Self, String> {
        args.validate()?;
        let mut targets = TargetList::from_args(args)?;
        for error in args.environment.list_invalid_variables() {
            tracing::warn!("ignoring the {error}");
        }
        let rank_info = RankInfo::from_args(args, &targets)?;
        if let (Some(master), Some(task)) = (&mut targets.master, &rank_info.task)
            && !args.environment.has_master_port()
        {
            master.target.port = master.target.port.or(task.derive_master_port());
        }
        let mut outputs = build_outputs(args, &targets, &rank_info)?;
        let master = rank::locate_master(args, &targets, &rank_info)?;
        let barrier = build_barrier_settings(args, &master, &rank_info)?;
        let adjusted_command =
            launcher::apply_adjustments(args, &master, &rank_info, &mut outputs.trainer_env);
        Ok(Self {
            targets: Targets {
                master,
                others: targets.others,
            },
            timeout: args.get_timeout(),
            wait: WaitSettings::from_args(args)?,
            master_file: args.master_file.clone(),
            is_injected: args.mode.is_some(),
            awaits_own_name: args.await_own_name,
            restarts: build_restart_options(args, barrier.as_ref()),
            barrier,
            outputs,
            post_wait_action: select_post_wait_action(args, adjusted_command),
        })
    }

    /// Logs what this run will wait for. With `has_passed_barrier`, an earlier run of this
    /// container has passed the barrier, and this one skips it.
    pub fn log_summary(&self, has_passed_barrier: bool) {
        if has_passed_barrier && self.barrier.is_some() {
            tracing::info!("skipping the barrier, as it opened before this restart");
        }
        let master = match &self.targets.master {
            MasterTarget::Remote(master) => Some(master),
            MasterTarget::ThisProcess { because, .. } => {
                tracing::info!(
                    because,
                    "this is the master, which does not wait for itself"
                );
                None
            }
            MasterTarget::Unknown if self.targets.others.is_empty() => {
                tracing::warn!("not waiting, as the master is unknown");
                None
            }
            MasterTarget::Unknown => None,
        };
        let timeout = match self.timeout {
            Some(timeout) => humantime::format_duration(timeout).to_string(),
            None => "none".to_owned(),
        };
        let mut targets = master.into_iter().chain(&self.targets.others);
        let first_target = targets.next();
        let other_count = targets.count();
        let until = match self.barrier {
            Some(_) if !has_passed_barrier => Some("barrier"),
            _ => first_target.map(|target| target.check.name()),
        };
        if until.is_some() {
            tracing::info!(
                target = first_target.map(tracing::field::display),
                until,
                others = (other_count > 0).then_some(other_count),
                timeout,
                "waiting"
            );
        }
        let provides_variables = self.outputs.env_file.is_some()
            || matches!(&self.post_wait_action, PostWaitAction::Exec(command) if command.exports_variables);
        if provides_variables
            && let Some(warning) = self.outputs.trainer_env.describe_missing_variable()
        {
            tracing::warn!("{warning}");
        }
    }
}

/// Returns the path of the env file that `--check` waits for. A startup probe shares its
/// container's variables, so only the options that it uses are validated.
pub fn get_check_path(args: &Args) -> Result<PathBuf, String> {
    for name in ["env-file", "timeout", "log-format", "quiet", "verbose"] {
        args.validate_option(name)?;
    }
    match build_destination(args, "env-file", &args.env_file)? {
        Some(Destination::File(path)) => Ok(path),
        _ => Err("--check needs --env-file with the path of a file".into()),
    }
}

fn build_destination(
    args: &Args,
    option_name: &str,
    path: &Option<PathBuf>,
) -> Result<Option<Destination>, String> {
    let destination = path.clone().map(Destination::new).transpose();
    destination.map_err(|problem| args.format_error(option_name, &problem))
}

fn build_outputs(
    args: &Args,
    targets: &TargetList,
    rank_info: &RankInfo,
) -> Result<Outputs, String> {
    let master = targets.master.as_ref().map(|master| &master.target);
    let sources = VariableSources {
        master,
        is_master_explicit: targets.is_master_explicit,
        rank: rank_info.rank,
        is_rank_explicit: args.rank.is_some(),
        size: rank_info.world_size,
        is_size_explicit: args.world_size.is_some(),
        environment: &args.environment,
    };
    // The hostfile lists a master from the variables only if no other target is given.
    let hostfile_master =
        master.filter(|_| targets.is_master_explicit || targets.others.is_empty());
    let first_attempt = args.environment.get(ATTEMPT_VARIABLE);
    Ok(Outputs {
        trainer_env: TrainerEnv::new(&sources, args.framework),
        env_file: build_destination(args, "env-file", &args.env_file)?,
        env_format: args.env_format,
        hostfile: build_destination(args, "hostfile", &args.hostfile)?,
        slots: args.slots,
        retained_files: select_retained_files(args),
        master_name: hostfile_master.map(|master| master.host.to_resolvable_string()),
        ranks_are_tasks: rank_info.task.is_some(),
        own_addresses: args.own_addresses.clone(),
        first_attempt: first_attempt
            .and_then(|text| text.parse().ok())
            .unwrap_or(0),
    })
}

/// A restarted container must not rejoin the barrier, because its peers will not. A retained file
/// shows that an earlier run has passed it.
fn select_retained_files(args: &Args) -> RetainedFiles {
    let is_wrapped = match args.mode {
        Some(mode) => mode == Mode::Wrapped,
        // The manual recommends this combination for wrapping a command without the operator.
        None => !args.command.is_empty() && args.lenient && !args.export,
    };
    if args.watch {
        RetainedFiles::Both
    } else if is_wrapped && args.barrier && args.max_restarts.is_none() {
        RetainedFiles::Hostfile
    } else {
        RetainedFiles::None
    }
}

/// Returns `None` if no option enables the barrier.
fn build_barrier_settings(
    args: &Args,
    master: &MasterTarget,
    rank_info: &RankInfo,
) -> Result<Option<BarrierSettings>, String> {
    let Some(option_name) = args.get_barrier_option() else {
        return Ok(None);
    };
    let (rank, world_size) = get_barrier_position(master, rank_info)
        .map_err(|problem| args.format_error(option_name, &problem))?;
    let task = rank_info.task.as_ref();
    let get_default_job_id = || {
        // Ranks that the user has numbered may be in several steps of one Slurm job.
        let run_id = task.and_then(|task| task.run_id.clone());
        parse_job_id(&run_id.or_else(|| get_slurm_job_id(&args.environment))?).ok()
    };
    let port = args
        .barrier_port
        .or(task.and_then(Task::derive_barrier_port));
    Ok(Some(BarrierSettings {
        rank,
        world_size,
        job_id: args
            .job_id
            .clone()
            .or_else(get_default_job_id)
            .unwrap_or_default(),
        port: port.unwrap_or(DEFAULT_BARRIER_PORT),
        slots: args.slots,
        needs_hosts: args.hostfile.is_some(),
        success_policy: args.success_policy.clone().unwrap_or_default(),
        allows_late_join: args.lenient,
    }))
}

/// Returns the rank and the world size with which this process joins the barrier.
fn get_barrier_position(master: &MasterTarget, rank_info: &RankInfo) -> Result<(u32, u32), String> {
    let rank = match master {
        MasterTarget::ThisProcess { .. } => rank_info.rank.or(Some(0)),
        MasterTarget::Remote(_) => rank_info.rank,
        MasterTarget::Unknown => return Err("the master is unknown".into()),
    };
    let size = rank_info
        .world_size
        .ok_or("the number of ranks is unknown; give --world-size")?;
    let rank = rank.ok_or("this process's rank is unknown; give --rank")?;
    if size > MAX_RANKS {
        return Err(format!("{size} ranks, and the limit is {MAX_RANKS}"));
    }
    if rank >= size {
        return Err(format!(
            "rank {rank} is not below the size {size}; give --rank and --world-size, in pods"
        ));
    }
    Ok((rank, size))
}

fn build_restart_options(args: &Args, barrier: Option<&BarrierSettings>) -> Option<RestartOptions> {
    Some(RestartOptions {
        rank: barrier?.rank,
        policy: RestartPolicy {
            max_restarts: args.max_restarts?,
            fatal_exit_codes: args.fatal_exit_codes.clone().unwrap_or_default(),
        },
        stop_signal: args.stop_signal,
        stop_timeout: args.stop_timeout,
    })
}

/// With `--export=false`, COMMAND gets neither our variables nor the `adjusted_command`'s flags.
fn select_post_wait_action(args: &Args, adjusted_command: Option<Vec<OsString>>) -> PostWaitAction {
    let command = adjusted_command
        .as_ref()
        .filter(|_| args.export)
        .unwrap_or(&args.command);
    match command.split_first() {
        Some((program, arguments)) => PostWaitAction::Exec(UserCommand {
            program: program.clone(),
            arguments: arguments.to_vec(),
            exports_variables: args.export,
        }),
        None if args.watch => PostWaitAction::Watch,
        None => PostWaitAction::Exit,
    }
}
