//! Injects the waiter into a pod, by combining the decisions and mutations of the feature modules.
//!
//! Reads a [`Context`]. Writes the patch, and returns the `InjectionRecord` that tells the
//! controllers what the pod got.

use serde_json::Value;

use super::context::Context;
use super::init_container::{add_pull_secrets, build_waiter};
use super::installer::{self, BinarySource};
use super::invocation::Invocation;
use super::mode::{Features, Mode};
use super::plan::{PatchBuilder, build_skipped_record};
use super::resources::{changes_qos_class, choose_resources};
use super::variables::AppMutations;
use super::{env_file, master_status, mesh, wrap};
use crate::common::args;
use crate::operator::api::record::{InjectionRecord, MasterStatusWatch};
use crate::operator::api::waiter_settings::Until;
use crate::operator::api::warning::{Warning, WarningCode};
use crate::operator::k8s::pod::{Container, Resources};
use crate::operator::workloads::wait_loops::{WaitLoop, recognize_wait_loop};

/// The Job controller sets it only if the Job has `backoffLimitPerIndex`.
const INDEX_FAILURE_COUNT: &str = "batch.kubernetes.io/job-index-failure-count";

pub fn inject_waiter(context: &Context<'_>, patch: &mut PatchBuilder<'_>) -> InjectionRecord {
    match Injection::decide(context) {
        Ok(injection) => {
            let app_mutations = AppMutations::decide(context);
            app_mutations.apply(patch);
            injection.apply(patch);
            injection.build_record(injection.list_warnings(&app_mutations))
        }
        Err(reason) => {
            if context.job.workload.needs_variables {
                AppMutations::decide(context).apply(patch);
            }
            build_skipped_record(&reason)
        }
    }
}

/// A pod's init containers, divided into the wait loops that the waiter replaces and the rest.
#[derive(Default)]
struct InitContainers<'a> {
    wait_loop_indexes: Vec<usize>,
    /// A loop waits for the master's port, so the waiter must too.
    has_port_loop: bool,
    kept: Vec<&'a Container>,
}

impl<'a> InitContainers<'a> {
    fn from_context(context: &Context<'a>) -> Self {
        let (pod, mut result) = (context.pod, Self::default());
        for (index, container) in pod.spec.init_containers.iter().enumerate() {
            match recognize_wait_loop(pod, container, &context.config.image) {
                None => result.kept.push(container),
                Some(wait_loop) => {
                    result.wait_loop_indexes.push(index);
                    result.has_port_loop |= wait_loop == WaitLoop::ForPort;
                }
            }
        }
        result
    }

    fn replace_wait_loops(&self, our_containers: &[Value], patch: &mut PatchBuilder<'_>) {
        // In descending order, so that a removal does not shift the remaining indexes.
        for index in self.wait_loop_indexes.iter().rev() {
            patch.remove(&format!("/spec/initContainers/{index}"));
        }
        let index = mesh::find_insertion_index(&self.kept);
        patch.insert("/spec/initContainers", &self.kept, index, our_containers);
    }
}

struct Injection<'a> {
    context: &'a Context<'a>,
    init_containers: InitContainers<'a>,
    /// For each container that we add.
    resources: Resources,
    features: Features,
    /// `None` if no waiter runs in the trainer's image.
    binary_source: Option<BinarySource>,
    /// `None` if no waiter reads the master's status.
    initial_status: Option<String>,
}

impl<'a> Injection<'a> {
    /// An error is a reason to skip the pod.
    fn decide(context: &'a Context<'a>) -> Result<Self, String> {
        let pod = context.pod;
        let node_os = pod.spec.node_selector.get("kubernetes.io/os");
        if pod.spec.os.name == "windows" || node_os.is_some_and(|os| os == "windows") {
            return Err("the waiter runs only on Linux".into());
        }
        let init_containers = InitContainers::from_context(context);
        let kept = &init_containers.kept;
        let resources = choose_resources(context, kept);
        let features = Features::decide(context, &resources)?;
        let mode = &features.mode;

        let our_names = mode.list_container_names();
        for Container { name, .. } in kept.iter().copied().chain(&pod.spec.containers) {
            if our_names.contains(&name.as_str()) {
                return Err(format!("the pod already has a container named {name}"));
            }
        }
        env_file::check_conflicts(pod)?;

        let binary_source = mode.uses_trainer_image().then(|| {
            let needs_init_container = *mode == Mode::Wrapped && changes_qos_class(pod, kept);
            installer::choose_binary_source(context, needs_init_container)
        });
        let (has_barrier, has_restarts) = (features.barrier.is_some(), features.restarts.is_some());
        let initial_status = match mode {
            Mode::Template(_) | Mode::StaticEnvFile(_) => None,
            _ => master_status::build_initial_status(context, has_barrier, has_restarts),
        };
        Ok(Self {
            context,
            init_containers,
            resources,
            features,
            binary_source,
            initial_status,
        })
    }

    fn is_wrapped(&self) -> bool {
        self.features.mode == Mode::Wrapped
    }

    fn apply(&self, patch: &mut PatchBuilder<'_>) {
        let (context, mode, resources) = (self.context, &self.features.mode, &self.resources);
        if let Mode::StaticEnvFile(content) = mode {
            env_file::add_static_file(context.pod, content, patch);
        } else {
            let writer_index = self.is_wrapped().then_some(context.trainer.index);
            env_file::add_empty_dir(context.pod, writer_index, patch);
            add_pull_secrets(context, patch);
        }
        if let Some(status) = &self.initial_status {
            master_status::add_volume(context.pod, status, patch);
        }
        let mut containers = Vec::new();
        match self.binary_source {
            Some(BinarySource::Installer) => {
                containers.push(installer::build_installer(context, resources));
            }
            Some(BinarySource::ImageVolume) => installer::add_image_volume(context, patch),
            None => {}
        }
        match mode {
            Mode::Template(rendered) => containers.extend_from_slice(rendered),
            Mode::StaticEnvFile(_) => {}
            Mode::Wrapped => {
                wrap::wrap_trainer(context, self.build_invocation(), patch);
                if let Some(restarts) = &self.features.restarts {
                    restarts.add_probe(context.trainer.index, patch);
                }
            }
            Mode::Init(image) | Mode::Sidecar(image) => {
                let is_sidecar = matches!(mode, Mode::Sidecar(_));
                let invocation = self.build_invocation();
                containers.push(build_waiter(
                    context, *image, is_sidecar, invocation, resources,
                ));
            }
        }
        self.init_containers.replace_wait_loops(&containers, patch);
        context.master_name.apply(context.pod, patch);
    }

    fn build_invocation(&self) -> Invocation {
        let (context, features) = (self.context, &self.features);
        let probes_port = (context.job.settings.probe() || self.init_containers.has_port_loop)
            && context.has_master_port();
        let mut invocation = Invocation::new(context, self.is_wrapped(), probes_port);
        invocation.add_rank_and_size(context, features.barrier.is_some());
        if let Some(barrier) = &features.barrier {
            barrier.add_flags(&mut invocation);
        }
        let awaits_own_name = master_status::awaits_own_name(context);
        if awaits_own_name {
            invocation.add_flag("await-own-name", true);
        }
        // With a barrier, a hostfile that lacks the pod's address is from an earlier sandbox.
        if awaits_own_name || features.barrier.is_some() {
            invocation.add_field_option("own-address", "status.podIPs");
        }
        let mode = match features.mode {
            Mode::Sidecar(_) => {
                invocation.arguments.push("--watch".into());
                args::Mode::Sidecar
            }
            Mode::Wrapped => {
                invocation.add_flag("export", false);
                args::Mode::Wrapped
            }
            _ => args::Mode::Init,
        };
        invocation.add_flag("mode", mode);
        if self.binary_source == Some(BinarySource::ImageVolume) {
            invocation.mounts.push(installer::build_image_mount());
        }
        if self.initial_status.is_some() {
            let (mount, path) = master_status::build_mount();
            invocation.mounts.push(mount);
            invocation.add_flag("master-file", path);
        }
        let extra_args = &context.config.extra_args;
        invocation.arguments.extend_from_slice(extra_args);
        // After `extra_args`, as the last of two equal flags takes effect.
        if let Some(restarts) = &features.restarts {
            restarts.add_flags(&mut invocation);
        }
        invocation
    }

    fn list_warnings(&self, app_mutations: &AppMutations<'_>) -> Vec<Warning> {
        let context = self.context;
        let mut warnings = Vec::from_iter(env_file::check_mounts(context.pod));
        warnings.extend(app_mutations.check_trainer());
        if context.job.settings.probe()
            && !context.has_master_port()
            && context.config.template.is_none()
        {
            let message = "not probing: set the annotation wait-for-master.io/port";
            warnings.push(WarningCode::NotProbing.with_message(message));
        }
        warnings.extend(context.master_name.check_dns_policy(context.pod));
        warnings.extend_from_slice(&self.features.warnings);
        warnings.extend(app_mutations.check_shadowed_variables());
        warnings
    }

    fn build_record(&self, warnings: Vec<Warning>) -> InjectionRecord {
        let (context, mode) = (self.context, &self.features.mode);
        let (pod, job, master_name) = (context.pod, context.job, &context.master_name);
        let has_barrier = self.features.barrier.is_some();
        let restarts = self.features.restarts.as_ref();
        let trainer_name = &context.trainer.container.name;
        InjectionRecord {
            master: master_name.group_host.as_ref().map(ToString::to_string),
            master_service: master_name.get_master_service().map(ToString::to_string),
            is_master: context.role.is_master(),
            master_is_sibling: master_name.is_sibling,
            may_be_master: context.role.may_be_master,
            awaits_start: job.settings.until() == Until::Started
                && (self.is_wrapped() || !mesh::waits_before_user_init_containers(pod)),
            awaits_workers: context.role.is_master() && master_name.awaits_workers,
            has_independent_index: pod.has_annotation_or_label(INDEX_FAILURE_COUNT),
            trainer: (pod.spec.containers.len() > 1).then(|| trainer_name.clone()),
            has_rank: context.topology.rank.is_some(),
            replicas: job.workload.replicas.filter(|_| has_barrier),
            waiter: match mode {
                Mode::Wrapped => Some(trainer_name.clone()),
                _ => mode.list_container_names().pop().map(str::to_owned),
            },
            wrapped: self.is_wrapped(),
            barrier: job.settings.barrier().then_some(has_barrier),
            restarts_in_place: restarts.is_some(),
            has_group_readiness_probe: restarts
                .is_some_and(|restarts| restarts.uses_readiness_probe),
            rank: restarts.and_then(|restarts| restarts.rank),
            stop_timeout_seconds: restarts
                .map(|restarts| restarts.stop_timeout.as_secs_f64().ceil() as u64),
            namespace: Some(pod.namespace().to_owned()),
            master_status_watch: self.initial_status.as_ref().map(|_| match mode {
                Mode::Sidecar(_) => MasterStatusWatch::Always,
                _ => MasterStatusWatch::UntilJoined,
            }),
            warnings,
            ..InjectionRecord::default()
        }
    }
}
