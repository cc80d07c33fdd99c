//! Echoes by the core library's sends and receives, and by a blocking TCP socket.
//!
//! ```text
//! messages serve KIND ADDRESS SIZE blocking|async
//! messages call  KIND ADDRESS SIZE blocking|async SECONDS    prints echoes a second
//! ```
//!
//! KIND is a device, or `tcp`, which always blocks.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use pinwise::{Buffer, ConnectionConfig, Device, Event, Operation, Pool, Request, Worker};

use crate::{Result, USAGE, block_on, clock::Clock};

const TIMEOUT: Duration = Duration::from_secs(30);
const FILLER: u8 = 7;

fn over_tcp(address: SocketAddr, size: usize, seconds: Option<&str>) -> Result {
    let mut message = vec![FILLER; size];
    let Some(seconds) = seconds else {
        let (mut socket, _) = TcpListener::bind(address)?.accept()?;
        socket.set_nodelay(true)?;
        while socket.read_exact(&mut message).is_ok() {
            socket.write_all(&message)?;
        }
        return Ok(());
    };
    let mut socket = TcpStream::connect(address)?;
    socket.set_nodelay(true)?;
    let mut clock = Clock::start(seconds)?;
    while clock.tick() {
        socket.write_all(&message)?;
        socket.read_exact(&mut message)?;
    }
    clock.report();
    Ok(())
}

/// The next message, or `None` once the peer has gone.
async fn receive(worker: &mut Worker, is_async: bool) -> Result<Option<Buffer>> {
    loop {
        let event = if is_async {
            worker.wait_tokio().await?
        } else {
            worker.wait(TIMEOUT)?.ok_or("the peer is silent")?
        };
        match event {
            Event::Completed(done) if done.operation() == Operation::Receive => {
                return Ok(done.into_buffer().ok());
            }
            Event::Closed(..) => return Ok(None),
            _ => {}
        }
    }
}

/// Each end sends on the buffer that it received.
async fn over_rdma(
    device: Device,
    address: SocketAddr,
    size: usize,
    is_async: bool,
    seconds: Option<&str>,
) -> Result {
    let pool = Pool::new(device.domain())?;
    let mut worker = Worker::new(&device)?;
    let connection = worker.create(&ConnectionConfig::new())?;
    let Some(seconds) = seconds else {
        worker.receive(&connection, pool.take(size)?, 0)?;
        let listener = worker.listen(address)?;
        let incoming = worker.wait_incoming(&listener, TIMEOUT)?;
        worker.accept(incoming, &connection, &[])?;
        while let Some(message) = receive(&mut worker, is_async).await? {
            worker.receive(&connection, pool.take(size)?, 0)?;
            worker.post(&connection, Request::send(message))?;
        }
        return Ok(());
    };
    worker.connect(&connection, address, &[])?;
    worker.wait_connected(&connection)?;
    let original = vec![FILLER; size];
    let mut message = pool.take(size)?;
    message.copy_from(&original)?;
    let mut clock = Clock::start(seconds)?;
    while clock.tick() {
        worker.receive(&connection, pool.take(size)?, 0)?;
        worker.post(&connection, Request::send(message))?;
        message = receive(&mut worker, is_async).await?.ok_or("the server has gone")?;
    }
    clock.report();
    assert!(message[..] == original, "the echo differs");
    Ok(())
}

pub(crate) fn run(words: &[&str]) -> Result {
    let (kind, address, size, style, seconds) = match *words {
        ["serve", kind, address, size, style] => (kind, address, size, style, None),
        ["call", kind, address, size, style, seconds] => {
            (kind, address, size, style, Some(seconds))
        }
        _ => return Err(USAGE.into()),
    };
    let address = address.parse()?;
    let size = size.parse()?;
    if kind == "tcp" {
        return over_tcp(address, size, seconds);
    }
    block_on(over_rdma(Device::open(kind)?, address, size, style == "async", seconds))
}
