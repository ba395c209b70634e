//! Creates a RendezvousJob's PodGroup, Services and Jobs. An existing object with another owner is
//! an error, and is never adopted.

use k8s_openapi::api::batch::v1::Job;
use kube::api::{ApiResource, DynamicObject, PostParams};
use kube::core::Request;
use kube::{Api, ResourceExt};

use super::caches::JobCaches;
use super::children::{ChildBuilder, build_label_patch, get_pod_group_resource};
use super::kueue::apply_pod_set_assignment;
use super::template::build_pod_template;
use crate::operator::api::job::Gang;
use crate::operator::controllers::events::PendingEvent;
use crate::operator::controllers::owned::{CreateError, ensure_owned};
use crate::operator::controllers::reasons::{JobReason, Reason};
use crate::operator::k8s::client::{Scope, Unavailable, describe_error};

/// The resource versions of the last Service and Job that were written, or 0 for none.
#[derive(Default)]
pub struct WrittenVersions {
    pub service: u64,
    pub job: u64,
}

/// Ensures the PodGroup, then the Services, then creates the Jobs of the roles at the indexes
/// `missing_roles`. Stops at the first error. `workload` is the admitted Kueue Workload, if any.
pub async fn create_children(
    caches: &JobCaches,
    builder: &ChildBuilder<'_>,
    missing_roles: &[usize],
    workload: Option<&DynamicObject>,
    written: &mut WrittenVersions,
) -> Result<(), CreateError> {
    let scope = &caches.cluster.scope;
    // Validate all templates first. They are rebuilt below, to keep only one in memory at a time.
    for &role_index in missing_roles {
        build_pod_template(builder, role_index).map_err(CreateError::Refused)?;
    }
    if let Some(gang) = builder.spec.gang {
        ensure_pod_group(caches, builder, gang).await?;
    }
    let (namespace, services) = (builder.namespace, &caches.cluster.services);
    for service in [builder.build_job_service()]
        .into_iter()
        .chain(builder.build_master_service())
    {
        let version = service.ensure(scope, namespace, services).await?;
        written.service = written.service.max(version);
    }
    // Otherwise a role that is always rejected would start and stop the earlier roles on each retry.
    if builder.attempt > 0 {
        for &role_index in missing_roles.iter().skip(1) {
            let job = build_role_job(scope, builder, role_index, workload).await?;
            dry_run_create(scope, &job, builder).await?;
        }
    }
    for &role_index in missing_roles {
        let job = build_role_job(scope, builder, role_index, workload).await?;
        let version = ensure_child(scope, &ApiResource::erase::<Job>(&()), &job, builder).await?;
        written.job = written.job.max(version);
    }
    Ok(())
}

/// The Job for one role, with the node placement that Kueue assigned in `workload`.
async fn build_role_job(
    scope: &Scope,
    builder: &ChildBuilder<'_>,
    role_index: usize,
    workload: Option<&DynamicObject>,
) -> Result<DynamicObject, CreateError> {
    let role = &builder.spec.roles[role_index];
    let mut template = build_pod_template(builder, role_index).map_err(CreateError::Refused)?;
    if let Some(workload) = workload {
        apply_pod_set_assignment(scope, workload, &role.name, &mut template).await?;
    }
    Ok(builder.build_job(role, template))
}

/// Checks that the API server would accept `job`, without creating it.
async fn dry_run_create(
    scope: &Scope,
    job: &DynamicObject,
    builder: &ChildBuilder<'_>,
) -> Result<(), CreateError> {
    let api = scope.dynamic_api(&ApiResource::erase::<Job>(&()), Some(builder.namespace));
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let create = api.create(&dry_run, job);
    let repair = |live: &DynamicObject| build_label_patch(live, job.labels());
    ensure_owned(&api, "Job", job, create, repair)
        .await
        .map(drop)
}

/// Creates the job's PodGroup unless the cache has it, and waits until the cache does.
async fn ensure_pod_group(
    caches: &JobCaches,
    builder: &ChildBuilder<'_>,
    gang: Gang,
) -> Result<(), CreateError> {
    let groups = caches.get_pod_groups(gang);
    let resource = get_pod_group_resource(gang);
    let availability = groups.wait_for_first_list().await;
    if availability == Err(Unavailable::NoSuchKind) {
        let message = format!("{} PodGroup is not installed", resource.api_version);
        return Err(CreateError::NoSuchKind(message));
    }
    let owner = groups.get(builder.namespace, &builder.owner.name);
    if availability.is_ok() && owner.is_some_and(|owner| owner.uid == builder.owner.uid) {
        return Ok(());
    }
    let group = builder.build_pod_group(gang);
    let version = ensure_child(&caches.cluster.scope, &resource, &group, builder).await?;
    groups.wait_for_version(version).await;
    Ok(())
}

/// Creates `child`, or restores its labels if the job already owns it. Publishes an Event for the
/// fields that the API server does not know. Returns the child's resource version.
async fn ensure_child(
    scope: &Scope,
    resource: &ApiResource,
    child: &DynamicObject,
    builder: &ChildBuilder<'_>,
) -> Result<u64, CreateError> {
    let api = scope.dynamic_api(resource, Some(builder.namespace));
    let (kind, name) = (&resource.kind, child.name_any());
    let create = async {
        let result = create_strictly(scope, &api, child).await;
        let Some(fields) = result.as_ref().err().and_then(parse_unknown_fields) else {
            return result;
        };
        // An unknown field may be a typo or belong to a newer Kubernetes, so it is only a warning.
        let event = PendingEvent {
            involved_object: builder.owner.clone(),
            reason: Reason::Job(JobReason::UnknownField),
            message: format!("the API server drops from the {kind} {name}: {fields}"),
        };
        event.publish(scope, builder.namespace, None).await;
        api.create(&PostParams::default(), child).await
    };
    let repair = |live: &DynamicObject| build_label_patch(live, child.labels());
    ensure_owned(&api, kind, child, create, repair).await
}

/// Creates `child` with `fieldValidation=Strict`, which kube's `PostParams` can't set.
async fn create_strictly(
    scope: &Scope,
    api: &Api<DynamicObject>,
    child: &DynamicObject,
) -> kube::Result<DynamicObject> {
    let body = serde_json::to_vec(child).map_err(kube::Error::SerdeError)?;
    let request = Request::new(api.resource_url()).create(&PostParams::default(), body);
    let mut request = request.map_err(kube::Error::BuildRequest)?;
    *request.uri_mut() = format!("{}?fieldValidation=Strict", api.resource_url())
        .parse()
        .expect("this is a path");
    scope.client.request(request).await
}

/// The list of unknown fields in the error of a strict create, or `None` for any other error.
fn parse_unknown_fields(error: &kube::Error) -> Option<String> {
    describe_error(error)
        .split_once("strict decoding error: ")
        .map(|(_, fields)| fields.to_owned())
}
