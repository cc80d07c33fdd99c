//! Copies a remote disk to a local file.
//!
//! With pinwise's extension the server says where the holes are, and does the second reading itself. Without
//! it, both readings move every byte.

use std::{ops::Range, path::Path, pin::pin};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use pinwise::{Buffer, Error, ErrorKind, Result};
use pinwise_files::{Checksum, Target, holes::BLOCK};
use pinwise_runtime::{blocking, time::yield_now};

use crate::{
    Disk, Progress,
    copy::{is_unsupported, pieces},
    wire::{Extent, MAX_CHECKSUM},
};

/// The most zeros that go to a target without a draft before the copy can be cancelled again.
const ZEROS_AT_ONCE: u64 = 32 << 20;

/// How often a `get` reads the disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Readings {
    /// The copy fails unless both agree. RNBD has no other way to tell that a disk has changed.
    #[default]
    Two,
    /// Faster. If the disk is written meanwhile, the copy mixes old and new bytes.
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
        let window = self.window(self.info().size);
        let mut first = (readings == Readings::Two).then(Checksum::default);
        self.copy_to(&mut target, window, first.as_mut(), &mut progress).await?;
        target.start_writeback()?;
        if let Some(first) = first
            && first.value() != self.checksum_all(window, &mut progress).await?
        {
            let error = Error::new(ErrorKind::System, "the disk changed during the copy");
            return Err(error.with_help("stop what writes it, or copy a snapshot"));
        }
        target.finish()
    }

    async fn copy_to(
        &self,
        target: &mut Target,
        window: usize,
        mut checksum: Option<&mut Checksum>,
        progress: &mut impl FnMut(Progress),
    ) -> Result<()> {
        let reads = self.data_pieces(self.max_io_size()).map_ok(|piece| self.read_piece_at(piece));
        let mut reads = pin!(reads.try_buffered(window));
        let mut end = 0;
        let mut moved = 0;
        while let Some((offset, piece)) = reads.try_next().await? {
            write_hole(target, end..offset, progress).await?;
            if let Some(checksum) = &mut checksum {
                checksum.skip(offset - end);
                checksum.update(&piece);
            }
            target.write_sparse(&piece)?;
            end = offset + piece.len() as u64;
            moved += piece.len() as u64;
            progress(Progress::Copied(end));
            // Its buffer serves the next read.
            drop(piece);
            // Behind a slow target every piece is there already, and the copy could not be cancelled.
            yield_now().await;
        }
        write_hole(target, end..self.info().size, progress).await?;
        progress(Progress::Moved(moved));
        Ok(())
    }

    async fn read_piece_at(&self, (offset, len): (u64, usize)) -> Result<(u64, Buffer)> {
        Ok((offset, self.read_async(offset, len).await?))
    }

    /// The second reading. It asks for the holes anew, as a writer may have filled one.
    async fn checksum_all(
        &self,
        window: usize,
        progress: &mut impl FnMut(Progress),
    ) -> Result<u64> {
        // Checksums add up only if their ranges meet at whole blocks.
        let one_read = (self.max_io_size() / BLOCK).max(1) * BLOCK;
        let most = if self.has_extension() { MAX_CHECKSUM } else { one_read };
        let parts = self.data_pieces(most).map_ok(|piece| self.checksum_piece(piece));
        let mut parts = pin!(parts.try_buffered(window));
        let mut sum = 0u64;
        while let Some((end, part)) = parts.try_next().await? {
            sum = sum.wrapping_add(part);
            progress(Progress::Compared(end));
            yield_now().await;
        }
        progress(Progress::Compared(self.info().size));
        Ok(sum)
    }

    /// Gives the piece's end, and its checksum.
    async fn checksum_piece(&self, (offset, len): (u64, usize)) -> Result<(u64, u64)> {
        let end = offset + len as u64;
        if self.has_extension() {
            match self.checksum(offset, len).await {
                Err(error) if is_unsupported(&error) => {}
                outcome => return Ok((end, outcome?)),
            }
        }
        let mut checksum = Checksum::default();
        checksum.skip(offset);
        for (at, len) in pieces(offset..end, self.max_io_size()) {
            checksum.update(&self.read_async(at, len).await?);
        }
        Ok((end, checksum.value()))
    }

    /// The offset and length of each request for what is not known to be a hole, in order.
    fn data_pieces(&self, most: usize) -> impl Stream<Item = Result<(u64, usize)>> + Send + '_ {
        let maps = stream::try_unfold(0, move |start| self.next_pieces(start, most));
        // Boxed, or the compiler cannot prove that the futures which hold it are `Send`.
        maps.try_flatten().boxed()
    }

    /// The pieces of one map, and where the next map starts.
    async fn next_pieces(
        &self,
        start: u64,
        most: usize,
    ) -> Result<Option<(impl Stream<Item = Result<(u64, usize)>> + use<>, u64)>> {
        let left = self.info().size - start;
        if left == 0 {
            return Ok(None);
        }
        let mut extents = vec![Extent { hole: 0, data: left }];
        if self.has_extension() {
            match self.map(start).await {
                Err(error) if is_unsupported(&error) => {}
                outcome => extents = outcome?,
            }
        }
        let mut end = start;
        let mut ranges = Vec::new();
        for Extent { hole, data } in extents {
            end += hole + data;
            ranges.push(end - data..end);
        }
        let pieces = ranges.into_iter().flat_map(move |range| pieces(range, most));
        Ok(Some((stream::iter(pieces.map(Ok)), end)))
    }

    blocking! {
        get = get_async(file: impl AsRef<Path>) -> u64;
        get_into = get_into_async(target: Target, readings: Readings, progress: impl FnMut(Progress)) -> u64;
    }
}

async fn write_hole(
    target: &mut Target,
    mut hole: Range<u64>,
    progress: &mut impl FnMut(Progress),
) -> Result<()> {
    let most = if target.has_draft() { u64::MAX } else { ZEROS_AT_ONCE };
    while !hole.is_empty() {
        let len = most.min(hole.end - hole.start);
        target.write_zeros(len)?;
        hole.start += len;
        progress(Progress::Copied(hole.start));
        yield_now().await;
    }
    Ok(())
}
