//! Finds the master's address and port in a container's environment variables.
//!
//! A value may be unknown until the kubelet starts the container. The result then refers to the
//! variable, for the waiter to read at run time.

use std::fmt;

use super::system::MasterVariable;
use crate::common::launcher::RDZV_ENDPOINT;
use crate::common::scalar::format_value_error;
use crate::common::target::{Host, Port, Target, parse_port};
use crate::common::topology::TfConfig;
use crate::common::topology::{MASTER_VARIABLES, TF_CONFIG, is_port_only};
use crate::operator::k8s::env::{EnvVar, find_references};
use crate::operator::k8s::pod::Container;

/// The values of `RAY_ADDRESS` that are not addresses.
const RAY_KEYWORDS: [&str; 2] = ["auto", "local"];

/// A value that is known at admission, or the variable that will hold it, which is displayed as
/// `$(NAME)` for the kubelet to expand.
#[derive(Clone, Debug, PartialEq)]
pub enum Operand<T> {
    Known(T),
    Variable(&'static str),
}

impl<T: fmt::Display> fmt::Display for Operand<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(value) => value.fmt(f),
            Self::Variable(name) => write!(f, "$({name})"),
        }
    }
}

/// The master's address, in the form in which it is passed to the waiter.
#[derive(Clone, Debug, PartialEq)]
pub enum MasterAddress {
    Host(Operand<Host>),
    /// This variable will hold both the host and the port, which the waiter parses at run time.
    EndpointVariable(&'static str),
}

impl MasterAddress {
    pub fn known_host(&self) -> Option<&Host> {
        match self {
            Self::Host(Operand::Known(host)) => Some(host),
            Self::Host(Operand::Variable(_)) | Self::EndpointVariable(_) => None,
        }
    }
}

/// The master that a container's variables specify.
pub struct EnvMaster {
    pub address: MasterAddress,
    pub port: Option<Operand<Port>>,
    /// The variables show that this pod is the master.
    pub is_master: bool,
}

/// Reads the variable `name`. Returns `None` if it is unset, and an error if `parse` rejects its
/// literal value.
pub fn read_operand<T>(
    container: &Container,
    name: &'static str,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<Operand<T>>, String> {
    match container.env.get_literal(name) {
        Some(text) => match parse(text) {
            Ok(value) => Ok(Some(Operand::Known(value))),
            Err(reason) => Err(format_value_error(
                &format!("variable {name}"),
                text,
                &reason,
            )),
        },
        None => Ok(container
            .env
            .get_defined(name)
            .map(|_| Operand::Variable(name))),
    }
}

/// Reads the first of `names` that is set. They belong to other programs, so a value that `parse`
/// rejects is skipped.
pub fn read_first_operand<T>(
    container: &Container,
    names: impl IntoIterator<Item = &'static str>,
    parse: fn(&str) -> Result<T, String>,
) -> Option<Operand<T>> {
    names
        .into_iter()
        .find_map(|name| read_operand(container, name, parse).ok()?)
}

/// Whether torchrun runs in elastic mode: `PET_NNODES` is a range, or there is a rendezvous
/// endpoint.
pub fn is_elastic(container: &Container) -> bool {
    let has_range = container
        .env
        .get_literal("PET_NNODES")
        .is_some_and(|nodes| nodes.contains(':'));
    has_range || container.env.get_defined(RDZV_ENDPOINT).is_some()
}

/// Whether torchrun's rendezvous endpoint is etcd, which none of the job's pods runs.
pub fn uses_external_store(container: &Container) -> bool {
    container
        .env
        .get_literal("PET_RDZV_BACKEND")
        .is_some_and(|backend| backend.starts_with("etcd"))
        && container.env.get_defined(RDZV_ENDPOINT).is_some()
}

/// Returns the master from the first variable that specifies one: `system_variables`, then those
/// that the waiter reads.
pub fn find_master_in_env(
    container: &Container,
    system_variables: &[MasterVariable],
) -> Result<Option<EnvMaster>, String> {
    for &(name, port_name) in system_variables {
        if container
            .env
            .get_literal(name)
            .is_some_and(|value| RAY_KEYWORDS.contains(&value))
        {
            continue;
        }
        if let Some(master) = read_master_variable(container, name, port_name, port_name.is_none())?
        {
            return Ok(Some(master));
        }
    }
    // torchrun ignores the master's address if it has a rendezvous endpoint.
    for (name, port_name) in [(RDZV_ENDPOINT, None)].into_iter().chain(MASTER_VARIABLES) {
        let is_endpoint = [RDZV_ENDPOINT, "JAX_COORDINATOR_ADDRESS"].contains(&name);
        if let Some(master) = read_master_variable(container, name, port_name, is_endpoint)? {
            return Ok(Some(master));
        }
    }
    read_tf_config_master(container)
}

/// Reads the address from the variable `name`, and the port from it or from `port_name`.
/// `is_endpoint` means that `name` usually includes the port.
fn read_master_variable(
    container: &Container,
    name: &'static str,
    port_name: Option<&'static str>,
    is_endpoint: bool,
) -> Result<Option<EnvMaster>, String> {
    if container.env.get_literal(name).is_some_and(is_port_only) {
        return Ok(None);
    }
    let raw_value = container
        .env
        .get_defined(name)
        .map_or("", |variable| &variable.value);
    let (address, port) = match read_operand(container, name, str::parse::<Target>)? {
        None => return Ok(None),
        Some(Operand::Known(target)) => (
            MasterAddress::Host(Operand::Known(target.host)),
            target.port,
        ),
        Some(_) if is_endpoint || raw_value.contains(':') => {
            (MasterAddress::EndpointVariable(name), None)
        }
        Some(_) => (MasterAddress::Host(Operand::Variable(name)), None),
    };
    let port = match port {
        Some(port) => Some(Operand::Known(port)),
        None => read_first_operand(container, port_name, parse_port),
    };
    // Kubeflow gives a PaddleJob's master its own IP address.
    let is_own_ip = |name: &str| {
        container
            .env
            .get_last(name)
            .and_then(EnvVar::get_field_path)
            == Some("status.podIP")
    };
    let is_master = is_own_ip(name) || find_references(raw_value).any(is_own_ip);
    Ok(Some(EnvMaster {
        address,
        port,
        is_master,
    }))
}

fn read_tf_config_master(container: &Container) -> Result<Option<EnvMaster>, String> {
    Ok(match read_operand(container, TF_CONFIG, TfConfig::parse)? {
        Some(Operand::Known(Some(TfConfig { master, is_master }))) => Some(EnvMaster {
            address: MasterAddress::Host(Operand::Known(master.host)),
            port: master.port.map(Operand::Known),
            is_master,
        }),
        Some(Operand::Variable(name)) => Some(EnvMaster {
            address: MasterAddress::EndpointVariable(name),
            port: None,
            is_master: false,
        }),
        Some(Operand::Known(None)) | None => None,
    })
}
