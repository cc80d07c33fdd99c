//! Handles everything but completions: CM events, asynchronous events and timers. It also arms the
//! CQs before a sleep. A polling loop makes a system call here only once in a tick of the kernel's
//! clock, unless a handshake is under way.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise_base::system::{NEVER, coarse_time};
use pinwise_verbs::{CALLER_TOKEN, Error, QpId, Result, Wake};
use rustix::{event::epoll, io::Errno, time::Timespec};

use super::{CardEngine, Owner};
use crate::{
    cm,
    device::Context,
    limits::descriptor_error,
    mailbox::Mailbox,
    sys::{self, Owned, check, verbs::CompChannel},
};

/// The connection-manager events that one call handles.
const EVENTS_PER_CALL: usize = 256;
/// How long after a step of a handshake every call looks for the next.
const EAGER: Duration = Duration::from_millis(10);
/// How often an engine that is awake looks whether its device is being removed.
const PRESENCE_CHECK: Duration = Duration::from_secs(1);

bitflags::bitflags! {
    /// The descriptors behind an engine's own.
    #[derive(Clone, Copy, Default)]
    struct Ready: u64 {
        const COMPLETIONS = 1 << 0;
        const DEVICE = 1 << 1;
        const MAILBOX = 1 << 2;
        const CM = 1 << 3;
    }
}

/// An engine's descriptors, and its sense of when to look at them.
pub(super) struct EventSources {
    /// The tick of the coarse clock during which nothing needs a second look.
    quiet_tick: Duration,
    eager_until: Instant,
    next_presence_check: Instant,
    epoll: OwnedFd,
    pub(super) channel: Owned<CompChannel>,
    pub(super) mailbox: Arc<Mailbox>,
    /// Whether the device has failed for good.
    pub(super) dead: bool,
}

impl AsFd for EventSources {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl EventSources {
    pub(super) fn new(context: &Context) -> Result<Self> {
        let make = || {
            let verbs = context.verbs;
            let sources = Self {
                quiet_tick: NEVER,
                eager_until: Instant::now(),
                next_presence_check: Instant::now() + PRESENCE_CHECK,
                epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
                // SAFETY: the context outlives the channel.
                channel: unsafe {
                    Owned::create(
                        || (verbs.ibv_create_comp_channel)(context.raw()),
                        verbs.ibv_destroy_comp_channel,
                    )?
                },
                mailbox: context.create_mailbox()?,
                dead: false,
            };
            // SAFETY: the channel is live, and keeps its descriptor open.
            let channel = unsafe { sys::nonblocking((*sources.channel.raw()).fd) }?;
            sources.watch(channel, Ready::COMPLETIONS)?;
            sources.watch(context.event_descriptor(), Ready::DEVICE)?;
            sources.watch(sources.mailbox.descriptor(), Ready::MAILBOX)?;
            io::Result::Ok(sources)
        };
        make().map_err(|cause| {
            descriptor_error(&format!("cannot set up to wait on {context:?}"), cause)
        })
    }

    fn watch(&self, fd: BorrowedFd<'_>, name: Ready) -> io::Result<()> {
        Ok(epoll::add(
            &self.epoll,
            fd,
            epoll::EventData::new_u64(name.bits()),
            epoll::EventFlags::IN,
        )?)
    }

    /// Whether to look at the descriptors: once a tick of the kernel's clock, which is read without
    /// a system call, and whenever something is expected.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        coarse_time() != self.quiet_tick
    }

    /// Makes the next calls look, because a handshake has taken a step.
    pub(super) fn expect_more(&mut self) {
        self.quiet_tick = NEVER;
        self.eager_until = Instant::now() + EAGER;
    }

    fn ready(&self) -> Result<Ready> {
        // There is room for our four descriptors and one of the caller's.
        let mut room = [MaybeUninit::uninit(); 5];
        loop {
            match epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) {
                Ok((events, _)) => {
                    return Ok(events
                        .iter()
                        .map(|event| event.data.u64())
                        .filter(|&token| token != CALLER_TOKEN)
                        .map(Ready::from_bits_retain)
                        .collect());
                }
                Err(Errno::INTR) => {}
                Err(cause) => return Err(Error::os("cannot look for RDMA events", cause)),
            }
        }
    }

    /// Stops watching a device that is gone, whose descriptors would be readable for ever.
    pub(super) fn stop_watching_device(&mut self, context: &Context) {
        self.dead = true;
        // SAFETY: the channel is live, and keeps its descriptor open.
        let channel = unsafe { BorrowedFd::borrow_raw((*self.channel.raw()).fd) };
        for fd in [channel, context.event_descriptor()] {
            // This fails only for a descriptor that is not being watched.
            let _ = epoll::delete(&self.epoll, fd);
        }
    }
}

impl CardEngine {
    /// The engine's connection-manager channel.
    pub(super) fn cm_channel(&mut self) -> Result<Arc<cm::Channel>> {
        if let Some(channel) = &self.cm {
            return Ok(channel.clone());
        }
        let channel = cm::Channel::open()?;
        self.sources
            .watch(channel.descriptor(), Ready::CM)
            .map_err(|cause| Error::os("cannot wait on the RDMA connection manager", cause))?;
        Ok(self.cm.insert(channel).clone())
    }

    /// Handles the events and timers that are due. Announcements of completions are left for
    /// [`prepare_sleep`](Self::prepare_sleep), so that they do not delay the poll after a sleep.
    #[inline(never)]
    pub(super) fn handle_events(&mut self) -> Result<()> {
        // The tick is read first, so that one that passes during this call brings another call.
        let tick = coarse_time();
        let ready = self.sources.ready()?;
        if ready.contains(Ready::DEVICE) {
            self.context.route_events();
        }
        if ready.intersects(Ready::DEVICE | Ready::MAILBOX) {
            self.read_mailbox();
        }
        if ready.contains(Ready::CM) {
            self.read_cm_events()?;
        }
        let now = Instant::now();
        if now >= self.sources.next_presence_check {
            self.sources.next_presence_check = now + PRESENCE_CHECK;
            // A loss comes back through the mailbox.
            self.context.check_lost();
        }
        while let Some(&(_, id)) = self.timers.first().filter(|(deadline, _)| *deadline <= now) {
            self.set_deadline(QpId(id), None);
            self.on_deadline(QpId(id));
        }
        self.sources.quiet_tick = if now < self.sources.eager_until { NEVER } else { tick };
        Ok(())
    }

    pub(super) fn read_mailbox(&mut self) {
        for notice in self.sources.mailbox.take() {
            self.on_async_event(notice);
        }
    }

    fn read_cm_events(&mut self) -> Result<()> {
        let channel = self.cm_channel()?;
        for _ in 0..EVENTS_PER_CALL {
            let next =
                channel.next().map_err(|e| Error::os("cannot read a connection event", e))?;
            let Some(event) = next else { break };
            match self.owners.get(&event.key) {
                Some(&Owner::Listener(listener)) => self.on_listener_event(listener, event),
                Some(&Owner::Qp(id)) => self.on_connection_event(id, event),
                // The kernel reports nothing of a request until it is accepted.
                None => {}
            }
        }
        self.sources.expect_more();
        Ok(())
    }

    pub(super) fn set_deadline(&mut self, id: QpId, deadline: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.qp_mut(id).control.deadline, deadline) {
            self.timers.remove(&(old, id.0));
        }
        if let Some(new) = deadline {
            self.timers.insert((new, id.0));
        }
    }

    pub(super) fn prepare_sleep(&mut self, wake: Wake) -> Result<Option<Instant>> {
        self.sources.quiet_tick = NEVER;
        let ready = self.sources.ready()?;
        if ready.contains(Ready::COMPLETIONS) {
            self.take_cq_events();
        }
        if !self.sources.dead {
            self.arm_cqs(wake)?;
        }
        // Any other descriptor that is ready stays so, and would give an edge-triggered sleeper no
        // new edge.
        if (ready - Ready::COMPLETIONS).is_empty() {
            Ok(self.timers.first().map(|&(deadline, _)| deadline))
        } else {
            Ok(Some(Instant::now()))
        }
    }

    /// Empties the completion channel. A queue that has announced must be asked again.
    fn take_cq_events(&mut self) {
        let verbs = self.context.verbs;
        let channel = self.sources.channel.raw();
        let mut cq = ptr::null_mut();
        let mut mailbox = ptr::null_mut();
        // SAFETY: the channel is live, and so is the queue of each event, which is acknowledged
        // once.
        while unsafe { (verbs.ibv_get_cq_event)(channel, &mut cq, &mut mailbox) } == 0 {
            // SAFETY: as above.
            unsafe { (verbs.ibv_ack_cq_events)(cq, 1) };
            if let Some((_, queue)) = self.cqs.iter_mut().find(|(_, queue)| queue.cq.raw() == cq) {
                queue.armed = None;
            }
        }
    }

    fn arm_cqs(&mut self, wake: Wake) -> Result<()> {
        let wake = if self.context.driver.arms_for_solicited { wake } else { Wake::Any };
        let solicited_only = wake == Wake::Solicited;
        for (_, queue) in &mut self.cqs {
            // A CQ stays armed until its event, and arming it again would cost a doorbell or a
            // system call.
            if queue.armed != Some(Wake::Any) && queue.armed != Some(wake) {
                // SAFETY: the queue is live.
                check(unsafe { (self.data.notify_cq)(queue.cq.raw(), solicited_only.into()) })
                    .map_err(|cause| Error::os("cannot arm a completion queue", cause))?;
                queue.armed = Some(wake);
            }
        }
        Ok(())
    }
}
