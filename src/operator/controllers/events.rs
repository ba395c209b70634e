//! Creates Kubernetes Events. An Event's name is a hash of its content, so it is created once,
//! whichever replica is the leader and however often that restarts.

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;

use super::conditions::sanitize_message;
use super::reasons::{PodReason, Reason};
use crate::operator::k8s::client::{Scope, describe_error, get_status_code};
use crate::operator::k8s::gate::CONCURRENCY;
use crate::operator::k8s::names::{NAME, compute_short_hash};
use crate::operator::model::pod_state::PodState;

/// Leaves room for the hash within the 253 characters of an object's name.
const MAX_NAME_PREFIX_CHARS: usize = 200;

/// An Event that has not been created yet.
pub struct PendingEvent {
    pub involved_object: OwnerReference,
    pub reason: Reason,
    pub message: String,
}

impl PendingEvent {
    pub fn for_pod(pod: &PodState, reason: PodReason, message: &str) -> Self {
        Self::for_object(pod.to_reference(), reason, message)
    }

    pub fn for_object(involved_object: OwnerReference, reason: PodReason, message: &str) -> Self {
        Self {
            involved_object,
            reason: Reason::Pod(reason),
            message: message.to_owned(),
        }
    }

    /// Returns the Event's name. `occurrence` distinguishes Events with equal content that can
    /// recur. For a status, it is the resource version of the write.
    pub fn compute_name(&self, occurrence: Option<u64>) -> String {
        let object = &self.involved_object;
        let prefix: String = object.name.chars().take(MAX_NAME_PREFIX_CHARS).collect();
        let hash = compute_short_hash(&format!(
            "{} {} {} {occurrence:?}",
            object.uid,
            self.reason.as_str(),
            self.message
        ));
        format!("{}.{hash}", prefix.trim_end_matches(['.', '-']))
    }

    /// Creates the Event unless it exists. Events are best-effort, so an error is only logged.
    pub async fn publish(self, scope: &Scope, namespace: &str, occurrence: Option<u64>) {
        let event = self.into_event(namespace, occurrence);
        let api = scope.namespaced_api::<Event>(namespace);
        if let Err(error) = api.create(&PostParams::default(), &event).await
            && get_status_code(&error) != Some(409)
            && !is_namespace_terminating(&error)
        {
            let error = describe_error(&error);
            tracing::warn!(namespace, "can't record an Event: {error}");
        }
    }

    fn into_event(self, namespace: &str, occurrence: Option<u64>) -> Event {
        let now = Some(Time(Timestamp::now()));
        let event_type = if self.reason.is_warning() {
            "Warning"
        } else {
            "Normal"
        };
        Event {
            metadata: ObjectMeta {
                name: Some(self.compute_name(occurrence)),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some(self.involved_object.api_version),
                kind: Some(self.involved_object.kind),
                name: Some(self.involved_object.name),
                namespace: Some(namespace.to_owned()),
                uid: Some(self.involved_object.uid),
                ..ObjectReference::default()
            },
            type_: Some(event_type.to_owned()),
            reason: Some(self.reason.as_str().to_owned()),
            message: Some(sanitize_message(&self.message)),
            source: Some(EventSource {
                component: Some(NAME.to_owned()),
                host: None,
            }),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: Some(1),
            ..Event::default()
        }
    }
}

/// Publishes `events` concurrently, with no occurrence in their names.
pub async fn publish_all(scope: &Scope, namespace: &str, events: Vec<PendingEvent>) {
    let events = events.into_iter();
    let requests = Vec::from_iter(events.map(|event| event.publish(scope, namespace, None)));
    stream::iter(requests)
        .buffer_unordered(CONCURRENCY)
        .count()
        .await;
}

fn is_namespace_terminating(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else {
        return false;
    };
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    causes.any(|cause| cause.reason == "NamespaceTerminating")
}
