//! Runs the decision against seeded schedules of partitions, in steps of one second.
//!
//! The simulation has one rank on each node. It tracks what each trainer really does apart from what
//! the API server shows, and checks each deletion against the former. Rank 0 reports only by Event.

use fastrand::Rng;

use super::*;

const SEED_COUNT: u64 = 300;
const SCHEDULE_SECONDS: i64 = 400;
/// After this long without a peer's packets, a waiter stops its trainer.
const PEER_TIMEOUT_SECONDS: i64 = 60;
const PROBE_PERIOD_SECONDS: i64 = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    Connected,
    /// The node reaches its peers, but not the API server.
    NoApiServer,
    Isolated,
}

#[derive(Debug)]
struct SimulatedNode {
    link: Link,
    /// When the node last lost or regained the API server.
    api_changed_at: i64,
    /// When the Node last became Ready.
    ready_at: i64,
    isolated_at: Option<i64>,
    /// The node lifecycle controller's delay, which depends on the phase of the node's Lease.
    detection_seconds: i64,
    /// How long after a reconnection the kubelet reports its pods.
    status_lag_seconds: i64,
    /// The node's probe runs when the time modulo its period equals this.
    probe_phase: i64,
    /// The start of the wait that the pod's status shows.
    reported_wait_since: Option<i64>,
    /// The start of the wait in the pod's latest Event, and that Event's time.
    last_event: Option<(i64, i64)>,
}

#[derive(Debug)]
struct Simulation {
    now: i64,
    nodes: Vec<SimulatedNode>,
    stop_timeout_seconds: i64,
    /// How long the group waits after a crash, if no node is isolated.
    restart_seconds: i64,
    /// When every waiter began to stop its trainer, if no attempt runs.
    attempt_ended_at: Option<i64>,
}

impl SimulatedNode {
    fn set_link(&mut self, link: Link, now: i64) {
        if link == Link::Connected && !self.is_ready(now) {
            self.ready_at = now;
        }
        if (link == Link::Connected) != (self.link == Link::Connected) {
            self.api_changed_at = now;
        }
        self.isolated_at = self.isolated_at.or(Some(now));
        self.isolated_at.take_if(|_| link != Link::Isolated);
        self.link = link;
    }

    fn is_ready(&self, now: i64) -> bool {
        self.get_readiness(now).not_ready_since().is_none()
    }

    fn get_readiness(&self, now: i64) -> NodeReadiness {
        let detected_at = self.api_changed_at + self.detection_seconds;
        if self.link == Link::Connected || now < detected_at {
            return NodeReadiness::Ready(to_timestamp(self.ready_at));
        }
        NodeReadiness::NotReady(to_timestamp(detected_at))
    }
}

impl Simulation {
    fn new(rng: &mut Rng, stop_timeout_seconds: i64, restart_seconds: i64) -> Self {
        let node_count = rng.usize(2..=4);
        let build_node = |_| SimulatedNode {
            link: Link::Connected,
            api_changed_at: 0,
            ready_at: 0,
            isolated_at: None,
            detection_seconds: rng.i64(40..=55),
            status_lag_seconds: rng.i64(0..10),
            probe_phase: rng.i64(0..PROBE_PERIOD_SECONDS),
            reported_wait_since: None,
            last_event: None,
        };
        Self {
            now: 0,
            nodes: (0..node_count).map(build_node).collect(),
            stop_timeout_seconds,
            restart_seconds,
            attempt_ended_at: None,
        }
    }

    /// Advances one second. Each waiting pod whose probe runs then sends an Event.
    fn advance(&mut self, has_crash: bool) {
        self.now += 1;
        let isolated_at = self.nodes.iter().filter_map(|node| node.isolated_at).min();
        match (self.attempt_ended_at, isolated_at) {
            (None, Some(at)) if self.now >= at + PEER_TIMEOUT_SECONDS => {
                self.attempt_ended_at = Some(self.now);
            }
            (None, None) if has_crash => self.attempt_ended_at = Some(self.now),
            (Some(at), None) if self.now >= at + self.restart_seconds => {
                self.attempt_ended_at = None
            }
            _ => {}
        }
        for node in &mut self.nodes {
            if node.link == Link::Connected
                && self.now % PROBE_PERIOD_SECONDS == node.probe_phase
                && let Some(start) = self.attempt_ended_at.filter(|at| self.now >= at + 5)
            {
                node.last_event = Some((start, self.now));
            }
            let is_reporting = self.now >= node.api_changed_at + node.status_lag_seconds;
            if node.link == Link::Connected && is_reporting {
                // The readiness probe fails for the third time at most 20 s into a wait.
                node.reported_wait_since = self.attempt_ended_at.filter(|at| self.now >= at + 20);
            }
        }
    }

    /// Returns the ranks to delete.
    fn reconcile(&self) -> Vec<usize> {
        let parse_rank = |node_name: &str| node_name.parse::<usize>().unwrap();
        let build_pod = |(rank, node): (usize, &SimulatedNode)| {
            let mut pod = build_member(rank as u8, &rank.to_string());
            pod.node_lost_since = node.get_readiness(self.now).not_ready_since();
            pod.record.has_group_readiness_probe = rank != 0;
            pod.group_wait_since = node.reported_wait_since.map(to_timestamp);
            pod.record.stop_timeout_seconds = Some(self.stop_timeout_seconds as u64);
            pod
        };
        let pods = Vec::from_iter(self.nodes.iter().enumerate().map(build_pod));
        let get_readiness = |name: &str| Some(self.nodes[parse_rank(name)].get_readiness(self.now));
        let events = Vec::from_iter(pods.iter().zip(&self.nodes).filter_map(|(pod, node)| {
            let (wait_start, second) = node.last_event?;
            Some(build_wait_event(pod, wait_start, second))
        }));
        let view = build_view(&pods, self.now);
        let deletions = select_force_deletions(
            &view,
            &get_readiness,
            &events,
            &mut RequeueDeadline::default(),
        );
        Vec::from_iter(
            deletions
                .iter()
                .map(|deletion| parse_rank(&deletion.pod.node_name)),
        )
    }

    fn has_stopped_every_trainer(&self) -> bool {
        self.attempt_ended_at
            .is_some_and(|at| at + self.stop_timeout_seconds <= self.now)
    }
}

/// Changes links to random ones of `links`. Returns the state at the first deletion, and its ranks.
fn run_random_schedule(
    seed: u64,
    links: &[Link],
    restart_seconds: i64,
) -> Option<(Simulation, Vec<usize>)> {
    let mut rng = Rng::with_seed(seed);
    let stop_timeout_seconds = rng.choice([10, 10, 45]).unwrap();
    let mut simulation = Simulation::new(&mut rng, stop_timeout_seconds, restart_seconds);
    while simulation.now < SCHEDULE_SECONDS {
        if rng.u32(0..25) == 0 {
            let index = rng.usize(..simulation.nodes.len());
            simulation.nodes[index].set_link(*rng.choice(links).unwrap(), simulation.now);
        }
        simulation.advance(rng.u32(0..40) == 0);
        let ranks = simulation.reconcile();
        if !ranks.is_empty() {
            return Some((simulation, ranks));
        }
    }
    None
}

#[test]
fn losing_only_the_api_server_deletes_no_pod() {
    for seed in 0..SEED_COUNT {
        let deletion = run_random_schedule(seed, &[Link::Connected, Link::NoApiServer], 5);
        assert!(deletion.is_none(), "seed {seed}: {deletion:#?}");
    }
}

/// A restart of 30 s meets both conditions by itself, and its reports go stale if a node then loses
/// the API server.
#[test]
fn stale_report_of_a_slow_restart_deletes_no_pod_whose_trainer_runs() {
    let mut deletion_count = 0;
    for seed in 0..SEED_COUNT {
        let deletion = run_random_schedule(seed, &[Link::Connected, Link::NoApiServer], 30);
        if let Some((simulation, _)) = deletion {
            deletion_count += 1;
            assert!(
                simulation.has_stopped_every_trainer(),
                "seed {seed}: {simulation:#?}"
            );
        }
    }
    assert!(deletion_count > SEED_COUNT / 4, "{deletion_count}");
}

#[test]
fn deleted_pod_is_unreachable_and_its_trainer_has_stopped() {
    let links = [Link::Connected, Link::NoApiServer, Link::Isolated];
    let mut deletion_count = 0;
    for seed in 0..SEED_COUNT {
        let Some((simulation, ranks)) = run_random_schedule(seed, &links, 5) else {
            continue;
        };
        deletion_count += 1;
        assert!(
            simulation.has_stopped_every_trainer(),
            "seed {seed}: {simulation:#?}"
        );
        for rank in ranks {
            assert_ne!(simulation.nodes[rank].link, Link::Connected, "seed {seed}");
        }
    }
    assert!(deletion_count > SEED_COUNT / 4, "{deletion_count}");
}

#[test]
fn pod_of_an_isolated_node_is_deleted_at_the_first_probe_after_both_delays() {
    for seed in 0..SEED_COUNT {
        let mut rng = Rng::with_seed(seed);
        let mut simulation = Simulation::new(&mut rng, 10, 5);
        let rank = rng.usize(..simulation.nodes.len());
        simulation.nodes[rank].set_link(Link::Isolated, 0);
        let mut ranks = Vec::new();
        while ranks.is_empty() && simulation.now < SCHEDULE_SECONDS {
            simulation.advance(false);
            ranks = simulation.reconcile();
        }
        let fenced_at = simulation.nodes[rank].detection_seconds + 30;
        let eligible_at = fenced_at.max(PEER_TIMEOUT_SECONDS + 10);
        let survivors = simulation
            .nodes
            .iter()
            .filter(|node| node.link == Link::Connected);
        let probe_delays =
            survivors.map(|node| (node.probe_phase - eligible_at).rem_euclid(PROBE_PERIOD_SECONDS));
        let expected = (vec![rank], eligible_at + probe_delays.min().unwrap());
        assert_eq!((ranks, simulation.now), expected, "seed {seed}");
    }
}
