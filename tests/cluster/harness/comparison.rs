//! Runs a Job with and without the label, and compares what its pods report.

use serde_json::Value;

use crate::namespace::as_str;
use crate::node::wait_until_some;
use crate::operator;
use crate::workloads::get_name;

const LABEL: &str = "wait-for-master.io/inject: 'true'";

/// `expected` has, in sorted order, each pod's final phase and each line that its container `main`
/// logs after `RESULT`. Returns the logs of the labelled pods' waiters.
pub fn assert_same_with_and_without_label(manifests: &str, expected: &[&str]) -> String {
    assert!(manifests.contains(LABEL));
    let unlabelled = manifests.replace(LABEL, "unlabelled: 'true'");
    std::thread::scope(|scope| {
        scope.spawn(|| assert_job_results(&unlabelled, expected));
        assert_job_results(manifests, expected)
    })
}

fn assert_job_results(manifests: &str, expected: &[&str]) -> String {
    let namespace = operator::create_namespace(&[]);
    namespace.apply(manifests);
    let has_finished = |job: &Value| {
        let mut conditions = crate::namespace::as_array(&job["status"]["conditions"]).iter();
        conditions.any(|condition| ["Complete", "Failed"].contains(&as_str(&condition["type"])))
    };
    wait_until_some("the Job to finish", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        namespace.list("jobs").into_iter().find(has_finished)
    });
    let (mut results, mut waiter_logs) = (Vec::new(), String::new());
    for pod in namespace.list("pods") {
        results.push(as_str(&pod["status"]["phase"]).to_owned());
        let log = namespace.read_log(get_name(&pod), "main");
        let lines = log.lines().filter_map(|line| line.strip_prefix("RESULT "));
        results.extend(lines.map(str::to_owned));
        waiter_logs += &namespace.read_log(get_name(&pod), "wait-for-master");
    }
    results.sort();
    assert_eq!(results, expected);
    let hook_failures = namespace.list("events?fieldSelector=reason=FailedPostStartHook");
    assert!(hook_failures.is_empty(), "{hook_failures:?}");
    waiter_logs
}
