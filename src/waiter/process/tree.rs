//! Runs COMMAND as a child process, and signals and reaps all of its descendants. It reads `/proc`
//! to find those that have left COMMAND's process group.
//!
//! The waiter is a child subreaper, so the tree is empty exactly when the waiter has no child left.

use std::collections::HashSet;
use std::io::{IsTerminal, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, io};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, getpid, kill_process, kill_process_group,
    set_child_subreaper, wait, waitid,
};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::timeout;

use crate::common::args::Mode;

/// Most trees exit on the TERM to their process group, and then need no scan of `/proc`.
const PROCESS_SCAN_DELAY: Duration = Duration::from_millis(200);
/// A process may fork between the scan and its KILL.
const KILL_RETRY_INTERVAL: Duration = Duration::from_millis(100);
const MARKER_VARIABLE: &str = "RENDEZVOUS_WAITER";

pub struct ProcessTree {
    /// COMMAND's pid. It leads its own process group, unless standard input is a terminal.
    pub root: Pid,
    is_on_terminal: bool,
    /// Descendants that the waiter had before COMMAND, such as a shell's `tee`. They get no signal.
    unrelated_pids: Vec<Pid>,
    /// 128 plus the signal's number if a signal killed COMMAND, as in a shell.
    root_exit_code: Option<u8>,
    sigchld: unix::Signal,
}

impl ProcessTree {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        let sigchld = unix::signal(SignalKind::child())?;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let has_children = waitid(WaitId::All, options).is_ok();
        let mut unrelated_pids = Vec::new();
        if has_children {
            let processes = list_own_descendants(&[]);
            unrelated_pids.extend(processes.iter().map(|process| process.pid));
        }
        let is_on_terminal = io::stdin().is_terminal();
        if !is_on_terminal {
            command.process_group(0);
        }
        let root = Pid::from_child(&command.spawn()?);
        Ok(Self {
            root,
            is_on_terminal,
            unrelated_pids,
            root_exit_code: None,
            sigchld,
        })
    }

    fn list_processes(&self) -> Vec<Process> {
        list_own_descendants(&self.unrelated_pids)
    }

    /// Returns the ids of the remaining processes, separated by commas.
    pub fn list_pids(&self) -> String {
        let pids = self
            .list_processes()
            .into_iter()
            .map(|process| process.pid.as_raw_pid().to_string());
        Vec::from_iter(pids).join(", ")
    }

    /// Records COMMAND's exit code, and returns whether the tree is empty.
    fn reap_children(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.root => {
                    let code = status
                        .exit_status()
                        .or(status.terminating_signal().map(|number| 128 + number));
                    self.root_exit_code = Some(code.unwrap_or(1) as u8);
                }
                Ok(Some(_)) => {}
                Ok(None) => {
                    return !self.unrelated_pids.is_empty()
                        && self.root_exit_code.is_some()
                        && self.list_processes().is_empty();
                }
                Err(_) => return true,
            }
        }
    }

    /// Waits for COMMAND itself, whose descendants may still run. Cancel-safe.
    pub async fn wait_for_exit_code(&mut self) -> u8 {
        loop {
            self.reap_children();
            if let Some(code) = self.root_exit_code {
                return code;
            }
            self.sigchld.recv().await;
        }
    }

    pub async fn wait_until_empty(&mut self) {
        while !self.reap_children() {
            self.sigchld.recv().await;
        }
    }

    /// Has the effect that the signal would have had on COMMAND without the waiter.
    pub fn forward_signal(&self, number: u8) {
        if let (None, Some(signal)) = (self.root_exit_code, Signal::from_named_raw(number.into())) {
            // A terminal has already sent INT or QUIT to COMMAND. Otherwise the whole group needs
            // them, because a shell acts on them only after its child has exited.
            let _ = match signal {
                Signal::INT | Signal::QUIT if self.is_on_terminal => Ok(()),
                Signal::INT | Signal::QUIT => kill_process_group(self.root, signal),
                _ => kill_process(self.root, signal),
            };
        }
    }

    /// Sends TERM to every process, and waits until the tree is empty.
    pub async fn terminate(&mut self) {
        if self.reap_children() {
            return;
        }
        let _ = kill_process_group(self.root, Signal::TERM);
        if timeout(PROCESS_SCAN_DELAY, self.wait_until_empty())
            .await
            .is_err()
        {
            let mut processes = self.list_processes();
            processes.retain(|process| process.group != self.root);
            send_signal(processes, Signal::TERM);
            self.wait_until_empty().await;
        }
    }

    /// Sends KILL to every process until the tree is empty.
    pub async fn kill(&mut self) {
        while !self.reap_children() {
            send_signal(self.list_processes(), Signal::KILL);
            let _ = timeout(KILL_RETRY_INTERVAL, self.wait_until_empty()).await;
        }
    }
}

struct Process {
    pid: Pid,
    parent: Pid,
    group: Pid,
}

impl Process {
    /// Parses `/proc/PID/stat`. Returns `None` if the process no longer exists.
    fn read(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(") ")?.1.split(' ').skip(1);
        let parent = parse_pid(fields.next()?)?;
        // A process group that was created outside this PID namespace has the id 0.
        Some(Self {
            pid,
            parent,
            group: parse_pid(fields.next()?).unwrap_or(pid),
        })
    }
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok()?)
}

fn list_all_pids() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    Vec::from_iter(entries.filter_map(|entry| parse_pid(entry.file_name().to_str()?)))
}

/// Reads `/proc/PID/task/*/children`. Returns nothing if the process no longer exists.
fn list_child_pids(pid: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid()));
    let mut children = Vec::new();
    for thread in threads.into_iter().flatten().flatten() {
        let text = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        children.extend(text.split_whitespace().filter_map(parse_pid));
    }
    children
}

/// Returns the waiter's descendants, except for the subtrees of its children in `excluded_pids`.
///
/// It reads only those processes, unless the kernel lacks `CONFIG_PROC_CHILDREN`. If every rank on
/// a host read all of the host's processes, a restart would take quadratic time.
fn list_own_descendants(excluded_pids: &[Pid]) -> Vec<Process> {
    let own_pid = getpid();
    let mut pids = Vec::new();
    if Path::new("/proc/thread-self/children").exists() {
        // The waiter is visited again at the end, as it adopts the children of a process that exits.
        let mut stack = vec![own_pid, own_pid];
        let mut visited = HashSet::new();
        while let Some(parent) = stack.pop() {
            let mut children = list_child_pids(parent);
            children.retain(|child| visited.insert(*child));
            pids.extend(&children);
            stack.extend(children);
        }
    } else {
        pids = list_all_pids();
    }
    find_descendants(pids, |process| {
        process.parent == own_pid && !excluded_pids.contains(&process.pid)
    })
}

/// Returns the processes among `pids` that match `is_root`, with all their descendants.
fn find_descendants(pids: Vec<Pid>, is_root: impl Fn(&Process) -> bool) -> Vec<Process> {
    let processes = pids.into_iter().filter_map(Process::read);
    let (mut descendants, mut remaining): (Vec<_>, Vec<_>) = processes.partition(is_root);
    let mut index = 0;
    while let Some(parent) = descendants.get(index).map(|process| process.pid) {
        descendants.extend(remaining.extract_if(.., |process| process.parent == parent));
        index += 1;
    }
    descendants
}

fn send_signal(processes: Vec<Process>, signal: Signal) {
    for process in processes {
        // The process may have exited since the scan.
        let _ = kill_process(process.pid, signal);
    }
}

/// Kills COMMAND's processes if the waiter gets KILL, so that they can't run beside the next
/// attempt. The guard is a separate process, which acts when its pipe from the waiter closes.
pub struct Guard(Option<PipeWriter>);

impl Guard {
    /// Starts the guard through an intermediate process. It must not be the waiter's child, because
    /// [`ProcessTree`] waits until no child is left.
    pub fn start() -> io::Result<Self> {
        // The kernel kills all processes of a PID namespace when its PID 1 exits.
        if getpid().is_init() {
            return Ok(Self(None));
        }
        let (reader, writer) = io::pipe()?;
        build_self_command(Mode::GuardStarter)?
            .stdin(reader)
            .status()?;
        Ok(Self(Some(writer)))
    }

    /// Sets [`MARKER_VARIABLE`], which identifies descendants that have left COMMAND's process
    /// group and lost their parent.
    pub fn set_marker(&self, command: &mut Command) {
        if self.0.is_some() {
            command.env(MARKER_VARIABLE, std::process::id().to_string());
        }
    }

    /// Sends the guard COMMAND's pid, or `None` once all of COMMAND's processes have exited.
    pub fn set_root(&mut self, root: Option<Pid>) {
        if let Some(pipe) = &mut self.0 {
            let line = format!(
                "{} {MARKER_VARIABLE}={}\n",
                Pid::as_raw(root),
                std::process::id()
            );
            let _ = pipe.write_all(line.as_bytes());
        }
    }
}

fn build_self_command(mode: Mode) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(format!("--mode={mode}")).env_clear();
    command
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0);
    Ok(command)
}

/// The main function of the intermediate process.
pub fn spawn_guard() -> io::Result<()> {
    build_self_command(Mode::Guard)?.spawn().map(drop)
}

/// The main function of the guard. Reads lines of `PID MARKER` until end of file, and kills the
/// tree that the last one names.
pub fn run_guard() -> Option<()> {
    let last_line = io::stdin().lines().map_while(Result::ok).last()?;
    let (root, marker) = last_line.split_once(' ')?;
    let root = Pid::from_raw(root.parse().ok()?)?;
    let is_marked = |pid: Pid| {
        let variables = fs::read(format!("/proc/{}/environ", pid.as_raw_pid())).unwrap_or_default();
        variables
            .split(|byte| *byte == 0)
            .any(|variable| variable == marker.as_bytes())
    };
    let is_in_tree =
        |process: &Process| [process.pid, process.group].contains(&root) || is_marked(process.pid);
    send_signal(find_descendants(list_all_pids(), is_in_tree), Signal::KILL);
    kill_process_group(root, Signal::KILL).ok()
}
