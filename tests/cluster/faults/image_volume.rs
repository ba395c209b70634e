//! The chart value `waiter.imageVolume`: pods that run without an installer, and a policy that
//! rejects the volume.

use serde_json::{Value, json};

use crate::lock_cluster;
use crate::manifests::{build_idle_indexed_job, build_idle_worker};
use crate::namespace::{Namespace, RESTRICTED, get_names};
use crate::node::{call_api, wait_until};
use crate::operator;
use crate::plugin::wait_for_cause;
use crate::workloads::{add_startup_delay, build_indexed_job, build_template, get_name};

const CHART_VALUES: &str = "--set waiter.imageVolume=true";
const ADMISSION_API: &str = "/apis/admissionregistration.k8s.io/v1";
const POLICY: &str = "no-image-volumes";

#[test]
fn every_mode_runs_from_the_image_volume_in_a_restricted_namespace() {
    let _guard = lock_cluster();
    operator::install(CHART_VALUES);
    // In its first attempt under `max-restarts`, rank 1 fails, so the group restarts in place.
    let fail_once = "[ $RANK = 0 ] || [ -e /dev/shm/failed ] || { touch /dev/shm/failed; exit 1; }";
    let cases = [
        ("", "true", &["download", "wait-for-master"][..]),
        ("wrap: true", "true", &["download"]),
        ("max-restarts: 2", fail_once, &["download"]),
    ];
    let namespaces = cases.map(|(settings, first_command, _)| {
        let namespace = Namespace::new(&[RESTRICTED]);
        let script = format!("{first_command}; cat /run/rendezvous/env; sleep 15");
        let mut template = build_template(&script, settings);
        add_startup_delay(&mut template, 0, 3);
        namespace.create("jobs", &build_indexed_job(2, template));
        namespace
    });
    for (namespace, (settings, _, init_names)) in namespaces.iter().zip(cases) {
        let worker = namespace.wait_for_pod_index(1, &[]);
        let spec = &worker["spec"];
        assert_eq!(get_names(&spec["initContainers"]), init_names, "{settings}");
        assert!(get_names(&spec["volumes"]).contains(&"wait-for-master-image"));
        let job = namespace.wait_for_value("jobs/j", "/status/succeeded", 2);
        assert_eq!(job["status"]["failed"].as_u64().unwrap_or(0), 0, "{job}");
        let log = namespace.read_log(get_name(&worker), "trainer");
        assert!(log.contains("MASTER_IP='"), "{settings}: {log}");
    }
    operator::install("");
}

#[test]
fn why_names_the_setting_when_a_policy_rejects_the_volume() {
    let _guard = lock_cluster();
    operator::install(CHART_VALUES);
    let namespace = Namespace::new(&[]);
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{
            "expression": "!has(object.spec.volumes) || object.spec.volumes.all(v, !has(v.image))",
            "message": "image volumes are not allowed",
        }],
    });
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": namespace.name}});
    let binding = json!({
        "policyName": POLICY,
        "validationActions": ["Deny"],
        "matchResources": {"namespaceSelector": selector},
    });
    let objects = [
        ("validatingadmissionpolicies", policy),
        ("validatingadmissionpolicybindings", binding),
    ];
    for (plural, spec) in &objects {
        let object = json!({"metadata": {"name": POLICY}, "spec": spec});
        call_api("POST", &format!("{ADMISSION_API}/{plural}"), &object).unwrap();
    }
    wait_until("the policy to take effect", || {
        let result = namespace.dry_run(&build_idle_worker("trial"));
        result.is_err_and(|error| error.contains("image volumes are not allowed"))
    });

    namespace.create("jobs", &build_idle_indexed_job("rejected", 2));
    wait_for_cause(&namespace, "job/rejected", "PodsRefused", "imageVolume");

    for (plural, _) in objects {
        let path = format!("{ADMISSION_API}/{plural}/{POLICY}");
        call_api("DELETE", &path, &Value::Null).unwrap();
    }
    operator::install("");
}
