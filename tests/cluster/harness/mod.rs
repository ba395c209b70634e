//! What the cluster tests, the fault tests and the benchmarks share.

#![allow(dead_code, reason = "each suite uses a part of it")]

pub mod admission_policy;
pub mod comparison;
pub mod coredns;
pub mod expensive_objects;
pub mod https;
pub mod jobs;
pub mod large_pods;
pub mod manifests;
pub mod namespace;
pub mod node;
pub mod node_faults;
pub mod operator;
pub mod plugin;
pub mod registry;
pub mod restarts;
pub mod training_job;
pub mod versions;
pub mod workloads;
