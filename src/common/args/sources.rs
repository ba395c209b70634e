//! Collects each option's text from its flag, else its `WFM_*` variable, else its config key, and
//! passes it to clap as `--NAME=TEXT`. Keeps each text's origin, so that an error can name it.

use std::collections::BTreeMap;
use std::error::Error as _;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, FromArgMatches};

use crate::common::config::ConfigEntry;
use crate::common::credentials::redact_userinfo;
use crate::common::host_range::split_list;
use crate::common::scalar::{format_value_error, suggest_name};
use crate::common::topology::Environment;

pub const VARIABLE_PREFIX: &str = "WFM_";
/// `WFM_OVERRIDE_NAME` sets `NAME` for the waiter alone. It is internal: the operator needs it
/// where the waiter runs in the trainer's container.
pub const OVERRIDE_PREFIX: &str = "WFM_OVERRIDE_";
/// The name of the only positional option.
pub const TARGETS: &str = "targets";
/// The flags that take a list, each with its maximum length.
const LIST_FLAGS: [(&str, usize); 2] = [("nameserver", 16), ("own-address", 2)];

/// Returns `WFM_MAX_INTERVAL` for the option `max-interval`.
pub fn get_variable_name(option_name: &str) -> String {
    let suffix = option_name.to_ascii_uppercase().replace('-', "_");
    format!("{VARIABLE_PREFIX}{suffix}")
}

/// In rising order of precedence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Config,
    Variable,
    Flag,
}

/// An option's value before it is parsed.
pub struct RawValue {
    /// The trimmed text. Only a list on the command line has several.
    pub occurrences: Vec<String>,
    /// The flag, variable or config line, as an error names it.
    pub origin: String,
    pub(super) source: Source,
}

impl RawValue {
    /// The space ends an occurrence even if that has an unclosed bracket or a password.
    pub fn to_text(&self) -> String {
        self.occurrences.join(", ")
    }

    pub fn format_error(&self, problem: &str) -> String {
        format_value_error(&self.origin, &self.to_text(), problem)
    }

    /// Splits a list at commas and white space.
    pub fn split_items(&self) -> Vec<String> {
        // Redact before splitting, as a comma or a bracket in a password would split it too.
        // Each word is redacted alone, so that an `@` in a later item can't hide those before it.
        let words = Vec::from_iter(self.to_text().split_whitespace().map(redact_userinfo));
        split_list(&words.join(" ")).map(str::to_owned).collect()
    }

    pub fn is_first_item_empty(&self) -> bool {
        self.to_text().starts_with(',')
    }

    /// Fails if the list is empty or has an empty item, as with an unset `"$MASTER"`.
    pub fn validate_list(&self) -> Result<(), String> {
        if split_list(&self.to_text()).next().is_none() {
            return Err(self.format_error("it is empty"));
        }
        if self.is_first_item_empty() || self.occurrences.iter().any(String::is_empty) {
            return Err(self.format_error("one of them is empty"));
        }
        Ok(())
    }

    /// Returns the texts to pass to the flag `name`: one, or one for each item of a list.
    fn list_flag_values(&self, name: &str) -> Result<Vec<String>, String> {
        let Some((_, limit)) = LIST_FLAGS.into_iter().find(|(flag, _)| *flag == name) else {
            return Ok(vec![self.to_text()]);
        };
        self.validate_list()?;
        let items = self.split_items();
        if items.len() > limit {
            let (origin, count) = (&self.origin, items.len());
            return Err(format!("{origin}: {count} given, and the limit is {limit}"));
        }
        Ok(items)
    }
}

#[derive(Default)]
pub struct RawOptions {
    /// By option name, from the source with the highest precedence.
    values: BTreeMap<&'static str, RawValue>,
    /// The names of the `WFM_*` variables that set no option.
    unknown_variables: Vec<String>,
}

impl RawOptions {
    /// Reads `options` from the command line in `matches`, and from `variables`. Also returns the
    /// variables other than `WFM_*`, with the overrides applied.
    pub fn new<'a>(
        options: impl Iterator<Item = (&'static str, &'a Arg)>,
        matches: &ArgMatches,
        variables: Vec<(String, String)>,
    ) -> (Self, Environment) {
        let (mut waiter_variables, environment) = split_variables(variables);
        let mut values = BTreeMap::new();
        for (name, option) in options {
            let variable = waiter_variables.remove_entry(&get_variable_name(name));
            let variable_value = variable.map(|(variable, text)| RawValue {
                occurrences: vec![text.trim().to_owned()],
                origin: format!("environment variable {variable}"),
                source: Source::Variable,
            });
            let value = read_flag(matches, option).or(variable_value);
            values.extend(value.map(|value| (name, value)));
        }
        waiter_variables.retain(|name, value| !is_service_link(name, value));
        let unknown_variables = waiter_variables.into_keys().collect();
        (
            Self {
                values,
                unknown_variables,
            },
            environment,
        )
    }

    /// Adds the `entries` for those of `keys` that no flag or variable sets.
    pub fn add_config(&mut self, keys: &[&'static str], entries: Vec<ConfigEntry>) {
        for entry in entries
            .iter()
            .filter(|entry| !entry.value.trim().is_empty())
        {
            if let Some(key) = keys.iter().find(|key| **key == entry.key) {
                self.values.entry(key).or_insert_with(|| RawValue {
                    occurrences: vec![entry.value.trim().to_owned()],
                    origin: entry.format_origin(),
                    source: Source::Config,
                });
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&RawValue> {
        self.values.get(name)
    }

    /// Parses all but the targets with `command`. Leaves out each invalid value, and returns its
    /// error under the option's name.
    pub fn parse<T: FromArgMatches>(
        &self,
        command: Command,
    ) -> (T, BTreeMap<&'static str, String>) {
        let mut command = command.no_binary_name(true);
        let mut parse_flags = |flags: &[(&str, String)]| {
            let words = flags.iter().map(|(name, text)| format!("--{name}={text}"));
            T::from_arg_matches_mut(&mut command.try_get_matches_from_mut(words)?)
        };
        let (mut flags, mut errors) = (Vec::new(), BTreeMap::new());
        for (&name, value) in self.values.iter().filter(|(name, _)| **name != TARGETS) {
            match value.list_flag_values(name) {
                Ok(texts) => flags.extend(texts.into_iter().map(|text| (name, text))),
                Err(error) => drop(errors.insert(name, error)),
            }
        }
        if let Ok(parsed) = parse_flags(&flags) {
            return (parsed, errors);
        }
        // clap stops at the first invalid value, so try each flag alone to find them all.
        flags.retain(|flag @ (name, text)| {
            let Err(error) = parse_flags(std::slice::from_ref(flag)) else {
                return true;
            };
            let problem = error.source().unwrap_or(&error).to_string();
            let message = format_value_error(&self.values[name].origin, text, &problem);
            errors.entry(*name).or_insert(message);
            false
        });
        let parsed = parse_flags(&flags).expect("each flag is valid, and clap knows no conflict");
        (parsed, errors)
    }

    pub fn list_unknown_variable_warnings(&self, option_names: &[&str]) -> Vec<String> {
        let known_variables = Vec::from_iter(option_names.iter().copied().map(get_variable_name));
        let known_variables = Vec::from_iter(known_variables.iter().map(String::as_str));
        let format_warning = |name: &String| {
            let suggestion = suggest_name(name, &known_variables);
            format!("ignoring the environment variable {name}: {suggestion}")
        };
        self.unknown_variables.iter().map(format_warning).collect()
    }
}

fn read_flag(matches: &ArgMatches, option: &Arg) -> Option<RawValue> {
    let id = option.get_id().as_str();
    if matches.value_source(id)? != ValueSource::CommandLine {
        return None;
    }
    let texts = matches.get_many::<String>(id)?;
    Some(RawValue {
        occurrences: texts.map(|text| text.trim().to_owned()).collect(),
        origin: match option.get_long() {
            Some(name) => format!("--{name}"),
            None => "command-line target".to_owned(),
        },
        source: Source::Flag,
    })
}

/// Separates the non-empty `WFM_*` variables from the others. They stay out of [`Environment`],
/// which would treat a `tcp://` value as unset, and so hide the mistake.
fn split_variables(variables: Vec<(String, String)>) -> (BTreeMap<String, String>, Environment) {
    let (mut waiter_variables, mut others, mut overrides) = (BTreeMap::new(), vec![], vec![]);
    for (name, value) in variables {
        if let Some(overridden_name) = name.strip_prefix(OVERRIDE_PREFIX) {
            overrides.push((overridden_name.to_owned(), value));
        } else if !name.starts_with(VARIABLE_PREFIX) {
            others.push((name, value));
        } else if !value.trim().is_empty() {
            waiter_variables.insert(name, value);
        }
    }
    (
        waiter_variables,
        others.into_iter().chain(overrides).collect(),
    )
}

/// The kubelet sets such variables for any Service whose name starts with `wfm`.
fn is_service_link(name: &str, value: &str) -> bool {
    name.contains("_SERVICE_")
        || name.contains("_PORT_")
        || (name.ends_with("_PORT") && value.contains("://"))
}
