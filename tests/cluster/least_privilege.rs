//! The chart's ValidatingAdmissionPolicy: each write that it denies to the operator, beside the
//! nearest write that it allows. Every request of the operator is a dry run.

use serde_json::{Value, json};

use crate::admission_policy::{assert_allowed, assert_denied, dry_run_as};
use crate::manifests::{build_idle_indexed_job, build_idle_pod, build_idle_worker};
use crate::namespace::Namespace;
use crate::node::call_api;
use crate::operator::{self, OPERATOR_NAMESPACE, WEBHOOKS};

const RECORD: &str = "internal.wait-for-master.io/injected";
const MASTER_STATUS: &str = "internal.wait-for-master.io/master";
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
const GATE: &str = "wait-for-master.io/rendezvous";

type ObjectBuilder = fn(&str) -> Value;

fn build_service(name: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {"clusterIP": "None", "selector": {"app": "a"}}})
}

fn build_job(name: &str) -> Value {
    let mut job = build_idle_indexed_job(name, 1);
    job["spec"]["suspend"] = true.into();
    job
}

fn add_managed_by_label(mut object: Value) -> Value {
    object["metadata"]["labels"][MANAGED_BY] = "wait-for-master".into();
    object
}

fn build_annotation_patch(key: &str, value: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

fn build_failure_patch() -> Value {
    let condition = json!({"type": "DisruptionTarget", "status": "True"});
    json!({"status": {"phase": "Failed", "conditions": [condition]}})
}

#[test]
fn operator_writes_only_events_in_kube_system_and_its_own_namespace() {
    operator::ensure_installed();
    for name in ["kube-system", OPERATOR_NAMESPACE] {
        // Dropping a Namespace would delete it.
        let namespace = std::mem::ManuallyDrop::new(Namespace { name: name.into() });
        let mut pod = build_idle_pod("policy-test");
        pod["metadata"]["labels"][RECORD] = "true".into();
        let service = add_managed_by_label(build_service("policy-test"));
        let job = add_managed_by_label(build_job("policy-test"));
        let objects = [("pods", &pod), ("services", &service), ("jobs", &job)];
        for (resource, object) in objects {
            namespace.create(resource, object);
        }
        let patch = build_annotation_patch(MASTER_STATUS, Some("starting"));
        for (method, resource, body) in [
            ("PATCH", "pods/policy-test", &patch),
            ("PATCH", "pods/policy-test/status", &build_failure_patch()),
            ("DELETE", "pods/policy-test", &Value::Null),
            ("POST", "services", &service),
            ("PATCH", "services/policy-test", &patch),
            ("POST", "jobs", &job),
            ("PATCH", "jobs/policy-test", &patch),
            ("DELETE", "jobs/policy-test", &Value::Null),
        ] {
            let path = namespace.build_path(resource);
            assert_denied(method, &path, body, "in kube-system or in its own");
        }
        for (resource, _) in objects {
            namespace.delete(&format!("{resource}/policy-test"));
        }

        let mut event = json!({
            "metadata": {"name": "policy-test"},
            "involvedObject": {"kind": "Pod", "name": "policy-test", "namespace": name},
            "source": {"component": "wait-for-master"},
        });
        assert_allowed("POST", &namespace.build_path("events"), &event);
        event["source"]["component"] = "kubelet".into();
        assert_denied(
            "POST",
            &namespace.build_path("events"),
            &event,
            "only Events",
        );
    }
}

#[test]
fn operator_creates_no_lease_but_its_own() {
    operator::ensure_installed();
    let lease = json!({"metadata": {"name": "other"}});
    let path = operator::get_operator_namespace().build_path("leases");
    assert_denied("POST", &path, &lease, "only the Lease");
}

#[test]
fn operator_changes_only_the_ca_bundle_of_its_webhooks() {
    operator::ensure_installed();
    let build_patch =
        |path: &str, value: Value| json!([{"op": "add", "path": path, "value": value}]);
    let ca_bundle = build_patch("/webhooks/0/clientConfig/caBundle", json!("YQ=="));
    assert_allowed("PATCH", WEBHOOKS, &ca_bundle);

    let mut webhook = call_api("GET", WEBHOOKS, &Value::Null).unwrap()["webhooks"][0].take();
    webhook["name"] = "other.wait-for-master.io".into();
    let match_conditions = json!([{"name": "never", "expression": "false"}]);
    for patch in [
        build_patch("/webhooks/0/namespaceSelector", json!({})),
        build_patch("/webhooks/1/rules/0/resources", json!(["secrets"])),
        build_patch("/webhooks/0/clientConfig/service/name", json!("other")),
        build_patch("/webhooks/0/matchConditions", match_conditions),
        build_patch("/webhooks/-", webhook),
        build_patch("/metadata/finalizers", json!(["example.com/keep"])),
        json!([{"op": "remove", "path": "/webhooks/1"}]),
    ] {
        assert_denied("PATCH", WEBHOOKS, &patch, "only the caBundle");
    }
}

#[test]
fn operator_changes_only_its_own_annotations_on_a_pod() {
    let namespace = operator::create_namespace(&[]);
    let mut pod = build_idle_worker("w");
    pod["metadata"]["annotations"]["team"] = "a".into();
    namespace.create("pods", &pod);
    let path = namespace.build_path("pods/w");
    for value in [Some("starting"), None] {
        let patch = build_annotation_patch(MASTER_STATUS, value);
        assert_allowed("PATCH", &path, &patch);
    }

    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "a", "uid": "1"});
    let metadata_patches = [
        (json!({"annotations": {"team": "b"}}), "only annotations"),
        (json!({"annotations": {"new": "b"}}), "only annotations"),
        (json!({"annotations": {"team": null}}), "only annotations"),
        (json!({"labels": {"app": "b"}}), "a pod's labels"),
        (json!({"labels": null}), "a pod's labels"),
        (json!({"finalizers": ["example.com/keep"]}), "finalizers"),
    ];
    for (metadata, message) in metadata_patches {
        let mut patch = json!({"metadata": metadata});
        assert_denied("PATCH", &path, &patch, message);
        patch["status"] = json!({"phase": "Failed"});
        assert_denied("PATCH", &format!("{path}/status"), &patch, message);
    }
    let patch = json!({"metadata": {"ownerReferences": [owner]}});
    assert_denied("PATCH", &path, &patch, "ownerReferences");
}

#[test]
fn operator_changes_only_its_own_scheduling_gate_in_a_pod_spec() {
    let namespace = operator::create_namespace(&[]);
    let mut pod = build_idle_pod("w");
    pod["spec"]["schedulingGates"] = json!([{"name": GATE}, {"name": "example.com/quota"}]);
    namespace.create("pods", &pod);
    let path = namespace.build_path("pods/w");
    let remove_gate =
        |index: usize| json!([{"op": "remove", "path": format!("/spec/schedulingGates/{index}")}]);
    assert_allowed("PATCH", &path, &remove_gate(0));
    for patch in [
        remove_gate(1),
        json!({"spec": {"schedulingGates": null}}),
        json!({"spec": {"activeDeadlineSeconds": 1}}),
        json!({"spec": {"nodeSelector": {"pool": "other"}}}),
        json!([{"op": "replace", "path": "/spec/containers/0/image", "value": "other"}]),
    ] {
        assert_denied("PATCH", &path, &patch, "a pod's spec");
    }
}

#[test]
fn operator_fails_and_deletes_only_injected_or_evicted_pods() {
    let namespace = operator::create_namespace(&[]);
    namespace.create("pods", &build_idle_worker("injected"));
    namespace.create("pods", &build_idle_pod("plain"));
    // A pod on a node that does not exist stays Terminating, as on a lost node.
    for name in ["evicted", "terminating"] {
        let mut pod = build_idle_pod(name);
        pod["spec"]["nodeName"] = "absent".into();
        pod["spec"]["terminationGracePeriodSeconds"] = 600.into();
        namespace.create("pods", &pod);
    }
    // A lost pod keeps the phase Running.
    let running = json!({"status": {"phase": "Running"}});
    namespace.patch("pods/evicted/status", &running);
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "evicted"}});
    namespace.create("pods/evicted/eviction", &eviction);
    call_api(
        "DELETE",
        &namespace.build_path("pods/terminating"),
        &Value::Null,
    )
    .unwrap();

    // With a body, the API server ignores the query's dryRun.
    let force = json!({"gracePeriodSeconds": 0, "dryRun": ["All"]});
    for name in ["injected", "evicted"] {
        let path = namespace.build_path(&format!("pods/{name}"));
        assert_allowed("PATCH", &format!("{path}/status"), &build_failure_patch());
        assert_allowed("DELETE", &path, &force);
    }
    for name in ["plain", "terminating"] {
        let (path, message) = (
            namespace.build_path(&format!("pods/{name}")),
            "fail or delete",
        );
        let status_path = format!("{path}/status");
        assert_denied("PATCH", &status_path, &build_failure_patch(), message);
        assert_denied("DELETE", &path, &force, message);
    }
    let mark_injected = json!({"metadata": {"labels": {RECORD: "true"}}});
    let path = namespace.build_path("pods/plain");
    assert_denied("PATCH", &path, &mark_injected, "a pod's labels");
    for status in [
        json!({"phase": "Succeeded"}),
        json!({"phase": "Failed", "podIP": "192.0.2.1"}),
    ] {
        let path = namespace.build_path("pods/injected/status");
        assert_denied("PATCH", &path, &json!({"status": status}), "a pod's status");
    }
    namespace.delete("pods/evicted");
    namespace.delete("pods/terminating");
}

#[test]
fn operator_writes_only_services_and_jobs_that_it_created() {
    let namespace = operator::create_namespace(&[]);
    // The operator restores its label on the children of a RendezvousJob.
    let owner = namespace.create(
        "rendezvousjobs",
        &crate::jobs::build_idle_job("suspend: true"),
    );
    let reference = json!({
        "apiVersion": owner["apiVersion"], "kind": owner["kind"],
        "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"],
    });
    let label_patch = add_managed_by_label(json!({}));
    let builders: [(&str, ObjectBuilder); 2] = [("services", build_service), ("jobs", build_job)];
    for (resource, build) in builders {
        let path = namespace.build_path(resource);
        assert_allowed("POST", &path, &add_managed_by_label(build("new")));
        assert_denied("POST", &path, &build("new"), "with the label");

        let mut owned = build("owned");
        owned["metadata"]["ownerReferences"] = json!([reference]);
        let labelled = add_managed_by_label(build("labelled"));
        for object in [owned, labelled, build("foreign")] {
            namespace.create(resource, &object);
        }
        assert_allowed("PATCH", &format!("{path}/owned"), &label_patch);
        assert_allowed("PATCH", &format!("{path}/labelled"), &label_patch);
        let foreign = format!("{path}/foreign");
        assert_denied("PATCH", &foreign, &label_patch, "that it created");
    }
    assert_allowed(
        "DELETE",
        &namespace.build_path("jobs/labelled"),
        &Value::Null,
    );
    let foreign = namespace.build_path("jobs/foreign");
    assert_denied("DELETE", &foreign, &Value::Null, "that it created");

    namespace.create("services", &build_service("wfm-0123456789"));
    let generated = namespace.build_path("services/wfm-0123456789");
    assert_allowed("PATCH", &generated, &label_patch);
}

#[test]
fn operator_writes_only_headless_services_without_external_ips() {
    let namespace = operator::create_namespace(&[]);
    let mut service = add_managed_by_label(build_service("s"));
    namespace.create("services", &service);
    let ports = json!([{"port": 80}]);
    let patch = json!({"spec": {"externalIPs": ["192.0.2.1"], "ports": ports}});
    assert_denied(
        "PATCH",
        &namespace.build_path("services/s"),
        &patch,
        "headless",
    );
    service["metadata"]["name"] = "new".into();
    for spec in [
        json!({"ports": ports}),
        json!({"type": "NodePort", "ports": ports}),
        json!({"type": "ExternalName", "externalName": "example.com"}),
    ] {
        service["spec"] = spec;
        assert_denied(
            "POST",
            &namespace.build_path("services"),
            &service,
            "headless",
        );
    }
}

#[test]
fn policy_handles_a_large_pod_and_limits_only_its_annotation_count() {
    let namespace = operator::create_namespace(&[]);
    let build_key = |index: usize| format!("k{index}");
    let build_map = |count| Value::from_iter((0..count).map(|index| (build_key(index), "v")));
    let mut pod = build_idle_pod("large");
    pod["metadata"]["annotations"] = build_map(999);
    pod["metadata"]["labels"] = build_map(5_000);
    let variables = (0..5_000).map(|index| json!({"name": build_key(index), "value": "v"}));
    pod["spec"]["containers"][0]["env"] = variables.collect();
    pod["spec"]["schedulingGates"] = json!([{"name": GATE}]);
    namespace.create("pods", &pod);
    let path = namespace.build_path("pods/large");
    let patch = build_annotation_patch(MASTER_STATUS, Some("starting"));
    assert_allowed("PATCH", &path, &patch);

    let annotations = json!({"metadata": {"annotations": build_map(10_000)}});
    namespace.patch("pods/large", &annotations);
    assert_denied("PATCH", &path, &patch, "at most 1000 annotations");
    assert_allowed("PATCH", &path, &json!({"spec": {"schedulingGates": null}}));
}

#[test]
fn policy_ignores_a_tenant_service_account_with_the_same_name() {
    let namespace = operator::create_namespace(&[]);
    namespace.kubectl("create role services --verb=create --resource=services");
    namespace.kubectl(&format!(
        "create rolebinding services --role=services --serviceaccount={}:wait-for-master",
        namespace.name
    ));
    let path = namespace.build_path("services");
    crate::node::wait_until_some("the tenant's Service to be allowed", || {
        dry_run_as(&namespace.name, "POST", &path, &build_service("s")).ok()
    });
}
