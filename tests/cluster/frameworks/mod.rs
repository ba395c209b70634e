//! Jobs of the frameworks that CI does not install.

use serde_json::{Value, json};

use crate::namespace::{as_str, parse_yaml};
use crate::node::wait_until_some;
use crate::operator;
use crate::workloads::{add_startup_delay, build_indexed_job, build_template, get_name};

fn assert_rank_sum(name: &str, manifest: &str) {
    let namespace = operator::create_namespace(&[]);
    namespace.apply(manifest);
    let job = format!("rendezvousjobs/{name}");
    let ended = wait_until_some("the job's end", || {
        namespace
            .get(&job)
            .filter(|job| job["status"]["completionTime"].is_string())
    });
    assert_eq!(
        as_str(&ended["status"]["phase"]),
        "Succeeded",
        "{}",
        ended["status"]
    );
    for (rank, pod) in namespace
        .wait_for_pods(&format!("wait-for-master.io/job={name}"), 2)
        .iter()
        .enumerate()
    {
        let log = namespace.read_log(pod, "trainer");
        let result = log
            .lines()
            .find(|line| line.starts_with(&format!("rank {rank} of 2: sum 3 ")));
        println!("{name}: {}", result.expect(&log));
    }
}

#[test]
#[ignore = "needs JAX; use tests/cluster/frameworks/run"]
fn jax_distributed() {
    assert_rank_sum("jax", include_str!("jax.yaml"));
}

#[test]
#[ignore = "needs TensorFlow; use tests/cluster/frameworks/run"]
fn tensorflow_multi_worker_mirrored_strategy() {
    assert_rank_sum("tensorflow", include_str!("tensorflow.yaml"));
}

/// An Indexed Job whose pods look like those of Trainer's runtime. Its master is late.
fn build_runtime_job(runtime: &Value, settings: &str) -> Value {
    let mut template = build_template("", settings);
    add_startup_delay(&mut template, 0, 8);
    template["metadata"]["labels"]["jobset.sigs.k8s.io/jobset-name"] = "j".into();
    template["metadata"]["labels"]["jobset.sigs.k8s.io/replicatedjob-name"] = "node".into();
    template["spec"]["subdomain"] = "j".into();
    let mut job = build_indexed_job(2, template);
    let index = "metadata.annotations['batch.kubernetes.io/job-completion-index']";
    let rank = json!({"name": runtime["rank"], "valueFrom": {"fieldRef": {"fieldPath": index}}});
    let given = runtime["env"].as_object().unwrap().iter();
    let given = given.map(|(name, value)| json!({"name": name, "value": value}));
    job["spec"]["template"]["spec"]["containers"][0] = json!({
        "name": "trainer", "image": "registry.example/frameworks:1",
        "command": ["python", "-c", runtime["program"]], "env": Value::from_iter(given.chain([rank])),
    });
    job["spec"]["backoffLimitPerIndex"] = 0.into();
    job
}

#[test]
#[ignore = "needs JAX and XGBoost; use tests/cluster/frameworks/run"]
fn trainers_runtimes_wait_for_a_late_master_and_can_have_a_barrier() {
    let runtimes = parse_yaml(include_str!("trainer-runtimes.yaml"));
    for runtime in ["jax", "xgboost"] {
        for (settings, wait) in [("", "master-starting"), ("barrier: true", "barrier")] {
            let namespace = operator::create_namespace(&[]);
            let spec = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"app": "j"}});
            namespace.create(
                "services",
                &json!({"metadata": {"name": "j"}, "spec": spec}),
            );
            namespace.apply(&build_runtime_job(&runtimes[runtime], settings).to_string());
            let pods = [0, 1].map(|index| namespace.wait_for_pod_index(index, &[]));
            for (rank, pod) in pods.iter().map(get_name).enumerate() {
                namespace.wait_for_phase(pod, "Succeeded");
                let log = namespace.read_log(pod, "trainer");
                assert!(log.contains(&format!("rank {rank} of 2: sum 3 ")), "{log}");
                println!("{runtime}: {}", log.lines().last().unwrap());
            }
            let log = namespace.read_log(get_name(&pods[1]), "wait-for-master");
            assert!(log.contains(wait) && !log.contains("WARN"), "{log}");
        }
    }
}
