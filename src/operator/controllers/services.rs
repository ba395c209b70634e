//! Creates and repairs the operator's headless Services, which give masters their DNS names. It
//! compares each with the cache first, so an unchanged Service costs no request.

use k8s_openapi::api::core::v1::{Service, ServiceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{Patch, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::owned::{CreateError, ensure_owned, repair_owned};
use crate::operator::k8s::cache::Cache;
use crate::operator::k8s::client::Scope;
use crate::operator::k8s::names::{MANAGED_BY, NAME};
use crate::operator::k8s::objects::find_controller;
use crate::operator::k8s::pod::Labels;

/// The fields of an existing Service that the cache stores.
#[derive(PartialEq)]
pub struct ServiceState {
    owner_uid: String,
    /// The name of the RendezvousJob that owns the Service, if one does.
    pub job_name: Option<String>,
    /// `None` if our label or `publishNotReadyAddresses` has been changed.
    selector: Option<Labels>,
}

impl ServiceState {
    /// Returns `None` for a Service without an owner, which can't be ours.
    pub fn from_service(service: Service) -> Option<Self> {
        let owner = find_controller(&service.metadata)?.clone();
        let has_label = service.labels().get(MANAGED_BY).map(String::as_str) == Some(NAME);
        let spec = service.spec.unwrap_or_default();
        let is_intact = has_label && spec.publish_not_ready_addresses == Some(true);
        Some(Self {
            owner_uid: owner.uid,
            job_name: (owner.kind == "RendezvousJob").then_some(owner.name),
            selector: spec.selector.filter(|_| is_intact),
        })
    }
}

/// A Service that should exist.
#[derive(Clone, Debug, PartialEq)]
pub struct HeadlessService {
    pub name: String,
    pub owner: OwnerReference,
    pub selector: Labels,
}

impl HeadlessService {
    pub fn new(name: String, owner: OwnerReference, selector: &[(&str, &str)]) -> Self {
        let labels = selector
            .iter()
            .map(|&(key, value)| (key.into(), value.into()));
        Self {
            name,
            owner,
            selector: labels.collect(),
        }
    }

    /// Whether `cache` has this Service, with this owner and selector.
    pub fn is_up_to_date(&self, namespace: &str, cache: &Cache<ServiceState>) -> bool {
        cache.get(namespace, &self.name).is_some_and(|state| {
            state.owner_uid == self.owner.uid && state.selector.as_ref() == Some(&self.selector)
        })
    }

    /// Creates or repairs the Service. Returns the resource version of the write, or 0 if it was up
    /// to date.
    pub async fn ensure(
        &self,
        scope: &Scope,
        namespace: &str,
        cache: &Cache<ServiceState>,
    ) -> Result<u64, CreateError> {
        if self.is_up_to_date(namespace, cache) {
            return Ok(0);
        }
        let api: Api<Service> = scope.namespaced_api(namespace);
        let (desired, params) = (self.build_manifest(), PostParams::default());
        let build_patch = |existing: &Service| Some(self.build_repair_patch(existing));
        if cache.get(namespace, &self.name).is_some() {
            return repair_owned(&api, "Service", &desired, build_patch).await;
        }
        let create = api.create(&params, &desired);
        ensure_owned(&api, "Service", &desired, create, build_patch).await
    }

    fn build_manifest(&self) -> Service {
        Service {
            metadata: ObjectMeta {
                name: Some(self.name.clone()),
                labels: Some([(MANAGED_BY.to_owned(), NAME.to_owned())].into()),
                owner_references: Some(vec![self.owner.clone()]),
                ..ObjectMeta::default()
            },
            spec: Some(ServiceSpec {
                cluster_ip: Some("None".to_owned()),
                // A master is often not Ready until its workers have joined.
                publish_not_ready_addresses: Some(true),
                selector: Some(self.selector.clone()),
                ..ServiceSpec::default()
            }),
            status: None,
        }
    }

    fn build_repair_patch(&self, existing: &Service) -> Patch<Value> {
        let mut selector = json!(self.selector);
        selector["$patch"] = "replace".into();
        Patch::Strategic(json!({
            "metadata": {"uid": existing.uid(), "labels": {MANAGED_BY: NAME}},
            "spec": {"publishNotReadyAddresses": true, "selector": selector},
        }))
    }
}
