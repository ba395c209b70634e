//! The waiter's image in real pods, with no operator.

use serde_json::{Value, json};

use crate::namespace::{
    Namespace, RESTRICTED, WAITER_IMAGE, as_str, build_restricted_pod, parse_yaml, read_example,
};
use crate::node::{get_repository_path, run_command, try_run_command, wait_until_some};

const WAITER: &str = "wait-for-master";

/// Starts the master once `pod` is seen waiting for it, and returns the master's address.
fn start_master_late(namespace: &Namespace, pod: &str) -> String {
    namespace.wait_for_log(pod, WAITER, "no-such-name");
    assert_eq!(
        namespace.get(&format!("pods/{pod}")).unwrap()["status"]["phase"],
        "Pending"
    );
    namespace.start_master("master")
}

fn build_waiter_pod(arguments: &[&str]) -> Value {
    json!({"metadata": {"name": "worker"}, "spec": {"restartPolicy": "Never",
        "containers": [{"name": WAITER, "image": WAITER_IMAGE, "args": arguments}]}})
}

fn wait_for_exit(namespace: &Namespace) -> (i64, String) {
    let pointer = "/status/containerStatuses/0/state/terminated";
    let end = wait_until_some("the waiter to end", || {
        namespace.get("pods/worker")?.pointer(pointer).cloned()
    });
    (
        end["exitCode"].as_i64().unwrap(),
        as_str(&end["message"]).to_owned(),
    )
}

#[test]
fn worker_waits_for_a_late_master_and_sources_the_file() {
    let namespace = Namespace::new(&[]);
    namespace.apply_example("init-container.yaml");
    let ip = start_master_late(&namespace, "worker");
    namespace.wait_for_phase("worker", "Succeeded");
    let seen = namespace.read_log("worker", "trainer");
    for line in [
        &format!("MASTER_IP={ip}\n"),
        "MASTER_ENDPOINT=master:29500\n",
        "PET_NODE_RANK=1\n",
    ] {
        assert!(seen.contains(line), "{seen}");
    }
    assert!(!namespace.read_log("worker", WAITER).contains("cached-miss"));
}

#[test]
fn kubelet_reads_the_file_through_file_key_ref() {
    let namespace = Namespace::new(&[]);
    namespace.apply_example("file-key-ref.yaml");
    let ip = start_master_late(&namespace, "worker");
    namespace.wait_for_log("worker", "trainer", &format!("MASTER_IP={ip}\n"));
}

#[test]
fn flags_come_from_a_mounted_config_map_and_from_env_from() {
    let namespace = Namespace::new(&[]);
    namespace.apply_example("config-map.yaml");
    start_master_late(&namespace, "worker");
    namespace.wait_for_phase("worker", "Succeeded");
    let log = namespace.read_log("worker", WAITER);
    assert!(
        log.contains(r#""timeout":"1h""#) && log.contains("WORLD_SIZE='8'"),
        "{log}"
    );
}

#[test]
fn job_with_a_sidecar_completes() {
    let namespace = Namespace::new(&[]);
    namespace.apply_example("sidecar.yaml");
    let pod = namespace.wait_for_pods("job-name=worker", 1).remove(0);
    let ip = start_master_late(&namespace, &pod);
    namespace.wait_for_value("jobs/worker", "/status/succeeded", 1);
    assert!(
        namespace
            .read_log(&pod, "trainer")
            .contains(&format!("MASTER_IP='{ip}'"))
    );
    namespace.wait_for_value(
        &format!("pods/{pod}"),
        "/status/initContainerStatuses/0/state/terminated/exitCode",
        0,
    );
}

#[test]
fn sidecar_follows_a_master_that_is_recreated_with_a_new_address() {
    let namespace = Namespace::new(&[]);
    let follow = r#"[sh, -c, "while sleep 0.5; do grep MASTER_IP /run/rendezvous/env; done"]"#;
    namespace.apply(&read_example("sidecar.yaml").replace("[cat, /run/rendezvous/env]", follow));
    let pod = namespace.wait_for_pods("job-name=worker", 1).remove(0);
    let first = start_master_late(&namespace, &pod);
    namespace.wait_for_log(&pod, "trainer", &format!("'{first}'"));
    namespace.delete("pods/master");
    let second = namespace.start_master("master");
    assert_ne!(first, second);
    namespace.wait_for_log(&pod, "trainer", &format!("'{second}'"));
}

#[test]
fn describe_shows_why_a_host_network_pod_timed_out() {
    let namespace = Namespace::new(&[]);
    let mut pod = build_waiter_pod(&[
        "master",
        "--timeout=2s",
        "--nameserver",
        crate::node::NODE_IP,
    ]);
    pod["spec"]["hostNetwork"] = true.into();
    namespace.create("pods", &pod);
    assert_eq!(wait_for_exit(&namespace).0, 124);
    let described = namespace.kubectl("describe pod worker");
    assert!(
        described.contains("timed out after 2s waiting for master: no-such-name"),
        "{described}"
    );
    assert!(
        described.contains("with hostNetwork, set dnsPolicy: ClusterFirstWithHostNet"),
        "{described}"
    );
}

#[test]
fn process_1_obeys_sigterm() {
    let namespace = Namespace::new(&[]);
    let mut pod = build_waiter_pod(&["master"]);
    pod["metadata"]["finalizers"] = json!(["example.com/keep-status"]);
    namespace.create("pods", &pod);
    namespace.wait_for_log("worker", WAITER, "no-such-name");
    namespace.kubectl("delete pod worker --wait=false");
    let (code, message) = wait_for_exit(&namespace);
    namespace.patch("pods/worker", &json!({"metadata": {"finalizers": null}}));
    assert!(
        code == 143 && message.contains("signal 15"),
        "{code} {message}"
    );
}

#[test]
fn read_only_volume_is_a_clear_error() {
    let namespace = Namespace::new(&[]);
    let mut pod = build_waiter_pod(&["master", "--env-file=/volume/env"]);
    pod["spec"]["volumes"] = json!([{"name": "v", "emptyDir": {}}]);
    pod["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "v", "mountPath": "/volume", "readOnly": true}]);
    namespace.create("pods", &pod);
    let (code, message) = wait_for_exit(&namespace);
    assert!(
        code == 1 && message.contains("/volume/env: Read-only file system"),
        "{code} {message}"
    );
}

#[test]
fn full_volume_is_a_clear_error_and_leaves_no_part_of_a_file() {
    let script = "mkdir -p /run/full && mount -t tmpfs -o size=4k tmpfs /run/full && cd /run/full && echo x >filler
        $0 --nameserver 127.0.0.1 -q --env-file env 127.0.0.1 2>&1; echo exit $? with $(ls -A)";
    let output = try_run_command(
        "unshare",
        &[
            "--mount",
            "sh",
            "-c",
            script,
            &get_repository_path("target/images/wait-for-master"),
        ],
        "",
    )
    .unwrap();
    assert!(
        output.contains("No space left on device") && output.ends_with("exit 1 with filler\n"),
        "{output}"
    );
}

#[test]
fn image_is_one_file_run_as_user_65532() {
    let archive = get_repository_path("target/images/waiter.tar");
    let file = |name: &str| {
        serde_json::from_str::<Value>(&run_command(&format!("tar -xOf {archive} {name}"))).unwrap()
    };
    let manifest = &file("manifest.json")[0];
    let config = &file(as_str(&manifest["Config"]))["config"];
    assert_eq!(
        (&config["User"], &config["Entrypoint"]),
        (&json!("65532:65532"), &json!(["/wait-for-master"]))
    );
    let list = |layer: &Value| {
        try_run_command(
            "sh",
            &["-c", "tar -xOf $0 $1 | tar -t", &archive, as_str(layer)],
            "",
        )
        .unwrap()
    };
    assert_eq!(
        manifest["Layers"]
            .as_array()
            .unwrap()
            .iter()
            .map(list)
            .collect::<String>(),
        "wait-for-master\n"
    );
}

#[test]
fn kubeflow_template_makes_a_restricted_worker_wait() {
    let namespace = Namespace::new(&[RESTRICTED]);
    namespace.kubectl(&format!(
        "apply -f {}",
        get_repository_path("deploy/kubeflow/configmap.yaml")
    ));
    namespace.kubectl(
        "create deployment training-operator --image=example/training-operator --replicas=0",
    );
    let patch = get_repository_path("deploy/kubeflow/deployment-patch.yaml");
    namespace.kubectl(&format!(
        "patch deployment training-operator --patch-file {patch}"
    ));

    // Follow the flags as the training operator would.
    let spec = &namespace.get("deployments/training-operator").unwrap()["spec"]["template"]["spec"];
    let operator = &spec["containers"][0];
    let flag = |index: usize| as_str(&operator["args"][index]).split_once('=').unwrap().1;
    let key = flag(1)
        .strip_prefix(as_str(&operator["volumeMounts"][0]["mountPath"]))
        .unwrap()
        .trim_start_matches('/');
    let config_map = namespace
        .get(&format!(
            "configmaps/{}",
            as_str(&spec["volumes"][0]["configMap"]["name"])
        ))
        .unwrap();
    let filled = as_str(&config_map["data"][key]).replace("{{.InitContainerImage}}", flag(0));

    let mut worker = build_restricted_pod("worker", "nslookup mnist-master-0 | grep Name:");
    worker["spec"]["initContainers"] =
        parse_yaml(&filled.replace("{{.MasterAddr}}", "mnist-master-0"));
    namespace.apply(&worker.to_string());
    namespace.wait_for_log("worker", "init-pytorch", "no-such-name");
    namespace.start_master("mnist-master-0");
    namespace.wait_for_phase("worker", "Succeeded");
}
