//! Queries the addresses of one candidate name, and rejects two kinds that are not the host's.
//!
//! **An expired address.** A cache with `serve_stale` returns an expired record with a TTL of 0,
//! and refreshes it in the background. A zone that is never cached also has a TTL of 0. So the
//! query is repeated until the TTL is positive, or until it is clear that it never will be. If the
//! cache can't refresh the record, the address is rejected. An expired record with a positive TTL,
//! as from CoreDNS with `keepttl`, can't be detected.
//!
//! **A wildcard record's address.** A response does not show that it came from a wildcard record.
//! So a nonexistent sibling of the name is queried too, which the same wildcard covers at any depth
//! in the zone. If the two share an address or a CNAME target, the address is rejected.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::sleep;

use super::addresses::{AddressRecords, AddressResult, QueryMode, query_addresses, query_records};
use super::client::{Client, QueryError};
use super::message::{Name, RecordType, ResponseCode, parse_name};
use super::search_list::{Candidate, Zone};
use crate::waiter::reason::Reason;

/// The time that a cache gets to refresh an expired entry that it has just served.
pub const CACHE_REFRESH_DELAY: Duration = Duration::from_millis(20);
/// The delay before each repeated query for an address with a TTL of 0. Each query may reach
/// another replica, which has its own expired entry.
const RETRY_DELAYS_MILLIS: &[u64] = &[0, 20, 20, 20, 20];
/// The same if the zone is cached. CoreDNS returns a TTL of 0 for a whole second before it
/// refreshes the entry.
const CACHED_ZONE_RETRY_DELAYS_MILLIS: &[u64] = &[0, 20, 40, 80, 160, 320, 400, 40, 80, 160];

/// A wildcard may return only some of its addresses in each response. With this many queries for
/// each distinct answer, the chance of overlooking one is at most 1 in 65,000.
const QUERIES_PER_WILDCARD_ANSWER: u32 = 16;
/// A wildcard with more distinct answers than this is assumed to match any address.
const MAX_WILDCARD_ANSWERS: u32 = 16;
const MAX_STORED_WILDCARD_ADDRESSES: usize = 256;
/// Some servers fail every query for a nonexistent name, as CoreDNS's `hosts` plugin does. So an
/// address is accepted after this many consecutive failures of the sibling query, unless a
/// wildcard has been detected for the name.
const MAX_SIBLING_FAILURES: u8 = 3;

pub struct AddressValidator {
    pub name: Name,
    zone: Zone,
    /// False for a name with no search suffix, where the user may mean a wildcard record, such as
    /// that of an Ingress.
    rejects_wildcards: bool,
    /// The last accepted records had a TTL of 0, so the zone is not cached.
    is_uncached: Cell<bool>,
    /// The address that last passed the wildcard check.
    accepted_address: Cell<Option<IpAddr>>,
    /// Earlier results that were a wildcard's. A cache may return one after the wildcard has changed.
    wildcard_addresses: RefCell<Vec<IpAddr>>,
    consecutive_sibling_failures: Cell<u8>,
}

impl AddressValidator {
    /// Returns `None` if the candidate's name is too long for DNS.
    pub fn new(candidate: &Candidate) -> Option<Self> {
        Some(Self {
            name: parse_name(&candidate.name)?,
            zone: candidate.zone,
            rejects_wildcards: candidate.has_search_suffix,
            is_uncached: Cell::default(),
            accepted_address: Cell::default(),
            wildcard_addresses: RefCell::default(),
            consecutive_sibling_failures: Cell::default(),
        })
    }

    /// Returns the name's addresses, unless they have expired or come from a wildcard record.
    pub async fn query_valid_addresses(&self, client: &Client, mode: QueryMode) -> AddressResult {
        let mut records = query_addresses(client, &self.name, mode).await?;
        if records.ttl == 0 && !self.is_uncached.get() {
            records = query_until_refreshed(client, &self.name, mode).await?;
        }
        self.is_uncached.set(records.ttl == 0);
        // A Service's record is no wildcard. With `autopath`, however, CoreDNS applies the search
        // list itself, and returns a CNAME record that points to a name in any zone.
        let is_service_record = self.zone == Zone::Service && records.canonical_name == self.name;
        if self.rejects_wildcards && !is_service_record {
            self.check_not_wildcard(client, &records).await?;
        }
        Ok(records)
    }

    async fn check_not_wildcard(
        &self,
        client: &Client,
        records: &AddressRecords,
    ) -> Result<(), QueryError> {
        let address = records.addresses[0];
        if self.accepted_address.get() == Some(address) {
            return Ok(());
        }
        if self.wildcard_addresses.borrow().contains(&address) {
            return Err(QueryError::new(Reason::Wildcard, records.nameserver));
        }
        let failure_count = self.consecutive_sibling_failures.take().saturating_add(1);
        match detect_wildcard(client, &self.name, records).await {
            Ok(true) => {
                let mut wildcard_addresses = self.wildcard_addresses.borrow_mut();
                wildcard_addresses.insert(0, address);
                wildcard_addresses.truncate(MAX_STORED_WILDCARD_ADDRESSES);
                Err(QueryError::new(Reason::Wildcard, records.nameserver))
            }
            Err(error)
                if failure_count < MAX_SIBLING_FAILURES
                    || !self.wildcard_addresses.borrow().is_empty() =>
            {
                self.consecutive_sibling_failures.set(failure_count);
                Err(error.into_validation_error("the check for a wildcard failed"))
            }
            Ok(false) | Err(_) => {
                self.accepted_address.set(Some(address));
                Ok(())
            }
        }
    }
}

/// Repeats the queries for a `name` whose TTL was 0. The result has a TTL of 0 only if the zone
/// appears not to be cached.
async fn query_until_refreshed(client: &Client, name: &Name, mode: QueryMode) -> AddressResult {
    sleep(CACHE_REFRESH_DELAY).await;
    let mut records = query_addresses(client, name, mode).await?;
    if records.ttl > 0 {
        return Ok(records);
    }
    let delays_millis = match query_negative_ttl(client, name, &records).await {
        Ok(Some(0)) => &RETRY_DELAYS_MILLIS[..1],
        Ok(Some(_)) => CACHED_ZONE_RETRY_DELAYS_MILLIS,
        Ok(None) => RETRY_DELAYS_MILLIS,
        // dnsmasq gives its own hosts a TTL of 0, and may have no upstream for other names. In a
        // cluster the AA flag proves nothing, as CoreDNS sets it on every cached response.
        Err(_) if records.is_authoritative && !client.has_cluster_domain() => {
            let name = name.to_ascii();
            tracing::warn!("the address of {name} has a TTL of 0, and may have expired");
            RETRY_DELAYS_MILLIS
        }
        Err(error) => return Err(error.into_validation_error("its address has expired")),
    };
    for &delay_millis in delays_millis {
        sleep(Duration::from_millis(delay_millis)).await;
        records = query_addresses(client, name, mode).await?;
        if records.ttl > 0 {
            break;
        }
    }
    Ok(records)
}

/// Queries a random sibling of `name`, and returns the TTL of the response's SOA record. No cache
/// has that name, so the query takes as long as a refresh, and fails if the upstream is down.
async fn query_negative_ttl(
    client: &Client,
    name: &Name,
    records: &AddressRecords,
) -> Result<Option<u32>, QueryError> {
    let sibling = build_nonexistent_sibling(name, fastrand::u32(..));
    let reply = client.send_query(&sibling, RecordType::A, false).await?;
    // Outside a cluster, a server with no upstream normally rejects the names that it lacks.
    let is_upstream_down = reply.response.code == ResponseCode::ServFail
        || (reply.response.is_rejection() && client.has_cluster_domain());
    if is_upstream_down || reply.nameserver != records.nameserver {
        return Err(reply.to_error(Reason::DnsError));
    }
    Ok(reply.response.soa.map(|soa| soa.ttl))
}

/// Returns whether nonexistent siblings of `name` share an address or a CNAME target with `records`.
async fn detect_wildcard(
    client: &Client,
    name: &Name,
    records: &AddressRecords,
) -> Result<bool, QueryError> {
    let record_type = match records.addresses[0] {
        IpAddr::V4(_) => RecordType::A,
        IpAddr::V6(_) => RecordType::AAAA,
    };
    let (mut sibling_addresses, mut answer_count, mut query_count) = (Vec::new(), 0, 0);
    while query_count <= answer_count * QUERIES_PER_WILDCARD_ANSWER {
        // All workers query the same first sibling, which a cache can answer. The rest bypass it.
        let id = if query_count == 0 {
            0
        } else {
            fastrand::u32(..)
        };
        let sibling = build_nonexistent_sibling(name, id);
        query_count += 1;
        let wildcard = match query_records(client, &sibling, record_type, false).await {
            Ok(wildcard) => wildcard,
            Err(error) if error.reason.is_dns_failure() => return Err(error),
            // Another nameserver may not serve the zone at all.
            Err(error) if error.nameserver != records.nameserver => {
                return Err(QueryError::new(Reason::DnsError, records.nameserver));
            }
            Err(_) => continue,
        };
        // Only one of the two is a CNAME record, as when the wildcard points to this host.
        if (wildcard.canonical_name == sibling) != (records.canonical_name == *name) {
            return Ok(false);
        }
        if wildcard
            .addresses
            .iter()
            .any(|address| !sibling_addresses.contains(address))
        {
            answer_count += 1;
            sibling_addresses.extend(wildcard.addresses);
        }
        if wildcard.canonical_name == records.canonical_name
            || records
                .addresses
                .iter()
                .any(|address| sibling_addresses.contains(address))
            || answer_count > MAX_WILDCARD_ANSWERS
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns `name` with its first label replaced by `wfm-absent-ID`.
fn build_nonexistent_sibling(name: &Name, id: u32) -> Name {
    let (label, parent) = (format!("wfm-absent-{id:x}"), name.base_name());
    // Under a long parent, only a suffix of the label fits.
    (0..label.len())
        .find_map(|start| parent.prepend_label(&label.as_bytes()[start..]).ok())
        .expect("a label of one byte is no longer than the label that it replaces")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nonexistent_sibling_keeps_a_parent_of_any_length() {
        let long_parent = ".a".repeat(126);
        for (name, expected) in [
            ("m.job.test", "wfm-absent-7.job.test"),
            ("m", "wfm-absent-7"),
            (&format!("m{long_parent}"), &format!("7{long_parent}")),
        ] {
            let sibling = build_nonexistent_sibling(&parse_name(name).unwrap(), 7);
            assert_eq!(Some(sibling), parse_name(expected));
        }
    }
}
