//! The API server requests that a diagnosis causes, for a small job and a large one.

use std::time::{Duration, Instant};

use crate::client::{create_copies, delete_namespace};
use crate::manifests::build_idle_worker;
use crate::node::{call_api_raw, sum_metric, try_run_command, wait_until};
use crate::operator;
use crate::sample::print_table_header;

const WINDOW: Duration = Duration::from_secs(60);
/// What a diagnosis reads. Nothing else in the cluster reads these kinds while no pod is on a node.
const READS: [(&str, &str); 7] = [
    ("GET", "pods"),
    ("LIST", "pods"),
    ("LIST", "services"),
    ("LIST", "networkpolicies"),
    ("LIST", "jobs"),
    ("LIST", "statefulsets"),
    ("LIST", "events"),
];

/// Every client's reads, and the Events that they have made, as the API server counts them.
fn count_requests() -> [f64; 2] {
    let text = call_api_raw("GET", "/metrics", "").unwrap();
    let count = |(verb, resource): (&str, &str)| {
        let labels = [
            format!("verb=\"{verb}\""),
            format!(",resource=\"{resource}\""),
        ];
        sum_metric(&text, "apiserver_request_total", &[&labels[0], &labels[1]])
    };
    [READS.map(count).iter().sum(), count(("POST", "events"))]
}

pub fn measure_diagnosis_cost() {
    print_table_header(
        "workers | to the cause, s | reads in 60 s | Events in 60 s | lines of `why`",
    );
    for workers in [10, 1000] {
        let namespace = operator::create_namespace(&[]);
        let leader = operator::find_leader();
        let (before, start) = (count_requests(), Instant::now());
        create_copies(&namespace, "pods", &build_idle_worker(""), 0..workers);
        let (mut connection, expected) = (leader.connect(), [&namespace.name, "NoSuchService"]);
        wait_until("the cause", || {
            let (_, text) = connection.request("GET", "/metrics", "").unwrap();
            sum_metric(&text, "wait_for_master_waiting_pods", &expected) == workers as f64
        });
        let elapsed = start.elapsed();
        std::thread::sleep(WINDOW.saturating_sub(elapsed));
        let after = count_requests();
        let [reads, events] = [0, 1].map(|which| after[which] - before[which]);
        let plugin = env!("CARGO_BIN_EXE_kubectl-wait_for_master");
        let report =
            try_run_command(plugin, &["why", "pod/n0", "-n", &namespace.name], "").unwrap();
        let (seconds, lines) = (elapsed.as_secs(), report.lines().count());
        println!("| {workers} | {seconds} | {reads} | {events} | {lines} |");
        delete_namespace(namespace);
    }
}
