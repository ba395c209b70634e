//! The log's content, formats and levels, and the status line on a terminal.

use std::time::SystemTime;

use serde_json::Value;

use crate::harness::name_server::Response;
use crate::harness::sandbox::{BINARY, POD_RESOLV_CONF, Sandbox, emulate_cluster_dns, wait_until};

#[test]
fn reason_is_logged_when_it_changes_and_not_at_every_try() {
    let sandbox = Sandbox::new("options no-aaaa", |_| Response::Addresses(vec![]));
    let mut waiter = sandbox.start("m --max-interval 10ms");
    waiter.wait_for_stderr("reason=no-address");
    sandbox.dns.set_handler(|_| Response::NxDomain);
    waiter.wait_for_stderr("reason=no-such-name");
    let count_queries = || sandbox.dns.get_queries(|_| true).len();
    let before = count_queries();
    wait_until("more tries", || {
        (count_queries() > before + 10).then_some(())
    });
    let stderr = waiter.read_stderr();
    let times: Vec<SystemTime> = stderr.lines().map(parse_timestamp).collect();
    let [_, first, changed] = times[..] else {
        panic!("expected three lines:\n{stderr}");
    };
    assert!(
        changed.duration_since(first).unwrap().as_secs() < 29,
        "{stderr}"
    );
}

fn parse_timestamp(line: &str) -> SystemTime {
    humantime::parse_rfc3339(line.split(' ').next().unwrap()).unwrap()
}

#[test]
fn json_lines_hold_the_target_names_server_and_hint() {
    let sandbox = Sandbox::new(POD_RESOLV_CONF, emulate_cluster_dns(None));
    let stderr = sandbox
        .run_until_timeout(
            "m --attempt-timeout 1h --log-format json",
            "\"no-such-name\"",
        )
        .stderr;
    let lines: Vec<Value> = stderr
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let timeout = lines[0]["timeout"].as_str().unwrap();
    assert!(["2s", "8s", "32s"].contains(&timeout), "{stderr}");
    assert_eq!(
        (&lines[1]["target"], &lines[1]["reason"]),
        (&"m".into(), &"no-such-name".into())
    );
    assert_eq!(lines[1]["tried"], "m.ns.svc.k.test and 3 more");
    let all = "m.ns.svc.k.test, m.svc.k.test, m.k.test, m";
    assert!(lines[2].to_string().contains(all), "{stderr}");
    sandbox
        .start("m -v")
        .wait_for_stderr(&format!("tried=\"{all}\""));
    assert_eq!(lines[1]["server"], sandbox.dns.address.to_string());
    assert!(
        lines[1]["hint"]
            .as_str()
            .unwrap()
            .contains("Service is missing, or the master's pod isn't Ready")
    );
    let get_field_values =
        |key: &str| Vec::from_iter(lines.iter().map(|line| line[key].as_str().unwrap()));
    assert_eq!(get_field_values("level"), ["info", "info", "error"]);
    assert_eq!(get_field_values("message")[..2], ["waiting", "not ready"]);
    let expected = format!("timed out after {timeout} waiting for m: no-such-name");
    assert!(
        get_field_values("message")[2].starts_with(&expected),
        "{stderr}"
    );
    assert!(
        get_field_values("time")
            .into_iter()
            .map(parse_timestamp)
            .is_sorted()
    );
}

#[test]
fn option_errors_are_json_too() {
    let stderr = Sandbox::with_no_names()
        .run("a\"b --log-format json")
        .assert_exit_code(2)
        .stderr;
    let line: Value = serde_json::from_str(&stderr).unwrap();
    assert_eq!(line["level"], "error");
    let message = line["message"].as_str().unwrap();
    assert!(
        message.starts_with(r#"command-line target "a\"b": "#),
        "{message}"
    );
}

#[test]
fn line_break_in_a_path_does_not_break_a_line_of_the_log() {
    let output = Sandbox::with_no_names().run_with_env(&[("WFM_CONFIG", "a\nb")], "m");
    let stderr = output
        .assert_exit_code(2)
        .assert_stderr_contains("config a b: ")
        .stderr;
    assert_eq!(stderr.lines().count(), 1, "{stderr}");
}

#[test]
fn search_list_without_svc_suggests_the_dns_policy() {
    let in_pod = [("KUBERNETES_SERVICE_HOST", "127.0.0.1")];
    for (variables, advice) in [
        (&[][..], "check the spelling"),
        (&in_pod, "this pod may not be using cluster DNS"),
    ] {
        Sandbox::with_no_names()
            .run_with_env(variables, "m -t 3")
            .assert_exit_code(124)
            .assert_stderr_contains(advice)
            .assert_stderr_contains("ClusterFirstWithHostNet");
    }
}

#[test]
fn timeout_in_the_middle_of_the_first_query_still_has_a_reason() {
    Sandbox::new("", |_| Response::Dropped)
        .run("m -t 300ms --attempt-timeout 1m")
        .assert_timed_out("dns-timeout");
}

#[test]
fn quiet_logs_errors_only_and_verbose_logs_queries() {
    let sandbox = Sandbox::with_all_names();
    assert_eq!(
        sandbox
            .run_with_env(&[("WFM_VERBOSE", "1")], "m -q")
            .assert_exit_code(0)
            .stderr,
        ""
    );
    sandbox
        .run_with_env(&[("WFM_QUIET", "1")], "m -v")
        .assert_stderr_contains("DEBUG query name=m. ");
    assert_eq!(sandbox.run("m -v -q").assert_exit_code(0).stderr, "");
    sandbox.run("m -q -v").assert_stderr_contains("DEBUG");
    let default_level = sandbox
        .run("m --quiet=false --verbose=false")
        .assert_stderr_contains(" ready ");
    assert!(
        !default_level.stderr.contains("DEBUG"),
        "{}",
        default_level.stderr
    );
    let failed = Sandbox::with_no_names().run_with_env(&[("WFM_STRAY", "1")], "m -q -t 500ms");
    assert_eq!(
        failed
            .assert_stderr_contains("ERROR timed out")
            .stderr
            .lines()
            .count(),
        1
    );
}

#[test]
fn terminal_gets_one_live_status_line() {
    let sandbox = Sandbox::with_no_names();
    if sandbox
        .build_command("script")
        .arg("--version")
        .output()
        .is_err()
    {
        // Straight to standard error, as the test harness hides what a passing test prints.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            b"SKIPPED: the status line test needs script(1)\n",
        )
        .unwrap();
        return;
    }
    let run_on_terminal = |variables: &str, arguments: &str| {
        let line = format!("{variables} '{BINARY}' m {arguments}");
        let mut script = sandbox.build_command("script");
        script.args(["-qec", &line, "/dev/null"]);
        sandbox
            .spawn(&mut script)
            .wait_for_exit()
            .assert_exit_code(124)
            .stdout
    };
    // A busy machine needs a longer timeout to draw three frames.
    let screen = [2, 8, 32].into_iter().find_map(|seconds| {
        let screen = run_on_terminal("", &format!("-t {seconds} --attempt-timeout 1h"));
        let frame = format!("of {seconds}s waiting for m: no-such-name");
        (screen.matches(&frame).count() > 2).then_some(screen)
    });
    let screen = screen.expect("the status line was drawn fewer than three times");
    assert_eq!(screen.matches('\n').count(), 3, "{screen:?}");
    assert!(screen.contains("\r\x1b[KERROR timed out"), "{screen:?}");
    for variable in ["TERM=dumb", "WFM_LOG_FORMAT=json", "WFM_QUIET=1"] {
        let screen = run_on_terminal(variable, "-t 500ms");
        assert!(!screen.contains('\x1b'), "{variable}: {screen:?}");
    }
    assert!(!sandbox.run("m -t 500ms").stderr.contains('\x1b'));
}
