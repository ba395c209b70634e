//! Runs the waiter's DNS lookup in the test's own process on a simulated clock, so that a wait of
//! many minutes takes seconds.

use std::cell::Cell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::task::LocalSet;
use wait_for_master::common::resolv_conf::ResolvConf;
use wait_for_master::waiter::dns::hosts::HostsFile;
use wait_for_master::waiter::dns::lookup::Lookup;
use wait_for_master::waiter::dns::resolver::Resolver;
use wait_for_master::waiter::dns::schedule::Clock;
use wait_for_master::waiter::dns::settings::DnsSettings;

const TRY_INTERVAL: Duration = Duration::from_millis(500);

/// The elapsed time of a wait that started at the Unix epoch.
#[derive(Default)]
struct SimulatedClock(Cell<Duration>);

impl Clock for SimulatedClock {
    fn get_elapsed(&self) -> Duration {
        self.0.get()
    }

    fn get_unix_millis(&self) -> u64 {
        self.0.get().as_millis() as u64
    }
}

pub struct SimulatedWait {
    clock: Rc<SimulatedClock>,
    lookup: Lookup,
    tasks: LocalSet,
    runtime: Runtime,
}

impl SimulatedWait {
    pub fn new(resolv_conf: &str, nameserver: SocketAddr, name: &str) -> Self {
        let mut resolv_conf = ResolvConf::parse(resolv_conf);
        resolv_conf.nameservers = vec![nameserver];
        let settings = DnsSettings {
            resolv_conf,
            hosts_file: HostsFile::new_optional("/dev/null".into()),
            uses_scouts: true,
            settle_delay: None,
            may_slow_down: true,
            cluster_only: false,
            in_kubernetes: true,
        };
        let clock = Rc::new(SimulatedClock::default());
        let resolver = Resolver::new(settings, Duration::from_secs(10), clock.clone(), None);
        Self {
            clock,
            lookup: Lookup::new(Rc::new(resolver), &name.parse().unwrap()),
            tasks: LocalSet::new(),
            runtime: Builder::new_current_thread().enable_all().build().unwrap(),
        }
    }

    /// Advances the clock to `second`, with one try every `TRY_INTERVAL` and at least one in all.
    /// Returns the address of the first successful try, or else the reason of the last.
    pub fn run_until_second(&mut self, second: u64) -> Result<String, String> {
        let (elapsed, end) = (&self.clock.0, Duration::from_secs(second));
        self.tasks.block_on(&self.runtime, async {
            loop {
                elapsed.set(end.min(elapsed.get() + TRY_INTERVAL));
                match self.lookup.resolve().await {
                    Ok(addresses) => return Ok(addresses[0].to_string()),
                    Err(failure) if elapsed.get() == end => {
                        // Background tasks, such as the TTL check, run only inside `block_on`.
                        tokio::time::sleep(Duration::from_millis(20)).await;
                        return Err(failure.reason.to_string());
                    }
                    Err(_) => {}
                }
            }
        })
    }
}
