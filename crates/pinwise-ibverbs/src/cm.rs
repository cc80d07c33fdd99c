//! A safe wrapper of librdmacm's event channel and ids (`rdma_cm_id`). No id is given a QP to
//! manage, as the engine changes its QPs' states itself. Reading events never blocks.

use std::{
    ffi::c_int,
    io,
    net::SocketAddr,
    os::fd::BorrowedFd,
    path::Path,
    ptr, slice,
    sync::{Arc, OnceLock},
    time::Duration,
};

use pinwise_verbs::{Error, ErrorKind, QpKind, Result};
use socket2::{SockAddr, SockAddrStorage};

use crate::{
    limits,
    sys::{
        self, Owned, check,
        cm::{self as raw, Cm, ConnParam},
        verbs::{AhAttr, IBV_TRANSPORT_IWARP, QpAttr},
    },
};

/// librdmacm, once a channel has been opened.
static IN_USE: OnceLock<&'static Cm> = OnceLock::new();

/// Has librdmacm close the devices that have been removed, as soon as no id is on them.
///
/// It opens each device that an id is bound to, and compares its list with the kernel's only when
/// asked for it. Until then, the removal of a device that cannot be taken from its users waits.
pub(crate) fn release_removed_devices() {
    let Some(cm) = IN_USE.get() else { return };
    // SAFETY: the count may be null, and the list is freed once.
    unsafe {
        let list = (cm.rdma_get_devices)(ptr::null_mut());
        if !list.is_null() {
            (cm.rdma_free_devices)(list);
        }
    }
}

/// Where the events of a set of ids arrive.
pub(crate) struct Channel {
    cm: &'static Cm,
    raw: *mut raw::Channel,
}

// SAFETY: a channel is a descriptor, which any thread may use.
unsafe impl Send for Channel {}
// SAFETY: as for `Send`.
unsafe impl Sync for Channel {}

/// An event, copied out and already acknowledged, so that destroying its id never waits.
pub(crate) struct CmEvent {
    /// The [`Id::key`] of the id that it happened to; for a request, the listener's.
    pub(crate) key: usize,
    pub(crate) kind: u32,
    pub(crate) status: c_int,
    pub(crate) data: Vec<u8>,
    pub(crate) depths: ReadDepths,
    /// It means something only in the event that answers a request for datagrams.
    pub(crate) answer: UdAnswer,
    /// The new id of a request.
    pub(crate) request: Option<Id>,
}

/// The most reads and atomics that suit the peer's depths, as seen from this end.
#[derive(Clone, Copy)]
pub(crate) struct ReadDepths {
    pub(crate) initiator: u8,
    pub(crate) responder: u8,
}

/// The UD queue pair that serves a port, and the path to it.
#[derive(Clone, Copy)]
pub(crate) struct UdAnswer {
    pub(crate) ah_attr: AhAttr,
    pub(crate) qp_number: u32,
    pub(crate) qkey: u32,
}

impl Channel {
    pub(crate) fn open() -> Result<Arc<Self>> {
        const ATTEMPT: &str = "cannot use the RDMA connection manager";
        let cm = Cm::load().map_err(|complaint| {
            Error::new(ErrorKind::DriverMissing, format!("{ATTEMPT}: {complaint}"))
                .with_help("install librdmacm1 (Debian, Ubuntu) or librdmacm (Fedora, RHEL)")
        })?;
        // SAFETY: the call takes nothing.
        let raw = unsafe { (cm.rdma_create_event_channel)() };
        if raw.is_null() {
            // Read first, as looking for the file below can change `errno`.
            let cause = io::Error::last_os_error();
            let help = if !Path::new("/sys/class/misc/rdma_cm").exists() {
                "load its kernel interface with `modprobe rdma_ucm`"
            } else if matches!(
                cause.raw_os_error(),
                Some(libc::EACCES | libc::EPERM | libc::ENOENT)
            ) {
                "let this user or container read and write /dev/infiniband/rdma_cm"
            } else {
                return Err(limits::descriptor_error(ATTEMPT, cause));
            };
            return Err(Error::os(ATTEMPT, cause)
                .with_kind(ErrorKind::DriverMissing)
                .with_help(help));
        }
        // Wrapped first, so that a failure below destroys it. Without `FIONBIO`,
        // `rdma_get_cm_event` would sleep until there is an event.
        let channel = Self { cm, raw };
        IN_USE.get_or_init(|| cm);
        rustix::io::ioctl_fionbio(channel.descriptor(), true).map_err(|e| Error::os(ATTEMPT, e))?;
        Ok(Arc::new(channel))
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw).fd) }
    }

    pub(crate) fn create_id(self: &Arc<Self>, kind: QpKind) -> io::Result<Id> {
        // The port space picks the CM's protocol: a connection for `TCP`, and for `UDP` only a
        // lookup of the peer's QPN and Q_Key (SIDR).
        let space = if kind == QpKind::Datagram { raw::RDMA_PS_UDP } else { raw::RDMA_PS_TCP };
        let mut id = ptr::null_mut();
        // SAFETY: the channel is live, and the new id is ours alone.
        unsafe {
            check((self.cm.rdma_create_id)(self.raw, &mut id, ptr::null_mut(), space))?;
            self.adopt(id)
        }
    }

    /// # Safety
    ///
    /// `id` is a new id of this channel that nothing else owns.
    unsafe fn adopt(self: &Arc<Self>, id: *mut raw::Id) -> io::Result<Id> {
        // SAFETY: the caller's promise.
        let id = unsafe { Owned::create(|| id, self.cm.rdma_destroy_id) }?;
        Ok(Id { id, channel: self.clone() })
    }

    /// The next event, if one is waiting.
    pub(crate) fn next(self: &Arc<Self>) -> io::Result<Option<CmEvent>> {
        let mut event = ptr::null_mut();
        // SAFETY: the channel is live, and `event` is writable.
        match check(unsafe { (self.cm.rdma_get_cm_event)(self.raw, &mut event) }) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            outcome => outcome?,
        }
        // SAFETY: the event and its private data are valid until it is acknowledged, which is done
        // once. A request's id is new, and its reader's to destroy.
        unsafe {
            let raw::Event { id, listen_id, event: kind, status, conn } = *event;
            // `conn` and `ud` are members of one union. The reader knows which holds from its QP's
            // kind.
            let ud = (*event.cast::<raw::UdEvent>()).ud;
            let answer = UdAnswer { ah_attr: ud.ah_attr, qp_number: ud.qp_num, qkey: ud.qkey };
            let data = if conn.private_data.is_null() {
                Vec::new()
            } else {
                slice::from_raw_parts(conn.private_data, conn.private_data_len.into()).to_vec()
            };
            (self.cm.rdma_ack_cm_event)(event);
            // A request's `id` is one that librdmacm has just made, so only the listener's is known
            // to the engine. The new one is adopted at once, so that a dropped event rejects it.
            let (key, request) = match kind {
                raw::RDMA_CM_EVENT_CONNECT_REQUEST => (listen_id.addr(), Some(self.adopt(id)?)),
                _ => (id.addr(), None),
            };
            // The CM has already swapped the peer's two depths, so each limits ours of the same
            // name.
            let depths =
                ReadDepths { initiator: conn.initiator_depth, responder: conn.responder_resources };
            Ok(Some(CmEvent { key, kind, status, data, depths, answer, request }))
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: every id holds the channel, so none is left.
        unsafe { (self.cm.rdma_destroy_event_channel)(self.raw) }
    }
}

/// What one end tells the other as it connects or accepts.
#[derive(Default)]
pub(crate) struct ConnParams<'a> {
    pub(crate) data: &'a [u8],
    pub(crate) qp_number: u32,
    pub(crate) shared_receives: bool,
    pub(crate) initiator_depth: u8,
    pub(crate) responder_depth: u8,
    pub(crate) retries: u8,
    pub(crate) rnr_retries: u8,
}

impl ConnParams<'_> {
    fn raw(&self) -> io::Result<ConnParam> {
        Ok(ConnParam {
            private_data: self.data.as_ptr(),
            private_data_len: data_len(self.data)?,
            responder_resources: self.responder_depth,
            initiator_depth: self.initiator_depth,
            flow_control: 1,
            retry_count: self.retries,
            rnr_retry_count: self.rnr_retries,
            // librdmacm reads these two only because the id has no QP of its own.
            srq: self.shared_receives.into(),
            qp_num: self.qp_number,
        })
    }
}

/// `rdma_conn_param` and `rdma_reject` take the length as one byte, which must not wrap.
fn data_len(data: &[u8]) -> io::Result<u8> {
    data.len().try_into().map_err(|_| io::ErrorKind::InvalidInput.into())
}

/// A listener or one end of a connection. Dropping it refuses or ends whatever it stands for.
pub(crate) struct Id {
    id: Owned<raw::Id>,
    channel: Arc<Channel>,
}

/// Calls a function of librdmacm on an id.
macro_rules! call {
    ($id:ident.$function:ident($($arg:expr),*)) => {
        // SAFETY: the id is live, and every pointer is to a value that outlives the call.
        check(unsafe { ($id.channel.cm.$function)($id.id.raw(), $($arg),*) })
    };
}

impl Id {
    /// What its events name it by.
    pub(crate) fn key(&self) -> usize {
        // A later id may get the same address, so the engine forgets a key when it drops the id.
        self.id.raw().addr()
    }

    fn fields(&self) -> &raw::Id {
        // SAFETY: the id is live. librdmacm changes it only in its holder's calls, and in reading
        // its events. The holder does that too: a request has none until it is accepted, by which
        // time it is on the acceptor's channel. No borrow of these fields spans such a call.
        unsafe { &*self.id.raw() }
    }

    /// The name of the device that it has been bound or routed to.
    pub(crate) fn device(&self) -> Option<String> {
        // SAFETY: librdmacm keeps a device's context open while an id is bound to it.
        unsafe { self.fields().verbs.as_ref().map(|context| sys::text(&(*context.device).name)) }
    }

    /// Whether that device speaks iWARP.
    pub(crate) fn is_iwarp(&self) -> bool {
        // SAFETY: as for `device`.
        let transport =
            unsafe { self.fields().verbs.as_ref().map(|it| (*it.device).transport_type) };
        transport == Some(IBV_TRANSPORT_IWARP)
    }

    /// Has its events arrive on `channel` from now on.
    pub(crate) fn migrate(&mut self, channel: &Arc<Channel>) -> io::Result<()> {
        if !Arc::ptr_eq(&self.channel, channel) {
            call!(self.rdma_migrate_id(channel.raw))?;
            self.channel = channel.clone();
        }
        Ok(())
    }

    pub(crate) fn local(&self) -> Option<SocketAddr> {
        socket_address(self.fields().src_addr)
    }

    pub(crate) fn peer(&self) -> Option<SocketAddr> {
        socket_address(self.fields().dst_addr)
    }

    /// It must come before the route is resolved: InfiniBand and RoCE choose the path by it.
    pub(crate) fn set_tos(&self, mut tos: u8) -> io::Result<()> {
        let value = (&raw mut tos).cast();
        call!(self.rdma_set_option(raw::RDMA_OPTION_ID, raw::RDMA_OPTION_ID_TOS, value, 1))
    }

    pub(crate) fn bind(&self, address: SocketAddr) -> io::Result<()> {
        let address = SockAddr::from(address);
        call!(self.rdma_bind_addr(address.as_ptr().cast()))
    }

    pub(crate) fn listen(&self, backlog: c_int) -> io::Result<()> {
        call!(self.rdma_listen(backlog))
    }

    pub(crate) fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        limit: Duration,
    ) -> io::Result<()> {
        let source = source.map(SockAddr::from);
        let peer = SockAddr::from(peer);
        let source = source.as_ref().map_or(ptr::null(), |source| source.as_ptr().cast());
        call!(self.rdma_resolve_addr(source, peer.as_ptr().cast(), millis(limit)))
    }

    pub(crate) fn resolve_route(&self, limit: Duration) -> io::Result<()> {
        call!(self.rdma_resolve_route(millis(limit)))
    }

    /// The attributes, and their mask, that take the connection's queue pair to `state`.
    pub(crate) fn qp_attr(&self, state: u32) -> io::Result<(QpAttr, c_int)> {
        let mut attr = QpAttr { qp_state: state, ..QpAttr::default() };
        let mut mask = 0;
        call!(self.rdma_init_qp_attr(&mut attr, &mut mask))?;
        Ok((QpAttr { qp_state: state, ..attr }, mask))
    }

    pub(crate) fn connect(&self, offer: &ConnParams<'_>) -> io::Result<()> {
        let mut offer = offer.raw()?;
        call!(self.rdma_connect(&mut offer))
    }

    /// Sends the last message of the handshake (RTU) on InfiniBand and RoCE. librdmacm does that by
    /// itself only for an id whose QP it manages.
    pub(crate) fn establish(&self) -> io::Result<()> {
        call!(self.rdma_establish())
    }

    pub(crate) fn accept(&self, offer: &ConnParams<'_>) -> io::Result<()> {
        let mut offer = offer.raw()?;
        call!(self.rdma_accept(&mut offer))
    }

    pub(crate) fn reject(&self, data: &[u8]) -> io::Result<()> {
        let len = data_len(data)?;
        call!(self.rdma_reject(data.as_ptr(), len))
    }

    pub(crate) fn disconnect(&self) -> io::Result<()> {
        call!(self.rdma_disconnect())
    }
}

/// A time limit as the kernel takes it: never 0.
fn millis(limit: Duration) -> c_int {
    limit.as_millis().try_into().unwrap_or(c_int::MAX).max(1)
}

fn socket_address(raw: libc::sockaddr_storage) -> Option<SocketAddr> {
    let mut storage = SockAddrStorage::zeroed();
    let len = storage.size_of();
    // SAFETY: the storage is a `sockaddr_storage`, and its family says how to read it.
    unsafe {
        *storage.view_as() = raw;
        SockAddr::new(storage, len).as_socket()
    }
}
