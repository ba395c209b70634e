//! The variables and flags that a pod gets for the launcher in its command, and its port with
//! `hostNetwork`.

use serde_json::{Value, json};

use crate::harness::{InjectOutput, dump_env, parse_yaml, run_inject_with};

const HOST_NETWORK: &str = "hostNetwork: true, dnsPolicy: ClusterFirstWithHostNet";
const MASTER: &str = "j-0.s.ns.svc.k.test";

/// Returns an Indexed Job of two pods. Each argument after `name` is the content of a YAML map.
fn build_job(name: &str, annotations: &str, spec: &str, container: &str) -> Value {
    let mut pod = parse_yaml(&format!("{{{spec}}}"));
    pod["subdomain"] = "s".into();
    pod["containers"] = json!([parse_yaml(&format!("{{name: app, image: t, {container}}}"))]);
    let metadata = json!({
        "labels": {"wait-for-master.io/inject": "true"},
        "annotations": parse_yaml(&format!("{{{annotations}}}")),
    });
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": {
        "completionMode": "Indexed", "completions": 2, "parallelism": 2,
        "template": {"metadata": metadata, "spec": pod},
    }})
}

fn inject_index(job: Value, index: u32) -> InjectOutput {
    run_inject_with(&[], &format!("--index {index}"), &[job])
}

fn inject_worker(annotations: &str, container: &str) -> InjectOutput {
    inject_index(build_job("j", annotations, "", container), 1)
}

/// Returns the app container's variable `name`, and asserts that it is defined at most once.
fn get_variable(result: &InjectOutput, name: &str) -> Option<String> {
    let variables = dump_env(result.app());
    let mut values = variables
        .split(' ')
        .filter_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    let first = values.next().map(str::to_owned);
    assert_eq!(values.next(), None, "{variables}");
    first
}

#[test]
fn label_alone_gives_lightning_and_elastic_torchrun_their_variables() {
    assert_eq!(
        get_variable(&inject_worker("", ""), "PET_RDZV_ENDPOINT"),
        None
    );
    let mut without_subdomain = build_job("j", "", "", "");
    without_subdomain["spec"]["template"]["spec"]["subdomain"] = "".into();
    let result = inject_index(without_subdomain, 1);
    assert_eq!(get_variable(&result, "NODE_RANK").unwrap(), "1");
    assert_eq!(
        get_variable(&result, "PET_RDZV_ENDPOINT").unwrap(),
        format!("{}:29500", get_variable(&result, "MASTER_ADDR").unwrap())
    );
    // A pod that replaces one from before an upgrade must keep its peers' id.
    assert_eq!(get_variable(&result, "PET_RDZV_ID"), None);
    assert_eq!(result.log, "");

    let flags = "command: [torchrun], args: ['--nnodes=1:2', --rdzv-backend=c10d, t.py]";
    let variables =
        "env: [{name: PET_NNODES, value: '1:2'}, {name: PET_RDZV_BACKEND, value: c10d}]";
    for container in [flags, variables] {
        let conf = get_variable(&inject_worker("", container), "PET_RDZV_CONF").unwrap();
        assert!(conf.contains("last_call_timeout"), "{container}: {conf}");
    }
}

#[test]
fn containers_own_variables_are_never_replaced() {
    let emptied = inject_worker("", "env: [{name: PET_RDZV_ENDPOINT, value: ''}]");
    assert_eq!(get_variable(&emptied, "PET_RDZV_ENDPOINT").unwrap(), "");

    let from_secret = "command: [torchrun, --rdzv-backend=c10d, t.py], env: [{name: PET_MASTER_PORT, valueFrom: {secretKeyRef: {name: s, key: k}}}]";
    let variables = dump_env(inject_worker("", from_secret).app());
    let (defined, used) = (
        "PET_MASTER_PORT=<from>",
        format!("PET_RDZV_ENDPOINT={MASTER}:$(PET_MASTER_PORT)"),
    );
    assert!(
        variables.find(defined).unwrap() < variables.find(&used).unwrap(),
        "{variables}"
    );
}

#[test]
fn endpoint_from_env_from_is_not_shadowed() {
    let job = build_job("j", "", "", "envFrom: [{configMapRef: {name: c}}]");
    let map =
        parse_yaml("{kind: ConfigMap, metadata: {name: c}, data: {PET_RDZV_ENDPOINT: 'store:1'}}");
    let pod = run_inject_with(&[], "", &[job, map]);
    assert_eq!(get_variable(&pod, "PET_RDZV_ENDPOINT"), None);
}

#[test]
fn standalone_torchrun_runs_as_it_would_without_us_and_gets_a_warning() {
    let pod = inject_worker("", "command: [torchrun, --standalone, t.py]")
        .assert_log_contains("may train alone");
    assert!(!dump_env(pod.app()).contains("PET_"), "{pod:?}");
}

#[test]
fn accelerate_gets_its_flags_wherever_the_command_is_split() {
    let framework = "wait-for-master.io/framework: accelerate";
    let gpu = "resources: {limits: {nvidia.com/gpu: 8}}";
    let expected = format!(
        "accelerate launch --machine_rank=1 --main_process_ip={MASTER} --main_process_port=29500 --deepspeed_multinode_launcher=standard t.py"
    );
    for command in [
        "command: [accelerate, launch, t.py]",
        "command: [accelerate, launch], args: [t.py]",
        "command: [accelerate], args: [launch, t.py]",
        "args: [accelerate, launch, t.py]",
    ] {
        let pod = inject_worker(framework, &format!("{command}, {gpu}"));
        let argv = ["command", "args"]
            .map(|field| pod.app()[field].as_array().cloned().unwrap_or_default());
        let argv: Vec<String> = serde_json::from_value(argv.concat().into()).unwrap();
        assert_eq!(argv.join(" "), expected);
        assert_eq!(pod.app()["command"].is_null(), command.starts_with("args"));
        assert_eq!(get_variable(&pod, "ACCELERATE_USE_CPU"), None);
        assert!(pod.waiter_args().contains("--framework=accelerate"));
    }
    inject_worker("", "command: [accelerate, launch, t.py]")
        .assert_log_contains("set the framework accelerate");
}

#[test]
fn each_host_network_job_gets_a_port_that_its_master_declares() {
    let get_ports = |name| {
        [0, 1].map(|index| {
            let pod = inject_index(build_job(name, "", HOST_NETWORK, ""), index);
            (
                get_variable(&pod, "MASTER_PORT").unwrap(),
                pod.app()["ports"][0]["hostPort"].to_string(),
            )
        })
    };
    let [(port, host_port), (workers_port, workers_host_port)] = get_ports("j");
    assert!((20_000..29_000).contains(&port.parse::<u16>().unwrap()));
    assert_eq!(
        [&host_port, &workers_port, &workers_host_port],
        [&port, &port, "null"]
    );
    assert_ne!(get_ports("k")[0].0, port);
    assert!(inject_index(build_job("j", "", "", ""), 0).app()["ports"].is_null());
}

#[test]
fn explicit_port_is_kept_and_declared_once() {
    for (annotations, container, port) in [
        ("wait-for-master.io/port: '29500'", "", 29500),
        ("", "env: [{name: MASTER_PORT, value: '7000'}]", 7000),
        ("", "command: [torchrun, --master_port=7000, t.py]", 7000),
        ("", "ports: [{containerPort: 29500}]", 29500),
    ] {
        let master = inject_index(build_job("j", annotations, HOST_NETWORK, container), 0);
        assert_eq!(
            get_variable(&master, "MASTER_PORT").unwrap(),
            port.to_string()
        );
        let ports = master.app()["ports"].as_array().unwrap();
        assert!(
            ports.len() == 1 && ports[0]["containerPort"] == port,
            "{ports:?}"
        );
    }
}

#[test]
fn torchrun_with_its_own_endpoint_and_no_size_gets_a_warning() {
    let endpoint = "env: [{name: PET_RDZV_ENDPOINT, value: 'j-0.s:29400'}]";
    let inject_with_flags = |flags| {
        inject_worker(
            "",
            &format!("command: [torchrun, {flags} t.py], {endpoint}"),
        )
    };
    inject_with_flags("").assert_log_contains("give it --nnodes");
    assert_eq!(inject_with_flags("--nnodes=2,").log, "");
}

#[test]
fn container_with_the_launcher_is_the_trainer_wherever_it_is_listed() {
    let command = "command: [torchrun, --standalone, --master-port=7000, t.py]";
    let mut job = build_job("j", "", HOST_NETWORK, command);
    let containers = job["spec"]["template"]["spec"]["containers"].as_array_mut();
    let logger = json!({"name": "logs", "image": "logger"});
    containers.unwrap().insert(0, logger);
    let pod = inject_index(job, 1).assert_log_contains("may train alone");
    assert_eq!(pod.waiter()["image"], "t");
    assert_eq!(get_variable(&pod, "MASTER_PORT").unwrap(), "7000");
}

#[test]
fn probe_uses_the_port_in_the_launchers_flags() {
    let command = "command: [torchrun, --master-port=7000, t.py]";
    let pod = inject_worker("wait-for-master.io/probe: 'true'", command);
    assert!(
        pod.waiter_args().contains(&format!("{MASTER}:7000")),
        "{pod:?}"
    );
}

#[test]
fn preview_has_the_labels_by_which_a_service_selects_a_jobs_first_pod() {
    let objects = [
        build_job("j", "", "", "env: [{name: MASTER_ADDR, value: boss}]"),
        parse_yaml(
            "{kind: Service, metadata: {name: boss}, \
             spec: {selector: {job-name: j, batch.kubernetes.io/job-completion-index: '0'}}}",
        ),
    ];
    for (index, role) in [("--index 0", "master"), ("--index 1", "worker")] {
        let arguments = run_inject_with(&[], index, &objects).waiter_args();
        assert!(arguments.contains(&format!("--role={role}")), "{arguments}");
    }
}

#[test]
fn cluster_name_with_dns_policy_default_gets_a_warning() {
    let inject_with_node_dns =
        |annotations| inject_index(build_job("j", annotations, "dnsPolicy: Default", ""), 1);
    inject_with_node_dns("wait-for-master.io/master: head.ns.svc")
        .assert_log_contains("dnsPolicy Default");
    assert_eq!(inject_with_node_dns("").log, "");
    let outside = inject_with_node_dns("wait-for-master.io/master: head.lab.example");
    assert!(!outside.log.contains("dnsPolicy"), "{outside:?}");
}
