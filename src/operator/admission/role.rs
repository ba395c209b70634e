//! Decides whether a pod is the master of its job.
//!
//! The master is the pod that hosts the address which its trainer will use. A label or a rank of 0
//! is strong evidence, which only proof that the address is another pod's can override.

use super::member::{AddressTarget, Member};
use super::topology::Topology;
use crate::common::args::Role;
use crate::operator::k8s::objects::Service;

pub struct PodRole {
    /// With `Auto`, the waiter decides once the kubelet has resolved the rank and the address.
    pub role: Role,
    /// The pod is the master by evidence that no other pod can share, unlike a Service's selector.
    pub is_sole_master: bool,
    /// The pod would be the master if the missing Service behind the address selected it.
    pub may_be_master: bool,
}

impl PodRole {
    /// `service` is the Service that publishes the master's address, if it was read and exists.
    pub fn decide(member: &Member<'_>, topology: &Topology, service: Option<&Service>) -> Self {
        let rank = topology.rank.as_ref();
        let declared_master = member.declared_master.as_ref();
        let hints = RoleHints {
            is_selected_by_rendezvous: member.is_selected_as_master(),
            address_target: member.classify_address(),
            is_marked_by_workload: (member.job.workload.is_master && topology.is_workload_ranked)
                || declared_master.is_some_and(|master| master.is_master),
            rank: match rank.map(|rank| member.trainer.resolve_number(rank)) {
                None => RankHint::Absent,
                Some(None) => RankHint::Unresolved,
                Some(Some(0)) => RankHint::Zero,
                Some(Some(_)) => RankHint::NonZero,
            },
        };
        let names_service = member.get_service_name().is_some();
        let is_behind_service =
            names_service && service.is_some_and(|service| service.selects(member.pod.labels()));
        let depends_on_service = hints.decide_role(true) != hints.decide_role(false);
        Self {
            role: hints.decide_role(is_behind_service),
            is_sole_master: hints.decide_role(false) == Role::Master,
            may_be_master: names_service && service.is_none() && depends_on_service,
        }
    }

    pub fn is_master(&self) -> bool {
        self.role == Role::Master
    }
}

#[derive(Debug)]
struct RoleHints {
    /// The `master.selector` of the pod's Rendezvous matches it.
    is_selected_by_rendezvous: bool,
    address_target: AddressTarget,
    /// The labels or variables from the pod's workload mark it as the master.
    is_marked_by_workload: bool,
    rank: RankHint,
}

#[derive(Clone, Copy, Debug)]
enum RankHint {
    Zero,
    NonZero,
    Absent,
    /// Only the kubelet will know the rank.
    Unresolved,
}

impl RoleHints {
    /// The first matching arm decides. `is_behind_service` says whether the address names a Service
    /// that selects this pod.
    fn decide_role(&self, is_behind_service: bool) -> Role {
        match (self.address_target, self.rank) {
            _ if self.is_selected_by_rendezvous => Role::Master,
            (AddressTarget::ThisPod, _) => Role::Master,
            (AddressTarget::Sibling | AddressTarget::ExternalStore, _) => Role::Worker,
            _ if self.is_marked_by_workload => Role::Master,
            (_, RankHint::Zero) => Role::Master,
            (_, RankHint::NonZero) => Role::Worker,
            (_, RankHint::Unresolved) | (AddressTarget::Unresolved, _) => Role::Auto,
            _ if is_behind_service => Role::Master,
            _ => Role::Worker,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::AddressTarget::{ExternalStore, Sibling, ThisPod, Unknown};
    use super::RankHint::{Absent, NonZero, Zero};
    use super::Role::{Auto, Master, Worker};
    use super::*;

    #[test]
    fn first_matching_rule_decides_the_role() {
        let (unresolved_address, unresolved_rank) =
            (AddressTarget::Unresolved, RankHint::Unresolved);
        for (mark, address_target, rank, expected) in [
            ("", Unknown, Absent, Worker),
            ("rendezvous", Sibling, NonZero, Master),
            ("", ThisPod, NonZero, Master),
            ("workload", Sibling, Zero, Worker),
            ("workload", ExternalStore, Zero, Worker),
            ("workload", Unknown, NonZero, Master),
            ("workload", unresolved_address, unresolved_rank, Master),
            ("", Unknown, Zero, Master),
            ("", unresolved_address, NonZero, Worker),
            ("service", Unknown, NonZero, Worker),
            ("service", Unknown, Absent, Master),
            ("service", Unknown, unresolved_rank, Auto),
            ("", unresolved_address, Absent, Auto),
            ("", Sibling, unresolved_rank, Worker),
        ] {
            let hints = RoleHints {
                is_selected_by_rendezvous: mark == "rendezvous",
                is_marked_by_workload: mark == "workload",
                address_target,
                rank,
            };
            assert_eq!(hints.decide_role(mark == "service"), expected, "{hints:?}");
        }
    }
}
