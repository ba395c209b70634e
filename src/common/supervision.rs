//! The interface between a waiter with `--max-restarts` and the operator.
//!
//! The waiter has no token. It reports a [`GroupStatus`] as the output of a failed exec probe,
//! which the kubelet copies into an Event, and in its termination message. The operator passes the
//! job's policies as flags, whose value types are also defined here.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use strum::{Display, EnumString};

use crate::common::scalar::{parse_choice, parse_count};

/// While trainers run, a rank whose host has been unreachable for this long is lost.
pub const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);
/// Kubernetes' default node monitor grace period, minus one renewal interval of a node's Lease.
const MIN_NOT_READY_DELAY: Duration = Duration::from_secs(40);

pub const PROBE_PERIOD: Duration = Duration::from_secs(5);
/// The probe reports when a wait for the group reaches this duration.
pub const LONG_WAIT: Duration = Duration::from_secs(10);
/// With this threshold, a pod becomes not Ready only after [`LONG_WAIT`].
pub const READINESS_FAILURE_THRESHOLD: i32 = 3;
/// The liveness probe only produces Events, so it must never reach its threshold.
pub const LIVENESS_FAILURE_THRESHOLD: i32 = 1_000_000;
/// With backoff, fewer attempts than this can fail between two reports.
pub const MAX_REPORTED_FAILURES: usize = 8;

const STATUS_PREFIX: &str = "wait-for-master group: ";

/// Returns how long after its Node became NotReady an isolated waiter has killed its trainer.
pub fn compute_fencing_delay(stop_timeout: Duration) -> Duration {
    (CONNECTION_TIMEOUT - MIN_NOT_READY_DELAY).saturating_add(stop_timeout)
}

/// How one rank ended an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankExit {
    /// The trainer's exit code.
    Exited(u8),
    /// The connection to the rank's waiter closed or timed out.
    Lost,
}

/// The first failure of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankFailure {
    pub rank: u32,
    pub cause: RankExit,
}

impl RankFailure {
    pub fn exit_code(self) -> u8 {
        match self.cause {
            RankExit::Exited(code) => code,
            RankExit::Lost => 1,
        }
    }
}

impl fmt::Display for RankFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause {
            RankExit::Exited(code) => write!(f, "rank {} exited with code {code}", self.rank),
            RankExit::Lost => write!(f, "rank {} was lost", self.rank),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FailedAttempt {
    /// Counts from 0.
    pub attempt: u32,
    pub failure: RankFailure,
    /// When the reporting member learned of the failure, in seconds.
    pub unix_time: u64,
}

impl FailedAttempt {
    fn parse(text: &str) -> Option<Self> {
        let (attempt, rest) = text.strip_prefix("attempt")?.split_once(":rank")?;
        let (rank, rest) = rest.split_once(':')?;
        let (cause, unix_time) = rest.split_once('@')?;
        let cause = match cause {
            "lost" => RankExit::Lost,
            _ => RankExit::Exited(cause.strip_prefix("exit")?.parse().ok()?),
        };
        let rank = rank.parse().ok()?;
        Some(Self {
            attempt: attempt.parse().ok()?,
            failure: RankFailure { rank, cause },
            unix_time: unix_time.parse().ok()?,
        })
    }
}

impl fmt::Display for FailedAttempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attempt{}:rank{}:", self.attempt, self.failure.rank)?;
        match self.failure.cause {
            RankExit::Exited(code) => write!(f, "exit{code}@{}", self.unix_time),
            RankExit::Lost => write!(f, "lost@{}", self.unix_time),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum MemberState {
    #[default]
    Running,
    /// The member is stopping its trainer, or is in backoff.
    Restarting,
    /// The member is waiting for other ranks.
    Waiting,
    Succeeded,
    Failed,
}

/// One member's view of its group. It is cumulative, because the kubelet drops and merges Events.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupStatus {
    pub state: MemberState,
    /// The rank of the member that reports.
    pub rank: u32,
    /// The number of the attempt that is running or awaited.
    pub restarts: u32,
    pub max_restarts: u32,
    /// Zero unless `state` is [`MemberState::Waiting`].
    pub waited: Duration,
    /// The latest failed attempts that this member took part in, oldest first.
    pub failures: Vec<FailedAttempt>,
}

impl GroupStatus {
    /// Parses the last status line in an Event's message or a termination message.
    /// Unknown keys are ignored, so that a later version can add some.
    pub fn find(text: &str) -> Option<Self> {
        let line = text.rsplit_once(STATUS_PREFIX)?.1.lines().next()?;
        let get_value = |key: &str| {
            line.split(' ')
                .find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
        };
        let (restarts, max_restarts) = get_value("restarts")?.split_once('/')?;
        let waited: u32 = get_value("waited")?.strip_suffix('s')?.parse().ok()?;
        let failures = get_value("failures").unwrap_or("").split_terminator(',');
        Some(Self {
            state: get_value("state")?.parse().ok()?,
            rank: get_value("rank")?.parse().ok()?,
            restarts: restarts.parse().ok()?,
            max_restarts: max_restarts.parse().ok()?,
            waited: Duration::from_secs(waited.into()),
            failures: failures
                .take(MAX_REPORTED_FAILURES)
                .map(FailedAttempt::parse)
                .collect::<Option<_>>()?,
        })
    }
}

impl fmt::Display for GroupStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{STATUS_PREFIX}state={} rank={} restarts={}/{} waited={}s",
            self.state,
            self.rank,
            self.restarts,
            self.max_restarts,
            self.waited.as_secs()
        )?;
        if !self.failures.is_empty() {
            f.write_str(" failures=")?;
        }
        write_separated(f, &self.failures, ",")
    }
}

fn write_separated(
    f: &mut fmt::Formatter<'_>,
    items: impl IntoIterator<Item: fmt::Display>,
    separator: &str,
) -> fmt::Result {
    for (index, item) in items.into_iter().enumerate() {
        write!(f, "{}{item}", if index == 0 { "" } else { separator })?;
    }
    Ok(())
}

/// A set of exit codes or ranks, written as in `1,3-5`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NumberSet(Vec<RangeInclusive<u32>>);

impl NumberSet {
    pub fn contains(&self, number: u32) -> bool {
        self.0.iter().any(|range| range.contains(&number))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromIterator<u32> for NumberSet {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Self {
        let sorted = Vec::from_iter(std::collections::BTreeSet::from_iter(numbers));
        let runs = sorted.chunk_by(|low, high| low + 1 == *high);
        Self(runs.map(|run| run[0]..=run[run.len() - 1]).collect())
    }
}

impl FromStr for NumberSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse_range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
            (!range.is_empty()).then_some(range)
        };
        let ranges = text.split(',').map(parse_range).collect::<Option<_>>();
        ranges
            .map(Self)
            .ok_or_else(|| "expected numbers or ranges, as in 42,64-78".into())
    }
}

impl fmt::Display for NumberSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_range = |range: &RangeInclusive<u32>| match (range.start(), range.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        write_separated(f, self.0.iter().map(format_range), ",")
    }
}

pub fn parse_exit_codes(text: &str) -> Result<NumberSet, String> {
    let codes: NumberSet = text.parse()?;
    if codes.contains(0) || codes.0.iter().any(|range| *range.end() > 255) {
        return Err("expected exit codes from 1 to 255".into());
    }
    Ok(codes)
}

/// The group succeeds when any rule is met, or when every rank has succeeded. Written as in
/// `0;1-3:2`, which means rank 0, or two of the ranks 1 to 3.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SuccessPolicy(pub Vec<SuccessRule>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SuccessRule {
    pub ranks: NumberSet,
    /// How many of `ranks` must succeed. `None` means all of them.
    pub count: Option<u32>,
}

impl FromStr for SuccessPolicy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse_rule = |rule: &str| {
            let (ranks, count) = match rule.split_once(':') {
                Some((ranks, count)) => (ranks, Some(parse_count(count)?)),
                None => (rule, None),
            };
            let ranks = ranks.parse()?;
            Ok(SuccessRule { ranks, count })
        };
        let rules = text.split(';').map(parse_rule);
        rules.collect::<Result<_, String>>().map(Self)
    }
}

impl SuccessRule {
    /// Returns how many of `ranks` must succeed.
    pub fn get_required_count(&self) -> u64 {
        let get_length = |range: &RangeInclusive<u32>| u64::from(range.end() - range.start()) + 1;
        self.count
            .map_or_else(|| self.ranks.0.iter().map(get_length).sum(), u64::from)
    }
}

impl fmt::Display for SuccessPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_rule = |rule: &SuccessRule| match rule.count {
            Some(count) => format!("{}:{count}", rule.ranks),
            None => rule.ranks.to_string(),
        };
        write_separated(f, self.0.iter().map(format_rule), ";")
    }
}

/// Returns the number of a signal that a container's `lifecycle.stopSignal` names.
pub fn parse_stop_signal(name: &str) -> Result<u8, String> {
    const SIGNALS: [(&str, u8); 10] = [
        ("SIGHUP", 1),
        ("SIGINT", 2),
        ("SIGQUIT", 3),
        ("SIGABRT", 6),
        ("SIGUSR1", 10),
        ("SIGUSR2", 12),
        ("SIGALRM", 14),
        ("SIGTERM", 15),
        ("SIGWINCH", 28),
        ("SIGPWR", 30),
    ];
    parse_choice(name, &SIGNALS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::common::args::Args;

    #[test]
    fn status_is_found_in_an_aggregated_event() {
        let line = "wait-for-master group: state=waiting rank=2 restarts=2/5 waited=12s \
                    failures=attempt0:rank1:exit42@1800000000,attempt1:rank3:lost@1800000060";
        let event =
            format!("(combined from similar events): Readiness probe failed: {line} new=1\n");
        let status = GroupStatus::find(&event).unwrap();
        assert_eq!(status.to_string(), line);
        assert_eq!(status.failures[1].failure.to_string(), "rank 3 was lost");
        let initial = GroupStatus::default();
        assert_eq!(GroupStatus::find(&initial.to_string()), Some(initial));
        assert_eq!(GroupStatus::find("Readiness probe failed: 503"), None);
    }

    #[test]
    fn flag_values_round_trip_and_invalid_values_are_rejected() {
        let codes = NumberSet::from_iter((1..=255).rev().filter(|code| ![2, 42].contains(code)));
        assert_eq!(codes.to_string(), "1,3-41,43-255");
        assert_eq!(parse_exit_codes("1, 3-41,43-255"), Ok(codes));
        for invalid in ["", "0", "256", "5-3", "1,,2", "-1"] {
            assert!(parse_exit_codes(invalid).is_err(), "{invalid}");
        }
        let policy: SuccessPolicy = "0,4-5;1-3:2".parse().unwrap();
        assert_eq!(policy.to_string(), "0,4-5;1-3:2");
        let counts = policy.0.iter().map(SuccessRule::get_required_count);
        assert_eq!(Vec::from_iter(counts), [3, 2]);
        assert_eq!(parse_stop_signal("SIGUSR1"), Ok(10));
        assert_eq!(
            compute_fencing_delay(Args::default().stop_timeout).as_secs(),
            30
        );
    }
}
