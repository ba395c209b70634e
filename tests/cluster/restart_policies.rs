//! `max-restarts`, unattended: restarts and waits are visible, and the job's policies are obeyed.

use serde_json::{Value, json};

use crate::namespace::{Namespace, as_str, parse_yaml};
use crate::node::{run_command, wait_until, wait_until_some};
use crate::plugin::{get_first_wait, run_why, wait_for_cause};
use crate::workloads::{build_indexed_job, build_template, get_name, get_pod_ip, read_case};
use crate::{jobs, operator};

/// Exits 42 when the test creates /dev/shm/fail, and 0 when it creates /dev/shm/done.
const TRAINER: &str = "echo \"attempt [$RENDEZVOUS_ATTEMPT]\"
    until [ -e /dev/shm/done ]; do rm /dev/shm/fail 2>/dev/null && exit 42; sleep 0.2; done";
const RANK_1_FAILS: &str = "echo \"attempt [$RENDEZVOUS_ATTEMPT]\"
    [ $RANK != 1 ] || exit 42; exec sleep 600";

/// An Indexed Job `j` with `backoffLimit` in place of `backoffLimitPerIndex`, and `spec` merged in.
fn build_job(pod_count: u32, script: &str, max_restarts: u32, spec: &str) -> Value {
    let settings = format!("max-restarts: {max_restarts}");
    let mut job = build_indexed_job(pod_count, build_template(script, &settings));
    let defaults = json!({"backoffLimitPerIndex": null, "backoffLimit": 6});
    json_patch::merge(&mut job["spec"], &defaults);
    json_patch::merge(&mut job["spec"], &parse_yaml(&format!("{{{spec}}}")));
    job
}

#[track_caller]
fn wait_for_attempt(namespace: &Namespace, pod: &Value, attempt: u32) {
    namespace.wait_for_log(get_name(pod), "trainer", &format!("attempt [{attempt}]"));
}

fn create_file(namespace: &Namespace, pod: &Value, file_name: &str) {
    let pod_name = get_name(pod);
    namespace.kubectl(&format!(
        "exec {pod_name} -c trainer -- touch /dev/shm/{file_name}"
    ));
}

/// Returns the condition's reason.
#[track_caller]
fn wait_for_job_condition(namespace: &Namespace, job_name: &str, kind: &str) -> String {
    wait_until_some(&format!("the Job {job_name} to be {kind}"), || {
        let job = namespace.get(&format!("jobs/{job_name}"))?;
        let mut conditions = job["status"]["conditions"].as_array()?.iter();
        Some(as_str(&conditions.find(|condition| condition["type"] == kind)?["reason"]).to_owned())
    })
}

fn get_metric(namespace: &Namespace, metric_name: &str, label: &str) -> f64 {
    let namespace_label = format!("namespace=\"{}\"", namespace.name);
    wait_until_some("the leader's metrics", || {
        operator::find_leader().get_metric(metric_name, &[&namespace_label, label])
    })
}

/// Waits for `count` GroupRestarted Events on the Job `j`, and returns their sorted messages.
#[track_caller]
fn wait_for_restart_events(namespace: &Namespace, count: usize) -> Vec<String> {
    let events = wait_until_some(&format!("{count} GroupRestarted Events"), || {
        Some(namespace.list_events("j", "GroupRestarted")).filter(|events| events.len() >= count)
    });
    assert!(events.iter().all(|event| event["type"] == "Warning"));
    let mut messages = Vec::from_iter(
        events
            .iter()
            .map(|event| as_str(&event["message"]).to_owned()),
    );
    messages.sort();
    messages
}

/// Drops the pods' packets to the operator and the API server, as a default-deny NetworkPolicy
/// would. The test cluster's network plugin enforces no policy.
struct EgressBlock(Vec<String>);

impl EgressBlock {
    fn install(pods: &[&Value]) -> Self {
        let mut rules = Vec::new();
        for source in pods.iter().map(|pod| get_pod_ip(pod)) {
            rules.push(format!("INPUT -s {source} -p tcp --dport 6443 -j DROP"));
            rules.push(format!("FORWARD -s {source} -p tcp --dport 8443 -j DROP"));
        }
        for rule in &rules {
            run_command(&format!("iptables --wait --insert {rule}"));
        }
        Self(rules)
    }
}

impl Drop for EgressBlock {
    fn drop(&mut self) {
        for rule in &self.0 {
            run_command(&format!("iptables --wait --delete {rule}"));
        }
    }
}

#[test]
fn restart_is_in_an_event_a_metric_and_why_with_no_token_or_route_to_the_operator() {
    let namespace = operator::create_namespace(&[]);
    let no_token = "template: {spec: {automountServiceAccountToken: false}}";
    namespace.create("jobs", &build_job(2, TRAINER, 5, no_token));
    let (master, worker) = (
        namespace.wait_for_pod_index(0, &[]),
        namespace.wait_for_pod_index(1, &[]),
    );
    let _block = EgressBlock::install(&[&master, &worker]);
    wait_for_attempt(&namespace, &worker, 0);
    assert_eq!(get_first_wait(&namespace, "job/j")["restarts"], 0);

    create_file(&namespace, &worker, "fail");
    let location = format!(
        "in pod {} on node {}",
        get_name(&worker),
        as_str(&worker["spec"]["nodeName"])
    );
    let failure = format!("rank 1 exited with code 42, {location}; restart 1 of 5, 4 left");
    assert_eq!(wait_for_restart_events(&namespace, 1), [failure.as_str()]);

    let replacement = namespace.replace_pod(1);
    wait_for_attempt(&namespace, &replacement, 2);
    let loss = format!("rank 1 was lost, {location}; restart 2 of 5, 3 left");
    assert_eq!(wait_for_restart_events(&namespace, 2), [failure, loss]);

    // The count outlasts the Events, and the job.
    for pod in [&master, &replacement] {
        create_file(&namespace, pod, "done");
    }
    wait_for_job_condition(&namespace, "j", "Complete");
    for cause in ["cause=\"failure\"", "cause=\"lost\""] {
        assert_eq!(
            get_metric(&namespace, "group_restarts_total", cause),
            1.0,
            "{cause}"
        );
    }
    namespace.kubectl("delete events --all");
    assert_eq!(get_first_wait(&namespace, "job/j")["restarts"], 2);
    let report = run_why(&namespace, "job/j").unwrap();
    assert!(
        report.contains("Restart: 2 of 5; last cause: rank 1 was lost"),
        "{report}"
    );
}

/// The master reports through Events and the worker through its readiness, so both are covered.
#[test]
fn group_that_waits_for_a_rank_counts_as_waiting_until_the_rank_returns() {
    let namespace = operator::create_namespace(&[]);
    let gpus = "restarts.test/gpu";
    let node = run_command("kubectl get nodes -o jsonpath={.items[0].metadata.name}");
    let capacity = json!({"status": {"capacity": {gpus: "100"}}});
    run_command(&format!(
        "kubectl patch node {node} --subresource=status --type=merge -p {capacity}"
    ));
    let mut job = build_job(3, TRAINER, 5, "");
    job["spec"]["template"]["spec"]["containers"][0]["resources"] = json!({"limits": {gpus: 4}});
    namespace.create("jobs", &job);
    let pods = [0, 1, 2].map(|index| namespace.wait_for_pod_index(index, &[]));
    for pod in &pods {
        wait_for_attempt(&namespace, pod, 0);
    }
    namespace.kubectl("create quota no-pods --hard=pods=0");
    namespace.wait_for_value("resourcequotas/no-pods", "/status/hard/pods", "0");
    namespace.kubectl(&format!("delete pod {} --wait=false", get_name(&pods[2])));

    let reason = "reason=\"PodsRefused\"";
    wait_until("2 waiting pods", || {
        get_metric(&namespace, "waiting_pods", reason) == 2.0
    });
    let wait = wait_for_cause(&namespace, "job/j", "PodsRefused", "quota");
    assert_eq!(
        wait["waiting"],
        json!([get_name(&pods[0]), get_name(&pods[1])]),
        "{wait}"
    );
    assert_eq!(wait["passed"], 0, "{wait}");
    wait_until("idle GPU seconds", || {
        get_metric(&namespace, "idle_gpu_seconds_total", reason) > 0.0
    });

    namespace.kubectl("delete quota no-pods");
    // An update makes the Job's controller retry at once, and not after its backoff.
    namespace.kubectl("annotate job j retry=now");
    wait_for_attempt(&namespace, &pods[0], 1);
    wait_until("no waiting pod", || {
        get_metric(&namespace, "waiting_pods", "") == 0.0
    });
    assert_eq!(get_first_wait(&namespace, "job/j")["waiting"], json!([]));
}

#[test]
fn exit_code_with_a_fail_job_rule_uses_no_restart() {
    let namespace = operator::create_namespace(&[]);
    let policy =
        "podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [42]}}]}";
    namespace.create("jobs", &build_job(2, RANK_1_FAILS, 5, policy));
    assert_eq!(
        wait_for_job_condition(&namespace, "j", "Failed"),
        "PodFailurePolicy"
    );
    let pods = json!(namespace.list("pods")).to_string();
    assert!(
        pods.contains("with a fatal exit code") && pods.contains("restarts=0/5"),
        "{pods}"
    );
    assert_eq!(
        namespace.list_events("j", "GroupRestarted"),
        [] as [Value; 0]
    );
}

#[test]
fn why_names_the_log_of_the_rank_that_used_up_the_restarts() {
    let namespace = operator::create_namespace(&[]);
    // With a limit for each index, the Job deletes no pod when another fails.
    let spec = "backoffLimit: null, backoffLimitPerIndex: 0";
    namespace.create("jobs", &build_job(3, RANK_1_FAILS, 2, spec));
    let failed_pod = namespace.wait_for_pod_index(1, &[]);
    wait_for_job_condition(&namespace, "j", "Failed");
    let remedy = format!("Read kubectl logs {} -c trainer", get_name(&failed_pod));
    let wait = wait_for_cause(&namespace, "job/j", "RankFailed", &remedy);
    assert!(
        as_str(&wait["message"]).starts_with("rank 1 failed first: "),
        "{wait}"
    );
    assert_eq!(wait["restarts"], 2);
    assert_eq!(wait_for_restart_events(&namespace, 2).len(), 2);
}

#[test]
fn job_with_a_success_policy_completes_when_its_driver_does() {
    let namespace = operator::create_namespace(&[]);
    namespace.apply(&read_case("leader-finishes"));
    assert_eq!(
        wait_for_job_condition(&namespace, "lead", "Complete"),
        "SuccessPolicy"
    );
}

#[test]
fn rendezvous_job_succeeds_with_the_roles_in_succeeds_with() {
    let namespace = operator::create_namespace(&[]);
    let roles = [
        ("server", 2, "exec sleep 600"),
        ("driver", 1, "echo driver ran"),
    ];
    let job = jobs::build_rendezvous_job("maxRestarts: 2, succeedsWith: [driver]", &roles);
    namespace.create("rendezvousjobs", &job);
    namespace.wait_for_value(jobs::JOB, "/status/phase", "Succeeded");
    let driver = namespace
        .wait_for_pods("wait-for-master.io/role=driver", 1)
        .remove(0);
    let log = namespace.read_log(&driver, "trainer");
    assert_eq!(log.matches("driver ran").count(), 1, "{log}");
}

#[test]
fn ambiguous_trainer_gets_a_warning_whose_fix_makes_the_group_restart() {
    let manifests = read_case("daemon-first");
    let ambiguous = operator::create_namespace(&[]);
    ambiguous.apply(&manifests);
    let pod_name = ambiguous.wait_for_pods("app=daemon", 2).remove(0);
    let warning = ambiguous.wait_for_event(&pod_name, "InjectionWarning");
    assert!(
        warning.contains("kubectl.kubernetes.io/default-container"),
        "{warning}"
    );
    drop(ambiguous);

    let namespace = operator::create_namespace(&[]);
    let fixed = "annotations:\n        kubectl.kubernetes.io/default-container: trainer";
    namespace.apply(&manifests.replace("annotations:", fixed));
    wait_for_job_condition(&namespace, "daemon", "Complete");
    for pod_name in namespace.wait_for_pods("app=daemon", 2) {
        namespace.wait_for_log(&pod_name, "trainer", "attempt [1]");
    }
}

#[test]
fn group_fails_when_backoff_limit_per_index_forbids_replacing_a_rank() {
    let namespace = operator::create_namespace(&[]);
    let spec = "backoffLimit: null, backoffLimitPerIndex: 0";
    namespace.create("jobs", &build_job(3, TRAINER, 5, spec));
    let pods = [0, 1, 2].map(|index| namespace.wait_for_pod_index(index, &[]));
    for pod in &pods {
        wait_for_attempt(&namespace, pod, 0);
    }
    namespace.kubectl(&format!("delete pod {} --wait=false", get_name(&pods[2])));
    assert_eq!(
        wait_for_job_condition(&namespace, "j", "Failed"),
        "FailedIndexes"
    );
    for pod in &pods[..2] {
        let log = namespace.read_log(get_name(pod), "trainer");
        assert_eq!(log.matches("attempt [").count(), 1, "{log}");
    }
}

#[test]
fn barrier_is_cancelled_for_the_new_rank_after_scaling_from_3_to_2_to_3() {
    let namespace = operator::create_namespace(&[]);
    namespace.add_stateful_set(3, build_template(TRAINER, "max-restarts: 5"));
    let pods = [0, 1, 2].map(|index| namespace.wait_for_pod_index(index, &[]));
    for pod in &pods {
        wait_for_attempt(&namespace, pod, 0);
    }
    namespace.kubectl("scale statefulset j --replicas=2");
    for pod in &pods[..2] {
        wait_until("a restarted container past its waiter", || {
            let pod = namespace
                .get(&format!("pods/{}", get_name(pod)))
                .unwrap_or_default();
            let status = &pod["status"]["containerStatuses"][0];
            status["restartCount"] != 0 && status["ready"] == true
        });
    }
    namespace.kubectl("scale statefulset j --replicas=3");
    let new_rank = namespace.wait_for_pod_index(2, &[&pods[2]]);
    namespace.wait_for_log(get_name(&new_rank), "trainer", "attempt [");
}
