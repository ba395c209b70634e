//! Runs the real waiter with the arguments and variables of an injected container, to check that it
//! agrees with admission.

use std::process::Command;

use serde_json::Value;

use super::inject::{InjectOutput, get_items};

/// Returns `TARGET RANK/SIZE`: the waiter's target or `master`, and the rank and size in its env
/// file, with `-` for one that is unset. `sources` has the value of each `valueFrom` variable.
#[track_caller]
pub fn run_waiter(injected: &InjectOutput, sources: &[(&str, &str)]) -> String {
    let (annotated_env_file, with_waiter) = (
        injected.env_file(),
        injected.env_file().map(|_| injected.rerun_with_waiter()),
    );
    let injected = with_waiter.as_ref().unwrap_or(injected);
    let mut variables: Vec<(String, String)> = Vec::new();
    let expand_references = |text: &str, variables: &[(String, String)]| {
        variables
            .iter()
            .fold(text.to_owned(), |text, (name, value)| {
                text.replace(&format!("$({name})"), value)
            })
    };
    for variable in get_items(&injected.waiter()["env"]) {
        let name = variable["name"].as_str().unwrap();
        if needs_kubelet(name) {
            continue;
        }
        let value = variable["value"].as_str().unwrap_or_else(|| {
            sources
                .iter()
                .find(|(source, _)| *source == name)
                .unwrap()
                .1
        });
        variables.push((name.to_owned(), expand_references(value, &variables)));
    }
    let arguments: Vec<String> = injected
        .waiter_args()
        .split(' ')
        .filter(|argument| !needs_kubelet(argument))
        .map(|argument| expand_references(argument, &variables))
        .collect();
    let run = |hosts: &str| {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("hosts"), hosts).unwrap();
        let nameserver = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let mut waiter = Command::new(env!("CARGO_BIN_EXE_wait-for-master"));
        waiter
            .current_dir(&directory)
            .env_clear()
            .envs(variables.clone())
            .args(&arguments);
        waiter.args("--probe=false --env-file=- --env-format=json --log-format=json --hosts-file=hosts --resolv-conf=hosts --termination-log=t".split(' '));
        let timeout = if hosts.is_empty() {
            "--timeout=100ms"
        } else {
            "--timeout=1m"
        };
        waiter
            .args([
                timeout,
                &format!("--nameserver={}", nameserver.local_addr().unwrap()),
            ])
            .output()
            .unwrap()
    };
    let without_hosts = run("");
    let log = String::from_utf8(without_hosts.stderr).unwrap();
    let first: Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
    let target = first["target"].as_str().unwrap_or("master");
    let output = run(&format!("127.0.0.2 {}", target.split(':').next().unwrap()));
    // An IP address needs no lookup.
    let needs_no_lookup = target == "master" || target.starts_with('[');
    assert_eq!(
        without_hosts.status.code(),
        Some(if needs_no_lookup { 0 } else { 124 }),
        "{log}"
    );
    assert_eq!(output.status.code(), Some(0), "{output:?}");
    assert_record_matches(injected, target, sources.is_empty());
    let file: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    if let Some(annotated_env_file) = annotated_env_file {
        let pairs = annotated_env_file
            .lines()
            .map(|line| line.split_once('=').unwrap());
        assert_eq!(
            Value::from_iter(pairs.map(|(name, value)| (name, value.trim_matches('\'')))),
            file
        );
    }
    let prepulls = injected.init_names().contains("install");
    assert_eq!(prepulls, target != "master", "only workers prepull");
    format!(
        "{target} {}/{}",
        file["RANK"].as_str().unwrap_or("-"),
        file["WORLD_SIZE"].as_str().unwrap_or("-")
    )
}

/// Whether this flag or variable of the waiter works only in a real pod.
fn needs_kubelet(argument: &str) -> bool {
    ["--master-file", "--await-own-name", "WFM_OWN_ADDRESS"]
        .iter()
        .any(|prefix| argument.starts_with(prefix))
}

/// The controllers rely on the record, so it must match what the waiter does.
#[track_caller]
fn assert_record_matches(injected: &InjectOutput, target: &str, is_literal: bool) {
    let record = injected.record();
    assert_eq!(record["waiter"], injected.waiter()["name"]);
    assert_eq!(record["isMaster"] == true, target == "master", "{record}");
    if target != "master" && (is_literal || !record["master"].is_null()) {
        assert_eq!(record["master"], target.split(':').next().unwrap());
    }
}
