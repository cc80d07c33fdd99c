//! No byte moves after a lease or a transfer has ended.

use std::{
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use pinwise_testing::{PATIENCE, pattern, until};
use pinwise_transfer::{Access, Batch, ErrorKind::*, Lease, Memory, Transfer};

use crate::{
    pair::{PAGE, Pair, config, contents, fails, start},
    relay::{BACK, OUT},
};

const BYTES: u64 = 1 << 20;

/// Ends a lease while a write to it is held up in the network, and then lets that go on.
fn no_write_lands_after(end: impl FnOnce(&Pair, &mut Option<Lease>)) {
    let (pair, [relay]) = Pair::relayed(BYTES, config());
    // Another handle to the memory, which outlives the region.
    let memory = pinwise::Buffer::from(vec![0; BYTES as usize]).share();
    let pair = Pair { cache: pair.owner.register(memory.clone()).unwrap(), ..pair };
    let mut lease = Some(pair.lease(0..BYTES));
    pair.warm(lease.as_ref().unwrap());
    relay.hold_after(OUT, 100_000);
    let transfer = pair.initiator.submit(pair.write(lease.as_ref().unwrap(), 0..BYTES)).unwrap();
    relay.wait_until_holding(OUT);
    end(&pair, &mut lease);
    let next_request = pattern(2, BYTES as usize);
    memory.write_at(0, &next_request).unwrap();
    relay.resume();
    if pair.owner.register(vec![0]).is_ok() {
        fails(transfer.wait(), Stale, "revoked");
    } else {
        // The relay still accepts connections for the closed engine, so this would go on dialling.
        fails(transfer.cancel(), Cancelled, "cancelled");
    }
    relay.drain();
    let mut now = vec![0; BYTES as usize];
    memory.read_at(0, &mut now).unwrap();
    assert!(now == next_request);
}

#[test]
fn no_write_lands_after_any_end_of_a_lease() {
    no_write_lands_after(|pair, lease| {
        lease.as_ref().unwrap().revoke();
        assert_eq!(pair.owner.stats().fences, 1);
    });
    no_write_lands_after(|_, lease| *lease = None);
    no_write_lands_after(|pair, _| pair.cache.unregister());
    no_write_lands_after(|pair, _| pair.owner.close());
}

#[test]
fn no_byte_is_read_after_a_revocation() {
    let (pair, [relay]) = Pair::relayed(32 * BYTES, config());
    let lease = pair.lease(0..32 * BYTES);
    pair.warm(&lease);
    pair.source.write_at(0, &vec![0; 32 * BYTES as usize]).unwrap();
    relay.hold_after(BACK, 100_000);
    let transfer = pair.initiator.submit(pair.read(&lease, 0..32 * BYTES)).unwrap();
    relay.wait_until_holding(BACK);
    lease.revoke();
    pair.cache.write_at(0, &vec![0xff; 32 * BYTES as usize]).unwrap();
    relay.resume();
    fails(transfer.wait(), Stale, "revoked");
    assert!(!contents(&pair.source).contains(&0xff));
}

#[test]
fn a_lease_expires_with_nobody_calling() {
    let pair = Pair::new(PAGE);
    let long = pair.lease(0..1);
    let short = pair.cache.lease(0..PAGE, Access::WRITE, Duration::from_millis(30)).unwrap();
    fails(short.completed(PATIENCE), Stale, "has expired");
    fails(pair.run(pair.write(&short, 0..PAGE)), Stale, "expired");
    fails(long.completed(Duration::ZERO), TimedOut, "no transfer completed");
    assert!(!long.has_ended());
    assert!(contents(&pair.cache).iter().all(|&byte| byte == 0));
}

#[test]
fn every_holder_of_a_ticket_is_shut_out() {
    let pair = Pair::new(PAGE);
    let second = start(config());
    let source = second.register(vec![3; PAGE as usize]).unwrap();
    let lease = pair.lease(0..PAGE);
    pair.run(pair.write(&lease, 0..PAGE)).unwrap();
    second.write(lease.ticket(), &source, 0..PAGE).unwrap();
    lease.revoke();
    pair.cache.write_at(0, &[9; PAGE as usize]).unwrap();
    fails(pair.run(pair.write(&lease, 0..PAGE)), Stale, "revoked");
    fails(second.write(lease.ticket(), &source, 0..PAGE), Stale, "revoked");
    assert_eq!(contents(&pair.cache), [9; PAGE as usize]);
    // Notices that came in time outlast the lease.
    assert!(lease.try_completed().unwrap().is_some() && lease.try_completed().unwrap().is_some());
    fails(lease.try_completed(), Stale, "revoked");
}

#[test]
fn revoking_under_a_running_writer_leaves_the_pattern_alone() {
    let pair = Pair::new(BYTES);
    for round in 0..20 {
        let lease = pair.lease(0..BYTES);
        thread::scope(|scope| {
            let writer = scope.spawn(|| {
                loop {
                    pair.run(pair.write(&lease, 0..BYTES))?;
                }
            });
            lease.completed(PATIENCE).unwrap();
            lease.revoke();
            pair.cache.write_at(0, &vec![round; BYTES as usize]).unwrap();
            fails::<()>(writer.join().unwrap(), Stale, "revoked");
        });
        assert!(contents(&pair.cache) == vec![round; BYTES as usize]);
    }
}

#[test]
fn a_transfer_that_a_fence_interrupts_resumes() {
    let (pair, [relay]) = Pair::relayed(2 * BYTES, config());
    let revoked = pair.lease(0..BYTES);
    let kept = pair.lease(BYTES..2 * BYTES);
    pair.warm(&revoked);
    pair.warm(&kept);
    relay.hold_after(OUT, 100_000);
    let transfer = pair.initiator.submit(pair.write(&kept, 0..BYTES).notice(b"once")).unwrap();
    relay.wait_until_holding(OUT);
    revoked.revoke();
    assert_eq!(kept.try_completed().unwrap(), None);
    relay.resume();
    transfer.wait().unwrap();
    assert!(contents(&pair.cache)[BYTES as usize..] == pattern(1, BYTES as usize));
    assert_eq!(kept.try_completed().unwrap().unwrap(), b"once");
    assert_eq!(kept.try_completed().unwrap(), None);
}

/// Ends a read whose responses are held up in the network, and then lets those go on.
fn no_response_lands_after(timeout: Duration, end: impl FnOnce(Transfer)) {
    let (pair, [relay]) = Pair::relayed(BYTES, config());
    let lease = pair.lease(0..BYTES);
    pair.warm(&lease);
    relay.hold_after(BACK, 100_000);
    let transfer = pair.initiator.submit(pair.read(&lease, 0..BYTES).timeout(timeout)).unwrap();
    until("the read to be held or over", || {
        transfer.outcome().is_some() || contents(&pair.source)[..64] == [0; 64]
    });
    end(transfer);
    let next_request = pattern(2, BYTES as usize);
    pair.source.write_at(0, &next_request).unwrap();
    relay.resume();
    // This goes the same way, so it comes behind whatever was held.
    pair.warm(&lease);
    assert!(contents(&pair.source) == next_request);
    assert_eq!(lease.try_completed().unwrap(), None);
}

#[test]
fn no_response_lands_after_any_end_of_a_transfer() {
    no_response_lands_after(PATIENCE, drop);
    no_response_lands_after(PATIENCE, |it| _ = fails(it.cancel(), Cancelled, "cancelled"));
    no_response_lands_after(PATIENCE, |it| drop(it.into_future()));
    no_response_lands_after(Duration::from_millis(50), |it| {
        _ = fails(it.wait(), TimedOut, "timed out")
    });
}

#[test]
fn a_raw_pointers_owner_goes_last_and_on_the_callers_thread() {
    struct Owner(#[expect(dead_code)] Vec<u8>, Arc<Mutex<Option<thread::ThreadId>>>);
    impl Drop for Owner {
        fn drop(&mut self) {
            *self.1.lock().unwrap() = Some(thread::current().id());
        }
    }
    let (pair, [relay]) = Pair::relayed(BYTES, config());
    let dropped_by = Arc::new(Mutex::new(None));
    let mut bytes = vec![1; BYTES as usize];
    let address = bytes.as_mut_ptr() as u64;
    // SAFETY: the owner keeps the vector, and nothing else reaches it.
    let memory =
        unsafe { Memory::from_raw(address, bytes.len(), Owner(bytes, dropped_by.clone())) };
    let region = pair.initiator.register(memory.unwrap()).unwrap();
    assert_eq!(region.address(), address);
    let lease = pair.lease(0..BYTES);
    pair.warm(&lease);
    relay.hold_after(BACK, 100_000);
    let read = Batch::read(lease.ticket(), &region, 0..BYTES).timeout(PATIENCE);
    let transfer = pair.initiator.submit(read.clone()).unwrap();
    relay.wait_until_holding(BACK);
    assert_eq!(*dropped_by.lock().unwrap(), None);
    region.unregister();
    assert_eq!(*dropped_by.lock().unwrap(), Some(thread::current().id()));
    fails(transfer.outcome().unwrap(), Cancelled, "unregistered");
    fails(pair.initiator.submit(read), InvalidInput, "unregistered");
    fails(region.read_at(0, &mut [0]), InvalidInput, "unregistered");
}
