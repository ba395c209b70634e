//! Sends the A and AAAA queries for one name, follows CNAME records, and returns the addresses.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tokio::time::timeout;

use super::client::{Client, QueryError};
use super::message::{Name, RecordType, ResponseCode};
use crate::waiter::reason::Reason;

/// The most further queries for CNAME targets whose addresses the server did not include.
const MAX_CNAME_QUERIES: usize = 8;
/// The timeout for the AAAA query once an IPv4 address is known. Some networks drop AAAA queries.
/// The value is the resolution delay of RFC 8305.
const AAAA_TIMEOUT: Duration = Duration::from_millis(50);

pub struct AddressRecords {
    /// At least one, IPv4 first.
    pub addresses: Vec<IpAddr>,
    /// The end of the CNAME chain, or else the queried name.
    pub canonical_name: Name,
    /// The minimum over the address and CNAME records.
    pub ttl: u32,
    pub nameserver: SocketAddr,
    pub is_authoritative: bool,
}

pub type AddressResult = Result<AddressRecords, QueryError>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueryMode {
    Normal,
    /// Skips the AAAA query if the A query returns NXDOMAIN, which halves the queries for a name
    /// that probably does not exist.
    StopAtNxDomain,
    /// Sets the DO bit. CoreDNS 1.10.1 and later cache the response separately from those to the
    /// trainer's queries.
    DnssecOk,
}

/// Queries the A records of `name`, and then its AAAA records.
pub async fn query_addresses(client: &Client, name: &Name, mode: QueryMode) -> AddressResult {
    let query = |record_type| query_records(client, name, record_type, mode == QueryMode::DnssecOk);
    let ipv4_result = query(RecordType::A).await;
    if client.no_aaaa {
        return ipv4_result;
    }
    let ipv4_error = match ipv4_result {
        Ok(mut records) => {
            if let Ok(Ok(ipv6_records)) = timeout(AAAA_TIMEOUT, query(RecordType::AAAA)).await {
                records.addresses.extend(ipv6_records.addresses);
                records.ttl = records.ttl.min(ipv6_records.ttl);
            }
            return Ok(records);
        }
        Err(error) => error,
    };
    let reason = ipv4_error.reason;
    if reason == Reason::DnsTimeout
        || (reason == Reason::NoSuchName && mode == QueryMode::StopAtNxDomain)
    {
        return Err(ipv4_error);
    }
    // If both fail, report the A query's error, unless the name may have only an AAAA record.
    query(RecordType::AAAA).await.map_err(|ipv6_error| {
        if reason == Reason::NoAddress && ipv6_error.reason.is_dns_failure() {
            ipv6_error
        } else {
            ipv4_error
        }
    })
}

/// Queries the addresses of one `record_type`, which is A or AAAA.
pub async fn query_records(
    client: &Client,
    name: &Name,
    record_type: RecordType,
    dnssec_ok: bool,
) -> AddressResult {
    let mut current_name = name.clone();
    let (mut cname_query_count, mut ttl) = (0, u32::MAX);
    loop {
        let reply = client
            .send_query(&current_name, record_type, dnssec_ok)
            .await?;
        let answer = match (reply.response.code, &reply.response.answer) {
            (ResponseCode::NoError, Some(answer)) => answer,
            // The NXDOMAIN is for the CNAME's target, so `name` itself exists.
            (ResponseCode::NXDomain, Some(answer)) if answer.canonical_name != *name => {
                return Err(reply.to_error(Reason::NoAddress));
            }
            (ResponseCode::NXDomain, _) => return Err(reply.to_error(Reason::NoSuchName)),
            _ => return Err(reply.to_error(Reason::DnsError)),
        };
        let mut addresses = answer.addresses.clone();
        // Filtering resolvers return 0.0.0.0 for a name that they block.
        addresses.retain(|address| !address.is_unspecified());
        ttl = ttl.min(answer.ttl);
        if !addresses.is_empty() {
            return Ok(AddressRecords {
                addresses,
                canonical_name: answer.canonical_name.clone(),
                ttl,
                nameserver: reply.nameserver,
                is_authoritative: reply.response.is_authoritative,
            });
        }
        if answer.canonical_name == current_name || cname_query_count == MAX_CNAME_QUERIES {
            return Err(reply.to_error(Reason::NoAddress));
        }
        current_name = answer.canonical_name.clone();
        cname_query_count += 1;
    }
}
