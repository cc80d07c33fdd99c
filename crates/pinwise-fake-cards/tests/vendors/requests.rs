//! The bytes that each library writes to its rings for each kind of work request.
//!
//! The rest of the ring serves as the canary: a request may change its own slot and no other.

use pinwise::{
    Access, Connection, ConnectionConfig, Demand, ErrorKind, Exposed, Memory, Remote, Request,
};
use pinwise_fake_cards::{Card, Incident, Release, inject, on, on_each, state};

use crate::rig::{RELIABLE, Rig};

const REMOTE_ADDRESS: u64 = 0x1122_3344_5566_7788;
const REMOTE_KEY: u32 = 0x0a1b_2c3d;
const IMMEDIATE: u32 = 0x4e5f_6071;
const OPERAND: u64 = 0x0192_a3b4_c5d6_e7f8;
/// Too long to go inline.
const LEN: usize = 0x1234;
/// The longest slot that the default settings give.
const SLOT_BYTES: usize = 128;
const IRDMA_NOP: u8 = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verb {
    Send,
    SendImmediate,
    SendInvalidate,
    Write,
    WriteImmediate,
    Read,
    CompareSwap,
    FetchAdd,
}

/// A work queue entry in a vendor's format.
#[derive(Debug)]
struct Wqe(Card, Vec<u8>);

impl Wqe {
    /// What has changed in a ring, from the start of its slot.
    fn between(card: Card, before: &[u8], after: &[u8]) -> Self {
        // MANA's library keeps its counters behind the ring.
        let after = &after[..1 << after.len().ilog2()];
        let changed = |&at: &usize| before[at] != after[at];
        let first = (0..after.len()).find(changed).expect("the request is in the ring");
        let mut start = first / 32 * 32;
        // irdma fills up a line of its ring with no-ops, where a request would not fit.
        while matches!(card, Card::Irdma | Card::IrdmaIwarp) && after[start + 28] == IRDMA_NOP {
            start += 32;
        }
        let last = (0..after.len()).rfind(changed).unwrap();
        assert!(last < start + SLOT_BYTES, "bytes {first} to {last} have changed");
        Self(card, after[start..start + SLOT_BYTES].to_vec())
    }

    /// Whether its opcode is the vendor's for `verb`.
    fn is(&self, verb: Verb) -> bool {
        const NONE: u8 = u8::MAX;
        let bytes = &self.1;
        let (found, codes) = match self.0 {
            Card::Mlx5 | Card::Mlx5Ib => (bytes[3], [10, 11, 1, 8, 9, 16, 17, 18]),
            Card::BnxtRe => (bytes[0], [0, 1, NONE, 4, 5, 6, 8, 11]),
            // Immediate data is a flag here.
            Card::Irdma | Card::IrdmaIwarp => (bytes[28] & 63, [3, 3, 4, 0, 0, 1, NONE, NONE]),
            Card::Erdma => (bytes[3] >> 3, [2, 3, NONE, 0, 9, 1, 17, 18]),
            Card::Mana => (bytes[8] & 31, [2, 3, NONE, 5, 6, 7, NONE, NONE]),
            Card::Efa => unreachable!("it has no RC queue pairs"),
        };
        found == codes[verb as usize]
    }

    fn has_bytes(&self, bytes: &[u8]) -> bool {
        self.1.windows(bytes.len()).any(|window| window == bytes)
    }

    /// Whether it holds a number in the card's byte order.
    fn has(&self, word: u32) -> bool {
        let is_big_endian = matches!(self.0, Card::Mlx5 | Card::Mlx5Ib);
        let bytes = if is_big_endian { word.to_be_bytes() } else { word.to_le_bytes() };
        self.1.chunks(4).any(|chunk| chunk == bytes)
    }

    /// Some formats keep the halves of an address apart.
    fn has_wide(&self, number: u64) -> bool {
        self.has(number as u32) && self.has((number >> 32) as u32)
    }

    fn has_length(&self) -> bool {
        // irdma marks a segment as valid with its length's top bit.
        self.has(LEN as u32) || self.has(LEN as u32 | 1 << 31)
    }

    fn has_immediate(&self) -> bool {
        match self.0 {
            Card::Erdma => self.has(IMMEDIATE.swap_bytes()),
            _ => self.has(IMMEDIATE),
        }
    }

    /// Whether it names the memory by its address and by an lkey that covers it.
    fn names(&self, memory: &Exposed) -> bool {
        let address = memory.remote().address();
        let mut regions = state().regions.into_iter();
        self.has_wide(address)
            && regions.any(|it| (it.iova..it.iova + it.len).contains(&address) && self.has(it.key))
    }
}

fn remote() -> Remote {
    Remote::new(REMOTE_ADDRESS, REMOTE_KEY, LEN)
}

/// A connection whose requests stay in its ring.
fn stalled(rig: &mut Rig, config: &ConnectionConfig) -> [Connection; 2] {
    inject(Incident::Stall(0));
    let ends = rig.connect(config);
    // irdma prepares the slots ahead when it posts to the first.
    rig.worker.post(&ends[0], Request::write((), remote()).signalled(false)).unwrap();
    rig.worker.flush();
    ends
}

/// What posting a request writes, unless the card is known to lack it.
fn post<M: Memory>(rig: &mut Rig, card: Card, qp: &Connection, request: Request<M>) -> Option<Wqe> {
    let ring = rig.qp(qp).send;
    let before = ring.bytes();
    if let Err(refused) = rig.worker.post(qp, request) {
        assert_eq!(refused.error.kind(), ErrorKind::Unsupported, "{}", refused.error);
        return None;
    }
    rig.worker.flush();
    Some(Wqe::between(card, &before, &ring.bytes()))
}

#[test]
fn each_request_has_the_vendor_s_opcode_and_its_own_fields() {
    on_each(RELIABLE, |setup| {
        use Verb::*;
        let card = setup.card();
        let mut rig = Rig::new(setup);
        let [qp, _peer] = stalled(&mut rig, &ConnectionConfig::new());
        let memory = rig.expose(LEN, Access::WRITE);
        let word = memory.part(..8).unwrap();
        let mut post_whole = |request| post(&mut rig, card, &qp, request);
        let mut posted = vec![
            (Send, post_whole(Request::send(&memory))),
            (SendImmediate, post_whole(Request::send_with_immediate(&memory, IMMEDIATE))),
            (SendInvalidate, post_whole(Request::send_with_invalidate(&memory, REMOTE_KEY))),
            (Write, post_whole(Request::write(&memory, remote()))),
            (
                WriteImmediate,
                post_whole(Request::write_with_immediate(&memory, remote(), IMMEDIATE)),
            ),
            (Read, post_whole(Request::read(&memory, remote()))),
        ];
        let mut post_word = |request| post(&mut rig, card, &qp, request);
        posted.push((CompareSwap, post_word(Request::compare_swap(word, remote(), 1, OPERAND))));
        posted.push((FetchAdd, post_word(Request::fetch_add(word, remote(), OPERAND))));

        for (verb, wqe) in posted {
            let is_atomic = matches!(verb, CompareSwap | FetchAdd);
            let Some(wqe) = wqe else {
                let may_lack = is_atomic || matches!(verb, SendImmediate | SendInvalidate);
                assert!(may_lack, "{verb:?} was refused");
                continue;
            };
            let is_send = matches!(verb, Send | SendImmediate | SendInvalidate);
            // MANA has a ring of its own for the targets of reads.
            let names_memory = (card, verb) != (Card::Mana, Read);
            // erdma's library copies the field whether or not the opcode uses it.
            let has_immediate = wqe.has_immediate() && (card, verb) != (Card::Erdma, Write);
            for (what, found, expected) in [
                ("opcode", wqe.is(verb), true),
                ("memory", wqe.names(&memory), names_memory),
                ("length", wqe.has_length(), !is_atomic),
                ("remote address", wqe.has_wide(REMOTE_ADDRESS), !is_send),
                ("rkey", wqe.has(REMOTE_KEY), !is_send || verb == SendInvalidate),
                ("immediate", has_immediate, matches!(verb, SendImmediate | WriteImmediate)),
                ("operand", wqe.has_wide(OPERAND), is_atomic),
            ] {
                assert_eq!(found, expected, "the {what} of {verb:?} in {wqe:02x?}");
            }
        }
    });
}

#[test]
fn a_request_with_no_segments_names_no_memory() {
    on_each(RELIABLE, |setup| {
        let card = setup.card();
        let mut rig = Rig::new(setup);
        // The first request of a worker is empty, as a keepalive may be.
        let [qp, _peer] = stalled(&mut rig, &ConnectionConfig::new());
        let memory = rig.expose(LEN, Access::WRITE);
        for request in
            [Request::write((), remote()), Request::read((), remote()), Request::send(())]
        {
            post(&mut rig, card, &qp, Request::write(&memory, remote())).unwrap();
            let wqe = post(&mut rig, card, &qp, request).unwrap();
            assert!(!wqe.names(&memory) && !wqe.has_length(), "{wqe:02x?}");
        }
    });
}

#[test]
fn a_receive_names_its_own_memory_and_an_empty_one_none() {
    on_each(RELIABLE, |setup| {
        let mut rig = Rig::new(setup);
        let qp = rig.worker.create(&ConnectionConfig::new()).unwrap();
        let memory = rig.expose(LEN, Access::empty());
        let ring = rig.qp(&qp).receive;
        let address = (memory.remote().address() as u32).to_le_bytes();
        let is_address = |word: &&[u8]| **word == address || word.iter().rev().eq(&address);
        let mentions = || ring.bytes().chunks(4).filter(is_address).count();

        rig.worker.receive(&qp, (), 0).unwrap();
        let before = ring.bytes();
        rig.worker.receive(&qp, &memory, 0).unwrap();
        let wqe = Wqe::between(setup.card(), &before, &ring.bytes());
        assert!(wqe.names(&memory) && wqe.has_length(), "{wqe:02x?}");
        rig.worker.receive(&qp, (), 0).unwrap();
        assert_eq!(mentions(), 1);
    });
}

#[test]
fn borrowed_bytes_are_in_the_request_or_in_registered_memory() {
    on_each(RELIABLE, |setup| {
        let mut rig = Rig::new(setup);
        let [qp, _peer] = stalled(&mut rig, &ConnectionConfig::new());
        let messages = [b"hello", b"again"];
        let posted =
            messages.map(|it| post(&mut rig, setup.card(), &qp, Request::send(it)).unwrap());
        for (message, wqe) in messages.into_iter().zip(posted) {
            if setup.card() != Card::Mana {
                assert!(wqe.has_bytes(message), "{wqe:02x?}");
                continue;
            }
            // Its one segment follows 32 bytes of headers.
            let address = u64::from_le_bytes(wqe.1[32..40].try_into().unwrap());
            let mut regions = state().regions.into_iter();
            let holds = |it: &state::Region| (it.iova..=it.iova + it.len - 5).contains(&address);
            assert!(regions.any(|it| holds(&it) && wqe.has(it.key)) && wqe.has(5), "{wqe:02x?}");
            // SAFETY: the bytes lie in an MR of this process.
            let sent = unsafe { *std::ptr::with_exposed_provenance::<[u8; 5]>(address as usize) };
            assert_eq!(&sent, message);
        }
    });
}

#[test]
fn a_send_queue_takes_as_many_reads_as_it_has_room_for() {
    on_each(RELIABLE, |setup| {
        let mut rig = Rig::new(setup);
        let config = ConnectionConfig::new().demand(&Demand::new(300).sends("read", 1));
        let [qp, _peer] = stalled(&mut rig, &config);
        let memory = rig.expose(LEN, Access::WRITE);
        let ring = rig.qp(&qp).send;
        for _ in 1..rig.worker.send_room(&qp) {
            rig.worker.post(&qp, Request::read(&memory, remote())).unwrap();
        }
        rig.worker.flush();
        let before = ring.bytes();
        rig.worker.post(&qp, Request::read(&memory, remote())).unwrap();
        rig.worker.flush();
        assert!(ring.bytes() != before, "the library refused a read");
    });
}

/// MANA cannot be asked for a QP's state, which must not be taken to mean that it has stopped.
#[test]
fn a_post_that_mana_refuses_is_an_error() {
    use pinwise_verbs::{Inline, Op, QpKind, QpSpec, SendFlags, SendRequest};
    on(Card::Mana, Release::Newest, |setup| {
        let device = pinwise_ibverbs::open(setup.device()).unwrap();
        let mut engine = device.create_engine().unwrap();
        let cq = engine.create_cq(8, 0).unwrap().id;
        let spec = QpSpec {
            domain: device.create_domain().unwrap(),
            kind: QpKind::Reliable,
            port: 1,
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            send_depth: 4,
            recv_depth: 4,
            send_segments: 1,
            recv_segments: 1,
            inline: Inline::UpTo(0),
            old_post_send: false,
        };
        let qp = engine.create_qp(&spec).unwrap().id;
        let send = SendRequest { id: 0, op: Op::Send, flags: SendFlags::empty(), segments: 0 };
        // SAFETY: it names no memory. The library refuses it, as the QP has no peer.
        unsafe { engine.post_send(qp, &[send], &[]) }.unwrap_err();
    });
}
