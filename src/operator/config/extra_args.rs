//! Validates the ConfigMap's `extraArgs` with the waiter's own parser, because an argument that the
//! waiter rejects would fail every injected pod.

use crate::common::args::{Args, PROGRAM, list_option_names};
use crate::common::credentials::redact_credentials;
use crate::common::scalar::suggest_name;

/// The waiter's options that `extraArgs` may set. The operator derives the others from the pod.
pub const ALLOWED_OPTIONS: [&str; 19] = [
    "interval",
    "max-interval",
    "attempt-timeout",
    "successes",
    "barrier-port",
    "fatal-exit-codes",
    "stop-timeout",
    "scout",
    "settle",
    "cluster-only",
    "nameserver",
    "resolv-conf",
    "hosts-file",
    "env-format",
    "config",
    "termination-log",
    "log-format",
    "quiet",
    "verbose",
];
const SYNTAX_HINT: &str = "write each as --flag=value";

/// Returns the options that a waiter gets from `arguments`. Opens none of the files that they name.
pub fn parse_extra_args(arguments: &[String]) -> Result<Args, String> {
    for argument in arguments {
        validate_flag_name(argument).map_err(|error| redact_credentials(&error))?;
    }
    let words = std::iter::once(PROGRAM).chain(arguments.iter().map(String::as_str));
    let args = Args::from_command_line(words, Vec::new()).map_err(|error| {
        let message = error.to_string();
        let summary = message.lines().next().unwrap_or_default();
        format!("{}; {SYNTAX_HINT}", summary.trim_start_matches("error: "))
    })?;
    args.validate()?;
    Ok(args)
}

fn validate_flag_name(argument: &str) -> Result<(), String> {
    if ["-q", "-v"].contains(&argument) {
        return Ok(());
    }
    // A positional argument would be one more target for every pod to wait for.
    let Some(flag) = argument.strip_prefix("--") else {
        return Err(format!("{argument:?} is not a flag; {SYNTAX_HINT}"));
    };
    let name = flag.split_once('=').map_or(flag, |(name, _)| name);
    if ALLOWED_OPTIONS.contains(&name) {
        Ok(())
    } else if list_option_names().contains(&name) {
        Err(format!(
            "--{name} is set by the operator, from the pod and its settings"
        ))
    } else {
        let suggestion = suggest_name(name, &ALLOWED_OPTIONS);
        Err(format!(
            "--{name} is not a flag of the waiter; {suggestion}"
        ))
    }
}
