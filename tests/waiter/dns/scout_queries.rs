//! When scout queries and address queries are sent. The cluster tests repeat the main cases with
//! real CoreDNS.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use hickory_resolver::proto::op::ResponseCode;

use crate::harness::name_server::{NameServer, ReceivedQuery, Response};
use crate::harness::sandbox::{
    MASTER_NAME, POD_RESOLV_CONF, REFERENCE_NAME, Sandbox, emulate_cluster_dns, wait_until,
};
use crate::harness::simulated_wait::SimulatedWait;

fn is_master_scout_query(query: &ReceivedQuery) -> bool {
    query.name == MASTER_NAME && query.is_scout()
}

fn is_master_address_query(query: &ReceivedQuery) -> bool {
    query.name == MASTER_NAME && !query.is_scout()
}

fn wait_for_scout_queries(sandbox: &Sandbox, count: usize) -> Vec<ReceivedQuery> {
    wait_until("scouts", || {
        Some(sandbox.dns.get_queries(is_master_scout_query)).filter(|scouts| scouts.len() >= count)
    })
}

#[test]
fn address_query_follows_the_settle_delay_of_a_new_name() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(None));
    let waiter = sandbox.start("m --settle 700ms");
    wait_for_scout_queries(&sandbox, 3);
    sandbox
        .dns
        .set_handler(emulate_cluster_dns(Some("127.0.0.7")));
    waiter.wait_for_exit().assert_ready_at("127.0.0.7");
    let last_scout = sandbox
        .dns
        .get_queries(is_master_scout_query)
        .pop()
        .unwrap();
    assert!(
        sandbox.dns.get_queries(is_master_address_query)[0].received_at - last_scout.received_at
            >= Duration::from_millis(700)
    );
}

#[test]
fn existing_name_has_no_settle_delay() {
    Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(Some("127.0.0.7")))
        .run("m --settle 1h -t 1m")
        .assert_ready_at("127.0.0.7");
}

#[test]
fn each_time_slot_has_one_scout_query_with_a_type_from_the_clock() {
    let get_slot_index = || {
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap()
            .as_millis()
            / 500
    };
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(None));
    let first_slot = get_slot_index();
    let _waiter = sandbox.start("m --max-interval 5ms");
    let scouts = wait_for_scout_queries(&sandbox, 5);
    let possible_types: BTreeSet<u16> = (first_slot..=get_slot_index())
        .map(|slot| 65280 + (slot % 255) as u16)
        .collect();
    let types: BTreeSet<u16> = scouts.iter().map(|query| query.record_type).collect();
    assert!(
        types.len() == scouts.len() && types.is_subset(&possible_types),
        "{scouts:?}"
    );
}

#[test]
fn external_name_gets_address_queries_at_a_lower_rate() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(None));
    let waiter = sandbox.start("m --max-interval 10ms");
    let queries = wait_until("a second query", || {
        Some(sandbox.dns.get_queries(|query| query.name == "m"))
            .filter(|queries| queries.len() >= 2)
    });
    assert!(
        !queries[0].is_scout()
            && queries[1].received_at - queries[0].received_at >= Duration::from_secs(2)
    );
    sandbox.dns.set_handler(|query| {
        if query.name == "m" {
            Response::from_address("127.0.0.8")
        } else {
            emulate_cluster_dns(None)(query)
        }
    });
    waiter.wait_for_exit().assert_ready_at("127.0.0.8");
}

#[test]
fn unresponsive_upstream_does_not_block_scout_queries() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(None));
    let waiter = sandbox.start("m --attempt-timeout 1h");
    wait_for_scout_queries(&sandbox, 2);
    sandbox.dns.set_handler(|query| {
        if query.name == "m" {
            Response::Dropped
        } else {
            emulate_cluster_dns(None)(query)
        }
    });
    wait_until("an unanswered query", || {
        (sandbox.dns.get_queries(|query| query.name == "m").len() >= 3).then_some(())
    });
    sandbox
        .dns
        .set_handler(emulate_cluster_dns(Some("127.0.0.7")));
    waiter.wait_for_exit().assert_ready_at("127.0.0.7");
}

#[test]
fn scout_queries_are_off_without_a_cluster_domain_or_with_scout_false() {
    for (resolv_conf, arguments) in [
        ("search ns.svc.k.test", "m"),
        (POD_RESOLV_CONF, "m --scout=false"),
    ] {
        let sandbox = Sandbox::new(resolv_conf, emulate_cluster_dns(Some("127.0.0.7")));
        sandbox.run(arguments).assert_ready_at("127.0.0.7");
        assert!(sandbox.dns.get_queries(ReceivedQuery::is_scout).is_empty());
    }
}

#[test]
fn rejected_calibration_query_disables_scout_queries() {
    for code in [
        ResponseCode::NXDomain,
        ResponseCode::Refused,
        ResponseCode::NotImp,
        ResponseCode::FormErr,
    ] {
        let sandbox = Sandbox::new(POD_RESOLV_CONF, move |query| {
            if query.is_scout() {
                Response::Code(code)
            } else {
                Response::from_address("127.0.0.7")
            }
        });
        sandbox.run("m").assert_ready_at("127.0.0.7");
        assert!(
            sandbox.dns.get_queries(is_master_scout_query).is_empty(),
            "{code}"
        );
    }
}

#[test]
fn three_calibration_failures_disable_scout_queries_if_address_queries_work() {
    for failure_response in [Response::Dropped, Response::Code(ResponseCode::ServFail)] {
        let sandbox = Sandbox::new(POD_RESOLV_CONF, move |query| {
            if query.is_scout() {
                failure_response.clone()
            } else {
                emulate_cluster_dns(Some("127.0.0.7"))(query)
            }
        });
        sandbox
            .run("m --attempt-timeout 300ms")
            .assert_ready_at("127.0.0.7")
            .assert_stderr_contains("does not answer scout queries");
        assert!(
            sandbox
                .dns
                .get_queries(|query| query.name == REFERENCE_NAME && query.is_scout())
                .len()
                >= 3
        );
    }
}

#[test]
fn initial_dns_outage_keeps_scout_queries_on_and_sends_no_address_query() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, |_| Response::Code(ResponseCode::ServFail));
    let _waiter = sandbox.start("m --max-interval 20ms");
    wait_until("calibrations", || {
        (sandbox.dns.get_queries(ReceivedQuery::is_scout).len() >= 6).then_some(())
    });
    sandbox.dns.set_handler(|query| {
        if query.name == MASTER_NAME {
            Response::Code(ResponseCode::ServFail)
        } else {
            emulate_cluster_dns(None)(query)
        }
    });
    wait_for_scout_queries(&sandbox, 3);
    assert!(sandbox.dns.get_queries(is_master_address_query).is_empty());
}

#[test]
fn external_secondary_nameserver_neither_disables_nor_diverts_scout_queries() {
    let (sandbox, external_server) = (
        Sandbox::new(POD_RESOLV_CONF, |_| Response::Dropped),
        NameServer::start(|_| Response::NxDomain),
    );
    let servers = format!(
        "--nameserver {} --nameserver {}",
        sandbox.dns.address, external_server.address
    );
    let mut waiter = sandbox.start(&format!("m --attempt-timeout 200ms {servers}"));
    waiter.wait_for_stderr("reason=dns-timeout");
    sandbox.dns.set_handler(|query| {
        if query.name == "m" {
            Response::Dropped
        } else {
            emulate_cluster_dns(None)(query)
        }
    });
    let primary_types: BTreeSet<u16> = wait_for_scout_queries(&sandbox, 8)
        .iter()
        .map(|query| query.record_type)
        .collect();
    let diverted_queries = external_server.get_queries(|query| {
        is_master_scout_query(query) && !primary_types.contains(&query.record_type)
    });
    // The last query may have reached only one of the two servers so far.
    assert!(
        diverted_queries.len() <= 1 && sandbox.dns.get_queries(is_master_address_query).is_empty(),
        "{diverted_queries:?}"
    );
}

#[test]
fn nxdomain_for_an_existing_name_has_the_reason_cached_miss() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, |query| {
        if query.is_scout() {
            Response::Addresses(vec![])
        } else {
            Response::NxDomain
        }
    });
    sandbox.run("m -t 3").assert_timed_out("cached-miss");
}

#[test]
fn expired_scout_response_is_queried_again_in_the_same_slot() {
    let mut refreshed = BTreeSet::new();
    let sandbox = Sandbox::new(POD_RESOLV_CONF, move |query| {
        match is_master_scout_query(query) && refreshed.insert(query.record_type) {
            true => Response::NxDomainWithSoa(0, 30),
            false => emulate_cluster_dns(Some("127.0.0.7"))(query),
        }
    });
    sandbox.run("m").assert_ready_at("127.0.0.7");
    let scouts = sandbox.dns.get_queries(is_master_scout_query);
    assert!(
        scouts.len() == 2 && scouts[0].record_type == scouts[1].record_type,
        "{scouts:?}"
    );
}

#[test]
fn uncached_zone_gets_only_one_repeated_scout_query() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, |query| {
        if query.name == MASTER_NAME {
            Response::NxDomainWithSoa(0, 0)
        } else {
            emulate_cluster_dns(None)(query)
        }
    });
    let _waiter = sandbox.start("m");
    let scouts = wait_for_scout_queries(&sandbox, 5);
    assert_eq!(
        scouts
            .iter()
            .map(|query| query.record_type)
            .collect::<BTreeSet<_>>()
            .len(),
        scouts.len() - 1
    );
}

/// The master's name returns NXDOMAIN for scout queries, as a CoreDNS template does.
fn create_sandbox_with_address_only_name() -> Sandbox {
    Sandbox::new(POD_RESOLV_CONF, |query| {
        emulate_cluster_dns((!query.is_scout()).then_some("127.0.0.7"))(query)
    })
}

#[track_caller]
fn assert_fallback_query_came_first(sandbox: &Sandbox) {
    let address_queries = sandbox.dns.get_queries(is_master_address_query);
    assert!(
        address_queries[0].dnssec_ok && !address_queries.last().unwrap().dnssec_ok,
        "{address_queries:?}"
    );
}

#[test]
fn address_only_name_is_found_before_the_timeout() {
    let sandbox = create_sandbox_with_address_only_name();
    let output = sandbox.run("m -t 4s").assert_ready_at("127.0.0.7");
    assert_fallback_query_came_first(&sandbox);
    assert!(output.elapsed.as_secs() >= 3);
}

#[test]
fn address_only_name_is_found_after_a_minute() {
    let sandbox = create_sandbox_with_address_only_name();
    let mut wait = SimulatedWait::new(POD_RESOLV_CONF, sandbox.dns.address, "m");
    assert_eq!(wait.run_until_second(59), Err("no-such-name".into()));
    assert_eq!(wait.run_until_second(60), Ok("127.0.0.7".into()));
    assert_fallback_query_came_first(&sandbox);
}

#[test]
fn response_is_decoded_for_every_scout_type() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(Some("127.0.0.7")));
    let mut wait = SimulatedWait::new(POD_RESOLV_CONF, sandbox.dns.address, "m");
    // Each call makes one try. The slow rate skips every other type, so it takes two rotations.
    for _ in 0..1000 {
        assert_eq!(wait.run_until_second(1000), Ok("127.0.0.7".into()));
    }
    let scouts = sandbox.dns.get_queries(is_master_scout_query);
    let types: BTreeSet<u16> = scouts.iter().map(|query| query.record_type).collect();
    assert_eq!(types.len(), 255);
}

#[test]
fn scout_query_rate_halves_after_a_minute() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(None));
    let mut wait = SimulatedWait::new(POD_RESOLV_CONF, sandbox.dns.address, "m");
    let scouts = [49, 59, 70, 80].map(|second| {
        assert_eq!(wait.run_until_second(second), Err("no-such-name".into()));
        sandbox.dns.get_queries(is_master_scout_query).len()
    });
    assert_eq!((scouts[1] - scouts[0], scouts[3] - scouts[2]), (20, 10));
}

#[test]
fn watch_sends_no_address_query_while_the_name_does_not_exist() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(Some("127.0.0.7")));
    let mut watcher = sandbox.start("m --watch -t 2s --max-interval 50ms");
    watcher.wait_for_stderr("ready address");
    sandbox.dns.set_handler(emulate_cluster_dns(None));
    watcher.wait_for_stderr("no-such-name");
    let initial_count = sandbox.dns.get_queries(is_master_address_query).len();
    wait_for_scout_queries(
        &sandbox,
        sandbox.dns.get_queries(is_master_scout_query).len() + 5,
    );
    assert_eq!(
        sandbox.dns.get_queries(is_master_address_query).len(),
        initial_count
    );
    sandbox
        .dns
        .set_handler(emulate_cluster_dns(Some("127.0.0.8")));
    watcher.wait_for_stderr("to=127.0.0.8");
}

#[test]
fn upstream_that_never_responds_does_not_block_scout_queries() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, |query| {
        if query.name == "m" {
            Response::Dropped
        } else {
            emulate_cluster_dns(None)(query)
        }
    });
    let waiter = sandbox.start("m --attempt-timeout 1h");
    wait_for_scout_queries(&sandbox, 2);
    sandbox
        .dns
        .set_handler(emulate_cluster_dns(Some("127.0.0.7")));
    waiter.wait_for_exit().assert_ready_at("127.0.0.7");
}
