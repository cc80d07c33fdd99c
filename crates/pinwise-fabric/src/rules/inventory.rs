//! Findings that need no measurement: lost ranks, cards that are missing, down or at a low rate, and counters.

use std::collections::{BTreeMap, HashSet};

use super::{
    CounterRise, Finding, Loss, Reason, Scope, Suspect,
    layout::{Layout, Port},
    log::Log,
    norms::quantile,
    wording::bit_rate,
};

/// Parts of the names of counters that only a fault of the port's own link raises.
const LINK_COUNTERS: [&str; 6] =
    ["symbol_error", "link_error", "link_downed", "link_integrity", "port_rcv_errors", "crc"];

/// Any other counter also rises with congestion. It must rise by this much, and by this many times its like's.
const LEAST_RISE: f32 = 100.0;
const RISE_FACTOR: f32 = 10.0;

pub(super) fn lost(layout: &Layout) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (&rank, (loss, detail)) in &layout.losses {
        let (reason, meaning) = match loss {
            Loss::Absent => (Reason::Absent, "it never joined the test"),
            Loss::Died => (Reason::Died, "its connection to the leader ended"),
            Loss::Hung => (Reason::Hung, "it stopped answering the leader"),
            Loss::Failed => (Reason::Failed, "it could not go on"),
        };
        let detail = if detail.is_empty() { meaning } else { detail };
        findings.push(Finding::new(
            Scope::Host,
            reason,
            vec![Suspect::host(rank, layout)],
            detail.into(),
        ));
    }
    for (rank, host) in (0..).zip(&layout.hosts) {
        if host.cards.is_empty() && layout.is_alive(rank) {
            let suspects = vec![Suspect::host(rank, layout)];
            let detail = "it has no card".into();
            findings.push(Finding::new(Scope::Host, Reason::MissingCard, suspects, detail));
        }
    }
    findings
}

/// What is amiss with the cards themselves. Differences that may be meant go to `notes`.
pub(super) fn cards(layout: &Layout, notes: &mut Vec<String>) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut add = |reason, ports: &[Port], detail| {
        let scope = if ports.len() > 1 { Scope::Rail } else { Scope::Card };
        let suspects = ports.iter().map(|&port| Suspect::card(port, layout)).collect();
        findings.push(Finding::new(scope, reason, suspects, detail));
    };
    let machines = layout.machines.len();
    // Where each rank of a machine has cards of its own, one that never came takes its cards with it.
    let has_own_cards = |ranks: &Vec<u32>| ranks.len() > 1 && layout.seat(ranks[1]) != ranks[0];
    let may_be_unseen = layout.machines.iter().any(has_own_cards)
        && layout.hosts.iter().any(|host| host.cards.is_empty());
    for (rail, usual) in layout.rail_ids().zip(&layout.rails) {
        let mut lacking = Vec::new();
        let mut down = Vec::new();
        let mut by_rate = BTreeMap::<u64, Vec<Port>>::new();
        for ranks in &layout.machines {
            let mut ports = ranks.iter().map(|&rank| Port { rank, rail });
            let Some((port, card)) = ports.find_map(|port| Some((port, layout.card(port)?))) else {
                lacking.push(ranks);
                continue;
            };
            if let Some(why) = &card.down {
                down.push((port, why));
            } else if let Some(rate) = card.bits_per_second {
                by_rate.entry(rate).or_default().push(port);
            }
        }

        let having = machines - lacking.len();
        // Then it is the switch, or a port that no host has a cable in.
        if down.len() == having && having > 2 {
            let ports: Vec<_> = down.iter().map(|(port, _)| *port).collect();
            add(Reason::Down, &ports, format!("no host can use it: {}", down[0].1));
        } else {
            for (port, why) in down {
                add(Reason::Down, &[port], why.clone());
            }
        }

        let device = &usual.device;
        if having < lacking.len() {
            notes.push(format!("only {having} of {machines} hosts have a card like {device}"));
        } else if !may_be_unseen {
            for ranks in lacking {
                let detail = format!("{having} of {machines} hosts have this card");
                add(Reason::MissingCard, &[Port { rank: ranks[0], rail }], detail);
            }
        }

        let Some((&usual_rate, most)) = by_rate.iter().max_by_key(|(_, ports)| ports.len()) else {
            continue;
        };
        for (&rate, ports) in by_rate.iter().filter(|(rate, _)| **rate != usual_rate) {
            let rates =
                format!("{}, and most at {}", bit_rate(rate as f64), bit_rate(usual_rate as f64));
            // A large share at another rate is another generation of cards, and not a fault.
            if rate > usual_rate || ports.len() > (most.len() / 3).max(1) {
                notes.push(format!("{} of the cards like {device} run at {rates}", ports.len()));
                continue;
            }
            for &port in ports {
                add(Reason::LowRate, &[port], format!("its link has come up at {rates}"));
            }
        }
    }
    findings
}

/// The cards whose error counters have risen through a fault of their own.
pub(super) fn counters(layout: &Layout, log: &Log, rises: &[CounterRise]) -> Vec<Finding> {
    // Retries and timeouts are to be expected of a port whose partner has failed or vanished.
    let troubled = log.links.iter().filter(|link| {
        !link.is_alive(layout) || link.readings.iter().any(|reading| reading.has_failed())
    });
    let excused: HashSet<Port> =
        troubled.flat_map(|link| link.ports()).map(|port| layout.owner(port)).collect();

    // Ranks that share a card each see all of its rise.
    let mut by_counter = BTreeMap::<&str, BTreeMap<Port, u64>>::new();
    for CounterRise { rank, device, counter, rise } in rises {
        let mut ports = layout.rail_ids().map(|rail| Port { rank: *rank, rail });
        if let Some(port) = ports.find(|&it| layout.card(it).is_some_and(|it| it.device == *device))
        {
            let seen =
                by_counter.entry(counter).or_default().entry(layout.owner(port)).or_default();
            *seen = (*seen).max(*rise);
        }
    }

    let cards = layout.rail_ids().map(|rail| layout.cards_on(rail).len()).sum();
    let mut rising = BTreeMap::<(Port, Reason), Vec<String>>::new();
    for (counter, ports) in by_counter {
        let is_link = LINK_COUNTERS.iter().any(|part| counter.to_lowercase().contains(part));
        let mut all: Vec<f32> = ports.values().map(|&rise| rise as f32).collect();
        all.resize(all.len().max(cards), 0.0);
        let usual = quantile(&mut all, 0.75).unwrap_or(0.0);
        for (port, rise) in ports {
            let stands_out = rise as f32 >= LEAST_RISE.max(RISE_FACTOR * usual);
            if is_link || stands_out && !excused.contains(&port) {
                let reason = if is_link { Reason::LinkErrors } else { Reason::PacketLoss };
                rising.entry((port, reason)).or_default().push(format!("{counter} rose by {rise}"));
            }
        }
    }
    let finding = |((port, reason), counters): (_, Vec<String>)| {
        Finding::new(Scope::Card, reason, vec![Suspect::card(port, layout)], counters.join(", "))
    };
    rising.into_iter().map(finding).collect()
}
