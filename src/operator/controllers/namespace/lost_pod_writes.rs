//! Applies the decisions of `lost_pods`: writes the `NODE_LOST` annotation, and force-deletes pods.
//!
//! A deletion has the steps that the pod garbage collector takes for an out-of-service node. The
//! phase must be `Failed` first, because the Job controller's finalizer keeps a deleted pod, and a
//! Job with a `podFailurePolicy` replaces only a pod that has ended.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{DeleteParams, Patch, Preconditions};
use serde_json::json;

use super::lost_pods::{ForceDeletion, select_annotation_updates, select_force_deletions};
use super::view::NamespaceView;
use crate::operator::controllers::cluster::Cluster;
use crate::operator::controllers::events::PendingEvent;
use crate::operator::controllers::pod_writes::{
    AnnotationUpdate, patch_annotations, run_pod_writes,
};
use crate::operator::controllers::queue::RequeueDeadline;
use crate::operator::controllers::reasons::PodReason;
use crate::operator::k8s::client::{Scope, describe_error, get_status_code};
use crate::operator::k8s::collection::Collection;
use crate::operator::k8s::names::NODE_LOST;
use crate::operator::k8s::objects::{Node, NodeReadiness};
use crate::operator::k8s::pod::Pod;
use crate::operator::model::failure::{
    DISRUPTION_REASON, DISRUPTION_TARGET, get_operator_disruption,
};

/// Annotates and deletes lost pods. It sets `deleting` on the deleted ones in `view`, so that the
/// master statuses of the same reconcile list their addresses.
pub async fn reconcile_lost_pods(
    cluster: &Cluster,
    view: &mut NamespaceView,
    deadline: &mut RequeueDeadline,
) -> Result<(), String> {
    let (scope, namespace) = (&cluster.scope, view.namespace.as_str());
    let get_readiness = |name: &str| cluster.index().nodes.get_readiness(name);
    let events = cluster.list_probe_events(namespace).unwrap_or_default();
    let deletions = select_force_deletions(view, &get_readiness, &events, deadline);
    let updates = select_annotation_updates(view, &get_readiness);

    let annotations = updates
        .into_iter()
        .map(|(pod, since)| AnnotationUpdate::new(pod, NODE_LOST, since));
    let annotation_result =
        patch_annotations(cluster, namespace, Vec::from_iter(annotations)).await;
    let writes = Vec::from_iter(
        deletions
            .iter()
            .map(|deletion| apply_deletion(scope, namespace, deletion)),
    );
    run_pod_writes(cluster, writes).await?;
    for ForceDeletion { mut pod, .. } in deletions {
        Arc::make_mut(&mut pod).deleting = true;
        view.groups.insert(pod);
    }
    annotation_result
}

/// Like [`force_delete`], but a pod that no longer exists is not an error.
async fn apply_deletion(
    scope: &Scope,
    namespace: &str,
    deletion: &ForceDeletion,
) -> Result<u64, String> {
    match force_delete(scope, namespace, deletion).await {
        Ok(version) => Ok(version),
        Err(error) if get_status_code(&error) == Some(404) => Ok(0),
        Err(error) => Err(format!(
            "can't delete the pod {} on the NotReady node {}: {}",
            deletion.pod.name,
            deletion.pod.node_name,
            describe_error(&error)
        )),
    }
}

/// Returns the resource version of the status write, or 0 if there was none.
///
/// The caches may be stale, so it reads the pod and its Node again. Each write has the pod's uid as
/// a precondition, because a StatefulSet gives the replacement the same name.
async fn force_delete(
    scope: &Scope,
    namespace: &str,
    deletion: &ForceDeletion,
) -> kube::Result<u64> {
    let state = &deletion.pod;
    let pods = Collection::from_api(&scope.namespaced_api::<Pod>(namespace));
    let pod = pods.get::<Pod>(&state.name).await?;
    let Some(pod) = pod.filter(|pod| pod.uid() == state.uid) else {
        return Ok(0);
    };
    let (message, version) = match get_operator_disruption(&pod) {
        Some(condition) => (&condition.message, 0),
        None if pod.has_ended() || !is_still_not_ready(scope, deletion).await? => return Ok(0),
        None => {
            let patch = build_failure_patch(&pod, &deletion.message);
            let version = pods.patch_status(&state.name, &patch).await?;
            (&deletion.message, version)
        }
    };
    tracing::info!(namespace, "{message}");
    for object in std::iter::once(state.to_reference()).chain(state.owner.clone()) {
        let event = PendingEvent::for_object(object, PodReason::LostPodDeleted, message);
        event.publish(scope, namespace, None).await;
    }
    let params = DeleteParams::default()
        .grace_period(0)
        .preconditions(Preconditions {
            uid: Some(state.uid.clone()),
            resource_version: None,
        });
    match pods.delete(&state.name, &params).await {
        // A StatefulSet deletes and replaces a Failed pod by itself.
        Err(error) if !matches!(get_status_code(&error), Some(404 | 409)) => Err(error),
        _ => Ok(version),
    }
}

/// Whether the Node has stayed NotReady since the time on which `deletion` was decided.
async fn is_still_not_ready(scope: &Scope, deletion: &ForceDeletion) -> kube::Result<bool> {
    let nodes = Collection::from_api(&Api::<Node>::all(scope.client.clone()));
    let node = nodes.get::<Node>(&deletion.pod.node_name).await?;
    let since = node
        .and_then(|node| node.get_readiness())
        .and_then(NodeReadiness::not_ready_since);
    Ok(since.is_some() && since == deletion.pod.node_lost_since)
}

/// The resource version prevents overwriting a final phase that the kubelet has just reported.
fn build_failure_patch(pod: &Pod, message: &str) -> Patch<serde_json::Value> {
    Patch::Strategic(json!({
        "metadata": {"uid": pod.uid(), "resourceVersion": pod.metadata.resource_version},
        "status": {
            "phase": "Failed",
            "conditions": [{
                "type": DISRUPTION_TARGET,
                "status": "True",
                "reason": DISRUPTION_REASON,
                "message": message,
                "lastTransitionTime": format!("{:.0}", Timestamp::now()),
            }],
        },
    }))
}
