//! The barrier on loopback: how soon after the last rank all are released, and the master's cost.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;
use std::time::Instant;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};

use crate::node::{Daemon, build_command};
use crate::sample::{Sample, print_table_header, read_cpu_seconds, read_memory_megabytes};
use crate::versions::Version;
use crate::waiter::discard_output;

const ROUNDS: usize = 3;

#[derive(Clone, Copy)]
enum Ranks {
    Processes,
    /// Connections that implement the protocol, because 10,000 waiter processes would overload the
    /// machine.
    Simulated,
}

#[derive(Clone, Copy)]
struct Job {
    ranks: Ranks,
    size: u32,
    hostfile: bool,
    version: Version,
}

struct Cost {
    release: f64,
    megabytes: f64,
    cpu: f64,
}

pub fn raise_open_files() {
    let limit = getrlimit(Resource::Nofile);
    let current = limit.maximum;
    setrlimit(Resource::Nofile, Rlimit { current, ..limit }).unwrap();
}

pub fn measure_barrier() {
    raise_open_files();
    print_table_header(
        "ranks | version | last arrival to last release, s | master's peak, MB | its CPU, s",
    );
    let floor: Sample = (0..ROUNDS).map(|_| measure_disconnect(1000)).collect();
    println!("| 1000 `busybox nc`, whose server hangs up | | {floor} | | |");
    for (ranks, size, label) in [
        (Ranks::Processes, 1000, "waiters"),
        (Ranks::Simulated, 1000, "connections"),
        (Ranks::Simulated, 10_000, "connections"),
    ] {
        for (hostfile, with) in [(false, ""), (true, ", each with a hostfile")] {
            for version in Version::BOTH {
                let job = Job {
                    ranks,
                    size,
                    hostfile,
                    version,
                };
                println!(
                    "| {size} {label}{with} | {version:?} | {} |",
                    measure_cells(job)
                );
            }
        }
    }
}

fn measure_cells(job: Job) -> String {
    let costs: Vec<Cost> = (0..ROUNDS).map(|_| job.measure_round()).collect();
    let sample = |figure: fn(&Cost) -> f64| Sample::from_iter(costs.iter().map(figure));
    format!(
        "{} | {:.1} | {:.2}",
        sample(|cost| cost.release),
        sample(|cost| cost.megabytes).quantile(1.0),
        sample(|cost| cost.cpu).median(),
    )
}

/// What it takes to end so many connected processes, with no protocol.
fn measure_disconnect(count: usize) -> f64 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    let connect = |_| {
        let mut nc = discard_output(build_command("busybox"));
        nc.args(["nc", "127.0.0.1", &port]).stdin(Stdio::piped());
        (Daemon(nc.spawn().unwrap()), listener.accept().unwrap())
    };
    let (processes, connections): (Vec<_>, Vec<_>) = (0..count).map(connect).unzip();
    let start = Instant::now();
    drop(connections);
    wait_for_all(processes);
    start.elapsed().as_secs_f64()
}

fn wait_for_all(processes: Vec<Daemon>) {
    for mut process in processes {
        assert!(process.0.wait().unwrap().success());
    }
}

impl Job {
    fn measure_round(self) -> Cost {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(21_000);
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        let directory = tempfile::tempdir().unwrap();
        // `--watch` keeps the master running, so that its memory and CPU time can be read.
        let mut master = self.build_waiter(port, 0);
        master.args(["--watch", "--env-file"]);
        master.arg(directory.path().join("env"));
        if self.hostfile {
            master.arg("--hostfile").arg(directory.path().join("hosts"));
        }
        let mut master = Daemon(master.stderr(Stdio::piped()).spawn().unwrap());
        let mut log = BufReader::new(master.0.stderr.take().unwrap()).lines();
        let mut wait_for_log = |text| assert!(log.any(|line| line.unwrap().contains(text)));
        wait_for_log("missing");

        let last = self.size - 1;
        let (mut processes, simulated) = match self.ranks {
            Ranks::Processes => (
                (1..last)
                    .map(|rank| self.spawn_worker(port, rank))
                    .collect(),
                None,
            ),
            Ranks::Simulated => (
                Vec::new(),
                Some(thread::spawn(move || self.simulate_ranks(port))),
            ),
        };
        wait_for_log("missing 1 of");
        let arrival = Instant::now();
        processes.push(self.spawn_worker(port, last));
        wait_for_all(processes);
        if let Some(simulated) = simulated {
            simulated.join().unwrap();
        }
        Cost {
            release: arrival.elapsed().as_secs_f64(),
            megabytes: read_memory_megabytes(master.0.id(), "VmHWM"),
            cpu: read_cpu_seconds(master.0.id()),
        }
    }

    fn build_waiter(self, port: u16, rank: u32) -> Command {
        let size = self.size;
        let barrier = format!("--barrier --barrier-port {port} --world-size {size} --rank {rank}");
        let mut waiter = build_command(&self.version.get_waiter_path());
        waiter
            .args(["127.0.0.1", "--nameserver=127.0.0.1"])
            .args(barrier.split(' '));
        discard_output(waiter)
    }

    fn spawn_worker(self, port: u16, rank: u32) -> Daemon {
        let mut command = self.build_waiter(port, rank);
        if self.hostfile {
            command.arg("--hostfile=-");
        }
        Daemon(command.spawn().unwrap())
    }

    /// Simulates every rank except the master and the last, until all are released.
    fn simulate_ranks(self, port: u16) {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        runtime.unwrap().block_on(async {
            let mut ranks = tokio::task::JoinSet::new();
            for rank in 1..self.size - 1 {
                let stream = tokio::net::TcpStream::connect(("127.0.0.1", port)).await;
                ranks.spawn(self.simulate_rank(stream.unwrap(), rank));
            }
            ranks.join_all().await;
        });
    }

    async fn simulate_rank(self, stream: tokio::net::TcpStream, rank: u32) {
        // As long as a pod's address can be.
        const ADDRESS: &str = "10.244.100.100";
        let mut stream = tokio::io::BufReader::with_capacity(32 << 10, stream);
        let mut answer = format!("join {rank} {} {ADDRESS} 8 {} \n", self.size, self.hostfile);
        loop {
            let mut line = String::new();
            assert!(stream.read_line(&mut line).await.unwrap() > 0);
            if line == "go\n" {
                break;
            }
            stream.write_all(answer.as_bytes()).await.unwrap();
            answer = "here\n".to_owned();
        }
        let rest = tokio::io::copy_buf(&mut stream, &mut tokio::io::sink()).await;
        let simulated_bytes = (self.size as usize - 2) * format!("{ADDRESS} slots=8\n").len();
        assert_eq!(rest.unwrap() > simulated_bytes as u64, self.hostfile);
    }
}
