//! How admission, the status writes, `why` and `inject` scale with the pod count and the group count.
//!
//! The pods are bound to a Node that has no kubelet, so the benchmark writes each master's status.

use std::time::Instant;

use serde_json::{Value, json};

use crate::client::{delete_namespace, send_all, watch_for};
use crate::manifests::build_worker;
use crate::namespace::Namespace;
use crate::node::{call_api, get_repository_path, try_run_command};
use crate::operator;
use crate::plugin::run_why;
use crate::sample::print_table_header;

const NODE_NAME: &str = "no-kubelet";
const MASTER_IP: &str = "10.9.9.9";

pub fn measure_large_inputs() {
    operator::ensure_installed();
    let node = json!({"metadata": {"name": NODE_NAME}});
    call_api("POST", "/api/v1/nodes", &node).unwrap();
    print_table_header(
        "workers | groups | `inject`, s | creation, s | `why`, s | `why pod/NAME`, s | status writes, s",
    );
    for (worker_count, group_count) in [(10, 1), (5000, 1), (5000, 500)] {
        let seconds = measure_operations(worker_count, group_count);
        let cells = seconds.map(|seconds| format!("{seconds:.2}")).join(" | ");
        println!("| {worker_count} | {group_count} | {cells} |");
    }
    call_api(
        "DELETE",
        &format!("/api/v1/nodes/{NODE_NAME}"),
        &Value::Null,
    )
    .unwrap();
}

fn measure_operations(worker_count: usize, group_count: usize) -> [f64; 5] {
    let namespace = operator::create_namespace(&[]);
    let workers =
        (0..worker_count).map(|index| build_pod(&format!("w{index}"), index % group_count));
    let workers = Vec::from_iter(workers);
    let manifest = String::from_iter(workers.iter().map(|pod| format!("---\n{pod}\n")));
    let inject_seconds = measure_seconds(|| {
        let program = get_repository_path("target/images/wait-for-master-operator");
        try_run_command(&program, &["inject", "-f", "-"], &manifest).unwrap();
    });

    let is_pending = |change: &str| change.contains(r#"master":"pending"#);
    let all_pending = watch_for(&namespace, "pods", worker_count, is_pending);
    let creation_seconds = create_pods(&namespace, &workers);
    all_pending.join().unwrap();
    let [list_seconds, pod_seconds] = ["", "pod/w0"]
        .map(|subject| measure_seconds(|| drop(run_why(&namespace, subject).unwrap())));

    let status_seconds = start_masters(&namespace, worker_count, group_count);
    namespace.delete("pods");
    delete_namespace(namespace);
    [
        inject_seconds,
        creation_seconds,
        list_seconds,
        pod_seconds,
        status_seconds,
    ]
}

/// Returns the seconds from the masters' start until every worker's annotation has the address.
fn start_masters(namespace: &Namespace, worker_count: usize, group_count: usize) -> f64 {
    let masters = (0..group_count).map(|group| build_pod(&format!("master{group}"), group));
    create_pods(namespace, &Vec::from_iter(masters));
    let has_address = |change: &str| change.contains(&format!(r#"master":"{MASTER_IP}"#));
    let all_updated = watch_for(namespace, "pods", worker_count, has_address);
    let trainer = json!({"name": "trainer", "state": {"running": {}}});
    let patch =
        json!({"status": {"phase": "Running", "podIP": MASTER_IP, "containerStatuses": [trainer]}});
    let start = Instant::now();
    let get_path = |group| namespace.build_path(&format!("pods/master{group}/status"));
    send_all(
        "PATCH",
        (0..group_count).map(|group| (get_path(group), patch.to_string())),
    );
    (all_updated.join().unwrap() - start).as_secs_f64()
}

fn build_pod(name: &str, group: usize) -> Value {
    let mut pod = build_worker(name, &format!("master{group}.job"));
    pod["spec"]["nodeName"] = NODE_NAME.into();
    pod["spec"]["hostname"] = name.into();
    pod["spec"]["subdomain"] = "job".into();
    pod
}

fn create_pods(namespace: &Namespace, pods: &[Value]) -> f64 {
    send_all(
        "POST",
        pods.iter()
            .map(|pod| (namespace.build_path("pods"), pod.to_string())),
    )
}

fn measure_seconds(operation: impl FnOnce()) -> f64 {
    let start = Instant::now();
    operation();
    start.elapsed().as_secs_f64()
}
