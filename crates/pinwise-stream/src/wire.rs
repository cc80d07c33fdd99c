//! The stream's messages, and the sizes that both ends count on.
//!
//! It turns bytes into checked values, and knows nothing of a stream's state.

use pinwise::{Error, Remote, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, big_endian::U32};

/// The private data of a request to connect, and of its acceptance: a name and a version.
pub(crate) const HELLO: &[u8] = b"pwstream\x01";
/// The largest Send, with its header.
pub(crate) const MESSAGE: usize = 8 << 10;
/// The most bytes of the stream in one Send.
pub(crate) const PAYLOAD: usize = MESSAGE - size_of::<Header>();
/// The Sends that each end may make at the start. One is kept for returning credits, and with only one
/// more, every such return would call for another.
pub(crate) const CREDITS: u32 = 3;
/// The bytes that may have come in Sends, and not have been read.
pub(crate) const WINDOW: usize = 32 << 10;
/// The offers that may await their fetching.
pub(crate) const OFFERS: u32 = 16;

bitflags::bitflags! {
    /// What a message says beside its body.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Flags: u32 {
        /// The body is a [`Remote`], where the next bytes of the stream can be read.
        const OFFER = 1;
        /// No byte follows those of this message.
        const END = 2;
        /// The sender will read no more.
        const DROPPED = 4;
        /// The sender has more to say than credits.
        const STARVED = 8;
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
    /// How many of its offers have been fetched whole.
    pub(crate) fetched: U32,
}

/// The part of the stream that a message carries.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Body<'a> {
    Bytes(&'a [u8]),
    Offer(Remote),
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
    if !flags.contains(Flags::OFFER) {
        return Ok(Parsed { header, flags, body: Body::Bytes(rest) });
    }
    let remote = Remote::from_bytes(rest).ok().filter(|remote| !remote.is_empty());
    let remote = remote.ok_or_else(|| Error::protocol("the peer's offer names no memory"))?;
    Ok(Parsed { header, flags, body: Body::Offer(remote) })
}

/// Checks the peer's private data, which InfiniBand pads with zeros.
pub(crate) fn check_hello(data: &[u8]) -> Result<()> {
    if data.starts_with(HELLO) {
        return Ok(());
    }
    Err(Error::protocol("the peer does not speak version 1 of pinwise's stream")
        .with_help("check the port: both ends must use pinwise-stream"))
}
