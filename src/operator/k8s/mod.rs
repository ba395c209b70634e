//! Access to the Kubernetes API, and the parts of its objects that the operator reads. Nothing here
//! is specific to training jobs.
//!
//! ```text
//! kubeconfig, proxy -> client -> collection -> cache
//!                         |          '-> limits (every object that a user can write)
//!                         '-> lease
//! ```

pub mod cache;
pub mod client;
pub mod collection;
pub mod env;
#[cfg(test)]
pub mod fake;
pub mod formats;
pub mod gate;
pub mod health;
pub mod kubeconfig;
pub mod lease;
pub mod limits;
pub mod meshes;
pub mod names;
pub mod objects;
pub mod pod;
pub mod pod_status;
mod proxy;
pub mod resources;
pub mod text;

pub use formats as yaml;
