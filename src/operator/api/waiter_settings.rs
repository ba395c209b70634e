//! The waiter's settings that both Rendezvous and RendezvousJob have in their spec.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::common::scalar::parse_choice;

/// The durations that the schema accepts. The waiter can parse all of them.
pub const DURATION_PATTERN: &str =
    r"^([0-9]{1,8}|([0-9]{1,4}(\.[0-9]{1,3})?(ms|s|m|h) ?|[0-9]{1,2}d ?){1,4})$";

/// The settings that both resources share. A pod's annotation overrides each, and each overrides the operator's ConfigMap.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct WaiterSettings {
    /// The waiter's timeout, such as 90s or 1h, counted from each start of its container; 0s disables it. Default: 1h.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern(DURATION_PATTERN))]
    pub timeout: Option<String>,
    /// What a worker waits for: started (the master's training container has started) or resolves (the master's name resolves in DNS). Default: started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Until>,
    /// Also wait until the master's port accepts a connection. Default: false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probe: Option<bool>,
    /// Run the waiter in the worker's own image, so that the image is pulled during the wait. Default: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prepull: Option<bool>,
    /// Keep the waiter as a native sidecar that rewrites the env file when the master's address changes. Default: false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sidecar: Option<bool>,
    /// Run the waiter in the training container, before its command, instead of in an init container. Default: false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wrap: Option<bool>,
    /// Start no trainer until every rank has connected to the master's waiter, and write /run/rendezvous/hostfile. Default: false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub barrier: Option<bool>,
    /// If any rank fails, restart every rank's trainer in its pod, up to this many times. It implies barrier and wrap.
    #[serde(rename = "maxRestarts", skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub max_restarts: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "camelCase")]
pub enum Until {
    Started,
    Resolves,
}

impl FromStr for Until {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let choices = [Self::Started, Self::Resolves].map(|until| (<&str>::from(until), until));
        parse_choice(text, &choices)
    }
}

impl WaiterSettings {
    /// Returns each field that is set, with the name and value of the equivalent annotation.
    pub fn to_entries(&self) -> impl Iterator<Item = (&'static str, String)> {
        let format_flag = |flag: Option<bool>| flag.map(|value| value.to_string());
        let entries = [
            ("timeout", self.timeout.clone()),
            (
                "until",
                self.until.map(|until| <&str>::from(until).to_owned()),
            ),
            ("probe", format_flag(self.probe)),
            ("prepull", format_flag(self.prepull)),
            ("sidecar", format_flag(self.sidecar)),
            ("wrap", format_flag(self.wrap)),
            ("barrier", format_flag(self.barrier)),
            (
                "max-restarts",
                self.max_restarts.map(|count| count.to_string()),
            ),
        ];
        entries
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
    }
}
