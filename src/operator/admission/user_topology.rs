//! Decides whether a job sets its own master, rank or size, which our variables would override.
//!
//! Reads the trainer's variables, its `envFrom` ConfigMaps and its [`LauncherArgs`]. Such a job gets
//! only the variables that its command references with no default. A job that has no `subdomain`
//! and names no master cannot work without our address, so it gets every variable.

use std::collections::BTreeSet;

use super::context::Context;
use crate::common::framework::{COMMON_VARIABLES, Framework};
use crate::common::launcher::LauncherArgs;
use crate::common::launcher::args::{ADDRESS_FLAGS, URL_FLAGS};
use crate::common::launcher::tokens::Reference;
use crate::common::target::Host;

/// The variables and flags that set one part of a job's topology.
struct TopologyPart {
    variables: &'static [&'static str],
    flags: &'static [&'static str],
}

const ADDRESS: TopologyPart = TopologyPart {
    variables: &["MASTER_ADDR", "PET_MASTER_ADDR", "PET_RDZV_ENDPOINT"],
    flags: &ADDRESS_FLAGS,
};
const RANK: TopologyPart = TopologyPart {
    variables: &["RANK", "NODE_RANK", "PET_NODE_RANK"],
    flags: &["node-rank", "machine-rank"],
};
const SIZE: TopologyPart = TopologyPart {
    variables: &["WORLD_SIZE", "NNODES", "PET_NNODES"],
    flags: &["nnodes", "num-machines", "num-nodes", "world-size"],
};
/// A host name after one of these is only looked up.
const LOOKUP_COMMANDS: [&str; 5] = ["nslookup", "dig", "host", "hosts", "ping"];
/// A command that contains one of these can compute its own rank.
const RANK_SOURCES: [&str; 3] = ["JOB_COMPLETION_INDEX", "HOSTNAME", "c10d"];

pub struct UserTopology {
    /// The job sets its own master, rank or size.
    pub is_present: bool,
    /// It does not set all three, and may expect the rest from us.
    pub is_partial: bool,
    /// It names no master and has no `subdomain`, so only our address can connect its pods.
    pub has_only_our_address: bool,
    /// It sets `NNODES`, so a `WORLD_SIZE` that its script computes counts processes, not pods.
    computes_world_size: bool,
    /// The variables that its command references with no default, and does not set.
    required: BTreeSet<String>,
}

impl UserTopology {
    pub fn find(context: &Context<'_>) -> Self {
        let (job, trainer) = (context.job, context.trainer.container);
        let mut args = context.trainer.launcher_args.clone();
        for variable in trainer.env.iter() {
            if !ADDRESS.variables.contains(&variable.name.as_str()) {
                args.scan_value(&variable.value);
            }
        }
        let is_imported = |name: &&str| context.is_imported(trainer, name);
        let is_defined = |name: &&str| trainer.env.get_defined(name).is_some() || is_imported(name);
        let independent = find_independent_values(&args);
        let is_in_command = |part: &TopologyPart| {
            let mut names = part.variables.iter().chain(part.flags);
            names.any(|name| independent.contains(name))
        };
        let is_set =
            |part: &TopologyPart| is_in_command(part) || part.variables.iter().any(is_defined);

        let references = || {
            args.tokens
                .iter()
                .flat_map(|token| Reference::find_all(token))
        };
        let defaulted = BTreeSet::from_iter(
            references().filter_map(|reference| reference.default.map(|_| reference.name)),
        );
        let required = references().map(|reference| reference.name);
        let required =
            required.filter(|name| !defaulted.contains(name) && !independent.contains(name));
        let required = BTreeSet::from_iter(required.map(str::to_owned));
        let is_required =
            |part: &TopologyPart| part.variables.iter().any(|name| required.contains(*name));

        // A `MASTER_ADDR` in `env` is not enough: the job may expect its rank and size from us.
        let names_master = is_in_command(&ADDRESS)
            || URL_FLAGS.iter().any(|name| independent.contains(name))
            || ADDRESS.variables.iter().any(is_imported)
            || names_first_pod(context, &args);
        let has_address = names_master || is_set(&ADDRESS);
        let needs_our_service =
            context.master_name.added_subdomain.is_some() || job.workload.needs_variables;
        let has_only_our_address =
            needs_our_service && !context.pod.spec.host_network && !has_address;
        let is_inferred = job.workload.is_plain
            && context.topology.framework == Framework::Pytorch
            && !job.requests_variables;
        let is_present = is_inferred
            && (names_master || ((is_set(&RANK) || is_set(&SIZE)) && !has_only_our_address));

        let computes_rank = args
            .tokens
            .iter()
            .any(|token| RANK_SOURCES.iter().any(|source| token.contains(source)));
        let is_complete = (has_address || is_required(&ADDRESS))
            && (is_set(&RANK) || is_required(&RANK) || computes_rank)
            && (is_set(&SIZE) || is_required(&SIZE));
        let runs_script_file = args.tokens.iter().any(|token| token.ends_with(".sh"));
        let assigns_world_size = args
            .assignments
            .iter()
            .any(|(name, _)| *name == "WORLD_SIZE");
        Self {
            is_present,
            is_partial: is_present && !is_complete && context.topology.pod_count > Some(1),
            has_only_our_address,
            computes_world_size: is_inferred
                && (is_defined(&"NNODES") || independent.contains("NNODES"))
                && (defaulted.contains("WORLD_SIZE")
                    || assigns_world_size
                    || (runs_script_file && !required.contains("WORLD_SIZE"))),
            required,
        }
    }

    /// Whether the trainer must not get `variable`. [`crate::common::launcher`] decides on the
    /// `PET_` variables.
    pub fn withholds(&self, variable: &str) -> bool {
        (self.is_present && !variable.starts_with("PET_") && !self.requires(variable))
            || (self.computes_world_size && variable == "WORLD_SIZE")
    }

    pub fn requires(&self, variable: &str) -> bool {
        self.required.contains(variable)
    }
}

/// Returns the names of the variables and flags whose values are not derived from our variables.
fn find_independent_values<'a>(args: &'a LauncherArgs<'_>) -> BTreeSet<&'a str> {
    let our_variables = COMMON_VARIABLES
        .iter()
        .chain(Framework::Pytorch.variables());
    let mut derived = BTreeSet::from_iter(our_variables.map(|(name, _)| *name));
    let flags = args
        .iter_flags()
        .map(|flag| (flag.name.as_str(), flag.value));
    let flags = flags.filter(|(name, value)| {
        !URL_FLAGS.contains(name) || value.starts_with("tcp://") || value.starts_with("file://")
    });
    let mut independent = BTreeSet::new();
    for (name, value) in args.assignments.iter().copied().chain(flags) {
        match Reference::find_all(value).any(|source| derived.contains(source.name)) {
            true => derived.insert(name),
            false => independent.insert(name),
        };
    }
    independent
}

/// Whether the command contains `HOST.SUBDOMAIN` of the workload's first pod, other than to look it up.
fn names_first_pod(Context { pod, job, .. }: &Context<'_>, args: &LauncherArgs<'_>) -> bool {
    let (Some(Host::Name(first)), false) = (&job.workload.master, pod.spec.subdomain.is_empty())
    else {
        return false;
    };
    let prefix = format!("{}.{}", first.first_label(), pod.spec.subdomain);
    let previous_tokens = std::iter::once(&"").chain(&args.tokens);
    previous_tokens.zip(&args.tokens).any(|(previous, token)| {
        let mut parts = token.split(['=', '/', ':']);
        !LOOKUP_COMMANDS.contains(previous)
            && parts.any(|part| part.trim_start_matches('-').starts_with(&prefix))
    })
}
