//! The settings `barrier` and `wrap`, in pods that really run.

use serde_json::{Value, json};

use crate::manifests::{build_idle_indexed_job, build_pytorch_job_worker, build_worker};
use crate::namespace::{Namespace, RESTRICTED, as_array, as_str, parse_yaml};
use crate::node::{try_run_command, wait_until_some};
use crate::operator::{self, INJECT};

const PRINT_HOSTFILE: &str = "cat /run/rendezvous/hostfile";

fn build_annotations(pairs: &[(&str, &str)]) -> Value {
    pairs
        .iter()
        .map(|(name, value)| (format!("wait-for-master.io/{name}"), *value))
        .collect()
}

/// Its three pods stay unscheduled until [`bind_pod`] is called for each.
fn create_job(namespace: &Namespace, pairs: &[(&str, &str)]) -> Vec<String> {
    let mut job = build_idle_indexed_job("job", 3);
    job["spec"]["backoffLimit"] = 9.into();
    let template = &mut job["spec"]["template"];
    template["metadata"]["annotations"] = build_annotations(pairs);
    template["spec"]["containers"][0]["command"] = json!(["sh", "-c", PRINT_HOSTFILE]);
    namespace.create("jobs", &job);
    namespace.wait_for_pods("job-name=job", 3)
}

fn bind_pod(namespace: &Namespace, pod: &str) {
    let binding = json!({"metadata": {"name": pod}, "target": {"name": "node"}});
    namespace.create(&format!("pods/{pod}/binding"), &binding);
}

fn wait_for_same_hostfile(namespace: &Namespace, pods: &[String]) {
    let line = |pod: &String| {
        format!(
            "{} slots=1\n",
            as_str(&namespace.wait_for_phase(pod, "Succeeded")["status"]["podIP"])
        )
    };
    let hostfile: String = pods.iter().map(line).collect();
    for pod in pods {
        namespace.wait_for_log(pod, "trainer", &hostfile);
    }
}

fn is_ready(namespace: &Namespace, pod: &str) -> bool {
    let pod = namespace.get(&format!("pods/{pod}")).unwrap();
    as_array(&pod["status"]["conditions"])
        .iter()
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

#[test]
fn no_pod_starts_or_is_ready_until_the_last_rank_joins() {
    for (wrap, container) in [("false", "wait-for-master"), ("true", "trainer")] {
        let namespace = operator::create_namespace(&[RESTRICTED]);
        let pods = create_job(&namespace, &[("barrier", "true"), ("wrap", wrap)]);
        for pod in &pods[..2] {
            bind_pod(&namespace, pod);
        }
        for pod in &pods[..2] {
            namespace.wait_for_log(pod, container, "missing 1 of 3: 2");
            assert!(
                !namespace.read_log(pod, "trainer").contains("slots=")
                    && !is_ready(&namespace, pod)
            );
        }
        bind_pod(&namespace, &pods[2]);
        wait_for_same_hostfile(&namespace, &pods);
    }
}

#[test]
fn kubeflow_job_passes_the_barrier_when_its_service_publishes_only_a_ready_master() {
    let namespace = operator::create_namespace(&[INJECT]);
    namespace.create(
        "services",
        &parse_yaml(
            "{metadata: {name: mnist-master-0}, spec: {clusterIP: None, selector: {rank: '0'}}}",
        ),
    );
    let pods = ["mnist-master-0", "mnist-worker-0"].map(str::to_owned);
    for (rank, name) in pods.iter().enumerate() {
        let mut pod = build_pytorch_job_worker(name);
        pod["metadata"]["labels"]["rank"] = rank.to_string().into();
        pod["metadata"]["annotations"] = build_annotations(&[("barrier", "true")]);
        let trainer = &mut pod["spec"]["containers"][0];
        trainer["command"] = json!(["sh", "-c", PRINT_HOSTFILE]);
        trainer["env"] = parse_yaml(&format!(
            "[{{name: MASTER_ADDR, value: mnist-master-0}}, {{name: RANK, value: '{rank}'}}, {{name: PET_NNODES, value: '2'}}]"
        ));
        namespace.create("pods", &pod);
    }
    wait_for_same_hostfile(&namespace, &pods);
}

#[test]
fn wrapped_trainer_keeps_its_arguments_variables_process_id_signals_and_exit_code() {
    let namespace = operator::create_namespace(&[RESTRICTED]);
    let mut pod = build_worker("worker", "master");
    pod["metadata"]["annotations"]["wait-for-master.io/wrap"] = "true".into();
    let script = r#"trap 'exit 42' TERM; echo "pid $$$$: $0|$1|$2|$MASTER_ADDR|$(env | grep -c ^WFM_)|"; while sleep 0.1; do :; done"#;
    let trainer = &mut pod["spec"]["containers"][0];
    trainer["command"] = json!(["sh", "-c", script, "$(OWN)"]);
    trainer["args"] = json!(["--timeout=1 2", "$$(OWN)"]);
    trainer["env"] = parse_yaml("[{name: OWN, value: own}]");
    namespace.create("pods", &pod);
    namespace.wait_for_log("worker", "trainer", "no-such-name");
    assert!(!is_ready(&namespace, "worker"));

    namespace.start_master("master");
    namespace.wait_for_log("worker", "trainer", "pid 1: own|--timeout=1 2|$(OWN)||0|");
    wait_until_some("the pod to be Ready", || {
        is_ready(&namespace, "worker").then_some(())
    });
    // The container may end before `kill` has.
    let kill = format!(
        "-n {} exec worker -c trainer -- kill -TERM 1",
        namespace.name
    );
    let _ = try_run_command("kubectl", &kill.split(' ').collect::<Vec<_>>(), "");
    namespace.wait_for_value(
        "pods/worker",
        "/status/containerStatuses/0/state/terminated/exitCode",
        42,
    );
}
