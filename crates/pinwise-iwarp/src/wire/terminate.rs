//! The Terminate message (RFC 5040 section 4.8) and its error codes.

use std::fmt;

use zerocopy::{FromBytes, IntoBytes};

use super::{
    frame::{self, Header, MAX_HEADER, Place},
    rdmap::{ReadRequest, opcode, queue},
};

const HAS_LENGTH: u8 = 0x80;
const HAS_HEADER: u8 = 0x40;
const HAS_READ: u8 = 0x20;

/// Why a stream is terminated: the layer and the error type, a nibble each, then the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fault(u8, u8);

macro_rules! faults {
    ($($name:ident = $kind:literal, $code:literal, $words:literal;)*) => {
        impl Fault {
            $(pub(crate) const $name: Self = Self($kind, $code);)*

            fn words(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some($words),)*
                    _ => None,
                }
            }
        }
    };
}

faults! {
    // RDMAP: RFC 5040 section 4.8.
    LOCAL = 0x00, 0x00, "a local failure";
    KEY = 0x01, 0x00, "an invalid key";
    BOUNDS = 0x01, 0x01, "a range outside the key's bounds";
    RIGHTS = 0x01, 0x02, "a kind of access that the key does not grant";
    FOREIGN_KEY = 0x01, 0x03, "a key of another domain or connection";
    WRAP = 0x01, 0x04, "a range that wraps around";
    CANNOT_INVALIDATE = 0x01, 0x09, "a key that cannot be invalidated";
    RDMAP_VERSION = 0x02, 0x05, "an unknown RDMAP version";
    OPCODE = 0x02, 0x06, "an unexpected opcode";
    STREAM = 0x02, 0x07, "an invalid request";
    GLOBAL = 0x02, 0x08, "a failure of the whole device";
    CANNOT_INVALIDATE_NOW = 0x02, 0x09, "a key that cannot be invalidated";
    UNSPECIFIED = 0x02, 0xff, "a malformed message";
    // DDP: RFC 5041 section 7.2.
    DDP_LOCAL = 0x10, 0x00, "a local failure";
    TAGGED_KEY = 0x11, 0x00, "an invalid key";
    TAGGED_BOUNDS = 0x11, 0x01, "a range outside the key's bounds";
    TAGGED_FOREIGN_KEY = 0x11, 0x02, "a key of another domain or connection";
    TAGGED_WRAP = 0x11, 0x03, "a range that wraps around";
    TAGGED_VERSION = 0x11, 0x04, "an unknown DDP version";
    QUEUE = 0x12, 0x01, "an invalid queue number";
    NO_BUFFER = 0x12, 0x02, "a message with no buffer ready for it";
    SEQUENCE = 0x12, 0x03, "a message out of sequence";
    OFFSET = 0x12, 0x04, "an invalid offset in a message";
    TOO_LONG = 0x12, 0x05, "a message longer than its receive";
    UNTAGGED_VERSION = 0x12, 0x06, "an unknown DDP version";
    // MPA: RFC 5044 section 8, RFC 6581 section 8.
    LOST = 0x20, 0x01, "a lost TCP connection";
    CRC = 0x20, 0x02, "a frame with a wrong CRC";
    FRAMING = 0x20, 0x03, "a frame with an impossible length";
    STARTUP = 0x20, 0x04, "an invalid MPA request or reply";
    MPA_LOCAL = 0x20, 0x05, "a local failure";
    NO_READY_MESSAGE = 0x20, 0x07, "no ready-to-receive message in common";
}

impl Fault {
    /// Whether a key, a range or a kind of access was refused.
    pub(crate) fn is_protection(self) -> bool {
        matches!(self.0, 0x01 | 0x11) && self != Self::TAGGED_VERSION
            || self == Self::CANNOT_INVALIDATE_NOW
    }

    /// Whether the message was one that no receiver could have taken.
    pub(crate) fn is_invalid_request(self) -> bool {
        self.0 == 0x12 || self == Self::STREAM
    }

    /// The same refusal of a key as DDP reports it, for a tagged segment.
    pub(crate) fn tagged(self) -> Self {
        match self {
            Self::KEY => Self::TAGGED_KEY,
            Self::BOUNDS => Self::TAGGED_BOUNDS,
            Self::FOREIGN_KEY => Self::TAGGED_FOREIGN_KEY,
            Self::WRAP => Self::TAGGED_WRAP,
            other => other,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.words() {
            Some(words) => f.write_str(words),
            None => write!(f, "error {:#04x}, code {:#04x}", self.0, self.1),
        }
    }
}

/// The last message of a stream that has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Terminate {
    pub(crate) fault: Fault,
    /// The segment at fault.
    pub(crate) header: Option<Header>,
    /// Its payload, if it was a read request.
    pub(crate) read: Option<ReadRequest>,
}

impl Terminate {
    /// Reads a Terminate's payload, in the standard layout or in that of Linux's siw, which on
    /// little-endian hosts swaps the first byte's nibbles and mirrors the flags.
    ///
    /// With no flag to tell them apart, the layout that gives a known fault wins. MPA's "too few
    /// inbound reads" is therefore not in the table: we never give cause for it, and its bytes are
    /// siw's "unexpected opcode".
    pub(crate) fn parse(payload: &[u8]) -> Option<Self> {
        let (&[kind, code, flags, _], rest) = payload.split_first_chunk()?;
        let standard = Fault(kind, code);
        let swapped = Fault(kind.rotate_left(4), code);
        let from_siw = match flags {
            0 => standard.words().is_none() && swapped.words().is_some(),
            _ => flags < 8,
        };
        let (fault, flags) =
            if from_siw { (swapped, flags.reverse_bits()) } else { (standard, flags) };
        let header =
            Header::parse_any_length(rest).ok().flatten().filter(|_| flags & HAS_HEADER != 0);
        let read = header
            .filter(|_| flags & HAS_READ != 0)
            .and_then(|header| ReadRequest::read_from_prefix(rest.get(header.size()..)?).ok())
            .map(|(read, _)| read);
        Some(Self { fault, header, read })
    }

    /// Appends its frame to `out`.
    pub(crate) fn append(&self, out: &mut Vec<u8>, crc: bool) {
        let (header, payload) = self.frame();
        frame::append(out, &header, &payload, crc);
    }

    /// Its header and payload.
    pub(crate) fn frame(&self) -> (Header, Vec<u8>) {
        let mut payload = vec![self.fault.0, self.fault.1, 0, 0];
        if let Some(header) = self.header {
            let mut bytes = [0; MAX_HEADER];
            let size = header.emit(&mut bytes);
            payload[2] |= HAS_LENGTH | HAS_HEADER;
            payload.extend_from_slice(&bytes[..size]);
            if let Some(read) = self.read {
                payload[2] |= HAS_READ;
                payload.extend_from_slice(read.as_bytes());
            }
        }
        let place = Place::Untagged { queue: queue::TERMINATE, msn: 1, offset: 0, invalidate: 0 };
        let len = payload.len() as u32;
        (Header { opcode: opcode::TERMINATE, last: true, len, place }, payload)
    }
}
