//! The Prometheus metrics that the webhook and the controllers update, and `/metrics` serves.
//!
//! Their names and labels are a public interface, listed in `docs/monitoring.md`. A series with a
//! `namespace` label is removed when it is unused, as namespaces are deleted.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use strum::IntoStaticStr;

use crate::common::supervision::RankExit;

type Label = (&'static str, &'static str);
/// A namespace, and a reason or cause.
type NamespacedLabels = [(&'static str, String); 2];

/// A namespace's counter is removed after this long without an update.
const COUNTER_TTL: Duration = Duration::from_secs(3600);

/// The label `outcome` of an admission request.
#[derive(Clone, Copy, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum AdmissionOutcome {
    Patched,
    Unchanged,
    Skipped,
    Denied,
    /// A read from the API server failed, or the request timed out.
    Failed,
    /// The request was not an AdmissionReview.
    Invalid,
}

/// Why all of a RendezvousJob's Jobs are recreated.
#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum RestartCause {
    Failure,
    Disruption,
    JobDeleted,
}

/// Counters that are removed [`COUNTER_TTL`] after their last update.
#[derive(Default)]
struct ExpiringCounters {
    family: Family<NamespacedLabels, Counter<f64, AtomicU64>>,
    last_updates: Mutex<HashMap<NamespacedLabels, Instant>>,
}

impl ExpiringCounters {
    fn add(&self, labels: NamespacedLabels, amount: f64) {
        let mut last_updates = self.lock_last_updates();
        self.family.get_or_create(&labels).inc_by(amount);
        last_updates.insert(labels, Instant::now());
    }

    fn remove_expired(&self) {
        self.lock_last_updates().retain(|labels, updated| {
            let is_expired = updated.elapsed() >= COUNTER_TTL;
            if is_expired {
                self.family.remove(labels);
            }
            !is_expired
        });
    }

    fn lock_last_updates(&self) -> MutexGuard<'_, HashMap<NamespacedLabels, Instant>> {
        let last_updates = self.last_updates.lock();
        last_updates.expect("not poisoned")
    }
}

pub struct Metrics {
    registry: Registry,
    admissions: Family<[Label; 1], Counter>,
    admission_seconds: Histogram,
    reconciles: Family<[Label; 2], Counter>,
    job_restarts: Family<[Label; 1], Counter>,
    pub leader: Gauge,
    pub config_valid: Gauge,
    pub api_faults: Gauge,
    waiting_pods: Family<NamespacedLabels, Gauge>,
    idle_gpu_seconds: ExpiringCounters,
    group_restarts: ExpiringCounters,
    pub wait_seconds: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        let mut metrics = Self {
            registry: Registry::with_prefix("wait_for_master"),
            admissions: Family::default(),
            admission_seconds: Histogram::new(exponential_buckets(0.000_25, 2.0, 14)),
            reconciles: Family::default(),
            job_restarts: Family::default(),
            leader: Gauge::default(),
            config_valid: Gauge::default(),
            api_faults: Gauge::default(),
            waiting_pods: Family::default(),
            idle_gpu_seconds: ExpiringCounters::default(),
            group_restarts: ExpiringCounters::default(),
            wait_seconds: Histogram::new(exponential_buckets(1.0, 2.0, 14)),
        };
        let registry = &mut metrics.registry;
        registry.register(
            "admissions",
            "Admission requests, by outcome",
            metrics.admissions.clone(),
        );
        registry.register(
            "admission_duration_seconds",
            "Time to answer an admission request",
            metrics.admission_seconds.clone(),
        );
        registry.register(
            "passes",
            "Reconciles, by controller and outcome",
            metrics.reconciles.clone(),
        );
        registry.register(
            "job_restarts",
            "Restarts of a whole RendezvousJob, by cause",
            metrics.job_restarts.clone(),
        );
        registry.register(
            "leader",
            "Whether this replica runs the controllers",
            metrics.leader.clone(),
        );
        registry.register(
            "config_valid",
            "Whether the config on disk is valid, and therefore in use",
            metrics.config_valid.clone(),
        );
        registry.register(
            "api_faults",
            "Watches and other API requests that are currently failing in this replica",
            metrics.api_faults.clone(),
        );
        registry.register(
            "waiting_pods",
            "Pods that are blocked by the scheduling gate or the waiter, by namespace and reason",
            metrics.waiting_pods.clone(),
        );
        registry.register(
            "idle_gpu_seconds",
            "GPU-seconds allocated to scheduled pods that are blocked by the waiter, by namespace and reason",
            metrics.idle_gpu_seconds.family.clone(),
        );
        registry.register(
            "group_restarts",
            "Restarts in place of groups with max-restarts, by namespace and cause",
            metrics.group_restarts.family.clone(),
        );
        registry.register(
            "wait_seconds",
            "Time from a worker's creation until its waiter finished",
            metrics.wait_seconds.clone(),
        );
        metrics
    }

    pub fn count_admission(&self, outcome: AdmissionOutcome, duration: Duration) {
        self.admissions
            .get_or_create(&[("outcome", outcome.into())])
            .inc();
        self.admission_seconds.observe(duration.as_secs_f64());
    }

    /// Removes the series if `pod_count` is 0.
    pub fn set_waiting_pods(&self, namespace: &str, reason: &str, pod_count: usize) {
        let labels = [("namespace", namespace.into()), ("reason", reason.into())];
        if pod_count == 0 {
            self.waiting_pods.remove(&labels);
        } else {
            self.waiting_pods
                .get_or_create(&labels)
                .set(pod_count as i64);
        }
    }

    pub fn add_idle_gpu_seconds(&self, namespace: &str, reason: &str, seconds: f64) {
        let labels = [("namespace", namespace.into()), ("reason", reason.into())];
        self.idle_gpu_seconds.add(labels, seconds);
    }

    pub fn count_group_restart(&self, namespace: &str, exit: RankExit) {
        let cause = match exit {
            RankExit::Exited(_) => "failure",
            RankExit::Lost => "lost",
        };
        self.add_group_restarts(namespace, cause, 1.0);
    }

    /// Creates the namespace's series at 0, so that Prometheus sees their first increase, or keeps
    /// them from expiring.
    pub fn keep_group_restarts(&self, namespace: &str) {
        for cause in ["failure", "lost"] {
            self.add_group_restarts(namespace, cause, 0.0);
        }
    }

    fn add_group_restarts(&self, namespace: &str, cause: &str, count: f64) {
        let labels = [("namespace", namespace.into()), ("cause", cause.into())];
        self.group_restarts.add(labels, count);
    }

    pub fn count_reconcile(&self, controller: &'static str, succeeded: bool) {
        let outcome = if succeeded { "ok" } else { "error" };
        let labels = [("controller", controller), ("outcome", outcome)];
        self.reconciles.get_or_create(&labels).inc();
    }

    pub fn count_job_restart(&self, cause: RestartCause) {
        let labels = [("cause", cause.into())];
        self.job_restarts.get_or_create(&labels).inc();
    }

    pub fn encode(&self) -> String {
        self.idle_gpu_seconds.remove_expired();
        self.group_restarts.remove_expired();
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("writing to a String can't fail");
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The dashboard's queries are tested against the fixture.
    #[test]
    fn output_contains_every_line_of_the_monitoring_fixture() {
        let metrics = Metrics::new();
        metrics.set_waiting_pods("team-a", "Starting", 3);
        metrics.set_waiting_pods("team-a", "NodeLost", 2);
        metrics.set_waiting_pods("team-b", "NodeLost", 4);
        metrics.add_idle_gpu_seconds("team-a", "NodeLost", 480.0);
        metrics.add_idle_gpu_seconds("team-b", "NodeLost", 120.0);
        metrics.count_group_restart("team-a", RankExit::Lost);
        metrics.count_job_restart(RestartCause::Failure);
        metrics.wait_seconds.observe(3.0);
        let output = metrics.encode();
        for expected in include_str!("../../tests/monitoring/metrics.txt").lines() {
            assert!(
                output.lines().any(|line| line == expected),
                "{expected} is not in:\n{output}"
            );
        }
    }
}
