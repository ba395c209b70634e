//! The types and parsers of the values that only the waiter's options have.

use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use strum::{Display, EnumString, VariantNames};

use crate::common::scalar::{describe_variants, parse_bool, parse_duration};
use crate::common::target::{Target, Url};

pub const MAX_TARGETS: usize = 10_000;
pub const MAX_JOB_ID_BYTES: usize = 128;
/// Starts a [`Mode::Wrapped`] waiter's termination message, as its trainer writes to the same file.
pub const WRAPPED_PREFIX: &str = "wait-for-master: ";
/// Programs that often start a COMMAND, without any version suffix such as that of `python3.12`.
const COMMON_PROGRAMS: [&str; 10] = [
    "accelerate",
    "bash",
    "deepspeed",
    "mpiexec",
    "mpirun",
    "python",
    "sh",
    "srun",
    "torchrun",
    "uv",
];

/// Whether a waiter runs on the master.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = describe_variants::<Self>)]
pub enum Role {
    Auto,
    Master,
    Worker,
}

/// How the operator runs the waiter in a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = describe_variants::<Self>)]
pub enum Mode {
    Init,
    Sidecar,
    /// In the trainer's container, in front of its command.
    Wrapped,
    /// An intermediate process that starts the guard and exits.
    GuardStarter,
    /// Kills the trainer's processes if a waiter with `--max-restarts` is killed.
    Guard,
    /// An exec probe that reports the status of a waiter with `--max-restarts`.
    ReadinessProbe,
    /// The same, for a container whose readiness must not change.
    LivenessProbe,
}

#[derive(Clone, Copy, Debug, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = describe_variants::<Self>)]
pub enum EnvFormat {
    Shell,
    Plain,
    Json,
}

pub fn parse_nonzero_duration(text: &str) -> Result<Duration, String> {
    let duration = parse_duration(text)?;
    if duration.is_zero() {
        return Err("expected more than 0".into());
    }
    Ok(duration)
}

pub fn parse_ip(text: &str) -> Result<IpAddr, String> {
    text.parse().map_err(|_| "expected an IP address".into())
}

pub fn parse_path(text: &str) -> Result<PathBuf, String> {
    if text.is_empty() {
        return Err("expected a path".into());
    }
    Ok(text.into())
}

/// A job id must fit in one line of the barrier's protocol.
pub fn parse_job_id(text: &str) -> Result<String, String> {
    if text.len() > MAX_JOB_ID_BYTES || !text.chars().all(|c| matches!(c, ' '..='~')) {
        return Err(format!(
            "expected at most {MAX_JOB_ID_BYTES} printable ASCII characters"
        ));
    }
    Ok(text.to_owned())
}

/// One item of the list of targets, after its range is expanded.
pub enum ParsedTarget {
    Target(Target),
    Url(Url),
}

impl FromStr for ParsedTarget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // In `--scout off`, clap reads the second word as a target.
        if parse_bool(text).is_ok() {
            return Err(format!(
                "a switch takes its value after '=', as in --probe={text}"
            ));
        }
        match text.split_once("://") {
            Some((scheme, rest)) if !scheme.contains(':') => {
                Url::parse(scheme, rest).map(Self::Url)
            }
            _ => text.parse().map(Self::Target),
        }
    }
}

/// Returns the first of `targets` that looks like a program or a path, and not like a host.
pub fn find_command_word(targets: &[String]) -> Option<&String> {
    let is_program = |word: &str| {
        let name = word.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        COMMON_PROGRAMS.contains(&name) || word.ends_with(".py") || word.ends_with(".sh")
    };
    // A single target is more likely a host, even if it is named like a program.
    targets.iter().find(|word| {
        !word.contains(':') && (word.contains('/') || (targets.len() > 1 && is_program(word)))
    })
}
