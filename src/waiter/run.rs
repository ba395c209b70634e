//! The steps of a run, from a validated [`Plan`] to COMMAND.
//!
//! ```text
//! wait_for_master_status -> join_barrier -> wait_for_dns_and_probe -> write_outputs -> exec
//! ```
//!
//! It reads the master status file, DNS and the targets' ports, and writes the env file and the
//! hostfile. The operator may change the master status at any time, so the first step runs
//! concurrently with the next two. With `--max-restarts`, the steps repeat for each attempt.

use std::future::pending;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::FutureExt;

use super::barrier::{Barrier, JoinResult};
use super::output::Outputs;
use super::output::file::Destination;
use super::plan::{Plan, PostWaitAction};
use super::process::UserCommand;
use super::process::exit::Exit;
use super::process::watchdog::Watchdog;
use super::sidecar;
use super::supervisor::restart_policy::RestartOptions;
use super::supervisor::status_probe::StatusFile;
use super::supervisor::{Supervisor, compute_restart_timeout};
use super::wait::master_status::{MasterStatusFile, StatusSnapshot};
use super::wait::target::WaitContext;
use super::wait::{HostfileSource, TargetSet, WaitResult};
use crate::common::logging;
use crate::common::master_status::MasterPhase;

/// The state that the steps share. It lasts across restarts in place.
struct Startup<'a> {
    targets: TargetSet<'a>,
    barrier: Barrier,
    outputs: &'a Outputs,
    watchdog: &'a Watchdog,
    timeout: Option<Duration>,
    has_targets: bool,
    /// Set for a master whose trainer resolves the master's name through DNS.
    awaits_own_name: bool,
    /// What the master's name resolved to after the last barrier. For a Service with a cluster IP,
    /// that is not the barrier's address.
    resolved_master: Option<IpAddr>,
}

pub async fn run(plan: Plan, watchdog: &Watchdog, status_line: bool) -> Result<(), Exit> {
    let previous_run = recover_previous_run(&plan)?;
    let (status_file, skips_barrier) = (previous_run.status_file, previous_run.has_passed_barrier);
    plan.log_summary(skips_barrier);

    let (start_time, timeout) = (watchdog.start_time, plan.timeout);
    let context = WaitContext::new(plan.wait, status_file, start_time, timeout, status_line);
    let barrier = Barrier::new(plan.barrier, plan.targets.is_master(), skips_barrier);
    let mut startup = Startup {
        has_targets: !plan.targets.is_empty(),
        barrier: barrier.map_err(Exit::failure)?,
        targets: TargetSet::new(&context, plan.targets),
        outputs: &plan.outputs,
        watchdog,
        timeout,
        awaits_own_name: plan.awaits_own_name,
        resolved_master: None,
    };
    let action = &plan.post_wait_action;
    if let (PostWaitAction::Exec(command), Some(restarts)) = (action, &plan.restarts) {
        return startup.run_with_restarts(command, restarts).await;
    }

    let result = startup.wait_with_timeout(None).await?;
    startup.write_outputs(&result)?;
    match action {
        PostWaitAction::Exit => Ok(()),
        PostWaitAction::Exec(command) => Err(startup.exec(command, &result)),
        PostWaitAction::Watch => {
            let master = startup.targets.master.take().zip(result.master_address);
            sidecar::watch_master(master, &plan.outputs, watchdog).await
        }
    }
}

/// What the files of this container's previous run imply for this run.
struct PreviousRun {
    /// `--master-file`. It ignores a status that the previous run has already acted on.
    status_file: Option<MasterStatusFile>,
    /// If set, this run skips the barrier, because the other ranks will not join it again.
    has_passed_barrier: bool,
}

/// Inspects the output files of a previous run, and removes those that must not outlast it.
fn recover_previous_run(plan: &Plan) -> Result<PreviousRun, Exit> {
    let outputs = &plan.outputs;
    let has_env_file = outputs.env_file.as_ref().is_some_and(Destination::exists);
    outputs.prepare().map_err(Exit::failure)?;
    let open_status_file = |path| MasterStatusFile::new(path, plan.is_injected && has_env_file);
    Ok(PreviousRun {
        status_file: plan.master_file.clone().map(open_status_file),
        // If there is a master status, the operator decides whether the barrier is skipped.
        has_passed_barrier: plan.master_file.is_none() && outputs.has_retained_files(),
    })
}

impl Startup<'_> {
    /// Runs the steps that wait. `next_attempt` is `None` without `--max-restarts`.
    async fn wait(&mut self, next_attempt: Option<u32>) -> Result<WaitResult, Exit> {
        let (context, is_worker) = (self.targets.context, self.targets.master.is_some());
        if self.awaits_own_name {
            let own_addresses = &self.outputs.own_addresses;
            self.targets.wait_for_own_name(own_addresses).await;
        }
        let mut result = WaitResult::EMPTY;
        let steps = async {
            let join_result = self.join_barrier(next_attempt).await?;
            self.wait_for_dns_and_probe(join_result, next_attempt, &mut result)
                .await;
            Ok::<_, Exit>(())
        };
        tokio::select! {
            biased;
            status_result = wait_for_master_status(context), if is_worker => {
                status_result?;
                self.wait_without_master().await;
            }
            steps_result = steps => steps_result?,
        }
        Ok(result)
    }

    /// Runs [`wait`](Self::wait) until it completes, `--timeout` expires or a signal arrives.
    async fn wait_with_timeout(&mut self, next_attempt: Option<u32>) -> Result<WaitResult, Exit> {
        let (watchdog, timeout) = (self.watchdog, self.timeout);
        let progress = &self.targets.context.progress;
        let describe_missing_ranks = self.barrier.get_missing_ranks_reader();
        let describe_pending = || progress.describe_pending_targets(describe_missing_ranks());
        let wait = progress.run_with_status_line(self.wait(next_attempt), timeout);
        let result = watchdog.run_with_timeout(wait, timeout, describe_pending);
        let result = result.await.flatten();
        self.barrier.publish_result(&result, watchdog).await;
        result
    }

    async fn join_barrier(&mut self, next_attempt: Option<u32>) -> Result<JoinResult, Exit> {
        let previous_master = self.barrier.get_master_address();
        let join_result = self.barrier.join(&mut self.targets, next_attempt).await?;
        if self.barrier.get_master_address() != previous_master {
            self.resolved_master = None;
        }
        Ok(join_result)
    }

    /// Resolves and probes the targets that are not ready yet. It updates `result` in place, because
    /// a release remains valid even if the master status then cancels this step.
    async fn wait_for_dns_and_probe(
        &mut self,
        join_result: JoinResult,
        next_attempt: Option<u32>,
        result: &mut WaitResult,
    ) {
        match join_result {
            JoinResult::NoBarrier => *result = self.targets.wait_for_all_targets().await,
            // A restart needs every rank, so there is nothing left to wait for.
            JoinResult::Skipped if next_attempt > Some(0) => {}
            JoinResult::Skipped => {
                *result = self.targets.wait_for_all_targets().await;
                result.hosts = HostfileSource::Unknown;
            }
            // With `--lenient`, the job has already started without this rank.
            JoinResult::Released(late) if matches!(late.hosts, HostfileSource::Unknown) => {
                *result = late;
            }
            JoinResult::Released(release) => {
                (result.hosts, result.attempt) = (release.hosts, release.attempt);
                result.master_address = self.wait_for_master(release.master_address).await;
            }
        }
    }

    /// After a barrier, waits until the master's name resolves and its port passes `--probe`. The
    /// master's trainer starts only at the release, and its name may be published only then.
    ///
    /// Returns `None` on the master, and if the attempt ends first.
    async fn wait_for_master(&mut self, barrier_address: Option<IpAddr>) -> Option<IpAddr> {
        let master = self.targets.master.as_mut()?;
        if !master.has_readiness_check() {
            if !master.uses_master_status() {
                return barrier_address;
            }
            // A restart in place with the same master needs no new lookup.
            if self.resolved_master.is_some() {
                return self.resolved_master;
            }
        }
        self.resolved_master = tokio::select! {
            address = master.wait_until_ready(None) => Some(address),
            _ = self.barrier.wait_for_outcome() => None,
        };
        self.resolved_master
    }

    /// The master status concerns only the master, so the other targets must still become ready.
    async fn wait_without_master(&mut self) {
        self.targets.context.progress.clear_barrier_summary();
        if let Some(master) = &self.targets.master {
            master.clear_failure();
        }
        self.targets.wait_for_other_targets().await;
    }

    fn write_outputs(&self, result: &WaitResult) -> Result<(), Exit> {
        self.outputs.write(result).map_err(Exit::failure)?;
        // A worker that skipped its master must not log that the master is ready.
        let has_skipped_master = self.targets.master.is_some() && result.master_address.is_none();
        if self.has_targets && !has_skipped_master {
            let progress = &self.targets.context.progress;
            progress.log_ready(result.master_address);
        }
        Ok(())
    }

    /// Replaces this process with COMMAND. Returns only if that fails.
    fn exec(self, command: &UserCommand, result: &WaitResult) -> Exit {
        let variables = self.outputs.build_variables(result.master_address, None);
        // This restores the open file limit, which the barrier's server has raised.
        drop(self.barrier);
        logging::flush();
        command.exec(variables, self.watchdog)
    }

    /// `--max-restarts`: repeats the wait and COMMAND until the group succeeds or fails.
    async fn run_with_restarts(
        mut self,
        command: &UserCommand,
        options: &RestartOptions,
    ) -> Result<(), Exit> {
        let (outputs, watchdog) = (self.outputs, self.watchdog);
        if let Some(signal) = options.stop_signal {
            watchdog.add_stop_signal(signal);
        }
        let status_file = StatusFile::create(outputs.env_file.as_ref());
        let Some(mut release) = self.wait_for_attempt(0).await? else {
            return Ok(());
        };
        if release.attempt.is_none() {
            tracing::warn!(
                "no restarts in place, as not every rank joined the barrier with --max-restarts"
            );
            return Err(self.exec(command, &release));
        }
        let mut supervisor = Supervisor::new(command, options, outputs, watchdog, status_file)?;
        self.timeout = self
            .timeout
            .map(|timeout| compute_restart_timeout(timeout, options));
        let attempts = async {
            while let Some(next) = supervisor.run_attempt(&mut self.barrier, &release).await? {
                watchdog.rearm(self.timeout);
                self.targets.context.progress.reset_start_time();
                match self.wait_for_attempt(next).await? {
                    Some(next_release) => release = next_release,
                    None => break,
                }
            }
            Ok(())
        };
        let result = attempts.await;
        watchdog.rearm(None);
        supervisor.report_final_status(result)
    }

    /// Waits for the barrier and writes the outputs. Returns `None` if the group has succeeded.
    async fn wait_for_attempt(&mut self, attempt: u32) -> Result<Option<WaitResult>, Exit> {
        let context = self.targets.context;
        let result = tokio::select! {
            biased;
            group_result = wait_for_group_end(context) => return group_result.map(|()| None),
            result = self.wait_with_timeout(Some(attempt)) => result?,
        };
        if result.attempt.is_none() {
            // `wait` reads the same master status, and may have seen the change first.
            if let Some(group_result) = wait_for_group_end(context).now_or_never() {
                return group_result.map(|()| None);
            }
            // A trainer that ran alone could be mistaken for a success of the group.
            if attempt > 0 {
                let message = "the group can't restart, as not every rank will rejoin";
                return Err(Exit::failure(message.into()));
            }
        }
        self.write_outputs(&result)?;
        Ok(Some(result))
    }
}

/// Completes if the master status tells a worker to skip its master (`Ok`) or to fail. For any other
/// status it stays pending, and the master's retry loop compares the status with DNS.
async fn wait_for_master_status(context: &WaitContext) -> Result<(), Exit> {
    let Some(file) = &context.status_file else {
        return pending().await;
    };
    let get_result = |snapshot: &StatusSnapshot| {
        match snapshot.get_phase()? {
            MasterPhase::Succeeded => {
                tracing::warn!("the master has already succeeded; going on without it");
            }
            MasterPhase::Outdated => tracing::warn!(
                "going on without the master, which a rolling update replaces last; \
                 the group is a mix of old and new"
            ),
            MasterPhase::ThisPod => {
                tracing::info!("this is the master, as its Service selects this pod");
            }
            MasterPhase::Started(_) if snapshot.skips_wait() => {
                tracing::info!("not waiting for the master, which waits for its workers first");
            }
            MasterPhase::Failed if snapshot.skips_wait() => tracing::warn!(
                "the master has failed; starting without it, as the Job has backoffLimitPerIndex"
            ),
            MasterPhase::Failed if snapshot.is_fresh() => {
                let message = "the master has failed, and nothing will replace it";
                return Some(Err(Exit::failure(message.into())));
            }
            _ => return None,
        }
        Some(Ok(()))
    };
    file.wait_until(get_result).await
}

/// Completes if the master status reports that a group with `--max-restarts` has succeeded (`Ok`)
/// or failed without this process.
async fn wait_for_group_end(context: &WaitContext) -> Result<(), Exit> {
    let Some(file) = &context.status_file else {
        return pending().await;
    };
    let get_result = |snapshot: &StatusSnapshot| match snapshot.get_phase()? {
        MasterPhase::Succeeded => {
            tracing::warn!("not running the command, as the group has already succeeded");
            Some(Ok(()))
        }
        MasterPhase::Failed if snapshot.is_fresh() => Some(Err(Exit::failure(
            "a rank of the group has failed, and nothing will replace it".into(),
        ))),
        _ => None,
    };
    file.wait_until(get_result).await
}
