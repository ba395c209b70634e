//! The RendezvousJob controller.
//!
//! It reads RendezvousJobs and their Jobs, pods and Kueue Workloads. It creates one Indexed Job for
//! each role, headless Services, and any PodGroup or Workload, and writes the job's status. If one
//! pod fails, it restarts all roles together. Kubernetes' Job controller creates the pods, and the
//! webhook assigns their ranks.
//!
//! ```text
//! caches -> ObservedJob -> lifecycle::decide_next_step -> Step -> delete, Workload, create, status
//! ```

mod caches;
mod children;
mod create;
mod failures;
mod kueue;
mod lifecycle;
mod observed;
mod reconcile;
mod state;
mod template;

pub use caches::JobCaches;
pub use reconcile::JobReconciler;
