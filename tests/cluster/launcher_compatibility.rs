//! The label completes a job that needs it, and changes nothing for one that works without it.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::namespace::{as_array, as_str, parse_yaml};
use crate::operator::{self, INJECT};
use crate::workloads::{get_name, read_case};

/// Only a job that hangs reaches this. Loading PyTorch can take minutes on a busy machine.
const JOB_TIMEOUT: Duration = Duration::from_secs(600);
const LABEL: &str = "wait-for-master.io/inject: 'true'";
const TWO_SUMS: [&str; 2] = ["rank 0 of 2 sum 3", "rank 1 of 2 sum 3"];

/// What follows `RESULT` in the pods' logs, sorted, once all pods have ended. One that has not, or
/// has failed, gives a line that says so.
fn collect_results(manifests: &str, pods: usize, timeout: Duration) -> Vec<String> {
    let namespace = operator::create_namespace(&[]);
    namespace.apply(manifests);
    namespace.wait_for_pods("job-name", pods);
    let (deadline, phase) = (Instant::now() + timeout, |pod: &Value| {
        as_str(&pod["status"]["phase"]).to_owned()
    });
    let is_live = |pod: &Value| !["Succeeded", "Failed"].contains(&phase(pod).as_str());
    while Instant::now() < deadline && namespace.list("pods").iter().any(is_live) {
        std::thread::sleep(Duration::from_millis(500));
    }
    let (mut results, ended) = (Vec::new(), namespace.list("pods"));
    results.extend((ended.len() < pods).then(|| "a pod is gone".to_owned()));
    for pod in ended {
        let log = namespace.read_log(get_name(&pod), "main");
        results.extend(
            log.lines()
                .filter_map(|line| Some(line.split_once("RESULT ")?.1.to_owned())),
        );
        if phase(&pod) != "Succeeded" {
            eprintln!("{}: {log}", get_name(&pod));
            results.push(format!("a pod is {}", phase(&pod)));
        }
    }
    results.sort();
    results
}

fn remove_label(manifests: &str) -> String {
    assert!(manifests.contains(LABEL));
    manifests.replace(LABEL, "unlabelled: 'true'")
}

/// With no waiter, a pod that asks for its master too early would wait for the cached miss to expire.
fn assert_label_changes_no_result(name: &str, pods: usize, expected: &[&str]) {
    let labelled = read_case(name);
    std::thread::scope(|scope| {
        for manifests in [remove_label(&labelled), labelled.clone()] {
            scope.spawn(move || {
                assert_eq!(collect_results(&manifests, pods, JOB_TIMEOUT), expected)
            });
        }
    });
}

#[test]
fn check_on_one_pod_before_the_real_run() {
    let alone = "rank 0 of 1 sum 1";
    assert_label_changes_no_result(
        "local-check-first",
        2,
        &[alone, alone, TWO_SUMS[0], TWO_SUMS[1]],
    );
}

#[test]
fn two_jobs_with_torchruns_options_in_a_variable() {
    let sums = [
        "rank 0 of 3 sum 6",
        "rank 1 of 3 sum 6",
        "rank 2 of 3 sum 6",
    ];
    assert_label_changes_no_result("options-in-a-variable", 3, &sums);
}

#[test]
fn script_that_works_out_its_own_world_size() {
    assert_label_changes_no_result(
        "world-size-default",
        2,
        &["torchrun would get --nproc_per_node=8"; 2],
    );
}

#[test]
fn script_file_computes_world_size_in_a_job_with_no_subdomain() {
    let expected = ["torchrun would get --nproc_per_node=8"; 2];
    assert_label_changes_no_result("world-size-no-subdomain", 2, &expected);
}

#[test]
fn c10d_endpoint_is_localhost_on_rank_0_only() {
    assert_label_changes_no_result("false-warning", 2, &TWO_SUMS);
}

#[test]
fn worker_waits_for_the_master_in_a_scripts_flag() {
    let namespace = operator::create_namespace(&[]);
    namespace.apply(&read_case("master-in-flag"));
    namespace.wait_for_log("serve-1", "main", "RESULT");
    assert_eq!(
        namespace.read_log("serve-1", "main").trim(),
        "RESULT connected"
    );
}

#[test]
fn abbreviated_flag_for_one_node() {
    assert_label_changes_no_result("nnode-abbreviated", 2, &["rank 0 of 1 sum 1"; 2]);
}

#[test]
fn tool_that_reads_nnodes_forms_one_group() {
    assert_eq!(
        collect_results(&read_case("nnodes-variable"), 2, JOB_TIMEOUT),
        TWO_SUMS
    );
}

#[test]
fn c10d_forms_one_group_behind_a_service() {
    for name in ["c10d-own-endpoint", "c10d-unnamed-host"] {
        assert_eq!(
            collect_results(&read_case(name), 2, JOB_TIMEOUT),
            TWO_SUMS,
            "{name}"
        );
    }
}

/// The objects of a case with a change to its Job's pod, which is their last.
fn read_modified_case(name: &str, change: impl FnOnce(&mut Value)) -> String {
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&read_case(name)).unwrap();
    change(&mut objects.last_mut().unwrap()["spec"]["template"]["spec"]);
    objects
        .iter()
        .map(|object| format!("---\n{object}\n"))
        .collect()
}

/// The master is later than torchrun would wait for it.
#[test]
fn c10d_forms_one_group_on_the_hosts_network_with_a_late_master() {
    let manifests = read_modified_case("c10d-own-endpoint", |pod| {
        pod["hostNetwork"] = true.into();
        pod["dnsPolicy"] = "ClusterFirstWithHostNet".into();
        let delay = "[ $JOB_COMPLETION_INDEX != 0 ] || sleep 70";
        pod["initContainers"] =
            json!([{"name": "download", "image": "busybox:1", "command": ["sh", "-c", delay]}]);
        let script =
            "torchrun --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=ep-0.ep:29412 train.py";
        pod["containers"][0]["command"][2] = script.into();
        pod["containers"][0]["env"] = parse_yaml("[{name: GLOO_SOCKET_IFNAME, value: cni0}]");
    });
    assert_eq!(collect_results(&manifests, 2, JOB_TIMEOUT), TWO_SUMS);
}

#[test]
fn python_forms_one_group_at_a_service_that_selects_the_first_pod() {
    let manifests = read_modified_case("c10d-unnamed-host", |pod| {
        pod["containers"][0]["command"] = json!(["python", "train.py"]);
        pod["containers"][0]["env"] = parse_yaml("[{name: MASTER_ADDR, value: fq-head}]");
    });
    assert_eq!(collect_results(&manifests, 2, JOB_TIMEOUT), TWO_SUMS);
}

/// Prints its rank variables without importing PyTorch, so that only the launcher has to load it.
const PRINT_RANK_SCRIPT: &str = "import os, socket
e = os.environ
try: is_here = socket.gethostbyname(e['MASTER_ADDR']) in ('127.0.0.1', socket.gethostbyname(socket.gethostname()))
except OSError: is_here = False
os.write(1, f\"RESULT of {e['WORLD_SIZE']} rank {e['RANK']} {'at' if is_here else 'away from'} its master\\n\".encode())
";

fn build_manifests(shape: &Value) -> String {
    let index = json!({"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}});
    let variable = |(name, value): (&String, &Value)| match as_str(value) {
        "INDEX" => json!({"name": name, "valueFrom": index}),
        value => json!({"name": name, "value": value}),
    };
    let env = Vec::from_iter(shape["env"].as_object().into_iter().flatten().map(variable));
    let mut files = shape["files"].clone();
    files["train.py"] = PRINT_RANK_SCRIPT.into();
    let container = json!({
        "name": "main", "image": "pytorch/pytorch:2", "command": shape["command"], "env": env,
        "workingDir": "/app", "volumeMounts": [{"name": "app", "mountPath": "/app"}],
    });
    let pod = json!({"subdomain": "j", "restartPolicy": "Never", "containers": [container], "volumes": [{"name": "app", "configMap": {"name": "j"}}]});
    let service = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"job-name": "j"}});
    format!(
        "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: j}}, data: {files}}}\n---\n\
         {{apiVersion: v1, kind: Service, metadata: {{name: j}}, spec: {service}}}\n---\n\
         {{apiVersion: batch/v1, kind: Job, metadata: {{name: j}}, spec: {{completionMode: Indexed, completions: 2, parallelism: 2, \
           backoffLimitPerIndex: 0, template: {{metadata: {{labels: {{{}: 'true'}}}}, spec: {pod}}}}}}}",
        INJECT.0
    )
}

#[test]
#[ignore = "takes minutes; use tests/cluster/run public_shapes --ignored"]
fn public_shapes_train_as_their_file_says() {
    let compare = |shape: &Value| {
        let (labelled, timeout) = (build_manifests(shape), Duration::from_secs(60));
        let (without, with) = std::thread::scope(|scope| {
            let without = scope.spawn(|| collect_results(&remove_label(&labelled), 2, JOB_TIMEOUT));
            let with = collect_results(&labelled, 2, timeout);
            (without.join().unwrap(), with)
        });
        let size = shape["processes"].as_u64().unwrap();
        let all_of = |lines: &[String], size: u64| {
            lines
                .iter()
                .all(|line| line.starts_with(&format!("of {size} ")))
        };
        let found = match () {
            () if !all_of(&without, size) => "a wrong input",
            () if with == without => "same",
            () if all_of(&with, 2 * size) => "one group",
            () => "broken",
        };
        println!("{}: {found} {without:?} {with:?}", shape["name"]);
        (found != shape["with_label"].as_str().unwrap_or("same")).then(|| shape["name"].clone())
    };
    let shapes = parse_yaml(&read_case("shapes"));
    let wrong: Vec<Value> = std::thread::scope(|scope| {
        let shares = as_array(&shapes).chunks(as_array(&shapes).len().div_ceil(4));
        let threads = Vec::from_iter(
            shares.map(|share| scope.spawn(|| Vec::from_iter(share.iter().filter_map(compare)))),
        );
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    assert_eq!(wrong, [Value::Null; 0]);
}
