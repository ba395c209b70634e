//! Injection by the installed chart, into pods that really run.

use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::{Value, json};

use crate::manifests::{build_idle_worker, build_pytorch_job_worker, build_worker};
use crate::namespace::{
    Namespace, RESTRICTED, as_str, build_restricted_pod, get_names, read_example,
};
use crate::node::{
    get_cluster_directory, get_repository_path, run_command, try_run_command, wait_until,
    wait_until_some,
};
use crate::operator::{self, INJECT, OPERATOR_NAMESPACE, is_operator_allowed};
use crate::registry::Registry;

const WAITER: &str = "wait-for-master";

fn assert_all_reduce_completes(manifest: &str) {
    let namespace = operator::create_namespace(&[]);
    namespace.apply(manifest);
    namespace.wait_for_all_reduce(&namespace.wait_for_pods("job-name=all-reduce", 3));
    let job = namespace.wait_for_value("jobs/all-reduce", "/status/succeeded", 3);
    let service = namespace.list("services").remove(0);
    assert_eq!(
        service["metadata"]["ownerReferences"][0]["uid"],
        job["metadata"]["uid"]
    );
    namespace.delete("jobs/all-reduce");
    wait_until("the Service to go with its Job", || {
        namespace.list("services").is_empty()
    });
}

#[test]
fn indexed_job_with_only_the_label_completes_an_all_reduce_under_python() {
    assert_all_reduce_completes(&read_example("indexed-job.yaml"));
}

#[test]
fn indexed_job_with_only_the_label_completes_an_all_reduce_under_torchrun() {
    assert_all_reduce_completes(
        &read_example("indexed-job.yaml")
            .replace("[python, -c]", "[torchrun, --no-python, python, -c]"),
    );
}

#[test]
fn stateful_set_probes_its_first_pod_from_a_sidecar() {
    let namespace = operator::create_namespace(&[]);
    namespace.apply_example("stateful-set.yaml");
    let master = namespace.wait_for_phase("ring-0", "Running");
    namespace.wait_for_log(
        "ring-1",
        "trainer",
        &format!("MASTER_IP='{}'", as_str(&master["status"]["podIP"])),
    );
    assert!(
        namespace
            .read_log("ring-1", WAITER)
            .contains("until=port-open")
    );
    assert!(
        namespace
            .read_log("ring-0", "trainer")
            .contains("RANK='0'\nWORLD_SIZE='2'")
    );
    namespace.kubectl("scale statefulset ring --replicas=3");
    namespace.wait_for_log("ring-2", "trainer", "RANK='2'\nWORLD_SIZE='3'");
}

#[test]
fn pytorch_job_worker_gets_our_waiter_in_place_of_its_loop() {
    let namespace = operator::create_namespace(&[INJECT, RESTRICTED]);
    let created = namespace.create("pods", &build_pytorch_job_worker("worker"));
    assert_eq!(
        get_names(&created["spec"]["initContainers"]),
        ["wait-for-master-install", WAITER]
    );
    let has_token = |list: &str| {
        created["spec"][list]
            .to_string()
            .contains("kube-api-access")
    };
    assert!(has_token("containers") && !has_token("initContainers"));
    namespace.wait_for_log("worker", WAITER, "master-starting");
    namespace.start_master("mnist-master-0");
    namespace.wait_for_log("worker", "trainer", "started");
    assert!(namespace.get("pods/mnist-master-0").unwrap()["spec"]["initContainers"].is_null());
}

#[test]
fn prepull_fetches_the_workers_image_before_the_master_exists() {
    let namespace = operator::create_namespace(&[]);
    let [early, late] = [true, false].map(|prepull| {
        let registry = Registry::start(&get_cluster_directory().join("busybox"), Duration::ZERO);
        let mut pod = build_worker(&format!("prepull-{prepull}"), "master");
        pod["metadata"]["annotations"]["wait-for-master.io/prepull"] = prepull.to_string().into();
        pod["spec"]["containers"][0]["image"] = registry.image.as_str().into();
        namespace.create("pods", &pod);
        namespace.wait_for_log(&format!("prepull-{prepull}"), WAITER, "no-such-name");
        registry
    });
    assert!(early.fetched.load(Ordering::Relaxed) && !late.fetched.load(Ordering::Relaxed));
    namespace.start_master("master");
    for pod in ["prepull-true", "prepull-false"] {
        namespace.wait_for_log(pod, "trainer", "MASTER_IP=");
    }
}

#[test]
fn address_and_rank_from_value_from_reach_the_waiter_in_a_pod_that_runs_as_root() {
    let namespace = operator::create_namespace(&[]);
    namespace.create(
        "configmaps",
        &json!({"metadata": {"name": "job"}, "data": {"host": "master"}}),
    );
    let mut pod = build_worker("worker", "");
    pod["metadata"]["annotations"] = json!({"rank": "3"});
    pod["spec"]["securityContext"] = json!({"runAsUser": 0});
    pod["spec"]["containers"][0]["securityContext"].take();
    pod["spec"]["containers"][0]["env"] = json!([
        {"name": "MASTER_ADDR", "valueFrom": {"configMapKeyRef": {"name": "job", "key": "host"}}},
        {"name": "RANK", "valueFrom": {"fieldRef": {"fieldPath": "metadata.annotations['rank']"}}},
    ]);
    namespace.create("pods", &pod);
    let ip = namespace.start_master("master");
    namespace.wait_for_log(
        "worker",
        "trainer",
        &format!("MASTER_ADDR='master'\nMASTER_IP='{ip}'\nRANK='3'"),
    );
}

#[test]
fn restricted_namespace_admits_each_qos_class_unchanged() {
    let namespace = operator::create_namespace(&[RESTRICTED]);
    let (limits, requests) = (
        json!({"limits": {"cpu": "1", "memory": "1Gi"}}),
        json!({"requests": {"cpu": "10m"}}),
    );
    for (resources, class) in [
        (json!({}), "BestEffort"),
        (limits, "Guaranteed"),
        (requests, "Burstable"),
    ] {
        let mut pod = build_worker("worker", "master");
        pod["spec"]["containers"][0]["resources"] = resources;
        let admitted = namespace.dry_run(&pod).unwrap();
        assert_eq!(
            (
                get_names(&admitted["spec"]["initContainers"]).len(),
                as_str(&admitted["status"]["qosClass"])
            ),
            (2, class)
        );
    }
}

#[test]
fn dry_run_of_a_pod_with_only_a_generated_name_writes_nothing_and_its_result_gets_no_patch() {
    let namespace = operator::create_namespace(&[]);
    let job = read_example("indexed-job.yaml").replace("backoffLimit: 0", "suspend: true");
    namespace.apply(&job);
    let uid = namespace.get("jobs/all-reduce").unwrap()["metadata"]["uid"].clone();
    let mut pod = build_worker("", "");
    pod["metadata"] = json!({
        "generateName": "all-reduce-1-", "labels": {INJECT.0: INJECT.1}, "annotations": {"batch.kubernetes.io/job-completion-index": "1"},
        "ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": "all-reduce", "uid": uid, "controller": true}],
    });
    let once = namespace.dry_run(&pod).unwrap();
    assert!(as_str(&once["spec"]["subdomain"]).starts_with("wfm-"));
    assert_eq!(namespace.dry_run(&once).unwrap()["spec"], once["spec"]);
    assert!(namespace.list("pods").is_empty() && namespace.list("services").is_empty());
}

#[test]
fn api_server_passes_on_denials_and_warnings() {
    let namespace = operator::create_namespace(&[]);
    let denial = namespace
        .dry_run(&build_worker("worker", "a; reboot"))
        .unwrap_err();
    assert!(
        denial.contains("denied the request: annotation wait-for-master.io/master"),
        "{denial}"
    );

    let (mut hidden, mut host) = (build_idle_worker("hidden"), build_idle_worker("host"));
    hidden["metadata"]["annotations"].take();
    hidden["spec"]["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "job"}}]);
    host["spec"]["hostNetwork"] = true.into();
    for (pod, reason, advice) in [
        (
            hidden,
            "InjectionSkipped",
            "annotation wait-for-master.io/master",
        ),
        (host, "InjectionWarning", "ClusterFirstWithHostNet"),
    ] {
        let output = try_run_command(
            "sh",
            &["-c", "kubectl -n $0 create -f - 2>&1", &namespace.name],
            &pod.to_string(),
        )
        .unwrap();
        assert!(
            output.starts_with("Warning: wait-for-master: ") && output.contains(advice),
            "{output}"
        );
        assert!(
            namespace
                .wait_for_event(as_str(&pod["metadata"]["name"]), reason)
                .contains(advice)
        );
    }
}

#[test]
fn opted_out_pods_and_system_namespaces_are_left_alone() {
    let namespace = operator::create_namespace(&[INJECT]);
    let mut refusing = build_pytorch_job_worker("worker");
    refusing["metadata"]["labels"][INJECT.0] = "false".into();
    assert_eq!(
        get_names(&namespace.dry_run(&refusing).unwrap()["spec"]["initContainers"]),
        ["init-pytorch"]
    );
    for name in ["kube-system", OPERATOR_NAMESPACE] {
        let system = std::mem::ManuallyDrop::new(Namespace { name: name.into() });
        assert!(
            system.dry_run(&build_worker("worker", "master")).unwrap()["spec"]["initContainers"]
                .is_null()
        );
    }
}

#[test]
fn workers_of_a_finished_master_get_an_event() {
    let namespace = operator::create_namespace(&[]);
    namespace.create("pods", &build_restricted_pod("master", "exit 1"));
    namespace.create("pods", &build_worker("worker", "master"));
    assert!(
        namespace
            .wait_for_event("worker", "MasterFinished")
            .contains("master has Failed")
    );
}

#[test]
fn service_of_an_indexed_job_is_repaired() {
    let namespace = operator::create_namespace(&[]);
    namespace.apply(&read_example("indexed-job.yaml").replace(
        "restartPolicy: Never",
        "restartPolicy: Never\n      schedulerName: nobody",
    ));
    let made = wait_until_some("the Service", || namespace.list("services").pop());
    let path = format!("services/{}", as_str(&made["metadata"]["name"]));
    namespace.patch(
        &path,
        &json!({"metadata": {"labels": null}, "spec": {"selector": {"a": "b"}, "publishNotReadyAddresses": false}}),
    );
    namespace.wait_for_value(&path, "/spec", made["spec"].clone());
    namespace.delete(&path);
    assert_ne!(
        wait_until_some("the Service again", || namespace.get(&path))["metadata"]["uid"],
        made["metadata"]["uid"]
    );
}

#[test]
fn every_replica_serves_refuses_bad_bodies_and_one_leads() {
    operator::ensure_installed();
    let leader = operator::find_leader();
    assert_eq!(operator::list_replicas().len(), 2);
    for replica in operator::list_replicas() {
        let status =
            |method, path, body: &str| replica.connect().request(method, path, body).unwrap().0;
        for body in [
            "",
            "junk",
            "{}",
            r#"{"apiVersion": "v1", "kind": "Pod"}"#,
            &"[".repeat(100_000),
        ] {
            assert_eq!(status("POST", "/mutate", body), 400, "{body}");
        }
        assert_eq!(status("POST", "/mutate", &" ".repeat((4 << 20) + 1)), 413);
        assert_eq!(
            [status("GET", "/healthz", ""), status("GET", "/readyz", "")],
            [200, 200]
        );
        assert!(replica.get_metric("admissions_total", &["invalid"]) >= Some(5.0));
        assert_eq!(
            replica.get_metric("leader", &[]) == Some(1.0),
            replica.name == leader.name
        );
    }
}

#[test]
fn operator_may_read_no_secret_but_its_own() {
    operator::ensure_installed();
    assert!(is_operator_allowed(
        "watch",
        "secrets/wait-for-master-tls",
        OPERATOR_NAMESPACE
    ));
    for (verb, resource, namespace) in [
        ("list", "secrets", OPERATOR_NAMESPACE),
        ("get", "secrets/other", OPERATOR_NAMESPACE),
        ("create", "secrets", OPERATOR_NAMESPACE),
        ("get", "secrets", "default"),
        ("create", "pods", "default"),
    ] {
        assert!(
            !is_operator_allowed(verb, resource, namespace),
            "{verb} {resource}"
        );
    }
}

#[test]
fn chart_renders_the_same_twice_with_no_certificate_or_wildcard_and_checks_its_values() {
    let chart = get_repository_path("deploy/helm");
    let render = || run_command(&format!("helm template wfm {chart} --kube-version 1.34"));
    let manifests = render();
    assert_eq!(manifests, render());
    assert!(
        !manifests.contains("caBundle:")
            && !manifests.contains("kind: Secret")
            && manifests.contains("kind: PodDisruptionBudget")
    );
    let objects: Vec<Value> = serde_saphyr::from_multiple(&manifests).unwrap();
    assert!(
        objects
            .iter()
            .all(|object| !object["rules"].to_string().contains('*'))
    );
    for value in [
        "operator.replica=3",
        "waiter.timeout=soon",
        "waiter.framework=keras",
    ] {
        let error = try_run_command(
            "helm",
            &["template", &chart, "--kube-version=1.34", "--set", value],
            "",
        )
        .unwrap_err();
        assert!(error.contains("schema"), "{error}");
    }
}

#[test]
fn every_example_is_applied_by_a_test() {
    let sources = run_command(&format!(
        "grep -rh example {}",
        get_repository_path("tests/cluster")
    ));
    for file in std::fs::read_dir(get_repository_path("deploy/examples")).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        assert!(sources.contains(&format!("example(\"{name}\")")), "{name}");
    }
}
