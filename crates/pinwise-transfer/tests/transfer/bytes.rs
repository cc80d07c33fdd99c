//! The right bytes reach the right places.

use std::thread;

use pinwise_testing::{PATIENCE, pattern};
use pinwise_transfer::{Access, Batch, ErrorKind, Memory, Ranges, Ticket};

use crate::pair::{PAGE, Pair, contents, fails};

fn shuffled(count: u64, seed: u64) -> Vec<u64> {
    let mut pages: Vec<_> = (0..count).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut pages);
    pages
}

fn gather(bytes: &[u8], pages: &[u64], size: u64) -> Vec<u8> {
    let page = |&index: &u64| &bytes[(index * size) as usize..][..size as usize];
    pages.iter().map(page).collect::<Vec<_>>().concat()
}

#[test]
fn shuffled_pages_are_written_and_read() {
    for (count, size) in [(1, 1), (300, PAGE), (5000, 7), (3, 700_001)] {
        let pair = Pair::new(2 * count * size);
        let theirs = &shuffled(2 * count, 1)[..count as usize];
        let ours = &shuffled(2 * count, 2)[..count as usize];
        let lease = pair.lease(Ranges::pages(theirs, size));
        let sent = gather(&contents(&pair.source), ours, size);
        pair.run(pair.write(&lease, Ranges::pages(ours, size)).notice(b"written")).unwrap();
        assert_eq!(lease.try_completed().unwrap().unwrap(), b"written");
        let cache = contents(&pair.cache);
        assert!(gather(&cache, theirs, size) == sent);
        let others = &shuffled(2 * count, 1)[count as usize..];
        assert!(gather(&cache, others, size).iter().all(|&byte| byte == 0));

        pair.run(pair.read(&lease, 0..count * size)).unwrap();
        assert_eq!(lease.try_completed().unwrap().unwrap(), b"");
        assert!(contents(&pair.source)[..sent.len()] == sent);
        assert_eq!(lease.try_completed().unwrap(), None);
    }
}

#[test]
fn the_two_sides_may_be_cut_differently() {
    let pair = Pair::new(1000);
    let lease = pair.lease(Ranges::new([900, 5, 0, 100], [100, 0, 10, 90]).unwrap());
    let at = Ranges::new([105, 95], [20, 10]).unwrap();
    pair.run(pair.write(&lease, Ranges::pages([7, 2], 15)).at(at)).unwrap();
    let sent = gather(&contents(&pair.source), &[7, 2], 15);
    let mut expected = vec![0; 1000];
    expected[5..10].copy_from_slice(&sent[..5]);
    expected[100..115].copy_from_slice(&sent[5..20]);
    expected[995..].copy_from_slice(&sent[20..25]);
    expected[..5].copy_from_slice(&sent[25..]);
    assert_eq!(contents(&pair.cache), expected);
}

#[test]
fn two_hundred_thousand_pages_fit_a_small_budget() {
    let budget = pinwise::Budget::new(5 << 20);
    let device = pinwise_testing::device().charged_to(&budget.owner("initiator"));
    let initiator = pinwise_transfer::Engine::start(device, crate::pair::config()).unwrap();
    let pair = Pair::of(crate::pair::start(crate::pair::config()), initiator, 200_000 * 16);
    let theirs = shuffled(200_000, 3);
    let lease = pair.lease(Ranges::pages(&theirs[..], 16));
    pair.run(pair.write(&lease, 0..200_000 * 16)).unwrap();
    assert!(gather(&contents(&pair.cache), &theirs, 16) == contents(&pair.source));
}

#[test]
fn an_empty_lease_carries_notices() {
    let pair = Pair::new(1);
    let lease = pair.lease(Ranges::pages([], PAGE));
    pair.run(pair.write(&lease, 0..0).notice(&[9; Batch::MAX_NOTICE])).unwrap();
    assert_eq!(lease.completed(PATIENCE).unwrap(), [9; Batch::MAX_NOTICE]);
}

#[test]
fn many_threads_share_an_engine_and_each_notice_comes_once() {
    let pair = Pair::new(10 * 20 * PAGE);
    let lease = pair.lease(0..200 * PAGE);
    thread::scope(|scope| {
        for thread in 0..10u8 {
            let pair = &pair;
            let lease = &lease;
            scope.spawn(move || {
                let submit = |number: u8| {
                    let page = Ranges::pages([number.into()], PAGE);
                    pair.initiator
                        .submit(pair.write(lease, &page).at(&page).notice(&[number]))
                        .unwrap()
                };
                let transfers: Vec<_> = (20 * thread..20 * thread + 20).map(submit).collect();
                transfers.iter().for_each(|transfer| transfer.wait().unwrap());
            });
        }
    });
    let mut notices =
        std::iter::from_fn(|| lease.try_completed().unwrap()).collect::<Vec<_>>().concat();
    notices.sort_unstable();
    assert_eq!(notices, Vec::from_iter(0..200));
    assert!(contents(&pair.cache) == contents(&pair.source));
}

#[test]
fn unread_notices_hold_their_sender_up_and_none_is_lost() {
    let pair = Pair::new(1);
    let lease = pair.lease(0..0);
    let submit =
        |n: u16| pair.initiator.submit(pair.write(&lease, 0..0).notice(&n.to_be_bytes())).unwrap();
    Vec::from_iter((0..1024).map(submit)).iter().for_each(|transfer| transfer.wait().unwrap());
    let held = submit(1024);
    assert!(held.wait_timeout(std::time::Duration::from_millis(30)).is_none());
    let mut seen: Vec<_> = (0..=1024).map(|_| lease.completed(PATIENCE).unwrap()).collect();
    held.wait().unwrap();
    seen.sort();
    assert_eq!(seen.concat(), Vec::from_iter((0..=1024u16).flat_map(u16::to_be_bytes)));
}

#[tokio::test]
async fn both_ends_work_as_futures() {
    let pair = Pair::new(8 * PAGE);
    let lease = pair.lease(0..8 * PAGE);
    let ticket: Ticket = format!(" {}\n", lease.ticket()).to_uppercase().parse().unwrap();
    let write = pair.initiator.write_async(&ticket, &pair.source, 0..8 * PAGE);
    tokio::try_join!(lease.completed_async(), write).unwrap();
    pair.initiator.submit(pair.read(&lease, 0..8 * PAGE).silent()).unwrap().await.unwrap();
    lease.revoke_async().await;
    fails(lease.completed_async().await, ErrorKind::Stale, "revoked");
    assert!(*pair.cache.into_buffer().unwrap() == pattern(1, 8 * PAGE as usize));
}

#[test]
fn read_only_memory_is_sent_and_lent_and_never_written() {
    static BYTES: [u8; 100] = [7; 100];
    let pair = Pair::new(100);
    // SAFETY: it is static, and never changes.
    let memory = unsafe { Memory::from_raw_read_only(BYTES.as_ptr() as u64, 100, ()) };
    let constant = pair.owner.register(memory.unwrap()).unwrap();
    fails(constant.lease(0..1, Access::WRITE, PATIENCE), ErrorKind::InvalidInput, "allows");
    fails(constant.write_at(0, &[1]), ErrorKind::InvalidInput, "read-only");
    let lease = constant.lease(0..100, Access::READ, PATIENCE).unwrap();
    pair.run(pair.read(&lease, 0..100)).unwrap();
    assert_eq!(contents(&pair.source), BYTES);

    // An engine may be its own peer.
    let own = pair.lease(0..100);
    fails(pair.owner.read(own.ticket(), &constant, 0..100), ErrorKind::InvalidInput, "read-only");
    pair.owner.write(own.ticket(), &constant, 0..100).unwrap();
    assert_eq!(contents(&pair.cache), BYTES);
}
