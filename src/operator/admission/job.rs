//! Decides whether a pod is subject to injection, and finds the job that it belongs to.
//!
//! Reads the pod's labels, its owners and the Rendezvous of its namespace. A pod is subject to
//! injection if it has the inject label, a training operator created it, or a Rendezvous selects it.

use std::sync::Arc;

use kube::core::SelectorExt;

use super::objects::ObjectSource;
use super::plan::AdmissionError;
use crate::operator::api::warning::Warning;
use crate::operator::config::Config;
use crate::operator::config::checked_rendezvous::CheckedRendezvous;
use crate::operator::config::settings::Settings;
use crate::operator::k8s::names::INJECT_LABEL;
use crate::operator::k8s::objects::Owner;
use crate::operator::k8s::pod::Pod;
use crate::operator::workloads;
use crate::operator::workloads::system::Workload;

/// The training job of a pod. It may be any kind of workload, not only a `batch/v1` Job.
pub struct Job {
    /// The pod's controller, that object's controller, and so on.
    pub owners: Vec<Owner>,
    /// The oldest Rendezvous that selects the pod.
    pub rendezvous: Option<Arc<CheckedRendezvous>>,
    /// From the pod's annotations, else its Rendezvous, else the operator's defaults.
    pub settings: Settings,
    pub workload: Workload,
    /// An annotation or the Rendezvous sets `master` or `framework`, which requests our variables.
    pub requests_variables: bool,
}

impl Job {
    /// Returns `None` if `pod` is not subject to injection. `pod_settings` are from its annotations.
    pub async fn find(
        pod: &Pod,
        pod_settings: &Settings,
        config: &Config,
        rendezvous_list: &[Arc<CheckedRendezvous>],
        objects: &impl ObjectSource,
    ) -> Result<Option<Self>, AdmissionError> {
        let is_opted_in =
            pod.get_inject_label() == Some(true) || workloads::is_from_training_operator(pod);
        let mut candidates = Vec::from_iter(rendezvous_list);
        candidates.retain(|rendezvous| rendezvous.selector.matches(pod.labels()));
        candidates.sort_by_key(|rendezvous| rendezvous.creation_time);
        if !is_opted_in && candidates.is_empty() {
            return Ok(None);
        }

        let is_sufficient = |chain: &[Owner]| {
            chain.len() >= workloads::get_owner_depth(pod)
                && candidates.iter().all(|rendezvous| {
                    rendezvous.target.is_none() || rendezvous.find_target_owner(chain).is_some()
                })
        };
        let owners = objects.get_owners(pod, is_sufficient).await;
        let owners = owners.map_err(AdmissionError::Unavailable)?;
        let rendezvous = candidates
            .into_iter()
            .find(|rendezvous| rendezvous.selects_pod(pod, &owners));
        if !is_opted_in && rendezvous.is_none() {
            return Ok(None);
        }

        let domain = &config.cluster_domain;
        let rendezvous_settings = rendezvous.map(|rendezvous| rendezvous.build_settings(domain));
        let job_settings = pod_settings
            .clone()
            .or(&rendezvous_settings.unwrap_or_default());
        Ok(Some(Self {
            requests_variables: job_settings.framework.is_some() || job_settings.master.is_some(),
            settings: job_settings.or(&config.defaults),
            workload: workloads::recognize_workload(pod, &owners, domain).unwrap_or_default(),
            rendezvous: rendezvous.cloned(),
            owners,
        }))
    }
}

/// For a pod that is not subject to injection, returns a warning if it has any of our annotations.
pub fn check_missing_label(pod_settings: &Settings) -> Option<Warning> {
    (*pod_settings != Settings::default())
        .then(|| Warning::not_injected(&format!("add the label {INJECT_LABEL}=true")))
}
