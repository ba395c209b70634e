//! Builds the conditions of a Rendezvous or RendezvousJob, and writes the status that holds them.
//!
//! One controller writes each status. The diagnosis controller passes its results to that one
//! through the [`DiagnosisStore`], and they become the `Stuck` condition.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{DynamicObject, Patch};
use serde::Serialize;
use serde_json::json;

use crate::operator::diagnosis::cause::Diagnosis;
use crate::operator::k8s::client::{describe_error, get_status_code};
use crate::operator::k8s::collection::Collection;
use crate::operator::k8s::formats::drop_nulls;
use crate::operator::k8s::text::strip_control_sequences;

/// A message may quote a user's input, and the API server rejects a very long one.
const MAX_MESSAGE_BYTES: usize = 8192;
const STUCK_CONDITION: &str = "Stuck";

/// Removes terminal control sequences, and truncates the result to [`MAX_MESSAGE_BYTES`].
pub fn sanitize_message(message: &str) -> String {
    let message = strip_control_sequences(message);
    message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned()
}

/// Builds a condition. Its `lastTransitionTime` is copied from `previous` if its status is unchanged.
pub fn build_condition(
    previous: &[Condition],
    condition_type: &str,
    is_true: bool,
    reason: &str,
    message: &str,
    generation: Option<i64>,
) -> Condition {
    let status = if is_true { "True" } else { "False" };
    let transition_time = previous
        .iter()
        .find(|condition| condition.type_ == condition_type && condition.status == status)
        .map(|condition| condition.last_transition_time.clone());
    Condition {
        type_: condition_type.to_owned(),
        status: status.to_owned(),
        reason: reason.to_owned(),
        message: sanitize_message(message),
        observed_generation: generation,
        last_transition_time: transition_time.unwrap_or_else(|| Time(Timestamp::now())),
    }
}

/// Whether `reason` differs from that of the first of the `previous` conditions.
pub fn is_new_reason(previous: &[Condition], reason: &str) -> bool {
    previous.first().is_none_or(|first| first.reason != reason)
}

/// Replaces the status of the object `name`, with `resource_version` as a precondition.
///
/// Returns the new resource version, or `None` if the object has been modified or deleted. Its
/// watch then triggers another reconcile.
pub async fn replace_status(
    api: &Api<DynamicObject>,
    name: &str,
    resource_version: &str,
    status: &impl Serialize,
) -> Result<Option<u64>, String> {
    // kubectl would print a null as "<no value>".
    let mut status = json!(status);
    drop_nulls(&mut status);
    let patch = json!([
        {"op": "replace", "path": "/metadata/resourceVersion", "value": resource_version},
        {"op": "add", "path": "/status", "value": status},
    ]);
    let patch = Patch::Json(serde_json::from_value(patch).expect("this is a JSON patch"));
    match Collection::from_api(api).patch_status(name, &patch).await {
        Ok(version) => Ok(Some(version)),
        Err(error) if matches!(get_status_code(&error), Some(404 | 409)) => Ok(None),
        Err(error) => Err(format!(
            "can't write the status of {name}: {}",
            describe_error(&error)
        )),
    }
}

/// An object whose status can have the `Stuck` condition.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    /// A Rendezvous' namespace and uid.
    Rendezvous(String, String),
    /// A RendezvousJob's namespace and name.
    Job(String, String),
}

/// The current diagnosis of each stuck [`Subject`].
pub struct DiagnosisStore(Mutex<Entries>);

struct Entries {
    diagnoses: HashMap<Subject, Diagnosis>,
    /// The subjects that still have the previous leader's `Stuck` condition. It is `None` once this
    /// leader has had time to diagnose them itself.
    inherited: Option<HashSet<Subject>>,
}

impl Default for DiagnosisStore {
    fn default() -> Self {
        Self(Mutex::new(Entries {
            diagnoses: HashMap::new(),
            inherited: Some(HashSet::new()),
        }))
    }
}

impl DiagnosisStore {
    fn lock_entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().expect("the lock is not poisoned")
    }

    /// Sets or clears the diagnosis of `subject`, and returns whether it changed.
    pub fn set(&self, subject: &Subject, diagnosis: Option<&Diagnosis>) -> bool {
        let diagnoses = &mut self.lock_entries().diagnoses;
        let previous = match diagnosis {
            Some(diagnosis) => diagnoses.insert(subject.clone(), diagnosis.clone()),
            None => diagnoses.remove(subject),
        };
        previous.as_ref() != diagnosis
    }

    /// Stops preserving the previous leader's conditions, and returns the subjects that had one.
    pub fn discard_inherited(&self) -> HashSet<Subject> {
        self.lock_entries().inherited.take().unwrap_or_default()
    }

    /// If `subject` is stuck, appends the `Stuck` condition to `conditions`. The diagnosis is also
    /// appended to the first condition's message, which is the one that `kubectl get` prints.
    pub fn add_stuck_condition(
        &self,
        subject: Subject,
        previous: &[Condition],
        conditions: &mut Vec<Condition>,
    ) {
        if let Some((reason, message)) = self.get_reason_and_message(subject, previous)
            && let Some(first) = conditions.first_mut()
        {
            first.message = sanitize_message(&format!("{}; {message}", first.message));
            let generation = first.observed_generation;
            let stuck = build_condition(
                previous,
                STUCK_CONDITION,
                true,
                &reason,
                &message,
                generation,
            );
            conditions.push(stuck);
        }
    }

    /// Reads the stored diagnosis, or else an inherited `Stuck` condition in `previous`.
    fn get_reason_and_message(
        &self,
        subject: Subject,
        previous: &[Condition],
    ) -> Option<(String, String)> {
        let mut entries = self.lock_entries();
        if let Some(diagnosis) = entries.diagnoses.get(&subject) {
            return Some((diagnosis.cause.as_str().to_owned(), diagnosis.to_string()));
        }
        let mut conditions = previous.iter();
        let stuck = conditions.find(|condition| condition.type_ == STUCK_CONDITION)?;
        entries.inherited.as_mut()?.insert(subject);
        Some((stuck.reason.clone(), stuck.message.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::diagnosis::cause::Cause;

    fn build_subject() -> Subject {
        Subject::Job("team".into(), "j".into())
    }

    fn build_conditions(store: &DiagnosisStore, previous: &[Condition]) -> Vec<Condition> {
        let mut new = vec![build_condition(
            previous, "Running", false, "Starting", "no", None,
        )];
        store.add_stuck_condition(build_subject(), previous, &mut new);
        new
    }

    fn store_diagnosis(store: &DiagnosisStore) -> Vec<Condition> {
        let diagnosis = Diagnosis::new(Cause::Unschedulable, "no node", "Add one.");
        assert!(store.set(&build_subject(), Some(&diagnosis)));
        assert!(!store.set(&build_subject(), Some(&diagnosis)));
        build_conditions(store, &[])
    }

    #[test]
    fn stuck_condition_lasts_until_the_diagnosis_is_cleared() {
        let store = DiagnosisStore::default();
        store.discard_inherited();
        let stored = store_diagnosis(&store);
        assert_eq!(stored[0].message, "no; no node. Add one.");
        assert_eq!(
            [&stored[1].type_, &stored[1].reason],
            [STUCK_CONDITION, "Unschedulable"]
        );
        assert_eq!(build_conditions(&store, &stored), stored);
        assert!(store.set(&build_subject(), None));
        assert_eq!(build_conditions(&store, &stored).len(), 1);
    }

    #[test]
    fn new_leader_keeps_the_stuck_condition_until_inherited_entries_are_discarded() {
        let stored = store_diagnosis(&DiagnosisStore::default());
        let store = DiagnosisStore::default();
        assert_eq!(build_conditions(&store, &stored), stored);
        assert_eq!(store.discard_inherited(), HashSet::from([build_subject()]));
        assert_eq!(build_conditions(&store, &stored).len(), 1);
    }
}
