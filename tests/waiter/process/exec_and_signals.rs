//! COMMAND, signals and `--install`.

use std::os::unix::fs::PermissionsExt;

use crate::harness::sandbox::{BINARY, Sandbox};

#[test]
fn command_replaces_the_process_and_gets_the_variables() {
    let sandbox = Sandbox::with_all_names();
    let script = r#"echo "$$ $MASTER_IP $PET_NODE_RANK $0"; exit 42"#;
    let waiter = sandbox.spawn(
        sandbox
            .build_command(BINARY)
            .args(["m", "--rank=3", "--", "sh", "-c", script, "--a b"]),
    );
    let pid = waiter.child.id();
    assert_eq!(
        waiter.wait_for_exit().assert_exit_code(42).stdout,
        format!("{pid} 127.0.0.7 3 --a b\n")
    );
}

#[test]
fn export_false_removes_the_waiters_variables_from_the_command() {
    let sandbox = Sandbox::with_all_names();
    let variables = [
        ("WFM_EXPORT", "false"),
        ("MASTER_ADDR", "own"),
        ("WFM_SERVICE_HOST", "s"),
    ];
    let stdout = sandbox
        .run_with_env(&variables, "m --rank 3 --env-file env -- env")
        .assert_exit_code(0)
        .stdout;
    let mut remaining = Vec::from_iter(stdout.lines().filter(|line| !line.starts_with("PATH=")));
    remaining.sort_unstable();
    assert_eq!(remaining, ["MASTER_ADDR=own", "WFM_SERVICE_HOST=s"]);
    assert!(sandbox.read_file("env").unwrap().contains("RANK='3'"));
}

#[test]
fn override_variables_are_not_passed_to_the_command() {
    let sandbox = Sandbox::with_all_names();
    let variables = [
        ("MASTER_ADDR", "own"),
        ("WFM_OVERRIDE_MASTER_ADDR", "m"),
        ("WFM_OVERRIDE_PET_NNODES", "2"),
    ];
    let arguments = "--export=false --rank 1 --env-file env -t 5 -- env";
    let output = sandbox
        .run_with_env(&variables, arguments)
        .assert_exit_code(0);
    let remaining = output
        .stdout
        .lines()
        .filter(|line| !line.starts_with("PATH="));
    assert_eq!(Vec::from_iter(remaining), ["MASTER_ADDR=own"]);
    assert!(!output.stderr.contains("ignoring"), "{}", output.stderr);
    let env_file = sandbox.read_file("env").unwrap();
    assert!(env_file.contains("MASTER_ADDR='m'"), "{env_file}");
    assert!(env_file.contains("PET_NNODES='2'"), "{env_file}");
}

#[test]
fn command_inherits_the_original_blocked_and_ignored_signals() {
    let sandbox = Sandbox::with_all_names();
    // One shell starts both commands, because the way of spawning affects the signal masks.
    let script = "show='grep ^Sig[BI] /proc/self/status'; $show >direct; $0 m -- $show";
    // A shell's background job, as this test may be, ignores two signals that the waiter handles.
    let arguments = ["--default-signal=INT,QUIT", "sh", "-c", script, BINARY];
    let wrapped = sandbox.spawn(sandbox.build_command("env").args(arguments));
    let stdout = wrapped.wait_for_exit().assert_exit_code(0).stdout;
    assert_eq!(Some(stdout), sandbox.read_file("direct"));
}

#[test]
fn command_does_not_run_after_a_timeout() {
    assert_eq!(
        Sandbox::with_no_names()
            .run("m -t 200ms -- echo ran")
            .assert_exit_code(124)
            .stdout,
        ""
    );
}

#[test]
fn command_that_cannot_run_exits_as_a_shell_would() {
    let sandbox = Sandbox::with_all_names();
    sandbox
        .run("m -- ./absent")
        .assert_exit_code(127)
        .assert_stderr_contains("can't run ./absent");
    sandbox
        .run("m -- ./hosts")
        .assert_exit_code(126)
        .assert_stderr_contains("Permission denied");
}

#[test]
fn signal_while_waiting_exits_128_plus_its_number() {
    for (name, code) in [("INT", 130), ("QUIT", 131), ("TERM", 143)] {
        let sandbox = Sandbox::with_no_names();
        let mut waiter = sandbox.start("m");
        waiter.wait_for_stderr("no-such-name");
        waiter.send_signal(name);
        waiter.wait_for_exit().assert_exit_code(code);
        assert!(
            sandbox
                .read_file("termination-log")
                .unwrap()
                .contains("no-such-name")
        );
    }
}

#[test]
fn sighup_stays_ignored_under_nohup() {
    let sandbox = Sandbox::with_no_names();
    let mut waiter = sandbox.spawn(
        sandbox
            .build_command("nohup")
            .args([BINARY, "m", "-t", "2"]),
    );
    waiter.wait_for_stderr("no-such-name");
    waiter.send_signal("HUP");
    waiter.wait_for_exit().assert_exit_code(124);
}

#[test]
fn installed_copy_runs() {
    let sandbox = Sandbox::with_all_names();
    for _ in 0..2 {
        sandbox.run("--install new/bin").assert_exit_code(0);
    }
    let installed_path = sandbox.get_path("new/bin/wait-for-master");
    assert_eq!(
        installed_path.metadata().unwrap().permissions().mode() & 0o777,
        0o755
    );
    sandbox
        .spawn(
            sandbox
                .build_command(installed_path.to_str().unwrap())
                .arg("m"),
        )
        .wait_for_exit()
        .assert_ready_at("127.0.0.7");
    sandbox
        .run("--install hosts/bin")
        .assert_exit_code(1)
        .assert_stderr_contains("can't install into hosts/bin");
}
