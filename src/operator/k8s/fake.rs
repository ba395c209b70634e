//! An API server on loopback, for unit tests. It serves gets, lists and watches of the objects that
//! a test puts into it, and fails the requests that the test selects.
//!
//! A resource is identified by its plural alone; the API group is ignored.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::stream;
use kube::Config;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::client::{self, Scope};

/// Plural, namespace and name.
type Key = (String, String, String);

#[derive(Default)]
struct Cluster {
    /// Every write, with `None` for a deletion. The first has resource version 1.
    history: Vec<(Key, Option<Value>)>,
    /// A watch from an earlier resource version gets 410 Gone.
    oldest_version: usize,
    /// Open watches end when this changes.
    restart_count: usize,
    failures: BTreeMap<String, u16>,
    requests: Vec<String>,
}

/// Serves until the test's runtime ends.
pub struct FakeApiServer {
    cluster: watch::Sender<Cluster>,
    pub scope: Scope,
}

impl FakeApiServer {
    pub async fn start() -> Self {
        let cluster = watch::Sender::default();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let router = Router::new().fallback(get(handle_request));
        tokio::spawn(axum::serve(listener, router.with_state(cluster.clone())).into_future());
        let mut config = Config::new(url.parse().unwrap());
        config.default_namespace = "operator".into();
        config.default_retry = false;
        let scope = Scope {
            client: client::connect(config).unwrap(),
            namespace: None,
        };
        Self { cluster, scope }
    }

    /// Creates or replaces an object, and returns its resource version.
    pub fn put(&self, plural: &str, object: Value) -> u64 {
        let field = |name| get_str(&object["metadata"][name]).to_owned();
        let key = (plural.to_owned(), field("namespace"), field("name"));
        self.write(key, Some(object))
    }

    pub fn delete(&self, plural: &str, namespace: &str, name: &str) -> u64 {
        self.write((plural.into(), namespace.into(), name.into()), None)
    }

    fn write(&self, key: Key, mut object: Option<Value>) -> u64 {
        let mut version = 0;
        self.cluster.send_modify(|cluster| {
            version = cluster.history.len() as u64 + 1;
            if let Some(object) = &mut object {
                object["metadata"]["resourceVersion"] = version.to_string().into();
            }
            cluster.history.push((key, object));
        });
        version
    }

    /// Answers each new request whose path and query contain `substring` with the status `code`.
    pub fn fail_requests(&self, substring: &str, code: u16) {
        self.cluster.send_modify(|cluster| {
            cluster.failures.insert(substring.to_owned(), code);
        });
    }

    pub fn stop_failing(&self) {
        self.cluster.send_modify(|cluster| cluster.failures.clear());
    }

    /// Closes every watch, as a restart of the API server does. They can be resumed.
    pub fn end_watches(&self) {
        self.cluster
            .send_modify(|cluster| cluster.restart_count += 1);
    }

    /// Sends 410 Gone to each watch that has not seen every write, so that its client must relist.
    /// On a single-threaded runtime, none has seen the writes since the test's last `await`.
    pub fn expire_watches(&self) {
        self.cluster
            .send_modify(|cluster| cluster.oldest_version = cluster.history.len());
    }

    /// Counts the requests whose path and query contain `substring`.
    pub fn count_requests(&self, substring: &str) -> usize {
        let requests = &self.cluster.borrow().requests;
        requests
            .iter()
            .filter(|uri| uri.contains(substring))
            .count()
    }
}

/// Polls `condition`, and panics with `description` if it is still false after 60 s.
pub async fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let outcome = tokio::time::timeout(Duration::from_secs(60), wait).await;
    assert!(outcome.is_ok(), "timed out waiting for {description}");
}

fn get_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn build_status(code: u16) -> Value {
    json!({"kind": "Status", "status": "Failure", "code": code, "message": format!("fake {code}")})
}

fn build_error_response(code: u16) -> Response {
    (
        StatusCode::from_u16(code).unwrap(),
        build_status(code).to_string(),
    )
        .into_response()
}

/// A parsed request. An empty namespace or name in `key` matches all.
struct Query {
    key: Key,
    parameters: BTreeMap<String, String>,
}

impl Query {
    fn from_uri(uri: &Uri) -> Self {
        let prefix = if uri.path().starts_with("/api/") {
            3
        } else {
            4
        };
        let segments = Vec::from_iter(uri.path().split('/').skip(prefix));
        let (namespace, rest) = match &segments[..] {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            rest => ("", rest),
        };
        let get_segment = |index| rest.get(index).copied().unwrap_or("").to_owned();
        let pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        Self {
            key: (get_segment(0), namespace.to_owned(), get_segment(1)),
            parameters: pairs.into_owned().collect(),
        }
    }

    fn get_parameter(&self, name: &str) -> &str {
        self.parameters.get(name).map_or("", String::as_str)
    }

    fn selects(&self, (plural, namespace, name): &Key, object: &Value) -> bool {
        let label = |key: &str| object["metadata"]["labels"][key].as_str();
        let field = |path: &str| {
            Some(get_str(
                path.split('.').fold(object, |parent, key| &parent[key]),
            ))
        };
        *plural == self.key.0
            && ["", namespace].contains(&self.key.1.as_str())
            && ["", name].contains(&self.key.2.as_str())
            && matches_selector(self.get_parameter("labelSelector"), label)
            && matches_selector(self.get_parameter("fieldSelector"), field)
    }
}

/// Evaluates a selector made of the terms `a`, `!a`, `a=b` and `a!=b`.
fn matches_selector<'a>(selector: &str, get_value: impl Fn(&str) -> Option<&'a str>) -> bool {
    assert!(
        !selector.contains('('),
        "set-based selectors are not supported: {selector}"
    );
    selector.split_terminator(',').all(|term| {
        if let Some((key, value)) = term.split_once("!=") {
            get_value(key) != Some(value)
        } else if let Some((key, value)) = term.split_once('=') {
            get_value(key) == Some(value)
        } else {
            get_value(term.trim_start_matches('!')).is_some() != term.starts_with('!')
        }
    })
}

impl Cluster {
    fn select_objects(&self, version: usize, query: &Query) -> BTreeMap<&Key, &Value> {
        let mut objects = BTreeMap::new();
        for (key, object) in &self.history[..version] {
            match object {
                Some(object) if query.selects(key, object) => objects.insert(key, object),
                _ => objects.remove(key),
            };
        }
        objects
    }

    fn build_page(&self, query: &Query) -> Value {
        let (version, skipped) = match query.get_parameter("continue").split_once('-') {
            Some((version, skipped)) => (version.parse().unwrap(), skipped.parse().unwrap()),
            None => (self.history.len(), 0),
        };
        let limit = query.get_parameter("limit").parse().unwrap_or(usize::MAX);
        let all = self.select_objects(version, query);
        let items = Vec::from_iter(all.values().skip(skipped).take(limit));
        let sent = skipped + items.len();
        let token = (sent < all.len()).then(|| format!("{version}-{sent}"));
        json!({"metadata": {"resourceVersion": version.to_string(), "continue": token}, "items": items})
    }

    /// Returns the watch event, if any, for the write that follows `version`.
    fn build_event(&self, version: usize, query: &Query) -> Option<String> {
        let (key, new) = &self.history[version];
        let earlier = self.history[..version]
            .iter()
            .rfind(|write| write.0 == *key);
        let old = earlier.and_then(|write| write.1.as_ref());
        let selected = |object: &&Value| query.selects(key, object);
        let (kind, object) = match (old.filter(selected), new.as_ref().filter(selected)) {
            (None, Some(new)) => ("ADDED", new),
            (Some(_), Some(new)) => ("MODIFIED", new),
            (old, None) => ("DELETED", old?),
        };
        let mut object = object.clone();
        object["metadata"]["resourceVersion"] = (version + 1).to_string().into();
        Some(format_event(kind, &object))
    }
}

/// Writes `type` first, as the API server does. serde could otherwise read `object` only by
/// buffering it, which fails for one that is nested too deeply.
fn format_event(event_type: &str, object: &Value) -> String {
    format!("{{\"type\":\"{event_type}\",\"object\":{object}}}\n")
}

async fn handle_request(State(cluster): State<watch::Sender<Cluster>>, uri: Uri) -> Response {
    let (request, query) = (uri.to_string(), Query::from_uri(&uri));
    cluster.send_modify(|cluster| cluster.requests.push(request.clone()));
    let (changes, cluster) = (cluster.subscribe(), cluster.borrow());
    let mut failures = cluster.failures.iter();
    if let Some((_, code)) = failures.find(|(substring, _)| request.contains(*substring)) {
        build_error_response(*code)
    } else if query.get_parameter("watch") == "true" {
        stream_events(changes, cluster.restart_count, query).into_response()
    } else if query.key.2.is_empty() && !query.key.0.is_empty() {
        cluster.build_page(&query).to_string().into_response()
    } else {
        let found = cluster
            .select_objects(cluster.history.len(), &query)
            .pop_first();
        found.map_or_else(
            || build_error_response(404),
            |(_, object)| object.to_string().into_response(),
        )
    }
}

fn stream_events(changes: watch::Receiver<Cluster>, restart_count: usize, query: Query) -> Body {
    let from: usize = query.get_parameter("resourceVersion").parse().unwrap();
    let lines = stream::unfold(Some((changes, query, from)), move |state| async move {
        let (mut changes, query, sent_version) = state?;
        let has_changed = |state: &Cluster| {
            state.restart_count != restart_count || state.history.len() > sent_version
        };
        let cluster = changes.wait_for(has_changed).await.ok()?;
        if cluster.restart_count != restart_count {
            return None;
        }
        if sent_version < cluster.oldest_version {
            let gone = format_event("ERROR", &build_status(410));
            return Some((Ok::<_, Infallible>(gone), None));
        }
        let line = cluster
            .build_event(sent_version, &query)
            .unwrap_or_default();
        drop(cluster);
        Some((Ok(line), Some((changes, query, sent_version + 1))))
    });
    Body::from_stream(lines)
}
