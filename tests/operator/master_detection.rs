//! Which pod is the master when its labels, variables and Services conflict or are ambiguous.

use serde_json::Value;

use crate::harness::{
    InjectOutput, build_pod, build_rendezvous, build_worker, build_workload, format_env,
    format_kubeflow_pod, parse_yaml, run_inject, run_waiter,
};

const LABEL: &str = "wait-for-master.io/inject: 'true'";

fn build_gating_rendezvous() -> Value {
    build_rendezvous("targetFilter: {selector: {}}, gate: {master: true}")
}

fn has_any_gate(result: &InjectOutput) -> bool {
    result.pod["spec"]["schedulingGates"][0].is_object()
}

#[test]
fn torchrun_endpoint_overrides_the_masters_address_and_label() {
    let format_own_env = |rank| {
        format_env(&format!(
            "MASTER_ADDR=j-master-0 RANK={rank} PET_RDZV_ENDPOINT=j-worker-0:1 PET_NNODES=2:3"
        ))
    };
    let get_summary = |role, rank| {
        run_waiter(
            &run_inject(&[build_pod(&format_kubeflow_pod(
                role,
                0,
                &format_own_env(rank),
            ))]),
            &[],
        )
    };
    assert_eq!(get_summary("worker", 1), "master 1/-");
    assert_eq!(get_summary("master", 0), "j-worker-0:1 0/-");
}

#[test]
fn every_pod_waits_for_an_external_store() {
    let env_yaml =
        format_env("PET_RDZV_BACKEND=etcd-v2 PET_RDZV_ENDPOINT=etcd:2379 PET_NNODES=1:2");
    assert_eq!(
        run_waiter(
            &run_inject(&[build_pod(&format_kubeflow_pod("master", 0, &env_yaml))]),
            &[]
        ),
        "etcd:2379 -/-"
    );
}

#[test]
fn rank_zero_is_the_master_unless_the_address_must_be_another_pods() {
    for (address, subdomain, is_master) in [
        ("leader-0.job", "job", false),
        ("leader-0.job.ns.svc.k.test", "job", false),
        ("db-0.db.other.svc", "job", false),
        ("head", "job", true),
        ("head.ns", "job", true),
        ("head.ns", "ns", true),
        ("head.other.svc.k.test", "job", true),
        ("head.lab.example", "job", true),
        ("p.job", "", true),
    ] {
        let env_yaml = format_env(&format!("MASTER_ADDR={address} RANK=0"));
        let result = run_inject(&[build_pod(&format!(
            "{{metadata: {{labels: {{{LABEL}}}}}, spec: {{subdomain: '{subdomain}'}}, container: {{env: [{env_yaml}]}}}}"
        ))]);
        let expected = if is_master { "master" } else { address };
        assert_eq!(
            run_waiter(&result, &[]),
            format!("{expected} 0/-"),
            "{address} in {subdomain}"
        );
    }
}

#[test]
fn pod_selected_by_the_masters_service_does_not_wait_for_itself() {
    let service =
        parse_yaml("{kind: Service, metadata: {name: m}, spec: {selector: {role: head}}}");
    let get_summary =
        |changes: &str| run_waiter(&run_inject(&[build_worker(changes), service.clone()]), &[]);
    assert_eq!(
        get_summary("{metadata: {labels: {role: head}}}"),
        "master -/-"
    );
    assert_eq!(get_summary("{metadata: {labels: {role: worker}}}"), "m -/-");
    assert_eq!(
        get_summary(
            "{metadata: {labels: {role: head}}, container: {env: [{name: RANK, value: '1'}]}}"
        ),
        "m 1/-"
    );
}

#[test]
fn worker_gets_an_explicit_role_flag() {
    assert!(
        run_inject(&[build_worker("{}")])
            .waiter_args()
            .contains("--role=worker")
    );
}

#[test]
fn ray_worker_waits_for_its_head_and_the_cleanup_pod_is_not_injected() {
    let inject_ray_pod = |kind: &str, address: &str| {
        let env_yaml = format_env(&format!("RAY_ADDRESS={address} FQ_RAY_IP=head.ns.svc"));
        run_inject(&[build_pod(&format!(
            "{{metadata: {{labels: {{{LABEL}, ray.io/node-type: {kind}}}}}, container: {{env: [{env_yaml}]}}}}"
        ))])
    };
    for address in ["auto", "local", "ray://head:10001"] {
        assert_eq!(
            run_waiter(&inject_ray_pod("worker", address), &[]),
            "head.ns.svc:6379 -/-"
        );
    }
    let cleanup = inject_ray_pod("redis-cleanup", "head:6379");
    assert_eq!(
        (cleanup.init_names().as_str(), cleanup.log.as_str()),
        ("", "")
    );
}

fn inject_volcano_pod(task: &str, init: &str, tasks: &str) -> InjectOutput {
    let env_yaml = format_env("MASTER_ADDR=v-master-0.v RANK=1");
    run_inject(&[
        build_pod(&format!(
            "{{metadata: {{labels: {{{LABEL}, volcano.sh/job-name: v, volcano.sh/task-spec: {task}}},
               ownerReferences: [{{apiVersion: batch.volcano.sh/v1alpha1, kind: Job, name: v, uid: u}}]}},
              spec: {{subdomain: v, initContainers: [{init}]}}, container: {{env: [{env_yaml}]}}}}"
        )),
        parse_yaml(&format!("{{kind: Job, metadata: {{name: v}}, spec: {{tasks: [{tasks}]}}}}")),
    ])
}

#[test]
fn waiter_probes_if_the_loop_that_it_replaces_did() {
    assert!(
        inject_volcano_pod("worker", "{name: wait-for-master}", "")
            .waiter_args()
            .contains("--probe=true")
    );
    assert!(
        inject_volcano_pod("worker", "", "")
            .waiter_args()
            .contains("--probe=false")
    );
}

#[test]
fn volcano_task_that_the_master_depends_on_does_not_wait() {
    let tasks = "{name: data}, {name: cache, dependsOn: {name: [data]}}, {name: master, dependsOn: {name: [cache]}}, {name: worker}";
    for (task, waits) in [("data", false), ("cache", false), ("worker", true)] {
        assert_eq!(
            !inject_volcano_pod(task, "", tasks).init_names().is_empty(),
            waits,
            "{task}"
        );
    }
}

#[test]
fn trainers_torchtune_and_xgboost_runtimes_name_their_master() {
    let xgboost = format!(
        "env: [{}]",
        format_env("DMLC_TRACKER_URI=t-node-0-0.t DMLC_TRACKER_PORT=29500")
    );
    for container in [
        "command: [tune, run, '--rdzv_endpoint=t-node-0-0.t:29500']",
        &xgboost,
    ] {
        let result = run_inject(&[build_pod(&format!(
            "{{metadata: {{labels: {{jobset.sigs.k8s.io/jobset-name: t}}}},
              spec: {{hostname: t-node-0-1, subdomain: t}}, container: {{{container}}}}}"
        ))]);
        assert_eq!(run_waiter(&result, &[]), "t-node-0-0.t:29500 -/-");
    }
}

#[test]
fn address_from_a_field_or_variable_reference_can_be_gated_on() {
    let by_field = "{metadata: {annotations: {boss: b.s}, labels: {wait-for-master.io/inject: 'true'}},
        container: {env: [{name: MASTER_ADDR, valueFrom: {fieldRef: {fieldPath: \"metadata.annotations['boss']\"}}}]}}";
    let by_reference = "{metadata: {name: l-0-1, labels: {leaderworkerset.sigs.k8s.io/name: l}, annotations: {leaderworkerset.sigs.k8s.io/leader-name: l-0}},
        spec: {subdomain: l}, container: {env: [{name: MASTER_ADDR, value: $(LWS_LEADER_ADDRESS)}]}}";
    for (changes, master) in [(by_field, "b.s"), (by_reference, "l-0.l.ns")] {
        let result = run_inject(&[build_pod(changes), build_gating_rendezvous()]);
        assert!(
            has_any_gate(&result) && result.record()["master"] == master,
            "{result:?}"
        );
    }
}

#[test]
fn pod_of_an_implicit_gang_scheduler_is_not_gated_on_the_master() {
    for (scheduler, is_gang) in [
        ("volcano", true),
        ("kai-scheduler", true),
        ("default-scheduler", false),
    ] {
        let result = run_inject(&[
            build_worker(&format!("{{spec: {{schedulerName: {scheduler}}}}}")),
            build_gating_rendezvous(),
        ]);
        assert_eq!(
            (has_any_gate(&result), result.log.contains("gang")),
            (!is_gang, is_gang)
        );
    }
}

#[test]
fn preview_of_a_job_with_one_pod_shows_that_pod() {
    let job = build_workload("Job", "completionMode: Indexed, completions: 1", "{}");
    assert_eq!(run_waiter(&run_inject(&[job]), &[]), "master 0/1");
}

#[test]
fn master_awaits_a_name_only_if_that_is_known_to_be_its_own() {
    let build_service = |name: &str, app: &str| {
        parse_yaml(&format!(
            "{{kind: Service, metadata: {{name: {name}}}, spec: {{clusterIP: None, publishNotReadyAddresses: true, selector: {{app: {app}}}}}}}"
        ))
    };
    for (address, expected) in [
        ("w-0.s", true),
        ("head", true),
        ("others", false),
        ("store.infra", false),
        ("coord-0.coord", false),
    ] {
        let master = build_pod(&format!(
            "{{metadata: {{name: p, labels: {{app: w, {LABEL}}}}}, spec: {{hostname: w-0, subdomain: s}}, container: {{env: [{}]}}}}",
            format_env(&format!("MASTER_ADDR={address} RANK=0"))
        ));
        let result = run_inject(&[
            master,
            build_service("head", "w"),
            build_service("s", "w"),
            build_service("others", "x"),
        ]);
        assert_eq!(result.record()["isMaster"], true, "{address}");
        assert_eq!(
            result.waiter_args().contains("--await-own-name"),
            expected,
            "{address}"
        );
    }
}
