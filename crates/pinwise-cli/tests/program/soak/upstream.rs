//! The TCP server behind the gateway. A READ returns a pattern, and a WRITE says whether it brought one.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
};

use pinwise::Result;
use pinwise_rpc::{CallHeader, Decoder, Encode};
use pinwise_testing::pattern;

use super::clients::LONGEST;

pub(super) const NFS: u32 = 100_003;
pub(super) const READ: u32 = 6;
pub(super) const WRITE: u32 = 7;

/// It lasts as long as the process.
pub(super) fn start() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            thread::spawn(|| serve(socket));
        }
    });
    address
}

fn results(procedure: u32, args: &mut Decoder<'_>, out: &mut Vec<u8>) -> Result<()> {
    let seed = args.u32()? as usize;
    if procedure == READ {
        let len = LONGEST.min(args.u32()? as usize);
        out.u32(0).bool(false).u32(len as u32).bool(true).opaque(&pattern(seed, len));
    } else {
        let data = args.opaque(LONGEST)?;
        out.bool(data == pattern(seed, data.len()));
    }
    Ok(())
}

fn serve(mut socket: TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    loop {
        let mut mark = [0; 4];
        socket.read_exact(&mut mark)?;
        let mut call = vec![0; (u32::from_be_bytes(mark) ^ 1 << 31) as usize];
        socket.read_exact(&mut call)?;
        let mut args = Decoder::new(&call);
        let mut reply = Vec::new();
        let header = CallHeader::parse(&mut args).expect("the gateway relays only whole headers");
        reply.u32(header.xid).u32(1).raw(&[0; 16]);
        // A garbled call gets no results.
        let _ = results(header.procedure, &mut args, &mut reply);
        socket.write_all(Vec::new().u32(1 << 31 | reply.len() as u32).raw(&reply))?;
    }
}
