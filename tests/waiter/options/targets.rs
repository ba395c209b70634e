//! Host ranges, the hostfile of a target list, invalid targets, and a missing `--`.

use crate::harness::name_server::Response;
use crate::harness::sandbox::{BINARY, Sandbox, find_closed_port};

#[test]
fn range_waits_for_every_host_and_the_hostfile_keeps_their_order() {
    let get_response = |name: &str| match name {
        "gpu09" => Response::from_address("127.0.0.9"),
        "gpu10" => Response::from_address("127.0.0.10"),
        "gpu12" => Response::from_address("127.0.0.12"),
        _ => Response::NxDomain,
    };
    let sandbox = Sandbox::new("", move |query| get_response(&query.name));
    sandbox.write_file("list", "old");
    let mut waiter = sandbox.start("gpu[12,08-10],[::1] --hostfile list --slots 8");
    waiter.wait_for_stderr("target=gpu08 reason=no-such-name");
    assert_eq!(sandbox.read_file("list"), None);
    sandbox.write_file("hosts", "127.0.0.8 gpu08");
    waiter.wait_for_exit().assert_ready_at("127.0.0.12");
    assert_eq!(
        sandbox.read_file("list").unwrap(),
        "127.0.0.12 slots=8\n127.0.0.8 slots=8\n127.0.0.9 slots=8\n\
         127.0.0.10 slots=8\n::1 slots=8\n"
    );
}

#[test]
fn master_is_listed_by_name_in_its_own_hostfile() {
    let output = Sandbox::with_all_names().run("w-[0-1].w --rank 0 --hostfile -");
    assert_eq!(
        output.assert_exit_code(0).stdout,
        "w-0.w slots=1\n127.0.0.7 slots=1\n"
    );
}

#[test]
fn range_past_the_limit_is_rejected_without_being_expanded() {
    let sandbox = Sandbox::with_no_names();
    for (targets, count) in [
        ("w[0-10000]", "10001"),
        ("a[1-5000] b[0-5000]", "10001"),
        ("a[1-1000000]b[1-1000000]", "1000000000000"),
    ] {
        sandbox
            .run(targets)
            .assert_exit_code(2)
            .assert_stderr_contains(&format!("{count} given, and the limit is 10000"));
    }
    sandbox
        .run("127.0.[1-100].[1-100]")
        .assert_exit_code(0)
        .assert_stderr_contains("others=9999");
    sandbox
        .run("w[3-1]")
        .assert_exit_code(2)
        .assert_stderr_contains("\"w[3-1]\": the range 3-1 runs backwards");
}

#[test]
fn missing_command_separator_gets_a_hint() {
    let sandbox = Sandbox::with_no_names();
    for (arguments, code, word) in [
        ("-t 300ms head torchrun train.py", 124, "torchrun"),
        ("-t 300ms head train.py", 124, "train.py"),
        ("head python3 ./train.py", 2, "python3"),
        ("head torchrun --nnodes 2 train.py", 2, "torchrun"),
        ("head bin/train", 2, "bin/train"),
    ] {
        let stderr = sandbox.run(arguments).assert_exit_code(code).stderr;
        let hint = format!("{word:?} is taken for a host; if it belongs to a command, put --");
        assert!(stderr.lines().last().unwrap().contains(&hint), "{stderr}");
    }
    sandbox
        .start("head torchrun train.py")
        .wait_for_stderr("put --");
    for arguments in [
        "deepspeed",
        "head store",
        "head python -- true",
        "head http://m/a.py",
    ] {
        let stderr = sandbox
            .run(&format!("-t 100ms {arguments}"))
            .assert_exit_code(124)
            .stderr;
        assert!(!stderr.contains("put --"), "{stderr}");
    }
}

#[test]
fn lenient_waiter_waits_for_the_valid_targets_beside_an_invalid_one() {
    let sandbox = Sandbox::with_no_names();
    let valid = format!("127.0.0.1:{}", find_closed_port());
    for targets in [
        ["tcp://m:1", valid.as_str(), "user@m"],
        ["tcp://m:1", valid.as_str(), "user:password@m:1"],
    ] {
        let mut command = sandbox.build_command(BINARY);
        let mut waiter = sandbox.spawn(command.args(["--lenient", "--role=worker"]).args(targets));
        waiter.wait_for_stderr(&format!("target={valid} reason=refused"));
    }
    for invalid in [
        "bad..name",
        "w[3-1]",
        "w[1-",
        "w[0-10000]",
        "https://m/",
        "off",
        "",
    ] {
        // Rank 0 would skip the valid target if that took the invalid master's position.
        for (role, targets) in [
            ("--role=worker", [valid.as_str(), invalid]),
            ("--rank=0", [invalid, valid.as_str()]),
        ] {
            let mut command = sandbox.build_command(BINARY);
            let mut waiter = sandbox.spawn(command.args(["--lenient", role]).args(targets));
            waiter.wait_for_stderr(&format!("target={valid} reason=refused"));
            assert!(
                waiter.read_stderr().contains("WARN"),
                "{}",
                waiter.read_stderr()
            );
        }
    }
}

#[test]
fn password_in_a_url_is_redacted_from_every_log() {
    let sandbox = Sandbox::with_no_names();
    for url in [
        "postgres://user:hunter2@db/x",
        "postgres://user:hunter2,hunter2/[hunter2]@db/x",
        "postgres://db/x?password=hunter2",
        "https://user:hunter2@db/",
        "http://user:hunter2@db/",
        "http://db/?token=hunter2",
        "user:hunter2@db:5432",
    ] {
        sandbox.write_file("config", format!("targets = {url}"));
        sandbox.write_file("config-without-key", url);
        for (variables, arguments) in [
            (&[][..], url),
            (&[], &format!("{url} --lenient")),
            (&[], &format!("m --nameserver {url}")),
            (&[], "--config config"),
            (&[], "--config config-without-key"),
            (&[("WFM_TARGETS", url)], "--log-format json"),
            (&[("MASTER_ADDR", url)], ""),
        ] {
            sandbox.write_file("termination-log", "");
            let output = sandbox.run_with_env(variables, &format!("{arguments} -v -t 10ms"));
            let logs = output.stderr + &sandbox.read_file("termination-log").unwrap();
            assert!(!logs.is_empty() && !logs.contains("hunter2"), "{logs}");
        }
    }
}
