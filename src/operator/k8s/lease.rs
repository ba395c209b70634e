//! Acquires, renews and releases the operator's Lease.
//!
//! Each of these is one conditional write, and renewals overlap, so a slow API server delays a
//! renewal without costing the Lease. `kube-lease-manager` needs three requests in sequence to
//! acquire a Lease, which has expired by then if each takes a third of its duration.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};

use super::client::{describe_error, get_status_code, with_timeouts};
use super::health::Fault;
use super::names::NAME;

const LEASE_DURATION: Duration = Duration::from_secs(12);
/// Between the starts of two renewals, and between two attempts to acquire the Lease.
const RETRY_INTERVAL: Duration = Duration::from_secs(3);

pub struct LeaseLock {
    api: Api<Lease>,
    identity: String,
    /// Present from a failed request until the next successful one.
    fault: Option<Fault>,
}

impl LeaseLock {
    pub fn new(client: Client, namespace: &str, identity: String) -> Self {
        Self {
            api: Api::namespaced(with_timeouts(client, LEASE_DURATION), namespace),
            identity,
            fault: None,
        }
    }

    /// Returns once this replica holds the Lease.
    pub async fn acquire(&mut self) {
        loop {
            let result = self.try_acquire().await;
            self.update_fault(result.as_ref().err());
            if matches!(result, Ok(true)) {
                return;
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Renews the Lease. Returns when it is deleted, when another replica holds it, or when no
    /// renewal has succeeded for [`LEASE_DURATION`].
    pub async fn renew_until_lost(&mut self) {
        let mut expiry = Instant::now() + LEASE_DURATION;
        let mut ticks = interval(RETRY_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut renewals = FuturesUnordered::new();
        loop {
            tokio::select! {
                _ = ticks.tick() => {
                    let renewal = json!({"renewTime": MicroTime(Timestamp::now())});
                    renewals.push(self.patch_if_holder(renewal));
                }
                Some(result) = renewals.next() => {
                    self.update_fault(result.as_ref().err());
                    match result {
                        Ok(true) => expiry = Instant::now() + LEASE_DURATION,
                        Ok(false) => return,
                        Err(_) => {}
                    }
                }
                () = sleep_until(expiry) => break,
            }
        }
        if self.fault.is_none() {
            let cause = format!("the API server did not answer within {LEASE_DURATION:?}");
            self.update_fault(Some(&kube::Error::Service(cause.into())));
        }
    }

    /// Lets another replica take over without waiting for the Lease to expire.
    pub async fn release(&self) {
        // A replica of 0.3.0 acquires by server-side apply, which conflicts with any of these.
        let cleared = json!({
            "holderIdentity": null, "acquireTime": null, "renewTime": null,
            "leaseDurationSeconds": null,
        });
        if let Err(error) = self.patch_if_holder(cleared).await {
            tracing::warn!("can't release the Lease: {}", describe_error(&error));
        }
    }

    /// Returns `false` if another replica holds the Lease, or has just changed it.
    async fn try_acquire(&self) -> kube::Result<bool> {
        // Taken before the read, so that a slow response does not make the Lease look expired.
        let read_time = Timestamp::now();
        let current = self.api.get_opt(NAME).await?.unwrap_or_default();
        let spec = current.spec.unwrap_or_default();
        let is_holder = spec.holder_identity.as_ref() == Some(&self.identity);
        if !is_holder && is_held(&spec, read_time) {
            return Ok(false);
        }
        let now = MicroTime(Timestamp::now());
        let transitions = spec.lease_transitions.unwrap_or(0);
        let lease = Lease {
            metadata: ObjectMeta {
                name: Some(NAME.to_owned()),
                resource_version: current.metadata.resource_version,
                ..ObjectMeta::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: Some(self.identity.clone()),
                acquire_time: Some(now.clone()),
                renew_time: Some(now),
                lease_duration_seconds: Some(LEASE_DURATION.as_secs() as i32),
                lease_transitions: Some(transitions.saturating_add(i32::from(!is_holder))),
                ..LeaseSpec::default()
            }),
        };
        let result = if lease.metadata.resource_version.is_some() {
            let params = PatchParams::default();
            self.api.patch(NAME, &params, &Patch::Merge(&lease)).await
        } else {
            self.api.create(&PostParams::default(), &lease).await
        };
        match result {
            Err(error) if get_status_code(&error) == Some(409) => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Sets `fields` in the Lease's spec. Resolves to `false` if this replica is not the holder.
    fn patch_if_holder(&self, fields: Value) -> impl Future<Output = kube::Result<bool>> + use<> {
        let mut operations =
            vec![json!({"op": "test", "path": "/spec/holderIdentity", "value": self.identity})];
        for (name, value) in fields.as_object().into_iter().flatten() {
            operations.push(json!({"op": "add", "path": format!("/spec/{name}"), "value": value}));
        }
        let operations = serde_json::from_value(operations.into()).expect("the patch is valid");
        let (api, patch) = (self.api.clone(), Patch::<()>::Json(operations));
        async move {
            match api.patch(NAME, &PatchParams::default(), &patch).await {
                // The API server answers a failed `test` operation with 422.
                Err(error) if matches!(get_status_code(&error), Some(404 | 422)) => Ok(false),
                result => result.map(|_| true),
            }
        }
    }

    fn update_fault(&mut self, error: Option<&kube::Error>) {
        self.fault = error.map(|error| {
            let message = format!("can't use the Lease: {}", describe_error(error));
            tracing::warn!("{message}");
            Fault::new(&message)
        });
    }
}

/// Whether the Lease has a holder, and has not expired at `now`.
fn is_held(spec: &LeaseSpec, now: Timestamp) -> bool {
    let duration = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or(0).into());
    let is_current = |renewed: &MicroTime| now.duration_since(renewed.0) < duration;
    spec.holder_identity.is_some() && spec.renew_time.as_ref().is_some_and(is_current)
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::sync::{Arc, Mutex};

    use axum::body::Body;
    use axum::http::{Method, Request, Response};
    use tokio::time::timeout;
    use tower::{BoxError, service_fn};

    use super::*;

    const TEN_MINUTES: Duration = Duration::from_secs(600);

    /// An API server with one Lease. It has no socket, so that the clock can be paused.
    #[derive(Default)]
    struct LeaseServer {
        lease: Value,
        version: u64,
        latency: Duration,
        /// The number of further requests that get no response.
        requests_to_drop: usize,
        /// The number of further requests that get a 500.
        requests_to_fail: usize,
    }

    type SharedServer = Arc<Mutex<LeaseServer>>;

    impl LeaseServer {
        fn handle_request(&mut self, method: &Method, body: Value) -> Result<Value, u16> {
            if self.requests_to_fail > 0 {
                self.requests_to_fail -= 1;
                return Err(500);
            }
            let version = |lease: &Value| lease["metadata"]["resourceVersion"].clone();
            if method != Method::POST && self.lease.is_null() {
                return Err(404);
            } else if method == Method::GET {
                return Ok(self.lease.clone());
            } else if body.is_array() {
                let patch: json_patch::Patch = serde_json::from_value(body).unwrap();
                json_patch::patch(&mut self.lease, &patch).map_err(|_| 422_u16)?;
            } else if version(&body) == version(&self.lease) {
                json_patch::merge(&mut self.lease, &body);
            } else {
                return Err(409);
            }
            self.version += 1;
            self.lease["metadata"]["resourceVersion"] = self.version.to_string().into();
            Ok(self.lease.clone())
        }
    }

    fn create_lock(server: &SharedServer, identity: &str) -> LeaseLock {
        let server = Arc::clone(server);
        let service = service_fn(move |request: Request<kube::client::Body>| {
            let server = Arc::clone(&server);
            async move {
                let method = request.method().clone();
                let body = request.into_body().collect_bytes().await?;
                let (latency, is_dropped) = {
                    let mut server = server.lock().unwrap();
                    let is_dropped = server.requests_to_drop > 0;
                    server.requests_to_drop -= usize::from(is_dropped);
                    (server.latency, is_dropped)
                };
                if is_dropped {
                    pending::<()>().await;
                }
                sleep(latency).await;
                let body = serde_json::from_slice(&body).unwrap_or_default();
                let result = server.lock().unwrap().handle_request(&method, body);
                let (code, body) = match result {
                    Ok(lease) => (200, lease),
                    Err(code) => {
                        let reason = if code == 404 { "NotFound" } else { "" };
                        (
                            code,
                            json!({"status": "Failure", "code": code, "reason": reason}),
                        )
                    }
                };
                let response = Response::builder().status(code);
                Ok::<_, BoxError>(response.body(Body::from(body.to_string()))?)
            }
        });
        LeaseLock::new(Client::new(service, "n"), "n", identity.to_owned())
    }

    async fn start_leader(latency: Duration) -> (SharedServer, LeaseLock) {
        let server = SharedServer::default();
        server.lock().unwrap().latency = latency;
        let mut leader = create_lock(&server, "leader");
        timeout(TEN_MINUTES, leader.acquire()).await.unwrap();
        (server, leader)
    }

    #[tokio::test(start_paused = true)]
    async fn leader_keeps_the_lease_on_a_slow_api_server() {
        for seconds in [0, 7, 11] {
            let (server, mut leader) = start_leader(Duration::from_secs(seconds)).await;
            let mut follower = create_lock(&server, "follower");
            tokio::select! {
                () = leader.renew_until_lost() => panic!("lost at a latency of {seconds} s"),
                () = follower.acquire() => panic!("taken over at a latency of {seconds} s"),
                () = sleep(TEN_MINUTES) => assert!(leader.fault.is_none()),
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn renewal_is_retried_until_the_lease_expires() {
        let (server, mut leader) = start_leader(Duration::ZERO).await;
        server.lock().unwrap().requests_to_drop = 1;
        server.lock().unwrap().requests_to_fail = 1;
        assert!(
            timeout(TEN_MINUTES, leader.renew_until_lost())
                .await
                .is_err()
        );
        assert!(leader.fault.is_none());

        server.lock().unwrap().requests_to_fail = usize::MAX;
        let start = Instant::now();
        leader.renew_until_lost().await;
        assert_eq!(start.elapsed(), LEASE_DURATION);
        assert!(leader.fault.is_some());

        // It is still the holder, so it does not wait for its own Lease to expire.
        server.lock().unwrap().requests_to_fail = 0;
        assert!(leader.try_acquire().await.unwrap());
    }

    #[tokio::test(start_paused = true)]
    async fn follower_takes_over_an_expired_released_or_deleted_lease() {
        for change in ["expire", "release", "delete"] {
            let (server, mut leader) = start_leader(Duration::ZERO).await;
            let follower = create_lock(&server, "follower");
            follower.release().await;
            assert!(!follower.try_acquire().await.unwrap());
            match change {
                "expire" => {
                    let renewed = MicroTime(Timestamp::now() - LEASE_DURATION);
                    server.lock().unwrap().lease["spec"]["renewTime"] = json!(renewed);
                }
                "release" => leader.release().await,
                _ => server.lock().unwrap().lease = Value::Null,
            }
            assert!(follower.try_acquire().await.unwrap(), "{change}");
            let start = Instant::now();
            leader.renew_until_lost().await;
            assert!(start.elapsed() < RETRY_INTERVAL, "{change}");
        }
    }
}
