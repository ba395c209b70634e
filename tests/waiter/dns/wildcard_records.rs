//! A wildcard record under a search suffix does not end the wait, and a host's own record does.

use hickory_resolver::proto::op::ResponseCode;

use crate::harness::name_server::{A, NameServer, ReceivedQuery, Response};
use crate::harness::sandbox::{
    MASTER_NAME, REFERENCE_NAME, Sandbox, emulate_cluster_dns, wait_until,
};

const CLUSTER_RESOLV_CONF: &str =
    "search ns.svc.k.test svc.k.test k.test corp.test\noptions ndots:5\n";
const EXTERNAL_RESOLV_CONF: &str = "search corp.test\noptions ndots:5\n";
const HOST_IP: &str = "127.0.0.7";
const WILDCARD_IP: &str = "127.0.0.66";
const WILDCARD_IPS: [&str; 4] = [WILDCARD_IP, "127.0.0.67", "127.0.0.68", "127.0.0.69"];

/// Returns the wildcard's response to the query with this index.
type Wildcard = fn(usize) -> Response;

const WILDCARDS: [Wildcard; 6] = [
    |_| Response::from_address(WILDCARD_IP),
    |_| Response::Addresses(WILDCARD_IPS.to_vec()),
    |_| Response::from_address("::66"),
    |query_index| Response::from_address(WILDCARD_IPS[query_index / 3 % 4]),
    |_| Response::Cname("lb.test", Some(WILDCARD_IP)),
    |query_index| Response::Cname("lb.test", Some(WILDCARD_IPS[query_index % 4])),
];

/// Returns a DNS handler with the wildcard `*.corp.test`, and optionally one `host` record.
fn emulate_wildcard_zone(
    wildcard: Wildcard,
    host: Option<(&'static str, Response)>,
) -> impl FnMut(&ReceivedQuery) -> Response {
    let mut query_index = 0;
    move |query| match &host {
        Some((name, response)) if query.name == *name => response.clone(),
        _ if query.name.ends_with(".corp.test") => {
            query_index += 1;
            wildcard(query_index)
        }
        _ => emulate_cluster_dns(None)(query),
    }
}

#[test]
fn wildcard_is_rejected_until_the_host_has_its_own_record() {
    for (target, full_name) in [("m", "m.corp.test"), ("m.job", "m.job.corp.test")] {
        for wildcard in WILDCARDS {
            let sandbox = Sandbox::new(EXTERNAL_RESOLV_CONF, emulate_wildcard_zone(wildcard, None));
            let mut waiter = sandbox.start(&format!("{target} --max-interval 5ms"));
            waiter.wait_for_stderr("reason=wildcard");
            wait_until("many tries", || {
                assert!(
                    !waiter.read_stderr().contains("ready address"),
                    "{}",
                    waiter.read_stderr()
                );
                (sandbox
                    .dns
                    .get_queries(|query| query.name == full_name)
                    .len()
                    >= 40)
                    .then_some(())
            });
            sandbox.dns.set_handler(emulate_wildcard_zone(
                wildcard,
                Some((full_name, Response::from_address(HOST_IP))),
            ));
            waiter.wait_for_exit().assert_ready_at(HOST_IP);
        }
    }
}

#[test]
fn wildcard_is_rejected_while_the_service_is_missing() {
    for wildcard in WILDCARDS {
        let sandbox = Sandbox::new(CLUSTER_RESOLV_CONF, emulate_wildcard_zone(wildcard, None));
        let mut waiter = sandbox.start("m");
        waiter.wait_for_stderr("reason=no-such-name");
        wait_until("the wildcard's check", || {
            sandbox
                .dns
                .get_queries(ReceivedQuery::is_for_nonexistent_sibling)
                .pop()
        });
        sandbox.dns.set_handler(emulate_wildcard_zone(
            wildcard,
            Some((MASTER_NAME, Response::from_address(HOST_IP))),
        ));
        waiter.wait_for_exit().assert_ready_at(HOST_IP);
    }
}

#[test]
fn host_record_in_a_wildcard_zone_is_accepted() {
    for resolv_conf in [CLUSTER_RESOLV_CONF, EXTERNAL_RESOLV_CONF] {
        for wildcard in WILDCARDS {
            for host in [
                Response::from_address(HOST_IP),
                Response::Cname("node.test", Some(HOST_IP)),
            ] {
                let sandbox = Sandbox::new(
                    resolv_conf,
                    emulate_wildcard_zone(wildcard, Some(("m.corp.test", host))),
                );
                sandbox.run("m").assert_ready_at(HOST_IP);
            }
        }
    }
}

#[test]
fn cname_target_of_the_wildcard_is_accepted() {
    let wildcard = |_| Response::Cname("m.corp.test", Some(HOST_IP));
    Sandbox::new(
        EXTERNAL_RESOLV_CONF,
        emulate_wildcard_zone(
            wildcard,
            Some(("m.corp.test", Response::from_address(HOST_IP))),
        ),
    )
    .run("m")
    .assert_ready_at(HOST_IP);
}

#[test]
fn wildcard_in_a_subdomain_of_the_suffix_is_detected() {
    let sandbox = Sandbox::new(EXTERNAL_RESOLV_CONF, |query| {
        match query.name.ends_with(".job.corp.test") {
            true => Response::from_address(WILDCARD_IP),
            false => Response::NxDomain,
        }
    });
    sandbox.start("m.job").wait_for_stderr("reason=wildcard");
}

#[test]
fn wildcard_behind_autopath_is_detected() {
    let sandbox = Sandbox::new(CLUSTER_RESOLV_CONF, |query| match query.name.as_str() {
        REFERENCE_NAME => Response::from_address("127.0.0.100"),
        MASTER_NAME => Response::Cname("m.corp.test", Some(WILDCARD_IP)),
        name if name.ends_with(".ns.svc.k.test") => {
            Response::Cname("x.corp.test", Some(WILDCARD_IP))
        }
        _ => Response::NxDomain,
    });
    sandbox.start("m").wait_for_stderr("reason=wildcard");
}

#[test]
fn cached_previous_address_of_a_wildcard_is_rejected() {
    let sandbox = Sandbox::new(
        EXTERNAL_RESOLV_CONF,
        emulate_wildcard_zone(|_| Response::from_address(WILDCARD_IP), None),
    );
    let mut waiter = sandbox.start("m --max-interval 5ms");
    waiter.wait_for_stderr("reason=wildcard");
    let build_handler = |ip| {
        emulate_wildcard_zone(
            |_| Response::from_address(WILDCARD_IPS[1]),
            Some(("m.corp.test", Response::from_address(ip))),
        )
    };
    sandbox.dns.set_handler(build_handler(WILDCARD_IP));
    let expected_count = sandbox.dns.get_queries(|query| query.name == "m").len() + 10;
    wait_until("more tries", || {
        assert!(
            !waiter.read_stderr().contains("ready address"),
            "{}",
            waiter.read_stderr()
        );
        (sandbox.dns.get_queries(|query| query.name == "m").len() >= expected_count).then_some(())
    });
    sandbox.dns.set_handler(build_handler(HOST_IP));
    waiter.wait_for_exit().assert_ready_at(HOST_IP);
}

const FAILURE_RESPONSES: [Response; 3] = [
    Response::Dropped,
    Response::Code(ResponseCode::ServFail),
    Response::Code(ResponseCode::Refused),
];

#[test]
fn transient_sibling_query_failure_blocks_the_name_and_later_candidates() {
    for failure_response in FAILURE_RESPONSES {
        // A check starts with the first query for a sibling after one for the target's name.
        let (mut check_count, mut is_checking) = (0, false);
        let sandbox = Sandbox::new(EXTERNAL_RESOLV_CONF, move |query| {
            if query.is_for_nonexistent_sibling() && !std::mem::replace(&mut is_checking, true) {
                check_count += 1;
            }
            is_checking &= !(query.name == "m.corp.test" && query.record_type == A);
            match query.name.as_str() {
                "m" => Response::from_address(HOST_IP),
                _ if query.is_for_nonexistent_sibling() && check_count <= 2 => {
                    failure_response.clone()
                }
                _ => Response::from_address(WILDCARD_IP),
            }
        });
        // It is queried first for 5 s after a timeout of the primary. It refuses all but siblings, so
        // that their answers do not depend on when those 5 s end.
        let secondary = NameServer::start(|query| match query.is_for_nonexistent_sibling() {
            true => Response::NxDomain,
            false => Response::Code(ResponseCode::Refused),
        });
        let (first, second) = (sandbox.dns.address, secondary.address);
        let mut waiter = sandbox.start(&format!("m --nameserver {first} --nameserver {second}"));
        waiter.wait_for_stderr("the check for a wildcard failed");
        waiter
            .wait_for_exit()
            .assert_ready_at(HOST_IP)
            .assert_stderr_contains("a wildcard's address");
    }
}

#[test]
fn host_is_accepted_if_every_query_for_a_nonexistent_name_fails() {
    for failure_response in FAILURE_RESPONSES {
        let sandbox = Sandbox::new(EXTERNAL_RESOLV_CONF, move |query| {
            match query.name.as_str() {
                "m.corp.test" => Response::from_address(HOST_IP),
                _ => failure_response.clone(),
            }
        });
        sandbox.run("m").assert_ready_at(HOST_IP);
    }
}

#[test]
fn sibling_query_failures_never_accept_an_address_after_a_detected_wildcard() {
    let sandbox = Sandbox::new(
        EXTERNAL_RESOLV_CONF,
        emulate_wildcard_zone(|_| Response::from_address(WILDCARD_IP), None),
    );
    let mut waiter = sandbox.start("m --max-interval 5ms");
    waiter.wait_for_stderr("reason=wildcard");
    let host = Some(("m.corp.test", Response::from_address(WILDCARD_IPS[1])));
    sandbox.dns.set_handler(emulate_wildcard_zone(
        |_| Response::Code(ResponseCode::ServFail),
        host,
    ));
    wait_until("many checks", || {
        assert!(
            !waiter.read_stderr().contains("ready address"),
            "{}",
            waiter.read_stderr()
        );
        (sandbox
            .dns
            .get_queries(ReceivedQuery::is_for_nonexistent_sibling)
            .len()
            >= 10)
            .then_some(())
    });
}

#[test]
fn name_shadowed_by_a_wildcard_gets_its_own_address_and_a_warning() {
    let host = Some(("db.example.test", Response::from_address(HOST_IP)));
    Sandbox::new(
        CLUSTER_RESOLV_CONF,
        emulate_wildcard_zone(|_| Response::from_address(WILDCARD_IP), host),
    )
    .run("db.example.test")
    .assert_ready_at(HOST_IP)
    .assert_stderr_contains("other programs will get a wildcard's address");
}

#[test]
fn fully_qualified_name_accepts_a_wildcard() {
    let sandbox = Sandbox::new(
        EXTERNAL_RESOLV_CONF,
        emulate_wildcard_zone(|_| Response::from_address(WILDCARD_IP), None),
    );
    sandbox.run("app.corp.test").assert_ready_at(WILDCARD_IP);
    sandbox.run("app.corp.test.").assert_ready_at(WILDCARD_IP);
}

#[test]
fn wildcard_check_sends_no_query_for_a_service_and_one_for_another_host() {
    for (name, expected) in [(MASTER_NAME, 0), ("m.corp.test", 1)] {
        let host = Some((name, Response::from_address(HOST_IP)));
        let sandbox = Sandbox::new(
            CLUSTER_RESOLV_CONF,
            emulate_wildcard_zone(|_| Response::NxDomain, host),
        );
        sandbox
            .run("m --successes 3 --max-interval 5ms")
            .assert_ready_at(HOST_IP);
        assert_eq!(
            sandbox
                .dns
                .get_queries(ReceivedQuery::is_for_nonexistent_sibling)
                .len(),
            expected
        );
    }
}

#[test]
fn watch_ignores_a_wildcard() {
    let build_handler = |ip| {
        emulate_wildcard_zone(
            |_| Response::from_address(WILDCARD_IP),
            Some(("m.corp.test", Response::from_address(ip))),
        )
    };
    let sandbox = Sandbox::new(EXTERNAL_RESOLV_CONF, build_handler(HOST_IP));
    let mut watcher = sandbox.start("m --watch --max-interval 20ms");
    watcher.wait_for_stderr("ready address");
    sandbox.dns.set_handler(emulate_wildcard_zone(
        |_| Response::from_address(WILDCARD_IP),
        None,
    ));
    watcher.wait_for_stderr("reason=wildcard");
    sandbox.dns.set_handler(build_handler("127.0.0.8"));
    watcher.wait_for_stderr("to=127.0.0.8");
    assert!(
        !watcher.read_stderr().contains(WILDCARD_IP),
        "{}",
        watcher.read_stderr()
    );
}
