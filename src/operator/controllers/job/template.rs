//! Builds the pod template of a role, with no I/O.
//!
//! It keeps every field of the user's template. It adds the labels and annotations from which the
//! webhook derives each pod's rank and master, `preStop` hooks, and `TF_CONFIG` for TensorFlow.

use serde_json::{Map, Value, json};

use super::children::ChildBuilder;
use crate::common::supervision::NumberSet;
use crate::common::topology::TF_CONFIG;
use crate::operator::api::job::{Gang, JobFramework, Role};
use crate::operator::config::settings::Settings;
use crate::operator::k8s::formats::drop_nulls;
use crate::operator::k8s::names::{
    ATTEMPT, FIRST_RANK, INJECT_LABEL, JOB_LABEL, PREFIX, ROLE_LABEL, SUCCESS_RANKS, WORLD_SIZE,
};
use crate::operator::k8s::pod::{Container, Labels, Pod};
use crate::operator::model::stops::{
    PRE_STOP_DELAY_SECONDS, STOP_MARKER, has_fatal_probe, has_storage_limit,
};

const ATTEMPT_VARIABLE: &str = "RENDEZVOUS_ATTEMPT";

/// The pod template of the role at `role_index`. The error says why its pods would be invalid.
pub fn build_pod_template(builder: &ChildBuilder<'_>, role_index: usize) -> Result<Value, String> {
    let role = &builder.spec.roles[role_index];
    let job = builder.owner.name.as_str();
    let mut template = role.template.parse();
    drop_nulls(&mut template);
    let pod = parse_template(&template)
        .map_err(|error| format!("spec.roles[{role_index}].template: {error}"))?;

    let labels = json!({
        INJECT_LABEL: pod.get_inject_label().unwrap_or(true).to_string(),
        JOB_LABEL: job,
        ROLE_LABEL: role.name,
        ATTEMPT: builder.attempt.to_string(),
    });
    let additions = json!({
        "metadata": {"labels": labels, "annotations": build_annotations(builder, role_index, &pod)},
        "spec": {"restartPolicy": "Never", "subdomain": job},
    });
    json_patch::merge(&mut template, &additions);
    if let Some(gang) = builder.spec.gang {
        add_pod_group_reference(&mut template, gang, job);
    }
    if builder.spec.framework == JobFramework::Tensorflow {
        add_tf_config(&mut template, &pod, builder, role)?;
    }
    add_pre_stop_hooks(&mut template, &pod);
    for list in ["/spec/initContainers", "/spec/containers"] {
        if let Some(Value::Array(containers)) = template.pointer_mut(list) {
            for container in containers.iter_mut().filter_map(Value::as_object_mut) {
                add_container_defaults(container, builder.attempt);
            }
        }
    }
    Ok(template)
}

/// Sets `terminationMessagePolicy` and `RENDEZVOUS_ATTEMPT`, unless the container sets them.
fn add_container_defaults(container: &mut Map<String, Value>, attempt: i32) {
    // The kubelet then puts the end of a failed container's log in the pod's status, so that we
    // need no RBAC permission for `pods/log`.
    container
        .entry("terminationMessagePolicy")
        .or_insert("FallbackToLogsOnError".into());
    if let Value::Array(env) = container.entry("env").or_insert(json!([]))
        && env
            .iter()
            .all(|variable| variable["name"] != ATTEMPT_VARIABLE)
    {
        // It goes first, so that later variables can refer to it.
        env.insert(
            0,
            json!({"name": ATTEMPT_VARIABLE, "value": attempt.to_string()}),
        );
    }
}

/// Fails if the template is not a pod, or has an invalid `wait-for-master.io/` annotation.
fn parse_template(template: &Value) -> Result<Pod, String> {
    let pod: Pod = serde_path_to_error::deserialize(template).map_err(|error| error.to_string())?;
    Settings::from_annotations(pod.annotations())?;
    Ok(pod)
}

/// The annotations that give the webhook the waiter's settings, the master and the role's ranks.
fn build_annotations(builder: &ChildBuilder<'_>, role_index: usize, pod: &Pod) -> Labels {
    let spec = builder.spec;
    let framework = match spec.framework {
        JobFramework::Pytorch => "pytorch",
        JobFramework::Accelerate => "accelerate",
        JobFramework::Jax => "jax",
        JobFramework::Tensorflow | JobFramework::None => "none",
    };
    let mut annotations = Labels::new();
    // The template's annotations override these defaults.
    let defaults = spec.waiter.to_entries();
    for (name, value) in defaults.chain([("framework", framework.to_owned())]) {
        let key = format!("{PREFIX}{name}");
        if pod.annotation(&key).is_none() {
            annotations.insert(key, value);
        }
    }
    // The template can't override the master or the ranks.
    let first_rank: i32 = spec.roles[..role_index]
        .iter()
        .map(|role| role.replicas)
        .sum();
    annotations.extend([
        (format!("{PREFIX}master"), builder.get_master_address()),
        (ATTEMPT.to_owned(), builder.attempt.to_string()),
        (format!("{PREFIX}port"), spec.port.to_string()),
        (FIRST_RANK.to_owned(), first_rank.to_string()),
        (WORLD_SIZE.to_owned(), builder.count_pods().to_string()),
    ]);
    if !spec
        .roles
        .iter()
        .all(|role| spec.is_required_for_success(role))
    {
        let success_flags = spec.roles.iter().flat_map(|role| {
            std::iter::repeat_n(
                spec.is_required_for_success(role),
                role.replicas.max(0) as usize,
            )
        });
        let ranks = (0..)
            .zip(success_flags)
            .filter(|(_, is_success_rank)| *is_success_rank);
        let ranks = NumberSet::from_iter(ranks.map(|(rank, _)| rank));
        annotations.insert(SUCCESS_RANKS.to_owned(), ranks.to_string());
    }
    annotations
}

/// Assigns the pods to the PodGroup, in the way that the `gang` scheduler expects.
fn add_pod_group_reference(template: &mut Value, gang: Gang, pod_group_name: &str) {
    match gang {
        Gang::Volcano => {
            template["metadata"]["annotations"]["scheduling.k8s.io/group-name"] =
                pod_group_name.into();
            if !template["spec"]["schedulerName"].is_string() {
                template["spec"]["schedulerName"] = "volcano".into();
            }
        }
        Gang::Coscheduling => {
            template["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] = pod_group_name.into();
        }
    }
}

/// Adds a `preStop` hook to each container that has none, so that `model` can tell from the pod's
/// status that the kubelet stopped it. `pod` is the parsed `template`.
///
/// With a liveness or startup probe, or a storage limit, the hook runs `sh` to write a marker to
/// the termination message, and sleeps. Otherwise it is the kubelet's `sleep` action, which needs
/// no shell and makes the container terminate after its sandbox.
pub fn add_pre_stop_hooks(template: &mut Value, pod: &Pod) {
    let grace_seconds = template["spec"]["terminationGracePeriodSeconds"].as_i64();
    // No hook would run, and the API server refuses a sleep that outlasts the grace period.
    if grace_seconds.is_some_and(|seconds| seconds < PRE_STOP_DELAY_SECONDS) {
        return;
    }
    let is_storage_limited = has_storage_limit(pod);
    for (index, container) in pod.spec.containers.iter().enumerate() {
        if container.lifecycle.pre_stop.is_some() {
            continue;
        }
        let container_json = &mut template["spec"]["containers"][index];
        // The marker needs a shell, and replaces the log excerpt in the container's status.
        let hook = if is_storage_limited || has_fatal_probe(container) {
            let path = container_json["terminationMessagePath"].as_str();
            let path = path.filter(|path| !path.is_empty());
            let script = format!(r#"echo {STOP_MARKER} >>"$0"; sleep {PRE_STOP_DELAY_SECONDS}"#);
            let command = ["sh", "-c", &script, path.unwrap_or("/dev/termination-log")];
            json!({"exec": {"command": command}})
        } else {
            json!({"sleep": {"seconds": PRE_STOP_DELAY_SECONDS}})
        };
        json_patch::merge(container_json, &json!({"lifecycle": {"preStop": hook}}));
    }
}

const INDEX_VARIABLE: &str = "JOB_COMPLETION_INDEX";
const INDEX_FIELD: &str = "metadata.annotations['batch.kubernetes.io/job-completion-index']";
/// Linux limits one environment variable to 128 KiB, including its name, `=` and final NUL.
const MAX_TF_CONFIG_BYTES: usize = 128 * 1024 - TF_CONFIG.len() - 2;
const MAX_TF_CONFIG_BYTES_PER_POD: usize = 512 * 1024;

/// Adds `TF_CONFIG` and `JOB_COMPLETION_INDEX` to each app container that does not set them. `pod`
/// is the parsed `template`.
pub fn add_tf_config(
    template: &mut Value,
    pod: &Pod,
    builder: &ChildBuilder<'_>,
    role: &Role,
) -> Result<(), String> {
    let config = build_tf_config(builder, role);
    let lacks_config = |container: &Container| {
        container
            .env
            .iter()
            .all(|variable| variable.name != TF_CONFIG)
    };
    let copies = pod
        .app_containers()
        .filter(|(_, container)| lacks_config(container));
    check_tf_config_size(&config, copies.count(), role)?;
    let config = json!({"name": TF_CONFIG, "value": config});
    // The Job controller would add the index itself, but last, where TF_CONFIG can't refer to it.
    let index =
        json!({"name": INDEX_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": INDEX_FIELD}}});
    for (container_index, container) in pod.app_containers() {
        let path = format!("/spec/containers/{container_index}");
        let Some(Value::Object(container_json)) = template.pointer_mut(&path) else {
            continue;
        };
        let Value::Array(env) = container_json.entry("env").or_insert(json!([])) else {
            continue;
        };
        let mut insert_at = env.len();
        if container
            .env
            .iter()
            .all(|variable| variable.name != INDEX_VARIABLE)
        {
            env.insert(0, index.clone());
            insert_at = 1;
        }
        if lacks_config(container) {
            env.insert(insert_at, config.clone());
        }
    }
    Ok(())
}

fn check_tf_config_size(config: &str, copy_count: usize, role: &Role) -> Result<(), String> {
    let last_index = (role.replicas - 1).to_string();
    let size = config.len() - format!("$({INDEX_VARIABLE})").len() + last_index.len();
    if copy_count > 0 && size > MAX_TF_CONFIG_BYTES {
        return Err(format!(
            "spec.roles: TF_CONFIG would have {size} bytes, and Linux's limit on its size is \
             {MAX_TF_CONFIG_BYTES}; use fewer pods, or shorter names for the job and its roles"
        ));
    }
    if copy_count * size > MAX_TF_CONFIG_BYTES_PER_POD {
        return Err(format!(
            "role {}: {copy_count} containers would each get {size} bytes of TF_CONFIG, and the limit \
             on all its copies in a pod is {MAX_TF_CONFIG_BYTES_PER_POD}; set it in those that need none",
            role.name
        ));
    }
    Ok(())
}

/// Lists every pod of the job. The result is valid JSON only after the kubelet has expanded
/// `$(JOB_COMPLETION_INDEX)`.
fn build_tf_config(builder: &ChildBuilder<'_>, task_role: &Role) -> String {
    let mut cluster = serde_json::Map::new();
    for role in &builder.spec.roles {
        let tasks = (0..role.replicas).map(|index| {
            format!(
                "{}:{}",
                builder.format_pod_fqdn(role, index),
                builder.spec.port
            )
        });
        cluster.insert(role.name.clone(), tasks.collect());
    }
    format!(
        r#"{{"cluster":{},"task":{{"type":"{}","index":$({INDEX_VARIABLE})}}}}"#,
        Value::Object(cluster),
        task_role.name
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

    #[test]
    fn pre_stop_hook_uses_a_shell_only_for_the_marker_and_keeps_existing_hooks() {
        let existing_hook = "containers: [{lifecycle: {preStop: {httpGet: {}}}}]";
        let build_empty_dir_spec = |extra_fields: &str| {
            format!(
                "containers: [{{}}], volumes: [{{emptyDir: {{sizeLimit: 1Mi, {extra_fields}}}}}]"
            )
        };
        for (spec, expected) in [
            ("containers: [{}]", vec!["sleep"]),
            ("containers: [{startupProbe: {}}]", vec!["exec"]),
            (&build_empty_dir_spec(""), vec!["exec"]),
            (&build_empty_dir_spec("medium: Memory"), vec!["sleep"]),
            (existing_hook, vec!["httpGet"]),
            ("containers: [{}], terminationGracePeriodSeconds: 0", vec![]),
        ] {
            let mut template: Value = serde_saphyr::from_str(&format!("spec: {{{spec}}}")).unwrap();
            let pod = serde_json::from_value(template.clone()).unwrap();
            add_pre_stop_hooks(&mut template, &pod);
            let hook = template["spec"]["containers"][0]["lifecycle"]["preStop"].as_object();
            let kinds: Vec<&String> = hook.into_iter().flat_map(|hook| hook.keys()).collect();
            assert_eq!(kinds, expected, "{spec}");
        }
    }

    fn build_tensorflow_template(replicas: i32, containers: Value) -> Result<Value, String> {
        let template = json!({"spec": {"containers": containers}});
        let roles = json!([{"name": "worker", "replicas": replicas, "template": template}]);
        let spec = json!({"framework": "tensorflow", "port": 2222, "roles": roles});
        let builder = ChildBuilder {
            volcano_queue: None,
            owner: &OwnerReference {
                name: "job".into(),
                ..OwnerReference::default()
            },
            namespace: "default",
            spec: &serde_json::from_value(spec).unwrap(),
            attempt: 0,
            has_earlier_pods: false,
            cluster_domain: "cluster.local",
        };
        build_pod_template(&builder, 0)
    }

    #[test]
    fn tf_config_limit_equals_the_linux_limit_for_one_variable() {
        let counts: Vec<i32> = (1..4096).collect();
        let max_replicas =
            counts.partition_point(|&count| build_tensorflow_template(count, json!([{}])).is_ok());
        assert_eq!(max_replicas, 2492, "the manual gives this figure");
        let template = build_tensorflow_template(max_replicas as i32, json!([{}])).unwrap();
        let config = template["spec"]["containers"][0]["env"][2]["value"].as_str();
        let config = config.unwrap().replace("$(JOB_COMPLETION_INDEX)", "2491");
        let can_exec = |size: usize| {
            let padded = config.clone() + &" ".repeat(size - config.len());
            let mut command = std::process::Command::new("true");
            command.env(TF_CONFIG, padded).status().is_ok()
        };
        assert!(can_exec(MAX_TF_CONFIG_BYTES) && !can_exec(MAX_TF_CONFIG_BYTES + 1));
        let error = build_tensorflow_template(max_replicas as i32 + 1, json!([{}])).unwrap_err();
        assert!(error.contains("limit on its size"), "{error}");
    }

    #[test]
    fn tf_config_pod_limit_counts_only_injected_copies() {
        assert!(build_tensorflow_template(4096, json!([{"env": [{"name": TF_CONFIG}]}])).is_ok());
        let error = build_tensorflow_template(2400, json!([{}, {}, {}, {}, {}])).unwrap_err();
        assert!(error.contains("all its copies"), "{error}");
    }
}
