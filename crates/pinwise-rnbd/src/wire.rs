//! RNBD 2 on the wire: bytes to checked values, and back. Everything is little-endian, and Linux leaves
//! anything in the padding.
//!
//! pinwise extends it for copies of thin disks, once both ends have agreed in the hello.
//!
//! It has no state, and does no I/O.

use pinwise::{Error, Result};
use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes,
    little_endian::{U16, U32, U64},
};

use crate::{PAGE, SECTOR};

const VERSION: u8 = 2;
const HELLO: u16 = 0;
const HELLO_REPLY: u16 = 1;
const OPEN: u16 = 2;
const OPEN_REPLY: u16 = 3;
const IO: u16 = 4;
const CLOSE: u16 = 5;
const SYNC: u32 = 0x100;
const FUA: u32 = 0x200;
const CACHE_FUA: u8 = 1;
const CACHE_WRITE_BACK: u8 = 2;
const EXTENSION: [u8; 4] = *b"pin1";

pub(crate) const LONGEST_NAME: usize = 254;
pub(crate) const HELLO_BYTES: usize = size_of::<RawHello>();
pub(crate) const OPEN_REPLY_BYTES: usize = size_of::<RawOpenReply>();
pub(crate) const MOST_EXTENTS: usize = 256;
pub(crate) const MAP_BYTES: usize = MOST_EXTENTS * size_of::<RawExtent>();
pub(crate) const CHECKSUM_BYTES: usize = size_of::<U64>();
/// What one request may cover, so that it does not hold a thread for long.
pub(crate) const MAX_CHECKSUM: usize = 1 << 20;
pub(crate) const MAX_WRITE_ZEROES: u64 = 32 << 20;

/// What a client offers the extension with, and a server that has it repeats. It is random, because Linux's
/// server leaves in its reply whatever the chunk held before.
pub(crate) type Nonce = [u8; 16];

fn prefix<T: FromBytes>(bytes: &[u8]) -> Option<T> {
    T::read_from_prefix(bytes).ok().map(|(value, _)| value)
}

/// What a disk is opened for. Readers are always let in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Reading.
    ReadOnly = 0,
    /// Writing, if nobody else does.
    ReadWrite = 1,
    /// Writing beside at most one other writer, as while a virtual machine moves between hosts.
    Migration = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    Read = 0,
    Write = 1,
    Flush = 2,
    Discard = 3,
    SecureErase = 4,
    WriteZeroes = 5,
    /// Of the extension: the [`Extent`]s from the sector on. Its length is 0.
    Map = 0x80,
    /// Of the extension: the range's [checksum](pinwise_files::Checksum).
    Checksum = 0x81,
    /// Of the extension: write-zeroes that leaves holes where it can.
    ZeroThinly = 0x82,
}

impl Op {
    const ALL: [Self; 9] = [
        Self::Read,
        Self::Write,
        Self::Flush,
        Self::Discard,
        Self::SecureErase,
        Self::WriteZeroes,
        Self::Map,
        Self::Checksum,
        Self::ZeroThinly,
    ];

    pub(crate) fn is_change(self) -> bool {
        !matches!(self, Self::Read | Self::Flush | Self::Map | Self::Checksum)
    }

    /// Linux's server would take such a request for a read, with a warning in its log.
    pub(crate) fn is_extension(self) -> bool {
        matches!(self, Self::Map | Self::Checksum | Self::ZeroThinly)
    }

    /// The bytes that come back for a request of this length.
    pub(crate) fn reply_len(self, len: usize) -> usize {
        match self {
            Self::Read => len,
            Self::Map => MAP_BYTES,
            Self::Checksum => CHECKSUM_BYTES,
            _ => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Io {
    pub(crate) disk: u32,
    pub(crate) op: Op,
    pub(crate) sector: u64,
    pub(crate) len: u32,
    /// It is durable once it is answered.
    pub(crate) fua: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHello {
    kind: U16,
    padding: U16,
    version: u8,
    reserved: [u8; 11],
    /// This and the nonce are reserved bytes to Linux.
    extension: [u8; 4],
    nonce: Nonce,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawOpen {
    kind: U16,
    padding: U16,
    mode: u8,
    unused: u8,
    name: [u8; LONGEST_NAME + 1],
    reserved: [u8; 3],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawIo {
    kind: U16,
    padding: U16,
    disk: U32,
    sector: U64,
    op: U32,
    len: U32,
}

/// What follows a [`RawIo`]: a priority, which is not used here, and padding.
const IO_TAIL: [u8; 8] = [0; 8];

impl RawHello {
    fn new(kind: u16, version: u8, nonce: Option<Nonce>) -> Self {
        let mut raw = Self { kind: kind.into(), version, ..Self::new_zeroed() };
        if let Some(nonce) = nonce {
            raw.extension = EXTENSION;
            raw.nonce = nonce;
        }
        raw
    }

    fn nonce(&self) -> Option<Nonce> {
        (self.extension == EXTENSION).then_some(self.nonce)
    }
}

/// What a client sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message<'a> {
    Hello {
        version: u8,
        nonce: Option<Nonce>,
    },
    /// The name has at most [`LONGEST_NAME`] bytes.
    Open {
        name: &'a [u8],
        mode: Mode,
    },
    Io(Io),
    Close {
        disk: u32,
    },
}

impl<'a> Message<'a> {
    pub(crate) fn hello(nonce: Option<Nonce>) -> Self {
        Self::Hello { version: VERSION, nonce }
    }

    /// None if it is cut short, or holds a number that means nothing.
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        Some(match prefix::<U16>(bytes)?.get() {
            HELLO => {
                let raw = prefix::<RawHello>(bytes)?;
                Self::Hello { version: raw.version, nonce: raw.nonce() }
            }
            OPEN => {
                let modes = [Mode::ReadOnly, Mode::ReadWrite, Mode::Migration];
                let mode = *modes.get(usize::from(prefix::<RawOpen>(bytes)?.mode))?;
                let name = &bytes[std::mem::offset_of!(RawOpen, name)..][..=LONGEST_NAME];
                Self::Open { name: &name[..name.iter().position(|&byte| byte == 0)?], mode }
            }
            IO => {
                let RawIo { disk, sector, op, len, .. } = prefix(bytes)?;
                let fua = op.get() & FUA != 0;
                // The low byte is the operation, and flags are above it.
                let op = Op::ALL.into_iter().find(|&known| known as u32 == op.get() & 0xff)?;
                Self::Io(Io { disk: disk.get(), op, sector: sector.get(), len: len.get(), fua })
            }
            CLOSE => Self::Close { disk: prefix::<[U32; 2]>(bytes)?[1].get() },
            _ => return None,
        })
    }

    pub(crate) fn emit(&self) -> Vec<u8> {
        match *self {
            Self::Hello { version, nonce } => {
                RawHello::new(HELLO, version, nonce).as_bytes().to_vec()
            }
            Self::Open { name, mode } => {
                let mut raw =
                    RawOpen { kind: OPEN.into(), mode: mode as u8, ..RawOpen::new_zeroed() };
                raw.name[..name.len()].copy_from_slice(name);
                raw.as_bytes().to_vec()
            }
            Self::Io(Io { disk, op, sector, len, fua }) => {
                let flags = if fua { SYNC | FUA } else { 0 };
                let raw = RawIo {
                    kind: IO.into(),
                    padding: U16::ZERO,
                    disk: disk.into(),
                    sector: sector.into(),
                    op: (op as u32 | flags).into(),
                    len: len.into(),
                };
                [raw.as_bytes(), &IO_TAIL].concat()
            }
            Self::Close { disk } => [CLOSE.into(), disk].map(U32::new).as_bytes().to_vec(),
        }
    }
}

pub(crate) fn emit_hello_reply(version: u8, nonce: Option<Nonce>) -> Vec<u8> {
    RawHello::new(HELLO_REPLY, version.min(VERSION), nonce).as_bytes().to_vec()
}

/// Gives the nonce, if it has one.
pub(crate) fn parse_hello_reply(bytes: &[u8]) -> Result<Option<Nonce>> {
    match prefix::<RawHello>(bytes).filter(|raw| raw.kind == HELLO_REPLY) {
        Some(raw @ RawHello { version: VERSION, .. }) => Ok(raw.nonce()),
        Some(RawHello { version, .. }) => {
            Err(Error::protocol(format!("the server speaks RNBD version {version}, and not 2")))
        }
        None => Err(Error::protocol("the server speaks RTRS, but not RNBD")),
    }
}

/// So many bytes of zeros, and then so many that may be anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) hole: u64,
    pub(crate) data: u64,
}

type RawExtent = [U64; 2];

/// At most [`MOST_EXTENTS`]. Empty ones fill the rest.
pub(crate) fn emit_map(extents: &[Extent]) -> Vec<u8> {
    let raw = Vec::from_iter(extents.iter().map(|it| [it.hole, it.data].map(U64::new)));
    let mut bytes = raw.as_bytes().to_vec();
    bytes.resize(MAP_BYTES, 0);
    bytes
}

/// One or more extents within the `left` bytes of the disk, in whole pages but at its end.
pub(crate) fn parse_map(bytes: &[u8], mut left: u64) -> Result<Vec<Extent>> {
    let mut extents = Vec::new();
    for [hole, data] in bytes.chunks(size_of::<RawExtent>()).map_while(prefix::<RawExtent>) {
        let extent = Extent { hole: hole.get(), data: data.get() };
        if extent == (Extent { hole: 0, data: 0 }) {
            break;
        }
        for len in [extent.hole, extent.data] {
            if len > left || (len < left && !len.is_multiple_of(PAGE.into())) {
                return Err(Error::protocol(format!(
                    "the server's map has an extent of {len} bytes, where {left} are left"
                )));
            }
            left -= len;
        }
        extents.push(extent);
    }
    if extents.is_empty() {
        return Err(Error::protocol("the server's map is empty"));
    }
    Ok(extents)
}

/// What a server says of a disk. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskInfo {
    /// Its size.
    pub size: u64,
    /// What offsets and lengths are multiples of.
    pub block_size: u32,
    /// The least that it writes without reading first.
    pub physical_block_size: u32,
    /// The most that one request discards; 0 if it cannot.
    pub max_discard: u64,
    /// The least that a discard frees.
    pub discard_granularity: u32,
    /// The most that one request zeroes; 0 if it cannot.
    pub max_write_zeroes: u64,
    /// Whether a write is durable only after a flush.
    pub write_back: bool,
    /// Whether a write can ask to be durable.
    pub fua: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawOpenReply {
    kind: U16,
    padding: U16,
    disk: U32,
    sectors: U64,
    max_sectors: U32,
    max_zeroes_sectors: U32,
    max_discard_sectors: U32,
    discard_granularity: U32,
    discard_alignment: U32,
    physical_block: U16,
    logical_block: U16,
    max_segments: U16,
    secure_discard: U16,
    obsolete: u8,
    cache: u8,
    reserved: [u8; 10],
}

impl DiskInfo {
    /// The reply to an open. RTRS alone limits a request's size.
    pub(crate) fn emit(&self, disk: u32) -> Vec<u8> {
        let sectors = |bytes: u64| bytes / u64::from(SECTOR);
        let raw = RawOpenReply {
            kind: OPEN_REPLY.into(),
            disk: disk.into(),
            sectors: sectors(self.size).into(),
            max_sectors: (u32::MAX / SECTOR).into(),
            max_zeroes_sectors: (sectors(self.max_write_zeroes) as u32).into(),
            max_discard_sectors: (sectors(self.max_discard) as u32).into(),
            discard_granularity: self.discard_granularity.into(),
            physical_block: (self.physical_block_size as u16).into(),
            logical_block: (self.block_size as u16).into(),
            max_segments: U16::MAX_VALUE,
            cache: (u8::from(self.write_back) * CACHE_WRITE_BACK)
                | (u8::from(self.fua) * CACHE_FUA),
            ..RawOpenReply::new_zeroed()
        };
        raw.as_bytes().to_vec()
    }

    /// With the server's number for the disk.
    pub(crate) fn parse(bytes: &[u8]) -> Result<(Self, u32)> {
        let raw = prefix::<RawOpenReply>(bytes).filter(|raw| raw.kind == OPEN_REPLY);
        let raw =
            raw.ok_or_else(|| Error::protocol("the server's reply to an open is something else"))?;
        let sectors = raw.sectors.get();
        let block_size = u32::from(raw.logical_block.get());
        let size = sectors.checked_mul(SECTOR.into());
        let Some(size) = size.filter(|_| block_size >= SECTOR && block_size.is_power_of_two())
        else {
            return Err(Error::protocol(format!(
                "no disk has {sectors} sectors in blocks of {block_size} bytes"
            )));
        };
        // A request's length has 32 bits.
        let limit = |sectors: U32| {
            u64::from(sectors.get().saturating_mul(SECTOR) / block_size * block_size)
        };
        let info = Self {
            size,
            block_size,
            physical_block_size: raw.physical_block.get().into(),
            max_discard: limit(raw.max_discard_sectors),
            discard_granularity: raw.discard_granularity.get(),
            max_write_zeroes: limit(raw.max_zeroes_sectors),
            write_back: raw.cache & CACHE_WRITE_BACK != 0,
            fua: raw.cache & CACHE_FUA != 0,
        };
        Ok((info, raw.disk.get()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_have_linuxs_layout_whatever_their_padding() {
        let flush = Io { disk: 3, op: Op::Flush, sector: u64::MAX, len: 0, fua: true };
        let io = [&b"\x04\0\0\0\x03\0\0\0"[..], &[0xff; 8], b"\x02\x03\0\0", &[0; 12]].concat();
        let golden = [
            (Message::hello(None), [&[0, 0, 0, 0, 2][..], &[0; 31]].concat()),
            (
                Message::hello(Some([7; 16])),
                [&[0, 0, 0, 0, 2][..], &[0; 11], b"pin1", &[7; 16]].concat(),
            ),
            (
                Message::Open { name: b"ab", mode: Mode::Migration },
                [&b"\x02\0\0\0\x02\0ab"[..], &[0; 256]].concat(),
            ),
            (Message::Io(flush), io),
            (Message::Close { disk: 9 }, vec![5, 0, 0, 0, 9, 0, 0, 0]),
        ];
        for (message, mut bytes) in golden {
            assert_eq!(message.emit(), bytes);
            bytes[2..4].fill(0xee);
            assert_eq!(Message::parse(&bytes), Some(message));
            assert!((0..bytes.len().min(24)).all(|len| Message::parse(&bytes[..len]).is_none()));
        }
        let endless = [&[2, 0, 0, 0, 0, 0][..], &[b'a'; 258]].concat();
        assert_eq!(Message::parse(&endless), None);
    }

    #[test]
    fn a_map_must_advance_and_stay_on_the_disk() {
        let parse = |extents: &[(u64, u64)]| {
            let extents = Vec::from_iter(extents.iter().map(|&(hole, data)| Extent { hole, data }));
            parse_map(&emit_map(&extents), 8192 + 512).map(|found| assert_eq!(found, extents))
        };
        for good in [&[(4096, 0)][..], &[(0, 4096), (4096, 512)], &[(8192 + 512, 0)]] {
            parse(good).unwrap();
        }
        for bad in [&[][..], &[(512, 4096)], &[(8192, 4096)], &[(4096, 0u64.wrapping_sub(4096))]] {
            assert!(parse(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_reply_to_an_open_is_checked() {
        let mut bytes = [0; OPEN_REPLY_BYTES];
        bytes[0] = 3;
        bytes[4] = 7;
        bytes[9] = 1;
        bytes[39] = 16;
        bytes[45] = 2;
        bytes[24..28].fill(0xff);
        let (info, disk) = DiskInfo::parse(&bytes).unwrap();
        assert_eq!((disk, info.size, info.block_size), (7, 256 * 512, 4096));
        assert_eq!((info.max_discard, info.write_back, info.fua), ((1 << 32) - 4096, true, false));
        assert_eq!(DiskInfo::parse(&info.emit(7)).unwrap(), (info, 7));
        for (at, value) in [(0, 1), (15, 0xff), (39, 0), (38, 1)] {
            let mut bytes = bytes;
            bytes[at] = value;
            assert!(DiskInfo::parse(&bytes).is_err(), "{at}");
        }
    }
}
