//! Tests of the decisions in `gates`, `services` and `warnings`.

use serde_json::{Value, json};

use super::gates::plan_gates;
use super::services::plan_services;
use super::warnings::{MAX_MASTER_FINISHED_EVENTS, plan_pod_warnings};
use crate::operator::api::warning::WarningCode;
use crate::operator::controllers::namespace::fixtures::*;
use crate::operator::controllers::queue::RequeueDeadline;
use crate::operator::k8s::client::Unavailable;
use crate::operator::k8s::names::build_service_name;
use crate::operator::k8s::objects::build_owner_reference;
use crate::operator::k8s::pod_status::Phase;
use crate::operator::model::failure::{Failure, FailureKind};
use crate::operator::model::progress::WaiterState;

/// Compares the planned gate removals, Services and Events with `expected`.
#[track_caller]
fn assert_plan(builder: ViewBuilder, expected: &[&str]) {
    let (view, deadline) = (builder.build(), &mut RequeueDeadline::default());
    let mut events = plan_pod_warnings(&view, deadline);
    let gates = plan_gates(&view, &mut events, deadline);
    let mut actual = Vec::new();
    actual.extend(
        gates
            .released
            .iter()
            .map(|pod| format!("release {}", pod.name)),
    );
    actual.extend(
        gates
            .orphans
            .iter()
            .map(|pod| format!("orphan {}", pod.name)),
    );
    let services = plan_services(&view).into_values();
    actual.extend(services.map(|service| format!("Service for {}", service.owner.kind)));
    actual.extend(events.iter().map(|event| event.reason.as_str().to_owned()));
    assert_eq!(actual, expected);
}

#[test]
fn gate_on_the_master_opens_only_for_a_running_one() {
    let terminating = modify_pod(build_master(Phase::Running), |pod| pod.deleting = true);
    for (master, expected) in [
        (build_master(Phase::Running), &["release worker"][..]),
        (build_master(Phase::Pending), &[]),
        (terminating, &[]),
        (build_master(Phase::Failed), &["MasterFinished"]),
    ] {
        assert_plan(
            ViewBuilder::new(
                json!({"gate": {"master": true}}),
                [master, build_gated_worker()],
            ),
            expected,
        );
    }
}

#[test]
fn gate_on_a_resource_opens_only_when_it_exists() {
    let spec = json!({"gate": {"resources": [build_reference("ConfigMap", "data")]}});
    for (lookup, expected) in [
        (to_lookup(json!({})), &["release worker"][..]),
        (Ok(None), &[]),
        (Err(Unavailable::Forbidden), &[]),
    ] {
        assert_plan(
            ViewBuilder::new(spec.clone(), [build_gated_worker()]).with_object(
                "ConfigMap",
                "data",
                lookup,
            ),
            expected,
        );
    }
}

#[test]
fn gate_is_removed_after_its_timeout_or_without_a_valid_spec() {
    let timeout = |text: &str| json!({"gate": {"master": true, "timeout": text}});
    for (spec, expected) in [
        (timeout("60s"), &["release worker", "GateTimedOut"][..]),
        (timeout("61s"), &[]),
        (timeout("0s"), &[]),
        (timeout("not a duration"), &["release worker"]),
        (json!({}), &["release worker"]),
        (Value::Null, &["orphan worker"]),
    ] {
        assert_plan(ViewBuilder::new(spec, [build_gated_worker()]), expected);
    }
    let view = ViewBuilder::new(timeout("61s"), [build_gated_worker()]).build();
    let mut deadline = RequeueDeadline::default();
    plan_gates(&view, &mut Vec::new(), &mut deadline);
    assert!(deadline.get_remaining_time().is_some());
}

#[test]
fn only_pod_that_a_service_selects_is_its_master() {
    let service = || to_lookup(json!({"spec": {"selector": {"app": "a"}}}));
    let selected = |name: &str| {
        modify_pod(build_gated_worker(), |pod| {
            pod.name = name.into();
            pod.labels.insert("app".into(), "a".into());
        })
    };
    for (pods, expected) in [
        (
            vec![selected("a"), build_gated_worker()],
            &["release a"][..],
        ),
        (vec![selected("a"), selected("b")], &[]),
    ] {
        let builder = ViewBuilder::new(json!({"gate": {"master": true}}), pods);
        assert_plan(
            builder.with_object("Service", "master", service()),
            expected,
        );
    }
}

#[test]
fn service_is_planned_only_if_a_pod_or_rendezvous_refers_to_it() {
    let build_job_pod = |subdomain: String, phase| {
        modify_pod(build_worker(), |pod| {
            pod.owner = Some(build_owner_reference("batch/v1", "Job", "j", "job-uid"));
            pod.subdomain = subdomain;
            pod.phase = phase;
        })
    };
    for (pod, expected) in [
        (
            build_job_pod(build_service_name("job-uid"), Phase::Pending),
            &["Service for Job"][..],
        ),
        (
            build_job_pod(build_service_name("job-uid"), Phase::Failed),
            &[],
        ),
        (build_job_pod("user-service".into(), Phase::Pending), &[]),
    ] {
        assert_plan(ViewBuilder::new(Value::Null, [pod]), expected);
    }
    for (uid, expected) in [
        ("set-uid", &["Service for StatefulSet"][..]),
        ("other", &[]),
    ] {
        let pod = modify_pod(build_worker(), |pod| {
            pod.owner = Some(build_owner_reference(
                "apps/v1",
                "StatefulSet",
                "s",
                "set-uid",
            ));
            pod.record.master = Some("s-0.own.ns.svc".into());
            pod.record.master_service = Some(format!("{}.ns.svc", build_service_name(uid)));
        });
        assert_plan(ViewBuilder::new(Value::Null, [pod]), expected);
    }
    let spec = json!({"master": {"selector": {"matchLabels": {"role": "master"}}}});
    assert_plan(ViewBuilder::new(spec, []), &["Service for Rendezvous"]);
}

#[test]
fn only_a_waiting_pod_gets_the_master_finished_event() {
    let joined = modify_pod(build_worker(), |pod| pod.waiter = WaiterState::Passed);
    for (pods, expected) in [
        (
            vec![build_master(Phase::Succeeded), build_worker()],
            &["MasterFinished"][..],
        ),
        (vec![build_master(Phase::Succeeded), joined], &[]),
        (
            vec![
                build_master(Phase::Failed),
                build_master(Phase::Pending),
                build_worker(),
            ],
            &[],
        ),
    ] {
        assert_plan(ViewBuilder::new(Value::Null, pods), expected);
    }
}

#[test]
fn warning_from_admission_becomes_an_event() {
    let warning = WarningCode::NoRankOrSize.with_message("no rank");
    let warned = modify_pod(build_worker(), |pod| pod.record.warnings.push(warning));
    assert_plan(
        ViewBuilder::new(Value::Null, [warned]),
        &["InjectionWarning"],
    );
}

#[test]
fn job_restart_causes_no_master_finished_event_or_gate_removal() {
    let failed_at = |second, run| {
        modify_pod(with_attempt(build_master(Phase::Failed), run), |pod| {
            let time = to_timestamp(second);
            pod.failure = Some(Failure::new(
                FailureKind::Failed,
                time,
                "evicted".to_owned(),
            ));
        })
    };
    for (master, expected) in [
        (failed_at(0, "new"), &["MasterFinished"][..]),
        (failed_at(59, "new"), &[]),
        (failed_at(0, "old"), &[]),
        (
            modify_pod(failed_at(0, "new"), |pod| pod.deleting = true),
            &[],
        ),
        (with_attempt(build_master(Phase::Running), "old"), &[]),
        (
            with_attempt(build_master(Phase::Running), "new"),
            &["release worker"],
        ),
    ] {
        let pods = [master, with_attempt(build_gated_worker(), "new")];
        assert_plan(
            ViewBuilder::new(json!({"gate": {"master": true}}), pods),
            expected,
        );
    }
}

#[test]
fn master_finished_events_are_limited_per_group() {
    let mut pods = vec![build_master(Phase::Succeeded)];
    pods.resize_with(1000, build_worker);
    assert_plan(
        ViewBuilder::new(Value::Null, pods),
        &["MasterFinished"; MAX_MASTER_FINISHED_EVENTS],
    );
}
