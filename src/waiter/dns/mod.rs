//! Resolves a host name as glibc will for the trainer, without making the cluster's DNS cache an
//! NXDOMAIN that the trainer would then get.
//!
//! It reads resolv.conf and the hosts file, sends DNS queries, and writes nothing. Start at
//! [`lookup`].
//!
//! ```text
//! lookup       one try for one target: the hosts file, then each candidate name in search order
//! search_list  builds the candidate names, and decides which errors block a later candidate
//! schedule     the interval between queries for each kind of candidate
//! scout        tests whether a Service's name exists before any A or AAAA query is sent
//! calibration  tests whether the nameserver supports scout queries
//! validation   rejects an expired address, and the address of a wildcard record
//! addresses    A and AAAA queries, following CNAME records
//! client       sends one query to each nameserver in turn, over UDP and then TCP
//! message      encodes a query and decodes its response
//! ```
//!
//! The *cluster domain* is what follows `svc.` in the search list, or else in the target's name.
//!
//! hickory's `Resolver` is not used, because it moves to the next search suffix after any error,
//! where the name may belong to another host.

mod addresses;
mod calibration;
mod client;
pub mod hosts;
pub mod lookup;
pub mod message;
pub mod resolver;
pub mod schedule;
mod scout;
mod search_list;
pub mod settings;
mod validation;
