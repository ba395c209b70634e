//! The admission policy with other chart values, and for kinds that a test must first install.

use serde_json::{Value, json};

use crate::admission_policy::{assert_allowed, assert_denied, dry_run_as};
use crate::lock_cluster;
use crate::namespace::Namespace;
use crate::node::{call_api, wait_until, wait_until_some};
use crate::operator::{self, OPERATOR_NAMESPACE, define_kind};

#[test]
fn operator_writes_only_pod_groups_and_workloads_that_it_created() {
    let _guard = lock_cluster();
    operator::install("");
    let namespace = Namespace::new(&[]);
    for (group, version, kind) in [
        ("scheduling.volcano.sh", "v1beta1", "PodGroup"),
        ("scheduling.x-k8s.io", "v1alpha1", "PodGroup"),
        ("kueue.x-k8s.io", "v1beta2", "Workload"),
    ] {
        define_kind(group, version, kind);
        let (api_version, plural) = (format!("{group}/{version}"), kind.to_lowercase() + "s");
        let path = format!("/apis/{api_version}/namespaces/{}/{plural}", namespace.name);
        let mut object =
            json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "a"}});
        assert_denied("POST", &path, &object, "with the label");
        call_api("POST", &path, &object).unwrap();

        object["metadata"]["labels"] = json!({"app.kubernetes.io/managed-by": "wait-for-master"});
        let foreign = format!("{path}/a");
        assert_denied("PATCH", &foreign, &object, "that it created");
        if kind == "Workload" {
            assert_denied("DELETE", &foreign, &Value::Null, "that it created");
        }
        object["metadata"]["name"] = "b".into();
        assert_allowed("POST", &path, &object);
    }
}

#[test]
fn policy_applies_with_watch_namespace_and_can_be_disabled() {
    let _guard = lock_cluster();
    operator::uninstall();
    let namespace = Namespace::new(&[]);
    let values = format!("--set watchNamespace={}", namespace.name);
    let service = json!({"metadata": {"name": "s"}, "spec": {"clusterIP": "None"}});
    let create_service = || {
        dry_run_as(
            OPERATOR_NAMESPACE,
            "POST",
            &namespace.build_path("services"),
            &service,
        )
    };

    operator::install(&values);
    wait_until("the policy's denial", || {
        create_service().is_err_and(|reply| reply.contains("with the label"))
    });
    operator::install(&format!("{values} --set admissionPolicy.enabled=false"));
    wait_until_some("the policy's removal", || create_service().ok());
    operator::uninstall();
}
