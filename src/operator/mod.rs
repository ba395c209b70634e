//! The `wait-for-master-operator` command and the kubectl plugin.
//!
//! ```text
//! every replica:  pod and Node watches -> model (each pod's state, by group)
//!                 API server -> webhook -> admission (injects the waiter into a new pod)
//! the leader:     model -> controllers (scheduling gates, master status annotations, Services,
//!                          Events, and the status of each Rendezvous and RendezvousJob)
//! the plugin:     lists -> model -> diagnosis (the same as in the leader's Events)
//! ```
//!
//! `docs/contributing.md` lists the layers. Each imports only those below it.
//!
//! A *group* is the pods of one attempt of one job that have the same master. `model` alone decides
//! which pods form a group, which of them is the master, and how far each has started.
//!
//! - Decisions are pure functions, with a thin layer of I/O around them.
//! - Admission reads all its inputs before it decides. A failed read is an error, never an absent
//!   object, and leaves the pod to the webhook's `failurePolicy`.
//! - A reconcile can be interrupted at any step, as every write is idempotent or conditional.
//! - Objects that users can write are read through `k8s::cache` or `k8s::collection`. kube's typed
//!   calls would fail a whole list for one object that is nested too deeply.
//! - The pod index holds only the pods that admission marked or that have the inject label. The
//!   leader watches a namespace's other pods only if the namespace has that label, or to find a
//!   master.

pub mod admission;
pub mod api;
pub mod cli;
pub mod config;
mod controllers;
mod diagnosis;
pub mod k8s;
mod metrics;
pub mod model;
mod webhook;
pub mod workloads;
