//! A frame: MPA's FPDU (RFC 5044 section 4.1) around one DDP segment (RFC 5041 section 4), whose
//! header holds RDMAP's control byte (RFC 5040 section 4.1).
//!
//! ```text
//! length (2) | DDP control | RDMAP control | place (12 or 16) | payload | pad (0-3) | CRC (4)
//! ```

use std::ops::Range;

use crc_fast::{CrcAlgorithm, Digest};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    network_endian::{U16, U32, U64},
};

use super::{
    rdmap::{opcode, queue},
    terminate::Fault,
};

/// The most payload that we put in a frame. RFC 5044 section 3 limits a segment to 64768 bytes;
/// this is the most that leaves room for a header and is a whole number of cache lines.
pub(crate) const MAX_PAYLOAD: u32 = 64_704;
/// The longest frame that a peer can send.
pub(crate) const MAX_FRAME: usize = 2 + 0xffff + 3 + CRC_BYTES;
/// The longest header, with MPA's length.
pub(crate) const MAX_HEADER: usize = size_of::<UntaggedBytes>();
/// The field is there even when CRCs are off.
pub(crate) const CRC_BYTES: usize = 4;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const DDP_VERSION: u8 = 1;
const RDMAP_VERSION: u8 = 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TaggedBytes {
    len: U16,
    control: [u8; 2],
    key: U32,
    address: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct UntaggedBytes {
    len: U16,
    control: [u8; 2],
    invalidate: U32,
    queue: U32,
    msn: U32,
    offset: U32,
}

/// Where a segment's payload belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// In memory named by a key (STag) and an address (TO).
    Tagged { key: u32, address: u64 },
    /// At an offset in message number `msn` of a queue.
    Untagged { queue: u32, msn: u32, offset: u32, invalidate: u32 },
}

/// What precedes a frame's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// One of [`opcode`], if the peer is well-behaved.
    pub(crate) opcode: u8,
    /// Whether this segment ends its message.
    pub(crate) last: bool,
    /// The payload's length.
    pub(crate) len: u32,
    pub(crate) place: Place,
}

impl Header {
    /// The header at the start of `bytes`, or `None` if more are needed.
    #[inline(always)]
    pub(crate) fn parse(bytes: &[u8]) -> Result<Option<Self>, Fault> {
        let Some(&[high, low, ddp, _]) = bytes.first_chunk() else { return Ok(None) };
        let tagged = ddp & TAGGED != 0;
        // MPA's length leaves out its own two bytes.
        if usize::from(u16::from_be_bytes([high, low])) + 2 < header_bytes(tagged) {
            return Err(Fault::FRAMING);
        }
        Self::parse_any_length(bytes)
    }

    /// As [`parse`](Self::parse), for the copy in a Terminate, whose length need not be valid.
    #[inline(always)]
    pub(crate) fn parse_any_length(bytes: &[u8]) -> Result<Option<Self>, Fault> {
        let Some(&[high, low, ddp, rdmap]) = bytes.first_chunk() else { return Ok(None) };
        let tagged = ddp & TAGGED != 0;
        if ddp & 3 != DDP_VERSION {
            return Err(if tagged { Fault::TAGGED_VERSION } else { Fault::UNTAGGED_VERSION });
        }
        if rdmap >> 6 != RDMAP_VERSION {
            return Err(Fault::RDMAP_VERSION);
        }
        let place = if tagged {
            let Ok((raw, _)) = TaggedBytes::read_from_prefix(bytes) else { return Ok(None) };
            Place::Tagged { key: raw.key.get(), address: raw.address.get() }
        } else {
            let Ok((raw, _)) = UntaggedBytes::read_from_prefix(bytes) else { return Ok(None) };
            Place::Untagged {
                queue: raw.queue.get(),
                msn: raw.msn.get(),
                offset: raw.offset.get(),
                invalidate: raw.invalidate.get(),
            }
        };
        let len = u32::from(u16::from_be_bytes([high, low])) + 2;
        let len = len.saturating_sub(header_bytes(tagged) as u32);
        Ok(Some(Self { opcode: rdmap & 0x0f, last: ddp & LAST != 0, len, place }))
    }

    /// Writes it at the start of `out`, and returns its [`size`](Self::size).
    #[inline(always)]
    pub(crate) fn emit(&self, out: &mut [u8; MAX_HEADER]) -> usize {
        let size = self.size();
        let len = U16::new((size as u32 - 2 + self.len) as u16);
        let ddp = DDP_VERSION | (u8::from(self.last) * LAST);
        let rdmap = RDMAP_VERSION << 6 | self.opcode;
        match self.place {
            Place::Tagged { key, address } => {
                let control = [ddp | TAGGED, rdmap];
                let raw = TaggedBytes { len, control, key: key.into(), address: address.into() };
                out[..size_of::<TaggedBytes>()].copy_from_slice(raw.as_bytes());
            }
            Place::Untagged { queue, msn, offset, invalidate } => {
                let raw = UntaggedBytes {
                    len,
                    control: [ddp, rdmap],
                    invalidate: invalidate.into(),
                    queue: queue.into(),
                    msn: msn.into(),
                    offset: offset.into(),
                };
                out.copy_from_slice(raw.as_bytes());
            }
        }
        size
    }

    /// The payload's length, if `words` are the header of message `msn`, and that is a plain Send of
    /// one segment. It accepts nothing that [`parse`](Self::parse) would read otherwise.
    #[inline(always)]
    pub(crate) fn predict_send(words: [u32; MAX_HEADER / 4], msn: u32) -> Option<u32> {
        const CONTROL: [u8; 2] = [DDP_VERSION | LAST, RDMAP_VERSION << 6 | opcode::SEND];
        let [first, _, on_queue, number, offset] = words.map(u32::from_be);
        let is_predicted = first as u16 == u16::from_be_bytes(CONTROL)
            && on_queue == queue::SEND
            && number == msn
            && offset == 0;
        (first >> 16).checked_sub(MAX_HEADER as u32 - 2).filter(|_| is_predicted)
    }

    /// Its length on the wire.
    #[inline(always)]
    pub(crate) fn size(&self) -> usize {
        header_bytes(matches!(self.place, Place::Tagged { .. }))
    }

    /// The length of the padding and CRC behind its payload. Both headers are multiples of four.
    #[inline(always)]
    pub(crate) fn trailer(&self) -> usize {
        (self.len.wrapping_neg() & 3) as usize + CRC_BYTES
    }

    /// The length of its whole frame.
    #[inline(always)]
    pub(crate) fn frame_size(&self) -> usize {
        self.size() + self.len as usize + self.trailer()
    }
}

#[inline(always)]
fn header_bytes(tagged: bool) -> usize {
    if tagged { size_of::<TaggedBytes>() } else { size_of::<UntaggedBytes>() }
}

fn crc32c(bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(crc) = crate::wide_crc::crc32c(bytes) {
        return crc;
    }
    crc_fast::crc32_iscsi(bytes)
}

/// Fills in the CRC field of a whole frame (RFC 5044 section 4.4).
pub(crate) fn seal(frame: &mut [u8]) {
    if let Some((covered, field)) = frame.split_last_chunk_mut() {
        // Unlike MPA's other fields, the CRC goes least significant byte first.
        *field = crc32c(covered).to_le_bytes();
    }
}

/// The CRC of the part of a frame that has been sent.
///
/// A frame that the socket cut is made again later, from memory that may have changed meanwhile.
/// Its CRC must cover the old bytes up to the cut, and the new ones after it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CutCrc(u32);

impl CutCrc {
    /// Takes in the bytes of a whole frame that have just been sent. Those before them it has had.
    pub(crate) fn add(&mut self, frame: &[u8], sent: Range<usize>) {
        if sent.start == 0 {
            *self = Self::default();
        }
        let covered = frame.len() - CRC_BYTES;
        let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!self.0).into());
        digest.update(&frame[sent.start.min(covered)..sent.end.min(covered)]);
        self.0 = digest.finalize() as u32;
    }

    /// Corrects the CRC field of a whole frame that was made again after `sent` of its bytes had
    /// left.
    pub(crate) fn reseal(mut self, frame: &mut [u8], sent: usize) {
        self.add(frame, sent..frame.len());
        if let Some((_, field)) = frame.split_last_chunk_mut() {
            *field = self.0.to_le_bytes();
        }
    }
}

/// Whether the CRC field of a whole frame is right.
pub(crate) fn is_intact(frame: &[u8]) -> bool {
    frame.split_last_chunk().is_some_and(|(covered, field)| *field == crc32c(covered).to_le_bytes())
}

/// Appends a whole frame to `out`.
pub(crate) fn append(out: &mut Vec<u8>, header: &Header, payload: &[u8], crc: bool) {
    let start = out.len();
    let mut bytes = [0; MAX_HEADER];
    let size = header.emit(&mut bytes);
    out.extend_from_slice(&bytes[..size]);
    out.extend_from_slice(payload);
    out.resize(out.len() + header.trailer(), 0);
    if crc {
        seal(&mut out[start..]);
    }
}
