//! Scout queries against real CoreDNS, in the arrangements that clusters have.

use std::net::UdpSocket;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hickory_resolver::proto::op::{Message, Query};
use hickory_resolver::proto::rr::{Name, RecordType};

use crate::coredns::{
    CoreDns, allocate_node_address, build_kubernetes_plugin, build_waiter, create_default_service,
    generate_unique_name, to_fqdn,
};
use crate::harness::simulated_wait::SimulatedWait;
use crate::node::{Daemon, wait_until, wait_until_some};

/// Less than the 30 s for which NXDOMAIN is cached, so a waiter that caused such an entry times
/// out.
const TIMEOUT_FLAG: &str = "--timeout 25s";

/// Starts waiters for a new name, and returns once `watched` has had a few rounds of their queries.
fn start_waiters(nameserver: &str, watched: &CoreDns, name: &str, options: &str) -> Vec<Daemon> {
    let before = watched.get_query_count();
    let start = |_| {
        Daemon(
            build_waiter(nameserver, &format!("{name} {options}"))
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    };
    let waiters = (0..4).map(start).collect();
    wait_until("some queries", || {
        watched.get_query_count() >= before + 30.0
    });
    waiters
}

#[track_caller]
fn assert_ready_with_no_cached_miss(waiters: Vec<Daemon>) {
    for mut waiter in waiters {
        let log = std::io::read_to_string(waiter.0.stderr.take().unwrap()).unwrap();
        assert!(
            waiter.0.wait().unwrap().success() && !log.contains("cached-miss"),
            "{log}"
        );
    }
}

#[track_caller]
fn assert_late_master_is_found_and_cache_is_clean(dns: &CoreDns, name: &str) {
    let waiters = start_waiters(&dns.ip, dns, name, TIMEOUT_FLAG);
    create_default_service(name);
    assert_ready_with_no_cached_miss(waiters);
    assert!(dns.resolves(&to_fqdn(name)));
}

pub fn start_forwarder(upstream: &CoreDns, cache: &str) -> CoreDns {
    CoreDns::start(&format!(
        "{cache}\nforward . {} {{\nforce_tcp\n}}",
        upstream.ip
    ))
}

#[test]
fn scouts_leave_the_cache_clean_for_the_trainer() {
    assert_late_master_is_found_and_cache_is_clean(
        &CoreDns::start(&build_kubernetes_plugin(30)),
        &generate_unique_name(),
    );
}

#[test]
fn plain_queries_cause_negative_caching_and_scouts_report_it() {
    let (dns, name) = (
        CoreDns::start(&build_kubernetes_plugin(30)),
        generate_unique_name(),
    );
    let _plain = start_waiters(&dns.ip, &dns, &name, "--scout=false");
    create_default_service(&name);
    let output = build_waiter(&dns.ip, &format!("{name} --timeout 3s"))
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("reason=cached-miss"),
        "{output:?}"
    );
    assert!(!dns.resolves(&to_fqdn(&name)));
}

#[test]
fn scouts_work_behind_a_node_local_cache() {
    let upstream = CoreDns::start(&build_kubernetes_plugin(30));
    let local = start_forwarder(&upstream, "cache {\nsuccess 9984 30\ndenial 9984 5\n}");
    assert_late_master_is_found_and_cache_is_clean(&local, &generate_unique_name());
}

#[test]
fn nxdomain_from_cluster_dns_as_a_fallback_nameserver_is_accepted() {
    let upstream = CoreDns::start(&build_kubernetes_plugin(30));
    let local = start_forwarder(&upstream, "cache 5");
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let options = format!(
        "{} --nameserver {} --timeout 4s",
        generate_unique_name(),
        local.ip
    );
    let output = build_waiter(&silent.local_addr().unwrap().to_string(), &options)
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains(": no-such-name (tried"),
        "{output:?}"
    );
}

#[test]
fn scouts_work_behind_serve_stale() {
    let (upstream, name) = (
        CoreDns::start(&build_kubernetes_plugin(0)),
        generate_unique_name(),
    );
    let stale = start_forwarder(&upstream, "cache 2 {\nserve_stale 1h\n}");
    // As after a wait of over two minutes, every scout record type has an expired NXDOMAIN in the
    // cache.
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(30)))
        .unwrap();
    for kind in 65280..65535 {
        let mut message = Message::query();
        message.queries.push(Query::query(
            Name::from_ascii(to_fqdn(&name) + ".").unwrap(),
            RecordType::from(kind),
        ));
        socket
            .send_to(&message.to_vec().unwrap(), (stale.ip.as_str(), 53))
            .unwrap();
        socket.recv(&mut [0; 512]).unwrap();
    }
    let waiters = start_waiters(&stale.ip, &stale, &name, TIMEOUT_FLAG);
    wait_until("stale answers", || {
        stale.get_metric("coredns_cache_served_stale_total", &[]) > 2.0
    });
    create_default_service(&name);
    assert_ready_with_no_cached_miss(waiters);
}

#[test]
fn settling_covers_a_replica_that_is_200_ms_behind() {
    // The lagging replica is a real cache. Its source says NXDOMAIN until the test lets it see the cluster.
    let (ahead, name) = (
        CoreDns::start(&build_kubernetes_plugin(30)),
        generate_unique_name(),
    );
    let rewrite = format!(
        "rewrite name {} absent.default.svc.cluster.local",
        to_fqdn(&name)
    );
    let (past, present) = (
        CoreDns::start(&format!("{rewrite}\n{}", build_kubernetes_plugin(0))),
        CoreDns::start(&build_kubernetes_plugin(0)),
    );
    static CAUGHT_UP: AtomicBool = AtomicBool::new(false);
    let (old, new) = (past.ip.clone(), present.ip.clone());
    let source = start_relay(move || {
        if CAUGHT_UP.load(Ordering::Relaxed) {
            new.clone()
        } else {
            old.clone()
        }
    });
    let behind = CoreDns::start(&format!("cache 30\nforward . {source}"));
    let (replicas, mut random) = (
        [ahead.ip.clone(), behind.ip.clone()],
        fastrand::Rng::with_seed(1),
    );
    let service = start_relay(move || replicas[random.usize(..2)].clone());

    let waiters = start_waiters(&service, &ahead, &name, TIMEOUT_FLAG);
    create_default_service(&name);
    std::thread::sleep(Duration::from_millis(200));
    CAUGHT_UP.store(true, Ordering::Relaxed);
    assert_ready_with_no_cached_miss(waiters);
    assert!(ahead.resolves(&to_fqdn(&name)) && behind.resolves(&to_fqdn(&name)));
}

/// Passes each DNS datagram to the server that `choose` names, and returns its own address.
fn start_relay(mut choose: impl FnMut() -> String + Send + 'static) -> String {
    let ip = allocate_node_address();
    let front = UdpSocket::bind((ip.as_str(), 53)).unwrap();
    std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok((length, client)) = front.recv_from(&mut buffer) {
            let back = UdpSocket::bind("0.0.0.0:0").unwrap();
            back.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
            back.send_to(&buffer[..length], (choose().as_str(), 53))
                .unwrap();
            if let Ok(length) = back.recv(&mut buffer) {
                front.send_to(&buffer[..length], client).unwrap();
            }
        }
    });
    ip
}

/// Starts CoreDNS with a template that answers only A queries for `only-a`, and no scout query.
fn start_template_server() -> CoreDns {
    let template = "template IN A {\nmatch ^only-a[.]default[.]svc[.]cluster[.]local[.]$\nanswer \"{{ .Name }} 30 IN A 127.0.0.9\"\nfallthrough\n}";
    CoreDns::start(&format!("{template}\n{}", build_kubernetes_plugin(30)))
}

#[test]
fn fallback_query_finds_a_template_after_a_minute() {
    let dns = start_template_server();
    let conf = "search default.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5";
    let mut wait = SimulatedWait::new(conf, format!("{}:53", dns.ip).parse().unwrap(), "only-a");
    assert_eq!(wait.run_until_second(59), Err("no-such-name".into()));
    assert_eq!(wait.run_until_second(60), Ok("127.0.0.9".into()));
}

#[test]
fn name_that_answers_a_alone_is_found() {
    let dns = start_template_server();
    let output = build_waiter(&dns.ip, "only-a --timeout 5s --env-file -")
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("MASTER_IP='127.0.0.9'"),
        "{output:?}"
    );
}

#[test]
fn waiters_outlive_a_coredns_restart() {
    let (mut dns, name) = (
        CoreDns::start(&build_kubernetes_plugin(30)),
        generate_unique_name(),
    );
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut waiting = Daemon(
        build_waiter(&dns.ip, &name)
            .stderr(log.reopen().unwrap())
            .spawn()
            .unwrap(),
    );
    let logged = |reason: &str| {
        std::fs::read_to_string(log.path())
            .unwrap()
            .contains(&format!("reason={reason}"))
    };
    wait_until("a miss", || logged("no-such-name"));
    dns.process = None;
    wait_until("a timeout", || logged("dns-timeout"));
    dns.restart();
    create_default_service(&name);
    assert!(wait_until_some("the waiter", || waiting.0.try_wait().unwrap()).success());
    assert!(!logged("cached-miss"));
}
