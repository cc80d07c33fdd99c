//! Handing a device's asynchronous events to the engines that they concern.
//!
//! A device has one queue of such events. Whichever engine finds it readable empties it into the
//! engines' mailboxes. An event is acknowledged as soon as it is delivered, because destroying its
//! object waits for that.

use std::{
    ffi::c_void,
    io, mem,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use pinwise_base::sync::lock;
use pinwise_verbs::DeviceEvent;
use rustix::event::{EventfdFlags, eventfd};

use crate::{
    cm,
    device::Context,
    sys::{check, verbs::*},
};

/// The events that one call takes from the device; the rest keep its descriptor readable.
const EVENTS_PER_CALL: usize = 256;

/// An event for one engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RoutedEvent {
    /// The queue pair with this number had an event of this `ibv_event_type`.
    Qp {
        number: u32,
        event: u32,
    },
    /// The completion queue at this address failed.
    Cq(usize),
    /// The shared receive queue at this address failed.
    Srq(usize),
    /// Messages have taken its last receive.
    SrqDry(usize),
    Device(DeviceEvent),
}

/// One engine's undelivered events. Its queues name it as their user context.
#[derive(Debug)]
pub(crate) struct Mailbox {
    notices: Mutex<Vec<RoutedEvent>>,
    eventfd: OwnedFd,
}

impl Mailbox {
    /// The user context for a queue, which must be destroyed before the mailbox is dropped.
    pub(crate) fn as_context(self: &Arc<Self>) -> *mut c_void {
        Arc::as_ptr(self).cast_mut().cast()
    }

    /// Readable from a [`wake`](Self::wake) until the next [`take`](Self::take).
    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }

    pub(crate) fn wake(&self) {
        // This fails only if the counter is full, and then it is readable.
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }

    pub(crate) fn take(&self) -> Vec<RoutedEvent> {
        // This fails only if the counter is already 0.
        let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        mem::take(&mut lock(&self.notices))
    }

    /// Drops the events of a destroyed object, whose number or address may be used again.
    pub(crate) fn forget(&self, stale: impl Fn(RoutedEvent) -> bool) {
        lock(&self.notices).retain(|&notice| !stale(notice));
    }

    fn deliver(&self, notice: RoutedEvent) {
        let mut notices = lock(&self.notices);
        if let RoutedEvent::Device(_) = notice {
            // Only the last of its kind is kept, so a flapping port cannot fill an idle mailbox.
            notices.retain(|&earlier| earlier != notice);
        }
        notices.push(notice);
        drop(notices);
        self.wake();
    }
}

/// The mailboxes of a device's engines.
#[derive(Debug, Default)]
pub(crate) struct Mailboxes {
    /// The lock also keeps events in order.
    all: Mutex<Vec<Weak<Mailbox>>>,
    /// The device has failed or been removed. It is set with the lock held.
    is_lost: AtomicBool,
}

impl Mailboxes {
    fn tell_all(&self, all: &[Weak<Mailbox>], event: DeviceEvent) {
        if event == DeviceEvent::Fatal && !self.is_lost.swap(true, Ordering::Relaxed) {
            cm::release_removed_devices();
        }
        for mailbox in all.iter().filter_map(Weak::upgrade) {
            mailbox.deliver(RoutedEvent::Device(event));
        }
    }
}

impl Context {
    /// Makes a mailbox for the events from now on.
    pub(crate) fn create_mailbox(&self) -> io::Result<Arc<Mailbox>> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let mailbox = Arc::new(Mailbox { notices: Mutex::default(), eventfd });
        self.route_events();
        let mut mailboxes = lock(&self.mailboxes.all);
        mailboxes.retain(|mailbox| mailbox.strong_count() > 0);
        mailboxes.push(Arc::downgrade(&mailbox));
        if self.mailboxes.is_lost.load(Ordering::Relaxed) {
            mailbox.deliver(RoutedEvent::Device(DeviceEvent::Fatal));
        }
        Ok(mailbox)
    }

    /// Tells every engine that the device is gone, unless they know.
    pub(crate) fn announce_loss(&self) {
        let mailboxes = lock(&self.mailboxes.all);
        if !self.mailboxes.is_lost.load(Ordering::Relaxed) {
            self.mailboxes.tell_all(&mailboxes, DeviceEvent::Fatal);
        }
    }

    /// Looks for a failure or a removal, and says whether there has been one.
    pub(crate) fn check_lost(&self) -> bool {
        self.route_events();
        if (self.is_rxe() || self.is_siw()) && matches!(self.node.try_exists(), Ok(false)) {
            self.announce_loss();
        }
        self.mailboxes.is_lost.load(Ordering::Relaxed)
    }

    /// Readable when [`route_events`](Self::route_events) has work, and for ever once the device
    /// is gone.
    pub(crate) fn event_descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).async_fd) }
    }

    /// Moves the device's events into the mailboxes.
    pub(crate) fn route_events(&self) {
        let mailboxes = lock(&self.mailboxes.all);
        let tell_all = |event| self.mailboxes.tell_all(&mailboxes, event);
        for _ in 0..EVENTS_PER_CALL {
            let mut event = AsyncEvent::default();
            // SAFETY: the context is open, and `event` is writable.
            match check(unsafe { (self.verbs.ibv_get_async_event)(self.raw(), &mut event) }) {
                Ok(()) => {}
                Err(cause) if cause.raw_os_error() == Some(libc::EIO) => {
                    return tell_all(DeviceEvent::Fatal);
                }
                Err(_) => return,
            }
            // SAFETY: the event has just been read, and is acknowledged once, after its last use.
            unsafe {
                route(&event, tell_all);
                (self.verbs.ibv_ack_async_event)(&mut event);
            }
        }
    }
}

/// # Safety
///
/// The event has not been acknowledged, so its object and that object's mailbox are alive.
unsafe fn route(event: &AsyncEvent, tell_all: impl Fn(DeviceEvent)) {
    // SAFETY: the event's type says which member of the union holds; the rest is the caller's
    // promise. A queue that was made only to try a feature has no mailbox.
    unsafe {
        let port = || event.element.port_num as u8;
        let (mailbox, notice) = match event.event_type {
            IBV_EVENT_QP_FATAL
            | IBV_EVENT_QP_REQ_ERR
            | IBV_EVENT_QP_ACCESS_ERR
            | IBV_EVENT_QP_LAST_WQE_REACHED => {
                let qp = event.element.qp;
                (
                    (*qp).qp_context,
                    RoutedEvent::Qp { number: (*qp).qp_num, event: event.event_type },
                )
            }
            IBV_EVENT_CQ_ERR => {
                ((*event.element.cq).cq_context, RoutedEvent::Cq(event.element.cq.addr()))
            }
            IBV_EVENT_SRQ_ERR => {
                ((*event.element.srq).srq_context, RoutedEvent::Srq(event.element.srq.addr()))
            }
            IBV_EVENT_SRQ_LIMIT_REACHED => {
                ((*event.element.srq).srq_context, RoutedEvent::SrqDry(event.element.srq.addr()))
            }
            IBV_EVENT_DEVICE_FATAL => return tell_all(DeviceEvent::Fatal),
            IBV_EVENT_PORT_ACTIVE => return tell_all(DeviceEvent::PortActive(port())),
            IBV_EVENT_PORT_ERR => return tell_all(DeviceEvent::PortDown(port())),
            IBV_EVENT_LID_CHANGE | IBV_EVENT_PKEY_CHANGE | IBV_EVENT_GID_CHANGE => {
                return tell_all(DeviceEvent::AddressChanged(port()));
            }
            _ => return,
        };
        if let Some(mailbox) = mailbox.cast::<Mailbox>().as_ref() {
            mailbox.deliver(notice);
        }
    }
}
