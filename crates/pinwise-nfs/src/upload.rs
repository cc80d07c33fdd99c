//! Writing a source to a file until the server has committed all of it (RFC 1813, section 3.3.7).

use std::{
    collections::VecDeque,
    io::{self, Read, Seek, SeekFrom},
};

use pinwise::{Buffer, Error, ErrorKind, Result};

use crate::{
    link::{DEPTH, Flight, Link, Ticket},
    operation::{Commit, Verifier, Write},
    status::protocol_error,
    waiting::within,
};

/// A COMMIT follows this many bytes, so a restart of the server costs no more.
const SPAN: u64 = 256 << 20;
/// How often in a row the server may lose a span.
const MAX_LOSSES: u32 = 8;

struct Upload<'a, S> {
    link: &'a Link,
    file: &'a [u8],
    source: S,
    piece: usize,
    /// Where the source stood at first. Without one it cannot be read twice, so each write is stable.
    origin: Option<u64>,
    /// The first byte that has not been taken from the source.
    position: u64,
    at_end: bool,
    flights: VecDeque<(Write<'a>, Flight)>,
    /// What the span's uncommitted writes were answered with.
    verifier: Option<Verifier>,
    /// The server has given two verifiers in this span.
    lost: bool,
    /// Using a buffer again saves zeroing one.
    spare: Option<Buffer>,
}

/// It gives the number of bytes.
pub(crate) async fn upload(link: &Link, file: &[u8], mut source: impl Read + Seek) -> Result<u64> {
    let piece = link.piece_for(file, |limits| limits.write).await?;
    let mut upload = Upload {
        link,
        file,
        piece,
        origin: source.stream_position().ok(),
        source,
        position: 0,
        at_end: false,
        flights: VecDeque::new(),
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

fn unreadable(cause: io::Error) -> Error {
    Error::os("cannot read the source", cause)
}

impl<S: Read + Seek> Upload<'_, S> {
    async fn write_span(&mut self) -> Result<()> {
        let end = self.position + SPAN;
        loop {
            while !self.at_end && !self.lost && self.position < end {
                let Some((ticket, buffer)) = self.room().await? else { break };
                self.send(ticket, buffer).await?;
            }
            let Some((write, flight)) = self.flights.pop_front() else { return Ok(()) };
            self.land(write, flight).await?;
        }
    }

    /// It waits for room only if nothing is in flight.
    async fn room(&mut self) -> Result<Option<(Ticket, Buffer)>> {
        let link = self.link;
        let pool = self.link.rpc.pool();
        if self.flights.is_empty() {
            let buffer = match self.spare.take() {
                Some(buffer) => buffer,
                None => (within(link.timeout, pool.take_async(self.piece)).await)
                    .unwrap_or_else(|| pool.take(self.piece))?,
            };
            return Ok(Some((link.ticket().await?, buffer)));
        }
        if self.flights.len() == DEPTH {
            return Ok(None);
        }
        let Some(ticket) = link.spare_ticket().await? else { return Ok(None) };
        Ok(self.spare.take().or_else(|| pool.take(self.piece).ok()).map(|buffer| (ticket, buffer)))
    }

    async fn send(&mut self, ticket: Ticket, mut buffer: Buffer) -> Result<()> {
        buffer.set_len(self.piece)?;
        let mut len = 0;
        while len < self.piece && !self.at_end {
            match self.source.read(&mut buffer[len..]) {
                Ok(count) => {
                    len = len + count;
                    self.at_end = count == 0;
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(unreadable(cause)),
            }
        }
        if len > 0 {
            buffer.truncate(len);
            let file = self.file;
            let offset = self.position;
            let stable = self.origin.is_none();
            let write = Write { file, offset, data: buffer.freeze(), stable };
            let flight = self.link.send(ticket, &write).await?;
            self.flights.push_back((write, flight));
            self.position += len as u64;
        }
        Ok(())
    }

    /// Waits for a write, and follows it with another for whatever the server did not take.
    async fn land(&mut self, mut write: Write<'_>, flight: Flight) -> Result<()> {
        let mut written = self.link.finish(flight, &write).await?.decode(&write)?;
        loop {
            let count = written.count as usize;
            let len = write.data.len();
            if count == 0 || count > len {
                return Err(protocol_error(format_args!(
                    "a count of {count} for a write of {len} bytes"
                )));
            }
            if write.stable && !written.stable {
                return Err(protocol_error("an unstable answer to a stable write"));
            }
            if !written.stable {
                self.lost |= *self.verifier.get_or_insert(written.verifier) != written.verifier;
            }
            if count == len {
                self.spare = write.data.thaw().ok();
                return Ok(());
            }
            (write.offset, write.data) = (write.offset + count as u64, write.data.slice(count..)?);
            written = self.link.run(&write).await?;
        }
    }

    /// Whether the span is safe on the server.
    async fn commit(&mut self) -> Result<bool> {
        let written = self.verifier.take();
        if std::mem::take(&mut self.lost) {
            return Ok(false);
        }
        let committed = self.link.run(&Commit(self.file)).await?;
        Ok(written.is_none_or(|written| written == committed))
    }

    fn rewind(&mut self, position: u64) -> Result<()> {
        let origin = self.origin.expect("only unstable writes are lost");
        self.source.seek(SeekFrom::Start(origin + position)).map_err(unreadable)?;
        self.position = position;
        self.at_end = false;
        Ok(())
    }
}
