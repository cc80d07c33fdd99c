//! A `VecDeque<u8>` as the ring of a stream's small bytes.

use std::collections::VecDeque;

/// Appends, growing only to powers of two. So a ring never outgrows the window, which it is charged for.
pub(crate) fn extend_ring(ring: &mut VecDeque<u8>, bytes: &[u8]) {
    let len = ring.len() + bytes.len();
    if len > ring.capacity() {
        ring.reserve_exact(len.next_power_of_two() - ring.len());
    }
    ring.extend(bytes);
}

/// Removes the first `len` bytes, and gives them to `put` in two pieces.
pub(crate) fn take_from_ring(ring: &mut VecDeque<u8>, len: usize, mut put: impl FnMut(&[u8])) {
    let (first, second) = ring.as_slices();
    let from_first = len.min(first.len());
    put(&first[..from_first]);
    put(&second[..len - from_first]);
    ring.drain(..len);
}
