//! The server and program that `rpc ping` and `rpc bench` call, and connecting to them.

use std::{net::SocketAddr, time::Duration};

use pinwise::{Error, ErrorKind, Pool, Result};
use pinwise_rpc::{Client, ClientConfig, Endpoint, PORT, Request};

use super::test_program;
use crate::{
    address::resolve,
    number::{bytes, count, duration, integer},
};

/// The program number of NFS (RFC 1813).
const NFS: u32 = 100_003;

fn program(text: &str) -> Result<u32, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "pinwise" => Ok(test_program::NUMBER),
        "nfs" => Ok(NFS),
        other => word(other).map_err(|_| "not `pinwise`, `nfs` or a program's number".to_owned()),
    }
}

fn word(text: &str) -> Result<u32, String> {
    integer(text)?.try_into().map_err(|_| format!("more than {}", u32::MAX))
}

/// Whom to call.
#[derive(Clone, Debug, clap::Args)]
pub(super) struct Target {
    /// The server
    #[arg(value_name = "HOST[:PORT]")]
    host: String,
    /// The program to call: `pinwise` (that of `rpc serve`), `nfs`, or a number
    #[arg(long, value_parser = program, default_value = "pinwise")]
    pub program: u32,
    /// The version of that program [default: 3 for nfs, else 1]
    #[arg(long, value_name = "N", value_parser = word)]
    program_version: Option<u32>,
    /// The connections to make
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    connections: u32,
    /// The longest message without chunks, if the server agrees [default: 4k for calls, 8k for replies]
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    inline: Option<usize>,
    /// How long connecting, and each call, may take
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "10s")]
    timeout: Duration,
}

/// The connections to a server.
pub(super) struct Connected {
    pub server: SocketAddr,
    /// The card that they began on.
    pub device: String,
    pub clients: Vec<Client>,
}

impl Target {
    pub(super) fn connect(&self, endpoint: &Endpoint, config: ClientConfig) -> Result<Connected> {
        let server = resolve(&self.host, PORT)?;
        let device = endpoint.route(None, server)?;
        let pool = Pool::new(device.domain())?;
        let mut config = config.pool(&pool);
        if let Some(bytes) = self.inline {
            config = config.inline_size(bytes);
        }
        let config = config.timeout(self.timeout).connect_timeout(self.timeout);
        let clients =
            (0..self.connections).map(|_| Client::connect(endpoint, server, config.clone()));
        let clients = clients.collect::<Result<_>>()?;
        Ok(Connected { server, device: device.name().into(), clients })
    }

    pub(super) fn request(&self, client: &Client, procedure: u32) -> Request {
        let usual = if self.program == NFS { 3 } else { 1 };
        client.request(self.program, self.program_version.unwrap_or(usual), procedure)
    }

    pub(super) fn explain(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Unsupported if self.program == test_program::NUMBER => {
                error.with_help("for an NFS server, add `--program nfs`")
            }
            _ => error,
        }
    }
}
