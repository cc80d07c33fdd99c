//! `--metrics`: this process's HTTP server for Prometheus, which lives until the process ends.

use std::{net::SocketAddr, sync::OnceLock};

use pinwise::{Budget, Error, Result};
use pinwise_ops::metrics::Server;

use crate::{address, output::remark};

static SERVER: OnceLock<Server> = OnceLock::new();

pub(crate) fn start(text: &str) -> Result<()> {
    let no_port = || {
        Error::invalid_input(format!("--metrics {text:?} is not ADDR:PORT"))
            .with_help("give both, as in 127.0.0.1:9464, or 0.0.0.0:9464 for every address")
    };
    let (host, _) = text.trim().rsplit_once(':').ok_or_else(no_port)?;
    // Without brackets, all of an IPv6 address's colons are its own.
    if host.is_empty() || host.contains(':') && !host.ends_with(']') {
        return Err(no_port());
    }
    let address = address::resolve(text, 0)?;
    let server = Server::start(address, Budget::process())
        .map_err(|error| error.context(format_args!("--metrics {address}")))?;
    remark("note", format_args!("metrics are at http://{}/metrics", server.local_addr()));
    SERVER.get_or_init(|| server);
    Ok(())
}

/// Where they are served, if they are.
pub(crate) fn address() -> Option<SocketAddr> {
    SERVER.get().map(Server::local_addr)
}
