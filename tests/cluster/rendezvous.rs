//! The Rendezvous resource.

use serde_json::{Value, json};

use crate::manifests::{ON_CONFIG_MAP, WORKERS, add_config_map, build_idle_pod, is_gated};
use crate::namespace::{as_str, build_restricted_pod, get_names};
use crate::node::{call_api, run_command, wait_until, wait_until_some};
use crate::operator::{self, INJECT, define_kind, grant_read_access};

fn build_worker_counts(gated: u32, waiting: u32, joined: u32) -> Value {
    json!({"gated": gated, "waiting": waiting, "joined": joined, "missed": 0})
}

#[test]
fn only_the_workers_of_a_custom_kind_are_gated_injected_and_placed() {
    let namespace = operator::create_namespace(&[INJECT]);
    define_kind("training.test", "v1", "Training");
    grant_read_access("training.test", "trainings");
    let training = json!({"apiVersion": "training.test/v1", "kind": "Training", "metadata": {"name": "mnist"}, "spec": {"roles": {"Worker": {"replicas": 4}}}});
    let training = call_api(
        "POST",
        &format!(
            "/apis/training.test/v1/namespaces/{}/trainings",
            namespace.name
        ),
        &training,
    )
    .unwrap();
    namespace.add_rendezvous(
        "mnist",
        "targetRef: {apiVersion: training.test/v1, kind: Training, name: mnist},
         targetFilter: {selector: {matchLabels: {training.kubeflow.org/replica-type: worker}}, replicasPathList: [spec.roles.Worker.replicas]},
         master: {selector: {matchLabels: {training.kubeflow.org/replica-type: chief}}}, port: 2222, gate: {master: true}, prepull: false,
         subsets: [{name: reserved, maxReplicas: 25%, nodeSelector: {kubernetes.io/hostname: node}},
                   {name: spot, nodeSelector: {kubernetes.io/os: linux}, tolerations: [{key: spot, operator: Exists}]}]",
    );
    let create = |role: &str, index: u32| {
        let mut pod = build_restricted_pod(
            &format!("mnist-{role}-{index}"),
            "cat /run/rendezvous/env; exec sleep 600",
        );
        let labels = [
            ("job-name", "mnist"),
            ("replica-type", role),
            ("replica-index", &index.to_string()),
        ];
        pod["metadata"]["labels"] = labels
            .into_iter()
            .map(|(key, value)| (format!("training.kubeflow.org/{key}"), value))
            .collect();
        pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "training.test/v1", "kind": "Training", "name": "mnist", "uid": training["metadata"]["uid"]}]);
        namespace.create("pods", &pod)
    };
    for (index, pod) in (0..4).map(|index| (index, create("worker", index))) {
        assert!(is_gated(&pod) && get_names(&pod["spec"]["initContainers"]) == ["wait-for-master"]);
        assert_eq!(
            pod["spec"]["nodeSelector"]["kubernetes.io/hostname"] == "node",
            index == 0
        );
        assert_eq!(
            pod["spec"]["tolerations"].to_string().contains("spot"),
            index > 0
        );
    }
    let is_untouched = |pod: &Value| {
        ["schedulingGates", "initContainers", "nodeSelector"]
            .iter()
            .all(|field| pod["spec"][field].is_null())
    };
    assert!(is_untouched(&create("ps", 0)));
    namespace.wait_for_value(
        "rendezvous/mnist",
        "/status/workers",
        build_worker_counts(4, 0, 0),
    );
    let table = namespace.kubectl("get rendezvous");
    assert!(
        table.contains(
            "mnist-worker-0, mnist-worker-1, mnist-worker-2 and 1 more: waiting for wfm-"
        ),
        "{table}"
    );

    let service = wait_until_some("the Service", || namespace.list("services").pop());
    let path = format!("services/{}", as_str(&service["metadata"]["name"]));
    namespace.patch(&path, &json!({"spec": {"selector": {"broken": "yes"}}}));
    namespace.wait_for_value(&path, "/spec", service["spec"].clone());

    assert!(is_untouched(&create("chief", 0)));
    namespace.kubectl("wait rendezvous/mnist --for=condition=Ready --timeout=3m");
    let status = &namespace.get("rendezvous/mnist").unwrap()["status"];
    assert_eq!(
        (&status["phase"], &status["workers"]),
        (&json!("Ready"), &build_worker_counts(0, 0, 4))
    );
    let chief = namespace.get("pods/mnist-chief-0").unwrap();
    namespace.wait_for_log(
        "mnist-worker-3",
        "trainer",
        &format!("MASTER_IP='{}'", as_str(&chief["status"]["podIP"])),
    );
    namespace.wait_for_event("mnist", "AllJoined");

    namespace.patch(
        "rendezvous/mnist",
        &json!({"spec": {"targetFilter": {"replicasPathList": ["spec.absent"]}}}),
    );
    assert!(
        namespace
            .wait_for_reason("rendezvous/mnist", "ReplicasPathMissing")
            .contains("spec.absent")
    );
    namespace.wait_for_value(
        "rendezvous/mnist",
        "/status/conditions/0/observedGeneration",
        2,
    );
}

#[test]
fn ownerless_pod_stays_gated_until_its_config_map_exists_and_never_fails_to_mount() {
    let namespace = operator::create_namespace(&[INJECT]);
    namespace.apply_example("rendezvous.yaml");
    namespace.wait_for_reason("rendezvous/driver", "NoPods");
    assert!(!namespace.kubectl("get rendezvous").contains("<no value>"));
    let mut pod = build_restricted_pod("driver", "cat /conf/key");
    pod["metadata"]["labels"] = json!({"spark-role": "driver"});
    pod["spec"]["volumes"] = json!([{"name": "conf", "configMap": {"name": "driver-conf"}}]);
    pod["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "conf", "mountPath": "/conf"}]);
    namespace.create("pods", &pod);
    assert_eq!(
        namespace.wait_for_reason("rendezvous/driver", "WaitingForResources"),
        "driver: waiting for ConfigMap driver-conf"
    );
    assert!(
        namespace
            .kubectl("get pod driver")
            .contains("SchedulingGated")
    );
    add_config_map(&namespace, "driver-conf");
    namespace.wait_for_phase("driver", "Succeeded");
    namespace.wait_for_event("driver", "Started");
    assert!(namespace.list_events("driver", "FailedMount").is_empty());
}

#[test]
fn gang_is_not_gated_on_the_master_and_waits_in_its_init_container() {
    let namespace = operator::create_namespace(&[INJECT]);
    namespace.add_rendezvous(
        "r",
        &format!("{WORKERS}, master: {{address: master}}, gate: {{master: true}}"),
    );
    let mut pod = build_idle_pod("gang");
    pod["spec"]["schedulerName"].take();
    pod["metadata"]["annotations"] = json!({"scheduling.k8s.io/group-name": "g"});
    assert!(
        !is_gated(&namespace.create("pods", &pod))
            && is_gated(&namespace.create("pods", &build_idle_pod("lone")))
    );
    namespace.wait_for_log("gang", "wait-for-master", "no-such-name");
    assert!(
        namespace
            .wait_for_event("gang", "InjectionWarning")
            .contains("deadlock")
    );
    namespace.wait_for_value(
        "rendezvous/r",
        "/status/workers",
        build_worker_counts(1, 1, 0),
    );
    namespace.start_master("master");
    namespace.wait_for_phase("gang", "Succeeded");
    namespace.wait_for_release("lone");
}

#[test]
fn worker_that_ended_without_joining_is_named_until_it_is_replaced_or_deleted() {
    let namespace = operator::create_namespace(&[INJECT]);
    namespace.add_rendezvous(
        "r",
        &format!("{WORKERS}, master: {{address: master}}, timeout: 2s, prepull: false"),
    );
    let mut pod = build_restricted_pod("lone", "true");
    pod["metadata"]["labels"] = json!({"role": "worker"});
    namespace.create("pods", &pod);
    let template = json!({"metadata": {"labels": {"role": "worker"}}, "spec": pod["spec"]});
    namespace.create(
        "jobs",
        &json!({"metadata": {"name": "retried"}, "spec": {"template": template}}),
    );
    namespace.wait_for_value("jobs/retried", "/status/failed", 1);
    namespace.wait_for_phase("lone", "Failed");
    assert!(
        namespace
            .wait_for_reason("rendezvous/r", "WorkersFailed")
            .contains("exited with code 124")
    );

    namespace.start_master("master");
    namespace.wait_for_value(
        "rendezvous/r",
        "/status/workers",
        build_worker_counts(0, 0, 1),
    );
    assert!(
        namespace
            .wait_for_reason("rendezvous/r", "WorkersFailed")
            .starts_with("lone: ended without joining")
    );
    namespace.delete("pods/lone");
    namespace.wait_for_reason("rendezvous/r", "AllJoined");
}

#[test]
fn gate_finds_a_master_behind_a_service_of_another_name() {
    let namespace = operator::create_namespace(&[INJECT]);
    let address = format!("head.{}.svc.cluster.local", namespace.name);
    namespace.add_rendezvous(
        "r",
        &format!("{WORKERS}, master: {{address: {address}}}, gate: {{master: true}}"),
    );
    namespace.create("pods", &build_idle_pod("worker"));
    namespace.start_master("other");
    assert!(
        namespace
            .wait_for_reason("rendezvous/r", "WaitingForMaster")
            .contains("no known pod")
    );
    namespace.apply(
        "{apiVersion: v1, kind: Service, metadata: {name: head}, spec: {clusterIP: None, selector: {app: other}}}",
    );
    namespace.wait_for_release("worker");
}

#[test]
fn master_behind_a_service_is_not_gated_on_itself() {
    let namespace = operator::create_namespace(&[INJECT]);
    namespace.apply(
        "{apiVersion: v1, kind: Service, metadata: {name: head}, spec: {clusterIP: None, selector: {first: 'true'}}}",
    );
    namespace.add_rendezvous(
        "r",
        &format!("{WORKERS}, master: {{address: head}}, gate: {{master: true}}"),
    );
    let mut first = build_idle_pod("first");
    first["metadata"]["labels"]["first"] = "true".into();
    namespace.create("pods", &build_idle_pod("second"));
    namespace.create("pods", &first);
    namespace.wait_for_release("first");
    namespace.wait_for_value(
        "rendezvous/r",
        "/status/workers",
        build_worker_counts(1, 0, 0),
    );
}

#[test]
fn rendezvous_that_is_made_again_gives_its_master_the_same_name() {
    let namespace = operator::create_namespace(&[INJECT]);
    let spec = format!("{WORKERS}, master: {{selector: {{matchLabels: {{role: master}}}}}}");
    let before = namespace.add_rendezvous("r", &spec);
    namespace.delete("rendezvous/r");
    let after = namespace.add_rendezvous("r", &spec);
    let address = as_str(&before["status"]["masterAddress"]);
    let service = format!("services/{}", address.split('.').next().unwrap());
    namespace.wait_for_value(
        &service,
        "/metadata/ownerReferences/0/uid",
        after["metadata"]["uid"].clone(),
    );
}

#[test]
fn target_is_found_through_a_pod_that_owns_pods() {
    let namespace = operator::create_namespace(&[INJECT]);
    let owned = |name: &str, kind: &str, owner: &Value| {
        let (mut pod, owner) = (build_idle_pod(name), &owner["metadata"]);
        pod["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "v1", "kind": kind, "name": owner["name"], "uid": owner["uid"]}]);
        namespace.create("pods", &pod)
    };
    let driver = owned(
        "driver",
        "ConfigMap",
        &namespace.create("configmaps", &json!({"metadata": {"name": "app"}})),
    );
    namespace.add_rendezvous(
        "r",
        &format!("targetRef: {{apiVersion: v1, kind: ConfigMap, name: app}}, {ON_CONFIG_MAP}"),
    );
    assert!(is_gated(&owned("executor", "Pod", &driver)));
}

#[test]
fn target_is_found_through_several_owners_and_the_oldest_match_wins() {
    let namespace = operator::create_namespace(&[INJECT]);
    let target = "targetRef: {apiVersion: apps/v1, kind: Deployment, name: web}";
    let older = namespace.add_rendezvous("z-older", &format!("{target}, {ON_CONFIG_MAP}"));
    let created =
        humantime::parse_rfc3339(as_str(&older["metadata"]["creationTimestamp"])).unwrap();
    wait_until("the next second", || {
        created.elapsed().unwrap().as_secs() >= 1
    });
    namespace.add_rendezvous("a-newer", &format!("{target}, master: {{address: m}}"));
    for name in ["web", "other"] {
        let template =
            json!({"metadata": {"labels": {"app": name}}, "spec": build_idle_pod("")["spec"]});
        let mut deployment = json!({"metadata": {"name": name}, "spec": {"replicas": 2, "selector": {"matchLabels": {"app": name}}, "template": template}});
        deployment["spec"]["template"]["spec"]["restartPolicy"].take();
        namespace.create("deployments", &deployment);
        namespace.wait_for_pods(&format!("app={name}"), 2);
    }
    assert!(
        namespace
            .list("pods")
            .iter()
            .all(|pod| is_gated(pod) == (pod["metadata"]["labels"]["app"] == "web"))
    );
    namespace.wait_for_value(
        "rendezvous/z-older",
        "/status/workers",
        build_worker_counts(2, 0, 0),
    );
    namespace.wait_for_reason("rendezvous/a-newer", "NoPods");
}

#[test]
fn timeout_and_deletion_release_pods_and_leave_other_gates() {
    let namespace = operator::create_namespace(&[INJECT]);
    namespace.add_rendezvous(
        "r",
        &format!(
            "{WORKERS}, {}",
            ON_CONFIG_MAP.replace("gate: {", "gate: {timeout: 3s, ")
        ),
    );
    let mut pod = build_idle_pod("timed");
    pod["spec"]["schedulingGates"] = json!([{"name": "example.com/other"}]);
    assert!(is_gated(&namespace.create("pods", &pod)));
    assert_eq!(
        get_names(&namespace.wait_for_release("timed")["spec"]["schedulingGates"]),
        ["example.com/other"]
    );
    namespace.wait_for_event("timed", "GateTimedOut");

    namespace.patch("rendezvous/r", &json!({"spec": {"gate": {"timeout": "0"}}}));
    namespace.create("pods", &build_idle_pod("orphan"));
    namespace.wait_for_value("rendezvous/r", "/status/workers/gated", 1);
    // With the namespace's label gone too.
    run_command(&format!(
        "kubectl label namespace {} {}-",
        namespace.name, INJECT.0
    ));
    namespace.delete("rendezvous/r");
    namespace.wait_for_release("orphan");
}

#[test]
fn kind_that_is_unknown_or_forbidden_is_not_taken_for_absent_or_present() {
    let namespace = operator::create_namespace(&[INJECT]);
    let group = format!("{}.test", namespace.name);
    namespace.add_rendezvous(
        "r",
        &format!(
            "{WORKERS}, gate: {{resources: [{{apiVersion: {group}/v1, kind: Dataset, name: d}}]}}"
        ),
    );
    namespace.create("pods", &build_idle_pod("worker"));
    namespace.wait_for_reason("rendezvous/r", "UnknownKind");
    define_kind(&group, "v1", "Dataset");
    namespace.apply(&format!(
        "{{apiVersion: {group}/v1, kind: Dataset, metadata: {{name: d}}}}"
    ));
    assert!(
        namespace
            .wait_for_reason("rendezvous/r", "Forbidden")
            .contains("aggregate-to-operator")
    );
    assert!(is_gated(&namespace.get("pods/worker").unwrap()));
    grant_read_access(&group, "datasets");
    namespace.wait_for_release("worker");
}

#[test]
fn unreadable_object_stops_no_other_and_an_unlabelled_namespace_is_reported() {
    let namespace = operator::create_namespace(&[]);
    // One byte more than DNS allows, which the schema leaves room for as a final dot.
    let too_long = vec!["a".repeat(50); 5].join(".");
    namespace.add_rendezvous(
        "bad",
        &format!("{WORKERS}, master: {{address: {too_long}}}"),
    );
    assert!(
        namespace
            .wait_for_reason("rendezvous/bad", "InvalidSpec")
            .contains("spec.master")
    );
    namespace.add_rendezvous("good", &format!("{WORKERS}, {ON_CONFIG_MAP}"));
    namespace.wait_for_reason("rendezvous/good", "NamespaceNotEnabled");
    run_command(&format!(
        "kubectl label namespace {} {}=true",
        namespace.name, INJECT.0
    ));
    namespace.wait_for_reason("rendezvous/good", "NoPods");
    assert!(is_gated(
        &namespace.create("pods", &build_idle_pod("worker"))
    ));
}
