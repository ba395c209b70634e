//! Creates the headless Services that give masters a DNS name. There is one for:
//!
//! - each Rendezvous that selects its master by labels;
//! - each Indexed Job or StatefulSet whose pods refer to one. Admission sets its name as the
//!   subdomain of a Job that has none, or as the master's address if the workload's own Service is
//!   missing or omits unready pods.
//!
//! Anyone can write a pod's owner reference, so a workload is read before its Service is created.

use std::collections::{BTreeMap, HashSet};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::Value;

use super::view::NamespaceView;
use crate::operator::controllers::cluster::Cluster;
use crate::operator::controllers::events::PendingEvent;
use crate::operator::controllers::owned::CreateError;
use crate::operator::controllers::reasons::PodReason;
use crate::operator::controllers::services::HeadlessService;
use crate::operator::k8s::client::{Scope, describe_error, get_status_code};
use crate::operator::k8s::collection::Collection;
use crate::operator::k8s::gate::CONCURRENCY;
use crate::operator::k8s::names::{
    JOB_UID, MANUAL_JOB_UID, build_master_service_name, build_service_name,
};
use crate::operator::k8s::objects::build_owner_reference;
use crate::operator::model::pod_state::PodState;
use crate::operator::workloads::kubernetes::POD_NAME;
use crate::operator::workloads::system::COMPLETION_INDEX;

/// Keyed by the name of the Service that could not be created.
pub type ServiceErrors = BTreeMap<String, CreateError>;

/// Returns the Services that should exist, by name. Their owners are not verified yet.
pub fn plan_services(view: &NamespaceView) -> BTreeMap<String, HeadlessService> {
    let mut seen = HashSet::new();
    let live_pods = view.groups.pods().filter(|pod| pod.is_live());
    let for_workloads = live_pods.filter_map(|pod| {
        let owner_uid = &pod.owner.as_ref()?.uid;
        seen.insert((owner_uid, &pod.subdomain, &pod.record.master_service))
            .then(|| build_workload_service(pod))?
    });
    let for_rendezvous = view.live_rendezvous().filter_map(|rendezvous| {
        Some(HeadlessService {
            selector: rendezvous.get_valid_rule()?.master_selector.clone()?,
            name: build_master_service_name(&rendezvous.owner.name),
            owner: rendezvous.owner.clone(),
        })
    });
    for_workloads
        .chain(for_rendezvous)
        .map(|service| (service.name.clone(), service))
        .collect()
}

/// Returns the Service of the pod's owner, if the pod's subdomain or master address refers to it.
fn build_workload_service(pod: &PodState) -> Option<HeadlessService> {
    let (owner, record) = (pod.owner.as_ref()?, &pod.record);
    let name = build_service_name(&owner.uid);
    let master_service = record.master_service.as_ref();
    let is_master_address = master_service.is_some_and(|host| host.starts_with(&name));
    let uid_key = if pod.labels.contains_key(MANUAL_JOB_UID) {
        MANUAL_JOB_UID
    } else {
        JOB_UID
    };
    let job_label = (uid_key, owner.uid.as_str());
    let (api_version, selector) = match owner.kind.as_str() {
        // As the subdomain, it gives every worker a DNS name too.
        "Job" if pod.subdomain == name => ("batch/v1", vec![job_label]),
        "Job" if is_master_address => ("batch/v1", vec![job_label, (COMPLETION_INDEX, "0")]),
        "StatefulSet" if is_master_address => {
            let (master_name, _) = record.master.as_ref()?.split_once('.')?;
            ("apps/v1", vec![(POD_NAME, master_name)])
        }
        _ => return None,
    };
    let owner = build_owner_reference(api_version, &owner.kind, &owner.name, &owner.uid);
    Some(HeadlessService::new(name, owner, &selector))
}

/// The name and uid of each owner reference that [`verify_owner`] rejected, so that it is read once.
#[derive(Default)]
pub struct InvalidOwners(HashSet<(String, String)>);

/// Creates or repairs `services`, and appends an Event to `events` for each failed write.
pub async fn ensure_services(
    cluster: &Cluster,
    namespace: &str,
    services: BTreeMap<String, HeadlessService>,
    invalid_owners: &mut InvalidOwners,
    events: &mut Vec<PendingEvent>,
) -> ServiceErrors {
    let mut errors = ServiceErrors::new();
    if cluster.scope.excludes(namespace) {
        return errors;
    }
    let previous = std::mem::take(&mut invalid_owners.0);
    let mut requests = Vec::new();
    for service in services.into_values() {
        if previous.contains(&get_owner_key(&service)) {
            invalid_owners.0.insert(get_owner_key(&service));
        } else if !service.is_up_to_date(namespace, &cluster.services) {
            requests
                .push(async move { (ensure_service(cluster, namespace, &service).await, service) });
        }
    }
    let results: Vec<_> = stream::iter(requests)
        .buffer_unordered(CONCURRENCY)
        .collect()
        .await;
    for (result, service) in results {
        match result {
            Ok(()) => {}
            Err(EnsureError::InvalidOwner) => {
                invalid_owners.0.insert(get_owner_key(&service));
            }
            Err(EnsureError::ReadOwner(error)) => drop(errors.insert(service.name, error)),
            Err(EnsureError::Write(error)) => {
                let reason = PodReason::ServiceFailed;
                events.push(PendingEvent::for_object(
                    service.owner,
                    reason,
                    error.message(),
                ));
                errors.insert(service.name, error);
            }
        }
    }
    errors
}

fn get_owner_key(service: &HeadlessService) -> (String, String) {
    (service.owner.name.clone(), service.owner.uid.clone())
}

enum EnsureError {
    InvalidOwner,
    ReadOwner(CreateError),
    Write(CreateError),
}

/// Verifies the owner of `service`, writes the Service, and waits until the cache has it.
async fn ensure_service(
    cluster: &Cluster,
    namespace: &str,
    service: &HeadlessService,
) -> Result<(), EnsureError> {
    let (scope, cache) = (&cluster.scope, &cluster.services);
    let is_valid = verify_owner(scope, namespace, &service.owner).await;
    if !is_valid.map_err(EnsureError::ReadOwner)? {
        return Err(EnsureError::InvalidOwner);
    }
    let version = service.ensure(scope, namespace, cache).await;
    cache
        .wait_for_version(version.map_err(EnsureError::Write)?)
        .await;
    Ok(())
}

/// Returns whether `owner` refers to a Rendezvous, or to an existing Indexed Job or StatefulSet.
async fn verify_owner(
    scope: &Scope,
    namespace: &str,
    owner: &OwnerReference,
) -> Result<bool, CreateError> {
    let workloads = match owner.kind.as_str() {
        // This reference was built from the cached object.
        "Rendezvous" => return Ok(true),
        "Job" => Collection::from_api(&scope.namespaced_api::<Job>(namespace)),
        _ => Collection::from_api(&scope.namespaced_api::<StatefulSet>(namespace)),
    };
    let workload: Value = match workloads.get_raw(&owner.name).await {
        Ok(object) => object.decode().unwrap_or_default(),
        Err(kube::Error::BuildRequest(_)) => return Ok(false),
        Err(error) if matches!(get_status_code(&error), Some(400 | 404)) => return Ok(false),
        Err(error) => {
            let message = format!("can't read a pod's owner: {}", describe_error(&error));
            return Err(CreateError::Transient(message));
        }
    };
    Ok(workload["metadata"]["uid"] == owner.uid.as_str()
        && workload["metadata"]["name"] == owner.name.as_str()
        && (owner.kind != "Job" || workload["spec"]["completionMode"] == "Indexed"))
}
