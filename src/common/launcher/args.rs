//! [`LauncherArgs`]: the launchers, flags and assignments that one flat scan finds in a command.
//!
//! Every reader of a trainer's command line uses it. It follows no control flow, and cannot see into
//! a script file or an image's entrypoint.

use super::tokens::{Token, split_statements};
use crate::common::target::{Host, Port, Target, parse_port};

/// Linux rejects a longer argument, so a longer script is not scanned.
const MAX_SCRIPT_BYTES: usize = 128 << 10;
/// Bounds the time that a large script costs. Later launches are ignored.
const MAX_LAUNCHES: usize = 64;
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ash", "zsh"];

/// Each row has the required previous token (empty for any), the token, and the launcher that they name.
const LAUNCHERS: [(&str, &str, Launcher); 8] = [
    ("", "torchrun", Launcher::Torchrun),
    ("-m", "torch.distributed.run", Launcher::Torchrun),
    ("-m", "torch.distributed.launch", Launcher::Torchrun),
    ("tune", "run", Launcher::Torchrun),
    ("accelerate", "launch", Launcher::Accelerate),
    ("", "accelerate-launch", Launcher::Accelerate),
    ("-m", "accelerate.commands.launch", Launcher::Accelerate),
    ("", "deepspeed", Launcher::DeepSpeed),
];
/// The flags that name the master, in order of precedence.
pub const ADDRESS_FLAGS: [&str; 4] = [
    "rdzv-endpoint",
    "master-addr",
    "main-process-ip",
    "dist-init-addr",
];
/// The flags that name the master if their value is a `tcp://` URL.
pub const URL_FLAGS: [&str; 2] = ["dist-url", "init-method"];
/// torchrun accepts any unambiguous prefix of these.
const TORCHRUN_FLAGS: [&str; 7] = [
    "master-addr",
    "master-port",
    "nnodes",
    "node-rank",
    "rdzv-backend",
    "rdzv-endpoint",
    "standalone",
];
/// The launchers' flags that take no value, besides accelerate's `--use-*`.
const SWITCHES: &str = "m module no-python run-path standalone virtual-local-rank \
                        cpu multi-gpu tpu same-network debug q quiet no-ssh";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    Torchrun,
    Accelerate,
    DeepSpeed,
}

/// Where flags can be inserted directly after a launcher's name.
#[derive(Clone, Copy)]
pub enum InsertionPoint {
    /// Before the command's argument with this index.
    Argument(usize),
    Script {
        argument: usize,
        offset: usize,
    },
}

#[derive(Clone)]
pub struct Flag<'a> {
    /// Without the leading dashes, and with `-` for `_`.
    pub name: String,
    /// Empty for a switch. Variables in it are not expanded.
    pub value: &'a str,
}

/// One invocation of a launcher.
#[derive(Clone)]
pub struct Launch<'a> {
    pub launcher: Launcher,
    /// `None` if the launcher's name is inside a string, which may never be run.
    pub insertion_point: Option<InsertionPoint>,
    pub flags: Vec<Flag<'a>>,
    /// The first positional argument. If it is absent or a variable, more flags may follow.
    pub program: Option<&'a str>,
}

impl<'a> Launch<'a> {
    pub fn get_flag(&self, name: &str) -> Option<&'a str> {
        find_flag(&self.flags, name)
    }

    pub fn has_any_flag(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.get_flag(name).is_some())
    }

    /// Whether it is a command of its own, whose flags are all in `flags`.
    pub fn is_literal(&self) -> bool {
        self.insertion_point.is_some() && self.program.is_some_and(|word| !word.starts_with('$'))
    }
}

/// Returns the last value of the flag `name`, as argparse does.
pub fn find_flag<'a>(flags: &[Flag<'a>], name: &str) -> Option<&'a str> {
    Some(flags.iter().rfind(|flag| flag.name == name)?.value)
}

#[derive(Clone, Default)]
pub struct LauncherArgs<'a> {
    pub launches: Vec<Launch<'a>>,
    /// The flags outside every launch: those of other programs, and those stored in variables.
    pub other_flags: Vec<Flag<'a>>,
    /// Each `NAME=VALUE`, in order.
    pub assignments: Vec<(&'a str, &'a str)>,
    pub tokens: Vec<&'a str>,
    /// The script sources a file or reads input, so any variable may have any value.
    pub imports_variables: bool,
}

impl<'a> LauncherArgs<'a> {
    pub fn parse(command: impl IntoIterator<Item = &'a str>) -> Self {
        let command = Vec::from_iter(command);
        let (mut args, mut tokens) = (Self::default(), Vec::new());
        let script_index = find_script_index(&command);
        for (argument, &(mut text)) in command.iter().enumerate() {
            let is_script = script_index == Some(argument);
            if is_script || text.contains(char::is_whitespace) {
                args.scan_text(text, &|offset| {
                    is_script.then_some(InsertionPoint::Script { argument, offset })
                });
                text = "";
            }
            let end = script_index.is_none().then_some(argument + 1);
            tokens.push(Token { text, end });
        }
        args.scan_statement(&tokens, &|index| Some(InsertionPoint::Argument(index)));
        args
    }

    /// Adds the `value` of one of the container's variables, which may hold flags or a command.
    pub fn scan_value(&mut self, value: &'a str) {
        self.scan_text(value, &|_| None);
    }

    /// `locate` converts a token's end offset to an insertion point, if `text` may be edited.
    fn scan_text(&mut self, text: &'a str, locate: &dyn Fn(usize) -> Option<InsertionPoint>) {
        if text.len() <= MAX_SCRIPT_BYTES {
            for statement in split_statements(text) {
                self.scan_statement(&statement, locate);
            }
        }
    }

    fn scan_statement(
        &mut self,
        tokens: &[Token<'a>],
        locate: &dyn Fn(usize) -> Option<InsertionPoint>,
    ) {
        self.tokens.extend(tokens.iter().map(|token| token.text));
        self.imports_variables |= imports_variables(tokens);
        let (mut launch, mut previous, mut is_printed) = (None::<Launch<'a>>, "", false);
        let mut tokens = tokens.iter().peekable();
        while let Some(&Token { text, end }) = tokens.next() {
            let take_value = || {
                let is_value = |text: &str| !text.starts_with('-') && !text.ends_with(".py");
                tokens
                    .next_if(|next| is_value(next.text))
                    .map_or("", |next| next.text)
            };
            let name = get_file_name(text);
            if text.starts_with('-') && (launch.is_some() || text.starts_with("--")) {
                let launcher = launch.as_ref().map(|launch| launch.launcher);
                let flag = parse_flag(text, launcher, take_value);
                launch
                    .as_mut()
                    .map_or(&mut self.other_flags, |launch| &mut launch.flags)
                    .push(flag);
            } else if let Some(mut launch) = launch.take() {
                launch.program = Some(text);
                self.add_launch(launch);
            } else if let Some(launcher) = find_launcher(previous, name).filter(|_| !is_printed) {
                launch = Some(Launch {
                    launcher,
                    insertion_point: end.and_then(locate),
                    flags: Vec::new(),
                    program: None,
                });
            } else if let Some((variable, value)) = text.split_once('=') {
                let quoted = tokens.peek().filter(|_| value.is_empty());
                self.assignments
                    .push((variable, quoted.map_or(value, |next| next.text)));
            }
            is_printed |= ["echo", "printf", "grep"].contains(&name);
            previous = name;
        }
        launch
            .into_iter()
            .for_each(|launch| self.add_launch(launch));
    }

    fn add_launch(&mut self, launch: Launch<'a>) {
        let is_launch = match launch.launcher {
            // Otherwise it is more likely the name of a package.
            Launcher::DeepSpeed => launch.program.is_some_and(|word| word.ends_with(".py")),
            // Not `command -v torchrun >/dev/null`.
            _ => !launch.flags.is_empty() || launch.program.is_some_and(|word| !word.contains('>')),
        };
        if is_launch && self.launches.len() < MAX_LAUNCHES {
            self.launches.push(launch);
        }
    }

    pub fn iter_launches(&self, launcher: Launcher) -> impl Iterator<Item = &Launch<'a>> {
        self.launches
            .iter()
            .filter(move |launch| launch.launcher == launcher)
    }

    pub fn iter_flags(&self) -> impl Iterator<Item = &Flag<'a>> {
        let launcher_flags = self.launches.iter().flat_map(|launch| &launch.flags);
        launcher_flags.chain(&self.other_flags)
    }

    pub fn has_launcher(&self) -> bool {
        self.launches.iter().any(|launch| launch.program.is_some())
    }

    /// Returns the master that the flags name, if they all agree and it is not the pod itself.
    /// `expand` replaces the variables in a flag's value.
    pub fn find_master(&self, expand: impl Fn(&str) -> Option<String>) -> Option<Target> {
        let has_flag = |name: &&str| self.iter_flags().any(|flag| flag.name == *name);
        let name = ADDRESS_FLAGS.into_iter().chain(URL_FLAGS).find(has_flag)?;
        // Such a flag would belong to the program that the launcher starts.
        let lacks_flag =
            |launch: &Launch<'_>| launch.is_literal() && launch.get_flag(name).is_none();
        if self.uses_etcd() || (self.has_launcher() && self.launches.iter().all(lacks_flag)) {
            return None;
        }
        let mut flags = self.iter_flags().filter(|flag| flag.name == name);
        let value = flags.next()?.value;
        let address = match URL_FLAGS.contains(&name) {
            true => value.strip_prefix("tcp://")?,
            false => value,
        };
        let Target { host, port } = expand(address)?.parse().ok()?;
        let is_master = !is_local_host(&host) && flags.all(|flag| flag.value == value);
        let port = port.or_else(|| self.find_port());
        is_master.then_some(Target { host, port })
    }

    /// Returns the master's port, if a launcher's flag gives it as a number.
    pub fn find_port(&self) -> Option<Port> {
        let port = self.launches.iter().find_map(|launch| {
            let port = match launch.get_flag("rdzv-endpoint") {
                Some(endpoint) => endpoint.rsplit_once(':')?.1,
                None => launch
                    .get_flag("master-port")
                    .or(launch.get_flag("main-process-port"))?,
            };
            parse_port(port).ok()
        });
        port.filter(|_| !self.uses_etcd())
    }

    /// With etcd, the endpoint is a store outside the job.
    fn uses_etcd(&self) -> bool {
        self.iter_flags()
            .any(|flag| flag.name == "rdzv-backend" && flag.value.starts_with("etcd"))
    }
}

pub fn is_local_host(host: &Host) -> bool {
    match host {
        Host::Ip(ip) => ip.is_loopback() || ip.is_unspecified(),
        Host::Name(name) => name.first_label() == "localhost",
    }
}

/// Returns the last component of a path, which may be the value in `NAME=PATH`.
pub fn get_file_name(path: &str) -> &str {
    path.rsplit(['/', '=']).next().unwrap_or(path)
}

fn find_launcher(previous: &str, name: &str) -> Option<Launcher> {
    let mut rows = LAUNCHERS.into_iter();
    let row =
        rows.find(|(first, last, _)| *last == name && (first.is_empty() || *first == previous));
    row.map(|(.., launcher)| launcher)
}

/// Returns the index of the argument that a shell's `-c` runs.
fn find_script_index(command: &[&str]) -> Option<usize> {
    let shell = command
        .iter()
        .position(|word| SHELLS.contains(&get_file_name(word)))?;
    let is_c_flag =
        |word: &str| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
    // The arguments after a script file are that script's.
    let mut options =
        (shell + 1..command.len()).take_while(|index| !command[*index].contains(['.', '/']));
    let flag = options.find(|index| is_c_flag(command[*index]))?;
    (flag + 1..command.len()).find(|index| !command[*index].starts_with('-'))
}

/// Parses `--NAME=VALUE`, or `--NAME` with its value from `take_value`. `launcher` is the program
/// that the flag belongs to, if any.
fn parse_flag<'a>(
    token: &'a str,
    launcher: Option<Launcher>,
    take_value: impl FnOnce() -> &'a str,
) -> Flag<'a> {
    let (name, value) = token.split_once('=').unwrap_or((token, ""));
    let mut name = name.trim_start_matches('-').replace('_', "-");
    if let Some(full_name) = TORCHRUN_FLAGS.iter().find(|full_name| {
        launcher == Some(Launcher::Torchrun) && name.len() > 2 && full_name.starts_with(&name)
    }) {
        name = (*full_name).to_owned();
    }
    let is_switch = name.starts_with("use-") || SWITCHES.split(' ').any(|switch| switch == name);
    let value = if value.is_empty() && !is_switch {
        take_value()
    } else {
        value
    };
    Flag { name, value }
}

/// Whether `statement` may set variables from a file or from input. Sourcing a file that only sets up
/// Python or the shell does not count.
fn imports_variables(statement: &[Token<'_>]) -> bool {
    let mut words = statement.iter().map(|token| token.text);
    let is_setup = |word: &str| {
        ["activate", "conda", "bashrc", "profile"]
            .iter()
            .any(|part| word.contains(part))
    };
    let command = words.find(|word| !["then", "else", "do", "while", "{"].contains(word));
    matches!(command, Some("." | "source" | "read" | "eval")) && !words.any(is_setup)
}
