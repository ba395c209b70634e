//! Reads a [`Snapshot`] from the API server: pods, Nodes, Services, EndpointSlices,
//! NetworkPolicies, Jobs, StatefulSets, PodGroups and Events. Lists are streamed, and only relevant
//! objects are kept.

use std::collections::{HashMap, HashSet};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use k8s_openapi::api::{apps, batch, core as core_api, discovery, networking};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use super::injection::INJECTION_EVENTS;
use super::resolution::get_service_name;
use super::snapshot::Snapshot;
use super::startup::POD_EVENTS;
use super::workloads::{FAILED_CREATE_REASONS, has_finished, is_missing_pods};
use crate::operator::k8s::client::{describe_error, get_status_code};
use crate::operator::k8s::collection::Collection;
use crate::operator::k8s::limits::RawObject;
use crate::operator::k8s::names::RECORD;
use crate::operator::k8s::objects::{Event, Node, PodGroup, Service, Workload, find_controller};
use crate::operator::k8s::pod::Pod;
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::address::Address;
use crate::operator::model::pod_state::PodState;
use crate::operator::workloads::gangs::get_volcano_group;

/// The number of concurrent pod requests in `read_sample`.
const CONCURRENCY: usize = 4;
const MAX_PODS_PER_SERVICE: u32 = 20;
/// For more Nodes than this, one list is faster than a request for each.
const MAX_NODE_REQUESTS: usize = 32;
/// Excludes the Events that every pod of a large job has, and that add nothing to its status.
const EVENT_FIELD_SELECTOR: &str = "reason!=Scheduled,reason!=FailedScheduling,reason!=Pulled,\
    reason!=Created,reason!=Started,reason!=Killing,reason!=SuccessfulCreate,reason!=BackOff,\
    reason!=Unhealthy";

pub struct SnapshotReader<'a> {
    client: &'a Client,
    namespace: &'a str,
}

impl<'a> SnapshotReader<'a> {
    pub fn new(client: &'a Client, namespace: &'a str) -> Self {
        Self { client, namespace }
    }

    /// Reads a snapshot with every pod of the namespace.
    pub async fn read_namespace(&self) -> Result<Snapshot, String> {
        let mut snapshot = Snapshot::new(self.namespace);
        let pods = self.get_collection::<Pod>().list::<Pod>().await;
        snapshot.add_pods(pods.map_err(|error| format_list_error("pods", &error))?);
        self.add_services(&mut snapshot).await?;
        self.add_pod_groups(&mut snapshot).await;
        self.add_nodes(&mut snapshot).await;
        self.add_related_objects(snapshot).await
    }

    /// Reads a snapshot with the pods `names` and their masters. Its cost does not grow with the
    /// number of injected pods.
    pub async fn read_sample(&self, names: Vec<String>) -> Result<Snapshot, String> {
        let mut snapshot = Snapshot::new(self.namespace);
        let requests: Vec<_> = names.into_iter().map(|name| self.get_pod(name)).collect();
        let mut replies = stream::iter(requests).buffered(CONCURRENCY);
        while let Some(pod) = replies.next().await {
            snapshot.add_pods(pod?);
        }
        self.add_services(&mut snapshot).await?;
        self.add_masters(&mut snapshot)
            .await
            .map_err(|error| format_list_error("pods", &error))?;
        if has_unscheduled_volcano_pod(&snapshot) {
            self.add_pod_groups(&mut snapshot).await;
        }
        self.add_related_objects(snapshot).await
    }

    fn get_collection<K>(&self) -> Collection
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone,
    {
        Collection::from_api(&Api::<K>::namespaced(self.client.clone(), self.namespace))
    }

    /// Returns `None` for a pod that is deleted or can't be parsed.
    async fn get_pod(&self, name: String) -> Result<Option<Pod>, String> {
        match self.get_collection::<Pod>().get(&name).await {
            Err(kube::Error::SerdeError(_)) => Ok(None),
            result => result
                .map_err(|error| format!("can't read the pod {name}: {}", describe_error(&error))),
        }
    }

    /// Reads the Nodes of the pods that are not Ready: Kubernetes leaves no pod Ready on a NotReady
    /// node. Errors are ignored, as the `view` role can't read Nodes and the pods then decide.
    async fn add_nodes(&self, snapshot: &mut Snapshot) {
        let pods = snapshot.groups.pods().filter(|pod| !pod.has_ended());
        let unready = pods.filter(|pod| !pod.is_ready || pod.is_lost());
        let mut names: HashSet<&str> = unready.map(|pod| pod.node_name.as_str()).collect();
        names.remove("");
        let nodes = Collection::from_api(&Api::<Node>::all(self.client.clone()));
        let mut readiness = HashMap::new();
        let mut add_node = |object: RawObject| {
            let node = object.decode::<Node>().ok();
            readiness.insert(object.name, node.and_then(|node| node.get_readiness()));
        };
        if names.len() > MAX_NODE_REQUESTS {
            let _ = nodes.for_each(add_node).await;
        } else {
            let replies = join_all(names.into_iter().map(|name| nodes.get_raw(name))).await;
            replies.into_iter().flatten().for_each(&mut add_node);
        }
        snapshot.apply_nodes(|name| readiness.get(name).copied().flatten());
    }

    /// Adds the Services, and the EndpointSlices if a master's Service has no selector.
    async fn add_services(&self, snapshot: &mut Snapshot) -> Result<(), String> {
        let services = self.get_collection::<core_api::v1::Service>();
        if let Some(services) = list_if_allowed(services, |_| true, snapshot).await? {
            snapshot.set_services(services);
        }
        let lacks_selector = |address: &Address| {
            let service = get_service_name(address).and_then(|name| snapshot.find_service(name));
            service.is_some_and(|service| service.spec.selector.is_empty())
        };
        if list_master_addresses(snapshot).iter().any(lacks_selector) {
            let slices = self.get_collection::<discovery::v1::EndpointSlice>();
            snapshot.endpoint_slices = list_if_allowed(slices, |_| true, snapshot).await?;
        }
        Ok(())
    }

    /// Adds the pods behind each master address, which the sample lacks if they were not injected.
    async fn add_masters(&self, snapshot: &mut Snapshot) -> kube::Result<()> {
        let pods = || self.get_collection::<Pod>();
        let (mut hosts, mut queries) = (Vec::new(), Vec::new());
        for address in list_master_addresses(snapshot) {
            match address {
                Address::Ip(ip) => {
                    queries.push(pods().with_fields(&format!("status.podIP={ip}")));
                    if let Some(service) = snapshot.find_service_by_ip(ip) {
                        queries.extend(self.build_selector_queries(service));
                    }
                }
                Address::Service { name, .. } => match snapshot.find_service(&name) {
                    Some(service) => queries.extend(self.build_selector_queries(service)),
                    None => queries.push(pods().with_fields(&format!("metadata.name={name}"))),
                },
                Address::Pod {
                    host, subdomain, ..
                } => {
                    let is_live_in_subdomain =
                        |pod: &PodState| pod.is_live() && pod.subdomain == subdomain;
                    if !snapshot
                        .groups
                        .find_pods_by_hostname(&host)
                        .any(is_live_in_subdomain)
                    {
                        hosts.push((host, subdomain));
                    }
                }
                Address::Ambiguous { .. } | Address::External => {}
            }
        }
        for query in queries {
            snapshot.add_pods(query.list_first::<Pod>(MAX_PODS_PER_SERVICE).await?);
        }
        if !hosts.is_empty() {
            snapshot.add_pods(self.list_uninjected_pods(&hosts).await?);
        }
        Ok(())
    }

    /// One query for the uninjected and one for the injected pods that `service` selects, so that a
    /// thousand selected workers can't push an uninjected master out of the first page.
    fn build_selector_queries(&self, service: &Service) -> Vec<Collection> {
        if service.spec.selector.is_empty() {
            return Vec::new();
        }
        let selector = service.format_selector();
        [
            format!("{selector},!{RECORD}"),
            format!("{selector},{RECORD}"),
        ]
        .map(|labels| self.get_collection::<Pod>().with_labels(&labels))
        .into()
    }

    /// Lists the uninjected pods that have one of `hosts`, each a host name and subdomain, as no
    /// field selector matches those. Also keeps a few pods of each subdomain, to detect a typo.
    async fn list_uninjected_pods(&self, hosts: &[(String, String)]) -> kube::Result<Vec<Pod>> {
        let mut subdomain_pod_count = 0;
        let keep = |pod: &Pod| {
            if hosts
                .iter()
                .any(|(host, _)| pod.hostname() == host || pod.name() == host)
            {
                return true;
            }
            let is_in_subdomain = hosts.iter().any(|(_, name)| pod.spec.subdomain == *name);
            subdomain_pod_count += u32::from(is_in_subdomain);
            is_in_subdomain && subdomain_pod_count <= MAX_PODS_PER_SERVICE
        };
        let pods = self
            .get_collection::<Pod>()
            .with_labels(&format!("!{RECORD}"));
        pods.list_filtered(keep).await
    }

    /// Adds Volcano's Pending PodGroups. Errors are not fatal: most clusters lack the kind and
    /// answer 403, and pod conditions give a diagnosis without it.
    async fn add_pod_groups(&self, snapshot: &mut Snapshot) {
        let is_pending = |pod_group: &PodGroup| pod_group.status.phase == "Pending";
        let kind = GroupVersionKind::gvk("scheduling.volcano.sh", "v1beta1", "PodGroup");
        let api: Api<DynamicObject> = Api::namespaced_with(
            self.client.clone(),
            self.namespace,
            &ApiResource::from_gvk(&kind),
        );
        match Collection::from_api(&api).list_filtered(is_pending).await {
            Ok(pod_groups) => snapshot.pod_groups = pod_groups,
            Err(error)
                if get_status_code(&error) == Some(403)
                    && has_unscheduled_volcano_pod(snapshot) =>
            {
                snapshot.forbidden.push("podgroups".to_owned());
            }
            Err(_) => {}
        }
    }

    /// Adds NetworkPolicies, workloads and Events, which depend on the pods that `snapshot` has.
    async fn add_related_objects(&self, mut snapshot: Snapshot) -> Result<Snapshot, String> {
        let policies = self.get_collection::<networking::v1::NetworkPolicy>();
        let policies = list_if_allowed(policies, |_| true, &mut snapshot).await?;
        snapshot.policies = policies.unwrap_or_default();
        self.add_workloads::<batch::v1::Job>(&mut snapshot).await?;
        self.add_workloads::<apps::v1::StatefulSet>(&mut snapshot)
            .await?;
        self.add_events(&mut snapshot).await?;
        snapshot.now = Timestamp::now();
        Ok(snapshot)
    }

    /// Adds the workloads that own a pod of `snapshot`, lack pods, or have failed.
    async fn add_workloads<K>(&self, snapshot: &mut Snapshot) -> Result<(), String>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone,
    {
        let owners = snapshot
            .list_pods()
            .filter_map(|pod| find_controller(&pod.metadata));
        let owners: HashSet<String> = owners.map(|owner| owner.uid.clone()).collect();
        let keep = |workload: &Workload| {
            let lacks_pods = is_missing_pods(workload) || workload.spec.replicas == Some(0);
            owners.contains(workload.uid())
                || (lacks_pods && !has_finished(workload))
                || workload.find_true_condition("Failed").is_some()
        };
        let workloads = list_if_allowed(self.get_collection::<K>(), keep, snapshot).await?;
        for mut workload in workloads.unwrap_or_default() {
            // The items of a list have no `kind`.
            workload.kind = K::kind(&()).into_owned();
            snapshot.add_workload(workload);
        }
        Ok(())
    }

    /// Adds failed pod creations, and the Events of Pending and of uninjected pods.
    async fn add_events(&self, snapshot: &mut Snapshot) -> Result<(), String> {
        let pending = snapshot
            .list_pods()
            .filter(|pod| pod.status.phase == Phase::Pending);
        let pending: HashSet<String> = pending.map(|pod| pod.uid().to_owned()).collect();
        let uninjected = snapshot
            .list_pods()
            .filter(|pod| !snapshot.is_injected(pod));
        let uninjected: HashSet<String> = uninjected.map(|pod| pod.uid().to_owned()).collect();
        let keep = |event: &Event| {
            let (reason, uid) = (event.reason.as_str(), event.involved_object.uid.as_str());
            FAILED_CREATE_REASONS.contains(&reason)
                || (POD_EVENTS.contains(&reason) && pending.contains(uid))
                || (INJECTION_EVENTS.contains(&reason) && uninjected.contains(uid))
        };
        let events = self
            .get_collection::<core_api::v1::Event>()
            .with_fields(EVENT_FIELD_SELECTOR);
        for event in list_if_allowed(events, keep, snapshot)
            .await?
            .unwrap_or_default()
        {
            let uid = event.involved_object.uid.clone();
            snapshot.events.entry(uid).or_default().push(event);
        }
        Ok(())
    }
}

fn has_unscheduled_volcano_pod(snapshot: &Snapshot) -> bool {
    let mut unscheduled = snapshot
        .list_pods()
        .filter(|pod| pod.spec.node_name.is_empty());
    unscheduled.any(|pod| get_volcano_group(pod).is_some())
}

/// The distinct addresses within the namespace that the snapshot's waiters wait for.
fn list_master_addresses(snapshot: &Snapshot) -> Vec<Address> {
    let mut seen = HashSet::new();
    let targets = snapshot
        .list_waiters()
        .filter_map(|waiter| waiter.args.target.as_ref());
    let distinct = targets.filter(|target| seen.insert(target.host.to_string()));
    let mut addresses =
        Vec::from_iter(distinct.map(|target| snapshot.classify_address(&target.host)));
    addresses.retain(|address| {
        address
            .get_namespace()
            .is_none_or(|namespace| namespace == snapshot.namespace)
    });
    addresses
}

/// Lists the objects that `keep` accepts. On 403, returns `None` and adds the resource to
/// `snapshot.forbidden`, as the other kinds may still explain the wait.
async fn list_if_allowed<T: DeserializeOwned>(
    collection: Collection,
    keep: impl FnMut(&T) -> bool,
    snapshot: &mut Snapshot,
) -> Result<Option<Vec<T>>, String> {
    let plural = collection.url_path().rsplit('/').next().unwrap_or_default();
    match collection.list_filtered(keep).await {
        Ok(objects) => Ok(Some(objects)),
        Err(error) if get_status_code(&error) == Some(403) => {
            snapshot.forbidden.push(plural.to_owned());
            Ok(None)
        }
        Err(error) => Err(format_list_error(plural, &error)),
    }
}

fn format_list_error(plural: &str, error: &kube::Error) -> String {
    format!("can't list {plural}: {}", describe_error(error))
}
