//! Computes the JSON patch that injects the waiter into a new pod.
//!
//! Reads the pod, the operator's configuration, the Rendezvous of the pod's namespace, and a few
//! related objects through an [`ObjectSource`]. Returns a [`Plan`], and writes nothing: the webhook
//! sends the plan to the API server, and `inject -f` prints its result.
//!
//! [`admit`] lists the steps. Only `job` and `context` do I/O. Each feature has one module, with its
//! decision and its mutation, and `injection` combines them.

mod barrier;
mod cluster;
mod context;
mod env_file;
mod init_container;
mod injection;
mod installer;
mod invocation;
mod job;
mod master_name;
mod master_status;
mod member;
mod mesh;
mod mode;
mod objects;
mod plan;
mod port;
mod reinvocation;
mod resources;
mod restarts;
mod role;
mod scheduling;
mod start_order;
#[cfg(test)]
mod tests;
mod topology;
mod trainer;
mod user_topology;
mod variables;
mod wrap;

use std::sync::Arc;

use crate::operator::config::Config;
use crate::operator::config::checked_rendezvous::CheckedRendezvous;
use crate::operator::config::settings::Settings;
use crate::operator::k8s::pod::Pod;
pub use cluster::ClusterObjects;
use context::Context;
pub use invocation::BINARY_PATH;
use job::Job;
use member::Member;
pub use objects::{Manifests, ObjectSource};
use plan::PatchBuilder;
pub use plan::{AdmissionError, Plan};
pub use reinvocation::is_injected;

/// `rendezvous_list` holds the Rendezvous of the pod's namespace, in order of name. A pod without
/// the inject label is assumed to be in a namespace that has it.
pub async fn admit(
    pod: &Pod,
    config: &Config,
    rendezvous_list: &[Arc<CheckedRendezvous>],
    objects: &impl ObjectSource,
) -> Result<Plan, AdmissionError> {
    if pod.get_inject_label() == Some(false) {
        return Ok(Plan::default());
    }
    if is_injected(pod) {
        return Ok(reinvocation::repair_pod(pod));
    }
    let settings = Settings::from_annotations(pod.annotations()).map_err(AdmissionError::Denied)?;
    let Some(job) = Job::find(pod, &settings, config, rendezvous_list, objects).await? else {
        return Ok(Plan::from_warnings(job::check_missing_label(&settings)));
    };

    let mut patch = PatchBuilder::new(pod);
    let mut record = match Member::find(pod, &job) {
        Ok(member) => {
            let context = Context::read(member, config, objects).await?;
            injection::inject_waiter(&context, &mut patch)
        }
        Err(exemption) => exemption.build_record(pod, &job),
    };
    if let Some(rendezvous) = &job.rendezvous {
        record.rendezvous = Some(rendezvous.uid.clone());
        scheduling::add_gate(pod, rendezvous, &mut record, &mut patch);
        scheduling::assign_subset(pod, &job, rendezvous, &mut record, &mut patch);
    }
    if record.rendezvous.is_some() || !patch.is_empty() {
        patch.set_record(&record);
    }
    Ok(Plan {
        patch: patch.build(),
        warnings: record.warnings,
        rendezvous_uid: record.rendezvous,
    })
}
