//! A launcher's job: which rank this is, and how the ranks find rank 0 and are let in.

mod door;
mod handshake;
mod join;
mod launcher;
#[allow(unsafe_code)]
mod pmix;

use std::{net::SocketAddr, process::Command};

use pinwise::Result;
use pinwise_base::address::resolve_all;

#[cfg(any(fuzzing, test))]
pub(crate) use self::handshake::{Answer, Claim};
pub(crate) use self::{door::Door, handshake::nonce, launcher::Place};
pub use self::{
    join::take_part,
    launcher::{Job, TOKEN_VARIABLE},
};
use crate::net::look_up;

impl Place {
    /// Its addresses, with any port.
    async fn addresses(&self) -> Result<Vec<SocketAddr>> {
        let place = self.clone();
        look_up(move || {
            resolve_all(place.name(), 0).or_else(|error| match &place {
                Self::SlurmNode(node) => resolve_all(&node_address(node).ok_or(error)?, 0),
                Self::Host(_) => Err(error),
            })
        })
        .await
    }
}

/// The `NodeAddr` by which Slurm itself reaches a node.
fn node_address(node: &str) -> Option<String> {
    let output = Command::new("scontrol").args(["show", "node", "--", node]).output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    text.split_whitespace().find_map(|word| word.strip_prefix("NodeAddr=")).map(str::to_owned)
}
