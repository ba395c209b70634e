//! [`MasterStatus`]: what the operator tells a waiter about its master and its group.
//!
//! The operator writes it to a pod annotation, and the waiter reads it from a downward API file.
//! So it bypasses DNS caches, and the waiter needs no API token.
//!
//! The text is a [`MasterPhase`] followed by `key=value` fields, as in
//! `10.0.0.5,fd00::5 barrier=off renewal=2`. A pod outlives an upgrade of the operator, so the
//! parser ignores unknown fields.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

/// How long a pod's first status, or an empty annotation, takes precedence over DNS. It exceeds
/// the 30 s for which cluster DNS usually caches an answer.
pub const INITIAL_STATUS_TTL: Duration = INITIAL_RENEWAL_INTERVAL.saturating_add(RENEWAL_MARGIN);
/// The interval doubles with each renewal, so that a long wait costs few API writes.
const INITIAL_RENEWAL_INTERVAL: Duration = Duration::from_secs(20);
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(300);
/// A renewal may be this late, which covers a failover of the operator's leader.
const RENEWAL_MARGIN: Duration = Duration::from_secs(25);
/// Keeps the text within the 1,024 bytes that a waiter reads.
pub const MAX_EVICTED_ADDRESSES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MasterStatus {
    pub phase: MasterPhase,
    /// The master pod's address, if the master's name resolves to a Service's cluster IP.
    pub pod_ip: Option<IpAddr>,
    /// The previous master pod still runs, and DNS publishes its address.
    pub has_previous_master: bool,
    /// The pod starts its trainer without waiting for the master.
    pub skips_wait: bool,
    /// Some rank will never join the barrier.
    pub is_barrier_cancelled: bool,
    /// The barrier was cancelled before this pod's waiter passed it, so the trainer runs without
    /// restarts in place. Only the operator reads this.
    pub skips_barrier: bool,
    /// For a master: the addresses of the group's terminating pods, which may not join its barrier.
    pub evicted_addresses: Vec<IpAddr>,
    /// The operator increments it before the status expires. It determines [`Self::ttl`].
    pub renewal_count: u32,
    /// Changes whenever the waiter restarts, as that ignores a status from before its start.
    pub run_id: Option<i64>,
}

/// The state of the current attempt's master.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum MasterPhase {
    #[default]
    Starting,
    /// The master's name must resolve to these addresses and no other.
    Started(Vec<IpAddr>),
    Succeeded,
    /// The master has failed, and no controller will replace it.
    Failed,
    /// A rolling update will replace the master only once the pod with this status is Ready.
    Outdated,
    /// The pod with this status is the master.
    ThisPod,
    /// The master's name maps to no single pod, so the waiter relies on DNS alone.
    Untraceable,
}

impl MasterStatus {
    /// Returns `None` if `text` is invalid, or empty as it is until the operator first sets it.
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_whitespace();
        let mut status = Self::from(MasterPhase::parse(words.next()?)?);
        for field in words.filter_map(|word| word.split_once('=')) {
            match field {
                ("pod", address) => status.pod_ip = address.parse().ok(),
                ("earlier", "present") => status.has_previous_master = true,
                ("wait", "off") => status.skips_wait = true,
                ("barrier", "off") => status.is_barrier_cancelled = true,
                ("evicted", list) => {
                    status.evicted_addresses = parse_addresses(list).unwrap_or_default()
                }
                ("trainer", "unsupervised") => status.skips_barrier = true,
                ("renewal", number) => status.renewal_count = number.parse().unwrap_or(0),
                ("run", number) => status.run_id = number.parse().ok(),
                _ => {}
            }
        }
        Some(status)
    }

    /// How long this status takes precedence over DNS.
    pub fn ttl(&self) -> Duration {
        get_renewal_interval(self.renewal_count) + RENEWAL_MARGIN
    }
}

fn get_renewal_interval(renewal_count: u32) -> Duration {
    let factor = 2_u32.saturating_pow(renewal_count);
    INITIAL_RENEWAL_INTERVAL
        .saturating_mul(factor)
        .min(MAX_RENEWAL_INTERVAL)
}

/// Returns the `renewal_count` of a pod that has waited for `elapsed`, and the elapsed time at
/// which the next renewal is due.
pub fn compute_renewal(elapsed: Duration) -> (u32, Duration) {
    let (mut renewal_count, mut next_due) = (0, INITIAL_RENEWAL_INTERVAL);
    while next_due <= elapsed && get_renewal_interval(renewal_count) < MAX_RENEWAL_INTERVAL {
        renewal_count += 1;
        next_due += get_renewal_interval(renewal_count);
    }
    // From here on, the interval is constant.
    let extra_count = elapsed.checked_sub(next_due).map_or(0, |overdue| {
        1 + (overdue.as_secs() / MAX_RENEWAL_INTERVAL.as_secs()) as u32
    });
    (
        renewal_count + extra_count,
        next_due + MAX_RENEWAL_INTERVAL * extra_count,
    )
}

impl From<MasterPhase> for MasterStatus {
    fn from(phase: MasterPhase) -> Self {
        Self {
            phase,
            ..Self::default()
        }
    }
}

impl MasterPhase {
    fn parse(word: &str) -> Option<Self> {
        Some(match word {
            "pending" => Self::Starting,
            "succeeded" => Self::Succeeded,
            "failed" => Self::Failed,
            "outdated" => Self::Outdated,
            "this-pod" => Self::ThisPod,
            "untraceable" => Self::Untraceable,
            list => Self::Started(parse_addresses(list)?),
        })
    }
}

impl fmt::Display for MasterStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.phase {
            MasterPhase::Starting => f.write_str("pending")?,
            MasterPhase::Started(addresses) => f.write_str(&join_addresses(addresses))?,
            MasterPhase::Succeeded => f.write_str("succeeded")?,
            MasterPhase::Failed => f.write_str("failed")?,
            MasterPhase::Outdated => f.write_str("outdated")?,
            MasterPhase::ThisPod => f.write_str("this-pod")?,
            MasterPhase::Untraceable => f.write_str("untraceable")?,
        }
        if let Some(address) = self.pod_ip {
            write!(f, " pod={address}")?;
        }
        if self.has_previous_master {
            f.write_str(" earlier=present")?;
        }
        if self.skips_wait {
            f.write_str(" wait=off")?;
        }
        if self.is_barrier_cancelled {
            f.write_str(" barrier=off")?;
        }
        if !self.evicted_addresses.is_empty() {
            let count = self.evicted_addresses.len().min(MAX_EVICTED_ADDRESSES);
            write!(
                f,
                " evicted={}",
                join_addresses(&self.evicted_addresses[..count])
            )?;
        }
        if self.skips_barrier {
            f.write_str(" trainer=unsupervised")?;
        }
        if self.renewal_count > 0 {
            write!(f, " renewal={}", self.renewal_count)?;
        }
        self.run_id.map_or(Ok(()), |run| write!(f, " run={run}"))
    }
}

fn parse_addresses(list: &str) -> Option<Vec<IpAddr>> {
    list.split(',')
        .map(|address| address.parse().ok())
        .collect()
}

pub fn join_addresses(addresses: &[IpAddr]) -> String {
    let texts: Vec<String> = addresses.iter().map(IpAddr::to_string).collect();
    texts.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn status_round_trips_and_unknown_fields_are_ignored() {
        let all_fields =
            "10.96.0.9,fd00::5 pod=10.0.0.5 earlier=present barrier=off renewal=3 run=7";
        for (text, expected) in [
            ("pending", Some("pending")),
            ("succeeded", Some("succeeded")),
            ("failed", Some("failed")),
            ("failed wait=off", Some("failed wait=off")),
            ("this-pod", Some("this-pod")),
            ("untraceable\r\n", Some("untraceable")),
            (all_fields, Some(all_fields)),
            (" pending new=1 renewal=7", Some("pending renewal=7")),
            ("10.0.0.5 earlier=elsewhere", Some("10.0.0.5")),
            ("this-pod evicted=::1,::2", Some("this-pod evicted=::1,::2")),
            ("10.0.0.5,", None),
            ("\n", None),
        ] {
            let round_tripped = MasterStatus::parse(text).map(|status| status.to_string());
            assert_eq!(round_tripped.as_deref(), expected, "{text:?}");
        }
    }

    #[test]
    fn ttl_outlasts_the_next_renewal() {
        let mut seconds = Vec::new();
        let mut elapsed = Duration::ZERO;
        for expected in 0..7 {
            let (renewal_count, next) = compute_renewal(elapsed);
            let status = MasterStatus {
                renewal_count,
                ..MasterStatus::default()
            };
            assert_eq!(
                (renewal_count, elapsed + status.ttl()),
                (expected, next + RENEWAL_MARGIN)
            );
            assert_eq!(
                compute_renewal(next - Duration::from_millis(1)),
                (renewal_count, next)
            );
            seconds.push(next.as_secs());
            elapsed = next;
        }
        assert_eq!(seconds, [20, 60, 140, 300, 600, 900, 1200]);
    }
}
