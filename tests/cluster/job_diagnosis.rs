//! The diagnosis of broken jobs with no waiting pod, of healthy jobs, and of start-up time and idle
//! GPUs.

use serde_json::{Value, json};

use crate::manifests::build_worker;
use crate::namespace::{Namespace, as_array, as_str};
use crate::node::{call_api, wait_until};
use crate::operator::{self, INJECT};
use crate::plugin::{get_first_wait, run_why, wait_for_cause};
use crate::workloads::{build_indexed_job, build_template, read_case};

fn add_job(namespace: &Namespace, name: &str, template: Value, change: impl FnOnce(&mut Value)) {
    let mut job = build_indexed_job(2, template);
    job["metadata"]["name"] = name.into();
    job["spec"]["backoffLimitPerIndex"].take();
    job["spec"]["backoffLimit"] = 0.into();
    job["spec"]["template"]["spec"]["containers"][0]["env"].take();
    change(&mut job["spec"]);
    namespace.create("jobs", &job);
}

#[test]
fn broken_jobs_get_their_causes_and_a_healthy_one_is_not_listed() {
    let namespace = operator::create_namespace(&[]);
    for name in [
        "dead-rank",
        "duplicate-rank",
        "ordered-ready",
        "label-on-job",
    ] {
        namespace.apply(&read_case(name));
    }
    let sleeper = || build_template("sleep 600", "");
    let crash =
        r"[ $JOB_COMPLETION_INDEX = 0 ] && sleep 600; printf '\033[31mno data\033[0m\n'; exit 3";
    add_job(&namespace, "backoff", build_template(crash, ""), |_| {});
    add_job(
        &namespace,
        "nodes",
        build_template("sleep 600; torchrun --nnodes=4 t.py", ""),
        |_| {},
    );
    add_job(&namespace, "plain", sleeper(), |spec| {
        spec["completionMode"] = "NonIndexed".into()
    });
    add_job(&namespace, "annotated", sleeper(), |spec| {
        spec["template"]["metadata"] = json!({"annotations": {INJECT.0: INJECT.1}});
    });
    add_job(
        &namespace,
        "healthy",
        build_template("sleep 600", "wrap: true"),
        |spec| {
            let trainer = &mut spec["template"]["spec"]["containers"][0];
            trainer["env"] = json!([{"name": "WORLD_SIZE", "value": "16"}]);
            trainer["livenessProbe"] = json!({"exec": {"command": ["true"]}});
        },
    );

    let reported = [
        ("job/rank-dies", "RankFailed", "rank 1 failed first"),
        ("job/rank0", "GroupMismatch", "both have rank 0"),
        (
            "job/nodes",
            "GroupMismatch",
            "nnodes 4, but the job has 2 pods",
        ),
        (
            "sts/sts-ordered",
            "GroupMismatch",
            "podManagementPolicy: Parallel",
        ),
    ];
    for (job, cause, expected_text) in reported {
        let message = namespace.wait_for_event(job.split_once('/').unwrap().1, cause);
        assert!(message.contains(expected_text), "{job}: {message}");
    }
    let others = [
        ("job/backoff", "RankFailed", "exited with code 3"),
        ("job/label-on-job", "NotInjected", "not on its pod template"),
        ("job/annotated", "NotInjected", "is an annotation"),
        ("job/plain", "NotInjected", "completionMode: Indexed"),
    ];
    for (job, cause, expected_text) in reported.into_iter().chain(others) {
        wait_for_cause(&namespace, job, cause, expected_text);
    }
    assert_eq!(
        get_first_wait(&namespace, "job/rank-dies")["log"],
        "CUDA error"
    );
    let report = run_why(&namespace, "job/backoff").unwrap();
    assert!(report.contains("Log:     no data\n"), "{report:?}");

    let list = run_why(&namespace, "").unwrap();
    let rows = list.lines().filter(|line| line.contains('/')).count();
    assert!(
        rows == reported.len() + others.len() && !list.contains("healthy"),
        "{list}"
    );
    let report = run_why(&namespace, "job/healthy").unwrap();
    assert!(report.contains("none found"), "{report}");
    assert_eq!(
        report.matches("Warning: not wrapped").count(),
        1,
        "{report}"
    );
    assert!(namespace.list_events("healthy", "GroupMismatch").is_empty());
}

#[test]
fn stateful_set_that_is_scaled_or_updated_names_the_pods_that_disagree() {
    let [scaled, updated] = [(); 2].map(|()| operator::create_namespace(&[]));
    let set = "statefulsets/plain";
    for namespace in [&scaled, &updated] {
        namespace.apply(&read_case("rolling-update"));
    }
    for namespace in [&scaled, &updated] {
        namespace.wait_for_value(set, "/status/readyReplicas", 3);
        assert!(get_first_wait(namespace, set)["cause"].is_null());
    }
    let partition =
        |first: u32| json!({"spec": {"updateStrategy": {"rollingUpdate": {"partition": first}}}});
    scaled.patch(set, &json!({"spec": {"replicas": 4}}));
    updated.patch(set, &partition(2));
    updated.kubectl("set env sts/plain V=v2");

    for (namespace, expected_text) in [
        (&scaled, "but plain-3 has 4"),
        (&updated, "plain-2 has the revision"),
    ] {
        let message = namespace.wait_for_event("plain", "GroupMismatch");
        assert!(message.contains(expected_text), "{message}");
        let wait = wait_for_cause(namespace, set, "GroupMismatch", expected_text);
        assert_eq!(wait["stuck"], namespace.name == scaled.name);
    }
    updated.patch(set, &partition(0));
    wait_for_cause(&updated, set, "GroupMismatch", "joined an earlier master");
}

#[test]
fn why_reports_the_startup_timeline_and_idle_gpus() {
    // No other test asks for this kind of GPU.
    let namespace = operator::create_namespace(&[]);
    let nodes = call_api("GET", "/api/v1/nodes", &Value::Null).unwrap();
    let path = format!(
        "/api/v1/nodes/{}/status",
        as_str(&as_array(&nodes["items"])[0]["metadata"]["name"])
    );
    let gpus = json!({"idle.example/gpu": "8"});
    call_api("PATCH", &path, &json!({"status": {"capacity": gpus}})).unwrap();

    let mut slow = build_template("true", "");
    let mut download = slow["spec"]["containers"][0].clone();
    download["name"] = "download".into();
    download["command"][2] = "[ $HOSTNAME != slow-0 ] || sleep 20".into();
    slow["spec"]["initContainers"] = json!([download]);
    add_job(&namespace, "slow", slow, |_| {});

    // Admission warns of its DNS. The closed port holds it even where the node's DNS knows Services.
    namespace.start_master("master");
    let mut no_dns_pod = build_worker("deaf", &format!("master.{}.svc", namespace.name));
    no_dns_pod["metadata"]["annotations"]["wait-for-master.io/probe"] = "true".into();
    no_dns_pod["metadata"]["annotations"]["wait-for-master.io/port"] = "1".into();
    no_dns_pod["spec"]["hostNetwork"] = true.into();
    no_dns_pod["spec"]["containers"][0]["resources"] = json!({"limits": gpus});
    namespace.create("pods", &no_dns_pod);

    namespace.wait_for_value("jobs/slow", "/status/succeeded", 2);
    let slowest = get_first_wait(&namespace, "job/slow")["timeline"]["slowest"].take();
    assert!(as_str(&slowest["pod"]).starts_with("slow-0-"), "{slowest}");
    assert_eq!(slowest["stage"], "initContainers");
    assert!(slowest["seconds"].as_u64() >= Some(19), "{slowest}");
    let report = run_why(&namespace, "job/slow").unwrap();
    assert!(
        report.contains("-----") && report.lines().count() <= 24,
        "{report}"
    );

    let wait = wait_for_cause(
        &namespace,
        "deaf",
        "InjectionWarning",
        "ClusterFirstWithHostNet",
    );
    assert_eq!(wait["gpus"], 8);
    let leader = operator::find_leader();
    wait_until("8 GPUs to be idle for 10 s", || {
        leader.get_metric("idle_gpu_seconds_total", &[&namespace.name]) >= Some(80.0)
    });
}
