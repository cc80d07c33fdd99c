//! The engine's thread: a handler of the runtime that feeds the rules and carries out what they say.
//!
//! | Module | Job |
//! |---|---|
//! | `serving` | Accepted connections, for the target's rules |
//! | `dialling` | Dialled connections, for the initiator's |
//! | `peers` | Which peers' rules need a turn |
//! | `link` | One connection's messages |

mod dialling;
mod link;
mod peers;
mod serving;

use std::{
    mem,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use pinwise::{
    Completion, ConnectionId, Device, Error, ErrorKind, Features, Incoming, Operation, Result,
};
use pinwise_base::sync::lock;
use pinwise_runtime::{
    ConnectionMap, Context, Handler,
    traffic::{Role as TrafficRole, Traffic},
};

use self::{
    dialling::{Dialling, User, Work, blocked},
    link::SLICE_TAG,
    peers::Peers,
    serving::{LiveKey, Serving},
};
use crate::{
    Config, PathStats, Stats,
    lease::Lent,
    rails::Host,
    rules::target::{Ending, Target},
    shared::{Command, Shared, closed},
    transfer::Part,
    wire::{PathId, Refusal, Reply, Request},
};

/// Its name in the reports of traffic.
const PROTOCOL: &str = "transfer";

/// How often to look for lost cards. The removal of one waits until its MRs have gone.
const CARD_CHECK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Role {
    Accepted(PathId),
    Dialled { peer: usize, path: PathId },
}

/// The state is apart from the handler so that it can outlive it: see [`Shared`].
pub(crate) struct Driver(Option<Box<State>>);

struct State {
    shared: Arc<Shared>,
    config: Config,
    host: Host,
    roles: ConnectionMap<Role>,
    target: Target<Lent, LiveKey>,
    serving: Serving,
    served_traffic: Traffic,
    peers: Peers,
    dialling: Dialling,
    /// Regions whose leases and transfers are ending, each with who waits for that.
    withdrawals: Vec<(u64, Part)>,
    /// When to take commands, even if nobody wakes the thread.
    next_look: Option<Instant>,
    /// None where the one card is `soft` or `shm`.
    next_card_check: Option<Instant>,
    commands: Vec<Command>,
    lost_paths: u64,
    is_closing: bool,
}

impl Driver {
    pub(crate) fn new(
        cx: &mut Context<'_>,
        shared: &Arc<Shared>,
        config: Config,
        host: Host,
    ) -> Result<Self> {
        let waker = shared.waker.get_or_init(|| cx.waker(0));
        // The end of the first turn sets the timer.
        waker.wake_by_ref();
        let served_traffic =
            Traffic::new(PROTOCOL, TrafficRole::Server, cx.endpoint().owner().budget());
        cx.count_refusals(&served_traffic, &[]);
        let owner = cx.endpoint().owner();
        let mut cards = shared.registry.cards();
        cards.retain(|card| !shared.registry.is_shortcut(&card.device));
        let is_soft = matches!(&cards[..], [card] if card.is_software());
        Ok(Self(Some(Box::new(State {
            shared: shared.clone(),
            host,
            roles: ConnectionMap::default(),
            target: Target::new(shared.id, config.is_ticketless, config.idle_timeout, owner),
            serving: Serving::new(owner),
            served_traffic,
            peers: Peers::default(),
            dialling: Dialling::new(cx, &shared.registry, &config)?,
            config,
            withdrawals: Vec::new(),
            next_look: None,
            next_card_check: (!is_soft).then(|| cx.now() + CARD_CHECK),
            commands: Vec::new(),
            lost_paths: 0,
            is_closing: false,
        }))))
    }

    fn state(&mut self) -> &mut State {
        self.0.as_mut().expect("only dropping takes it")
    }
}

impl State {
    fn take_commands(&mut self, cx: &mut Context<'_>) {
        let mut commands = mem::take(&mut self.commands);
        self.next_look = self.shared.take_commands(cx.now(), &mut commands);
        for command in commands.drain(..) {
            self.obey(cx, command);
        }
        self.commands = commands;
    }

    fn obey(&mut self, cx: &mut Context<'_>, command: Command) {
        let now = cx.now();
        match command {
            // Nothing of these has begun, so dropping them ends them.
            Command::Offer(_) | Command::Transfer { .. } | Command::Raw { .. }
                if self.is_closing => {}
            Command::Offer(mut offer) if offer.user.region.check_open().is_err() => {
                offer.user.ending = Ending::Unregistered;
            }
            Command::Offer(offer) => self.target.offer(now, offer, &mut self.serving.io(cx)),
            Command::Revoke(lease) => {
                self.target.revoke(now, lease, Ending::Revoked, &mut self.serving.io(cx));
            }
            Command::Transfer { peer, order, region, part } => {
                let peer = self.peer(cx, peer);
                self.start_transfer(now, peer, order, region, part);
            }
            Command::Raw { peer, order, part } => {
                let peer = self.peer(cx, [peer].into());
                self.start_look_up(now, peer, order, part);
            }
            Command::Cancel { peer, outcome } => {
                if let Some(peer) = self.peers.find(&peer) {
                    let cause = Error::new(ErrorKind::Cancelled, "the transfer was cancelled");
                    self.peers.touch(peer).cancel(now, &cause, |user| user.part.is_of(&outcome));
                }
            }
            Command::Withdraw { region, part } => {
                self.revoke_all(cx, Ending::Unregistered, |lease| lease.region.id == region);
                let cause = Error::new(ErrorKind::Cancelled, "the region was unregistered");
                self.peers.cancel(now, &cause, |user| moves_region(user, region));
                self.withdrawals.push((region, part));
            }
            Command::LeaveShortcut => {
                let dialled = self.dialling.links.values().map(|dialled| &dialled.link);
                for link in dialled.chain(self.serving.links.values()) {
                    if self.shared.registry.is_shortcut(&link.card.device) {
                        let why = "the engine has memory that only its cards reach";
                        cx.close(link.connection, Error::new(ErrorKind::Disconnected, why));
                    }
                }
            }
            Command::Stats(reply) => {
                let _ = reply.send(self.stats());
            }
        }
    }

    fn revoke_all(&mut self, cx: &mut Context<'_>, ending: Ending, picks: impl Fn(&Lent) -> bool) {
        let picked = self.target.users().filter(|(_, lease)| picks(lease));
        for lease in picked.map(|(id, _)| id).collect::<Vec<_>>() {
            self.target.revoke(cx.now(), lease, ending, &mut self.serving.io(cx));
        }
    }

    fn finish_withdrawals(&mut self) {
        let is_over = |&mut (region, _): &mut (u64, Part)| {
            !self.target.users().any(|(_, lease)| lease.region.id == region)
                && !self.target.has_stale_directory()
                && !self.peers.users().any(|user| moves_region(user, region))
        };
        for (_, part) in self.withdrawals.extract_if(.., is_over) {
            part.finish(Ok(()));
        }
    }

    fn stats(&self) -> Stats {
        let up = self.dialling.links.values().filter(|dialled| dialled.is_up);
        let mut paths: Vec<_> = up
            .map(|dialled| PathStats {
                peer: dialled.link.peer,
                device: dialled.link.card.device.name().to_owned(),
                bytes: dialled.bytes,
            })
            .collect();
        paths.sort_by(|a, b| (a.peer, &a.device).cmp(&(b.peer, &b.device)));
        Stats {
            paths,
            accepted: self.serving.links.len(),
            leases: self.target.users().count(),
            transfers: self.peers.users().count(),
            fences: self.target.fences,
            lost_paths: self.lost_paths,
        }
    }

    fn handle_accepted(
        &mut self,
        cx: &mut Context<'_>,
        path: PathId,
        done: Completion,
    ) -> Result<()> {
        let link = self.serving.links.get_mut(&path).expect("a role has a link");
        link.send_waiting(cx.worker())?;
        if done.operation() != Operation::Receive {
            return Ok(());
        }
        let request = take_message(cx, done, Request::decode)?;
        if matches!(request, Request::Notice { .. }) {
            link.meter.message();
        }
        // The lease may be so new that it is still among the commands.
        self.take_commands(cx);
        self.target.handle_request(cx.now(), path, request, &mut self.serving.io(cx))
    }

    fn handle_dialled(
        &mut self,
        cx: &mut Context<'_>,
        peer: usize,
        path: PathId,
        done: Completion,
    ) -> Result<()> {
        let dialled = self.dialling.links.get_mut(&path).expect("a role has a link");
        // Any completion makes room in the send queue.
        let rules = self.peers.touch(peer);
        if done.operation() == Operation::Receive {
            return rules.handle_reply(cx.now(), path, take_message(cx, done, Reply::decode)?);
        }
        if done.tag() == SLICE_TAG {
            dialled.count_slice();
            rules.handle_completion(cx.now(), path);
        }
        dialled.link.send_waiting(cx.worker())
    }
}

fn moves_region(user: &User, id: u64) -> bool {
    matches!(&user.work, Work::Move(_, region) if region.id == id)
}

/// Decodes a message, and posts its buffer again before anything can answer it.
fn take_message<T>(
    cx: &mut Context<'_>,
    done: Completion,
    decode: fn(&[u8]) -> Result<T>,
) -> Result<T> {
    let connection = done.connection();
    let buffer = done.into_buffer()?;
    let message = decode(&buffer)?;
    // It is refused only if the connection has closed since, and the message counts all the same.
    let _ = cx.worker().receive(connection, buffer, 0);
    Ok(message)
}

impl Handler for Driver {
    type Command = ();

    fn handle_incoming(&mut self, cx: &mut Context<'_>, incoming: Incoming) -> Result<()> {
        let state = self.state();
        state.take_commands(cx);
        state.answer(cx, incoming)
    }

    fn handle_connected(&mut self, _: &mut Context<'_>, connection: ConnectionId) -> Result<()> {
        let state = self.state();
        if let Some(&Role::Dialled { peer, path }) = state.roles.get(connection) {
            state.dialling.links.get_mut(&path).expect("a role has a link").is_up = true;
            state.peers.touch(peer).handle_connected(path);
        }
        Ok(())
    }

    fn handle_completion(&mut self, cx: &mut Context<'_>, done: Completion) -> Result<()> {
        let state = self.state();
        if done.operation() == Operation::Revoke {
            state.handle_revoked(cx, &done);
        }
        done.result()?;
        match state.roles.get(done.connection()).copied() {
            _ if done.operation() == Operation::ReceiveWrite => {
                Err(Error::protocol("the peer wrote with immediate data"))
            }
            Some(Role::Accepted(path)) => state.handle_accepted(cx, path, done),
            Some(Role::Dialled { peer, path }) => state.handle_dialled(cx, peer, path, done),
            None => Ok(()),
        }
    }

    fn handle_closed(&mut self, cx: &mut Context<'_>, connection: ConnectionId, cause: Error) {
        let state = self.state();
        match state.roles.remove(connection) {
            Some(Role::Accepted(path)) => {
                state.target.handle_closed(path, &mut state.serving.io(cx));
                state.serving.links.remove(&path);
            }
            Some(Role::Dialled { peer, path }) => {
                let Some(dialled) = state.dialling.remove(path) else { return };
                let was_up = dialled.is_up;
                let info = cx.worker().info(connection).ok().filter(|_| !was_up);
                let mut refusal = info.and_then(|info| Refusal::from_rejection(&info.peer_data));
                // Only `Gone` is sure to come from the engine that the ticket names.
                let is_blocked = !was_up
                    && refusal != Some(Refusal::Gone)
                    && state.shared.registry.is_shortcut(&dialled.link.card.device);
                let cause = match cause.kind() {
                    _ if is_blocked => {
                        state.peers.block_shortcut(peer);
                        refusal = None;
                        blocked(dialled.link.peer, &cause)
                    }
                    // That is how a listener turns away a user whom it does not admit.
                    ErrorKind::Disconnected
                        if !was_up
                            && dialled.link.card.device.supports(Features::SHARED_MEMORY) =>
                    {
                        cause.with_kind(ErrorKind::Rejected)
                    }
                    ErrorKind::Rejected if cause.help().is_none() => {
                        cause.with_help("see the peer's log and its allow list")
                    }
                    _ => cause,
                };
                let rules = state.peers.touch(peer);
                state.lost_paths += u64::from(was_up && rules.users().next().is_some());
                rules.handle_closed(cx.now(), path, cause, refusal);
            }
            None => {}
        }
    }

    fn handle_device_lost(&mut self, _: &mut Context<'_>, device: &Device, _: Error) -> Result<()> {
        self.state().shared.registry.forget(device);
        Ok(())
    }

    fn handle_timer(&mut self, cx: &mut Context<'_>, _: u64) -> Result<()> {
        let state = self.state();
        state.take_commands(cx);
        state.target.handle_timer(cx.now(), &mut state.serving.io(cx));
        state.ring_peers(cx);
        if state.next_card_check.is_some_and(|check| check <= cx.now()) {
            state.next_card_check = Some(cx.now() + CARD_CHECK);
            state.shared.registry.forget_lost();
        }
        Ok(())
    }

    fn handle_wake(&mut self, cx: &mut Context<'_>, _: u64) -> Result<()> {
        self.state().take_commands(cx);
        Ok(())
    }

    fn handle_turn_end(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let state = self.state();
        state.pump_peers(cx);
        state.finish_withdrawals();
        let alarms =
            [state.target.alarm(), state.peers.alarm(), state.next_look, state.next_card_check];
        if let Some(alarm) = alarms.into_iter().flatten().min() {
            cx.set_timer_by(alarm, 0);
        }
        Ok(())
    }

    fn handle_shutdown(&mut self, cx: &mut Context<'_>, _: Instant) -> Result<()> {
        let state = self.state();
        state.is_closing = true;
        state.take_commands(cx);
        state.revoke_all(cx, Ending::Closed, |_| true);
        state.peers.cancel(cx.now(), &closed(), |_| true);
        Ok(())
    }

    fn is_drained(&self) -> bool {
        let is_busy =
            |it: &State| it.target.users().next().is_some() || it.peers.users().next().is_some();
        !self.0.as_deref().is_some_and(is_busy)
    }
}

/// The runtime drops its handler before it destroys the QPs, so the state must not go yet.
impl Drop for Driver {
    fn drop(&mut self) {
        let Some(state) = self.0.take() else { return };
        let shared = state.shared.clone();
        let is_closing = state.is_closing;
        *lock(&shared.remains) = Some(state);
        // After a failure nobody is waiting for the runtime's end, and this thread cannot.
        if !is_closing {
            let _ =
                thread::Builder::new().name("pinwise-close".into()).spawn(move || shared.close());
        }
    }
}
