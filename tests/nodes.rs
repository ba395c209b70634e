//! The tests that lose a node. `tests/cluster/run` gives them their own cluster of three nodes.
//!
//! Kubernetes needs about a minute to notice a fault, so each test injects one fault, and runs many
//! scenarios through it at once. A scenario is a thread with a namespace of its own.
//! `SCENARIOS=PyTorch,quota` runs only those whose names contain one of these words.

mod cluster {
    pub mod harness;

    mod nodes {
        mod partitions;
        mod permissions;
        mod power_loss;
    }
}

use cluster::harness::*;

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, mpsc};

use namespace::Namespace;
use node_faults::{CHART_VALUES, NODE_NAMES, read_uptime, set_cordoned, wait_for_node};

/// Gives one test at a time a cluster with the operator and three Ready nodes.
fn lock_cluster() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    let guard = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    for node_name in NODE_NAMES {
        wait_for_node(node_name, true);
    }
    operator::install(CHART_VALUES);
    guard
}

/// A scenario's handle on the shared fault.
struct Fault<'a> {
    /// The fault is injected when every scenario has dropped its sender, even by a panic.
    setup_sender: mpsc::Sender<()>,
    time: &'a OnceLock<f64>,
}

impl Fault<'_> {
    /// Ends the scenario's setup, and returns the uptime at which the fault was injected.
    fn wait_for_injection(self) -> f64 {
        drop(self.setup_sender);
        *self.time.wait()
    }
}

type Scenario = (&'static str, fn(&Namespace, Fault<'_>));

/// Calls `inject_fault` once all scenarios are set up, and then `wait_for_repair` with its uptime.
/// Returns the names of the scenarios that failed.
fn run_scenarios(
    scenarios: &[Scenario],
    inject_fault: impl FnOnce(),
    wait_for_repair: impl FnOnce(f64),
) -> Vec<&'static str> {
    let (setup_sender, setup_receiver) = mpsc::channel();
    let time = OnceLock::new();
    let filter = std::env::var("SCENARIOS").unwrap_or_default();
    let mut scenarios = scenarios.to_vec();
    scenarios.retain(|(name, _)| filter.split(',').any(|word| name.contains(word)));
    set_cordoned(true);
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(scenarios.iter().map(|&(name, run_scenario)| {
            let fault = Fault {
                setup_sender: setup_sender.clone(),
                time: &time,
            };
            let builder = std::thread::Builder::new().name(name.to_owned());
            let run = move || run_scenario(&Namespace::new(&[]), fault);
            (name, builder.spawn_scoped(scope, run).unwrap())
        }));
        drop(setup_sender);
        setup_receiver.recv().unwrap_err();
        let fault_time = *time.get_or_init(read_uptime);
        inject_fault();
        set_cordoned(false);
        wait_for_repair(fault_time);
        let results = threads.into_iter();
        results
            .filter_map(|(name, thread)| thread.join().is_err().then_some(name))
            .collect()
    })
}

/// Prints a measurement beside the name of the scenario.
fn print_seconds(description: &str, seconds: f64) {
    let thread = std::thread::current();
    println!("{}: {description}: {seconds:.1} s", thread.name().unwrap());
}
