//! The stream's messages, and the sizes that both ends count on.
//!
//! It turns bytes into checked values, and knows nothing of a stream's state.

use pinwise::{Error, Remote, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, big_endian::U32};

/// The private data of a request to connect, and of its acceptance: a name and a version.
pub(crate) const HELLO: &[u8] = b"pwstream\x02";
/// The largest Send, with its header.
pub(crate) const MESSAGE: usize = 8 << 10;
/// The most bytes of the stream in one Send.
pub(crate) const PAYLOAD: usize = MESSAGE - size_of::<Header>();
/// The Sends that each end may make at the start. One is kept for returning credits, and with only one
/// more, every such return would call for another.
pub(crate) const CREDITS: u32 = 3;
/// The bytes that may have come in Sends, and not have been read.
pub(crate) const WINDOW: usize = 32 << 10;
/// The most *slots* that an end may ask for: buffers that its peer lends, each for one RDMA Write.
pub(crate) const SLOTS: u32 = 16;

bitflags::bitflags! {
    /// What a message says beside its body.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Flags: u32 {
        /// The body is no bytes of the stream, but new slots, each as a [`Remote`].
        const LENDS = 1;
        /// No byte follows those of this message.
        const END = 2;
        /// The sender will read no more.
        const DROPPED = 4;
        /// The sender has more to say than credits.
        const STARVED = 8;
        /// The sender waits to hear that the slots which it has used are revoked.
        const FLUSH = 16;
        /// The sender has a large write that waits for a slot.
        const WAITING = 32;
    }
}

/// The start of every message. Its counts are totals since the stream began, and wrap.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) flags: U32,
    /// How many messages the peer may have sent.
    pub(crate) message_limit: U32,
    /// How many bytes it may have sent in them.
    pub(crate) byte_limit: U32,
    /// How many of the slots that it has used are revoked or empty, so that their bytes are safe.
    pub(crate) revoked: U32,
    /// How many of the peer's slots this end has used. It uses them in their order.
    pub(crate) used: U32,
    /// The bytes that it has written to the first that this message adds to `used`. The others are empty.
    pub(crate) written: U32,
    /// How many slots it wants the peer to have in use for it, read or not.
    pub(crate) wanted_slots: U32,
    /// How long it wants each to be.
    pub(crate) wanted_len: U32,
}

/// What follows the header.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Body<'a> {
    /// In the stream they come after those that were `written`.
    Bytes(&'a [u8]),
    Slots(Slots<'a>),
}

/// A list of slots, none of which is empty.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slots<'a>(&'a [[u8; Remote::BYTES]]);

impl<'a> Slots<'a> {
    fn parse(body: &'a [u8]) -> Option<Self> {
        let (list, []) = body.as_chunks() else { return None };
        let slots = Self(list);
        let sound = slots.iter().filter(|slot| !slot.is_empty()).count();
        (sound > 0 && sound == list.len()).then_some(slots)
    }

    pub(crate) fn len(self) -> usize {
        self.0.len()
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = Remote> {
        self.0.iter().filter_map(|bytes| Remote::from_bytes(bytes).ok())
    }
}

/// A message from the peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parsed<'a> {
    pub(crate) header: Header,
    pub(crate) flags: Flags,
    pub(crate) body: Body<'a>,
}

pub(crate) fn parse(message: &[u8]) -> Result<Parsed<'_>> {
    let Ok((header, rest)) = Header::read_from_prefix(message) else {
        let len = message.len();
        return Err(Error::protocol(format!("a message of {len} bytes has no stream header")));
    };
    let flags = Flags::from_bits(header.flags.get()).ok_or_else(|| {
        Error::protocol(format!("a stream message has unknown flags: {:#x}", header.flags))
    })?;
    if !flags.contains(Flags::LENDS) {
        return Ok(Parsed { header, flags, body: Body::Bytes(rest) });
    }
    let slots =
        Slots::parse(rest).ok_or_else(|| Error::protocol("the peer's slot names no memory"))?;
    Ok(Parsed { header, flags, body: Body::Slots(slots) })
}

/// Checks the peer's private data, which InfiniBand pads with zeros.
pub(crate) fn check_hello(data: &[u8]) -> Result<()> {
    if data.starts_with(HELLO) {
        return Ok(());
    }
    Err(Error::protocol("the peer does not speak version 1 of pinwise's stream")
        .with_help("check the port: both ends must use pinwise-stream"))
}
