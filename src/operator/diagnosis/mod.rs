//! Finds why a job's pods wait, fail or can't form a group, for both the diagnosis controller and
//! the kubectl plugin.
//!
//! ```text
//! read (the only I/O) -> Snapshot -> groups -> a Diagnosis for each group: cause, message, remedy
//! ```
//!
//! `groups` sets the order of the checks, which are in the private modules and `workloads`. Nothing
//! here writes to the cluster. A snapshot holds one namespace, so a diagnosis never reveals the
//! objects of another.

pub mod cause;
mod failed_rank;
pub mod groups;
mod image_volume;
mod injection;
mod lost_node;
mod mismatch;
mod network;
pub mod read;
mod resolution;
pub mod snapshot;
mod startup;
#[cfg(test)]
mod tests;
pub mod timeline;
pub mod waiter;
mod waiting;
pub mod workloads;
