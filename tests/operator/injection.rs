//! The containers, volumes and variables that injection adds to a pod, and the fields that it must
//! not change.

use serde_json::json;

use crate::harness::{
    INDEXED, build_pod, build_worker, build_workload, dump_env, parse_yaml, run_inject,
    run_inject_with,
};

const LABELLED: &str = "metadata: {labels: {wait-for-master.io/inject: 'true'}}";

#[test]
fn unknown_fields_are_kept() {
    let result = run_inject(&[build_worker(
        "{future: 1, metadata: {future: 2}, spec: {future: [3], initContainers: [{name: i, future: 4}]},
          container: {future: 5, env: [{name: RANK, valueFrom: {futureRef: {a: 6}}}]}}",
    )]);
    let kept = [
        "/future",
        "/metadata/future",
        "/spec/future/0",
        "/spec/initContainers/0/future",
        "/spec/containers/0/future",
    ];
    assert_eq!(
        kept.map(|pointer| result.pod.pointer(pointer).unwrap().as_u64().unwrap()),
        [1, 2, 3, 4, 5]
    );
    assert_eq!(
        result.waiter()["env"][0]["valueFrom"],
        json!({"futureRef": {"a": 6}})
    );
}

#[test]
fn injection_is_idempotent() {
    let once = run_inject(&[build_worker("{}")]).pod;
    assert_eq!(run_inject(std::slice::from_ref(&once)).pod, once);
}

#[test]
fn pod_with_a_false_or_missing_label_is_not_injected() {
    let mut opted_out =
        build_worker("{metadata: {annotations: {wait-for-master.io/timeout: junk}}}");
    opted_out["metadata"]["labels"]["wait-for-master.io/inject"] = "false".into();
    assert_eq!(run_inject(std::slice::from_ref(&opted_out)).pod, opted_out);
    run_inject(&[build_pod(
        "{container: {env: [{name: MASTER_ADDR, value: m}]}}",
    )])
    .assert_skipped("add the label");
}

#[test]
fn variables_are_prepended_and_replace_none() {
    let job = build_workload(
        "Job",
        INDEXED,
        "{spec: {subdomain: s}, container: {env: [{name: OWN, value: $(RANK)}, {name: MASTER_PORT, value: '7'}]}}",
    );
    let master = "w-0.s.ns.svc.k.test";
    assert_eq!(
        dump_env(run_inject(std::slice::from_ref(&job)).app()),
        format!(
            "MASTER_ADDR={master} RANK=1 WORLD_SIZE=4 PET_MASTER_ADDR={master} PET_MASTER_PORT=7 PET_NODE_RANK=1 PET_NNODES=4 NODE_RANK=1 NNODES=4 OWN=$(RANK) MASTER_PORT=7"
        )
    );
    let jax =
        dump_env(run_inject_with(&[("framework", "jax")], "", std::slice::from_ref(&job)).app());
    assert!(
        jax.contains(&format!(
            "JAX_COORDINATOR_ADDRESS={master}:7 JAX_PROCESS_ID=1 JAX_NUM_PROCESSES=4"
        )),
        "{jax}"
    );
    assert_eq!(
        dump_env(run_inject_with(&[("framework", "none")], "", &[job]).app()),
        "OWN=$(RANK) MASTER_PORT=7"
    );
}

#[test]
fn elastic_indexed_job_gets_no_rank_or_size() {
    let result = run_inject(&[build_workload(
        "Job",
        INDEXED,
        "{container: {env: [{name: PET_RDZV_ENDPOINT, value: 'w-0.s:1'}]}}",
    )]);
    let all = format!(
        "{} {} {}",
        dump_env(result.app()),
        dump_env(result.waiter()),
        result.waiter_args()
    );
    assert!(
        ["RANK", "SIZE", "NNODES", "--rank", "--world-size"]
            .iter()
            .all(|name| !all.contains(name)),
        "{all}"
    );
}

#[test]
fn every_app_container_but_a_mesh_proxy_gets_the_file_read_only() {
    let result = run_inject(&[build_worker(
        "{spec: {containers: [{name: istio-proxy, image: p}, {name: a, image: a}, {name: b, image: b}]}}",
    )]);
    let mount =
        json!([{"name": "wait-for-master", "mountPath": "/run/rendezvous", "readOnly": true}]);
    assert_eq!(
        [0, 1, 2].map(|index| result.pod["spec"]["containers"][index]["volumeMounts"] == mount),
        [false, true, true]
    );
    assert_eq!(result.waiter()["image"], "a");
}

#[test]
fn prepull_uses_the_app_containers_image_and_user() {
    let result = run_inject(&[build_worker(
        "{container: {imagePullPolicy: Always, securityContext: {runAsUser: 7, runAsGroup: 8, privileged: true}}}",
    )]);
    let (waiter, context) = (result.waiter(), &result.waiter()["securityContext"]);
    assert_eq!(
        (&waiter["image"], &waiter["imagePullPolicy"]),
        (&json!("trainer:1"), &json!("Always"))
    );
    assert_eq!(
        json!([
            context["runAsUser"],
            context["runAsGroup"],
            context["privileged"],
            context["runAsNonRoot"]
        ]),
        json!([7, 8, null, null])
    );
    assert_eq!(dump_env(waiter), "NVIDIA_VISIBLE_DEVICES=void");
    assert!(result.pod["spec"]["initContainers"][0]["securityContext"]["runAsUser"].is_null());
}

#[test]
fn waiter_runs_before_a_mesh_init_container_and_after_a_native_sidecar() {
    let get_init_order = |init_containers: &str| {
        run_inject_with(
            &[("prepull", "false")],
            "",
            &[build_worker(&format!(
                "{{spec: {{initContainers: [{init_containers}]}}}}"
            ))],
        )
        .init_names()
    };
    assert_eq!(
        get_init_order("{name: a}, {name: istio-init}"),
        "a wait-for-master istio-init"
    );
    assert_eq!(
        get_init_order("{name: linkerd-init}, {name: a}"),
        "wait-for-master linkerd-init a"
    );
    assert_eq!(
        get_init_order("{name: istio-init}, {name: istio-proxy, restartPolicy: Always}"),
        "istio-init istio-proxy wait-for-master"
    );
    assert_eq!(
        get_init_order("{name: init-pytorch, command: [sh, -c, until nslookup m]}, {name: a}"),
        "a wait-for-master"
    );
    assert_eq!(
        get_init_order("{name: init-pytorch, command: [fetch-data]}"),
        "init-pytorch wait-for-master"
    );
}

#[test]
fn qos_class_is_unchanged() {
    let (equal, unequal) = (
        "{limits: {cpu: '1', memory: 1Gi}}",
        "{requests: {cpu: 50m}, limits: {cpu: 100m}}",
    );
    let get_waiter_resources = |config: &str, changes: &str| {
        run_inject_with(&[("resources", config)], "", &[build_worker(changes)]).waiter()["resources"].clone()
    };
    let default =
        parse_yaml("{requests: {cpu: 100m, memory: 32Mi}, limits: {cpu: 100m, memory: 32Mi}}");
    assert!(
        get_waiter_resources(
            unequal,
            "{container: {resources: {limits: {nvidia.com/gpu: 1}}}}"
        )
        .is_null()
    );
    assert!(get_waiter_resources("", &format!("{{spec: {{resources: {equal}}}}}")).is_null());
    assert_eq!(
        get_waiter_resources(
            "",
            "{container: {resources: {requests: {cpu: '1', memory: 1Gi}}}}"
        ),
        default
    );
    assert_eq!(
        get_waiter_resources(unequal, &format!("{{container: {{resources: {unequal}}}}}")),
        parse_yaml(unequal)
    );
    assert_eq!(
        get_waiter_resources(unequal, &format!("{{container: {{resources: {equal}}}}}")),
        parse_yaml("{requests: {cpu: 100m, memory: 1Gi}, limits: {cpu: 100m, memory: 1Gi}}")
    );
    let kubeflow = format!(
        "{{container: {{resources: {equal}}}, spec: {{initContainers: [{{name: init-pytorch, args: [nslookup], resources: {unequal}}}]}}}}"
    );
    assert_eq!(get_waiter_resources("", &kubeflow), parse_yaml(unequal));
}

#[test]
fn name_mount_or_os_conflict_skips_the_pod_with_a_warning() {
    run_inject(&[build_worker(
        "{spec: {initContainers: [{name: wait-for-master}]}}",
    )])
    .assert_skipped("already has a container named wait-for-master");
    run_inject(&[build_worker("{container: {name: wait-for-master-install}}")])
        .assert_skipped("named wait-for-master-install");
    run_inject(&[build_worker(
        "{container: {volumeMounts: [{name: v, mountPath: /run/rendezvous/}]}}",
    )])
    .assert_skipped("already mounts");
    run_inject(&[build_worker("{spec: {os: {name: windows}}}")]).assert_skipped("only on Linux");
    run_inject(&[build_worker(
        "{spec: {nodeSelector: {kubernetes.io/os: windows}}}",
    )])
    .assert_skipped("only on Linux");
}

#[test]
fn pod_without_a_master_is_admitted_with_a_hint() {
    run_inject(&[build_pod(&format!("{{{LABELLED}}}"))])
        .assert_skipped("names no master; set the annotation wait-for-master.io/master");
    let mut unindexed = build_pod(&format!("{{{LABELLED}}}"));
    unindexed["metadata"]["ownerReferences"] = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "u", "controller": true}]);
    run_inject(&[unindexed]).assert_skipped("completionMode: Indexed");
    let with_env_from = build_pod(&format!(
        "{{{LABELLED}, container: {{envFrom: [{{configMapRef: {{name: c}}}}]}}}}"
    ));
    run_inject(&[with_env_from]).assert_skipped(
        "envFrom holds can't be seen at admission; set the annotation wait-for-master.io/master",
    );
    run_inject(&[build_pod(&format!(
        "{{{LABELLED}, container: {{env: [{{name: MASTER_ADDR, value: a b}}]}}}}"
    ))])
    .assert_skipped("variable MASTER_ADDR");
}

#[test]
fn host_network_without_cluster_dns_gets_a_warning() {
    run_inject(&[build_worker(
        "{spec: {hostNetwork: true, dnsPolicy: ClusterFirst}}",
    )])
    .assert_log_contains("ClusterFirstWithHostNet")
    .waiter();
    assert_eq!(
        run_inject(&[build_worker(
            "{spec: {hostNetwork: true, dnsPolicy: ClusterFirstWithHostNet}}"
        )])
        .log,
        ""
    );
}

#[test]
fn malformed_annotation_is_denied_with_its_name() {
    for (setting, value, cause) in [
        ("master", "a; reboot", "can't hold ';'"),
        ("master", "m:1", "the port is a setting of its own"),
        ("master", "$(X)", "not expanded"),
        ("port", "70000", "1 to 65535"),
        ("timeout", "3 parsecs", "such as 90s"),
        ("prepull", "perhaps", "true or false"),
        ("framework", "keras", "pytorch, accelerate, jax, none"),
        ("timout", "1s", "did you mean timeout?"),
        ("inject", "true", "must be a label"),
    ] {
        let pod = build_worker(&format!(
            "{{metadata: {{annotations: {{wait-for-master.io/{setting}: '{value}'}}}}}}"
        ));
        run_inject(&[pod])
            .assert_log_contains(&format!(
                "annotation wait-for-master.io/{setting} {value:?}"
            ))
            .assert_rejected(cause);
    }
}

#[test]
fn ipv6_and_absolute_masters_reach_the_waiter_as_written() {
    for (master, target) in [("fd00::1", "[fd00::1]:7 "), ("m.test.", "m.test.:7 ")] {
        let pod = build_worker(&format!(
            "{{metadata: {{annotations: {{wait-for-master.io/master: '{master}', wait-for-master.io/port: '7'}}}}}}"
        ));
        assert!(run_inject(&[pod]).waiter_args().starts_with(target));
    }
}

#[test]
fn file_without_a_pod_is_an_error() {
    run_inject(&[parse_yaml("{kind: Service, metadata: {name: s}}")])
        .assert_rejected("holds no Pod");
    run_inject(&[json!([1])]).assert_rejected("expected Kubernetes objects");
    run_inject(&[build_pod("{spec: {containers: 3}}")]).assert_rejected("Pod p: invalid type");
}

#[test]
fn trailing_dot_of_the_master_is_kept_in_injected_variables() {
    let pod = build_pod(
        "{metadata: {labels: {wait-for-master.io/inject: 'true'}, annotations: {wait-for-master.io/master: m.test., wait-for-master.io/framework: pytorch}}}",
    );
    let variables = dump_env(run_inject(&[pod]).app());
    assert!(variables.starts_with("MASTER_ADDR=m.test. "), "{variables}");
}

#[test]
fn password_in_the_masters_address_is_redacted() {
    for changes in [
        "{metadata: {annotations: {wait-for-master.io/master: 'postgres://user:secret@db/x'}}}",
        "{spec: {containers: [{name: app, image: i, env: [{name: MASTER_ADDR, value: 'postgres://user:secret@db/x'}]}]}}",
    ] {
        let mut pod = build_pod(changes);
        pod["metadata"]["labels"]["wait-for-master.io/inject"] = "true".into();
        run_inject(&[pod]).assert_log_contains("\"postgres://***@db/x\"");
    }
}
