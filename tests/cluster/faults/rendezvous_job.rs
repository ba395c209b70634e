//! RendezvousJobs whose tests stop the operator, load the cluster or change it for everyone.

use serde_json::{Value, json};

use crate::jobs::{JOB, build_idle_job, build_rendezvous_job};
use crate::namespace::{Namespace, as_array, as_str, parse_yaml};
use crate::node::{call_api, run_command, wait_until_some};
use crate::operator::{self, define_kind};

/// Exits with 0 on SIGTERM, or when /dev/shm/done exists.
const GRACEFUL: &str = "[ $RENDEZVOUS_ATTEMPT = 1 ] && exit; trap 'exit 0' TERM; echo trapped; \
                        until [ -e /dev/shm/done ]; do /bin/sleep 0.2 & wait; done";
const PROBE: &str = "livenessProbe: {exec: {command: [/bin/test, '!', -e, /dev/shm/sick]}, \
                     periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 1}";
const NO_SHELL: &str = "env: [{name: PATH, value: /nowhere}]";
/// With its own preStop hook, a pod gets none from the operator, like the pods of the first
/// releases.
const OWN_HOOK: &str = "lifecycle: {preStop: {exec: {command: ['true']}}}";

/// A job of one pod, with these further fields in its container.
fn build_graceful_job(name: &str, fields: &str) -> Value {
    let mut spec = build_rendezvous_job("backoffLimit: 0", &[("master", 1, GRACEFUL)]);
    spec["metadata"]["name"] = name.into();
    let pod = &mut spec["spec"]["roles"][0]["template"]["spec"];
    pod["terminationGracePeriodSeconds"] = 30.into();
    pod["containers"][0]["command"][0] = "/bin/sh".into();
    json_patch::merge(
        &mut pod["containers"][0],
        &parse_yaml(&format!("{{{fields}}}")),
    );
    spec
}

fn find_job_pod(namespace: &Namespace, job: &str) -> String {
    let selector = format!("wait-for-master.io/job={job}");
    namespace.wait_for_pods(&selector, 1).remove(0)
}

fn kill_sandbox(namespace: &Namespace, pod: &str) {
    let uid = &namespace.get(&format!("pods/{pod}")).unwrap()["metadata"]["uid"];
    let sandbox = run_command(&format!(
        r#"ctr -n k8s.io containers list -q labels."io.kubernetes.pod.uid"=={uid},labels."io.cri-containerd.kind"==sandbox"#
    ));
    run_command(&format!("ctr -n k8s.io tasks kill -s KILL {sandbox}"));
}

fn create_namespace_without_events() -> Namespace {
    let namespace = operator::create_namespace(&[("events", "dropped")]);
    namespace.apply(
        "{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy,
 metadata: {name: drop-events}, spec: {validations: [{expression: 'false'}], matchConstraints: {
 namespaceSelector: {matchLabels: {events: dropped}},
 resourceRules: [{apiGroups: ['*'], apiVersions: ['*'], operations: [CREATE], resources: [events]}]}}}
---
{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding,
 metadata: {name: drop-events}, spec: {policyName: drop-events, validationActions: [Deny]}}",
    );
    let about = json!({"namespace": namespace.name});
    let event = json!({"metadata": {"generateName": "e-"}, "involvedObject": about});
    wait_until_some("Events to be dropped", || {
        let refusal = call_api("POST", &namespace.build_path("events"), &event).err();
        refusal.filter(|why| why.contains("drop-events"))
    });
    namespace
}

#[test]
fn pod_stopped_by_the_kubelet_during_an_operator_outage_is_not_a_success() {
    let _guard = crate::lock_cluster();
    let (silent, usual) = (
        create_namespace_without_events(),
        operator::create_namespace(&[]),
    );
    let mut full = build_graceful_job("full", "volumeMounts: [{name: v, mountPath: /v}]");
    let pod = &mut full["spec"]["roles"][0]["template"]["spec"];
    pod["volumes"] = parse_yaml("[{name: v, emptyDir: {sizeLimit: 1Ki}}]");
    pod["containers"][0]["command"][2] = format!("seq 9999 >/v/f; {GRACEFUL}").into();
    silent.create("rendezvousjobs", &full);

    let bare_probe = format!("{PROBE}, {NO_SHELL}");
    // The phase, the disruptions, and words of the last failure.
    let disrupted = |why| ("Succeeded", 1, why);
    let failed = |why| ("Failed", 0, why);
    let healthy = ("Succeeded", 0, "");
    let cases = [
        (&silent, "sandbox", NO_SHELL, disrupted("its sandbox died")),
        (
            &silent,
            "sandbox-probed",
            PROBE,
            disrupted("its sandbox died"),
        ),
        (&silent, "sick", PROBE, failed("the kubelet stopped")),
        (&silent, "late", "", failed("DeadlineExceeded")),
        (
            &usual,
            "sandbox-hooked",
            OWN_HOOK,
            disrupted("pod sandbox-hooked"),
        ),
        (
            &usual,
            "sick-bare",
            &bare_probe,
            failed("stopped by the kubelet"),
        ),
        (&usual, "done", "", healthy),
        (&usual, "done-probed", PROBE, healthy),
        (&usual, "done-hooked", OWN_HOOK, healthy),
    ];
    for (namespace, name, fields, _) in cases {
        let mut spec = build_graceful_job(name, fields);
        let pod = &mut spec["spec"]["roles"][0]["template"]["spec"];
        if name == "done-probed" {
            let mut sidecar = pod["containers"][0].clone();
            (sidecar["name"], sidecar["restartPolicy"]) = ("sidecar".into(), "Always".into());
            sidecar["command"][2] = "trap 'exit 0' TERM; sleep 600 & wait".into();
            pod["initContainers"] = json!([sidecar]);
        }
        namespace.create("rendezvousjobs", &spec);
    }
    for (namespace, name, ..) in cases {
        namespace.wait_for_value(
            &format!("rendezvousjobs/{name}"),
            "/status/phase",
            "Running",
        );
        namespace.wait_for_log(&find_job_pod(namespace, name), "trainer", "trapped");
    }

    operator::stop();
    for (namespace, name, ..) in cases {
        let pod = find_job_pod(namespace, name);
        match name.split('-').next().unwrap() {
            "sandbox" => kill_sandbox(namespace, &pod),
            "late" => {
                let deadline = json!({"spec": {"activeDeadlineSeconds": 1}});
                namespace.patch(&format!("pods/{pod}"), &deadline);
            }
            file => {
                // The container may end before the command does.
                let touch = format!(
                    "-n {} exec {pod} -c trainer -- /bin/touch /dev/shm/{file}",
                    namespace.name
                );
                let _ =
                    crate::node::try_run_command("kubectl", &Vec::from_iter(touch.split(' ')), "");
            }
        }
    }
    for (namespace, name, ..) in cases {
        let phase = if name == "late" {
            "Failed"
        } else {
            "Succeeded"
        };
        namespace.wait_for_phase(&find_job_pod(namespace, name), phase);
    }
    operator::start();

    let full = (&silent, "full", "", failed("pod full-master-0"));
    for (namespace, name, _, (phase, disruptions, why)) in cases.into_iter().chain([full]) {
        let status = wait_until_some(name, || {
            let job = namespace.get(&format!("rendezvousjobs/{name}"))?;
            job["status"].get("completionTime")?;
            Some(job["status"].clone())
        });
        assert!(
            status["phase"] == phase
                && status["disruptions"] == disruptions
                && as_str(&status["lastFailure"]).contains(why),
            "{name}: {status}"
        );
    }
    assert!(
        silent
            .list("events?fieldSelector=involvedObject.kind=Pod")
            .is_empty()
    );
}

/// With no grace period it gets no hook, like the pods of the first releases.
#[test]
fn pod_with_no_hook_and_no_events_is_seen_to_lose_its_sandbox() {
    let _guard = crate::lock_cluster();
    let namespace = create_namespace_without_events();
    let mut spec = build_graceful_job("j", "");
    spec["spec"]["roles"][0]["template"]["spec"]["terminationGracePeriodSeconds"] = 0.into();
    namespace.create("rendezvousjobs", &spec);
    let pod = find_job_pod(&namespace, "j");
    namespace.wait_for_value(JOB, "/status/phase", "Running");
    namespace.wait_for_log(&pod, "trainer", "trapped");
    kill_sandbox(&namespace, &pod);
    let status = &namespace.wait_for_value(JOB, "/status/phase", "Succeeded")["status"];
    assert_eq!(
        status["lastFailure"],
        format!("pod {pod} was disrupted: its sandbox died")
    );
    assert_eq!(status["disruptions"], 1);
}

#[test]
fn queued_job_has_the_clusters_default_priority() {
    let _guard = crate::lock_cluster();
    let namespace = operator::create_namespace(&[]);
    define_kind("kueue.x-k8s.io", "v1beta2", "Workload");
    run_command("kubectl create priorityclass usual --value 7 --global-default");
    let mut spec = build_idle_job("");
    spec["metadata"]["labels"] = json!({"kueue.x-k8s.io/queue-name": "q"});
    namespace.create("rendezvousjobs", &spec);
    let all = format!(
        "/apis/kueue.x-k8s.io/v1beta2/namespaces/{}/workloads",
        namespace.name
    );
    let workload = wait_until_some("the Workload", || {
        let all = call_api("GET", &all, &Value::Null).ok()?;
        as_array(&all["items"]).first().cloned()
    });
    run_command("kubectl delete priorityclass usual");
    assert_eq!(workload["spec"]["priority"], 7);
    assert_eq!(
        workload["spec"]["priorityClassRef"],
        json!({"group": "scheduling.k8s.io", "kind": "PriorityClass", "name": "usual"})
    );
}

/// kube-dns answers from a Service's Endpoints, which hold at most 1,000 pods.
#[test]
fn master_of_a_large_job_has_endpoints_of_its_own() {
    let _guard = crate::lock_cluster();
    let namespace = operator::create_namespace(&[]);
    let roles = [
        (
            "master",
            1,
            "echo at $MASTER_ADDR; exec nc -ll -p 29500 -e true",
        ),
        ("worker", 1, "echo at $MASTER_ADDR; exec sleep 600"),
        ("rest", 999, "true"),
    ];
    let mut spec = build_rendezvous_job("", &roles);
    spec["spec"]["roles"][2]["template"]["spec"]["schedulerName"] = "nobody".into();
    namespace.create("rendezvousjobs", &spec);
    let [master, worker] = ["master", "worker"].map(|role| {
        let pod = namespace
            .wait_for_pods(&format!("wait-for-master.io/role={role}"), 1)
            .remove(0);
        namespace.wait_for_log(&pod, "trainer", "at ");
        pod
    });
    let log = namespace.read_log(&worker, "trainer");
    assert_eq!(log, namespace.read_log(&master, "trainer"));
    let service = log["at ".len()..].split('.').next().unwrap();
    let endpoints = format!("endpoints/{service}");
    let endpoints =
        namespace.wait_for_value(&endpoints, "/subsets/0/addresses/0/targetRef/name", master);
    assert_eq!(as_array(&endpoints["subsets"][0]["addresses"]).len(), 1);
    assert_eq!(namespace.get(JOB).unwrap()["status"]["attempt"], 0);
}
