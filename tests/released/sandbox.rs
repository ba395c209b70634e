//! Runs the waiter on one release's fixtures.

use std::fs;
use std::net::UdpSocket;
use std::process::Command;

use crate::{get_fixture_path, get_program_path, read_fixture};

/// A temporary working directory. Its hosts file has the master, and its nameserver never answers.
pub struct Sandbox {
    pub release: &'static str,
    pub directory: tempfile::TempDir,
    nameserver: UdpSocket,
}

pub struct WaiterOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Where an option is set.
#[derive(Clone, Copy, Debug)]
pub enum OptionSource {
    Flag,
    Variable,
    ConfigFile,
    ConfigMap,
}

pub const OPTION_SOURCES: [OptionSource; 4] = [
    OptionSource::Flag,
    OptionSource::Variable,
    OptionSource::ConfigFile,
    OptionSource::ConfigMap,
];

impl Sandbox {
    pub fn new(release: &'static str) -> Self {
        let sandbox = Self {
            release,
            directory: tempfile::tempdir().unwrap(),
            nameserver: UdpSocket::bind("127.0.0.1:0").unwrap(),
        };
        sandbox.write_file("hosts", &sandbox.load_fixture("hosts"));
        sandbox.write_file("resolv.conf", "");
        sandbox
    }

    pub fn load_fixture(&self, name: &str) -> String {
        let address = self.nameserver.local_addr().unwrap().to_string();
        read_fixture(self.release, &format!("waiter/{name}")).replace("NAMESERVER", &address)
    }

    pub fn list_option_names(&self) -> Vec<String> {
        let files = fs::read_dir(get_fixture_path(self.release, "waiter/config-map")).unwrap();
        files
            .map(|file| file.unwrap().file_name().into_string().unwrap())
            .collect()
    }

    pub fn write_file(&self, name: &str, content: &str) {
        let path = self.directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.directory.path().join(name)).unwrap()
    }

    pub fn build_bare_command(&self) -> Command {
        // The waiter honours `nohup`, under which these tests may run.
        let mut command = Command::new("/usr/bin/env");
        command.arg("--default-signal=HUP");
        command.arg(get_program_path(env!("CARGO_BIN_EXE_wait-for-master")));
        command.current_dir(&self.directory).env_clear();
        command
    }

    pub fn build_command(&self, arguments: &str) -> Command {
        let nameserver = self.nameserver.local_addr().unwrap().to_string();
        let mut command = self.build_bare_command();
        command.args(arguments.split_whitespace()).envs([
            ("WFM_NAMESERVER", nameserver.as_str()),
            ("WFM_RESOLV_CONF", "resolv.conf"),
            ("WFM_HOSTS_FILE", "hosts"),
            ("WFM_TERMINATION_LOG", "termination-log"),
            ("WFM_TIMEOUT", "1m"),
        ]);
        command
    }

    pub fn run(&self, arguments: &str) -> WaiterOutput {
        run_to_exit(&mut self.build_command(arguments))
    }

    /// Sets every option of the fixtures' ConfigMap in `source`, with `changes` applied, and runs.
    pub fn run_with_every_option(
        &self,
        source: OptionSource,
        changes: &[(&str, &str)],
    ) -> WaiterOutput {
        let mut command = self.build_bare_command();
        let mut lines = String::new();
        let mut names = self.list_option_names();
        // Of --quiet and --verbose, only the last one is read.
        names.sort_by_key(|name| changes.iter().any(|(changed, _)| changed == name));
        for name in names {
            let stored = self.load_fixture(&format!("config-map/{name}"));
            let value = match changes.iter().find(|(changed, _)| *changed == name) {
                Some((_, value)) => value,
                None => stored.trim(),
            };
            self.write_file(&format!("config-map/{name}"), value);
            lines += &format!("{name}={value}\n");
            let variable = format!("WFM_{}", name.to_uppercase().replace('-', "_"));
            match source {
                OptionSource::Flag if name == "targets" => command.args(value.split(", ")),
                OptionSource::Flag => command.arg(format!("--{name}={value}")),
                OptionSource::Variable => command.env(variable, value),
                OptionSource::ConfigFile | OptionSource::ConfigMap => continue,
            };
        }
        self.write_file("config.conf", &lines);
        match source {
            OptionSource::ConfigFile => run_to_exit(command.arg("--config=config.conf")),
            OptionSource::ConfigMap => run_to_exit(command.env("WFM_CONFIG", "config-map")),
            OptionSource::Flag | OptionSource::Variable => run_to_exit(&mut command),
        }
    }
}

pub fn run_to_exit(command: &mut Command) -> WaiterOutput {
    let output = command.output().unwrap();
    WaiterOutput {
        code: output.status.code(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

impl WaiterOutput {
    #[track_caller]
    pub fn assert_exit_code(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        self
    }
}
