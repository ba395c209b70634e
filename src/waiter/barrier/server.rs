//! The master's sockets and timer. They feed events to the [`Coordinator`] and apply its actions.
//!
//! Anyone may connect, so a connection that has not joined gets 10 s and 256 bytes, and is the
//! first to be closed when file descriptors run short.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::{AbortHandle, spawn_local, yield_now};
use tokio::time::{sleep, timeout};

use super::coordinator::{Action, ConnectionId, Coordinator, Event, LOCAL_CONNECTION};
use super::protocol::{
    AttemptOutcome, BarrierSettings, Connection, GREETING, Join, MAX_WORKER_LINE, WORKER_TIMEOUT,
    WorkerMessage,
};
use crate::common::target::Port;
use crate::waiter::wait::master_status::StatusSnapshot;
use crate::waiter::wait::target::WaitContext;
use crate::waiter::wait::{HostfileSource, TargetSet, WaitResult};

/// The kernel lowers this to its own limit.
const LISTEN_BACKLOG: i32 = 65_535;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(10);
const PROGRESS_DELAY: Duration = Duration::from_millis(100);
/// The time for queued messages to be written. Only a long, unread list of hosts can block.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// Lists of hosts extend that timeout, because those of 10,000 ranks add up to gigabytes.
const MIN_BYTES_PER_MILLISECOND: u64 = 10_000;

/// File descriptors for everything but connections to the barrier.
const RESERVED_FILES: u64 = 20;
const MAX_HANDSHAKES: u64 = 1024;
/// File descriptors for the lookups and probes of other targets.
const TARGET_FILES: u64 = 1024;

pub struct Server {
    context: Rc<Context>,
    settings: BarrierSettings,
    _file_limit: FileLimit,
}

/// Shared by the master's main task, the timer's, and one task per connection.
struct Context {
    state: RefCell<State>,
    state_changed: Notify,
}

struct State {
    coordinator: Coordinator,
    /// The tasks of the connections that have not joined, oldest first.
    handshakes: BTreeMap<ConnectionId, AbortHandle>,
    outboxes: BTreeMap<ConnectionId, Outbox>,
    unwritten_bytes: u64,
    release: Option<WaitResult>,
    outcome: Option<AttemptOutcome>,
}

#[derive(Default)]
struct Outbox {
    actions: VecDeque<Action>,
    waker: Option<Waker>,
}

impl Server {
    /// Workers can join as soon as this returns.
    pub fn listen(settings: BarrierSettings) -> Result<Self, String> {
        let (port, size) = (settings.port, settings.world_size);
        let file_limit = FileLimit::raise(size)?;
        let listener = bind_all_addresses(port).map_err(|error| {
            format!("can't listen on port {port}: {error}; give every rank another --barrier-port")
        })?;
        let (job_id, policy) = (settings.job_id.clone(), settings.success_policy.clone());
        let context = Rc::new(Context {
            state: RefCell::new(State {
                coordinator: Coordinator::new(job_id, settings.rank, size, policy),
                handshakes: BTreeMap::new(),
                outboxes: BTreeMap::new(),
                unwritten_bytes: 0,
                release: None,
                outcome: None,
            }),
            state_changed: Notify::new(),
        });
        spawn_local(Rc::clone(&context).accept_connections(listener, file_limit.max_connections));
        spawn_local(Rc::clone(&context).send_ticks());
        Ok(Self {
            context,
            settings,
            _file_limit: file_limit,
        })
    }

    pub fn dispatch(&self, event: Event) {
        self.context.dispatch(event);
    }

    /// Joins the master's own rank once its other targets are ready, and waits for the release.
    pub async fn join(&self, targets: &mut TargetSet<'_>, next_attempt: Option<u32>) -> WaitResult {
        let wait_context = targets.context;
        self.context.state.borrow_mut().outcome = None;
        let release = async {
            targets.wait_for_other_targets().await;
            // The coordinator substitutes the address at which workers reach the master.
            let address = Ipv4Addr::LOCALHOST.into();
            let join = self.settings.build_join(address, next_attempt);
            self.dispatch(Event::Join(LOCAL_CONNECTION, join, address));
            self.context.wait_until(|state| state.release.take()).await
        };
        tokio::select! {
            biased;
            never = self.forward_evictions(wait_context) => match never {},
            result = release => result,
            never = self.log_progress(wait_context) => match never {},
        }
    }

    async fn forward_evictions(&self, wait_context: &WaitContext) -> Infallible {
        let Some(file) = &wait_context.status_file else {
            match pending::<Infallible>().await {}
        };
        let mut forwarded = None;
        let forward = |snapshot: &StatusSnapshot| {
            // The list does not expire: the operator removes an address when a new member has it.
            let status = snapshot.status.as_ref();
            let evicted = status.map_or(Vec::new(), |status| status.evicted_addresses.clone());
            if forwarded.as_ref() != Some(&evicted) {
                forwarded = Some(evicted.clone());
                self.dispatch(Event::Evicted(evicted));
            }
            None
        };
        file.wait_until(forward).await
    }

    async fn log_progress(&self, wait_context: &WaitContext) -> Infallible {
        let interval = self.context.state.borrow().coordinator.get_tick_interval();
        sleep(PROGRESS_DELAY).await;
        loop {
            if let Some(summary) = self.get_missing_ranks_reader()() {
                wait_context.progress.report_barrier_summary(summary);
            }
            sleep(interval).await;
        }
    }

    /// The returned function can be called while the server is borrowed for a wait.
    pub fn get_missing_ranks_reader(&self) -> impl Fn() -> Option<String> + use<> {
        let context = Rc::clone(&self.context);
        move || context.state.borrow().coordinator.describe_missing_ranks()
    }

    pub async fn wait_for_outcome(&self) -> AttemptOutcome {
        self.context.wait_until(|state| state.outcome).await
    }

    pub fn get_flush_timeout(&self) -> Duration {
        let bytes = self.context.state.borrow().unwritten_bytes;
        FLUSH_TIMEOUT + Duration::from_millis(bytes / MIN_BYTES_PER_MILLISECOND)
    }

    /// Waits until every queued message has been written.
    pub async fn flush(&self) {
        let is_flushed = |state: &mut State| (state.unwritten_bytes == 0).then_some(());
        let _ = timeout(
            self.get_flush_timeout(),
            self.context.wait_until(is_flushed),
        )
        .await;
    }
}

impl Context {
    fn dispatch(&self, event: Event) {
        let state = &mut *self.state.borrow_mut();
        for action in state.coordinator.handle_event(event) {
            match action {
                Action::Send(id, _)
                | Action::EnableKeepalive(id)
                | Action::SetTcpTimeout(id, _)
                | Action::Close(id) => {
                    if let Some(outbox) = state.outboxes.get_mut(&id) {
                        state.unwritten_bytes += count_bytes(&action);
                        outbox.actions.push_back(action);
                        outbox.waker.take().into_iter().for_each(Waker::wake);
                    }
                }
                Action::Release { hosts, attempt } => {
                    state.release = Some(WaitResult {
                        master_address: None,
                        hosts: HostfileSource::BarrierRanks(hosts.to_string()),
                        attempt,
                    });
                }
                Action::FinishAttempt(outcome) => state.outcome = Some(outcome),
                Action::LogRefusal(refusal, join) => tracing::warn!(
                    reason = %refusal.to_reason(),
                    from = %join.host.address,
                    rank = u64::from(join.rank),
                    size = u64::from(join.world_size),
                    "refused a waiter at the barrier"
                ),
            }
        }
        self.state_changed.notify_waiters();
    }

    async fn wait_until<T>(&self, find: impl Fn(&mut State) -> Option<T>) -> T {
        loop {
            if let Some(value) = find(&mut self.state.borrow_mut()) {
                return value;
            }
            self.state_changed.notified().await;
        }
    }

    /// No timer runs while the trainers do.
    async fn send_ticks(self: Rc<Self>) {
        let get_interval = |State { coordinator, .. }: &mut State| {
            coordinator
                .is_waiting()
                .then(|| coordinator.get_tick_interval())
        };
        loop {
            sleep(self.wait_until(get_interval).await).await;
            self.dispatch(Event::Tick);
        }
    }

    async fn accept_connections(self: Rc<Self>, listener: TcpListener, max_connections: usize) {
        let count_connections = |state: &State| state.handshakes.len() + state.outboxes.len();
        for id in LOCAL_CONNECTION + 1..ConnectionId::MAX {
            let Ok((stream, _)) = listener.accept().await else {
                // The usual cause is that no file descriptor is left.
                self.abort_oldest_handshake();
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            if count_connections(&self.state.borrow()) >= max_connections {
                self.abort_oldest_handshake();
                yield_now().await;
            }
            let task = spawn_local(Rc::clone(&self).serve_connection(id, stream));
            let handshakes = &mut self.state.borrow_mut().handshakes;
            handshakes.insert(id, task.abort_handle());
        }
    }

    /// A worker joins within one round trip, so the oldest handshake is the least likely to be one.
    fn abort_oldest_handshake(&self) {
        if let Some((_, task)) = self.state.borrow_mut().handshakes.pop_first() {
            task.abort();
        }
    }

    async fn serve_connection(self: Rc<Self>, id: ConnectionId, stream: TcpStream) {
        let own_address = stream.local_addr();
        let mut connection = Connection::new(stream, MAX_WORKER_LINE);
        let handshake = async {
            connection.write_line(GREETING).await;
            Join::parse(&connection.read_line().await?)
        };
        let join = timeout(WORKER_TIMEOUT, handshake).await;
        self.state.borrow_mut().handshakes.remove(&id);
        let (Ok(Some(join)), Ok(own_address)) = (join, own_address) else {
            return;
        };
        let outbox = Outbox::default();
        self.state.borrow_mut().outboxes.insert(id, outbox);
        self.dispatch(Event::Join(id, join, own_address.ip().to_canonical()));
        // The coordinator answers a disconnect with `Close`, unless it has already queued one.
        loop {
            tokio::select! {
                biased;
                action = self.receive_action(id) => match &action {
                    Action::Send(_, text) => {
                        connection.write_text(text).await;
                        self.state.borrow_mut().unwritten_bytes -= count_bytes(&action);
                        self.state_changed.notify_waiters();
                    }
                    Action::EnableKeepalive(_) => connection.enable_keepalive(),
                    Action::SetTcpTimeout(_, timeout) => connection.set_tcp_timeout(*timeout),
                    _ => break,
                },
                line = connection.read_line() => {
                    self.dispatch(match line.as_deref().and_then(WorkerMessage::parse) {
                        Some(message) => Event::Message(id, message),
                        None => Event::Disconnect(id),
                    });
                }
            }
        }
        self.state.borrow_mut().outboxes.remove(&id);
    }

    /// A channel per connection would take several times the memory.
    fn receive_action(&self, id: ConnectionId) -> impl Future<Output = Action> {
        poll_fn(move |context| {
            let mut state = self.state.borrow_mut();
            let outbox = state.outboxes.entry(id).or_default();
            outbox.waker = Some(context.waker().clone());
            outbox
                .actions
                .pop_front()
                .map_or(Poll::Pending, Poll::Ready)
        })
    }
}

fn count_bytes(action: &Action) -> u64 {
    match action {
        Action::Send(_, text) => text.len() as u64,
        _ => 0,
    }
}

/// Listens on both address families, or on IPv4 alone if the host has no IPv6.
fn bind_all_addresses(port: Port) -> io::Result<TcpListener> {
    let bind = |ip: IpAddr| {
        let address = SocketAddr::new(ip, port.get());
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if ip.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(LISTEN_BACKLOG)?;
        TcpListener::from_std(socket.into())
    };
    match bind(Ipv6Addr::UNSPECIFIED.into()) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
            bind(Ipv4Addr::UNSPECIFIED.into())
        }
        result => result,
    }
}

/// Restores `RLIMIT_NOFILE` when dropped, so that COMMAND inherits the original limit.
struct FileLimit {
    original: Rlimit,
    max_connections: usize,
}

impl FileLimit {
    fn raise(rank_count: u32) -> Result<Self, String> {
        let rank_count = u64::from(rank_count);
        let original = getrlimit(Resource::Nofile);
        let get_limit = || getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let desired = rank_count + MAX_HANDSHAKES + TARGET_FILES;
        let current = Some(desired.min(original.maximum.unwrap_or(u64::MAX)));
        if Some(get_limit()) < current {
            // If this fails, the existing limit may still suffice.
            let _ = setrlimit(
                Resource::Nofile,
                Rlimit {
                    current,
                    ..original
                },
            );
        }
        let (limit, required) = (get_limit(), rank_count + RESERVED_FILES);
        if limit < required {
            return Err(format!(
                "a barrier of {rank_count} ranks needs {required} open files, and the limit is \
                 {limit}; raise the hard limit (ulimit -Hn)"
            ));
        }
        Ok(Self {
            original,
            max_connections: (rank_count + MAX_HANDSHAKES).min(limit - RESERVED_FILES + 1) as usize,
        })
    }
}

impl Drop for FileLimit {
    fn drop(&mut self) {
        let _ = setrlimit(Resource::Nofile, self.original);
    }
}
