//! What the RDS tools share: starting a node, and reading hosts and types of service.

use std::net::{IpAddr, SocketAddr};

use pinwise::{Cards, Error, Result};
use pinwise_rds::{Node, NodeConfig};

use crate::{address, number};

/// The device that `--device` names, or else every card. `pinwise stat` shows their nodes' memory as
/// that of `rds`.
pub(super) fn cards(device: Option<&str>) -> Result<Cards> {
    crate::devices::cards(device, "rds")
}

/// A node on the card that has `address`.
pub(super) fn node(cards: &Cards, address: SocketAddr, config: NodeConfig) -> Result<Node> {
    Node::start_for(cards.clone(), address, config)
}

/// A host with no port. A link-local address keeps its interface.
pub(super) fn host(text: &str) -> Result<SocketAddr> {
    let mut address = address::resolve(text, 0)?;
    if address.port() != 0 {
        return Err(Error::invalid_input(format!("{text:?} has a port, and must be a host alone")));
    }
    address.set_ip(IpAddr::to_canonical(&address.ip()));
    Ok(address)
}

pub(super) fn tos(text: &str) -> Result<u8, String> {
    number::integer(text)?.try_into().map_err(|_| "a type of service is at most 255".into())
}
