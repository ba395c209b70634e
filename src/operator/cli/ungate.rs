//! `ungate`: removes our scheduling gate from every pod.

use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::args::CliError;
use crate::operator::k8s::client::{Scope, describe_error};
use crate::operator::k8s::collection::Collection;
use crate::operator::k8s::gate::{CONCURRENCY, remove_gate};
use crate::operator::k8s::pod::Pod;

/// The delay before a second list, which finds pods that were in admission when the webhook
/// stopped.
const RELIST_DELAY: Duration = Duration::from_secs(2);

pub(super) async fn ungate_all_pods(scope: &Scope) -> Result<(), CliError> {
    let first = remove_gates(scope).await;
    tokio::time::sleep(RELIST_DELAY).await;
    let released = first.unwrap_or(0) + remove_gates(scope).await.map_err(CliError::Runtime)?;
    tracing::info!(pods = released, "released");
    Ok(())
}

/// Removes the gate from every unscheduled pod that has it, and returns the number of those pods.
async fn remove_gates(scope: &Scope) -> Result<usize, String> {
    let unscheduled =
        Collection::from_api(&scope.scoped_api::<Pod>()).with_fields("spec.nodeName=");
    let mut gated = Vec::new();
    let listed = unscheduled.for_each(|raw| {
        // Removing a gate that a pod lacks does nothing, so one that can't be read is included.
        if raw.decode_complete().as_ref().map_or(true, Pod::is_gated) {
            gated.push((raw.namespace, raw.name, raw.uid));
        }
    });
    listed
        .await
        .map_err(|error| format!("can't list pods: {}", describe_error(&error)))?;
    let releases = gated
        .iter()
        .map(|(namespace, name, uid)| remove_gate(scope, namespace, name, uid));
    let results: Vec<_> = stream::iter(releases)
        .buffer_unordered(CONCURRENCY)
        .collect()
        .await;
    results.into_iter().map(|result| result.map(|_| 1)).sum()
}
