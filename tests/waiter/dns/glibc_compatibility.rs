//! Compares the waiter with glibc's `getaddrinfo` on unusual and malformed DNS responses.
//!
//! glibc queries only port 53 of the servers in /etc/resolv.conf. So the test re-executes itself in
//! user, mount and network namespaces of its own.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::process::Command;
use std::thread;

use crate::harness::sandbox::{BINARY, Sandbox, wait_until};

const IN_NAMESPACES_VARIABLE: &str = "IN_RESOLVER_NAMESPACES";
const UNSHARE_FLAGS: [&str; 4] = ["--user", "--map-root-user", "--mount", "--net"];

const EXPECTED_IP: [u8; 4] = [127, 0, 0, 7];
/// An address that every resolver must ignore.
const WRONG_IP: [u8; 4] = [127, 0, 0, 66];
const A: u16 = 1;
const NS: u16 = 2;
const CNAME: u16 = 5;
const TXT: u16 = 16;
const AAAA: u16 = 28;
const OPT: u16 = 41;
const OK: u16 = 0x8180;
const TRUNCATED: u16 = OK | 0x0200;
const FORMERR: u16 = OK | 1;
const SERVFAIL: u16 = OK | 2;
const NXDOMAIN: u16 = OK | 3;
const NOTIMP: u16 = OK | 4;
const REFUSED: u16 = OK | 5;
/// A compression pointer to the name in the question.
const QUESTION_POINTER: &[u8] = &[0xc0, 12];
const OTHER_NAME: &[u8] = b"\x05other\x04test\0";

/// A query that a server has received.
struct Query {
    id: [u8; 2],
    question: Vec<u8>,
    name: String,
    record_type: u16,
    tcp: bool,
}

impl Query {
    fn parse(bytes: &[u8], tcp: bool) -> Self {
        let (mut labels, mut offset) = (Vec::new(), 12);
        while bytes[offset] != 0 {
            let end = offset + 1 + usize::from(bytes[offset]);
            labels.push(String::from_utf8_lossy(&bytes[offset + 1..end]));
            offset = end;
        }
        Self {
            id: [bytes[0], bytes[1]],
            question: bytes[12..offset + 5].to_vec(),
            name: labels.join("."),
            record_type: u16::from_be_bytes([bytes[offset + 1], bytes[offset + 2]]),
            tcp,
        }
    }

    /// `counts` are those of the answer, authority and additional sections, and may be wrong.
    fn build_response(&self, flags: u16, counts: [u16; 3], records: &[Vec<u8>]) -> Vec<u8> {
        let header = [flags, 1, counts[0], counts[1], counts[2]].map(u16::to_be_bytes);
        let (header, records) = (header.concat(), records.concat());
        [&self.id[..], &header, &self.question, &records].concat()
    }

    fn build_answer(&self, records: &[Vec<u8>]) -> Vec<u8> {
        self.build_response(OK, [records.len() as u16, 0, 0], records)
    }

    fn build_empty(&self, flags: u16) -> Vec<u8> {
        self.build_response(flags, [0; 3], &[])
    }

    fn build_correct(&self) -> Vec<u8> {
        self.build_answer(&[encode_expected_record()])
    }

    fn build_wrong(&self) -> Vec<u8> {
        self.build_answer(&[encode_record(QUESTION_POINTER, A, &WRONG_IP)])
    }

    /// Returns `datagram` over UDP, and the correct response over TCP.
    fn select_by_transport(&self, datagram: Vec<u8>) -> Vec<u8> {
        if self.tcp {
            self.build_correct()
        } else {
            datagram
        }
    }
}

fn encode_record(owner: &[u8], record_type: u16, data: &[u8]) -> Vec<u8> {
    let fields = [record_type, 1, 0, 30, data.len() as u16].map(u16::to_be_bytes);
    [owner, &fields.concat(), data].concat()
}

fn encode_expected_record() -> Vec<u8> {
    encode_record(QUESTION_POINTER, A, &EXPECTED_IP)
}

fn modify_byte(mut bytes: Vec<u8>, offset: usize, modify: fn(u8) -> u8) -> Vec<u8> {
    bytes[offset] = modify(bytes[offset]);
    bytes
}

fn remove_last_bytes(mut bytes: Vec<u8>, count: usize) -> Vec<u8> {
    bytes.truncate(bytes.len() - count);
    bytes
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Resolves {
    Both,
    Neither,
    /// A difference that src/waiter/dns/message.rs states.
    OnlyWaiter,
}
use Resolves::{Both, Neither, OnlyWaiter};

/// Returns the messages that a nameserver sends for a query.
type Handler = fn(&Query) -> Vec<Vec<u8>>;

/// Each case has the name `CASE.test`, and the primary nameserver's handler for its A query. The
/// secondary resolves the cases that start with `next-`.
#[rustfmt::skip]
const CASES: &[(&str, Resolves, Handler)] = &[
    ("plain", Both, |q| vec![q.build_correct()]),
    ("missing", Neither, |q| vec![q.build_empty(NXDOMAIN)]),
    ("missing-with-an-address", Neither, |q| vec![q.build_response(NXDOMAIN, [1, 0, 0], &[encode_expected_record()])]),

    ("truncated-in-a-record", Both, |q| vec![q.select_by_transport(remove_last_bytes(q.build_response(TRUNCATED, [1, 0, 0], &[encode_expected_record()]), 7))]),
    ("truncated-with-its-counts", Both, |q| vec![q.select_by_transport(q.build_response(TRUNCATED, [40, 1, 1], &[]))]),
    ("truncated-with-an-address", Both, |q| vec![q.select_by_transport(modify_byte(q.build_wrong(), 2, |flags| flags | 2))]),
    ("truncated-without-the-flag", Neither, |q| vec![remove_last_bytes(q.build_correct(), 2)]),
    ("1000-bytes", Both, |q| vec![q.build_answer(&vec![encode_expected_record(); 60])]),
    ("20000-bytes", Both, |q| vec![q.build_answer(&[encode_record(QUESTION_POINTER, TXT, &[0; 20_000]), encode_expected_record()])]),

    ("bad-additional", Both, |q| vec![q.build_response(OK, [1, 0, 1], &[encode_expected_record(), vec![0xff; 5]])]),
    ("bad-authority", Both, |q| vec![q.build_response(OK, [1, 1, 0], &[encode_expected_record(), encode_record(QUESTION_POINTER, NS, &[0x80])])]),
    ("absent-additional", Both, |q| vec![q.build_response(OK, [1, 3, 9], &[encode_expected_record()])]),
    ("two-edns-records", Both, |q| vec![q.build_response(OK, [1, 0, 2], &[encode_expected_record(), encode_record(&[0], OPT, &[]), encode_record(OTHER_NAME, OPT, &[9])])]),
    ("trailing-bytes", Both, |q| vec![[q.build_correct(), vec![0xff; 9]].concat()]),
    ("bad-record-of-another-type", Both, |q| vec![q.build_answer(&[encode_record(QUESTION_POINTER, TXT, &[200, 1]), encode_expected_record()])]),
    ("unknown-type", Both, |q| vec![q.build_answer(&[encode_record(QUESTION_POINTER, 4711, &[]), encode_expected_record()])]),
    ("long-address-first", Both, |q| vec![q.build_answer(&[encode_record(QUESTION_POINTER, A, &[127, 0, 0, 66, 0]), encode_expected_record()])]),
    ("short-address", Neither, |q| vec![q.build_answer(&[encode_record(QUESTION_POINTER, A, &[127, 0, 0])])]),
    ("absent-answer", Neither, |q| vec![q.build_response(OK, [2, 0, 0], &[encode_expected_record()])]),
    ("address-of-another-name", Neither, |q| vec![q.build_answer(&[encode_record(OTHER_NAME, A, &WRONG_IP)])]),
    ("address-as-an-additional", Neither, |q| vec![q.build_response(OK, [0, 0, 1], &[encode_expected_record()])]),

    ("upper-case", Both, |q| vec![modify_byte(q.build_correct(), 13, |letter| letter.to_ascii_uppercase())]),
    ("pointer-ahead", Both, |q| {
        let after_the_record = (12 + q.question.len() + 16) as u8;
        vec![[&q.build_answer(&[encode_record(&[0xc0, after_the_record], A, &EXPECTED_IP)]), &q.question[..]].concat()]
    }),
    ("pointer-to-itself", Neither, |q| vec![q.build_answer(&[encode_record(&[0xc0, 12 + q.question.len() as u8], A, &EXPECTED_IP)])]),

    ("alias", Both, |q| vec![q.build_answer(&[encode_record(QUESTION_POINTER, CNAME, OTHER_NAME), encode_record(OTHER_NAME, A, &EXPECTED_IP)])]),
    ("alias-with-odd-bytes", Both, |q| {
        let unusual_name = b"\x04a .\xff\0";
        vec![q.build_answer(&[encode_record(QUESTION_POINTER, CNAME, unusual_name), encode_record(unusual_name, A, &EXPECTED_IP)])]
    }),
    ("alias-of-another-name", Both, |q| vec![q.build_answer(&[encode_record(b"\x01x\0", CNAME, OTHER_NAME), encode_record(OTHER_NAME, A, &EXPECTED_IP)])]),
    ("twenty-aliases", Both, |q| {
        let encode_chain_name = |index: u8| if index == 0 { QUESTION_POINTER.to_vec() } else { vec![1, b'a' + index, 0] };
        let aliases = (0..20).map(|index| encode_record(&encode_chain_name(index), CNAME, &encode_chain_name(index + 1)));
        vec![q.build_answer(&Vec::from_iter(aliases.chain([encode_record(&encode_chain_name(20), A, &EXPECTED_IP)])))]
    }),
    ("alias-to-itself", Neither, |q| vec![q.build_answer(&[encode_record(QUESTION_POINTER, CNAME, QUESTION_POINTER)])]),
    ("alias-alone", OnlyWaiter, |q| vec![q.build_answer(&[encode_record(QUESTION_POINTER, CNAME, b"\x05plain\x04test\0")])]),

    ("other-id-first", Both, |q| vec![modify_byte(q.build_wrong(), 0, |id| !id), q.build_correct()]),
    ("other-question-first", Both, |q| vec![modify_byte(q.build_wrong(), 13, |_| b'x'), q.build_correct()]),
    ("other-id-alone", Neither, |q| vec![modify_byte(q.build_wrong(), 0, |id| !id)]),
    ("other-id-first-over-tcp", Both, |q| match q.tcp {
        true => vec![modify_byte(q.build_wrong(), 0, |id| !id), q.build_correct()],
        false => vec![q.build_empty(TRUNCATED)],
    }),
    ("reserved-flag", Both, |q| vec![q.build_response(OK | 0x40, [1, 0, 0], &[encode_expected_record()])]),
    ("no-recursion", Both, |q| vec![q.build_response(0x8100, [1, 0, 0], &[encode_expected_record()])]),

    ("next-after-servfail", Both, |q| vec![q.build_empty(SERVFAIL)]),
    ("next-after-notimp", Both, |q| vec![q.build_empty(NOTIMP)]),
    ("next-after-refused", Both, |q| vec![q.build_empty(REFUSED)]),
    ("next-after-a-referral", Both, |q| vec![q.build_response(0x8100, [0, 1, 0], &[encode_record(&[0], NS, OTHER_NAME)])]),
    ("next-after-silence", Both, |_| vec![]),
    ("next-after-formerr", OnlyWaiter, |q| vec![q.build_empty(FORMERR)]),
    ("next-after-nxdomain", Neither, |q| vec![q.build_empty(NXDOMAIN)]),
];

fn find_case_handler(query: &Query) -> Option<Handler> {
    let name = query.name.strip_suffix(".test")?;
    let (_, _, handler) = CASES.iter().find(|(case_name, ..)| *case_name == name)?;
    Some(*handler)
}

fn handle_primary_query(query: &Query) -> Vec<Vec<u8>> {
    match find_case_handler(query) {
        Some(handler) if query.record_type == A || query.name.starts_with("next-") => {
            handler(query)
        }
        Some(_) => vec![query.build_empty(OK)],
        None => vec![query.build_empty(NXDOMAIN)],
    }
}

fn handle_secondary_query(query: &Query) -> Vec<Vec<u8>> {
    vec![match (query.name.starts_with("next-"), query.record_type) {
        (true, A) => query.build_correct(),
        (true, _) => query.build_empty(OK),
        (false, _) => query.build_empty(NXDOMAIN),
    }]
}

/// Emulates a DNS policy that rejects names in the cluster domain, with the response code that the
/// first label names. Every other name resolves.
fn handle_policy_query(query: &Query) -> Vec<Vec<u8>> {
    let first_label = query.name.split('.').next().unwrap();
    vec![match (query.name.ends_with(".k.test"), first_label) {
        (true, "notimp") => query.build_empty(NOTIMP),
        (true, "formerr") => query.build_empty(FORMERR),
        (true, _) => query.build_empty(REFUSED),
        (false, _) if query.record_type == AAAA => query.build_empty(OK),
        (false, _) if query.name.ends_with(".wildcard.test") => query.build_wrong(),
        (false, _) => query.build_correct(),
    }]
}

fn start_nameserver(address: &str, handler: Handler) {
    let udp = UdpSocket::bind(address).unwrap();
    let tcp = TcpListener::bind(address).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 1024];
        while let Ok((length, peer)) = udp.recv_from(&mut buffer) {
            for message in handler(&Query::parse(&buffer[..length], false)) {
                udp.send_to(&message, peer).unwrap();
            }
        }
    });
    thread::spawn(move || {
        for mut stream in tcp.incoming().flatten() {
            thread::spawn(move || {
                let mut length = [0; 2];
                while stream.read_exact(&mut length).is_ok() {
                    let mut request = vec![0; u16::from_be_bytes(length).into()];
                    stream.read_exact(&mut request).unwrap();
                    for message in handler(&Query::parse(&request, true)) {
                        let length = (message.len() as u16).to_be_bytes();
                        let _ = stream.write_all(&[&length[..], &message].concat());
                    }
                }
            });
        }
    });
}

fn resolve_with_glibc(name: &str) -> Option<IpAddr> {
    Some((name, 0).to_socket_addrs().ok()?.next()?.ip())
}

/// Returns the result of the waiter's first try.
fn resolve_with_waiter(sandbox: &Sandbox, name: &str) -> Option<IpAddr> {
    let mut command = sandbox.build_command(BINARY);
    command.env_remove("WFM_NAMESERVER");
    let waiter = sandbox.spawn(command.args([name, "--attempt-timeout=3s"]));
    wait_until("a try", || {
        let stderr = waiter.read_stderr();
        match stderr.split_once("ready address=") {
            Some((_, rest)) => Some(rest.split_once(' ')?.0.parse().ok()),
            None => stderr.contains("not ready").then_some(None),
        }
    })
}

/// Returns a line for each name whose results differ from the expected ones.
fn list_differences(
    sandbox: &Sandbox,
    resolv_conf: &str,
    names: &[(String, Resolves)],
) -> Vec<String> {
    let options = "options ndots:5 timeout:3 attempts:1";
    sandbox.write_file("resolv.conf", format!("{resolv_conf}\n{options}\n"));
    let compare_name = |name: &str, expected: Resolves| {
        let (glibc, waiter) = (resolve_with_glibc(name), resolve_with_waiter(sandbox, name));
        let address = |resolves: bool| resolves.then_some(IpAddr::from(EXPECTED_IP));
        let is_expected =
            (glibc, waiter) == (address(expected == Both), address(expected != Neither));
        (!is_expected)
            .then(|| format!("{name}: {expected:?}, but glibc {glibc:?}, waiter {waiter:?}"))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = names
            .iter()
            .map(|(name, expected)| scope.spawn(|| compare_name(name, *expected)))
            .collect();
        let outcomes = threads.into_iter().map(|thread| thread.join().unwrap());
        outcomes.flatten().collect()
    })
}

fn compare_inside_namespaces() {
    let sandbox = Sandbox::with_no_names();
    sandbox.write_file("nsswitch.conf", "hosts: dns\n");
    let setup = "ip link set lo up && ip address add fe80::1/64 dev lo nodad &&
        mount --bind resolv.conf /etc/resolv.conf && mount --bind nsswitch.conf /etc/nsswitch.conf &&
        { [ ! -d /var/run/nscd ] || mount -t tmpfs none /var/run/nscd; }";
    let status = sandbox.build_command("sh").args(["-c", setup]).status();
    assert!(status.unwrap().success(), "this needs iproute2 and mount");
    start_nameserver("127.0.0.1:53", handle_primary_query);
    start_nameserver("127.0.0.2:53", handle_secondary_query);
    start_nameserver("127.0.0.3:53", handle_policy_query);
    start_nameserver("[fe80::1%1]:53", handle_primary_query);

    let build_name = |(case_name, expected, _): &(&str, Resolves, Handler)| {
        (format!("{case_name}.test."), *expected)
    };
    let all_names: Vec<_> = CASES.iter().map(build_name).collect();
    let plain_names = &all_names[..1];
    let policy_names = ["head.lab.example", "head", "a.b", "notimp.x", "formerr.x"];
    let policy_names = policy_names.map(|name| (name.to_owned(), Both));
    let policy = "nameserver 127.0.0.3\nsearch ns.svc.k.test svc.k.test k.test";
    let cases = [
        ("nameserver 127.0.0.1\nnameserver 127.0.0.2", &all_names[..]),
        ("nameserver fe80::1%lo", plain_names),
        ("nameserver fe80::1%1", plain_names),
        (
            "nameserver 127.0.0.9\nnameserver 127.0.0.1 junk",
            plain_names,
        ),
        ("nameserver 127.0.0.1\noptions use-vc edns0", plain_names),
        (policy, &policy_names),
        (&format!("{policy} wildcard.test"), &policy_names),
    ];
    let mut differences = Vec::new();
    for (resolv_conf, names) in cases {
        let lines = list_differences(&sandbox, resolv_conf, names).into_iter();
        differences.extend(lines.map(|line| format!("{line} under {resolv_conf:?}")));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn waiter_accepts_the_same_responses_as_getaddrinfo() {
    if std::env::var_os(IN_NAMESPACES_VARIABLE).is_some() {
        return compare_inside_namespaces();
    }
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(UNSHARE_FLAGS);
        command
    };
    if !unshare().arg("true").status().unwrap().success() {
        // Not `eprintln!`, which the test harness would swallow.
        let skipped = b"SKIPPED: the comparison with glibc needs user namespaces\n";
        return std::io::stderr().write_all(skipped).unwrap();
    }
    let output = unshare()
        .arg(std::env::current_exe().unwrap())
        .args([
            "--exact",
            "waiter::dns::glibc_compatibility::waiter_accepts_the_same_responses_as_getaddrinfo",
        ])
        .env_remove("LOCALDOMAIN")
        .env_remove("RES_OPTIONS")
        .env(IN_NAMESPACES_VARIABLE, "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
}
