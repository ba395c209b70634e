//! Restarts with a 30 s DNS cache: how many trainers get a previous master's address, and the time
//! until a worker connects to the new master.

use std::time::Instant;

use serde_json::Value;

use crate::coredns::SecondReplica;
use crate::jobs::{JOB_POD_SELECTOR, build_rendezvous_job};
use crate::namespace::as_str;
use crate::node::wait_until_some;
use crate::operator;
use crate::restarts::{RestartOptions, RestartOutcome, SYSTEMS, run_restart};
use crate::sample::{Sample, map_in_parallel, print_table_header, sleep_until};

const ROUNDS: usize = 5;
/// Long enough for the pods of one round to be deleted, so that the kubelet has no backlog.
const SECONDS_APART: f64 = 60.0;

pub fn measure_false_releases() {
    operator::ensure_installed();
    let (dns, start) = (SecondReplica::start(), Instant::now());
    let plan = RestartOptions {
        has_peer: true,
        second_dns: Some(&dns.0.ip),
    };
    let rounds: Vec<Vec<RestartOutcome>> = map_in_parallel(0..ROUNDS, |round| {
        sleep_until(start, round as f64 * SECONDS_APART);
        map_in_parallel(SYSTEMS, |system| run_restart(system, plan))
    });
    print_table_header("system | restarts | false releases | by DNS alone");
    for (position, system) in SYSTEMS.iter().enumerate() {
        let outcomes = || rounds.iter().map(|round| &round[position]);
        let is_false = |outcome: &&RestartOutcome| {
            let mut found = outcome.master_lookup.iter().chain([&outcome.worker_lookup]);
            found.any(|address| *address != outcome.new_master)
        };
        for outcome in outcomes().filter(is_false) {
            eprintln!("a false release in {system:?}: {outcome:#?}");
        }
        let false_count = outcomes().filter(is_false).count();
        let peer_false_count = outcomes()
            .filter(|outcome| outcome.peer_lookup.as_ref() != Some(&outcome.new_master))
            .count();
        println!("| {system:?} | {ROUNDS} | {false_count} | {peer_false_count} |");
    }
}

/// From the new master's creation until a worker has connected to it.
pub fn measure_job_restart() {
    let listen = "timeout 2 wget http://$MASTER_ADDR:1; exec nc -ll -p 29500 -e echo met";
    let connect = "until nc -w 1 $MASTER_ADDR 29500 | grep met; do sleep 0.1; done; exec sleep 600";
    let measure_restart = |_| {
        let namespace = operator::create_namespace(&[]);
        namespace.create(
            "rendezvousjobs",
            &build_rendezvous_job("", &[("master", 1, listen), ("worker", 1, connect)]),
        );
        let old = namespace.wait_for_pods(JOB_POD_SELECTOR, 2);
        namespace.wait_for_log(&old[1], "trainer", "met");
        namespace.delete(&format!("pods/{}", old[0]));
        let new = |role: &str| {
            let name = |pod: &Value| as_str(&pod["metadata"]["name"]).to_owned();
            let pods = || {
                namespace.list(&format!(
                    "pods?labelSelector=wait-for-master.io/role={role}"
                ))
            };
            wait_until_some("a new pod", || {
                pods().iter().map(name).find(|name| !old.contains(name))
            })
        };
        new("master");
        let created = Instant::now();
        namespace.wait_for_log(&new("worker"), "trainer", "met");
        created.elapsed().as_secs_f64()
    };
    print_table_header(
        "a RendezvousJob restarts | from its new master's creation until they meet, s",
    );
    let seconds: Sample = (0..ROUNDS).map(measure_restart).collect();
    println!("| {ROUNDS} times | {seconds:.1} |");
}
