//! The `tracing` events that every protocol has: a connection is up, has ended, or was refused.
//!
//! The runtime emits them for its handlers. A transport calls [`refused`] only for a refusal that ends
//! no connection, and emits its other events with `tracing`'s own macros: a constant message, and
//! whatever varies in fields.

use std::net::SocketAddr;

use pinwise::{Device, Error, ErrorKind};
use tracing::{error, info, warn};

/// Logs that `what`, such as "a call", was refused to `peer`. The event names the error's
/// [limit](Error::limit), by which a program finds the setting that would lift it.
#[cold]
pub fn refused(what: &'static str, peer: SocketAddr, error: &Error) {
    warn!(%peer, %error, limit = error.limit(), help = error.help(), "refused {what}");
}

#[cold]
pub(crate) fn failed(error: &Error) {
    error!(%error, limit = error.limit(), help = error.help(), "a server has failed");
}

#[cold]
pub(crate) fn connected(peer: SocketAddr, device: &Device) {
    info!(%peer, device = device.name(), "connected");
}

/// Logs the end of a connection. It is a warning if the peer was at fault or met a limit, and this end had
/// accepted it. An end that dials tries again or tells its caller, who then has the error.
#[cold]
pub(crate) fn closed(peer: SocketAddr, is_accepted: bool, error: &Error) {
    let is_orderly = error.kind() == ErrorKind::Disconnected && error.limit().is_none();
    if is_accepted && !is_orderly {
        warn!(%peer, %error, limit = error.limit(), help = error.help(), "lost a connection");
    } else {
        info!(%peer, %error, "closed");
    }
}
