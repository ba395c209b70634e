//! The in-memory model of training jobs. It is built from watched Pods and Nodes, and is read by
//! admission, the controllers and the diagnosis. It writes nothing to the API server.
//!
//! ```text
//! Pod -> PodState -> Groups (one namespace's pods, by job and attempt) -> Index (all namespaces)
//! Groups + Address -> resolve_master -> MasterPods (the pods that the master's address refers to)
//! ```

pub mod address;
pub mod failure;
pub mod group;
pub mod index;
pub mod master;
pub mod nodes;
pub mod pod_state;
pub mod progress;
pub mod rank_settings;
pub mod restarts;
pub mod stops;
