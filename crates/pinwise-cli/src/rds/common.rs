//! What the RDS tools share: starting a node, and reading hosts and types of service.

use std::net::{IpAddr, SocketAddr};

use pinwise::{Budget, Device, Error, Result};
use pinwise_rds::{Node, NodeConfig};

use crate::{address, number};

/// A node whose memory `pinwise stat` shows as its own.
pub(super) fn node(device: &Device, config: NodeConfig) -> Result<Node> {
    Node::start(&device.charged_to(&Budget::process().owner("rds")), config)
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
