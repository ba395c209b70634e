//! What the chart refuses and renders, and its values that place the operator's pods.

use crate::lock_cluster;
use crate::manifests::build_idle_worker;
use crate::namespace::{Namespace, RESTRICTED, parse_yaml};
use crate::node::{NODE_IP, get_repository_path, run_command, try_run_command};
use crate::operator::{self, OPERATOR_NAMESPACE, PODS, get_operator_namespace};

fn set_pod_security_level(level: &str) {
    run_command(&format!(
        "kubectl label --overwrite namespace {OPERATOR_NAMESPACE} {}={level}",
        RESTRICTED.0
    ));
}

#[test]
fn operator_on_the_hosts_network_is_placed_as_asked_and_can_be_replaced_on_one_node() {
    let _guard = lock_cluster();
    operator::install("--set operator.replicas=0");
    set_pod_security_level("privileged");
    let avoid = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.\
                 nodeSelectorTerms[0].matchExpressions[0]";
    let spread = "topologySpreadConstraints[0]";
    let values = [
        "replicas=1".to_owned(),
        "hostNetwork=true".into(),
        "port=9444".into(),
        "podLabels.team=platform".into(),
        format!("{avoid}.key=gpu"),
        format!("{avoid}.operator=DoesNotExist"),
        format!("{spread}.maxSkew=2"),
        format!("{spread}.topologyKey=zone"),
        format!("{spread}.whenUnsatisfiable=ScheduleAnyway"),
    ];
    let values = values
        .map(|value| format!("--set operator.{value}"))
        .join(" ");
    for round in ["first", "second"] {
        operator::install(&format!(
            "{values} --set operator.podAnnotations.round={round}"
        ));
    }

    let pod = get_operator_namespace().list(PODS).remove(0);
    assert_eq!(pod["status"]["podIP"], NODE_IP);
    assert_eq!(pod["metadata"]["labels"]["team"], "platform");
    assert_eq!(pod["metadata"]["annotations"]["round"], "second");
    assert!(pod["spec"]["affinity"]["nodeAffinity"].is_object());
    let spread = &pod["spec"]["topologySpreadConstraints"][0];
    assert_eq!(spread["topologyKey"], "zone");
    assert!(spread["labelSelector"]["matchLabels"].is_object());
    let namespace = Namespace::new(&[]);
    let injected = crate::node::wait_until_some("admission", || {
        namespace.dry_run(&build_idle_worker("w")).ok()
    });
    assert!(injected["spec"]["initContainers"].is_array());
    operator::uninstall();
    set_pod_security_level(RESTRICTED.1);
}

fn render_chart(arguments: &str) -> Result<String, String> {
    let line = format!(
        "template wfm {} {arguments}",
        get_repository_path("deploy/helm")
    );
    try_run_command("helm", &Vec::from_iter(line.split_whitespace()), "")
}

fn format_image_values(operator: &str, waiter: &str) -> String {
    format!("--set operator.image={operator} --set waiter.image={waiter}")
}

#[test]
fn images_of_two_versions_are_refused_with_a_remedy_that_works() {
    let current = env!("CARGO_PKG_VERSION");
    for (values, remedy) in [
        (
            "--set waiter.image=w:0.2.0".to_owned(),
            format!("waiter.image=w:{current}"),
        ),
        (
            "--set operator.image=o:0.2.0".to_owned(),
            format!("operator.image=o:{current}"),
        ),
        (
            format_image_values("o:7.1.10", "w:7.1.1"),
            "waiter.image=w:7.1.10".to_owned(),
        ),
        (
            format_image_values("o:7.1.0", "w:7.10"),
            "waiter.image=w:7.1.0".to_owned(),
        ),
        (
            format_image_values("o:7.1.0", "registry.example:5000/w:v7.0.0-arm64@sha256:12"),
            "waiter.image=registry.example:5000/w:v7.1.0-arm64".to_owned(),
        ),
    ] {
        let refusal = render_chart(&values).unwrap_err();
        assert!(refusal.contains(&format!("--set {remedy}\n")), "{refusal}");
        render_chart(&format!("{values} --set {remedy}")).unwrap();
    }
}

#[test]
fn images_that_may_be_of_one_version_are_accepted() {
    for waiter in [
        "w:v7.1.0-arm64",
        "w:7.1",
        "w:latest",
        "w:1a2b3c4",
        "w@sha256:12",
        "192.0.2.1:5000/w",
    ] {
        render_chart(&format_image_values("o:7.1.0", waiter)).unwrap();
    }
    // A template runs any image in place of the waiter.
    render_chart("--set waiter.image=busybox:1.37.0 --set-json waiter.template=\"[{name:w}]\"")
        .unwrap();
}

#[test]
fn webhook_opts_out_of_the_admissions_enforcer_of_aks() {
    let webhook = parse_yaml(&render_chart("--show-only templates/webhook.yaml").unwrap());
    assert_eq!(
        webhook["metadata"]["annotations"]["admissions.enforcer/disabled"],
        "true"
    );
}
