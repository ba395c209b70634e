//! After a restart, no trainer starts with the address of a previous attempt's master.

use serde_json::json;

use crate::jobs::{JOB, JOB_POD_SELECTOR, build_rendezvous_job};
use crate::namespace::{as_str, get_names};
use crate::node::{NODE_IP, try_run_command, wait_until};
use crate::operator;
use crate::restarts::{RestartOptions, SYSTEMS, run_restart};
use crate::workloads::{build_indexed_job, build_template, get_name, get_pod_ip};

const MASTER_STATUS_ANNOTATION: &str = "internal.wait-for-master.io/master";

#[test]
fn restarted_workloads_resolve_the_new_master_despite_a_stale_dns_cache() {
    std::thread::scope(|scope| {
        for system in SYSTEMS {
            scope.spawn(move || {
                let outcome = run_restart(system, RestartOptions::default());
                for found in outcome.master_lookup.iter().chain([&outcome.worker_lookup]) {
                    assert_eq!(
                        *found, outcome.new_master,
                        "{system:?}\n{}",
                        outcome.waiter_log
                    );
                }
                let log = outcome.waiter_log;
                assert!(!log.contains("DNS alone"), "{system:?}\n{log}");
            });
        }
    });
}

/// `j-0.j` makes the master resolve its own name too. With the 30 s cache, one early query by
/// either waiter would give both trainers the old address.
#[test]
fn restart_sends_no_query_while_the_old_master_terminates() {
    let namespace = operator::create_namespace(&[]);
    let service =
        json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"app": "j"}});
    namespace.create(
        "services",
        &json!({"metadata": {"name": "j"}, "spec": service}),
    );
    let create_job = |pod_count: u32, script: &str, settings: &str, grace_seconds: u32| {
        let mut template = build_template(script, settings);
        template["spec"]["subdomain"] = "j".into();
        template["spec"]["terminationGracePeriodSeconds"] = grace_seconds.into();
        namespace.create("jobs", &build_indexed_job(pod_count, template));
    };
    // With no worker and its full name, the first attempt sends no query.
    create_job(1, "exec sleep 600", "", 12);
    let old = namespace.wait_for_pod_index(0, &[]);
    namespace.wait_for_phase(get_name(&old), "Running");
    namespace.delete("jobs/j");
    let lookup = "timeout 2 wget -O /dev/null http://$MASTER_ADDR:1; exec sleep 600";
    create_job(2, lookup, "master: j-0.j", 1);
    let new = [0, 1].map(|index| namespace.wait_for_pod_index(index, &[&old]));
    for pod in &new {
        namespace.wait_for_log(get_name(pod), "trainer", "Connecting to");
        let log = namespace.read_log(get_name(pod), "trainer");
        assert!(
            log.contains(&format!("({}:1)", get_pod_ip(&new[0]))),
            "{log}"
        );
        let log = namespace.read_log(get_name(pod), "wait-for-master");
        assert!(
            !log.contains("the master is at") && !log.contains("cached-miss"),
            "{log}"
        );
    }
}

#[test]
fn pod_with_a_running_master_gets_its_status_at_admission_and_no_prepull() {
    let namespace = operator::create_namespace(&[]);
    namespace.create(
        "jobs",
        &build_indexed_job(2, build_template("exec sleep 600", "")),
    );
    let worker = namespace.wait_for_pod_index(1, &[]);
    namespace.wait_for_phase(get_name(&worker), "Running");
    let again = namespace.replace_pod(1);
    assert_eq!(
        get_names(&again["spec"]["initContainers"]),
        ["wait-for-master"]
    );
    let path = format!("pods/{}", get_name(&again));
    let again = namespace.wait_for_value(&path, "/status/phase", "Running");
    let master = namespace.wait_for_pod_index(0, &[]);
    assert_eq!(
        again["metadata"]["annotations"][MASTER_STATUS_ANNOTATION],
        get_pod_ip(&master)
    );
    let writers = again["metadata"]["managedFields"].to_string();
    assert!(!writers.contains(MASTER_STATUS_ANNOTATION), "{writers}");
}

#[test]
fn restarted_rendezvous_job_uses_an_uncached_master_name() {
    let namespace = operator::create_namespace(&[]);
    let lookup_script = "timeout 2 wget -O /dev/null http://$MASTER_ADDR:1; exec sleep 600";
    namespace.create(
        "rendezvousjobs",
        &build_rendezvous_job(
            "",
            &[("master", 1, lookup_script), ("worker", 1, lookup_script)],
        ),
    );
    let meet = || {
        namespace.wait_for_reason(JOB, "Running");
        let pods = namespace.wait_for_pods(JOB_POD_SELECTOR, 2);
        let master = namespace.wait_for_phase(&pods[0], "Running");
        let ip = as_str(&master["status"]["podIP"]).to_owned();
        for pod in &pods {
            namespace.wait_for_log(pod, "trainer", "Connecting to");
            let log = namespace.read_log(pod, "trainer");
            assert!(log.contains(&format!("({ip}:1)")), "{log}");
        }
        (pods, ip)
    };
    let (pods, _) = meet();
    namespace.delete(&format!("pods/{}", pods[0]));
    wait_until("the old pods to go", || {
        namespace.get(&format!("pods/{}", pods[1])).is_none()
    });
    let (pods, ip) = meet();
    let log = namespace.read_log(&pods[1], "wait-for-master");
    assert!(
        !log.contains("earlier-master") && !log.contains("cached-miss"),
        "{log}"
    );

    let own_name = format!("j-master-0.j.{}.svc.cluster.local", namespace.name);
    wait_until("the master's own name", || {
        try_run_command("busybox", &["nslookup", "-type=a", &own_name, NODE_IP], "")
            .is_ok_and(|reply| reply.contains(&ip))
    });
}
