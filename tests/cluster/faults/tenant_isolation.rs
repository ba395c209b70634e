//! No tenant's objects can exhaust the operator's resources or stop it from serving other
//! namespaces.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use wait_for_master::operator::k8s::names::{RECORD, build_service_name};

use crate::expensive_objects::*;
use crate::jobs::{JOB, build_rendezvous_job};
use crate::large_pods::script_words;
use crate::lock_cluster;
use crate::manifests::{
    add_config_map, build_idle_indexed_job, build_idle_pod, build_idle_worker, build_rendezvous,
};
use crate::namespace::{Namespace, as_str};
use crate::node::{call_api_raw, wait_until};
use crate::operator::{self, INJECT};

const OUR_API: &str = "wait-for-master.io/v1alpha1";
const HALF_THE_LIMIT_IN_KIB: u64 = 256 << 10;

/// Searches the response as text, because the JSON parser has a recursion limit.
#[track_caller]
fn wait_for_text(namespace: &Namespace, resource: &str, expected: &str) {
    wait_until(&format!("{expected:?} in {resource}"), || {
        call_api_raw("GET", &namespace.build_path(resource), "")
            .is_ok_and(|object| object.contains(expected))
    });
}

/// A pod that looks as if admission had given it the subdomain of this Job.
fn build_forged_pod(name: &str, uid: &str) -> Value {
    let mut pod = build_idle_pod("");
    pod["metadata"]["labels"] = json!({RECORD: "true", INJECT.0: "false"});
    // The garbage collector can't look up the second owner, and so keeps the pod.
    pod["metadata"]["ownerReferences"] = json!([
        {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid, "controller": true},
        {"apiVersion": "example.com/v1", "kind": "Absent", "name": "a", "uid": "a"},
    ]);
    pod["spec"]["subdomain"] = build_service_name(uid).into();
    pod
}

fn create_expensive_objects(tenant: &Namespace) {
    let create =
        |resource, name: &str, object| create_named(tenant, resource, name, object).unwrap();
    create(
        "rendezvousjobs",
        "deep",
        build_job_with_field(NESTED_PLACEHOLDER.into()),
    );
    let reserved = json!({"$serde_json::private::RawValue": "[1]"});
    create("rendezvousjobs", "reserved", build_job_with_field(reserved));
    let selecting = |spec: &str| {
        build_rendezvous(
            "",
            &format!("targetFilter: {{selector: {{matchLabels: {{a: b}}}}}}, {spec}"),
        )
    };
    for (resource, api_version, object) in [
        ("rendezvousjobs", OUR_API, build_job_with_field(Value::Null)),
        ("rendezvous", OUR_API, selecting("")),
        ("pods", "v1", build_idle_worker("")),
        ("jobs", "batch/v1", build_idle_indexed_job("", 2)),
    ] {
        create(
            resource,
            "managed",
            with_deep_managed_fields(object, api_version),
        );
    }
    for number in 0..14 {
        let job = if number < 3 {
            build_many_objects_job()
        } else {
            build_long_string_job()
        };
        create("rendezvousjobs", &format!("large-{number}"), job);
    }
    // The schema may refuse these itself.
    for (name, roles, replicas) in [
        ("roles", 32, 10_000),
        ("many", 1, 100_000),
        ("config", 1, 4000),
    ] {
        let _ = create_named(
            tenant,
            "rendezvousjobs",
            name,
            build_tensorflow_job(roles, replicas),
        );
    }
    for number in 0..100 {
        create(
            "rendezvous",
            &format!("gate-{number}"),
            build_gating_rendezvous(number),
        );
    }
    create(
        "rendezvous",
        "fraction",
        selecting("timeout: 0.333h, gate: {timeout: 0.333m}"),
    );
    create("rendezvous", "tolerant", build_with_tolerations(10_000).0);
    create(
        "rendezvous",
        "too-tolerant",
        build_with_tolerations(25_000).0,
    );

    let mut plain = build_idle_indexed_job("plain", 1);
    plain["spec"]["completionMode"] = "NonIndexed".into();
    plain["spec"]["suspend"] = true.into();
    let plain = tenant.create("jobs", &plain);
    create("pods", "forged", build_forged_pod("absent", "forged"));
    create(
        "pods",
        "forged-too",
        build_forged_pod("plain", as_str(&plain["metadata"]["uid"])),
    );
}

#[track_caller]
fn assert_replicas_within_limits() {
    for replica in operator::list_replicas() {
        let process = replica.get_pid();
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let peak = status
            .split_once("VmHWM:")
            .unwrap()
            .1
            .split_whitespace()
            .next();
        let peak: u64 = peak.unwrap().parse().unwrap();
        let files = std::fs::read_dir(format!("/proc/{process}/fd"))
            .unwrap()
            .count();
        println!("{}: peak {peak} KiB, {files} open files", replica.name);
        assert!(peak < HALF_THE_LIMIT_IN_KIB && files < 150 && replica.restarts == 0);
    }
}

#[test]
fn expensive_objects_of_one_tenant_block_no_other() {
    let _guard = lock_cluster();
    operator::install("");
    operator::stop();
    operator::start();
    let (tenant, other) = (Namespace::new(&[INJECT]), Namespace::new(&[]));
    create_expensive_objects(&tenant);

    wait_for_text(
        &tenant,
        "rendezvousjobs/deep",
        "levels deep, and the operator's limit is 100",
    );
    wait_for_text(&tenant, "rendezvousjobs/large-0", "limit is 16 MiB");
    wait_for_text(&tenant, "rendezvousjobs/reserved", "Suspended");
    wait_for_text(&tenant, "rendezvousjobs/managed", "Suspended");
    wait_for_text(&tenant, "rendezvous/managed", "NoPods");
    wait_for_text(&tenant, "rendezvous/too-tolerant", "limit is 16 MiB");
    tenant.wait_for_reason("rendezvous/fraction", "NoPods");
    wait_for_text(&tenant, "rendezvous/tolerant", "observedGeneration");
    let placed = tenant.dry_run(&build_with_tolerations(10_000).1).unwrap();
    assert!(placed["spec"]["tolerations"].as_array().unwrap().len() >= 20_000);
    let mut huge = build_idle_worker("huge");
    huge["spec"]["tolerations"] = build_with_tolerations(25_000).1["spec"]["tolerations"].take();
    tenant.create("pods", &huge);
    assert!(
        tenant
            .wait_for_event("huge", "InjectionSkipped")
            .contains("limit is 16 MiB")
    );
    assert_replicas_within_limits();

    // New replicas list it all.
    operator::stop();
    operator::start();
    other.create(
        "rendezvousjobs",
        &build_rendezvous_job("", &[("master", 1, "true")]),
    );
    other.wait_for_reason(JOB, "Succeeded");
    let mut gated = build_idle_pod("gated");
    gated["metadata"]["labels"] = json!({"gated": "yes", INJECT.0: INJECT.1});
    tenant.create("pods", &gated);
    tenant.wait_for_reason("rendezvous/gate-0", "WaitingForResources");
    (0..32).for_each(|index| add_config_map(&tenant, &format!("c-0-{index}")));
    tenant.wait_for_release("gated");
    assert_replicas_within_limits();

    let owners = tenant
        .list("services")
        .into_iter()
        .map(|mut object| object["metadata"]["ownerReferences"][0].take());
    let jobs: Vec<Value> = owners.filter(|owner| owner["kind"] == "Job").collect();
    assert!(jobs.len() == 1 && jobs[0]["name"] == "managed", "{jobs:?}");
    for resource in ["rendezvousjobs", "rendezvous", "jobs", "pods"] {
        call_api_raw(
            "DELETE",
            &tenant.build_path(&format!("{resource}?propagationPolicy=Background")),
            "",
        )
        .unwrap();
    }
}

#[test]
fn burst_of_large_pods_leaves_another_tenants_pods_served() {
    let _guard = lock_cluster();
    operator::install("");
    let (tenant, other) = (Namespace::new(&[INJECT]), Namespace::new(&[INJECT]));
    let is_over = AtomicBool::new(false);
    let admitted: Vec<_> = std::thread::scope(|scope| {
        // The longest script that is read, and one of 210 kB.
        for words in [10_000, 16_000].repeat(12) {
            let (tenant, is_over, pod) = (&tenant, &is_over, script_words(words));
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    let _ = tenant.dry_run(&pod);
                }
            });
        }
        let pods = [build_idle_worker("small"), script_words(16_000)];
        let tries = pods.iter().cycle().take(40);
        let admitted = tries.map(|pod| other.dry_run(pod)).collect();
        is_over.store(true, Ordering::Relaxed);
        admitted
    });
    for pod in admitted {
        assert!(pod.unwrap()["spec"]["initContainers"].is_array());
    }
    assert_replicas_within_limits();
}
