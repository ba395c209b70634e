//! Runs the waiter's binary with a temporary working directory, an empty environment and a mock
//! nameserver, and asserts on its exit code and output.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};

use super::name_server::{NameServer, ReceivedQuery, Response};

/// `WAITER=$(deploy/build-waiter) cargo test` tests the image's binary instead of Cargo's.
pub const BINARY: &str = match option_env!("WAITER") {
    Some(absolute_path) => absolute_path,
    None => env!("CARGO_BIN_EXE_wait-for-master"),
};
/// The resolv.conf of a pod in the namespace `ns`, with the cluster domain `k.test`.
pub const POD_RESOLV_CONF: &str = "search ns.svc.k.test svc.k.test k.test\noptions ndots:5\n";
/// The target `m` with the first search suffix of [`POD_RESOLV_CONF`].
pub const MASTER_NAME: &str = "m.ns.svc.k.test";
/// The name with which the waiter tests whether scout queries work.
pub const REFERENCE_NAME: &str = "kubernetes.default.svc.k.test";

/// Returns a DNS handler for a cluster in which [`MASTER_NAME`] has `master_ip`, or does not exist.
pub fn emulate_cluster_dns(
    master_ip: Option<&'static str>,
) -> impl Fn(&ReceivedQuery) -> Response + Send + Copy {
    move |query| match (query.name.as_str(), master_ip) {
        (REFERENCE_NAME, _) => Response::from_address("127.0.0.100"),
        (MASTER_NAME, Some(ip)) => Response::from_address(ip),
        _ => Response::NxDomain,
    }
}

/// Polls `condition` until it returns `Some`. Panics with `description` after 120 s.
#[track_caller]
pub fn wait_until<T>(description: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(
            Instant::now() < deadline,
            "timed out waiting for {description}"
        );
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Returns a port with no listener. It is below the ephemeral range, so the kernel will not assign
/// it to another test.
pub fn find_closed_port() -> u16 {
    static COUNTER: AtomicU32 = AtomicU32::new(0);
    wait_until("a closed port", || {
        let offset = std::process::id() * 50 + COUNTER.fetch_add(1, Ordering::Relaxed);
        let port = (20_000 + offset % 10_000) as u16;
        TcpStream::connect(("127.0.0.1", port))
            .is_err()
            .then_some(port)
    })
}

/// Returns a listener on a free port of `ip`, and that port.
pub fn bind_listener(ip: &str) -> (TcpListener, u16) {
    let listener = TcpListener::bind((ip, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

pub struct Sandbox {
    directory: tempfile::TempDir,
    pub dns: NameServer,
    process_count: AtomicU32,
}

impl Sandbox {
    pub fn new(
        resolv_conf: &str,
        dns_handler: impl FnMut(&ReceivedQuery) -> Response + Send + 'static,
    ) -> Self {
        let sandbox = Self {
            directory: tempfile::tempdir().unwrap(),
            dns: NameServer::start(dns_handler),
            process_count: 0.into(),
        };
        sandbox.write_file("resolv.conf", resolv_conf);
        sandbox.write_file("hosts", "");
        sandbox
    }

    /// Every name resolves to 127.0.0.7.
    pub fn with_all_names() -> Self {
        Self::new("", |_| Response::from_address("127.0.0.7"))
    }

    /// Every query returns NXDOMAIN.
    pub fn with_no_names() -> Self {
        Self::new("", |_| Response::NxDomain)
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.get_path(name).parent().unwrap()).unwrap();
        fs::write(self.get_path(name), content).unwrap();
    }

    pub fn read_file(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.get_path(name)).ok()
    }

    /// Sets the file's modification time to `seconds` ago.
    pub fn set_file_age(&self, name: &str, seconds: u64) {
        let time = SystemTime::now() - Duration::from_secs(seconds);
        File::open(self.get_path(name))
            .unwrap()
            .set_modified(time)
            .unwrap();
    }

    /// The command's only variables are `PATH` and those that confine a waiter to the sandbox.
    pub fn build_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.directory.path())
            .env_clear()
            .stdin(Stdio::null())
            .envs([
                ("PATH", std::env::var("PATH").unwrap().as_str()),
                ("WFM_NAMESERVER", &self.dns.address.to_string()),
                ("WFM_RESOLV_CONF", "resolv.conf"),
                ("WFM_HOSTS_FILE", "hosts"),
                ("WFM_TERMINATION_LOG", "termination-log"),
            ]);
        command
    }

    /// Spawns `command` with its output redirected to files in the sandbox.
    pub fn spawn(&self, command: &mut Command) -> WaiterProcess {
        let index = self.process_count.fetch_add(1, Ordering::Relaxed);
        let stdout_path = self.get_path(&format!("out-{index}"));
        let stderr_path = self.get_path(&format!("log-{index}"));
        command
            .stdout(File::create(&stdout_path).unwrap())
            .stderr(File::create(&stderr_path).unwrap());
        WaiterProcess {
            start_time: Instant::now(),
            child: command.spawn().unwrap(),
            stdout_path,
            stderr_path,
        }
    }

    /// Starts the waiter. `arguments` is split at white space.
    pub fn start(&self, arguments: &str) -> WaiterProcess {
        self.spawn(
            self.build_command(BINARY)
                .args(arguments.split_whitespace()),
        )
    }

    /// Runs the waiter until it exits.
    pub fn run(&self, arguments: &str) -> WaiterOutput {
        self.start(arguments).wait_for_exit()
    }

    pub fn run_with_env(&self, variables: &[(&str, &str)], arguments: &str) -> WaiterOutput {
        let mut command = self.build_command(BINARY);
        command
            .envs(variables.iter().copied())
            .args(arguments.split_whitespace());
        self.spawn(&mut command).wait_for_exit()
    }

    /// Runs the waiter until its timeout, which must always expire. The timeout starts at 2 s, and
    /// grows while the machine is too slow for stderr to contain `expected` by then.
    #[track_caller]
    pub fn run_until_timeout(&self, arguments: &str, expected: &str) -> WaiterOutput {
        let run = |seconds: u32| {
            self.run(&format!("-t {seconds} {arguments}"))
                .assert_exit_code(124)
        };
        let mut outputs = [2, 8].into_iter().map(run);
        let output = outputs.find(|output| output.stderr.contains(expected));
        output
            .unwrap_or_else(|| run(32))
            .assert_stderr_contains(expected)
    }
}

/// Dropping it kills the process.
pub struct WaiterProcess {
    pub child: Child,
    pub start_time: Instant,
    stdout_path: PathBuf,
    stderr_path: PathBuf,
}

impl WaiterProcess {
    pub fn read_stderr(&self) -> String {
        fs::read_to_string(&self.stderr_path).unwrap()
    }

    /// Waits until stderr contains `expected`. Panics if the process exits first.
    #[track_caller]
    pub fn wait_for_stderr(&mut self, expected: &str) {
        wait_until(expected, || {
            let has_exited = self.child.try_wait().unwrap().is_some();
            let stderr = self.read_stderr();
            let is_found = stderr.contains(expected);
            assert!(
                is_found || !has_exited,
                "exited without {expected:?}:\n{stderr}"
            );
            is_found.then_some(())
        });
    }

    /// `name` is as for `kill`, such as `TERM`.
    pub fn send_signal(&self, name: &str) {
        let status = Command::new("sh")
            .args(["-c", &format!("kill -{name} {}", self.child.id())])
            .status();
        assert!(status.unwrap().success());
    }

    pub fn wait_for_exit(mut self) -> WaiterOutput {
        let status = wait_until("the waiter to exit", || self.child.try_wait().unwrap());
        WaiterOutput {
            code: status.code(),
            stdout: fs::read_to_string(&self.stdout_path).unwrap(),
            stderr: self.read_stderr(),
            elapsed: self.start_time.elapsed(),
        }
    }
}

impl Drop for WaiterProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct WaiterOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub elapsed: Duration,
}

impl WaiterOutput {
    #[track_caller]
    pub fn assert_exit_code(self, expected: i32) -> Self {
        assert_eq!(self.code, Some(expected), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_stderr_contains(self, expected: &str) -> Self {
        assert!(
            self.stderr.contains(expected),
            "no {expected:?} in:\n{}",
            self.stderr
        );
        self
    }

    /// Asserts that stdout has the line `expected`, and that the exit code is 0.
    #[track_caller]
    pub fn assert_stdout_line(self, expected: &str) -> Self {
        assert!(
            self.stdout.lines().any(|line| line == expected),
            "no {expected:?} in:\n{}{}",
            self.stdout,
            self.stderr
        );
        self.assert_exit_code(0)
    }

    /// Asserts that the exit code is 0, and that the master was ready at `ip`.
    #[track_caller]
    pub fn assert_ready_at(self, ip: &str) -> Self {
        self.assert_exit_code(0)
            .assert_stderr_contains(&format!("ready address={ip} "))
    }

    /// Asserts that the timeout expired, and that a target's last failure had `reason`.
    #[track_caller]
    pub fn assert_timed_out(self, reason: &str) -> Self {
        self.assert_exit_code(124)
            .assert_stderr_contains(&format!(": {reason} (tried"))
    }
}
