//! Runs `wait-for-master-operator inject -f`, and inspects the pod that it prints.

use std::process::Command;

use serde_json::{Value, json};

pub const OPERATOR_BINARY: &str = env!("CARGO_BIN_EXE_wait-for-master-operator");

/// The result of one run, with its inputs.
#[derive(Debug)]
pub struct InjectOutput {
    pub exit_code: Option<i32>,
    pub pod: Value,
    pub log: String,
    arguments: String,
    config: Vec<(String, String)>,
    objects: Vec<Value>,
}

pub fn run_inject(objects: &[Value]) -> InjectOutput {
    run_inject_with(&[], "", objects)
}

/// Returns a headless Service for the first workload's subdomain, unless `objects` has a Service.
fn build_default_service(objects: &[Value]) -> Option<Value> {
    let workload = objects
        .iter()
        .find(|object| object["spec"]["template"].is_object())?;
    let (spec, template) = (&workload["spec"], &workload["spec"]["template"]);
    let name = spec["serviceName"]
        .as_str()
        .or(template["spec"]["subdomain"].as_str())?;
    let spec = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": template["metadata"]["labels"]});
    let metadata = json!({"name": name, "namespace": workload["metadata"]["namespace"].as_str().unwrap_or("ns")});
    let has_service = objects.iter().any(|object| object["kind"] == "Service");
    (!has_service).then(|| json!({"kind": "Service", "metadata": metadata, "spec": spec}))
}

/// `config` has the ConfigMap's entries, and `arguments` has further flags, separated by spaces.
pub fn run_inject_with(
    config: &[(&str, &str)],
    arguments: &str,
    objects: &[Value],
) -> InjectOutput {
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("config")).unwrap();
    for (key, value) in [("clusterDomain", "k.test"), ("image", "waiter:1")]
        .iter()
        .chain(config)
    {
        std::fs::write(directory.path().join("config").join(key), value).unwrap();
    }
    std::fs::write(
        directory.path().join("in"),
        objects
            .iter()
            .chain(&build_default_service(objects))
            .map(|object| format!("---\n{object}\n"))
            .collect::<String>(),
    )
    .unwrap();
    let mut command = Command::new(OPERATOR_BINARY);
    command
        .current_dir(&directory)
        .env_clear()
        .args("inject -f in --config config --namespace ns".split(' '));
    let output = command.args(arguments.split_whitespace()).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let pod = serde_saphyr::from_multiple::<Value>(&printed)
        .unwrap()
        .into_iter()
        .next()
        .unwrap_or_default();
    InjectOutput {
        exit_code: output.status.code(),
        pod,
        log: String::from_utf8(output.stderr).unwrap(),
        arguments: arguments.to_owned(),
        config: config
            .iter()
            .map(|&(key, value)| (key.into(), value.into()))
            .collect(),
        objects: objects.to_vec(),
    }
}

/// Returns the items of a JSON array, or none for any other value.
pub fn get_items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Returns `NAME=value` for each of the container's variables, separated by spaces. The value of a
/// `valueFrom` is `<from>`.
pub fn dump_env(container: &Value) -> String {
    let format_pair = |variable: &Value| {
        format!(
            "{}={}",
            variable["name"].as_str().unwrap(),
            variable["value"].as_str().unwrap_or("<from>")
        )
    };
    get_items(&container["env"])
        .iter()
        .map(format_pair)
        .collect::<Vec<_>>()
        .join(" ")
}

impl InjectOutput {
    /// Returns the pod's `InjectionRecord`, or null.
    pub fn record(&self) -> Value {
        let text = &self.pod["metadata"]["annotations"]["internal.wait-for-master.io/injected"];
        serde_json::from_str(text.as_str().unwrap_or("null")).unwrap()
    }

    /// Returns the env file annotation, which a master without a waiter has.
    pub fn env_file(&self) -> Option<&str> {
        self.pod["metadata"]["annotations"]["internal.wait-for-master.io/env"].as_str()
    }

    /// Repeats the run with `extraArgs`, which gives even a master a waiter.
    pub fn rerun_with_waiter(&self) -> Self {
        let config = self
            .config
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()));
        let config = Vec::from_iter(config.chain([("extraArgs", "--successes=1")]));
        run_inject_with(&config, &self.arguments, &self.objects)
    }

    /// Returns the names of the init containers, separated by spaces.
    pub fn init_names(&self) -> String {
        get_items(&self.pod["spec"]["initContainers"])
            .iter()
            .map(|init| init["name"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// Returns the init container `wait-for-master`, and panics if there is none.
    #[track_caller]
    pub fn waiter(&self) -> &Value {
        let found = get_items(&self.pod["spec"]["initContainers"])
            .iter()
            .find(|init| init["name"] == "wait-for-master");
        found.unwrap_or_else(|| panic!("no waiter in {self:?}"))
    }

    /// Returns the first regular container.
    pub fn app(&self) -> &Value {
        &self.pod["spec"]["containers"][0]
    }

    #[track_caller]
    pub fn waiter_args(&self) -> String {
        get_items(&self.waiter()["args"])
            .iter()
            .map(|argument| argument.as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[track_caller]
    pub fn assert_log_contains(self, text: &str) -> Self {
        assert!(self.log.contains(text), "no {text:?} in {self:?}");
        self
    }

    /// Asserts that the pod was admitted without injection, with a warning that contains `reason`.
    #[track_caller]
    pub fn assert_skipped(self, reason: &str) {
        assert!(
            self.exit_code == Some(0) && self.pod["spec"]["volumes"].is_null(),
            "{self:?}"
        );
        self.assert_log_contains(reason);
    }

    #[track_caller]
    pub fn assert_rejected(self, reason: &str) {
        assert_eq!(self.exit_code, Some(2), "{self:?}");
        self.assert_log_contains(reason);
    }
}
