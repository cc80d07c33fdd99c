//! Loans.

use std::time::Duration;

use pinwise::{
    Access, Arena, Buffer, ConnectionConfig, ErrorKind, Event, Features, Loan, Operation, Remote,
    Request,
};

use crate::pair::{Pair, TIMEOUT, connect, lacks, pattern};

/// Lends `b`'s memory, and sends a message behind the loan as a protocol would.
pub(crate) fn lend(pair: &mut Pair, buffer: Buffer, access: Access) -> Loan {
    let loan = pair.b.worker.lend(&pair.to_a, buffer, access).unwrap();
    announce(pair);
    loan
}

pub(crate) fn announce(pair: &mut Pair) {
    pair.a.worker.receive(&pair.to_b, (), 0).unwrap();
    pair.b.worker.post(&pair.to_a, Request::send(())).unwrap();
    pair.done_at_b();
    pair.done_at_a();
}

pub(crate) fn revoke(pair: &mut Pair, loan: Loan) -> Buffer {
    pair.b.worker.revoke(loan, 9).unwrap();
    let done = pair.done_at_b();
    assert_eq!((done.operation(), done.tag()), (Operation::Revoke, 9));
    done.into_buffer().unwrap()
}

fn assert_key_fails(pair: &mut Pair, remote: Remote) {
    pair.post(Request::read(pair.buffer(&[0; 8]), remote));
    let mut read = pair.a.ended(&mut pair.b);
    assert!(read.result().is_err());
    assert_eq!(read.take_buffer().unwrap()[..], [0; 8]);
}

#[test]
fn a_loan_is_written_and_read_then_its_key_fails() {
    for registered in [true, false] {
        let mut pair = Pair::new();
        let bytes = pattern(1, 10_000);
        let buffer = if registered { pair.buffer(&bytes) } else { Buffer::from(bytes.clone()) };
        let loan = lend(&mut pair, buffer, Access::READ | Access::WRITE);
        let remote = loan.remote();
        pair.post(Request::write(b"hello", remote.slice(5000..).unwrap()).signalled(false));
        pair.post(Request::read(pair.buffer(&[0; 5005]), remote));
        assert_eq!(
            pair.done_at_a().into_buffer().unwrap()[..],
            [&bytes[..5000], b"hello"].concat()
        );
        assert_eq!(&revoke(&mut pair, loan)[5000..5005], b"hello");
        assert_key_fails(&mut pair, remote);
        let by_window = registered && pair.device.supports(Features::WINDOWS_TYPE_2);
        let counters = pair.counters();
        assert_eq!(
            (counters.window_loans, counters.registration_loans),
            (by_window.into(), (!by_window).into())
        );
    }
}

#[test]
fn a_revocation_that_waits_for_room_spares_a_key_that_the_peer_has_ended() {
    // Only a peer that serves when polled can hold the queue full.
    if lacks(Features::HOST_PROGRESS) {
        return;
    }
    let mut pair = Pair::with(&ConnectionConfig::new().send_depth(1));
    let buffer = pair.buffer(b"lent");
    let loan = pair.b.worker.lend(&pair.to_a, buffer, Access::READ).unwrap();
    let key = loan.remote().key();
    pair.b.worker.wait_room(&pair.to_a, 1, TIMEOUT).unwrap();
    pair.receive(64);
    pair.b.worker.post(&pair.to_a, Request::read((), Remote::default())).unwrap();
    pair.b.worker.revoke(loan, 0).unwrap();
    pair.post(Request::send_with_invalidate((), key));
    pair.a.worker.flush();
    let received = pair.b.worker.wait_completion(&pair.to_a, TIMEOUT).unwrap();
    assert_eq!(received.invalidated(), Some(key));
    assert_eq!(pair.done_at_b().operation(), Operation::Read);
    assert_eq!(&pair.done_at_b().into_buffer().unwrap()[..], b"lent");
    assert_eq!(pair.b.worker.send_room(&pair.to_a), 1, "the connection has closed");
}

#[test]
fn frozen_memory_is_lent_for_reading_only() {
    let mut pair = Pair::new();
    let frozen = pair.buffer(&pattern(2, 9000)).freeze();
    let loan = pair.b.worker.lend_frozen(&pair.to_a, &frozen.slice(100..200).unwrap()).unwrap();
    announce(&mut pair);
    pair.post(Request::read(pair.buffer(&[0; 100]), loan.remote()));
    assert_eq!(pair.done_at_a().into_buffer().unwrap()[..], frozen[100..200]);
    let frozen = frozen.thaw().unwrap_err().value;
    pair.post(Request::write(b"x", loan.remote()).signalled(false));
    pair.post(Request::read((), Remote::default()));
    pair.b.closed(&mut pair.a);
    pair.b.worker.revoke(loan, 0).unwrap();
    assert!(pair.done_at_b().take_buffer().is_none());
    assert_eq!(frozen.thaw().unwrap()[..], pattern(2, 9000));
}

#[test]
fn windows_are_reused_with_no_registration_and_no_allocation() {
    if lacks(Features::WINDOWS_TYPE_2) {
        return;
    }
    let mut pair = Pair::new();
    let mut buffer = Some(pair.buffer(&[0; 100]));
    let mut round = |pair: &mut Pair, number: u8| {
        let mut loan = lend(pair, buffer.take().unwrap(), Access::WRITE);
        pair.b.worker.receive(&pair.to_a, (), 0).unwrap();
        pair.post(Request::write(&[number], loan.remote()).signalled(false));
        let key = loan.remote().key();
        let remotely = number.is_multiple_of(2) && loan.offer_invalidation();
        pair.post(if remotely {
            Request::send_with_invalidate((), key)
        } else {
            Request::send(())
        });
        pair.done_at_a();
        assert_eq!(pair.done_at_b().invalidated(), remotely.then_some(key));
        assert_eq!(buffer.insert(revoke(pair, loan))[0], number);
    };
    for number in 0..50 {
        round(&mut pair, number);
    }
    let allocations = allocation_counter::measure(|| (50..=255).for_each(|n| round(&mut pair, n)));
    let counters = pair.counters();
    let own_regions = u64::from(pair.device.supports(Features::UNBOUNDED_WINDOWS));
    assert_eq!(
        (counters.window_loans, counters.window_misses, counters.registrations),
        (256, 1, 1 + own_regions)
    );
    assert_eq!(allocations.count_total, 0);
}

#[test]
fn an_offer_that_the_peer_ignores_still_ends_the_key() {
    let mut pair = Pair::new();
    let buffer = pair.buffer(&[3; 64]);
    let mut loan = lend(&mut pair, buffer, Access::READ);
    assert_eq!(loan.offer_invalidation(), pair.device.supports(Features::WINDOWS_TYPE_2));
    let remote = loan.remote();
    assert_eq!(revoke(&mut pair, loan)[..], [3; 64]);
    assert_key_fails(&mut pair, remote);
}

#[test]
fn a_window_opens_on_its_own_connection_only() {
    if lacks(Features::WINDOWS_TYPE_2) {
        return;
    }
    let mut pair = Pair::new();
    let buffer = pair.buffer(&[4; 64]);
    let loan = lend(&mut pair, buffer, Access::READ);
    let config = ConnectionConfig::new();
    let to_b = pair.a.worker.create(&config).unwrap();
    let to_a = pair.b.worker.create(&config).unwrap();
    connect(&mut pair.a, &to_b, &mut pair.b, &to_a);
    let _lender = std::mem::replace(&mut pair.to_b, to_b);
    assert_key_fails(&mut pair, loan.remote());
}

#[test]
fn revocations_wait_for_room_in_a_full_queue() {
    let mut pair = Pair::with(&ConnectionConfig::new().send_depth(2));
    let mut loans = Vec::new();
    let mut next = Some(pair.buffer(&[0]));
    while let Some(buffer) = next.take() {
        match pair.b.worker.lend(&pair.to_a, buffer, Access::READ) {
            Ok(loan) => {
                loans.push(loan);
                next = (loans.len() < 9).then(|| pair.buffer(&[loans.len() as u8]));
            }
            Err(refused) => {
                assert_eq!(refused.error.kind(), ErrorKind::QueueFull);
                assert!(matches!(pair.b.next(&mut pair.a), Event::Writable(_)));
                next = Some(refused.value);
            }
        }
    }
    for (loan, tag) in loans.into_iter().zip(0..) {
        pair.b.worker.revoke(loan, tag).unwrap();
    }
    for _ in 0..9 {
        let done = pair.done_at_b();
        assert_eq!([done.tag() as u8], done.into_buffer().unwrap()[..]);
    }
}

#[test]
fn dropped_loans_and_connections_free_their_memory() {
    let mut pair = Pair::new();
    let budget = pair.device.domain().owner().budget().clone();
    let buffer = pair.buffer(&[5; 64]);
    let loan = lend(&mut pair, buffer, Access::READ);
    let remote = loan.remote();
    drop(loan);
    // The invalidation reports nothing, and may complete after any request that is posted now.
    pair.wait_until_nothing_is_in_use();
    let buffer = pair.buffer(&[6; 64]);
    let kept = lend(&mut pair, buffer, Access::READ);
    assert_key_fails(&mut pair, remote);
    pair.b.closed(&mut pair.a);
    drop(pair.to_a);
    pair.b.pump();
    assert_eq!(budget.ledger().total.in_use, 0);
    assert!(pair.b.worker.revoke(kept, 0).is_err());
}

#[test]
fn the_records_of_loans_stay_within_the_budget() {
    const ROOM: usize = 256 << 10;
    // By a window where the device has them, and by a registration.
    for is_registered in [true, false] {
        let mut pair = Pair::with(&ConnectionConfig::new().send_depth(1024));
        let bare = Arena::builder(64).owner(pair.device.domain().owner()).build().unwrap();
        let arena = if is_registered { &pair.arena } else { &bare };
        let frozen = arena.take_zeroed(64).unwrap().freeze();
        let budget = pair.device.domain().owner().budget().clone();
        budget.set_limit(budget.ledger().total.charged + ROOM).unwrap();
        let mut loans = Vec::with_capacity(1024);
        let heap = allocation_counter::measure(|| {
            let refusal = loop {
                match pair.b.worker.lend_frozen(&pair.to_a, &frozen) {
                    Ok(loan) => loans.push(loan),
                    Err(error) => break error,
                }
                assert!(loans.len() < 1024, "no loan was refused");
            };
            assert_eq!(refusal.kind(), ErrorKind::OverBudget, "{refusal}");
        });
        assert!(loans.len() > 100, "{}", loans.len());
        assert!(heap.bytes_max as usize <= ROOM, "{heap:?} for {} loans", loans.len());
    }
}

#[test]
fn shutdown_waits_for_loans_and_reports_the_rest() {
    let mut pair = Pair::new();
    let [finished, abandoned] = [100, 200].map(|len| {
        let buffer = pair.buffer(&vec![0; len]);
        lend(&mut pair, buffer, Access::WRITE)
    });
    pair.receive(64);
    pair.post(Request::write(b"last words", finished.remote()).signalled(false));
    pair.post(Request::send(b"done"));
    pair.done_at_a();
    let budget = pair.device.domain().owner().budget().clone();
    let peer = pair.b.worker.info(&pair.to_a).unwrap().peer_addr;

    // Whatever the pair's polling has collected already is handled first.
    let mut early = pair.b.events;
    let mut finished = Some(finished);
    let mut returned = None;
    let mut handle = |worker: &mut pinwise::Worker, event| match event {
        Event::Completed(done) if done.operation() == Operation::Revoke => {
            returned = done.into_buffer().ok()
        }
        _ => worker.revoke(finished.take().unwrap(), 0).unwrap(),
    };
    let first = early.pop_front().or_else(|| pair.b.worker.wait(TIMEOUT).unwrap()).unwrap();
    handle(&mut pair.b.worker, first);
    let missing = pair.b.worker.shutdown(Duration::from_secs(1), handle).unwrap();
    assert_eq!(&returned.take().unwrap()[..10], b"last words");
    let missing: Vec<_> =
        missing.iter().map(|loan| (loan.remote, loan.access, loan.peer_addr)).collect();
    assert_eq!(missing, [(abandoned.remote(), Access::WRITE, peer)]);
    assert_eq!(budget.ledger().total.in_use, 0);
    assert!(pair.a.worker.shutdown(TIMEOUT, |_, _| {}).unwrap().is_empty());
}
