//! `--max-restarts`: runs COMMAND as a child process, once in each attempt of the group.
//!
//! It reads COMMAND's exit code, signals, and the attempt's outcome from the barrier. It writes the
//! status file for the probe, and the termination message.
//!
//! Attempts count from 0, or from a RendezvousJob's own count. USR1, USR2 and WINCH are forwarded
//! to COMMAND and stop nothing, unless one of them is the container's stop signal.

pub mod restart_policy;
pub mod status_probe;

use std::future::pending;
use std::path::Path;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use tokio::time::{Instant, timeout};

use super::barrier::Barrier;
use super::barrier::protocol::AttemptOutcome;
use super::output::Outputs;
use super::output::trainer_env::ATTEMPT_VARIABLE;
use super::process::UserCommand;
use super::process::exit::Exit;
use super::process::tree::{Guard, ProcessTree};
use super::process::watchdog::{FORWARDED_SIGNALS, SignalListener, Watchdog};
use super::wait::WaitResult;
use crate::common::supervision::{
    FailedAttempt, GroupStatus, MAX_REPORTED_FAILURES, MemberState, RankExit,
};
use restart_policy::{Decision, RestartOptions, compute_backoff};
use status_probe::StatusFile;

/// A process in uninterruptible sleep, as on a hung mount or GPU, survives KILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Supervisor<'a> {
    command: &'a UserCommand,
    options: &'a RestartOptions,
    outputs: &'a Outputs,
    watchdog: &'a Watchdog,
    signals: SignalListener,
    guard: Guard,
    /// The delay after the last failed attempt.
    backoff: Duration,
    status: GroupStatus,
    status_file: StatusFile,
}

/// Returns the timeout for the waits that follow an attempt: `--timeout`, raised to the longest
/// time that a healthy rank may need to stop its trainer and back off.
pub fn compute_restart_timeout(timeout: Duration, options: &RestartOptions) -> Duration {
    timeout.max(options.stop_timeout + KILL_TIMEOUT + options.policy.compute_max_backoff())
}

impl<'a> Supervisor<'a> {
    pub fn new(
        command: &'a UserCommand,
        options: &'a RestartOptions,
        outputs: &'a Outputs,
        watchdog: &'a Watchdog,
        status_file: StatusFile,
    ) -> Result<Self, Exit> {
        let signals = Vec::from_iter(FORWARDED_SIGNALS.into_iter().chain(options.stop_signal));
        Ok(Self {
            command,
            options,
            outputs,
            watchdog,
            signals: SignalListener::listen(&signals).map_err(Exit::cannot_start)?,
            guard: Guard::start().map_err(Exit::cannot_start)?,
            backoff: Duration::ZERO,
            status: GroupStatus {
                rank: options.rank,
                max_restarts: options.policy.max_restarts,
                ..GroupStatus::default()
            },
            status_file,
        })
    }

    /// Runs COMMAND until the attempt ends on any rank, and then stops it. Returns the number of
    /// the attempt to join next, or `None` if the group has succeeded.
    pub async fn run_attempt(
        &mut self,
        barrier: &mut Barrier,
        release: &WaitResult,
    ) -> Result<Option<u32>, Exit> {
        let attempt = release
            .attempt
            .expect("a supervised release has an attempt");
        self.status.restarts = attempt;
        self.set_state(MemberState::Running);
        let start_time = Instant::now();
        let mut tree = self.spawn_command(barrier, release).await?;
        let outcome = self.wait_for_outcome(barrier, tree.as_mut()).await?;

        self.backoff = compute_backoff(attempt, start_time.elapsed(), self.backoff);
        let decision = self.options.policy.decide(attempt, outcome);
        self.record_decision(attempt, &decision);
        if let Some(tree) = &mut tree {
            let has_succeeded = decision == Decision::Succeed;
            self.stop_command(barrier, tree, has_succeeded).await?;
            self.guard.set_root(None);
        }
        match decision {
            Decision::Succeed => Ok(None),
            Decision::Fail(failure, reason) => {
                let message = format!("the group has failed, with {reason}: {failure}");
                Err(Exit::from_command(failure.exit_code(), message))
            }
            Decision::Restart(_) => {
                self.wait_for_backoff().await?;
                Ok(Some(attempt + 1))
            }
        }
    }

    /// Returns `None` if the attempt has already ended, or if COMMAND could not be started.
    async fn spawn_command(
        &mut self,
        barrier: &mut Barrier,
        release: &WaitResult,
    ) -> Result<Option<ProcessTree>, Exit> {
        let (outputs, watchdog) = (self.outputs, self.watchdog);
        let variables = outputs.build_variables(release.master_address, release.attempt);
        let attempt_variable = variables
            .iter()
            .find(|(name, _)| *name == ATTEMPT_VARIABLE)
            .cloned();
        let mut command = self.command.build(variables);
        // COMMAND gets the attempt's number even with `--export=false`.
        command.envs(attempt_variable);
        self.guard.set_marker(&mut command);
        watchdog.disarm_for_child();
        // A new process has no handler yet for a signal that arrived between two attempts.
        self.signals.discard_pending();
        if let Some(signal) = watchdog.wait_for_signal().now_or_never() {
            return Err(Exit::signal(signal, "about to run the command"));
        }
        if barrier.wait_for_outcome().now_or_never().is_some() {
            return Ok(None);
        }
        match ProcessTree::spawn(&mut command) {
            Ok(tree) => {
                self.guard.set_root(Some(tree.root));
                Ok(Some(tree))
            }
            Err(error) => {
                let exit = Exit::cannot_run(Path::new(command.get_program()), &error);
                tracing::error!("{}", exit.message);
                barrier.report_exit(exit.code).await;
                Ok(None)
            }
        }
    }

    /// Reports COMMAND's exit code and forwards signals to it, until the attempt ends.
    async fn wait_for_outcome(
        &mut self,
        barrier: &mut Barrier,
        tree: Option<&mut ProcessTree>,
    ) -> Result<AttemptOutcome, Exit> {
        let watchdog = self.watchdog;
        let Some(tree) = tree else {
            return tokio::select! {
                signal = watchdog.wait_for_signal() => {
                    Err(Exit::signal(signal, "waiting for the group"))
                }
                outcome = barrier.wait_for_outcome() => Ok(outcome),
            };
        };
        let mut has_reported = false;
        let stop_signal = loop {
            tokio::select! {
                biased;
                signal = self.signals.recv() => {
                    let is_stop_signal = Some(signal) == self.options.stop_signal;
                    if is_stop_signal || !FORWARDED_SIGNALS.contains(&signal) {
                        break signal;
                    }
                    tree.forward_signal(signal);
                }
                code = tree.wait_for_exit_code(), if !has_reported => {
                    // A signal to all of a job's processes may have reached COMMAND first.
                    if let Some(signal) = watchdog.wait_for_signal().now_or_never() {
                        break signal;
                    }
                    has_reported = true;
                    barrier.report_exit(code).await;
                }
                outcome = barrier.wait_for_outcome() => return Ok(outcome),
            }
        };
        Err(self.shut_down(barrier, tree, stop_signal).await)
    }

    /// Logs and publishes a failure before COMMAND is stopped, which may take `--stop-timeout`.
    fn record_decision(&mut self, attempt: u32, decision: &Decision) {
        let (Decision::Fail(failure, _) | Decision::Restart(failure)) = *decision else {
            return;
        };
        let failures = &mut self.status.failures;
        if failures.len() == MAX_REPORTED_FAILURES {
            failures.remove(0);
        }
        failures.push(FailedAttempt {
            attempt,
            failure,
            unix_time: SystemTime::UNIX_EPOCH
                .elapsed()
                .map_or(0, |time| time.as_secs()),
        });
        if let Decision::Fail(..) = decision {
            return tracing::warn!("the group stops, as {failure}");
        }
        self.status.restarts = attempt + 1;
        tracing::warn!(
            restart = u64::from(self.status.restarts),
            of = u64::from(self.status.max_restarts),
            backoff = %humantime::format_duration(self.backoff),
            "the group restarts, as {failure}"
        );
        // A lost rank is missing from now on, however long this rank takes to stop.
        self.set_state(match failure.cause {
            RankExit::Lost => MemberState::Waiting,
            RankExit::Exited(_) => MemberState::Restarting,
        });
    }

    /// If this returns `Ok`, none of COMMAND's processes is left.
    async fn stop_command(
        &mut self,
        barrier: &mut Barrier,
        tree: &mut ProcessTree,
        has_succeeded: bool,
    ) -> Result<(), Exit> {
        let (watchdog, stop_timeout) = (self.watchdog, self.options.stop_timeout);
        let terminate = async {
            // COMMAND's children may still be writing its output, as with `> >(tee log)`.
            if has_succeeded && tree.wait_for_exit_code().now_or_never() == Some(0) {
                let _ = timeout(stop_timeout, tree.wait_until_empty()).await;
            }
            timeout(stop_timeout, tree.terminate()).await
        };
        tokio::select! {
            biased;
            signal = watchdog.wait_for_signal() => {
                return Err(self.shut_down(barrier, tree, signal).await);
            }
            result = terminate => if result.is_ok() {
                return Ok(());
            }
        }
        tracing::warn!("killing the command, which has outlasted --stop-timeout");
        timeout(KILL_TIMEOUT, tree.kill()).await.map_err(|_| {
            Exit::failure(format!(
                "the command's processes still exist {}s after KILL (pid {}); \
                 a mount or device on this node may be hung",
                KILL_TIMEOUT.as_secs(),
                tree.list_pids()
            ))
        })
    }

    /// The rank stays reserved at the master meanwhile, and `--timeout` starts afterwards.
    async fn wait_for_backoff(&mut self) -> Result<(), Exit> {
        if !self.backoff.is_zero()
            && let Ok(signal) = timeout(self.backoff, self.watchdog.wait_for_signal()).await
        {
            return Err(Exit::signal(signal, "waiting to restart"));
        }
        if self.status.state != MemberState::Waiting {
            self.set_state(MemberState::Waiting);
        }
        Ok(())
    }

    /// Forwards a stop signal. COMMAND gets all the time that the signal's sender allows, and the
    /// rank stays reserved at the master until it has ended.
    async fn shut_down(
        &mut self,
        barrier: &mut Barrier,
        tree: &mut ProcessTree,
        signal: u8,
    ) -> Exit {
        // The watchdog may have seen the signal before this listener did.
        self.signals.discard_pending();
        tree.forward_signal(signal);
        let wait_for_exit = async {
            let code = loop {
                tokio::select! {
                    code = tree.wait_for_exit_code() => break code,
                    signal = self.signals.recv() => tree.forward_signal(signal),
                }
            };
            // COMMAND may be a shell whose trainer is still saving a checkpoint.
            tree.terminate().await;
            code
        };
        let acknowledge_outcome = async {
            barrier.wait_for_outcome().await;
            pending().await
        };
        let code = tokio::select! {
            code = wait_for_exit => code,
            code = acknowledge_outcome => code,
        };
        self.guard.set_root(None);
        let message = format!("stopped by signal {signal}; the command exited with code {code}");
        Exit::from_command(if code == 0 { 128 + signal } else { code }, message)
    }

    fn set_state(&mut self, state: MemberState) {
        self.status.state = state;
        self.status_file.write(&self.status);
    }

    /// The probe may not have run since the last restart, so the termination message has the status.
    pub fn report_final_status(mut self, result: Result<(), Exit>) -> Result<(), Exit> {
        self.status.state = match result {
            Ok(()) => MemberState::Succeeded,
            Err(_) => MemberState::Failed,
        };
        if result.is_ok() && self.status.restarts > 0 {
            let log = self.watchdog.get_termination_log();
            let _ = log.append_line(&self.status.to_string());
        }
        result.map_err(|exit| exit.with_status_line(self.status.to_string()))
    }
}
