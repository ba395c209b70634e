//! Encodes a DNS query, and decodes the parts of its response that an address lookup needs.
//!
//! hickory's `Message` rejects a response if any record is malformed. glibc reads only the records
//! that it needs, so it resolves names behind servers that send a bad additional section, for
//! example. To accept the same responses, this module has hickory decode one record at a time.
//!
//! `tests/waiter/dns/glibc_compatibility.rs` compares the two. Unlike glibc, the waiter follows a
//! CNAME record that comes without its address, and tries the next nameserver after FORMERR.

use std::net::IpAddr;

pub use hickory_resolver::proto::op::ResponseCode;
use hickory_resolver::proto::op::{self, Edns, Header, Message, MessageType, OpCode};
use hickory_resolver::proto::rr::RData;
use hickory_resolver::proto::rr::rdata::CNAME;
pub use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::proto::serialize::binary::{BinDecodable, BinDecoder};

/// Fits into one packet on any IPv6 path.
const EDNS_PAYLOAD_BYTES: u16 = 1232;
/// A name whose first byte is at least this is a compression pointer.
const POINTER_TAG: u8 = 0xc0;
const POINTER_OFFSET_MASK: u16 = 0x3fff;

/// Converts `text`, which has only labels that [`DnsName`](crate::common::target::DnsName)
/// accepts, to a fully qualified name. Returns `None` if it is too long.
pub fn parse_name(text: &str) -> Option<Name> {
    let text = text.to_ascii_lowercase();
    Name::from_labels(text.split('.').map(str::as_bytes)).ok()
}

pub struct Query<'a> {
    pub id: u16,
    pub name: &'a Name,
    pub record_type: RecordType,
    pub uses_edns: bool,
    /// The DO bit, which implies EDNS.
    pub dnssec_ok: bool,
}

#[derive(Debug)]
pub struct Response {
    pub code: ResponseCode,
    pub is_truncated: bool,
    pub is_authoritative: bool,
    /// The server is not authoritative for the name, and does not recurse.
    pub is_referral: bool,
    /// `None` if the answer section is malformed.
    pub answer: Option<Answer>,
    pub soa: Option<Soa>,
}

/// The records of the answer section that apply to the queried name.
#[derive(Debug)]
pub struct Answer {
    /// The end of the CNAME chain, or else the queried name.
    pub canonical_name: Name,
    pub addresses: Vec<IpAddr>,
    /// The minimum over the address and CNAME records.
    pub ttl: u32,
}

/// The SOA record of a negative response.
#[derive(Debug)]
pub struct Soa {
    pub zone: Name,
    /// The seconds for which the response remains in a cache.
    pub ttl: u32,
    /// The zone's TTL for negative responses.
    pub minimum: u32,
}

impl Response {
    /// Whether the code is neither NOERROR nor NXDOMAIN.
    pub fn is_error(&self) -> bool {
        is_error_code(self.code)
    }

    /// Whether the error is one that a retry will not change, such as REFUSED, NOTIMP or FORMERR.
    pub fn is_rejection(&self) -> bool {
        self.is_error() && self.code != ResponseCode::ServFail
    }
}

fn is_error_code(code: ResponseCode) -> bool {
    !matches!(code, ResponseCode::NoError | ResponseCode::NXDomain)
}

impl Query<'_> {
    fn build_question(&self) -> op::Query {
        op::Query::query(self.name.clone(), self.record_type)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut message = Message::new(self.id, MessageType::Query, OpCode::Query);
        message.metadata.recursion_desired = true;
        message.add_query(self.build_question());
        if self.uses_edns || self.dnssec_ok {
            let mut edns = Edns::new();
            edns.set_max_payload(EDNS_PAYLOAD_BYTES);
            edns.set_dnssec_ok(self.dnssec_ok);
            message.set_edns(edns);
        }
        message.to_vec().expect("one question always fits")
    }

    /// Returns `None` unless `message` has this query's id and question.
    pub fn decode_response(&self, message: &[u8]) -> Option<Response> {
        let mut decoder = BinDecoder::new(message);
        let Header { metadata, counts } = Header::read(&mut decoder).ok()?;
        let code = metadata.response_code;
        let question_matches = match counts.queries {
            // Some servers omit the question from an error response.
            0 => is_error_code(code),
            1 => op::Query::read(&mut decoder).ok()? == self.build_question(),
            _ => false,
        };
        if metadata.id != self.id || !question_matches {
            return None;
        }
        let answer = self.decode_answer(&mut decoder, counts.answers);
        let soa = answer
            .as_ref()
            .and_then(|_| find_soa(&mut decoder, counts.authorities));
        let is_empty =
            code == ResponseCode::NoError && counts.answers == 0 && counts.additionals == 0;
        Some(Response {
            code,
            is_truncated: metadata.truncation,
            is_authoritative: metadata.authoritative,
            is_referral: is_empty && !metadata.authoritative && !metadata.recursion_available,
            answer,
            soa,
        })
    }

    /// Collects the addresses of the queried name. Each CNAME record replaces that name.
    fn decode_answer(&self, decoder: &mut BinDecoder<'_>, record_count: u16) -> Option<Answer> {
        let mut answer = Answer {
            canonical_name: self.name.clone(),
            addresses: Vec::new(),
            ttl: u32::MAX,
        };
        for _ in 0..record_count {
            let Record { owner, ttl, data } = decode_record(decoder)?;
            match data {
                Some(RData::CNAME(CNAME(target))) => answer.canonical_name = target,
                Some(data)
                    if data.record_type() == self.record_type && owner == answer.canonical_name =>
                {
                    answer.addresses.extend(data.ip_addr());
                }
                _ => continue,
            }
            answer.ttl = answer.ttl.min(ttl);
        }
        Some(answer)
    }
}

/// Returns the first SOA record among the next `record_count` records.
fn find_soa(decoder: &mut BinDecoder<'_>, record_count: u16) -> Option<Soa> {
    let mut records = (0..record_count).map_while(|_| decode_record(decoder));
    records.find_map(|record| match record.data? {
        RData::SOA(soa) => Some(Soa {
            zone: record.owner,
            ttl: record.ttl,
            minimum: soa.minimum,
        }),
        _ => None,
    })
}

struct Record {
    owner: Name,
    ttl: u32,
    /// `None` if it is empty or malformed.
    data: Option<RData>,
}

/// Advances `decoder` past one record. Unlike hickory's `Record::read`, it does so even if the
/// record's data is malformed, so that later records stay readable. A malformed CNAME record is an
/// error, because it determines which of those apply.
fn decode_record(decoder: &mut BinDecoder<'_>) -> Option<Record> {
    let owner = decode_name(decoder)?;
    let record_type = RecordType::read(decoder).ok()?;
    let _class = decoder.read_u16().ok()?;
    let ttl = decoder.read_u32().ok()?.unverified();
    let length = decoder.read_u16().ok()?;
    let mut data_decoder = decoder.clone(decoder.index().try_into().ok()?);
    decoder.read_slice(length.unverified().into()).ok()?;
    let data = match record_type {
        RecordType::CNAME => Some(RData::CNAME(CNAME(decode_name(&mut data_decoder)?))),
        _ if length.unverified() == 0 => None,
        _ => RData::read(&mut data_decoder, record_type, length).ok(),
    };
    Some(Record { owner, ttl, data })
}

/// Also accepts a name that is a compression pointer to a later offset, as glibc does. hickory
/// follows only pointers to earlier offsets.
fn decode_name(decoder: &mut BinDecoder<'_>) -> Option<Name> {
    if decoder.peek()?.unverified() < POINTER_TAG {
        return Name::read(decoder).ok();
    }
    let offset = decoder.read_u16().ok()?.unverified() & POINTER_OFFSET_MASK;
    if usize::from(offset) >= decoder.index() + decoder.len() {
        return None;
    }
    Name::read(&mut decoder.clone(offset)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zone_matches_whole_labels_in_any_case() {
        let is_in_zone = |text| {
            parse_name("k.test")
                .unwrap()
                .zone_of(&parse_name(text).unwrap())
        };
        assert!(is_in_zone("a.K.test"));
        assert!(is_in_zone("k.test"));
        assert!(!is_in_zone("ak.test"));
        assert!(!is_in_zone("test"));
    }

    #[test]
    fn longest_name_round_trips() {
        let text = vec!["a"; 127].join(".");
        let query = Query {
            id: 7,
            name: &parse_name(&text).unwrap(),
            record_type: RecordType::A,
            uses_edns: false,
            dnssec_ok: false,
        };
        let response = query.decode_response(&query.to_bytes()).unwrap();
        assert_eq!(
            response.answer.unwrap().canonical_name.to_ascii(),
            text.clone() + "."
        );
        assert_eq!(parse_name(&(text + "a")), None);
    }
}
