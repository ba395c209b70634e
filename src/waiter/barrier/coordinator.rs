//! The master's side of the barrier as one state machine. It reads [`Event`]s, returns
//! [`Action`]s, and has no socket or clock, so tests can run it through any schedule.
//!
//! ```text
//!            all joined               all replied              success policy met
//! Gathering -----------> Confirming --------------> Running ------------------> Closed
//!   ^  ^--- a rank left ----'    '-- no restarts ------|-------------------------^
//!   '------------------ a rank failed or was lost -----'
//! ```
//!
//! The confirming heartbeat keeps a rank whose node died silently from being counted.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::mem::{self, Discriminant};
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::time::Duration;

use super::protocol::{
    ALL_JOINED_SUMMARY, AttemptOutcome, HEARTBEAT_INTERVAL, HostEntry, Join,
    MASTER_RESTARTING_SUFFIX, MasterMessage, Refusal, WORKER_TIMEOUT, WorkerMessage,
};
use crate::common::supervision::{
    CONNECTION_TIMEOUT, RankExit, RankFailure, SuccessPolicy, SuccessRule,
};

pub type ConnectionId = u64;
/// The master's own rank uses this id. It has no socket and gets no messages.
pub const LOCAL_CONNECTION: ConnectionId = 0;

/// Keeps a summary within one line of the protocol.
const MAX_RANGES_IN_SUMMARY: usize = 32;
/// The TCP timeout from a failed attempt until the rank acknowledges it. Sending the outcome
/// restarts TCP's timer, so [`CONNECTION_TIMEOUT`] would reserve a dead host's rank for too long.
/// A host that is up keeps its rank, even if its waiter never acknowledges, as 0.3.0 does not.
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug)]
pub enum Event {
    /// The address is the master's own, on that connection.
    Join(ConnectionId, Join, IpAddr),
    Message(ConnectionId, WorkerMessage),
    Disconnect(ConnectionId),
    /// The operator's current list of the addresses of terminating pods.
    Evicted(Vec<IpAddr>),
    /// Due every [`Coordinator::get_tick_interval`] while [`Coordinator::is_waiting`].
    Tick,
    /// The master's `--timeout` has expired.
    TimedOut,
    /// The barrier opened before the master's waiter restarted.
    AlreadyOpened,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// The text is one or more complete lines.
    Send(ConnectionId, Rc<str>),
    EnableKeepalive(ConnectionId),
    /// The connection must fail once the peer's host has been unreachable for this long.
    SetTcpTimeout(ConnectionId, Duration),
    Close(ConnectionId),
    /// The master's own rank may start.
    Release {
        hosts: Rc<str>,
        attempt: Option<u32>,
    },
    FinishAttempt(AttemptOutcome),
    /// Returned once per kind of refusal, so that no client can fill the log.
    LogRefusal(Refusal, Join),
}

#[derive(PartialEq)]
enum Phase {
    Gathering,
    Confirming,
    Running,
    /// Holds the reply to any further join.
    Closed(MasterMessage),
}

#[derive(Clone, Copy)]
enum RankState {
    Absent,
    Left,
    Joined(JoinedRank),
    Running,
    Succeeded,
    /// Its trainer of the failed attempt may still run, so no replacement may join yet.
    Stopping(ConnectionId),
}

#[derive(Clone, Copy)]
struct JoinedRank {
    host: HostEntry,
    needs_hosts: bool,
    next_attempt: Option<u32>,
    pending_heartbeats: u32,
    /// How long the oldest pending heartbeat has been unanswered.
    reply_delay: Duration,
}

pub struct Coordinator {
    job_id: String,
    own_rank: u32,
    success_rules: Vec<SuccessRule>,
    phase: Phase,
    /// Indexed by rank.
    ranks: Vec<RankState>,
    /// The rank of every connection that has joined.
    connections: BTreeMap<ConnectionId, u32>,
    /// The number of the current or last attempt.
    attempt: u32,
    joined_count: usize,
    /// How many joined ranks have a pending heartbeat.
    unconfirmed_count: usize,
    /// How many more ranks must succeed: one count per success rule, then one for the whole group.
    required_successes: Vec<u64>,
    since_heartbeat: Duration,
    has_membership_changed: bool,
    /// The address at which workers reach the master; loopback only if none used another.
    own_address: IpAddr,
    evicted: Vec<IpAddr>,
    logged_refusals: Vec<Discriminant<Refusal>>,
    /// The result of the event that is being handled.
    actions: Vec<Action>,
}

impl Coordinator {
    pub fn new(job_id: String, own_rank: u32, size: u32, success_policy: SuccessPolicy) -> Self {
        Self {
            job_id,
            own_rank,
            success_rules: success_policy.0,
            phase: Phase::Gathering,
            ranks: vec![RankState::Absent; size as usize],
            connections: BTreeMap::new(),
            attempt: 0,
            joined_count: 0,
            unconfirmed_count: 0,
            required_successes: Vec::new(),
            since_heartbeat: Duration::ZERO,
            has_membership_changed: false,
            own_address: Ipv4Addr::LOCALHOST.into(),
            evicted: Vec::new(),
            logged_refusals: Vec::new(),
            actions: Vec::new(),
        }
    }

    pub fn handle_event(&mut self, event: Event) -> Vec<Action> {
        match event {
            Event::Join(connection, join, own_address) => {
                match self.check_join(connection, &join) {
                    Ok(()) => self.add_rank(connection, &join, own_address),
                    Err(reply) => self.refuse_join(connection, join, reply),
                }
            }
            Event::Message(connection, message) => self.handle_message(connection, message),
            Event::Disconnect(connection) => self.remove_connection(connection),
            Event::Evicted(addresses) => {
                self.evicted = addresses;
                self.remove_expired_ranks(Duration::ZERO);
            }
            Event::Tick => self.handle_tick(),
            Event::TimedOut => {
                if let Some(summary) = self.describe_missing_ranks() {
                    let message = MasterMessage::TimedOut { summary };
                    self.broadcast(&message);
                    self.close_barrier(message);
                }
            }
            Event::AlreadyOpened => self.close_barrier(MasterMessage::Refused(Refusal::Opened)),
        }
        if self.have_all_joined() {
            self.refuse_incompatible_ranks();
        }
        if self.have_all_joined() {
            self.send_heartbeat();
            self.phase = Phase::Confirming;
        }
        if self.phase == Phase::Confirming && self.unconfirmed_count == 0 {
            self.release_ranks();
        }
        mem::take(&mut self.actions)
    }

    /// Whether the barrier has neither opened for the current attempt nor closed.
    pub fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Gathering | Phase::Confirming)
    }

    fn have_all_joined(&self) -> bool {
        self.phase == Phase::Gathering && self.joined_count == self.ranks.len()
    }

    /// A tick may send a line to every rank, so larger groups tick less often.
    pub fn get_tick_interval(&self) -> Duration {
        Duration::from_millis((self.ranks.len() as u64).clamp(100, 2500))
    }

    fn check_join(&self, connection: ConnectionId, join: &Join) -> Result<(), MasterMessage> {
        let size = self.ranks.len() as u32;
        let is_rank_free = || match self.ranks[join.rank as usize] {
            RankState::Absent | RankState::Left => true,
            // Only the waiter that ran the failed attempt asks for the next one, and it does so
            // after its trainer has ended. A replacement asks for attempt 0.
            RankState::Stopping(_) => join.next_attempt > Some(self.attempt),
            _ => false,
        };
        let refusal = match &self.phase {
            _ if join.job_id != self.job_id => Refusal::OtherJob,
            _ if join.world_size != size || join.rank >= size => Refusal::OtherSize(size),
            Phase::Closed(reply) => return Err(reply.clone()),
            _ if connection == LOCAL_CONNECTION => return Ok(()),
            _ if self.evicted.contains(&join.host.address) => Refusal::RankTaken,
            Phase::Gathering if join.rank != self.own_rank && is_rank_free() => return Ok(()),
            _ => Refusal::RankTaken,
        };
        Err(MasterMessage::Refused(refusal))
    }

    fn refuse_join(&mut self, connection: ConnectionId, join: Join, reply: MasterMessage) {
        self.send_refusal(connection, join, reply);
        self.actions.push(Action::Close(connection));
    }

    /// A release that includes a rank without `--max-restarts` has no attempt number. Ranks that
    /// are restarting would then exit, and leave the others' trainers to run alone. So if both
    /// kinds have joined, this refuses the kind that the master's own rank is not.
    fn refuse_incompatible_ranks(&mut self) {
        let get_next_attempt = |state: &RankState| match state {
            RankState::Joined(joined) => joined.next_attempt,
            _ => None,
        };
        let next_attempts = || self.ranks.iter().map(get_next_attempt);
        let is_restart = next_attempts().any(|attempt| attempt > Some(0));
        if !is_restart || next_attempts().all(|attempt| attempt.is_some()) {
            return;
        }
        let is_master_supervised = get_next_attempt(&self.ranks[self.own_rank as usize]).is_some();
        for (connection, rank) in self.connections.clone() {
            let RankState::Joined(joined) = self.ranks[rank as usize] else {
                continue;
            };
            let is_incompatible = match joined.next_attempt {
                None => is_master_supervised,
                Some(attempt) => attempt > 0 && !is_master_supervised,
            };
            if is_incompatible {
                let join = Join {
                    rank,
                    world_size: self.ranks.len() as u32,
                    host: joined.host,
                    needs_hosts: joined.needs_hosts,
                    job_id: self.job_id.clone(),
                    next_attempt: joined.next_attempt,
                };
                self.send_refusal(connection, join, MasterMessage::Refused(Refusal::RankTaken));
                self.remove_connection(connection);
            }
        }
    }

    fn send_refusal(&mut self, connection: ConnectionId, join: Join, reply: MasterMessage) {
        if let MasterMessage::Refused(refusal) = reply
            && !self.logged_refusals.contains(&mem::discriminant(&refusal))
        {
            self.logged_refusals.push(mem::discriminant(&refusal));
            self.actions.push(Action::LogRefusal(refusal, join));
        }
        self.actions.push(Action::Send(connection, encode(&reply)));
    }

    fn add_rank(&mut self, connection: ConnectionId, join: &Join, own_address: IpAddr) {
        if let RankState::Stopping(connection) = self.ranks[join.rank as usize] {
            self.remove_connection(connection);
        }
        self.ranks[join.rank as usize] = RankState::Joined(JoinedRank {
            host: join.host,
            needs_hosts: join.needs_hosts,
            next_attempt: join.next_attempt,
            pending_heartbeats: 0,
            reply_delay: Duration::ZERO,
        });
        self.connections.insert(connection, join.rank);
        self.joined_count += 1;
        self.has_membership_changed = true;
        if connection != LOCAL_CONNECTION && self.own_address.is_loopback() {
            self.own_address = own_address;
        }
    }

    fn handle_message(&mut self, connection: ConnectionId, message: WorkerMessage) {
        let Some(&rank) = self.connections.get(&connection) else {
            return;
        };
        match (&mut self.ranks[rank as usize], message) {
            (RankState::Joined(joined), WorkerMessage::HeartbeatReply)
                if joined.pending_heartbeats > 0 =>
            {
                joined.pending_heartbeats -= 1;
                joined.reply_delay = Duration::ZERO;
                self.unconfirmed_count -= usize::from(joined.pending_heartbeats == 0);
            }
            (RankState::Running, WorkerMessage::Exited(0)) => self.record_success(rank),
            (RankState::Running, WorkerMessage::Exited(code)) => {
                self.fail_attempt(rank, RankExit::Exited(code));
            }
            // This exit code was sent before the outcome arrived.
            (RankState::Stopping(_), WorkerMessage::Exited(_)) => {}
            (RankState::Stopping(_), WorkerMessage::Stopping) => {
                let action = Action::SetTcpTimeout(connection, CONNECTION_TIMEOUT);
                self.actions.push(action);
            }
            _ => self.remove_connection(connection),
        }
    }

    fn remove_connection(&mut self, connection: ConnectionId) {
        let Some(rank) = self.connections.remove(&connection) else {
            return;
        };
        self.actions.push(Action::Close(connection));
        match mem::replace(&mut self.ranks[rank as usize], RankState::Absent) {
            RankState::Joined(joined) => {
                self.ranks[rank as usize] = RankState::Left;
                self.joined_count -= 1;
                self.unconfirmed_count -= usize::from(joined.pending_heartbeats > 0);
                self.has_membership_changed = true;
                self.phase = Phase::Gathering;
            }
            // A rank that has succeeded counts too, because its replacement could not run alone.
            RankState::Running | RankState::Succeeded => self.fail_attempt(rank, RankExit::Lost),
            _ => {}
        }
    }

    fn handle_tick(&mut self) {
        let interval = self.get_tick_interval();
        self.remove_expired_ranks(interval);
        self.since_heartbeat += interval;
        let is_due = self.since_heartbeat + interval > HEARTBEAT_INTERVAL;
        // No heartbeat follows the confirming one. A reply that arrived after the close would
        // reset the connection and truncate the list of hosts.
        if self.phase == Phase::Gathering && (is_due || self.has_membership_changed) {
            self.send_heartbeat();
        }
    }

    /// Advances each rank's timeout by `elapsed`, and removes those that expired or were evicted.
    fn remove_expired_ranks(&mut self, elapsed: Duration) {
        let mut expired = Vec::new();
        for (&connection, &rank) in self.connections.range(LOCAL_CONNECTION + 1..) {
            let is_expired = match &mut self.ranks[rank as usize] {
                RankState::Joined(joined) => {
                    joined.reply_delay += elapsed * joined.pending_heartbeats.min(1);
                    joined.reply_delay > WORKER_TIMEOUT
                        || self.evicted.contains(&joined.host.address)
                }
                _ => false,
            };
            expired.extend(is_expired.then_some(connection));
        }
        for connection in expired {
            self.remove_connection(connection);
        }
    }

    fn send_heartbeat(&mut self) {
        let summary = self.describe_missing_ranks().unwrap_or_default();
        let line = encode(&MasterMessage::Heartbeat { summary });
        for (&connection, &rank) in self.connections.range(LOCAL_CONNECTION + 1..) {
            if let RankState::Joined(joined) = &mut self.ranks[rank as usize] {
                self.unconfirmed_count += usize::from(joined.pending_heartbeats == 0);
                joined.pending_heartbeats += 1;
                self.actions.push(Action::Send(connection, line.clone()));
            }
        }
        (self.since_heartbeat, self.has_membership_changed) = (Duration::ZERO, false);
    }

    fn broadcast(&mut self, message: &MasterMessage) {
        let line = encode(message);
        for (&connection, _) in self.connections.range(LOCAL_CONNECTION + 1..) {
            self.actions.push(Action::Send(connection, line.clone()));
        }
    }

    fn release_ranks(&mut self) {
        // The highest number counts, so the restart count survives the loss of any rank. There
        // are no restarts unless every rank has `--max-restarts`.
        let (mut attempt, mut hosts) = (Some(0), String::new());
        for (rank, state) in (0..).zip(&self.ranks) {
            if let RankState::Joined(mut joined) = *state {
                attempt = attempt.zip(joined.next_attempt).map(|(a, b)| a.max(b));
                // A rank on the master's host knows only a loopback address.
                let address = &mut joined.host.address;
                if rank == self.own_rank || address.is_loopback() && !self.own_address.is_loopback()
                {
                    *address = self.own_address;
                }
                let _ = writeln!(hosts, "{}", joined.host);
            }
        }
        let hosts: Rc<str> = hosts.into();
        self.broadcast(&MasterMessage::Go { attempt });
        for (&connection, &rank) in self.connections.range(LOCAL_CONNECTION + 1..) {
            if matches!(self.ranks[rank as usize], RankState::Joined(joined) if joined.needs_hosts)
            {
                self.actions.push(Action::Send(connection, hosts.clone()));
            }
            self.actions
                .extend(attempt.map(|_| Action::EnableKeepalive(connection)));
        }
        self.actions.push(Action::Release { hosts, attempt });
        let Some(attempt) = attempt else {
            return self.close_barrier(MasterMessage::Refused(Refusal::Opened));
        };
        (self.phase, self.attempt, self.joined_count) = (Phase::Running, attempt, 0);
        self.ranks.fill(RankState::Running);
        let by_rule = self
            .success_rules
            .iter()
            .map(SuccessRule::get_required_count);
        self.required_successes = by_rule.chain([self.ranks.len() as u64]).collect();
    }

    fn record_success(&mut self, rank: u32) {
        self.ranks[rank as usize] = RankState::Succeeded;
        for (index, required) in self.required_successes.iter_mut().enumerate() {
            let rule = self.success_rules.get(index);
            *required -= u64::from(rule.is_none_or(|rule| rule.ranks.contains(rank)));
        }
        if self.required_successes.contains(&0) {
            self.finish_attempt(AttemptOutcome::Succeeded);
            // A waiter that joins now may belong to a new run, so it must not be told of a success.
            self.close_barrier(MasterMessage::Refused(Refusal::RankTaken));
        }
    }

    fn fail_attempt(&mut self, rank: u32, cause: RankExit) {
        self.finish_attempt(AttemptOutcome::Failed(RankFailure { rank, cause }));
        self.phase = Phase::Gathering;
        for (&connection, &rank) in &self.connections {
            self.ranks[rank as usize] = RankState::Stopping(connection);
            if connection != LOCAL_CONNECTION {
                let action = Action::SetTcpTimeout(connection, ACKNOWLEDGEMENT_TIMEOUT);
                self.actions.push(action);
            }
        }
    }

    fn finish_attempt(&mut self, outcome: AttemptOutcome) {
        self.broadcast(&MasterMessage::Outcome(outcome));
        self.actions.push(Action::FinishAttempt(outcome));
    }

    fn close_barrier(&mut self, reply: MasterMessage) {
        let connections = mem::take(&mut self.connections).into_keys();
        self.actions.extend(connections.map(Action::Close));
        self.phase = Phase::Closed(reply);
    }

    /// Returns `None` unless the barrier is waiting. Ranks that never joined are listed first,
    /// because the others may have left only because their own timeout was shorter.
    pub fn describe_missing_ranks(&self) -> Option<String> {
        if !self.is_waiting() {
            return None;
        }
        let size = self.ranks.len();
        let (absent, absent_ranks) =
            self.list_ranks(|state| matches!(state, RankState::Absent | RankState::Stopping(_)));
        let (left, left_ranks) = self.list_ranks(|state| matches!(state, RankState::Left));
        let mut summary = match (absent, left) {
            (0, 0) if self.phase == Phase::Confirming => {
                let (count, ranks) = self.list_ranks(
                    |state| matches!(state, RankState::Joined(rank) if rank.pending_heartbeats > 0),
                );
                format!("missing {count} of {size}: {ranks}, joined but not responding")
            }
            (0, 0) => ALL_JOINED_SUMMARY.to_owned(),
            (_, 0) => format!("missing {absent} of {size}: {absent_ranks}"),
            (0, _) => {
                format!("missing {left} of {size}: {left_ranks}, joined and then disconnected")
            }
            _ => format!(
                "missing {absent} of {size}: {absent_ranks}; {left} more disconnected: {left_ranks}"
            ),
        };
        if let RankState::Stopping(_) = self.ranks[self.own_rank as usize] {
            summary += MASTER_RESTARTING_SUFFIX;
        }
        Some(summary)
    }

    /// Returns how many ranks match `predicate`, and a list such as `7, 36-37`.
    fn list_ranks(&self, predicate: fn(&RankState) -> bool) -> (usize, String) {
        let (mut count, mut listed_count, mut first) = (0, 0, 0);
        let mut ranges = Vec::new();
        for run in self.ranks.chunk_by(|a, b| predicate(a) == predicate(b)) {
            if predicate(&run[0]) {
                count += run.len();
                if ranges.len() < MAX_RANGES_IN_SUMMARY {
                    listed_count += run.len();
                    ranges.push(match run.len() {
                        1 => first.to_string(),
                        length => format!("{first}-{}", first + length - 1),
                    });
                }
            }
            first += run.len();
        }
        let mut text = ranges.join(", ");
        if count > listed_count {
            let _ = write!(text, " and {} more", count - listed_count);
        }
        (count, text)
    }
}

fn encode(message: &MasterMessage) -> Rc<str> {
    format!("{message}\n").into()
}

#[cfg(test)]
mod tests;
