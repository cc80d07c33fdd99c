//! One TCP server for all three programs. It lasts as long as the process, and follows each input's script.

use std::{
    io::{self, Read, Write},
    net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    sync::{LazyLock, Mutex, MutexGuard},
    thread,
};

use pinwise_fuzz::{Input, loopback};
use pinwise_rpc::{CallHeader, Decoder, Encode};

use crate::replies;

/// After this many calls every one fails, so that a file which is said to be endless ends.
const MOST_CALLS: usize = 200;

pub struct Script {
    pub input: Input,
    /// Of every regular file.
    pub size: usize,
    pub written: Vec<u8>,
    calls: usize,
}

static SCRIPT: LazyLock<Mutex<Script>> = LazyLock::new(|| {
    Mutex::new(Script { input: Input::new(&[]), size: 0, written: Vec::new(), calls: 0 })
});

/// Its addresses: IPv4, and IPv6 if the host has that.
pub static SERVER: LazyLock<Vec<SocketAddr>> = LazyLock::new(|| {
    let listen = |listener: TcpListener| {
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|socket| drop(thread::spawn(|| serve(socket))));
        });
        address
    };
    [loopback(), (Ipv6Addr::LOCALHOST, 0).into()]
        .into_iter()
        .flat_map(TcpListener::bind)
        .map(listen)
        .collect()
});

pub fn script() -> MutexGuard<'static, Script> {
    SCRIPT.lock().unwrap()
}

pub fn begin(input: Input, size: usize) {
    *script() = Script { input, size, written: Vec::new(), calls: 0 };
}

fn serve(mut socket: TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    loop {
        let mut mark = [0; 4];
        socket.read_exact(&mut mark)?;
        let mut call = vec![0; (u32::from_be_bytes(mark) ^ 1 << 31) as usize];
        socket.read_exact(&mut call)?;
        let (stream, is_broken) = answer(&mut script(), &call);
        socket.write_all(&stream)?;
        // The caller might otherwise wait for the rest until its timeout.
        if is_broken {
            return Ok(());
        }
    }
}

/// The bytes to send, and whether their framing is damaged.
fn answer(script: &mut Script, call: &[u8]) -> (Vec<u8>, bool) {
    let mut args = Decoder::new(call);
    let header = CallHeader::parse(&mut args).expect("the gateway relays a call unchanged");
    let mut results =
        replies::results(script, header, &mut args).expect("the client's call is whole");
    let input = &mut script.input;
    script.calls += 1;
    if script.calls > MOST_CALLS {
        input.faults += 1;
        results = [5, 0, 0].map(u32::to_be_bytes).concat();
    }
    input.damage(&mut results);
    let reply = [[header.xid, 1, 0, 0, 0, 0].map(u32::to_be_bytes).concat(), results].concat();

    let mut stream = Vec::new();
    let style = input.byte();
    if style == 1 && header.program == replies::NFS {
        // A callback, which the client ignores.
        stream.u32(1 << 31 | 8).u32(header.xid).u32(0);
    }
    let (first, rest) = reply.split_at(if style & 2 != 0 { input.size(reply.len()) } else { 0 });
    if style & 2 != 0 {
        stream.u32(first.len() as u32).raw(first);
    }
    stream.u32(1 << 31 | rest.len() as u32).raw(rest);
    let is_broken = input.misbehaves();
    if is_broken {
        input.damage(&mut stream);
    }
    (stream, is_broken)
}
