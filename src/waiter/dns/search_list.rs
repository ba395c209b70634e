//! Expands a target's name with the search list of resolv.conf, and interprets the errors of the
//! resulting candidate names together.
//!
//! In the namespace `team`, `head.ray` is queried as `head.ray.team.svc`, as `head.ray.svc` and
//! then outside the cluster. If the first query times out, a later address may be another host's:
//!
//! | the earlier candidate | its result | a later candidate's address |
//! |---|---|---|
//! | any | NXDOMAIN | is used |
//! | a Service's or a pod's name | a DNS failure or `cached-miss` | is not used |
//! | any other name in the cluster domain | a DNS failure or `cached-miss` | is used only if it is in that domain too |
//!
//! After REFUSED, NOTIMP or FORMERR, as from Cilium's DNS policy, the name with no search suffix is
//! still used.

use super::client::QueryError;
use crate::common::resolv_conf::ResolvConf;
use crate::common::target::{DnsName, MAX_NAME_BYTES};
use crate::waiter::reason::{Failure, Reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    /// `[host.]service.namespace.svc.CLUSTER_DOMAIN`, which Kubernetes may publish.
    Service,
    /// Any other name in the cluster domain.
    Cluster,
    External,
}

/// A fully qualified name that the target's name can mean.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// In lower case, without a final dot.
    pub name: String,
    pub zone: Zone,
    pub has_search_suffix: bool,
}

/// Returns the cluster domain from the search list, or else from a `name` of the form
/// `[host.]service.namespace.svc.CLUSTER_DOMAIN`.
pub fn find_cluster_domain(name: &DnsName, resolv_conf: &ResolvConf) -> Option<String> {
    if let Some(domain) = resolv_conf.cluster_domain() {
        return Some(domain.to_owned());
    }
    let name = name.as_str().to_ascii_lowercase();
    let find_after_labels = |label_count: usize| {
        let suffix = name.splitn(label_count + 1, '.').nth(label_count)?;
        suffix.strip_prefix("svc.").map(str::to_owned)
    };
    find_after_labels(3).or_else(|| find_after_labels(2))
}

/// Returns the candidates in the order in which glibc queries them. `cluster_only` skips the search
/// suffixes outside the cluster domain.
pub fn list_candidates(
    name: &DnsName,
    resolv_conf: &ResolvConf,
    cluster_only: bool,
) -> Vec<Candidate> {
    let domain = find_cluster_domain(name, resolv_conf);
    let domain = domain.as_deref();
    let bare_name = name.as_str().to_ascii_lowercase();
    let mut names = Vec::new();
    if !name.is_absolute() {
        for suffix in &resolv_conf.search {
            let is_skipped = cluster_only && classify_zone(suffix, domain) == Zone::External;
            let full_name = format!("{bare_name}.{suffix}");
            if !is_skipped && full_name.len() <= MAX_NAME_BYTES {
                names.push(full_name);
            }
        }
    }
    if bare_name.matches('.').count() >= resolv_conf.ndots {
        names.insert(0, bare_name.clone());
    } else {
        names.push(bare_name.clone());
    }

    let mut candidates: Vec<Candidate> = Vec::new();
    for name in names {
        if candidates.iter().all(|candidate| candidate.name != name) {
            candidates.push(Candidate {
                zone: classify_zone(&name, domain),
                has_search_suffix: name != bare_name,
                name,
            });
        }
    }
    candidates
}

/// Whether `name` probably means a Service or a pod, and not a host outside the cluster.
pub fn is_probably_internal(name: &DnsName, resolv_conf: &ResolvConf) -> bool {
    let Some(domain) = find_cluster_domain(name, resolv_conf) else {
        return false;
    };
    let bare_name = name.as_str().to_ascii_lowercase();
    let is_short = bare_name.matches('.').count() <= 1 || bare_name.ends_with(".svc");
    (is_short && !name.is_absolute()) || classify_zone(&bare_name, Some(&domain)) != Zone::External
}

fn classify_zone(name: &str, cluster_domain: Option<&str>) -> Zone {
    let Some(prefix) = cluster_domain.and_then(|domain| name.strip_suffix(domain)) else {
        return Zone::External;
    };
    if !prefix.is_empty() && !prefix.ends_with('.') {
        return Zone::External;
    }
    match prefix.strip_suffix(".svc.") {
        Some(labels) if matches!(labels.split('.').count(), 2 | 3) => Zone::Service,
        _ => Zone::Cluster,
    }
}

pub struct FailedCandidate {
    pub candidate: Candidate,
    pub error: QueryError,
}

impl FailedCandidate {
    /// Whether an address of `later` must be ignored, because this candidate may exist and be the
    /// master. `later` may match a wildcard zone, or a Service in another namespace.
    pub fn blocks_candidate(&self, later: &Candidate) -> bool {
        // This name has an address, so the trainer's search would stop here.
        if self.error.is_validation_error {
            return true;
        }
        // A DNS policy may reject the search suffixes. glibc then queries the name without one.
        if self.error.is_rejection && !later.has_search_suffix {
            return false;
        }
        let reason = self.error.reason;
        let may_exist = reason.is_dns_failure() || reason == Reason::CachedMiss;
        match self.candidate.zone {
            Zone::Service => may_exist,
            Zone::Cluster => may_exist && later.zone == Zone::External,
            Zone::External => false,
        }
    }

    /// Ranks the error by how well it explains a failed lookup. The best is 0.
    fn rank_error(&self, is_internal_target: bool) -> u8 {
        let is_irrelevant = match self.candidate.zone {
            // Many clusters have no upstream nameserver, which does not affect their own names.
            Zone::External => is_internal_target,
            Zone::Service | Zone::Cluster => !is_internal_target && self.error.is_rejection,
        };
        match self.error.reason {
            Reason::CachedMiss => 0,
            _ if self.error.is_validation_error => 1,
            Reason::DnsTimeout | Reason::DnsError | Reason::Wildcard if is_irrelevant => 4,
            Reason::DnsTimeout | Reason::DnsError => 1,
            Reason::NoAddress | Reason::Wildcard => 2,
            _ => 3,
        }
    }

    /// Returns the name, followed by the error in parentheses unless it is just `main_reason`.
    fn format_for_log(&self, main_reason: Reason) -> String {
        let (name, reason) = (&self.candidate.name, self.error.reason);
        match &self.error.detail {
            Some(detail) => format!("{name} ({detail})"),
            None if reason != main_reason => format!("{name} ({reason})"),
            None => name.clone(),
        }
    }
}

/// Returns one failure that lists all candidates and has the reason of the best-ranked error, or
/// `None` if `failed_candidates` is empty.
pub fn combine_errors(
    failed_candidates: &[FailedCandidate],
    is_internal_target: bool,
) -> Option<Failure> {
    let main_error = &failed_candidates
        .iter()
        .min_by_key(|failed| failed.rank_error(is_internal_target))?
        .error;
    let descriptions: Vec<String> = failed_candidates
        .iter()
        .map(|failed| failed.format_for_log(main_error.reason))
        .collect();
    Some(Failure {
        reason: main_error.reason,
        detail: descriptions.join(", "),
        nameserver: Some(main_error.nameserver),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use Reason::{CachedMiss, DnsError, DnsTimeout, NoAddress, NoSuchName};
    use Zone::{Cluster, External, Service};
    use proptest::prelude::*;

    /// Returns `NAME ZONE` for each candidate under a pod's search list.
    fn format_candidates(name: &str, cluster_only: bool) -> Vec<String> {
        let resolv_conf =
            ResolvConf::parse("search ns.svc.k.test svc.k.test k.test ok.test\noptions ndots:5");
        list_candidates(&name.parse().unwrap(), &resolv_conf, cluster_only)
            .iter()
            .map(|candidate| format!("{} {:?}", candidate.name, candidate.zone))
            .collect()
    }

    #[test]
    fn short_name_is_queried_with_search_suffixes_first() {
        let expected = [
            "m.ns.svc.k.test Service",
            "m.svc.k.test Cluster",
            "m.k.test Cluster",
            "m.ok.test External",
            "m External",
        ];
        assert_eq!(format_candidates("M", false), expected);
    }

    #[test]
    fn name_with_ndots_dots_is_queried_without_a_suffix_first() {
        assert_eq!(
            format_candidates("h.s.ns.svc.k.test", false)[0],
            "h.s.ns.svc.k.test Service"
        );
        assert_eq!(
            format_candidates("s.ns.svc.k.test", false)[4],
            "s.ns.svc.k.test Service"
        );
    }

    #[test]
    fn final_dot_skips_the_search_list() {
        assert_eq!(format_candidates("m.", false), ["m External"]);
    }

    #[test]
    fn cluster_domain_comes_from_the_name_without_a_search_list() {
        for (name, expected) in [
            ("s.ns.svc.K.test", Some("k.test")),
            ("h.s.ns.svc.k.test.", Some("k.test")),
            ("h.s.svc.svc.k.test", Some("k.test")),
            ("s.ns.svc", None),
            ("ns.svc.k.test", None),
            ("x.h.s.ns.svc.k.test", None),
        ] {
            let domain = find_cluster_domain(&name.parse().unwrap(), &ResolvConf::parse(""));
            assert_eq!(domain.as_deref(), expected, "{name}");
        }
    }

    proptest! {
        #[test]
        fn cluster_only_drops_only_external_suffixes(
            name in "[a-z]{1,40}(\\.[a-z]{1,40}){0,5}",
        ) {
            let mut entries = format_candidates(&name, false);
            prop_assert!(entries.contains(&format!("{name} External")), "{entries:?}");
            prop_assert!(entries.iter().all(|entry| entry.find(' ').unwrap() <= MAX_NAME_BYTES));
            entries.retain(|entry| !entry.contains(".ok.test "));
            prop_assert_eq!(format_candidates(&name, true), entries);
        }
    }

    fn build_failed_candidate((zone, reason): (Zone, Reason)) -> FailedCandidate {
        FailedCandidate {
            candidate: Candidate {
                name: "m".to_owned(),
                zone,
                has_search_suffix: true,
            },
            error: QueryError::new(reason, "127.0.0.1:53".parse().unwrap()),
        }
    }

    #[test]
    fn only_a_cluster_name_that_may_exist_blocks_a_later_candidate() {
        for (earlier, later_zone, expected) in [
            ((Service, DnsTimeout), Service, true),
            ((Service, CachedMiss), External, true),
            ((Service, NoSuchName), External, false),
            ((Cluster, DnsError), External, true),
            ((Cluster, DnsError), Service, false),
            ((External, DnsTimeout), External, false),
        ] {
            let later = build_failed_candidate((later_zone, NoSuchName)).candidate;
            let is_blocked = build_failed_candidate(earlier).blocks_candidate(&later);
            assert_eq!(is_blocked, expected, "{earlier:?} {later_zone:?}");
        }
    }

    #[test]
    fn combined_failure_has_the_most_relevant_reason() {
        for (first, second, is_internal_target, expected) in [
            (
                (Service, NoSuchName),
                (External, DnsTimeout),
                true,
                NoSuchName,
            ),
            (
                (Service, NoSuchName),
                (External, DnsTimeout),
                false,
                DnsTimeout,
            ),
            ((Service, NoSuchName), (Cluster, NoAddress), true, NoAddress),
            ((Cluster, DnsError), (Service, CachedMiss), true, CachedMiss),
        ] {
            let failed_candidates = [first, second].map(build_failed_candidate);
            let failure = combine_errors(&failed_candidates, is_internal_target).unwrap();
            assert_eq!(failure.reason, expected, "{first:?} {second:?}");
        }
    }
}
