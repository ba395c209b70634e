//! Dry-run requests with the identity of the operator's service account.

use serde_json::Value;

use crate::node::connect_to_api;
use crate::operator::OPERATOR_NAMESPACE;

/// Impersonates the service account `wait-for-master` of `account_namespace`. An error is the API
/// server's reply.
pub fn dry_run_as(
    account_namespace: &str,
    method: &str,
    path: &str,
    body: &Value,
) -> Result<(), String> {
    let mut connection = connect_to_api().unwrap();
    connection.headers +=
        &format!("Impersonate-User: system:serviceaccount:{account_namespace}:wait-for-master\r\n");
    let body = match body {
        Value::Null => String::new(),
        _ => body.to_string(),
    };
    let path = format!("{path}?dryRun=All");
    match connection.request(method, &path, &body).unwrap() {
        (200..300, _) => Ok(()),
        (_, reply) => Err(reply),
    }
}

#[track_caller]
pub fn assert_allowed(method: &str, path: &str, body: &Value) {
    if let Err(reply) = dry_run_as(OPERATOR_NAMESPACE, method, path, body) {
        panic!("{method} {path} {body}: {reply}");
    }
}

/// Fails unless the policy, and not RBAC or validation, denies the request with `expected_message`.
#[track_caller]
pub fn assert_denied(method: &str, path: &str, body: &Value, expected_message: &str) {
    let reply = dry_run_as(OPERATOR_NAMESPACE, method, path, body).err();
    let reply = reply.unwrap_or_else(|| "allowed".to_owned());
    assert!(
        reply.contains("ValidatingAdmissionPolicy") && reply.contains(expected_message),
        "{method} {path} {body}: {reply}"
    );
}
