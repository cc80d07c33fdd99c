//! `request-cost COUNT`: a user's loops of `post` and `poll`, over a device that does nothing.
//!
//! Each loop completes `COUNT` requests of 8 bytes inside [`measure`], and then prints a line: its
//! verb, its memory, how many requests are in flight, and how many there are for each signalled one.
//! `bench/instructions` counts what they cost.

use std::{env, error::Error, hint::black_box, sync::Arc};

use pinwise::{
    Access, Buffer, Connection, ConnectionConfig, Device, Event, Inline, Memory, Pool, Remote,
    Request, Result, Worker,
};
use pinwise_conformance::null::NullDevice;

/// The most requests in flight.
const DEPTH: u64 = 64;

/// How a loop posts.
#[derive(Clone, Copy)]
struct Load {
    in_flight: u64,
    signal_every: u64,
}

const ONE: Load = Load { in_flight: 1, signal_every: 1 };
const MANY: Load = Load { in_flight: DEPTH, signal_every: 1 };
const UNSIGNALLED: Load = Load { in_flight: DEPTH, signal_every: 16 };

/// Callgrind counts within this function, and writes a profile after each call.
#[inline(never)]
fn measure(run: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    black_box(black_box(run)())
}

struct End {
    worker: Worker,
    connection: Connection,
    pool: Pool,
    count: u64,
}

impl End {
    fn new(device: &Device, inline: u32, count: u64) -> Result<Self> {
        let depth = DEPTH as u32;
        let config = ConnectionConfig::new().send_depth(depth).receive_depth(depth);
        let mut worker = Worker::new(device)?;
        let connection = worker.create(&config.inline(Inline::UpTo(inline)))?;
        let address = worker.direct_address(&connection, None)?;
        worker.connect_direct(&connection, &address)?;
        worker.wait_connected(&connection)?;
        Ok(Self { worker, connection, pool: Pool::new(device.domain())?, count })
    }

    /// Runs a loop once to warm up, and once to be counted.
    fn report(
        &mut self,
        label: &str,
        load: Load,
        mut run: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        run(self)?;
        measure(&mut || run(self))?;
        println!("{label} {} {}", load.in_flight, load.signal_every);
        Ok(())
    }

    /// Keeps pool buffers in flight: each is posted again when its completion has given it back.
    fn recycle(
        &mut self,
        label: &str,
        load: Load,
        post: impl Fn(&mut Worker, &Connection, Buffer, u64) -> Result<()> + Copy,
    ) -> Result<()> {
        self.report(label, load, move |Self { worker, connection, pool, count }| {
            for tag in 1..=load.in_flight {
                post(worker, connection, pool.take_zeroed(8)?, tag)?;
            }
            let mut tag = load.in_flight;
            let last = *count;
            while tag < last {
                if let Some(Event::Completed(done)) = worker.poll()? {
                    tag += 1;
                    post(worker, connection, done.into_buffer()?, tag)?;
                }
            }
            while !matches!(worker.poll()?, Some(Event::Completed(done)) if done.tag() == last) {}
            Ok(())
        })
    }

    fn owned(
        &mut self,
        verb: &str,
        request: impl Fn(Buffer) -> Request<Buffer> + Copy,
    ) -> Result<()> {
        let label = format!("{verb} buffer");
        for load in [ONE, MANY] {
            self.recycle(
                &label,
                load,
                #[inline(always)]
                move |worker, connection, buffer, tag| {
                    Ok(worker.post(connection, request(buffer).tag(tag))?)
                },
            )?;
        }
        self.recycle(
            &label,
            UNSIGNALLED,
            #[inline(always)]
            move |worker, connection, buffer, tag| {
                let signalled = tag % UNSIGNALLED.signal_every == 0;
                Ok(worker.post(connection, request(buffer).tag(tag).signalled(signalled))?)
            },
        )
    }

    /// Fills the window with requests on memory that stays the caller's, and waits for the last.
    fn refill(
        &mut self,
        label: &str,
        load: Load,
        post: impl Fn(&mut Worker, &Connection, u64) -> Result<()> + Copy,
    ) -> Result<()> {
        self.report(label, load, move |Self { worker, connection, count, .. }| {
            let mut posted = 0;
            let last = *count;
            while posted < last {
                for _ in 0..load.in_flight {
                    posted += 1;
                    post(worker, connection, posted)?;
                }
                loop {
                    if let Some(Event::Completed(done)) = worker.poll()? {
                        done.result()?;
                        if done.tag() == posted {
                            break;
                        }
                    }
                }
            }
            Ok(())
        })
    }

    fn borrowed<M: Memory>(
        &mut self,
        label: &str,
        request: impl Fn() -> Request<M> + Copy,
    ) -> Result<()> {
        for load in [ONE, MANY] {
            self.refill(
                label,
                load,
                #[inline(always)]
                move |worker, connection, tag| Ok(worker.post(connection, request().tag(tag))?),
            )?;
        }
        self.refill(
            label,
            UNSIGNALLED,
            #[inline(always)]
            move |worker, connection, tag| {
                let signalled = tag % UNSIGNALLED.signal_every == 0;
                Ok(worker.post(connection, request().tag(tag).signalled(signalled))?)
            },
        )
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let count: u64 = env::args().nth(1).ok_or("usage: request-cost COUNT")?.parse()?;
    if count == 0 || !count.is_multiple_of(DEPTH) {
        return Err(format!("COUNT must be a multiple of {DEPTH}").into());
    }
    let device = Device::from_provider(Arc::new(NullDevice::new(|_| ())))?;
    // The compiler must not know these, as it would not in a real program.
    let remote = black_box(Remote::new(4096, 1, 8));
    let bytes = black_box(&[0; 8]);

    // With no inline data, each request is keyed.
    let mut end = End::new(&device, 0, count)?;
    end.owned("write", move |buffer| Request::write(buffer, remote))?;
    end.owned("read", move |buffer| Request::read(buffer, remote))?;
    end.owned("atomic", move |buffer| Request::fetch_add(buffer, remote, 1))?;
    end.owned("send", Request::send)?;
    let frozen = &end.pool.take_zeroed(8)?.freeze();
    end.borrowed("write frozen", move || Request::write(frozen, remote))?;
    end.borrowed("send frozen", move || Request::send(frozen))?;
    let exposed = &end.pool.take_zeroed(8)?.expose(device.domain(), Access::READ)?;
    end.borrowed("read exposed", move || Request::read(exposed, remote))?;
    for load in [ONE, MANY] {
        end.recycle(
            "receive buffer",
            load,
            #[inline(always)]
            move |worker, connection, buffer, tag| Ok(worker.receive(connection, buffer, tag)?),
        )?;
    }

    // RPC and RTRS always have loans open.
    let _loan = end.worker.lend(&end.connection, end.pool.take_zeroed(8)?, Access::READ)?;
    end.owned("send-beside-a-loan", Request::send)?;

    let mut end = End::new(&device, 60, count)?;
    end.borrowed("write inline", move || Request::write(bytes, remote))?;
    end.borrowed("send inline", move || Request::send(bytes))?;
    Ok(())
}
