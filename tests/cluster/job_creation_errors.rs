//! A RendezvousJob that cannot run reports the reason in a condition, and keeps no pods.

use serde_json::json;

use crate::jobs::{JOB, JOB_POD_SELECTOR, build_idle_job};
use crate::namespace::RESTRICTED;
use crate::node::{wait_until, wait_until_some};
use crate::operator;

#[test]
fn taken_name_and_refused_template_show_in_a_condition() {
    let namespace = operator::create_namespace(&[RESTRICTED]);
    let foreign_service = namespace.create(
        "services",
        &json!({"metadata": {"name": "j"}, "spec": {"clusterIP": "None"}}),
    );
    let mut spec = build_idle_job("");
    spec["spec"]["roles"][0]["template"]["spec"]["containers"][0]["name"] = "Not_A_Name".into();
    namespace.create("rendezvousjobs", &spec);
    assert!(
        namespace
            .wait_for_reason(JOB, "NameTaken")
            .contains("Service named j")
    );
    assert_eq!(namespace.get("services/j").unwrap(), foreign_service);
    namespace.delete("services/j");
    assert!(
        namespace
            .wait_for_reason(JOB, "Refused")
            .contains("Not_A_Name")
    );

    let mut spec = build_idle_job("");
    spec["metadata"]["name"] = "number".into();
    spec["spec"]["roles"][0]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "A", "value": 1}]);
    namespace.create("rendezvousjobs", &spec);
    assert!(
        namespace
            .wait_for_reason("rendezvousjobs/number", "Refused")
            .contains("spec.containers[0].env[0].value")
    );

    let mut spec = build_idle_job("");
    spec["metadata"]["name"] = "root".into();
    spec["spec"]["roles"][0]["template"]["spec"]["containers"][0]["securityContext"].take();
    namespace.create("rendezvousjobs", &spec);
    assert!(
        namespace
            .wait_for_reason("rendezvousjobs/root", "PodsRefused")
            .contains("PodSecurity")
    );
}

#[test]
fn quota_that_admits_only_some_pods_shows_in_a_condition_and_frees_them() {
    let namespace = operator::create_namespace(&[]);
    namespace.create(
        "resourcequotas",
        &json!({"metadata": {"name": "q"}, "spec": {"hard": {"pods": "2"}}}),
    );
    namespace.wait_for_value("resourcequotas/q", "/status/used/pods", "0");
    let mut spec = build_idle_job("");
    spec["spec"]["roles"] = json!([spec["spec"]["roles"][1]]);
    spec["spec"]["roles"][0]["replicas"] = 3.into();
    namespace.create("rendezvousjobs", &spec);
    let child = wait_until_some("the Job", || namespace.get("jobs/j-worker"));
    let about = json!({"namespace": namespace.name, "uid": child["metadata"]["uid"]});
    let older = json!({
        "metadata": {"name": "an-older-one"}, "involvedObject": about, "reason": "FailedCreate",
        "message": "a webhook did not answer", "lastTimestamp": "2020-01-01T00:00:00Z",
    });
    namespace.create("events", &older);
    assert!(
        namespace
            .wait_for_reason(JOB, "PodsRefused")
            .contains("exceeded quota")
    );
    namespace.wait_for_pods(JOB_POD_SELECTOR, 0);
    namespace.delete("resourcequotas/q");
    namespace.wait_for_pods(JOB_POD_SELECTOR, 3);
    assert_eq!(namespace.get(JOB).unwrap()["status"]["restarts"], 0);
}

#[test]
fn role_that_is_suspended_or_refused_frees_the_others() {
    let namespace = operator::create_namespace(&[]);
    namespace.create("rendezvousjobs", &build_idle_job("backoffLimit: 0"));
    namespace.wait_for_value(JOB, "/status/roles/worker/active", 2);
    namespace.patch("jobs/j-worker", &json!({"spec": {"suspend": true}}));
    assert!(
        namespace
            .wait_for_reason(JOB, "JobSuspended")
            .contains("j-worker")
    );
    wait_until("the master to go", || {
        namespace.get("jobs/j-master").is_none()
    });
    namespace.patch("jobs/j-worker", &json!({"spec": {"suspend": false}}));
    namespace.wait_for_value(JOB, "/status/attempt", 1);

    let mut spec = build_idle_job("");
    spec["metadata"]["name"] = "bad".into();
    spec["spec"]["roles"][1]["template"]["spec"]["containers"][0]["name"] = "Not_A_Name".into();
    namespace.create("rendezvousjobs", &spec);
    namespace.wait_for_reason("rendezvousjobs/bad", "Refused");
    wait_until("the master to go", || {
        namespace.get("jobs/bad-master").is_none()
    });
}

#[test]
fn job_over_a_limit_reports_it_and_creates_no_children() {
    let namespace = operator::create_namespace(&[]);
    let nested = (0..40).fold(json!(1), |inner, _| json!({"a": inner}));
    for (name, replicas, filling, reason, limit) in [
        (
            "large",
            1,
            json!("x".repeat(1_200_000)),
            "TooLarge",
            "their size",
        ),
        ("deep", 1, nested, "TooLarge", "levels of nesting"),
        ("wide", 4096, json!(1), "Refused", "TF_CONFIG"),
    ] {
        let mut spec = build_idle_job("framework: tensorflow");
        spec["metadata"]["name"] = name.into();
        spec["spec"]["roles"][1]["replicas"] = replicas.into();
        spec["spec"]["roles"][1]["template"]["filling"] = filling;
        namespace.create("rendezvousjobs", &spec);
        let message = namespace.wait_for_reason(&format!("rendezvousjobs/{name}"), reason);
        assert!(message.contains(limit), "{message}");
    }
    assert!(namespace.list("services").is_empty() && namespace.list("jobs").is_empty());
}
