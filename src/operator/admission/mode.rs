//! Decides how the waiter runs in a pod, from its settings and from what the pod allows.
//!
//! A setting that the pod can't have is dropped with a warning, and the pod is still injected.

use serde_json::Value;

use super::barrier::Barrier;
use super::context::Context;
use super::env_file::render_static_file;
use super::init_container::{Image, choose_image, render_template};
use super::resources::find_limit_exceeded_by_sidecar;
use super::restarts::Restarts;
use super::wrap::check_wrappable;
use crate::operator::api::warning::{Warning, WarningCode};
use crate::operator::k8s::names::{INSTALLER, NAME};
use crate::operator::k8s::pod::Resources;

#[derive(Debug, PartialEq)]
pub enum Mode {
    /// These init containers, from an admin's template, replace the waiter.
    Template(Vec<Value>),
    /// The pod is a master that has nothing to wait for, and gets only this env file.
    StaticEnvFile(String),
    /// In the trainer's container, before its command.
    Wrapped,
    Init(Image),
    Sidecar(Image),
}

impl Mode {
    /// Whether the waiter runs in the trainer's image, which lacks its binary.
    pub fn uses_trainer_image(&self) -> bool {
        matches!(
            self,
            Self::Wrapped | Self::Init(Image::Trainer) | Self::Sidecar(Image::Trainer)
        )
    }

    /// Returns the names of the init containers that this mode may add, in order.
    pub fn list_container_names(&self) -> Vec<&str> {
        match self {
            Self::Template(containers) => containers
                .iter()
                .filter_map(|container| container["name"].as_str())
                .collect(),
            Self::StaticEnvFile(_) => Vec::new(),
            Self::Wrapped => vec![INSTALLER],
            Self::Init(Image::Trainer) | Self::Sidecar(Image::Trainer) => vec![INSTALLER, NAME],
            Self::Init(Image::Waiter) | Self::Sidecar(Image::Waiter) => vec![NAME],
        }
    }
}

/// The mode and the optional features that a pod gets.
pub struct Features {
    pub mode: Mode,
    pub barrier: Option<Barrier>,
    pub restarts: Option<Restarts>,
    /// One for each setting that was dropped, and for an ambiguous trainer.
    pub warnings: Vec<Warning>,
}

impl Features {
    /// `resources` are those of the waiter's container. An error is a reason to skip the pod.
    pub fn decide(context: &Context<'_>, resources: &Resources) -> Result<Self, String> {
        let (settings, is_master) = (&context.job.settings, context.role.is_master());
        let mut warnings = Vec::new();
        let mut is_sidecar = settings.sidecar();
        if is_sidecar && let Some(limit) = find_limit_exceeded_by_sidecar(context, resources) {
            warnings.push(WarningCode::NoSidecar.with_message(format!(
                "the waiter is an init container, as a sidecar would exceed {limit}"
            )));
            is_sidecar = false;
        }

        // Each is `Ok(None)` if its setting is off, and `Err` if the pod can't have it.
        let wrap = settings
            .wrap()
            .then(|| check_wrappable(context))
            .transpose();
        let barrier = settings
            .barrier()
            .then(|| Barrier::decide(context))
            .transpose();
        let restarts = settings.max_restarts().map(|max_restarts| {
            barrier.as_ref().map_err(|reason| *reason)?;
            wrap?;
            Restarts::decide(context, max_restarts)
        });
        let restarts = restarts.transpose();
        if let Err(reason) = restarts {
            let message = format!("no restarts in place: {reason}");
            warnings.push(WarningCode::NoRestartsInPlace.with_message(message));
        } else {
            if let Err(reason) = barrier {
                warnings.push(WarningCode::NoBarrier.with_message(format!("no barrier: {reason}")));
            }
            if let (Err(reason), false) = (wrap, is_master) {
                let message = format!("not wrapped: {reason}");
                warnings.push(WarningCode::NotWrapped.with_message(message));
            }
        }
        let (barrier, restarts) = (barrier.unwrap_or(None), restarts.unwrap_or(None));

        let mode = if let Some(template) = &context.config.template {
            Mode::Template(render_template(context, template)?)
        // The master has no other wait, so it is wrapped only for the barrier.
        } else if wrap == Ok(Some(())) && (!is_master || barrier.is_some()) {
            warnings.extend(context.trainer.check_ambiguity());
            Mode::Wrapped
        } else if is_sidecar {
            Mode::Sidecar(choose_image(context))
        } else if barrier.is_none()
            && let Some(content) = render_static_file(context)
        {
            Mode::StaticEnvFile(content)
        } else {
            Mode::Init(choose_image(context))
        };
        Ok(Self {
            mode,
            barrier,
            restarts,
            warnings,
        })
    }
}
