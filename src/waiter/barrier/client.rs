//! A worker's side of the barrier. It connects to the master, joins and answers heartbeats, and
//! retries if that fails. With `--max-restarts` it then sends its exit code and reads the outcome.

use std::future::pending;
use std::net::{IpAddr, SocketAddr};

use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};

use super::protocol::{
    ALL_JOINED_SUMMARY, AttemptOutcome, BarrierSettings, Connection, GREETING, HostEntry,
    MASTER_RESTARTING_SUFFIX, MASTER_TIMEOUT, MAX_MASTER_LINE, MasterMessage, Refusal,
    WorkerMessage,
};
use crate::common::master_status::MasterPhase;
use crate::common::supervision::{RankExit, RankFailure};
use crate::waiter::process::exit::Exit;
use crate::waiter::reason::{Failure, Reason};
use crate::waiter::wait::probe::ProbeError;
use crate::waiter::wait::target::{TargetWaiter, WaitContext};
use crate::waiter::wait::{HostfileSource, TargetSet, WaitResult};

const LATE_JOIN_MESSAGE: &str =
    "the barrier has already opened, and the job started without this process";
const MASTER_LOST: RankFailure = RankFailure {
    rank: 0,
    cause: RankExit::Lost,
};

pub struct Client {
    settings: BarrierSettings,
    /// Open from the release until the trainer has ended, which reserves the rank for that time.
    connection: Option<Connection>,
    /// The master's address in the last attempt, unless it was lost.
    pub master_address: Option<IpAddr>,
    /// The trainer's failure, and the deadline for the master's reply to it.
    reported_failure: Option<(RankExit, Instant)>,
    outcome: Option<AttemptOutcome>,
}

impl Client {
    pub fn new(settings: BarrierSettings) -> Self {
        Self {
            settings,
            connection: None,
            master_address: None,
            reported_failure: None,
            outcome: None,
        }
    }

    /// Joins once the other targets are ready, and waits for the release.
    pub async fn join(
        &mut self,
        targets: &mut TargetSet<'_>,
        next_attempt: Option<u32>,
    ) -> Result<WaitResult, Exit> {
        (self.connection, self.reported_failure, self.outcome) = (None, None, None);
        targets.wait_for_other_targets().await;
        let context = targets.context;
        let master = targets
            .master
            .as_mut()
            .expect("a barrier's master is known");
        if let Some(address) = self.master_address
            && let Ok(result) = self
                .try_join(context, master, &[address], next_attempt, None)
                .await
        {
            return result;
        }
        let try_join = async |master: &TargetWaiter<'_>, addresses: &[IpAddr]| {
            let status_addresses = read_status_addresses(context);
            self.try_join(context, master, addresses, next_attempt, status_addresses)
                .await
        };
        master.connect_to_master_pod(try_join).await
    }

    /// Makes one connection. The outer error is retried, and the inner result is final.
    /// `status_addresses` is what the master status contained when `addresses` were resolved.
    async fn try_join(
        &mut self,
        context: &WaitContext,
        master: &TargetWaiter<'_>,
        addresses: &[IpAddr],
        next_attempt: Option<u32>,
        status_addresses: Option<Vec<IpAddr>>,
    ) -> Result<Result<WaitResult, Exit>, Failure> {
        let settings = &self.settings;
        master.set_provisional_failure(Reason::ConnectTimeout, addresses);
        let probe = master.build_probe(addresses, settings.port);
        let handshake = probe.run_exchange(Reason::NotABarrier, read_greeting).await;
        let (address, (mut connection, own_address)) = handshake.map_err(|mut failure| {
            if failure.reason == Reason::Refused {
                failure.reason = Reason::NoBarrier;
            }
            failure
        })?;
        let join = settings.build_join(own_address, next_attempt);
        connection.write_line(join).await;
        master.set_provisional_failure(Reason::MissingRanks, addresses);
        let is_master_replaced = || {
            let current = read_status_addresses(context);
            current != status_addresses
                && current.is_some_and(|current| !current.contains(&address))
        };
        let reply = answer_heartbeats(&mut connection, context, master, is_master_replaced).await;
        context.progress.clear_barrier_summary();
        let build_failure = |reason, detail: &str| Failure {
            reason,
            detail: format!("{}{detail}", SocketAddr::new(address, settings.port.get())),
            nameserver: None,
        };
        let (hosts, attempt) = match reply.map_err(|reason| build_failure(reason, ""))? {
            MasterMessage::Go { attempt } => {
                let hosts = read_hosts(&mut connection, settings).await;
                let hosts = hosts.ok_or_else(|| build_failure(Reason::BarrierLost, ""))?;
                (HostfileSource::BarrierRanks(hosts), attempt)
            }
            MasterMessage::TimedOut { summary } => {
                let message = format!("the master timed out waiting for the barrier: {summary}");
                return Ok(Err(Exit::timed_out(message)));
            }
            MasterMessage::Refused(Refusal::Opened) if settings.allows_late_join => {
                tracing::warn!("{LATE_JOIN_MESSAGE}; continuing with no hostfile");
                (HostfileSource::Unknown, None)
            }
            MasterMessage::Refused(Refusal::Opened) => {
                return Ok(Err(Exit::failure(format!(
                    "{LATE_JOIN_MESSAGE}; restart the whole job"
                ))));
            }
            MasterMessage::Refused(Refusal::OtherSize(size)) => {
                let detail = format!(" (its size is {size}, and ours {})", settings.world_size);
                return Err(build_failure(Reason::OtherSize, &detail));
            }
            MasterMessage::Refused(refusal) => {
                let detail = format!(" as rank {}", settings.rank);
                return Err(build_failure(refusal.to_reason(), &detail));
            }
            _ => return Err(build_failure(Reason::BarrierLost, "")),
        };
        if attempt.is_some() {
            connection.enable_keepalive();
            self.connection = Some(connection);
        }
        self.master_address = Some(address);
        Ok(Ok(WaitResult {
            master_address: Some(address),
            hosts,
            attempt,
        }))
    }

    pub async fn report_exit(&mut self, code: u8) {
        if code != 0 {
            self.reported_failure = Some((RankExit::Exited(code), Instant::now() + MASTER_TIMEOUT));
        }
        if let Some(connection) = &mut self.connection {
            connection.write_line(WorkerMessage::Exited(code)).await;
        }
    }

    /// Cancel-safe, and returns the same outcome until the next join.
    pub async fn wait_for_outcome(&mut self) -> AttemptOutcome {
        let connection = match (self.outcome, &mut self.connection) {
            (Some(outcome), _) => return outcome,
            (None, Some(connection)) => connection,
            (None, None) => return pending().await,
        };
        let rank = self.settings.rank;
        let line = match self.reported_failure {
            // The report has restarted TCP's timeout, and any failure ends the attempt.
            Some((cause, deadline)) => timeout_at(deadline, connection.read_line())
                .await
                .map_err(|_| RankFailure { rank, cause }),
            None => Ok(connection.read_line().await),
        };
        let message = line.map(|line| line.as_deref().and_then(MasterMessage::parse));
        let Ok(Some(MasterMessage::Outcome(outcome))) = message else {
            self.master_address = None;
            let failure = message.err().unwrap_or(MASTER_LOST);
            return *self.outcome.insert(AttemptOutcome::Failed(failure));
        };
        self.outcome = Some(outcome);
        if outcome != AttemptOutcome::Succeeded {
            connection.write_line(WorkerMessage::Stopping).await;
        }
        outcome
    }
}

/// Returns the connection, and this process's address on it.
async fn read_greeting(stream: TcpStream) -> Result<(Connection, IpAddr), ProbeError> {
    let own_address = stream.local_addr().map_err(|_| Reason::BarrierLost)?;
    let mut connection = Connection::new(stream, MAX_MASTER_LINE);
    if connection.read_line().await.as_deref() != Some(GREETING) {
        return Err(Reason::NotABarrier.into());
    }
    Ok((connection, own_address.ip().to_canonical()))
}

/// Returns the first message that is not a heartbeat.
async fn answer_heartbeats(
    connection: &mut Connection,
    context: &WaitContext,
    master: &TargetWaiter<'_>,
    is_master_replaced: impl Fn() -> bool,
) -> Result<MasterMessage, Reason> {
    loop {
        let line = read_line_with_timeout(connection).await;
        let summary = match line.as_deref().and_then(MasterMessage::parse) {
            Some(MasterMessage::Heartbeat { summary }) => summary,
            message => return message.ok_or(Reason::BarrierLost),
        };
        connection.write_line(WorkerMessage::HeartbeatReply).await;
        master.clear_failure();
        if summary == ALL_JOINED_SUMMARY {
            context.progress.set_barrier_summary(summary);
        // Workers stay with a master whose trainer still runs, so that its replacement can't start.
        } else if !summary.ends_with(MASTER_RESTARTING_SUFFIX) && is_master_replaced() {
            return Err(Reason::EarlierMaster);
        } else {
            context.progress.report_barrier_summary(summary);
        }
    }
}

/// Returns the addresses of the master's pod, if a fresh master status has them.
fn read_status_addresses(context: &WaitContext) -> Option<Vec<IpAddr>> {
    let snapshot = context.status_file.as_ref()?.read();
    let status = snapshot.is_fresh().then_some(snapshot.status)??;
    match status.phase {
        MasterPhase::Started(addresses) => Some(status.pod_ip.map_or(addresses, |pod| vec![pod])),
        _ => None,
    }
}

/// Validates each line as an address and a number, because a launcher will pass it to ssh.
async fn read_hosts(connection: &mut Connection, settings: &BarrierSettings) -> Option<String> {
    let mut hosts = String::new();
    if settings.needs_hosts {
        for _ in 0..settings.world_size {
            let line = read_line_with_timeout(connection).await?;
            HostEntry::parse(&line)?;
            hosts.extend([&line, "\n"]);
        }
    }
    Some(hosts)
}

async fn read_line_with_timeout(connection: &mut Connection) -> Option<String> {
    timeout(MASTER_TIMEOUT, connection.read_line()).await.ok()?
}
