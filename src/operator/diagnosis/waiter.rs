//! Finds the waiter container in a pod, injected or written by a user, and parses its target from
//! its arguments and environment.
//!
//! If a user put the waiter in front of the trainer's command, the pod's status is the same before
//! and after the wait. A wrong address or a blocked port is still diagnosed for it, but not a
//! closed port.

use k8s_openapi::jiff::Timestamp;

use crate::common::args::{Args, DEFAULT_BARRIER_PORT, ParsedTarget, Role};
use crate::common::framework::{DEFAULT_PORT, Framework};
use crate::common::host_range::HostRange;
use crate::common::target::{Target, Url};
use crate::operator::api::record::InjectionRecord;
use crate::operator::k8s::names::NAME;
use crate::operator::k8s::pod::{Container, Pod};
use crate::operator::k8s::pod_status::ContainerStatus;
use crate::operator::model::pod_state::PodState;
use crate::operator::model::progress::WaiterState;

/// The waiter's options, as far as the pod's spec determines them.
pub struct WaiterArgs {
    pub container: String,
    /// `None` if it depends on a value that only the kubelet knows.
    pub target: Option<Target>,
    pub probes: bool,
    /// The port is PyTorch's default, and nothing shows that the trainer uses it.
    pub is_port_assumed: bool,
    /// `None` if the waiter uses no barrier.
    pub barrier_port: Option<i32>,
}

/// A pod that has a waiter.
#[derive(Clone, Copy)]
pub struct Waiter<'a> {
    pub pod: &'a Pod,
    pub state: &'a PodState,
    pub args: &'a WaiterArgs,
}

impl WaiterArgs {
    /// Returns `None` if `pod` has no waiter. For a waiter that a user wrote, also fills in
    /// `record` as admission would have.
    pub fn from_pod(pod: &Pod, record: &mut InjectionRecord) -> Option<Self> {
        let container = match &record.waiter {
            Some(name) => pod.containers().find(|container| container.name == *name)?,
            None => pod.containers().find(|container| is_waiter(container))?,
        };
        let options = parse_options(pod, container);
        let (explicit, url) = find_explicit_targets(&options);
        let has_port = explicit
            .as_ref()
            .is_some_and(|target| target.port.is_some());
        let master = explicit.or_else(|| options.environment.find_master().ok()?);
        let has_master = master.is_some() || url.is_none();
        let probes = !has_master || options.probe.unwrap_or(has_port);
        let target = master.or(url);
        let port = target.as_ref().and_then(|target| target.port);
        if record.waiter.is_none() {
            record.waiter = Some(container.name.clone());
            record.wrapped = pod
                .spec
                .containers
                .iter()
                .any(|app| app.name == container.name);
            record.is_master |= has_master && has_master_role(&options);
            record.master = target.as_ref().map(|target| target.host.to_string());
        }
        // An admin's template may be a shell script, whose arguments we can't parse.
        let recorded = record.master_service.as_ref().or(record.master.as_ref());
        let recorded = recorded.and_then(|host| host.parse().ok());
        let has_barrier_port = options.barrier && options.get_error("barrier-port").is_none();
        let barrier_port = options.barrier_port.unwrap_or(DEFAULT_BARRIER_PORT);
        Some(Self {
            container: container.name.clone(),
            target: recorded.map(|host| Target { host, port }).or(target),
            probes,
            is_port_assumed: !probes
                && port.is_some_and(|port| port.get() == DEFAULT_PORT)
                && options.framework == Framework::None,
            barrier_port: has_barrier_port.then_some(barrier_port.get().into()),
        })
    }
}

impl<'a> Waiter<'a> {
    pub fn get_container_status(&self) -> Option<&'a ContainerStatus> {
        self.pod.status.find_container(&self.args.container)
    }

    pub fn is_master(&self) -> bool {
        self.state.record.is_master
    }

    /// It is false again while the waiter waits for its group to restart.
    pub fn has_passed(&self) -> bool {
        !self.state.is_blocked()
    }

    /// Whether the pod's status can't show if the wait is over.
    pub fn is_state_unknown(&self) -> bool {
        self.state.waiter == WaiterState::Unobservable
    }

    /// `None` if the waiter has not started, or has passed.
    pub fn get_wait_start_time(&self) -> Option<Timestamp> {
        if self.state.has_passed_waiter() {
            return self.state.group_wait_since;
        }
        let status = self.get_container_status()?;
        match status.get_last_termination() {
            Some(_) => Some(self.pod.creation_time()),
            None => status.running_since(),
        }
    }
}

/// Whether `container` runs the waiter, and not its installer.
fn is_waiter(container: &Container) -> bool {
    let has_waiter_name = |path: &str| {
        let file = path.rsplit('/').next().unwrap_or_default();
        file.split([':', '@']).next() == Some(NAME)
    };
    let runs_waiter = match container.command.first() {
        Some(program) => has_waiter_name(program),
        None => container.name == NAME || has_waiter_name(&container.image),
    };
    let mut arguments = container.command.iter().chain(&container.args);
    runs_waiter && !arguments.any(|argument| argument.starts_with("--install"))
}

/// Parses the container's arguments and variables with the waiter's own parser. A `$(NAME)` that
/// only the kubelet can expand stays unexpanded, and an invalid option keeps its default.
fn parse_options(pod: &Pod, container: &Container) -> Args {
    let values = container
        .env
        .resolve(|path| pod.resolve_field_ref(path), &[]);
    let expand = |text: &String| values.expand(text).unwrap_or_else(|| text.clone());
    let arguments = container.command.iter().skip(1).chain(&container.args);
    let arguments = arguments
        .take_while(|argument| *argument != "--")
        .map(expand);
    let variables = container.env.iter().map(|variable| {
        let value = values.get(&variable.name).unwrap_or(&variable.value);
        (variable.name.clone(), value.to_owned())
    });
    let command_line = std::iter::once(NAME.to_owned()).chain(arguments);
    Args::from_command_line_lossy(command_line, variables.collect())
}

/// Returns the first `HOST[:PORT]` target, which is the master, and the first URL target.
fn find_explicit_targets(options: &Args) -> (Option<Target>, Option<Target>) {
    let (mut master, mut url) = (None, None);
    let ranges = options
        .targets
        .iter()
        .filter_map(|text| text.parse::<HostRange>().ok());
    for text in ranges.filter_map(|range| range.expand().next()) {
        match text.parse() {
            Ok(ParsedTarget::Target(target)) => master = master.or(Some(target)),
            Ok(ParsedTarget::Url(Url { host, port, .. })) => {
                url = url.or(Some(Target {
                    host,
                    port: Some(port),
                }));
            }
            Err(_) => {}
        }
    }
    (master, url)
}

/// Whether `--role` is `master`, or is `auto` with rank 0.
fn has_master_role(options: &Args) -> bool {
    match options.role {
        Role::Master => true,
        Role::Worker => false,
        Role::Auto => options.rank.or(options.environment.find_rank()) == Some(0),
    }
}
