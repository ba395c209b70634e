//! Writes the result of a wait to the hostfile, for MPI launchers, and to the env file, for the
//! trainer.
//!
//! With a barrier, the hostfile has a line for each rank. Otherwise it has one for each target, the
//! master first. `--watch` rewrites only the env file.

pub mod file;
pub mod trainer_env;

use std::fs;
use std::net::IpAddr;

use super::barrier::protocol::HostEntry;
use super::wait::{HostfileSource, WaitResult};
use crate::common::args::EnvFormat;
use file::Destination;
use trainer_env::{ATTEMPT_VARIABLE, Assignment, TrainerEnv, render_env_file};

const ENV_FILE: &str = "the env file";
const HOSTFILE: &str = "the hostfile";

/// The files of this container's previous run that are not removed before the wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RetainedFiles {
    None,
    /// For a wrapped container at a barrier. Its env file must be removed, or the startup probe would
    /// pass during the wait.
    Hostfile,
    /// For a sidecar, because the pod's running containers use them.
    Both,
}

pub struct Outputs {
    pub trainer_env: TrainerEnv,
    pub env_file: Option<Destination>,
    pub env_format: EnvFormat,
    pub hostfile: Option<Destination>,
    pub slots: u32,
    pub retained_files: RetainedFiles,
    /// Used in the master's own hostfile, because the master does not resolve its own name.
    pub master_name: Option<String>,
    /// The ranks are tasks of `srun` or `mpirun`, so several may share a node.
    pub ranks_are_tasks: bool,
    /// This pod's IP addresses, if the operator has passed them.
    pub own_addresses: Vec<IpAddr>,
    /// The inherited `RENDEZVOUS_ATTEMPT`, to which the count of restarts in place is added.
    pub first_attempt: u32,
}

impl Outputs {
    /// Checks that the files can be written, and removes those that are not retained.
    pub fn prepare(&self) -> Result<(), String> {
        if let Some(file) = &self.env_file {
            file.prepare(ENV_FILE, self.retained_files == RetainedFiles::Both)?;
        }
        if let Some(file) = &self.hostfile {
            let is_retained = self.retained_files != RetainedFiles::None;
            file.prepare(HOSTFILE, is_retained && !self.has_address_changed())?;
        }
        Ok(())
    }

    /// Returns whether the retained file that a run writes last exists.
    pub fn has_retained_files(&self) -> bool {
        let last_file = match self.retained_files {
            RetainedFiles::None => &None,
            RetainedFiles::Hostfile => &self.hostfile,
            RetainedFiles::Both => &self.env_file,
        };
        last_file.as_ref().is_some_and(Destination::exists)
    }

    /// Returns whether the hostfile lacks this pod's address, as after its sandbox was recreated.
    fn has_address_changed(&self) -> bool {
        let (Some(Destination::File(path)), [_, ..]) = (&self.hostfile, &self.own_addresses[..])
        else {
            return false;
        };
        let text = fs::read_to_string(path).unwrap_or_default();
        let mut hosts = text.lines().filter_map(HostEntry::parse);
        !hosts.any(|host| self.own_addresses.contains(&host.address))
    }

    /// Writes the env file last, because `--check` waits for it.
    pub fn write(&self, result: &WaitResult) -> Result<(), String> {
        if let Some(file) = &self.hostfile
            && let Some(text) = self.render_hostfile(result)
        {
            file.write(HOSTFILE, &text)?;
        }
        self.write_env_file(result.master_address, result.attempt)
    }

    pub fn build_variables(&self, master: Option<IpAddr>, attempt: Option<u32>) -> Vec<Assignment> {
        let mut variables = self.trainer_env.build_assignments(master);
        let number = attempt.map(|attempt| self.first_attempt.saturating_add(attempt));
        variables.extend(number.map(|number| (ATTEMPT_VARIABLE, number.to_string())));
        variables
    }

    pub fn write_env_file(
        &self,
        master: Option<IpAddr>,
        attempt: Option<u32>,
    ) -> Result<(), String> {
        let Some(file) = &self.env_file else {
            return Ok(());
        };
        let assignments = self.build_variables(master, attempt);
        file.write(ENV_FILE, &render_env_file(self.env_format, &assignments))
    }

    /// Returns `None` if no host is known.
    fn render_hostfile(&self, result: &WaitResult) -> Option<String> {
        let others = match &result.hosts {
            HostfileSource::OtherTargets(others) => others,
            HostfileSource::BarrierRanks(text) if self.ranks_are_tasks => {
                return Some(merge_slots_by_node(text));
            }
            HostfileSource::BarrierRanks(text) => return Some(text.clone()),
            HostfileSource::Unknown => return None,
        };
        let master = self
            .master_name
            .as_ref()
            .map(|name| match result.master_address {
                Some(address) => address.to_string(),
                None => name.clone(),
            });
        let hosts = master
            .into_iter()
            .chain(others.iter().map(IpAddr::to_string));
        let text: String = hosts
            .map(|host| format!("{host} slots={}\n", self.slots))
            .collect();
        (!text.is_empty()).then_some(text)
    }
}

/// Open MPI and DeepSpeed both refuse a host whose slots are given twice.
fn merge_slots_by_node(ranks: &str) -> String {
    let mut nodes: Vec<HostEntry> = Vec::new();
    for rank in ranks.lines().filter_map(HostEntry::parse) {
        match nodes.iter_mut().rfind(|node| node.address == rank.address) {
            Some(node) => node.slots = node.slots.saturating_add(rank.slots),
            None => nodes.push(rank),
        }
    }
    nodes.iter().map(|node| format!("{node}\n")).collect()
}
