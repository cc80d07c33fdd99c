//! Building a message in the pool's memory.
//!
//! It runs on the thread of the caller or the service, and touches no connection.

use std::sync::Arc;

use bytes::BufMut;
use pinwise::{Buffer, Error, Frozen, Result};

use crate::{
    Encode,
    body::{Body, Item},
    buffers::{Buffers, FIRST},
    wire::xdr::padding,
};

/// A long call with this many still has a header that fits the smallest inline size.
pub(crate) const MOST_ITEMS: usize = 4;

/// The arguments of a call or the results of a reply, written through [`Encode`] straight into a
/// registered buffer. It uses the buffer's whole slot before it takes a larger one from the pool.
///
/// If the budget refuses that, the error comes when the message is sent.
#[derive(Debug)]
pub struct Encoder {
    buffers: Arc<Buffers>,
    buffer: Result<Buffer>,
    items: Vec<Item>,
}

impl Encoder {
    #[inline]
    pub(crate) fn new(buffers: &Arc<Buffers>) -> Self {
        Self::owning(buffers.clone())
    }

    #[inline]
    pub(crate) fn owning(buffers: Arc<Buffers>) -> Self {
        Self { buffer: buffers.first(), buffers, items: Vec::new() }
    }

    /// Appends opaque data that may be placed directly, with no copy: through a Read chunk in a call,
    /// or the client's Write chunk in a reply. Small data travels in the message after all.
    ///
    /// Use it only for fields that the program's specification names for that, such as the data of an
    /// NFS READ or WRITE, and at most four times in a message.
    ///
    /// A pool's buffer, or other [registered](Buffer::register) memory, is sent from where it lies. Any
    /// other, such as `Frozen::from` a `Vec` or `Bytes`, is copied to the pool first.
    pub fn bulk(&mut self, data: Frozen) -> &mut Self {
        if self.items.len() == MOST_ITEMS {
            let message = format!("a message may have at most {MOST_ITEMS} bulk fields");
            self.buffer = Err(Error::invalid_input(message));
        }
        let pad = padding(data.len());
        if let Ok(own) = &self.u32(data.len() as u32).raw(pad).buffer {
            let resume = own.len();
            self.items.push(Item { at: resume - pad.len(), resume, data });
        }
        self
    }

    /// Appends opaque data of at most `max` bytes, which `fill` puts straight into the message, as
    /// prost's `encode` does. The field is as long as what was put. Putting more panics, as with any
    /// `BufMut`.
    ///
    /// If the message has failed, `fill` is not called.
    ///
    /// ```
    /// # fn write(args: &mut pinwise_rpc::Encoder) {
    /// args.opaque_with(100, |field| {
    ///     field.put_u16_le(7);
    ///     field.put_slice(b"a message in another format");
    /// });
    /// # }
    /// ```
    pub fn opaque_with(&mut self, max: usize, fill: impl FnOnce(&mut dyn BufMut)) -> &mut Self {
        self.u32(0);
        if self.buffer.as_ref().is_ok_and(|buffer| buffer.remaining_mut() < max) {
            self.grow(max);
        }
        let Ok(buffer) = &mut self.buffer else { return self };
        let start = buffer.len();
        fill(&mut buffer.limit(max));
        let len = buffer.len() - start;
        buffer[start - 4..start].copy_from_slice(&(len as u32).to_be_bytes());
        self.raw(padding(len))
    }

    /// Moves the message to a buffer with room for `more` bytes.
    #[cold]
    fn grow(&mut self, more: usize) {
        let Ok(full) = &self.buffer else { return };
        // Room for the few fields that follow a large one.
        let needed = more.saturating_add(full.len() + FIRST);
        self.buffer =
            self.buffers.pool.take(needed.max(2 * full.capacity())).and_then(|mut larger| {
                larger.extend_from(full)?;
                Ok(larger)
            });
    }

    #[inline]
    pub(crate) fn finish(self) -> Result<Body> {
        Ok(Body { own: self.buffer?.freeze(), items: self.items })
    }
}

impl Encode for Encoder {
    #[inline]
    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        if self.buffer.as_ref().is_ok_and(|buffer| buffer.remaining_mut() < bytes.len()) {
            self.grow(bytes.len());
        }
        if let Ok(buffer) = &mut self.buffer {
            // It fits, so this cannot fail.
            let _ = buffer.extend_from(bytes);
        }
        self
    }
}
