//! A pod that can be admitted, scheduled, started, drained or restored without injection must be so
//! with it.

use serde_json::{Value, json};

use crate::harness::{
    INDEXED, build_pod, build_rendezvous, build_worker, build_workload, dump_env, format_env,
    parse_yaml, run_inject, run_inject_with, run_waiter,
};

fn build_limit_range(item: &str) -> Value {
    parse_yaml(&format!(
        "{{kind: LimitRange, metadata: {{name: l}}, spec: {{limits: [{item}]}}}}"
    ))
}

fn build_worker_with_resources(resources: &str) -> Value {
    build_worker(&format!("{{container: {{resources: {resources}}}}}"))
}

#[test]
fn injected_containers_request_no_more_than_the_trainer() {
    for (trainer, expected) in [
        (
            "{requests: {cpu: 10m}}",
            "{requests: {cpu: 10m, memory: '0'}, limits: {cpu: 100m, memory: 32Mi}}",
        ),
        (
            "{limits: {cpu: 50m, memory: 20Mi}}",
            "{requests: {cpu: 50m, memory: 20Mi}, limits: {cpu: 50m, memory: 20Mi}}",
        ),
    ] {
        assert_eq!(
            run_inject(&[build_worker_with_resources(trainer)]).waiter()["resources"],
            parse_yaml(expected)
        );
    }
}

#[test]
fn injected_containers_satisfy_the_limit_ranges() {
    let trainer = "{requests: {cpu: '2', memory: 1Gi, a.io/gpu: '8'}, limits: {cpu: '2', memory: 2Gi, a.io/gpu: '8'}}";
    for (bound, name, request, limit) in [
        ("min: {memory: 90Mi}", "memory", "90Mi", "90Mi"),
        ("min: {cpu: 50m}, max: {cpu: '4'}", "cpu", "100m", "100m"),
        ("default: {a.io/gpu: '1'}", "a.io/gpu", "0", "0"),
    ] {
        let range = build_limit_range(&format!("{{type: Container, {bound}}}"));
        let result = run_inject(&[build_worker_with_resources(trainer), range]);
        for container in result.pod["spec"]["initContainers"].as_array().unwrap() {
            let resources = &container["resources"];
            assert_eq!(
                [&resources["requests"][name], &resources["limits"][name]],
                [request, limit],
                "{bound}"
            );
        }
    }
}

#[test]
fn sidecar_that_would_not_fit_becomes_an_init_container() {
    let inject_sidecar = |range: &str| {
        let objects = [
            build_worker_with_resources("{limits: {cpu: '1', memory: 1Gi}}"),
            build_limit_range(range),
        ];
        run_inject_with(&[("sidecar", "true")], "", &objects)
    };
    assert_eq!(
        inject_sidecar("{type: Pod, max: {cpu: '2'}}").waiter()["restartPolicy"],
        "Always"
    );
    let over_limit = inject_sidecar("{type: Pod, max: {cpu: '1'}}")
        .assert_log_contains("the cpu that a LimitRange allows");
    assert!(
        over_limit.waiter()["restartPolicy"].is_null()
            && !over_limit.waiter_args().contains("--watch")
    );
}

#[test]
fn resource_amounts_are_added_and_compared_exactly() {
    for (max, is_sidecar) in [("300m", true), ("0.3", true), ("299m", false)] {
        let objects = [
            build_worker_with_resources("{limits: {cpu: 200m, memory: 1Gi}}"),
            build_limit_range(&format!("{{type: Pod, max: {{cpu: '{max}'}}}}")),
        ];
        let result = run_inject_with(&[("sidecar", "true")], "", &objects);
        assert_eq!(
            result.waiter()["restartPolicy"] == "Always",
            is_sidecar,
            "{max}"
        );
    }

    // Equal amounts make the pod Guaranteed, so the waiter gets the trainer's memory.
    let amounts = "{requests: {cpu: 700m, memory: 1536Mi}, limits: {cpu: '0.7', memory: 1.5Gi}}";
    let result = run_inject(&[build_worker_with_resources(amounts)]);
    assert_eq!(result.waiter()["resources"]["limits"]["memory"], "1.5Gi");

    // 2.1 / 0.7 is exactly the maximum ratio.
    let configured = "{requests: {cpu: 700m}, limits: {cpu: '2.1'}}";
    let objects = [
        build_worker_with_resources("{requests: {cpu: '3'}, limits: {cpu: '4'}}"),
        build_limit_range("{type: Container, maxLimitRequestRatio: {cpu: '3'}}"),
    ];
    let result = run_inject_with(&[("resources", configured)], "", &objects);
    assert_eq!(result.waiter()["resources"], parse_yaml(configured));

    let configured = "{requests: {cpu: 700m}, limits: {cpu: 0.7}}";
    let result = run_inject_with(&[("resources", configured)], "", &[build_worker("{}")]);
    assert_eq!(result.exit_code, Some(0), "{result:?}");
}

#[test]
fn volume_is_in_memory_and_not_backed_up() {
    let excludes = "backup.velero.io/backup-volumes-excludes";
    let result = run_inject(&[build_worker(&format!(
        "{{metadata: {{annotations: {{{excludes}: cache}}}}}}"
    ))]);
    assert_eq!(
        result.pod["spec"]["volumes"][0]["emptyDir"],
        parse_yaml("{medium: Memory, sizeLimit: 32Mi}")
    );
    assert_eq!(
        result.pod["metadata"]["annotations"][excludes],
        "cache,wait-for-master"
    );
}

#[test]
fn env_file_is_not_mounted_inside_a_read_only_or_host_volume() {
    for (volume, mount, has_env_mount) in [
        ("emptyDir: {}", "mountPath: /run", true),
        ("emptyDir: {}", "mountPath: /run, readOnly: true", false),
        ("configMap: {name: c}", "mountPath: /var/run/", false),
        ("hostPath: {path: /run}", "mountPath: /run", false),
        ("hostPath: {path: /run}", "mountPath: /run/udev", true),
    ] {
        let result = run_inject(&[build_worker(&format!(
            "{{spec: {{volumes: [{{name: v, {volume}}}]}}, container: {{volumeMounts: [{{name: v, {mount}}}]}}}}"
        ))]);
        result.waiter();
        assert_eq!(
            result.app()["volumeMounts"][1].is_object(),
            has_env_mount,
            "{volume} {mount}"
        );
        assert_eq!(result.log.contains("gets no env file"), !has_env_mount);
    }
}

#[test]
fn pod_with_a_volume_of_our_name_is_injected_once() {
    let changes = "{spec: {volumes: [{name: wait-for-master, emptyDir: {}}]}}";
    let once = run_inject(&[build_worker(changes)]);
    assert_eq!(
        once.waiter()["volumeMounts"][0]["name"],
        "wait-for-master-files"
    );
    assert_eq!(run_inject(std::slice::from_ref(&once.pod)).pod, once.pod);
}

#[test]
fn pod_of_a_rendezvous_job_gets_its_rank_even_with_no_waiter() {
    let result = run_inject(&[build_worker(
        "{metadata: {annotations: {internal.wait-for-master.io/first-rank: '2', internal.wait-for-master.io/world-size: '4',
           batch.kubernetes.io/job-completion-index: '1', wait-for-master.io/framework: pytorch}}, container: {name: wait-for-master}}",
    )]);
    assert!(
        dump_env(result.app()).contains("RANK=3 WORLD_SIZE=4"),
        "{result:?}"
    );
    assert_eq!(result.record()["skipped"], true);
    result.assert_skipped("already has a container");
}

#[test]
fn unparsable_number_is_unknown_and_unchanged() {
    let name = "{name: RANK, valueFrom: {fieldRef: {fieldPath: metadata.name}}}".to_owned();
    for env_yaml in [
        name,
        format_env("RANK=-1"),
        format_env("WORLD_SIZE=all MASTER_PORT=any"),
    ] {
        let before = build_worker(&format!("{{container: {{env: [{env_yaml}]}}}}"));
        let result = run_inject(std::slice::from_ref(&before));
        assert_eq!(run_waiter(&result, &[]), "m -/-");
        assert_eq!(result.app()["env"], before["spec"]["containers"][0]["env"]);
    }
}

#[test]
fn env_from_variable_is_shadowed_only_with_an_explicit_framework_and_a_warning() {
    let build_job = |source: &str| {
        build_workload(
            "Job",
            INDEXED,
            &format!("{{container: {{envFrom: [{source}]}}}}"),
        )
    };
    let build_config_map = |key: &str| {
        parse_yaml(&format!(
            "{{kind: ConfigMap, metadata: {{name: c}}, data: {{{key}: '1'}}}}"
        ))
    };
    let remedy = "our MASTER_PORT hides the one that envFrom takes from the ConfigMap c; set the annotation wait-for-master.io/port";
    for (source, key) in [
        ("{configMapRef: {name: c}}", "MASTER_PORT"),
        ("{prefix: MASTER_, configMapRef: {name: c}}", "PORT"),
    ] {
        let mut objects = [build_job(source), build_config_map(key)];
        let variables = dump_env(run_inject(&objects).app());
        assert!(
            !variables.contains(" MASTER_PORT=") && variables.contains(" RANK="),
            "{variables}"
        );
        objects[0]["spec"]["template"]["metadata"]["annotations"]["wait-for-master.io/framework"] =
            "pytorch".into();
        run_inject(&objects).assert_log_contains(remedy);
    }
    assert_eq!(
        run_inject(&[
            build_job("{configMapRef: {name: c}}"),
            build_config_map("PORT")
        ])
        .log,
        ""
    );
}

#[test]
fn waiter_bypasses_every_mesh_in_either_webhook_order() {
    let build_mesh_container = |name: &str| json!({"name": name, "image": "proxy"});
    let native = json!({"name": "istio-proxy", "restartPolicy": "Always"});
    // The containers that the mesh adds as the first init container, the last init container, and a
    // regular container.
    for (first, last, app_sidecar, order, user) in [
        (
            Some(build_mesh_container("kuma-init")),
            None,
            Some(build_mesh_container("kuma-sidecar")),
            "wait-for-master kuma-init",
            None,
        ),
        (
            Some(build_mesh_container("consul-connect-inject-init")),
            None,
            None,
            "wait-for-master consul-connect-inject-init",
            None,
        ),
        (
            None,
            Some(native),
            None,
            "istio-proxy wait-for-master",
            None,
        ),
        (
            Some(build_mesh_container("istio-validation")),
            None,
            Some(build_mesh_container("istio-proxy")),
            "istio-validation wait-for-master",
            Some(1337),
        ),
    ] {
        let apply_mesh_webhook = |mut pod: Value| {
            let existing = pod["spec"]["initContainers"]
                .as_array()
                .cloned()
                .unwrap_or_default();
            pod["spec"]["initContainers"] = first
                .iter()
                .chain(&existing)
                .chain(&last)
                .cloned()
                .collect();
            pod["spec"]["containers"]
                .as_array_mut()
                .unwrap()
                .extend(app_sidecar.clone());
            pod
        };
        let apply_our_webhook = |pod: Value| run_inject_with(&[("prepull", "false")], "", &[pod]);
        for result in [
            apply_our_webhook(apply_mesh_webhook(build_worker("{}"))),
            apply_our_webhook(apply_mesh_webhook(
                apply_our_webhook(build_worker("{}")).pod,
            )),
        ] {
            assert_eq!(result.init_names(), order);
            assert_eq!(
                result.waiter()["securityContext"]["runAsUser"].as_i64(),
                user,
                "{order}"
            );
        }
    }
}

#[test]
fn copy_in_another_namespace_never_has_the_originals_address() {
    let mut copy = run_inject(&[build_workload("Job", INDEXED, "{spec: {subdomain: s}}")]).pod;
    copy["metadata"]["namespace"] = "restored".into();
    let result =
        run_inject(&[copy]).assert_log_contains("its master is now w-0.s.restored.svc.k.test");
    assert!(!result.pod.to_string().contains(".ns.svc"), "{result:?}");
    assert_eq!(
        run_waiter(&result, &[]),
        "w-0.s.restored.svc.k.test:29500 1/4"
    );

    let mut shared = run_inject(&[build_worker(
        "{metadata: {annotations: {wait-for-master.io/master: store.shared.svc}}}",
    )])
    .pod;
    shared["metadata"]["namespace"] = "restored".into();
    assert_eq!(run_inject(std::slice::from_ref(&shared)).pod, shared);
}

#[test]
fn copy_in_another_namespace_rewrites_only_complete_master_addresses() {
    let rewritten = [
        "master.ns",
        "--store=tcp://master.ns:29500/a",
        "a,master.ns.svc,master.ns.svc.k.test.",
        "ping ${MASTER:-master.ns}",
    ];
    let unchanged = [
        "--tracking=https://mlflow-master.ns.example.com",
        "pg-master.ns-data.svc",
        "pg-master.ns.svc",
        "master.ns.example.com",
        "www.master.ns",
        "/data/master.ns",
        "$(PREFIX)master.ns",
    ];
    let mut original =
        build_worker("{metadata: {annotations: {wait-for-master.io/master: master.ns}}}");
    original["spec"]["containers"][0]["args"] = json!([&rewritten[..], &unchanged].concat());
    let mut copy = run_inject(&[original]).pod;
    copy["metadata"]["namespace"] = "away".into();
    let result = run_inject(&[copy]).assert_log_contains("its master is now master.away");
    let rewritten = rewritten.map(|text| text.replace(".ns", ".away"));
    assert_eq!(
        result.app()["args"],
        json!([&rewritten[..], &unchanged.map(String::from)].concat())
    );
    assert!(result.waiter_args().starts_with("master.away "));
}

#[test]
fn our_subdomain_does_not_change_the_host_name() {
    for (subdomain, is_fqdn) in [("", false), ("own", true)] {
        let template = format!("{{spec: {{setHostnameAsFQDN: true, subdomain: '{subdomain}'}}}}");
        let result = run_inject(&[build_workload("Job", INDEXED, &template)]);
        assert_eq!(result.pod["spec"]["setHostnameAsFQDN"], is_fqdn);
    }
}

#[test]
fn rendezvous_job_pod_keeps_its_fqdn_hostname_only_if_that_fits() {
    for (length, is_fqdn) in [(48, true), (49, false)] {
        let mut pod = build_worker("{spec: {subdomain: j, setHostnameAsFQDN: true}}");
        pod["spec"]["hostname"] = "h".repeat(length).into();
        pod["metadata"]["annotations"]["internal.wait-for-master.io/first-rank"] = "0".into();
        assert_eq!(run_inject(&[pod]).pod["spec"]["setHostnameAsFQDN"], is_fqdn);
    }
}

#[test]
fn guaranteed_pods_init_containers_have_the_trainers_memory() {
    let pod = [build_worker_with_resources(
        "{limits: {cpu: '8', memory: 900Gi}}",
    )];
    for (config, memory) in [
        (("sidecar", "false"), "900Gi"),
        (("sidecar", "true"), "32Mi"),
        (("resources", "{limits: {memory: 64Mi}}"), "64Mi"),
    ] {
        let result = run_inject_with(&[config], "", &pod);
        for container in result.pod["spec"]["initContainers"].as_array().unwrap() {
            assert_eq!(container["resources"]["requests"]["memory"], memory);
        }
    }
}

#[test]
fn pod_with_a_low_memory_limit_gets_no_installer() {
    let get_init_names = |limit: &str| {
        run_inject(&[build_worker_with_resources(&format!(
            "{{limits: {{memory: {limit}}}}}"
        ))])
        .init_names()
    };
    assert_eq!(get_init_names("8Mi"), "wait-for-master");
    assert_eq!(
        get_init_names("32Mi"),
        "wait-for-master-install wait-for-master"
    );
}

#[test]
fn subset_that_would_make_a_pod_invalid_is_rejected() {
    for (subset, cause) in [
        ("nodeSelector: {'a b': c}", "the nodeSelector of s"),
        ("nodeSelector: {a: 'not/valid'}", "the nodeSelector of s"),
        (
            "tolerations: [{operator: Exists, value: v, key: k}]",
            "takes no value",
        ),
        (
            "tolerations: [{key: k, effect: Never}]",
            "the tolerations of s",
        ),
        (
            "tolerations: [{key: k, tolerationSeconds: 1}]",
            "needs the effect NoExecute",
        ),
    ] {
        let rendezvous = build_rendezvous(&format!(
            "targetFilter: {{selector: {{}}}}, subsets: [{{name: s, {subset}}}]"
        ));
        run_inject(&[build_pod("{}"), rendezvous]).assert_rejected(cause);
    }
}

#[test]
fn worker_with_an_init_container_after_the_waiter_does_not_wait_for_the_masters_trainer() {
    for (init, expected) in [
        ("{name: linkerd-init}", true),
        ("{name: linkerd-init}, {name: download}", false),
    ] {
        let result = run_inject(&[build_worker(&format!(
            "{{spec: {{initContainers: [{init}]}}}}"
        ))]);
        assert_eq!(result.record()["awaitsStart"] == true, expected);
    }
}

#[test]
fn hostname_override_is_the_pods_hostname_but_not_its_dns_name() {
    let master = run_inject(&[build_worker("{spec: {hostnameOverride: m}}")]);
    assert_eq!(master.record()["isMaster"], true);

    // c10d advertises the kernel's hostname, which no other pod can resolve.
    let get_variables = |hostname_override: &str| {
        let template = format!(
            "{{spec: {{hostnameOverride: '{hostname_override}'}},
              container: {{command: [torchrun, --rdzv-backend=c10d, train.py]}}}}"
        );
        dump_env(run_inject(&[build_workload("Job", INDEXED, &template)]).app())
    };
    assert!(!get_variables("").contains("PET_LOCAL_ADDR="));
    assert!(get_variables("trainer").contains("PET_LOCAL_ADDR=w-1."));
}

#[test]
fn init_containers_have_a_seccomp_profile_only_if_the_trainers_container_does() {
    let runtime_default = "{type: RuntimeDefault}";
    for (pod_profile, container_profile) in [
        ("null", "null"),
        (runtime_default, "null"),
        ("null", runtime_default),
        (
            runtime_default,
            "{type: Localhost, localhostProfile: trainer.json}",
        ),
    ] {
        let result = run_inject(&[build_worker(&format!(
            "{{spec: {{securityContext: {{seccompProfile: {pod_profile}}}}},
              container: {{securityContext: {{seccompProfile: {container_profile}}}}}}}"
        ))]);
        assert_eq!(
            result.init_names(),
            "wait-for-master-install wait-for-master"
        );
        for container in result.pod["spec"]["initContainers"].as_array().unwrap() {
            let profile = &container["securityContext"]["seccompProfile"];
            assert_eq!(*profile, parse_yaml(container_profile), "{result:?}");
        }
    }
}
