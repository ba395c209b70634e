//! Fixtures for the barrier: a job of real waiters, and a peer whose messages the test scripts.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use crate::harness::sandbox::{Sandbox, WaiterProcess, find_closed_port, wait_until};

pub const GREETING: &str = "wait-for-master barrier 1";

pub struct Job {
    pub sandbox: Sandbox,
    pub port: u16,
    pub world_size: u32,
}

impl Job {
    pub fn new(world_size: u32) -> Self {
        Self {
            sandbox: Sandbox::with_all_names(),
            port: find_closed_port(),
            world_size,
        }
    }

    pub fn format_arguments(&self, rank: u32) -> String {
        let (port, world_size) = (self.port, self.world_size);
        format!("--barrier --barrier-port {port} --world-size {world_size} --rank {rank}")
    }

    pub fn start(&self, rank: u32, options: &str) -> WaiterProcess {
        let arguments = format!("m {} {options}", self.format_arguments(rank));
        self.sandbox.start(&arguments)
    }

    /// Connects to the master's barrier and reads its greeting.
    pub fn connect(&self) -> Peer {
        let connect = || TcpStream::connect(("127.0.0.1", self.port)).ok();
        let mut peer = Peer::new(wait_until("the barrier", connect));
        assert_eq!(peer.read_line(), GREETING);
        peer
    }

    pub fn join(&self, rank: u32) -> Peer {
        let mut peer = self.connect();
        let world_size = self.world_size;
        peer.write_line(&format!("join {rank} {world_size} 127.0.0.1 1 false "));
        peer
    }
}

/// The test's end of a barrier connection.
pub struct Peer(BufReader<TcpStream>);

impl Peer {
    pub fn new(stream: TcpStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn get_stream(&self) -> &TcpStream {
        self.0.get_ref()
    }

    /// Ignores errors, because the waiter may have closed the connection.
    pub fn write_line(&mut self, line: &str) {
        let _ = self.0.get_mut().write_all(format!("{line}\n").as_bytes());
    }

    /// Returns an empty string once the connection is closed.
    pub fn read_line(&mut self) -> String {
        let mut line = String::new();
        let _ = self.0.read_line(&mut line);
        line.trim_end().to_owned()
    }
}
