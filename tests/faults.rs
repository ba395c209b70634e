//! The tests that disturb the operator or the cluster. `tests/cluster/run` starts them after the others.

mod released {
    pub mod compatibility;
}

mod cluster {
    pub mod harness;

    mod faults {
        mod admission_load;
        mod certificates;
        mod chart;
        mod diagnosis;
        mod dual_stack;
        mod image_volume;
        mod installation;
        mod kustomize;
        mod least_privilege;
        mod outages;
        mod release_compatibility;
        mod rendezvous_job;
        mod stale_master_status;
        mod tenant_isolation;
        mod upgrade;
    }
}

use cluster::harness::*;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Gives one test at a time exclusive use of the cluster.
fn lock_cluster() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}
