//! Logs to standard error, one line per event, as text or JSON.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::sync::{Condvar, Mutex};
use std::thread;
use std::time::{Duration, SystemTime};

use serde_json::Value;
use strum::{EnumString, VariantNames};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::common::scalar::describe_variants;

/// Returns to the start of a terminal's line and erases it.
pub const ERASE_LINE: &str = "\r\x1b[K";
/// The background writer drops further lines while this much is unwritten.
const MAX_BACKLOG_BYTES: usize = 64 << 10;
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

/// The text that the background writer has not written yet; `None` until that is started.
static BACKLOG: Mutex<Option<String>> = Mutex::new(None);
static BACKLOG_CHANGED: Condvar = Condvar::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = describe_variants::<Self>)]
pub enum LogFormat {
    Text,
    Json,
}

/// Replaces tracing-subscriber's formatters, to keep the waiter's binary small.
#[derive(Clone, Copy)]
pub struct Logger {
    pub format: LogFormat,
    pub level: LevelFilter,
    /// A terminal shows a status line, which each event must erase first.
    pub has_status_line: bool,
}

impl Logger {
    /// Logs this crate's events only. Our own messages include a library's errors, with context.
    pub fn install(self) {
        let filter = Targets::new().with_target(env!("CARGO_CRATE_NAME"), self.level);
        tracing_subscriber::registry()
            .with(self)
            .with(filter)
            .init();
    }
}

/// Writes `text` with one call, or queues it for the background writer. Ignores write errors,
/// because a closed standard error must not stop the process.
pub fn write_stderr(text: &str) {
    if let Ok(mut backlog) = BACKLOG.lock()
        && let Some(backlog) = &mut *backlog
    {
        if backlog.len() < MAX_BACKLOG_BYTES {
            backlog.push_str(text);
            BACKLOG_CHANGED.notify_all();
        }
        return;
    }
    let _ = io::stderr().write_all(text.as_bytes());
}

/// From now on, logging does not block even if nothing reads standard error. Call [`flush`] before
/// the process exits or calls exec.
pub fn start_background_writer() {
    if let Ok(mut backlog) = BACKLOG.lock()
        && thread::Builder::new().spawn(write_backlog).is_ok()
    {
        *backlog = Some(String::new());
    }
}

fn write_backlog() -> Option<()> {
    loop {
        let backlog = BACKLOG_CHANGED.wait_while(BACKLOG.lock().ok()?, |text| !has_text(text));
        // One line per write, because COMMAND shares the pipe and only short writes are atomic.
        let line = backlog
            .ok()?
            .as_ref()?
            .split_inclusive('\n')
            .next()?
            .to_owned();
        let _ = io::stderr().write_all(line.as_bytes());
        BACKLOG.lock().ok()?.as_mut()?.drain(..line.len());
        BACKLOG_CHANGED.notify_all();
    }
}

fn has_text(backlog: &Option<String>) -> bool {
    backlog.as_ref().is_some_and(|text| !text.is_empty())
}

/// Waits until the background writer has caught up, for at most [`FLUSH_TIMEOUT`].
pub fn flush() {
    if let Ok(backlog) = BACKLOG.lock() {
        drop(BACKLOG_CHANGED.wait_timeout_while(backlog, FLUSH_TIMEOUT, |text| has_text(text)));
    }
}

impl<S: Subscriber> Layer<S> for Logger {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let level = event.metadata().level().as_str();
        let (start, end) = match self.format {
            LogFormat::Json => (
                format!(
                    r#"{{"time":"{time}","level":"{}""#,
                    level.to_ascii_lowercase()
                ),
                "}\n",
            ),
            LogFormat::Text if self.has_status_line => (format!("{ERASE_LINE}{level:5}"), "\n"),
            LogFormat::Text => (format!("{time} {level:5}"), "\n"),
        };
        let mut line = LineFormatter {
            format: self.format,
            text: start,
        };
        event.record(&mut line);
        write_stderr(&(line.text + end));
    }
}

struct LineFormatter {
    format: LogFormat,
    text: String,
}

impl LineFormatter {
    fn push(&mut self, field: &Field, value: Value) {
        let name = field.name();
        let _ = match (self.format, value.as_str()) {
            (LogFormat::Json, _) => write!(self.text, r#","{name}":{value}"#),
            (_, Some(text)) if name == "message" => {
                write!(self.text, " {}", text.replace(char::is_control, " "))
            }
            (_, Some(word)) if word.chars().all(|c| c.is_ascii_graphic() && c != '"') => {
                write!(self.text, " {name}={word}")
            }
            _ => write!(self.text, " {name}={value}"),
        };
    }
}

impl Visit for LineFormatter {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.push(field, value.into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.push(field, value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.push(field, format!("{value:?}").into());
    }
}
