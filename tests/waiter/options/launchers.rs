//! COMMAND gets the same launcher variables and flags as a container that the operator injects.

use crate::harness::name_server::Response;
use crate::harness::sandbox::{Sandbox, WaiterOutput};

const WORKER: &str = "m:7 --probe=false --rank 1 --world-size 2";

/// Each launcher is a script that prints its arguments and its variables.
fn run_launcher(variables: &[(&str, &str)], options: &str, command: &str) -> WaiterOutput {
    let sandbox = Sandbox::with_all_names();
    for name in ["torchrun", "accelerate"] {
        sandbox.write_file(name, "echo \"$*\"; env\n");
    }
    sandbox
        .run_with_env(variables, &format!("{WORKER} {options} -- sh {command}"))
        .assert_exit_code(0)
}

#[test]
fn env_file_has_the_variables_of_lightning_and_elastic_torchrun() {
    let sandbox = Sandbox::with_all_names();
    let arguments = format!("{WORKER} --env-file -");
    sandbox
        .run(&arguments)
        .assert_stdout_line("NODE_RANK='1'")
        .assert_stdout_line("PET_RDZV_ENDPOINT='m:7'");
    let with_user_endpoint =
        sandbox.run_with_env(&[("PET_RDZV_ENDPOINT", "etcd:2379")], &arguments);
    assert!(
        !with_user_endpoint
            .assert_exit_code(0)
            .stdout
            .contains("PET_RDZV_ENDPOINT='m")
    );
}

#[test]
fn torchrun_variables_depend_on_its_flags() {
    run_launcher(&[], "", "torchrun --nnodes=1:2 --rdzv-backend=c10d t.py")
        .assert_stdout_line("PET_RDZV_ENDPOINT=m:7")
        .assert_stdout_line(
            "PET_RDZV_CONF=read_timeout=600,is_host=0,last_call_timeout=600,join_timeout=1200",
        );
    run_launcher(
        &[("PET_RDZV_CONF", "own=1")],
        "",
        "torchrun --rdzv-backend=c10d t.py",
    )
    .assert_stdout_line("PET_RDZV_CONF=own=1");
    assert!(
        !run_launcher(&[], "", "torchrun --master_port=8 t.py")
            .stdout
            .contains("RDZV")
    );
    let standalone = run_launcher(&[], "", "torchrun --standalone t.py")
        .assert_stderr_contains("may train alone");
    assert!(!standalone.stdout.contains("PET_"), "{}", standalone.stdout);
}

#[test]
fn accelerate_gets_its_flags_or_a_warning() {
    run_launcher(
        &[],
        "--framework accelerate",
        "accelerate launch --cpu t.py",
    )
    .assert_stdout_line(
        "launch --machine_rank=1 --main_process_ip=m --main_process_port=7 --cpu t.py",
    )
    .assert_stdout_line("LOCAL_RANK=0");
    run_launcher(&[], "", "accelerate launch t.py")
        .assert_stdout_line("launch t.py")
        .assert_stderr_contains("set the framework accelerate");
}

#[test]
fn sglang_recipe_of_the_manual_gives_a_valid_address_for_ipv4_and_ipv6() {
    let manual = include_str!("../../../docs/workloads.md");
    let (_, recipe) = manual.split_once("### vLLM or SGLang").unwrap();
    let (_, script) = recipe.split_once("  - |\n").unwrap();
    let script = script.split("```").next().unwrap();
    let script = script
        .replace("/run/rendezvous/", "./")
        .replace("python", "echo");
    for (leader, endpoint) in [("127.0.0.7", "127.0.0.7:20000"), ("::1", "[::1]:20000")] {
        for (rank, pod_ip) in [(0, leader), (1, "127.0.0.9")] {
            let sandbox = Sandbox::new("", move |_| Response::from_address(leader));
            let arguments =
                format!("m --rank {rank} --world-size 2 --framework none --env-file env");
            sandbox.run(&arguments).assert_exit_code(0);
            let mut shell = sandbox.build_command("sh");
            let stdout = sandbox
                .spawn(shell.env("POD_IP", pod_ip).args(["-c", &script]))
                .wait_for_exit()
                .assert_exit_code(0)
                .stdout;
            let expected = format!("--dist-init-addr {endpoint} --nnodes 2 --node-rank {rank}\n");
            assert!(stdout.ends_with(&expected), "{stdout}");
        }
    }
}

#[test]
fn other_loopback_address_does_not_match_the_master() {
    let sandbox = Sandbox::with_no_names();
    sandbox.write_file("torchrun", "env\n");
    for (endpoint, conf) in [("127.9.9.9", ""), ("127.0.0.2", ",is_host=1")] {
        let command =
            format!("torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint {endpoint} t.py");
        sandbox
            .run(&format!(
                "127.0.0.2 --rank 0 --world-size 2 -- sh {command}"
            ))
            .assert_stdout_line(&format!("PET_RDZV_CONF=read_timeout=600{conf}"));
    }
}
