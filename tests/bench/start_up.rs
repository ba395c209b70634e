//! The start-up time that each way of waiting adds to three light pods, with no DNS cache.
//!
//! Each rank has its own node. The kubelet relists its containers once a second, so each trial
//! starts after a random delay, and the table gives means. `TRIALS` sets the trial count.

use std::time::Duration;

use serde_json::Value;

use crate::coredns::{CoreDns, build_kubernetes_plugin};
use crate::namespace::{Namespace, WAITER_IMAGE, as_str};
use crate::node::{call_api, get_repository_path, run_command};
use crate::node_faults::NODE_NAMES;
use crate::operator;
use crate::sample::{Sample, get_trial_count, print_table_header};
use crate::three_pod_job::{ThreePodJob, Trainer, WaitMode, get_unix_time};

const DEFAULT_TRIAL_COUNT: usize = 20;
const SECOND_OPERATOR_NAMESPACE: &str = "wfm-image-volume";

#[derive(Clone, Copy, PartialEq)]
enum Scenario {
    CreatedTogether,
    MasterAlreadyUp,
}

pub fn measure_start_up() {
    let Ok(node) = call_api("GET", "/api/v1/nodes/node3", &Value::Null) else {
        return println!("Skipped. Run `NODES=3 tests/bench/run start-up`.");
    };
    let [installer, image_volume] = [(); 2].map(|()| Namespace::new(&[]));
    install_both_operators(&installer, &image_volume);
    let dns = CoreDns::start(&build_kubernetes_plugin(0));
    let arms = [
        (&installer, WaitMode::Nothing),
        (&installer, WaitMode::Loop),
        (&installer, WaitMode::Operator),
        (&installer, WaitMode::Wrapped),
        (&image_volume, WaitMode::Operator),
        (&image_volume, WaitMode::Wrapped),
    ];
    let trial_count = get_trial_count(DEFAULT_TRIAL_COUNT);
    let kubelet_version = as_str(&node["status"]["nodeInfo"]["kubeletVersion"]);
    println!(
        "Seconds, with kubelet {kubelet_version}: mean and standard error of {trial_count}.\n"
    );
    print_table_header(
        "scenario | no waiter | busybox loop | default | `wrap` | `imageVolume` | `imageVolume` and `wrap`",
    );
    for (description, scenario) in [
        ("created together", Scenario::CreatedTogether),
        ("master already up", Scenario::MasterAlreadyUp),
    ] {
        // The arms alternate, so that a change in the machine's speed affects all alike.
        let run_round = |_| {
            arms.map(|(namespace, wait)| {
                run_trial(
                    ThreePodJob::new(namespace, &dns, Trainer::Light, wait),
                    scenario,
                )
            })
        };
        let rounds = Vec::from_iter((0..trial_count).map(run_round));
        let cells = Vec::from_iter((0..arms.len()).map(|index| {
            let seconds = Sample::from_iter(rounds.iter().map(|round| round[index]));
            format!("{:.2} ± {:.2}", seconds.mean(), seconds.standard_error())
        }));
        println!("| {description} | {} |", cells.join(" | "));
    }
    run_command(&format!(
        "helm uninstall wfm -n {SECOND_OPERATOR_NAMESPACE} --no-hooks"
    ));
    operator::install("");
}

/// Each operator serves only its own namespace, so both can run at once.
fn install_both_operators(installer: &Namespace, image_volume: &Namespace) {
    operator::install(&format!("--set watchNamespace={}", installer.name));
    run_command(&format!(
        "helm install wfm {} -n {SECOND_OPERATOR_NAMESPACE} --create-namespace --wait \
         --set crds.install=false --set watchNamespace={} --set waiter.imageVolume=true \
         --set operator.image=sandbox.test/operator:1 --set waiter.image={WAITER_IMAGE}",
        get_repository_path("deploy/helm"),
        image_volume.name
    ));
}

/// Returns the seconds from the workers' creation until all three ranks have connected.
fn run_trial(mut job: ThreePodJob<'_>, scenario: Scenario) -> f64 {
    job.node_names = Some(NODE_NAMES);
    if scenario == Scenario::MasterAlreadyUp {
        job.start_master();
        job.wait_for_master();
    }
    std::thread::sleep(Duration::from_millis(fastrand::u64(..1000)));
    let start_time = get_unix_time();
    if scenario == Scenario::CreatedTogether {
        job.start_master();
    }
    job.start_workers(None);
    job.collect_timeline(start_time).connected
}
