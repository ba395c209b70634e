//! Removes the operator's scheduling gate from a pod's `spec.schedulingGates`, so that the
//! scheduler can place the pod.

use kube::api::Patch;
use serde_json::json;

use super::client::{Scope, describe_error, get_status_code};
use super::collection::Collection;
use super::names::GATE;
use super::pod::Pod;

/// The limit on concurrent requests when the gate is removed from many pods.
pub const CONCURRENCY: usize = 16;

/// Returns the pod's new resource version, or 0 if the pod no longer exists.
pub async fn remove_gate(
    scope: &Scope,
    namespace: &str,
    name: &str,
    uid: &str,
) -> Result<u64, String> {
    // A strategic merge patch deletes by name, so a concurrent change to other gates is kept. The
    // uid makes the patch fail on a recreated pod of the same name.
    let patch = json!({
        "metadata": {"uid": uid},
        "spec": {"schedulingGates": [{"$patch": "delete", "name": GATE}]},
    });
    let pods = Collection::from_api(&scope.namespaced_api::<Pod>(namespace));
    match pods.patch(name, &Patch::Strategic(patch)).await {
        Ok(version) => Ok(version),
        Err(error) if get_status_code(&error) == Some(404) => Ok(0),
        Err(error) => Err(format!(
            "can't release the pod {namespace}/{name}: {}",
            describe_error(&error)
        )),
    }
}
