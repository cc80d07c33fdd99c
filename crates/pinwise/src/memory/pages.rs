//! Which pages back a mapping, and how much that rounds it up. Sizes are asked, never assumed.
//!
//! It reads the huge-page pools from sysfs and `/proc/meminfo`. Choosing a layout is then
//! arithmetic, which the tests run for other machines' page sizes.

use std::{fs, path::Path};

use crate::{ByteSize, Error, ErrorKind, Result};

const POOLS: &str = "/sys/kernel/mm/hugepages";
const TRANSPARENT_SIZE: &str = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size";

/// The size of this system's base pages.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// The pages behind an [`Arena`](crate::Arena) or a [`Pool`](crate::Pool).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pages {
    /// Base pages, which take memory only once touched or pinned.
    #[default]
    Base,
    /// Base pages, aligned and marked so that the kernel uses transparent huge pages where its
    /// settings and free memory allow.
    Transparent,
    /// Pages from the system's huge-page pools: of those with enough free, the one that wastes
    /// least.
    Huge,
    /// Pages from the huge-page pool of this page size in bytes.
    HugeOf(usize),
}

/// One huge-page pool's counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct HugePool {
    page: usize,
    total: usize,
    /// Neither used nor promised to a mapping, counting what the kernel may overcommit.
    free: usize,
}

/// The page sizes that a system offers.
#[derive(Clone, Debug, Default)]
pub(super) struct System {
    base: usize,
    transparent: Option<usize>,
    /// By rising page size.
    pools: Vec<HugePool>,
    default_huge: Option<usize>,
}

/// How to make one mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub(super) kind: PageKind,
    /// The size of its pages, and its alignment.
    pub(super) page: usize,
    /// A whole number of those pages.
    pub(super) len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PageKind {
    Base,
    Transparent,
    Hugetlb,
}

impl System {
    /// Reads as much about this machine as a mapping of `pages` needs.
    pub(super) fn read(pages: Pages) -> Self {
        let mut system = Self { base: page_size(), ..Self::default() };
        match pages {
            Pages::Base => {}
            Pages::Transparent => system.transparent = number(Path::new(TRANSPARENT_SIZE)),
            Pages::Huge | Pages::HugeOf(_) => {
                system.pools = read_pools(Path::new(POOLS));
                system.default_huge = default_huge_size();
            }
        }
        system
    }

    pub(super) fn layout(&self, len: usize, pages: Pages) -> Result<Layout> {
        let (kind, page) = match (pages, self.transparent) {
            (Pages::Transparent, Some(page)) => (PageKind::Transparent, page),
            (Pages::Base | Pages::Transparent, _) => (PageKind::Base, self.base),
            (Pages::Huge, _) => (PageKind::Hugetlb, self.choose_pool(len, None)?),
            (Pages::HugeOf(page), _) => (PageKind::Hugetlb, self.choose_pool(len, Some(page))?),
        };
        // Half the address space bounds a Rust slice, and leaves room to align the mapping.
        match len.checked_next_multiple_of(page).filter(|&len| isize::try_from(len).is_ok()) {
            Some(len @ 1..) => Ok(Layout { kind, page, len }),
            _ => Err(Error::invalid_input(format!("cannot map {len} bytes"))),
        }
    }

    fn choose_pool(&self, len: usize, only: Option<usize>) -> Result<usize> {
        let pools = || self.pools.iter().filter(|pool| only.is_none_or(|page| page == pool.page));
        // Of two that waste the same the larger pages come first, and need fewer translations.
        let fitting = pools().rev().filter(|pool| len.div_ceil(pool.page) <= pool.free);
        if let Some(pool) = fitting.min_by_key(|pool| len.div_ceil(pool.page) * pool.page) {
            return Ok(pool.page);
        }
        // The pool that the operator has filled is the one to advise on, or else the default one.
        let advice = pools().min_by_key(|p| (p.total == 0, Some(p.page) != self.default_huge));
        Err(advice.map_or_else(|| self.no_pool(len, only), |pool| pool.too_few(len)))
    }

    fn no_pool(&self, len: usize, only: Option<usize>) -> Error {
        let sizes: Vec<_> = self.pools.iter().map(|p| ByteSize::from(p.page).to_string()).collect();
        let problem = match only {
            Some(page) if !sizes.is_empty() => {
                format!("there are no {} pages, only {}", ByteSize::from(page), sizes.join(", "))
            }
            _ => format!("the kernel shows no huge-page pools in {POOLS}"),
        };
        let len = ByteSize::from(len);
        Error::new(ErrorKind::Unsupported, format!("cannot map {len} of huge pages: {problem}"))
            .with_help("use base pages or transparent huge pages")
    }
}

impl HugePool {
    fn too_few(&self, len: usize) -> Error {
        let needed = len.div_ceil(self.page);
        let message = format!(
            "cannot map {} of huge pages: the page size is {}, with {needed} needed and {} free",
            ByteSize::from(len),
            ByteSize::from(self.page),
            self.free,
        );
        Error::new(ErrorKind::SystemLimit, message).with_help(format!(
            "add pages with `echo {} | sudo tee {POOLS}/hugepages-{}kB/nr_hugepages`",
            self.total + needed - self.free,
            self.page >> 10,
        ))
    }
}

fn number(file: &Path) -> Option<usize> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

fn read_pools(folder: &Path) -> Vec<HugePool> {
    let read = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let kib: usize =
            name.to_str()?.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        let count = |name| number(&entry.path().join(name)).unwrap_or(0);
        // The kernel's count of free pages includes those that mappings have reserved and not yet
        // touched.
        let idle = count("free_hugepages").saturating_sub(count("resv_hugepages"));
        let spare = count("nr_overcommit_hugepages").saturating_sub(count("surplus_hugepages"));
        Some(HugePool {
            page: kib << 10,
            total: count("nr_hugepages"),
            free: idle.saturating_add(spare),
        })
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut pools: Vec<_> = entries.filter_map(read).collect();
    pools.sort_by_key(|pool| pool.page);
    pools
}

fn default_huge_size() -> Option<usize> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let value = meminfo.lines().find_map(|line| line.strip_prefix("Hugepagesize:"))?;
    Some(value.split_whitespace().next()?.parse::<usize>().ok()? << 10)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    const KIB: usize = 1 << 10;
    const MIB: usize = 1 << 20;
    const GIB: usize = 1 << 30;

    pub(in crate::memory) fn system(
        base: usize,
        default: usize,
        pools: &[(usize, usize)],
    ) -> System {
        let pools =
            pools.iter().map(|&(page, free)| HugePool { page, total: free, free }).collect();
        System { base, transparent: Some(default), pools, default_huge: Some(default) }
    }

    fn sizes(system: &System, len: usize, pages: Pages) -> (usize, usize) {
        let layout = system.layout(len, pages).unwrap();
        (layout.page, layout.len)
    }

    #[test]
    fn takes_the_pool_that_wastes_least() {
        let x86 = system(4 * KIB, 2 * MIB, &[(2 * MIB, 600), (GIB, 2)]);
        assert_eq!(sizes(&x86, 32 * MIB, Pages::Huge), (2 * MIB, 32 * MIB));
        assert_eq!(sizes(&x86, 32 * MIB + 1, Pages::Huge), (2 * MIB, 34 * MIB));
        assert_eq!(sizes(&x86, GIB, Pages::Huge), (GIB, GIB));
        assert_eq!(sizes(&x86, 1500 * MIB, Pages::Huge), (GIB, 2 * GIB));
        assert_eq!(sizes(&x86, 8 * KIB, Pages::HugeOf(GIB)), (GIB, GIB));
        let only_giant = system(4 * KIB, 2 * MIB, &[(2 * MIB, 0), (GIB, 1)]);
        assert_eq!(sizes(&only_giant, 64 * 8 * KIB, Pages::Huge), (GIB, GIB));
    }

    #[test]
    fn lays_out_arm64_with_64_kib_pages() {
        let arm = system(64 * KIB, 512 * MIB, &[(2 * MIB, 0), (512 * MIB, 2), (16 * GIB, 0)]);
        assert_eq!(sizes(&arm, 1, Pages::Base), (64 * KIB, 64 * KIB));
        assert_eq!(sizes(&arm, 64 * KIB + 1, Pages::Base), (64 * KIB, 128 * KIB));
        assert_eq!(sizes(&arm, MIB, Pages::Transparent), (512 * MIB, 512 * MIB));
        // 4096 queue pairs with two base pages each fill exactly one huge page.
        assert_eq!(sizes(&arm, 4096 * 128 * KIB, Pages::Huge), (512 * MIB, 512 * MIB));
        assert_eq!(sizes(&arm, 512 * MIB + 1, Pages::Huge), (512 * MIB, GIB));
        assert_eq!(
            format!("{:#}", arm.layout(2 * GIB, Pages::Huge).unwrap_err()),
            "cannot map 2 GiB of huge pages: the page size is 512 MiB, with 4 needed and 2 free\n\
             help: add pages with `echo 4 | sudo tee \
             /sys/kernel/mm/hugepages/hugepages-524288kB/nr_hugepages`"
        );
    }

    #[test]
    fn advises_on_the_default_pool_when_all_are_empty() {
        let arm = system(4 * KIB, 2 * MIB, &[(64 * KIB, 0), (2 * MIB, 0), (32 * MIB, 0), (GIB, 0)]);
        let error = arm.layout(32 * MIB, Pages::Huge).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::SystemLimit);
        assert!(error.to_string().ends_with("the page size is 2 MiB, with 16 needed and 0 free"));
        let error = arm.layout(MIB, Pages::HugeOf(4 * MIB)).unwrap_err();
        assert!(error.to_string().ends_with("no 4 MiB pages, only 64 KiB, 2 MiB, 32 MiB, 1 GiB"));
    }

    #[test]
    fn refuses_impossible_lengths() {
        let x86 = system(4 * KIB, 2 * MIB, &[]);
        for len in [0, usize::MAX / 2, usize::MAX] {
            assert_eq!(x86.layout(len, Pages::Base).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert_eq!(x86.layout(MIB, Pages::Huge).unwrap_err().kind(), ErrorKind::Unsupported);
    }

    #[test]
    fn reserved_pages_are_not_free_and_overcommit_is() {
        let root = tempfile::tempdir().unwrap();
        let pool = root.path().join("hugepages-524288kB");
        fs::create_dir(&pool).unwrap();
        for (name, count) in
            [("nr", 10), ("free", 6), ("resv", 4), ("nr_overcommit", 3), ("surplus", 2)]
        {
            fs::write(pool.join(format!("{name}_hugepages")), format!("{count}\n")).unwrap();
        }
        assert_eq!(read_pools(root.path()), [HugePool { page: 512 * MIB, total: 10, free: 3 }]);
    }
}
