//! The operator's flags, configs, labels and annotations, through `inject`.

use std::fs;
use std::process::{Command, Output};

use serde_json::{Map, Value, json};

use crate::compatibility::{RELEASES, assert_json_subset};
use crate::{LATEST, get_program_path, read_fixture};

fn parse_yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

/// Runs in a new directory that holds `files`.
fn run_operator(arguments: &str, files: &[(String, String)]) -> Output {
    let directory = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    Command::new(get_program_path(env!(
        "CARGO_BIN_EXE_wait-for-master-operator"
    )))
    .current_dir(&directory)
    .env_clear()
    .args(arguments.split_whitespace())
    .output()
    .unwrap()
}

#[track_caller]
fn inject(release: &str, manifests: &str, arguments: &str, files: &[(String, String)]) -> Value {
    let config = read_fixture(release, "operator/config.conf");
    let inputs = [
        ("in.yaml".into(), manifests.into()),
        ("config.conf".into(), config),
    ];
    let output = run_operator(
        &format!("inject -f in.yaml {arguments}"),
        &[files, &inputs].concat(),
    );
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}");
    parse_yaml(&String::from_utf8_lossy(&output.stdout))
}

fn get_items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn get_command_words(container: &Value) -> Vec<&str> {
    let words = get_items(&container["command"])
        .iter()
        .chain(get_items(&container["args"]));
    words.filter_map(Value::as_str).collect()
}

/// Returns the waiter's documented options, from its flags or its variables.
fn extract_waiter_options(container: &Value, words: &[&str]) -> Value {
    let mut options = Map::new();
    for name in [
        "probe",
        "timeout",
        "watch",
        "barrier",
        "env-file",
        "hostfile",
        "max-restarts",
        "successes",
        "verbose",
    ] {
        let flag = words.iter().find_map(|word| {
            let (flag, value) = word.split_once('=').unwrap_or((word, "true"));
            (flag == format!("--{name}")).then(|| json!(value))
        });
        let variable = format!("WFM_{}", name.to_uppercase().replace('-', "_"));
        let variable = get_items(&container["env"])
            .iter()
            .find(|item| item["name"] == variable);
        let value = flag.or(variable.map(|item| item["value"].clone()));
        options.extend(value.map(|value| (name.to_owned(), value)));
    }
    let is_target = |word: &&&str| !word.starts_with(['-', '/']);
    options.insert(
        "targets".into(),
        words.iter().filter(is_target).copied().collect(),
    );
    options.into()
}

/// Reduces an injected pod to what the manual documents. Its other fields may change.
fn extract_documented_fields(mut pod: Value) -> Value {
    const SETTINGS: [&str; 5] = [
        "name",
        "image",
        "imagePullPolicy",
        "resources",
        "restartPolicy",
    ];
    let spec = pod["spec"].clone();
    let trainer = &spec["containers"][0];
    let trainer_words = get_command_words(trainer);
    let (options, command) = match trainer_words.iter().position(|word| *word == "--") {
        Some(end) => (
            extract_waiter_options(trainer, &trainer_words[..end]),
            &trainer_words[end + 1..],
        ),
        None => {
            let mut containers = get_items(&spec["initContainers"]).iter();
            let waiter = containers
                .find(|item| item["name"] == "wait-for-master")
                .unwrap();
            (
                extract_waiter_options(waiter, &get_command_words(waiter)),
                &trainer_words[..],
            )
        }
    };
    pod["waiter"] = options;
    pod["waiter"]["wrapped"] = trainer_words.contains(&"--").into();

    let is_trainer_variable = |item: &&Value| !item["name"].as_str().unwrap().starts_with("WFM_");
    let is_env_file_mount = |item: &&Value| item["mountPath"] == "/run/rendezvous";
    pod["spec"]["containers"][0] = json!({
        "name": trainer["name"],
        "image": trainer["image"],
        "resources": trainer["resources"],
        "command": command,
        "env": Vec::from_iter(get_items(&trainer["env"]).iter().filter(is_trainer_variable)),
        "volumeMounts": Vec::from_iter(get_items(&trainer["volumeMounts"]).iter().filter(is_env_file_mount)),
    });
    pod["spec"]["volumes"].take();
    for container in pod["spec"]["initContainers"].as_array_mut().unwrap() {
        let fields = container.as_object_mut().unwrap();
        fields.retain(|key, _| SETTINGS.contains(&key.as_str()));
    }
    pod
}

fn load_released_pod(release: &str, name: &str) -> Value {
    extract_documented_fields(parse_yaml(&read_fixture(
        release,
        &format!("operator/{name}.injected.yaml"),
    )))
}

/// Returns the files that the kubelet mounts for the released chart's ConfigMap.
fn build_config_map_files(release: &str) -> Vec<(String, String)> {
    let config_map = parse_yaml(&read_fixture(release, "operator/config-map.yaml"));
    let data = config_map["data"].as_object().unwrap();
    data.iter()
        .map(|(key, value)| (format!("config/{key}"), value.as_str().unwrap().to_owned()))
        .collect()
}

#[test]
fn config_file_applies_every_key() {
    for release in RELEASES {
        let job = read_fixture(release, "operator/job.yaml");
        let pod = inject(release, &job, "--config config.conf", &[]);
        assert_json_subset(
            &load_released_pod(release, "job"),
            &extract_documented_fields(pod),
        );
    }
}

#[test]
fn config_map_applies_every_key_with_and_without_its_template() {
    let master = "mnist-0.wfm-9e7bb38f75.default.svc.k.test";
    let rendered = json!([{
        "name": "init-pytorch",
        "image": "registry.example/waiter:7",
        "command": ["wait", master, "29500", "100"],
    }]);
    for release in RELEASES {
        let job = read_fixture(release, "operator/job.yaml");
        let mut files = build_config_map_files(release);
        let pod = inject(release, &job, "--config config", &files);
        assert_json_subset(&rendered, &pod["spec"]["initContainers"]);

        let template = "config/initContainer.yaml";
        let arguments = format!("--config config.conf --init-container-template-file {template}");
        let pod = inject(release, &job, &arguments, &files);
        assert_json_subset(&rendered, &pod["spec"]["initContainers"]);

        files.retain(|(name, _)| name != template);
        let pod = inject(release, &job, "--config config", &files);
        assert_json_subset(
            &load_released_pod(release, "job"),
            &extract_documented_fields(pod),
        );
    }
}

#[test]
fn every_annotation_overrides_the_config() {
    for release in RELEASES {
        let annotated = read_fixture(release, "operator/annotated-pod.yaml");
        let pod =
            extract_documented_fields(inject(release, &annotated, "--config config.conf", &[]));
        assert_json_subset(&load_released_pod(release, "annotated-pod"), &pod);
        assert_ne!(pod["waiter"]["barrier"], "true");
        assert!(pod["waiter"]["max-restarts"].is_null());
        for container in get_items(&pod["spec"]["initContainers"]) {
            assert!(container["restartPolicy"].is_null(), "{container}");
        }
    }
}

#[test]
fn inject_label_false_leaves_the_pod_unchanged() {
    let opted_out = read_fixture(LATEST, "operator/annotated-pod.yaml")
        .replace(r#"inject: "true""#, r#"inject: "false""#);
    assert_eq!(
        inject(LATEST, &opted_out, "", &[])["spec"],
        parse_yaml(&opted_out)["spec"]
    );
}

#[test]
fn stored_rendezvous_adds_gate_subset_and_waiter() {
    // With no config, the image carries the operator's own version.
    let version = String::from_utf8(run_operator("--version", &[]).stdout).unwrap();
    let image = format!(
        "wait-for-master:{}",
        version.split_whitespace().last().unwrap()
    );
    for release in RELEASES {
        let job = read_fixture(release, "operator/job.yaml");
        let stored = read_fixture(release, "cluster/rendezvous.yaml");
        let mut released = load_released_pod(release, "rendezvous");
        released["spec"]["initContainers"][0]["image"] = image.as_str().into();
        let pod = inject(release, &format!("{job}---\n{stored}"), "", &[]);
        assert_json_subset(&released, &extract_documented_fields(pod));
    }
}

#[test]
fn inject_takes_an_index_and_a_namespace() {
    let job = [(
        "job.yaml".to_owned(),
        read_fixture(LATEST, "operator/job.yaml"),
    )];
    let output = run_operator("inject --file job.yaml --index 3 --namespace team", &job);
    let expected = json!({
        "metadata": {"namespace": "team"},
        "spec": {"containers": [{"env": [{"name": "RANK", "value": "3"}]}]},
    });
    assert_json_subset(
        &expected,
        &parse_yaml(&String::from_utf8_lossy(&output.stdout)),
    );
}

/// The kubeconfig is missing, so each command fails after parsing its flags, and contacts no server.
#[test]
fn every_flag_of_serve_and_ungate_is_accepted() {
    let shared = "--kubeconfig absent-kubeconfig --master https://127.0.0.1:1 --namespace team \
                  --log-format json --log-level debug";
    let serve = "--config config --init-container-template-file config/initContainer.yaml \
                 --listen 127.0.0.1:0 --threadiness 7 --jobs false";
    for arguments in [
        format!("{serve} {shared}"),
        format!("ungate {shared}"),
        format!("{shared} ungate"),
    ] {
        let output = run_operator(&arguments, &build_config_map_files(LATEST));
        let stderr = String::from_utf8_lossy(&output.stderr);
        let last: Value = serde_json::from_str(stderr.lines().last().unwrap()).expect(&stderr);
        assert!(last.to_string().contains("absent-kubeconfig"), "{stderr}");
        assert_eq!(output.status.code(), Some(2), "{stderr}");
    }
    for flag in ["-h", "--help", "-V", "--version"] {
        assert!(run_operator(flag, &[]).status.success(), "{flag}");
    }
}

#[test]
fn invalid_config_exits_2() {
    let files = [
        ("config/timeout".to_owned(), "soon".to_owned()),
        (
            "job.yaml".to_owned(),
            read_fixture(LATEST, "operator/job.yaml"),
        ),
    ];
    let output = run_operator("inject -f job.yaml --config config", &files);
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("soon"));
}
