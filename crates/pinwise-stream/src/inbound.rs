//! The bytes that the peer has written, in order, wherever they are now.
//!
//! Those that came in Sends are in a ring on the heap, so that their receives can be posted again. Those
//! that were offered wait at the peer until the driver fetches them. Nothing here touches the device.

use std::collections::VecDeque;

use pinwise::{Buffer, Pool, Remote, Result};
use pinwise_runtime::Share;
use tokio::io::ReadBuf;

use crate::{
    config::{CHUNK, OWN_CHUNK, READS},
    ring::{extend_ring, take_from_ring},
};

/// A run of the stream's bytes.
#[derive(Debug)]
enum Run {
    /// The next so many of the ring.
    Ring(usize),
    Offered(Remote),
    /// An RDMA Read is under way.
    Fetching {
        cost: Cost,
        ends_offer: bool,
    },
    Fetched {
        buffer: Buffer,
        read: usize,
        cost: Cost,
    },
}

/// What a fetch counts for.
#[derive(Clone, Copy, Debug)]
struct Cost {
    bytes: usize,
    /// It counts against the memory that all streams share, and not only against this one's.
    is_shared: bool,
}

#[derive(Debug)]
pub(crate) struct Inbound {
    ring: VecDeque<u8>,
    runs: VecDeque<Run>,
    /// The cost of all that is fetched, being fetched or spare.
    held: usize,
    most_held: usize,
    fetching: u32,
    /// Targets that have been read while more bytes were coming. A pool's buffer would have to be
    /// cleared, but these hold only this stream's bytes.
    spares: Vec<(Buffer, Cost)>,
}

impl Inbound {
    pub(crate) fn new(most_held: usize) -> Self {
        Self {
            ring: VecDeque::new(),
            runs: VecDeque::new(),
            held: 0,
            most_held,
            fetching: 0,
            spares: Vec::new(),
        }
    }

    pub(crate) fn push_bytes(&mut self, bytes: &[u8]) {
        extend_ring(&mut self.ring, bytes);
        match self.runs.back_mut() {
            Some(Run::Ring(len)) => *len += bytes.len(),
            _ if !bytes.is_empty() => self.runs.push_back(Run::Ring(bytes.len())),
            _ => {}
        }
    }

    pub(crate) fn push_offer(&mut self, remote: Remote) {
        self.runs.push_back(Run::Offered(remote));
    }

    /// The bytes that came in Sends, and are still here.
    pub(crate) fn unread(&self) -> usize {
        self.ring.len()
    }

    /// Whether all that the peer has written so far was read.
    pub(crate) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Whether [`read`](Self::read) would give something.
    pub(crate) fn is_readable(&self) -> bool {
        matches!(self.runs.front(), Some(Run::Ring(_) | Run::Fetched { .. }))
    }

    /// The target and the source of the next RDMA Read, if one should start. Reads end in this order.
    pub(crate) fn start_fetch(
        &mut self,
        pool: &Pool,
        share: &mut Share,
    ) -> Result<Option<(Buffer, Remote)>> {
        let offered = self.runs.iter().enumerate().find_map(|(index, run)| match run {
            Run::Offered(remote) => Some((index, *remote)),
            _ => None,
        });
        let Some((index, remote)) = offered.filter(|_| self.fetching < READS) else {
            return Ok(None);
        };
        let wanted = remote.len().min(CHUNK).min(self.most_held);
        let Some((target, cost)) = self.take_target(wanted, pool, share)? else { return Ok(None) };
        let len = target.len();
        let ends_offer = len == remote.len();
        self.runs[index] = Run::Fetching { cost, ends_offer };
        if !ends_offer {
            self.runs.insert(index + 1, Run::Offered(remote.slice(len..)?));
        }
        self.fetching += 1;
        Ok(Some((target, remote.slice(..len)?)))
    }

    /// A buffer of `len` bytes, or of fewer if memory is short.
    fn take_target(
        &mut self,
        mut len: usize,
        pool: &Pool,
        share: &mut Share,
    ) -> Result<Option<(Buffer, Cost)>> {
        while let Some((mut spare, cost)) = self.spares.pop() {
            if len <= cost.bytes && spare.set_len(len).is_ok() {
                return Ok(Some((spare, cost)));
            }
            self.release(cost, share);
        }
        // Counting a tiny offer as a chunk bounds the number of runs too.
        let mut cost = Cost { bytes: len.max(OWN_CHUNK), is_shared: true };
        if self.held + cost.bytes > self.most_held || !share.try_take(cost.bytes) {
            if self.held > 0 {
                return Ok(None);
            }
            len = len.min(OWN_CHUNK);
            cost = Cost { bytes: OWN_CHUNK, is_shared: false };
        }
        self.held += cost.bytes;
        let target = pool.take_zeroed(len).inspect_err(|_| self.release(cost, share))?;
        Ok(Some((target, cost)))
    }

    /// Takes the target of the oldest RDMA Read, and says whether that was the last of its offer.
    pub(crate) fn finish_fetch(&mut self, buffer: Buffer) -> bool {
        self.fetching -= 1;
        for run in &mut self.runs {
            if let Run::Fetching { cost, ends_offer } = *run {
                *run = Run::Fetched { buffer, read: 0, cost };
                return ends_offer;
            }
        }
        false
    }

    /// Fills `target` from the runs that are here, and says whether that freed a buffer.
    pub(crate) fn read(&mut self, target: &mut ReadBuf<'_>, share: &mut Share) -> bool {
        let mut has_freed = false;
        while target.remaining() > 0 {
            match self.runs.front_mut() {
                Some(Run::Ring(left)) => {
                    let len = target.remaining().min(*left);
                    take_from_ring(&mut self.ring, len, |bytes| target.put_slice(bytes));
                    *left -= len;
                    if *left > 0 {
                        break;
                    }
                }
                Some(Run::Fetched { buffer, read, .. }) => {
                    let len = target.remaining().min(buffer.len() - *read);
                    target.put_slice(&buffer[*read..][..len]);
                    *read += len;
                    if *read < buffer.len() {
                        break;
                    }
                }
                _ => break,
            }
            if let Some(Run::Fetched { buffer, cost, .. }) = self.runs.pop_front() {
                self.spares.push((buffer, cost));
                has_freed = true;
            }
        }
        if self.runs.is_empty() {
            while let Some((_, cost)) = self.spares.pop() {
                self.release(cost, share);
            }
        }
        has_freed
    }

    fn release(&mut self, cost: Cost, share: &mut Share) {
        self.held -= cost.bytes;
        if cost.is_shared {
            share.give_back(cost.bytes);
        }
    }
}
