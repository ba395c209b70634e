//! A barrier applies to the whole group or is cancelled, so no pod waits at one that cannot open.

use serde_json::{Value, json};

use crate::namespace::Namespace;
use crate::node::{call_api, wait_until_some};
use crate::operator;
use crate::workloads::{
    add_startup_delay, build_indexed_job, build_template, get_name, get_pod_ip,
};

const WAITER: &str = "wait-for-master";
const PRINT_HOSTFILE: &str = "cat /run/rendezvous/hostfile; echo started; exec sleep 600";
const BARRIER_CANCELLED: &str = "WARN  going on without the barrier";

#[track_caller]
fn wait_for_barrier(namespace: &Namespace, pods: &[Value]) {
    let hostfile: String = pods
        .iter()
        .map(|pod| format!("{} slots=1\n", get_pod_ip(pod)))
        .collect();
    for pod in pods {
        namespace.wait_for_log(get_name(pod), "trainer", &hostfile);
    }
}

#[track_caller]
fn wait_for_cancellation(namespace: &Namespace, pod: &str) {
    namespace.wait_for_log(pod, WAITER, BARRIER_CANCELLED);
    namespace.wait_for_log(pod, "trainer", "started");
}

fn start_two_pods(template: Value) -> (Namespace, [Value; 2]) {
    let namespace = operator::create_namespace(&[]);
    namespace.add_stateful_set(2, template);
    let pods = [0, 1].map(|index| namespace.wait_for_pod_index(index, &[]));
    wait_for_barrier(&namespace, &pods);
    (namespace, pods)
}

#[test]
fn pods_replaced_seconds_apart_pass_the_barrier() {
    let mut template = build_template(PRINT_HOSTFILE, "barrier: true");
    add_startup_delay(&mut template, 1, 15);
    let (namespace, _) = start_two_pods(template);
    let worker = namespace.replace_pod(1);
    wait_for_barrier(&namespace, &[namespace.replace_pod(0), worker]);
}

#[test]
fn single_replaced_pod_skips_the_barrier() {
    for index in [0, 1] {
        let (namespace, _) = start_two_pods(build_template(PRINT_HOSTFILE, "barrier: true"));
        wait_for_cancellation(&namespace, get_name(&namespace.replace_pod(index)));
    }
}

#[test]
fn retried_index_skips_the_barrier() {
    let namespace = operator::create_namespace(&[]);
    let script = format!("[ $RANK$FAILS != 10 ] || exit 1; {PRINT_HOSTFILE}");
    namespace.create(
        "jobs",
        &build_indexed_job(2, build_template(&script, "barrier: true")),
    );
    let retry = namespace.wait_for_pod_index(1, &[&namespace.wait_for_pod_index(1, &[])]);
    wait_for_cancellation(&namespace, get_name(&retry));
}

#[test]
fn scale_down_cancels_the_barrier() {
    let (namespace, mut template) = (
        operator::create_namespace(&[]),
        build_template(PRINT_HOSTFILE, "barrier: true"),
    );
    add_startup_delay(&mut template, 2, 600);
    namespace.add_stateful_set(3, template);
    namespace.wait_for_log("j-1", WAITER, "missing 1 of 3: 2");
    namespace.kubectl("scale statefulset j --replicas=2");
    for pod in ["j-0", "j-1"] {
        wait_for_cancellation(&namespace, pod);
    }
}

#[test]
fn barrier_does_not_block_a_rolling_update() {
    let (namespace, _) = start_two_pods(build_template(PRINT_HOSTFILE, "barrier: true"));
    let revision = json!({"metadata": {"annotations": {"revision": "2"}}});
    namespace.patch("statefulsets/j", &json!({"spec": {"template": revision}}));
    namespace.kubectl("rollout status statefulset j --timeout=3m");
    namespace.wait_for_log("j-1", WAITER, "a mix of old and new");
}

#[test]
fn rerun_init_containers_and_a_replaced_pod_do_not_deadlock() {
    let (namespace, [master, _]) = start_two_pods(build_template(PRINT_HOSTFILE, "barrier: true"));
    namespace.kill_sandbox(&master);
    namespace.replace_pod(1);
    namespace.wait_for_new_address(&master);
    namespace.wait_for_log("j-1", "trainer", "started");
    namespace.wait_for_value("statefulsets/j", "/status/readyReplicas", 2);
}

/// Both attempts have one owner and the same names, and the first one's pods end slowly.
#[test]
fn every_attempt_of_a_volcano_job_passes_the_barrier() {
    let namespace = operator::create_namespace(&[]);
    let service = json!({"clusterIP": "None", "selector": {"app": "j"}});
    namespace.create(
        "services",
        &json!({"metadata": {"name": "j"}, "spec": service}),
    );
    let create = |rank: usize, version: u32| {
        let (mut pod, task) = (
            build_template(PRINT_HOSTFILE, "barrier: true"),
            ["master", "worker"][rank],
        );
        let host = format!("j-{task}-0");
        let own = json!({
            "metadata": {
                "name": host,
                "labels": {"volcano.sh/job-name": "j", "volcano.sh/task-spec": task},
                "annotations": {"volcano.sh/job-version": version.to_string(), "volcano.sh/task-spec": task},
                "ownerReferences": [{"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "name": "j", "uid": namespace.name, "controller": true}],
            },
            "spec": {"hostname": host, "subdomain": "j", "restartPolicy": "OnFailure", "terminationGracePeriodSeconds": 1 + 8 * rank},
        });
        json_patch::merge(&mut pod, &own);
        pod["spec"]["containers"][0]["env"] = json!([
            {"name": "MASTER_ADDR", "value": "j-master-0.j"}, {"name": "RANK", "value": rank.to_string()}, {"name": "WORLD_SIZE", "value": "2"},
        ]);
        wait_until_some("room for the pod", || {
            call_api("POST", &namespace.build_path("pods"), &pod).ok()
        })
    };
    for version in 0..2 {
        let pods = [0, 1].map(|rank| create(rank, version));
        wait_for_barrier(
            &namespace,
            &pods.map(|pod| namespace.wait_for_phase(get_name(&pod), "Running")),
        );
        namespace.kubectl("delete pods --all --wait=false");
    }
}
