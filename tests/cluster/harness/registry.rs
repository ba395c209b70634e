//! An image registry on the node's loopback interface. It serves one image, with a configurable
//! delay.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use crate::node::build_command;

pub struct Registry {
    /// An image that the node has never seen.
    pub image: String,
    pub fetched: Arc<AtomicBool>,
}

impl Registry {
    /// Serves the files under `root`, taking `delay` over their layer.
    pub fn start(root: &std::path::Path, delay: Duration) -> Self {
        let salt = tempfile::tempdir().unwrap();
        std::fs::write(salt.path().join("salt"), fastrand::u64(..).to_string()).unwrap();
        let layer = build_command("tar")
            .args(["-c", "-C"])
            .arg(root)
            .args([".", "-C"])
            .arg(salt.path())
            .arg("salt")
            .output()
            .unwrap()
            .stdout;
        let mut blobs: HashMap<String, Vec<u8>> = HashMap::new();
        let mut store = |kind: &str, bytes: Vec<u8>| -> Value {
            let hash: String = ring::digest::digest(&ring::digest::SHA256, &bytes)
                .as_ref()
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect();
            let descriptor = json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{hash}"), "size": bytes.len()});
            blobs.insert(format!("sha256:{hash}"), bytes);
            descriptor
        };
        let layer = store("layer.v1.tar", layer);
        let architecture = if cfg!(target_arch = "aarch64") {
            "arm64"
        } else {
            "amd64"
        };
        let config = json!({"architecture": architecture, "os": "linux", "config": {"Env": ["PATH=/bin"]}, "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]}});
        let config = store("config.v1+json", config.to_string().into());
        let manifest = store(
            "manifest.v1+json",
            json!({"schemaVersion": 2, "config": config, "layers": [layer]})
                .to_string()
                .into(),
        );

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let image = format!(
            "{}/trainer@{}",
            listener.local_addr().unwrap(),
            manifest["digest"].as_str().unwrap()
        );
        let (fetched, blobs) = (Arc::new(AtomicBool::new(false)), Arc::new(blobs));
        let registry = Self {
            image,
            fetched: fetched.clone(),
        };
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (blobs, fetched, slow) =
                    (blobs.clone(), fetched.clone(), layer["digest"].clone());
                std::thread::spawn(move || {
                    let mut reader = BufReader::new(stream.try_clone().unwrap());
                    // containerd may try TLS first, and falls back when it is answered in plain HTTP.
                    let is_tls = reader
                        .fill_buf()
                        .is_ok_and(|bytes| bytes.first() == Some(&0x16));
                    let head: Vec<String> = reader
                        .lines()
                        .take(if is_tls { 0 } else { 100 })
                        .map_while(Result::ok)
                        .take_while(|line| !line.is_empty())
                        .collect();
                    let request: Vec<&str> = head
                        .first()
                        .map(|line| line.split(' ').collect())
                        .unwrap_or_default();
                    let Some((digest, blob)) = request
                        .get(1)
                        .and_then(|path| blobs.get_key_value(path.rsplit('/').next()?))
                    else {
                        return drop(
                            stream
                                .write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"),
                        );
                    };
                    let kind = "Content-Type: application/vnd.oci.image.manifest.v1+json";
                    let _ = write!(
                        stream,
                        "HTTP/1.1 200 OK\r\n{kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                        blob.len()
                    );
                    if request[0] == "GET" {
                        if slow == *digest {
                            std::thread::sleep(delay);
                            fetched.store(true, Ordering::Relaxed);
                        }
                        let _ = stream.write_all(blob);
                    }
                });
            }
        });
        registry
    }
}
