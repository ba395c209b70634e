//! The operator's command line, the cluster connection that it selects, and the error type of every
//! command.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ArgAction, Parser, Subcommand};
use kube::Config;
use kube::config::Kubeconfig;
use tracing::level_filters::LevelFilter;

use crate::common::credentials::redact_credentials;
use crate::common::logging::LogFormat;
use crate::common::scalar::{parse_bool, parse_choice, parse_count, parse_index};
use crate::operator::api::Kind;
use crate::operator::config::ConfigSource;
use crate::operator::k8s::client::Scope;
use crate::operator::k8s::{client, kubeconfig};

/// Injects wait-for-master into the pods of distributed jobs
#[derive(Parser)]
#[command(name = "wait-for-master-operator", version)]
pub struct Options {
    /// Without a subcommand, the operator runs its webhook and controllers.
    #[command(subcommand)]
    pub mode: Option<Mode>,

    /// Use this cluster, and its context's namespace as the operator's own
    #[arg(long, value_name = "PATH", global = true)]
    pub kubeconfig: Option<PathBuf>,

    /// The API server's address, in place of the kubeconfig's
    #[arg(long = "master", value_name = "URL", global = true)]
    pub api_server: Option<String>,

    /// Serve only this namespace
    #[arg(long, value_name = "NAME", global = true)]
    namespace: Option<String>,

    /// A mounted ConfigMap, or a file of key=value lines; read again when it changes
    #[arg(long, value_name = "PATH", global = true)]
    config: Option<PathBuf>,

    /// A list of containers to inject in place of the waiter
    #[arg(long, value_name = "PATH", global = true)]
    init_container_template_file: Option<PathBuf>,

    /// HTTPS for admission, /healthz, /readyz and /metrics
    #[arg(long, value_name = "IP:PORT", default_value = "[::]:8443")]
    pub listen: SocketAddr,

    /// Concurrent reconciles per controller
    #[arg(long, value_name = "N", default_value = "16", value_parser = parse_count)]
    pub threadiness: u32,

    /// Run the RendezvousJob controller
    #[arg(long, value_name = "BOOL", default_value = "true")]
    #[arg(value_parser = parse_bool, action = ArgAction::Set)]
    pub jobs: bool,

    /// text or json
    #[arg(long, value_name = "FORMAT", default_value = "text", global = true)]
    pub log_format: LogFormat,

    /// error, warn, info or debug, which adds a line for each admission
    #[arg(long, value_name = "LEVEL", default_value = "info", global = true)]
    #[arg(value_parser = parse_level)]
    pub log_level: LevelFilter,
}

#[derive(Subcommand)]
pub enum Mode {
    /// Print what each pod in a file would become, with no cluster
    Inject {
        /// YAML or JSON with pods, Jobs, StatefulSets or Rendezvous; - is standard input
        #[arg(short, long, value_name = "FILE")]
        file: PathBuf,

        /// Which pod of a Job or StatefulSet to show [default: 1, or 0 if that is the only one]
        #[arg(long, value_name = "N", value_parser = parse_index)]
        index: Option<u32>,
    },

    /// Remove the operator's scheduling gate from every pod
    Ungate,

    /// Print a CustomResourceDefinition, for deploy/generate
    #[command(hide = true)]
    Crd {
        #[arg(value_parser = parse_kind)]
        kind: Kind,
    },
}

impl Options {
    /// The value of `--namespace`. The chart passes an empty string for all namespaces.
    pub fn get_namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|name| !name.is_empty())
    }

    pub fn get_config_source(&self) -> ConfigSource {
        ConfigSource {
            config_path: self.config.clone(),
            template_path: self.init_container_template_file.clone(),
        }
    }
}

fn parse_kind(text: &str) -> Result<Kind, String> {
    parse_choice(
        text,
        &[
            ("rendezvous", Kind::Rendezvous),
            ("rendezvousjob", Kind::Job),
        ],
    )
}

fn parse_level(text: &str) -> Result<LevelFilter, String> {
    let levels = [
        ("error", LevelFilter::ERROR),
        ("warn", LevelFilter::WARN),
        ("info", LevelFilter::INFO),
        ("debug", LevelFilter::DEBUG),
    ];
    parse_choice(text, &levels)
}

/// Why a command failed.
pub enum CliError {
    /// An invalid flag, config or input file.
    Usage(String),
    Runtime(String),
}

impl CliError {
    /// Passes the message to `print`, and returns the exit code: 2 for `Usage`, else 1.
    pub fn report(self, print: impl FnOnce(&str)) -> ExitCode {
        let (code, message) = match self {
            Self::Runtime(message) => (1, message),
            Self::Usage(message) => (2, message),
        };
        print(&message);
        ExitCode::from(code)
    }
}

pub async fn connect_to_cluster(options: &Options) -> Result<Scope, CliError> {
    let config = load_client_config(options).await.map_err(CliError::Usage)?;
    Ok(Scope {
        client: client::connect(config).map_err(CliError::Runtime)?,
        namespace: options.get_namespace().map(str::to_owned),
    })
}

/// Loads `--kubeconfig`, or else the in-cluster config, and applies `--master`.
async fn load_client_config(options: &Options) -> Result<Config, String> {
    let server = options.api_server.as_ref().map(|url| {
        url.parse()
            .map_err(|error| format!("--master {:?}: {error}", redact_credentials(url)))
    });
    let server = server.transpose()?;
    if let Some(path) = &options.kubeconfig {
        let format_error = |error| format!("--kubeconfig {}: {error}", path.display());
        let file = Kubeconfig::read_from(path).map_err(|error| format_error(error.to_string()))?;
        return kubeconfig::build_config(file, None, server)
            .await
            .map_err(format_error);
    }
    // Never the ambient kubeconfig: an operator must not start work on whichever cluster is current.
    let mut config = Config::incluster()
        .map_err(|error| format!("not in a cluster ({error}); outside one, give --kubeconfig"))?;
    config.cluster_url = server.unwrap_or(config.cluster_url);
    Ok(config)
}
