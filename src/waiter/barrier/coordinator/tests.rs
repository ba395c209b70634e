//! Runs the coordinator against simulated ranks, through seeded random schedules. Messages on one
//! connection keep their order, as in TCP, and everything else happens in any order.

use std::collections::{HashSet, VecDeque};

use proptest::prelude::*;

use super::*;
use crate::waiter::barrier::protocol::{MAX_MASTER_LINE, MAX_RANKS};
use crate::waiter::supervisor::restart_policy::{Decision, RestartPolicy};

const MAX_RESTARTS: u32 = 3;
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

fn create_coordinator(size: u32, policy: &str) -> Coordinator {
    Coordinator::new("j".into(), 0, size, policy.parse().unwrap_or_default())
}

fn build_join(rank: u32, size: usize, next_attempt: Option<u32>) -> Join {
    Join {
        next_attempt,
        ..Join::parse(&format!("join {rank} {size} 127.0.0.1 1 false j")).unwrap()
    }
}

/// Uses the rank as the connection's id.
fn join_rank(coordinator: &mut Coordinator, rank: u32, next_attempt: Option<u32>) -> Vec<Action> {
    let join = build_join(rank, coordinator.ranks.len(), next_attempt);
    coordinator.handle_event(Event::Join(rank.into(), join, LOOPBACK))
}

fn send_line(coordinator: &mut Coordinator, connection: ConnectionId, line: &str) -> Vec<Action> {
    let message = WorkerMessage::parse(line).unwrap();
    coordinator.handle_event(Event::Message(connection, message))
}

fn start_attempt(size: u32, policy: &str) -> Coordinator {
    let mut coordinator = create_coordinator(size, policy);
    (0..size).for_each(|rank| drop(join_rank(&mut coordinator, rank, Some(0))));
    (1..size).for_each(|rank| drop(send_line(&mut coordinator, rank.into(), "here")));
    assert!(!coordinator.is_waiting());
    coordinator
}

#[test]
fn summary_lists_ranges_and_separates_absent_ranks_from_those_that_left() {
    let mut coordinator = create_coordinator(48, "");
    for rank in (0..48).filter(|rank| ![7, 36, 37].contains(rank)) {
        join_rank(&mut coordinator, rank, None);
    }
    let expected = "missing 3 of 48: 7, 36-37";
    assert_eq!(coordinator.describe_missing_ranks().unwrap(), expected);
    coordinator.handle_event(Event::Disconnect(47));
    assert_eq!(
        coordinator.describe_missing_ranks().unwrap(),
        format!("{expected}; 1 more disconnected: 47")
    );
}

#[test]
fn longest_summary_fits_a_line() {
    let mut coordinator = create_coordinator(MAX_RANKS, "");
    for rank in (0..MAX_RANKS).filter(|rank| *rank <= MAX_RANKS / 2 || rank % 4 >= 2) {
        join_rank(&mut coordinator, rank, None);
        if rank > MAX_RANKS / 2 {
            coordinator.handle_event(Event::Disconnect(rank.into()));
        }
    }
    let summary = coordinator.describe_missing_ranks().unwrap();
    assert!(summary.ends_with(" more"), "{summary}");
    let summary = summary + MASTER_RESTARTING_SUFFIX;
    assert!(encode(&MasterMessage::TimedOut { summary }).len() <= MAX_MASTER_LINE);
}

#[test]
fn only_replies_to_the_confirming_heartbeat_release_the_ranks() {
    let mut coordinator = create_coordinator(3, "");
    (0..3).for_each(|rank| drop(join_rank(&mut coordinator, rank, None)));
    send_line(&mut coordinator, 1, "here");
    assert_eq!(
        coordinator.describe_missing_ranks().unwrap(),
        "missing 1 of 3: 2, joined but not responding"
    );
    assert_eq!(send_line(&mut coordinator, 1, "here"), [Action::Close(1)]);
    join_rank(&mut coordinator, 1, None);
    for connection in [2, 1, 2] {
        assert!(coordinator.is_waiting());
        send_line(&mut coordinator, connection, "here");
    }
    assert!(!coordinator.is_waiting());
}

#[test]
fn rank_on_the_masters_host_gets_the_masters_external_address() {
    let mut coordinator = create_coordinator(2, "");
    join_rank(&mut coordinator, 0, None);
    let external = "192.0.2.1".parse().unwrap();
    coordinator.handle_event(Event::Join(1, build_join(1, 2, None), external));
    assert!(
        send_line(&mut coordinator, 1, "here").contains(&Action::Release {
            hosts: "192.0.2.1 slots=1\n".repeat(2).into(),
            attempt: None
        })
    );
}

#[test]
fn stopping_rank_is_reserved_until_its_connection_fails() {
    let mut coordinator = start_attempt(4, "");
    let actions = send_line(&mut coordinator, LOCAL_CONNECTION, "exited 1");
    assert!((1..4).all(|id| actions.contains(&Action::SetTcpTimeout(id, ACKNOWLEDGEMENT_TIMEOUT))));
    assert_eq!(
        send_line(&mut coordinator, 1, "stopping"),
        [Action::SetTcpTimeout(1, CONNECTION_TIMEOUT)]
    );
    let actions = (0..1000).flat_map(|_| coordinator.handle_event(Event::Tick));
    assert_eq!(Vec::from_iter(actions), []);
    coordinator.handle_event(Event::Disconnect(3));
    for (rank, is_refused) in [(1, true), (2, true), (3, false)] {
        let join = Event::Join(9, build_join(rank, 4, Some(0)), LOOPBACK);
        let actions = coordinator.handle_event(join);
        assert_eq!(actions.contains(&Action::Close(9)), is_refused);
    }
}

#[test]
fn restarting_rank_is_never_released_with_a_rank_that_has_no_max_restarts() {
    let refusal = encode(&MasterMessage::Refused(Refusal::RankTaken));
    for (next_attempts, refused_rank) in [
        ([Some(1), Some(1), None], 2),
        // In the last two, the master has been replaced.
        ([Some(0), None, Some(1)], 1),
        ([None, Some(1), Some(0)], 1),
    ] {
        let mut coordinator = create_coordinator(3, "");
        let joins = (0..).zip(next_attempts);
        let join = |(rank, attempt)| join_rank(&mut coordinator, rank, attempt);
        let actions = Vec::from_iter(joins.flat_map(join));
        let expected = [
            Action::Send(refused_rank.into(), refusal.clone()),
            Action::Close(refused_rank.into()),
        ];
        assert!(matches!(actions[0], Action::LogRefusal(..)));
        assert_eq!(actions[1..], expected);

        join_rank(&mut coordinator, refused_rank, Some(0));
        (1..3).for_each(|connection| drop(send_line(&mut coordinator, connection, "here")));
        assert!(!coordinator.is_waiting());
    }
}

#[test]
fn any_success_rule_ends_the_attempt() {
    for (policy, ranks) in [
        ("0", vec![1, 0]),
        ("0,3;1-3:2", vec![0, 1, 2]),
        ("0,3;1-3:2", vec![3, 0]),
        ("9", vec![0, 1, 2, 3]),
    ] {
        let mut coordinator = start_attempt(4, policy);
        for (index, rank) in ranks.iter().enumerate() {
            let actions = send_line(&mut coordinator, *rank, "exited 0");
            let has_succeeded = actions.contains(&Action::FinishAttempt(AttemptOutcome::Succeeded));
            assert_eq!(has_succeeded, index + 1 == ranks.len(), "{policy}");
        }
    }
}

/// `release` distinguishes attempts with the same number, as after every rank was replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Run {
    release: u32,
    attempt: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum WaiterState {
    Idle { next_attempt: u32 },
    Joining { next_attempt: u32 },
    Running(Run),
    Reported(Run),
    Stopping(Run, AttemptOutcome),
    Exited(u8),
}

/// One waiter process. A terminating one coexists with its replacement.
struct Waiter {
    rank: u32,
    state: WaiterState,
    is_terminating: bool,
    /// Set if the master may have lost track of it while its trainer runs.
    is_partitioned: bool,
    connection: Option<ConnectionId>,
    /// Messages from the master, each with the number of the latest release. `None` is a close.
    inbox: VecDeque<Option<(MasterMessage, u32)>>,
    /// Events in transit to the master.
    outbox: VecDeque<Event>,
}

struct Simulation {
    size: usize,
    coordinator: Coordinator,
    waiters: Vec<Waiter>,
    last_connection: ConnectionId,
    release_count: u32,
    /// The release and rank of each trainer that exited 0.
    successes: HashSet<(u32, u32)>,
}

impl Simulation {
    fn new(size: usize) -> Self {
        let mut simulation = Self {
            size,
            coordinator: create_coordinator(size as u32, ""),
            waiters: Vec::new(),
            last_connection: LOCAL_CONNECTION,
            release_count: 0,
            successes: HashSet::new(),
        };
        (0..size as u32).for_each(|rank| simulation.start_waiter(rank));
        simulation
    }

    fn start_waiter(&mut self, rank: u32) {
        self.waiters.push(Waiter {
            rank,
            state: WaiterState::Idle { next_attempt: 0 },
            is_terminating: false,
            is_partitioned: false,
            connection: None,
            inbox: VecDeque::new(),
            outbox: VecDeque::new(),
        });
    }

    /// Returns the indexes of the waiters that have something left to do.
    fn list_active_waiters(&self) -> Vec<usize> {
        let is_active = |waiter: &Waiter| {
            !matches!(waiter.state, WaiterState::Exited(_)) || !waiter.outbox.is_empty()
        };
        Vec::from_iter((0..self.waiters.len()).filter(|index| is_active(&self.waiters[*index])))
    }

    fn has_master(&self) -> bool {
        let is_master = |w: &Waiter| w.rank == 0 && !matches!(w.state, WaiterState::Exited(_));
        self.waiters.iter().any(is_master)
    }

    fn dispatch(&mut self, event: Event) {
        let actions = self.coordinator.handle_event(event);
        if actions.iter().any(|a| matches!(a, Action::Release { .. })) {
            self.release_count += 1;
            self.assert_no_trainer_runs();
        }
        for action in actions {
            let (connection, message) = match action {
                Action::Send(connection, line) => (connection, MasterMessage::parse(line.trim())),
                Action::Close(connection @ 1..) => (connection, None),
                Action::Release { attempt, .. } => (0, Some(MasterMessage::Go { attempt })),
                Action::FinishAttempt(outcome) => (0, Some(MasterMessage::Outcome(outcome))),
                _ => continue,
            };
            let message = message.map(|message| (message, self.release_count));
            let mut waiters = self.waiters.iter_mut();
            if let Some(waiter) = waiters.find(|waiter| waiter.connection == Some(connection)) {
                waiter.inbox.push_back(message);
            }
        }
    }

    fn assert_no_trainer_runs(&self) {
        for waiter in self.waiters.iter().filter(|waiter| !waiter.is_partitioned) {
            let is_running = matches!(
                waiter.state,
                WaiterState::Running(_) | WaiterState::Reported(_) | WaiterState::Stopping(..)
            );
            assert!(!is_running, "rank {} is {:?}", waiter.rank, waiter.state);
        }
    }

    fn deliver_event(&mut self, index: usize) {
        if let Some(event) = self.waiters[index].outbox.pop_front()
            && self.has_master()
        {
            self.dispatch(event);
        }
    }

    fn send_message(&mut self, index: usize, message: WorkerMessage) {
        match self.waiters[index].connection {
            Some(LOCAL_CONNECTION) => self.dispatch(Event::Message(LOCAL_CONNECTION, message)),
            Some(id) => self.waiters[index]
                .outbox
                .push_back(Event::Message(id, message)),
            None => {}
        }
    }

    fn close_connection(&mut self, index: usize) {
        let waiter = &mut self.waiters[index];
        let connection = waiter.connection.take().filter(|_| waiter.rank != 0);
        waiter.outbox.extend(connection.map(Event::Disconnect));
        waiter.inbox.clear();
    }

    fn join(&mut self, index: usize, next_attempt: u32) {
        let rank = self.waiters[index].rank;
        if !self.has_master() {
            return;
        }
        self.last_connection += 1;
        let connection = if rank == 0 { 0 } else { self.last_connection };
        let waiter = &mut self.waiters[index];
        waiter.connection = Some(connection);
        waiter.state = WaiterState::Joining { next_attempt };
        waiter.is_partitioned = false;
        let join = build_join(rank, self.size, Some(next_attempt));
        self.dispatch(Event::Join(connection, join, LOOPBACK));
    }

    /// The waiter takes its next step. If that is its trainer's exit, the code is `code`.
    fn step_waiter(&mut self, index: usize, code: u8) {
        use WaiterState::*;
        let waiter = &mut self.waiters[index];
        let (rank, state) = (waiter.rank, waiter.state);
        self.waiters[index].state = match (state, waiter.inbox.pop_front()) {
            (Running(_) | Reported(_), None) | (Idle { .. } | Joining { .. } | Stopping(..), _)
                if waiter.is_terminating =>
            {
                return self.exit_waiter(index, 143);
            }
            (Idle { next_attempt }, _) => return self.join(index, next_attempt),
            (Joining { next_attempt }, Some(message)) => match message {
                Some((MasterMessage::Heartbeat { .. }, _)) => {
                    return self.send_message(index, WorkerMessage::HeartbeatReply);
                }
                Some((MasterMessage::Go { attempt }, release)) => {
                    let attempt = attempt.unwrap();
                    assert!(attempt >= next_attempt);
                    Running(Run { release, attempt })
                }
                _ => {
                    self.close_connection(index);
                    Idle { next_attempt }
                }
            },
            (Running(run) | Reported(run), Some(Some((MasterMessage::Outcome(outcome), _)))) => {
                self.send_message(index, WorkerMessage::Stopping);
                Stopping(run, outcome)
            }
            (Running(run) | Reported(run), Some(_)) => {
                let cause = RankExit::Lost;
                Stopping(run, AttemptOutcome::Failed(RankFailure { rank: 0, cause }))
            }
            (Running(run), None) => {
                self.successes
                    .extend((code == 0).then_some((run.release, rank)));
                self.send_message(index, WorkerMessage::Exited(code));
                Reported(run)
            }
            (Stopping(run, outcome), _) => return self.finish_attempt(index, run, outcome),
            (state, _) => state,
        };
    }

    fn finish_attempt(&mut self, index: usize, run: Run, outcome: AttemptOutcome) {
        let policy = RestartPolicy {
            max_restarts: MAX_RESTARTS,
            fatal_exit_codes: Default::default(),
        };
        match policy.decide(run.attempt, outcome) {
            Decision::Succeed => {
                let mut ranks = 0..self.size as u32;
                assert!(ranks.all(|rank| self.successes.contains(&(run.release, rank))));
                self.exit_waiter(index, 0);
            }
            Decision::Fail(failure, _) => {
                assert!(failure.exit_code() != 0 && run.attempt == MAX_RESTARTS);
                self.exit_waiter(index, failure.exit_code());
            }
            Decision::Restart(_) => {
                self.close_connection(index);
                let next_attempt = run.attempt + 1;
                self.waiters[index].state = WaiterState::Idle { next_attempt };
            }
        }
    }

    fn exit_waiter(&mut self, index: usize, code: u8) {
        self.close_connection(index);
        let waiter = &mut self.waiters[index];
        waiter.state = WaiterState::Exited(code);
        if waiter.rank != 0 {
            return;
        }
        let is_replaced = waiter.is_terminating;
        self.coordinator = create_coordinator(self.size as u32, "");
        for waiter in &mut self.waiters {
            waiter.outbox.clear();
            if waiter.connection.take().is_some() {
                waiter.inbox.push_back(None);
                waiter.is_partitioned = true;
            }
        }
        if is_replaced {
            self.start_waiter(0);
        }
    }

    /// A worker's replacement starts at once. Workers reach a new master after the old has exited.
    fn terminate_waiter(&mut self, index: usize) {
        let waiter = &mut self.waiters[index];
        if !mem::replace(&mut waiter.is_terminating, true) && waiter.rank != 0 {
            let rank = waiter.rank;
            self.start_waiter(rank);
        }
    }

    fn kill_waiter(&mut self, index: usize) {
        self.terminate_waiter(index);
        self.exit_waiter(index, 137);
    }

    /// Both ends notice, each at its own time.
    fn partition_waiter(&mut self, index: usize) {
        let waiter = &mut self.waiters[index];
        if let Some(connection @ 1..) = waiter.connection {
            waiter.outbox.push_back(Event::Disconnect(connection));
            waiter.inbox = [None].into();
            (waiter.connection, waiter.is_partitioned) = (None, true);
        }
    }

    /// Runs without further faults until nothing changes. Every trainer exits with `code`.
    fn run_to_completion(&mut self, code: u8) {
        for _ in 0..100 {
            for index in self.list_active_waiters() {
                self.step_waiter(index, code);
                self.deliver_event(index);
            }
        }
    }
}

proptest! {
    #[test]
    fn attempts_never_overlap_and_success_requires_every_trainer(
        size in 1..5_usize,
        schedule in prop::collection::vec((0..90_u8, 0..60_usize), 0..600),
    ) {
        let mut simulation = Simulation::new(size);
        for (kind, choice) in schedule {
            let active = simulation.list_active_waiters();
            let Some(&index) = active.get(choice % active.len().max(1)) else {
                break;
            };
            match kind {
                0 => simulation.kill_waiter(index),
                1 => simulation.partition_waiter(index),
                2 => simulation.terminate_waiter(index),
                3..12 => simulation.step_waiter(index, 7),
                12..45 => simulation.deliver_event(index),
                _ => simulation.step_waiter(index, 0),
            }
        }
    }

    #[test]
    fn replacement_of_a_rank_lost_after_success_never_runs_a_trainer(
        size in 2..5_usize,
        lost in 0..60_usize,
        schedule in prop::collection::vec(0..60_usize, 0..100),
    ) {
        let mut simulation = Simulation::new(size);
        let mut indexes = schedule.into_iter().chain(0..).map(|choice| choice % size);
        while !matches!(simulation.coordinator.phase, Phase::Closed(_)) {
            let index = indexes.next().unwrap();
            simulation.step_waiter(index, 0);
            simulation.deliver_event(index);
        }
        simulation.kill_waiter(lost % size);
        simulation.run_to_completion(0);
        prop_assert_eq!(simulation.release_count, 1);
        let exit_codes = simulation.waiters.iter().map(|waiter| waiter.state);
        let success_count = exit_codes.filter(|state| *state == WaiterState::Exited(0)).count();
        prop_assert_eq!(success_count, size - 1);
    }
}

#[test]
fn restart_count_survives_a_replaced_master_and_all_ranks_exit_alike() {
    let mut simulation = Simulation::new(3);
    while simulation.release_count == 0 {
        for index in 0..3 {
            simulation.step_waiter(index, 7);
            simulation.deliver_event(index);
        }
    }
    simulation.kill_waiter(0);
    simulation.run_to_completion(7);
    let states = simulation.waiters[1..].iter().map(|waiter| waiter.state);
    assert_eq!(Vec::from_iter(states), [WaiterState::Exited(7); 3]);
    assert_eq!(simulation.release_count, MAX_RESTARTS + 1);
}
