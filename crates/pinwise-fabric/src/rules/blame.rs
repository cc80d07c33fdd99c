//! Puts what the retests have confirmed on as few hosts, cards and pairs as explain it.

use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashSet};

use super::{
    Direction, Finding, Reason, Scope, Status, Suspect,
    layout::{Layout, Port},
    log::Log,
    retest::{Case, Retests, State},
    screen::Subject,
    wording,
};

/// A bad link, with the ports that stand for its two cards, the sender first.
#[derive(Debug)]
struct BadLink {
    ends: [Port; 2],
    detail: String,
}

/// A finding on one rail, before the directions and rails of the same ranks are put together.
#[derive(Debug)]
struct Charge {
    /// One port, or the two of a link, the lower first.
    ports: Vec<Port>,
    reason: Reason,
    /// As the first port sees it.
    direction: Direction,
    detail: String,
}

struct Blame<'a> {
    layout: &'a Layout,
    log: &'a Log,
    retests: &'a Retests,
    charges: Vec<Charge>,
    findings: Vec<Finding>,
}

pub(super) fn findings(layout: &Layout, log: &Log, retests: &Retests) -> Vec<Finding> {
    let mut blame = Blame { layout, log, retests, charges: Vec::new(), findings: Vec::new() };
    blame.ports();
    for ((rail, reason), links) in blame.bad_links() {
        blame.links(rail, reason, links);
    }
    blame.intermittent();
    blame.merge()
}

impl Blame<'_> {
    fn standing(&self) -> impl Iterator<Item = &Case> {
        self.retests.cases.iter().filter(|case| case.stands() && case.is_alive(self.layout))
    }

    fn detail(&self, case: &Case) -> String {
        wording::evidence(case, &self.retests.norms.of(case.class), self.log)
    }

    fn ports(&mut self) {
        let charges = self.standing().filter_map(|case| {
            let (port, direction) = match case.subject {
                Subject::Sending(port) => (port, Direction::Send),
                Subject::Receiving(port) => (port, Direction::Receive),
                Subject::PortLatency(port) => (port, Direction::Both),
                Subject::Link(_) | Subject::LinkLatency(_) => return None,
            };
            let detail = self.detail(case);
            Some(Charge { ports: vec![port], reason: case.reason, direction, detail })
        });
        self.charges = charges.collect();
    }

    /// The bad links that no bad port explains, by rail and reason.
    fn bad_links(&self) -> BTreeMap<(u16, Reason), Vec<BadLink>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        let mut seen = HashSet::new();
        let mut add = |ports: [Port; 2], reason, detail| {
            let owners = ports.map(|port| self.layout.owner(port));
            let ends = if owners[0] == owners[1] { ports } else { owners };
            if seen.insert((ends, reason)) {
                groups.entry((ends[0].rail, reason)).or_default().push(BadLink { ends, detail });
            }
        };
        for case in self.standing() {
            if let Subject::Link(ports) | Subject::LinkLatency(ports) = case.subject
                && !self.retests.has_cause(case.subject, Case::stands)
            {
                add(ports, case.reason, self.detail(case));
            }
        }
        // Wrong bytes are never noise, so no later success clears them.
        let is_corrupt = |port: &Case| {
            port.stands() && port.reason == Reason::WrongBytes && port.is_alive(self.layout)
        };
        for entry in self.log.entries() {
            let ports = self.log.ends(entry);
            if self.log.reading(entry).status == Status::WrongBytes
                && !self.retests.has_cause(Subject::Link(ports), is_corrupt)
            {
                add(ports, Reason::WrongBytes, wording::WRONG_AT_TIMES.into());
            }
        }
        groups
    }

    /// Explains the bad links of one rail by the rail, by ports that many of them share, or one by one.
    fn links(&mut self, rail: u16, reason: Reason, links: Vec<BadLink>) {
        let mut partners = BTreeMap::<Port, BTreeSet<Port>>::new();
        for &BadLink { ends: [a, b], .. } in &links {
            partners.entry(a).or_default().insert(b);
            partners.entry(b).or_default().insert(a);
        }
        if self.retests.bad_rails.contains(&rail) {
            let cards = self.layout.cards_on(rail);
            if cards.len() > 2 {
                let detail = format!("no host has a good link on it: {}", links[0].detail);
                self.add_group(Scope::Rail, reason, cards, detail);
                return;
            }
        }

        let least = if reason == Reason::WrongBytes { 2 } else { 3 };
        let hubs = hubs(partners, least);
        let mut charges = BTreeMap::<Port, Charge>::new();
        for BadLink { ends, detail } in links {
            let is_latency = reason == Reason::HighLatency;
            let seen_from = |port: Port| match port == ends[0] {
                _ if is_latency => Direction::Both,
                true => Direction::Send,
                false => Direction::Receive,
            };
            let hub = ends.into_iter().max_by_key(|port| hubs.get(port));
            let Some((&port, count)) = hub.and_then(|port| hubs.get_key_value(&port)) else {
                let ports = vec![ends[0].min(ends[1]), ends[0].max(ends[1])];
                self.charges.push(Charge { direction: seen_from(ports[0]), ports, reason, detail });
                continue;
            };
            let direction = seen_from(port);
            let detail = format!("with {count} partners, but not with all: {detail}");
            let charge = Charge { ports: vec![port], reason, direction, detail };
            let charge = charges.entry(port).or_insert(charge);
            charge.direction = charge.direction.and(direction);
        }

        // Ports that are good with each other, and bad with the rest, are behind one bad uplink.
        let group = if reason == Reason::WrongBytes { BTreeSet::new() } else { self.peers(&hubs) };
        if let Some(first) = group.first().and_then(|port| charges.get(port)) {
            let detail =
                format!("good with each other, bad with others; one is so {}", first.detail);
            charges.retain(|port, _| !group.contains(port));
            self.add_group(Scope::Group, reason, group, detail);
        }
        self.charges.extend(charges.into_values());
    }

    /// Those of `hubs` that had a good link to another in the survey.
    fn peers(&self, hubs: &BTreeMap<Port, usize>) -> BTreeSet<Port> {
        let mut peers = BTreeSet::new();
        for &hub in hubs.keys() {
            for &link in &self.retests.norms.records[self.layout.index(hub)].links {
                let link = &self.log.links[link as usize];
                let norm = self.retests.norms.of(link.class);
                let ends = link.ports().map(|port| self.layout.owner(port));
                let floor = Some(norm.floor(norm.usual));
                if ends.iter().all(|port| hubs.contains_key(port))
                    && link.readings.iter().all(|reading| reading.bandwidth() >= floor)
                    && link.latency() <= Some(norm.ceiling(norm.latency_us))
                {
                    peers.extend(ends);
                }
            }
        }
        peers
    }

    fn add_group(&mut self, scope: Scope, reason: Reason, ports: BTreeSet<Port>, detail: String) {
        let suspects = ports.into_iter().map(|port| Suspect::card(port, self.layout)).collect();
        self.findings.push(Finding::new(scope, reason, suspects, detail));
    }

    /// Ports whose links passed their retests, but had failed far more often than others'.
    fn intermittent(&mut self) {
        let mut failed = BTreeMap::<Port, BTreeSet<Port>>::new();
        for case in &self.retests.cases {
            if let Subject::Link([a, b]) = case.subject
                && case.state == State::Cleared
                && case.has_failed_in_survey
                && case.is_alive(self.layout)
            {
                failed.entry(a).or_default().insert(b);
                failed.entry(b).or_default().insert(a);
            }
        }
        let total: usize = failed.values().map(BTreeSet::len).sum();
        let ports = self.retests.norms.records.iter().filter(|it| it.class.is_some()).count();
        let charged: HashSet<Port> = self.charges.iter().flat_map(|it| it.ports.clone()).collect();
        for (port, partners) in failed {
            let count = partners.len();
            let tested = self.retests.norms.records[self.layout.index(port)].links.len();
            let stands_out = count * ports >= 4 * total;
            if count >= 4 && 4 * count >= tested && stands_out && !charged.contains(&port) {
                self.charges.push(Charge {
                    ports: vec![port],
                    reason: Reason::Intermittent,
                    direction: Direction::Both,
                    detail: format!("{count} of its {tested} links failed, and passed later"),
                });
            }
        }
    }

    /// Makes one finding of the two directions, and one of all rails of a host or a pair.
    fn merge(mut self) -> Vec<Finding> {
        let layout = self.layout;
        // Ranks that share a bad card are each charged with it, and the first stands for all.
        self.charges.sort_by(|a, b| a.ports.cmp(&b.ports));
        let mut by_card = BTreeMap::<(Vec<Port>, Reason), Charge>::new();
        for charge in self.charges {
            let cards = charge.ports.iter().map(|&port| layout.owner(port)).collect();
            let direction = charge.direction;
            let first = by_card.entry((cards, charge.reason)).or_insert(charge);
            first.direction = first.direction.and(direction);
        }

        let mut by_ranks = BTreeMap::<(Vec<u32>, Reason), Vec<&Charge>>::new();
        for ((cards, reason), charge) in &by_card {
            // A link that is slow or loses packets is late too, which is no second fault.
            let others = [Reason::Slow, Reason::Mtu, Reason::Unreachable];
            let is_echo = *reason == Reason::HighLatency
                && others.iter().any(|&other| by_card.contains_key(&(cards.clone(), other)));
            // Where a changed byte is a header's, the connection breaks or stalls.
            let is_corrupt = |&card: &Port| by_card.contains_key(&(vec![card], Reason::WrongBytes));
            let is_garbled =
                matches!(reason, Reason::Unreachable | Reason::Mtu) && cards.iter().any(is_corrupt);
            if !is_echo && !is_garbled {
                let ranks = charge.ports.iter().map(|port| port.rank).collect();
                by_ranks.entry((ranks, *reason)).or_default().push(charge);
            }
        }

        for ((ranks, reason), charges) in by_ranks {
            let is_pair = ranks.len() == 2;
            let is_whole = charges.len() > 1 && charges.len() == layout.common_rails(&ranks).len();
            let scope = match (is_pair, is_whole) {
                (true, _) => Scope::Pair,
                (false, true) => Scope::Host,
                (false, false) => Scope::Card,
            };
            for charges in charges.chunks(if is_whole { charges.len() } else { 1 }) {
                let suspects = charges[0].ports.iter().map(|&port| {
                    if is_whole {
                        Suspect::host(port.rank, layout)
                    } else {
                        Suspect::card(port, layout)
                    }
                });
                let detail = charges[0].detail.clone();
                self.findings.push(Finding {
                    direction: charges.iter().map(|it| it.direction).reduce(Direction::and),
                    ..Finding::new(scope, reason, suspects.collect(), detail)
                });
            }
        }
        self.findings
    }
}

/// A few ports that cover the links in `partners`, each with how many it covers, which is at least `least`.
fn hubs(mut partners: BTreeMap<Port, BTreeSet<Port>>, least: usize) -> BTreeMap<Port, usize> {
    let mut hubs = BTreeMap::new();
    let mut heap: BinaryHeap<_> = partners.iter().map(|(&port, set)| (set.len(), port)).collect();
    while let Some((count, port)) = heap.pop().filter(|&(count, _)| count >= least) {
        // An earlier hub may have taken some of its links.
        let left = partners[&port].len();
        if left < count {
            heap.push((left, port));
            continue;
        }
        hubs.insert(port, count);
        for partner in partners.remove(&port).unwrap_or_default() {
            partners.entry(partner).or_default().remove(&port);
        }
    }
    hubs
}
