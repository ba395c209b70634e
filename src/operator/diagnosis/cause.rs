//! The result of a diagnosis: a [`Cause`], a message and a remedy.

use std::fmt;

use serde::Serialize;
use strum::IntoStaticStr;

use crate::operator::api::warning::{Warning, strip_not_injected_prefix};
use crate::operator::k8s::pod::Pod;
use crate::operator::k8s::text::strip_control_sequences;

/// An Event's message is limited to 1,024 bytes, which must also fit our message and remedy.
const MAX_DETAIL_BYTES: usize = 500;

/// The reason of Events and of the `Stuck` condition. `docs/why.md` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, IntoStaticStr)]
#[cfg_attr(test, derive(strum::VariantArray))]
pub enum Cause {
    Starting,
    Queued,
    Unschedulable,
    Gated,
    WorkloadSuspended,
    PodsRefused,
    ImagePullFailed,
    VolumeFailed,
    SandboxFailed,
    ContainerMisconfigured,
    InitContainerFailed,
    CrashLoop,
    OutOfMemory,
    StuckTerminating,
    NodeLost,
    MasterFinished,
    MasterMissing,
    NoSuchService,
    WrongNamespace,
    WrongSubdomain,
    WrongHostname,
    NoEndpoints,
    MasterNotPublished,
    PortClosed,
    PortBlocked,
    DnsBlocked,
    MasterElsewhere,
    NotInjected,
    InjectionWarning,
    RankFailed,
    GroupMismatch,
    Unexplained,
}

impl Cause {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Whether a user may have to act. `Starting` and `Queued` resolve without intervention.
    pub fn is_warning(self) -> bool {
        !matches!(self, Self::Starting | Self::Queued)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Diagnosis {
    pub cause: Cause,
    /// Contains no count or age, so that the same fault always gives the same text.
    pub message: String,
    pub remedy: String,
    /// The cause is a rolling update that is making progress.
    #[serde(skip)]
    pub is_rollout: bool,
    /// The container whose last log line `why` shows.
    #[serde(skip)]
    pub log: Option<LogSource>,
    /// The admission warning that `message` quotes.
    #[serde(skip)]
    pub quoted_warning: Option<Warning>,
}

/// A container's log. `Display` gives the `kubectl logs` command for it.
#[derive(Clone, Debug, PartialEq)]
pub struct LogSource {
    pub pod: String,
    pub container: String,
}

impl LogSource {
    pub fn new(pod: &Pod, container: &str) -> Self {
        Self {
            pod: pod.name().to_owned(),
            container: container.to_owned(),
        }
    }
}

impl fmt::Display for LogSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kubectl logs {} -c {}", self.pod, self.container)
    }
}

impl Diagnosis {
    pub fn new(cause: Cause, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            cause,
            message: message.into(),
            remedy: remedy.into(),
            is_rollout: false,
            log: None,
            quoted_warning: None,
        }
    }

    pub fn needs_action(&self) -> bool {
        self.cause.is_warning() && !self.is_rollout
    }

    pub fn starting(message: String) -> Self {
        Self::new(Cause::Starting, message, "Wait.")
    }

    /// Appends the message of an admission `warning`, and records that it is quoted.
    pub fn with_warning(mut self, warning: &Warning) -> Self {
        self.quoted_warning = Some(warning.clone());
        self.with_detail(strip_not_injected_prefix(&warning.message))
    }

    /// Appends a message from Kubernetes, sanitized and truncated to `MAX_DETAIL_BYTES`. Does
    /// nothing if `detail` is empty.
    pub fn with_detail(mut self, detail: &str) -> Self {
        let detail = sanitize_line(detail);
        let detail = detail.trim_end_matches('.');
        if detail.is_empty() {
            return self;
        }
        let truncated = &detail[..detail.floor_char_boundary(MAX_DETAIL_BYTES)];
        let ellipsis = if truncated.len() < detail.len() {
            "…"
        } else {
            ""
        };
        self.message = format!("{}: {truncated}{ellipsis}", self.message);
        self
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. {}", self.message, self.remedy)
    }
}

/// Removes terminal control sequences from `text`, and joins its lines with single spaces.
pub fn sanitize_line(text: &str) -> String {
    let text = strip_control_sequences(text);
    let words: Vec<&str> = text.split_whitespace().collect();
    words.join(" ")
}
