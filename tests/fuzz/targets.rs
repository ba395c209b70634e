//! Fuzz targets for our own parsers and the pod-to-patch function. `tests/fuzz/run` builds this with libFuzzer.
//! In any other build it runs each target on its seeds, so that the targets and the seeds stay valid.

#![cfg_attr(fuzzing, no_main)]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::FutureExt;
use serde::Deserialize;
use serde_json::{Value, json};
use wait_for_master::common::args::ParsedTarget;
use wait_for_master::common::config::{decode_text, parse_lines};
use wait_for_master::common::host_range::HostRange;
use wait_for_master::common::master_status::MasterStatus;
use wait_for_master::common::resolv_conf::ResolvConf;
use wait_for_master::common::scalar::parse_duration;
use wait_for_master::common::target::{DnsName, Target};
use wait_for_master::common::topology::Environment;
use wait_for_master::operator::admission::{Manifests, admit};
use wait_for_master::operator::config::checked_rendezvous::CheckedRendezvous;
use wait_for_master::operator::config::{Config, list_config_keys};
use wait_for_master::operator::k8s::limits::{LARGE_OBJECT_SIZE, RawObject, get_truncation_reason};
use wait_for_master::operator::k8s::objects::find_controller;
use wait_for_master::operator::k8s::pod::Pod;
use wait_for_master::waiter::barrier::coordinator::{Action, Coordinator, Event, LOCAL_CONNECTION};
use wait_for_master::waiter::barrier::protocol::{
    self, HostEntry, Join, MasterMessage, WorkerMessage,
};
use wait_for_master::waiter::dns::hosts;
use wait_for_master::waiter::dns::message::{Query, RecordType, parse_name};
use wait_for_master::waiter::read_final_status;

type FuzzTarget = fn(&[u8]);

/// Each has a directory of the same name in `seeds`.
const TARGETS: &[(&str, FuzzTarget)] = &[
    ("api-list", fuzz_api_list),
    ("barrier", fuzz_barrier),
    ("config-file", fuzz_config_file),
    ("dns-reply", fuzz_dns_reply),
    ("environment", fuzz_environment),
    ("http-reply", fuzz_http_reply),
    ("name-files", fuzz_name_files),
    ("operator-config", fuzz_operator_config),
    ("pod", fuzz_pod),
    ("values", fuzz_values),
];

fn fuzz_values(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(target) = text.parse::<Target>() {
        let formatted = target.to_string();
        assert!(
            formatted
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.:[]".contains(c))
        );
        assert_eq!(formatted.parse::<Target>().unwrap().to_string(), formatted);
    }
    if let Ok(range) = text.parse::<HostRange>() {
        assert!(range.count() >= 1);
        for item in range.expand().take(3) {
            if let Ok(ParsedTarget::Url(url)) = item.parse() {
                assert!(url.to_string().chars().all(|c| c.is_ascii_graphic()));
            }
        }
    }
    if let Some(status) = MasterStatus::parse(&text) {
        assert_eq!(MasterStatus::parse(&status.to_string()), Some(status));
    }
    // The operator passes a duration to the waiter in this form.
    if let Ok(duration) = parse_duration(&text) {
        assert_eq!(
            parse_duration(&humantime::format_duration(duration).to_string()),
            Ok(duration)
        );
    }
}

/// Sends each line to a barrier of four ranks. Worker messages rotate over the ranks, and `leave`
/// closes a connection. Every message must round-trip, and the coordinator must match a simple model.
fn fuzz_barrier(bytes: &[u8]) {
    let mut coordinator = Coordinator::new("j".into(), 0, 4, Default::default());
    let own_join = Join::parse("attempt 0 join 0 4 127.0.0.1 1 false j").unwrap();
    let address = own_join.host.address;
    coordinator.handle_event(Event::Join(LOCAL_CONNECTION, own_join, address));
    // The connection of each worker that has joined, by rank, and those with a pending reply.
    let (mut joined, mut pending) = (BTreeMap::new(), Vec::new());
    let mut has_restart = false;
    let lines = bytes.split_inclusive(|byte| *byte == b'\n');
    for (line_number, text) in (1..).zip(lines.filter_map(protocol::decode_line)) {
        if let Some(message) = MasterMessage::parse(text) {
            assert_eq!(MasterMessage::parse(&message.to_string()), Some(message));
        }
        if let Some(host) = HostEntry::parse(text) {
            assert_eq!(HostEntry::parse(&host.to_string()), Some(host));
        }
        let sender = joined
            .get(&(line_number as u32 % 3 + 1))
            .copied()
            .unwrap_or(line_number);
        let mut is_valid_join = None;
        let event = if let Some(join) = Join::parse(text) {
            assert_eq!(Join::parse(&join.to_string()).as_ref(), Some(&join));
            let matches_barrier =
                join.job_id == "j" && join.world_size == 4 && (1..4).contains(&join.rank);
            let is_valid =
                matches_barrier && *joined.entry(join.rank).or_insert(line_number) == line_number;
            // Once a group restarts, the coordinator may reject a rank without `--max-restarts`.
            has_restart |= join.next_attempt > Some(0);
            let may_be_rejected = is_valid && has_restart && join.next_attempt.is_none();
            is_valid_join = (!may_be_rejected).then_some(is_valid);
            Event::Join(line_number, join, address)
        } else if let Some(message) = WorkerMessage::parse(text) {
            assert_eq!(WorkerMessage::parse(&message.to_string()), Some(message));
            if message == WorkerMessage::HeartbeatReply
                && let Some(index) = pending.iter().position(|id| *id == sender)
            {
                pending.remove(index);
            }
            Event::Message(sender, message)
        } else if text == "leave" {
            Event::Disconnect(sender)
        } else {
            continue;
        };
        let actions = coordinator.handle_event(event);
        if let Some(is_valid) = is_valid_join {
            assert_eq!(actions.contains(&Action::Close(line_number)), !is_valid);
        }
        let is_released = !coordinator.is_waiting();
        for action in actions.iter().filter(|_| !is_released) {
            match action {
                Action::Send(id, _) => pending.push(*id),
                Action::Close(closed) => {
                    joined.retain(|_, id| id != closed);
                    pending.retain(|id| id != closed);
                }
                _ => {}
            }
        }
        assert_eq!(is_released, joined.len() == 3 && pending.is_empty());
        match coordinator.describe_missing_ranks() {
            Some(summary) => assert!(summary.starts_with("missing ")),
            // The model does not cover restarts.
            None => return,
        }
    }
}

/// A list from the API server. Each object in it can be decoded, complete or truncated, and none
/// that a plain parser finds is missing.
fn fuzz_api_list(bytes: &[u8]) {
    let Ok(list) = serde_json::from_slice::<kube::core::ObjectList<RawObject>>(bytes) else {
        return;
    };
    let objects = list.items;
    for object in &objects {
        object.decode::<Pod>().unwrap();
        let truncated: Pod = object.decode_truncated("why").unwrap();
        assert_eq!(
            (truncated.name(), get_truncation_reason(&truncated.metadata)),
            (object.name.as_str(), Some("why"))
        );
        let truncated: Value = object.decode_truncated("why").unwrap();
        assert!(RawObject::parse(&truncated.to_string()).unwrap().size <= 2 * LARGE_OBJECT_SIZE);
    }
    if let Ok(Value::Object(list)) = serde_json::from_slice(bytes)
        && let Some(Value::Array(items)) = list.get("items")
        && items.iter().all(Value::is_object)
    {
        assert!(objects.len() >= items.len());
    }
}

fn fuzz_config_file(bytes: &[u8]) {
    let known_keys = ["timeout", "targets", "probe"];
    match parse_lines(&decode_text(bytes), "f", &known_keys) {
        Ok(entries) => assert!(
            entries.len() <= known_keys.len()
                && entries.iter().all(|entry| !entry.value.contains('\n'))
        ),
        Err(error) => assert!(error.starts_with("config f line ")),
    }
}

/// Each returned address must occur in the reply, and in an A record if hickory decodes the reply.
fn fuzz_dns_reply(bytes: &[u8]) {
    let query = Query {
        id: 7,
        name: &parse_name("m.test").unwrap(),
        record_type: RecordType::A,
        uses_edns: false,
        dnssec_ok: false,
    };
    let Some(answer) = query.decode_response(bytes).and_then(|reply| reply.answer) else {
        return;
    };
    assert!(
        answer
            .canonical_name
            .to_ascii()
            .chars()
            .all(|c| matches!(c, ' '..='~'))
    );
    let message = hickory_resolver::proto::op::Message::from_vec(bytes);
    for address in answer.addresses {
        let std::net::IpAddr::V4(v4) = address else {
            panic!("{address} answers no query for A");
        };
        assert!(bytes.windows(4).any(|window| window == v4.octets()));
        if let Ok(message) = &message {
            let mut records = message.answers.iter();
            assert!(records.any(|record| record.data.ip_addr() == Some(address)));
        }
    }
}

fn fuzz_http_reply(bytes: &[u8]) {
    if let Some(status) = read_final_status(bytes).now_or_never().unwrap() {
        assert!(bytes.starts_with(b"HTTP/1.") && (200..1000).contains(&status));
        assert!(String::from_utf8_lossy(bytes).contains(&status.to_string()));
    }
}

/// Lines of `NAME=value`, `TF_CONFIG` among them.
fn fuzz_environment(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let variables: Environment = text
        .lines()
        .filter_map(|line| line.split_once('='))
        .collect();
    let mut errors = variables.list_invalid_variables();
    errors.extend(variables.find_master().err());
    errors.extend(variables.find_slurm_master().err());
    for error in errors {
        assert!(error.starts_with("environment variable "));
    }
}

/// Parses the input as resolv.conf and as a hosts file.
fn fuzz_name_files(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let conf = ResolvConf::parse(&text);
    assert!(conf.nameservers.len() <= 3 && conf.ndots <= 15);
    assert!(
        conf.search
            .iter()
            .all(|entry| entry.parse::<DnsName>().is_ok())
    );
    assert!(
        conf.cluster_domain()
            .is_none_or(|domain| !domain.is_empty())
    );
    assert!(
        hosts::HostsTable::new(text.into_owned())
            .find_addresses("master")
            .is_sorted_by_key(std::net::IpAddr::is_ipv6)
    );
}

/// A key's name, a line break, and its value.
fn fuzz_operator_config(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let Some((key, value)) = text
        .split_once('\n')
        .filter(|(key, _)| list_config_keys().contains(key))
    else {
        return;
    };
    let mut config = Config::default();
    match config.set(key, value) {
        Err(problem) => assert!(!problem.is_empty()),
        Ok(()) => assert_admission_invariants(
            serde_json::from_str(include_str!("seeds/pod/indexed-job.json")).unwrap(),
            &config,
        ),
    }
}

/// JSON with a `pod`, and maybe its `owner` and the spec of a `rendezvous`.
fn fuzz_pod(bytes: &[u8]) {
    if let Ok(case) = serde_json::from_slice(bytes) {
        assert_admission_invariants(case, &Config::default());
    }
}

/// The patch must apply and add no duplicate name, and admitting the result must change nothing.
fn assert_admission_invariants(case: Value, config: &Config) {
    let mut raw = case["pod"].clone();
    let Some(pod) = Pod::deserialize(&raw)
        .ok()
        .filter(|_| has_api_server_shape(&raw))
    else {
        return;
    };
    let owners = Vec::from_iter(find_controller(&pod.metadata).map(|reference| {
        let mut owner = json!({"kind": reference.kind, "metadata": {"name": reference.name}});
        owner["spec"] = case["owner"]["spec"].clone();
        owner
    }));
    let rendezvous =
        serde_json::from_value(json!({"metadata": {"uid": "u"}, "spec": case["rendezvous"]}))
            .unwrap();
    let rules = Vec::from_iter(CheckedRendezvous::parse(&rendezvous).ok().map(Arc::new));
    let admit_pod = |pod: &Pod| {
        admit(pod, config, &rules, &Manifests::new(&owners))
            .now_or_never()
            .unwrap()
    };
    let Ok(first) = admit_pod(&pod) else {
        return;
    };

    let before = count_duplicate_names(&raw);
    json_patch::patch(&mut raw, &first.patch).unwrap();
    assert!(count_duplicate_names(&raw) <= before, "{raw}");
    let second = admit_pod(&Pod::deserialize(&raw).unwrap()).unwrap();
    assert!(second.patch.is_empty(), "{}", second.patch);
}

/// serde also accepts a list for a struct, which the API server never sends.
fn has_api_server_shape(pod: &Value) -> bool {
    let containers = pod["spec"]["containers"].as_array();
    pod["metadata"].is_object() && containers.is_some_and(|list| list.iter().all(Value::is_object))
}

fn count_duplicate_names(pod: &Value) -> usize {
    let get_items = |list: &str| pod["spec"][list].as_array().cloned().unwrap_or_default();
    let count_duplicates = |list: Vec<Value>| {
        list.len()
            - list
                .iter()
                .map(|item| item["name"].as_str())
                .collect::<BTreeSet<Option<&str>>>()
                .len()
    };
    let variables = get_items("containers")
        .into_iter()
        .filter_map(|container| container["env"].as_array().cloned());
    let containers = [get_items("initContainers"), get_items("containers")].concat();
    let lists = ["volumes", "imagePullSecrets", "schedulingGates"].map(get_items);
    lists
        .into_iter()
        .chain(variables)
        .chain([containers])
        .map(count_duplicates)
        .sum()
}

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    static SELECTED_TARGET: std::sync::LazyLock<FuzzTarget> = std::sync::LazyLock::new(|| {
        let name = std::env::var("FUZZ_TARGET").unwrap();
        TARGETS
            .iter()
            .find(|(target, _)| *target == name)
            .expect("no such target")
            .1
    });
    SELECTED_TARGET(bytes);
});

#[cfg(not(fuzzing))]
fn main() {
    for (name, target) in TARGETS {
        let seeds = std::fs::read_dir(format!(
            "{}/tests/fuzz/seeds/{name}",
            env!("CARGO_MANIFEST_DIR")
        ))
        .unwrap();
        let count = seeds
            .map(|seed| target(&std::fs::read(seed.unwrap().path()).unwrap()))
            .count();
        println!("fuzz target {name}: {count} seeds pass");
    }
}
