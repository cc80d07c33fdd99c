//! Where the bytes of a call with Read chunks come from (RFC 8166, sections 3.4.5 and 3.5.3).
//!
//! It checks a peer's Read list and plans the copies and RDMA Reads. It posts nothing.

use std::ops::Range;

use pinwise::{Error, Remote, Result};

use crate::wire::{header::ReadSegment, xdr::padded};

/// The plan for putting one RPC message together. What it does not cover is padding.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Gather {
    pub(super) len: usize,
    /// Ranges of the Send's own bytes, each with its place in the message.
    pub(super) copies: Vec<(usize, Range<usize>)>,
    /// The client's memory, likewise. None is empty.
    pub(super) reads: Vec<(usize, Remote)>,
}

/// What is left of the message that the other chunks were taken out of.
enum Base<'a> {
    Inline(Range<usize>),
    /// The segments at position zero, and how much of the first is used up.
    Long(&'a [ReadSegment], usize),
}

impl Gather {
    /// `inline` is how many bytes came with the header, unless this is a long call.
    pub(super) fn plan(
        segments: &[ReadSegment],
        inline: Option<usize>,
        most: usize,
    ) -> Result<Self> {
        let (zero, items) =
            segments.split_at(segments.iter().take_while(|s| s.position == 0).count());
        let total =
            |segments: &[ReadSegment]| segments.iter().map(|s| s.memory.len() as u64).sum::<u64>();
        let len = total(segments) + inline.unwrap_or(0) as u64;
        if len > most as u64 {
            return Err(Error::protocol(format!(
                "a call is {len} bytes long, and this server takes {most}"
            )));
        }
        let (mut base, mut left) = match (inline, zero) {
            (Some(len), []) => (Base::Inline(0..len), len),
            (None, [_, ..]) => (Base::Long(zero, 0), total(zero) as usize),
            _ => {
                return Err(Error::protocol(
                    "a call's type disagrees with its chunk at position zero",
                ));
            }
        };
        let mut plan = Self::default();
        for chunk in items.chunk_by(|a, b| a.position == b.position) {
            let position = chunk[0].position;
            // A position counts in the whole message, with the earlier chunks and their padding.
            let before = position.checked_sub(plan.len).filter(|&before| before <= left);
            let Some(before) = before.filter(|_| position.is_multiple_of(4)) else {
                return Err(Error::protocol(format!(
                    "a Read chunk cannot go at position {position}"
                )));
            };
            plan.take(&mut base, before)?;
            left -= before;
            for segment in chunk {
                plan.read(segment.memory);
            }
            plan.len = padded(plan.len);
        }
        plan.take(&mut base, left)?;
        Ok(plan)
    }

    fn read(&mut self, memory: Remote) {
        if !memory.is_empty() {
            self.reads.push((self.len, memory));
            self.len += memory.len();
        }
    }

    fn take(&mut self, base: &mut Base<'_>, mut len: usize) -> Result<()> {
        match base {
            Base::Inline(rest) => {
                self.copies.push((self.len, rest.start..rest.start + len));
                rest.start += len;
                self.len += len;
            }
            Base::Long(segments, used) => {
                while let [first, others @ ..] = segments
                    && len > 0
                {
                    let part = len.min(first.memory.len() - *used);
                    self.read(first.memory.slice(*used..*used + part)?);
                    len -= part;
                    *used += part;
                    if *used == first.memory.len() {
                        *segments = others;
                        *used = 0;
                    }
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn plan(segments: &[(usize, u32, usize)], inline: Option<usize>) -> Result<Gather> {
        let segment =
            |&(position, key, len)| ReadSegment { position, memory: Remote::new(0, key, len) };
        Gather::plan(&segments.iter().map(segment).collect::<Vec<_>>(), inline, 1000)
    }

    #[test]
    fn chunks_are_spliced_in_with_their_padding() {
        let at = |place, address, key, len| (place, Remote::new(address, key, len));
        assert_eq!(
            plan(&[(8, 1, 3), (8, 2, 2), (20, 3, 4)], Some(16)).unwrap(),
            Gather {
                len: 28,
                copies: vec![(0, 0..8), (16, 8..12), (24, 12..16)],
                reads: vec![at(8, 0, 1, 3), at(11, 0, 2, 2), at(20, 0, 3, 4)],
            }
        );
        assert_eq!(
            plan(&[(0, 1, 5), (0, 2, 7), (8, 3, 1)], None).unwrap().reads,
            [at(0, 0, 1, 5), at(5, 0, 2, 3), at(8, 0, 3, 1), at(12, 3, 2, 4)]
        );
    }

    #[test]
    fn impossible_lists_are_refused() {
        let huge = u32::MAX as usize;
        for segments in [
            &[(6, 1, 4)][..],
            &[(20, 1, 4)],
            &[(0, 1, 4)],
            &[(8, 1, 8), (12, 2, 4)],
            &[(8, 1, 4), (0, 2, 4)],
            &[(8, 1, 985)],
            &[(8, 1, huge), (8, 1, huge), (8, 1, 2)],
        ] {
            assert!(plan(segments, Some(16)).is_err(), "{segments:?}");
        }
        assert!(plan(&[(8, 1, 4)], None).is_err() && plan(&[], None).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8166), cases: 3000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_plan_places_every_byte_once(mut segments in vec((0..12_usize, 0..9_usize), 0..5), inline in proptest::option::of(0..40_usize)) {
            segments.sort_unstable();
            let segments: Vec<_> = segments.iter().map(|&(word, len)| (word / 2 * 8, 1, len)).collect();
            if let Ok(plan) = plan(&segments, inline) {
                let mut covered = vec![0; plan.len];
                let copies = plan.copies.iter().map(|(at, range)| (*at, range.len()));
                for (at, len) in copies.chain(plan.reads.iter().map(|(at, memory)| (*at, memory.len()))) {
                    for count in covered[at..at + len].iter_mut() { *count += 1; }
                }
                prop_assert!(covered.iter().all(|&count| count <= 1));
                let given = segments.iter().map(|s| s.2).sum::<usize>() + inline.unwrap_or(0);
                prop_assert_eq!(covered.iter().sum::<usize>(), given);
            }
        }
    }
}
