//! Test fixtures that several suites share. A suite whose root file is directly in `tests/` imports
//! them with `mod harness;`.

pub mod name_server;
pub mod sandbox;
pub mod simulated_wait;
