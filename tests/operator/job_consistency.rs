//! Admission sees one pod at a time, and must still give all pods of a job the same settings.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::{Value, json};

use crate::harness::{InjectOutput, build_workload, get_items, parse_yaml, run_inject_with};

/// Merge patches for the job's pod template.
const TEMPLATE_PATCHES: &[&str] = &[
    "metadata: {annotations: {wait-for-master.io/barrier: 'true'}}",
    "metadata: {annotations: {wait-for-master.io/wrap: 'true'}}",
    "metadata: {annotations: {wait-for-master.io/sidecar: 'true'}}",
    "metadata: {annotations: {wait-for-master.io/probe: 'true'}}",
    "metadata: {annotations: {wait-for-master.io/port: '7'}}",
    "metadata: {annotations: {wait-for-master.io/master: w-0.s}}",
    "metadata: {annotations: {wait-for-master.io/framework: jax}}",
    "spec: {subdomain: s}",
    "spec: {hostNetwork: true}",
    "spec: {restartPolicy: Never}",
    "container: {command: [torchrun, train.py]}",
    "container: {readinessProbe: {exec: {command: [ready]}}}",
    "container: {livenessProbe: {exec: {command: [alive]}}}",
    "container: {env: [{name: WORLD_SIZE, value: '64'}]}",
    "container: {resources: {limits: {nvidia.com/gpu: 8}}}",
];
const SERVICES: &[&str] = &[
    "{name: other}, spec: {}",
    "{name: s}, spec: {clusterIP: None}",
    "{name: s}, spec: {clusterIP: None, publishNotReadyAddresses: true}",
    "{name: s}, spec: {clusterIP: 10.96.0.9}",
];
const WORKLOADS: &[(&str, &str)] = &[
    (
        "Job",
        "completionMode: Indexed, completions: 3, parallelism: 3",
    ),
    (
        "StatefulSet",
        "serviceName: s, replicas: 3, podManagementPolicy: Parallel",
    ),
    ("StatefulSet", "serviceName: s, replicas: 3"),
];

/// Returns what all pods must agree on: the master's address and port, the job's size, and the
/// barrier's flags.
fn get_shared_settings(result: &InjectOutput) -> Vec<String> {
    let spec = &result.pod["spec"];
    let list_containers = || {
        get_items(&spec["initContainers"])
            .iter()
            .chain(get_items(&spec["containers"]))
    };
    let argv = list_containers().flat_map(|container| {
        get_items(&container["command"])
            .iter()
            .chain(get_items(&container["args"]))
    });
    let flags = argv
        .filter_map(Value::as_str)
        .filter(|argument| argument.starts_with("--barrier") || argument.starts_with("--job-id"));
    let is_shared = |variable: &&Value| {
        let name = variable["name"].as_str().unwrap();
        !name.starts_with("WFM_")
            && ["ADDR", "ADDRESS", "PORT", "SIZE", "NNODES", "PROCESSES"]
                .iter()
                .any(|suffix| name.ends_with(suffix))
    };
    let variables = get_items(&result.app()["env"])
        .iter()
        .filter(is_shared)
        .map(Value::to_string);
    let mut shared = Vec::from_iter(flags.map(str::to_owned).chain(variables));
    shared.push(result.record()["master"].to_string());
    shared
}

proptest! {
    #[test]
    fn all_pods_of_a_job_get_the_same_master_size_and_barrier(
        patches in subsequence(TEMPLATE_PATCHES, 0..=TEMPLATE_PATCHES.len()),
        service in select(SERVICES),
        (kind, spec) in select(WORKLOADS),
    ) {
        let mut template = json!({});
        for changes in patches {
            json_patch::merge(&mut template, &parse_yaml(changes));
        }
        let service = parse_yaml(&format!("{{kind: Service, metadata: {service}}}"));
        let objects = [build_workload(kind, spec, &template.to_string()), service];
        let [master, others @ ..] = [0, 1, 2].map(|index| run_inject_with(&[], &format!("--index {index}"), &objects));
        prop_assert!(master.record()["master"].is_string(), "{:?}", master);
        for worker in others {
            prop_assert_eq!(get_shared_settings(&worker), get_shared_settings(&master));
            prop_assert!(worker.record()["isMaster"].is_null());
        }
    }
}
