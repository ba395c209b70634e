//! What the waiter and the operator share: the waiter's options, the parsers of user input, and
//! the addresses, ranks and variables of each training framework.

pub mod args;
pub mod config;
pub mod credentials;
pub mod framework;
pub mod host_range;
pub mod launcher;
pub mod logging;
pub mod master_status;
pub mod resolv_conf;
pub mod scalar;
pub mod supervision;
pub mod target;
pub mod topology;
