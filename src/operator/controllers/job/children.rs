//! Builds the manifests of a RendezvousJob's Jobs, Services and PodGroup from its spec, with no
//! I/O.

use k8s_openapi::api::batch::v1::{Job, JobSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use crate::operator::api::job::{Gang, JobFramework, RendezvousJobSpec, Role};
use crate::operator::controllers::services::HeadlessService;
use crate::operator::k8s::formats::drop_nulls;
use crate::operator::k8s::names::{
    ATTEMPT, JOB_LABEL, MANAGED_BY, NAME, ROLE_LABEL, build_service_name,
};
use crate::operator::k8s::pod::Labels;
use crate::operator::model::failure::DISRUPTION_TARGET;
use crate::operator::workloads::system::COMPLETION_INDEX;

/// Attempts rotate through this many master Service names, which bounds the Services of a job that
/// restarts without limit.
const MASTER_SERVICE_COUNT: i32 = 4;
/// Kubernetes truncates a Service's Endpoints at this count, and kube-dns has no record for the
/// remaining pods.
const MAX_ENDPOINTS: i32 = 1000;
pub const VOLCANO_QUEUE: &str = "scheduling.volcano.sh/queue-name";

/// The inputs from which the children of one attempt are built.
pub struct ChildBuilder<'a> {
    pub owner: &'a OwnerReference,
    pub namespace: &'a str,
    pub spec: &'a RendezvousJobSpec,
    pub attempt: i32,
    /// A pod of an earlier attempt is still Terminating, on a NotReady node.
    pub has_earlier_pods: bool,
    pub cluster_domain: &'a str,
    pub volcano_queue: Option<&'a str>,
}

pub fn get_pod_group_resource(gang: Gang) -> ApiResource {
    ApiResource::from_gvk(&match gang {
        Gang::Volcano => GroupVersionKind::gvk("scheduling.volcano.sh", "v1beta1", "PodGroup"),
        Gang::Coscheduling => GroupVersionKind::gvk("scheduling.x-k8s.io", "v1alpha1", "PodGroup"),
    })
}

/// The name of the Indexed Job that runs `role`.
pub fn format_job_name(rendezvous_job_name: &str, role: &Role) -> String {
    format!("{rendezvous_job_name}-{}", role.name)
}

/// The patch that restores `labels` on the existing child `live`, or `None` if it still has the job
/// label by which the caches select it.
pub fn build_label_patch(live: &DynamicObject, labels: &Labels) -> Option<Patch<Value>> {
    let patch = || Patch::Merge(json!({"metadata": {"uid": live.uid(), "labels": labels}}));
    (live.labels().get(JOB_LABEL) != labels.get(JOB_LABEL)).then(patch)
}

impl ChildBuilder<'_> {
    pub fn count_pods(&self) -> i32 {
        self.spec.roles.iter().map(|role| role.replicas).sum()
    }

    pub fn format_pod_fqdn(&self, role: &Role, index: i32) -> String {
        let job = &self.owner.name;
        format!(
            "{}-{index}.{job}.{}.svc.{}",
            format_job_name(job, role),
            self.namespace,
            self.cluster_domain
        )
    }

    /// The host name that the pods get as `MASTER_ADDR`.
    pub fn get_master_address(&self) -> String {
        match self.build_master_service() {
            Some(HeadlessService { name, .. }) => {
                format!("{name}.{}.svc.{}", self.namespace, self.cluster_domain)
            }
            None => self.format_pod_fqdn(&self.spec.roles[0], 0),
        }
    }

    /// The Service that selects only the master pod, or `None` if the pods use the master's own
    /// FQDN.
    ///
    /// That FQDN is unusable after a restart, when DNS caches hold the previous master's IP, and in
    /// a job with more than `MAX_ENDPOINTS` pods. TensorFlow addresses every pod by its FQDN, so
    /// the Service would not help it.
    pub fn build_master_service(&self) -> Option<HeadlessService> {
        let is_pod_name_usable = self.attempt == 0 && self.count_pods() <= MAX_ENDPOINTS;
        if is_pod_name_usable || self.spec.framework == JobFramework::Tensorflow {
            return None;
        }
        let name_index = self.attempt % MASTER_SERVICE_COUNT;
        let attempt = self.attempt.to_string();
        let mut selector = vec![
            (JOB_LABEL, self.owner.name.as_str()),
            (ROLE_LABEL, &self.spec.roles[0].name),
            (COMPLETION_INDEX, "0"),
        ];
        // The label is conditional because the pods of an attempt that 0.3.0 started lack this label.
        if self.has_earlier_pods {
            selector.push((ATTEMPT, &attempt));
        }
        let name = build_service_name(&format!("{}/{name_index}", self.owner.uid));
        Some(HeadlessService::new(name, self.owner.clone(), &selector))
    }

    /// The labels and owner reference that every child has.
    pub fn build_metadata(&self, name: String) -> ObjectMeta {
        let labels = [
            (MANAGED_BY.to_owned(), NAME.to_owned()),
            (JOB_LABEL.to_owned(), self.owner.name.clone()),
        ];
        ObjectMeta {
            name: Some(name),
            labels: Some(labels.into()),
            owner_references: Some(vec![self.owner.clone()]),
            ..ObjectMeta::default()
        }
    }

    /// A PodGroup whose `minMember` is the job's pod count.
    pub fn build_pod_group(&self, gang: Gang) -> DynamicObject {
        let mut group = DynamicObject::new(&self.owner.name, &get_pod_group_resource(gang));
        *group.meta_mut() = self.build_metadata(self.owner.name.clone());
        let mut spec = json!({"minMember": self.count_pods()});
        // Volcano reads these from a pod only when it creates the PodGroup itself.
        if gang == Gang::Volcano {
            let queue =
                self.find_template_string(|pod| &pod["metadata"]["annotations"][VOLCANO_QUEUE]);
            let job_queue = self.volcano_queue.filter(|name| !name.is_empty());
            spec["queue"] = json!(queue.as_deref().or(job_queue));
            spec["priorityClassName"] = json!(self.find_priority_class());
            drop_nulls(&mut spec);
        }
        group.data(json!({"spec": spec}))
    }

    /// The `priorityClassName` of the first role that sets one, which applies to the whole job.
    pub fn find_priority_class(&self) -> Option<String> {
        self.find_template_string(|pod| &pod["spec"]["priorityClassName"])
    }

    /// The first non-empty string that `get_field` selects from a role's pod template.
    fn find_template_string(&self, get_field: fn(&Value) -> &Value) -> Option<String> {
        self.spec.roles.iter().find_map(|role| {
            let value = get_field(&role.template.parse()).as_str()?.to_owned();
            (!value.is_empty()).then_some(value)
        })
    }

    /// The headless Service that is named after the job and is the `subdomain` of all its pods.
    pub fn build_job_service(&self) -> HeadlessService {
        let name = &self.owner.name;
        HeadlessService::new(name.clone(), self.owner.clone(), &[(JOB_LABEL, name)])
    }

    /// The Indexed Job that runs `role`, with `template` as its pod template.
    pub fn build_job(&self, role: &Role, template: Value) -> DynamicObject {
        let mut job = Job {
            metadata: self.build_metadata(format_job_name(&self.owner.name, role)),
            spec: Some(JobSpec {
                completion_mode: Some("Indexed".to_owned()),
                completions: Some(role.replicas),
                parallelism: Some(role.replicas),
                // A replacement pod can't join a running group, so the controller restarts all roles.
                backoff_limit: Some(0),
                ..JobSpec::default()
            }),
            status: None,
        };
        job.labels_mut()
            .insert(ROLE_LABEL.to_owned(), role.name.clone());
        job.annotations_mut()
            .insert(ATTEMPT.to_owned(), self.attempt.to_string());

        // The template stays JSON, because typed structs drop the fields of a newer Kubernetes.
        let mut job: DynamicObject =
            serde_json::from_value(json!(job)).expect("a Job is an object");
        job.data["spec"]["template"] = template;
        // With this rule, the Job's conditions record a disruption even after its pod is deleted.
        let disrupted = json!([{"type": DISRUPTION_TARGET, "status": "True"}]);
        job.data["spec"]["podFailurePolicy"] =
            json!({"rules": [{"action": "FailJob", "onPodConditions": disrupted}]});
        job
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::controllers::job::state::JobState;

    #[test]
    fn volcano_queue_of_a_template_overrides_that_of_the_job() {
        let build_metadata = |name: &str| json!({"annotations": {VOLCANO_QUEUE: name}});
        let template_with_queue =
            json!({"metadata": build_metadata("pods"), "spec": {"priorityClassName": "high"}});
        for (metadata, template, expected) in [
            (json!({}), json!({}), json!({"minMember": 2})),
            (
                build_metadata("job"),
                json!({}),
                json!({"minMember": 2, "queue": "job"}),
            ),
            (
                build_metadata("job"),
                template_with_queue,
                json!({"minMember": 2, "queue": "pods", "priorityClassName": "high"}),
            ),
        ] {
            let roles = json!([{"name": "a", "template": {}}, {"name": "b", "template": template}]);
            let object = json!({"metadata": metadata, "spec": {"roles": roles}});
            let job = JobState::from(serde_json::from_value::<DynamicObject>(object).unwrap());
            let builder = ChildBuilder {
                owner: &job.owner,
                namespace: "n",
                spec: job.spec.as_ref().unwrap(),
                attempt: 0,
                has_earlier_pods: false,
                cluster_domain: "cluster.local",
                volcano_queue: job.volcano_queue.as_deref(),
            };
            assert_eq!(
                builder.build_pod_group(Gang::Volcano).data["spec"],
                expected
            );
        }
    }
}
