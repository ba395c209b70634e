//! The operator without the right to read Nodes, as under an older or a hand-written role.

use serde_json::Value;

use crate::namespace::Namespace;
use crate::node::{call_api, wait_until};
use crate::node_faults::set_cordoned;
use crate::training_job::{TrainingJob, WorkloadKind};
use crate::{lock_cluster, operator};

const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/wait-for-master:cluster";

#[test]
fn operator_starts_jobs_without_permission_to_read_nodes() {
    let _guard = lock_cluster();
    let mut role = call_api("GET", ROLE, &Value::Null).unwrap();
    let rules = role["rules"].as_array_mut().unwrap();
    rules.retain(|rule| rule["resources"][0] != "nodes");
    call_api("PUT", ROLE, &role).unwrap();
    operator::stop();
    operator::start();
    wait_until("the operator's warning", || {
        operator::find_leader().read_log().contains("/api/v1/nodes")
    });

    let namespace = Namespace::new(&[]);
    let mut job = TrainingJob::new(&namespace, "j", "");
    set_cordoned(true);
    job.create(WorkloadKind::RendezvousJob, &["node2", "node3"]);
    set_cordoned(false);
    job.wait_for_trainers(0.0);
}
