//! The result of admission, and the builder of its JSON patch.
//!
//! The patch has explicit operations, so it preserves every field that our partial `Pod` type lacks,
//! and its size does not depend on the pod's. `json_patch::diff` compares lists by index: one
//! variable in front of `env` would make it rewrite all of the others.

use std::collections::{BTreeMap, HashSet};

use json_patch::jsonptr::PointerBuf;
use json_patch::{
    AddOperation, MoveOperation, Patch, PatchOperation, RemoveOperation, ReplaceOperation,
};
use serde::Serialize;
use serde_json::json;

use crate::operator::api::record::InjectionRecord;
use crate::operator::api::warning::Warning;
use crate::operator::k8s::names::RECORD;
use crate::operator::k8s::pod::{Labels, Pod};

#[derive(Debug, Default)]
pub struct Plan {
    pub patch: Patch,
    pub warnings: Vec<Warning>,
    /// The uid of the Rendezvous that selects the pod.
    pub rendezvous_uid: Option<String>,
}

impl Plan {
    /// Returns a plan that leaves the pod unchanged.
    pub fn from_warnings(warnings: impl IntoIterator<Item = Warning>) -> Self {
        Self {
            warnings: Vec::from_iter(warnings),
            ..Self::default()
        }
    }
}

#[derive(Debug)]
pub enum AdmissionError {
    /// An annotation of the pod is invalid.
    Denied(String),
    /// Reading another object failed. A retry may succeed.
    Unavailable(String),
}

/// Collects the operations on one pod. Each `path` is a JSON pointer into that pod.
///
/// JSON Patch cannot add to a list or map that is absent, so the methods for those take the pod's
/// `original` one, and create it if that is empty.
pub struct PatchBuilder<'a> {
    pod: &'a Pod,
    operations: Vec<PatchOperation>,
    /// The paths of the lists that `operations` creates.
    created_lists: HashSet<String>,
    labels: Labels,
    annotations: Labels,
}

impl<'a> PatchBuilder<'a> {
    pub fn new(pod: &'a Pod) -> Self {
        Self {
            pod,
            operations: Vec::new(),
            created_lists: HashSet::new(),
            labels: BTreeMap::new(),
            annotations: BTreeMap::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.operations.is_empty() && self.labels.is_empty() && self.annotations.is_empty()
    }

    pub fn build(mut self) -> Patch {
        let (pod, labels) = (self.pod, std::mem::take(&mut self.labels));
        let annotations = std::mem::take(&mut self.annotations);
        self.set_entries("/metadata/labels", pod.labels(), labels);
        self.set_entries("/metadata/annotations", pod.annotations(), annotations);
        Patch(self.operations)
    }

    /// Creates or overwrites a field.
    pub fn set(&mut self, path: &str, value: impl Serialize) {
        self.add(parse_pointer(path), value);
    }

    /// Overwrites an existing field or list item.
    pub fn replace(&mut self, path: &str, value: impl Serialize) {
        let (path, value) = (parse_pointer(path), json!(value));
        let operation = PatchOperation::Replace(ReplaceOperation { path, value });
        self.operations.push(operation);
    }

    pub fn remove(&mut self, path: &str) {
        let path = parse_pointer(path);
        let operation = PatchOperation::Remove(RemoveOperation { path });
        self.operations.push(operation);
    }

    pub fn move_item(&mut self, list_path: &str, from_index: usize, to_index: usize) {
        self.operations.push(PatchOperation::Move(MoveOperation {
            from: parse_pointer(&format!("{list_path}/{from_index}")),
            path: parse_pointer(&format!("{list_path}/{to_index}")),
        }));
    }

    /// Inserts `items` before the list's item at `index`.
    pub fn insert<T>(
        &mut self,
        path: &str,
        original: &[T],
        index: usize,
        items: &[impl Serialize],
    ) {
        for (index, item) in (index..).zip(items) {
            self.create_list_if_absent(path, original);
            self.set(&format!("{path}/{index}"), item);
        }
    }

    pub fn append<T>(&mut self, path: &str, original: &[T], items: &[impl Serialize]) {
        for item in items {
            self.create_list_if_absent(path, original);
            self.set(&format!("{path}/-"), item);
        }
    }

    /// Sets `entries` in the map at `path`. Call it once for each map.
    pub fn set_entries(&mut self, path: &str, original: &Labels, mut entries: Labels) {
        entries.retain(|key, value| original.get(key) != Some(value));
        if original.is_empty() && !entries.is_empty() {
            return self.set(path, entries);
        }
        for (key, value) in entries {
            self.add(parse_pointer(path).with_trailing_token(key), value);
        }
    }

    pub fn set_label(&mut self, key: &str, value: impl Into<String>) {
        self.labels.insert(key.to_owned(), value.into());
    }

    pub fn set_annotation(&mut self, key: &str, value: impl Into<String>) {
        self.annotations.insert(key.to_owned(), value.into());
    }

    /// Stores `record` in an annotation, and adds the label by which the controllers watch the pod.
    pub fn set_record(&mut self, record: &InjectionRecord) {
        let json = serde_json::to_string(record).expect("a record is serializable");
        self.set_label(RECORD, "true");
        self.set_annotation(RECORD, json);
    }

    fn create_list_if_absent<T>(&mut self, path: &str, original: &[T]) {
        if original.is_empty() && self.created_lists.insert(path.to_owned()) {
            self.set(path, json!([]));
        }
    }

    fn add(&mut self, path: PointerBuf, value: impl Serialize) {
        let value = json!(value);
        let operation = PatchOperation::Add(AddOperation { path, value });
        self.operations.push(operation);
    }
}

/// Returns the path of `field` in the item of `spec.containers` at `index`.
pub fn build_container_path(index: usize, field: &str) -> String {
    format!("/spec/containers/{index}/{field}")
}

/// Returns the record of a pod that should have a waiter, and gets none for `reason`.
pub fn build_skipped_record(reason: &str) -> InjectionRecord {
    InjectionRecord {
        skipped: true,
        warnings: vec![Warning::not_injected(reason)],
        ..InjectionRecord::default()
    }
}

fn parse_pointer(path: &str) -> PointerBuf {
    PointerBuf::parse(path).expect("callers pass valid JSON pointers")
}
