//! Recognizes the init containers with which Kubeflow and Volcano make a worker wait for its
//! master.
//!
//! They query the master's name before it exists, which puts an NXDOMAIN into DNS caches. So
//! admission replaces them with the waiter, which must then wait for at least the same condition.

use super::volcano;
use crate::operator::k8s::names::NAME;
use crate::operator::k8s::pod::{Container, Pod};

#[derive(Clone, Copy, PartialEq)]
pub enum WaitLoop {
    /// Waits until the master's name resolves.
    ForName,
    /// Waits until the master's port accepts a connection.
    ForPort,
}

pub fn recognize_wait_loop(
    pod: &Pod,
    container: &Container,
    waiter_image: &str,
) -> Option<WaitLoop> {
    let argv_contains = |text: &str| {
        container
            .iter_argv()
            .any(|argument| argument.contains(text))
    };
    match container.name.as_str() {
        "init-pytorch" if argv_contains("nslookup") && argv_contains("nc -") => {
            Some(WaitLoop::ForPort)
        }
        "init-pytorch" if argv_contains("nslookup") => Some(WaitLoop::ForName),
        "init-pytorch" if is_waiter_container(container, waiter_image) => {
            Some(classify_by_target(container))
        }
        // Volcano's init container has the same name as ours.
        NAME if pod.has_annotation_or_label(volcano::JOB_NAME) => Some(WaitLoop::ForPort),
        _ => None,
    }
}

/// Whether `container` runs our waiter as the template in `deploy/kubeflow` does, with any tag or
/// registry.
fn is_waiter_container(container: &Container, waiter_image: &str) -> bool {
    let image_name = container.image.rsplit('/').next().unwrap_or_default();
    let has_our_image =
        container.image == waiter_image || image_name.split([':', '@']).next() == Some(NAME);
    has_our_image && container.command.is_empty()
}

/// A waiter whose target has a port also waits for that port.
fn classify_by_target(waiter: &Container) -> WaitLoop {
    let has_port = |argument: &str| !argument.starts_with('-') && argument.contains(':');
    if waiter.iter_argv().any(has_port) {
        WaitLoop::ForPort
    } else {
        WaitLoop::ForName
    }
}
