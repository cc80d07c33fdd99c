//! perftest's sequence of steps, from the opening to the end of a test.

mod measure;

use pinwise::{Error, ErrorKind, LinkLayer, Result, ServiceType};

use crate::{
    Bench, Key, Kind, Observer, Role, Setup, Verb,
    control::Control,
    lanes::Lanes,
    opening::{self, Opening},
    placement::Placement,
    wire::KeyForm,
};

struct Session<'a> {
    bench: &'a Bench,
    control: &'a mut Control,
    opening: Opening,
    lanes: Lanes,
    leads: bool,
    form: KeyForm,
    /// The first queue pair's, which also serves as the barrier.
    token: Key,
}

/// Runs the test with a peer that has been through the opening.
pub(crate) fn run(
    bench: &Bench,
    mut control: Control,
    opening: Opening,
    placement: Placement,
    out: &mut dyn Observer,
) -> Result<()> {
    let is_stock = !opening.peer.pinwise;
    let attempt = || {
        let bench = &Bench { settings: opening.settle(bench, &mut control)?, ..bench.clone() };
        control.patience = Some(bench.settings.patience());
        let leads = (control.role == Role::Client) != bench.settings.reversed;
        let lanes = Lanes::new(bench, leads, &opening)?;
        let form = opening.peer.binary_form();
        let control = &mut control;
        let token = Key::default();
        let mut session = Session { bench, control, opening, lanes, leads, form, token };
        let setup = session.connect(placement)?;
        out.connected(&setup);
        measure::measure(&mut session, out).map_err(|error| {
            match session.lanes.crews.iter_mut().find_map(|crew| crew.failure.take()) {
                Some(first) if error.kind() != ErrorKind::Protocol => {
                    Error::new(first.kind(), format!("{first}; then {error:#}"))
                }
                _ => error,
            }
        })
    };
    attempt().map_err(|error| control.blame(bench.settings.test, error))?;
    // Stock perftest fails if its last record does, and siw may fail a send whose connection closes
    // as soon as it has arrived. The other queue pairs have gone, as perftest waits for that.
    if is_stock && bench.settings.managed_control {
        control.linger();
    }
    Ok(())
}

impl Session<'_> {
    fn exchange(&mut self, what: &str, key: &Key) -> Result<Key> {
        let form = self.form;
        self.control.exchange_while(&mut self.lanes, what, &key.emit(form), |b| Key::parse(b, form))
    }

    fn exchange_all(&mut self, keys: &[Key]) -> Result<Vec<Key>> {
        keys.iter().map(|key| self.exchange("peer's queue pairs", key)).collect()
    }

    fn barrier(&mut self, what: &str) -> Result<()> {
        self.exchange(what, &{ self.token }).map(drop)
    }

    fn connect_managed(&mut self) -> Result<()> {
        const WHAT: &str = "peer to be ready to connect";
        if self.control.role == Role::Client {
            self.barrier(WHAT)?;
            self.lanes.dial(self.control.peer, self.bench)?;
        } else {
            let listener = self.lanes.listen(self.control.local, self.bench)?;
            self.barrier(WHAT)?;
            self.lanes.accept(listener, self.bench)?;
        }
        self.barrier("peer to connect")
    }

    fn connect(&mut self, placement: Placement) -> Result<Setup> {
        let bench = self.bench;
        let settings = &self.bench.settings;
        let test = settings.test;
        let managed = settings.connection_manager;
        if managed {
            self.connect_managed()?;
        }
        // A server has only told its client where to send datagrams, and finds the way back by the key.
        let answered = managed
            && settings.service == ServiceType::Datagram
            && self.control.role == Role::Server;
        let direct = answered || !managed;
        let peer = self.control.peer.ip();
        let local_keys = self.lanes.keys(bench, peer, direct)?;
        self.token = local_keys[0];
        if !settings.managed_control {
            self.form = if self.token.gid.is_some() { KeyForm::TextWithGid } else { KeyForm::Text };
        }

        if test.kind == Kind::Latency && test.verb != Verb::Send {
            self.barrier("peer's queue pairs")?;
        }
        let mut remote_keys = self.exchange_all(&local_keys)?;
        remote_keys.iter_mut().for_each(|key| key.lid = settings.peer_lid.unwrap_or(key.lid));
        self.lanes.aim(&remote_keys);
        if answered && bench.port.link == LinkLayer::Ethernet {
            // Stock perftest's key need not name the GID that its connection manager chose.
            remote_keys.iter_mut().for_each(|key| key.gid = Some(peer.into()));
        }
        if direct {
            self.lanes.connect_direct(&remote_keys, &self.opening)?;
        }
        // perftest sends every key again and one more as a barrier. Where it has a barrier first,
        // the records are as many and as long, and none of their contents is news.
        let mut again = local_keys.clone();
        again.insert(if test.verb == Verb::Send { 0 } else { again.len() }, self.token);
        self.exchange_all(&again)?;

        let crew = &self.lanes.crews[0];
        let info = crew.worker.info(&crew.lanes[0].connection)?;
        Ok(Setup {
            role: self.control.role,
            leads: self.leads,
            settings: settings.clone(),
            host: opening::host_name(),
            peer_host: self.opening.facts.get("host").map(str::to_owned),
            numa_node: placement.node,
            cores: placement.cores,
            cycles_per_second: bench.cycles_per_second,
            device: bench.device.name().to_owned(),
            transport: bench.device.info().transport,
            link: settings.link.unwrap_or(bench.port.link),
            mtu: info.mtu.unwrap_or(self.opening.mtu),
            gid: info.gid,
            inline: info.inline,
            reads: remote_keys[0].reads.min(bench.read_depth().into()),
            peer: self.control.peer,
            peer_program: self.opening.peer.to_string(),
            peer_device: self.opening.facts.get("device").map(str::to_owned),
            local_keys,
            remote_keys,
        })
    }
}
