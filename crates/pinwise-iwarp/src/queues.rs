//! Posted work requests and their completions, in storage that all of an engine's QPs share. It
//! does no I/O, and reads the caller's memory only to copy inline data.

use std::{collections::VecDeque, ptr};

use pinwise_base::{racy, racy::BusError};
use pinwise_verbs::{Completion, Op, RecvRequest, Segment, SendFlags, Status};
use slab::Slab;

use crate::{
    device::{MAX_INLINE, MAX_SEGMENTS},
    gpu::{self, Landing},
    keys::{Accessor, Bind},
    list::{List, Node, Pool},
    wire::rdmap::{AtomicResponse, ReadRequest},
};

/// Inline data of up to this many bytes lives in the request itself.
const SHORT: usize = 16;
/// Up to this many, which is what connections ask for by default, it has small entries of its own.
const LINE: usize = 64;
/// Address space is set aside for at most this many requests of a kind. Past that, storage grows
/// when a new peak is reached.
const MOST_RESERVED: usize = 1 << 16;

/// The length of inline data that could not be read. It is too long for any message, so a post
/// needs no check of its own for that.
pub(crate) const UNREADABLE: u64 = u64::MAX;

/// The local memory of a request.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Payload {
    /// One range, at this address.
    Range(usize),
    /// An entry of [`PayloadStore::lists`].
    Ranges(u32),
    Short([u8; SHORT]),
    /// An entry of [`PayloadStore::lines`].
    Line(u32),
    /// An entry of [`PayloadStore::inline`].
    Inline(u32),
}

impl Payload {
    /// The payload of a request with no segments. No memory has the address 0.
    pub(crate) const EMPTY: Self = Self::Range(0);
}

/// The parts of payloads that do not fit in a request.
#[derive(Debug, Default)]
pub(crate) struct PayloadStore {
    lists: Slab<[Segment; MAX_SEGMENTS]>,
    lines: Slab<[u8; LINE]>,
    inline: Slab<[u8; MAX_INLINE]>,
}

impl PayloadStore {
    /// What a request of several segments takes here.
    pub(crate) const LIST_BYTES: usize = size_of::<(usize, [Segment; MAX_SEGMENTS])>();

    /// What a request with this much inline data takes here.
    pub(crate) fn inline_bytes(len: u32) -> usize {
        let line = size_of::<(usize, [u8; LINE])>();
        match len as usize {
            len if len <= SHORT => 0,
            len if len <= LINE => line,
            // Each kind of entry stays at its own peak.
            _ => line + size_of::<(usize, [u8; MAX_INLINE])>(),
        }
    }

    /// Remembers up to [`MAX_SEGMENTS`] segments, and returns their total length too.
    #[inline(always)]
    pub(crate) fn describe(&mut self, segments: &[Segment]) -> (Payload, u64) {
        match segments {
            [] => (Payload::EMPTY, 0),
            [only] => (Payload::Range(only.address as usize), only.len.into()),
            _ => {
                let mut list = [Segment::default(); MAX_SEGMENTS];
                list[..segments.len()].copy_from_slice(segments);
                (Payload::Ranges(self.lists.insert(list) as u32), total(segments))
            }
        }
    }

    /// Copies up to [`MAX_INLINE`] bytes, and returns their length or [`UNREADABLE`] too.
    ///
    /// # Safety
    ///
    /// The segments are readable.
    #[inline(always)]
    pub(crate) unsafe fn copy(&mut self, segments: &[Segment]) -> (Payload, u64) {
        let gather = |mut into: &mut [u8]| -> Result<(), BusError> {
            for segment in segments {
                let (part, rest) = into.split_at_mut(segment.len as usize);
                let from = ptr::with_exposed_provenance(segment.address as usize);
                // SAFETY: the caller vouches for the segment, and `part` is as long.
                unsafe { racy::copy(from, part.as_mut_ptr(), part.len()) }?;
                into = rest;
            }
            Ok(())
        };
        let len = total(segments);
        if len <= SHORT as u64 {
            let mut bytes = [0; SHORT];
            let len = gather(&mut bytes).map_or(UNREADABLE, |()| len);
            return (Payload::Short(bytes), len);
        }
        if len <= LINE as u64 {
            let index = self.lines.insert([0; LINE]);
            let len = gather(&mut self.lines[index]).map_or(UNREADABLE, |()| len);
            return (Payload::Line(index as u32), len);
        }
        let index = self.inline.insert([0; MAX_INLINE]);
        let len = gather(&mut self.inline[index]).map_or(UNREADABLE, |()| len);
        (Payload::Inline(index as u32), len)
    }

    #[inline(always)]
    pub(crate) fn release(&mut self, payload: &Payload) {
        match *payload {
            Payload::Range(_) | Payload::Short(_) => {}
            Payload::Ranges(index) => {
                self.lists.remove(index as usize);
            }
            Payload::Line(index) => {
                self.lines.remove(index as usize);
            }
            Payload::Inline(index) => {
                self.inline.remove(index as usize);
            }
        }
    }

    /// Where a payload starts, if it is in one piece of the host's memory. It is for reading, on
    /// the terms of `pieces`.
    #[inline(always)]
    pub(crate) fn only_piece(&self, payload: &Payload) -> Option<*const u8> {
        match payload {
            Payload::Ranges(_) => None,
            Payload::Range(start) if *start == 0 || gpu::is_tagged(*start) => None,
            Payload::Range(start) => Some(ptr::with_exposed_provenance(*start)),
            Payload::Short(bytes) => Some(bytes.as_ptr()),
            Payload::Line(index) => Some(self.lines[*index as usize].as_ptr()),
            Payload::Inline(index) => Some(self.inline[*index as usize].as_ptr()),
        }
    }

    /// Visits the pieces of `len` bytes at `offset`, which lie within the payload. Those of inline
    /// data are only for reading, and only while `self` and `payload` are borrowed.
    #[inline(always)]
    pub(crate) fn pieces(
        &self,
        payload: &Payload,
        offset: u32,
        len: u32,
        mut visit: impl FnMut(*mut u8, usize),
    ) {
        let mut offset = offset as usize;
        let mut len = len as usize;
        let at = ptr::with_exposed_provenance_mut::<u8>;
        match payload {
            _ if len == 0 => {}
            Payload::Range(start) => visit(at(start + offset), len),
            Payload::Short(bytes) => visit(bytes[offset..][..len].as_ptr().cast_mut(), len),
            Payload::Line(index) => {
                visit(self.lines[*index as usize][offset..][..len].as_ptr().cast_mut(), len);
            }
            Payload::Inline(index) => {
                visit(self.inline[*index as usize][offset..][..len].as_ptr().cast_mut(), len);
            }
            Payload::Ranges(index) => {
                for segment in &self.lists[*index as usize] {
                    let take = (segment.len as usize).saturating_sub(offset).min(len);
                    if take > 0 {
                        visit(at(segment.address as usize + offset), take);
                    }
                    offset = offset.saturating_sub(segment.len as usize);
                    len -= take;
                }
            }
        }
    }
}

#[inline(always)]
pub(crate) fn total(segments: &[Segment]) -> u64 {
    segments.iter().map(|segment| u64::from(segment.len)).sum()
}

/// What a request on a send queue has to do.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    Op(Op),
    Bind(Bind),
    /// A local operation that has been carried out.
    Done,
    /// It fails, for this reason, once every earlier request has completed.
    Impossible(Status, &'static str),
}

/// A request on a send queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) id: u64,
    pub(crate) work: Work,
    pub(crate) payload: Payload,
    pub(crate) len: u32,
    pub(crate) flags: SendFlags,
    /// It ends with a read or atomic request, and completes with the response.
    pub(crate) awaits: bool,
    /// The provider posted it, so it has no completion even if it fails.
    pub(crate) internal: bool,
}

impl Request {
    /// How many messages it puts on the peer's Send queue.
    pub(crate) fn send_messages(&self) -> u32 {
        match self.work {
            Work::Op(Op::SendImmediate(_)) => 2,
            Work::Op(Op::Send | Op::SendInvalidate(_) | Op::WriteImmediate(..)) => 1,
            _ => 0,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Receive {
    pub(crate) id: u64,
    pub(crate) payload: Payload,
    pub(crate) len: u32,
}

/// What a peer is owed.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Response {
    Read { request: ReadRequest, msn: u32 },
    Atomic(AtomicResponse),
}

#[derive(Debug)]
pub(crate) struct CompletionQueue {
    pub(crate) entries: VecDeque<Completion>,
    /// Send and receive queues that complete here.
    pub(crate) users: usize,
}

#[derive(Debug)]
pub(crate) struct SharedQueue {
    pub(crate) receives: List,
    pub(crate) depth: u32,
    pub(crate) users: usize,
    /// The queue pairs whose Sends wait for a receive, longest first.
    pub(crate) waiting: VecDeque<u32>,
}

/// Where a queue pair takes its receives from.
#[derive(Debug)]
pub(crate) enum Receives {
    Own(List),
    Shared(usize),
}

/// A queue pair's number, and the PD and queues that it is attached to.
#[derive(Debug)]
pub(crate) struct QpAttrs {
    pub(crate) number: u32,
    pub(crate) accessor: Accessor,
    pub(crate) send_cq: usize,
    pub(crate) recv_cq: usize,
    pub(crate) receives: Receives,
}

/// All the queues of an engine.
#[derive(Debug, Default)]
pub(crate) struct Queues {
    pub(crate) completions: Slab<CompletionQueue>,
    pub(crate) shared: Slab<SharedQueue>,
    pub(crate) requests: Pool<Request>,
    pub(crate) receives: Pool<Receive>,
    pub(crate) responses: Pool<Response>,
    pub(crate) store: PayloadStore,
    pub(crate) landing: Landing,
    /// The sum of the depths of the send queues.
    pub(crate) send_slots: usize,
    /// The sum of the depths of the receive queues, shared or not.
    pub(crate) receive_slots: usize,
}

impl Queues {
    /// Makes room for every slot of every queue, so that posting need not allocate.
    pub(crate) fn reserve(&mut self, inline: u32, lists: bool) {
        let sends = self.send_slots.min(MOST_RESERVED);
        let receives = self.receive_slots.min(MOST_RESERVED);
        // The extra nodes are for the empty requests with which a stream opens.
        self.requests.reserve(sends + 16);
        self.receives.reserve(receives);
        self.responses.reserve(1024);
        if inline as usize > SHORT {
            self.store.lines.reserve(sends.min(MOST_RESERVED / 16));
        }
        if inline as usize > LINE {
            self.store.inline.reserve(sends.min(MOST_RESERVED / 16));
        }
        if lists {
            self.store.lists.reserve((sends + receives).min(MOST_RESERVED / 16));
        }
    }

    /// Appends a batch of receives, whose segments have been counted.
    pub(crate) fn post_receives(
        pool: &mut Pool<Receive>,
        store: &mut PayloadStore,
        list: &mut List,
        requests: &[RecvRequest],
        mut segments: &[Segment],
    ) {
        for request in requests {
            let (own, rest) = segments.split_at(request.segments.into());
            segments = rest;
            let (payload, len) = store.describe(own);
            // No message is longer than this, so the rest of the receive could never be used.
            let len = len.try_into().unwrap_or(u32::MAX);
            pool.push(list, Receive { id: request.id, payload, len });
        }
    }

    /// The receives that a queue pair's next messages would take.
    #[inline]
    pub(crate) fn next_receives(&self, attrs: &QpAttrs) -> impl Iterator<Item = (Node, &Receive)> {
        self.receives.iter(match &attrs.receives {
            Receives::Own(list) => list,
            Receives::Shared(index) => &self.shared[*index].receives,
        })
    }

    #[inline]
    pub(crate) fn take_receive(&mut self, attrs: &mut QpAttrs) -> Option<Receive> {
        self.receives.pop(match &mut attrs.receives {
            Receives::Own(list) => list,
            Receives::Shared(index) => &mut self.shared[*index].receives,
        })
    }

    #[inline(always)]
    pub(crate) fn complete(&mut self, cq: usize, completion: Completion) {
        self.completions[cq].entries.push_back(completion);
    }

    /// Ends a request that has no length or extra to report.
    #[inline(always)]
    pub(crate) fn end(&mut self, cq: usize, attrs: &QpAttrs, id: u64, status: Status) {
        self.complete(cq, Completion { id, status, qp_number: attrs.number, ..Default::default() });
    }

    /// Empties a queue pair's own receive queue, with completions if `report`.
    pub(crate) fn flush_receives(&mut self, attrs: &mut QpAttrs, report: bool) {
        while let Receives::Own(list) = &mut attrs.receives
            && let Some(receive) = self.receives.pop(list)
        {
            self.store.release(&receive.payload);
            if report {
                self.end(attrs.recv_cq, attrs, receive.id, Status::Flushed);
            }
        }
    }
}
