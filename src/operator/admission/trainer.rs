//! Finds the trainer: the container of a pod that runs the training process.
//!
//! Reads the containers' variables, commands and resources, and the DRA claims that give the trainer
//! GPUs. The trainer's variables are resolved and its command is parsed here, for all later steps.

use serde_json::Value;

use super::job::Job;
use super::objects::ObjectSource;
use crate::common::launcher::LauncherArgs;
use crate::common::scalar::parse_index;
use crate::operator::api::warning::{Warning, WarningCode};
use crate::operator::k8s::env::ResolvedEnv;
use crate::operator::k8s::formats::is_domain;
use crate::operator::k8s::pod::{Container, Pod};
use crate::operator::k8s::resources::is_accelerator_class;
use crate::operator::workloads::variables::{EnvMaster, Operand, find_master_in_env};

const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
/// Each claim costs a request to the API server.
const MAX_CLAIMS: usize = 4;

pub struct Trainer<'a> {
    pub container: &'a Container,
    /// In `spec.containers`.
    pub index: usize,
    /// The values of its variables that are known at admission.
    pub env: ResolvedEnv<'a>,
    pub launcher_args: LauncherArgs<'a>,
    /// Nothing distinguishes it from another container, except that it comes first.
    is_ambiguous: bool,
}

impl<'a> Trainer<'a> {
    /// Returns the first container whose variables name a master, with that master, or else the
    /// likeliest trainer. An invalid address is an error, unless the setting `master` overrides it.
    pub fn find(pod: &'a Pod, job: &'a Job) -> Result<Option<(Self, Option<EnvMaster>)>, String> {
        let build = |(index, container): (usize, &'a Container), is_ambiguous| Self {
            container,
            index,
            env: resolve_env(pod, job, container),
            launcher_args: LauncherArgs::parse(container.iter_argv()),
            is_ambiguous,
        };
        for app in pod.app_containers() {
            match find_master_in_env(app.1, job.workload.master_variables) {
                Ok(None) => {}
                Ok(master) => return Ok(Some((build(app, false), master))),
                Err(_) if job.settings.master.is_some() => {
                    return Ok(Some((build(app, false), None)));
                }
                Err(error) => return Err(error),
            }
        }
        let candidates = list_candidates(pod);
        let first = candidates.first();
        Ok(first.map(|&app| (build(app, candidates.len() > 1), None)))
    }

    /// Returns the value of `operand`, if it is known at admission.
    pub fn resolve_number(&self, operand: &Operand<u32>) -> Option<u32> {
        match operand {
            Operand::Known(number) => Some(*number),
            Operand::Variable(name) => parse_index(self.env.get(name)?).ok(),
        }
    }

    /// For a wrapped trainer, returns a warning if it was chosen only because it comes first.
    pub fn check_ambiguity(&self) -> Option<Warning> {
        self.is_ambiguous.then(|| {
            WarningCode::TrainerAmbiguous.with_message(format!(
                "the waiter wraps the container {}, which may not be the trainer; \
                 name the trainer in the annotation {DEFAULT_CONTAINER}",
                self.container.name
            ))
        })
    }
}

/// Returns the values that the kubelet will give the variables of `container`, where they are known.
pub fn resolve_env<'a>(pod: &Pod, job: &Job, container: &'a Container) -> ResolvedEnv<'a> {
    let resolve_field = |path: &str| pod.resolve_field_ref(path);
    let expected_variables = &job.workload.expected_variables;
    container.env.resolve(resolve_field, expected_variables)
}

/// Returns the app containers, with their indexes, that pass the first test that any passes: being
/// kubectl's default, starting a launcher, having GPUs, or having a DRA claim. Otherwise returns all.
fn list_candidates(pod: &Pod) -> Vec<(usize, &Container)> {
    let apps = Vec::from_iter(pod.app_containers());
    if apps.len() < 2 {
        return apps;
    }
    let tests: [&dyn Fn(&Container) -> bool; 4] = [
        &|container| pod.annotation(DEFAULT_CONTAINER) == Some(container.name.as_str()),
        &|container| LauncherArgs::parse(container.iter_argv()).has_launcher(),
        &|container| container.count_gpus() > 0,
        &|container| !container.resources.claims.is_empty(),
    ];
    for test in tests {
        let matches = Vec::from_iter(apps.iter().copied().filter(|(_, app)| test(app)));
        if !matches.is_empty() {
            return matches;
        }
    }
    apps
}

/// Returns the number of accelerators of `container`, or `None` if it may have some that no object
/// declares. `claimed_gpu_count` is the result of [`count_claimed_gpus`] for the trainer.
pub fn count_gpus(pod: &Pod, container: &Container, claimed_gpu_count: Option<u32>) -> Option<u32> {
    let has_claims = !container.resources.claims.is_empty();
    let claimed_gpu_count = if has_claims { claimed_gpu_count? } else { 0 };
    let count = container.count_gpus().saturating_add(claimed_gpu_count);
    let env = &container.env;
    let has_visible_devices = match env.get_literal("NVIDIA_VISIBLE_DEVICES") {
        Some("void" | "none") => false,
        _ if env.get_defined("NVIDIA_VISIBLE_DEVICES").is_some() => true,
        _ => pod.spec.runtime_class_name.starts_with("nvidia"),
    };
    let is_privileged = container.security_context["privileged"] == true;
    (count > 0 || !(has_visible_devices || is_privileged)).then_some(count)
}

/// Returns the number of accelerators in the DRA claims of `container`, or `None` if a claim is
/// missing or has no fixed count.
pub async fn count_claimed_gpus(
    pod: &Pod,
    container: &Container,
    objects: &impl ObjectSource,
) -> Result<Option<u32>, String> {
    let references = &container.resources.claims;
    let mut total = (references.len() <= MAX_CLAIMS).then_some(0_u32);
    for reference in references.iter().take(MAX_CLAIMS) {
        let mut claims = pod.spec.resource_claims.iter();
        let (kind, name, path) = match claims.find(|claim| claim.name == reference.name) {
            Some(claim) if is_domain(&claim.resource_claim_name) => {
                let name = &claim.resource_claim_name;
                ("ResourceClaim", name, "/spec/devices/requests")
            }
            Some(claim) if is_domain(&claim.resource_claim_template_name) => {
                let name = &claim.resource_claim_template_name;
                ("ResourceClaimTemplate", name, "/spec/spec/devices/requests")
            }
            _ => return Ok(None),
        };
        let found = objects
            .read_objects(pod.namespace(), kind, Some(name))
            .await?;
        let Some(Value::Array(requests)) = found.first().and_then(|claim| claim.pointer(path))
        else {
            return Ok(None);
        };
        for request in requests {
            if reference.request.is_empty() || request["name"] == reference.request {
                let counts = total.zip(count_requested_gpus(&request["exactly"]));
                total = counts.map(|(total, count)| total.saturating_add(count));
            }
        }
    }
    Ok(total)
}

/// `request` is the `exactly` field of a DRA device request.
fn count_requested_gpus(request: &Value) -> Option<u32> {
    if !is_accelerator_class(request["deviceClassName"].as_str()?) {
        return Some(0);
    }
    let count = request["count"].as_u64().unwrap_or(1).try_into().ok();
    count.filter(|_| request["allocationMode"] != "All")
}
