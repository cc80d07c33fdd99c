//! A loan or a window opens its own bytes and no others, also where the device checks only the bounds
//! of the MR. Each test runs on the device under test, and on `soft` made to behave so.

use pinwise::{
    Access, Arena, Buffer, ConnectionConfig, Device, ErrorKind, Event, Features, Operation, Pool,
    Remote, Request, Window,
};
use pinwise_testing::faulty::Faults;

use crate::{
    lending::{announce, lend, revoke},
    pair::{Pair, TIMEOUT, contents, device, lacks},
};

const SECRET: u8 = 0x5e;

fn unbounded() -> (Faults, Device) {
    let faults = Faults::default();
    faults.state().extra_features = Features::UNBOUNDED_WINDOWS;
    let device = Device::from_provider(faults.device(4096)).unwrap();
    (faults, device)
}

fn pair_on(device: &Device) -> Pair {
    Pair::on(device, &ConnectionConfig::new())
}

/// What `a` gets by reading `len` bytes at `offset` from the start of `remote`, whatever its length. A
/// refusal ends the connection.
fn read_at(pair: &mut Pair, remote: Remote, offset: i64, len: usize) -> Option<Vec<u8>> {
    let aside = Remote::new(remote.address().wrapping_add_signed(offset), remote.key(), len);
    pair.post(Request::read(pair.buffer(&vec![1; len]), aside));
    let read = pair.a.ended(&mut pair.b).into_buffer().ok()?;
    Some(read.to_vec())
}

#[test]
fn a_peer_with_a_loan_cannot_read_or_write_the_neighbouring_buffers() {
    for device in [device(), unbounded().1] {
        for (offset, writes) in [(-1, false), (256, false), (-1, true), (256, true)] {
            let mut pair = pair_on(&device);
            let before = pair.buffer(&[SECRET; 256]);
            let lent = pair.buffer(&[7; 256]);
            let after = pair.buffer(&[SECRET; 256]);
            assert_eq!(before.as_ptr_range().end, lent.as_ptr());
            assert_eq!(lent.as_ptr_range().end, after.as_ptr());
            let loan = lend(&mut pair, lent, Access::READ | Access::WRITE);
            let remote = loan.remote();
            assert_eq!(read_at(&mut pair, remote, 0, 256).unwrap(), [7; 256]);
            if writes {
                let aside =
                    Remote::new(remote.address().wrapping_add_signed(offset), remote.key(), 1);
                pair.post(Request::write(&[0], aside).signalled(false));
                // The read may go unanswered on iWARP, so it is the lender who is asked.
                pair.b.closed(&mut pair.a);
            } else {
                assert_eq!(read_at(&mut pair, remote, offset, 1), None, "at {offset}");
            }
            assert!(before[..] == [SECRET; 256] && after[..] == [SECRET; 256]);
        }
    }
}

#[test]
fn a_loan_shows_nothing_of_the_rest_of_its_slot() {
    for device in [device(), unbounded().1] {
        // The rest is an earlier holder's, or this holder's own and not lent.
        for is_recycled in [true, false] {
            let mut pair = pair_on(&device);
            let pool = Pool::builder(pair.device.domain()).fixed(4096, 1).build().unwrap();
            let mut buffer = pool.take(4096).unwrap();
            buffer.extend_from(&[SECRET; 4096]).unwrap();
            if is_recycled {
                drop(buffer);
                buffer = pool.take(4096).unwrap();
            }
            buffer.copy_from(&[7; 100]).unwrap();
            let loan = lend(&mut pair, buffer, Access::READ);
            match read_at(&mut pair, loan.remote(), 100, 3996) {
                Some(slack) => assert!(slack == [0; 3996], "recycled: {is_recycled}"),
                None => {
                    pair.b.closed(&mut pair.a);
                }
            }
            let mut buffer = revoke(&mut pair, loan);
            buffer.set_len(4096).unwrap();
            assert!(buffer[100..] == [if is_recycled { 0 } else { SECRET }; 3996]);
        }
    }
}

#[test]
fn a_loan_of_a_frozen_slice_opens_only_that_slice() {
    for device in [device(), unbounded().1] {
        for (range, offset) in [(0..100, 100), (100..200, -1), (100..200, 100)] {
            let mut pair = pair_on(&device);
            let slice = pair.buffer(&[SECRET; 300]).freeze().slice(range).unwrap();
            let loan = pair.b.worker.lend_frozen(&pair.to_a, &slice).unwrap();
            announce(&mut pair);
            assert_eq!(read_at(&mut pair, loan.remote(), 0, 100).unwrap(), [SECRET; 100]);
            assert_eq!(read_at(&mut pair, loan.remote(), offset, 1), None);
        }
    }
}

#[test]
fn a_type_1_window_opens_only_its_slice() {
    if lacks(Features::WINDOWS_TYPE_1) {
        return;
    }
    for device in [device(), unbounded().1] {
        for offset in [-1, 100] {
            let mut pair = pair_on(&device);
            let memory = pair.exposed(&[SECRET; 300], Access::empty());
            let window =
                Window::new(&memory.slice(100..200).unwrap(), pair.device.domain()).unwrap();
            let remote =
                pair.b.worker.bind_window(&pair.to_a, &window, Access::READ, Some(0)).unwrap();
            pair.done_at_b();
            assert_eq!(read_at(&mut pair, remote, 0, 100).unwrap(), [SECRET; 100]);
            assert_eq!(read_at(&mut pair, remote, offset, 1), None);
            drop(window);
            assert_eq!(contents(&memory), [SECRET; 300]);
            memory.revoke().unwrap();
        }
    }
}

fn lend_and_revoke(pair: &mut Pair, buffer: Buffer) {
    let loan = pair.b.worker.lend(&pair.to_a, buffer, Access::WRITE).unwrap();
    revoke(pair, loan);
}

#[test]
fn a_warm_pool_lends_any_length_with_no_registration_and_takes_its_regions_with_it() {
    if lacks(Features::WINDOWS_TYPE_2) {
        return;
    }
    for device in [device(), unbounded().1] {
        let mut pair = pair_on(&device);
        let budget = pair.device.domain().owner().budget().clone();
        let before = budget.ledger().total;
        let pool = Pool::new(pair.device.domain()).unwrap();
        let round = |pair: &mut Pair, len| {
            let mut buffer = pool.take(8192).unwrap();
            buffer.set_len(len).unwrap();
            lend_and_revoke(pair, buffer);
        };
        round(&mut pair, 8192);
        let warm = pair.counters();
        for len in (1..8192).step_by(500) {
            round(&mut pair, len);
        }
        assert_eq!(pair.counters().registrations, warm.registrations);
        let hits = if device.supports(Features::UNBOUNDED_WINDOWS) { 17 } else { 0 };
        assert_eq!(pair.counters().cache_hits, hits);

        drop(pool);
        let after = budget.ledger().total;
        assert_eq!((after.mapped, after.registered), (before.mapped, before.registered));
    }
}

#[test]
fn cached_regions_are_bounded_and_make_way_when_the_device_has_no_more() {
    const LEN: usize = 64 << 10;
    let (faults, device) = unbounded();
    let mut pair = pair_on(&device);
    let arena = Arena::new(pair.device.domain(), LEN).unwrap();
    let others = faults.state().regions.len();
    for start in 0..100 {
        // Each is a quarter of the arena, at another address.
        let mut buffer = arena.take_zeroed(LEN / 2).unwrap();
        buffer.fill(1);
        let slice = buffer.freeze().slice(start..start + LEN / 4).unwrap();
        let loan = pair.b.worker.lend_frozen(&pair.to_a, &slice).unwrap();
        pair.b.worker.revoke(loan, 0).unwrap();
        pair.done_at_b();
    }
    assert_eq!(faults.state().regions.len(), others + 8);

    faults.state().max_regions = Some(others + 2);
    let buffer = arena.take_zeroed(100).unwrap();
    let loan = pair.b.worker.lend(&pair.to_a, buffer, Access::READ).unwrap();
    assert_eq!(faults.state().regions.len(), others + 1);
    pair.device.domain().owner().budget().release_idle();
    assert_eq!(faults.state().regions.len(), others + 1, "the region of an open loan went");
    revoke(&mut pair, loan);
}

#[test]
#[ignore = "it needs a device whose loans pin, and a locked-memory limit of 8 MiB"]
fn cached_regions_make_way_at_the_locked_memory_limit() {
    const LEN: usize = 512 << 10;
    assert_eq!(pinwise::locked_memory_limit(), Some(8 << 20));
    // The pair's arena pins 4 MiB and this one 3, which leaves room for two loans.
    let mut pair = Pair::new();
    let arena = Arena::new(pair.device.domain(), 6 * LEN).unwrap();
    let mut buffers: Vec<_> = (0..6).map(|_| arena.take_zeroed(LEN).unwrap()).collect();
    let mut lend_next =
        |pair: &mut Pair| pair.b.worker.lend(&pair.to_a, buffers.pop().unwrap(), Access::WRITE);
    let first = lend_next(&mut pair).unwrap();
    let mut last = lend_next(&mut pair).unwrap();
    assert_eq!(lend_next(&mut pair).unwrap_err().error.kind(), ErrorKind::OverBudget);
    for evictions in 1..=3 {
        revoke(&mut pair, last);
        last = lend_next(&mut pair).unwrap();
        assert_eq!(pair.counters().cache_evictions, evictions);
    }
    drop((first, last));
}

/// The peer invalidates a key just as its loan is revoked, and that completion is still in the CQ when
/// the next loan gets the same key.
#[test]
fn an_old_invalidation_does_not_end_a_new_loan_with_the_same_key() {
    const KEY: u32 = 0x7777;
    /// What a worker takes from a CQ at once.
    const BATCH: u64 = 64;
    let faults = Faults::default();
    faults.state().repeated_key = Some(KEY);
    let device = Device::from_provider(faults.device(4096)).unwrap();
    let mut pair = Pair::on(&device, &ConnectionConfig::new().send_depth(128));
    let sink = pair.exposed(&[0], Access::WRITE);
    let buffer = pair.buffer(&[1; 8]);
    let mut first = lend(&mut pair, buffer, Access::WRITE);
    first.offer_invalidation();
    pair.b.worker.receive(&pair.to_a, (), 0).unwrap();

    // The revocation ends one batch of completions, and the invalidation begins the next.
    for _ in 1..BATCH {
        pair.b.worker.post(&pair.to_a, Request::write(&[0], sink.remote())).unwrap();
    }
    pair.b.worker.revoke(first, 0).unwrap();
    pair.b.worker.flush();
    pair.post(Request::send_with_invalidate((), KEY));
    pair.a.worker.wait_completion(&pair.to_b, TIMEOUT).unwrap().result().unwrap();
    let buffer = loop {
        match pair.b.worker.wait(TIMEOUT).unwrap().unwrap() {
            Event::Completed(done) if done.operation() == Operation::Revoke => {
                break done.into_buffer().unwrap();
            }
            _ => {}
        }
    };

    let second = pair.b.worker.lend(&pair.to_a, buffer, Access::READ).unwrap();
    let remote = second.remote();
    assert_eq!(pair.done_at_b().invalidated(), Some(KEY));
    assert_eq!(pair.b.worker.loans(), 1, "the new loan counts as ended");
    let _private = revoke(&mut pair, second);
    assert_eq!(read_at(&mut pair, remote, 0, 8), None);
}
