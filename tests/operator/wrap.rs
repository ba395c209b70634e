//! The setting `wrap`: the waiter runs in the training container, and then executes the trainer's
//! command.

use serde_json::{Value, json};

use crate::harness::{
    INDEXED, InjectOutput, build_pod, build_worker, build_workload, dump_env, get_items,
    run_inject_with,
};

const COMMAND: &str = "command: [train, $(RANK)], args: [--timeout=1]";

fn inject_wrapped(arguments: &str, object: Value) -> InjectOutput {
    run_inject_with(&[("wrap", "true")], arguments, &[object])
}

#[test]
fn trainer_keeps_its_argv_and_only_the_installer_runs_before_it() {
    let result = inject_wrapped(
        "",
        build_workload("Job", INDEXED, &format!("{{container: {{{COMMAND}}}}}")),
    );
    let command = get_items(&result.app()["command"]);
    assert_eq!(result.init_names(), "wait-for-master-install");
    assert_eq!(command[0], "/run/rendezvous/.bin/wait-for-master");
    assert_eq!(
        json!(command[command.len() - 3..]),
        json!(["--", "train", "$(RANK)"])
    );
    assert_eq!(result.app()["args"], json!(["--timeout=1"]));
    assert_eq!(
        result.app()["startupProbe"]["exec"]["command"][1],
        "--check"
    );
    let variables = dump_env(result.app());
    assert_eq!(variables.matches(" RANK=").count(), 1, "{variables}");
    assert!(
        command.contains(&json!("--role=worker"))
            && !variables.contains("NVIDIA")
            && !variables.contains("WFM_"),
        "{variables}"
    );
    assert_eq!(inject_wrapped("", result.pod.clone()).pod, result.pod);
}

#[test]
fn trainer_gets_the_same_variables_as_when_it_is_not_wrapped() {
    let value_from = "valueFrom: {configMapKeyRef: {name: c, key: k}}";
    let numbers = "{name: RANK, value: '1'}, {name: WORLD_SIZE, value: '2'}";
    for (env_yaml, expected_override) in [
        (
            format!("{{name: MASTER_ADDR, value: m.s}}, {numbers}"),
            "WFM_OVERRIDE_PET_NNODES=2",
        ),
        (
            format!("{{name: LWS_LEADER_ADDRESS, {value_from}}}"),
            "WFM_OVERRIDE_MASTER_ADDR=$(LWS_LEADER_ADDRESS)",
        ),
        (
            format!(
                "{{name: PET_MASTER_ADDR, {value_from}}}, {{name: PET_MASTER_PORT, value: '7'}}"
            ),
            "WFM_OVERRIDE_MASTER_PORT=7",
        ),
    ] {
        let labels = "metadata: {labels: {wait-for-master.io/inject: 'true'}}";
        let before = build_pod(&format!(
            "{{{labels}, container: {{{COMMAND}, env: [{env_yaml}]}}}}"
        ));
        let [unwrapped, wrapped] = ["false", "true"].map(|wrap| {
            let config = [("wrap", wrap), ("barrier", "true")];
            dump_env(run_inject_with(&config, "", std::slice::from_ref(&before)).app())
        });
        assert!(wrapped.contains(expected_override), "{wrapped}");
        let kept = wrapped.split(' ').filter(|pair| !pair.starts_with("WFM_"));
        assert_eq!(Vec::from_iter(kept).join(" "), unwrapped);
    }
}

#[test]
fn master_is_not_wrapped() {
    let result = inject_wrapped(
        "--index 0",
        build_workload("Job", INDEXED, &format!("{{container: {{{COMMAND}}}}}")),
    );
    assert_eq!(
        (result.init_names().as_str(), result.log.as_str()),
        ("", "")
    );
}

#[test]
fn pod_that_wrap_would_break_gets_the_init_container_and_a_warning() {
    let exec = "{exec: {command: [x]}}";
    for (changes, reason) in [
        ("container: {args: [a]}".to_owned(), "has no command"),
        (
            format!("container: {{{COMMAND}, livenessProbe: {exec}}}"),
            "would kill",
        ),
        (
            format!("container: {{{COMMAND}, startupProbe: {exec}}}"),
            "would kill",
        ),
        (
            format!("container: {{{COMMAND}, lifecycle: {{postStart: {exec}}}}}"),
            "postStart",
        ),
        (
            format!("container: {{{COMMAND}, env: [{{name: WFM_TIMEOUT, value: 1s}}]}}"),
            "of its own",
        ),
        (
            format!("container: {{{COMMAND}, volumeMounts: [{{name: v, mountPath: /run}}]}}"),
            "can't mount",
        ),
        (
            format!(
                "container: {{{COMMAND}}}, metadata: {{annotations: {{wait-for-master.io/sidecar: 'true'}}}}"
            ),
            "sidecar",
        ),
    ] {
        let before = build_worker(&format!("{{{changes}}}"));
        let result = inject_wrapped("", before.clone())
            .assert_log_contains("not wrapped: ")
            .assert_log_contains(reason);
        result.waiter();
        assert_eq!(
            result.app()["command"],
            before["spec"]["containers"][0]["command"]
        );
    }
}

#[test]
fn max_restarts_wraps_every_pod_or_warns_in_each() {
    for index in ["--index 0", "--index 1"] {
        let inject_container = |container: &str| {
            let job = build_workload("Job", INDEXED, &format!("{{container: {{{container}}}}}"));
            run_inject_with(&[("max-restarts", "3")], index, &[job])
        };
        let command = inject_container(COMMAND).app()["command"].to_string();
        assert!(
            command.contains("--max-restarts=3") && command.contains("--barrier=true"),
            "{command}"
        );
        let not_wrapped = inject_container("")
            .assert_log_contains("no restarts in place: the container has no command");
        assert!(!not_wrapped.waiter_args().contains("--max-restarts"));
    }
}

#[test]
fn annotation_turns_the_clusters_max_restarts_off() {
    let job = build_workload(
        "Job",
        INDEXED,
        &format!(
            "{{metadata: {{annotations: {{wait-for-master.io/max-restarts: 'off'}}}}, container: {{{COMMAND}}}}}"
        ),
    );
    let arguments = run_inject_with(&[("max-restarts", "3")], "", &[job]).waiter_args();
    assert!(
        arguments.contains("--mode=init") && !arguments.contains("--barrier"),
        "{arguments}"
    );
}
