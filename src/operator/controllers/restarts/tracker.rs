//! Turns the cumulative status lines of one job's members into a sequence of restarts, each once.
//! It does no I/O.

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::common::supervision::{FailedAttempt, GroupStatus, RankExit};
use crate::operator::model::pod_state::PodState;
use crate::operator::model::restarts::GroupRestart;

/// A deleted or failed pod can be reported as a lost rank for this long. It covers the waiter's
/// `CONNECTION_TIMEOUT`, a long grace period and the delay of the Event.
const DEPARTURE_TTL: SignedDuration = SignedDuration::from_mins(10);
/// Anyone who can create Events can forge a status line, so this bounds the writes of one reconcile.
const MAX_RESTARTS_PER_RECONCILE: usize = 16;

/// A status line, from an Event or a termination message.
pub struct Report<'a> {
    pub pod: &'a Arc<PodState>,
    pub status: &'a GroupStatus,
    /// No earlier failure can be from this run of the pod's waiter.
    pub container_started: Timestamp,
}

pub struct NewRestart {
    pub restart: GroupRestart,
    pub exit: RankExit,
    /// The pod that failed if it is known, and otherwise the one that reported it.
    pub pod: Arc<PodState>,
}

/// A pod that has passed the barrier. It is kept after its deletion, to name it as a lost rank.
struct Member {
    pod: Arc<PodState>,
    departed_at: Option<Timestamp>,
    is_loss_reported: bool,
}

#[derive(Default)]
pub struct RestartTracker {
    pub latest: Option<GroupRestart>,
    /// Keyed by the pod's uid.
    members: HashMap<String, Member>,
}

impl RestartTracker {
    /// Returns the restarts in `reports` that neither an earlier call nor an annotation on `pods` has.
    pub fn find_new_restarts(
        &mut self,
        pods: &[Arc<PodState>],
        reports: &[Report<'_>],
        now: Timestamp,
    ) -> Vec<NewRestart> {
        self.update_members(pods, now);
        let stored = pods.iter().filter_map(|pod| pod.last_restart.as_deref());
        let known = stored.chain(&self.latest);
        self.latest = known.max_by_key(|restart| restart.get_sort_key()).cloned();
        std::iter::from_fn(|| self.take_next_restart(reports))
            .take(MAX_RESTARTS_PER_RECONCILE)
            .collect()
    }

    /// Adds the pods that have passed the barrier, and expires the members that have departed.
    fn update_members(&mut self, pods: &[Arc<PodState>], now: Timestamp) {
        for member in self.members.values_mut() {
            member.departed_at.get_or_insert(now);
        }
        for pod in pods {
            let failed_at = pod.failure.as_ref().map(|failure| failure.time);
            if let Some(member) = self.members.get_mut(&pod.uid) {
                (member.pod, member.departed_at) = (Arc::clone(pod), failed_at);
            } else if pod.has_passed_waiter() {
                let member = Member {
                    pod: Arc::clone(pod),
                    departed_at: failed_at,
                    is_loss_reported: false,
                };
                self.members.insert(pod.uid.clone(), member);
            }
        }
        self.members.retain(|_, member| {
            let departed_at = member.departed_at;
            departed_at.is_none_or(|time| now.duration_since(time) < DEPARTURE_TTL)
        });
    }

    /// Returns the oldest restart in `reports` after `self.latest`, and advances `self.latest` to it.
    fn take_next_restart(&mut self, reports: &[Report<'_>]) -> Option<NewRestart> {
        let failures = reports.iter().flat_map(|report| {
            let failures = report.status.failures.iter();
            failures.map(move |failed| (report, failed))
        });
        let (report, failed) = failures
            .filter(|(report, failed)| self.is_new_restart(report, failed))
            .min_by_key(|(_, failed)| (failed.unix_time, failed.attempt))?;
        let failed_pod = self.find_failed_pod(failed);
        let location = match &failed_pod {
            Some(pod) => format!(", in pod {} on node {}", pod.name, pod.node_name),
            None => String::new(),
        };
        let restart = GroupRestart {
            count: failed.attempt + 1,
            max_restarts: report.status.max_restarts,
            unix_time: failed.unix_time,
            cause: format!("{}{location}", failed.failure),
        };
        self.latest = Some(restart.clone());
        Some(NewRestart {
            restart,
            exit: failed.failure.cause,
            pod: failed_pod.unwrap_or_else(|| Arc::clone(report.pod)),
        })
    }

    /// Members report one failure with slightly different times, so the attempt's number identifies
    /// it. That number starts again at 0 when every container has restarted.
    fn is_new_restart(&self, report: &Report<'_>, failed: &FailedAttempt) -> bool {
        let caused_restart = failed.attempt < report.status.restarts;
        let started = u64::try_from(report.container_started.as_second()).unwrap_or(0);
        let is_after = |latest: &GroupRestart| {
            let is_later_attempt =
                failed.attempt >= latest.count && failed.unix_time >= latest.unix_time;
            let is_from_later_run = started > latest.unix_time && failed.unix_time >= started;
            is_later_attempt || is_from_later_run
        };
        caused_restart && self.latest.as_ref().is_none_or(is_after)
    }

    /// Returns the pod of the rank that failed. A lost pod's replacement has the same rank, and may
    /// exist before the loss is reported.
    fn find_failed_pod(&mut self, failed: &FailedAttempt) -> Option<Arc<PodState>> {
        let is_lost = failed.failure.cause == RankExit::Lost;
        let members = self.members.values_mut();
        let member = members
            .filter(|member| member.pod.record.rank == Some(failed.failure.rank))
            .max_by_key(|member| {
                let created = member.pod.created;
                let existed = u64::try_from(created.as_second()).unwrap_or(0) <= failed.unix_time;
                let is_unreported_loss = member.departed_at.is_some() && !member.is_loss_reported;
                (is_lost && is_unreported_loss, existed, created)
            })?;
        member.is_loss_reported |= is_lost;
        Some(Arc::clone(&member.pod))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::model::progress::WaiterState;

    fn to_timestamp(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn build_pod(name: &str, rank: u32, created: i64) -> Arc<PodState> {
        let mut pod = PodState {
            name: name.into(),
            uid: name.into(),
            node_name: format!("node-{name}"),
            created: to_timestamp(created),
            waiter: WaiterState::Passed,
            ..PodState::default()
        };
        pod.record.rank = Some(rank);
        Arc::new(pod)
    }

    /// Each of `lines` is a container's start, its count of restarts, and its failures.
    fn find_restarts(
        tracker: &mut RestartTracker,
        pods: &[Arc<PodState>],
        lines: &[(i64, u32, &str)],
    ) -> Vec<String> {
        let statuses = Vec::from_iter(lines.iter().map(|(_, restarts, failures)| {
            let line = format!(
                "wait-for-master group: state=running rank=0 restarts={restarts}/2 waited=0s \
                 failures={failures}"
            );
            GroupStatus::find(&line).unwrap()
        }));
        let reports = lines.iter().zip(&statuses).map(|(line, status)| Report {
            pod: &pods[0],
            status,
            container_started: to_timestamp(line.0),
        });
        let found = tracker.find_new_restarts(pods, &Vec::from_iter(reports), to_timestamp(100));
        let format_restart =
            |new: &NewRestart| format!("{}: {}", new.restart.count, new.restart.cause);
        found.iter().map(format_restart).collect()
    }

    #[test]
    fn each_restart_is_found_once_across_members_and_leaders() {
        let pods = [build_pod("a", 0, 0), build_pod("b", 1, 0)];
        let lines = [
            (0, 1, "attempt0:rank1:exit42@10"),
            (0, 2, "attempt0:rank1:exit42@11,attempt1:rank7:lost@11"),
            (0, 2, "attempt1:rank7:lost@13,attempt2:rank0:exit1@20"),
        ];
        let mut tracker = RestartTracker::default();
        let expected = [
            "1: rank 1 exited with code 42, in pod b on node node-b",
            "2: rank 7 was lost",
        ];
        assert_eq!(find_restarts(&mut tracker, &pods, &lines), expected);
        assert!(find_restarts(&mut tracker, &pods, &lines).is_empty());

        let mut annotated = pods.clone();
        Arc::make_mut(&mut annotated[1]).last_restart = tracker.latest.map(Box::new);
        assert!(find_restarts(&mut RestartTracker::default(), &annotated, &lines).is_empty());
    }

    #[test]
    fn restarts_are_found_after_the_count_starts_again() {
        let (pods, mut tracker) = ([build_pod("a", 0, 0)], RestartTracker::default());
        let old = "attempt0:rank5:exit1@10,attempt1:rank5:exit1@11";
        assert_eq!(find_restarts(&mut tracker, &pods, &[(0, 2, old)]).len(), 2);
        let lines = [(30, 2, old), (30, 1, "attempt0:rank6:exit3@30")];
        let found = find_restarts(&mut tracker, &pods, &lines);
        assert_eq!(found, ["1: rank 6 exited with code 3"]);
        assert!(find_restarts(&mut tracker, &pods, &lines).is_empty());
    }

    #[test]
    fn loss_names_the_deleted_pod_and_not_its_replacement() {
        let (master, mut tracker) = (build_pod("m", 0, 0), RestartTracker::default());
        find_restarts(&mut tracker, &[master.clone(), build_pod("old", 1, 0)], &[]);
        let pods = [master, build_pod("new", 1, 50)];
        let lines = [(0, 2, "attempt0:rank1:lost@51,attempt1:rank1:lost@90")];
        let expected = [
            "1: rank 1 was lost, in pod old on node node-old",
            "2: rank 1 was lost, in pod new on node node-new",
        ];
        assert_eq!(find_restarts(&mut tracker, &pods, &lines), expected);
    }
}
