//! The bandwidth of `soft` with a GPU's memory, beside a plain copy from that GPU to pinned memory
//! and beside `soft` with the host's. It takes about 12 s, on the first GPU that it finds.
use std::{
    error::Error,
    thread,
    time::{Duration, Instant},
};

use pinwise::{
    Access, Buffer, ConnectionConfig, Device, Event, Exposed, RegionOptions, Remote, Request,
    Worker,
    gpu::{Gpu, Vendor},
};
use pinwise_gpu::{Copier, Direction, Transfer};

const BYTES: usize = 64 << 20;
const DEPTH: usize = 128;
const RUN: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);

/// Repeats `round`, which says how many bytes it moved, and returns gigabytes a second.
fn rate(mut round: impl FnMut() -> pinwise::Result<usize>) -> pinwise::Result<f64> {
    round()?;
    let start = Instant::now();
    let mut bytes = 0;
    while start.elapsed() < RUN {
        bytes += round()?;
    }
    Ok(bytes as f64 / start.elapsed().as_secs_f64() / 1e9)
}

fn plain_copy(gpu: Gpu) -> pinwise::Result<f64> {
    let memory = gpu.allocate(BYTES)?;
    let mut copier = Copier::new(gpu, BYTES)?;
    let whole = Transfer { gpu, address: memory.address(), offset: 0, len: BYTES };
    rate(|| {
        // SAFETY: the memory outlives the wait, and nothing else uses the copier's buffer.
        unsafe { copier.start(Direction::ToHost, &[whole]) }?;
        copier.wait().map(|()| BYTES)
    })
}

fn memory(device: &Device, gpu: Option<Gpu>) -> pinwise::Result<Exposed> {
    let domain = device.domain();
    match gpu {
        Some(gpu) => {
            Exposed::from_gpu(&gpu.allocate(BYTES)?, domain, Access::WRITE, RegionOptions::new())
        }
        None => Ok(Buffer::from(vec![1; BYTES]).expose(domain, Access::WRITE)?),
    }
}

/// Writes pages of `size` over loopback, none next to the one before. Each round ends with an empty
/// read, so only bytes that have landed count.
fn writes(from: Option<Gpu>, to: Option<Gpu>, size: usize) -> Result<f64, Box<dyn Error>> {
    let device = Device::open("soft")?;
    let source = memory(&device, from)?;
    let target = memory(&device, to)?;
    let mut server = Worker::new(&device)?;
    let mut client = Worker::new(&device)?;
    let listener = server.listen("127.0.0.1:0".parse()?)?;
    let address = listener.local_addr();
    let serving = thread::spawn(move || -> pinwise::Result<()> {
        let connection = server.create(&ConnectionConfig::new())?;
        let incoming = server.wait_incoming(&listener, TIMEOUT)?;
        server.accept(incoming, &connection, &[])?;
        while !matches!(server.poll()?, Some(Event::Closed(..))) {}
        Ok(())
    });

    let connection = client.create(&ConnectionConfig::new().send_depth(2 * DEPTH as u32))?;
    client.connect(&connection, address, &[])?;
    client.wait_connected(&connection)?;
    let mut pages = (0..BYTES / size).rev().cycle();
    let rate = rate(|| {
        for at in pages.by_ref().take(DEPTH).map(|page| page * size) {
            let remote = target.remote().slice(at..at + size)?;
            let write = Request::write(source.part(at..at + size)?, remote);
            client.post(&connection, write.signalled(false))?;
        }
        client.post(&connection, Request::read(source.part(..0)?, Remote::default()))?;
        client.wait_completion(&connection, TIMEOUT)?.result().map(|()| DEPTH * size)
    })?;
    drop(client);
    serving.join().expect("the server panicked")?;
    Ok(rate)
}

fn main() -> Result<(), Box<dyn Error>> {
    let Some(gpu) = Vendor::ALL.iter().find_map(|&vendor| Gpu::open(vendor, 0).ok()) else {
        println!("skipped: this machine has no GPU");
        return Ok(());
    };
    let plain = plain_copy(gpu)?;
    println!("{gpu}, {}: a plain copy to pinned memory moves {plain:.2} GB/s", gpu.name());
    println!("{:>8}  {:<11} {:>6}  {:>7}  {:>7}", "page", "writes", "GB/s", "of copy", "of host");
    for size in [4 << 10, 1 << 20] {
        let host = writes(None, None, size)?;
        for (way, rate) in [
            ("host > host", host),
            ("GPU > host", writes(Some(gpu), None, size)?),
            ("host > GPU", writes(None, Some(gpu), size)?),
            ("GPU > GPU", writes(Some(gpu), Some(gpu), size)?),
        ] {
            let of_copy = rate / plain;
            let of_host = rate / host;
            println!("{size:>8}  {way:<11} {rate:>6.2}  {of_copy:>7.2}  {of_host:>7.2}");
        }
    }
    Ok(())
}
