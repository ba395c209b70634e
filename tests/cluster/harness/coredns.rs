//! Additional CoreDNS servers on the node, each with its own Corefile.

use std::process::{Command, Stdio};
use std::sync::Once;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::node::{
    Daemon, NODE_IP, build_command, get_cluster_directory, http_get, run_command, sum_metric,
    try_run_command, wait_until,
};
use crate::versions::Version;

pub struct CoreDns {
    /// The listen address, which is reachable from pods.
    pub ip: String,
    corefile: String,
    pub process: Option<Daemon>,
}

/// The Corefile plugins for the cluster zone. NXDOMAIN is cached for `seconds`; 0 disables the
/// cache.
pub fn build_kubernetes_plugin(seconds: u32) -> String {
    let (ttl, cache) = if seconds == 0 {
        (30, "")
    } else {
        (seconds, "cache 30")
    };
    format!(
        "kubernetes cluster.local {{\nkubeconfig {}/kubeconfig sandbox\nttl {ttl}\n}}\n{cache}",
        get_cluster_directory().display()
    )
}

/// Gives the node's processes the search list of a pod in the namespace `default`.
fn set_pod_search_list() {
    static DONE: Once = Once::new();
    let search =
        "search default.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5";
    get_cluster_directory();
    DONE.call_once(|| {
        std::fs::write(
            "/run/resolv.conf",
            format!("nameserver {NODE_IP}\n{search}\n"),
        )
        .unwrap()
    });
}

/// Adds an unused address to the node's loopback interface, and returns it.
pub fn allocate_node_address() -> String {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let ip = format!("10.245.0.{}", NEXT.fetch_add(1, Ordering::Relaxed));
    run_command(&format!("ip address replace {ip}/32 dev lo"));
    ip
}

/// A command that runs the image's waiter binary on the node, with `--nameserver`.
pub fn build_waiter(nameserver: &str, arguments: &str) -> Command {
    build_versioned_waiter(Version::Current, nameserver, arguments)
}

pub fn build_versioned_waiter(version: Version, nameserver: &str, arguments: &str) -> Command {
    set_pod_search_list();
    let mut waiter = build_command(&version.get_waiter_path());
    waiter
        .args(["--nameserver", nameserver])
        .args(arguments.split_whitespace());
    waiter
}

impl CoreDns {
    /// `plugins` serve `cluster.local`. No other name exists.
    pub fn start(plugins: &str) -> Self {
        set_pod_search_list();
        let ip = allocate_node_address();
        let head = format!("bind {ip}\nprometheus {ip}:9153");
        let text = format!(
            "cluster.local {{\n{head}\n{plugins}\n}}\n. {{\n{head}\ntemplate ANY ANY {{\nrcode NXDOMAIN\n}}\n}}\n"
        );
        let corefile = format!("/run/Corefile-{ip}");
        std::fs::write(&corefile, text).unwrap();
        let mut server = Self {
            ip,
            corefile,
            process: None,
        };
        server.restart();
        server
    }

    pub fn restart(&mut self) {
        self.process = None;
        let process = build_command("coredns")
            .args(["-conf", &self.corefile])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        self.process = Some(Daemon(process.unwrap()));
        wait_until("CoreDNS", || {
            self.resolves("kubernetes.default.svc.cluster.local")
        });
    }

    /// Asks for A and AAAA, as a trainer does.
    pub fn resolves(&self, name: &str) -> bool {
        try_run_command("busybox", &["nslookup", name, &self.ip], "").is_ok()
    }

    pub fn get_metric(&self, name: &str, labels: &[&str]) -> f64 {
        sum_metric(
            &http_get(&format!("{}:9153", self.ip), "/metrics").unwrap(),
            name,
            labels,
        )
    }

    pub fn get_query_count(&self) -> f64 {
        self.get_metric("coredns_dns_requests_total", &[])
    }
}

/// Makes `NAME.default.svc.cluster.local` exist, in one API call.
pub fn create_default_service(name: &str) {
    let service =
        serde_json::json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 29500}]}});
    crate::node::call_api("POST", "/api/v1/namespaces/default/services", &service).unwrap();
}

pub fn to_fqdn(name: &str) -> String {
    format!("{name}.default.svc.cluster.local")
}

/// A Service name that no earlier run on this cluster has used.
pub fn generate_unique_name() -> String {
    format!("m{:x}", fastrand::u64(..))
}

/// Until it is dropped, it receives half of the pods' queries, like a second replica behind the
/// Service `kube-dns`.
pub struct SecondReplica(pub CoreDns);

impl SecondReplica {
    pub fn start() -> Self {
        let replica = Self(CoreDns::start(&build_kubernetes_plugin(30)));
        replica.change_dnat_rule("--append");
        replica
    }

    fn change_dnat_rule(&self, action: &str) {
        run_command(&format!(
            "iptables -t nat {action} PREROUTING -d {NODE_IP} -p udp --dport 53 \
             -m statistic --mode random --probability 0.5 -j DNAT --to {}",
            self.0.ip
        ));
    }
}

impl Drop for SecondReplica {
    fn drop(&mut self) {
        self.change_dnat_rule("--delete");
    }
}
