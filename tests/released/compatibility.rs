//! Compares a release's output with the current output, which may add values but not change any.

use serde_json::Value;

/// The directories in `fixtures`, oldest first.
pub const RELEASES: [&str; 3] = ["0.1.0", "0.2.0", "0.3.0"];

/// Keys that are free to change in any release.
fn is_private(key: &str) -> bool {
    key.starts_with("internal.wait-for-master.io/") || key == "app.kubernetes.io/version"
}

/// Describes the first value in `released` that `current` lacks or has changed.
fn find_first_difference(released: &Value, current: &Value, path: &str) -> Option<String> {
    match (released, current) {
        (Value::Object(members), Value::Object(_)) => members
            .iter()
            .filter(|(key, _)| !is_private(key))
            .find_map(|(key, member)| {
                find_first_difference(member, &current[key], &format!("{path}/{key}"))
            }),
        (Value::Array(items), Value::Array(candidates)) => items
            .iter()
            .find_map(|item| find_item_difference(item, candidates, path)),
        _ if released == current => None,
        _ => Some(format!("{path} was {released}, and is {current}")),
    }
}

fn find_item_difference(item: &Value, candidates: &[Value], path: &str) -> Option<String> {
    if let Some(name) = item["name"].as_str()
        && let Some(same_name_item) = candidates.iter().find(|other| other["name"] == name)
    {
        return find_first_difference(item, same_name_item, &format!("{path}/{name}"));
    }
    let contains_item = |candidate| find_first_difference(item, candidate, path).is_none();
    if candidates.iter().any(contains_item) {
        return None;
    }
    Some(format!("{path} has lost {item}"))
}

#[track_caller]
pub fn assert_json_subset(released: &Value, current: &Value) {
    if let Some(difference) = find_first_difference(released, current, "") {
        panic!("{difference}, in:\n{current:#}");
    }
}
