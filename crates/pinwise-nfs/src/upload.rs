//! Writing a source to a file until the server has committed all of it (RFC 1813, section 3.3.7).
//!
//! Writes are unstable, and several are in flight. A verifier that changes before the COMMIT says that the
//! server has restarted, and the span is written again. Reading the source blocks the task's thread.
//!
//! A server leaves unstable writes in its cache until it is asked. So a long upload sends early COMMITs beside
//! its writes, and the server's disk works while the network does.

use std::{
    collections::VecDeque,
    io::{self, Read, Seek, SeekFrom},
};

use pinwise::{Buffer, Error, ErrorKind, Result};
use pinwise_runtime::time::take_within;

use crate::{
    connection::{Connection, MIN_PIECE, PendingCall, Permit},
    operation::{Commit, Verifier, Write},
    status::server_sent,
    window::{DEEPEST, Window},
};

/// A COMMIT follows this many bytes, so a restart of the server costs no more.
const SPAN: u64 = 256 << 20;
/// An early COMMIT follows a quarter of the bytes so far, within these bounds, once the last is answered.
const LEAST_EARLY: u64 = 4 << 20;
const MOST_EARLY: u64 = 32 << 20;
/// A buffer is cleared before it is read into. It grows from this size, so a short source clears little.
const FIRST_READ: usize = 16 << 10;
/// How often in a row the server may lose a span.
const MAX_LOSSES: u32 = 8;

struct Upload<'a, S> {
    connection: &'a Connection,
    file: &'a [u8],
    source: S,
    piece: usize,
    window: Window,
    /// Where the source stood at first. Without one it is not read twice, so each write is stable.
    origin: Option<u64>,
    /// The first byte that has not been taken from the source.
    position: u64,
    at_end: bool,
    in_flight: VecDeque<(Write<'a>, PendingCall)>,
    early_commit: Option<PendingCall>,
    /// The bytes that the server has taken since the last COMMIT was sent.
    uncommitted: u64,
    /// What the span's uncommitted writes were answered with.
    verifier: Option<Verifier>,
    /// The server has given two verifiers in this span.
    lost: bool,
    /// Using a buffer again saves zeroing one.
    spare: Option<Buffer>,
}

/// How a file is written.
#[derive(Clone, Copy)]
pub(crate) struct Pieces {
    pub size: usize,
    /// Each is written through to the server's disk. For a file of one piece that saves the COMMIT.
    pub stable: bool,
}

impl Pieces {
    /// For a source of `len` bytes, if that is known, and a server that takes `most` in a call.
    pub(crate) fn of(len: Option<u64>, most: usize) -> Self {
        match len {
            // With a byte to spare, the one piece of a small file also meets its end.
            Some(len) if len < most as u64 || len <= MIN_PIECE as u64 => {
                Self { size: len as usize + 1, stable: true }
            }
            _ => Self { size: most, stable: false },
        }
    }
}

/// It gives the number of bytes.
pub(crate) async fn upload(
    connection: &Connection,
    file: &[u8],
    mut source: impl Read + Seek,
    pieces: Pieces,
) -> Result<u64> {
    let mut upload = Upload {
        connection,
        file,
        piece: pieces.size,
        window: Window::new(pieces.size),
        origin: if pieces.stable { None } else { source.stream_position().ok() },
        source,
        position: 0,
        at_end: false,
        in_flight: VecDeque::new(),
        early_commit: None,
        uncommitted: 0,
        verifier: None,
        lost: false,
        spare: None,
    };
    let mut committed = 0;
    let mut losses = 0;
    while !upload.at_end {
        upload.write_span().await?;
        if upload.commit().await? {
            committed = upload.position;
            losses = 0;
            continue;
        }
        losses += 1;
        if losses > MAX_LOSSES {
            let message = format!("the server lost what was written {losses} times in a row");
            let error = Error::new(ErrorKind::System, message);
            return Err(error.with_help("it keeps restarting, or its disk is failing"));
        }
        upload.rewind(committed)?;
    }
    Ok(committed)
}

fn read_error(cause: io::Error) -> Error {
    Error::os("cannot read the source", cause)
}

/// Reads up to `most` bytes into `buffer`, and says whether the source has ended.
pub(crate) fn fill(buffer: &mut Buffer, most: usize, source: &mut impl Read) -> Result<bool> {
    let mut len = 0;
    while len < most {
        if len == buffer.len() {
            buffer.set_len((4 * len).max(FIRST_READ).min(most))?;
        }
        match source.read(&mut buffer[len..]) {
            Ok(0) => break,
            Ok(count) => len += count,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(read_error(cause)),
        }
    }
    buffer.truncate(len);
    Ok(len < most)
}

impl<S: Read + Seek> Upload<'_, S> {
    async fn write_span(&mut self) -> Result<()> {
        let end = self.position + SPAN;
        loop {
            while !self.at_end && !self.lost && self.position < end {
                let Some((permit, buffer)) = self.reserve().await? else { break };
                self.send(permit, buffer).await?;
            }
            let Some((write, sent)) = self.in_flight.pop_front() else { return Ok(()) };
            let sent_at = sent.sent_at;
            self.finish_write(write, sent).await?;
            self.window.handle_piece(sent_at.elapsed(), self.connection.round_trip());
            self.commit_early().await?;
        }
    }

    async fn commit_early(&mut self) -> Result<()> {
        let is_due = self.uncommitted >= (self.position / 4).clamp(LEAST_EARLY, MOST_EARLY);
        // After the last of its writes the span's own COMMIT is about to come.
        if !is_due || self.at_end {
            return Ok(());
        }
        if self.early_commit.as_mut().is_some_and(|sent| !sent.is_answered()) {
            return Ok(());
        }
        self.finish_early_commit().await?;
        if let Some(permit) = self.connection.spare_permit().await? {
            let sent = self.connection.send(permit, &Commit(self.file)).await?;
            self.early_commit = Some(sent);
            self.uncommitted = 0;
        }
        Ok(())
    }

    /// Its failure fails the upload, since a server may tell of a failed disk only once.
    async fn finish_early_commit(&mut self) -> Result<()> {
        let Some(sent) = self.early_commit.take() else { return Ok(()) };
        let commit = Commit(self.file);
        let verifier = self.connection.finish(sent, &commit).await?.decode(&commit)?;
        self.note_verifier(verifier);
        Ok(())
    }

    fn note_verifier(&mut self, verifier: Verifier) {
        self.lost |= *self.verifier.get_or_insert(verifier) != verifier;
    }

    /// It waits for room only if nothing is in flight.
    async fn reserve(&mut self) -> Result<Option<(Permit, Buffer)>> {
        let connection = self.connection;
        let pool = &self.connection.rpc.pool();
        if self.in_flight.is_empty() {
            let buffer = match self.spare.take() {
                Some(buffer) => buffer,
                None => take_within(pool, self.piece, connection.timeout).await?,
            };
            return Ok(Some((connection.permit().await?, buffer)));
        }
        // A shorter upload would end before the connection is ready.
        if self.position >= (DEEPEST * self.piece) as u64 {
            connection.second.start();
        }
        if self.in_flight.len() >= self.window.depth() {
            return Ok(None);
        }
        let Some(permit) = connection.spare_write_permit().await? else { return Ok(None) };
        Ok(self.spare.take().or_else(|| pool.take(self.piece).ok()).map(|buffer| (permit, buffer)))
    }

    async fn send(&mut self, permit: Permit, mut buffer: Buffer) -> Result<()> {
        self.at_end = fill(&mut buffer, self.piece, &mut self.source)?;
        let len = buffer.len();
        if len > 0 {
            let file = self.file;
            let offset = self.position;
            let stable = self.origin.is_none();
            let write = Write { file, offset, data: buffer.freeze(), stable };
            let sent = self.connection.send(permit, &write).await?;
            self.in_flight.push_back((write, sent));
            self.position += len as u64;
        }
        Ok(())
    }

    /// Waits for a write, and follows it with another for whatever the server did not take.
    async fn finish_write(&mut self, mut write: Write<'_>, sent: PendingCall) -> Result<()> {
        let mut written = self.connection.finish(sent, &write).await?.decode(&write)?;
        loop {
            let count = written.count as usize;
            let len = write.data.len();
            if count == 0 || count > len {
                return Err(server_sent(format_args!(
                    "a count of {count} for a write of {len} bytes"
                )));
            }
            if write.stable && !written.stable {
                return Err(server_sent("an unstable answer to a stable write"));
            }
            if !written.stable {
                self.note_verifier(written.verifier);
                self.uncommitted += count as u64;
            }
            if count == len {
                self.spare = write.data.thaw().ok();
                return Ok(());
            }
            write.offset += count as u64;
            write.data = write.data.slice(count..)?;
            written = self.connection.run(&write).await?;
        }
    }

    /// Whether the span is safe on the server.
    async fn commit(&mut self) -> Result<bool> {
        self.finish_early_commit().await?;
        self.uncommitted = 0;
        let written = self.verifier.take();
        if std::mem::take(&mut self.lost) {
            return Ok(false);
        }
        if self.origin.is_none() {
            return Ok(true);
        }
        let committed = self.connection.run(&Commit(self.file)).await?;
        Ok(written.is_none_or(|written| written == committed))
    }

    fn rewind(&mut self, position: u64) -> Result<()> {
        let origin = self.origin.expect("only unstable writes are lost");
        self.source.seek(SeekFrom::Start(origin + position)).map_err(read_error)?;
        self.position = position;
        self.at_end = false;
        Ok(())
    }
}
