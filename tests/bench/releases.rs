//! This checkout beside the latest release, in one run.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::client::{create_copies, delete_namespace, send_all, watch_for};
use crate::manifests::{ON_CONFIG_MAP, WORKERS, add_config_map, build_idle_pod};
use crate::namespace::Namespace;
use crate::operator::INJECT;
use crate::sample::{Sample, print_table_header};
use crate::training::sample_late_master;
use crate::versions::Version;

const PODS: usize = 1000;
const ROUNDS: usize = 3;

pub fn compare_versions() {
    print_table_header("seconds | a late master, to the first all-reduce");
    for version in Version::BOTH {
        version.install();
        let late = sample_late_master();
        println!("| {version:?} | {late:.1} |");
    }
}

/// Alternates between each version and a plain client that creates the same admitted pods.
pub fn measure_gated_pods() {
    print_table_header(
        "seconds | a pod, kB | create 1,000 | plain client | release them | plain client",
    );
    for version in Version::BOTH {
        version.install();
        let pod = build_admitted_pod();
        let rounds =
            Vec::from_iter((0..ROUNDS).map(|_| [measure_operator(), measure_client(&pod)]));
        let cell = |mode: usize, step: usize| {
            Sample::from_iter(rounds.iter().map(|round| round[mode][step])).to_string()
        };
        let cells = [cell(0, 0), cell(1, 0), cell(0, 1), cell(1, 1)].join(" | ");
        let kilobytes = pod.to_string().len() as f64 / 1e3;
        println!("| {version:?} | {kilobytes:.1} | {cells} |");
    }
}

fn create_gated_namespace() -> Namespace {
    let namespace = Namespace::new(&[INJECT]);
    namespace.add_rendezvous(
        "r",
        &format!("{WORKERS}, master: {{address: master}}, {ON_CONFIG_MAP}"),
    );
    namespace
}

/// The admitted pod without its labels, so that the webhook and the controllers ignore it.
fn build_admitted_pod() -> Value {
    let namespace = create_gated_namespace();
    let pod = namespace.dry_run(&build_idle_pod("worker")).unwrap();
    delete_namespace(namespace);
    json!({"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]})
}

fn measure_operator() -> [f64; 2] {
    let namespace = create_gated_namespace();
    let created = create_copies(&namespace, "pods", &build_idle_pod(""), 0..PODS);
    namespace.wait_for_value("rendezvous/r", "/status/workers/gated", PODS);
    let release = |namespace: &Namespace| add_config_map(namespace, "data");
    [created, time_release(namespace, release)]
}

fn measure_client(pod: &Value) -> [f64; 2] {
    let namespace = Namespace::new(&[]);
    let created = create_copies(&namespace, "pods", pod, 0..PODS);
    let patch = json!([{"op": "remove", "path": "/spec/schedulingGates/0"}]).to_string();
    let release = |namespace: &Namespace| {
        let path = |number| namespace.build_path(&format!("pods/n{number}"));
        send_all(
            "PATCH",
            (0..PODS).map(|number| (path(number), patch.clone())),
        );
    };
    [created, time_release(namespace, release)]
}

fn time_release(namespace: Namespace, release: impl Fn(&Namespace)) -> f64 {
    std::thread::sleep(Duration::from_millis(500));
    let released = watch_for(&namespace, "pods", PODS, |change| {
        !change.contains(r#""schedulingGates""#)
    });
    let start = Instant::now();
    release(&namespace);
    let seconds = (released.join().unwrap() - start).as_secs_f64();
    delete_namespace(namespace);
    seconds
}
