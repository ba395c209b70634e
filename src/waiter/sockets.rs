//! Limits the number of open sockets, so that thousands of targets fit the default limit of 1,024
//! file descriptors.

use tokio::sync::{Semaphore, SemaphorePermit};

static SOCKET_PERMITS: Semaphore = Semaphore::const_new(256);

/// Waits for a permit to open one socket, for a DNS query or a probe.
pub async fn acquire_socket_permit() -> SemaphorePermit<'static> {
    SOCKET_PERMITS
        .acquire()
        .await
        .expect("the semaphore is never closed")
}
