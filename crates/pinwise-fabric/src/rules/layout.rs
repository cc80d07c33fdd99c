//! Which cards form a rail, which ranks share cards, and which links are alike.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Card, Host, Loss, Pair, schedule::Job};

/// A rank's card on a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Port {
    pub(super) rank: u32,
    pub(super) rail: u16,
}

/// What links have in common that are compared with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Class {
    /// The first rail of its kind. If the ports state no rate, each rail is a kind of its own.
    pub(super) rail: u16,
    /// The lower of the two ends' rates.
    pub(super) bits_per_second: Option<u64>,
    /// Whether both ends are on one machine, so that no cable is involved.
    pub(super) is_local: bool,
}

#[derive(Debug)]
pub(super) struct Layout {
    pub(super) hosts: Vec<Host>,
    /// For each rail, the card that most machines have there.
    pub(super) rails: Vec<Card>,
    /// The ranks of each machine. Ranks that never came are in none.
    pub(super) machines: Vec<Vec<u32>>,
    pub(super) classes: Vec<Class>,
    pub(super) losses: BTreeMap<u32, (Loss, String)>,
    class_ids: HashMap<Class, u16>,
    /// By rank and card.
    rail_of: Vec<Vec<u16>>,
    /// By [`Self::index`].
    card_at: Vec<Option<u16>>,
    /// By [`Self::index`]: the first rank that has the same physical card.
    owners: Vec<u32>,
    /// By rank. Ranks that share a card have one seat, and a round uses a seat once.
    seats: Vec<u32>,
}

impl Layout {
    pub(super) fn new(hosts: Vec<Host>) -> Self {
        let machines = machines(&hosts);
        let lists: Vec<Vec<&Card>> = machines.iter().map(|ranks| cards_of(&hosts, ranks)).collect();
        let usual = most_common(&lists);
        let mut rails: Vec<Card> = usual.iter().map(|&card| card.clone()).collect();
        let mut rail_of = vec![Vec::new(); hosts.len()];
        for (ranks, list) in machines.iter().zip(&lists) {
            let places = place(list, usual);
            for (&card, &rail) in list.iter().zip(&places) {
                if rail == rails.len() {
                    rails.push(card.clone());
                }
            }
            for &rank in ranks {
                let cards = hosts[rank as usize].cards.iter();
                let listed = cards.filter_map(|card| position(list, card));
                rail_of[rank as usize] = listed.map(|index| places[index] as u16).collect();
            }
        }

        let ports = hosts.len() * rails.len();
        let mut layout = Self {
            seats: (0..hosts.len() as u32).collect(),
            card_at: vec![None; ports],
            owners: vec![0; ports],
            hosts,
            rails,
            machines,
            classes: Vec::new(),
            losses: BTreeMap::new(),
            class_ids: HashMap::new(),
            rail_of,
        };
        layout.index_cards();
        layout
    }

    fn index_cards(&mut self) {
        for ranks in &self.machines {
            let mut first = HashMap::new();
            let mut is_shared = false;
            for &rank in ranks {
                for (card, &rail) in self.rail_of[rank as usize].iter().enumerate() {
                    let index = self.index(Port { rank, rail });
                    let owner = *first.entry(rail).or_insert(rank);
                    self.card_at[index] = Some(card as u16);
                    self.owners[index] = owner;
                    is_shared |= owner != rank;
                }
            }
            if is_shared {
                for &rank in ranks {
                    self.seats[rank as usize] = ranks[0];
                }
            }
        }
    }

    /// The length of a table by [`Self::index`].
    pub(super) fn port_count(&self) -> usize {
        self.card_at.len()
    }

    pub(super) fn index(&self, port: Port) -> usize {
        port.rank as usize * self.rails.len() + usize::from(port.rail)
    }

    pub(super) fn rail_ids(&self) -> impl Iterator<Item = u16> + use<> {
        (0..self.rails.len()).map(|rail| rail as u16)
    }

    pub(super) fn rail_of(&self, rank: u32, card: u16) -> Option<u16> {
        self.rail_of.get(rank as usize)?.get(usize::from(card)).copied()
    }

    pub(super) fn card(&self, port: Port) -> Option<&Card> {
        let card = self.card_at[self.index(port)]?;
        Some(&self.hosts[port.rank as usize].cards[usize::from(card)])
    }

    /// The port's own name, or that of its rail if the card is missing.
    pub(super) fn device(&self, port: Port) -> &str {
        &self.card(port).unwrap_or(&self.rails[usize::from(port.rail)]).device
    }

    /// The port that stands for all that are the same physical card.
    pub(super) fn owner(&self, port: Port) -> Port {
        Port { rank: self.owners[self.index(port)], ..port }
    }

    pub(super) fn seat(&self, rank: u32) -> u32 {
        self.seats[rank as usize]
    }

    pub(super) fn is_alive(&self, rank: u32) -> bool {
        (rank as usize) < self.hosts.len() && !self.losses.contains_key(&rank)
    }

    pub(super) fn lose(&mut self, rank: u32, loss: Loss, detail: String) {
        self.losses.insert(rank, (loss, detail));
    }

    pub(super) fn is_usable(&self, port: Port) -> bool {
        self.is_alive(port.rank) && self.card(port).is_some_and(|card| card.down.is_none())
    }

    /// The usable ports of a rail.
    pub(super) fn ports_on(&self, rail: u16) -> impl Iterator<Item = Port> {
        let ports = (0..self.hosts.len() as u32).map(move |rank| Port { rank, rail });
        ports.filter(|&port| self.is_usable(port))
    }

    /// The usable ports of a rail, with one for all that are the same physical card.
    pub(super) fn cards_on(&self, rail: u16) -> BTreeSet<Port> {
        self.ports_on(rail).map(|port| self.owner(port)).collect()
    }

    /// The rails on which all of `ranks` have a usable port.
    pub(super) fn common_rails(&self, ranks: &[u32]) -> Vec<u16> {
        let is_common = |&rail: &u16| ranks.iter().all(|&rank| self.is_usable(Port { rank, rail }));
        self.rail_ids().filter(is_common).collect()
    }

    pub(super) fn class(&self, ranks: [u32; 2], rail: u16) -> Class {
        let [a, b] = ranks.map(|rank| self.card(Port { rank, rail }));
        let bits_per_second = a.and_then(|a| a.bits_per_second.min(b?.bits_per_second));
        let kind = &self.rails[usize::from(rail)].kind;
        let first = self.rails.iter().position(|other| other.kind == *kind);
        Class {
            rail: bits_per_second.and(first).map_or(rail, |first| first as u16),
            bits_per_second,
            is_local: self.hosts[ranks[0] as usize].machine
                == self.hosts[ranks[1] as usize].machine,
        }
    }

    /// The index of a link's class in [`Self::classes`], to which it is added if need be.
    pub(super) fn class_id(&mut self, ranks: [u32; 2], rail: u16) -> u16 {
        let class = self.class(ranks, rail);
        *self.class_ids.entry(class).or_insert_with(|| {
            self.classes.push(class);
            (self.classes.len() - 1) as u16
        })
    }

    pub(super) fn pair(&self, job: &Job) -> Pair {
        let cards = |&rail: &u16| {
            let [a, b] = job.ranks.map(|rank| self.card_at[self.index(Port { rank, rail })]);
            Some([a?, b?])
        };
        Pair { ranks: job.ranks, links: job.rails.iter().filter_map(cards).collect() }
    }
}

/// The ranks of each machine, in the order of their first.
fn machines(hosts: &[Host]) -> Vec<Vec<u32>> {
    let mut by_id = BTreeMap::<u64, Vec<u32>>::new();
    for (rank, host) in hosts.iter().enumerate() {
        if !host.cards.is_empty() {
            by_id.entry(host.machine).or_default().push(rank as u32);
        }
    }
    let mut machines: Vec<_> = by_id.into_values().collect();
    machines.sort();
    // With one machine there is no cable to share, and only its ranks can be told apart.
    if let [ranks] = &machines[..] {
        return ranks.iter().map(|&rank| vec![rank]).collect();
    }
    machines
}

fn position(list: &[&Card], card: &Card) -> Option<usize> {
    list.iter().position(|other| other.device == card.device)
}

/// Each card that one of `ranks` has, once.
fn cards_of<'a>(hosts: &'a [Host], ranks: &[u32]) -> Vec<&'a Card> {
    let mut list = Vec::new();
    for card in ranks.iter().flat_map(|&rank| &hosts[rank as usize].cards) {
        if position(&list, card).is_none() {
            list.push(card);
        }
    }
    list
}

/// The list of cards that most machines have. In a tie the longer wins, since cards vanish more often than
/// they appear.
fn most_common<'a>(lists: &'a [Vec<&'a Card>]) -> &'a [&'a Card] {
    let mut tally = BTreeMap::<Vec<&str>, (usize, &[&Card])>::new();
    for list in lists {
        let names = list.iter().map(|card| card.device.as_str()).collect();
        tally.entry(names).or_insert((0, list)).0 += 1;
    }
    let winner = tally.into_values().rev().max_by_key(|(count, list)| (*count, list.len()));
    winner.map_or(&[], |(_, list)| list)
}

/// The rail of each card of `list`, where `usual` has a card for each of the first rails.
fn place(list: &[&Card], usual: &[&Card]) -> Vec<usize> {
    let by_name: Vec<_> = list.iter().map(|card| position(usual, card)).collect();
    // Another model of host has as many cards under other names, some of which may match by chance.
    if list.len() == usual.len() && by_name.contains(&None) {
        return (0..list.len()).collect();
    }
    let mut free = (0..).filter(|rail| !by_name.contains(&Some(*rail)));
    by_name.iter().filter_map(|rail| rail.or_else(|| free.next())).collect()
}
