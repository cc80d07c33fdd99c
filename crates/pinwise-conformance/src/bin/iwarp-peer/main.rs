//! One end of the lab's iWARP interoperability scenarios, on any device.
//!
//! ```text
//! iwarp-peer DEVICE listen|connect ADDRESS:PORT STEP...
//! ```
//!
//! Each step is one connection, and both ends are given the same steps. Where only one end acts,
//! it is the one on `soft`; the `rping` step's peer is the stock program.
//!
//! The last message before a close is empty, as siw may fail a longer one that has arrived.

mod connection;

use connection::{Connection, descriptor, parse_descriptor};
use pinwise_testing::pattern;
use pinwise_verbs::{Error, ErrorKind, Extra, Op, Result, SendFlags, Status, Target, WindowKind};

/// Around the padding, one TCP segment and one frame, and many frames.
const SIZES: [usize; 16] =
    [0, 1, 2, 3, 4, 61, 1423, 1424, 1425, 4096, 64_703, 64_704, 64_705, 65_536, 200_001, 1 << 20];

/// The parts of the buffer: what this end sends and lends, and where the peer's bytes land.
const OUT: usize = 0;
const RECEIVED: usize = 2 << 20;
const WRITTEN: usize = 4 << 20;
const READ: usize = 6 << 20;

fn check(holds: bool, what: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::protocol(what())) }
}

/// Each end writes, sends and reads each size, and compares all that arrives.
fn exchange(connection: &mut Connection, sizes: &[usize], crc: bool) -> Result<()> {
    for &len in sizes {
        connection.post_recv(RECEIVED, len)?;
        connection.post_recv(0, 0)?;
    }
    connection.establish(crc)?;
    for &len in sizes {
        connection.store(OUT, &pattern(2 * len + usize::from(connection.listens), len));
        // The connector goes first, as MPA asks.
        for turn in [false, true] {
            if turn == connection.listens {
                connection.run(Op::Write(connection.remote(WRITTEN)), OUT, len)?;
                connection.run(Op::Send, OUT, len)?;
            } else {
                let got = connection.receive()?.len;
                check(got as usize == len, || format!("a send of {len} bytes brought {got}"))?;
            }
        }
        connection.run(Op::Read(connection.remote(OUT)), READ, len)?;
        let expected = pattern(2 * len + usize::from(!connection.listens), len);
        for (what, offset) in [("send", RECEIVED), ("write", WRITTEN), ("read", READ)] {
            let same = connection.load(offset, len) == expected;
            check(same, || format!("a {what} of {len} bytes brought other bytes"))?;
        }
        connection.run(Op::Send, 0, 0)?;
        connection.receive()?;
    }
    connection.disconnect()
}

fn listener_first(connection: &mut Connection) -> Result<()> {
    connection.post_recv(RECEIVED, 100)?;
    connection.post_recv(0, 0)?;
    connection.establish(false)?;
    if connection.listens {
        connection.store(OUT, &pattern(1, 100));
        connection.run(Op::Send, OUT, 100)?;
        connection.run(Op::Send, 0, 0)?;
        return connection.closed().map(drop);
    }
    connection.receive()?;
    check(connection.load(RECEIVED, 100) == pattern(1, 100), || "other bytes arrived".into())?;
    connection.receive()?;
    connection.disconnect()
}

/// The `soft` end makes a request that must fail with `status`.
fn refused(
    connection: &mut Connection,
    soft: bool,
    status: Status,
    op: fn(Target) -> Op,
) -> Result<()> {
    connection.post_recv(RECEIVED, 8)?;
    connection.post_recv(RECEIVED, 8)?;
    connection.establish(false)?;
    if !soft {
        connection.run(Op::Send, 0, 0)?;
        return connection.closed().map(drop);
    }
    connection.receive()?;
    let got = connection.attempt(op(connection.remote(WRITTEN)), SendFlags::empty(), (OUT, 8))?;
    let cause = connection.closed()?;
    println!("{cause}");
    check(got == status, || format!("the request ended as {got:?}, not {status:?}"))?;
    let unsupported = status == Status::RemoteUnsupported;
    check((cause.kind() == ErrorKind::Unsupported) == unsupported, || format!("{cause:?}"))
}

/// Between two `soft` ends: every opcode that plain exchanges leave out, ending with a Terminate.
fn opcodes(connection: &mut Connection, crc: bool) -> Result<()> {
    (0..8).try_for_each(|_| connection.post_recv(RECEIVED, 16))?;
    connection.establish(crc)?;
    if connection.listens {
        let mut window = connection.domain.create_window(WindowKind::Type2)?;
        for _ in 0..2 {
            let key = connection.bind(&mut *window)?;
            connection.store(OUT, &key.to_be_bytes());
            connection.run(Op::Send, OUT, 4)?;
            let extras = [Extra::None, Extra::Immediate(1), Extra::WriteImmediate(2)];
            for extra in extras.into_iter().chain([Extra::Invalidated(key)]) {
                let got = connection.receive()?.extra;
                check(got == extra, || format!("received {got:?}, not {extra:?}"))?;
            }
        }
        return connection.closed().map(drop);
    }
    let word = connection.remote(WRITTEN);
    for flags in [SendFlags::empty(), SendFlags::SOLICITED] {
        connection.receive()?;
        let key =
            connection.load(RECEIVED, 4).iter().fold(0, |key, &byte| key << 8 | u32::from(byte));
        for op in [
            Op::FetchAdd(word, 3),
            Op::CompareSwap(word, 3, 4),
            Op::Send,
            Op::SendImmediate(1),
            Op::WriteImmediate(word, 2),
            Op::SendInvalidate(key),
        ] {
            let status = connection.attempt(op, flags, (OUT, 8))?;
            check(status == Status::Success, || format!("{op:?}: {status}"))?;
        }
    }
    let status =
        connection.attempt(Op::Read(Target { key: 1, ..word }), SendFlags::empty(), (OUT, 8))?;
    check(status == Status::RemoteAccess, || format!("a read with a bad key: {status}"))?;
    connection.closed().map(drop)
}

/// In each of `rping`'s rounds the client describes a source, which the server reads, and then a
/// sink, to which the server writes the same bytes. The server answers each with a send.
fn rping(connection: &mut Connection) -> Result<()> {
    const MESSAGE: usize = 16;
    connection.post_recv(RECEIVED, MESSAGE)?;
    connection.establish(false)?;
    if connection.listens {
        let mut messages = 0;
        while connection.receive_until_closed()?.is_some() {
            let (target, len) =
                parse_descriptor(&connection.load(RECEIVED, MESSAGE)).unwrap_or_default();
            connection.post_recv(RECEIVED, MESSAGE)?;
            connection.run(
                if messages % 2 == 0 { Op::Read(target) } else { Op::Write(target) },
                READ,
                len,
            )?;
            connection.run(Op::Send, OUT, MESSAGE)?;
            messages += 1;
        }
        println!("served {} pings", messages / 2);
        return Ok(());
    }
    for len in [23, 1000, 4097, 65_000] {
        // The server takes the bytes for a C string.
        let mut text: Vec<u8> = pattern(len, len).iter().map(|byte| b'a' + byte % 26).collect();
        text[len - 1] = 0;
        connection.store(READ, &text);
        for offset in [READ, WRITTEN] {
            connection.store(OUT, &descriptor(connection.local(offset), len as u32));
            connection.run(Op::Send, OUT, MESSAGE)?;
            connection.receive()?;
            connection.post_recv(RECEIVED, MESSAGE)?;
        }
        check(connection.load(WRITTEN, len) == text, || {
            format!("a ping of {len} bytes came back changed")
        })?;
    }
    connection.disconnect()
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let usage = || Error::protocol("usage: iwarp-peer DEVICE listen|connect ADDRESS:PORT STEP...");
    let [name, role, address, steps @ ..] = &arguments[..] else { return Err(usage()) };
    let soft = name == pinwise_iwarp::NAME;
    let device = if soft { pinwise_iwarp::open() } else { pinwise_ibverbs::open(name) }?;
    let listens = match role.as_str() {
        "listen" => true,
        "connect" => false,
        _ => return Err(usage()),
    };
    let connection =
        &mut Connection::new(&*device, address.parse().map_err(|_| usage())?, listens)?;
    let unsupported = Status::RemoteUnsupported;
    for step in steps {
        connection.prepare()?;
        match step.as_str() {
            "brief" => exchange(connection, &[61], false),
            "exchange" => exchange(connection, &SIZES, false),
            "exchange-crc" => exchange(connection, &SIZES, soft),
            "listener-first" => listener_first(connection),
            "write-immediate" => {
                refused(connection, soft, unsupported, |to| Op::WriteImmediate(to, 1))
            }
            "send-immediate" => refused(connection, soft, unsupported, |_| Op::SendImmediate(1)),
            "atomic" => refused(connection, soft, unsupported, |at| Op::FetchAdd(at, 1)),
            "bad-key" => refused(connection, soft, Status::RemoteAccess, |from| {
                Op::Read(Target { key: !from.key, ..from })
            }),
            "opcodes" => opcodes(connection, false),
            "opcodes-crc" => opcodes(connection, true),
            "rping" => rping(connection),
            _ => Err(usage()),
        }
        .map_err(|error| error.context(step))?;
        println!("passed {step}");
    }
    Ok(())
}
