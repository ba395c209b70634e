//! The operator as the chart installs it.

use std::sync::Once;

use serde_json::{Value, json};

use crate::https::Https;
use crate::manifests::{build_rendezvous, is_gated};
use crate::namespace::{Namespace, RESTRICTED, WAITER_IMAGE, as_array, as_str};
use crate::node::{
    call_api, get_repository_path, run_command, sum_metric, try_run_command, wait_until,
    wait_until_some,
};

pub const OPERATOR_NAMESPACE: &str = "wfm-system";
pub const INJECT: (&str, &str) = ("wait-for-master.io/inject", "true");
pub const WEBHOOKS: &str =
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/wait-for-master";
pub const PODS: &str = "pods?labelSelector=app.kubernetes.io/component=operator";

pub fn get_operator_namespace() -> std::mem::ManuallyDrop<Namespace> {
    std::mem::ManuallyDrop::new(Namespace {
        name: OPERATOR_NAMESPACE.into(),
    })
}

/// `values` are further arguments for Helm.
pub fn install(values: &str) {
    let images =
        format!("--set operator.image=sandbox.test/operator:1 --set waiter.image={WAITER_IMAGE}");
    install_chart(
        &get_repository_path("deploy/helm"),
        &format!("{images} {values}"),
    );
}

pub fn install_chart(chart: &str, values: &str) {
    let _ = call_api(
        "POST",
        "/api/v1/namespaces",
        &json!({"metadata": {"name": OPERATOR_NAMESPACE, "labels": {RESTRICTED.0: RESTRICTED.1}}}),
    );
    run_command(&format!(
        "helm upgrade --install wfm {chart} -n {OPERATOR_NAMESPACE} --wait --timeout 3m --force-conflicts {values}"
    ));
    wait_for_old_replicas();
}

pub fn wait_for_old_replicas() {
    wait_until("old replicas to end", || {
        get_operator_namespace()
            .list(PODS)
            .iter()
            .all(|pod| pod["metadata"]["deletionTimestamp"].is_null())
    });
}

/// Installs the chart's defaults once, for tests that leave them as they are.
pub fn ensure_installed() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| install(""));
}

/// A new namespace in a cluster that has the operator.
pub fn create_namespace(labels: &[(&str, &str)]) -> Namespace {
    ensure_installed();
    Namespace::new(labels)
}

pub fn uninstall() {
    run_command(&format!(
        "helm uninstall wfm -n {OPERATOR_NAMESPACE} --wait --ignore-not-found"
    ));
}

/// Also removes the custom resources' definitions, which an uninstall keeps.
pub fn uninstall_with_crds() {
    uninstall();
    let definitions = "rendezvous.wait-for-master.io rendezvousjobs.wait-for-master.io";
    run_command(&format!(
        "kubectl delete crd --ignore-not-found {definitions}"
    ));
}

pub fn stop() {
    get_operator_namespace().patch(
        "deployments/wait-for-master",
        &json!({"spec": {"replicas": 0}}),
    );
    wait_until("the operator to stop", || {
        get_operator_namespace().list(PODS).is_empty()
    });
}

pub fn start() {
    get_operator_namespace().patch(
        "deployments/wait-for-master",
        &json!({"spec": {"replicas": 2}}),
    );
    get_operator_namespace().wait_for_value(
        "deployments/wait-for-master",
        "/status/availableReplicas",
        2,
    );
}

pub fn get_ca_bundle() -> Vec<u8> {
    let configuration = call_api("GET", WEBHOOKS, &Value::Null).unwrap_or_default();
    serde_json::from_value::<k8s_openapi::ByteString>(
        configuration["webhooks"][0]["clientConfig"]["caBundle"].clone(),
    )
    .unwrap_or_default()
    .0
}

pub struct Replica {
    pub name: String,
    pub ip: String,
    pub restarts: u64,
    container: String,
}

pub fn list_replicas() -> Vec<Replica> {
    let replica = |pod: &Value| {
        let status = as_array(&pod["status"]["containerStatuses"]).first()?;
        (pod["metadata"]["deletionTimestamp"].is_null() && status["state"]["running"].is_object())
            .then(|| Replica {
                name: as_str(&pod["metadata"]["name"]).into(),
                ip: as_str(&pod["status"]["podIP"]).into(),
                restarts: status["restartCount"].as_u64().unwrap(),
                container: as_str(&status["containerID"])
                    .trim_start_matches("containerd://")
                    .into(),
            })
    };
    get_operator_namespace()
        .list(PODS)
        .iter()
        .filter_map(replica)
        .collect()
}

pub fn find_leader() -> Replica {
    wait_until_some("a leader", || {
        list_replicas()
            .into_iter()
            .find(|replica| replica.get_metric("leader", &[]) == Some(1.0))
    })
}

impl Replica {
    pub fn connect_trusting(&self, authorities: &[u8]) -> std::io::Result<Https> {
        Https::connect(
            format!("{}:8443", self.ip).parse().unwrap(),
            &format!("wait-for-master.{OPERATOR_NAMESPACE}.svc"),
            authorities,
        )
    }

    pub fn connect(&self) -> Https {
        self.connect_trusting(&get_ca_bundle()).unwrap()
    }

    pub fn get_metric(&self, name: &str, labels: &[&str]) -> Option<f64> {
        let (_, text) = self
            .connect_trusting(&get_ca_bundle())
            .ok()?
            .request("GET", "/metrics", "")
            .ok()?;
        Some(sum_metric(
            &text,
            &format!("wait_for_master_{name}"),
            labels,
        ))
    }

    pub fn read_log(&self) -> String {
        get_operator_namespace().read_log(&self.name, "operator")
    }

    pub fn get_pid(&self) -> u32 {
        let tasks = run_command("ctr -n k8s.io tasks list");
        tasks
            .lines()
            .find(|line| line.starts_with(&self.container))
            .unwrap()
            .split_whitespace()
            .nth(1)
            .unwrap()
            .parse()
            .unwrap()
    }

    /// With SIGKILL, so that it neither drains nor releases the Lease.
    pub fn kill(&self) {
        try_run_command(
            "ctr",
            &[
                "-n",
                "k8s.io",
                "tasks",
                "kill",
                "--signal",
                "KILL",
                &self.container,
            ],
            "",
        )
        .unwrap();
    }
}

impl Namespace {
    /// Returns the pod after admission, without storing it.
    pub fn dry_run(&self, pod: &Value) -> Result<Value, String> {
        call_api("POST", &self.build_path("pods?dryRun=All"), pod)
    }

    /// Creates a Rendezvous and waits for its status, by which time every replica has it in its
    /// cache.
    #[track_caller]
    pub fn add_rendezvous(&self, name: &str, spec: &str) -> Value {
        self.create("rendezvous", &build_rendezvous(name, spec));
        self.wait_for_value(
            &format!("rendezvous/{name}"),
            "/status/observedGeneration",
            1,
        )
    }

    /// Waits for the first condition to have this reason, and returns its message.
    #[track_caller]
    pub fn wait_for_reason(&self, resource: &str, reason: &str) -> String {
        as_str(&self.wait_for_value(resource, "/status/conditions/0/reason", reason)["status"]["conditions"][0]["message"])
            .into()
    }

    pub fn list_events(&self, name: &str, reason: &str) -> Vec<Value> {
        self.list(&format!(
            "events?fieldSelector=involvedObject.name={name},reason={reason}"
        ))
    }

    #[track_caller]
    pub fn wait_for_event(&self, name: &str, reason: &str) -> String {
        as_str(
            &wait_until_some(&format!("a {reason} Event on {name}"), || {
                self.list_events(name, reason).pop()
            })["message"],
        )
        .into()
    }

    #[track_caller]
    pub fn wait_for_release(&self, pod: &str) -> Value {
        wait_until_some(&format!("{pod} to be released"), || {
            self.get(&format!("pods/{pod}"))
                .filter(|pod| !is_gated(pod))
        })
    }

    /// Waits until each of three pods has printed the sum of 1, 2 and 3 under its own rank.
    #[track_caller]
    pub fn wait_for_all_reduce(&self, pods: &[String]) {
        assert_eq!(pods.len(), 3);
        for (rank, pod) in pods.iter().enumerate() {
            self.wait_for_log(pod, "trainer", &format!("rank {rank} of 3: sum 6\n"));
        }
    }
}

/// Creates a CustomResourceDefinition that preserves unknown fields.
pub fn define_kind(group: &str, version: &str, kind: &str) {
    let plural = format!("{}s", kind.to_lowercase());
    let definition = json!({
        "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"}},
        "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [{
            "name": version, "served": true, "storage": true,
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
        }]},
    });
    let _ = call_api(
        "POST",
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        &definition,
    );
    wait_until_some("the kind", || {
        call_api(
            "GET",
            &format!("/apis/{group}/{version}/{plural}"),
            &Value::Null,
        )
        .ok()
    });
}

pub fn is_operator_allowed(verb: &str, resource: &str, namespace: &str) -> bool {
    let user = format!("--as=system:serviceaccount:{OPERATOR_NAMESPACE}:wait-for-master");
    try_run_command(
        "kubectl",
        &["auth", "can-i", verb, resource, "-n", namespace, &user],
        "",
    )
    .is_ok()
}

/// Grants the operator read access to a kind, through the documented aggregated ClusterRole.
pub fn grant_read_access(group: &str, plural: &str) {
    let role = json!({
        "metadata": {"name": format!("{plural}.{group}"), "labels": {"wait-for-master.io/aggregate-to-operator": "true"}},
        "rules": [{"apiGroups": [group], "resources": [plural], "verbs": ["get", "list", "watch"]}],
    });
    let _ = call_api(
        "POST",
        "/apis/rbac.authorization.k8s.io/v1/clusterroles",
        &role,
    );
    wait_until("the grant", || {
        is_operator_allowed("get", &format!("{plural}.{group}"), "default")
    });
}
