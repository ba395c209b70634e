//! Recovery from a node's power loss, and what watching Nodes costs the operator.

use std::time::Duration;

use serde_json::{Value, json};

use crate::client::send_all;
use crate::namespace::Namespace;
use crate::node::{call_api, get_repository_path, run_command};
use crate::node_faults::{
    CHART_VALUES, read_uptime, run_cluster_command, set_cordoned, wait_for_node,
};
use crate::operator::{self, INJECT};
use crate::sample::{print_table_header, read_memory_megabytes};
use crate::training_job::WorkloadKind::{
    self, Job, JobWithFailurePolicy, JobWithFullQuota, StatefulSet,
};
use crate::training_job::{TrainingJob, get_latest_time};
use crate::workloads::get_name;

/// Kubernetes evicts a pod about 350 s after its node's power loss.
const RECOVERY_TIMEOUT_SECONDS: f64 = 390.0;
const RELEASED_OPERATOR_NAMESPACE: &str = "wfm-released";
const NODE_COUNT: usize = 5000;

struct Row {
    kind: WorkloadKind,
    is_master_lost: bool,
    uses_pytorch: bool,
}

/// Every job has two ranks and Kubernetes' default timers, and all share one power loss.
pub fn measure_node_loss() {
    if call_api("GET", "/api/v1/nodes/node3", &Value::Null).is_err() {
        return println!("Skipped. Run `NODES=3 tests/bench/run node-loss`.");
    }
    let rows = [
        (Job, false, false),
        (Job, true, false),
        (JobWithFailurePolicy, false, false),
        (StatefulSet, true, false),
        (JobWithFullQuota, false, false),
        (Job, false, true),
        (Job, true, true),
    ]
    .map(|(kind, is_master_lost, uses_pytorch)| Row {
        kind,
        is_master_lost,
        uses_pytorch,
    });
    let [current, released, unserved] = [(); 3].map(|()| Namespace::new(&[]));
    install_both_versions(&current, &released);
    set_cordoned(true);
    let jobs = Vec::from_iter(rows.iter().enumerate().map(|(index, row)| {
        let name = format!("j{index}");
        [
            Some(start_job(&current, &name, row, false)),
            Some(start_job(&released, &name, row, false)),
            row.uses_pytorch
                .then(|| start_job(&unserved, &name, row, true)),
        ]
    }));
    let list_jobs = || jobs.iter().flatten().flatten();
    for job in list_jobs() {
        job.wait_for_trainers(0.0);
    }
    let fault_time = read_uptime();
    run_cluster_command("power-off 2");
    set_cordoned(false);
    let not_ready_seconds = wait_for_node("node2", false) - fault_time;
    while read_uptime() < fault_time + RECOVERY_TIMEOUT_SECONDS
        && list_jobs().any(|job| job.find_first_heartbeats(fault_time).is_none())
    {
        std::thread::sleep(Duration::from_secs(5));
    }

    println!(
        "Seconds until every trainer runs again. The Node was NotReady after {not_ready_seconds:.0}.\n"
    );
    print_table_header(
        "workload | lost | trainer | max-restarts | 0.3.0 | `torchrun --max-restarts`",
    );
    for (row, jobs) in rows.iter().zip(&jobs) {
        let cells = jobs.each_ref().map(|job| match job {
            Some(job) => match job.find_first_heartbeats(fault_time) {
                Some(heartbeats) => format!("{:.0}", get_latest_time(&heartbeats) - fault_time),
                None => format!("over {RECOVERY_TIMEOUT_SECONDS}"),
            },
            None => String::new(),
        });
        let lost = if row.is_master_lost {
            "master"
        } else {
            "worker"
        };
        let trainer = if row.uses_pytorch { "PyTorch" } else { "shell" };
        println!(
            "| {:?} | {lost} | {trainer} | {} |",
            row.kind,
            cells.join(" | ")
        );
    }
    run_cluster_command("power-on 2");
    run_command(&format!(
        "helm uninstall wfm -n {RELEASED_OPERATOR_NAMESPACE} --no-hooks"
    ));
    operator::install("");
}

/// Each operator serves only its own namespace, so both can run at once.
fn install_both_versions(current: &Namespace, released: &Namespace) {
    operator::install(&format!(
        "{CHART_VALUES} --set watchNamespace={}",
        current.name
    ));
    let directory = get_repository_path("target/released");
    for image in ["waiter", "operator"] {
        run_cluster_command(&format!("load {directory}/{image}.tar"));
    }
    run_command(&format!(
        "helm install wfm {directory}/deploy/helm -n {RELEASED_OPERATOR_NAMESPACE} --create-namespace \
         --wait {CHART_VALUES} --set crds.install=false --set watchNamespace={} \
         --set operator.image=sandbox.test/operator:released --set waiter.image=sandbox.test/waiter:released",
        released.name
    ));
}

fn start_job<'a>(
    namespace: &'a Namespace,
    name: &str,
    row: &Row,
    uses_torchrun: bool,
) -> TrainingJob<'a> {
    let mut job = TrainingJob::new(namespace, name, "max-restarts: 3");
    if uses_torchrun {
        job.template["metadata"]["labels"][INJECT.0] = "false".into();
        job.use_pytorch(&[
            "torchrun",
            "--nnodes=2",
            "--max-restarts=3",
            "--rdzv-backend=c10d",
            &format!("--rdzv-endpoint={name}-0.{name}:29400"),
            "--no-python",
        ]);
    } else if row.uses_pytorch {
        job.use_pytorch(&[]);
    }
    let node_names = if row.is_master_lost {
        ["node2", "node3"]
    } else {
        ["node", "node2"]
    };
    job.create(row.kind, &node_names);
    job
}

pub fn measure_node_memory() {
    operator::ensure_installed();
    print_table_header("the leader | resident, MB | peak, MB");
    restart_and_print_memory("with the cluster's own Nodes");
    let requests =
        (0..NODE_COUNT).map(|index| ("/api/v1/nodes".to_owned(), build_node(index).to_string()));
    send_all("POST", requests);
    print_memory(&format!("after watching {NODE_COUNT} Nodes join"));
    restart_and_print_memory("after a restart, which lists them");
    let paths =
        (0..NODE_COUNT).map(|index| format!("/api/v1/nodes/{}", get_name(&build_node(index))));
    send_all("DELETE", paths.map(|path| (path, String::new())));
}

fn restart_and_print_memory(description: &str) {
    operator::stop();
    operator::start();
    print_memory(description);
}

fn print_memory(description: &str) {
    let process = operator::find_leader().get_pid();
    std::thread::sleep(Duration::from_secs(10));
    let [resident, peak] = ["VmRSS", "VmHWM"].map(|field| read_memory_megabytes(process, field));
    println!("| {description} | {resident:.1} | {peak:.1} |");
}

/// About 12 kB, like a cloud provider's Node with the kubelet's maximum of 50 images.
fn build_node(index: usize) -> Value {
    let labels = Value::from_iter((0..30).map(|key| (format!("example.com/label-{key}"), "value")));
    let images = Vec::from_iter((0..50).map(|image| {
        let repository = format!("registry.example/team/image-{image}");
        json!({"names": [format!("{repository}@sha256:{image:064}"), format!("{repository}:v1")], "sizeBytes": 1 << 30})
    }));
    let conditions = ["MemoryPressure", "DiskPressure", "PIDPressure", "Ready"].map(|kind| {
        let status = if kind == "Ready" { "True" } else { "False" };
        json!({"type": kind, "status": status, "reason": "KubeletReports", "lastTransitionTime": "2026-01-01T00:00:00Z"})
    });
    json!({
        "metadata": {"name": format!("gpu-pool-{index:05}.eu-west-1.compute.internal"), "labels": labels},
        "spec": {"unschedulable": true},
        "status": {"conditions": conditions, "images": images},
    })
}
