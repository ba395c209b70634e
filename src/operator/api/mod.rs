//! The custom resources, and the record that admission stores in each pod's annotation.
//!
//! The doc comments on the resources' types become the descriptions in their CRDs, which `kubectl
//! explain` shows.

pub mod job;
pub mod record;
pub mod rendezvous;
pub mod waiter_settings;
pub mod warning;

use kube::CustomResourceExt;
use serde_json::json;

#[derive(Clone, Copy)]
pub enum Kind {
    Rendezvous,
    Job,
}

/// Returns the CustomResourceDefinition of `kind` as YAML.
pub fn render_crd(kind: Kind) -> String {
    let mut crd = match kind {
        Kind::Rendezvous => json!(rendezvous::Rendezvous::crd()),
        Kind::Job => job::build_crd(),
    };
    // Deleting a CRD deletes every object of its kind, so `helm uninstall` must keep it.
    crd["metadata"]["annotations"] = json!({"helm.sh/resource-policy": "keep"});
    serde_saphyr::to_string(&crd).expect("a CRD is serializable")
}
