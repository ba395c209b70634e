//! The waiter with and without the operator's master status, compared with the busybox loop.

use std::time::Instant;

use serde_json::json;

use crate::coredns::{CoreDns, build_kubernetes_plugin, generate_unique_name, to_fqdn};
use crate::node::call_api;
use crate::sample::{Sample, map_in_parallel, print_table_header, sleep_until};
use crate::waiter::{LOOP_PERIOD, Peer, run_to_exit};

const JOBS: u32 = 21;
const WORKERS: u32 = 4;
/// Queries are counted between these two seconds, when all have started and no name exists.
const WINDOW: (f64, f64) = (4.0, 25.0);

pub fn measure_master_status() {
    print_table_header(
        "misses cached 30 s | published to last release, s | p90 | queries a second, each",
    );
    let cases = [
        ("loop", Peer::Loop, false),
        ("waiter", Peer::Waiter, false),
        ("waiter with a master status", Peer::Waiter, true),
    ];
    let servers = cases.map(|_| CoreDns::start(&build_kubernetes_plugin(30)));
    let start = Instant::now();
    let rows = map_in_parallel(
        (0..).zip(cases),
        |(index, (label, peer, has_master_status))| {
            let dns = &servers[index];
            // Apart, so that no job's release delays another's.
            let late = |job: u32| WINDOW.1 + 1.0 + f64::from(job) * 0.51 + index as f64 * 0.17;
            let job = |job| measure_last_release(peer, has_master_status, dns, start, late(job));
            let queries_at = |second| {
                sleep_until(start, second);
                dns.get_query_count()
            };
            std::thread::scope(|scope| {
                let times = scope.spawn(|| Sample::from_iter(map_in_parallel(0..JOBS, job)));
                let (before, after) = (queries_at(WINDOW.0), queries_at(WINDOW.1));
                let rate = (after - before) / (WINDOW.1 - WINDOW.0) / f64::from(JOBS * WORKERS);
                let times = times.join().unwrap();
                let p90 = times.quantile(0.9);
                format!("| {label} | {times} | {p90:.2} | {rate:.2} |")
            })
        },
    );
    println!("{}", rows.join("\n"));
}

/// Writes the master status file directly, so the result excludes the operator's and the kubelet's
/// latency.
fn measure_last_release(
    peer: Peer,
    has_master_status: bool,
    dns: &CoreDns,
    start: Instant,
    late: f64,
) -> f64 {
    let (name, file) = (
        generate_unique_name(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    std::fs::write(&file, "pending").unwrap();
    let worker = |_| {
        let mut command = peer.build_command(dns, &to_fqdn(&name));
        if has_master_status {
            command.arg("--master-file").arg(file.path());
        }
        sleep_until(start, fastrand::f64() * LOOP_PERIOD);
        run_to_exit(&mut command)
    };
    std::thread::scope(|scope| {
        let ends = scope.spawn(|| map_in_parallel(0..WORKERS, worker));
        sleep_until(start, late);
        let service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 29500}]}});
        let service = call_api("POST", "/api/v1/namespaces/default/services", &service).unwrap();
        let published = Instant::now();
        std::fs::write(&file, service["spec"]["clusterIP"].as_str().unwrap()).unwrap();
        let end = ends.join().unwrap().into_iter().max().unwrap();
        (end - published).as_secs_f64()
    })
}
