//! `--env-file`: its variables and formats, and how it is written.

use std::os::unix::fs::{PermissionsExt, symlink};

use crate::harness::sandbox::{BINARY, Sandbox};

const WORKER_ARGUMENTS: &str = "m:29500 --probe=false --rank 1 --world-size 4";

fn render_plain_env_file(variables: &[(&str, &str)], arguments: &str) -> String {
    let output = Sandbox::with_all_names().run_with_env(
        variables,
        &format!("--env-file - --env-format plain {arguments}"),
    );
    output
        .assert_exit_code(0)
        .stdout
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn each_framework_gets_its_variables() {
    let common_variables = "MASTER_ADDR=m MASTER_IP=127.0.0.7 MASTER_PORT=29500 \
                   MASTER_ENDPOINT=m:29500 RANK=1 WORLD_SIZE=4";
    assert_eq!(
        render_plain_env_file(&[], &format!("{WORKER_ARGUMENTS} --framework none")),
        common_variables
    );
    assert_eq!(
        render_plain_env_file(&[], WORKER_ARGUMENTS),
        format!(
            "{common_variables} PET_MASTER_ADDR=m PET_MASTER_PORT=29500 PET_NODE_RANK=1 PET_NNODES=4 \
             NODE_RANK=1 NNODES=4 PET_RDZV_ENDPOINT=m:29500"
        )
    );
    assert_eq!(
        render_plain_env_file(&[], &format!("{WORKER_ARGUMENTS} --framework jax")),
        format!(
            "{common_variables} JAX_COORDINATOR_ADDRESS=m:29500 JAX_PROCESS_ID=1 JAX_NUM_PROCESSES=4"
        )
    );
}

#[test]
fn shell_and_json_formats_omit_unknown_values() {
    let sandbox = Sandbox::with_all_names();
    assert_eq!(
        sandbox.run("m --env-file - --framework none").stdout,
        "MASTER_ADDR='m'\nMASTER_IP='127.0.0.7'\n"
    );
    let json = sandbox
        .run("m --env-file - --framework none --env-format json")
        .stdout;
    assert_eq!(
        json,
        "{\"MASTER_ADDR\":\"m\",\"MASTER_IP\":\"127.0.0.7\"}\n"
    );
}

#[test]
fn target_comes_from_the_first_variable_that_names_a_host() {
    let sources = [
        (vec![("MASTER_ADDR", "a"), ("MASTER_PORT", "1")], "a:1"),
        (
            vec![("PET_MASTER_ADDR", "b"), ("PET_MASTER_PORT", "2")],
            "b:2",
        ),
        (vec![("PET_RDZV_ENDPOINT", "c:3")], "c:3"),
        (vec![("JAX_COORDINATOR_ADDRESS", "d:4")], "d:4"),
        (
            vec![("COORDINATOR_ADDRESS", "e"), ("COORDINATOR_PORT", "5")],
            "e:5",
        ),
        (vec![("LWS_LEADER_ADDRESS", "f")], "f"),
        (
            vec![(
                "TF_CONFIG",
                r#"{"cluster": {"worker": ["g:7", "h:7"]},
                    "task": {"type": "worker", "index": 1}}"#,
            )],
            "g:7",
        ),
    ];
    for start_index in 0..sources.len() {
        let mut variables = vec![
            ("MASTER_ADDR", " "),
            ("PET_MASTER_ADDR", "tcp://x:1"),
            ("PET_RDZV_ENDPOINT", ":29400"),
        ];
        variables.extend(
            sources[start_index..]
                .iter()
                .flat_map(|(variables, _)| variables),
        );
        Sandbox::with_all_names()
            .run_with_env(&variables, "")
            .assert_exit_code(0)
            .assert_stderr_contains(&format!("target={} ", sources[start_index].1));
    }
}

#[test]
fn service_link_in_master_port_counts_as_unset() {
    let variables = [("MASTER_ADDR", "m"), ("MASTER_PORT", "tcp://10.0.0.1:80")];
    assert_eq!(
        render_plain_env_file(&variables, ""),
        "MASTER_ADDR=m MASTER_IP=127.0.0.7 PET_MASTER_ADDR=m"
    );
}

#[test]
fn inherited_values_are_kept_unless_options_override_them() {
    let kubeflow = [
        ("MASTER_ADDR", "m"),
        ("PET_MASTER_ADDR", "it's"),
        ("RANK", "1"),
        ("WORLD_SIZE", "16"),
        ("PET_NNODES", "2"),
    ];
    assert!(render_plain_env_file(&kubeflow, "").ends_with(
        "RANK=1 WORLD_SIZE=16 PET_MASTER_ADDR=it's PET_NODE_RANK=1 PET_NNODES=2 NODE_RANK=1 NNODES=2"
    ));
    let overridden = render_plain_env_file(&kubeflow, "n --rank 2 --world-size 3");
    assert!(
        overridden.ends_with(
            "RANK=2 WORLD_SIZE=3 PET_MASTER_ADDR=n PET_NODE_RANK=2 PET_NNODES=3 NODE_RANK=2 NNODES=3"
        ),
        "{overridden}"
    );
    assert!(
        render_plain_env_file(&[("PET_NNODES", "1:4")], "m")
            .ends_with("127.0.0.7 PET_MASTER_ADDR=m PET_NNODES=1:4")
    );
    assert!(
        render_plain_env_file(&[("LWS_WORKER_INDEX", "2"), ("LWS_GROUP_SIZE", "3")], "m")
            .contains(" RANK=2 WORLD_SIZE=3 ")
    );
}

#[test]
fn master_never_waits_for_itself() {
    let sandbox = Sandbox::with_no_names();
    let hostname = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let own_name = format!("{}.job", hostname.trim().split('.').next().unwrap());
    let chief = r#"{"cluster": {"chief": ["m:1"], "worker": ["w:1"]},
                    "task": {"type": "chief", "index": 0}}"#;
    for (variables, arguments, expected_log) in [
        (vec![], "m:1 --rank 0", "rank is 0"),
        (vec![("PET_NODE_RANK", "0")], "m", "rank is 0"),
        (vec![("TF_CONFIG", chief)], "", "TF_CONFIG"),
        (vec![], &own_name, "this host's name"),
    ] {
        let stdout = sandbox
            .run_with_env(&variables, &format!("{arguments} --env-file - -t 5"))
            .assert_exit_code(0)
            .assert_stderr_contains(expected_log)
            .stdout;
        assert!(
            stdout.contains("MASTER_ADDR") && !stdout.contains("MASTER_IP"),
            "{stdout}"
        );
    }
    assert!(sandbox.dns.get_queries(|_| true).is_empty());
    sandbox
        .run(&format!("{own_name} --rank 1 -t 1"))
        .assert_timed_out("no-such-name");
    sandbox
        .run("m store --rank 0 -t 1")
        .assert_exit_code(124)
        .assert_stderr_contains("waiting for store:");
}

#[test]
fn missing_framework_variable_logs_a_warning() {
    let sandbox = Sandbox::with_all_names();
    sandbox
        .run("m --framework jax --env-file -")
        .assert_exit_code(0)
        .assert_stderr_contains("JAX_COORDINATOR_ADDRESS is left out");
    sandbox
        .run("m --rank 1 -- true")
        .assert_exit_code(0)
        .assert_stderr_contains("PET_NNODES is left out");
    for arguments in [
        "m --rank 1",
        "m --rank 1 --framework none -- true",
        "m --rank 1 --world-size 2 -- true",
        "m -- true",
    ] {
        assert!(
            !sandbox
                .run(arguments)
                .assert_exit_code(0)
                .stderr
                .contains("left out"),
            "{arguments}"
        );
    }
}

#[test]
fn file_is_world_readable_under_any_umask_and_no_temporary_file_remains() {
    let sandbox = Sandbox::with_all_names();
    sandbox.write_file("volume/env", "old");
    sandbox
        .spawn(sandbox.build_command("sh").args([
            "-c",
            "umask 077; exec $0 m --env-file volume/env",
            BINARY,
        ]))
        .wait_for_exit()
        .assert_exit_code(0);
    assert_eq!(
        sandbox
            .get_path("volume/env")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o644
    );
    assert!(
        sandbox
            .read_file("volume/env")
            .unwrap()
            .starts_with("MASTER_ADDR='m'")
    );
    assert_eq!(sandbox.get_path("volume").read_dir().unwrap().count(), 1);
}

#[test]
fn timeout_removes_the_file_and_writes_the_termination_log() {
    let sandbox = Sandbox::with_no_names();
    sandbox.write_file("volume/env", "old");
    let arguments = "m --env-file volume/env -i 1h --attempt-timeout 1h";
    let output = sandbox.run_until_timeout(arguments, "waiting for m: no-such-name");
    assert!(output.elapsed.as_secs() >= 2);
    assert_eq!(sandbox.get_path("volume").read_dir().unwrap().count(), 0);
    let message = sandbox.read_file("termination-log").unwrap();
    assert!(message.starts_with("timed out after "), "{message}");
    assert!(
        output.stderr.ends_with(&format!("ERROR {message}")),
        "{message}"
    );
}

#[test]
fn invalid_option_keeps_the_previous_file() {
    let sandbox = Sandbox::with_no_names();
    sandbox.write_file("env", "old");
    sandbox
        .run("m --env-file env --env-format xml")
        .assert_exit_code(2);
    assert_eq!(sandbox.read_file("env").unwrap(), "old");
}

#[test]
fn file_that_cannot_be_created_fails_before_the_wait() {
    Sandbox::with_no_names()
        .run("m --env-file nowhere/env")
        .assert_exit_code(1)
        .assert_stderr_contains("nowhere/env")
        .assert_stderr_contains("mount a volume");
}

#[test]
fn only_a_regular_file_is_ever_replaced() {
    let sandbox = Sandbox::with_all_names();
    sandbox.write_file("directory/file", "kept");
    symlink("directory/file", sandbox.get_path("link")).unwrap();
    for path in ["directory", "link"] {
        sandbox
            .run(&format!("m --env-file {path}"))
            .assert_exit_code(2)
            .assert_stderr_contains("regular file");
    }
    assert_eq!(sandbox.read_file("link").unwrap(), "kept");
}

#[test]
fn explicit_host_replaces_the_host_of_an_endpoint_variable() {
    assert!(
        render_plain_env_file(&[("JAX_COORDINATOR_ADDRESS", "old:1")], "m --framework jax")
            .ends_with(" JAX_COORDINATOR_ADDRESS=m:1")
    );
}

#[test]
fn trailing_dot_of_the_master_is_kept_in_every_variable() {
    let from_variables = [("MASTER_ADDR", "m.example.test."), ("MASTER_PORT", "7")];
    for (variables, target) in [(&from_variables[..], ""), (&[], "m.example.test.:7")] {
        let arguments = format!("{target} --probe=false --rank 1 --world-size 2");
        for output in ["--env-file - --env-format plain", "-- env"] {
            Sandbox::with_all_names()
                .run_with_env(variables, &format!("{arguments} {output}"))
                .assert_stdout_line("MASTER_ADDR=m.example.test.")
                .assert_stdout_line("PET_MASTER_ADDR=m.example.test.")
                .assert_stdout_line("MASTER_ENDPOINT=m.example.test.:7");
        }
    }
}
