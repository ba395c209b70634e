//! Tests of the `wait-for-master-operator` binary that need no cluster, mostly through `inject -f`.

mod cluster {
    pub mod harness {
        pub mod large_pods;
    }
}

mod operator {
    pub mod harness;

    mod api_connection;
    mod barrier;
    mod builtin_workloads;
    mod config;
    mod controller_fixtures;
    mod image_volume;
    mod injection;
    mod job_consistency;
    mod large_pods;
    mod launchers;
    mod master_detection;
    mod master_service;
    mod pod_compatibility;
    mod properties;
    mod rendezvous;
    mod restarts;
    mod training_operators;
    mod user_topology;
    mod wrap;
}

use operator::harness;
