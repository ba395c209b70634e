//! The latency of admission, master status writes and job creation, compared with a plain API
//! client.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::client::{create_copies, delete_namespace, send_all, watch_for};
use crate::jobs::build_idle_job;
use crate::manifests::{build_idle_indexed_job, build_idle_pod, build_worker};
use crate::namespace::Namespace;
use crate::node::{call_api, wait_until};
use crate::operator::{self, INJECT};
use crate::sample::{Sample, map_in_parallel, print_table_header, sleep_until};
use crate::versions::Version;

const ROUNDS: usize = 7;

/// Runs `peer` and `ours` alternately, and prints a table row with both samples and their ratio.
fn compare_with_peer(
    label: &str,
    rounds: usize,
    mut peer: impl FnMut() -> f64,
    mut ours: impl FnMut() -> f64,
) {
    let (peer, ours): (Vec<f64>, Vec<f64>) = (0..rounds).map(|_| (peer(), ours())).unzip();
    let (peer, ours) = (Sample::from_iter(peer), Sample::from_iter(ours));
    println!(
        "| {label} | {peer} | {ours} | {:.2}x |",
        ours.median() / peer.median()
    );
}

/// What the API server sends for a pod of an Indexed Job, whose owner admission has to read.
fn build_admission_review(namespace: &Namespace) -> String {
    let mut job = build_idle_indexed_job("job", 8);
    job["spec"]["suspend"] = true.into();
    let job = namespace.create("jobs", &job);
    let mut pod = build_idle_pod("job-1");
    pod["metadata"]["annotations"] = json!({"batch.kubernetes.io/job-completion-index": "1"});
    pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "job", "uid": job["metadata"]["uid"], "controller": true}]);
    let mut pod = namespace.dry_run(&pod).unwrap();
    pod["metadata"]["labels"][INJECT.0] = INJECT.1.into();
    let request = json!({
        "uid": "1", "kind": {"group": "", "version": "v1", "kind": "Pod"}, "resource": {"group": "", "version": "v1", "resource": "pods"},
        "name": "job-1", "namespace": namespace.name, "operation": "CREATE", "userInfo": {}, "dryRun": false, "object": pod,
    });
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
        .to_string()
}

/// Milliseconds for each of 500 requests a second.
fn measure_latencies(method: &str, path: &str, body: &str, expected: &str) -> Vec<f64> {
    const RATE: u32 = 500;
    const SECONDS: u32 = 10;
    const CONNECTIONS: u32 = 10;
    let replica = operator::find_leader();
    let mut connections: Vec<_> = (0..CONNECTIONS).map(|_| replica.connect()).collect();
    connections
        .iter_mut()
        .for_each(|connection| drop(connection.request("GET", "/healthz", "")));
    let start = Instant::now();
    let times = map_in_parallel((1..).zip(connections), |(first, mut connection)| {
        // From when a request was due, so that a slow reply also counts against those that it held up.
        let time = |number: u32| {
            let due = f64::from(number) / f64::from(RATE);
            sleep_until(start, due);
            let (_, reply) = connection.request(method, path, body).unwrap();
            assert!(reply.contains(expected), "{reply}");
            (start.elapsed().as_secs_f64() - due) * 1e3
        };
        (first..=RATE * SECONDS)
            .step_by(CONNECTIONS as usize)
            .map(time)
            .collect::<Vec<f64>>()
    });
    times.concat()
}

pub fn measure_admission() {
    let namespace = operator::create_namespace(&[]);
    let review = build_admission_review(&namespace);
    let mut rows: BTreeMap<String, Vec<f64>> = BTreeMap::new();
    for version in Version::BOTH.repeat(2) {
        version.install();
        let times = rows.entry(format!("`/mutate`, {version:?}")).or_default();
        times.extend(measure_latencies("POST", "/mutate", &review, "JSONPatch"));
    }
    rows.insert(
        "`/healthz`".into(),
        measure_latencies("GET", "/healthz", "", "ok"),
    );
    print_table_header("500 requests a second | median, ms | p99, ms | worst, ms");
    for (route, times) in rows {
        let times = Sample::from_iter(times);
        let [median, p99, worst] = [0.5, 0.99, 1.0].map(|share| times.quantile(share));
        println!("| {route} | {median:.2} | {p99:.2} | {worst:.2} |");
    }
}

/// The pods are on a node that has no kubelet, so the benchmark writes the master's status.
pub fn measure_status_writes() {
    const WORKERS: usize = 1000;
    const ADDRESS: &str = "10.9.9.9";
    let namespace = operator::create_namespace(&[]);
    call_api(
        "POST",
        "/api/v1/nodes",
        &json!({"metadata": {"name": "ghost"}}),
    )
    .unwrap();
    let mut pod = build_worker("master", "master.job");
    pod["spec"]["nodeName"] = "ghost".into();
    pod["spec"]["subdomain"] = "job".into();
    let is_pending = |change: &str| change.contains(r#"master":"pending""#);
    let all_pending = watch_for(&namespace, "pods", WORKERS, is_pending);
    create_copies(&namespace, "pods", &pod, 0..WORKERS);
    all_pending.join().unwrap();
    pod["spec"]["hostname"] = "master".into();
    let time = |write: &dyn Fn()| {
        std::thread::sleep(Duration::from_secs(1));
        let all_updated = watch_for(&namespace, "pods", WORKERS, |change| {
            change.contains(&format!(r#"r":"{ADDRESS}"#))
        });
        let start = Instant::now();
        write();
        (all_updated.join().unwrap() - start).as_secs_f64()
    };
    let by_client = || {
        let annotate = |value: Value| {
            let patch = json!({"metadata": {"annotations": {"example.com/master": value}}});
            let path = |number| namespace.build_path(&format!("pods/n{number}"));
            send_all(
                "PATCH",
                (0..WORKERS).map(|number| (path(number), patch.to_string())),
            );
        };
        let seconds = time(&|| annotate(ADDRESS.into()));
        annotate(Value::Null);
        seconds
    };
    let by_operator = || {
        namespace.create("pods", &pod);
        let trainer = json!({"name": "trainer", "state": {"running": {}}});
        let status = json!({"status": {"phase": "Running", "podIP": ADDRESS, "containerStatuses": [trainer]}});
        let seconds = time(&|| drop(namespace.patch("pods/master/status", &status)));
        let all_pending = watch_for(&namespace, "pods", WORKERS, is_pending);
        namespace.delete("pods/master");
        all_pending.join().unwrap();
        seconds
    };
    print_table_header("seconds | plain client | operator | ratio");
    compare_with_peer("tell 1,000 workers", 3, by_client, by_operator);
    call_api(
        "DELETE",
        &namespace.build_path("pods"),
        &json!({"gracePeriodSeconds": 0}),
    )
    .unwrap();
    call_api("DELETE", "/api/v1/nodes/ghost", &Value::Null).unwrap();
    delete_namespace(namespace);
}

pub fn measure_job_creation() {
    const JOBS: usize = 100;
    let job = build_idle_job("");
    let sample = operator::create_namespace(&[]);
    sample.create("rendezvousjobs", &job);
    wait_until("the Jobs", || sample.count("jobs") == 2);
    let mut children = vec![("services", sample.get("services/j").unwrap())];
    children.extend(sample.list("jobs").into_iter().map(|child| ("jobs", child)));
    delete_namespace(sample);
    let copy = |namespace: &Namespace, number: usize, (resource, child): &(&str, Value)| {
        let mut spec = child["spec"].clone();
        if *resource == "jobs" {
            spec["selector"].take();
            let labels = spec["template"]["metadata"]["labels"]
                .as_object_mut()
                .unwrap();
            labels.retain(|key, _| key.starts_with("wait-for-master.io/"));
        }
        let name = format!("n{number}-{}", child["metadata"]["name"].as_str().unwrap());
        (
            namespace.build_path(resource),
            json!({"metadata": {"name": name}, "spec": spec}).to_string(),
        )
    };
    // Seconds from the first request until a watch has shown the last Job, which comes after its Service.
    let time = |apply: &dyn Fn(&Namespace) -> f64| {
        let namespace = Namespace::new(&[]);
        let created = watch_for(&namespace, "jobs", 2 * JOBS, |change| {
            change.starts_with(r#"{"type":"ADDED""#)
        });
        let start = Instant::now();
        apply(&namespace);
        let seconds = (created.join().unwrap() - start).as_secs_f64();
        assert_eq!(namespace.count("services"), JOBS);
        delete_namespace(namespace);
        seconds
    };
    let by_client = |namespace: &Namespace| {
        send_all(
            "POST",
            (0..JOBS).flat_map(|number| {
                children
                    .iter()
                    .map(move |child| copy(namespace, number, child))
            }),
        )
    };
    let by_operator =
        |namespace: &Namespace| create_copies(namespace, "rendezvousjobs", &job, 0..JOBS);
    print_table_header("seconds | plain client | operator | ratio");
    compare_with_peer(
        "children of 100 jobs",
        ROUNDS,
        || time(&by_client),
        || time(&by_operator),
    );
}
