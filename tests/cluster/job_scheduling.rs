//! A RendezvousJob under a gang scheduler or a queue.

use serde_json::{Value, json};

use crate::jobs::{JOB, JOB_POD_SELECTOR, build_idle_job};
use crate::namespace::{as_array, as_str};
use crate::node::{call_api, wait_until, wait_until_some};
use crate::operator::{self, define_kind};

#[test]
fn pod_group_comes_first_and_a_missing_definition_is_reported() {
    let namespace = operator::create_namespace(&[]);
    for (gang, group, version, marker) in [
        (
            "volcano",
            "scheduling.volcano.sh",
            "v1beta1",
            "/metadata/annotations/scheduling.k8s.io~1group-name",
        ),
        (
            "coscheduling",
            "scheduling.x-k8s.io",
            "v1alpha1",
            "/metadata/labels/scheduling.x-k8s.io~1pod-group",
        ),
    ] {
        let mut spec = build_idle_job(&format!("gang: {gang}, framework: jax"));
        let worker = &mut spec["spec"]["roles"][1]["template"];
        worker["metadata"] = json!({"annotations": {"scheduling.volcano.sh/queue-name": "q"}});
        namespace.create("rendezvousjobs", &spec);
        assert!(
            namespace
                .wait_for_reason(JOB, "UnknownKind")
                .contains(group)
        );
        assert!(namespace.list("services").is_empty() && namespace.list("jobs").is_empty());
        define_kind(group, version, "PodGroup");
        let pods = namespace.wait_for_pods(JOB_POD_SELECTOR, 3);
        let path = format!(
            "/apis/{group}/{version}/namespaces/{}/podgroups/j",
            namespace.name
        );
        let pod_group = call_api("GET", &path, &Value::Null).unwrap();
        assert_eq!(pod_group["spec"]["minMember"], 3);
        assert_eq!(pod_group["spec"]["queue"] == "q", gang == "volcano");
        // One etcd numbers every write, and nothing changes these two after their creation.
        let order = |object: &Value| {
            as_str(&object["metadata"]["resourceVersion"])
                .parse::<u64>()
                .unwrap()
        };
        let pod = namespace.get(&format!("pods/{}", pods[2])).unwrap();
        let service = namespace.get("services/j").unwrap();
        assert!(
            order(&pod_group) < order(&service)
                && namespace
                    .list("pods")
                    .iter()
                    .all(|pod| order(&service) < order(pod))
        );
        assert_eq!(pod.pointer(marker).unwrap(), "j");
        let variables = as_array(&pod["spec"]["containers"][0]["env"]);
        assert!(
            variables.contains(&json!({"name": "JAX_PROCESS_ID", "value": "2"})),
            "{variables:?}"
        );

        call_api("DELETE", &path, &Value::Null).unwrap();
        wait_until_some("the PodGroup to come back", || {
            call_api("GET", &path, &Value::Null).ok()
        });
        namespace.delete(JOB);
        wait_until("everything to go", || {
            call_api("GET", &path, &Value::Null).is_err()
                && ["jobs", "services", "pods"]
                    .iter()
                    .all(|kind| namespace.list(kind).is_empty())
        });
    }
}

/// The test simulates Kueue.
#[test]
fn queued_job_runs_only_while_its_workload_is_admitted() {
    let namespace = operator::create_namespace(&[]);
    let mut spec = build_idle_job("backoffLimit: 0");
    spec["metadata"]["labels"] = json!({"kueue.x-k8s.io/queue-name": "q"});
    namespace.create("rendezvousjobs", &spec);
    assert!(
        namespace
            .wait_for_reason(JOB, "UnknownKind")
            .contains("kueue")
    );
    define_kind("kueue.x-k8s.io", "v1beta2", "Workload");
    namespace.wait_for_reason(JOB, "Queued");
    let all = format!(
        "/apis/kueue.x-k8s.io/v1beta2/namespaces/{}/workloads",
        namespace.name
    );
    let workload = wait_until_some("the Workload", || {
        as_array(&call_api("GET", &all, &Value::Null).ok()?["items"])
            .first()
            .cloned()
    });
    let counts = as_array(&workload["spec"]["podSets"])
        .iter()
        .map(|set| &set["count"]);
    assert_eq!(counts.collect::<Vec<&Value>>(), [1, 2]);
    assert!(namespace.list("jobs").is_empty());

    let path = format!("{all}/{}", as_str(&workload["metadata"]["name"]));
    let admitted = json!({"status": {
        "admission": {"podSetAssignments": [{"name": "master"}, {"name": "worker"}]},
        "conditions": [{"type": "Admitted", "status": "True"}],
    }});
    call_api("PATCH", &path, &admitted).unwrap();
    let pods = namespace.wait_for_pods(JOB_POD_SELECTOR, 3);

    let set_job_label = |value: Value| {
        let patch = json!({"metadata": {"labels": {"wait-for-master.io/job": value}}});
        call_api("PATCH", &path, &patch).unwrap();
    };
    set_job_label(Value::Null);
    wait_until_some("the job label to be restored", || {
        let workload = call_api("GET", &path, &Value::Null).unwrap();
        (workload["metadata"]["labels"]["wait-for-master.io/job"] == "j").then_some(())
    });
    assert_eq!(namespace.wait_for_pods(JOB_POD_SELECTOR, 3), pods);

    // The job still follows a Workload whose label names another job.
    set_job_label("another".into());
    call_api("DELETE", &path, &Value::Null).unwrap();
    namespace.wait_for_value(JOB, "/status/disruptions", 1);
    namespace.wait_for_reason(JOB, "Queued");
    assert!(namespace.list("jobs").is_empty());
}
