//! The state that all lookups of one process share: the settings, the DNS client, the clock and
//! the calibration results.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::calibration::Calibration;
use super::client::Client;
use super::schedule::{Clock, FAST_RATE_DURATION, QueryRate};
use super::settings::DnsSettings;
use crate::waiter::reason::RuntimeEnvironment;

pub struct Resolver {
    pub(super) settings: DnsSettings,
    pub(super) client: Rc<Client>,
    pub(super) clock: Rc<dyn Clock>,
    /// Keyed by cluster domain.
    calibrations: RefCell<BTreeMap<String, Rc<Calibration>>>,
    /// Shortly before `--timeout` expires. The first try from then on queries the addresses of
    /// every candidate, regardless of query intervals and scout results.
    pub(super) final_try_time: Cell<Option<Instant>>,
    /// The wait is over, and `--watch` monitors the master's address.
    pub(super) is_watching: Cell<bool>,
}

impl Resolver {
    /// `query_timeout` is for one query to one nameserver, and `wait_timeout` for the whole wait.
    pub fn new(
        settings: DnsSettings,
        query_timeout: Duration,
        clock: Rc<dyn Clock>,
        wait_timeout: Option<Duration>,
    ) -> Self {
        let final_try_time = wait_timeout.map(|timeout| {
            let offset = timeout - query_timeout.min(timeout / 2);
            Instant::now() + offset.saturating_sub(clock.get_elapsed())
        });
        Self {
            client: Rc::new(Client::new(&settings.resolv_conf, query_timeout)),
            calibrations: RefCell::default(),
            settings,
            clock,
            final_try_time: Cell::new(final_try_time),
            is_watching: Cell::new(false),
        }
    }

    pub(super) fn get_calibration(&self, cluster_domain: &str) -> Rc<Calibration> {
        let mut calibrations = self.calibrations.borrow_mut();
        let calibration = calibrations
            .entry(cluster_domain.to_owned())
            .or_insert_with(|| Rc::new(Calibration::new(Rc::clone(&self.client), cluster_domain)));
        Rc::clone(calibration)
    }

    pub(super) fn get_query_rate(&self) -> QueryRate {
        if self.settings.may_slow_down && self.clock.get_elapsed() >= FAST_RATE_DURATION {
            QueryRate::Slow
        } else {
            QueryRate::Fast
        }
    }

    pub fn get_runtime_environment(&self) -> RuntimeEnvironment {
        match self.settings.resolv_conf.cluster_domain() {
            Some(_) => RuntimeEnvironment::Cluster,
            None if self.settings.in_kubernetes => RuntimeEnvironment::PodWithoutClusterDns,
            None => RuntimeEnvironment::OutsideCluster,
        }
    }

    /// Disables the final try and all fallback queries, which could make DNS cache an NXDOMAIN for
    /// a running job.
    pub fn start_watching(&self) {
        self.final_try_time.set(None);
        self.is_watching.set(true);
    }
}
