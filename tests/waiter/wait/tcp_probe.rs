//! The TCP probe.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use crate::harness::name_server::Response;
use crate::harness::sandbox::{Sandbox, bind_listener, find_closed_port, wait_until};

#[test]
fn port_that_opens_late_gets_one_connection_and_no_data() {
    let (sandbox, port) = (Sandbox::with_all_names(), find_closed_port());
    let mut waiter = sandbox.start(&format!("m:{port}"));
    waiter.wait_for_stderr("reason=refused");
    wait_until("more attempts", || {
        (sandbox
            .dns
            .get_queries(|query| !query.is_for_nonexistent_sibling())
            .len()
            >= 8)
            .then_some(())
    });
    assert!(waiter.child.try_wait().unwrap().is_none());
    let listener = TcpListener::bind(("127.0.0.7", port)).unwrap();
    waiter.wait_for_exit().assert_ready_at("127.0.0.7");
    assert_eq!(listener.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn probe_defaults_to_on_for_an_argument_port_and_off_for_master_port() {
    let (sandbox, port) = (Sandbox::with_all_names(), find_closed_port().to_string());
    let environment = [("MASTER_ADDR", "m"), ("MASTER_PORT", port.as_str())];
    sandbox
        .run(&format!("m:{port} -t 3"))
        .assert_timed_out("refused");
    sandbox
        .run(&format!("m:{port} --probe=false"))
        .assert_exit_code(0);
    sandbox.run_with_env(&environment, "").assert_exit_code(0);
    sandbox
        .run_with_env(&environment, "--probe -t 3")
        .assert_timed_out("refused");
    sandbox.run_with_env(&environment, "m").assert_exit_code(0);
    sandbox
        .run_with_env(&environment, "m --probe")
        .assert_exit_code(2)
        .assert_stderr_contains("m has no port to probe");
}

#[test]
fn ipv6_literal_is_probed() {
    let (_listener, port) = bind_listener("::1");
    let output = Sandbox::with_no_names().run(&format!("[::1]:{port} --env-file -"));
    output
        .assert_stdout_line("MASTER_ADDR='::1'")
        .assert_stdout_line(&format!("MASTER_ENDPOINT='[::1]:{port}'"));
}

#[test]
fn address_that_accepts_the_connection_is_reported() {
    let (_listener, port) = bind_listener("127.0.0.3");
    let sandbox = Sandbox::new("", |_| Response::Addresses(vec!["127.0.0.2", "127.0.0.3"]));
    sandbox
        .run(&format!("m:{port}"))
        .assert_ready_at("127.0.0.3");
}

#[test]
fn name_is_resolved_again_while_the_probe_fails() {
    let (_listener, port) = bind_listener("127.0.0.3");
    let sandbox = Sandbox::with_all_names();
    let mut waiter = sandbox.start(&format!("m:{port}"));
    waiter.wait_for_stderr("reason=refused");
    sandbox
        .dns
        .set_handler(|_| Response::from_address("127.0.0.3"));
    waiter.wait_for_exit().assert_ready_at("127.0.0.3");
}

#[test]
fn dropped_packets_are_a_connect_timeout() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()
        .unwrap();
    let _context = runtime.enter();
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    // Once the backlog is full, the kernel drops further SYN packets.
    let listener = socket.listen(1).unwrap();
    let address = listener.local_addr().unwrap();
    let _backlog: Vec<_> = std::iter::from_fn(|| {
        TcpStream::connect_timeout(&address, Duration::from_millis(200)).ok()
    })
    .collect();
    for timeouts in ["--attempt-timeout 100ms -t 1", "--attempt-timeout 1m -t 1"] {
        Sandbox::with_no_names()
            .run(&format!("{address} {timeouts}"))
            .assert_timed_out("connect-timeout");
    }
}
