//! Makes a supervising waiter's restarts and waits visible to the cluster, with no token.
//!
//! The supervisor writes its [`GroupStatus`] to a file beside the env file. The kubelet runs this
//! binary as an exec probe, which prints that status and fails when there is something to report;
//! the kubelet copies the output into an Event. A second file holds what the probe last reported.
//!
//! The kubelet allows a pod 25 Warning Events and then one every 5 minutes, so the probe fails once
//! per change, and repeatedly only during a wait for the group. That makes a pod with a readiness
//! probe not Ready, and proves to the operator that the wait still lasts.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use crate::common::supervision::{GroupStatus, LONG_WAIT, MemberState, PROBE_PERIOD};
use crate::waiter::output::file::{AtomicFile, Destination, build_hidden_path};

const STATUS_SUFFIX: &str = "status";
const REPORT_SUFFIX: &str = "reported";
/// The kubelet may have dropped a report, and accepts another Event after this long.
const REPEAT_DELAY: Duration = Duration::from_secs(305);
/// A liveness probe reports a long wait on every run until the wait reaches this duration. That
/// covers the operator's deletion of a lost pod, and leaves some Events for the end of the wait.
const CONTINUOUS_REPORT_LIMIT: Duration = Duration::from_secs(90);
const REPEAT_MARKER: &str = " repeated";

/// Has no effect without an env file. Its modification time is when the current state began.
pub struct StatusFile(Option<PathBuf>);

impl StatusFile {
    /// Removes the files of the container's previous run.
    pub fn create(env_file: Option<&Destination>) -> Self {
        let Some(Destination::File(env_file)) = env_file else {
            return Self(None);
        };
        for suffix in [STATUS_SUFFIX, REPORT_SUFFIX] {
            let _ = fs::remove_file(build_hidden_path(env_file, suffix));
        }
        Self(Some(build_hidden_path(env_file, STATUS_SUFFIX)))
    }

    pub fn write(&self, status: &GroupStatus) {
        if let Some(path) = &self.0
            && let Err(error) = AtomicFile::create(path, 0o644)
                .and_then(|file| file.commit(status.to_string().as_bytes()))
        {
            tracing::warn!("can't write the status file {}: {error}", path.display());
            // An outdated status could keep the pod not Ready.
            let _ = fs::remove_file(path);
        }
    }
}

impl Drop for StatusFile {
    fn drop(&mut self) {
        let _ = self.0.as_ref().map(fs::remove_file);
    }
}

/// Returns a file's text and the time since it was written.
fn read_with_age(path: &Path) -> Option<(String, Duration)> {
    let file = fs::File::open(path).ok()?;
    let age = file.metadata().ok()?.modified().ok()?.elapsed();
    Some((io::read_to_string(file).ok()?, age.unwrap_or_default()))
}

/// Passes if there is no status, as when COMMAND runs unsupervised.
pub fn run_probe(env_file: &Path, is_readiness_probe: bool) -> ExitCode {
    let Some(status) = find_status_to_report(env_file, is_readiness_probe) else {
        return ExitCode::SUCCESS;
    };
    let _ = writeln!(io::stdout(), "{status}");
    ExitCode::FAILURE
}

fn find_status_to_report(env_file: &Path, is_readiness_probe: bool) -> Option<GroupStatus> {
    let (text, age) = read_with_age(&build_hidden_path(env_file, STATUS_SUFFIX))?;
    let mut status = GroupStatus::find(&text)?;
    if status.state == MemberState::Waiting {
        status.waited = age;
    }
    let is_long_wait = status.waited >= LONG_WAIT;
    let report = format!("{} {is_long_wait}", status.restarts);
    let report_path = build_hidden_path(env_file, REPORT_SUFFIX);
    let initial = || (format!("0 false{REPEAT_MARKER}"), Duration::MAX);
    let (last_report, report_age) = read_with_age(&report_path).unwrap_or_else(initial);

    let is_unready = is_readiness_probe && status.waited >= PROBE_PERIOD;
    // Consecutive failures of a readiness probe are reserved for a wait.
    let has_just_failed = is_readiness_probe && report_age < PROBE_PERIOD * 3 / 2;
    let has_changed = last_report.trim_end_matches(REPEAT_MARKER) != report;
    let needs_repeat = is_long_wait || !last_report.ends_with(REPEAT_MARKER);
    let is_reported_continuously = is_long_wait && status.waited < CONTINUOUS_REPORT_LIMIT;
    let report = if is_unready || is_reported_continuously || has_changed && !has_just_failed {
        report
    } else if needs_repeat && report_age >= REPEAT_DELAY {
        report + REPEAT_MARKER
    } else {
        return None;
    };
    // A report that can't be recorded would be made on every run.
    (fs::write(report_path, report).is_ok() || is_unready).then_some(status)
}
