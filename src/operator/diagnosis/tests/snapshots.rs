//! Snapshots for the tables: a healthy one, and a patch to it for each fault.

use k8s_openapi::jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::operator::diagnosis::snapshot::Snapshot;
use crate::operator::k8s::objects::Event;

/// `worker` has waited for five minutes for `master`, which runs behind the Service `trainers`.
/// Lists are maps here, so that a merge patch can change or remove one item.
const BASE: &str = r#"
pods:
  master:
    metadata: {name: master, uid: m, labels: {role: master}}
    spec: {nodeName: node, hostname: master, subdomain: trainers,
      containers: [{name: app, ports: [{name: store, containerPort: 29500}]}]}
    status:
      phase: Running
      podIP: 10.0.0.1
      conditions: [{type: Ready, status: "True"}]
      containerStatuses: [{name: app, state: {running: {startedAt: "1970-01-01T00:00:00Z"}}}]
  worker:
    metadata: {name: worker, uid: w, labels: {role: worker},
      ownerReferences: [{apiVersion: batch/v1, kind: Job, name: workers, uid: workers}]}
    spec: {nodeName: node, initContainers: [{name: wait-for-master, args: [ADDRESS]}]}
    status:
      podIP: 10.0.0.2
      initContainerStatuses:
      - {name: wait-for-master, state: {running: {startedAt: "1970-01-01T00:00:00Z"}}}
services:
  trainers: {metadata: {name: trainers}, spec: {clusterIP: None, selector: {role: master}}}
"#;

pub fn parse_yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

fn deserialize_values<T: DeserializeOwned>(map: &Value) -> Vec<T> {
    let items = map.as_object().into_iter().flat_map(|map| map.values());
    items.map(|item| T::deserialize(item).unwrap()).collect()
}

/// `patch` is the inside of a YAML flow map.
pub fn build_patched_snapshot(address: &str, patch: &str) -> Snapshot {
    let mut objects = parse_yaml(&BASE.replace("ADDRESS", &format!("{address:?}")));
    apply_patch(&mut objects, patch);
    if objects["pods"]["worker"]["status"]["phase"] == "Running"
        && !patch.contains("initContainerStatuses")
    {
        objects["pods"]["worker"]["status"]["initContainerStatuses"][0]["state"] =
            parse_yaml("terminated: {exitCode: 0}");
    }
    build_snapshot(&objects)
}

pub fn apply_patch(object: &mut Value, patch: &str) {
    json_patch::merge(
        object,
        &parse_yaml(&format!("{{{}}}", patch.replace('\n', " "))),
    );
}

pub fn build_snapshot(objects: &Value) -> Snapshot {
    let mut snapshot = Snapshot::new("team");
    snapshot.now = Timestamp::from_second(300).unwrap();
    snapshot.add_pods(deserialize_values(&objects["pods"]));
    if let Some(services) = objects.get("services") {
        snapshot.set_services(deserialize_values(services));
    }
    snapshot.endpoint_slices = Some(deserialize_values(&objects["slices"]));
    snapshot.policies = deserialize_values(&objects["policies"]);
    snapshot.pod_groups = deserialize_values(&objects["podGroups"]);
    for workload in deserialize_values(&objects["workloads"]) {
        snapshot.add_workload(workload);
    }
    for event in deserialize_values::<Event>(&objects["events"]) {
        let uid = event.involved_object.uid.clone();
        snapshot.events.entry(uid).or_default().push(event);
    }
    snapshot
}
