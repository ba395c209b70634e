//! Selection of the master, and the handling of invalid rank, size and address variables.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::harness::sandbox::{BINARY, Sandbox};

const CHIEF: &str = r#"{"cluster": {"chief": ["m:1"]}, "task": {"type": "chief", "index": 0}}"#;
const SLURM: [(&str, &str); 3] = [
    ("SLURM_JOB_NODELIST", "gpu[07-09,12],cpu1"),
    ("SLURM_NNODES", "5"),
    ("SLURM_NODEID", "2"),
];

/// Returns the env file's framework-independent variables, on one line.
fn get_common_variables(variables: &[(&str, &str)], arguments: &str) -> String {
    let arguments = format!("--env-file - --env-format plain --framework none {arguments}");
    let stdout = Sandbox::with_all_names()
        .run_with_env(variables, &arguments)
        .assert_exit_code(0)
        .stdout;
    stdout.trim().replace('\n', " ")
}

#[test]
fn role_option_overrides_rank() {
    let sandbox = Sandbox::with_no_names();
    sandbox
        .run_with_env(&[("RANK", "0")], "w0:2222 w1:2222 --role worker -t 3")
        .assert_exit_code(124)
        .assert_stderr_contains("waiting for w0:2222: ")
        .assert_stderr_contains("and for w1:2222: ");
    sandbox
        .run_with_env(&[("WFM_ROLE", "master")], "m --rank 1 --env-file -")
        .assert_stderr_contains("its role is master")
        .assert_stdout_line("RANK='1'");
    sandbox
        .run("m --role boss")
        .assert_exit_code(2)
        .assert_stderr_contains("auto, master, worker");
}

#[test]
fn rank_flag_overrides_tf_config() {
    Sandbox::with_no_names()
        .run_with_env(&[("TF_CONFIG", CHIEF)], "--rank 1 -t 3")
        .assert_timed_out("no-such-name");
}

#[test]
fn invalid_variable_is_ignored_and_passed_to_the_command_unchanged() {
    let sandbox = Sandbox::with_all_names();
    for (name, value) in [
        ("RANK", &b"-1"[..]),
        ("RANK", b"named-1"),
        ("RANK", b"\xff"),
        ("PET_NODE_RANK", b"$(INDEX)"),
        ("WORLD_SIZE", b"0"),
        ("PET_NNODES", b"auto"),
        ("MASTER_ADDR", b"$(X)"),
        ("MASTER_PORT", b"70000"),
        ("PET_MASTER_PORT", b"0"),
        ("MASTER_ENDPOINT", b"a\nb"),
        ("TF_CONFIG", b"{"),
    ] {
        let value = OsStr::from_bytes(value);
        let mut command = sandbox.build_command(BINARY);
        command
            .env("PET_MASTER_ADDR", "m")
            .envs([(name, value), ("WAS", value)]);
        let script = format!(r#"[ "${name}" = "$WAS" ] && . ./env && [ "${name}" = "$WAS" ]"#);
        command.args(["--env-file=env", "--", "sh", "-c", &script]);
        sandbox
            .spawn(&mut command)
            .wait_for_exit()
            .assert_ready_at("127.0.0.7");
    }
}

#[test]
fn replacement_character_is_valid_utf8() {
    Sandbox::with_all_names()
        .run_with_env(&[("RANK", "\u{fffd}")], "m --env-file -")
        .assert_stdout_line("RANK='\u{fffd}'");
}

#[test]
fn non_utf8_variable_gets_a_warning_and_is_omitted_from_the_env_file() {
    let sandbox = Sandbox::with_all_names();
    let mut command = sandbox.build_command(BINARY);
    command.env("RANK", OsStr::from_bytes(b"\xff"));
    command.env("LWS_WORKER_INDEX", "2");
    let output = sandbox
        .spawn(command.args(["m", "--env-file=-"]))
        .wait_for_exit();
    let output = output.assert_stderr_contains("ignoring the environment variable RANK");
    let stdout = output.assert_stdout_line("PET_NODE_RANK='2'").stdout;
    assert!(
        !stdout.lines().any(|line| line.starts_with("RANK=")),
        "{stdout}"
    );
}

#[test]
fn invalid_rank_variable_falls_back_to_the_next_variable() {
    Sandbox::with_all_names()
        .run_with_env(
            &[("RANK", "-1"), ("LWS_WORKER_INDEX", "2")],
            "m --env-file -",
        )
        .assert_stderr_contains("ignoring the environment variable RANK \"-1\"")
        .assert_stdout_line("RANK='-1'")
        .assert_stdout_line("PET_NODE_RANK='2'");
}

#[test]
fn lenient_turns_invalid_target_rank_and_size_into_warnings() {
    let sandbox = Sandbox::with_all_names();
    for (variables, arguments) in [
        (&[][..], "m --rank=named-1 --world-size=$(SIZE)"),
        (&[], "m:http --probe=true"),
        (&[("WORLD_SIZE", "1")], "m --rank=3"),
        (&[("RANK", "8")], "m --world-size=2"),
        (
            &[("MASTER_ADDR", "m"), ("MASTER_PORT", "x")],
            "--probe=true",
        ),
    ] {
        sandbox
            .run_with_env(variables, arguments)
            .assert_exit_code(2);
        let lenient = format!("{arguments} --lenient");
        sandbox
            .run_with_env(variables, &lenient)
            .assert_stderr_contains("WARN")
            .assert_ready_at("127.0.0.7");
    }
    sandbox
        .run("m --lenient --timeout=soon")
        .assert_exit_code(2);
}

#[test]
fn lenient_waiter_without_a_master_warns_and_does_not_log_ready() {
    let sandbox = Sandbox::with_no_names();
    for (variables, target) in [
        (&[][..], ""),
        (&[], "$(HOST):1"),
        (&[("MASTER_ADDR", "a b")], ""),
        (&[("TF_CONFIG", "{")], ""),
    ] {
        let output = sandbox.run_with_env(variables, &format!("{target} --lenient --env-file env"));
        let stderr = output
            .assert_exit_code(0)
            .assert_stderr_contains("the master is unknown")
            .stderr;
        assert!(!stderr.contains(" ready"), "{stderr}");
        // A sidecar's startup probe waits for it.
        assert!(sandbox.read_file("env").is_some());
    }
}

#[test]
fn slurm_gives_the_master_rank_and_size() {
    let run_with = |overrides: &[(&'static str, &'static str)]| {
        get_common_variables(&[&SLURM, overrides].concat(), "")
    };
    assert_eq!(
        run_with(&[]),
        "MASTER_ADDR=gpu07 MASTER_IP=127.0.0.7 RANK=2 WORLD_SIZE=5"
    );
    assert_eq!(
        run_with(&[("SLURM_NODEID", "0"), ("MASTER_PORT", "1")]),
        "MASTER_ADDR=gpu07 MASTER_PORT=1 MASTER_ENDPOINT=gpu07:1 RANK=0 WORLD_SIZE=5"
    );
    assert!(run_with(&[("SLURM_STEP_NODELIST", "gpu[09,12]")]).starts_with("MASTER_ADDR=gpu09 "));
    assert!(run_with(&[("SLURM_JOB_NODELIST", "n[1-99999999999]")]).starts_with("MASTER_ADDR=n1 "));
    assert_eq!(
        run_with(&[("MASTER_ADDR", "m"), ("RANK", "1"), ("WORLD_SIZE", "2")]),
        "MASTER_ADDR=m MASTER_IP=127.0.0.7 RANK=1 WORLD_SIZE=2"
    );
    assert_eq!(
        get_common_variables(&SLURM, "db"),
        "MASTER_ADDR=db MASTER_IP=127.0.0.7"
    );
}

#[test]
fn open_mpi_rank_and_size_override_slurm() {
    let open_mpi = [
        ("OMPI_COMM_WORLD_RANK", "3"),
        ("OMPI_COMM_WORLD_SIZE", "4"),
        ("SLURM_STEP_NODELIST", "gpu[08-09]"),
    ];
    assert_eq!(
        get_common_variables(&[&SLURM[..], &open_mpi].concat(), ""),
        "MASTER_ADDR=gpu07 MASTER_IP=127.0.0.7 RANK=3 WORLD_SIZE=4"
    );
}

#[test]
fn fallback_rank_needs_a_world_size_and_does_not_skip_the_wait() {
    for name in ["JOB_COMPLETION_INDEX", "JAX_PROCESS_ID", "SLURM_NODEID"] {
        let variables = [(name, "0"), ("MASTER_ADDR", "m"), ("SLURM_NNODES", "2")];
        assert_eq!(
            get_common_variables(&variables, "--world-size 2"),
            "MASTER_ADDR=m MASTER_IP=127.0.0.7 RANK=0 WORLD_SIZE=2"
        );
        assert!(!get_common_variables(&[(name, "1")], "m").contains("RANK"));
    }
    let out_of_range = get_common_variables(&[("JOB_COMPLETION_INDEX", "7")], "m --world-size 2");
    assert!(!out_of_range.contains("RANK"));
}
