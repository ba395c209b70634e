//! The entry points of the operator binary and, in [`why`], of the kubectl plugin.

pub mod args;
mod inject;
mod serve;
mod ungate;
pub mod why;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use crate::common::logging::Logger;
use crate::operator::api;
use args::{CliError, Mode, Options, connect_to_cluster};

pub fn main() -> ExitCode {
    let options = Options::parse();
    Logger {
        format: options.log_format,
        level: options.log_level,
        has_status_line: false,
    }
    .install();
    match run_command(&options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => error.report(|message| tracing::error!("{message}")),
    }
}

fn run_command(options: &Options) -> Result<(), CliError> {
    let print = |text: String| {
        io::stdout()
            .write_all(text.as_bytes())
            .map_err(|error| CliError::Runtime(error.to_string()))
    };
    match &options.mode {
        Some(Mode::Inject { file, index }) => {
            print(inject::render_injected_pods(options, file, *index).map_err(CliError::Usage)?)
        }
        Some(Mode::Crd { kind }) => print(api::render_crd(*kind)),
        Some(Mode::Ungate) => build_runtime()?
            .block_on(async { ungate::ungate_all_pods(&connect_to_cluster(options).await?).await }),
        None => build_runtime()?.block_on(serve::serve(options)),
    }
}

fn build_runtime() -> Result<tokio::runtime::Runtime, CliError> {
    // A thread for each core of a large node would cost memory and gain nothing.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build();
    runtime.map_err(|error| CliError::Runtime(format!("can't start: {error}")))
}
