use serde_json::{Value, json};

use super::*;
use crate::operator::k8s::fake::{FakeApiServer, wait_until};

const MASTER: &str = "master.job";

/// A pod whose `name` sorts from `m` onwards is a master. `run` is the uid of its Job.
fn build_pod(name: &str, run: &str, status: &str) -> Value {
    let record = json!({"master": MASTER, "isMaster": name >= "m", "waiter": "w"});
    let (phase, deletion) = match status {
        "Terminating" => ("Running", Some("1970-01-01T00:00:00Z")),
        phase => (phase, None),
    };
    let state = match phase {
        "Running" => json!({"running": {}}),
        _ => json!({}),
    };
    json!({
        "metadata": {
            "namespace": "ns", "name": name, "uid": format!("{name}-{run}"), "deletionTimestamp": deletion,
            "labels": {RECORD: "true"}, "annotations": {RECORD: record.to_string()},
            "ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": run}],
        },
        "status": {"phase": phase, "podIP": "10.0.0.1", "containerStatuses": [{"name": "app", "state": state}]},
    })
}

fn build_attempt(run: &str) -> Attempt {
    Attempt {
        job: "Job/j".into(),
        run_id: run.into(),
        ends_with_master: false,
    }
}

fn build_snapshot(pods: impl IntoIterator<Item = Value>) -> MasterSnapshot {
    let to_state = |pod| Arc::new(PodState::from_pod(&serde_json::from_value(pod).unwrap()));
    let groups = Groups::new("ns", pods.into_iter().map(to_state));
    MasterSnapshot::from_groups(&groups, MASTER, Some(&build_attempt("new")), |_| false)
}

#[test]
fn snapshot_shows_whether_the_master_has_started() {
    let (master, worker) = (("m", "new", "Running"), ("a", "new", "Running"));
    let failed = ("m", "new", "Failed");
    for (specs, expected) in [
        (&[][..], false),
        (&[("m", "new", "Pending"), ("a", "new", "Pending")], false),
        (&[master], true),
        (&[master, worker, ("a", "new", "Failed")], true),
        (&[("m", "old", "Running")], false),
        (&[("m", "old", "Running"), master], true),
        (&[("m", "new", "Terminating")], false),
        (&[master, failed, ("n", "new", "Running")], true),
        (&[master, failed], false),
    ] {
        let pods = specs
            .iter()
            .map(|(name, run, status)| build_pod(name, run, status));
        assert_eq!(build_snapshot(pods).has_started, expected, "{specs:?}");
    }
}

#[test]
fn wrapped_pod_is_past_the_barrier_while_its_trainer_runs() {
    let (probe, crash) = (json!({}), json!({"terminated": {"exitCode": 1}}));
    let running = json!({"running": {}});
    for (probe, started, state, last_state, expected) in [
        (&probe, false, &running, &json!({}), false),
        (&probe, true, &running, &json!({}), true),
        (&probe, false, &crash, &json!({}), false),
        (&probe, false, &running, &crash, false),
        (&Value::Null, true, &running, &json!({}), false),
    ] {
        let record = json!({"master": MASTER, "isMaster": true, "waiter": "app", "wrapped": true, "barrier": true});
        let mut master = build_pod("m", "new", "Running");
        master["metadata"]["annotations"][RECORD] = record.to_string().into();
        master["spec"] = json!({"containers": [{"name": "app", "command": ["--mode=wrapped"], "startupProbe": probe}]});
        master["status"]["containerStatuses"] =
            json!([{"name": "app", "started": started, "state": state, "lastState": last_state}]);
        assert_eq!(
            build_snapshot([master.clone()]).barrier_is_off,
            expected,
            "{master}"
        );
    }
}

/// Formats each group as its run id and its pods' names.
fn format_groups(index: &Index) -> Vec<String> {
    let format_group = |group: &crate::operator::model::group::Group| {
        let names = Vec::from_iter(group.pods().map(|pod| pod.name.as_str()));
        format!(
            "{}: {}",
            group.key.attempt.as_ref().unwrap().run_id,
            names.join(" ")
        )
    };
    index.copy_groups("ns").iter().map(format_group).collect()
}

async fn start_index(pods: &[Value]) -> (FakeApiServer, Index) {
    let server = FakeApiServer::start().await;
    for pod in pods {
        server.put("pods", pod.clone());
    }
    let index = Index::watch(&server.scope);
    wait_until("the watches of pods and Nodes", || {
        server.count_requests("watch=true") == 3
    })
    .await;
    (server, index)
}

#[tokio::test]
async fn new_replica_finds_each_attempts_group_and_its_master() {
    let pods = [("a", "old"), ("b", "new"), ("m", "new")];
    let (_server, index) =
        start_index(&pods.map(|(name, run)| build_pod(name, run, "Running"))).await;
    assert_eq!(format_groups(&index), ["new: b m", "old: a"]);
    let snapshot = index.get_master_snapshot("ns", MASTER, Some(&build_attempt("new")));
    assert!(snapshot.has_started);
}

#[tokio::test]
async fn relist_applies_missed_updates_and_deletions() {
    for (run, status) in [("1", "Running"), ("2", "Pending")] {
        let (server, index) = start_index(&[
            build_pod("a", "1", "Pending"),
            build_pod("m", "1", "Pending"),
        ])
        .await;
        server.delete("pods", "ns", "a");
        server.put("pods", build_pod("m", run, status));
        server.expire_watches();
        wait_until("the new list", || {
            format_groups(&index) == [format!("{run}: m")]
        })
        .await;
        let snapshot = index.get_master_snapshot("ns", MASTER, Some(&build_attempt(run)));
        assert_eq!(snapshot.has_started, status == "Running");
    }
}

#[tokio::test]
async fn index_is_not_synced_until_a_list_succeeds() {
    let server = FakeApiServer::start().await;
    server.put("pods", build_pod("m", "1", "Running"));
    server.fail_requests("pods", 500);
    let index = Index::watch(&server.scope);
    wait_until("a retry", || server.count_requests("pods") > 2).await;
    assert!(!index.is_synced());
    server.stop_failing();
    index.wait_until_synced().await;
    assert_eq!(format_groups(&index), ["1: m"]);
}

#[tokio::test]
async fn pod_that_moves_between_watches_stays_indexed_until_deleted() {
    let mut marked = build_pod("a", "1", "Pending");
    marked["metadata"]["labels"][INJECT_LABEL] = "true".into();
    let mut unmarked = marked.clone();
    unmarked["metadata"]["labels"] = json!({INJECT_LABEL: "true"});
    let (server, index) = start_index(std::slice::from_ref(&marked)).await;
    let (sender, receiver) = std::sync::mpsc::channel();
    index.set_listener(move |_, pod| drop(sender.send(pod.name.clone())));
    assert_eq!(receiver.try_recv().unwrap(), "a");
    for (object, is_marked) in [(unmarked, false), (marked, true)] {
        let version = server.put("pods", object);
        tokio::join!(
            index.marked.wait_for_version(version),
            index.unmarked.wait_for_version(version)
        );
        assert_eq!(
            index.copy_groups("ns").get_pod("a").unwrap().is_marked(),
            is_marked
        );
    }
    receiver.try_iter().count();
    server.delete("pods", "ns", "a");
    wait_until("the deletion", || receiver.try_recv().is_ok()).await;
    assert!(lock(&index.state).namespaces.is_empty());
}

#[test]
fn lagging_watch_does_not_remove_a_newer_pod_of_the_same_name() {
    let to_state = |pod: Value| Arc::new(PodState::from_pod(&serde_json::from_value(pod).unwrap()));
    let mut unmarked = build_pod("a", "1", "Terminating");
    unmarked["metadata"]["labels"] = json!({INJECT_LABEL: "true"});
    let (old, new) = (to_state(unmarked), to_state(build_pod("a", "2", "Pending")));
    let (mut index_state, key) = (IndexState::default(), ("ns".into(), "a".into()));
    for change in [
        Change::Updated(&key, &new),
        Change::Updated(&key, &old),
        Change::Deleted(&key, &old),
    ] {
        index_state.apply_change(change);
    }
    assert_eq!(index_state.namespaces["ns"].get_pod("a"), Some(&new));
    index_state.apply_change(Change::Deleted(&key, &new));
    assert!(index_state.namespaces.is_empty() && index_state.overwritten.is_empty());
}
