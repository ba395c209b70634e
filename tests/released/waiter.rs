//! The waiter's flags, variables, configs, env files, hostfiles and exit codes.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::compatibility::{RELEASES, assert_json_subset};
use crate::sandbox::{OPTION_SOURCES, Sandbox, WaiterOutput, run_to_exit};
use crate::{LATEST, get_fixture_path};

const WORKER: &str = "master.test:29500 --probe=false --rank 1 --world-size 4";

#[track_caller]
fn assert_env_file_compatible(sandbox: &Sandbox, name: &str, current: &str) {
    let parse = |text: &str| -> Value {
        if name.ends_with(".json") {
            return serde_json::from_str(text).unwrap();
        }
        text.split_inclusive('\n').collect()
    };
    let released = sandbox.load_fixture(&format!("env-files/{name}"));
    assert_json_subset(&parse(&released), &parse(current));
}

#[track_caller]
fn assert_every_option_applied(sandbox: &Sandbox, output: WaiterOutput) {
    let stderr = output.assert_exit_code(0).stderr;
    assert_env_file_compatible(sandbox, "jax.plain", &sandbox.read_file("env"));
    for line in stderr.lines() {
        let record: Value = serde_json::from_str(line).expect(line);
        assert_ne!(record["level"], "warn", "{line}");
    }
    assert!(
        stderr.contains(r#""others":1,"timeout":"1m 30s""#),
        "{stderr}"
    );
    if sandbox.list_option_names().contains(&"hostfile".to_owned()) {
        let targets = "127.0.0.7 slots=8\n127.0.0.8 slots=8\n";
        assert_eq!(sandbox.read_file("hostfile"), targets);
    }
}

#[test]
fn env_files_keep_every_variable_in_every_format() {
    for sandbox in RELEASES.map(Sandbox::new) {
        for file in fs::read_dir(get_fixture_path(sandbox.release, "waiter/env-files")).unwrap() {
            let name = file.unwrap().file_name().into_string().unwrap();
            let (framework, format) = name.split_once('.').unwrap();
            let choice = format!("--framework {framework} --env-format {format}");
            sandbox
                .run(&format!("{WORKER} {choice} --env-file env"))
                .assert_exit_code(0);
            assert_env_file_compatible(&sandbox, &name, &sandbox.read_file("env"));
        }
    }
}

#[test]
fn default_env_file_is_pytorch_shell_and_command_gets_its_variables() {
    for sandbox in RELEASES.map(Sandbox::new) {
        let printed = sandbox
            .run(&format!("{WORKER} --env-file -"))
            .assert_exit_code(0);
        assert_env_file_compatible(&sandbox, "pytorch.shell", &printed.stdout);
        let passed = sandbox
            .run(&format!("{WORKER} -- /usr/bin/env"))
            .assert_exit_code(0);
        // The changelog has the upgrade step for this one.
        let endpoint = "PET_RDZV_ENDPOINT=master.test:29500\n";
        assert_env_file_compatible(&sandbox, "pytorch.plain", &(passed.stdout + endpoint));
    }
}

#[test]
fn elastic_torchrun_keeps_its_variables() {
    // The first release had no such fixture.
    for sandbox in RELEASES.map(Sandbox::new).iter().skip(1) {
        std::os::unix::fs::symlink("/bin/true", sandbox.directory.path().join("torchrun")).unwrap();
        let launch = "--env-format plain --env-file - -- ./torchrun --rdzv-backend=c10d train.py";
        let printed = sandbox
            .run(&format!("{WORKER} {launch}"))
            .assert_exit_code(0)
            .stdout;
        let released = sandbox.load_fixture("torchrun-c10d.env");
        assert_json_subset(&released.lines().collect(), &printed.lines().collect());
    }
}

#[test]
fn hostfile_of_a_range_is_byte_identical() {
    // The first release had no hostfile.
    for sandbox in RELEASES.map(Sandbox::new).iter().skip(1) {
        sandbox
            .run("w-[08-10].test --role worker --slots 8 --hostfile hostfile")
            .assert_exit_code(0);
        assert_eq!(
            sandbox.read_file("hostfile"),
            sandbox.load_fixture("hostfile")
        );
    }
}

#[test]
fn stored_max_restarts_restarts_every_rank_and_then_fails_with_the_first_exit_code() {
    let sandbox = Sandbox::new(LATEST);
    sandbox.write_file("restarts.conf", &sandbox.load_fixture("restarts.conf"));
    sandbox.write_file(
        "trainer",
        "echo $RENDEZVOUS_ATTEMPT >>attempts-$RANK
         [ $RANK = 1 ] || exec /bin/sleep 600
         until /bin/grep -qs $RENDEZVOUS_ATTEMPT attempts-0; do /bin/sleep 0.05; done
         exit 42",
    );
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
    let options = format!(
        "--config restarts.conf --barrier-port {}",
        address.unwrap().port()
    );
    let run_rank = |rank| sandbox.run(&format!("{options} --rank {rank} -- /bin/sh trainer"));
    std::thread::scope(|scope| {
        for waiter in [scope.spawn(|| run_rank(0)), scope.spawn(|| run_rank(1))] {
            waiter.join().unwrap().assert_exit_code(42);
        }
    });
    assert_eq!(sandbox.read_file("attempts-0"), "0\n1\n");
    assert_eq!(sandbox.read_file("attempts-1"), "0\n1\n");
}

#[test]
fn barrier_gives_every_rank_the_hostfile_in_rank_order() {
    let sandbox = Sandbox::new(LATEST);
    let free_address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
    let barrier = format!(
        "127.0.0.1 --barrier --barrier-port {} --job-id j --world-size 2 --hostfile -",
        free_address.unwrap().port()
    );
    let run_rank = |rank, slots| sandbox.run(&format!("{barrier} --rank {rank} --slots {slots}"));
    std::thread::scope(|scope| {
        for waiter in [
            scope.spawn(|| run_rank(1, 4)),
            scope.spawn(|| run_rank(0, 8)),
        ] {
            let hostfile = waiter.join().unwrap().assert_exit_code(0).stdout;
            assert_eq!(hostfile, "127.0.0.1 slots=8\n127.0.0.1 slots=4\n");
        }
    });
}

#[test]
fn url_is_requested_until_it_returns_2xx() {
    let listener = TcpListener::bind("127.0.0.8:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let (sender, requests) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for status in ["503 Service Unavailable", "204 No Content"] {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            sender.send(head[0].starts_with("GET /health ")).unwrap();
            let reply = format!("HTTP/1.1 {status}\r\n\r\n");
            stream.write_all(reply.as_bytes()).unwrap();
        }
    });
    let targets = format!("master.test http://other.test:{port}/health --attempt-timeout 30s");
    Sandbox::new(LATEST).run(&targets).assert_exit_code(0);
    assert_eq!(requests.try_iter().collect::<Vec<_>>(), [true, true]);
}

#[test]
fn stored_config_file_applies_every_option() {
    for sandbox in RELEASES.map(Sandbox::new) {
        sandbox.write_file("stored.conf", &sandbox.load_fixture("config.conf"));
        let output = run_to_exit(
            sandbox
                .build_bare_command()
                .args(["--config", "stored.conf"]),
        );
        assert_every_option_applied(&sandbox, output);
    }
}

#[test]
fn every_option_applies_from_every_source() {
    for source in OPTION_SOURCES {
        for sandbox in RELEASES.map(Sandbox::new) {
            assert_every_option_applied(&sandbox, sandbox.run_with_every_option(source, &[]));
        }
    }
}

/// An option that was accepted and then ignored would accept an invalid value.
#[test]
fn every_option_is_validated_from_every_source() {
    for source in OPTION_SOURCES {
        let sandbox = Sandbox::new(LATEST);
        for name in sandbox.list_option_names() {
            let invalid_value = match name.as_str() {
                // Every path is valid for these.
                "termination-log" | "master-file" => continue,
                // Only an invalid input shows its effect; that is tested below.
                "lenient" => continue,
                "job-id" => "naïve",
                _ => "no/such/thing/",
            };
            let output = sandbox.run_with_every_option(source, &[(&name, invalid_value)]);
            assert_eq!(output.code, Some(2), "{name} as {source:?}");
            assert!(
                output.stderr.contains(invalid_value),
                "{name}: {}",
                output.stderr
            );
        }
        sandbox
            .run_with_every_option(source, &[("lenient", "yes"), ("rank", "none")])
            .assert_exit_code(0);
        let changes = [("targets", "absent.test"), ("timeout", "50ms")];
        sandbox
            .run_with_every_option(source, &changes)
            .assert_exit_code(124);
        assert!(sandbox.read_file("termination-log").contains("absent.test"));
    }
}

#[test]
fn short_flags_and_other_modes_work() {
    let sandbox = Sandbox::new(LATEST);
    let quiet = sandbox.run("master.test -t 1m -i 10ms -q --env-file env");
    assert_eq!(quiet.assert_exit_code(0).stderr, "");
    sandbox.run("master.test -v").assert_exit_code(0);
    sandbox.run("--check --env-file env").assert_exit_code(0);
    sandbox
        .run("--check --env-file absent -t 50ms")
        .assert_exit_code(124);
    sandbox.run("--install bin").assert_exit_code(0);
    assert!(
        sandbox
            .directory
            .path()
            .join("bin/wait-for-master")
            .is_file()
    );
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = sandbox
            .run(&format!("--completions {shell}"))
            .assert_exit_code(0)
            .stdout;
        assert!(script.contains("world-size"), "{shell}");
    }
    for flag in ["-h", "--help", "-V", "--version"] {
        assert!(
            sandbox
                .run(flag)
                .assert_exit_code(0)
                .stdout
                .contains("wait-for-master")
        );
    }
}

#[test]
fn topology_is_read_from_every_supported_variable() {
    let tf_config = r#"TF_CONFIG={"cluster":{"chief":["master.test:7"],"worker":["w:7"]},"task":{"type":"worker","index":0}}"#;
    let with_port = json!({"MASTER_ENDPOINT": "master.test:7", "MASTER_IP": "127.0.0.7"});
    let with_rank = json!({"MASTER_IP": "127.0.0.7", "RANK": "2", "WORLD_SIZE": "5"});
    let cases = [
        ("MASTER_ADDR=master.test MASTER_PORT=7", &with_port),
        ("PET_MASTER_ADDR=master.test PET_MASTER_PORT=7", &with_port),
        ("PET_RDZV_ENDPOINT=master.test:7", &with_port),
        (
            "JAX_COORDINATOR_ADDRESS=master.test JAX_COORDINATOR_PORT=7",
            &with_port,
        ),
        (
            "COORDINATOR_ADDRESS=master.test COORDINATOR_PORT=7",
            &with_port,
        ),
        (tf_config, &with_port),
        ("MASTER_ADDR=master.test RANK=2 WORLD_SIZE=5", &with_rank),
        (
            "MASTER_ADDR=master.test PET_NODE_RANK=2 PET_NNODES=5",
            &with_rank,
        ),
        (
            "LWS_LEADER_ADDRESS=master.test LWS_WORKER_INDEX=2 LWS_GROUP_SIZE=5",
            &with_rank,
        ),
        (
            "MASTER_ADDR=master.test OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=5 \
             OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1",
            &with_rank,
        ),
        (
            "SLURM_JOB_NODELIST=master.test,w-[1-4] SLURM_NODEID=2 SLURM_NNODES=5",
            &with_rank,
        ),
        (
            "MASTER_ADDR=master.test JOB_COMPLETION_INDEX=2 WORLD_SIZE=5",
            &with_rank,
        ),
    ];
    let sandbox = Sandbox::new(LATEST);
    for (variables, expected) in cases {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        let mut command = sandbox.build_command("--env-file - --env-format json");
        let printed = run_to_exit(command.envs(pairs)).assert_exit_code(0).stdout;
        assert_json_subset(expected, &serde_json::from_str(&printed).unwrap());
    }
}

#[test]
fn master_does_not_wait_and_an_explicit_port_is_probed() {
    let sandbox = Sandbox::new(LATEST);
    let master = sandbox.run("absent.test:29500 --rank 0 --world-size 2 --env-file -");
    assert!(!master.assert_exit_code(0).stdout.contains("MASTER_IP"));

    let listener = TcpListener::bind("127.0.0.7:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    sandbox
        .run(&format!("master.test:{port}"))
        .assert_exit_code(0);
    listener.set_nonblocking(true).unwrap();
    listener.accept().unwrap();
}

#[test]
fn exit_codes_keep_their_meanings() {
    let sandbox = Sandbox::new(LATEST);
    for (arguments, code) in [
        ("master.test", 0),
        ("master.test --env-file no/such/folder", 1),
        ("master.test --no-such-flag", 2),
        ("", 2),
        ("absent.test --timeout 50ms", 124),
        ("master.test -- ./hosts", 126),
        ("master.test -- ./absent", 127),
    ] {
        assert_eq!(sandbox.run(arguments).code, Some(code), "{arguments}");
    }
}

#[test]
fn signal_ends_a_wait_with_its_number_and_a_ready_sidecar_with_zero() {
    let sandbox = Sandbox::new(LATEST);
    let waiting = ("absent.test --attempt-timeout 20ms", "dns-timeout");
    let sidecar = ("master.test --watch --env-file sidecar-env", "ready");
    for ((arguments, expected_message), signal, code) in [
        (waiting, "HUP", 129),
        (waiting, "INT", 130),
        (waiting, "QUIT", 131),
        (waiting, "TERM", 143),
        (sidecar, "TERM", 0),
    ] {
        let mut command = sandbox.build_command(arguments);
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut stderr = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(stderr.any(|line| line.unwrap().contains(expected_message)));
        if code == 0 {
            sandbox
                .run("--check --env-file sidecar-env")
                .assert_exit_code(0);
        }
        let kill = format!("kill -{signal} {}", child.id());
        Command::new("sh").args(["-c", &kill]).status().unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(code), "{signal}");
    }
}
