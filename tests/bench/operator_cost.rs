//! What the operator costs in memory, CPU and API writes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::client::create_copies;
use crate::jobs::build_idle_job;
use crate::manifests::{ON_CONFIG_MAP, WORKERS, build_idle_indexed_job, build_idle_pod};
use crate::namespace::Namespace;
use crate::node::{call_api_raw, get_cluster_directory, sum_metric, wait_until};
use crate::operator::{self, INJECT};
use crate::sample::{print_table_header, read_cpu_seconds, read_memory_megabytes};
use crate::versions::Version;

const SETTLE_DURATION: Duration = Duration::from_secs(5);
/// The time that a new leader needs to diagnose the waiting pods.
const DIAGNOSIS_DURATION: Duration = Duration::from_secs(45);

/// Restarts the replicas, so that no earlier benchmark affects their memory. Returns the leader's
/// PID.
fn restart_operator() -> u32 {
    operator::stop();
    operator::start();
    operator::find_leader().get_pid()
}

/// Every client's writes until now, by resource, as the API server counts them.
struct WriteCounts(BTreeMap<String, f64>);

impl WriteCounts {
    fn now() -> Self {
        let mut writes: BTreeMap<String, f64> = BTreeMap::new();
        let metrics = call_api_raw("GET", "/metrics", "").unwrap();
        for line in metrics
            .lines()
            .filter(|line| line.starts_with("apiserver_request_total{"))
        {
            let label = |name: &str| {
                let (_, rest) = line.split_once(&format!(",{name}=\"")).unwrap();
                rest.split('"').next().unwrap()
            };
            if !["GET", "LIST", "WATCH"].contains(&label("verb")) {
                let resource = format!("{}/{}", label("resource"), label("subresource"));
                let total = writes
                    .entry(resource.trim_end_matches('/').into())
                    .or_default();
                *total += sum_metric(line, "apiserver_request_total", &[]);
            }
        }
        Self(writes)
    }

    fn format_increase(&self) -> String {
        let mut parts = Vec::new();
        for (resource, total) in Self::now().0 {
            let new = total - self.0.get(&resource).unwrap_or(&0.0);
            if new > 0.0 {
                parts.push(format!("{new} to {resource}"));
            }
        }
        parts.join(", ")
    }
}

fn count_writes_per_minute() -> String {
    let before = WriteCounts::now();
    std::thread::sleep(Duration::from_secs(60));
    before.format_increase()
}

pub fn measure_idle_cost() {
    let namespace = operator::create_namespace(&[INJECT]);
    namespace.add_rendezvous("r", &format!("{WORKERS}, {ON_CONFIG_MAP}"));
    namespace.create("jobs", &build_idle_indexed_job("gated", 10));
    namespace.create("rendezvousjobs", &build_idle_job(""));
    namespace.wait_for_value("rendezvous/r", "/status/workers/gated", 9);
    print_table_header("an idle minute | writes by all clients | resident, MB | CPU, s");
    let leader = restart_operator();
    std::thread::sleep(DIAGNOSIS_DURATION);
    let before = read_cpu_seconds(leader);
    let writes = count_writes_per_minute();
    let (resident, cpu) = (
        read_memory_megabytes(leader, "VmRSS"),
        read_cpu_seconds(leader) - before,
    );
    println!("| with the operator | {writes} | {resident:.1} | {cpu:.2} |");
    operator::stop();
    std::thread::sleep(SETTLE_DURATION);
    let writes = count_writes_per_minute();
    println!("| with it stopped | {writes} | | |");
    operator::start();
}

/// Does one step of [`measure_scale`], and prints what it cost.
fn measure_step(label: &str, step: impl FnOnce()) {
    let api_server =
        std::fs::read_to_string(get_cluster_directory().join("kube-apiserver.pid")).unwrap();
    let api_server: u32 = api_server.trim().parse().unwrap();
    let replicas = || -> BTreeMap<u32, f64> {
        let processes = operator::list_replicas()
            .into_iter()
            .map(|replica| replica.get_pid());
        processes.map(|pid| (pid, read_cpu_seconds(pid))).collect()
    };
    let (earlier, api_server_cpu, writes) =
        (replicas(), read_cpu_seconds(api_server), WriteCounts::now());
    let start = Instant::now();
    step();
    let elapsed = start.elapsed().as_secs_f64();
    std::thread::sleep(SETTLE_DURATION);
    let used = replicas()
        .into_iter()
        .map(|(one, cpu)| cpu - earlier.get(&one).unwrap_or(&0.0));
    println!(
        "| {label} | {elapsed:.1} | {:.1} | {:.2} | {:.0} | {:.1} | {} |",
        read_memory_megabytes(operator::find_leader().get_pid(), "VmHWM"),
        used.sum::<f64>(),
        read_memory_megabytes(api_server, "VmRSS"),
        read_cpu_seconds(api_server) - api_server_cpu,
        writes.format_increase()
    );
}

pub fn measure_scale() {
    let unrelated = operator::create_namespace(&[]);
    let (unselected, training) = (Namespace::new(&[INJECT]), Namespace::new(&[INJECT]));
    training.add_rendezvous("r", &format!("{WORKERS}, master: {{address: master}}"));
    restart_operator();
    let add = |namespace: &Namespace, numbers| {
        create_copies(namespace, "pods", &build_idle_pod(""), numbers);
    };

    print_table_header(
        "step | s | leader's peak, MB | both replicas' CPU, s | API server, MB | its CPU, s | writes by all clients",
    );
    measure_step("nothing", || ());
    measure_step("5,000 unrelated pods", || add(&unrelated, 0..5000));
    measure_step("1,000 unrelated pods in a labelled namespace", || {
        add(&unselected, 0..1000)
    });
    for (first, total) in [(0, 100), (100, 1000), (1000, 10_000)] {
        measure_step(&format!("opted-in pods, up to {total}"), || {
            add(&training, first..total);
            training.wait_for_value("rendezvous/r", "/status/workers/waiting", total);
        });
    }
    measure_step("a restart, which lists them all", || {
        restart_operator();
        wait_until("a pass", || {
            operator::find_leader().get_metric("passes_total", &[]) > Some(0.0)
        });
    });
    let diagnose = || {
        wait_until("the cause", || {
            operator::find_leader().get_metric("waiting_pods", &["NoSuchService"]) >= Some(10_000.0)
        });
    };
    measure_step("finding why they all wait", diagnose);
    measure_step("the last two steps with the release", || {
        Version::Released.install();
        diagnose();
    });
    Version::Current.install();
}
