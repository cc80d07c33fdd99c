//! What each card is found to have when it is opened.

use pinwise::{Cards, Device, ErrorKind, Features, Owner};
use pinwise_fake_cards::{Card, Release, Setup, on_each, on_machine, state};

use crate::rig::open;

/// The features that do not depend on the release of rdma-core, by name.
fn expected(card: Card) -> &'static str {
    match card {
        Card::Mlx5 | Card::Mlx5Ib => {
            "IMMEDIATE ATOMICS SHARED_RECEIVES WINDOWS_TYPE_1 WINDOWS_TYPE_2 SEND_INVALIDATE \
             ON_DEMAND_PAGING UNRELIABLE_CONNECTED UNRELIABLE_DATAGRAM DIRECT_CONNECT RNR_RETRY \
             PINS_MEMORY WR_API COPIES_SHORT_RECEIVES"
        }
        Card::BnxtRe => {
            "IMMEDIATE ATOMICS SHARED_RECEIVES UNRELIABLE_DATAGRAM DIRECT_CONNECT RNR_RETRY \
             PINS_MEMORY LOSES_SHARED_RECEIVES"
        }
        Card::Irdma => {
            "IMMEDIATE WINDOWS_TYPE_1 SEND_INVALIDATE UNRELIABLE_DATAGRAM DIRECT_CONNECT RNR_RETRY \
             PINS_MEMORY"
        }
        Card::IrdmaIwarp => {
            "WINDOWS_TYPE_1 SEND_INVALIDATE PINS_MEMORY IMMEDIATE_WRITES_ONLY READS_NEED_REMOTE_WRITE"
        }
        Card::Erdma => "IMMEDIATE ATOMICS PINS_MEMORY READS_NEED_REMOTE_WRITE",
        Card::Mana => "IMMEDIATE DIRECT_CONNECT RNR_RETRY PINS_MEMORY",
        Card::Efa => "PINS_MEMORY",
    }
}

fn check(cards: &[Card]) {
    on_each(cards, |setup| {
        let features = open(setup).capabilities().features;
        let by_release = Features::CHOSEN_ADDRESS | Features::DMA_BUF;
        let names: Vec<_> = (features - by_release).names().collect();
        assert_eq!(names.join(" "), expected(setup.card()));

        let is_recent = setup.release != Release::Oldest;
        let takes_dma_bufs = is_recent && !matches!(setup.card(), Card::Erdma | Card::Mana);
        assert!(features.contains(Features::CHOSEN_ADDRESS) || !is_recent);
        // Libraries gained dma-bufs at different times.
        if setup.release != Release::System || !takes_dma_bufs {
            assert_eq!(features.contains(Features::DMA_BUF), takes_dma_bufs);
        }
        // The trials leave nothing behind.
        let state = state();
        assert_eq!((state.contexts, state.pinned_bytes), (0, 0), "{state:?}");
    });
}

#[test]
fn mlx5_has_nearly_everything() {
    check(&[Card::Mlx5, Card::Mlx5Ib]);
}

#[test]
fn bnxt_re_has_no_windows_or_invalidation_and_loses_shared_receives() {
    check(&[Card::BnxtRe]);
}

#[test]
fn irdma_has_type_1_windows_and_on_iwarp_immediate_data_in_writes() {
    check(&[Card::Irdma, Card::IrdmaIwarp]);
}

#[test]
fn erdma_has_immediate_data_and_no_invalidation() {
    check(&[Card::Erdma]);
}

#[test]
fn mana_has_no_datagrams() {
    check(&[Card::Mana]);
}

#[test]
fn efa_is_not_the_default_and_alone_is_an_error() {
    check(&[Card::Efa]);
    on_machine(Setup::new(&[Card::Efa, Card::Mlx5], Release::System), |setup| {
        assert_eq!(Device::open_default().unwrap().name(), setup.adapters[1].name);
    });
    on_each(&[Card::Efa], |_| {
        let error = Cards::all(Owner::program()).best().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error:#}");
    });
}

#[test]
fn the_default_is_a_card_whose_link_is_up_whatever_its_name() {
    on_machine(Setup::new(&[Card::Irdma, Card::Mlx5], Release::System), |setup| {
        pinwise_fake_cards::inject(pinwise_fake_cards::Incident::LinkDown(0));
        assert_eq!(Device::open_default().unwrap().name(), setup.adapters[1].name);
    });
}

#[test]
fn a_faster_card_goes_first_unless_it_is_efa_or_its_link_is_down() {
    let cards = [Card::Efa, Card::Mlx5Ib, Card::Mlx5Ib, Card::Mlx5Ib];
    let mut setup = Setup::new(&cards, Release::System);
    setup.adapters[0].xdr = true;
    setup.adapters[2].xdr = true;
    on_machine(setup, |setup| {
        let assert_order = |order: [usize; 3]| {
            let usable = Cards::all(Owner::program()).usable().unwrap();
            let names = Vec::from_iter(usable.iter().map(Device::name));
            assert_eq!(names, order.map(|index| &*setup.adapters[index].name));
        };
        assert_order([2, 1, 3]);
        pinwise_fake_cards::inject(pinwise_fake_cards::Incident::LinkDown(2));
        assert_order([1, 3, 2]);
    });
}
