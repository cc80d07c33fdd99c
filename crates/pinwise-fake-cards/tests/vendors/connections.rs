//! Handshakes through the connection manager, and the attributes that they give a QP.

use pinwise::{ConnectionConfig, ErrorKind, ServiceType};
use pinwise_fake_cards::{Card, Incident, Release, Setup, inject, on, on_each, on_machine};
use pinwise_testing::PATIENCE;

use crate::rig::{RELIABLE, Rig, open};

#[test]
fn a_rejection_has_its_private_data_and_differs_from_a_closed_port() {
    on_each(RELIABLE, |setup| {
        let mut rig = Rig::new(setup);
        let listener = rig.listen();
        let address = listener.local_addr();
        let qp = rig.worker.create(&ConnectionConfig::new()).unwrap();
        rig.worker.connect(&qp, address, &[]).unwrap();
        rig.worker.wait_incoming(&listener, PATIENCE).unwrap().reject(b"busy").unwrap();
        assert_eq!(rig.closed(&qp).kind(), ErrorKind::Rejected);
        assert!(rig.worker.info(&qp).unwrap().peer_data.starts_with(b"busy"));

        drop(listener);
        let qp = rig.worker.create(&ConnectionConfig::new()).unwrap();
        rig.worker.connect(&qp, address, &[]).unwrap();
        let cause = rig.closed(&qp);
        assert!(cause.to_string().contains("nothing listens"), "{cause}");
    });
}

#[test]
fn the_path_s_acknowledgement_timeout_is_kept_unless_one_is_set() {
    on_each(&[Card::Mlx5, Card::Mlx5Ib], |setup| {
        let mut rig = Rig::new(setup);
        let default = ConnectionConfig::new();
        for (config, code) in [(default.clone(), 17), (default.ack_timeout(12), 12)] {
            for end in rig.connect(&config) {
                assert_eq!(rig.qp(&end).attributes.timeout, code);
            }
        }
    });
}

#[test]
fn a_failover_ends_connections_and_the_listener_goes_on() {
    on(Card::Mlx5, Release::System, |setup| {
        let mut rig = Rig::new(setup);
        let listener = rig.listen();
        let [qp, _peer] = rig.connect(&ConnectionConfig::new());
        inject(Incident::Failover(0));
        let cause = rig.closed(&qp);
        assert!(cause.to_string().contains("failover"), "{cause}");

        let again = rig.worker.create(&ConnectionConfig::new()).unwrap();
        rig.worker.connect(&again, listener.local_addr(), &[]).unwrap();
        rig.worker.wait_incoming(&listener, PATIENCE).unwrap();
    });
}

#[test]
fn datagrams_use_the_partition_of_their_route() {
    let mut setup = Setup::new(&[Card::Mlx5Ib], Release::System);
    setup.partitioned = true;
    on_machine(setup, |setup| {
        let mut rig = Rig::new(setup);
        let config = ConnectionConfig::new().service(ServiceType::Datagram);
        let [client, server] = [(); 2].map(|()| rig.worker.create(&config).unwrap());
        let listener = rig.worker.listen_datagrams(rig.any_port).unwrap();
        let address = rig.worker.direct_address(&client, None).unwrap();
        rig.worker.connect(&client, listener.local_addr(), &[]).unwrap();
        let incoming = rig.worker.wait_incoming(&listener, PATIENCE).unwrap();
        rig.worker.answer(incoming, &server).unwrap();
        rig.worker.direct_address(&server, None).unwrap();
        rig.worker.connect_direct(&server, &address).unwrap();
        for end in [&client, &server] {
            rig.worker.wait_connected(end).unwrap();
            assert_eq!(rig.qp(end).attributes.pkey_index, 1);
        }
    });
}

#[test]
fn an_xdr_link_has_its_own_rate() {
    for release in Release::ALL {
        let mut setup = Setup::new(&[Card::Mlx5Ib], release);
        setup.adapters[0].xdr = true;
        on_machine(setup, |setup| {
            assert_eq!(open(setup).port(1).unwrap().megabits_per_second, Some(800_000));
        });
    }
}
