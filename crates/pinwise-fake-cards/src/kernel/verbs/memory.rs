//! PDs, MRs and memory windows.

use std::rc::Rc;

use rustix::{io::Errno, param::page_size};

use super::{Call, Owned, owned};
use crate::{
    kernel::{
        Answer, Kernel, Result,
        abi::verbs::{
            AllocMw, AllocMwResponse, IoctlAttribute, IoctlHeader, RegMr, RegMrResponse, access,
            capability, dma_buf,
        },
        drivers::OwnRings,
        nic::Binding,
        pipe::FileId,
        process::{Memory, Pin, Process, Span, pages},
    },
    protocol::{self, Reply, Request},
};

/// An MR or a window.
pub(crate) struct Key {
    pub(crate) context: FileId,
    pub(crate) pd: u32,
    /// Its number in the table, and below that a byte that a bind may change.
    pub(crate) key: u32,
    pub(crate) kind: KeyKind,
}

pub(crate) enum KeyKind {
    Region(Region),

    Window(Window),
    /// An MR by which a library pins its own rings.
    Rings(OwnRings),
}

pub(crate) struct Region {
    pub(crate) span: Span,
    pub(crate) iova: u64,
    pub(crate) access: u32,
    _pin: Option<Pin>,
}

pub(crate) struct Window {
    pub(crate) is_type_2: bool,
    pub(crate) binding: Option<Binding>,
}

impl Owned for Key {
    fn context(&self) -> FileId {
        self.context
    }
}

fn check_access(flags: u32) -> Result<()> {
    let changes = flags & (access::REMOTE_WRITE | access::REMOTE_ATOMIC) != 0;
    if flags & !access::KNOWN != 0 || changes && flags & access::LOCAL_WRITE == 0 {
        return Err(Errno::INVAL);
    }
    Ok(())
}

/// A page is translated whole, so both addresses must lie equally far into theirs.
fn check_range(address: u64, iova: u64, len: u64) -> Result<()> {
    let page = page_size() as u64;
    let end = address.checked_add(len).and_then(|end| end.checked_add(page));
    if len == 0 || end.is_none() || address % page != iova % page {
        return Err(Errno::INVAL);
    }
    Ok(())
}

impl Kernel {
    pub(super) fn alloc_pd(&mut self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let handle = self.domains.vacant()?;
        self.contexts[&id].driver.alloc_pd(handle, call);
        self.domains.insert(handle, id);
        call.respond(handle);
        Ok(())
    }

    pub(super) fn dealloc_pd(&mut self, id: FileId, handle: u32) -> Result<()> {
        owned(self.domains.get(handle), id)?;
        if self.keys.values().any(|key| key.pd == handle)
            || self.qps.values().any(|qp| qp.pd == handle)
            || self.srqs.values().any(|srq| srq.pd == handle)
            || self.address_handles.values().any(|address| address.pd == handle)
        {
            return Err(Errno::BUSY);
        }
        self.domains.remove(handle);
        Ok(())
    }

    fn check_registration(&self, id: FileId, request: &RegMr) -> Result<()> {
        let context = &self.contexts[&id];
        check_range(request.start, request.hca_va, request.length)?;
        check_access(request.access_flags)?;
        owned(self.domains.get(request.pd_handle), id)?;
        if request.access_flags & access::ON_DEMAND != 0 && !context.driver.has_paging() {
            return Err(Errno::OPNOTSUPP);
        }
        if request.length > context.limits.max_mr_size {
            return Err(Errno::INVAL);
        }
        Ok(())
    }

    /// The pages that the process must fault in before a registration, as pinning them would.
    pub(super) fn pages_to_populate(
        &self,
        id: FileId,
        call: &mut Call<'_>,
    ) -> Result<Option<Reply>> {
        let request: RegMr = call.request();
        self.check_registration(id, &request)?;
        if request.access_flags & access::ON_DEMAND != 0 {
            return Ok(None);
        }
        // The limit is applied before any page is touched.
        self.contexts[&id].process.pin(request.start, request.length)?;
        let is_writable = request.access_flags & (access::LOCAL_WRITE | access::MW_BIND) != 0;
        let action = if is_writable { protocol::POPULATE_WRITABLE } else { protocol::POPULATE };
        let (address, len) = pages(request.start, request.length);
        Ok(Some(Reply { errno: 0, action, address, len }))
    }

    pub(super) fn reg_mr(&mut self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let request: RegMr = call.request();
        self.check_registration(id, &request)?;
        let context = &self.contexts[&id];
        let process = &context.process;
        let is_pinned = request.access_flags & access::ON_DEMAND == 0;
        let pin = is_pinned.then(|| process.pin(request.start, request.length)).transpose()?;
        let span = Span { memory: process.memory(), address: request.start, len: request.length };
        let kind = match context.driver.ring_pages(call) {
            Some(pages) => KeyKind::Rings(OwnRings { span, pages, _pin: pin }),
            None => {
                let access = request.access_flags;
                KeyKind::Region(Region { span, iova: request.hca_va, access, _pin: pin })
            }
        };
        let key = self.add_key(id, request.pd_handle, kind)?;
        call.respond(RegMrResponse { mr_handle: key >> 8, lkey: key, rkey: key });
        Ok(())
    }

    fn add_key(&mut self, context: FileId, pd: u32, kind: KeyKind) -> Result<u32> {
        let handle = self.keys.vacant()?;
        // The low byte differs from key to key, so that nothing comes to rely on its value.
        let key = handle << 8 | handle.wrapping_mul(37) & 0xff;
        if let KeyKind::Region(region) = &kind {
            self.contexts[&context].process.registrations.update(|count| count + 1);
            let Region { span: Span { len, .. }, access, .. } = region;
            self.log(format_args!("MR {key:#x}: {len} bytes, access {access:#x}"));
        }
        self.keys.insert(handle, Key { context, pd, key, kind });
        Ok(key)
    }

    pub(super) fn alloc_mw(&mut self, id: FileId, call: &mut Call<'_>) -> Result<()> {
        let request: AllocMw = call.request();
        owned(self.domains.get(request.pd_handle), id)?;
        if self.contexts[&id].limits.device_cap_flags & capability::MEM_WINDOW == 0 {
            return Err(Errno::OPNOTSUPP);
        }
        if !matches!(request.mw_type, 1 | 2) {
            return Err(Errno::INVAL);
        }
        let window = Window { is_type_2: request.mw_type == 2, binding: None };
        let key = self.add_key(id, request.pd_handle, KeyKind::Window(window))?;
        call.respond(AllocMwResponse { mw_handle: key >> 8, rkey: key });
        Ok(())
    }

    pub(super) fn destroy_key(&mut self, id: FileId, handle: u32) -> Result<()> {
        owned(self.keys.get(handle), id)?;
        self.keys.remove(handle);
        Ok(())
    }

    /// Registers a dma-buf. Any other method is unknown, so that the library uses a command.
    pub(in crate::kernel) fn verbs_ioctl(
        &mut self,
        process: &Process,
        request: &Request,
    ) -> Result<Answer> {
        let id = self.context_of(process, request)?;
        let memory = process.memory();
        let header: IoctlHeader = memory.get(request.address)?;
        let is_dma_buf = header.object_id == dma_buf::OBJECT && header.method_id == dma_buf::METHOD;
        if !is_dma_buf {
            return Err(Errno::PROTONOSUPPORT);
        }
        if !self.contexts[&id].driver.takes_dma_bufs() {
            return Err(Errno::OPNOTSUPP);
        }
        // The address of an attribute's value.
        let find = |wanted: u16| {
            for index in 0..usize::from(header.num_attrs) {
                let offset = size_of::<IoctlHeader>() + index * size_of::<IoctlAttribute>();
                let address = request.address + offset as u64;
                if memory.get::<IoctlAttribute>(address)?.attr_id == wanted {
                    return Ok(address + std::mem::offset_of!(IoctlAttribute, data) as u64);
                }
            }
            Err(Errno::INVAL)
        };
        let value = |wanted| memory.get::<u64>(find(wanted)?);

        let pd = value(dma_buf::PD_HANDLE)? as u32;
        let offset = value(dma_buf::OFFSET)?;
        let len = value(dma_buf::LENGTH)?;
        let iova = value(dma_buf::IOVA)?;
        let flags = value(dma_buf::ACCESS_FLAGS)? as u32;
        owned(self.domains.get(pd), id)?;
        check_range(offset, iova, len)?;
        check_access(flags)?;
        let remote = access::REMOTE_READ | access::REMOTE_WRITE | access::REMOTE_ATOMIC;
        if flags & !(access::LOCAL_WRITE | remote | access::RELAXED_ORDERING) != 0 {
            return Err(Errno::INVAL);
        }
        let (file, start) = process.dma_buf(value(dma_buf::FD)? as i32)?;
        let offset = start + offset;
        if !file.metadata().is_ok_and(|metadata| offset + len <= metadata.len()) {
            return Err(Errno::INVAL);
        }

        let span = Span { memory: Memory::File(Rc::new(file)), address: offset, len };
        let region = Region { span, iova, access: flags, _pin: None };
        let key = self.add_key(id, pd, KeyKind::Region(region))?;
        memory.put(find(dma_buf::HANDLE)?, u64::from(key >> 8))?;
        memory.put(value(dma_buf::RESP_LKEY)?, key)?;
        memory.put(value(dma_buf::RESP_RKEY)?, key)?;
        Ok(Answer::default())
    }
}
