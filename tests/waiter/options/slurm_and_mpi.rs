//! The variables of Slurm and Open MPI, set by the tests. `tests/slurm` has the real launchers.

use crate::harness::sandbox::{BINARY, Sandbox, WaiterOutput, find_closed_port};

const JOB: &str = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=gpu[07-08] SLURM_NNODES=2";
const LAST_OF_FOUR: &str = "SLURM_NTASKS=4 SLURM_NODEID=1 SLURM_PROCID=3 SLURM_LOCALID=1";

fn parse_variables(variables: &str) -> Vec<(&str, &str)> {
    let words = variables.split_whitespace();
    words.map(|pair| pair.split_once('=').unwrap()).collect()
}

fn run_in_slurm_job(variables: &str, arguments: &str) -> WaiterOutput {
    Sandbox::with_all_names().run_with_env(
        &parse_variables(&format!("{JOB} {variables}")),
        &format!("--env-file - --env-format plain --probe=false {arguments}"),
    )
}

#[test]
fn task_rank_and_size_apply_if_the_target_is_the_first_node() {
    for target in ["gpu07:29500", "GPU07.lab"] {
        run_in_slurm_job(LAST_OF_FOUR, target)
            .assert_stdout_line("RANK=3")
            .assert_stdout_line("PET_NNODES=4");
    }
    let database = run_in_slurm_job(LAST_OF_FOUR, "gpu08:5432")
        .assert_exit_code(0)
        .assert_stderr_contains("gets no rank")
        .stdout;
    assert!(!database.contains("RANK"), "{database}");
}

#[test]
fn user_variables_are_preserved() {
    run_in_slurm_job("SLURM_NODEID=1 WORLD_SIZE=16", "")
        .assert_stdout_line("WORLD_SIZE=16")
        .assert_stdout_line("PET_NNODES=2");
    run_in_slurm_job(&format!("{LAST_OF_FOUR} MASTER_PORT=9"), "gpu07")
        .assert_stdout_line("MASTER_PORT=9");
    // One of several steps that the user has numbered.
    run_in_slurm_job("SLURM_NNODES=1 SLURM_NODEID=0 RANK=1 WORLD_SIZE=3", "")
        .assert_stdout_line("PET_NNODES=3");
}

#[test]
fn rank_0_exported_by_the_batch_script_makes_no_second_master() {
    let task = run_in_slurm_job(&format!("{LAST_OF_FOUR} RANK=0 WORLD_SIZE=2"), "")
        .assert_stderr_contains("gives task 3 the rank 0")
        .assert_stderr_contains("below the 4 tasks");
    assert!(!task.stderr.contains("not waiting"), "{task:?}");
}

#[test]
fn local_rank_comes_from_the_task_under_accelerate_too() {
    let output =
        run_in_slurm_job(LAST_OF_FOUR, "--framework accelerate").assert_stdout_line("LOCAL_RANK=1");
    assert_eq!(output.stdout.matches("LOCAL_RANK").count(), 1);
}

#[test]
fn world_size_below_the_task_count_is_rejected() {
    run_in_slurm_job(LAST_OF_FOUR, "--world-size 2")
        .assert_exit_code(2)
        .assert_stderr_contains("below the 4 tasks");
}

#[test]
fn barrier_rejects_another_job_step_or_restart() {
    let sandbox = Sandbox::with_all_names();
    let port = find_closed_port().to_string();
    let start = |variables: &str| {
        let variables = format!("{JOB} {variables}");
        let mut command = sandbox.build_command(BINARY);
        command.envs(parse_variables(&variables));
        sandbox.spawn(command.args(["--barrier", "--barrier-port", &port]))
    };
    let master = start("SLURM_NODEID=0");
    for other in ["SLURM_JOB_ID=8", "SLURM_STEP_ID=1", "SLURM_RESTART_COUNT=1"] {
        start(&format!("SLURM_NODEID=1 {other}")).wait_for_stderr("reason=other-job");
    }
    start("SLURM_NODEID=1").wait_for_exit().assert_exit_code(0);
    master.wait_for_exit().assert_exit_code(0);
}
