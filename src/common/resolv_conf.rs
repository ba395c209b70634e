//! Parses resolv.conf as glibc does, for the waiter's resolver and the operator's cluster domain.
//!
//! The `resolv-conf` crate reads the syntax. It is called in its lenient form, as glibc skips an
//! invalid entry where the strict form rejects the whole file. Nameservers are read here, because the crate
//! drops those on an interface such as `eth0.100`.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::unix::net::UnixDatagram;

use resolv_conf::Config;
use rustix::net::netdevice::name_to_index;

use super::target::DnsName;

pub const SYSTEM_PATH: &str = "/etc/resolv.conf";
pub const DNS_PORT: u16 = 53;
// glibc's limits, so that the waiter resolves names as the trainer will.
const MAX_NAMESERVERS: usize = 3;
const MAX_NDOTS: usize = 15;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResolvConf {
    pub nameservers: Vec<SocketAddr>,
    /// Valid names in lower case, without a final dot.
    pub search: Vec<String>,
    pub ndots: usize,
    pub edns: bool,
    pub no_aaaa: bool,
    pub tcp_only: bool,
}

impl ResolvConf {
    pub fn parse(text: &str) -> Self {
        let (file, _invalid_entries) = Config::parse_with_errors(text.as_bytes());
        let nameservers = text.lines().filter_map(parse_nameserver_line);
        let search = file.get_last_search_or_domain();
        Self {
            nameservers: nameservers.take(MAX_NAMESERVERS).collect(),
            search: search
                .filter_map(|entry| parse_search_domain(entry))
                .collect(),
            ndots: (file.ndots as usize).min(MAX_NDOTS),
            edns: file.edns0,
            no_aaaa: file.no_aaaa,
            tcp_only: file.use_vc,
        }
    }

    /// Returns DOMAIN from the search entry `svc.DOMAIN`.
    pub fn cluster_domain(&self) -> Option<&str> {
        // In a namespace named `svc`, the first entry is `svc.svc.DOMAIN`.
        self.search
            .iter()
            .filter_map(|entry| entry.strip_prefix("svc."))
            .find(|domain| !domain.starts_with("svc."))
    }
}

fn parse_nameserver_line(line: &str) -> Option<SocketAddr> {
    let mut words = line.split(['#', ';']).next()?.split_whitespace();
    let ("nameserver", address) = (words.next()?, words.next()?) else {
        return None;
    };
    let Some((ip, interface)) = address.split_once('%') else {
        return Some(SocketAddr::new(address.parse().ok()?, DNS_PORT));
    };
    // Only a link-local address needs its interface, so any other works with an unknown one.
    let scope = get_interface_index(interface).unwrap_or(0);
    Some(SocketAddrV6::new(ip.parse().ok()?, DNS_PORT, 0, scope).into())
}

fn get_interface_index(interface: &str) -> Option<u32> {
    if let Ok(index) = interface.parse() {
        return Some(index);
    }
    // The kernel answers this ioctl on a socket of any kind.
    name_to_index(UnixDatagram::unbound().ok()?, interface).ok()
}

fn parse_search_domain(entry: &str) -> Option<String> {
    let name: DnsName = entry.parse().ok()?;
    // An underscore is legal further left, but no top-level domain has one.
    if name.last_label().contains('_') {
        return None;
    }
    Some(name.as_str().to_ascii_lowercase())
}

/// Parses the value of `--nameserver`: `IP` or `IP:PORT`.
pub fn parse_nameserver(text: &str) -> Result<SocketAddr, String> {
    let unbracketed = text
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'))
        .unwrap_or(text);
    if let Ok(ip) = unbracketed.parse::<IpAddr>() {
        return Ok(SocketAddr::new(ip, DNS_PORT));
    }
    match text.parse::<SocketAddr>() {
        Ok(server) if server.port() != 0 => Ok(server),
        _ => Err("expected IP or IP:PORT, such as 10.96.0.10 or [::1]:5353".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;

    #[test]
    fn cluster_domain_comes_from_the_svc_entry() {
        let domain = |text| ResolvConf::parse(text).cluster_domain().map(str::to_owned);
        assert_eq!(
            domain("search svc.svc.k8s.test svc.K8s.test. k8s.test").as_deref(),
            Some("k8s.test")
        );
        assert_eq!(domain("search team.svc.k8s.test corp.test"), None);
    }

    #[test]
    fn last_search_line_wins_and_glibc_limits_apply() {
        let conf = ResolvConf::parse(&format!(
            "search a\ndomain b\noptions ndots:99\n{}",
            "nameserver ::1\n".repeat(5)
        ));
        assert_eq!(
            (conf.search, conf.ndots, conf.nameservers.len()),
            (vec!["b".to_owned()], 15, 3)
        );
    }

    #[test]
    fn link_local_nameserver_keeps_its_interface() {
        let conf = ResolvConf::parse(
            "nameserver fe80::1%lo\nnameserver fe80::2%7\nnameserver ::1%no-such.0",
        );
        let servers = Vec::from_iter(conf.nameservers.iter().map(SocketAddr::to_string));
        assert_eq!(servers, ["[fe80::1%1]:53", "[fe80::2%7]:53", "[::1]:53"]);
    }

    proptest! {
        #[test]
        fn comments_and_invalid_entries_are_ignored(
            ip: IpAddr, search in vec("[a-z]{1,8}\\.[a-z]{2,5}", 0..6), ndots in 0..=15usize,
            space in "[ \t]{1,3}",
            end in "( # note)?\r?\n(\n|; note\n|sortlist x\n|nameserver junk\n)?",
            invalid_entry in "(--|\\.|Bad_01|a\\.\\.b|é)?", option in "(rotate|trust-ad|retrans:1|ndots:x)?",
        ) {
            let entries = search.join(&space);
            let conf = ResolvConf::parse(&format!(
                "{space}nameserver{space}{ip}{end}search{space}{invalid_entry} {entries}{end}\
                 options{space}ndots:{ndots} {option}{end}"
            ));
            prop_assert_eq!(conf.nameservers, [SocketAddr::new(ip, 53)]);
            prop_assert_eq!((conf.search, conf.ndots), (search, ndots));
        }

        #[test]
        fn nameservers_round_trip(ip: IpAddr, port in 1..=u16::MAX) {
            let server = SocketAddr::new(ip, port);
            prop_assert_eq!(parse_nameserver(&server.to_string()), Ok(server));
        }
    }
}
