//! Connections in numbers, by unusual addresses, and beside other devices.

use std::{net::SocketAddrV6, thread};

use super::*;

/// Adds the device `spare0`, at 198.19.0.1 on an interface that leads nowhere. It stays: librdmacm
/// keeps a device open until the process ends, and a removal waits for that.
fn add_other_device() {
    shell(&format!(
        "if ! test -e /sys/class/net/veth0; then
             ip link add veth0 type veth peer name veth1
             ip link set veth0 up; ip link set veth1 up; ip addr add 198.19.0.1/24 dev veth0
         fi
         test -e /sys/class/infiniband/spare0 || rdma link add spare0 type {} netdev veth0",
        name().trim_end_matches('0')
    ));
}

fn other_address(port: u16) -> SocketAddr {
    ([198, 19, 0, 1], port).into()
}

/// Listens on `address`, and returns both ends of one connection to it.
fn pair(device: &dyn Device, address: SocketAddr) -> (End, End, QpId) {
    let mut server = End::new(device);
    let mut client = End::new(device);
    let qp = client.dial(server.engine.listen(address).unwrap().1);
    thread::scope(|scope| {
        scope.spawn(|| server.serve(1));
        client.outcome().unwrap();
    });
    (server, client, qp)
}

/// Connects `count` queue pairs, `at_once` at a time, and sends on each as soon as it can.
fn connect_and_send(count: usize, at_once: usize) {
    let device = device();
    let mut server = End::new(&*device);
    let mut client = End::new(&*device);
    let (_, address) = server.engine.listen(any_port()).unwrap();
    let send = SendRequest { id: 0, op: Op::Send, flags: SendFlags::empty(), segments: 0 };
    thread::scope(|scope| {
        scope.spawn(|| {
            server.serve(count);
            let cq = server.spec.recv_cq;
            let mut one = [Completion::default()];
            let mut received = |engine: &mut dyn Engine| {
                (engine.poll(cq, &mut one).unwrap() == 1).then_some(one[0])
            };
            for _ in 0..count {
                assert_eq!(server.wait(&mut received).status, Status::Success);
            }
        });
        for _ in 0..count / at_once {
            for _ in 0..at_once {
                client.dial(address);
            }
            for _ in 0..at_once {
                let qp = client.outcome().unwrap();
                // SAFETY: the queue pair is established, and the request has no segments.
                unsafe { client.engine.post_send(qp, &[send], &[]) }.unwrap();
            }
        }
    });
}

#[test]
#[ignore = "needs the lab"]
fn thousands_are_open_together() {
    // With thousands at once, a busy emulated guest outlasts the kernel's retries of the handshake.
    connect_and_send(2048, 128);
}

#[test]
#[ignore = "needs the lab"]
fn a_prompt_first_message_arrives() {
    connect_and_send(100, 1);
}

#[test]
#[ignore = "needs the lab"]
fn by_a_link_local_address() {
    let line = shell("ip -6 -oneline addr show dev eth0 scope link");
    let words: Vec<_> = line.split([':', ' ']).collect();
    let ip = line.split([' ', '/']).find_map(|word| word.parse().ok()).unwrap();
    let address = SocketAddrV6::new(ip, 0, 0, words[0].parse().unwrap());
    let (_server, client, qp) = pair(&*device(), address.into());
    assert_eq!(client.engine.endpoints(qp).peer.unwrap().ip(), ip);
}

#[test]
#[ignore = "needs the lab"]
fn a_loopback_listener_admits_no_other_address() {
    // Two siw devices would each try to listen on that address.
    shell("! test -e /sys/class/infiniband/spare0 || rdma link del spare0");
    let mut end = End::new(&*device());
    let (_, bound) = end.engine.listen(([127, 0, 0, 1], 0).into()).unwrap();
    end.dial(SocketAddr::new(any_port().ip(), bound.port()));
    let kind = end.outcome().unwrap_err().kind();
    assert!(matches!(kind, ErrorKind::Rejected | ErrorKind::Unreachable), "{kind:?}");
}

#[test]
#[ignore = "needs the lab"]
fn another_device_s_addresses_name_both() {
    add_other_device();
    let mut end = End::new(&*device());
    let both = [&name(), "spare0"];
    assert_error(end.engine.listen(other_address(0)), ErrorKind::NotFound, &both);
    end.dial(other_address(7));
    assert_error(end.outcome(), ErrorKind::Unreachable, &both);
    let nobody = ([198, 19, 1, 1], 7).into();
    assert_error(end.engine.listen(nobody), ErrorKind::NotFound, &[&name()]);
    end.dial(nobody);
    assert_error(end.outcome(), ErrorKind::Unreachable, &[&name()]);
}

#[test]
#[ignore = "needs the lab"]
fn a_request_to_another_device_is_rejected() {
    add_other_device();
    let mut server = End::new(&*device());
    let mut client = End::new(&*pinwise_ibverbs::open("spare0").unwrap());
    let (_, bound) = server.engine.listen(([0, 0, 0, 0], 0).into()).unwrap();
    client.dial(other_address(bound.port()));
    let client = thread::spawn(move || client.outcome());
    while !client.is_finished() {
        server.engine.progress().unwrap();
        assert!(matches!(server.engine.next_event(), None | Some(Event::Device(_))));
    }
    assert_error(client.join().unwrap(), ErrorKind::Rejected, &[]);
}

#[test]
#[ignore = "needs the lab"]
fn removing_the_device_closes_everything() {
    // Software devices announce a removal only through the connection manager, and only if that
    // was loaded last: the kernel first waits for the device to be closed otherwise.
    shell("rmmod rdma_ucm rdma_cm; modprobe rdma_ucm");
    add_other_device();
    let (server, client, _) = pair(&*pinwise_ibverbs::open("spare0").unwrap(), other_address(0));
    shell("rdma link del spare0 >/dev/null 2>&1 &");
    for mut end in [server, client] {
        let mut fatal = false;
        let mut closed = None;
        while !fatal || closed.is_none() {
            match end.event() {
                Event::Device(_) => assert!(!std::mem::replace(&mut fatal, true)),
                Event::Closed { qp, .. } => assert_eq!(closed.replace(qp), None),
                other => panic!("unexpected {other:?}"),
            }
        }
        end.engine.destroy_qp(closed.unwrap()).unwrap();
    }
}
