//! Asking Linux's server whether it still has a path that the client has lost.
//!
//! That server knows no fences. But it forgets a path only after the path's requests have ended, and its
//! answer to a request to connect shows whether it has. A probe is such a request, with the lost path's UUID,
//! from the addresses of a path that is up:
//!
//! | Answer | Means |
//! |---|---|
//! | `ECONNRESET` | It still has the path |
//! | `EEXIST` | It has not, and would make a new one but for the addresses, which are taken |
//! | `ENXIO` | It no longer has the session |
//! | An acceptance | It has not, and has made a new one |

use std::time::Duration;

use pinwise::{ConnectionConfig, ConnectionId, Demand, Error, ErrorKind, Result};
use pinwise_runtime::{Backoff, Context};

use super::{PathAddress, path::PathConnections};
use crate::wire::{ConnectRequest, Rejection};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
/// The server logs a line for each probe.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The questions after one lost path.
pub(super) struct Probe {
    join: ConnectRequest,
    /// The one that awaits its answer.
    pub(super) connection: Option<ConnectionId>,
    /// How many there have been, so that the paths that are up take turns.
    pub(super) sent: usize,
    pub(super) backoff: Backoff,
}

impl Probe {
    /// `lost` is how that path had asked to connect.
    pub(super) fn new(lost: ConnectRequest) -> Self {
        Self {
            join: ConnectRequest { may_start: false, ..lost },
            connection: None,
            sent: 0,
            backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE),
        }
    }

    pub(super) fn send(
        &mut self,
        cx: &mut Context<'_>,
        via: PathAddress,
        up: &PathConnections,
    ) -> Result<()> {
        let demand = Demand::new(0).extra_sends("unused", 1).extra_receives("unused", 1);
        let mut config = ConnectionConfig::new().domain(&up.domain).demand(&demand);
        if let Some(source) = via.source {
            config = config.source((source, 0).into());
        }
        let connection = cx.on_device(&up.device)?.create(&config, None)?;
        cx.connect(connection, via.server, &self.join.emit());
        self.connection = Some(connection);
        self.sent += 1;
        Ok(())
    }

    /// Its connection has closed. Says whether the server has shown that the lost path is gone.
    pub(super) fn handle_closed(&mut self, cx: &mut Context<'_>, cause: &Error) -> bool {
        let rejected = self.connection.take().filter(|_| cause.kind() == ErrorKind::Rejected);
        let info = rejected.and_then(|connection| cx.worker().info(connection).ok());
        let refusal = info.and_then(|info| Rejection::parse(&info.peer_data));
        refusal.is_some_and(|refusal| [libc::EEXIST, libc::ENXIO].contains(&refusal.errno))
    }

    /// Ends it, so that a late answer is not taken for one about the path's next connections.
    pub(super) fn cancel(self, cx: &mut Context<'_>) {
        if let Some(connection) = self.connection {
            cx.close(connection, Error::new(ErrorKind::Disconnected, "the probe is over"));
        }
    }
}
