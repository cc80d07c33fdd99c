//! A session's chunks: one mapping, with an MR and a PD of their own on each card that a path comes
//! by. The client may write them at any time, so they are only ever copied from, and never borrowed.

use pinwise::{
    Access, Arena, Device, Domain, Exposed, Owner, Part, RegionOptions, Remote, Result, Window,
};

use super::session::Layout;
use crate::wire::{Geometry, Header, LONGEST_HEADER};

/// Sweeps after which an unused chunk's pages go back.
const KEPT_FOR: u8 = 3;

/// A session's chunks as one card reaches them. It ends with the last path on that card.
pub(super) struct ChunksOnCard {
    pub(super) device: Device,
    /// A PD of its own keeps this session's rkeys from working on another's connections.
    pub(super) domain: Domain,
    pub(super) memory: Exposed,
    size: usize,
}

impl ChunksOnCard {
    /// The first `len` bytes of a chunk, to post.
    pub(super) fn part(&self, chunk: u16, len: usize) -> Result<Part<'_, Exposed>> {
        let start = usize::from(chunk) * self.size;
        self.memory.part(start..start + len)
    }

    pub(super) fn windows(&self) -> Result<Vec<Window>> {
        let window =
            |start| Window::new(&self.memory.slice(start..start + self.size)?, &self.domain);
        (0..self.memory.len()).step_by(self.size).map(window).collect()
    }
}

pub(super) struct Chunks {
    owner: Owner,
    pub(super) memory: Exposed,
    size: usize,
    /// The sweeps that each has left, or 0 if it has no pages.
    kept: Vec<u8>,
}

impl Chunks {
    pub(super) fn new(owner: Owner, geometry: Geometry) -> Result<Self> {
        let size = geometry.chunk();
        let depth = usize::from(geometry.depth);
        let arena = Arena::builder(size * depth).owner(&owner).build()?;
        let memory = arena.take_zeroed(size * depth)?.share();
        Ok(Self { owner, memory, size, kept: vec![0; depth] })
    }

    /// With `windows`, the MR grants peers nothing, and they reach the chunks only through those.
    pub(super) fn expose(&self, device: &Device, windows: bool) -> Result<ChunksOnCard> {
        let domain = device.charged_to(&self.owner).create_domain()?;
        let access = if windows { Access::empty() } else { Access::WRITE };
        // A chunk is read only after its request's completion.
        let options = RegionOptions::new().relaxed_ordering(true);
        let memory = self.memory.expose_with(&domain, access, options)?;
        Ok(ChunksOnCard { device: device.clone(), domain, memory, size: self.size })
    }

    pub(super) fn start(&self, chunk: u16) -> usize {
        usize::from(chunk) * self.size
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
