//! The sources of options (flags, variables and `--config`), their precedence and their errors.

use std::os::unix::fs::symlink;

use clap::CommandFactory;
use wait_for_master::common::args::Args;

use crate::harness::name_server::Response;
use crate::harness::sandbox::{BINARY, Sandbox};

#[test]
fn flag_overrides_variable_which_overrides_config() {
    let sandbox = Sandbox::with_all_names();
    sandbox.write_file("conf", "targets=m\nenv-file=-\nrank=1\n");
    sandbox.run("--config conf").assert_stdout_line("RANK='1'");
    sandbox
        .run_with_env(&[("WFM_CONFIG", "conf"), ("WFM_RANK", "")], "")
        .assert_stdout_line("RANK='1'");
    sandbox
        .run_with_env(
            &[("WFM_RANK", "2"), ("WFM_TARGETS", "n, o")],
            "--config conf",
        )
        .assert_stdout_line("RANK='2'")
        .assert_stdout_line("MASTER_ADDR='n'");
    sandbox
        .run_with_env(&[("WFM_RANK", "2")], "--config conf --rank 9 --rank 3")
        .assert_stdout_line("RANK='3'");
}

#[test]
fn mounted_config_map_is_read_through_its_links() {
    let sandbox = Sandbox::with_all_names();
    sandbox.write_file("conf/.hidden", "junk");
    symlink("..2026", sandbox.get_path("conf/..data")).unwrap();
    for (key, value) in [
        ("targets", "\u{feff}m:1\r\n\r\n n \r\n"),
        ("probe", "False\n"),
        ("env-file", "-"),
        ("timeout", "\n"),
    ] {
        sandbox.write_file(&format!("conf/..2026/{key}"), value);
        symlink(
            format!("..data/{key}"),
            sandbox.get_path(&format!("conf/{key}")),
        )
        .unwrap();
    }
    sandbox
        .run("--config conf")
        .assert_stdout_line("MASTER_ENDPOINT='m:1'")
        .assert_stderr_contains("others=1");
}

#[test]
fn config_accepts_a_byte_order_mark_and_crlf() {
    let sandbox = Sandbox::with_all_names();
    sandbox.write_file(
        "conf",
        "\u{feff}# ours\r\n\r\n  targets = m \r\ntimeout=\"1m 30s\" # why\r\n",
    );
    sandbox
        .run("--config conf")
        .assert_exit_code(0)
        .assert_stderr_contains("timeout=\"1m 30s\"");
}

#[test]
fn empty_first_target_does_not_make_the_second_the_master() {
    let sandbox = Sandbox::with_all_names();
    sandbox
        .spawn(sandbox.build_command(BINARY).args(["", "store"]))
        .wait_for_exit()
        .assert_exit_code(2)
        .assert_stderr_contains("one of them is empty");
    sandbox
        .run_with_env(&[("WFM_TARGETS", ",store")], "")
        .assert_exit_code(2)
        .assert_stderr_contains("one of them is empty");
}

#[test]
fn wfm_port_gets_a_warning_unless_it_is_a_service_link() {
    let sandbox = Sandbox::with_all_names();
    sandbox
        .run_with_env(&[("WFM_PORT", "29500")], "m")
        .assert_exit_code(0)
        .assert_stderr_contains("ignoring the environment variable WFM_PORT");
    assert!(
        !sandbox
            .run_with_env(&[("WFM_PORT", "tcp://10.0.0.1:80")], "m")
            .assert_exit_code(0)
            .stderr
            .contains("ignoring")
    );
}

#[test]
fn invalid_value_exits_2_and_names_the_option_and_its_source() {
    let sandbox = Sandbox::with_no_names();
    let long_label = "a".repeat(64);
    for (name, value, cause) in [
        ("targets", "$(MASTER_ADDR)", "not expanded"),
        ("targets", "m:$(MASTER_PORT)", "not expanded"),
        ("rank", "$(JOB_COMPLETION_INDEX)", "not expanded"),
        ("targets", "tcp://m:1", "not a URL"),
        ("targets", "m;id", "';'"),
        ("targets", "m:70000", "1 to 65535"),
        ("targets", &long_label, "allows 63"),
        ("timeout", "3 parsecs", "such as 90s"),
        ("timeout", "-1", "such as 90s"),
        ("interval", "0", "more than 0"),
        ("max-interval", "5M", "ambiguous"),
        ("attempt-timeout", "999999y", "at most"),
        ("settle", "soon", "such as 90s"),
        ("successes", "0", "1 or more"),
        ("rank", "-1", "0 or more"),
        ("world-size", "two", "1 or more"),
        ("probe", "maybe", "true or false"),
        ("scout", "maybe", "true or false"),
        ("cluster-only", "maybe", "true or false"),
        ("watch", "maybe", "true or false"),
        ("quiet", "maybe", "true or false"),
        ("verbose", "maybe", "true or false"),
        ("nameserver", "dns.test", "IP:PORT"),
        ("resolv-conf", "absent", "No such file"),
        ("hosts-file", "absent", "No such file"),
        ("env-format", "xml", "shell, plain, json"),
        ("framework", "keras", "pytorch, accelerate, jax, none"),
        ("log-format", "xml", "text, json"),
    ] {
        let variable = format!("WFM_{}", name.to_uppercase().replace('-', "_"));
        let build_command = || {
            let mut command = sandbox.build_command(BINARY);
            command
                .env("MASTER_ADDR", "127.0.0.1")
                .env_remove(&variable);
            command
        };
        let (flag, flag_origin) = match name {
            "targets" => (value.to_owned(), "command-line target".to_owned()),
            _ => (format!("--{name}={value}"), format!("--{name}")),
        };
        sandbox.write_file("conf", format!("\n{name}={value}"));
        for (command, origin) in [
            (build_command().arg(flag), flag_origin),
            (
                build_command().env(&variable, value),
                format!("environment variable {variable}"),
            ),
            (
                build_command().arg("--config=conf"),
                format!("config conf line 2: {name}"),
            ),
        ] {
            sandbox
                .spawn(command)
                .wait_for_exit()
                .assert_exit_code(2)
                .assert_stderr_contains(&format!("{origin} {value:?}: "))
                .assert_stderr_contains(cause);
            assert!(
                sandbox
                    .read_file("termination-log")
                    .unwrap()
                    .contains(cause)
            );
        }
    }
}

#[test]
fn invalid_master_variable_is_named_in_the_error() {
    for name in ["MASTER_ADDR", "SLURM_JOB_NODELIST"] {
        Sandbox::with_no_names()
            .run_with_env(&[(name, "$(X)")], "")
            .assert_exit_code(2)
            .assert_stderr_contains(&format!("environment variable {name} \"$(X)\""));
    }
    Sandbox::with_no_names()
        .run_with_env(&[("TF_CONFIG", "{")], "")
        .assert_exit_code(2)
        .assert_stderr_contains("TF_CONFIG \"{\": expected JSON");
}

#[test]
fn missing_or_contradictory_options_exit_2() {
    let sandbox = Sandbox::with_no_names();
    for (arguments, cause) in [
        ("", "no target"),
        (",", "it is empty"),
        ("m --scout off", "takes its value after '='"),
        ("m --timout 1", "--timeout"),
        ("m -i 2s --max-interval 1s", "exceeds --max-interval"),
        ("m --rank 4 --world-size 4", "not below world-size"),
        ("m --watch -- true", "COMMAND"),
        ("--check", "--env-file"),
        ("m --config absent", "config absent: No such file"),
    ] {
        sandbox
            .run(arguments)
            .assert_exit_code(2)
            .assert_stderr_contains(cause);
    }
}

#[test]
fn unknown_config_key_is_an_error() {
    let sandbox = Sandbox::with_no_names();
    sandbox.write_file("file", "max_interval=1s");
    sandbox.write_file("directory/check", "true");
    sandbox
        .run("m --config file")
        .assert_exit_code(2)
        .assert_stderr_contains(
            "config file line 1: unknown key \"max_interval\": did you mean max-interval?",
        );
    sandbox
        .run("m --config directory")
        .assert_exit_code(2)
        .assert_stderr_contains("config directory: unknown key \"check\"");
    sandbox.write_file("nested", "config=file");
    sandbox
        .run("127.0.0.1 --config nested")
        .assert_exit_code(2)
        .assert_stderr_contains("unknown key \"config\"");
}

#[test]
fn misspelled_variable_gets_a_warning() {
    let variables = [
        ("WFM_TIMOUT", "1"),
        ("WFM_X_SERVICE_HOST", "127.0.0.1"),
        ("WFM_X_PORT_80_TCP_PROTO", "tcp"),
    ];
    let output = Sandbox::with_all_names()
        .run_with_env(&variables, "m")
        .assert_exit_code(0)
        .assert_stderr_contains("did you mean WFM_TIMEOUT?");
    assert_eq!(
        output.stderr.matches("ignoring").count(),
        1,
        "{}",
        output.stderr
    );
}

#[test]
fn input_beyond_the_limits_is_rejected() {
    let sandbox = Sandbox::with_no_names();
    sandbox
        .run("m --config /dev/zero")
        .assert_exit_code(2)
        .assert_stderr_contains("limit of 1 MiB");
    sandbox.write_file("wide/targets", "m".repeat(600_000));
    sandbox.write_file("wide/settle", "1".repeat(600_000));
    sandbox
        .run("--config wide")
        .assert_exit_code(2)
        .assert_stderr_contains("limit of 1 MiB");
    sandbox.write_file("many/targets", "m\n".repeat(10_001));
    sandbox
        .run("--config many")
        .assert_exit_code(2)
        .assert_stderr_contains("10001 given, and the limit is 10000");
    let build_arguments = |count| format!("127.0.0.1 {}", "--nameserver 127.0.0.1 ".repeat(count));
    sandbox.run(&build_arguments(16)).assert_exit_code(0);
    sandbox
        .run(&build_arguments(17))
        .assert_exit_code(2)
        .assert_stderr_contains("the limit is 16");
}

#[test]
fn boundary_values_do_not_conflict() {
    let sandbox = Sandbox::with_all_names();
    sandbox.run("m -i 1s --max-interval 1s").assert_exit_code(0);
    sandbox.run("m --rank 3 --world-size 4").assert_exit_code(0);
    sandbox.run("m --watch=false -- true").assert_exit_code(0);
    // One may count processes, and the other pods.
    sandbox
        .run_with_env(&[("RANK", "8"), ("PET_NNODES", "2")], "m")
        .assert_exit_code(0);
}

#[test]
fn interval_alone_raises_the_maximum() {
    let sandbox = Sandbox::new("options no-aaaa", |_| Response::NxDomain);
    sandbox
        .run("m -i 1h -t 2 --attempt-timeout 1m")
        .assert_exit_code(124);
    // The first try, and the final try before the timeout.
    assert!(sandbox.dns.get_queries(|query| !query.dnssec_ok).len() <= 2);
}

#[test]
fn timeout_0_disables_the_timeout() {
    let sandbox = Sandbox::with_all_names();
    sandbox
        .run("m -t 0")
        .assert_exit_code(0)
        .assert_stderr_contains("timeout=none");
}

#[test]
fn help_has_examples_and_completions_have_flags() {
    let sandbox = Sandbox::with_no_names();
    sandbox.run("--help").assert_stdout_line("Examples:");
    for (shell, expected_text) in [
        ("bash", "complete -F"),
        ("zsh", "#compdef wait-for-master"),
        ("fish", "complete -c wait-for-master"),
    ] {
        let script = sandbox
            .run(&format!("--completions {shell}"))
            .assert_exit_code(0)
            .stdout;
        assert!(script.contains(expected_text), "{shell}");
        assert!(script.contains("max-interval"), "{shell}");
    }
}

#[test]
fn manual_lists_every_flag_with_the_default_that_help_gives() {
    let manual = include_str!("../../../docs/command.md");
    let rows: Vec<&str> = manual
        .lines()
        .filter(|line| line.starts_with("| `-"))
        .collect();
    let command = Args::command();
    let flags: Vec<_> = command
        .get_arguments()
        .filter(|argument| !argument.is_hide_set())
        .filter_map(|argument| Some((argument.get_long()?, argument)))
        .collect();
    assert_eq!(rows.len(), flags.len());
    for (flag, argument) in flags {
        let names_flag = |row: &&&str| {
            row.split('|')
                .nth(1)
                .unwrap()
                .split(['`', ' ', '['])
                .any(|word| word == format!("--{flag}"))
        };
        let row = rows
            .iter()
            .find(names_flag)
            .unwrap_or_else(|| panic!("--{flag} is not in docs/command.md"));
        let help = argument.get_help().unwrap().to_string();
        let expected_default = match (argument.get_default_values(), help.split_once("[default: "))
        {
            ([value], _) => value.to_str().unwrap(),
            (_, Some((_, description))) => description.trim_end_matches(']'),
            _ => continue,
        };
        let documented_default = row.split('|').nth(2).unwrap().trim().replace('`', "");
        assert_eq!(documented_default, expected_default, "--{flag}");
    }
}
