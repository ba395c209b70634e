//! Pods that run without injection must also run with it, under quotas, LimitRanges and mount
//! options.

use serde_json::{Value, json};

use crate::manifests::{
    WORKERS, build_idle_indexed_job, build_idle_pod, build_idle_worker, build_rendezvous,
    build_worker,
};
use crate::namespace::{Namespace, as_str, build_restricted_pod, get_names, parse_yaml};
use crate::node::{run_command, wait_until};
use crate::operator;

/// This Service always exists.
const MASTER: &str = "kubernetes.default";

fn assert_injected_pod_succeeds(namespace: &Namespace, pod: &Value) {
    let created = namespace.create("pods", pod);
    assert!(get_names(&created["spec"]["initContainers"]).contains(&"wait-for-master"));
    namespace.wait_for_phase(as_str(&pod["metadata"]["name"]), "Succeeded");
}

fn create_limited_namespace(limits: &str) -> Namespace {
    let namespace = operator::create_namespace(&[]);
    namespace.create(
        "limitranges",
        &parse_yaml(&format!(
            "{{metadata: {{name: l}}, spec: {{limits: [{limits}]}}}}"
        )),
    );
    wait_until("the LimitRange to take effect", || {
        let admitted = namespace.dry_run(&build_idle_pod("trial"));
        !admitted.is_ok_and(|pod| pod["status"]["qosClass"] == "BestEffort")
    });
    namespace
}

#[test]
fn pod_runs_under_a_limit_range_with_a_floor() {
    let namespace = create_limited_namespace("{type: Container, min: {memory: 90Mi}}");
    let mut pod = build_worker("worker", MASTER);
    pod["spec"]["containers"][0]["resources"] = parse_yaml("{requests: {memory: 128Mi}}");
    assert_injected_pod_succeeds(&namespace, &pod);
}

#[test]
fn pod_with_resources_of_its_own_runs_under_a_limit_range_with_defaults() {
    let namespace =
        create_limited_namespace("{type: Container, default: {cpu: 500m, memory: 1Gi}}");
    let mut pod = build_worker("worker", MASTER);
    let small = parse_yaml("{limits: {cpu: 200m, memory: 128Mi}}");
    pod["spec"]["resources"] = small.clone();
    pod["spec"]["containers"][0]["resources"] = small;
    assert_injected_pod_succeeds(&namespace, &pod);
}

#[test]
fn pod_that_fills_its_quota_is_admitted() {
    let namespace = operator::create_namespace(&[]);
    let hard = "{requests.cpu: 10m, requests.memory: 16Mi, limits.cpu: 20m, limits.memory: 32Mi}";
    namespace.create(
        "resourcequotas",
        &parse_yaml(&format!(
            "{{metadata: {{name: q}}, spec: {{hard: {hard}}}}}"
        )),
    );
    namespace.wait_for_value("resourcequotas/q", "/status/hard", parse_yaml(hard));
    let mut pod = build_idle_worker("worker");
    pod["spec"]["containers"][0]["resources"] =
        parse_yaml("{requests: {cpu: 10m, memory: 16Mi}, limits: {cpu: 20m, memory: 32Mi}}");
    assert_eq!(
        get_names(&namespace.create("pods", &pod)["spec"]["initContainers"]).len(),
        2
    );
}

#[test]
fn pod_with_a_read_only_run_and_a_name_for_its_rank_runs() {
    let namespace = operator::create_namespace(&[]);
    let mut pod = build_restricted_pod("named-1", r#"[ "$RANK" = named-1 ]"#);
    pod["metadata"] = build_worker("named-1", MASTER)["metadata"].take();
    pod["spec"]["automountServiceAccountToken"] = false.into();
    pod["spec"]["volumes"] = parse_yaml("[{name: run, emptyDir: {}}]");
    let trainer = &mut pod["spec"]["containers"][0];
    trainer["volumeMounts"] = parse_yaml("[{name: run, mountPath: /run, readOnly: true}]");
    trainer["env"] =
        parse_yaml("[{name: RANK, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]");
    assert_injected_pod_succeeds(&namespace, &pod);
    assert!(
        namespace
            .wait_for_event("named-1", "InjectionWarning")
            .contains("gets no env file")
    );
}

#[test]
fn prepull_works_where_the_kubelets_directory_is_noexec() {
    let namespace = operator::create_namespace(&[]);
    let mut pod = build_worker("worker", MASTER);
    pod["spec"]["schedulerName"] = "nobody".into();
    let created = namespace.create("pods", &pod);
    // Only this pod's volumes, as other tests share the node.
    let volumes = format!(
        "/var/lib/kubelet/pods/{}/volumes",
        as_str(&created["metadata"]["uid"])
    );
    run_command(&format!("mkdir -p {volumes}"));
    run_command(&format!("mount -t tmpfs -o noexec tmpfs {volumes}"));
    namespace.create(
        "pods/worker/binding",
        &json!({"metadata": {"name": "worker"}, "target": {"name": "node"}}),
    );
    namespace.wait_for_log("worker", "trainer", "MASTER_IP=");
    run_command(&format!("umount --lazy {volumes}"));
}

#[test]
fn shadowed_env_from_variable_gets_an_event() {
    let namespace = operator::create_namespace(&[]);
    namespace.create(
        "configmaps",
        &parse_yaml("{metadata: {name: own}, data: {MASTER_PORT: '12345'}}"),
    );
    let mut job = build_idle_indexed_job("job", 1);
    job["spec"]["template"]["spec"]["containers"][0]["envFrom"] =
        parse_yaml("[{configMapRef: {name: own}}]");
    job["spec"]["template"]["metadata"]["annotations"]["wait-for-master.io/framework"] =
        "pytorch".into();
    namespace.create("jobs", &job);
    let pod = namespace.wait_for_pods("job-name=job", 1).remove(0);
    let message = namespace.wait_for_event(&pod, "InjectionWarning");
    assert!(
        message.contains("MASTER_PORT") && message.contains("wait-for-master.io/port"),
        "{message}"
    );
}

#[test]
fn job_with_a_long_name_and_its_host_name_as_fqdn_runs() {
    let namespace = operator::create_namespace(&[]);
    let name = "a-name-of-28-characters-long";
    let mut job = build_idle_indexed_job(name, 2);
    let spec = &mut job["spec"]["template"]["spec"];
    *spec = build_restricted_pod("", r#"[ "$WORLD_SIZE" = 2 ] && sleep 1000"#)["spec"].take();
    spec["setHostnameAsFQDN"] = true.into();
    namespace.create("jobs", &job);
    for pod in namespace.wait_for_pods(&format!("job-name={name}"), 2) {
        namespace.wait_for_phase(&pod, "Running");
    }
}

#[test]
fn subset_with_an_invalid_label_blocks_no_pod() {
    let namespace = operator::create_namespace(&[operator::INJECT]);
    let spec = format!("{WORKERS}, subsets: [{{name: s, nodeSelector: {{zone: 'not valid'}}}}]");
    namespace.create("rendezvous", &build_rendezvous("r", &spec));
    assert!(
        namespace
            .wait_for_reason("rendezvous/r", "InvalidSpec")
            .contains("nodeSelector")
    );
    namespace.create("jobs", &build_idle_indexed_job("job", 1));
    namespace.wait_for_pods("job-name=job", 1);
}

#[test]
fn copy_in_another_namespace_gets_a_master_there() {
    let (home, away) = (
        operator::create_namespace(&[]),
        operator::create_namespace(&[]),
    );
    home.create("jobs", &build_idle_indexed_job("job", 2));
    let name = home.wait_for_pods("job-name=job", 2).remove(1);
    let mut copy = home.get(&format!("pods/{name}")).unwrap();
    let metadata = &copy["metadata"];
    copy["metadata"] =
        json!({"name": name, "labels": metadata["labels"], "annotations": metadata["annotations"]});
    let spec = away.dry_run(&copy).unwrap()["spec"].to_string();
    assert!(
        spec.contains(&format!(".{}.svc", away.name)) && !spec.contains(&home.name),
        "{spec}"
    );
}
