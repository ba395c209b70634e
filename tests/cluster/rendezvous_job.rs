//! The lifecycle of a RendezvousJob: start, restarts, completion and deletion.

use serde_json::{Value, json};

use crate::jobs::{
    JOB, JOB_POD_SELECTOR, WAIT_FOR_DONE_FILE, assert_attempts_never_overlapped, build_idle_job,
    build_rendezvous_job, finish_pods,
};
use crate::namespace::{RESTRICTED, as_str, parse_yaml};
use crate::node::{call_api, wait_until, wait_until_some};
use crate::operator;

#[test]
fn example_completes_an_all_reduce() {
    let namespace = operator::create_namespace(&[]);
    namespace.apply_example("rendezvous-job.yaml");
    namespace.wait_for_all_reduce(&namespace.wait_for_pods("wait-for-master.io/job=all-reduce", 3));
    namespace.kubectl("wait rendezvousjob/all-reduce --for=condition=Succeeded --timeout=3m");
    namespace.wait_for_value(
        "rendezvousjobs/all-reduce",
        "/status/roles/worker",
        json!({"active": 0, "succeeded": 2, "failed": 0}),
    );
    assert!(
        namespace
            .kubectl("get rendezvousjobs")
            .contains("Succeeded   0 ")
    );
    namespace.wait_for_event("all-reduce", "Succeeded");
}

#[test]
fn killed_worker_restarts_the_whole_job_which_then_succeeds() {
    let namespace = operator::create_namespace(&[RESTRICTED]);
    let start = namespace.get("pods").unwrap()["metadata"]["resourceVersion"].clone();
    namespace.create(
        "rendezvousjobs",
        &build_rendezvous_job(
            "",
            &[
                ("master", 1, WAIT_FOR_DONE_FILE),
                ("worker", 2, WAIT_FOR_DONE_FILE),
            ],
        ),
    );
    namespace.wait_for_value(JOB, "/status/phase", "Running");
    let first = namespace.wait_for_pods(JOB_POD_SELECTOR, 3);
    namespace.delete(&format!("pods/{}", first[2]));
    let restarting = namespace.wait_for_value(JOB, "/status/restarts", 1);
    assert_eq!(
        restarting["status"]["lastFailure"],
        format!("pod {} was deleted", first[2])
    );
    namespace.wait_for_value(JOB, "/status/phase", "Running");
    assert!(
        namespace
            .wait_for_pods(JOB_POD_SELECTOR, 3)
            .iter()
            .all(|pod| !first.contains(pod))
    );
    finish_pods(&namespace);
    assert_eq!(
        namespace.wait_for_value(JOB, "/status/phase", "Succeeded")["status"]["restarts"],
        1
    );
    assert_attempts_never_overlapped(&namespace, &start, 2);
    namespace.wait_for_event("j", "Restarting");
}

#[test]
fn job_beyond_its_backoff_limit_names_the_pod_that_failed_first_and_goes_at_its_ttl() {
    let namespace = operator::create_namespace(&[]);
    let worker = "[ $RANK = 2 ] && seq 999 && \
                  printf '\\033[31mout of luck in %s\\033[0m' $RENDEZVOUS_ATTEMPT && exit 7; \
                  exec sleep 600";
    namespace.create(
        "rendezvousjobs",
        &build_rendezvous_job(
            "backoffLimit: 1",
            &[("master", 1, "exec sleep 600"), ("worker", 2, worker)],
        ),
    );
    namespace.kubectl("wait rendezvousjob/j --for=condition=Failed --timeout=3m");
    let message = namespace.wait_for_reason(JOB, "BackoffLimitExceeded");
    assert!(
        message.starts_with("pod j-worker-1-")
            && message.ends_with("container trainer exited with code 7 (out of luck in 1)"),
        "{message}"
    );
    let status = &namespace.get(JOB).unwrap()["status"];
    assert_eq!(status["restarts"], 1);
    assert!(as_str(&status["lastFailure"]).ends_with("\n998\n999\nout of luck in 1"));
    wait_until("the rest to stop", || {
        namespace
            .list("pods")
            .iter()
            .all(|pod| pod["status"]["phase"] == "Failed")
    });
    assert!(
        !namespace.list("pods").is_empty(),
        "the failed pod stays for its log"
    );

    namespace.patch(JOB, &json!({"spec": {"ttlSecondsAfterFinished": 2}}));
    wait_until("everything to go", || {
        ["rendezvousjobs", "jobs", "services", "pods"]
            .iter()
            .all(|kind| namespace.list(kind).is_empty())
    });
}

#[test]
fn job_whose_ps_never_exits_succeeds_and_each_pod_has_its_own_task() {
    let namespace = operator::create_namespace(&[]);
    let print = r#"echo "$TF_CONFIG""#;
    let chief = format!("{print}; {WAIT_FOR_DONE_FILE}");
    let roles = [
        ("chief", 1, chief.as_str()),
        ("worker", 2, print),
        ("ps", 1, "exec sleep 600"),
    ];
    namespace.create(
        "rendezvousjobs",
        &build_rendezvous_job("framework: tensorflow, port: 2222", &roles),
    );
    namespace.wait_for_value(JOB, "/status/roles/worker/succeeded", 2);
    namespace.wait_for_value(JOB, "/status/phase", "Running");
    namespace.kubectl("exec job/j-chief -c trainer -- touch /dev/shm/done");
    namespace.wait_for_value(JOB, "/status/phase", "Succeeded");
    namespace.wait_for_pods("wait-for-master.io/role=ps", 0);
    let host = |pod: &str| format!("j-{pod}.j.{}.svc.cluster.local:2222", namespace.name);
    let cluster = json!({"chief": [host("chief-0")], "worker": [host("worker-0"), host("worker-1")], "ps": [host("ps-0")]});
    for (pod, (role, index)) in namespace.wait_for_pods(JOB_POD_SELECTOR, 3).iter().zip([
        ("chief", 0),
        ("worker", 0),
        ("worker", 1),
    ]) {
        assert_eq!(
            parse_yaml(&namespace.read_log(pod, "trainer")),
            json!({"cluster": cluster, "task": {"type": role, "index": index}})
        );
    }
}

#[test]
fn deleted_child_comes_back_and_suspension_is_no_restart() {
    let namespace = operator::create_namespace(&[]);
    let mut spec = build_idle_job("suspend: true");
    spec["spec"]["roles"][0]["template"]["spec"]["futureField"] = 1.into();
    spec["spec"]["roles"][0]["template"]["spec"]["containers"][0]["env"] = Value::Null;
    let created = namespace.create("rendezvousjobs", &spec);
    assert_eq!(
        created["spec"]["roles"][0]["template"]["spec"]["futureField"],
        1
    );
    namespace.wait_for_value(JOB, "/status/phase", "Suspended");
    assert!(namespace.list("jobs").is_empty());
    for suspend in [false, true, false] {
        namespace.patch(JOB, &json!({"spec": {"suspend": suspend}}));
        namespace.wait_for_pods(JOB_POD_SELECTOR, if suspend { 0 } else { 3 });
    }
    assert!(
        namespace
            .wait_for_event("j", "UnknownField")
            .contains("spec.template.spec.futureField")
    );
    for child in ["services/j", "jobs/j-worker"] {
        let old = namespace.get(child).unwrap();
        namespace.delete(child);
        wait_until_some(child, || {
            namespace
                .get(child)
                .filter(|new| new["metadata"]["uid"] != old["metadata"]["uid"])
        });
    }
    assert_eq!(
        namespace.wait_for_value(JOB, "/status/roles/worker/active", 2)["status"]["restarts"],
        0
    );
}

#[test]
fn pod_that_the_kubelet_rejects_is_named_before_those_that_it_takes_down() {
    let namespace = operator::create_namespace(&[]);
    let mut spec = build_rendezvous_job(
        "backoffLimit: 0",
        &[("master", 1, "exec sleep 600"), ("worker", 1, "true")],
    );
    let worker = &mut spec["spec"]["roles"][1]["template"]["spec"];
    (worker["nodeName"], worker["containers"][0]["resources"]) =
        ("node".into(), json!({"requests": {"cpu": "10000"}}));
    namespace.create("rendezvousjobs", &spec);
    let message = namespace.wait_for_reason(JOB, "BackoffLimitExceeded");
    assert!(
        message.starts_with("pod j-worker-0-") && message.ends_with("OutOfcpu"),
        "{message}"
    );
}

#[test]
fn eviction_with_exit_code_0_counts_as_a_disruption_and_not_a_restart() {
    let namespace = operator::create_namespace(&[]);
    let script = "[ $RENDEZVOUS_ATTEMPT$RANK = 10 ] && exit; \
                  trap 'exit 0' TERM; echo trapped; sleep 600 & wait";
    let roles = [("launcher", 1, script), ("worker", 2, script)];
    let spec = build_rendezvous_job("backoffLimit: 0, succeedsWith: [launcher]", &roles);
    namespace.create("rendezvousjobs", &spec);
    let pods = namespace.wait_for_pods(JOB_POD_SELECTOR, 3);
    for pod in &pods {
        namespace.wait_for_log(pod, "trainer", "trapped");
    }
    for pod in &pods {
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        // The restart may have taken the later ones already.
        let path = namespace.build_path(&format!("pods/{pod}/eviction"));
        assert!(call_api("POST", &path, &eviction).is_ok() || *pod != pods[0]);
    }
    let status = &namespace.wait_for_value(JOB, "/status/phase", "Succeeded")["status"];
    let counts = ["attempt", "disruptions", "restarts"].map(|field| &status[field]);
    assert_eq!(counts, [1, 1, 0]);
    assert!(as_str(&status["lastFailure"]).ends_with("was disrupted: EvictionByEvictionAPI"));
    let counted = operator::find_leader().get_metric("job_restarts_total", &["\"disruption\""]);
    assert!(counted >= Some(1.0), "{counted:?}");
    namespace.wait_for_pods("wait-for-master.io/role=worker", 0);
    namespace.wait_for_pods("wait-for-master.io/role=launcher", 1);
}
