//! Listens through the connection manager, and accepts or rejects requests. A request is a CM id
//! that has no QP yet, and dropping the id rejects it.

use std::{
    collections::VecDeque,
    ffi::c_int,
    mem,
    net::{SocketAddr, UdpSocket},
    time::Instant,
};

use pinwise_verbs::{
    ConnectOptions, DeviceEvent, Error, ErrorKind, Event, ListenerId, QpId, QpKind, RequestId,
    Result,
};

use super::{
    CardEngine, Owner, State,
    connect::{PORT_ATTEMPTS, handshake_error, offer, plain},
};
use crate::{
    cm, cm::CmEvent, mailbox::RoutedEvent, options, sys::cm::RDMA_CM_EVENT_DEVICE_REMOVAL,
};

/// The requests beyond its backlog that a listener keeps waiting. Later ones are rejected.
const MAX_WAITING: usize = 4096;
/// The requests that the kernel holds until they are read; its own default limit. A request that
/// it drops is repeated only after seconds, so the caller's backlog is applied here.
const KERNEL_BACKLOG: c_int = 1024;

pub(super) struct Listener {
    id: cm::Id,
    kind: QpKind,
    /// The kernel takes a loopback address for the wildcard, so other requests are refused here.
    loopback_only: bool,
    /// How many more requests may be reported before one is answered.
    room: u32,
    /// The reports of requests beyond the backlog.
    waiting: VecDeque<Event>,
}

pub(super) struct Request {
    pub(super) id: cm::Id,
    pub(super) kind: QpKind,
    /// None once that has been closed.
    listener: Option<ListenerId>,
    depths: cm::ReadDepths,
}

impl CardEngine {
    /// Binds an id to an address of this device, or to none in particular.
    pub(super) fn bind_id(&self, cm: &cm::Id, address: SocketAddr, attempt: &str) -> Result<()> {
        let ours = self.context.name();
        cm.bind(address).map_err(|cause| {
            let mut any_port = address;
            any_port.set_port(0);
            match cause.raw_os_error() {
                // The kernel says this too of a port in use, when either address is a wildcard.
                Some(libc::EADDRNOTAVAIL)
                    if address.port() != 0 && UdpSocket::bind(any_port).is_ok() =>
                {
                    Error::os(attempt, rustix::io::Errno::ADDRINUSE)
                }
                Some(libc::ENODEV | libc::EADDRNOTAVAIL) => {
                    Error::os(format!("{attempt}: that is not an address of {ours}"), cause)
                        .with_kind(ErrorKind::NotFound)
                }
                _ => Error::os(attempt, cause),
            }
        })?;
        match cm.device().filter(|name| name != ours) {
            Some(other) => {
                let message = format!("{attempt}: that address belongs to {other}, not {ours}");
                Err(Error::new(ErrorKind::NotFound, message))
            }
            None => Ok(()),
        }
    }

    pub(super) fn start_listening(
        &mut self,
        address: SocketAddr,
        backlog: u32,
        kind: QpKind,
    ) -> Result<(ListenerId, SocketAddr)> {
        let channel = self.cm_channel()?;
        let mut address = plain(address)?;
        let attempt = format!("cannot listen on {address}");
        let mut attempts = if address.port() == 0 { PORT_ATTEMPTS } else { 1 };
        let id = loop {
            let id = channel.create_id(kind).map_err(|cause| Error::os(&attempt, cause))?;
            self.bind_id(&id, address, &attempt)?;
            attempts -= 1;
            match id.listen(KERNEL_BACKLOG) {
                Ok(()) => break id,
                Err(cause) if cause.raw_os_error() == Some(libc::EADDRINUSE) && attempts > 0 => {}
                Err(cause) => return Err(Error::os(attempt, cause)),
            }
        };
        address.set_port(id.local().map_or(address.port(), |bound| bound.port()));
        let key = id.key();
        let loopback_only = address.ip().is_loopback();
        let listener =
            Listener { id, kind, loopback_only, room: backlog.max(1), waiting: VecDeque::new() };
        let listener = ListenerId(self.listeners.insert(listener) as u32);
        self.owners.insert(key, Owner::Listener(listener));
        Ok((listener, address))
    }

    pub(super) fn stop_listening(&mut self, id: ListenerId) {
        let Listener { id: cm, mut waiting, .. } = self.listeners.remove(id.0 as usize);
        self.owners.remove(&cm.key());
        drop(cm);
        // Requests that the caller has not seen are rejected, as nobody could answer them. Those
        // that it has seen can still be answered.
        let (untaken, others) = mem::take(&mut self.events)
            .into_iter()
            .partition(|event| matches!(event, Event::Request { listener, .. } if *listener == id));
        self.events = others;
        waiting.extend::<VecDeque<_>>(untaken);
        for event in waiting {
            if let Event::Request { request, .. } = event {
                self.requests.remove(&request);
            }
        }
        for request in self.requests.values_mut() {
            if request.listener == Some(id) {
                // A later listener may get this id, and must not be given room for this request.
                request.listener = None;
            }
        }
    }

    /// Returning early drops a request's id, which rejects it.
    pub(super) fn on_listener_event(&mut self, id: ListenerId, event: CmEvent) {
        if event.kind == RDMA_CM_EVENT_DEVICE_REMOVAL {
            return self.on_async_event(RoutedEvent::Device(DeviceEvent::Fatal));
        }
        let CmEvent { request: Some(cm), data, depths, .. } = event else { return };
        let (Some(local), Some(peer)) = (cm.local(), cm.peer()) else { return };
        let listener = &mut self.listeners[id.0 as usize];
        // A wildcard listener gets the requests of every device, and our QPs can serve only ours.
        if cm.device().as_deref() != Some(self.context.name())
            || listener.loopback_only && !peer.ip().to_canonical().is_loopback()
            || listener.waiting.len() >= MAX_WAITING
        {
            return;
        }
        let request = RequestId(self.next_request);
        self.next_request += 1;
        self.requests
            .insert(request, Request { id: cm, kind: listener.kind, listener: Some(id), depths });
        let report = Event::Request { listener: id, request, local, peer, data };
        if listener.room == 0 {
            listener.waiting.push_back(report);
        } else {
            listener.room -= 1;
            self.events.push_back(report);
        }
    }

    /// Takes a request to answer it, which makes room for the next.
    pub(super) fn take_request(&mut self, id: RequestId) -> Result<Request> {
        let request = self.requests.remove(&id);
        let request =
            request.ok_or_else(|| Error::invalid_input("the request has already been answered"))?;
        if let Some(listener) = request.listener {
            let listener = &mut self.listeners[listener.0 as usize];
            match listener.waiting.pop_front() {
                Some(report) => self.events.push_back(report),
                None => listener.room += 1,
            }
        }
        Ok(request)
    }

    pub(super) fn accept_request(
        &mut self,
        request: RequestId,
        id: QpId,
        data: &[u8],
        options: &ConnectOptions,
    ) -> Result<()> {
        let Request { id: cm, kind, depths, .. } = self.take_request(request)?;
        if kind == QpKind::Datagram {
            return Err(Error::invalid_input("a request for datagrams is answered, not accepted"));
        }
        let mut settings = self.check_managed(id, options, false)?;
        let limit = self.context.caps.max_accept_data;
        options::check_data(data, limit, "an acceptance", self.context.name())?;

        self.owners.insert(cm.key(), Owner::Qp(id));
        let control = &mut self.qp_mut(id).control;
        control.endpoints.local = cm.local();
        control.endpoints.peer = cm.peer();
        control.id = Some(cm);
        control.state = State::Accepting;
        // iWARP's drivers agree on the depths, and start the queue pair, themselves.
        let iwarp = self.context.is_iwarp();
        let ready = if iwarp {
            Ok(())
        } else {
            settings.negotiate(depths);
            self.move_to_rts(id, &settings)
        };
        let control = &mut self.qp_mut(id).control;
        let offer = offer(&settings, data, control.number, control.srq.is_some());
        match ready.and_then(|()| control.id.as_ref().map_or(Ok(()), |cm| cm.accept(&offer))) {
            Ok(()) => {
                control.in_handshake = iwarp;
                self.set_deadline(id, Instant::now().checked_add(options.connect_timeout));
                self.sources.expect_more();
            }
            Err(cause) => self.close(id, handshake_error("cannot accept the connection", cause)),
        }
        Ok(())
    }

    pub(super) fn reject_request(&mut self, request: RequestId, data: &[u8]) -> Result<()> {
        let request = self.take_request(request)?;
        let limit = self.context.caps.max_reject_data;
        options::check_data(data, limit, "a rejection", self.context.name())?;
        // This fails if the peer has gone, and then there is nobody to turn down.
        let _ = request.id.reject(data);
        Ok(())
    }
}
