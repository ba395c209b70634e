//! The interface of a workload system, which is a controller that creates training pods.
//!
//! Each system reads a [`PodContext`], and returns the pod's [`Workload`]: its master, rank and
//! size. It also identifies the pod's [`Attempt`], so that pods from before a job's restart are not
//! mixed with those from after it.

use serde_json::Value;

use crate::common::framework::DEFAULT_PORT;
use crate::common::target::Host;
use crate::operator::k8s::names::compute_short_hash;
use crate::operator::k8s::objects::{Owner, find_controller};
use crate::operator::k8s::pod::Pod;

pub struct WorkloadSystem {
    /// The key of a label or annotation that all of the system's pods have.
    pub marker_key: &'static str,
    /// The number of owners, from the pod's controller upwards, that `read_workload` needs.
    pub owner_depth: usize,
    pub read_workload: fn(&PodContext<'_>) -> Workload,
    /// Is called on the pod's current state, so that an adopted pod joins its new owner's attempt.
    pub get_attempt: fn(&Pod) -> Option<Attempt>,
}

/// The variable with the master's address, and the one with its port, or `None` if the first has
/// both.
pub type MasterVariable = (&'static str, Option<&'static str>);

/// The form of a system's hostnames: `job`, the role and `index_count` numbers, joined by dashes.
#[derive(Debug, Default)]
pub struct HostnamePattern {
    pub job: String,
    pub index_count: usize,
}

impl HostnamePattern {
    /// Returns the pattern `JOB-ROLE-INDEX`, with the job's name from the annotation or label
    /// `key`.
    pub(super) fn from_job_key(pod: &Pod, key: &str) -> Self {
        Self {
            job: pod
                .get_annotation_or_label(key)
                .unwrap_or_default()
                .to_owned(),
            index_count: 1,
        }
    }

    /// Returns the role in `hostname`, if it matches the pattern.
    pub fn parse_role<'a>(&self, hostname: &'a str) -> Option<&'a str> {
        let mut rest = hostname.strip_prefix(&self.job)?.strip_prefix('-')?;
        for _ in 0..self.index_count {
            let (prefix, index) = rest.rsplit_once('-')?;
            index.parse::<u32>().ok()?;
            rest = prefix;
        }
        Some(rest)
    }
}

/// What a pod's labels, annotations and owners specify. [`super::variables`] reads its environment
/// variables.
#[derive(Debug, Default)]
pub struct Workload {
    /// The system-specific variables that hold the master's address.
    pub master_variables: &'static [MasterVariable],
    /// Variables that the system's webhook may add after ours has run, with their values.
    pub expected_variables: Vec<(&'static str, String)>,
    pub master: Option<Host>,
    pub port: Option<u16>,
    pub is_master: bool,
    /// The pod's index in its role.
    pub index: Option<u32>,
    pub rank: Option<u32>,
    /// The number of ranks.
    pub size: Option<u32>,
    /// The Job's `completions` or the StatefulSet's `replicas`, which can change later.
    pub replicas: Option<u32>,
    /// No training operator created the pod, so `master` is only our convention: the pod with index
    /// 0.
    pub is_plain: bool,
    /// The subdomain that `master` relies on, if the pod has none yet.
    pub subdomain: Option<String>,
    /// Why the waiter must not be injected.
    pub skip_reason: Option<String>,
    /// The pod is not a member of the group, as for a cleanup task.
    pub is_auxiliary: bool,
    /// Only injection gives the pod its rank, so it gets our variables even if it gets no waiter.
    pub needs_variables: bool,
    pub hostname_pattern: HostnamePattern,
    /// The roles whose pods each have a Service with the pod's name.
    pub roles_with_services: &'static [&'static str],
    /// The roles that have completed, or have not started, when this pod starts.
    pub absent_roles: Vec<String>,
    /// Why the job's pods have no DNS records, if they have none.
    pub no_dns_reason: Option<&'static str>,
    /// A pod's name is in DNS only once it is Ready.
    pub publishes_only_ready_pods: bool,
    /// Why some pods are created only after others are Ready, if they are.
    pub ordered_start_reason: Option<&'static str>,
    /// The remedy to show if no master is found.
    pub no_master_hint: Option<&'static str>,
}

impl Workload {
    /// Returns the workload of the pod with `index` among `size` pods, whose master has index 0.
    pub(super) fn from_index(master: Option<Host>, index: Option<u32>, size: u32) -> Self {
        Self {
            master,
            port: Some(DEFAULT_PORT),
            is_master: index == Some(0),
            index,
            // A workload that is scaling down can still create a pod beyond its new size.
            rank: index.filter(|index| *index < size),
            size: Some(size),
            is_plain: true,
            ..Self::default()
        }
    }
}

pub const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// The input of [`WorkloadSystem::read_workload`].
pub struct PodContext<'a> {
    pub pod: &'a Pod,
    /// The pod's controller, then that one's, up to the system's `owner_depth`.
    pub owners: &'a [Owner],
    pub cluster_domain: &'a str,
}

impl PodContext<'_> {
    /// Parses the pod's annotation or label `key`.
    pub(super) fn get_number(&self, key: &str) -> Option<u32> {
        self.pod.get_annotation_or_label(key)?.parse().ok()
    }

    /// Returns `owners[depth]`, if it could be read. The pod's controller has depth 0.
    pub(super) fn get_owner(&self, depth: usize) -> Option<&Value> {
        self.owners.get(depth)?.object.as_deref()
    }

    /// Returns the number at the JSON `pointer` in the pod's controller.
    pub(super) fn get_owner_number(&self, pointer: &str) -> Option<u32> {
        self.get_owner(0)?
            .pointer(pointer)?
            .as_u64()?
            .try_into()
            .ok()
    }

    /// Returns a reason to skip injection if the Job's `parallelism` is below `completions`.
    pub(super) fn describe_low_parallelism(&self, completions: u32) -> Option<String> {
        let parallelism = self.get_owner_number("/spec/parallelism").unwrap_or(1);
        if parallelism >= completions {
            return None;
        }
        Some(format!(
            "the Job's parallelism ({parallelism}) is below its completions ({completions}), \
             so its pods never all run at once"
        ))
    }

    /// Returns the pod's FQDN. The master finds that name in its own `/etc/hosts`. For a shorter
    /// name it would query DNS before its record exists, and the NXDOMAIN would be cached for the
    /// workers.
    pub(super) fn build_fqdn(&self, host: &str, subdomain: &str) -> Option<Host> {
        let (namespace, domain) = (self.pod.namespace(), self.cluster_domain);
        format!("{host}.{subdomain}.{namespace}.svc.{domain}")
            .parse()
            .ok()
    }
}

/// Returns the items of a JSON array, or none for any other value.
pub fn get_items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Parses the number after the last dash, as in `worker-3`.
pub(super) fn parse_ordinal(name: &str) -> Option<u32> {
    name.rsplit_once('-')?.1.parse().ok()
}

/// The kinds whose pods belong to one attempt for as long as their owner has the same uid.
const OWNER_KINDS: [&str; 2] = ["Job", "StatefulSet"];

/// One run of a job. Restarting or recreating the job begins another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attempt {
    /// `KIND/NAME`, which identifies the job within its namespace.
    pub job: String,
    /// Differs between the attempts of one job.
    pub run_id: String,
    /// The workers are deleted with their master, so those older than it belong to an earlier
    /// attempt.
    pub ends_with_master: bool,
}

impl Attempt {
    /// Returns the attempt that the values of the pod's annotations or labels `keys` identify.
    pub(super) fn from_keys(pod: &Pod, kind: &str, name: &str, keys: &[&str]) -> Self {
        let values: Vec<&str> = keys
            .iter()
            .filter_map(|key| pod.get_annotation_or_label(key))
            .collect();
        Self {
            job: format!("{kind}/{name}"),
            run_id: values.join("/"),
            ends_with_master: false,
        }
    }

    /// Returns the attempt that the uid of the pod's controller identifies, for the kinds that we
    /// know.
    pub(super) fn from_owner(pod: &Pod) -> Option<Self> {
        let owner = find_controller(&pod.metadata)?;
        let is_known = OWNER_KINDS.contains(&owner.kind.as_str())
            || owner.api_version.starts_with("kubeflow.org/");
        is_known.then(|| Self {
            job: format!("{}/{}", owner.kind, owner.name),
            run_id: owner.uid.clone(),
            ends_with_master: false,
        })
    }

    /// Returns a short hash, which is the same for all pods of the attempt.
    pub fn id(&self) -> String {
        compute_short_hash(&format!("{} {}", self.job, self.run_id))
    }
}

/// Whether these are different attempts of the same job. A master that belongs to another job
/// serves every attempt of its workers.
pub fn are_different_attempts(left: Option<&Attempt>, right: Option<&Attempt>) -> bool {
    match (left, right) {
        (Some(left), Some(right)) => left.job == right.job && left.run_id != right.run_id,
        _ => false,
    }
}
