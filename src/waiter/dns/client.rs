//! Sends one DNS query to each nameserver in turn, and returns the first final response.
//!
//! A query goes over UDP, and over TCP if the response is truncated. hickory's transport is not
//! used, because it discards a response that its `Message` can't decode in full; see
//! [`message`](super::message).

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{Instant, timeout};

use super::message::{Name, Query, RecordType, Response, ResponseCode, parse_name};
use crate::common::resolv_conf::ResolvConf;
use crate::waiter::reason::Reason;
use crate::waiter::sockets::acquire_socket_permit;

/// A nameserver that did not respond is queried last for this long. The demotion must expire,
/// because the next nameserver may not serve the cluster domain.
const DEMOTION_DURATION: Duration = Duration::from_secs(5);
const RETRANSMIT_INTERVAL: Duration = Duration::from_millis(333);
const MAX_RETRANSMITS: u32 = 2;
/// Some servers exceed the payload size that the query advertises.
const MAX_DATAGRAM_BYTES: usize = 65_535;

/// A response, and the nameserver that sent it.
#[derive(Debug)]
pub struct Reply {
    pub response: Response,
    pub nameserver: SocketAddr,
}

impl Reply {
    /// Whether the remaining nameservers can be skipped.
    fn is_final(&self) -> bool {
        !self.response.is_error() && !self.response.is_referral
    }

    /// Whether the SOA record shows that the nameserver serves `zone`. Cluster DNS adds its own
    /// SOA record to a negative response, and any other resolver that of the root zone.
    fn has_soa_in_zone(&self, zone: &Name) -> bool {
        let soa = self.response.soa.as_ref();
        soa.is_some_and(|soa| zone.zone_of(&soa.zone))
    }

    pub fn to_error(&self, reason: Reason) -> QueryError {
        let detail = match reason {
            Reason::DnsError if self.response.is_error() => Some(self.response.code.to_string()),
            Reason::DnsError => Some("malformed reply".to_owned()),
            _ => None,
        };
        QueryError {
            detail,
            is_rejection: self.response.is_rejection(),
            ..QueryError::new(reason, self.nameserver)
        }
    }
}

/// Why the queries for one name returned no usable address.
#[derive(Clone, Debug)]
pub struct QueryError {
    pub reason: Reason,
    pub nameserver: SocketAddr,
    pub detail: Option<String>,
    /// See [`Response::is_rejection`].
    pub is_rejection: bool,
    /// The name has an address, but a query that was to validate it failed.
    pub is_validation_error: bool,
}

impl QueryError {
    pub fn new(reason: Reason, nameserver: SocketAddr) -> Self {
        Self {
            reason,
            nameserver,
            detail: None,
            is_rejection: false,
            is_validation_error: false,
        }
    }

    /// Converts the error of a validation query to an error of the name that was being validated.
    pub fn into_validation_error(self, detail: &str) -> Self {
        Self {
            detail: Some(detail.to_owned()),
            is_validation_error: true,
            ..Self::new(self.reason, self.nameserver)
        }
    }
}

struct Nameserver {
    address: SocketAddr,
    /// Set if the last query got no response.
    last_failure_time: Cell<Option<Instant>>,
    /// A response has shown that it serves the cluster domain.
    serves_cluster_domain: Cell<bool>,
}

impl Nameserver {
    fn is_demoted(&self) -> bool {
        let failure_time = self.last_failure_time.get();
        failure_time.is_some_and(|time| time.elapsed() <= DEMOTION_DURATION)
    }
}

pub struct Client {
    /// Never empty.
    nameservers: Vec<Nameserver>,
    cluster_domain: Option<Name>,
    /// For one query to one nameserver.
    query_timeout: Duration,
    uses_edns: bool,
    tcp_only: bool,
    pub no_aaaa: bool,
}

impl Client {
    pub fn new(resolv_conf: &ResolvConf, query_timeout: Duration) -> Self {
        let nameservers = resolv_conf.nameservers.iter().map(|&address| Nameserver {
            address,
            last_failure_time: Cell::new(None),
            serves_cluster_domain: Cell::new(false),
        });
        Self {
            nameservers: nameservers.collect(),
            cluster_domain: resolv_conf.cluster_domain().and_then(parse_name),
            query_timeout,
            uses_edns: resolv_conf.edns,
            tcp_only: resolv_conf.tcp_only,
            no_aaaa: resolv_conf.no_aaaa,
        }
    }

    pub fn has_cluster_domain(&self) -> bool {
        self.cluster_domain.is_some()
    }

    pub fn get_primary_nameserver(&self) -> SocketAddr {
        self.nameservers[0].address
    }

    /// Queries each nameserver in turn until one responds with NOERROR or NXDOMAIN. If none does,
    /// returns the first error response, or else the first network error.
    pub async fn send_query(
        &self,
        name: &Name,
        record_type: RecordType,
        dnssec_ok: bool,
    ) -> Result<Reply, QueryError> {
        let query = Query {
            id: generate_query_id(),
            name,
            record_type,
            uses_edns: self.uses_edns,
            dnssec_ok,
        };
        let (demoted, preferred): (Vec<_>, Vec<_>) = self
            .nameservers
            .iter()
            .partition(|nameserver| nameserver.is_demoted());
        let mut best_result = None;
        for nameserver in preferred.into_iter().chain(demoted) {
            let result = self.query_nameserver(nameserver.address, &query).await;
            log_query(&query, nameserver.address, &result);
            nameserver
                .last_failure_time
                .set(result.is_err().then(Instant::now));
            if !self.accept_result(nameserver, name, &result) {
                continue;
            }
            match (&result, &best_result) {
                (Ok(reply), _) if reply.is_final() => return result,
                (_, None) | (Ok(_), Some(Err(_))) => best_result = Some(result),
                _ => {}
            }
        }
        best_result.expect("the primary nameserver's result is always accepted")
    }

    /// Returns false if `name` is in the cluster domain and `nameserver` is a secondary that has
    /// never served that domain. Its NXDOMAIN would hide a failure of the primary.
    fn accept_result(
        &self,
        nameserver: &Nameserver,
        name: &Name,
        result: &Result<Reply, QueryError>,
    ) -> bool {
        let domain = match &self.cluster_domain {
            Some(domain) if domain.zone_of(name) => domain,
            _ => return true,
        };
        if let Ok(reply) = result
            && (reply.response.code == ResponseCode::NoError || reply.has_soa_in_zone(domain))
        {
            nameserver.serves_cluster_domain.set(true);
        }
        nameserver.serves_cluster_domain.get()
            || nameserver.address == self.get_primary_nameserver()
    }

    async fn query_nameserver(
        &self,
        nameserver: SocketAddr,
        query: &Query<'_>,
    ) -> Result<Reply, QueryError> {
        let _permit = acquire_socket_permit().await;
        let exchange = async {
            if !self.tcp_only {
                let response = query_over_udp(nameserver, query).await?;
                if !response.is_truncated {
                    return Ok(response);
                }
            }
            query_over_tcp(nameserver, query).await
        };
        let error = match timeout(self.query_timeout, exchange).await {
            Ok(Ok(response)) => {
                return Ok(Reply {
                    response,
                    nameserver,
                });
            }
            Ok(Err(error)) => error,
            Err(_) => return Err(QueryError::new(Reason::DnsTimeout, nameserver)),
        };
        let reason = match error.kind() {
            // As after a timeout, no nameserver has responded.
            ErrorKind::ConnectionRefused | ErrorKind::HostUnreachable => Reason::DnsTimeout,
            _ => Reason::DnsError,
        };
        Err(QueryError {
            detail: Some(error.to_string()),
            ..QueryError::new(reason, nameserver)
        })
    }
}

/// Returns an unpredictable id. `RandomState` is seeded by the kernel, and each has another key.
fn generate_query_id() -> u16 {
    RandomState::new().hash_one(()) as u16
}

fn log_query(query: &Query<'_>, nameserver: SocketAddr, result: &Result<Reply, QueryError>) {
    tracing::debug!(
        name = %query.name.to_ascii(),
        r#type = u64::from(u16::from(query.record_type)),
        server = %nameserver,
        result = match result {
            Ok(reply) => reply.response.code.to_string(),
            Err(error) => error.reason.to_string(),
        },
        "query"
    );
}

/// Retransmits the query up to `MAX_RETRANSMITS` times. The caller applies the timeout.
async fn query_over_udp(nameserver: SocketAddr, query: &Query<'_>) -> io::Result<Response> {
    let local_address: IpAddr = match nameserver {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    // The kernel picks a random port, and after `connect` drops datagrams from other sources.
    let socket = UdpSocket::bind(SocketAddr::new(local_address, 0)).await?;
    socket.connect(nameserver).await?;
    let request = query.to_bytes();
    socket.send(&request).await?;
    for _ in 0..MAX_RETRANSMITS {
        if let Ok(result) = timeout(RETRANSMIT_INTERVAL, receive_response(&socket, query)).await {
            return result;
        }
        socket.send(&request).await?;
    }
    receive_response(&socket, query).await
}

/// Discards datagrams until one is a response to `query`.
async fn receive_response(socket: &UdpSocket, query: &Query<'_>) -> io::Result<Response> {
    loop {
        // No buffer is held across this await, so hundreds of pending queries share the stack's.
        socket.peek_sender().await?;
        if let Some(response) = read_datagram(socket, query) {
            return Ok(response);
        }
    }
}

fn read_datagram(socket: &UdpSocket, query: &Query<'_>) -> Option<Response> {
    let mut buffer = [0; MAX_DATAGRAM_BYTES];
    let length = socket.try_recv(&mut buffer).ok()?;
    query.decode_response(&buffer[..length])
}

async fn query_over_tcp(nameserver: SocketAddr, query: &Query<'_>) -> io::Result<Response> {
    let mut stream = TcpStream::connect(nameserver).await?;
    let request = query.to_bytes();
    let length = (request.len() as u16).to_be_bytes();
    stream.write_all(&[&length[..], &request].concat()).await?;
    loop {
        let mut message = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut message).await?;
        if let Some(response) = query.decode_response(&message) {
            return Ok(response);
        }
    }
}
