//! Runs sequences of events against a simulated cluster, and checks the job's status and pods.

use std::collections::BTreeSet;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::compute_disruption_backoff;
use super::simulation::ClusterEvent::{self, *};
use super::simulation::Simulation;
use crate::operator::api::job::JobPhase::{self, Failed, Pending, Running, Succeeded, Suspended};
use crate::operator::controllers::job::children::format_job_name;
use crate::operator::controllers::job::kueue::QUEUE_LABEL;

// Indexes into the pods of a newly started job: the master, two workers and the parameter server.
const MASTER: usize = 0;
const WORKER: usize = 1;
const PS: usize = 3;

fn generate_event() -> impl Strategy<Value = ClusterEvent> {
    let any_index = || 0..12usize;
    prop_oneof![
        24 => (0..12usize).prop_map(Reconcile),
        24 => prop_oneof![0..16u8, Just(15)].prop_map(CachesSync),
        20 => any_index().prop_map(JobControllerSyncs),
        14 => any_index().prop_map(|pod| PodExits(pod, 0)),
        10 => Just(GarbageCollectorRuns),
        4 => Just(KueueAdmits),
        3 => Just(ClockAdvances),
        3 => any_index().prop_map(PodIsEvicted),
        1 => any_index().prop_map(|pod| PodExits(pod, 1)),
        1 => any_index().prop_map(PodIsDeleted),
        1 => any_index().prop_map(JobIsDeleted),
        1 => (any_index(), any::<bool>()).prop_map(|(job, is_suspended)| JobIsSuspended(job, is_suspended)),
        1 => prop::bool::weighted(0.3).prop_map(Suspend),
        1 => Just(KueueEvicts),
        1 => Just(NewLeader),
    ]
}

fn assert_invariants(simulation: &Simulation) {
    let status = simulation.get_status();
    let attempts: BTreeSet<i32> = simulation.list_live_pods().map(|pod| pod.id.0).collect();
    assert!(attempts.len() <= 1, "two attempts run at once");
    let pod_ids: BTreeSet<_> = simulation.list_live_pods().map(|pod| &pod.id).collect();
    assert_eq!(
        pod_ids.len(),
        simulation.list_live_pods().count(),
        "a rank runs twice"
    );

    let failures = status.restarts + i32::from(status.phase == Failed);
    assert!(
        failures as usize <= simulation.failed_attempts.len(),
        "a retry was lost"
    );

    if simulation.job.queue.is_some() && !pod_ids.is_empty() {
        let workload = simulation.workload.as_ref();
        let has_quota =
            workload.is_some_and(|workload| workload.admitted || workload.must_release_quota);
        assert!(has_quota, "pods run outside the quota");
    }
    if status.phase == Succeeded {
        let roles = simulation.get_spec().roles.iter();
        for role in roles.filter(|role| simulation.get_spec().is_required_for_success(role)) {
            for index in 0..role.replicas {
                let pod_id = (status.attempt, format_job_name("j", role), index);
                assert!(
                    simulation.finished_undisturbed.contains(&pod_id),
                    "{pod_id:?}"
                );
            }
        }
    }
}

/// Resumes and admits the job, and lets every pod of the success roles exit with 0.
fn run_to_completion(simulation: &mut Simulation) {
    simulation.apply_event(Suspend(false));
    (0..3).for_each(|job| simulation.apply_event(JobIsSuspended(job, false)));
    for _ in 0..4 {
        for event in [ClockAdvances, KueueAdmits] {
            simulation.apply_event(event);
            simulation.run_until_stable();
        }
        for pod in 0..simulation.pods.len() {
            let name = &simulation.pods[pod].id.1;
            let mut roles = simulation.get_spec().roles.iter();
            if roles.any(|role| {
                format_job_name("j", role) == *name
                    && simulation.get_spec().is_required_for_success(role)
            }) {
                simulation.apply_event(PodExits(pod, 0));
            }
        }
        simulation.run_until_stable();
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn success_is_undisturbed_and_attempts_never_overlap(
        limit in 0..4,
        success_roles in prop::sample::select(vec![Value::Null, json!(["master"])]),
        queue in prop::sample::select(vec!["", "q"]),
        events in prop::collection::vec(generate_event(), 0..300),
    ) {
        let spec = json!({"backoffLimit": limit, "succeedsWith": success_roles});
        let mut simulation = Simulation::new(spec, json!({QUEUE_LABEL: queue}));
        for event in events {
            simulation.apply_event(event);
            assert_invariants(&simulation);
        }
        run_to_completion(&mut simulation);
        assert_invariants(&simulation);
        let status = simulation.get_status();
        let has_failed = status.phase == Failed && status.restarts == limit;
        prop_assert!(status.phase == Succeeded || has_failed, "{:?}", status);
        prop_assert_eq!(simulation.list_live_pods().count(), 0);
        prop_assert!(simulation.workload.is_none());
    }
}

fn start_job(spec: Value) -> Simulation {
    let mut simulation = Simulation::new(spec, json!({}));
    simulation.run_until_stable();
    assert_eq!(simulation.get_status().phase, Running);
    simulation
}

fn get_phase_and_reason(simulation: &Simulation) -> (JobPhase, &str) {
    (
        simulation.get_status().phase,
        &simulation.get_status().conditions[0].reason,
    )
}

#[test]
fn next_step_of_a_running_job() {
    let (sync, collect_garbage) = (JobControllerSyncs(WORKER), GarbageCollectorRuns);
    let finish = [PodExits(0, 0), PodExits(1, 0), PodExits(2, 0)];
    let evict = [PodIsEvicted(0), PodIsEvicted(1), PodIsEvicted(2)];
    let sync_all = [JobControllerSyncs(MASTER), sync];
    let cases: [(&[ClusterEvent], JobPhase, &str, i32); 13] = [
        (&[PodExits(WORKER, 1)], Pending, "Restarting", 1),
        (&[PodIsDeleted(WORKER)], Pending, "Restarting", 1),
        (&[PodIsEvicted(PS)], Pending, "Disrupted", 0),
        (&[PodExits(0, 1), PodIsEvicted(1)], Pending, "Disrupted", 0),
        (&[evict, finish].concat(), Pending, "Disrupted", 0),
        (
            &[&evict[..], &finish, &sync_all, &[collect_garbage]].concat(),
            Pending,
            "Disrupted",
            0,
        ),
        (
            &[PodIsEvicted(1), PodExits(1, 143), sync, collect_garbage],
            Pending,
            "Disrupted",
            0,
        ),
        (
            &[PodExits(1, 1), sync, PodExits(2, 0)],
            Pending,
            "Restarting",
            1,
        ),
        (&[PodExits(MASTER, 0)], Running, "Running", 0),
        (&finish, Succeeded, "Succeeded", 0),
        (&[JobIsDeleted(WORKER)], Pending, "JobDeleted", 0),
        (
            &[JobIsSuspended(WORKER, true), sync],
            Suspended,
            "JobSuspended",
            0,
        ),
        (&[Suspend(true)], Suspended, "Suspended", 0),
    ];
    for (events, phase, reason, restarts) in cases {
        let mut simulation = start_job(json!({}));
        for &event in events.iter().chain(&[NewLeader, Reconcile(usize::MAX)]) {
            simulation.apply_event(event);
        }
        assert_eq!(
            get_phase_and_reason(&simulation),
            (phase, reason),
            "{events:?}"
        );
        assert_eq!(simulation.get_status().restarts, restarts, "{events:?}");
        let is_untouched = simulation.children.iter().all(|child| !child.deleting);
        assert!(is_untouched, "{reason} is stored before it is acted on");
    }
}

#[test]
fn repeatedly_disrupted_job_backs_off_and_never_fails() {
    let mut simulation = start_job(json!({"backoffLimit": 0}));
    simulation.apply_event(PodIsEvicted(WORKER));
    simulation.run_until_stable();
    assert_eq!(
        (
            get_phase_and_reason(&simulation).0,
            simulation.get_status().attempt
        ),
        (Running, 1)
    );
    simulation.apply_event(PodIsEvicted(WORKER));
    simulation.run_until_stable();
    assert_eq!(get_phase_and_reason(&simulation), (Pending, "BackingOff"));
    assert!(simulation.pods.is_empty());
    simulation.apply_event(ClockAdvances);
    simulation.run_until_stable();
    assert_eq!(
        (
            get_phase_and_reason(&simulation).0,
            simulation.get_status().disruptions
        ),
        (Running, 2)
    );
}

#[test]
fn launcher_success_completes_the_job_unless_a_worker_was_evicted_first() {
    let spec = json!({"succeedsWith": ["master"]});
    for (events, phase, attempt) in [
        (
            [PodExits(0, 0), ClockAdvances, PodExits(1, 1)],
            Succeeded,
            0,
        ),
        (
            [PodExits(0, 0), ClockAdvances, PodIsEvicted(1)],
            Succeeded,
            0,
        ),
        ([PodIsEvicted(1), ClockAdvances, PodExits(0, 0)], Running, 1),
    ] {
        let mut simulation = start_job(spec.clone());
        events
            .into_iter()
            .for_each(|event| simulation.apply_event(event));
        simulation.run_until_stable();
        assert_eq!(
            (
                get_phase_and_reason(&simulation).0,
                simulation.get_status().attempt
            ),
            (phase, attempt)
        );
        assert_eq!(simulation.list_live_pods().count() == 0, phase == Succeeded);
    }
}

#[test]
fn launcher_success_is_ignored_after_an_unobserved_worker_eviction() {
    for code in [0, 143] {
        let mut simulation = start_job(json!({"succeedsWith": ["master"], "backoffLimit": 0}));
        for event in [
            PodIsEvicted(WORKER),
            PodExits(WORKER, code),
            JobControllerSyncs(WORKER),
            GarbageCollectorRuns,
            PodExits(MASTER, 0),
        ] {
            simulation.apply_event(event);
        }
        simulation.run_until_stable();
        assert_eq!(
            (
                get_phase_and_reason(&simulation).0,
                simulation.get_status().disruptions
            ),
            (Running, 1)
        );
    }
}

#[test]
fn suspended_child_deletes_other_jobs_and_resuming_it_restarts_all_roles() {
    let mut simulation = start_job(json!({"backoffLimit": 0}));
    simulation.apply_event(JobIsSuspended(WORKER, true));
    simulation.run_until_stable();
    assert_eq!((simulation.children.len(), simulation.pods.len()), (1, 0));
    simulation.apply_event(JobIsSuspended(0, false));
    simulation.run_until_stable();
    assert_eq!(
        (
            get_phase_and_reason(&simulation).0,
            simulation.get_status().attempt
        ),
        (Running, 1)
    );
}

#[test]
fn succeeded_pods_are_not_recreated_after_deletion() {
    let mut simulation = start_job(json!({}));
    simulation.apply_event(PodExits(MASTER, 0));
    simulation.apply_event(PodExits(WORKER, 0));
    simulation.run_until_stable();
    for event in [
        PodIsEvicted(WORKER),
        JobIsDeleted(MASTER),
        GarbageCollectorRuns,
    ] {
        simulation.apply_event(event);
    }
    simulation.run_until_stable();
    assert_eq!(
        (get_phase_and_reason(&simulation).0, simulation.pods.len()),
        (Running, 2)
    );
    simulation.apply_event(PodExits(0, 0));
    simulation.run_until_stable();
    assert_eq!(
        (
            get_phase_and_reason(&simulation).0,
            simulation.get_status().attempt
        ),
        (Succeeded, 0)
    );

    // A status without succeededIndexes keeps its counts after the pods are deleted.
    let expected = simulation.get_status().roles.clone();
    simulation.job.status.succeeded_indexes.clear();
    simulation.pods.clear();
    simulation.children.clear();
    simulation.run_until_stable();
    assert_eq!(simulation.get_status().roles, expected);
}

#[test]
fn preempted_job_deletes_all_pods_releases_quota_and_requeues() {
    let mut simulation = Simulation::new(json!({"backoffLimit": 0}), json!({QUEUE_LABEL: "q"}));
    for (event, expected, pods) in [
        (ClockAdvances, (Pending, "Queued"), 0),
        (KueueAdmits, (Running, "Running"), 4),
        (KueueEvicts, (Pending, "Queued"), 0),
        (KueueAdmits, (Running, "Running"), 4),
    ] {
        simulation.apply_event(event);
        simulation.run_until_stable();
        assert_eq!(
            (get_phase_and_reason(&simulation), simulation.pods.len()),
            (expected, pods)
        );
        assert_eq!(simulation.workload.as_ref().unwrap().admitted, pods > 0);
    }
    simulation.apply_event(Suspend(true));
    simulation.run_until_stable();
    assert!(simulation.workload.is_none());
}

#[test]
fn job_over_a_limit_has_no_children() {
    let mut simulation = start_job(json!({}));
    simulation.job.exceeded_limit = Some("too many".into());
    simulation.run_until_stable();
    assert_eq!(get_phase_and_reason(&simulation), (Pending, "TooLarge"));
    assert!(simulation.children.is_empty() && simulation.pods.is_empty());
}

#[test]
fn old_status_never_deletes_a_newer_attempt() {
    let mut simulation = start_job(json!({}));
    for child in &mut simulation.children {
        child.attempt = Some(2);
    }
    simulation.run_until_stable();
    assert_eq!(
        (simulation.get_status().attempt, simulation.pods.len()),
        (2, 4)
    );
    assert!(simulation.pods.iter().all(|pod| pod.id.0 == 0));
}

#[test]
fn new_leader_with_a_stale_pod_cache_does_not_duplicate_a_deleted_role() {
    const JOB_CACHE: u8 = 2;
    let mut simulation = Simulation::new(json!({}), json!({}));
    for event in [
        Reconcile(3),
        NewLeader,
        JobControllerSyncs(WORKER),
        JobIsDeleted(WORKER),
        CachesSync(JOB_CACHE),
        Reconcile(1),
    ] {
        simulation.apply_event(event);
    }
    assert_eq!(
        (
            simulation.children.len(),
            simulation.list_live_pods().count()
        ),
        (2, 2)
    );
}

#[test]
fn delay_doubles_up_to_the_maximum_and_resets_after_a_long_attempt() {
    let (mut previous, mut now) = (None, Timestamp::UNIX_EPOCH);
    let mut delays = Vec::new();
    for attempt_seconds in [1, 1, 1, 1, 1, 1, 1, 599, 600, 1] {
        now += SignedDuration::from_secs(attempt_seconds);
        let backoff = compute_disruption_backoff(previous.as_ref(), now);
        delays.push(backoff.until.0.duration_since(now).as_secs());
        now = backoff.until.0;
        previous = Some(backoff);
    }
    assert_eq!(delays, [0, 10, 20, 40, 80, 160, 300, 300, 0, 10]);
}
