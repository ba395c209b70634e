//! Reads the rank, node count and world size that a pod's trainer will use, from its container's
//! command and variables. The diagnosis compares them between pods.
//!
//! A value that a script may change, or that only the kubelet can resolve, is left unknown.

use crate::common::launcher::LauncherArgs;
use crate::operator::api::record::InjectionRecord;
use crate::operator::k8s::env::ResolvedEnv;
use crate::operator::k8s::pod::{Container, Pod};

const RANK_VARIABLES: [&str; 4] = ["RANK", "PET_NODE_RANK", "NODE_RANK", "JAX_PROCESS_ID"];
const WORLD_SIZE_VARIABLES: [&str; 2] = ["WORLD_SIZE", "JAX_NUM_PROCESSES"];
/// These overwrite `RANK` and `WORLD_SIZE` for the program that they start.
const LAUNCHERS: [&str; 5] = [
    "torchrun",
    "torch.distributed",
    "accelerate",
    "deepspeed",
    "mpirun",
];
/// Expanding a flag's value scans the command, and a script with more occurrences is ambiguous.
const MAX_FLAG_OCCURRENCES: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RankSettings {
    /// Also `None` if a rendezvous backend assigns the ranks.
    pub rank: Option<u32>,
    /// The minimum number of pods that the launcher needs.
    pub node_count: Option<u32>,
    /// The number of processes. A pod may have several.
    pub world_size: Option<u32>,
}

impl RankSettings {
    pub fn from_pod(pod: &Pod, record: &InjectionRecord) -> Self {
        let Some(container) = record.find_trainer(pod).filter(|_| record.master.is_some()) else {
            return Self::default();
        };
        let args = LauncherArgs::parse(container.iter_argv());
        if args.iter_flags().any(|flag| flag.name == "standalone") {
            return Self::default();
        }
        let is_launcher = |token: &&str| LAUNCHERS.iter().any(|name| token.contains(name));
        let has_launcher = args.tokens.iter().any(is_launcher);
        let trainer = Trainer {
            container,
            env: container
                .env
                .resolve(|path| pod.resolve_field_ref(path), &[]),
            args,
        };
        let rank_variables: &[&str] = if has_launcher {
            &["PET_NODE_RANK"]
        } else {
            &RANK_VARIABLES
        };
        let ranks = trainer.find_setting(&["node-rank", "machine-rank"], rank_variables);
        let node_counts = trainer.find_setting(&["nnodes", "num-machines"], &["PET_NNODES"]);
        let node_range = get_unanimous_value(&node_counts);
        let backends = trainer.find_setting(&["rdzv-backend"], &["PET_RDZV_BACKEND"]);
        let has_static_ranks = backends.iter().all(|backend| *backend == Some("static"))
            && !node_range.is_some_and(|range| range.contains(':'));
        let rank = get_unanimous_value(&ranks).filter(|_| has_static_ranks);
        let world_size = get_unanimous_value(&trainer.find_variables(&WORLD_SIZE_VARIABLES));
        let parse_minimum = |range: &str| range.split(':').next()?.parse().ok();
        Self {
            rank: rank.and_then(parse_minimum),
            node_count: node_range.and_then(parse_minimum),
            world_size: world_size.filter(|_| !has_launcher).and_then(parse_minimum),
        }
    }
}

/// One entry for each flag or variable that sets a value. It is `None` if that value is unknown.
type Occurrences<'a> = Vec<Option<&'a str>>;

/// Returns the value if there is at least one occurrence, and all are known and equal.
fn get_unanimous_value<'a>(occurrences: &[Option<&'a str>]) -> Option<&'a str> {
    let first = occurrences.first()?;
    first.filter(|_| occurrences.iter().all(|other| other == first))
}

struct Trainer<'a> {
    container: &'a Container,
    env: ResolvedEnv<'a>,
    args: LauncherArgs<'a>,
}

impl Trainer<'_> {
    /// Returns the values of `flag_names`, or of `variable_names` if the command has no such flag.
    fn find_setting(&self, flag_names: &[&str], variable_names: &[&str]) -> Occurrences<'_> {
        let flags = self.args.iter_flags();
        let flags = flags.filter(|flag| flag_names.contains(&flag.name.as_str()));
        let values = Vec::from_iter(flags.map(|flag| flag.value));
        if values.is_empty() {
            return self.find_variables(variable_names);
        }
        if values.len() > MAX_FLAG_OCCURRENCES {
            return vec![None];
        }
        Vec::from_iter(values.into_iter().map(|value| self.expand_variable(value)))
    }

    fn find_variables(&self, names: &[&str]) -> Occurrences<'_> {
        let is_set = |name: &&&str| {
            self.container.env.get_defined(name).is_some() || self.is_assigned_by_script(name)
        };
        let set_names = names.iter().filter(is_set);
        set_names.map(|name| self.get_variable(name)).collect()
    }

    fn get_variable(&self, name: &str) -> Option<&str> {
        let value = self.env.get(name);
        value.filter(|_| !self.is_assigned_by_script(name))
    }

    fn is_assigned_by_script(&self, name: &str) -> bool {
        let mut assignments = self.args.assignments.iter();
        assignments.any(|(assigned, _)| *assigned == name)
    }

    /// Resolves `text` if it is `$NAME`, `${NAME}` or `$(NAME)`, and otherwise returns it unchanged.
    fn expand_variable<'a>(&'a self, text: &'a str) -> Option<&'a str> {
        match text.strip_prefix('$') {
            Some(name) => self.get_variable(name.trim_matches(['(', ')', '{', '}'])),
            None => Some(text),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_unambiguous_rank_settings_are_parsed() {
        let record = InjectionRecord {
            master: Some("m".into()),
            ..InjectionRecord::default()
        };
        for (variables, script, expected) in [
            (
                "RANK=1 WORLD_SIZE=16",
                "python t.py",
                (Some(1), None, Some(16)),
            ),
            ("RANK=0 NODE_RANK=1", "./run.sh", (None, None, None)),
            ("RANK=0", "export RANK=$I; python t.py", (None, None, None)),
            ("RANK=0 WORLD_SIZE=3", "torchrun t.py", (None, None, None)),
            (
                "PET_NNODES=2 PET_NODE_RANK=1",
                "torchrun t.py",
                (Some(1), Some(2), None),
            ),
            (
                "PET_NNODES=2",
                "torchrun --nnodes 4 --node_rank=0 t.py",
                (Some(0), Some(4), None),
            ),
            (
                "N=4 I=1",
                "torchrun --nnodes=$(N) --node-rank \"${I}\"",
                (Some(1), Some(4), None),
            ),
            (
                "PET_NNODES=2",
                "torchrun --nnodes=$((N + 1))",
                (None, None, None),
            ),
            (
                "",
                "torchrun --nnodes=2:4 --node_rank=0",
                (None, Some(2), None),
            ),
            (
                "PET_NODE_RANK=0",
                "torchrun --rdzv_backend=c10d",
                (None, None, None),
            ),
            (
                "",
                "torchrun --nnodes=1 a.py; torchrun --nnodes=2 b.py",
                (None, None, None),
            ),
            (
                "PET_NNODES=2",
                "torchrun --standalone t.py",
                (None, None, None),
            ),
        ] {
            let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            let env =
                Vec::from_iter(pairs.map(|(name, value)| json!({"name": name, "value": value})));
            let pod =
                json!({"spec": {"containers": [{"command": ["sh", "-c", script], "env": env}]}});
            let actual = RankSettings::from_pod(&serde_json::from_value(pod).unwrap(), &record);
            assert_eq!(
                (actual.rank, actual.node_count, actual.world_size),
                expected,
                "{variables} {script}"
            );
        }
    }
}
