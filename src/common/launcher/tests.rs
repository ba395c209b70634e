use super::*;
use crate::common::target::Port;

/// The trainer under test. By default it is rank 1 of two pods, with no GPU.
struct TestTrainer {
    framework: Framework,
    user_variables: &'static str,
    pod_count: Option<u32>,
    gpu_count: Option<u32>,
    shares_ports: bool,
    has_own_topology: bool,
}

const PYTORCH: TestTrainer = TestTrainer {
    framework: Framework::Pytorch,
    user_variables: "",
    pod_count: Some(2),
    gpu_count: Some(0),
    shares_ports: false,
    has_own_topology: false,
};
const ACCELERATE: TestTrainer = TestTrainer {
    framework: Framework::Accelerate,
    ..PYTORCH
};
const FRAMEWORK_VARIABLES: &str =
    "MASTER_ADDR=m PET_MASTER_ADDR=m PET_MASTER_PORT=7 PET_NODE_RANK=1 PET_NNODES=2";
const ENDPOINT: &str = "PET_RDZV_ENDPOINT=m:7";
const DEEPSPEED_FLAG: &str = "--deepspeed_multinode_launcher=standard";
const TOPOLOGY_FLAGS: &str = "--machine_rank=1 --main_process_ip=m --main_process_port=7";

fn find_variable(variables: &str, name: &str) -> Option<String> {
    let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
    pairs
        .find(|(key, _)| *key == name)
        .map(|(_, value)| value.to_owned())
}

/// Splits at spaces, except in the script after `sh -c`. A no-break space becomes a space inside
/// its word.
fn split_command(command: &str) -> Vec<String> {
    match command.strip_prefix("sh -c ") {
        Some(script) => ["sh", "-c", script].map(String::from).into(),
        None => command
            .split_ascii_whitespace()
            .map(|word| word.replace('\u{a0}', " "))
            .collect(),
    }
}

impl TestTrainer {
    fn compute_adjustments(&self, command: &str) -> Adjustments {
        compute_adjustments(&Trainer {
            framework: self.framework,
            command: &split_command(command),
            get_own_variable: &|name| find_variable(self.user_variables, name),
            get_variable: &|name| {
                find_variable(self.user_variables, name)
                    .or_else(|| find_variable(FRAMEWORK_VARIABLES, name))
            },
            pod_count: self.pod_count,
            is_master: Some(false),
            gpu_count: self.gpu_count,
            shares_ports: self.shares_ports,
            has_own_topology: self.has_own_topology,
            has_only_our_address: !self.has_own_topology,
        })
    }

    fn format_variables(&self, command: &str) -> String {
        let variables = self.compute_adjustments(command).variables;
        let pairs: Vec<String> = variables
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        pairs.join(" ")
    }

    fn format_command(&self, command: &str) -> String {
        self.compute_adjustments(command)
            .command
            .unwrap_or_default()
            .join(" ")
    }
}

#[test]
fn endpoint_is_set_unless_it_would_override_user_flags() {
    for (user_variables, command, expected) in [
        ("", "", ENDPOINT),
        ("", "./train.sh", ENDPOINT),
        ("", "torchrun --nproc-per-node 8 t.py", ENDPOINT),
        ("", "torchrun t.py --master-port 1", ENDPOINT),
        ("", "torchrun -m trainer --standalone", ENDPOINT),
        ("", "torchrun --master_port 1 t.py", ""),
        (
            "",
            "python -m torch.distributed.run --master-addr=x t.py",
            "",
        ),
        (
            "",
            "torchrun --rdzv-backend c10d --rdzv-endpoint x:1 t.py",
            "",
        ),
        (
            "",
            "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint x:1 t.py",
            "PET_RDZV_CONF=read_timeout=600",
        ),
        (
            "",
            "torchrun --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:1 t.py",
            "PET_RDZV_CONF=read_timeout=600,is_host=0",
        ),
        ("", "sh -c A='--master_port 1'; torchrun $A t.py", ""),
        ("", "torchrun --rdzv-backend etcd-v2 t.py", ""),
        ("", "accelerate launch --main_process_port 1 t.py", ""),
        (
            "",
            "sh -c command -v torchrun >/dev/null; torchrun t.py",
            ENDPOINT,
        ),
        ("PET_RDZV_ENDPOINT=x:1", "", ""),
        ("PET_MASTER_PORT=1", "", "PET_RDZV_ENDPOINT=m:1"),
        ("PET_MASTER_ADDR=::1", "", "PET_RDZV_ENDPOINT=[::1]:7"),
    ] {
        assert_eq!(
            TestTrainer {
                user_variables,
                ..PYTORCH
            }
            .format_variables(command),
            expected,
            "{user_variables} {command}"
        );
    }
    let none = TestTrainer {
        framework: Framework::None,
        ..PYTORCH
    };
    assert_eq!(none.format_variables("torchrun t.py"), "");
    let no_group = TestTrainer {
        pod_count: None,
        ..PYTORCH
    };
    assert_eq!(no_group.format_variables("./train.sh"), "");
}

#[test]
fn elastic_torchrun_waits_for_late_pods_only_if_the_job_has_them() {
    let default_conf = format!("{ENDPOINT} PET_RDZV_CONF=read_timeout=600,is_host=0");
    let elastic_conf = format!("{default_conf},last_call_timeout=600,join_timeout=1200");
    for (user_variables, command, expected) in [
        (
            "",
            "torchrun --nnodes=1:2 --rdzv-backend=c10d t.py",
            &elastic_conf,
        ),
        (
            "",
            "sh -c cd /a && exec torchrun \\\n --nnodes '1:2' --rdzv_backend c10d t.py",
            &elastic_conf,
        ),
        (
            "PET_NNODES=1:2 PET_RDZV_BACKEND=c10d",
            "./train.sh",
            &elastic_conf,
        ),
        (
            "",
            "torchrun --nnodes=1:8 --rdzv-backend=c10d t.py",
            &default_conf,
        ),
        ("", "torchrun --rdzv-backend=c10d t.py", &default_conf),
    ] {
        assert_eq!(
            &TestTrainer {
                user_variables,
                ..PYTORCH
            }
            .format_variables(command),
            expected,
            "{command}"
        );
    }
}

#[test]
fn single_node_torchrun_gets_no_pet_variables() {
    for command in [
        "torchrun --standalone t.py",
        "torchrun --nnodes 1 t.py",
        "torchrun --nnode=1 t.py",
        "torchrun --nnodes=$(N) t.py",
        "torchrun --master_addr=localhost t.py",
        "torchrun --rdzv-backend=c10d --rdzv-endpoint=localhost:0 t.py",
        "bash -c -- torchrun\u{a0}--standalone\u{a0}t.py",
        "sh -c torchrun --nproc-per-node $((2 * (1 + 1))) --standalone t.py",
        "sh -c echo \"a \\\" b\"; torchrun --standalone t.py",
        "sh -c cat <<END\nit's\nEND\ntorchrun --standalone t.py",
        "sh -c out=$(torchrun --standalone t.py)",
        "sh -c A=\"-u --standalone\"; torchrun $A t.py",
        "sh -c eval 'torchrun --standalone t.py'",
        "sh -c torchrun --standalone check.py && ./run.sh",
        "sh -c torchrun --standalone check.py && torchrun t.py",
        "sh -c A=(--standalone --nproc_per_node 8); torchrun \"${A[@]}\" t.py",
        "sh -c A=(--nnodes=1); torchrun ${A[@]} t.py",
        "sh -c A=--standalone; torchrun $A t.py",
        "sh -c torchrun $ALONE t.py",
        "torchrun $(ALONE) t.py",
        "sh -c L='python -m torch.distributed.run'; $L --nnodes 1 t.py",
        "sh -c pixi run python -m torch.distributed.launch --nnodes 1 t.py",
        "sh -c bash <<END\npython -m torch.distributed.run --standalone t.py\nEND",
        "tune run --nnodes 1 recipe",
        "./run.sh --standalone",
        "sh -c torchrun --nnodes ${UNSET:-1} t.py",
        "sh -c torchrun --nnodes ${N:-2} t.py",
        "sh -c M=${M:-1}; NODES=$M; torchrun --nnodes $NODES t.py",
    ] {
        let trainer = TestTrainer {
            user_variables: "N=1 ALONE=--standalone",
            ..PYTORCH
        };
        let adjustments = trainer.compute_adjustments(command);
        assert!(
            adjustments.withheld.contains(&"PET_NNODES") && !adjustments.withheld.contains(&"RANK"),
            "{command}"
        );
        assert!(adjustments.variables.is_empty(), "{command}");
        let single_pod = TestTrainer {
            pod_count: Some(1),
            ..trainer
        }
        .compute_adjustments(command);
        assert!(single_pod.withheld.is_empty() && single_pod.warning.is_none());
    }
    let both = "sh -c torchrun --standalone --nnodes=1 prepare.py; ./run.sh";
    assert!(PYTORCH.compute_adjustments(both).withheld.is_empty());
}

#[test]
fn user_topology_gets_pet_variables_only_if_torchrun_flags_are_incomplete() {
    let trainer = TestTrainer {
        has_own_topology: true,
        ..PYTORCH
    };
    for (command, withheld) in [
        ("./train.sh", 4),
        ("sh -c torchrun $OPTS t.py", 4),
        ("torchrun --nnodes=2 --node-rank=1 --master-addr=x t.py", 4),
        ("torchrun --nnodes=2 --master-addr=m t.py", 1),
        ("torchrun --nnodes=2 t.py", 0),
        (
            "sh -c torchrun --nnodes=2 t.py; torchrun --nnodes=2 $UNKNOWN t.py",
            0,
        ),
        ("sh -c . c.env; torchrun --nnodes ${UNSET:-1} t.py", 0),
        ("sh -c S=t.py; torchrun --nnodes=2 $S", 0),
        ("sh -c torchrun --nnodes=2 $UNKNOWN", 4),
        (
            "sh -c torchrun check.py && torchrun --nnodes=2 --node-rank=1 --master-addr=x t.py",
            4,
        ),
    ] {
        let adjustments = trainer.compute_adjustments(command);
        assert_eq!(
            (adjustments.withheld.len(), adjustments.variables),
            (withheld, vec![]),
            "{command}"
        );
        assert_eq!(adjustments.warning, None, "{command}");
    }
}

#[test]
fn is_host_is_set_only_if_the_endpoint_is_certainly_the_master() {
    for (user_variables, before, endpoint, has_is_host) in [
        ("", "", "m:1", true),
        ("", "", "${MASTER_ADDR:-x}:1", true),
        ("", "pip install .;", "$MASTER_ADDR:$PORT", true),
        ("", "", "${HEAD:-${MASTER_ADDR}}:1", true),
        ("", "HEAD=$MASTER_ADDR;", "$HEAD:1", true),
        ("", ". cluster.env;", "m:1", true),
        ("", "source venv/bin/activate;", "$MASTER_ADDR:1", true),
        (
            "",
            "eval \"$(conda shell.bash hook)\";",
            "$MASTER_ADDR:1",
            true,
        ),
        ("", ". cluster.env;", "$MASTER_ADDR:1", false),
        ("", "", "$RDZV_MASTER_ADDR:1", false),
        ("MASTER_ADDR=$(MASTER_ADDR)", "", "$MASTER_ADDR:1", false),
    ] {
        let command = format!(
            "sh -c {before} torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint {endpoint} t.py"
        );
        let variables = TestTrainer {
            user_variables,
            ..PYTORCH
        }
        .format_variables(&command);
        assert_eq!(
            variables.contains("is_host"),
            has_is_host,
            "{user_variables} {command}"
        );
    }
}

#[test]
fn only_a_pod_with_exactly_one_gpu_gets_a_local_rank() {
    for gpu_count in [None, Some(0), Some(1), Some(2)] {
        let variables = TestTrainer {
            user_variables: "RANK=1",
            gpu_count,
            ..PYTORCH
        }
        .format_variables("python t.py");
        assert_eq!(variables.contains("LOCAL_RANK=0"), gpu_count == Some(1));
    }
}

#[test]
fn accelerate_on_host_network_gets_machine_and_process_counts() {
    let trainer = TestTrainer {
        gpu_count: Some(4),
        shares_ports: true,
        ..ACCELERATE
    };
    let command = trainer.format_command("accelerate launch --multi_gpu t.py");
    assert!(
        command.contains("--num_machines=2 --num_processes=8"),
        "{command}"
    );
}

#[test]
fn text_that_starts_no_launcher_is_not_edited() {
    for script in [
        "echo starting accelerate launch now",
        "grep accelerate launch log",
        "cat <<END\naccelerate launch t.py\nEND",
        "A='accelerate launch t.py'",
        "# accelerate launch t.py",
    ] {
        assert_eq!(ACCELERATE.format_command(&format!("sh -c {script}")), "");
    }
}

#[test]
fn accelerate_flags_are_inserted_before_user_flags() {
    let on_cpu = "--multi_gpu --num_machines=2 --num_processes=2";
    for (has_accelerator, user_flags, added) in [
        (false, "t.py --cpu", format!("{TOPOLOGY_FLAGS} {on_cpu}")),
        (
            false,
            "--config_file c.yaml t.py",
            format!("{TOPOLOGY_FLAGS} {on_cpu}"),
        ),
        (false, "--cpu t.py", TOPOLOGY_FLAGS.to_owned()),
        (
            false,
            "--num_processes 1 t.py",
            format!("{TOPOLOGY_FLAGS} --cpu"),
        ),
        (true, "t.py", format!("{TOPOLOGY_FLAGS} {DEEPSPEED_FLAG}")),
        (
            true,
            "--use_deepspeed t.py",
            format!("{TOPOLOGY_FLAGS} {DEEPSPEED_FLAG}"),
        ),
        (true, "--use_fsdp -m trainer", TOPOLOGY_FLAGS.to_owned()),
        (
            true,
            "--num_processes=16 t.py",
            format!("{TOPOLOGY_FLAGS} --num_machines=2 {DEEPSPEED_FLAG}"),
        ),
    ] {
        let trainer = TestTrainer {
            gpu_count: Some(8 * u32::from(has_accelerator)),
            ..ACCELERATE
        };
        let command = format!("accelerate launch {user_flags}");
        assert_eq!(
            trainer.format_command(&command),
            format!("accelerate launch {added} {user_flags}")
        );
        let variables = trainer.format_variables(&command);
        assert!(variables.contains("LOCAL_RANK=0"));
        assert_eq!(
            variables.contains("USE_CPU"),
            added != TOPOLOGY_FLAGS && !has_accelerator,
            "{user_flags}"
        );
    }
    let single_pod = TestTrainer {
        pod_count: Some(1),
        ..ACCELERATE
    };
    assert_eq!(single_pod.format_command("accelerate launch t.py"), "");
}

#[test]
fn script_gets_references_at_each_launch_and_keeps_its_text() {
    let trainer = TestTrainer {
        gpu_count: Some(8),
        ..ACCELERATE
    };
    let script = |flags: &str| {
        format!(
            "sh -c echo 'é accelerate launch x'; accelerate launch{flags} a.py && accelerate-launch{flags} b.py"
        )
    };
    let flags = " --machine_rank=$NODE_RANK --main_process_ip=$MASTER_ADDR \
                 --main_process_port=$MASTER_PORT --deepspeed_multinode_launcher=standard";
    assert_eq!(trainer.format_command(&script("")), script(flags));
}

#[test]
fn warning_appears_only_if_the_pods_are_certain_to_train_alone() {
    let none = TestTrainer {
        framework: Framework::None,
        ..PYTORCH
    };
    let on_gpu = TestTrainer {
        gpu_count: Some(8),
        ..ACCELERATE
    };
    let size_of_one = TestTrainer {
        user_variables: "WORLD_SIZE=1",
        ..PYTORCH
    };
    for (trainer, command, expected) in [
        (&PYTORCH, "torchrun --standalone t.py", "--standalone"),
        (
            &PYTORCH,
            "torchrun --rdzv-endpoint=localhost:0 t.py",
            "the pod itself",
        ),
        (&PYTORCH, "accelerate launch t.py", "framework accelerate"),
        (
            &PYTORCH,
            "accelerate launch --num_machines 1 --machine_rank 0 t.py",
            "framework accelerate",
        ),
        (&PYTORCH, "deepspeed t.py", "hostfile"),
        (&PYTORCH, "sh -c A=b exec deepspeed t.py", "hostfile"),
        (&PYTORCH, "/usr/bin/env A=b deepspeed t.py", "hostfile"),
        (&size_of_one, "python t.py", "WORLD_SIZE"),
        (&size_of_one, "torchrun t.py", ""),
        (&none, "torchrun t.py", "framework pytorch"),
        (&PYTORCH, "torchrun --nnodes 1 t.py", "--nnodes=1"),
        (&PYTORCH, "torchrun --nnode=1 t.py", "--nnodes=1"),
        (
            &PYTORCH,
            "torchrun --master_addr=localhost t.py",
            "the pod itself",
        ),
        (
            &PYTORCH,
            "sh -c torchrun --nproc-per-node $(nvidia-smi -L | wc -l) --standalone t.py",
            "--standalone",
        ),
        (
            &PYTORCH,
            "sh -c cat <<END\nit's\nEND\ntorchrun --standalone t.py",
            "--standalone",
        ),
        (
            &PYTORCH,
            "sh -c torchrun --standalone check.py && torchrun t.py",
            "--standalone",
        ),
        (&ACCELERATE, "./train.sh", ""),
        (&size_of_one, "./train.sh", ""),
        (
            &PYTORCH,
            "accelerate launch --config_file rank1.yaml t.py",
            "",
        ),
        (
            &PYTORCH,
            "sh -c torchrun --standalone --nnodes=1 a.py; torchrun t.py",
            "",
        ),
        (
            &PYTORCH,
            "sh -c if $FIRST; then H=localhost; fi; torchrun --nnodes=2 --rdzv-endpoint=$H:1 t.py",
            "",
        ),
        (
            &PYTORCH,
            "sh -c $FIRST && torchrun --nnodes=2 --master-addr=localhost t.py || torchrun --nnodes=2 --master-addr=m t.py",
            "",
        ),
        (
            &PYTORCH,
            "sh -c [ $N = 1 ] && A=--standalone; torchrun $A t.py",
            "",
        ),
        (&on_gpu, "./train.sh", ""),
        (&ACCELERATE, "accelerate launch t.py", ""),
        (&PYTORCH, "accelerate launch --num_machines 2 t.py", ""),
        (&PYTORCH, "deepspeed --hostfile h t.py", ""),
        (
            &PYTORCH,
            "sh -c pip install deepspeed accelerate; python t.py",
            "",
        ),
        (&none, "torchrun --nnodes 2 t.py", ""),
        (&none, "sh -c which torchrun", ""),
    ] {
        let warning = trainer
            .compute_adjustments(command)
            .warning
            .unwrap_or_default();
        assert_eq!(
            warning.is_empty(),
            expected.is_empty(),
            "{command}: {warning}"
        );
        assert!(warning.contains(expected), "{command}: {warning}");
    }
}

#[test]
fn port_is_found_only_if_it_is_a_literal_number() {
    for (command, expected) in [
        ("torchrun --master_port 1 t.py", Port::new(1)),
        (
            "torchrun --master-port 1 --rdzv-endpoint=x:2 t.py",
            Port::new(2),
        ),
        ("accelerate launch --main_process_port=3 t.py", Port::new(3)),
        ("sh -c torchrun --master_port=$MASTER_PORT t.py", None),
        ("python t.py --master_port 1", None),
        (
            "torchrun --rdzv-backend=etcd-v2 --rdzv-endpoint=x:2 t.py",
            None,
        ),
    ] {
        let words = split_command(command);
        let args = LauncherArgs::parse(words.iter().map(String::as_str));
        assert_eq!(args.find_port(), expected, "{command}");
    }
}

#[test]
fn endpoint_is_compared_with_the_whole_address_of_the_master() {
    for (user_variables, endpoint, is_same_host) in [
        ("PET_MASTER_ADDR=127.0.0.2", "127.9.9.9", false),
        ("PET_MASTER_ADDR=127.0.0.2", "127.0.0.2:1", true),
        ("PET_MASTER_ADDR=fd00::1", "[fd00::2]:1", false),
        ("PET_MASTER_ADDR=fd00::1", "[fd00:0::1]:1", true),
        ("PET_MASTER_ADDR=j-0.a.ns.svc", "j-0.b:1", false),
        ("PET_MASTER_ADDR=j-0.a.ns.svc", "J-0.a:1", true),
    ] {
        let command =
            format!("torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint {endpoint} t.py");
        let variables = TestTrainer {
            user_variables,
            ..PYTORCH
        }
        .format_variables(&command);
        assert_eq!(
            variables.contains("is_host"),
            is_same_host,
            "{user_variables} {endpoint}"
        );
    }
}

#[test]
fn master_is_read_from_the_flags_of_any_program() {
    for (command, expected) in [
        ("torchrun --master_addr=m --master-port 1 t.py", "m:1"),
        ("torchrun --master-addr=x --rdzv_endpoint m:1 t.py", "m:1"),
        ("tune run --rdzv-endpoint=m:1 recipe", "m:1"),
        ("sh -c sh serve.sh --dist-init-addr m:1 --nnodes 2", "m:1"),
        ("./run.sh --rdzv-endpoint=[fd00::1]:1", "[fd00::1]:1"),
        ("sh -c ./run.sh --rdzv-endpoint [fd00::1]:1", "[fd00::1]:1"),
        ("python t.py --dist-url tcp://m:1", "m:1"),
        ("python t.py --dist-url env://", ""),
        ("python t.py --master yarn", ""),
        ("bash run.sh -config --dist-init-addr m:1", "m:1"),
        ("torchrun t.py --master-addr m", ""),
        ("torchrun --master-addr 127.0.0.1 t.py", ""),
        ("torchrun --rdzv-backend etcd --rdzv-endpoint m:1 t.py", ""),
        ("sh -c a --dist-init-addr m:1 || a --dist-init-addr n:1", ""),
        ("sh -c a --dist-init-addr $HOST:1", ""),
        ("sh -c a --dist-init-addr \"m-\"$GROUP:1", ""),
        ("sh -c a --dist-init-addr \"m:1\" --b", "m:1"),
    ] {
        let words = split_command(command);
        let args = LauncherArgs::parse(words.iter().map(String::as_str));
        let master = args.find_master(|text| Some(text.to_owned()));
        let master = master.map(|master| master.to_string()).unwrap_or_default();
        assert_eq!(master, expected, "{command}");
    }
}

proptest::proptest! {
    #[test]
    fn any_script_is_scanned_and_only_gains_flags(
        script in "(accelerate launch |torchrun |--nnodes|t\\.py|<<|A=|[-\"'$(){};#=\\\\ \n\ré]){0,24}",
    ) {
        if let Some(edited) = ACCELERATE.compute_adjustments(&format!("sh -c {script}")).command {
            let mut characters = edited[2].chars();
            proptest::prop_assert!(script.chars().all(|c| characters.any(|other| other == c)));
        }
    }
}
