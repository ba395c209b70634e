//! Removes our scheduling gate from a pod when the conditions in its Rendezvous' `spec.gate` hold,
//! when `spec.gate.timeout` expires, or when the Rendezvous no longer defines a gate.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::view::NamespaceView;
use crate::operator::config::checked_rendezvous::CheckedGate;
use crate::operator::controllers::cluster::Cluster;
use crate::operator::controllers::events::PendingEvent;
use crate::operator::controllers::pod_writes::run_pod_writes;
use crate::operator::controllers::queue::RequeueDeadline;
use crate::operator::controllers::reasons::PodReason;
use crate::operator::k8s::client::{describe_error, get_status_code};
use crate::operator::k8s::collection::Collection;
use crate::operator::k8s::gate::remove_gate;
use crate::operator::model::master::MasterState;
use crate::operator::model::pod_state::PodState;

#[derive(Default)]
pub struct GatePlan {
    /// The pods whose gate is to be removed.
    pub released: Vec<Arc<PodState>>,
    /// The gated pods whose Rendezvous is not in the cache, because it is deleted or too new.
    pub orphans: Vec<Arc<PodState>>,
}

/// Decides for each gated pod in `view`. Appends an Event to `events` for each expired timeout, and
/// advances `deadline` to the next one.
pub fn plan_gates(
    view: &NamespaceView,
    events: &mut Vec<PendingEvent>,
    deadline: &mut RequeueDeadline,
) -> GatePlan {
    let gates_by_uid = HashMap::<_, _>::from_iter(view.rendezvous.iter().map(|state| {
        let gate = state.get_valid_rule().and_then(|rule| rule.gate.as_ref());
        (state.owner.uid.as_str(), gate)
    }));
    let mut plan = GatePlan::default();
    for group in view.groups.iter() {
        if !group.live_pods().any(|pod| pod.gated) {
            continue;
        }
        let master = if group.pods().any(|pod| pod.awaits_master()) {
            view.get_master_state(&group.key)
        } else {
            MasterState::Absent
        };
        for pod in group.live_pods().filter(|pod| pod.gated) {
            let uid = pod.record.rendezvous.as_deref();
            let Some(gate) = uid.and_then(|uid| gates_by_uid.get(uid)) else {
                plan.orphans.push(Arc::clone(pod));
                continue;
            };
            // `gate` is `None` if it was removed from the spec, or the spec is invalid.
            if let Some(gate) = gate
                && let Some(awaited) = find_unmet_condition(view, gate, pod, master)
            {
                let Some(timeout) = gate.timeout else {
                    continue;
                };
                let expiry = pod.created.checked_add(timeout).unwrap_or(Timestamp::MAX);
                if view.now < expiry {
                    deadline.advance_to(expiry);
                    continue;
                }
                let message = format!(
                    "scheduling gate removed: spec.gate.timeout ({}) expired while waiting for {awaited}",
                    humantime::format_duration(timeout)
                );
                events.push(PendingEvent::for_pod(
                    pod,
                    PodReason::GateTimedOut,
                    &message,
                ));
            }
            plan.released.push(Arc::clone(pod));
        }
    }
    plan
}

/// Returns the resource or master that `pod` still waits for, or `None` if `gate` is open.
fn find_unmet_condition(
    view: &NamespaceView,
    gate: &CheckedGate,
    pod: &PodState,
    master: MasterState<'_>,
) -> Option<String> {
    if let Some(resource) = view.list_missing_resources(gate).first() {
        return Some(resource.to_string());
    }
    let is_master_pending = match master {
        MasterState::Running(_) => false,
        // The only pod that a Service selects is the master, and must not wait for itself.
        MasterState::Starting(master) => master.name != pod.name,
        MasterState::Absent | MasterState::Finished(_) => true,
    };
    (gate.waits_for_master && pod.record.gated_on_master && is_master_pending)
        .then(|| "the master".to_owned())
}

/// Removes the gates of the released pods and of the confirmed orphans. Returns their number.
pub async fn remove_gates(
    cluster: &Cluster,
    namespace: &str,
    plan: GatePlan,
) -> Result<usize, String> {
    let mut pods = plan.released;
    let orphans = confirm_orphans(cluster, namespace, plan.orphans).await;
    pods.extend(orphans.iter().flatten().cloned());
    let removals = pods
        .iter()
        .map(|pod| remove_gate(&cluster.scope, namespace, &pod.name, &pod.uid));
    let result = run_pod_writes(cluster, Vec::from_iter(removals)).await;
    orphans.and(result).map(|()| pods.len())
}

/// Returns those of `pods` whose Rendezvous the API server does not list. Another replica may have
/// gated a pod for a Rendezvous that is not in this replica's cache yet.
async fn confirm_orphans(
    cluster: &Cluster,
    namespace: &str,
    mut pods: Vec<Arc<PodState>>,
) -> Result<Vec<Arc<PodState>>, String> {
    if pods.is_empty() {
        return Ok(pods);
    }
    let mut existing_uids = HashSet::new();
    let collection = Collection::from_api(&cluster.get_rendezvous_api(namespace));
    let result = collection.for_each(|object| existing_uids.extend([Some(object.uid)]));
    if let Err(error) = result.await
        && get_status_code(&error) != Some(404)
    {
        return Err(format!("can't list Rendezvous: {}", describe_error(&error)));
    }
    pods.retain(|pod| !existing_uids.contains(&pod.record.rendezvous));
    Ok(pods)
}
