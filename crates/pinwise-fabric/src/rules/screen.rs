//! What the survey makes suspect: ports that have no good link, and links that fall short.

use super::{
    Reason, Status,
    layout::{Layout, Port},
    log::{Entry, Log},
    norms::Norms,
};

/// What may be wrong with a port or a link. Each is judged by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Subject {
    Sending(Port),
    Receiving(Port),
    PortLatency(Port),
    /// From the first port to the second.
    Link([Port; 2]),
    /// The lower port first.
    LinkLatency([Port; 2]),
}

impl Subject {
    pub(super) fn ports(&self) -> &[Port] {
        match self {
            Self::Sending(port) | Self::Receiving(port) | Self::PortLatency(port) => {
                std::slice::from_ref(port)
            }
            Self::Link(ports) | Self::LinkLatency(ports) => ports,
        }
    }

    pub(super) fn is_port(&self) -> bool {
        self.ports().len() == 1
    }

    pub(super) fn is_latency(&self) -> bool {
        matches!(self, Self::PortLatency(_) | Self::LinkLatency(_))
    }

    /// The faults of ports that would show as this link's.
    pub(super) fn causes(&self) -> Vec<Self> {
        match *self {
            Self::Link([from, to]) => vec![Self::Sending(from), Self::Receiving(to)],
            Self::LinkLatency(ports) => ports.map(Self::PortLatency).to_vec(),
            _ => Vec::new(),
        }
    }

    /// The direction of a link in the log that bears on this.
    pub(super) fn entry(&self, link: usize, log: &Log) -> Entry {
        let end = usize::from(log.links[link].ranks[1] == self.ports()[0].rank);
        Entry { link, sender: if matches!(self, Self::Receiving(_)) { 1 - end } else { end } }
    }

    /// The bandwidth or the latency of an entry, whichever this is about.
    pub(super) fn figure(&self, entry: Entry, log: &Log) -> Option<f32> {
        if self.is_latency() {
            log.links[entry.link].latency()
        } else {
            log.reading(entry).bandwidth()
        }
    }

    /// What is wrong, if the entry is not good enough.
    pub(super) fn reason(&self, entry: Entry, log: &Log) -> Reason {
        match log.reading(entry).status {
            _ if self.is_latency() => Reason::HighLatency,
            Status::WrongBytes => Reason::WrongBytes,
            Status::Mtu => Reason::Mtu,
            Status::Unreachable => Reason::Unreachable,
            Status::Passed | Status::NotMeasured => Reason::Slow,
        }
    }
}

/// A subject, and the best that the survey saw of it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lead {
    pub(super) subject: Subject,
    pub(super) entry: Entry,
}

/// A port's survey entries that bear on `subject`, the best first.
pub(super) fn ranked(subject: Subject, layout: &Layout, log: &Log, norms: &Norms) -> Vec<Entry> {
    let links = norms.records[layout.index(subject.ports()[0])].links.iter();
    let entries = links.map(|&link| subject.entry(link as usize, log));
    let mut entries: Vec<Entry> =
        entries.filter(|&entry| log.reading(entry).status != Status::NotMeasured).collect();
    let badness = |&entry: &Entry| match subject.figure(entry, log) {
        Some(figure) if subject.is_latency() => figure,
        Some(figure) => -figure,
        None => f32::MAX,
    };
    entries.sort_by(|a, b| badness(a).total_cmp(&badness(b)));
    entries
}

/// The ports that fell short with every partner. With one partner, a port cannot be told from its link.
pub(super) fn ports(layout: &Layout, log: &Log, norms: &Norms) -> Vec<Lead> {
    let mut leads = Vec::new();
    for port in layout.rail_ids().flat_map(|rail| layout.ports_on(rail)) {
        let record = &norms.records[layout.index(port)];
        let Some(class) = record.class else { continue };
        let norm = norms.of(class);
        let floor = Some(norm.floor(norm.best));
        let checks = [
            (Subject::Sending(port), record.best[0] < floor),
            (Subject::Receiving(port), record.best[1] < floor),
            (Subject::PortLatency(port), record.latency_us > Some(norm.ceiling(norm.latency_us))),
        ];
        for (subject, is_bad) in checks {
            if is_bad && let [entry, _, ..] = ranked(subject, layout, log, norms)[..] {
                leads.push(Lead { subject, entry });
            }
        }
    }
    leads
}

/// The links that fell short, the worst first.
pub(super) fn links(layout: &Layout, log: &Log, norms: &Norms) -> Vec<Lead> {
    let mut leads = Vec::new();
    for (index, link) in log.survey(layout) {
        let norm = norms.of(link.class);
        let floor = norm.floor(norm.usual);
        for (sender, reading) in link.readings.iter().enumerate() {
            if reading.has_failed() || reading.bandwidth().is_some_and(|figure| figure < floor) {
                let entry = Entry { link: index, sender };
                let share = reading.bandwidth().map_or(0.0, |figure| figure / floor);
                leads.push((share, Lead { subject: Subject::Link(log.ends(entry)), entry }));
            }
        }
        let ceiling = norm.ceiling(norm.latency_us);
        if let Some(latency) = link.latency().filter(|&latency| latency > ceiling) {
            let mut ports = link.ports();
            ports.sort();
            let subject = Subject::LinkLatency(ports);
            leads.push((ceiling / latency, Lead { subject, entry: subject.entry(index, log) }));
        }
    }
    leads.sort_by(|a, b| a.0.total_cmp(&b.0));
    leads.into_iter().map(|(_, lead)| lead).collect()
}
