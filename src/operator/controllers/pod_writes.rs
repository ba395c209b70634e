//! Writes to many pods concurrently, and then waits until the pod index shows the writes, so that
//! the next reconcile does not repeat them.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use kube::api::Patch;
use serde_json::json;

use super::cluster::Cluster;
use crate::operator::k8s::client::{describe_error, get_status_code};
use crate::operator::k8s::collection::Collection;
use crate::operator::k8s::gate::CONCURRENCY;
use crate::operator::k8s::pod::Pod;
use crate::operator::model::pod_state::PodState;

pub struct AnnotationUpdate {
    pub pod: Arc<PodState>,
    pub key: &'static str,
    /// `None` removes the annotation.
    pub value: Option<String>,
}

impl AnnotationUpdate {
    pub fn new(pod: &Arc<PodState>, key: &'static str, value: Option<impl ToString>) -> Self {
        Self {
            pod: Arc::clone(pod),
            key,
            value: value.map(|value| value.to_string()),
        }
    }

    /// Returns the pod's new resource version, or 0 if the pod no longer exists.
    async fn apply(self, pods: &Collection) -> Result<u64, String> {
        let Self { pod, key, value } = self;
        let annotations = json!({key: value});
        let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid, "annotations": annotations}}));
        match pods.patch(&pod.name, &patch).await {
            Ok(version) => Ok(version),
            Err(error) if get_status_code(&error) == Some(404) => Ok(0),
            Err(error) => Err(format!(
                "can't annotate the pod {}: {}",
                pod.name,
                describe_error(&error)
            )),
        }
    }
}

pub async fn patch_annotations(
    cluster: &Cluster,
    namespace: &str,
    updates: Vec<AnnotationUpdate>,
) -> Result<(), String> {
    let pods = Collection::from_api(&cluster.scope.namespaced_api::<Pod>(namespace));
    let writes = Vec::from_iter(updates.into_iter().map(|update| update.apply(&pods)));
    run_pod_writes(cluster, writes).await
}

/// Runs all `writes`, even if some fail, and returns the first error. Each write returns the pod's
/// new resource version.
pub async fn run_pod_writes(
    cluster: &Cluster,
    writes: Vec<impl Future<Output = Result<u64, String>>>,
) -> Result<(), String> {
    let results: Vec<Result<u64, String>> = stream::iter(writes)
        .buffer_unordered(CONCURRENCY)
        .collect()
        .await;
    let newest_version = results.iter().flatten().copied().max().unwrap_or(0);
    cluster.index().wait_for_version(newest_version).await;
    results.into_iter().try_for_each(|result| result.map(drop))
}
