//! Builds the report that `why` prints, from the diagnoses and the last log line of the relevant
//! containers. Its JSON form is a public interface.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::pin::pin;

use futures_util::AsyncReadExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::LogParams;
use kube::{Api, Client};
use serde::Serialize;

use super::subject::Subject;
use crate::operator::diagnosis::cause::{Diagnosis, LogSource};
use crate::operator::diagnosis::groups::{GroupDiagnosis, diagnose_namespace, diagnose_object};
use crate::operator::diagnosis::snapshot::Snapshot;
use crate::operator::diagnosis::timeline::Timeline;
use crate::operator::k8s::client::get_status_code;
use crate::operator::k8s::text::strip_control_sequences;
use crate::operator::model::pod_state::PodState;
use crate::operator::model::progress::WaiterState;
use crate::operator::model::restarts::GroupRestart;

/// More than admission ever produces. The limit is needed because any user can write a pod's
/// record.
const MAX_WARNINGS: usize = 16;
const MAX_LOG_LINE_CHARS: usize = 1000;
/// The number of groups that fit on a screen. Logs are read only for these.
pub const MAX_GROUPS_SHOWN: usize = 3;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub kind: String,
    pub name: String,
    pub namespace: String,
    /// Groups that need action come first, then those with the most GPUs and pods.
    pub waits: Vec<WaitReport>,
    /// The object's own `status.conditions`.
    pub conditions: Vec<ConditionReport>,
    pub forbidden: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WaitReport {
    /// The topmost owner as `Kind/name`, or else the first pod.
    pub job: String,
    /// The live pods, and their GPUs.
    pub pods: usize,
    pub gpus: u64,
    /// The address, as `HOST[:PORT]`.
    pub master: Option<String>,
    pub master_pod: Option<String>,
    /// The pods that are blocked at their waiter, and the longest wait among them.
    pub waiting: Vec<String>,
    pub seconds: u64,
    /// Whether a pod in `waiting` has terminated, as after its waiter's timeout.
    pub gave_up: bool,
    pub passed: usize,
    /// Running pods that don't show whether they have passed the waiter in front of their command.
    pub wrapped: usize,
    /// The restarts in place that the group has used.
    pub restarts: u32,
    #[serde(skip)]
    pub last_restart: Option<GroupRestart>,
    pub stuck: bool,
    #[serde(flatten)]
    pub diagnosis: Option<Diagnosis>,
    /// The distinct admission warnings of the pods.
    pub warnings: Vec<String>,
    pub timeline: Option<Timeline>,
    pub log: Option<String>,
    /// The pod and container that `log` is from.
    #[serde(skip)]
    pub log_source: Option<LogSource>,
}

#[derive(Serialize)]
pub struct ConditionReport {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

impl Report {
    pub fn for_object(subject: &Subject, snapshot: &Snapshot) -> Self {
        let reference = &subject.reference;
        let conditions = subject.conditions.iter().map(|condition| ConditionReport {
            kind: condition.type_.clone(),
            status: condition.status.clone(),
            reason: condition.reason.clone(),
            message: condition.message.clone(),
        });
        let waits = diagnose_object(snapshot, reference);
        Self {
            conditions: conditions.collect(),
            ..Self::new(&reference.kind, &reference.name, waits, snapshot)
        }
    }

    pub fn for_namespace(snapshot: &Snapshot) -> Self {
        Self::new(
            "Namespace",
            &snapshot.namespace,
            diagnose_namespace(snapshot),
            snapshot,
        )
    }

    fn new(kind: &str, name: &str, waits: Vec<GroupDiagnosis<'_>>, snapshot: &Snapshot) -> Self {
        let mut waits = Vec::from_iter(
            waits
                .iter()
                .map(|wait| WaitReport::from_group(wait, snapshot)),
        );
        waits.sort_by_key(|wait| {
            let cost = (wait.gpus, wait.pods, wait.seconds);
            (!wait.stuck, wait.diagnosis.is_none(), Reverse(cost))
        });
        Self {
            kind: kind.to_owned(),
            name: name.to_owned(),
            namespace: snapshot.namespace.clone(),
            waits,
            conditions: Vec::new(),
            forbidden: snapshot.forbidden.clone(),
        }
    }

    /// Adds the last log line to each shown group. Only a log says why a trainer failed, whether a
    /// connection is refused or times out, or how DNS fails.
    pub async fn add_logs(&mut self, client: &Client) {
        let pods: Api<Pod> = Api::default_namespaced(client.clone());
        for wait in self.waits.iter_mut().take(MAX_GROUPS_SHOWN) {
            let Some(source) = &wait.log_source else {
                continue;
            };
            match read_log_tail(&pods, source).await {
                Ok(tail) => wait.log = find_last_log_line(&tail),
                Err(error) if get_status_code(&error) == Some(403) => {
                    return self.forbidden.push("pods/log".to_owned());
                }
                // The diagnosis is valid without the log.
                Err(_) => {}
            }
        }
    }
}

/// Reads the last lines as bytes with a size limit, as a log may not be UTF-8 and a progress bar
/// makes one very long line.
async fn read_log_tail(pods: &Api<Pod>, source: &LogSource) -> kube::Result<Vec<u8>> {
    let params = LogParams {
        container: Some(source.container.clone()),
        tail_lines: Some(5),
        limit_bytes: Some(1 << 20),
        ..LogParams::default()
    };
    let (mut log, mut tail) = (
        pin!(pods.log_stream(&source.pod, &params).await?),
        Vec::new(),
    );
    log.read_to_end(&mut tail)
        .await
        .map_err(kube::Error::ReadEvents)?;
    Ok(tail)
}

/// The last line with a letter or digit, which skips blank lines and separators.
fn find_last_log_line(log: &[u8]) -> Option<String> {
    let text = strip_control_sequences(&String::from_utf8_lossy(log));
    let line = text
        .lines()
        .rfind(|line| line.contains(char::is_alphanumeric))?;
    Some(line.chars().take(MAX_LOG_LINE_CHARS).collect())
}

impl WaitReport {
    fn from_group(group: &GroupDiagnosis<'_>, snapshot: &Snapshot) -> Self {
        let states = Vec::from_iter(group.pods.iter().map(|pod| snapshot.get_pod_state(pod)));
        let live = Vec::from_iter(states.iter().copied().filter(|pod| pod.is_live()));
        let mut blocked =
            Vec::from_iter(group.waiters.iter().filter(|waiter| !waiter.has_passed()));
        // A master counts as blocked only once its waiter runs.
        blocked.retain(|waiter| !waiter.is_master() || waiter.get_wait_start_time().is_some());
        let get_wait_start = |pod: &PodState| pod.group_wait_since.unwrap_or(pod.created);
        let oldest = blocked
            .iter()
            .map(|waiter| get_wait_start(waiter.state))
            .min();
        let age = snapshot.now.duration_since(oldest.unwrap_or(snapshot.now));
        let current = if live.is_empty() { &states } else { &live };
        let count_pods_in_state = |state: WaiterState| {
            // A master without a waiter counts only once its trainer has started.
            let started = current
                .iter()
                .filter(|pod| pod.record.waiter.is_some() || pod.has_started_trainer);
            started
                .filter(|pod| group.is_injected && pod.waiter == state)
                .filter(|pod| pod.group_wait_since.is_none())
                .count()
        };
        let job = match (&group.owner, group.pods.first()) {
            (Some(owner), _) => format!("{}/{}", owner.kind, owner.name),
            (None, pod) => format!("Pod/{}", pod.map_or("", |pod| pod.name())),
        };
        let warnings = current.iter().flat_map(|pod| &pod.record.warnings);
        let warnings = BTreeSet::from_iter(warnings.map(|warning| &warning.message));
        let restarts = states.iter().filter_map(|pod| pod.last_restart.as_deref());
        let last_restart = restarts.max_by_key(|restart| restart.get_sort_key());
        Self {
            job,
            restarts: last_restart.map_or(0, |restart| restart.count),
            last_restart: last_restart.cloned(),
            pods: live.len(),
            gpus: live.iter().map(|pod| u64::from(pod.gpus)).sum(),
            master: group.target.as_ref().map(ToString::to_string),
            master_pod: group.master.map(|pod| pod.name().to_owned()),
            waiting: blocked
                .iter()
                .map(|waiter| waiter.pod.name().to_owned())
                .collect(),
            seconds: age.as_secs().try_into().unwrap_or(0),
            gave_up: blocked.iter().any(|waiter| waiter.pod.has_ended()),
            passed: count_pods_in_state(WaiterState::Passed),
            wrapped: count_pods_in_state(WaiterState::Unobservable),
            stuck: group
                .diagnosis
                .as_ref()
                .is_some_and(Diagnosis::needs_action),
            diagnosis: group.diagnosis.clone(),
            warnings: warnings.into_iter().take(MAX_WARNINGS).cloned().collect(),
            timeline: Timeline::from_pods(&group.pods, snapshot),
            log: None,
            log_source: select_log_source(group),
        }
    }
}

/// The log that the diagnosis names, else that of a blocked waiter, else that of a waiter whose
/// state is unknown.
fn select_log_source(group: &GroupDiagnosis<'_>) -> Option<LogSource> {
    let diagnosis_log = group
        .diagnosis
        .as_ref()
        .and_then(|diagnosis| diagnosis.log.clone());
    let waiters = || group.waiters.iter();
    let waiter = waiters()
        .find(|waiter| waiter.get_wait_start_time().is_some())
        .or_else(|| waiters().find(|waiter| waiter.is_state_unknown() && !waiter.is_master()));
    diagnosis_log.or(waiter.map(|waiter| LogSource::new(waiter.pod, &waiter.args.container)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_log_line_is_sanitized_and_skips_separators() {
        let log = b"step 1\n10%\r20%\r\x1b[31mCUDA error\xff\x1b[0m\n=====\n\n";
        assert_eq!(find_last_log_line(log).unwrap(), "CUDA error\u{fffd}");
        assert_eq!(find_last_log_line(b"\n"), None);
    }
}
