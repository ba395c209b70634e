//! Finds the address of a pod's master, and works out which pod or Service that address names.
//!
//! The address comes from the setting `master`, else the trainer's variables, else the flags in its
//! command, else the workload. A pod that has a usable one is a [`Member`] of its job. Any other
//! gets an [`Exemption`].

use super::job::Job;
use super::plan::build_skipped_record;
use super::trainer::Trainer;
use crate::common::target::Target;
use crate::common::topology::TF_CONFIG;
use crate::operator::api::record::InjectionRecord;
use crate::operator::k8s::objects::find_controller;
use crate::operator::k8s::pod::Pod;
use crate::operator::model::address::Address;
use crate::operator::workloads::variables::{
    EnvMaster, MasterAddress, Operand, uses_external_store,
};

/// Why a pod gets no waiter.
pub enum Exemption {
    NoMaster,
    /// The pod is not part of the training group, or runs while the master does not exist.
    Auxiliary,
    /// The pod must not wait, or can't. The text is the reason, for a warning.
    Skipped(String),
}

impl Exemption {
    pub fn build_record(self, pod: &Pod, job: &Job) -> InjectionRecord {
        match self {
            Self::Skipped(reason) => build_skipped_record(&reason),
            Self::NoMaster if pod.get_inject_label() == Some(true) && job.rendezvous.is_none() => {
                build_skipped_record(&describe_missing_master(pod, job))
            }
            // A job with one pod has no master, and a Rendezvous may only gate pods or assign subsets.
            Self::NoMaster | Self::Auxiliary => InjectionRecord::default(),
        }
    }
}

/// What the master's address refers to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AddressTarget {
    ThisPod,
    /// Another pod of the same job.
    Sibling,
    /// A rendezvous store that no pod of the job runs, such as etcd.
    ExternalStore,
    /// It may be a Service that selects any pod.
    Unknown,
    /// Only the kubelet will know the address.
    Unresolved,
}

/// A pod that has a master.
pub struct Member<'a> {
    pub pod: &'a Pod,
    pub job: &'a Job,
    pub trainer: Trainer<'a>,
    /// The master that the trainer's own variables or flags name.
    pub declared_master: Option<EnvMaster>,
    pub address: MasterAddress,
    /// `address` as a cluster DNS name. `None` if only the kubelet will know it.
    pub dns_address: Option<Address>,
}

impl<'a> Member<'a> {
    pub fn find(pod: &'a Pod, job: &'a Job) -> Result<Self, Exemption> {
        let workload = &job.workload;
        if let Some(reason) = &workload.skip_reason {
            return Err(Exemption::Skipped(reason.clone()));
        }
        if workload.is_auxiliary {
            return Err(Exemption::Auxiliary);
        }
        let found = Trainer::find(pod, job).map_err(Exemption::Skipped)?;
        let (trainer, env_master) = found.ok_or(Exemption::NoMaster)?;
        let declared_master = match env_master {
            Some(master) => Some(resolve_master_variable(master, &trainer)),
            None => find_master_in_flags(pod, job, &trainer),
        };
        let address = match (&job.settings.master, &declared_master, &workload.master) {
            (Some(host), _, _) | (None, None, Some(host)) => {
                MasterAddress::Host(Operand::Known(host.clone()))
            }
            (None, Some(master), _) => master.address.clone(),
            (None, None, None) => return Err(Exemption::NoMaster),
        };
        let member = Self {
            pod,
            job,
            trainer,
            declared_master,
            dns_address: address.known_host().map(Address::from_host),
            address,
        };
        member.check_master_can_resolve()?;
        Ok(member)
    }

    /// Whether the `master.selector` of the pod's Rendezvous matches it.
    pub fn is_selected_as_master(&self) -> bool {
        let rendezvous = self.job.rendezvous.as_ref();
        rendezvous.is_some_and(|rendezvous| rendezvous.selects_master(self.pod.labels()))
    }

    /// Returns the first DNS label of the address.
    pub fn get_master_hostname(&self) -> Option<&str> {
        self.dns_address.as_ref()?.get_first_label()
    }

    /// Returns the Service in the pod's namespace that the address may name.
    pub fn get_service_name(&self) -> Option<&str> {
        let address = self.dns_address.as_ref()?;
        address.get_service_name(self.pod.namespace())
    }

    /// Returns the parts of an address of the form `HOSTNAME.SUBDOMAIN`, in the pod's namespace.
    pub fn get_hostname_and_subdomain(&self) -> Option<(&str, &str)> {
        let address = self.dns_address.as_ref()?;
        address.get_hostname_and_subdomain(self.pod.namespace())
    }

    /// Whether the address names the pod with `hostname` in this pod's subdomain.
    pub fn address_matches_host(&self, hostname: &str) -> bool {
        let (pod, address) = (self.pod, self.dns_address.as_ref());
        let subdomain = self.job.workload.subdomain.as_ref();
        let subdomain = subdomain.unwrap_or(&pod.spec.subdomain);
        address.is_some_and(|address| address.matches_host(hostname, subdomain, pod.namespace()))
    }

    /// Whether the address can only name one pod of this job: by its subdomain, or by a Service that
    /// the workload creates for that pod alone.
    pub fn is_sibling_address(&self) -> bool {
        if self.get_service_name().is_some() {
            let roles = self.job.workload.roles_with_services;
            return self
                .get_master_role()
                .is_some_and(|role| roles.contains(&role));
        }
        let hostname = self.get_master_hostname();
        hostname.is_some_and(|hostname| self.address_matches_host(hostname))
    }

    /// Whether the address has the form of a pod's name, in any subdomain.
    pub fn has_pod_address_form(&self) -> bool {
        self.get_service_name().is_none() && matches!(self.dns_address, Some(Address::Pod { .. }))
    }

    pub fn classify_address(&self) -> AddressTarget {
        let pod = self.pod;
        if self.job.settings.master.is_none() && uses_external_store(self.trainer.container) {
            return AddressTarget::ExternalStore;
        }
        let Some(address) = &self.dns_address else {
            return AddressTarget::Unresolved;
        };
        let hostname_override = &pod.spec.hostname_override;
        if self.address_matches_host(pod.hostname())
            || self.address_matches_host(pod.name())
            || (!hostname_override.is_empty() && *address == Address::parse(hostname_override))
        {
            return AddressTarget::ThisPod;
        }
        // If the hostname is this pod's, another webhook may still set the matching subdomain.
        let is_other_hostname = self.get_master_hostname() != Some(pod.hostname());
        if is_other_hostname && (self.is_sibling_address() || self.has_pod_address_form()) {
            return AddressTarget::Sibling;
        }
        AddressTarget::Unknown
    }

    /// Returns the role, such as `master` or `worker`, of the job's pod that the address names.
    fn get_master_role(&self) -> Option<&str> {
        let hostname = self.get_master_hostname()?;
        let role = self.job.workload.hostname_pattern.parse_role(hostname);
        role.filter(|_| self.address_matches_host(hostname))
    }

    /// Fails if the master's pod will not exist, or will have no DNS name, while this pod runs.
    fn check_master_can_resolve(&self) -> Result<(), Exemption> {
        let workload = &self.job.workload;
        if let Some(role) = self.get_master_role()
            && workload.absent_roles.iter().any(|absent| absent == role)
        {
            return Err(Exemption::Auxiliary);
        }
        if let Some(reason) = workload.no_dns_reason
            && let Some((hostname, _)) = self.get_hostname_and_subdomain()
            && workload.hostname_pattern.parse_role(hostname).is_some()
        {
            return Err(Exemption::Skipped(reason.into()));
        }
        Ok(())
    }
}

/// Replaces the variable in the address of `master` with its value, if that is known at admission.
fn resolve_master_variable(master: EnvMaster, trainer: &Trainer<'_>) -> EnvMaster {
    let (MasterAddress::Host(Operand::Variable(name)) | MasterAddress::EndpointVariable(name)) =
        master.address
    else {
        return master;
    };
    let value = trainer.env.get(name).filter(|_| name != TF_CONFIG);
    let Some(Ok(Target { host, port })) = value.map(str::parse) else {
        return master;
    };
    EnvMaster {
        address: MasterAddress::Host(Operand::Known(host)),
        port: port.map(Operand::Known).or(master.port),
        is_master: master.is_master,
    }
}

/// Returns the master that a flag in the trainer's command names, if it may be in this namespace.
fn find_master_in_flags(pod: &Pod, job: &Job, trainer: &Trainer<'_>) -> Option<EnvMaster> {
    let (workload, args) = (&job.workload, &trainer.launcher_args);
    let can_flags_name_master = match workload.master {
        // Only a known launcher's flag replaces the workload's first pod as the master.
        Some(_) => workload.is_plain && args.has_launcher(),
        None => workload.is_plain || pod.get_inject_label() == Some(true),
    };
    if job.settings.master.is_some() || !can_flags_name_master {
        return None;
    }
    let Target { host, port } = args.find_master(|text| trainer.env.expand(text))?;
    let is_local = Address::from_host(&host).may_be_in_namespace(pod.namespace());
    is_local.then(|| EnvMaster {
        address: MasterAddress::Host(Operand::Known(host)),
        port: port.map(Operand::Known),
        is_master: false,
    })
}

/// Returns the cause and the remedy, for a pod that has the inject label and no master.
fn describe_missing_master(pod: &Pod, job: &Job) -> String {
    if let Some(hint) = job.workload.no_master_hint {
        return format!("{hint}, or the annotation wait-for-master.io/master");
    }
    let cause = if pod
        .app_containers()
        .any(|(_, app)| !app.env_from.is_empty())
    {
        "what envFrom holds can't be seen at admission"
    } else {
        "the pod names no master"
    };
    let is_in_batch_job = find_controller(&pod.metadata)
        .is_some_and(|owner| owner.kind == "Job" && owner.api_version == "batch/v1");
    let alternative = if is_in_batch_job {
        ", or give its Job completionMode: Indexed, which also gives ranks"
    } else {
        ""
    };
    format!("{cause}; set the annotation wait-for-master.io/master{alternative}")
}
