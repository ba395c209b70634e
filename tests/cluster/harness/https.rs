//! A minimal blocking HTTPS client, so that polling and load generation use little CPU time.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

pub struct Https {
    stream: BufReader<StreamOwned<ClientConnection, TcpStream>>,
    /// Sent with every request; each ends in CRLF.
    pub headers: String,
}

impl Https {
    pub fn connect(address: SocketAddr, name: &str, authorities: &[u8]) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authorities).flatten());
        #[expect(deprecated, reason = "ring is the provider that the operator links")]
        let config =
            ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let tls =
            ClientConnection::new(Arc::new(config), name.to_owned().try_into().unwrap()).unwrap();
        let tcp = TcpStream::connect_timeout(&address, Duration::from_secs(5))?;
        tcp.set_nodelay(true)?;
        tcp.set_read_timeout(Some(Duration::from_secs(300)))?;
        Ok(Self {
            stream: BufReader::new(StreamOwned::new(tls, tcp)),
            headers: format!("Host: {name}\r\n"),
        })
    }

    /// A PATCH is a JSON patch if its body is a list, and a merge patch otherwise.
    pub fn request(&mut self, method: &str, path: &str, body: &str) -> io::Result<(u16, String)> {
        let (status, length) = self.send(method, path, body)?;
        let mut reply = vec![0; length.unwrap_or(0)];
        self.stream.read_exact(&mut reply)?;
        while let Some(chunk) = if length.is_none() {
            self.read_chunk()?
        } else {
            None
        } {
            reply.extend(chunk);
        }
        Ok((status, String::from_utf8_lossy(&reply).into_owned()))
    }

    /// Starts a watch, and returns its events one line at a time.
    pub fn watch(mut self, path: &str) -> impl Iterator<Item = String> + use<> {
        assert_eq!(self.send("GET", path, "").unwrap().0, 200);
        let mut buffer = Vec::new();
        std::iter::from_fn(move || {
            while !buffer.ends_with(b"\n") {
                buffer.extend(self.read_chunk().ok()??);
            }
            let text = String::from_utf8(std::mem::take(&mut buffer)).unwrap();
            Some(text.lines().map(str::to_owned).collect::<Vec<_>>())
        })
        .flatten()
    }

    /// Returns the status, and the body's length unless it is chunked.
    fn send(&mut self, method: &str, path: &str, body: &str) -> io::Result<(u16, Option<usize>)> {
        let kind = match method {
            "PATCH" if body.starts_with('[') => "json-patch+json",
            "PATCH" => "merge-patch+json",
            _ => "json",
        };
        let (headers, length) = (&self.headers, body.len());
        let request = format!(
            "{method} {path} HTTP/1.1\r\n{headers}Content-Type: application/{kind}\r\nContent-Length: {length}\r\n\r\n{body}"
        );
        // A server that refuses a request may close before it is all sent, and its reply says more than the error.
        let _ = self.stream.get_mut().write_all(request.as_bytes());
        let status = self
            .read_line()?
            .split(' ')
            .nth(1)
            .and_then(|code| code.parse().ok());
        let status = status.ok_or(io::ErrorKind::UnexpectedEof)?;
        // "No Content", as for the log of a pod with no node yet, comes with neither a length nor chunks.
        let mut length = (status == 204).then_some(0);
        loop {
            match self.read_line()?.to_ascii_lowercase().split_once(": ") {
                Some(("content-length", value)) => length = value.parse().ok(),
                Some(_) => {}
                None => return Ok((status, length)),
            }
        }
    }

    fn read_chunk(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut chunk =
            vec![0; usize::from_str_radix(&self.read_line()?, 16).map_err(io::Error::other)?];
        self.stream.read_exact(&mut chunk)?;
        self.read_line()?;
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    }

    fn read_line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.stream.read_line(&mut line)?;
        Ok(line.trim_end().to_owned())
    }
}
