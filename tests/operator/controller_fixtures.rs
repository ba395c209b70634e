//! The wait target of each pod in `fixtures/`, which holds pods that real controllers created.
//!
//! Each pod goes through `inject -f` with its owners, and the real waiter then runs as the kubelet
//! would start it.

use std::process::Command;

use serde_json::Value;

use crate::harness::{InjectOutput, get_items, run_inject};

const FIXTURE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/operator/fixtures");
/// The waiter exits at once, because the pod is the master.
const IS_MASTER: &str = "nobody";
const NO_WAITER: &str = "no waiter";

/// For each fixture, its pods' hostnames and their expected targets.
#[rustfmt::skip]
const JOBS: &[(&str, &[(&str, &str)])] = &[
    ("pytorch-static", &[
        ("static-master-0", IS_MASTER),
        ("static-worker-0", "static-master-0:23456"),
        ("static-worker-1", "static-master-0:23456"),
    ]),
    ("pytorch-elastic", &[
        ("elastic-worker-0", IS_MASTER),
        ("elastic-worker-1", "elastic-worker-0:23456"),
    ]),
    // torchrun's rendezvous is at worker 0, whichever pod Kubeflow labels as the master.
    ("pytorch-elastic-with-master", &[
        ("both-master-0", "both-worker-0:23456"),
        ("both-worker-0", IS_MASTER),
        ("both-worker-1", "both-worker-0:23456"),
    ]),
    ("pytorch-outside-store", &[
        ("store-worker-0", "etcd-client:2379"),
        ("store-worker-1", "etcd-client:2379"),
    ]),
    ("pytorch-our-template", &[
        ("template-master-0", IS_MASTER),
        ("template-worker-0", "template-master-0:23456"),
    ]),
    ("tensorflow", &[
        ("tf-chief-0", IS_MASTER),
        ("tf-ps-0", "tf-chief-0.team.svc:2222"),
        ("tf-worker-0", "tf-chief-0.team.svc:2222"),
    ]),
    ("xgboost", &[
        ("xgb-master-0", IS_MASTER),
        ("xgb-worker-0", "xgb-master-0:9999"),
    ]),
    ("paddle", &[
        ("paddle-master-0", IS_MASTER),
        ("paddle-worker-0", "paddle-master-0:36543"),
    ]),
    ("paddle-collective", &[
        ("collective-worker-0", IS_MASTER),
        ("collective-worker-1", "collective-worker-0:36543"),
    ]),
    ("jax", &[
        ("jax-worker-0", IS_MASTER),
        ("jax-worker-1", "jax-worker-0:6666"),
    ]),
    ("jobset-coordinator", &[
        ("coord-leader-0-0", IS_MASTER),
        ("coord-workers-0-0", "coord-leader-0-0.coord"),
        ("coord-workers-0-1", "coord-leader-0-0.coord"),
    ]),
    ("jobset-one-job", &[
        ("one-workers-0-0", IS_MASTER),
        ("one-workers-0-1", "one-workers-0-0.one.team.svc.k.test:29500"),
        ("one-workers-1-0", "one-workers-0-0.one.team.svc.k.test:29500"),
        ("one-workers-1-1", "one-workers-0-0.one.team.svc.k.test:29500"),
    ]),
    ("jobset-no-coordinator", &[
        ("plain-leader-0-0", NO_WAITER),
        ("plain-workers-0-0", NO_WAITER),
        ("plain-workers-0-1", NO_WAITER),
    ]),
    ("jobset-depends-on", &[
        ("depends-init-0-0", NO_WAITER),
        ("depends-leader-0-0", IS_MASTER),
        ("depends-workers-0-0", "depends-leader-0-0.depends"),
        ("depends-workers-0-1", "depends-leader-0-0.depends"),
    ]),
    ("jobset-in-order", &[
        ("order-init-0-0", NO_WAITER),
        ("order-leader-0-0", IS_MASTER),
        ("order-workers-0-0", "order-leader-0-0.order"),
        ("order-workers-0-1", "order-leader-0-0.order"),
    ]),
    // The master is not created until the initializer has ended.
    ("jobset-stage-with-address", &[
        ("pet-init-0-0", NO_WAITER),
        ("pet-node-0-0", IS_MASTER),
        ("pet-node-0-1", "pet-node-0-0.pet:29500"),
    ]),
    ("jobset-field-ref", &[
        ("field-leader-0-0", IS_MASTER),
        ("field-workers-0-0", "field-leader-0-0.field"),
    ]),
    ("jobset-no-hostnames", &[
        ("nodns-leader-0-0", NO_WAITER),
        ("nodns-workers-0-0", NO_WAITER),
    ]),
    ("jobset-restarted", &[
        ("again-leader-0-0", IS_MASTER),
        ("again-workers-0-0", "again-leader-0-0.again"),
        ("again-workers-0-1", "again-leader-0-0.again"),
    ]),
];

fn get_str(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// Injects each pod in the fixture of `job`.
fn inject_fixture(job: &str) -> Vec<InjectOutput> {
    let content = std::fs::read_to_string(format!("{FIXTURE_DIRECTORY}/{job}.yaml")).unwrap();
    let objects: Vec<Value> = serde_saphyr::from_multiple(&content).unwrap();
    let (pods, owners): (Vec<Value>, Vec<Value>) = objects
        .into_iter()
        .partition(|object| object["kind"] == "Pod");
    let with_owners = |pod: Value| run_inject(&[&[pod], owners.as_slice()].concat());
    pods.into_iter().map(with_owners).collect()
}

fn get_hostname(pod: &Value) -> &str {
    let hostname = pod["spec"]["hostname"].as_str();
    hostname.unwrap_or_else(|| get_str(&pod["metadata"]["name"]))
}

/// Returns the downward API's value for the `fieldPath` `path`.
fn resolve_field_ref<'a>(pod: &'a Value, path: &str) -> &'a str {
    if ["status.podIP", "status.podIPs"].contains(&path) {
        return "127.0.0.2";
    }
    let path = path.strip_prefix("metadata.").unwrap();
    match path.split_once("['") {
        Some((map, key)) => get_str(&pod["metadata"][map][key.trim_end_matches("']")]),
        None => get_str(&pod["metadata"][path]),
    }
}

fn expand_references(template: &str, variables: &[(&str, String)]) -> String {
    let mut expanded = template.to_owned();
    for (name, value) in variables {
        expanded = expanded.replace(&format!("$({name})"), value);
    }
    expanded
}

fn resolve_env<'a>(pod: &Value, container: &'a Value) -> Vec<(&'a str, String)> {
    let mut variables = Vec::new();
    for variable in get_items(&container["env"]) {
        let value = match variable["value"].as_str() {
            Some(value) => expand_references(value, &variables),
            None => resolve_field_ref(
                pod,
                get_str(&variable["valueFrom"]["fieldRef"]["fieldPath"]),
            )
            .to_owned(),
        };
        variables.push((get_str(&variable["name"]), value));
    }
    variables
}

/// Starts the pod's waiter, with a nameserver that never answers, and reads its first line.
fn get_wait_target(result: &InjectOutput) -> String {
    assert_eq!(result.exit_code, Some(0), "{result:?}");
    if result.env_file().is_some() {
        return get_wait_target(&result.rerun_with_waiter());
    }
    let names = result.init_names();
    assert!(!names.contains("init-pytorch"), "a second wait: {names}");
    if names.is_empty() {
        return NO_WAITER.into();
    }
    let variables = resolve_env(&result.pod, result.waiter());
    // No nameserver publishes a master's own name here.
    let arguments = get_items(&result.waiter()["args"])
        .iter()
        .filter(|argument| !get_str(argument).starts_with("--await-own-name"));
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("empty"), "").unwrap();
    let nameserver = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_wait-for-master"))
        .current_dir(&directory)
        .env_clear()
        .envs(variables.clone())
        .args(arguments.map(|argument| expand_references(get_str(argument), &variables)))
        .args([
            "--env-file=-",
            "--log-format=json",
            "--termination-log=last",
        ])
        .args([
            "--hosts-file=empty",
            "--resolv-conf=empty",
            "--timeout=50ms",
        ])
        .arg(format!("--nameserver={}", nameserver.local_addr().unwrap()))
        .output()
        .unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    if output.status.success() && log.contains("this is the master") {
        return IS_MASTER.into();
    }
    assert_eq!(output.status.code(), Some(124), "{log}");
    let first: Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
    get_str(&first["target"]).to_owned()
}

#[test]
fn each_pod_waits_for_the_host_that_its_trainer_will_use() {
    let mut mismatches = Vec::new();
    for (job, expected) in JOBS {
        let results = inject_fixture(job);
        assert_eq!(results.len(), expected.len(), "{job}");
        for (result, (pod, expected_target)) in results.iter().zip(*expected) {
            assert_eq!(get_hostname(&result.pod), *pod);
            let target = get_wait_target(result);
            if target != *expected_target {
                mismatches.push(format!(
                    "{job}: {pod} has {target:?}, not {expected_target:?}"
                ));
            }
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
fn warning_for_a_skipped_job_set_names_the_field_to_change() {
    for (job, field) in [
        ("jobset-no-coordinator", "spec.coordinator"),
        ("jobset-no-hostnames", "spec.network.enableDNSHostnames"),
    ] {
        for result in inject_fixture(job) {
            result.assert_log_contains(field);
        }
    }
}

#[test]
fn every_fixture_is_in_the_table() {
    for file in std::fs::read_dir(FIXTURE_DIRECTORY).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        let is_listed = JOBS.iter().any(|(job, _)| format!("{job}.yaml") == name);
        assert!(is_listed, "{name}");
    }
}
