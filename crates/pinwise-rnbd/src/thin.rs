//! The server's side of pinwise's extension: where a disk's holes are, and the checksum of a range.
//!
//! Both run on an export's I/O threads, and do a bounded amount of work.

use pinwise::Result;
use pinwise_files::{Checksum, holes::Aligned};

use crate::{
    Backend, PAGE,
    wire::{Extent, MOST_EXTENTS},
};

/// How often one map asks the backend.
const MOST_PROBES: usize = 1024;
/// The most data that is taken on trust between two probes.
const LONGEST_STRIDE: u64 = 1 << 20;
/// A shorter hole between data is cheaper to read than to make two requests for.
const LEAST_HOLE: u64 = 32 << 10;

/// The extents from `start`, as far as one reply and [`MOST_PROBES`] reach. Its holes are certain, and its
/// data may hold more of them.
///
/// It never asks where data ends, since `SEEK_HOLE` may walk a whole file under the inode's lock. It steps
/// over data in strides that double, so a dense disk takes few probes, and no extent more than doubles.
pub(crate) fn map(backend: &dyn Backend, start: u64, size: u64) -> Result<Vec<Extent>> {
    let page = u64::from(PAGE);
    let mut extents = Vec::<Extent>::new();
    let mut at = start;
    for _ in 0..MOST_PROBES {
        if at == size {
            break;
        }
        let found = backend.next_data(at)?;
        let hole = if found >= size { size - at } else { found.saturating_sub(at) / page * page };
        match extents.last_mut() {
            Some(last) if hole < LEAST_HOLE => {
                let stride = last.data.clamp(hole + page, LONGEST_STRIDE).min(size - at);
                last.data += stride;
                at += stride;
            }
            _ => {
                if extents.len() == MOST_EXTENTS {
                    break;
                }
                let data = page.min(size - at - hole);
                extents.push(Extent { hole, data });
                at += hole + data;
            }
        }
    }
    Ok(extents)
}

pub(crate) fn checksum(backend: &dyn Backend, offset: u64, len: usize) -> Result<u64> {
    let mut buffer = Aligned([0; 128 << 10]);
    let most = buffer.0.len();
    let mut checksum = Checksum::default();
    checksum.skip(offset);
    for done in (0..len).step_by(most) {
        let piece = &mut buffer.0[..most.min(len - done)];
        backend.read_slice(offset + done as u64, piece)?;
        checksum.update(piece);
    }
    Ok(checksum.value())
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use pinwise::Exposed;

    use super::*;
    use crate::wire;

    /// Knows only where its data lies.
    struct Layout(Vec<Range<u64>>);

    impl Backend for Layout {
        fn next_data(&self, offset: u64) -> Result<u64> {
            let next = self.0.partition_point(|data| data.end <= offset);
            Ok(self.0.get(next).map_or(u64::MAX, |data| data.start.max(offset)))
        }

        fn size(&self) -> u64 {
            unreachable!()
        }

        fn read(&self, _: u64, _: &Exposed) -> Result<()> {
            unreachable!()
        }

        fn write(&self, _: u64, _: &Exposed) -> Result<()> {
            unreachable!()
        }

        fn sync(&self) -> Result<()> {
            unreachable!()
        }

        fn write_zeroes(&self, _: u64, _: u64) -> Result<()> {
            unreachable!()
        }
    }

    /// The bytes that a client would read, and the maps that it would ask for.
    fn walk(layout: &Layout, size: u64) -> (u64, usize) {
        let mut at = 0;
        let mut read = 0;
        let mut maps = 0;
        while at < size {
            let reply = wire::emit_map(&map(layout, at, size).unwrap());
            for Extent { hole, data } in wire::parse_map(&reply, size - at).unwrap() {
                assert!(layout.next_data(at).unwrap() >= at + hole, "data in the hole at {at}");
                at += hole + data;
                read += data;
            }
            maps += 1;
        }
        (read, maps)
    }

    #[test]
    fn no_hole_covers_data() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut end = 0;
            let mut advance = |rng: &mut fastrand::Rng| {
                let bits = rng.u32(1..14);
                end += 512 * rng.u64(1..1 << bits);
                end
            };
            let count = rng.usize(..900);
            let layout = Layout((0..count).map(|_| advance(&mut rng)..advance(&mut rng)).collect());
            let size =
                if count > 0 && rng.bool() { layout.0[count - 1].end } else { advance(&mut rng) };
            walk(&layout, size);
        }
    }

    #[test]
    fn thin_dense_and_fragmented_disks_take_few_maps() {
        let pages = |step| Layout((0..1 << 30).step_by(step).map(|at| at..at + 4096).collect());
        let one = |data| Layout(vec![data]);
        assert_eq!(walk(&one(400 << 20..401 << 20), 1 << 50), (1 << 20, 1));
        assert_eq!(walk(&pages(1 << 20), 1 << 30), (4 << 20, 5));
        assert_eq!(walk(&one(0..1 << 30), 1 << 30), (1 << 30, 2));
        assert!(walk(&pages(8192), 1 << 30).1 <= 2);
    }
}
