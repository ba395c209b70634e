//! The time that a PyTorch job takes to restart, beside the busybox loop, with DNS caching for 30 s.
//!
//! Each trial has an Indexed Job of two pods behind the team's own Service, in its own namespace.
//! The Job is deleted and created again under the same name, as JobSet does. `TRIALS` sets the
//! number of trials for each scenario and arm.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::namespace::{BUSYBOX, Namespace, substitute_images};
use crate::node::{call_api_raw, wait_until_some};
use crate::operator::{self, INJECT};
use crate::sample::{Sample, get_trial_count, map_in_parallel, print_table_header, sleep_until};
use crate::waiter::LOOP_PERIOD;
use crate::workloads::{get_name, get_pod_ip};

const DEFAULT_TRIAL_COUNT: usize = 3;
/// Longer than the 30 s for which CoreDNS caches an answer.
const CACHE_EXPIRY: Duration = Duration::from_secs(32);
/// New pods have started and imported PyTorch after this long, unless they wait for DNS.
const STARTUP_DURATION: Duration = Duration::from_secs(8);
/// A trial whose ranks have not met by then is recorded with this duration.
const TRIAL_TIMEOUT: Duration = Duration::from_secs(75);
/// Each poll takes CPU time from the pods. Durations come from log timestamps.
const POLL_INTERVAL: Duration = Duration::from_millis(700);

/// Held while a trial starts pods, so that trials overlap only while they are idle.
static CPU: Mutex<()> = Mutex::new(());

const TRAINER: &str = "import os, signal, socket, threading, time
rank = int(os.environ['RANK'])
def terminate():
    signal.sigwait([signal.SIGTERM])
    print('terminating', flush=True)
    time.sleep(int(os.environ['TERMINATION_SECONDS']) if rank == 0 else 0)
    os._exit(0)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
signal.signal(signal.SIGTERM, lambda *_: None)
threading.Thread(target=terminate, daemon=True).start()
try:
    print('resolved', *socket.gethostbyname_ex(os.environ['MASTER_ADDR'])[2], flush=True)
except OSError as error:
    print('resolved', error, flush=True)
import torch, torch.distributed as dist
dist.init_process_group('gloo')
total = torch.tensor([rank + 1])
dist.all_reduce(total)
assert total.item() == 3
print('met', flush=True)
time.sleep(600)";

#[derive(Clone, Copy)]
struct Scenario {
    description: &'static str,
    /// From the first all-reduce until the restart.
    run_duration: Duration,
    /// From SIGTERM until the old master exits. The trial's time is counted from that exit.
    termination_seconds: u64,
}

const SCENARIOS: [Scenario; 3] = [
    Scenario {
        description: "the old master takes 10 s to terminate",
        run_duration: CACHE_EXPIRY,
        termination_seconds: 10,
    },
    Scenario {
        description: "the job has run for longer than the cache",
        run_duration: CACHE_EXPIRY,
        termination_seconds: 0,
    },
    Scenario {
        description: "the last lookup was seconds ago",
        run_duration: Duration::ZERO,
        termination_seconds: 0,
    },
];

#[derive(Clone, Copy, PartialEq)]
enum Arm {
    Loop,
    Operator,
}

struct TrialResult {
    seconds: f64,
    has_timed_out: bool,
    /// The worker's first lookup returned anything but the new master's address.
    is_false_release: bool,
}

pub fn measure_restart_time() {
    operator::ensure_installed();
    let trial_count = get_trial_count(DEFAULT_TRIAL_COUNT);
    let results = map_in_parallel(SCENARIOS, |scenario| {
        map_in_parallel([Arm::Loop, Arm::Operator], |arm| {
            map_in_parallel(0..trial_count, |_| run_trial(scenario, arm))
        })
    });
    print_table_header(
        "scenario | busybox loop, s | operator, s | loop over operator | false releases: loop, operator | timeouts: loop, operator",
    );
    for (scenario, arms) in SCENARIOS.iter().zip(results) {
        let [loop_seconds, operator_seconds]: [Sample; 2] =
            [0, 1].map(|arm| arms[arm].iter().map(|trial| trial.seconds).collect());
        let format_counts = |predicate: fn(&&TrialResult) -> bool| {
            let [of_loop, of_operator] =
                [0, 1].map(|arm| arms[arm].iter().filter(predicate).count());
            format!("{of_loop}, {of_operator} of {trial_count}")
        };
        println!(
            "| {} | {loop_seconds:.1} | {operator_seconds:.1} | {:.1}x | {} | {} |",
            scenario.description,
            loop_seconds.median() / operator_seconds.median(),
            format_counts(|trial| trial.is_false_release),
            format_counts(|trial| trial.has_timed_out),
        );
    }
}

fn run_trial(scenario: Scenario, arm: Arm) -> TrialResult {
    let mut cpu = CPU.lock().unwrap();
    let namespace = operator::create_namespace(&[]);
    let service =
        json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"app": "j"}});
    namespace.create(
        "services",
        &json!({"metadata": {"name": "j"}, "spec": service}),
    );
    namespace.create("jobs", &build_job(&namespace, scenario, arm, 0));
    let [old_master, old_worker] = [0, 1].map(|index| namespace.wait_for_pod_index(index, &[]));
    wait_until_some("the first all-reduce", || {
        poll_log(&namespace, &old_worker, "met")
    });
    if !scenario.run_duration.is_zero() {
        drop(cpu);
        std::thread::sleep(scenario.run_duration);
        cpu = CPU.lock().unwrap();
    }

    // A fixed delay would lock the trials to the kubelet's one-second relist.
    std::thread::sleep(Duration::from_millis(fastrand::u64(..1000)));
    let (restart_instant, mut start_time) = (Instant::now(), Timestamp::now());
    namespace.delete("jobs/j");
    namespace.create("jobs", &build_job(&namespace, scenario, arm, 1));
    let termination = Duration::from_secs(scenario.termination_seconds);
    if !termination.is_zero() {
        let (signal_time, _) = wait_until_some("SIGTERM", || {
            poll_log(&namespace, &old_master, "terminating")
        });
        start_time = signal_time + termination;
    }
    // Only the operator's worker starts after the old master's exit.
    let busy_duration = match arm {
        Arm::Operator => termination + STARTUP_DURATION,
        Arm::Loop => STARTUP_DURATION,
    };
    sleep_until(restart_instant, busy_duration.as_secs_f64() - 2.0);
    let master = namespace.wait_for_pod_index(0, &[&old_master]);
    let worker = namespace.wait_for_pod_index(1, &[&old_worker]);
    let (mut cpu, mut end_time) = (Some(cpu), None);
    while end_time.is_none() && restart_instant.elapsed() < termination + TRIAL_TIMEOUT {
        end_time = poll_log(&namespace, &worker, "met").map(|(time, _)| time);
        cpu.take_if(|_| restart_instant.elapsed() >= busy_duration);
    }
    let first_lookup = poll_log(&namespace, &worker, "resolved").map(|(_, line)| line);
    TrialResult {
        seconds: end_time.map_or(TRIAL_TIMEOUT.as_secs_f64(), |time| {
            time.duration_since(start_time).as_secs_f64()
        }),
        has_timed_out: end_time.is_none(),
        is_false_release: first_lookup
            .is_some_and(|line| line != format!("resolved {}", get_pod_ip(&master))),
    }
}

fn build_job(namespace: &Namespace, scenario: Scenario, arm: Arm, attempt: u32) -> Value {
    let master = format!("j-0.j.{}.svc.cluster.local", namespace.name);
    let index = "metadata.annotations['batch.kubernetes.io/job-completion-index']";
    let env = json!([
        {"name": "MASTER_ADDR", "value": master},
        {"name": "MASTER_PORT", "value": "29500"},
        {"name": "RANK", "valueFrom": {"fieldRef": {"fieldPath": index}}},
        {"name": "WORLD_SIZE", "value": "2"},
        {"name": "TERMINATION_SECONDS", "value": if attempt == 0 { scenario.termination_seconds } else { 0 }.to_string()},
    ]);
    let mut template = json!({"metadata": {"labels": {"app": "j"}}, "spec": {
        "subdomain": "j", "restartPolicy": "OnFailure",
        "containers": [{"name": "trainer", "image": "pytorch/pytorch:", "command": ["python", "-c", TRAINER], "env": env}],
    }});
    // The first attempt is not measured, and with the loop it would wait for a cached NXDOMAIN.
    if arm == Arm::Operator || attempt == 0 {
        template["metadata"]["labels"][INJECT.0] = INJECT.1.into();
    } else {
        let script =
            format!("[ $HOSTNAME = j-0 ] || until nslookup {master}; do sleep {LOOP_PERIOD}; done");
        template["spec"]["initContainers"] =
            json!([{"name": "loop", "image": BUSYBOX, "command": ["sh", "-c", script]}]);
    }
    substitute_images(&mut template);
    json!({"metadata": {"name": "j"}, "spec": {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": template}})
}

/// Returns the trainer's first log line that starts with `prefix`, and its timestamp. Sleeps for
/// [`POLL_INTERVAL`] if there is none.
fn poll_log(namespace: &Namespace, pod: &Value, prefix: &str) -> Option<(Timestamp, String)> {
    let path = format!(
        "pods/{}/log?container=trainer&timestamps=true",
        get_name(pod)
    );
    let log = call_api_raw("GET", &namespace.build_path(&path), "").unwrap_or_default();
    let mut lines = log.lines().filter_map(|line| line.split_once(' '));
    let Some((time, line)) = lines.find(|(_, line)| line.starts_with(prefix)) else {
        std::thread::sleep(POLL_INTERVAL);
        return None;
    };
    Some((time.parse().ok()?, line.to_owned()))
}
