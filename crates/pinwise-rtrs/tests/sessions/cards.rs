//! A session whose paths cross two cards at each end. Each card is `soft` with an address of its own.

use std::{net::IpAddr, thread};

use pinwise::{Cards, Device};
use pinwise_rtrs::{Client, ClientConfig, Endpoint, PathAddress, Policy, ServerConfig};
use pinwise_testing::faulty::{Breakdown, Faults};

use crate::rig::{Rig, assert_round_trip, until};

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

struct Crossing {
    rig: Rig,
    client: Client,
    /// The second card of the server, and that of the client.
    second_cards: [Faults; 2],
}

fn crossing(config: ServerConfig) -> Crossing {
    let (endpoint, [_, servers]) = two_cards();
    let rig = Rig::on(&endpoint, &ADDRESSES.map(|ip| (ip, 0).into()), config.max_sessions(2));
    let path = |i: usize| {
        PathAddress::from(rig.server.local_addrs()[i]).source(IpAddr::from(ADDRESSES[i]))
    };
    let (endpoint, [_, clients]) = two_cards();
    let config = ClientConfig::new().policy(Policy::RoundRobin);
    let client = Client::connect(endpoint, path(0), config).unwrap();
    client.add_path(path(1)).unwrap();
    Crossing { rig, client, second_cards: [servers, clients] }
}

#[test]
fn what_is_written_by_one_card_is_read_by_the_other() {
    for always_invalidate in [false, true] {
        let Crossing { rig, client, second_cards: [servers, _] } =
            crossing(ServerConfig::new().always_invalidate(always_invalidate));
        for len in [1, 4096, 126_976] {
            assert_round_trip(&client, len);
            // This shifts the turns, so that each card both writes and reads.
            client.write(b"", None).unwrap();
        }
        assert!(client.paths().unwrap().iter().all(|path| path.requests >= 4 && path.losses == 0));
        let chunks = rig.server.sizes().chunk_bytes();
        let total = rig.budget.ledger().total;
        assert!(servers.state().registered() >= chunks && total.registered >= 2 * chunks);
        assert_eq!(total.mapped, chunks);
    }
}

#[test]
fn requests_outlive_a_card_at_either_end_which_is_then_let_go() {
    for (end, how) in [(0, Breakdown::Announced), (1, Breakdown::Announced), (1, Breakdown::Silent)]
    {
        let Crossing { rig, client, second_cards } = crossing(ServerConfig::new());
        let card = &second_cards[end];
        thread::scope(|scope| {
            let readers = [(); 2].map(|()| scope.spawn(|| client.read(b"hold", 5000)));
            // One of them has come by each card.
            let mut held = vec![rig.next_held(), rig.next_held()];
            card.state().breakdown = Some(how);
            until("the loss", || client.paths().unwrap()[1].losses > 0);
            until("both answers", || {
                held.extend(rig.held.try_iter());
                for request in held.drain(..) {
                    let written = request.data().write_at(4999, &[9]);
                    request.respond(written);
                }
                readers.iter().all(|reader| reader.is_finished())
            });
            assert!(readers.into_iter().all(|reader| reader.join().unwrap().unwrap()[4999] == 9));
        });
        assert_round_trip(&client, 70_000);
        until("the card's memory", || card.state().registered() == 0);
    }
}
