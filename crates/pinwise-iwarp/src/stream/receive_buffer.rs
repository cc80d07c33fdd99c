//! What a stream knows of its socket's receive buffer. The engine decides the size, in
//! `engine::receive_buffers`.

use std::time::Instant;

use socket2::Socket;

use crate::socket;

/// Linux's default, for a kernel that does not report the size.
const USUAL_SIZE: u32 = 128 << 10;

/// Sizes are the kernel's, which include its overhead for each packet.
#[derive(Debug)]
pub(crate) struct ReceiveBuffer {
    /// The size that the socket began with, which the engine's allowance does not count.
    pub(crate) initial: u32,
    /// The size that the allowance counts.
    pub(crate) size: u32,
    /// The size last asked for. The kernel may grant less, and is not asked for that size again.
    pub(crate) requested: u32,
    /// Reads count this down, and at 0 the engine reconsiders the size.
    pub(crate) bytes_until_tuning: usize,
    /// The tick in which the size was last found to be right.
    pub(crate) tuned_at: Option<Instant>,
    /// When the stream had last read half a buffer.
    pub(crate) busy_at: Instant,
}

impl ReceiveBuffer {
    /// Ends TCP's own tuning. The socket must be connected: a size that is set before the handshake
    /// also fixes the window scale, and then the window could never grow.
    pub(super) fn lock(socket: &Socket) -> Self {
        let default = socket::receive_memory(socket).map_or(USUAL_SIZE, |memory| memory.limit);
        Self::of_size(socket::set_receive_buffer(socket, default).unwrap_or(default))
    }

    fn of_size(size: u32) -> Self {
        Self {
            initial: size,
            size,
            requested: size,
            bytes_until_tuning: size as usize / 2,
            tuned_at: None,
            busy_at: Instant::now(),
        }
    }

    /// For a stream whose bytes do not go through its socket. It never asks to be tuned.
    pub(super) fn unused() -> Self {
        Self { bytes_until_tuning: usize::MAX, ..Self::of_size(0) }
    }

    /// How much of the engine's allowance it holds.
    pub(crate) fn growth(&self) -> u32 {
        self.size.saturating_sub(self.initial)
    }
}
