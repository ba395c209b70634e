//! Chooses the master's port, and reserves it on the host network.
//!
//! Reads the setting `port`, the trainer's variables and flags, and the workload's default.
//!
//! If two masters on one node's network have the same port, the second can't listen, and its workers
//! join the first. So each such job gets a port from a hash of its name, and its master declares that
//! as a `hostPort`, which makes the scheduler put masters with equal ports on different nodes.

use std::ops::Range;

use serde_json::json;

use super::member::Member;
use super::plan::{PatchBuilder, build_container_path};
use super::topology::Topology;
use super::trainer::Trainer;
use crate::common::framework::{DEFAULT_PORT, Framework};
use crate::common::target::{Host, Port, parse_port};
use crate::common::topology::MASTER_VARIABLES;
use crate::operator::k8s::names::compute_short_hash;
use crate::operator::k8s::pod::{Container, Pod};
use crate::operator::workloads::variables::{Operand, read_first_operand};

/// Below PyTorch's defaults, NodePorts and the kernel's ephemeral ports.
const HOST_PORTS: Range<u16> = 20_000..29_000;

pub fn find_master_port(member: &Member<'_>, topology: &Topology) -> Option<Operand<Port>> {
    let port_variables = MASTER_VARIABLES.into_iter().filter_map(|(_, port)| port);
    let from_setting = member.job.settings.port.map(Operand::Known);
    from_setting
        .or_else(|| member.declared_master.as_ref()?.port.clone())
        .or_else(|| read_first_operand(member.trainer.container, port_variables, parse_port))
        .or_else(|| choose_default_port(member, topology).map(Operand::Known))
}

fn choose_default_port(member: &Member<'_>, topology: &Topology) -> Option<Port> {
    let (trainer, workload) = (&member.trainer, &member.job.workload);
    let has_variables = topology.framework != Framework::None;
    // The port can differ from the default only if our variables also tell the master to use it.
    if let Some(master) = &workload.master
        && member.pod.spec.host_network
        && workload.is_plain
        && topology.is_workload_ranked
        && has_variables
    {
        return choose_host_port(trainer, master);
    }
    // A launcher's flag overrides our variables, so a probe of the default port would never succeed.
    if member.job.settings.probe()
        && let Some(port) = trainer.launcher_args.find_port()
    {
        return Some(port);
    }
    Port::new(workload.port.or(has_variables.then_some(DEFAULT_PORT))?)
}

/// `master` is the name of the workload's first pod, which contains the workload's name.
fn choose_host_port(trainer: &Trainer<'_>, master: &Host) -> Option<Port> {
    if let Some(port) = trainer.launcher_args.find_port() {
        return Some(port);
    }
    if declares_port(trainer.container, DEFAULT_PORT) {
        return Port::new(DEFAULT_PORT);
    }
    let hash = compute_short_hash(&master.to_string());
    let hash = u64::from_str_radix(&hash, 16).expect("a hash is hexadecimal");
    Port::new(HOST_PORTS.start + (hash % HOST_PORTS.len() as u64) as u16)
}

/// For a master on the host network, declares the port on which it will listen as a `hostPort`.
/// `port` is the one in our variables, which a launcher's flag overrides.
pub fn reserve_host_port(
    pod: &Pod,
    trainer: &Trainer<'_>,
    topology: &Topology,
    port: Port,
    patch: &mut PatchBuilder<'_>,
) {
    let has_workers = topology.pod_count != Some(1);
    if !pod.spec.host_network || !has_workers || topology.framework == Framework::None {
        return;
    }
    let port = trainer.launcher_args.find_port().unwrap_or(port).get();
    // On the host network a declared port is already a `hostPort`, and a duplicate is invalid.
    let mut containers = pod.spec.containers.iter();
    if !containers.any(|container| declares_port(container, port)) {
        let entry = json!({"containerPort": port, "hostPort": port, "protocol": "TCP"});
        let path = build_container_path(trainer.index, "ports");
        patch.append(&path, &trainer.container.ports, &[entry]);
    }
}

fn declares_port(container: &Container, port: u16) -> bool {
    let mut entries = container.ports.iter();
    entries.any(|entry| entry.container_port == i32::from(port))
}
