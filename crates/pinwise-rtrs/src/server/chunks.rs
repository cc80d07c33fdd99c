//! A session's chunks: one MR, in a PD of its own. The client may write them at any time, so they
//! are only ever copied from, and never borrowed.

use pinwise::{Access, Arena, Domain, Exposed, RegionOptions, Remote, Result, Window};

use super::session::Layout;
use crate::wire::{Geometry, Header, LONGEST_HEADER};

/// Sweeps after which an unused chunk's pages go back.
const KEPT_FOR: u8 = 3;

pub(super) struct Chunks {
    pub(super) domain: Domain,
    pub(super) memory: Exposed,
    size: usize,
    /// The sweeps that each has left, or 0 if it has no pages.
    kept: Vec<u8>,
}

impl Chunks {
    /// With `windows`, the MR grants peers nothing, and they reach the chunks only through those.
    pub(super) fn new(domain: Domain, geometry: Geometry, windows: bool) -> Result<Self> {
        let size = geometry.chunk();
        let depth = usize::from(geometry.depth);
        let buffer = Arena::builder(size * depth)
            .owner(domain.owner())
            .build()?
            .take_zeroed(size * depth)?;
        let access = if windows { Access::empty() } else { Access::WRITE };
        // A chunk is read only after its request's completion.
        let memory =
            buffer.expose_with(&domain, access, RegionOptions::new().relaxed_ordering(true))?;
        Ok(Self { domain, memory, size, kept: vec![0; depth] })
    }

    pub(super) fn start(&self, chunk: u16) -> usize {
        usize::from(chunk) * self.size
    }

    pub(super) fn windows(&self) -> Result<Vec<Window>> {
        let window =
            |start| Window::new(&self.memory.slice(start..start + self.size)?, &self.domain);
        (0..self.memory.len()).step_by(self.size).map(window).collect()
    }

    /// Reads a request that has come, from copies that the client cannot change.
    pub(super) fn request(
        &mut self,
        chunk: u16,
        offset: usize,
        scratch: &mut Vec<u8>,
    ) -> Result<(Layout, Option<Remote>)> {
        self.kept[usize::from(chunk)] = KEPT_FOR;
        let at = self.start(chunk) + offset;
        let bytes = &mut [0; LONGEST_HEADER][..LONGEST_HEADER.min(self.size - offset)];
        self.memory.read_at(at, bytes)?;
        let header = Header::parse(bytes, offset)?;
        scratch.resize(header.message.into(), 0);
        self.memory.read_at(at - scratch.len(), scratch)?;
        Ok((Layout::new(&header, offset, scratch), header.target))
    }

    /// Any of them may have pages, from a request that never arrived whole.
    pub(super) fn suspect_all(&mut self) {
        for kept in &mut self.kept {
            *kept = (*kept).max(1);
        }
    }

    pub(super) fn has_pages(&self) -> bool {
        self.kept.iter().any(|&kept| kept > 0)
    }

    /// Gives back the pages of those that have long been unused. No write may be half done, and no
    /// response half sent.
    pub(super) fn sweep(&mut self, is_busy: impl Fn(usize) -> bool) -> Result<()> {
        // Neighbours go in one system call. The step past the last chunk ends the last run.
        let mut run = None;
        for chunk in 0..=self.kept.len() {
            let kept = self.kept.get_mut(chunk).filter(|kept| **kept > 0 && !is_busy(chunk));
            let is_due = kept.is_some_and(|kept| {
                *kept -= 1;
                *kept == 0
            });
            if is_due {
                run.get_or_insert(chunk);
            } else if let Some(first) = run.take() {
                self.memory.slice(first * self.size..chunk * self.size)?.discard()?;
            }
        }
        Ok(())
    }
}
