//! The Dockerfile's images in a real cluster. `tests/cluster/run` starts this on the cluster's node.

#[allow(dead_code, reason = "this suite uses only `simulated_wait`")]
mod harness;

mod cluster {
    pub mod harness;

    mod barrier;
    mod barrier_cancellation;
    mod diagnosis;
    mod false_addresses;
    mod frameworks;
    mod injection;
    mod job_creation_errors;
    mod job_diagnosis;
    mod job_scheduling;
    mod launcher_compatibility;
    mod launchers;
    mod least_privilege;
    mod pod_compatibility;
    mod rendezvous;
    mod rendezvous_job;
    mod restart_in_place;
    mod restart_policies;
    mod schemas;
    mod scout_queries;
    mod stale_master_address;
    mod startup_order;
    mod trainer_container;
    mod waiter;
    mod walk_through;
}

use cluster::harness::*;
