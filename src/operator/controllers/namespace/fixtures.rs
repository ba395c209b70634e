//! Builds small namespaces and pods for the unit tests.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::view::{LookupResult, LookupResults, NamespaceView};
use crate::operator::controllers::cluster::RendezvousState;
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::group::Groups;
use crate::operator::model::pod_state::PodState;
use crate::operator::workloads::system::Attempt;

pub const RENDEZVOUS_UID: &str = "rendezvous-uid";

/// Builds a labelled namespace at second 60, whose pods were created at second 0.
pub struct ViewBuilder {
    pods: Vec<PodState>,
    spec: Value,
    objects: LookupResults,
    pub is_enabled: bool,
}

impl ViewBuilder {
    /// Unless `spec` is null, it is merged into the spec of a Rendezvous that selects every pod.
    pub fn new(spec: Value, pods: impl Into<Vec<PodState>>) -> Self {
        Self {
            pods: pods.into(),
            spec,
            objects: LookupResults::new(),
            is_enabled: true,
        }
    }

    pub fn with_object(mut self, kind: &str, name: &str, lookup: LookupResult) -> Self {
        let reference = serde_json::from_value(build_reference(kind, name)).unwrap();
        self.objects.insert(reference, lookup);
        self
    }

    /// A pod whose name is taken gets its index as a suffix.
    pub fn build(self) -> NamespaceView {
        let mut rendezvous = Vec::new();
        if !self.spec.is_null() {
            let mut spec = json!({"targetFilter": {"selector": {}}});
            json_patch::merge(&mut spec, &self.spec);
            let object = json!({"metadata": {"name": "r", "uid": RENDEZVOUS_UID}, "spec": spec});
            let object: DynamicObject = serde_json::from_value(object).unwrap();
            rendezvous.push(Arc::new(RendezvousState::from(object)));
        }
        let mut groups = Groups::new("ns", []);
        for (index, mut pod) in self.pods.into_iter().enumerate() {
            if groups.get_pod(&pod.name).is_some() {
                pod.name = format!("{}-{index}", pod.name);
            }
            groups.insert(Arc::new(pod));
        }
        NamespaceView {
            namespace: "ns".into(),
            now: to_timestamp(60),
            is_enabled: self.is_enabled,
            is_complete: true,
            groups,
            rendezvous,
            objects: self.objects,
        }
    }
}

pub fn to_timestamp(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn build_reference(kind: &str, name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "name": name})
}

pub fn to_lookup(object: Value) -> LookupResult {
    Ok(Some(Arc::new(object)))
}

fn build_named_pod(name: &str) -> PodState {
    PodState {
        name: name.into(),
        uid: format!("{name}-uid"),
        hostname: name.into(),
        ..PodState::default()
    }
}

pub fn build_master(phase: Phase) -> PodState {
    let mut master = build_named_pod("master");
    master.phase = phase;
    master.record.is_master = true;
    master
}

/// Builds a pod whose init container waits for `master`.
pub fn build_worker() -> PodState {
    let mut worker = build_named_pod("worker");
    worker.record.master = Some("master".into());
    worker.record.waiter = Some("wait-for-master".into());
    worker.record.rendezvous = Some(RENDEZVOUS_UID.into());
    worker
}

pub fn build_gated_worker() -> PodState {
    let mut worker = build_worker();
    worker.gated = true;
    worker.record.gated_on_master = true;
    worker
}

pub fn with_attempt(mut pod: PodState, run_id: &str) -> PodState {
    pod.attempt = Some(Attempt {
        job: "job".into(),
        run_id: run_id.into(),
        ends_with_master: false,
    });
    pod
}

pub fn modify_pod(mut pod: PodState, modify: impl FnOnce(&mut PodState)) -> PodState {
    modify(&mut pod);
    pod
}
