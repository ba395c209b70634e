//! The waiter as a Unix process: its signals and deadline ([`watchdog`]), its exit code and
//! termination log ([`exit`]), and its child processes ([`tree`]). This file builds COMMAND's
//! arguments and environment, and calls exec.

pub mod exit;
pub mod tree;
pub mod watchdog;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use futures_util::FutureExt;

use crate::common::args::{OVERRIDE_PREFIX, get_variable_name, list_option_names};
use exit::Exit;
use watchdog::Watchdog;

/// COMMAND: the arguments after `--`.
pub struct UserCommand {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// `--export`: if set, COMMAND gets the env file's variables. Otherwise the waiter's own
    /// `WFM_*` variables are removed from its environment.
    pub exports_variables: bool,
}

impl UserCommand {
    pub fn build(&self, variables: Vec<(&str, String)>) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments);
        if self.exports_variables {
            command.envs(variables);
        } else {
            remove_waiter_variables(&mut command);
        }
        command
    }

    /// Replaces this process. Returns only if COMMAND was not started.
    pub fn exec(&self, variables: Vec<(&str, String)>, watchdog: &Watchdog) -> Exit {
        let mut command = self.build(variables);
        // A signal that the waiter has handled since the wait ended would be lost by exec.
        if let Some(signal) = watchdog.wait_for_signal().now_or_never() {
            return Exit::signal(signal, "about to run the command");
        }
        Exit::cannot_run(Path::new(&self.program), &command.exec())
    }
}

fn remove_waiter_variables(command: &mut Command) {
    for name in list_option_names() {
        command.env_remove(get_variable_name(name));
    }
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with(OVERRIDE_PREFIX) {
            command.env_remove(name);
        }
    }
}
