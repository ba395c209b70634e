//! Watches the pods that have our labels, and keeps their [`PodState`]s by namespace and group.
//!
//! Each replica has one index, which admission and the controllers read. It is fed by two watches
//! with disjoint label selectors, and by a watch of Nodes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::group::Groups;
use super::master::MasterSnapshot;
use super::nodes::Nodes;
use super::pod_state::PodState;
use crate::operator::k8s::cache::{Cache, Change, Key, select_by_labels};
use crate::operator::k8s::client::Scope;
use crate::operator::k8s::names::{INJECT_LABEL, JOB_LABEL, RECORD};
use crate::operator::k8s::objects::NodeReadiness;
use crate::operator::k8s::pod::Pod;
use crate::operator::workloads::system::Attempt;

/// Is called with the namespace and state of each pod that is added, updated or deleted. For an
/// update, it is called with the old state and with the new one.
type Listener = Box<dyn Fn(&str, &PodState) + Send>;

pub struct Index {
    state: Arc<Mutex<IndexState>>,
    /// The pods that admission mutated, which have the label [`RECORD`].
    marked: Cache<PodState>,
    /// The pods that have [`INJECT_LABEL`], but that admission did not mutate.
    unmarked: Cache<PodState>,
    pub nodes: Nodes,
}

#[derive(Default)]
struct IndexState {
    namespaces: HashMap<String, Groups>,
    /// The pods that the other watch has overwritten with a pod of the same name. Either watch may
    /// lag, so the overwritten pod may be the newer one, and is restored if the other is deleted.
    overwritten: HashMap<Key, Arc<PodState>>,
    listener: Option<Listener>,
}

impl Index {
    pub fn watch(scope: &Scope) -> Self {
        let state = Arc::<Mutex<IndexState>>::default();
        let watch_pods = |selector: &str, reduce: fn(Pod) -> Option<PodState>| {
            let state = Arc::clone(&state);
            let on_change = move |change: Change<'_, PodState>| lock(&state).apply_change(change);
            Cache::start(
                scope.scoped_api(),
                select_by_labels(selector),
                reduce,
                on_change,
            )
        };
        let node_state = Arc::clone(&state);
        Self {
            nodes: Nodes::watch(scope, move |name| {
                lock(&node_state).notify_node_change(name)
            }),
            marked: watch_pods(RECORD, |pod| Some(PodState::from_pod(&pod))),
            unmarked: watch_pods(&format!("{INJECT_LABEL},!{RECORD}"), reduce_unmarked_pod),
            state,
        }
    }

    pub fn is_synced(&self) -> bool {
        self.marked.is_synced() && self.unmarked.is_synced() && self.nodes.has_attempted_list()
    }

    pub async fn wait_until_synced(&self) {
        tokio::join!(
            self.marked.wait_until_synced(),
            self.unmarked.wait_until_synced(),
            self.nodes.wait_for_first_list()
        );
    }

    /// Waits, with a short timeout, until the watch of marked pods has reached `resource_version`.
    pub async fn wait_for_version(&self, resource_version: u64) {
        self.marked.wait_for_version(resource_version).await;
    }

    /// Replaces the listener, and calls it once for each existing pod.
    pub fn set_listener(&self, listener: impl Fn(&str, &PodState) + Send + 'static) {
        let mut state = lock(&self.state);
        for (namespace, groups) in &state.namespaces {
            groups.pods().for_each(|pod| listener(namespace, pod));
        }
        state.listener = Some(Box::new(listener));
    }

    /// Calls `read` with the groups of `namespace`, or returns the default if it has no pods.
    /// `read` must be fast, because it holds the lock that admission needs.
    pub fn read<T: Default>(&self, namespace: &str, read: impl FnOnce(&Groups) -> T) -> T {
        let state = lock(&self.state);
        state
            .namespaces
            .get(namespace)
            .map_or_else(T::default, read)
    }

    /// Returns a copy of the groups of `namespace`, with each pod's `node_lost_since` up to date.
    pub fn copy_groups(&self, namespace: &str) -> Groups {
        let pods: Vec<_> = self.read(namespace, |groups| groups.pods().cloned().collect());
        let pods = pods.into_iter().map(|pod| self.nodes.update_pod(pod));
        Groups::new(namespace, pods)
    }

    /// Returns the snapshot for a new pod of `attempt` whose master has `address`.
    pub fn get_master_snapshot(
        &self,
        namespace: &str,
        address: &str,
        attempt: Option<&Attempt>,
    ) -> MasterSnapshot {
        let is_node_lost = |pod: &PodState| {
            let readiness = self.nodes.get_readiness(&pod.node_name);
            matches!(readiness, Some(NodeReadiness::NotReady(_)))
        };
        self.read(namespace, |groups| {
            MasterSnapshot::from_groups(groups, address, attempt, is_node_lost)
        })
    }
}

fn lock(state: &Mutex<IndexState>) -> MutexGuard<'_, IndexState> {
    state.lock().expect("the lock is not poisoned")
}

/// Keeps a pod that requests injection, and a RendezvousJob's pod even if its template opts out.
fn reduce_unmarked_pod(pod: Pod) -> Option<PodState> {
    if pod.get_inject_label() == Some(true) {
        return Some(PodState::from_uninjected_pod(pod));
    }
    pod.has_annotation_or_label(JOB_LABEL)
        .then(|| PodState::from_pod(&pod))
}

impl IndexState {
    fn apply_change(&mut self, change: Change<'_, PodState>) {
        let (namespace, old, new) = match change {
            Change::Availability => return,
            Change::Updated(key, pod) => (&key.0, self.insert(key, pod), Some(Arc::clone(pod))),
            Change::Deleted(key, pod) => match self.overwritten.remove(key) {
                Some(overwritten) if overwritten.is_marked() == pod.is_marked() => return,
                Some(overwritten) => {
                    let deleted = self.insert_into_groups(&key.0, &overwritten);
                    (&key.0, deleted, Some(overwritten))
                }
                None => (&key.0, self.remove(key), None),
            },
        };
        if let Some(listener) = &self.listener {
            for pod in old.iter().chain(&new) {
                listener(namespace, pod);
            }
        }
    }

    /// Calls the listener for the pods on `node_name`, or on every node. It is also called for one
    /// waiting pod of each namespace, because an unmarked master is not in the index.
    fn notify_node_change(&self, node_name: Option<&str>) {
        let Some(listener) = &self.listener else {
            return;
        };
        for (namespace, groups) in &self.namespaces {
            let pods_on_node = groups
                .pods()
                .filter(|pod| node_name.is_none_or(|name| pod.node_name == name));
            let waiting_pod = groups.pods().find(|pod| pod.awaits_master());
            for pod in pods_on_node.chain(waiting_pod) {
                listener(namespace, pod);
            }
        }
    }

    /// Returns the previous pod of the same name, and remembers it if the other watch supplied it.
    fn insert(&mut self, key: &Key, pod: &Arc<PodState>) -> Option<Arc<PodState>> {
        let previous = self.insert_into_groups(&key.0, pod)?;
        if previous.is_marked() != pod.is_marked() {
            self.overwritten.insert(key.clone(), Arc::clone(&previous));
        }
        Some(previous)
    }

    fn insert_into_groups(
        &mut self,
        namespace: &str,
        pod: &Arc<PodState>,
    ) -> Option<Arc<PodState>> {
        let entry = self.namespaces.entry(namespace.to_owned());
        let groups = entry.or_insert_with(|| Groups::new(namespace, []));
        groups.insert(Arc::clone(pod))
    }

    fn remove(&mut self, (namespace, name): &Key) -> Option<Arc<PodState>> {
        let groups = self.namespaces.get_mut(namespace)?;
        let removed = groups.remove(name);
        if groups.is_empty() {
            self.namespaces.remove(namespace);
        }
        removed
    }
}

#[cfg(test)]
mod tests;
