//! Creates and repairs the objects that the operator owns: Services, Jobs, PodGroups and Kueue
//! Workloads. It never adopts or modifies an object of the same name that has another owner.

use std::fmt::Debug;

use kube::api::{Patch, PatchParams};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::reasons::{JobReason, RendezvousReason};
use crate::operator::k8s::client::{describe_error, get_status_code};
use crate::operator::k8s::collection::get_resource_version;
use crate::operator::k8s::objects::find_controller;

/// Awaits `create`, which must be a request to create `desired`, and calls [`repair_owned`] if the
/// object already exists. Returns the object's resource version.
pub async fn ensure_owned<K: Resource + Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    kind: &str,
    desired: &K,
    create: impl Future<Output = kube::Result<K>>,
    build_repair_patch: impl FnOnce(&K) -> Option<Patch<Value>>,
) -> Result<u64, CreateError> {
    match create.await {
        Ok(created) => Ok(get_resource_version(&created)),
        Err(error) if get_status_code(&error) == Some(409) => {
            repair_owned(api, kind, desired, build_repair_patch).await
        }
        Err(error) => Err(CreateError::from_api_error(
            kind,
            &desired.name_any(),
            &error,
        )),
    }
}

/// Gets the object that has the name of `desired`, and checks that both have the same controller.
/// Then applies the patch that `build_repair_patch` returns for it, which should have the object's
/// uid as a precondition. Returns the object's resource version.
pub async fn repair_owned<K: Resource + Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    kind: &str,
    desired: &K,
    build_repair_patch: impl FnOnce(&K) -> Option<Patch<Value>>,
) -> Result<u64, CreateError> {
    let name = desired.name_any();
    let convert_error = |error| CreateError::from_api_error(kind, &name, &error);
    let existing = api.get(&name).await.map_err(convert_error)?;
    let get_owner_uid = |object: &K| Some(find_controller(object.meta())?.uid.clone());
    if get_owner_uid(&existing).is_none_or(|uid| Some(uid) != get_owner_uid(desired)) {
        return Err(CreateError::name_taken(kind, &name));
    }
    let Some(patch) = build_repair_patch(&existing) else {
        return Ok(get_resource_version(&existing));
    };
    let repaired = api.patch(&name, &PatchParams::default(), &patch).await;
    Ok(get_resource_version(&repaired.map_err(convert_error)?))
}

/// Why an object could not be created. Each variant holds a message for the user.
#[derive(Clone, Debug, PartialEq)]
pub enum CreateError {
    /// An object of that name has another owner.
    NameTaken(String),
    /// The object is invalid or forbidden.
    Refused(String),
    /// Its CustomResourceDefinition is not installed.
    NoSuchKind(String),
    /// An error that is unrelated to the object, such as a timeout.
    Transient(String),
}

impl CreateError {
    pub fn name_taken(kind: &str, name: &str) -> Self {
        Self::NameTaken(format!(
            "a {kind} named {name} already exists, and belongs to something else"
        ))
    }

    pub fn from_api_error(kind: &str, name: &str, error: &kube::Error) -> Self {
        let message = format!("{kind} {name}: {}", describe_error(error));
        match get_status_code(error) {
            Some(400 | 403 | 422) => Self::Refused(message),
            _ => Self::Transient(message),
        }
    }

    /// Returns the reason for a RendezvousJob's status. A transient error is only retried.
    pub fn to_job_reason(&self) -> Option<JobReason> {
        match self {
            Self::NameTaken(_) => Some(JobReason::NameTaken),
            Self::Refused(_) => Some(JobReason::Refused),
            Self::NoSuchKind(_) => Some(JobReason::UnknownKind),
            Self::Transient(_) => None,
        }
    }

    /// Returns the reason for a Rendezvous' status. A transient error is only retried.
    pub fn to_rendezvous_reason(&self) -> Option<RendezvousReason> {
        match self {
            Self::NameTaken(_) => Some(RendezvousReason::NameTaken),
            Self::Refused(_) => Some(RendezvousReason::Refused),
            Self::NoSuchKind(_) => Some(RendezvousReason::UnknownKind),
            Self::Transient(_) => None,
        }
    }

    pub fn message(&self) -> &str {
        match self {
            Self::NameTaken(message)
            | Self::Refused(message)
            | Self::NoSuchKind(message)
            | Self::Transient(message) => message,
        }
    }
}
