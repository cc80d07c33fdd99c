//! Writes through to a backend whose sync takes 1 ms, on `soft`, at depth 1 and at depth 64.
//! `bench/block-commit` runs it.

use std::{
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use pinwise::{Budget, Device, Exposed, Result};
use pinwise_rnbd::{Backend, Disk, Exports, Mode};
use pinwise_rtrs::{Client, ClientConfig, Server, ServerConfig};

const BLOCK: usize = 4096;
const DEEP: u64 = 64;
const SYNC: Duration = Duration::from_millis(1);
const ROUND: Duration = Duration::from_secs(1);
const ROUNDS: usize = 5;
const LEAST_RATIO: f64 = 25.0;

/// It keeps nothing, so that only the syncs cost.
#[derive(Default)]
struct SlowSync {
    syncs: AtomicU64,
}

impl Backend for SlowSync {
    fn size(&self) -> u64 {
        DEEP * BLOCK as u64
    }

    fn read(&self, _: u64, into: &Exposed) -> Result<()> {
        into.write_at(0, &vec![0; into.len()])
    }

    fn write(&self, _: u64, _: &Exposed) -> Result<()> {
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        self.syncs.fetch_add(1, Relaxed);
        thread::sleep(SYNC);
        Ok(())
    }

    fn write_zeroes(&self, _: u64, _: u64) -> Result<()> {
        Ok(())
    }
}

/// Writes a second.
fn measure(disk: &Disk, backend: &SlowSync, depth: u64) -> Result<f64> {
    let mut data = disk.session().pool().take(BLOCK)?;
    data.set_len(BLOCK)?;
    let data = data.freeze();
    backend.syncs.store(0, Relaxed);
    let start = Instant::now();
    let lane = async |lane: u64| -> Result<u64> {
        let mut writes = 0;
        while start.elapsed() < ROUND {
            disk.write_async(lane * BLOCK as u64, &data).await?;
            writes += 1;
        }
        Ok(writes)
    };
    let writes = pinwise_runtime::block_on(60 * ROUND, try_join_all((0..depth).map(&lane)))?;
    let writes = writes.iter().sum::<u64>() as f64;
    let rate = writes / start.elapsed().as_secs_f64();
    let shared = writes / backend.syncs.load(Relaxed) as f64;
    println!("depth {depth:2}: {rate:6.0} writes/s, {shared:4.1} a sync");
    Ok(rate)
}

fn main() -> Result<ExitCode> {
    let device = Device::open("soft")?;
    let backend = Arc::<SlowSync>::default();
    let mut exports = Exports::new();
    exports.add("disk", backend.clone(), 8)?;
    // The sizes of `pinwise block serve`.
    let charged = device.charged_to(&Budget::new(512 << 20).owner("server"));
    let server = Server::start(&charged, "127.0.0.1:0", ServerConfig::new(), exports)?;
    let session = Client::connect(&device, server.local_addr(), ClientConfig::new())?;
    let disk = Disk::open(session, "disk", Mode::ReadWrite)?;

    let mut ratios = Vec::new();
    for _ in 0..ROUNDS {
        let shallow = measure(&disk, &backend, 1)?;
        ratios.push(measure(&disk, &backend, DEEP)? / shallow);
    }
    ratios.sort_by(f64::total_cmp);
    let median = ratios[ROUNDS / 2];
    println!("median ratio: {median:.1}x, of at least {LEAST_RATIO}x");
    Ok(if median >= LEAST_RATIO { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
