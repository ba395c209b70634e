//! A worker starts after its master's trainer, and stops waiting if the master cannot start.

use std::time::Duration;

use serde_json::{Value, json};

use crate::namespace::{RESTRICTED, as_str, get_names};
use crate::node::wait_until_some;
use crate::operator;
use crate::workloads::{
    add_startup_delay, build_indexed_job, build_template, get_name, get_pod_ip, read_case,
};

const WAITER: &str = "wait-for-master";
const SLEEP_SCRIPT: &str = "echo started; exec sleep 600";

fn get_start_time(pod: &Value) -> &str {
    as_str(&pod["status"]["containerStatuses"][0]["state"]["running"]["startedAt"])
}

/// The master's delay exceeds the TTL of the master status, so the operator has to renew it.
#[test]
fn worker_waits_for_the_trainer_of_a_slow_master_unless_it_is_to_wait_until_it_resolves() {
    let jobs = ["", "until: resolves"].map(|settings| {
        let (namespace, mut template) = (
            operator::create_namespace(&[RESTRICTED]),
            build_template(SLEEP_SCRIPT, settings),
        );
        add_startup_delay(&mut template, 0, 60);
        namespace.create("jobs", &build_indexed_job(2, template));
        (namespace, settings.is_empty())
    });
    for (namespace, waits) in jobs {
        let pods = namespace.wait_for_pods("app=j", 2);
        let [master, worker] = [0, 1].map(|rank| namespace.wait_for_phase(&pods[rank], "Running"));
        let log = namespace.read_log(&pods[1], WAITER);
        assert_eq!(
            get_start_time(&worker) >= get_start_time(&master),
            waits,
            "{log}"
        );
        assert!(!log.contains("DNS alone"), "{log}");
    }
}

#[test]
fn master_has_no_init_container_and_yet_an_env_file() {
    let namespace = operator::create_namespace(&[RESTRICTED]);
    namespace.create(
        "jobs",
        &build_indexed_job(
            2,
            build_template("cat /run/rendezvous/env; exec sleep 600", ""),
        ),
    );
    let master = namespace.wait_for_pod_index(0, &[]);
    assert!(get_names(&master["spec"]["initContainers"]).is_empty());
    namespace.wait_for_log(get_name(&master), "trainer", "RANK='0'\nWORLD_SIZE='2'\n");
}

#[test]
fn retried_worker_starts_with_a_warning_after_its_master_has_succeeded() {
    let namespace = operator::create_namespace(&[]);
    let script = "[ $RANK$FAILS != 10 ] || exit 1; [ $RANK != 0 ] || sleep 3";
    namespace.create("jobs", &build_indexed_job(2, build_template(script, "")));
    let retry = namespace.wait_for_pod_index(1, &[&namespace.wait_for_pod_index(1, &[])]);
    namespace.wait_for_value("jobs/j", "/status/succeeded", 2);
    assert!(
        namespace
            .read_log(get_name(&retry), WAITER)
            .contains("WARN  the master has already succeeded")
    );
}

#[test]
fn worker_at_a_barrier_fails_when_its_master_fails_permanently() {
    let namespace = operator::create_namespace(&[]);
    let mut template = build_template(SLEEP_SCRIPT, "barrier: true");
    add_startup_delay(&mut template, 0, 0);
    template["spec"]["initContainers"][0]["command"][2] = "[ $HOSTNAME != j-0 ]".into();
    let mut job = build_indexed_job(2, template);
    job["spec"]["backoffLimitPerIndex"] = 0.into();
    namespace.create("jobs", &job);
    let worker = namespace.wait_for_phase(&namespace.wait_for_pods("app=j", 2)[1], "Failed");
    let end = &worker["status"]["initContainerStatuses"][2]["state"]["terminated"];
    assert_eq!(end["exitCode"], 1);
    assert!(
        as_str(&end["message"]).contains("nothing will replace it"),
        "{end}"
    );
}

#[test]
fn pods_get_the_new_addresses_after_their_sandboxes_are_killed() {
    std::thread::scope(|scope| {
        for settings in [
            "",
            "barrier: true, sidecar: true",
            "barrier: true, wrap: true",
        ] {
            scope.spawn(move || {
                let namespace = operator::create_namespace(&[]);
                let show = "cat /run/rendezvous/env /run/rendezvous/hostfile; echo STARTED; exec sleep 600";
                namespace.add_stateful_set(2, build_template(show, settings));
                namespace.wait_for_log("j-1", "trainer", "STARTED");
                let old = ["j-0", "j-1"].map(|pod| namespace.wait_for_phase(pod, "Running"));
                old.iter().for_each(|pod| namespace.kill_sandbox(pod));
                let new = old.each_ref().map(|pod| namespace.wait_for_new_address(pod));
                let log = wait_until_some("the worker's second start", || {
                    let worker = namespace.get("pods/j-1")?;
                    let has_restarted = worker["status"]["containerStatuses"][0]["restartCount"] != 0;
                    Some(namespace.read_log("j-1", "trainer")).filter(|log| has_restarted && log.contains("STARTED"))
                });
                assert!(log.contains(&format!("MASTER_IP='{}'", get_pod_ip(&new[0]))), "{settings}: {log}");
                for pod in &old {
                    assert!(!log.contains(&format!("{} slots", get_pod_ip(pod))), "{settings}: {log}");
                }
            });
        }
    });
}

#[test]
fn restarted_sidecar_blocks_its_pod_until_a_master_exists() {
    let namespace = operator::create_namespace(&[]);
    namespace.create("jobs", &{
        let mut job = build_indexed_job(2, build_template(SLEEP_SCRIPT, "sidecar: true"));
        job["spec"]["backoffLimitPerIndex"].take();
        job["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure".into();
        job
    });
    let worker = namespace.wait_for_pod_index(1, &[]);
    namespace.wait_for_log(get_name(&worker), "trainer", "started");
    let quota = json!({"metadata": {"name": "none"}, "spec": {"hard": {"pods": "1"}}});
    namespace.create("resourcequotas", &quota);
    namespace.wait_for_value("resourcequotas/none", "/status/hard/pods", "1");
    namespace.delete(&format!(
        "pods/{}",
        get_name(&namespace.wait_for_pod_index(0, &[]))
    ));
    namespace.kill_sandbox(&worker);
    namespace.wait_for_new_address(&worker);
    std::thread::sleep(Duration::from_secs(10));
    namespace.wait_for_log(get_name(&worker), WAITER, "not ready");
    let now = namespace
        .get(&format!("pods/{}", get_name(&worker)))
        .unwrap();
    assert_eq!(get_start_time(&now), "");
    namespace.delete("resourcequotas/none");
    namespace.wait_for_value(
        &format!("pods/{}", get_name(&worker)),
        "/status/containerStatuses/0/ready",
        true,
    );
}

#[test]
fn master_whose_service_comes_after_its_job_does_not_wait_for_itself() {
    let (namespace, case) = (
        operator::create_namespace(&[]),
        read_case("service-after-job"),
    );
    let (job, service) = case.split_once("---").unwrap();
    namespace.apply(job);
    namespace.wait_for_pods("job-name=sa", 2);
    std::thread::sleep(Duration::from_secs(5));
    namespace.apply(service);
    namespace.wait_for_value("jobs/sa", "/status/succeeded", 2);
}

#[test]
fn pods_whose_readiness_depends_on_each_other_start() {
    let namespace = operator::create_namespace(&[]);
    namespace.apply(&read_case("label-blocks-start"));
    namespace.wait_for_value("statefulsets/srv", "/status/readyReplicas", 2);
}

#[test]
fn job_whose_service_is_missing_resolves_its_master_through_ours() {
    let namespace = operator::create_namespace(&[]);
    let mut template = build_template(
        "timeout 2 wget -O /dev/null http://$MASTER_ADDR:1; exec sleep 600",
        "",
    );
    template["spec"]["subdomain"] = "missing".into();
    namespace.create("jobs", &build_indexed_job(2, template));
    let master = namespace.wait_for_pod_index(0, &[]);
    for pod in namespace.wait_for_pods("app=j", 2) {
        namespace.wait_for_log(&pod, "trainer", &format!("({}:1)", get_pod_ip(&master)));
    }
}

/// Kubernetes does not label the pods of such a Job with its uid.
#[test]
fn job_with_a_manual_selector_resolves_its_master_through_our_service() {
    let namespace = operator::create_namespace(&[]);
    for (job_name, subdomain) in [("without", ""), ("missing", "missing")] {
        let script = "timeout 2 wget -O /dev/null http://$MASTER_ADDR:1; exec sleep 600";
        let mut template = build_template(script, "");
        template["metadata"]["labels"]["app"] = job_name.into();
        template["spec"]["subdomain"] = subdomain.into();
        let mut job = build_indexed_job(2, template);
        job["metadata"]["name"] = job_name.into();
        job["spec"]["manualSelector"] = true.into();
        job["spec"]["selector"] = serde_json::json!({"matchLabels": {"app": job_name}});
        namespace.create("jobs", &job);
        let pods = namespace.wait_for_pods(&format!("app={job_name}"), 2);
        let master = namespace.wait_for_phase(&pods[0], "Running");
        namespace.wait_for_log(&pods[1], "trainer", &format!("({}:1)", get_pod_ip(&master)));
    }
}

#[test]
fn pods_on_the_hosts_network_start_without_cluster_dns() {
    let namespace = operator::create_namespace(&[]);
    let mut template = build_template(
        "timeout 2 wget -O /dev/null http://$MASTER_ADDR:1; exec sleep 600",
        "",
    );
    template["spec"]["hostNetwork"] = true.into();
    namespace.create("jobs", &build_indexed_job(2, template));
    for pod in namespace.wait_for_pods("app=j", 2) {
        namespace.wait_for_log(&pod, "trainer", "(10.244.0.1:1)");
    }
}
