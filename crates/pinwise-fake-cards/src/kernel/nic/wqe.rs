//! Reads work requests (WQEs) from a send queue.

use zerocopy::FromBytes;

use super::read_record;
use crate::kernel::{
    Kernel, Result,
    abi::mlx5::{BLOCK_BYTES, Control, Data, INLINE, SEGMENT_BYTES, Syndrome},
    verbs::prefix,
};

/// Where a QP's doorbell record counts the blocks that have been posted.
const SEND_RECORD: u64 = 4;

/// A request as the library wrote it.
pub(super) struct Request {
    pub(super) control: Control,
    /// The number of its first block, by which a completion names it.
    pub(super) index: u16,
    /// The segments after the control segment.
    body: Vec<u8>,
}

/// A range of local memory.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub(super) key: u32,
    pub(super) address: u64,
    pub(super) len: u64,
}

impl From<Data> for Segment {
    fn from(data: Data) -> Self {
        // To this card a length of 0 means 2 GiB.
        let len = if data.byte_count == 0 { 1 << 31 } else { data.byte_count.get().into() };
        Self { key: data.lkey.get(), address: data.addr.get(), len }
    }
}

/// A request's local data.
pub(super) enum Payload<'a> {
    Inline(&'a [u8]),
    Segments(Vec<Segment>),
}

/// The segments of a request that have not been read yet.
pub(super) struct Segments<'a>(&'a [u8]);

impl Request {
    pub(super) fn opcode(&self) -> u8 {
        self.control.opmod_idx_opcode.get() as u8
    }

    pub(super) fn has_flag(&self, flag: u8) -> bool {
        self.control.fm_ce_se & flag != 0
    }

    pub(super) fn blocks(&self) -> u16 {
        (SEGMENT_BYTES + self.body.len()).div_ceil(BLOCK_BYTES as usize) as u16
    }

    /// Its segments, unless its control segment is that of another slot or QP.
    pub(super) fn segments(&self, qp: u32) -> Result<Segments<'_>, Syndrome> {
        let index = (self.control.opmod_idx_opcode.get() >> 8) as u16;
        if index != self.index || self.control.qpn_ds.get() >> 8 != qp {
            return Err(Syndrome::LocalOperation);
        }
        Ok(Segments(&self.body))
    }
}

impl<'a> Segments<'a> {
    pub(super) fn take<T: FromBytes>(&mut self) -> Result<T, Syndrome> {
        let (segment, rest) = T::read_from_prefix(self.0).map_err(|_| Syndrome::LocalOperation)?;
        self.0 = rest;
        Ok(segment)
    }

    pub(super) fn payload(mut self) -> Result<Payload<'a>, Syndrome> {
        if let Some((count, bytes)) = self.0.split_first_chunk()
            && let count = u32::from_be_bytes(*count)
            && count & INLINE != 0
        {
            let bytes = bytes.get(..(count & !INLINE) as usize);
            return bytes.map(Payload::Inline).ok_or(Syndrome::LocalOperation);
        }
        let mut segments = Vec::new();
        while !self.0.is_empty() {
            segments.push(self.take::<Data>()?.into());
        }
        Ok(Payload::Segments(segments))
    }
}

impl Kernel {
    /// The end of what has been posted, if the card has a data path.
    pub(super) fn sends_posted(&self, number: u32) -> Option<u16> {
        let qp = &self.qps[number];
        let record = qp.layout.mlx5?.db_addr + SEND_RECORD;
        let posted = self.reached(read_record(&qp.layout.send.memory, record))? as u16;
        if u64::from(posted.wrapping_sub(qp.progress.sends)) > qp.layout.send.len / BLOCK_BYTES {
            self.fault(format!("the send queue of QP {number:#x} has been overrun"));
            return None;
        }
        Some(posted)
    }

    /// The first request that has not completed.
    pub(super) fn fetch_request(&self, number: u32) -> Option<Request> {
        let qp = &self.qps[number];
        let ring = &qp.layout.send;
        let index = qp.progress.sends;
        let start = u64::from(index) * BLOCK_BYTES % ring.len;
        let mut bytes = self.reached(ring.part(start, BLOCK_BYTES).read())?;
        let control: Control = prefix(&bytes);
        let len = (control.qpn_ds.get() as usize & 0x3f).max(1) * SEGMENT_BYTES;
        // A long request may go round the end of the ring.
        while bytes.len() < len {
            let offset = (start + bytes.len() as u64) % ring.len;
            let part = ((len - bytes.len()) as u64).min(ring.len - offset);
            bytes.extend(self.reached(ring.part(offset, part).read())?);
        }
        Some(Request { control, index, body: bytes[SEGMENT_BYTES..len].to_vec() })
    }
}
