//! The leader: it gathers the hosts, runs the rounds that the [rules](crate::rules) ask for, and tells
//! them what came of each.
//!
//! It has one thread, and a task and a socket for each host. It moves no RDMA traffic itself.

mod exchange;
mod gather;
mod member;

use std::{cell::RefCell, collections::HashMap, rc::Rc, time::Duration};

use pinwise::{Device, Error, ErrorKind, Result};
use pinwise_base::system::RAISE_DESCRIPTORS;
use pinwise_bench::raise_descriptor_limit;
use tokio::{task::JoinSet, time::sleep};

use self::{gather::Seat, member::Member};
use crate::{
    Config, Job, net,
    rules::{Host, Progress, Report, Test},
    wire::{Description, Plan},
};

/// Descriptors besides one for each host: the listener, lookups, and rank 0's own cards and links.
const SPARE_DESCRIPTORS: usize = 256;
/// How often the observer is called.
const TICK: Duration = Duration::from_millis(50);
/// A launcher that ends a job signals all ranks at once. Those that die this close to the leader's own
/// signal are not blamed.
const SAME_SIGNAL: Duration = Duration::from_millis(200);
/// How long the hosts have to hear that the test is over.
const FAREWELL: Duration = Duration::from_secs(1);

/// The hosts of a test.
#[derive(Clone, Copy, Debug)]
pub enum Hosts<'a> {
    /// Each runs `pinwise bench serve`, on `port` unless its name has another.
    Servers {
        /// `HOST` or `HOST:PORT`.
        names: &'a [String],
        /// The default port.
        port: u16,
    },
    /// The ranks of a job, of which this process is rank 0.
    Ranks(&'a Job),
}

/// How far a test is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Hosts are still awaited.
    Gathering {
        /// Those that are accounted for.
        here: usize,
        /// All of them.
        of: usize,
    },
    /// A round has begun.
    Testing(Progress),
}

/// Who watches a test.
pub trait Observer {
    /// The test has come to `stage`.
    fn progress(&self, stage: Stage);
    /// It is called many times a second. False ends the test early, with a report of what is known.
    fn tick(&self) -> bool;
}

/// What the tasks of all pairs share.
struct Fabric {
    plan: Plan,
    /// By rank. None never joined.
    members: Vec<Option<Member>>,
    /// By rank and card.
    is_soft: Vec<Vec<bool>>,
    /// Whether the test is of `soft` because no host has an RDMA device.
    has_fallen_back: bool,
    /// Whether a host may ask for traffic at any address.
    trusts_addresses: bool,
    /// Whether every host has a core of its own. Latencies compare only if all are taken one way.
    spins: bool,
    test: RefCell<Test>,
}

/// Tests the fabric between `hosts`. A host or a link that fails is a finding of the report, and no error.
pub fn lead(hosts: Hosts<'_>, config: &Config, observer: &dyn Observer) -> Result<Report> {
    config.plan.check()?;
    let count = match hosts {
        Hosts::Servers { names, .. } => names.len(),
        Hosts::Ranks(job) => job.size as usize,
    };
    allow_descriptors(count)?;
    net::block_on(async {
        let gathering = async {
            match hosts {
                Hosts::Servers { names, port } => {
                    Ok(gather::servers(names, port, config, observer).await)
                }
                Hosts::Ranks(job) => gather::ranks(job, config, observer).await,
            }
        };
        let stopped = || Error::new(ErrorKind::Cancelled, "the test was ended before it began");
        let seats = unless_stopped(observer, gathering).await.ok_or_else(stopped)??;
        let trusts_addresses = match hosts {
            // Each server has its own `--allow`.
            Hosts::Servers { .. } => true,
            Hosts::Ranks(job) => job.secret.is_some() || !config.allow.is_empty(),
        };
        let fabric = Rc::new(Fabric::new(seats, config, trusts_addresses));
        let mut tasks = JoinSet::new();
        unless_stopped(observer, fabric.run_rounds(&mut tasks, observer)).await;
        tasks.shutdown().await;
        let Ok(fabric) = Rc::try_unwrap(fabric) else { unreachable!("every task has ended") };
        Ok(fabric.finish().await)
    })
}

/// The usual soft limit of 1024 is too low for a large test, and the usual hard one is not.
fn allow_descriptors(hosts: usize) -> Result<()> {
    let limit = raise_descriptor_limit();
    let needed = hosts + SPARE_DESCRIPTORS;
    if limit >= needed {
        return Ok(());
    }
    let message =
        format!("leading {hosts} hosts takes {needed} descriptors, and the limit is {limit}");
    Err(Error::new(ErrorKind::SystemLimit, message).with_help(RAISE_DESCRIPTORS))
}

async fn unless_stopped<T>(observer: &dyn Observer, work: impl Future<Output = T>) -> Option<T> {
    let stopped = async {
        while observer.tick() {
            sleep(TICK).await;
        }
    };
    tokio::select! {
        biased;
        () = stopped => None,
        outcome = work => Some(outcome),
    }
}

fn each_has_a_core<'a>(descriptions: impl Iterator<Item = &'a Description>) -> bool {
    let mut sharers: HashMap<u64, u32> = HashMap::new();
    let mut fit = descriptions.map(|description| {
        let count = sharers.entry(description.core_set).or_default();
        *count += 1;
        *count <= description.cores
    });
    fit.all(|fits| fits)
}

impl Fabric {
    fn new(seats: Vec<Seat>, config: &Config, trusts_addresses: bool) -> Self {
        let described = || seats.iter().flat_map(|seat| &seat.joined).map(|(_, it)| it);
        let spins = each_has_a_core(described());
        let is_card = |card: &crate::rules::Card| card.device != Device::SOFT;
        let has_cards = described().any(|it| it.host.cards.iter().any(is_card));
        let has_fallen_back = !has_cards && described().any(|it| it.is_fallback);

        let mut hosts = Vec::new();
        let mut members = Vec::new();
        let mut losses = Vec::new();
        for (Seat { name, joined }, rank) in seats.into_iter().zip(0..) {
            let mut host = Host::default();
            match joined {
                Ok((member, description)) => {
                    host = description.host;
                    if description.is_fallback && has_cards {
                        member.expel("it has no RDMA device; run `pinwise doctor` there");
                        host.cards.clear();
                    }
                    members.push(Some(member));
                }
                Err(lost) => {
                    losses.push((rank, lost));
                    members.push(None);
                }
            }
            host.name = name.unwrap_or(host.name);
            hosts.push(host);
        }
        let soft_cards = |host: &Host| host.cards.iter().map(|card| !is_card(card)).collect();
        let is_soft = hosts.iter().map(soft_cards).collect();
        let mut test = Test::new(hosts, config.settings.clone());
        for (rank, (loss, why)) in losses {
            test.lose(rank, loss, &why);
        }
        let plan = config.plan.clone();
        Self {
            plan,
            members,
            is_soft,
            has_fallen_back,
            trusts_addresses,
            spins,
            test: RefCell::new(test),
        }
    }

    async fn run_rounds(self: &Rc<Self>, tasks: &mut JoinSet<()>, observer: &dyn Observer) {
        let mut is_reported = vec![false; self.members.len()];
        loop {
            self.report_losses(&mut is_reported).await;
            let Some(round) = self.test.borrow_mut().next_round() else { return };
            observer.progress(Stage::Testing(self.test.borrow().progress()));
            for pair in round.pairs {
                let fabric = self.clone();
                tasks.spawn_local(async move {
                    fabric.test_pair(&pair, round.retest).await;
                });
            }
            while let Some(ended) = tasks.join_next().await {
                ended.expect("the test of a pair does not panic");
            }
        }
    }

    async fn report_losses(&self, is_reported: &mut [bool]) {
        let lost = |rank: usize| self.members[rank].as_ref()?.lost();
        let ranks = 0..self.members.len();
        if ranks.clone().all(|rank| is_reported[rank] || lost(rank).is_none()) {
            return;
        }
        sleep(SAME_SIGNAL).await;
        for rank in ranks {
            if let Some((loss, why)) = lost(rank).filter(|_| !is_reported[rank]) {
                self.test.borrow_mut().lose(rank as u32, *loss, why);
                is_reported[rank] = true;
            }
        }
    }

    async fn finish(self) -> Report {
        let mut farewells = JoinSet::new();
        for member in self.members.into_iter().flatten() {
            farewells.spawn_local(async move { member.dismiss(FAREWELL).await });
        }
        farewells.join_all().await;
        let mut report = self.test.into_inner().finish();
        let mut is_soft = self.is_soft.iter().flatten().peekable();
        if is_soft.peek().is_some() && is_soft.all(|&is_soft| is_soft) {
            let why = if self.has_fallen_back { "no host has an RDMA device, so " } else { "" };
            report.notes.push(format!("{why}no card was tested, only `soft`, which is TCP"));
        }
        report
    }
}
