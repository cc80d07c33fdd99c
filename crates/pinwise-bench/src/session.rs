//! perftest's sequence of steps, from the opening to the end of a test.

use std::{
    mem,
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};

use crate::{
    Bandwidth, Bench, Key, Kind, Observer, Role, Row, Setup, Verb,
    control::{Control, Meanwhile},
    lanes::{self, Lanes},
    opening::Opening,
    run::{self, Run},
    wire::KeyForm,
};

struct Session<'a> {
    bench: &'a Bench,
    control: &'a mut Control,
    opening: Opening,
    lanes: Lanes,
    form: KeyForm,
    /// The first queue pair's, which also serves as the barrier.
    token: Key,
}

/// Runs the test with a peer that has been through the opening.
pub(crate) fn run(
    bench: &Bench,
    mut control: Control,
    opening: Opening,
    out: &mut dyn Observer,
) -> Result<()> {
    let attempt = || {
        opening.check(bench)?;
        control.patience = Some(bench.settings.patience());
        let lanes = Lanes::new(bench, control.role, &opening)?;
        let (form, control) = (opening.peer.binary_form(), &mut control);
        let mut session = Session { bench, control, opening, lanes, form, token: Key::default() };
        let setup = session.connect()?;
        out.connected(&setup);
        session.measure(out).map_err(|error| match session.lanes.failure.take() {
            Some(first) => Error::new(first.kind(), format!("{first}; then {error:#}")),
            None => error,
        })
    };
    attempt().map_err(|error| control.blame(bench.settings.test, error))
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
            self.lanes.dial(self.control.peer)?;
        } else {
            let listener = self.lanes.worker.listen(self.control.local)?;
            self.barrier(WHAT)?;
            self.lanes.accept(&listener, self.bench.settings.patience())?;
        }
        self.barrier("peer to connect")
    }

    fn connect(&mut self) -> Result<Setup> {
        let (bench, settings) = (self.bench, &self.bench.settings);
        let (test, managed) = (settings.test, settings.connection_manager);
        if managed {
            self.connect_managed()?;
        }
        let local_keys = self.lanes.keys(bench, self.control.peer.ip())?;
        self.token = local_keys[0];
        if !managed {
            self.form = if self.token.gid.is_some() { KeyForm::TextWithGid } else { KeyForm::Text };
        }

        if test.kind == Kind::Latency && test.verb != Verb::Send {
            self.barrier("peer's queue pairs")?;
        }
        let remote_keys = self.exchange_all(&local_keys)?;
        self.lanes.aim(&remote_keys);
        if !managed {
            self.lanes.connect_direct(&remote_keys, &self.opening)?;
        }
        // perftest sends every key again and one more as a barrier. Where it has a barrier first,
        // the records are as many and as long, and none of their contents is news.
        let mut again = local_keys.clone();
        again.insert(if test.verb == Verb::Send { 0 } else { again.len() }, self.token);
        self.exchange_all(&again)?;

        let info = self.lanes.worker.info(&self.lanes.all[0].connection)?;
        Ok(Setup {
            role: self.control.role,
            leads: self.control.role == Role::Client,
            settings: settings.clone(),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            peer_host: self.opening.facts.get("host").map(str::to_owned),
            numa_node: None,
            cores: Vec::new(),
            cycles_per_second: None,
            device: bench.device.name().to_owned(),
            transport: bench.device.info().transport,
            link: bench.port.link,
            mtu: info.mtu.unwrap_or(self.opening.mtu),
            gid: info.gid,
            inline: info.inline,
            reads: remote_keys[0].reads.min(lanes::read_depth(bench).into()),
            peer: self.control.peer,
            peer_program: self.opening.peer.to_string(),
            peer_device: self.opening.facts.get("device").map(str::to_owned),
            local_keys,
            remote_keys,
        })
    }

    /// The barrier after a run. A server waits for as long as the client runs: a pinwise client
    /// shows that by heartbeats, and a stock one only by keeping the connection.
    fn wait_out(&mut self) -> Result<()> {
        const WHAT: &str = "end of the peer's run";
        if self.control.role == Role::Client {
            return self.barrier(WHAT);
        }
        let patience = self.control.patience.filter(|_| self.opening.peer.pinwise);
        let usual = mem::replace(&mut self.control.patience, patience);
        self.lanes.serving = true;
        self.barrier(WHAT)?;
        (self.control.patience, self.control.beats, self.lanes.serving) = (usual, false, false);
        Ok(())
    }

    /// Gives `ours` for the peer's figures.
    fn exchange_report(&mut self, ours: &Bandwidth) -> Result<Option<Bandwidth>> {
        let mut words = ours.to_words();
        for word in &mut words {
            let parse = |bytes: &[u8]| Ok(bytes.iter().fold(0, |n, &b| n << 8 | u64::from(b)));
            let ours = word.to_be_bytes();
            *word = self.control.exchange_while(&mut self.lanes, "report", &ours, parse)?;
        }
        Ok(Bandwidth::from_words(words))
    }

    /// Stock `write-lat` ends without a word, so its last write is given time to be acknowledged.
    fn linger(&mut self) -> Result<()> {
        let start = Instant::now();
        while self.control.ended().is_none()
            && self.lanes.failure.is_none()
            && start.elapsed() < Duration::from_secs(2)
        {
            self.control.listen(self.lanes.tend()?);
        }
        Ok(())
    }

    /// Runs one size at this end, if it takes an active part.
    fn run_size(&mut self, size: u32, emit: &mut dyn FnMut(Row)) -> Result<()> {
        let (bench, pinwise, role) = (self.bench, self.opening.peer.pinwise, self.control.role);
        let test = bench.settings.test;
        if test.verb == Verb::Send {
            run::prepare_receives(bench, &mut self.lanes, role, size as usize)?;
            self.barrier("peer to be ready to run")?;
        }
        let run = Run::new(bench, &mut self.lanes, self.control, pinwise, size as usize);
        match (test.kind, role) {
            (Kind::Latency, _) => run::latency(run, emit),
            (Kind::Bandwidth, Role::Client) => run::send(run, emit),
            (Kind::Bandwidth, Role::Server) => run::receive(run, emit),
        }
    }

    fn measure(&mut self, out: &mut dyn Observer) -> Result<()> {
        let (settings, pinwise) = (&self.bench.settings, self.opening.peer.pinwise);
        let (test, server) = (settings.test, self.control.role == Role::Server);
        let one_sided = test.verb != Verb::Send && !test.is_ping_pong();
        self.control.beats = pinwise && one_sided;

        let mut last = Bandwidth::default();
        for &size in settings.sizes.iter().filter(|_| !(server && one_sided)) {
            self.run_size(size, &mut |row| {
                out.measured(&row);
                if let Row::Bandwidth(row) = row {
                    last = row;
                }
            })?;
            if settings.sizes.len() > 1 && test.verb == Verb::Send && test.kind == Kind::Bandwidth {
                self.wait_out()?;
            }
        }

        if test.verb == Verb::Write && test.kind == Kind::Latency && !pinwise {
            return self.linger();
        }
        self.control.beats &= server;
        self.wait_out()?;
        if one_sided && test.kind == Kind::Bandwidth {
            let theirs = self.exchange_report(&last)?;
            if server {
                let absurd = || Error::new(ErrorKind::Protocol, "the peer's report is not numbers");
                out.measured(&Row::Bandwidth(theirs.ok_or_else(absurd)?));
            }
            self.barrier("peer to finish")?;
        }
        Ok(())
    }
}
