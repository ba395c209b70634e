//! 500 waiters beside 500 loops, and what they cost CoreDNS.

use std::time::Instant;

use crate::coredns::{CoreDns, build_kubernetes_plugin};
use crate::sample::{Sample, map_in_parallel, print_table_header, read_cpu_seconds, sleep_until};
use crate::waiter::{CACHES, PEERS, format_cache_ttl, measure_last_release};

const JOBS: u32 = 10;
const WORKERS: usize = 50;
/// The load is measured between these two seconds, when all have started and no name exists.
const WINDOW: (f64, f64) = (5.0, 20.0);

pub fn measure_dns_load() {
    print_table_header(
        "misses cached | 500 of | last of a job, s | queries a second | CoreDNS, % of a core | cache entries",
    );
    for (cache, peer) in CACHES
        .into_iter()
        .flat_map(|cache| PEERS.map(|peer| (cache, peer)))
    {
        let dns = CoreDns::start(&build_kubernetes_plugin(cache));
        let start = Instant::now();
        let load_at = |second: f64| {
            sleep_until(start, second);
            (
                dns.get_query_count(),
                read_cpu_seconds(dns.process.as_ref().unwrap().0.id()),
            )
        };
        std::thread::scope(|scope| {
            // The step spreads the jobs over the scouts' half-second slot too.
            let late = |job: u32| WINDOW.1 + 1.0 + f64::from(job) * 0.55;
            let (dns, job) = (&dns, move |dns, job: u32| {
                measure_last_release(peer, dns, WORKERS, late(job), job.into())
            });
            let jobs = scope.spawn(move || {
                Sample::from_iter(map_in_parallel(0..JOBS, |number| job(dns, number)))
            });
            let (before, after, seconds) =
                (load_at(WINDOW.0), load_at(WINDOW.1), WINDOW.1 - WINDOW.0);
            let entries = dns.get_metric("coredns_cache_entries", &[]);
            let (rate, cpu) = (
                (after.0 - before.0) / seconds,
                (after.1 - before.1) / seconds * 100.0,
            );
            let (cache, peer, times) = (
                format_cache_ttl(cache),
                format!("{peer:?}").to_lowercase(),
                jobs.join().unwrap(),
            );
            println!("| {cache} | {peer} | {times} | {rate:.0} | {cpu:.1} | {entries} |");
        });
    }
}
