//! Where the bytes of a reply go (RFC 8166, sections 3.4.6 and 3.5.3).
//!
//! It plans the RDMA Writes into the chunks that the call offered, and posts nothing.

use std::ops::Range;

use pinwise::{Error, Frozen, Remote, Result};
use smallvec::SmallVec;

use crate::{
    body::{Body, Piece, Source},
    wire::header::{Chunk, ChunkLists, Kind, capacity},
};

/// One RDMA Write.
#[derive(Debug)]
pub(super) struct Write {
    source: Source,
    pub(super) range: Range<usize>,
    pub(super) to: Remote,
}

impl Write {
    pub(super) fn memory<'a>(&self, body: &'a Body) -> &'a Frozen {
        match self.source {
            Source::Own => &body.own,
            Source::Item(index) => &body.items[index as usize].data,
        }
    }
}

type Writes = SmallVec<[Write; 1]>;

/// The plan for one reply.
#[derive(Debug)]
pub(super) struct Scatter {
    pub(super) writes: Writes,
    /// How many of them are posted.
    pub(super) posted: usize,
    /// With the call's chunks, cut to what is written.
    pub(super) kind: Kind,
    /// How many items go in Write chunks.
    pub(super) reduced: usize,
}

impl Scatter {
    /// Fits `body` into what its call `offered`, and Sends of up to `inline` bytes.
    pub(super) fn plan(body: &Body, mut offered: Box<ChunkLists>, inline: usize) -> Result<Self> {
        let mut writes = Writes::new();
        let mut reduced = 0;
        for (index, chunk) in offered.writes.iter_mut().enumerate() {
            // An empty chunk asks for its item inline. Those after it follow suit, as they may.
            let item = body.items.get(index).filter(|_| reduced == index && !chunk.is_empty());
            let len = item.map_or(0, |item| item.data.len());
            if len > capacity(chunk) {
                return Err(too_long("bulk data", len, "Write chunk holds", capacity(chunk)));
            }
            let piece = item.map(|item| Piece {
                source: Source::Item(index as u32),
                memory: &item.data,
                range: 0..len,
            });
            fill(chunk, piece.into_iter(), &mut writes)?;
            reduced += usize::from(item.is_some());
        }

        let reply = offered.reply.take();
        let len = body.len(reduced);
        let room = inline.saturating_sub(offered.header_len());
        let kind = match reply {
            reply if len <= room => {
                offered.reply = reply.map(unused);
                // The chunk is owed back (section 4.3.3), but the reply matters more.
                if offered.header_len() + len > inline {
                    offered.reply = None;
                }
                Kind::Inline(offered)
            }
            Some(mut chunk) if len <= capacity(&chunk) => {
                fill(&mut chunk, body.pieces(reduced), &mut writes)?;
                offered.reply = Some(chunk);
                if offered.header_len() > inline {
                    return Err(too_long("header", offered.header_len(), "inline size is", inline));
                }
                Kind::Long(offered)
            }
            Some(chunk) => {
                return Err(too_long("message", len, "Reply chunk holds", capacity(&chunk)));
            }
            None => return Err(too_long("message", len, "inline size leaves", room)),
        };
        Ok(Self { writes, posted: 0, kind, reduced })
    }
}

/// A chunk as it is handed back with nothing in it.
pub(super) fn unused(mut chunk: Chunk) -> Chunk {
    for segment in &mut chunk {
        *segment = Remote::new(segment.address(), segment.key(), 0);
    }
    chunk
}

/// Lays `pieces`, which fit, over a chunk's segments, and cuts each segment to what it got.
fn fill<'a>(
    chunk: &mut Chunk,
    mut pieces: impl Iterator<Item = Piece<'a>>,
    writes: &mut Writes,
) -> Result<()> {
    let mut current = pieces.next();
    for segment in chunk {
        let mut used = 0;
        while let Some(Piece { source, range, .. }) = &mut current
            && used < segment.len()
        {
            let len = range.len().min(segment.len() - used);
            if len > 0 {
                let to = segment.slice(used..used + len)?;
                writes.push(Write { source: *source, range: range.start..range.start + len, to });
            }
            range.start += len;
            used += len;
            if range.start == range.end {
                current = pieces.next();
            }
        }
        *segment = Remote::new(segment.address(), segment.key(), used);
    }
    Ok(())
}

#[cold]
fn too_long(what: &str, len: usize, limit: &str, room: usize) -> Error {
    let message = format!("the reply's {what} takes {len} bytes, and the client's {limit} {room}");
    Error::invalid_input(message)
}

#[cfg(test)]
mod tests {
    use pinwise::Buffer;
    use smallvec::smallvec;

    use super::*;

    const TEXT: &[u8] = b"headabcde\0\0\0tail";

    fn chunk(lens: &[usize]) -> Chunk {
        lens.iter().enumerate().map(|(key, &len)| Remote::new(100, key as u32, len)).collect()
    }

    /// What each write carries, and the plan's header.
    fn plan(writes: &[&[usize]], reply: &[usize], inline: usize) -> Result<(Vec<String>, Kind)> {
        let body =
            Body::around(Buffer::from(TEXT.to_vec()).freeze(), std::slice::from_ref(&(4..9)))?;
        let writes = writes.iter().map(|lens| chunk(lens)).collect();
        let reply = chunk(reply);
        let offered =
            ChunkLists { reads: vec![], writes, reply: Some(reply).filter(|r| !r.is_empty()) };
        let plan = Scatter::plan(&body, Box::new(offered), inline)?;
        let text = |write: &Write| {
            let bytes = write.memory(&body)[write.range.clone()].escape_ascii();
            format!("{}@{} {bytes}", write.to.key(), write.to.address())
        };
        Ok((plan.writes.iter().map(text).collect(), plan.kind))
    }

    #[test]
    fn data_goes_to_its_chunk_without_padding() {
        let (writes, kind) = plan(&[&[3, 0, 9, 4], &[8]], &[64], 1024).unwrap();
        assert_eq!(writes, ["0@100 abc", "2@100 de"]);
        let writes = smallvec![chunk(&[3, 0, 2, 0]), chunk(&[0])];
        assert_eq!(
            kind,
            Kind::Inline(Box::new(ChunkLists { reads: vec![], writes, reply: Some(chunk(&[0])) }))
        );
        assert!(plan(&[&[]], &[], 1024).unwrap().0.is_empty());
    }

    #[test]
    fn what_does_not_fit_inline_goes_to_the_reply_chunk() {
        let offered = ChunkLists { reply: Some(chunk(&[100; 3])), ..ChunkLists::default() };
        let body = Body::around(Buffer::from(vec![7; 120]).freeze(), &[]).unwrap();
        let plan = Scatter::plan(&body, Box::new(offered), 128).unwrap();
        assert_eq!(
            plan.writes.iter().map(|w| w.range.clone()).collect::<Vec<_>>(),
            [0..100, 100..120]
        );
        assert_eq!(
            plan.kind,
            Kind::Long(Box::new(ChunkLists {
                reply: Some(chunk(&[100, 20, 0])),
                ..ChunkLists::default()
            }))
        );
    }

    #[test]
    fn what_does_not_fit_at_all_names_both_sizes() {
        let error = |writes, reply, inline| plan(writes, reply, inline).unwrap_err().to_string();
        assert!(
            error(&[&[4]], &[], 1024).ends_with("5 bytes, and the client's Write chunk holds 4")
        );
        assert!(error(&[], &[15], 40).ends_with("16 bytes, and the client's Reply chunk holds 15"));
        assert!(error(&[], &[], 40).ends_with("16 bytes, and the client's inline size leaves 12"));
    }
}
