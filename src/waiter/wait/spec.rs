//! The targets of a wait, and the readiness check of each. `plan` builds these from the options.

use std::fmt;

use crate::common::target::{Port, Target, Url};

/// The condition that makes a target ready once its name resolves.
#[derive(Clone)]
pub enum ReadinessCheck {
    /// There is no further condition.
    Resolved,
    PortOpen(Port),
    Http(Box<Url>),
}

impl ReadinessCheck {
    /// Returns the name that the log uses.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Resolved => "resolved",
            Self::PortOpen(_) => "port-open",
            Self::Http(_) => "http-2xx",
        }
    }
}

#[derive(Clone)]
pub struct TargetSpec {
    pub target: Target,
    pub check: ReadinessCheck,
}

impl fmt::Display for TargetSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.check {
            ReadinessCheck::Http(url) => url.fmt(f),
            _ => self.target.fmt(f),
        }
    }
}

pub enum MasterTarget {
    Remote(TargetSpec),
    /// This process is the master, so it does not wait for `own`. `because` is for the log.
    ThisProcess {
        because: &'static str,
        own: TargetSpec,
    },
    /// Occurs only with `--lenient`, or if every target is a URL.
    Unknown,
}

pub struct Targets {
    pub master: MasterTarget,
    pub others: Vec<TargetSpec>,
}

impl Targets {
    /// Whether this process is the master.
    pub fn is_master(&self) -> bool {
        matches!(self.master, MasterTarget::ThisProcess { .. })
    }

    pub fn is_empty(&self) -> bool {
        matches!(self.master, MasterTarget::Unknown) && self.others.is_empty()
    }
}
