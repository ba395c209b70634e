//! Parses and formats what the waiter waits for: `HOST[:PORT]` and `http://HOST[:PORT][/PATH]`.
//!
//! A parsed host has no shell metacharacter, so it is safe in an env file, in YAML and in a log.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU16;
use std::str::FromStr;

use super::credentials::redact_credentials;

pub const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

/// A DNS name whose labels have only letters, digits, `-` and `_`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DnsName {
    text: String,
    is_absolute: bool,
}

impl DnsName {
    /// The name without its final dot.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether a final dot exempts it from the search list.
    pub fn is_absolute(&self) -> bool {
        self.is_absolute
    }

    pub fn first_label(&self) -> &str {
        self.text.split('.').next().unwrap_or_default()
    }

    pub fn last_label(&self) -> &str {
        self.text.rsplit('.').next().unwrap_or_default()
    }
}

impl FromStr for DnsName {
    type Err = String;

    fn from_str(input: &str) -> Result<Self, String> {
        let text = input.strip_suffix('.').unwrap_or(input);
        if text.is_empty() {
            return Err("expected a host name or an IP address".into());
        }
        if let Some(invalid_char) = text
            .chars()
            .find(|c| !c.is_ascii_alphanumeric() && !"-_.".contains(*c))
        {
            return Err(format!(
                "a host name can't hold {invalid_char:?}; use letters, digits, '-', '_' and '.'"
            ));
        }
        if text.len() > MAX_NAME_BYTES {
            return Err(format!(
                "the name has {} bytes, and DNS allows {MAX_NAME_BYTES}",
                text.len()
            ));
        }
        for label in text.split('.') {
            if label.is_empty() {
                return Err("the name has an empty label; remove the extra dot".into());
            }
            if label.len() > MAX_LABEL_BYTES {
                return Err(format!(
                    "a label has {} bytes, and DNS allows {MAX_LABEL_BYTES}",
                    label.len()
                ));
            }
            if label.starts_with('-') {
                return Err("a label can't start with '-'".into());
            }
        }
        if text
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'.')
        {
            return Err("this is neither a host name nor a valid IP address".into());
        }
        Ok(Self {
            text: text.to_owned(),
            is_absolute: text.len() < input.len(),
        })
    }
}

pub type Port = NonZeroU16;

pub fn parse_port(text: &str) -> Result<Port, String> {
    text.parse()
        .map_err(|_| "expected a port from 1 to 65535".to_owned())
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    Name(DnsName),
    Ip(IpAddr),
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
        {
            Some(inner) => match inner.parse::<Ipv6Addr>() {
                Ok(ip) => Ok(Self::Ip(ip.into())),
                Err(_) => Err("expected an IPv6 address between the brackets".into()),
            },
            None => text
                .parse()
                .map(Self::Ip)
                .or_else(|_| text.parse().map(Self::Name)),
        }
    }
}

impl Host {
    /// Formats the host for a program that resolves it. A final dot is kept, because without it a
    /// resolver applies the search list and may find another host.
    pub fn to_resolvable_string(&self) -> String {
        match self {
            Self::Name(name) if name.is_absolute() => format!("{}.", name.as_str()),
            _ => self.to_string(),
        }
    }
}

/// For logs and stored records: without a final dot.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name.as_str()),
            Self::Ip(ip) => ip.fmt(f),
        }
    }
}

/// `HOST[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub host: Host,
    pub port: Option<Port>,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err("expected HOST or HOST:PORT, not a URL".into());
        }
        match text.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => Ok(Self {
                host: host.parse()?,
                port: Some(parse_port(port)?),
            }),
            Some(_) => match text.parse() {
                Ok(host) => Ok(Self { host, port: None }),
                Err(_) => Err("expected HOST:PORT, or an IPv6 address such as [::1]:29500".into()),
            },
            None => Ok(Self {
                host: text.parse()?,
                port: None,
            }),
        }
    }
}

impl Target {
    /// See [`Host::to_resolvable_string`].
    pub fn to_resolvable_string(&self) -> String {
        let host = self.host.to_resolvable_string();
        match self.port {
            Some(port) => join_host_port(&host, port),
            None => host,
        }
    }
}

/// Returns `host:port`, with an IPv6 address in brackets.
pub fn join_host_port(host: &str, port: impl fmt::Display) -> String {
    match host.parse::<Ipv6Addr>() {
        Ok(_) => format!("[{host}]:{port}"),
        Err(_) => format!("{host}:{port}"),
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => f.write_str(&join_host_port(&self.host.to_string(), port)),
            None => self.host.fmt(f),
        }
    }
}

const HTTP_PORT: Port = Port::new(80).unwrap();
const MAX_PATH_BYTES: usize = 2048;

/// A target that is probed with an HTTP GET.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub host: Host,
    pub port: Port,
    /// The host and port as written, for the `Host` header.
    pub authority: String,
    /// Includes the query. It is visible ASCII, so it can't terminate the request line.
    pub path: String,
}

impl Url {
    /// `rest` is the text after `://`.
    pub fn parse(scheme: &str, rest: &str) -> Result<Self, String> {
        if scheme.eq_ignore_ascii_case("https") {
            return Err(
                "the waiter has no TLS; give HOST:443 to wait for the port, \
                        or an http:// address"
                    .into(),
            );
        }
        if !scheme.eq_ignore_ascii_case("http") {
            return Err("expected HOST[:PORT] or http://..., not a URL of another kind".into());
        }
        let rest = rest.split('#').next().unwrap_or_default();
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        if authority.contains('@') {
            return Err("the waiter sends no user or password; remove all up to the '@'".into());
        }
        let Target { host, port } = authority.parse()?;
        if let Some(invalid_char) = path.chars().find(|c| !c.is_ascii_graphic()) {
            return Err(format!(
                "a path can't hold {invalid_char:?}; percent-encode it"
            ));
        }
        if path.len() > MAX_PATH_BYTES {
            return Err(format!("the limit for a path is {MAX_PATH_BYTES} bytes"));
        }
        Ok(Self {
            host,
            port: port.unwrap_or(HTTP_PORT),
            authority: authority.to_owned(),
            path: format!("/{}", path.strip_prefix('/').unwrap_or(path)),
        })
    }
}

/// For logs: the values of secret query parameters are redacted.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = format!("http://{}{}", self.authority, self.path);
        f.write_str(&redact_credentials(&url))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn errors_name_the_cause() {
        let long_name = vec!["a".repeat(60); 5].join(".");
        for (text, cause) in [
            ("$(MASTER_ADDR)", "'$'"),
            ("m;id", "';'"),
            ("m:70000", "1 to 65535"),
            ("m:0", "1 to 65535"),
            ("m:", "1 to 65535"),
            (":80", "expected a host"),
            ("a..b", "empty label"),
            ("10.0.0.256", "valid IP"),
            ("[m]:80", "IPv6"),
            ("a:b:c", "IPv6"),
            ("tcp://m:80", "URL"),
            (&"a".repeat(64), "64 bytes"),
            (&long_name, "304 bytes"),
        ] {
            let error = text.parse::<Target>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn bare_ipv6_address_has_no_port() {
        for text in ["fd00::1:80", "[fd00::1:80]"] {
            let target: Target = text.parse().unwrap();
            assert_eq!(
                (target.to_string().as_str(), target.port),
                ("fd00::1:80", None)
            );
        }
    }

    proptest! {
        #[test]
        fn names_round_trip(
            name in "[a-zA-Z_][a-zA-Z0-9_-]{0,62}(\\.[a-z0-9]{1,20}){0,5}", port: Option<u16>,
        ) {
            let text = match port.and_then(Port::new) {
                Some(port) => format!("{name}:{port}"),
                None => name,
            };
            prop_assert_eq!(text.parse::<Target>().unwrap().to_string(), text);
        }

        #[test]
        fn addresses_round_trip(ip: IpAddr, port: Option<u16>) {
            let target = Target { host: Host::Ip(ip), port: port.and_then(Port::new) };
            prop_assert_eq!(target.to_string().parse(), Ok(target));
        }

        #[test]
        fn accepted_target_has_no_shell_metacharacters(text in "[a-c0-2.:\\[\\]$;' é\n-]{0,8}") {
            if let Ok(target) = text.parse::<Target>() {
                let is_safe = |c: char| c.is_ascii_alphanumeric() || "-_.:[]".contains(c);
                prop_assert!(target.to_string().chars().all(is_safe));
            }
        }
    }

    #[test]
    fn port_and_path_have_defaults() {
        for (rest, port, path) in [
            ("m", 80, "/"),
            ("m:81?a=b#c", 81, "/?a=b"),
            ("[::1]:82//a/", 82, "//a/"),
        ] {
            let url = Url::parse("HTTP", rest).unwrap();
            assert_eq!((url.port.get(), url.path.as_str()), (port, path));
        }
    }
}
