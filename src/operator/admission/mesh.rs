//! Keeps the waiter's network working in a service mesh whose proxy is not running yet.
//!
//! Reads the names of the pod's containers. The waiter either runs before the init container that
//! redirects traffic to the proxy, or runs as the proxy's user, whose traffic is never redirected.

use serde_json::json;

use super::plan::PatchBuilder;
use crate::operator::k8s::meshes::{find_mesh_proxy, is_redirect_container};
use crate::operator::k8s::names::{INSTALLER, NAME};
use crate::operator::k8s::pod::{Container, Pod};

/// Whether the init container is a proxy that runs as a native sidecar, and so serves later ones.
fn is_native_proxy(container: &Container) -> bool {
    container.is_mesh_proxy() && container.is_sidecar()
}

/// Returns the index in `init_containers` of the one after which the network does not work.
fn find_redirect_index<'a>(
    mut init_containers: impl Iterator<Item = &'a Container> + Clone,
) -> Option<usize> {
    if init_containers.clone().any(is_native_proxy) {
        return None;
    }
    init_containers.position(|container| is_redirect_container(&container.name))
}

/// Returns where to insert our init containers: last, unless the network does not work by then.
pub fn find_insertion_index(init_containers: &[&Container]) -> usize {
    find_redirect_index(init_containers.iter().copied()).unwrap_or(init_containers.len())
}

/// Whether the mesh makes the waiter run before some of the user's init containers. If those started
/// only after the master's trainer, the trainer might time out waiting for this pod.
pub fn waits_before_user_init_containers(pod: &Pod) -> bool {
    let init_containers = pod.spec.init_containers.iter();
    let others =
        init_containers.filter(|container| ![NAME, INSTALLER].contains(&container.name.as_str()));
    find_redirect_index(others.clone()).is_some_and(|index| index + 1 < others.count())
}

/// Returns the proxy's uid, if the mesh's CNI plugin redirects all other traffic from the start.
pub fn find_exempt_uid(pod: &Pod) -> Option<i64> {
    let mut containers = pod.spec.containers.iter();
    let (container, proxy) =
        containers.find_map(|container| Some((container, find_mesh_proxy(&container.name)?)))?;
    let mut init_containers = pod.spec.init_containers.iter();
    if init_containers.any(|init| Some(init.name.as_str()) == proxy.redirect_container) {
        return None;
    }
    match container.security_context["runAsUser"].as_i64() {
        None | Some(0) => Some(proxy.exempt_uid),
        uid => uid,
    }
}

/// Corrects the waiter's user and position after a mesh's webhook has changed an injected pod.
/// `our_indexes` are those of our init containers, of which the last is the waiter.
pub fn repair_waiter(pod: &Pod, our_indexes: &[usize], patch: &mut PatchBuilder<'_>) {
    let (init_containers, Some(&waiter_index)) = (&pod.spec.init_containers, our_indexes.last())
    else {
        return;
    };
    let mut security_context = init_containers[waiter_index].security_context.clone();
    if let Some(uid) = find_exempt_uid(pod)
        && security_context["runAsUser"] != uid
    {
        json_patch::merge(&mut security_context, &json!({"runAsUser": uid}));
        let path = format!("/spec/initContainers/{waiter_index}/securityContext");
        patch.set(&path, security_context);
    }

    let (earlier, later) = init_containers.split_at(waiter_index);
    if later.iter().any(is_native_proxy) {
        // The installer needs no network, so it can stay.
        patch.move_item(
            "/spec/initContainers",
            waiter_index,
            init_containers.len() - 1,
        );
    } else if let Some(redirect_index) = find_redirect_index(earlier.iter()) {
        let misplaced = our_indexes.iter().filter(|index| **index > redirect_index);
        for (to_index, from_index) in (redirect_index..).zip(misplaced) {
            patch.move_item("/spec/initContainers", *from_index, to_index);
        }
    }
}
