//! What a worker has counted since it last added that to its server's totals.
//!
//! Counting is a plain store, so workers share no cache line for it.

use std::mem;

use pinwise_runtime::Rejections;

use crate::ServerStats;

#[derive(Debug, Default)]
pub(super) struct Counts {
    pub(super) accepted: u64,
    pub(super) closed: u64,
    pub(super) broken: u64,
    pub(super) calls: u64,
    pub(super) rdma_errors: u64,
    /// The runtime counts rejections from the worker's start. These are in the totals already.
    rejected: u64,
    failed: u64,
}

impl Counts {
    pub(super) fn report(&mut self, rejections: &Rejections, totals: &mut ServerStats) {
        let fresh =
            Self { rejected: rejections.total(), failed: rejections.failed, ..Self::default() };
        let counts = mem::replace(self, fresh);
        totals.connections = totals.connections + counts.accepted - counts.closed;
        totals.accepted += counts.accepted;
        totals.broken += counts.broken;
        totals.calls += counts.calls;
        totals.rdma_errors += counts.rdma_errors;
        totals.rejected += self.rejected - counts.rejected;
        if self.failed > counts.failed {
            totals.last_rejection.clone_from(&rejections.last_failure);
        }
    }
}
