//! The setting `barrier`: decides whether a pod joins the barrier, and gives its waiter the flags.
//!
//! The decision depends only on what all pods of a job share. If anything else keeps a rank from the
//! barrier, the controller detects that, and cancels the barrier for the whole group.

use std::ops::Range;

use super::context::Context;
use super::invocation::Invocation;
use super::master_status::is_master_traceable;
use super::trainer::count_gpus;
use crate::common::scalar::parse_count;
use crate::common::target::Host;
use crate::operator::k8s::env::EnvVar;
use crate::operator::k8s::names::{FIRST_RANK, MOUNT_PATH, compute_short_hash};
use crate::operator::k8s::objects::find_controller;
use crate::operator::workloads::get_attempt;
use crate::operator::workloads::variables::{MasterAddress, Operand};

/// On the host network each job takes one of these, so that two masters can share a node.
const HOST_PORTS: Range<u64> = 11_000..20_000;

const LOCAL_MASTER_ADDRESS: &str = "on the host network, the barrier's port is derived from the \
     master's address, and this pod's is a local one; give every pod of the job the same address";

pub struct Barrier {
    /// `None` for the uid of the pod itself, which it has only after admission.
    job_id: Option<String>,
    /// The trainer's GPU count, for the hostfile.
    slot_count: Option<u32>,
    /// `None` for the waiter's default.
    port: Option<u64>,
}

impl Barrier {
    /// An error says why the pod must not join the barrier.
    pub fn decide(context: &Context<'_>) -> Result<Self, &'static str> {
        check_all_pods_can_join(context)?;
        let (pod, job_id) = (context.pod, derive_job_id(context)?);
        let hash = u64::from_str_radix(&job_id, 16).expect("an id is hexadecimal");
        let port = HOST_PORTS.start + hash % (HOST_PORTS.end - HOST_PORTS.start);
        let gpu_count = count_gpus(pod, context.trainer.container, context.claimed_gpu_count);
        Ok(Self {
            job_id: make_id_unique_per_attempt(context, job_id),
            slot_count: gpu_count.filter(|count| *count > 0),
            port: pod.spec.host_network.then_some(port),
        })
    }

    pub fn add_flags(&self, invocation: &mut Invocation) {
        invocation.add_flag("barrier", true);
        match &self.job_id {
            Some(job_id) => invocation.add_flag("job-id", job_id),
            None => invocation.add_field_option("job-id", "metadata.uid"),
        }
        invocation.add_flag("hostfile", format!("{MOUNT_PATH}/hostfile"));
        if let Some(slot_count) = self.slot_count {
            invocation.add_flag("slots", slot_count);
        }
        if let Some(port) = self.port {
            invocation.add_flag("barrier-port", port);
        }
    }
}

fn check_all_pods_can_join(context: &Context<'_>) -> Result<(), &'static str> {
    let workload = &context.job.workload;
    Err(if context.config.template.is_some() {
        "the operator injects a template"
    } else if context.topology.is_elastic {
        "an elastic job has no fixed size"
    } else if !context.topology.has_rank_and_size() {
        "the pod's rank or the job's size is unknown; set RANK and WORLD_SIZE"
    } else if let Some(reason) = workload.ordered_start_reason {
        reason
    } else if workload.publishes_only_ready_pods && !is_master_traceable(context) {
        "the master's name is published only once it is Ready, and the operator can't tell which \
         pod that is; set the annotation wait-for-master.io/master"
    } else {
        return Ok(());
    })
}

/// Returns `job_id`, unless each new master gets new workers, as in a LeaderWorkerSet. Only the
/// master's uid distinguishes such attempts, so a worker gets that, and the master gets `None`.
fn make_id_unique_per_attempt(context: &Context<'_>, job_id: String) -> Option<String> {
    let pod = context.pod;
    let ends_with_master = get_attempt(pod).is_some_and(|attempt| attempt.ends_with_master);
    if find_controller(&pod.metadata).is_none() || !ends_with_master {
        return Some(job_id);
    }
    if context.role.is_master() {
        return None;
    }
    let mut owners = context.job.owners.iter().map(|owner| &owner.reference);
    let master = owners.find(|owner| owner.kind == "Pod");
    Some(master.map_or(job_id, |master| master.uid.clone()))
}

/// Returns an id on which all pods of the job agree, even if they have different owners.
///
/// On the pod network, the master's IP address already separates two jobs. On the host network
/// only this id, and the port derived from it, does.
fn derive_job_id(context: &Context<'_>) -> Result<String, &'static str> {
    let (pod, workload) = (context.pod, &context.job.workload);
    let node_count = context.trainer.container.env.get_literal("PET_NNODES");
    let node_count = node_count.and_then(|value| parse_count(value).ok());
    let is_whole_job = node_count.is_none() || node_count == workload.size;
    let is_one_workload =
        !workload.is_plain || (workload.master == context.master_name.group_host && is_whole_job);
    let is_numbered = workload.rank.is_some() || workload.index.is_some();
    let attempt = get_attempt(pod).filter(|_| is_one_workload && is_numbered);
    let namespace = pod.namespace();
    if !pod.spec.host_network {
        return Ok(attempt.map_or_else(|| compute_short_hash(namespace), |attempt| attempt.id()));
    }
    let key = match attempt {
        // LeaderWorkerSets and RendezvousJobs identify an attempt by name, without a uid.
        Some(attempt) if attempt.ends_with_master || pod.has_annotation_or_label(FIRST_RANK) => {
            attempt.id()
        }
        Some(attempt) => return Ok(attempt.id()),
        None => normalize_master_address(context).ok_or(LOCAL_MASTER_ADDRESS)?,
    };
    Ok(compute_short_hash(&format!("{namespace} {key}")))
}

/// Returns a key that is equal for every form of the master's address, or `None` if the address is
/// a loopback address or the pod's own IP address, which the other pods can't share.
fn normalize_master_address(context: &Context<'_>) -> Option<String> {
    match &context.master_name.address {
        MasterAddress::Host(Operand::Known(Host::Ip(ip))) => {
            (!ip.is_loopback() && !ip.is_unspecified()).then(|| ip.to_string())
        }
        MasterAddress::Host(Operand::Known(Host::Name(name))) => {
            let name = format!("{}.", name.as_str().to_ascii_lowercase());
            let (short_name, _) = name
                .split_once(&format!(".{}.", context.pod.namespace()))
                .unwrap_or((name.trim_end_matches('.'), ""));
            (short_name != "localhost").then(|| short_name.to_owned())
        }
        // The value is unknown, so the ConfigMap or Secret that holds it identifies the job.
        MasterAddress::Host(Operand::Variable(name)) | MasterAddress::EndpointVariable(name) => {
            let (variables, _) = context
                .trainer
                .container
                .env
                .copy_with_dependencies(&[name]);
            let mut field_paths = variables.iter().filter_map(EnvVar::get_field_path);
            let references = variables.iter().filter(|variable| {
                variable.get_field_path().is_none() && !variable.value_from.is_null()
            });
            let sources = references.map(|variable| variable.value_from.to_string());
            (!field_paths.any(|path| path.starts_with("status."))).then(|| sources.collect())
        }
    }
}
