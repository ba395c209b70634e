//! Builds a [`NamespaceView`]. It copies the namespace's pods from the index, works out which
//! unmarked pods and which other objects the decisions need, and reads those through [`Watches`].

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::master_phase::{
    JOB_INDEX_FIELDS, OWNER_FAILURE_FIELDS, find_master_job, list_supervised_jobs,
};
use super::master_status::{OWNER_SIZE_FIELDS, needs_master_status};
use super::view::{
    AddressTarget, NamespaceView, build_service_reference, get_owner_reference, is_sibling_address,
    list_candidate_services,
};
use super::watches::{PodFilter, RequestedFields, Watches};
use crate::operator::api::rendezvous::Reference;
use crate::operator::config::checked_rendezvous::CheckedRendezvous;
use crate::operator::controllers::cluster::{Cluster, ReplicaRole};
use crate::operator::controllers::queue::RequeueDeadline;
use crate::operator::k8s::client::Unavailable;
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::address::Address;
use crate::operator::model::group::Group;
use crate::operator::model::pod_state::PodState;

/// A job's pods are created almost at once, so the search for a master among unmarked pods starts
/// only this long after a worker's creation.
const MASTER_SEARCH_DELAY: SignedDuration = SignedDuration::from_secs(5);
/// The same delay for a scheduled worker whose master is a pod of its own job.
const SIBLING_SEARCH_DELAY: SignedDuration = SignedDuration::from_secs(1);
/// No watch reports that a kind has been installed, so an unavailable kind is polled.
const UNAVAILABLE_RETRY_INTERVAL: SignedDuration = SignedDuration::from_secs(5);

const SERVICE_FIELDS: [&str; 3] = [
    "spec.clusterIPs",
    "spec.publishNotReadyAddresses",
    "spec.selector",
];

/// A standby replica's view has only what master statuses depend on.
pub async fn build_view(
    cluster: &Cluster,
    namespace: &str,
    watches: &mut Watches,
    deadline: &mut RequeueDeadline,
) -> NamespaceView {
    let is_leader = cluster.role == ReplicaRole::Leader;
    let mut view = NamespaceView {
        namespace: namespace.to_owned(),
        groups: cluster.index().copy_groups(namespace),
        now: Timestamp::now(),
        is_enabled: is_leader && cluster.enabled_namespaces.get("", namespace).is_some(),
        is_complete: false,
        rendezvous: if is_leader {
            cluster.rendezvous.list(namespace)
        } else {
            Vec::new()
        },
        // The Services determine which pods are masters, and those determine which owners to read.
        // So this starts from the previous results, and requeues if the new ones change the inputs.
        objects: watches.objects.get_cached_results(),
    };
    let addresses = list_unresolved_addresses(&view, deadline);
    let pod_filter = build_pod_filter(&view, &addresses);
    let unmarked_pods = watches.pods.list_pods(cluster, namespace, &pod_filter);
    view.is_complete = unmarked_pods.is_some();
    for pod in unmarked_pods.into_iter().flatten() {
        view.groups.insert(cluster.index().nodes.update_pod(pod));
    }
    let pod_fields = list_fields_for_pods(&view, &addresses);
    let mut fields = pod_fields.clone();
    add_fields_for_rendezvous(&view, &mut fields);
    view.objects = watches.objects.look_up(cluster, namespace, &fields).await;

    if pod_filter != build_pod_filter(&view, &addresses)
        || pod_fields != list_fields_for_pods(&view, &addresses)
    {
        view.is_complete = false;
        deadline.advance_to(view.now);
    }
    for result in view.objects.values() {
        match result {
            Ok(_) => {}
            Err(Unavailable::Syncing) => view.is_complete = false,
            Err(_) => deadline.advance_to(view.now + UNAVAILABLE_RETRY_INTERVAL),
        }
    }
    view
}

fn list_valid_rules(view: &NamespaceView) -> impl Iterator<Item = &CheckedRendezvous> {
    let states = view.rendezvous.iter();
    states.filter_map(|state| state.get_valid_rule())
}

/// Returns the awaited master addresses that no live marked pod has, once their search delay is over.
fn list_unresolved_addresses(view: &NamespaceView, deadline: &mut RequeueDeadline) -> Vec<Address> {
    let mut addresses = Vec::new();
    for group in view.groups.iter() {
        let search_times = group.pods().filter_map(|pod| get_search_time(pod));
        let (Some(address), Some(search_time)) = (&group.key.master, search_times.min()) else {
            continue;
        };
        let address = Address::parse(address);
        let masters = view.groups.find_pods_by_address(&address);
        if masters.iter().any(|pod| pod.is_live()) {
            continue;
        }
        if view.now < search_time {
            deadline.advance_to(search_time);
        } else {
            addresses.push(address);
        }
    }
    addresses
}

/// Returns when to start searching the unmarked pods for the master of `pod`, if it needs one.
fn get_search_time(pod: &PodState) -> Option<Timestamp> {
    match needs_master_status(pod) {
        true if pod.record.master_is_sibling => Some(pod.created + SIBLING_SEARCH_DELAY),
        true => Some(Timestamp::MIN),
        false if !pod.awaits_master() => None,
        false if pod.record.rendezvous.is_some() => Some(pod.created),
        false => Some(pod.created + MASTER_SEARCH_DELAY),
    }
}

fn build_pod_filter(view: &NamespaceView, unresolved: &[Address]) -> PodFilter {
    let get_host = |address: &Address| match address {
        Address::Ip(ip) => Some(ip.to_string()),
        _ => address.get_first_label().map(str::to_owned),
    };
    let get_selector = |address| view.get_service_selector(address);
    PodFilter {
        is_enabled: view.is_enabled,
        rules: list_valid_rules(view)
            .map(|rule| (rule.selector.clone(), rule.creation_time))
            .collect(),
        hosts: unresolved.iter().filter_map(get_host).collect(),
        selectors: unresolved.iter().filter_map(get_selector).collect(),
    }
}

/// Returns the fields of Services and owners that gates and master statuses depend on.
fn list_fields_for_pods(view: &NamespaceView, unresolved: &[Address]) -> RequestedFields {
    let mut fields = RequestedFields::new();
    for address in unresolved {
        let name = address.get_service_name(&view.namespace);
        request_fields(
            &mut fields,
            name.map(build_service_reference),
            &SERVICE_FIELDS,
        );
    }
    for group in view.groups.iter() {
        if group.live_pods().next().is_some() {
            request_fields(&mut fields, list_supervised_jobs(group), &JOB_INDEX_FIELDS);
        }
        if let Some(reader) = group.pods().find(|pod| needs_master_status(pod)) {
            add_fields_for_group(view, group, reader, &mut fields);
        }
    }
    fields
}

/// Adds what the master status of `group` depends on. `reader` is any pod that needs that status.
fn add_fields_for_group(
    view: &NamespaceView,
    group: &Group,
    reader: &PodState,
    fields: &mut RequestedFields,
) {
    let namespace = view.namespace.as_str();
    if let Some(address) = reader.record.master.as_deref().map(Address::parse) {
        let masters = view.groups.find_pods_by_address(&address);
        if !is_sibling_address(reader, &address, namespace)
            || masters.into_iter().any(depends_on_unready_publication)
        {
            let services = list_candidate_services(&address, namespace);
            request_fields(fields, services, &SERVICE_FIELDS);
        }
    }
    if reader.record.replicas.is_some() && group.live_pods().any(|pod| pod.needs_barrier()) {
        request_fields(fields, get_owner_reference(reader), &OWNER_SIZE_FIELDS);
    }
    if let AddressTarget::Pods(master) | AddressTarget::Service { pods: master, .. } =
        view.find_address_target(reader)
        && !master.pods().any(PodState::is_live)
    {
        if master.pods().next().is_none() && view.now >= reader.created + SIBLING_SEARCH_DELAY {
            request_fields(fields, find_master_job(reader), &JOB_INDEX_FIELDS);
        }
        let failed = master.pods().filter(|pod| pod.phase == Phase::Failed);
        let owners = failed.filter_map(get_owner_reference);
        request_fields(fields, owners, &OWNER_FAILURE_FIELDS);
    }
}

/// Whether the master status depends on the Service's `publishNotReadyAddresses` for `master`.
fn depends_on_unready_publication(master: &PodState) -> bool {
    let awaits_workers = master.record.awaits_workers && !master.has_started_trainer;
    (master.deleting || awaits_workers) && !master.has_ended()
}

fn request_fields(
    fields: &mut RequestedFields,
    objects: impl IntoIterator<Item = Reference>,
    paths: &[&str],
) {
    for object in objects {
        let requested = fields.entry(object).or_default();
        requested.extend(paths.iter().copied().map(String::from));
    }
}

/// Adds the gate resources and target workloads of all Rendezvous. There may be tens of thousands,
/// and they do not depend on any lookup's result, so they are computed once per reconcile.
fn add_fields_for_rendezvous(view: &NamespaceView, fields: &mut RequestedFields) {
    for rule in list_valid_rules(view) {
        let resources = rule.gate.iter().flat_map(|gate| &gate.resources);
        request_fields(fields, resources.cloned(), &[]);
        if rule.needs_replica_count()
            && let Some(target) = &rule.target
        {
            let requested = fields.entry(target.clone()).or_default();
            requested.extend(rule.get_replicas_paths());
        }
    }
}
