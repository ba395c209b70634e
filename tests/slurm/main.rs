//! The real waiter under a real Slurm of two nodes, with real PyTorch and Open MPI.
//! Needs root, and what `tests/cluster/install-tools` installs.

use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/slurm");
const MPIRUN: &str = "/opt/mpi/bin/mpirun --allow-run-as-root --map-by node --bind-to none";

/// Runs a shell script beside a new Slurm, and returns the lines that it printed, sorted.
#[track_caller]
fn run_script(script: &str) -> Vec<String> {
    // Several groups of trainers at once would starve a small machine.
    static LOCK: Mutex<()> = Mutex::new(());
    let _guard = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    let waiter = Path::new(env!("CARGO_BIN_EXE_wait-for-master"));
    let path = format!(
        "{}:/opt/torch/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        waiter.parent().unwrap().display()
    );
    let output = Command::new(format!("{DIRECTORY}/cluster"))
        .args([
            "timeout",
            "300",
            "bash",
            "-ec",
            &format!("cd /run\n{script}"),
        ])
        .env_clear()
        .env("PATH", path)
        .env("SUM", format!("{DIRECTORY}/sum.py"))
        .envs([("HOME", "/run"), ("SLURM_KILL_BAD_EXIT", "1")])
        .output()
        .unwrap();
    let [out, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{script}\n{out}{log}");
    let mut lines: Vec<String> = out.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

/// Like [`run_script`], for a batch script that is submitted with `options`.
#[track_caller]
fn run_sbatch(options: &str, script: &str) -> Vec<String> {
    run_script(&format!(
        "cat >job <<'END'\n#!/bin/bash -e\n{script}\nEND\n\
         trap 'cat out; cat log >&2' EXIT\n\
         sbatch --quiet --wait --open-mode=append --output=out --error=log {options} job >&2"
    ))
}

fn build_expected_sums(processes: u32) -> Vec<String> {
    let sum: u32 = (1..=processes).sum();
    let line = |rank| format!("rank {rank} of {processes}: sum {sum}");
    (0..processes).map(line).collect()
}

#[test]
fn python_gets_the_right_sum_with_one_task_a_node() {
    let script = "srun wait-for-master -- python $SUM";
    assert_eq!(run_sbatch("--nodes=2", script), build_expected_sums(2));
}

#[test]
fn python_gets_the_right_sum_with_several_tasks_a_node() {
    let script = "srun wait-for-master --barrier --timeout 10m -- python $SUM";
    assert_eq!(
        run_sbatch("--nodes=2 --ntasks-per-node=2", script),
        build_expected_sums(4)
    );
}

#[test]
fn torchrun_gets_the_right_sum_though_world_size_counts_its_processes() {
    let script = "export WORLD_SIZE=4
        srun wait-for-master --barrier --timeout 10m -- torchrun --nproc-per-node=2 $SUM";
    assert_eq!(
        run_sbatch("--nodes=2 --ntasks-per-node=1", script),
        build_expected_sums(4)
    );
}

#[test]
fn torchrun_gets_the_right_sum_with_uneven_tasks_and_the_first_node_written() {
    let script = "srun wait-for-master node1:29500 -- torchrun $SUM";
    assert_eq!(
        run_sbatch("--nodes=2 --ntasks=3", script),
        build_expected_sums(3)
    );
}

#[test]
fn elastic_torchrun_gets_the_right_sum_with_the_first_nodes_address_written() {
    let script = "srun wait-for-master 192.0.2.1:29500 -- torchrun --rdzv-backend=c10d $SUM";
    assert_eq!(run_sbatch("--nodes=2", script), build_expected_sums(2));
}

#[test]
fn python_gets_the_right_sum_under_mpirun_with_uneven_processes() {
    let script = format!("{MPIRUN} -n 3 wait-for-master --barrier -- /opt/torch/bin/python $SUM");
    assert_eq!(
        run_sbatch("--nodes=2 --ntasks=4", &script),
        build_expected_sums(3)
    );
}

#[test]
fn each_step_has_its_own_master_ranks_and_size() {
    let show = "wait-for-master --barrier -- sh -c 'echo $SLURM_STEP_ID $(hostname) $MASTER_ADDR \
        $RANK/$WORLD_SIZE $PET_NODE_RANK/$PET_NNODES $NODE_RANK local=$LOCAL_RANK'";
    let script = format!(
        "srun {show}
         srun --nodes=1 --ntasks=2 --relative=1 {show}
         srun --nodes=1 --ntasks=1 {show}"
    );
    assert_eq!(
        run_sbatch("--nodes=2 --ntasks-per-node=2", &script),
        [
            "0 node1 node1 0/4 0/4 0 local=0",
            "0 node1 node1 1/4 1/4 1 local=1",
            "0 node2 node1 2/4 2/4 2 local=0",
            "0 node2 node1 3/4 3/4 3 local=1",
            "1 node2 node2 0/2 0/2 0 local=0",
            "1 node2 node2 1/2 1/2 1 local=1",
            "2 node1 node1 0/1 0/1 0 local=",
        ]
    );
}

#[test]
fn hostfile_has_one_line_for_each_node() {
    let script = format!(
        "srun --distribution=cyclic wait-for-master --barrier --slots 2 --hostfile hosts
         cat hosts
         {MPIRUN} -n 3 wait-for-master --barrier --hostfile hosts
         cat hosts"
    );
    assert_eq!(
        run_sbatch("--nodes=2 --ntasks=4", &script),
        [
            "192.0.2.1 slots=2",
            "192.0.2.1 slots=6",
            "192.0.2.2 slots=1",
            "192.0.2.2 slots=2"
        ]
    );
}

/// The first job lacks its worker, and the second its master.
#[test]
fn two_jobs_with_one_first_node_do_not_open_each_others_barrier() {
    let script = r#"
        job() {
          srun --nodes=2 sh -c "[ \$SLURM_NODEID = $1 ] || exit 0
            wait-for-master --barrier --barrier-port 29499 --timeout $2 2>log-$1; echo \$?"
        }
        job 0 5m >/dev/null &
        until [ -s log-0 ]; do sleep 0.1; done
        job 1 5s
        grep -o -m1 reason=other-job log-1"#;
    assert_eq!(run_script(script), ["124", "reason=other-job"]);
}

/// The first job's master listens until the second job has ended.
#[test]
fn two_jobs_with_one_first_node_use_different_ports() {
    let script = r#"
        show='wait-for-master --barrier -- printenv MASTER_PORT'
        srun --nodes=2 sh -c "until [ \$SLURM_NODEID = 0 -o -e go ]; do sleep 0.1; done; $show" >ports 2>log &
        until grep -q 'missing 1 of 2' log; do sleep 0.1; done
        srun --nodes=2 $show >more
        touch go; wait $!
        sort ports more | uniq -c | awk '{print $1}'"#;
    assert_eq!(run_script(script), ["2", "2"]);
}

#[test]
fn script_without_srun_is_no_task() {
    let script = "wait-for-master -- torchrun $SUM 2>&1 | grep -o 'put srun before'
        wait-for-master node1 node2 --hostfile hosts -- sh -c 'echo rank=$RANK; cat hosts'";
    assert_eq!(
        run_sbatch("--nodes=2 --ntasks=4", script),
        [
            "192.0.2.2 slots=1",
            "node1 slots=1",
            "put srun before",
            "rank="
        ]
    );
    let script = "wait-for-master -- sh -c 'echo $RANK/$WORLD_SIZE'";
    assert_eq!(run_sbatch("--nodes=1", script), ["0/1"]);
    assert_eq!(run_sbatch("--nodes=1 --ntasks=4", script), ["/"]);
}

#[test]
fn job_that_is_submitted_from_a_step_is_not_taken_for_that_step() {
    let script = "srun --nodelist=node2 sbatch --quiet --wait --nodes=2 --output=out --wrap \
            'wait-for-master -- true; srun --ntasks=2 wait-for-master -- printenv MASTER_ADDR'
        grep -o -e 'put srun before' -e '^node.$' out";
    assert_eq!(run_script(script), ["node1", "node1", "put srun before"]);
}

#[test]
fn task_0_on_a_later_node_is_refused_unless_that_is_the_master() {
    let script = r#"
        printf '%s\n' node2 node1 node2 >order
        run() { SLURM_HOSTFILE=order srun --ntasks=3 --distribution=arbitrary wait-for-master --barrier "$@"; }
        run 2>&1 | grep -o 'task 0 is not on'
        MASTER_ADDR=node2 run -- printenv RANK"#;
    assert_eq!(run_script(script), ["0", "1", "2", "task 0 is not on"]);
}
