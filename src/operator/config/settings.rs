//! Parses and merges the per-workload [`Settings`], which come from annotations, a custom resource
//! or the ConfigMap. The getters apply the built-in defaults.

use std::time::Duration;

use crate::common::framework::Framework;
use crate::common::scalar::{
    format_value_error, parse_bool, parse_duration, parse_index, suggest_name,
};
use crate::common::supervision::{NumberSet, parse_exit_codes};
use crate::common::target::{Host, Port, parse_port};
use crate::operator::api::waiter_settings::Until;
use crate::operator::k8s::names::{INJECT_LABEL, PREFIX};
use crate::operator::k8s::pod::Labels;

/// These have no key in the ConfigMap. Its `extraArgs` can give a default for `stop-timeout`.
const WORKLOAD_ONLY_SETTINGS: [&str; 4] = ["master", "port", "fatal-exit-codes", "stop-timeout"];
pub const DEFAULTABLE_SETTINGS: [&str; 9] = [
    "timeout",
    "until",
    "probe",
    "prepull",
    "sidecar",
    "wrap",
    "barrier",
    "max-restarts",
    "framework",
];
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);

/// The settings from one source. A field that it does not set is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub master: Option<Host>,
    pub port: Option<Port>,
    pub timeout: Option<Duration>,
    pub until: Option<Until>,
    pub probe: Option<bool>,
    pub prepull: Option<bool>,
    pub sidecar: Option<bool>,
    pub wrap: Option<bool>,
    pub barrier: Option<bool>,
    /// The inner `None` is `off`, which overrides a default.
    pub max_restarts: Option<Option<u32>>,
    pub fatal_exit_codes: Option<NumberSet>,
    pub stop_timeout: Option<Duration>,
    pub framework: Option<Framework>,
}

pub fn list_setting_names() -> Vec<&'static str> {
    [&WORKLOAD_ONLY_SETTINGS[..], &DEFAULTABLE_SETTINGS[..]].concat()
}

fn parse_max_restarts(text: &str) -> Result<Option<u32>, String> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    let max_restarts = parse_index(text).map_err(|problem| format!("{problem}, or off"))?;
    Ok(Some(max_restarts))
}

impl Settings {
    /// Parses `text` and sets the setting `name`.
    pub fn set(&mut self, name: &str, text: &str) -> Result<(), String> {
        let text = text.trim();
        match name {
            "master" if text.contains(':') && text.parse::<Host>().is_err() => {
                return Err(
                    "expected a DNS name or an IP address; the port is a setting of its own".into(),
                );
            }
            "master" => self.master = Some(text.parse()?),
            "port" => self.port = Some(parse_port(text)?),
            "timeout" => self.timeout = Some(parse_duration(text)?),
            "until" => self.until = Some(text.parse()?),
            "probe" => self.probe = Some(parse_bool(text)?),
            "prepull" => self.prepull = Some(parse_bool(text)?),
            "sidecar" => self.sidecar = Some(parse_bool(text)?),
            "wrap" => self.wrap = Some(parse_bool(text)?),
            "barrier" => self.barrier = Some(parse_bool(text)?),
            "max-restarts" => self.max_restarts = Some(parse_max_restarts(text)?),
            "fatal-exit-codes" => self.fatal_exit_codes = Some(parse_exit_codes(text)?),
            "stop-timeout" => self.stop_timeout = Some(parse_duration(text)?),
            "framework" => self.framework = Some(text.parse()?),
            _ => {
                return Err(format!(
                    "there is no such setting; {}",
                    suggest_name(name, &list_setting_names())
                ));
            }
        }
        Ok(())
    }

    pub fn from_annotations(annotations: &Labels) -> Result<Self, String> {
        let mut settings = Self::default();
        for (key, value) in annotations {
            let result = match key.strip_prefix(PREFIX) {
                Some(_) if key == INJECT_LABEL => {
                    Err("this must be a label, not an annotation".into())
                }
                Some(name) => settings.set(name, value),
                None => Ok(()),
            };
            result.map_err(|problem| {
                format_value_error(&format!("annotation {key}"), value, &problem)
            })?;
        }
        Ok(settings)
    }

    /// Takes each unset field from `fallback`.
    pub fn or(self, fallback: &Self) -> Self {
        Self {
            master: self.master.or_else(|| fallback.master.clone()),
            port: self.port.or(fallback.port),
            timeout: self.timeout.or(fallback.timeout),
            until: self.until.or(fallback.until),
            probe: self.probe.or(fallback.probe),
            prepull: self.prepull.or(fallback.prepull),
            sidecar: self.sidecar.or(fallback.sidecar),
            wrap: self.wrap.or(fallback.wrap),
            barrier: self.barrier.or(fallback.barrier),
            max_restarts: self.max_restarts.or(fallback.max_restarts),
            fatal_exit_codes: self
                .fatal_exit_codes
                .or_else(|| fallback.fatal_exit_codes.clone()),
            stop_timeout: self.stop_timeout.or(fallback.stop_timeout),
            framework: self.framework.or(fallback.framework),
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    pub fn until(&self) -> Until {
        self.until.unwrap_or(Until::Started)
    }

    pub fn probe(&self) -> bool {
        self.probe.unwrap_or(false)
    }

    pub fn prepull(&self) -> bool {
        self.prepull.unwrap_or(true)
    }

    pub fn sidecar(&self) -> bool {
        self.sidecar.unwrap_or(false)
    }

    pub fn max_restarts(&self) -> Option<u32> {
        self.max_restarts.flatten()
    }

    pub fn wrap(&self) -> bool {
        self.wrap.unwrap_or(false) || self.max_restarts().is_some()
    }

    pub fn barrier(&self) -> bool {
        self.barrier.unwrap_or(false) || self.max_restarts().is_some()
    }
}
