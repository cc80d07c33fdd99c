//! `--metrics`: this process's HTTP server for Prometheus, which lives until the process ends.

use std::{net::SocketAddr, sync::OnceLock};

use pinwise::{Budget, Result};
use pinwise_base::system::explain_unbound;
use pinwise_ops::metrics::Server;

use crate::{address, output::remark};

static SERVER: OnceLock<Server> = OnceLock::new();

pub(crate) fn start(text: &str) -> Result<()> {
    let address = address::resolve_local(text, None).map_err(|error| error.context("--metrics"))?;
    let server = Server::start(address, Budget::process()).map_err(|error| {
        explain_unbound(error, address.ip()).context(format_args!("--metrics {address}"))
    })?;
    remark("note", format_args!("metrics are at http://{}/metrics", server.local_addr()));
    SERVER.get_or_init(|| server);
    Ok(())
}

/// Where they are served, if they are.
pub(crate) fn address() -> Option<SocketAddr> {
    SERVER.get().map(Server::local_addr)
}
