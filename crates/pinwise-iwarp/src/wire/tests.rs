use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use zerocopy::{FromBytes, IntoBytes};

use super::{
    frame::{self, Header, Place},
    mpa::{DirectDial, Enhanced, Kind, MAX_PRIVATE_DATA, Malformed, Parsed, Startup},
    rdmap::{AtomicRequest, ReadRequest, opcode},
    terminate::{Fault, Terminate},
};

fn frame_of(header: &Header, payload: &[u8], crc: bool) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::append(&mut bytes, header, payload, crc);
    bytes
}

#[test]
fn a_request_has_the_enhanced_layout() {
    let bytes = b"MPA ID Req Frame\x50\x02\0\x06\x80\x10\x80\x08hi";
    let enhanced = Enhanced {
        ird: 16,
        ord: 8,
        peer_to_peer: true,
        ready_by_write: true,
        ready_by_read: false,
    };
    let enhanced = Some(enhanced);
    let data = b"hi".to_vec();
    let request = Startup { revision: 2, crc: true, enhanced, data, ..Startup::default() };
    assert_eq!(request.emit(Kind::Request), bytes);
    assert_eq!(Startup::parse(Kind::Request, bytes), Ok(Parsed::Done(request)));
    assert_eq!(Startup::parse(Kind::Request, &bytes[..21]), Ok(Parsed::Needs(5)));
    assert_eq!(Startup::parse(Kind::Reply, bytes), Err(Malformed::Key));
}

#[test]
fn bad_start_up_frames_are_refused_as_soon_as_that_shows() {
    let parse = |bytes: &[u8]| Startup::parse(Kind::Request, bytes).unwrap_err();
    assert_eq!(parse(b"G"), Malformed::Key);
    assert_eq!(parse(b"MPA ID Req Frame\0\x03\0\0"), Malformed::Revision(3));
    assert_eq!(parse(b"MPA ID Req Frame\0\x01\x02\x01"), Malformed::Length(513));
    assert_eq!(parse(b"MPA ID Req Frame\x10\x02\0\x01x"), Malformed::Length(1));
}

#[test]
fn frames_have_the_layouts_of_ddp() {
    let write = Place::Tagged { key: 0x0102_0304, address: 0x1122_3344_5566_7788 };
    let send = Place::Untagged { queue: 0, msn: 2, offset: 0x300, invalidate: 0x0a0b_0c0d };
    let golden: [(u8, bool, Place, &[u8]); 2] = [
        (
            0,
            true,
            write,
            b"\0\x11\xc1\x40\x01\x02\x03\x04\x11\x22\x33\x44\x55\x66\x77\x88abc\0\0\0\0\0",
        ),
        (
            4,
            false,
            send,
            b"\0\x15\x01\x44\x0a\x0b\x0c\x0d\0\0\0\0\0\0\0\x02\0\0\x03\0abc\0\0\0\0\0",
        ),
    ];
    for (opcode, last, place, bytes) in golden {
        let header = Header { opcode, last, len: 3, place };
        assert_eq!(frame_of(&header, b"abc", false), bytes);
        assert_eq!(Header::parse(bytes), Ok(Some(header)));
        assert_eq!(header.frame_size(), bytes.len());
    }
}

/// The example of RFC 3720 appendix B.4, whose CRC MPA uses.
#[test]
fn the_crc_is_iscsis() {
    let mut bytes = [0; 36];
    frame::seal(&mut bytes);
    assert_eq!(bytes[32..], [0xaa, 0x36, 0x91, 0x8a]);
}

#[test]
fn terminates_are_read_in_the_standard_layout_and_in_siws() {
    let place = Place::Untagged { queue: 0, msn: 1, offset: 0, invalidate: 0 };
    let header = Header { opcode: opcode::SEND, last: true, len: 0, place };
    let terminate = Terminate { fault: Fault::UNTAGGED_VERSION, header: Some(header), read: None };
    let mut bytes = Vec::new();
    terminate.append(&mut bytes, false);
    assert_eq!(bytes[..24], *b"\0\x2a\x41\x47\0\0\0\0\0\0\0\x02\0\0\0\x01\0\0\0\0\x12\x06\xc0\0");
    assert_eq!(Terminate::parse(&bytes[20..44]), Some(terminate));
    bytes[20..24].copy_from_slice(b"\x21\x06\x03\0");
    assert_eq!(Terminate::parse(&bytes[20..44]), Some(terminate));

    let fault = |bytes: &[u8]| Terminate::parse(bytes).unwrap().fault;
    assert_eq!([fault(b"\x02\x06\0\0"), fault(b"\x20\x06\0\0")], [Fault::OPCODE; 2]);
    assert_eq!([fault(b"\x20\x02\0\0"), fault(b"\x02\x02\0\0")], [Fault::CRC; 2]);
    assert_eq!(fault(b"\x77\x42\0\0").to_string(), "error 0x77, code 0x42");
}

#[test]
fn masks_split_an_atomic_into_fields() {
    let with_masks = |request: AtomicRequest, operand_mask: u64, compare_mask: u64| {
        let mut bytes = request.as_bytes().to_vec();
        bytes[28..36].copy_from_slice(&operand_mask.to_be_bytes());
        bytes[44..].copy_from_slice(&compare_mask.to_be_bytes());
        AtomicRequest::read_from_bytes(&bytes).unwrap()
    };
    let add = AtomicRequest::fetch_add(0, 0, 0, 0x0101);
    assert_eq!(add.apply(0x01ff), Some(0x0300));
    assert_eq!(add.apply(u64::MAX), Some(0x0100));
    assert_eq!(with_masks(add, 0x80, !0).apply(0x01ff), Some(0x0200));
    let swap = AtomicRequest::compare_swap(0, 0, 0, 0x1234, 0xabcd);
    assert_eq!((swap.apply(0x1234), swap.apply(0x1235)), (Some(0xabcd), None));
    assert_eq!(with_masks(swap, 0x00ff, 0xff00).apply(0x1299), Some(0x12cd));
}

fn header() -> impl Strategy<Value = Header> {
    let place = prop_oneof![
        any::<(u32, u64)>().prop_map(|(key, address)| Place::Tagged { key, address }),
        any::<[u32; 4]>().prop_map(|[queue, msn, offset, invalidate]| Place::Untagged {
            queue,
            msn,
            offset,
            invalidate
        }),
    ];
    (0..16u8, any::<bool>(), 0..300u32, place).prop_map(|(opcode, last, len, place)| Header {
        opcode,
        last,
        len,
        place,
    })
}

proptest! {
    #![proptest_config(Config {
        cases: 1000, rng_seed: RngSeed::Fixed(5040), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn a_frame_parses_back_and_any_flipped_bit_shows(header in header(), bit: usize) {
        let mut bytes = frame_of(&header, &vec![7; header.len as usize], true);
        prop_assert_eq!(bytes.len() % 4, 0);
        for cut in 0..header.size() {
            prop_assert_eq!(Header::parse(&bytes[..cut]), Ok(None));
        }
        prop_assert_eq!(Header::parse(&bytes), Ok(Some(header)));
        prop_assert!(frame::is_intact(&bytes));
        let byte = bit / 8 % bytes.len();
        bytes[byte] ^= 1 << (bit % 8);
        prop_assert!(!frame::is_intact(&bytes));
    }

    #[test]
    fn a_terminate_parses_back(header in header(), read: Option<[u8; 28]>) {
        let read = read.map(|bytes| ReadRequest::read_from_bytes(&bytes).unwrap());
        let terminate = Terminate { fault: Fault::BOUNDS, header: Some(header), read };
        let mut bytes = Vec::new();
        terminate.append(&mut bytes, false);
        let len = Header::parse(&bytes).unwrap().unwrap().len as usize;
        prop_assert_eq!(Terminate::parse(&bytes[20..][..len]), Some(terminate));
    }

    #[test]
    fn any_bytes_parse_to_something_within_them(
        mut bytes in prop::collection::vec(any::<u8>(), 4..600),
        plausible: bool,
    ) {
        if plausible {
            bytes[2] = bytes[2] & !3 | 1;
            bytes[3] = bytes[3] & 0x3f | 0x40;
        }
        if let Ok(Some(header)) = Header::parse(&bytes) {
            prop_assert!(header.size() <= bytes.len() && header.frame_size() <= frame::MAX_FRAME);
        }
        prop_assert!(Terminate::parse(&bytes).is_some());
        prop_assert!(DirectDial::parse(&bytes).is_none());
        if plausible {
            bytes[1] = 2;
bytes[2] &= 1;
        }
        let bytes = [b"MPA ID Rep Frame", &bytes[..]].concat();
        match Startup::parse(Kind::Reply, &bytes) {
            Ok(Parsed::Done(reply)) => prop_assert!(reply.data.len() <= bytes.len() - 20),
            Ok(Parsed::Needs(more)) => prop_assert!(bytes.len() + more <= 24 + MAX_PRIVATE_DATA),
            Err(why) => prop_assert_ne!(why, Malformed::Key),
        }
    }
}
