//! A work queue. It reconciles a key whenever the key is enqueued or its deadline passes, and never
//! reconciles one key concurrently.
//!
//! Unlike in kube's `Controller`, a key need not be an object, and keeps state between reconciles.

use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::operator::metrics::Metrics;

/// The minimum interval between two reconciles of a key, so that a burst of changes causes few.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// A reconcile takes linear time, so a key with many objects has a longer interval. Otherwise a
/// burst would take quadratic time.
const DEBOUNCE_PER_OBJECT: Duration = Duration::from_micros(100);
/// The interval per object after an urgent change, for which [`DEBOUNCE`] does not apply.
const URGENT_DEBOUNCE_PER_OBJECT: Duration = Duration::from_micros(20);
const MAX_YIELD_TIME: Duration = Duration::from_secs(2);
const INITIAL_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// Prevents a request that never returns from blocking its key. So a reconcile must be safe to
/// cancel at any await point.
const RECONCILE_TIMEOUT: Duration = Duration::from_secs(120);

pub type QueueSender<K> = mpsc::UnboundedSender<K>;

/// The state and the reconcile function of one key.
pub trait Reconciler: Send + 'static {
    /// The `controller` label in metrics and logs.
    const NAME: &'static str;
    type Key: Clone + Debug + Eq + Hash + Send + Sync;
    /// The state that all keys share.
    type Context: Send + Sync;

    fn new(key: Self::Key, context: Arc<Self::Context>) -> Self;

    /// After an error, the key is retried with exponential backoff.
    fn reconcile(&mut self) -> impl Future<Output = Result<Requeue, String>> + Send;

    /// Returns how many objects the last reconcile read, which scales the debounce interval.
    fn get_object_count(&self) -> usize;

    /// Returns the time until scheduled work that the backoff after an error must not delay.
    fn get_time_until_deadline(&self) -> Option<Duration> {
        None
    }

    /// Returns when there has been a change since the last reconcile began that must not wait for
    /// the whole debounce interval. That change must also enqueue the key.
    fn wait_for_urgent_change(&mut self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }
}

/// When to reconcile a key again, if it is not enqueued before then.
pub enum Requeue {
    /// The key's reconciler is dropped. If the key is enqueued later, it gets a new one.
    Never,
    OnChange,
    After(Duration),
    /// Once no other key is waiting for a worker, or after [`MAX_YIELD_TIME`]. Enqueuing the key
    /// does not shorten this delay.
    AfterOtherKeys,
}

impl Requeue {
    /// Returns [`Self::OnChange`] if `deadline` is `None`.
    pub fn at(deadline: Option<Timestamp>) -> Self {
        deadline.map_or(Self::OnChange, |time| Self::After(get_time_until(time)))
    }
}

/// The earliest of the times at which the steps of a reconcile need the next one.
#[derive(Clone, Copy, Default)]
pub struct RequeueDeadline(Option<Timestamp>);

impl RequeueDeadline {
    /// Moves the deadline to `time`, unless it is already earlier.
    pub fn advance_to(&mut self, time: Timestamp) {
        self.0 = Some(self.0.map_or(time, |current| current.min(time)));
    }

    pub fn get_remaining_time(self) -> Option<Duration> {
        self.0.map(get_time_until)
    }

    pub fn to_requeue(self) -> Requeue {
        Requeue::at(self.0)
    }
}

/// Returns zero if `time` has passed.
fn get_time_until(time: Timestamp) -> Duration {
    let remaining = time.duration_since(Timestamp::now());
    remaining.try_into().unwrap_or(Duration::ZERO)
}

/// Spawns one task for each key that `keys` delivers, and lets `worker_count` of them reconcile at
/// a time. Dropping the future cancels all of them.
pub async fn run<R: Reconciler>(
    mut keys: mpsc::UnboundedReceiver<R::Key>,
    context: Arc<R::Context>,
    worker_count: u32,
    metrics: Arc<Metrics>,
) {
    let permits = Arc::new(Semaphore::new(worker_count as usize));
    let mut triggers: HashMap<R::Key, mpsc::Sender<()>> = HashMap::new();
    let mut tasks: JoinSet<(R::Key, mpsc::Receiver<()>)> = JoinSet::new();
    loop {
        let key = tokio::select! {
            Some(key) = keys.recv() => key,
            Some(result) = tasks.join_next() => {
                let (key, trigger_rx) = result.expect("a reconcile does not panic");
                triggers.remove(&key);
                // The key may have been enqueued while its task was returning.
                if trigger_rx.is_empty() { continue } else { key }
            }
            else => return,
        };
        if let Some(trigger_tx) = triggers.get(&key) {
            let _ = trigger_tx.try_send(());
        } else {
            let (trigger_tx, trigger_rx) = mpsc::channel(1);
            triggers.insert(key.clone(), trigger_tx);
            tasks.spawn(run_key_worker(
                R::new(key.clone(), Arc::clone(&context)),
                key,
                trigger_rx,
                Arc::clone(&permits),
                Arc::clone(&metrics),
            ));
        }
    }
}

/// Reconciles `key` until it returns [`Requeue::Never`]. Returns `trigger_rx`, so that the caller
/// can check it for a trigger that arrived too late.
async fn run_key_worker<R: Reconciler>(
    mut reconciler: R,
    key: R::Key,
    mut trigger_rx: mpsc::Receiver<()>,
    permits: Arc<Semaphore>,
    metrics: Arc<Metrics>,
) -> (R::Key, mpsc::Receiver<()>) {
    let mut backoff = INITIAL_BACKOFF;
    loop {
        let permit = permits.acquire().await;
        let _ = trigger_rx.try_recv();
        let result = timeout(RECONCILE_TIMEOUT, reconciler.reconcile())
            .await
            .unwrap_or_else(|_| Err(format!("reconcile timed out after {RECONCILE_TIMEOUT:?}")));
        drop(permit);
        metrics.count_reconcile(R::NAME, result.is_ok());
        if result.is_ok() {
            backoff = INITIAL_BACKOFF;
        }
        let delay = match result {
            Ok(Requeue::Never) => return (key, trigger_rx),
            Ok(Requeue::OnChange) => Duration::MAX,
            Ok(Requeue::After(delay)) => delay,
            Ok(Requeue::AfterOtherKeys) => {
                let _ = timeout(MAX_YIELD_TIME, wait_for_free_worker(&permits)).await;
                Duration::ZERO
            }
            Err(error) => {
                tracing::warn!(controller = R::NAME, key = ?key, "will try again: {error}");
                let delay = backoff.min(
                    reconciler
                        .get_time_until_deadline()
                        .unwrap_or(Duration::MAX),
                );
                backoff = (backoff * 2).min(MAX_BACKOFF);
                delay
            }
        };
        let _ = tokio::join!(debounce(&mut reconciler), timeout(delay, trigger_rx.recv()));
    }
}

/// Waits for the minimum interval between two reconciles.
async fn debounce(reconciler: &mut impl Reconciler) {
    let object_count = reconciler.get_object_count() as f64;
    let interval = DEBOUNCE.max(DEBOUNCE_PER_OBJECT.mul_f64(object_count));
    let urgent_interval = URGENT_DEBOUNCE_PER_OBJECT.mul_f64(object_count);
    let urgent =
        async { tokio::join!(reconciler.wait_for_urgent_change(), sleep(urgent_interval)) };
    let _ = timeout(interval, urgent).await;
}

/// Polls, because acquiring a permit would queue this key ahead of those that arrive later.
async fn wait_for_free_worker(permits: &Semaphore) {
    while permits.available_permits() == 0 {
        sleep(DEBOUNCE).await;
    }
}

#[cfg(test)]
mod tests;
