//! Which chunks a call needs (RFC 8166, section 3.5).
//!
//! It is arithmetic on sizes alone. Each chunk that is offered lengthens the header, so the reply's
//! chunks are settled before the call's form.

use std::num::NonZeroUsize;

use crate::{
    body::Body,
    wire::{
        header::{READ_SEGMENT, SEGMENT, SMALLEST},
        private_data::Thresholds,
        rpc::REPLY_HEADER,
        xdr::padded,
    },
};

/// The most that a call's results may take. A bound beyond 32 bits is cut, and still too long to send.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Expected {
    pub(super) results: u32,
    pub(super) bulk: u32,
}

impl Expected {
    /// The longest reply without its bulk data. The margin is for a verifier, or a refusal's details.
    fn reduced(self) -> usize {
        padded(self.results as usize).saturating_add(REPLY_HEADER + 16)
    }

    pub(super) fn whole(self) -> usize {
        self.reduced().saturating_add(padded(self.bulk as usize))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    /// All of it follows the header.
    Whole,
    /// Its items are in Read chunks, and the rest follows the header.
    Reduced,
    /// All of it is in a Read chunk at position zero.
    Long,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub(super) form: Form,
    /// The sizes of the chunks that it offers for the reply.
    pub(super) write: Option<NonZeroUsize>,
    pub(super) reply: Option<NonZeroUsize>,
}

impl Shape {
    #[inline]
    pub(super) fn of(body: &Body, expected: Expected, inline: Thresholds) -> Self {
        let mut write = None;
        let mut reply = None;
        let mut header = SMALLEST;
        if header + expected.whole() > inline.reply {
            if expected.bulk > 0 {
                write = NonZeroUsize::new(padded(expected.bulk as usize));
                // A Write chunk has a word that says it is there, and a count of its segments.
                header += 8 + SEGMENT;
            }
            if header + expected.reduced() > inline.reply {
                reply = NonZeroUsize::new(expected.reduced());
                // The Reply chunk's first word is in the smallest header already.
                header += 4 + SEGMENT;
            }
        }
        let items = body.items.len();
        let form = if header + body.len(0) <= inline.call {
            Form::Whole
        } else if header + READ_SEGMENT * items + body.len(items) <= inline.call {
            Form::Reduced
        } else {
            Form::Long
        };
        Self { form, write, reply }
    }

    #[inline]
    pub(super) fn has_chunks(self) -> bool {
        self.form != Form::Whole || self.write.is_some() || self.reply.is_some()
    }
}

#[cfg(test)]
mod tests {
    use pinwise::Buffer;

    use super::*;

    fn shape(
        len: usize,
        item: usize,
        results: u32,
        bulk: u32,
    ) -> (Form, Option<usize>, Option<usize>) {
        let ranges = Vec::from_iter((item > 0).then_some(len - item..len));
        let body = Body::around(Buffer::from(vec![0; len]).freeze(), &ranges).unwrap();
        let shape =
            Shape::of(&body, Expected { results, bulk }, Thresholds { call: 1024, reply: 4096 });
        (shape.form, shape.write.map(usize::from), shape.reply.map(usize::from))
    }

    #[test]
    fn chunks_are_used_only_past_the_thresholds() {
        assert_eq!(shape(996, 0, 4028, 0), (Form::Whole, None, None));
        assert_eq!(shape(1000, 0, 0, 0), (Form::Long, None, None));
        assert_eq!(shape(1000, 28, 0, 0), (Form::Reduced, None, None));
        assert_eq!(shape(1000, 24, 0, 0), (Form::Long, None, None));
        assert_eq!(shape(40, 0, 4029, 0), (Form::Whole, None, Some(4072)));
        assert_eq!(shape(40, 0, 100, 3928), (Form::Whole, None, None));
        assert_eq!(shape(40, 0, 100, 3929), (Form::Whole, Some(3932), None));
        assert_eq!(shape(40, 0, 4008, 100), (Form::Whole, Some(100), Some(4048)));
        assert_eq!(shape(996, 0, 8000, 0).0, Form::Long, "the Reply chunk lengthens the header");
    }
}
