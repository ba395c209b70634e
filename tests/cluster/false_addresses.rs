//! Addresses from real CoreDNS that are not the master's: a wildcard's, and an expired one.

use std::process::Command;
use std::time::Duration;

use tempfile::NamedTempFile;

use super::scout_queries::start_forwarder;
use crate::coredns::{CoreDns, build_waiter};

const POD_SEARCH: &str = "default.svc.cluster.local svc.cluster.local cluster.local";

/// CoreDNS with a zone file for `cluster.local`.
struct Zone {
    file: NamedTempFile,
    dns: CoreDns,
}

impl Zone {
    fn start(ttl: u32, records: &str) -> Self {
        let file = NamedTempFile::new().unwrap();
        write_zone(&file, ttl, records);
        let dns = CoreDns::start(&format!("file {}", file.path().display()));
        Self { file, dns }
    }

    fn replace(&mut self, ttl: u32, records: &str) {
        write_zone(&self.file, ttl, records);
        self.dns.restart();
    }
}

fn write_zone(file: &NamedTempFile, ttl: u32, records: &str) {
    let head = format!("$TTL {ttl}\n@ SOA ns admin 1 60 60 60 {ttl}");
    let text = format!("{head}\nkubernetes.default.svc A 127.0.0.100\n{records}\n");
    std::fs::write(file, text).unwrap();
}

#[track_caller]
fn assert_exit(waiter: &mut Command, code: i32, text: &str) {
    let output = waiter.output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(code) && log.contains(text),
        "{output:?}"
    );
}

#[test]
fn wildcard_zone_passes_only_its_real_host() {
    let zone = Zone::start(30, "*.corp A 127.0.0.66\nreal.corp A 127.0.0.7");
    let cache = start_forwarder(&zone.dns, "cache 30");
    for search in ["", POD_SEARCH] {
        let search = format!("{search} corp.cluster.local");
        let mut absent = build_waiter(&cache.ip, "absent --timeout 3s");
        assert_exit(absent.env("LOCALDOMAIN", &search), 124, "wildcard");
        let mut real = build_waiter(&cache.ip, "real --timeout 25s");
        assert_exit(real.env("LOCALDOMAIN", &search), 0, "address=127.0.0.7 ");
    }
}

#[test]
fn expired_address_is_not_taken_from_serve_stale() {
    let records = "moved.default.svc A 127.0.0.7\ngone.default.svc A 127.0.0.7";
    let mut zone = Zone::start(2, &format!("{records}\ncut-off.default.svc A 127.0.0.7"));
    let cache = start_forwarder(&zone.dns, "cache 2 {\nserve_stale 1h\n}");
    let plain = |name| build_waiter(&cache.ip, &format!("{name} --scout=false --timeout 5s"));
    for name in ["moved", "gone", "cut-off"] {
        assert_exit(&mut plain(name), 0, "address=127.0.0.7 ");
    }
    zone.replace(2, "moved.default.svc A 127.0.0.8");
    // A query to see whether the entries have expired would refresh them.
    std::thread::sleep(Duration::from_secs(3));

    let mut moved = build_waiter(&cache.ip, "moved --timeout 25s");
    assert_exit(&mut moved, 0, "address=127.0.0.8 ");
    assert!(cache.get_metric("coredns_cache_served_stale_total", &[]) > 0.0);
    assert_exit(&mut plain("gone"), 124, "no-such-name");
    zone.dns.process = None;
    assert_exit(&mut plain("cut-off"), 124, "its address has expired");
}

#[test]
fn zone_whose_ttl_is_always_zero_passes() {
    let zone = Zone::start(0, "m.default.svc A 127.0.0.7");
    let mut waiter = build_waiter(&zone.dns.ip, "m --timeout 25s");
    assert_exit(&mut waiter, 0, "address=127.0.0.7 ");
}
