//! What a worker's own tables take from the heap, and keeping them within what is charged for them.
//!
//! Tables grow with use, but are charged as if full when a worker, a listener or a queue is made.
//! So the data path charges nothing, and cannot be refused.

use pinwise_verbs::{QpId, QueueShape, RecvRequest, Segment};

use super::{
    ConnectionId, Event, Worker,
    batch::Batch,
    connection::{Conn, ConnCold, RequestInfo},
    handles::Dropped,
    poll::Polled,
    table::Conns,
};
use crate::{
    Charge, Device, Result,
    budget::{Cost, allocation},
    incoming::Backlog,
    memory::in_flight::{self, SrqInFlight},
};

/// A ring or a hash table may have room for twice what it holds.
const SLACK: usize = 2;
/// The events of a connection that are no completions: `Connected`, `Writable` and `Closed`.
const CONNECTION_EVENTS: usize = 3;
/// Events that the worker's own charge covers.
const SPARE_EVENTS: usize = 64;

/// What a connection takes until its handle is dropped, also after its queue pair has gone.
///
/// A list's spare room is not touched, so not resident. A hash table's is.
pub(super) const CONNECTION_BYTES: usize = allocation(size_of::<ConnCold>())
    + allocation(size_of::<Conn>())
    + Conns::ENTRY_BYTES
    + size_of::<Dropped>()
    + SLACK * (size_of::<(QpId, usize)>() + size_of::<(u32, ConnectionId)>())
    + CONNECTION_EVENTS * size_of::<Event>();

/// A full send queue's records. When a connection fails, each request becomes an event at once.
pub(super) fn send_bytes(depth: u32, segments: u32) -> usize {
    flight_bytes(depth, segments) + depth as usize * size_of::<Event>()
}

pub(super) fn receive_bytes(depth: u32, segments: u32) -> usize {
    flight_bytes(depth, segments) + receives_in_passing(depth, segments)
}

pub(super) fn shared_receive_bytes(depth: u32, segments: u32) -> usize {
    SrqInFlight::<RequestInfo>::most_bytes(depth, segments)
}

/// What receives take on their way to the device as one list, and on their way back as events.
pub(super) fn receives_in_passing(depth: u32, segments: u32) -> usize {
    let listed = size_of::<RecvRequest>() + segments as usize * size_of::<Segment>();
    depth as usize * (listed + size_of::<Event>())
}

fn flight_bytes(depth: u32, segments: u32) -> usize {
    in_flight::most_bytes::<RequestInfo>(depth, segments.min(64).next_power_of_two())
}

impl Worker {
    /// What a worker of `device` with no connections is charged: the provider's engine, and its own
    /// tables. It makes nothing.
    pub fn estimate(device: &Device) -> usize {
        device.raw().queue_bytes(QueueShape::Engine)
            + size_of::<Self>()
            + Batch::BYTES
            + Polled::BYTES
            + SPARE_EVENTS * size_of::<Event>()
    }

    /// What each of its [listeners](Self::listen) is charged.
    pub fn estimate_listener(device: &Device) -> usize {
        Backlog::estimate(device)
    }

    pub(super) fn pay_for_listener(&self) -> Result<Charge> {
        let bytes = Self::estimate_listener(&self.device);
        let owner = self.charge.owner();
        owner.charge_records(bytes, "a listener").map_err(|error| {
            let least = Cost { queues: bytes, ..Cost::default() };
            owner.escalate(error, least, &[self.charge.held()])
        })
    }

    /// The events that the worker and its queues have paid for.
    fn prepaid_events(&self) -> usize {
        SPARE_EVENTS + self.conns.len() * CONNECTION_EVENTS + self.queues.taken_in_all()
    }

    /// Charges the events that have piled up beyond those. A caller who waits for one kind of event
    /// and never takes the rest would else grow the queue for ever.
    pub(super) fn pay_for_backlog(&mut self) -> Result<()> {
        if self.events.len() <= SPARE_EVENTS || self.events.len() <= self.prepaid_events() {
            return Ok(());
        }
        // The queue doubles when it is full, so that is paid for ahead.
        let bytes = SLACK * self.events.len().next_power_of_two() * size_of::<Event>();
        let paid = match &mut self.backlog {
            Some(charge) if charge.bytes() >= bytes => Ok(()),
            Some(charge) => charge.grow(bytes - charge.bytes()),
            None => {
                let charge = self.charge.owner().charge_records(bytes, "records");
                charge.map(|charge| {
                    self.backlog = Some(charge);
                })
            }
        };
        paid.map_err(|error| {
            let count = self.events.len();
            error
                .context(format_args!("cannot wait with {count} events not taken"))
                .with_help("take them with `Worker::poll`")
        })
    }

    /// Gives back the room of tables whose connections or events have gone, as their charges have.
    pub(super) fn trim_tables(&mut self) {
        if self.most_conns > 16 && self.conns.len() < self.most_conns / SLACK {
            self.most_conns = self.conns.len();
            self.conns.shrink_to_fit();
            self.by_qp.shrink_to_fit();
            self.by_number.shrink_to_fit();
            self.spare_drops.shrink_to_fit();
        }
        if self.events.capacity() > SPARE_EVENTS && self.events.is_empty() {
            let prepaid = self.prepaid_events();
            if self.events.capacity() > SLACK * prepaid {
                self.events.shrink_to(prepaid);
            }
            self.backlog = None;
        }
    }
}
