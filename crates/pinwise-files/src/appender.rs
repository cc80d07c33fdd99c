//! Appends to a draft in the shapes that cost the kernel least.
//!
//! Writes end on multiples of [`STRIDE`], so the page cache takes them in large folios. On ext4 a long run of
//! data is allocated ahead, which spares an account of each block.

use std::{
    fs::File,
    io::{self, IoSlice, Seek, Write},
    mem,
};

use rustix::{
    fs::{FallocateFlags, fallocate, fstatfs},
    io::Errno,
};

use crate::unsynced::EXT4;

const STRIDE: u64 = 64 << 10;
/// A run is allocated ahead by as much as it has had, within these bounds. A hole gives the rest back, which
/// would cost a shorter run more than it had gained.
const LEAST_AHEAD: u64 = 4 << 20;
const MOST_AHEAD: u64 = 32 << 20;

/// How far a draft, which began empty, has been written.
#[derive(Debug, Default)]
pub(crate) struct Appender {
    /// The file's offset.
    position: u64,
    /// What follows that and has yet to be written: less than a stride.
    tail: Vec<u8>,
    /// Where the last hole ended.
    run_start: u64,
    /// The end of what was allocated ahead.
    allocated: u64,
    /// Nothing is allocated ahead past this, which a limit on the size of files might forbid.
    expected_len: u64,
}

impl Appender {
    /// Notes that `len` more bytes are to come.
    pub(crate) fn expect(&mut self, file: &File, len: u64) {
        // Elsewhere it may cost more than it saves. Btrfs, for one, would no longer compress.
        if len > LEAST_AHEAD && fstatfs(file).is_ok_and(|found| found.f_type as u32 == EXT4) {
            self.expected_len = self.position.saturating_add(len);
        }
    }

    pub(crate) fn write(&mut self, mut file: &File, bytes: &[u8]) -> io::Result<()> {
        let start = self.position + self.tail.len() as u64;
        let end = (start + bytes.len() as u64) / STRIDE * STRIDE;
        let (head, rest) = bytes.split_at(end.saturating_sub(start) as usize);
        if !head.is_empty() {
            self.allocate(file, end);
            let mut pieces = &mut [IoSlice::new(&self.tail), IoSlice::new(head)][..];
            while !pieces.is_empty() {
                match file.write_vectored(pieces) {
                    Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                    Ok(count) => IoSlice::advance_slices(&mut pieces, count),
                    Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                    Err(cause) => return Err(cause),
                }
            }
            self.tail.clear();
            self.position = end;
        }
        self.tail.extend_from_slice(rest);
        Ok(())
    }

    /// Allocates ahead, if a write up to `end` would pass what has been.
    fn allocate(&mut self, file: &File, end: u64) {
        let run = self.position - self.run_start;
        if run < LEAST_AHEAD || end <= self.allocated || end >= self.expected_len {
            return;
        }
        self.allocated = self.expected_len.min(end + run.min(MOST_AHEAD));
        // It is only a hint. A real lack of room shows in a write.
        let _ =
            fallocate(file, FallocateFlags::empty(), self.position, self.allocated - self.position);
    }

    /// Writes the tail.
    pub(crate) fn flush(&mut self, mut file: &File) -> io::Result<()> {
        file.write_all(&self.tail)?;
        self.position += self.tail.len() as u64;
        self.tail.clear();
        Ok(())
    }

    /// Leaves a hole of `len` bytes.
    pub(crate) fn skip(&mut self, mut file: &File, len: u64) -> io::Result<()> {
        self.flush(file)?;
        if mem::take(&mut self.allocated) > self.position {
            file.set_len(self.position)?;
        }
        file.seek_relative(i64::try_from(len).map_err(|_| Errno::FBIG)?)?;
        self.position += len;
        self.run_start = self.position;
        Ok(())
    }
}
