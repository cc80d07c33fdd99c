//! Making siw's send completions mean what a card's do.
//!
//! A completion must say that every earlier request is done with its memory. On siw it does not:
//!
//! - A send or write completes when TCP takes it, even while an earlier read awaits its bytes. A
//!   fence is no cure: it also holds back answers to the peer's reads, so two ends can deadlock.
//! - An unsignalled request lends its pages to TCP, which reads them until they are acknowledged.
//!
//! So every request is signalled, and only the completions that were asked for are released, in
//! order.

use std::collections::VecDeque;

use pinwise_verbs::{QpId, SendFlags, SendRequest, Status};

/// The low bits of a `wr_id` count an engine's requests; the others name the queue pair.
const SERIAL_BITS: u32 = 44;
const SERIAL_MASK: u64 = (1 << SERIAL_BITS) - 1;

/// What siw is given in place of a request's id. Its serial number keeps the completions of a
/// destroyed queue pair apart from those of a later one in the same slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SiwWrId(pub(super) u64);

impl SiwWrId {
    pub(super) fn new(qp: QpId, serial: u64) -> Self {
        Self(u64::from(qp.0) << SERIAL_BITS | serial & SERIAL_MASK)
    }

    pub(super) fn qp(self) -> QpId {
        QpId((self.0 >> SERIAL_BITS) as u32)
    }
}

struct Posted {
    wr_id: SiwWrId,
    id: u64,
    signalled: bool,
    status: Option<Status>,
}

/// The outstanding requests of one send queue, oldest first.
#[derive(Default)]
pub(super) struct CompletionOrder(VecDeque<Posted>);

impl CompletionOrder {
    pub(super) fn with_capacity(depth: u32) -> Self {
        Self(VecDeque::with_capacity(depth as usize))
    }

    pub(super) fn post(&mut self, wr_id: SiwWrId, request: &SendRequest) {
        let signalled = request.flags.contains(SendFlags::SIGNALLED);
        self.0.push_back(Posted { wr_id, id: request.id, signalled, status: None });
    }

    /// Records a completion, and says whether it is of this queue.
    pub(super) fn complete(&mut self, wr_id: SiwWrId, status: Status) -> bool {
        let first = self.0.front().map_or(0, |posted| posted.wr_id.0);
        // Serial numbers wrap, so they are ordered by their distance from the oldest.
        let age = |wr_id: SiwWrId| wr_id.0.wrapping_sub(first) & SERIAL_MASK;
        let found = self.0.binary_search_by_key(&age(wr_id), |posted| age(posted.wr_id));
        found.map(|index| self.0[index].status = Some(status)).is_ok()
    }

    /// The id and status of the next completion that the caller may have.
    pub(super) fn release(&mut self) -> Option<(u64, Status)> {
        loop {
            let &Posted { id, signalled, status, .. } = self.0.front()?;
            let status = status?;
            self.0.pop_front();
            // As on a card, a request that fails completes even if it was unsignalled.
            if signalled || status != Status::Success {
                return Some((id, status));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use pinwise_verbs::Op;

    use super::*;

    /// Serial numbers start just before they wrap, and have the gaps of other queues' requests.
    fn wr_id(id: u64) -> SiwWrId {
        SiwWrId::new(QpId(3), SERIAL_MASK - 2 + 2 * id)
    }

    /// A request for each letter, signalled if that is `S`.
    fn order(requests: &str) -> CompletionOrder {
        let mut order = CompletionOrder::default();
        for (id, letter) in (0..).zip(requests.chars()) {
            let flags = if letter == 'S' { SendFlags::SIGNALLED } else { SendFlags::empty() };
            order.post(wr_id(id), &SendRequest { id, op: Op::Send, flags, segments: 0 });
        }
        order
    }

    fn complete(order: &mut CompletionOrder, id: u64, status: Status) -> Vec<u64> {
        assert!(order.complete(wr_id(id), status));
        iter::from_fn(|| order.release()).map(|(id, _)| id).collect()
    }

    #[test]
    fn a_completion_waits_for_every_earlier_request() {
        let mut order = order("uSSuS");
        let released = [0, 2, 4, 1, 3].map(|id| complete(&mut order, id, Status::Success));
        assert_eq!(released, [vec![], vec![], vec![], vec![1, 2], vec![4]]);
        assert!(order.0.is_empty());
    }

    #[test]
    fn a_failure_is_reported_in_its_place_even_if_unsignalled() {
        let mut order = order("uS");
        assert!(complete(&mut order, 1, Status::Success).is_empty());
        assert!(order.complete(wr_id(0), Status::RemoteAccess));
        assert_eq!(order.release(), Some((0, Status::RemoteAccess)));
        assert_eq!(order.release(), Some((1, Status::Success)));
    }

    #[test]
    fn a_former_queue_pair_s_completion_is_not_taken() {
        assert_eq!(wr_id(5).qp(), QpId(3));
        assert!(!order("SS").complete(SiwWrId::new(QpId(3), SERIAL_MASK - 9), Status::Flushed));
        assert!(!order("").complete(wr_id(0), Status::Flushed));
    }
}
