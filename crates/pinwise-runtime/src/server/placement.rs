//! Which of a server's workers answers a request to connect.
//!
//! A connection stays with its worker, and nothing shows beforehand whether it will be busy. So
//! connections are spread while they are still idle, and measured load only corrects that. All of this
//! runs on the worker that listens.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use pinwise::{Device, Incoming, Result};

use super::load::Load;
use crate::{Context, connections::Search, count::Unit, inbox::Inbox};

/// After a worker has failed to start, no other is tried for this long.
const PAUSE: Duration = Duration::from_secs(1);

/// Keeps the requests with one [key](crate::Handler::affinity) coming to one worker, while it or a
/// clone lives. Each connection that was made for such a request holds one.
#[derive(Clone, Debug)]
pub struct Affinity {
    _tie: Arc<Tie>,
}

#[derive(Debug)]
struct Tie {
    worker: usize,
    /// Keeps that worker from retiring.
    _unit: Option<Unit>,
}

/// What a request brings along to its worker.
#[derive(Default)]
pub(crate) struct Ticket {
    /// Counts the request among the worker's connections until it has been answered.
    _unit: Option<Unit>,
    pub(crate) affinity: Option<Affinity>,
}

/// A request that the allow list has admitted.
pub(crate) struct Arrival {
    pub(crate) incoming: Incoming,
    pub(crate) ticket: Ticket,
    /// It has found no room on its worker, and only visits this one.
    pub(crate) search: Option<Box<Search>>,
}

impl Arrival {
    /// A request for the handler that listens, which is the only one.
    pub(crate) fn unplaced(incoming: Incoming) -> Self {
        Self { incoming, ticket: Ticket::default(), search: None }
    }
}

pub(super) struct Member {
    inbox: Arc<Inbox>,
    load: Arc<Load>,
}

impl Member {
    pub(super) fn enlist(cx: &mut Context<'_>, may_retire: bool) -> Self {
        Self { inbox: cx.state.inbox.clone(), load: cx.state.load.start(cx.state.now, may_retire) }
    }
}

type StartWorker = Box<dyn FnMut(usize, &Device) -> Result<Member> + Send>;

pub(crate) struct Placement {
    /// By their numbers. The first is the one that listens.
    workers: Vec<Option<Member>>,
    limit: usize,
    start_worker: StartWorker,
    paused_until: Option<Instant>,
    affinities: HashMap<u128, Weak<Tie>>,
    /// The size of that table at which its dead entries are removed.
    prune_at: usize,
}

impl Placement {
    pub(super) fn new(limit: usize, first: Member, start_worker: StartWorker) -> Self {
        Self {
            workers: vec![Some(first)],
            limit,
            start_worker,
            paused_until: None,
            affinities: HashMap::new(),
            prune_at: 0,
        }
    }

    /// Sends a request to another worker, or returns it for this one.
    pub(crate) fn place(
        &mut self,
        incoming: Incoming,
        key: Option<u128>,
        now: Instant,
    ) -> Option<Arrival> {
        let mut tie = key.and_then(|key| self.affinities.get(&key)?.upgrade());
        let (index, unit) = loop {
            let index = match &tie {
                Some(tie) => tie.worker,
                None => self.choose(incoming.device(), now),
            };
            // This fails only if the worker has just retired, which the first never does.
            match self.member(index).and_then(|member| member.load.connections.take()) {
                Some(unit) => break (index, unit),
                None => tie = None,
            }
        };
        let tie = tie.or_else(|| Some(self.tie(key?, index)));
        let ticket = Ticket { _unit: Some(unit), affinity: tie.map(|_tie| Affinity { _tie }) };
        let arrival = Arrival { incoming, ticket, search: None };
        if index == 0 {
            return Some(arrival);
        }
        self.member(index)?.inbox.hand_over(arrival);
        None
    }

    fn member(&self, index: usize) -> Option<&Member> {
        self.workers.get(index)?.as_ref()
    }

    fn tie(&mut self, key: u128, worker: usize) -> Arc<Tie> {
        // Peers choose the keys, so the table must stay within a multiple of the live ones.
        if self.affinities.len() >= self.prune_at {
            self.affinities.retain(|_, tie| tie.strong_count() > 0);
            self.affinities.shrink_to_fit();
            self.prune_at = 2 * self.affinities.len() + 16;
        }
        let unit = self.member(worker).and_then(|member| member.load.affinities.take());
        let tie = Arc::new(Tie { worker, _unit: unit });
        self.affinities.insert(key, Arc::downgrade(&tie));
        tie
    }

    fn choose(&mut self, device: &Device, now: Instant) -> usize {
        for worker in &mut self.workers {
            worker.take_if(|member| member.load.connections.is_sealed());
        }
        let members = self.workers.iter().enumerate();
        let loads = members.filter_map(|(index, member)| Some((index, &member.as_ref()?.load)));
        let samples: Vec<_> = loads
            .map(|(index, load)| {
                let connections = load.connections.get();
                // Whatever kept a worker with no connections busy has gone.
                let percent_busy = if connections > 0 { load.percent_busy(now) } else { 0 };
                Sample { index, connections, percent_busy }
            })
            .collect();
        let best = least_loaded(&samples);
        let may_start = samples.len() < self.limit && self.paused_until.is_none_or(|at| now >= at);
        if may_start && wants_another(best, samples.len()) {
            return self.start(device, now).unwrap_or(best.index);
        }
        best.index
    }

    fn start(&mut self, device: &Device, now: Instant) -> Option<usize> {
        let index = self.workers.iter().position(Option::is_none).unwrap_or(self.workers.len());
        match (self.start_worker)(index, device) {
            Ok(member) => {
                tracing::debug!(worker = index, "started a worker");
                self.workers.resize_with(self.workers.len().max(index + 1), || None);
                self.workers[index] = Some(member);
                Some(index)
            }
            Err(error) => {
                tracing::warn!(worker = index, %error, "cannot start another worker");
                self.paused_until = Some(now + PAUSE);
                None
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Sample {
    index: usize,
    connections: usize,
    percent_busy: usize,
}

/// Each connection of a fully busy worker weighs as four idle ones. Going by busyness alone would
/// send a whole burst of newcomers to the one worker that is idle at that moment.
fn least_loaded(samples: &[Sample]) -> Sample {
    let weight =
        |it: &&Sample| it.connections.saturating_add(1).saturating_mul(100 + 3 * it.percent_busy);
    *samples.iter().min_by_key(weight).expect("the first worker never retires")
}

/// Whether a newcomer should have a new worker, as even the `best` of those `running` has enough.
///
/// The first 8 connections get a worker each. From there n idle connections get about 2√n.
fn wants_another(best: Sample, running: usize) -> bool {
    best.percent_busy >= 50 || best.connections >= (running / 4).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The connections of each worker after `count` more idle ones have come.
    fn spread(mut samples: Vec<Sample>, count: usize, limit: usize) -> Vec<usize> {
        for _ in 0..count {
            let best = least_loaded(&samples);
            if samples.len() < limit && wants_another(best, samples.len()) {
                samples.push(Sample { index: samples.len(), connections: 1, percent_busy: 0 });
            } else {
                samples[best.index].connections += 1;
            }
        }
        samples.iter().map(|it| it.connections).collect()
    }

    fn worker(index: usize, connections: usize, percent_busy: usize) -> Sample {
        Sample { index, connections, percent_busy }
    }

    #[test]
    fn a_burst_of_idle_connections_is_spread_evenly() {
        let idle = || vec![worker(0, 0, 0)];
        assert_eq!(spread(idle(), 1, 64), [1]);
        assert_eq!(spread(idle(), 8, 64), [1; 8]);
        assert_eq!(spread(idle(), 100, 2), [50, 50]);
        assert_eq!(spread(idle(), 100, 64).len(), 20);
    }

    #[test]
    fn a_busy_worker_gets_fewer_but_not_none() {
        assert_eq!(spread(vec![worker(0, 1, 100), worker(1, 1, 0)], 5, 2), [1, 6]);
        assert_eq!(spread(vec![worker(0, 1, 100), worker(1, 1, 0)], 48, 2), [10, 40]);
    }

    #[test]
    fn busy_workers_call_for_another_however_few_their_connections() {
        let busy = (0..16).map(|index| worker(index, 1, 90)).collect();
        assert_eq!(spread(busy, 1, 64).len(), 17);
    }
}
