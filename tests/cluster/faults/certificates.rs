//! The webhook's certificate, with no cert-manager.

use k8s_openapi::ByteString;
use serde_json::json;

use super::admission_load::assert_no_admission_fails;
use crate::lock_cluster;
use crate::manifests::build_idle_worker;
use crate::namespace::Namespace;
use crate::node::{call_api, wait_until, wait_until_some};
use crate::operator::{self, WEBHOOKS, get_ca_bundle, get_operator_namespace};

const SECRET: &str = "secrets/wait-for-master-tls";

fn read_ca_certificate() -> Option<Vec<u8>> {
    Some(
        serde_json::from_value::<ByteString>(
            get_operator_namespace().get(SECRET)?["data"]["ca.crt"].clone(),
        )
        .ok()?
        .0,
    )
}

fn assert_every_replica_moves_to_a_new_certificate(cause: impl FnOnce()) {
    let _guard = lock_cluster();
    operator::install("");
    let (old, replicas) = (read_ca_certificate().unwrap(), operator::list_replicas());
    assert_eq!(replicas.len(), 2);
    assert_no_admission_fails(|| {
        cause();
        let new = wait_until_some("a new certificate", || {
            read_ca_certificate().filter(|new| *new != old)
        });
        wait_until("every replica to serve it", || {
            // The API server keeps its connections, so only new ones show what a restarted one would meet.
            let accepts = |trusted: &[u8]| {
                replicas.iter().all(|replica| {
                    replica
                        .connect_trusting(trusted)
                        .unwrap()
                        .request("GET", "/readyz", "")
                        .is_ok()
                })
            };
            assert!(accepts(&get_ca_bundle()));
            accepts(&new)
        });
    });
    assert!(
        operator::list_replicas()
            .iter()
            .zip(&replicas)
            .all(|(now, before)| now.restarts == before.restarts)
    );
}

#[test]
fn certificate_rotates_under_load() {
    let due = json!({"metadata": {"annotations": {"internal.wait-for-master.io/renew-at": "2020-01-01T00:00:00Z"}}});
    assert_every_replica_moves_to_a_new_certificate(|| {
        drop(get_operator_namespace().patch(SECRET, &due))
    });
}

#[test]
fn deleted_secret_is_made_again_under_load() {
    assert_every_replica_moves_to_a_new_certificate(|| get_operator_namespace().delete(SECRET));
}

#[test]
fn cleared_ca_bundle_is_repaired() {
    let _guard = lock_cluster();
    operator::install("");
    let clear = |entry: u32| json!({"op": "remove", "path": format!("/webhooks/{entry}/clientConfig/caBundle")});
    call_api("PATCH", WEBHOOKS, &json!([clear(0), clear(1)])).unwrap();
    wait_until("the caBundle", || {
        Some(get_ca_bundle()) == read_ca_certificate()
    });
    let namespace = Namespace::new(&[]);
    let admitted = wait_until_some("an admission", || {
        namespace.dry_run(&build_idle_worker("worker")).ok()
    });
    assert!(admitted["spec"]["initContainers"].is_array());
}
