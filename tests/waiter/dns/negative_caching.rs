//! The waiter's queries leave no NXDOMAIN in a cache for the trainer, and a cached NXDOMAIN does
//! not hide a name. The mock emulates caches that the test cluster's CoreDNS is too old to be.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hickory_resolver::proto::op::ResponseCode;

use crate::harness::name_server::{A, ReceivedQuery, Response};
use crate::harness::sandbox::{
    MASTER_NAME, POD_RESOLV_CONF, REFERENCE_NAME, Sandbox, emulate_cluster_dns, wait_until,
};
use crate::harness::simulated_wait::SimulatedWait;

const IP: &str = "127.0.0.7";

fn is_for_master(query: &ReceivedQuery) -> bool {
    query.name == MASTER_NAME
}

/// Holds the simulated clock at 30 s until the waiter has tested whether TTLs count down.
fn run_past_ttl_check(sandbox: &Sandbox) -> SimulatedWait {
    let mut wait = SimulatedWait::new(POD_RESOLV_CONF, sandbox.dns.address, "m");
    let is_ttl_check = |query: &ReceivedQuery| query.name.starts_with("wait-for-master-");
    wait_until("the TTL check", || {
        let is_done = sandbox.dns.get_queries(is_ttl_check).len() >= 16;
        assert_eq!(wait.run_until_second(30), Err("no-such-name".into()));
        is_done.then_some(())
    });
    wait
}

#[test]
fn fallback_query_has_the_do_bit_and_is_sent_once_a_minute() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(None));
    let mut wait = SimulatedWait::new(POD_RESOLV_CONF, sandbox.dns.address, "m");
    for (second, expected_count) in [(59, 0), (60, 1), (119, 1), (120, 2), (600, 10)] {
        assert_eq!(wait.run_until_second(second), Err("no-such-name".into()));
        let queries = sandbox
            .dns
            .get_queries(|query| is_for_master(query) && query.record_type == A);
        assert_eq!(queries.len(), expected_count, "after {second} s");
        assert!(queries.iter().all(|query| query.dnssec_ok));
    }
}

#[test]
fn scout_types_are_not_repeated_if_ttls_count_down() {
    let mut entry_times = BTreeMap::new();
    let sandbox = Sandbox::new(POD_RESOLV_CONF, move |query| {
        let entry_time = entry_times.entry((query.name.clone(), query.record_type));
        let age_seconds = entry_time.or_insert(query.received_at).elapsed().as_secs();
        match query.name.as_str() {
            REFERENCE_NAME => Response::from_address("127.0.0.100"),
            _ => Response::NxDomainWithSoa(300 - age_seconds as u32, 300),
        }
    });
    let mut wait = run_past_ttl_check(&sandbox);
    assert_eq!(wait.run_until_second(40), Err("no-such-name".into()));
    let scouts = sandbox.dns.get_queries(is_for_master);
    let types: BTreeSet<u16> = scouts.iter().map(|query| query.record_type).collect();
    assert_eq!((scouts.len(), types.len()), (80, 80));
}

/// Emulates CoreDNS with `serve_stale` and `keepttl`, once every scout type has a cache entry.
#[test]
fn expired_nxdomain_with_a_constant_ttl_does_not_hide_the_name() {
    let mut last_type = 0;
    let sandbox = Sandbox::new(POD_RESOLV_CONF, move |query| {
        let is_scout = is_for_master(query) && query.is_scout();
        let is_stale =
            !is_scout || std::mem::replace(&mut last_type, query.record_type) != query.record_type;
        match query.name.as_str() {
            REFERENCE_NAME => Response::from_address("127.0.0.100"),
            MASTER_NAME if !is_stale || (!query.is_scout() && !query.dnssec_ok) => {
                Response::from_address(IP)
            }
            _ => Response::NxDomainWithSoa(30, 30),
        }
    });
    let mut wait = run_past_ttl_check(&sandbox);
    assert_eq!(wait.run_until_second(32), Ok(IP.into()));
}

#[test]
fn fully_qualified_name_gets_scout_queries_without_a_search_list() {
    let sandbox = Sandbox::new("", emulate_cluster_dns(None));
    let waiter = sandbox.start(MASTER_NAME);
    wait_until("scouts", || {
        (sandbox.dns.get_queries(is_for_master).len() >= 3).then_some(())
    });
    assert!(
        sandbox
            .dns
            .get_queries(|query| !query.is_scout())
            .is_empty()
    );
    sandbox.dns.set_handler(emulate_cluster_dns(Some(IP)));
    waiter.wait_for_exit().assert_ready_at(IP);
}

#[test]
fn one_servfail_in_calibration_does_not_disable_scout_queries() {
    let mut is_first = true;
    let sandbox = Sandbox::new("", move |query| match std::mem::take(&mut is_first) {
        true => Response::Code(ResponseCode::ServFail),
        false => emulate_cluster_dns(Some(IP))(query),
    });
    sandbox.run(MASTER_NAME).assert_ready_at(IP);
    assert!(sandbox.dns.get_queries(is_for_master)[0].is_scout());
}

#[test]
fn name_in_service_form_outside_a_cluster_gets_no_scout_queries() {
    for reference_response in [Response::NxDomain, Response::Dropped] {
        let sandbox = Sandbox::new("", move |query| match query.name.as_str() {
            MASTER_NAME => Response::from_address(IP),
            _ => reference_response.clone(),
        });
        sandbox.run(MASTER_NAME).assert_ready_at(IP);
        assert!(
            !sandbox
                .dns
                .get_queries(is_for_master)
                .iter()
                .any(ReceivedQuery::is_scout)
        );
    }
}

#[test]
fn started_master_gets_no_address_query_while_a_replica_lags() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(None));
    sandbox.write_file("master", "pending");
    let mut waiter = sandbox.start("m --master-file master");
    waiter.wait_for_stderr("reason=master-starting");

    // Every third query goes to a replica that is 200 ms behind.
    let (mut query_count, mut first_query_time) = (0, None::<Instant>);
    let has_cached_nxdomain = Arc::new(AtomicBool::new(false));
    let handler_flag = Arc::clone(&has_cached_nxdomain);
    sandbox.dns.set_handler(move |query| {
        if !is_for_master(query) {
            return emulate_cluster_dns(None)(query);
        }
        query_count += 1;
        let is_lagging = query.received_at - *first_query_time.get_or_insert(query.received_at)
            < Duration::from_millis(200);
        handler_flag.fetch_or(is_lagging && !query.is_scout(), Ordering::Relaxed);
        emulate_cluster_dns((!is_lagging || query_count % 3 != 0).then_some(IP))(query)
    });
    sandbox.write_file("master", IP);
    waiter.wait_for_exit().assert_ready_at(IP);
    assert!(!has_cached_nxdomain.load(Ordering::Relaxed));
}
