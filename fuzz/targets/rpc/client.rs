//! A server that answers in any order, lies in any field, and hangs up.

use std::{collections::BTreeMap, time::Duration};

use pinwise::{Remote, Request};
use pinwise_fuzz::{Input, Peer, audited, pattern, squeeze};
use pinwise_rpc::{Client, ClientConfig, Encode, Pending};

use crate::{Header, LONGEST, PROGRAM, private_data};

const DEPTH: u32 = 4;

struct Server {
    peer: Peer,
    conn: Option<usize>,
    /// The calls that it has not answered on this connection.
    calls: Vec<Header>,
    /// The lengths of each call's results, by the distance of its XID from the first.
    lengths: Vec<[usize; 2]>,
    first_xid: Option<u32>,
    /// A chunk whose call has been answered.
    stale: Option<Remote>,
}

/// `bytes` as far as the chunk holds them. It returns the chunk cut to that.
fn fill(peer: &mut Peer, conn: usize, chunk: &[Remote], bytes: &[u8]) -> Vec<Remote> {
    let to = chunk[0].slice(..bytes.len().min(chunk[0].len())).unwrap();
    peer.post(conn, Request::write(peer.buffer(&bytes[..to.len()]), to));
    vec![to]
}

impl Server {
    fn listen(&mut self, input: &mut Input) {
        if let Some(caller) = self.peer.callers.pop_front() {
            self.conn = Some(self.peer.accept(caller, &private_data(true, input)));
            self.calls.clear();
        }
        while let Some(message) = self.conn.and_then(|conn| self.peer.receive(conn)) {
            let header = Header::parse(&message.bytes).0;
            // A connection begins with a NULL call, whose XID differs from the first call's in the top bit.
            self.first_xid.get_or_insert(header.xid ^ (1 << 31));
            assert!(input.faults > 0 || self.calls.iter().all(|call| call.xid != header.xid));
            self.calls.push(header);
            assert!(input.faults > 0 || self.calls.len() <= DEPTH as usize, "it passed its depth");
        }
    }

    fn answer(&mut self, input: &mut Input) {
        let (Some(conn), Some(first), false) = (self.conn, self.first_xid, self.calls.is_empty())
        else {
            return;
        };
        let call = self.calls.remove(usize::from(input.byte()) % self.calls.len());
        // The client's own NULL calls are beyond the list.
        let lengths = self.lengths.get(call.xid.wrapping_sub(first) as usize).unwrap_or(&[0, 0]);
        let [bulk, plain] = lengths.map(|len| pattern(len, len));
        let mut reply = [call.xid, 1, 0, 0, 0, 0].map(u32::to_be_bytes).concat();
        let mut header =
            Header { xid: call.xid, credits: input.pick(&[4, 1, 0, 99]), ..Header::default() };
        match call.writes.first() {
            Some(chunk) => {
                header.writes.push(fill(&mut self.peer, conn, chunk, &bulk));
                reply.u32(bulk.len() as u32)
            }
            None => reply.opaque(&bulk),
        };
        reply.opaque(&plain);
        if let Some(chunk) = &call.reply {
            input.damage(&mut reply);
            header.reply = Some(fill(&mut self.peer, conn, chunk, &std::mem::take(&mut reply)));
            header.kind = 1;
        }
        let mut send = [header.emit(), reply].concat();
        if input.misbehaves() {
            // An error of the transport's, or a refusal of RPC's.
            let refusal = [0, 0, 0, 0, call.xid, 1, 0, 0];
            let head = input.pick(&[&[4][..], &refusal[..6], &refusal]);
            let codes = [(); 4].map(|()| (input.byte() % 6).into());
            send = [&[call.xid, 1, 1], head, &codes]
                .concat()
                .into_iter()
                .flat_map(u32::to_be_bytes)
                .collect();
        }
        input.damage(&mut send);
        let lent = call
            .writes
            .iter()
            .chain(&call.reply)
            .flatten()
            .chain(call.reads.iter().map(|it| &it.1));
        let buffer = self.peer.buffer(&send);
        let lent = lent.copied().next();
        match lent.filter(|_| input.flag()) {
            Some(lent) => self.peer.post(conn, Request::send_with_invalidate(buffer, lent.key())),
            None => self.peer.post(conn, Request::send(buffer)),
        }
        self.stale = lent.or(self.stale);
    }

    fn spoil(&mut self, conn: usize, input: &mut Input) {
        let stale = self.stale.unwrap_or_default();
        match input.byte() % 5 {
            0 => self.peer.close(conn),
            1 => self.peer.send(conn, &input.bytes()),
            2 => self.peer.post(conn, Request::write_with_immediate((), Remote::default(), 1)),
            3 => self.peer.post(conn, Request::send_with_invalidate((), stale.key())),
            _ => {
                self.peer.post(conn, Request::write(self.peer.buffer(&vec![1; stale.len()]), stale))
            }
        }
    }
}

pub fn run(input: &mut Input) {
    audited(4 << 20, |device| {
        let mut peer = Peer::default();
        let config = ClientConfig::new().inline_size(1024).depth(DEPTH).max_message(2 * LONGEST);
        let address = peer.listen();
        let mut conn = None;
        let connected = peer.finish(Client::connect_async(device, address, config), |peer| {
            if let Some(caller) = peer.callers.pop_front() {
                conn = Some(peer.accept(caller, &private_data(true, input)));
            }
        });
        let client = connected.unwrap();
        let mut server = Server {
            peer,
            conn,
            calls: Default::default(),
            lengths: Default::default(),
            first_xid: None,
            stale: Default::default(),
        };
        let mut pending = BTreeMap::<usize, Pending>::new();
        let mut taken = None;
        while let Some(step) = input.step(10).filter(|_| server.lengths.len() < 24) {
            match step {
                0..3 => {
                    let [bulk, plain, sent_bulk, sent_plain] =
                        [(); 4].map(|()| input.size(LONGEST / 2));
                    let Ok(data) = client.pool().take_zeroed(sent_bulk) else { continue };
                    let mut request = client.request(PROGRAM, 1, 0);
                    request.expect(plain + 12).expect_bulk(bulk);
                    request.args().bulk(data.freeze()).opaque(&vec![1; sent_plain]);
                    let call = server.peer.finish(client.submit_async(request), |_| {});
                    pending.extend(call.map(|call| (server.lengths.len(), call)));
                    server.lengths.push([bulk, plain]);
                    // The first XID is known only from the first call.
                    while server.first_xid.is_none() {
                        server.peer.pump(Duration::from_micros(100));
                        server.listen(input);
                    }
                }
                3..6 => server.answer(input),
                6 => {
                    pending.pop_last();
                }
                7 if server.first_xid.is_some() && input.misbehaves() => {
                    server.spoil(server.conn.unwrap(), input);
                }
                8 if server.first_xid.is_some() && input.misbehaves() => {
                    squeeze(device, &mut taken)
                }
                _ => server.peer.settle(),
            }
            server.listen(input);
        }

        // A server that has lied starts anew, and is honest from then on.
        let is_honest = input.faults == 0;
        drop(taken);
        server.peer.settle();
        if !is_honest && let Some(conn) = server.conn {
            server.peer.close(conn);
        }
        let mut honest = Input::new(&[]);
        honest.faults = input.faults;
        for (index, mut call) in pending {
            let mut outcome = Box::pin(call.wait_async());
            let outcome = loop {
                let context = &mut std::task::Context::from_waker(std::task::Waker::noop());
                if let std::task::Poll::Ready(outcome) = outcome.as_mut().poll(context) {
                    break outcome;
                }
                server.peer.pump(Duration::from_micros(100));
                server.listen(&mut honest);
                server.answer(&mut honest);
            };
            let fields = outcome.and_then(|response| {
                let mut results = response.results();
                Ok([results.bulk(LONGEST)?.to_vec(), results.opaque(LONGEST)?.to_vec()])
            });
            if is_honest {
                assert!(fields.unwrap() == server.lengths[index].map(|len| pattern(len, len)));
            }
        }
        client.stats().expect("the client's thread has ended");
    });
}
