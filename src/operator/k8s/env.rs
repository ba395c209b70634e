//! Reads a container's `env`, and predicts the values that the kubelet will give its variables.
//!
//! Admission finds a pod's master, rank and size in them before the pod exists.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::names::NAME;
use crate::common::framework::MAX_VALUE_BYTES;
use crate::common::topology::is_set;

/// A container's variables, in their order. There may be thousands, so `by_name` holds their
/// indexes sorted by name.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Vec<EnvVar>")]
pub struct Env {
    list: Vec<EnvVar>,
    by_name: Vec<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvVar {
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub value: String,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub value_from: Value,
}

/// The variables whose values follow from the pod's manifest alone, and have at most
/// [`MAX_VALUE_BYTES`].
pub struct ResolvedEnv<'a>(BTreeMap<&'a str, String>);

impl From<Vec<EnvVar>> for Env {
    fn from(list: Vec<EnvVar>) -> Self {
        let mut by_name: Vec<usize> = (0..list.len()).collect();
        by_name.sort_by_key(|&index| &list[index].name);
        Self { list, by_name }
    }
}

impl Deref for Env {
    type Target = [EnvVar];

    fn deref(&self) -> &[EnvVar] {
        &self.list
    }
}

impl Env {
    /// Returns the last definition of `name`, which is the one that takes effect.
    pub fn get_last(&self, name: &str) -> Option<&EnvVar> {
        let is_at_or_before = |&index: &usize| self.list[index].name.as_str() <= name;
        let end = self.by_name.partition_point(is_at_or_before);
        let last = &self.list[*self.by_name[..end].last()?];
        (last.name == name).then_some(last)
    }

    /// Like [`Self::get_last`], but returns `None` for a value that counts as unset.
    pub fn get_defined(&self, name: &str) -> Option<&EnvVar> {
        let variable = self.get_last(name)?;
        // A variable that reads the waiter's env file is an output of the waiter, not an input.
        if variable.reads_our_volume() {
            return None;
        }
        let has_value = is_set(&variable.value) || !variable.value_from.is_null();
        has_value.then_some(variable)
    }

    /// Returns the trimmed value of `name`, unless it has `valueFrom` or a `$(NAME)` reference.
    pub fn get_literal(&self, name: &str) -> Option<&str> {
        let variable = self.get_defined(name)?;
        (variable.value_from.is_null() && !variable.value.contains("$("))
            .then(|| variable.value.trim())
    }

    /// Returns the variables in `names` and all that they refer to, in their order, for an init
    /// container, which inherits none. The flag is true if a reference is unresolved, which only
    /// `envFrom` can satisfy.
    pub fn copy_with_dependencies<'a>(&'a self, names: &[&'a str]) -> (Vec<EnvVar>, bool) {
        let mut unresolved = BTreeSet::from_iter(names.iter().copied());
        unresolved.retain(|name| self.get_defined(name).is_some());
        let mut copied = Vec::new();
        // A reference resolves only to an earlier definition.
        for variable in self.iter().rev() {
            if unresolved.remove(variable.name.as_str()) {
                unresolved.extend(find_references(&variable.value));
                copied.push(variable.clone());
            }
        }
        copied.reverse();
        (copied, !unresolved.is_empty())
    }

    /// Evaluates the variables in order, as the kubelet does. `resolve_field` returns the value of
    /// a `fieldRef` path. `prepended` are variables that a later webhook may insert before the
    /// container's own.
    pub fn resolve<'p>(
        &self,
        resolve_field: impl Fn(&str) -> Option<&'p str>,
        prepended: &[(&'static str, String)],
    ) -> ResolvedEnv<'_> {
        let mut values = ResolvedEnv(prepended.iter().cloned().collect());
        for variable in self.iter() {
            let value = if variable.value_from.is_null() {
                values.expand(&variable.value)
            } else {
                let value = variable.get_field_path().and_then(&resolve_field);
                value
                    .filter(|text| text.len() <= MAX_VALUE_BYTES)
                    .map(str::to_owned)
            };
            match value {
                Some(value) => values.0.insert(&variable.name, value),
                None => values.0.remove(variable.name.as_str()),
            };
        }
        values
    }
}

impl EnvVar {
    pub fn from_value(name: &str, value: String) -> Self {
        Self {
            name: name.to_owned(),
            value,
            value_from: Value::Null,
        }
    }

    pub fn from_field(name: &str, path: &str) -> Self {
        Self {
            name: name.to_owned(),
            value: String::new(),
            value_from: json!({"fieldRef": {"fieldPath": path}}),
        }
    }

    /// Whether the value comes from the waiter's env file, through `fileKeyRef`.
    pub fn reads_our_volume(&self) -> bool {
        self.value_from["fileKeyRef"]["volumeName"] == NAME
    }

    pub fn get_field_path(&self) -> Option<&str> {
        self.value_from["fieldRef"]["fieldPath"].as_str()
    }
}

impl ResolvedEnv<'_> {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim())
    }

    /// Replaces each `$(NAME)` in `text`. Returns `None` if a name is unknown, or the result
    /// exceeds [`MAX_VALUE_BYTES`].
    pub fn expand(&self, text: &str) -> Option<String> {
        let mut parts = text.split("$(");
        let mut expanded = parts.next()?.to_owned();
        for part in parts {
            if expanded.len() > MAX_VALUE_BYTES {
                return None;
            }
            let (name, rest) = part.split_once(')')?;
            expanded += self.0.get(name)?;
            expanded += rest;
        }
        (expanded.len() <= MAX_VALUE_BYTES).then_some(expanded)
    }
}

/// Returns the `NAME` of each `$(NAME)` in `value`.
pub fn find_references(value: &str) -> impl Iterator<Item = &str> {
    value
        .split("$(")
        .skip(1)
        .filter_map(|rest| Some(rest.split_once(')')?.0))
}
