//! A server and its clients on two cards each. A card is `soft` with an address of its own.

use std::{net::SocketAddr, sync::mpsc};

use pinwise::{Cards, Device};
use pinwise_rpc::{
    Client, ClientConfig, Encode, Endpoint, RuntimeConfig, Server, ServerConfig, Services,
};
use pinwise_testing::faulty::{Breakdown, Faults};

use crate::harness::*;

const ADDRESSES: [[u8; 4]; 2] = [[127, 0, 0, 1], [127, 0, 0, 2]];

fn two_cards() -> (Endpoint, [Faults; 2]) {
    let faults = ADDRESSES.map(|ip| {
        let faults = Faults::default();
        faults.state().address = Some(ip.into());
        faults
    });
    let devices = faults.iter().map(|it| Device::from_provider(it.device(1 << 16)).unwrap());
    (Cards::of(devices).unwrap().into(), faults)
}

fn connect(endpoint: impl Into<Endpoint>, server: SocketAddr) -> Client {
    Client::connect(endpoint, server, ClientConfig::new()).unwrap()
}

#[test]
fn a_server_serves_on_two_cards_and_outlives_either() {
    for (lost, workers) in [(0, 1), (1, 1), (0, 2), (1, 2)] {
        let (endpoint, cards) = two_cards();
        let addresses = ADDRESSES.map(|ip| SocketAddr::from((ip, 0)));
        let config = ServerConfig::new().runtime(RuntimeConfig::new().workers(workers));
        let services = Services::per_worker(|| Ok(Program::unheard()));
        let server = Server::start(endpoint, &addresses[..], config, services).unwrap();
        let soft = pinwise_testing::soft();
        let clients = [0, 1].map(|card| connect(&soft, server.local_addrs()[card]));
        for (client, card) in clients.iter().zip(&cards) {
            Echo::start(client, 100_000, 20_000).check();
            assert!(card.state().registered() >= 100_000);
        }

        cards[lost].state().breakdown = Some(Breakdown::Announced);
        until("the card is let go", || {
            server.stats().unwrap().connections == 1 && cards[lost].state().registered() == 0
        });
        let _buffer = server.pool().unwrap().take(4096).unwrap();
        assert_eq!(cards[lost].state().registered(), 0);
        let newcomer = connect(&soft, server.local_addrs()[1 - lost]);
        for client in [&clients[1 - lost], &newcomer] {
            assert!(!Echo::start(client, 100_000, 20_000).check().was_resent());
        }
        server.shutdown(PATIENCE).unwrap();
    }
}

#[test]
fn a_call_outlives_its_clients_card_which_is_then_let_go() {
    let (sender, held) = mpsc::channel();
    let program = Program { held: sender, ..Program::unheard() };
    let soft = pinwise_testing::soft();
    let server = Server::start(&soft, "127.0.0.1:0", ServerConfig::new(), program).unwrap();
    let (endpoint, [first, second]) = two_cards();
    let client = connect(endpoint, server.local_addr());
    let mut request = client.request(PROGRAM, 1, HOLD);
    request.args().opaque(&[7; 100_000]);
    let pending = submit(&client, request);
    let _unanswered = held.recv_timeout(PATIENCE).unwrap();
    assert_eq!(second.state().registered(), 0);

    first.state().breakdown = Some(Breakdown::Announced);
    // This has the loop poll the worker, as a real card's event would.
    client.stats().unwrap();
    let again = held.recv_timeout(PATIENCE).unwrap();
    assert!(again.args().opaque(100_000).unwrap() == [7; 100_000]);
    answer(again);
    assert!(wait(pending).unwrap().was_resent());
    Echo::start(&client, 100_000, 20_000).check();
    until("the card is let go", || first.state().registered() == 0);
}
