//! Reads the pods of a JobSet, and therefore of Kubeflow Trainer v2, which creates JobSets.
//!
//! The master comes from the launcher's flags or from `spec.coordinator`. A *stage* is one entry of
//! `spec.replicatedJobs`.

use serde_json::Value;

use super::startup_order::{Dependency, StartupOrder};
use super::system::{
    Attempt, COMPLETION_INDEX, HostnamePattern, MasterVariable, PodContext, Workload,
    WorkloadSystem, get_items,
};
use super::variables;
use crate::common::launcher::LauncherArgs;
use crate::common::target::Target;
use crate::operator::k8s::names::MASTER_ANNOTATION;
use crate::operator::k8s::pod::Pod;

const NAME: &str = "jobset.sigs.k8s.io/jobset-name";
const COORDINATOR: &str = "jobset.sigs.k8s.io/coordinator";
const ATTEMPT_KEYS: [&str; 2] = [
    "jobset.sigs.k8s.io/jobset-uid",
    "jobset.sigs.k8s.io/restart-attempt",
];
/// Set by Trainer's XGBoost runtime.
const XGBOOST_VARIABLES: &[MasterVariable] = &[("DMLC_TRACKER_URI", Some("DMLC_TRACKER_PORT"))];
const NO_COORDINATOR: &str = "the JobSet names no master; set its spec.coordinator";
const NO_HOST_NAMES: &str =
    "the JobSet's spec.network.enableDNSHostnames is false, so its master has no name";

pub const SYSTEM: WorkloadSystem = WorkloadSystem {
    marker_key: NAME,
    owner_depth: 2,
    read_workload,
    get_attempt,
};

fn get_attempt(pod: &Pod) -> Option<Attempt> {
    Some(Attempt::from_keys(
        pod,
        "JobSet",
        pod.get_annotation_or_label(NAME)?,
        &ATTEMPT_KEYS,
    ))
}

fn read_workload(context: &PodContext<'_>) -> Workload {
    let set = JobSet {
        name: context
            .pod
            .get_annotation_or_label(NAME)
            .unwrap_or_default(),
        stage: context
            .pod
            .get_annotation_or_label("jobset.sigs.k8s.io/replicatedjob-name")
            .unwrap_or_default(),
        spec: context
            .get_owner(1)
            .map_or(&Value::Null, |set| &set["spec"]),
    };
    let coordinator = context
        .pod
        .get_annotation_or_label(COORDINATOR)
        .and_then(|text| text.parse().ok());
    let is_plain = coordinator.is_none() && needs_default_master(context.pod);
    // Admission reads the flags of a plain workload itself, and also gives it variables.
    let plain = is_plain
        .then(|| set.choose_first_pod_as_master(context))
        .flatten();
    let workload =
        plain.unwrap_or_else(|| match find_master_in_flags(context.pod).or(coordinator) {
            Some(Target { host, port }) => Workload {
                master: Some(host),
                port: port.map(Into::into),
                ..Workload::default()
            },
            None => Workload::default(),
        });
    let (rank, size) =
        read_trainer_rank_and_size(context).unwrap_or((workload.rank, workload.size));
    let absent = set.build_startup_order().find_absent_at_start(set.stage);
    Workload {
        master_variables: XGBOOST_VARIABLES,
        index: get_index(context),
        rank,
        size,
        hostname_pattern: HostnamePattern {
            job: set.name.to_owned(),
            index_count: 2,
        },
        absent_roles: absent.into_iter().map(str::to_owned).collect(),
        no_dns_reason: (set.spec["network"]["enableDNSHostnames"] == false)
            .then_some(NO_HOST_NAMES),
        ordered_start_reason: set
            .build_startup_order()
            .describe_ready_dependency(set.stage),
        no_master_hint: Some(NO_COORDINATOR),
        ..workload
    }
}

/// Returns the rank and size from the variables of Trainer's JAX or XGBoost runtime.
fn read_trainer_rank_and_size(context: &PodContext<'_>) -> Option<(Option<u32>, Option<u32>)> {
    context.pod.app_containers().find_map(|(_, app)| {
        let values = app
            .env
            .resolve(|path| context.pod.resolve_field_ref(path), &[]);
        let get_number = |name| values.get(name)?.parse().ok();
        if let rank @ Some(_) = get_number("JAX_PROCESS_ID") {
            return Some((rank, Some(get_number("JAX_NUM_PROCESSES")?)));
        }
        // XGBoost counts a worker for each GPU.
        let worker_count = get_number("DMLC_NUM_WORKER")?;
        let pod_count = context
            .get_owner_number("/spec/completions")
            .unwrap_or(worker_count);
        Some((Some(get_number("DMLC_TASK_ID")?), Some(pod_count)))
    })
}

/// Trainer's torchtune runtime has the address only in its command.
fn find_master_in_flags(pod: &Pod) -> Option<Target> {
    pod.app_containers().find_map(|(_, app)| {
        LauncherArgs::parse(app.iter_argv()).find_master(|text| Some(text.to_owned()))
    })
}

/// Whether the pod has the inject label and specifies no master. The label on its namespace is not
/// enough, as a JobSet that specifies no master may have none.
fn needs_default_master(pod: &Pod) -> bool {
    let mut masters = pod
        .app_containers()
        .map(|(_, app)| variables::find_master_in_env(app, XGBOOST_VARIABLES));
    pod.get_inject_label() == Some(true)
        && pod.annotation(MASTER_ANNOTATION).is_none()
        && masters.all(|masters| matches!(masters, Ok(None)))
}

/// Returns the pod's index in its stage. A stage may have several Jobs, whose pods are numbered in
/// sequence.
fn get_index(context: &PodContext<'_>) -> Option<u32> {
    let job = context
        .get_number("jobset.sigs.k8s.io/job-index")
        .or_else(|| context.get_number("jobset.sigs.k8s.io/job-global-index"))?;
    let first_index = match job {
        0 => 0,
        _ => job.checked_mul(context.get_owner_number("/spec/completions")?)?,
    };
    first_index.checked_add(context.get_number(COMPLETION_INDEX)?)
}

struct JobSet<'a> {
    name: &'a str,
    /// The name of the pod's stage.
    stage: &'a str,
    /// Null if the JobSet can't be read.
    spec: &'a Value,
}

fn get_name(object: &Value) -> &str {
    object["name"].as_str().unwrap_or_default()
}

impl<'a> JobSet<'a> {
    fn list_stages(&self) -> &'a [Value] {
        get_items(&self.spec["replicatedJobs"])
    }

    fn build_startup_order(&self) -> StartupOrder<'a> {
        let mut dependencies = Vec::new();
        for stage in self.list_stages() {
            dependencies.extend(
                get_items(&stage["dependsOn"])
                    .iter()
                    .map(|earlier| Dependency {
                        later: get_name(stage),
                        earlier: get_name(earlier),
                        until_complete: earlier["status"] == "Complete",
                    }),
            );
        }
        if self.spec["startupPolicy"]["startupPolicyOrder"] == "InOrder" {
            dependencies.extend(self.list_stages().windows(2).map(|pair| Dependency {
                later: get_name(&pair[1]),
                earlier: get_name(&pair[0]),
                until_complete: false,
            }));
        }
        StartupOrder(dependencies)
    }

    /// Treats the pod's stage as an Indexed Job, with its first pod as the master. Returns `None`
    /// if another stage can run at the same time, as the master could then be in either.
    fn choose_first_pod_as_master(&self, context: &PodContext<'_>) -> Option<Workload> {
        let stage = self
            .list_stages()
            .iter()
            .find(|stage| get_name(stage) == self.stage)?;
        let never_concurrent = self.build_startup_order().find_never_concurrent(self.stage);
        let mut names = self.list_stages().iter().map(get_name);
        if names.any(|name| name != self.stage && !never_concurrent.contains(name)) {
            return None;
        }
        let job_count = u32::try_from(stage["replicas"].as_u64().unwrap_or(1)).ok()?;
        // A Job with no `completions` has one pod.
        let completions = context.get_owner_number("/spec/completions").unwrap_or(1);
        let subdomain = match context.pod.spec.subdomain.as_str() {
            "" => self.name,
            subdomain => subdomain,
        };
        let master = context.build_fqdn(&format!("{}-{}-0-0", self.name, self.stage), subdomain);
        Some(Workload {
            skip_reason: context.describe_low_parallelism(completions),
            ..Workload::from_index(
                master,
                Some(get_index(context)?),
                job_count.checked_mul(completions)?,
            )
        })
    }
}
