use serde_json::{Value, json};

use super::*;
use crate::operator::k8s::fake::{FakeApiServer, wait_until};
use crate::operator::k8s::names::{INJECT_LABEL, MASTER_STATUS};

fn parse_yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

/// A pod of the LeaderWorkerSet `l` with a barrier, for which admission reads a LimitRange and a
/// ConfigMap.
fn build_pod(index: u32) -> Value {
    let name = if index == 0 { "l-0" } else { "l-0-1" };
    parse_yaml(&format!(
        "{{metadata: {{name: {name}, namespace: ns, uid: {name},
            labels: {{{INJECT_LABEL}: 'true', leaderworkerset.sigs.k8s.io/name: l, leaderworkerset.sigs.k8s.io/worker-index: '{index}'}},
            annotations: {{wait-for-master.io/barrier: 'true', leaderworkerset.sigs.k8s.io/leader-name: l-0, leaderworkerset.sigs.k8s.io/size: '2'}}}},
          spec: {{subdomain: l, containers: [{{name: app, image: 'trainer:1', resources: {{limits: {{cpu: '1'}}}}, envFrom: [{{configMapRef: {{name: c}}}}]}}]}}}}"
    ))
}

async fn admit_and_patch(
    mut pod: Value,
    objects: &ClusterObjects,
) -> Result<Value, AdmissionError> {
    let typed = serde_json::from_value(pod.clone()).unwrap();
    let plan = admit(&typed, &Config::default(), &[], objects).await?;
    json_patch::patch(&mut pod, &plan.patch).unwrap();
    Ok(pod)
}

fn has_barrier(pod: &Value) -> bool {
    pod["spec"].to_string().contains("--barrier=true")
}

fn get_master_status(pod: &Value) -> &str {
    pod["metadata"]["annotations"][MASTER_STATUS]
        .as_str()
        .unwrap()
}

/// The pod with this `index` is admitted and running.
async fn start_cluster_with_pod(index: u32) -> (FakeApiServer, ClusterObjects) {
    let server = FakeApiServer::start().await;
    let objects = ClusterObjects::new(&server.scope);
    let mut running = admit_and_patch(build_pod(index), &objects).await.unwrap();
    running["status"] = parse_yaml(
        "{phase: Running, podIP: 10.0.0.1, containerStatuses: [{name: app, state: {running: {}}}]}",
    );
    server.put("pods", running);
    wait_until("the pod", || !objects.index.copy_groups("ns").is_empty()).await;
    (server, objects)
}

#[tokio::test]
async fn failed_read_is_an_error_and_is_not_cached() {
    for (plural, kind) in [
        ("services", "Service"),
        ("limitranges", "LimitRange"),
        ("configmaps", "ConfigMap"),
    ] {
        for code in [403, 500] {
            let server = FakeApiServer::start().await;
            let objects = ClusterObjects::new(&server.scope);
            server.fail_requests(plural, code);
            let mut worker = build_pod(1);
            worker["metadata"]["annotations"]["wait-for-master.io/master"] = "head".into();
            worker["metadata"]["labels"] = json!({INJECT_LABEL: "true"});
            let error = admit_and_patch(worker.clone(), &objects).await.unwrap_err();
            let names_kind =
                matches!(&error, AdmissionError::Unavailable(message) if message.contains(kind));
            assert!(names_kind, "{error:?}");
            server.stop_failing();
            assert_ne!(
                admit_and_patch(worker.clone(), &objects).await.unwrap(),
                worker
            );
        }
    }
}

#[tokio::test]
async fn failed_owner_read_is_an_error() {
    let server = FakeApiServer::start().await;
    server.fail_requests("apps", 500);
    let mut owned = build_pod(1);
    owned["metadata"]["ownerReferences"] =
        parse_yaml("[{apiVersion: apps/v1, kind: StatefulSet, name: l-0, uid: u}]");
    let error = admit_and_patch(owned, &ClusterObjects::new(&server.scope)).await;
    assert!(
        matches!(error, Err(AdmissionError::Unavailable(_))),
        "{error:?}"
    );
}

#[tokio::test]
async fn new_leader_keeps_its_barrier_while_old_workers_run() {
    let (_server, objects) = start_cluster_with_pod(1).await;
    let [leader, worker] = [
        admit_and_patch(build_pod(0), &objects).await,
        admit_and_patch(build_pod(1), &objects).await,
    ]
    .map(Result::unwrap);
    assert!(has_barrier(&leader) && has_barrier(&worker));
    assert_eq!(
        (get_master_status(&leader), get_master_status(&worker)),
        ("pending", "pending barrier=off")
    );
}

#[tokio::test]
async fn worker_gets_master_address_only_while_master_pod_exists() {
    let (server, objects) = start_cluster_with_pod(0).await;
    let first = admit_and_patch(build_pod(1), &objects).await.unwrap();
    assert_eq!(get_master_status(&first), "10.0.0.1 barrier=off");
    server.delete("pods", "ns", "l-0");
    wait_until("the deletion", || {
        objects.index.copy_groups("ns").is_empty()
    })
    .await;
    let second = admit_and_patch(build_pod(1), &objects).await.unwrap();
    assert_eq!(get_master_status(&second), "pending");
}

#[tokio::test]
async fn patch_keeps_unknown_fields_and_does_not_grow_with_the_pod() {
    let mut operation_counts = Vec::new();
    for length in [1, 1000] {
        let mut pod = build_pod(1);
        pod["metadata"]["annotations"]["wait-for-master.io/wrap"] = "true".into();
        pod["metadata"]["annotations"]["wait-for-master.io/framework"] = "pytorch".into();
        let trainer = &mut pod["spec"]["containers"][0];
        trainer["command"] = vec!["train"; length].into();
        let env = (0..length).map(|index| json!({"name": format!("V{index}"), "unknown": index}));
        trainer["env"] = env.collect();

        let typed = serde_json::from_value(pod.clone()).unwrap();
        let plan = admit(&typed, &Config::default(), &[], &Manifests::new(&[])).await;
        let patch = plan.unwrap().patch;
        json_patch::patch(&mut pod, &patch).unwrap();
        let env = pod["spec"]["containers"][0]["env"].as_array().unwrap();
        assert_eq!(env[0]["name"], "MASTER_ADDR");
        let kept = env
            .iter()
            .filter_map(|variable| variable["unknown"].as_u64());
        assert!(kept.eq(0..length as u64));
        operation_counts.push(patch.len());
    }
    assert_eq!(operation_counts[0], operation_counts[1]);
}
