//! An RPC message on its way out, with the data that may travel apart from it.
//!
//! A `Body` only describes where the bytes lie. The client and the server decide which of its items
//! go in chunks.

use std::ops::Range;

use pinwise::{Error, Frozen, Result};

use crate::{buffers::Buffers, wire::xdr::padding};

/// Opaque data that is eligible for direct placement (RFC 8166, section 3.4.2).
#[derive(Debug)]
pub(crate) struct Item {
    /// Where it belongs in the message's own bytes: just after its length.
    pub(crate) at: usize,
    /// Where those go on, after its padding.
    pub(crate) resume: usize,
    pub(crate) data: Frozen,
}

impl Item {
    fn pad(&self) -> usize {
        padding(self.data.len()).len()
    }
}

/// Which of a message's buffers some bytes lie in.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    Own,
    /// The item with this index.
    Item(u32),
}

/// A run of a message's bytes.
#[derive(Clone, Debug)]
pub(crate) struct Piece<'a> {
    pub(crate) source: Source,
    pub(crate) memory: &'a Frozen,
    pub(crate) range: Range<usize>,
}

impl Piece<'_> {
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.memory[self.range.clone()]
    }
}

/// A message is *reduced* by leaving its first items out, each with its padding.
#[derive(Debug)]
pub(crate) struct Body {
    pub(crate) own: Frozen,
    pub(crate) items: Vec<Item>,
}

impl Body {
    /// A whole message whose items lie within it, at `ranges`.
    pub(crate) fn around(own: Frozen, ranges: &[Range<usize>]) -> Result<Self> {
        let mut items = Vec::new();
        let mut free = 0;
        for range in ranges {
            let data = own.slice(range.clone())?;
            let resume = range.end + padding(data.len()).len();
            if range.start < free || resume > own.len() {
                return Err(Error::invalid_input(format!(
                    "the data at {range:?} is out of order, or lacks its padding"
                )));
            }
            items.push(Item { at: range.start, resume, data });
            free = resume;
        }
        Ok(Self { own, items })
    }

    /// Copies to the pool whatever the device cannot reach. After a refusal it can be called again.
    #[inline]
    pub(crate) fn register(&mut self, buffers: &Buffers) -> Result<()> {
        buffers.register(&mut self.own)?;
        self.items.iter_mut().try_for_each(|item| buffers.register(&mut item.data))
    }

    /// The message's bytes in order, without its first `reduced` items. No piece is empty.
    #[inline]
    pub(crate) fn pieces(&self, reduced: usize) -> impl Iterator<Item = Piece<'_>> {
        let own = |range| Piece { source: Source::Own, memory: &self.own, range };
        // Where the own bytes start that follow this many items.
        let after = move |count: usize| match count.checked_sub(1).map(|last| &self.items[last]) {
            None => 0,
            Some(item) if count <= reduced => item.resume,
            Some(item) => item.resume - item.pad(),
        };
        let items = self.items.iter().enumerate().flat_map(move |(index, item)| {
            let len = if index < reduced { 0 } else { item.data.len() };
            [
                own(after(index)..item.at),
                Piece { source: Source::Item(index as u32), memory: &item.data, range: 0..len },
            ]
        });
        items
            .chain([own(after(self.items.len())..self.own.len())])
            .filter(|piece| !piece.range.is_empty())
    }

    /// Gives `put` the bytes of the same [pieces](Self::pieces).
    #[inline]
    pub(crate) fn copy(&self, reduced: usize, mut put: impl FnMut(&[u8])) {
        if self.items.is_empty() {
            return put(&self.own);
        }
        for piece in self.pieces(reduced) {
            put(piece.bytes());
        }
    }

    #[inline]
    pub(crate) fn len(&self, reduced: usize) -> usize {
        let mut len = self.own.len();
        for (index, item) in self.items.iter().enumerate() {
            // The own bytes have an item's padding, and in a relayed message its data too.
            len -= item.resume - item.at;
            if index >= reduced {
                len += item.data.len() + item.pad();
            }
        }
        len
    }

    /// Where each item starts in the whole message.
    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> {
        // Where the previous item's padding ended: in the whole message, and in the own bytes.
        let mut position = 0;
        let mut resumed = 0;
        self.items.iter().map(move |item| {
            let start = position + item.at - resumed;
            position = start + item.data.len() + item.pad();
            resumed = item.resume;
            start
        })
    }
}

#[cfg(test)]
mod tests {
    use pinwise::Buffer;

    use super::*;

    #[test]
    fn items_leave_with_their_padding() {
        let own = Buffer::from(b"headabc\0mid.de\0\0tail".to_vec()).freeze();
        let body = Body::around(own.clone(), &[4..7, 12..14]).unwrap();
        let text =
            |reduced| body.pieces(reduced).flat_map(|p| p.bytes().to_vec()).collect::<Vec<_>>();
        assert_eq!(text(0), &own[..]);
        assert_eq!(text(1), b"headmid.de\0\0tail");
        assert_eq!((text(2), body.len(2)), (b"headmid.tail".to_vec(), 12));
        assert_eq!(body.positions().collect::<Vec<_>>(), [4, 12]);
        assert!(Body::around(own.clone(), &[4..7, 7..9]).is_err());
        assert!(Body::around(own, &[4..7, 17..20]).is_err());
    }
}
