//! The master, rank and size of pods from Kubeflow, JobSet, LeaderWorkerSet, KubeRay and Volcano.

use serde_json::Value;

use crate::harness::{
    INDEXED, build_pod, build_rendezvous, build_workload, format_env, format_kubeflow_pod,
    parse_yaml, run_inject, run_inject_with, run_waiter,
};

#[track_caller]
fn summarize_pod(changes: &str) -> String {
    run_waiter(&run_inject(&[build_pod(changes)]), &[])
}

#[test]
fn kubeflow_pytorch_worker_waits_for_master_addr() {
    let format_own_env = |rank| {
        format_env(&format!(
            "MASTER_ADDR=j-master-0 MASTER_PORT=23456 RANK={rank} WORLD_SIZE=16 PET_NNODES=2"
        ))
    };
    assert_eq!(
        summarize_pod(&format_kubeflow_pod("master", 0, &format_own_env(0))),
        "master 0/16"
    );
    assert_eq!(
        summarize_pod(&format_kubeflow_pod("worker", 0, &format_own_env(1))),
        "j-master-0:23456 1/16"
    );
    let worker = build_pod(&format_kubeflow_pod("worker", 0, &format_own_env(1)));
    assert_eq!(
        run_inject(std::slice::from_ref(&worker)).app()["env"],
        worker["spec"]["containers"][0]["env"]
    );
}

#[test]
fn kubeflow_elastic_job_gets_no_rank_or_size() {
    let env = format_env("PET_RDZV_ENDPOINT=j-worker-0:23456 PET_NNODES=1:4");
    assert_eq!(
        summarize_pod(&format_kubeflow_pod("worker", 1, &env)),
        "j-worker-0:23456 -/-"
    );
    assert_eq!(
        summarize_pod(&format_kubeflow_pod("worker", 0, &env)),
        "master -/-"
    );
    for (field, value) in [
        ("hostNetwork", Value::from(true)),
        ("hostname", "other".into()),
    ] {
        let mut renamed = build_pod(&format_kubeflow_pod("worker", 0, &env));
        renamed["spec"][field] = value;
        assert_eq!(run_waiter(&run_inject(&[renamed]), &[]), "master -/-");
    }
}

#[test]
fn kubeflow_tensorflow_worker_waits_for_the_chief() {
    let format_own_env = |role| {
        format_env(&format!(
            r#"TF_CONFIG={{"cluster":{{"chief":["j-chief-0.ns.svc:2222"],"worker":["w:2222"]}},"task":{{"type":"{role}","index":0}}}}"#
        ))
    };
    assert_eq!(
        summarize_pod(&format_kubeflow_pod("chief", 0, &format_own_env("chief"))),
        "master -/-"
    );
    assert_eq!(
        summarize_pod(&format_kubeflow_pod("worker", 0, &format_own_env("worker"))),
        "j-chief-0.ns.svc:2222 -/-"
    );
}

#[test]
fn kubeflow_paddle_and_jax_workers_wait_for_their_coordinator() {
    let paddle = format_env("PADDLE_MASTER=j-master-0:36543 PADDLE_NNODES=2");
    let own_ip = "{name: POD_IP_DUMMY, valueFrom: {fieldRef: {fieldPath: status.podIP}}}";
    let first = format_kubeflow_pod(
        "worker",
        0,
        &format!(
            "{own_ip}, {}",
            format_env("PADDLE_MASTER=$(POD_IP_DUMMY):36543")
        ),
    );
    assert_eq!(
        run_waiter(
            &run_inject(&[build_pod(&first)]),
            &[("POD_IP_DUMMY", "127.0.0.3")]
        ),
        "master -/-"
    );
    assert_eq!(
        summarize_pod(&format_kubeflow_pod("worker", 0, &paddle)),
        "j-master-0:36543 -/-"
    );
    let format_jax_env = |id| {
        format_env(&format!(
            "COORDINATOR_ADDRESS=j-worker-0 COORDINATOR_PORT=6666 NUM_PROCESSES=2 PROCESS_ID={id}"
        ))
    };
    assert_eq!(
        summarize_pod(&format_kubeflow_pod("worker", 0, &format_jax_env(0))),
        "master 0/2"
    );
    assert_eq!(
        summarize_pod(&format_kubeflow_pod("worker", 1, &format_jax_env(1))),
        "j-worker-0:6666 1/2"
    );
}

#[test]
fn mpi_workers_are_skipped() {
    let mut worker = build_pod(&format_kubeflow_pod(
        "worker",
        0,
        &format_env("MASTER_ADDR=j-launcher"),
    ));
    worker["metadata"]["labels"]["training.kubeflow.org/operator-name"] = "mpi-operator".into();
    run_inject(&[worker]).assert_skipped("MPI");
}

#[test]
fn legacy_pytorch_operator_worker_waits_for_master_addr() {
    let build_case = |labels: &str, env| {
        format!(
            "{{metadata: {{labels: {{pytorch-job-name: j, {labels}}}}}, container: {{env: [{}]}}}}",
            format_env(env)
        )
    };
    assert_eq!(
        summarize_pod(&build_case(
            "pytorch-replica-type: master, job-role: master",
            "MASTER_ADDR=localhost RANK=0"
        )),
        "master 0/-"
    );
    assert_eq!(
        summarize_pod(&build_case(
            "pytorch-replica-type: worker",
            "MASTER_ADDR=j-master-0 RANK=1"
        )),
        "j-master-0:23456 1/-"
    );
}

#[test]
fn job_set_and_trainer_v2_workers_wait_for_the_coordinator() {
    let build_case = |index: u32, label: &str, env: &str| {
        run_inject(&[build_pod(&format!(
            "{{metadata: {{name: null, generateName: t-node-0-{index}-, labels: {{jobset.sigs.k8s.io/jobset-name: t, {label}}},
               annotations: {{batch.kubernetes.io/job-completion-index: '{index}'}}}},
              spec: {{hostname: t-node-0-{index}, subdomain: t}}, container: {{env: [{env}]}}}}"
        ))])
    };
    let coordinator = "jobset.sigs.k8s.io/coordinator: t-node-0-0.t";
    assert_eq!(
        run_waiter(&build_case(0, coordinator, ""), &[]),
        "master -/-"
    );
    assert_eq!(
        run_waiter(&build_case(1, coordinator, ""), &[]),
        "t-node-0-0.t -/-"
    );
    let rank = "{name: PET_NODE_RANK, valueFrom: {fieldRef: {fieldPath: \"metadata.annotations['batch.kubernetes.io/job-completion-index']\"}}}";
    let env = format!(
        "{rank}, {}",
        format_env("PET_MASTER_ADDR=t-node-0-0.t PET_MASTER_PORT=29500 PET_NNODES=2")
    );
    assert_eq!(
        run_waiter(&build_case(0, "", &env), &[("PET_NODE_RANK", "0")]),
        "master 0/2"
    );
    assert_eq!(
        run_waiter(&build_case(1, "", &env), &[("PET_NODE_RANK", "1")]),
        "t-node-0-0.t:29500 1/2"
    );
}

#[test]
fn stage_of_an_ordered_job_set_that_precedes_the_coordinators_does_not_wait() {
    let has_waiter = |stage: &str, order: &str| {
        let format_owner_reference = |api, kind, name| {
            format!("ownerReferences: [{{apiVersion: {api}, kind: {kind}, name: {name}, uid: u}}]")
        };
        let labels = format!(
            "jobset-name: t, jobset.sigs.k8s.io/replicatedjob-name: {stage}, jobset.sigs.k8s.io/coordinator: t-node-0-0.t"
        );
        let objects = [
            build_pod(&format!(
                "{{metadata: {{labels: {{jobset.sigs.k8s.io/{labels}}}, {}}}, spec: {{subdomain: t}}}}",
                format_owner_reference("batch/v1", "Job", "j")
            )),
            parse_yaml(&format!(
                "{{kind: Job, metadata: {{name: j, {}}}}}",
                format_owner_reference("jobset.x-k8s.io/v1alpha2", "JobSet", "t")
            )),
            parse_yaml(&format!(
                "{{kind: JobSet, metadata: {{name: t}}, spec: {{coordinator: {{replicatedJob: node}}, {order}}}}}"
            )),
        ];
        !run_inject(&objects).init_names().is_empty()
    };
    assert!(has_waiter("download", "replicatedJobs: [{name: node}]"));
    for order in [
        "replicatedJobs: [{name: node, dependsOn: [{name: download}]}]",
        "replicatedJobs: [{name: download}, {name: node}], startupPolicy: {startupPolicyOrder: InOrder}",
    ] {
        assert!(has_waiter("node", order) && !has_waiter("download", order));
    }
}

#[test]
fn leader_worker_set_is_recognized_before_and_after_its_webhook() {
    let build_case = |name: &str, label: &str, env: &str| {
        format!(
            "{{metadata: {{name: {name}, labels: {{leaderworkerset.sigs.k8s.io/name: l, statefulset.kubernetes.io/pod-name: {name}, {label}}},
               annotations: {{leaderworkerset.sigs.k8s.io/size: '3', leaderworkerset.sigs.k8s.io/leader-name: l-4}}}},
              spec: {{subdomain: l}}, container: {{env: [{env}]}}}}"
        )
    };
    assert_eq!(
        summarize_pod(&build_case(
            "l-4",
            "leaderworkerset.sigs.k8s.io/worker-index: '0'",
            ""
        )),
        "master 0/3"
    );
    assert_eq!(
        summarize_pod(&build_case("l-4-2", "", "")),
        "l-4.l.ns.svc.k.test 2/3"
    );
    assert_eq!(
        summarize_pod(&build_case(
            "l-4-2",
            "",
            &format_env("LWS_LEADER_ADDRESS=l-4.l.ns LWS_WORKER_INDEX=2 LWS_GROUP_SIZE=3")
        )),
        "l-4.l.ns 2/3"
    );
}

#[test]
fn kuberay_keeps_its_gcs_init_container() {
    let build_case = |kind: &str, env| {
        let init = "spec: {initContainers: [{name: wait-gcs-ready, image: ray}]}";
        run_inject(&[build_pod(&format!(
            "{{metadata: {{name: null, generateName: r-, labels: {{ray.io/node-type: {kind}}}}}, {init}, container: {{env: [{}]}}}}",
            format_env(env)
        ))])
    };
    assert_eq!(
        run_waiter(&build_case("head", "RAY_ADDRESS=127.0.0.1:6379"), &[]),
        "master -/-"
    );
    let worker = build_case("worker", "RAY_ADDRESS=r-head-svc.ns.svc.k.test:6379");
    assert_eq!(
        run_waiter(&worker, &[]),
        "r-head-svc.ns.svc.k.test:6379 -/-"
    );
    assert!(worker.init_names().starts_with("wait-gcs-ready "));
}

#[test]
fn volcano_wait_loop_is_replaced() {
    let build_case = |task: &str, rank: u32| {
        run_inject(&[build_pod(&format!(
            "{{metadata: {{name: v-{task}-0, labels: {{volcano.sh/job-name: v, volcano.sh/task-spec: {task}}}, annotations: {{volcano.sh/task-index: '0'}}}},
              spec: {{initContainers: [{{name: wait-for-master, image: busybox}}]}}, container: {{env: [{}]}}}}",
            format_env(&format!("MASTER_ADDR=v-master-0.v RANK={rank} WORLD_SIZE=2"))
        ))])
    };
    assert_eq!(run_waiter(&build_case("master", 0), &[]), "master 0/2");
    assert_eq!(
        run_waiter(&build_case("worker", 1), &[]),
        "v-master-0.v:23456 1/2"
    );
    assert_eq!(
        build_case("worker", 1).init_names(),
        "wait-for-master-install wait-for-master"
    );
}

/// Returns the index by which a Rendezvous assigns a subset to the first pod in `objects`.
fn get_subset_index(objects: &[Value], arguments: &str) -> String {
    let format_subset =
        |index| format!("{{name: s{index}, maxReplicas: 1, nodeSelector: {{i: '{index}'}}}}");
    let subsets: Vec<String> = (0..12).map(format_subset).collect();
    let rendezvous = build_rendezvous(&format!(
        "targetFilter: {{selector: {{}}}}, subsets: [{}]",
        subsets.join(", ")
    ));
    let result = run_inject_with(&[], arguments, &[objects, &[rendezvous]].concat());
    let index = result.pod["spec"]["nodeSelector"]["i"].as_str();
    index.unwrap_or_else(|| panic!("{result:?}")).to_owned()
}

#[test]
fn each_system_gives_a_pod_its_index_within_its_role() {
    let completion = "batch.kubernetes.io/job-completion-index: '3'";
    let job_set = "jobset.sigs.k8s.io/jobset-name: t, jobset.sigs.k8s.io/job-index";
    let owner = "ownerReferences: [{apiVersion: batch/v1, kind: Job, name: w, uid: u}]";
    for (name, labels, index) in [
        (
            "p",
            "training.kubeflow.org/job-name: j, training.kubeflow.org/replica-index: '3'",
            "3",
        ),
        ("p", "pytorch-job-name: j, pytorch-replica-index: '3'", "3"),
        (
            "p",
            "volcano.sh/job-name: v, volcano.sh/task-index: '3'",
            "3",
        ),
        (
            "p",
            &format!("internal.wait-for-master.io/first-rank: '5', {completion}"),
            "3",
        ),
        ("p", &format!("{job_set}: '0', {completion}"), "3"),
        // Two Jobs of four pods come before its own.
        ("p", &format!("{job_set}: '2', {completion}"), "11"),
        // The leader is not one of the workers.
        ("l-4-3", "leaderworkerset.sigs.k8s.io/name: l", "2"),
    ] {
        let member = build_pod(&format!(
            "{{metadata: {{name: {name}, labels: {{{labels}}}, {owner}}}}}"
        ));
        let job = parse_yaml("{kind: Job, metadata: {name: w}, spec: {completions: 4}}");
        assert_eq!(get_subset_index(&[member, job], ""), index, "{labels}");
    }
    let set = "serviceName: s, replicas: 4, ordinals: {start: 5}";
    for (kind, spec) in [("Job", INDEXED), ("StatefulSet", set)] {
        assert_eq!(
            get_subset_index(&[build_workload(kind, spec, "{}")], "--index 3"),
            "3",
            "{kind}"
        );
    }
}

#[test]
fn address_without_a_port_gets_the_systems_default_port() {
    for (labels, address, target) in [
        ("pytorch-job-name: j", "MASTER_ADDR=m", "m:23456"),
        ("volcano.sh/job-name: v", "MASTER_ADDR=m", "m:23456"),
        ("ray.io/node-type: worker", "FQ_RAY_IP=m", "m:6379"),
        ("ray.io/node-type: worker", "FQ_RAY_IP=m RAY_PORT=1", "m:1"),
        ("wait-for-master.io/inject: 'true'", "MASTER_ADDR=m", "m"),
    ] {
        let env = format_env(address);
        let changes =
            format!("{{metadata: {{labels: {{{labels}}}}}, container: {{env: [{env}]}}}}");
        assert_eq!(summarize_pod(&changes), format!("{target} -/-"), "{labels}");
    }
}
