//! How Events, conditions, metrics and the plugin report real faults. A diagnosis takes up to a
//! minute, so each test sets up all its faults before its first assertion.

use serde_json::{Value, json};

use crate::jobs::{JOB, build_rendezvous_job};
use crate::manifests::{ON_CONFIG_MAP, WORKERS, add_config_map, build_worker, is_gated};
use crate::namespace::{BUSYBOX, Namespace, as_array, as_str, build_restricted_pod, parse_yaml};
use crate::node::{get_cluster_directory, wait_until, wait_until_some};
use crate::operator::{self, INJECT};
use crate::plugin::{get_first_wait, run_why};

const LISTEN: &str = "exec nc -ll -p 29500 -e true";

/// The operator and the plugin must agree.
#[track_caller]
fn assert_cause_reported(namespace: &Namespace, pod: &str, cause: &str, expected_text: &str) {
    let message = namespace.wait_for_event(pod, cause);
    assert!(message.contains(expected_text), "{cause}: {message}");
    wait_until(&format!("the plugin to say {cause}"), || {
        get_first_wait(namespace, pod)["cause"] == cause
    });
}

fn list_warnings(namespace: &Namespace, name: &str) -> Vec<Value> {
    let ours = "source=wait-for-master,type=Warning";
    namespace.list(&format!(
        "events?fieldSelector={ours},involvedObject.name={name}"
    ))
}

fn add_service(namespace: &Namespace, name: &str) {
    let spec = json!({"clusterIP": "None", "selector": {"app": name}});
    namespace.create(
        "services",
        &json!({"metadata": {"name": name}, "spec": spec}),
    );
}

/// A master that is not injected, behind a Service of its name. `spec` and `container` are the
/// insides of YAML maps that change it.
fn add_master(namespace: &Namespace, name: &str, spec: &str, container: &str) {
    add_service(namespace, name);
    let mut pod = build_restricted_pod(name, LISTEN);
    pod["metadata"]["labels"] = json!({"app": name});
    let trainer = &mut pod["spec"]["containers"][0];
    json_patch::merge(trainer, &parse_yaml(&format!("{{{container}}}")));
    json_patch::merge(&mut pod["spec"], &parse_yaml(&format!("{{{spec}}}")));
    namespace.create("pods", &pod);
}

fn build_probing_worker(name: &str, master: &str, port: &str) -> Value {
    let mut pod = build_worker(name, master);
    // Otherwise the pod would exit before the master's failure is diagnosed.
    pod["spec"]["restartPolicy"] = "OnFailure".into();
    for (setting, value) in [("prepull", "false"), ("probe", "true"), ("port", port)] {
        pod["metadata"]["annotations"][format!("wait-for-master.io/{setting}")] = value.into();
    }
    pod
}

#[test]
fn master_faults_are_reported_on_the_worker_and_a_slow_start_is_not() {
    let namespace = operator::create_namespace(&[]);
    let init = |script: &str| {
        format!(
            "initContainers: [{{name: fetch, image: '{BUSYBOX}', command: [sh, -c, {script}]}}]"
        )
    };
    let (failing_init, slow_init) = (init("exit 3"), init("sleep 600"));
    let secret = "env: [{name: T, valueFrom: {secretKeyRef: {name: token, key: t}}}]";
    // The runtime can miss why a container died that it has only just started.
    let oom_container = "command: [sh, -c, 'sleep 3; exec dd if=/dev/zero of=/dev/null bs=200M'], \
               resources: {limits: {memory: 32Mi}}";
    let volume = "volumes: [{name: v, configMap: {name: data}}]";
    let mount = "volumeMounts: [{name: v, mountPath: /v}]";
    let (gpu, gate) = (
        "resources: {limits: {example.com/gpu: 1}}",
        "schedulingGates: [{name: example.com/queue}]",
    );
    let (always, crash) = ("restartPolicy: Always", "command: [sh, -c, exit 7]");
    let never_ready = "readinessProbe: {tcpSocket: {port: 1}}";
    let faults = [
        ("Unschedulable", "", gpu, "Insufficient example.com/gpu"),
        ("Gated", gate, "", "example.com/queue"),
        (
            "ImagePullFailed",
            "",
            "image: 'sandbox.test/no:1', imagePullPolicy: Never",
            "sandbox.test/no:1",
        ),
        (
            "VolumeFailed",
            volume,
            mount,
            r#"configmap "data" not found"#,
        ),
        (
            "ContainerMisconfigured",
            "",
            secret,
            r#"secret "token" not found"#,
        ),
        (
            "InitContainerFailed",
            &failing_init,
            "",
            "fetch, with exit code 3",
        ),
        ("CrashLoop", always, crash, "exits with code 7"),
        ("OutOfMemory", "", oom_container, "OOMKilled"),
        (
            "MasterNotPublished",
            "",
            never_ready,
            "publishNotReadyAddresses",
        ),
        (
            "PortClosed",
            "",
            "command: [sleep, '600']",
            "its port 29500",
        ),
    ];
    let add_pair = |name: &str, spec: &str, container: &str| {
        add_master(&namespace, name, spec, container);
        namespace.create(
            "pods",
            &build_probing_worker(&format!("{name}-w"), name, "29500"),
        );
    };
    add_pair("slow", &slow_init, "");
    add_pair("well", "", "");
    for (cause, spec, container, _) in faults {
        add_pair(&cause.to_lowercase(), spec, container);
    }
    for (cause, _, _, expected_text) in faults {
        let pod = format!("{}-w", cause.to_lowercase());
        assert_cause_reported(&namespace, &pod, cause, expected_text);
    }

    namespace.wait_for_phase("well-w", "Succeeded");
    assert_eq!(get_first_wait(&namespace, "slow-w")["cause"], "Starting");
    for (pod, count) in [("well-w", 0), ("slow-w", 0), ("unschedulable-w", 1)] {
        assert_eq!(list_warnings(&namespace, pod).len(), count, "{pod}");
    }
    let labels = [&namespace.name, "PortClosed"];
    assert_eq!(
        operator::find_leader().get_metric("waiting_pods", &labels),
        Some(1.0)
    );
    let report = run_why(&namespace, "pod/portclosed-w").unwrap();
    assert!(
        report.contains("Log:") && report.contains("refused"),
        "{report}"
    );
}

#[test]
fn wrong_addresses_absent_masters_and_policies_are_reported() {
    let namespace = operator::create_namespace(&[]);
    add_master(
        &namespace,
        "trainers",
        "hostname: boss, subdomain: trainers",
        "",
    );
    for name in ["empty", "paused", "costly"] {
        add_service(&namespace, name);
    }
    namespace.apply(
        "{apiVersion: v1, kind: ResourceQuota, metadata: {name: gpus},
          spec: {hard: {requests.example.com/gpu: 0}}}
---
{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: no-dns},
          spec: {podSelector: {matchLabels: {dns: none}}, policyTypes: [Egress]}}",
    );
    wait_until_some("the quota", || {
        let quota = namespace.get("resourcequotas/gpus")?;
        quota["status"].get("used").cloned()
    });
    for (name, suspend) in [("paused", true), ("costly", false)] {
        let mut spec = build_restricted_pod("", LISTEN)["spec"].take();
        spec["containers"][0]["resources"] = json!({"limits": {"example.com/gpu": 1}});
        let template = json!({"metadata": {"labels": {"app": name}}, "spec": spec});
        let spec = json!({"suspend": suspend, "template": template});
        namespace.create("jobs", &json!({"metadata": {"name": name}, "spec": spec}));
    }
    let faults = [
        ("NoSuchService", "trainer", "the nearest is trainers"),
        (
            "WrongNamespace",
            "trainers.default",
            "the namespace default",
        ),
        ("WrongSubdomain", "boss.train", "has the subdomain trainers"),
        ("WrongHostname", "bos.trainers", "the nearest is boss"),
        ("NoEndpoints", "empty", "app=empty"),
        ("WorkloadSuspended", "paused", "the Job paused is suspended"),
        ("PodsRefused", "costly", "exceeded quota: gpus"),
        // The test cluster enforces no policy, so the closed port is what holds this one.
        ("DnsBlocked", "trainers", "the NetworkPolicy no-dns"),
    ];
    for (cause, address, _) in faults {
        let mut pod = build_probing_worker(&cause.to_lowercase(), address, "1");
        if cause == "DnsBlocked" {
            pod["metadata"]["labels"]["dns"] = "none".into();
        }
        namespace.create("pods", &pod);
    }
    for (cause, _, expected_text) in faults {
        assert_cause_reported(&namespace, &cause.to_lowercase(), cause, expected_text);
    }
    assert_eq!(
        get_first_wait(&namespace, "job/costly")["cause"],
        "PodsRefused"
    );

    assert!(
        run_why(&namespace, "job/none")
            .unwrap_err()
            .contains("not found")
    );
    assert!(
        run_why(&namespace, "cake/a")
            .unwrap_err()
            .contains("no namespaced kind")
    );
    let report = run_why_as_pod_reader(&namespace, "nosuchservice");
    assert!(report.contains("You may not read services, "), "{report}");
}

fn run_why_as_pod_reader(namespace: &Namespace, subject: &str) -> String {
    namespace.kubectl("create role pods --verb=get,list --resource=pods");
    let account = format!("--serviceaccount={}:default", namespace.name);
    namespace.kubectl(&format!("create rolebinding pods --role=pods {account}"));
    let admin = std::fs::read_to_string(get_cluster_directory().join("kubeconfig")).unwrap();
    let mut config = parse_yaml(&admin);
    config["users"][0]["user"] = json!({"token": namespace.kubectl("create token default").trim()});
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    let arguments = format!("{subject} --kubeconfig {}", file.path().display());
    wait_until_some("the role", || run_why(namespace, &arguments).ok())
}

fn wait_for_stuck(namespace: &Namespace, resource: &str, cause: &str) -> String {
    let object = namespace.wait_for_value(resource, "/status/conditions/1/reason", cause);
    let conditions = &object["status"]["conditions"];
    assert_eq!(conditions[1]["type"], "Stuck");
    let (shown, expected_text) = (
        as_str(&conditions[0]["message"]),
        as_str(&conditions[1]["message"]),
    );
    assert!(shown.ends_with(expected_text), "{shown}");
    expected_text.to_owned()
}

fn wait_for_not_stuck(namespace: &Namespace, resource: &str) {
    wait_until("the Stuck condition to go", || {
        as_array(&namespace.get(resource).unwrap()["status"]["conditions"]).len() == 1
    });
}

#[test]
fn conditions_name_the_cause_until_it_is_gone() {
    // A rank is missing, while the master is healthy.
    let incomplete = operator::create_namespace(&[]);
    let mut incomplete_job =
        build_rendezvous_job("", &[("master", 1, LISTEN), ("worker", 1, "sleep 600")]);
    incomplete_job["spec"]["roles"][1]["template"]["spec"]["containers"][0]["envFrom"] =
        json!([{"configMapRef": {"name": "data"}}]);
    incomplete.create("rendezvousjobs", &incomplete_job);

    // Every pod runs, and none could reach the master.
    let isolated = Namespace::new(&[]);
    isolated.apply(
        "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: deny},
          spec: {podSelector: {}, policyTypes: [Ingress]}}",
    );
    let roles = [("master", 1, LISTEN), ("worker", 1, "sleep 600")];
    isolated.create("rendezvousjobs", &build_rendezvous_job("", &roles));

    // A tenant who may not label the namespace labels the pods.
    let tenant = Namespace::new(&[]);
    let master = "master: {selector: {matchLabels: {app: boss}}}, prepull: false";
    tenant.add_rendezvous("r", &format!("{WORKERS}, {master}, {ON_CONFIG_MAP}"));
    let mut pod = build_restricted_pod("worker", "sleep 600");
    pod["metadata"]["labels"] = json!({"role": "worker", INJECT.0: INJECT.1});
    assert!(is_gated(&tenant.create("pods", &pod)));
    tenant.wait_for_reason("rendezvous/r", "WaitingForResources");
    add_config_map(&tenant, "data");

    let expected_text = wait_for_stuck(&incomplete, JOB, "ContainerMisconfigured");
    assert!(
        expected_text.contains(r#"configmap "data" not found"#),
        "{expected_text}"
    );
    for owner in ["j", "j-worker"] {
        incomplete.wait_for_event(owner, "ContainerMisconfigured");
    }
    let wait = get_first_wait(&incomplete, "rendezvousjob/j");
    assert_eq!(wait["cause"], "ContainerMisconfigured");
    add_config_map(&incomplete, "data");

    assert!(wait_for_stuck(&isolated, JOB, "PortBlocked").contains("NetworkPolicy deny"));
    isolated.kubectl("delete networkpolicy deny");

    assert!(wait_for_stuck(&tenant, "rendezvous/r", "NoEndpoints").contains("app=boss"));
    tenant.wait_for_event("r", "NoEndpoints");
    assert_eq!(
        get_first_wait(&tenant, "rendezvous/r")["waiting"],
        json!(["worker"])
    );
    add_master(&tenant, "boss", "", "");
    tenant.wait_for_reason("rendezvous/r", "AllJoined");

    for (namespace, resource) in [
        (&incomplete, JOB),
        (&isolated, JOB),
        (&tenant, "rendezvous/r"),
    ] {
        wait_for_not_stuck(namespace, resource);
    }
    let leader = operator::find_leader();
    assert_eq!(
        leader.get_metric("waiting_pods", &[&tenant.name]),
        Some(0.0)
    );
    assert!(leader.get_metric("wait_seconds_count", &[]) > Some(0.0));
}

#[test]
fn a_barrier_names_its_missing_rank_and_a_wrapped_pod_is_seen_to_wait() {
    let namespace = operator::create_namespace(&[]);
    let roles = [
        ("master", 1, LISTEN),
        ("worker", 1, LISTEN),
        ("late", 1, LISTEN),
    ];
    let mut incomplete = build_rendezvous_job("barrier: true, wrap: true", &roles);
    incomplete["spec"]["roles"][2]["template"]["spec"]["nodeSelector"] = json!({"pool": "none"});
    namespace.create("rendezvousjobs", &incomplete);
    add_service(&namespace, "absent");
    let mut pod = build_probing_worker("wrapped", "absent", "29500");
    pod["metadata"]["annotations"]["wait-for-master.io/wrap"] = "true".into();
    namespace.create("pods", &pod);

    let expected_text = wait_for_stuck(&namespace, JOB, "Unschedulable");
    assert!(expected_text.contains("j-late-0"), "{expected_text}");
    assert_cause_reported(&namespace, "wrapped", "NoEndpoints", "app=absent");
    namespace.wait_for_phase("wrapped", "Running");
    assert_eq!(
        get_first_wait(&namespace, "wrapped")["waiting"],
        json!(["wrapped"])
    );
    wait_until("the roll in the plugin's report", || {
        let wait = get_first_wait(&namespace, "rendezvousjob/j");
        as_str(&wait["log"]).contains("missing 1 of 3")
    });
}
