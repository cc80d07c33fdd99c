//! Shows what a library writes outside the memory that it was given.

use std::ops::RangeInclusive;

/// The bytes that are watched on each side.
const MARGIN: usize = 4096;

/// Gives `fill` a pointer to `len` zeroed bytes, aligned to 16, with canaries on both sides.
///
/// Returns the offsets from that pointer of the first and the last canary that changed, if any did.
/// `fill` runs twice, with different canaries, since it might store a canary's own value.
pub fn overrun(len: usize, mut fill: impl FnMut(*mut u8)) -> Option<RangeInclusive<isize>> {
    let mut changed = Vec::new();
    for canary in [0x5a, 0xa5] {
        let mut memory = vec![canary; len + 2 * MARGIN + 16];
        let start = MARGIN + memory.as_ptr().align_offset(16);
        let given = start..start + len;
        memory[given.clone()].fill(0);
        fill(memory.as_mut_ptr().wrapping_add(start));
        for (at, &byte) in memory.iter().enumerate() {
            if byte != canary && !given.contains(&at) {
                changed.push(at as isize - start as isize);
            }
        }
    }
    Some(*changed.iter().min()?..=*changed.iter().max()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bytes_outside_count_whatever_their_value() {
        // SAFETY: each store is within the margins.
        let store = |at, byte| overrun(8, |start| unsafe { start.offset(at).write(byte) });
        assert_eq!(store(7, 1), None);
        assert_eq!(store(8, 0x5a), Some(8..=8));
        assert_eq!(store(-1, 0xa5), Some(-1..=-1));
    }
}
