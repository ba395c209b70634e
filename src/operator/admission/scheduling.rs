//! Applies the scheduling fields of a pod's Rendezvous: `gate` and `subsets`.
//!
//! Writes the pod's `schedulingGates`, `nodeSelector` and `tolerations`. The namespace controller
//! removes the gate later.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::job::Job;
use super::plan::PatchBuilder;
use crate::operator::api::record::InjectionRecord;
use crate::operator::api::rendezvous::Subset;
use crate::operator::api::warning::WarningCode;
use crate::operator::config::checked_rendezvous::CheckedRendezvous;
use crate::operator::k8s::names::GATE;
use crate::operator::k8s::pod::Pod;
use crate::operator::workloads::gangs::is_in_gang;

/// Adds our scheduling gate if it has a condition to wait for. Reads the pod's master and barrier
/// from `record`, and writes `gated_on_master` and any warning to it.
pub fn add_gate(
    pod: &Pod,
    rendezvous: &CheckedRendezvous,
    record: &mut InjectionRecord,
    patch: &mut PatchBuilder<'_>,
) {
    let Some(gate) = &rendezvous.gate else {
        return;
    };
    if !pod.spec.node_name.is_empty() {
        let warning =
            WarningCode::NotGated.with_message("not gated: the pod already has a nodeName");
        return record.warnings.push(warning);
    }
    if gate.waits_for_master && !record.is_master {
        match check_can_gate_on_master(pod, record) {
            Ok(()) => record.gated_on_master = true,
            Err(reason) => record.warnings.push(
                WarningCode::NotGated.with_message(format!("not gated on the master: {reason}")),
            ),
        }
    }
    if (record.gated_on_master || !gate.resources.is_empty()) && !pod.is_gated() {
        let existing = &pod.spec.scheduling_gates;
        patch.append("/spec/schedulingGates", existing, &[json!({"name": GATE})]);
    }
}

fn check_can_gate_on_master(pod: &Pod, record: &InjectionRecord) -> Result<(), &'static str> {
    Err(if is_in_gang(pod) {
        "its gang scheduler would wait for this pod, and deadlock"
    } else if record.barrier == Some(true) {
        "the master waits for this pod at the barrier"
    } else if record.master.is_none() {
        "its address is not known; set the Rendezvous' spec.master"
    } else {
        return Ok(());
    })
}

/// Gives the pod the `nodeSelector` entries and `tolerations` of the subset that holds its index, or
/// adds a warning to `record`. The pod's own `nodeSelector` entries take precedence.
pub fn assign_subset(
    pod: &Pod,
    job: &Job,
    rendezvous: &CheckedRendezvous,
    record: &mut InjectionRecord,
    patch: &mut PatchBuilder<'_>,
) {
    if rendezvous.subsets.is_empty() {
        return;
    }
    let subset = match find_subset(pod, job, rendezvous) {
        Ok(subset) => subset,
        Err(reason) => {
            let message = format!("not placed in a subset: {reason}");
            let warning = WarningCode::NotInSubset.with_message(message);
            return record.warnings.push(warning);
        }
    };
    let spec = &pod.spec;
    let mut node_selector = subset.node_selector.clone();
    node_selector.retain(|key, _| !spec.node_selector.contains_key(key));
    patch.set_entries("/spec/nodeSelector", &spec.node_selector, node_selector);

    let mut seen: HashSet<Value> = spec.tolerations.iter().cloned().collect();
    let mut tolerations = Vec::from_iter(subset.tolerations.iter().map(|item| json!(item)));
    tolerations.retain(|toleration| seen.insert(toleration.clone()));
    patch.append("/spec/tolerations", &spec.tolerations, &tolerations);
}

fn find_subset<'a>(
    pod: &Pod,
    job: &Job,
    rendezvous: &'a CheckedRendezvous,
) -> Result<&'a Subset, String> {
    if !pod.spec.node_name.is_empty() {
        return Err("the pod already has a nodeName".into());
    }
    let index = job.workload.index.ok_or("the pod has no index")?;
    rendezvous.find_subset(index, &job.owners)
}
