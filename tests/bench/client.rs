//! The concurrent API client that is the baseline for the operator's benchmarks.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::namespace::{Namespace, as_str};
use crate::node::{call_api, call_api_raw, connect_to_api, wait_until};
use crate::sample::map_in_parallel;

/// As many requests as the operator has in flight when it releases pods.
const CONNECTIONS: usize = 16;

/// Sends each path its body, and returns the seconds that all of them took.
pub fn send_all(method: &str, requests: impl IntoIterator<Item = (String, String)>) -> f64 {
    let requests: Vec<(String, String)> = requests.into_iter().collect();
    let connections: Vec<_> = (0..CONNECTIONS.min(requests.len()))
        .map(|_| connect_to_api().unwrap())
        .collect();
    let (queue, start) = (Mutex::new(requests.iter()), Instant::now());
    let next = || queue.lock().unwrap().next();
    map_in_parallel(connections, |mut connection| {
        while let Some((path, body)) = next() {
            let (status, reply) = connection.request(method, path, body).unwrap();
            assert!(status < 300, "{method} {path}: {reply}");
        }
    });
    start.elapsed().as_secs_f64()
}

/// Creates a copy of `object` under the name `n<number>` for each number, and returns the seconds that took.
pub fn create_copies(
    namespace: &Namespace,
    resource: &str,
    object: &Value,
    numbers: std::ops::Range<usize>,
) -> f64 {
    let mut object = object.clone();
    object["metadata"]["name"] = "NAME".into();
    let body = object.to_string();
    send_all(
        "POST",
        numbers.map(|number| {
            (
                namespace.build_path(resource),
                body.replace(r#""NAME""#, &format!(r#""n{number}""#)),
            )
        }),
    )
}

/// Starts a watch. The thread returns the time at which `count` events have satisfied `test`.
pub fn watch_for(
    namespace: &Namespace,
    resource: &str,
    count: usize,
    test: fn(&str) -> bool,
) -> std::thread::JoinHandle<Instant> {
    let list = namespace.get(&format!("{resource}?limit=1")).unwrap();
    let mut version = as_str(&list["metadata"]["resourceVersion"]).to_owned();
    let path = namespace.build_path(&format!("{resource}?watch=true&resourceVersion="));
    let watch = move |from: &str| connect_to_api().unwrap().watch(&format!("{path}{from}"));
    let (mut changes, mut left) = (watch(&version), count);
    std::thread::spawn(move || {
        while left > 0 {
            // The API server drops a watch that falls behind.
            let Some(change) = changes.next() else {
                changes = watch(&version);
                continue;
            };
            let (_, rest) = change.split_once(r#""resourceVersion":""#).expect(&change);
            version = rest.split('"').next().unwrap().to_owned();
            left -= usize::from(test(&change));
        }
        Instant::now()
    })
}

/// Deletes a namespace and waits for it to empty, so that the next round has the machine to itself.
pub fn delete_namespace(namespace: Namespace) {
    for resource in ["rendezvousjobs", "jobs", "pods"] {
        call_api_raw(
            "DELETE",
            &namespace.build_path(&format!("{resource}?propagationPolicy=Background")),
            "",
        )
        .unwrap();
    }
    let path = format!("/api/v1/namespaces/{}", namespace.name);
    drop(namespace);
    wait_until("the namespace to go", || {
        std::thread::sleep(Duration::from_millis(400));
        call_api("GET", &path, &Value::Null).is_err()
    });
}
