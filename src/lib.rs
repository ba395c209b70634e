//! The internals of the `wait-for-master` programs.
//!
//! **This library is not a public interface.** It exists so that the binaries and their tests can
//! share code, and any release may change it. The supported interface is the one in the manual
//! under `docs/`.
//!
//! # Where a change goes
//!
//! | to change | edit |
//! |---|---|
//! | the steps of a waiter's run | `waiter/run.rs` |
//! | an option of the waiter | `common/args/mod.rs` |
//! | restarts in place | `waiter/supervisor/`, `waiter/barrier/coordinator.rs` |
//! | the master status that the operator gives a waiting pod | `operator/controllers/namespace/master_status.rs`, `common/master_status.rs`, `waiter/wait/master_status.rs` |
//! | the steps of admission | `operator/admission/mod.rs` |
//! | a feature of an injected pod, such as `wrap` or the barrier | its file in `operator/admission/` |
//! | whether a pod is wrapped, or gets an init container or a sidecar | `operator/admission/mode.rs` |
//! | the waiter's arguments in an injected pod | `operator/admission/invocation.rs` |
//! | which variables a job gets | `operator/admission/variables.rs`, `common/launcher/` |
//! | which pod is a group's master | `operator/model/master.rs` |
//! | whether a pod has passed its waiter | `operator/model/progress.rs` |
//! | whether a pod that has ended counts as failed | `operator/model/failure.rs` |
//! | when a pod on a lost node is deleted | `operator/controllers/namespace/lost_pods.rs` |
//! | a cause that `why` reports | `operator/diagnosis/cause.rs` |
//! | a supported workload, such as JobSet | its file in `operator/workloads/`, and the table in `mod.rs` |

pub mod common;
#[cfg(feature = "operator")]
pub mod operator;
pub mod waiter;
