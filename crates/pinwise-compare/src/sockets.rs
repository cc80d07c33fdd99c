//! What plain TCP sockets can do.
//!
//! ```text
//! sockets stream   server|client PORT SIZE COUNT BATCH spin|block    prints messages a second
//! sockets pingpong server|client PORT SIZE COUNT                     prints the median µs
//! ```
//!
//! A stream has iWARP's framing but none of its work: the receiver knows every frame in advance and
//! checks nothing. As in the other benchmarks, all messages share one source and one target, and
//! the clock stops when the receiver has the last byte.

use std::{
    io::{self, ErrorKind, IoSlice, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    time::Instant,
};

use crate::{Result, USAGE};

/// MPA's length field and a tagged DDP header.
const HEADER: usize = 16;
/// MPA's checksum field.
const TRAILER: usize = 4;
/// The largest payload that MPA's 16-bit length allows with no padding.
const MAX_PAYLOAD: usize = 65_520;
/// Messages up to this size are copied through a staging buffer, which beats a long I/O vector.
const STAGED: usize = 1024;

/// Repeats a call until the socket is ready. Moving no bytes is the end of the stream.
fn retry(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            other => return other,
        }
    }
}

fn send(mut socket: &TcpStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[retry(|| socket.write(bytes))?..];
    }
    Ok(())
}

fn receive(mut socket: &TcpStream, bytes: &mut [u8]) -> io::Result<()> {
    let mut filled = 0;
    while filled < bytes.len() {
        filled += retry(|| socket.read(&mut bytes[filled..]))?;
    }
    Ok(())
}

fn framed_len(size: usize) -> usize {
    size.next_multiple_of(4) + size.div_ceil(MAX_PAYLOAD) * (HEADER + TRAILER)
}

fn send_batches(mut socket: &TcpStream, size: usize, batch: usize, calls: usize) -> io::Result<()> {
    let source = vec![7; size.next_multiple_of(4)];
    if size <= STAGED {
        let mut staging = vec![0; framed_len(size) * batch];
        return (0..calls).try_for_each(|_| {
            for frame in staging.chunks_exact_mut(framed_len(size)) {
                frame[HEADER..HEADER + source.len()].copy_from_slice(&source);
            }
            send(socket, &staging)
        });
    }
    // One frame's trailer and the next one's header are one piece of the vector.
    let between = [0; HEADER + TRAILER];
    let frames = (0..batch).flat_map(|_| source.chunks(MAX_PAYLOAD));
    let whole: Vec<_> = frames.flat_map(|payload| [&between, payload]).map(IoSlice::new).collect();
    let mut vector = whole.clone();
    for _ in 0..calls {
        vector.copy_from_slice(&whole);
        let mut left = &mut vector[..];
        while !left.is_empty() {
            let sent = retry(|| socket.write_vectored(left))?;
            IoSlice::advance_slices(&mut left, sent);
        }
    }
    Ok(())
}

fn receive_messages(socket: &TcpStream, size: usize, batch: usize, calls: usize) -> io::Result<()> {
    if size > STAGED {
        // Headers land among the payload, which costs no more than steering them aside would.
        let mut target = vec![0; framed_len(size)];
        return (0..batch * calls).try_for_each(|_| receive(socket, &mut target));
    }
    let mut target = vec![0; size];
    let mut staging = vec![0; framed_len(size) * batch];
    for _ in 0..calls {
        receive(socket, &mut staging)?;
        for frame in staging.chunks_exact(framed_len(size)) {
            target.copy_from_slice(&frame[HEADER..HEADER + size]);
            std::hint::black_box(&mut target);
        }
    }
    Ok(())
}

fn stream(socket: &TcpStream, client: bool, [size, count, batch]: [usize; 3]) -> io::Result<()> {
    let calls = count.div_ceil(batch);
    if !client {
        send(socket, &[0])?;
        receive_messages(socket, size, batch, calls)?;
        return send(socket, &[0]);
    }
    receive(socket, &mut [0])?;
    let start = Instant::now();
    send_batches(socket, size, batch, calls)?;
    receive(socket, &mut [0])?;
    println!("{}", (calls * batch) as f64 / start.elapsed().as_secs_f64());
    Ok(())
}

fn pingpong(socket: &TcpStream, client: bool, size: usize, count: usize) -> io::Result<()> {
    let mut message = vec![0; size];
    if !client {
        return (0..count)
            .try_for_each(|_| receive(socket, &mut message).and_then(|()| send(socket, &message)));
    }
    let mut trips = Vec::with_capacity(count);
    let mut last = Instant::now();
    for _ in 0..count {
        send(socket, &message)?;
        receive(socket, &mut message)?;
        let now = Instant::now();
        trips.push(now - last);
        last = now;
    }
    trips.sort_unstable();
    println!("{}", trips.get(count / 2).ok_or(ErrorKind::InvalidInput)?.as_secs_f64() * 1e6 / 2.0);
    Ok(())
}

pub(crate) fn run(words: &[&str]) -> Result {
    let [test, role @ ("server" | "client"), port, size, count, ref rest @ ..] = *words else {
        return Err(USAGE.into());
    };
    let client = role == "client";
    let size = size.parse()?;
    let count = count.parse()?;
    let address = (Ipv4Addr::LOCALHOST, port.parse::<u16>()?);
    let socket =
        if client { TcpStream::connect(address)? } else { TcpListener::bind(address)?.accept()?.0 };
    socket.set_nodelay(true)?;
    socket.set_nonblocking(rest.last() != Some(&"block"))?;
    match (test, rest) {
        ("stream", [batch, "spin" | "block"]) => {
            stream(&socket, client, [size, count, batch.parse()?])?;
        }
        ("pingpong", []) => pingpong(&socket, client, size, count)?,
        _ => return Err(USAGE.into()),
    }
    Ok(())
}
