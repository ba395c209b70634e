//! Black-box tests of the `wait-for-master` binary. They need neither root nor a cluster.

mod harness;

mod waiter {
    mod barrier {
        mod cancellation;
        pub mod job;
        mod join;
    }

    mod dns {
        mod expired_addresses;
        mod glibc_compatibility;
        mod negative_caching;
        mod resolution;
        mod scout_queries;
        mod wildcard_records;
    }

    mod options {
        mod launchers;
        mod roles;
        mod slurm_and_mpi;
        mod sources;
        mod targets;
    }

    mod output {
        mod env_file;
        mod logs;
    }

    mod process {
        mod blocked_io;
        mod exec_and_signals;
        mod injection_mode;
        mod sidecar;
    }

    mod restarts {
        mod attempts;
        mod group;
        mod process_tree;
        mod released_protocol;
        mod replacements;
        mod status_probe;
    }

    mod wait {
        mod http_probe;
        mod master_status;
        mod resource_limits;
        mod tcp_probe;
    }
}
