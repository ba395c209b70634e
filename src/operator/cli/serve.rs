//! The operator's default command: runs the webhook server, certificate rotation, config reload and
//! leader election, until SIGTERM or SIGINT.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::args::{CliError, Options, connect_to_cluster};
use crate::operator::controllers::{self, leader};
use crate::operator::metrics::Metrics;
use crate::operator::webhook::certificate::Certificate;
use crate::operator::webhook::{self, Webhook, rotation};

/// After SIGTERM, requests keep arriving until every node has removed this replica from the
/// Service.
const DRAIN_DELAY: Duration = Duration::from_secs(5);
/// How long requests in flight may take to finish after `DRAIN_DELAY`.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve(options: &Options) -> Result<(), CliError> {
    let to_error =
        |error: io::Error| CliError::Runtime(format!("can't serve on {}: {error}", options.listen));
    let (config_tx, config) = watch::channel(Arc::new(
        options
            .get_config_source()
            .load()
            .map_err(CliError::Usage)?,
    ));
    let scope = connect_to_cluster(options).await?;
    let listener = bind_listener(options.listen).map_err(to_error)?;
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate()).map_err(to_error)?,
        signal(SignalKind::interrupt()).map_err(to_error)?,
    );

    let metrics = Arc::new(Metrics::new());
    let webhook = Arc::new(Webhook::new(&scope, config.clone(), Arc::clone(&metrics)));
    // A placeholder certificate lets the kubelet's probes connect until the real one is loaded.
    let placeholder = Certificate::issue(&[])
        .map_err(CliError::Runtime)?
        .build_server_config();
    let certificate = RustlsConfig::from_config(placeholder.expect("a new certificate is usable"));
    tokio::spawn(
        rotation::CertificateRotator::new(
            scope.clone(),
            certificate.clone(),
            Arc::clone(&webhook.is_certificate_trusted),
        )
        .run(),
    );
    tokio::spawn(
        options
            .get_config_source()
            .reload_periodically(config_tx, Arc::clone(&metrics)),
    );

    let handle = axum_server::Handle::new();
    let acceptor = RustlsAcceptor::new(certificate).acceptor(NoDelayAcceptor::new());
    let server = axum_server::from_tcp(listener)
        .map_err(to_error)?
        .acceptor(acceptor)
        .handle(handle.clone());
    let server =
        tokio::spawn(server.serve(webhook::build_router(Arc::clone(&webhook)).into_make_service()));
    tracing::info!(listen = %options.listen, version = env!("CARGO_PKG_VERSION"), "serving");

    let (stop_tx, stop_rx) = watch::channel(());
    let options = controllers::Options {
        threadiness: options.threadiness,
        jobs: options.jobs,
    };
    let controllers =
        async || controllers::run(&scope, &webhook.objects, &config, &metrics, options).await;
    let stand_by =
        async || controllers::run_standby(&scope, &webhook.objects, &config, options).await;
    let drain = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("draining");
        webhook.is_draining.store(true, Ordering::Relaxed);
        stop_tx.send_replace(());
        tokio::time::sleep(DRAIN_DELAY).await;
        handle.graceful_shutdown(Some(SHUTDOWN_TIMEOUT));
    };
    let lifetime = async {
        tokio::join!(
            leader::run_leader_election(&scope, &metrics, stop_rx, controllers, stand_by),
            drain,
            std::future::pending::<()>()
        )
    };
    tokio::select! {
        result = server => result.map_err(io::Error::other).flatten().map_err(to_error),
        _ = lifetime => Ok(()),
    }
}

/// `[::]` binds both IP families, and falls back to `0.0.0.0` on a host without IPv6.
fn bind_listener(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = match TcpListener::bind(address) {
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port()))
        }
        bound => bound,
    }?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
