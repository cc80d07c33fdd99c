//! Each kind of queue, at the sizes that cards grant and refuse.

use pinwise::{
    Access, ConnectionConfig, Demand, ErrorKind, Features, Inline, Request, ServiceType, Wake,
};
use pinwise_fake_cards::{Card, Incident, Release, inject, on, on_each, state};
use pinwise_testing::PATIENCE;

use crate::rig::{RELIABLE, Rig};

#[test]
fn a_queue_can_be_made_exactly_if_its_feature_is_stated() {
    on_each(RELIABLE, |setup| {
        let mut rig = Rig::new(setup);
        let refusal = |feature| (!rig.device.supports(feature)).then_some(ErrorKind::Unsupported);
        for (service, feature) in [
            (ServiceType::Reliable, Features::empty()),
            (ServiceType::Unreliable, Features::UNRELIABLE_CONNECTED),
            (ServiceType::Datagram, Features::UNRELIABLE_DATAGRAM),
        ] {
            let made = rig.worker.create(&ConnectionConfig::new().service(service));
            assert_eq!(made.err().map(|error| error.kind()), refusal(feature), "{service:?}");
        }
        match rig.worker.create_shared_receives(rig.device.domain(), 100, 1) {
            Ok(queue) => {
                let _user =
                    rig.worker.create(&ConnectionConfig::new().shared_receives(&queue)).unwrap();
                assert_eq!(state().queue_pairs.pop().unwrap().receive.len, 0);
                assert!(state().shared_queues[0].entries >= 100);
            }
            Err(error) => assert_eq!(Some(error.kind()), refusal(Features::SHARED_RECEIVES)),
        }
        drop(rig);
        assert_eq!(state().pinned_bytes, 0);
    });
}

#[test]
fn inline_data_steps_down_to_what_the_card_takes() {
    on_each(RELIABLE, |setup| {
        let mut rig = Rig::new(setup);
        let most = match setup.card() {
            Card::BnxtRe | Card::Erdma => 96,
            Card::Irdma | Card::IrdmaIwarp => 101,
            _ => 236,
        };
        // A failed call of the program's own, which must not be taken for the library's.
        let _ = std::fs::metadata("/nonexistent");
        let qp = rig.worker.create(&ConnectionConfig::new().inline(Inline::UpTo(236))).unwrap();
        assert_eq!(rig.worker.info(&qp).unwrap().inline, most);

        let error = rig.worker.create(&ConnectionConfig::new().inline(Inline::Require(2000)));
        let error = error.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceLimit);
        assert!(error.to_string().contains("bytes of inline data"), "{error}");
    });
}

#[test]
fn the_stated_segments_are_granted_and_no_more() {
    on_each(RELIABLE, |setup| {
        let mut rig = Rig::new(setup);
        let most = rig.device.capabilities().max_segments;
        let most_in = rig.device.capabilities().max_receive_segments;
        assert!(most >= 6, "{most}");
        let mut create = |config| rig.worker.create(&config).map(drop).map_err(|e| e.kind());
        assert_eq!(create(ConnectionConfig::new().send_segments(most)), Ok(()));
        let refused = Err(ErrorKind::DeviceLimit);
        assert_eq!(create(ConnectionConfig::new().send_segments(most + 1)), refused);
        assert_eq!(most_in == 1, setup.card() == Card::Erdma);
        assert_eq!(create(ConnectionConfig::new().receive_segments(most_in)), Ok(()));
        assert_eq!(create(ConnectionConfig::new().receive_segments(most_in + 1)), refused);
    });
}

#[test]
fn the_deepest_demand_steps_down_to_a_queue_that_the_card_makes() {
    on_each(RELIABLE, |setup| {
        let mut rig = Rig::new(setup);
        let demand = Demand::new(10_000).sends("write", 1);
        let qp = rig.worker.create(&ConnectionConfig::new().demand(&demand)).unwrap();
        assert!(rig.worker.info(&qp).unwrap().send_depth >= 64);
    });
}

#[test]
fn bnxt_re_s_spare_half_of_a_cq_is_not_offered() {
    on(Card::BnxtRe, Release::Newest, |setup| {
        let mut engine = pinwise_ibverbs::open(setup.device()).unwrap().create_engine().unwrap();
        assert_eq!(engine.create_cq(255, 0).unwrap().entries, 255);
    });
}

#[test]
fn a_worker_can_sleep_until_a_solicited_message() {
    on_each(RELIABLE, |setup| {
        let mut rig = Rig::new(setup);
        let _qp = rig.worker.create(&ConnectionConfig::new()).unwrap();
        rig.worker.arm(Wake::Solicited).unwrap();
    });
}

#[test]
fn a_plain_qp_stands_in_for_an_extended_one_that_is_refused() {
    for release in [Release::System, Release::Newest] {
        on(Card::Mlx5, release, |setup| {
            let mut rig = Rig::new(setup);
            assert!(rig.device.supports(Features::WR_API));
            let config = ConnectionConfig::new().inline(Inline::Require(0));
            // A QP that was to be plain anyway has no second try.
            inject(Incident::RefuseQp(0));
            assert!(rig.worker.create(&config.clone().old_post_send(true)).is_err());

            inject(Incident::RefuseQp(0));
            let [plain, extended] = rig.connect(&config);
            for (end, byte) in [(&plain, 1), (&extended, 2)] {
                let source = rig.expose(100, Access::empty());
                let target = rig.expose(100, Access::WRITE);
                source.store_u8(99, byte).unwrap();
                let write = Request::write(source.part(..).unwrap(), target.remote());
                rig.worker.post(end, write).unwrap();
                rig.worker.wait_completion(end, PATIENCE).unwrap();
                assert_eq!(target.load_u8(99).unwrap(), byte);
            }
        });
    }
}
