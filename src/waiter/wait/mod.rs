//! Waits for all targets of one process concurrently, and returns their addresses.
//!
//! It reads DNS and the operator's master status file, probes ports and URLs, and logs its
//! progress. [`target`] has the retry loop for one target.

pub mod master_status;
pub mod probe;
pub mod progress;
pub mod settings;
pub mod spec;
pub mod target;

use std::net::IpAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::Instant;

use spec::{MasterTarget, TargetSpec, Targets};
use target::{TargetWaiter, WaitContext};

/// If the other targets become ready this much later than the master, it is resolved again.
const MAX_MASTER_ADDRESS_AGE: Duration = Duration::from_secs(1);

pub struct WaitResult {
    /// `None` on the master, and if the wait for the master was skipped.
    pub master_address: Option<IpAddr>,
    pub hosts: HostfileSource,
    /// The number of the attempt, if the group restarts in place.
    pub attempt: Option<u32>,
}

impl WaitResult {
    pub const EMPTY: Self = Self {
        master_address: None,
        hosts: HostfileSource::Unknown,
        attempt: None,
    };
}

/// The data for the hostfile.
pub enum HostfileSource {
    /// The address of each target but the master.
    OtherTargets(Vec<IpAddr>),
    /// The barrier's list of hosts, with one line for each rank.
    BarrierRanks(String),
    /// This process was not at the barrier when it opened.
    Unknown,
}

pub struct TargetSet<'a> {
    pub context: &'a WaitContext,
    /// `None` on the master, and if the master is unknown.
    pub master: Option<TargetWaiter<'a>>,
    /// On the master, its own name, until that has been waited for.
    own_name: Option<TargetSpec>,
    others: Vec<TargetSpec>,
}

impl<'a> TargetSet<'a> {
    pub fn new(context: &'a WaitContext, targets: Targets) -> Self {
        let (master, own_name) = match targets.master {
            MasterTarget::Remote(spec) => (Some(TargetWaiter::for_master(context, spec)), None),
            MasterTarget::ThisProcess { own, .. } => (None, Some(own)),
            MasterTarget::Unknown => (None, None),
        };
        Self {
            context,
            master,
            own_name,
            others: targets.others,
        }
    }

    /// See [`TargetWaiter::wait_for_own_name`]. Returns immediately on a worker, and on every call
    /// after the first.
    pub async fn wait_for_own_name(&mut self, own_addresses: &[IpAddr]) {
        if let Some(spec) = self.own_name.take() {
            let waiter = TargetWaiter::new(self.context, 0, spec);
            waiter.wait_for_own_name(own_addresses).await;
        }
    }

    pub async fn wait_for_all_targets(&mut self) -> WaitResult {
        let wait_for_master = async {
            let address = self.master.as_mut()?.wait_until_ready(None).await;
            Some((address, Instant::now()))
        };
        let (first_result, other_addresses) = tokio::join!(
            wait_for_master,
            wait_for_targets(self.context, &self.others)
        );
        let master_address = match (&mut self.master, first_result) {
            (Some(master), Some((address, time))) if time.elapsed() > MAX_MASTER_ADDRESS_AGE => {
                Some(master.wait_until_ready(Some(address)).await)
            }
            _ => first_result.map(|(address, _)| address),
        };
        WaitResult {
            master_address,
            hosts: HostfileSource::OtherTargets(other_addresses),
            attempt: None,
        }
    }

    /// Waits for every target but the master, and then removes those from the set. If the future is
    /// cancelled, they remain for the next wait.
    pub async fn wait_for_other_targets(&mut self) {
        wait_for_targets(self.context, &self.others).await;
        self.others.clear();
    }
}

/// Waits for targets other than the master, and returns their addresses in the order of `specs`.
async fn wait_for_targets(context: &WaitContext, specs: &[TargetSpec]) -> Vec<IpAddr> {
    let wait_for_target = async |index: usize, spec: TargetSpec| {
        let mut waiter = TargetWaiter::new(context, index + 1, spec);
        (index, waiter.wait_until_ready(None).await)
    };
    let mut waits: FuturesUnordered<_> = specs
        .iter()
        .enumerate()
        .map(|(index, spec)| wait_for_target(index, spec.clone()))
        .collect();
    let mut addresses = vec![None; specs.len()];
    while let Some((index, address)) = waits.next().await {
        addresses[index] = Some(address);
    }
    addresses.into_iter().flatten().collect()
}
