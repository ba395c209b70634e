//! The barrier: no rank starts until every rank has joined. Workers connect to the master's waiter
//! over TCP, and each receives the release and, if it needs one, the list of all hosts.
//!
//! ```text
//! worker (client)                   master (server, driven by the coordinator)
//!                   <- greeting
//! join RANK SIZE .. ->
//!                   <- call SUMMARY   a heartbeat, sent also when the membership changes
//! here              ->
//!                   <- go             once all have joined and answered one more heartbeat
//! exited CODE       ->                from here on, only with --max-restarts
//!                   <- succeeded, or failed RANK ..
//! stopping          ->                the worker disconnects once its trainer has ended
//! ```
//!
//! Only the operator can tell that a rank will never join. It then cancels the barrier through the
//! master status file.
//!
//! A rank joins once its other targets are ready. The master's own port is probed only with
//! `--probe`, and then after the barrier.

mod client;
pub mod coordinator;
pub mod protocol;
mod server;

use std::future::pending;
use std::net::IpAddr;

use super::process::exit::Exit;
use super::process::watchdog::Watchdog;
use super::wait::master_status::StatusSnapshot;
use super::wait::target::WaitContext;
use super::wait::{TargetSet, WaitResult};
use client::Client;
use coordinator::{Event, LOCAL_CONNECTION};
use protocol::{AttemptOutcome, BarrierSettings, WorkerMessage};
use server::Server;

/// This process's role in the barrier.
pub(super) enum Barrier {
    None,
    Server(Server),
    Client(Box<Client>),
    /// The container restarted after the barrier opened. The master's sidecar still listens, so
    /// that it can refuse late ranks.
    AlreadyOpened {
        _server: Option<Server>,
    },
}

pub(super) enum JoinResult {
    /// Neither `--barrier` nor `--max-restarts` is set.
    NoBarrier,
    /// The operator has cancelled the barrier, or it opened before this container restarted.
    Skipped,
    /// With `--lenient`, the hosts are unknown if the barrier had opened without this rank.
    Released(WaitResult),
}

impl Barrier {
    /// On the master, this starts listening.
    pub fn new(
        settings: Option<BarrierSettings>,
        is_master: bool,
        has_opened: bool,
    ) -> Result<Self, String> {
        let Some(settings) = settings else {
            return Ok(Self::None);
        };
        Ok(match (is_master, has_opened) {
            (true, false) => Self::Server(Server::listen(settings)?),
            (false, false) => Self::Client(Box::new(Client::new(settings))),
            (true, true) => {
                let server = Server::listen(settings)?;
                server.dispatch(Event::AlreadyOpened);
                Self::AlreadyOpened {
                    _server: Some(server),
                }
            }
            (false, true) => Self::AlreadyOpened { _server: None },
        })
    }

    /// Joins once every target but the master is ready, and waits for the release. `next_attempt`
    /// is `None` without `--max-restarts`.
    pub async fn join(
        &mut self,
        targets: &mut TargetSet<'_>,
        next_attempt: Option<u32>,
    ) -> Result<JoinResult, Exit> {
        let cancellation = wait_for_cancellation(targets.context);
        match self {
            Self::None => Ok(JoinResult::NoBarrier),
            Self::AlreadyOpened { .. } => Ok(JoinResult::Skipped),
            Self::Server(server) => tokio::select! {
                biased;
                () = cancellation => {
                    server.dispatch(Event::Disconnect(LOCAL_CONNECTION));
                    Ok(JoinResult::Skipped)
                }
                release = server.join(targets, next_attempt) => Ok(JoinResult::Released(release)),
            },
            Self::Client(client) => tokio::select! {
                biased;
                () = cancellation => Ok(JoinResult::Skipped),
                result = client.join(targets, next_attempt) => result.map(JoinResult::Released),
            },
        }
    }

    /// On a worker, returns the master's address in the last attempt, unless the master was lost.
    pub fn get_master_address(&self) -> Option<IpAddr> {
        match self {
            Self::Client(client) => client.master_address,
            _ => None,
        }
    }

    /// Sends this rank's exit code to the coordinator.
    pub async fn report_exit(&mut self, code: u8) {
        match self {
            Self::Server(server) => {
                let message = WorkerMessage::Exited(code);
                server.dispatch(Event::Message(LOCAL_CONNECTION, message));
            }
            Self::Client(client) => client.report_exit(code).await,
            Self::None | Self::AlreadyOpened { .. } => {}
        }
    }

    /// Waits for the end of the attempt. Cancel-safe. The master also waits until it has sent the
    /// outcome to the workers, so it may exit afterwards.
    pub async fn wait_for_outcome(&mut self) -> AttemptOutcome {
        match self {
            Self::Server(server) => {
                let outcome = server.wait_for_outcome().await;
                server.flush().await;
                outcome
            }
            Self::Client(client) => client.wait_for_outcome().await,
            Self::None | Self::AlreadyOpened { .. } => pending().await,
        }
    }

    /// The returned function describes the missing ranks, which only the master knows.
    pub fn get_missing_ranks_reader(&self) -> impl Fn() -> Option<String> + use<> {
        let reader = match self {
            Self::Server(server) => Some(server.get_missing_ranks_reader()),
            _ => None,
        };
        move || reader.as_ref()?()
    }

    /// On the master, makes sure that the workers learn of a release or a timeout. After any other
    /// `result` they lose their connections, and wait for the next master.
    pub async fn publish_result(&self, result: &Result<WaitResult, Exit>, watchdog: &Watchdog) {
        let Self::Server(server) = self else {
            return;
        };
        match result {
            Ok(_) => {}
            Err(exit) if exit.is_timeout() => server.dispatch(Event::TimedOut),
            Err(_) => return,
        }
        watchdog.extend_deadline(server.get_flush_timeout());
        server.flush().await;
    }
}

/// Completes if the master status cancels the barrier. A status that has merely expired does not:
/// this pod may be partitioned from the others, and must not start alone.
async fn wait_for_cancellation(context: &WaitContext) {
    let Some(file) = &context.status_file else {
        return pending().await;
    };
    let is_cancelled = |snapshot: &StatusSnapshot| {
        let status = snapshot.status.as_ref()?;
        status.is_barrier_cancelled.then_some(())
    };
    file.wait_until(is_cancelled).await;
    tracing::warn!(
        "going on without the barrier, as part of the job has started without this pod \
         or has another size, so its pods may be a mix of old and new"
    );
    context.progress.clear_barrier_summary();
}
