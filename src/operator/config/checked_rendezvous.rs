//! Validates a Rendezvous resource, and derives from it which pods it selects, their settings, and
//! the subset that each pod index belongs to. Admission and the controllers share the result.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;

use super::settings::Settings;
use crate::common::scalar::{format_value_error, parse_duration};
use crate::operator::api::rendezvous::{Reference, RendezvousSpec, Subset};
use crate::operator::k8s::formats::{check_label, check_toleration};
use crate::operator::k8s::limits::get_truncation_reason;
use crate::operator::k8s::names::build_master_service_name;
use crate::operator::k8s::objects::Owner;
use crate::operator::k8s::pod::{Labels, Pod, has_labels};

const DEFAULT_REPLICAS_PATHS: [&str; 2] = ["spec.replicas", "spec.completions"];
const DEFAULT_GATE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[derive(Debug, PartialEq)]
pub struct CheckedRendezvous {
    pub uid: String,
    pub creation_time: Timestamp,
    name: String,
    namespace: String,
    pub target: Option<Reference>,
    pub selector: Selector,
    replicas_paths: Vec<String>,
    settings: Settings,
    pub master_selector: Option<Labels>,
    pub gate: Option<CheckedGate>,
    pub subsets: Vec<Subset>,
}

#[derive(Debug, PartialEq)]
pub struct CheckedGate {
    pub waits_for_master: bool,
    pub resources: Vec<Reference>,
    pub timeout: Option<Duration>,
}

impl Reference {
    /// Ignores the API version, because all versions of a group serve the same object.
    fn refers_to(&self, api_version: &str, kind: &str, name: &str) -> bool {
        let get_group = |api_version: &'_ str| {
            api_version
                .rsplit_once('/')
                .map(|(group, _)| group.to_owned())
        };
        self.name == name
            && self.kind == kind
            && get_group(&self.api_version) == get_group(api_version)
    }
}

impl std::fmt::Display for Reference {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

impl CheckedRendezvous {
    /// Takes an untyped object, so that one invalid Rendezvous does not fail a whole list request.
    pub fn parse(object: &DynamicObject) -> Result<Self, String> {
        if let Some(reason) = get_truncation_reason(&object.metadata) {
            return Err(reason.to_owned());
        }
        let spec = RendezvousSpec::deserialize(&object.data["spec"])
            .map_err(|error| format!("spec: {error}"))?;
        let filter = spec.target_filter.unwrap_or_default();
        if spec.target_ref.is_none() && filter.selector.is_none() {
            return Err("spec: give targetRef, targetFilter.selector, or both".into());
        }
        let (address, master_selector) = spec
            .master
            .map_or((None, None), |master| (master.address, master.selector));
        let mut settings = Settings::default();
        let spec_settings = [
            ("master", address),
            ("port", spec.port.map(|port| port.to_string())),
            ("framework", spec.framework),
        ];
        for (name, text) in spec_settings
            .into_iter()
            .filter_map(|(name, text)| Some((name, text?)))
            .chain(spec.waiter.to_entries())
        {
            settings
                .set(name, &text)
                .map_err(|problem| format_value_error(&format!("spec.{name}"), &text, &problem))?;
        }
        let gate = spec.gate.map(|gate| {
            let parse_timeout = |text: &String| {
                parse_duration(text)
                    .map_err(|problem| format_value_error("spec.gate.timeout", text, &problem))
            };
            let timeout = gate
                .timeout
                .as_ref()
                .map_or(Ok(DEFAULT_GATE_TIMEOUT), parse_timeout)?;
            Ok::<_, String>(CheckedGate {
                waits_for_master: gate.master,
                resources: gate.resources,
                timeout: (!timeout.is_zero()).then_some(timeout),
            })
        });
        spec.subsets.iter().try_for_each(validate_subset)?;
        for (key, value) in master_selector
            .iter()
            .flat_map(|selector| &selector.match_labels)
        {
            check_label(key, value)
                .map_err(|problem| format!("spec.master.selector: {problem}"))?;
        }
        Ok(Self {
            uid: object.uid().unwrap_or_default(),
            creation_time: object
                .creation_timestamp()
                .map(|time| time.0)
                .unwrap_or_default(),
            name: object.name_any(),
            namespace: object.namespace().unwrap_or_default(),
            target: spec.target_ref,
            selector: filter
                .selector
                .unwrap_or_default()
                .try_into()
                .map_err(|error| format!("spec.targetFilter.selector: {error}"))?,
            replicas_paths: filter.replicas_path_list,
            settings,
            master_selector: master_selector.map(|selector| selector.match_labels),
            gate: gate.transpose()?,
            subsets: spec.subsets,
        })
    }

    pub fn selects_pod(&self, pod: &Pod, owners: &[Owner]) -> bool {
        let is_target = |target: &Reference| {
            target.refers_to("v1", "Pod", pod.name()) || self.find_target_owner(owners).is_some()
        };
        self.selector.matches(pod.labels()) && self.target.as_ref().is_none_or(is_target)
    }

    pub fn selects_master(&self, labels: &Labels) -> bool {
        self.master_selector
            .as_ref()
            .is_some_and(|selector| has_labels(labels, selector))
    }

    pub fn find_target_owner<'a>(&self, owners: &'a [Owner]) -> Option<&'a Owner> {
        let target = self.target.as_ref()?;
        owners.iter().find(|Owner { reference, .. }| {
            target.refers_to(&reference.api_version, &reference.kind, &reference.name)
        })
    }

    /// With a master selector, the master is the Service that the operator creates.
    pub fn build_settings(&self, cluster_domain: &str) -> Settings {
        let service = self.master_selector.as_ref().map(|_| {
            format!(
                "{}.{}.svc.{cluster_domain}",
                build_master_service_name(&self.name),
                self.namespace
            )
        });
        Settings {
            master: service.and_then(|name| name.parse().ok()),
            ..Settings::default()
        }
        .or(&self.settings)
    }

    /// Whether the workload's own object has to be read, for its number of replicas.
    pub fn needs_replica_count(&self) -> bool {
        !self.replicas_paths.is_empty()
            || self
                .subsets
                .iter()
                .any(|subset| matches!(subset.max_replicas, Some(IntOrString::String(_))))
    }

    /// Returns the dotted field paths that [`Self::count_replicas`] reads.
    pub fn get_replicas_paths(&self) -> Vec<String> {
        if self.replicas_paths.is_empty() {
            return DEFAULT_REPLICAS_PATHS.map(String::from).into();
        }
        self.replicas_paths.clone()
    }

    /// Returns the workload's replica count, which a percentage in `maxReplicas` refers to.
    pub fn count_replicas(&self, workload: &Value) -> Result<u64, String> {
        let get_count = |path: &str| {
            let pointer = format!(
                "/{}",
                path.replace('~', "~0").replace('/', "~1").replace('.', "/")
            );
            workload
                .pointer(&pointer)?
                .as_u64()
                .map(|count| count.min(u32::MAX.into()))
        };
        if self.replicas_paths.is_empty() {
            let count = DEFAULT_REPLICAS_PATHS.into_iter().find_map(get_count);
            return count.ok_or_else(|| {
                "the workload has no spec.replicas; give targetFilter.replicasPathList".to_owned()
            });
        }
        self.replicas_paths
            .iter()
            .map(|path| {
                get_count(path).ok_or_else(|| format!("the workload has no number at {path}"))
            })
            .sum()
    }

    /// Returns the subset of the pod with this `index`. Pods fill the subsets in order.
    pub fn find_subset(&self, index: u32, owners: &[Owner]) -> Result<&Subset, String> {
        let workload = self
            .find_target_owner(owners)
            .and_then(|owner| owner.object.as_deref());
        let count_replicas = || {
            self.count_replicas(
                workload.ok_or("the operator can't read the workload, to count its replicas")?,
            )
        };
        let mut total_capacity = 0;
        for subset in &self.subsets {
            total_capacity += get_subset_capacity(subset, count_replicas)?;
            if u64::from(index) < total_capacity {
                return Ok(subset);
            }
        }
        Err(format!("its index, {index}, is beyond every subset"))
    }
}

/// Rejects a subset whose node selector or tolerations would make the API server reject a pod.
fn validate_subset(subset: &Subset) -> Result<(), String> {
    get_subset_capacity(subset, || Ok(0))?;
    let format_error = |field: &str, problem: String| {
        format!("spec.subsets: the {field} of {}: {problem}", subset.name)
    };
    for (key, value) in &subset.node_selector {
        check_label(key, value).map_err(|problem| format_error("nodeSelector", problem))?;
    }
    for toleration in &subset.tolerations {
        check_toleration(toleration).map_err(|problem| format_error("tolerations", problem))?;
    }
    Ok(())
}

/// Returns how many pods `subset` takes. `count_replicas` is called only for a percentage.
fn get_subset_capacity(
    subset: &Subset,
    count_replicas: impl Fn() -> Result<u64, String>,
) -> Result<u64, String> {
    let format_error = || {
        format!(
            "spec.subsets: the maxReplicas of {} is neither a count nor a percentage",
            subset.name
        )
    };
    match &subset.max_replicas {
        None => Ok(u64::from(u32::MAX) + 1),
        Some(IntOrString::Int(count)) => u64::try_from(*count).map_err(|_| format_error()),
        Some(IntOrString::String(text)) => {
            let percent: u8 = text
                .strip_suffix('%')
                .and_then(|digits| digits.parse().ok())
                .ok_or_else(format_error)?;
            Ok((count_replicas()? * u64::from(percent)).div_ceil(100))
        }
    }
}
