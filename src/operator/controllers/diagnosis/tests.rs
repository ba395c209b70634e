use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::{GroupHistory, WaitMetrics, sample_pods_by_state, select_master_candidates};
use crate::operator::api::record::InjectionRecord;
use crate::operator::diagnosis::cause::{Cause, Diagnosis};
use crate::operator::k8s::objects::build_owner_reference;
use crate::operator::metrics::Metrics;
use crate::operator::model::group::{Group, Groups};
use crate::operator::model::pod_state::PodState;
use crate::operator::model::progress::{Progress, WaiterState};

fn to_timestamp(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// An Indexed Job, whose first pod is the master.
fn build_job_pods(size: usize, progress: impl Fn(usize) -> Progress) -> Groups {
    let pod = |rank: usize| PodState {
        name: format!("j-{rank}-x"),
        uid: format!("uid-{rank}"),
        hostname: format!("j-{rank}"),
        owner: Some(build_owner_reference("batch/v1", "Job", "j", "uid-j")),
        progress: progress(rank),
        waiter: if progress(rank) == Progress::Started {
            WaiterState::Passed
        } else {
            WaiterState::Blocking
        },
        record: InjectionRecord {
            master: Some("j-0.j".into()),
            is_master: rank == 0,
            ..InjectionRecord::default()
        },
        ..PodState::default()
    };
    Groups::new("team", (0..size).map(pod).map(Arc::new))
}

fn get_only_group(groups: &Groups) -> &Group {
    assert_eq!(groups.iter().count(), 1);
    groups.iter().next().unwrap()
}

/// Records `causes` in turn, each at the history's due time, and returns each diagnosis' second and
/// number of Events. Every message differs, as those of the kubelet and scheduler often do.
fn simulate_diagnoses(pods: &Groups, causes: &[Option<Cause>]) -> Vec<(i64, usize)> {
    let (group, mut history) = (get_only_group(pods), GroupHistory::new(to_timestamp(0)));
    history.observe_pods(group, to_timestamp(0));
    let mut diagnoses = Vec::new();
    for cause in causes {
        let Some(now) = history.get_due_time() else {
            break;
        };
        let diagnosis = cause.map(|cause| Diagnosis::new(cause, now.to_string(), ""));
        history.record_diagnosis(diagnosis, None, now);
        diagnoses.push((
            now.as_second(),
            history.take_new_events(group, Vec::new()).len(),
        ));
    }
    diagnoses
}

fn count_events(causes: &[Cause]) -> Vec<usize> {
    let causes: Vec<_> = causes.iter().copied().map(Some).collect();
    let diagnoses = simulate_diagnoses(&build_job_pods(1000, |_| Progress::Waiting), &causes);
    diagnoses.into_iter().map(|(_, events)| events).collect()
}

#[test]
fn thousand_workers_get_eleven_events_per_confirmed_cause() {
    use Cause::{CrashLoop, NoEndpoints, NoSuchService, Queued, Starting};
    for (causes, expected) in [
        (&[Starting, Starting, Queued, Queued][..], &[0, 0, 0, 0][..]),
        (&[NoSuchService, NoEndpoints, Starting], &[0, 0, 0]),
        (&[CrashLoop, CrashLoop, CrashLoop], &[0, 11, 0]),
        (
            &[CrashLoop, CrashLoop, NoEndpoints, CrashLoop, CrashLoop],
            &[0, 11, 0, 0, 0],
        ),
        (
            &[NoSuchService, NoSuchService, CrashLoop, CrashLoop],
            &[0, 11, 0, 11],
        ),
        (
            &[CrashLoop, CrashLoop, Starting, CrashLoop, CrashLoop],
            &[0, 11, 0, 0, 11],
        ),
    ] {
        assert_eq!(count_events(causes), expected, "{causes:?}");
    }
}

#[test]
fn long_wait_uses_the_slow_interval_until_its_cause_changes() {
    let mut causes = vec![Some(Cause::Queued); 7];
    causes.extend([Some(Cause::NoSuchService); 3]);
    let diagnoses = simulate_diagnoses(&build_job_pods(2, |_| Progress::Waiting), &causes);
    assert_eq!(diagnoses[0], (10, 0));
    assert_eq!(
        diagnoses[5..],
        [(60, 0), (90, 0), (120, 0), (130, 3), (160, 0)]
    );
    let starting = simulate_diagnoses(
        &build_job_pods(2, |_| Progress::Waiting),
        &[Some(Cause::Starting); 8],
    );
    assert_eq!(starting[7], (80, 0));
}

#[test]
fn running_job_is_diagnosed_once_unless_a_cause_is_found() {
    let pods = build_job_pods(2, |_| Progress::Started);
    assert_eq!(simulate_diagnoses(&pods, &[None; 3]), [(10, 0)]);
    let blocked = Some(Cause::PortBlocked);
    let diagnoses = simulate_diagnoses(&pods, &[blocked, blocked, None, None]);
    assert_eq!(diagnoses, [(10, 0), (20, 3), (30, 0)]);
}

#[test]
fn sample_includes_the_only_rank_that_cannot_start() {
    let pods = build_job_pods(1000, |rank| match rank {
        777 => Progress::ContainerError,
        _ => Progress::Waiting,
    });
    let group = get_only_group(&pods);
    let names = |pods: Vec<&PodState>| Vec::from_iter(pods.iter().map(|pod| pod.name.clone()));
    assert_eq!(
        names(sample_pods_by_state(group)),
        ["j-0-x", "j-1-x", "j-777-x"]
    );
    assert_eq!(names(select_master_candidates(group, &pods)), ["j-0-x"]);
}

#[test]
fn wait_duration_is_recorded_once_and_gauges_are_removed_on_drop() {
    let metrics = Arc::new(Metrics::new());
    let mut wait_metrics = WaitMetrics::new("team".into(), Arc::clone(&metrics));
    wait_metrics.record_wait_durations(&build_job_pods(3, |_| Progress::Waiting), to_timestamp(1));
    wait_metrics.record_wait_durations(&build_job_pods(3, |_| Progress::Started), to_timestamp(7));
    wait_metrics.record_wait_durations(&build_job_pods(3, |_| Progress::Started), to_timestamp(9));
    wait_metrics.set_waiting_pods(BTreeMap::from([(Cause::Starting, 3)]));
    wait_metrics.set_waiting_pods(BTreeMap::from([(Cause::Gated, 2)]));
    let text = metrics.encode();
    for line in [
        "wait_for_master_wait_seconds_sum 14.0\n",
        "wait_for_master_wait_seconds_count 2\n",
        "wait_for_master_waiting_pods{namespace=\"team\",reason=\"Gated\"} 2\n",
    ] {
        assert!(text.contains(line), "{line}{text}");
    }
    assert!(!text.contains("Starting"), "{text}");
    drop(wait_metrics);
    assert!(!metrics.encode().contains("team"));
}

#[test]
fn idle_gpu_seconds_are_counted_per_cause_and_persist_after_drop() {
    let metrics = Arc::new(Metrics::new());
    let mut wait_metrics = WaitMetrics::new("team".into(), Arc::clone(&metrics));
    wait_metrics.record_idle_gpus(
        BTreeMap::from([(Cause::Starting, 8), (Cause::Queued, 0)]),
        to_timestamp(10),
    );
    wait_metrics.record_idle_gpus(
        BTreeMap::from([(Cause::Unschedulable, 16)]),
        to_timestamp(20),
    );
    wait_metrics.record_idle_gpus(BTreeMap::new(), to_timestamp(50));
    drop(wait_metrics);
    let text = metrics.encode();
    for (reason, seconds) in [("Starting", 80), ("Unschedulable", 480)] {
        let labels = format!("namespace=\"team\",reason=\"{reason}\"");
        let line = format!("wait_for_master_idle_gpu_seconds_total{{{labels}}} {seconds}.0\n");
        assert!(text.contains(&line), "{line}{text}");
    }
    assert!(!text.contains("Queued"), "{text}");
}
