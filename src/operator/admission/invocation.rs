//! Builds the arguments, variables and mounts of the waiter's process.
//!
//! An init container inherits nothing from the trainer, so the variables that the waiter needs are
//! copied from it. The modules of optional features add their own flags.

use std::fmt::Display;

use serde_json::{Value, json};

use super::context::Context;
use super::variables::AddedVariables;
use crate::common::args::{OVERRIDE_PREFIX, get_variable_name};
use crate::common::framework::{COMMON_VARIABLES, VariableKind};
use crate::common::topology::{RANK_VARIABLES, SIZE_VARIABLES};
use crate::operator::k8s::env::EnvVar;
use crate::operator::k8s::names::MOUNT_PATH;
use crate::operator::workloads::variables::{MasterAddress, Operand};

/// Where the waiter's binary is in a container that runs the trainer's image.
pub const BINARY_DIRECTORY: &str = "/run/rendezvous/.bin";
pub const BINARY_PATH: &str = "/run/rendezvous/.bin/wait-for-master";
/// How long one `--check` of a startup probe blocks. The next starts a second after it ends.
const CHECK_TIMEOUT_SECONDS: u32 = 55;

#[derive(Default)]
pub struct Invocation {
    pub arguments: Vec<String>,
    pub env: Vec<EnvVar>,
    pub env_from: Vec<Value>,
    /// The `volumeMounts` that it needs besides that of the env file.
    pub mounts: Vec<Value>,
    /// The waiter runs in the trainer's container, so the two have the same variables.
    is_wrapped: bool,
}

impl Invocation {
    /// Returns the flags and variables that every injected waiter has.
    pub fn new(context: &Context<'_>, is_wrapped: bool, probes_port: bool) -> Self {
        let mut invocation = Self::from_trainer_env(context, list_number_variables(context));
        invocation.is_wrapped = is_wrapped;
        // A wrapped waiter must not give its trainer the variables that were withheld from it.
        if !is_wrapped {
            let added = AddedVariables::from_framework(context, context.trainer.container);
            invocation.env.splice(0..0, added.prepended);
            invocation.env.extend(added.appended);
        }
        invocation.add_target(context);
        invocation.add_flag("role", context.role.role);
        invocation.add_flag("lenient", true);
        invocation.add_flag("probe", probes_port);
        let timeout = context.job.settings.timeout();
        invocation.add_flag("timeout", humantime::format_duration(timeout));
        invocation.add_flag("framework", context.topology.framework);
        invocation.arguments.push(format_env_file_flag());
        invocation
    }

    /// Copies the trainer's variables `names`, those that hold the master's address and port, and
    /// all that these refer to.
    pub fn from_trainer_env(context: &Context<'_>, mut names: Vec<&'static str>) -> Self {
        if let MasterAddress::Host(Operand::Variable(name))
        | MasterAddress::EndpointVariable(name) = context.master_name.address
        {
            names.push(name);
        }
        if let Some(Operand::Variable(name)) = context.master_port {
            names.push(name);
        }
        let trainer = context.trainer.container;
        let (env, needs_env_from) = trainer.env.copy_with_dependencies(&names);
        let mut invocation = Self {
            env,
            ..Self::default()
        };
        if needs_env_from {
            invocation.env_from.clone_from(&trainer.env_from);
        }
        invocation
    }

    /// Adds `--name=value`.
    pub fn add_flag(&mut self, name: &str, value: impl Display) {
        self.arguments.push(format!("--{name}={value}"));
    }

    /// Sets the option `name` to a field of the pod, through its variable and the downward API.
    pub fn add_field_option(&mut self, name: &str, field_path: &str) {
        let variable = EnvVar::from_field(&get_variable_name(name), field_path);
        self.env.push(variable);
    }

    /// Sets a variable for the waiter alone, even if the trainer has one of that name.
    pub fn override_variable(&mut self, name: &str, value: String) {
        self.env.retain(|variable| variable.name != name);
        let prefix = if self.is_wrapped { OVERRIDE_PREFIX } else { "" };
        let variable = EnvVar::from_value(&format!("{prefix}{name}"), value);
        self.env.push(variable);
    }

    /// Adds `--rank` and `--world-size`, unless the trainer's own variables give them.
    pub fn add_rank_and_size(&mut self, context: &Context<'_>, has_barrier: bool) {
        let topology = &context.topology;
        let has_size_variable = self.has_any_variable(&SIZE_VARIABLES);
        if let Some(rank) = &topology.rank
            && !self.has_any_variable(&RANK_VARIABLES)
        {
            self.add_flag("rank", rank);
        }
        if let Some(size) = &topology.size
            && !has_size_variable
        {
            self.add_flag("world-size", size);
        }
        // The trainer's `WORLD_SIZE` may count processes, and a pod has only one waiter.
        if let Some(Operand::Known(pod_count)) = topology.size
            && (has_barrier || topology.framework.is_pytorch())
            && has_size_variable
            && !self.has_any_variable(&["PET_NNODES"])
        {
            self.override_variable("PET_NNODES", pod_count.to_string());
        }
    }

    fn add_target(&mut self, context: &Context<'_>) {
        let MasterAddress::Host(host @ Operand::Variable(_)) = &context.master_name.address else {
            self.arguments.extend(context.format_target());
            return;
        };
        // A host that only the kubelet knows may be an IPv6 address, which can't take a `:port`.
        let port = context.master_port.as_ref().map(ToString::to_string);
        for (name, value) in [
            ("MASTER_ADDR", Some(host.to_string())),
            ("MASTER_PORT", port),
        ] {
            if let Some(value) = value.filter(|value| *value != format!("$({name})")) {
                self.override_variable(name, value);
            }
        }
    }

    fn has_any_variable(&self, names: &[&str]) -> bool {
        let mut variables = self.env.iter();
        variables.any(|variable| names.contains(&variable.name.as_str()))
    }
}

pub fn format_env_file_flag() -> String {
    format!("--env-file={MOUNT_PATH}/env")
}

/// Returns a probe that runs the waiter at `binary_path`, and succeeds once the env file exists.
pub fn build_startup_probe(binary_path: &str) -> Value {
    let timeout_flag = format!("--timeout={CHECK_TIMEOUT_SECONDS}s");
    json!({
        "exec": {"command": [binary_path, "--check", format_env_file_flag(), timeout_flag]},
        "timeoutSeconds": CHECK_TIMEOUT_SECONDS + 5,
        "periodSeconds": 1,
        // The probe must never end the wait: the waiter's own timeout does, with a reason.
        "failureThreshold": 1_000_000,
    })
}

/// Returns the rank and size variables for which the env file must have the trainer's values.
fn list_number_variables(context: &Context<'_>) -> Vec<&'static str> {
    let topology = &context.topology;
    COMMON_VARIABLES
        .iter()
        .chain(topology.framework.variables())
        .filter(|(_, kind)| matches!(kind, VariableKind::Rank | VariableKind::Size))
        .map(|(name, _)| *name)
        .chain(RANK_VARIABLES)
        .chain(SIZE_VARIABLES)
        .filter(|name| !topology.invalid_variables.contains(name))
        .collect()
}
