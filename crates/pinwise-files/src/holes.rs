//! Finding zeros: in bytes by looking, and in a file by asking its file system.

use std::{fs::File, io, iter, ops::Range};

use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

/// The smallest hole of most file systems.
pub const BLOCK: usize = 4096;

/// A buffer that `O_DIRECT` takes.
#[derive(Debug)]
#[repr(align(4096))]
pub struct Aligned<const LEN: usize>(pub [u8; LEN]);

/// Zeros to write or to compare with.
pub static ZEROS: &[u8] = &Aligned([0; 64 << 10]).0;

/// Whether it is all zeros.
pub fn is_zero(bytes: &[u8]) -> bool {
    // This is `memcmp`, which takes a vector at a time and stops at the first difference.
    bytes.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// Consecutive blocks, which are all zeros or all have data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// Where it lies in the bytes.
    pub range: Range<usize>,
    /// Whether it is all zeros.
    pub is_zero: bool,
}

/// Cuts `bytes` into blocks, of which the last may be short, and joins neighbours of the same kind.
pub fn runs(bytes: &[u8], block: usize) -> impl Iterator<Item = Run> {
    let mut kinds = bytes.chunks(block).map(is_zero).peekable();
    let mut end = 0;
    iter::from_fn(move || {
        let is_zero = kinds.next()?;
        let start = end;
        end += block;
        while kinds.next_if_eq(&is_zero).is_some() {
            end += block;
        }
        Some(Run { range: start..end.min(bytes.len()), is_zero })
    })
}

/// Where the hole at `offset` of a regular file ends: `offset` itself if there is none, or if the file
/// system cannot tell. Data that is still in the page cache counts. It may move the file's own offset.
pub fn next_data(file: &File, offset: u64) -> io::Result<u64> {
    match seek(file, SeekFrom::Data(offset)) {
        Ok(found) => Ok(found.max(offset)),
        // No data follows. What lies past the end is no hole.
        Err(Errno::NXIO) => Ok(file.metadata()?.len().max(offset)),
        // A real fault shows in the read that follows.
        Err(_) => Ok(offset),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_whole_blocks_but_for_the_last() {
        let bytes = [0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0];
        let found = Vec::from_iter(runs(&bytes, 2).map(|run| (run.range, run.is_zero)));
        assert_eq!(found, [(0..4, true), (4..8, false), (8..11, true)]);
        assert_eq!(runs(&[], 2).count(), 0);
    }
}
