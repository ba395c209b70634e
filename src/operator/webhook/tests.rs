use axum::body::to_bytes;
use serde_json::{Value, json};

use super::*;
use crate::operator::k8s::fake::{FakeApiServer, wait_until};

fn start_webhook(server: &FakeApiServer) -> Arc<Webhook> {
    let (_, config) = watch::channel(Arc::default());
    let webhook = Webhook::new(&server.scope, config, Arc::new(Metrics::new()));
    webhook
        .is_certificate_trusted
        .store(true, Ordering::Relaxed);
    Arc::new(webhook)
}

async fn start_synced_webhook(server: &FakeApiServer) -> Arc<Webhook> {
    let webhook = start_webhook(server);
    tokio::join!(
        webhook.rendezvous_cache.wait_until_synced(),
        webhook.objects.index.wait_until_synced()
    );
    webhook
}

/// For a worker with a limit on its CPU, so that its LimitRanges are read.
fn build_review(namespace: &str, timeout: &str) -> String {
    let pod = json!({
        "metadata": {
            "labels": {"wait-for-master.io/inject": "true"},
            "annotations": {"wait-for-master.io/master": "m", "wait-for-master.io/timeout": timeout},
        },
        "spec": {"containers": [{"name": "app", "resources": {"limits": {"cpu": "1"}}}]},
    });
    let request = json!({
        "uid": "1", "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "name": "p", "namespace": namespace, "operation": "CREATE", "userInfo": {}, "object": pod,
    });
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
        .to_string()
}

/// Returns the HTTP status, and the review's response if there is one.
async fn post_review(webhook: &Arc<Webhook>, body: String) -> (u16, Value) {
    let response = handle_mutate(State(Arc::clone(webhook)), Request::new(body.into())).await;
    let status = response.status().as_u16();
    let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
    let mut review: Value = serde_json::from_slice(&body).unwrap_or_default();
    (status, review["response"].take())
}

#[tokio::test]
async fn each_kind_of_review_gets_the_expected_response() {
    let server = FakeApiServer::start().await;
    let webhook = start_synced_webhook(&server).await;
    for (body, expected) in [
        (build_review("ns", "1m"), (200, Some(true), true)),
        (build_review("kube-system", "1m"), (200, Some(true), false)),
        (build_review("ns", "3 parsecs"), (200, Some(false), false)),
        ("{}".to_owned(), (400, None, false)),
    ] {
        let (status, response) = post_review(&webhook, body).await;
        let actual = (
            status,
            response["allowed"].as_bool(),
            !response["patch"].is_null(),
        );
        assert_eq!(actual, expected, "{response}");
    }
}

#[tokio::test]
async fn failed_read_returns_503_so_the_failure_policy_applies() {
    let server = FakeApiServer::start().await;
    let webhook = start_synced_webhook(&server).await;
    server.fail_requests("limitranges", 500);
    assert_eq!(post_review(&webhook, build_review("ns", "1m")).await.0, 503);
    server.stop_failing();
    assert_eq!(post_review(&webhook, build_review("ns", "1m")).await.0, 200);
}

#[tokio::test]
async fn new_replica_is_ready_only_after_its_caches_have_synced() {
    for (plural, status) in [("rendezvous", 503), ("pods", 200)] {
        let server = FakeApiServer::start().await;
        server.fail_requests(plural, 500);
        let webhook = start_webhook(&server);
        wait_until("a retry", || server.count_requests(plural) > 2).await;
        assert_eq!(handle_readyz(State(Arc::clone(&webhook))).await.0, 503);
        assert_eq!(
            post_review(&webhook, build_review("ns", "1m")).await.0,
            status
        );
        server.stop_failing();
        tokio::join!(
            webhook.rendezvous_cache.wait_until_synced(),
            webhook.objects.index.wait_until_synced()
        );
        assert_eq!(handle_readyz(State(webhook)).await.0, 200);
    }
}
