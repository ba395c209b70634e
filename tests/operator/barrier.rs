//! The setting `barrier`: the flags that pods get for it, and the jobs in which it would deadlock.

use serde_json::Value;

use crate::harness::{
    INDEXED, InjectOutput, build_pod, build_rendezvous, build_worker, build_workload, dump_env,
    format_env, format_kubeflow_pod, get_items, parse_yaml, run_inject_with,
};

fn inject_with_barrier(arguments: &str, objects: &[Value]) -> InjectOutput {
    run_inject_with(&[("barrier", "true")], arguments, objects)
}

/// Returns the value of the waiter's flag or variable `name`, whether or not the waiter wraps the
/// trainer.
fn get_waiter_option(result: &InjectOutput, name: &str) -> Option<String> {
    let last = result.pod["spec"]["initContainers"].as_array()?.last()?;
    let variables = format!("{} {}", dump_env(result.app()), dump_env(last));
    let argv = get_items(&result.app()["command"])
        .iter()
        .chain(get_items(&last["args"]));
    let mut pairs = variables.split(' ').chain(argv.filter_map(Value::as_str));
    pairs.find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

#[test]
fn pods_of_one_job_share_an_id_and_count_their_gpus() {
    let job = build_workload(
        "Job",
        INDEXED,
        "{container: {resources: {limits: {nvidia.com/gpu: 8}}}}",
    );
    let mut recreated = job.clone();
    recreated["metadata"]["uid"] = "again".into();
    let [master, worker, next] = [("--index 0", &job), ("", &job), ("", &recreated)]
        .map(|(arguments, job)| inject_with_barrier(arguments, std::slice::from_ref(job)));
    assert_eq!(
        get_waiter_option(&master, "--job-id"),
        get_waiter_option(&worker, "--job-id")
    );
    assert_ne!(
        get_waiter_option(&next, "--job-id"),
        get_waiter_option(&worker, "--job-id")
    );
    assert_eq!(get_waiter_option(&worker, "--slots").unwrap(), "8");
    assert_eq!(
        get_waiter_option(&master, "--hostfile").unwrap(),
        "/run/rendezvous/hostfile"
    );
}

#[test]
fn master_and_workers_that_are_two_jobs_share_an_id() {
    let [master, worker] = [("m", 0), ("w", 1)].map(|(name, rank)| {
        let template = format!(
            "{{metadata: {{annotations: {{wait-for-master.io/master: m-0.s.ns.svc.k.test}}}}, spec: {{subdomain: s}},
              container: {{env: [{{name: RANK, value: '{rank}'}}, {{name: PET_NNODES, value: '2'}}]}}}}"
        );
        let mut job = build_workload("Job", "completionMode: Indexed, completions: 1, parallelism: 1", &template);
        job["metadata"]["name"] = name.into();
        get_waiter_option(&inject_with_barrier("", &[job]), "--job-id").unwrap()
    });
    assert_eq!(master, worker);
}

#[test]
fn master_joins_the_barrier_only_after_pulling_its_image() {
    let master = inject_with_barrier("--index 0", &[build_workload("Job", INDEXED, "{}")]);
    assert_eq!(master.waiter()["image"], "trainer:1");
}

#[test]
fn barrier_counts_pods_where_the_container_counts_processes() {
    let template = "{metadata: {annotations: {wait-for-master.io/framework: none}}, container: {env: [{name: WORLD_SIZE, value: '32'}]}}";
    assert_eq!(
        get_waiter_option(
            &inject_with_barrier("", &[build_workload("Job", INDEXED, template)]),
            "PET_NNODES"
        )
        .unwrap(),
        "4"
    );
}

#[test]
fn barrier_is_omitted_where_it_would_deadlock() {
    let build_job = || build_workload("Job", INDEXED, "{spec: {subdomain: s}}");
    let build_service = |spec: &str| {
        parse_yaml(&format!(
            "{{kind: Service, metadata: {{name: s}}, spec: {{{spec}}}}}"
        ))
    };
    let leader_ready = [
        build_pod("{metadata: {name: l-0, labels: {leaderworkerset.sigs.k8s.io/name: l, leaderworkerset.sigs.k8s.io/worker-index: '0'},
              annotations: {leaderworkerset.sigs.k8s.io/size: '2'}, ownerReferences: [{apiVersion: apps/v1, kind: StatefulSet, name: l, uid: u}]}, spec: {subdomain: l}}"),
        parse_yaml("{kind: StatefulSet, metadata: {name: l, ownerReferences: [{apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: l, uid: v}]}}"),
        parse_yaml("{kind: LeaderWorkerSet, metadata: {name: l}, spec: {startupPolicy: LeaderReady}}"),
    ];
    for (objects, reason) in [
        (
            vec![build_worker("{}")],
            "rank or the job's size is unknown",
        ),
        (
            vec![build_pod(&format_kubeflow_pod(
                "worker",
                1,
                &format_env("PET_RDZV_ENDPOINT=j-worker-0:1"),
            ))],
            "elastic",
        ),
        (
            vec![build_workload(
                "StatefulSet",
                "serviceName: s, replicas: 2",
                "{}",
            )],
            "podManagementPolicy: Parallel",
        ),
        (leader_ready.to_vec(), "LeaderReady"),
    ] {
        let result = inject_with_barrier("", &objects)
            .assert_log_contains("no barrier: ")
            .assert_log_contains(reason);
        assert_eq!(get_waiter_option(&result, "--barrier"), None);
    }
    let parallel = build_workload(
        "StatefulSet",
        "serviceName: s, replicas: 2, podManagementPolicy: Parallel",
        "{}",
    );
    for spec in [
        "clusterIP: None, publishNotReadyAddresses: true",
        "clusterIP: None",
        "clusterIP: 10.96.0.9",
    ] {
        for workload in [build_job(), parallel.clone()] {
            assert!(
                get_waiter_option(
                    &inject_with_barrier("", &[workload, build_service(spec)]),
                    "--barrier"
                )
                .is_some()
            );
        }
    }
}

#[test]
fn kubeflow_master_and_worker_have_a_barrier_with_and_without_wrap() {
    for (role, rank) in [("master", 0), ("worker", 1)] {
        for (wrap, command) in [("false", "[train]"), ("true", "[train]"), ("true", "[]")] {
            let env_yaml = format_env(&format!("MASTER_ADDR=j-master-0 RANK={rank} PET_NNODES=2"));
            let mut pod = build_pod(&format_kubeflow_pod(role, 0, &env_yaml));
            pod["spec"]["containers"][0]["command"] = parse_yaml(command);
            let result = run_inject_with(&[("barrier", "true"), ("wrap", wrap)], "", &[pod]);
            assert!(
                get_waiter_option(&result, "--barrier").is_some(),
                "{result:?}"
            );
        }
    }
}

#[test]
fn worker_that_the_master_waits_for_is_not_gated_on_it() {
    let rendezvous = build_rendezvous("targetFilter: {selector: {}}, gate: {master: true}");
    let result = inject_with_barrier("", &[build_workload("Job", INDEXED, "{}"), rendezvous])
        .assert_log_contains("not gated on the master");
    assert!(
        result.pod["spec"]["schedulingGates"].is_null()
            && get_waiter_option(&result, "--barrier").is_some()
    );
}

#[test]
fn slots_count_only_whole_accelerators() {
    for (limits, expected) in [
        (
            "gpu.intel.com/i915: 1, gpu.intel.com/millicores: 500",
            Some("1"),
        ),
        (
            "gpu.intel.com/xe: 2, gpu.intel.com/tiles: 4, gpu.intel.com/xe_monitoring: 1",
            Some("2"),
        ),
        (
            "nvidia.com/gpu: 2, nvidia.com/gpumem: 3000, nvidia.com/gpucores: 30",
            Some("2"),
        ),
        (
            "volcano.sh/vgpu-number: 1, volcano.sh/vgpu-cores: 50, volcano.sh/vgpu-memory: 9",
            Some("1"),
        ),
        (
            "cambricon.com/mlu370: 1, cambricon.com/mlu.smlu.vcore: 50",
            Some("1"),
        ),
        (
            "huawei.com/Ascend910B: 4, huawei.com/Ascend910B-memory: 2000",
            Some("4"),
        ),
        (
            "nvidia.com/mig-1g.5gb: 1, nvidia.com/gpu.shared: 2",
            Some("3"),
        ),
        ("koordinator.sh/gpu: 200", Some("2")),
        (
            "aws.amazon.com/neuroncore: 2, vpc.amazonaws.com/efa: 8",
            Some("2"),
        ),
        ("cloud-tpus.google.com/v3: 8", Some("8")),
        (
            "example.com/input: 3, example.com/output: 4, rdma/hca: 1",
            None,
        ),
    ] {
        let template = format!("{{container: {{resources: {{limits: {{{limits}}}}}}}}}");
        let result = inject_with_barrier("", &[build_workload("Job", INDEXED, &template)]);
        assert_eq!(
            get_waiter_option(&result, "--slots").as_deref(),
            expected,
            "{limits}"
        );
    }
}

/// Injects an ownerless pod with `hostNetwork`. `address` is the rest of its `MASTER_ADDR` entry.
fn inject_host_network_pod(address: &str, rank: u32) -> InjectOutput {
    let numbers = format_env(&format!("RANK={rank} WORLD_SIZE=2"));
    let pod = build_pod(&format!(
        "{{metadata: {{labels: {{wait-for-master.io/inject: 'true'}}}},
          spec: {{hostNetwork: true, dnsPolicy: ClusterFirstWithHostNet}},
          container: {{env: [{{name: MASTER_ADDR, {address}}}, {numbers}]}}}}"
    ));
    inject_with_barrier("", &[pod])
}

fn get_id_and_port(result: &InjectOutput) -> [String; 2] {
    ["--job-id", "--barrier-port"].map(|name| get_waiter_option(result, name).expect(name))
}

#[test]
fn jobs_on_the_host_network_have_distinct_ids_and_ports() {
    let from_config_map =
        |name| format!("valueFrom: {{configMapKeyRef: {{name: {name}, key: k}}}}");
    let mut jobs = Vec::new();
    for (masters_address, workers_address) in [
        ("value: a-master", "value: A-master.ns.svc.k.test."),
        ("value: b-master.ns", "value: b-master"),
        ("value: m.a", "value: m.a.ns.svc"),
        ("value: m.b", "value: m.b"),
        ("value: 10.0.0.1", "value: 10.0.0.1"),
        (&from_config_map("a"), &from_config_map("a")),
        (&from_config_map("b"), &from_config_map("b")),
    ] {
        let master = get_id_and_port(&inject_host_network_pod(masters_address, 0));
        let worker = get_id_and_port(&inject_host_network_pod(workers_address, 1));
        assert_eq!(master, worker, "{masters_address}");
        jobs.push(master);
    }
    for config_map in ["c", "d"] {
        let pod = build_pod(&format!(
            "{{metadata: {{labels: {{wait-for-master.io/inject: 'true'}}}}, spec: {{hostNetwork: true}},
              container: {{env: [{{name: HEAD, {}}}, {}]}}}}",
            from_config_map(config_map),
            format_env("MASTER_ADDR=$(HEAD) RANK=1 WORLD_SIZE=2")
        ));
        jobs.push(get_id_and_port(&inject_with_barrier("", &[pod])));
    }
    for namespace in ["a", "b"] {
        let pod = build_pod(&format!(
            "{{metadata: {{namespace: {namespace}, labels: {{wait-for-master.io/job: j}},
                annotations: {{internal.wait-for-master.io/first-rank: '1', internal.wait-for-master.io/world-size: '2',
                  batch.kubernetes.io/job-completion-index: '0', wait-for-master.io/master: m}}}},
              spec: {{hostNetwork: true}}}}"
        ));
        jobs.push(get_id_and_port(&inject_with_barrier("", &[pod])));
    }
    for (index, [id, port]) in jobs.iter().enumerate() {
        let is_distinct = |other: &[String; 2]| other[0] != *id && other[1] != *port;
        assert!(jobs[..index].iter().all(is_distinct), "{jobs:?}");
    }

    // The workers can't derive the port from such an address, so the operator cancels their
    // barrier.
    for address in [
        "value: localhost",
        "value: 127.0.0.1",
        "valueFrom: {fieldRef: {fieldPath: status.podIP}}",
    ] {
        let result = inject_host_network_pod(address, 0)
            .assert_log_contains("give every pod of the job the same address");
        assert_eq!(get_waiter_option(&result, "--barrier"), None);
    }
}

/// A leader, a worker and their owners, as `groupIdentity: Hash` creates them.
fn build_hash_group(startup_policy: &str) -> Vec<Value> {
    let format_owner_reference = |kind: &str, name: &str| {
        format!(
            "ownerReferences: [{{apiVersion: v1, kind: {kind}, name: {name}, uid: {name}-uid}}]"
        )
    };
    let key = "leaderworkerset.sigs.k8s.io";
    let leader = build_pod(&format!(
        "{{metadata: {{name: l-5d9c-x7k2p, labels: {{{key}/name: l, {key}/worker-index: '0'}},
            annotations: {{{key}/size: '2'}}, {}}},
          spec: {{hostname: l-0c99ee7b, subdomain: l, hostNetwork: true}}}}",
        format_owner_reference("ReplicaSet", "l-5d9c")
    ));
    let worker = build_pod(&format!(
        "{{metadata: {{name: l-0c99ee7b-1, labels: {{{key}/name: l}}, {},
            annotations: {{{key}/size: '2', {key}/leader-name: l-5d9c-x7k2p, {key}/leader-address: l-0c99ee7b.l.ns}}}},
          spec: {{subdomain: l, hostNetwork: true}}}}",
        format_owner_reference("StatefulSet", "l-0c99ee7b")
    ));
    let mut objects = vec![leader, worker];
    for (kind, name, owner) in [
        (
            "StatefulSet",
            "l-0c99ee7b",
            format_owner_reference("Pod", "l-5d9c-x7k2p"),
        ),
        (
            "ReplicaSet",
            "l-5d9c",
            format_owner_reference("Deployment", "l"),
        ),
        (
            "Deployment",
            "l",
            format_owner_reference("LeaderWorkerSet", "l"),
        ),
    ] {
        objects.push(parse_yaml(&format!(
            "{{kind: {kind}, metadata: {{name: {name}, {owner}}}}}"
        )));
    }
    objects.push(parse_yaml(&format!(
        "{{kind: LeaderWorkerSet, metadata: {{name: l}}, spec: {{startupPolicy: {startup_policy}}}}}"
    )));
    objects
}

#[test]
fn leader_worker_set_with_hash_identity_uses_its_own_policy_and_the_leader_address() {
    let inject_group = |startup_policy| {
        let mut objects = build_hash_group(startup_policy);
        objects.swap(0, 1);
        let worker = inject_with_barrier("", &objects);
        // The API server generates the leader's name after admission.
        objects.remove(0);
        objects[0]["metadata"]["name"].take();
        [inject_with_barrier("", &objects), worker]
    };
    for result in inject_group("LeaderReady") {
        assert_eq!(
            get_waiter_option(&result.assert_log_contains("LeaderReady"), "--barrier"),
            None
        );
    }
    let [leader, worker] = inject_group("LeaderCreated");
    assert_eq!(leader.record()["isMaster"], true);
    for result in [&leader, &worker] {
        assert_eq!(result.record()["master"], "l-0c99ee7b.l.ns.svc.k.test");
    }
    let [id, port] = get_id_and_port(&worker);
    assert_eq!(id, "l-5d9c-x7k2p-uid");
    assert_eq!(get_waiter_option(&leader, "--barrier-port"), Some(port));

    // Before the set's webhook has assigned the hostname, the pod is left for the reinvocation.
    let mut leader = build_hash_group("LeaderCreated").remove(0);
    leader["metadata"]["name"].take();
    leader["spec"].as_object_mut().unwrap().remove("hostname");
    assert!(inject_with_barrier("", &[leader]).record().is_null());
}
