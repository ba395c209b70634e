//! The timeout and signals take effect even if the waiter is blocked on I/O or has large inputs.

use std::fs;
use std::process::Stdio;

use crate::harness::sandbox::{BINARY, Sandbox, wait_until};

fn create_sandbox_with_fifo() -> Sandbox {
    let sandbox = Sandbox::with_no_names();
    assert!(
        sandbox
            .build_command("mkfifo")
            .arg("pipe")
            .status()
            .unwrap()
            .success()
    );
    sandbox
}

#[test]
fn timeout_expires_while_opening_a_fifo_blocks() {
    let sandbox = create_sandbox_with_fifo();
    let waiters = ["--hosts-file", "--resolv-conf", "--config"]
        .map(|flag| sandbox.start(&format!("m -t 200ms {flag} pipe")));
    for waiter in waiters {
        waiter.wait_for_exit().assert_exit_code(124);
    }
    let message = sandbox.read_file("termination-log").unwrap();
    assert!(
        message.contains("a pipe with no reader or writer"),
        "{message}"
    );
    sandbox
        .run("m -t 200ms --termination-log pipe")
        .assert_exit_code(124);
}

#[test]
fn signal_stops_a_waiter_that_is_blocked_reading_a_fifo() {
    let sandbox = create_sandbox_with_fifo();
    let waiter = sandbox.start("m --hosts-file pipe");
    // This returns once the waiter has opened its end.
    let _writer = fs::File::create(sandbox.get_path("pipe")).unwrap();
    waiter.send_signal("TERM");
    waiter
        .wait_for_exit()
        .assert_exit_code(143)
        .assert_stderr_contains("blocked");
}

#[test]
fn timeout_expires_while_standard_error_is_full() {
    let sandbox = Sandbox::with_no_names();
    let mut command = sandbox.build_command(BINARY);
    command
        .args(["t[1-2000]", "-v", "-t", "2"])
        .stderr(Stdio::piped());
    let mut waiter = command.spawn().unwrap();
    wait_until("the waiter to exit", || waiter.try_wait().unwrap());
    assert_eq!(waiter.wait().unwrap().code(), Some(124));
    assert!(
        sandbox
            .read_file("termination-log")
            .unwrap()
            .starts_with("timed out")
    );
}

#[test]
fn ten_thousand_targets_are_found_in_a_large_hosts_file() {
    let sandbox = Sandbox::with_no_names();
    let hosts: String = (0..100_000)
        .map(|index| format!("127.0.0.7 t{index}\n"))
        .collect();
    sandbox.write_file("hosts", hosts);
    sandbox.run("t[90000-99999]").assert_ready_at("127.0.0.7");
}

#[test]
fn search_list_over_the_limit_is_refused() {
    let entries: String = (0..100_000).map(|index| format!(" s{index}")).collect();
    Sandbox::new(&format!("search{entries}"), |_| unreachable!())
        .run("m")
        .assert_exit_code(2)
        .assert_stderr_contains("100000 entries, and the limit is 256");
}
