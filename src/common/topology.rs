//! Finds a job's topology in a process's environment: the master's address, the rank and the world
//! size.
//!
//! Reads the variables that training operators, Slurm's `srun` and Open MPI's `mpirun` set, and
//! TensorFlow's `TF_CONFIG`. The waiter reads its own environment, and the operator a container's.

use std::collections::BTreeMap;

use serde_json::Value;

use super::host_range::{HostRange, split_list};
use super::scalar::{format_value_error, parse_count, parse_index};
use super::target::{Port, Target, parse_port};

/// The variables that can name the master, in order of precedence, each with its port variable.
pub const MASTER_VARIABLES: [(&str, Option<&str>); 6] = [
    ("MASTER_ADDR", Some("MASTER_PORT")),
    ("PET_MASTER_ADDR", Some("PET_MASTER_PORT")),
    ("PET_RDZV_ENDPOINT", None),
    ("JAX_COORDINATOR_ADDRESS", Some("JAX_COORDINATOR_PORT")),
    ("COORDINATOR_ADDRESS", Some("COORDINATOR_PORT")),
    ("LWS_LEADER_ADDRESS", None),
];
pub const TF_CONFIG: &str = "TF_CONFIG";
pub const RANK_VARIABLES: [&str; 3] = ["RANK", "PET_NODE_RANK", "LWS_WORKER_INDEX"];
/// `PET_NNODES` is first because it always counts pods, while Kubeflow's `WORLD_SIZE` counts
/// processes.
pub const SIZE_VARIABLES: [&str; 3] = ["PET_NNODES", "WORLD_SIZE", "LWS_GROUP_SIZE"];
pub const SLURM_JOB_NODES: &str = "SLURM_JOB_NODELIST";
const OPEN_MPI_RANK: &str = "OMPI_COMM_WORLD_RANK";
/// Slurm's step ids from this value up are for steps that start no tasks, such as the shell of `salloc`.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;
const INDEX_VARIABLES: [&str; 2] = ["JAX_PROCESS_ID", "JOB_COMPLETION_INDEX"];

/// Whether a variable with this `value` is treated as set. A `tcp://` value is not, because a
/// Service named `master` makes the kubelet set `MASTER_PORT=tcp://IP:PORT`.
pub fn is_set(value: &str) -> bool {
    !value.trim().is_empty() && !value.trim().starts_with("tcp://")
}

/// Whether `value` is `:PORT`, which torchrun accepts as an endpoint.
pub fn is_port_only(value: &str) -> bool {
    value
        .strip_prefix(':')
        .is_some_and(|rest| parse_index(rest).is_ok())
}

/// A process's variables, without those that fail [`is_set`]. Other programs define them, so an
/// invalid one is skipped, and the next variable for the same value is tried.
#[derive(Debug, Default)]
pub struct Environment(BTreeMap<String, String>);

impl<K: Into<String>, V: AsRef<str>> FromIterator<(K, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut variables = BTreeMap::new();
        for (name, value) in pairs
            .into_iter()
            .filter(|(_, value)| is_set(value.as_ref()))
        {
            variables.insert(name.into(), value.as_ref().trim().to_owned());
        }
        Self(variables)
    }
}

impl Environment {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn parse_variable<T>(
        &self,
        name: &str,
        parse: fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let format_error = |value, problem: String| {
            format_value_error(&format!("environment variable {name}"), value, &problem)
        };
        self.get(name)
            .map(|value| parse(value).map_err(|problem| format_error(value, problem)))
            .transpose()
    }

    fn get_index(&self, name: &str) -> Option<u32> {
        parse_index(self.get(name)?).ok()
    }

    fn get_count(&self, name: &str) -> Option<u32> {
        parse_count(self.get(name)?).ok()
    }

    fn parse_first_valid<T>(
        &self,
        names: &[&str],
        parse: fn(&str) -> Result<T, String>,
    ) -> Option<T> {
        names.iter().find_map(|name| parse(self.get(name)?).ok())
    }

    /// Returns the master from [`MASTER_VARIABLES`], else from `TF_CONFIG`. Fails only if some of
    /// them are invalid and none is valid.
    pub fn find_master(&self) -> Result<Option<Target>, String> {
        let mut first_error = None;
        for (name, port_variable) in MASTER_VARIABLES {
            if self.get(name).is_some_and(is_port_only) {
                continue;
            }
            match self.parse_variable(name, str::parse::<Target>) {
                Ok(Some(target)) => return Ok(Some(self.add_default_port(target, port_variable))),
                Ok(None) => {}
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        match (self.parse_variable(TF_CONFIG, TfConfig::parse), first_error) {
            (Ok(Some(Some(config))), _) => Ok(Some(config.master)),
            (_, Some(error)) | (Err(error), None) => Err(error),
            (Ok(_), None) => Ok(None),
        }
    }

    /// Returns the first node of the Slurm step, which may run on a subset of the job's nodes, or
    /// else the job's first node.
    pub fn find_slurm_master(&self) -> Result<Option<Target>, String> {
        // Under mpirun, the step is that of mpirun's daemons, and lacks mpirun's own node.
        let is_in_step = self.get(OPEN_MPI_RANK).is_none() && !self.is_batch_script();
        let step_nodes = is_in_step.then_some("SLURM_STEP_NODELIST");
        for name in step_nodes.into_iter().chain([SLURM_JOB_NODES]) {
            if let Some(first) = self.parse_variable(name, parse_first_host)? {
                return Ok(Some(self.add_default_port(first, Some("MASTER_PORT"))));
            }
        }
        Ok(None)
    }

    /// Whether this process belongs to a batch script and not to a step. Slurm gives the script
    /// the variables of task 0, although it has started no other task.
    fn is_batch_script(&self) -> bool {
        let step = self.get_index("SLURM_STEP_ID");
        // A job that is submitted from a step, such as an interactive shell, inherits its variables.
        let is_own_step = self.get("SLURM_STEP_NUM_NODES") == self.get("SLURM_NNODES");
        let is_task = is_own_step && step.is_some_and(|step| step < FIRST_SPECIAL_STEP);
        !is_task && self.get("SLURM_TASK_PID").is_some() && self.get(OPEN_MPI_RANK).is_none()
    }

    fn add_default_port(&self, mut target: Target, port_variable: Option<&str>) -> Target {
        if target.port.is_none() {
            target.port = self.parse_first_valid(port_variable.as_slice(), parse_port);
        }
        target
    }

    pub fn is_tensorflow_master(&self) -> bool {
        let config = self
            .parse_first_valid(&[TF_CONFIG], TfConfig::parse)
            .flatten();
        config.is_some_and(|config| config.is_master)
    }

    pub fn find_rank(&self) -> Option<u32> {
        self.parse_first_valid(&RANK_VARIABLES, parse_index)
    }

    /// Whether `PET_NNODES` is a range, `MIN:MAX`.
    pub fn is_elastic(&self) -> bool {
        self.get("PET_NNODES")
            .is_some_and(|nodes| nodes.contains(':'))
    }

    /// Returns the number of pods, or `None` for an elastic job.
    pub fn find_world_size(&self) -> Option<u32> {
        if self.is_elastic() {
            return None;
        }
        self.parse_first_valid(&SIZE_VARIABLES, parse_count)
    }

    /// Returns the index that is used as the rank if nothing else gives one.
    pub fn find_index(&self) -> Option<u32> {
        self.parse_first_valid(&INDEX_VARIABLES, parse_index)
    }

    pub fn has_master_port(&self) -> bool {
        let mut names = MASTER_VARIABLES.iter().filter_map(|(_, port)| *port);
        names.any(|name| self.get(name).is_some())
    }

    /// Returns an error message for each rank, size or port variable that can't be parsed.
    pub fn list_invalid_variables(&self) -> Vec<String> {
        let mut errors = Vec::new();
        for name in RANK_VARIABLES {
            errors.extend(self.parse_variable(name, parse_index).err());
        }
        if !self.is_elastic() {
            for name in SIZE_VARIABLES {
                errors.extend(self.parse_variable(name, parse_count).err());
            }
        }
        for name in MASTER_VARIABLES.iter().filter_map(|(_, port)| *port) {
            errors.extend(self.parse_variable(name, parse_port).err());
        }
        errors
    }
}

/// Returns the first host of a Slurm node list such as `gpu[07-09],cpu1`.
fn parse_first_host(list: &str) -> Result<Target, String> {
    let range: HostRange = split_list(list).next().unwrap_or_default().parse()?;
    range.expand().next().unwrap_or_default().parse()
}

/// Derived ports are below Linux's ephemeral range. A prime count spreads similar ids.
const PORT_COUNT: u16 = 8999;
const FIRST_BARRIER_PORT: u16 = 11000;
const FIRST_MASTER_PORT: u16 = 20000;

/// This process as one of the tasks that Slurm's `srun` or Open MPI's `mpirun` has started.
///
/// Several torchruns on one node form one group, but each numbers its own `LOCAL_RANK` from 0.
#[derive(Clone)]
pub struct Task {
    pub rank: u32,
    pub size: u32,
    /// The rank among the tasks on this node.
    pub local_rank: Option<u32>,
    /// Identifies one `srun` (as `JOB.RESTARTS.STEP`) or `mpirun` (as `PMIX_NAMESPACE`). It gives
    /// the default `--job-id`, barrier port and `MASTER_PORT`.
    pub run_id: Option<String>,
}

impl Task {
    pub fn from_environment(environment: &Environment) -> Option<Self> {
        // Under mpirun, Slurm's rank and size describe mpirun's own daemons.
        match environment.get(OPEN_MPI_RANK) {
            Some(_) => Self::from_open_mpi(environment),
            None => Self::from_slurm(environment),
        }
    }

    fn from_open_mpi(environment: &Environment) -> Option<Self> {
        Some(Self {
            rank: environment.get_index(OPEN_MPI_RANK)?,
            size: environment.get_count("OMPI_COMM_WORLD_SIZE")?,
            local_rank: environment.get_index("OMPI_COMM_WORLD_LOCAL_RANK"),
            run_id: environment.get("PMIX_NAMESPACE").map(str::to_owned),
        })
    }

    fn from_slurm(environment: &Environment) -> Option<Self> {
        let node_count = environment.get_count("SLURM_NNODES")?;
        let job_task_count = environment.get_count("SLURM_NTASKS").unwrap_or(node_count);
        let size = match environment.is_batch_script() {
            true if job_task_count > 1 || node_count > 1 => return None,
            true => 1,
            false => environment
                .get_count("SLURM_STEP_NUM_TASKS")
                .unwrap_or(job_task_count),
        };
        // Node 0 is always the first in the node list, which is the master. Task 0 need not run there.
        let rank_variable = if size == node_count {
            "SLURM_NODEID"
        } else {
            "SLURM_PROCID"
        };
        let step = environment.get_index("SLURM_STEP_ID").unwrap_or(0);
        Some(Self {
            rank: environment.get_index(rank_variable)?,
            size,
            local_rank: environment.get_index("SLURM_LOCALID"),
            run_id: get_slurm_job_id(environment).map(|job| format!("{job}.{step}")),
        })
    }

    pub fn derive_master_port(&self) -> Option<Port> {
        self.derive_port(FIRST_MASTER_PORT)
    }

    pub fn derive_barrier_port(&self) -> Option<Port> {
        self.derive_port(FIRST_BARRIER_PORT)
    }

    /// Hashes `run_id` to a port, because two runs may share their first node, and the workers of
    /// one must not join the master of the other. About one pair of runs in 9,000 collides; if both
    /// barriers listen on one node at once, the second master exits 1.
    fn derive_port(&self, first_port: u16) -> Option<Port> {
        let hash_byte =
            |hash: u32, byte: u8| (hash * 257 + u32::from(byte)) % u32::from(PORT_COUNT);
        Port::new(first_port + self.run_id.as_ref()?.bytes().fold(0, hash_byte) as u16)
    }
}

/// Returns `JOB.RESTARTS`, because a requeued job keeps its `SLURM_JOB_ID`.
pub fn get_slurm_job_id(environment: &Environment) -> Option<String> {
    let job = environment.get_index("SLURM_JOB_ID")?;
    let restarts = environment.get_index("SLURM_RESTART_COUNT");
    Some(format!("{job}.{}", restarts.unwrap_or(0)))
}

/// Whether this is the batch script of a multi-node job, which Slurm runs on the first node only.
pub fn is_multi_node_batch_script(environment: &Environment) -> bool {
    environment.is_batch_script() && environment.get_count("SLURM_NNODES") > Some(1)
}

/// Whether `task` is task 0 but not on node 0, as `srun --distribution=arbitrary` allows.
pub fn is_first_task_on_later_node(environment: &Environment, task: &Task) -> bool {
    task.rank == 0
        && environment.get(OPEN_MPI_RANK).is_none()
        && environment.get_index("SLURM_NODEID") > Some(0)
}

/// The master is the first task of the first of these roles that has one.
const MASTER_ROLES: [&str; 3] = ["chief", "master", "worker"];

/// TensorFlow's `TF_CONFIG`:
/// `{"cluster": {ROLE: ["HOST:PORT", ...]}, "task": {"type": ROLE, "index": N}}`.
#[derive(Debug, PartialEq, Eq)]
pub struct TfConfig {
    pub master: Target,
    /// Whether the task with this `TF_CONFIG` is the master.
    pub is_master: bool,
}

impl TfConfig {
    /// Returns `None` for a valid value that names no master, as a single-process job has.
    pub fn parse(text: &str) -> Result<Option<Self>, String> {
        let config: Value =
            serde_json::from_str(text).map_err(|error| format!("expected JSON: {error}"))?;
        let find_first_task = |role: &'static str| {
            // A sparse cluster maps indexes to addresses.
            let tasks = &config["cluster"][role];
            Some((role, tasks.get(0).or_else(|| tasks.get("0"))?))
        };
        let Some((role, address)) = MASTER_ROLES.into_iter().find_map(find_first_task) else {
            return Ok(None);
        };
        let master = address
            .as_str()
            .map_or_else(|| Err("expected \"host:port\"".to_owned()), str::parse)
            .map_err(|problem| format!("cluster.{role}[0]: {problem}"))?;
        let index = &config["task"]["index"];
        let is_master =
            config["task"]["type"] == role && (index.is_null() || index == 0 || index == "0");
        Ok(Some(Self { master, is_master }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::sample::{select, subsequence};
    use serde_json::json;

    const ROLES: &[&str] = &["chief", "master", "worker", "ps"];

    #[test]
    fn invalid_address_error_names_its_json_path() {
        let error = TfConfig::parse(r#"{"cluster": {"chief": ["a b:1"]}}"#).unwrap_err();
        assert!(error.starts_with("cluster.chief[0]:"), "{error}");
    }

    proptest! {
        #[test]
        fn master_is_chief_else_master_else_worker(
            roles in subsequence(ROLES, 0..=4), own_role in select(ROLES), index in 0..2,
        ) {
            let tasks = |role| json!([format!("{role}-0:1"), "other:1"]);
            let cluster: Value = roles.iter().map(|role| (*role, tasks(role))).collect();
            let task = json!({"type": own_role, "index": index});
            let text = json!({"cluster": cluster, "task": task}).to_string();
            let expected = roles.first().filter(|role| **role != "ps").map(|role| TfConfig {
                master: format!("{role}-0:1").parse().unwrap(),
                is_master: *role == own_role && index == 0,
            });
            prop_assert_eq!(TfConfig::parse(&text), Ok(expected));
        }
    }
}
