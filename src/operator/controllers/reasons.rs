//! The `reason` values of our Events and conditions. Each variant's name is public, and
//! `docs/troubleshooting.md` has a table for each enum.

use strum::{IntoStaticStr, VariantNames};

use crate::operator::diagnosis::cause::Cause;

/// The reason of a Warning Event on a pod, on its owner, or on the owner of its Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantNames)]
pub enum PodReason {
    InjectionSkipped,
    InjectionWarning,
    InjectionMissed,
    MasterFinished,
    GateTimedOut,
    ServiceFailed,
    GroupRestarted,
    LostPodDeleted,
}

/// The reason of a Rendezvous' Ready condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantNames)]
pub enum RendezvousReason {
    AllJoined,
    NoPods,
    WaitingForResources,
    WaitingForMaster,
    WorkersStarting,
    MasterFinished,
    WorkersFailed,
    PodsMissed,
    PodsSkipped,
    NamespaceNotEnabled,
    Forbidden,
    UnknownKind,
    Unreadable,
    ReplicasPathMissing,
    NameTaken,
    Refused,
    InvalidSpec,
}

/// The reason of a RendezvousJob's condition or Event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantNames)]
pub enum JobReason {
    Starting,
    Running,
    Suspended,
    Succeeded,
    Queued,
    JobSuspended,
    Restarting,
    Disrupted,
    BackingOff,
    JobDeleted,
    AwaitingOldPods,
    BackoffLimitExceeded,
    NameTaken,
    Refused,
    PodsRefused,
    UnknownKind,
    UnknownField,
    TooLarge,
    NamespaceNotEnabled,
    InvalidSpec,
}

/// The reason of any Event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Stuck(Cause),
    Pod(PodReason),
    Rendezvous(RendezvousReason),
    Job(JobReason),
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stuck(cause) => cause.as_str(),
            Self::Pod(reason) => reason.into(),
            Self::Rendezvous(reason) => reason.into(),
            Self::Job(reason) => reason.as_str(),
        }
    }

    /// Whether the Event's type is `Warning`, because a user may have to act.
    pub fn is_warning(self) -> bool {
        match self {
            Self::Stuck(cause) => cause.is_warning(),
            Self::Pod(_) => true,
            Self::Rendezvous(reason) => !matches!(
                reason,
                RendezvousReason::AllJoined
                    | RendezvousReason::NoPods
                    | RendezvousReason::WaitingForResources
                    | RendezvousReason::WaitingForMaster
                    | RendezvousReason::WorkersStarting
            ),
            Self::Job(reason) => !matches!(
                reason,
                JobReason::Queued
                    | JobReason::Running
                    | JobReason::Suspended
                    | JobReason::Succeeded
            ),
        }
    }
}

impl JobReason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Whether every job has this reason at some point, so that it gets no Event.
    pub fn is_routine(self) -> bool {
        matches!(self, Self::Starting | Self::AwaitingOldPods)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const MANUAL: &str = include_str!("../../../docs/troubleshooting.md");

    /// Returns the names in the first column of the table of reasons under `heading`.
    fn list_documented_reasons(heading: &str) -> BTreeSet<&'static str> {
        let (_, section) = MANUAL.split_once(heading).expect(heading);
        section
            .lines()
            .skip_while(|line| !line.starts_with("| reason |"))
            .take_while(|line| line.starts_with('|'))
            .filter_map(|row| row.split('|').nth(1))
            .flat_map(|cell| cell.split('`').skip(1).step_by(2))
            .collect()
    }

    #[test]
    fn manual_documents_exactly_these_reasons() {
        for (heading, names) in [
            ("## Events on a pod\n", PodReason::VARIANTS),
            ("## A Rendezvous\n", RendezvousReason::VARIANTS),
            ("## A RendezvousJob\n", JobReason::VARIANTS),
        ] {
            let names: BTreeSet<&str> = names.iter().copied().collect();
            assert_eq!(list_documented_reasons(heading), names, "{heading}");
        }
    }
}
