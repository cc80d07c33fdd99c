//! Pools at their limits, and giving memory back.

use std::{
    collections::VecDeque,
    sync::{Barrier, mpsc},
    thread,
    time::{Duration, Instant},
};

use pinwise::{ErrorKind, Pool};

use crate::{
    pair::{TIMEOUT, pattern},
    pool::{KIB, MIB, take_many, within},
};

#[test]
fn a_pool_fills_nearly_all_of_its_budget_and_then_explains_itself() {
    let (budget, domain) = within(2 * MIB);
    let pool = Pool::new(&domain).unwrap();
    let mut buffers: Vec<_> = std::iter::from_fn(|| pool.take(64 * KIB).ok()).collect();
    assert!(buffers.len() >= 29, "{}", buffers.len());
    let error = pool.take(64 * KIB).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OverBudget);
    assert!(error.to_string().contains("the memory budget is 2 MiB"), "{error}");
    assert_eq!(pool.take(2 * MIB).unwrap_err().kind(), ErrorKind::SystemLimit);

    // Every other buffer keeps each arena alive, so the room must change class where it is.
    let mut keep = false;
    buffers.retain(|_| {
        keep = !keep;
        keep
    });
    take_many(&pool, 32 * KIB, 26);
    assert!(budget.ledger().peak <= 2 * MIB);
}

#[test]
fn the_budget_reaches_buffers_that_a_sleeping_thread_dropped() {
    let (budget, domain) = within(4 * MIB);
    let pool = Pool::new(&domain).unwrap();
    let dropped = Barrier::new(2);
    let (_stay, sleep) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let pool = &pool;
        let dropped = &dropped;
        let _stay = _stay;
        scope.spawn(move || {
            take_many(pool, 64 * KIB, 48);
            dropped.wait();
            sleep.recv().unwrap_err();
        });
        dropped.wait();
        let _charge = budget.owner("other").charge(2 * MIB).unwrap();
        let kept = pool.stats().mapped;
        assert!((MIB..2 * MIB).contains(&kept), "only what was needed went, leaving {kept}");
    });
}

#[test]
fn a_fixed_pool_never_grows_or_shrinks() {
    let (budget, domain) = within(64 * MIB);
    let pool =
        Pool::builder(&domain).fixed(8 * KIB, 2).fixed(300, 5).fixed(8000, 1).build().unwrap();
    let filled = budget.ledger();
    budget.release_idle();
    budget.maintain();
    let taken = (take_many(&pool, 321, 3), take_many(&pool, 1, 5));
    let error = pool.take(8 * KIB).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OverBudget);
    assert_eq!(error.to_string(), "cannot take a buffer of 8 KiB: the pool's 3 are all in use");
    let error = pool.take_timeout(1, Duration::from_millis(1)).unwrap_err();
    assert!(error.to_string().starts_with("waited 1ms"), "{error}");
    drop(taken);
    assert_eq!((budget.ledger().total, budget.ledger().counters.mappings), (filled.total, 1));
}

#[test]
fn threads_that_outnumber_the_buffers_all_get_their_turns() {
    for fixed in [false, true] {
        let (_, domain) = within(800 * KIB);
        let builder = Pool::builder(&domain);
        let pool = if fixed { builder.fixed(256 * KIB, 2) } else { builder }.build().unwrap();
        thread::scope(|scope| {
            for id in 0..5 {
                let pool = &pool;
                scope.spawn(move || {
                    // Different classes make the threads free each other's memory.
                    let capacity = (256 - 32 * usize::from(id % 3)) * KIB;
                    for _ in 0..40 {
                        let mut buffer = pool.take_timeout(capacity, TIMEOUT).unwrap();
                        buffer.extend_from(&[id; 64]).unwrap();
                        thread::yield_now();
                        assert_eq!(buffer[..], [id; 64]);
                    }
                });
            }
        });
        pool.check_returned().unwrap();
    }
}

#[tokio::test]
async fn a_task_is_woken_by_a_buffer_that_another_thread_drops() {
    let (_, domain) = within(MIB);
    let pool = Pool::builder(&domain).fixed(100, 1).build().unwrap();
    let only = pool.take(100).unwrap();
    let start = only.as_ptr();
    let waiting = tokio::spawn({
        let pool = pool.clone();
        async move { pool.take_async(100).await }
    });
    tokio::task::yield_now().await;
    assert!(!waiting.is_finished());
    thread::spawn(|| drop(only));
    let taken = tokio::time::timeout(TIMEOUT, waiting).await.unwrap().unwrap().unwrap();
    assert_eq!(taken.as_ptr(), start);
}

#[test]
fn a_burst_ages_out_under_a_load_that_never_stops() {
    const PERIOD: Duration = Duration::from_millis(200);
    let (budget, domain) = within(256 * MIB);
    let pool = Pool::builder(&domain).ageing(PERIOD).build().unwrap();
    let sizes = || [512, 4 * KIB, 16 * KIB].into_iter().cycle();
    let take = |count| sizes().take(count).map(|len| pool.take(len).unwrap());
    let _long_lived: Vec<_> = take(9).collect();
    // As posted receives are: always in use, and replaced oldest first.
    let mut ring: VecDeque<_> = take(30).collect();
    let mut turn = || {
        for buffer in take(30) {
            ring.pop_front();
            ring.push_back(buffer);
        }
    };
    turn();
    let before = budget.ledger().total.registered;

    let mut burst: Vec<_> = take(3900).collect();
    assert!(budget.ledger().total.registered > 20 * MIB);
    let _survivors = [3000, 2000, 1000].map(|index| burst.swap_remove(index));
    burst.sort_by_key(|buffer| buffer.as_ptr().addr().wrapping_mul(2_654_435_761) % 1_000_003);
    drop(burst);
    let ended = Instant::now();
    for round in 1.. {
        turn();
        let is_last = round > 3 && ended.elapsed() >= PERIOD;
        budget.maintain();
        if is_last {
            break;
        }
        thread::sleep(PERIOD / 10);
    }
    let after = budget.ledger().total.registered;
    assert!(after <= before + 3 * 512 * KIB, "{before} before, {after} after");
}

#[test]
fn memory_that_is_used_again_after_a_lull_still_ages_out() {
    let (budget, domain) = within(16 * MIB);
    let pool = Pool::builder(&domain).ageing(Duration::from_millis(200)).build().unwrap();
    for _ in 0..2 {
        drop(pool.take(512).unwrap());
        for _ in 0..3 {
            budget.maintain();
        }
    }
    let began = Instant::now();
    while budget.ledger().total.registered > 0 {
        assert!(began.elapsed() < TIMEOUT, "an idle pool keeps its memory");
        thread::sleep(Duration::from_millis(20));
        budget.maintain();
    }
}

#[test]
fn buffers_that_outlive_a_burst_move_out_of_its_arenas() {
    // While the oldest buffers are still kept for them, and after all idle ones have gone.
    for (size, late) in [(4 * KIB, false), (4 * KIB, true), (64 * KIB, false), (64 * KIB, true)] {
        const PERIOD: Duration = Duration::from_millis(40);
        let (budget, domain) = within(64 * MIB);
        let pool = Pool::builder(&domain).ageing(PERIOD).build().unwrap();
        let round = || {
            thread::sleep(PERIOD / 4);
            budget.maintain();
        };
        let burst = take_many(&pool, size, 8 * MIB / size);
        let mut kept: Vec<_> = burst.into_iter().step_by(512 * KIB / size).collect();
        for (n, buffer) in (0..).zip(&mut kept) {
            buffer.copy_from(&pattern(n, 999)).unwrap();
        }
        if late {
            for _ in 0..8 {
                round();
            }
            assert_eq!(budget.ledger().total.registered, 16 * 256 * KIB);
            // Demand that reaches their slabs is no reason to stay.
            take_many(&pool, size, pool.stats().classes[0].idle);
            assert!(!Pool::new(&domain).unwrap().relocate(&mut kept[15]));
        }
        let made = budget.ledger().counters.registrations;
        for _ in 0..12 {
            round();
            for buffer in &mut kept {
                pool.relocate(buffer);
            }
        }
        let ledger = budget.ledger();
        assert_eq!(ledger.total.registered, (16 * size).max(256 * KIB), "{size} {late}");
        assert_eq!((ledger.total.in_use, ledger.counters.registrations), (16 * size, made));
        assert!((0..).zip(&kept).all(|(n, buffer)| buffer[..] == pattern(n, 999)));
    }
}

#[test]
fn the_last_buffer_of_a_class_leaves_an_arena_that_is_mostly_empty() {
    let (budget, domain) = within(64 * MIB);
    let pool = Pool::builder(&domain).ageing(Duration::ZERO).build().unwrap();
    let _first = pool.take(64).unwrap();
    let burst = take_many(&pool, 16 * KIB, 20);
    let mut last = pool.take(20 * KIB).unwrap();
    drop(burst);
    for _ in 0..3 {
        budget.maintain();
    }
    assert_eq!(pool.stats().mapped, 512 * KIB);
    assert!(pool.relocate(&mut last));
    for _ in 0..3 {
        budget.maintain();
    }
    assert_eq!(pool.stats().mapped, 256 * KIB);
    assert!(!pool.relocate(&mut last));
}

#[test]
fn memory_stays_for_its_whole_period() {
    let (budget, domain) = within(64 * MIB);
    let pool = Pool::builder(&domain).ageing(Duration::MAX).build().unwrap();
    take_many(&pool, 4 * KIB, 500);
    let warm = budget.ledger();
    for _ in 0..3 {
        for _ in 0..3 {
            budget.maintain();
        }
        take_many(&pool, 4 * KIB, 500);
    }
    assert_eq!((budget.ledger().total, budget.ledger().counters), (warm.total, warm.counters));
}

#[test]
fn moving_a_buffer_takes_no_idle_memory_from_others() {
    let (budget, domain) = within(64 * MIB);
    let pool = Pool::builder(&domain).ageing(Duration::ZERO).build().unwrap();
    let _first = pool.take(64).unwrap();
    let burst = take_many(&pool, 16 * KIB, 20);
    let mut last = pool.take(20 * KIB).unwrap();
    drop(burst);
    for _ in 0..3 {
        budget.maintain();
    }
    let warm = Pool::new(&domain).unwrap();
    take_many(&warm, 4 * KIB, 8);
    let _rest = domain.owner().charge(domain.owner().available()).unwrap();
    let before = budget.ledger();
    assert!(!pool.relocate(&mut last));
    assert_eq!((budget.ledger().total, budget.ledger().counters), (before.total, before.counters));
}

#[test]
fn a_steady_load_maps_nothing_while_the_pool_ages_and_moves_its_buffers() {
    // Ageing goes by the clock, so a machine that is too slow for one period tries a longer one.
    let mut periods = (0..8).map(|doublings| Duration::from_millis(100 << doublings));
    assert_eq!(periods.find_map(mappings_under_steady_load), Some(0));
}

/// The mappings in four periods after a burst has aged out, unless a round came too late.
fn mappings_under_steady_load(period: Duration) -> Option<u64> {
    let (budget, domain) = within(256 * MIB);
    let pool = Pool::builder(&domain).ageing(period).build().unwrap();
    let sizes = [300, 4 * KIB, 20 * KIB, 100 * KIB];
    let take = |count| sizes.into_iter().cycle().take(count).map(|len| pool.take(len).unwrap());
    let mut kept: Vec<_> = take(500).collect::<Vec<_>>().into_iter().step_by(41).collect();
    let mut ring: VecDeque<_> = take(24).collect();
    let peak = pool.stats().mapped;
    let mut last = Instant::now();
    let mut moved = 0;
    let mut two_periods = || {
        for _ in 0..16 {
            moved += kept.iter_mut().filter_map(|b| pool.relocate(b).then_some(())).count();
            for buffer in take(24) {
                ring.pop_front();
                ring.push_back(buffer);
            }
            drop(take(60).collect::<Vec<_>>());
            thread::sleep(period / 8);
            budget.maintain();
            let before = std::mem::replace(&mut last, Instant::now());
            (last - before < period / 2).then_some(())?;
        }
        Some(budget.ledger().counters.mappings)
    };
    let warm = two_periods()?;
    two_periods()?;
    let end = two_periods()?;
    assert!(moved > 0 && pool.stats().mapped < peak / 2, "{moved} moved: {:?}", pool.stats());
    Some(end - warm)
}
