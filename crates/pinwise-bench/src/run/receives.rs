//! Posts receives, to a queue pair's own queue or to an SRQ. It keeps no count: its callers say how
//! many are due.

use std::ops::Range;

use pinwise::{Result, Series, ServiceType, SharedReceives, Worker};

use super::tag::Tag;
use crate::{
    Bench, Kind, Verb,
    layout::{CREDIT_IN, Layout, Slots},
    qps::{TestQp, TestQps},
};

/// Where one size's receives go.
#[derive(Clone, Copy)]
pub(super) struct ReceiveSlots<'a> {
    shared: Option<&'a SharedReceives>,
    pub slots: Slots,
    start: usize,
    len: usize,
    /// The length of each post list, if messages are only counted. Receives are then posted as a
    /// [`Series`] and carry a [`Tag`]. Otherwise a receive's tag is the index of its queue pair.
    pub series: Option<u32>,
}

impl<'a> ReceiveSlots<'a> {
    pub(super) fn new(
        bench: &Bench,
        layout: Layout,
        shared: Option<&'a SharedReceives>,
        size: usize,
    ) -> Self {
        let settings = &bench.settings;
        // Where messages can be lost, a receive may be left for a larger size.
        let room = match settings.service {
            ServiceType::Reliable => size,
            _ => Layout::room(settings),
        };
        // A write with immediate data takes a receive, but puts no bytes in it.
        let len = if settings.test.verb == Verb::Send { room } else { 0 };
        let looks_at_each = settings.test.kind == Kind::Latency
            || settings.validate
            || settings.immediate
            || settings.warm_up
            || settings.poll_batch.is_some()
            || bench.credit_step().is_some();
        // Receives that lost messages leave behind would carry their tags into the next size.
        let leaves_some = settings.service != ServiceType::Reliable && settings.sizes.len() > 1;
        let series =
            (!looks_at_each && !leaves_some && shared.is_none()).then_some(settings.receive_list);
        Self { shared, slots: layout.slots(room), start: layout.target(), len, series }
    }

    /// Posts the receives for the messages with these numbers, counted from 0.
    #[inline(always)]
    pub(super) fn post_series(
        &self,
        worker: &mut Worker,
        qp: &TestQp,
        index: usize,
        numbers: Range<u64>,
        list: u32,
    ) -> Result<()> {
        let (stride, end) = self.slots.stride_and_end(self.len);
        let series = Series::new((numbers.end - numbers.start) as u32, self.len)
            .offsets(self.slots.of(numbers.start), stride)
            .lists_of(list as usize);
        let sink = qp.memory.part(self.start..self.start + end)?;
        // The count may carry into the fence's bit, which nobody reads in a receive's tag.
        let tag = Tag::message(index, (numbers.start + 1) as u32);
        worker.receive_series(&qp.connection, sink, series, tag.0)
    }

    /// Posts `count` receives from `offset` on, as one list.
    #[inline(always)]
    pub(super) fn post(
        &self,
        worker: &mut Worker,
        qp: &TestQp,
        index: usize,
        offset: &mut usize,
        count: u64,
    ) -> Result<()> {
        let mut next = || {
            let at = self.start + *offset;
            *offset = self.slots.after(*offset);
            qp.memory.part(at..at + self.len)
        };
        if count == 1 {
            return Ok(match self.shared {
                None => worker.receive(&qp.connection, next()?, index as u64),
                Some(queue) => worker.receive_shared(queue, next()?, index as u64),
            }?);
        }
        let sinks = (0..count).map_while(|_| next().ok()).map(|sink| (sink, index as u64));
        Ok(match self.shared {
            None => worker.receive_list(&qp.connection, sinks),
            Some(queue) => worker.receive_shared_list(queue, sinks),
        }?)
    }
}

/// Readies a two-sided test for its starting barrier: fills the receive queues and clears the credits.
///
/// A counted run posts as many receives in all as messages will come, so none is left for the next
/// size unless a message is lost.
pub(crate) fn prepare(bench: &Bench, qps: &mut TestQps, leads: bool, size: u32) -> Result<()> {
    let layout = qps.layout;
    for group in &mut qps.workers {
        let receive_slots = ReceiveSlots::new(bench, layout, group.shared.as_ref(), size as usize);
        for (index, qp) in group.qps.iter().enumerate() {
            if bench.receives(leads) {
                let count =
                    u64::from(bench.receives_each()).saturating_sub(qp.unused_receives.get());
                match receive_slots.series {
                    Some(_) => receive_slots.post_series(
                        &mut group.worker,
                        qp,
                        index,
                        0..count,
                        count as u32,
                    ),
                    None => receive_slots.post(&mut group.worker, qp, index, &mut 0, count),
                }?;
            }
            if bench.credit_step().is_some() {
                qp.memory.store_u32(layout.extra() + CREDIT_IN, 0)?;
            }
        }
    }
    Ok(())
}
