//! The rows that need a pool and no connection.

use std::{
    collections::VecDeque,
    hint::black_box,
    process, thread,
    time::{Duration, Instant},
};

use pinwise::{Access, Arena, Budget, ByteSize, Device, Features, Pool, Result};
use pinwise_base::system::ProcessStatus;
use serde::{Deserialize, Serialize};

use super::{
    child::{Child, Role},
    figure::{Figure, Unit, Verdict, median},
};

const BUFFER: usize = 4096;

/// Nanoseconds for one call, over about 10 ms of them in runs of `run`.
fn time(run: u32, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    let mut calls = 0.0;
    while began.elapsed() < Duration::from_millis(10) {
        (0..run).try_for_each(|_| call())?;
        calls += f64::from(run);
    }
    Ok(began.elapsed().as_nanos() as f64 / calls)
}

/// Nanoseconds to get 4 KiB and give it back, in three ways.
#[derive(Serialize, Deserialize)]
pub(super) struct TakeTimes {
    pool: f64,
    malloc: f64,
    register: f64,
}

/// Each time is the median of rounds that the three take in turn, so that all meet the same noise.
pub(super) fn time_takes(device: &Device) -> Result<TakeTimes> {
    let pool = Pool::new(device.domain())?;
    let mut unregistered = Some(Arena::builder(BUFFER).build()?.take_zeroed(BUFFER)?);
    let mut pool_times = Vec::new();
    let mut malloc_times = Vec::new();
    let mut register_times = Vec::new();
    for _ in 0..21 {
        pool_times.push(time(10_000, || pool.take(black_box(BUFFER)).map(|b| drop(black_box(b))))?);
        malloc_times.push(time(10_000, || {
            drop(black_box(Vec::<u8>::with_capacity(black_box(BUFFER))));
            Ok(())
        })?);
        register_times.push(time(10, || {
            if let Some(buffer) = unregistered.take() {
                unregistered = Some(buffer.expose(device.domain(), Access::empty())?.revoke()?);
            }
            Ok(())
        })?);
    }
    Ok(TakeTimes {
        pool: median(pool_times),
        malloc: median(malloc_times),
        register: median(register_times),
    })
}

/// It is timed in a process with one thread, where `malloc` takes no lock and is at its fastest.
pub(super) fn take(device: &Device) -> Result<Vec<Figure>> {
    let TakeTimes { pool, malloc, register } =
        Child::start(Role::Take, device.name(), BUFFER)?.receive()?;
    let against = |name, theirs: f64| {
        let detail = format!("{pool:.1} ns to take and return 4 KiB, against {theirs:.1} ns");
        Figure::new(name, theirs / pool, Unit::Ratio, detail)
    };
    let name = "speed over registering and deregistering";
    let registering = if device.supports(Features::PINS_MEMORY) {
        against(name, register)
    } else {
        let why =
            format!("{} pins nothing, so registering costs only {register:.0} ns", device.name());
        Figure::absent(name, Verdict::Skipped, why)
    };
    Ok(vec![against("speed over malloc and free", malloc), registering])
}

/// The size at `fraction` of the way from `least` to `most`, on a logarithmic scale.
pub(super) fn log_uniform(least: usize, most: usize, fraction: f64) -> usize {
    (least as f64 * (most as f64 / least as f64).powf(fraction)).round() as usize
}

pub(super) fn slots(device: &Device) -> Result<Vec<Figure>> {
    const STEPS: u32 = 100_000;
    let pool = Pool::new(device.domain())?;
    let mut sum = 0.0;
    let mut worst = 0.0;
    let mut at = String::new();
    for step in 0..=STEPS {
        let len = log_uniform(256, 4 << 20, f64::from(step) / f64::from(STEPS));
        let slot = pool.take(len)?.capacity();
        let ratio = slot as f64 / len as f64;
        sum += ratio;
        if ratio > worst {
            worst = ratio;
            at = format!("{slot} bytes for {len}");
        }
    }
    let mean = sum / f64::from(STEPS + 1);

    let sizes = format!("{} buffers taken, log-uniform from 256 B to 4 MiB", STEPS + 1);
    Ok(vec![
        Figure::new("slot over request, on average", mean, Unit::Ratio, sizes),
        Figure::new("slot over request, at worst", worst, Unit::Ratio, at),
    ])
}

/// The usual load goes on throughout: it returns its oldest buffer and takes another. What it holds when
/// the burst ends are the burst's last buffers, which lie in the newest arena.
pub(super) fn burst(device: &Device) -> Result<Vec<Figure>> {
    const SIZE: usize = 64 << 10;
    const USUAL: usize = 16;
    const PERIOD: Duration = Duration::from_secs(2);
    let pins = device.supports(Features::PINS_MEMORY);
    let registered = || {
        if pins {
            ProcessStatus::of(process::id()).map(|status| status.pinned())
        } else {
            Ok(Budget::process().ledger().total.registered as u64)
        }
    };
    let pool = Pool::builder(device.domain()).ageing(PERIOD).build()?;
    let take = |count| (0..count).map(|_| pool.take(SIZE)).collect::<Result<VecDeque<_>>>();
    let mut held = take(USUAL)?;
    let before = registered()?;
    Budget::process().maintain();
    held.append(&mut take(99 * USUAL)?);
    let peak = registered()?;
    held.drain(..99 * USUAL);

    let ended = Instant::now();
    while ended.elapsed() < PERIOD {
        thread::sleep((PERIOD / 20).min(PERIOD.saturating_sub(ended.elapsed())));
        for _ in 0..USUAL {
            held.pop_front();
            held.push_back(pool.take(SIZE)?);
        }
        Budget::process().maintain();
    }
    let after = registered()?;
    let detail = format!(
        "{}: {} before, {} in the burst, {} after an ageing period of {PERIOD:?}",
        if pins { "VmPin" } else { "by the ledger" },
        ByteSize(before),
        ByteSize(peak),
        ByteSize(after)
    );
    let rise = after as f64 - before as f64;

    let name = "registered bytes left by a burst to 100x";
    Ok(vec![Figure::new(name, rise, Unit::Bytes, detail)])
}
