//! Limits concurrent reviews per namespace, so that a burst of pods in one delays no other.
//!
//! Reads only the start of a request's body, to find the namespace. A review that waits for a permit
//! therefore holds little memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use futures_util::{StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use crate::operator::k8s::limits::LARGE_OBJECT_SIZE;

/// Reviews in progress for one namespace. A large review takes all of these permits.
const PERMITS_PER_NAMESPACE: u32 = 16;
/// Large reviews in progress for all namespaces.
const MAX_LARGE_REVIEWS: usize = 2;
/// The API server names the namespace within this many bytes, before any text from a user
/// except the pod's name.
const HEAD_BYTES: usize = 1024;

pub struct NamespaceLimiter {
    namespaces: Mutex<HashMap<String, Weak<Semaphore>>>,
    large_reviews: Semaphore,
}

/// Dropping it lets the next review proceed.
pub struct ReviewPermit<'a> {
    _namespace_permit: OwnedSemaphorePermit,
    _large_review_permit: Option<SemaphorePermit<'a>>,
}

impl Default for NamespaceLimiter {
    fn default() -> Self {
        Self {
            namespaces: Mutex::default(),
            large_reviews: Semaphore::new(MAX_LARGE_REVIEWS),
        }
    }
}

impl NamespaceLimiter {
    /// Waits until `request` may be reviewed, and returns it with its complete body.
    pub async fn acquire_permit(&self, request: Request) -> (ReviewPermit<'_>, Request) {
        let is_large = is_large(&request);
        let (namespace, request) = peek_namespace(request).await;
        let permit_count = if is_large { PERMITS_PER_NAMESPACE } else { 1 };
        let namespace_permit = self
            .get_semaphore(namespace)
            .acquire_many_owned(permit_count)
            .await;
        let permit = ReviewPermit {
            _namespace_permit: namespace_permit.expect("never closed"),
            _large_review_permit: if is_large {
                self.large_reviews.acquire().await.ok()
            } else {
                None
            },
        };
        (permit, request)
    }

    fn get_semaphore(&self, namespace: String) -> Arc<Semaphore> {
        let mut namespaces = self.namespaces.lock().expect("not poisoned");
        if let Some(semaphore) = namespaces.get(&namespace).and_then(Weak::upgrade) {
            return semaphore;
        }
        namespaces.retain(|_, semaphore| semaphore.strong_count() > 0);
        let semaphore = Arc::new(Semaphore::new(PERMITS_PER_NAMESPACE as usize));
        namespaces.insert(namespace, Arc::downgrade(&semaphore));
        semaphore
    }
}

fn is_large(request: &Request) -> bool {
    let length = request.headers().get(header::CONTENT_LENGTH);
    let length = length.and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
    length.is_none_or(|length| length > LARGE_OBJECT_SIZE)
}

/// Returns the namespace in the first [`HEAD_BYTES`] of the body, or else an empty string, and the
/// request with its complete body.
async fn peek_namespace(request: Request) -> (String, Request) {
    let (parts, body) = request.into_parts();
    let mut rest = body.into_data_stream().fuse();
    let (mut chunks, mut head) = (Vec::new(), Vec::<u8>::new());
    while head.len() < HEAD_BYTES
        && let Some(chunk) = rest.next().await
    {
        head.extend(chunk.iter().flatten().take(HEAD_BYTES - head.len()));
        let has_failed = chunk.is_err();
        chunks.push(chunk);
        if has_failed {
            break;
        }
    }
    let head = String::from_utf8_lossy(&head);
    let after_key = head.split_once(r#""namespace":""#);
    let namespace = after_key.and_then(|(_, after)| after.split('"').next());
    let body = Body::from_stream(stream::iter(chunks).chain(rest));
    (
        namespace.unwrap_or_default().to_owned(),
        Request::from_parts(parts, body),
    )
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn build_request(namespace: &str, padding: usize) -> (Request, String) {
        let padding = " ".repeat(padding);
        let text = format!(r#"{{"request":{{"name":"p","namespace":"{namespace}"}}}}{padding}"#);
        let request = Request::builder().header(header::CONTENT_LENGTH, text.len());
        (request.body(text.clone().into()).unwrap(), text)
    }

    #[test]
    fn burst_in_one_namespace_does_not_block_another() {
        for (padding, expected_count) in [(0, PERMITS_PER_NAMESPACE), (LARGE_OBJECT_SIZE, 1)] {
            let limiter = NamespaceLimiter::default();
            let acquire =
                |namespace| Box::pin(limiter.acquire_permit(build_request(namespace, padding).0));
            let mut burst: Vec<_> = (0..100).map(|_| acquire("busy")).collect();
            let served: Vec<_> = burst
                .iter_mut()
                .filter_map(|future| future.now_or_never())
                .collect();
            assert_eq!(served.len(), expected_count as usize);
            assert!(acquire("other").now_or_never().is_some());
            drop(served);
            assert!(
                (&mut burst[expected_count as usize])
                    .now_or_never()
                    .is_some()
            );
        }
    }

    #[tokio::test]
    async fn body_is_complete_after_the_namespace_is_peeked() {
        let (request, text) = build_request("ns", LARGE_OBJECT_SIZE);
        let (_, request) = NamespaceLimiter::default().acquire_permit(request).await;
        let body = axum::body::to_bytes(request.into_body(), usize::MAX).await;
        assert_eq!(body.unwrap(), text);
    }
}
