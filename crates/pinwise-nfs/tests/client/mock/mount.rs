use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Mutex, Weak},
    thread,
};

use pinwise_rpc::{CallHeader, Decoder, Encode};

use super::{State, handle};

/// Its thread lasts as long as the process.
pub(super) fn start(state: Weak<Mutex<State>>) -> u16 {
    let listener = TcpListener::bind(pinwise_testing::any_port()).unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let Some(state) = state.upgrade() else { return };
            while serve(&mut socket, &state).is_ok() {}
        }
    });
    port
}

fn serve(socket: &mut TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let mut mark = [0; 4];
    socket.read_exact(&mut mark)?;
    let mut call = vec![0; u32::from_be_bytes(mark) as usize & 0xffff];
    socket.read_exact(&mut call)?;
    let mut args = Decoder::new(&call);
    let mut state = state.lock().unwrap();
    let mut reply = Vec::new();
    let header = CallHeader::parse(&mut args).unwrap();
    reply.u32(header.xid).u32(1).u32(0).u64(0).u32(0);
    let mut path = || String::from_utf8(args.opaque(1024).unwrap().to_vec()).unwrap();
    match header.procedure {
        1 => {
            let path = path();
            match state.begin("MNT") {
                Ok(()) => {
                    reply.u32(0).opaque(&handle(state.tree.find(&path).unwrap())).u32(1).u32(1)
                }
                Err(status) => reply.u32(status),
            };
            state.mounted.push(path);
        }
        3 => state.begin("UMNT").unwrap(),
        _ => {
            for export in &state.exports {
                reply.bool(true).opaque(export.as_bytes()).bool(true).opaque(b"*").bool(false);
            }
            reply.bool(false);
        }
    }
    socket.write_all(Vec::new().u32(1 << 31 | reply.len() as u32).fixed(&reply))
}
