//! An address with a TTL of 0: expired in a cache with `serve_stale`, or never cached at all.

use std::time::Duration;

use hickory_resolver::proto::op::ResponseCode;

use crate::harness::name_server::{A, ReceivedQuery, Response};
use crate::harness::sandbox::{
    MASTER_NAME, POD_RESOLV_CONF, REFERENCE_NAME, Sandbox, emulate_cluster_dns,
};

const OLD_IP: &str = "127.0.0.7";
const NEW_IP: &str = "127.0.0.8";
const SERVFAIL: Response = Response::Code(ResponseCode::ServFail);

fn is_master_a_query(query: &ReceivedQuery) -> bool {
    [MASTER_NAME, "m"].contains(&query.name.as_str()) && query.record_type == A
}

/// Returns `master_response` for the master's name, and `other_response` for unknown names.
fn build_handler(
    master_response: Response,
    other_response: Response,
) -> impl Fn(&ReceivedQuery) -> Response {
    move |query| match query.name.as_str() {
        REFERENCE_NAME => Response::from_address("127.0.0.100"),
        MASTER_NAME | "m" => master_response.clone(),
        _ => other_response.clone(),
    }
}

/// Returns the expired address for the first `replica_count` A queries, and for all within
/// `refresh_delay` of the first.
fn emulate_stale_cache(
    replica_count: u32,
    refresh_delay: Duration,
) -> impl FnMut(&ReceivedQuery) -> Response {
    let (mut query_count, mut first_query_time) = (0, None);
    move |query| {
        if !is_master_a_query(query) {
            return build_handler(
                Response::from_address(NEW_IP),
                Response::NxDomainWithSoa(30, 30),
            )(query);
        }
        query_count += 1;
        match query_count <= replica_count
            || query.received_at - *first_query_time.get_or_insert(query.received_at)
                < refresh_delay
        {
            true => Response::ZeroTtl(OLD_IP, true),
            false => Response::from_address(NEW_IP),
        }
    }
}

#[test]
fn expired_address_is_queried_again() {
    for (resolv_conf, arguments) in [
        (POD_RESOLV_CONF, "m"),
        (POD_RESOLV_CONF, "m --scout=false"),
        ("", "m"),
    ] {
        for (replica_count, millis) in [(1, 0), (4, 0), (0, 1000)] {
            Sandbox::new(
                resolv_conf,
                emulate_stale_cache(replica_count, Duration::from_millis(millis)),
            )
            .run(arguments)
            .assert_ready_at(NEW_IP);
        }
    }
}

#[test]
fn expired_address_is_rejected_if_the_cache_cannot_refresh_it() {
    for (resolv_conf, is_authoritative) in [(POD_RESOLV_CONF, true), ("", false)] {
        let refused =
            (resolv_conf == POD_RESOLV_CONF).then_some(Response::Code(ResponseCode::Refused));
        for failure_response in [SERVFAIL, Response::Dropped].into_iter().chain(refused) {
            let handler = build_handler(
                Response::ZeroTtl(OLD_IP, is_authoritative),
                failure_response,
            );
            let sandbox = Sandbox::new(resolv_conf, handler);
            let mut waiter = sandbox.start("m");
            waiter.wait_for_stderr("its address has expired");
            sandbox.dns.set_handler(build_handler(
                Response::from_address(NEW_IP),
                Response::NxDomain,
            ));
            waiter.wait_for_exit().assert_ready_at(NEW_IP);
        }
    }
}

#[test]
fn uncached_address_is_accepted_in_the_first_try_and_validated_once() {
    for (resolv_conf, other_response, validation_query_count) in [
        (POD_RESOLV_CONF, Response::NxDomainWithSoa(0, 0), 2),
        ("", Response::NxDomainWithSoa(0, 0), 2),
        ("", Response::NxDomain, 6),
        ("", Response::Code(ResponseCode::Refused), 6),
        ("", SERVFAIL, 6),
        ("", Response::NxDomainWithSoa(30, 30), 11),
    ] {
        let sandbox = Sandbox::new(
            resolv_conf,
            build_handler(Response::ZeroTtl(NEW_IP, true), other_response),
        );
        let stderr = sandbox
            .run("m --successes 3 --max-interval 5ms")
            .assert_ready_at(NEW_IP)
            .stderr;
        assert!(!stderr.contains("not ready"), "{stderr}");
        assert_eq!(
            sandbox.dns.get_queries(is_master_a_query).len(),
            3 + validation_query_count
        );
    }
}

#[test]
fn watch_ignores_an_expired_address() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(Some("127.0.0.6")));
    let mut watcher = sandbox.start("m --watch --max-interval 20ms");
    watcher.wait_for_stderr("ready address");
    sandbox
        .dns
        .set_handler(emulate_stale_cache(2, Duration::ZERO));
    watcher.wait_for_stderr(&format!("to={NEW_IP}"));
    assert!(
        !watcher.read_stderr().contains(OLD_IP),
        "{}",
        watcher.read_stderr()
    );
}
