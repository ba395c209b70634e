//! Builds the client for the API server, and classifies the errors that its requests return.
//!
//! Every request has a timeout, so that an API server that stops answering can't block a
//! controller for ever. [`Scope`] is that client with the namespaces that this operator serves.

use std::fmt;
use std::time::Duration;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use k8s_openapi::NamespaceResourceScope;
use kube::api::{ApiResource, DynamicObject};
use kube::{Api, Client, Config, Resource};
use tokio::time::{Instant, timeout, timeout_at};
use tower::{BoxError, service_fn};

use super::names::NAME;
use super::proxy;

/// The time until the response's headers, including connecting and retries. The API server allows
/// a write and its webhooks 34 s.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(35);
/// The `timeoutSeconds` of a watch. The API server ends every other request after the same time.
pub const WATCH_TIMEOUT_SECONDS: u32 = 60;
/// The time from the response's headers to the end of its body.
const BODY_TIMEOUT: Duration = Duration::from_secs(WATCH_TIMEOUT_SECONDS as u64 + 5);

pub fn connect(config: Config) -> Result<Client, String> {
    let client = match &config.proxy_url {
        Some(url) => proxy::build_client(url, &config),
        None => Client::try_from(config),
    };
    let client = client.map_err(|error| match error {
        // kube's message would show the URL, which may contain a password.
        kube::Error::ProxyProtocolUnsupported { .. } => {
            "the proxy's URL must start with http://, https:// or socks5://".to_owned()
        }
        _ => describe_error(&error),
    })?;
    Ok(with_timeouts(client, RESPONSE_TIMEOUT))
}

/// Applies `response_timeout` and [`BODY_TIMEOUT`] to each request of `client`. A request that
/// times out is dropped, which closes its connection.
pub fn with_timeouts(client: Client, response_timeout: Duration) -> Client {
    let namespace = client.default_namespace().to_owned();
    let service = service_fn(move |request| {
        let client = client.clone();
        async move {
            let response = timeout(response_timeout, client.send(request)).await;
            let response = response.map_err(|_| {
                format!("the API server did not answer within {response_timeout:?}")
            })??;
            Ok::<_, BoxError>(response.map(|body| with_body_timeout(Body::new(body))))
        }
    });
    Client::new(service, namespace)
}

fn with_body_timeout(body: Body) -> Body {
    let deadline = Instant::now() + BODY_TIMEOUT;
    let chunks = stream::try_unfold(body.into_data_stream(), move |mut chunks| async move {
        let chunk = timeout_at(deadline, chunks.next())
            .await
            .map_err(|_| format!("the API server did not finish within {BODY_TIMEOUT:?}"))?;
        Ok::<_, BoxError>(chunk.transpose()?.map(|chunk| (chunk, chunks)))
    });
    Body::from_stream(chunks)
}

/// The client, and the namespaces that this operator serves.
#[derive(Clone)]
pub struct Scope {
    pub client: Client,
    /// The only namespace served, or `None` for all.
    pub namespace: Option<String>,
}

impl Scope {
    /// The namespace that the operator runs in.
    pub fn own_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// Whether the webhook must ignore `namespace`: it is not served, or a failing webhook there
    /// could block the cluster's own pods or the operator's.
    pub fn excludes(&self, namespace: &str) -> bool {
        namespace == "kube-system"
            || namespace == self.own_namespace()
            || (self.namespace.as_ref()).is_some_and(|served| served != namespace)
    }

    /// The name of the operator's cluster-scoped objects. It includes the namespace served, so that
    /// each namespace can have an operator of its own.
    pub fn cluster_object_name(&self) -> String {
        self.namespace
            .as_ref()
            .map_or(NAME.to_owned(), |namespace| format!("{NAME}-{namespace}"))
    }

    pub fn namespaced_api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(
        &self,
        namespace: &str,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// Returns the API for `K` in all the namespaces served.
    pub fn scoped_api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(
        &self,
    ) -> Api<K> {
        match &self.namespace {
            Some(namespace) => self.namespaced_api(namespace),
            None => Api::all(self.client.clone()),
        }
    }

    /// Returns the API for `resource` in `namespace`, or with `None` in all the namespaces served.
    pub fn dynamic_api(
        &self,
        resource: &ApiResource,
        namespace: Option<&str>,
    ) -> Api<DynamicObject> {
        match namespace.or(self.namespace.as_deref()) {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, resource),
            None => Api::all_with(self.client.clone(), resource),
        }
    }
}

/// Why a collection can't be read. No variant means that a particular object is absent.
#[derive(Clone, Debug, PartialEq)]
pub enum Unavailable {
    /// The cache's first list is in progress.
    Syncing,
    NoSuchKind,
    Forbidden,
    /// Any other failure, which a retry may fix.
    Error(String),
}

impl From<&kube::Error> for Unavailable {
    fn from(error: &kube::Error) -> Self {
        match get_status_code(error) {
            Some(404) => Self::NoSuchKind,
            Some(403) => Self::Forbidden,
            _ => Self::Error(describe_error(error)),
        }
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Syncing => "it has not been listed yet",
            Self::NoSuchKind => {
                "its CustomResourceDefinition is not installed, \
                 or its kind is misspelt or not namespaced"
            }
            Self::Forbidden => {
                "the operator may not read it; grant get, list and watch in a ClusterRole \
                 labelled wait-for-master.io/aggregate-to-operator=true"
            }
            Self::Error(error) => error,
        })
    }
}

/// Returns the API server's message, or a connection error with its root cause.
pub fn describe_error(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return status.message.clone();
    }
    let text = error.to_string();
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    match causes.last().map(ToString::to_string) {
        Some(root_cause) if !text.contains(&root_cause) => format!("{text}: {root_cause}"),
        _ => text,
    }
}

/// Returns the HTTP status code, if the API server answered.
pub fn get_status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::pin::pin;

    use axum::http::Response;
    use futures_util::TryStreamExt;
    use kube::api::{WatchEvent, WatchParams};
    use tokio::time::sleep;

    use super::*;
    use crate::operator::k8s::collection::Collection;
    use crate::operator::k8s::pod::Pod;

    /// The server has no socket, so that the clock can be paused.
    fn mock_pod_api<F>(respond: fn() -> F) -> Api<Pod>
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let server = service_fn(move |_| async move { Ok::<_, BoxError>(respond().await) });
        let client = with_timeouts(Client::new(server, "default"), RESPONSE_TIMEOUT);
        Api::default_namespaced(client)
    }

    async fn read_first_event(api: &Api<Pod>) -> kube::Result<Option<WatchEvent<Pod>>> {
        let events = api.watch(&WatchParams::default(), "1").await?;
        pin!(events).try_next().await
    }

    async fn assert_every_read_fails(api: Api<Pod>, expected: &str) {
        let pods = Collection::from_api(&api);
        for error in [
            pods.get_raw("a").await.err(),
            pods.for_each(drop).await.err(),
            read_first_event(&api).await.err(),
        ] {
            let message = describe_error(&error.unwrap());
            assert_eq!(message.matches(expected).count(), 1, "{message}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn request_without_a_response_times_out() {
        assert_every_read_fails(mock_pod_api(pending), "did not answer within 35s").await;
    }

    #[tokio::test(start_paused = true)]
    async fn stalled_response_body_times_out() {
        let api = mock_pod_api(|| async {
            let start = stream::iter([Ok::<_, BoxError>(r#"{"items":["#)]);
            Response::new(Body::from_stream(start.chain(stream::pending())))
        });
        assert_every_read_fails(api, "did not finish within 65s").await;
    }

    #[tokio::test(start_paused = true)]
    async fn endless_response_body_times_out() {
        let api = mock_pod_api(|| async {
            Response::new(Body::from_stream(stream::repeat(()).then(|()| async {
                sleep(Duration::from_secs(1)).await;
                Ok::<_, BoxError>(" ")
            })))
        });
        assert_every_read_fails(api, "did not finish within 65s").await;
    }

    #[tokio::test(start_paused = true)]
    async fn idle_watch_with_slow_headers_does_not_time_out() {
        let api = mock_pod_api(|| async {
            sleep(Duration::from_secs(30)).await;
            Response::new(Body::from_stream(stream::once(async {
                sleep(Duration::from_secs(WATCH_TIMEOUT_SECONDS.into())).await;
                Ok::<_, BoxError>("")
            })))
        });
        assert!(read_first_event(&api).await.unwrap().is_none());
    }
}
