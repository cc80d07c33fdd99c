//! Shared receive queues (SRQs), which many connections draw on.
//!
//! This module sizes, charges and creates them. Posting and retiring their receives is the memory
//! core's.

use pinwise_verbs::{QueueShape, QueueSize, Srq};
use slab::Slab;

use super::{
    SharedReceives, Worker,
    connection::{Failure, RequestInfo},
    handles::{DropGuard, Dropped, Serial, SharedId},
    records,
};
use crate::{
    ByteSize, Charge, Device, Domain, Error, ErrorKind, Features, PagingGaps, Result, budget::Cost,
    memory::in_flight::SrqInFlight,
};

pub(super) struct SharedQueue {
    pub(super) id: SharedId,
    pub(super) srq: Srq,
    pub(super) domain: Domain,
    /// As asked, which is what completion queues set aside.
    pub(super) depth: u32,
    /// The device can page memory in on demand for its receives.
    pub(super) pages_in: bool,
    pub(super) in_flight: SrqInFlight<RequestInfo>,
    /// Its handle and its connections.
    pub(super) users: usize,
    /// The device refused a receive, and may or may not hold it.
    pub(super) broken: Option<Error>,
    /// What its receives take once they can complete, until its first connection has had that
    /// charged.
    pub(super) unpaid: usize,
    pub(super) charge: Charge,
}

/// What a full SRQ is charged.
pub(super) struct SrqBytes {
    /// When it is made.
    at_once: usize,
    /// On top of that when it gets its first connection, as no receive can complete before.
    once_used: usize,
}

impl SrqBytes {
    pub(super) fn total(&self) -> usize {
        self.at_once + self.once_used
    }
}

pub(super) fn bytes(device: &Device, depth: u32, segments: u32) -> SrqBytes {
    // A size past the device's limit is the device's to refuse, not the budget's.
    let depth = depth.min(device.capabilities().max_shared_receives);
    let segments = segments.min(device.capabilities().max_segments);
    let ring = device.raw().queue_bytes(QueueShape::SharedReceives(QueueSize { depth, segments }));
    let own = 2 * size_of::<SharedQueue>() + records::shared_receive_bytes(depth, segments);
    SrqBytes { at_once: ring + own, once_used: records::receives_in_passing(depth, segments) }
}

#[inline]
pub(super) fn find(queues: &mut Slab<SharedQueue>, id: SharedId) -> Result<&mut SharedQueue> {
    queues.get_mut(id.index()).filter(|queue| queue.id == id).ok_or_else(unknown_queue)
}

#[cold]
fn unknown_queue() -> Error {
    Error::invalid_input("the shared receive queue was dropped, or belongs to another worker")
}

impl Worker {
    /// Stops the connections of a queue to which the device refused a receive.
    #[cold]
    pub(super) fn break_shared(&mut self, id: SharedId, error: Error) {
        for conn in self.conns.iter_mut().filter(|conn| conn.cold.shared == Some(id)) {
            conn.fail(&mut *self.engine, Failure::Post(error.clone()));
        }
        self.shared[id.index()].broken = Some(error);
    }

    /// Whether messages have taken every receive of `queue`, at some time since the last call. A
    /// message takes its receive when it begins, so completions alone do not show that. The first
    /// call starts the watch, and from then on a queue that runs dry ends a sleep.
    #[doc(alias = "IBV_EVENT_SRQ_LIMIT_REACHED")]
    pub fn shared_receives_ran_dry(&mut self, queue: &SharedReceives) -> Result<bool> {
        let srq = find(&mut self.shared, queue.id)?.srq.id;
        self.submit();
        Ok(self.engine.take_ran_dry(srq))
    }

    /// Creates an SRQ (`ibv_create_srq`) of up to `depth` receives, each of up to `segments`
    /// pieces, for connections of `domain` to [share](crate::ConnectionConfig::shared_receives).
    /// Needs [`Features::SHARED_RECEIVES`].
    #[doc(alias = "ibv_create_srq")]
    pub fn create_shared_receives(
        &mut self,
        domain: &Domain,
        depth: u32,
        segments: u32,
    ) -> Result<SharedReceives> {
        self.device.check_owns(domain)?;
        if !self.device.supports(Features::SHARED_RECEIVES) {
            let message = format!("{} has no shared receive queues", self.device.name());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if depth == 0 || segments == 0 {
            let message = "a shared receive queue needs a depth and a segment count of at least 1";
            return Err(Error::invalid_input(message));
        }
        let owner = domain.owner();
        let SrqBytes { at_once: queues, once_used: unpaid } = bytes(&self.device, depth, segments);
        let cost = Cost { queues, ..Cost::default() };
        let attempt =
            || format!("take {} for a shared queue of {depth} receives", ByteSize::from(queues));
        let mut charge = owner
            .pay(cost, &attempt)
            .map_err(|error| owner.escalate(error, cost, &[self.charge.held()]))?;
        let srq = owner
            .budget()
            .retry_after_releasing(|| self.engine.create_srq(domain.raw(), depth, segments))?;
        // A device may grant more segments than were asked for, and a receive may use them all.
        let granted = records::shared_receive_bytes(depth, srq.segments);
        let more = granted.saturating_sub(records::shared_receive_bytes(depth, segments));
        if let Err(error) = charge.grow(more) {
            self.engine.destroy_srq(srq.id)?;
            return Err(error);
        }
        let id = Serial::new(self.shared.vacant_key());
        self.shared.insert(SharedQueue {
            id,
            srq,
            domain: domain.clone(),
            depth,
            pages_in: !self.device.capabilities().paging_gaps.contains(PagingGaps::SHARED_RECEIVES),
            in_flight: SrqInFlight::new(depth, srq.segments),
            users: 1,
            broken: None,
            unpaid,
            charge,
        });
        Ok(SharedReceives { id, _guard: DropGuard::new(&self.drop_queue, Dropped::Shared(id)) })
    }
}
