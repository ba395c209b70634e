//! The waiter's binary from the image, beside the busybox loop and two port waiters.

use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::coredns::{
    CoreDns, build_kubernetes_plugin, build_versioned_waiter, build_waiter, create_default_service,
    generate_unique_name, to_fqdn,
};
use crate::node::{Daemon, build_command, get_repository_path, try_run_command, wait_until};
use crate::sample::{Sample, map_in_parallel, print_table_header, sleep_until};
use crate::versions::Version;

pub const CACHES: [u32; 3] = [30, 5, 0];
/// The loop's own period. Workers start at random within it, as pods don't start in step.
pub const LOOP_PERIOD: f64 = 2.0;
const WORKERS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub enum Peer {
    Loop,
    Waiter,
    ReleasedWaiter,
    WaiterWithNoSearchList,
}

pub const PEERS: [Peer; 3] = [Peer::Loop, Peer::Waiter, Peer::ReleasedWaiter];

impl Peer {
    pub fn build_command(self, dns: &CoreDns, name: &str) -> Command {
        let mut busybox = build_command("busybox");
        busybox.args([
            "sh",
            "-c",
            &format!(
                "until nslookup {name} {}; do sleep {LOOP_PERIOD}; done",
                dns.ip
            ),
        ]);
        discard_output(match self {
            Self::Loop => busybox,
            Self::Waiter => build_waiter(&dns.ip, name),
            Self::ReleasedWaiter => build_versioned_waiter(Version::Released, &dns.ip, name),
            Self::WaiterWithNoSearchList => {
                build_waiter(&dns.ip, &format!("{name} --resolv-conf /dev/null"))
            }
        })
    }
}

pub fn format_cache_ttl(seconds: u32) -> String {
    if seconds == 0 {
        "not at all".into()
    } else {
        format!("{seconds} s")
    }
}

pub fn discard_output(mut command: Command) -> Command {
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command
}

pub fn run_to_exit(command: &mut Command) -> Instant {
    assert!(command.status().unwrap().success(), "{command:?}");
    Instant::now()
}

/// Seconds from a name's publication, `late` seconds in, until the last of the workers has ended.
pub fn measure_last_release(
    peer: Peer,
    dns: &CoreDns,
    workers: usize,
    late: f64,
    seed: u64,
) -> f64 {
    let (name, start, mut random) = (
        generate_unique_name(),
        Instant::now(),
        fastrand::Rng::with_seed(seed),
    );
    let delays: Vec<f64> = (0..workers).map(|_| random.f64() * LOOP_PERIOD).collect();
    std::thread::scope(|scope| {
        let published = scope.spawn(|| {
            sleep_until(start, late);
            create_default_service(&name);
            Instant::now()
        });
        let ends = map_in_parallel(delays, |delay| {
            sleep_until(start, delay);
            run_to_exit(&mut peer.build_command(dns, &to_fqdn(&name)))
        });
        (ends.into_iter().max().unwrap() - published.join().unwrap()).as_secs_f64()
    })
}

/// Runs `JOBS` jobs per peer and cache, whose names appear at even steps over `span` seconds from `late` on.
fn compare_late_names(cases: &[(u32, Peer)], late: f64, span: f64) {
    const JOBS: u32 = 31;
    print_table_header(
        "misses cached | loop, s | its p90 | waiter, s | its p90 | ratio of medians",
    );
    let rows = map_in_parallel(cases, |&(cache, ours)| {
        let dns = CoreDns::start(&build_kubernetes_plugin(cache));
        let samples = map_in_parallel([Peer::Loop, ours], |peer| {
            let late = |job: u32| late + span * (f64::from(job) + 0.5) / f64::from(JOBS);
            Sample::from_iter(map_in_parallel(0..JOBS, |job| {
                measure_last_release(peer, &dns, WORKERS, late(job), job.into())
            }))
        });
        let ratio = samples[0].median() / samples[1].median();
        let [loop_cells, own] =
            [0, 1].map(|peer| format!("{} | {:.2}", samples[peer], samples[peer].quantile(0.9)));
        let remark = match ours {
            Peer::WaiterWithNoSearchList => ", with no search list",
            Peer::ReleasedWaiter => ", with the last release",
            _ => "",
        };
        format!(
            "| {}{remark} | {loop_cells} | {own} | {ratio:.1}x |",
            format_cache_ttl(cache)
        )
    });
    println!("{}", rows.join("\n"));
}

pub fn measure_late_name() {
    let mut cases = CACHES.map(|cache| (cache, Peer::Waiter)).to_vec();
    cases.insert(1, (30, Peer::WaiterWithNoSearchList));
    cases.insert(1, (30, Peer::ReleasedWaiter));
    // A whole number of every cache's periods, and no burst of Services for the API server.
    compare_late_names(&cases, 8.0, 30.0);
}

pub fn measure_long_wait() {
    // This spans the first cross-checks, and the slower pace after a minute.
    compare_late_names(&CACHES.map(|cache| (cache, Peer::Waiter)), 30.0, 90.0);
}

pub fn measure_query_rate() {
    let names = [
        ("one-label name", generate_unique_name()),
        ("two labels", format!("{}.job", generate_unique_name())),
        ("full name", to_fqdn(&generate_unique_name())),
    ];
    print_table_header("steady queries a second | loop | waiter | last release");
    for (label, rates) in map_in_parallel(names, |(label, name)| {
        (
            label,
            map_in_parallel(PEERS, |peer| measure_steady_rate(peer, &name)),
        )
    }) {
        let cells = Vec::from_iter(rates.iter().map(|rate| format!("{rate:.2}")));
        println!("| {label} | {} |", cells.join(" | "));
    }
}

/// As CoreDNS counts them, over the second minute.
fn measure_steady_rate(peer: Peer, name: &str) -> f64 {
    let dns = CoreDns::start(&build_kubernetes_plugin(30));
    let mut waiting = match peer {
        Peer::Waiter | Peer::ReleasedWaiter | Peer::WaiterWithNoSearchList => {
            peer.build_command(&dns, name)
        }
        // nslookup drops the search list when it is given a server, so it gets a resolv.conf of its own.
        Peer::Loop => {
            let script = format!(
                "sed 's/^nameserver.*/nameserver {ip}/' /etc/resolv.conf >/run/{ip} && mount --bind /run/{ip} /etc/resolv.conf &&
                 until busybox nslookup {name}; do sleep {LOOP_PERIOD}; done",
                ip = dns.ip
            );
            let mut unshare = discard_output(build_command("unshare"));
            unshare.args(["--mount", "sh", "-c", &script]);
            unshare
        }
    };
    let (_waiting, start) = (Daemon(waiting.spawn().unwrap()), Instant::now());
    sleep_until(start, 61.0);
    let before = dns.get_query_count();
    sleep_until(start, 121.0);
    (dns.get_query_count() - before) / 60.0
}

pub fn measure_port_open() {
    const TRIALS: u16 = 41;
    let them = get_repository_path("target/peers/bin/wait-for-them");
    let ours = get_repository_path("target/images/wait-for-master --nameserver 127.0.0.1");
    let peers = [
        ("wait-for-it", "wait-for-it -t 60".to_owned()),
        ("waiter", ours.clone()),
        ("wait-for-them", format!("{them} -s")),
        (
            "waiter, `--max-interval 100ms`",
            format!("{ours} --max-interval 100ms"),
        ),
    ];
    print_table_header("port open to exit | ms");
    for (index, (label, line)) in (0..).zip(peers) {
        let trial = |trial: u16| {
            let (port, start) = (20_000 + index * TRIALS + trial, Instant::now());
            // Apart, so that no trial's start-up or exit delays another's.
            let begins = f64::from(trial) * 0.137;
            sleep_until(start, begins);
            let mut words = line.split(' ');
            let mut waiting = discard_output(build_command(words.next().unwrap()))
                .args(words)
                .arg(format!("127.0.0.1:{port}"))
                .spawn()
                .unwrap();
            sleep_until(
                start,
                begins + 3.0 + (f64::from(trial) + 0.5) / f64::from(TRIALS),
            );
            let (_listener, opened) = (
                TcpListener::bind(("127.0.0.1", port)).unwrap(),
                Instant::now(),
            );
            assert!(waiting.wait().unwrap().success());
            opened.elapsed().as_secs_f64() * 1e3
        };
        println!(
            "| {label} | {:.0} |",
            Sample::from_iter(map_in_parallel(0..TRIALS, trial))
        );
    }
}

fn create_resolvable_name(dns: &CoreDns) -> String {
    let name = generate_unique_name();
    create_default_service(&name);
    wait_until("the name", || {
        discard_output(build_waiter(&dns.ip, &name))
            .status()
            .unwrap()
            .success()
    });
    to_fqdn(&name)
}

pub fn measure_master_up() {
    let dns = CoreDns::start(&build_kubernetes_plugin(30));
    let name = create_resolvable_name(&dns);
    print_table_header("median of 1,001 | busybox, ms | waiter, ms | last release, ms");
    let programs = [
        ("busybox".to_owned(), "true"),
        (Version::Current.get_waiter_path(), "--version"),
        (Version::Released.get_waiter_path(), "--version"),
    ];
    let starts = programs.map(|(program, argument)| {
        let mut start = discard_output(build_command(&program));
        start.arg(argument);
        start
    });
    compare_runs("start and exit", starts);
    compare_runs(
        "whole run",
        PEERS.map(|peer| peer.build_command(&dns, &name)),
    );
}

fn compare_runs(case: &str, mut commands: [Command; 3]) {
    let time = |command: &mut Command| {
        let start = Instant::now();
        (run_to_exit(command) - start).as_secs_f64() * 1e3
    };
    let rounds: Vec<[f64; 3]> = (0..1001).map(|_| commands.each_mut().map(time)).collect();
    let [busybox, ours, released] = [0, 1, 2].map(|peer| {
        rounds
            .iter()
            .map(|round| round[peer])
            .collect::<Sample>()
            .median()
    });
    println!("| {case} | {busybox:.2} | {ours:.2} | {released:.2} |");
}

pub fn measure_footprint() {
    let dns = CoreDns::start(&build_kubernetes_plugin(0));
    print_table_header("MB | static binary | gzipped | peak resident over a 5 s wait");
    let binaries = [
        ("busybox", "/bin/busybox".to_owned()),
        ("waiter", Version::Current.get_waiter_path()),
        ("last release", Version::Released.get_waiter_path()),
    ];
    for (peer, (label, binary)) in PEERS.into_iter().zip(binaries) {
        let bytes = |tool: &str| {
            try_run_command("sh", &["-c", &format!("{tool} <{binary} | wc -c")], "")
                .unwrap()
                .trim()
                .parse::<f64>()
                .unwrap()
        };
        let (name, start) = (generate_unique_name(), Instant::now());
        let inner = peer.build_command(&dns, &to_fqdn(&name));
        let mut timed = discard_output(build_command("/usr/bin/time"));
        let mut timed = timed
            .args(["-f", "%M", "-o", "/run/peak"])
            .arg(inner.get_program())
            .args(inner.get_args())
            .spawn()
            .unwrap();
        sleep_until(start, 5.0);
        create_default_service(&name);
        assert!(timed.wait().unwrap().success());
        let peak = std::fs::read_to_string("/run/peak")
            .unwrap()
            .trim()
            .parse::<f64>()
            .unwrap()
            * 1024.0;
        println!(
            "| {label} | {:.2} | {:.2} | {:.2} |",
            bytes("cat") / 1e6,
            bytes("gzip") / 1e6,
            peak / 1e6
        );
    }
}
