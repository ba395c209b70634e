//! The [`ObjectSource`] of the running operator.
//!
//! Reads owners, Services, LimitRanges, ConfigMaps and ResourceClaims from the API server, and
//! caches each result for [`CACHE_TTL`], so that a burst of pods causes one request. The state of
//! masters comes from the watch of injected pods.
//!
//! Anyone who can create a pod can write its `ownerReferences`. So an owner is read, and its uid
//! compared, before we create a Service for it, take a size from it or let a Rendezvous select
//! through it. Only an owner of a kind that we may not read is unverified, and it can only match a
//! `targetRef` in the pod's own namespace.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use moka::ops::compute::Op;
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::objects::ObjectSource;
use crate::operator::k8s::client::{Scope, Unavailable, describe_error, get_status_code};
use crate::operator::k8s::collection::{Collection, Discovery};
use crate::operator::k8s::limits::MAX_OBJECT_SIZE;
use crate::operator::k8s::objects::{Owner, find_controller};
use crate::operator::k8s::pod::Pod;
use crate::operator::model::index::Index;
use crate::operator::model::master::MasterSnapshot;
use crate::operator::workloads;

const CACHE_TTL: Duration = Duration::from_secs(2);
/// Bounds how long a stalled read holds one of its namespace's webhook permits.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// Owner references can form a cycle.
const MAX_OWNER_DEPTH: usize = 16;

pub struct ClusterObjects {
    scope: Scope,
    pub index: Index,
    pub discovery: Discovery,
    /// `None` is for an owner that does not exist.
    owner_cache: ReadCache<Option<CachedOwner>>,
    object_cache: ReadCache<Arc<Vec<Value>>>,
}

/// Both fields are `None` if we may not read the owner's kind.
#[derive(Clone, Default)]
struct CachedOwner {
    object: Option<Arc<Value>>,
    controller: Option<OwnerReference>,
}

impl ClusterObjects {
    /// Starts the watches of `index`.
    pub fn new(scope: &Scope) -> Self {
        Self {
            scope: scope.clone(),
            index: Index::watch(scope),
            discovery: Discovery::new(scope.client.clone()),
            owner_cache: ReadCache::new(),
            object_cache: ReadCache::new(),
        }
    }

    /// Follows controller references from `pod`, ignoring cache entries from before `not_before`.
    ///
    /// The chain ends before an owner that does not exist, and at one that we may not read. Any
    /// other failure is an error, as the pod's rank may depend on the owner.
    async fn read_owner_chain(
        &self,
        pod: &Pod,
        not_before: Instant,
        is_sufficient: impl Fn(&[Owner]) -> bool,
    ) -> Result<Vec<Owner>, String> {
        let (namespace, mut chain) = (pod.namespace(), Vec::new());
        let mut next = find_controller(&pod.metadata).cloned();
        while let Some(reference) = next.take() {
            if chain.len() == MAX_OWNER_DEPTH || is_sufficient(&chain) {
                break;
            }
            // The key has the whole reference, so a forged one can't poison another pod's entry.
            let key = format!(
                "{namespace}/{}/{}/{}/{}",
                reference.api_version, reference.kind, reference.name, reference.uid
            );
            let fetch = self.fetch_owner(namespace, &reference);
            let Some(owner) = self
                .owner_cache
                .get_or_fetch(key, not_before, fetch)
                .await?
            else {
                break;
            };
            let object = owner.object;
            chain.push(Owner { reference, object });
            next = owner.controller;
        }
        Ok(chain)
    }

    /// Returns `None` if no object has the name and uid of `reference`, as when that is forged.
    async fn fetch_owner(
        &self,
        namespace: &str,
        reference: &OwnerReference,
    ) -> Result<Option<CachedOwner>, String> {
        let OwnerReference { kind, name, .. } = reference;
        let result: Result<Option<DynamicObject>, Unavailable> = async {
            let resource = self.discovery.find_resource(&reference.api_version, kind);
            let api = self.scope.dynamic_api(&resource.await?, Some(namespace));
            let owner = Collection::from_api(&api).get(name).await;
            owner.map_err(|error| Unavailable::from(&error))
        }
        .await;
        match result {
            Ok(Some(owner)) if owner.metadata.uid.as_ref() == Some(&reference.uid) => {
                Ok(Some(CachedOwner {
                    controller: find_controller(&owner.metadata).cloned(),
                    object: Some(Arc::new(owner.data)),
                }))
            }
            Ok(_) => Ok(None),
            Err(Unavailable::Error(error)) => Err(format!("can't read {kind} {name}: {error}")),
            Err(_) => Ok(Some(CachedOwner::default())),
        }
    }

    /// Fails if the objects together exceed [`MAX_OBJECT_SIZE`], as a truncated one could mislead.
    async fn fetch_objects(
        &self,
        namespace: &str,
        kind: &str,
        name: Option<&str>,
    ) -> Result<Arc<Vec<Value>>, String> {
        let is_claim = kind.starts_with("ResourceClaim");
        let group = if is_claim { "resource.k8s.io" } else { "" };
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let mut collection =
            Collection::from_api(&self.scope.dynamic_api(&resource, Some(namespace)));
        if let Some(name) = name {
            collection = collection.with_fields(&format!("metadata.name={name}"));
        }
        let (mut objects, mut total_size) = (Vec::new(), 0);
        let result = collection.for_each(|raw| {
            total_size += raw.size;
            if total_size <= MAX_OBJECT_SIZE {
                objects.push(raw.decode_complete().map(strip_unused_fields));
            }
        });
        match result.await {
            // Kubernetes serves `resource.k8s.io/v1` from 1.34.
            Err(error) if is_claim && get_status_code(&error) == Some(404) => {}
            Err(error) => return Err(describe_error(&error)),
            Ok(_) => {}
        }
        if total_size > MAX_OBJECT_SIZE {
            return Err(format!("they take more than {} MiB", MAX_OBJECT_SIZE >> 20));
        }
        objects.into_iter().collect::<Result<_, _>>().map(Arc::new)
    }
}

impl ObjectSource for ClusterObjects {
    async fn get_owners(
        &self,
        pod: &Pod,
        is_sufficient: impl Fn(&[Owner]) -> bool + Send + Sync,
    ) -> Result<Vec<Owner>, String> {
        let start_time = Instant::now();
        let chain = self.read_owner_chain(pod, get_cache_cutoff(), &is_sufficient);
        let chain = chain.await?;
        // If the pod's index is beyond the cached owner's size, the owner may have just scaled up.
        let may_be_stale = workloads::recognize_workload(pod, &chain, "").is_some_and(|workload| {
            workload.size.is_some() && (workload.rank.is_none() || workload.skip_reason.is_some())
        });
        if may_be_stale {
            return self.read_owner_chain(pod, start_time, &is_sufficient).await;
        }
        Ok(chain)
    }

    async fn read_objects(
        &self,
        namespace: &str,
        kind: &str,
        name: Option<&str>,
    ) -> Result<Arc<Vec<Value>>, String> {
        let key = format!("{namespace}/{kind}/{}", name.unwrap_or_default());
        let fetch = self.fetch_objects(namespace, kind, name);
        let read = self
            .object_cache
            .get_or_fetch(key, get_cache_cutoff(), fetch);
        let result = timeout(READ_TIMEOUT, read).await;
        result
            .unwrap_or_else(|_| Err("the API server is slow".into()))
            .map_err(|error| format!("can't read the {kind}s of {namespace}: {error}"))
    }

    fn get_master_snapshot(&self, pod: &Pod, address: &str) -> MasterSnapshot {
        let attempt = workloads::get_attempt(pod);
        self.index
            .get_master_snapshot(pod.namespace(), address, attempt.as_ref())
    }
}

/// Keeps only `spec`, and the keys of a ConfigMap's `data`.
fn strip_unused_fields(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|field, _| field == "spec" || field == "data");
    }
    if let Some(Value::Object(data)) = object.get_mut("data") {
        data.values_mut().for_each(|value| *value = Value::Null);
    }
    object
}

/// Returns the request time of the oldest cache entry that may still be used.
fn get_cache_cutoff() -> Instant {
    let now = Instant::now();
    now.checked_sub(CACHE_TTL).unwrap_or(now)
}

/// Results of reads, each with the time at which its request was sent.
struct ReadCache<T>(moka::future::Cache<String, (Instant, T)>);

impl<T: Clone + Send + Sync + 'static> ReadCache<T> {
    fn new() -> Self {
        let builder = moka::future::Cache::builder();
        Self(builder.time_to_live(CACHE_TTL).build())
    }

    /// Runs `fetch` unless `key` has a value that was requested at or after `not_before`.
    /// Concurrent calls for one key wait for each other. Errors are not cached.
    async fn get_or_fetch(
        &self,
        key: String,
        not_before: Instant,
        fetch: impl Future<Output = Result<T, String>>,
    ) -> Result<T, String> {
        if let Some((request_time, value)) = self.0.get(&key).await
            && request_time >= not_before
        {
            return Ok(value);
        }
        let result = self.0.entry(key).and_try_compute_with(|entry| async move {
            if entry.is_some_and(|entry| entry.value().0 >= not_before) {
                return Ok(Op::Nop);
            }
            let request_time = Instant::now();
            fetch.await.map(|value| Op::Put((request_time, value)))
        });
        let entry = result.await?.into_entry();
        Ok(entry
            .expect("the entry existed or was inserted")
            .into_value()
            .1)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn concurrent_reads_share_one_fetch_unless_they_need_a_newer_value() {
        let (cache, fetch_count) = (ReadCache::new(), AtomicU32::new(0));
        let fetch = async || {
            tokio::time::sleep(Duration::from_millis(5)).await;
            Ok(fetch_count.fetch_add(1, Ordering::Relaxed) + 1)
        };
        for expected in [1, 2] {
            let not_before = Instant::now();
            let reads = (0..20).map(|_| cache.get_or_fetch("key".into(), not_before, fetch()));
            assert_eq!(join_all(reads).await, vec![Ok(expected); 20]);
        }
    }

    #[tokio::test]
    async fn cancelled_fetch_does_not_block_the_next_read() {
        let (cache, not_before) = (ReadCache::new(), Instant::now());
        let stalled = cache.get_or_fetch("key".into(), not_before, std::future::pending());
        let stalled = timeout(Duration::from_millis(5), stalled);
        let next = cache.get_or_fetch("key".into(), not_before, async { Ok(7) });
        let (stalled, next) = tokio::join!(biased; stalled, next);
        assert!(stalled.is_err());
        assert_eq!(next, Ok(7));
    }
}
