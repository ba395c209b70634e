//! The DNS name that a pod gets for its master: the workload's Service or the operator's, and the
//! `dnsPolicy` that resolves it.

use serde_json::{Value, json};

use crate::harness::{
    INDEXED, InjectOutput, build_workload, dump_env, parse_yaml, run_inject_with,
};

const FIRST_POD: &str = "w-0.own.ns.svc.k.test";
const PUBLISHING: &str = "clusterIP: None, publishNotReadyAddresses: true";
const READY_ONLY: &str = "clusterIP: None";

/// `service_spec` is the inside of a YAML map, or empty for no Service.
fn inject_job(template: &str, service_spec: &str, index: u32) -> InjectOutput {
    let mut job = build_workload("Job", INDEXED, template);
    job["spec"]["template"]["spec"]["subdomain"] = "own".into();
    let name = if service_spec.is_empty() {
        "unrelated"
    } else {
        "own"
    };
    let mut spec = parse_yaml(&format!("{{{service_spec}}}"));
    spec["selector"] = json!({"wait-for-master.io/inject": "true"});
    let objects = [
        job,
        json!({"kind": "Service", "metadata": {"name": name}, "spec": spec}),
    ];
    run_inject_with(&[], &format!("--index {index}"), &objects)
}

#[test]
fn derived_name_is_our_service_if_the_workloads_own_would_not_publish_it() {
    let probe = "{container: {readinessProbe: {tcpSocket: {port: 1}}}}";
    for (template, service_spec, uses_operator_service) in [
        ("{}", "", true),
        ("{}", "clusterIP: 10.96.0.9", true),
        (probe, READY_ONLY, true),
        (probe, PUBLISHING, false),
        ("{}", READY_ONLY, false),
    ] {
        for index in [0, 1] {
            let pod = inject_job(template, service_spec, index);
            let expected = if uses_operator_service {
                "wfm-"
            } else {
                FIRST_POD
            };
            assert!(
                dump_env(pod.app()).starts_with(&format!("MASTER_ADDR={expected}")),
                "{pod:?}"
            );
            assert_eq!(pod.record()["master"], FIRST_POD);
            assert_eq!(
                pod.record()["masterService"].is_string(),
                uses_operator_service
            );
            let awaits_own_name = pod.pod.to_string().contains("--await-own-name");
            assert_eq!(
                awaits_own_name,
                uses_operator_service && index == 0,
                "{pod:?}"
            );
        }
    }
}

/// A Service may appear between two pods of a job, and a pod may replace one of 0.3.0.
#[test]
fn barrier_id_and_ports_do_not_depend_on_the_service() {
    let template = "{metadata: {annotations: {wait-for-master.io/barrier: 'true'}}, spec: {hostNetwork: true}}";
    let [with_operator_service, with_user_service] = ["", PUBLISHING].map(|service_spec| {
        let arguments = inject_job(template, service_spec, 1).waiter_args();
        let (host, rest) = arguments.split_once(':').unwrap();
        (host.to_owned(), rest.to_owned())
    });
    assert_ne!(with_operator_service.0, with_user_service.0);
    assert_eq!(with_operator_service.1, with_user_service.1);
    assert!(
        with_user_service.1.contains("--job-id=")
            && with_user_service.1.contains("--barrier-port=")
    );
}

#[test]
fn copy_in_another_namespace_does_not_use_the_original_service() {
    let mut copy = inject_job("{}", "", 1).pod;
    copy["metadata"]["namespace"] = "other".into();
    let copy = run_inject_with(&[], "", &[copy]);
    let service = copy.record()["masterService"].as_str().unwrap().to_owned();
    assert!(service.ends_with(".other.svc.k.test"), "{copy:?}");
    assert!(copy.waiter_args().starts_with(&service), "{copy:?}");
    assert!(dump_env(copy.app()).starts_with(&format!("MASTER_ADDR={service} ")));
}

#[test]
fn master_awaits_its_own_name_only_if_that_is_published_before_it_is_ready() {
    let template = "{container: {env: [{name: MASTER_ADDR, value: w-0.own}]}}";
    for (service_spec, expected) in [(PUBLISHING, true), (READY_ONLY, false), ("", false)] {
        let arguments = inject_job(template, service_spec, 0).waiter_args();
        assert_eq!(
            arguments.contains("--await-own-name"),
            expected,
            "{service_spec}"
        );
    }
}

#[test]
fn dns_policy_changes_only_for_a_name_that_we_chose() {
    let cluster_first = json!("ClusterFirstWithHostNet");
    for (template, expected) in [
        ("{spec: {hostNetwork: true}}", &cluster_first),
        (
            "{spec: {hostNetwork: true, dnsPolicy: Default}}",
            &cluster_first,
        ),
        (
            "{spec: {hostNetwork: true, dnsPolicy: None}}",
            &json!("None"),
        ),
        ("{}", &Value::Null),
        (
            "{spec: {hostNetwork: true}, container: {env: [{name: MASTER_ADDR, value: head}]}}",
            &Value::Null,
        ),
    ] {
        let pod = inject_job(template, PUBLISHING, 1).pod;
        assert_eq!(&pod["spec"]["dnsPolicy"], expected, "{template}");
    }
}

#[test]
fn master_awaits_workers_only_if_an_init_container_or_hook_names_one() {
    for (script, expected) in [
        ("until nc -z w-1.own 22; do sleep 1; done", true),
        (
            "for i in 1 2 3; do ssh root@w-$i.own.ns.svc true; done",
            true,
        ),
        ("ping ${JOB}-${i}.own", true),
        ("ping w-$(expr 1).$SUBDOMAIN w-2.$SUBDOMAIN", true),
        ("cat /etc/volcano/worker.host", true),
        ("until nslookup w-0.own; do sleep 1; done", false),
        ("ping $HOSTNAME.own ${JOB}-0.own", false),
        ("download w-3.1 model.own /data/w-1 db-1.other", false),
    ] {
        let command = json!(["sh", "-c", script]);
        for template in [
            json!({"spec": {"initContainers": [{"name": "init", "image": "i", "command": command}]}}),
            json!({"container": {"lifecycle": {"postStart": {"exec": {"command": command}}}}}),
        ] {
            let record = inject_job(&template.to_string(), PUBLISHING, 0).record();
            assert_eq!(record["awaitsWorkers"] == true, expected, "{template}");
        }
    }
}

#[test]
fn trainer_container_gets_only_variables_and_the_env_file() {
    for index in [0, 1] {
        let pod = inject_job("{}", "", index);
        let fields = Vec::from_iter(pod.app().as_object().unwrap().keys());
        let added = ["lifecycle", "command", "startupProbe"];
        assert!(
            fields.iter().all(|field| !added.contains(&field.as_str())),
            "{fields:?}"
        );
        let mounts = pod.app()["volumeMounts"].as_array().unwrap();
        let paths = Vec::from_iter(mounts.iter().map(|mount| &mount["mountPath"]));
        assert_eq!(paths, ["/run/rendezvous"]);
    }
}
