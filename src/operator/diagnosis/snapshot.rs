//! The objects of one namespace that a diagnosis reads, with lookups by name, uid and owner.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::waiter::{Waiter, WaiterArgs};
use crate::common::target::Host;
use crate::operator::api::record::InjectionRecord;
use crate::operator::k8s::objects::{
    EndpointSlice, Event, NetworkPolicy, NodeReadiness, PodGroup, Service, Workload,
    find_controller,
};
use crate::operator::k8s::pod::Pod;
use crate::operator::model::address::Address;
use crate::operator::model::group::Groups;
use crate::operator::model::nodes::apply_node_readiness;
use crate::operator::model::pod_state::PodState;

/// A step that shows no error is reported as stuck only after this long.
const STALL_TIMEOUT: SignedDuration = SignedDuration::from_secs(30);
/// Bounds the walk up the owner references, which can form a cycle.
pub const MAX_OWNER_DEPTH: usize = 16;

pub struct Snapshot {
    pub namespace: String,
    pub now: Timestamp,
    /// All pods of the namespace, or only the masters and a sample of the workers.
    pub groups: Groups,
    /// The full objects of the same pods, by name.
    pods: BTreeMap<String, (Pod, Option<WaiterArgs>)>,
    /// By name. `None` if Services can't be read, in which case none is reported as missing.
    pub services: Option<BTreeMap<String, Service>>,
    /// `None` if they were not read. They matter only for a Service without a selector.
    pub endpoint_slices: Option<Vec<EndpointSlice>>,
    pub policies: Vec<NetworkPolicy>,
    workloads: Vec<Workload>,
    /// By the uid of the involved object.
    pub events: HashMap<String, Vec<Event>>,
    /// Volcano's Pending PodGroups.
    pub pod_groups: Vec<PodGroup>,
    /// The metadata of the pods' direct and indirect owners, by uid.
    owner_metadata: HashMap<String, ObjectMeta>,
    /// By uid. Built on first use, and discarded when a pod or an owner is added.
    descendants: OnceLock<HashMap<String, Descendants>>,
    /// The resources whose list request returned 403.
    pub forbidden: Vec<String>,
}

/// What one object owns directly or indirectly, including the object itself.
#[derive(Default)]
struct Descendants {
    pod_names: Vec<String>,
    has_injected_pod: bool,
    /// Indexes into `Snapshot::workloads`.
    workload_indexes: Vec<usize>,
}

impl Snapshot {
    pub fn new(namespace: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            now: Timestamp::default(),
            groups: Groups::new(namespace, []),
            pods: BTreeMap::new(),
            services: None,
            endpoint_slices: None,
            policies: Vec::new(),
            workloads: Vec::new(),
            events: HashMap::new(),
            pod_groups: Vec::new(),
            owner_metadata: HashMap::new(),
            descendants: OnceLock::new(),
            forbidden: Vec::new(),
        }
    }

    pub fn add_pods(&mut self, pods: impl IntoIterator<Item = Pod>) {
        self.descendants.take();
        for pod in pods {
            let mut record = InjectionRecord::from_pod(&pod).unwrap_or_default();
            let args = WaiterArgs::from_pod(&pod, &mut record);
            self.groups
                .insert(Arc::new(PodState::from_pod_and_record(&pod, record)));
            self.pods.insert(pod.name().to_owned(), (pod, args));
        }
    }

    /// Updates each pod's state with its Node, where `get_readiness` knows that.
    pub fn apply_nodes(&mut self, get_readiness: impl Fn(&str) -> Option<NodeReadiness>) {
        let pods = self
            .groups
            .pods()
            .map(|pod| apply_node_readiness(Arc::clone(pod), get_readiness(&pod.node_name)));
        self.groups = Groups::new(&self.namespace, pods);
    }

    pub fn set_services(&mut self, services: Vec<Service>) {
        let entries = services
            .into_iter()
            .map(|service| (service.name().to_owned(), service));
        self.services = Some(entries.collect());
    }

    pub fn add_workload(&mut self, workload: Workload) {
        self.add_owner(workload.metadata.clone());
        self.workloads.push(workload);
    }

    pub fn add_owner(&mut self, metadata: ObjectMeta) {
        self.descendants.take();
        let uid = metadata.uid.clone().unwrap_or_default();
        self.owner_metadata.insert(uid, metadata);
    }

    pub fn find_owner_metadata(&self, uid: &str) -> Option<&ObjectMeta> {
        self.owner_metadata.get(uid)
    }

    pub fn list_workloads(&self) -> impl Iterator<Item = &Workload> {
        self.workloads.iter()
    }

    pub fn list_services(&self) -> impl Iterator<Item = &Service> {
        self.services.iter().flat_map(BTreeMap::values)
    }

    pub fn list_pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(|(pod, _)| pod)
    }

    /// Panics if the pod is not in this snapshot.
    pub fn get_full_pod(&self, state: &PodState) -> &Pod {
        &self.pods[&state.name].0
    }

    /// Panics if the pod is not in this snapshot.
    pub fn get_pod_state(&self, pod: &Pod) -> &Arc<PodState> {
        self.groups
            .get_pod(pod.name())
            .expect("each pod has its state")
    }

    pub fn find_pod(&self, name: &str) -> Option<&Pod> {
        self.pods.get(name).map(|(pod, _)| pod)
    }

    /// Whether it has a waiter, or is a master that needs none.
    pub fn is_injected(&self, pod: &Pod) -> bool {
        let record = &self.get_pod_state(pod).record;
        record.waiter.is_some() || record.is_master
    }

    pub fn find_workload(&self, uid: &str) -> Option<&Workload> {
        self.list_owned_workloads(uid)
            .find(|workload| workload.uid() == uid)
    }

    /// The workload with `uid`, and those that the object with `uid` owns directly or indirectly.
    pub fn list_owned_workloads<'a>(
        &'a self,
        uid: &str,
    ) -> impl Iterator<Item = &'a Workload> + use<'a> {
        let descendants = self.find_descendants(uid).into_iter();
        descendants
            .flat_map(|owned| &owned.workload_indexes)
            .map(|index| &self.workloads[*index])
    }

    /// The pods that the object with `uid` owns directly or indirectly.
    pub fn list_owned_pods<'a>(
        &'a self,
        uid: &str,
    ) -> impl Iterator<Item = &'a Arc<PodState>> + use<'a> {
        let descendants = self.find_descendants(uid).into_iter();
        descendants
            .flat_map(|owned| &owned.pod_names)
            .filter_map(|name| self.groups.get_pod(name))
    }

    pub fn owns_injected_pod(&self, uid: &str) -> bool {
        self.find_descendants(uid)
            .is_some_and(|owned| owned.has_injected_pod)
    }

    /// Without this index, every group would scan all pods and workloads of the namespace.
    fn find_descendants(&self, uid: &str) -> Option<&Descendants> {
        let build_index = || {
            let mut index: HashMap<String, Descendants> = HashMap::new();
            for pod in self.list_pods() {
                for uid in self.list_ancestor_uids(&pod.metadata) {
                    let owned = index.entry(uid.clone()).or_default();
                    owned.pod_names.push(pod.name().to_owned());
                    owned.has_injected_pod |= self.is_injected(pod);
                }
            }
            for (workload_index, workload) in self.workloads.iter().enumerate() {
                for uid in self.list_ancestor_uids(&workload.metadata) {
                    let owned = index.entry(uid.clone()).or_default();
                    owned.workload_indexes.push(workload_index);
                }
            }
            index
        };
        self.descendants.get_or_init(build_index).get(uid)
    }

    /// The uid of `object`, then those of its direct and indirect owners.
    fn list_ancestor_uids<'a>(
        &'a self,
        object: &'a ObjectMeta,
    ) -> impl Iterator<Item = &'a String> {
        let owner_uids = self.list_owners(object).map(|owner| &owner.uid);
        object.uid.iter().chain(owner_uids)
    }

    pub fn find_waiter(&self, name: &str) -> Option<Waiter<'_>> {
        let (pod, args) = self.pods.get(name)?;
        Some(Waiter {
            pod,
            state: self.groups.get_pod(name)?,
            args: args.as_ref()?,
        })
    }

    pub fn list_waiters(&self) -> impl Iterator<Item = Waiter<'_>> {
        self.pods.keys().filter_map(|name| self.find_waiter(name))
    }

    /// Interprets `host` as a pod, a Service or an external name, given this namespace's Services.
    pub fn classify_address(&self, host: &Host) -> Address {
        Address::from_host(host)
            .disambiguate(&self.namespace, |name| self.find_service(name).is_some())
    }

    pub fn find_service(&self, name: &str) -> Option<&Service> {
        self.services.as_ref()?.get(name)
    }

    pub fn find_service_by_ip(&self, cluster_ip: IpAddr) -> Option<&Service> {
        self.list_services()
            .find(|service| service.spec.cluster_ip.parse() == Ok(cluster_ip))
    }

    /// The latest Event of the object `uid` with one of `reasons`. On equal timestamps, the reason
    /// that is later in `reasons` wins.
    pub fn find_latest_event(&self, uid: &str, reasons: &[&str]) -> Option<&Event> {
        let get_priority =
            |event: &Event| reasons.iter().position(|reason| *reason == event.reason);
        let events = self.events.get(uid)?.iter();
        events
            .filter(|event| get_priority(event).is_some())
            .max_by_key(|event| (event.get_last_time(), get_priority(event)))
    }

    /// The controller of `object`, then that one's controller, and so on.
    pub fn list_owners<'a>(
        &'a self,
        object: &'a ObjectMeta,
    ) -> impl Iterator<Item = &'a OwnerReference> {
        std::iter::successors(find_controller(object), |owner| {
            find_controller(self.owner_metadata.get(&owner.uid)?)
        })
        .take(MAX_OWNER_DEPTH)
    }

    /// Whether `object` has `uid`, or has a direct or indirect owner with it.
    pub fn is_part_of(&self, object: &ObjectMeta, uid: &str) -> bool {
        self.list_ancestor_uids(object)
            .any(|ancestor| ancestor == uid)
    }

    /// Whether `STALL_TIMEOUT` has passed since `time`.
    pub fn is_stalled_since(&self, time: Timestamp) -> bool {
        self.now.duration_since(time) >= STALL_TIMEOUT
    }
}
