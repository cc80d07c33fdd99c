//! The control connection of `-R` and `-z`: an RC queue pair made through the connection manager,
//! on which each record is one Send.

use std::time::{Duration, Instant};

use pinwise::{
    Arena, Buffer, Connection, ConnectionConfig, Error, ErrorKind, Event, Inline, Operation,
    Request, Result, Worker,
};

use crate::{Bench, wire::MAX_RECORD};

/// Buffers each way. The protocol has one record in flight; the rest are for heartbeats.
const DEPTH: u32 = 16;

/// It has a worker of its own, so that the measuring loop sees none of its events.
pub(super) struct CmChannel {
    pub worker: Worker,
    pub connection: Connection,
    /// The send buffers that are not posted.
    idle: Vec<Buffer>,
}

impl CmChannel {
    /// A connection with its receives posted, ready to connect or accept.
    pub(super) fn new(bench: &Bench, mut worker: Worker) -> Result<Self> {
        let mut config = ConnectionConfig::new()
            .port(bench.port().number)
            .send_depth(DEPTH)
            .receive_depth(DEPTH)
            .inline(Inline::UpTo(0));
        if let Some(ip) = bench.source() {
            config = config.source((ip, 0).into());
        }
        let connection = worker.create(&config)?;
        let arena = Arena::new(bench.device.domain(), 2 * DEPTH as usize * MAX_RECORD)?;
        for _ in 0..DEPTH {
            worker.receive(&connection, arena.take_zeroed(MAX_RECORD)?, 0)?;
        }
        let idle = (0..DEPTH).map(|_| arena.take_zeroed(MAX_RECORD)).collect::<Result<_>>()?;
        Ok(Self { worker, connection, idle })
    }

    pub(super) fn is_sending(&self) -> bool {
        self.idle.len() < DEPTH as usize
    }

    pub(super) fn write(&mut self, record: &[u8]) -> Result<()> {
        let stuck = || Error::new(ErrorKind::QueueFull, "the peer takes no control messages");
        let mut buffer = self.idle.pop().ok_or_else(stuck)?;
        buffer.copy_from(record)?;
        self.worker.post(&self.connection, Request::send(buffer))?;
        self.worker.flush();
        Ok(())
    }

    /// Copies out the next record and returns its length, or 0 if none comes within `timeout`.
    pub(super) fn read(
        &mut self,
        out: &mut [u8; MAX_RECORD],
        mut timeout: Duration,
    ) -> Result<usize> {
        // Only the first wait may sleep.
        while let Some(event) = self.worker.wait(std::mem::take(&mut timeout))? {
            match event {
                // A failed request closes the connection, and that gives the cause.
                Event::Completed(done) if done.result().is_err() => {}
                Event::Completed(done) if done.operation() == Operation::Send => {
                    self.idle.push(done.into_buffer()?);
                }
                Event::Completed(done) => {
                    let buffer = done.into_buffer()?;
                    let len = buffer.len().min(MAX_RECORD);
                    out[..len].copy_from_slice(&buffer[..len]);
                    // This is refused once the peer has closed, which must not lose its last record.
                    let _ = self.worker.receive(&self.connection, buffer, 0);
                    return Ok(len);
                }
                Event::Closed(_, cause) => {
                    return Err(cause.context("the control connection ended"));
                }
                _ => {}
            }
        }
        Ok(0)
    }

    /// Waits a moment for what was sent to complete.
    pub(super) fn finish(&mut self) {
        let start = Instant::now();
        let timeout = Duration::from_millis(10);
        while self.is_sending()
            && start.elapsed() < Duration::from_secs(1)
            && self.read(&mut [0; MAX_RECORD], timeout).is_ok()
        {}
    }
}
