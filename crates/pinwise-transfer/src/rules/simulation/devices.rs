//! A model of QPs and the network between them.
//!
//! A QP that is told to close works on until its destruction, a step later. What it has sent stays in
//! the network, and lands if the other QP is still there. Keys are never checked, as with a region's
//! standing rkey, so only the rules keep bytes out.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use pinwise::{Error, Result};

use super::{Bug, Choices, oracle::Oracle};
use crate::{
    rules::{
        Direction,
        initiator::{InitiatorIo, LEAST_DEPTH, Post},
        table::Table,
        target::{Ending, Target, TargetIo},
        walk::Piece,
    },
    wire::{Claim, Hello, Key, LeaseId, NoticeId, PathId, Refusal, Reply, Request, WINDOW},
};

const DEPTH: usize = LEAST_DEPTH + 8;

/// What a device tells an initiator.
pub(super) enum Input {
    Connected(PathId),
    Completed(PathId),
    Reply(PathId, Reply),
    Closed(PathId, Option<Refusal>),
}

struct Slice {
    transfer: usize,
    is_write: bool,
    pieces: Vec<Piece>,
    /// It has completed on leaving, and is not acknowledged.
    is_early: bool,
}

enum Frame {
    Hello(Hello),
    Accept,
    Reject(Refusal),
    Slice(Slice),
    Request(Request),
    Reply(Reply),
    End,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Absent,
    Open,
    Closing,
    Gone,
}

impl End {
    fn is_alive(self) -> bool {
        matches!(self, Self::Open | Self::Closing)
    }

    fn close(&mut self) {
        if *self == Self::Open {
            *self = Self::Closing;
        }
    }
}

struct Connection {
    path: PathId,
    initiator: usize,
    rail: usize,
    near: End,
    far: End,
    posted: VecDeque<Frame>,
    out: VecDeque<Frame>,
    back: VecDeque<Frame>,
    /// The work requests of each slice that has not completed.
    outstanding: VecDeque<usize>,
    /// Slices that have left, and wait for their acknowledgement.
    unacknowledged: usize,
    /// Windows whose invalidation is posted.
    invalidating: VecDeque<LeaseId>,
}

#[derive(Clone, Copy)]
enum Move {
    Transmit,
    DeliverOut,
    DeliverBack,
    Invalidate,
    DestroyNear,
    DestroyFar,
}

/// The owner, as a step reaches it.
pub(super) struct Site<'a> {
    pub(super) now: Instant,
    pub(super) target: &'a mut Target<usize, ()>,
    pub(super) oracle: &'a mut Oracle,
}

pub(super) struct Devices {
    connections: Vec<Connection>,
    is_stalled: Vec<bool>,
    has_windows: bool,
    needs_flush: bool,
    serial: u64,
    bug: Option<Bug>,
    pub(super) inputs: Vec<(usize, Input)>,
}

impl Devices {
    pub(super) fn new(rails: usize, choices: &mut Choices<'_>, bug: Option<Bug>) -> Self {
        Self {
            connections: Vec::new(),
            is_stalled: vec![false; rails],
            has_windows: choices.below(2) == 0,
            needs_flush: choices.below(4) == 0,
            serial: 0,
            bug,
            inputs: Vec::new(),
        }
    }

    pub(super) fn target_io<'a>(&'a mut self, oracle: &'a mut Oracle) -> Io<'a> {
        self.initiator_io(0, oracle)
    }

    pub(super) fn initiator_io<'a>(
        &'a mut self,
        initiator: usize,
        oracle: &'a mut Oracle,
    ) -> Io<'a> {
        Io { devices: self, oracle, initiator }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    pub(super) fn stall_or_resume(&mut self, choices: &mut Choices<'_>) {
        let rail = choices.below(self.is_stalled.len());
        self.is_stalled[rail] ^= true;
    }

    pub(super) fn resume_all(&mut self) {
        self.is_stalled.fill(false);
    }

    /// One end's card fails, or gives the connection up.
    pub(super) fn lose_an_end(&mut self, choices: &mut Choices<'_>) {
        if !self.is_empty() {
            let index = choices.below(self.connections.len());
            let connection = &mut self.connections[index];
            if choices.below(3) == 0 { connection.far.close() } else { connection.near.close() }
        }
    }

    pub(super) fn restart_owner(&mut self) {
        for connection in self.connections.iter_mut().filter(|it| it.far.is_alive()) {
            connection.far = End::Gone;
            connection.invalidating.clear();
            connection.back.push_back(Frame::End);
        }
    }

    fn moves(&self) -> Vec<(usize, Move)> {
        let mut moves = Vec::new();
        for (index, it) in self.connections.iter().enumerate() {
            let flows = !self.is_stalled[it.rail];
            for (is_possible, what) in [
                (!it.posted.is_empty(), Move::Transmit),
                (flows && !it.out.is_empty(), Move::DeliverOut),
                (flows && !it.back.is_empty(), Move::DeliverBack),
                (flows && !it.invalidating.is_empty(), Move::Invalidate),
                (it.near == End::Closing, Move::DestroyNear),
                (it.far == End::Closing, Move::DestroyFar),
            ] {
                if is_possible {
                    moves.push((index, what));
                }
            }
        }
        moves
    }

    pub(super) fn has_work(&self) -> bool {
        !self.inputs.is_empty() || !self.moves().is_empty()
    }

    /// Makes one of the moves that are possible, and says whether there was any.
    pub(super) fn step(&mut self, site: Site<'_>, choices: &mut Choices<'_>) -> bool {
        let moves = self.moves();
        if moves.is_empty() {
            return false;
        }
        let (index, what) = choices.pick(&moves);
        let connection = &mut self.connections[index];
        let path = connection.path;
        if self.bug == Some(Bug::OwnerClosesEarly) && connection.far == End::Closing {
            site.target.handle_closed(path, &mut self.target_io(site.oracle));
        }
        let connection = &mut self.connections[index];
        match what {
            Move::Transmit => self.transmit(index, site.oracle),
            Move::DeliverOut => self.deliver_out(index, site),
            Move::DeliverBack => self.deliver_back(index, site.oracle),
            Move::Invalidate => {
                let lease = connection.invalidating.pop_front().expect("the move is possible");
                site.target.handle_key_ended(path, lease, &mut self.target_io(site.oracle));
            }
            Move::DestroyNear => {
                connection.near = End::Gone;
                connection.posted.clear();
                connection.out.push_back(Frame::End);
                self.inputs.push((connection.initiator, Input::Closed(path, None)));
            }
            Move::DestroyFar => {
                connection.far = End::Gone;
                connection.back.push_back(Frame::End);
                site.target.handle_closed(path, &mut self.target_io(site.oracle));
                self.connections[index].invalidating.clear();
            }
        }
        self.connections.retain(|it| it.near.is_alive() || it.far.is_alive() || !it.out.is_empty());
        true
    }

    fn transmit(&mut self, index: usize, oracle: &Oracle) {
        let connection = &mut self.connections[index];
        let mut frame = connection.posted.pop_front().expect("the move is possible");
        if let Frame::Slice(slice) = &mut frame {
            if slice.is_write {
                oracle.touch_initiator(slice.transfer);
            }
            // Completions come in order.
            slice.is_early &= connection.unacknowledged == 0;
            if slice.is_early {
                connection.outstanding.pop_front();
                self.inputs.push((connection.initiator, Input::Completed(connection.path)));
            } else {
                connection.unacknowledged += 1;
            }
        }
        connection.out.push_back(frame);
    }

    fn deliver_out(&mut self, index: usize, site: Site<'_>) {
        let connection = &mut self.connections[index];
        let path = connection.path;
        match connection.out.pop_front().expect("the move is possible") {
            Frame::Hello(hello) => match site.target.admit(&hello) {
                Ok(()) => {
                    connection.far = End::Open;
                    connection.back.push_back(Frame::Accept);
                    site.target.handle_accepted(site.now, path);
                }
                Err(refusal) => connection.back.push_back(Frame::Reject(refusal)),
            },
            _ if !connection.far.is_alive() => {}
            Frame::Slice(slice) => {
                site.oracle.touch_owner(slice.transfer, slice.is_write);
                if slice.is_write {
                    site.oracle.arrive(slice.transfer, &slice.pieces);
                }
                if !slice.is_early {
                    connection.back.push_back(Frame::Slice(slice));
                }
            }
            Frame::Request(Request::Fence { tag, .. }) if self.bug == Some(Bug::SkipsFence) => {
                connection.back.push_back(Frame::Reply(Reply::Done { tag }));
            }
            Frame::Request(Request::Query { tag, .. }) if self.bug == Some(Bug::DeniesNotice) => {
                connection.back.push_back(Frame::Reply(Reply::Unseen { tag }));
            }
            Frame::Request(request) => {
                let io = &mut self.target_io(site.oracle);
                let handled = site.target.handle_request(site.now, path, request, io);
                assert!(handled.is_ok() || self.bug.is_some(), "{handled:?}");
            }
            _ => connection.far.close(),
        }
    }

    fn deliver_back(&mut self, index: usize, oracle: &mut Oracle) {
        let connection = &mut self.connections[index];
        let path = connection.path;
        let input = match connection.back.pop_front().expect("the move is possible") {
            _ if !connection.near.is_alive() => return,
            Frame::Accept => Input::Connected(path),
            Frame::Reject(refusal) => {
                connection.near = End::Gone;
                Input::Closed(path, Some(refusal))
            }
            Frame::Slice(slice) => {
                if !slice.is_write {
                    oracle.touch_initiator(slice.transfer);
                    oracle.arrive(slice.transfer, &slice.pieces);
                }
                connection.unacknowledged -= 1;
                connection.outstanding.pop_front();
                Input::Completed(path)
            }
            Frame::Reply(Reply::Recall { .. }) if self.bug == Some(Bug::ReleasesEarly) => {
                return connection.out.push_back(Frame::Request(Request::Released));
            }
            Frame::Reply(reply) => Input::Reply(path, reply),
            _ => return connection.near.close(),
        };
        self.inputs.push((connection.initiator, input));
    }
}

/// Either side's view of the devices.
pub(super) struct Io<'a> {
    devices: &'a mut Devices,
    oracle: &'a mut Oracle,
    initiator: usize,
}

impl Io<'_> {
    fn find(&mut self, path: PathId) -> Option<&mut Connection> {
        self.devices.connections.iter_mut().find(|connection| connection.path == path)
    }
}

/// Checks that a message finds a receive, however long those before it take to be handled.
fn assert_receive(queues: [&VecDeque<Frame>; 2]) {
    let is_message = |frame: &&Frame| matches!(frame, Frame::Request(_) | Frame::Reply(_));
    assert!(queues.into_iter().flatten().filter(is_message).count() <= WINDOW + 1);
}

impl TargetIo for Io<'_> {
    type Lease = usize;
    type Key = ();

    fn send(&mut self, path: PathId, reply: &Reply) {
        let mut reply = reply.clone();
        // So that a table takes several messages.
        if let Reply::Opened { opened, .. } = &mut reply {
            opened.words.truncate(16);
        }
        if let Some(connection) = self.find(path).filter(|it| it.far == End::Open) {
            connection.back.push_back(Frame::Reply(reply));
            assert_receive([&connection.back, &VecDeque::new()]);
        }
    }

    fn close(&mut self, path: PathId, _: Error) {
        self.find(path).expect("the owner has the path").far.close();
    }

    fn open_key(&mut self, _: PathId, _: &usize) -> Result<(Key, ()), Refusal> {
        self.devices.serial += 1;
        if self.devices.serial.is_multiple_of(23) {
            return Err(Refusal::Busy);
        }
        Ok((Key { needs_flush: self.devices.needs_flush, ..Key::default() }, ()))
    }

    fn end_key(&mut self, path: PathId, lease: LeaseId, (): ()) -> bool {
        let has_windows = self.devices.has_windows;
        if let Some(connection) = self.find(path).filter(|_| has_windows) {
            connection.invalidating.push_back(lease);
        }
        !has_windows
    }

    fn deliver(&mut self, lease: &usize, message: Vec<u8>) -> Result<(), Refusal> {
        self.devices.serial += 1;
        if self.devices.serial.is_multiple_of(13) {
            return Err(Refusal::Unread);
        }
        self.oracle.notice(*lease, usize::from_be_bytes(message.try_into().expect("a number")));
        Ok(())
    }

    fn ended(&mut self, lease: usize, _: Ending) {
        self.oracle.leases[lease].has_ended = true;
    }
}

impl InitiatorIo for Io<'_> {
    type User = usize;

    fn dial(&mut self, rail: usize, claim: Claim) -> Result<PathId> {
        self.devices.serial += 1;
        let path = self.devices.serial;
        self.devices.connections.push(Connection {
            path,
            initiator: self.initiator,
            rail,
            near: End::Open,
            far: End::Absent,
            posted: VecDeque::new(),
            out: [Frame::Hello(Hello { path, claim })].into(),
            back: VecDeque::new(),
            outstanding: VecDeque::new(),
            unacknowledged: 0,
            invalidating: VecDeque::new(),
        });
        Ok(path)
    }

    fn close(&mut self, path: PathId, _: Error) {
        if let Some(connection) = self.find(path) {
            connection.near.close();
        }
        if self.devices.bug == Some(Bug::InitiatorClosesEarly) {
            self.devices.inputs.push((self.initiator, Input::Closed(path, None)));
        }
    }

    fn send(&mut self, path: PathId, request: &Request) {
        if let Some(connection) = self.find(path).filter(|it| it.near == End::Open) {
            connection.posted.push_back(Frame::Request(request.clone()));
            assert_receive([&connection.posted, &connection.out]);
        }
    }

    fn room(&mut self, path: PathId) -> usize {
        let open = self.find(path).filter(|it| it.near.is_alive());
        open.map_or(0, |it| DEPTH - it.outstanding.iter().sum::<usize>())
    }

    fn distance(&self, path: PathId, _: &usize) -> u8 {
        self.devices.connections.iter().any(|it| it.path == path && it.rail == 2).into()
    }

    fn post(&mut self, path: PathId, &transfer: &usize, post: Post<'_>) -> Result<()> {
        assert!(post.pieces.len() < self.room(path), "a send queue was overrun");
        let is_write = post.direction == Direction::Write;
        let is_trusted = self.devices.bug == Some(Bug::TrustsEarlyCompletion);
        let is_early = is_write && (!post.confirms || is_trusted);
        let connection = self.find(path).expect("it has room");
        connection.outstanding.push_back(post.pieces.len() + 1);
        let slice = Slice { transfer, is_write, pieces: post.pieces.to_vec(), is_early };
        connection.posted.push_back(Frame::Slice(slice));
        Ok(())
    }

    fn notice_id(&mut self) -> NoticeId {
        self.devices.serial += 1;
        NoticeId { sender: self.initiator as u64, sequence: self.devices.serial }
    }

    fn finish(&mut self, transfer: usize, outcome: Result<Option<Arc<Table>>>) {
        self.oracle.finish(transfer, outcome.map(drop).map_err(|error| error.kind()));
    }
}
