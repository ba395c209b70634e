//! Decides the value of each variable for the env file and COMMAND, and renders the env file.
//!
//! An explicit option takes precedence over the variable's inherited value, and that over a value
//! derived from other variables.

use std::env::{self, VarError};
use std::net::IpAddr;

use serde_json::Value;

use crate::common::args::EnvFormat;
use crate::common::framework::{COMMON_VARIABLES, Framework, VariableKind};
use crate::common::target::Target;
use crate::common::topology::{Environment, is_port_only};

pub const ATTEMPT_VARIABLE: &str = "RENDEZVOUS_ATTEMPT";

pub type Assignment = (&'static str, String);

struct Entry {
    name: &'static str,
    kind: VariableKind,
    /// `None` if unknown. The master's address is known only after the wait.
    value: Option<String>,
}

pub struct TrainerEnv {
    entries: Vec<Entry>,
    /// Additional variables for the launcher in COMMAND, such as torchrun.
    launcher_variables: Vec<Assignment>,
    rank: Option<u32>,
}

impl TrainerEnv {
    pub fn new(sources: &VariableSources<'_>, framework: Framework) -> Self {
        let build_entry = |&(name, kind)| Entry {
            name,
            kind,
            value: sources.resolve_value(name, kind),
        };
        Self {
            entries: COMMON_VARIABLES
                .iter()
                .chain(framework.variables())
                .map(build_entry)
                .collect(),
            launcher_variables: Vec::new(),
            rank: sources.rank,
        }
    }

    pub fn get_value(&self, name: &str) -> Option<&str> {
        let entry = self.entries.iter().find(|entry| entry.name == name)?;
        entry.value.as_deref()
    }

    /// Adds a launcher variable, unless one with this name was already added.
    pub fn add(&mut self, name: &'static str, value: String) {
        if self
            .launcher_variables
            .iter()
            .all(|(added, _)| *added != name)
        {
            self.launcher_variables.push((name, value));
        }
    }

    pub fn remove(&mut self, predicate: impl Fn(&str) -> bool) {
        self.entries.retain(|entry| !predicate(entry.name));
    }

    /// Returns a warning about the first of the framework's variables that has no value, if the
    /// trainer would fail or run alone without it.
    pub fn describe_missing_variable(&self) -> Option<String> {
        let framework_entries = &self.entries[COMMON_VARIABLES.len()..];
        for entry in framework_entries
            .iter()
            .filter(|entry| entry.value.is_none())
        {
            let cause = match entry.kind {
                VariableKind::Endpoint => "the master has no port; give HOST:PORT",
                VariableKind::Size if self.rank.is_some() => {
                    "there is a rank but no size; give --world-size"
                }
                _ => continue,
            };
            return Some(format!("{} is left out, as {cause}", entry.name));
        }
        None
    }

    pub fn build_assignments(&self, master_ip: Option<IpAddr>) -> Vec<Assignment> {
        let assign = |entry: &Entry| match entry.kind {
            VariableKind::Ip => Some((entry.name, master_ip?.to_string())),
            _ => Some((entry.name, entry.value.clone()?)),
        };
        let assignments = self.entries.iter().filter_map(assign);
        assignments
            .chain(self.launcher_variables.iter().cloned())
            .collect()
    }
}

/// The job's master, rank and world size, and whether each comes from an explicit option.
pub struct VariableSources<'a> {
    pub master: Option<&'a Target>,
    pub is_master_explicit: bool,
    pub rank: Option<u32>,
    pub is_rank_explicit: bool,
    pub size: Option<u32>,
    pub is_size_explicit: bool,
    pub environment: &'a Environment,
}

impl VariableSources<'_> {
    fn resolve_value(&self, name: &str, kind: VariableKind) -> Option<String> {
        if kind == VariableKind::Ip {
            return None;
        }
        let derived = self.derive_value(name, kind);
        let Some(inherited) = self.environment.get(name) else {
            return derived;
        };
        if derived.is_some() && self.should_override(name, kind, inherited) {
            return derived;
        }
        // The env file holds only single lines of UTF-8. COMMAND inherits any other value unchanged.
        let is_invalid_utf8 = matches!(env::var(name), Err(VarError::NotUnicode(_)));
        if is_invalid_utf8 || inherited.contains(char::is_control) {
            return None;
        }
        Some(inherited.to_owned())
    }

    /// Returns the value that the variable gets if it is not inherited.
    fn derive_value(&self, name: &str, kind: VariableKind) -> Option<String> {
        Some(match kind {
            VariableKind::Host => self.master?.host.to_resolvable_string(),
            VariableKind::Port => self.master?.port?.to_string(),
            VariableKind::Endpoint => self.build_endpoint(name)?.to_resolvable_string(),
            VariableKind::Rank => self.rank?.to_string(),
            VariableKind::Size => self.size?.to_string(),
            VariableKind::Ip => return None,
        })
    }

    /// Returns whether the derived value replaces the `inherited` one.
    fn should_override(&self, name: &str, kind: VariableKind, inherited: &str) -> bool {
        let is_valid_target = inherited.parse::<Target>().is_ok() || is_port_only(inherited);
        match kind {
            // The inherited value may include a port.
            VariableKind::Host if name == "MASTER_ADDR" && is_valid_target => true,
            VariableKind::Host | VariableKind::Port | VariableKind::Endpoint | VariableKind::Ip => {
                self.is_master_explicit
            }
            VariableKind::Rank => self.is_rank_explicit,
            VariableKind::Size => self.is_size_explicit,
        }
    }

    /// The variable may keep its inherited port, but its host must be the master that was awaited.
    fn build_endpoint(&self, name: &str) -> Option<Target> {
        let master = self.master?;
        let get_inherited_port = || self.environment.get(name)?.parse::<Target>().ok()?.port;
        Some(Target {
            host: master.host.clone(),
            port: Some(master.port.or_else(get_inherited_port)?),
        })
    }
}

pub fn render_env_file(format: EnvFormat, assignments: &[Assignment]) -> String {
    let pairs = assignments
        .iter()
        .map(|(name, value)| (name, value.as_str()));
    match format {
        EnvFormat::Shell => pairs
            .map(|(name, value)| format!("{name}='{}'\n", value.replace('\'', r"'\''")))
            .collect(),
        EnvFormat::Plain => pairs
            .map(|(name, value)| format!("{name}={value}\n"))
            .collect(),
        EnvFormat::Json => {
            let members: Vec<String> = pairs
                .map(|(name, value)| format!("\"{name}\":{}", Value::from(value)))
                .collect();
            format!("{{{}}}\n", members.join(","))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::io::Write;
    use std::process::Command;

    fn read_through_shell(script: &str, text: &str) -> String {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(text.as_bytes()).unwrap();
        let script = format!(r#"{script}; printf '%s|%s' "$A" "$B""#);
        String::from_utf8(
            Command::new("sh")
                .args(["-c", &script])
                .arg(file.path())
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    }

    proptest! {
        #[test]
        fn every_format_round_trips(
            a in r#"[a-z'"$`\\;&|()# =é*]{0,12}"#, b in "\\PC{0,8}",
        ) {
            let assignments = [("A", a.clone()), ("B", b.clone())];
            let expected = format!("{a}|{b}");
            let shell = render_env_file(EnvFormat::Shell, &assignments);
            prop_assert_eq!(&read_through_shell(r#". "$0""#, &shell), &expected);
            let read_lines = r#"while IFS= read -r line; do export "$line"; done <"$0""#;
            let plain = render_env_file(EnvFormat::Plain, &assignments);
            prop_assert_eq!(&read_through_shell(read_lines, &plain), &expected);
            let json: Value = serde_json::from_str(&render_env_file(EnvFormat::Json, &assignments)).unwrap();
            prop_assert_eq!(json, serde_json::json!({"A": a, "B": b}));
        }
    }
}
