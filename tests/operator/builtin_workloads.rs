//! The master, rank and size of the pods of Indexed Jobs and StatefulSets, and of pods with no
//! owner.

use crate::harness::{
    INDEXED, build_pod, build_workload, dump_env, format_env, run_inject, run_inject_with,
    run_waiter,
};

#[test]
fn indexed_job_waits_for_index_zero() {
    let job = [build_workload("Job", INDEXED, "{spec: {subdomain: own}}")];
    assert_eq!(
        run_waiter(&run_inject_with(&[], "--index 0", &job), &[]),
        "master 0/4"
    );
    assert_eq!(
        run_waiter(&run_inject_with(&[], "--index 3", &job), &[]),
        "w-0.own.ns.svc.k.test:29500 3/4"
    );
    let without_subdomain = run_inject(&[build_workload("Job", INDEXED, "{}")]);
    let subdomain = without_subdomain.pod["spec"]["subdomain"].as_str().unwrap();
    assert!(
        subdomain.starts_with("wfm-")
            && dump_env(without_subdomain.app())
                .starts_with(&format!("MASTER_ADDR=w-0.{subdomain}.ns.svc.k.test "))
    );
    run_inject(&[build_workload(
        "Job",
        "completionMode: Indexed, completions: 4, parallelism: 2",
        "{}",
    )])
    .assert_skipped("parallelism (2) is below");
}

#[test]
fn stateful_set_waits_for_its_first_ordinal() {
    let set = [build_workload(
        "StatefulSet",
        "serviceName: s, replicas: 3, ordinals: {start: 5}",
        "{}",
    )];
    assert_eq!(
        run_waiter(&run_inject_with(&[], "--index 0", &set), &[]),
        "master 0/3"
    );
    assert_eq!(
        run_waiter(&run_inject_with(&[], "--index 2", &set), &[]),
        "w-5.s.ns.svc.k.test:29500 2/3"
    );
}

#[test]
fn indexes_are_not_ranks_when_the_master_is_external() {
    let job = [build_workload(
        "Job",
        INDEXED,
        "{metadata: {annotations: {wait-for-master.io/master: elsewhere}}}",
    )];
    let first = run_inject_with(&[], "--index 0", &job).assert_log_contains("no rank or size");
    assert_eq!(run_waiter(&first, &[]), "elsewhere:29500 -/-");
    assert!(first.pod["spec"]["subdomain"].is_null());
    let same_hostname = [build_workload(
        "Job",
        INDEXED,
        "{metadata: {annotations: {wait-for-master.io/master: w-0.db.other.svc}}}",
    )];
    assert_eq!(
        run_waiter(&run_inject_with(&[], "--index 0", &same_hostname), &[]),
        "w-0.db.other.svc:29500 -/-"
    );
}

#[test]
fn job_with_its_own_variables_gets_the_rest_of_what_torchrun_needs() {
    let index = "{fieldRef: {fieldPath: \"metadata.annotations['batch.kubernetes.io/job-completion-index']\"}}";
    let env_yaml = format!(
        "{{name: RANK, valueFrom: {index}}}, {}",
        format_env("MASTER_ADDR=head WORLD_SIZE=4 PET_MASTER_PORT=1234")
    );
    let job = [build_workload(
        "Job",
        INDEXED,
        &format!("{{container: {{command: [torchrun, t.py], env: [{env_yaml}]}}}}"),
    )];
    let worker = run_inject(&job);
    assert_eq!(run_waiter(&worker, &[("RANK", "1")]), "head:1234 1/4");
    assert!(
        dump_env(worker.app()).starts_with("PET_MASTER_ADDR=head PET_NNODES=4 "),
        "{worker:?}"
    );
    assert_eq!(worker.log, "");
    assert_eq!(
        run_waiter(&run_inject_with(&[], "--index 0", &job), &[("RANK", "0")]),
        "master 0/4"
    );
}

#[test]
fn address_from_value_from_may_have_a_port_or_be_ipv6() {
    let format_value_from =
        |name| format!("{{name: {name}, valueFrom: {{configMapKeyRef: {{name: c, key: k}}}}}}");
    let inject_job = |env_yaml: &str| {
        run_inject(&[build_workload(
            "Job",
            INDEXED,
            &format!("{{container: {{env: [{env_yaml}]}}}}"),
        )])
    };
    assert_eq!(
        run_waiter(
            &inject_job(&format_value_from("MASTER_ADDR")),
            &[("MASTER_ADDR", "::1")]
        ),
        "[::1]:29500 -/-"
    );
    assert_eq!(
        run_waiter(
            &inject_job(&format_value_from("COORDINATOR_ADDRESS")),
            &[("COORDINATOR_ADDRESS", "c:1")]
        ),
        "c:1 -/-"
    );
    let built = format!(
        "{}, {}",
        format_value_from("H"),
        format_env("COORDINATOR_ADDRESS=$(H)-0.s:1234")
    );
    assert_eq!(
        run_waiter(&inject_job(&built), &[("H", "j")]),
        "j-0.s:1234 -/-"
    );
}

#[test]
fn address_and_rank_from_value_from_or_references_reach_the_waiter() {
    let format_value_from =
        |name| format!("{{name: {name}, valueFrom: {{configMapKeyRef: {{name: c, key: k}}}}}}");
    let env_yaml = format!(
        "{}, {}, {}, {}",
        format_value_from("JOB"),
        format_value_from("RANK"),
        format_value_from("SECRET"),
        format_env("MASTER_ADDR=$(JOB)-0 MASTER_PORT=1")
    );
    let labelled = "metadata: {labels: {wait-for-master.io/inject: 'true'}, annotations: {wait-for-master.io/framework: pytorch}}";
    let worker = run_inject(&[build_pod(&format!(
        "{{{labelled}, container: {{env: [{env_yaml}]}}}}"
    ))]);
    assert_eq!(
        run_waiter(&worker, &[("JOB", "j"), ("RANK", "2")]),
        "j-0:1 2/-"
    );
    assert!(!dump_env(worker.waiter()).contains("SECRET"));
    assert!(
        dump_env(worker.app()).ends_with(
            "MASTER_PORT=1 PET_MASTER_ADDR=$(MASTER_ADDR) PET_NODE_RANK=$(RANK) NODE_RANK=$(RANK)"
        ),
        "{}",
        dump_env(worker.app())
    );
    for (name, value) in [
        ("PET_RDZV_ENDPOINT", "e:1"),
        ("TF_CONFIG", r#"{"cluster":{"chief":["e:1"]}}"#),
    ] {
        let worker = run_inject(&[build_pod(&format!(
            "{{{labelled}, container: {{env: [{}]}}}}",
            format_value_from(name)
        ))]);
        assert_eq!(run_waiter(&worker, &[(name, value)]), "e:1 -/-");
    }
}
