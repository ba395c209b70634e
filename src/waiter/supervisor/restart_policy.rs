//! Decides, from the outcome of an attempt, whether a rank exits or joins the next attempt, and
//! after what delay. Every rank evaluates this for itself.

use std::time::Duration;

use crate::common::supervision::{NumberSet, RankExit, RankFailure};
use crate::waiter::barrier::protocol::AttemptOutcome;

/// An attempt that ran for this long resets the backoff.
const STABLE_RUN_TIME: Duration = Duration::from_secs(10);
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

/// The options of a waiter with `--max-restarts`.
pub struct RestartOptions {
    pub rank: u32,
    pub policy: RestartPolicy,
    pub stop_signal: Option<u8>,
    pub stop_timeout: Duration,
}

#[derive(Clone)]
pub struct RestartPolicy {
    pub max_restarts: u32,
    pub fatal_exit_codes: NumberSet,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Succeed,
    /// Holds the reason that there is no restart.
    Fail(RankFailure, &'static str),
    Restart(RankFailure),
}

impl RestartPolicy {
    pub fn decide(&self, attempt: u32, outcome: AttemptOutcome) -> Decision {
        let AttemptOutcome::Failed(failure) = outcome else {
            return Decision::Succeed;
        };
        match failure.cause {
            RankExit::Exited(code) if self.fatal_exit_codes.contains(code.into()) => {
                Decision::Fail(failure, "a fatal exit code")
            }
            _ if attempt >= self.max_restarts => Decision::Fail(failure, "no restart left"),
            _ => Decision::Restart(failure),
        }
    }

    /// Returns the longest backoff that can precede one of the `max_restarts` restarts.
    pub fn compute_max_backoff(&self) -> Duration {
        let Some(exponent) = self.max_restarts.checked_sub(2) else {
            return Duration::ZERO;
        };
        (MIN_BACKOFF * 2_u32.saturating_pow(exponent)).min(MAX_BACKOFF)
    }
}

/// Returns the delay after `attempt` failed. `previous` is the delay that preceded that attempt.
pub fn compute_backoff(attempt: u32, run_time: Duration, previous: Duration) -> Duration {
    if attempt == 0 || run_time >= STABLE_RUN_TIME {
        return Duration::ZERO;
    }
    (previous * 2).clamp(MIN_BACKOFF, MAX_BACKOFF)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_a_minute_and_resets_after_a_stable_attempt() {
        let mut delay = Duration::ZERO;
        let run_times = [0, 9, 0, 0, 0, 0, 0, 0, 0, 10, 0];
        let delays = (0..).zip(run_times).map(|(attempt, seconds)| {
            delay = compute_backoff(attempt, Duration::from_secs(seconds), delay);
            delay.as_secs()
        });
        assert_eq!(
            Vec::from_iter(delays),
            [0, 1, 2, 4, 8, 16, 32, 60, 60, 0, 1]
        );
    }

    #[test]
    fn max_backoff_is_that_of_the_last_restart() {
        let mut delay = Duration::ZERO;
        for max_restarts in 1..100 {
            delay = compute_backoff(max_restarts - 1, Duration::ZERO, delay);
            let policy = RestartPolicy {
                max_restarts,
                fatal_exit_codes: NumberSet::default(),
            };
            assert_eq!(policy.compute_max_backoff(), delay);
        }
    }
}
