//! TCP and HTTP probes. A probe connects to a target's addresses concurrently, and succeeds with
//! the first address that passes.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout_at};

use crate::common::target::{Port, Url};
use crate::waiter::reason::{Failure, Reason};
use crate::waiter::sockets::acquire_socket_permit;

/// The delay between the connections to successive addresses. An unresponsive address then blocks
/// no other, and a healthy first address is usually the only one that gets a connection.
const CONNECT_STAGGER: Duration = Duration::from_millis(25);
const MAX_LOGGED_ADDRESSES: usize = 4;
/// No more of an HTTP response is read.
const MAX_RESPONSE_BYTES: u64 = 4096;
const RESPONSE_BUFFER_BYTES: usize = 256;

/// Why the probe of one address failed.
pub struct ProbeError {
    reason: Reason,
    detail: Option<String>,
}

impl From<Reason> for ProbeError {
    fn from(reason: Reason) -> Self {
        Self {
            reason,
            detail: None,
        }
    }
}

pub struct Probe<'a> {
    pub addresses: &'a [IpAddr],
    pub port: Port,
    /// For each address, from the start of the connection to the end of the exchange.
    pub timeout: Duration,
}

impl Probe<'_> {
    /// Returns the first address that accepts a connection. It sends no data.
    pub async fn check_tcp(&self) -> Result<IpAddr, Failure> {
        let (address, ()) = self
            .run_exchange(Reason::ConnectTimeout, async |_| Ok(()))
            .await?;
        Ok(address)
    }

    /// Returns the first address that answers a GET request for `url` with a 2xx status.
    pub async fn check_http(&self, url: &Url) -> Result<IpAddr, Failure> {
        let exchange = async |stream| send_get_request(stream, url).await;
        let (address, ()) = self.run_exchange(Reason::NoHttpReply, exchange).await?;
        Ok(address)
    }

    /// Runs `exchange` on a connection to each address, and returns the first success. An exchange
    /// that times out fails with `timeout_reason`.
    pub async fn run_exchange<T>(
        &self,
        timeout_reason: Reason,
        exchange: impl AsyncFn(TcpStream) -> Result<T, ProbeError>,
    ) -> Result<(IpAddr, T), Failure> {
        let probe_address = async |address: SocketAddr| {
            let _permit = acquire_socket_permit().await;
            let deadline = Instant::now() + self.timeout;
            let stream = connect(address, deadline).await?;
            timeout_at(deadline, exchange(stream))
                .await
                .unwrap_or(Err(timeout_reason.into()))
        };
        let probe_after_delay = async |index: u32, ip: IpAddr| {
            if index > 0 {
                sleep(CONNECT_STAGGER * index).await;
            }
            let address = SocketAddr::new(ip, self.port.get());
            (address, probe_address(address).await)
        };
        let mut probes: FuturesUnordered<_> = (0..)
            .zip(self.addresses)
            .map(|(index, ip)| probe_after_delay(index, *ip))
            .collect();
        let mut errors = Vec::new();
        while let Some((address, result)) = probes.next().await {
            match result {
                Ok(value) => return Ok((address.ip(), value)),
                Err(error) => {
                    tracing::debug!(%address, reason = %error.reason, "connect failed");
                    errors.push((address, error));
                }
            }
        }
        Err(combine_errors(&errors))
    }
}

/// Returns one failure, with the reason of the address whose probe reached the latest stage.
fn combine_errors(errors: &[(SocketAddr, ProbeError)]) -> Failure {
    let get_stage = |reason: &Reason| match reason {
        Reason::Unreachable => 0,
        Reason::ConnectTimeout => 1,
        Reason::Refused => 2,
        _ => 3,
    };
    let reason = errors
        .iter()
        .map(|(_, error)| error.reason)
        .max_by_key(get_stage);
    let descriptions: Vec<String> = errors
        .iter()
        .take(MAX_LOGGED_ADDRESSES)
        .map(|(address, error)| match &error.detail {
            Some(detail) => format!("{address} ({detail})"),
            None => address.to_string(),
        })
        .collect();
    Failure {
        reason: reason.unwrap_or(Reason::Unreachable),
        detail: descriptions.join(", "),
        nameserver: None,
    }
}

async fn connect(address: SocketAddr, deadline: Instant) -> Result<TcpStream, Reason> {
    match timeout_at(deadline, TcpStream::connect(address)).await {
        // On one host, the ephemeral port may equal the target port, so the socket connects to itself.
        Ok(Ok(stream)) if stream.local_addr().is_ok_and(|local| local == address) => {
            Err(Reason::Refused)
        }
        Ok(Ok(stream)) => Ok(stream),
        Ok(Err(error)) => Err(match error.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => Reason::Refused,
            ErrorKind::TimedOut => Reason::ConnectTimeout,
            _ => Reason::Unreachable,
        }),
        Err(_) => Err(Reason::ConnectTimeout),
    }
}

/// Succeeds on a 2xx status. The response's headers and body are not read.
async fn send_get_request(mut stream: TcpStream, url: &Url) -> Result<(), ProbeError> {
    let request = format!(
        "GET {} HTTP/1.1\r\nHost: {}\r\nUser-Agent: wait-for-master\r\nAccept: */*\r\n\
         Connection: close\r\n\r\n",
        url.path, url.authority
    );
    if stream.write_all(request.as_bytes()).await.is_err() {
        return Err(Reason::NoHttpReply.into());
    }
    match read_final_status(stream).await {
        Some(200..=299) => Ok(()),
        Some(status) => Err(ProbeError {
            reason: Reason::HttpStatus,
            detail: Some(format!("status {status}")),
        }),
        None => Err(Reason::NoHttpReply.into()),
    }
}

/// Returns the status code of the first HTTP response that is not informational (1xx).
pub async fn read_final_status(stream: impl AsyncRead + Unpin) -> Option<u16> {
    let mut reader =
        BufReader::with_capacity(RESPONSE_BUFFER_BYTES, stream.take(MAX_RESPONSE_BYTES));
    let mut read_line = async || {
        let mut line = Vec::new();
        reader.read_until(b'\n', &mut line).await.ok()?;
        line.ends_with(b"\n").then_some(line)
    };
    loop {
        let status = parse_status_line(&String::from_utf8_lossy(&read_line().await?))?;
        if status >= 200 {
            return Some(status);
        }
        // An informational response ends at an empty line.
        while !read_line().await?.trim_ascii().is_empty() {}
    }
}

fn parse_status_line(line: &str) -> Option<u16> {
    let mut fields = line.strip_prefix("HTTP/1.")?.split_ascii_whitespace();
    match fields.nth(1)?.parse() {
        Ok(status @ 100..=999) => Some(status),
        _ => None,
    }
}
