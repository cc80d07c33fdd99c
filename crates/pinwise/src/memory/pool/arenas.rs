//! How large a pool's next arena is, and making it.
//!
//! The sizes are pure functions, which a pool's estimate shares. Making an arena charges the
//! budget, maps and registers.

use super::slab::Shape;
use crate::{
    Arena, ByteSize, Charge, Domain, Features, Owner, Pages, RegionOptions, Result,
    budget::Cost,
    memory::{
        mapping::Mapping,
        pages::{Layout, PageKind, System},
    },
};

/// A small pool grows by this much, which its classes share.
const LEAST_STEP: usize = 256 << 10;
const MOST_STEP: usize = 64 << 20;

/// In between, a step is this fraction of the pool. A buffer that outlives a burst to 100x then
/// keeps less than a tenth of the usual load registered; a card caches few registrations, so steps
/// are not smaller.
const STEP_DIVISOR: usize = 1024;

/// Larger pages than this are taken only when named, or by a pool that is as large as one.
const MODEST_PAGE: usize = 2 << 20;

/// Where a pool's memory comes from.
#[derive(Clone, Debug)]
pub(super) struct ArenaSource {
    pub(super) owner: Owner,
    pub(super) domains: Vec<Domain>,
    pub(super) pages: Pages,
    pub(super) node: Option<u32>,
}

/// The length of the next arena of a pool of `mapped` bytes, for slabs of `slab` bytes. It takes at
/// most a quarter of the `room` that limits leave, so that the last of that goes to real demand.
pub(super) fn step(mapped: usize, slab: usize, room: usize) -> usize {
    let step = (mapped / STEP_DIVISOR).clamp(LEAST_STEP, MOST_STEP).min(room / 4);
    // Whole slabs, and one even if there is no room: charging for it frees idle memory, or gives
    // the refusal.
    (step / slab).max(1) * slab
}

/// The mapping for `len` more bytes of a pool that has `mapped`.
pub(super) fn layout(system: &System, pages: Pages, mapped: usize, len: usize) -> Result<Layout> {
    let layout = system.layout(len, pages)?;
    let fitting = layout.page <= MODEST_PAGE.max(mapped.saturating_add(len));
    if fitting || matches!(pages, Pages::HugeOf(_)) {
        Ok(layout)
    } else {
        system.layout(len, Pages::Base)
    }
}

impl ArenaSource {
    fn pinning(&self) -> usize {
        self.domains.iter().filter(|domain| domain.supports(Features::PINS_MEMORY)).count()
    }

    /// The largest arena that the budget and the locked-memory limit allow, with nothing freed.
    pub(super) fn room(&self) -> usize {
        match self.pinning() {
            0 => self.owner.available(),
            // Each MR that pins counts against the limit, even over the same pages.
            times => self.owner.available().min(self.owner.lockable() / times),
        }
    }

    /// What [`arena`](Self::arena) is charged.
    pub(super) fn cost(&self, Layout { kind, len, .. }: Layout) -> Cost {
        Cost {
            mapped: len,
            huge_pages: if kind == PageKind::Hugetlb { len } else { 0 },
            registered: len.saturating_mul(self.domains.len()),
            pinned: len.saturating_mul(self.pinning()),
            ..Cost::default()
        }
    }

    /// At least `len` more bytes for a pool that has `mapped`, registered with every domain.
    pub(super) fn arena(&self, mapped: usize, len: usize) -> Result<Arena> {
        let layout = layout(&System::read(self.pages), self.pages, mapped, len)?;
        let mapping = Mapping::laid_out(layout, self.node, &self.owner)?;
        let domains = self.domains.iter().map(|domain| (domain.clone(), RegionOptions::new()));
        Arena::assemble(mapping, layout.len, domains, self.owner.clone())
    }

    pub(super) fn pay_for_headers(&self, shape: Shape) -> Result<Charge> {
        let other = shape.headers();
        let attempt = || format!("take {} for buffers' headers", ByteSize::from(other));
        self.owner.pay(Cost { other, ..Cost::default() }, &attempt)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::pages::tests::system;

    const KIB: usize = 1 << 10;
    const MIB: usize = 1 << 20;
    const GIB: usize = 1 << 30;

    #[test]
    fn a_small_pool_takes_no_giant_page_unasked() {
        let page =
            |system: &System, pages, mapped| layout(system, pages, mapped, MIB).unwrap().page;
        let x86 = system(4 * KIB, 2 * MIB, &[(2 * MIB, 0), (GIB, 4)]);
        assert_eq!(page(&x86, Pages::Huge, 0), 4 * KIB);
        assert_eq!(page(&x86, Pages::Huge, GIB), GIB);
        assert_eq!(page(&x86, Pages::HugeOf(GIB), 0), GIB);
        assert_eq!(page(&x86, Pages::Transparent, 0), 2 * MIB);
        let arm = system(64 * KIB, 512 * MIB, &[(2 * MIB, 0), (512 * MIB, 2)]);
        assert_eq!(page(&arm, Pages::Huge, 100 * MIB), 64 * KIB);
        assert_eq!(page(&arm, Pages::Transparent, 100 * MIB), 64 * KIB);
        let both = system(4 * KIB, 2 * MIB, &[(2 * MIB, 9), (GIB, 4)]);
        assert_eq!(page(&both, Pages::Huge, 0), 2 * MIB);
    }

    #[test]
    fn steps_follow_the_pool_and_shrink_to_the_room() {
        assert_eq!(step(0, 16 * KIB, usize::MAX), 256 * KIB);
        assert_eq!(step(16 * GIB, 3 * MIB, usize::MAX), 15 * MIB);
        assert_eq!(step(100 * GIB, MIB, usize::MAX), 64 * MIB);
        assert_eq!(step(GIB, 16 * KIB, 200 * KIB), 48 * KIB);
        assert_eq!(step(GIB, 16 * KIB, 0), 16 * KIB);
    }
}
