//! Labelled Jobs and StatefulSets whose trainer is a shell script, and ways to disturb their pods.

use serde_json::{Value, json};

use crate::namespace::{Namespace, as_str, build_restricted_pod, parse_yaml};
use crate::node::{get_repository_path, run_command, wait_until_some};
use crate::operator::INJECT;

/// `settings` are YAML, as in `barrier: true, wrap: true`.
pub fn build_template(script: &str, settings: &str) -> Value {
    let settings = parse_yaml(&format!("{{{settings}}}"));
    let annotation = |(name, value): (&String, &Value)| {
        let value = value.as_str().map_or(value.to_string(), str::to_owned);
        (format!("wait-for-master.io/{name}"), value)
    };
    let annotations: Value = settings
        .as_object()
        .unwrap()
        .iter()
        .map(annotation)
        .collect();
    let labels = json!({INJECT.0: INJECT.1, "app": "j"});
    json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": build_restricted_pod("", script)["spec"]})
}

/// The Job `j`, which retries each index twice. `$FAILS` is how often this one has failed.
pub fn build_indexed_job(pods: u32, mut template: Value) -> Value {
    let count = "metadata.annotations['batch.kubernetes.io/job-index-failure-count']";
    let fails = json!({"name": "FAILS", "valueFrom": {"fieldRef": {"fieldPath": count}}});
    template["spec"]["containers"][0]["env"] = json!([fails]);
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": {
        "completionMode": "Indexed", "completions": pods, "parallelism": pods, "backoffLimitPerIndex": 2, "template": template,
    }})
}

/// Adds an init container that sleeps for `seconds` in the pod with `index`.
pub fn add_startup_delay(template: &mut Value, index: u32, seconds: u32) {
    let script = format!("[ ${{HOSTNAME##*-}} != {index} ] || sleep {seconds}");
    let mut container = build_restricted_pod("", &script)["spec"]["containers"][0].take();
    container["name"] = "download".into();
    template["spec"]["initContainers"] = json!([container]);
}

/// The text of a file in `tests/cluster/cases`.
pub fn read_case(name: &str) -> String {
    std::fs::read_to_string(get_repository_path(&format!(
        "tests/cluster/cases/{name}.yaml"
    )))
    .unwrap()
}

pub fn get_pod_ip(pod: &Value) -> &str {
    as_str(&pod["status"]["podIP"])
}

pub fn get_name(object: &Value) -> &str {
    as_str(&object["metadata"]["name"])
}

impl Namespace {
    /// The StatefulSet `j`, and a Service that publishes only the pods that are Ready.
    pub fn add_stateful_set(&self, pods: u32, mut template: Value) {
        let selector = json!({"app": "j"});
        let service = json!({"clusterIP": "None", "selector": selector});
        self.create(
            "services",
            &json!({"metadata": {"name": "j"}, "spec": service}),
        );
        template["spec"]["restartPolicy"] = "Always".into();
        let mut set = json!({"metadata": {"name": "j"}, "spec": {
            "replicas": pods, "serviceName": "j", "podManagementPolicy": "Parallel", "selector": {"matchLabels": selector}, "template": template,
        }});
        crate::namespace::substitute_images(&mut set);
        self.create("statefulsets", &set);
    }

    /// Waits for a pod of `j` with `index` that has an IP address and is not in `earlier`.
    #[track_caller]
    pub fn wait_for_pod_index(&self, index: u32, earlier: &[&Value]) -> Value {
        let is_match = |pod: &Value| {
            let is_new = earlier
                .iter()
                .all(|old| old["metadata"]["uid"] != pod["metadata"]["uid"]);
            is_new && pod["spec"]["hostname"] == format!("j-{index}") && !get_pod_ip(pod).is_empty()
        };
        wait_until_some(&format!("a new pod {index}"), || {
            self.list("pods?labelSelector=app=j")
                .into_iter()
                .find(is_match)
        })
    }

    /// Deletes the pod of `j` with `index`, and returns its replacement.
    #[track_caller]
    pub fn replace_pod(&self, index: u32) -> Value {
        let old = self.wait_for_pod_index(index, &[]);
        self.kubectl(&format!("delete pod {} --wait=false", get_name(&old)));
        self.wait_for_pod_index(index, &[&old])
    }

    /// Kills the pod's sandbox, like a runtime crash. Its init containers run again, with a new IP
    /// address.
    pub fn kill_sandbox(&self, pod: &Value) {
        let filter = format!(
            r#"labels."io.kubernetes.pod.uid"=={},labels."io.cri-containerd.kind"==sandbox"#,
            pod["metadata"]["uid"]
        );
        let sandbox = run_command(&format!("ctr -n k8s.io containers list --quiet {filter}"));
        run_command(&format!("ctr -n k8s.io tasks kill --signal KILL {sandbox}"));
    }

    /// Waits until the pod's IP address has changed, and returns the pod.
    #[track_caller]
    pub fn wait_for_new_address(&self, pod: &Value) -> Value {
        wait_until_some("a new address", || {
            let now = self.get(&format!("pods/{}", get_name(pod)))?;
            (!["", get_pod_ip(pod)].contains(&get_pod_ip(&now))).then_some(now)
        })
    }
}
