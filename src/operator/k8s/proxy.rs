//! Selects the proxy for the API server by kubectl's rules, and builds a client that connects
//! through it.
//!
//! kube 5.3's feature `proxy` stays off. With it, loading any kubeconfig that uses a proxy fails on
//! an empty entry in `NO_PROXY`, as after a trailing comma, and `NO_PROXY` overrides `proxy-url`.

use std::net::IpAddr;

use axum::http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioExecutor;
use ipnet::IpNet;
use kube::client::ConfigExt;
use kube::client::retry::RetryPolicy;
use kube::{Client, Config};
use tower::retry::RetryLayer;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceBuilder, ServiceExt};

/// Returns the proxy that `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` select for `server`.
pub fn select_from_environment(
    server: &Uri,
    environment: impl Fn(&str) -> Option<String>,
) -> Result<Option<Uri>, String> {
    let get_variable = |name: &str| {
        let values = [environment(name), environment(&name.to_lowercase())];
        values.into_iter().flatten().find(|value| !value.is_empty())
    };
    let (name, default_port) = match server.scheme_str() {
        Some("http") => ("HTTP_PROXY", 80),
        _ => ("HTTPS_PROXY", 443),
    };
    let host = server.host().unwrap_or_default().to_lowercase();
    let port = server.port_u16().unwrap_or(default_port);
    let no_proxy = get_variable("NO_PROXY").unwrap_or_default().to_lowercase();
    let is_exempt = host == "localhost"
        || parse_ip(&host).is_some_and(|address| address.is_loopback())
        || (no_proxy.split(',')).any(|entry| matches_no_proxy_entry(entry.trim(), &host, port));
    let Some(mut url) = get_variable(name).filter(|_| !is_exempt) else {
        return Ok(None);
    };
    if !url.contains("://") {
        url.insert_str(0, "http://");
    }
    // The value may hold a password, so the message leaves it out.
    let url = url.parse().map_err(|error| format!("{name}: {error}"))?;
    Ok(Some(url))
}

/// Whether `entry`, one item of `NO_PROXY`, matches the server at `host` and `port`.
fn matches_no_proxy_entry(entry: &str, host: &str, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    let entry = match parse_ip(entry) {
        Some(_) => entry,
        None => entry.strip_suffix(&format!(":{port}")).unwrap_or(entry),
    };
    if let Some(host) = parse_ip(host) {
        let network = entry.parse::<IpNet>();
        return parse_ip(entry) == Some(host) || network.is_ok_and(|net| net.contains(&host));
    }
    match entry.strip_prefix("*.").or(entry.strip_prefix('.')) {
        Some(parent) => host.ends_with(&format!(".{parent}")),
        None => !entry.is_empty() && format!(".{host}").ends_with(&format!(".{entry}")),
    }
}

fn parse_ip(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

/// Returns a client that reaches the API server through the HTTP, HTTPS or SOCKS5 proxy at `url`.
pub fn build_client(url: &Uri, config: &Config) -> kube::Result<Client> {
    let proxy = Matcher::builder().all(url.to_string()).build_lossy();
    let proxy = proxy
        .intercept(&config.cluster_url)
        .filter(|proxy| !matches!(proxy.uri().scheme_str(), Some("socks4" | "socks4a")))
        .ok_or_else(|| kube::Error::ProxyProtocolUnsupported {
            proxy_url: Box::new(url.clone()),
        })?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // As in kubectl, an HTTPS proxy's certificate is verified against the cluster's CA.
    let to_proxy = config.rustls_https_connector_with_connector(tcp)?;
    let to_server = if let Some("http" | "https") = proxy.uri().scheme_str() {
        let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        BoxCloneSyncService::new(tunnel.map_err(BoxError::from))
    } else {
        // The scheme `http` tells the connector to use no TLS.
        let host = proxy.uri().host().unwrap_or_default();
        let port = proxy.uri().port_u16().unwrap_or(1080);
        let socks_uri = Uri::builder()
            .scheme("http")
            .authority(format!("{host}:{port}"))
            .path_and_query("/");
        let mut socks = SocksV5::new(socks_uri.build().map_err(kube::Error::HttpError)?, to_proxy);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.to_owned(), password.to_owned());
        }
        BoxCloneSyncService::new(socks.map_err(BoxError::from))
    };
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .build(config.rustls_https_connector_with_connector(to_server)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(RetryLayer::new(RetryPolicy::server_retry()))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_proxy(server: &str, variables: &[(&str, &str)]) -> Option<String> {
        let environment = |name: &str| {
            let variable = variables.iter().find(|(key, _)| *key == name);
            variable.map(|(_, value)| (*value).to_owned())
        };
        let proxy = select_from_environment(&server.parse().unwrap(), environment).unwrap();
        proxy.map(|url| url.to_string())
    }

    #[test]
    fn server_scheme_selects_the_variable_and_upper_case_takes_precedence() {
        let variables = [
            ("HTTPS_PROXY", "a:1"),
            ("https_proxy", "b:2"),
            ("HTTP_PROXY", ""),
            ("http_proxy", "socks5://c:3"),
        ];
        assert_eq!(
            select_proxy("https://k", &variables).unwrap(),
            "http://a:1/"
        );
        assert_eq!(
            select_proxy("http://k", &variables).unwrap(),
            "socks5://c:3/"
        );
        assert_eq!(select_proxy("http://k", &variables[..2]), None);
    }

    #[test]
    fn no_proxy_follows_kubectl_rules() {
        for (server, no_proxy, is_direct) in [
            ("api.corp.test", "", false),
            ("api.corp.test.", ",", false),
            ("api.corp.test", "proxy.test", false),
            ("api.corp.test", "a, *", true),
            ("API.corp.test", "a,, api.CORP.test ,", true),
            ("api.corp.test:6443", "corp.test", true),
            ("api.corp.test", "orp.test", false),
            ("api.corp.test", ".corp.test", true),
            ("api.corp.test", "*.corp.test", true),
            ("corp.test", ".corp.test", false),
            ("corp.test", "corp.test:443", true),
            ("corp.test:6443", "corp.test:443", false),
            ("192.0.2.1", "192.0.2.0/24", true),
            ("192.0.2.1", "198.51.100.0/24,192.0.2.10", false),
            ("192.0.2.1:6443", "192.0.2.1:6443", true),
            ("[2001:db8::443]", "2001:db8:0::443", true),
            ("[2001:db8::1]", "[2001:db8::1]:443", true),
            ("[2001:db8::1]", "2001:db8::/32", true),
            ("localhost:6443", "", true),
            ("127.0.0.2", "", true),
            ("[::1]", "", true),
        ] {
            let variables = [("HTTPS_PROXY", "proxy.test:1"), ("no_proxy", no_proxy)];
            let proxy = select_proxy(&format!("https://{server}"), &variables);
            assert_eq!(proxy.is_none(), is_direct, "{server} with {no_proxy:?}");
        }
    }
}
