//! Name resolution follows glibc: the hosts file, resolv.conf, the search list and nameserver
//! failover.

use std::collections::BTreeSet;
use std::time::Duration;

use hickory_resolver::proto::op::ResponseCode;

use crate::harness::name_server::{A, AAAA, NameServer, ReceivedQuery, Response};
use crate::harness::sandbox::{
    MASTER_NAME, POD_RESOLV_CONF, REFERENCE_NAME, Sandbox, emulate_cluster_dns,
};

const CORP_RESOLV_CONF: &str =
    "search ns.svc.k.test svc.k.test k.test corp.test\noptions ndots:5\n";

#[test]
fn later_suffixes_are_not_queried_if_the_first_resolves() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(Some("127.0.0.7")));
    sandbox.run("m").assert_ready_at("127.0.0.7");
    assert!(
        sandbox
            .dns
            .get_queries(|query| query.name != MASTER_NAME && query.name != REFERENCE_NAME)
            .is_empty()
    );
}

#[test]
fn first_suffix_with_an_address_is_used() {
    let sandbox = Sandbox::new("search a.test b.test c.test", |query| {
        match query.name.as_str() {
            "m.b.test" => Response::from_address("127.0.0.2"),
            "m.c.test" | "m" => Response::from_address("127.0.0.3"),
            _ => Response::NxDomain,
        }
    });
    sandbox.run("m").assert_ready_at("127.0.0.2");
    sandbox.run("m.").assert_ready_at("127.0.0.3");
    sandbox
        .run_with_env(&[("RES_OPTIONS", "ndots:0")], "m")
        .assert_ready_at("127.0.0.3");
    sandbox
        .run_with_env(&[("LOCALDOMAIN", "c.test")], "m")
        .assert_ready_at("127.0.0.3");
}

#[test]
fn response_without_a_usable_address_has_the_reason_no_address() {
    for response in [
        Response::Addresses(vec![]),
        Response::Addresses(vec!["0.0.0.0", "::"]),
        Response::Cname("m", None),
    ] {
        Sandbox::new("", move |_| response.clone())
            .run("m -t 3")
            .assert_timed_out("no-address");
    }
}

#[test]
fn dropped_query_is_retransmitted_within_the_try() {
    let mut first = true;
    let sandbox = Sandbox::new("", move |_| {
        if std::mem::take(&mut first) {
            Response::Dropped
        } else {
            Response::from_address("127.0.0.7")
        }
    });
    sandbox
        .run("m -t 1m --attempt-timeout 1h")
        .assert_ready_at("127.0.0.7");
}

#[test]
fn unknown_options_are_ignored_and_ndots_applies() {
    let sandbox = Sandbox::new(
        "search s.test\noptions edns0 trust-ad no-aaaa retrans:1 ndots:5",
        |query| match query.is_for_nonexistent_sibling() {
            true => Response::NxDomain,
            false => Response::from_address("127.0.0.7"),
        },
    );
    sandbox.run("a.b.c.d.e").assert_exit_code(0);
    sandbox.run("a.b.c.d.e.f").assert_exit_code(0);
    let queries: Vec<_> = sandbox
        .dns
        .get_queries(|query| !query.is_for_nonexistent_sibling())
        .into_iter()
        .map(|query| (query.name, query.record_type))
        .collect();
    assert_eq!(
        queries,
        [
            ("a.b.c.d.e.s.test".to_owned(), A),
            ("a.b.c.d.e.f".to_owned(), A)
        ]
    );
}

#[test]
fn invalid_search_entries_are_skipped() {
    let sandbox = Sandbox::new(
        "\u{feff}search team.svc.cluster.local -- Bad_01 .\r\n",
        |_| Response::NxDomain,
    );
    sandbox
        .run("m -t 3")
        .assert_timed_out("no-such-name")
        .assert_stderr_contains("tried m.team.svc.cluster.local, m at");
}

#[test]
fn underscores_and_special_use_names_reach_the_server() {
    for name in ["train_master", "m.invalid", "_m.local"] {
        Sandbox::with_all_names()
            .run(name)
            .assert_ready_at("127.0.0.7");
    }
}

#[test]
fn hosts_file_and_ip_literals_need_no_query() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, |_| Response::Dropped);
    sandbox.write_file("hosts", "\u{feff}127.0.0.9  other M # the master\r\n");
    sandbox.run("m").assert_ready_at("127.0.0.9");
    sandbox.run("localhost").assert_ready_at("127.0.0.1");
    sandbox.run("127.0.0.5").assert_ready_at("127.0.0.5");
    assert!(sandbox.dns.get_queries(|_| true).is_empty());
}

#[test]
fn hosts_file_is_reloaded_when_it_changes() {
    let sandbox = Sandbox::with_no_names();
    let mut waiter = sandbox.start("m");
    waiter.wait_for_stderr("no-such-name");
    sandbox.write_file("hosts", "127.0.0.9 m\n");
    waiter.wait_for_exit().assert_ready_at("127.0.0.9");
}

#[test]
fn cluster_only_ignores_a_wildcard_zone() {
    let wildcard = |query: &_| match emulate_cluster_dns(None)(query) {
        _ if query.name.ends_with(".corp.test") => Response::from_address("127.0.0.66"),
        response => response,
    };
    let sandbox = Sandbox::new(CORP_RESOLV_CONF, wildcard);
    sandbox
        .run("m --cluster-only -t 3")
        .assert_timed_out("no-such-name");
    assert!(
        sandbox
            .dns
            .get_queries(|query| query.name.ends_with(".corp.test"))
            .is_empty()
    );
    Sandbox::new("search corp.test", wildcard)
        .run("m --cluster-only -t 3")
        .assert_exit_code(124)
        .assert_stderr_contains("skips all of it");
}

#[test]
fn dns_failure_in_the_cluster_domain_blocks_an_external_address() {
    for (failure_response, reason) in [
        (Response::Dropped, "dns-timeout"),
        (Response::Code(ResponseCode::ServFail), "dns-error"),
    ] {
        let sandbox = Sandbox::new(CORP_RESOLV_CONF, move |query| match query.name.as_str() {
            MASTER_NAME => failure_response.clone(),
            "m.corp.test" => Response::from_address("127.0.0.66"),
            _ => emulate_cluster_dns(None)(query),
        });
        for scout in [true, false] {
            sandbox.run_until_timeout(&format!("m --scout={scout}"), &format!(": {reason} (tried"));
        }
    }
}

#[test]
fn name_without_a_suffix_is_used_after_refused_but_not_after_a_dns_failure() {
    let create_sandbox = |policy: Response| {
        Sandbox::new(POD_RESOLV_CONF, move |query| match query.name.as_str() {
            "head.lab.example" => Response::from_address("127.0.0.7"),
            REFERENCE_NAME => Response::from_address("127.0.0.100"),
            _ => policy.clone(),
        })
    };
    let target = "head.lab.example";
    create_sandbox(Response::Code(ResponseCode::Refused))
        .run(target)
        .assert_ready_at("127.0.0.7");
    create_sandbox(Response::Code(ResponseCode::ServFail))
        .run_until_timeout(target, ": dns-error (tried");
    create_sandbox(Response::Dropped)
        .run(&format!("{target} -t 2 --attempt-timeout 300ms"))
        .assert_timed_out("dns-timeout");
}

#[test]
fn missing_service_is_reported_instead_of_an_upstream_failure() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, |query| {
        match query.name.ends_with(".k.test") {
            true => emulate_cluster_dns(None)(query),
            false => Response::Code(ResponseCode::ServFail),
        }
    });
    sandbox
        .run("m -t 3")
        .assert_timed_out("no-such-name")
        .assert_stderr_contains("m (Server Failure)");
    sandbox
        .run("db.example.test -t 3")
        .assert_timed_out("dns-error");
}

#[test]
fn next_nameserver_is_queried_after_a_failure_but_not_after_nxdomain() {
    let sandbox = Sandbox::with_all_names();
    let run_with_primary = |response: Response, timeout: &str| {
        let first = NameServer::start(move |_| response.clone());
        sandbox.run(&format!(
            "m -t {timeout} --nameserver {} --nameserver {}",
            first.address, sandbox.dns.address
        ))
    };
    run_with_primary(Response::Dropped, "1m").assert_ready_at("127.0.0.7");
    run_with_primary(Response::Code(ResponseCode::Refused), "1m").assert_ready_at("127.0.0.7");
    let first = NameServer::start(|_| Response::NxDomain);
    let servers = format!(
        "--nameserver {} --nameserver {}",
        first.address, sandbox.dns.address
    );
    sandbox.run_until_timeout(
        &format!("m --attempt-timeout 1h {servers}"),
        ": no-such-name (tried",
    );
}

#[test]
fn secondary_nameservers_nxdomain_counts_only_if_it_serves_the_cluster_domain() {
    let unresponsive_server = NameServer::start(|_| Response::Dropped);
    let run_with_unresponsive_primary =
        |reference_response: Response, default_response: Response, timeout: &str| {
            let handler = move |query: &ReceivedQuery| match query.name.as_str() {
                "m.corp.test" => Response::from_address("127.0.0.66"),
                REFERENCE_NAME => reference_response.clone(),
                _ => default_response.clone(),
            };
            let sandbox = Sandbox::new(CORP_RESOLV_CONF, handler);
            let servers = format!(
                "--nameserver {} --nameserver {}",
                unresponsive_server.address, sandbox.dns.address
            );
            sandbox.run(&format!("m -t {timeout} --attempt-timeout 200ms {servers}"))
        };
    for negative_response in [Response::NxDomain, Response::Code(ResponseCode::Refused)] {
        run_with_unresponsive_primary(negative_response.clone(), negative_response, "3s")
            .assert_timed_out("dns-timeout");
    }
    run_with_unresponsive_primary(
        Response::NxDomain,
        Response::NxDomainWithSoa(30, 30),
        "1m --scout=false",
    )
    .assert_ready_at("127.0.0.66");
    run_with_unresponsive_primary(
        Response::from_address("127.0.0.100"),
        Response::NxDomain,
        "1m",
    )
    .assert_ready_at("127.0.0.66");
}

#[test]
fn cname_records_are_followed() {
    let sandbox = Sandbox::new("", |query| match query.name.as_str() {
        "whole" => Response::Cname("elsewhere.test", Some("127.0.0.2")),
        "half" => Response::Cname("whole", None),
        "dangling" => Response::Cname("gone.test", None),
        _ => Response::NxDomain,
    });
    sandbox.run("whole").assert_ready_at("127.0.0.2");
    sandbox.run("half").assert_ready_at("127.0.0.2");
    sandbox.run("dangling -t 3").assert_timed_out("no-address");
}

#[test]
fn ipv6_is_used_when_there_is_no_ipv4() {
    let sandbox = Sandbox::new("", |query| {
        Response::Addresses(if query.name == "six" {
            vec!["::1"]
        } else {
            vec!["::1", "127.0.0.7"]
        })
    });
    sandbox.run("six").assert_ready_at("::1");
    sandbox.run("both").assert_ready_at("127.0.0.7");
}

#[test]
fn dropped_aaaa_query_does_not_block_an_ipv4_answer() {
    let sandbox = Sandbox::new("", |query| {
        if query.record_type == AAAA {
            Response::Dropped
        } else {
            Response::from_address("127.0.0.7")
        }
    });
    sandbox
        .run("m --attempt-timeout 1m -t 30s")
        .assert_ready_at("127.0.0.7");
}

#[test]
fn truncated_response_is_queried_again_over_tcp() {
    let sandbox = Sandbox::new("", |query| {
        if query.is_tcp {
            Response::from_address("127.0.0.7")
        } else {
            Response::Truncated
        }
    });
    sandbox.run("m").assert_ready_at("127.0.0.7");
    let sandbox = Sandbox::new("options use-vc", |query| {
        if query.is_tcp {
            Response::from_address("127.0.0.7")
        } else {
            Response::Dropped
        }
    });
    sandbox.run("m").assert_ready_at("127.0.0.7");
}

#[test]
fn successes_must_be_consecutive() {
    let mut passes = [true, true, false, true, true, true].into_iter();
    let sandbox = Sandbox::new("options no-aaaa", move |_| match passes.next() {
        Some(true) => Response::from_address("127.0.0.7"),
        _ => Response::NxDomain,
    });
    sandbox
        .run("m --successes 3 --max-interval 10ms -t 30s")
        .assert_exit_code(0);
    assert_eq!(sandbox.dns.get_queries(|_| true).len(), 6);
}

#[test]
fn interval_alone_raises_the_default_maximum() {
    let sandbox = Sandbox::new("options no-aaaa", |_| Response::from_address("127.0.0.7"));
    sandbox.run("m --successes 2 -i 2s").assert_exit_code(0);
    let queries = sandbox.dns.get_queries(|_| true);
    assert!(queries[1].received_at - queries[0].received_at >= Duration::from_secs(1));
}

#[test]
fn master_is_resolved_again_after_waiting_for_other_targets() {
    let sandbox = Sandbox::new("", |query| {
        if query.name == "m" {
            Response::from_address("127.0.0.2")
        } else {
            Response::NxDomain
        }
    });
    sandbox
        .run("m store -t 3")
        .assert_exit_code(124)
        .assert_stderr_contains("waiting for store: no-such-name");
    let mut waiter = sandbox.start("m store");
    waiter.wait_for_stderr("target=store reason=no-such-name");
    crate::harness::sandbox::wait_until("the master's address to age", || {
        (waiter.start_time.elapsed().as_secs() >= 3).then_some(())
    });
    sandbox
        .dns
        .set_handler(|_| Response::from_address("127.0.0.3"));
    waiter.wait_for_exit().assert_ready_at("127.0.0.3");
}

#[test]
fn dns_failure_for_a_service_blocks_the_service_of_another_namespace() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, |query| match query.name.as_str() {
        "m.job.ns.svc.k.test" => Response::Code(ResponseCode::ServFail),
        _ => Response::from_address("127.0.0.66"),
    });
    sandbox.run("m.job -t 3").assert_timed_out("dns-error");
}

#[test]
fn timeout_during_a_query_after_a_success_is_not_a_dns_timeout() {
    let mut answered = BTreeSet::new();
    let sandbox = Sandbox::new("", move |query| {
        if answered.insert(query.record_type) {
            Response::from_address("127.0.0.7")
        } else {
            Response::Dropped
        }
    });
    sandbox
        .run("m --successes 1000 -t 2 --attempt-timeout 1m")
        .assert_exit_code(124)
        .assert_stderr_contains("waiting for m, which has passed 1 of 1000");
}

#[test]
fn timeout_between_successes_names_the_target() {
    Sandbox::with_all_names()
        .run("m --successes 1000 -t 3")
        .assert_exit_code(124)
        .assert_stderr_contains("waiting for m, which has passed");
}
