//! Translates and posts work requests (`ibv_post_send`, `ibv_post_recv`, `ibv_post_srq_recv`). This
//! is the hot path: it calls the driver directly and does not allocate. What UD, siw and
//! copied inline data need besides is kept out of line.

mod extended;
mod lists;

use std::{ffi::c_int, io, ptr};

use pinwise_verbs::{
    Binding, Error, ErrorKind, Op, QpId, QpKind, RecvRequest, Result, Segment, SendFlags,
    SendRequest, SrqId, Status, Window, WindowKind,
};

use self::lists::pad;
pub(super) use self::lists::{BATCH, DataPath, EMPTY};
use super::{CardEngine, order::SiwWrId};
use crate::{
    device::Context,
    sys::{check, verbs::*},
    window::CardWindow,
};

/// What a queue pair's requests need beyond translation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Posting {
    Plain,
    /// As `Plain`, but a single request goes through the `ibv_wr_*` calls.
    Extended,
    /// Each send names its destination.
    Datagram,
    Siw,
    /// The card has no inline data, so that is copied to registered memory.
    Copying,
    /// The library reads the first segment of an empty list.
    Padding,
    /// They are dropped: the queue pair has stopped.
    Stopped,
}

impl Posting {
    pub(super) fn of(context: &Context, kind: QpKind) -> Self {
        match kind {
            QpKind::Datagram => Self::Datagram,
            _ if context.is_siw() => Self::Siw,
            _ if context.driver.ignores_inline => Self::Copying,
            _ if context.driver.reads_empty_lists => Self::Padding,
            _ => Self::Plain,
        }
    }
}

impl CardEngine {
    /// # Safety
    ///
    /// As for [`pinwise_verbs::Engine::post_send`].
    #[inline]
    pub(super) unsafe fn send(
        &mut self,
        id: QpId,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<()> {
        // Everything else is out of line, so that this saves no registers for a loop.
        if let [request] = requests
            && request.segments == 1
            && let Some(qp) = self.qps.get(id.0 as usize)
            && qp.posting == Posting::Extended
        {
            let raw = qp.raw;
            // SAFETY: the queue pair is live and extended, and the rest is the caller's promise.
            let code = unsafe { extended::post_one(raw.cast(), request, &*segments.as_ptr()) };
            if code == 0 {
                return Ok(());
            }
            std::hint::cold_path();
            // Finding the id again spares every post a register.
            // SAFETY: the queue pair is live.
            let id = self.by_number[&unsafe { (*raw).qp_num }];
            return self.post_failed(id, code);
        }
        // SAFETY: the caller's promise.
        unsafe { self.send_listed(id, requests, segments) }
    }

    /// # Safety
    ///
    /// As for [`pinwise_verbs::Engine::post_send`].
    #[inline(never)]
    unsafe fn send_listed(
        &mut self,
        id: QpId,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<()> {
        let qp = &self.qps[id.0 as usize];
        // SAFETY: the queue pair is live, and the rest is the caller's promise.
        let code = unsafe {
            if qp.posting != Posting::Plain || requests.len() != 1 {
                return self.send_adjusted(id, requests, segments);
            }
            self.data.send(qp.raw, requests, segments, |_, _| ())
        };
        self.posted(id, code)
    }

    /// # Safety
    ///
    /// As for [`pinwise_verbs::Engine::post_send`].
    #[inline(never)]
    unsafe fn send_adjusted(
        &mut self,
        id: QpId,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<()> {
        let qp = &mut self.qps[id.0 as usize];
        let code = match (qp.posting, &qp.control.destination) {
            // SAFETY: the queue pair is live, and the rest is the caller's promise.
            (Posting::Plain | Posting::Extended, _) => unsafe {
                self.data.send(qp.raw, requests, segments, |_, _| ())
            },
            (Posting::Stopped, _) => return Ok(()),
            (_, Some(destination)) => {
                check_datagrams(requests, segments, destination.mtu.bytes())?;
                let ud = destination.ud();
                let adjust = |wr: &mut SendWr, _: &SendRequest| {
                    wr.wr.ud = ud;
                    pad(wr);
                };
                // SAFETY: the queue pair and its address handle are live; the rest is promised.
                unsafe { self.data.send(qp.raw, requests, segments, adjust) }
            }
            (Posting::Datagram, None) => {
                return Err(Error::invalid_input("the datagrams have no destination"));
            }
            // SAFETY: the queue pair is live, and the rest is the caller's promise.
            (Posting::Padding, None) => unsafe {
                self.data.send(qp.raw, requests, segments, |wr, _| pad(wr))
            },
            (Posting::Copying, None) => {
                let mut copies = qp.control.copies.as_mut();
                if let Some(copies) = &mut copies {
                    copies.begin(requests.len());
                }
                let adjust = |wr: &mut SendWr, request: &SendRequest| {
                    wr.send_flags = (request.flags - SendFlags::INLINE).bits().into();
                    pad(wr);
                    if let Some(copies) = &mut copies
                        && request.flags.contains(SendFlags::INLINE)
                    {
                        // SAFETY: the caller's promise.
                        unsafe { copies.copy(wr) };
                    }
                };
                // SAFETY: the queue pair is live, and the rest is the caller's promise.
                unsafe { self.data.send(qp.raw, requests, segments, adjust) }
            }
            (_, None) => {
                // Only siw is left. Every request is signalled, under an id of ours: see `order`.
                requests.iter().try_for_each(check_for_siw)?;
                let order = &mut qp.control.order;
                let mut serial = self.data.serial;
                self.data.serial += requests.len() as u64;
                let adjust = |wr: &mut SendWr, request: &SendRequest| {
                    let wr_id = SiwWrId::new(id, serial);
                    serial += 1;
                    order.post(wr_id, request);
                    wr.wr_id = wr_id.0;
                    wr.send_flags |= u32::from(SendFlags::SIGNALLED.bits());

                    if wr.num_sge == 0 {
                        wr.sg_list = &EMPTY;
                        wr.num_sge = 1;
                    }
                };
                // SAFETY: the queue pair is live, and the rest is the caller's promise.
                unsafe { self.data.send(qp.raw, requests, segments, adjust) }
            }
        };
        self.posted(id, code)
    }

    /// # Safety
    ///
    /// As for [`pinwise_verbs::Engine::post_recv`].
    #[inline]
    pub(super) unsafe fn receive(
        &mut self,
        id: QpId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        let qp = &self.qps[id.0 as usize];
        if qp.posting == Posting::Stopped {
            return Ok(());
        }
        let post = self.data.post_recv;
        // SAFETY: the queue pair is live, and the rest is the caller's promise.
        let code = unsafe { self.data.receive(qp.raw, post, requests, segments) };
        self.posted(id, code)
    }

    /// # Safety
    ///
    /// As for [`pinwise_verbs::Engine::post_shared_recv`].
    #[inline]
    pub(super) unsafe fn receive_shared(
        &mut self,
        id: SrqId,
        requests: &[RecvRequest],
        segments: &[Segment],
    ) -> Result<()> {
        let post =
            self.context.ops.post_srq_recv.expect("a driver that makes a queue can post to it");
        let queue = self.srqs[id.0 as usize].srq.raw();
        // SAFETY: the queue is live, and the rest is the caller's promise.
        let code = unsafe { self.data.receive(queue, post, requests, segments) };
        check(code).map_err(|cause| self.refused(cause))
    }

    /// # Safety
    ///
    /// As for [`pinwise_verbs::Engine::bind`].
    pub(super) unsafe fn bind_window(
        &mut self,
        id: QpId,
        wr_id: u64,
        flags: SendFlags,
        window: &mut dyn Window,
        binding: &Binding<'_>,
    ) -> Result<u32> {
        let qp = self.qp(id);
        let (mw, bind_info) = CardWindow::prepare(window, binding, qp.raw, &qp.control.domain)?;
        let send_flags = (flags & (SendFlags::FENCE | SendFlags::SIGNALLED)).bits().into();

        // SAFETY: `prepare` found the window and the region live and in the queue pair's domain.
        // The window is borrowed exclusively, so nothing else uses its key.
        let (code, key) = unsafe {
            // The low byte of a key is its owner's to choose.
            let key = (*mw).rkey & !0xff | (*mw).rkey.wrapping_add(1) & 0xff;
            if qp.posting == Posting::Stopped {
                return Ok(key);
            }
            // A type-1 window has a verb of its own, which also sets its rkey. A type-2 window is
            // bound by a work request.
            let code = if window.kind() == WindowKind::Type1 {
                let bind = self.context.ops.bind_mw.expect("a driver that makes a window binds it");
                bind(qp.raw, mw, &mut MwBind { wr_id, send_flags, bind_info })
            } else {
                let opcode = IBV_WR_BIND_MW;
                let mut wr = SendWr { wr_id, opcode, send_flags, bind_info, ..SendWr::default() };
                wr.bind_window = mw;
                wr.bind_key = key;
                let code = (self.data.post_send)(qp.raw, &mut wr, &mut ptr::null_mut());
                (*mw).rkey = key;
                code
            };
            (code, (*mw).rkey)
        };
        self.posted(id, code).map(|()| key)
    }

    #[inline]
    fn posted(&mut self, id: QpId, code: c_int) -> Result<()> {
        if code == 0 { Ok(()) } else { self.post_failed(id, code) }
    }

    /// Some drivers refuse a post because the connection has just ended, which is no error here.
    #[cold]
    fn post_failed(&mut self, id: QpId, code: c_int) -> Result<()> {
        let Err(cause) = check(code) else { return Ok(()) };
        let malformed = matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::ENOMEM));
        if self.is_stopped(id) || self.context.is_iwarp() && !malformed {
            self.on_failure(id, Status::Flushed);
            return Ok(());
        }
        Err(self.refused(cause))
    }

    #[cold]
    fn refused(&self, cause: io::Error) -> Error {
        let full = cause.raw_os_error() == Some(libc::ENOMEM);
        let reason = if full { "has no free slot for" } else { "refused" };
        let error = Error::os(format!("{} {reason} a request", self.context.name()), cause);
        if full { error.with_kind(ErrorKind::QueueFull) } else { error }
    }
}

/// Refuses what is not a send of at most `mtu` bytes. rxe would report a longer one as sent.
fn check_datagrams(requests: &[SendRequest], segments: &[Segment], mtu: u32) -> Result<()> {
    let mut segments = segments.iter();
    for request in requests {
        if !matches!(request.op, Op::Send | Op::SendImmediate(_)) {
            return Err(Error::new(ErrorKind::Unsupported, "a UD queue pair carries only sends"));
        }
        let own = segments.by_ref().take(request.segments.into());
        let len: u64 = own.map(|segment| u64::from(segment.len)).sum();
        if len > mtu.into() {
            return Err(Error::invalid_input(format!(
                "a datagram of {len} bytes exceeds the path's MTU of {mtu}"
            )));
        }
    }
    Ok(())
}

/// Refuses what siw would take and then end the connection for.
fn check_for_siw(request: &SendRequest) -> Result<()> {
    let lack = match request.op {
        Op::Read(_) if request.flags.contains(SendFlags::FENCE) => "siw cannot fence a read",
        Op::SendInvalidate(_) if request.flags.contains(SendFlags::INLINE) => {
            "siw cannot invalidate with an inline send"
        }
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::Unsupported, lack))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_datagram_must_fit_the_mtu() {
        let send =
            |segments| SendRequest { id: 0, op: Op::Send, flags: SendFlags::empty(), segments };
        let segments = [1024, 1000, 25].map(|len| Segment { len, ..Segment::default() });
        assert!(check_datagrams(&[send(1), send(0), send(1), send(1)], &segments, 1024).is_ok());
        let error = check_datagrams(&[send(1), send(2)], &segments, 1024).unwrap_err();
        assert_eq!(error.to_string(), "a datagram of 1025 bytes exceeds the path's MTU of 1024");
    }
}
