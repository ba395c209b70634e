//! Gets, lists, watches, patches and deletes objects that users can write, in bounded memory.
//!
//! kube's typed calls fail a whole list or watch for one object that they can't parse, and buffer a
//! page of any size. [`Collection`] reads [`RawObject`]s, and limits each page to
//! [`MAX_PAGE_BYTES`], so that no namespace can stop the operator from serving the others.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{self, HeaderValue, Response, header};
use futures_util::{Stream, TryStreamExt};
use kube::api::{ApiResource, DeleteParams, GetParams, ListParams, Patch, PatchParams};
use kube::core::{GroupVersion, Request};
use kube::runtime::watcher;
use kube::{Api, Client, Error, Resource, discovery};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};
use tower::{BoxError, service_fn};

use super::client::{Unavailable, WATCH_TIMEOUT_SECONDS, get_status_code};
use super::limits::{ByteQuota, RawObject, describe_exceeded_quota};

/// In objects.
const MAX_PAGE_SIZE: u32 = 100;
/// Only a page of a single object may be larger.
const MAX_PAGE_BYTES: usize = 2 << 20;
/// kube's watcher reconnects without a delay when a watch ends without an error.
const MIN_WATCH_INTERVAL: Duration = Duration::from_secs(1);
const METADATA_TYPE: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const METADATA_LIST_TYPE: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

/// The objects of one kind, in one namespace or all, that match a label and a field selector.
#[derive(Clone)]
pub struct Collection {
    client: Client,
    request: Request,
    /// Whether lists and watches return only each object's metadata.
    is_metadata_only: bool,
    labels: Option<String>,
    fields: Option<String>,
    max_page_size: u32,
}

impl Collection {
    pub fn from_api<K: Resource + Clone>(api: &Api<K>) -> Self {
        Self {
            client: api.clone().into_client(),
            request: Request::new(api.resource_url()),
            is_metadata_only: K::metadata_api(),
            labels: None,
            fields: None,
            max_page_size: MAX_PAGE_SIZE,
        }
    }

    /// An empty `selector` matches every object.
    pub fn with_labels(mut self, selector: &str) -> Self {
        self.labels = (!selector.is_empty()).then(|| selector.to_owned());
        self
    }

    /// An empty `selector` matches every object.
    pub fn with_fields(mut self, selector: &str) -> Self {
        self.fields = (!selector.is_empty()).then(|| selector.to_owned());
        self
    }

    /// Lowers the number of objects in a page of a list to `page_size`.
    pub fn with_page_size(mut self, page_size: Option<u32>) -> Self {
        self.max_page_size = page_size.map_or(MAX_PAGE_SIZE, |size| size.min(MAX_PAGE_SIZE));
        self
    }

    pub fn url_path(&self) -> &str {
        &self.request.url_path
    }

    /// Returns the object, truncated if it exceeds a limit, or `None` if it does not exist.
    pub async fn get<T: DeserializeOwned>(&self, name: &str) -> kube::Result<Option<T>> {
        match self.get_raw(name).await {
            Ok(object) => object.decode().map(Some).map_err(Error::SerdeError),
            Err(error) if get_status_code(&error) == Some(404) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn get_raw(&self, name: &str) -> kube::Result<RawObject> {
        let request = self.request.get(name, &GetParams::default());
        let request = request.map_err(Error::BuildRequest)?;
        self.client.request(request).await
    }

    /// Returns every object, truncated if it exceeds a limit or its namespace's [`ByteQuota`].
    pub async fn list<T: DeserializeOwned>(&self) -> kube::Result<Vec<T>> {
        self.list_filtered(|_| true).await
    }

    /// Like [`Self::list`], but drops the objects that `keep` rejects as the pages arrive.
    pub async fn list_filtered<T: DeserializeOwned>(
        &self,
        keep: impl FnMut(&T) -> bool,
    ) -> kube::Result<Vec<T>> {
        let mut items = Vec::new();
        self.for_each(collect_into(&mut items, keep)).await?;
        Ok(items)
    }

    /// Like [`Self::list`], but reads only one page of at most `limit` objects.
    pub async fn list_first<T: DeserializeOwned>(&self, limit: u32) -> kube::Result<Vec<T>> {
        let api = self.build_api(limit, || {});
        let page = api.list(&self.build_list_params()).await?;
        let mut items = Vec::new();
        page.into_iter()
            .for_each(collect_into(&mut items, |_| true));
        Ok(items)
    }

    /// Calls `visit` with every object, and holds only one page in memory.
    pub async fn for_each(&self, mut visit: impl FnMut(RawObject)) -> kube::Result<()> {
        let api = self.build_api(self.max_page_size, || {});
        let mut params = self.build_list_params();
        loop {
            let page = api.list(&params).await?;
            page.items.into_iter().for_each(&mut visit);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    /// Lists and then watches the objects with kube's watcher. That has no event for a watch
    /// request which has succeeded, so `on_connect` is called for each.
    pub fn watch<F: Fn() + Clone + Send + 'static>(
        &self,
        on_connect: F,
    ) -> impl Stream<Item = watcher::Result<watcher::Event<RawObject>>> + Send + use<F> {
        let config = watcher::Config {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            timeout: Some(WATCH_TIMEOUT_SECONDS),
            // The `Pager` sets it.
            page_size: None,
            ..watcher::Config::default()
        };
        watcher::watcher(self.build_api(self.max_page_size, on_connect), config)
    }

    /// Returns the object's new resource version.
    pub async fn patch(&self, name: &str, patch: &Patch<Value>) -> kube::Result<u64> {
        let params = PatchParams::default();
        let request = self.request.patch_metadata(name, &params, patch);
        let request = request.map_err(Error::BuildRequest)?;
        let object: RawObject = self.client.request(request).await?;
        Ok(get_resource_version(&object))
    }

    /// Returns the object's new resource version.
    pub async fn patch_status(&self, name: &str, patch: &Patch<Value>) -> kube::Result<u64> {
        let params = PatchParams::default();
        let request = (self.request).patch_subresource("status", name, &params, patch);
        let request = request.map_err(Error::BuildRequest)?;
        let object: RawObject = self.client.request(request).await?;
        Ok(get_resource_version(&object))
    }

    pub async fn delete(&self, name: &str, params: &DeleteParams) -> kube::Result<()> {
        let request = self.request.delete(name, params);
        let request = request.map_err(Error::BuildRequest)?;
        self.client.request_text(request).await.map(drop)
    }

    fn build_list_params(&self) -> ListParams {
        ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            ..ListParams::default()
        }
    }

    /// Returns an `Api` for lists and watches only. Its lists must have no `limit`, which a
    /// [`Pager`] adds. It calls `on_connect` when a watch request has succeeded.
    fn build_api(
        &self,
        max_page_size: u32,
        on_connect: impl Fn() + Clone + Send + 'static,
    ) -> Api<RawObject> {
        let (client, is_metadata_only) = (self.client.clone(), self.is_metadata_only);
        let pager = Arc::new(Pager::new(max_page_size));
        let mut next_watch_time = Instant::now();
        let service = service_fn(move |request: http::Request<kube::client::Body>| {
            let (client, pager) = (client.clone(), Arc::clone(&pager));
            let on_connect = on_connect.clone();
            let (mut request, _) = request.into_parts();
            let is_watch = request.uri.query().unwrap_or("").contains("watch=true");
            if is_metadata_only {
                let media_type = if is_watch {
                    METADATA_TYPE
                } else {
                    METADATA_LIST_TYPE
                };
                let media_type = HeaderValue::from_static(media_type);
                request.headers.insert(header::ACCEPT, media_type);
            }
            let start_time = next_watch_time.max(Instant::now());
            if is_watch {
                next_watch_time = start_time + MIN_WATCH_INTERVAL;
            }
            async move {
                if !is_watch {
                    return pager.fetch_page(&client, request).await;
                }
                sleep_until(start_time).await;
                let response = send_read(&client, request).await?;
                if response.status().is_success() {
                    on_connect();
                }
                Ok(response)
            }
        });
        let client = Client::new(service, self.client.default_namespace());
        Api::all_with(client, &self.request.url_path)
    }
}

/// Returns the object's resource version as a number, or 0 if it has none.
pub fn get_resource_version(object: &impl Resource) -> u64 {
    let version = object.meta().resource_version.as_deref();
    version.and_then(|text| text.parse().ok()).unwrap_or(0)
}

/// Returns a function that decodes an object, and appends it to `items` if `keep` accepts it.
fn collect_into<T: DeserializeOwned>(
    items: &mut Vec<T>,
    mut keep: impl FnMut(&T) -> bool,
) -> impl FnMut(RawObject) {
    let mut quota = ByteQuota::default();
    move |object| {
        let Some(item) = object.decode().ok().filter(&mut keep) else {
            return;
        };
        if quota.try_reserve(&object.namespace, &object.name, object.size) {
            items.push(item);
        } else {
            items.extend(
                object
                    .decode_truncated::<T>(&describe_exceeded_quota())
                    .ok(),
            );
        }
    }
}

/// Chooses the `limit` of each list request. The API server limits a page only by its number of
/// objects, and one object can have megabytes.
struct Pager {
    max_page_size: u32,
    page_size: AtomicU32,
}

impl Pager {
    fn new(max_page_size: u32) -> Self {
        Self {
            max_page_size,
            page_size: max_page_size.into(),
        }
    }

    /// Sends a list request, and repeats it with a lower `limit` while the response exceeds
    /// [`MAX_PAGE_BYTES`]. The next request starts from that `limit`, doubled after a small page.
    async fn fetch_page(&self, client: &Client, list: Parts) -> Result<Response<Body>, BoxError> {
        let mut limit = self.page_size.load(Ordering::Relaxed);
        'request: loop {
            let mut request = list.clone();
            request.uri = format!("{}&limit={limit}", list.uri).parse()?;
            let (head, body) = send_read(client, request).await?.into_parts();
            let (mut chunks, mut page) = (body.into_data_stream(), Vec::<u8>::new());
            while let Some(chunk) = chunks.try_next().await? {
                if page.len() + chunk.len() > MAX_PAGE_BYTES && limit > 1 {
                    limit = limit.div_ceil(4);
                    continue 'request;
                }
                page.extend_from_slice(&chunk);
            }
            if page.len() < MAX_PAGE_BYTES / 4 {
                limit = self.max_page_size.min(2 * limit);
            }
            self.page_size.store(limit, Ordering::Relaxed);
            return Ok(Response::from_parts(head, page.into()));
        }
    }
}

/// Sends a list or watch request, and replaces invalid UTF-8 in the response with U+FFFD. kube
/// would fail the whole response for one such byte, even in a field that is skipped.
async fn send_read(client: &Client, request: Parts) -> Result<Response<Body>, BoxError> {
    let request = http::Request::from_parts(request, kube::client::Body::empty());
    let response = client.send(request).await?;
    Ok(response.map(|body| replace_invalid_utf8(Body::new(body))))
}

/// `json` must end with an ASCII byte, as every object does.
fn replace_invalid_utf8(json: Body) -> Body {
    let mut pending = Vec::<u8>::new();
    Body::from_stream(json.into_data_stream().map_ok(move |chunk| {
        pending.extend_from_slice(&chunk);
        // The bytes after the last ASCII byte may be a character that ends in the next chunk.
        let last_ascii = pending.iter().rposition(u8::is_ascii);
        let remainder = pending.split_off(last_ascii.map_or(0, |index| index + 1));
        String::from_utf8_lossy(&std::mem::replace(&mut pending, remainder)).into_owned()
    }))
}

/// Finds the API resource of a kind, and caches those that exist. Clones share the cache.
#[derive(Clone)]
pub struct Discovery {
    client: Client,
    /// By `apiVersion` and `kind`.
    resources: Arc<Mutex<HashMap<(String, String), ApiResource>>>,
}

impl Discovery {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            resources: Arc::default(),
        }
    }

    /// A kind that is not namespaced counts as [`Unavailable::NoSuchKind`].
    pub async fn find_resource(
        &self,
        api_version: &str,
        kind: &str,
    ) -> Result<ApiResource, Unavailable> {
        let key = (api_version.to_owned(), kind.to_owned());
        if let Some(resource) = self.resources.lock().expect("not poisoned").get(&key) {
            return Ok(resource.clone());
        }
        let version: GroupVersion = api_version.parse().map_err(|_| Unavailable::NoSuchKind)?;
        match discovery::pinned_kind(&self.client, &version.with_kind(kind)).await {
            Ok((resource, capabilities)) if capabilities.scope == discovery::Scope::Namespaced => {
                let mut resources = self.resources.lock().expect("not poisoned");
                resources.insert(key, resource.clone());
                Ok(resource)
            }
            Ok(_) | Err(Error::Discovery(_) | Error::BuildRequest(_)) => {
                Err(Unavailable::NoSuchKind)
            }
            Err(error) => Err(Unavailable::from(&error)),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use serde_json::json;

    use super::*;
    use crate::operator::k8s::fake::FakeApiServer;
    use crate::operator::k8s::pod::Pod;

    fn put_pod(server: &FakeApiServer, name: &str, padding_bytes: usize) {
        let metadata = json!({"namespace": "n", "name": name});
        let pod = json!({"metadata": metadata, "padding": "x".repeat(padding_bytes)});
        server.put("pods", pod);
    }

    fn get_pods(server: &FakeApiServer) -> Collection {
        Collection::from_api(&server.scope.namespaced_api::<Pod>("n"))
    }

    #[tokio::test]
    async fn get_distinguishes_an_absent_object_from_a_failed_request() {
        let server = FakeApiServer::start().await;
        put_pod(&server, "a", 0);
        let pods = get_pods(&server);
        let get_error_code = async |name| get_status_code(&pods.get_raw(name).await.err()?);
        let pod: Pod = pods.get("a").await.unwrap().unwrap();
        assert_eq!(get_resource_version(&pod), 1);
        assert_eq!(pods.get::<Pod>("b").await.unwrap(), None);
        assert_eq!(get_error_code("b").await, Some(404));
        server.fail_requests("/pods/a", 500);
        assert_eq!(get_error_code("a").await, Some(500));
        assert!(pods.get::<Pod>("a").await.is_err());
    }

    #[tokio::test]
    async fn page_size_shrinks_for_large_objects_and_grows_again_after_them() {
        let server = FakeApiServer::start().await;
        let mut expected = vec!["a".to_owned()];
        put_pod(&server, "a", MAX_PAGE_BYTES + 1);
        for index in 100..400 {
            expected.push(format!("b{index}"));
            put_pod(&server, &format!("b{index}"), 0);
        }
        let pods: Vec<Pod> = get_pods(&server).list().await.unwrap();
        assert_eq!(Vec::from_iter(pods.iter().map(Pod::name)), expected);
        // The large pod takes the limits 100, 25, 7, 2 and 1, and the others 1, 2, 4 ... 100, 100.
        assert_eq!(server.count_requests("limit="), 5 + 9);
        assert_eq!(server.count_requests("limit=100"), 3);
    }

    #[tokio::test]
    async fn page_size_can_be_lowered_but_not_raised() {
        let server = FakeApiServer::start().await;
        put_pod(&server, "a", 0);
        for (page_size, expected) in [(20, "limit=20"), (500, "limit=100")] {
            let pods = get_pods(&server).with_page_size(Some(page_size));
            assert_eq!(pods.list::<Pod>().await.unwrap().len(), 1);
            assert_eq!(server.count_requests(expected), 1);
        }
    }

    #[tokio::test]
    async fn list_first_reads_a_single_page() {
        let server = FakeApiServer::start().await;
        for name in ["a", "b", "c"] {
            put_pod(&server, name, 0);
        }
        let pods: Vec<Pod> = get_pods(&server).list_first(2).await.unwrap();
        assert_eq!((pods.len(), server.count_requests("/pods")), (2, 1));
    }

    #[tokio::test]
    async fn incomplete_list_is_an_error() {
        const LIST: &str = r#"{"items":[{"metadata":{"name":"a]}"}}],"metadata":{}}"#;
        for length in 0..=LIST.len() {
            let server = service_fn(move |_| async move {
                Ok::<_, BoxError>(Response::new(Body::from(&LIST[..length])))
            });
            let api = Api::<Pod>::default_namespaced(Client::new(server, "n"));
            let result = Collection::from_api(&api).list::<Pod>().await;
            assert_eq!(result.is_ok(), length == LIST.len(), "{length}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn watch_that_ends_at_once_reconnects_once_per_interval() {
        let watch_count = Arc::new(AtomicU32::new(0));
        let counter = Arc::clone(&watch_count);
        let server = service_fn(move |request: http::Request<kube::client::Body>| {
            let mut body = r#"{"items":[],"metadata":{"resourceVersion":"1"}}"#;
            if request.uri().to_string().contains("watch=true") {
                assert!(counter.fetch_add(1, Ordering::Relaxed) < 100, "no delay");
                body = "";
            }
            async move { Ok::<_, BoxError>(Response::new(Body::from(body))) }
        });
        let api = Api::<Pod>::default_namespaced(Client::new(server, "n"));
        let collection = Collection::from_api(&api);
        let events = collection.watch(|| ()).try_collect::<Vec<_>>();
        let result = tokio::time::timeout(MIN_WATCH_INTERVAL.mul_f64(4.5), events).await;
        assert!(result.is_err(), "the watcher ended");
        assert_eq!(watch_count.load(Ordering::Relaxed), 5);
    }

    #[tokio::test]
    async fn only_invalid_utf8_is_replaced_for_any_chunk_size() {
        const JSON: &[u8] = b"[\"\xc3\xa9\xf0\x9f\x98\x80\xff\xc3\"]";
        for chunk_size in 1..=JSON.len() {
            let chunks = stream::iter(JSON.chunks(chunk_size).map(Ok::<_, BoxError>));
            let body = replace_invalid_utf8(Body::from_stream(chunks));
            let text = axum::body::to_bytes(body, usize::MAX).await.unwrap();
            assert_eq!(text, "[\"é\u{1f600}\u{fffd}\u{fffd}\"]");
        }
    }
}
