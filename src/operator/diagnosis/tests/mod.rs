mod image_volume;
mod jobs;
mod snapshots;

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::{Value, json};
use strum::VariantArray;

use super::cause::{Cause, Diagnosis};
use super::groups::diagnose_all_groups;
use super::waiter::WaiterArgs;
use crate::operator::k8s::pod::Pod;
use snapshots::{build_patched_snapshot, parse_yaml};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Row {
    cause: Option<String>,
    contains: Option<String>,
    address: Option<String>,
    #[serde(default)]
    patch: String,
}

fn diagnose_patched_snapshot(address: &str, patch: &str) -> Option<Diagnosis> {
    let snapshot = build_patched_snapshot(address, patch);
    let mut results = diagnose_all_groups(&snapshot);
    assert_eq!(results.len(), 1, "{patch}");
    results.remove(0).diagnosis
}

fn list_all_causes() -> BTreeSet<&'static str> {
    Cause::VARIANTS.iter().map(|cause| cause.as_str()).collect()
}

#[test]
fn each_fault_gets_its_cause_and_every_cause_has_a_fault() {
    let rows: Vec<Row> = Vec::deserialize(parse_yaml(include_str!("causes.yaml"))).unwrap();
    let mut mismatches = Vec::new();
    for row in &rows {
        let actual =
            diagnose_patched_snapshot(row.address.as_deref().unwrap_or("trainers"), &row.patch);
        let cause = actual.as_ref().map(|diagnosis| diagnosis.cause.as_str());
        let text = actual
            .map(|diagnosis| diagnosis.to_string())
            .unwrap_or_default();
        if cause != row.cause.as_deref() || !text.contains(row.contains.as_deref().unwrap_or("")) {
            mismatches.push(format!("{row:?}\n  gave {cause:?}: {text}"));
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
    let job_rows = jobs::load_rows();
    let causes = rows
        .iter()
        .map(|row| &row.cause)
        .chain(job_rows.iter().map(|row| &row.cause));
    let covered: BTreeSet<&str> = causes.filter_map(Option::as_deref).collect();
    assert_eq!(covered, list_all_causes());
}

#[test]
fn policies_are_read_as_kubernetes_defines_them() {
    let team = "kubernetes.io/metadata.name: team";
    let in_team = format!("[{{from: [{{namespaceSelector: {{matchLabels: {{{team}}}}}}}]}}]");
    let elsewhere = in_team.replace("team", "other");
    for (ingress, is_blocked) in [
        ("[]", true),
        ("[{}]", false),
        ("[{ports: [{port: 29500}]}]", false),
        ("[{ports: [{port: 29500, protocol: UDP}]}]", true),
        ("[{ports: [{port: 80}]}]", true),
        ("[{ports: [{port: 80}]}, {}]", false),
        ("[{ports: [{port: 29000, endPort: 30000}]}]", false),
        ("[{ports: [{port: store}]}]", false),
        ("[{ports: [{port: metrics}]}]", true),
        (
            "[{from: [{podSelector: {matchLabels: {role: worker}}}]}]",
            false,
        ),
        (
            "[{from: [{podSelector: {matchLabels: {role: client}}}]}]",
            true,
        ),
        (
            "[{from: [{namespaceSelector: {matchLabels: {unknown: label}}}]}]",
            false,
        ),
        (&in_team, false),
        (&elsewhere, true),
        ("[{from: [{ipBlock: {cidr: 10.0.0.0/8}}]}]", false),
        (
            "[{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.0.0.0/24]}}]}]",
            true,
        ),
    ] {
        let patch = format!(
            "pods: {{worker: {{status: {{phase: Running}}}}}},
             policies: {{a: {{spec: {{policyTypes: [Ingress], ingress: {ingress}}}}}}}"
        );
        let cause =
            diagnose_patched_snapshot("trainers:29500", &patch).map(|diagnosis| diagnosis.cause);
        assert_eq!(cause, is_blocked.then_some(Cause::PortBlocked), "{ingress}");
    }
    let dns = "{to: [{namespaceSelector: {}}], ports: [{port: 53, protocol: UDP}]}";
    for (spec, cause) in [
        ("egress: []".to_owned(), Cause::DnsBlocked),
        ("egress: [{ports: [{port: 53}]}]".into(), Cause::DnsBlocked),
        (format!("egress: [{dns}]"), Cause::PortBlocked),
        (
            format!("egress: [{dns}, {{to: [{{podSelector: {{}}}}]}}]"),
            Cause::PortClosed,
        ),
        (
            "podSelector: {matchLabels: {role: other}}".into(),
            Cause::PortClosed,
        ),
    ] {
        let patch = format!("policies: {{a: {{spec: {{policyTypes: [Egress], {spec}}}}}}}");
        assert_eq!(
            diagnose_patched_snapshot("trainers:29500", &patch)
                .unwrap()
                .cause,
            cause,
            "{spec}"
        );
    }
}

#[test]
fn waiter_target_is_parsed_from_args_command_and_env() {
    let image = "image: example/wait-for-master:1";
    let env = "env: [{name: MASTER_ADDR, value: m}, {name: MASTER_PORT, value: '7'}]";
    for (container, expected) in [
        (
            format!("{image}, args: [-t, 1h, --rank, '1', 'm:7']"),
            Some(("m:7", true)),
        ),
        (
            format!("{image}, args: ['m:7', --probe=false]"),
            Some(("m:7", false)),
        ),
        (format!("{image}, {env}"), Some(("m:7", false))),
        (
            format!("{image}, args: ['http://u/', 'm:7']"),
            Some(("m:7", true)),
        ),
        (
            format!("{image}, {env}, args: ['http://u/']"),
            Some(("m:7", false)),
        ),
        (
            format!("{image}, args: ['http://u/']"),
            Some(("u:80", true)),
        ),
        (
            format!("{image}, {env}, args: [--probe, $(MASTER_ADDR).x]"),
            Some(("m.x", true)),
        ),
        (
            format!("{env}, command: [/bin/wait-for-master, --, python]"),
            Some(("m:7", false)),
        ),
        (format!("{image}, args: [--install=/run]"), None),
        ("image: busybox, args: [m]".to_owned(), None),
    ] {
        let container: Value = parse_yaml(&format!("{{{container}}}"));
        let pod = Pod::deserialize(json!({"spec": {"initContainers": [container]}})).unwrap();
        let actual = WaiterArgs::from_pod(&pod, &mut Default::default())
            .map(|args| (args.target.unwrap().to_string(), args.probes));
        let expected = expected.map(|(target, probes)| (target.to_owned(), probes));
        assert_eq!(actual, expected, "{container}");
    }
}

#[test]
fn long_detail_is_truncated_so_that_the_remedy_fits_in_an_event() {
    let diagnosis = Diagnosis::starting("it waits".into()).with_detail(&"é".repeat(4096));
    let text = diagnosis.to_string();
    assert!(text.len() < 1024 && text.ends_with("é…. Wait."), "{text}");
}

#[test]
fn manual_explains_every_cause_and_no_other() {
    let manual = include_str!("../../../../docs/why.md");
    let table = manual
        .lines()
        .skip_while(|row| !row.starts_with("| cause |"));
    let documented: BTreeSet<&str> = table
        .take_while(|row| row.starts_with('|'))
        .filter_map(|row| row.split('|').nth(1))
        .flat_map(|cell| cell.split('`').skip(1).step_by(2))
        .collect();
    assert_eq!(documented, list_all_causes());
}
