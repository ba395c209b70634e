//! Parses a master's address into the Service or pod that it refers to, following the DNS names
//! that Kubernetes assigns. It performs no lookup.

use std::net::IpAddr;

use crate::common::target::Host;

/// A parsed address. Its DNS labels are in lower case.
#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Ip(IpAddr),
    /// `NAME`, or `NAME.NAMESPACE.svc` with any cluster domain. `NAME` may also be a pod's hostname,
    /// and some training operators create one Service per pod, with the pod's name.
    Service {
        name: String,
        namespace: Option<String>,
    },
    /// `HOST.SUBDOMAIN.NAMESPACE.svc` with any cluster domain.
    Pod {
        host: String,
        subdomain: String,
        namespace: String,
    },
    /// `SERVICE.NAMESPACE`, `HOST.SUBDOMAIN`, `HOST.SUBDOMAIN.NAMESPACE`, or an external name.
    Ambiguous {
        first: String,
        second: String,
        third: Option<String>,
    },
    /// A name outside the cluster.
    External,
}

impl Address {
    pub fn parse(text: &str) -> Self {
        if let Ok(ip) = text.parse() {
            return Self::Ip(ip);
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        match name.splitn(5, '.').collect::<Vec<&str>>()[..] {
            [name] => Self::Service {
                name: name.into(),
                namespace: None,
            },
            [name, namespace, "svc", ..] => Self::Service {
                name: name.into(),
                namespace: Some(namespace.into()),
            },
            [host, subdomain, namespace, "svc", ..] => Self::Pod {
                host: host.into(),
                subdomain: subdomain.into(),
                namespace: namespace.into(),
            },
            [first, second, ref third @ ..] if third.len() <= 1 => Self::Ambiguous {
                first: first.into(),
                second: second.into(),
                third: third.first().map(|&label| label.into()),
            },
            _ => Self::External,
        }
    }

    pub fn from_host(host: &Host) -> Self {
        Self::parse(&host.to_string())
    }

    /// Returns the first DNS label, which is the hostname of any pod that has this address.
    pub fn get_first_label(&self) -> Option<&str> {
        match self {
            Self::Service { name: first, .. }
            | Self::Pod { host: first, .. }
            | Self::Ambiguous { first, .. } => Some(first),
            Self::Ip(_) | Self::External => None,
        }
    }

    /// Returns the DNS label that is, or may be, a namespace.
    pub fn get_namespace(&self) -> Option<&str> {
        match self {
            Self::Service { namespace, .. } => namespace.as_deref(),
            Self::Pod { namespace, .. } => Some(namespace),
            Self::Ambiguous { second, third, .. } => Some(third.as_ref().unwrap_or(second)),
            Self::Ip(_) | Self::External => None,
        }
    }

    /// Returns the name of the Service in `local_namespace` that this address may refer to.
    pub fn get_service_name(&self, local_namespace: &str) -> Option<&str> {
        let namespace = self.get_namespace();
        if namespace.is_some_and(|namespace| namespace != local_namespace) {
            return None;
        }
        match self {
            Self::Service { name, .. }
            | Self::Ambiguous {
                first: name,
                third: None,
                ..
            } => Some(name),
            _ => None,
        }
    }

    /// Returns the hostname and subdomain of the pod in `local_namespace` that this address may
    /// refer to.
    pub fn get_hostname_and_subdomain(&self, local_namespace: &str) -> Option<(&str, &str)> {
        match self {
            Self::Pod {
                host,
                subdomain,
                namespace,
            } if namespace == local_namespace => Some((host, subdomain)),
            Self::Ambiguous {
                first,
                second,
                third,
            } if third.as_ref().is_none_or(|third| third == local_namespace) => {
                Some((first, second))
            }
            _ => None,
        }
    }

    pub fn may_be_in_namespace(&self, namespace: &str) -> bool {
        self.get_service_name(namespace).is_some()
            || self.get_hostname_and_subdomain(namespace).is_some()
    }

    /// Whether this is a DNS name of the pod with `hostname` and `subdomain` in `namespace`, either
    /// from Kubernetes or from a training operator's per-pod Service.
    pub fn matches_host(&self, hostname: &str, subdomain: &str, namespace: &str) -> bool {
        self.get_service_name(namespace) == Some(hostname)
            || self.get_hostname_and_subdomain(namespace) == Some((hostname, subdomain))
    }

    /// Whether this address certainly refers to a pod in `namespace`, when a pod with
    /// `own_subdomain` resolves it.
    pub fn is_pod_address(&self, namespace: &str, own_subdomain: &str) -> bool {
        let is_qualified = matches!(self, Self::Pod { .. });
        self.get_hostname_and_subdomain(namespace)
            .is_some_and(|(_, subdomain)| is_qualified || subdomain == own_subdomain)
    }

    /// Replaces [`Self::Ambiguous`] with its likeliest meaning. `service_exists` says whether
    /// `local_namespace` has a Service of the given name.
    pub fn disambiguate(
        self,
        local_namespace: &str,
        service_exists: impl Fn(&str) -> bool,
    ) -> Self {
        let Self::Ambiguous {
            first,
            second,
            third,
        } = self
        else {
            return self;
        };
        let is_service_name = if service_exists(&second) {
            second == local_namespace && service_exists(&first)
        } else {
            second == local_namespace || service_exists(&first)
        };
        match third {
            None if is_service_name => Self::Service {
                name: first,
                namespace: Some(second),
            },
            Some(third) if third != local_namespace && !service_exists(&second) => Self::External,
            _ => Self::Pod {
                host: first,
                subdomain: second,
                namespace: third.unwrap_or_else(|| local_namespace.into()),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_forms_parse_to_the_service_or_pod_that_dns_resolves() {
        let pod = Some(("m", "s"));
        for (text, service, expected) in [
            ("m", Some("m"), None),
            ("M.ns", Some("m"), Some(("m", "ns"))),
            ("m.ns.svc", Some("m"), None),
            ("m.ns.svc.cluster.local.", Some("m"), None),
            ("m.other.svc", None, None),
            ("m.s", None, pod),
            ("m.s.ns", None, pod),
            ("m.s.ns.svc.k.test", None, pod),
            ("m.s.other", None, None),
            ("m.s.other.svc", None, None),
            ("m.s.ns.example.com", None, None),
            ("10.0.0.1", None, None),
            ("fd00::1", None, None),
        ] {
            let address = Address::parse(text);
            let actual = (
                address.get_service_name("ns"),
                address.get_hostname_and_subdomain("ns"),
            );
            assert_eq!(actual, (service, expected), "{text}");
            let should_match = service.is_some() || expected == pod;
            assert_eq!(address.matches_host("m", "s", "ns"), should_match, "{text}");
        }
    }

    #[test]
    fn short_name_is_disambiguated_by_existing_services() {
        for (text, services, expected) in [
            ("a.b", "b", "a.b.ns.svc"),
            ("a.b", "", "a.b.ns.svc"),
            ("a.b", "a", "a.b.svc"),
            ("a.ns", "", "a.ns.svc"),
            ("a.ns", "ns", "a.ns.ns.svc"),
            ("a.ns", "a ns", "a.ns.svc"),
            ("a.b.c", "b", "a.b.c.svc"),
            ("a.b.c", "", "www.an.example.com"),
        ] {
            let service_exists = |name: &str| services.split(' ').any(|service| service == name);
            let actual = Address::parse(text).disambiguate("ns", service_exists);
            assert_eq!(actual, Address::parse(expected), "{text} {services}");
        }
    }
}
