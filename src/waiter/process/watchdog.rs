//! Handles the signals that stop the waiter, and enforces `--timeout`.
//!
//! The main thread can block on I/O, as when a file or standard error is a pipe with no peer. So a
//! watchdog thread receives the signals and tracks the deadline. It gives the main thread
//! [`GRACE_PERIOD`] to exit normally, and then exits the process itself.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::task::Poll;
use std::time::Duration;
use std::{fs, io, process, thread};

use futures_util::FutureExt;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::exit::{Exit, TerminationLog};

const SIGHUP: u8 = 1;
const SIGINT: u8 = 2;
const SIGQUIT: u8 = 3;
pub const SIGTERM: u8 = 15;
/// USR1 and USR2, with which a scheduler may ask for a checkpoint, and WINCH.
pub const FORWARDED_SIGNALS: [u8; 3] = [10, 12, 28];

/// How long the main thread has to exit after a signal or the deadline.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// Limits the watchdog's write of the exit message, which may block too.
const REPORT_TIMEOUT: Duration = Duration::from_millis(100);
const BLOCKED_MESSAGE: &str = "blocked on I/O; a file that it uses, or its standard error, \
    may be a pipe with no reader or writer";

#[derive(Clone, Default)]
struct WatchdogConfig {
    deadline: Option<Instant>,
    termination_log: TerminationLog,
    /// The supervisor forwards signals to COMMAND, which has no time limit to exit.
    has_child: bool,
    /// The container's stop signal, which is then handled like TERM.
    stop_signal: Option<u8>,
}

pub struct Watchdog {
    pub start_time: Instant,
    /// The time from which `--timeout` counts.
    wait_start_time: Cell<Instant>,
    config: watch::Sender<WatchdogConfig>,
    /// The first signal that the watchdog thread has received.
    signal_rx: watch::Receiver<Option<u8>>,
}

impl Watchdog {
    pub fn start() -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let signals = runtime.block_on(async { SignalListener::listen(&[]) })?;
        let (config, mut config_rx) = watch::channel(WatchdogConfig::default());
        let (signal_tx, signal_rx) = watch::channel(None);
        thread::Builder::new().spawn(move || {
            let exit =
                runtime.block_on(wait_for_exit_condition(signals, &signal_tx, &mut config_rx));
            let log = config_rx.borrow().termination_log.clone();
            force_exit(exit, log)
        })?;
        Ok(Self {
            start_time: Instant::now(),
            wait_start_time: Cell::new(Instant::now()),
            config,
            signal_rx,
        })
    }

    /// Sets the deadline to `timeout` after the start of the process.
    pub fn arm(&self, timeout: Option<Duration>, termination_log: TerminationLog) {
        self.config.send_replace(WatchdogConfig {
            deadline: timeout.map(|timeout| self.start_time + timeout),
            termination_log,
            ..WatchdogConfig::default()
        });
    }

    pub fn add_stop_signal(&self, number: u8) {
        self.config
            .send_modify(|config| config.stop_signal = Some(number));
    }

    pub fn get_termination_log(&self) -> TerminationLog {
        self.config.borrow().termination_log.clone()
    }

    /// Until [`rearm`](Self::rearm), neither the deadline nor a signal forces an exit.
    pub fn disarm_for_child(&self) {
        self.config
            .send_modify(|config| (config.deadline, config.has_child) = (None, true));
    }

    /// Sets the deadline to `timeout` from now.
    pub fn rearm(&self, timeout: Option<Duration>) {
        self.wait_start_time.set(Instant::now());
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        self.config
            .send_modify(|config| (config.deadline, config.has_child) = (deadline, false));
    }

    pub fn extend_deadline(&self, extra: Duration) {
        self.config
            .send_modify(|config| config.deadline = config.deadline.map(|time| time + extra));
    }

    pub fn clear_deadline(&self) {
        self.config.send_modify(|config| config.deadline = None);
    }

    /// Runs `future` until it completes, `timeout` expires or a signal arrives. In the last two
    /// cases, the error includes the result of `describe_pending`.
    pub async fn run_with_timeout<T>(
        &self,
        future: impl Future<Output = T>,
        timeout: Option<Duration>,
        describe_pending: impl Fn() -> String,
    ) -> Result<T, Exit> {
        let expiry = async {
            let Some(timeout) = timeout else {
                return pending().await;
            };
            // Polls `future` once, even if `timeout` has expired during the process's startup.
            tokio::task::yield_now().await;
            sleep_until(self.wait_start_time.get() + timeout).await;
            humantime::format_duration(timeout)
        };
        // Thousands of busy targets would exhaust the task's cooperative budget and starve these.
        let expiry = tokio::task::unconstrained(expiry);
        let signal = tokio::task::unconstrained(self.wait_for_signal());
        tokio::select! {
            biased;
            signal = signal => {
                Err(Exit::signal(signal, &format!("waiting for {}", describe_pending())))
            }
            timeout = expiry => {
                let pending = describe_pending();
                Err(Exit::timed_out(format!("timed out after {timeout} waiting for {pending}")))
            }
            result = future => Ok(result),
        }
    }

    /// Returns the first stop signal's number, even if it arrived before this call.
    pub async fn wait_for_signal(&self) -> u8 {
        let mut signal_rx = self.signal_rx.clone();
        loop {
            if let Some(number) = *signal_rx.borrow_and_update() {
                return number;
            }
            if signal_rx.changed().await.is_err() {
                return pending().await;
            }
        }
    }
}

/// Runs on the watchdog thread. Completes if the process still exists [`GRACE_PERIOD`] after a
/// signal or the deadline.
async fn wait_for_exit_condition(
    mut signals: SignalListener,
    signal_tx: &watch::Sender<Option<u8>>,
    config_rx: &mut watch::Receiver<WatchdogConfig>,
) -> Exit {
    loop {
        let WatchdogConfig {
            deadline,
            stop_signal,
            ..
        } = *config_rx.borrow_and_update();
        let _ = stop_signal.map(|number| signals.add(number));
        let expiry = async {
            match deadline {
                Some(deadline) => sleep_until(deadline + GRACE_PERIOD).await,
                None => pending().await,
            }
        };
        tokio::select! {
            number = signals.recv() => {
                signal_tx.send_replace(Some(number));
                let _ = config_rx.wait_for(|config| !config.has_child).await;
                thread::sleep(GRACE_PERIOD);
                return Exit::signal(number, BLOCKED_MESSAGE);
            }
            () = expiry => return Exit::timed_out(format!("timed out while {BLOCKED_MESSAGE}")),
            Ok(()) = config_rx.changed() => {}
        }
    }
}

fn force_exit(exit: Exit, log: TerminationLog) -> ! {
    let code = exit.code;
    let _ = thread::Builder::new().spawn(move || exit.report(&log));
    thread::sleep(REPORT_TIMEOUT);
    process::exit(code.into())
}

/// PID 1 gets no default signal actions, so every signal that stops the waiter needs a handler.
pub struct SignalListener(Vec<(u8, Signal)>);

impl SignalListener {
    /// Handles TERM, INT, QUIT, HUP and `extra_signals`.
    pub fn listen(extra_signals: &[u8]) -> io::Result<Self> {
        let numbers = [SIGTERM, SIGINT, SIGQUIT]
            .into_iter()
            .chain(extra_signals.iter().copied())
            .chain((!is_sighup_ignored()).then_some(SIGHUP));
        let mut signals = Self(Vec::new());
        for number in numbers {
            signals.add(number)?;
        }
        Ok(signals)
    }

    /// Does nothing if the signal is already handled.
    pub fn add(&mut self, number: u8) -> io::Result<()> {
        if self.0.iter().all(|(handled, _)| *handled != number) {
            self.0
                .push((number, signal(SignalKind::from_raw(number.into()))?));
        }
        Ok(())
    }

    pub fn discard_pending(&mut self) {
        while self.recv().now_or_never().is_some() {}
    }

    /// Returns the number of the next signal. Cancel-safe.
    pub async fn recv(&mut self) -> u8 {
        poll_fn(|context| {
            let received = self.0.iter_mut().find_map(|(number, signal)| {
                signal.poll_recv(context).is_ready().then_some(*number)
            });
            received.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Detects `nohup`, which a handler would undo for the waiter and for COMMAND.
fn is_sighup_ignored() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored_mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored_mask.is_some_and(|mask| mask & (1 << (SIGHUP - 1)) != 0)
}
