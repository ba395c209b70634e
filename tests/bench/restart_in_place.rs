//! Restarts in place: from a crash until every rank's command runs again, and the master's cost.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};

use crate::barrier::raise_open_files;
use crate::jobs::build_rendezvous_job;
use crate::node::{Daemon, build_command, wait_until_some};
use crate::operator;
use crate::sample::{Sample, print_table_header, read_cpu_seconds, read_memory_megabytes};
use crate::versions::Version;
use crate::waiter::discard_output;
use crate::workloads::{build_indexed_job, build_template, get_name};

const ROUNDS: u32 = 3;
/// An attempt of over 10 s resets the backoff, so each restart is as immediate as the first.
const ATTEMPT_DURATION: Duration = Duration::from_secs(11);
const IDLE_DURATION: Duration = Duration::from_secs(20);

pub fn measure_restarts() {
    raise_open_files();
    print_table_header(
        "ranks | version | crash to last start, s | master's CPU for each, s | its peak, MB | its CPU at rest, %",
    );
    let groups = [(1000, 1000), (10_000, 1)].into_iter();
    let runs = groups.flat_map(|group| Version::BOTH.map(|version| (group, version)));
    for (port, ((size, real), version)) in (22_000..).zip(runs) {
        let (output, writer) = std::io::pipe().unwrap();
        let start = |rank: u32| {
            let options = format!(
                "127.0.0.1 --nameserver 127.0.0.1 --barrier-port {port} --world-size {size} --rank {rank} --max-restarts 99"
            );
            let script = if rank == 0 {
                "echo; read line; exit 1"
            } else {
                "echo; exec busybox sleep 999"
            };
            let mut command = discard_output(build_command(&version.get_waiter_path()));
            command
                .args(options.split(' '))
                .args(["--", "busybox", "sh", "-c", script])
                .stdout(writer.try_clone().unwrap());
            Daemon(
                command
                    .stdin(if rank == 0 {
                        Stdio::piped()
                    } else {
                        Stdio::null()
                    })
                    .spawn()
                    .unwrap(),
            )
        };
        let mut waiters = Vec::from_iter((0..real).map(start));
        let simulated = writer.try_clone().unwrap();
        std::thread::spawn(move || simulate_ranks(real..size, port, simulated));
        let mut starts = BufReader::new(output).lines();
        let mut wait_for_all = || drop(starts.nth(size as usize - 1));
        wait_for_all();

        let (master, mut crash) = (waiters[0].0.id(), waiters[0].0.stdin.take().unwrap());
        let before = read_cpu_seconds(master);
        let restart = |_| {
            std::thread::sleep(ATTEMPT_DURATION);
            let crashed = Instant::now();
            writeln!(crash).unwrap();
            wait_for_all();
            crashed.elapsed().as_secs_f64()
        };
        let seconds: Sample = (0..ROUNDS).map(restart).collect();
        std::thread::sleep(Duration::from_secs(1));
        let busy = read_cpu_seconds(master);
        std::thread::sleep(IDLE_DURATION);
        println!(
            "| {size} {} | {version:?} | {seconds} | {:.2} | {:.1} | {:.2} |",
            if real == size {
                "waiters"
            } else {
                "connections"
            },
            (busy - before) / f64::from(ROUNDS),
            read_memory_megabytes(master, "VmHWM"),
            (read_cpu_seconds(master) - busy) / IDLE_DURATION.as_secs_f64() * 100.0
        );
    }
}

/// Each rank writes a line to `starts` whenever it is released.
fn simulate_ranks(ranks: std::ops::Range<u32>, port: u16, starts: std::io::PipeWriter) {
    let (size, starts) = (ranks.end, &starts);
    let play_rank = async |rank: u32| {
        for attempt in 0..=ROUNDS {
            let stream = loop {
                match tokio::net::TcpStream::connect(("127.0.0.1", port)).await {
                    Ok(stream) => break stream,
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            };
            let (mut stream, mut line) = (tokio::io::BufReader::new(stream), String::new());
            let mut answer = format!("attempt {attempt} join {rank} {size} 127.0.0.1 1 false \n");
            while stream
                .read_line(&mut line)
                .await
                .is_ok_and(|bytes| bytes > 0)
                && !line.starts_with("failed")
            {
                if line.starts_with("go") {
                    writeln!(&*starts).unwrap();
                } else {
                    stream.write_all(answer.as_bytes()).await.unwrap();
                }
                (answer, line) = ("here\n".to_owned(), String::new());
            }
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime
        .unwrap()
        .block_on(futures_util::future::join_all(ranks.map(play_rank)));
}

/// The second pod crashes once. Every line has the time.
const PYTORCH: &str = "import os, time, torch, torch.distributed as dist
dist.init_process_group('gloo')
dist.all_reduce(torch.ones(1))
print('summed', time.time(), flush=True)
is_first = os.getenv('RENDEZVOUS_ATTEMPT', '0') == '0' and not os.path.exists('/dev/shm/crashed')
if is_first and os.environ['JOB_COMPLETION_INDEX'] == '1':
    open('/dev/shm/crashed', 'w')
    time.sleep(2)
    print('crashed', time.time(), flush=True)
    os._exit(1)
while True:
    dist.barrier()
    time.sleep(0.1)";

/// The same under Lightning, which catches TERM. The argument is the
/// duration of the first pod's step at the time of the crash.
const LIGHTNING: &str = "import os, sys, time, torch, lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
    def training_step(self, batch, index):
        if index == 1:
            print('summed', time.time(), flush=True)
        if index == 20 and os.environ['RENDEZVOUS_ATTEMPT'] == '0':
            if self.global_rank == 1:
                print('crashed', time.time(), flush=True)
                os._exit(1)
            time.sleep(float(sys.argv[1]))
        time.sleep(0.1)
        return self.layer(batch).sum()
trainer = lightning.Trainer(strategy='ddp', num_nodes=2, max_epochs=1, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.zeros(9999, 1)))";

pub fn measure_pytorch_restarts() {
    let pod = |command: &[&str], settings: &str| {
        let mut template = build_template("", settings);
        template["spec"]["containers"] =
            json!([{"name": "trainer", "image": "pytorch/pytorch:2", "command": command}]);
        template
    };
    let python = ["python", "-c", PYTORCH];
    let torchrun = [
        "torchrun",
        "--max-restarts=3",
        "--rdzv-backend=c10d",
        "--no-python",
        "python",
        "-c",
        PYTORCH,
    ];
    let mut recreated = build_rendezvous_job("backoffLimit: 3", &[("rank", 2, "")]);
    recreated["spec"]["roles"][0]["template"]["spec"] = pod(&python, "")["spec"].take();
    let build_lightning_job = |step_seconds| {
        let command = ["python", "-c", LIGHTNING, step_seconds];
        build_indexed_job(2, pod(&command, "max-restarts: 3"))
    };
    print_table_header("two pods | crash to the next all-reduce, s");
    for (mode, manifest) in [
        (
            "`max-restarts`",
            build_indexed_job(2, pod(&python, "max-restarts: 3")),
        ),
        (
            "`torchrun --max-restarts`",
            build_indexed_job(2, pod(&torchrun, "")),
        ),
        ("new pods, by a RendezvousJob", recreated),
        ("`max-restarts`, Lightning", build_lightning_job("0")),
        (
            "`max-restarts`, Lightning in a step of 60 s",
            build_lightning_job("60"),
        ),
    ] {
        let seconds: Sample = (0..3).map(|_| measure_recovery_time(&manifest)).collect();
        println!("| {mode} | {seconds:.1} |");
    }
}

fn measure_recovery_time(manifest: &Value) -> f64 {
    let (namespace, mut crashed) = (operator::create_namespace(&[]), None);
    namespace.apply(&manifest.to_string());
    let seconds = wait_until_some("the next sum", || {
        let log: String = namespace
            .list("pods")
            .iter()
            .map(|pod| namespace.read_log(get_name(pod), "trainer"))
            .collect();
        let times = |word| {
            log.lines()
                .filter_map(move |line| line.strip_prefix(word)?.parse::<f64>().ok())
        };
        crashed = crashed.or(times("crashed ").next());
        let crashed = crashed?;
        Some(times("summed ").find(|time| *time > crashed)? - crashed)
    });
    crate::client::delete_namespace(namespace);
    seconds
}

/// Compares the whole node's CPU time with and without the status probe, so the cost includes the
/// kubelet's and the container runtime's share.
pub fn measure_probe_cost() {
    const POD_COUNT: u32 = 30;
    const DURATION: Duration = Duration::from_secs(30);
    let measure_cores = |settings: &str| {
        let namespace = operator::create_namespace(&[]);
        let job = build_indexed_job(POD_COUNT, build_template("exec sleep 9999", settings));
        namespace.apply(&job.to_string());
        namespace.wait_for_value("jobs/j", "/status/ready", POD_COUNT);
        std::thread::sleep(IDLE_DURATION);
        let before = read_node_cpu_seconds();
        std::thread::sleep(DURATION);
        let cores = (read_node_cpu_seconds() - before) / DURATION.as_secs_f64();
        crate::client::delete_namespace(namespace);
        cores
    };
    let without_probe = measure_cores("barrier: true, wrap: true");
    let with_probe = measure_cores("max-restarts: 1");
    print_table_header("idle pods | node without the probe, cores | with it | per pod, millicores");
    let per_pod = (with_probe - without_probe) * 1000.0 / f64::from(POD_COUNT);
    println!("| {POD_COUNT} | {without_probe:.3} | {with_probe:.3} | {per_pod:.1} |");
}

/// Returns the user, nice and system time of all CPUs.
fn read_node_cpu_seconds() -> f64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks = stat.split_whitespace().skip(1).take(3);
    ticks
        .map(|ticks| ticks.parse::<f64>().unwrap())
        .sum::<f64>()
        / 100.0
}
