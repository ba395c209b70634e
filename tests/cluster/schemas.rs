//! The API server's validation of both CustomResourceDefinitions.

use serde_json::{Value, json};

use crate::jobs::{JOB, build_rendezvous_job};
use crate::manifests::{WORKERS, build_rendezvous};
use crate::namespace::{as_array, as_str};
use crate::node::{call_api, run_command};
use crate::operator;

#[test]
fn api_server_refuses_a_bad_spec_by_field() {
    let namespace = operator::create_namespace(&[]);
    let with_workers = |rest: &str| format!("{WORKERS}, {rest}");
    for (spec, field) in [
        ("port: 1".to_owned(), "targetRef"),
        (
            "targetFilter: {selector: {}, replicasPathList: [a]}".to_owned(),
            "replicasPathList",
        ),
        (
            "targetFilter: {selector: {matchExpressions: [{key: a, operator: Near}]}}".to_owned(),
            "matchExpressions[0].operator",
        ),
        (
            "targetFilter: {selector: {matchExpressions: [{key: a, operator: In}]}}".to_owned(),
            "matchExpressions[0]",
        ),
        (with_workers("port: 70000"), "spec.port"),
        (with_workers("timeout: soon"), "spec.timeout"),
        (with_workers("framework: keras"), "spec.framework"),
        (with_workers("master: {}"), "spec.master"),
        (
            with_workers("master: {address: 'a; reboot'}"),
            "spec.master.address",
        ),
        (
            with_workers("master: {address: m, selector: {matchLabels: {a: b}}}"),
            "spec.master",
        ),
        (with_workers("gate: {timeout: 5M}"), "spec.gate.timeout"),
        (
            with_workers("subsets: [{name: a}, {name: b}]"),
            "spec.subsets",
        ),
        (
            with_workers("subsets: [{name: a, maxReplicas: 1}, {name: a}]"),
            "spec.subsets[1]",
        ),
        (
            with_workers("subsets: [{name: a, maxReplicas: -1}]"),
            "spec.subsets[0].maxReplicas",
        ),
        (
            with_workers("subsets: [{name: a, maxReplicas: 101%}]"),
            "spec.subsets[0].maxReplicas",
        ),
        (
            with_workers("subsets: [{name: a, maxReplicas: 10%}]"),
            "needs targetRef",
        ),
    ] {
        let error = call_api(
            "POST",
            &namespace.build_path("rendezvous"),
            &build_rendezvous("r", &spec),
        )
        .expect_err(&spec);
        assert!(
            error.contains(": 422 ") && error.contains(field),
            "{spec}: {error}"
        );
    }
}

#[test]
fn schema_refuses_bad_roles_and_any_change_to_what_runs() {
    let namespace = operator::create_namespace(&[]);
    let long = "r".repeat(59);
    for (roles, cause) in [
        (vec![("a", 1, ""), ("a", 1, "")], "unique"),
        (vec![(long.as_str(), 11, "")], "63 characters"),
        (vec![("ps", 1, "")], "other than ps"),
        (vec![("a", 0, "")], "replicas"),
        (vec![], "spec.roles"),
        (
            vec![("a", 16_384, ""), ("b", 1, "")],
            "limit on a job's pods",
        ),
    ] {
        let error = call_api(
            "POST",
            &namespace.build_path("rendezvousjobs"),
            &build_rendezvous_job("", &roles),
        )
        .expect_err(cause);
        assert!(error.contains(cause), "{error}");
    }
    namespace.create(
        "rendezvousjobs",
        &build_rendezvous_job("suspend: true", &[(&long, 10, "")]),
    );
    for (path, value) in [
        ("port", json!(1)),
        ("gang", json!("volcano")),
        ("roles/0/template/spec/containers/0/image", json!("other")),
    ] {
        let error = call_api(
            "PATCH",
            &namespace.build_path(JOB),
            &json!([{"op": "add", "path": format!("/spec/{path}"), "value": value}]),
        )
        .expect_err(path);
        assert!(
            error.contains(&format!("spec.{}", path.split('/').next().unwrap()))
                && error.contains("can't be changed"),
            "{error}"
        );
    }
    namespace.patch(
        JOB,
        &json!({"spec": {"ttlSecondsAfterFinished": 5, "backoffLimit": 9}}),
    );
    let unknown = build_rendezvous_job("succeedsWith: [b]", &[("a", 1, "")]);
    let error = call_api("POST", &namespace.build_path("rendezvousjobs"), &unknown).unwrap_err();
    assert!(error.contains("spec.succeedsWith"), "{error}");
}

#[test]
fn explain_documents_every_field_of_both_resources() {
    fn check(path: &str, schema: &Value) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            assert!(!as_str(&field["description"]).is_empty(), "{path}.{name}");
            [field, &field["items"], &field["additionalProperties"]]
                .iter()
                .for_each(|inner| check(&format!("{path}.{name}"), inner));
        }
    }
    operator::ensure_installed();
    for plural in ["rendezvous", "rendezvousjobs"] {
        let path = format!(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{plural}.wait-for-master.io"
        );
        check(
            plural,
            &as_array(&call_api("GET", &path, &Value::Null).unwrap()["spec"]["versions"])[0]["schema"]
                ["openAPIV3Schema"],
        );
    }
    assert!(
        run_command("kubectl explain rendezvous.spec.gate.timeout").contains("Remove a pod's gate")
    );
}
