//! RPC-over-RDMA: the real server against scripted clients, and the real client against a scripted server.

#![no_main]

mod client;
mod server;

use pinwise::Remote;
use pinwise_fuzz::Input;
use pinwise_rpc::{Decoder, Encode};

const PROGRAM: u32 = 0x2000_0002;
const LONGEST: usize = 32 << 10;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    pinwise_rpc::fuzzing::wire(bytes);
    let mut input = Input::new(bytes);
    match input.byte() % 3 {
        0 => {}
        1 => server::run(&mut input),
        _ => client::run(&mut input),
    }
});

/// RFC 8797: 1 KiB each way, so that chunks are common.
fn private_data(invalidates: bool, input: &mut Input) -> Vec<u8> {
    let mut data = vec![0xf6, 0xab, 0x0e, 0x18, 1, invalidates.into(), 0, 0];
    input.damage(&mut data);
    data
}

/// A transport header, from RFC 8166 and with none of the crate's code.
#[derive(Default)]
struct Header {
    xid: u32,
    credits: u32,
    kind: u32,
    reads: Vec<(u32, Remote)>,
    writes: Vec<Vec<Remote>>,
    reply: Option<Vec<Remote>>,
}

impl Header {
    fn emit(&self) -> Vec<u8> {
        fn segment(out: &mut Vec<u8>, memory: &Remote) {
            out.u32(memory.key()).u32(memory.len() as u32).u64(memory.address());
        }
        fn chunk(out: &mut Vec<u8>, segments: &[Remote]) {
            out.bool(true).u32(segments.len() as u32);
            segments.iter().for_each(|memory| segment(out, memory));
        }
        let mut out = [self.xid, 1, self.credits, self.kind].map(u32::to_be_bytes).concat();
        self.reads.iter().for_each(|(at, memory)| segment(out.bool(true).u32(*at), memory));
        out.bool(false);
        self.writes.iter().for_each(|write| chunk(&mut out, write));
        out.bool(false);
        match &self.reply {
            Some(reply) => chunk(&mut out, reply),
            None => _ = out.bool(false),
        }
        out
    }

    /// What pinwise sends must always parse.
    fn parse(bytes: &[u8]) -> (Self, &[u8]) {
        fn segment(from: &mut Decoder<'_>) -> Remote {
            let key = from.u32().unwrap();
            let len = from.u32().unwrap();
            Remote::new(from.u64().unwrap(), key, len as usize)
        }
        fn chunk(from: &mut Decoder<'_>) -> Option<Vec<Remote>> {
            from.bool().unwrap().then(|| (0..from.u32().unwrap()).map(|_| segment(from)).collect())
        }
        let from = &mut Decoder::new(bytes);
        let [xid, version, credits, kind] = [(); 4].map(|()| from.u32().unwrap());
        assert!(version == 1 && credits > 0 && matches!(kind, 0 | 1 | 4));
        let mut header = Self { xid, credits, kind, ..Self::default() };
        if kind != 4 {
            while from.bool().unwrap() {
                header.reads.push((from.u32().unwrap(), segment(from)));
            }
            header.writes.extend(std::iter::from_fn(|| chunk(from)));
            header.reply = chunk(from);
        }
        (header, from.rest())
    }
}
