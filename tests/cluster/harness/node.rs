//! Commands, API requests and polling on the test cluster's node, where this process runs.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::https::Https;

pub const NODE_IP: &str = "10.244.0.1";

/// Panics outside the test cluster, which keeps the tests from reaching any other cluster or
/// network.
pub fn get_cluster_directory() -> PathBuf {
    std::env::var_os("IN_TEST_CLUSTER")
        .expect("this must run inside the test cluster; use tests/cluster/run")
        .into()
}

pub fn get_repository_path(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

pub fn build_command(program: &str) -> Command {
    get_cluster_directory();
    Command::new(program)
}

/// Runs a program, and returns its output, or its errors if it fails.
pub fn try_run_command(program: &str, arguments: &[&str], input: &str) -> Result<String, String> {
    let mut command = build_command(program);
    command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(text(&output.stderr) + &text(&output.stdout))
    }
}

/// Splits `line` at whitespace, runs it and returns its stdout. Panics if it fails.
#[track_caller]
pub fn run_command(line: &str) -> String {
    let words: Vec<&str> = line.split_whitespace().collect();
    match try_run_command(words[0], &words[1..], "") {
        Ok(output) => output,
        Err(error) => panic!("{line}: {error}"),
    }
}

/// A child process that is killed on drop.
pub struct Daemon(pub Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn connect_to_api() -> std::io::Result<Https> {
    let read = |name| std::fs::read_to_string(get_cluster_directory().join(name)).unwrap();
    let mut connection = Https::connect(
        format!("{NODE_IP}:6443").parse().unwrap(),
        NODE_IP,
        read("ca.crt").as_bytes(),
    )?;
    connection.headers += &format!(
        "Authorization: Bearer {}\r\n",
        read("tokens.csv").split(',').next().unwrap()
    );
    Ok(connection)
}

pub fn call_api_raw(method: &str, path: &str, body: &str) -> Result<String, String> {
    match connect_to_api().and_then(|mut connection| connection.request(method, path, body)) {
        Ok((200..300, reply)) => Ok(reply),
        Ok((status, reply)) => Err(format!("{method} {path}: {status} {reply}")),
        Err(error) => Err(format!("{method} {path}: {error}")),
    }
}

pub fn call_api(method: &str, path: &str, body: &Value) -> Result<Value, String> {
    let body = if body.is_null() {
        String::new()
    } else {
        body.to_string()
    };
    call_api_raw(method, path, &body).map(|reply| serde_json::from_str(&reply).unwrap())
}

#[track_caller]
pub fn wait_until_some<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(180);
    // Each poll costs the API server a TLS handshake, so long waits back off.
    let mut interval = Duration::from_millis(100);
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(
            Instant::now() < deadline,
            "timed out after 180 s waiting for {description}"
        );
        std::thread::sleep(interval);
        interval = interval.mul_f64(1.3).min(Duration::from_millis(500));
    }
}

#[track_caller]
pub fn wait_until(description: &str, mut poll: impl FnMut() -> bool) {
    wait_until_some(description, || poll().then_some(()));
}

/// The sum of the Prometheus samples whose name and labels hold every one of `parts`.
pub fn sum_metric(text: &str, name: &str, parts: &[&str]) -> f64 {
    let named = |line: &&str| {
        line.strip_prefix(name)
            .is_some_and(|rest| rest.starts_with(['{', ' ']))
    };
    let samples = text
        .lines()
        .filter(named)
        .filter(|line| parts.iter().all(|part| line.contains(part)));
    samples.fold(0.0, |sum, line| {
        sum + line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()
    })
}

/// The body of a plain HTTP reply, if it is a success.
pub fn http_get(address: &str, path: &str) -> Option<String> {
    get_cluster_directory();
    let mut stream =
        std::net::TcpStream::connect_timeout(&address.parse().unwrap(), Duration::from_secs(2))
            .ok()?;
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
    let reply = std::io::read_to_string(stream).ok()?;
    reply
        .split_once("\r\n\r\n")
        .filter(|(head, _)| head[8..].starts_with(" 200"))
        .map(|(_, body)| body.to_owned())
}
