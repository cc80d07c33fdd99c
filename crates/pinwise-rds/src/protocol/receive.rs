//! From fragments to messages. An error here costs the connection, and acknowledges nothing more.
//!
//! A fragment is copied out of its receive at once, so that the receive can be posted again. A
//! message is acknowledged only once it is whole and in its socket's queue, or is known to be
//! unwanted.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use pinwise::{Buffer, Error, ErrorKind, Pool, Remote, Result};

use super::{
    Fetch, Path, PathConnection, PeerMap, Protocol, Session, State,
    exchanges::REPLY_WAIT,
    offers,
    outbox::{Outgoing, Sender},
};
use crate::{
    Datagram,
    wire::{
        ACK_REQUIRED, CONGESTION_MAP, FRAGMENT, Header, LONG_FRAGMENT, MAP, Offering, PING_PORT,
        RETRANSMITTED, peer_sent,
    },
};

/// How long a message that asked for no acknowledgement waits for a header to carry one. Linux asks
/// only now and then, and would send the rest again to this process's successor.
const ACK_DELAY: Duration = Duration::from_millis(20);
/// How long after a burst its queues keep their room.
pub(super) const REST: Duration = Duration::from_secs(1);
/// The unacknowledged replies to one path's pings. Further pings go unanswered.
const MOST_REPLIES: usize = 1024;
/// Beyond this many, replies may take only half of what the node may have unacknowledged.
const SURE_REPLIES: usize = 8;
/// A whole message may take this many times the longest pause.
const PAUSES: u32 = 6;
/// A message that has been arriving for this long gives its memory up to one that finds none.
const OVERDUE: Duration = Duration::from_secs(1);
/// A message's buffer is at most this many times what has come, so that a length which is only claimed
/// takes little memory.
pub(super) const GROWTH: usize = 8;

/// A message that has begun to arrive.
pub(super) struct Assembly {
    header: Header,
    filled: usize,
    body: Body,
    /// When its first fragment came, and its last.
    began: Instant,
    heard: Instant,
}

enum Body {
    /// None until a bit is set, so that the usual map takes no memory.
    Map(Option<PeerMap>),
    /// None until it has a byte.
    Datagram(Option<Buffer>),
    /// Its rest has been offered. None once the driver has the read.
    Fetching(Option<Fetch>),
    Ping,
    Duplicate,
    Unwanted,
}

impl Assembly {
    pub(super) fn deadline(&self, longest_pause: Duration) -> Instant {
        (self.heard + longest_pause).min(self.began + longest_pause * PAUSES)
    }

    fn add(&mut self, header: &Header, payload: &[u8], longest: usize, pool: &Pool) -> Result<()> {
        let name = |it: &Header| (it.sequence, it.len, it.source, it.destination);
        if name(header) != name(&self.header) {
            return Err(peer_sent("a fragment of another message before it had finished one"));
        }
        if matches!(self.body, Body::Fetching(_)) {
            return Err(peer_sent("a fragment of a message whose rest it had offered"));
        }
        if let Offering::Rest { address, key } = header.offering {
            return self.take_offer(address, key, payload, pool);
        }
        let left = header.len as usize - self.filled;
        let due = FRAGMENT.min(left);
        let most = if matches!(self.body, Body::Map(_)) { due } else { longest.min(left) };
        let len = payload.len();
        if !(due..=most).contains(&len) {
            let whole = header.len;
            return Err(peer_sent(format_args!(
                "a fragment of {len} bytes where {due} were due, in a message of {whole}"
            )));
        }
        match &mut self.body {
            Body::Datagram(Some(buffer)) if self.filled + len <= buffer.capacity() => {
                buffer.extend_from(payload)?;
            }
            Body::Datagram(buffer) if len > 0 => {
                let room = room_for(self.filled + len, header.len as usize);
                let larger = grown(buffer.as_deref().unwrap_or_default(), room, pool)?;
                buffer.insert(larger).extend_from(payload)?;
            }
            Body::Map(map) if payload != [0; FRAGMENT] => {
                // One that there is no room for goes unheeded. Closing instead could keep out for ever the
                // acknowledgements that would make room, and the peer has its own limit on an overrun.
                if map.is_none()
                    && let Ok(charge) = pool.owner().charge(MAP)
                {
                    *map = Some(PeerMap { bits: Box::new([0; MAP]), _charge: charge });
                }
                if let Some(map) = map {
                    map.bits[self.filled..][..len].copy_from_slice(payload);
                }
            }
            _ => {}
        }
        self.filled += len;
        Ok(())
    }

    fn take_offer(&mut self, address: u64, key: u32, payload: &[u8], pool: &Pool) -> Result<()> {
        let len = self.header.len as usize;
        let filled = self.filled;
        if filled == 0 || filled != offers::head(len) || !payload.is_empty() {
            return Err(peer_sent(format_args!("an offer after {filled} bytes of {len}")));
        }
        match &self.body {
            Body::Datagram(head) => {
                let mut buffer = grown(head.as_deref().unwrap_or_default(), len, pool)?;
                buffer.set_len(len)?;
                let rest = Remote::new(address, key, len - filled);
                self.body = Body::Fetching(Some(Fetch { buffer, filled, rest }));
            }
            Body::Map(_) => return Err(peer_sent("an offer of a congestion map")),
            // Nobody wants its bytes.
            _ => self.filled = len,
        }
        Ok(())
    }

    /// The read of its rest, once.
    pub(super) fn take_fetch(&mut self) -> Option<Fetch> {
        match &mut self.body {
            Body::Fetching(fetch) => fetch.take(),
            _ => None,
        }
    }

    pub(super) fn with_whole(self, message: Buffer) -> Self {
        Self { body: Body::Datagram(Some(message)), ..self }
    }
}

/// The room for a message of `len` bytes, of which some have `come`. The steps are counted back from the
/// whole, so that growing copies about an eighth of it.
fn room_for(come: usize, len: usize) -> usize {
    let mut room = len;
    while room > GROWTH * come {
        room = offers::head(room);
    }
    room
}

/// A buffer with `room`, which starts with what has `come`.
fn grown(come: &[u8], room: usize, pool: &Pool) -> Result<Buffer> {
    let mut buffer = pool.take(room).map_err(|it| it.context("cannot take in a message"))?;
    buffer.copy_from(come)?;
    Ok(buffer)
}

impl Protocol {
    fn session(&mut self, index: usize) -> Option<&mut Session> {
        match &mut self.paths[index].state {
            State::Up(session) => Some(session),
            _ => None,
        }
    }

    /// Takes one Send. After an error, close the connection and report that.
    pub(crate) fn handle_fragment(
        &mut self,
        now: Instant,
        conn: PathConnection,
        send: &[u8],
    ) -> Result<()> {
        if !self.is_current(conn) {
            return Ok(());
        }
        let taken = self.take_fragment(now, conn.path, send);
        match taken.as_ref().map_err(Error::kind) {
            Ok(()) => {}
            Err(ErrorKind::Protocol) => self.counters.recv_drop_malformed += 1,
            Err(_) => self.counters.recv_refused += 1,
        }
        self.mark_ready(conn.path);
        taken
    }

    fn take_fragment(&mut self, now: Instant, index: usize, send: &[u8]) -> Result<()> {
        let (header, payload) = Header::parse(send)?;
        self.take_ack(now, index, header.ack);
        self.counters.ib_rx_credit_updates += u64::from(header.credit > 0);
        if matches!(header.offering, Offering::Rest { .. }) && !self.limits.takes_offers {
            return Err(peer_sent("an offer, which this end had not asked for"));
        }
        let Some(session) = self.session(index) else { return Ok(()) };
        session.active_at = Some(now);
        if let Offering::Welcome { long_fragments } = header.offering {
            session.peer_takes_offers = true;
            session.fragment = if long_fragments { LONG_FRAGMENT } else { FRAGMENT };
        }
        session.credits.receive(header.credit);
        // A bare header, which carries only an acknowledgement and credits.
        if (header.source, header.destination) == (0, 0) && payload.is_empty() {
            self.counters.ib_ack_received += 1;
            return Ok(());
        }
        let mut assembly = match session.assembly.take() {
            Some(assembly) => assembly,
            None => Assembly {
                header,
                filled: 0,
                body: self.begin(index, &header)?,
                began: now,
                heard: now,
            },
        };
        let longest = self.limits.longest_fragment();
        // Each eviction closes another connection and frees its buffer, so this loop ends.
        while let Err(error) = assembly.add(&header, payload, longest, &self.pool) {
            if error.kind() != ErrorKind::OverBudget || !self.evict_overdue(now) {
                return Err(error);
            }
        }
        let pause = self.limits.peer_timeout;
        if assembly.filled == header.len as usize {
            self.finish(now, index, assembly)?;
        } else if let Some(session) = self.session(index) {
            let deadline =
                session.assembly.insert(Assembly { heard: now, ..assembly }).deadline(pause);
            self.wake_at(deadline);
        }
        Ok(())
    }

    /// Closes the connection whose message has been arriving for longest, if that is overdue.
    fn evict_overdue(&mut self, now: Instant) -> bool {
        let began = |(index, path): (usize, &Path)| match &path.state {
            State::Up(session) => (session.assembly.as_ref())
                .filter(|it| {
                    matches!(it.body, Body::Datagram(Some(_)) | Body::Fetching(_))
                        && it.began + OVERDUE <= now
                })
                .map(|it| (it.began, index)),
            _ => None,
        };
        let Some((_, index)) = self.paths.iter().filter_map(began).min() else { return false };
        let message = "the peer left a message unfinished while others needed its memory";
        self.close_connection(now, index, Error::new(ErrorKind::TimedOut, message));
        true
    }

    fn take_ack(&mut self, now: Instant, index: usize, ack: u64) {
        let path = &mut self.paths[index];
        let mut any = false;
        while let Some(mut message) = path.outbox.pop_acknowledged(ack) {
            if let State::Up(session) = &mut path.state {
                session.meter.sent(message.len());
                session.meter.message();
            }
            self.ports.release(&mut message, None);
            any = true;
        }
        if any {
            // Only now has the connection proved itself.
            path.backoff.reset();
            if path.outbox.has_spare_capacity() {
                self.wake_at(now + REST);
            }
        }
    }

    /// Decides what a message is to become. Only one that a socket will get takes memory.
    fn begin(&self, index: usize, header: &Header) -> Result<Body> {
        let Path { host, history, .. } = self.paths[index];
        Ok(if header.flags == CONGESTION_MAP {
            Body::Map(None)
        } else if header.flags & RETRANSMITTED != 0 && history.has(header.sequence) {
            Body::Duplicate
        } else if header.destination == PING_PORT && header.source != PING_PORT {
            Body::Ping
        } else if let Some(&port) = self.hosts[host].ports.get(&header.destination) {
            self.ports.admit(port, header.len as usize, self.limits.overrun)?;
            Body::Datagram(None)
        } else if self.limits.transient && header.source != PING_PORT {
            let message = format!(
                "the peer has a message for port {}, whose service is not running",
                header.destination
            );
            return Err(Error::new(ErrorKind::NotFound, message));
        } else {
            Body::Unwanted
        })
    }

    pub(super) fn finish(&mut self, now: Instant, index: usize, assembly: Assembly) -> Result<()> {
        let Assembly { header, body, filled, .. } = assembly;
        let was_fetched = filled < header.len as usize;
        let path = &mut self.paths[index];
        let State::Up(session) = &mut path.state else { return Ok(()) };
        if let Body::Map(map) = body {
            self.counters.cong_update_received += 1;
            if std::mem::replace(&mut session.peer_map, map).is_some() {
                self.ports.wake_blocked();
            }
            self.apply_peer_map(index);
            return Ok(());
        }
        let host = &self.hosts[path.host];
        let port = host.ports.get(&header.destination).copied();
        // The last step that can fail, so it comes before the message counts as delivered.
        if let (Body::Datagram(_), Some(port)) = (&body, port) {
            self.ports.reserve(port)?;
        }
        // A duplicate is acknowledged too, or the peer would keep it and send it once more.
        let due = if header.flags & ACK_REQUIRED == 0 {
            now + ACK_DELAY
        } else if session.exchanges.handle_request(now)
            // Otherwise each end might wait for the other's acknowledgement, or a loan would last.
            && path.outbox.queue.is_empty()
            && !was_fetched
            && session.ack_due.is_none()
        {
            let conn = PathConnection { path: index, serial: path.serial };
            self.held_acks.push_back((now + REPLY_WAIT, conn));
            session.holds_ack = true;
            now + REPLY_WAIT
        } else {
            now
        };
        session.ack_due = Some(session.ack_due.map_or(due, |earlier| earlier.min(due)));
        if session.ack.replace(header.sequence).is_none() {
            path.history.resume_at(header.sequence);
        }
        if matches!(body, Body::Duplicate) {
            self.counters.recv_drop_old_seq += 1;
            return Ok(());
        }
        path.history.deliver(header.sequence);
        session.meter.received(header.len as usize);
        session.meter.message();
        if let (PING_PORT, Some(answers)) = (header.source, &mut self.answers) {
            answers.note(now, path.key, header.destination);
        }
        match (body, port) {
            (Body::Ping, _) => {
                self.counters.recv_ping += 1;
                let has_room =
                    self.ports.unacknowledged - self.ports.held < self.limits.unacknowledged / 2;
                let most = if has_room { MOST_REPLIES } else { SURE_REPLIES };
                if path.outbox.replies < most && path.outbox.reserve().is_ok() {
                    let sender = Sender::Until(now + self.limits.linger);
                    let mut reply = Outgoing::new(sender, PING_PORT, header.source);
                    reply.charged = super::cost(0);
                    self.ports.unacknowledged += reply.charged;
                    path.outbox.push(reply);
                    self.counters.send_pong += 1;
                }
            }
            (Body::Datagram(payload), Some(port)) => {
                let mut source = SocketAddr::new(path.key.remote, header.source);
                host.scope(&mut source);
                let datagram = Datagram {
                    payload,
                    source,
                    tos: path.key.tos,
                    cookie: header.cookie,
                    sequence: header.sequence,
                };
                self.deliver(port, datagram, header.used_key);
                if self.ports.is_deep(port) {
                    self.wake_at(now + REST);
                }
            }
            _ => self.counters.recv_drop_no_sock += 1,
        }
        Ok(())
    }
}
