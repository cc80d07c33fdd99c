//! The `tracing` events that every protocol has: a connection is up, has ended, or was refused.
//!
//! The runtime emits them for its handlers. A transport calls [`refused`] only for a refusal that ends
//! no connection, and emits its other events with `tracing`'s own macros: a constant message, and
//! whatever varies in fields.

use std::net::SocketAddr;

use pinwise::Error;
use tracing::warn;

/// Logs that `what`, such as "a call", was refused to `peer`. The event names the error's
/// [limit](Error::limit), by which a program finds the setting that would lift it.
#[cold]
pub fn refused(what: &'static str, peer: SocketAddr, error: &Error) {
    warn!(%peer, %error, limit = error.limit(), help = error.help(), "refused {what}");
}
