//! `max-restarts`: PyTorch resumes from its checkpoint after a crash or the loss of either pod.

use serde_json::{Value, json};

use crate::namespace::{Namespace, parse_yaml, read_example};
use crate::node::wait_until_some;
use crate::operator;
use crate::workloads::get_name;

/// Waits until the pod has saved a step in this attempt, and returns the step at which it started.
#[track_caller]
fn wait_for_attempt(namespace: &Namespace, pod: &Value, attempt: u32) -> u32 {
    wait_until_some(&format!("attempt {attempt} in {}", get_name(pod)), || {
        let log = namespace.read_log(get_name(pod), "trainer");
        let (_, rest) = log.split_once(&format!("attempt {attempt} starts at step "))?;
        rest.contains("is saved")
            .then(|| rest.lines().next()?.parse().ok())?
    })
}

fn assert_recovers_from_crash_and_pod_loss(namespace: &Namespace) {
    let (master, worker) = (
        namespace.wait_for_pod_index(0, &[]),
        namespace.wait_for_pod_index(1, &[]),
    );
    let mut steps = vec![wait_for_attempt(namespace, &worker, 0)];
    namespace.kubectl(&format!(
        "exec {} -c trainer -- busybox killall -KILL python",
        get_name(&worker)
    ));
    steps.push(wait_for_attempt(namespace, &worker, 1));
    assert!(
        namespace
            .read_log(get_name(&master), "trainer")
            .contains("as rank 1 exited with code 137")
    );
    let worker = namespace.replace_pod(1);
    steps.push(wait_for_attempt(namespace, &worker, 2));
    steps.push(wait_for_attempt(namespace, &namespace.replace_pod(0), 3));
    assert!(steps.is_sorted_by(|one, next| one < next), "{steps:?}");
    namespace.wait_for_log(get_name(&worker), "trainer", "step 100 is saved");
    assert!(
        namespace
            .read_log(get_name(&worker), "trainer")
            .contains("attempt 2 starts")
    );
}

fn build_example_job() -> Value {
    let mut job = parse_yaml(&read_example("restart-in-place.yaml"));
    job["metadata"]["name"] = "j".into();
    job["spec"]["template"]["metadata"]["labels"]["app"] = "j".into();
    job
}

#[test]
fn indexed_job_resumes_and_succeeds() {
    let namespace = operator::create_namespace(&[]);
    namespace.apply(&build_example_job().to_string());
    assert_recovers_from_crash_and_pod_loss(&namespace);
    namespace.wait_for_value("jobs/j", "/status/succeeded", 2);
}

#[test]
fn stateful_set_resumes() {
    let (namespace, mut template) = (
        operator::create_namespace(&[]),
        build_example_job()["spec"]["template"].take(),
    );
    let script = &mut template["spec"]["containers"][0]["args"][0];
    *script = json!(format!("{}time.sleep(600)", script.as_str().unwrap()));
    namespace.add_stateful_set(2, template);
    assert_recovers_from_crash_and_pod_loss(&namespace);
}
