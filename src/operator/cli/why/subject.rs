//! Reads the object that `why` is asked about, and the metadata of the pods' owners, through API
//! discovery.

use std::collections::{BTreeMap, HashSet};

use futures_util::future::join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{
    APIResource, APIResourceList, ObjectMeta, OwnerReference,
};
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::core::GroupVersion;
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::Value;

use crate::operator::diagnosis::snapshot::{MAX_OWNER_DEPTH, Snapshot};
use crate::operator::k8s::client::{Unavailable, describe_error};
use crate::operator::k8s::collection::{Collection, Discovery};
use crate::operator::k8s::limits::RawObject;
use crate::operator::k8s::objects::build_owner_reference;
use crate::operator::k8s::pod_status::Condition;

/// The object that the user named.
pub struct Subject {
    pub reference: OwnerReference,
    pub conditions: Vec<Condition>,
}

impl Subject {
    pub async fn fetch(client: &Client, kind: &str, name: &str) -> Result<Self, String> {
        let resource = discover_resource(client, kind)
            .await
            .map_err(|error| format!("API discovery failed: {}", describe_error(&error)))?
            .ok_or_else(|| format!("the cluster has no namespaced kind {kind:?}"))?;
        let api: Api<DynamicObject> = Api::default_namespaced_with(client.clone(), &resource);
        let object = Collection::from_api(&api)
            .get_raw(name)
            .await
            .map_err(|error| {
                let namespace = client.default_namespace();
                format!("in the namespace {namespace}: {}", describe_error(&error))
            })?;
        Ok(Self::from_object(&resource, &object))
    }

    /// Also reads the conditions of an object that exceeds a size limit, as they report that limit.
    fn from_object(resource: &ApiResource, object: &RawObject) -> Self {
        let fields: Value = object.decode().unwrap_or_default();
        let (version, kind) = (&resource.api_version, &resource.kind);
        Self {
            reference: build_owner_reference(version, kind, &object.name, &object.uid),
            conditions: Vec::deserialize(&fields["status"]["conditions"]).unwrap_or_default(),
        }
    }
}

/// Finds the resource for a kind, its plural or a short name, with or without `.GROUP`. As in
/// kubectl, the API server's order of groups decides between kinds of the same name.
async fn discover_resource(client: &Client, name: &str) -> kube::Result<Option<ApiResource>> {
    let name = name.to_ascii_lowercase();
    let (kind, group) = name.split_once('.').unwrap_or((&name, ""));
    if group.is_empty()
        && let Some(resource) = find_resource(&client.list_core_api_resources("v1").await?, kind)
    {
        return Ok(Some(resource));
    }
    let mut versions = Vec::new();
    for candidate in client.list_api_groups().await?.groups {
        if candidate.name.starts_with(group) {
            versions.extend(candidate.preferred_version);
            versions.extend(candidate.versions);
        }
    }
    let lists = versions
        .iter()
        .map(|version| client.list_api_group_resources(&version.group_version));
    // A group whose server is down must not hide the others.
    let mut lists = join_all(lists).await.into_iter().flatten();
    Ok(lists.find_map(|list| find_resource(&list, kind)))
}

fn find_resource(list: &APIResourceList, name: &str) -> Option<ApiResource> {
    let matches_name = |resource: &&APIResource| {
        let mut short_names = resource.short_names.iter().flatten();
        let has_name = resource.name == name
            || resource.kind.eq_ignore_ascii_case(name)
            || short_names.any(|short_name| short_name == name);
        has_name && resource.namespaced && !resource.name.contains('/')
    };
    let resource = list.resources.iter().find(matches_name)?;
    let version: GroupVersion = list.group_version.parse().ok()?;
    let kind = version.with_kind(&resource.kind);
    Some(ApiResource::from_gvk_with_plural(&kind, &resource.name))
}

/// Adds the metadata of the pods' direct and indirect owners to `snapshot`, with one list request
/// for each kind.
pub async fn add_owners(client: &Client, snapshot: &mut Snapshot) {
    let mut listed_kinds = HashSet::new();
    for _ in 0..MAX_OWNER_DEPTH {
        // Each kind, and whether it owns an injected pod.
        let mut kinds: BTreeMap<(String, String), bool> = BTreeMap::new();
        for pod in snapshot.list_pods() {
            let top = snapshot.list_owners(&pod.metadata).last();
            if let Some(top) = top.filter(|top| snapshot.find_owner_metadata(&top.uid).is_none()) {
                let kind = (top.api_version.clone(), top.kind.clone());
                *kinds.entry(kind).or_default() |= snapshot.is_injected(pod);
            }
        }
        kinds.retain(|kind, _| listed_kinds.insert(kind.clone()));
        if kinds.is_empty() {
            return;
        }
        for ((api_version, kind), owns_injected_pod) in kinds {
            match list_metadata_of_kind(client, &api_version, &kind).await {
                Ok(owners) => owners
                    .into_iter()
                    .for_each(|owner| snapshot.add_owner(owner)),
                Err(Unavailable::Forbidden) if owns_injected_pod => {
                    snapshot
                        .forbidden
                        .push(format!("the owners of kind {kind}"));
                }
                // The chain ends at a kind that is no longer served.
                Err(_) => {}
            }
        }
    }
}

async fn list_metadata_of_kind(
    client: &Client,
    api_version: &str,
    kind: &str,
) -> Result<Vec<ObjectMeta>, Unavailable> {
    let resource = Discovery::new(client.clone())
        .find_resource(api_version, kind)
        .await?;
    let api: Api<DynamicObject> = Api::default_namespaced_with(client.clone(), &resource);
    let objects = api.list_metadata(&ListParams::default()).await;
    let objects = objects
        .map_err(|error| Unavailable::from(&error))?
        .into_iter();
    Ok(objects.map(|object| object.metadata).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn object_that_is_nested_too_deeply_still_shows_its_conditions() {
        let spec = format!("{}1{}", r#"{"a":"#.repeat(130), "}".repeat(130));
        let status = r#"{"conditions":[{"type":"Running","reason":"InvalidSpec"}]}"#;
        let json = format!(r#"{{"metadata":{{"uid":"u"}},"spec":{spec},"status":{status}}}"#);
        let resource = ApiResource::erase::<k8s_openapi::api::batch::v1::Job>(&());
        let subject = Subject::from_object(&resource, &RawObject::parse(&json).unwrap());
        assert_eq!(subject.reference.uid, "u");
        assert_eq!(subject.conditions[0].reason, "InvalidSpec");
    }
}
