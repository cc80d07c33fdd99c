//! Clients that cut their calls into any chunks, and may lie in any field.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use pinwise::{Exposed, Remote, Request};
use pinwise_fuzz::{Input, Peer, audited, eventually, loopback, pattern, squeeze};
use pinwise_rpc::{
    Auth, Call, CallHeader, Context, Credentials, Encode, Refusal, Server, ServerConfig, Service,
};

use crate::{Header, LONGEST, PROGRAM, private_data};

const CREDITS: u32 = 8;
const ECHO: u32 = 0;
const HOLD: u32 = 1;
const CALL_BACK: u32 = 2;
/// Only the bystander sends this, and no other client may be shown it.
const SECRET: &[u8] = b"\xfe\xed\xfa\xce\xfe\xed\xfa\xce\xfe\xed\xfa\xce\xfe\xed\xfa\xce";

type Held = Arc<Mutex<Vec<Call>>>;

struct Echo(Held);

/// Returns two opaque fields, the first as bulk data.
fn echo(call: Call) {
    let mut args = call.args();
    let mut results = call.results();
    let (Ok(bulk), Ok(plain)) = (args.opaque(LONGEST), args.opaque(LONGEST)) else {
        return call.refuse(Refusal::Arguments);
    };
    let Ok(mut copy) = call.peer().pool().take(bulk.len()) else { return };
    copy.copy_from(bulk).unwrap();
    results.bulk(copy.freeze()).opaque(plain);
    let _ = call.reply(results);
}

impl Service for Echo {
    fn call(&mut self, _: &mut Context<'_>, call: Call) {
        assert!(call.message().len() <= LONGEST + 4 * 512, "a call is over the limit");
        match (call.auth(), call.header().procedure) {
            (Err(_), _) => call.refuse(Refusal::Auth(1)),
            (_, HOLD) => self.0.lock().unwrap().push(call),
            (_, CALL_BACK) => {
                let _ = call.peer().call_back(&[0, 0, 0, 0, 0, 0, 0, 0]);
                echo(call);
            }
            _ => echo(call),
        }
    }
}

/// A call that is owed an answer.
struct Sent {
    /// The results as they would be on TCP.
    results: Vec<u8>,
    /// Its Read chunks, and after them its room for the reply.
    memory: Exposed,
}

struct Client {
    conn: usize,
    /// While it has kept to the protocol, it must be served in full.
    is_honest: bool,
    credits: usize,
    calls: BTreeMap<u32, Sent>,
}

/// A range of `memory` in up to three segments.
fn cut(memory: &Exposed, start: usize, len: usize, input: &mut Input) -> Vec<Remote> {
    let mut cuts: Vec<_> = (0..input.byte() % 3).map(|_| input.size(len)).chain([0, len]).collect();
    cuts.sort_unstable();
    cuts.windows(2)
        .map(|cut| memory.remote().slice(start + cut[0]..start + cut[1]).unwrap())
        .collect()
}

impl Client {
    fn call(&mut self, peer: &mut Peer, xid: u32, bulk: &[u8], input: &mut Input) {
        let plain = pattern(1, input.size(LONGEST / 4));
        let auth =
            if input.flag() { Auth::Sys(Credentials::new("host", 1, 2, [3])) } else { Auth::None };
        let mut call = Vec::new();
        CallHeader::new(xid, PROGRAM, 1, input.pick(&[ECHO, ECHO, HOLD, CALL_BACK]))
            .emit(&auth, &mut call);
        let args_at = call.len();
        let padded = bulk.len().next_multiple_of(4);
        call.opaque(bulk).opaque(&plain);
        let bulk_at = args_at + 4;
        let results = call[args_at..].to_vec();

        let is_reduced = input.flag();
        let base = if is_reduced {
            [&call[..bulk_at], &call[bulk_at + padded..]].concat()
        } else {
            call.clone()
        };
        let reply_at = base.len() + 2 * bulk.len();
        let reply_len = results.len() + 24;
        let memory = peer.expose([&base, bulk, &vec![0; bulk.len() + reply_len]].concat());
        let mut header = Header { xid, credits: input.pick(&[8, 1, 1000]), ..Header::default() };
        if base.len() > 600 || input.flag() {
            header.kind = 1;
            header.reads.extend(cut(&memory, 0, base.len(), input).into_iter().map(|it| (0, it)));
        }
        if is_reduced {
            let segments = cut(&memory, base.len(), bulk.len(), input);
            header.reads.extend(segments.into_iter().map(|it| (bulk_at as u32, it)));
        }
        if input.flag() {
            header.writes.push(cut(&memory, base.len() + bulk.len(), bulk.len(), input));
        }
        if reply_len > 600 || input.flag() {
            header.reply = Some(cut(&memory, reply_at, reply_len, input));
        }
        let mut send = header.emit();
        if header.kind == 0 {
            send.extend(base);
        }
        input.damage(&mut send);
        peer.send(self.conn, &send);
        self.calls.insert(xid, Sent { results, memory });
    }

    /// Checks what the server has sent.
    fn listen(&mut self, peer: &mut Peer, is_bystander: bool) {
        assert!(!self.is_honest || peer.is_open(self.conn), "an honest client lost its connection");
        while let Some(message) = peer.receive(self.conn) {
            let (header, inline) = Header::parse(&message.bytes);
            assert!(header.credits <= CREDITS && header.reads.is_empty());
            if header.kind == 0 && inline[4..8] == [0; 4] {
                let answer = Header { credits: 1, ..Header::default() }.emit();
                peer.send(self.conn, &[&answer[..], &[0, 0, 0, 0, 0, 0, 0, 1]].concat());
                continue;
            }
            self.credits = header.credits as usize;
            let Some(Sent { results, memory }) = self.calls.remove(&header.xid) else {
                assert!(!self.is_honest, "a second answer to one call");
                continue;
            };
            let mut all = vec![0; memory.len()];
            memory.read_at(0, &mut all).unwrap();
            let shows = |bytes: &[u8]| bytes.windows(SECRET.len()).any(|it| it == SECRET);
            if !self.is_honest {
                assert!(is_bystander || !shows(&all) && !shows(inline), "another client's bytes");
                continue;
            }
            let gather = |chunk: &[Remote]| -> Vec<u8> {
                let start = |it: &Remote| (it.address() - memory.remote().address()) as usize;
                chunk.iter().flat_map(|it| &all[start(it)..][..it.len()]).copied().collect()
            };
            assert_ne!(header.kind, 4, "a good call was refused");
            let mut reply =
                if header.kind == 0 { inline.to_vec() } else { gather(&header.reply.unwrap()) };
            if reply[20..24] == [0, 0, 0, 5] {
                // The others have taken the budget.
                continue;
            }
            if let Some(chunk) = header.writes.first() {
                reply.splice(28..28, Vec::new().fixed(&gather(chunk)).clone());
            }
            assert!(reply[24..] == results, "the echo differs");
        }
    }
}

pub fn run(input: &mut Input) {
    audited(input.pick(&[4 << 20, 1 << 20]), |device| {
        let config = ServerConfig::new().inline_size(1024).credits(CREDITS).max_message(LONGEST);
        let held = Held::default();
        let server = Server::start(device, loopback(), config, Echo(held.clone())).unwrap();
        let mut peer = Peer::default();
        let dial = |peer: &mut Peer, input: &mut Input| {
            // These clients lend no windows, so inviting invalidation is a fault.
            let conn = peer.dial(server.local_addr(), &private_data(input.misbehaves(), input));
            Client { conn, is_honest: peer.is_open(conn), credits: 1, calls: BTreeMap::new() }
        };
        let mut bystander = dial(&mut peer, &mut Input::new(&[]));
        assert!(bystander.is_honest);
        bystander.call(&mut peer, 1, &SECRET.repeat(40), &mut Input::new(&[]));

        let mut clients = Vec::<Client>::new();
        let mut xid = 1;
        let mut taken = None;
        while let Some(step) = input.step(12).filter(|_| xid < 64) {
            let faults = input.faults;
            let index = usize::from(input.byte() % 3);
            if index >= clients.len() {
                clients.push(dial(&mut peer, input));
            }
            let last = clients.len() - 1;
            let client = &mut clients[index.min(last)];
            match step {
                0..6 if client.calls.len() < client.credits || input.misbehaves() => {
                    xid += 1;
                    client.call(
                        &mut peer,
                        xid,
                        &pattern(xid as usize, input.size(LONGEST / 2)),
                        input,
                    );
                }
                6 => {
                    if let Some(call) = held.lock().unwrap().pop() {
                        echo(call);
                    }
                }
                7 if input.misbehaves() => match input.byte() % 4 {
                    0 => peer.close(client.conn),
                    1 => peer.send(client.conn, &input.bytes()),
                    2 => peer
                        .post(client.conn, Request::write_with_immediate((), Remote::default(), 1)),
                    _ => {
                        client.calls.pop_first();
                    }
                },
                8 => squeeze(device, &mut taken),
                _ => peer.settle(),
            }
            client.is_honest &= input.faults == faults;
            clients.iter_mut().for_each(|client| client.listen(&mut peer, false));
        }

        peer.settle();
        drop(taken);
        clients
            .iter()
            .filter(|client| !client.is_honest)
            .for_each(|client| peer.close(client.conn));
        peer.until("the honest clients' answers", |peer| {
            std::mem::take(&mut *held.lock().unwrap()).into_iter().for_each(echo);
            bystander.listen(peer, true);
            clients.iter_mut().for_each(|client| client.listen(peer, false));
            clients.iter().chain([&bystander]).all(|it| !it.is_honest || it.calls.is_empty())
        });
        drop(peer);
        eventually("the server to hold nothing", || {
            held.lock().unwrap().clear();
            let stats = server.stats().unwrap();
            (stats.connections, stats.bytes_in_progress) == (0, 0)
        });
        server.shutdown(Duration::ZERO).unwrap();
    });
}
