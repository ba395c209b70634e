//! Resolves one target's name. Each try reads the hosts file, and then queries the candidate names
//! in search order until one has an address.
//!
//! A candidate in the form of a Service's name gets scout queries until it exists. The addresses of
//! any other are polled in a background task, so that an unresponsive upstream nameserver does not
//! delay the scout queries.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, timeout_at};

use super::addresses::{AddressResult, QueryMode};
use super::client::QueryError;
use super::resolver::Resolver;
use super::schedule::{CandidatePriority, QueryRate};
use super::scout::{FallbackPolicy, Scout, ScoutResult};
use super::search_list::{
    Candidate, FailedCandidate, Zone, combine_errors, find_cluster_domain, is_probably_internal,
    list_candidates,
};
use super::validation::AddressValidator;
use crate::common::target::DnsName;
use crate::waiter::reason::{Failure, Reason};

/// The delay between tries during a burst of scout queries.
const BURST_RETRY_DELAY: Duration = Duration::from_millis(20);
/// Spreads the queries of many workers over the start of a time slot.
const SLOT_JITTER_MILLIS: u64 = 100;
/// A try with scout queries waits for a low-priority query until this long after its start.
const LOW_PRIORITY_TIMEOUT: Duration = Duration::from_millis(300);

pub struct Lookup {
    resolver: Rc<Resolver>,
    /// The target's name in lower case.
    name: String,
    is_probably_internal: bool,
    /// In search order.
    candidates: Vec<CandidateState>,
    has_made_final_try: bool,
    has_logged_wildcard: bool,
    /// The operator has reported that the master's pod has started.
    is_master_started: bool,
}

impl Lookup {
    pub fn new(resolver: Rc<Resolver>, name: &DnsName) -> Self {
        let settings = &resolver.settings;
        let cluster_domain = find_cluster_domain(name, &settings.resolv_conf);
        let mut candidates: Vec<CandidateState> = Vec::new();
        for candidate in list_candidates(name, &settings.resolv_conf, settings.cluster_only) {
            let has_primary = candidates.iter().any(|state| state.priority.is_high());
            let priority = match candidate.zone {
                _ if cluster_domain.is_none() => CandidatePriority::Primary,
                Zone::Service if has_primary => CandidatePriority::Secondary,
                Zone::Service => CandidatePriority::Primary,
                Zone::Cluster if candidate.has_search_suffix => CandidatePriority::Lowest,
                Zone::Cluster | Zone::External => CandidatePriority::Low,
            };
            let state =
                CandidateState::new(&resolver, candidate, priority, cluster_domain.as_deref());
            candidates.extend(state);
        }
        Self {
            name: name.as_str().to_ascii_lowercase(),
            is_probably_internal: is_probably_internal(name, &settings.resolv_conf),
            candidates,
            has_made_final_try: false,
            has_logged_wildcard: false,
            is_master_started: false,
            resolver,
        }
    }

    /// Starts a burst of scout queries for the first Service name, which is about to be published.
    pub fn notify_master_started(&mut self) {
        self.is_master_started = true;
        if let Some(scout) = self
            .candidates
            .iter_mut()
            .find_map(|state| state.scout.as_mut())
        {
            scout.start_burst();
        }
    }

    pub fn is_in_hosts_file(&self) -> bool {
        !self.read_hosts_file().is_empty()
    }

    fn read_hosts_file(&self) -> Vec<IpAddr> {
        self.resolver.settings.hosts_file.get_addresses(&self.name)
    }

    /// Makes one try. A successful result has at least one address.
    pub async fn resolve(&mut self) -> Result<Vec<IpAddr>, Failure> {
        let is_final_try = self
            .get_final_try_time()
            .is_some_and(|time| time <= Instant::now());
        self.has_made_final_try |= is_final_try;
        let addresses = self.read_hosts_file();
        if !addresses.is_empty() {
            return Ok(addresses);
        }
        let results = self.query_candidates(is_final_try).await;
        let addresses = self.select_addresses(results).await?;
        // The results of the remaining queries would be out of date by the next try.
        self.candidates
            .iter_mut()
            .for_each(CandidateState::cancel_query);
        Ok(addresses)
    }

    /// Returns a result for each candidate up to the first that has an address. `None` is a
    /// candidate that was skipped, or whose first query is still pending.
    async fn query_candidates(&mut self, is_final_try: bool) -> Vec<Option<AddressResult>> {
        let (mut results, mut is_cluster_name_rejected) = (Vec::new(), false);
        for index in 0..self.candidates.len() {
            let Candidate {
                zone,
                has_search_suffix,
                ..
            } = self.candidates[index].candidate;
            // Its address would be blocked, and would end the search before the name with no suffix.
            if is_cluster_name_rejected && zone == Zone::External && has_search_suffix {
                results.push(None);
                continue;
            }
            let result = self.query_candidate(index, is_final_try).await;
            let is_rejection = matches!(&result, Some(Err(error)) if error.is_rejection);
            is_cluster_name_rejected |= is_rejection && zone != Zone::External;
            results.push(result);
            if ends_with_address(&results) {
                break;
            }
        }
        results
    }

    async fn query_candidate(&mut self, index: usize, is_final_try: bool) -> Option<AddressResult> {
        let fallback_policy = self.get_fallback_policy(is_final_try);
        let result = self.candidates[index]
            .query_with_scout(&self.resolver, fallback_policy)
            .await;
        if result.is_some() {
            return result;
        }
        // The first candidate usually resolves. If it does not, query the rest concurrently.
        let end_index = if index == 0 { 1 } else { self.candidates.len() };
        for state in &mut self.candidates[index..end_index] {
            if state.scout.is_none() && (is_final_try || state.is_query_due(&self.resolver)) {
                state.start_query(&self.resolver);
            }
        }
        let has_scouts = self.iter_scouts().next().is_some();
        let state = &mut self.candidates[index];
        let may_stay_pending = has_scouts && !is_final_try && !state.priority.is_high();
        state
            .wait_for_result(may_stay_pending.then_some(LOW_PRIORITY_TIMEOUT))
            .await
    }

    fn get_fallback_policy(&self, is_final_try: bool) -> FallbackPolicy {
        if is_final_try {
            FallbackPolicy::Immediately
        } else if self.is_master_started || self.resolver.is_watching.get() {
            // Scout queries can find a pod's name, so a fallback query could only cache NXDOMAIN.
            FallbackPolicy::Never
        } else {
            FallbackPolicy::EveryMinute
        }
    }

    fn iter_scouts(&self) -> impl Iterator<Item = &Scout> {
        self.candidates
            .iter()
            .filter_map(|state| state.scout.as_ref())
    }

    /// Returns the first addresses in `results` that no earlier candidate's error blocks.
    async fn select_addresses(
        &mut self,
        results: Vec<Option<AddressResult>>,
    ) -> Result<Vec<IpAddr>, Failure> {
        let has_address = ends_with_address(&results);
        let mut failed_candidates: Vec<FailedCandidate> = Vec::new();
        for (state, mut result) in self.candidates.iter_mut().zip(results) {
            // This candidate takes precedence over the one with the address, so it must finish.
            if result.is_none() && has_address {
                result = state.wait_for_result(None).await;
            }
            let candidate = &state.candidate;
            let is_blocked = failed_candidates
                .iter()
                .any(|failed| failed.blocks_candidate(candidate));
            match result {
                Some(Ok(records)) if !is_blocked => {
                    self.log_skipped_wildcard(&failed_candidates);
                    return Ok(records.addresses);
                }
                Some(Err(error)) => failed_candidates.push(FailedCandidate {
                    candidate: candidate.clone(),
                    error,
                }),
                Some(Ok(_)) | None => {}
            }
        }
        let failure = combine_errors(&failed_candidates, self.is_probably_internal);
        Err(failure.unwrap_or_else(|| self.build_timeout_failure()))
    }

    /// Warns once if a wildcard record precedes the host in the search order. The trainer's own
    /// lookup will return the wildcard's address, however long the waiter waits.
    fn log_skipped_wildcard(&mut self, failed_candidates: &[FailedCandidate]) {
        let is_wildcard = |failed: &&FailedCandidate| failed.error.reason == Reason::Wildcard;
        if let Some(failed) = failed_candidates.iter().find(is_wildcard)
            && !std::mem::replace(&mut self.has_logged_wildcard, true)
        {
            tracing::warn!(
                wildcard = failed.candidate.name,
                "other programs will get a wildcard's address for this name; \
                 give them the full name with a final dot"
            );
        }
    }

    /// Returns the time of the next try. That is `backoff_time`, unless the query rate requires a
    /// later time, or a burst or the final try an earlier one.
    pub fn schedule_next_try(&self, backoff_time: Instant) -> Instant {
        let (now, rate) = (Instant::now(), self.resolver.get_query_rate());
        let unix_millis = self.resolver.clock.get_unix_millis();
        let scout_delay = self
            .iter_scouts()
            .filter_map(|scout| scout.get_time_until_next_query(unix_millis))
            .min();
        let next_time = match scout_delay {
            _ if self.iter_scouts().any(Scout::is_in_burst) => now + BURST_RETRY_DELAY,
            Some(delay) => {
                let jitter = Duration::from_millis(fastrand::u64(..SLOT_JITTER_MILLIS));
                backoff_time.max(now + delay + jitter)
            }
            None if rate == QueryRate::Slow => {
                backoff_time.max(now + CandidatePriority::Primary.get_interval(rate))
            }
            None => backoff_time,
        };
        self.get_final_try_time()
            .map_or(next_time, |final_time| next_time.min(final_time))
    }

    fn get_final_try_time(&self) -> Option<Instant> {
        self.resolver
            .final_try_time
            .get()
            .filter(|_| !self.has_made_final_try)
    }

    /// Returns the failure to report if no query has finished.
    pub fn build_timeout_failure(&self) -> Failure {
        let names = Vec::from_iter(
            self.candidates
                .iter()
                .map(|state| state.candidate.name.as_str()),
        );
        Failure {
            reason: Reason::DnsTimeout,
            detail: names.join(", "),
            nameserver: Some(self.resolver.client.get_primary_nameserver()),
        }
    }
}

fn ends_with_address(results: &[Option<AddressResult>]) -> bool {
    matches!(results.last(), Some(Some(Ok(_))))
}

/// One candidate name, and the state of its queries between tries.
struct CandidateState {
    candidate: Candidate,
    priority: CandidatePriority,
    validator: Rc<AddressValidator>,
    /// `None` if the addresses are polled instead.
    scout: Option<Scout>,
    /// The background task that polls the addresses, and its start time.
    pending_query: Option<(JoinHandle<AddressResult>, Instant)>,
    /// The last poll's error, and the time at which it was received.
    last_error: Option<(QueryError, Instant)>,
}

impl CandidateState {
    /// Returns `None` if the candidate's name is too long for DNS.
    fn new(
        resolver: &Resolver,
        candidate: Candidate,
        priority: CandidatePriority,
        cluster_domain: Option<&str>,
    ) -> Option<Self> {
        let validator = Rc::new(AddressValidator::new(&candidate)?);
        let scout = cluster_domain
            .filter(|_| candidate.zone == Zone::Service && resolver.settings.uses_scouts)
            .map(|domain| Scout::new(validator.name.clone(), resolver.get_calibration(domain)));
        Some(Self {
            candidate,
            priority,
            validator,
            scout,
            pending_query: None,
            last_error: None,
        })
    }

    /// Queries the addresses if a scout query shows that the name exists. Returns `None` if the
    /// addresses must be polled instead.
    async fn query_with_scout(
        &mut self,
        resolver: &Resolver,
        fallback_policy: FallbackPolicy,
    ) -> Option<AddressResult> {
        let interval = self.priority.get_interval(resolver.get_query_rate());
        let scout = self.scout.as_mut()?;
        match scout.check_name(resolver, interval, fallback_policy).await {
            ScoutResult::Exists => {
                let query = self
                    .validator
                    .query_valid_addresses(&resolver.client, QueryMode::Normal);
                let mut result = query.await;
                if let Err(error) = &mut result
                    && error.reason == Reason::NoSuchName
                {
                    error.reason = Reason::CachedMiss;
                }
                Some(result)
            }
            ScoutResult::NotFound(error) => Some(Err(error)),
            ScoutResult::Unsupported => {
                self.scout = None;
                None
            }
        }
    }

    /// A name of high priority is polled at every try, and any other at its interval.
    fn is_query_due(&self, resolver: &Resolver) -> bool {
        let interval = self.priority.get_interval(resolver.get_query_rate());
        let last_error = self.last_error.as_ref();
        self.priority.is_high() || last_error.is_none_or(|(_, time)| time.elapsed() >= interval)
    }

    /// Starts the address queries in a background task, unless one is pending.
    fn start_query(&mut self, resolver: &Resolver) {
        if self.pending_query.is_some() {
            return;
        }
        let mode = if self.priority.is_high() {
            QueryMode::Normal
        } else {
            QueryMode::StopAtNxDomain
        };
        let (client, validator) = (Rc::clone(&resolver.client), Rc::clone(&self.validator));
        let task = spawn_local(async move { validator.query_valid_addresses(&client, mode).await });
        self.pending_query = Some((task, Instant::now()));
    }

    /// Returns the result of the pending query. If there is none, or it is still pending `timeout`
    /// after its start, returns the last error, if any.
    async fn wait_for_result(&mut self, timeout: Option<Duration>) -> Option<AddressResult> {
        let join_result = match (&mut self.pending_query, timeout) {
            (Some((task, start_time)), Some(timeout)) => {
                timeout_at(*start_time + timeout, task).await.ok()
            }
            (Some((task, _)), None) => Some(task.await),
            (None, _) => None,
        };
        let Some(join_result) = join_result else {
            return self
                .last_error
                .as_ref()
                .map(|(error, _)| Err(error.clone()));
        };
        let result = join_result.expect("a query does not panic");
        self.pending_query = None;
        self.last_error = result
            .as_ref()
            .err()
            .map(|error| (error.clone(), Instant::now()));
        Some(result)
    }

    fn cancel_query(&mut self) {
        if let Some((task, _)) = self.pending_query.take() {
            task.abort();
        }
    }
}
