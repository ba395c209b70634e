//! The setting `wrap`: runs the waiter in the trainer's container, before its command, so that no
//! init container has to wait.
//!
//! Writes the trainer's `command`, `env`, `volumeMounts` and `startupProbe`.

use super::context::Context;
use super::env_file::list_blocking_mounts;
use super::invocation::{BINARY_PATH, Invocation, build_startup_probe};
use super::plan::{PatchBuilder, build_container_path};
use crate::common::args::VARIABLE_PREFIX;
use crate::operator::k8s::names::NAME;
use crate::operator::k8s::pod::Container;
use crate::operator::workloads::variables::find_master_in_env;

const DEFAULT_TERMINATION_LOG: &str = "/dev/termination-log";

/// Fails with the reason if the trainer can't be wrapped.
pub fn check_wrappable(context: &Context<'_>) -> Result<(), &'static str> {
    let (pod, trainer) = (context.pod, context.trainer.container);
    let is_trainer = |index| index == context.trainer.index;
    let has_master = |app| matches!(find_master_in_env(app, &[]), Ok(Some(_)));
    let mut apps = pod.app_containers();
    Err(if context.config.template.is_some() {
        "the operator injects a template"
    } else if context.job.settings.sidecar() {
        "it is a sidecar"
    } else if trainer.command.is_empty() {
        "the container has no command, and its image can't be read; \
         copy the image's ENTRYPOINT into command, and its CMD too if there are no args"
    } else if trainer.liveness_probe.is_some() || trainer.startup_probe.is_some() {
        "a liveness or startup probe would kill the container while it waits; \
         remove the probe, or make it a readinessProbe"
    } else if trainer.lifecycle.post_start.is_some() {
        "the postStart hook would run before the wait has ended; move its work into command"
    } else if runs_own_waiter(trainer) {
        "the container uses a waiter of its own"
    } else if list_blocking_mounts(pod)
        .any(|(index, _, mount)| is_trainer(index) && mount.is_some())
    {
        "the container can't mount our volume"
    } else if apps.any(|(index, app)| !is_trainer(index) && has_master(app)) {
        "another container has the master's address too, and would not wait"
    } else {
        return Ok(());
    })
}

fn runs_own_waiter(trainer: &Container) -> bool {
    let mut variables = trainer.env.iter();
    variables.any(|variable| variable.name.starts_with(VARIABLE_PREFIX))
        || trainer.command[0].ends_with(NAME)
}

/// Call it after the trainer has been given its framework's variables and the env file's mount.
pub fn wrap_trainer(
    context: &Context<'_>,
    mut invocation: Invocation,
    patch: &mut PatchBuilder<'_>,
) {
    let trainer = context.trainer.container;
    let build_path = |field| build_container_path(context.trainer.index, field);

    let termination_log = trainer.termination_message_path.as_str();
    if !["", DEFAULT_TERMINATION_LOG].contains(&termination_log) {
        invocation.add_flag("termination-log", termination_log);
    }
    let prefix = [
        vec![BINARY_PATH.into()],
        invocation.arguments,
        vec!["--".into()],
    ]
    .concat();
    patch.insert(&build_path("command"), &trainer.command, 0, &prefix);

    // The variables that were copied from the trainer are already there.
    let mut env = invocation.env;
    env.retain(|variable| trainer.env.get_last(&variable.name).is_none());
    patch.append(&build_path("env"), &trainer.env, &env);
    patch.append(
        &build_path("volumeMounts"),
        &trainer.volume_mounts,
        &invocation.mounts,
    );

    // Without this probe, the pod would be Ready while it waits.
    patch.set(
        &build_path("startupProbe"),
        build_startup_probe(BINARY_PATH),
    );
}
