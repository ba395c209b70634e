//! Leader election: acquires and renews the Lease, and switches between the leader's controllers and
//! standby mode.
//!
//! The Lease only avoids duplicate work. The controllers are safe without it, because each of their
//! writes is idempotent or has a precondition.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use crate::operator::k8s::client::Scope;
use crate::operator::k8s::lease::LeaseLock;
use crate::operator::metrics::Metrics;

const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs `run_leader` while this replica holds the Lease, and `run_standby` while it does not.
/// When `shutdown` changes, it releases the Lease and returns.
pub async fn run_leader_election(
    scope: &Scope,
    metrics: &Metrics,
    mut shutdown: watch::Receiver<()>,
    run_leader: impl AsyncFn(),
    run_standby: impl AsyncFn(),
) {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let identity = format!("{}_{:08x}", host.trim(), fastrand::u32(..));
    let mut lease = LeaseLock::new(scope.client.clone(), scope.own_namespace(), identity);
    let election_loop = async {
        loop {
            tokio::select! {
                () = lease.acquire() => {}
                () = run_standby() => continue,
            }
            tracing::info!("leading");
            metrics.leader.set(1);
            tokio::select! {
                () = lease.renew_until_lost() => {}
                () = run_leader() => {}
            }
            metrics.leader.set(0);
            tracing::info!("no longer leading");
        }
    };
    tokio::select! {
        _ = election_loop => {}
        _ = shutdown.changed() => {}
    }
    metrics.leader.set(0);
    let _ = timeout(RELEASE_TIMEOUT, lease.release()).await;
}
