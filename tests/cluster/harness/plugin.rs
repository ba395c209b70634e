//! The kubectl plugin, as a user runs it.

use serde_json::Value;

use crate::namespace::{Namespace, as_str};
use crate::node::{try_run_command, wait_until_some};

const PLUGIN: &str = env!("CARGO_BIN_EXE_kubectl-wait_for_master");

pub fn run_why(namespace: &Namespace, arguments: &str) -> Result<String, String> {
    let directory = PLUGIN.rsplit_once('/').unwrap().0;
    let line = format!(
        "PATH=$PATH:{directory} kubectl wait-for-master why -n {} {arguments}",
        namespace.name
    );
    try_run_command("sh", &["-c", &line], "")
}

/// The first entry of `waits` in the JSON report, or null if there is none.
pub fn get_first_wait(namespace: &Namespace, subject: &str) -> Value {
    let report = run_why(namespace, &format!("{subject} -o json")).unwrap();
    serde_json::from_str::<Value>(&report).unwrap()["waits"][0].clone()
}

/// Polls until the first entry of `waits` has `cause`, and `expected_text` in its message or
/// remedy.
#[track_caller]
pub fn wait_for_cause(
    namespace: &Namespace,
    subject: &str,
    cause: &str,
    expected_text: &str,
) -> Value {
    wait_until_some(
        &format!("why {subject} to say {cause}: {expected_text}"),
        || {
            let wait = get_first_wait(namespace, subject);
            let has_text = ["message", "remedy"]
                .iter()
                .any(|field| as_str(&wait[field]).contains(expected_text));
            (wait["cause"] == cause && has_text).then_some(wait)
        },
    )
}
