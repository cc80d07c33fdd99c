//! An open device, and the commands that it takes.
//!
//! The fake offers the `write` interface, which every release of rdma-core falls back to. Of the
//! newer ioctls it has only the one for dma-bufs.

mod call;
mod memory;
mod queue_pairs;
mod queues;

use std::{collections::HashMap, fs::File, mem, os::fd::OwnedFd, rc::Rc};

pub(crate) use call::{Call, prefix};
pub(crate) use memory::{Key, KeyKind};
pub(crate) use queue_pairs::{AddressHandle, Qp};
pub(crate) use queues::{Cq, Srq};
use rustix::io::Errno;

use super::{
    Answer, Kernel, Result,
    abi::verbs::{self as abi, ContextResponse, ExtendedLimits, Limits, PortResponse},
    drivers::{self, Driver},
    errno,
    pipe::{FileId, Pipe},
    process::{Memory, Process, shared_memory, uar_offset},
};
use crate::{
    Adapter,
    card::{GID_TABLE_LEN, Link},
    protocol::{self, Doorbells, Reply, Request},
};

const COMPLETION_VECTORS: u32 = 4;
/// `IBV_PORT_IP_BASED_GIDS`.
const IP_BASED_GIDS: u32 = 1 << 26;
/// `IBV_QPF_GRH_REQUIRED`.
const GRH_REQUIRED: u8 = 1;

/// An open device (`ibv_context`).
pub(crate) struct Context {
    pub(crate) id: FileId,
    pub(crate) process: Rc<Process>,
    pub(crate) adapter: Adapter,
    pub(crate) driver: &'static dyn Driver,
    pub(crate) limits: Limits,
    /// The driver's part of the command that opened it.
    pub(crate) greeting: [u8; 32],
    /// Its place in the process's [`Doorbells`], if its card has a data path.
    slot: Option<usize>,
    /// The card's own memory, by the offset at which it is mapped.
    pub(crate) mappings: HashMap<u64, Rc<File>>,
    async_events: Option<Pipe>,
    _node: Pipe,
}

/// An object of a context, which no other context may name.
trait Owned {
    fn context(&self) -> FileId;
}

impl Owned for FileId {
    fn context(&self) -> FileId {
        *self
    }
}

/// The object that a command names by its handle.
fn owned<T: Owned>(object: Option<&T>, context: FileId) -> Result<&T> {
    object.filter(|object| object.context() == context).ok_or(Errno::INVAL)
}

impl Kernel {
    pub(super) fn open_context(
        &mut self,
        process: &Rc<Process>,
        adapter: Adapter,
    ) -> Result<OwnedFd> {
        let slot = adapter.card.has_data_path().then(|| self.take_slot(process)).transpose()?;
        let (node, file) = self.create_file()?;
        let driver = drivers::of(adapter.card);
        let limits = Limits {
            node_guid: adapter.guid(),
            sys_image_guid: adapter.guid(),
            page_size_cap: !0xfff,
            max_pkeys: self.setup.pkeys().len() as u16,
            phys_port_cnt: adapter.ports,
            ..driver.limits()
        };
        let context = Context {
            id: node.id,
            process: Rc::clone(process),
            adapter,
            driver,
            limits,
            greeting: [0; 32],
            slot,
            mappings: HashMap::new(),
            async_events: None,
            _node: node,
        };
        self.contexts.insert(context.id, context);
        Ok(file)
    }

    fn take_slot(&self, process: &Rc<Process>) -> Result<usize> {
        let siblings = self.contexts.values().filter(|other| Rc::ptr_eq(&other.process, process));
        let taken: Vec<_> = siblings.filter_map(|sibling| sibling.slot).collect();
        let slot = (0..protocol::MAX_CONTEXTS).find(|slot| !taken.contains(slot));
        let slot = slot.ok_or(Errno::NOMEM)?;
        let in_use = taken.into_iter().fold(slot, usize::max) as u32 + 1;
        let doorbells = Memory::File(Rc::clone(&process.doorbells));
        doorbells.put(mem::offset_of!(Doorbells, contexts) as u64, in_use)?;
        Ok(slot)
    }

    /// Destroys all that a closed device still has.
    pub(super) fn close_context(&mut self, id: FileId) {
        if !self.contexts.contains_key(&id) {
            return;
        }
        self.qps.retain(|qp| qp.context != id);
        self.srqs.retain(|srq| srq.context != id);
        self.cqs.retain(|cq| cq.context != id);
        self.address_handles.retain(|handle| handle.context != id);
        self.keys.retain(|key| key.context != id);
        self.domains.retain(|&context| context != id);
        self.contexts.remove(&id);
    }

    /// The context that a request is on. As in Linux, a child cannot use its parent's.
    fn context_of(&self, process: &Process, request: &Request) -> Result<FileId> {
        match self.contexts.get(&request.file) {
            Some(context) if context.process.pid == process.pid => Ok(context.id),
            Some(_) => Err(Errno::ACCESS),
            None => Err(Errno::BADF),
        }
    }

    fn context_mut(&mut self, id: FileId) -> &mut Context {
        self.contexts.get_mut(&id).expect("the device is open")
    }

    pub(super) fn verbs_command(
        &mut self,
        process: &Process,
        request: &Request,
        bytes: &[u8],
    ) -> Result<Answer> {
        let id = self.context_of(process, request)?;
        let mut call = Call::parse(bytes)?;
        if call.command == abi::REG_MR
            && request.argument == 0
            && let Some(populate) = self.pages_to_populate(id, &mut call)?
        {
            return Ok(populate.into());
        }
        let outcome = self.dispatch(id, &mut call);
        self.log(format_args!("process {}: command {}: {outcome:?}", process.pid, call.command));
        outcome?;
        call.finish(&process.memory())
    }

    fn dispatch(&mut self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        match call.command {
            abi::GET_CONTEXT => self.get_context(id, call),
            abi::QUERY_DEVICE => self.query_device(id, call),
            abi::QUERY_PORT => self.query_port(id, call),
            abi::ALLOC_PD => self.alloc_pd(id, call),
            abi::DEALLOC_PD => self.dealloc_pd(id, call.request()),
            abi::REG_MR => self.reg_mr(id, call),
            abi::ALLOC_MW => self.alloc_mw(id, call),
            abi::DEREG_MR | abi::DEALLOC_MW => self.destroy_key(id, call.request()),
            abi::CREATE_AH => self.create_ah(id, call),
            abi::DESTROY_AH => self.destroy_ah(id, call.request()),
            abi::CREATE_COMP_CHANNEL => self.create_comp_channel(call),
            abi::CREATE_CQ => self.create_cq(id, call),
            abi::DESTROY_CQ => self.destroy_cq(id, call),
            abi::CREATE_SRQ | abi::CREATE_XSRQ => self.create_srq(id, call),
            abi::MODIFY_SRQ => self.modify_srq(id, call.request()),
            abi::QUERY_SRQ => self.query_srq(id, call),
            abi::DESTROY_SRQ => self.destroy_srq(id, call),
            abi::CREATE_QP => self.create_qp(id, call),
            abi::MODIFY_QP => self.modify_qp(id, &call.request()),
            abi::QUERY_QP => self.query_qp(id, call),
            abi::DESTROY_QP => self.destroy_qp(id, call),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    fn get_context(&mut self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let (events, file) = Pipe::new()?;
        let context = self.context_mut(id);
        context.async_events = Some(events);
        context.greeting = call.driver_request();
        context.driver.open(context, call);
        call.respond(ContextResponse { async_fd: 0, num_comp_vectors: COMPLETION_VECTORS });
        call.install(file);
        Ok(())
    }

    fn query_device(&self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let context = &self.contexts[&id];
        let Some(len) = call.extended_response_len() else {
            call.respond(context.limits);
            return Ok(());
        };
        let mut limits = ExtendedLimits { base: context.limits, ..Default::default() };
        limits.response_length = len as u32;
        context.driver.extend_limits(&mut limits, call);
        call.respond(limits);
        Ok(())
    }

    fn query_port(&self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let adapter = &self.contexts[&id].adapter;
        let port = call.request();
        if !adapter.has_port(port) {
            return Err(Errno::INVAL);
        }
        let link = adapter.card.link();
        let is_down = self.conditions[adapter.index].is_down;
        call.respond(PortResponse {
            port_cap_flags: if link == Link::Roce { IP_BASED_GIDS } else { 0 },
            max_msg_sz: drivers::max_message_bytes(adapter.card),
            gid_tbl_len: GID_TABLE_LEN as u32,
            pkey_tbl_len: self.setup.pkeys().len() as u16,
            lid: adapter.lid(port),
            sm_lid: (link == Link::InfiniBand).into(),
            // Down and disabled, or active and up, on four lanes of NDR or of EDR.
            state: if is_down { 1 } else { 4 },
            phys_state: if is_down { 3 } else { 5 },
            active_width: 2,
            active_speed: if adapter.xdr { 128 } else { 32 },
            max_mtu: drivers::MTU_4096,
            active_mtu: drivers::active_mtu(adapter.card),
            max_vl_num: 1,
            link_layer: match link {
                Link::Efa => 0,
                Link::InfiniBand => 1,
                Link::Roce | Link::Iwarp => 2,
            },
            flags: if link == Link::Roce { GRH_REQUIRED } else { 0 },
            ..Default::default()
        });
        Ok(())
    }

    /// Gives the memory that stands for a card's registers or rings.
    pub(super) fn map(&mut self, process: &Process, request: &Request) -> Result<Answer> {
        let id = self.context_of(process, request)?;
        let context = &self.contexts[&id];
        let (file, offset) = match (context.slot, context.mappings.get(&request.argument)) {
            (Some(slot), _) => (process.doorbells.try_clone().map_err(errno)?, uar_offset(slot)),
            (None, Some(ring)) => (ring.try_clone().map_err(errno)?, 0),
            // Registers that nothing reads.
            (None, None) => (shared_memory(request.len)?, 0),
        };
        Ok(Answer { reply: Reply { address: offset, ..Reply::default() }, file: Some(file.into()) })
    }
}
