//! An in-memory copy of a collection, which a background task keeps current with kube's watcher.
//!
//! It stores what the caller's `reduce` function makes of each object, and calls `notify` for each
//! change. kube's `Store` would keep complete objects, and can't report that a kind is not installed
//! or is forbidden. An object that exceeds a [limit](super::limits) reaches `reduce` truncated.

use std::collections::BTreeMap;
use std::mem;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::AbortHandle;

use super::client::{Unavailable, get_status_code};
use super::collection::{Collection, get_resource_version};
use super::health::Fault;
use super::limits::{ByteQuota, RawObject, describe_exceeded_quota};

const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
const VERSION_WAIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Namespace and name.
pub type Key = (String, String);

pub fn get_key(object: &impl Resource) -> Key {
    (object.namespace().unwrap_or_default(), object.name_any())
}

pub fn select_by_labels(selector: &str) -> watcher::Config {
    watcher::Config::default().labels(selector)
}

pub fn select_by_name(name: &str) -> watcher::Config {
    watcher::Config::default().fields(&format!("metadata.name={name}"))
}

/// The argument of a cache's `notify` function.
pub enum Change<'a, T> {
    /// The object was added, or its reduced value changed. After a relist, it may be a different
    /// object with the same name.
    Updated(&'a Key, &'a Arc<T>),
    Deleted(&'a Key, &'a Arc<T>),
    /// The result of [`Cache::check_availability`] changed.
    Availability,
}

impl<'a, T> Change<'a, T> {
    /// Returns the object that was updated or deleted.
    pub fn get_object(&self) -> Option<(&'a Key, &'a T)> {
        match *self {
            Self::Updated(key, object) | Self::Deleted(key, object) => Some((key, object)),
            Self::Availability => None,
        }
    }
}

/// Dropping it ends the watch.
pub struct Cache<T> {
    store: Arc<Store<T>>,
    task: AbortHandle,
}

/// The state that a [`Cache`] reads and its [`Reflector`] writes.
struct Store<T> {
    objects: Mutex<BTreeMap<Key, Arc<T>>>,
    /// The highest resource version of any object seen, once the collection is listed.
    progress: watch::Sender<Result<u64, Unavailable>>,
}

impl<T> Store<T> {
    fn lock_objects(&self) -> MutexGuard<'_, BTreeMap<Key, Arc<T>>> {
        self.objects.lock().expect("not poisoned")
    }
}

impl<T: PartialEq + Send + Sync + 'static> Cache<T> {
    /// Watches the objects of `api` that match the selectors in `config`. An object for which
    /// `reduce` returns `None` is not stored.
    ///
    /// A missing permission to list or watch them is a [`Fault`].
    pub fn start<K: Resource + Clone + DeserializeOwned + Send + 'static>(
        api: Api<K>,
        config: watcher::Config,
        reduce: impl Fn(K) -> Option<T> + Send + Sync + 'static,
        notify: impl Fn(Change<'_, T>) + Send + Sync + 'static,
    ) -> Self {
        Self::spawn_reflector(true, &api, config, Box::new(reduce), Box::new(notify))
    }

    /// Like [`Self::start`], for a kind that a user's object refers to. A missing permission is no
    /// [`Fault`], because the caller reports it in that object's status.
    pub fn start_optional<K: Resource + Clone + DeserializeOwned + Send + 'static>(
        api: Api<K>,
        config: watcher::Config,
        reduce: impl Fn(K) -> Option<T> + Send + Sync + 'static,
        notify: impl Fn(Change<'_, T>) + Send + Sync + 'static,
    ) -> Self {
        Self::spawn_reflector(false, &api, config, Box::new(reduce), Box::new(notify))
    }

    fn spawn_reflector<K: Resource + Clone + DeserializeOwned + Send + 'static>(
        is_required: bool,
        api: &Api<K>,
        config: watcher::Config,
        reduce: ReduceFn<K, T>,
        notify: NotifyFn<T>,
    ) -> Self {
        let store = Arc::new(Store {
            objects: Mutex::default(),
            progress: watch::Sender::new(Err(Unavailable::Syncing)),
        });
        let reflector = Reflector {
            collection: Collection::from_api(api)
                .with_labels(&config.label_selector.unwrap_or_default())
                .with_fields(&config.field_selector.unwrap_or_default())
                .with_page_size(config.page_size),
            store: Arc::clone(&store),
            reduce,
            notify,
            listed: BTreeMap::new(),
            quota: ByteQuota::default(),
            highest_version: 0,
            is_required,
            fault: Arc::default(),
        };
        let task = tokio::spawn(reflector.run()).abort_handle();
        Self { store, task }
    }

    pub fn check_availability(&self) -> Result<(), Unavailable> {
        self.store.progress.borrow().clone().map(drop)
    }

    /// Whether the collection has been listed. A kind that is not installed counts as empty.
    pub fn is_synced(&self) -> bool {
        matches!(
            self.check_availability(),
            Ok(()) | Err(Unavailable::NoSuchKind)
        )
    }

    pub async fn wait_until_synced(&self) {
        self.wait_for_progress(|progress| matches!(progress, Ok(_) | Err(Unavailable::NoSuchKind)))
            .await;
    }

    /// Waits until the first list has succeeded or failed.
    pub async fn wait_for_first_list(&self) -> Result<(), Unavailable> {
        self.wait_for_progress(|progress| *progress != Err(Unavailable::Syncing))
            .await;
        self.check_availability()
    }

    /// Waits, for at most [`VERSION_WAIT_TIMEOUT`], until the cache has seen the write that returned
    /// `version`, so that the next reconcile does not repeat that write.
    pub async fn wait_for_version(&self, version: u64) {
        let caught_up =
            self.wait_for_progress(|progress| !progress.as_ref().is_ok_and(|seen| *seen < version));
        let _ = tokio::time::timeout(VERSION_WAIT_TIMEOUT, caught_up).await;
    }

    async fn wait_for_progress(&self, condition: impl FnMut(&Result<u64, Unavailable>) -> bool) {
        let _ = self.store.progress.subscribe().wait_for(condition).await;
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<T>> {
        let key = (namespace.to_owned(), name.to_owned());
        self.store.lock_objects().get(&key).cloned()
    }

    /// Returns the objects of `namespace`, sorted by name.
    pub fn list(&self, namespace: &str) -> Vec<Arc<T>> {
        self.list_with_prefix(namespace, "")
    }

    /// Returns the objects of `namespace` whose names start with `prefix`, sorted by name.
    pub fn list_with_prefix(&self, namespace: &str, prefix: &str) -> Vec<Arc<T>> {
        let objects = self.store.lock_objects();
        objects
            .range((namespace.to_owned(), prefix.to_owned())..)
            .take_while(|(key, _)| key.0 == namespace && key.1.starts_with(prefix))
            .map(|(_, object)| Arc::clone(object))
            .collect()
    }
}

impl<T> Drop for Cache<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

type ReduceFn<K, T> = Box<dyn Fn(K) -> Option<T> + Send + Sync>;
type NotifyFn<T> = Box<dyn Fn(Change<'_, T>) + Send + Sync>;

/// The background task that applies the watcher's events to the [`Store`].
struct Reflector<K, T> {
    collection: Collection,
    store: Arc<Store<T>>,
    reduce: ReduceFn<K, T>,
    notify: NotifyFn<T>,
    /// The objects of the list in progress. They replace the store's when the list is complete.
    listed: BTreeMap<Key, Arc<T>>,
    quota: ByteQuota,
    highest_version: u64,
    /// Whether a missing permission is a fault.
    is_required: bool,
    /// Present from a failed request until the next watch has connected.
    fault: Arc<Mutex<Option<Fault>>>,
}

impl<K: DeserializeOwned, T: PartialEq> Reflector<K, T> {
    async fn run(mut self) {
        let path = self.collection.url_path().to_owned();
        let fault = Arc::clone(&self.fault);
        let on_connect = move || {
            log_watch_state(&path, None);
            *fault.lock().expect("not poisoned") = None;
        };
        let mut backoff = Backoff::new();
        loop {
            let mut events = pin!(self.collection.watch(on_connect.clone()));
            while let Some(event) = events.next().await {
                match event {
                    Ok(event) => self.apply_event(event),
                    Err(error) => {
                        let must_relist = self.handle_error(&unwrap_error(error));
                        backoff.sleep().await;
                        if must_relist {
                            break;
                        }
                    }
                }
            }
        }
    }

    fn apply_event(&mut self, event: Event<RawObject>) {
        match event {
            Event::Init => {
                self.listed.clear();
                self.quota = ByteQuota::default();
                return;
            }
            Event::InitApply(object) => {
                if let Some(value) = self.reduce_object(&object) {
                    self.listed.insert((object.namespace, object.name), value);
                }
                return;
            }
            Event::InitDone => {
                let listed = mem::take(&mut self.listed);
                self.replace_all(listed);
            }
            Event::Apply(object) => match self.reduce_object(&object) {
                Some(value) => self.insert(&(object.namespace, object.name), &value),
                None => self.remove(&(object.namespace, object.name)),
            },
            Event::Delete(object) => {
                self.record_version(&object);
                self.quota.release(&object.namespace, &object.name);
                self.remove(&(object.namespace, object.name));
            }
        }
        self.publish_progress(Ok(self.highest_version));
    }

    /// Reports a failed list or watch. Returns whether the collection must be listed again.
    fn handle_error(&self, error: &kube::Error) -> bool {
        // 410 Gone: the resource version is too old to resume from.
        if get_status_code(error) == Some(410) {
            return true;
        }
        let (path, cause) = (self.collection.url_path(), Unavailable::from(error));
        log_watch_state(path, Some(&cause));
        let is_transient = matches!(cause, Unavailable::Error(_));
        let is_fault = is_transient || (cause == Unavailable::Forbidden && self.is_required);
        *self.fault.lock().expect("not poisoned") =
            is_fault.then(|| Fault::new(&format!("can't watch {path}: {cause}")));
        // During an outage, the stored objects stay available, as they are the latest known.
        if is_transient && self.store.progress.borrow().is_ok() {
            // The watcher skips an event that it can't parse, so only a list recovers that change.
            return matches!(error, kube::Error::SerdeError(_));
        }
        if cause == Unavailable::NoSuchKind {
            self.replace_all(BTreeMap::new());
        }
        self.publish_progress(Err(cause));
        true
    }

    fn record_version(&mut self, object: &RawObject) {
        self.highest_version = self.highest_version.max(get_resource_version(object));
    }

    /// Decodes and reduces `object`. If the stored value is equal, returns that, so that callers who
    /// hold it keep sharing it with the store.
    fn reduce_object(&mut self, object: &RawObject) -> Option<Arc<T>> {
        self.record_version(object);
        let (namespace, name) = (&object.namespace, &object.name);
        let decoded = if self.quota.try_reserve(namespace, name, object.size) {
            object.decode()
        } else {
            object.decode_truncated(&describe_exceeded_quota())
        };
        let value = match decoded {
            Ok(object) => (self.reduce)(object)?,
            Err(error) => {
                tracing::warn!(namespace, name, "can't read an object: {error}");
                return None;
            }
        };
        let key = (namespace.clone(), name.clone());
        Some(match self.store.lock_objects().get(&key) {
            Some(stored) if **stored == value => Arc::clone(stored),
            _ => Arc::new(value),
        })
    }

    fn insert(&self, key: &Key, value: &Arc<T>) {
        let previous = (self.store.lock_objects()).insert(key.clone(), Arc::clone(value));
        if !is_same_value(previous.as_ref(), value) {
            (self.notify)(Change::Updated(key, value));
        }
    }

    fn remove(&self, key: &Key) {
        let previous = self.store.lock_objects().remove(key);
        if let Some(previous) = previous {
            (self.notify)(Change::Deleted(key, &previous));
        }
    }

    /// Replaces the stored objects atomically, and then notifies of each difference.
    fn replace_all(&self, listed: BTreeMap<Key, Arc<T>>) {
        let mut objects = self.store.lock_objects();
        let mut previous = mem::replace(&mut *objects, listed);
        let mut updated = Vec::new();
        for (key, value) in objects.iter() {
            if !is_same_value(previous.remove(key).as_ref(), value) {
                updated.push((key.clone(), Arc::clone(value)));
            }
        }
        drop(objects);
        for (key, value) in previous {
            (self.notify)(Change::Deleted(&key, &value));
        }
        for (key, value) in updated {
            (self.notify)(Change::Updated(&key, &value));
        }
    }

    fn publish_progress(&self, progress: Result<u64, Unavailable>) {
        if self.store.progress.send_replace(progress.clone()).err() != progress.err() {
            (self.notify)(Change::Availability);
        }
    }
}

/// Pointers suffice, as [`Reflector::reduce_object`] reuses the `Arc` of an equal value.
fn is_same_value<T>(previous: Option<&Arc<T>>, value: &Arc<T>) -> bool {
    previous.is_some_and(|previous| Arc::ptr_eq(previous, value))
}

fn unwrap_error(error: watcher::Error) -> kube::Error {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => error,
        watcher::Error::WatchError(status) => kube::Error::Api(status),
        watcher::Error::NoResourceVersion => kube::Error::Service(error.into()),
    }
}

/// Logs each change in whether `resource` can be watched, once for all the caches that watch it.
fn log_watch_state(resource: &str, failure: Option<&Unavailable>) {
    static FAILURES: Mutex<BTreeMap<String, Unavailable>> = Mutex::new(BTreeMap::new());
    let mut failures = FAILURES.lock().expect("not poisoned");
    let Some(failure) = failure else {
        if failures.remove(resource).is_some() {
            tracing::info!(resource, "watching");
        }
        return;
    };
    let previous = failures.insert(resource.to_owned(), failure.clone());
    if previous.as_ref() != Some(failure) {
        tracing::warn!(resource, "can't watch: {failure}");
    }
}

/// Exponential backoff that is reset by time without errors. kube's is reset by any event, and a
/// list may succeed every time while the watch after it fails.
struct Backoff {
    delay: Duration,
    last_retry: Instant,
}

impl Backoff {
    fn new() -> Self {
        Self {
            delay: MIN_RETRY_DELAY,
            last_retry: Instant::now(),
        }
    }

    async fn sleep(&mut self) {
        if self.last_retry.elapsed() > MAX_RETRY_DELAY {
            self.delay = MIN_RETRY_DELAY;
        } else {
            tokio::time::sleep(self.delay).await;
            self.delay = MAX_RETRY_DELAY.min(2 * self.delay);
        }
        self.last_retry = Instant::now();
    }
}

#[cfg(test)]
mod tests;
