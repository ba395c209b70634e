//! The fixture for `--max-restarts`: real waiters whose trainers exit when the test tells them to.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

use wait_for_master::common::supervision::{GroupStatus, MemberState};

use crate::harness::sandbox::{BINARY, WaiterProcess, wait_until};
use crate::waiter::barrier::job::Job;

/// Writes its pid to `run-RANK-ATTEMPT`, waits for `end-RANK-ATTEMPT`, and exits with the code in it.
pub const TRAINER_SCRIPT: &str = r#"id=$RANK-$RENDEZVOUS_ATTEMPT; echo $$ >new-$id; mv new-$id run-$id
    until [ -s end-$id ]; do sleep 0.02; done; exit $(cat end-$id)"#;

pub struct Group {
    pub job: Job,
}

impl Group {
    pub fn new(world_size: u32) -> Self {
        Self {
            job: Job::new(world_size),
        }
    }

    /// The trainer runs the shell commands in `preamble`, and then [`TRAINER_SCRIPT`].
    pub fn start_with_options(&self, rank: u32, options: &str, preamble: &str) -> WaiterProcess {
        let sandbox = &self.job.sandbox;
        let arguments = format!(
            "m {} --env-file env-{rank} {options} -- sh -c",
            self.job.format_arguments(rank).replace("--barrier ", "")
        );
        let mut command = sandbox.build_command(BINARY);
        sandbox.spawn(
            command
                .args(arguments.split_whitespace())
                .arg(format!("{preamble}\n{TRAINER_SCRIPT}")),
        )
    }

    pub fn start(&self, rank: u32, max_restarts: u32) -> WaiterProcess {
        self.start_with_options(rank, &format!("--max-restarts {max_restarts}"), "")
    }

    /// Returns the trainer's pid once it has started.
    #[track_caller]
    pub fn wait_for_trainer(&self, rank: u32, attempt: u32) -> String {
        self.wait_for_file(&format!("run-{rank}-{attempt}"))
    }

    #[track_caller]
    pub fn wait_for_file(&self, name: &str) -> String {
        wait_until(name, || {
            self.job
                .sandbox
                .read_file(name)
                .filter(|text| text.ends_with('\n'))
        })
        .trim()
        .to_owned()
    }

    pub fn exit_trainer(&self, rank: u32, attempt: u32, code: u8) {
        self.wait_for_trainer(rank, attempt);
        self.job
            .sandbox
            .write_file(&format!("end-{rank}-{attempt}"), code.to_string());
    }

    pub fn has_trainer_started(&self, rank: u32, attempt: u32) -> bool {
        self.job
            .sandbox
            .get_path(&format!("run-{rank}-{attempt}"))
            .exists()
    }

    /// Returns the status that the probe prints, or `None` if it passes.
    pub fn run_probe(&self, rank: u32, kind: &str) -> Option<GroupStatus> {
        let arguments = format!("--mode={kind}-probe --env-file=env-{rank}");
        let output = self.job.sandbox.run(&arguments);
        let status = GroupStatus::find(&output.stdout);
        assert_eq!(output.stdout.lines().count(), usize::from(status.is_some()));
        output.assert_exit_code(status.is_some().into());
        status
    }

    pub fn set_file_age(&self, name: &str, seconds: u64) {
        let file = File::open(self.job.sandbox.get_path(name)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(seconds))
            .unwrap();
    }

    pub fn wait_for_state(&self, rank: u32, expected: MemberState) {
        wait_until("the status file", || {
            let text = self.job.sandbox.read_file(&format!(".env-{rank}.status"))?;
            (GroupStatus::find(&text)?.state == expected).then_some(())
        });
    }
}

pub fn list_failures(status: &GroupStatus) -> Vec<String> {
    Vec::from_iter(
        status
            .failures
            .iter()
            .map(|entry| entry.failure.to_string()),
    )
}

pub fn is_alive(pid: &str) -> bool {
    let stat = fs::read_to_string(Path::new("/proc").join(pid).join("stat"));
    stat.is_ok_and(|stat| !stat.contains(") Z "))
}
