//! Real launchers train as one group. `injection` covers `python` and a static `torchrun`.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::manifests::build_idle_indexed_job;
use crate::namespace::{
    Namespace, as_array, as_str, build_restricted_pod, parse_yaml, read_example,
};
use crate::node::{
    Daemon, NODE_IP, build_command, get_repository_path, try_run_command, wait_until_some,
};
use crate::operator;

/// Joins by the variables that torchrun gives each process.
const PLAIN: &str = r#"
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: sum {total.item()}", flush=True)
dist.destroy_process_group()
"#;

const LIGHTNING: &str = r#"
import os, torch, lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
    def training_step(self, batch):
        total = self.trainer.strategy.reduce(torch.tensor(self.global_rank + 1), reduce_op="sum")
        print(f"rank {self.global_rank} of {self.trainer.world_size}: sum {total.item()}", flush=True)
        return self.layer(batch).sum()
trainer = lightning.Trainer(strategy="ddp", num_nodes=int(os.environ["PET_NNODES"]), max_steps=1, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))
"#;

const ACCELERATE: &str = r#"
import os, torch
from accelerate import Accelerator
accelerator = Accelerator()
total = accelerator.reduce(torch.tensor([accelerator.process_index + 1]), "sum")
print(f"rank {accelerator.process_index} of {accelerator.num_processes}: sum {total.item()}")
print(accelerator.mixed_precision, os.environ["OMP_NUM_THREADS"], os.environ.get("HF_HOME"), flush=True)
accelerator.end_training()
"#;

/// The example's Indexed Job with two pods, and `script` as /job/train.py.
fn build_job(namespace: &Namespace, name: &str, script: &str, command: &[&str]) -> Value {
    let files = json!({"metadata": {"name": name}, "data": {"train.py": script}});
    namespace.create("configmaps", &files);
    let mut job = parse_yaml(&read_example("indexed-job.yaml"));
    job["metadata"]["name"] = name.into();
    job["spec"]["completions"] = 2.into();
    job["spec"]["parallelism"] = 2.into();
    let pod = &mut job["spec"]["template"]["spec"];
    pod["volumes"] = json!([{"name": "job", "configMap": {"name": name}}]);
    let trainer = &mut pod["containers"][0];
    trainer["command"] = json!(command);
    trainer["args"] = json!([]);
    trainer["volumeMounts"] = json!([{"name": "job", "mountPath": "/job"}]);
    job
}

/// Returns the type of the job's first condition.
#[track_caller]
fn wait_for_job_condition(namespace: &Namespace, name: &str) -> String {
    wait_until_some("the job's end", || {
        let job = namespace.get(&format!("jobs/{name}"))?;
        let first = as_array(&job["status"]["conditions"]).first()?;
        Some(as_str(&first["type"]).to_owned())
    })
}

/// Waits for the job's end, checks that `processes` formed one group, and returns its pods' logs.
#[track_caller]
fn wait_for_one_group(namespace: &Namespace, name: &str, processes: u32) -> String {
    let ending = wait_for_job_condition(namespace, name);
    let pods = namespace.wait_for_pods(&format!("job-name={name}"), 2);
    let logs: String = pods
        .iter()
        .map(|pod| namespace.read_log(pod, "trainer"))
        .collect();
    assert_eq!(ending, "SuccessCriteriaMet", "{logs}");
    let sum: u32 = (1..=processes).sum();
    for rank in 0..processes {
        let line = format!("rank {rank} of {processes}: sum {sum}");
        assert_eq!(logs.matches(&line).count(), 1, "{line:?} in:\n{logs}");
    }
    logs
}

/// Left to itself, torchrun would start without the second pod after 30 s.
#[test]
fn elastic_torchrun_forms_one_group_though_a_pod_is_late() {
    let namespace = operator::create_namespace(&[]);
    let script = "if [ $RANK = 1 ]; then \
                    until busybox nc $MASTER_ADDR $MASTER_PORT </dev/null; do sleep 1; done; sleep 35; \
                  fi; \
                  exec torchrun --nnodes=1:2 --rdzv-backend=c10d /job/train.py";
    namespace.apply(&build_job(&namespace, "elastic", PLAIN, &["sh", "-c", script]).to_string());
    wait_for_one_group(&namespace, "elastic", 2);
}

#[test]
fn lightning_forms_one_group() {
    let namespace = operator::create_namespace(&[]);
    let job = build_job(
        &namespace,
        "lightning",
        LIGHTNING,
        &["python", "/job/train.py"],
    );
    namespace.apply(&job.to_string());
    wait_for_one_group(&namespace, "lightning", 2);
}

fn build_accelerate_job(namespace: &Namespace, command: &[&str]) -> Value {
    let mut job = build_job(namespace, "accelerate", ACCELERATE, command);
    job["spec"]["template"]["metadata"]["annotations"] =
        json!({"wait-for-master.io/framework": "accelerate"});
    job
}

#[test]
fn accelerate_launch_with_no_flags_forms_one_group() {
    let namespace = operator::create_namespace(&[]);
    let job = build_accelerate_job(&namespace, &["accelerate", "launch", "/job/train.py"]);
    namespace.apply(&job.to_string());
    wait_for_one_group(&namespace, "accelerate", 2);
}

#[test]
fn accelerate_launch_keeps_the_users_flags_config_and_home() {
    let namespace = operator::create_namespace(&[]);
    let script = "mkdir -p $HF_HOME/accelerate
        echo '{distributed_type: \"NO\", num_machines: 1, mixed_precision: bf16}' \\
          >$HF_HOME/accelerate/default_config.yaml
        accelerate launch --num_cpu_threads_per_process 3 /job/train.py";
    let mut job = build_accelerate_job(&namespace, &["sh", "-c", script]);
    job["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "HF_HOME", "value": "/tmp/own"}]);
    namespace.apply(&job.to_string());
    let logs = wait_for_one_group(&namespace, "accelerate", 2);
    assert_eq!(logs.matches("bf16 3 /tmp/own").count(), 2, "{logs}");
}

/// A config for one machine with two GPUs, of which only the devices are replaced by the CPU.
#[test]
fn accelerate_launch_runs_a_one_machine_config_in_every_pod() {
    let namespace = operator::create_namespace(&[]);
    let script = "echo '{distributed_type: MULTI_GPU, num_machines: 1, num_processes: 2}' >/tmp/c.yaml
        ACCELERATE_USE_CPU=true accelerate launch --config_file /tmp/c.yaml --gpu_ids all /job/train.py";
    namespace.apply(&build_accelerate_job(&namespace, &["sh", "-c", script]).to_string());
    wait_for_one_group(&namespace, "accelerate", 4);
}

#[test]
fn standalone_command_makes_accelerate_launch_form_one_group() {
    let script = "/run/standalone-accelerate.py";
    std::fs::write(script, ACCELERATE).unwrap();
    let start = |rank: u32| {
        let arguments = format!(
            "{NODE_IP}:29611 --probe=false --rank {rank} --world-size 2 --framework accelerate \
             -- /opt/torch/bin/accelerate launch {script}"
        );
        let mut waiter = build_command(&get_repository_path("target/images/wait-for-master"));
        waiter
            .args(arguments.split_whitespace())
            .env("GLOO_SOCKET_IFNAME", "lo");
        Daemon(waiter.stdout(Stdio::piped()).spawn().unwrap())
    };
    for (rank, mut waiter) in [(0, start(0)), (1, start(1))] {
        let status = wait_until_some("the trainer's end", || waiter.0.try_wait().unwrap());
        let printed = std::io::read_to_string(waiter.0.stdout.take().unwrap()).unwrap();
        assert!(
            status.success() && printed.contains(&format!("rank {rank} of 2: sum 3")),
            "{printed}"
        );
    }
}

#[test]
fn mpirun_runs_across_three_pods_from_the_barriers_hostfile() {
    let namespace = operator::create_namespace(&[]);
    let directory = tempfile::tempdir().unwrap();
    let key = format!("{}/key", directory.path().display());
    try_run_command(
        "/opt/mpi/bin/ssh-keygen",
        &["-q", "-t", "ed25519", "-N", "", "-f", &key],
        "",
    )
    .unwrap();
    namespace.kubectl(&format!(
        "create secret generic mpi-ssh --from-file={key} --from-file={key}.pub"
    ));
    namespace.apply_example("mpi.yaml");
    let launcher = namespace
        .wait_for_pods("batch.kubernetes.io/job-completion-index=0", 1)
        .remove(0);
    let ending = wait_for_job_condition(&namespace, "mpi");
    let log = namespace.read_log(&launcher, "trainer");
    assert_eq!(ending, "SuccessCriteriaMet", "{log}");
    for rank in 0..3 {
        assert!(
            log.contains(&format!("rank {rank} of 3: sum 6 on mpi-{rank}")),
            "{log}"
        );
    }
}

/// Each master tells whoever connects which job it belongs to.
fn build_host_network_job(name: &str, annotations: Value) -> Value {
    let script = format!(
        "if [ $RANK = 0 ]; then exec nc -ll -p $MASTER_PORT -e echo master of {name}; fi
         until nc $MASTER_ADDR $MASTER_PORT </dev/null; do sleep 0.2; done"
    );
    let mut spec = build_restricted_pod("", &script)["spec"].clone();
    spec["hostNetwork"] = true.into();
    spec["dnsPolicy"] = "ClusterFirstWithHostNet".into();
    let mut job = build_idle_indexed_job(name, 2);
    job["spec"]["template"]["spec"] = spec;
    job["spec"]["template"]["metadata"]["annotations"] = annotations;
    job
}

#[test]
fn jobs_on_the_hosts_network_never_share_a_port() {
    let namespace = operator::create_namespace(&[]);
    let pods = |job: &str| namespace.wait_for_pods(&format!("job-name={job}"), 2);
    let wait_for_own_master = |job: &str| {
        namespace.wait_for_log(&pods(job)[1], "trainer", &format!("master of {job}"));
    };
    // These two ports are equal once in 9,000 runs; then this waits for b in vain.
    for job in ["a", "b"] {
        namespace.create("jobs", &build_host_network_job(job, Value::Null));
        wait_for_own_master(job);
    }
    let port_of = |job: &str| {
        let master = namespace.get(&format!("pods/{}", pods(job)[0])).unwrap();
        master["spec"]["containers"][0]["ports"][0]["hostPort"].clone()
    };
    assert_ne!(port_of("a"), port_of("b"));

    let same_port = json!({"wait-for-master.io/port": port_of("a").to_string()});
    namespace.create("jobs", &build_host_network_job("c", same_port));
    let refusal = namespace.wait_for_event(&pods("c")[0], "FailedScheduling");
    assert!(refusal.contains("free ports"), "{refusal}");
    namespace.kubectl("delete job a b --cascade=foreground");
    wait_for_own_master("c");
    assert!(
        !namespace
            .read_log(&pods("c")[1], "trainer")
            .contains("master of a")
    );
}
