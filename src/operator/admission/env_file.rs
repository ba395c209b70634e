//! Adds the volume that holds the env file, `/run/rendezvous/env`, and mounts it in app containers.
//!
//! Usually the volume is an `emptyDir`, into which the waiter writes the file. A master that has
//! nothing to wait for gets no waiter, because the kubelet pauses after each init container and the
//! workers wait until the master's trainer starts. Its file comes from an annotation instead,
//! through the downward API.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use super::context::Context;
use super::plan::{PatchBuilder, build_container_path};
use crate::common::framework::{COMMON_VARIABLES, VariableKind};
use crate::common::launcher::RDZV_ENDPOINT;
use crate::common::scalar::parse_index;
use crate::common::target::Target;
use crate::operator::api::warning::{Warning, WarningCode};
use crate::operator::k8s::env::EnvVar;
use crate::operator::k8s::names::{ENV_FILE, MOUNT_PATH, NAME};
use crate::operator::k8s::pod::{Container, Mount, Pod};
use crate::operator::workloads::variables::Operand;

/// The volume's name if the pod already has a volume called [`NAME`].
const FALLBACK_NAME: &str = "wait-for-master-files";
/// Policies often require a limit. Only the bytes that are written count as memory.
const SIZE_LIMIT: &str = "32Mi";
/// A restored env file would name the old master, and pass a sidecar's startup probe.
const VELERO_EXCLUDES: &str = "backup.velero.io/backup-volumes-excludes";

pub fn has_volume(pod: &Pod, name: &str) -> bool {
    pod.spec.volumes.iter().any(|volume| volume.name == name)
}

/// Returns the name of the volume that `pod`, which is not injected yet, will get.
pub fn choose_volume_name(pod: &Pod) -> &'static str {
    if has_volume(pod, NAME) {
        FALLBACK_NAME
    } else {
        NAME
    }
}

pub fn is_mounted_by(container: &Container) -> bool {
    container.volume_mounts.iter().any(|mount| {
        mount.mount_path == MOUNT_PATH && [NAME, FALLBACK_NAME].contains(&mount.name.as_str())
    })
}

/// Fails with the reason if the volume's name or mount path is in use.
pub fn check_conflicts(pod: &Pod) -> Result<(), String> {
    let name = choose_volume_name(pod);
    if has_volume(pod, name) {
        return Err(format!("the pod already has a volume named {name}"));
    }
    for (_, app) in pod.app_containers() {
        // Our mount is read-only, so the runtime could not create a mount point below it either.
        let mut mounts = app.volume_mounts.iter();
        if mounts.any(|mount| resolve_mount_path(mount).starts_with(MOUNT_PATH)) {
            return Err(format!(
                "the container {} already mounts something at {MOUNT_PATH}",
                app.name
            ));
        }
    }
    Ok(())
}

/// Returns each app container with its index, and with any mount of its own in which the runtime
/// could not create our mount point. Only an `emptyDir` is sure to be writable, and to be deleted
/// with the pod.
pub fn list_blocking_mounts(
    pod: &Pod,
) -> impl Iterator<Item = (usize, &Container, Option<&Mount>)> {
    let volumes = pod.spec.volumes.iter();
    let empty_dirs = volumes.filter(|volume| volume.empty_dir.is_some());
    let empty_dirs = BTreeSet::from_iter(empty_dirs.map(|volume| volume.name.as_str()));
    pod.app_containers().map(move |(index, app)| {
        let blocking_mount = app.volume_mounts.iter().find(|mount| {
            Path::new(MOUNT_PATH).starts_with(resolve_mount_path(mount))
                && (mount.read_only || !empty_dirs.contains(mount.name.as_str()))
        });
        (index, app, blocking_mount)
    })
}

/// Returns a warning for each app container that can't mount the volume.
pub fn check_mounts(pod: &Pod) -> impl Iterator<Item = Warning> {
    list_blocking_mounts(pod).filter_map(|(_, app, mount)| {
        Some(WarningCode::NoEnvFile.with_message(format!(
            "the container {} gets no env file: {MOUNT_PATH} can't be made in its volume at {}",
            app.name, mount?.mount_path
        )))
    })
}

/// In most images, `/var/run` is a symbolic link to `/run`.
fn resolve_mount_path(mount: &Mount) -> &Path {
    let path = mount.mount_path.as_str();
    if Path::new(path).starts_with("/var/run") {
        return Path::new(path.trim_start_matches("/var"));
    }
    Path::new(path)
}

/// Returns the content that a waiter would write, if the pod is a master that needs no waiter.
pub fn render_static_file(context: &Context<'_>) -> Option<String> {
    let (pod, trainer, topology) = (context.pod, &context.trainer, &context.topology);
    // A master whose name is not in its `/etc/hosts` must wait until DNS has it.
    let needs_waiter = !context.role.is_master()
        || !context.master_name.is_in_hosts_file(pod)
        || !context.config.extra_args.is_empty()
        || !topology.invalid_variables.is_empty()
        || topology.is_elastic
        || pod.containers().any(refers_to_volume);
    if needs_waiter {
        return None;
    }
    // `Some(None)` is for a variable that is unset, and `None` for one that only the kubelet knows.
    let resolve_number = |name: &str, default: &Option<Operand<u32>>| {
        let value = match (trainer.container.env.get_defined(name), default) {
            (Some(_), _) => trainer.env.get(name)?.to_owned(),
            (None, Some(default)) => trainer.env.expand(&default.to_string())?,
            (None, None) => return Some(None),
        };
        parse_index(&value).is_ok().then_some(Some(value))
    };
    let target: Target = trainer
        .env
        .expand(&context.format_target()?)?
        .parse()
        .ok()?;
    let mut content = String::new();
    for &(name, kind) in COMMON_VARIABLES
        .iter()
        .chain(topology.framework.variables())
    {
        let value = match kind {
            VariableKind::Host => Some(target.host.to_string()),
            VariableKind::Ip => None,
            VariableKind::Port => target.port.map(|port| port.to_string()),
            VariableKind::Endpoint => target.port.map(|_| target.to_string()),
            VariableKind::Rank => resolve_number(name, &topology.rank)?,
            VariableKind::Size => resolve_number(name, &topology.size)?,
        };
        content.extend(value.map(|value| format!("{name}='{value}'\n")));
    }
    if topology.framework.is_pytorch() && topology.pod_count > Some(1) && target.port.is_some() {
        content += &format!("{RDZV_ENDPOINT}='{target}'\n");
    }
    Some(content)
}

/// Whether `container` uses our volume by name, and so may rely on it being an `emptyDir`.
fn refers_to_volume(container: &Container) -> bool {
    let mut mounts = container.volume_mounts.iter();
    container.env.iter().any(EnvVar::reads_our_volume) || mounts.any(|mount| mount.name == NAME)
}

/// Adds the volume as an `emptyDir`. Of the app containers, only that at `writer_index` can write.
pub fn add_empty_dir(pod: &Pod, writer_index: Option<usize>, patch: &mut PatchBuilder<'_>) {
    // In memory, the waiter can run from it though the kubelet's directory is `noexec`, it counts
    // against no limit on ephemeral storage, and the cluster autoscaler may still drain the node.
    let name = choose_volume_name(pod);
    let volume = json!({"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": SIZE_LIMIT}});
    patch.append("/spec/volumes", &pod.spec.volumes, &[volume]);
    let excluded = Vec::from_iter(pod.annotation(VELERO_EXCLUDES).into_iter().chain([name]));
    patch.set_annotation(VELERO_EXCLUDES, excluded.join(","));
    mount_in_app_containers(pod, writer_index, patch);
}

/// Adds the volume with the `content` from [`render_static_file`].
pub fn add_static_file(pod: &Pod, content: &str, patch: &mut PatchBuilder<'_>) {
    let volume = build_annotation_volume(choose_volume_name(pod), ENV_FILE, "env");
    patch.append("/spec/volumes", &pod.spec.volumes, &[volume]);
    patch.set_annotation(ENV_FILE, content);
    mount_in_app_containers(pod, None, patch);
}

fn mount_in_app_containers(pod: &Pod, writer_index: Option<usize>, patch: &mut PatchBuilder<'_>) {
    let name = choose_volume_name(pod);
    for (index, app, blocking_mount) in list_blocking_mounts(pod) {
        let mount = match blocking_mount {
            Some(_) => continue,
            None if writer_index == Some(index) => build_mount(name, MOUNT_PATH),
            None => build_read_only_mount(name, MOUNT_PATH),
        };
        let path = build_container_path(index, "volumeMounts");
        patch.append(&path, &app.volume_mounts, &[mount]);
    }
}

pub fn build_mount(volume_name: &str, path: &str) -> Value {
    json!({"name": volume_name, "mountPath": path})
}

pub fn build_read_only_mount(volume_name: &str, path: &str) -> Value {
    json!({"name": volume_name, "mountPath": path, "readOnly": true})
}

/// Returns a downward API volume in which `file_name` holds the value of the pod's `annotation`.
pub fn build_annotation_volume(volume_name: &str, annotation: &str, file_name: &str) -> Value {
    let field_path = format!("metadata.annotations['{annotation}']");
    let file = json!({"path": file_name, "fieldRef": {"fieldPath": field_path}});
    json!({"name": volume_name, "downwardAPI": {"items": [file]}})
}
