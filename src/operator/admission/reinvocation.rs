//! Recognizes and repairs a pod that is already injected when it reaches admission.
//!
//! That happens when the API server calls us again after another webhook has changed the pod, and
//! for a copy or a restored backup of a pod. Reads the pod's `InjectionRecord`. Writes the order of
//! our init containers, and, in a copy in another namespace, each occurrence of the master's name.

use super::plan::{PatchBuilder, Plan};
use super::{env_file, mesh};
use crate::operator::api::record::InjectionRecord;
use crate::operator::api::warning::WarningCode;
use crate::operator::k8s::names::{
    ENV_FILE, IMAGE_VOLUME, INSTALLER, MASTER_ANNOTATION, MASTER_STATUS, NAME, is_our_service,
};
use crate::operator::k8s::pod::{Container, Pod};
use crate::operator::model::address::Address;

/// A copy, such as `kubectl debug` creates, may lack the record, so our containers count too.
pub fn is_injected(pod: &Pod) -> bool {
    let has_record = InjectionRecord::from_pod(pod)
        .is_some_and(|record| record.waiter.is_some() || record.is_master);
    let has_init_container = pod.spec.init_containers.iter().any(|container| {
        [NAME, INSTALLER].contains(&container.name.as_str()) && env_file::is_mounted_by(container)
    });
    // A wrapped pod with an image volume has no init container of ours.
    let mounts_waiter_image = pod.spec.containers.iter().any(|container| {
        let mut mounts = container.volume_mounts.iter();
        mounts.any(|mount| mount.name == IMAGE_VOLUME) && env_file::is_mounted_by(container)
    });
    env_file::has_volume(pod, NAME) && (has_record || has_init_container || mounts_waiter_image)
}

pub fn repair_pod(pod: &Pod) -> Plan {
    let Some(mut record) = InjectionRecord::from_pod(pod) else {
        return Plan::default();
    };
    let (mut patch, mut warnings) = (PatchBuilder::new(pod), Vec::new());
    if let Some(change) = NamespaceChange::detect(pod, &record) {
        change.apply(pod, &mut patch);
        let master = change.rewrite_text(&record.master.unwrap_or_default());
        warnings.push(WarningCode::NamespaceChanged.with_message(format!(
            "this pod was injected in the namespace {}; its master is now {master}",
            change.old_namespace
        )));
        record.warnings.extend_from_slice(&warnings);
        record.master = Some(master);
        record.master_service = record.master_service.map(|name| change.rewrite_text(&name));
        record.namespace = Some(pod.namespace().to_owned());
        patch.set_record(&record);
    }
    if !record.wrapped {
        if record.awaits_start && mesh::waits_before_user_init_containers(pod) {
            record.awaits_start = false;
            patch.set_record(&record);
        }
        repair_init_containers(pod, &record, &mut patch);
    }
    Plan {
        patch: patch.build(),
        ..Plan::from_warnings(warnings)
    }
}

/// After another webhook has changed the init containers, moves the installer before the waiter, or
/// adapts the waiter to a service mesh.
fn repair_init_containers(pod: &Pod, record: &InjectionRecord, patch: &mut PatchBuilder<'_>) {
    let init_containers = &pod.spec.init_containers;
    let our_indexes = Vec::from_iter((0..init_containers.len()).filter(|index| {
        let name = &init_containers[*index].name;
        name == INSTALLER || record.waiter.as_ref() == Some(name)
    }));
    match our_indexes[..] {
        // The waiter runs the installer's copy, so the installer must come first.
        [first, second] if init_containers[second].name == INSTALLER => {
            patch.move_item("/spec/initContainers", second, first);
        }
        _ => mesh::repair_waiter(pod, &our_indexes, patch),
    }
}

/// A pod was injected in one namespace and copied to another. It must not join the original's master.
struct NamespaceChange<'a> {
    old_namespace: String,
    new_namespace: &'a str,
    /// The master's Service, or its subdomain.
    service: String,
    /// The master is a pod in the subdomain `service`, so its siblings' names, as in `TF_CONFIG`,
    /// change too.
    is_subdomain: bool,
}

impl<'a> NamespaceChange<'a> {
    fn detect(pod: &'a Pod, record: &InjectionRecord) -> Option<Self> {
        let address = Address::parse(record.master.as_deref()?);
        let (old_namespace, pod_subdomain) = (record.namespace.as_deref()?, &pod.spec.subdomain);
        if old_namespace == pod.namespace() || address.get_namespace() != Some(old_namespace) {
            return None;
        }
        // This is a sibling's short name, in a subdomain that has the same name as its namespace.
        if old_namespace == pod_subdomain
            && matches!(address, Address::Ambiguous { third: None, .. })
        {
            return None;
        }
        let (service, is_subdomain) = match address.get_hostname_and_subdomain(old_namespace) {
            Some((_, subdomain)) if address.is_pod_address(old_namespace, pod_subdomain) => {
                (subdomain, true)
            }
            _ => (address.get_service_name(old_namespace)?, false),
        };
        Some(Self {
            old_namespace: old_namespace.to_owned(),
            new_namespace: pod.namespace(),
            service: service.to_owned(),
            is_subdomain,
        })
    }

    fn apply(&self, pod: &Pod, patch: &mut PatchBuilder<'_>) {
        for (field, containers) in [
            ("initContainers", &pod.spec.init_containers),
            ("containers", &pod.spec.containers),
        ] {
            for (index, container) in containers.iter().enumerate() {
                self.rewrite_container(&format!("/spec/{field}/{index}"), container, patch);
            }
        }
        for key in [MASTER_ANNOTATION, ENV_FILE] {
            if let Some(value) = pod.annotation(key) {
                patch.set_annotation(key, self.rewrite_text(value));
            }
        }
        // The status is that of the original's master.
        if pod.has_annotation_or_label(MASTER_STATUS) {
            patch.set_annotation(MASTER_STATUS, "");
        }
    }

    fn rewrite_container(&self, path: &str, container: &Container, patch: &mut PatchBuilder<'_>) {
        let mut rewrite_field = |field: String, text: &str| {
            let rewritten = self.rewrite_text(text);
            if rewritten != text {
                patch.replace(&format!("{path}/{field}"), rewritten);
            }
        };
        for (index, variable) in container.env.iter().enumerate() {
            rewrite_field(format!("env/{index}/value"), &variable.value);
        }
        for (field, arguments) in [("command", &container.command), ("args", &container.args)] {
            for (index, argument) in arguments.iter().enumerate() {
                rewrite_field(format!("{field}/{index}"), argument);
            }
        }
    }

    /// Applies [`Self::rewrite_name`] to each complete DNS name in `text`.
    fn rewrite_text(&self, text: &str) -> String {
        let is_separator = |c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c);
        let mut output = String::new();
        for token in text.split_inclusive(is_separator) {
            let mut name = token.trim_end_matches(is_separator);
            let separator = &token[name.len()..];
            // The shell's `${MASTER:-name}`.
            if let Some(default) = name.strip_prefix('-').filter(|_| output.ends_with(':')) {
                output.push('-');
                name = default;
            }
            let is_file_name = output.ends_with('/') && !output.ends_with("//");
            // A variable may supply a sibling's hostname, but before a Service's name it names
            // another Service.
            let is_suffix = output.ends_with([')', '}', '$']) && !self.is_subdomain;
            let rewritten = self
                .rewrite_name(name)
                .filter(|_| !is_file_name && !is_suffix);
            output += rewritten.as_deref().unwrap_or(name);
            output += separator;
        }
        output
    }

    /// Returns `name` in the new namespace, if it names the master, a sibling or one of our Services
    /// in the old one.
    fn rewrite_name(&self, name: &str) -> Option<String> {
        let (address, old_namespace) = (Address::parse(name), self.old_namespace.as_str());
        if address.get_namespace() != Some(old_namespace) {
            return None;
        }
        let service_name = address.get_service_name(old_namespace);
        if service_name.is_some_and(is_our_service) {
            let new_label = format!(".{}", self.new_namespace);
            return Some(name.replacen(&format!(".{old_namespace}"), &new_label, 1));
        }
        let (service, namespace_index) = if self.is_subdomain {
            (address.get_hostname_and_subdomain(old_namespace)?.1, 2)
        } else {
            (service_name?, 1)
        };
        (service == self.service).then(|| {
            let mut labels = Vec::from_iter(name.split('.'));
            labels[namespace_index] = self.new_namespace;
            labels.join(".")
        })
    }
}
