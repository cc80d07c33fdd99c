//! Connects the queue pairs under test: the exchange of their numbers, addresses and rkeys over the
//! control connection.

use pinwise::{Features, LinkLayer, Result, ServiceType};

use pinwise_base::system::route_source;

use super::gid_reason::gid_reason;
use crate::{
    Bench, Key, Kind, Role, Settings, Setup, Verb,
    control::Control,
    handshake::{self, Handshake},
    placement::Placement,
    qps::TestQps,
    wire::KeyForm,
};

/// A test from its handshake to its end.
pub(super) struct Session<'a> {
    pub bench: &'a Bench,
    pub control: &'a mut Control,
    pub handshake: Handshake,
    pub qps: TestQps,
    pub leads: bool,
    /// The first queue pair's key. perftest has no record for a barrier, and exchanges this one.
    pub barrier_key: Key,
}

impl Session<'_> {
    /// As text, each key has a form of its own, by whether its port uses a GID.
    pub(super) fn form_of(&self, key: &Key) -> KeyForm {
        match key.gid {
            _ if self.bench.settings.managed_control => self.handshake.peer.binary_form(),
            Some(_) => KeyForm::TextWithGid,
            None => KeyForm::Text,
        }
    }

    fn exchange(&mut self, what: &str, key: &Key) -> Result<Key> {
        let form = self.form_of(key);
        self.control.exchange_while(&mut self.qps, what, &key.emit(form), |b| Key::parse(b, form))
    }

    fn exchange_all(&mut self, keys: &[Key]) -> Result<Vec<Key>> {
        keys.iter().map(|key| self.exchange("peer's queue pairs", key)).collect()
    }

    fn barrier(&mut self, what: &str) -> Result<()> {
        let barrier_key = self.barrier_key;
        self.exchange(what, &barrier_key).map(drop)
    }

    fn connect_managed(&mut self) -> Result<()> {
        const WHAT: &str = "peer to be ready to connect";
        // A server that stays up takes a free port for each client, and names it in place of a LID.
        if self.control.role == Role::Client {
            let named = self.exchange(WHAT, &Key::default())?.lid;
            let mut server = self.control.peer;
            if self.control.has_resident_server() {
                server.set_port(named);
            }
            self.qps.dial(server, self.bench)?;
        } else {
            let is_resident = self.bench.confinement.is_some();
            let mut address = self.control.local;
            if is_resident {
                address.set_port(0);
            }
            // The server listens before the barrier, so that the client finds it there.
            let listener = self.qps.listen(address, self.bench)?;
            let lid = if is_resident { listener.local_addr().port() } else { 0 };
            self.exchange(WHAT, &Key { lid, ..Key::default() })?;
            self.qps.accept(listener, self.bench)?;
        }
        self.barrier("peer to connect")
    }

    /// Stock perftest overlooks `-x` on a second port on InfiniBand. There its text has no GID, and its
    /// binary key has stray bytes for one.
    fn clear_unused_gids(&self, keys: &mut [Key]) {
        let settings = &self.bench.settings;
        if self.handshake.peer.pinwise {
            return;
        }
        for (index, key) in keys.iter_mut().enumerate() {
            let link = settings.link.unwrap_or(self.bench.port_of(index).port.link);
            if settings.is_on_second_port(index) && link == LinkLayer::InfiniBand {
                key.gid = None;
            }
        }
    }

    pub(super) fn connect(&mut self, placement: Placement) -> Result<Setup> {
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
        let mut local_keys = self.qps.keys(bench, peer, direct)?;
        self.clear_unused_gids(&mut local_keys);
        self.barrier_key = local_keys[0];

        if test.kind == Kind::Latency && test.verb != Verb::Send {
            self.barrier("peer's queue pairs")?;
        }
        let mut remote_keys = self.exchange_all(&local_keys)?;
        self.clear_unused_gids(&mut remote_keys);
        for key in remote_keys.iter_mut() {
            key.lid = settings.peer_lid.unwrap_or(key.lid);
        }
        self.qps.set_remotes(&remote_keys);
        if answered && bench.port().link == LinkLayer::Ethernet {
            // Stock perftest's key need not name the GID that its connection manager chose.
            for key in remote_keys.iter_mut() {
                key.gid = Some(peer.into());
            }
        }
        if direct {
            if let Some(confinement) = &bench.confinement {
                for (index, key) in remote_keys.iter().enumerate() {
                    confinement.check_key(bench, index, key)?;
                }
            }
            self.qps.connect_direct(&remote_keys, &self.handshake)?;
        }
        // perftest sends every key again and one more as a barrier. Where it has a barrier first,
        // the records are as many and as long, and none of their contents is news.
        let mut again = local_keys.clone();
        again.insert(if test.verb == Verb::Send { 0 } else { again.len() }, self.barrier_key);
        self.exchange_all(&again)?;

        let group = &self.qps.workers[0];
        let info = group.worker.info(&group.qps[0].connection)?;
        let last = self.qps.workers.last().expect("a test has a thread");
        let last = last.worker.info(&last.qps[last.qps.len() - 1].connection)?;
        let has_second_gid =
            settings.dual_port && local_keys.last().is_some_and(|it| it.gid.is_some());
        Ok(Setup {
            role: self.control.role,
            leads: self.leads,
            gpu: self.bench.gpu.zip(group.qps[0].memory.gpu_path()),
            settings: Settings { managed_control: self.control.is_managed(), ..settings.clone() },
            host: handshake::host_name(),
            peer_host: self.handshake.stated.get("host").map(str::to_owned),
            numa_node: placement.node,
            cores: placement.cores,
            cycles_per_second: bench.cycles_per_second,
            device: bench.device.name().to_owned(),
            transport: bench.device.info().transport,
            link: settings.link.unwrap_or(bench.port().link),
            mtu: info.mtu.unwrap_or(self.handshake.mtu),
            gid_reason: info
                .gid
                .as_ref()
                .map(|gid| gid_reason(settings, gid, peer, route_source(peer))),
            gid: info.gid,
            second_gid: last.gid.filter(|_| has_second_gid),
            is_software: bench.device.is_software(),
            uses_wr_api: bench.device.supports(Features::WR_API)
                && settings.service == ServiceType::Reliable
                && settings.post_list == 1
                && !settings.old_post_send,
            huge_page_size: self.qps.huge_page_size,
            inline: info.inline,
            reads: remote_keys[0].reads.min(bench.read_depth().into()),
            peer: self.control.peer,
            peer_program: self.handshake.peer.to_string(),
            peer_device: self.handshake.stated.get("device").map(str::to_owned),
            local_keys,
            remote_keys,
        })
    }
}
