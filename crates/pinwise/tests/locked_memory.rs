//! The locked-memory limit, on `soft` made to count as a device that pins. That limit is the
//! process's, so these tests have a program to themselves, and take turns.

use std::{
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use pinwise::{
    Access, Arena, Budget, Buffer, ConnectionConfig, Device, ErrorKind, Features, Pool, Window,
    Worker,
};
use pinwise_base::sync::lock;
use pinwise_testing::locked::{self, card};

/// The tests' limit is 8 of these. It is small, as only root may raise a limit.
const UNIT: usize = 64 << 10;

/// Waits for the turn and sets the limit. It says so if the test must be skipped.
fn limited() -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = lock(&TURN);
    locked::limit(8 * UNIT).then_some(turn)
}

#[test]
fn only_an_owner_on_a_card_reserves_locked_memory() {
    let Some(_turn) = limited() else { return };
    let budget = Budget::new(1 << 30);
    let reserving = |units| budget.owner_builder("owner").reserve(units * UNIT).build().unwrap();
    let _before_the_card = reserving(16);
    let card = card(Features::empty()).charged_to(&budget.owner("others"));
    let soft = Device::open("soft").unwrap().charged_to(&reserving(16));
    let _on_soft = Arena::new(&soft.create_domain().unwrap(), 16 * UNIT).unwrap();
    drop(Arena::new(card.domain(), 8 * UNIT).unwrap());

    let control = card.charged_to(&reserving(2));
    assert_eq!(card.domain().available(), 6 * UNIT);
    let pool = Pool::builder(card.domain()).owner(&reserving(1)).build().unwrap();
    let bulk = Arena::new(card.domain(), 5 * UNIT).unwrap();
    assert_eq!(card.domain().available(), 0);
    let _reserved = Arena::new(control.domain(), 2 * UNIT).unwrap();
    drop(pool.take(UNIT).unwrap());
    drop(pool);

    // A reserve that does not fit holds up its own owner alone, and only for as long as that lasts.
    let late = card.charged_to(&reserving(3));
    assert_eq!(Arena::new(late.domain(), UNIT).unwrap_err().kind(), ErrorKind::OverBudget);
    let too_large = card.charged_to(&reserving(9));
    assert_eq!(too_large.create_domain().unwrap_err().kind(), ErrorKind::SystemLimit);
    drop(bulk);
    let _late = Arena::new(late.domain(), UNIT).unwrap();
    assert_eq!(card.domain().available(), 3 * UNIT);
}

#[test]
fn an_mr_that_cannot_fit_beside_its_arena_is_not_worth_waiting_for() {
    let Some(_turn) = limited() else { return };
    let budget = Budget::new(1 << 30);
    let card = card(Features::UNBOUNDED_WINDOWS).charged_to(&budget.owner("connections"));
    let domain = card.domain();
    let mut worker = Worker::new(&card).unwrap();
    let listener = worker.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let lender = worker.create(&ConnectionConfig::new()).unwrap();
    let borrower = worker.create(&ConnectionConfig::new()).unwrap();
    worker.connect(&lender, listener.local_addr(), &[]).unwrap();
    let incoming = worker.wait_incoming(&listener, Duration::from_secs(60)).unwrap();
    worker.accept(incoming, &borrower, &[]).unwrap();
    worker.wait_connected(&lender).unwrap();
    let mut lend =
        |buffer: Buffer| worker.lend(&lender, buffer, Access::READ).unwrap_err().error.kind();

    // In the connection's domain a loan takes a window's MR, and from another a registration.
    let elsewhere = card.create_domain().unwrap().charged_to(&budget.owner("arena"));
    for registered_with in [domain, &elsewhere] {
        let arena = Arena::new(registered_with, 6 * UNIT).unwrap();
        let take = |units| arena.take_zeroed(units * UNIT).unwrap();
        assert_eq!(lend(take(5)), ErrorKind::SystemLimit);
        assert_eq!(
            take(5).expose(domain, Access::READ).unwrap_err().error.kind(),
            ErrorKind::SystemLimit
        );
        let _in_the_way = Arena::new(domain, UNIT).unwrap();
        assert_eq!(lend(take(2)), ErrorKind::OverBudget);
    }

    let exposed = Buffer::from(vec![0; 6 * UNIT]).expose(domain, Access::empty()).unwrap();
    let refused = Window::new(&exposed.slice(..5 * UNIT).unwrap(), domain).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::SystemLimit);
}
