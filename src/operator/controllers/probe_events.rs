//! Watches the kubelet's `Unhealthy` Events, and keeps those that hold a waiter's status line.
//!
//! A pod has no token and may have no route to the operator, so the output of its failed probe is
//! its only way to report. The kubelet limits each pod's Events to a burst of 25, and then to one in
//! 5 minutes, so a report can be 5 minutes late or never arrive.

use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::runtime::watcher;

use crate::common::supervision::{GroupStatus, LONG_WAIT, MemberState};
use crate::operator::k8s::cache::Cache;
use crate::operator::k8s::client::Scope;

/// A waiter that is still waiting repeats its line every 5 minutes. Without that, the Event which
/// ended the wait may have been dropped.
const WAIT_REPORT_TTL: SignedDuration = SignedDuration::from_mins(6);

#[derive(PartialEq)]
pub struct ProbeEvent {
    pub pod_uid: String,
    pub time: Timestamp,
    pub status: GroupStatus,
}

impl ProbeEvent {
    fn from_event(event: Event) -> Option<Self> {
        Some(Self {
            status: GroupStatus::find(event.message.as_deref()?)?,
            pod_uid: event.involved_object.uid?,
            time: event.last_timestamp?.0,
        })
    }

    pub fn get_expiry(&self) -> Timestamp {
        let expiry = self.time.checked_add(WAIT_REPORT_TTL);
        expiry.unwrap_or(Timestamp::MAX)
    }

    /// Whether the waiter had been waiting for its group for at least [`LONG_WAIT`].
    pub fn is_long_wait(&self) -> bool {
        self.status.state == MemberState::Waiting && self.status.waited >= LONG_WAIT
    }

    /// Returns when the wait for the group began, if this Event shows that it still lasts at `now`.
    pub fn get_wait_start(&self, now: Timestamp) -> Option<Timestamp> {
        let start = self.time.checked_sub(self.status.waited).ok();
        start.filter(|_| self.is_long_wait() && now < self.get_expiry())
    }
}

/// Calls `on_change` with the namespace of each Event that is added, updated or deleted.
pub fn watch_probe_events(
    scope: &Scope,
    on_change: impl Fn(&str, &ProbeEvent) + Send + Sync + 'static,
) -> Cache<ProbeEvent> {
    Cache::start(
        scope.scoped_api(),
        watcher::Config::default().fields("reason=Unhealthy"),
        ProbeEvent::from_event,
        move |change| {
            if let Some(((namespace, _), event)) = change.get_object() {
                on_change(namespace, event);
            }
        },
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_recent_report_of_a_long_wait_counts_as_waiting() {
        for (state, waited, now, expected) in [
            ("waiting", 12, 110, Some(88)),
            ("waiting", 3, 110, None),
            ("waiting", 12, 460, None),
            ("running", 0, 110, None),
        ] {
            let message = format!(
                "Liveness probe failed: wait-for-master group: state={state} rank=0 restarts=1/5 \
                 waited={waited}s"
            );
            let event = json!({
                "metadata": {}, "involvedObject": {"uid": "u"}, "message": message,
                "lastTimestamp": "1970-01-01T00:01:40Z",
            });
            let event = ProbeEvent::from_event(serde_json::from_value(event).unwrap()).unwrap();
            let start = event.get_wait_start(Timestamp::from_second(now).unwrap());
            assert_eq!(start.map(Timestamp::as_second), expected, "{message} {now}");
        }
    }
}
