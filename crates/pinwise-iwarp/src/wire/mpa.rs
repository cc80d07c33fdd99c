//! MPA's start-up frames (RFC 5044 section 7.1), with the enhanced set-up of RFC 6581.

use std::fmt;

use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    network_endian::{U16, U32},
};

/// The fixed part of a start-up frame: key, flags, revision and the length of the rest.
const HEADER_BYTES: usize = 20;
/// The most that may follow it.
const MAX_REST: usize = 512;
/// The most private data that fits beside the enhanced set-up's four bytes.
pub(crate) const MAX_PRIVATE_DATA: usize = MAX_REST - 4;

const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECT: u8 = 0x20;
const ENHANCED: u8 = 0x10;

/// In the IRD word, the peer-to-peer flag; in the ORD word, "ready" is an empty Write.
const HIGH_FLAG: u16 = 0x8000;
/// In the ORD word, "ready" is an empty Read.
const LOW_FLAG: u16 = 0x4000;
const DEPTH_MASK: u16 = 0x3fff;

/// Which of the two start-up frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Request,
    Reply,
}

impl Kind {
    fn key(self) -> &'static [u8; 16] {
        match self {
            Self::Request => b"MPA ID Req Frame",
            Self::Reply => b"MPA ID Rep Frame",
        }
    }
}

/// What the enhanced set-up adds (RFC 6581 section 9).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Enhanced {
    /// Reads that the sender serves at once.
    pub(crate) ird: u16,
    /// Reads that the sender has outstanding at most.
    pub(crate) ord: u16,
    /// The initiator sends a "ready" message at once, so that either end may speak first.
    pub(crate) peer_to_peer: bool,
    pub(crate) ready_by_write: bool,
    pub(crate) ready_by_read: bool,
}

/// A request or a reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Startup {
    pub(crate) revision: u8,
    pub(crate) markers: bool,
    pub(crate) crc: bool,
    pub(crate) reject: bool,
    pub(crate) enhanced: Option<Enhanced>,
    pub(crate) data: Vec<u8>,
}

/// How far some bytes go towards a start-up frame.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Parsed {
    /// It needs at least this many more. Reading no more than that never reads past its end.
    Needs(usize),
    Done(Startup),
}

/// Why some bytes are no start-up frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Malformed {
    Key,
    Revision(u8),
    Length(usize),
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key => f.write_str("the peer does not speak iWARP: it sent no MPA frame"),
            Self::Revision(n) => write!(f, "the peer speaks MPA revision {n}, not 1 or 2"),
            Self::Length(n) => {
                write!(f, "the peer's MPA frame has an impossible {n} bytes of private data")
            }
        }
    }
}

impl Startup {
    pub(crate) fn parse(kind: Kind, bytes: &[u8]) -> Result<Parsed, Malformed> {
        // Another protocol is recognised at its first wrong byte, without waiting for a whole
        // header.
        if bytes.iter().zip(kind.key()).any(|(got, wanted)| got != wanted) {
            return Err(Malformed::Key);
        }
        let Some((&[.., flags, revision, high, low], rest)) =
            bytes.split_first_chunk::<HEADER_BYTES>()
        else {
            return Ok(Parsed::Needs(HEADER_BYTES - bytes.len()));
        };
        if !(1..=2).contains(&revision) {
            return Err(Malformed::Revision(revision));
        }
        let len = usize::from(u16::from_be_bytes([high, low]));
        if len > MAX_REST {
            return Err(Malformed::Length(len));
        }
        let Some(mut data) = rest.get(..len) else { return Ok(Parsed::Needs(len - rest.len())) };
        let reject = kind == Kind::Reply && flags & REJECT != 0;
        let mut enhanced = None;
        if revision == 2 && flags & ENHANCED != 0 {
            match <[U16; 2]>::read_from_prefix(data) {
                Ok(([ird, ord], rest)) => {
                    data = rest;
                    enhanced = Some(Enhanced {
                        ird: ird.get() & DEPTH_MASK,
                        ord: ord.get() & DEPTH_MASK,
                        peer_to_peer: ird.get() & HIGH_FLAG != 0,
                        ready_by_write: ord.get() & HIGH_FLAG != 0,
                        ready_by_read: ord.get() & LOW_FLAG != 0,
                    });
                }
                // A rejection that lacks the depths is still a rejection.
                Err(_) if reject => {}
                Err(_) => return Err(Malformed::Length(len)),
            }
        }
        let markers = flags & MARKERS != 0;
        let crc = flags & CRC != 0;
        Ok(Parsed::Done(Self { revision, markers, crc, reject, enhanced, data: data.to_vec() }))
    }

    /// Its bytes. The private data is at most [`MAX_PRIVATE_DATA`].
    pub(crate) fn emit(&self, kind: Kind) -> Vec<u8> {
        let flags = (u8::from(self.markers) * MARKERS)
            | (u8::from(self.crc) * CRC)
            | (u8::from(self.reject) * REJECT)
            | (u8::from(self.enhanced.is_some()) * ENHANCED);
        let words = self.enhanced.map(|e| {
            let ird = e.ird | (u16::from(e.peer_to_peer) * HIGH_FLAG);
            let ord = e.ord
                | (u16::from(e.ready_by_write) * HIGH_FLAG)
                | (u16::from(e.ready_by_read) * LOW_FLAG);
            [U16::new(ird), U16::new(ord)]
        });
        let words = words.as_slice().as_bytes();
        let len = U16::new((words.len() + self.data.len()) as u16);
        [kind.key(), &[flags, self.revision][..], len.as_bytes(), words, &self.data].concat()
    }
}

/// One end of a direct connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct DirectEnd {
    pub(crate) qp_number: U32,
    pub(crate) nonce: U32,
}

impl DirectEnd {
    pub(crate) fn new(qp_number: u32, nonce: u32) -> Self {
        Self { qp_number: qp_number.into(), nonce: nonce.into() }
    }
}

/// The private data of a direct connection's request. This is pinwise's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct DirectDial {
    magic: [u8; 8],
    pub(crate) to: DirectEnd,
    pub(crate) from: DirectEnd,
}

impl DirectDial {
    const MAGIC: [u8; 8] = *b"pinwiseD";

    pub(crate) fn new(to: DirectEnd, from: DirectEnd) -> Self {
        Self { magic: Self::MAGIC, to, from }
    }

    pub(crate) fn parse(data: &[u8]) -> Option<Self> {
        Self::read_from_bytes(data).ok().filter(|dial| dial.magic == Self::MAGIC)
    }
}
