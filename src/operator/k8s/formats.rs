//! Parses and validates text as the API server does: labels, tolerations, the completion indexes in
//! a Job's status, and YAML manifests.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Toleration;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::common::scalar::format_value_error;

const NAME_RULE: &str =
    "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";
const EFFECTS: [&str; 4] = ["", "NoSchedule", "PreferNoSchedule", "NoExecute"];

/// Whether `text` starts and ends with a letter or digit, and otherwise contains only those and the
/// characters of `punctuation`.
fn is_token(text: &str, punctuation: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text
            .chars()
            .all(|c| is_alphanumeric(c) || punctuation.contains(c))
}

fn is_label_name(text: &str) -> bool {
    text.len() <= 63 && is_token(text, "-_.")
}

/// Whether `text` is a DNS subdomain name, as defined by RFC 1123.
pub fn is_domain(text: &str) -> bool {
    text.len() <= 253
        && text == text.to_ascii_lowercase()
        && text.split('.').all(|label| is_token(label, "-"))
}

pub fn check_label(key: &str, value: &str) -> Result<(), String> {
    check_key(key)?;
    check_value(value)
}

fn check_key(key: &str) -> Result<(), String> {
    let is_valid = match key.split_once('/') {
        Some((domain, name)) => is_domain(domain) && is_label_name(name),
        None => is_label_name(key),
    };
    if is_valid {
        return Ok(());
    }
    Err(format_value_error(
        "key",
        key,
        &format!("expected an optional domain and '/', then {NAME_RULE}"),
    ))
}

fn check_value(value: &str) -> Result<(), String> {
    if value.is_empty() || is_label_name(value) {
        return Ok(());
    }
    Err(format_value_error(
        "value",
        value,
        &format!("expected {NAME_RULE}"),
    ))
}

pub fn check_toleration(toleration: &Toleration) -> Result<(), String> {
    let [key, operator, value, effect] = [
        &toleration.key,
        &toleration.operator,
        &toleration.value,
        &toleration.effect,
    ]
    .map(|field| field.as_deref().unwrap_or_default());
    if !key.is_empty() {
        check_key(key)?;
    }
    match operator {
        "Exists" if !value.is_empty() => return Err("the operator Exists takes no value".into()),
        "Exists" => {}
        "" | "Equal" if key.is_empty() => {
            return Err("with no key, the operator must be Exists".into());
        }
        "" | "Equal" => check_value(value)?,
        // Kubernetes 1.35 and later can compare numbers.
        "Lt" | "Gt" if value.parse::<i64>().is_ok() => {}
        _ => {
            return Err(format_value_error(
                "operator",
                operator,
                "expected Equal or Exists",
            ));
        }
    }
    if !EFFECTS.contains(&effect) {
        return Err(format_value_error(
            "effect",
            effect,
            "expected NoSchedule, PreferNoSchedule or NoExecute",
        ));
    }
    if toleration.toleration_seconds.is_some() && effect != "NoExecute" {
        return Err("tolerationSeconds needs the effect NoExecute".into());
    }
    Ok(())
}

/// A set of a Job's completion indexes. Its text form is a list of ranges, such as `0-3,7`.
pub type Indexes = BTreeSet<i32>;

/// Parses the indexes below `end`. Skips ranges that are malformed or out of order, so that the
/// running time is bounded by `text.len() + end`.
pub fn parse_indexes(text: &str, end: i32) -> Indexes {
    let mut indexes = Indexes::new();
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (Ok(first), Ok(last)) = (first.parse::<i32>(), last.parse::<i32>()) else {
            continue;
        };
        if indexes.last().is_none_or(|&highest| highest < first) {
            indexes.extend((first..=last).take_while(|&index| index < end));
        }
    }
    indexes
}

pub fn format_indexes(indexes: &Indexes) -> String {
    let mut ranges: Vec<(i32, i32)> = Vec::new();
    for &index in indexes {
        match ranges.last_mut() {
            Some((_, last)) if *last + 1 == index => *last = index,
            _ => ranges.push((index, index)),
        }
    }
    let formatted = ranges.into_iter().map(|(first, last)| {
        if first == last {
            first.to_string()
        } else {
            format!("{first}-{last}")
        }
    });
    formatted.collect::<Vec<String>>().join(",")
}

/// Converts YAML to JSON and deserializes that, as Kubernetes does, so that a number is never
/// accepted as a string.
pub fn parse_yaml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let value: Value = serde_saphyr::from_str(text)
        .map_err(|error| format!("expected YAML: {}", error.without_snippet()))?;
    serde_json::from_value(value).map_err(|error| error.to_string())
}

/// Removes every field whose value is null, as the API server treats such a field, for example an
/// empty `labels:`, as absent.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(map) => {
            map.retain(|_, value| !value.is_null());
            map.values_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ascending_indexes_below_the_end_are_parsed() {
        for (text, expected) in [
            ("", ""),
            ("0-3,7", "0-3,7"),
            ("0,1,2,4", "0-2,4"),
            ("5-2147483647", "5-9"),
            ("4,0-9,x,-1,6", "4,6"),
        ] {
            assert_eq!(format_indexes(&parse_indexes(text, 10)), expected, "{text}");
        }
    }
}
