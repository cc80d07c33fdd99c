//! The transport header (RFC 8166, section 4).
//!
//! It parses and emits, and bounds the chunk lists of a peer's header. It does no I/O.

use pinwise::{Error, Remote, Result};
use smallvec::SmallVec;

use super::{Decoder, Encode};

const VERSION: u32 = 1;
const MSG: u32 = 0;
const NOMSG: u32 = 1;
const DONE: u32 = 3;
const ERROR: u32 = 4;
const ERR_VERS: u32 = 1;
const ERR_CHUNK: u32 = 2;

/// A header with no chunks.
pub(crate) const SMALLEST: usize = 28;
/// What one more segment adds to a Write or Reply chunk, and to the Read list.
pub(crate) const SEGMENT: usize = 16;
pub(crate) const READ_SEGMENT: usize = SEGMENT + 8;
/// In all of one message's lists. A megabyte of separate pages takes 257.
pub(crate) const MOST_SEGMENTS: usize = 512;
pub(crate) const MOST_WRITE_CHUNKS: usize = 16;

/// Segments (rkey, length and address) of the client's memory, in the order in which it is filled.
pub(crate) type Chunk = SmallVec<[Remote; 1]>;

/// A chunk's bytes.
pub(crate) fn capacity(chunk: &[Remote]) -> usize {
    chunk.iter().fold(0, |sum, segment| sum.saturating_add(segment.len()))
}

/// Segments in a row with one `position` make one Read chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReadSegment {
    /// Where the chunk belongs in the whole RPC message.
    pub(crate) position: usize,
    pub(crate) memory: Remote,
}

/// A header's Read list, Write list and Reply chunk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ChunkLists {
    pub(crate) reads: Vec<ReadSegment>,
    pub(crate) writes: SmallVec<[Chunk; 1]>,
    pub(crate) reply: Option<Chunk>,
}

/// The lists are boxed, as most messages have none and are moved several times.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// `RDMA_MSG` with no chunks: the RPC message follows.
    Plain,
    /// The same, with chunks.
    Inline(Box<ChunkLists>),
    /// `RDMA_NOMSG`: it is in a chunk.
    Long(Box<ChunkLists>),
    /// `RDMA_DONE`, which no longer means anything.
    Done,
    Error(RdmaError),
}

/// What an `RDMA_ERROR` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RdmaError {
    /// The sender has only these versions.
    Version {
        low: u32,
        high: u32,
    },
    Chunk,
}

impl RdmaError {
    pub(crate) const OUR_VERSIONS: Self = Self::Version { low: VERSION, high: VERSION };
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) xid: u32,
    pub(crate) credits: u32,
    pub(crate) kind: Kind,
}

/// A header that cannot be used.
#[derive(Debug)]
pub(crate) struct Malformed {
    /// The message to blame and what to tell its sender, if it has the four fixed fields.
    pub(crate) answer: Option<(u32, RdmaError)>,
    pub(crate) error: pinwise::Error,
}

impl Header {
    /// The header, and the bytes after it.
    #[inline]
    pub(crate) fn parse(message: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        if let Some((header, rest)) = message.split_first_chunk::<SMALLEST>()
            && let ([xid, version, credits, ..], _) = header.as_chunks()
            && *version == VERSION.to_be_bytes()
            // `MSG`, and three empty lists.
            && header[12..] == [0; 16]
        {
            let xid = u32::from_be_bytes(*xid);
            let credits = u32::from_be_bytes(*credits);
            return Ok((Self { xid, credits, kind: Kind::Plain }, rest));
        }
        Self::parse_other(message)
    }

    fn parse_other(message: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let mut decoder = Decoder::new(message);
        let mut fixed = || Ok([decoder.u32()?, decoder.u32()?, decoder.u32()?, decoder.u32()?]);
        let [xid, version, credits, kind] =
            fixed().map_err(|error| Malformed { answer: None, error })?;
        if version != VERSION && kind != ERROR {
            let error = Error::protocol(format!(
                "the peer speaks version {version} of RPC-over-RDMA, not 1"
            ));
            return Err(Malformed { answer: Some((xid, RdmaError::OUR_VERSIONS)), error });
        }
        let kind = match kind {
            MSG => ChunkLists::parse(&mut decoder).map(Kind::Inline),
            NOMSG => ChunkLists::parse(&mut decoder).map(Kind::Long),
            DONE => Ok(Kind::Done),
            // An error is never answered with another.
            ERROR => Ok(Kind::Error(match (decoder.u32(), decoder.u32(), decoder.u32()) {
                (Ok(ERR_VERS), Ok(low), Ok(high)) => RdmaError::Version { low, high },
                _ => RdmaError::Chunk,
            })),
            other => {
                Err(Error::protocol(format!("RPC-over-RDMA has no message of type {other} in use")))
            }
        };
        let kind =
            kind.map_err(|error| Malformed { answer: Some((xid, RdmaError::Chunk)), error })?;
        Ok((Self { xid, credits, kind }, decoder.rest()))
    }

    #[inline]
    pub(crate) fn emit(xid: u32, credits: u32, kind: &Kind, out: &mut Vec<u8>) {
        out.raw([xid, VERSION, credits].map(u32::to_be_bytes).as_flattened());
        match kind {
            Kind::Plain => {
                out.raw([MSG, 0, 0, 0].map(u32::to_be_bytes).as_flattened());
            }
            Kind::Inline(lists) => lists.emit(out.u32(MSG)),
            Kind::Long(lists) => lists.emit(out.u32(NOMSG)),
            Kind::Done => {
                out.u32(DONE);
            }
            Kind::Error(RdmaError::Chunk) => {
                out.u32(ERROR).u32(ERR_CHUNK);
            }
            Kind::Error(RdmaError::Version { low, high }) => {
                out.u32(ERROR).u32(ERR_VERS).u32(*low).u32(*high);
            }
        }
    }
}

impl ChunkLists {
    fn parse(decoder: &mut Decoder<'_>) -> Result<Box<Self>> {
        let mut lists = Box::<Self>::default();
        let mut room = MOST_SEGMENTS;
        while decoder.bool()? {
            let position = decoder.u32()? as usize;
            lists.reads.push(ReadSegment { position, memory: segment(decoder, &mut room)? });
        }
        while decoder.bool()? {
            if lists.writes.len() == MOST_WRITE_CHUNKS {
                return Err(Error::protocol(format!(
                    "a header has over {MOST_WRITE_CHUNKS} Write chunks"
                )));
            }
            lists.writes.push(chunk(decoder, &mut room)?);
        }
        if decoder.bool()? {
            lists.reply = Some(chunk(decoder, &mut room)?);
        }
        Ok(lists)
    }

    fn emit(&self, out: &mut Vec<u8>) {
        let segment = |out: &mut Vec<u8>, memory: &Remote| {
            out.u32(memory.key()).u32(memory.len() as u32).u64(memory.address());
        };
        let chunk = |out: &mut Vec<u8>, chunk: &Chunk| {
            out.bool(true).u32(chunk.len() as u32);
            for memory in chunk {
                segment(out, memory);
            }
        };
        for read in &self.reads {
            segment(out.bool(true).u32(read.position as u32), &read.memory);
        }
        out.bool(false);
        for write in &self.writes {
            chunk(out, write);
        }
        out.bool(false);
        match &self.reply {
            Some(reply) => chunk(out, reply),
            None => {
                out.bool(false);
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.reads.is_empty() && self.writes.is_empty() && self.reply.is_none()
    }

    /// The size of a header with these lists.
    #[inline]
    pub(crate) fn header_len(&self) -> usize {
        let writes: usize = self.writes.iter().map(|chunk| 8 + SEGMENT * chunk.len()).sum();
        let reply = self.reply.as_ref().map_or(0, |chunk| 4 + SEGMENT * chunk.len());
        SMALLEST + READ_SEGMENT * self.reads.len() + writes + reply
    }

    /// In all three lists, with one for each Write chunk's own record.
    pub(crate) fn segments(&self) -> usize {
        let offered: usize = self.writes.iter().chain(&self.reply).map(Chunk::len).sum();
        self.reads.len() + self.writes.len() + offered
    }

    /// The rkey, if every segment has the same one. Only then does a reply invalidate it.
    pub(crate) fn only_rkey(&self) -> Option<u32> {
        let offered = self.writes.iter().chain(&self.reply).flatten();
        let mut keys = self.reads.iter().map(|read| &read.memory).chain(offered).map(Remote::key);
        keys.next().filter(|&first| keys.all(|key| key == first))
    }
}

fn segment(decoder: &mut Decoder<'_>, room: &mut usize) -> Result<Remote> {
    let too_many = || Error::protocol(format!("a header has over {MOST_SEGMENTS} segments"));
    *room = room.checked_sub(1).ok_or_else(too_many)?;
    let key = decoder.u32()?;
    let len = decoder.u32()?;
    let address = decoder.u64()?;
    match address.checked_add(len.into()) {
        Some(_) => Ok(Remote::new(address, key, len as usize)),
        None => {
            Err(Error::protocol(format!("a segment of {len} bytes at {address:#x} wraps around")))
        }
    }
}

fn chunk(decoder: &mut Decoder<'_>, room: &mut usize) -> Result<Chunk> {
    (0..decoder.u32()?).map(|_| segment(decoder, room)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
    use smallvec::smallvec;

    use super::*;

    fn bytes(words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_be_bytes()).collect()
    }

    #[test]
    fn one_golden_header_serves_both_ways() {
        #[rustfmt::skip]
        let golden = bytes(&[
            7, 1, 128, 0,
            1, 148, 0x11, 5001, 7, 0x1000, 0,
            1, 2, 0x22, 9, 0, 16, 0x33, 4, 0, 32, 0,
            1, 1, 0x44, 8192, 0, 64,
        ]);
        let lists = ChunkLists {
            reads: vec![ReadSegment {
                position: 148,
                memory: Remote::new(7 << 32 | 0x1000, 0x11, 5001),
            }],
            writes: smallvec![smallvec![Remote::new(16, 0x22, 9), Remote::new(32, 0x33, 4)]],
            reply: Some(smallvec![Remote::new(64, 0x44, 8192)]),
        };
        assert_eq!((lists.header_len(), lists.only_rkey()), (golden.len(), None));
        let header = Header { xid: 7, credits: 128, kind: Kind::Inline(Box::new(lists)) };
        let mut emitted = vec![];
        Header::emit(7, 128, &header.kind, &mut emitted);
        assert_eq!(emitted, golden);
        assert_eq!(Header::parse(&golden).unwrap(), (header, &[][..]));
    }

    #[test]
    fn what_is_malformed_gets_the_answer_of_the_specification() {
        let answer = |words: &[u32]| Header::parse(&bytes(words)).unwrap_err().answer;
        assert_eq!(answer(&[7, 1, 1]), None);
        assert_eq!(answer(&[7, 2, 1, 0, 0, 0, 0]), Some((7, RdmaError::OUR_VERSIONS)));
        let many = [&[7, 1, 1, 0, 0, 0, 1, 513][..], &[0; 4 * 513]].concat();
        let wrapping = [7, 1, 1, 0, 0, 0, 1, 1, 5, 2, u32::MAX, u32::MAX];
        for words in [&[7, 1, 1, 2, 0, 0, 0][..], &[7, 1, 1, 0, 0, 1, u32::MAX], &many, &wrapping] {
            assert_eq!(answer(words), Some((7, RdmaError::Chunk)));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8166), cases: 2000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn lists_that_parse_are_emitted_as_they_came(words in vec(prop_oneof![9 => 0..2_u32, 1 => any::<u32>()], 0..40)) {
            let message = bytes(&[&[7, 1, 1, 0], &words[..]].concat());
            if let Ok((header, rest)) = Header::parse(&message) {
                let mut emitted = Vec::new();
                Header::emit(7, 1, &header.kind, &mut emitted);
                prop_assert_eq!([&emitted, rest].concat(), &message[..]);
            }
        }
    }
}
