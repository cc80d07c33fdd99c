//! Showing that a source stood still, by reading it twice.
//!
//! If both readings agree, the source held those bytes at the moment between them. Times cannot show
//! that: a device has none, and a file's miss stores through a mapping and writes within one clock tick.
//!
//! It touches nothing but the source that it is given.

use std::io::{self, Read, Seek, SeekFrom};

use crate::Checksum;

/// The most that the second reading takes at once.
const PIECE: usize = 64 << 10;

pub(crate) fn changed() -> io::Error {
    io::Error::other("it changed during the copy")
}

/// A reader that fails if its source has changed.
///
/// At the end it reads the source again, and compares checksums. A source that cannot seek is passed
/// through.
#[derive(Debug)]
pub struct Reread<S> {
    pub(crate) source: S,
    /// Where the source stood at first, or `None` if it is read only once.
    pub(crate) origin: Option<u64>,
    position: u64,
    /// The checksum covers the bytes from the origin to here.
    furthest: u64,
    checksum: Checksum,
    /// Moves the source past some of the zeros that it stands at, by a multiple of the given size. It
    /// returns how far.
    pub(crate) pass_hole: fn(&mut S, u64) -> io::Result<u64>,
}

impl<S: Read + Seek> Reread<S> {
    /// Reads `source` from where it stands.
    pub fn new(mut source: S) -> Self {
        let origin = source.stream_position().ok();
        let position = origin.unwrap_or(0);
        Self {
            source,
            origin,
            position,
            furthest: position,
            checksum: Checksum::default(),
            pass_hole: |_, _| Ok(0),
        }
    }

    pub(crate) fn skip_hole(&mut self, block: u64) -> io::Result<u64> {
        let len = (self.pass_hole)(&mut self.source, block)?;
        self.position += len;
        if self.position > self.furthest {
            self.checksum.skip(self.position - self.furthest);
            self.furthest = self.position;
        }
        Ok(len)
    }

    fn compare(&mut self, origin: u64) -> io::Result<()> {
        if self.position != self.furthest {
            return Err(changed());
        }
        self.position = self.source.seek(SeekFrom::Start(origin))?;
        let mut again = Checksum::default();
        let mut piece = [0; PIECE];
        // A source that keeps growing is not followed.
        while self.position <= self.furthest {
            match self.source.read(&mut piece) {
                Ok(0) => break,
                Ok(count) => {
                    again.update(&piece[..count]);
                    self.position += count as u64;
                    // Dense data is spared the system call.
                    if piece[count - 1] == 0 {
                        let len = (self.pass_hole)(&mut self.source, 1)?;
                        again.skip(len);
                        self.position += len;
                    }
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        if self.position == self.furthest && again.value() == self.checksum.value() {
            Ok(())
        } else {
            Err(changed())
        }
    }
}

impl<S: Read + Seek> Read for Reread<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let Some(origin) = self.origin else { return Ok(count) };
        if count == 0 && !buffer.is_empty() {
            self.compare(origin)?;
        }
        let end = self.position + count as u64;
        // After a seek back, bytes that the checksum has already are not added again.
        if end > self.furthest {
            self.checksum.update(&buffer[(self.furthest - self.position) as usize..count]);
            self.furthest = end;
        }
        self.position = end;
        Ok(count)
    }
}

/// It can go only to bytes that it has read.
impl<S: Seek> Seek for Reread<S> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = self.source.seek(to)?;
        if self.origin.is_some_and(|origin| !(origin..=self.furthest).contains(&position)) {
            self.source.seek(SeekFrom::Start(self.position))?;
            let why = "a source can seek only within what has been read";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        self.position = position;
        Ok(position)
    }
}
