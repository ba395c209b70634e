//! The watches that one namespace needs only on demand. Each runs for as long as the reconciles
//! request its data, and enqueues the namespace when that data changes.
//!
//! - [`PodWatch`] reads the pods that are not in the index: masters without our labels, and pods
//!   that the webhook missed.
//! - [`ObjectWatches`] reads named objects of any kind. It has one metadata-only watch per kind,
//!   gets an object only if fields of it are requested, and stores only those fields.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{ApiResource, DynamicObject};
use kube::core::{PartialObjectMeta, Selector, SelectorExt};
use kube::runtime::watcher;
use serde_json::{Value, json};

use super::view::{LookupResult, LookupResults};
use crate::operator::api::rendezvous::Reference;
use crate::operator::controllers::cluster::Cluster;
use crate::operator::k8s::cache::{Cache, Change, select_by_labels};
use crate::operator::k8s::client::{Unavailable, get_status_code};
use crate::operator::k8s::collection::{Collection, get_resource_version};
use crate::operator::k8s::names::{INJECT_LABEL, RECORD};
use crate::operator::k8s::pod::{Labels, Pod, has_labels};
use crate::operator::model::pod_state::PodState;
use crate::operator::workloads;

/// Each kind costs a connection, or one request per reconcile if it is not installed.
const MAX_KINDS: usize = 64;
/// The requested fields are numbers, addresses and selectors. A longer one is dropped.
const MAX_FIELD_BYTES: usize = 4096;

/// Dropping this stops the watches.
#[derive(Default)]
pub struct Watches {
    pub pods: PodWatch,
    pub objects: ObjectWatches,
}

/// Selects the unmarked pods that a [`PodWatch`] stores.
#[derive(Clone, PartialEq)]
pub struct PodFilter {
    /// The namespace has our label, so the webhook should have received its training pods.
    pub is_enabled: bool,
    /// Each Rendezvous' selector and creation time.
    pub rules: Vec<(Selector, Timestamp)>,
    /// The names, hostnames and IP addresses that a master may have.
    pub hosts: BTreeSet<String>,
    /// The selectors of the Services that may select a master.
    pub selectors: BTreeSet<Labels>,
}

impl PodFilter {
    /// Whether this filter keeps every pod that `other` keeps.
    fn covers(&self, other: &Self) -> bool {
        self.is_enabled == other.is_enabled
            && other.rules.iter().all(|rule| self.rules.contains(rule))
            && self.hosts.is_superset(&other.hosts)
            && self.selectors.is_superset(&other.selectors)
    }

    fn reduce_pod(&self, pod: Pod) -> Option<PodState> {
        if self.may_need_injection(&pod) {
            return Some(PodState::from_uninjected_pod(pod));
        }
        (self.may_be_master(&pod) || pod.is_gated()).then(|| PodState::from_pod(&pod))
    }

    fn may_need_injection(&self, pod: &Pod) -> bool {
        if !self.is_enabled || pod.get_inject_label().is_some() {
            return false;
        }
        let selects_pod = |(selector, created): &(Selector, Timestamp)| {
            pod.creation_time() >= *created && selector.matches(pod.labels())
        };
        self.rules.iter().any(selects_pod) || workloads::is_from_training_operator(pod)
    }

    fn may_be_master(&self, pod: &Pod) -> bool {
        let hosts = [pod.name(), pod.hostname(), &pod.status.pod_ip];
        let selects_pod = |selector| has_labels(pod.labels(), selector);
        hosts.iter().any(|host| self.hosts.contains(*host))
            || self.selectors.iter().any(selects_pod)
    }
}

#[derive(Default)]
pub struct PodWatch {
    current: Option<(PodFilter, Cache<PodState>)>,
    /// A watch with a wider filter. It replaces `current` once it has synced.
    next: Option<(PodFilter, Cache<PodState>)>,
}

impl PodWatch {
    /// Returns the unmarked pods of the current watch, or `None` until the first watch has synced.
    /// If `filter` is wider than that watch's, a later call returns the additional pods.
    pub fn list_pods(
        &mut self,
        cluster: &Cluster,
        namespace: &str,
        filter: &PodFilter,
    ) -> Option<Vec<Arc<PodState>>> {
        if !filter.is_enabled && filter.hosts.is_empty() {
            *self = Self::default();
            return Some(Vec::new());
        }
        if let Some(synced) = self.next.take_if(|(_, cache)| cache.is_synced()) {
            self.current = Some(synced);
        }
        let current = self.current.as_ref();
        if self.next.is_none() && !current.is_some_and(|(active, _)| active.covers(filter)) {
            let cache = watch_unmarked_pods(cluster, namespace, filter.clone());
            self.next = Some((filter.clone(), cache));
        }
        current.map(|(_, cache)| cache.list(namespace))
    }
}

fn watch_unmarked_pods(cluster: &Cluster, namespace: &str, filter: PodFilter) -> Cache<PodState> {
    let (queue, key) = (cluster.queues.namespace.clone(), namespace.to_owned());
    Cache::start(
        cluster.scope.namespaced_api::<Pod>(namespace),
        select_by_labels(&format!("!{RECORD},{INJECT_LABEL}!=true")),
        move |pod| filter.reduce_pod(pod),
        move |_| drop(queue.send(key.clone())),
    )
}

/// The dot-separated paths to read from each object. With none, only its existence is checked.
pub type RequestedFields = BTreeMap<Reference, BTreeSet<String>>;

/// An API version and a kind.
type Kind = (String, String);

#[derive(Default)]
pub struct ObjectWatches {
    kinds: BTreeMap<Kind, KindWatch>,
    cached_fields: BTreeMap<Reference, CachedFields>,
}

struct CachedFields {
    resource_version: u64,
    paths: BTreeSet<String>,
    fields: Arc<Value>,
}

impl ObjectWatches {
    /// Returns the fields that the last [`Self::look_up`] read.
    pub fn get_cached_results(&self) -> LookupResults {
        let entries = self.cached_fields.iter();
        entries
            .map(|(reference, cached)| (reference.clone(), Ok(Some(Arc::clone(&cached.fields)))))
            .collect()
    }

    /// Returns a result for each object in `requested`, and stops watching all other kinds.
    pub async fn look_up(
        &mut self,
        cluster: &Cluster,
        namespace: &str,
        requested: &RequestedFields,
    ) -> LookupResults {
        let errors = self.update_watches(cluster, namespace, requested).await;
        self.cached_fields
            .retain(|reference, _| requested.contains_key(reference));
        let mut results = LookupResults::new();
        for (reference, paths) in requested {
            let result = match errors.get(&get_kind(reference)) {
                Some(error) => Err(error.clone()),
                None => self.read_fields(namespace, reference, paths).await,
            };
            if !matches!(result, Ok(Some(_))) {
                self.cached_fields.remove(reference);
            }
            results.insert(reference.clone(), result);
        }
        results
    }

    /// Watches exactly the kinds in `requested`, and returns an error for each that it can't watch.
    async fn update_watches(
        &mut self,
        cluster: &Cluster,
        namespace: &str,
        requested: &RequestedFields,
    ) -> BTreeMap<Kind, Unavailable> {
        let mut names_by_kind: BTreeMap<Kind, BTreeSet<String>> = BTreeMap::new();
        for reference in requested.keys() {
            let names = names_by_kind.entry(get_kind(reference)).or_default();
            names.insert(reference.name.clone());
        }
        self.kinds
            .retain(|kind, _| names_by_kind.contains_key(kind));
        let mut free_slots = MAX_KINDS - self.kinds.len();
        let mut errors = BTreeMap::new();
        for (kind, names) in names_by_kind {
            if let Some(watch) = self.kinds.get(&kind) {
                *lock(&watch.names) = names;
                continue;
            }
            if free_slots == 0 {
                let message =
                    format!("this namespace waits for more kinds than the limit of {MAX_KINDS}");
                errors.insert(kind, Unavailable::Error(message));
                continue;
            }
            free_slots -= 1;
            let discovery = &cluster.objects.discovery;
            match discovery.find_resource(&kind.0, &kind.1).await {
                Ok(resource) => {
                    let watch = KindWatch::start(cluster, namespace, &resource, names);
                    self.kinds.insert(kind, watch);
                }
                Err(error) => drop(errors.insert(kind, error)),
            }
        }
        errors
    }

    /// Sends a request only if the object's resource version or `paths` has changed.
    async fn read_fields(
        &mut self,
        namespace: &str,
        reference: &Reference,
        paths: &BTreeSet<String>,
    ) -> LookupResult {
        let watch = &self.kinds[&get_kind(reference)];
        watch.resource_versions.check_availability()?;
        let Some(resource_version) = watch.resource_versions.get(namespace, &reference.name) else {
            return Ok(None);
        };
        if paths.is_empty() {
            return Ok(Some(Arc::default()));
        }
        if let Some(cached) = self.cached_fields.get(reference)
            && cached.resource_version == *resource_version
            && cached.paths == *paths
        {
            return Ok(Some(Arc::clone(&cached.fields)));
        }
        let object: Value = match watch.collection.get_raw(&reference.name).await {
            Ok(object) => object.decode_complete().map_err(Unavailable::Error)?,
            Err(error) if get_status_code(&error) == Some(404) => return Ok(None),
            Err(error) => return Err(Unavailable::from(&error)),
        };
        let fields = Arc::new(extract_fields(&object, paths));
        let cached = CachedFields {
            resource_version: *resource_version,
            paths: paths.clone(),
            fields: Arc::clone(&fields),
        };
        self.cached_fields.insert(reference.clone(), cached);
        Ok(Some(fields))
    }
}

struct KindWatch {
    collection: Collection,
    resource_versions: Cache<u64>,
    /// The objects whose changes enqueue the namespace.
    names: Arc<Mutex<BTreeSet<String>>>,
}

impl KindWatch {
    fn start(
        cluster: &Cluster,
        namespace: &str,
        resource: &ApiResource,
        names: BTreeSet<String>,
    ) -> Self {
        let scope = &cluster.scope;
        let metadata_api: Api<PartialObjectMeta<DynamicObject>> =
            Api::namespaced_with(scope.client.clone(), namespace, resource);
        let names = Arc::new(Mutex::new(names));
        let watched_names = Arc::clone(&names);
        let (queue, key) = (cluster.queues.namespace.clone(), namespace.to_owned());
        let on_change = move |change: Change<'_, u64>| {
            let object = change.get_object();
            if object.is_none_or(|((_, name), _)| lock(&watched_names).contains(name)) {
                let _ = queue.send(key.clone());
            }
        };
        Self {
            collection: Collection::from_api(&scope.dynamic_api(resource, Some(namespace))),
            resource_versions: Cache::start_optional(
                metadata_api,
                watcher::Config::default(),
                |object| Some(get_resource_version(&object)),
                on_change,
            ),
            names,
        }
    }
}

fn lock(names: &Mutex<BTreeSet<String>>) -> MutexGuard<'_, BTreeSet<String>> {
    names.lock().expect("the lock is not poisoned")
}

fn get_kind(reference: &Reference) -> Kind {
    (reference.api_version.clone(), reference.kind.clone())
}

/// Copies `paths` of `object`, if they are under `spec` or `status`: a ConfigMap's or Secret's data
/// must never be stored. An array becomes a map by index, in which the same path still resolves.
fn extract_fields(object: &Value, paths: &BTreeSet<String>) -> Value {
    let mut extracted = json!({});
    for path in paths {
        if !path.starts_with("spec.") && !path.starts_with("status.") {
            continue;
        }
        let field = path
            .split('.')
            .try_fold(object, |parent, key| match parent {
                Value::Array(items) => items.get(key.parse::<usize>().ok()?),
                _ => parent.get(key),
            });
        if let Some(field) = field
            && field.to_string().len() <= MAX_FIELD_BYTES
        {
            let keys = path.rsplit('.');
            let nested = keys.fold(field.clone(), |inner, key| json!({key: inner}));
            json_patch::merge(&mut extracted, &nested);
        }
    }
    extracted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_short_requested_fields_of_spec_and_status_are_extracted() {
        let tasks = json!([{"replicas": 1}, {"replicas": 2, "script": "x".repeat(5000)}]);
        let object = json!({"spec": {"tasks": tasks, "other": 3}, "data": {"key": 4}});
        let paths = [
            "spec.tasks.1.replicas",
            "spec.tasks.1",
            "spec.absent",
            "data.key",
        ];
        assert_eq!(
            extract_fields(&object, &paths.map(String::from).into()),
            json!({"spec": {"tasks": {"1": {"replicas": 2}}}})
        );
    }
}
