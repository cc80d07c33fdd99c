//! The memory that each vendor's library takes for a queue, by its own rules of sizing.
//!
//! Tests compare these sums with what the libraries allocate. What the kernel and the card's
//! firmware keep for a queue is not known, and not counted.

use pinwise_verbs::{QpKind, QpShape, QueueShape, QueueSize};

/// A library's object for one queue, and ours.
const OBJECT_BYTES: u64 = 1536;
/// A scatter or gather entry, on every card.
const SEGMENT_BYTES: u64 = 16;

/// How a library lays its queues out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rings {
    /// As rxe does, as far as is known.
    Unknown,
    Mlx5,
    /// Recent releases make CQs twice as large as asked. With a recent kernel too, their rings
    /// need not be powers of two.
    BnxtRe {
        is_cq_doubled: bool,
        is_any_depth: bool,
    },
    Irdma,
    Erdma,
    Mana,
}

/// What one queue takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct QueueMemory {
    /// The whole pages of its rings, without a doorbell record's, which may be shared.
    pub(crate) pinned: u64,
    /// The library's own tables, such as of `wr_id`s.
    pub(crate) tables: u64,
}

impl QueueMemory {
    pub(crate) fn total(self) -> usize {
        usize::try_from(self.pinned + self.tables).unwrap_or(usize::MAX)
    }
}

/// A queue's depth and segments. An absurd count of segments is the device's to refuse.
fn numbers(size: QueueSize) -> (u64, u64) {
    (size.depth.max(1).into(), size.segments.clamp(1, 64).into())
}

impl Rings {
    /// The entries to ask of a CQ, for [`given_trial_cq`](Self::given_trial_cq).
    pub(crate) const TRIAL_ENTRIES: u32 = 130;

    /// Tells bnxt_re's releases apart, by the size that `make_cq` reports of a trial CQ.
    pub(crate) fn given_trial_cq(self, make_cq: impl FnOnce() -> Option<u32>) -> Self {
        let Self::BnxtRe { .. } = self else { return self };
        let Some(entries) = make_cq() else { return self };
        let is_rounded = entries.is_power_of_two() || (entries + 1).is_power_of_two();
        Self::BnxtRe {
            is_cq_doubled: entries >= 2 * Self::TRIAL_ENTRIES,
            is_any_depth: !is_rounded,
        }
    }

    /// What a queue takes where pages have `page` bytes.
    pub(crate) fn memory(self, queue: QueueShape, page: u64) -> QueueMemory {
        let known = match queue {
            QueueShape::QueuePair(qp) => self.queue_pair(qp, page),
            QueueShape::SharedReceives(size) => self.shared_receives(size, page),
            QueueShape::Completion { entries } => self.completions(entries.into(), page),
            _ => None,
        };
        match known {
            Some(memory) => QueueMemory { tables: memory.tables + OBJECT_BYTES, ..memory },
            None => QueueMemory { pinned: queue.ring_bytes(page as usize) as u64, tables: 0 },
        }
    }

    /// The slots of a ring of bnxt_re's for `entries`. One is always empty.
    fn bnxt_slots(self, entries: u64) -> u64 {
        match self {
            Self::BnxtRe { is_any_depth: true, .. } => entries + 1,
            _ => (entries + 1).next_power_of_two(),
        }
    }

    fn queue_pair(self, qp: QpShape, page: u64) -> Option<QueueMemory> {
        let pages = |bytes: u64| bytes.next_multiple_of(page);
        let (sends, send_segments) = numbers(qp.send);
        let receive = qp.receive.map(numbers);
        let inline = u64::from(qp.inline.min(1024));
        let (pinned, tables) = match self {
            Self::Unknown => return None,
            Self::Mlx5 => {
                // A connected QP keeps room for a window's binding in every slot.
                let header = if qp.kind == QpKind::Datagram { 64 } else { 192 };
                let slot =
                    (header + (send_segments * SEGMENT_BYTES).max(4 + inline)).next_multiple_of(64);
                let send = (sends * slot).next_power_of_two();
                let (slots, receive) = receive.map_or((0, 0), |(depth, segments)| {
                    let slots = depth.next_power_of_two();
                    (slots, slots * (segments * SEGMENT_BYTES).next_power_of_two())
                });
                // The tables have an entry for every 64 bytes of the send ring.
                (pages(send + receive), send / 64 * 16 + slots * 8)
            }
            Self::BnxtRe { .. } => {
                // The card keeps 128 slots for itself. Each has a record of its PSNs.
                let send = self.bnxt_slots(sends + 128);
                let receive = receive.map_or(0, |(depth, _)| self.bnxt_slots(depth));
                (pages(send * (128 + 16)) + pages(receive * 128), pages((send + receive) * 40))
            }
            Self::Irdma => {
                // A request takes 1 to 8 quanta of 32 bytes, and the card keeps 258 for itself.
                let quanta = |segments, inline| match (segments, inline) {
                    (..=1, ..=8) => 1,
                    (..=3, ..=39) => 2,
                    (..=7, _) => 4,
                    _ => 8,
                };
                // One more segment is kept for immediate data.
                let send = (sends * quanta(send_segments + 1, inline) + 258).next_power_of_two();
                let (depth, segments) = receive.unwrap_or((1, 1));
                let receive = (depth * quanta(segments, 0) + 1).next_power_of_two();
                // Each ring takes whole pages of the card's, whatever the system's are.
                let rings = send * 32 + (receive * 32).next_multiple_of(4096);
                (pages(rings), send * 16 + receive * 8)
            }
            Self::Erdma => {
                // In blocks of 32 bytes, of which a request may take four.
                let send = (sends * 4).next_power_of_two();
                let receive = receive.map_or(1, |(depth, _)| depth.next_power_of_two());
                (pages(send * 32) + pages(receive * 32), (send + receive) * 8)
            }
            Self::Mana => {
                let ring = |depth: u64, header: u64, segments: u64| {
                    let slot = (header + segments * SEGMENT_BYTES).next_multiple_of(32);
                    pages((depth * slot).next_power_of_two())
                };
                let (receives, segments) = receive.unwrap_or((1, 1));
                // Reads have a page in each direction, and the library takes two more.
                let rings =
                    ring(sends, 32, send_segments + 1) + ring(receives, 16, segments) + 4 * page;
                let shadow = |depth: u64| pages(depth.next_power_of_two() * 24);
                (rings, shadow(sends) + shadow(receives))
            }
        };
        Some(QueueMemory { pinned, tables })
    }

    fn shared_receives(self, size: QueueSize, page: u64) -> Option<QueueMemory> {
        let (depth, segments) = numbers(size);
        let (slots, slot, entry) = match self {
            // The second half is for receives that wait for a page fault.
            Self::Mlx5 => {
                let slot = ((1 + segments) * SEGMENT_BYTES).next_power_of_two();
                ((2 * depth + 1).next_power_of_two(), slot, 8)
            }
            Self::BnxtRe { .. } => (self.bnxt_slots(depth), 128, 40),
            _ => return None,
        };
        Some(QueueMemory { pinned: (slots * slot).next_multiple_of(page), tables: slots * entry })
    }

    fn completions(self, entries: u64, page: u64) -> Option<QueueMemory> {
        let bytes = match self {
            Self::Unknown => return None,
            Self::Mlx5 => (entries + 1).next_power_of_two() * 64,
            Self::BnxtRe { is_cq_doubled: true, .. } => self.bnxt_slots(2 * entries) * 32,
            Self::BnxtRe { .. } => self.bnxt_slots(entries) * 32,
            Self::Irdma => (entries + 1) * 64,
            Self::Erdma => entries.next_power_of_two() * 32,
            Self::Mana => entries.next_power_of_two() * 64,
        };
        Some(QueueMemory { pinned: bytes.next_multiple_of(page), tables: 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rings_take_whole_pages_of_the_system_s_size() {
        let size = QueueSize { depth: 62, segments: 1 };
        let qp = QpShape { kind: QpKind::Reliable, send: size, receive: Some(size), inline: 60 };
        let kib = |rings: Rings, page| rings.memory(QueueShape::QueuePair(qp), page).pinned >> 10;
        // mlx5's two rings share their pages, and erdma's do not.
        assert_eq!([kib(Rings::Mlx5, 4096), kib(Rings::Mlx5, 65536)], [20, 64]);
        assert_eq!([kib(Rings::Erdma, 4096), kib(Rings::Erdma, 65536)], [12, 128]);
        assert_eq!(kib(Rings::Unknown, 65536), 132);
    }
}
