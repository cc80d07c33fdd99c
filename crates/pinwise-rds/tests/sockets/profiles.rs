//! RDS with the restrictions that cards have.

use pinwise::Features;
use pinwise_rds::{ConnectionState, MAX_MESSAGE, Node, NodeConfig, SendOptions};
use pinwise_testing::{
    locked,
    restricted::{Profile, rerun_with_each},
};

use crate::{bind, own_host, pattern, soft};

#[test]
fn it_works_with_each_restriction() {
    let tests = [
        "datagrams::every_size_arrives_whole_with_credits_at_neither_end_one_or_both",
        "rdma::a_region_is_read_and_written_from_another_node_and_from_its_own",
    ];
    rerun_with_each(&tests, &[Profile::OneSegment]);
}

#[test]
fn what_a_card_lacks_is_named_at_the_start() {
    let error = Node::start(Profile::OneSegment.device(), NodeConfig::new()).map(drop).unwrap_err();
    assert!(error.to_string().contains("needs two segments"), "{error}");
}

#[test]
fn a_card_gives_deep_queues_to_a_few_connections_at_a_time() {
    let card = locked::card(Features::empty());
    let expected = (card.domain().available() >> 22).min(4);
    let [client, server] = [card, soft()]
        .map(|device| bind(&Node::start(device, NodeConfig::new()).unwrap(), (own_host(), 0)));
    let message = pattern(1, MAX_MESSAGE / 8);
    for _ in 0..2 {
        for tos in 0..6 {
            client.send_with(&message, server.local_addr(), SendOptions::new().tos(tos)).unwrap();
            assert!(*server.recv().unwrap() == message);
        }
        client.flush().unwrap();
        let info = client.node().info().unwrap();
        assert!(info.connections.iter().all(|it| it.state == ConnectionState::Up));
        let deep = info.connections.iter().filter(|it| it.send_depth > info.send_depth);
        assert_eq!(deep.count(), expected);
        assert_eq!(client.node().reset(None), 6);
    }
}
