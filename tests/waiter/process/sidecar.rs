//! `--watch` and `--check`.

use crate::harness::name_server::Response;
use crate::harness::sandbox::{Sandbox, bind_listener, wait_until};

const WATCH_OPTIONS: &str = "--watch --env-file env --max-interval 20ms";

#[test]
fn ready_sidecar_tracks_the_master_after_its_timeout_and_exits_0_on_sigterm() {
    let sandbox = Sandbox::with_all_names();
    let mut sidecar = sandbox.start(&format!("m {WATCH_OPTIONS} -t 10"));
    sidecar.wait_for_stderr("ready address");
    sandbox.dns.set_handler(|_| Response::NxDomain);
    wait_until("the timeout to expire", || {
        (sidecar.start_time.elapsed().as_secs() >= 12).then_some(())
    });
    assert!(sandbox.read_file("env").unwrap().contains("127.0.0.7"));
    sandbox
        .dns
        .set_handler(|_| Response::from_address("127.0.0.8"));
    sidecar.wait_for_stderr("the master moved");
    assert!(
        sandbox
            .read_file("env")
            .unwrap()
            .contains("MASTER_IP='127.0.0.8'")
    );
    sidecar.send_signal("TERM");
    sidecar.wait_for_exit().assert_exit_code(0);
}

#[test]
fn sidecar_neither_rewrites_nor_probes_while_dns_still_returns_its_address() {
    let (listener, port) = bind_listener("127.0.0.7");
    let sandbox = Sandbox::with_all_names();
    let mut sidecar = sandbox.start(&format!("m:{port} {WATCH_OPTIONS}"));
    sidecar.wait_for_stderr("ready address");
    sandbox.write_file("env", "untouched");
    sandbox
        .dns
        .set_handler(|_| Response::Addresses(vec!["127.0.0.8", "127.0.0.7"]));
    let expected_count = sandbox.dns.get_queries(|_| true).len() + 20;
    wait_until("more DNS queries", || {
        (sandbox.dns.get_queries(|_| true).len() >= expected_count).then_some(())
    });
    assert_eq!(sandbox.read_file("env").unwrap(), "untouched");
    listener.set_nonblocking(true).unwrap();
    assert_eq!(std::iter::from_fn(|| listener.accept().ok()).count(), 1);
}

#[test]
fn sidecar_that_is_not_ready_times_out_and_keeps_the_previous_env_file() {
    let sandbox = Sandbox::with_no_names();
    sandbox.write_file("env", "old");
    sandbox.run_until_timeout(&format!("m {WATCH_OPTIONS}"), ": no-such-name (tried");
    assert_eq!(sandbox.read_file("env").unwrap(), "old");
}

#[test]
fn masters_sidecar_keeps_running() {
    let sandbox = Sandbox::with_no_names();
    let mut sidecar = sandbox.start(&format!("m {WATCH_OPTIONS} --rank 0"));
    sidecar.wait_for_stderr(" ready ");
    sandbox.run("--check --env-file env").assert_exit_code(0);
    assert!(sidecar.child.try_wait().unwrap().is_none());
    sidecar.send_signal("TERM");
    sidecar.wait_for_exit().assert_exit_code(0);
}

#[test]
fn check_blocks_until_the_env_file_exists_and_writes_nothing() {
    let sandbox = Sandbox::with_no_names();
    let mut check = sandbox.start("--check --env-file env");
    sandbox
        .run("--check --env-file env -t 500ms")
        .assert_exit_code(124)
        .assert_stderr_contains("waiting for env");
    assert!(check.child.try_wait().unwrap().is_none());
    sandbox.write_file("env", "new");
    check.wait_for_exit().assert_exit_code(0);
    assert_eq!(
        (
            sandbox.read_file("env"),
            sandbox.read_file("termination-log")
        ),
        (Some("new".into()), None)
    );
}

/// The kubelet copies this output into an Event, also for a wrapped trainer, which has no sidecar.
#[test]
fn check_timeout_refers_to_the_waiter_and_not_to_a_sidecar() {
    let sandbox = Sandbox::with_no_names();
    let output = sandbox.run("--check --env-file env -t 100ms");
    assert!(!output.stderr.contains("sidecar"), "{}", output.stderr);
    output
        .assert_exit_code(124)
        .assert_stderr_contains("the waiter's log says why");
}

#[test]
fn check_ignores_the_stale_env_file_of_a_restarted_sidecar() {
    let (sandbox, check) = (Sandbox::with_all_names(), "--check --env-file env -t 500ms");
    let mut first = sandbox.start(&format!("m {WATCH_OPTIONS}"));
    first.wait_for_stderr("ready address");
    sandbox.run("--check --env-file env").assert_exit_code(0);
    drop(first);
    sandbox.dns.set_handler(|_| Response::NxDomain);
    let mut restarted = sandbox.start(&format!("m {WATCH_OPTIONS}"));
    restarted.wait_for_stderr("no-such-name");
    sandbox.run(check).assert_exit_code(124);
    sandbox
        .dns
        .set_handler(|_| Response::from_address("127.0.0.8"));
    sandbox.run("--check --env-file env").assert_exit_code(0);
    assert!(sandbox.read_file("env").unwrap().contains("127.0.0.8"));
}
