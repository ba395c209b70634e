//! Builds the DNS settings from the options, resolv.conf, the hosts file, and the variables
//! `LOCALDOMAIN` and `RES_OPTIONS`.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::hosts::HostsFile;
use crate::common::args::Args;
use crate::common::config::{MAX_CONFIG_BYTES, read_text};
use crate::common::resolv_conf::{DNS_PORT, ResolvConf};

/// Each entry adds a query for every target. Kubernetes allows 32.
const MAX_SEARCH_ENTRIES: usize = 256;

pub struct DnsSettings {
    /// Has at least one nameserver.
    pub resolv_conf: ResolvConf,
    pub hosts_file: HostsFile,
    pub uses_scouts: bool,
    /// `None` unless the user set `--settle`.
    pub settle_delay: Option<Duration>,
    /// The user did not set `--max-interval`, so a long wait uses the slow query rate.
    pub may_slow_down: bool,
    pub cluster_only: bool,
    pub in_kubernetes: bool,
}

impl DnsSettings {
    /// As in glibc, /etc/hosts and /etc/resolv.conf may be missing. A file that an option names
    /// must be readable.
    pub fn from_args(args: &Args) -> Result<Self, String> {
        let resolv_conf = read_resolv_conf(args)?;
        let hosts_file = if args.is_explicit("hosts-file") {
            HostsFile::open(args.hosts_file.clone())
                .map_err(|error| args.format_error("hosts-file", &error.to_string()))?
        } else {
            HostsFile::new_optional(args.hosts_file.clone())
        };
        if args.cluster_only && resolv_conf.cluster_domain().is_none() {
            tracing::warn!("the search list has no svc. entry, so --cluster-only skips all of it");
        }
        Ok(Self {
            resolv_conf,
            hosts_file,
            uses_scouts: args.scout,
            settle_delay: args.is_explicit("settle").then_some(args.settle),
            may_slow_down: !args.is_explicit("max-interval"),
            cluster_only: args.cluster_only,
            in_kubernetes: args.environment.get("KUBERNETES_SERVICE_HOST").is_some(),
        })
    }
}

fn read_resolv_conf(args: &Args) -> Result<ResolvConf, String> {
    let mut text = match read_text(&args.resolv_conf, MAX_CONFIG_BYTES) {
        Err(error) if args.is_explicit("resolv-conf") => {
            return Err(args.format_error("resolv-conf", &error.to_string()));
        }
        result => result.unwrap_or_default(),
    };
    // Each of these variables acts as one more line of the file.
    for (variable, keyword) in [("LOCALDOMAIN", "search"), ("RES_OPTIONS", "options")] {
        if let Some(value) = args.environment.get(variable) {
            text += &format!("\n{keyword} {}", value.replace('\n', " "));
        }
    }
    let mut resolv_conf = ResolvConf::parse(&text);
    let entry_count = resolv_conf.search.len();
    if entry_count > MAX_SEARCH_ENTRIES {
        return Err(format!(
            "the search list has {entry_count} entries, and the limit is {MAX_SEARCH_ENTRIES}"
        ));
    }
    if !args.nameservers.is_empty() {
        resolv_conf.nameservers = args.nameservers.clone();
    } else if resolv_conf.nameservers.is_empty() {
        resolv_conf.nameservers = vec![SocketAddr::new(Ipv4Addr::LOCALHOST.into(), DNS_PORT)];
    }
    Ok(resolv_conf)
}
