//! Installs `deploy/` as a kustomize base, with the manual's kustomization.

use serde_json::{Value, json};

use crate::admission_policy::dry_run_as;
use crate::lock_cluster;
use crate::manifests::build_idle_worker;
use crate::namespace::{Namespace, WAITER_IMAGE, as_array, parse_yaml};
use crate::node::{call_api, get_repository_path, run_command, wait_until_some};
use crate::operator::{self, WEBHOOKS};

const MANUAL: &str = include_str!("../../../docs/operator.md");
const OPERATOR_NAMESPACE: &str = "ml-platform";

/// Returns the directory of the manual's kustomization, with the test cluster's images.
fn write_kustomization(parent: &std::path::Path) -> String {
    let (_, example) = MANUAL.split_once("```yaml\n").unwrap();
    let mut kustomization = parse_yaml(example.split("```").next().unwrap());
    for (index, name) in ["operator", "waiter"].into_iter().enumerate() {
        kustomization["images"][index]["newName"] = format!("sandbox.test/{name}").into();
        kustomization["images"][index]["newTag"] = "1".into();
    }
    std::os::unix::fs::symlink(get_repository_path(""), parent.join("wait-for-master")).unwrap();
    let directory = parent.join("overlay");
    std::fs::create_dir(&directory).unwrap();
    std::fs::write(
        directory.join("kustomization.yaml"),
        kustomization.to_string(),
    )
    .unwrap();
    directory.display().to_string()
}

#[test]
fn kustomize_changes_both_images_and_moves_the_webhook_and_the_policy() {
    let _guard = lock_cluster();
    operator::uninstall_with_crds();
    let parent = tempfile::tempdir().unwrap();
    let directory = write_kustomization(parent.path());
    run_command(&format!("kubectl apply -k {directory}"));
    run_command(&format!(
        "kubectl -n {OPERATOR_NAMESPACE} rollout status deployment/wait-for-master --timeout=3m"
    ));

    // Helm can't install over these objects, so they are deleted before any assertion.
    let namespace = Namespace::new(&[]);
    let injected = wait_until_some("admission", || {
        namespace.dry_run(&build_idle_worker("w")).ok()
    });
    let configuration = call_api("GET", WEBHOOKS, &Value::Null).unwrap();
    let service = json!({"metadata": {"name": "s"}, "spec": {"clusterIP": "None"}});
    let replies = [OPERATOR_NAMESPACE, &namespace.name].map(|name| {
        let path = format!("/api/v1/namespaces/{name}/services");
        dry_run_as(OPERATOR_NAMESPACE, "POST", &path, &service).err()
    });
    run_command(&format!(
        "kubectl delete -k {directory} -l app.kubernetes.io/name=wait-for-master"
    ));
    run_command(&format!("kubectl delete -k {directory} --ignore-not-found"));

    assert_eq!(injected["spec"]["initContainers"][0]["image"], WAITER_IMAGE);
    assert_eq!(as_array(&configuration["webhooks"]).len(), 2);
    for webhook in as_array(&configuration["webhooks"]) {
        let excluded = &webhook["namespaceSelector"]["matchExpressions"][0]["values"];
        assert_eq!(*excluded, json!(["kube-system", OPERATOR_NAMESPACE]));
    }
    for (reply, expected) in replies
        .into_iter()
        .zip(["its own namespace", "with the label"])
    {
        let reply = reply.expect("the policy must deny the Service");
        assert!(reply.contains(expected), "{reply}");
    }
}
