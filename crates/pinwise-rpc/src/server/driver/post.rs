//! Posting a connection's replies, Reads and callbacks.
//!
//! Each stops where the send queue or the budget refuses it, with `QueueFull` or `OverBudget`, and goes
//! on from there at a later call.

use std::{sync::atomic::Ordering, time::Instant};

use pinwise::{Request, Result};
use pinwise_runtime::{Context, Turns};

use super::{Core, client::Client};
use crate::{
    send::SendRequest,
    server::outgoing::Outcome,
    wire::header::{Header, Kind},
};

/// The tags of a reply's Send that is signalled, and of a probe. Any other request has 0.
pub(super) const REPLY_TAG: u64 = 1;
pub(super) const PROBE_TAG: u64 = 2;

impl Client {
    /// Posts all that is ready, and counts the replies against the present turn.
    #[inline]
    pub(super) fn post(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut Core,
        turns: &mut Turns<usize>,
    ) -> Result<()> {
        if self.rules.has_replies() {
            self.post_replies(cx, core, turns)?;
        }
        self.post_reads(cx)?;
        self.post_callback(cx, core)
    }

    #[inline]
    fn send_request(&self) -> SendRequest<'static> {
        SendRequest {
            connection: self.id(),
            max_inline_data: self.max_inline_data,
            body: None,
            invalidate: None,
            tag: None,
        }
    }

    #[inline]
    fn post_replies(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut Core,
        turns: &mut Turns<usize>,
    ) -> Result<()> {
        let id = self.id();
        let now = *core.served_at.get_or_insert_with(Instant::now);
        loop {
            let send_room = || cx.worker().send_room(id);
            if let Some(wanted) = self.rules.poll_receives(&mut core.memory, now, send_room) {
                self.rules.handle_receives(cx.grant(id, wanted)?);
            }
            let send = self.send_request();
            let Some(transmit) = self.rules.poll_reply() else { return Ok(()) };
            let reply = transmit.reply;
            // The Writes go first on the same QP, so their data is placed before the Send arrives.
            reply.write(cx.worker(), id)?;
            let send = SendRequest { tag: transmit.is_signalled.then_some(REPLY_TAG), ..send };
            reply.send(
                cx.worker(),
                &self.peer.0.buffers,
                &mut core.head,
                transmit.credits,
                send,
            )?;

            let outcome = reply.outcome();
            let len = reply.results_len();
            let arrived = self.rules.handle_posted(&mut core.memory);
            turns.spend(len);
            core.counts.rdma_errors += u64::from(outcome == Outcome::RdmaError);
            if let Some(meter) = self.meter.as_mut().filter(|_| outcome != Outcome::Granted) {
                meter.sent(len);
                meter.call(now.saturating_duration_since(arrived));
                if outcome != Outcome::Results {
                    meter.error();
                }
            }
        }
    }

    #[inline]
    fn post_reads(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let id = self.id();
        for fetch in &mut self.fetches {
            while let Some(&(at, from)) = fetch.reads.front() {
                let request = Request::read(fetch.message.part(at..at + from.len())?, from);
                cx.worker().post(id, request.signalled(fetch.reads.len() == 1))?;
                fetch.reads.pop_front();
            }
        }
        let Some(from) = self.probe else { return Ok(()) };
        if from.is_empty() {
            cx.worker().post(id, Request::read((), from).tag(PROBE_TAG).signalled(true))?;
        } else {
            let mut sink = self.peer.0.buffers.first()?;
            sink.set_len(from.len())?;
            cx.worker().post(id, Request::read(sink, from).tag(PROBE_TAG).signalled(true))?;
        }
        self.probe = None;
        Ok(())
    }

    #[inline]
    fn post_callback(&mut self, cx: &mut Context<'_>, core: &mut Core) -> Result<()> {
        let Some((xid, message)) = self.backchannel.poll_callback() else { return Ok(()) };
        core.head.clear();
        Header::emit(*xid, 1, &Kind::Plain, &mut core.head);
        core.head.extend_from_slice(message);
        self.send_request().post(cx.worker(), &self.peer.0.buffers, &mut core.head)?;
        self.backchannel.handle_posted(cx.now());
        self.peer.0.callbacks.fetch_sub(1, Ordering::Relaxed);
        Ok(())
    }
}
