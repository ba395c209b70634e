//! `--mode`, which tells the waiter how the operator has injected it into a pod.

use crate::harness::sandbox::Sandbox;
use crate::waiter::barrier::job::Job;

const PREFIX: &str = "wait-for-master: ";

#[test]
fn restarted_wrapped_rank_keeps_its_hostfile_and_skips_the_barrier() {
    let manual_options = "--lenient --export=false";
    for (wrapped, not_wrapped) in [
        (
            "--mode=wrapped",
            ["", &format!("--mode=init {manual_options}")],
        ),
        (manual_options, ["--lenient", "--export=false"]),
    ] {
        let job = Job::new(2);
        let start = |rank: u32, options: &str| {
            let files = format!("--env-file env-{rank} --hostfile list-{rank}");
            job.start(rank, &format!("{options} {files} -- /bin/cat list-{rank}"))
        };
        for waiter in [start(0, wrapped), start(1, wrapped)] {
            waiter.wait_for_exit().assert_exit_code(0);
        }
        for rank in [0, 1] {
            let hostfile = job.sandbox.read_file(&format!("list-{rank}")).unwrap();
            assert_eq!(hostfile.lines().count(), 2);
            let restarted = start(rank, &format!("{wrapped} -t 10")).wait_for_exit();
            restarted
                .assert_exit_code(0)
                .assert_stderr_contains("skipping the barrier");
            assert_eq!(
                job.sandbox.read_file(&format!("list-{rank}")),
                Some(hostfile)
            );
        }
        // In any other mode, a hostfile may be that of an unrelated run.
        for (rank, options) in (0..).zip(not_wrapped) {
            start(rank, &format!("{options} -t 1"))
                .wait_for_exit()
                .assert_exit_code(124);
        }
    }
}

#[test]
fn every_termination_message_of_a_wrapped_waiter_has_the_prefix() {
    let sandbox = Sandbox::with_no_names();
    let mkfifo_status = sandbox.build_command("mkfifo").arg("pipe").status();
    assert!(mkfifo_status.unwrap().success());
    for (arguments, code, expected) in [
        ("m -t 200ms", 124, "timed out after"),
        (
            "m -t 200ms --hosts-file pipe",
            124,
            "timed out while blocked",
        ),
        ("m -t soon", 2, "--timeout"),
        ("m --config absent", 2, "config absent"),
        ("m --env-file absent/env", 1, "can't write"),
        ("127.0.0.1 -- ./absent", 127, "can't run"),
    ] {
        sandbox
            .run(&format!("--mode=wrapped {arguments}"))
            .assert_exit_code(code);
        let message = sandbox.read_file("termination-log").unwrap();
        assert!(
            message.starts_with(&format!("{PREFIX}{expected}")),
            "{message}"
        );
    }
    let mut waiter = sandbox.start("m --mode=wrapped");
    waiter.wait_for_stderr("not ready");
    waiter.send_signal("TERM");
    waiter.wait_for_exit().assert_exit_code(143);
    let message = sandbox.read_file("termination-log").unwrap();
    assert!(
        message.starts_with(&format!("{PREFIX}stopped")),
        "{message}"
    );
}

#[test]
fn prefix_counts_towards_the_termination_log_limit() {
    let sandbox = Sandbox::with_no_names();
    let program = "x".repeat(5000);
    sandbox.run(&format!("127.0.0.1 --mode=wrapped -- ./{program}"));
    let message = sandbox.read_file("termination-log").unwrap();
    assert!(message.starts_with(PREFIX), "{message}");
    assert_eq!(message.len(), 4096);
}

#[test]
fn no_other_mode_has_the_prefix() {
    let sandbox = Sandbox::with_no_names();
    for mode in ["--mode=init", "--mode=sidecar", "--lenient --export=false"] {
        sandbox
            .run(&format!("127.0.0.1 {mode} -- ./absent"))
            .assert_exit_code(127);
        let message = sandbox.read_file("termination-log").unwrap();
        assert!(message.starts_with("can't run"), "{message}");
    }
}

#[test]
fn mode_is_validated_but_hidden_from_help_and_completions() {
    let sandbox = Sandbox::with_no_names();
    sandbox
        .run("m --mode=other")
        .assert_exit_code(2)
        .assert_stderr_contains("--mode \"other\"");
    for arguments in ["--help", "--completions bash"] {
        assert!(
            !sandbox
                .run(arguments)
                .assert_exit_code(0)
                .stdout
                .contains("--mode")
        );
    }
}
