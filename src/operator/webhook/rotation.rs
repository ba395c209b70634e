//! Keeps the Secret, the webhook's caBundle and the certificate that this replica serves consistent.
//!
//! Watches and writes the Secret and the MutatingWebhookConfiguration. Every replica does so, and
//! every write is conditional, so no leader is needed. No admission fails during a rotation, because
//! its order is: add the new CA to the caBundle, serve its certificate, remove the old CA.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum_server::tls_rustls::RustlsConfig;
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::certificate::{Certificate, split_pem_bundle};
use crate::operator::k8s::cache::{self, Cache};
use crate::operator::k8s::client::{Scope, describe_error, get_status_code};
use crate::operator::k8s::collection::get_resource_version;
use crate::operator::k8s::health::Fault;
use crate::operator::k8s::names::NAME;

const SECRET: &str = "wait-for-master-tls";
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Time for every API server to see a new caBundle, before this replica first becomes ready.
const STARTUP_DELAY: Duration = Duration::from_secs(1);
/// The same, before a ready replica switches to a new certificate.
const SWITCH_DELAY: Duration = Duration::from_secs(5);
/// Time for every replica to switch, before the old CA is removed from the caBundle.
const OLD_CA_RETENTION: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The authorities in the caBundle of each webhook entry.
struct CaBundles(Vec<BTreeSet<String>>);

impl CaBundles {
    fn all_trust(&self, certificate: &Certificate) -> bool {
        self.0
            .iter()
            .all(|bundle| bundle.contains(&certificate.authority))
    }
}

pub struct CertificateRotator {
    scope: Scope,
    secrets: Cache<Secret>,
    configurations: Cache<MutatingWebhookConfiguration>,
    server: RustlsConfig,
    /// Whether every caBundle has the CA of `serving`. `/readyz` reads it.
    is_trusted: Arc<AtomicBool>,
    serving: Option<Certificate>,
    /// The Secret as last read, and its certificate.
    stored: Option<(Arc<Secret>, Option<Certificate>)>,
    /// The authority of the Secret's certificate, and since when the caBundle has held it.
    trusted_since: Option<(String, Instant)>,
}

impl CertificateRotator {
    pub fn new(scope: Scope, server: RustlsConfig, is_trusted: Arc<AtomicBool>) -> Self {
        let secrets = Cache::start(
            scope.namespaced_api::<Secret>(scope.own_namespace()),
            cache::select_by_name(SECRET),
            Some,
            |_| {},
        );
        let configurations = Cache::start(
            Api::all(scope.client.clone()),
            cache::select_by_name(&scope.cluster_object_name()),
            Some,
            |_| {},
        );
        Self {
            scope,
            secrets,
            configurations,
            server,
            is_trusted,
            serving: None,
            stored: None,
            trusted_since: None,
        }
    }

    /// Polling is cheap: it reads only the caches, unless something must change.
    pub async fn run(mut self) {
        tokio::join!(
            self.secrets.wait_until_synced(),
            self.configurations.wait_until_synced()
        );
        let mut last_failure: Option<(String, Fault)> = None;
        loop {
            let error = self.reconcile().await.err();
            if error.as_ref() != last_failure.as_ref().map(|(error, _)| error) {
                last_failure = error.map(|error| {
                    let text = format!("can't keep the webhook's certificate: {error}");
                    tracing::warn!("{text}");
                    (error, Fault::new(&text))
                });
            }
            tokio::time::sleep(if last_failure.is_some() {
                RETRY_INTERVAL
            } else {
                POLL_INTERVAL
            })
            .await;
        }
    }

    async fn reconcile(&mut self) -> Result<(), String> {
        let name = self.scope.cluster_object_name();
        let Some(configuration) = self.configurations.get("", &name) else {
            self.is_trusted.store(false, Ordering::Relaxed);
            return Err(format!(
                "there is no MutatingWebhookConfiguration named {name}"
            ));
        };
        let webhooks = configuration.webhooks.as_deref().unwrap_or_default();
        let hosts: Vec<String> = webhooks.iter().filter_map(get_webhook_host).collect();
        let secret = self.secrets.get(self.scope.own_namespace(), SECRET);
        let certificate = match self.parse_certificate(secret.as_ref()) {
            Some(stored) if stored.is_current(&hosts) => stored,
            _ => {
                return self
                    .write_secret(Certificate::issue(&hosts)?, secret.as_deref())
                    .await;
            }
        };

        let bundles = CaBundles(webhooks.iter().map(parse_ca_bundle).collect());
        let trusted_for = self.track_trust_duration(&certificate, &bundles);
        let delay = if self.is_serving_trusted_certificate(&bundles) {
            SWITCH_DELAY
        } else {
            STARTUP_DELAY
        };
        if trusted_for >= delay {
            self.serve_certificate(&certificate)?;
        }
        self.is_trusted.store(
            self.is_serving_trusted_certificate(&bundles),
            Ordering::Relaxed,
        );

        let mut expected = BTreeSet::from([certificate.authority]);
        expected.extend(self.serving.iter().map(|served| served.authority.clone()));
        if trusted_for < OLD_CA_RETENTION {
            expected.extend(bundles.0.iter().flatten().cloned());
        }
        if bundles.0.iter().any(|bundle| *bundle != expected) {
            return self.patch_ca_bundles(&configuration, expected).await;
        }
        Ok(())
    }

    /// Parses each version of the Secret once.
    fn parse_certificate(&mut self, secret: Option<&Arc<Secret>>) -> Option<Certificate> {
        let secret = secret?;
        if self
            .stored
            .as_ref()
            .is_none_or(|(parsed, _)| parsed != secret)
        {
            self.stored = Some((Arc::clone(secret), Certificate::from_secret(secret)));
        }
        self.stored.as_ref()?.1.clone()
    }

    /// Returns for how long every caBundle has continuously held the CA of `certificate`.
    fn track_trust_duration(&mut self, certificate: &Certificate, bundles: &CaBundles) -> Duration {
        if !bundles.all_trust(certificate) {
            self.trusted_since = None;
            return Duration::ZERO;
        }
        match &self.trusted_since {
            Some((authority, since)) if *authority == certificate.authority => since.elapsed(),
            _ => {
                self.trusted_since = Some((certificate.authority.clone(), Instant::now()));
                Duration::ZERO
            }
        }
    }

    fn is_serving_trusted_certificate(&self, bundles: &CaBundles) -> bool {
        self.serving
            .as_ref()
            .is_some_and(|served| bundles.all_trust(served))
    }

    fn serve_certificate(&mut self, certificate: &Certificate) -> Result<(), String> {
        if self.serving.as_ref() == Some(certificate) {
            return Ok(());
        }
        let config = certificate
            .build_server_config()
            .ok_or("the certificate is unusable")?;
        self.server.reload_from_config(config);
        self.serving = Some(certificate.clone());
        tracing::info!("serving the certificate in the Secret {SECRET}");
        Ok(())
    }

    async fn write_secret(
        &self,
        certificate: Certificate,
        old: Option<&Secret>,
    ) -> Result<(), String> {
        let api: Api<Secret> = self.scope.namespaced_api(self.scope.own_namespace());
        let mut secret = old.cloned().unwrap_or_else(|| Secret {
            type_: Some("kubernetes.io/tls".into()),
            ..Secret::default()
        });
        secret.metadata.name = Some(SECRET.to_owned());
        certificate.store_in(&mut secret);
        let result = match old {
            Some(_) => api.replace(SECRET, &PostParams::default(), &secret).await,
            // RBAC can limit creation to one name only for an apply. With a unique field manager, it
            // conflicts with that of any replica that created the Secret first.
            None => {
                api.patch(
                    SECRET,
                    &PatchParams::apply(&format!("{NAME}-{:08x}", fastrand::u32(..))),
                    &Patch::Apply(&secret),
                )
                .await
            }
        };
        finish_write(&self.secrets, result, "made a new certificate").await
    }

    async fn patch_ca_bundles(
        &self,
        configuration: &MutatingWebhookConfiguration,
        authorities: BTreeSet<String>,
    ) -> Result<(), String> {
        let bundle = ByteString(authorities.into_iter().collect::<String>().into());
        let client = json!({"caBundle": bundle});
        let webhooks = configuration.webhooks.iter().flatten();
        let entries: Vec<Value> = webhooks
            .map(|webhook| json!({"name": webhook.name, "clientConfig": client}))
            .collect();
        let patch = json!({
            "metadata": {"resourceVersion": configuration.resource_version()},
            "webhooks": entries,
        });
        let api: Api<MutatingWebhookConfiguration> = Api::all(self.scope.client.clone());
        let result = api
            .patch(
                &configuration.name_any(),
                &PatchParams::default(),
                &Patch::Strategic(patch),
            )
            .await;
        finish_write(
            &self.configurations,
            result,
            "updated the webhook's caBundle",
        )
        .await
    }
}

/// Waits until `cache` has the written object. A conflict means that another replica wrote it first.
async fn finish_write<K: kube::Resource + PartialEq + Send + Sync + 'static>(
    cache: &Cache<K>,
    result: kube::Result<K>,
    log_message: &str,
) -> Result<(), String> {
    match result {
        Ok(object) => {
            tracing::info!("{log_message}");
            cache.wait_for_version(get_resource_version(&object)).await;
            Ok(())
        }
        Err(error) if get_status_code(&error) == Some(409) => Ok(()),
        Err(error) => Err(describe_error(&error)),
    }
}

/// Returns the name by which the API server calls us: our Service, or a URL when we run outside the
/// cluster.
fn get_webhook_host(webhook: &MutatingWebhook) -> Option<String> {
    let client = &webhook.client_config;
    if let Some(service) = &client.service {
        return Some(format!("{}.{}.svc", service.name, service.namespace));
    }
    let url: axum::http::Uri = client.url.as_ref()?.parse().ok()?;
    Some(url.host()?.trim_matches(['[', ']']).to_owned())
}

fn parse_ca_bundle(webhook: &MutatingWebhook) -> BTreeSet<String> {
    let bytes = webhook
        .client_config
        .ca_bundle
        .as_ref()
        .map_or(&[][..], |bundle| &bundle.0);
    split_pem_bundle(&String::from_utf8_lossy(bytes))
        .into_iter()
        .collect()
}
