//! Recognizes the containers that service meshes inject, by name.
//!
//! A mesh redirects a pod's traffic to its proxy, which has not started when an init container
//! runs. So the waiter must run before the redirection, or as the proxy's user.

pub struct MeshProxy {
    pub container: &'static str,
    /// The init container that redirects the pod's traffic to the proxy. If the pod lacks it, the
    /// mesh's CNI plugin has done so before any container starts.
    pub redirect_container: Option<&'static str>,
    /// The user whose traffic is not redirected, unless the proxy container sets another
    /// `runAsUser`.
    pub exempt_uid: i64,
}

pub const MESH_PROXIES: [MeshProxy; 4] = [
    MeshProxy {
        container: "istio-proxy",
        redirect_container: Some("istio-init"),
        exempt_uid: 1337,
    },
    MeshProxy {
        container: "linkerd-proxy",
        redirect_container: Some("linkerd-init"),
        exempt_uid: 2102,
    },
    MeshProxy {
        container: "kuma-sidecar",
        redirect_container: Some("kuma-init"),
        exempt_uid: 5678,
    },
    // Consul injects its init container even when its CNI plugin does the redirection.
    MeshProxy {
        container: "consul-dataplane",
        redirect_container: None,
        exempt_uid: 5995,
    },
];

/// The redirecting init containers of Consul, App Mesh and Open Service Mesh. The last two call
/// their proxy `envoy`, which does not identify a mesh.
const OTHER_REDIRECT_CONTAINERS: [&str; 3] =
    ["consul-connect-inject-init", "proxyinit", "osm-init"];

pub fn find_mesh_proxy(container: &str) -> Option<&'static MeshProxy> {
    MESH_PROXIES
        .iter()
        .find(|proxy| proxy.container == container)
}

/// Whether the init container with this name redirects the pod's traffic to a proxy.
pub fn is_redirect_container(container: &str) -> bool {
    OTHER_REDIRECT_CONTAINERS.contains(&container)
        || MESH_PROXIES
            .iter()
            .any(|proxy| proxy.redirect_container == Some(container))
}
