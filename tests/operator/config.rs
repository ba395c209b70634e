//! The operator's ConfigMap: its settings and their precedence, `extraArgs`, and the init container
//! template.

use std::process::Command;

use clap::CommandFactory;
use serde_json::{Value, json};
use wait_for_master::operator::cli::args::Options;
use wait_for_master::operator::config::{self, extra_args, settings};

use crate::harness::{
    InjectOutput, OPERATOR_BINARY, build_pod, build_worker, parse_yaml, run_inject_with,
};

const DIGEST: &str = "registry.example:5000/w@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

fn inject_worker(config: &[(&str, &str)], changes: &str) -> InjectOutput {
    run_inject_with(config, "", &[build_worker(changes)])
}

#[test]
fn defaults_are_an_hour_with_prepull_and_no_probe() {
    let result = inject_worker(&[], "{}");
    assert_eq!(
        result.waiter_args(),
        "m --role=worker --lenient=true --probe=false --timeout=1h --framework=none --env-file=/run/rendezvous/env --mode=init --master-file=/run/wait-for-master/master"
    );
    assert_eq!(
        result.init_names(),
        "wait-for-master-install wait-for-master"
    );
    assert!(result.waiter()["restartPolicy"].is_null());
}

#[test]
fn annotation_overrides_each_config_setting() {
    let config = [
        ("timeout", "\u{feff}90\r\n"),
        ("probe", "true"),
        ("prepull", "false"),
        ("sidecar", "true"),
        ("framework", "jax"),
    ];
    let result = inject_worker(&config, "{}");
    assert_eq!(
        result.waiter_args(),
        "m:29500 --role=worker --lenient=true --probe=true --timeout=1m 30s --framework=jax --env-file=/run/rendezvous/env --watch --mode=sidecar --master-file=/run/wait-for-master/master"
    );
    assert_eq!(
        (
            result.init_names().as_str(),
            &result.waiter()["restartPolicy"]
        ),
        ("wait-for-master", &json!("Always"))
    );
    assert_eq!(
        result.waiter()["startupProbe"]["exec"]["command"][1],
        "--check"
    );

    let annotations = [
        ("timeout", "0"),
        ("probe", "false"),
        ("prepull", "true"),
        ("sidecar", "false"),
        ("framework", "none"),
        ("port", "7"),
    ];
    let annotations: Value = annotations
        .into_iter()
        .map(|(name, value)| (format!("wait-for-master.io/{name}"), value))
        .collect();
    let result = inject_worker(
        &config,
        &json!({"metadata": {"annotations": annotations}}).to_string(),
    );
    assert_eq!(
        result.waiter_args(),
        "m:7 --role=worker --lenient=true --probe=false --timeout=0s --framework=none --env-file=/run/rendezvous/env --mode=init --master-file=/run/wait-for-master/master"
    );
    assert_eq!(
        result.init_names(),
        "wait-for-master-install wait-for-master"
    );
}

#[test]
fn probe_without_a_port_is_disabled_with_a_warning() {
    assert!(
        inject_worker(&[("probe", "true")], "{}")
            .assert_log_contains("not probing")
            .waiter_args()
            .contains("--probe=false")
    );
}

#[test]
fn image_is_used_as_written_and_secrets_are_merged() {
    for secrets in [
        "own, ours",
        "[own, ours]",
        "- name: own\r\n- name: ours\r\n",
    ] {
        let config = [
            ("image", DIGEST),
            ("imagePullSecrets", secrets),
            ("prepull", "false"),
        ];
        let result = inject_worker(&config, "{spec: {imagePullSecrets: [{name: own}]}}");
        assert_eq!(
            (
                &result.waiter()["image"],
                &result.waiter()["imagePullPolicy"]
            ),
            (&json!(DIGEST), &json!("IfNotPresent"))
        );
        assert_eq!(
            result.pod["spec"]["imagePullSecrets"],
            json!([{"name": "own"}, {"name": "ours"}])
        );
    }
    assert_eq!(
        inject_worker(&[("imagePullPolicy", "Always")], "{}").pod["spec"]["initContainers"][0]["imagePullPolicy"],
        "Always"
    );
}

#[test]
fn extra_arguments_come_last() {
    for text in [
        "--cluster-only -v",
        "  - --cluster-only\n  - -v\n",
        r#"["--cluster-only", "-v"]"#,
    ] {
        assert!(
            inject_worker(&[("extraArgs", text)], "{}")
                .waiter_args()
                .ends_with(
                    "/env --mode=init --master-file=/run/wait-for-master/master --cluster-only -v"
                )
        );
    }
}

#[test]
fn invalid_config_error_names_the_key() {
    for (key, value, cause) in [
        ("timeout", "soon", "such as 90s"),
        ("image", "a b", "image's name"),
        (
            "imagePullPolicy",
            "Sometimes",
            "IfNotPresent, Always, Never",
        ),
        ("imagePullSecrets", "A_b", "not a Secret's name"),
        ("resources", "{cpu: 1}", "requests and limits"),
        ("resources", "{limits: {memory: 32MB}}", "not a quantity"),
        (
            "resources",
            "{requests: {cpu: 1}, limits: {cpu: 500m}}",
            "exceeds its limit",
        ),
        ("extraArgs", "--settle 1s", "write each as --flag=value"),
        (
            "initContainer.yaml",
            "[{name: a, image: b}, {name: a, image: c}]",
            "two containers are named",
        ),
        ("extraArgs", "other-host", "not a flag"),
        ("extraArgs", "--setle=1s", "did you mean settle?"),
        ("extraArgs", "--interval=banana", "expected a duration"),
        ("extraArgs", "--timeout=5m", "set by the operator"),
        ("clusterDomain", "a..b", "empty label"),
        (
            "initContainer.yaml",
            "- name: {{.Other}}",
            "{{.Other}} is not supported",
        ),
        ("initContainer.yaml", "- name: a", "a name and an image"),
        (
            "initContainer.yaml",
            "- {name: a, image: b, args: c}",
            "container \"a\"",
        ),
        ("master", "m", "unknown key"),
    ] {
        inject_worker(&[(key, value)], "{}")
            .assert_log_contains(key)
            .assert_rejected(cause);
    }
}

#[test]
fn invalid_config_stops_the_operator_before_it_connects() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "timeout=soon").unwrap();
    for (flag, cause) in [
        ("--config", "line 1: timeout \"soon\""),
        ("--init-container-template-file", "list of containers"),
    ] {
        let output = Command::new(OPERATOR_BINARY)
            .env_clear()
            .args(["--kubeconfig=/dev/null", flag])
            .arg(file.path())
            .output()
            .unwrap();
        assert!(
            output.status.code() == Some(2)
                && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}

#[test]
fn template_replaces_the_waiter_and_its_values_stay_strings() {
    let template = "- name: init-pytorch\n  image: {{.InitContainerImage}}\n  args:\n  - {{ .MasterAddr }}\n  - \"{{.MasterPort}}\"\n  - seq {{.MaxTries}}\n";
    let config = [
        ("initContainer.yaml", template),
        ("image", DIGEST),
        ("sidecar", "true"),
    ];
    for master in ["null", "::1", "1e3"] {
        let annotations = format!(
            "annotations: {{wait-for-master.io/master: '{master}', wait-for-master.io/port: '7'}}"
        );
        let result = inject_worker(
            &config,
            &format!(
                "{{metadata: {{{annotations}}}, spec: {{initContainers: [{{name: init-pytorch, args: [nslookup]}}]}}}}"
            ),
        );
        assert_eq!(
            result.pod["spec"]["initContainers"],
            json!([{"name": "init-pytorch", "image": DIGEST, "args": [master, "7", "seq 100"]}])
        );
    }
    inject_worker(&config, "{}").assert_skipped("needs {{.MasterPort}}");
    let master = build_pod(
        "{metadata: {name: m, labels: {wait-for-master.io/inject: 'true'}, annotations: {wait-for-master.io/master: m}}}",
    );
    assert_eq!(run_inject_with(&config, "", &[master]).init_names(), "");
}

#[test]
fn duplicate_pull_secret_is_added_once_and_a_malformed_list_is_rejected() {
    let pod = inject_worker(&[("imagePullSecrets", "b, a, b")], "{}").pod;
    assert_eq!(
        pod["spec"]["imagePullSecrets"],
        json!([{"name": "b"}, {"name": "a"}])
    );
    inject_worker(&[("imagePullSecrets", "a\n- b")], "{}").assert_rejected("not a Secret's name");
}

#[test]
fn null_field_in_the_template_is_dropped() {
    let config = [(
        "initContainer.yaml",
        "- name: wait\n  image: busybox\n  env:\n",
    )];
    assert_eq!(
        inject_worker(&config, "{}").pod["spec"]["initContainers"],
        json!([{"name": "wait", "image": "busybox"}])
    );
}

#[test]
fn manual_lists_every_setting_key_flag_and_chart_value() {
    let manual = concat!(
        include_str!("../../docs/settings.md"),
        include_str!("../../docs/operator.md")
    );
    let read_table_names = |heading: &str| {
        let section = manual
            .split(&format!("\n## {heading}\n"))
            .nth(1)
            .unwrap()
            .split("\n## ")
            .next()
            .unwrap();
        let cells = section
            .lines()
            .filter(|line| line.starts_with("| `"))
            .map(|line| line.split('|').nth(1).unwrap());
        let mut names: Vec<String> = cells
            .flat_map(|cell| cell.split('`').skip(1).step_by(2))
            .map(|name| name.split(' ').next().unwrap().into())
            .collect();
        names.sort();
        names
    };
    let sort_names = |mut names: Vec<String>| {
        names.sort();
        names
    };
    assert_eq!(
        read_table_names("Settings"),
        sort_names(
            settings::list_setting_names()
                .into_iter()
                .map(Into::into)
                .collect()
        )
    );
    let config_only_keys = config::list_config_keys()
        .into_iter()
        .filter(|key| !settings::list_setting_names().contains(key));
    assert_eq!(
        read_table_names("The ConfigMap"),
        sort_names(config_only_keys.map(Into::into).collect())
    );
    assert_eq!(
        read_table_names("Flags"),
        sort_names(
            Options::command()
                .get_arguments()
                .map(|flag| format!("--{}", flag.get_long().unwrap()))
                .collect()
        )
    );
    let values = parse_yaml(include_str!("../../deploy/helm/values.yaml"));
    let paths =
        values
            .as_object()
            .unwrap()
            .iter()
            .flat_map(|(key, value)| match value.as_object() {
                Some(_) if key == "waiter" => vec!["waiter.*".to_owned()],
                Some(inner) => inner.keys().map(|name| format!("{key}.{name}")).collect(),
                None => vec![key.clone()],
            });
    assert_eq!(
        read_table_names("Chart values"),
        sort_names(paths.collect())
    );
}

#[test]
fn extra_arguments_are_checked_as_the_waiter_checks_them() {
    // The operator cannot open the files in a pod.
    let path_options = ["resolv-conf", "hosts-file", "config", "termination-log"];
    for option in extra_args::ALLOWED_OPTIONS
        .iter()
        .filter(|name| !path_options.contains(name))
    {
        for value in [
            "",
            "=0",
            "=1",
            "=200ms",
            "=false",
            "=json",
            "=plain",
            "=127.0.0.1:53,::1",
            "=junk",
        ] {
            assert_waiter_and_operator_agree(&[format!("--{option}{value}")]);
        }
    }
}

#[test]
fn conflicting_extra_arguments_are_rejected() {
    for (arguments, cause) in [
        (
            "--interval=2s --max-interval=1s".to_owned(),
            "exceeds --max-interval",
        ),
        ("--nameserver=127.0.0.1 ".repeat(17), "the limit is 16"),
    ] {
        let error = config::Config::default()
            .set("extraArgs", &arguments)
            .unwrap_err();
        assert!(error.contains(cause), "{error}");
        assert_waiter_and_operator_agree(&Vec::from_iter(
            arguments.split_whitespace().map(String::from),
        ));
    }
    let corrected = ["--interval=2s", "--max-interval=1s", "--max-interval=2s"];
    assert_waiter_and_operator_agree(&corrected.map(String::from));
}

fn assert_waiter_and_operator_agree(arguments: &[String]) {
    let waiter = std::process::Command::new(env!("CARGO_BIN_EXE_wait-for-master"))
        .env_clear()
        .env("WFM_NAMESERVER", "127.0.0.1")
        .args(["127.0.0.2", "--termination-log=/dev/null"])
        .args(arguments)
        .output();
    assert_eq!(
        extra_args::parse_extra_args(arguments).is_ok(),
        waiter.unwrap().status.success(),
        "{arguments:?}"
    );
}
