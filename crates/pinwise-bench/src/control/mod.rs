//! The control connection, over which the two ends exchange perftest's records. It is TCP, or with
//! `-R` or `-z` a queue pair of its own.
//!
//! Only the thread that called `serve` or `connect` uses it. Nothing here touches the queue pairs
//! under test.

mod cm;
mod connection;
mod dial;
mod listener;
mod pending;
mod wait;

pub(crate) use connection::{Background, Control, canonical};
pub(crate) use dial::{dial, retry};
pub(crate) use listener::{ControlListener, dropped, listen, listen_everywhere};
pub use pending::{Greeted, PendingClients};
pub(crate) use wait::sleep_on;
