//! How the plugin and the operator connect to an API server: kubeconfig files and proxies.
//!
//! Every connection is to loopback. Only the mock proxy receives the name `api.test`, and it
//! answers for that server itself.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, mpsc};

use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use tempfile::TempDir;

const PLUGIN: &str = env!("CARGO_BIN_EXE_kubectl-wait_for_master");
const OPERATOR: &str = env!("CARGO_BIN_EXE_wait-for-master-operator");
const PROXIED_URL: &str = "https://api.test:6443";
const RESPONSE_BODY: &str = "the server was reached";

#[derive(Clone, Copy)]
enum Route {
    Direct,
    HttpProxy,
    HttpsProxy,
    SocksProxy,
}

/// An API server that answers every request with 403 and [`RESPONSE_BODY`], and a home directory
/// with its CA certificate.
struct MockServer {
    address: String,
    home: TempDir,
    /// The head of each request that the proxy or the server has received.
    requests: mpsc::Receiver<String>,
}

fn read_head(stream: &mut impl Read) -> String {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n")
}

fn accept_connect(stream: &mut (impl Read + Write)) -> String {
    let head = read_head(stream);
    stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
    head
}

fn accept_socks(stream: &mut TcpStream) -> String {
    let mut exchange = |reply: &[u8]| {
        let mut message = [0; 256];
        let length = stream.read(&mut message).unwrap();
        stream.write_all(reply).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    exchange(&[5, 0]);
    exchange(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])
}

fn wrap_in_tls<S: Read + Write>(tls: &Arc<ServerConfig>, stream: S) -> impl Read + Write + use<S> {
    StreamOwned::new(ServerConnection::new(Arc::clone(tls)).unwrap(), stream)
}

fn respond_forbidden(mut stream: impl Read + Write, request_tx: &mpsc::Sender<String>) {
    request_tx.send(read_head(&mut stream)).unwrap();
    let length = RESPONSE_BODY.len();
    let head = format!("HTTP/1.1 403 No\r\nConnection: close\r\nContent-Length: {length}");
    write!(stream, "{head}\r\n\r\n{RESPONSE_BODY}").unwrap();
    stream.flush().unwrap();
}

impl MockServer {
    fn start(route: Route) -> Self {
        let names = ["api.test".to_owned(), "127.0.0.1".to_owned()];
        let certificate = rcgen::generate_simple_self_signed(names).unwrap();
        let home = TempDir::new().unwrap();
        std::fs::write(home.path().join("ca.crt"), certificate.cert.pem()).unwrap();
        let key = PrivateKeyDer::Pkcs8(certificate.signing_key.serialize_der().into());
        #[expect(deprecated, reason = "ring is the provider that the operator links")]
        let tls =
            ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let tls = tls.with_safe_default_protocol_versions().unwrap();
        let tls = tls.with_no_client_auth();
        let tls = Arc::new(
            tls.with_single_cert(vec![certificate.cert.into()], key)
                .unwrap(),
        );

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (request_tx, requests) = mpsc::channel();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                match route {
                    Route::Direct => {}
                    Route::HttpProxy => request_tx.send(accept_connect(&mut stream)).unwrap(),
                    Route::SocksProxy => request_tx.send(accept_socks(&mut stream)).unwrap(),
                    Route::HttpsProxy => {
                        let mut stream = wrap_in_tls(&tls, stream);
                        request_tx.send(accept_connect(&mut stream)).unwrap();
                        respond_forbidden(wrap_in_tls(&tls, stream), &request_tx);
                        continue;
                    }
                }
                respond_forbidden(wrap_in_tls(&tls, stream), &request_tx);
            }
        });
        Self {
            address,
            home,
            requests,
        }
    }

    /// Writes the kubeconfig file `real`, with `cluster` as its only cluster.
    fn write_kubeconfig(&self, mut cluster: Value) {
        cluster["certificate-authority"] = "ca.crt".into();
        let file = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": "secret"}}],
        });
        std::fs::write(self.home.path().join("real"), file.to_string()).unwrap();
    }

    fn run(&self, program: &str, arguments: &str, variables: &[(&str, &str)]) -> (i32, String) {
        let output = Command::new(program)
            .args(arguments.split(' '))
            .current_dir(&self.home)
            .env_clear()
            .env("HOME", self.home.path())
            .env("KUBECONFIG", "real")
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code().unwrap(), text)
    }

    /// Runs the plugin with these environment `variables`, and returns the requests received.
    #[track_caller]
    fn assert_plugin_connects(&self, variables: &[(&str, &str)]) -> String {
        let (code, text) = self.run(PLUGIN, "why p", variables);
        assert!(code == 1 && text.contains(RESPONSE_BODY), "{code}: {text}");
        let requests = Vec::from_iter(self.requests.try_iter()).join("\n");
        assert!(requests.contains("Bearer secret"), "{requests}");
        requests
    }
}

#[test]
fn plugin_goes_through_https_proxy_with_its_password() {
    let server = MockServer::start(Route::HttpProxy);
    server.write_kubeconfig(json!({"server": PROXIED_URL}));
    let proxy = format!("me:p%40ss@{}", server.address);
    let requests =
        server.assert_plugin_connects(&[("HTTPS_PROXY", &proxy), ("NO_PROXY", "127.0.0.1,")]);
    assert!(requests.starts_with("CONNECT api.test:6443 "), "{requests}");
    assert!(requests.contains("Basic bWU6cEBzcw=="), "{requests}");
}

#[test]
fn proxy_url_of_any_scheme_overrides_the_environment() {
    for (scheme, route) in [
        ("http", Route::HttpProxy),
        ("https", Route::HttpsProxy),
        ("socks5", Route::SocksProxy),
    ] {
        let server = MockServer::start(route);
        let url = format!("{scheme}://{}", server.address);
        server.write_kubeconfig(json!({"server": PROXIED_URL, "proxy-url": url}));
        let requests =
            server.assert_plugin_connects(&[("HTTPS_PROXY", "not a URL"), ("NO_PROXY", "*")]);
        assert!(
            requests.lines().next().unwrap().contains("api.test"),
            "{requests}"
        );
    }
}

#[test]
fn server_that_is_exempt_from_the_proxy_is_reached_directly() {
    let server = MockServer::start(Route::Direct);
    server.write_kubeconfig(json!({"server": format!("https://{}", server.address)}));
    server.assert_plugin_connects(&[("HTTPS_PROXY", "not a URL")]);
}

#[test]
fn invalid_proxy_is_a_usage_error_that_omits_its_password() {
    let server = MockServer::start(Route::HttpProxy);
    server.write_kubeconfig(json!({"server": PROXIED_URL}));
    for (scheme, expected) in [("ftp", "must start with"), ("ht tp", "HTTPS_PROXY")] {
        let url = format!("{scheme}://me:hidden@{}", server.address);
        let (code, text) = server.run(PLUGIN, "why p", &[("HTTPS_PROXY", &url)]);
        assert!(code == 2 && text.contains(expected), "{code}: {text}");
        assert!(!text.contains("hidden"), "{text}");
    }
}

#[test]
fn operator_outside_a_cluster_goes_through_the_proxy_too() {
    let server = MockServer::start(Route::HttpProxy);
    server.write_kubeconfig(json!({"server": PROXIED_URL}));
    let variables = [("https_proxy", server.address.as_str())];
    let (code, text) = server.run(OPERATOR, "ungate --kubeconfig real", &variables);
    assert!(code == 1 && text.contains(RESPONSE_BODY), "{code}: {text}");
}

#[test]
fn kubeconfig_list_skips_only_missing_files() {
    let server = MockServer::start(Route::Direct);
    server.write_kubeconfig(json!({"server": format!("https://{}", server.address)}));
    std::fs::write(server.home.path().join("blank"), "current-context: ''").unwrap();
    std::fs::write(server.home.path().join("broken"), "clusters: 1").unwrap();
    for list in ["missing:real", ":real:missing:", "blank:real"] {
        server.assert_plugin_connects(&[("KUBECONFIG", list)]);
    }
    for (arguments, list) in [
        ("why p", "broken:real"),
        ("why p", "missing"),
        ("why p", ""),
        ("why p --kubeconfig missing", "real"),
    ] {
        let (code, text) = server.run(PLUGIN, arguments, &[("KUBECONFIG", list)]);
        assert!(code == 2 && text.contains("kubeconfig"), "{code}: {text}");
    }
    let default = server.home.path().join(".kube");
    std::fs::create_dir(&default).unwrap();
    for (from, to) in [("real", "config"), ("ca.crt", "ca.crt")] {
        std::fs::rename(server.home.path().join(from), default.join(to)).unwrap();
    }
    server.assert_plugin_connects(&[("KUBECONFIG", "")]);
}
