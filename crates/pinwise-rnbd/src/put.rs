//! Copies a local file to a remote disk.
//!
//! Zeros are not sent. pinwise's server is asked to make them where its disk has no hole already, and any
//! other server's disk is read and overwritten where it holds something else.

use std::{
    collections::VecDeque,
    io::{self, Read, Seek, SeekFrom},
    num::NonZeroU64,
    ops::Range,
    path::Path,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use pinwise::{Buffer, Error, Frozen, Result};
use pinwise_files::{
    Source,
    holes::{self, BLOCK},
};
use pinwise_runtime::blocking;

use crate::{
    Disk, Progress,
    copy::{is_unsupported, pieces},
    wire::{Extent, MAX_WRITE_ZEROES},
};

/// How often a `put` starts, if the server keeps losing the session before the flush.
const MAX_COPIES: usize = 3;

/// One request's part of the disk, in whole blocks.
enum Change {
    Write(u64, Frozen),
    Zero(Range<u64>),
    /// Finds which of many zeros the disk lacks.
    Survey(Range<u64>),
}

/// What has come of a change.
#[derive(Default)]
struct Applied {
    /// The change's length.
    len: u64,
    /// The parts of a survey where the disk may hold data.
    occupied: Vec<Range<u64>>,
    /// The part that its map did not reach.
    unsurveyed: Range<u64>,
}

impl Applied {
    /// A survey of `zeros`, by a map from their start.
    fn surveyed(zeros: Range<u64>, extents: &[Extent], block: u64) -> Self {
        // One block is always zeroed, as the sync behind it makes the holes that were found durable.
        let mut occupied = Vec::new();
        let mut run = zeros.start..zeros.start + block;
        let mut end = zeros.start;
        for Extent { hole, data } in extents {
            let start = zeros.end.min(end + hole);
            end = zeros.end.min(start + data);
            if start == end {
                continue;
            }
            // A shorter hole saves no request.
            if start >= run.end + MAX_WRITE_ZEROES {
                occupied.push(run);
                run = start..end;
            }
            run.end = run.end.max(end);
        }
        let unsurveyed = end.max(run.end)..zeros.end;
        occupied.push(run);
        Self { len: zeros.end - zeros.start, occupied, unsurveyed }
    }

    /// The bytes that need nothing more.
    fn settled(&self) -> u64 {
        let left = self.occupied.iter().chain([&self.unsurveyed]);
        self.len - left.map(|range| range.end - range.start).sum::<u64>()
    }
}

impl Change {
    fn len(&self) -> u64 {
        match self {
            Self::Write(_, data) => data.len() as u64,
            Self::Zero(zeros) | Self::Survey(zeros) => zeros.end - zeros.start,
        }
    }
}

/// What has been read of a source, and has yet to be sent.
#[derive(Default)]
struct Changes {
    writes: VecDeque<(u64, Frozen)>,
    /// Neighbours are one entry.
    zeros: VecDeque<Range<u64>>,
    /// Zeros that have been taken from those, and are to be made.
    occupied: VecDeque<Range<u64>>,
    /// Zeros that a survey has left for another.
    unsurveyed: Vec<Range<u64>>,
    /// How far the source has been read.
    end: u64,
    /// Where its last zeros ended.
    zeros_end: Option<u64>,
}

impl Changes {
    fn push_zeros(&mut self, len: u64) {
        let start = self.end;
        self.end += len;
        self.zeros_end = Some(self.end);
        match self.zeros.back_mut() {
            Some(zeros) if zeros.end == start => zeros.end = self.end,
            _ if len > 0 => self.zeros.push_back(start..self.end),
            _ => {}
        }
    }

    fn push(&mut self, piece: &Frozen, block: usize) -> Result<()> {
        for run in holes::runs(piece, block) {
            let len = run.range.len() as u64;
            if run.is_zero {
                self.push_zeros(len);
            } else {
                self.writes.push_back((self.end, piece.slice(run.range)?));
                self.end += len;
            }
        }
        Ok(())
    }

    /// Writes go first, as zeroing may need their memory. Zeros at the end wait for those that may follow,
    /// until they fill a request or the source has ended. Longer runs are surveyed first, if the disk `has_maps`.
    fn pop(&mut self, most_zeros: u64, has_maps: bool, has_ended: bool) -> Option<Change> {
        if let Some((offset, data)) = self.writes.pop_front() {
            return Some(Change::Write(offset, data));
        }
        let is_long = |zeros: &Range<u64>| zeros.end - zeros.start > most_zeros;
        let zeros = match self.occupied.pop_front() {
            Some(zeros) => zeros,
            None => {
                let is_due =
                    |zeros: &mut Range<u64>| is_long(zeros) || zeros.end < self.end || has_ended;
                let zeros = self.unsurveyed.pop().or_else(|| self.zeros.pop_front_if(is_due))?;
                if has_maps && is_long(&zeros) {
                    return Some(Change::Survey(zeros));
                }
                zeros
            }
        };
        if !is_long(&zeros) {
            return Some(Change::Zero(zeros));
        }
        let cut = zeros.start + most_zeros;
        self.occupied.push_front(cut..zeros.end);
        Some(Change::Zero(zeros.start..cut))
    }

    fn push_leftovers(&mut self, applied: Applied) {
        self.occupied.extend(applied.occupied);
        if !applied.unsurveyed.is_empty() {
            self.unsurveyed.push(applied.unsurveyed);
        }
    }

    fn ends_in_zeros(&self) -> bool {
        self.zeros_end == Some(self.end)
    }
}

impl Disk {
    /// Writes a local file or block device at the disk's start, leaves the rest, and flushes. It fails
    /// if the [`Source`] changes meanwhile. One that is too large, or a stream, is refused before anything
    /// is written; after any other error the disk may hold part of it.
    ///
    /// Its holes and other blocks of zeros read as zeros afterwards, and take no new storage on a thin disk.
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
        let max_io = self.max_io_size() as u64;
        // In bytes, so that a fragmented image has more requests in flight, which share the server's syncs.
        let window = self.window(len) as u64 * max_io;
        let depth = self.session().queue_depth() as usize;
        let mut in_flight = 0;
        let has_maps = self.has_extension();
        let most_zeros = if has_maps { MAX_WRITE_ZEROES } else { max_io };
        let mut changes = Changes::default();
        let mut requests = FuturesUnordered::new();
        let mut copied = 0;
        let mut moved = 0;
        let copy = async {
            loop {
                while in_flight < window && requests.len() < depth {
                    let has_ended = changes.end >= len;
                    if let Some(change) = changes.pop(most_zeros, has_maps, has_ended) {
                        in_flight += change.len().min(max_io);
                        if let Change::Write(offset, _) = change {
                            moved += change.len().min(len - offset);
                        }
                        requests.push(self.apply(change));
                    } else if has_ended
                        || !self.read_more(source, len, &mut changes, requests.is_empty()).await?
                    {
                        break;
                    }
                }
                let Some(applied) = requests.next().await else { return check_end(source) };
                let applied = applied?;
                in_flight -= applied.len.min(max_io);
                copied += applied.settled();
                changes.push_leftovers(applied);
                // The last block may reach past the source's end.
                progress(Progress::Copied(len.min(copied)));
            }
        };
        let outcome = copy.await;
        requests.count().await;
        outcome.inspect(|()| progress(Progress::Moved(moved)))
    }

    /// Adds the next hole or piece of a source of `len` bytes. It returns false for want of memory.
    async fn read_more(
        &self,
        source: &mut Source,
        len: u64,
        changes: &mut Changes,
        may_wait: bool,
    ) -> Result<bool> {
        let block = self.hole_block();
        // Dense data is spared the system call.
        if changes.ends_in_zeros() {
            let block = NonZeroU64::new(block as u64).expect("a block has 4 KiB or more");
            let hole = source.skip_hole(block).map_err(|cause| read_error(source, cause))?;
            changes.push_zeros(hole);
            if hole > 0 {
                return Ok(true);
            }
        }
        let count = (len - changes.end).min(self.max_io_size() as u64) as usize;
        let Some(mut piece) = self.buffer(changes.end, count, may_wait).await? else {
            return Ok(false);
        };
        source.read_exact(&mut piece[..count]).map_err(|cause| read_error(source, cause))?;
        changes.push(&piece.freeze(), block)?;
        Ok(true)
    }

    /// The fewest zeros that are treated as a hole.
    fn hole_block(&self) -> usize {
        BLOCK.max(self.info().block_size as usize)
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

    async fn apply(&self, change: Change) -> Result<Applied> {
        let len = change.len();
        match change {
            Change::Write(offset, data) => self.write_async(offset, &data).await?,
            Change::Zero(zeros) => match self.zero_thinly(zeros.start, len as usize).await {
                Err(error) if is_unsupported(&error) => self.overwrite_data(zeros).await?,
                outcome => outcome?,
            },
            Change::Survey(zeros) => {
                let extents = match self.map(zeros.start).await {
                    Err(error) if is_unsupported(&error) => vec![Extent { hole: 0, data: len }],
                    outcome => outcome?,
                };
                return Ok(Applied::surveyed(zeros, &extents, self.hole_block() as u64));
            }
        }
        Ok(Applied { len, ..Applied::default() })
    }

    /// Writes zeros over the blocks that hold anything else, so holes stay as they are.
    ///
    /// RNBD's own operations will not do. A discard promises no zeros. Linux before 5.18 offers *write same*
    /// under the number and limit of write-zeroes, and a client cannot tell which it is offered. And a pinwise
    /// without the extension allocates what it zeroes.
    async fn overwrite_data(&self, range: Range<u64>) -> Result<()> {
        for (offset, len) in pieces(range, self.max_io_size()) {
            let mut piece = self.read_async(offset, len).await?;
            let data = holes::runs(&piece, self.hole_block()).filter(|run| !run.is_zero);
            let data = Vec::from_iter(data.map(|run| run.range));
            if data.is_empty() {
                continue;
            }
            piece.fill(0);
            let zeros = piece.freeze();
            for run in data {
                self.write_async(offset + run.start as u64, &zeros.slice(run)?).await?;
            }
        }
        Ok(())
    }

    blocking! {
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
