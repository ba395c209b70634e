//! Property tests of admission on generated pods, and of the operator's parsers on generated text.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use json_patch::Patch;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::string::string_regex;
use serde::Deserialize;
use serde_json::{Value, json};
use wait_for_master::operator::admission::{Manifests, admit};
use wait_for_master::operator::api::waiter_settings::DURATION_PATTERN;
use wait_for_master::operator::api::warning::{Warning, WarningCode};
use wait_for_master::operator::config::checked_rendezvous::CheckedRendezvous;
use wait_for_master::operator::config::{Config, list_config_keys};
use wait_for_master::operator::k8s::pod::Pod;
use wait_for_master::operator::k8s::resources::Quantity;

use crate::harness::{build_pod, get_items, parse_yaml};

const WAITER: &str = "wait-for-master";
const MASTER_ANNOTATION: &str = "{metadata: {annotations: {wait-for-master.io/master: m}}}";
const RENDEZVOUS: &str = "{targetFilter: {selector: {}}, gate: {master: true},
    subsets: [{name: s, nodeSelector: {a/b: c, d/e: f}, tolerations: [{key: k}]}]}";
/// Each suffix, with its value in units of 10^-9.
const UNITS: &[(&str, u128)] = &[
    ("u", 10_u128.pow(3)),
    ("m", 10_u128.pow(6)),
    ("e-2", 10_u128.pow(7)),
    ("", 10_u128.pow(9)),
    ("k", 10_u128.pow(12)),
    ("E+4", 10_u128.pow(13)),
    ("M", 10_u128.pow(15)),
    ("G", 10_u128.pow(18)),
    ("T", 10_u128.pow(21)),
    ("P", 10_u128.pow(24)),
    ("E", 10_u128.pow(27)),
    ("Ki", 10_u128.pow(9) << 10),
    ("Mi", 10_u128.pow(9) << 20),
    ("Gi", 10_u128.pow(9) << 30),
    ("Ti", 10_u128.pow(9) << 40),
    ("Pi", 10_u128.pow(9) << 50),
    ("Ei", 10_u128.pow(9) << 60),
];

const POD_PATCHES: &[&str] = &[
    "{metadata: {labels: {wait-for-master.io/inject: 'true'}}}",
    "{metadata: {labels: {training.kubeflow.org/job-name: j, training.kubeflow.org/replica-index: '1'}}}",
    "{metadata: {labels: {volcano.sh/job-name: v}}}",
    MASTER_ANNOTATION,
    "{metadata: {annotations: {wait-for-master.io/sidecar: 'true', wait-for-master.io/framework: jax}}}",
    "{metadata: {annotations: {a/b~c: d, scheduling.k8s.io/group-name: g}}}",
    "{spec: {initContainers: [{name: init-pytorch, args: [nslookup]}]}}",
    "{spec: {initContainers: [{name: fetch}, {name: init-pytorch, args: [nslookup]}, {name: unpack}]}}",
    "{spec: {containers: [{name: a, image: a}, {name: wait-for-master, image: b}]}}",
    "{spec: {containers: [{name: a, image: a, env: [{name: OWN, value: x}, {name: MASTER_PORT, value: '1'}], volumeMounts: [{name: v, mountPath: /v}]}]}}",
    "{spec: {initContainers: [{name: wait-for-master}, {name: istio-init}, {name: init-pytorch, args: [nslookup]}]}}",
    "{spec: {containers: [{name: a, image: a, env: [], volumeMounts: []}, {name: b, image: b, env: [{name: MASTER_ADDR, value: $(X)}]}]}}",
    "{spec: {volumes: [{name: v}], imagePullSecrets: [{name: s}], nodeSelector: {}, tolerations: []}}",
    "{spec: {schedulingGates: [{name: other}], nodeSelector: {a/b: own}, tolerations: [{key: own}], hostNetwork: true}}",
];

/// A pod before and after admission.
struct Admitted {
    before: Value,
    after: Value,
    has_rendezvous: bool,
    warnings: Vec<Warning>,
    /// The patch that admitting `after` produces.
    second_patch: Patch,
}

impl Admitted {
    fn new(patches: &[&str], has_rendezvous: bool) -> Self {
        let mut before = build_pod("{}");
        for changes in patches {
            json_patch::merge(&mut before, &parse_yaml(changes));
        }
        let object = json!({"metadata": {"uid": "u"}, "spec": parse_yaml(RENDEZVOUS)});
        let rendezvous = CheckedRendezvous::parse(&serde_json::from_value(object).unwrap());
        let rules = Vec::from_iter(has_rendezvous.then(|| Arc::new(rendezvous.unwrap())));
        let config = Config {
            image_pull_secrets: vec!["s".into()],
            ..Config::default()
        };
        let run_admission = |raw: &Value| {
            let pod = Pod::deserialize(raw).unwrap();
            admit(&pod, &config, &rules, &Manifests::new(&[]))
                .now_or_never()
                .unwrap()
                .unwrap()
        };
        let first = run_admission(&before);
        let mut after = before.clone();
        json_patch::patch(&mut after, &first.patch).unwrap();
        Self {
            second_patch: run_admission(&after).patch,
            before,
            after,
            has_rendezvous,
            warnings: first.warnings,
        }
    }

    fn has_label(&self, key: &str) -> bool {
        self.before["metadata"]["labels"][key].is_string()
    }

    fn is_selected(&self) -> bool {
        let labels = [
            "wait-for-master.io/inject",
            "training.kubeflow.org/job-name",
            "volcano.sh/job-name",
        ];
        self.has_rendezvous || labels.iter().any(|key| self.has_label(key))
    }

    /// Whether this init container is another system's wait loop, which the waiter replaces.
    fn is_wait_loop(&self, name: &str) -> bool {
        name == "init-pytorch" || (name == WAITER && self.has_label("volcano.sh/job-name"))
    }

    fn has_name_conflict(&self) -> bool {
        let spec = &self.before["spec"];
        get_names(&spec["containers"]).contains(&WAITER)
            || (get_names(&spec["initContainers"]).contains(&WAITER) && !self.is_wait_loop(WAITER))
    }
}

fn get_names(list: &Value) -> Vec<&str> {
    let name = |item| Value::as_str(item).unwrap();
    get_items(list)
        .iter()
        .map(|item| name(&item["name"]))
        .collect()
}

/// Whether `after` has all that `before` has, with the items of each list in the same order.
fn contains_all(after: &Value, before: &Value) -> bool {
    match before {
        Value::Object(fields) => fields
            .iter()
            .all(|(key, original)| contains_all(&after[key], original)),
        Value::Array(original) => {
            let mut rest = get_items(after).iter();
            original
                .iter()
                .all(|item| rest.any(|other| contains_all(other, item)))
        }
        _ => after == before,
    }
}

/// Selects at most two thirds of the patches, so that later ones do not overwrite most earlier
/// ones.
fn select_patches() -> impl Strategy<Value = Vec<&'static str>> {
    subsequence(POD_PATCHES, 0..=POD_PATCHES.len() * 2 / 3)
}

proptest! {
    #[test]
    fn patch_keeps_names_unique_and_is_idempotent(patches in select_patches(), has_rendezvous: bool) {
        let pod = Admitted::new(&patches, has_rendezvous);
        prop_assert!(pod.second_patch.is_empty(), "{}", pod.second_patch);
        // The API server rejects a pod with two containers of the same name.
        let has_waiter_name = |list: &str| get_names(&pod.before["spec"][list]).contains(&WAITER);
        prop_assume!(!has_waiter_name("initContainers") || !has_waiter_name("containers"));
        let spec = &pod.after["spec"];
        let containers = [get_items(&spec["initContainers"]), get_items(&spec["containers"])].concat();
        let mut lists = vec![json!(containers)];
        lists.extend(["volumes", "imagePullSecrets", "schedulingGates"].map(|key| spec[key].clone()));
        lists.extend(containers.iter().map(|container| container["env"].clone()));
        for list in lists {
            let unique: BTreeSet<&str> = get_names(&list).into_iter().collect();
            prop_assert_eq!(unique.len(), get_items(&list).len(), "{}", list);
        }
    }

    #[test]
    fn patch_removes_nothing_except_a_wait_loop(patches in select_patches(), has_rendezvous: bool) {
        let pod = Admitted::new(&patches, has_rendezvous);
        let mut original = pod.before.clone();
        if let Some(Value::Array(init_containers)) = original.pointer_mut("/spec/initContainers") {
            init_containers.retain(|init| !pod.is_wait_loop(init["name"].as_str().unwrap()));
        }
        prop_assert!(contains_all(&pod.after, &original), "{}", pod.after);
        let containers = |pod: &Value| get_names(&pod["spec"]["containers"]).join(" ");
        prop_assert_eq!(containers(&pod.after), containers(&original));
    }

    #[test]
    fn selected_pod_with_a_master_gets_the_waiter(
        mut patches in select_patches(),
        has_rendezvous: bool,
    ) {
        patches.push(MASTER_ANNOTATION);
        let pod = Admitted::new(&patches, has_rendezvous);
        let spec = &pod.after["spec"];
        let is_skipped = pod.warnings.iter().any(|warning| warning.code == WarningCode::NotInjected);
        if !pod.is_selected() {
            prop_assert!(is_skipped);
            prop_assert_eq!(&pod.after, &pod.before);
        } else if pod.has_name_conflict() {
            prop_assert!(is_skipped);
            prop_assert_eq!(&spec["initContainers"], &pod.before["spec"]["initContainers"]);
        } else {
            let init_containers = get_names(&spec["initContainers"]);
            prop_assert!(!is_skipped, "{:?}", pod.warnings);
            prop_assert!(init_containers.contains(&WAITER) && !init_containers.contains(&"init-pytorch"));
            prop_assert!(get_names(&spec["imagePullSecrets"]).contains(&"s"));
            prop_assert!(get_names(&spec["volumes"]).contains(&WAITER));
            for container in get_items(&spec["containers"]) {
                prop_assert!(get_names(&container["volumeMounts"]).contains(&WAITER));
            }
        }
    }

    #[test]
    fn config_value_sets_only_its_key_or_changes_nothing(
        key in select(list_config_keys()),
        text in r"(\{\{|\}\}|- |\.MasterAddr|name: |limits|true|[a-z0-9 \n:,{}\[\]é-]){1,12}",
    ) {
        let mut config = Config::default();
        if let Err(error) = config.set(key, &text) {
            prop_assert!(error.contains(' '), "{:?} explains nothing", error);
            prop_assert_eq!(config, Config::default());
            return Ok(());
        }
        // These are copied into pods, where an invalid value would get the pod rejected.
        let names = config.image_pull_secrets.concat() + &config.image + &config.cluster_domain;
        let is_invalid = |c: char| !c.is_ascii_graphic() || "{},".contains(c);
        prop_assert!(!names.contains(is_invalid), "{:?}", config);
        // A second value completely replaces the first.
        let mut fresh = Config::default();
        for config in [&mut config, &mut fresh] {
            config.set(key, get_valid_value(key)).unwrap();
        }
        prop_assert_ne!(&fresh, &Config::default());
        prop_assert_eq!(config, fresh);
    }

    #[test]
    fn config_values_read_back_as_written(
        seconds in 0..100_000u64,
        flags: [bool; 3],
        secrets in prop::collection::btree_set("s[a-z0-9.-]{0,9}[0-9]", 1..4),
        as_yaml: bool,
    ) {
        let secrets = Vec::from_iter(secrets);
        let list = if as_yaml { json!(secrets).to_string() } else { secrets.join(", ") };
        let mut config = Config::default();
        config.set("imagePullSecrets", &list).unwrap();
        config.set("timeout", &format!("{seconds}s")).unwrap();
        for (key, flag) in ["probe", "prepull", "sidecar"].into_iter().zip(flags) {
            config.set(key, &flag.to_string()).unwrap();
        }
        let read = &config.defaults;
        prop_assert_eq!(read.timeout(), Duration::from_secs(seconds));
        prop_assert_eq!([read.probe(), read.prepull(), read.sidecar()], flags);
        prop_assert_eq!(config.image_pull_secrets, secrets);
    }

    #[test]
    fn quantity_is_its_number_times_its_unit(amount in 1..1_000_000u32, (unit, scale) in select(UNITS)) {
        let parse = |text: String| Quantity::parse(&json!(text)).unwrap();
        let nanos = u128::from(amount) * scale + scale / 2;
        prop_assert_eq!(parse(format!("{amount}.5{unit}")), parse(format!("{nanos}n")));
        prop_assert_eq!(parse(format!("{amount}.1n")), parse(format!("{}n", amount + 1)));
        prop_assert_eq!(parse(format!("{amount}000000000n")).to_units(), amount);
        prop_assert_eq!(Quantity::parse(&json!(amount)), Some(Quantity::from_units(amount.into())));
        for invalid in [format!("-{amount}{unit}"), format!("{amount}{unit}B"), unit.to_owned()] {
            prop_assert_eq!(Quantity::parse(&json!(invalid)), None, "{}", invalid);
        }
    }
}

/// Returns a valid value for `key` that differs from its default.
fn get_valid_value(key: &str) -> &'static str {
    match key {
        "timeout" => "7s",
        "framework" => "jax",
        "image" | "imagePullSecrets" | "clusterDomain" => "other",
        "imagePullPolicy" => "Never",
        "resources" => "{limits: {cpu: 1}}",
        "extraArgs" => "--verbose",
        "initContainer.yaml" => "- {name: wait, image: other}",
        _ => "true",
    }
}

proptest! {
    #[test]
    fn every_duration_that_the_schema_accepts_can_be_parsed(
        text in string_regex(DURATION_PATTERN.trim_matches(['^', '$'])).unwrap()
    ) {
        let spec = json!({"targetFilter": {"selector": {}}, "timeout": text, "gate": {"timeout": text}});
        let object = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        prop_assert_eq!(CheckedRendezvous::parse(&object).err(), None);
    }
}
