//! The heap behind ports and paths, which is charged to the budget as their buffers are.
//!
//! A port or path pays for a small queue when it is made. A queue pays for any growth before it
//! grows, and is refunded when it shrinks.

use std::collections::VecDeque;

use pinwise::{Charge, Result};

use super::{Key, Path, cost, history::History, outbox::Outgoing, ports::Port};
use crate::{Datagram, config::Limits};

/// The messages that a port's queue, and a path's, have room for while they rest.
pub(super) const RESTING_DATAGRAMS: usize = 64;
pub(super) const RESTING_OUTGOING: usize = 8;

// Tables grow by doubling and B-tree nodes may be half empty, so each entry counts twice.
pub(super) const PORT_BYTES: usize =
    2 * size_of::<Port>() + RESTING_DATAGRAMS * size_of::<Datagram>();
pub(crate) const PATH_BYTES: usize =
    2 * size_of::<(Path, Key, usize)>() + RESTING_OUTGOING * OUTGOING_BYTES;
pub(crate) const HISTORY_BYTES: usize = 2 * size_of::<(Key, History, Charge)>();
/// A message may move from its path's queue to the list of those held back, which then needs room too.
pub(super) const OUTGOING_BYTES: usize = 2 * size_of::<Outgoing>();

/// What a port's records take once both of its default buffers are full of messages of `len` bytes.
pub(crate) fn port_bytes(limits: &Limits, len: usize) -> usize {
    let entries = |buffer: usize| (buffer.div_ceil(cost(len)) + 1).next_power_of_two();
    PORT_BYTES
        + entries(limits.send_buffer) * OUTGOING_BYTES
        + entries(limits.receive_buffer) * size_of::<Datagram>()
}

/// Gives `queue` room for `len` entries of `entry_bytes`. The first `resting` are paid for, and `growth`
/// pays for a larger queue.
#[inline]
pub(super) fn reserve<T>(
    queue: &mut VecDeque<T>,
    growth: &mut Charge,
    len: usize,
    resting: usize,
    entry_bytes: usize,
) -> Result<()> {
    if len > queue.capacity().max(resting) {
        let capacity = len.next_power_of_two();
        // The old allocation lasts until it has been copied.
        growth.resize(growth.bytes() + capacity * entry_bytes)?;
        queue.reserve_exact(capacity - queue.len());
        growth.resize(capacity * entry_bytes)?;
    }
    Ok(())
}

/// Takes an empty queue back to its resting size.
pub(super) fn shrink<T>(queue: &mut VecDeque<T>, growth: &mut Charge, resting: usize) {
    queue.shrink_to(resting);
    growth.resize(0).expect("only growth can fail");
}
