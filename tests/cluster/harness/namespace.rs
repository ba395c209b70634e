//! A namespace for one test, and the objects in it.

use serde_json::{Value, json};

use crate::node::{
    call_api, call_api_raw, get_repository_path, run_command, try_run_command, wait_until,
    wait_until_some,
};

pub const WAITER_IMAGE: &str = "sandbox.test/waiter:1";
pub const BUSYBOX: &str = "sandbox.test/busybox:1";
pub const RESTRICTED: (&str, &str) = ("pod-security.kubernetes.io/enforce", "restricted");

/// Image name prefixes, and the Python environment on the node that substitutes for each.
const PYTHONS: [(&str, &str); 3] = [
    ("pytorch/pytorch:", "/opt/torch"),
    ("registry.example/open-mpi:", "/opt/mpi"),
    ("registry.example/frameworks:", "/opt/frameworks"),
];

pub fn parse_yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

pub fn as_array(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn as_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn get_names(list: &Value) -> Vec<&str> {
    as_array(list)
        .iter()
        .map(|item| as_str(&item["name"]))
        .collect()
}

/// Replaces each image in a manifest with its equivalent in the test cluster.
pub fn substitute_images(value: &mut Value) {
    let mut has_python = false;
    for list in ["initContainers", "containers"] {
        for container in value
            .get_mut(list)
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
        {
            let image = as_str(&container["image"]);
            if image.starts_with("registry.example/wait-for-master:") {
                container["image"] = WAITER_IMAGE.into();
            } else if image.starts_with("busybox:") {
                container["image"] = BUSYBOX.into();
            } else if let Some((_, environment)) =
                PYTHONS.iter().find(|(name, _)| image.starts_with(name))
            {
                has_python = true;
                container["image"] = "sandbox.test/python:1".into();
                push(
                    &mut container["volumeMounts"],
                    json!({"name": "opt", "mountPath": "/opt", "readOnly": true}),
                );
                push(
                    &mut container["env"],
                    json!({"name": "PATH", "value": format!("{environment}/bin:/bin")}),
                );
                push(
                    &mut container["env"],
                    json!({"name": "LD_LIBRARY_PATH", "value": format!("{environment}/lib")}),
                );
                push(
                    &mut container["env"],
                    json!({"name": "OMP_NUM_THREADS", "value": "1"}),
                );
            }
        }
    }
    if has_python {
        push(
            &mut value["volumes"],
            json!({"name": "opt", "hostPath": {"path": "/opt"}}),
        );
    }
    match value {
        Value::Array(list) => list.iter_mut().for_each(substitute_images),
        Value::Object(map) => map.values_mut().for_each(substitute_images),
        _ => {}
    }
}

fn push(list: &mut Value, item: Value) {
    *list = [as_array(list), &[item]].concat().into();
}

pub struct Namespace {
    pub name: String,
}

impl Namespace {
    pub fn new(labels: &[(&str, &str)]) -> Self {
        let labels: Value = labels.iter().copied().collect();
        let created = call_api(
            "POST",
            "/api/v1/namespaces",
            &json!({"metadata": {"generateName": "test-", "labels": labels}}),
        );
        let namespace = Self {
            name: as_str(&created.unwrap()["metadata"]["name"]).to_owned(),
        };
        wait_until_some("the service account", || {
            namespace.get("serviceaccounts/default")
        });
        namespace
    }

    /// The API path of `pods`, `jobs/NAME` and the like.
    pub fn build_path(&self, resource: &str) -> String {
        let group = match resource.split(['/', '?']).next().unwrap() {
            "jobs" => "apis/batch/v1",
            "statefulsets" | "deployments" => "apis/apps/v1",
            "leases" => "apis/coordination.k8s.io/v1",
            "endpointslices" => "apis/discovery.k8s.io/v1",
            "rendezvous" | "rendezvousjobs" => "apis/wait-for-master.io/v1alpha1",
            _ => "api/v1",
        };
        format!("/{group}/namespaces/{}/{resource}", self.name)
    }

    pub fn get(&self, resource: &str) -> Option<Value> {
        call_api("GET", &self.build_path(resource), &Value::Null).ok()
    }

    pub fn list(&self, resource: &str) -> Vec<Value> {
        as_array(&wait_until_some(resource, || self.get(resource))["items"]).to_vec()
    }

    /// Counts the objects with a list request for one item.
    pub fn count(&self, resource: &str) -> usize {
        let page = wait_until_some(resource, || self.get(&format!("{resource}?limit=1")));
        as_array(&page["items"]).len()
            + page["metadata"]["remainingItemCount"].as_u64().unwrap_or(0) as usize
    }

    #[track_caller]
    pub fn create(&self, resource: &str, object: &Value) -> Value {
        call_api("POST", &self.build_path(resource), object).unwrap()
    }

    #[track_caller]
    pub fn patch(&self, resource: &str, patch: &Value) -> Value {
        call_api("PATCH", &self.build_path(resource), patch).unwrap()
    }

    #[track_caller]
    pub fn delete(&self, resource: &str) {
        call_api(
            "DELETE",
            &self.build_path(resource),
            &json!({"gracePeriodSeconds": 0, "propagationPolicy": "Background"}),
        )
        .unwrap();
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        run_command(&format!("kubectl -n {} {arguments}", self.name))
    }

    pub fn try_apply(&self, manifests: &str) -> Result<String, String> {
        let mut objects: Value = serde_saphyr::from_multiple::<Value>(manifests)
            .unwrap()
            .into();
        substitute_images(&mut objects);
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        try_run_command(
            "kubectl",
            &["-n", &self.name, "apply", "-f", "-"],
            &list.to_string(),
        )
    }

    #[track_caller]
    pub fn apply(&self, manifests: &str) {
        self.try_apply(manifests).unwrap();
    }

    #[track_caller]
    pub fn apply_example(&self, name: &str) {
        self.apply(&read_example(name));
    }

    /// Waits until the object's value at a JSON pointer is `expected`, and returns the object.
    #[track_caller]
    pub fn wait_for_value(
        &self,
        resource: &str,
        pointer: &str,
        expected: impl Into<Value>,
    ) -> Value {
        let expected = expected.into();
        let description = format!("{resource} to have {expected} at {pointer}");
        wait_until_some(&description, || {
            self.get(resource)
                .filter(|object| object.pointer(pointer) == Some(&expected))
        })
    }

    #[track_caller]
    pub fn wait_for_phase(&self, pod: &str, phase: &str) -> Value {
        self.wait_for_value(&format!("pods/{pod}"), "/status/phase", phase)
    }

    /// The names of the pods that match a label selector, in order, once there are `count`.
    #[track_caller]
    pub fn wait_for_pods(&self, selector: &str, count: usize) -> Vec<String> {
        let pods = || self.list(&format!("pods?labelSelector={selector}"));
        let pods = wait_until_some(selector, || Some(pods()).filter(|pods| pods.len() == count));
        pods.iter()
            .map(|pod| as_str(&pod["metadata"]["name"]).to_owned())
            .collect()
    }

    pub fn read_log(&self, pod: &str, container: &str) -> String {
        call_api_raw(
            "GET",
            &self.build_path(&format!("pods/{pod}/log?container={container}")),
            "",
        )
        .unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_log(&self, pod: &str, container: &str, expected: &str) {
        wait_until(&format!("{expected:?} in the log of {pod}"), || {
            self.read_log(pod, container).contains(expected)
        });
    }

    /// Starts a pod that listens on port 29500 behind a headless Service of the same name, and returns its address.
    pub fn start_master(&self, name: &str) -> String {
        self.apply(&format!(
            "{{apiVersion: v1, kind: Service, metadata: {{name: {name}}}, spec: {{clusterIP: None, selector: {{app: {name}}}}}}}"
        ));
        let mut pod = build_restricted_pod(name, "exec nc -ll -p 29500 -e true");
        pod["metadata"]["labels"] = json!({"app": name});
        self.create("pods", &pod);
        as_str(&self.wait_for_phase(name, "Running")["status"]["podIP"]).to_owned()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let describe = "kubectl -n $0 get pods,jobs,services,events | tail -n 60
                for pod in $(kubectl -n $0 get pods -o name | head -n 6); do kubectl -n $0 logs --all-containers --prefix --tail 20 $pod; done";
            eprintln!(
                "{}",
                try_run_command("sh", &["-c", describe, &self.name], "")
                    .unwrap_or_else(|error| error)
            );
        }
        let _ = call_api(
            "DELETE",
            &format!("/api/v1/namespaces/{}", self.name),
            &Value::Null,
        );
    }
}

pub fn read_example(name: &str) -> String {
    std::fs::read_to_string(get_repository_path(&format!("deploy/examples/{name}"))).unwrap()
}

/// A pod that satisfies restricted PodSecurity at container level only, so that injected containers
/// inherit no security context from it.
pub fn build_restricted_pod(name: &str, script: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "restartPolicy": "Never", "terminationGracePeriodSeconds": 1,
        "containers": [{"name": "trainer", "image": BUSYBOX, "command": ["sh", "-c", script], "securityContext": {
            "runAsNonRoot": true, "runAsUser": 1000, "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
        }}],
    }})
}
