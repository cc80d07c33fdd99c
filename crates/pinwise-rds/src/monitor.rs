//! Monitoring through the process that owns an address.
//!
//! A process that has bound a socket answers these calls on the [channel] of
//! `pinwise stat`, for its own user and root. Its pings use its connections.

use std::{
    net::IpAddr,
    sync::{Mutex, Weak},
    time::Duration,
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_ops::{channel, stat};

use crate::{Answer, Node, NodeInfo, Ping, Round, lock, node::Inner, ownership};

const ANSWERS: &str = "rds.answers";
const INFO: &str = "rds.info";
const PING: &str = "rds.ping";
const RESET: &str = "rds.reset";

/// The nodes that have been asked to bind.
static NODES: Mutex<Vec<Weak<Inner>>> = Mutex::new(Vec::new());

/// The pinwise process that owns an address, if there is one that this process can see.
pub fn owner(address: IpAddr) -> Option<u32> {
    ownership::holder(address).map(|(pid, _)| pid).filter(|&pid| pid != 0)
}

/// The pinwise processes that own an address, in order.
pub fn owners() -> Result<Vec<u32>> {
    let mut owners: Vec<_> = ownership::claimed()?.into_iter().filter_map(owner).collect();
    owners.sort_unstable();
    owners.dedup();
    Ok(owners)
}

/// [`Node::info`] of each of a process's nodes.
pub fn info(pid: u32) -> Result<Vec<NodeInfo>> {
    channel::ask(pid, INFO, (), channel::TIMEOUT)
}

/// [`Node::ping`], by the process that owns the round's source. It also returns that node's device.
pub fn ping(pid: u32, round: &Round) -> Result<(String, Vec<Ping>)> {
    round.check()?;
    channel::ask(pid, PING, round, round.timeout + channel::TIMEOUT)
}

/// [`Node::answers`], of the node that owns `source`.
pub fn answers(pid: u32, source: IpAddr, after: Duration) -> Result<Vec<Answer>> {
    channel::ask(pid, ANSWERS, (source, after), channel::TIMEOUT)
}

/// [`Node::reset`] on each of a process's nodes.
pub fn reset(pid: u32, peer: Option<IpAddr>) -> Result<usize> {
    channel::ask(pid, RESET, peer, channel::TIMEOUT)
}

fn nodes() -> Vec<Node> {
    lock(&NODES).iter().filter_map(Weak::upgrade).map(Node).collect()
}

fn node_of(source: IpAddr) -> Result<Node> {
    let source = source.to_canonical();
    let owns = |node: &Node| node.0.shared.with(|protocol| protocol.host(source).is_some());
    let node = nodes().into_iter().find(owns);
    node.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("it does not own {source}")))
}

fn ping_for_another(round: Round) -> Result<(String, Vec<Ping>)> {
    let node = node_of(round.source.ip())?;
    Ok((node.device().name().into(), node.ping(&round)?))
}

/// Opens the channel for a node, unless it is open.
pub(crate) fn serve(node: &Node) -> Result<()> {
    let mut known = lock(&NODES);
    let weak = node.downgrade();
    if known.iter().any(|known| known.ptr_eq(&weak)) {
        return Ok(());
    }
    if !stat::is_served() {
        stat::serve(node.device().domain().owner().budget())?;
    }
    // A node that is shutting down has nothing to tell.
    channel::offer(INFO, |(): ()| Ok(Vec::from_iter(nodes().iter().flat_map(Node::info))))?;
    channel::offer(PING, ping_for_another)?;
    channel::offer(ANSWERS, |(source, after)| Ok(node_of(source)?.answers(after)))?;
    channel::offer(RESET, |peer| Ok(nodes().iter().map(|node| node.reset(peer)).sum::<usize>()))?;
    known.retain(|known| known.strong_count() > 0);
    known.push(weak);
    Ok(())
}
