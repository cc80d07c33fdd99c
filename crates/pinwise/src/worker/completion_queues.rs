//! Spreads connections over as many completion queues (CQs) as they need.
//!
//! Every work request that can be outstanding has a CQ entry reserved for it, so no CQ can
//! overflow. CQs are charged to the worker's owner. Where that has no room, a connection's own
//! owner pays for a CQ that only its connections use, so that its reserve is enough to connect.
//!
//! This module creates and destroys CQs, and never polls one.

use pinwise_verbs::{Cq, CqId, Engine, QueueShape};

use super::handles::SharedId;
use crate::{ByteSize, Charge, Device, Error, ErrorKind, Owner, Result, budget::Cost};

/// Each new queue is as large as all before it together, from this size up to the next, so that
/// there are few to poll and at most half of their entries go unused. Both are one less than a
/// power of two, as devices add an entry and round up.
const SMALLEST: u32 = 255;
const LARGEST_UNASKED: u32 = 65_535;

/// The CQ entries that one send or receive queue has reserved.
#[derive(Clone, Copy, Debug)]
pub(super) struct CqReservation {
    pub(super) cq: CqId,
    entries: u32,
    shared: Option<SharedId>,
}

struct Queue {
    cq: Cq,
    /// The entries that are reserved.
    taken: u32,
    /// How many reservations it has.
    reservations: u32,
    /// The shared receive queues that complete here, each counted once in `taken`, and how many
    /// reservations share each.
    shared: Vec<(SharedId, u32)>,
    /// The one owner whose connections it serves, unless it is the worker's.
    conn_owner: Option<Owner>,
    /// None in an estimate.
    _charge: Option<Charge>,
}

impl Queue {
    fn is_paid_by(&self, conn_owner: Option<&Owner>) -> bool {
        self.conn_owner.as_ref().map(Owner::id) == conn_owner.map(Owner::id)
    }

    /// The entries that a reservation adds. An SRQ needs its own once, however many QPs share it.
    fn cost(&self, entries: u32, shared: Option<SharedId>) -> u32 {
        if self.shared.iter().any(|&(id, _)| Some(id) == shared) { 0 } else { entries }
    }
}

pub(super) struct CompletionQueues {
    queues: Vec<Queue>,
    vector: u32,
    device: Device,
}

impl CompletionQueues {
    pub(super) fn new(device: &Device, vector: u32) -> Self {
        Self { queues: Vec::new(), vector, device: device.clone() }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.queues.len()
    }

    #[inline]
    pub(super) fn id(&self, index: usize) -> CqId {
        self.queues[index].cq.id
    }

    /// The most completions that `cq` can be holding.
    pub(super) fn taken(&self, cq: CqId) -> u32 {
        self.queues.iter().find(|queue| queue.cq.id == cq).map_or(0, |queue| queue.taken)
    }

    /// The most completions that all queues can be holding.
    pub(super) fn taken_in_all(&self) -> usize {
        self.queues.iter().map(|queue| queue.taken as usize).sum()
    }

    /// Sets `entries` aside for a connection of `owner`. If that takes a new queue, it also has
    /// room for `soon` more.
    pub(super) fn reserve(
        &mut self,
        engine: &mut dyn Engine,
        owner: &Owner,
        entries: u32,
        soon: u32,
        shared: Option<SharedId>,
    ) -> Result<CqReservation> {
        let vector = self.vector;
        let conn_owner = Some(owner).filter(|owner| !owner.is(self.device.domain().owner()));
        self.reserve_with(conn_owner, entries, soon, shared, |device, payer, size| {
            let owner = payer.unwrap_or(device.domain().owner());
            let queues = bytes(device, size);
            let charge = owner.pay(Cost { queues, ..Cost::default() }, &|| {
                format!("take {} for a completion queue of {size} entries", ByteSize::from(queues))
            })?;
            let cq = owner.budget().retry_after_releasing(|| engine.create_cq(size, vector))?;
            Ok((cq, Some(charge)))
        })
    }

    /// Reserves entries in a CQ that has room, or in a new one. `conn_owner` is the connection's
    /// owner, if that is not the worker's.
    fn reserve_with(
        &mut self,
        conn_owner: Option<&Owner>,
        entries: u32,
        soon: u32,
        shared: Option<SharedId>,
        mut make: impl Make,
    ) -> Result<CqReservation> {
        let costs = self.queues.iter().map(|queue| (queue.cost(entries, shared), queue));
        let fitting = costs.enumerate().filter(|(_, (cost, queue))| {
            *cost <= queue.cq.entries - queue.taken
                && (queue.is_paid_by(None) || queue.is_paid_by(conn_owner))
        });
        // A CQ that already counts this SRQ costs nothing, and so comes first.
        let index = match fitting.min_by_key(|(_, (cost, _))| *cost) {
            Some((index, _)) => index,
            None => match self.grow(None, entries, soon, &mut make) {
                Err(error) if conn_owner.is_some() && is_for_memory(&error) => {
                    // The refusal that a wait can mend is the one to report.
                    let prefer = |second: Error| match second.kind() {
                        ErrorKind::OverBudget => second,
                        _ => error,
                    };
                    self.grow(conn_owner, entries, soon, &mut make).map_err(prefer)?
                }
                grown => grown?,
            },
        };
        let queue = &mut self.queues[index];
        queue.taken += queue.cost(entries, shared);
        queue.reservations += 1;
        if let Some(id) = shared {
            match queue.shared.iter_mut().find(|(known, _)| *known == id) {
                Some((_, reservations)) => *reservations += 1,
                None => queue.shared.push((id, 1)),
            }
        }
        Ok(CqReservation { cq: queue.cq.id, entries, shared })
    }

    fn grow(
        &mut self,
        payer: Option<&Owner>,
        entries: u32,
        soon: u32,
        make: &mut impl Make,
    ) -> Result<usize> {
        let limit = self.device.capabilities().max_completion_entries;
        if entries > limit {
            let message = format!(
                "a queue of {entries} requests needs as many completion entries, and {} allows {limit} \
                 in one completion queue",
                self.device.name()
            );
            return Err(Error::new(ErrorKind::DeviceLimit, message).with_help("lower the depth"));
        }
        let theirs = self.queues.iter().filter(|queue| queue.is_paid_by(payer));
        let so_far = theirs.fold(0, |sum: u32, queue| sum.saturating_add(queue.cq.entries));
        let both = entries.saturating_add(soon);
        let mut size = ring(&self.device, so_far.clamp(SMALLEST, LARGEST_UNASKED).max(both));
        let mut made = make(&self.device, payer, size);
        // Room to grow is a convenience, which a tight budget or a full device does without.
        for smaller in [both, entries].map(|entries| ring(&self.device, entries)) {
            if made.is_err() && smaller < size {
                size = smaller;
                made = make(&self.device, payer, size);
            }
        }
        let (cq, charge) = made?;
        let conn_owner = payer.cloned();
        self.queues.push(Queue {
            cq,
            taken: 0,
            reservations: 0,
            shared: Vec::new(),
            conn_owner,
            _charge: charge,
        });
        Ok(self.queues.len() - 1)
    }

    /// Ends a reservation, once its queue pair is gone. A queue that nothing uses goes too, unless
    /// it is the only one, small and the worker's own.
    pub(super) fn release(&mut self, engine: &mut dyn Engine, reservation: CqReservation) {
        let only = self.queues.len() == 1;
        let Some(index) = self.queues.iter().position(|queue| queue.cq.id == reservation.cq) else {
            return;
        };
        let queue = &mut self.queues[index];
        queue.reservations -= 1;
        queue.shared.retain_mut(|(id, reservations)| {
            if Some(*id) == reservation.shared {
                *reservations -= 1;
            }
            *reservations > 0
        });
        // This comes after `shared` is updated, so an SRQ's entries go only with its last
        // reservation.
        queue.taken -= queue.cost(reservation.entries, reservation.shared);
        // Keeping one spares a worker that makes one connection after another a new CQ for each.
        let kept = only && queue.conn_owner.is_none() && queue.cq.entries <= 2 * SMALLEST;
        if queue.reservations == 0 && !kept && engine.destroy_cq(reservation.cq).is_ok() {
            self.queues.remove(index);
        }
    }

    /// Destroys the queue that was kept unused, and says whether there was one.
    pub(super) fn destroy_unused(&mut self, engine: &mut dyn Engine) -> bool {
        let before = self.queues.len();
        self.queues
            .retain(|queue| queue.reservations > 0 || engine.destroy_cq(queue.cq.id).is_err());
        self.queues.len() < before
    }
}

/// Makes a queue of so many entries, which the given owner or else the worker's owner pays for.
trait Make: FnMut(&Device, Option<&Owner>, u32) -> Result<(Cq, Option<Charge>)> {}

impl<F: FnMut(&Device, Option<&Owner>, u32) -> Result<(Cq, Option<Charge>)>> Make for F {}

fn is_for_memory(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OverBudget | ErrorKind::SystemLimit)
}

/// The size to ask for, so that a CQ holds `entries`: one less than a power of two.
fn ring(device: &Device, entries: u32) -> u32 {
    (u32::MAX >> entries.max(1).leading_zeros()).min(device.capabilities().max_completion_entries)
}

/// The bytes of the smallest queues that serve one connection of these depths.
pub(super) fn least_bytes(device: &Device, send: u32, receive: u32) -> usize {
    let of = |entries| bytes(device, ring(device, entries));
    of(send.saturating_add(receive)).min(of(send) + of(receive))
}

fn bytes(device: &Device, entries: u32) -> usize {
    device.raw().queue_bytes(QueueShape::Completion { entries })
}

/// The bytes of the queues that `connections` of these depths would bring about.
pub(super) fn estimate(
    device: &Device,
    connections: usize,
    send: u32,
    receive: u32,
    shared: Option<SharedId>,
) -> Result<usize> {
    /// By then new queues have stopped growing, and the rest is in proportion.
    const SIMULATED: usize = 1 << 14;
    let mut queues = CompletionQueues::new(device, 0);
    let mut total = 0;
    let mut make = |device: &Device, _: Option<&Owner>, entries| {
        total += bytes(device, entries);
        Ok((Cq { id: CqId(0), entries }, None))
    };
    for _ in 0..connections.min(SIMULATED) {
        queues.reserve_with(None, send, receive, None, &mut make)?;
        queues.reserve_with(None, receive, 0, shared, &mut make)?;
    }
    Ok((total as f64 * (connections as f64 / SIMULATED as f64).max(1.0)) as usize)
}
