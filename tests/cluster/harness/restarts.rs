//! Restarts a job of two pods as each system does, while DNS caches the first master's address.

use std::time::Duration;

use serde_json::{Value, json};

use crate::coredns::build_waiter;
use crate::namespace::{Namespace, WAITER_IMAGE, as_str, build_restricted_pod};
use crate::node::{NODE_IP, call_api, try_run_command, wait_until, wait_until_some};
use crate::operator::{self, INJECT};
use crate::workloads::get_pod_ip;

/// Many restarts run at once, and each poll costs the API server a TLS handshake.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The StatefulSet, the Job and the Rendezvous are real. The others' pods are made here, with the
/// labels and owners that their controllers give.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkloadSystem {
    /// The old master is still terminating.
    JobSet,
    IndexedJob,
    /// It is replaced under the same name.
    StatefulSet,
    LeaderWorkerSet,
    Kubeflow,
    /// It is gone, and admission never saw it.
    Rendezvous,
}

pub const SYSTEMS: [WorkloadSystem; 6] = [
    WorkloadSystem::JobSet,
    WorkloadSystem::IndexedJob,
    WorkloadSystem::StatefulSet,
    WorkloadSystem::LeaderWorkerSet,
    WorkloadSystem::Kubeflow,
    WorkloadSystem::Rendezvous,
];

#[derive(Clone, Copy, Default)]
pub struct RestartOptions<'a> {
    /// Adds a worker to the second attempt that runs the waiter without injection, and so uses only
    /// DNS.
    pub has_peer: bool,
    /// The address of a second replica of CoreDNS, whose cache must be filled too.
    pub second_dns: Option<&'a str>,
}

#[derive(Debug)]
pub struct RestartOutcome {
    pub new_master: String,
    /// The address to which the worker's trainer first resolved the master's name.
    pub worker_lookup: String,
    /// `None` for a Rendezvous, whose master is not injected.
    pub master_lookup: Option<String>,
    pub peer_lookup: Option<String>,
    /// The log of the worker's waiter, and then that of the master's.
    pub waiter_log: String,
}

struct Job {
    system: WorkloadSystem,
    namespace: Namespace,
    /// The master's address as the trainers use it. `full_name` is the FQDN.
    name: String,
    full_name: String,
}

pub fn run_restart(system: WorkloadSystem, plan: RestartOptions<'_>) -> RestartOutcome {
    let job = Job::prepare(system);
    job.start(0);
    let old = job.wait_for_pod(true, &[]);
    let mut earlier = vec![old.clone()];
    if matches!(
        system,
        WorkloadSystem::IndexedJob | WorkloadSystem::StatefulSet
    ) {
        earlier.push(job.wait_for_pod(false, &[]));
    }
    for nameserver in plan.second_dns.into_iter().chain([NODE_IP]) {
        job.fill_dns_cache(nameserver, get_pod_ip(&old));
    }

    job.delete_pods();
    job.start(1);
    let peer = plan.has_peer.then(|| job.start_peer());
    let (master, worker) = (
        job.wait_for_pod(true, &earlier),
        job.wait_for_pod(false, &earlier),
    );
    let worker_found = job.read_resolved_address(&worker);
    RestartOutcome {
        new_master: as_str(&master["status"]["podIP"]).to_owned(),
        master_lookup: (system != WorkloadSystem::Rendezvous)
            .then(|| job.read_resolved_address(&master)),
        worker_lookup: worker_found,
        peer_lookup: peer.map(|pod| job.read_resolved_address(&pod)),
        waiter_log: [&worker, &master]
            .map(|pod| {
                job.namespace
                    .read_log(as_str(&pod["metadata"]["name"]), "wait-for-master")
            })
            .concat(),
    }
}

impl Job {
    fn prepare(system: WorkloadSystem) -> Self {
        let namespace = operator::create_namespace(&[INJECT]);
        let domain = format!("{}.svc.cluster.local", namespace.name);
        let (name, full_name) = match system {
            WorkloadSystem::JobSet => ("j-0.j".to_owned(), format!("j-0.j.{domain}")),
            WorkloadSystem::Kubeflow => ("j-0".to_owned(), format!("j-0.{domain}")),
            WorkloadSystem::Rendezvous => {
                let made = namespace.add_rendezvous(
                    "r",
                    "targetFilter: {selector: {matchLabels: {index: '1'}}}, \
                     master: {selector: {matchLabels: {index: '0'}}}",
                );
                let address = as_str(&made["status"]["masterAddress"]);
                (address.to_owned(), address.to_owned())
            }
            _ => (format!("j-0.j.{domain}"), format!("j-0.j.{domain}")),
        };
        let (service, selector) = match system {
            WorkloadSystem::Kubeflow => ("j-0", json!({"index": "0"})),
            _ => ("j", json!({"app": "j"})),
        };
        let spec = json!({
            "clusterIP": "None",
            "selector": selector,
            "publishNotReadyAddresses": system != WorkloadSystem::Kubeflow,
        });
        namespace.create(
            "services",
            &json!({"metadata": {"name": service}, "spec": spec}),
        );
        Self {
            system,
            namespace,
            name,
            full_name,
        }
    }

    /// The trainer logs the result of its first lookup. A master then listens until SIGTERM, and
    /// keeps running afterwards.
    fn build_trainer(&self, name: &str) -> Value {
        let script = format!(
            "timeout 2 wget -O /dev/null http://{0}:1 2>&1 | head -n 1
             if [ $HOSTNAME = j-0 ]; then nc -ll -p 29500 -e echo met $(hostname -i) & trap 'kill $!' TERM; wait
             else until nc -w 1 {0} 29500 </dev/null; do sleep 0.1; done 2>/dev/null; fi
             exec sleep 600",
            self.name
        );
        build_restricted_pod(name, &script)
    }

    fn build_template(&self) -> Value {
        let mut spec = self.build_trainer("")["spec"].take();
        spec["subdomain"] = "j".into();
        if matches!(
            self.system,
            WorkloadSystem::JobSet | WorkloadSystem::IndexedJob
        ) {
            spec["terminationGracePeriodSeconds"] = 10.into();
        }
        let mut labels = json!({"app": "j"});
        if self.system != WorkloadSystem::Rendezvous {
            labels[INJECT.0] = INJECT.1.into();
        }
        json!({"metadata": {"labels": labels}, "spec": spec})
    }

    fn start(&self, attempt: u32) {
        let mut template = self.build_template();
        let (resource, spec) = match self.system {
            WorkloadSystem::IndexedJob => (
                "jobs",
                json!({"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": template}),
            ),
            WorkloadSystem::StatefulSet if attempt > 0 => return,
            WorkloadSystem::StatefulSet => {
                template["spec"]["restartPolicy"] = "Always".into();
                let selector = json!({"matchLabels": {"app": "j"}});
                (
                    "statefulsets",
                    json!({"replicas": 2, "serviceName": "j", "podManagementPolicy": "Parallel", "selector": selector, "template": template}),
                )
            }
            // The first attempt needs no worker. The second's comes before its master.
            _ => {
                for index in (0..=attempt).rev() {
                    self.namespace
                        .create("pods", &self.build_pod(index, attempt));
                }
                return;
            }
        };
        self.namespace
            .create(resource, &json!({"metadata": {"name": "j"}, "spec": spec}));
    }

    fn build_pod(&self, index: u32, attempt: u32) -> Value {
        let (mut pod, host) = (self.build_template(), format!("j-{index}"));
        // A master that looked up its name before it was published would cause a cached NXDOMAIN.
        if index == 0 && (attempt == 0 || self.system == WorkloadSystem::Rendezvous) {
            let script = &mut pod["spec"]["containers"][0]["command"][2];
            *script = as_str(script).split_once('\n').unwrap().1.into();
        }
        if index == 0 {
            pod["spec"]["initContainers"].take();
        }
        let labels = match self.system {
            WorkloadSystem::JobSet => json!({
                "jobset.sigs.k8s.io/jobset-name": "j",
                "jobset.sigs.k8s.io/coordinator": self.name,
                "jobset.sigs.k8s.io/restart-attempt": attempt.to_string(),
            }),
            WorkloadSystem::LeaderWorkerSet => json!({
                "leaderworkerset.sigs.k8s.io/name": "j",
                "leaderworkerset.sigs.k8s.io/leader-name": "j-0",
                "leaderworkerset.sigs.k8s.io/worker-index": index.to_string(),
            }),
            WorkloadSystem::Kubeflow => json!({"training.kubeflow.org/job-name": "j"}),
            _ => json!({}),
        };
        json_patch::merge(&mut pod["metadata"]["labels"], &labels);
        pod["metadata"]["labels"]["index"] = index.to_string().into();
        pod["metadata"]["name"] = match self.system {
            WorkloadSystem::JobSet => format!("{host}-{attempt}").into(),
            _ => host.as_str().into(),
        };
        pod["spec"]["hostname"] = host.into();
        if self.system == WorkloadSystem::Kubeflow {
            // No such kind is installed, so the garbage collector leaves these pods alone.
            let uid = format!("{}-{attempt}", self.namespace.name);
            pod["metadata"]["ownerReferences"] = json!([
                {"apiVersion": "kubeflow.org/v1", "kind": "PaddleJob", "name": "j", "uid": uid, "controller": true},
            ]);
            pod["spec"]["containers"][0]["env"] = json!([
                {"name": "MASTER_ADDR", "value": self.name},
                {"name": "RANK", "value": index.to_string()},
            ]);
        }
        pod
    }

    fn delete_pods(&self) {
        if self.system == WorkloadSystem::IndexedJob {
            return self.namespace.delete("jobs/j");
        }
        let path = self.namespace.build_path("pods?labelSelector=app=j");
        let grace = if self.system == WorkloadSystem::JobSet {
            10
        } else {
            0
        };
        call_api("DELETE", &path, &json!({"gracePeriodSeconds": grace})).unwrap();
    }

    fn start_peer(&self) -> Value {
        let mut pod = self.build_trainer("peer");
        pod["metadata"]["labels"] = json!({INJECT.0: "false"});
        pod["spec"]["initContainers"] =
            json!([{"name": "wait", "image": WAITER_IMAGE, "args": [self.name]}]);
        self.namespace.create("pods", &pod)
    }

    /// The master or the worker, once it has an address, that is none of `earlier`.
    fn wait_for_pod(&self, is_master: bool, earlier: &[Value]) -> Value {
        let is_match = |pod: &Value| {
            (pod["spec"]["hostname"] == "j-0") == is_master
                && pod["status"]["podIP"].is_string()
                && earlier
                    .iter()
                    .all(|old| old["metadata"]["uid"] != pod["metadata"]["uid"])
        };
        wait_until_some("a pod", || {
            std::thread::sleep(POLL_INTERVAL);
            self.namespace
                .list("pods?labelSelector=app=j")
                .into_iter()
                .find(is_match)
        })
    }

    fn read_resolved_address(&self, pod: &Value) -> String {
        let name = as_str(&pod["metadata"]["name"]);
        wait_until_some(
            &format!("the trainer of {name} in {:?}", self.system),
            || {
                std::thread::sleep(POLL_INTERVAL);
                let log = self.namespace.read_log(name, "trainer");
                let first = log.lines().next()?.trim_end_matches(":1)");
                Some(first.rsplit('(').next()?.to_owned())
            },
        )
    }

    /// Makes `nameserver` cache the master's address, without caching NXDOMAIN first.
    fn fill_dns_cache(&self, nameserver: &str, ip: &str) {
        build_waiter(nameserver, &format!("{} --quiet", self.full_name))
            .status()
            .unwrap();
        wait_until("the master's address", || {
            let reply = try_run_command(
                "busybox",
                &["nslookup", "-type=a", &self.full_name, nameserver],
                "",
            );
            reply.is_ok_and(|reply| reply.contains(ip))
        });
    }
}
