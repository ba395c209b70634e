//! Issues the webhook's TLS certificate, and converts it to and from the Secret that stores it.
//!
//! The Secret has the keys `ca.crt`, `tls.crt` and `tls.key`, and the renewal time in an annotation.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};

use crate::operator::k8s::names::{NAME, RENEW_AT};

const DAY: Duration = Duration::from_secs(24 * 3600);
const VALIDITY: Duration = DAY.saturating_mul(365);
const RENEW_AFTER: Duration = DAY.saturating_mul(240);

/// A serving certificate with its own CA, whose private key is discarded after signing.
#[derive(Clone, Debug, PartialEq)]
pub struct Certificate {
    pub authority: String,
    leaf: String,
    key: String,
    renew_at: SystemTime,
}

impl Certificate {
    pub fn issue(hosts: &[String]) -> Result<Self, String> {
        Self::sign(hosts, SystemTime::now())
            .map_err(|error| format!("can't make a certificate for {hosts:?}: {error}"))
    }

    fn sign(hosts: &[String], now: SystemTime) -> Result<Self, rcgen::Error> {
        let build_parameters = |hosts: &[String], name: String| {
            let mut parameters = CertificateParams::new(hosts)?;
            // Backdated, for an API server whose clock is behind.
            (parameters.not_before, parameters.not_after) =
                ((now - DAY).into(), (now + VALIDITY).into());
            parameters.distinguished_name.push(DnType::CommonName, name);
            Ok::<_, rcgen::Error>(parameters)
        };
        let mut authority = build_parameters(&[], format!("{NAME} CA {:08x}", fastrand::u32(..)))?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let mut leaf = build_parameters(hosts, NAME.to_owned())?;
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        let leaf = leaf.signed_by(&key, &authority)?.pem();
        Ok(Self {
            authority: authority.pem(),
            leaf,
            key: key.serialize_pem(),
            renew_at: now + RENEW_AFTER,
        })
    }

    /// Returns `None` unless `secret` holds a CA, and a certificate and key that rustls accepts.
    pub fn from_secret(secret: &Secret) -> Option<Self> {
        let get_text =
            |key: &str| String::from_utf8(secret.data.as_ref()?.get(key)?.0.clone()).ok();
        let renew_at = secret
            .annotations()
            .get(RENEW_AT)
            .and_then(|time| humantime::parse_rfc3339_weak(time).ok());
        let certificate = Self {
            authority: split_pem_bundle(&get_text("ca.crt")?).pop()?,
            leaf: get_text("tls.crt")?,
            key: get_text("tls.key")?,
            renew_at: renew_at.unwrap_or(SystemTime::UNIX_EPOCH),
        };
        certificate
            .build_server_config()
            .is_some()
            .then_some(certificate)
    }

    pub fn store_in(&self, secret: &mut Secret) {
        let files = [
            ("ca.crt", &self.authority),
            ("tls.crt", &self.leaf),
            ("tls.key", &self.key),
        ];
        secret.data =
            Some(BTreeMap::from(files.map(|(name, text)| {
                (name.to_owned(), ByteString(text.clone().into()))
            })));
        secret.annotations_mut().insert(
            RENEW_AT.to_owned(),
            humantime::format_rfc3339_seconds(self.renew_at).to_string(),
        );
    }

    /// Whether it is valid for all `hosts`, and not yet due for renewal.
    pub fn is_current(&self, hosts: &[String]) -> bool {
        let covers = |host: &String| {
            let der = CertificateDer::from_pem_slice(self.leaf.as_bytes()).ok()?;
            rustls::client::verify_server_name(
                &(&der).try_into().ok()?,
                &ServerName::try_from(host.as_str()).ok()?,
            )
            .ok()
        };
        SystemTime::now() < self.renew_at && hosts.iter().all(|host| covers(host).is_some())
    }

    pub fn build_server_config(&self) -> Option<Arc<ServerConfig>> {
        let leaf = CertificateDer::from_pem_slice(self.leaf.as_bytes()).ok()?;
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).ok()?;
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but kube links it and it needs no CMake"
        )]
        let builder =
            ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder
            .with_safe_default_protocol_versions()
            .ok()?
            .with_no_client_auth();
        builder.with_single_cert(vec![leaf], key).ok().map(Arc::new)
    }
}

/// Returns each valid certificate in `bundle`, as PEM.
pub fn split_pem_bundle(bundle: &str) -> Vec<String> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let blocks = bundle
        .split(BEGIN)
        .skip(1)
        .filter_map(|rest| Some(format!("{BEGIN}{}{END}\n", rest.split_once(END)?.0)));
    blocks
        .filter(|block| CertificateDer::from_pem_slice(block.as_bytes()).is_ok())
        .collect()
}
