//! Without the operator's master status, a pod starts late, but neither hangs nor gets a stale
//! address.

use serde_json::json;

use crate::lock_cluster;
use crate::manifests::build_worker;
use crate::namespace::{Namespace, build_restricted_pod};
use crate::operator;
use crate::workloads::{add_startup_delay, build_template, get_name, get_pod_ip};

#[test]
fn pod_falls_back_to_dns_when_the_master_status_expires() {
    let _guard = lock_cluster();
    operator::install("");
    let namespace = Namespace::new(&[]);
    let spec = json!({"clusterIP": "None", "selector": {"app": "j"}});
    namespace.create(
        "services",
        &json!({"metadata": {"name": "j"}, "spec": spec}),
    );
    let mut pod = build_worker("worker", "master.j");
    pod["metadata"]["labels"]["leaderworkerset.sigs.k8s.io/name"] = "j".into();
    pod["spec"]["subdomain"] = "j".into();
    namespace.create("pods", &pod);
    operator::stop();

    let mut master = build_restricted_pod("master", "exec sleep 600");
    master["metadata"]["labels"] = json!({"app": "j"});
    master["spec"]["hostname"] = "master".into();
    master["spec"]["subdomain"] = "j".into();
    namespace.create("pods", &master);
    namespace.wait_for_phase("worker", "Succeeded");
    let log = namespace.read_log("worker", "wait-for-master");
    operator::start();
    assert!(log.contains("going by DNS alone"), "{log}");
}

#[test]
fn stale_status_from_a_killed_leader_releases_no_worker() {
    let _guard = lock_cluster();
    operator::install("");
    let (namespace, mut template) = (
        Namespace::new(&[]),
        build_template("exec sleep 600", "prepull: false"),
    );
    add_startup_delay(&mut template, 1, 0);
    let gate = "[ $HOSTNAME = j-0 ] || until [ -e /dev/shm/go ]; do sleep 0.1; done";
    template["spec"]["initContainers"][0]["command"][2] = gate.into();
    template["spec"]["terminationGracePeriodSeconds"] = 20.into();
    namespace.add_stateful_set(2, template);
    let master = namespace.wait_for_phase("j-0", "Running");
    let master_status = "/metadata/annotations/internal.wait-for-master.io~1master";
    namespace.wait_for_value("pods/j-1", master_status, master["status"]["podIP"].clone());
    namespace.wait_for_pod_index(1, &[]);

    operator::find_leader().kill();
    namespace.kubectl(&format!("delete pod {} --wait=false", get_name(&master)));
    std::thread::sleep(std::time::Duration::from_secs(2));
    namespace.kubectl("exec j-1 -c download -- touch /dev/shm/go");
    let new = namespace.wait_for_pod_index(0, &[&master]);
    namespace.wait_for_phase("j-1", "Running");
    let ready = format!("ready address={} ", get_pod_ip(&new));
    let log = namespace.read_log("j-1", "wait-for-master");
    // The next test gets replicas that have never restarted.
    operator::stop();
    operator::start();
    assert!(log.contains(&ready), "{log}");
}
