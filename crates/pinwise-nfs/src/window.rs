//! How many pieces of one transfer are in flight.
//!
//! Each takes a buffer that must be mapped and pinned, which costs more than to move its bytes. So a transfer
//! starts with few, and takes more if the server is far away or the transfer is long. It has no clock.

use std::time::Duration;

/// The most pieces in flight.
pub(crate) const DEEPEST: usize = 8;
const FEWEST: usize = 4;
/// Small pieces are cheap, so a transfer starts with at least this many bytes.
const FIRST_BYTES: usize = 2 << 20;
/// After this many pieces another buffer costs little, and is taken whether or not it is seen to help.
const PIECES_PER_BUFFER: usize = 64;

pub(crate) struct Window {
    depth: usize,
    limit: usize,
    pieces: usize,
}

impl Window {
    pub(crate) fn new(piece: usize) -> Self {
        let depth = (FIRST_BYTES / piece).clamp(FEWEST, DEEPEST);
        Self { depth, limit: DEEPEST, pieces: 0 }
    }

    pub(crate) fn depth(&self) -> usize {
        self.depth
    }

    /// Notes a piece that took `latency`, where the quickest call of any kind has taken `round_trip`.
    pub(crate) fn handle_piece(&mut self, latency: Duration, round_trip: Duration) {
        self.pieces += 1;
        // Most of its time was the path's own delay, so it has hardly waited behind others.
        let has_room = latency / 2 <= round_trip;
        if has_room || self.pieces.is_multiple_of(PIECES_PER_BUFFER) {
            self.depth = self.limit.min(self.depth + 1);
        }
    }

    /// Halves it for good, unless it is down to one piece.
    pub(crate) fn try_halve(&mut self) -> bool {
        if self.depth == 1 {
            return false;
        }
        self.depth /= 2;
        self.limit = self.depth;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The depth after some pieces, on a path that takes `delay` and serves one piece in each millisecond.
    fn depth_after(pieces: usize, delay: u64, window: &mut Window) -> usize {
        for _ in 0..pieces {
            let latency = (delay + 1).max(window.depth() as u64);
            window.handle_piece(Duration::from_millis(latency), Duration::from_millis(delay));
        }
        window.depth()
    }

    #[test]
    fn it_grows_for_a_far_server_or_a_long_transfer() {
        assert_eq!(Window::new(64 << 10).depth(), DEEPEST);
        assert_eq!(depth_after(50, 1, &mut Window::new(1 << 20)), FEWEST);
        assert_eq!(depth_after(4, 20, &mut Window::new(1 << 20)), DEEPEST);
        assert_eq!(depth_after(256, 0, &mut Window::new(1 << 20)), DEEPEST);
    }

    #[test]
    fn once_halved_it_stays_small() {
        let mut window = Window::new(1 << 20);
        assert!(window.try_halve());
        assert_eq!(depth_after(1000, 20, &mut window), 2);
        assert!(window.try_halve());
        assert!(!window.try_halve());
    }
}
