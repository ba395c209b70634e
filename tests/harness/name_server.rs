//! A mock nameserver on loopback. A test supplies a handler that chooses each response, and reads
//! the queries that arrived. It needs no root, and can simulate failures that CoreDNS can't.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use hickory_resolver::proto::op::{Message, OpCode, ResponseCode};
use hickory_resolver::proto::rr::rdata::{CNAME, SOA};
use hickory_resolver::proto::rr::{Name, RData, Record};

pub const A: u16 = 1;
pub const AAAA: u16 = 28;
const FIRST_PRIVATE_TYPE: u16 = 65280;

#[derive(Clone, Debug)]
pub struct ReceivedQuery {
    /// Without the final dot.
    pub name: String,
    pub record_type: u16,
    pub dnssec_ok: bool,
    pub is_tcp: bool,
    pub received_at: Instant,
}

impl ReceivedQuery {
    pub fn is_scout(&self) -> bool {
        self.record_type >= FIRST_PRIVATE_TYPE
    }

    /// Whether the waiter generated the name, to detect a wildcard record or an expired address.
    pub fn is_for_nonexistent_sibling(&self) -> bool {
        self.name.starts_with("wfm-absent-")
    }
}

#[derive(Clone)]
pub enum Response {
    /// NOERROR, with those of the addresses that have the queried record type.
    Addresses(Vec<&'static str>),
    /// A CNAME record's target, and optionally an address record for that target.
    Cname(&'static str, Option<&'static str>),
    /// An address with a TTL of 0, and the AA (authoritative answer) flag.
    ZeroTtl(&'static str, bool),
    NxDomain,
    /// NXDOMAIN with an SOA record for `k.test`, which has this TTL and this `minimum` field.
    NxDomainWithSoa(u32, u32),
    Code(ResponseCode),
    Truncated,
    /// The query gets no response.
    Dropped,
}

impl Response {
    pub fn from_address(ip: &'static str) -> Self {
        Self::Addresses(vec![ip])
    }
}

struct State {
    handler: Box<dyn FnMut(&ReceivedQuery) -> Response + Send>,
    queries: Vec<ReceivedQuery>,
}

pub struct NameServer {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl NameServer {
    /// Listens on one free port for both UDP and TCP.
    pub fn start(handler: impl FnMut(&ReceivedQuery) -> Response + Send + 'static) -> Self {
        let (udp_socket, tcp_listener) = loop {
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            if let Ok(listener) = TcpListener::bind(socket.local_addr().unwrap()) {
                break (socket, listener);
            }
        };
        let address = udp_socket.local_addr().unwrap();
        let state = Arc::new(Mutex::new(State {
            handler: Box::new(handler),
            queries: vec![],
        }));
        let (udp_state, tcp_state) = (state.clone(), state.clone());
        thread::spawn(move || serve_udp(&udp_socket, &udp_state));
        thread::spawn(move || serve_tcp(&tcp_listener, &tcp_state));
        Self { address, state }
    }

    pub fn set_handler(&self, handler: impl FnMut(&ReceivedQuery) -> Response + Send + 'static) {
        self.state.lock().unwrap().handler = Box::new(handler);
    }

    /// Returns the queries received so far that match `filter`, oldest first.
    pub fn get_queries(&self, filter: impl Fn(&ReceivedQuery) -> bool) -> Vec<ReceivedQuery> {
        let state = self.state.lock().unwrap();
        let queries = state.queries.iter().filter(|query| filter(query));
        queries.cloned().collect()
    }
}

fn serve_udp(socket: &UdpSocket, state: &Mutex<State>) {
    let mut buffer = [0; 1024];
    // The last request and response for each client port. On a busy machine the client may
    // retransmit before the response arrives, which must not count as another query.
    let mut last_exchanges: HashMap<SocketAddr, (Vec<u8>, Vec<u8>)> = HashMap::new();
    while let Ok((length, peer)) = socket.recv_from(&mut buffer) {
        let request = &buffer[..length];
        let response = match last_exchanges.remove(&peer) {
            Some((last_request, response)) if last_request == request => Some(response),
            _ => handle_request(state, request, false),
        };
        if let Some(response) = response {
            let _ = socket.send_to(&response, peer);
            last_exchanges.insert(peer, (request.to_vec(), response));
        }
    }
}

fn serve_tcp(listener: &TcpListener, state: &Mutex<State>) {
    for mut stream in listener.incoming().flatten() {
        let mut length = [0; 2];
        while stream.read_exact(&mut length).is_ok() {
            let mut request = vec![0; u16::from_be_bytes(length).into()];
            stream.read_exact(&mut request).unwrap();
            if let Some(response) = handle_request(state, &request, true) {
                let length = (response.len() as u16).to_be_bytes();
                let _ = stream.write_all(&[&length, &response[..]].concat());
            }
        }
    }
}

/// Records the query, calls the handler, and encodes its response.
fn handle_request(state: &Mutex<State>, request: &[u8], is_tcp: bool) -> Option<Vec<u8>> {
    let request = Message::from_vec(request).unwrap();
    let question = request.queries[0].clone();
    let edns = request.edns.as_ref();
    let query = ReceivedQuery {
        name: question.name.to_ascii().trim_end_matches('.').to_owned(),
        record_type: question.query_type.into(),
        dnssec_ok: edns.is_some_and(|edns| edns.flags().dnssec_ok),
        is_tcp,
        received_at: Instant::now(),
    };
    let mut state = state.lock().unwrap();
    state.queries.push(query.clone());
    let build_address_record = |owner: &Name, ip: &str, ttl: u32| {
        let data = RData::from(ip.parse::<IpAddr>().unwrap());
        (data.record_type() == question.query_type)
            .then(|| Record::from_rdata(owner.clone(), ttl, data))
    };
    let mut message = Message::response(request.metadata.id, OpCode::Query);
    message.metadata.recursion_available = true;
    match (state.handler)(&query) {
        Response::Addresses(ips) => {
            let records = ips
                .iter()
                .filter_map(|ip| build_address_record(&question.name, ip, 30));
            message.answers.extend(records);
        }
        Response::Cname(target, ip) => {
            let target = Name::from_ascii(format!("{target}.")).unwrap();
            let data = RData::CNAME(CNAME(target.clone()));
            message
                .answers
                .push(Record::from_rdata(question.name.clone(), 30, data));
            message
                .answers
                .extend(ip.and_then(|ip| build_address_record(&target, ip, 30)));
        }
        Response::ZeroTtl(ip, is_authoritative) => {
            message.metadata.authoritative = is_authoritative;
            message
                .answers
                .extend(build_address_record(&question.name, ip, 0));
        }
        Response::NxDomain => message.metadata.response_code = ResponseCode::NXDomain,
        Response::NxDomainWithSoa(ttl, minimum) => {
            message.metadata.response_code = ResponseCode::NXDomain;
            let zone = Name::from_ascii("k.test.").unwrap();
            let soa = SOA::new(Name::root(), Name::root(), 1, 1, 1, 1, minimum);
            message
                .authorities
                .push(Record::from_rdata(zone, ttl, RData::SOA(soa)));
        }
        Response::Code(code) => message.metadata.response_code = code,
        Response::Truncated => message.metadata.truncation = true,
        Response::Dropped => return None,
    }
    message.queries.push(question);
    Some(message.to_vec().unwrap())
}
