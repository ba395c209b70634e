//! The interface through which admission reads objects other than the pod, and its implementation
//! for a file of manifests, which `inject -f` uses in place of a cluster.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::operator::k8s::objects::{Owner, find_controller};
use crate::operator::k8s::pod::Pod;
use crate::operator::model::master::MasterSnapshot;

/// A failed read returns an error, never an empty result.
pub trait ObjectSource: Sync {
    /// Returns the pod's controller, that object's controller, and so on. The chain may end as soon
    /// as `is_sufficient` accepts it.
    fn get_owners(
        &self,
        pod: &Pod,
        is_sufficient: impl Fn(&[Owner]) -> bool + Send + Sync,
    ) -> impl Future<Output = Result<Vec<Owner>, String>> + Send;

    /// Returns the object called `name` if it exists, or all objects if `name` is `None`. `kind` is
    /// in the core API group or in `resource.k8s.io`.
    fn read_objects(
        &self,
        namespace: &str,
        kind: &str,
        name: Option<&str>,
    ) -> impl Future<Output = Result<Arc<Vec<Value>>, String>> + Send;

    /// Returns the current state of the master at `address`, for the new `pod`'s attempt.
    fn get_master_snapshot(&self, pod: &Pod, address: &str) -> MasterSnapshot;
}

/// Its futures are always ready, so admission needs no async runtime.
pub struct Manifests<'a> {
    /// By kind and name. The name `None` has all objects of the kind.
    index: HashMap<(&'a str, Option<&'a str>), Vec<&'a Value>>,
    object_count: usize,
}

impl<'a> Manifests<'a> {
    pub fn new(objects: &'a [Value]) -> Self {
        let mut index = HashMap::<_, Vec<_>>::new();
        for object in objects {
            let kind = object["kind"].as_str().unwrap_or_default();
            index.entry((kind, None)).or_default().push(object);
            if let name @ Some(_) = object["metadata"]["name"].as_str() {
                index.entry((kind, name)).or_default().push(object);
            }
        }
        Self {
            index,
            object_count: objects.len(),
        }
    }

    pub fn find_owners(&self, pod: &Pod) -> Vec<Owner> {
        let mut chain = Vec::new();
        let mut next = find_controller(&pod.metadata).cloned();
        // Owner references can form a cycle.
        while let Some(reference) = next.take().filter(|_| chain.len() <= self.object_count) {
            let object = self.find(&reference.kind, Some(&reference.name)).next();
            let metadata =
                object.and_then(|object| Deserialize::deserialize(&object["metadata"]).ok());
            next = metadata.and_then(|metadata| find_controller(&metadata).cloned());
            let object = object.cloned().map(Arc::new);
            chain.push(Owner { reference, object });
        }
        chain
    }

    fn find<'b>(&'b self, kind: &'b str, name: Option<&'b str>) -> impl Iterator<Item = &'b Value> {
        self.index.get(&(kind, name)).into_iter().flatten().copied()
    }
}

impl ObjectSource for Manifests<'_> {
    async fn get_owners(
        &self,
        pod: &Pod,
        _: impl Fn(&[Owner]) -> bool,
    ) -> Result<Vec<Owner>, String> {
        Ok(self.find_owners(pod))
    }

    async fn read_objects(
        &self,
        namespace: &str,
        kind: &str,
        name: Option<&str>,
    ) -> Result<Arc<Vec<Value>>, String> {
        let objects = self.find(kind, name);
        let objects = objects.filter(|object| object["metadata"]["namespace"] == namespace);
        Ok(Arc::new(objects.cloned().collect()))
    }

    fn get_master_snapshot(&self, _: &Pod, _: &str) -> MasterSnapshot {
        MasterSnapshot::default()
    }
}
