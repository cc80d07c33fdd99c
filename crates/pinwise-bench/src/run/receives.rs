//! Posts receives, to a queue pair's own queue or to an SRQ. It keeps no count: its callers say how
//! many are due.

use pinwise::{Result, ServiceType, SharedReceives, Worker};

use super::tag::Tag;
use crate::{
    Bench, Verb,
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
        Self { shared, slots: layout.slots(room), start: layout.target(), len }
    }

    /// Posts `count` receives from `offset` on, in lists of at most `list`.
    #[inline(always)]
    pub(super) fn post(
        &self,
        worker: &mut Worker,
        qp: &TestQp,
        index: usize,
        offset: &mut usize,
        count: u64,
        list: u64,
    ) -> Result<()> {
        let Self { shared, slots, start, len } = *self;
        let id = qp.connection.id();
        let tag = Tag::receive(index).0;
        let mut next = || {
            let at = start + *offset;
            *offset = slots.after(*offset);
            qp.memory.part(at..at + len)
        };
        match shared {
            None if list == 1 => {
                for _ in 0..count {
                    worker.receive(id, next()?, tag)?;
                }
            }
            Some(queue) if list == 1 => {
                for _ in 0..count {
                    worker.receive_shared(queue, next()?, tag)?;
                }
            }
            _ => {
                for posted in (0..count).step_by(list as usize) {
                    let sinks = (0..list.min(count - posted)).map_while(|_| next().ok());
                    let sinks = sinks.map(|sink| (sink, tag));
                    match shared {
                        None => worker.receive_list(id, sinks),
                        Some(queue) => worker.receive_shared_list(queue, sinks),
                    }?;
                }
            }
        }
        Ok(())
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
                receive_slots.post(&mut group.worker, qp, index, &mut 0, count, count.max(1))?;
            }
            if bench.credit_step().is_some() {
                qp.memory.store_u32(layout.extra() + CREDIT_IN, 0)?;
            }
        }
    }
    Ok(())
}
