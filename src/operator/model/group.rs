//! Holds the [`PodState`]s of one namespace, and indexes them by group, name, hostname and label.
//!
//! A group is the set of pods that belong to one attempt of one job and have the same master.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Bound;
use std::sync::{Arc, OnceLock};

use k8s_openapi::jiff::Timestamp;

use super::address::Address;
use super::pod_state::PodState;
use crate::operator::k8s::names::JOB_LABEL;
use crate::operator::k8s::pod::{Labels, has_labels};
use crate::operator::k8s::pod_status::Phase;
use crate::operator::workloads::system::Attempt;

/// A pod's name starts with its Job's name, truncated to leave room for an index and a suffix. At
/// least this many bytes remain.
const MIN_POD_NAME_PREFIX_BYTES: usize = 48;

/// The values that all pods of a group have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupKey {
    /// The master's address, if admission could read it from the pods.
    pub master: Option<String>,
    pub attempt: Option<Attempt>,
    /// Set only if `attempt` is unknown.
    owner_uid: Option<String>,
}

impl GroupKey {
    pub fn from_pod(pod: &PodState) -> Self {
        let owner = pod.owner.as_ref().filter(|_| pod.attempt.is_none());
        Self {
            master: pod.record.master.clone(),
            attempt: pod.attempt.clone(),
            owner_uid: owner.map(|owner| owner.uid.clone()),
        }
    }

    /// Returns the key of the uninjected pods of the same job and attempt, which have no `master`.
    pub fn without_master(&self) -> Option<Self> {
        self.get_job_id()?;
        Some(Self {
            master: None,
            ..self.clone()
        })
    }

    /// Returns an identifier that is the same for every attempt of the job.
    pub fn get_job_id(&self) -> Option<&str> {
        let job = self.attempt.as_ref().map(|attempt| &attempt.job);
        job.or(self.owner_uid.as_ref()).map(String::as_str)
    }
}

/// The pods that have one [`GroupKey`]. It is never empty.
///
/// Admission reads `marked_masters` and both counts for every new pod, so they are maintained
/// incrementally.
#[derive(Default)]
pub struct Group {
    pub key: GroupKey,
    members: BTreeSet<ByName>,
    marked_masters: BTreeSet<ByName>,
    /// The number of pods for which [`PodState::is_past_barrier`] is true.
    pub past_barrier_count: usize,
    /// The number of pods for which [`PodState::never_joins_barrier`] is true.
    pub barrier_absent_count: usize,
}

impl Group {
    /// Iterates over the pods in order of name.
    pub fn pods(&self) -> impl Iterator<Item = &Arc<PodState>> {
        self.members.iter().map(|member| &member.0)
    }

    pub fn live_pods(&self) -> impl Iterator<Item = &Arc<PodState>> {
        self.pods().filter(|pod| pod.is_live())
    }

    /// Iterates over the pods whose injection record has `isMaster`.
    pub fn marked_masters(&self) -> impl Iterator<Item = &Arc<PodState>> {
        self.marked_masters.iter().map(|master| &master.0)
    }

    /// Returns the root cause among the failed pods that have no replacement.
    pub fn find_first_failed_pod(&self) -> Option<&PodState> {
        let (pod, _) = self
            .unreplaced_pods()
            .filter(|pod| pod.phase == Phase::Failed && !pod.deleting)
            .filter_map(|pod| Some((pod, pod.failure.as_ref()?)))
            // A blocked waiter exits within the same second as its master, so it loses the tie.
            .min_by_key(|(pod, failure)| (failure.kind, failure.time, !pod.has_passed_waiter()))?;
        Some(pod)
    }

    /// Iterates over the pods in order of name, skipping each failed pod that its owner has
    /// replaced with one that has not failed. Takes linear time.
    pub fn unreplaced_pods(&self) -> impl Iterator<Item = &PodState> {
        let newest_by_slot = self.index_newest_by_slot(can_be_replacement);
        let is_replaced = move |pod: &PodState| {
            let failure = pod.failure.as_ref();
            let failed_at = failure.map_or(pod.created, |failure| failure.time);
            // Without an index, only a pod that was created after the failure is a replacement.
            newest_by_slot.get(&get_slot(pod)).is_some_and(|&newest| {
                pod.index.is_some() || (newest > pod.created && newest >= failed_at)
            })
        };
        let pods = self.pods().map(Arc::as_ref);
        pods.filter(move |pod| pod.phase != Phase::Failed || !is_replaced(pod))
    }

    /// Returns a pod on a NotReady node that has no scheduled replacement, preferring a master.
    /// Takes linear time.
    pub fn find_lost_pod(&self) -> Option<&PodState> {
        let pods = self.marked_masters().chain(self.pods()).map(Arc::as_ref);
        let mut lost_pods = pods.filter(|pod| pod.is_lost()).peekable();
        lost_pods.peek()?;
        let newest_by_slot =
            self.index_newest_by_slot(|pod| can_be_replacement(pod) && !pod.node_name.is_empty());
        lost_pods.find(|pod| {
            let newest = newest_by_slot.get(&get_slot(pod));
            !newest.is_some_and(|&created| is_replaced_by_pod_created_at(pod, created))
        })
    }

    /// Returns the pod that the owner of a Terminating `pod` has created to replace it.
    pub fn find_replacement(&self, pod: &PodState) -> Option<&PodState> {
        self.pods().map(Arc::as_ref).find(|other| {
            get_slot(other) == get_slot(pod)
                && is_replaced_by_pod_created_at(pod, other.created)
                && can_be_replacement(other)
        })
    }

    /// Returns the latest creation time in each slot, among the pods that satisfy `predicate`.
    fn index_newest_by_slot(
        &self,
        predicate: fn(&PodState) -> bool,
    ) -> HashMap<Slot<'_>, Timestamp> {
        let mut newest_by_slot = HashMap::new();
        for pod in self.pods().filter(|pod| predicate(pod)) {
            let newest = newest_by_slot.entry(get_slot(pod)).or_insert(pod.created);
            *newest = pod.created.max(*newest);
        }
        newest_by_slot
    }

    fn insert(&mut self, pod: &Arc<PodState>) {
        self.members.insert(ByName(Arc::clone(pod)));
        if pod.record.is_master {
            self.marked_masters.insert(ByName(Arc::clone(pod)));
        }
        self.barrier_absent_count += usize::from(pod.never_joins_barrier());
        self.past_barrier_count += usize::from(pod.is_past_barrier());
    }

    fn remove(&mut self, pod: &PodState) {
        self.members.remove(pod.name.as_str());
        self.marked_masters.remove(pod.name.as_str());
        self.barrier_absent_count -= usize::from(pod.never_joins_barrier());
        self.past_barrier_count -= usize::from(pod.is_past_barrier());
    }
}

/// The owner's uid and the completion index, which a pod shares with its replacement.
type Slot<'a> = (Option<&'a str>, Option<i32>);

fn get_slot(pod: &PodState) -> Slot<'_> {
    let owner_uid = pod.owner.as_ref().map(|owner| owner.uid.as_str());
    (owner_uid, pod.index)
}

fn can_be_replacement(pod: &PodState) -> bool {
    pod.phase != Phase::Failed && !pod.deleting
}

/// Whether `pod` is Terminating, and a pod of its slot that was created at `created` replaces it.
fn is_replaced_by_pod_created_at(pod: &PodState, created: Timestamp) -> bool {
    let deletion = pod.failure.as_ref().filter(|_| pod.deleting);
    deletion.is_some_and(|deletion| pod.index.is_some() || created >= deletion.time)
}

/// All groups and pods of one namespace.
pub struct Groups {
    namespace: String,
    pods: BTreeSet<ByName>,
    /// Contains only the pods whose hostname differs from their name.
    by_hostname: HashMap<String, BTreeSet<ByName>>,
    /// Keyed by [`hash_label`]. It is built by the first search, and discarded on any change.
    by_label: OnceLock<HashMap<u64, Vec<Arc<PodState>>>>,
    groups: BTreeMap<GroupKey, Group>,
}

impl Groups {
    pub fn new(namespace: &str, pods: impl IntoIterator<Item = Arc<PodState>>) -> Self {
        let mut groups = Self {
            namespace: namespace.to_owned(),
            pods: BTreeSet::new(),
            by_hostname: HashMap::new(),
            by_label: OnceLock::new(),
            groups: BTreeMap::new(),
        };
        for pod in pods {
            groups.insert(pod);
        }
        groups
    }

    /// Adds `pod`, and returns the previous pod of the same name.
    pub fn insert(&mut self, pod: Arc<PodState>) -> Option<Arc<PodState>> {
        let previous = self.remove(&pod.name);
        let entry = self.groups.entry(GroupKey::from_pod(&pod));
        let group = entry.or_insert_with_key(|key| Group {
            key: key.clone(),
            ..Group::default()
        });
        group.insert(&pod);
        if pod.hostname != pod.name {
            let same_hostname = self.by_hostname.entry(pod.hostname.clone()).or_default();
            same_hostname.insert(ByName(Arc::clone(&pod)));
        }
        self.pods.insert(ByName(pod));
        previous
    }

    pub fn remove(&mut self, name: &str) -> Option<Arc<PodState>> {
        self.by_label.take();
        let ByName(pod) = self.pods.take(name)?;
        let key = GroupKey::from_pod(&pod);
        let group = self.groups.get_mut(&key).expect("each pod is in its group");
        group.remove(&pod);
        if group.members.is_empty() {
            self.groups.remove(&key);
        }
        if let Some(same_hostname) = self.by_hostname.get_mut(&pod.hostname) {
            same_hostname.remove(name);
            if same_hostname.is_empty() {
                self.by_hostname.remove(&pod.hostname);
            }
        }
        Some(pod)
    }

    pub fn is_empty(&self) -> bool {
        self.pods.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Group> {
        self.groups.values()
    }

    pub fn get(&self, key: &GroupKey) -> Option<&Group> {
        self.groups.get(key)
    }

    /// Returns the groups, of any job and attempt, whose master has `address`.
    pub fn find_by_master<'a>(&'a self, address: &'a str) -> impl Iterator<Item = &'a Group> {
        let first_key = GroupKey {
            master: Some(address.to_owned()),
            ..GroupKey::default()
        };
        let groups = self.groups.range(first_key..).map(|(_, group)| group);
        groups.take_while(move |group| group.key.master.as_deref() == Some(address))
    }

    /// Returns the other groups with live pods that may belong to the same job as `group`: those
    /// whose master's address has the same first label, and the uninjected pods of its attempt.
    pub fn find_related_groups<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = &'a Group> {
        let get_master_host = |key: &'a GroupKey| key.master.as_deref()?.split('.').next();
        let (host, uninjected_key) = (get_master_host(&group.key), group.key.without_master());
        self.iter().filter(move |other| {
            let has_same_master = host.is_some() && get_master_host(&other.key) == host;
            let is_related = has_same_master || uninjected_key.as_ref() == Some(&other.key);
            is_related && other.key != group.key && other.live_pods().next().is_some()
        })
    }

    pub fn get_pod(&self, name: &str) -> Option<&Arc<PodState>> {
        self.pods.get(name).map(|pod| &pod.0)
    }

    /// Iterates over the pods in order of name.
    pub fn pods(&self) -> impl ExactSizeIterator<Item = &Arc<PodState>> {
        self.pods.iter().map(|pod| &pod.0)
    }

    /// Returns the pods of every attempt of the RendezvousJob `job_name`.
    pub fn list_rendezvous_job_pods(&self, job_name: &str) -> Vec<Arc<PodState>> {
        let prefix = &job_name[..job_name.floor_char_boundary(MIN_POD_NAME_PREFIX_BYTES)];
        self.pods
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
            .map(|pod| &pod.0)
            .take_while(|pod| pod.name.starts_with(prefix))
            .filter(|pod| pod.labels.get(JOB_LABEL).is_some_and(|job| job == job_name))
            .cloned()
            .collect()
    }

    /// Returns the pods whose hostname or name is `host`.
    pub fn find_pods_by_hostname<'a>(
        &'a self,
        host: &str,
    ) -> impl Iterator<Item = &'a PodState> + use<'a> {
        let same_hostname = self.by_hostname.get(host).into_iter().flatten();
        let pods = same_hostname.map(|pod| &pod.0).chain(self.get_pod(host));
        pods.map(Arc::as_ref)
    }

    /// Returns the pods that have `address` as their IP address or DNS name.
    pub fn find_pods_by_address(&self, address: &Address) -> Vec<&PodState> {
        if let Address::Ip(ip) = address {
            let pods = self.pods().map(Arc::as_ref);
            return pods.filter(|pod| pod.ips.contains(ip)).collect();
        }
        let Some(host) = address.get_first_label() else {
            return Vec::new();
        };
        self.find_pods_by_hostname(host)
            .filter(|pod| address.matches_host(host, &pod.subdomain, &self.namespace))
            .collect()
    }

    /// Returns the pods that have all labels of `selector`, in order of name. It scans only the pods
    /// that have the rarest of those labels.
    pub fn find_pods_by_selector(&self, selector: &Labels) -> Vec<&PodState> {
        let by_label = self.by_label.get_or_init(|| {
            let mut by_label: HashMap<_, Vec<_>> = HashMap::new();
            for pod in self.pods() {
                for hash in pod.labels.iter().map(hash_label) {
                    by_label.entry(hash).or_default().push(Arc::clone(pod));
                }
            }
            by_label
        });
        let get_pods = |label| {
            by_label
                .get(&hash_label(label))
                .map_or(&[][..], Vec::as_slice)
        };
        let Some(candidates) = selector.iter().map(get_pods).min_by_key(|pods| pods.len()) else {
            return self.pods().map(Arc::as_ref).collect();
        };
        let pods = candidates.iter().map(Arc::as_ref);
        pods.filter(|pod| has_labels(&pod.labels, selector))
            .collect()
    }
}

/// Lets the label index store no copy of a label. A collision only adds candidates to a search.
fn hash_label(label: (&String, &String)) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(label)
}

/// Orders pods by name, so that a set can be searched by name without storing a copy of it.
struct ByName(Arc<PodState>);

impl Borrow<str> for ByName {
    fn borrow(&self) -> &str {
        &self.0.name
    }
}

impl Ord for ByName {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.name.cmp(&other.0.name)
    }
}

impl PartialOrd for ByName {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ByName {
    fn eq(&self, other: &Self) -> bool {
        self.0.name == other.0.name
    }
}

impl Eq for ByName {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::model::failure::{Failure, FailureKind};

    /// With a scan for each selector, this would take 2.5 * 10^9 steps.
    #[test]
    fn selector_search_among_50_000_pods_uses_a_current_index() {
        let build_labels = |name: &str| {
            Labels::from([("app".into(), "train".into()), ("job".into(), name.into())])
        };
        let build_pod = |name: String| {
            let labels = build_labels(&name);
            Arc::new(PodState {
                name,
                labels,
                ..PodState::default()
            })
        };
        let names = Vec::from_iter((0..50_000).map(|index| format!("p-{index}")));
        let mut groups = Groups::new("n", names.iter().cloned().map(build_pod));
        for name in &names {
            let selected = groups.find_pods_by_selector(&build_labels(name));
            assert_eq!(Vec::from_iter(selected.iter().map(|pod| &pod.name)), [name]);
        }
        groups.remove("p-0");
        assert!(
            groups
                .find_pods_by_selector(&build_labels("p-0"))
                .is_empty()
        );
        groups.insert(build_pod("p-0".into()));
        assert_eq!(groups.find_pods_by_selector(&build_labels("p-0")).len(), 1);
    }

    /// With a scan for each lost pod, this would take over 10^9 steps.
    #[test]
    fn group_with_50_000_lost_pods_finds_the_one_without_a_scheduled_replacement() {
        let deletion = Failure::new(FailureKind::Disrupted, Timestamp::UNIX_EPOCH, String::new());
        let pods = (0..50_000).flat_map(|index| {
            let replacement = PodState {
                name: format!("new-{index:05}"),
                index: Some(index),
                node_name: if index == 49_999 { "" } else { "node" }.into(),
                ..PodState::default()
            };
            let lost = PodState {
                name: format!("lost-{index:05}"),
                deleting: true,
                failure: Some(deletion.clone()),
                node_lost_since: Some(Timestamp::UNIX_EPOCH),
                ..replacement.clone()
            };
            [replacement, lost].map(Arc::new)
        });
        let groups = Groups::new("n", pods);
        let group = groups.iter().next().unwrap();
        assert_eq!(group.find_lost_pod().unwrap().name, "lost-49999");
    }

    /// With quadratic cost, this would take 10^10 steps.
    #[test]
    fn group_with_100_000_failed_pods_finds_the_unreplaced_ones() {
        let create_pod = |second: i64, index, phase| {
            let created = Timestamp::from_second(second).unwrap();
            let failure = Failure::new(FailureKind::Failed, created, String::new());
            Arc::new(PodState {
                name: format!("p-{second}"),
                hostname: "shared".into(),
                created,
                index,
                phase,
                failure: (phase == Phase::Failed).then_some(failure),
                ..PodState::default()
            })
        };
        let replaced = (0..100_000)
            .map(|second| create_pod(second, (second % 2 == 0).then_some(0), Phase::Failed));
        let unreplaced = [
            create_pod(100_000, Some(0), Phase::Running),
            create_pod(100_001, None, Phase::Running),
            create_pod(100_002, None, Phase::Failed),
            create_pod(100_003, Some(1), Phase::Failed),
        ];
        let mut groups = Groups::new("n", replaced.chain(unreplaced.clone()));
        let group = groups.iter().next().unwrap();
        assert!(
            group
                .unreplaced_pods()
                .eq(unreplaced.iter().map(Arc::as_ref))
        );
        assert_eq!(group.find_first_failed_pod().unwrap().name, "p-100002");
        for second in 0..100_000 {
            groups.remove(&format!("p-{second}"));
        }
        assert_eq!(
            groups.find_pods_by_hostname("shared").count(),
            unreplaced.len()
        );
    }
}
