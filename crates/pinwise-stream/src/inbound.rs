//! The bytes that the peer has written, in order, wherever they are now.
//!
//! Those that came in Sends are in a ring on the heap, so that their receives can be posted again. Large
//! writes are in the slots that the driver has lent for them. Nothing here touches the device.

use std::collections::VecDeque;

use pinwise::{Buffer, Pool, Result};
use pinwise_runtime::Share;
use tokio::io::ReadBuf;

use crate::{
    config::{CHUNK, OWN_CHUNK},
    flow::Wanted,
    ring::{extend_ring, take_from_ring},
};

/// A run of the stream's bytes.
#[derive(Debug)]
enum Run {
    /// The next so many of the ring.
    Ring(usize),
    /// The first `len` of a slot that the peer can still change. The `tag` is its revocation's.
    Revoking {
        tag: u64,
        len: usize,
    },
    Slot {
        buffer: Buffer,
        read: usize,
        len: usize,
    },
}

#[derive(Debug)]
pub(crate) struct Inbound {
    ring: VecDeque<u8>,
    runs: VecDeque<Run>,
    /// The slots that are lent, being revoked or unread.
    in_use: u32,
    /// The length of those, and of the spare ones.
    held: usize,
    /// How much of that counts against the memory that all streams share.
    shared: usize,
    most_held: usize,
    /// Slots that have been read while the peer wants more. A pool's buffer would have to be cleared,
    /// but these hold only this stream's bytes.
    spares: Vec<Buffer>,
    /// What the peer has asked for.
    wanted: Wanted,
}

impl Inbound {
    pub(crate) fn new(most_held: usize) -> Self {
        Self {
            ring: VecDeque::new(),
            runs: VecDeque::new(),
            in_use: 0,
            held: 0,
            shared: 0,
            most_held,
            spares: Vec::new(),
            wanted: Wanted::default(),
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

    /// The next `len` bytes are in the slot whose revocation has this tag.
    pub(crate) fn push_slot(&mut self, tag: u64, len: usize) {
        self.runs.push_back(Run::Revoking { tag, len });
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
        matches!(self.runs.front(), Some(Run::Ring(_) | Run::Slot { .. }))
    }

    pub(crate) fn set_wanted(&mut self, wanted: Wanted, share: &mut Share) {
        self.wanted = wanted;
        while wanted.slots == 0
            && let Some(spare) = self.spares.pop()
        {
            self.release(spare.len(), share);
        }
    }

    pub(crate) fn has_slots_in_use(&self) -> bool {
        self.in_use > 0
    }

    /// A slot to lend, if the peer wants another and the stream may hold it.
    pub(crate) fn take_slot(
        &mut self,
        has_lent: bool,
        pool: &Pool,
        share: &mut Share,
    ) -> Result<Option<Buffer>> {
        let is_stuck = self.wanted.is_waiting && !has_lent;
        if self.in_use >= self.wanted.slots && !is_stuck {
            return Ok(None);
        }
        let largest = CHUNK.min(1 << self.most_held.ilog2());
        let len = (self.wanted.len as usize).clamp(OWN_CHUNK, largest).next_power_of_two();
        let slot = self.find_slot(len, pool, share)?;
        self.in_use += u32::from(slot.is_some());
        Ok(slot)
    }

    /// A buffer of at least `len` bytes, or a short one if memory is short.
    fn find_slot(
        &mut self,
        mut len: usize,
        pool: &Pool,
        share: &mut Share,
    ) -> Result<Option<Buffer>> {
        while let Some(spare) = self.spares.pop() {
            if spare.len() >= len {
                return Ok(Some(spare));
            }
            self.release(spare.len(), share);
        }
        if len == OWN_CHUNK || self.held + len > self.most_held || !share.try_take(len) {
            if self.held > 0 {
                return Ok(None);
            }
            len = OWN_CHUNK;
        }
        self.held += len;
        self.shared += shared_part(len);
        pool.take_zeroed(len).map(Some).inspect_err(|_| self.release(len, share))
    }

    /// Frees a slot that could not be lent.
    pub(crate) fn drop_slot(&mut self, slot: Buffer, share: &mut Share) {
        self.in_use -= 1;
        self.release(slot.len(), share);
    }

    /// Takes back the slot whose revocation had this tag, and says whether it has bytes.
    pub(crate) fn handle_revoked(
        &mut self,
        revoked: u64,
        buffer: Buffer,
        share: &mut Share,
    ) -> bool {
        for run in self.runs.iter_mut().rev() {
            if let Run::Revoking { tag, len } = *run
                && tag == revoked
            {
                *run = Run::Slot { buffer, read: 0, len };
                return true;
            }
        }
        self.recycle(buffer, share);
        false
    }

    /// What the other streams would gain by a [close](Self::close).
    pub(crate) fn reclaimable(&self) -> usize {
        let unread = self.runs.iter().map(|run| match run {
            Run::Slot { buffer, .. } => shared_part(buffer.len()),
            _ => 0,
        });
        self.shared - unread.sum::<usize>()
    }

    /// The connection has gone, and its loans with it. Only the bytes that can still be read stay.
    pub(crate) fn close(&mut self, share: &mut Share) {
        self.set_wanted(Wanted::default(), share);
        let lost = self.reclaimable();
        self.shared -= lost;
        share.give_back(lost);
    }

    fn recycle(&mut self, slot: Buffer, share: &mut Share) {
        if self.wanted.slots == 0 {
            return self.drop_slot(slot, share);
        }
        self.in_use -= 1;
        self.spares.push(slot);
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
                Some(Run::Slot { buffer, read, len }) => {
                    let count = target.remaining().min(*len - *read);
                    target.put_slice(&buffer[*read..][..count]);
                    *read += count;
                    if read < len {
                        break;
                    }
                }
                _ => break,
            }
            if let Some(Run::Slot { buffer, .. }) = self.runs.pop_front() {
                self.recycle(buffer, share);
                has_freed = true;
            }
        }
        has_freed
    }

    fn release(&mut self, len: usize, share: &mut Share) {
        self.held -= len;
        self.shared -= shared_part(len);
        share.give_back(shared_part(len));
    }
}

/// A stream's own chunk does not count against the memory that all streams share.
fn shared_part(len: usize) -> usize {
    if len > OWN_CHUNK { len } else { 0 }
}
