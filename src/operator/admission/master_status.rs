//! Lets a waiter read its master's status, which the controller keeps in an annotation of its pod.
//!
//! Adds a downward API volume for that annotation, and sets its first value from the master's state
//! at admission. The waiter needs no token, and sends no DNS query before the master has started.

use serde_json::Value;

use super::context::Context;
use super::env_file::{build_annotation_volume, build_read_only_mount, has_volume};
use super::plan::PatchBuilder;
use crate::common::master_status::{MasterPhase, MasterStatus};
use crate::operator::k8s::names::MASTER_STATUS;
use crate::operator::k8s::pod::Pod;
use crate::operator::model::address::Address;
use crate::operator::workloads::get_attempt;

const VOLUME_NAME: &str = "wait-for-master-attempt";
const DIRECTORY: &str = "/run/wait-for-master";
const FILE_NAME: &str = "master";

/// Whether the operator may be able to identify the master's pod, and to report its status.
pub fn is_master_traceable(context: &Context<'_>) -> bool {
    let Some(host) = context.master_name.address.known_host() else {
        return false;
    };
    let name = host.to_string().to_ascii_lowercase();
    let domain = name.split_once(".svc.").map(|(_, domain)| domain);
    domain.is_none_or(|domain| domain == context.config.cluster_domain)
        && Address::from_host(host).may_be_in_namespace(context.pod.namespace())
        && !has_volume(context.pod, VOLUME_NAME)
}

/// Whether the pod is the master, and must wait until DNS resolves its own name to it.
pub fn awaits_own_name(context: &Context<'_>) -> bool {
    context.role.is_sole_master
        && context.master_name.resolves_to_pod
        && is_master_traceable(context)
        && !context.master_name.is_in_hosts_file(context.pod)
}

/// Returns the annotation's first value, or `None` if the pod's waiter does not need the status.
///
/// Admission can report only on a sibling's name. For any other, the value is empty, and the waiter
/// blocks until the controller sets it or `INITIAL_STATUS_TTL` expires.
pub fn build_initial_status(
    context: &Context<'_>,
    has_barrier: bool,
    restarts_in_place: bool,
) -> Option<String> {
    let (pod, snapshot) = (context.pod, &context.master_snapshot);
    let (is_master, is_traceable) = (context.role.is_master(), is_master_traceable(context));
    // A master delays the query for its own name until the previous master has ended.
    let has_previous_master = awaits_own_name(context) && snapshot.has_earlier_master;
    // The controller can cancel a barrier even if the master is untraceable.
    let needs_status = (has_barrier && !has_volume(pod, VOLUME_NAME))
        || (is_traceable && (!is_master || has_previous_master));
    if !needs_status {
        return None;
    }

    let starts_new_group =
        is_master && get_attempt(pod).is_some_and(|attempt| attempt.ends_with_master);
    let is_barrier_cancelled = has_barrier && snapshot.barrier_is_off && !starts_new_group;
    let is_sibling = context.master_name.is_sibling;
    let phase = if !is_traceable {
        MasterPhase::Untraceable
    } else if is_sibling && !snapshot.addresses.is_empty() {
        MasterPhase::Started(snapshot.addresses.clone())
    } else if is_sibling || is_barrier_cancelled || has_previous_master {
        MasterPhase::Starting
    } else {
        return Some(String::new());
    };
    let status = MasterStatus {
        is_barrier_cancelled,
        skips_barrier: is_barrier_cancelled && restarts_in_place,
        has_previous_master,
        ..phase.into()
    };
    Some(status.to_string())
}

pub fn add_volume(pod: &Pod, initial_status: &str, patch: &mut PatchBuilder<'_>) {
    let volume = build_annotation_volume(VOLUME_NAME, MASTER_STATUS, FILE_NAME);
    patch.append("/spec/volumes", &pod.spec.volumes, &[volume]);
    patch.set_annotation(MASTER_STATUS, initial_status);
}

/// Returns the mount for the waiter's container, and the path of the status file in it.
pub fn build_mount() -> (Value, String) {
    let mount = build_read_only_mount(VOLUME_NAME, DIRECTORY);
    (mount, format!("{DIRECTORY}/{FILE_NAME}"))
}
