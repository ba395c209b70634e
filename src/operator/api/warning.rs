//! Admission's warnings, each with a code for programs to match and a message for users.
//!
//! Admission writes them into the pod's `InjectionRecord`, and diagnosis reads them from there. A
//! message may be reworded in any release. A code is stored, so its name must not change.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const NOT_INJECTED_PREFIX: &str = "not injected: ";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum WarningCode {
    NotInjected,
    /// A sidecar would exceed a resource limit, so the waiter is an init container.
    NoSidecar,
    NotWrapped,
    NoBarrier,
    NoRestartsInPlace,
    /// The waiter wraps one of several containers, and nothing shows that it is the trainer.
    TrainerAmbiguous,
    NotProbing,
    NotGated,
    NotInSubset,
    /// A container can't mount the env file.
    NoEnvFile,
    NoRankOrSize,
    /// As `NoRankOrSize`, and the master may be a pod that waits for itself.
    MasterUnidentified,
    /// The pod sets its own master, rank or size, so it gets none of our variables.
    VariablesWithheld,
    /// A variable of ours overrides one from `envFrom`.
    EnvFromShadowed,
    /// The launcher's command line may keep the pods from forming one group.
    LauncherMisconfigured,
    /// The pod's `dnsPolicy` does not resolve cluster names.
    NoClusterDns,
    /// The pod is a copy of one that was injected in another namespace.
    NamespaceChanged,
    /// The record has no code for the message, or one that another release defines.
    #[default]
    #[serde(other)]
    Unknown,
}

impl WarningCode {
    /// Whether the condition can block the pod's waiter until its timeout.
    pub fn can_block_waiter(self) -> bool {
        matches!(
            self,
            Self::NoClusterDns | Self::MasterUnidentified | Self::EnvFromShadowed
        )
    }

    pub fn with_message(self, message: impl Into<String>) -> Warning {
        Warning {
            message: message.into(),
            code: self,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Warning {
    pub message: String,
    pub code: WarningCode,
}

impl Warning {
    pub fn not_injected(reason: &str) -> Self {
        WarningCode::NotInjected.with_message(format!("{NOT_INJECTED_PREFIX}{reason}"))
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

pub fn join_messages(warnings: &[Warning]) -> String {
    Vec::from_iter(warnings.iter().map(Warning::to_string)).join("; ")
}

/// Returns the `reason` of a [`Warning::not_injected`] message, to quote it in another sentence.
pub fn strip_not_injected_prefix(message: &str) -> &str {
    message.strip_prefix(NOT_INJECTED_PREFIX).unwrap_or(message)
}

/// The stored form. `warnings` is a list of strings in every release, so the codes are a second
/// list with the same indexes.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredWarnings {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warning_codes: Vec<WarningCode>,
}

pub(super) fn serialize<S: Serializer>(
    warnings: &[Warning],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let pairs = warnings
        .iter()
        .map(|warning| (warning.to_string(), warning.code));
    let (warnings, warning_codes) = pairs.unzip();
    let stored = StoredWarnings {
        warnings,
        warning_codes,
    };
    stored.serialize(serializer)
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Warning>, D::Error> {
    let stored = StoredWarnings::deserialize(deserializer)?;
    let mut codes = stored.warning_codes.into_iter();
    let add_code = |message| codes.next().unwrap_or_default().with_message(message);
    Ok(stored.warnings.into_iter().map(add_code).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::operator::api::record::InjectionRecord;

    #[test]
    fn record_stores_messages_as_strings_and_codes_in_a_separate_field() {
        let record = InjectionRecord {
            warnings: vec![
                Warning::not_injected("no room"),
                WarningCode::NotGated.with_message("b"),
            ],
            ..InjectionRecord::default()
        };
        let expected = json!({
            "warnings": ["not injected: no room", "b"],
            "warningCodes": ["NotInjected", "NotGated"],
        });
        assert_eq!(json!(record), expected);
        assert_eq!(InjectionRecord::deserialize(expected).unwrap(), record);
        assert_eq!(json!(InjectionRecord::default()), json!({}));
    }

    #[test]
    fn missing_or_unrecognized_code_keeps_the_record_readable() {
        for text in [
            r#"{"waiter":"w","warnings":["a"]}"#,
            r#"{"waiter":"w","warnings":["a"],"warningCodes":["FromALaterRelease"]}"#,
        ] {
            let record: InjectionRecord = serde_json::from_str(text).unwrap();
            assert_eq!(record.waiter.as_deref(), Some("w"));
            assert_eq!(record.warnings, [WarningCode::Unknown.with_message("a")]);
        }
    }
}
