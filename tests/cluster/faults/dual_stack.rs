//! Pods that have an IPv4 and an IPv6 address, behind an IPv4 Service.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::comparison::assert_same_with_and_without_label;
use crate::namespace::{as_array, build_restricted_pod};
use crate::node::{get_cluster_directory, wait_until};
use crate::workloads::read_case;
use crate::{lock_cluster, operator};

/// While it exists, the node's CNI configuration gives each new pod an IPv6 address too.
struct DualStackNetwork {
    path: PathBuf,
    original_config: String,
}

impl DualStackNetwork {
    fn enable() -> Self {
        let path = get_cluster_directory().join("cni/10-bridge.conflist");
        let original_config = fs::read_to_string(&path).unwrap();
        let mut config: Value = serde_json::from_str(&original_config).unwrap();
        let ipam = &mut config["plugins"][0]["ipam"];
        let ipv4_subnet = ipam.as_object_mut().unwrap().remove("subnet");
        ipam["ranges"] = json!([[{"subnet": ipv4_subnet}], [{"subnet": "fd00:3::/64"}]]);
        fs::write(&path, config.to_string()).unwrap();
        Self {
            path,
            original_config,
        }
    }
}

impl Drop for DualStackNetwork {
    fn drop(&mut self) {
        fs::write(&self.path, &self.original_config).unwrap();
    }
}

#[test]
fn master_name_has_only_the_address_family_of_its_service() {
    let _guard = lock_cluster();
    let namespace = operator::create_namespace(&[]);
    let _network = DualStackNetwork::enable();
    wait_until("containerd to reload the CNI configuration", || {
        namespace.create("pods", &build_restricted_pod("probe", "exec sleep 600"));
        let pod = namespace.wait_for_phase("probe", "Running");
        namespace.delete("pods/probe");
        as_array(&pod["status"]["podIPs"]).len() == 2
    });
    let expected = [
        "Succeeded",
        "Succeeded",
        "connected",
        "families ['AF_INET']",
    ];
    assert_same_with_and_without_label(&read_case("dual-stack"), &expected);
}
