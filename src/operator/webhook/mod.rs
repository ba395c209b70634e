//! The operator's HTTP routes: admission, health and metrics.
//!
//! `/mutate` reads an AdmissionReview of up to 4 MiB, and responds with the patch that
//! [`admit`] computes. `/healthz` returns 200 with `ok`, or with `degraded` and the current faults.
//! `/readyz` returns 503 until the caches have synced and the API server trusts our certificate, and
//! again after SIGTERM, while the replica serves for 5 s more.

pub mod certificate;
mod namespace_limiter;
pub mod rotation;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use kube::api::ApiResource;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview, Operation};
use kube::runtime::watcher;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::operator::admission::{AdmissionError, ClusterObjects, Plan, admit};
use crate::operator::api::rendezvous::Rendezvous;
use crate::operator::api::warning::{Warning, join_messages};
use crate::operator::config::Config;
use crate::operator::config::checked_rendezvous::CheckedRendezvous;
use crate::operator::k8s::cache::Cache;
use crate::operator::k8s::client::Scope;
use crate::operator::k8s::health::list_faults;
use crate::operator::k8s::limits::RawObject;
use crate::operator::k8s::names::NAME;
use crate::operator::k8s::pod::Pod;
use crate::operator::metrics::{AdmissionOutcome, Metrics};
use namespace_limiter::NamespaceLimiter;

/// The API server accepts no object over 3 MiB.
const MAX_BODY_BYTES: usize = 4 << 20;
/// The API server's own timeout for the webhook has expired by then.
const REVIEW_TIMEOUT: Duration = Duration::from_secs(10);
const OPEN_METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Webhook {
    scope: Scope,
    pub objects: Arc<ClusterObjects>,
    config: watch::Receiver<Arc<Config>>,
    rendezvous_cache: Cache<CheckedRendezvous>,
    metrics: Arc<Metrics>,
    pub is_certificate_trusted: Arc<AtomicBool>,
    pub is_draining: AtomicBool,
    limiter: NamespaceLimiter,
}

pub fn build_router(webhook: Arc<Webhook>) -> Router {
    Router::new()
        .route("/mutate", post(handle_mutate))
        .route("/healthz", get(handle_healthz))
        .route("/readyz", get(handle_readyz))
        .route("/metrics", get(handle_metrics))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(webhook)
}

/// Always returns 200: a restart fixes none of these faults, and would empty the caches from which
/// the webhook continues to serve.
async fn handle_healthz() -> String {
    let faults = Vec::from_iter(list_faults());
    if faults.is_empty() {
        return "ok\n".to_owned();
    }
    format!("degraded\n{}\n", faults.join("\n"))
}

async fn handle_readyz(State(webhook): State<Arc<Webhook>>) -> (StatusCode, &'static str) {
    let reason = if webhook.is_draining.load(Ordering::Relaxed) {
        "shutting down\n"
    } else if !webhook.rendezvous_cache.is_synced() || !webhook.objects.index.is_synced() {
        "the caches have not synced\n"
    } else if !webhook.is_certificate_trusted.load(Ordering::Relaxed) {
        "the certificate is not in the webhook's caBundle\n"
    } else {
        return (StatusCode::OK, "ok\n");
    };
    (StatusCode::SERVICE_UNAVAILABLE, reason)
}

async fn handle_metrics(State(webhook): State<Arc<Webhook>>) -> impl IntoResponse {
    webhook.metrics.api_faults.set(list_faults().len() as i64);
    (
        [(header::CONTENT_TYPE, OPEN_METRICS_TYPE)],
        webhook.metrics.encode(),
    )
}

async fn handle_mutate(State(webhook): State<Arc<Webhook>>, request: Request) -> Response {
    let start_time = Instant::now();
    let result = timeout(REVIEW_TIMEOUT, webhook.serve_review(request)).await;
    let (outcome, mut response) = result.unwrap_or_else(|_| {
        let response = (
            StatusCode::SERVICE_UNAVAILABLE,
            "the review took too long\n",
        );
        (AdmissionOutcome::Failed, response.into_response())
    });
    webhook
        .metrics
        .count_admission(outcome, start_time.elapsed());
    // The API server reuses its connections. Make it connect to another replica before this one exits.
    if webhook.is_draining.load(Ordering::Relaxed) {
        response
            .headers_mut()
            .insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

fn parse_review(body: &[u8]) -> Result<AdmissionRequest<RawObject>, String> {
    let review: AdmissionReview<RawObject> =
        serde_json::from_slice(body).map_err(|error| error.to_string())?;
    // The conversion keeps the review's kind and version, without which the API server rejects the
    // response.
    review
        .try_into()
        .map_err(|_| "it has no request".to_owned())
}

impl Webhook {
    /// Starts the watches that every replica needs.
    pub fn new(scope: &Scope, config: watch::Receiver<Arc<Config>>, metrics: Arc<Metrics>) -> Self {
        Self {
            scope: scope.clone(),
            objects: Arc::new(ClusterObjects::new(scope)),
            config,
            rendezvous_cache: Cache::start(
                scope.dynamic_api(&ApiResource::erase::<Rendezvous>(&()), None),
                watcher::Config::default(),
                |object| CheckedRendezvous::parse(&object).ok(),
                |_| {},
            ),
            metrics,
            is_certificate_trusted: Arc::default(),
            is_draining: AtomicBool::new(false),
            limiter: NamespaceLimiter::default(),
        }
    }

    /// Waits for the namespace's permit, and only then reads the body.
    async fn serve_review(&self, request: Request) -> (AdmissionOutcome, Response) {
        let (_permit, request) = self.limiter.acquire_permit(request).await;
        let parsed = match Bytes::from_request(request, &()).await {
            Ok(body) => parse_review(&body),
            Err(rejection) => return (AdmissionOutcome::Invalid, rejection.into_response()),
        };
        match parsed {
            Ok(request) => self.build_response(request).await,
            Err(error) => {
                let text = format!("expected an AdmissionReview: {error}\n");
                (
                    AdmissionOutcome::Invalid,
                    (StatusCode::BAD_REQUEST, text).into_response(),
                )
            }
        }
    }

    async fn build_response(
        &self,
        request: AdmissionRequest<RawObject>,
    ) -> (AdmissionOutcome, Response) {
        let response = AdmissionResponse::from(&request);
        let (outcome, response) = match self.compute_plan(request).await {
            Ok(plan) => attach_plan(response, plan),
            Err(AdmissionError::Denied(reason)) => {
                (AdmissionOutcome::Denied, response.deny(reason))
            }
            // After an HTTP error, the API server applies the webhook entry's `failurePolicy`.
            Err(AdmissionError::Unavailable(error)) => {
                tracing::warn!("can't admit a pod: {error}");
                let response = (StatusCode::SERVICE_UNAVAILABLE, error).into_response();
                return (AdmissionOutcome::Failed, response);
            }
        };
        let body = serde_json::to_vec(&response.into_review()).expect("a review is serializable");
        let headers = [(header::CONTENT_TYPE, "application/json")];
        (outcome, (headers, body).into_response())
    }

    async fn compute_plan(
        &self,
        request: AdmissionRequest<RawObject>,
    ) -> Result<Plan, AdmissionError> {
        let namespace = request.namespace.unwrap_or_default();
        let is_pod_creation = request.operation == Operation::Create && request.kind.kind == "Pod";
        if !is_pod_creation || self.scope.excludes(&namespace) {
            return Ok(Plan::default());
        }
        let Some(object) = request.object else {
            return Ok(Plan::default());
        };
        let mut pod: Pod = match object.decode_complete() {
            Ok(pod) => pod,
            Err(reason) => return Ok(Plan::from_warnings([Warning::not_injected(&reason)])),
        };
        // The API server may keep a connection to a replica that is not ready.
        if !self.rendezvous_cache.is_synced() {
            return Err(AdmissionError::Unavailable(
                "can't read the Rendezvous".into(),
            ));
        }
        let rendezvous_list = self.rendezvous_cache.list(&namespace);
        pod.metadata.namespace = Some(namespace);
        let config = Arc::clone(&self.config.borrow());
        let plan = admit(&pod, &config, &rendezvous_list, &*self.objects).await?;
        tracing::debug!(
            namespace = pod.namespace(),
            pod = pod.hostname(),
            edits = plan.patch.len(),
            warnings = join_messages(&plan.warnings),
            "planned"
        );
        Ok(plan)
    }
}

/// Adds the warnings and the patch of `plan` to a `response` that allows the pod.
fn attach_plan(
    mut response: AdmissionResponse,
    plan: Plan,
) -> (AdmissionOutcome, AdmissionResponse) {
    let warnings = plan
        .warnings
        .iter()
        .map(|warning| format!("{NAME}: {warning}"));
    response.warnings = Some(warnings.collect());
    if !plan.patch.is_empty() {
        // kube takes the `Patch` of an older json-patch, and only `with_patch` sets `patchType`.
        let mut response = response
            .with_patch(Default::default())
            .expect("an empty patch is serializable");
        response.patch = Some(serde_json::to_vec(&plan.patch).expect("a patch is serializable"));
        (AdmissionOutcome::Patched, response)
    } else if plan.warnings.is_empty() {
        (AdmissionOutcome::Unchanged, response)
    } else {
        (AdmissionOutcome::Skipped, response)
    }
}
