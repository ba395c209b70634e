//! Reads the operator's ConfigMap and its init container template into a [`Config`], and reloads
//! them every second, so that a change needs no restart.
//!
//! `settings` has the values that an annotation or a Rendezvous can override for one workload.

pub mod checked_rendezvous;
pub mod extra_args;
pub mod settings;
pub mod template;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use tokio::sync::watch;

use crate::common::args::Args;
use crate::common::config::{MAX_CONFIG_BYTES, read_config, read_text};
use crate::common::resolv_conf::{self, ResolvConf};
use crate::common::scalar::{format_value_error, parse_bool, parse_choice};
use crate::common::target::DnsName;
use crate::operator::k8s::formats::parse_yaml;
use crate::operator::k8s::pod::Resources;
use crate::operator::k8s::resources::Quantity;
use crate::operator::metrics::Metrics;
use extra_args::parse_extra_args;
use settings::{DEFAULTABLE_SETTINGS, Settings};
use template::Template;

/// Kubeflow's name for its template file, so that one ConfigMap can hold both.
const TEMPLATE_KEY: &str = "initContainer.yaml";
/// The keys that no workload can override.
const GLOBAL_KEYS: [&str; 8] = [
    "image",
    "imagePullPolicy",
    "imagePullSecrets",
    "imageVolume",
    "resources",
    "extraArgs",
    "clusterDomain",
    TEMPLATE_KEY,
];
const PULL_POLICIES: [&str; 3] = ["IfNotPresent", "Always", "Never"];
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The settings of a workload that overrides none.
    pub defaults: Settings,
    pub image: String,
    pub image_pull_policy: &'static str,
    pub image_pull_secrets: Vec<String>,
    /// Mount the waiter's image as a volume, instead of running the installer container.
    pub image_volume: bool,
    pub resources: Option<Resources>,
    pub extra_args: Vec<String>,
    /// The waiter's `--stop-timeout` under `extra_args`, for a workload that sets none.
    pub stop_timeout: Duration,
    pub cluster_domain: String,
    pub template: Option<Template>,
}

pub fn list_config_keys() -> Vec<&'static str> {
    [&DEFAULTABLE_SETTINGS[..], &GLOBAL_KEYS[..]].concat()
}

impl Default for Config {
    fn default() -> Self {
        Self {
            defaults: Settings::default(),
            image: concat!("wait-for-master:", env!("CARGO_PKG_VERSION")).to_owned(),
            image_pull_policy: PULL_POLICIES[0],
            image_pull_secrets: Vec::new(),
            image_volume: false,
            resources: None,
            extra_args: Vec::new(),
            stop_timeout: Args::default().stop_timeout,
            cluster_domain: "cluster.local".to_owned(),
            template: None,
        }
    }
}

impl Config {
    /// Parses `text` and sets the ConfigMap key `key`.
    pub fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        match key {
            "image" => self.image = parse_image(text)?,
            "imagePullPolicy" => {
                self.image_pull_policy =
                    parse_choice(text, &PULL_POLICIES.map(|name| (name, name)))?
            }
            "imagePullSecrets" => self.image_pull_secrets = parse_secret_names(text)?,
            "imageVolume" => self.image_volume = parse_bool(text)?,
            "resources" => self.resources = Some(parse_resources(text)?),
            "extraArgs" => {
                let arguments = split_arguments(text)?;
                self.stop_timeout = parse_extra_args(&arguments)?.stop_timeout;
                self.extra_args = arguments;
            }
            "clusterDomain" => self.cluster_domain = text.parse::<DnsName>()?.as_str().to_owned(),
            TEMPLATE_KEY => self.template = Some(text.parse()?),
            _ => self.defaults.set(key, text)?,
        }
        Ok(())
    }
}

/// The paths from `--config` and `--init-container-template-file`.
#[derive(Clone)]
pub struct ConfigSource {
    pub config_path: Option<PathBuf>,
    pub template_path: Option<PathBuf>,
}

impl ConfigSource {
    pub fn load(&self) -> Result<Config, String> {
        let mut config = Config::default();
        let resolv_conf = ResolvConf::parse(
            &read_text(Path::new(resolv_conf::SYSTEM_PATH), MAX_CONFIG_BYTES).unwrap_or_default(),
        );
        if let Some(domain) = resolv_conf.cluster_domain() {
            domain.clone_into(&mut config.cluster_domain);
        }
        if let Some(path) = &self.config_path {
            for entry in read_config(path, &list_config_keys())?
                .iter()
                .filter(|entry| !entry.value.trim().is_empty())
            {
                let origin = entry.format_origin();
                // YAML needs its first line's indentation.
                let text = if entry.value.trim().contains('\n') {
                    entry.value.as_str()
                } else {
                    entry.value.trim()
                };
                config
                    .set(&entry.key, text)
                    .map_err(|problem| format_value_error(&origin, text, &problem))?;
            }
        }
        if let Some(path) = &self.template_path {
            let template = read_text(path, MAX_CONFIG_BYTES)
                .map_err(|error| error.to_string())
                .and_then(|text| text.parse());
            let format_error = |problem| {
                format!(
                    "--init-container-template-file {}: {problem}",
                    path.display()
                )
            };
            config.template = Some(template.map_err(format_error)?);
        }
        Ok(config)
    }

    /// Sends each changed config to `sender`. An invalid config is logged once, and the last valid
    /// one stays in use.
    pub async fn reload_periodically(
        self,
        sender: watch::Sender<Arc<Config>>,
        metrics: Arc<Metrics>,
    ) {
        let mut last_error = None;
        loop {
            metrics.config_valid.set(last_error.is_none().into());
            tokio::time::sleep(RELOAD_INTERVAL).await;
            match self.load() {
                Ok(config) => {
                    if last_error.take().is_some() || config != **sender.borrow() {
                        tracing::info!("applied a new config");
                        sender.send_replace(Arc::new(config));
                    }
                }
                Err(error) => {
                    if last_error.as_ref() != Some(&error) {
                        tracing::error!("keeping the last good config: {error}");
                    }
                    last_error = Some(error);
                }
            }
        }
    }
}

fn parse_image(text: &str) -> Result<String, String> {
    if !text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "._-:/@[]".contains(c))
    {
        return Err(
            "expected an image's name, such as registry.example/wait-for-master:0.4.0".into(),
        );
    }
    Ok(text.into())
}

fn is_yaml_list(text: &str) -> bool {
    text.trim_start().starts_with('[') || text.trim_start().starts_with("- ")
}

/// Parses a YAML list, or names separated by commas or spaces. Drops duplicates.
fn parse_secret_names(text: &str) -> Result<Vec<String>, String> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a Secret's name, or {name: NAME}")]
    enum Secret {
        Name(String),
        Reference { name: String },
    }
    let mut names: Vec<String> = if is_yaml_list(text) {
        parse_yaml::<Vec<Secret>>(text)?
            .into_iter()
            .map(|(Secret::Name(name) | Secret::Reference { name })| name)
            .collect()
    } else {
        text.replace(',', " ")
            .split_whitespace()
            .map(str::to_owned)
            .collect()
    };
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_valid_name = |name: &&String| {
        name.starts_with(is_alphanumeric)
            && name.chars().all(|c| is_alphanumeric(c) || ".-".contains(c))
    };
    match names.iter().find(|name| !is_valid_name(name)) {
        Some(invalid_name) => Err(format!("{invalid_name:?} is not a Secret's name")),
        None => Ok(names),
    }
}

fn split_arguments(text: &str) -> Result<Vec<String>, String> {
    if is_yaml_list(text) {
        return parse_yaml(text);
    }
    Ok(text.split_whitespace().map(str::to_owned).collect())
}

fn parse_resources(text: &str) -> Result<Resources, String> {
    let value: Value = parse_yaml(text)?;
    if value
        .as_object()
        .is_none_or(|map| map.keys().any(|key| key != "requests" && key != "limits"))
    {
        return Err(
            "expected requests and limits, as in {limits: {cpu: 100m, memory: 32Mi}}".into(),
        );
    }
    let resources: Resources = serde_json::from_value(value).map_err(|error| error.to_string())?;
    let parse_quantity = |(name, value): (&String, &Value)| {
        Quantity::parse(value)
            .ok_or_else(|| format!("{name}: {value} is not a quantity such as 100m or 32Mi"))
    };
    resources
        .limits
        .iter()
        .try_for_each(|limit| parse_quantity(limit).map(drop))?;
    for request in &resources.requests {
        let requested = parse_quantity(request)?;
        if resources
            .get_limit(request.0)
            .is_some_and(|limit| requested > limit)
        {
            return Err(format!("the request for {} exceeds its limit", request.0));
        }
    }
    Ok(resources)
}
