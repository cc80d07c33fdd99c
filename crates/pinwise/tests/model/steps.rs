//! What can happen next, and doing it.

use std::time::Duration;

use pinwise::{
    Access, Arena, Buffer, ConnectionConfig, ErrorKind, Pool, RegionCache, RegionOptions, Request,
    Result, Wake,
};
use proptest::{prelude::*, strategy::Union};

use crate::{
    pair::{connect_through, contents},
    world::{ConnectedPair, Mark, Memory, World},
};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    NewPool,
    NewFixedPool,
    NewArena,
    NewCache,
    DropSource,
    FromPool,
    FromArena,
    FromCache,
    ExposeFromCache,
    KeepReady,
    HandOver,
    Expose,
    Share,
    Unshare,
    Release,
    Charge,
    Maintain,
    SetLimit,
    Connect,
    Disconnect,
    SharedReceives,
    Send,
    Lend,
    EndLoan,
    Uncover,
}

/// With their weights.
pub(crate) const ACTIONS: &[(u32, Action)] = &[
    (3, Action::NewPool),
    (1, Action::NewFixedPool),
    (1, Action::NewArena),
    (2, Action::NewCache),
    (2, Action::DropSource),
    (24, Action::FromPool),
    (4, Action::FromArena),
    (5, Action::FromCache),
    (4, Action::ExposeFromCache),
    (1, Action::KeepReady),
    (2, Action::HandOver),
    (4, Action::Expose),
    (3, Action::Share),
    (4, Action::Unshare),
    (22, Action::Release),
    (4, Action::Charge),
    (4, Action::Maintain),
    (1, Action::SetLimit),
    (3, Action::Connect),
    (1, Action::Disconnect),
    (1, Action::SharedReceives),
    (5, Action::Send),
    (7, Action::Lend),
    (5, Action::EndLoan),
    (16, Action::Uncover),
];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub(crate) action: Action,
    /// Choose among owners, sources, buffers and connections, and between an action's variants.
    which: [usize; 2],
    /// From 1 byte to 1 MiB, log-uniform.
    len: usize,
}

pub(crate) fn any_step() -> impl Strategy<Value = Step> {
    let actions = ACTIONS.iter().map(|&(weight, action)| (weight, Just(action))).collect();
    let len = (0..20u32).prop_flat_map(|power| (1usize << power)..=(2 << power));
    (Union::new_weighted(actions), [0..840usize, 0..840], len)
        .prop_map(|(action, which, len)| Step { action, which, len })
}

/// The chosen element, or else the step does not apply.
macro_rules! choose {
    (take $list:expr, $which:expr) => {
        match $list.len() {
            0 => return Ok(false),
            len => $list.swap_remove($which % len),
        }
    };
    ($list:expr, $which:expr) => {
        match $list.len() {
            0 => return Ok(false),
            len => &mut $list[$which % len],
        }
    };
}

impl World {
    /// Says whether there was anything to apply it to.
    pub(crate) fn apply(&mut self, Step { action, which: [i, j], len }: Step) -> Result<bool> {
        let owner = self.owners[i % self.owners.len()].clone();
        let shared = self.domains[0].charged_to(&owner);
        let domain = self.domains[j % 2].charged_to(&owner);
        let options = RegionOptions::new();
        let age = [Duration::ZERO, Duration::MAX][j / 2 % 2];
        match action {
            Action::NewPool => {
                let builder = Pool::builder(&shared).register(&domain).largest_class(256 << 10);
                self.pools.push(builder.ageing(age).build()?);
            }
            Action::NewFixedPool => {
                let builder = Pool::builder(&shared).fixed(len / 8, 1 + j % 4).fixed(100, 3);
                self.pools.push(builder.build()?);
            }
            Action::NewArena => self.arenas.push(Arena::new(&domain, len.max(64 << 10))?),
            Action::NewCache => {
                let builder = RegionCache::builder(&owner)
                    .max_regions(2 + j % 20)
                    .ageing(age)
                    .reuse_keys(j % 3 > 0);
                self.caches.push(builder.max_bytes(len.max(256 << 10)).build());
            }
            Action::DropSource => match j % 4 {
                0 => {
                    choose!(take self.pools, i);
                }
                1 => {
                    choose!(take self.arenas, i);
                }
                2 => {
                    choose!(take self.caches, i);
                }
                _ => choose!(self.caches, i).forget(&self.domains[1]),
            },
            Action::FromPool => {
                let buffer = choose!(self.pools, i).take(len)?;
                assert!(buffer.is_empty() && buffer.capacity() >= len);
                self.adopt(buffer);
            }
            Action::FromArena => {
                let buffer = choose!(self.arenas, i).take_zeroed(len)?;
                self.adopt(buffer);
            }
            Action::FromCache => {
                let buffer = choose!(self.caches, i).take(&domain, len, options)?;
                self.adopt(buffer);
            }
            Action::ExposeFromCache => {
                let exposed =
                    choose!(self.caches, i).expose(&domain, len, Access::WRITE, options)?;
                assert!(contents(&exposed) == vec![0; len], "a new region holds old bytes");
                let mark = self.mark(exposed.remote().address() as usize, len);
                exposed.write_at(0, &mark.bytes())?;
                self.held.push((Memory::Exposed(exposed), mark));
            }
            Action::KeepReady => {
                let access = [Access::empty(), Access::WRITE][j / 2 % 2];
                choose!(self.caches, i).keep_ready(&domain, len, access, options, 1..=2)?;
            }
            Action::HandOver => {
                let mut buffer = Buffer::from(vec![0; len]);
                buffer.register(&domain)?;
                self.adopt(buffer);
            }
            Action::Expose => {
                let Some((buffer, mark)) = self.any_buffer(i) else { return Ok(false) };
                match buffer.expose(&domain, Access::READ | Access::WRITE) {
                    Ok(exposed) => self.held.push((Memory::Exposed(exposed), mark)),
                    Err(refused) => return self.hand_back(refused, mark),
                }
            }
            Action::Share => {
                let Some((buffer, mark)) = self.any_buffer(i) else { return Ok(false) };
                let memory = match j % 2 {
                    0 => Memory::Frozen(buffer.freeze()),
                    _ => Memory::Bytes(buffer.into()),
                };
                self.held.push((memory, mark));
            }
            Action::Unshare => {
                let is_shared =
                    |memory: &Memory| matches!(memory, Memory::Frozen(_) | Memory::Exposed(_));
                let (buffer, mark) = match self.any(i, is_shared) {
                    Some((Memory::Frozen(frozen), mark)) => (frozen.thaw().unwrap(), mark),
                    Some((Memory::Exposed(exposed), mark)) => (exposed.revoke().unwrap(), mark),
                    _ => return Ok(false),
                };
                self.held.push((Memory::Buffer(buffer), mark));
            }
            Action::Release => {
                let (memory, mark) = choose!(take self.held, i);
                memory.verify(&mark);
            }
            Action::Charge if j % 2 == 0 => {
                let charge = choose!(take self.charges, i);
                drop(charge);
            }
            Action::Charge => {
                let is_reserved = self.reserve_left(&owner) >= len;
                let charge = owner.charge(len).inspect_err(|_| {
                    assert!(!is_reserved, "an owner was refused its reserve");
                    self.budget.release_idle();
                    assert!(owner.available() < len, "idle memory did not go first");
                })?;
                self.charges.push(charge);
            }
            Action::Maintain => {
                self.budget.maintain();
                self.a.worker.arm(Wake::Any)?;
            }
            Action::SetLimit => self.budget.set_limit(self.most - len.min(self.most))?,
            Action::Connect => {
                let config = ConnectionConfig::new().domain(&shared).receive_depth(2);
                let config = config.send_depth(2 + j as u32 % 30);
                let to_b = self.a.worker.create(&config)?;
                let to_a = self.b.worker.create(&config)?;
                self.a.events.clear();
                self.b.events.clear();
                connect_through(&mut self.a, &to_b, &mut self.b, &to_a, &self.listener);
                self.pairs.push(ConnectedPair { to_b, to_a, loans: Vec::new() });
            }
            Action::Disconnect => {
                let ConnectedPair { to_b, to_a, mut loans } = choose!(take self.pairs, i);
                self.a.worker.disconnect(&to_b)?;
                self.a.closed(&mut self.b);
                self.b.closed(&mut self.a);
                // One loan is revoked after the end, and the others go with the connection.
                if let Some((loan, mark)) = loans.pop() {
                    self.a.worker.revoke(loan, 0).unwrap();
                    self.comes_back(mark);
                }
                drop((to_b, to_a, loans));
            }
            Action::SharedReceives => {
                let queue = self.b.worker.create_shared_receives(&domain, 1 + j as u32, 1)?;
                self.shared_receives = Some(queue);
            }
            Action::Send => return self.send(i, j),
            Action::Uncover => return self.uncover([i, j], len),
            Action::Lend => return self.lend(i, j),
            Action::EndLoan => {
                let (loan, mark) = choose!(take choose!(self.pairs, j).loans, i);
                if len % 4 > 0 {
                    self.a.worker.revoke(loan, 0).unwrap();
                    self.comes_back(mark);
                } else {
                    drop(loan);
                    self.announce(j % self.pairs.len());
                }
            }
        }
        Ok(true)
    }

    /// Sends one buffer into another that is at least as large.
    fn send(&mut self, i: usize, j: usize) -> Result<bool> {
        choose!(self.pairs, j);
        let mut both: Vec<_> = [i, j].into_iter().filter_map(|k| self.any_buffer(k)).collect();
        both.sort_by_key(|(buffer, _)| buffer.len());
        let domain = &self.domains[0];
        let registered = both.iter_mut().try_for_each(|(buffer, _)| buffer.register(domain));
        if registered.is_err() || both.len() < 2 {
            self.held.extend(both.into_iter().map(|(buffer, mark)| (Memory::Buffer(buffer), mark)));
            return registered.map(|()| false);
        }
        let [(message, sent), (inbox, _)] = both.try_into().unwrap();
        let pair = &self.pairs[j % self.pairs.len()];
        self.b.worker.receive(&pair.to_a, inbox, 0).unwrap();
        self.a.worker.post(&pair.to_b, Request::send(message)).unwrap();
        let inbox = self.b.done(&mut self.a).into_buffer().unwrap();
        assert!(inbox[..] == sent.bytes());
        self.comes_back(sent);
        self.keep(inbox);
        Ok(true)
    }

    /// Lends a buffer of `a`'s, which `b` then overwrites.
    fn lend(&mut self, i: usize, j: usize) -> Result<bool> {
        choose!(self.pairs, j);
        let pair = j % self.pairs.len();
        let Some((buffer, mark)) = self.any_buffer(i) else { return Ok(false) };
        let mut loan = match self.a.worker.lend(&self.pairs[pair].to_b, buffer, Access::WRITE) {
            Ok(loan) => loan,
            Err(refused) => return self.hand_back(refused, mark),
        };
        if i.is_multiple_of(3) {
            loan.offer_invalidation();
        }
        self.announce(pair);
        let mark = Mark { first: !mark.first, ..mark };
        let to_a = &self.pairs[pair].to_a;
        let first = [mark.first];
        self.b.worker.post(to_a, Request::write(&first, loan.remote()).signalled(false)).unwrap();
        self.b.worker.post(to_a, Request::read((), Default::default())).unwrap();
        self.b.done(&mut self.a);
        self.pairs[pair].loans.push((loan, mark));
        Ok(true)
    }

    /// A message from `a`, whose completion shows that all before it is done.
    pub(crate) fn announce(&mut self, pair: usize) {
        let ConnectedPair { to_b, to_a, .. } = &self.pairs[pair];
        self.a.pump();
        self.b.worker.receive(to_a, (), 0).unwrap();
        self.a.worker.post(to_b, Request::send(())).unwrap();
        self.a.done(&mut self.b);
        self.b.done(&mut self.a);
    }

    /// Checks that a failure is one that limits or injected faults explain, and returns its kind.
    pub(crate) fn excuse(&self, error: &pinwise::Error) -> ErrorKind {
        match error.kind() {
            ErrorKind::OverBudget | ErrorKind::SystemLimit => {}
            ErrorKind::DeviceLimit => assert!(self.faults.state().refusals > 0, "{error}"),
            _ => panic!("{error:?}"),
        }
        error.kind()
    }
}
