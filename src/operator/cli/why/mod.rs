//! The kubectl plugin's `why` command. It reads one namespace with the user's credentials,
//! diagnoses it, and prints a report. It needs no operator.

mod report;
mod subject;
mod text;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand, ValueEnum};
use kube::config::Kubeconfig;
use kube::{Client, Config};

use super::args::CliError;
use crate::operator::diagnosis::cause::sanitize_line;
use crate::operator::diagnosis::read::SnapshotReader;
use crate::operator::k8s::{client, kubeconfig};
use report::Report;
use subject::{Subject, add_owners};

pub fn main() -> ExitCode {
    match run_command(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => error.report(|message| eprintln!("error: {}", sanitize_line(message))),
    }
}

fn run_command(options: &Options) -> Result<(), CliError> {
    let to_error = |error: io::Error| CliError::Runtime(error.to_string());
    let Command::Why { subject, output } = &options.command;
    let subject = (!subject.is_empty()).then(|| parse_kind_and_name(subject));
    let subject = subject.transpose().map_err(CliError::Usage)?;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let report = runtime
        .enable_all()
        .build()
        .map_err(to_error)?
        .block_on(async {
            let client = connect_to_cluster(options).await.map_err(CliError::Usage)?;
            build_report(&client, subject)
                .await
                .map_err(CliError::Runtime)
        })?;
    let text = match output {
        Format::Text if subject.is_none() => text::render_namespace_table(&report),
        Format::Text => text::render_object_report(&report),
        Format::Json => text::render_json(&report),
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(to_error(error)),
        _ => Ok(()),
    }
}

/// Diagnoses the object `kind_and_name`, or the whole namespace if that is `None`.
async fn build_report(
    client: &Client,
    kind_and_name: Option<(&str, &str)>,
) -> Result<Report, String> {
    let subject = match kind_and_name {
        Some((kind, name)) => Some(Subject::fetch(client, kind, name).await?),
        None => None,
    };
    let mut snapshot = SnapshotReader::new(client, client.default_namespace())
        .read_namespace()
        .await?;
    add_owners(client, &mut snapshot).await;
    let mut report = match &subject {
        Some(subject) => Report::for_object(subject, &snapshot),
        None => Report::for_namespace(&snapshot),
    };
    report.add_logs(client).await;
    Ok(report)
}

/// Uses kubectl's order: `--kubeconfig`, `KUBECONFIG`, `~/.kube/config`, then the in-cluster
/// config.
async fn connect_to_cluster(options: &Options) -> Result<Client, String> {
    let file = match &options.kubeconfig {
        Some(path) => Kubeconfig::read_from(path).map(Some),
        None => kubeconfig::read_default_kubeconfig(),
    };
    let format_missing_file =
        || "found no file at $KUBECONFIG or, if that is unset, ~/.kube/config".to_owned();
    let config = match file {
        Ok(Some(file)) => kubeconfig::build_config(file, options.context.clone(), None).await,
        Ok(None) if options.context.is_none() => {
            Config::incluster().map_err(|_| format_missing_file())
        }
        Ok(None) => Err(format_missing_file()),
        Err(error) => Err(error.to_string()),
    };
    let mut config = config.map_err(|error| format!("kubeconfig: {error}"))?;
    if let Some(namespace) = &options.namespace {
        config.default_namespace.clone_from(namespace);
    }
    client::connect(config)
}

/// Explains why the pods of a distributed job wait, fail or can't meet
#[derive(Parser)]
#[command(name = "kubectl-wait_for_master", bin_name = "kubectl wait-for-master")]
#[command(version)]
pub struct Options {
    #[command(subcommand)]
    pub command: Command,

    /// The namespace [default: the context's]
    #[arg(short, long, value_name = "NAME", global = true, value_parser = parse_namespace)]
    pub namespace: Option<String>,

    /// The kubeconfig's context [default: the current one]
    #[arg(long, value_name = "NAME", global = true)]
    pub context: Option<String>,

    /// The kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "PATH", global = true)]
    pub kubeconfig: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Say who waits for whom, for how long, why, and what to do
    Why {
        /// A pod, a Rendezvous, or any owner of pods, such as job/train [default: list every job that has a cause]
        #[arg(value_name = "KIND/NAME", num_args = 1..=2)]
        subject: Vec<String>,

        /// The output format
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: Format,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Parses `KIND/NAME`, `KIND NAME`, or a pod's name as `kubectl logs` does.
pub fn parse_kind_and_name(arguments: &[String]) -> Result<(&str, &str), String> {
    let parts: Vec<&str> = arguments
        .iter()
        .flat_map(|argument| argument.split('/'))
        .collect();
    match parts[..] {
        [name] if is_object_name(name) => Ok(("pod", name)),
        [kind, name] if is_object_name(kind) && is_object_name(name) => Ok((kind, name)),
        _ => Err(format!(
            "{:?}: expected KIND/NAME, such as job/train",
            arguments.join(" ")
        )),
    }
}

fn parse_namespace(text: &str) -> Result<String, &'static str> {
    if !is_object_name(text) {
        return Err("expected the name of a namespace");
    }
    Ok(text.to_owned())
}

/// Whether `text` is safe to use as a segment of a URL path.
fn is_object_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subject_syntax_matches_kubectl() {
        for (line, expected) in [
            ("job/train", Some(("job", "train"))),
            ("jobs.batch train", Some(("jobs.batch", "train"))),
            ("train-0", Some(("pod", "train-0"))),
            ("job/", None),
            ("job/a b", None),
            ("pod/..", None),
            ("pod/a?watch=1", None),
        ] {
            let arguments: Vec<String> = line.split(' ').map(str::to_owned).collect();
            assert_eq!(parse_kind_and_name(&arguments).ok(), expected, "{line}");
        }
    }
}
