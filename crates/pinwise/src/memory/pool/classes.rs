//! The sizes of slots: multiples of 64 bytes up to 256, then four to each doubling. From a page up,
//! only whole pages are classes, which keeps every such slot aligned.
//!
//! This is arithmetic alone. Finding a class is on the hot path, and is one lookup in a table.

/// The largest class unless another is chosen.
pub(super) const DEFAULT_LARGEST: usize = 4 << 20;

/// The largest class that can be chosen.
pub(super) const MOST_LARGEST: usize = 1 << 30;

/// The number of the first step of the scale that holds `len` bytes.
#[inline]
fn step(len: usize) -> u8 {
    let last = len.saturating_sub(1);
    // The highest bit picks the doubling, and the two bits below it pick the quarter.
    let doubling = (last | 256).ilog2();
    ((doubling as usize - 8) * 4 + (last >> (doubling - 2))) as u8
}

fn step_size(step: u8) -> usize {
    let step = usize::from(step);
    // From 256 bytes on, a doubling's steps are 5, 6, 7 and 8 quarters of its start: steps 4 to 7
    // are 320, 384, 448 and 512.
    if step < 4 { (step + 1) * 64 } else { (step % 4 + 5) << (step / 4 + 5) }
}

/// The class for `len` bytes, which is at most [`MOST_LARGEST`], where base pages are `page` bytes.
pub(super) fn size_for(len: usize, page: usize) -> usize {
    let size = step_size(step(len));
    if size < page { size } else { size.next_multiple_of(page) }
}

/// One pool's classes.
pub(super) struct Classes {
    /// Rising.
    sizes: Vec<usize>,
    /// For each step of the scale, the first class that holds it, or one past the last.
    /// Any `u8` is in range, so a lookup needs no bounds check.
    by_step: [u8; 256],
}

impl Classes {
    /// Every class up to that of `largest`.
    pub(super) fn up_to(largest: usize, page: usize) -> Self {
        Self::of((0..=step(largest)).map(step_size), page)
    }

    /// The classes of these lengths alone.
    pub(super) fn of(lens: impl Iterator<Item = usize>, page: usize) -> Self {
        let mut sizes: Vec<_> = lens.map(|len| size_for(len, page)).collect();
        sizes.sort_unstable();
        // Rounding to whole pages gives neighbouring steps the same size.
        sizes.dedup();
        let first = |wanted| sizes.partition_point(|&size| usize::from(step(size)) < wanted) as u8;
        Self { by_step: std::array::from_fn(first), sizes }
    }

    /// As [`find`](Self::find), but one past the last if there is none.
    #[inline]
    pub(super) fn index(&self, len: usize) -> usize {
        usize::from(self.by_step[usize::from(step(len))])
    }

    /// The smallest class that holds `len` bytes.
    #[inline]
    pub(super) fn find(&self, len: usize) -> Option<usize> {
        Some(self.index(len)).filter(|&i| i < self.sizes.len())
    }

    pub(super) fn sizes(&self) -> &[usize] {
        &self.sizes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_waste_little_with_any_base_page() {
        for page in [4096, 16384, 65536] {
            let classes = Classes::up_to(DEFAULT_LARGEST, page);
            let ratios = (0..=14_000).map(|i| {
                let len = (256.0 * (f64::from(i) / 1000.0).exp2()) as usize;
                let size = classes.sizes()[classes.find(len).unwrap()];
                assert_eq!(size, size_for(len, page));
                assert!((len..=2 * len).contains(&size), "{size} for {len}");
                assert!(size < page || size.is_multiple_of(page));
                size as f64 / len as f64
            });
            let mean = ratios.sum::<f64>() / 14_001.0;
            assert!(mean <= 1.15, "{mean} with pages of {page}");
        }
    }

    #[test]
    fn each_class_serves_up_to_its_size_and_no_further() {
        let classes = Classes::up_to(MOST_LARGEST, 4096);
        for (class, &size) in classes.sizes().iter().enumerate() {
            assert_eq!(classes.find(size), Some(class));
            assert_eq!(classes.find(size + 1), (size < MOST_LARGEST).then_some(class + 1));
        }
        assert_eq!((classes.find(0), classes.find(usize::MAX)), (Some(0), None));
    }

    #[test]
    fn chosen_classes_serve_whatever_fits() {
        let classes = Classes::of([9000, 300, 310].into_iter(), 4096);
        assert_eq!(classes.sizes(), [320, 12288]);
        assert_eq!([1, 321, 12289].map(|len| classes.find(len)), [Some(0), Some(1), None]);
    }
}
