//! The setting `max-restarts`: gives the waiter its job's policies, and adds the probe that reports
//! its restarts.
//!
//! It reads the pod's settings and its owners' `podFailurePolicy` and `successPolicy`. The result
//! becomes flags of the waiter, which has no token to read those objects itself.

use std::time::Duration;

use serde_json::{Value, json};

use super::context::Context;
use super::invocation::{BINARY_PATH, Invocation, format_env_file_flag};
use super::plan::{PatchBuilder, build_container_path};
use crate::common::args::Mode;
use crate::common::supervision::{
    LIVENESS_FAILURE_THRESHOLD, NumberSet, PROBE_PERIOD, READINESS_FAILURE_THRESHOLD,
    SuccessPolicy, SuccessRule, parse_stop_signal,
};
use crate::operator::k8s::names::SUCCESS_RANKS;
use crate::operator::workloads::system::{COMPLETION_INDEX, get_items};

const REPLICATED_JOB_NAME: &str = "jobset.sigs.k8s.io/replicatedjob-name";
const UNMAPPED_SUCCESS_POLICY: &str = "the job's successPolicy names pods whose ranks are unknown; \
    use one Indexed Job whose indexes are the ranks, or target only the master's replicated Job";

pub struct Restarts {
    max_restarts: u32,
    fatal_exit_codes: NumberSet,
    /// `None` if every rank must succeed.
    success_policy: Option<SuccessPolicy>,
    pub stop_timeout: Duration,
    stop_signal: Option<String>,
    /// Otherwise the waiter reports through a liveness probe that never kills it.
    pub uses_readiness_probe: bool,
    /// At the barrier. `None` if only the kubelet knows it.
    pub rank: Option<u32>,
}

impl Restarts {
    /// An error says why the waiter could not apply the job's success policy.
    pub fn decide(context: &Context<'_>, max_restarts: u32) -> Result<Self, &'static str> {
        let (trainer, topology) = (&context.trainer, &context.topology);
        let rank = topology
            .rank
            .as_ref()
            .and_then(|rank| trainer.resolve_number(rank));
        let size = topology
            .size
            .as_ref()
            .and_then(|size| trainer.resolve_number(size));
        let stop_timeout = context.job.settings.stop_timeout;
        let stop_signal = trainer.container.lifecycle.stop_signal.clone();
        Ok(Self {
            max_restarts,
            fatal_exit_codes: derive_fatal_exit_codes(context, &trainer.container.name),
            success_policy: derive_success_policy(context, rank, size)?,
            stop_timeout: stop_timeout.unwrap_or(context.config.stop_timeout),
            stop_signal: stop_signal.filter(|name| parse_stop_signal(name).is_ok()),
            // A Service may remove the DNS record of a master that is not Ready.
            uses_readiness_probe: trainer.container.readiness_probe.is_none()
                && !context.role.is_master(),
            rank,
        })
    }

    pub fn add_flags(&self, invocation: &mut Invocation) {
        invocation.add_flag("max-restarts", self.max_restarts);
        invocation.add_flag(
            "stop-timeout",
            humantime::format_duration(self.stop_timeout),
        );
        if !self.fatal_exit_codes.is_empty() {
            invocation.add_flag("fatal-exit-codes", &self.fatal_exit_codes);
        }
        if let Some(policy) = &self.success_policy {
            invocation.add_flag("success-policy", policy);
        }
        if let Some(signal) = &self.stop_signal {
            invocation.add_flag("stop-signal", signal);
        }
    }

    /// Adds the probe whose failures report restarts and waits, to the container at `trainer_index`.
    pub fn add_probe(&self, trainer_index: usize, patch: &mut PatchBuilder<'_>) {
        let (field, mode, failure_threshold) = if self.uses_readiness_probe {
            (
                "readinessProbe",
                Mode::ReadinessProbe,
                READINESS_FAILURE_THRESHOLD,
            )
        } else {
            (
                "livenessProbe",
                Mode::LivenessProbe,
                LIVENESS_FAILURE_THRESHOLD,
            )
        };
        let probe = json!({
            "exec": {"command": [BINARY_PATH, format!("--mode={mode}"), format_env_file_flag()]},
            "periodSeconds": PROBE_PERIOD.as_secs(),
            "timeoutSeconds": PROBE_PERIOD.as_secs(),
            "failureThreshold": failure_threshold,
        });
        patch.set(&build_container_path(trainer_index, field), probe);
    }
}

/// Returns null unless the pod has a readable owner of this API group and kind.
fn get_owner_spec<'a>(context: &'a Context<'_>, group: &str, kind: &str) -> &'a Value {
    let owner = context.job.owners.iter().find(|owner| {
        let reference = &owner.reference;
        reference.kind == kind && reference.api_version.split('/').next() == Some(group)
    });
    let object = owner.and_then(|owner| owner.object.as_deref());
    object.map_or(&Value::Null, |object| &object["spec"])
}

/// Returns the exit codes from the setting, and those for which the Job's `podFailurePolicy` fails it.
///
/// As in Kubernetes, the first rule that matches an exit code decides. After `FailIndex` the rank
/// is never replaced, so that ends the group too.
fn derive_fatal_exit_codes(context: &Context<'_>, container_name: &str) -> NumberSet {
    let rules = get_items(&get_owner_spec(context, "batch", "Job")["podFailurePolicy"]["rules"]);
    let matches_code = |rule: &Value, code: u32| {
        let condition = &rule["onExitCodes"];
        let is_listed = get_items(&condition["values"]).contains(&code.into());
        let name = condition["containerName"].as_str();
        name.is_none_or(|name| name == container_name)
            && condition["operator"] == if is_listed { "In" } else { "NotIn" }
    };
    let annotated = context.job.settings.fatal_exit_codes.as_ref();
    let is_fatal = |code: &u32| {
        let rule = rules.iter().find(|rule| matches_code(rule, *code));
        let action = rule.and_then(|rule| rule["action"].as_str());
        matches!(action, Some("FailJob" | "FailIndex"))
            || annotated.is_some_and(|codes| codes.contains(*code))
    };
    (1..=255).filter(is_fatal).collect()
}

/// Returns the ranks that must succeed, from a RendezvousJob, Job or JobSet, or `None` for all.
fn derive_success_policy(
    context: &Context<'_>,
    rank: Option<u32>,
    size: Option<u32>,
) -> Result<Option<SuccessPolicy>, &'static str> {
    if let Some(ranks) = context.pod.annotation(SUCCESS_RANKS) {
        return Ok(ranks.parse().ok());
    }
    let job = get_owner_spec(context, "batch", "Job");
    let rules = get_items(&job["successPolicy"]["rules"]);
    if rules.is_empty() {
        return derive_job_set_policy(context, rank, size);
    }
    let index = context.pod.get_annotation_or_label(COMPLETION_INDEX);
    let index = index.and_then(|index| index.parse().ok());
    let is_indexed_by_rank =
        |size: &u32| job["completions"] == *size && rank.is_some() && rank == index;
    let size = size.filter(is_indexed_by_rank);
    let all_ranks = format!(
        "0-{}",
        size.ok_or(UNMAPPED_SUCCESS_POLICY)?.saturating_sub(1)
    );
    let parse_rule = |rule: &Value| {
        let ranks = rule["succeededIndexes"].as_str().unwrap_or(&all_ranks);
        let count = rule["succeededCount"].as_u64();
        Some(SuccessRule {
            ranks: ranks.parse().ok()?,
            count: count.and_then(|count| count.try_into().ok()),
        })
    };
    let rules: Option<_> = rules.iter().map(parse_rule).collect();
    Ok(Some(SuccessPolicy(rules.ok_or(UNMAPPED_SUCCESS_POLICY)?)))
}

/// Translates a JobSet's `successPolicy`. Only the master applies it, and admission does not know the
/// ranks of the pods in other Jobs.
fn derive_job_set_policy(
    context: &Context<'_>,
    rank: Option<u32>,
    size: Option<u32>,
) -> Result<Option<SuccessPolicy>, &'static str> {
    let spec = get_owner_spec(context, "jobset.x-k8s.io", "JobSet");
    let (Some(own_name), Some(size)) = (
        context.pod.get_annotation_or_label(REPLICATED_JOB_NAME),
        size,
    ) else {
        return Ok(None);
    };
    let policy = &spec["successPolicy"];
    let target_names = get_items(&policy["targetReplicatedJobs"]);
    let is_target = |name: &Value| target_names.is_empty() || target_names.contains(name);
    let mut targets = Vec::from_iter(get_items(&spec["replicatedJobs"]));
    targets.retain(|replicated_job| is_target(&replicated_job["name"]));
    let count_jobs = |replicated_job: &&Value| replicated_job["replicas"].as_u64().unwrap_or(1);
    let count_pods = |replicated_job: &&Value| {
        let completions = replicated_job["template"]["spec"]["completions"].as_u64();
        count_jobs(replicated_job).saturating_mul(completions.unwrap_or(1))
    };
    let pod_count = targets.iter().map(count_pods).fold(0, u64::saturating_add);
    let job_count = targets.iter().map(count_jobs).fold(0, u64::saturating_add);
    let is_own_targeted = is_target(&own_name.into());
    let needs_all_targets = policy["operator"] != "Any" || job_count == 1;
    let needs_all_ranks = is_own_targeted && needs_all_targets && pod_count >= size.into();
    // A plain workload is one replicated Job that runs alone, so other targets are later stages.
    let is_earlier_stage = !is_own_targeted && context.job.workload.is_plain;
    if !context.role.is_master() || policy.is_null() || needs_all_ranks || is_earlier_stage {
        return Ok(None);
    }
    let rank = rank.filter(|_| is_own_targeted && pod_count == 1);
    let ranks = NumberSet::from_iter([rank.ok_or(UNMAPPED_SUCCESS_POLICY)?]);
    Ok(Some(SuccessPolicy(vec![SuccessRule {
        ranks,
        count: None,
    }])))
}
