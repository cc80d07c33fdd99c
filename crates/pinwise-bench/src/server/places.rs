//! The places of a server's clients, and what each may take. This is arithmetic under one lock.
//!
//! Of each resource every place has an equal part that nobody else can take. A client that needs
//! more borrows from the spare part, first come, first served. So a greedy client can be the reason
//! why a large test is refused, but never a small one.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex},
};

use pinwise::{ByteSize, Result};
use pinwise_base::sync::lock;

use super::config::{ServerConfig, refusal};

#[derive(Clone, Copy, Debug)]
pub(super) enum Resource {
    Memory,
    LockedMemory,
    Descriptors,
    QueuePairs,
    Threads,
}

const RESOURCES: usize = 5;

impl Resource {
    fn amount(self, amount: usize) -> String {
        match self {
            Self::Memory => format!("{} of memory", ByteSize::from(amount)),
            Self::LockedMemory => format!("{} of locked memory", ByteSize::from(amount)),
            Self::Descriptors => format!("{amount} file descriptors"),
            Self::QueuePairs => format!("{amount} queue pairs"),
            Self::Threads => format!("{amount} threads"),
        }
    }

    /// The name of its limit, and what to change.
    fn remedy(self) -> (&'static str, &'static str) {
        match self {
            Self::Memory => ("memory", "lower -s, -q or -t, or raise the server's --memory"),
            Self::LockedMemory => {
                ("locked_memory", "lower -s or -q, or raise the server's `ulimit -l`")
            }
            Self::Descriptors => ("descriptors", "lower -q, or raise the server's `ulimit -n`"),
            Self::QueuePairs => ("queue_pairs", "lower -q"),
            Self::Threads => ("threads", "lower --threads"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Supply {
    /// What every place has.
    own: usize,
    spare: usize,
    /// Of the spare part.
    lent: usize,
}

#[derive(Debug, Default)]
struct Occupancy {
    by_host: HashMap<IpAddr, usize>,
    supplies: [Supply; RESOURCES],
}

#[derive(Debug)]
pub(super) struct Places {
    most: usize,
    most_per_host: usize,
    occupancy: Mutex<Occupancy>,
}

impl Places {
    /// Places with nothing to give yet.
    pub(super) fn new(config: &ServerConfig) -> Self {
        Self {
            most: config.max_clients,
            most_per_host: config.max_clients_per_host,
            occupancy: Mutex::default(),
        }
    }

    /// Gives each place `own`, and keeps `spare` to lend.
    pub(super) fn supply(&self, resource: Resource, own: usize, spare: usize) {
        lock(&self.occupancy).supplies[resource as usize] = Supply { own, spare, lent: 0 };
    }

    /// Shares half of `total` out among the places, and keeps the rest to lend.
    pub(super) fn divide(&self, resource: Resource, total: usize) {
        let (own, spare) = self.parts(total);
        self.supply(resource, own, spare);
    }

    /// What a client alone can have of a `total` that is [divided](Self::divide).
    pub(super) fn most_for_one(&self, total: usize) -> usize {
        let (own, spare) = self.parts(total);
        own + spare
    }

    fn parts(&self, total: usize) -> (usize, usize) {
        let own = total / 2 / self.most;
        (own, total - own * self.most)
    }

    pub(super) fn take(self: &Arc<Self>, host: IpAddr) -> Result<Place> {
        let mut occupancy = lock(&self.occupancy);
        if occupancy.by_host.values().sum::<usize>() >= self.most {
            let message = format!("it has its {} clients already", self.most);
            let help = "try again later, or raise the server's --max-clients";
            return Err(refusal("max_clients", message, help));
        }
        if occupancy.by_host.get(&host).is_some_and(|&count| count >= self.most_per_host) {
            let message = format!("it has {} clients from {host} already", self.most_per_host);
            let help = "try again later, or raise the server's --max-clients-per-host";
            return Err(refusal("max_clients_per_host", message, help));
        }
        *occupancy.by_host.entry(host).or_default() += 1;
        Ok(Place { places: self.clone(), host, borrowed: [0; RESOURCES] })
    }
}

/// One client's place. Dropping it gives back all that it has borrowed.
#[derive(Debug)]
pub(super) struct Place {
    places: Arc<Places>,
    host: IpAddr,
    borrowed: [usize; RESOURCES],
}

impl Place {
    /// Secures `needed`, and returns how much this place may now hold. Ask once for each resource.
    pub(super) fn claim(&mut self, resource: Resource, needed: usize) -> Result<usize> {
        let supply = &mut lock(&self.places.occupancy).supplies[resource as usize];
        let excess = needed.saturating_sub(supply.own);
        let free = supply.spare - supply.lent;
        if excess <= free {
            supply.lent += excess;
            self.borrowed[resource as usize] += excess;
            return Ok(supply.own + excess);
        }
        let needs = resource.amount(needed);
        let (limit, help) = resource.remedy();
        Err(if excess > supply.spare {
            let most = resource.amount(supply.own + supply.spare);
            refusal(
                limit,
                format!("the test needs {needs}, and a client gets at most {most}"),
                help,
            )
        } else {
            let left = resource.amount(supply.own + free);
            let message = format!("the test needs {needs}, and other clients leave it {left}");
            refusal(limit, message, &format!("try again later; or {help}"))
        })
    }

    /// Secures half of what is left to lend, for a client whose needs are not known.
    pub(super) fn claim_half(&mut self, resource: Resource) -> usize {
        let supply = &mut lock(&self.places.occupancy).supplies[resource as usize];
        let half = (supply.spare - supply.lent) / 2;
        supply.lent += half;
        self.borrowed[resource as usize] += half;
        supply.own + half
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut occupancy = lock(&self.places.occupancy);
        for (supply, borrowed) in occupancy.supplies.iter_mut().zip(self.borrowed) {
            supply.lent -= borrowed;
        }
        *occupancy.by_host.entry(self.host).or_default() -= 1;
        occupancy.by_host.retain(|_, count| *count > 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places() -> Arc<Places> {
        let config =
            ServerConfig { max_clients: 4, max_clients_per_host: 2, ..ServerConfig::default() };
        let places = Places::new(&config);
        places.divide(Resource::QueuePairs, 800);
        Arc::new(places)
    }

    fn host(last: u8) -> IpAddr {
        [192, 0, 2, last].into()
    }

    #[test]
    fn one_host_cannot_take_every_place() {
        let places = places();
        let first = [1, 1].map(|last| places.take(host(last)).unwrap());
        assert_eq!(places.take(host(1)).unwrap_err().limit(), Some("max_clients_per_host"));
        let _others = [2, 3].map(|last| places.take(host(last)).unwrap());
        assert_eq!(places.take(host(4)).unwrap_err().limit(), Some("max_clients"));
        drop(first);
        places.take(host(1)).unwrap();
    }

    #[test]
    fn a_greedy_client_leaves_the_others_their_own_parts() {
        let places = places();
        let [mut greedy, mut small, mut large] = [1, 2, 3].map(|n| places.take(host(n)).unwrap());
        let refusal = greedy.claim(Resource::QueuePairs, 501).unwrap_err().to_string();
        assert!(refusal.ends_with("at most 500 queue pairs"), "{refusal}");
        assert_eq!(greedy.claim(Resource::QueuePairs, 500).unwrap(), 500);
        assert_eq!(small.claim(Resource::QueuePairs, 7).unwrap(), 100);
        let refusal = large.claim(Resource::QueuePairs, 101).unwrap_err().to_string();
        assert!(refusal.ends_with("leave it 100 queue pairs"), "{refusal}");
        drop(greedy);
        assert_eq!(large.claim(Resource::QueuePairs, 101).unwrap(), 101);
    }
}
