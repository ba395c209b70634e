use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use serde_json::{Value, json};

use super::*;
use crate::operator::k8s::fake::{FakeApiServer, wait_until};
use crate::operator::k8s::health::list_faults;
use crate::operator::k8s::limits::{MAX_DEPTH, get_truncation_reason};

const LIST: &str = "limit=";
const WATCH: &str = "watch=true";

/// A cache that stores `NAME=VALUE` for each object, and records its notifications.
struct TestCache {
    cache: Cache<String>,
    notifications: Arc<Mutex<Vec<String>>>,
}

fn build_api(server: &FakeApiServer, kind: &str) -> Api<DynamicObject> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("example.com", "v1", kind));
    server.scope.dynamic_api(&resource, None)
}

fn build_object(name: &str, value: impl Into<Value>) -> Value {
    let metadata = json!({"namespace": "n", "name": name, "labels": {"selected": "yes"}});
    json!({"metadata": metadata, "spec": {"value": value.into()}})
}

fn has_fault(text: &str) -> bool {
    list_faults().iter().any(|fault| fault.contains(text))
}

impl TestCache {
    fn start(api: Api<DynamicObject>) -> Self {
        let notifications = Arc::<Mutex<Vec<String>>>::default();
        let reduce = |object: DynamicObject| {
            let value = match get_truncation_reason(&object.metadata) {
                Some(_) => "truncated".to_owned(),
                None => object.data["spec"]["value"].to_string(),
            };
            Some(format!("{}={value}", object.name_any()))
        };
        let log = Arc::clone(&notifications);
        let notify = move |change: Change<'_, String>| match change {
            Change::Updated(_, value) => log.lock().unwrap().push(value.to_string()),
            Change::Deleted(_, value) => log.lock().unwrap().push(format!("deleted {value}")),
            Change::Availability => {}
        };
        let cache = Cache::start(api, select_by_labels("selected=yes"), reduce, notify);
        Self {
            cache,
            notifications,
        }
    }

    fn list_values(&self) -> Vec<String> {
        Vec::from_iter(self.cache.list("n").iter().map(ToString::to_string))
    }

    async fn wait_for_values(&self, expected: &[&str]) {
        wait_until(&format!("{expected:?}"), || self.list_values() == expected).await;
    }

    fn take_notifications(&self) -> Vec<String> {
        mem::take(&mut self.notifications.lock().unwrap())
    }
}

/// Creates objects with these `names` and the value 1, and waits until a cache watches them.
async fn start_watching(names: &[&str]) -> (FakeApiServer, TestCache) {
    let server = FakeApiServer::start().await;
    for name in names {
        server.put("widgets", build_object(name, 1));
    }
    let widgets = TestCache::start(build_api(&server, "Widget"));
    wait_until("a watch", || server.count_requests(WATCH) == 1).await;
    widgets.take_notifications();
    (server, widgets)
}

#[tokio::test]
async fn only_changes_to_stored_values_are_notified() {
    let (server, widgets) = start_watching(&["a", "b", "c"]).await;
    server.put("widgets", build_object("a", 1));
    server.put("others", build_object("a", 2));
    server.delete("widgets", "n", "b");
    let unlabelled = json!({"metadata": {"namespace": "n", "name": "c"}});
    server.put("widgets", unlabelled);
    server.put("widgets", build_object("d", 1));
    widgets.wait_for_values(&["a=1", "d=1"]).await;
    let expected = ["deleted b=1", "deleted c=1", "d=1"];
    assert_eq!(widgets.take_notifications(), expected);
}

#[tokio::test]
async fn closed_watch_resumes_without_a_relist_or_a_repeated_event() {
    let (server, widgets) = start_watching(&["a"]).await;
    server.put("widgets", build_object("a", 2));
    server.put("widgets", build_object("a", 3));
    widgets.wait_for_values(&["a=3"]).await;
    server.end_watches();
    server.put("widgets", build_object("b", 1));
    widgets.wait_for_values(&["a=3", "b=1"]).await;
    assert_eq!(widgets.take_notifications(), ["a=2", "a=3", "b=1"]);
    assert_eq!(server.count_requests(LIST), 1);
    assert_eq!(server.count_requests(WATCH), 2);
}

#[tokio::test]
async fn relist_notifies_of_the_changes_that_an_expired_watch_missed() {
    let (server, widgets) = start_watching(&["changed", "old", "same"]).await;
    server.put("widgets", build_object("changed", 2));
    server.delete("widgets", "n", "old");
    server.put("widgets", build_object("new", 1));
    server.expire_watches();
    let expected = ["changed=2", "new=1", "same=1"];
    widgets.wait_for_values(&expected).await;
    let expected = ["deleted old=1", "changed=2", "new=1"];
    assert_eq!(widgets.take_notifications(), expected);
    assert_eq!(server.count_requests(LIST), 2);
}

#[tokio::test]
async fn watch_request_that_gets_410_causes_a_relist() {
    let (server, widgets) = start_watching(&["a"]).await;
    server.fail_requests(WATCH, 410);
    server.end_watches();
    server.put("widgets", build_object("b", 1));
    widgets.wait_for_values(&["a=1", "b=1"]).await;
}

#[tokio::test]
async fn relist_that_fails_after_its_first_page_changes_nothing() {
    let (server, widgets) = start_watching(&["z"]).await;
    server.fail_requests("continue=", 500);
    for index in 0..300 {
        server.put("widgets", build_object(&format!("a{index}"), 1));
    }
    server.expire_watches();
    wait_until("a retry", || server.count_requests("continue=") >= 2).await;
    assert_eq!(widgets.list_values(), ["z=1"]);
    assert!(widgets.take_notifications().is_empty() && widgets.cache.is_synced());
    server.stop_failing();
    wait_until("every object", || widgets.list_values().len() == 301).await;
}

#[tokio::test]
async fn failed_first_list_is_not_treated_as_empty() {
    for (code, expected, is_synced) in [
        (500, Unavailable::Error("fake 500".into()), false),
        (403, Unavailable::Forbidden, false),
        (404, Unavailable::NoSuchKind, true),
    ] {
        let server = FakeApiServer::start().await;
        server.put("widgets", build_object("a", 1));
        server.fail_requests("/widgets", code);
        let widgets = TestCache::start(build_api(&server, "Widget"));
        assert_eq!(widgets.cache.wait_for_first_list().await, Err(expected));
        assert_eq!(widgets.cache.is_synced(), is_synced);
        server.stop_failing();
        widgets.wait_for_values(&["a=1"]).await;
        assert_eq!(widgets.cache.check_availability(), Ok(()));
    }
}

#[tokio::test]
async fn lost_permission_keeps_the_objects_and_a_removed_kind_clears_them() {
    let (server, widgets) = start_watching(&["a"]).await;
    server.fail_requests("/widgets", 403);
    server.end_watches();
    wait_until("the 403", || !widgets.cache.is_synced()).await;
    assert_eq!(widgets.list_values(), ["a=1"]);
    server.fail_requests("/widgets", 404);
    widgets.wait_for_values(&[]).await;
    assert_eq!(widgets.take_notifications(), ["deleted a=1"]);
}

#[tokio::test]
async fn outage_keeps_the_objects_and_is_a_fault_until_it_ends_or_the_cache_is_dropped() {
    // Faults are global to the process, so no other test uses this kind.
    let is_fault = || has_fault("/outages: fake 500");
    let server = FakeApiServer::start().await;
    server.put("outages", build_object("a", 1));
    let outages = TestCache::start(build_api(&server, "Outage"));
    outages.cache.wait_until_synced().await;
    let start_outage = async || {
        server.fail_requests("/outages", 500);
        server.end_watches();
        wait_until("a fault", is_fault).await;
    };
    start_outage().await;
    assert!(outages.cache.is_synced() && outages.list_values() == ["a=1"]);
    server.stop_failing();
    wait_until("the watch to resume", || !is_fault()).await;
    assert_eq!(server.count_requests(LIST), 1);
    start_outage().await;
    drop(outages);
    wait_until("the fault to clear", || !is_fault()).await;
}

#[tokio::test]
async fn missing_permission_is_a_fault_unless_the_cache_is_optional() {
    // Faults are global to the process, so no other test uses these kinds.
    for forbidden_request in [LIST, WATCH] {
        let server = FakeApiServer::start().await;
        server.fail_requests(forbidden_request, 403);
        let _required = TestCache::start(build_api(&server, "Requirement"));
        let extras = build_api(&server, "Extra");
        let optional = Cache::start_optional(extras, select_by_labels("a"), |_| Some(()), |_| {});
        wait_until("the fault", || has_fault("/requirements")).await;
        wait_until("the 403", || {
            optional.check_availability() == Err(Unavailable::Forbidden)
        })
        .await;
        assert!(!has_fault("/extras"));
        server.stop_failing();
        wait_until("the fault to clear", || !has_fault("/requirements")).await;
    }
}

#[tokio::test]
async fn object_over_a_limit_fails_neither_a_watch_nor_a_list() {
    let (server, widgets) = start_watching(&[]).await;
    let deep = (0..2 * MAX_DEPTH).fold(json!(1), |inner, _| Value::Array(vec![inner]));
    let reserved = json!({"$serde_json::private::RawValue": 1});
    server.put("widgets", build_object("deep", deep));
    server.put("widgets", build_object("reserved", reserved));
    server.put("widgets", build_object("small", 1));
    let expected = [
        "deep=truncated",
        r#"reserved={"$serde_json::private::RawValue":1}"#,
        "small=1",
    ];
    widgets.wait_for_values(&expected).await;
    assert_eq!(server.count_requests(LIST), 1);
    let restarted = TestCache::start(build_api(&server, "Widget"));
    restarted.wait_for_values(&expected).await;
}
