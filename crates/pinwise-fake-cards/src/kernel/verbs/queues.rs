//! CQs, SRQs, and the events that they and QPs raise.

use std::rc::Rc;

use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::{COMPLETION_VECTORS, Call, Context, Owned, owned};
use crate::kernel::{
    Kernel, Result,
    abi::verbs::{
        self as abi, AsyncEvent, CreateCq, CreateCqResponse, CreateSrq, CreateSrqResponse,
        CreateXsrq, DestroyCqResponse, ModifySrq, QuerySrqResponse,
    },
    drivers::{Creation, QueueLayout},
    nic::{CqProgress, SrqProgress},
    pipe::{FileId, Pipe},
};

/// The events of one object in one channel. Destroying the object takes back those that are unread,
/// and tells the library how many it must see acknowledged.
#[derive(Debug)]
pub(crate) struct Events {
    /// The library's own pointer to the object.
    pub(crate) element: u64,
    pub(crate) raised: u32,
}

impl Events {
    pub(super) fn new(element: u64) -> Self {
        Self { element, raised: 0 }
    }

    fn raise(&mut self, context: &Context, event_type: u32) {
        let event = AsyncEvent { element: self.element, event_type, ..Default::default() };
        if context.async_events.as_ref().is_some_and(|channel| channel.push(event.as_bytes())) {
            self.raised += 1;
        }
    }

    fn reported(&self, channel: Option<&Pipe>, record_len: usize) -> u32 {
        match channel {
            Some(channel) if self.raised != 0 => {
                self.raised - channel.withdraw(record_len, self.element)
            }
            _ => 0,
        }
    }
}

pub(crate) struct Cq {
    pub(crate) context: FileId,
    pub(crate) asked: u32,
    pub(crate) layout: QueueLayout,
    pub(crate) channel: Option<Rc<Pipe>>,
    pub(crate) progress: CqProgress,
    pub(crate) completion_events: Events,
    pub(crate) async_events: Events,
}

pub(crate) struct Srq {
    pub(crate) context: FileId,
    pub(crate) pd: u32,
    pub(crate) asked: u32,
    pub(crate) max_sge: u32,
    pub(crate) layout: QueueLayout,
    pub(crate) progress: SrqProgress,
    /// The number of receives below which it raises an event, or 0.
    pub(crate) limit: u32,
    pub(crate) async_events: Events,
}

impl Owned for Cq {
    fn context(&self) -> FileId {
        self.context
    }
}

impl Owned for Srq {
    fn context(&self) -> FileId {
        self.context
    }
}

impl Kernel {
    pub(in crate::kernel) fn raise_on_qp(&mut self, number: u32, event: u32) {
        let qp = &mut self.qps[number];
        qp.async_events.raise(&self.contexts[&qp.context], event);
    }

    pub(in crate::kernel) fn raise_on_cq(&mut self, number: u32, event: u32) {
        let cq = &mut self.cqs[number];
        cq.async_events.raise(&self.contexts[&cq.context], event);
    }

    pub(in crate::kernel) fn raise_on_srq(&mut self, number: u32, event: u32) {
        let srq = &mut self.srqs[number];
        srq.async_events.raise(&self.contexts[&srq.context], event);
    }

    pub(in crate::kernel) fn raise_on_port(&self, card: usize, event: u32) {
        for context in self.contexts.values().filter(|context| context.adapter.index == card) {
            // A port's event names it by its number.
            Events::new(1).raise(context, event);
        }
    }

    pub(super) fn async_events_reported(&self, id: FileId, events: &Events) -> u32 {
        events.reported(self.contexts[&id].async_events.as_ref(), size_of::<AsyncEvent>())
    }

    /// What a driver needs to create the queue with this number.
    pub(super) fn creation<'a, 'b>(
        &'a mut self,
        id: FileId,
        number: u32,
        call: &'a mut Call<'b>,
    ) -> Creation<'a, 'b> {
        let context = self.contexts.get_mut(&id).expect("the device is open");
        Creation { context, keys: &self.keys, number, call }
    }

    pub(super) fn create_comp_channel(&mut self, call: &mut Call<'_>) -> Result<()> {
        let (channel, file) = self.create_file()?;
        self.completion_channels.insert(channel.id, Rc::new(channel));
        call.install(file);
        Ok(())
    }

    pub(super) fn create_cq(&mut self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let request: CreateCq = call.request();
        let context = &self.contexts[&id];
        if request.cqe > context.limits.max_cqe || request.comp_vector >= COMPLETION_VECTORS {
            return Err(Errno::INVAL);
        }
        let mut channel = None;
        if request.comp_channel >= 0 {
            let inode = context.process.inode(request.comp_channel)?;
            channel = Some(Rc::clone(self.completion_channels.get(&inode).ok_or(Errno::BADF)?));
        }
        let driver = context.driver;
        let number = self.cqs.vacant()?;
        let layout = driver.create_cq(request.cqe, self.creation(id, number, call))?;
        call.respond(CreateCqResponse { cq_handle: number, cqe: layout.entries });
        self.log(format_args!("CQ {number}: {} entries", layout.entries));
        let cq = Cq {
            context: id,
            asked: request.cqe,
            layout,
            channel,
            progress: CqProgress::default(),
            completion_events: Events::new(request.user_handle),
            async_events: Events::new(request.user_handle),
        };
        self.cqs.insert(number, cq);
        Ok(())
    }

    pub(super) fn destroy_cq(&mut self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let number = call.request();
        let cq = owned(self.cqs.get(number), id)?;
        if self.qps.values().any(|qp| qp.send_cq == number || qp.receive_cq == number) {
            return Err(Errno::BUSY);
        }
        call.respond(DestroyCqResponse {
            comp_events_reported: cq.completion_events.reported(cq.channel.as_deref(), 8),
            async_events_reported: self.async_events_reported(id, &cq.async_events),
        });
        self.cqs.remove(number);
        Ok(())
    }

    pub(super) fn create_srq(&mut self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let request = if call.command == abi::CREATE_XSRQ {
            let CreateXsrq { user_handle, srq_type, pd_handle, max_wr, max_sge, .. } =
                call.request();
            if srq_type != 0 {
                return Err(Errno::OPNOTSUPP);
            }
            CreateSrq { user_handle, pd_handle, max_wr, max_sge, ..Default::default() }
        } else {
            call.request()
        };
        owned(self.domains.get(request.pd_handle), id)?;
        let context = &self.contexts[&id];
        if context.limits.max_srq == 0 {
            return Err(Errno::OPNOTSUPP);
        }
        if request.max_wr > context.limits.max_srq_wr
            || request.max_sge > context.limits.max_srq_sge
        {
            return Err(Errno::INVAL);
        }
        let driver = context.driver;
        let number = self.srqs.vacant()?;
        let layout = driver.create_srq(&request, self.creation(id, number, call))?;
        call.respond(CreateSrqResponse {
            srq_handle: number,
            max_wr: layout.entries,
            max_sge: request.max_sge,
            srqn: number,
        });
        let srq = Srq {
            context: id,
            pd: request.pd_handle,
            asked: request.max_wr,
            max_sge: request.max_sge,
            layout,
            progress: SrqProgress::default(),
            limit: 0,
            async_events: Events::new(request.user_handle),
        };
        self.srqs.insert(number, srq);
        Ok(())
    }

    pub(super) fn modify_srq(&mut self, id: FileId, request: ModifySrq) -> Result<()> {
        let srq = owned(self.srqs.get(request.srq_handle), id)?;
        if request.attr_mask != abi::SRQ_LIMIT || request.srq_limit > srq.layout.entries {
            return Err(Errno::INVAL);
        }
        self.srqs[request.srq_handle].limit = request.srq_limit;
        Ok(())
    }

    pub(super) fn query_srq(&self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let srq = owned(self.srqs.get(call.request()), id)?;
        call.respond(QuerySrqResponse {
            max_wr: srq.layout.entries,
            max_sge: srq.max_sge,
            srq_limit: srq.limit,
            ..Default::default()
        });
        Ok(())
    }

    pub(super) fn destroy_srq(&mut self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let number = call.request();
        let srq = owned(self.srqs.get(number), id)?;
        if self.qps.values().any(|qp| qp.srq == Some(number)) {
            return Err(Errno::BUSY);
        }
        call.respond(self.async_events_reported(id, &srq.async_events));
        self.srqs.remove(number);
        Ok(())
    }
}
