//! Builds the client's configuration from kubeconfig files and the proxy variables, by kubectl's
//! rules. The plugin uses it, and so does an operator that runs outside the cluster.

use std::env;
use std::io::ErrorKind;
use std::path::PathBuf;

use axum::http::Uri;
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

use super::proxy;

/// A placeholder for an absent `proxy-url`. Without it, kube would apply `HTTPS_PROXY` to every
/// server.
const UNSET_PROXY_URL: &str = "unset";

/// Merges the files in `KUBECONFIG`, or reads `~/.kube/config`. Skips files that do not exist, and
/// returns `None` if none does.
pub fn read_default_kubeconfig() -> Result<Option<Kubeconfig>, KubeconfigError> {
    let paths: Vec<PathBuf> = match env::var_os("KUBECONFIG") {
        Some(list) if !list.is_empty() => env::split_paths(&list).collect(),
        _ => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
    };
    let mut merged: Option<Kubeconfig> = None;
    for path in paths {
        let mut file = match Kubeconfig::read_from(path) {
            Err(KubeconfigError::ReadConfig(error, _)) if error.kind() == ErrorKind::NotFound => {
                continue;
            }
            file => file?,
        };
        // kubectl writes an empty `current-context` when there is none. It must not hide that of a
        // later file.
        file.current_context.take_if(|name| name.is_empty());
        merged = Some(merged.unwrap_or_default().merge(file)?);
    }
    Ok(merged)
}

/// Returns the configuration for `context`, or for the current context. `server` overrides the
/// cluster's URL.
pub async fn build_config(
    mut file: Kubeconfig,
    context: Option<String>,
    server: Option<Uri>,
) -> Result<Config, String> {
    for cluster in file
        .clusters
        .iter_mut()
        .flat_map(|entry| &mut entry.cluster)
    {
        if cluster.proxy_url.as_ref().is_none_or(String::is_empty) {
            cluster.proxy_url = Some(UNSET_PROXY_URL.to_owned());
        }
    }
    let options = KubeConfigOptions {
        context,
        ..KubeConfigOptions::default()
    };
    let config = Config::from_custom_kubeconfig(file, &options).await;
    let mut config = config.map_err(|error| error.to_string())?;
    config.cluster_url = server.unwrap_or(config.cluster_url);
    if config
        .proxy_url
        .take_if(|url| *url == UNSET_PROXY_URL)
        .is_some()
    {
        config.proxy_url =
            proxy::select_from_environment(&config.cluster_url, |name| env::var(name).ok())?;
        // A credential plugin receives the cluster's settings, and must not see the placeholder.
        if let Some(exec) = &mut config.auth_info.exec
            && let Some(cluster) = &mut exec.cluster
        {
            cluster.proxy_url = None;
        }
    }
    Ok(config)
}
