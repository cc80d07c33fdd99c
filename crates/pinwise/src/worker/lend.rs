//! Lending an rkey to one connection's peer, and revoking it.
//!
//! This is part of the memory core: it posts bindings and invalidations, and is `unsafe` where it
//! takes a completion as proof that an rkey has ended.
//!
//! | The key is | A loan ends by |
//! |---|---|
//! | a window's | the peer's invalidation, or a posted one of ours; the window goes back to its pool |
//! | a window's, offered to the peer to invalidate | the peer's invalidation, or else destroying the window: invalidating twice is an error, and crashes rxe |
//! | a registration's | deregistering |
//! | either, when the connection closes | destroying it |

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    net::SocketAddr,
    time::{Duration, Instant},
};

use pinwise_verbs::{Op, SendFlags};
use slab::Slab;

use super::{
    Completion, ConnectionId, Event, Operation, Request, Worker, conn_mut,
    connection::{Conn, Failure, RequestInfo},
    event::Arrived,
    handles::{DropGuard, Dropped},
    refusals::not_allowed,
    request::Opcode,
    windows::WindowPools,
};
use crate::{
    Access, Buffer, Error, ErrorKind, Exposed, Features, Frozen, Refused, Remote, Result, Status,
    budget::Counter,
    memory::{
        KEY_RECORDS,
        grant::{Grant, LentMemory, LoanWindow},
        in_flight::{BufferChain, Returned},
        segments::Extent,
    },
};

/// A type-2 memory window (MW), or a temporary MR: memory that is [lent](Worker::lend) to a peer.
///
/// It comes back only through [`revoke`](Worker::revoke). Dropping the loan revokes it too, and
/// then frees the memory.
#[doc(alias("MW", "IBV_MW_TYPE_2"))]
#[must_use = "dropping a loan revokes it"]
pub struct Loan {
    connection: ConnectionId,
    index: usize,
    remote: Remote,
    by_window: bool,
    offered: bool,
    guard: DropGuard,
}

impl Loan {
    /// The address and rkey that the peer needs. They may be sent at once, on the loan's
    /// connection.
    #[doc(alias = "rkey")]
    pub fn remote(&self) -> Remote {
        self.remote
    }

    /// The connection whose peer has the loan.
    pub fn connection(&self) -> ConnectionId {
        self.connection
    }

    /// Whether its key is a window's, the only kind that a peer may invalidate.
    pub fn is_window(&self) -> bool {
        self.by_window
    }

    /// Says that the peer will be asked to end the key with
    /// [`send_with_invalidate`](Request::send_with_invalidate), and returns whether it can: only a
    /// window's key may be ended so. If the peer does, revoking costs nothing. If it does not,
    /// revoking costs a system call.
    pub fn offer_invalidation(&mut self) -> bool {
        self.offered = self.by_window;
        self.guard.set(Dropped::Loan {
            connection: self.connection,
            index: self.index,
            offered: self.offered,
        });
        self.offered
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan")
            .field("connection", &self.connection)
            .field("len", &self.remote.len())
            .finish()
    }
}

/// A loan that was still open at the deadline of [`Worker::shutdown`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unreturned {
    /// Its connection.
    pub connection: ConnectionId,
    /// The peer's address, where the connection has one.
    pub peer_addr: Option<SocketAddr>,
    /// What was lent.
    pub remote: Remote,
    /// For what.
    pub access: Access,
}

struct Lent {
    grant: Grant,
    remote: Remote,
    access: Access,
    /// The peer may invalidate the rkey, or has, so this end must not.
    offered: bool,
    revoking: bool,
    /// Once it is being revoked, the tag to report; none if the loan was dropped.
    tag: Option<u64>,
}

/// What a loan takes from the heap. The tables that it is in may be half empty.
pub(super) const LOAN_RECORDS: usize = KEY_RECORDS
    + 2 * (size_of::<Lent>()
        + size_of::<(u32, usize)>()
        + size_of::<usize>()
        + size_of::<Dropped>());

/// One connection's loans.
#[derive(Default)]
pub(super) struct Loans {
    lent: Slab<Lent>,
    /// Those with a window, for the peer's invalidations.
    by_key: HashMap<u32, usize>,
    /// Those being revoked, in order. The first `posted` have their request in the send queue, and
    /// the rest wait for room.
    revoking: VecDeque<usize>,
    posted: usize,
    /// The worker's [key epoch](WindowPools::key_epoch) when the connection's receives were last
    /// drained.
    key_epoch: u64,
}

impl Loans {
    /// Ends every key of a connection that has stopped. One that cannot be ended is tried again,
    /// and reported, when its loan is revoked.
    pub(super) fn end_all(&mut self) {
        for (_, lent) in &mut self.lent {
            let _ = lent.grant.end();
        }
    }

    #[inline]
    pub(super) fn await_room(&self) -> bool {
        self.posted < self.revoking.len()
    }
}

impl Worker {
    /// Binds a type-2 MW (`IBV_WR_BIND_MW`) or registers an MR, to open a buffer to this
    /// connection's peer. The rkey covers the buffer's bytes in use, until the loan is
    /// [revoked](Self::revoke).
    ///
    /// Where the device has [type-2 windows](crate::Features::WINDOWS_TYPE_2) and the buffer is
    /// registered and at most 2 GiB long, that takes one slot of the send queue and no system call,
    /// and the key works on this connection alone. Otherwise the buffer is registered for the loan,
    /// and the key works across the connection's domain. The [ledger](crate::Counters) counts the
    /// two apart.
    ///
    /// With [unbounded windows](crate::Features::UNBOUNDED_WINDOWS), the window is bound to an MR
    /// of the buffer's own, which its first loan registers and later ones find cached. Wherever a
    /// loan [pins](crate::Features::loans_pin), the locked-memory limit may refuse it with
    /// [`OverBudget`](crate::ErrorKind::OverBudget).
    #[doc(alias("IBV_WR_BIND_MW", "ibv_alloc_mw", "ibv_inc_rkey"))]
    pub fn lend(
        &mut self,
        connection: impl Into<ConnectionId>,
        buffer: Buffer,
        access: Access,
    ) -> Result<Loan, Refused<Buffer>> {
        self.grant(connection.into(), LentMemory::Buffer(buffer), access).map_err(
            |(error, memory)| match memory {
                LentMemory::Buffer(buffer) => Refused::new(error, buffer),
                _ => unreachable!("the memory comes back as it went"),
            },
        )
    }

    /// Gives the peer an rkey to read `memory`, through an MW or an MR, as [`lend`](Self::lend)
    /// does. The same memory can be lent to many peers at once.
    #[doc(alias("MW", "rkey"))]
    pub fn lend_frozen(
        &mut self,
        connection: impl Into<ConnectionId>,
        memory: &Frozen,
    ) -> Result<Loan> {
        self.grant(connection.into(), LentMemory::Frozen(memory.clone()), Access::READ)
            .map_err(|(error, _)| error)
    }

    /// Binds a type-2 MW (`IBV_WR_BIND_MW`) over exposed memory, for this connection's peer alone.
    ///
    /// The memory must be writable, at most 2 GiB long, no dma-buf, and [exposed](Exposed::expose) in
    /// the connection's domain with no rights. Unlike [`lend`](Self::lend) this never registers it in
    /// place of a window, and fails with [`Unsupported`](ErrorKind::Unsupported) if there is none.
    #[doc(alias("IBV_WR_BIND_MW", "MW"))]
    pub fn lend_exposed(
        &mut self,
        connection: impl Into<ConnectionId>,
        memory: &Exposed,
        access: Access,
    ) -> Result<Loan> {
        self.grant(connection.into(), LentMemory::Exposed(memory.clone()), access)
            .map_err(|(error, _)| error)
    }

    fn grant(
        &mut self,
        id: ConnectionId,
        memory: LentMemory,
        access: Access,
    ) -> Result<Loan, (Error, LentMemory)> {
        // A binding goes straight to the device, so it must not overtake what is staged.
        self.submit();
        let conn = match conn_mut(&mut self.conns, id) {
            Ok(conn) if conn.allowed & Opcode::Bind.bit() == 0 => {
                Err(not_allowed(conn, Opcode::Bind, &self.device))
            }
            Ok(_) if memory.len() == 0 || access.is_empty() => {
                Err(Error::invalid_input("a loan needs at least one byte and one right"))
            }
            found => found,
        };
        let conn = match conn {
            Ok(conn) => conn,
            Err(error) => return Err((error, memory)),
        };
        let takes_window =
            self.device.supports(Features::WINDOWS_TYPE_2) && memory.takes_window(conn.domain);
        if takes_window && conn.sends.outstanding() >= conn.send_depth {
            return Err((conn.refuse_for_room(), memory));
        }
        let window = if takes_window { self.windows.take(&conn.cold.domain) } else { Ok(None) };
        let (grant, remote) = match window {
            Ok(Some(window)) => self.bind_loan(id, memory, window, access)?,
            Ok(None) if matches!(memory, LentMemory::Exposed(_)) => {
                let message = "cannot lend exposed memory: the device has no window for it";
                return Err((Error::new(ErrorKind::Unsupported, message), memory));
            }
            Ok(None) => Grant::by_registration(memory, &conn.cold.domain, access, LOAN_RECORDS)?,
            Err(error) => return Err((error, memory)),
        };

        let conn = &mut self.conns[id.index()];
        let by_window = grant.has_window();
        let counter = if by_window { Counter::WindowLoans } else { Counter::RegistrationLoans };
        conn.cold.domain.owner().count(counter, 1);
        let loans = conn.loans.get_or_insert_default();
        let index = loans.lent.insert(Lent {
            grant,
            remote,
            access,
            offered: false,
            revoking: false,
            tag: None,
        });
        if by_window {
            loans.by_key.insert(remote.key(), index);
        }
        let guard = DropGuard::new(
            &self.drop_queue,
            Dropped::Loan { connection: id, index, offered: false },
        );
        Ok(Loan { connection: id, index, remote, by_window, offered: false, guard })
    }

    /// Posts the binding of `window` to `memory`, on a connection that is up and has a free slot.
    fn bind_loan(
        &mut self,
        id: ConnectionId,
        mut memory: LentMemory,
        mut window: LoanWindow,
        access: Access,
    ) -> Result<(Grant, Remote), (Error, LentMemory)> {
        self.collect_old_invalidations(id);
        let conn = &mut self.conns[id.index()];
        let confinement = match memory.confine(&conn.cold.domain) {
            Ok(confinement) => confinement,
            Err(error) => {
                self.windows.give(&conn.cold.domain, Some(window));
                return Err((error, memory));
            }
        };
        let (binding, address) = memory.binding(conn.domain, &confinement, access);
        let opcode = Opcode::Bind;
        let number = conn.sends.posted().wrapping_add(1);
        let wr_id = conn.wr_id(opcode, number);
        conn.sends.add(wr_id, (), Extent::InUse, RequestInfo { tag: 0, len: 0 }, false);
        let flags = conn.signal(number, SendFlags::empty());
        // SAFETY: the connection is up and has a free slot, and the window and the region are its
        // domain's. The grant keeps both, and the memory, until the key has ended, which is only
        // after a later completion or once the connection has stopped. It lends out no reference to
        // a buffer, and lets peers only read frozen memory.
        let bound =
            unsafe { self.engine.bind(conn.qp.id, wr_id, flags, &mut *window.raw, &binding) };
        // The device may have taken the binding all the same. So the loan stands, with a useless
        // rkey, and its memory comes back once the connection has stopped.
        let key = bound.unwrap_or_else(|error| {
            conn.fail(&mut *self.engine, Failure::Post(error));
            0
        });
        let remote = Remote::new(address, key, memory.len());
        Ok((Grant::by_window(memory, window, confinement), remote))
    }

    /// Polls a connection's receives before it is given a key that it may have had before.
    ///
    /// A completion names an invalidated key and not its loan. One that an earlier loan left in the
    /// CQ would be taken for the new loan's, whose buffer would then come back while its key still
    /// works.
    fn collect_old_invalidations(&mut self, id: ConnectionId) {
        let conn = &mut self.conns[id.index()];
        let Some(loans) = &mut conn.loans else { return };
        if loans.key_epoch != self.windows.key_epoch() {
            loans.key_epoch = self.windows.key_epoch();
            for reservation in conn.cold.reservations {
                self.drain(reservation.cq);
            }
        }
    }

    /// Ends a loan's rkey (`IBV_WR_LOCAL_INV`, or `ibv_dereg_mr`).
    ///
    /// A [`Completion`] of [`Operation::Revoke`] with `tag` follows once the peer's key fails, and
    /// carries the buffer. That holds even after the connection has closed, and a full send queue
    /// only delays it.
    ///
    /// It fails only if the connection was dropped, and its loans with it, or is another worker's.
    #[doc(alias("IBV_WR_LOCAL_INV", "ibv_dereg_mr", "invalidate"))]
    pub fn revoke(&mut self, loan: Loan, tag: u64) -> Result<()> {
        self.conn(loan.connection)?;
        loan.guard.disarm();
        self.start_revoking(loan.connection, loan.index, loan.offered, Some(tag));
        Ok(())
    }

    pub(super) fn start_revoking(
        &mut self,
        id: ConnectionId,
        index: usize,
        offered: bool,
        tag: Option<u64>,
    ) {
        let Ok(conn) = conn_mut(&mut self.conns, id) else { return };
        let closed = conn.is_closed();
        let Some(loans) = &mut conn.loans else { return };
        let lent = &mut loans.lent[index];
        lent.offered = offered;
        lent.revoking = true;
        lent.tag = tag;
        if lent.grant.has_window() && !closed {
            loans.revoking.push_back(index);
            self.post_revocations(id);
        } else {
            give_back(conn, index, &mut self.events);
        }
    }

    /// Posts the revocations that wait, as far as the send queue has room.
    pub(super) fn post_revocations(&mut self, id: ConnectionId) {
        while self.send_room(id) > 0 {
            let Some(loans) = &self.conns[id.index()].loans else { return };
            let Some(&index) = loans.revoking.get(loans.posted) else { return };
            let lent = &loans.lent[index];
            // Where the peer may end the rkey, or has, an empty write stands in for the
            // invalidation. Its completion shows that the binding is past, so that the window can
            // be destroyed.
            let mut request = Request::write((), Remote::default());
            if lent.grant.has_window() && !lent.offered {
                request.op = Op::LocalInvalidate(lent.remote.key());
            }
            if self.stage(id, Opcode::Invalidate, request).is_err() {
                return;
            }
            if let Some(loans) = &mut self.conns[id.index()].loans {
                loans.posted += 1;
            }
        }
    }

    /// Waits until every loan has been revoked or its connection has closed, then ends the worker.
    /// Meanwhile each event goes to `handle`, which revokes loans as their peers finish with them.
    ///
    /// It returns the loans that were still open after `timeout`, whose keys it then ends by force.
    pub fn shutdown(
        mut self,
        timeout: Duration,
        mut handle: impl FnMut(&mut Self, Event),
    ) -> Result<Vec<Unreturned>> {
        let deadline = Instant::now().checked_add(timeout);
        // Dropping the last loan gives no event, and must end the wait all the same.
        let next = |worker: &mut Self| match worker.events.pop_front() {
            None if worker.open_loans().next().is_some() => Ok(None),
            event => Ok(Some(event)),
        };
        loop {
            self.settle();
            let left = deadline
                .map_or(timeout, |deadline| deadline.saturating_duration_since(Instant::now()));
            if self.events.is_empty() && self.open_loans().next().is_none() || left.is_zero() {
                break;
            }
            let event = if self.events.is_empty() {
                self.wait_for(left, next)?.flatten()
            } else {
                self.poll()?
            };
            if let Some(event) = event {
                handle(&mut self, event);
            }
        }
        Ok(self.unreturned().collect())
    }

    /// The loans that are open to their peers. It looks at every connection.
    pub fn unreturned(&self) -> impl Iterator<Item = Unreturned> {
        self.open_loans().map(|(conn, lent)| Unreturned {
            connection: conn.id,
            peer_addr: conn.endpoints(&*self.engine).peer,
            remote: lent.remote,
            access: lent.access,
        })
    }

    /// How many loans are open to their peers. It looks at every connection.
    pub fn loans(&self) -> usize {
        self.open_loans().count()
    }

    fn open_loans(&self) -> impl Iterator<Item = (&Conn, &Lent)> {
        let all = self.conns.iter().filter_map(|conn| Some((conn, conn.loans.as_ref()?)));
        all.flat_map(|(conn, loans)| loans.lent.iter().map(move |(_, lent)| (conn, lent)))
            .filter(|(_, lent)| lent.grant.is_open())
    }
}

/// Notes a receive that says that the peer has invalidated `key`.
pub(super) fn peer_invalidated(conn: &mut Conn, key: u32, windows: &mut WindowPools) {
    let Some(loans) = &mut conn.loans else { return };
    let Some(index) = loans.by_key.remove(&key) else { return };
    if loans.lent[index].revoking {
        // That revocation sees to the window, and if it still waits for room it must spare the key.
        loans.lent[index].offered = true;
    } else {
        // SAFETY: this is the completion that shows it.
        windows.give(&conn.cold.domain, unsafe { loans.lent[index].grant.invalidated() });
    }
}

/// Notes that the oldest posted revocation has completed.
pub(super) fn revocation_completed(
    conn: &mut Conn,
    windows: &mut WindowPools,
    events: &mut VecDeque<Event>,
) {
    let Some(loans) = conn.loans.as_mut().filter(|loans| loans.posted > 0) else { return };
    let Some(index) = loans.revoking.pop_front() else { return };
    loans.posted -= 1;
    let lent = &mut loans.lent[index];
    if !lent.offered {
        // SAFETY: revocations complete in order, and this one's request was the invalidation.
        windows.give(&conn.cold.domain, unsafe { lent.grant.invalidated() });
    }
    give_back(conn, index, events);
}

/// Reports the loans that were being revoked when their connection stopped.
pub(super) fn finish_revocations(conn: &mut Conn, events: &mut VecDeque<Event>) {
    while let Some(index) = conn.loans.as_mut().and_then(|loans| loans.revoking.pop_front()) {
        give_back(conn, index, events);
    }
    if let Some(loans) = &mut conn.loans {
        loans.posted = 0;
    }
}

/// Closes a loan whose window, if it still has one, is past its binding.
fn give_back(conn: &mut Conn, index: usize, events: &mut VecDeque<Event>) {
    let Some(loans) = &mut conn.loans else { return };
    let Lent { grant, remote, tag, .. } = loans.lent.remove(index);
    if loans.by_key.get(&remote.key()) == Some(&index) {
        loans.by_key.remove(&remote.key());
    }
    let (len, returned) = match grant.into_buffer() {
        Ok(buffers) => {
            (u32::try_from(remote.len()).unwrap_or(u32::MAX), Returned::succeeded(buffers))
        }
        Err(error) => {
            let error =
                error.context("cannot revoke a loan, whose memory is therefore kept for good");
            (0, Returned::failed(BufferChain::default(), Status::Bind, error))
        }
    };
    let completion = Completion {
        connection: conn.id,
        returned,
        tag: tag.unwrap_or(0),
        extra: Arrived::NOTHING,
        len,
        operation: Operation::Revoke,
    };
    if tag.is_some() && !conn.orphaned {
        events.push_back(Event::Completed(completion));
    }
}
