//! The `wait-for-master` command. This file parses the options, sets up the log and the watchdog,
//! and reports the exit. `run.rs` has the steps of a wait: start there.
//!
//! Imports between the directories point one way: `plan`, `supervisor`, `output`, `barrier`,
//! `wait`, `dns`, `process`.

pub mod barrier;
pub mod dns;
mod output;
mod plan;
mod process;
mod reason;
mod run;
mod sidecar;
mod sockets;
mod supervisor;
mod wait;

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use clap_complete::Shell;
use tokio::task::LocalSet;
use tracing::level_filters::LevelFilter;

use crate::common::args::{Args, Mode, PROGRAM, build_completion_command};
use crate::common::logging::{self, LogFormat, Logger, write_stderr};
use output::file::AtomicFile;
use plan::Plan;
use process::exit::{Exit, LogFile, TerminationLog};
use process::tree;
use process::watchdog::Watchdog;
use supervisor::status_probe;

/// For the fuzzer.
pub use wait::probe::read_final_status;

pub fn main() -> ExitCode {
    let mut args = match Args::from_command_line(env::args_os(), read_environment()) {
        Ok(args) => args,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => return report_syntax_error(&error),
    };
    if let Some(code) = run_auxiliary_mode(&args) {
        return code;
    }
    let watchdog = Watchdog::start();
    // Reading the config may block forever if it is a pipe, and the config may set the timeout.
    arm_watchdog(&watchdog, &args);
    let config_result = args.load_config();
    arm_watchdog(&watchdog, &args);
    // An invalid config is reported in the `--log-format` of the flags and variables.
    let logger = install_logger(&args);
    let result = match (watchdog, config_result) {
        (Ok(watchdog), Ok(())) => run_selected_mode(&args, &watchdog, logger.has_status_line),
        (Err(error), _) => Err(Exit::cannot_start(error)),
        (_, Err(error)) => Err(Exit::usage(error)),
    };
    let code = result.map_or_else(|exit| report_exit(exit, &args), |()| ExitCode::SUCCESS);
    logging::flush();
    code
}

fn read_environment() -> Vec<(String, String)> {
    let to_string = |text: OsString| text.to_string_lossy().into_owned();
    env::vars_os()
        .map(|(name, value)| (to_string(name), to_string(value)))
        .collect()
}

/// Returns `None` unless this process is a guard or a probe, which need no config or runtime.
fn run_auxiliary_mode(args: &Args) -> Option<ExitCode> {
    match args.mode? {
        Mode::GuardStarter => drop(tree::spawn_guard()),
        Mode::Guard => drop(tree::run_guard()),
        mode @ (Mode::ReadinessProbe | Mode::LivenessProbe) => {
            if let Some(env_file) = &args.env_file {
                return Some(status_probe::run_probe(
                    env_file,
                    mode == Mode::ReadinessProbe,
                ));
            }
        }
        Mode::Init | Mode::Sidecar | Mode::Wrapped => return None,
    }
    Some(ExitCode::SUCCESS)
}

fn arm_watchdog(watchdog: &io::Result<Watchdog>, args: &Args) {
    if let Ok(watchdog) = watchdog {
        watchdog.arm(args.get_timeout(), get_termination_log(args));
    }
}

fn install_logger(args: &Args) -> Logger {
    let (format, level) = (args.log_format, args.get_log_level());
    let is_terminal = io::stderr().is_terminal() && args.environment.get("TERM") != Some("dumb");
    let logger = Logger {
        format,
        level,
        has_status_line: is_terminal && format == LogFormat::Text && level != LevelFilter::ERROR,
    };
    logger.install();
    // A full pipe on standard error must not block a waiter on which the whole group depends.
    if args.max_restarts.is_some() {
        logging::start_background_writer();
    }
    logger
}

/// Runs `--completions`, `--install`, `--check`, or else the wait.
fn run_selected_mode(args: &Args, watchdog: &Watchdog, has_status_line: bool) -> Result<(), Exit> {
    if let Some(shell) = args.completions {
        return print_completions(shell);
    }
    if let Some(directory) = &args.install {
        return install_binary(directory).map_err(|error| {
            Exit::failure(format!(
                "can't install into {}: {error}",
                directory.display()
            ))
        });
    }
    for warning in args.list_unknown_variable_warnings() {
        tracing::warn!("{warning}");
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(Exit::cannot_start)?;
    LocalSet::new().block_on(&runtime, async {
        if args.check {
            let path = plan::get_check_path(args).map_err(Exit::usage)?;
            return sidecar::wait_for_env_file(&path, args.get_timeout(), watchdog).await;
        }
        let plan = Plan::from_args(args).map_err(Exit::usage)?;
        if let Some(hint) = args.get_missing_separator_hint() {
            tracing::warn!("{hint}");
        }
        run::run(plan, watchdog, has_status_line).await
    })
}

fn report_exit(mut exit: Exit, args: &Args) -> ExitCode {
    if let Some(hint) = args.get_missing_separator_hint() {
        exit = exit.with_hint(&hint);
    }
    exit.report(&get_termination_log(args));
    exit.code.into()
}

fn get_termination_log(args: &Args) -> TerminationLog {
    let file = match &args.termination_log {
        // A startup probe shares its container's termination log, which the sidecar writes.
        _ if args.check => LogFile::None,
        Some(path) => LogFile::Named(path.clone()),
        None => LogFile::Kubernetes,
    };
    TerminationLog {
        file,
        is_wrapped: args.mode == Some(Mode::Wrapped),
    }
}

fn report_syntax_error(error: &clap::Error) -> ExitCode {
    let mut message = error.to_string();
    // An unknown flag may belong to a COMMAND that lacks its `--`.
    let args = Args::from_command_line_lossy(env::args_os(), Vec::new());
    if let Some(hint) = args.get_missing_separator_hint() {
        message += &format!("\n{hint}\n");
    }
    write_stderr(&message);
    let exit = Exit::usage(message);
    let _ = exit.write_to(&TerminationLog {
        file: LogFile::Kubernetes,
        is_wrapped: has_wrapped_mode_flag(env::args_os()),
    });
    exit.code.into()
}

/// Searches the unparsed command line, because clap stops at the first syntax error.
fn has_wrapped_mode_flag(words: impl Iterator<Item = OsString>) -> bool {
    let flag = format!("--mode={}", Mode::Wrapped);
    let mut waiter_words = words.take_while(|word| word != "--");
    waiter_words.any(|word| word == *flag)
}

fn print_completions(shell: Shell) -> Result<(), Exit> {
    // clap_complete panics on a write error, such as a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut build_completion_command(), PROGRAM, &mut script);
    io::stdout()
        .write_all(&script)
        .map_err(|error| Exit::failure(format!("can't write to standard output: {error}")))
}

fn install_binary(directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let program = File::open(env::current_exe()?)?;
    AtomicFile::create(&directory.join(PROGRAM), 0o755)?.commit(program)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mode_is_found_past_an_unknown_flag_but_not_in_the_command() {
        let is_wrapped = |line: &str| has_wrapped_mode_flag(line.split(' ').map(OsString::from));
        assert!(is_wrapped("--unknown --mode=wrapped -- train"));
        assert!(!is_wrapped("--unknown --mode=init -- train --mode=wrapped"));
    }
}
