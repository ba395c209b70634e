//! Outages of the operator or the API server. No pod is lost, injected twice, given a wrong rank or
//! left gated.

use std::net::TcpListener;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::jobs::{
    JOB, JOB_POD_SELECTOR, WAIT_FOR_DONE_FILE, assert_attempts_never_overlapped,
    build_rendezvous_job, finish_pods,
};
use crate::lock_cluster;
use crate::manifests::{
    ON_CONFIG_MAP, WORKERS, add_config_map, build_idle_indexed_job, build_idle_pod,
    build_pytorch_job_worker, build_worker, is_gated,
};
use crate::namespace::{Namespace, as_array, as_str, build_restricted_pod, get_names};
use crate::node::{
    build_command, call_api, call_api_raw, get_cluster_directory, run_command, sum_metric,
    wait_until,
};
use crate::operator::{self, INJECT, get_operator_namespace};

fn create_gated_namespace() -> Namespace {
    let namespace = Namespace::new(&[INJECT]);
    namespace.add_rendezvous("r", &format!("{WORKERS}, {ON_CONFIG_MAP}"));
    namespace
}

#[track_caller]
fn assert_each_rank_is_injected_once_and_released(namespace: &Namespace, size: usize) {
    namespace.wait_for_value(
        "rendezvous/r",
        "/status/workers",
        json!({"gated": 0, "waiting": size - 1, "joined": 0, "missed": 0}),
    );
    let mut ranks = Vec::new();
    for pod in namespace.list("pods") {
        let index =
            as_str(&pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]);
        let variables = as_array(&pod["spec"]["containers"][0]["env"]);
        let values = |name| {
            variables
                .iter()
                .filter(|variable| variable["name"] == name)
                .map(|variable| as_str(&variable["value"]))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            (values("RANK"), values("WORLD_SIZE")),
            (vec![index], vec![size.to_string().as_str()])
        );
        let waiters = get_names(&pod["spec"]["initContainers"])
            .into_iter()
            .filter(|name| *name == "wait-for-master");
        assert!(
            waiters.count() == usize::from(index != "0") && !is_gated(&pod),
            "{pod}"
        );
        ranks.push(index.parse::<usize>().unwrap());
    }
    ranks.sort();
    assert_eq!(ranks, (0..size).collect::<Vec<_>>());
    assert_eq!(namespace.list("services").len(), 1);
}

#[test]
fn leader_is_killed_during_a_burst_of_1000_pods_and_its_successor_during_their_release() {
    let _guard = lock_cluster();
    operator::install("");
    let (namespace, first) = (create_gated_namespace(), operator::find_leader());
    namespace.create("jobs", &build_idle_indexed_job("burst", 1000));
    wait_until("the burst", || namespace.count("pods") >= 100);
    first.kill();
    assert!(
        namespace.count("pods") < 1000,
        "the burst was over too soon"
    );
    namespace.wait_for_value("rendezvous/r", "/status/workers/gated", 999);

    let (second, early) = (
        operator::find_leader(),
        namespace.list("pods?limit=1").remove(0),
    );
    add_config_map(&namespace, "data");
    namespace.wait_for_release(as_str(&early["metadata"]["name"]));
    second.kill();
    assert!(
        namespace.list("pods").iter().any(is_gated),
        "the release was over too soon"
    );
    assert_each_rank_is_injected_once_and_released(&namespace, 1000);
    namespace.delete("jobs/burst");
    wait_until("the pods to go", || namespace.count("pods") == 0);
}

#[test]
fn api_server_restarts_during_a_burst() {
    let _guard = lock_cluster();
    operator::install("");
    let (namespace, replicas) = (create_gated_namespace(), operator::list_replicas());
    namespace.create("jobs", &build_idle_indexed_job("burst", 200));
    wait_until("the burst", || namespace.count("pods") >= 10);
    let process =
        || std::fs::read_to_string(get_cluster_directory().join("kube-apiserver.pid")).unwrap();
    let old = process();
    run_command(&format!("kill -KILL {old}"));
    wait_until("a new API server", || {
        process() != old && call_api_raw("GET", "/readyz", "").is_ok()
    });
    namespace.wait_for_value("rendezvous/r", "/status/workers/gated", 199);
    add_config_map(&namespace, "data");
    assert_each_rank_is_injected_once_and_released(&namespace, 200);
    let restarts = |replicas: &[operator::Replica]| {
        replicas
            .iter()
            .map(|replica| replica.restarts)
            .collect::<Vec<_>>()
    };
    assert_eq!(restarts(&operator::list_replicas()), restarts(&replicas));
}

/// The API server is stopped with SIGSTOP until this is dropped. The kernel still accepts its
/// connections.
struct StoppedProcess(String);

impl StoppedProcess {
    fn stop_api_server() -> Self {
        let process =
            std::fs::read_to_string(get_cluster_directory().join("kube-apiserver.pid")).unwrap();
        run_command(&format!("kill -STOP {process}"));
        Self(process)
    }
}

impl Drop for StoppedProcess {
    fn drop(&mut self) {
        run_command(&format!("kill -CONT {}", self.0));
    }
}

#[test]
fn operator_reports_and_survives_an_unresponsive_api_server() {
    let _guard = lock_cluster();
    operator::install("");
    let namespace = create_gated_namespace();
    assert!(is_gated(
        &namespace.create("pods", &build_idle_pod("gated"))
    ));
    let (leader, replicas) = (operator::find_leader(), operator::list_replicas());
    let authorities = operator::get_ca_bundle();
    let send_request = |replica: &operator::Replica, method, path, body: &str| {
        let mut connection = replica.connect_trusting(&authorities).unwrap();
        let (status, text) = connection.request(method, path, body).unwrap();
        assert_eq!(status, 200, "{path}: {text}");
        text
    };
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "u", "name": "worker", "namespace": namespace.name, "operation": "CREATE", "userInfo": {},
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        // Its master can be no Service, so admission has nothing to read.
        "object": build_worker("worker", &format!("master.job.{}.svc", namespace.name)),
    }});

    let frozen = StoppedProcess::stop_api_server();
    for replica in &replicas {
        wait_until("the replica to say so", || {
            send_request(replica, "GET", "/healthz", "").contains("did not answer")
        });
        let metrics = send_request(replica, "GET", "/metrics", "");
        assert!(sum_metric(&metrics, "wait_for_master_api_faults", &[]) >= 1.0);
        assert_eq!(sum_metric(&metrics, "wait_for_master_leader", &[]), 0.0);
        assert_eq!(send_request(replica, "GET", "/readyz", ""), "ok\n");
        let answer = send_request(replica, "POST", "/mutate", &review.to_string());
        assert!(answer.contains("JSONPatch"), "{answer}");
    }
    drop(frozen);

    add_config_map(&namespace, "data");
    namespace.wait_for_release("gated");
    assert!(leader.read_log().contains("the API server did not answer"));
    for replica in &replicas {
        wait_until("the replica to recover", || {
            send_request(replica, "GET", "/healthz", "") == "ok\n"
        });
    }
    let restarts =
        |all: &[operator::Replica]| Vec::from_iter(all.iter().map(|replica| replica.restarts));
    assert_eq!(restarts(&operator::list_replicas()), restarts(&replicas));
}

#[test]
fn missing_permission_to_list_services_is_reported_until_it_is_granted() {
    let _guard = lock_cluster();
    operator::install("--set operator.replicas=0");
    let roles = "/apis/rbac.authorization.k8s.io/v1/clusterroles";
    let all_roles = call_api("GET", roles, &Value::Null).unwrap();
    let is_ours = |role: &&Value| as_str(&role["metadata"]["name"]).ends_with(":workloads");
    let role = as_array(&all_roles["items"]).iter().find(is_ours).unwrap();
    let path = format!("{roles}/{}", as_str(&role["metadata"]["name"]));
    let mut rules = as_array(&role["rules"]).to_vec();
    rules.retain(|rule| rule["resources"] != json!(["services"]));
    let set_rules = |rules: Value| {
        call_api("PATCH", &path, &json!({"rules": rules})).unwrap();
    };
    set_rules(rules.into());
    operator::start();

    let leader = operator::find_leader();
    let get_health = || leader.connect().request("GET", "/healthz", "").unwrap().1;
    wait_until("/healthz to name Services", || {
        get_health().contains("/services: the operator may not read it")
    });
    assert!(leader.get_metric("api_faults", &[]) >= Some(1.0));
    set_rules(role["rules"].clone());
    wait_until("the fault to clear", || get_health() == "ok\n");
    operator::uninstall_with_crds();
}

#[test]
fn plugin_and_ungate_time_out_on_an_unresponsive_server() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("http://{}", silent.local_addr().unwrap());
    let kubeconfig = tempfile::NamedTempFile::new().unwrap();
    let content = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": server}}],
    });
    std::fs::write(&kubeconfig, content.to_string()).unwrap();
    let start = |program, words: &[&str]| {
        let mut command = build_command(program);
        command
            .args(words)
            .arg("--kubeconfig")
            .arg(kubeconfig.path());
        command.stderr(Stdio::piped()).spawn().unwrap()
    };
    for mut child in [
        start(env!("CARGO_BIN_EXE_kubectl-wait_for_master"), &["why", "p"]),
        start(env!("CARGO_BIN_EXE_wait-for-master-operator"), &["ungate"]),
    ] {
        wait_until("it to give up", || child.try_wait().unwrap().is_some());
        let output = child.wait_with_output().unwrap();
        let text = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{text}");
        assert!(text.contains("did not answer within 35s"), "{text}");
    }
}

#[test]
fn new_leader_releases_what_the_old_one_gated() {
    let _guard = lock_cluster();
    operator::install("");
    let (namespace, old) = (create_gated_namespace(), operator::find_leader());
    assert!(is_gated(
        &namespace.create("pods", &build_idle_pod("worker"))
    ));
    get_operator_namespace().kubectl(&format!("delete pod {} --wait=false", old.name));
    assert_ne!(operator::find_leader().name, old.name);
    add_config_map(&namespace, "data");
    namespace.wait_for_release("worker");
}

#[test]
fn while_the_operator_is_down_pods_start_and_waiters_finish_and_then_it_catches_up() {
    let _guard = lock_cluster();
    operator::install("");
    let (met, deleted, running) = (
        create_gated_namespace(),
        create_gated_namespace(),
        Namespace::new(&[INJECT]),
    );
    for namespace in [&met, &deleted] {
        assert!(is_gated(
            &namespace.create("pods", &build_idle_pod("gated"))
        ));
    }
    running.create("pods", &build_worker("waiting", "master"));
    running.wait_for_log("waiting", "wait-for-master", "no-such-name");

    operator::stop();
    running.create("pods", &build_restricted_pod("unlabelled", "true"));
    running.wait_for_phase("unlabelled", "Succeeded");
    running.start_master("master");
    running.wait_for_phase("waiting", "Succeeded");
    let refusal = call_api(
        "POST",
        &running.build_path("pods"),
        &build_worker("labelled", "master"),
    )
    .unwrap_err();
    assert!(refusal.contains("pod.wait-for-master.io"), "{refusal}");
    running.create("pods", &build_pytorch_job_worker("missed"));
    met.create("pods", &build_idle_pod("missed"));
    add_config_map(&met, "data");
    deleted.delete("rendezvous/r");

    operator::start();
    met.wait_for_release("gated");
    deleted.wait_for_release("gated");
    met.wait_for_value("rendezvous/r", "/status/workers/missed", 1);
    running.wait_for_event("missed", "InjectionMissed");
    assert!(
        running
            .list_events("unlabelled", "InjectionMissed")
            .is_empty()
    );
}

#[test]
fn job_counts_one_failure_once_with_the_operator_restarted_at_each_step() {
    let _guard = lock_cluster();
    operator::install("");
    let namespace = Namespace::new(&[]);
    let start = namespace.get("pods").unwrap()["metadata"]["resourceVersion"].clone();
    let while_stopped = |change: &dyn Fn()| {
        operator::stop();
        change();
        operator::start();
    };
    let mut spec = build_rendezvous_job(
        "ttlSecondsAfterFinished: 3600",
        &[
            ("master", 1, WAIT_FOR_DONE_FILE),
            ("worker", 2, WAIT_FOR_DONE_FILE),
        ],
    );
    // Its shell ignores SIGTERM, so the first attempt is still ending when the leader dies.
    spec["spec"]["roles"][0]["template"]["spec"]["terminationGracePeriodSeconds"] = 8.into();
    namespace.create("rendezvousjobs", &spec);
    namespace.wait_for_value(JOB, "/status/phase", "Running");

    while_stopped(&|| {
        namespace.delete(&format!(
            "pods/{}",
            namespace.wait_for_pods(JOB_POD_SELECTOR, 3)[2]
        ))
    });
    let leader = operator::find_leader();
    namespace.wait_for_value(JOB, "/status/restarts", 1);
    leader.kill();
    namespace.wait_for_value(JOB, "/status/phase", "Running");

    while_stopped(&|| finish_pods(&namespace));
    assert_eq!(
        namespace.wait_for_value(JOB, "/status/phase", "Succeeded")["status"]["restarts"],
        1
    );
    assert_attempts_never_overlapped(&namespace, &start, 2);

    while_stopped(&|| {
        drop::<Value>(namespace.patch(JOB, &json!({"spec": {"ttlSecondsAfterFinished": 1}})))
    });
    wait_until("the job to go", || {
        namespace.count("rendezvousjobs") + namespace.count("pods") == 0
    });
}
