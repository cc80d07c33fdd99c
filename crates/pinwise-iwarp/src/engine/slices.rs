//! How many bytes a connection may move in one turn.
//!
//! Long turns cost the fewest system calls, and harm nobody while every busy connection is a bulk
//! one. So turns are cut into slices only while some connection has lately moved small messages.

use std::time::{Duration, Instant};

use pinwise_base::turns::QUANTUM;

/// A turn in each direction while others are to be spared the wait. It takes about 0.1 ms.
const SLICE: usize = 256 << 10;
/// How long a connection counts as bulk after a large turn. Its small turns in that time, such as those
/// that read its requests, are part of its bulk work.
const BULK_FOR: Duration = Duration::from_millis(100);
/// How long turns stay short after a light connection's.
const SLICED_FOR: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub(super) struct Slices {
    /// The latest turn of a light connection, and whose that was.
    light: Option<(Instant, usize)>,
}

impl Slices {
    /// The bytes after which the turn of this connection ends.
    #[inline]
    pub(super) fn limit(&self, slot: usize, now: Instant) -> usize {
        match self.light {
            Some((at, light)) if light != slot && now < at + SLICED_FOR => SLICE,
            _ => usize::MAX,
        }
    }

    /// Notes a turn that has `moved` so many bytes. `bulk_at` is that connection's latest large turn.
    #[inline]
    pub(super) fn note(
        &mut self,
        slot: usize,
        bulk_at: &mut Option<Instant>,
        moved: usize,
        now: Instant,
    ) {
        if moved >= QUANTUM {
            *bulk_at = Some(now);
        } else if moved > 0 && bulk_at.is_none_or(|at| now >= at + BULK_FOR) {
            self.light = Some((now, slot));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_are_short_only_while_another_connection_is_light() {
        let start = Instant::now();
        let mut slices = Slices::default();
        let mut bulk_at = None;
        for moved in [100, 1 << 20, 100] {
            slices.note(0, &mut bulk_at, moved, start);
            assert_eq!(slices.limit(0, start), usize::MAX);
        }
        slices.note(1, &mut None, 100, start);
        slices.note(0, &mut bulk_at, 100, start);
        assert_eq!(slices.limit(0, start), SLICE);
        assert_eq!(slices.limit(0, start + SLICED_FOR), usize::MAX);
    }
}
