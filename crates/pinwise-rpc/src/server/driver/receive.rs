//! A call's way in: from a receive, through its Read chunks, to the service.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
};

use pinwise::{Completion, Error, ErrorKind, Operation, Remote, Result};
use pinwise_runtime::{Context, Message, log};
use tracing::error;

use super::{
    Core,
    client::{Client, Fetch, list_bytes},
    post::{PROBE_TAG, REPLY_TAG},
};
use crate::{
    Refusal,
    buffers::coarse,
    server::{
        self, Call,
        call::MessageBytes,
        gather::Gather,
        outgoing::ReplyTo,
        rules::{Needs, Start, Ticket},
    },
    wire::{
        header::{ChunkLists, Header, Kind, RdmaError, capacity},
        probe::Probe,
        rpc::is_reply,
    },
};

/// What came of an attempt to start the oldest call that waits.
pub(super) enum Started {
    /// One has started, and will read this many bytes.
    Call(usize),
    Nothing,
    ShortOfMemory,
}

/// What a call with these chunks needs, whose Send has `inline` bytes after its header. It fails if the
/// call is longer than `max_message`.
fn needs(lists: &ChunkLists, inline: usize, max_message: usize) -> Result<Needs> {
    let mut chunks = 0;
    if !lists.reads.is_empty() {
        let read = lists.reads.iter().map(|read| read.memory.len());
        let len = read.fold(inline, usize::saturating_add);
        if len > max_message {
            let message =
                format!("a call is {len} bytes long, and this server takes {max_message}");
            return Err(Error::protocol(message).with_limit("max_message"));
        }
        chunks = coarse(len);
    }
    let offers = lists.writes.iter().chain(&lists.reply).map(|chunk| capacity(chunk));
    // The client chooses the sizes of its chunks, so what they cost is capped.
    chunks += offers.fold(0, usize::saturating_add).min(max_message);
    Ok(Needs { chunks, lists: list_bytes(lists.segments()) })
}

impl Client {
    #[inline]
    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut Core,
        message: &mut Message,
    ) -> Result<()> {
        let (header, rest) = match Header::parse(message) {
            Ok(parsed) => parsed,
            Err(malformed) => {
                let Some((xid, fault)) = malformed.answer else { return Err(malformed.error) };
                let ticket = self.rules.handle_call(cx.now(), 1);
                self.turn_down(core, ticket, xid, fault, &malformed.error);
                return Ok(());
            }
        };
        let xid = header.xid;
        let lists = match &header.kind {
            Kind::Plain | Kind::Inline(_) if is_reply(rest) => {
                return self.receive_other(cx, core, xid, Some(rest));
            }
            Kind::Error(_) | Kind::Done => return self.receive_other(cx, core, xid, None),
            _ if core.is_draining => return Ok(()),
            Kind::Plain => None,
            Kind::Inline(lists) | Kind::Long(lists) => Some(lists),
        };
        let ticket = self.rules.handle_call(cx.now(), header.credits);
        if lists.is_none()
            && let Some(probe) = Probe::parse(rest)
        {
            self.takes_empty_reads = probe.host_progress;
            self.rules.handle_demand(probe.demand);
            self.rules.handle_reply(&mut core.memory, ticket, 0, ReplyTo::inline(xid).granted());
            return Ok(());
        }
        core.counts.calls += 1;
        self.count_received(rest.len());

        if let Some(lists) = lists {
            match needs(lists, rest.len(), self.peer.max_message()) {
                Ok(needs) => self.queue(cx, core, ticket, needs, message)?,
                Err(error) => self.turn_down(core, ticket, xid, RdmaError::Chunk, &error),
            }
        } else if self.peer.0.buffers.can_answer() {
            match self.hold(cx, message, message.len() - rest.len()) {
                Ok(call) => self.serve(cx, core, ticket, ReplyTo::inline(xid), call),
                Err(error) => return Err(self.abandon(core, ticket, error)),
            }
        } else {
            self.queue(cx, core, ticket, Needs::default(), message)?;
        }
        Ok(())
    }

    fn queue(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut Core,
        ticket: Ticket,
        needs: Needs,
        message: &mut Message,
    ) -> Result<()> {
        match self.hold(cx, message, 0) {
            Ok(send) => self.rules.handle_needs(ticket, needs, send),
            Err(error) => return Err(self.abandon(core, ticket, error)),
        }
        Ok(())
    }

    /// Gives up a call, for a `cause` that ends its connection.
    #[cold]
    fn abandon(&mut self, core: &mut Core, ticket: Ticket, cause: Error) -> Error {
        self.rules.handle_abandoned(&mut core.memory, ticket);
        cause
    }

    /// A message's bytes from `at` on. A copy lets the receive be posted again. Keeping the receive is
    /// the fallback, as that needs no new memory but counts against the connection's share.
    #[inline]
    fn hold(&self, cx: &mut Context<'_>, message: &mut Message, at: usize) -> Result<MessageBytes> {
        let Ok(mut copy) = self.peer.pool().take(coarse(message.len() - at)) else {
            return Ok(MessageBytes::Kept(cx.keep(message)?, at));
        };
        copy.extend_from(&message[at..])?;
        Ok(MessageBytes::Own(copy, 0))
    }

    #[cold]
    fn turn_down(
        &mut self,
        core: &mut Core,
        ticket: Ticket,
        xid: u32,
        fault: RdmaError,
        why: &Error,
    ) {
        log::refused("a call", self.peer.address(), why);
        self.rules.handle_reply(&mut core.memory, ticket, 0, ReplyTo::inline(xid).fault(fault));
    }

    /// Takes a message that is no call. It has used the receive to spare, which is replaced.
    fn receive_other(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut Core,
        xid: u32,
        reply: Option<&[u8]>,
    ) -> Result<()> {
        if self.backchannel.handle_reply(xid)
            && let Some(reply) = reply
        {
            core.service.called_back(&mut server::Context::of(cx), &self.peer, reply);
        }
        let unspent = cx.grant(self.id(), self.rules.handle_other_message())?;
        self.rules.handle_receives(unspent);
        Ok(())
    }

    #[inline]
    fn serve(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut Core,
        ticket: Ticket,
        reply_to: ReplyTo,
        message: MessageBytes,
    ) {
        core.expect_replies();
        let Some(call) = Call::new(&self.peer, ticket, reply_to, message) else { return };
        let procedure = call.header().procedure;
        // Unwinding drops the call, which answers it.
        let serve = AssertUnwindSafe(|| core.service.call(&mut server::Context::of(cx), call));
        if catch_unwind(serve).is_err() {
            error!(peer = %self.peer.address(), procedure, "a call's handler panicked");
        }
    }

    /// Starts the oldest call that waits, if there is memory for it.
    #[inline]
    pub(super) fn start_next(&mut self, cx: &mut Context<'_>, core: &mut Core) -> Started {
        loop {
            match self.rules.poll_start(&mut core.memory, cx.now()) {
                None => return Started::Nothing,
                Some(Start::WaitForMemory) => return Started::ShortOfMemory,
                Some(Start::Call(ticket, send)) => return self.start(cx, core, ticket, send),
                Some(Start::Probe) => self.probe = self.what_to_probe(),
            }
            if self.probe.is_some() {
                return Started::Nothing;
            }
            // Only a device in the kernel or on a card is left, which serves us without its program.
            self.rules.handle_progress();
        }
    }

    /// An empty Read can end a connection of Linux's siw, so others have a byte of their call read.
    fn what_to_probe(&self) -> Option<Remote> {
        if self.takes_empty_reads {
            return Some(Remote::default());
        }
        let (header, _) = Header::parse(self.rules.next_waiting()?).ok()?;
        let (Kind::Inline(lists) | Kind::Long(lists)) = header.kind else { return None };
        lists.reads.iter().find_map(|read| read.memory.slice(..1).ok())
    }

    fn start(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut Core,
        ticket: Ticket,
        send: MessageBytes,
    ) -> Started {
        if !self.peer.0.buffers.can_answer() {
            self.rules.handle_shortage(&core.memory, cx.now(), ticket, send);
            return Started::ShortOfMemory;
        }
        let Ok((Header { xid, kind, .. }, rest)) = Header::parse(&send) else {
            unreachable!("it parsed when it arrived");
        };
        let is_long = matches!(kind, Kind::Long(_));
        let mut reply_to = ReplyTo::inline(xid);
        let mut reads = Vec::new();
        if let Kind::Inline(mut offered) | Kind::Long(mut offered) = kind {
            reply_to.invalidate = offered.only_rkey().filter(|_| self.may_invalidate);
            reads = mem::take(&mut offered.reads);
            reply_to.offered = Some(offered).filter(|offered| !offered.is_empty());
        }
        if reads.is_empty() && !is_long {
            let header_len = send.len() - rest.len();
            self.serve(cx, core, ticket, reply_to, send.skip(header_len));
            return Started::Call(0);
        }

        let inline_len = (!is_long).then_some(rest.len());
        let plan = match Gather::plan(&reads, inline_len, self.peer.max_message()) {
            Ok(plan) => plan,
            Err(error) => {
                self.turn_down(core, ticket, xid, RdmaError::Chunk, &error);
                return Started::Call(0);
            }
        };
        let mut buffer = match self.peer.pool().take(coarse(plan.len)) {
            Ok(buffer) => buffer,
            Err(error) if error.kind() == ErrorKind::OverBudget => {
                self.rules.handle_shortage(&core.memory, cx.now(), ticket, send);
                return Started::ShortOfMemory;
            }
            // It could never fit.
            Err(error) => {
                log::refused("a call", self.peer.address(), &error);
                let refusal = reply_to.refusal(Refusal::System, self.peer.0.inline);
                self.rules.handle_reply(&mut core.memory, ticket, 0, refusal);
                return Started::Call(0);
            }
        };
        buffer.set_len(plan.len).expect("the buffer was taken for this length");
        for (at, range) in plan.copies {
            buffer[at..at + range.len()].copy_from_slice(&rest[range]);
        }
        self.count_received(plan.reads.iter().map(|(_, from)| from.len()).sum());
        drop(send);
        if plan.reads.is_empty() {
            self.serve(cx, core, ticket, reply_to, MessageBytes::Own(buffer, 0));
        } else {
            let message = buffer.assemble();
            let reads = plan.reads.into();
            self.fetches.push_back(Box::new(Fetch { ticket, reply_to, message, reads }));
            self.rules.handle_fetching();
        }
        Started::Call(plan.len)
    }

    pub(super) fn complete(
        &mut self,
        cx: &mut Context<'_>,
        core: &mut Core,
        done: Completion,
    ) -> Result<()> {
        done.result()?;
        if done.tag() == REPLY_TAG {
            self.rules.handle_sent();
            return Ok(());
        }
        if done.tag() == PROBE_TAG || done.operation() != Operation::Read {
            self.rules.handle_progress();
            return Ok(());
        }
        // Only a call's last Read is signalled, and a QP completes its requests in order.
        let out_of_order = || Error::protocol("reads ended out of their order");
        let Fetch { ticket, reply_to, message, .. } =
            *self.fetches.pop_front().ok_or_else(out_of_order)?;
        self.rules.handle_fetched();
        let Ok(message) = message.finish() else {
            return Err(self.abandon(core, ticket, out_of_order()));
        };
        self.serve(cx, core, ticket, reply_to, MessageBytes::Own(message, 0));
        Ok(())
    }
}
