//! A job of three pods, parameterised by its trainer and by how its workers wait for the master.

use std::time::{Duration, SystemTime};

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::coredns::{CoreDns, generate_unique_name};
use crate::namespace::{BUSYBOX, Namespace, substitute_images};
use crate::node::{call_api_raw, wait_until, wait_until_some};
use crate::operator::INJECT;
use crate::waiter::LOOP_PERIOD;

/// Each trainer logs `start` at once, `up` when it is about to meet the others, and then `met`.
#[derive(Clone, Copy, PartialEq)]
pub enum Trainer {
    PyTorch,
    /// It starts at once, so that nothing hides what waiting costs.
    Light,
}

const PYTORCH: &str = "print('start', flush=True)
import torch, torch.distributed as dist
print('up', flush=True)
dist.init_process_group('gloo')
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
assert total.item() == 6
print('met', flush=True)
dist.destroy_process_group()";

const LIGHT: &str = r#"echo start
echo up
if [ $RANK = 0 ]; then
  nc -ll -p $MASTER_PORT -e sh -c 'read rank; echo $rank >>/dev/shm/came; echo hello' &
  until [ "$(cat /dev/shm/came 2>/dev/null | wc -l)" = 2 ]; do sleep 0.05; done
else
  until echo $RANK | nc $MASTER_ADDR $MASTER_PORT 2>/dev/null | grep -q hello; do sleep 0.05; done
fi
echo met
sleep 0.2"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitMode {
    Nothing,
    Loop,
    Operator,
    WithoutPrepull,
    Wrapped,
}

/// Seconds until the last pod's trainer had logged each of its lines.
#[derive(Clone, Copy)]
pub struct Timeline {
    pub started: f64,
    pub imported: f64,
    pub connected: f64,
}

pub struct ThreePodJob<'a> {
    namespace: &'a Namespace,
    /// The name of the job and of its Service. It is new for each trial, so DNS has cached nothing.
    name: String,
    dns: &'a CoreDns,
    trainer: Trainer,
    wait: WaitMode,
    /// The node of each rank, or `None` to let the scheduler choose.
    pub node_names: Option<[&'static str; 3]>,
}

pub fn get_unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

impl<'a> ThreePodJob<'a> {
    pub fn new(
        namespace: &'a Namespace,
        dns: &'a CoreDns,
        trainer: Trainer,
        wait: WaitMode,
    ) -> Self {
        let name = generate_unique_name();
        let spec = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"app": name}});
        namespace.create(
            "services",
            &json!({"metadata": {"name": name}, "spec": spec}),
        );
        Self {
            namespace,
            name,
            dns,
            trainer,
            wait,
            node_names: None,
        }
    }

    fn get_master_address(&self) -> String {
        format!(
            "{0}-0.{0}.{1}.svc.cluster.local",
            self.name, self.namespace.name
        )
    }

    fn get_pod_name(&self, rank: u32) -> String {
        format!("{}-{rank}", self.name)
    }

    fn build_pod(&self, rank: u32) -> Value {
        let name = self.get_pod_name(rank);
        let own = format!("{}.svc.cluster.local", self.namespace.name);
        let master = self.get_master_address();
        let env = [
            ("MASTER_ADDR", &*master),
            ("MASTER_PORT", "29500"),
            ("RANK", &rank.to_string()),
            ("WORLD_SIZE", "3"),
        ]
        .map(|(name, value)| json!({"name": name, "value": value}));
        let (image, command) = match self.trainer {
            Trainer::PyTorch => ("pytorch/pytorch:", ["python", "-c", PYTORCH]),
            Trainer::Light => (BUSYBOX, ["sh", "-c", LIGHT]),
        };
        let searches = [&own, "svc.cluster.local", "cluster.local"];
        // The JobSet label makes admission add everything that a job's pods get, such as the master
        // status volume.
        let labels = json!({"app": self.name, "jobset.sigs.k8s.io/jobset-name": self.name});
        let mut pod = json!({"metadata": {"name": name, "labels": labels}, "spec": {
            "hostname": name, "subdomain": self.name, "restartPolicy": "Never", "dnsPolicy": "None",
            "dnsConfig": {"nameservers": [self.dns.ip], "searches": searches, "options": [{"name": "ndots", "value": "5"}]},
            "containers": [{"name": "trainer", "image": image, "command": command, "env": env}],
        }});
        if let Some(node_names) = self.node_names {
            pod["spec"]["nodeSelector"] =
                json!({"kubernetes.io/hostname": node_names[rank as usize]});
        }
        let mut inject = |annotations: Value| {
            pod["metadata"]["labels"][INJECT.0] = INJECT.1.into();
            pod["metadata"]["annotations"] = annotations;
        };
        match self.wait {
            WaitMode::Operator => inject(json!({})),
            WaitMode::WithoutPrepull => inject(json!({"wait-for-master.io/prepull": "false"})),
            WaitMode::Wrapped => inject(json!({"wait-for-master.io/wrap": "true"})),
            WaitMode::Loop if rank > 0 => {
                let script = format!("until nslookup {master}; do sleep {LOOP_PERIOD}; done");
                pod["spec"]["initContainers"] =
                    json!([{"name": "loop", "image": BUSYBOX, "command": ["sh", "-c", script]}]);
            }
            WaitMode::Loop | WaitMode::Nothing => {}
        }
        substitute_images(&mut pod);
        pod
    }

    pub fn start_master(&self) {
        self.namespace.create("pods", &self.build_pod(0));
    }

    pub fn wait_for_master(&self) {
        let name = self.get_pod_name(0);
        self.namespace.wait_for_phase(&name, "Running");
        self.namespace.wait_for_log(&name, "trainer", "up\n");
    }

    pub fn start_workers(&self, image: Option<&str>) {
        for mut pod in [self.build_pod(1), self.build_pod(2)] {
            if let Some(image) = image {
                pod["spec"]["containers"][0]["image"] = image.into();
            }
            self.namespace.create("pods", &pod);
        }
    }

    /// When the pod's container logged this text, by the runtime's clock, which is ours.
    fn wait_for_log_time(&self, rank: u32, container: &str, expected: &str) -> f64 {
        let log = self.namespace.build_path(&format!(
            "pods/{}/log?container={container}&timestamps=true",
            self.get_pod_name(rank)
        ));
        let at: Timestamp = wait_until_some(expected, || {
            let log = call_api_raw("GET", &log, "").unwrap_or_default();
            let line = log.lines().find(|line| line.contains(expected));
            if line.is_none() {
                // Each poll takes CPU time from the pods.
                std::thread::sleep(Duration::from_millis(400));
            }
            line?.split_once(' ')?.0.parse().ok()
        });
        at.as_microsecond() as f64 / 1e6
    }

    /// Waits for the pods to end, and deletes them.
    pub fn collect_timeline(&self, since: f64) -> Timeline {
        let [met, up, started] = ["Z met", "Z up", "Z start"].map(|line| {
            let times = (0..3).map(|rank| self.wait_for_log_time(rank, "trainer", line));
            times.fold(0.0, f64::max) - since
        });
        wait_until("the pods to end", || {
            let pods = self.namespace.list("pods");
            pods.iter().all(|pod| pod["status"]["phase"] == "Succeeded")
        });
        self.namespace.delete("pods");
        Timeline {
            started,
            imported: up,
            connected: met,
        }
    }
}
