//! A job that sets its own master, rank or size gets no variable that could change its topology.

use serde_json::{Value, json};

use crate::harness::{
    INDEXED, InjectOutput, build_pod, build_workload, dump_env, format_env, get_items, parse_yaml,
    run_inject, run_inject_with,
};

const ALL_VARIABLES: &str = "MASTER_ADDR MASTER_PORT RANK WORLD_SIZE PET_MASTER_ADDR PET_MASTER_PORT \
                          PET_NODE_RANK PET_NNODES NODE_RANK NNODES";
const TORCHRUN_VARIABLES: &str = "PET_MASTER_ADDR PET_MASTER_PORT PET_NODE_RANK PET_NNODES";

/// Returns an Indexed Job with a subdomain, whose container runs `script` with the `NAME=value`
/// pairs in `own_env`.
fn build_job(own_env: &str, script: &str) -> Value {
    let own_env = if own_env.is_empty() {
        String::new()
    } else {
        format_env(own_env)
    };
    let mut job = build_workload(
        "Job",
        INDEXED,
        &format!("{{spec: {{subdomain: s}}, container: {{env: [{own_env}]}}}}"),
    );
    job["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    job
}

/// Returns the names of the variables that injection added to the job's first container.
fn list_added_variables(job: &Value, result: &InjectOutput) -> String {
    let own_env = get_items(&job["spec"]["template"]["spec"]["containers"][0]["env"]);
    let all = get_items(&result.app()["env"])
        .iter()
        .filter(|variable| !own_env.contains(variable));
    let names = all.map(|variable| variable["name"].as_str().unwrap());
    Vec::from_iter(names.filter(|name| *name != "JOB_COMPLETION_INDEX")).join(" ")
}

/// Reads the manifests of a cluster test's case.
fn read_case(name: &str) -> Vec<Value> {
    let path = format!(
        "{}/tests/cluster/cases/{name}.yaml",
        env!("CARGO_MANIFEST_DIR")
    );
    serde_saphyr::from_multiple(&std::fs::read_to_string(path).unwrap()).unwrap()
}

#[test]
fn own_master_rank_or_size_in_env_or_command_withholds_our_variables() {
    for (own_env, script, expected) in [
        ("", "./run.sh", ALL_VARIABLES),
        (
            "",
            "torchrun --nnodes=${NNODES:-1} --node_rank $RANK t.py",
            ALL_VARIABLES,
        ),
        ("", "NNODES=$WORLD_SIZE ./run.sh", ALL_VARIABLES),
        (
            "",
            "N=${WORLD_SIZE:-1}; torchrun --nnodes $N --node_rank $RANK t.py",
            ALL_VARIABLES,
        ),
        (
            "",
            "until nslookup w-0.s; do sleep 1; done; ./run.sh",
            ALL_VARIABLES,
        ),
        (
            "",
            "# torchrun --master_addr=x\npython t.py --init-method xavier --from /ckpt/w-0.pt",
            ALL_VARIABLES,
        ),
        (
            "MASTER_ADDR=w-0.s",
            "python t.py --dist-url tcp://$MASTER_ADDR:1",
            &ALL_VARIABLES["MASTER_ADDR ".len()..],
        ),
        ("MASTER_ADDR=w-0.s NODE_RANK=1", "./run.sh", ""),
        ("LEADER=w-0.s", "./run.sh", ""),
        ("ARGS=--master_addr=x", "torchrun $ARGS t.py", ""),
        ("", "export MASTER_ADDR=lead; ./run.sh", ""),
        ("", "MASTER_ADDR=${MASTER_ADDR:-w-0.s} ./run.sh", ""),
        (
            "",
            "OPTS=\"--nnodes 3 --master_addr $L\"; torchrun $OPTS t.py",
            "",
        ),
        ("", "python serve.py --dist-init-addr lead:1", ""),
        (
            "NNODES=2",
            "WORLD_SIZE=${WORLD_SIZE:-16}; ./run.sh $WORLD_SIZE $RANK",
            "RANK",
        ),
        ("NNODES=2", "python t.py --rank ${RANK:-0}", ""),
        ("NNODES=2", "echo $RANK >rank; python t.py", "RANK"),
        ("NNODES=2", "if [ -z \"$RANK\" ]; then RANK=0; fi", ""),
        ("NNODES=2", "[ -n \"$RANK\" ] && ./run.sh $RANK", "RANK"),
        ("NNODES=2", "set -eu; echo $RANK; ./run.sh", "RANK"),
        ("NNODES=2", "if [ -z $RANK ]; then exit 1; fi", "RANK"),
        ("NNODES=2", "echo ${RANK:?}; ./run.sh", "RANK"),
        ("NNODES=2", "echo $(./run.sh $RANK)", "RANK"),
        ("NNODES=2", "{\necho $RANK\n} >rank", "RANK"),
        ("NNODES=2", "mpirun -n $WORLD_SIZE ./t", "WORLD_SIZE"),
        (
            "MASTER_ADDR=w-0.s RANK=1 WORLD_SIZE=4 SCRIPT=t.py",
            "torchrun $SCRIPT",
            TORCHRUN_VARIABLES,
        ),
        (
            "",
            "torchrun --nnodes 4 --node_rank $I --master_addr w-0.s t.py; torchrun eval.py",
            "",
        ),
        ("", "torchrun --nnodes=4 t.py", TORCHRUN_VARIABLES),
        (
            "MASTER_ADDR=w-0.s RANK=1 WORLD_SIZE=4",
            "torchrun t.py",
            TORCHRUN_VARIABLES,
        ),
        (
            "",
            "torchrun --nnodes=4 --rdzv-backend=c10d t.py",
            "PET_RDZV_ENDPOINT PET_RDZV_CONF",
        ),
    ] {
        let job = build_job(own_env, script);
        let result = run_inject(std::slice::from_ref(&job));
        let added = list_added_variables(&job, &result).replace("PET_LOCAL_ADDR ", "");
        assert_eq!(added, expected, "{own_env} {script}");
        result.waiter();
    }
}

#[test]
fn store_host_is_resolved_through_variable_references() {
    let script = "torchrun --nnodes 4 --rdzv_backend c10d --rdzv_endpoint $MASTER_ADDR:1 t.py";
    let result = run_inject(&[build_job("JOB=w MASTER_ADDR=$(JOB)-0.s", script)]);
    assert!(dump_env(result.app()).contains("is_host=0"), "{result:?}");
}

#[test]
fn second_container_gets_no_variables_if_the_trainer_sets_its_own_topology() {
    let mut job = build_job("MASTER_ADDR=w-0.s NODE_RANK=1 NNODES=4", "./run.sh");
    let other = json!({"name": "eval", "image": "i", "command": ["torchrun", "eval.py"]});
    let containers = &mut job["spec"]["template"]["spec"]["containers"];
    containers.as_array_mut().unwrap().push(other);
    let result = run_inject(&[job]);
    let variables = dump_env(&result.pod["spec"]["containers"][1]);
    assert!(!variables.contains("PET_"), "{variables}");
}

#[test]
fn partial_topology_gets_a_warning_that_names_the_framework_setting() {
    for own_env in [
        "MASTER_ADDR=w-0.s WORLD_SIZE=4",
        "MASTER_ADDR=w-0.s NODE_RANK=1",
    ] {
        run_inject(&[build_job(own_env, "./run.sh")]).assert_log_contains("framework to pytorch");
    }
    assert_eq!(
        run_inject(&[build_job(
            "MASTER_ADDR=w-0.s NODE_RANK=1 NNODES=4",
            "./run.sh"
        )])
        .log,
        ""
    );
    let mut job = build_job("RANK=1", "python t.py");
    run_inject(std::slice::from_ref(&job)).assert_log_contains("framework to pytorch");
    let mut without_subdomain = job.clone();
    without_subdomain["spec"]["template"]["spec"]["subdomain"] = "".into();
    job["spec"]["template"]["metadata"]["annotations"] =
        json!({"wait-for-master.io/framework": "pytorch"});
    for job in [job, without_subdomain] {
        assert!(dump_env(run_inject(&[job]).app()).contains("MASTER_ADDR="));
    }
}

#[test]
fn size_comes_from_the_workload_if_the_service_selects_its_first_pod() {
    let mut objects = read_case("size-counts-gpus");
    assert!(dump_env(run_inject(&objects).app()).contains("PET_NNODES=2"));
    assert!(!dump_env(run_inject(&objects[1..]).app()).contains("PET_NNODES"));
    objects[1]["spec"]["template"]["spec"]["containers"][0]["env"] =
        parse_yaml("[{name: MASTER_ADDR, value: gp-head}]");
    assert!(dump_env(run_inject(&objects).app()).contains("RANK=1 WORLD_SIZE=2"));
}

#[test]
fn master_in_launcher_flags_is_the_wait_target() {
    let job = build_job(
        "",
        "torchrun --nnodes=5 --node_rank=1 --master_addr=lead-0.s --master_port=7 t.py",
    );
    let result = run_inject(&[job]);
    assert!(
        result.waiter_args().starts_with("lead-0.s:7 ") && result.log.is_empty(),
        "{result:?}"
    );
}

#[test]
fn deepspeed_under_accelerate_needs_no_pdsh() {
    let command = run_inject(&read_case("accelerate-deepspeed")).app()["command"].to_string();
    assert!(
        command.contains("--deepspeed_multinode_launcher=standard"),
        "{command}"
    );
}

#[test]
fn gpu_count_follows_limits_claims_and_runtime_class() {
    let build_claim_template = |request: &str| {
        parse_yaml(&format!(
            "{{kind: ResourceClaimTemplate, metadata: {{name: t}}, spec: {{spec: {{devices: {{requests: [{{name: r, exactly: {{{request}}}}}]}}}}}}}}"
        ))
    };
    let (claims, two) = (
        "resources: {claims: [{name: c}]}",
        "deviceClassName: gpu.nvidia.com, count: 2",
    );
    for (spec, container, request, expected) in [
        ("", "resources: {limits: {nvidia.com/gpu: 0}}", two, Some(0)),
        (
            "",
            "env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]",
            two,
            Some(0),
        ),
        ("runtimeClassName: gvisor,", "", two, Some(0)),
        (
            "",
            "resources: {limits: {vpc.amazonaws.com/efa: 4}}",
            two,
            Some(0),
        ),
        (
            "",
            "resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 3000}}",
            two,
            Some(1),
        ),
        (
            "",
            "resources: {limits: {nvidia.com/mig-1g.5gb: 3}}",
            two,
            Some(3),
        ),
        ("", claims, two, Some(2)),
        ("", claims, "deviceClassName: dranet", Some(0)),
        (
            "",
            claims,
            "deviceClassName: gpu.nvidia.com, allocationMode: All",
            None,
        ),
        ("", "securityContext: {privileged: true}", two, None),
    ] {
        let template = format!(
            "{{spec: {{{spec} resourceClaims: [{{name: c, resourceClaimTemplateName: t}}]}}, container: {{command: [accelerate, launch, t.py], {container}}}}}"
        );
        let objects = [
            build_workload("Job", INDEXED, &template),
            build_claim_template(request),
        ];
        let result = run_inject_with(
            &[("framework", "accelerate"), ("barrier", "true")],
            "",
            &objects,
        );
        let arguments = result.waiter_args();
        let slots = arguments
            .split(' ')
            .find_map(|argument| argument.strip_prefix("--slots=")?.parse().ok());
        assert_eq!(slots, expected.filter(|count| *count > 0), "{container}");
        assert_eq!(
            dump_env(result.app()).contains("ACCELERATE_USE_CPU"),
            expected == Some(0),
            "{container}"
        );
        assert_eq!(result.log.contains("can't be counted"), expected.is_none());
        let has_local_rank = dump_env(run_inject(&objects).app()).contains("LOCAL_RANK=0");
        assert_eq!(has_local_rank, expected == Some(1), "{container}");
    }
}

#[test]
fn init_container_order_is_restored_after_another_webhook_swaps_it() {
    let mut swapped = run_inject(&[build_job("", "true")]).pod;
    swapped["spec"]["initContainers"]
        .as_array_mut()
        .unwrap()
        .reverse();
    assert_eq!(
        run_inject(&[swapped]).init_names(),
        "wait-for-master-install wait-for-master"
    );
}

#[test]
fn leader_that_will_get_a_subdomain_of_its_own_has_that_in_its_address() {
    let leader = build_pod(
        "{metadata: {name: l-1, labels: {leaderworkerset.sigs.k8s.io/name: l, leaderworkerset.sigs.k8s.io/worker-index: '0'},
           annotations: {leaderworkerset.sigs.k8s.io/size: '2', leaderworkerset.sigs.k8s.io/subdomainPolicy: UniquePerReplica}},
          spec: {subdomain: l}}",
    );
    let record = run_inject(&[leader]).record();
    assert_eq!(
        (&record["master"], &record["isMaster"]),
        (&json!("l-1.l-1.ns.svc.k.test"), &json!(true))
    );
}

#[test]
fn trainers_jax_and_xgboost_runtimes_have_a_master_and_a_barrier() {
    for own_env in [
        "JAX_COORDINATOR_ADDRESS=t-node-0-0.t:29500 JAX_PROCESS_ID=1 JAX_NUM_PROCESSES=2",
        "DMLC_TRACKER_URI=t-node-0-0.t DMLC_TRACKER_PORT=29500 DMLC_TASK_ID=1 DMLC_NUM_WORKER=2",
    ] {
        let worker = build_pod(&format!(
            "{{metadata: {{labels: {{jobset.sigs.k8s.io/jobset-name: t, jobset.sigs.k8s.io/replicatedjob-name: node}}}},
              spec: {{hostname: t-node-0-1, subdomain: t}}, container: {{env: [{}]}}}}",
            format_env(own_env)
        ));
        let arguments = run_inject_with(&[("barrier", "true")], "", &[worker]).waiter_args();
        for expected in [
            "t-node-0-0.t:29500 ",
            "--rank=1 --world-size=2",
            "--barrier=true",
        ] {
            assert!(arguments.contains(expected), "{arguments}");
        }
    }
}

#[test]
fn is_host_is_not_set_if_the_store_host_is_unknown() {
    for script in [
        "torchrun --nnodes=4 --rdzv-backend=c10d --rdzv-endpoint=service-to-come:1 t.py",
        "MASTER_ADDR=w-1.s; torchrun --nnodes=4 --rdzv-backend=c10d --rdzv-endpoint=$MASTER_ADDR:1 t.py",
        "torchrun --standalone --nnodes=1 a.py; torchrun --rdzv-backend=c10d t.py",
    ] {
        let variables = dump_env(run_inject(&[build_job("", script)]).app());
        assert!(
            variables.contains("read_timeout") && !variables.contains("is_host"),
            "{variables}"
        );
    }
}

#[test]
fn world_size_is_withheld_from_a_script_that_computes_it_from_its_own_nnodes() {
    let computes = "WORLD_SIZE=${WORLD_SIZE:-$((NNODES * 8))}; python t.py";
    for (own_env, script, has_world_size) in [
        ("NNODES=4", computes, false),
        ("NNODES=4", "bash run.sh", false),
        ("NNODES=4", "bash run.sh $WORLD_SIZE", true),
        ("NNODES=4", "python t.py", true),
        ("", "bash run.sh", true),
    ] {
        let mut job = build_job(own_env, script);
        job["spec"]["template"]["spec"]["subdomain"] = "".into();
        let added = list_added_variables(&job, &run_inject(std::slice::from_ref(&job)));
        assert!(
            added.contains("MASTER_ADDR") && added.contains("NODE_RANK"),
            "{added}"
        );
        assert_eq!(
            added.contains("WORLD_SIZE"),
            has_world_size,
            "{own_env} {script}"
        );
    }
}

#[test]
fn spelling_of_a_jobsets_endpoint_flag_changes_nothing() {
    let inject = |arguments: Value| {
        let mut objects = read_case("jobset-underscore-flag");
        objects[1]["spec"]["template"]["spec"]["containers"][0]["command"] = arguments;
        let result = run_inject(&objects);
        (dump_env(result.app()), result.waiter_args())
    };
    let expected = inject(json!([
        "torchrun",
        "--rdzv-endpoint=s-w-0-0.s:29500",
        "t.py"
    ]));
    assert!(expected.0.contains("PET_NNODES=2"), "{expected:?}");
    for arguments in [
        json!(["torchrun", "--rdzv_endpoint=s-w-0-0.s:29500", "t.py"]),
        json!(["torchrun", "--rdzv_endpoint", "s-w-0-0.s:29500", "t.py"]),
        json!(["sh", "-c", "torchrun --rdzv_endpoint=s-w-0-0.s:29500 t.py"]),
    ] {
        assert_eq!(inject(arguments), expected);
    }
}

#[test]
fn endpoint_that_is_local_only_on_rank_0_gets_no_warning() {
    let objects = read_case("false-warning");
    for index in ["--index 0", "--index 1"] {
        let result = run_inject_with(&[], index, &objects);
        assert_eq!(result.log, "");
        assert!(!dump_env(result.app()).contains("is_host"), "{result:?}");
    }
}

#[test]
fn master_in_the_flags_of_a_script_is_waited_for() {
    for flag in ["--dist-init-addr ", "--rdzv-endpoint=", "--dist-url tcp://"] {
        let mut objects = read_case("master-in-flag");
        let script =
            format!("sh server.sh {flag}serve-leader:5000 --nnodes 2 --node-rank $POD_INDEX");
        objects[2]["spec"]["template"]["spec"]["containers"][0]["command"][2] = script.into();
        for (index, role) in [(0, "master"), (1, "worker")] {
            let result = run_inject_with(&[], &format!("--index {index}"), &objects);
            let expected = format!("serve-leader:5000 --role={role}");
            assert!(result.waiter_args().starts_with(&expected), "{result:?}");
            assert_eq!(
                (
                    list_added_variables(&objects[2], &result).as_str(),
                    result.log.as_str()
                ),
                ("", "")
            );
        }
    }
}

/// The barrier's id is derived from this name, so a pod that replaces one of 0.3.0 needs it too.
#[test]
fn first_pod_stays_the_master_whatever_flags_another_program_has() {
    let get_master = |script| run_inject(&[build_job("", script)]).record()["master"].clone();
    let expected = get_master("python t.py");
    assert!(
        expected.as_str().unwrap().starts_with("w-0.s."),
        "{expected}"
    );
    for script in [
        "python t.py --dist-url tcp://w-0.s:23456",
        "python t.py --dist-init-addr gpu-node-1:23456",
        "echo use --master_addr foo; python t.py",
    ] {
        assert_eq!(get_master(script), expected, "{script}");
    }
}

#[test]
fn labelled_pod_waits_for_the_master_in_a_flag_that_the_kubelet_expands() {
    let worker = build_pod("{metadata: {labels: {wait-for-master.io/inject: 'true'}},
        container: {command: [serve, --dist-init-addr, '$(LEADER):5000'], env: [{name: LEADER, value: head}]}}");
    let arguments = run_inject(&[worker]).waiter_args();
    assert!(
        arguments.starts_with("head:5000 --role=worker"),
        "{arguments}"
    );
}
