//! This process's memory and traffic, for Prometheus to scrape.
//!
//! With the feature `http`, `Server` answers `GET /metrics`. A program that has an HTTP server of its own
//! sends [`text`] from there.
//!
//! ```
//! # fn main() -> pinwise::Result<()> {
//! let text = pinwise_ops::metrics::text(&pinwise::Budget::new(1 << 20))?;
//! assert!(text.contains("\npinwise_budget_bytes 1048576\n"));
//! # Ok(()) }
//! ```

#[cfg(feature = "http")]
mod server;

use pinwise::{Budget, Result};

#[cfg(feature = "http")]
pub use self::server::{MAX_SCRAPERS, Server, TIMEOUT};
use crate::stat::{self, Stat};

/// The `Content-Type` of [`text`].
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The metrics of `budget`, and of the traffic that it pays for. They are those of
/// [`stat::prometheus`] without the `pid` label, so that a series goes on across a restart.
pub fn text(budget: &Budget) -> Result<String> {
    Ok(stat::encode(vec![(Vec::new(), Stat::own(budget)?)]))
}
