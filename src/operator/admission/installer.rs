//! Provides the waiter's binary to a container that runs the trainer's image.
//!
//! By default, the installer, an init container, copies the binary into the env file's volume. With
//! the ConfigMap key `imageVolume`, the waiter's image is mounted instead, which saves the kubelet's
//! pause after that init container. The binary has the same path either way.

use serde_json::{Value, json};

use super::context::Context;
use super::env_file::{build_read_only_mount, has_volume};
use super::init_container::build_container;
use super::invocation::{BINARY_DIRECTORY, Invocation};
use super::plan::PatchBuilder;
use crate::operator::k8s::names::{IMAGE_VOLUME, INSTALLER};
use crate::operator::k8s::pod::Resources;

/// Prefixes of the runtime classes that run an ordinary container. Any other may be a sandbox, such
/// as gVisor or Kata, which may not support image volumes.
const UNSANDBOXED_RUNTIMES: [&str; 3] = ["nvidia", "runc", "crun"];

#[derive(Clone, Copy, PartialEq)]
pub enum BinarySource {
    Installer,
    ImageVolume,
}

/// `needs_init_container` says that the pod's QoS class would change if we added none.
pub fn choose_binary_source(context: &Context<'_>, needs_init_container: bool) -> BinarySource {
    let runtime = &context.pod.spec.runtime_class_name;
    let mut prefixes = UNSANDBOXED_RUNTIMES.iter();
    if context.config.image_volume
        && (runtime.is_empty() || prefixes.any(|prefix| runtime.starts_with(prefix)))
        && !has_volume(context.pod, IMAGE_VOLUME)
        && !needs_init_container
    {
        BinarySource::ImageVolume
    } else {
        BinarySource::Installer
    }
}

pub fn build_installer(context: &Context<'_>, resources: &Resources) -> Value {
    let mut invocation = Invocation::default();
    invocation.add_flag("install", BINARY_DIRECTORY);
    build_container(context, INSTALLER, invocation, resources)
}

pub fn add_image_volume(context: &Context<'_>, patch: &mut PatchBuilder<'_>) {
    let config = context.config;
    let source = json!({"reference": config.image, "pullPolicy": config.image_pull_policy});
    let volume = json!({"name": IMAGE_VOLUME, "image": source});
    patch.append("/spec/volumes", &context.pod.spec.volumes, &[volume]);
}

/// The image has the binary in its root directory.
pub fn build_image_mount() -> Value {
    build_read_only_mount(IMAGE_VOLUME, BINARY_DIRECTORY)
}
