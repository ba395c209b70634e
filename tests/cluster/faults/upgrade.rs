//! A `helm upgrade` from the latest release disturbs no pod, and every job finishes.

use serde_json::{Value, json};

use crate::jobs::{JOB, WAIT_FOR_DONE_FILE, build_rendezvous_job, finish_pods};
use crate::lock_cluster;
use crate::manifests::{
    ON_CONFIG_MAP, WORKERS, add_config_map, build_idle_indexed_job, build_worker, is_gated,
};
use crate::namespace::{Namespace, RESTRICTED, WAITER_IMAGE, as_array, as_str};
use crate::node::{get_repository_path, run_command, wait_until};
use crate::operator::{self, INJECT, OPERATOR_NAMESPACE};
use crate::released::compatibility::assert_json_subset;
use crate::versions::Version;
use crate::workloads::{build_indexed_job, build_template, get_name};

/// Ends once the master and its one worker have met.
const CONNECT_SCRIPT: &str = "if [ $RANK = 0 ]; then nc -l -p $MASTER_PORT; \
                    else until echo | nc $MASTER_ADDR $MASTER_PORT; do sleep 0.2; done; fi";
const RING: &str = "job-name=ring";
const ALL_REDUCE: &str = "job-name=all-reduce";

/// Each pod's uid, and how often its containers have restarted.
fn list_restart_counts(namespace: &Namespace) -> Value {
    let summarize_pod = |pod: &Value| {
        let restarts: u64 = ["initContainerStatuses", "containerStatuses"]
            .iter()
            .flat_map(|list| as_array(&pod["status"][list]))
            .filter_map(|status| status["restartCount"].as_u64())
            .sum();
        let metadata = &pod["metadata"];
        json!({"name": metadata["name"], "uid": metadata["uid"], "restarts": restarts})
    };
    namespace.list("pods").iter().map(summarize_pod).collect()
}

fn build_worker_with_setting(name: &str, setting: &str) -> Value {
    let mut pod = build_worker(name, "master");
    pod["metadata"]["annotations"][format!("wait-for-master.io/{setting}")] = "true".into();
    pod
}

/// One pod is gated, one waits in its init container, and one in front of its command.
fn start_waiting_pods(namespace: &Namespace) {
    namespace.add_rendezvous("r", &format!("{WORKERS}, {ON_CONFIG_MAP}"));
    let mut gated = build_worker("gated", "master");
    gated["metadata"]["labels"]["role"] = "worker".into();
    assert!(is_gated(&namespace.create("pods", &gated)));
    namespace.create("pods", &build_worker("waiting", "master"));
    namespace.create("pods", &build_worker_with_setting("wrapped", "wrap"));
    namespace.wait_for_log("waiting", "wait-for-master", "no-such-name");
    namespace.wait_for_log("wrapped", "trainer", "no-such-name");
}

fn finish_waiting_pods(namespace: &Namespace) {
    assert!(is_gated(&namespace.get("pods/gated").unwrap()));
    for pod in ["waiting", "wrapped"] {
        assert!(!namespace.read_log(pod, "trainer").contains("MASTER_ADDR="));
    }
    let master_ip = namespace.start_master("master");
    add_config_map(namespace, "data");
    for pod in ["gated", "waiting", "wrapped"] {
        namespace.wait_for_phase(pod, "Succeeded");
        let env_file = namespace.read_log(pod, "trainer");
        assert!(env_file.contains(&format!("MASTER_IP='{master_ip}'")));
    }
}

fn bind_pod(namespace: &Namespace, pod: &str) {
    let binding = json!({"metadata": {"name": pod}, "target": {"name": "node"}});
    namespace.create(&format!("pods/{pod}/binding"), &binding);
}

/// Two of three ranks come, as the last one has no node.
fn start_barrier(namespace: &Namespace) {
    let mut ring = build_idle_indexed_job("ring", 3);
    let template = &mut ring["spec"]["template"];
    template["metadata"]["annotations"] = json!({"wait-for-master.io/barrier": "true"});
    template["spec"]["containers"][0]["command"] = json!(["cat", "/run/rendezvous/hostfile"]);
    namespace.create("jobs", &ring);
    let pods = namespace.wait_for_pods(RING, 3);
    pods[..2].iter().for_each(|pod| bind_pod(namespace, pod));
    for pod in &pods[..2] {
        namespace.wait_for_log(pod, "wait-for-master", "missing 1 of 3: 2");
    }
}

/// Has the new operator admit the missing rank, as when a quota held it back until now.
fn replace_last_rank(namespace: &Namespace) {
    let old = namespace.wait_for_pods(RING, 3).remove(2);
    namespace.delete(&format!("pods/{old}"));
    wait_until("the new rank", || {
        namespace.wait_for_pods(RING, 3)[2] != old
    });
}

fn finish_barrier(namespace: &Namespace) {
    let pods = namespace.wait_for_pods(RING, 3);
    bind_pod(namespace, &pods[2]);
    let line = |pod: &String| {
        let pod = namespace.wait_for_phase(pod, "Succeeded");
        format!("{} slots=1\n", as_str(&pod["status"]["podIP"]))
    };
    let hostfile: String = pods.iter().map(line).collect();
    for pod in &pods {
        assert_eq!(namespace.read_log(pod, "trainer"), hostfile);
    }
}

/// The pods connect only after /dev/shm/done exists, so this attempt's master name must resolve
/// until then.
fn start_second_attempt(namespace: &Namespace) {
    let meet = format!("{WAIT_FOR_DONE_FILE}; {CONNECT_SCRIPT}");
    let fail_once = format!("[ $RENDEZVOUS_ATTEMPT != 0 ] || exit 1; {meet}");
    let roles = [
        ("master", 1, &*fail_once),
        ("trainer", 1, &meet),
        ("logger", 1, WAIT_FOR_DONE_FILE),
    ];
    namespace.create("rendezvousjobs", &build_rendezvous_job("", &roles));
    wait_until("the second attempt to run", || {
        let status = namespace.get(JOB).unwrap()["status"].take();
        status["restarts"] == 1 && status["phase"] == "Running"
    });
}

fn finish_second_attempt(namespace: &Namespace) {
    assert_eq!(namespace.get(JOB).unwrap()["status"]["phase"], "Running");
    finish_pods(namespace);
    let ended = namespace.wait_for_value(JOB, "/status/phase", "Succeeded");
    assert_json_subset(&json!({"attempt": 1, "restarts": 1}), &ended["status"]);
}

fn has_hosts_mount(pod: &Value) -> bool {
    let mounts = as_array(&pod["spec"]["containers"][0]["volumeMounts"]);
    mounts
        .iter()
        .any(|mount| mount["mountPath"] == "/etc/hosts")
}

/// The Job's subdomain has no Service, so the release resolves the master through its `/etc/hosts` mount.
/// The worker waits, because the master has no node.
fn start_job_with_hosts_mount(namespace: &Namespace) {
    let mut job = build_idle_indexed_job("ring", 2);
    let spec = &mut job["spec"]["template"]["spec"];
    spec["subdomain"] = "absent".into();
    spec["containers"][0]["command"] = json!(["sh", "-c", CONNECT_SCRIPT]);
    namespace.create("jobs", &job);
    let worker = &namespace.wait_for_pods(RING, 2)[1];
    assert!(has_hosts_mount(
        &namespace.get(&format!("pods/{worker}")).unwrap()
    ));
    bind_pod(namespace, worker);
    namespace.wait_for_log(worker, "wait-for-master", "not ready");
}

fn finish_job_with_hosts_mount(namespace: &Namespace) {
    bind_pod(namespace, &namespace.wait_for_pods(RING, 2)[0]);
    namespace.wait_for_value("jobs/ring", "/status/succeeded", 2);
}

/// Waits until both ranks' trainers have connected to each other in `attempt`.
#[track_caller]
fn wait_for_attempt(namespace: &Namespace, pods: [&Value; 2], attempt: u32) {
    for pod in pods {
        namespace.wait_for_log(
            get_name(pod),
            "trainer",
            &format!("met in attempt {attempt}"),
        );
    }
}

/// Starts a Job and a StatefulSet of two ranks each, which restart in place.
fn start_restarting_groups(groups: &[Namespace; 2]) {
    let script =
        format!("{CONNECT_SCRIPT}; echo met in attempt $RENDEZVOUS_ATTEMPT; exec sleep 3600");
    let template = build_template(&script, "max-restarts: 5");
    groups[0].create("jobs", &build_indexed_job(2, template.clone()));
    groups[1].add_stateful_set(2, template);
    for namespace in groups {
        let [master, worker] = [0, 1].map(|index| namespace.wait_for_pod_index(index, &[]));
        assert!(has_hosts_mount(&worker));
        wait_for_attempt(namespace, [&master, &worker], 0);
    }
}

/// Replaces the pod with `first_index` and then the other, so that the group has both versions in between.
fn replace_each_rank(namespace: &Namespace, first_index: u32) {
    let released_pod = namespace.wait_for_pod_index(1 - first_index, &[]);
    let current_pod = namespace.replace_pod(first_index);
    assert_eq!(
        current_pod["spec"]["initContainers"][0]["image"],
        WAITER_IMAGE
    );
    wait_for_attempt(namespace, [&released_pod, &current_pod], 1);
    let last_pod = namespace.replace_pod(1 - first_index);
    wait_for_attempt(namespace, [&last_pod, &current_pod], 2);
}

/// The manual's first job, up to where its workers wait for their gated master.
fn start_walk_through(namespace: &Namespace) {
    namespace.apply_example("late-master.yaml");
    namespace.wait_for_value("rendezvous/late-master", "/status/observedGeneration", 1);
    namespace.apply_example("indexed-job.yaml");
    for pod in &namespace.wait_for_pods(ALL_REDUCE, 3)[1..] {
        namespace.wait_for_log(pod, "wait-for-master", "not ready");
    }
}

fn finish_walk_through(namespace: &Namespace) {
    add_config_map(namespace, "dataset");
    namespace.wait_for_all_reduce(&namespace.wait_for_pods(ALL_REDUCE, 3));
    namespace.wait_for_value("jobs/all-reduce", "/status/succeeded", 3);
}

/// Upgrades as the manual says, and returns once the new leader has looked at everything.
fn upgrade_operator() {
    let upgrade = format!(
        "helm upgrade wfm {} -n {OPERATOR_NAMESPACE} --set operator.image=sandbox.test/operator:1 \
         --set waiter.image={WAITER_IMAGE}",
        get_repository_path("deploy/helm")
    );
    // With this flag, the chart gets none of the values that are newer than the release.
    run_command(&format!("{upgrade} --reuse-values --dry-run=server"));
    run_command(&format!(
        "{upgrade} --reset-then-reuse-values --wait --timeout 3m"
    ));
    operator::wait_for_old_replicas();
    let leader = operator::find_leader();
    for controller in ["\"namespace\"", "\"job\""] {
        wait_until("a pass of the new leader", || {
            leader.get_metric("passes_total", &[controller, "\"ok\""]) > Some(0.0)
        });
    }
}

/// Pods that the new operator admits: a worker, a sidecar, and a job with its master.
fn check_new_pods(namespace: &Namespace) {
    let later = namespace.create("pods", &build_worker("later", "master"));
    assert_eq!(later["spec"]["initContainers"][0]["image"], WAITER_IMAGE);
    namespace.create("pods", &build_worker_with_setting("sidecar", "sidecar"));
    let mut new_job = build_rendezvous_job("backoffLimit: 0", &[("worker", 2, CONNECT_SCRIPT)]);
    new_job["metadata"]["name"] = "new".into();
    namespace.create("rendezvousjobs", &new_job);
    namespace.wait_for_value("rendezvousjobs/new", "/status/phase", "Succeeded");
    for pod in ["later", "sidecar"] {
        namespace.wait_for_phase(pod, "Succeeded");
        assert!(namespace.read_log(pod, "trainer").contains("MASTER_IP="));
    }
}

#[test]
fn upgrade_disturbs_no_pod_and_every_job_finishes() {
    let _guard = lock_cluster();
    if !Version::Released.load_images("upgrade_disturbs_no_pod_and_every_job_finishes") {
        return;
    }
    operator::uninstall_with_crds();
    Version::Released.install_chart("");
    let create_namespace = |()| Namespace::new(&[INJECT, RESTRICTED]);
    let [pods, barrier, restarted, mounted] = [(); 4].map(create_namespace);
    let [new_master_first, new_worker_first] = [[(); 2]; 2].map(|pair| pair.map(create_namespace));
    let [demo, new_demo] = [(); 2].map(|()| Namespace::new(&[INJECT]));
    start_waiting_pods(&pods);
    start_barrier(&barrier);
    start_second_attempt(&restarted);
    start_walk_through(&demo);
    start_job_with_hosts_mount(&mounted);
    start_restarting_groups(&new_master_first);
    start_restarting_groups(&new_worker_first);
    let list_all_restart_counts =
        || [&pods, &barrier, &restarted, &demo, &mounted].map(list_restart_counts);
    let groups = || new_master_first.iter().chain(&new_worker_first);
    let mut before = list_all_restart_counts();
    let groups_before = Vec::from_iter(groups().map(list_restart_counts));

    upgrade_operator();
    assert_eq!(list_all_restart_counts(), before);
    assert_eq!(
        Vec::from_iter(groups().map(list_restart_counts)),
        groups_before
    );

    std::thread::scope(|scope| {
        for (first_index, namespaces) in [(0, &new_master_first), (1, &new_worker_first)] {
            for namespace in namespaces {
                scope.spawn(move || replace_each_rank(namespace, first_index));
            }
        }
    });
    finish_job_with_hosts_mount(&mounted);

    replace_last_rank(&barrier);
    before[1].as_array_mut().unwrap().pop();
    finish_waiting_pods(&pods);
    finish_barrier(&barrier);
    finish_second_attempt(&restarted);
    finish_walk_through(&demo);
    for (before, after) in before.iter().zip(list_all_restart_counts()) {
        assert_json_subset(before, &after);
    }

    check_new_pods(&pods);
    start_walk_through(&new_demo);
    finish_walk_through(&new_demo);
}
