//! Every library accepts the fake, and a test sees what it does.

use pinwise_fake_cards::{Card, on_each, state};
use pinwise_verbs::{Inline, QpKind, QpSpec};

#[test]
fn every_library_makes_queues_and_gives_all_back() {
    on_each(&Card::ALL, |setup| {
        let device = pinwise_ibverbs::open(setup.device()).unwrap();
        assert_eq!(device.port(1).unwrap().lid, setup.adapters[0].lid(1));
        assert!(!device.gids(1).unwrap().is_empty());
        let mut engine = device.create_engine().unwrap();
        let cq = engine.create_cq(100, 0).unwrap().id;
        assert!(state().completion_queues[0].entries >= 100);
        // pinwise has no use for EFA's QPs.
        if setup.card() != Card::Efa {
            let spec = QpSpec {
                domain: device.create_domain().unwrap(),
                kind: QpKind::Reliable,
                port: 1,
                send_cq: cq,
                recv_cq: cq,
                srq: None,
                send_depth: 50,
                recv_depth: 50,
                send_segments: 1,
                recv_segments: 1,
                inline: Inline::UpTo(32),
                old_post_send: false,
            };
            let number = engine.create_qp(&spec).unwrap().number;
            let state = state();
            let qp = &state.queue_pairs[0];
            assert_eq!(qp.number, number);
            assert!(qp.send.len >= 50 * 32 && qp.receive.len >= 50 * 16, "{qp:?}");
            assert_eq!(qp.send.bytes().len() as u64, qp.send.len);
            assert!(state.pinned_bytes > qp.bytes && qp.bytes >= qp.send.len + qp.receive.len);
        }
        drop((engine, device));
        let state = state();
        assert_eq!((state.contexts, state.pinned_bytes), (0, 0), "{state:?}");
    });
}
