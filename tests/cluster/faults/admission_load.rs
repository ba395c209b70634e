//! Continuous admission requests during a fault. None may fail.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use crate::manifests::build_idle_worker;
use crate::namespace::{Namespace, get_names};
use crate::node::wait_until;

/// Ends the load even if the disturbance panics.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

/// Has the API server admit pods before, during and after `disturbance`, and checks that each was injected once.
#[track_caller]
pub fn assert_no_admission_fails(disturbance: impl FnOnce()) {
    let (namespace, running, sent) = (
        Namespace::new(&[]),
        AtomicBool::new(true),
        AtomicUsize::new(0),
    );
    let client = || {
        let mut failures = Vec::new();
        while running.load(Ordering::Relaxed) {
            match namespace.dry_run(&build_idle_worker("worker")) {
                Ok(pod)
                    if get_names(&pod["spec"]["initContainers"])
                        == ["wait-for-master-install", "wait-for-master"] => {}
                other => failures.push(format!("{other:?}")),
            }
            sent.fetch_add(1, Ordering::Relaxed);
            std::thread::sleep(Duration::from_millis(20));
        }
        failures
    };
    let wait_for_more = || {
        let before = sent.load(Ordering::Relaxed);
        wait_until("admissions", || sent.load(Ordering::Relaxed) > before + 100);
    };
    let failures = std::thread::scope(|scope| {
        let (guard, clients) = (
            StopOnDrop(&running),
            [scope.spawn(client), scope.spawn(client)],
        );
        wait_for_more();
        disturbance();
        wait_for_more();
        drop(guard);
        clients.map(|client| client.join().unwrap()).concat()
    });
    assert!(
        failures.is_empty(),
        "{} of {sent:?} failed, first: {}",
        failures.len(),
        failures[0]
    );
}
