//! Scout queries test whether a name exists without creating a negative cache entry for its A or
//! AAAA records, which the trainer's own lookup would then get.
//!
//! CoreDNS caches NXDOMAIN per name and record type, and answers NOERROR for any type if the name
//! exists. A scout query has a private-use record type that is derived from the wall clock, so each
//! time slot has a new cache entry. All workers use the same type, so the cache still serves most
//! of their queries.
//!
//! Some names exist only for address queries: those of CoreDNS templates, and of Istio's DNS proxy.
//! So a *fallback query* for A and AAAA records is sent once a minute, and before the timeout. It
//! has the DO bit, so that CoreDNS 1.10.1 and later do not serve its NXDOMAIN to the trainer.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::addresses::{QueryMode, query_addresses};
use super::calibration::Calibration;
use super::client::{Client, QueryError, Reply};
use super::message::{Name, RecordType, ResponseCode};
use super::resolver::Resolver;
use super::schedule::TimeSlot;
use super::validation::CACHE_REFRESH_DELAY;
use crate::waiter::reason::Reason;

const FIRST_PRIVATE_TYPE: u16 = 65280;
const PRIVATE_TYPE_COUNT: u64 = 255;
/// The record type of scout queries changes at this interval.
const TYPE_ROTATION_MILLIS: u64 = 500;

/// When the master has started, its name is about to appear, so scout queries are sent at
/// `BURST_INTERVAL` for this long.
const BURST_DURATION: Duration = Duration::from_millis(1500);
const BURST_INTERVAL: Duration = Duration::from_millis(40);
/// A burst uses this many record types, starting `BURST_TYPE_OFFSET` after the current one. Other
/// scout queries do not use those within 35 s before or after it.
const BURST_TYPE_COUNT: u64 = 96;
const BURST_TYPE_OFFSET: u64 = 80;

const DEFAULT_SETTLE_DELAY: Duration = Duration::from_millis(300);
/// Each query may reach any DNS replica. The chance that none reaches a lagging replica of two is
/// 1 in 65,000.
const SETTLE_QUERY_COUNT: u32 = 16;

const FALLBACK_INTERVAL: Duration = Duration::from_secs(60);
/// Shorter waits skip the TTL check. They reuse no record type, so they leave no expired entry.
const TTL_CHECK_DELAY: Duration = Duration::from_secs(30);

/// When to confirm a scout query's NXDOMAIN with a fallback query.
#[derive(Clone, Copy)]
pub enum FallbackPolicy {
    Never,
    EveryMinute,
    Immediately,
}

pub enum ScoutResult {
    /// The name exists, so its addresses may be queried.
    Exists,
    /// The name does not exist, or the query failed.
    NotFound(QueryError),
    /// Scout queries can't find this name, so the caller must poll its addresses.
    Unsupported,
}

/// Sends the scout queries for one name.
pub struct Scout {
    name: Name,
    calibration: Rc<Calibration>,
    /// The result of the last query, which is reused until its slot ends.
    last_result: Option<(TimeSlot, Result<(), QueryError>)>,
    /// The name is new, so some DNS replicas may not have it yet.
    needs_settling: bool,
    /// The zone's negative TTL is 0, so a TTL of 0 does not indicate an expired response.
    is_zone_uncached: bool,
    type_to_repeat: Option<RecordType>,
    burst_end_time: Option<Instant>,
    last_fallback_slot: Option<TimeSlot>,
}

impl Scout {
    pub fn new(name: Name, calibration: Rc<Calibration>) -> Self {
        Self {
            name,
            calibration,
            last_result: None,
            needs_settling: false,
            is_zone_uncached: false,
            type_to_repeat: None,
            burst_end_time: None,
            last_fallback_slot: None,
        }
    }

    pub fn start_burst(&mut self) {
        self.burst_end_time = Some(Instant::now() + BURST_DURATION);
        self.needs_settling = true;
    }

    pub fn is_in_burst(&self) -> bool {
        self.burst_end_time
            .is_some_and(|end_time| Instant::now() < end_time)
    }

    /// Returns the time until the next query is allowed, or `None` if it is allowed now.
    pub fn get_time_until_next_query(&self, unix_millis: u64) -> Option<Duration> {
        let (slot, _) = self.last_result.as_ref()?;
        slot.get_remaining_time(unix_millis)
    }

    /// Tests whether the name exists. Outside a burst, the result is reused within each `interval`.
    pub async fn check_name(
        &mut self,
        resolver: &Resolver,
        interval: Duration,
        fallback_policy: FallbackPolicy,
    ) -> ScoutResult {
        let scout_type = get_scout_type(resolver.clock.get_unix_millis());
        let result = match self.calibration.check_scout_support(scout_type).await {
            Ok(true) => self.query_once_per_slot(resolver, interval).await,
            Ok(false) => return ScoutResult::Unsupported,
            Err(error) => Err(error),
        };
        let Err(error) = result else {
            return ScoutResult::Exists;
        };
        if resolver.clock.get_elapsed() >= TTL_CHECK_DELAY {
            self.calibration.start_ttl_check(scout_type);
        }
        if self.claim_fallback_query(resolver, fallback_policy) {
            let result = query_addresses(&resolver.client, &self.name, QueryMode::DnssecOk).await;
            if result.is_ok() {
                return ScoutResult::Unsupported;
            }
        }
        ScoutResult::NotFound(error)
    }

    /// Returns whether a fallback query is due, and if so records it as sent.
    ///
    /// After the first, periodic queries are aligned to the wall clock. A cache that ignores the DO
    /// bit then gets those of all workers at once, and has no negative entry in between.
    fn claim_fallback_query(&mut self, resolver: &Resolver, policy: FallbackPolicy) -> bool {
        match policy {
            FallbackPolicy::Never => false,
            FallbackPolicy::Immediately => true,
            FallbackPolicy::EveryMinute => {
                let slot =
                    TimeSlot::containing(resolver.clock.get_unix_millis(), FALLBACK_INTERVAL);
                resolver.clock.get_elapsed() >= FALLBACK_INTERVAL
                    && self.last_fallback_slot.replace(slot) != Some(slot)
            }
        }
    }

    async fn query_once_per_slot(
        &mut self,
        resolver: &Resolver,
        interval: Duration,
    ) -> Result<(), QueryError> {
        let (unix_millis, is_in_burst) = (resolver.clock.get_unix_millis(), self.is_in_burst());
        let slot_length = if is_in_burst {
            BURST_INTERVAL
        } else {
            interval
        };
        let slot = TimeSlot::containing(unix_millis, slot_length);
        if let Some((last_slot, result)) = &self.last_result
            && *last_slot == slot
        {
            return result.clone();
        }
        let record_type = self.select_record_type(unix_millis, is_in_burst);
        let mut result = self.send_scout_query(&resolver.client, record_type).await;
        if result.is_ok() && self.needs_settling {
            result = self
                .wait_for_replicas(resolver, record_type, is_in_burst)
                .await;
        }
        match &result {
            Ok(()) => self.needs_settling = false,
            Err(error) => self.needs_settling |= error.reason == Reason::NoSuchName,
        }
        self.last_result = Some((slot, result.clone()));
        result
    }

    /// If TTLs are constant, each type is used twice. The first query may get an expired response
    /// that looks fresh, and only then does the cache refresh it.
    fn select_record_type(&mut self, unix_millis: u64, is_in_burst: bool) -> RecordType {
        let record_type = match self.type_to_repeat.take() {
            _ if is_in_burst => get_burst_type(unix_millis),
            Some(repeated_type) => return repeated_type,
            None => get_scout_type(unix_millis),
        };
        if self.calibration.has_constant_ttl() {
            self.type_to_repeat = Some(record_type);
        }
        record_type
    }

    /// Delays the address query for a new name, because a DNS replica that lags would cache
    /// NXDOMAIN for it. In a burst, further scout queries replace the default `--settle` delay.
    async fn wait_for_replicas(
        &mut self,
        resolver: &Resolver,
        record_type: RecordType,
        is_in_burst: bool,
    ) -> Result<(), QueryError> {
        match resolver.settings.settle_delay {
            None if is_in_burst => {
                for _ in 0..SETTLE_QUERY_COUNT {
                    self.send_scout_query(&resolver.client, record_type).await?;
                }
            }
            delay => sleep(delay.unwrap_or(DEFAULT_SETTLE_DELAY)).await,
        }
        Ok(())
    }

    /// Succeeds on any response but NXDOMAIN and SERVFAIL. That does not make the target ready: it
    /// only permits the address query.
    async fn send_scout_query(
        &mut self,
        client: &Client,
        record_type: RecordType,
    ) -> Result<(), QueryError> {
        let mut reply = client.send_query(&self.name, record_type, false).await?;
        // With `serve_stale`, a TTL of 0 may be the response from the previous use of this type.
        if !matches!(get_soa_ttl_and_minimum(&reply), Some((0, _))) {
            self.is_zone_uncached = false;
        } else if !self.is_zone_uncached {
            sleep(CACHE_REFRESH_DELAY).await;
            reply = client.send_query(&self.name, record_type, false).await?;
            self.is_zone_uncached = get_soa_ttl_and_minimum(&reply) == Some((0, 0));
        }
        match reply.response.code {
            ResponseCode::NXDomain => Err(reply.to_error(Reason::NoSuchName)),
            ResponseCode::ServFail => Err(reply.to_error(Reason::DnsError)),
            _ => Ok(()),
        }
    }
}

fn get_soa_ttl_and_minimum(reply: &Reply) -> Option<(u32, u32)> {
    let soa = reply.response.soa.as_ref()?;
    Some((soa.ttl, soa.minimum))
}

fn get_scout_type(unix_millis: u64) -> RecordType {
    get_private_type(unix_millis / TYPE_ROTATION_MILLIS)
}

fn get_burst_type(unix_millis: u64) -> RecordType {
    let burst_index = unix_millis / BURST_INTERVAL.as_millis() as u64 % BURST_TYPE_COUNT;
    get_private_type(unix_millis / TYPE_ROTATION_MILLIS + BURST_TYPE_OFFSET + burst_index)
}

fn get_private_type(index: u64) -> RecordType {
    // Not `RecordType::Unknown`: hickory decodes 65305 as a named type, which would compare unequal.
    RecordType::from(FIRST_PRIVATE_TYPE + (index % PRIVATE_TYPE_COUNT) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scout_types_stay_in_the_private_range() {
        let types = [0, 254, 255].map(|index| u16::from(get_scout_type(index * 500)));
        assert_eq!(types, [65280, 65534, 65280]);
    }

    #[test]
    fn burst_type_differs_from_every_type_that_may_be_cached() {
        for now in (100_000..230_000).step_by(40) {
            let burst_type = get_burst_type(now);
            let mut scout_times = (now - 35_000..now + 35_000).step_by(500);
            assert!(scout_times.all(|time| get_scout_type(time) != burst_type));
            let mut burst_times = (now - 2_000..now).step_by(40);
            assert!(burst_times.all(|time| get_burst_type(time) != burst_type));
        }
    }
}
