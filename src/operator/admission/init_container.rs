//! Builds the init container that runs the waiter, or those of an admin's template.
//!
//! The waiter runs in our image, or in the trainer's, so that the node pulls that during the wait.
//! Either way, it passes any PodSecurity level that the trainer passes. The containers are JSON
//! values, as what they copy from the trainer or a template may have fields that our types lack.

use k8s_openapi::api::core::v1::{Capabilities, SeccompProfile, SecurityContext};
use serde::Deserialize;
use serde_json::{Value, json};

use super::context::Context;
use super::env_file::{build_mount, build_read_only_mount, choose_volume_name};
use super::invocation::{BINARY_PATH, Invocation, build_startup_probe};
use super::mesh;
use super::plan::PatchBuilder;
use crate::operator::config::template::Template;
use crate::operator::k8s::names::{MOUNT_PATH, NAME};
use crate::operator::k8s::pod::{Container, Resources};
use crate::operator::k8s::resources::Quantity;

const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The installer's copy of the waiter counts against the memory limit, so a smaller pod gets none.
const MIN_MEMORY_FOR_PREPULL: Quantity = Quantity::from_units(32 << 20);

/// The image of the waiter's init container.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Image {
    Waiter,
    Trainer,
}

/// Chooses the trainer's image if its pull can overlap a wait.
///
/// The master has no wait, nor has a pod whose master has started. At a barrier all pods wait, and
/// the barrier must not open while one of them can't pull its image.
pub fn choose_image(context: &Context<'_>) -> Image {
    let (trainer, settings) = (context.trainer.container, &context.job.settings);
    let has_wait =
        settings.barrier() || !(context.role.is_master() || context.master_snapshot.has_started);
    let has_enough_memory = [&trainer.resources, &context.pod.spec.resources]
        .into_iter()
        .filter_map(|resources| resources.get_limit("memory"))
        .all(|limit| limit >= MIN_MEMORY_FOR_PREPULL);
    if settings.prepull() && has_wait && has_enough_memory && !trainer.image.is_empty() {
        Image::Trainer
    } else {
        Image::Waiter
    }
}

pub fn build_waiter(
    context: &Context<'_>,
    image: Image,
    is_sidecar: bool,
    mut invocation: Invocation,
    resources: &Resources,
) -> Value {
    if image == Image::Trainer {
        // Keeps NVIDIA's runtime from giving every GPU to a container that requests none.
        invocation.override_variable("NVIDIA_VISIBLE_DEVICES", "void".into());
    }
    let mut container = build_container(context, NAME, invocation, resources);
    let binary_path = match image {
        Image::Waiter => format!("/{NAME}"),
        Image::Trainer => {
            use_trainer_image(&mut container, context.trainer.container);
            BINARY_PATH.to_owned()
        }
    };
    if let Some(uid) = mesh::find_exempt_uid(context.pod) {
        container["securityContext"]["runAsUser"] = uid.into();
    }
    if is_sidecar {
        container["restartPolicy"] = "Always".into();
        container["startupProbe"] = build_startup_probe(&binary_path);
    }
    container
}

/// Returns a container called `name` that runs `invocation` in the waiter's image.
pub fn build_container(
    context: &Context<'_>,
    name: &str,
    mut invocation: Invocation,
    resources: &Resources,
) -> Value {
    let (pod, config, trainer) = (context.pod, context.config, context.trainer.container);
    let volume_name = choose_volume_name(pod);
    let mut mounts = vec![build_mount(volume_name, MOUNT_PATH)];
    // The waiter needs no token. Unless this path is in use, Kubernetes would mount one, and then
    // call the webhook a second time.
    let mut trainer_mounts = trainer.volume_mounts.iter();
    if trainer_mounts.any(|mount| mount.mount_path == TOKEN_PATH) {
        mounts.push(build_read_only_mount(volume_name, TOKEN_PATH));
    }
    mounts.append(&mut invocation.mounts);
    // No fixed uid, which OpenShift would reject: the image has one.
    let security_context = SecurityContext {
        run_as_non_root: Some(pod.spec.security_context["runAsUser"] != 0),
        ..build_restricted_context(trainer)
    };
    let mut container = json!({
        "name": name,
        "image": config.image,
        "imagePullPolicy": config.image_pull_policy,
        "args": invocation.arguments,
        "volumeMounts": mounts,
        "securityContext": security_context,
    });
    add_variables(&mut container, invocation);
    if !resources.is_empty() {
        container["resources"] = json!(resources);
    }
    container
}

/// Returns what PodSecurity's `restricted` level requires, apart from the user.
///
/// The seccomp profile is that of `trainer`, or else inherited from the pod, so any policy that
/// admits the trainer admits it. OpenShift's `anyuid` allows no profile at all.
fn build_restricted_context(trainer: &Container) -> SecurityContext {
    let seccomp_profile = &trainer.security_context["seccompProfile"];
    SecurityContext {
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities {
            add: None,
            drop: Some(vec!["ALL".into()]),
        }),
        seccomp_profile: SeccompProfile::deserialize(seccomp_profile).ok(),
        ..SecurityContext::default()
    }
}

/// Makes the waiter's `container` run in the image of `trainer`, and as its user.
fn use_trainer_image(container: &mut Value, trainer: &Container) {
    let trainer_context = SecurityContext::deserialize(&trainer.security_context);
    let trainer_context = trainer_context.unwrap_or_default();
    container["securityContext"] = json!(SecurityContext {
        run_as_user: trainer_context.run_as_user,
        run_as_group: trainer_context.run_as_group,
        run_as_non_root: trainer_context.run_as_non_root,
        se_linux_options: trainer_context.se_linux_options,
        ..build_restricted_context(trainer)
    });
    let fields = json!({
        "image": trainer.image,
        // In a merge patch, null removes the field.
        "imagePullPolicy": trainer.image_pull_policy,
        "command": [BINARY_PATH],
        // Without capabilities, even root may be unable to enter the image's working directory.
        "workingDir": "/",
    });
    json_patch::merge(container, &fields);
}

/// Returns the init containers of `template`, with the trainer's variables that they may refer to.
/// An error is a reason to skip the pod.
pub fn render_template(context: &Context<'_>, template: &Template) -> Result<Vec<Value>, String> {
    // A template's loop can't detect that it runs in the master, which would wait for itself.
    if context.role.is_master() {
        return Ok(Vec::new());
    }
    let host = context.master_name.format_host().ok_or(
        "the template needs the master's host; set the annotation wait-for-master.io/master",
    )?;
    let port = context.master_port.as_ref().map(ToString::to_string);
    let mut containers = template.render(&host, port.as_deref(), &context.config.image)?;
    for container in &mut containers {
        add_variables(container, Invocation::from_trainer_env(context, Vec::new()));
    }
    Ok(containers)
}

/// Puts the variables of `invocation` before any that `container` has, which can then refer to them.
fn add_variables(container: &mut Value, invocation: Invocation) {
    if !invocation.env.is_empty() {
        let existing = container["env"].as_array().cloned().unwrap_or_default();
        let added = invocation.env.iter().map(|variable| json!(variable));
        container["env"] = added.chain(existing).collect();
    }
    if !invocation.env_from.is_empty() && container.get("envFrom").is_none() {
        container["envFrom"] = invocation.env_from.into();
    }
}

/// Adds the configured `imagePullSecrets` that the pod lacks, for the pull of the waiter's image.
pub fn add_pull_secrets(context: &Context<'_>, patch: &mut PatchBuilder<'_>) {
    let existing = &context.pod.spec.image_pull_secrets;
    for name in &context.config.image_pull_secrets {
        if existing.iter().all(|secret| secret.name != *name) {
            patch.append("/spec/imagePullSecrets", existing, &[json!({"name": name})]);
        }
    }
}
