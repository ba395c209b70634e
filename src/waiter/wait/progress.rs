//! Reports which targets are not ready and why: in the log, in a status line on a terminal, and in
//! the message for a timeout or a signal.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use humantime::{FormattedDuration, format_duration};
use tokio::time::{Instant, sleep};

use super::spec::TargetSpec;
use crate::common::logging::{ERASE_LINE, write_stderr};
use crate::waiter::reason::{Failure, Reason, RuntimeEnvironment};

/// An unchanged reason is logged again at this interval.
const LOG_REPEAT_INTERVAL: Duration = Duration::from_secs(30);
/// The barrier's summary can change thousands of times, so its log lines are rate-limited.
const MIN_BARRIER_LOG_INTERVAL: Duration = Duration::from_secs(1);
const REDRAW_INTERVAL: Duration = Duration::from_millis(125);
const SPINNER_FRAMES: [char; 4] = ['|', '/', '-', '\\'];
const MAX_DESCRIBED_TARGETS: usize = 3;
// With line wrapping disabled, a status that is wider than the terminal stays on one line.
const DISABLE_WRAP: &str = "\x1b[?7l";
const ENABLE_WRAP: &str = "\x1b[?7h";

struct FailingTarget {
    name: String,
    failure: Failure,
    /// `None` for a provisional failure, which is not logged.
    log_time: Option<Instant>,
}

impl FailingTarget {
    fn describe_failure(&self, environment: RuntimeEnvironment) -> String {
        let Failure {
            reason,
            detail,
            nameserver,
        } = &self.failure;
        let nameserver = nameserver
            .map(|address| format!(" at {address}"))
            .unwrap_or_default();
        let (name, hint) = (&self.name, reason.get_hint(environment));
        format!("{name}: {reason} (tried {detail}{nameserver}); {hint}")
    }
}

pub struct ProgressReporter {
    start_time: Cell<Instant>,
    environment: RuntimeEnvironment,
    has_status_line: bool,
    /// Keyed by the target's index, so the master is first.
    failing_targets: RefCell<BTreeMap<usize, FailingTarget>>,
    /// A description of each target whose last try passed, but that has not reached `--successes`.
    passing_targets: RefCell<BTreeMap<usize, String>>,
    /// The missing ranks, while this process waits at the barrier.
    barrier_summary: RefCell<Option<String>>,
    last_logged_summary: RefCell<Option<(String, Instant)>>,
}

impl ProgressReporter {
    pub fn new(
        start_time: Instant,
        environment: RuntimeEnvironment,
        has_status_line: bool,
    ) -> Self {
        Self {
            start_time: Cell::new(start_time),
            environment,
            has_status_line,
            failing_targets: RefCell::default(),
            passing_targets: RefCell::default(),
            barrier_summary: RefCell::default(),
            last_logged_summary: RefCell::default(),
        }
    }

    /// Sets the failure to report if `--timeout` expires before any try of the target has finished.
    pub fn set_provisional_failure(&self, index: usize, target: &TargetSpec, failure: Failure) {
        let mut failing_targets = self.failing_targets.borrow_mut();
        let has_result = self.passing_targets.borrow().contains_key(&index)
            || failing_targets
                .get(&index)
                .is_some_and(|failing| failing.log_time.is_some());
        if !has_result {
            let (name, log_time) = (target.to_string(), None);
            failing_targets.insert(
                index,
                FailingTarget {
                    name,
                    failure,
                    log_time,
                },
            );
        }
    }

    /// Records a failed try. Logs it if the reason has changed, and with no status line also every
    /// `LOG_REPEAT_INTERVAL`.
    pub fn report_failure(&self, index: usize, target: &TargetSpec, failure: Failure) {
        self.passing_targets.borrow_mut().remove(&index);
        let mut failing_targets = self.failing_targets.borrow_mut();
        let mut log_time = failing_targets
            .get(&index)
            .filter(|failing| failing.failure.reason == failure.reason)
            .and_then(|failing| failing.log_time);
        if log_time
            .is_none_or(|time| !self.has_status_line && time.elapsed() >= LOG_REPEAT_INTERVAL)
        {
            log_time = Some(Instant::now());
            tracing::info!(
                target = %target,
                reason = %failure.reason,
                waited = %self.format_elapsed_seconds(),
                tried = abbreviate_detail(&failure),
                server = failure.nameserver.map(tracing::field::display),
                hint = failure.reason.get_hint(self.environment),
                "not ready"
            );
        }
        let name = target.to_string();
        failing_targets.insert(
            index,
            FailingTarget {
                name,
                failure,
                log_time,
            },
        );
    }

    /// Records a successful try, which is the last of `count` in a row.
    pub fn report_success(
        &self,
        index: usize,
        target: &TargetSpec,
        count: u32,
        required_count: u32,
    ) {
        self.clear_target(index);
        if count < required_count {
            let text =
                format!("{target}, which has passed {count} of {required_count} times in a row");
            self.passing_targets.borrow_mut().insert(index, text);
        }
    }

    pub fn clear_target(&self, index: usize) {
        self.failing_targets.borrow_mut().remove(&index);
        self.passing_targets.borrow_mut().remove(&index);
    }

    /// Records the missing ranks. Logs them if they have changed, and every `LOG_REPEAT_INTERVAL`.
    /// With a status line, only the first summary is logged.
    pub fn report_barrier_summary(&self, summary: String) {
        let mut last_logged = self.last_logged_summary.borrow_mut();
        let should_log = match &*last_logged {
            None => true,
            Some(_) if self.has_status_line => false,
            Some((text, time)) if *text == summary => time.elapsed() >= LOG_REPEAT_INTERVAL,
            Some((_, time)) => time.elapsed() >= MIN_BARRIER_LOG_INTERVAL,
        };
        if should_log {
            let waited = self.format_elapsed_seconds();
            tracing::info!(reason = %Reason::MissingRanks, %waited, roll = summary, "not ready");
            *last_logged = Some((summary.clone(), Instant::now()));
        }
        self.set_barrier_summary(summary);
    }

    /// Records the missing ranks without logging them.
    pub fn set_barrier_summary(&self, summary: String) {
        self.barrier_summary.replace(Some(summary));
    }

    pub fn clear_barrier_summary(&self) {
        self.barrier_summary.take();
    }

    /// Restarts the elapsed time, for the wait before another attempt.
    pub fn reset_start_time(&self) {
        self.start_time.set(Instant::now());
    }

    /// Describes what is not ready, for the last log line and the termination log. The master
    /// passes its current `barrier_summary`. A worker has only the last one that it received.
    pub fn describe_pending_targets(&self, barrier_summary: Option<String>) -> String {
        let failing_targets = self.failing_targets.borrow();
        let mut parts: Vec<String> = failing_targets
            .values()
            .take(MAX_DESCRIBED_TARGETS)
            .map(|failing| failing.describe_failure(self.environment))
            .collect();
        if failing_targets.len() > parts.len() {
            parts.push(format!("{} more", failing_targets.len() - parts.len()));
        }
        if let Some(summary) = barrier_summary.or(self.barrier_summary.borrow().clone()) {
            parts.insert(0, format!("the barrier: {summary}"));
        }
        if parts.is_empty() {
            parts.extend(self.passing_targets.borrow().values().next().cloned());
        }
        parts.join("; and for ")
    }

    pub fn log_ready(&self, master_address: Option<IpAddr>) {
        let waited = Duration::from_millis(self.start_time.get().elapsed().as_millis() as u64);
        let address = master_address.map(tracing::field::display);
        tracing::info!(address, waited = %format_duration(waited), "ready");
    }

    /// Runs `future`, and meanwhile redraws the status line if there is one. `timeout` is only
    /// displayed.
    pub async fn run_with_status_line<T>(
        &self,
        future: impl Future<Output = T>,
        timeout: Option<Duration>,
    ) -> T {
        tokio::select! {
            result = future => result,
            never = self.redraw_status_line(timeout), if self.has_status_line => match never {},
        }
    }

    async fn redraw_status_line(&self, timeout: Option<Duration>) -> Infallible {
        let timeout = timeout
            .map(|timeout| format!(" of {}", format_duration(timeout)))
            .unwrap_or_default();
        let mut frame_index = 0;
        loop {
            sleep(REDRAW_INTERVAL).await;
            frame_index = (frame_index + 1) % SPINNER_FRAMES.len();
            if let Some(pending) = self.describe_first_pending_target() {
                let (spinner, elapsed) =
                    (SPINNER_FRAMES[frame_index], self.format_elapsed_seconds());
                let status = format!("{spinner} {elapsed}{timeout} waiting for {pending}");
                write_stderr(&format!("{ERASE_LINE}{DISABLE_WRAP}{status}{ENABLE_WRAP}"));
            }
        }
    }

    /// The short form of [`describe_pending_targets`](Self::describe_pending_targets).
    fn describe_first_pending_target(&self) -> Option<String> {
        if let Some(summary) = &*self.barrier_summary.borrow() {
            return Some(format!("the barrier: {summary}"));
        }
        let failing_targets = self.failing_targets.borrow();
        let first = failing_targets.values().next()?;
        let mut text = first.name.clone();
        if first.log_time.is_some() {
            text += &format!(": {}", first.failure.reason);
        }
        if failing_targets.len() > 1 {
            text += &format!(" and {} more", failing_targets.len() - 1);
        }
        Some(text)
    }

    /// Formats the elapsed time in whole seconds, as in `1m 30s`.
    fn format_elapsed_seconds(&self) -> FormattedDuration {
        format_duration(Duration::from_secs(
            self.start_time.get().elapsed().as_secs(),
        ))
    }
}

/// Shortens the list of candidate names in a DNS failure, unless the log is verbose. It keeps the
/// first name that failed with the main reason, and every name that has its own error in
/// parentheses.
fn abbreviate_detail(failure: &Failure) -> String {
    if failure.nameserver.is_none() || tracing::enabled!(tracing::Level::DEBUG) {
        return failure.detail.clone();
    }
    let (mut kept_parts, mut bare_name_count, mut is_in_parentheses) = (Vec::new(), 0, false);
    for part in failure.detail.split(", ") {
        let is_bare_name = !is_in_parentheses && !part.contains('(');
        is_in_parentheses = !is_bare_name && !part.ends_with(')');
        bare_name_count += usize::from(is_bare_name);
        if !is_bare_name || bare_name_count == 1 {
            kept_parts.push(part);
        }
    }
    match bare_name_count {
        0 | 1 => failure.detail.clone(),
        _ => format!("{} and {} more", kept_parts.join(", "), bare_name_count - 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::waiter::wait::spec::ReadinessCheck;
    use std::sync::mpsc::{Sender, channel};
    use tracing::{Event, Subscriber};
    use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

    /// Sends the time of each log event.
    struct EventTimeRecorder(Sender<Instant>);

    impl<S: Subscriber> Layer<S> for EventTimeRecorder {
        fn on_event(&self, _: &Event<'_>, _: Context<'_, S>) {
            self.0.send(Instant::now()).unwrap();
        }
    }

    #[test]
    fn detail_keeps_one_of_the_names_with_the_main_reason() {
        for (detail, expected) in [
            ("m.a", "m.a"),
            ("m.a, m.b, m.c, m", "m.a and 3 more"),
            ("m.a, m.b, m (x, y, z)", "m.a, m (x, y, z) and 1 more"),
            ("m.a (x), m.b", "m.a (x), m.b"),
        ] {
            let failure = Failure {
                reason: Reason::NoSuchName,
                detail: detail.into(),
                nameserver: "127.0.0.1:53".parse().ok(),
            };
            assert_eq!(abbreviate_detail(&failure), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn reason_is_logged_when_it_changes_and_every_30_seconds() {
        let (sender, event_times) = channel();
        let subscriber = tracing_subscriber::registry().with(EventTimeRecorder(sender));
        let _guard = tracing::subscriber::set_default(subscriber);
        let start_time = Instant::now();
        let progress = ProgressReporter::new(start_time, RuntimeEnvironment::OutsideCluster, false);
        let spec = TargetSpec {
            target: "m".parse().unwrap(),
            check: ReadinessCheck::Resolved,
        };
        for second in 0..90 {
            let reason = match second {
                ..5 => Reason::NoAddress,
                _ => Reason::NoSuchName,
            };
            let failure = Failure {
                reason,
                detail: "m".into(),
                nameserver: None,
            };
            progress.report_failure(0, &spec, failure);
            sleep(Duration::from_secs(1)).await;
        }
        let seconds = event_times
            .try_iter()
            .map(|time| (time - start_time).as_secs());
        assert_eq!(Vec::from_iter(seconds), [0, 5, 35, 65]);
    }
}
