//! Pods that are large in two dimensions at once, to expose quadratic work in admission.

use serde_json::{Value, json};

/// A labelled pod of this shape, with `count` of each part that the shape is about.
pub type Shape = fn(usize) -> Value;

pub const SHAPES: [(&str, Shape); 8] = [
    ("words of a script", script_words),
    ("words of a command", command_words),
    ("launches and variables", launches_and_variables),
    ("launches and a long value", launches_and_a_long_value),
    ("launches and envFrom", launches_and_env_from),
    ("references and variables", references_and_variables),
    ("mounts and volumes", mounts_and_volumes),
    ("containers and volumes", containers_and_volumes),
];

fn build_pod(mut container: Value) -> Value {
    (container["name"], container["image"]) = ("app".into(), "sandbox.test/busybox:1".into());
    let annotations = json!({
        "wait-for-master.io/master": "m",
        "wait-for-master.io/framework": "accelerate",
        "wait-for-master.io/wrap": "true",
    });
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "large", "labels": {"wait-for-master.io/inject": "true"}, "annotations": annotations},
        "spec": {"containers": [container]},
    })
}

fn build_list(count: usize, item: impl Fn(usize) -> Value) -> Vec<Value> {
    (0..count).map(item).collect()
}

fn build_variables(count: usize, rank: &str) -> Vec<Value> {
    let mut all = build_list(count, |n| json!({"name": format!("V{n}"), "value": "1"}));
    all.push(json!({"name": "RANK", "value": rank}));
    all
}

fn build_long_script(count: usize) -> String {
    format!("{}echo{}", "a= ".repeat(count), " deepspeed".repeat(count))
}

fn build_launch_command(count: usize) -> Value {
    let script = "torchrun a;accelerate launch a;".repeat(count / 3);
    json!(["sh", "-c", script])
}

pub fn script_words(count: usize) -> Value {
    build_pod(json!({"command": ["sh", "-c", build_long_script(count)]}))
}

fn command_words(count: usize) -> Value {
    build_pod(json!({"command": build_long_script(count).split(' ').collect::<Vec<_>>()}))
}

fn launches_and_variables(count: usize) -> Value {
    let mut env = build_variables(count, "1");
    env.push(json!({"name": "PET_STANDALONE", "value": " ".repeat(count * 10)}));
    build_pod(json!({"command": build_launch_command(count), "env": env}))
}

fn launches_and_a_long_value(count: usize) -> Value {
    let (value, launches) = ("x".repeat(count * 6), "torchrun $A;".repeat(count / 2));
    build_pod(json!({"command": ["sh", "-c", format!("A=${value};{launches}")]}))
}

fn launches_and_env_from(count: usize) -> Value {
    let sources = build_list(count / 2, |_| json!({"configMapRef": {"name": "c"}}));
    build_pod(
        json!({"command": build_launch_command(count), "env": build_variables(0, "1"), "envFrom": sources}),
    )
}

fn references_and_variables(count: usize) -> Value {
    let references: String = (0..count).map(|n| format!("$(V{n})")).collect();
    let mut env = build_variables(count, &references);
    env.push(json!({"name": "MASTER_ADDR", "value": references}));
    build_pod(json!({"command": ["train"], "env": env}))
}

fn with_volumes(mut pod: Value, count: usize) -> Value {
    let volume = |n| json!({"name": format!("v{n}"), "emptyDir": {}});
    pod["spec"]["volumes"] = build_list(count, volume).into();
    pod
}

fn mounts_and_volumes(count: usize) -> Value {
    let last = format!("v{}", count / 2 - 1);
    let mounts = build_list(count / 2, |_| json!({"name": last, "mountPath": "/run"}));
    let container = json!({"command": ["train"], "volumeMounts": mounts});
    with_volumes(build_pod(container), count / 2)
}

fn containers_and_volumes(count: usize) -> Value {
    let mut pod = build_pod(json!({}));
    let mounts = json!([{"name": format!("v{}", count / 4 - 1), "mountPath": "/run"}]);
    let container = |n| json!({"name": format!("c{n}"), "image": "i", "volumeMounts": mounts});
    pod["spec"]["containers"] = build_list(count / 4, container).into();
    with_volumes(pod, count / 4)
}
