//! The interval between DNS queries for one candidate name.
//!
//! There are two rates: fast in the first minute of a wait, and slow afterwards. If the user sets
//! `--max-interval`, the rate stays fast.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::time::Instant;

/// After this time, one more second of latency matters less than the load on the nameserver.
pub const FAST_RATE_DURATION: Duration = Duration::from_secs(60);

/// The time source for query rates and scout record types, which tests replace to simulate a long
/// wait. Timeouts and short delays use tokio's clock.
pub trait Clock {
    /// Returns the time since the process started.
    fn get_elapsed(&self) -> Duration;
    /// Returns the wall-clock time, which all workers share.
    fn get_unix_millis(&self) -> u64;
}

pub struct SystemClock {
    pub start_time: Instant,
}

impl Clock for SystemClock {
    fn get_elapsed(&self) -> Duration {
        self.start_time.elapsed()
    }

    fn get_unix_millis(&self) -> u64 {
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .map_or(0, |elapsed| elapsed.as_millis() as u64)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueryRate {
    Fast,
    Slow,
}

/// How likely a candidate name is to be the one that the user means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CandidatePriority {
    /// The first name in the form of a Service's. With no cluster domain, every name.
    Primary,
    /// A further name in that form, as `a.b` may be `host.service` or `service.namespace`.
    Secondary,
    /// A name outside the cluster domain, or the target's name with no search suffix.
    Low,
    /// A search suffix gave a name in the cluster domain that Kubernetes never publishes.
    Lowest,
}

impl CandidatePriority {
    pub fn is_high(self) -> bool {
        matches!(self, Self::Primary | Self::Secondary)
    }

    /// Returns the interval between scout queries for a name of high priority, and between address
    /// queries for any other.
    pub fn get_interval(self, rate: QueryRate) -> Duration {
        let (fast_millis, slow_millis) = match self {
            Self::Primary => (500, 1_000),
            Self::Secondary => (500, 1_500),
            Self::Low => (3_000, 5_000),
            Self::Lowest => (5_000, 30_000),
        };
        Duration::from_millis(match rate {
            QueryRate::Fast => fast_millis,
            QueryRate::Slow => slow_millis,
        })
    }
}

/// A period of the wall clock. Its boundaries are multiples of its length, so they are the same
/// for all workers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TimeSlot {
    length: Duration,
    index: u64,
}

impl TimeSlot {
    pub fn containing(unix_millis: u64, length: Duration) -> Self {
        let index = unix_millis / length.as_millis() as u64;
        Self { length, index }
    }

    /// Returns `None` if `unix_millis` is after the slot, or before it because the clock was set
    /// back.
    pub fn get_remaining_time(self, unix_millis: u64) -> Option<Duration> {
        let elapsed = Duration::from_millis(unix_millis % self.length.as_millis() as u64);
        (self == Self::containing(unix_millis, self.length)).then(|| self.length - elapsed)
    }
}
