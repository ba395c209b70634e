//! Admission's time and memory grow at most linearly with a pod's size.

use std::process::Command;

use serde_json::{Value, json};

use crate::cluster::harness::large_pods::{SHAPES, script_words};
use crate::harness::{OPERATOR_BINARY, run_inject};

/// Ten times the number of variables, mounts or arguments of a very large real pod.
const ITEM_COUNT: usize = 10_000;
/// 10 s of CPU and 1 GiB of address space. A linear algorithm needs a fraction of each.
const ULIMITS: &str = "ulimit -t 10; ulimit -v 1048576";

fn is_injected_within_ulimits(objects: &[Value]) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({"items": objects}).to_string()).unwrap();
    let script = format!(r#"{ULIMITS}; exec "$@""#);
    let mut command = Command::new("/bin/sh");
    command.args(["-c", &script, "sh", OPERATOR_BINARY, "inject", "-f"]);
    let output = command.arg(file.path()).env_clear().output().unwrap();
    String::from_utf8_lossy(&output.stdout).contains("/run/rendezvous")
}

#[test]
fn every_large_pod_shape_is_injected_within_the_cpu_and_memory_limits() {
    for (name, shape) in SHAPES {
        assert!(is_injected_within_ulimits(&[shape(ITEM_COUNT)]), "{name}");
    }
}

#[test]
fn large_limit_range_and_config_map_stay_within_the_limits() {
    let list_names = || (0..ITEM_COUNT / 2).map(|n| format!("a.io/r{n}"));
    let limits =
        Value::from_iter(list_names().map(|name| json!({"type": "Container", "max": {name: 1}})));
    let keys = Value::from_iter(list_names().map(|name| (name, "")));
    let mut pod = script_words(1);
    let app = &mut pod["spec"]["containers"][0];
    app["resources"] = json!({"limits": {"cpu": 1}});
    app["envFrom"] = vec![json!({"configMapRef": {"name": "c"}}); ITEM_COUNT / 2].into();
    assert!(is_injected_within_ulimits(&[
        pod,
        json!({"kind": "LimitRange", "metadata": {"name": "l"}, "spec": {"limits": limits}}),
        json!({"kind": "ConfigMap", "metadata": {"name": "c"}, "data": keys}),
    ]));
}

#[test]
fn script_over_the_linux_argument_limit_is_not_scanned() {
    for (padding, is_scanned) in [(100 << 10, true), (128 << 10, false)] {
        let mut pod = script_words(0);
        let app = &mut pod["spec"]["containers"][0];
        app["command"][2] = format!("accelerate launch a.py #{}", "x".repeat(padding)).into();
        app["env"] = json!([{"name": "RANK", "value": "1"}]);
        let command = run_inject(&[pod]).app()["command"].to_string();
        assert_eq!(command.contains("--machine_rank"), is_scanned);
    }
}
