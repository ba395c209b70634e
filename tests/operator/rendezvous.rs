//! How a Rendezvous affects a pod at admission: its selection, settings, scheduling gate and
//! subset.

use serde_json::json;

use crate::harness::{InjectOutput, build_pod, build_rendezvous, dump_env, parse_yaml, run_inject};

const EVERY_POD: &str = "targetFilter: {selector: {}}";

fn format_owner_reference(api_version: &str, kind: &str) -> String {
    format!(
        "ownerReferences: [{{apiVersion: {api_version}, kind: {kind}, name: w, uid: u, controller: true}}]"
    )
}

fn is_gated(result: &InjectOutput) -> bool {
    result.pod["spec"]["schedulingGates"]
        .to_string()
        .contains("wait-for-master.io/rendezvous")
}

#[test]
fn target_ref_matches_the_pod_or_any_of_its_owners() {
    let job = parse_yaml(&format!(
        "{{apiVersion: batch/v1, kind: Job, metadata: {{name: w, {}}}}}",
        format_owner_reference("jobset.x-k8s.io/v1alpha2", "JobSet")
    ));
    let child = build_pod(&format!(
        "{{metadata: {{labels: {{a: b}}, {}}}}}",
        format_owner_reference("batch/v1", "Job")
    ));
    for (target, selected) in [
        ("targetRef: {apiVersion: v1, kind: Pod, name: p}", true),
        (
            "targetRef: {apiVersion: batch/v1, kind: Job, name: w}",
            true,
        ),
        (
            "targetRef: {apiVersion: jobset.x-k8s.io/v1, kind: JobSet, name: w}",
            true,
        ),
        (
            "targetRef: {apiVersion: batch.volcano.sh/v1alpha1, kind: Job, name: w}",
            false,
        ),
        (
            "targetRef: {apiVersion: batch/v1, kind: Job, name: other}",
            false,
        ),
        (
            "targetRef: {apiVersion: batch/v1, kind: Job, name: w}, targetFilter: {selector: {matchLabels: {a: c}}}",
            false,
        ),
        (
            "targetFilter: {selector: {matchExpressions: [{key: a, operator: In, values: [b]}]}}",
            true,
        ),
    ] {
        let result = run_inject(&[
            child.clone(),
            job.clone(),
            build_rendezvous(&format!("{target}, master: {{address: m}}")),
        ]);
        assert_eq!(!result.init_names().is_empty(), selected, "{target}");
    }
}

#[test]
fn spec_overrides_the_config_but_not_an_annotation_and_sets_no_rank() {
    let spec = build_rendezvous(&format!(
        "{EVERY_POD}, master: {{address: m}}, port: 7, timeout: 5m, probe: true, framework: pytorch"
    ));
    let result = run_inject(&[
        build_pod("{metadata: {annotations: {wait-for-master.io/timeout: 1m}}}"),
        spec,
    ]);
    assert!(
        result
            .waiter_args()
            .starts_with("m:7 --role=worker --lenient=true --probe=true --timeout=1m "),
        "{result:?}"
    );
    assert_eq!(
        dump_env(result.app()),
        "MASTER_ADDR=m MASTER_PORT=7 PET_MASTER_ADDR=m PET_MASTER_PORT=7"
    );
}

#[test]
fn master_gate_is_not_added_to_the_master_gangs_or_bound_pods() {
    let inject_gated = |master: &str, changes: &str| {
        run_inject(&[
            build_pod(changes),
            build_rendezvous(&format!(
                "{EVERY_POD}, master: {master}, gate: {{master: true}}"
            )),
        ])
    };
    let worker = inject_gated("{address: m}", "{spec: {schedulingGates: [{name: other}]}}");
    assert_eq!(
        worker.pod["spec"]["schedulingGates"],
        json!([{"name": "other"}, {"name": "wait-for-master.io/rendezvous"}])
    );
    assert!(!is_gated(&inject_gated("{address: p.ns.svc}", "{}")));
    assert!(!is_gated(&inject_gated(
        "{selector: {matchLabels: {role: master}}}",
        "{metadata: {labels: {role: master}}}"
    )));
    assert!(!is_gated(
        &inject_gated("{address: m}", "{spec: {nodeName: node}}").assert_log_contains("nodeName")
    ));
    for marker in [
        "{metadata: {annotations: {scheduling.k8s.io/group-name: g}}}",
        "{metadata: {annotations: {scheduling.volcano.sh/group-name: g}}}",
        "{metadata: {labels: {scheduling.x-k8s.io/pod-group: g}}}",
        "{spec: {workloadRef: {name: g}}}",
        "{spec: {schedulingGroup: {podGroupName: g}}}",
    ] {
        let result = inject_gated("{address: m}", marker).assert_log_contains("deadlock");
        assert!(
            !is_gated(&result) && result.init_names().ends_with("wait-for-master"),
            "{marker}"
        );
    }
}

#[test]
fn rendezvous_without_a_master_only_adds_the_gate_once() {
    let spec = build_rendezvous(&format!(
        "{EVERY_POD}, gate: {{resources: [{{apiVersion: v1, kind: ConfigMap, name: c}}]}}"
    ));
    let once = run_inject(&[build_pod("{}"), spec.clone()]);
    assert!(is_gated(&once) && once.init_names().is_empty());
    assert_eq!(run_inject(&[once.pod.clone(), spec]).pod, once.pod);
}

fn inject_with_subsets(filter: &str, subsets: &str, index: &str, changes: &str) -> InjectOutput {
    let labels = format!(
        "labels: {{training.kubeflow.org/job-name: w, training.kubeflow.org/replica-index: '{index}'}}"
    );
    let worker = build_pod(&format!(
        "{{metadata: {{{labels}, {}}}, {changes}}}",
        format_owner_reference("x.test/v1", "Training")
    ));
    let workload = parse_yaml(
        "{apiVersion: x.test/v1, kind: Training, metadata: {name: w}, spec: {replicas: 100, groups: [{size: 3}, {size: 7}]}}",
    );
    let target = "targetRef: {apiVersion: x.test/v1, kind: Training, name: w}";
    run_inject(&[
        worker,
        workload,
        build_rendezvous(&format!(
            "{target}, targetFilter: {{{filter}}}, subsets: [{subsets}]"
        )),
    ])
}

#[test]
fn subsets_fill_in_order_and_percentages_round_up() {
    let subsets = "{name: a, maxReplicas: 25%, nodeSelector: {pool: a}}, {name: b, maxReplicas: 2, nodeSelector: {pool: b}}, {name: c, nodeSelector: {pool: c}}";
    let get_pool = |filter, index: u32| {
        inject_with_subsets(filter, subsets, &index.to_string(), "").pod["spec"]["nodeSelector"]["pool"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let paths = "replicasPathList: [spec.groups.0.size, spec.groups.1.size]";
    assert_eq!(
        (0..7)
            .map(|index| get_pool(paths, index))
            .collect::<String>(),
        "aaabbcc"
    );
    assert_eq!(
        [24, 25, 27].map(|index| get_pool("", index)).concat(),
        "abc"
    );
}

#[test]
fn pods_node_selector_takes_precedence_and_tolerations_are_added() {
    let subset =
        "{name: a, nodeSelector: {pool: a, zone: z}, tolerations: [{key: spot, operator: Exists}]}";
    let result = inject_with_subsets(
        "",
        subset,
        "0",
        "spec: {nodeSelector: {pool: own}, tolerations: [{key: own}]}",
    );
    assert_eq!(
        result.pod["spec"]["nodeSelector"],
        json!({"pool": "own", "zone": "z"})
    );
    assert_eq!(
        result.pod["spec"]["tolerations"],
        json!([{"key": "own"}, {"key": "spot", "operator": "Exists"}])
    );
}

#[test]
fn pod_without_a_subset_is_unchanged_with_a_warning() {
    let half = "{name: a, maxReplicas: 50%, nodeSelector: {pool: a}}";
    for (filter, index, reason) in [
        ("", "", "no index"),
        ("", "50", "beyond every subset"),
        (
            "replicasPathList: [spec.absent]",
            "0",
            "no number at spec.absent",
        ),
    ] {
        assert!(
            inject_with_subsets(filter, half, index, "")
                .assert_log_contains(reason)
                .pod["spec"]["nodeSelector"]
                .is_null()
        );
    }
}
