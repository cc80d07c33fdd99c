//! Copies between a remote disk and a local file.
//!
//! `pinwise_files` does the local half, with calls that block the task's thread.

use std::{
    io::{self, Read, Seek, SeekFrom},
    path::Path,
};

use futures_util::{
    StreamExt,
    stream::{FuturesOrdered, FuturesUnordered},
};
use pinwise::{Buffer, Error, ErrorKind, Frozen, Pool, Result};
use pinwise_files::{Checksum, Source, Target};
use pinwise_runtime::{blocking, time::yield_now};

use crate::Disk;

const MAX_IN_FLIGHT: usize = 32;
/// How often a `put` starts, if the server keeps losing the session before the flush.
const MAX_COPIES: usize = 3;

/// How far a copy has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// This many bytes have been copied.
    Copied(u64),
    /// This many bytes of the disk have been read a second time.
    Compared(u64),
    /// The server lost the session before the flush, so the copy starts again.
    Restarted,
}

/// How often a `get` reads the disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Readings {
    /// The copy fails unless both agree. RNBD has no other way to tell that a disk has changed.
    #[default]
    Two,
    /// Twice as fast. If the disk is written meanwhile, the copy mixes old and new bytes.
    One,
}

impl Disk {
    /// The permissions of a new image. The disk's own are not known, and it may hold anything.
    pub const IMAGE_MODE: u32 = 0o600;

    /// Copies the whole disk to a local file or device, by the rules of [`Target`]. It reads the disk
    /// twice, and fails if that has changed meanwhile. Runs of zeros become holes.
    ///
    /// The file is written and synced on the task's own thread. If the future is dropped, a regular
    /// file stays as it was.
    pub async fn get_async(&self, file: impl AsRef<Path>) -> Result<u64> {
        self.get_into_async(Target::create(file, Self::IMAGE_MODE)?, Readings::Two, |_| {}).await
    }

    /// As [`get`](Self::get), to any target and with news of its progress.
    pub async fn get_into_async(
        &self,
        mut target: Target,
        readings: Readings,
        mut progress: impl FnMut(Progress),
    ) -> Result<u64> {
        target.check_room(self.info().size)?;
        // Once, as the buffers of the first reading serve the second.
        let window = self.window();
        let mut first = Checksum::default();
        let copy = self.read_all(window, |piece, end| {
            if readings == Readings::Two {
                first.update(piece);
            }
            target.write_sparse(piece)?;
            progress(Progress::Copied(end));
            Ok(())
        });
        copy.await?;
        if readings == Readings::Two {
            let mut second = Checksum::default();
            let comparison = self.read_all(window, |piece, end| {
                second.update(piece);
                progress(Progress::Compared(end));
                Ok(())
            });
            comparison.await?;
            if first != second {
                let error = Error::new(ErrorKind::System, "the disk changed during the copy");
                return Err(error.with_help("stop what writes it, or copy a snapshot"));
            }
        }
        target.finish()
    }

    /// Gives `take` each piece in order, with the offset of its end.
    async fn read_all(
        &self,
        window: usize,
        mut take: impl FnMut(&[u8], u64) -> Result<()>,
    ) -> Result<()> {
        let mut pieces = self.pieces(self.info().size);
        let read = |(offset, len)| self.read_async(offset, len);
        let mut reads: FuturesOrdered<_> = pieces.by_ref().take(window).map(read).collect();
        let mut end = 0;
        while let Some(piece) = reads.next().await {
            let piece = piece?;
            end += piece.len() as u64;
            take(&piece, end)?;
            // Its buffer serves the next read.
            drop(piece);
            if let Some(next) = pieces.next() {
                reads.push_back(read(next));
            }
            // Behind a slow target every piece is there already, and the copy could not be cancelled.
            yield_now().await;
        }
        Ok(())
    }

    /// Writes a local file or block device at the disk's start, leaves the rest, and flushes. It fails
    /// if the [`Source`] changes meanwhile. One that is too large, or a stream, is refused before anything
    /// is written; after any other error the disk may hold part of it.
    ///
    /// The file is read on the task's own thread.
    pub async fn put_async(&self, file: impl AsRef<Path>) -> Result<u64> {
        self.put_from_async(Source::open(file)?, |_| {}).await
    }

    /// As [`put`](Self::put), from any source and with news of its progress.
    pub async fn put_from_async(
        &self,
        mut source: Source,
        mut progress: impl FnMut(Progress),
    ) -> Result<u64> {
        let len = self.check_fit(&source)?;
        let origin = source.stream_position().map_err(|cause| read_error(&source, cause))?;
        // A loss of the caller's earlier writes must reach the caller: copying again would not mend it.
        self.flush_async().await?;
        let mut copies = 1;
        loop {
            let written = self.write_all(&mut source, len, &mut progress).await;
            written.map_err(|error| error.context("the disk may be partly written"))?;
            match self.flush_async().await {
                Err(_) if copies < MAX_COPIES && self.take_doubt() => copies += 1,
                flushed => return flushed.map(|()| len),
            }
            progress(Progress::Restarted);
            source.seek(SeekFrom::Start(origin)).map_err(|cause| read_error(&source, cause))?;
        }
    }

    /// Gives the source's size.
    fn check_fit(&self, source: &Source) -> Result<u64> {
        let path = source.path();
        let size = self.info().size;
        match source.size() {
            Some(len) if len <= size => Ok(len),
            Some(len) => Err(Error::invalid_input(format!(
                "{path:?} has {len} bytes, and the disk only {size}: nothing was written"
            ))),
            None => Err(Error::invalid_input(format!(
                "{path:?} is a stream, so it may not fit and cannot be read again: nothing was written"
            ))
            .with_help("give a regular file or a block device")),
        }
    }

    /// After an error it waits for the writes in flight, so that none lands behind the caller's back.
    async fn write_all(
        &self,
        source: &mut Source,
        len: u64,
        progress: &mut impl FnMut(Progress),
    ) -> Result<()> {
        let window = self.window();
        let mut pieces = self.pieces(len).peekable();
        let mut writes = FuturesUnordered::new();
        let mut copied = 0;
        let copy = async {
            loop {
                while writes.len() < window
                    && let Some(&(offset, len)) = pieces.peek()
                    && let Some(mut piece) = self.buffer(offset, len, writes.is_empty()).await?
                {
                    pieces.next();
                    source.read_exact(&mut piece[..len]).map_err(|e| read_error(source, e))?;
                    writes.push(self.write_counted(offset, piece.freeze(), len));
                }
                let Some(written) = writes.next().await else { return check_end(source) };
                copied += written?;
                progress(Progress::Copied(copied));
            }
        };
        let outcome = copy.await;
        writes.count().await;
        outcome
    }

    /// Whole blocks to hold `len` bytes for `offset`. Waiting while writes are in flight could be waiting
    /// for their memory, so then it may give `None`.
    async fn buffer(&self, offset: u64, len: usize, may_wait: bool) -> Result<Option<Buffer>> {
        let whole = len.next_multiple_of(self.info().block_size as usize);
        let buffer = match (len == whole, may_wait) {
            (true, true) => Some(self.session().take_async(len).await?),
            (true, false) => self.session().pool().take(len).ok(),
            // What follows the file in its last block stays as it was.
            (false, true) => Some(self.read_async(offset, whole).await?),
            (false, false) => None,
        };
        let Some(mut buffer) = buffer else { return Ok(None) };
        buffer.set_len(whole)?;
        Ok(Some(buffer))
    }

    /// Gives back `len`, the bytes of `piece` that are the source's.
    async fn write_counted(&self, offset: u64, piece: Frozen, len: usize) -> Result<u64> {
        self.write_async(offset, &piece).await.map(|()| len as u64)
    }

    /// The offset and length of each request for the first `len` bytes.
    fn pieces(&self, len: u64) -> impl Iterator<Item = (u64, usize)> + use<> {
        let most = self.max_io_size();
        (0..len).step_by(most).map(move |at| (at, (len - at).min(most as u64) as usize))
    }

    /// Requests in flight: few enough that the oldest never waits for memory that later ones hold.
    fn window(&self) -> usize {
        // On some devices a buffer that is lent is pinned twice.
        let room = self.session().pool().available() / 3;
        (room / Pool::slot_size(self.max_io_size())).clamp(1, MAX_IN_FLIGHT)
    }

    blocking! {
        get = get_async(file: impl AsRef<Path>) -> u64;
        get_into = get_into_async(target: Target, readings: Readings, progress: impl FnMut(Progress)) -> u64;
        put = put_async(file: impl AsRef<Path>) -> u64;
        put_from = put_from_async(source: Source, progress: impl FnMut(Progress)) -> u64;
    }
}

fn read_error(source: &Source, cause: io::Error) -> Error {
    Error::os(format_args!("cannot read {:?}", source.path()), cause)
}

/// It is at its end that a source shows that it has not changed.
fn check_end(source: &mut Source) -> Result<()> {
    match source.take(1).read_to_end(&mut Vec::new()) {
        Ok(0) => Ok(()),
        Ok(_) => Err(read_error(source, io::Error::other("it grew during the copy"))),
        Err(cause) => Err(read_error(source, cause)),
    }
}
