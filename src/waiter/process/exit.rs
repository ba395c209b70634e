//! The waiter's errors, each with an exit code and a message. The message is written to standard
//! error, and to the container's termination log for `kubectl describe pod`.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::common::args::WRAPPED_PREFIX;

const KUBERNETES_TERMINATION_LOG: &str = "/dev/termination-log";
/// The kubelet keeps only the end of a longer message, which would lose the cause.
const MAX_TERMINATION_LOG_BYTES: usize = 4096;
const TIMEOUT_EXIT_CODE: u8 = 124;

#[derive(Clone, Default)]
pub struct TerminationLog {
    pub file: LogFile,
    /// COMMAND shares the file, so the waiter's own messages start with [`WRAPPED_PREFIX`].
    pub is_wrapped: bool,
}

#[derive(Clone, Default)]
pub enum LogFile {
    /// `/dev/termination-log`, which is used only if it exists.
    #[default]
    Kubernetes,
    Named(PathBuf),
    None,
}

impl TerminationLog {
    /// Returns `None` if there is no termination log.
    fn open(&self, should_append: bool) -> io::Result<Option<File>> {
        let mut options = File::options();
        options
            .write(true)
            .append(should_append)
            .truncate(!should_append);
        match &self.file {
            LogFile::Kubernetes => options.open(KUBERNETES_TERMINATION_LOG).map(Some),
            LogFile::Named(path) => options.create(true).open(path).map(Some),
            LogFile::None => Ok(None),
        }
    }

    /// Keeps what COMMAND has written to the same file.
    pub fn append_line(&self, line: &str) -> io::Result<()> {
        let Some(mut file) = self.open(true)? else {
            return Ok(());
        };
        let separator = if file.metadata()?.len() > 0 { "\n" } else { "" };
        writeln!(file, "{separator}{line}")
    }
}

pub struct Exit {
    pub code: u8,
    pub message: String,
    /// The failure is COMMAND's, so the message gets no [`WRAPPED_PREFIX`].
    is_from_command: bool,
    /// Follows `message` in the termination log. Empty, or one complete line.
    status_line: String,
}

impl Exit {
    fn new(code: u8, message: String) -> Self {
        Self {
            code,
            message,
            is_from_command: false,
            status_line: String::new(),
        }
    }

    pub fn failure(message: String) -> Self {
        Self::new(1, message)
    }

    pub fn usage(message: String) -> Self {
        Self::new(2, message)
    }

    pub fn timed_out(message: String) -> Self {
        Self::new(TIMEOUT_EXIT_CODE, message)
    }

    pub fn from_command(code: u8, message: String) -> Self {
        Self {
            is_from_command: true,
            ..Self::new(code, message)
        }
    }

    pub fn cannot_start(error: io::Error) -> Self {
        Self::failure(format!("can't start: {error}"))
    }

    pub fn cannot_run(program: &Path, error: &io::Error) -> Self {
        let code = if error.kind() == ErrorKind::NotFound {
            127
        } else {
            126
        };
        Self::new(code, format!("can't run {}: {error}", program.display()))
    }

    /// `activity` completes the sentence "stopped by signal 15 while".
    pub fn signal(number: u8, activity: &str) -> Self {
        Self::new(
            128 + number,
            format!("stopped by signal {number} while {activity}"),
        )
    }

    pub fn is_timeout(&self) -> bool {
        self.code == TIMEOUT_EXIT_CODE
    }

    /// Writes the termination log, and then standard error, which may block. If it does, the
    /// watchdog calls this too, and only the first call has an effect.
    pub fn report(&self, log: &TerminationLog) {
        static REPORTED: AtomicBool = AtomicBool::new(false);
        if REPORTED.swap(true, Ordering::Relaxed) {
            return;
        }
        if let (Err(error), LogFile::Named(path)) = (self.write_to(log), &log.file) {
            let path = path.display();
            tracing::warn!("can't write the termination log {path}: {error}");
        }
        tracing::error!("{}", self.message);
    }

    pub fn write_to(&self, log: &TerminationLog) -> io::Result<()> {
        let Some(mut file) = log.open(false)? else {
            return Ok(());
        };
        let prefix = if log.is_wrapped && !self.is_from_command {
            WRAPPED_PREFIX
        } else {
            ""
        };
        let max_bytes = MAX_TERMINATION_LOG_BYTES - prefix.len() - 1 - self.status_line.len();
        let end = self.message.floor_char_boundary(max_bytes);
        write!(
            file,
            "{prefix}{}\n{}",
            &self.message[..end],
            self.status_line
        )
    }

    pub fn with_status_line(mut self, line: String) -> Self {
        self.status_line = line + "\n";
        self
    }

    pub fn with_hint(mut self, hint: &str) -> Self {
        self.message += &format!("; {hint}");
        self
    }
}
