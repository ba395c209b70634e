//! Tests two properties of the cluster's DNS that scout queries depend on, once for all targets.
//!
//! - Whether it distinguishes a nonexistent name (NXDOMAIN) from a name that lacks the queried
//!   record type (NOERROR). If not, scout queries are disabled.
//! - Whether the TTL of a cached response counts down. If not, as in CoreDNS with `keepttl`, an
//!   expired response looks fresh.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::addresses::{QueryMode, query_addresses};
use super::client::{Client, QueryError};
use super::message::{Name, RecordType, ResponseCode, parse_name};
use crate::waiter::reason::Reason;

/// Scout queries are disabled after this many consecutive timeouts or SERVFAIL responses.
const MAX_CONSECUTIVE_FAILURES: u8 = 3;
/// Queries for each TTL measurement. Each may reach another replica, which has its own cache.
const TTL_SAMPLE_COUNT: u32 = 8;
/// A TTL counts whole seconds, so a smaller change could be due to rounding.
const TTL_SAMPLE_GAP_SECONDS: u32 = 2;

pub struct Calibration {
    client: Rc<Client>,
    cluster_domain: String,
    support: Mutex<SupportState>,
    has_started_ttl_check: Cell<bool>,
    has_constant_ttl: Rc<Cell<bool>>,
}

#[derive(Default)]
struct SupportState {
    is_supported: Option<bool>,
    consecutive_failures: u8,
    last_error: Option<(QueryError, Instant)>,
}

impl Calibration {
    pub fn new(client: Rc<Client>, cluster_domain: &str) -> Self {
        Self {
            client,
            cluster_domain: cluster_domain.to_owned(),
            support: Mutex::default(),
            has_started_ttl_check: Cell::default(),
            has_constant_ttl: Rc::default(),
        }
    }

    /// Returns whether a query of `scout_type` finds the Service `kubernetes.default`, which every
    /// cluster has. The result is cached. After an error, the next call queries again.
    pub async fn check_scout_support(&self, scout_type: RecordType) -> Result<bool, QueryError> {
        let call_time = Instant::now();
        let mut state = self.support.lock().await;
        match (state.is_supported, &state.last_error) {
            (Some(is_supported), _) => return Ok(is_supported),
            // Another target's query failed while this one waited for the lock.
            (None, Some((error, time))) if *time >= call_time => return Err(error.clone()),
            _ => {}
        }
        let Some(reference_name) = self.build_service_name("kubernetes") else {
            return Ok(false);
        };
        let is_supported = match self.find_with_scout(&reference_name, scout_type).await {
            Ok(is_found) => is_found,
            Err(error) => {
                if self.is_dns_outage(&reference_name).await {
                    state.consecutive_failures = 0;
                } else {
                    state.consecutive_failures += 1;
                }
                if state.consecutive_failures < MAX_CONSECUTIVE_FAILURES {
                    state.last_error = Some((error.clone(), Instant::now()));
                    return Err(error);
                }
                false
            }
        };
        if !is_supported && self.client.has_cluster_domain() {
            tracing::info!(
                "this nameserver does not answer scout queries; sending only A and AAAA queries"
            );
        }
        state.is_supported = Some(is_supported);
        Ok(is_supported)
    }

    async fn find_with_scout(
        &self,
        name: &Name,
        scout_type: RecordType,
    ) -> Result<bool, QueryError> {
        let reply = self.client.send_query(name, scout_type, false).await?;
        match reply.response.code {
            ResponseCode::ServFail => Err(reply.to_error(Reason::DnsError)),
            code => Ok(code == ResponseCode::NoError),
        }
    }

    /// Whether an address query fails too, so that a scout query's failure is not due to its record
    /// type. If the search list has no cluster domain, `reference_name` may not exist, so an outage
    /// is never assumed.
    async fn is_dns_outage(&self, reference_name: &Name) -> bool {
        let query = query_addresses(&self.client, reference_name, QueryMode::StopAtNxDomain);
        self.client.has_cluster_domain() && query.await.is_err()
    }

    /// Whether [`start_ttl_check`](Self::start_ttl_check) has found that TTLs do not count down.
    pub fn has_constant_ttl(&self) -> bool {
        self.has_constant_ttl.get()
    }

    /// Starts the TTL check in the background, unless it has been started before.
    pub fn start_ttl_check(&self, scout_type: RecordType) {
        if self.has_started_ttl_check.replace(true) {
            return;
        }
        let service = format!("wait-for-master-{:x}", fastrand::u64(..));
        let Some(name) = self.build_service_name(&service) else {
            return;
        };
        let (client, result) = (Rc::clone(&self.client), Rc::clone(&self.has_constant_ttl));
        spawn_local(async move {
            let decrease = measure_ttl_decrease(&client, &name, scout_type).await;
            result.set(decrease.is_some_and(|seconds| seconds < TTL_SAMPLE_GAP_SECONDS));
            tracing::debug!(
                is_constant = result.get(),
                "checked the TTL of a cached NXDOMAIN"
            );
        });
    }

    fn build_service_name(&self, service: &str) -> Option<Name> {
        parse_name(&format!("{service}.default.svc.{}", self.cluster_domain))
    }
}

/// Returns the seconds by which the negative TTL of `name` falls within `TTL_SAMPLE_GAP_SECONDS`,
/// or `None` if a query fails or a response has no SOA record.
async fn measure_ttl_decrease(
    client: &Client,
    name: &Name,
    record_type: RecordType,
) -> Option<u32> {
    let query_minimum_ttl = async || {
        let mut minimum_ttl = u32::MAX;
        for _ in 0..TTL_SAMPLE_COUNT {
            let reply = client.send_query(name, record_type, false).await.ok()?;
            minimum_ttl = minimum_ttl.min(reply.response.soa?.ttl);
        }
        Some(minimum_ttl)
    };
    let initial_ttl = query_minimum_ttl().await?;
    sleep(Duration::from_secs(TTL_SAMPLE_GAP_SECONDS.into())).await;
    Some(initial_ttl.saturating_sub(query_minimum_ttl().await?))
}
