//! The reasons for a failed try, and a hint for the user about each. The kebab-case names appear in
//! the log and the termination log, and are part of the documented interface.

use std::net::SocketAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Reason {
    NoSuchName,
    NoAddress,
    CachedMiss,
    Wildcard,
    MasterStarting,
    EarlierMaster,
    Unconfirmed,
    DnsTimeout,
    DnsError,
    Refused,
    Unreachable,
    ConnectTimeout,
    HttpStatus,
    NoHttpReply,
    #[strum(serialize = "missing")]
    MissingRanks,
    NoBarrier,
    NotABarrier,
    BarrierLost,
    OtherJob,
    OtherSize,
    RankTaken,
}

/// Where the waiter runs, which determines the most likely cause of a DNS failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RuntimeEnvironment {
    Cluster,
    /// A pod whose search list has no `svc.` entry.
    PodWithoutClusterDns,
    OutsideCluster,
}

impl Reason {
    /// Whether a query timed out or returned an error. A negative answer is no failure.
    pub fn is_dns_failure(self) -> bool {
        matches!(self, Self::DnsTimeout | Self::DnsError)
    }

    pub fn get_hint(self, environment: RuntimeEnvironment) -> &'static str {
        use RuntimeEnvironment::{Cluster, OutsideCluster, PodWithoutClusterDns};
        match (self, environment) {
            (
                Self::NoSuchName | Self::NoAddress | Self::DnsTimeout | Self::DnsError,
                PodWithoutClusterDns,
            ) => {
                "the search list has no svc. entry, so this pod may not be using cluster DNS; \
                 with hostNetwork, set dnsPolicy: ClusterFirstWithHostNet"
            }
            (Self::NoSuchName, Cluster) => {
                "the Service is missing, or the master's pod isn't Ready yet; \
                 see kubectl get service,endpointslices"
            }
            (Self::NoSuchName, OutsideCluster) => {
                "check the spelling, the Service, and that the master is Ready; the search list \
                 has no svc. entry, so a pod with hostNetwork needs dnsPolicy: \
                 ClusterFirstWithHostNet"
            }
            (Self::NoAddress, _) => {
                "the name exists but has no A or AAAA record; the master may have no IP yet"
            }
            (Self::CachedMiss, _) => {
                "the name exists now, but DNS has cached NXDOMAIN for an earlier query; \
                 that entry usually expires within 30s"
            }
            (Self::Wildcard, _) => {
                "only a wildcard record in the search list answers, so the host has no name yet; \
                 if you mean the wildcard's address, write the full name"
            }
            (Self::MasterStarting, _) => {
                "the master's pod has not started its trainer yet; \
                 kubectl wait-for-master why shows the cause"
            }
            (Self::EarlierMaster, _) => {
                "the name still resolves to a previous master, until its pod is deleted and \
                 DNS caches have expired, usually within 30s"
            }
            (Self::Unconfirmed, _) => {
                "the operator has not reported this attempt's master pod yet; \
                 if the operator is down, the waiter will soon use only DNS"
            }
            (Self::DnsTimeout, _) => {
                "the nameserver does not respond; check that it runs and that no NetworkPolicy or \
                 firewall blocks port 53"
            }
            (Self::DnsError, _) => "the nameserver failed or refused the query; see its logs",
            (Self::Refused, _) => {
                "the host is up but nothing listens on the port yet; \
                 check the port and the master's logs"
            }
            (Self::Unreachable, _) => {
                "there is no route to the address; the master may be restarting, or its node down"
            }
            (Self::ConnectTimeout, _) => {
                "packets are dropped; check NetworkPolicies and firewalls, \
                 and that the master still runs"
            }
            (Self::HttpStatus, _) => {
                "the server answers, but not with a 2xx; check the path and its logs; \
                 redirects are not followed"
            }
            (Self::NoHttpReply, _) => {
                "no HTTP status came within --attempt-timeout; the server may be starting, \
                 or speak TLS or another protocol"
            }
            (Self::MissingRanks, _) => {
                "not every rank has joined; the master's log lists the missing ones"
            }
            (Self::NoBarrier, _) => {
                "the master's waiter has not started yet, or has no --barrier, \
                 or the barrier has already opened; see the master's log"
            }
            (Self::NotABarrier, _) => {
                "the server on that port did not send this barrier protocol's greeting; \
                 check --barrier-port, and whether a proxy intercepts the connection"
            }
            (Self::BarrierLost, _) => {
                "the master's waiter closed the connection or stopped responding; it may be restarting"
            }
            (Self::OtherJob, _) => {
                "that master has another --job-id; it may be an earlier attempt's, or another job's"
            }
            (Self::OtherSize, _) => "give every rank the same --world-size",
            (Self::RankTaken, _) => {
                "another waiter has joined with this rank, or this waiter lacks the --max-restarts \
                 of a group that is restarting; give each its own --rank; \
                 the rank of a dead waiter is freed within 15s"
            }
        }
    }
}

/// A failed try.
#[derive(Clone, Debug)]
pub struct Failure {
    pub reason: Reason,
    /// The names or addresses that were tried, formatted for the log.
    pub detail: String,
    /// The nameserver whose response, or lack of one, determined `reason`.
    pub nameserver: Option<SocketAddr>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn irregular_reason_names_match_the_manual() {
        let names = [Reason::MissingRanks, Reason::NotABarrier].map(|reason| reason.to_string());
        assert_eq!(names, ["missing", "not-a-barrier"]);
    }
}
