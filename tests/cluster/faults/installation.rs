//! The ways to install, configure, upgrade and remove the operator.

use serde_json::{Value, json};

use super::admission_load::assert_no_admission_fails;
use crate::jobs::build_idle_job;
use crate::lock_cluster;
use crate::manifests::{
    ON_CONFIG_MAP, WORKERS, add_config_map, build_idle_pod, build_idle_worker, build_worker,
    is_gated,
};
use crate::namespace::{BUSYBOX, Namespace, WAITER_IMAGE, as_str, get_names};
use crate::node::{
    Daemon, NODE_IP, build_command, call_api, get_cluster_directory, get_repository_path,
    run_command, try_run_command, wait_until, wait_until_some,
};
use crate::operator::{
    self, INJECT, OPERATOR_NAMESPACE, PODS, get_operator_namespace, is_operator_allowed,
    uninstall_with_crds,
};

fn is_injected(namespace: &Namespace) -> bool {
    namespace.dry_run(&build_idle_worker("trial")).unwrap()["spec"]["initContainers"].is_array()
}

/// The kubelet refreshes a pod's ConfigMap volumes each minute, or when the pod changes.
fn change_config(timeout: &str, applied: impl Fn(&operator::Replica) -> bool) {
    get_operator_namespace().patch(
        "configmaps/wait-for-master",
        &json!({"data": {"timeout": timeout}}),
    );
    for replica in operator::list_replicas() {
        wait_until("the new config", || {
            let annotation_patch =
                json!({"metadata": {"annotations": {"nudge": fastrand::u32(..).to_string()}}});
            get_operator_namespace().patch(&format!("pods/{}", replica.name), &annotation_patch);
            applied(&replica)
        });
    }
}

#[test]
fn changed_config_map_applies_at_once_and_a_broken_one_is_refused() {
    let _guard = lock_cluster();
    operator::install("");
    let namespace = Namespace::new(&[]);
    let is_timeout_applied = || {
        namespace
            .dry_run(&build_idle_worker("worker"))
            .unwrap()
            .to_string()
            .contains("--timeout=7m")
    };
    let restarts = || {
        operator::list_replicas()
            .iter()
            .map(|replica| replica.restarts)
            .sum::<u64>()
    };
    let before = restarts();
    change_config("7m", |replica| {
        replica.read_log().contains("applied a new config")
    });
    assert!(is_timeout_applied());
    change_config("soon", |replica| {
        replica.get_metric("config_valid", &[]) == Some(0.0)
    });
    assert!(is_timeout_applied() && restarts() == before);
    let killed_replica = operator::list_replicas().remove(0);
    assert!(
        killed_replica
            .read_log()
            .contains("keeping the last good config")
    );

    killed_replica.kill();
    let pod = get_operator_namespace().wait_for_value(
        &format!("pods/{}", killed_replica.name),
        "/status/containerStatuses/0/lastState/terminated/exitCode",
        2,
    );
    assert!(
        pod["status"].to_string().contains(r#"timeout \"soon\""#),
        "{}",
        pod["status"]
    );
    operator::uninstall();
}

#[test]
fn operator_outside_the_cluster_renders_kubeflows_template_file_which_then_runs() {
    let _guard = lock_cluster();
    operator::install(&format!(
        "--set operator.replicas=0 --set operator.url=https://{NODE_IP}:9443"
    ));
    wait_until("the replicas to end", || {
        get_operator_namespace().list(PODS).is_empty()
    });
    std::fs::copy(
        get_cluster_directory().join("kubeconfig"),
        "/run/operator.kubeconfig",
    )
    .unwrap();
    run_command(&format!(
        "kubectl --kubeconfig /run/operator.kubeconfig config set-context --current --namespace {OPERATOR_NAMESPACE}"
    ));
    std::fs::write("/run/operator.conf", format!("image={BUSYBOX}\n")).unwrap();
    let mut outside = build_command(&get_repository_path(
        "target/images/wait-for-master-operator",
    ));
    outside.args([
        "--kubeconfig=/run/operator.kubeconfig",
        "--config=/run/operator.conf",
        "--listen",
        &format!("{NODE_IP}:9443"),
    ]);
    outside.args([
        "--init-container-template-file",
        &get_repository_path("tests/operator/kubeflow-template.yaml"),
    ]);
    let _outside = Daemon(outside.spawn().unwrap());

    let namespace = Namespace::new(&[]);
    let pod = build_worker(
        "worker",
        &format!("master.{}.svc.cluster.local", namespace.name),
    );
    let created = wait_until_some("an admission", || {
        call_api("POST", &namespace.build_path("pods"), &pod).ok()
    });
    assert_eq!(
        get_names(&created["spec"]["initContainers"]),
        ["init-pytorch"]
    );
    namespace.wait_for_log("worker", "init-pytorch", "waiting for master");
    namespace.start_master("master");
    namespace.wait_for_value(
        "pods/worker",
        "/status/initContainerStatuses/0/state/terminated/exitCode",
        0,
    );
}

#[test]
fn helm_upgrade_replaces_every_replica_under_load() {
    let _guard = lock_cluster();
    operator::install("");
    let old: Vec<String> = operator::list_replicas()
        .into_iter()
        .map(|replica| replica.name)
        .collect();
    assert_no_admission_fails(|| operator::install("--set operator.threadiness=7"));
    assert!(
        operator::list_replicas()
            .iter()
            .all(|replica| !old.contains(&replica.name))
    );
}

#[test]
fn helm_upgrade_to_a_broken_config_fails_while_the_old_replicas_serve() {
    let _guard = lock_cluster();
    operator::install("");
    let upgrade = format!(
        "upgrade wfm {} -n {OPERATOR_NAMESPACE} --reset-then-reuse-values --wait --timeout 15s --set waiter.resources.limits.memory=32MB",
        get_repository_path("deploy/helm")
    );
    let error = try_run_command("helm", &upgrade.split(' ').collect::<Vec<_>>(), "").unwrap_err();
    assert!(
        error.contains("UPGRADE FAILED") && is_injected(&Namespace::new(&[])),
        "{error}"
    );
    wait_until("a refusal", || {
        get_operator_namespace()
            .list(PODS)
            .iter()
            .any(|pod| pod["status"].to_string().contains("32MB"))
    });
    run_command(&format!("helm rollback wfm -n {OPERATOR_NAMESPACE} --wait"));
}

#[test]
fn helm_uninstall_releases_gated_pods_and_keeps_users_objects() {
    let _guard = lock_cluster();
    operator::install("");
    let namespace = Namespace::new(&[INJECT]);
    namespace.add_rendezvous("r", &format!("{WORKERS}, {ON_CONFIG_MAP}"));
    assert!(is_gated(
        &namespace.create("pods", &build_idle_pod("worker"))
    ));
    operator::uninstall();
    assert!(!is_gated(&namespace.get("pods/worker").unwrap()));
    assert!(!is_injected(&namespace));

    operator::install("");
    assert!(is_gated(
        &namespace.create("pods", &build_idle_pod("later"))
    ));
}

/// Helm 3 patches on the client's side, so it must also leave the operator's `caBundle` alone.
#[test]
fn helm_3_installs_upgrades_and_uninstalls_it_too() {
    let _guard = lock_cluster();
    uninstall_with_crds();
    let helm = |arguments: &str| run_command(&format!("/opt/helm3/bin/helm {arguments}"));
    assert!(helm("version --short").starts_with("v3."));
    let chart = format!(
        "{} -n {OPERATOR_NAMESPACE} --wait",
        get_repository_path("deploy/helm")
    );
    helm(&format!(
        "install wfm {chart} --create-namespace \
         --set operator.image=sandbox.test/operator:1 --set waiter.image={WAITER_IMAGE}"
    ));
    let namespace = Namespace::new(&[INJECT]);
    namespace.add_rendezvous("r", &format!("{WORKERS}, {ON_CONFIG_MAP}"));
    assert!(is_injected(&namespace));

    assert_no_admission_fails(|| {
        helm(&format!(
            "upgrade wfm {chart} --reset-then-reuse-values --set waiter.timeout=7m"
        ));
        operator::wait_for_old_replicas();
    });
    let admitted = namespace.dry_run(&build_idle_worker("trial")).unwrap();
    assert!(admitted.to_string().contains("--timeout=7m"), "{admitted}");

    assert!(is_gated(
        &namespace.create("pods", &build_idle_pod("worker"))
    ));
    helm(&format!("uninstall wfm -n {OPERATOR_NAMESPACE} --wait"));
    assert!(!is_gated(&namespace.get("pods/worker").unwrap()));
    uninstall_with_crds();
}

#[test]
fn operator_injects_without_the_definitions_and_starts_their_controllers_when_they_come() {
    let _guard = lock_cluster();
    uninstall_with_crds();
    operator::install("--set crds.install=false");
    let (namespace, leader) = (Namespace::new(&[INJECT]), operator::find_leader());
    assert!(is_injected(&namespace));
    wait_until("a complaint", || {
        leader.read_log().contains("rendezvousjobs")
    });

    operator::install("");
    namespace.add_rendezvous("r", &format!("{WORKERS}, {ON_CONFIG_MAP}"));
    wait_until("every replica to watch", || {
        operator::list_replicas()
            .iter()
            .all(|replica| replica.read_log().contains("watching"))
    });
    assert!(is_gated(
        &namespace.create("pods", &build_idle_pod("worker"))
    ));
    add_config_map(&namespace, "data");
    namespace.wait_for_release("worker");
    namespace.create("rendezvousjobs", &build_idle_job(""));
    namespace.wait_for_pods("wait-for-master.io/job=j", 3);
    let log = leader.read_log();
    let warnings = log
        .lines()
        .filter(|line| line.contains("is not installed") && line.ends_with("/rendezvous"));
    assert_eq!(warnings.count(), 1, "{log}");
    assert!(
        operator::list_replicas()
            .iter()
            .all(|replica| replica.restarts == 0)
    );
}

#[test]
fn jobs_can_be_turned_off() {
    let _guard = lock_cluster();
    uninstall_with_crds();
    operator::install("--set jobs.enabled=false");
    assert!(
        !run_command("kubectl get crd").contains("rendezvousjobs")
            && !is_operator_allowed("create", "jobs.batch", "default")
    );
    let namespace = Namespace::new(&[INJECT]);
    namespace.add_rendezvous("r", WORKERS);
    assert!(
        is_injected(&namespace)
            && !operator::find_leader()
                .read_log()
                .contains("rendezvousjobs")
    );
}

#[test]
fn namespaced_operator_has_no_permissions_in_other_namespaces() {
    let _guard = lock_cluster();
    operator::uninstall();
    let (served, other) = (Namespace::new(&[INJECT]), Namespace::new(&[INJECT]));
    operator::install(&format!("--set watchNamespace={}", served.name));
    assert!(
        is_injected(&served)
            && !is_injected(&other)
            && !is_operator_allowed("list", "pods", &other.name)
    );
    served.add_rendezvous("r", &format!("{WORKERS}, {ON_CONFIG_MAP}"));
    assert!(is_gated(&served.create("pods", &build_idle_pod("worker"))));
    operator::uninstall();
    assert!(!is_gated(&served.get("pods/worker").unwrap()));
}

#[test]
fn plain_manifests_install_it_too() {
    let _guard = lock_cluster();
    uninstall_with_crds();
    let manifests = std::fs::read_to_string(get_repository_path("deploy/install.yaml")).unwrap();
    let version = env!("CARGO_PKG_VERSION");
    let manifests = manifests
        .replace(
            &format!("registry.example/wait-for-master-operator:{version}"),
            "sandbox.test/operator:1",
        )
        .replace(
            &format!("registry.example/wait-for-master:{version}"),
            WAITER_IMAGE,
        );
    try_run_command("kubectl", &["apply", "-f", "-"], &manifests).unwrap();
    run_command(
        "kubectl -n wait-for-master rollout status deployment/wait-for-master --timeout=3m",
    );
    let admitted: Result<Value, String> = Namespace::new(&[]).dry_run(&build_idle_worker("worker"));
    try_run_command(
        "kubectl",
        &[
            "delete",
            "-f",
            "-",
            "-l",
            "app.kubernetes.io/name=wait-for-master",
        ],
        &manifests,
    )
    .unwrap();
    let left = try_run_command(
        "kubectl",
        &["get", "-f", "-", "--ignore-not-found", "-o", "name"],
        &manifests,
    )
    .unwrap();
    try_run_command(
        "kubectl",
        &["delete", "-f", "-", "--ignore-not-found"],
        &manifests,
    )
    .unwrap();
    let kinds: Vec<&str> = left
        .lines()
        .filter_map(|line| line.split(['.', '/']).next())
        .collect();
    assert_eq!(
        kinds,
        [
            "namespace",
            "customresourcedefinition",
            "customresourcedefinition"
        ]
    );
    assert_eq!(
        as_str(&admitted.unwrap()["spec"]["initContainers"][0]["image"]),
        WAITER_IMAGE
    );
}
