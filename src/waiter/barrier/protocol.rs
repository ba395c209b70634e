//! The barrier's wire format, one line of ASCII per message, and the connection that carries it.
//! Waiters of different versions share a group during an upgrade, so existing lines never change.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::common::scalar::parse_count;
use crate::common::supervision::{CONNECTION_TIMEOUT, RankExit, RankFailure, SuccessPolicy};
use crate::common::target::Port;
use crate::waiter::reason::Reason;

/// The master sends first, so that a worker never writes to an unrelated service.
pub const GREETING: &str = "wait-for-master barrier 1";
/// The summary in the heartbeat that confirms a complete group.
pub const ALL_JOINED_SUMMARY: &str = "all have come, and not all have answered the last call";
/// Ends the summary while the master's own trainer of the previous attempt may still run.
pub const MASTER_RESTARTING_SUFFIX: &str = "; the master is restarting";

pub const MAX_RANKS: u32 = 100_000;
pub const MAX_WORKER_LINE: usize = 256;
pub const MAX_MASTER_LINE: usize = 1024;

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// The master disconnects a worker that has not joined, or answered a heartbeat, within this time.
pub const WORKER_TIMEOUT: Duration = Duration::from_secs(10);
/// Exceeds the sum of the two above, because no heartbeat follows the confirming one.
pub const MASTER_TIMEOUT: Duration = Duration::from_secs(20);

const KEEPALIVE_IDLE: Duration = Duration::from_secs(5);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// Returns the text of a line that is complete and printable.
pub fn decode_line(line: &[u8]) -> Option<&str> {
    let text = std::str::from_utf8(line.strip_suffix(b"\n")?).ok()?;
    text.chars().all(|c| matches!(c, ' '..='~')).then_some(text)
}

/// A line of the hostfile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostEntry {
    pub address: IpAddr,
    pub slots: u32,
}

impl HostEntry {
    pub fn parse(text: &str) -> Option<Self> {
        let (address, slots) = text.split_once(" slots=")?;
        Some(Self {
            address: address.parse().ok()?,
            slots: parse_count(slots).ok()?,
        })
    }
}

impl fmt::Display for HostEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} slots={}", self.address, self.slots)
    }
}

/// A worker's first line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Join {
    pub rank: u32,
    pub world_size: u32,
    /// The worker sends its own address, because a proxy or NAT hides it from the master.
    pub host: HostEntry,
    pub needs_hosts: bool,
    pub job_id: String,
    /// `None` without `--max-restarts`.
    pub next_attempt: Option<u32>,
}

impl Join {
    pub fn parse(text: &str) -> Option<Self> {
        let (next_attempt, text) = match text
            .strip_prefix("attempt ")
            .and_then(|rest| rest.split_once(' '))
        {
            Some((number, rest)) => (Some(number.parse().ok()?), rest),
            None => (None, text),
        };
        let mut words = text.strip_prefix("join ")?.splitn(6, ' ');
        Some(Self {
            next_attempt,
            rank: words.next()?.parse().ok()?,
            world_size: words.next()?.parse().ok()?,
            host: HostEntry {
                address: words.next()?.parse().ok()?,
                slots: parse_count(words.next()?).ok()?,
            },
            needs_hosts: words.next()?.parse().ok()?,
            job_id: words.next()?.to_owned(),
        })
    }
}

impl fmt::Display for Join {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, size, HostEntry { address, slots }) = (self.rank, self.world_size, self.host);
        let (needs_hosts, job_id) = (self.needs_hosts, &self.job_id);
        if let Some(attempt) = self.next_attempt {
            write!(f, "attempt {attempt} ")?;
        }
        write!(
            f,
            "join {rank} {size} {address} {slots} {needs_hosts} {job_id}"
        )
    }
}

/// This process's options for the barrier, most of which it sends in its [`Join`].
pub struct BarrierSettings {
    pub rank: u32,
    pub world_size: u32,
    pub job_id: String,
    pub port: Port,
    pub slots: u32,
    pub needs_hosts: bool,
    pub success_policy: SuccessPolicy,
    /// `--lenient`: if the barrier has opened without this process, it continues instead of failing.
    pub allows_late_join: bool,
}

impl BarrierSettings {
    pub fn build_join(&self, address: IpAddr, next_attempt: Option<u32>) -> Join {
        let slots = self.slots;
        Join {
            rank: self.rank,
            world_size: self.world_size,
            host: HostEntry { address, slots },
            needs_hosts: self.needs_hosts,
            job_id: self.job_id.clone(),
            next_attempt,
        }
    }
}

/// What a worker sends after its [`Join`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerMessage {
    HeartbeatReply,
    Exited(u8),
    /// Acknowledges a failed attempt. The worker closes the connection once its trainer has ended.
    Stopping,
}

impl WorkerMessage {
    pub fn parse(text: &str) -> Option<Self> {
        Some(match text {
            "here" => Self::HeartbeatReply,
            "stopping" => Self::Stopping,
            _ => Self::Exited(text.strip_prefix("exited ")?.parse().ok()?),
        })
    }
}

impl fmt::Display for WorkerMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::HeartbeatReply => f.write_str("here"),
            Self::Exited(code) => write!(f, "exited {code}"),
            Self::Stopping => f.write_str("stopping"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    OtherJob,
    /// Holds the master's world size.
    OtherSize(u32),
    RankTaken,
    Opened,
}

impl Refusal {
    pub(crate) fn to_reason(self) -> Reason {
        match self {
            Self::OtherJob => Reason::OtherJob,
            Self::OtherSize(_) => Reason::OtherSize,
            Self::RankTaken => Reason::RankTaken,
            Self::Opened => Reason::NoBarrier,
        }
    }
}

/// The result of an attempt, which is the same for every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptOutcome {
    Succeeded,
    Failed(RankFailure),
}

/// What the master sends after its greeting. A `summary` is text such as `missing 1 of 4: 3`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MasterMessage {
    Heartbeat {
        summary: String,
    },
    /// One [`HostEntry`] line per rank follows, if the worker needs them. With an `attempt`, the
    /// connection stays open for the worker's exit code and the attempt's outcome.
    Go {
        attempt: Option<u32>,
    },
    Outcome(AttemptOutcome),
    TimedOut {
        summary: String,
    },
    Refused(Refusal),
}

impl MasterMessage {
    pub fn parse(text: &str) -> Option<Self> {
        let (keyword, rest) = text.split_once(' ').unwrap_or((text, ""));
        let summary = rest.to_owned();
        Some(match (keyword, rest) {
            ("call", _) => Self::Heartbeat { summary },
            ("go", "") => Self::Go { attempt: None },
            ("go", number) => Self::Go {
                attempt: Some(number.parse().ok()?),
            },
            ("succeeded", "") => Self::Outcome(AttemptOutcome::Succeeded),
            ("failed", _) => {
                let (rank, cause) = rest.split_once(' ')?;
                let cause = match (cause, WorkerMessage::parse(cause)) {
                    ("lost", _) => RankExit::Lost,
                    (_, Some(WorkerMessage::Exited(code @ 1..))) => RankExit::Exited(code),
                    _ => return None,
                };
                let rank = rank.parse().ok()?;
                Self::Outcome(AttemptOutcome::Failed(RankFailure { rank, cause }))
            }
            ("timeout", _) => Self::TimedOut { summary },
            ("other-job", "") => Self::Refused(Refusal::OtherJob),
            ("other-size", size) => Self::Refused(Refusal::OtherSize(size.parse().ok()?)),
            ("rank-taken", "") => Self::Refused(Refusal::RankTaken),
            ("opened", "") => Self::Refused(Refusal::Opened),
            _ => return None,
        })
    }
}

impl fmt::Display for MasterMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Heartbeat { summary } => write!(f, "call {summary}"),
            Self::Go { attempt: None } => f.write_str("go"),
            Self::Go {
                attempt: Some(number),
            } => write!(f, "go {number}"),
            Self::Outcome(AttemptOutcome::Succeeded) => f.write_str("succeeded"),
            Self::Outcome(AttemptOutcome::Failed(RankFailure { rank, cause })) => match cause {
                RankExit::Exited(code) => write!(f, "failed {rank} exited {code}"),
                RankExit::Lost => write!(f, "failed {rank} lost"),
            },
            Self::TimedOut { summary } => write!(f, "timeout {summary}"),
            Self::Refused(Refusal::OtherJob) => f.write_str("other-job"),
            Self::Refused(Refusal::OtherSize(size)) => write!(f, "other-size {size}"),
            Self::Refused(Refusal::RankTaken) => f.write_str("rank-taken"),
            Self::Refused(Refusal::Opened) => f.write_str("opened"),
        }
    }
}

/// A TCP connection that carries lines of a bounded length.
pub(super) struct Connection {
    stream: BufReader<TcpStream>,
    partial_line: Vec<u8>,
    max_line_bytes: usize,
}

impl Connection {
    pub fn new(stream: TcpStream, max_line_bytes: usize) -> Self {
        // The peer waits for each line, so Nagle's algorithm would only add latency.
        let _ = stream.set_nodelay(true);
        Self {
            stream: BufReader::with_capacity(max_line_bytes, stream),
            partial_line: Vec::new(),
            max_line_bytes,
        }
    }

    /// While trainers run, TCP keepalive replaces heartbeats, so that a waiter which is starved of
    /// CPU is not lost. The connection fails within [`CONNECTION_TIMEOUT`] of a partition.
    pub fn enable_keepalive(&self) {
        let socket = self.stream.get_ref();
        let probe_count = (CONNECTION_TIMEOUT - KEEPALIVE_IDLE - KEEPALIVE_INTERVAL).as_secs();
        // Each call fails only if the connection has already ended.
        let _ = sockopt::set_tcp_keepidle(socket, KEEPALIVE_IDLE);
        let _ = sockopt::set_tcp_keepintvl(socket, KEEPALIVE_INTERVAL);
        let _ = sockopt::set_tcp_keepcnt(socket, probe_count as u32);
        self.set_tcp_timeout(CONNECTION_TIMEOUT);
        let _ = sockopt::set_socket_keepalive(socket, true);
    }

    /// The connection fails within `timeout` if the peer's kernel acknowledges nothing.
    pub fn set_tcp_timeout(&self, timeout: Duration) {
        let milliseconds = (timeout - KEEPALIVE_INTERVAL).as_millis() as u32;
        let _ = sockopt::set_tcp_user_timeout(self.stream.get_ref(), milliseconds);
    }

    /// Returns `None` if the peer has disconnected or sent an invalid line. Cancel-safe.
    pub async fn read_line(&mut self) -> Option<String> {
        let limit = self.max_line_bytes - self.partial_line.len();
        let mut reader = (&mut self.stream).take(limit as u64);
        let result = reader.read_until(b'\n', &mut self.partial_line).await;
        let line = std::mem::take(&mut self.partial_line);
        result.ok().and(decode_line(&line)).map(str::to_owned)
    }

    pub async fn write_line(&mut self, message: impl fmt::Display) {
        self.write_text(&format!("{message}\n")).await;
    }

    /// A write error shows at the next read, after the last lines that the peer sent.
    pub async fn write_text(&mut self, text: &str) {
        let _ = self.stream.write_all(text.as_bytes()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::common::args::MAX_JOB_ID_BYTES;

    #[test]
    fn longest_join_fits_a_line() {
        let join = Join {
            rank: u32::MAX,
            world_size: u32::MAX,
            host: HostEntry {
                address: IpAddr::from([0xffff; 8]),
                slots: u32::MAX,
            },
            needs_hosts: false,
            next_attempt: Some(u32::MAX),
            job_id: "j ".repeat(MAX_JOB_ID_BYTES / 2),
        };
        assert!(join.to_string().len() < MAX_WORKER_LINE);
        assert_eq!(Join::parse(&join.to_string()), Some(join));
    }
}
