//! An engine's listeners, and accepting a request with one of its QPs.

use std::{net::SocketAddr, time::Instant};

use pinwise_verbs::{
    ConnectOptions, DeviceEvent, Error, Event, ListenerId, QpId, QpKind, Request, Result,
};

use super::{
    CardEngine, Owner, State,
    connect::{handshake_error, offer},
};
use crate::{
    cm::CmEvent,
    listening::{Arrival, CardRequest, Listening},
    options,
    sys::cm::{RDMA_CM_EVENT_ADDR_CHANGE, RDMA_CM_EVENT_DEVICE_REMOVAL},
};

impl CardEngine {
    pub(super) fn start_listening(
        &mut self,
        address: SocketAddr,
        kind: QpKind,
    ) -> Result<(ListenerId, SocketAddr)> {
        // A wildcard listener gets the requests of every device, and our QPs can serve only ours.
        let cards = vec![self.context.name().to_owned()];
        let listening = Listening::new(self.cm_channel()?, address, kind, cards)?;
        let address = listening.address;
        let id = ListenerId(self.listeners.vacant_key() as u32);
        self.owners.extend(listening.key().map(|key| (key, Owner::Listener(id))));
        self.listeners.insert(listening);
        Ok((id, address))
    }

    pub(super) fn stop_listening(&mut self, id: ListenerId) {
        if let Some(key) = self.listeners.remove(id.0 as usize).key() {
            self.owners.remove(&key);
        }
        // Requests that the caller has not taken yet are dropped, which rejects them.
        self.events.retain(|it| !matches!(it, Event::Request { listener, .. } if *listener == id));
    }

    pub(super) fn on_listener_event(&mut self, id: ListenerId, event: CmEvent) {
        let listening = &mut self.listeners[id.0 as usize];
        match event.kind {
            RDMA_CM_EVENT_DEVICE_REMOVAL => self.context.announce_loss(),
            // The id still has the hardware address of the bond's former port.
            RDMA_CM_EVENT_ADDR_CHANGE => {
                self.owners.remove(&event.key);
                if let Err(error) = listening.start() {
                    tracing::warn!(address = %listening.address, %error, "no longer listening");
                }
                self.owners.extend(listening.key().map(|key| (key, Owner::Listener(id))));
                let ports = 1..=self.context.info.ports;
                self.events.extend(ports.map(DeviceEvent::AddressChanged).map(Event::Device));
            }
            _ => {
                if let Some(Arrival { request, local, peer, data, .. }) = listening.arrival(event) {
                    self.events.push_back(Event::Request {
                        listener: id,
                        request,
                        local,
                        peer,
                        data,
                    });
                }
            }
        }
    }

    /// Takes a request to answer it, and moves its id to this engine's channel.
    pub(super) fn adopt(&mut self, request: Box<dyn Request>) -> Result<CardRequest> {
        let mut request = *request.downcast::<CardRequest>()?;
        let ours = self.context.name();
        if let Some(other) = request.id.device().filter(|card| card != ours) {
            return Err(Error::invalid_input(format!("the request came by {other}, not {ours}")));
        }
        let moved = request.id.migrate(&self.cm_channel()?);
        moved.map_err(|cause| Error::os("cannot take the request over", cause))?;
        Ok(request)
    }

    pub(super) fn accept_request(
        &mut self,
        request: Box<dyn Request>,
        id: QpId,
        data: &[u8],
        options: &ConnectOptions,
    ) -> Result<()> {
        let CardRequest { id: cm, kind, depths } = self.adopt(request)?;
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
}
