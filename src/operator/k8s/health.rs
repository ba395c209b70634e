//! The API requests that are currently failing in this process, for `/healthz` and the metric
//! `api_faults`.
//!
//! A fault fails neither the liveness nor the readiness probe, as a restart would only empty the
//! caches. The replica keeps retrying, and admits pods from its cached state.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

static FAULTS: Mutex<Vec<Weak<str>>> = Mutex::new(Vec::new());

/// A guard whose message is in [`list_faults`] until it is dropped, so that no fault outlives the
/// task that reported it.
pub struct Fault {
    _message: Arc<str>,
}

impl Fault {
    pub fn new(message: &str) -> Self {
        let message = Arc::from(message);
        let mut faults = lock_faults();
        faults.retain(|fault| fault.strong_count() > 0);
        faults.push(Arc::downgrade(&message));
        Self { _message: message }
    }
}

pub fn list_faults() -> BTreeSet<Arc<str>> {
    lock_faults().iter().filter_map(Weak::upgrade).collect()
}

fn lock_faults() -> MutexGuard<'static, Vec<Weak<str>>> {
    FAULTS.lock().expect("not poisoned")
}
