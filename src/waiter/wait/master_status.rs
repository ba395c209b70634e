//! Reads the operator's [`MasterStatus`] from `--master-file`, and checks DNS results against it.
//!
//! DNS alone can't tell whether the master is ready: its name resolves before its trainer starts,
//! and after a restart caches still return the previous master's address. So the status says when
//! the master has started and at which addresses, and DNS must then return those.
//!
//! A status takes precedence over DNS only until its TTL expires, and a running operator renews it
//! before then. So an operator outage delays a pod, but never blocks it indefinitely.

use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::common::master_status::{INITIAL_STATUS_TTL, MasterPhase, MasterStatus, join_addresses};
use crate::waiter::dns::lookup::Lookup;
use crate::waiter::reason::{Failure, Reason};

const FILE_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_FILE_BYTES: u64 = 1024;

/// No DNS cache keeps an address for this long, so a longer mismatch means that the status does not
/// describe the name.
pub const DNS_MISMATCH_TIMEOUT: Duration = Duration::from_secs(120);
/// The EndpointSlice controller and DNS may observe a pod's deletion later than the operator does.
pub const ENDPOINT_REMOVAL_DELAY: Duration = Duration::from_millis(500);
/// The number of lookups that must return the expected addresses. Each may reach any DNS replica,
/// and each replica has its own cache. The chance of overlooking one stale replica is 1 in four
/// billion with two replicas, and 1 in 10,000 with four.
const REPLICA_SAMPLE_COUNT: u32 = 32;

pub struct MasterStatusFile {
    path: PathBuf,
    start_time: Instant,
    /// The status that was written for an earlier run of the waiter.
    ignored_status: Option<MasterStatus>,
}

/// The result of one read of the file.
pub struct StatusSnapshot {
    /// `None` if the file is missing, empty or invalid.
    pub status: Option<MasterStatus>,
    age: Duration,
}

impl StatusSnapshot {
    pub fn get_phase(&self) -> Option<&MasterPhase> {
        Some(&self.status.as_ref()?.phase)
    }

    /// Whether the TTL has not expired. The absence of a status has a TTL too.
    pub fn is_fresh(&self) -> bool {
        self.age
            < self
                .status
                .as_ref()
                .map_or(INITIAL_STATUS_TTL, MasterStatus::ttl)
    }

    /// Whether a query now would make DNS cache a previous master's address.
    pub fn has_previous_master(&self) -> bool {
        self.is_fresh()
            && self
                .status
                .as_ref()
                .is_some_and(|status| status.has_previous_master)
    }

    pub fn skips_wait(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.skips_wait)
    }

    /// Whether the master has started, and has all of `addresses`.
    pub fn confirms_addresses(&self, addresses: &[IpAddr]) -> bool {
        matches!(self.get_phase(), Some(MasterPhase::Started(expected)) if is_subset(addresses, expected))
    }
}

impl MasterStatusFile {
    /// Set `ignores_existing` if the waiter has finished in this pod before, as after the pod's
    /// sandbox was recreated. The operator stopped updating the status then, and the master may
    /// have moved since.
    pub fn new(path: PathBuf, ignores_existing: bool) -> Self {
        let mut file = Self {
            path,
            start_time: Instant::now(),
            ignored_status: None,
        };
        if ignores_existing {
            file.ignored_status = file.read().status;
        }
        file
    }

    /// The age is from the file's modification time, so a container restart does not reset the TTL.
    pub fn read(&self) -> StatusSnapshot {
        let metadata = std::fs::metadata(&self.path).ok();
        let metadata = metadata.filter(|metadata| metadata.is_file());
        let mut text = String::new();
        if metadata.is_some()
            && let Ok(file) = File::open(&self.path)
        {
            // An unreadable file counts as empty.
            let _ = file.take(MAX_FILE_BYTES).read_to_string(&mut text);
        }
        let mut status = MasterStatus::parse(&text);
        let mut age = metadata.and_then(|metadata| metadata.modified().ok()?.elapsed().ok());
        if status.is_some() && status == self.ignored_status {
            status = status.filter(|status| status.phase == MasterPhase::Untraceable);
            age = None;
        }
        StatusSnapshot {
            status,
            age: age.unwrap_or_else(|| self.start_time.elapsed()),
        }
    }

    /// Polls the file until `condition` returns `Some`.
    pub async fn wait_until<T>(
        &self,
        mut condition: impl FnMut(&StatusSnapshot) -> Option<T>,
    ) -> T {
        loop {
            if let Some(value) = condition(&self.read()) {
                return value;
            }
            sleep(FILE_POLL_INTERVAL).await;
        }
    }
}

/// Which of the master's addresses a try needs.
#[derive(Clone, Copy)]
pub enum AddressSource<'a> {
    /// Those that the trainer's lookup will return. With a fresh status, they must match it.
    Dns,
    /// The pod's address in the status, for a connection by the waiter itself. It may not be in DNS
    /// yet. With no fresh status, this is the same as `Dns`.
    MasterPod,
    /// On the master: the result of DNS, which must include one of these own addresses.
    OwnName(&'a [IpAddr]),
}

/// The parts of a snapshot that determine the result of a try.
#[derive(PartialEq)]
struct ObservedStatus {
    phase: Option<MasterPhase>,
    is_fresh: bool,
    has_previous_master: bool,
}

impl From<&StatusSnapshot> for ObservedStatus {
    fn from(snapshot: &StatusSnapshot) -> Self {
        Self {
            phase: snapshot.get_phase().cloned(),
            is_fresh: snapshot.is_fresh(),
            has_previous_master: snapshot.has_previous_master(),
        }
    }
}

/// On a worker, resolves the master's name subject to the status file.
pub struct MasterResolver<'a> {
    pub file: &'a MasterStatusFile,
    /// As of the last try.
    last_status: ObservedStatus,
    /// The status's addresses when all DNS replicas were last found to match it.
    verified_addresses: Vec<IpAddr>,
    mismatch_start_time: Option<Instant>,
    has_logged_unconfirmed: bool,
}

impl<'a> MasterResolver<'a> {
    pub fn new(file: &'a MasterStatusFile) -> Self {
        Self {
            file,
            last_status: ObservedStatus {
                phase: None,
                is_fresh: true,
                has_previous_master: false,
            },
            verified_addresses: Vec::new(),
            mismatch_start_time: None,
            has_logged_unconfirmed: false,
        }
    }

    /// Whether the status has changed since the last try.
    pub fn has_status_changed(&self) -> bool {
        ObservedStatus::from(&self.file.read()) != self.last_status
    }

    pub async fn wait_for_status_change(&self) {
        while !self.has_status_changed() {
            sleep(FILE_POLL_INTERVAL).await;
        }
    }

    /// Makes one try. With a fresh status, it succeeds only once the current master has started.
    pub async fn resolve(
        &mut self,
        lookup: &mut Lookup,
        source: AddressSource<'_>,
    ) -> Result<Vec<IpAddr>, Failure> {
        let uses_dns = !matches!(source, AddressSource::MasterPod);
        let snapshot = self.read_status(lookup, uses_dns).await;
        // The hosts file has no cache, and the trainer reads it before it queries DNS.
        if lookup.is_in_hosts_file() || snapshot.get_phase() == Some(&MasterPhase::Untraceable) {
            return lookup.resolve().await;
        }
        if !snapshot.is_fresh() {
            let addresses = lookup.resolve().await?;
            if !snapshot.confirms_addresses(&addresses) {
                self.log_unconfirmed_address(&addresses);
            }
            return Ok(addresses);
        }
        // A query before the master has started would cache NXDOMAIN or the previous address.
        let Some(status) = &snapshot.status else {
            return Err(build_status_failure(Reason::Unconfirmed));
        };
        let MasterPhase::Started(addresses) = &status.phase else {
            return Err(build_status_failure(Reason::MasterStarting));
        };
        if !uses_dns {
            return Ok(status
                .pod_ip
                .map_or_else(|| addresses.clone(), |pod_ip| vec![pod_ip]));
        }
        if status.has_previous_master {
            return Err(build_status_failure(Reason::EarlierMaster));
        }
        self.resolve_expected_addresses(lookup, addresses).await
    }

    /// Reads the file and updates `last_status`. If DNS is about to publish a new master, notifies
    /// `lookup`.
    async fn read_status(&mut self, lookup: &mut Lookup, uses_dns: bool) -> StatusSnapshot {
        let mut snapshot = self.file.read();
        let is_previous_master_deleted =
            self.last_status.has_previous_master && !snapshot.has_previous_master();
        if is_previous_master_deleted && uses_dns {
            sleep(ENDPOINT_REMOVAL_DELAY).await;
            snapshot = self.file.read();
        }
        if is_previous_master_deleted || snapshot.get_phase() != self.last_status.phase.as_ref() {
            self.mismatch_start_time = None;
            if let Some(MasterPhase::Started(_)) = snapshot.get_phase() {
                lookup.notify_master_started();
            }
        }
        self.last_status = ObservedStatus::from(&snapshot);
        snapshot
    }

    /// Succeeds if every DNS replica returns only `expected` addresses, or with any address once the
    /// replicas have failed that condition for `DNS_MISMATCH_TIMEOUT`.
    async fn resolve_expected_addresses(
        &mut self,
        lookup: &mut Lookup,
        expected: &[IpAddr],
    ) -> Result<Vec<IpAddr>, Failure> {
        let first_addresses = lookup.resolve().await?;
        let result = if self.verified_addresses == expected {
            Ok(first_addresses.clone())
        } else {
            let is_expected = |addresses: &[IpAddr]| is_subset(addresses, expected);
            sample_replicas(lookup, first_addresses.clone(), is_expected).await
        };
        let failure = match result {
            // Read the file again, as the master may have been replaced during the queries.
            Ok(addresses) if self.file.read().confirms_addresses(&addresses) => {
                self.verified_addresses = expected.to_vec();
                self.mismatch_start_time = None;
                return Ok(addresses);
            }
            Ok(addresses) => build_mismatch_failure(&addresses, expected),
            Err(failure) => failure,
        };
        let start_time = self.mismatch_start_time.get_or_insert_with(Instant::now);
        if start_time.elapsed() < DNS_MISMATCH_TIMEOUT {
            return Err(failure);
        }
        self.log_unconfirmed_address(&first_addresses);
        Ok(first_addresses)
    }

    fn log_unconfirmed_address(&mut self, addresses: &[IpAddr]) {
        if !std::mem::replace(&mut self.has_logged_unconfirmed, true) {
            tracing::warn!(
                address = join_addresses(addresses),
                "the operator has not confirmed that this is the master of this attempt, and may \
                 be down; going by DNS alone"
            );
        }
    }
}

/// On the master, makes one try that succeeds if every DNS replica returns one of `own_addresses`.
///
/// While `status_file` is fresh, even if it is empty, no other address is allowed: it is a previous
/// master's, cached while both were published. With no `status_file`, or with an expired or
/// `Untraceable` status, the Service may select other pods too.
pub async fn resolve_own_name(
    lookup: &mut Lookup,
    own_addresses: &[IpAddr],
    status_file: Option<&MasterStatusFile>,
) -> Result<Vec<IpAddr>, Failure> {
    let is_single_pod = status_file
        .map(MasterStatusFile::read)
        .is_some_and(|snapshot| {
            snapshot.is_fresh() && snapshot.get_phase() != Some(&MasterPhase::Untraceable)
        });
    let is_expected = |addresses: &[IpAddr]| {
        if is_single_pod {
            is_subset(addresses, own_addresses)
        } else {
            addresses
                .iter()
                .any(|address| own_addresses.contains(address))
        }
    };
    let first_addresses = lookup.resolve().await?;
    let addresses = sample_replicas(lookup, first_addresses, is_expected).await?;
    if !is_expected(&addresses) {
        return Err(build_mismatch_failure(&addresses, own_addresses));
    }
    Ok(addresses)
}

/// Repeats the lookup that returned `addresses`, for a total of `REPLICA_SAMPLE_COUNT`. Returns the
/// first result that is negative or fails `is_expected`, or else the last.
async fn sample_replicas(
    lookup: &mut Lookup,
    mut addresses: Vec<IpAddr>,
    is_expected: impl Fn(&[IpAddr]) -> bool,
) -> Result<Vec<IpAddr>, Failure> {
    for _ in 1..REPLICA_SAMPLE_COUNT {
        if !is_expected(&addresses) {
            break;
        }
        match lookup.resolve().await {
            Ok(next_addresses) => addresses = next_addresses,
            // The trainer's resolver retries after a timeout or SERVFAIL.
            Err(failure) if failure.reason.is_dns_failure() => {}
            Err(failure) => return Err(failure),
        }
    }
    Ok(addresses)
}

/// Returns the failure of a try that sent no query because of the status.
pub fn build_status_failure(reason: Reason) -> Failure {
    Failure {
        reason,
        detail: "the master status file".to_owned(),
        nameserver: None,
    }
}

fn build_mismatch_failure(actual: &[IpAddr], expected: &[IpAddr]) -> Failure {
    let (actual, expected) = (join_addresses(actual), join_addresses(expected));
    Failure {
        reason: Reason::EarlierMaster,
        detail: format!("{actual}; the master is at {expected}"),
        nameserver: None,
    }
}

fn is_subset(addresses: &[IpAddr], superset: &[IpAddr]) -> bool {
    addresses.iter().all(|address| superset.contains(address))
}
