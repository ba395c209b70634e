//! `--watch` and `--check`: a sidecar after its wait, and the startup probe that waits for it.
//!
//! The sidecar rewrites the env file whenever the master's address changes. It keeps that file
//! across its own restarts, so it also holds a lock file while the env file is current.

use std::convert::Infallible;
use std::fs::{self, File};
use std::future::pending;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use tokio::time::sleep;

use super::output::Outputs;
use super::output::file::{Destination, get_lock_path};
use super::process::exit::Exit;
use super::process::watchdog::{SIGTERM, Watchdog};
use super::wait::target::TargetWaiter;

const CHECK_INTERVAL: Duration = Duration::from_millis(20);
const WRITE_RETRY_DELAY: Duration = Duration::from_secs(5);

/// `--check`: waits until `file` exists, and is not a stale one from a sidecar's previous run.
pub async fn wait_for_env_file(
    file: &Path,
    timeout: Option<Duration>,
    watchdog: &Watchdog,
) -> Result<(), Exit> {
    let wait = async {
        let is_stale =
            || File::open(get_lock_path(file)).is_ok_and(|lock| lock.try_lock_shared().is_ok());
        while !file.exists() || is_stale() {
            sleep(CHECK_INTERVAL).await;
        }
    };
    let describe_pending = || format!("{}; the waiter's log says why", file.display());
    watchdog
        .run_with_timeout(wait, timeout, describe_pending)
        .await
}

/// `--watch`: keeps the env file current until a signal arrives. `master` has the address that the
/// file contains, and is `None` if there is no master to watch.
pub async fn watch_master(
    master: Option<(TargetWaiter<'_>, IpAddr)>,
    outputs: &Outputs,
    watchdog: &Watchdog,
) -> Result<(), Exit> {
    watchdog.clear_deadline();
    let _lock = lock_env_file(outputs);
    tokio::select! {
        never = update_env_file(master, outputs) => match never {},
        signal = watchdog.wait_for_signal() => match signal {
            SIGTERM => Ok(()),
            _ => Err(Exit::signal(signal, "watching")),
        },
    }
}

/// Tells [`wait_for_env_file`] that the env file is current. If the file system has no locks, this
/// removes the lock file, so that only the env file's existence counts.
fn lock_env_file(outputs: &Outputs) -> Option<File> {
    let Some(Destination::File(env_file)) = &outputs.env_file else {
        return None;
    };
    let path = get_lock_path(env_file);
    let lock = File::create(&path).and_then(|file| file.lock().map(|()| file));
    lock.inspect_err(|_| drop(fs::remove_file(&path))).ok()
}

async fn update_env_file(
    master: Option<(TargetWaiter<'_>, IpAddr)>,
    outputs: &Outputs,
) -> Infallible {
    let Some((mut master, mut current_address)) = master else {
        match pending::<Infallible>().await {}
    };
    loop {
        let address = master.wait_until_moved(current_address).await;
        match outputs.write_env_file(Some(address), None) {
            Ok(()) => {
                tracing::info!(from = %current_address, to = %address, "the master moved");
                current_address = address;
            }
            // The old file remains, and the next iteration detects the same change.
            Err(error) => {
                tracing::error!("{error}");
                sleep(WRITE_RETRY_DELAY).await;
            }
        }
    }
}
