//! What the tests share: manifests, a run of `inject -f`, and a run of the injected waiter.

mod inject;
mod manifests;
mod waiter;

pub use inject::{InjectOutput, OPERATOR_BINARY, dump_env, get_items, run_inject, run_inject_with};
pub use manifests::{
    INDEXED, build_pod, build_rendezvous, build_worker, build_workload, format_env,
    format_kubeflow_pod, parse_yaml,
};
pub use waiter::run_waiter;
