//! Gives each app container its framework's variables, and its launcher's flags.
//!
//! Reads the container's `env`, `envFrom` and command. Writes its `env`, and for accelerate its
//! `command` or `args`. A variable that the container already has is never replaced.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use super::context::Context;
use super::plan::{PatchBuilder, build_container_path};
use super::port::reserve_host_port;
use super::trainer::{count_gpus, resolve_env};
use super::user_topology::UserTopology;
use crate::common::args::Role;
use crate::common::framework::{COMMON_VARIABLES, Framework, VariableKind};
use crate::common::launcher::{self, Adjustments};
use crate::operator::api::warning::{Warning, WarningCode};
use crate::operator::k8s::env::{EnvVar, find_references};
use crate::operator::k8s::names::PREFIX;
use crate::operator::k8s::pod::Container;
use crate::operator::workloads::variables::{MasterAddress, Operand};

/// The address that a torchrun agent advertises to a c10d rendezvous.
const LOCAL_ADDRESS: &str = "PET_LOCAL_ADDR";

/// The variables that we add to a container's `env`.
#[derive(Default)]
pub struct AddedVariables {
    /// They precede the container's variables, which can then refer to them.
    pub prepended: Vec<EnvVar>,
    /// They refer to the container's variables, so they must follow them.
    pub appended: Vec<EnvVar>,
}

impl AddedVariables {
    /// Returns the framework's fixed variables that `container` lacks and can expand.
    pub fn from_framework(context: &Context<'_>, container: &Container) -> Self {
        let (framework, env) = (context.topology.framework, &container.env);
        let mut added = Self::default();
        if framework == Framework::None {
            return added;
        }
        let common = COMMON_VARIABLES
            .iter()
            .filter(|(_, kind)| *kind != VariableKind::Endpoint);
        for &(name, kind) in common.chain(framework.variables()) {
            if env.get_last(name).is_none()
                && let Some(value) = format_value(context, kind)
                && find_references(&value).all(|other| env.get_defined(other).is_some())
            {
                added.push(name, value);
            }
        }
        added
    }

    fn push(&mut self, name: &str, value: String) {
        let has_reference = find_references(&value).next().is_some();
        let list = if has_reference {
            &mut self.appended
        } else {
            &mut self.prepended
        };
        list.push(EnvVar::from_value(name, value));
    }

    fn iter(&self) -> impl Iterator<Item = &EnvVar> {
        self.prepended.iter().chain(&self.appended)
    }

    fn get_value(&self, name: &str) -> Option<String> {
        let variable = self.iter().find(|variable| variable.name == name)?;
        Some(variable.value.clone())
    }
}

/// Returns the value of the variables of this `kind`, which may be a `$(NAME)` reference.
fn format_value(context: &Context<'_>, kind: VariableKind) -> Option<String> {
    let is_endpoint = matches!(
        context.master_name.address,
        MasterAddress::EndpointVariable(_)
    );
    match kind {
        VariableKind::Ip => None,
        VariableKind::Host => context.master_name.format_host(),
        VariableKind::Port if is_endpoint => None,
        VariableKind::Port => context.master_port.as_ref().map(ToString::to_string),
        VariableKind::Endpoint => context.format_target(),
        VariableKind::Rank => context.topology.rank.as_ref().map(ToString::to_string),
        VariableKind::Size => context.topology.size.as_ref().map(ToString::to_string),
    }
}

/// The changes to all app containers of a pod.
pub struct AppMutations<'a> {
    context: &'a Context<'a>,
    user_topology: UserTopology,
    containers: Vec<ContainerMutation<'a>>,
}

struct ContainerMutation<'a> {
    container: &'a Container,
    /// In `spec.containers`.
    index: usize,
    variables: AddedVariables,
    /// `command` followed by `args`, if they must change.
    argv: Option<Vec<String>>,
    launcher_warning: Option<String>,
}

impl<'a> AppMutations<'a> {
    pub fn decide(context: &'a Context<'a>) -> Self {
        let user_topology = UserTopology::find(context);
        let apps = context.pod.app_containers();
        let containers = apps
            .map(|(index, app)| build_container_mutation(context, &user_topology, index, app))
            .collect();
        Self {
            context,
            user_topology,
            containers,
        }
    }

    /// Also makes the two changes that our variables require: the master's `hostPort`, and a
    /// hostname that the kubelet accepts.
    pub fn apply(&self, patch: &mut PatchBuilder<'_>) {
        for mutation in &self.containers {
            mutation.apply(patch);
        }
        let context = self.context;
        if let Some(Operand::Known(port)) = context.master_port
            && context.role.is_master()
            && !self.user_topology.is_present
        {
            reserve_host_port(
                context.pod,
                &context.trainer,
                &context.topology,
                port,
                patch,
            );
        }
        context.master_name.keep_short_hostname(context.pod, patch);
    }

    /// Returns the warnings about variables that the trainer lacks, and about its launcher.
    pub fn check_trainer(&self) -> Vec<Warning> {
        let mut mutations = self.containers.iter();
        let trainer = mutations.find(|mutation| mutation.index == self.context.trainer.index);
        let trainer = trainer.expect("the trainer is an app container");
        let mut warnings = Vec::new();
        if !self.user_topology.is_present {
            warnings.extend(self.context.topology.check_rank_and_size());
        }
        let mut prepended = trainer.variables.prepended.iter();
        if let Some(message) = &trainer.launcher_warning {
            warnings.push(WarningCode::LauncherMisconfigured.with_message(message));
        } else if self.user_topology.is_partial
            && !prepended.any(|variable| variable.name.starts_with("PET_"))
        {
            warnings.push(WarningCode::VariablesWithheld.with_message(format!(
                "the pod does not get our variables, as it has a master, rank or size of its own; \
                 if it needs them, set the annotation {PREFIX}framework to pytorch"
            )));
        }
        warnings
    }

    /// Returns a warning for each added variable that overrides one from a ConfigMap in `envFrom`.
    pub fn check_shadowed_variables(&self) -> BTreeSet<Warning> {
        let mut warnings = BTreeSet::new();
        for mutation in &self.containers {
            for EnvVar { name, .. } in mutation.variables.iter() {
                let sources = self.context.find_env_from_sources(mutation.container, name);
                warnings.extend(sources.map(|source| build_shadowing_warning(name, source)));
            }
        }
        warnings
    }
}

impl ContainerMutation<'_> {
    fn apply(&self, patch: &mut PatchBuilder<'_>) {
        let container = self.container;
        // Flags are inserted only after the launcher's name, so `command` can keep its length.
        if let Some(argv) = &self.argv {
            let (command, args) = argv.split_at(container.command.len());
            if command != container.command {
                patch.set(&build_container_path(self.index, "command"), command);
            }
            if args != container.args {
                patch.set(&build_container_path(self.index, "args"), args);
            }
        }
        let path = build_container_path(self.index, "env");
        patch.insert(&path, &container.env, 0, &self.variables.prepended);
        patch.append(&path, &container.env, &self.variables.appended);
    }
}

fn build_container_mutation<'a>(
    context: &Context<'_>,
    user_topology: &UserTopology,
    index: usize,
    container: &'a Container,
) -> ContainerMutation<'a> {
    let mut variables = AddedVariables::from_framework(context, container);
    // Another container's torchrun would join the group that the trainer has configured itself.
    let is_isolated = user_topology.is_present && index != context.trainer.index;
    let adjustments = if is_isolated {
        Adjustments::default()
    } else {
        compute_launcher_adjustments(context, user_topology, container, &variables)
    };

    let is_withheld = |name: &str| {
        let misleads_torchrun = is_isolated || adjustments.withheld.contains(&name);
        user_topology.withholds(name)
            || (misleads_torchrun && !user_topology.requires(name))
            || (context.is_imported(container, name) && !overrides_env_from(context))
    };
    for list in [&mut variables.prepended, &mut variables.appended] {
        list.retain(|variable| !is_withheld(&variable.name));
    }
    if adjustments.uses_c10d
        && container.env.get_defined(LOCAL_ADDRESS).is_none()
        && !context.is_imported(container, LOCAL_ADDRESS)
    {
        variables.prepended.extend(build_local_address(context));
    }
    for (name, value) in adjustments.variables {
        if !context.is_imported(container, name) && container.env.get_last(name).is_none() {
            variables.push(name, value);
        }
    }
    ContainerMutation {
        container,
        index,
        variables,
        argv: adjustments.command,
        launcher_warning: adjustments.warning,
    }
}

/// Whether a setting of the job makes our variables take precedence over those from `envFrom`.
fn overrides_env_from(context: &Context<'_>) -> bool {
    context.job.requests_variables || context.job.settings.port.is_some()
}

/// Applies the launchers' rules to `container`, assuming that it gets the variables in `added`.
fn compute_launcher_adjustments(
    context: &Context<'_>,
    user_topology: &UserTopology,
    container: &Container,
    added: &AddedVariables,
) -> Adjustments {
    let env = resolve_env(context.pod, context.job, container);
    // Returns the container's own value if it is known, and else a reference for the kubelet.
    let look_up_variable = |name: &str| {
        let definition = container.env.get_defined(name);
        if definition.is_some_and(|variable| variable.value_from.is_null())
            && let Some(value) = env.get(name)
        {
            return Some(value.to_owned());
        }
        let is_overridden = added.get_value(name).is_some() && overrides_env_from(context);
        let is_set =
            definition.is_some() || (context.is_imported(container, name) && !is_overridden);
        is_set.then(|| format!("$({name})"))
    };
    // Each launch in a script looks up the same few variables, and a lookup scans `envFrom`.
    let cache = RefCell::new(BTreeMap::new());
    let get_own_variable = |name: &str| {
        let mut cache = cache.borrow_mut();
        let entry = cache.entry(name.to_owned());
        entry.or_insert_with(|| look_up_variable(name)).clone()
    };
    let role = &context.role;
    launcher::compute_adjustments(&launcher::Trainer {
        framework: context.topology.framework,
        command: &container.to_argv(),
        get_own_variable: &get_own_variable,
        get_variable: &|name| get_own_variable(name).or_else(|| added.get_value(name)),
        pod_count: context.topology.pod_count,
        is_master: match role.role {
            Role::Master if role.is_sole_master => Some(true),
            Role::Worker if !role.may_be_master => Some(false),
            _ => None,
        },
        gpu_count: count_gpus(context.pod, container, context.claimed_gpu_count),
        shares_ports: context.pod.spec.host_network,
        has_own_topology: user_topology.is_present,
        has_only_our_address: user_topology.has_only_our_address,
    })
}

/// Returns [`LOCAL_ADDRESS`] if the other pods could not resolve this pod's hostname. It changes the
/// order of c10d's ranks, so no other pod gets it.
fn build_local_address(context: &Context<'_>) -> Option<EnvVar> {
    let (pod, master_name) = (context.pod, &context.master_name);
    let subdomain = master_name.added_subdomain.as_ref();
    let subdomain = subdomain.unwrap_or(&pod.spec.subdomain);
    let is_in_dns = !subdomain.is_empty() && master_name.get_master_service().is_none();
    if is_in_dns && pod.has_default_hostname() {
        return None;
    }
    // Prefer the pod's DNS name: c10d treats two agents with equal address and process id as one.
    Some(if is_in_dns && master_name.is_sibling {
        let name = format!("{}.{subdomain}.{}.svc", pod.hostname(), pod.namespace());
        EnvVar::from_value(LOCAL_ADDRESS, name)
    } else {
        EnvVar::from_field(LOCAL_ADDRESS, "status.podIP")
    })
}

fn build_shadowing_warning(variable: &str, config_map: &str) -> Warning {
    let remedy = match variable.rsplit('_').next() {
        Some("PORT") => format!("set the annotation {PREFIX}port"),
        Some("ADDR" | "ADDRESS" | "ENDPOINT") => format!("set the annotation {PREFIX}master"),
        _ => format!("set the annotation {PREFIX}framework to none"),
    };
    WarningCode::EnvFromShadowed.with_message(format!(
        "our {variable} hides the one that envFrom takes from the ConfigMap {config_map}; \
         {remedy}, or name the variable under env"
    ))
}
