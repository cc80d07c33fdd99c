//! `reply-cost DEVICE COUNT`: two workers on one thread, which answer each other's messages of 8 bytes.
//!
//! Each of the `COUNT` answers is a call of [`answer`] and one of [`repost`]. `bench/instructions` counts
//! what they cost. No poll is in vain, as the message is always there already.

use std::{env, error::Error, thread};

use pinwise::{
    Buffer, Connection, ConnectionConfig, Device, Event, Operation, Pool, Request, Result, Worker,
};

struct End {
    worker: Worker,
    connection: Connection,
}

/// From the poll that finds a message until the peer can see the reply.
#[inline(never)]
fn answer(End { worker, connection }: &mut End) -> Result<Buffer> {
    loop {
        if let Some(Event::Completed(done)) = worker.poll()?
            && done.operation() == Operation::Receive
        {
            let message = done.into_buffer()?;
            worker.post(&*connection, Request::send(&message[..]).signalled(false))?;
            worker.flush();
            return Ok(message);
        }
    }
}

/// This happens while the reply is on its way.
#[inline(never)]
fn repost(End { worker, connection }: &mut End, message: Buffer) -> Result<()> {
    Ok(worker.receive(&*connection, message, 0)?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, device, count] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: reply-cost DEVICE COUNT".into());
    };
    let device = Device::open(device)?;
    let pool = Pool::new(device.domain())?;
    let make = || -> Result<_> {
        let mut worker = Worker::new(&device)?;
        let connection = worker.create(&ConnectionConfig::new())?;
        worker.receive(&connection, pool.take(8)?, 0)?;
        let address = worker.direct_address(&connection, Some([127, 0, 0, 1].into()))?;
        Ok((End { worker, connection }, address))
    };
    let (mut first, first_address) = make()?;
    let (mut second, second_address) = make()?;
    first.worker.connect_direct(&first.connection, &second_address)?;
    second.worker.connect_direct(&second.connection, &first_address)?;
    thread::scope(|scope| {
        let other = scope.spawn(|| second.worker.wait_connected(&second.connection));
        first.worker.wait_connected(&first.connection)?;
        other.join().expect("it only waits")
    })?;

    second.worker.post(&second.connection, Request::send(b"12345678").signalled(false))?;
    second.worker.flush();
    let mut ends = [first, second];
    for turn in 0..count.parse::<usize>()? {
        let end = &mut ends[turn % 2];
        let message = answer(end)?;
        assert_eq!(&message[..], b"12345678");
        repost(end, message)?;
    }
    Ok(())
}
