//! One task: a socket that keeps requests outstanding with each of the other end's, and answers theirs.

use std::{
    collections::VecDeque,
    net::{IpAddr, SocketAddr},
    ops::Range,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use pinwise::{Access, Buffer, Error, ErrorKind, Result};
use pinwise_rds::{Datagram, LendOptions, Rdma, Region, SendOptions, Socket, Transfer};

use super::{
    control::STEP_TIMEOUT,
    load::{HEADER, Load},
};
use crate::output::remark;

const REQUEST: u8 = 1;
const ACK: u8 = 2;
/// How often a task with nothing to read looks at the stop flags.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// One task's sums. They are aligned so that no two tasks write to the same cache line.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Tally {
    pub(super) sent: AtomicU64,
    pub(super) received: AtomicU64,
    /// With the messages that the reports leave out.
    pub(super) arrivals: AtomicU64,
    pub(super) bytes: AtomicU64,
    pub(super) rdma_in: AtomicU64,
    pub(super) rdma_out: AtomicU64,
    pub(super) send_nanos: AtomicU64,
    pub(super) round_trips: AtomicU64,
    pub(super) round_trip_nanos: AtomicU64,
}

fn add(sum: &AtomicU64, more: impl TryInto<u64>) {
    sum.fetch_add(more.try_into().unwrap_or(0), Relaxed);
}

#[derive(Default)]
pub(super) struct StopFlags {
    /// Send no more requests.
    pub(super) stop: AtomicBool,
    /// Answer no more either.
    pub(super) quit: AtomicBool,
}

/// What a task knows of one of the other end's.
#[derive(Default)]
struct Pair {
    asked: u32,
    answered: u32,
    outstanding: VecDeque<(Instant, Option<Region>)>,
}

/// A read or write of the region of request `number`, from `offset` on.
struct PendingTransfer {
    number: u32,
    offset: usize,
    transfer: Transfer,
}

/// The pattern of message `number` from `offset` on, which differs from its neighbours' at every byte.
fn pattern(number: u32, offset: usize) -> impl Iterator<Item = u8> {
    (offset as u32..).map(move |at| (at ^ at >> 8 ^ at >> 16).wrapping_add(number) as u8)
}

fn fill(bytes: &mut [u8], number: u32, offset: usize) {
    for (byte, value) in bytes.iter_mut().zip(pattern(number, offset)) {
        *byte = value;
    }
}

fn verify(bytes: &[u8], number: u32, offset: usize, what: &str) -> Result<()> {
    match bytes.iter().zip(pattern(number, offset)).position(|(&byte, value)| byte != value) {
        None => Ok(()),
        Some(at) => Err(Error::protocol(format!(
            "byte {} of {what} {number} differs from the pattern",
            offset + at
        ))),
    }
}

pub(super) struct Task<'a> {
    pub(super) socket: &'a Socket,
    pub(super) load: &'a Load,
    /// The other end's address, with the port of its first task.
    pub(super) peer: (IpAddr, u16),
    pub(super) asks: bool,
    pub(super) trace: bool,
    pub(super) tally: &'a Tally,
}

impl Task<'_> {
    /// Runs until it is to quit. It calls `drained` once it has stopped and has all of its answers.
    pub(super) fn run(&self, flags: &StopFlags, drained: impl FnOnce()) -> Result<()> {
        self.socket.set_read_timeout(Some(STOP_CHECK_INTERVAL));
        self.socket.set_write_timeout(Some(STEP_TIMEOUT));
        let mut pairs = Vec::from_iter((0..self.load.tasks).map(|_| Pair::default()));
        let mut scratch = vec![0; self.load.request.max(self.load.ack)];
        let mut transfers = VecDeque::new();
        let mut drained = Some(drained);
        for _ in (0..self.load.depth).filter(|_| self.asks) {
            for (index, pair) in pairs.iter_mut().enumerate() {
                self.ask(
                    pair,
                    SocketAddr::new(self.peer.0, self.peer.1 + index as u16),
                    &mut scratch,
                )?;
            }
        }
        while !flags.quit.load(Relaxed) {
            let stopped = flags.stop.load(Relaxed);
            if stopped
                && pairs.iter().all(|pair| pair.outstanding.is_empty())
                && let Some(drained) = drained.take()
            {
                drained();
            }
            self.collect(&mut transfers, Duration::ZERO)?;
            let message = match self.socket.recv() {
                Err(error) if error.kind() == ErrorKind::TimedOut => continue,
                other => other?,
            };
            let from = message.source();
            let index = usize::from(from.port().wrapping_sub(self.peer.1));
            // Other hosts may send to any port.
            let Some(pair) = pairs.get_mut(index).filter(|_| from.ip() == self.peer.0) else {
                continue;
            };
            add(&self.tally.arrivals, 1);
            // Every transfer needs a message to follow it. All but a request's last have an empty one.
            if message.is_empty() && self.load.iovecs > 1 {
                continue;
            }
            add(&self.tally.received, 1);
            add(&self.tally.bytes, message.len());
            if message.first() == Some(&REQUEST) {
                self.answer(pair, &message, &mut scratch, &mut transfers)?;
            } else {
                self.take_ack(pair, &message)?;
                if !stopped {
                    self.ask(pair, from, &mut scratch)?;
                }
            }
        }
        self.collect(&mut transfers, STOP_CHECK_INTERVAL)
    }

    fn compose<'a>(
        &self,
        scratch: &'a mut [u8],
        kind: u8,
        number: u32,
        to: SocketAddr,
    ) -> &'a [u8] {
        let message = &mut scratch[..self.load.size_of(kind == REQUEST)];
        message[0] = kind;
        message[4..HEADER].copy_from_slice(&number.to_be_bytes());
        if self.load.verify {
            fill(&mut message[HEADER..], number, 0);
        }
        if self.trace {
            let name = if kind == REQUEST { "request" } else { "ack" };
            remark(
                "sending",
                format_args!("{name} {number} from {} to {to}", self.socket.local_addr()),
            );
        }
        add(&self.tally.sent, 1);
        add(&self.tally.bytes, message.len());
        message
    }

    /// Every message must be the next of its kind from its task.
    fn check(&self, message: &Datagram, kind: u8, number: u32) -> Result<()> {
        let name = if kind == REQUEST { "request" } else { "ack" };
        let len = self.load.size_of(kind == REQUEST);
        if message.len() != len || message[0] != kind || message[4..HEADER] != number.to_be_bytes()
        {
            let from = message.source();
            let got = message.len();
            return Err(Error::protocol(format!(
                "{name} {number} of {len} bytes was due from {from}, and another message of {got} came"
            )));
        }
        if self.load.verify { verify(&message[HEADER..], number, 0, name) } else { Ok(()) }
    }

    /// A buffer for a transfer, with the pattern if it is the source.
    fn buffer(&self, number: u32, part: Range<usize>, is_source: bool) -> Result<Buffer> {
        let mut buffer = self.socket.node().pool().take_timeout(part.len(), STEP_TIMEOUT)?;
        buffer.set_len(part.len())?;
        if is_source && self.load.verify {
            fill(&mut buffer, number, part.start);
        }
        add(if is_source { &self.tally.rdma_out } else { &self.tally.rdma_in }, buffer.len());
        Ok(buffer)
    }

    fn ask(&self, pair: &mut Pair, to: SocketAddr, scratch: &mut [u8]) -> Result<()> {
        let number = pair.asked;
        let mut options = SendOptions::new();
        let mut region = None;
        if self.load.rdma > 0 {
            let is_read = self.load.is_read(number);
            let terms = LendOptions::new(if is_read { Access::READ } else { Access::WRITE })
                .once(self.load.iovecs == 1);
            let lent =
                self.socket.lend(self.buffer(number, 0..self.load.region(), is_read)?, terms);
            options = options.cookie(region.insert(lent?).cookie());
        }
        let message = self.compose(scratch, REQUEST, number, to);
        let began = Instant::now();
        self.socket.send_with(message, to, options)?;
        add(&self.tally.send_nanos, began.elapsed().as_nanos());
        pair.asked = number.wrapping_add(1);
        pair.outstanding.push_back((began, region));
        Ok(())
    }

    fn answer(
        &self,
        pair: &mut Pair,
        request: &Datagram,
        scratch: &mut [u8],
        transfers: &mut VecDeque<PendingTransfer>,
    ) -> Result<()> {
        let number = pair.answered;
        let to = request.source();
        self.check(request, REQUEST, number)?;
        pair.answered = number.wrapping_add(1);
        let ack = self.compose(scratch, ACK, number, to);
        let Some(cookie) = request.cookie().filter(|_| self.load.rdma > 0) else {
            let began = Instant::now();
            self.socket.send_to(ack, to)?;
            add(&self.tally.send_nanos, began.elapsed().as_nanos());
            return Ok(());
        };
        let len = self.load.rdma;
        let region = self.load.region();
        let is_read = self.load.is_read(number);
        for offset in (0..region).step_by(len) {
            let buffer = self.buffer(number, offset..offset + len, !is_read)?;
            let verb = if is_read { Rdma::read } else { Rdma::write };
            let message = if offset + len == region { ack } else { &[] };
            let began = Instant::now();
            let transfer =
                self.socket.send_rdma(verb(cookie, offset as u64, buffer), message, to)?;
            add(&self.tally.send_nanos, began.elapsed().as_nanos());
            transfers.push_back(PendingTransfer { number, offset, transfer });
        }
        Ok(())
    }

    fn take_ack(&self, pair: &mut Pair, ack: &Datagram) -> Result<()> {
        let number = pair.asked.wrapping_sub(pair.outstanding.len() as u32);
        let unasked = || Error::protocol(format!("{} sent an ack for no request", ack.source()));
        let (began, region) = pair.outstanding.pop_front().ok_or_else(unasked)?;
        add(&self.tally.round_trips, 1);
        add(&self.tally.round_trip_nanos, began.elapsed().as_nanos());
        self.check(ack, ACK, number)?;
        match region.filter(|_| self.load.verify) {
            Some(region) => verify(&region.revoke()?, number, 0, "the region of request"),
            None => Ok(()),
        }
    }

    /// Takes the notifications that come within `timeout`, oldest first.
    fn collect(&self, transfers: &mut VecDeque<PendingTransfer>, timeout: Duration) -> Result<()> {
        while let Some(PendingTransfer { number, offset, transfer }) = transfers.front_mut()
            && let Ok(notification) = transfer.wait(timeout)
        {
            let buffer = notification.into_buffer()?;
            if self.load.verify {
                verify(&buffer, *number, *offset, "the transfer for request")?;
            }
            transfers.pop_front();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_byte_a_moved_block_and_a_stale_buffer_are_found() {
        let mut bytes = vec![0; 10_000];
        fill(&mut bytes, 7, 0);
        assert!(verify(&bytes, 7, 0, "message").is_ok());
        assert!(
            verify(&bytes, 8, 0, "message").is_err()
                && verify(&bytes[4096..], 7, 0, "message").is_err()
        );
        assert!(verify(&bytes[4096..], 7, 4096, "message").is_ok());
        bytes[9000] ^= 1;
        assert!(verify(&bytes, 7, 0, "message").unwrap_err().to_string().contains("byte 9000"));
    }
}
