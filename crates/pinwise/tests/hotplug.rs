//! A second card that comes and goes, beside one that stays.
//!
//! These tests change the machine that they run on. The lab's `two-cards` scenario runs them in a
//! guest that has `rxe0`, each in a process of its own; elsewhere they are skipped.

use std::{
    env,
    net::{IpAddr, SocketAddr},
    path::Path,
    process::{Child, Command},
    time::Duration,
};

use pinwise::{
    Acceptor, Budget, Cards, Connection, ConnectionConfig, Device, Error, ErrorKind, Event,
    Incoming, Worker,
};
use pinwise_testing::until;

const SPARE: &str = "spare0";
const SPARE_ADDRESS: [u8; 4] = [198, 19, 1, 1];
const ADD_ADDRESS: &str = "ip address add 198.19.1.1/24 dev spare";

fn own_address() -> IpAddr {
    env::var("LAB_ADDRESS").expect("this test runs only in the lab's guest").parse().unwrap()
}

fn spawn(script: &str) -> Child {
    own_address();
    Command::new("sh").args(["-ec", script]).spawn().unwrap()
}

fn shell(script: &str) {
    assert!(spawn(script).wait().unwrap().success(), "{script}");
}

fn add_spare() {
    if !Path::new("/sys/class/net/spare").exists() {
        shell(&format!("ip link add spare type dummy; {ADD_ADDRESS}; ip link set spare up"));
    }
    shell("test -e /sys/class/infiniband/spare0 || rdma link add spare0 type rxe netdev spare");
}

struct End {
    worker: Worker,
    connection: Connection,
}

impl End {
    fn new(device: &Device) -> Self {
        let mut worker = Worker::new(device).unwrap();
        let config = ConnectionConfig::new().connect_timeout(Duration::from_secs(60));
        let connection = worker.create(&config.keepalive(false)).unwrap();
        Self { worker, connection }
    }

    /// How the connection has come up or ended, if it has since the last call.
    fn outcome(&mut self) -> Option<Result<(), Error>> {
        std::iter::from_fn(|| self.worker.poll().unwrap()).find_map(|event| match event {
            Event::Connected(_) => Some(Ok(())),
            Event::Closed(_, cause) => Some(Err(cause)),
            _ => None,
        })
    }
}

/// A server and its clients, each with cards of its own.
struct Host {
    acceptor: Acceptor,
    clients: Cards,
}

impl Host {
    fn new(listen: IpAddr) -> Self {
        let cards = |name| Cards::all(&Budget::process().owner(name));
        let acceptor = Acceptor::bind(&cards("server"), SocketAddr::new(listen, 0)).unwrap();
        Self { acceptor, clients: cards("clients") }
    }

    /// Dials `ip` until its request is heard, which takes a moment after an address has come back.
    fn dial(&mut self, ip: IpAddr) -> (End, Incoming) {
        let peer = SocketAddr::new(ip, self.acceptor.local_addr().port());
        let mut client = None;
        let mut incoming = None;
        until("a request", || {
            let end = client.get_or_insert_with(|| {
                let mut end = End::new(&self.clients.route(peer, None).unwrap());
                end.worker.connect(&end.connection, peer, &[]).unwrap();
                end
            });
            if end.outcome().is_some() {
                client = None;
            }
            incoming = self.acceptor.poll().unwrap();
            incoming.is_some()
        });
        (client.unwrap(), incoming.unwrap())
    }

    /// Both ends of a connection to `ip`, which must be made on `card`.
    fn connect(&mut self, ip: IpAddr, card: &str) -> [End; 2] {
        let (client, incoming) = self.dial(ip);
        let mut server = End::new(incoming.device());
        server.worker.accept(incoming, &server.connection, &[]).unwrap();
        let mut ends = [client, server];
        for end in &mut ends {
            assert_eq!(end.worker.device().name(), card);
            until("the connection", || end.outcome().map(Result::unwrap).is_some());
        }
        ends
    }

    /// Why each of `ends` closes.
    fn causes(&mut self, ends: [End; 2]) -> [String; 2] {
        ends.map(|mut end| {
            let mut outcome = None;
            until("the connection's end", || {
                assert!(self.acceptor.poll().unwrap().is_none());
                outcome = end.outcome();
                outcome.is_some()
            });
            outcome.unwrap().unwrap_err().to_string()
        })
    }

    /// Waits for a removal, which ends only once this process has closed the card.
    fn let_go(&mut self, mut removal: Child) {
        until("the removal", || {
            assert!(self.acceptor.poll().unwrap().is_none());
            self.clients.maintain();
            removal.try_wait().unwrap().is_some()
        });
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_wildcard_port_follows_a_card_that_comes_goes_and_comes_back() {
    shell("! test -e /sys/class/infiniband/spare0 || rdma link del spare0");
    let mut host = Host::new([0; 4].into());
    let mut steady = host.connect(own_address(), "rxe0");
    for has_connection in [true, false] {
        add_spare();
        let ends = host.connect(SPARE_ADDRESS.into(), SPARE);
        let device = ends[0].worker.device().clone();
        // With no CM id on the card, the kernel tells this process nothing.
        let ends = has_connection.then_some(ends);
        let removal = spawn("rdma link del spare0");
        for cause in ends.into_iter().flat_map(|ends| host.causes(ends)) {
            assert!(
                cause.contains("spare0 failed or was removed") || cause.contains("peer closed"),
                "{cause}"
            );
        }
        until("the loss", || device.is_lost());
        drop(device);
        host.let_go(removal);
        host.connect(own_address(), "rxe0");
    }
    assert!(steady.iter_mut().all(|end| end.outcome().is_none()));
}

#[test]
#[ignore = "needs the lab"]
fn an_address_is_listened_on_again_wherever_it_comes_back() {
    add_spare();
    let address = IpAddr::from(SPARE_ADDRESS);
    let mut host = Host::new(address);
    let ends = host.connect(address, SPARE);
    shell("ip address flush dev spare; ip address add 198.19.1.1/24 dev eth0");
    let [cause, _] = host.causes(ends);
    assert!(cause.contains("spare0 no longer has the address 198.19.1.1"), "{cause}");
    host.connect(address, "rxe0");

    shell(&format!("ip address delete 198.19.1.1/24 dev eth0; {ADD_ADDRESS}"));
    host.connect(address, SPARE);
    host.let_go(spawn("rdma link del spare0"));
    add_spare();
    host.connect(address, SPARE);
}

#[test]
#[ignore = "needs the lab"]
fn a_bond_that_fails_over_ends_its_connections_and_is_listened_on_again() {
    shell(
        "modprobe bonding max_bonds=0
         ip link add bond type bond mode active-backup fail_over_mac active
         for leg in leg0 leg1; do ip link add $leg type dummy; ip link set $leg master bond; done
         ip address add 198.19.2.1/24 dev bond; ip link set bond up
         rdma link add bonded0 type rxe netdev bond",
    );
    let address = IpAddr::from([198, 19, 2, 1]);
    let mut host = Host::new(address);
    let ends = host.connect(address, "bonded0");
    shell("ip link set bond type bond active_slave leg1");
    let [cause, _] = host.causes(ends);
    assert!(cause.contains("failover") || cause.contains("no longer has the address"), "{cause}");
    host.connect(address, "bonded0");
    host.let_go(spawn(
        "rdma link del bonded0; ip link del bond; ip link del leg0; ip link del leg1",
    ));
}

#[test]
#[ignore = "needs the lab"]
fn a_request_is_for_its_own_card_and_an_idle_card_is_no_default() {
    add_spare();
    let mut host = Host::new([0; 4].into());
    let (_client, incoming) = host.dial(SPARE_ADDRESS.into());
    let mut other = End::new(&Device::open("rxe0").unwrap());
    let error = other.worker.accept(incoming, &other.connection, &[]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("came by spare0, not rxe0"), "{error}");

    // Its name sorts first, and its link is down.
    shell("ip link add idle type dummy; rdma link add idle0 type rxe netdev idle");
    assert_ne!(Device::open_default().unwrap().name(), "idle0");
    assert_eq!(host.clients.usable().unwrap().last().unwrap().name(), "idle0");
    host.let_go(spawn("rdma link del idle0; ip link del idle"));
}
