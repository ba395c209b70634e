//! Parses and renders the admin's init container template, which replaces the default waiter.
//!
//! It supports the subset of Go's template language that Kubeflow's templates use.

use std::str::FromStr;

use serde_json::Value;

use crate::operator::k8s::formats::{drop_nulls, parse_yaml};

/// The default of `{{.MaxTries}}` in Kubeflow's training operator.
const MAX_TRIES: &str = "100";
// These are replaced after the YAML is parsed, so that an address such as `::1` or `on` stays text.
const ADDRESS_PLACEHOLDER: &str = "wfm.template.master.address";
const IMAGE_PLACEHOLDER: &str = "wfm.template.container.image";
// The port is replaced before, as a template may use it as a number.
const PORT_PLACEHOLDER: &str = "wfm.template.master.port";

/// YAML in which each `{{.Field}}` has been replaced by a placeholder.
#[derive(Clone, Debug, PartialEq)]
pub struct Template(String);

impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut yaml = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("{{") {
            let (action, after) = after.split_once("}}").ok_or("a {{ has no }}")?;
            yaml += if action.starts_with("- ") {
                before.trim_end()
            } else {
                before
            };
            yaml += match action.trim_matches(|c: char| c == '-' || c.is_whitespace()) {
                ".MasterAddr" => ADDRESS_PLACEHOLDER,
                ".MasterPort" => PORT_PLACEHOLDER,
                ".InitContainerImage" => IMAGE_PLACEHOLDER,
                ".MaxTries" => MAX_TRIES,
                _ => {
                    let supported = "{{.MasterAddr}}, {{.MasterPort}}, {{.InitContainerImage}} and {{.MaxTries}}";
                    return Err(format!(
                        "{{{{{action}}}}} is not supported; a template can hold {supported}"
                    ));
                }
            };
            rest = if action.ends_with(" -") {
                after.trim_start()
            } else {
                after
            };
        }
        let template = Self(yaml + rest);
        template.render("master", Some("1"), "image")?;
        Ok(template)
    }
}

impl Template {
    /// Returns at least one container, each with a name and an image.
    pub fn render(
        &self,
        address: &str,
        port: Option<&str>,
        image: &str,
    ) -> Result<Vec<Value>, String> {
        if port.is_none() && self.0.contains(PORT_PLACEHOLDER) {
            return Err(
                "the template needs {{.MasterPort}}; set the annotation wait-for-master.io/port"
                    .into(),
            );
        }
        let mut document: Value =
            parse_yaml(&self.0.replace(PORT_PLACEHOLDER, port.unwrap_or_default()))?;
        drop_nulls(&mut document);
        replace_placeholders(&mut document, address, image);
        let containers = match document {
            Value::Array(containers) => containers,
            single => vec![single],
        };
        if containers.is_empty()
            || !containers
                .iter()
                .all(|container| container["name"].is_string() && container["image"].is_string())
        {
            return Err("expected a list of containers, each with a name and an image".into());
        }
        for (index, container) in containers.iter().enumerate() {
            if containers[..index]
                .iter()
                .any(|earlier| earlier["name"] == container["name"])
            {
                return Err(format!("two containers are named {}", container["name"]));
            }
            serde_json::from_value::<k8s_openapi::api::core::v1::Container>(container.clone())
                .map_err(|error| format!("container {}: {error}", container["name"]))?;
        }
        Ok(containers)
    }
}

fn replace_placeholders(value: &mut Value, address: &str, image: &str) {
    match value {
        Value::String(text) => {
            *text = text
                .replace(IMAGE_PLACEHOLDER, image)
                .replace(ADDRESS_PLACEHOLDER, address)
        }
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| replace_placeholders(item, address, image)),
        Value::Object(map) => map
            .values_mut()
            .for_each(|item| replace_placeholders(item, address, image)),
        _ => {}
    }
}
