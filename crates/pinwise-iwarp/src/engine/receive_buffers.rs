//! Bounds the received bytes that wait in the kernel, by sizing each socket's receive buffer.
//!
//! TCP's own tuning grows the buffer of every connection that streams, up to the maximum of
//! `net.ipv4.tcp_rmem`, and never shrinks it. A connection that then finds no receive lets its peer
//! fill all of that. Shrinking the buffer at that point is too late, and the tuning overwrites
//! `TCP_WINDOW_CLAMP`. So each buffer is locked at its initial size, and the engine grows it out of
//! one [`ALLOWANCE`] for all of its connections.
//!
//! This module makes socket calls, but at most a few for each connection in a tick of the clock.

use std::time::{Duration, Instant};

use super::{SoftEngine, State};
use crate::{socket, stream::Stream};

/// How far all of an engine's receive buffers together may grow past their initial sizes.
const ALLOWANCE: u32 = 64 << 20;
/// A connection may ask for one part in this many of what the others leave. A lone one can then ask
/// for 16 MiB, eight that grow together for 5.8 MiB each, and a newcomer still finds some left.
const SHARE: u32 = 4;
/// The buffer that a connection needs, as a multiple of the bytes that it reads in a round trip.
/// Half of it is for the kernel's overhead. The rest lets the sender speed up, or the worker lag.
const HEADROOM: u32 = 8;
/// A connection is idle once it has taken this long to read half a buffer.
const IDLE: Duration = Duration::from_secs(2);

/// The use of an engine's [`ALLOWANCE`].
#[derive(Debug, Default)]
pub(super) struct Allowance {
    /// The sum of every open stream's [`growth`](crate::stream::ReceiveBuffer::growth).
    used: u32,
    /// When idle connections were last searched for, as that visits every queue pair.
    reclaimed_at: Option<Instant>,
}

impl Allowance {
    /// Takes back what a stream holds as it closes. A lingering socket discards what arrives.
    pub(super) fn release(&mut self, stream: &Stream) {
        self.used -= stream.receive_buffer.growth();
    }

    /// Asks for a buffer of `bytes`, and counts the size that the kernel has in fact set.
    fn resize(&mut self, stream: &mut Stream, bytes: u32) {
        self.release(stream);
        if let Some(size) = socket::set_receive_buffer(&stream.socket, bytes) {
            stream.receive_buffer.size = size;
        }
        stream.receive_buffer.requested = bytes;
        self.used += stream.receive_buffer.growth();
    }
}

impl SoftEngine {
    /// Grows the buffer of a connection that has read half of it since the last call, if it needs
    /// more and the allowance has more.
    #[cold]
    pub(super) fn tune_receive_buffer(&mut self, slot: usize) {
        let now = self.clock.now();
        let State::Open(stream) = &mut self.qps[slot].state else { return };
        let buffer = &mut stream.receive_buffer;
        buffer.bytes_until_tuning = buffer.size as usize / 2;
        if buffer.tuned_at == Some(now) {
            return;
        }
        buffer.tuned_at = Some(now);

        let others = self.allowance.used - buffer.growth();
        let most = buffer.initial + ALLOWANCE.saturating_sub(others) / SHARE;
        // Smaller steps are not worth their system calls.
        let present = buffer.size.max(buffer.requested);
        let least = present + present / 4;
        if most >= least {
            let needed = socket::bytes_per_round_trip(&stream.socket).saturating_mul(HEADROOM);
            if needed >= least {
                self.allowance.resize(stream, needed.min(most));
                // A stream that is speeding up may outgrow this buffer within the same tick.
                stream.receive_buffer.tuned_at = None;
            }
        }
        stream.receive_buffer.busy_at = now;
        if others > ALLOWANCE / 2 {
            self.reclaim_receive_buffers(now);
        }
    }

    /// Returns the empty buffers of idle connections to their initial size.
    ///
    /// TCP cannot retract a window that it has offered. If such a peer fills its old window faster
    /// than we read, the kernel drops the excess and the peer sends it again. That costs time, so
    /// buffers shrink only while the allowance is short.
    fn reclaim_receive_buffers(&mut self, now: Instant) {
        if self.allowance.reclaimed_at.is_some_and(|at| now < at + IDLE / 2) {
            return;
        }
        self.allowance.reclaimed_at = Some(now);
        for (_, qp) in &mut self.qps {
            if let State::Open(stream) = &mut qp.state
                && stream.receive_buffer.growth() > 0
                && stream.receive_buffer.busy_at + IDLE <= now
                && !stream.is_stalled()
                && socket::receive_memory(&stream.socket).is_some_and(|memory| memory.used == 0)
            {
                self.allowance.resize(stream, stream.receive_buffer.initial);
            }
        }
    }
}
