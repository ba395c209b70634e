//! `http://` targets.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use crate::harness::sandbox::{
    MASTER_NAME, POD_RESOLV_CONF, Sandbox, bind_listener, emulate_cluster_dns, find_closed_port,
};

/// Returns the server's port, and a channel with the head of each request.
fn start_http_server(
    mut respond: impl FnMut(&mut TcpStream) + Send + 'static,
) -> (u16, Receiver<String>) {
    let (listener, port) = bind_listener("127.0.0.7");
    let (sender, requests) = channel();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let _ = sender.send(head.join("\n"));
            respond(&mut stream);
        }
    });
    (port, requests)
}

fn start_fixed_response_server(text: &'static str) -> u16 {
    start_http_server(move |stream| drop(stream.write_all(text.as_bytes()))).0
}

#[test]
fn http_target_is_ready_on_2xx_and_does_not_change_master_port() {
    let mut statuses = ["503 Busy", "302 Found", "204 No Content"].into_iter();
    let (port, requests) = start_http_server(move |stream| {
        write!(stream, "HTTP/1.1 {}\r\n\r\n", statuses.next().unwrap()).unwrap();
    });
    let url = format!("http://m:{port}/health?full=1");
    Sandbox::with_all_names()
        .run_with_env(&[("MASTER_PORT", "29500")], &format!("{url} --env-file -"))
        .assert_stderr_contains(&format!("target={url} reason=http-status"))
        .assert_stderr_contains("(status 503)")
        .assert_stdout_line("MASTER_PORT='29500'");
    let requests: Vec<String> = requests.try_iter().collect();
    assert_eq!(requests.len(), 3);
    assert!(requests[0].starts_with(&format!("GET /health?full=1 HTTP/1.1\nHost: m:{port}\n")));
}

#[test]
fn http_target_gets_scout_queries() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(None));
    let mut waiter = sandbox.start(&format!(
        "http://m:{}",
        start_fixed_response_server("HTTP/1.0 200\n")
    ));
    waiter.wait_for_stderr("no-such-name");
    assert!(
        sandbox
            .dns
            .get_queries(|query| query.name == MASTER_NAME && !query.is_scout())
            .is_empty()
    );
    sandbox
        .dns
        .set_handler(emulate_cluster_dns(Some("127.0.0.7")));
    waiter
        .wait_for_exit()
        .assert_exit_code(0)
        .assert_stderr_contains(" ready ");
}

#[test]
fn master_listed_after_a_url_does_not_wait_for_itself() {
    let targets = format!(
        "http://store:{}/ m:{}",
        start_fixed_response_server("HTTP/1.0 200\n"),
        find_closed_port()
    );
    Sandbox::with_all_names()
        .run_with_env(&[("RANK", "0"), ("MASTER_ADDR", "m")], &targets)
        .assert_exit_code(0);
}

#[test]
fn url_is_never_the_master() {
    let sandbox = Sandbox::with_all_names();
    let ready_arguments = format!(
        "http://store:{}/ --env-file - --hostfile hosts.out",
        start_fixed_response_server("HTTP/1.0 200\n")
    );
    for rank in ["0", "1"] {
        let refused_arguments = format!("http://store:{}/ -t 3", find_closed_port());
        sandbox
            .run_with_env(&[("RANK", rank)], &refused_arguments)
            .assert_timed_out("refused");

        let output_without_master = sandbox
            .run_with_env(&[("RANK", rank)], &ready_arguments)
            .assert_exit_code(0);
        assert!(
            !output_without_master.stdout.contains("MASTER")
                && !output_without_master.stderr.contains("not waiting"),
            "{output_without_master:?}"
        );
        sandbox
            .run_with_env(&[("RANK", rank), ("MASTER_ADDR", "m")], &ready_arguments)
            .assert_stdout_line("MASTER_ADDR='m'")
            .assert_stdout_line("PET_MASTER_ADDR='m'");
        assert_eq!(
            sandbox.read_file("hosts.out").unwrap(),
            "127.0.0.7 slots=1\n"
        );
        let database = format!("{ready_arguments} db:{} -t 3", find_closed_port());
        sandbox
            .run_with_env(&[("RANK", rank)], &database)
            .assert_timed_out("refused");
    }
}

#[test]
fn only_a_complete_final_status_line_is_accepted() {
    let sandbox = Sandbox::with_all_names();
    let run = |port: u16| sandbox.run(&format!("http://m:{port}/ -t 3"));
    run(start_fixed_response_server(
        "HTTP/1.1 103 Early\r\nLink: x\r\n\r\nHTTP/1.1 200 OK\r\n",
    ))
    .assert_exit_code(0);
    for response in [
        "",
        "HTTP/1.1 200",
        "SSH-2.0 200 OK\r\n",
        "HTTP/1.1 100 Continue\r\n\r\n",
    ] {
        run(start_fixed_response_server(response)).assert_timed_out("no-http-reply");
    }
    run(find_closed_port()).assert_timed_out("refused");
}

#[test]
fn infinite_or_missing_response_fails_only_one_try() {
    let sandbox = Sandbox::with_all_names();
    let start_infinite_server = |start: &'static str, repeated_text: &'static str| {
        start_http_server(move |stream| {
            let _ = stream.write_all(start.as_bytes());
            while stream.write_all(repeated_text.as_bytes()).is_ok() {}
        })
    };
    let (port, _) = start_infinite_server("HTTP/1.1 200 OK\r\n\r\n", "body");
    sandbox.run(&format!("http://m:{port}")).assert_exit_code(0);
    for repeated_text in ["HTTP/1.1 200 OK ", "HTTP/1.1 100 Continue\r\n\r\n"] {
        let (port, _) = start_infinite_server("", repeated_text);
        let mut waiter = sandbox.start(&format!("http://m:{port} --attempt-timeout 1h"));
        waiter.wait_for_stderr("reason=no-http-reply");
    }
    let (_listener, port) = bind_listener("127.0.0.7");
    let mut waiter = sandbox.start(&format!("http://m:{port} --attempt-timeout 100ms"));
    waiter.wait_for_stderr("reason=no-http-reply");
}

#[test]
fn unsupported_url_is_a_usage_error() {
    for (url, cause) in [
        ("https://m/health", "no TLS; give HOST:443"),
        ("http://m/é", "percent-encode"),
        ("http://user@m/", "'@'"),
        ("http://user:word@m/", "no user or password"),
        ("http:///a", "expected a host"),
        (&format!("http://m/{}", "a".repeat(2048)), "2048 bytes"),
    ] {
        Sandbox::with_no_names()
            .run(url)
            .assert_exit_code(2)
            .assert_stderr_contains(cause);
    }
}
