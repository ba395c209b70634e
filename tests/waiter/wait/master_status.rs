//! `--master-file`: the wait ends when this attempt's master has started, or has ended.

use std::time::Duration;

use crate::harness::name_server::{A, Response};
use crate::harness::sandbox::{
    MASTER_NAME, POD_RESOLV_CONF, Sandbox, WaiterProcess, bind_listener, emulate_cluster_dns,
    wait_until,
};

const OLD_IP: &str = "127.0.0.7";
const NEW_IP: &str = "127.0.0.8";
const MASTER_FILE_FLAG: &str = "--master-file master";
const UNCONFIRMED_WARNING: &str = "going by DNS alone";

/// `status` is the content of the status file, and `master_ip` the master's address in DNS.
fn create_sandbox(status: &str, master_ip: Option<&'static str>) -> Sandbox {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(master_ip));
    sandbox.write_file("master", status);
    sandbox
}

fn start_with_status_file(sandbox: &Sandbox, arguments: &str) -> WaiterProcess {
    sandbox.start(&format!("{arguments} {MASTER_FILE_FLAG}"))
}

fn count_address_queries(sandbox: &Sandbox) -> usize {
    let queries = sandbox
        .dns
        .get_queries(|query| query.name == MASTER_NAME && query.record_type == A);
    queries.len()
}

#[test]
fn no_query_is_sent_until_the_master_has_started() {
    for (status, reason) in [("pending", "master-starting"), ("", "unconfirmed")] {
        let sandbox = create_sandbox(status, Some(NEW_IP));
        sandbox
            .run(&format!("m {MASTER_FILE_FLAG} -t 1"))
            .assert_timed_out(reason);
        assert_eq!(sandbox.dns.get_queries(|_| true).len(), 0);
        let waiter = start_with_status_file(&sandbox, "m");
        sandbox.write_file("master", NEW_IP);
        waiter.wait_for_exit().assert_ready_at(NEW_IP);
    }
}

#[test]
fn final_master_phase_ends_the_wait_without_an_address() {
    for (status, code, expected_log) in [
        ("succeeded", 0, "WARN  the master has already succeeded"),
        ("outdated", 0, "a mix of old and new"),
        ("this-pod", 0, "this is the master"),
        (
            "failed wait=off",
            0,
            "WARN  the master has failed; starting without it",
        ),
        ("127.0.0.8 wait=off", 0, "waits for its workers first"),
        ("failed", 1, "nothing will replace it"),
    ] {
        let sandbox = create_sandbox("pending", Some(OLD_IP));
        let mut waiter = start_with_status_file(&sandbox, "m:1 --env-file env");
        waiter.wait_for_stderr("master-starting");
        sandbox.write_file("master", status);
        assert!(
            !waiter
                .wait_for_exit()
                .assert_exit_code(code)
                .assert_stderr_contains(expected_log)
                .stderr
                .contains("INFO  ready")
        );
        let env = sandbox.read_file("env");
        assert_eq!(env.is_some(), code == 0);
        assert!(!env.unwrap_or_default().contains(OLD_IP));
    }
}

#[test]
fn restarted_waiter_ignores_stale_master_status() {
    for mode in ["--mode=init", "--mode=sidecar --watch"] {
        let sandbox = create_sandbox(OLD_IP, Some(OLD_IP));
        let arguments = format!("m --env-file env {mode}");
        start_with_status_file(&sandbox, &arguments).wait_for_stderr("ready address");
        let mut restarted = start_with_status_file(&sandbox, &arguments);
        restarted.wait_for_stderr("reason=unconfirmed");
        sandbox.write_file("master", format!("{OLD_IP} run=5"));
        restarted.wait_for_stderr("ready address");
    }
}

#[test]
fn previous_master_that_still_listens_gets_no_connection() {
    let (old_listener, port) = bind_listener(OLD_IP);
    let _new_listener = std::net::TcpListener::bind((NEW_IP, port)).unwrap();
    let sandbox = create_sandbox(&format!("{NEW_IP} earlier=present"), Some(OLD_IP));
    sandbox
        .dns
        .set_handler(|_| Response::Addresses(vec![OLD_IP, NEW_IP]));
    let mut waiter = start_with_status_file(&sandbox, &format!("m:{port}"));
    waiter.wait_for_stderr("reason=earlier-master");
    assert_eq!(sandbox.dns.get_queries(|_| true).len(), 0);
    sandbox.dns.set_handler(emulate_cluster_dns(Some(NEW_IP)));
    sandbox.write_file("master", NEW_IP);
    waiter.wait_for_exit().assert_ready_at(NEW_IP);
    old_listener.set_nonblocking(true).unwrap();
    assert!(old_listener.accept().is_err());
}

#[test]
fn previous_address_is_not_queried_while_the_new_master_is_pending() {
    let sandbox = create_sandbox("pending", Some(OLD_IP));
    let mut waiter = start_with_status_file(&sandbox, "m");
    waiter.wait_for_stderr("reason=master-starting");
    assert_eq!(count_address_queries(&sandbox), 0);
    // On the host's network, the new master can have the old one's address.
    sandbox.write_file("master", OLD_IP);
    waiter.wait_for_exit().assert_ready_at(OLD_IP);
}

#[test]
fn one_stale_replica_in_four_blocks_the_wait() {
    let sandbox = create_sandbox(NEW_IP, None);
    let mut query_count = 0;
    sandbox.dns.set_handler(move |query| {
        query_count += u32::from(query.record_type == A);
        Response::from_address(if query_count % 4 == 0 { OLD_IP } else { NEW_IP })
    });
    let mut waiter = start_with_status_file(&sandbox, "m");
    waiter.wait_for_stderr("reason=earlier-master");
    sandbox.dns.set_handler(emulate_cluster_dns(Some(NEW_IP)));
    waiter.wait_for_exit().assert_ready_at(NEW_IP);
}

#[test]
fn status_takes_precedence_over_dns_only_until_its_ttl_expires() {
    for (status, reason, fresh_age, expired_age) in [
        ("", "unconfirmed", 30, 46),
        ("what a later operator writes", "unconfirmed", 30, 46),
        ("pending", "master-starting", 30, 46),
        (OLD_IP, "earlier-master", 30, 46),
        ("pending renewal=2", "master-starting", 90, 106),
        ("pending renewal=99", "master-starting", 310, 326),
    ] {
        let sandbox = create_sandbox(status, Some(NEW_IP));
        sandbox.set_file_age("master", fresh_age);
        let mut waiter = start_with_status_file(&sandbox, "m");
        waiter.wait_for_stderr(&format!("reason={reason}"));
        sandbox.set_file_age("master", expired_age);
        waiter
            .wait_for_exit()
            .assert_ready_at(NEW_IP)
            .assert_stderr_contains(UNCONFIRMED_WARNING);
    }
}

#[test]
fn untraceable_status_or_hosts_file_entry_needs_no_confirmation() {
    let sandbox = create_sandbox("untraceable", Some(OLD_IP));
    assert!(
        !start_with_status_file(&sandbox, "m")
            .wait_for_exit()
            .assert_ready_at(OLD_IP)
            .stderr
            .contains(UNCONFIRMED_WARNING)
    );
    let sandbox = create_sandbox("pending", None);
    sandbox.write_file("hosts", format!("{OLD_IP} m"));
    assert!(
        !start_with_status_file(&sandbox, "m")
            .wait_for_exit()
            .assert_ready_at(OLD_IP)
            .stderr
            .contains(UNCONFIRMED_WARNING)
    );
}

#[test]
fn probe_switches_to_a_replaced_master() {
    let (_new_listener, port) = bind_listener(NEW_IP);
    let sandbox = create_sandbox(OLD_IP, Some(OLD_IP));
    let mut waiter = start_with_status_file(&sandbox, &format!("m:{port}"));
    waiter.wait_for_stderr("reason=refused");
    sandbox.write_file("master", NEW_IP);
    waiter.wait_for_stderr("reason=earlier-master");
    sandbox.dns.set_handler(emulate_cluster_dns(Some(NEW_IP)));
    waiter.wait_for_exit().assert_ready_at(NEW_IP);
}

#[test]
fn sidecar_never_writes_a_previous_masters_address() {
    let sandbox = create_sandbox(NEW_IP, Some(NEW_IP));
    let mut sidecar =
        start_with_status_file(&sandbox, "m --watch --env-file env --max-interval 20ms");
    sidecar.wait_for_stderr("ready address");
    let query_count = count_address_queries(&sandbox);
    std::thread::sleep(Duration::from_millis(500));
    assert_eq!(
        count_address_queries(&sandbox),
        query_count,
        "the status is unchanged"
    );
    sandbox.dns.set_handler(emulate_cluster_dns(Some(OLD_IP)));
    sandbox.write_file("master", "127.0.0.9");
    sidecar.wait_for_stderr("reason=earlier-master");
    assert!(sandbox.read_file("env").unwrap().contains(NEW_IP));
    sandbox
        .dns
        .set_handler(emulate_cluster_dns(Some("127.0.0.9")));
    wait_until("the move", || {
        sandbox
            .read_file("env")
            .filter(|env| env.contains("127.0.0.9"))
    });
}

#[test]
fn master_waits_for_its_own_name_only_with_await_own_name() {
    let sandbox = create_sandbox("", Some(OLD_IP));
    start_with_status_file(&sandbox, "m --rank 0")
        .wait_for_exit()
        .assert_exit_code(0);
    assert!(sandbox.dns.get_queries(|_| true).is_empty());

    let mut master = sandbox.start(&format!(
        "m:1 --rank 0 --await-own-name --own-address {NEW_IP}"
    ));
    master.wait_for_stderr("reason=earlier-master");
    sandbox.dns.set_handler(emulate_cluster_dns(Some(NEW_IP)));
    master.wait_for_exit().assert_exit_code(0);
}

#[test]
fn master_sends_no_query_while_a_previous_master_is_published() {
    let sandbox = create_sandbox("pending earlier=present", Some(OLD_IP));
    let mut master = start_with_status_file(
        &sandbox,
        &format!("m --rank 0 --await-own-name --own-address {NEW_IP}"),
    );
    master.wait_for_stderr("reason=earlier-master");
    assert_eq!(sandbox.dns.get_queries(|_| true).len(), 0);
    sandbox.dns.set_handler(emulate_cluster_dns(Some(NEW_IP)));
    sandbox.write_file("master", "pending");
    master.wait_for_exit().assert_exit_code(0);
    assert_ne!(count_address_queries(&sandbox), 0);
}

#[test]
fn master_accepts_a_service_that_selects_other_pods_too() {
    let sandbox = create_sandbox("", None);
    sandbox
        .dns
        .set_handler(|_| Response::Addresses(vec![OLD_IP, NEW_IP]));
    let arguments = format!("m --rank 0 --await-own-name --own-address {NEW_IP} -t 60");
    sandbox.run(&arguments).assert_exit_code(0);
}

#[test]
fn master_accepts_a_host_alias_for_its_own_name() {
    let sandbox = create_sandbox("", Some(OLD_IP));
    sandbox.write_file("hosts", format!("{OLD_IP} m"));
    sandbox
        .run(&format!(
            "m --rank 0 --await-own-name --own-address {NEW_IP} -t 10"
        ))
        .assert_exit_code(0);
}

#[test]
fn master_caches_no_nxdomain_while_it_waits_for_its_own_name() {
    let sandbox = create_sandbox("", None);
    let mut master = sandbox.start(&format!(
        "m --rank 0 --await-own-name --own-address {NEW_IP}"
    ));
    master.wait_for_stderr("reason=no-such-name");
    assert_eq!(count_address_queries(&sandbox), 0);
    sandbox.dns.set_handler(emulate_cluster_dns(Some(NEW_IP)));
    master.wait_for_exit().assert_exit_code(0);
}

#[test]
fn master_waits_while_dns_caches_its_address_together_with_the_previous_masters() {
    let arguments = format!("m --rank 0 --await-own-name --own-address {NEW_IP}");
    let both_addresses = |_: &_| Response::Addresses(vec![OLD_IP, NEW_IP]);
    for status in ["", "pending", NEW_IP] {
        let sandbox = create_sandbox(status, None);
        sandbox.dns.set_handler(both_addresses);
        let mut master = start_with_status_file(&sandbox, &arguments);
        master.wait_for_stderr("reason=earlier-master");
        sandbox.dns.set_handler(emulate_cluster_dns(Some(NEW_IP)));
        master.wait_for_exit().assert_exit_code(0);
    }
    // With an untraceable or expired status, the other address may be another pod's.
    for (status, age_seconds) in [("untraceable", 0), ("pending", 46)] {
        let sandbox = create_sandbox(status, None);
        sandbox.set_file_age("master", age_seconds);
        sandbox.dns.set_handler(both_addresses);
        let output = start_with_status_file(&sandbox, &arguments).wait_for_exit();
        assert!(!output.assert_exit_code(0).stderr.contains("earlier-master"));
    }
}

#[test]
fn nxdomain_cached_by_one_replica_in_four_blocks_workers_and_the_master() {
    let master_arguments = format!("m --rank 0 --await-own-name --own-address {NEW_IP}");
    for arguments in ["m", &master_arguments] {
        let sandbox = create_sandbox(NEW_IP, None);
        let (mut lookup_count, mut has_nxdomain) = (0, false);
        sandbox.dns.set_handler(move |query| {
            if query.name == MASTER_NAME && query.record_type == A {
                lookup_count += 1;
                has_nxdomain = lookup_count % 4 == 0;
            }
            emulate_cluster_dns((query.is_scout() || !has_nxdomain).then_some(NEW_IP))(query)
        });
        let mut waiter = start_with_status_file(&sandbox, arguments);
        waiter.wait_for_stderr("reason=cached-miss");
        sandbox.dns.set_handler(emulate_cluster_dns(Some(NEW_IP)));
        waiter.wait_for_exit().assert_exit_code(0);
    }
}
