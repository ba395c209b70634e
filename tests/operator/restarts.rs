//! The setting `max-restarts`: the probes that report the waiter's state, and the flags derived
//! from the job's failure and success policies.

use serde_json::{Value, json};

use crate::harness::{
    INDEXED, InjectOutput, build_pod, build_workload, get_items, parse_yaml, run_inject_with,
};

const TRAINER: &str = "container: {command: [train]}";

/// `job_spec` has further fields of the Indexed Job, each preceded by a comma.
fn inject_job(index: u32, job_spec: &str, template: &str) -> InjectOutput {
    let spec = format!("{INDEXED}{job_spec}");
    let job = build_workload("Job", &spec, &format!("{{{template}}}"));
    run_inject_with(
        &[("max-restarts", "3")],
        &format!("--index {index}"),
        &[job],
    )
}

/// Returns the last value of a waiter's flag in the first container's command.
fn get_flag<'a>(result: &'a InjectOutput, name: &str) -> Option<&'a str> {
    let argv = get_items(&result.app()["command"]).iter().rev();
    argv.filter_map(Value::as_str)
        .find_map(|argument| argument.strip_prefix(name)?.strip_prefix('='))
}

#[test]
fn worker_reports_by_readiness_and_others_by_a_liveness_probe_that_never_kills() {
    let worker = inject_job(1, "", TRAINER);
    let probe = &worker.app()["readinessProbe"];
    assert_eq!(probe["exec"]["command"][1], "--mode=readiness-probe");
    assert!(worker.app()["livenessProbe"].is_null());
    assert_eq!(worker.record()["hasGroupReadinessProbe"], true);
    assert_eq!(worker.record()["rank"], 1);

    let own_probe = json!({"tcpSocket": {"port": 80}});
    let with_own_probe = format!("container: {{command: [train], readinessProbe: {own_probe}}}");
    for (result, expected) in [
        (inject_job(1, "", &with_own_probe), own_probe),
        (inject_job(0, "", TRAINER), Value::Null),
    ] {
        assert_eq!(result.app()["readinessProbe"], expected);
        let probe = &result.app()["livenessProbe"];
        assert_eq!(probe["exec"]["command"][1], "--mode=liveness-probe");
        assert_eq!(probe["failureThreshold"], 1_000_000);
        assert!(result.record()["hasGroupReadinessProbe"].is_null());
    }
}

#[test]
fn first_matching_pod_failure_rule_decides_whether_an_exit_code_is_fatal() {
    let build_rule = |action: &str, condition: &str| {
        format!("{{action: {action}, onExitCodes: {{{condition}}}}}")
    };
    let disruption = "{action: FailJob, onPodConditions: [{type: DisruptionTarget}]}";
    let (only_42, all_but_42) = (
        "operator: In, values: [42]",
        "operator: NotIn, values: [42]",
    );
    for (rules, expected) in [
        (vec![build_rule("FailJob", only_42)], Some("42")),
        (vec![build_rule("FailIndex", only_42)], Some("42")),
        (vec![build_rule("FailJob", all_but_42)], Some("1-41,43-255")),
        (vec![build_rule("Count", only_42)], None),
        (vec![disruption.to_owned()], None),
        (
            vec![
                build_rule("Ignore", only_42),
                build_rule(
                    "FailJob",
                    "operator: In, values: [3, 42], containerName: app",
                ),
                build_rule("FailJob", "operator: In, values: [9], containerName: other"),
            ],
            Some("3"),
        ),
    ] {
        let policy = format!(", podFailurePolicy: {{rules: [{}]}}", rules.join(", "));
        let result = inject_job(1, &policy, TRAINER);
        assert_eq!(
            get_flag(&result, "--fatal-exit-codes"),
            expected,
            "{policy}"
        );
    }
}

#[test]
fn annotations_set_fatal_exit_codes_and_override_the_clusters_stop_timeout() {
    let inject_annotated = |annotations: &str| {
        let policy = "podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [42]}}]}";
        let template = format!("{{metadata: {{annotations: {{{annotations}}}}}, {TRAINER}}}");
        let job = build_workload("Job", &format!("{INDEXED}, {policy}"), &template);
        let config = [("max-restarts", "3"), ("extraArgs", "--stop-timeout=20s")];
        run_inject_with(&config, "", &[job])
    };
    let result = inject_annotated(
        "wait-for-master.io/fatal-exit-codes: '2,64-78', wait-for-master.io/stop-timeout: 2m",
    );
    assert_eq!(get_flag(&result, "--fatal-exit-codes"), Some("2,42,64-78"));
    assert_eq!(get_flag(&result, "--stop-timeout"), Some("2m"));
    assert_eq!(result.record()["stopTimeoutSeconds"], 120);
    let result = inject_annotated("");
    assert_eq!(get_flag(&result, "--stop-timeout"), Some("20s"));
    assert_eq!(result.record()["stopTimeoutSeconds"], 20);
    inject_annotated("wait-for-master.io/fatal-exit-codes: '0'").assert_rejected("from 1 to 255");
    inject_annotated("wait-for-master.io/stop-timeout: soon").assert_rejected("stop-timeout");
}

#[test]
fn success_policy_is_passed_only_where_indexes_are_ranks() {
    let policy = ", successPolicy: {rules: [{succeededIndexes: '0'}, \
                  {succeededIndexes: 1-3, succeededCount: 2}, {succeededCount: 3}]}";
    let result = inject_job(0, policy, TRAINER);
    assert_eq!(get_flag(&result, "--success-policy"), Some("0;1-3:2;0-3:3"));
    assert_eq!(
        get_flag(&inject_job(0, "", TRAINER), "--success-policy"),
        None
    );

    let own_rank = "container: {command: [train], env: [{name: RANK, value: '3'}]}";
    let result = inject_job(1, policy, own_rank)
        .assert_log_contains("no restarts in place: the job's successPolicy");
    assert_eq!(get_flag(&result, "--max-restarts"), None);
}

#[test]
fn job_set_that_succeeds_with_its_master_passes_the_masters_rank() {
    let inject_master = |policy: &str| {
        let job_set = parse_yaml(&format!(
            "{{apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, metadata: {{name: s, uid: s}}, spec: {{
               successPolicy: {{{policy}}},
               replicatedJobs: [{{name: driver}}, {{name: worker, template: {{spec: {{completions: 3}}}}}}]}}}}"
        ));
        let job = parse_yaml(
            "{apiVersion: batch/v1, kind: Job, metadata: {name: s-driver-0, uid: j, ownerReferences:
               [{apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, name: s, uid: s}]}, spec: {completions: 1}}",
        );
        let master = build_pod(
            "{metadata: {ownerReferences: [{apiVersion: batch/v1, kind: Job, name: s-driver-0, uid: j}],
                labels: {wait-for-master.io/inject: 'true', jobset.sigs.k8s.io/jobset-name: s,
                  jobset.sigs.k8s.io/replicatedjob-name: driver, jobset.sigs.k8s.io/coordinator: s-driver-0-0.s}},
              spec: {hostname: s-driver-0-0, subdomain: s},
              container: {command: [train], env: [{name: RANK, value: '0'}, {name: WORLD_SIZE, value: '4'}]}}",
        );
        run_inject_with(&[("max-restarts", "3")], "", &[master, job, job_set])
    };
    for (policy, max_restarts, success_policy) in [
        ("operator: All", Some("3"), None),
        (
            "operator: All, targetReplicatedJobs: [driver]",
            Some("3"),
            Some("0"),
        ),
        ("operator: All, targetReplicatedJobs: [worker]", None, None),
        ("operator: Any", None, None),
    ] {
        let result = inject_master(policy);
        assert_eq!(
            get_flag(&result, "--max-restarts"),
            max_restarts,
            "{result:?}"
        );
        assert_eq!(
            get_flag(&result, "--success-policy"),
            success_policy,
            "{policy}"
        );
        assert_eq!(result.log.contains("successPolicy"), max_restarts.is_none());
    }
}

#[test]
fn stop_signal_of_the_container_is_passed_to_the_waiter() {
    let template = "container: {command: [train], lifecycle: {stopSignal: SIGUSR1}}";
    assert_eq!(
        get_flag(&inject_job(1, "", template), "--stop-signal"),
        Some("SIGUSR1")
    );
    assert_eq!(get_flag(&inject_job(1, "", TRAINER), "--stop-signal"), None);
}

#[test]
fn container_with_gpus_is_wrapped_and_an_ambiguous_pod_gets_a_warning() {
    const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
    let gpus = ", resources: {limits: {nvidia.com/gpu: 8}}";
    let claim = ", resources: {claims: [{name: gpus}]}";
    let named = format!("{DEFAULT_CONTAINER}: trainer");
    for (annotations, daemon, trainer, expected, is_ambiguous) in [
        ("", "", gpus, "trainer", false),
        ("", "", claim, "trainer", false),
        ("", claim, gpus, "trainer", false),
        (named.as_str(), gpus, "", "trainer", false),
        ("", "", "", "daemon", true),
        ("", gpus, gpus, "daemon", true),
    ] {
        let template = format!(
            "metadata: {{annotations: {{{annotations}}}}}, spec: {{containers: [
               {{name: daemon, image: d, command: [serve]{daemon}}},
               {{name: trainer, image: t, command: [train]{trainer}}}]}}"
        );
        let result = inject_job(1, "", &template);
        assert_eq!(result.record()["waiter"], expected, "{template}");
        let has_warning = result.log.contains(DEFAULT_CONTAINER);
        assert_eq!(has_warning, is_ambiguous, "{result:?}");
    }
}

#[test]
fn warning_about_an_unwrappable_container_names_the_fix() {
    for (container, fix) in [
        ("args: [a]", "copy the image's ENTRYPOINT into command"),
        (
            "command: [a], livenessProbe: {exec: {command: [x]}}",
            "remove the probe",
        ),
        (
            "command: [a], startupProbe: {exec: {command: [x]}}",
            "remove the probe",
        ),
        (
            "command: [a], lifecycle: {postStart: {exec: {command: [x]}}}",
            "move its work into command",
        ),
    ] {
        let result =
            inject_job(1, "", &format!("container: {{{container}}}")).assert_log_contains(fix);
        assert_eq!(
            result.record()["warningCodes"],
            json!(["NoRestartsInPlace"])
        );
    }
}
