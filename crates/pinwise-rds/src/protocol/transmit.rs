//! What a connection sends next: congestion maps first, then messages, then a bare header.
//!
//! Each Send carries the latest acknowledgement and any credits that are owed, so a bare header
//! goes only when nothing else will.

use std::time::Instant;

use pinwise::{Frozen, Result};

use super::{Assembly, Frame, Path, PathConnection, Protocol, State};
use crate::wire::{self, CONGESTION_MAP, FRAGMENT, Header, MAP, Offering};

impl Protocol {
    /// Has `poll_action` offer the connection again, now that it has room.
    pub(crate) fn handle_writable(&mut self, conn: PathConnection) {
        if self.is_current(conn) {
            self.mark_ready(conn.path);
        }
    }

    /// Whether `poll_frame` has lacked memory since the last call. If so, offer its connection again
    /// once some is freed.
    pub(crate) fn take_shortage(&mut self) -> bool {
        std::mem::take(&mut self.lacks_map)
    }

    /// The next request for a connection's send queue, which must have room for it.
    pub(crate) fn poll_frame(&mut self, now: Instant, conn: PathConnection) -> Option<Frame> {
        if !self.is_current(conn) {
            return None;
        }
        self.start_map(conn.path);
        let Path { state: State::Up(session), outbox, .. } = &mut self.paths[conn.path] else {
            return None;
        };
        if let Some(fetch) = session.assembly.as_mut().and_then(Assembly::take_fetch) {
            return Some(Frame::Fetch(fetch));
        }
        let least_offer = self.limits.least_offer.filter(|_| session.peer_takes_offers);
        let within = outbox.is_within_message() || session.map_rest.is_some();
        let allowed = session.credits.allows_fragment(within, outbox.awaits_answer());
        let mut frame = if allowed && let Some(rest) = session.map_rest.take() {
            session.map_rest = rest.slice(FRAGMENT..).ok().filter(|rest| !rest.is_empty());
            let welcome = Offering::Welcome { long_fragments: self.limits.takes_long_fragments };
            let offering = if self.limits.takes_offers { welcome } else { Offering::Nothing };
            let header =
                Header { len: MAP as u32, flags: CONGESTION_MAP, offering, ..Header::default() };
            let payload = rest.slice(..FRAGMENT).ok();
            let last = session.map_rest.is_none();
            Frame::Send { header, payload, solicited: last, fenced: false, ends_burst: last }
        } else if allowed
            && let Some((frame, again)) = outbox.next_frame(
                session.credits.needs_answer(),
                self.limits.window,
                session.fragment,
                least_offer,
            )
        {
            self.counters.send_retransmitted += u64::from(again);
            session.exchanges.handle_reply(now);
            frame
        } else {
            self.counters.ib_tx_throttle += u64::from(!allowed && outbox.has_unsent());
            let ack_is_due = session.ack_due.is_some_and(|due| due <= now);
            if !(ack_is_due || session.credits.grant_is_due())
                || !session.credits.allows_bare_header()
            {
                if !ack_is_due
                    && !session.holds_ack
                    && let Some(due) = session.ack_due
                {
                    self.wake_at(due);
                }
                return None;
            }
            self.counters.ib_ack_sent += 1;
            let header = Header::default();
            Frame::Send { header, payload: None, solicited: true, fenced: false, ends_burst: true }
        };
        session.active_at = Some(now);
        match &frame {
            Frame::Rdma(work) if work.write => session.meter.sent(work.buffer.len()),
            Frame::Rdma(work) => session.meter.received(work.buffer.len()),
            Frame::Send { header: Header { offering: Offering::Rest { .. }, .. }, .. } => {
                self.counters.send_offered += 1
            }
            Frame::Send { .. } | Frame::Lend(_) | Frame::Fetch(_) => {}
        }
        if let Frame::Send { header, solicited, .. } = &mut frame {
            header.ack = session.ack.unwrap_or(0);
            session.ack_due = None;
            session.holds_ack = false;
            header.credit = session.credits.spend();
            self.counters.ib_tx_credit_updates += u64::from(header.credit > 0);
            // A peer that sleeps through these could not grant more.
            *solicited |= header.credit > 0 || !session.credits.allows_fragment(true, false);
        }
        Some(frame)
    }

    /// Lines up this end's congestion map, if the peer lacks it and no message is half sent.
    fn start_map(&mut self, index: usize) {
        let Path { state: State::Up(session), outbox, host, .. } = &self.paths[index] else {
            return;
        };
        // A receiver assembles one message at a time, so a map cannot go between its fragments.
        if !session.map_is_stale || session.map_rest.is_some() || outbox.is_within_message() {
            return;
        }
        match (self.map(*host), &mut self.paths[index].state) {
            (Ok(map), State::Up(session)) => {
                session.map_is_stale = false;
                session.map_rest = Some(map);
                self.counters.cong_update_queued += 1;
            }
            _ => self.lacks_map = true,
        }
    }

    /// An address's congestion map, which all of its connections share.
    fn map(&mut self, host: usize) -> Result<Frozen> {
        let host = &mut self.hosts[host];
        if let Some(map) = &host.map {
            return Ok(map.clone());
        }
        let mut map = self.spare_maps.take(MAP).or_else(|_| self.pool.take(MAP))?;
        map.set_len(MAP)?;
        for (byte, bit) in host.congested.iter().map(|&port| wire::map_bit(port)) {
            map[byte] |= bit;
        }
        Ok(host.map.insert(map.freeze()).clone())
    }

    /// Has every peer of an address sent its map again.
    pub(super) fn announce_map(&mut self, host: usize) {
        self.hosts[host].map = None;
        for index in 0..self.paths.capacity() {
            if let Some(path) = self.paths.get_mut(index).filter(|path| path.host == host)
                && let State::Up(session) = &mut path.state
            {
                session.map_is_stale = true;
                self.mark_ready(index);
            }
        }
    }
}
