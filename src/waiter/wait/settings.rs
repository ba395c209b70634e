//! The options that control retries, and the exponential backoff that they configure.

use std::time::Duration;

use crate::common::args::Args;
use crate::waiter::dns::settings::DnsSettings;

pub struct WaitSettings {
    pub dns: DnsSettings,
    pub backoff: Backoff,
    /// For one DNS query or one probe.
    pub try_timeout: Duration,
    pub required_successes: u32,
}

impl WaitSettings {
    pub fn from_args(args: &Args) -> Result<Self, String> {
        Ok(Self {
            dns: DnsSettings::from_args(args)?,
            backoff: Backoff::new(args.interval, args.max_interval),
            try_timeout: args.attempt_timeout,
            required_successes: args.successes,
        })
    }
}

/// Exponential backoff with jitter.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// The next delay, before jitter.
    base_delay: Duration,
    pub max_delay: Duration,
}

impl Backoff {
    fn new(initial_delay: Duration, max_delay: Duration) -> Self {
        Self {
            base_delay: initial_delay.min(max_delay),
            max_delay,
        }
    }

    /// Returns the next delay, which never exceeds `max_delay`. `random` is from 0 to 1.
    pub fn next_delay(&mut self, random: f64) -> Duration {
        let delay = apply_jitter(self.base_delay, random);
        self.base_delay = self.base_delay.saturating_mul(2).min(self.max_delay);
        delay
    }
}

/// Shortens `delay` by up to half. `random` is from 0 to 1.
pub fn apply_jitter(delay: Duration, random: f64) -> Duration {
    delay - delay.mul_f64(random / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn delays_double_within_their_bounds(
            initial in 1..10_000u64, max in 1..100_000u64,
            random_values in proptest::collection::vec(0.0..=1.0, 100),
        ) {
            let millis = Duration::from_millis;
            let mut backoff = Backoff::new(millis(initial), millis(max));
            for (step, random) in random_values.into_iter().enumerate() {
                let base = millis((initial << step.min(40)).min(max));
                let delay = backoff.next_delay(random);
                prop_assert!(base / 2 <= delay && delay <= base, "step {step}: {delay:?}");
            }
        }
    }
}
