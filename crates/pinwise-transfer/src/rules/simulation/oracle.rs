//! The promises, checked against every byte that the devices move.

use pinwise::ErrorKind;

use crate::{
    Ranges,
    rules::walk::{Piece, Plan},
    wire::Claim,
};

pub(super) struct Lease {
    pub(super) claim: Claim,
    pub(super) ranges: Ranges,
    pub(super) has_ended: bool,
}

pub(super) struct Transfer {
    initiator: usize,
    pub(super) lease: usize,
    /// What it must move, in the order of the initiator's offsets.
    expected: Vec<Piece>,
    bytes: u64,
    /// The ranges of the initiator's region that have moved, with repeats.
    moved: Vec<(u64, u64)>,
    has_notice: bool,
    notices: u32,
    /// How many transfers had been submitted when it ended.
    ended_before: usize,
    pub(super) outcome: Option<Result<(), ErrorKind>>,
}

#[derive(Default)]
pub(super) struct Oracle {
    pub(super) leases: Vec<Lease>,
    pub(super) transfers: Vec<Transfer>,
    /// For each initiator, its latest transfer that has written.
    latest_writer: [Option<usize>; 2],
}

/// The offset of the byte `at` of `ranges`, which are all of one length.
fn offset(ranges: &Ranges, at: u64) -> u64 {
    let len = ranges.get(0).1;
    ranges.get((at / len) as usize).0 + at % len
}

impl Transfer {
    fn is_whole(&mut self) -> bool {
        self.moved.sort_unstable();
        let mut bytes = 0;
        let mut end = 0;
        for &(start, len) in &self.moved {
            bytes += (start + len).saturating_sub(start.max(end));
            end = end.max(start + len);
        }
        bytes == self.bytes
    }

    #[cfg(test)]
    pub(super) fn has_repeats(&self) -> bool {
        self.moved.iter().map(|&(_, len)| len).sum::<u64>() > self.bytes
    }
}

impl Oracle {
    pub(super) fn add_lease(&mut self, claim: Claim, ranges: &Ranges) {
        self.leases.push(Lease { claim, ranges: ranges.clone(), has_ended: false });
    }

    /// No local range of `plan` spans two of the lease's.
    pub(super) fn add_transfer(
        &mut self,
        initiator: usize,
        lease: usize,
        plan: &Plan,
        has_notice: bool,
    ) -> usize {
        let piece = |(index, (local, len))| {
            let at = offset(&plan.remote, index as u64 * len);
            Piece { local, remote: offset(&self.leases[lease].ranges, at), len }
        };
        let mut expected: Vec<_> = plan.local.iter().enumerate().map(piece).collect();
        expected.sort_unstable_by_key(|piece| piece.local);
        self.transfers.push(Transfer {
            initiator,
            lease,
            expected,
            bytes: plan.local.bytes(),
            moved: Vec::new(),
            has_notice,
            notices: 0,
            ended_before: usize::MAX,
            outcome: None,
        });
        self.transfers.len() - 1
    }

    pub(super) fn have_all_ended(&self) -> bool {
        self.transfers.iter().all(|transfer| transfer.outcome.is_some())
    }

    pub(super) fn touch_initiator(&self, transfer: usize) {
        let has_ended = self.transfers[transfer].outcome.is_some();
        assert!(!has_ended, "a transfer touched the initiator's memory after its end");
    }

    pub(super) fn touch_owner(&mut self, id: usize, is_write: bool) {
        let transfer = &self.transfers[id];
        assert!(!self.leases[transfer.lease].has_ended, "a byte moved after its lease had ended");
        if !is_write {
            return;
        }
        assert!(transfer.notices == 0, "a byte landed after its notice");
        assert!(transfer.outcome != Some(Ok(())), "a byte landed after its transfer was done");
        let latest = &mut self.latest_writer[transfer.initiator];
        let is_overtaken = latest.is_some_and(|latest| latest >= transfer.ended_before);
        assert!(!is_overtaken, "a byte landed after those of a later transfer");
        *latest = (*latest).max(Some(id));
    }

    /// The pieces have reached their destination.
    pub(super) fn arrive(&mut self, transfer: usize, pieces: &[Piece]) {
        let transfer = &mut self.transfers[transfer];
        for piece in pieces {
            let mut done = 0;
            while done < piece.len {
                let local = piece.local + done;
                let after = transfer.expected.partition_point(|it| it.local <= local);
                let expected = transfer.expected[after - 1];
                let within = local - expected.local;
                let is_right =
                    within < expected.len && expected.remote + within == piece.remote + done;
                assert!(is_right, "a byte went to the wrong place");
                done += expected.len - within;
            }
            transfer.moved.push((piece.local, piece.len));
        }
    }

    pub(super) fn notice(&mut self, lease: usize, transfer: usize) {
        let transfer = &mut self.transfers[transfer];
        transfer.notices += 1;
        assert!(transfer.lease == lease && transfer.notices == 1, "a notice came twice");
        assert!(transfer.is_whole(), "a notice came before its bytes");
    }

    pub(super) fn finish(&mut self, transfer: usize, outcome: Result<(), ErrorKind>) {
        let count = self.transfers.len();
        let transfer = &mut self.transfers[transfer];
        transfer.outcome = Some(outcome);
        transfer.ended_before = count;
        if outcome.is_ok() {
            assert!(transfer.is_whole(), "a transfer was done before its bytes had moved");
            assert_eq!(transfer.notices, transfer.has_notice.into(), "a notice was lost");
        }
    }
}
