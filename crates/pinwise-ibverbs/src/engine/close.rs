//! Moves QPs to the error state, whatever the cause, and reports each once. The causes are the
//! caller, a deadline, a failed completion and the device's asynchronous events.

use std::{
    collections::HashMap,
    mem,
    time::{Duration, Instant},
};

use pinwise_verbs::{CqId, DeviceEvent, Error, ErrorKind, Event, QpId, SrqId, Status};

use super::{CardEngine, State, post::Posting};
use crate::{
    mailbox::RoutedEvent,
    sys::{check, is_unsupported, verbs::*},
};

/// How long to wait for a device to say that it has completed a queue pair's last shared receive.
const DRAIN_LIMIT: Duration = Duration::from_millis(500);

pub(super) fn disconnected(reason: &str) -> Error {
    Error::new(ErrorKind::Disconnected, reason)
}

impl CardEngine {
    pub(super) fn close(&mut self, id: QpId, cause: Error) {
        self.close_with(id, cause, Vec::new());
    }

    /// Stops a queue pair and tells its peer, unless it has been stopped. `Closed` follows from
    /// [`on_deadline`](Self::on_deadline).
    pub(super) fn close_with(&mut self, id: QpId, cause: Error, data: Vec<u8>) {
        let qp = &mut self.qps[id.0 as usize];
        if mem::replace(&mut qp.posting, Posting::Stopped) == Posting::Stopped {
            return;
        }
        let cause = qp.control.failure.take().unwrap_or(cause);
        let was = mem::replace(&mut qp.control.state, State::Closing { cause, data });
        let stop = QpAttr { qp_state: IBV_QPS_ERR, ..QpAttr::default() };
        // If this fails, only destroying the queue pair shows that the device is done with its
        // memory.
        qp.control.in_error_state = self.context.modify(qp, stop, IBV_QP_STATE).is_ok();
        // A QP on an SRQ may still hold receives. `IBV_EVENT_QP_LAST_WQE_REACHED` says when they
        // have all completed, and `Closed` must wait for that. siw has no such event, and
        // finishes within the call above.
        let drains = qp.control.in_error_state
            && qp.control.srq.is_some()
            && !self.context.is_siw()
            && matches!(was, State::Accepting | State::Established);

        // An id that is kept repeats its disconnection request until the peer answers.
        let told = matches!(was, State::Established)
            && qp.control.id.as_ref().is_some_and(|cm| cm.disconnect().is_ok());
        if !told && !qp.control.in_handshake {
            self.release_id(id);
        }
        let wait = if drains { DRAIN_LIMIT } else { Duration::ZERO };
        self.set_deadline(id, Some(Instant::now() + wait));
        // The caller may have armed already, and know nothing of this deadline.
        self.sources.mailbox.wake();
        self.sources.expect_more();
    }

    /// Destroys a queue pair's connection-manager id, which refuses or ends its connection.
    pub(super) fn release_id(&mut self, id: QpId) {
        if let Some(cm) = self.qp_mut(id).control.id.take() {
            self.owners.remove(&cm.key());
        }
    }

    pub(super) fn on_deadline(&mut self, id: QpId) {
        let state = &mut self.qp_mut(id).control.state;
        let late = match state {
            State::Closing { cause, data } => {
                let event = Event::Closed { qp: id, cause: cause.clone(), data: mem::take(data) };
                *state = State::Closed;
                return self.events.push_back(event);
            }
            State::Established => return self.nudge(id),
            State::Resolving(_) => "the peer's address and route were not found",
            State::Requesting(_) => "the peer did not answer the request",
            _ => "the peer did not confirm the connection",
        };
        self.close(
            id,
            Error::new(ErrorKind::TimedOut, format!("{late} within the connect timeout")),
        );
    }

    /// Whether the device says that it has stopped a queue pair.
    pub(super) fn is_stopped(&self, id: QpId) -> bool {
        let mut attr = QpAttr::default();
        let mut init = QpInitAttr::default();
        let query = self.context.verbs.ibv_query_qp;
        // SAFETY: the queue pair is live, and both structs are writable.
        match check(unsafe { query(self.qp(id).raw, &mut attr, IBV_QP_STATE, &mut init) }) {
            // The states above RTS are the drained and the error states.
            Ok(()) => attr.qp_state > IBV_QPS_RTS,
            // A driver that has no such query, as MANA's, has said nothing.
            Err(cause) => !is_unsupported(&cause),
        }
    }

    /// A request of this queue pair has failed.
    pub(super) fn on_failure(&mut self, id: QpId, status: Status) {
        let kind = match status {
            // On iWARP the connection manager reports the end, and knows more of its cause.
            Status::Flushed if self.context.is_iwarp() => return,
            Status::Flushed if self.qp(id).posting == Posting::Stopped => return,
            Status::Flushed => ErrorKind::Disconnected,
            Status::RetriesExceeded => ErrorKind::TimedOut,
            _ => ErrorKind::Request,
        };
        let reason = match status {
            Status::Flushed => {
                "the device ended the connection, as it does after an invalid request".into()
            }
            _ => format!("a request failed: {status}"),
        };
        self.fail(id, Error::new(kind, reason));
    }

    /// Stops a queue pair for a failure that the device has reported.
    fn fail(&mut self, id: QpId, failure: Error) {
        let iwarp = self.context.is_iwarp();
        let control = &mut self.qp_mut(id).control;
        match &mut control.state {
            // A failure explains more than the flush or disconnection that overtook it.
            State::Closing { cause, .. } if cause.kind() == ErrorKind::Disconnected => {
                *cause = failure;
            }
            // siw gives a destroyed queue pair's number to the next one, so a completion may be a
            // former one's. If it is not, the connection manager reports the end.
            State::Accepting | State::Established if iwarp => {
                control.failure.get_or_insert(failure);
            }
            _ if iwarp => {}
            _ => self.close(id, failure),
        }
    }

    pub(super) fn on_async_event(&mut self, notice: RoutedEvent) {
        let (affected, what) = match notice {
            RoutedEvent::Qp { number, event } => return self.on_qp_event(number, event),
            RoutedEvent::Device(DeviceEvent::Fatal) if self.sources.dead => return,
            RoutedEvent::Device(DeviceEvent::Fatal) => {
                self.sources.stop_watching_device(&self.context);
                self.events.push_back(Event::Device(DeviceEvent::Fatal));
                (self.qps_where(|_| true), "failed or was removed")
            }
            RoutedEvent::Device(event) => {
                // A port or its GID table has changed, so the cached choices may be wrong.
                self.last_choice = None;
                self.last_gid = None;
                if let DeviceEvent::AddressChanged(port) = event {
                    self.close_without_gid(port);
                }
                return self.events.push_back(Event::Device(event));
            }
            RoutedEvent::Cq(address) => {
                let failed = |id: CqId| self.cqs[id.0 as usize].cq.raw().addr() == address;
                let users =
                    self.qps_where(|control| failed(control.send_cq) || failed(control.recv_cq));
                (users, "overran the connection's completion queue")
            }
            RoutedEvent::SrqDry(address) => {
                let mut queues = self.srqs.iter_mut().map(|(_, queue)| queue);
                if let Some(queue) = queues.find(|queue| queue.srq.raw().addr() == address) {
                    queue.ran_dry = true;
                }
                return;
            }
            RoutedEvent::Srq(address) => {
                let failed = |id: SrqId| self.srqs[id.0 as usize].srq.raw().addr() == address;
                let users = self.qps_where(|control| control.srq.is_some_and(failed));
                (users, "lost the connection's shared receive queue")
            }
        };
        let cause = Error::new(ErrorKind::System, format!("{} {what}", self.context.name()));
        for id in affected {
            self.close(id, cause.clone());
        }
    }

    /// Ends the connections whose GID has left a port's table. An idle one would never find out.
    fn close_without_gid(&mut self, port: u8) {
        let mut table = HashMap::new();
        for id in self.qps_where(|control| control.port == port) {
            let Some(used) = &self.qp(id).control.endpoints.gid else { continue };
            let present =
                table.entry(used.index).or_insert_with(|| self.context.gid(port, used.index));
            if present.as_ref().is_none_or(|entry| entry.gid != used.gid) {
                let reason =
                    format!("{} no longer has the address {}", self.context.name(), used.gid);
                self.close(id, Error::new(ErrorKind::Unreachable, reason));
            }
        }
    }

    fn on_qp_event(&mut self, number: u32, event: u32) {
        let Some(&id) = self.by_number.get(&number) else { return };
        let (kind, reason) = match event {
            IBV_EVENT_QP_LAST_WQE_REACHED => {
                self.close(id, disconnected("the device ended the connection"));
                if matches!(self.qp(id).control.state, State::Closing { .. }) {
                    self.set_deadline(id, Some(Instant::now()));
                }
                return;
            }
            // siw also reports a write to a socket that the peer has closed this way.
            IBV_EVENT_QP_FATAL if self.context.is_siw() => return,
            IBV_EVENT_QP_REQ_ERR => (ErrorKind::Protocol, "the peer sent an invalid request"),
            IBV_EVENT_QP_ACCESS_ERR => {
                (ErrorKind::Protocol, "the peer asked for memory beyond its key's range or rights")
            }
            _ => (ErrorKind::System, "the device reported a fatal error of the queue pair"),
        };
        let failure = Error::new(kind, reason);
        self.fail(id, failure.clone());
        self.close(id, failure);
    }
}
