//! The training frameworks, and the variables from which each reads its master, rank and world size.
//!
//! The waiter writes these variables to the env file, and admission adds them to a container.

use strum::{Display, EnumString, VariantNames};

use super::scalar::describe_variants;

/// PyTorch's default master port, for workloads that define none.
pub const DEFAULT_PORT: u16 = 29500;
/// The limit for an expanded variable. No address or number is longer, and each level of
/// references can double a value's length.
pub const MAX_VALUE_BYTES: usize = 512;

/// What a variable's value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VariableKind {
    Host,
    Ip,
    Port,
    /// `host:port`, with an IPv6 address in brackets.
    Endpoint,
    Rank,
    Size,
}

pub type Variable = (&'static str, VariableKind);

/// The env file has these for every framework, if their values are known.
pub const COMMON_VARIABLES: [Variable; 6] = [
    ("MASTER_ADDR", VariableKind::Host),
    ("MASTER_IP", VariableKind::Ip),
    ("MASTER_PORT", VariableKind::Port),
    ("MASTER_ENDPOINT", VariableKind::Endpoint),
    ("RANK", VariableKind::Rank),
    ("WORLD_SIZE", VariableKind::Size),
];

/// [`super::launcher`] adds the variables that depend on the trainer's command.
const PYTORCH_VARIABLES: &[Variable] = &[
    // torchrun reads only these, and without them it silently trains alone.
    ("PET_MASTER_ADDR", VariableKind::Host),
    ("PET_MASTER_PORT", VariableKind::Port),
    ("PET_NODE_RANK", VariableKind::Rank),
    ("PET_NNODES", VariableKind::Size),
    // Without it, Lightning gives every pod the node rank 0.
    ("NODE_RANK", VariableKind::Rank),
    // Many scripts and tools default it to 1.
    ("NNODES", VariableKind::Size),
];

const JAX_VARIABLES: &[Variable] = &[
    ("JAX_COORDINATOR_ADDRESS", VariableKind::Endpoint),
    ("JAX_PROCESS_ID", VariableKind::Rank),
    ("JAX_NUM_PROCESSES", VariableKind::Size),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = describe_variants::<Self>)]
pub enum Framework {
    Pytorch,
    Accelerate,
    Jax,
    None,
}

impl Framework {
    pub fn is_pytorch(self) -> bool {
        matches!(self, Self::Pytorch | Self::Accelerate)
    }

    /// The variables that this framework reads besides [`COMMON_VARIABLES`].
    pub fn variables(self) -> &'static [Variable] {
        match self {
            Self::Pytorch | Self::Accelerate => PYTORCH_VARIABLES,
            Self::Jax => JAX_VARIABLES,
            Self::None => &[],
        }
    }
}
