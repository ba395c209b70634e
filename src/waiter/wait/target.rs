//! Waits for one target. Each try resolves its name and runs a check on the addresses, and failed
//! tries are retried with backoff. Every kind of wait uses [`TargetWaiter::retry_until_passed`].

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::master_status::{
    AddressSource, DNS_MISMATCH_TIMEOUT, ENDPOINT_REMOVAL_DELAY, MasterResolver, MasterStatusFile,
    build_status_failure, resolve_own_name,
};
use super::probe::Probe;
use super::progress::ProgressReporter;
use super::settings::{Backoff, WaitSettings, apply_jitter};
use super::spec::{ReadinessCheck, TargetSpec};
use crate::common::target::{Host, Port};
use crate::waiter::dns::lookup::Lookup;
use crate::waiter::dns::resolver::Resolver;
use crate::waiter::dns::schedule::SystemClock;
use crate::waiter::reason::{Failure, Reason};

/// While a check fails, the name is resolved again after this time, less jitter, because the target
/// may have moved.
const ADDRESS_TTL: Duration = Duration::from_secs(2);
/// `--watch` runs for the whole job, so it polls at this multiple of `--max-interval`.
const WATCH_INTERVAL_FACTOR: u32 = 4;

/// The state that all targets of one process share.
pub struct WaitContext {
    pub progress: ProgressReporter,
    pub status_file: Option<MasterStatusFile>,
    resolver: Rc<Resolver>,
    backoff: Backoff,
    try_timeout: Duration,
    required_successes: u32,
}

impl WaitContext {
    pub fn new(
        settings: WaitSettings,
        status_file: Option<MasterStatusFile>,
        start_time: Instant,
        timeout: Option<Duration>,
        has_status_line: bool,
    ) -> Self {
        let clock = Rc::new(SystemClock { start_time });
        let resolver = Resolver::new(settings.dns, settings.try_timeout, clock, timeout);
        let environment = resolver.get_runtime_environment();
        Self {
            progress: ProgressReporter::new(start_time, environment, has_status_line),
            status_file,
            resolver: Rc::new(resolver),
            backoff: settings.backoff,
            try_timeout: settings.try_timeout,
            required_successes: settings.required_successes,
        }
    }
}

enum TargetHost {
    Ip(IpAddr),
    Name(Lookup),
}

struct CachedAddresses {
    /// At least one.
    addresses: Vec<IpAddr>,
    expiry_time: Instant,
}

pub struct TargetWaiter<'a> {
    context: &'a WaitContext,
    /// The position among the targets. The master's is 0.
    index: usize,
    spec: TargetSpec,
    host: TargetHost,
    /// Present for a remote master with `--master-file`.
    master_resolver: Option<MasterResolver<'a>>,
}

impl<'a> TargetWaiter<'a> {
    pub fn new(context: &'a WaitContext, index: usize, spec: TargetSpec) -> Self {
        let host = match &spec.target.host {
            Host::Ip(ip) => TargetHost::Ip(*ip),
            Host::Name(name) => TargetHost::Name(Lookup::new(Rc::clone(&context.resolver), name)),
        };
        Self {
            context,
            index,
            spec,
            host,
            master_resolver: None,
        }
    }

    pub fn for_master(context: &'a WaitContext, spec: TargetSpec) -> Self {
        Self {
            master_resolver: context.status_file.as_ref().map(MasterResolver::new),
            ..Self::new(context, 0, spec)
        }
    }

    /// Whether the target has a TCP or HTTP probe.
    pub fn has_readiness_check(&self) -> bool {
        !matches!(self.spec.check, ReadinessCheck::Resolved)
    }

    pub fn uses_master_status(&self) -> bool {
        self.master_resolver.is_some()
    }

    /// Waits until the readiness check passes `--successes` times in a row, and returns the address
    /// that passed. If the name still resolves to `known_address`, which has passed before, returns
    /// that with no probe, so that the target gets no further empty connection.
    pub async fn wait_until_ready(&mut self, known_address: Option<IpAddr>) -> IpAddr {
        let required_successes = self.context.required_successes;
        let get_required_successes = |address: &IpAddr| {
            if known_address == Some(*address) {
                1
            } else {
                required_successes
            }
        };
        let check = async |waiter: &Self, addresses: &[IpAddr]| match known_address {
            Some(address) if addresses.contains(&address) => Ok(address),
            _ => waiter.run_readiness_check(addresses).await,
        };
        self.retry_until_passed(AddressSource::Dns, check, get_required_successes)
            .await
    }

    /// Calls `connect` with the addresses of the master's pod until it succeeds. The readiness
    /// check does not run.
    pub async fn connect_to_master_pod<T>(
        &mut self,
        connect: impl AsyncFnMut(&Self, &[IpAddr]) -> Result<T, Failure>,
    ) -> T {
        self.retry_until_passed(AddressSource::MasterPod, connect, |_| 1)
            .await
    }

    /// On the master, waits up to `DNS_MISMATCH_TIMEOUT` until its name resolves to one of
    /// `own_addresses`. Otherwise the trainer's own lookup could return the previous master, or
    /// make DNS cache NXDOMAIN.
    pub async fn wait_for_own_name(mut self, own_addresses: &[IpAddr]) {
        let lookup = match &mut self.host {
            TargetHost::Name(lookup) if !lookup.is_in_hosts_file() => lookup,
            _ => return,
        };
        if let Some(file) = &self.context.status_file
            && file.read().has_previous_master()
        {
            let failure = build_status_failure(Reason::EarlierMaster);
            self.context
                .progress
                .report_failure(self.index, &self.spec, failure);
            file.wait_until(|snapshot| (!snapshot.has_previous_master()).then_some(()))
                .await;
            sleep(ENDPOINT_REMOVAL_DELAY).await;
        }
        lookup.notify_master_started();
        let source = AddressSource::OwnName(own_addresses);
        let retry = self.retry_until_passed(source, async |_, _| Ok(()), |()| 1);
        if timeout(DNS_MISMATCH_TIMEOUT, retry).await.is_err() {
            self.clear_failure();
        }
    }

    /// Polls until the target is ready at an address other than `current_address`, and returns it.
    pub async fn wait_until_moved(&mut self, current_address: IpAddr) -> IpAddr {
        self.context.resolver.start_watching();
        let interval = self.context.backoff.max_delay * WATCH_INTERVAL_FACTOR;
        loop {
            sleep(apply_jitter(interval, fastrand::f64())).await;
            // A query would keep the address in DNS caches, which delays the job's next restart.
            if let Some(resolver) = &self.master_resolver
                && resolver.file.read().confirms_addresses(&[current_address])
            {
                continue;
            }
            let address = self.wait_until_ready(Some(current_address)).await;
            if address != current_address {
                return address;
            }
        }
    }

    /// Resolves the target and calls `check` with its addresses, until that has succeeded
    /// `get_required_successes(value)` times in a row. Returns the last value.
    async fn retry_until_passed<T>(
        &mut self,
        source: AddressSource<'_>,
        mut check: impl AsyncFnMut(&Self, &[IpAddr]) -> Result<T, Failure>,
        get_required_successes: impl Fn(&T) -> u32,
    ) -> T {
        let (progress, mut backoff) = (&self.context.progress, self.context.backoff);
        let (mut success_count, mut cache) = (0, None);
        loop {
            let result = match self.resolve_with_cache(source, &mut cache).await {
                Ok(addresses) => check(self, addresses).await,
                Err(failure) => Err(failure),
            };
            match result {
                Ok(value) => {
                    success_count += 1;
                    let required_count = get_required_successes(&value);
                    progress.report_success(self.index, &self.spec, success_count, required_count);
                    if success_count >= required_count {
                        return value;
                    }
                    // Each of the required successes includes a lookup.
                    cache = None;
                }
                Err(failure) => {
                    success_count = 0;
                    progress.report_failure(self.index, &self.spec, failure);
                }
            }
            let delay = backoff.next_delay(fastrand::f64());
            self.sleep_until_next_try(delay, cache.is_none()).await;
        }
    }

    /// Returns the addresses in `cache`. It resolves the target first if they have expired, or if
    /// the master status has changed. After a failure, `cache` is empty.
    async fn resolve_with_cache<'c>(
        &mut self,
        source: AddressSource<'_>,
        cache: &'c mut Option<CachedAddresses>,
    ) -> Result<&'c [IpAddr], Failure> {
        let resolver = self.master_resolver.as_ref();
        let cached = match cache.take() {
            Some(cached)
                if Instant::now() < cached.expiry_time
                    && !resolver.is_some_and(MasterResolver::has_status_changed) =>
            {
                cached
            }
            _ => CachedAddresses {
                addresses: self.resolve(source).await?,
                expiry_time: Instant::now() + apply_jitter(ADDRESS_TTL, fastrand::f64()),
            },
        };
        Ok(&cache.insert(cached).addresses)
    }

    async fn resolve(&mut self, source: AddressSource<'_>) -> Result<Vec<IpAddr>, Failure> {
        let lookup = match &mut self.host {
            TargetHost::Ip(ip) => return Ok(vec![*ip]),
            TargetHost::Name(lookup) => lookup,
        };
        let (progress, failure) = (&self.context.progress, lookup.build_timeout_failure());
        progress.set_provisional_failure(self.index, &self.spec, failure);
        match (source, &mut self.master_resolver) {
            (AddressSource::OwnName(addresses), _) => {
                resolve_own_name(lookup, addresses, self.context.status_file.as_ref()).await
            }
            (_, Some(resolver)) => resolver.resolve(lookup, source).await,
            (_, None) => lookup.resolve().await,
        }
    }

    /// Sleeps for `delay`, adjusted to the DNS query rate if the next try `needs_lookup`. A change
    /// of the master status ends the sleep early.
    async fn sleep_until_next_try(&self, delay: Duration, needs_lookup: bool) {
        let mut deadline = Instant::now() + delay;
        let TargetHost::Name(lookup) = &self.host else {
            return sleep_until(deadline).await;
        };
        if needs_lookup {
            deadline = lookup.schedule_next_try(deadline);
        }
        match &self.master_resolver {
            Some(resolver) => drop(timeout_at(deadline, resolver.wait_for_status_change()).await),
            None => sleep_until(deadline).await,
        }
    }

    async fn run_readiness_check(&self, addresses: &[IpAddr]) -> Result<IpAddr, Failure> {
        match &self.spec.check {
            ReadinessCheck::Resolved => Ok(addresses[0]),
            ReadinessCheck::PortOpen(port) => {
                self.set_provisional_failure(Reason::ConnectTimeout, addresses);
                self.build_probe(addresses, *port).check_tcp().await
            }
            ReadinessCheck::Http(url) => {
                self.set_provisional_failure(Reason::NoHttpReply, addresses);
                self.build_probe(addresses, url.port).check_http(url).await
            }
        }
    }

    pub fn build_probe<'b>(&self, addresses: &'b [IpAddr], port: Port) -> Probe<'b> {
        Probe {
            addresses,
            port,
            timeout: self.context.try_timeout,
        }
    }

    /// Sets the failure to report if `--timeout` expires during the current try.
    pub fn set_provisional_failure(&self, reason: Reason, addresses: &[IpAddr]) {
        let failure = Failure {
            reason,
            detail: addresses[0].to_string(),
            nameserver: None,
        };
        self.context
            .progress
            .set_provisional_failure(self.index, &self.spec, failure);
    }

    /// Removes this target from the status line and the timeout's message.
    pub fn clear_failure(&self) {
        self.context.progress.clear_target(self.index);
    }
}
