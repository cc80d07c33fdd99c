//! Calls that are repeated: the server must be able to tell, and each reply must reach its own caller.

use std::{
    io::{self, Read, Write},
    mem,
    net::{SocketAddr, TcpListener},
    panic::{self, AssertUnwindSafe},
    thread,
    time::{Duration, Instant},
};

use pinwise::ErrorKind;
use pinwise_nfs::GatewayConfig;
use pinwise_rpc::{Encode, Server};
use pinwise_testing::{own_host, soft, until};

use crate::{Upstream, WAIT, log, loopback, raw::Raw, workers};

const HOST: [u8; 4] = [127, 0, 0, 2];
const COMPOUND: u32 = 1;
const MKDIR: u32 = 9;
const REMOVE: u32 = 12;

/// A gateway, and the port of the server that the test plays.
struct Site {
    gateway: Server,
    listener: TcpListener,
}

impl Site {
    fn new(config: GatewayConfig) -> Self {
        Self::start(config, SocketAddr::new(own_host(), 0), TcpListener::bind(loopback()).unwrap())
    }

    fn start(config: GatewayConfig, address: SocketAddr, listener: TcpListener) -> Self {
        // Each of a test's clients then has a worker of its own.
        let config = config.rpc(workers(4));
        let gateway = config.start(soft(), address, listener.local_addr().unwrap()).unwrap();
        Self { gateway, listener }
    }

    fn restart(self, config: GatewayConfig) -> Self {
        let address = self.gateway.local_addr();
        drop(self.gateway);
        Self::start(config, address, self.listener)
    }

    fn connect(&self, host: [u8; 4]) -> Raw {
        Raw::connect(host, self.gateway.local_addr())
    }

    fn wait_until_alone(&self) {
        until("the clients to go", || self.gateway.stats().unwrap().connections == 0);
    }

    fn wait_for_calls(&self, calls: u64) {
        until("the gateway to have the call", || self.gateway.stats().unwrap().calls == calls);
    }
}

/// What a duplicate request cache goes by, for the server's next call.
fn key(server: &mut Upstream) -> (SocketAddr, u32, Vec<u8>) {
    let (xid, args) = server.call();
    (server.0.peer_addr().unwrap(), xid, args)
}

/// Returns the source port.
fn check_that_repeats_look_the_same(config: GatewayConfig) -> u16 {
    let remove = |site: &Site| {
        let mut client = site.connect(HOST);
        client.call(7, 3, REMOVE, b"file");
        client
    };
    let site = Site::new(config.clone());
    let mut client = remove(&site);
    let mut server = Upstream::accept(&site.listener);
    let original = key(&mut server);
    server.reply(original.1, b"gone");
    assert_eq!(client.results(7), b"gone");

    // With `nconnect`, one connection is replaced while others stay.
    let mut replacement = remove(&site);
    assert_eq!(key(&mut server), original);
    server.reply(original.1, b"gone");
    assert_eq!(replacement.results(7), b"gone");

    drop((client, replacement));
    assert!(server.0.read(&mut [0]).is_err_and(|it| it.kind() == io::ErrorKind::ConnectionReset));
    let _reconnected = remove(&site);
    let mut server = Upstream::accept(&site.listener);
    assert_eq!(key(&mut server), original);

    // The server still has its end of the old connection open.
    let site = site.restart(config);
    let _restarted = remove(&site);
    assert_eq!(key(&mut Upstream::accept(&site.listener)), original);
    original.0.port()
}

#[test]
fn a_repeat_looks_the_same_after_a_reconnect_and_a_restart() {
    assert!(check_that_repeats_look_the_same(GatewayConfig::new()) >= 61000);
}

#[test]
fn a_repeat_looks_the_same_from_a_privileged_port() {
    let config = GatewayConfig::new().privileged_port(true);
    if let Err(error) = config.clone().start(soft(), loopback(), loopback()) {
        assert!(error.to_string().contains("cannot take a source port"), "{error}");
        return eprintln!("skipped: it needs CAP_NET_BIND_SERVICE");
    }
    assert!(check_that_repeats_look_the_same(config) < 1024);
}

#[test]
fn a_call_that_is_still_running_answers_its_repeat() {
    let site = Site::new(GatewayConfig::new());
    let mut client = site.connect(HOST);
    client.call(7, 3, MKDIR, b"lock");
    let mut server = Upstream::accept(&site.listener);
    let xid = server.call().0;
    drop(client);
    site.wait_until_alone();

    // The gateway may not have noticed yet that an earlier connection is dead.
    let mut repeats = [site.connect(HOST), site.connect(HOST)];
    for repeat in &mut repeats {
        repeat.call(7, 3, MKDIR, b"lock");
    }
    site.wait_for_calls(3);
    server.reply(xid, b"made");
    for repeat in &mut repeats {
        assert_eq!(repeat.results(7), b"made");
    }
}

#[test]
fn a_port_keeps_its_connection_when_the_client_that_opened_it_goes() {
    let site = Site::new(GatewayConfig::new());
    let [mut first, mut second] = [site.connect(HOST), site.connect(HOST)];
    assert_eq!(site.gateway.stats().unwrap().workers, 2);
    first.call(1, 3, MKDIR, b"mine");
    let mut server = Upstream::accept(&site.listener);
    server.answer(b"made");
    assert_eq!(first.results(1), b"made");
    second.call(2, 3, MKDIR, b"ours");
    let xid = server.call().0;

    drop(first);
    until("one client to be left", || site.gateway.stats().unwrap().connections == 1);
    server.reply(xid, b"also");
    assert_eq!(second.results(2), b"also");
}

#[test]
fn a_shutdown_waits_for_calls_that_came_through_another_worker() {
    let site = Site::new(GatewayConfig::new());
    let [mut first, mut second] = [site.connect(HOST), site.connect(HOST)];
    first.call(1, 3, MKDIR, b"mine");
    let mut server = Upstream::accept(&site.listener);
    server.answer(b"made");
    first.results(1);
    second.call(2, 3, MKDIR, b"ours");
    let xid = server.call().0;

    site.gateway.stopper().stop(WAIT);
    until("the shutdown", || site.gateway.stats().is_err());
    server.reply(xid, b"also");
    assert_eq!(second.results(2), b"also");
    site.gateway.join().unwrap();
}

#[test]
fn hosts_that_share_a_port_and_an_xid_get_their_own_replies() {
    let site = Site::new(GatewayConfig::new().source_ports(61000..=61001));
    let mut first = site.connect(HOST);
    first.call(7, 3, MKDIR, b"lock");
    let mut server = Upstream::accept(&site.listener);
    let first_xid = server.call().0;
    let mut second = site.connect([127, 0, 0, 4]);
    second.call(7, 3, MKDIR, b"lock");
    let second_xid = server.call().0;
    assert_ne!(first_xid, second_xid, "the server would take one for a repeat of the other");

    server.reply(second_xid, b"made");
    server.reply(first_xid, b"lost");
    assert_eq!(first.results(7), b"lost");
    assert_eq!(second.results(7), b"made");
}

#[test]
fn a_late_reply_does_not_answer_another_call_with_its_xid() {
    let site = Site::new(GatewayConfig::new());
    let mut gone = site.connect(HOST);
    gone.call(7, 3, REMOVE, b"mine");
    let mut server = Upstream::accept(&site.listener);
    let xid = server.call().0;
    drop(gone);

    let mut other_mount = site.connect(HOST);
    other_mount.call(7, 3, REMOVE, b"ours");
    site.wait_for_calls(2);
    server.reply(xid, b"late");
    assert_eq!(server.call(), (xid, b"ours".to_vec()));
    server.reply(xid, b"good");
    assert_eq!(other_mount.results(7), b"good");
}

#[test]
fn a_call_waits_for_its_port_and_takes_no_other() {
    let holder = TcpListener::bind(loopback()).unwrap();
    let port = holder.local_addr().unwrap().port();
    let config = GatewayConfig::new().source_ports(port..=port);
    let site = Site::new(config);
    let reports = log::listen(&site.listener);
    let mut client = site.connect(HOST);
    client.call(7, 3, REMOVE, b"file");
    assert!(reports.recv_timeout(WAIT).unwrap().message.contains("wait for their source port"));

    drop(holder);
    let mut server = Upstream::accept(&site.listener);
    assert_eq!(server.0.peer_addr().unwrap().port(), port);
    server.answer(b"gone");
    assert_eq!(client.results(7), b"gone");
}

#[test]
fn a_port_that_is_taken_on_another_address_is_free() {
    let holder = TcpListener::bind((own_host(), 0)).unwrap();
    let port = holder.local_addr().unwrap().port();
    let site = Site::new(GatewayConfig::new().source_ports(port..=port));
    let mut client = site.connect(HOST);
    client.call(7, 3, REMOVE, b"file");
    assert_eq!(key(&mut Upstream::accept(&site.listener)).0.port(), port);
}

#[test]
fn ports_that_others_have_or_may_get_are_told_at_the_start() {
    // The kernel picks this port from its own range.
    let holder = TcpListener::bind(loopback()).unwrap();
    let server = holder.local_addr().unwrap();
    let config = GatewayConfig::new().source_ports(server.port()..=server.port());
    let warnings = config.port_conflicts(server).unwrap();
    for words in ["ip_local_port_range".into(), format!("such as [{}]", server.port())] {
        assert!(warnings.iter().any(|it| it.to_string().contains(&words)), "{warnings:?}");
    }
}

/// Runs `steps`, which calls its argument after each step, until none of them has taken `longest`.
/// What a run shows in which the machine stood still for that long, even a panic, does not count.
fn without_a_stall<T>(longest: Duration, steps: impl Fn(&mut dyn FnMut()) -> T) -> T {
    for _ in 0..10 {
        let mut since = Instant::now();
        let mut has_stalled = false;
        let mut end_step = || {
            let now = Instant::now();
            has_stalled |= now - mem::replace(&mut since, now) >= longest;
        };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| steps(&mut end_step)));
        end_step();
        if !has_stalled {
            return outcome.unwrap_or_else(|cause| panic::resume_unwind(cause));
        }
    }
    panic!("a step took {longest:?} in every run");
}

#[test]
fn an_overdue_call_ends_only_its_own_client() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    // The server is silent for at most two steps. If those took the timeout, it would be right to
    // end every client.
    let (site, reports, mut server, _clients) = without_a_stall(TIMEOUT / 2, |end_step| {
        let site = Site::new(GatewayConfig::new().timeout(TIMEOUT));
        let reports = log::listen(&site.listener);
        let mut departed = site.connect(HOST);
        end_step();
        departed.call(1, 3, REMOVE, b"lost");
        let mut server = Upstream::accept(&site.listener);
        server.call();
        drop(departed);
        site.wait_until_alone();
        end_step();
        let mut unanswered = site.connect(HOST);
        let mut healthy = site.connect(HOST);
        unanswered.call(2, 3, REMOVE, b"slow");
        server.call();
        end_step();

        // Another client always has a call in flight on the same connection to the server.
        let began = Instant::now();
        for xid in (3..).take_while(|_| began.elapsed() < TIMEOUT * 3) {
            healthy.post_receive();
            healthy.call(xid, 3, MKDIR, b"good");
            thread::sleep(TIMEOUT / 20);
            server.answer(b"made");
            assert_eq!(healthy.results(xid), b"made");
            end_step();
        }
        (site, reports, server, [unanswered, healthy])
    });
    assert!(reports.recv_timeout(WAIT).unwrap().error.ends_with("no answer for 2s"));
    until("one client to be left", || site.gateway.stats().unwrap().connections == 1);

    // Once nobody would notice, the tombstones go with their connection.
    assert!(server.0.read(&mut [0]).is_err_and(|it| it.kind() == io::ErrorKind::ConnectionReset));
    assert_eq!(site.gateway.stats().unwrap().connections, 1);
    assert!(reports.try_recv().is_err());
}

#[test]
fn a_call_waits_for_another_gateway_to_leave_its_port() {
    let config = GatewayConfig::new().source_ports(61002..=61002);
    let old = Site::new(config.clone());
    let reports = log::listen(&old.listener);
    let new = Site::start(config, loopback(), old.listener.try_clone().unwrap());
    let mut clients = [old.connect(HOST), new.connect(HOST)];
    clients[0].call(7, 3, REMOVE, b"file");
    let _old_server = Upstream::accept(&old.listener);
    clients[1].call(8, 3, REMOVE, b"file");
    assert!(reports.recv_timeout(WAIT).unwrap().message.contains("wait for their source port"));

    drop(old);
    Upstream::accept(&new.listener).answer(b"gone");
    assert_eq!(clients[1].results(8), b"gone");
}

#[test]
fn a_connection_that_can_do_with_any_port_makes_way() {
    // The gateway gives its own connections the highest privileged port that is free.
    let Some(port) = (665..1024).rev().find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
    else {
        return eprintln!("skipped: it needs CAP_NET_BIND_SERVICE");
    };
    let site = Site::new(GatewayConfig::new().privileged_port(true).source_ports(port..=port));
    let mut reader = site.connect([127, 0, 0, 3]);
    reader.call(7, 3, 0, &[]);
    let mut its_server = Upstream::accept(&site.listener);
    if key(&mut its_server).0.port() != port {
        return eprintln!("skipped: another program took port {port} meanwhile");
    }

    let mut client = site.connect(HOST);
    client.call(7, 3, REMOVE, b"file");
    let mut server = Upstream::accept(&site.listener);
    assert_eq!(server.0.peer_addr().unwrap().port(), port);
    server.answer(b"gone");
    assert_eq!(client.results(7), b"gone");
}

#[test]
fn each_connection_of_a_session_has_its_own_with_its_backchannel() {
    let site = Site::new(GatewayConfig::new());
    let mut pairs = [(); 2].map(|()| {
        let mut client = site.connect(HOST);
        client.call(7, 4, COMPOUND, Vec::new().opaque(b"").u32(1));
        let mut server = Upstream::accept(&site.listener);
        assert_eq!(server.call().0, 7);
        server.reply(7, &[]);
        client.results(7);
        (client, server)
    });
    for (xid, (client, server)) in (1..).zip(&mut pairs) {
        server.0.write_all(Vec::new().u32(1 << 31 | 8).u32(xid).u32(0)).unwrap();
        assert_eq!(client.receive(), *Vec::new().u32(xid).u32(0));
        client.send(Vec::new().u32(xid).u32(1));
        let mut record = [0; 12];
        server.0.read_exact(&mut record).unwrap();
        assert_eq!(record, **Vec::new().u32(1 << 31 | 8).u32(xid).u32(1));
    }
}

#[test]
fn source_ports_must_be_a_range_of_the_right_kind() {
    for (privileged, first, last) in [(false, 0, 9), (false, 2000, 1999), (true, 1000, 1024)] {
        let config = GatewayConfig::new().privileged_port(privileged).source_ports(first..=last);
        let error = config.start(soft(), loopback(), loopback()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}
