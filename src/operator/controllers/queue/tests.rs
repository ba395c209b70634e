use tokio::time::Instant;

use super::*;

/// Runs a queue with one worker. Returns its input, and the values that its reconcilers send.
fn start_queue<R, T>() -> (QueueSender<R::Key>, mpsc::UnboundedReceiver<T>)
where
    R: Reconciler<Context = mpsc::UnboundedSender<T>>,
    T: Send + 'static,
{
    let (key_tx, key_rx) = mpsc::unbounded_channel();
    let (report_tx, report_rx) = mpsc::unbounded_channel();
    let metrics = Arc::new(Metrics::new());
    tokio::spawn(run::<R>(key_rx, Arc::new(report_tx), 1, metrics));
    (key_tx, report_rx)
}

/// Fails every reconcile, and reports its time. The key is the reconciler's deadline.
struct FailingReconciler {
    deadline: Instant,
    reports: Arc<mpsc::UnboundedSender<Instant>>,
}

impl Reconciler for FailingReconciler {
    const NAME: &'static str = "failing";
    type Key = Instant;
    type Context = mpsc::UnboundedSender<Instant>;

    fn new(deadline: Instant, reports: Arc<Self::Context>) -> Self {
        Self { deadline, reports }
    }

    async fn reconcile(&mut self) -> Result<Requeue, String> {
        self.reports.send(Instant::now()).unwrap();
        Err("refused".into())
    }

    fn get_object_count(&self) -> usize {
        0
    }

    fn get_time_until_deadline(&self) -> Option<Duration> {
        (Instant::now() < self.deadline).then(|| self.deadline - Instant::now())
    }
}

/// Reports its key in each of two reconciles. The first takes 100 ms, and yields to other keys.
struct YieldingReconciler {
    key: u32,
    has_reconciled: bool,
    reports: Arc<mpsc::UnboundedSender<u32>>,
}

impl Reconciler for YieldingReconciler {
    const NAME: &'static str = "yielding";
    type Key = u32;
    type Context = mpsc::UnboundedSender<u32>;

    fn new(key: u32, reports: Arc<Self::Context>) -> Self {
        Self {
            key,
            has_reconciled: false,
            reports,
        }
    }

    async fn reconcile(&mut self) -> Result<Requeue, String> {
        self.reports.send(self.key).unwrap();
        if std::mem::replace(&mut self.has_reconciled, true) {
            return Ok(Requeue::Never);
        }
        sleep(Duration::from_millis(100)).await;
        Ok(Requeue::AfterOtherKeys)
    }

    fn get_object_count(&self) -> usize {
        0
    }
}

#[tokio::test(start_paused = true)]
async fn key_yields_to_later_keys_until_the_yield_timeout() {
    let (keys, mut reports) = start_queue::<YieldingReconciler, _>();
    // Keys arrive slightly faster than they are reconciled, so that one is always waiting.
    for key in 0..50 {
        keys.send(key).unwrap();
        sleep(Duration::from_millis(90)).await;
    }
    let order = Vec::from_iter(std::iter::from_fn(|| reports.try_recv().ok()).take(26));
    assert_eq!(order, Vec::from_iter((0..25).chain([0])));
}

#[tokio::test(start_paused = true)]
async fn yielding_adds_no_delay_without_other_keys() {
    let start = Instant::now();
    let (keys, mut reports) = start_queue::<YieldingReconciler, _>();
    keys.send(0).unwrap();
    for millis in [0, 200] {
        reports.recv().await.unwrap();
        assert_eq!(start.elapsed(), Duration::from_millis(millis));
    }
}

#[tokio::test(start_paused = true)]
async fn failed_reconciles_back_off_but_meet_their_deadline() {
    let start = Instant::now();
    let (keys, mut reports) = start_queue::<FailingReconciler, _>();
    keys.send(start + Duration::from_secs(14)).unwrap();
    for millis in [
        0, 200, 600, 1400, 3000, 6200, 12_600, 14_000, 29_000, 44_000,
    ] {
        let elapsed = reports.recv().await.unwrap() - start;
        assert_eq!(elapsed, Duration::from_millis(millis));
    }
}

/// Reports the time of each reconcile. The key is its object count, and whether every change is urgent.
struct SizedReconciler {
    key: (usize, bool),
    reports: Arc<mpsc::UnboundedSender<Instant>>,
}

impl Reconciler for SizedReconciler {
    const NAME: &'static str = "sized";
    type Key = (usize, bool);
    type Context = mpsc::UnboundedSender<Instant>;

    fn new(key: Self::Key, reports: Arc<Self::Context>) -> Self {
        Self { key, reports }
    }

    async fn reconcile(&mut self) -> Result<Requeue, String> {
        self.reports.send(Instant::now()).unwrap();
        Ok(Requeue::OnChange)
    }

    fn get_object_count(&self) -> usize {
        self.key.0
    }

    async fn wait_for_urgent_change(&mut self) {
        if !self.key.1 {
            std::future::pending().await
        }
    }
}

#[tokio::test(start_paused = true)]
async fn urgent_change_shortens_the_debounce_interval() {
    for (key, expected_millis) in [
        ((0, false), 100),
        ((0, true), 0),
        ((5000, false), 500),
        ((5000, true), 100),
    ] {
        let (keys, mut reports) = start_queue::<SizedReconciler, _>();
        keys.send(key).unwrap();
        let first = reports.recv().await.unwrap();
        keys.send(key).unwrap();
        let interval = reports.recv().await.unwrap() - first;
        assert_eq!(interval.as_millis(), expected_millis, "{key:?}");
    }
}
