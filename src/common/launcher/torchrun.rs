//! Chooses the `PET_` variables for torchrun, which reads the default of each flag from one.
//!
//! A run on one node hangs if it gets our rank and size. A run on several nodes trains alone without
//! them, and reports success.

use super::args::{Flag, Launch, Launcher, LauncherArgs, find_flag, is_local_host};
use super::tokens::Reference;
use super::trainer::{Adjustments, RDZV_ENDPOINT, Trainer};
use crate::common::framework::{DEFAULT_PORT, MAX_VALUE_BYTES};
use crate::common::target::{Host, join_host_port};

/// How long an elastic torchrun waits for a late pod. A static one has the same timeout.
const JOIN_TIMEOUT_SECONDS: u32 = 600;
/// Bounds the time that a large script costs.
const MAX_VARIABLES: usize = 1024;
const UNKNOWN_VALUE: &str = "$";
const PET_VARIABLES: &[&str] = &[
    "PET_MASTER_PORT",
    "PET_MASTER_ADDR",
    "PET_NODE_RANK",
    "PET_NNODES",
];

/// The options of one torchrun, from its flags and otherwise from the user's `PET_` variables.
pub struct TorchrunOptions {
    nnodes: Option<String>,
    backend: String,
    endpoint: Option<String>,
    master_addr: Option<String>,
    has_node_rank: bool,
    is_standalone: bool,
    /// `PET_RDZV_ENDPOINT` would override its `--master-addr` or `--master-port`.
    has_address_flag: bool,
    /// It has no address, or its address is the master that the waiter waits for.
    uses_our_master: bool,
    /// A sourced file may change the variable in its endpoint.
    may_import_endpoint: bool,
    /// No unexpanded variable could hold more flags.
    has_visible_flags: bool,
    /// No value above depends on the shell.
    is_certain: bool,
}

impl TorchrunOptions {
    /// Returns the options of each torchrun in the command. If there is none, returns those that a
    /// torchrun in a script file would get.
    pub fn find_all(trainer: &Trainer<'_>, args: &LauncherArgs<'_>) -> Vec<Self> {
        let variables = ShellVariables::new(trainer, args);
        let launches = args.iter_launches(Launcher::Torchrun);
        let read_options = |launch| Self::from_launch(&variables, Some(launch), &args.other_flags);
        let mut runs = Vec::from_iter(launches.map(read_options));
        if runs.is_empty() {
            // Otherwise the other flags are more likely those of another program.
            let names_torchrun =
                |token: &&str| token.ends_with("torchrun") || token.contains("torch.distributed.");
            let is_forwarded = find_flag(&args.other_flags, "standalone").is_some()
                || args.tokens.iter().any(names_torchrun);
            let flags = if is_forwarded {
                &args.other_flags[..]
            } else {
                &[]
            };
            runs.push(Self::from_launch(&variables, None, flags));
        }
        runs
    }

    fn from_launch(
        variables: &ShellVariables<'_>,
        launch: Option<&Launch<'_>>,
        other_flags: &[Flag<'_>],
    ) -> Self {
        let trainer = variables.trainer;
        let has_visible_flags = launch
            .and_then(|launch| launch.program)
            .is_some_and(|program| {
                !program.starts_with('$') || variables.expand(program).ends_with(".py")
            });
        let other_flags = if has_visible_flags { &[] } else { other_flags };
        let get_flag = |name: &str| {
            launch
                .and_then(|launch| launch.get_flag(name))
                .or_else(|| find_flag(other_flags, name))
        };
        let get_option = |name: &str| match get_flag(name) {
            Some(value) => Some(variables.expand(value)),
            None => (trainer.get_own_variable)(&format!(
                "PET_{}",
                name.to_uppercase().replace('-', "_")
            )),
        };
        let uses_shell = |name: &str| {
            get_flag(name).is_some_and(|value| value.contains('$') && !value.starts_with("$("))
        };
        let (endpoint, master_addr) = (get_option("rdzv-endpoint"), get_option("master-addr"));
        let master = (trainer.get_variable)("PET_MASTER_ADDR");
        let is_our_master = |address: &String| {
            master
                .as_ref()
                .is_some_and(|master| is_same_host(master, address))
        };
        Self {
            nnodes: get_option("nnodes"),
            backend: get_option("rdzv-backend").unwrap_or_else(|| "static".into()),
            has_node_rank: get_option("node-rank").is_some(),
            is_standalone: get_option("standalone").is_some_and(|value| value != "0"),
            has_address_flag: get_flag("master-addr")
                .or(get_flag("master-port"))
                .is_some(),
            uses_our_master: endpoint
                .as_ref()
                .or(master_addr.as_ref())
                .is_none_or(is_our_master),
            may_import_endpoint: variables.has_imports && uses_shell("rdzv-endpoint"),
            has_visible_flags,
            is_certain: launch.is_some_and(Launch::is_literal)
                && !["nnodes", "rdzv-endpoint", "master-addr"]
                    .into_iter()
                    .any(uses_shell),
            endpoint,
            master_addr,
        }
    }

    fn get_address(&self) -> Option<&str> {
        self.endpoint.as_deref().or(self.master_addr.as_deref())
    }

    /// Returns the minimum and maximum from `--nnodes=N` or `--nnodes=MIN:MAX`.
    fn parse_node_range(&self) -> Option<(u32, u32)> {
        let text = self.nnodes.as_ref()?;
        let (min, max) = text.split_once(':').unwrap_or((text, text));
        Some((min.parse().ok()?, max.parse().ok()?))
    }

    fn has_single_node_flag(&self) -> bool {
        self.is_standalone || self.parse_node_range() == Some((1, 1))
    }

    /// Whether it runs on one node: by its flags, or as it has no `--nnodes` and another master.
    fn is_single_node(&self) -> bool {
        let may_be_our_master =
            |address: &str| address.contains('$') && address.contains("MASTER_ADDR");
        let has_other_master = !self.uses_our_master
            && !self.get_address().is_some_and(may_be_our_master)
            && !self.backend.starts_with("etcd");
        self.has_single_node_flag() || (self.nnodes.is_none() && has_other_master)
    }

    /// Whether it visibly lacks the size, rank or address that a run on several nodes needs.
    fn is_incomplete(&self) -> bool {
        let lacks_rank_or_address =
            self.backend == "static" && (!self.has_node_rank || self.get_address().is_none());
        self.has_visible_flags && (self.nnodes.is_none() || lacks_rank_or_address)
    }

    /// Returns why it is certain not to join the other pods. `has_size` is whether it gets `PET_NNODES`.
    pub fn explain_isolation(&self, trainer: &Trainer<'_>, has_size: bool) -> Option<&'static str> {
        let host = self
            .get_address()
            .map(|address| strip_port(address).parse());
        let is_local =
            matches!(host, Some(Ok(host)) if is_local_host(&host)) && !self.uses_our_master;
        let lacks_size = self.nnodes.is_none() && !has_size;
        let rules = [
            (
                self.has_single_node_flag(),
                "torchrun is given --standalone or --nnodes=1; leave that out, or give it both if another run follows",
            ),
            (
                is_local && (lacks_size || trainer.is_master == Some(false)),
                "torchrun's address is the pod itself; leave that out",
            ),
            (
                lacks_size && !trainer.framework.is_pytorch(),
                "nothing tells torchrun of the others; set the framework pytorch",
            ),
            (
                lacks_size,
                "nothing tells torchrun how many they are; give it --nnodes",
            ),
        ];
        rules
            .into_iter()
            .find_map(|(applies, cause)| (applies && self.is_certain).then_some(cause))
    }
}

/// Adds the `PET_` variables that `runs` need, and withholds those that would break them.
pub fn add_adjustments(
    trainer: &Trainer<'_>,
    args: &LauncherArgs<'_>,
    runs: &[TorchrunOptions],
    adjustments: &mut Adjustments,
) {
    let (single_node, runs): (Vec<&TorchrunOptions>, Vec<&TorchrunOptions>) =
        runs.iter().partition(|run| run.is_single_node());
    // With both `--standalone` and `--nnodes`, torchrun reads none of our variables.
    if single_node
        .iter()
        .any(|run| !run.is_standalone || run.nnodes.is_none())
    {
        if trainer.pod_count != Some(1) || trainer.has_own_topology {
            adjustments.withheld = PET_VARIABLES;
        }
        return;
    }
    if trainer.has_own_topology {
        // Beside a complete run, one with no `--nnodes` is meant for this pod alone.
        let needs_variables = runs
            .iter()
            .any(|run| run.is_incomplete() && run.nnodes.is_some())
            || (!runs.is_empty() && runs.iter().all(|run| run.is_incomplete()));
        if !needs_variables {
            adjustments.withheld = PET_VARIABLES;
        } else if runs.iter().any(|run| run.master_addr.is_some()) {
            adjustments.withheld = &["PET_MASTER_PORT"];
        }
    }
    let Some(first) = runs.first() else { return };
    let is_c10d = runs.iter().all(|run| run.backend == "c10d");
    // The static backend uses this endpoint anyway, and a c10d run in a script file needs it.
    let accepts_endpoint = |run: &&TorchrunOptions| {
        let has_peers =
            trainer.pod_count > Some(1) || run.parse_node_range().is_some_and(|(_, max)| max > 1);
        let is_redundant =
            trainer.has_only_our_address && run.backend == "static" && !run.has_address_flag;
        run.endpoint.is_none() && (is_c10d || (is_redundant && has_peers))
    };
    // accelerate starts its processes with torchrun, so the endpoint would override its flags too.
    let overrides_accelerate = args
        .iter_launches(Launcher::Accelerate)
        .any(|launch| launch.has_any_flag(&["main-process-ip", "main-process-port"]));
    if runs.iter().all(accepts_endpoint) && !overrides_accelerate {
        let port = (trainer.get_variable)("PET_MASTER_PORT");
        let port = port.or(is_c10d.then(|| DEFAULT_PORT.to_string()));
        if let Some((host, port)) = (trainer.get_variable)("PET_MASTER_ADDR").zip(port) {
            adjustments
                .variables
                .push((RDZV_ENDPOINT, join_host_port(&host, port)));
        }
    }
    if is_c10d && (first.endpoint.is_some() || !adjustments.variables.is_empty()) {
        // A single-node run in the same pod would read `is_host` too.
        let is_our_store =
            first.endpoint.is_none() || (first.uses_our_master && !first.may_import_endpoint);
        let knows_host = single_node.is_empty() && is_our_store;
        let conf = build_rdzv_conf(
            first,
            trainer.is_master.filter(|_| knows_host),
            trainer.pod_count,
        );
        adjustments.variables.push(("PET_RDZV_CONF", conf));
        adjustments.uses_c10d = true;
    }
}

/// Returns the value of `PET_RDZV_CONF` for the c10d backend.
fn build_rdzv_conf(run: &TorchrunOptions, is_host: Option<bool>, pod_count: Option<u32>) -> String {
    // The master's name resolves while it still pulls its image, and the default is only 60 s.
    let mut conf = format!("read_timeout={JOIN_TIMEOUT_SECONDS}");
    // torchrun guesses `is_host` wrongly behind a Service, and on the host's network.
    if let Some(is_host) = is_host {
        conf += &format!(",is_host={}", u8::from(is_host));
    }
    // torchrun starts at once with MAX nodes, and otherwise `last_call_timeout` after MIN have
    // joined. A job with fewer than MAX pods would always wait for all of that timeout.
    if run
        .parse_node_range()
        .is_some_and(|(min, max)| min < max && Some(max) <= pod_count)
    {
        let join_timeout = 2 * JOIN_TIMEOUT_SECONDS;
        conf += &format!(",last_call_timeout={JOIN_TIMEOUT_SECONDS},join_timeout={join_timeout}");
    }
    conf
}

/// Returns the host of `HOST[:PORT]`, either of which may be an unexpanded variable.
fn strip_port(address: &str) -> &str {
    match address.rsplit_once(':') {
        Some((host, _)) if host.ends_with(']') || !host.contains(':') => host,
        _ => address,
    }
}

/// IP addresses must be equal. A name matches its own abbreviation, as `a.b` does `a.b.ns.svc`.
fn is_same_host(first: &str, second: &str) -> bool {
    let (first, second) = (strip_port(first), strip_port(second));
    match (first.parse(), second.parse()) {
        (Ok(Host::Name(first)), Ok(Host::Name(second))) => {
            let mut labels = first.as_str().split('.').zip(second.as_str().split('.'));
            labels.all(|(first, second)| first.eq_ignore_ascii_case(second))
        }
        (Ok(first), Ok(second)) => first == second,
        _ => first == second,
    }
}

/// The values of the variables that the script assigns. An unknown value contains a `$`.
struct ShellVariables<'a> {
    trainer: &'a Trainer<'a>,
    assigned: Vec<(&'a str, String)>,
    has_imports: bool,
}

impl<'a> ShellVariables<'a> {
    fn new(trainer: &'a Trainer<'a>, args: &LauncherArgs<'a>) -> Self {
        let has_imports = args.imports_variables || args.assignments.len() > MAX_VARIABLES;
        let mut variables = Self {
            trainer,
            assigned: Vec::new(),
            has_imports,
        };
        for &(name, value) in args.assignments.iter().take(MAX_VARIABLES) {
            let value = variables.expand(value);
            match variables
                .assigned
                .iter_mut()
                .find(|(other, _)| *other == name)
            {
                // Which assignment runs depends on control flow.
                Some((_, earlier)) if *earlier != value => *earlier = UNKNOWN_VALUE.into(),
                Some(_) => {}
                None => variables.assigned.push((name, value)),
            }
        }
        variables
    }

    /// Expands a reference at the start of `value`, as in `$MASTER_ADDR:29400`.
    fn expand(&self, value: &str) -> String {
        let text = match value.strip_prefix('$') {
            _ if value.len() > MAX_VALUE_BYTES => return UNKNOWN_VALUE.into(),
            Some(text) => text,
            None => return value.into(),
        };
        let Reference {
            name,
            default,
            suffix,
        } = Reference::parse(text);
        let expanded = match self.assigned.iter().find(|(other, _)| *other == name) {
            Some((_, value)) => Some(value.clone()),
            // Such a job gets none of our variables for which it has a default.
            None if default.is_some() && self.trainer.has_own_topology => {
                (self.trainer.get_own_variable)(name)
            }
            None => (self.trainer.get_variable)(name),
        };
        let expanded =
            expanded.or_else(|| Some(self.expand(default.filter(|_| !self.has_imports)?)));
        let expanded = expanded.filter(|text| text.len() <= MAX_VALUE_BYTES);
        expanded.map_or_else(|| value.into(), |text| text + suffix)
    }
}
