//! Takes receives from a QP's own queue or from an SRQ, fills them and completes them.

use zerocopy::FromBytes;

use super::{
    Setback,
    keys::{Source, Unreachable},
    read_record,
    wqe::Segment,
};
use crate::kernel::{
    Kernel, Result,
    abi::{
        mlx5::{Cqe, CqeKind, Data, END_OF_LIST, SCATTER_BYTES, SharedLink, Syndrome},
        verbs::{access, async_event},
    },
    verbs::prefix,
};

/// How far the card has come with an SRQ.
#[derive(Default)]
pub(crate) struct SrqProgress {
    /// The slots form a list, since receives complete in any order. This is the next one.
    slot: u16,
    taken: u16,
    /// How many are known to be posted.
    posted: u16,
}

/// What a receive's completion tells, besides a length.
#[derive(Clone, Copy)]
pub(super) struct Notice {
    pub(super) kind: CqeKind,
    /// The immediate data, or the key to invalidate.
    pub(super) value: u32,
    pub(super) is_solicited: bool,
    /// A datagram's sender, as a CQE's `flags_rqpn` and `slid`.
    pub(super) sender: (u32, u16),
}

impl Default for Notice {
    fn default() -> Self {
        Self { kind: CqeKind::Send, value: 0, is_solicited: false, sender: (0, 0) }
    }
}

/// The next receive of a QP.
struct Receive {
    /// The PD that its keys must be of.
    pd: u32,
    segments: Vec<Segment>,
    /// In an SRQ, the slot that follows it.
    next_slot: u16,
}

fn segments(slot: &[u8]) -> Vec<Segment> {
    let list = <[Data]>::ref_from_bytes(slot).expect("a slot holds whole segments");
    list.iter().take_while(|data| data.lkey != END_OF_LIST).map(|&data| data.into()).collect()
}

impl Kernel {
    pub(super) fn has_receive(&mut self, number: u32) -> Result<bool, Setback> {
        let qp = &self.qps[number];
        let memory = &qp.layout.receive.memory;
        let posted = |record| self.reached(read_record(memory, record)).ok_or(Setback::NoAnswer);
        if let Some(srq) = qp.srq {
            let queue = &self.srqs[srq];
            // A limit needs the present count.
            if queue.progress.taken == queue.progress.posted || queue.limit != 0 {
                self.srqs[srq].progress.posted = posted(queue.layout.record)? as u16;
            }
            let progress = &self.srqs[srq].progress;
            return Ok(progress.taken != progress.posted);
        }
        if qp.progress.receives == qp.progress.receives_posted && qp.layout.receive.len != 0 {
            let record = qp.layout.mlx5.ok_or(Setback::NoAnswer)?.db_addr;
            self.qps[number].progress.receives_posted = posted(record)? as u16;
        }
        let progress = &self.qps[number].progress;
        Ok(progress.receives != progress.receives_posted)
    }

    fn peek_receive(&self, number: u32) -> Option<Receive> {
        let qp = &self.qps[number];
        let Some(srq) = qp.srq.map(|srq| &self.srqs[srq]) else {
            let ring = &qp.layout.receive;
            let len = 1 << qp.layout.mlx5?.rq_wqe_shift;
            let offset = u64::from(qp.progress.receives) * len % ring.len;
            let slot = self.reached(ring.part(offset, len).read())?;
            return Some(Receive { pd: qp.pd, segments: segments(&slot), next_slot: 0 });
        };
        let ring = &srq.layout.ring;
        let len = srq.layout.slot_bytes();
        let offset = u64::from(srq.progress.slot) * len % ring.len;
        let slot = self.reached(ring.part(offset, len).read())?;
        let next_slot = prefix::<SharedLink>(&slot).next_wqe_index.get();
        let segments = segments(&slot[size_of::<SharedLink>()..]);
        Some(Receive { pd: srq.pd, segments, next_slot })
    }

    /// Removes the next receive from its queue, and returns the number that its CQE names it by.
    fn take_receive(&mut self, number: u32, next_slot: u16) -> u16 {
        let qp = &mut self.qps[number];
        let Some(srq) = qp.srq else {
            let index = qp.progress.receives;
            qp.progress.receives = index.wrapping_add(1);
            return index;
        };
        let queue = &mut self.srqs[srq];
        let slot = std::mem::replace(&mut queue.progress.slot, next_slot);
        queue.progress.taken = queue.progress.taken.wrapping_add(1);
        let left = queue.progress.posted.wrapping_sub(queue.progress.taken);
        if u32::from(left) < queue.limit {
            queue.limit = 0;
            self.raise_on_srq(srq, async_event::SRQ_LIMIT_REACHED);
        }
        slot
    }

    /// Puts a message in the next receive, which [`has_receive`](Self::has_receive) has found.
    pub(super) fn deliver(
        &mut self,
        number: u32,
        data: &Source,
        notice: Notice,
    ) -> Result<(), Setback> {
        let receive = self.peek_receive(number).ok_or(Setback::NoAnswer)?;
        let (local, remote) = match self.fill(number, &receive, data) {
            Ok(_)
                if notice.kind == CqeKind::SendWithInvalidate
                    && self.invalidate(number, notice.value).is_none() =>
            {
                (Syndrome::Bind, Syndrome::RemoteAccess)
            }
            Ok(scattered) => {
                let index = self.take_receive(number, receive.next_slot);
                self.complete_receive(number, index, data.len(), notice, &scattered);
                return Ok(());
            }
            Err(Unfilled::Refused(Syndrome::LocalLength)) => {
                (Syndrome::LocalLength, Syndrome::RemoteInvalidRequest)
            }
            Err(Unfilled::Refused(syndrome)) => (syndrome, Syndrome::RemoteOperation),
            Err(Unfilled::Abandoned(setback)) => return Err(setback),
        };
        let index = self.take_receive(number, receive.next_slot);
        self.fail_receive(number, index, local);
        self.stop(number);
        Err(remote.into())
    }

    /// Copies a message into a receive, or returns it if it goes in the CQE.
    fn fill(&self, number: u32, receive: &Receive, data: &Source) -> Result<Vec<u8>, Unfilled> {
        let len = data.len();
        let mut rest = len;
        let mut used = Vec::new();
        for &segment in receive.segments.iter() {
            let taken = rest.min(segment.len);
            if taken != 0 {
                used.push(Segment { len: taken, ..segment });
            }
            rest -= taken;
        }
        if rest != 0 {
            return Err(Unfilled::Refused(Syndrome::LocalLength));
        }
        let sink =
            self.check_local(receive.pd, &used, access::LOCAL_WRITE).map_err(Unfilled::Refused)?;
        let outcome = if self.qps[number].scatters() && len <= SCATTER_BYTES {
            self.load(data, 0, len)
        } else {
            self.copy(data, &sink).map(|()| Vec::new())
        };
        outcome.map_err(|side| match side {
            Unreachable::Source { .. } => Unfilled::Abandoned(Syndrome::LocalProtection.into()),
            Unreachable::Sink { has_ended: true } => Unfilled::Abandoned(Setback::NoAnswer),
            Unreachable::Sink { .. } => Unfilled::Refused(Syndrome::LocalProtection),
        })
    }

    /// Completes the next receive for a write with immediate data, which leaves its memory alone.
    pub(super) fn announce_write(
        &mut self,
        number: u32,
        len: u64,
        notice: Notice,
    ) -> Result<(), Setback> {
        let receive = self.peek_receive(number).ok_or(Setback::NoAnswer)?;
        let index = self.take_receive(number, receive.next_slot);
        self.complete_receive(number, index, len, notice, &[]);
        Ok(())
    }

    fn complete_receive(
        &mut self,
        number: u32,
        index: u16,
        len: u64,
        notice: Notice,
        scattered: &[u8],
    ) {
        let mut cqe = Cqe::default();
        cqe.byte_cnt.set(len as u32);
        cqe.wqe_counter.set(index);
        cqe.flags_rqpn.set(notice.sender.0);
        cqe.slid.set(notice.sender.1);
        if notice.kind != CqeKind::Send {
            cqe.imm_inval_pkey.set(notice.value);
        }
        cqe.scatter(scattered);
        self.write_cqe(number, notice.kind, cqe, notice.is_solicited);
    }

    fn fail_receive(&mut self, number: u32, index: u16, syndrome: Syndrome) {
        self.write_cqe(number, CqeKind::ReceiveError, Cqe::failed(index, syndrome), true);
    }

    /// For a QP without an SRQ.
    pub(super) fn flush_receives(&mut self, number: u32) {
        while self.has_receive(number).unwrap_or(false) {
            let index = self.take_receive(number, 0);
            self.fail_receive(number, index, Syndrome::Flushed);
        }
    }
}

/// Why a receive has not been filled.
enum Unfilled {
    /// It completes with this error.
    Refused(Syndrome),
    /// It stays posted, and the requester meets this.
    Abandoned(Setback),
}
