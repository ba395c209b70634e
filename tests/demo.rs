//! `cargo demo`: the real waiter waits for a late master on loopback, and prints the env file.

mod harness {
    #[allow(dead_code, reason = "the demo uses only a part of the mock")]
    pub mod name_server;
}

use std::net::TcpListener;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use harness::name_server::{NameServer, ReceivedQuery, Response};

const MASTER_NAME: &str = "mnist-0.mnist.demo.svc.cluster.local";
const STEP_DELAY: Duration = Duration::from_secs(2);

fn main() {
    // cargo-nextest runs every test binary with `--list`.
    if std::env::args().any(|argument| argument == "--list") {
        return;
    }
    let build_handler = |is_master_published: bool| {
        move |query: &ReceivedQuery| match query.name.as_str() {
            "kubernetes.default.svc.cluster.local" => Response::from_address("127.0.0.1"),
            MASTER_NAME if is_master_published => Response::from_address("127.0.0.1"),
            _ => Response::NxDomain,
        }
    };
    let dns = NameServer::start(build_handler(false));
    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();

    let arguments =
        format!("mnist-0.mnist:{port} --rank 1 --world-size 4 --timeout 1m --env-file -");
    println!("$ wait-for-master {arguments}");
    let mut waiter = Command::new(env!("CARGO_BIN_EXE_wait-for-master"))
        .args(arguments.split(' '))
        .env_clear()
        .env("WFM_NAMESERVER", dns.address.to_string())
        .env("WFM_RESOLV_CONF", "/dev/null")
        .env("LOCALDOMAIN", "demo.svc.cluster.local svc.cluster.local")
        .env("RES_OPTIONS", "ndots:5")
        .spawn()
        .unwrap();

    sleep(STEP_DELAY);
    println!("# DNS publishes the master's name.");
    dns.set_handler(build_handler(true));
    sleep(STEP_DELAY);
    println!("# The master opens its port.");
    let _listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    assert!(waiter.wait().unwrap().success());
}
