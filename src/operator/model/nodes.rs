//! Decides whether a pod is on a NotReady node, and sets `PodState::node_lost_since`.
//!
//! The status of a pod on a dead node stays `Running`, so these sources are read, in this order:
//!
//! 1. The Node's `Ready` condition, from a watch that keeps nothing else of a Node.
//! 2. If the Node is deleted or forbidden: the pod's `Ready=False` beside `ContainersReady=True`,
//!    which the node lifecycle controller writes, but only to a pod that was Ready.
//! 3. The pod's `NODE_LOST` annotation, which the leader writes for users who can't read Nodes.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use kube::Api;
use kube::runtime::watcher;

use super::pod_state::PodState;
use crate::operator::k8s::cache::{Cache, Change};
use crate::operator::k8s::client::{Scope, Unavailable};
use crate::operator::k8s::objects::{Node, NodeReadiness};

/// A Node has about 12 kB of JSON, and the allocator keeps the memory that a list's pages have used.
const PAGE_SIZE: u32 = 20;

pub struct Nodes(Cache<NodeReadiness>);

impl Nodes {
    /// Calls `on_change` with the name of each node that becomes or stops being NotReady, and with
    /// `None` when Nodes become readable or unreadable.
    pub fn watch(scope: &Scope, on_change: impl Fn(Option<&str>) + Send + Sync + 'static) -> Self {
        let not_ready_names = Mutex::new(HashSet::new());
        let notify = move |change: Change<'_, NodeReadiness>| {
            let Some(((_, name), readiness)) = change.get_object() else {
                return on_change(None);
            };
            let mut names = not_ready_names.lock().expect("the lock is not poisoned");
            let is_not_ready = readiness.not_ready_since().is_some();
            let was_not_ready = names.remove(name);
            if is_not_ready && matches!(change, Change::Updated(..)) {
                names.insert(name.clone());
            }
            if was_not_ready || is_not_ready {
                on_change(Some(name));
            }
        };
        Self(Cache::start_optional(
            Api::<Node>::all(scope.client.clone()),
            watcher::Config::default().page_size(PAGE_SIZE),
            |node| node.get_readiness(),
            notify,
        ))
    }

    /// Whether the first list has succeeded or failed. The operator also runs without Nodes.
    pub fn has_attempted_list(&self) -> bool {
        self.0.check_availability() != Err(Unavailable::Syncing)
    }

    pub async fn wait_for_first_list(&self) {
        let _ = self.0.wait_for_first_list().await;
    }

    /// Returns `None` if the Node does not exist, or Nodes can't be read.
    pub fn get_readiness(&self, node_name: &str) -> Option<NodeReadiness> {
        self.0.check_availability().ok()?;
        self.0.get("", node_name).as_deref().copied()
    }

    /// Sets `pod.node_lost_since` from the pod's Node, if that is known.
    pub fn update_pod(&self, pod: Arc<PodState>) -> Arc<PodState> {
        let readiness = self.get_readiness(&pod.node_name);
        apply_node_readiness(pod, readiness)
    }
}

/// Overwrites `pod.node_lost_since`, which was inferred from the pod, if `readiness` is known.
pub fn apply_node_readiness(
    mut pod: Arc<PodState>,
    readiness: Option<NodeReadiness>,
) -> Arc<PodState> {
    if let Some(since) = readiness.map(NodeReadiness::not_ready_since)
        && since != pod.node_lost_since
    {
        Arc::make_mut(&mut pod).node_lost_since = since;
    }
    pod
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::operator::k8s::fake::{FakeApiServer, wait_until};
    use crate::operator::k8s::names::RECORD;
    use crate::operator::model::index::Index;
    use crate::operator::model::pod_state::PodState;

    const TRANSITION_TIME: &str = "1970-01-01T00:00:50Z";

    fn build_condition(kind: &str, status: &str) -> Value {
        json!({"type": kind, "status": status, "lastTransitionTime": TRANSITION_TIME})
    }

    fn build_node(ready_status: &str) -> Value {
        let conditions = [build_condition("Ready", ready_status)];
        json!({"metadata": {"name": "node2"}, "status": {"conditions": conditions}})
    }

    fn build_master(ready_status: &str) -> Value {
        json!({
            "metadata": {"namespace": "team", "name": "master", "labels": {RECORD: "true"}},
            "spec": {"nodeName": "node2"},
            "status": {
                "phase": "Running",
                "podIP": "10.0.0.1",
                "conditions": [
                    build_condition("Ready", ready_status),
                    build_condition("ContainersReady", "True"),
                ],
                "containerStatuses": [{"name": "trainer", "state": {"running": {}}}],
            },
        })
    }

    fn is_master_lost(index: &Index) -> bool {
        let is_lost = index
            .copy_groups("team")
            .get_pod("master")
            .unwrap()
            .is_lost();
        let addresses = index.get_master_snapshot("team", "master", None).addresses;
        assert!(!is_lost || addresses.is_empty(), "{addresses:?}");
        is_lost
    }

    #[test]
    fn only_the_node_lifecycle_controllers_ready_condition_implies_a_lost_node() {
        for (ready, reason, containers_ready, expected) in [
            ("False", "", "True", true),
            ("False", "ReadinessGatesNotReady", "True", false),
            ("False", "", "False", false),
            ("True", "", "True", false),
        ] {
            let mut pod = build_master(ready);
            pod["status"]["conditions"][0]["reason"] = reason.into();
            pod["status"]["conditions"][1]["status"] = containers_ready.into();
            let since = PodState::from_pod(&serde_json::from_value(pod).unwrap()).node_lost_since;
            assert_eq!(
                since.is_some(),
                expected,
                "{ready} {reason} {containers_ready}"
            );
        }
    }

    #[tokio::test]
    async fn node_transition_notifies_the_listener_and_clears_the_master_addresses() {
        let server = FakeApiServer::start().await;
        server.put("nodes", build_node("True"));
        server.put("pods", build_master("True"));
        let index = Index::watch(&server.scope);
        index.wait_until_synced().await;
        let (sender, mut notifications) = tokio::sync::mpsc::unbounded_channel();
        index.set_listener(move |_, pod| drop(sender.send(pod.name.clone())));
        assert_eq!(
            index
                .get_master_snapshot("team", "master", None)
                .addresses
                .len(),
            1
        );
        for (ready_status, expected) in [("Unknown", true), ("True", false), ("False", true)] {
            while notifications.try_recv().is_ok() {}
            server.put("nodes", build_node(ready_status));
            wait_until("a notification", || notifications.try_recv().is_ok()).await;
            assert_eq!(is_master_lost(&index), expected, "{ready_status}");
        }
    }

    #[tokio::test]
    async fn pod_conditions_decide_only_if_the_node_is_unknown() {
        for (is_forbidden, expected) in [(true, true), (false, false)] {
            let server = FakeApiServer::start().await;
            server.put("nodes", build_node("True"));
            server.put("pods", build_master("False"));
            if is_forbidden {
                server.fail_requests("/nodes", 403);
            }
            let index = Index::watch(&server.scope);
            index.wait_until_synced().await;
            assert!(index.is_synced());
            assert_eq!(is_master_lost(&index), expected);
        }
    }
}
