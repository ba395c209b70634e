//! Workloads whose trainers append heartbeats to a file on the host, which all nodes share. Unlike a
//! pod's log, that file can be read while the pod's node is unreachable.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::namespace::{Namespace, as_str, substitute_images};
use crate::node::{call_api_raw, get_cluster_directory};
use crate::node_faults::{bind_pods, poll_until};
use crate::workloads::{build_template, get_name};

/// Like a trainer in a hung collective, it does not notice that a peer is gone.
const SHELL_TRAINER: &str = "read started _ </proc/uptime
    while :; do
      read now _ </proc/uptime
      echo $now $started $RANK ${RENDEZVOUS_ATTEMPT:-0} 0 $NODE_NAME >>/shared/heartbeats
      sleep 1
    done";

const PYTORCH_TRAINER: &str = r#"
import os, time
read_uptime = lambda: open("/proc/uptime").read().split()[0]
started = read_uptime()
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, path = dist.get_rank(), "/shared/checkpoint"
step = torch.load(path) if rank == 0 and os.path.exists(path) else torch.tensor(0)
dist.broadcast(step, 0)
while True:
    total = torch.tensor(1)
    dist.all_reduce(total)
    assert total == dist.get_world_size() > 1
    step += 1
    if rank == 0:
        torch.save(step, path + ".new")
        os.replace(path + ".new", path)
    attempt, node = os.environ.get("RENDEZVOUS_ATTEMPT", 0), os.environ["NODE_NAME"]
    with open("/shared/heartbeats", "a") as file:
        file.write(f"{read_uptime()} {started} {rank} {attempt} {step} {node}\n")
    time.sleep(1)
"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkloadKind {
    Job,
    JobWithFailurePolicy,
    /// A ResourceQuota has room for its pods and no more.
    JobWithFullQuota,
    StatefulSet,
    RendezvousJob,
}

/// Times are the host's uptime, in seconds.
#[derive(Clone, Debug)]
pub struct Heartbeat {
    pub time: f64,
    pub process_start_time: f64,
    pub rank: usize,
    pub attempt: u32,
    pub step: u32,
    pub node_name: String,
}

pub struct TrainingJob<'a> {
    namespace: &'a Namespace,
    name: String,
    shared_directory: PathBuf,
    pub template: Value,
    /// The first pod of each rank, once the job has been created.
    pub pods: Vec<Value>,
}

impl<'a> TrainingJob<'a> {
    /// `settings` are our annotations, as in `max-restarts: 3`.
    pub fn new(namespace: &'a Namespace, name: &str, settings: &str) -> Self {
        let shared_directory =
            get_cluster_directory().join(format!("jobs/{}/{name}", namespace.name));
        std::fs::create_dir_all(&shared_directory).unwrap();
        let mut template = build_template(SHELL_TRAINER, settings);
        template["metadata"]["labels"]["app"] = name.into();
        let spec = &mut template["spec"];
        spec["subdomain"] = name.into();
        spec["volumes"] = json!([{"name": "shared", "hostPath": {"path": shared_directory}}]);
        let trainer = &mut spec["containers"][0];
        trainer["securityContext"] = json!({});
        trainer["volumeMounts"] = json!([{"name": "shared", "mountPath": "/shared"}]);
        let node_name = json!({"fieldRef": {"fieldPath": "spec.nodeName"}});
        trainer["env"] = json!([{"name": "NODE_NAME", "valueFrom": node_name}]);
        Self {
            namespace,
            name: name.to_owned(),
            shared_directory,
            template,
            pods: Vec::new(),
        }
    }

    pub fn get_trainer_mut(&mut self) -> &mut Value {
        &mut self.template["spec"]["containers"][0]
    }

    /// `launcher` precedes `python` in the command.
    pub fn use_pytorch(&mut self, launcher: &[&str]) {
        let trainer = self.get_trainer_mut();
        trainer["image"] = "pytorch/pytorch:any".into();
        trainer["command"] = json!([launcher, &["python", "-c", PYTORCH_TRAINER]].concat());
        substitute_images(&mut self.template);
    }

    /// Replaces the default of 300 s from NotReady to eviction.
    pub fn set_toleration_seconds(&mut self, seconds: u32) {
        let tolerations = ["unreachable", "not-ready"].map(|taint| {
            let key = format!("node.kubernetes.io/{taint}");
            json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds})
        });
        self.template["spec"]["tolerations"] = json!(tolerations);
    }

    /// Creates the workload with one rank on each of `node_names`. The nodes must be cordoned.
    pub fn create(&mut self, kind: WorkloadKind, node_names: &[&str]) {
        let (metadata, size) = (json!({"name": self.name}), node_names.len());
        let selector = json!({"app": self.name});
        let create = |resource: &str, spec: Value| {
            let object = json!({"metadata": metadata, "spec": spec});
            self.namespace.create(resource, &object);
        };
        if kind != WorkloadKind::RendezvousJob {
            let service = json!({"clusterIP": "None", "selector": selector, "publishNotReadyAddresses": true});
            create("services", service);
        }
        let mut template = self.template.clone();
        if kind == WorkloadKind::JobWithFullQuota {
            // A quota on this resource counts only the pods that request it.
            template["spec"]["containers"][0]["resources"] =
                json!({"requests": {"ephemeral-storage": "1Mi"}});
            let limit = json!({"requests.ephemeral-storage": format!("{size}Mi")});
            create("resourcequotas", json!({"hard": limit}));
            let quota = format!("resourcequotas/{}", self.name);
            self.namespace.wait_for_value(&quota, "/status/hard", limit);
        }
        match kind {
            WorkloadKind::StatefulSet => {
                template["spec"]["restartPolicy"] = "Always".into();
                let spec = json!({
                    "replicas": size, "serviceName": self.name, "podManagementPolicy": "Parallel",
                    "selector": {"matchLabels": selector}, "template": template,
                });
                create("statefulsets", spec);
            }
            WorkloadKind::RendezvousJob => {
                let roles = [json!({"name": "rank", "replicas": size, "template": template})];
                let job = json!({
                    "apiVersion": "wait-for-master.io/v1alpha1", "kind": "RendezvousJob",
                    "metadata": metadata, "spec": {"roles": roles},
                });
                self.namespace.create("rendezvousjobs", &job);
            }
            _ => {
                let mut spec = json!({
                    "completionMode": "Indexed", "completions": size, "parallelism": size,
                    "backoffLimit": 4, "template": template,
                });
                if kind == WorkloadKind::JobWithFailurePolicy {
                    let rule = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]});
                    spec["podFailurePolicy"] = json!({"rules": [rule]});
                }
                create("jobs", spec);
            }
        }
        self.pods = bind_pods(self.namespace, &self.name, node_names);
    }

    pub fn read_heartbeats(&self) -> Vec<Heartbeat> {
        let parse_line = |line: &str| {
            let mut fields = line.split(' ');
            Some(Heartbeat {
                time: fields.next()?.parse().ok()?,
                process_start_time: fields.next()?.parse().ok()?,
                rank: fields.next()?.parse().ok()?,
                attempt: fields.next()?.parse().ok()?,
                step: fields.next()?.parse().ok()?,
                node_name: fields.next()?.to_owned(),
            })
        };
        let text = std::fs::read_to_string(self.shared_directory.join("heartbeats"));
        let text = text.unwrap_or_default();
        text.lines().filter_map(parse_line).collect()
    }

    /// Each rank's first heartbeat from a trainer that started after `time`, if all have one.
    pub fn find_first_heartbeats(&self, time: f64) -> Option<Vec<Heartbeat>> {
        let mut heartbeats = self.read_heartbeats();
        heartbeats.retain(|heartbeat| heartbeat.process_start_time > time);
        let find_first = |rank| {
            heartbeats
                .iter()
                .find(|heartbeat| heartbeat.rank == rank)
                .cloned()
        };
        (0..self.pods.len()).map(find_first).collect()
    }

    #[track_caller]
    pub fn wait_for_trainers(&self, started_after: f64) -> Vec<Heartbeat> {
        let description = format!("every trainer of {} to start", self.name);
        poll_until(&description, || self.find_first_heartbeats(started_after))
    }

    /// Prints when each pod was created and its trainer's log, to show where a recovery spent time.
    pub fn print_logs(&self) {
        let selector = format!(
            "pods?labelSelector=app={}&fieldSelector=spec.nodeName!=node2",
            self.name
        );
        let mut output = String::new();
        for pod in self.namespace.list(&selector) {
            let created = as_str(&pod["metadata"]["creationTimestamp"]);
            output += &format!(
                "{}/{} was created at {created}\n",
                self.namespace.name,
                get_name(&pod)
            );
            for container in ["wait-for-master", "trainer"] {
                let log = format!(
                    "pods/{}/log?container={container}&timestamps=true&tailLines=20",
                    get_name(&pod)
                );
                output +=
                    &call_api_raw("GET", &self.namespace.build_path(&log), "").unwrap_or_default();
            }
        }
        print!("{output}");
    }

    /// The first pod of `rank`, unless it has been removed from the API server.
    pub fn get_first_pod(&self, rank: usize) -> Option<Value> {
        let metadata = &self.pods[rank]["metadata"];
        let pod = self
            .namespace
            .get(&format!("pods/{}", metadata["name"].as_str()?));
        pod.filter(|pod| pod["metadata"]["uid"] == metadata["uid"])
    }
}

pub fn get_latest_time(heartbeats: &[Heartbeat]) -> f64 {
    let times = heartbeats.iter().map(|heartbeat| heartbeat.time);
    times.fold(0.0, f64::max)
}
