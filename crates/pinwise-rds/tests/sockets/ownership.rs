//! Who owns an address, and monitoring through that process.

use std::process;

use pinwise::ErrorKind;
use pinwise_rds::{Node, NodeConfig, Round, monitor};

use crate::{PATIENCE, bind, lone, own_host, pair, soft};

#[test]
fn thousands_of_binds_ask_about_their_address_once() {
    let node = Node::start(soft(), NodeConfig::new()).unwrap();
    let address = own_host();
    // Another program may change this machine's addresses meanwhile, though hardly three times.
    let asked_once = (0..3).any(|round| {
        let before = node.info().unwrap().counters;
        for _ in 0..528 {
            let _sockets = [(); 8].map(|()| bind(&node, (address, 0)));
        }
        let after = node.info().unwrap().counters;
        (after.binds - before.binds, after.address_checks - before.address_checks)
            == (4224, (round == 0).into())
    });
    assert!(asked_once);
}

#[test]
fn an_address_has_one_owner_until_that_ends() {
    let first = lone(NodeConfig::new());
    let address = first.local_addr();
    let second = Node::start(soft(), NodeConfig::new()).unwrap();
    let error = second.bind((address.ip(), 4000)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddressInUse);
    assert!(error.to_string().contains(&format!("process {} (sockets", process::id())), "{error}");
    assert_eq!(first.node().bind(address).unwrap_err().kind(), ErrorKind::AddressInUse);
    // More visitors than the claim's backlog.
    (0..500).for_each(|_| {
        crate::until("the owner", || monitor::owner(address.ip()) == Some(process::id()))
    });
    drop(first);
    assert_eq!(monitor::owner(address.ip()), None);
    assert_eq!(second.bind(address).unwrap().local_addr(), address);
}

#[test]
fn what_is_no_address_of_this_host_cannot_be_bound() {
    let node = Node::start(soft(), NodeConfig::new()).unwrap();
    let kind = |address: &str| node.bind(address).unwrap_err().kind();
    assert_eq!([kind("0.0.0.0:4000"), kind("[ff02::1]:4000")], [ErrorKind::InvalidInput; 2]);
    assert_eq!(kind("192.0.2.77:4000"), ErrorKind::NotFound);
    assert_eq!(kind(&format!("{}:1", own_host())), ErrorKind::InvalidInput);
}

#[test]
fn monitoring_uses_the_owners_connections() {
    let [a, b] = pair();
    a.send_to(b"unread", b.local_addr()).unwrap();
    a.flush().unwrap();
    let round = Round::new(a.local_addr(), [b.local_addr().ip()]).timeout(PATIENCE);
    let (device, pings) = monitor::ping(process::id(), &round).unwrap();
    assert!(device == "soft" && pings[0].round_trip.is_ok());
    let nodes = monitor::info(process::id()).unwrap();
    let info = nodes.iter().find(|it| it.addresses == [b.local_addr().ip()]).unwrap();
    assert_eq!(
        (info.connections[0].connects, info.counters.recv_ping, info.receive_queue[0].bytes),
        (1, 1, 6)
    );
    assert!(monitor::owners().unwrap().contains(&process::id()));
    assert!(pinwise_ops::stat::read(process::id()).is_ok());
}

#[test]
fn a_transient_owner_leaves_messages_for_the_service() {
    let sender = lone(NodeConfig::new());
    let tool = lone(NodeConfig::new().transient(true));
    let service = (tool.local_addr().ip(), 4000);
    sender.send_to(b"kept", service).unwrap();
    crate::until("a refusal", || tool.node().info().unwrap().counters.recv_refused > 0);
    drop(tool);
    let service = bind(&Node::start(soft(), NodeConfig::new()).unwrap(), service);
    assert_eq!(&*service.recv().unwrap(), b"kept");
}

#[test]
fn what_waits_for_an_address_arrives_when_its_own_node_binds_that() {
    let sender = lone(NodeConfig::new());
    let later = (own_host(), 4000);
    sender.send_to(b"early", later).unwrap();
    assert_eq!(&*bind(sender.node(), later).recv().unwrap(), b"early");
    sender.flush().unwrap();
}
