//! The nodes of a cluster that was started with `NODES=3`: pod placement, power loss and partitions.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::namespace::{Namespace, as_array, as_str};
use crate::node::{call_api, get_repository_path, run_command, wait_until_some};
use crate::workloads::get_name;

pub const NODE_NAMES: [&str; 3] = ["node", "node2", "node3"];
/// Helm values. The operator stays on the node that never fails, and many waiters fit on one node.
pub const CHART_VALUES: &str = "--set operator.nodeSelector.kubernetes\\.io/hostname=node \
                                --set waiter.resources.requests.cpu=10m";
/// Many scenarios poll at once, and each request costs a TLS handshake.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[track_caller]
pub fn poll_until<T>(description: &str, mut get_result: impl FnMut() -> Option<T>) -> T {
    wait_until_some(description, || {
        let result = get_result();
        if result.is_none() {
            std::thread::sleep(POLL_INTERVAL);
        }
        result
    })
}

/// Seconds since the host booted. Every node and pod reads the same value.
pub fn read_uptime() -> f64 {
    let uptime = std::fs::read_to_string("/proc/uptime").unwrap();
    uptime.split(' ').next().unwrap().parse().unwrap()
}

pub fn convert_to_uptime(timestamp: &Value) -> f64 {
    let timestamp: Timestamp = as_str(timestamp).parse().unwrap();
    read_uptime() - Timestamp::now().duration_since(timestamp).as_secs_f64()
}

pub fn sleep_until_uptime(uptime: f64) {
    std::thread::sleep(Duration::from_secs_f64((uptime - read_uptime()).max(0.0)));
}

/// `arguments` are those of `tests/cluster/cluster`, such as `power-off 2`.
pub fn run_cluster_command(arguments: &str) {
    let script = get_repository_path("tests/cluster/cluster");
    run_command(&format!("{script} {arguments}"));
}

/// Drops only the packets from this node to the API server.
pub fn set_api_server_blocked(node_number: u32, is_blocked: bool) {
    let action = if is_blocked { "-I" } else { "-D" };
    run_command(&format!(
        "iptables -t mangle {action} PREROUTING -i link{node_number} -p tcp --dport 6443 -j DROP"
    ));
}

/// While the nodes are cordoned, only [`bind_pods`] places pods.
pub fn set_cordoned(is_cordoned: bool) {
    for node_name in NODE_NAMES {
        let patch = json!({"spec": {"unschedulable": is_cordoned}});
        call_api("PATCH", &format!("/api/v1/nodes/{node_name}"), &patch).unwrap();
    }
}

/// Returns the uptime of the Node's transition, rounded down to a second.
#[track_caller]
pub fn wait_for_node(node_name: &str, is_ready: bool) -> f64 {
    poll_until(&format!("{node_name} to have Ready={is_ready}"), || {
        let node = call_api("GET", &format!("/api/v1/nodes/{node_name}"), &Value::Null).ok()?;
        let mut conditions = as_array(&node["status"]["conditions"]).iter();
        let ready = conditions.find(|condition| condition["type"] == "Ready")?;
        ((ready["status"] == "True") == is_ready)
            .then(|| convert_to_uptime(&ready["lastTransitionTime"]))
    })
}

/// Binds the pods with the label `app`, in order of name, to `node_names`. Returns those pods.
#[track_caller]
pub fn bind_pods(namespace: &Namespace, app: &str, node_names: &[&str]) -> Vec<Value> {
    let pods = poll_until(&format!("the pods of {app}"), || {
        let pods = namespace.list(&format!("pods?labelSelector=app={app}"));
        (pods.len() == node_names.len()).then_some(pods)
    });
    for (pod, node_name) in pods.iter().zip(node_names) {
        let binding = json!({"metadata": {"name": get_name(pod)}, "target": {"name": node_name}});
        namespace.create(&format!("pods/{}/binding", get_name(pod)), &binding);
    }
    pods
}
