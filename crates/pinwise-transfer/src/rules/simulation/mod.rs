//! The rules in virtual time: an owner and two initiators, over rails that stall and fail.
//!
//! A schedule is a series of choices, from a seed or from a fuzzer. `devices` models QPs and the network,
//! in which bytes outlive the QP that sent them. `oracle` is told of every byte that moves, and holds the
//! promises. A [`Bug`] breaks one thing that they rest on, to show that the oracle notices.

mod devices;
mod oracle;
#[cfg(test)]
mod tests;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use pinwise::{Budget, Error, ErrorKind, Owner};

use self::{
    devices::{Devices, Input, Site},
    oracle::Oracle,
};
use super::{
    Direction, GRACE,
    initiator::{Order, Peer, Timeouts},
    target::{Ending, Offer, Target},
    walk::Plan,
};
use crate::{Ranges, wire::Claim};

const BUDGET: usize = 1 << 20;
const TIMEOUTS: Timeouts =
    Timeouts { stall: Duration::from_millis(8), idle: Duration::from_millis(70) };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Bug {
    /// The owner hears of a QP's end while bytes can still land through it.
    OwnerClosesEarly,
    /// The initiator does.
    InitiatorClosesEarly,
    /// A recall is confirmed before its slices have drained.
    ReleasesEarly,
    /// A fence is confirmed, and the lost path left open.
    SkipsFence,
    /// A query is told that its notice has not arrived.
    DeniesNotice,
    /// A write counts as placed once it has left.
    TrustsEarlyCompletion,
}

/// A script's bytes, and then numbers from a seed.
struct Choices<'a> {
    script: &'a [u8],
    state: u64,
}

impl Choices<'_> {
    fn below(&mut self, bound: usize) -> usize {
        if let Some(&byte) = self.script.split_off_first() {
            return usize::from(byte) % bound;
        }
        // A linear congruential generator, whose high bits are the good ones.
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.state >> 33) as usize % bound
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// `count` pages out of twice as many, of which some are neighbours.
    fn pages(&mut self, count: usize, page_bytes: u64) -> Ranges {
        let mut pages: Vec<_> = (0..2 * count as u64).collect();
        for _ in 0..self.below(count + 1) {
            pages.swap(self.below(count), self.below(2 * count));
        }
        pages.truncate(count);
        if self.below(2) == 0 {
            return Ranges::pages(pages, page_bytes);
        }
        let offsets: Vec<_> = pages.iter().map(|page| page * page_bytes).collect();
        Ranges::new(offsets, vec![page_bytes; count]).expect("they are as many")
    }
}

struct Initiator {
    rules: Peer<usize>,
    /// While it is stopped its card works on, and its inputs wait.
    is_stopped: bool,
    inputs: VecDeque<Input>,
}

struct World<'a> {
    choices: Choices<'a>,
    now: Instant,
    owner: Owner,
    engine: u64,
    target: Target<usize, ()>,
    initiators: [Initiator; 2],
    devices: Devices,
    oracle: Oracle,
}

impl<'a> World<'a> {
    fn new(mut choices: Choices<'a>, bug: Option<Bug>) -> Self {
        let now = Instant::now();
        let owner = Budget::new(BUDGET).owner("simulation");
        let rails = 1 + choices.below(3);
        let devices = Devices::new(rails, &mut choices, bug);
        let initiator = |seed| Initiator {
            rules: Peer::new(now, rails, TIMEOUTS, seed, &owner),
            is_stopped: false,
            inputs: VecDeque::new(),
        };
        Self {
            choices,
            now,
            engine: 1,
            target: Target::new(1, false, TIMEOUTS.idle, &owner),
            initiators: [initiator(1), initiator(2)],
            devices,
            oracle: Oracle::default(),
            owner,
        }
    }

    fn lease(&mut self, lifetime: Option<Duration>) -> usize {
        let count = self.choices.pick(&[1, 2, 6, 20]);
        let page_bytes = self.choices.pick(&[64, 24 << 10, 100_000]);
        let ranges = self.choices.pages(count, page_bytes);
        let user = self.oracle.leases.len();
        let id = 1 << 127 | user as u128;
        self.oracle.add_lease(Claim { engine: self.engine, lease: id }, &ranges);
        let expiry = lifetime.map(|lifetime| self.now + lifetime);
        let io = &mut self.devices.target_io(&mut self.oracle);
        self.target.offer(self.now, Offer { id, ranges, expiry, listing: None, user }, io);
        user
    }

    fn revoke(&mut self, lease: usize) {
        let id = self.oracle.leases[lease].claim.lease;
        let io = &mut self.devices.target_io(&mut self.oracle);
        self.target.revoke(self.now, id, Ending::Revoked, io);
    }

    fn submit(&mut self, initiator: usize, lease: usize, timeout: Duration) -> usize {
        let claim = self.oracle.leases[lease].claim;
        let ranges = &self.oracle.leases[lease].ranges;
        let lease_bytes = ranges.bytes();
        let direction = self.choices.pick(&[Direction::Write, Direction::Write, Direction::Read]);
        let local = self.choices.pages(2 * ranges.count(), ranges.get(0).1 / 2);
        let half = lease_bytes / 2;
        let halves = self.choices.pick(&[[0, half], [half, 0]]);
        let remote = Ranges::new(halves, [half; 2]).expect("they are as many");
        let plan = Plan { direction, local, remote, lease_bytes };
        let has_notice = self.choices.below(4) > 0;
        let user = self.oracle.add_transfer(initiator, lease, &plan, has_notice);
        let notice = has_notice.then(|| user.to_be_bytes().to_vec());
        let deadline = self.now + timeout;
        let order = Order { claim, plan: Some(plan), is_fresh: false, notice, deadline };
        self.initiators[initiator].rules.start(self.now, order, user);
        self.run_initiator(initiator, true);
        user
    }

    /// One of the latest few of `count` things.
    fn recent(&mut self, count: usize) -> Option<usize> {
        count.checked_sub(1 + self.choices.below(3))
    }

    /// What a program or the world does of its own accord.
    fn act(&mut self) {
        let millis = Duration::from_millis;
        let initiator = self.choices.below(3) / 2;
        let is_running = !self.initiators[initiator].is_stopped;
        match self.choices.below(32) {
            0..4 => {
                let lifetime = self.choices.pick(&[None, None, Some(millis(4)), Some(millis(30))]);
                self.lease(lifetime);
            }
            4..16 if is_running => {
                let lease =
                    self.recent(self.oracle.leases.len()).unwrap_or_else(|| self.lease(None));
                let timeout = self.choices.pick(&[millis(3), millis(200), millis(200)]);
                self.submit(initiator, lease, timeout);
            }
            16..19 => {
                if let Some(lease) = self.recent(self.oracle.leases.len()) {
                    self.revoke(lease);
                }
            }
            19..21 if is_running => {
                let transfer = self.recent(self.oracle.transfers.len());
                let cause = Error::new(ErrorKind::Cancelled, "cancelled");
                self.initiators[initiator]
                    .rules
                    .cancel(self.now, &cause, |&it| Some(it) == transfer);
                self.run_initiator(initiator, true);
            }
            21..24 => self.devices.stall_or_resume(&mut self.choices),
            24..28 => self.devices.lose_an_end(&mut self.choices),
            28 => self.initiators[initiator].is_stopped = true,
            29 if self.choices.below(3) == 0 => self.restart(),
            30 => self.now += GRACE,
            _ => self.initiators[initiator].is_stopped = false,
        }
    }

    fn restart(&mut self) {
        self.engine += 1;
        self.target = Target::new(self.engine, false, TIMEOUTS.idle, &self.owner);
        self.devices.restart_owner();
        for lease in &mut self.oracle.leases {
            lease.has_ended = true;
        }
    }

    /// Gives an initiator its inputs, its timer and a pump, as the driver does in a turn.
    fn run_initiator(&mut self, index: usize, is_touched: bool) {
        let Initiator { rules, is_stopped: false, inputs } = &mut self.initiators[index] else {
            return;
        };
        let is_due = rules.alarm().is_some_and(|alarm| alarm <= self.now);
        if !is_touched && !is_due && inputs.is_empty() {
            return;
        }
        for input in inputs.drain(..) {
            match input {
                Input::Connected(path) => rules.handle_connected(path),
                Input::Completed(path) => rules.handle_completion(self.now, path),
                Input::Reply(path, reply) => rules.handle_reply(self.now, path, reply).unwrap(),
                Input::Closed(path, refusal) => {
                    let cause = Error::new(ErrorKind::Disconnected, "closed");
                    rules.handle_closed(self.now, path, cause, refusal);
                }
            }
        }
        let io = &mut self.devices.initiator_io(index, &mut self.oracle);
        if is_due {
            rules.handle_timer(self.now, io);
        }
        rules.pump(self.now, io);
    }

    /// Lets one thing happen in a device or the network, and says whether there was any.
    fn step(&mut self) -> bool {
        let site = Site { now: self.now, target: &mut self.target, oracle: &mut self.oracle };
        let mut has_moved = self.devices.step(site, &mut self.choices);
        self.now += Duration::from_micros(40);
        if self.target.alarm().is_some_and(|alarm| alarm <= self.now) {
            self.target.handle_timer(self.now, &mut self.devices.target_io(&mut self.oracle));
            has_moved = true;
        }
        for (index, input) in self.devices.inputs.drain(..) {
            self.initiators[index].inputs.push_back(input);
        }
        for index in 0..2 {
            self.run_initiator(index, false);
        }
        has_moved || self.devices.has_work()
    }

    /// Runs with no new faults until `is_done`, which must come within `limit`.
    fn run_until(&mut self, what: &str, limit: Duration, is_done: impl Fn(&Self) -> bool) {
        // Work takes virtual time too, but only waiting counts against the limit.
        let mut waited = Duration::ZERO;
        for _ in 0..100_000 {
            if is_done(self) {
                return;
            }
            if !self.step() && !is_done(self) {
                let running = self.initiators.iter().filter(|it| !it.is_stopped);
                let alarms = running.filter_map(|it| it.rules.alarm()).chain(self.target.alarm());
                let next = alarms.min().unwrap_or_else(|| panic!("stuck before {what}"));
                waited += next.saturating_duration_since(self.now);
                assert!(waited <= limit, "waited {waited:?} for {what}");
                self.now = self.now.max(next);
            }
        }
        panic!("went round in circles before {what}");
    }

    fn run(mut self) -> Oracle {
        for _ in 0..24 {
            self.act();
            for _ in 0..self.choices.pick(&[0, 2, 6, 30]) {
                if !self.step() {
                    break;
                }
            }
        }
        // Whatever is stalled or stopped, a revocation ends in time.
        let last = self.oracle.leases.len().checked_sub(1);
        if let Some(lease) = last.filter(|_| self.choices.below(2) == 0) {
            self.revoke(lease);
            self.run_until("a revocation", GRACE, |world| world.oracle.leases[lease].has_ended);
        }

        // Once the faults have passed, every transfer ends, and a new one succeeds.
        self.devices.resume_all();
        for initiator in &mut self.initiators {
            initiator.is_stopped = false;
        }
        let second = Duration::from_secs(1);
        self.run_until("the transfers' ends", second, |world| world.oracle.have_all_ended());
        let lease = self.lease(None);
        let transfer = self.submit(0, lease, 5 * second);
        self.run_until("the last transfer", 2 * second, |world| world.oracle.have_all_ended());
        assert_eq!(self.oracle.transfers[transfer].outcome, Some(Ok(())), "the pair is wedged");

        for lease in 0..self.oracle.leases.len() {
            self.revoke(lease);
        }
        self.run_until("idle paths to close", second, |world| world.devices.is_empty());
        assert!(self.oracle.leases.iter().all(|lease| lease.has_ended));
        assert_eq!(self.owner.available(), BUDGET, "memory is still charged");
        self.oracle
    }
}

/// Runs the schedule that a fuzzer's bytes choose.
#[cfg(fuzzing)]
pub fn schedule(script: &[u8]) {
    World::new(Choices { script, state: 0 }, None).run();
}
