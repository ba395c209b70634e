//! The input and the output of every launcher's rules: a trainer, and the adjustments that it needs.

use crate::common::framework::Framework;

/// torchrun's rendezvous endpoint, for any backend.
pub const RDZV_ENDPOINT: &str = "PET_RDZV_ENDPOINT";

/// Returns a variable's value, which in a pod may be a `$(NAME)` that the kubelet expands.
pub type VariableLookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The training process of one pod, or of one machine.
pub struct Trainer<'a> {
    pub framework: Framework,
    /// Empty if it is the image's entrypoint.
    pub command: &'a [String],
    /// Looks up only the variables that the user has set.
    pub get_own_variable: VariableLookup<'a>,
    /// Looks up the user's variables, and then the framework's fixed variables.
    pub get_variable: VariableLookup<'a>,
    /// How many pods the job has, even if it is elastic.
    pub pod_count: Option<u32>,
    /// `None` unless exactly one of the job's pods is sure to get `true`.
    pub is_master: Option<bool>,
    /// `None` if the GPUs cannot be counted.
    pub gpu_count: Option<u32>,
    /// Another pod of the job may be in the same network namespace.
    pub shares_ports: bool,
    /// It sets its own master, rank or size, and may work without our variables.
    pub has_own_topology: bool,
    /// No script file could name another master.
    pub has_only_our_address: bool,
}

#[derive(Debug, Default)]
pub struct Adjustments {
    /// The variables to set, unless the user has set them.
    pub variables: Vec<(&'static str, String)>,
    /// The framework's fixed variables that torchrun must not get.
    pub withheld: &'static [&'static str],
    /// torchrun's agents will exchange their host names.
    pub uses_c10d: bool,
    /// The whole command, if it must change.
    pub command: Option<Vec<String>>,
    /// Why the pods will not train together.
    pub warning: Option<String>,
}
