//! The waiter's options, as one struct: [`Args`].
//!
//! Reads the command line, the `WFM_*` variables and the `--config` file, in that order of
//! precedence. The waiter runs on the result. The operator builds the same struct to validate
//! `extraArgs`, and to find out what the waiter in a pod waits for.
//!
//! To add an option, add a field. It is then also a variable and a config key.

mod sources;
mod values;

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, CommandFactory, Parser, ValueHint, value_parser};
use clap_complete::Shell;
use strum::VariantNames;
use tracing::level_filters::LevelFilter;

use super::config::read_config;
use super::framework::Framework;
use super::logging::LogFormat;
use super::resolv_conf::{self, parse_nameserver};
use super::scalar::{parse_bool, parse_count, parse_duration, parse_index};
use super::supervision::{NumberSet, SuccessPolicy, parse_exit_codes, parse_stop_signal};
use super::target::{Port, parse_port};
use super::topology::Environment;
pub use sources::{OVERRIDE_PREFIX, RawValue, VARIABLE_PREFIX, get_variable_name};
use sources::{RawOptions, Source, TARGETS};
pub use values::{
    EnvFormat, MAX_JOB_ID_BYTES, MAX_TARGETS, Mode, ParsedTarget, Role, WRAPPED_PREFIX,
    parse_job_id,
};
use values::{parse_ip, parse_nonzero_duration, parse_path};

pub const PROGRAM: &str = "wait-for-master";
/// Applies unless `--barrier-port` is set, or `srun` or `mpirun` has started the waiter.
pub const DEFAULT_BARRIER_PORT: Port = Port::new(29499).unwrap();

const WAITING: &str = "Waiting";
const BARRIER: &str = "Barrier and hostfile";
const RESTARTS: &str = "Restarts in place";
const NAMES: &str = "Names";
const ENV_FILE: &str = "Env file";
const LOGS: &str = "Config and logs";
/// The flags under this heading have no variable and no config key.
const OTHER_MODES: &str = "Other modes";

const AFTER_HELP: &str = "\
Each option outside \"Other modes\" is also a variable (--max-interval is WFM_MAX_INTERVAL, the
targets are WFM_TARGETS) and a key of --config. A flag overrides a variable, which overrides the
config.

Examples:
  Wait until a name resolves, for at most ten minutes:
    wait-for-master -t 10m mnist-0.mnist
  Wait until its port is open too, then exec the trainer:
    wait-for-master mnist-0.mnist:29500 --rank 1 --world-size 4 -- torchrun train.py
  As an init container, wait for $MASTER_ADDR and write the variables to a shared volume:
    wait-for-master --env-file /run/rendezvous/env
  As a sidecar, and as that sidecar's startup probe:
    wait-for-master --env-file /run/rendezvous/env --watch
    wait-for-master --env-file /run/rendezvous/env --check

Exit codes:
  0 ready, 124 timed out, 2 bad option or config, 1 any other failure,
  126 or 127 COMMAND can't run, 128+N signal N while waiting";

/// Waits until the master of a distributed job can be reached, and says why while it can't
#[derive(Parser)]
#[command(
    name = PROGRAM,
    version,
    override_usage = "wait-for-master [OPTIONS] [HOST[:PORT]]... [-- COMMAND...]",
    after_help = AFTER_HELP,
    args_override_self = true,
    mut_args = configure_flag
)]
#[group(skip)]
pub struct Args {
    // Each item is still text, because `--lenient` keeps the valid ones. Without `num_args`, zsh
    // would not complete COMMAND.
    #[arg(
        value_name = "HOST[:PORT]",
        num_args = 1,
        help = "The targets, also as w-[0-3].w or http://HOST:PORT/PATH; the first HOST is the master\n\
                [default: from MASTER_ADDR, PET_MASTER_ADDR, PET_RDZV_ENDPOINT, [JAX_]COORDINATOR_ADDRESS,\n\
                LWS_LEADER_ADDRESS, TF_CONFIG or SLURM_JOB_NODELIST]"
    )]
    pub targets: Vec<String>,
    /// Replaces this process once ready, with the env file's variables set
    #[arg(last = true, num_args = 1)]
    pub command: Vec<OsString>,

    /// Exit 124 after this long; 0 disables the timeout
    #[arg(short, long, help_heading = WAITING, value_parser = parse_duration, default_value = "0")]
    pub timeout: Duration,
    /// Initial delay between tries
    #[arg(short, long, help_heading = WAITING)]
    #[arg(value_parser = parse_nonzero_duration, default_value = "100ms")]
    pub interval: Duration,
    /// Maximum delay between tries
    #[arg(long, help_heading = WAITING)]
    #[arg(value_parser = parse_nonzero_duration, default_value = "500ms")]
    pub max_interval: Duration,
    /// Timeout of one query or connect
    #[arg(long, help_heading = WAITING)]
    #[arg(value_parser = parse_nonzero_duration, default_value = "1s")]
    pub attempt_timeout: Duration,
    /// Also wait for a TCP connect [default: on for a written HOST:PORT]
    #[arg(long, help_heading = WAITING)]
    pub probe: Option<bool>,
    /// Consecutive successful tries required, for DNS that flaps
    #[arg(long, help_heading = WAITING, value_parser = parse_count, default_value = "1")]
    pub successes: u32,
    /// Keep running, and rewrite the env file when the master's address changes
    #[arg(long, help_heading = WAITING)]
    pub watch: bool,
    /// master (does not wait for itself), worker or auto
    #[arg(long, help_heading = WAITING, default_value = "auto")]
    pub role: Role,
    /// Warn and continue if a target, rank or size is invalid, or the barrier has opened
    #[arg(long, help_heading = WAITING)]
    pub lenient: bool,

    /// Wait until all --world-size ranks have connected to the master's waiter
    #[arg(long, help_heading = BARRIER)]
    pub barrier: bool,
    /// Where the master's waiter listens [default: 29499, or one per srun or mpirun]
    #[arg(long, help_heading = BARRIER, value_name = "PORT", value_parser = parse_port)]
    pub barrier_port: Option<Port>,
    /// Only waiters with the same id share a barrier; it is no secret [default: from Slurm or Open MPI]
    #[arg(long, help_heading = BARRIER, value_name = "ID", value_parser = parse_job_id)]
    pub job_id: Option<String>,
    /// Write 'ADDRESS slots=N' for each rank of the barrier, or else each target
    #[arg(long, help_heading = BARRIER, value_parser = parse_path)]
    pub hostfile: Option<PathBuf>,
    /// The N in the hostfile
    #[arg(long, help_heading = BARRIER, value_parser = parse_count, default_value = "1")]
    pub slots: u32,

    /// If any rank fails, run every rank's COMMAND again, up to N times; implies --barrier
    #[arg(long, help_heading = RESTARTS, value_parser = parse_index)]
    pub max_restarts: Option<u32>,
    /// Fail the group without a restart on these exit codes, as in 42,64-78
    #[arg(long, help_heading = RESTARTS, value_name = "LIST", value_parser = parse_exit_codes)]
    pub fatal_exit_codes: Option<NumberSet>,
    /// From TERM to KILL, for a COMMAND that is stopped for a restart
    #[arg(long, help_heading = RESTARTS, value_parser = parse_duration, default_value = "10s")]
    pub stop_timeout: Duration,

    /// Look for a name without making cluster DNS cache an NXDOMAIN
    #[arg(long, help_heading = NAMES, default_value = "on")]
    pub scout: bool,
    /// Delay after a name appears, for lagging DNS replicas
    #[arg(long, help_heading = NAMES, value_parser = parse_duration, default_value = "300ms")]
    pub settle: Duration,
    /// Skip search suffixes outside the cluster's domain
    #[arg(long, help_heading = NAMES)]
    pub cluster_only: bool,
    /// Query this server; repeatable [default: from resolv.conf]
    #[arg(long = "nameserver", help_heading = NAMES)]
    #[arg(value_name = "IP[:PORT]", value_parser = parse_nameserver)]
    pub nameservers: Vec<SocketAddr>,
    /// Servers, search list and ndots
    #[arg(long, help_heading = NAMES)]
    #[arg(value_parser = parse_path, default_value = resolv_conf::SYSTEM_PATH)]
    pub resolv_conf: PathBuf,
    /// Names that need no query
    #[arg(long, help_heading = NAMES, value_parser = parse_path, default_value = "/etc/hosts")]
    pub hosts_file: PathBuf,
    /// Where the operator publishes the status of this attempt's master
    #[arg(long, help_heading = NAMES, value_parser = parse_path)]
    pub master_file: Option<PathBuf>,

    /// Write the master's address and our rank here once ready; - is standard output
    #[arg(long, help_heading = ENV_FILE, value_parser = parse_path)]
    pub env_file: Option<PathBuf>,
    /// shell (K='v'), plain (K=v) or json
    #[arg(long, help_heading = ENV_FILE, value_name = "FORMAT", default_value = "shell")]
    pub env_format: EnvFormat,
    /// This pod's rank; 0 is the master [default: RANK, PET_NODE_RANK, LWS_WORKER_INDEX]
    #[arg(long, help_heading = ENV_FILE, value_parser = parse_index)]
    pub rank: Option<u32>,
    /// The number of pods [default: PET_NNODES, WORLD_SIZE, LWS_GROUP_SIZE]
    #[arg(long, help_heading = ENV_FILE, value_parser = parse_count)]
    pub world_size: Option<u32>,
    #[arg(long, help_heading = ENV_FILE, value_name = "NAME", default_value = "pytorch")]
    #[arg(help = format!("Also write the variables of: {}", Framework::VARIANTS.join(", ")))]
    pub framework: Framework,
    /// Give COMMAND the env file's variables
    #[arg(long, help_heading = ENV_FILE, default_value = "on")]
    pub export: bool,

    /// A mounted ConfigMap, or a file of flag=value lines
    #[arg(long, help_heading = LOGS, value_parser = parse_path)]
    pub config: Option<PathBuf>,
    /// Write the error here on failure [default: /dev/termination-log if present]
    #[arg(long, help_heading = LOGS, value_parser = parse_path)]
    pub termination_log: Option<PathBuf>,
    /// text or json
    #[arg(long, help_heading = LOGS, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// Log errors only
    #[arg(short, long, help_heading = LOGS)]
    pub quiet: bool,
    /// Log every query and failed connect
    #[arg(short, long, help_heading = LOGS)]
    pub verbose: bool,

    /// Block until --env-file is ready: a sidecar's startup probe
    #[arg(long, help_heading = OTHER_MODES)]
    #[arg(conflicts_with_all = ["command", "install", "completions"])]
    pub check: bool,
    /// Copy this binary into DIR
    #[arg(long, help_heading = OTHER_MODES, value_name = "DIR", value_hint = ValueHint::DirPath)]
    #[arg(conflicts_with_all = [TARGETS, "command", "completions"])]
    pub install: Option<PathBuf>,
    /// Print a completion script
    #[arg(long, help_heading = OTHER_MODES, value_name = "SHELL")]
    pub completions: Option<Shell>,

    // Only the operator sets the hidden flags, so the manual leaves them out too.
    /// How the operator runs this process
    #[arg(long, hide = true)]
    pub mode: Option<Mode>,
    /// The master waits until its own name resolves to --own-address
    #[arg(long, hide = true)]
    pub await_own_name: bool,
    /// This pod's addresses, one for each address family
    #[arg(long = "own-address", hide = true, value_parser = parse_ip)]
    pub own_addresses: Vec<IpAddr>,
    /// The ranks whose success ends a group that restarts in place
    #[arg(long, hide = true)]
    pub success_policy: Option<SuccessPolicy>,
    /// The container's lifecycle.stopSignal
    #[arg(long, hide = true, value_parser = parse_stop_signal)]
    pub stop_signal: Option<u8>,

    /// The variables other than `WFM_*`.
    #[arg(skip)]
    pub environment: Environment,
    #[arg(skip)]
    raw_options: RawOptions,
    /// The error for each option whose value is invalid. Its field has the default.
    #[arg(skip)]
    errors: BTreeMap<&'static str, String>,
}

/// Applies the syntax that all flags of one type share.
fn configure_flag(flag: Arg) -> Arg {
    if flag.is_positional() || flag.get_help_heading() == Some(OTHER_MODES) {
        return flag;
    }
    // Our parsers explain `--rank -1`, where clap would report an unknown flag.
    let flag = flag.allow_negative_numbers(true);
    match flag.get_value_parser().type_id() {
        id if id == TypeId::of::<Duration>() => flag.value_name("DURATION"),
        id if id == TypeId::of::<u32>() => flag.value_name("N"),
        id if id == TypeId::of::<PathBuf>() => flag.value_name("PATH"),
        id if id == TypeId::of::<bool>() => configure_switch(flag),
        _ => flag,
    }
}

/// Makes `flag` accept `--NAME` and `--NAME=BOOL`.
fn configure_switch(mut flag: Arg) -> Arg {
    if matches!(flag.get_action(), ArgAction::SetTrue) && flag.get_default_values().is_empty() {
        flag = flag.default_value("off").hide_default_value(true);
    }
    flag.action(ArgAction::Set)
        .value_name("BOOL")
        .value_parser(parse_bool)
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
}

/// Built once, as the operator parses the arguments of many pods.
static COMMAND: LazyLock<Command> = LazyLock::new(Args::command);

/// Returns each option's name, which is its flag without the dashes and its config key, and its
/// definition.
fn iter_options() -> impl Iterator<Item = (&'static str, &'static Arg)> {
    let options = COMMAND.get_arguments().filter(|arg| is_option(arg));
    options.map(|option| (option.get_long().unwrap_or(TARGETS), option))
}

/// Whether a variable or a config key can set `arg`.
fn is_option(arg: &Arg) -> bool {
    !arg.is_last_set() && arg.get_help_heading() != Some(OTHER_MODES)
}

pub fn list_option_names() -> Vec<&'static str> {
    iter_options().map(|(name, _)| name).collect()
}

/// Returns the command that checks the command line's syntax and prints `--help`. It leaves the
/// options' values as text, so that all three sources get the same errors.
fn build_syntax_command() -> Command {
    COMMAND.clone().mut_args(|mut arg| {
        if arg.get_id() == "quiet" {
            arg = arg.overrides_with("verbose");
        }
        if is_option(&arg) {
            arg = arg.value_parser(value_parser!(String));
        }
        arg
    })
}

/// Returns the command without its hidden flags, which a completion script would offer too.
pub fn build_completion_command() -> Command {
    let documented_args = COMMAND.get_arguments().filter(|arg| !arg.is_hide_set());
    Command::new(PROGRAM)
        .version(env!("CARGO_PKG_VERSION"))
        .args(documented_args)
}

impl Args {
    /// `words` starts with the program's name. Fails for a syntax error and for `--help`.
    ///
    /// An invalid value is reported only by [`Self::validate`], because the valid options say where
    /// and in what format to report it.
    pub fn from_command_line(
        words: impl IntoIterator<Item: Into<OsString> + Clone>,
        variables: Vec<(String, String)>,
    ) -> Result<Self, clap::Error> {
        let matches = build_syntax_command().try_get_matches_from(words)?;
        Ok(Self::from_matches(matches, variables))
    }

    /// Like [`Self::from_command_line`], but ignores `words` from the first syntax error on.
    pub fn from_command_line_lossy(
        words: impl IntoIterator<Item: Into<OsString> + Clone>,
        variables: Vec<(String, String)>,
    ) -> Self {
        let mut command = build_syntax_command().ignore_errors(true);
        let matches = command
            .try_get_matches_from_mut(words)
            // `--help` and `--version` are still errors.
            .or_else(|_| command.try_get_matches_from_mut([PROGRAM]))
            .expect("no argument is required");
        Self::from_matches(matches, variables)
    }

    fn from_matches(mut matches: ArgMatches, variables: Vec<(String, String)>) -> Self {
        let (raw_options, environment) = RawOptions::new(iter_options(), &matches, variables);
        Self {
            command: matches
                .remove_many("command")
                .into_iter()
                .flatten()
                .collect(),
            check: matches.value_source("check") == Some(ValueSource::CommandLine),
            install: matches.remove_one("install"),
            completions: matches.remove_one("completions"),
            environment,
            ..Self::from_raw_options(raw_options)
        }
    }

    fn from_raw_options(raw_options: RawOptions) -> Self {
        let (mut args, errors): (Self, _) = raw_options.parse(COMMAND.clone());
        args.targets = raw_options
            .get(TARGETS)
            .map(RawValue::split_items)
            .unwrap_or_default();
        args.raw_options = raw_options;
        args.errors = errors;
        // `--interval 2s` alone must not be capped by the default maximum.
        if !args.is_explicit("max-interval") {
            args.max_interval = args.max_interval.max(args.interval);
        }
        args
    }

    /// Reads `--config`, and applies its keys to the options that no flag or variable sets.
    pub fn load_config(&mut self) -> Result<(), String> {
        self.validate_option("config")?;
        let Some(path) = &self.config else {
            return Ok(());
        };
        let mut keys = list_option_names();
        keys.retain(|key| *key != "config");
        let entries = read_config(path, &keys)?;
        self.raw_options.add_config(&keys, entries);
        *self = Self {
            command: mem::take(&mut self.command),
            check: self.check,
            install: self.install.take(),
            completions: self.completions,
            environment: mem::take(&mut self.environment),
            ..Self::from_raw_options(mem::take(&mut self.raw_options))
        };
        Ok(())
    }

    /// Fails if a value is invalid, or if two options conflict.
    pub fn validate(&self) -> Result<(), String> {
        for (name, error) in &self.errors {
            match *name {
                "rank" | "world-size" => self.warn_if_lenient(error.clone())?,
                // It can only be empty, and then the default applies.
                "termination-log" => {}
                _ => return Err(error.clone()),
            }
        }
        let has_command = !self.command.is_empty();
        let (name, problem) = if let Some(max) = self.get_raw_value("max-interval")
            && self.is_explicit("interval")
            && self.interval > self.max_interval
        {
            (
                "interval",
                format!("it exceeds {} {:?}", max.origin, max.to_text()),
            )
        } else if self.hostfile.is_some() && self.hostfile == self.env_file {
            ("hostfile", "it is the env file too".into())
        } else if self.watch && has_command {
            (
                "watch",
                "the waiter keeps running, so it can't exec a COMMAND".into(),
            )
        } else if self.max_restarts.is_some() && !has_command {
            (
                "max-restarts",
                "there is no COMMAND to restart; put one after --".into(),
            )
        } else {
            return Ok(());
        };
        Err(self.format_error(name, &problem))
    }

    /// Fails if the value of the option `name` is invalid.
    pub fn validate_option(&self, name: &str) -> Result<(), String> {
        self.get_error(name)
            .map_or(Ok(()), |error| Err(error.into()))
    }

    /// Returns the error for the option `name`, if its value is invalid.
    pub fn get_error(&self, name: &str) -> Option<&str> {
        self.errors.get(name).map(String::as_str)
    }

    /// Returns the unparsed value of the option `name`, unless it has its default.
    pub fn get_raw_value(&self, name: &str) -> Option<&RawValue> {
        debug_assert!(list_option_names().contains(&name), "{name}");
        self.raw_options.get(name)
    }

    /// Whether a flag, a variable or the config sets the option `name`.
    pub fn is_explicit(&self, name: &str) -> bool {
        self.get_raw_value(name).is_some()
    }

    /// Prefixes `problem` with the value of the option `name`, and the flag, variable or config
    /// line that set it.
    pub fn format_error(&self, name: &str, problem: &str) -> String {
        match self.get_raw_value(name) {
            Some(value) => value.format_error(problem),
            None => format!("--{name}: {problem}"),
        }
    }

    /// Returns `error`, or with `--lenient` logs it as a warning. It is for values that may come
    /// from a pod's own variables, which must not break a pod that ran without the waiter.
    pub fn warn_if_lenient(&self, error: String) -> Result<(), String> {
        if !self.lenient {
            return Err(error);
        }
        tracing::warn!("{error}");
        Ok(())
    }

    pub fn get_timeout(&self) -> Option<Duration> {
        (!self.timeout.is_zero()).then_some(self.timeout)
    }

    /// Returns COMMAND's words, or none if any of them is not UTF-8.
    pub fn get_utf8_command(&self) -> Vec<String> {
        let words = self
            .command
            .iter()
            .map(|word| word.to_str().map(str::to_owned));
        words.collect::<Option<_>>().unwrap_or_default()
    }

    /// Returns the name of the option that enables the barrier, if one does.
    pub fn get_barrier_option(&self) -> Option<&'static str> {
        if self.barrier {
            return Some("barrier");
        }
        self.max_restarts.and(Some("max-restarts"))
    }

    /// If both `quiet` and `verbose` are on, the source with the higher precedence decides.
    pub fn get_log_level(&self) -> LevelFilter {
        let get_source = |name| self.get_raw_value(name).map(|value| value.source);
        match (self.quiet, self.verbose) {
            (false, false) => LevelFilter::INFO,
            (true, false) => LevelFilter::ERROR,
            (true, true) if get_source("quiet") > get_source("verbose") => LevelFilter::ERROR,
            (_, true) => LevelFilter::DEBUG,
        }
    }

    /// Returns a warning for each `WFM_*` variable that sets no option. Other programs share the
    /// environment, so these are not errors.
    pub fn list_unknown_variable_warnings(&self) -> Vec<String> {
        self.raw_options
            .list_unknown_variable_warnings(&list_option_names())
    }

    /// Returns a hint if the targets look like a COMMAND that lacks its `--`. It is no error, as
    /// each of those words is also a valid host name.
    pub fn get_missing_separator_hint(&self) -> Option<String> {
        let targets = self.get_raw_value(TARGETS)?;
        if targets.source != Source::Flag || !self.command.is_empty() {
            return None;
        }
        let word = values::find_command_word(&targets.occurrences)?;
        Some(format!(
            "{word:?} is taken for a host; if it belongs to a command, put -- before that, \
             as in {PROGRAM} HOST -- torchrun train.py"
        ))
    }
}

/// The options of a waiter with no arguments and no variables.
impl Default for Args {
    fn default() -> Self {
        Self::from_raw_options(RawOptions::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str, variables: &[(&str, &str)]) -> Args {
        let variables = variables
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()));
        Args::from_command_line(
            [PROGRAM].into_iter().chain(line.split(' ')),
            variables.collect(),
        )
        .unwrap()
    }

    #[test]
    fn invalid_value_leaves_the_other_options_readable() {
        let args = parse(
            "m --barrier-port=$(PORT) --barrier --rank=1",
            &[
                ("WFM_SLOTS", "0"),
                ("WFM_RANK", "junk"),
                ("WFM_SETTLE", "1"),
            ],
        );
        assert_eq!((args.barrier, args.rank), (true, Some(1)));
        assert_eq!((args.slots, args.settle.as_secs()), (1, 1));
        assert_eq!(
            Vec::from_iter(args.errors.keys().copied()),
            ["barrier-port", "slots"]
        );
        assert!(
            args.validate()
                .unwrap_err()
                .starts_with("--barrier-port \"$(PORT)\": ")
        );
    }

    #[test]
    fn only_an_explicit_max_interval_caps_the_interval() {
        assert_eq!(parse("-i 2s", &[]).max_interval.as_secs(), 2);
        let args = parse("--max-interval 10ms", &[]);
        assert_eq!(
            (args.max_interval.as_millis(), args.validate()),
            (10, Ok(()))
        );
    }
}
