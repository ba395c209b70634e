//! Chooses resources for our containers that leave the pod as easy to admit and to schedule as it was.
//!
//! Reads the resources of the pod and its containers, the namespace's LimitRanges, and the ConfigMap
//! key `resources`. A pod needs the larger of what its init containers and its other containers
//! request. So ours cost nothing, to a quota or to the scheduler, if they request no more than the
//! trainer.
//!
//! In a BestEffort pod, or one with `spec.resources`, ours request nothing unless a LimitRange
//! requires it. In a Guaranteed pod they take the trainer's memory, unless the ConfigMap gives an
//! amount. That rule follows the kubelet's source; no test has a node with the Static manager.

use std::collections::BTreeMap;

use serde_json::Value;

use super::context::Context;
use crate::operator::k8s::pod::{Container, Pod, Resources};
use crate::operator::k8s::resources::Quantity;

/// The resources that decide the QoS class, with our default amount of each.
const QOS_RESOURCES: [(&str, &str); 2] = [("cpu", "100m"), ("memory", "32Mi")];
const LIMIT_RANGE_FIELDS: [&str; 5] = [
    "min",
    "max",
    "maxLimitRequestRatio",
    "default",
    "defaultRequest",
];

/// `kept` are the pod's init containers that we do not replace.
pub fn choose_resources(context: &Context<'_>, kept: &[&Container]) -> Resources {
    let mut resources = match_qos_class(context, kept);
    for (name, bounds) in collect_bounds("Container", &context.limit_range_items) {
        if !bounds.allows(name, &resources) {
            bounds.adjust_amount(name, &mut resources, &context.trainer.container.resources);
        }
    }
    resources
}

/// Whether the pod's QoS class changes if `kept` are its only init containers.
pub fn changes_qos_class(pod: &Pod, kept: &[&Container]) -> bool {
    let differs_in = |is_in_class: fn(&Resources) -> bool| {
        let has_class = |container: &Container| is_in_class(&container.resources);
        let mut remaining = kept.iter().copied().chain(&pod.spec.containers);
        remaining.all(has_class) != pod.containers().all(has_class)
    };
    is_best_effort(&pod.spec.resources) && (differs_in(is_best_effort) || differs_in(is_guaranteed))
}

/// Unlike an init container, a sidecar adds its `resources` to the pod's total. Returns a
/// description of the limit that this total would exceed, if any.
pub fn find_limit_exceeded_by_sidecar(
    context: &Context<'_>,
    resources: &Resources,
) -> Option<String> {
    let spec = &context.pod.spec;
    let sidecars = spec.init_containers.iter().filter(|init| init.is_sidecar());
    let running = sidecars.chain(&spec.containers);
    let all = Vec::from_iter(
        running
            .map(|container| &container.resources)
            .chain([resources]),
    );
    let pod_bounds = collect_bounds("Pod", &context.limit_range_items);
    for (name, _) in QOS_RESOURCES {
        if resources.get_request(name).is_none() {
            continue;
        }
        let total_request: Quantity = all.iter().filter_map(|item| item.get_request(name)).sum();
        let pod_request = spec.resources.get_request(name);
        if pod_request.is_some_and(|pod_request| total_request > pod_request) {
            return Some(format!("the {name} in the pod's spec.resources"));
        }
        let limits = all
            .iter()
            .filter_map(|item| item.get_limit(name).or(item.get_request(name)));
        let max = pod_bounds.get(name).and_then(|bounds| bounds.max);
        if max.is_some_and(|max| limits.sum::<Quantity>() > max) {
            return Some(format!("the {name} that a LimitRange allows a pod"));
        }
    }
    None
}

fn is_best_effort(resources: &Resources) -> bool {
    let is_zero = |amount: Option<Quantity>| amount.unwrap_or_default() == Quantity::ZERO;
    QOS_RESOURCES
        .iter()
        .all(|(name, _)| is_zero(resources.get_request(name)) && is_zero(resources.get_limit(name)))
}

fn is_guaranteed(resources: &Resources) -> bool {
    QOS_RESOURCES.iter().all(|(name, _)| {
        resources.get_limit(name) > Some(Quantity::ZERO)
            && resources.get_request(name) == resources.get_limit(name)
    })
}

/// Returns resources that keep the pod's QoS class, and do not exceed the trainer's.
fn match_qos_class(context: &Context<'_>, kept: &[&Container]) -> Resources {
    let (pod, trainer) = (context.pod, &context.trainer.container.resources);
    let original = Vec::from_iter(pod.containers().map(|container| &container.resources));
    // `spec.resources` alone decides the class, and ours might not fit within it.
    if original.iter().copied().all(is_best_effort) || !is_best_effort(&pod.spec.resources) {
        return Resources::default();
    }
    let mut resources = context.config.resources.clone().unwrap_or_default();
    let mut remaining = kept.iter().copied().chain(&pod.spec.containers);
    match original.into_iter().find(|item| !is_guaranteed(item)) {
        None => {
            // The kubelet's Static memory manager pins a small init container to one NUMA node, and
            // then rejects a Guaranteed pod whose trainer needs several. A sidecar's memory would
            // add to the pod's.
            if resources.get_request("memory").is_none() && !context.job.settings.sidecar() {
                let memory = trainer.limits.get("memory");
                resources.set("memory", memory, memory);
            }
            make_guaranteed(&mut resources);
        }
        // Only the wait loop that we replace made the pod Burstable.
        Some(wait_loop) if remaining.all(|container| is_guaranteed(&container.resources)) => {
            return wait_loop.clone();
        }
        Some(_) if is_best_effort(&resources) => make_guaranteed(&mut resources),
        Some(_) => {}
    }
    cap_at_trainer(&mut resources, trainer);
    resources
}

/// Sets equal requests and limits of CPU and memory, with our defaults for missing amounts.
fn make_guaranteed(resources: &mut Resources) {
    for (name, default) in QOS_RESOURCES {
        let amount = resources.limits.get(name).or(resources.requests.get(name));
        let amount = amount.cloned().unwrap_or(default.into());
        resources.set(name, Some(&amount), Some(&amount));
    }
}

/// Lowers the CPU and memory in `resources` to those of `trainer`.
fn cap_at_trainer(resources: &mut Resources, trainer: &Resources) {
    for (name, _) in QOS_RESOURCES {
        let request = resources.get_request(name).unwrap_or_default();
        if request > trainer.get_request(name).unwrap_or_default() {
            let amount = trainer.requests.get(name).or(trainer.limits.get(name));
            let amount = amount.cloned().unwrap_or("0".into());
            resources.requests.insert(name.into(), amount);
        }
        if let Some(limit) = trainer.limits.get(name)
            && resources.get_limit(name) > Quantity::parse(limit)
        {
            resources.limits.insert(name.into(), limit.clone());
        }
    }
}

/// The tightest bounds that a namespace's LimitRanges put on one resource.
#[derive(Default)]
struct Bounds<'a> {
    min: Quantity,
    /// `min` as the LimitRange writes it.
    min_value: Option<&'a Value>,
    max: Option<Quantity>,
    max_ratio: Option<Quantity>,
}

/// Returns, by name, the bounds of each resource that the LimitRange `items` of `item_type`
/// (`Container` or `Pod`) bound or give a default.
fn collect_bounds<'a>(item_type: &str, items: &'a [Value]) -> BTreeMap<&'a str, Bounds<'a>> {
    let mut bounds = BTreeMap::<_, Bounds<'_>>::new();
    for item in items.iter().filter(|item| item["type"] == item_type) {
        for field in LIMIT_RANGE_FIELDS {
            for (name, value) in item[field].as_object().into_iter().flatten() {
                bounds
                    .entry(name.as_str())
                    .or_default()
                    .tighten(field, value);
            }
        }
    }
    bounds
}

impl<'a> Bounds<'a> {
    fn tighten(&mut self, field: &str, value: &'a Value) {
        let Some(amount) = Quantity::parse(value) else {
            return;
        };
        let select_lower =
            |bound: Option<Quantity>| Some(bound.map_or(amount, |bound| bound.min(amount)));
        match field {
            "min" if amount >= self.min => (self.min, self.min_value) = (amount, Some(value)),
            "max" => self.max = select_lower(self.max),
            "maxLimitRequestRatio" => self.max_ratio = select_lower(self.max_ratio),
            _ => {}
        }
    }

    /// A missing amount is not allowed: it would get the default, which may exceed the trainer's.
    fn allows(&self, name: &str, resources: &Resources) -> bool {
        let (Some(request), Some(limit)) = (resources.get_request(name), resources.get_limit(name))
        else {
            return false;
        };
        request >= self.min
            && self.max.is_none_or(|max| limit <= max)
            && self
                .max_ratio
                .is_none_or(|ratio| limit.is_within_ratio(request, ratio))
    }

    /// Sets the resource `name` to the minimum, or to the amounts of `trainer`, which are allowed.
    fn adjust_amount(&self, name: &str, resources: &mut Resources, trainer: &Resources) {
        let (limit, min_value) = (resources.get_limit(name), self.min_value);
        if name.contains('/') || name.starts_with("hugepages-") {
            let amount = min_value.cloned().unwrap_or("0".into());
            resources.set(name, Some(&amount), Some(&amount));
        } else if min_value.is_some() && limit.is_some_and(|limit| limit <= self.min) {
            resources.set(name, min_value, min_value);
        } else {
            resources.set(name, trainer.requests.get(name), trainer.limits.get(name));
        }
    }
}
