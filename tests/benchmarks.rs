//! The benchmarks behind `docs/performance.md`. `tests/bench/run` starts this on the test cluster's node.

mod cluster {
    pub mod harness;
}

mod bench {
    pub mod barrier;
    pub mod client;
    pub mod diagnosis_cost;
    pub mod dns_load;
    pub mod large_inputs;
    pub mod master_status;
    pub mod nodes;
    pub mod operator_cost;
    pub mod operator_speed;
    pub mod releases;
    pub mod resource_limits;
    pub mod restart_in_place;
    pub mod restart_time;
    pub mod sample;
    pub mod stale_master_address;
    pub mod start_up;
    pub mod three_pod_job;
    pub mod training;
    pub mod waiter;
}

use bench::*;
use cluster::harness::*;

const BENCHMARKS: &[(&str, fn())] = &[
    ("footprint", waiter::measure_footprint),
    ("master-up", waiter::measure_master_up),
    ("port-open", waiter::measure_port_open),
    ("late-name", waiter::measure_late_name),
    ("long-wait", waiter::measure_long_wait),
    ("query-rate", waiter::measure_query_rate),
    ("master-status", master_status::measure_master_status),
    ("barrier", barrier::measure_barrier),
    ("in-place", restart_in_place::measure_restarts),
    (
        "in-place-pytorch",
        restart_in_place::measure_pytorch_restarts,
    ),
    ("probe-cost", restart_in_place::measure_probe_cost),
    ("crowd", dns_load::measure_dns_load),
    ("headline", training::measure_late_master),
    ("slow-pull", training::measure_slow_pull),
    ("start-up", start_up::measure_start_up),
    ("admission", operator_speed::measure_admission),
    ("tell", operator_speed::measure_status_writes),
    ("jobs", operator_speed::measure_job_creation),
    ("restarts", stale_master_address::measure_false_releases),
    ("restart-time", restart_time::measure_restart_time),
    ("job-restart", stale_master_address::measure_job_restart),
    ("releases", releases::compare_versions),
    ("gated-pods", releases::measure_gated_pods),
    ("bounds", resource_limits::measure_resource_limits),
    ("idle", operator_cost::measure_idle_cost),
    ("stuck", diagnosis_cost::measure_diagnosis_cost),
    ("node-loss", nodes::measure_node_loss),
    ("node-memory", nodes::measure_node_memory),
    ("large-inputs", large_inputs::measure_large_inputs),
    // Last, as the cluster is busy deleting its pods for minutes afterwards.
    ("scale", operator_cost::measure_scale),
];

fn main() {
    let names: Vec<&str> = BENCHMARKS.iter().map(|(name, _)| *name).collect();
    let chosen: Vec<String> = std::env::args().skip(1).collect();
    if chosen == ["list"] {
        return println!("{}", names.join("\n"));
    }
    if let Some(unknown) = chosen.iter().find(|name| !names.contains(&name.as_str())) {
        panic!(
            "no benchmark is named {unknown}; expected one of {}",
            names.join(", ")
        );
    }
    for (name, benchmark) in BENCHMARKS
        .iter()
        .filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|c| c == name))
    {
        println!("\n## {name}\n");
        benchmark();
    }
}
