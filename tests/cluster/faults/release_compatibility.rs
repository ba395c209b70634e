//! What each release stores and offers in a cluster still works. `tests/released` has the fixtures,
//! and the tests that need no cluster.

use serde_json::{Value, json};

use crate::jobs::{JOB, build_rendezvous_job};
use crate::lock_cluster;
use crate::manifests::build_idle_worker;
use crate::namespace::{Namespace, as_array, as_str};
use crate::node::{get_repository_path, run_command, wait_until};
use crate::operator::{self, INJECT, OPERATOR_NAMESPACE};
use crate::released::compatibility::{RELEASES, assert_json_subset};
use crate::versions::Version;

const PLUGIN: &str = env!("CARGO_BIN_EXE_kubectl-wait_for_master");

fn get_fixture_path(release: &str, name: &str) -> String {
    get_repository_path(&format!("tests/released/fixtures/{release}/{name}"))
}

fn parse_documents(text: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(text).unwrap()
}

fn read_fixture(release: &str, name: &str) -> Vec<Value> {
    parse_documents(&std::fs::read_to_string(get_fixture_path(release, name)).unwrap())
}

/// Leaves out what no chart value decides, and the manual does not promise.
fn remove_undocumented_fields(mut object: Value) -> Value {
    const UNDOCUMENTED_KEYS: [&str; 7] = [
        "minReadySeconds",
        "readinessProbe",
        "livenessProbe",
        "volumes",
        "volumeMounts",
        "expr",
        "summary",
    ];
    match &mut object {
        Value::Object(members) => {
            members.retain(|key, _| !UNDOCUMENTED_KEYS.contains(&key.as_str()));
            members
                .values_mut()
                .for_each(|member| *member = remove_undocumented_fields(member.take()));
        }
        Value::Array(list) => list
            .iter_mut()
            .for_each(|item| *item = remove_undocumented_fields(item.take())),
        _ => {}
    }
    object
}

fn check_chart_values(release: &str, chart: &str) {
    let values = get_fixture_path(release, "cluster/values.yaml");
    let rendered = run_command(&format!(
        "helm template wfm {} -n {OPERATOR_NAMESPACE} --values {values}",
        get_repository_path(chart)
    ));
    let webhook =
        |name| json!({"name": name, "clientConfig": {"url": "https://192.0.2.1:8443/mutate"}});
    let mut released = read_fixture(release, "operator/config-map.yaml");
    released.extend(
        read_fixture(release, "cluster/deployment.yaml")
            .into_iter()
            .map(remove_undocumented_fields),
    );
    // The first release had no monitoring.
    if release != RELEASES[0] {
        released.extend(
            read_fixture(release, "cluster/monitoring.yaml")
                .into_iter()
                .map(remove_undocumented_fields),
        );
    }
    released.extend([
        json!({"metadata": {"name": "rendezvous.wait-for-master.io"}}),
        json!({"metadata": {"name": "rendezvousjobs.wait-for-master.io"}}),
        json!({
            "metadata": {"name": "wait-for-master-training"},
            "webhooks": [webhook("pod.wait-for-master.io"), webhook("namespace.wait-for-master.io")],
        }),
    ]);
    assert_json_subset(&released.into(), &parse_documents(&rendered).into());
}

/// Stores each object with its status, which must come back with no field refused or pruned.
fn assert_round_trip(namespace: &Namespace, plural: &str, objects: Vec<Value>) {
    for object in objects {
        namespace.create(plural, &object);
        let status = format!("{plural}/{}/status", as_str(&object["metadata"]["name"]));
        let read_back = namespace.patch(&status, &json!({"status": object["status"]}));
        assert_json_subset(&object, &read_back);
    }
}

fn check_stored_resources(release: &str, namespace: &Namespace) {
    // By the end of a later job, the operator has looked at the stored one.
    namespace.create(
        "rendezvousjobs",
        &build_rendezvous_job("", &[("master", 1, "true")]),
    );
    namespace.wait_for_value(JOB, "/status/phase", "Succeeded");
    let ended = namespace.get("rendezvousjobs/ended").unwrap();
    assert_json_subset(
        &read_fixture(release, "cluster/rendezvous-job.yaml")[0],
        &ended,
    );
    let labels = "wait-for-master.io/job=j,wait-for-master.io/role=master";
    namespace.wait_for_pods(labels, 1);
    assert_eq!(namespace.count("jobs"), 1);

    namespace.wait_for_reason("rendezvous/by-selector", "NoPods");
    for object in read_fixture(release, "cluster/rendezvous.yaml") {
        let name = as_str(&object["metadata"]["name"]);
        let current = namespace.get(&format!("rendezvous/{name}")).unwrap();
        assert_eq!(current["spec"], object["spec"]);
    }
    assert!(namespace.kubectl("get rdzv,rjob").contains("by-address"));
}

/// Leaves a job that has restarted and then waits for a node, which the metrics and the plugin show.
fn check_stuck_job(namespace: &Namespace) {
    let mut stuck = build_rendezvous_job("", &[("master", 1, "true"), ("worker", 1, "true")]);
    stuck["spec"]["roles"][0]["template"]["spec"]["nodeSelector"] = json!({"pool": "absent"});
    namespace.create("rendezvousjobs", &stuck);
    let mut failing = build_rendezvous_job("backoffLimit: 1", &[("master", 1, "false")]);
    failing["metadata"]["name"] = "failing".into();
    namespace.create("rendezvousjobs", &failing);
    namespace.wait_for_value("rendezvousjobs/failing", "/status/phase", "Failed");
    wait_until("the condition Stuck", || {
        let job = namespace.get(JOB).unwrap();
        let is_stuck = |one: &Value| one["type"] == "Stuck" && one["reason"] == "Unschedulable";
        as_array(&job["status"]["conditions"]).iter().any(is_stuck)
    });

    let report = run_command(&format!(
        "{PLUGIN} why rendezvousjob/j -n {} -o json",
        namespace.name
    ));
    let report: Value = serde_json::from_str(&report).unwrap();
    let wait = json!({"cause": "Unschedulable", "stuck": true, "gaveUp": false, "passed": 0, "wrapped": 0});
    let expected = json!({
        "kind": "RendezvousJob", "name": "j", "namespace": namespace.name,
        "conditions": [], "forbidden": [], "waits": [wait],
    });
    assert_json_subset(&expected, &report);
    for field in [
        "job",
        "pods",
        "gpus",
        "warnings",
        "timeline",
        "master",
        "masterPod",
        "waiting",
        "seconds",
        "message",
        "remedy",
    ] {
        assert!(!report["waits"][0][field].is_null(), "{field} in {report}");
    }
}

fn check_routes_and_metrics(namespace: &Namespace) {
    let admit = |changes: Value| {
        let mut pod = build_idle_worker("trial");
        json_patch::merge(&mut pod, &json!({"metadata": changes}));
        namespace.dry_run(&pod)
    };
    admit(json!({})).unwrap();
    admit(json!({"annotations": null})).unwrap();
    admit(json!({"annotations": null, "labels": null})).unwrap();
    admit(json!({"annotations": {"wait-for-master.io/port": "none"}})).unwrap_err();

    let mut connection = operator::find_leader().connect();
    for (method, route, status) in [
        ("GET", "/healthz", 200),
        ("GET", "/readyz", 200),
        ("POST", "/mutate", 400),
    ] {
        assert_eq!(connection.request(method, route, "").unwrap().0, status);
    }
    let (_, metrics) = connection.request("GET", "/metrics", "").unwrap();
    let current: Value = metrics
        .lines()
        .filter_map(|line| line.split(' ').next())
        .collect();
    for release in RELEASES {
        let released =
            std::fs::read_to_string(get_fixture_path(release, "cluster/metrics.txt")).unwrap();
        let released = released.replace("NAMESPACE", &namespace.name);
        assert_json_subset(&released.lines().collect(), &current);
    }
}

fn check_fixtures(chart: &str, install: fn(&str)) {
    operator::uninstall_with_crds();
    install("--set operator.replicas=0");
    let namespaces = RELEASES.map(|release| {
        check_chart_values(release, chart);
        let namespace = Namespace::new(&[INJECT]);
        assert_round_trip(
            &namespace,
            "rendezvous",
            read_fixture(release, "cluster/rendezvous.yaml"),
        );
        assert_round_trip(
            &namespace,
            "rendezvousjobs",
            read_fixture(release, "cluster/rendezvous-job.yaml"),
        );
        (release, namespace)
    });
    // One replica, so that it counts every admission and every pass.
    install("--set operator.replicas=1");
    for (release, namespace) in &namespaces {
        check_stored_resources(release, namespace);
    }
    let namespace = Namespace::new(&[INJECT]);
    check_stuck_job(&namespace);
    check_routes_and_metrics(&namespace);
}

#[test]
fn values_resources_routes_and_metrics_still_work() {
    let _guard = lock_cluster();
    check_fixtures("deploy/helm", operator::install);
}

#[test]
#[ignore = "tests the fixtures, not the product; run it when one is added"]
fn fixtures_match_the_release() {
    let _guard = lock_cluster();
    assert!(Version::Released.load_images("fixtures_match_the_release"));
    check_fixtures("target/released/deploy/helm", |values| {
        Version::Released.install_chart(values)
    });
    operator::uninstall_with_crds();
}
