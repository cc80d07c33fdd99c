use super::*;

const LINUX: Geometry = Geometry { depth: 512, max_io: 126_976, max_header: 4096 };

#[test]
fn a_request_to_connect_has_linuxs_layout() {
    let head = b"\0\0\xbd\x1b\0\x02\x01\0\x03\0\x07\0";
    let bytes = [&head[..], &[0xaa; 16], &[0xbb; 16], &[1], &[0; 11]].concat();
    let join = ConnectRequest {
        session: [0xbb; 16],
        path: [0xaa; 16],
        dials: 7,
        connection: 1,
        connections: 3,
        may_start: true,
        label: None,
    };
    assert_eq!((ConnectRequest::parse(&bytes).unwrap(), join.emit()), (join, bytes.clone()));
    let labelled = ConnectRequest { label: Some(0), ..join };
    assert_eq!(labelled.emit()[..48], bytes[..48]);
    assert_eq!(ConnectRequest::parse(&labelled.emit()).unwrap(), labelled);
    assert!(ConnectRequest::parse(&ConnectRequest { connection: 3, ..join }.emit()).is_err());
}

#[test]
fn an_acceptance_and_a_rejection_have_linuxs_layout() {
    let head = b"\xbd\x1b\0\x02\0\0\0\x02\0\xf0\x01\0\0\x10\0\0\x02\0\0\0";
    let bytes = [&head[..], &[0; 36]].concat();
    let response = ConnectResponse { geometry: LINUX, new_keys: true, label: None };
    assert_eq!((ConnectResponse::parse(&bytes).unwrap(), response.emit()), (response, bytes));
    for geometry in [Geometry { depth: 0, ..LINUX }, Geometry { max_io: 1 << 19, ..LINUX }] {
        assert!(ConnectResponse::parse(&ConnectResponse { geometry, ..response }.emit()).is_err());
    }

    let bytes = Rejection::new(libc::ENOMEM, format!("\x1b{}", "é".repeat(100))).emit();
    assert_eq!((&bytes[..6], bytes.len()), (&b"\xbd\x1b\0\x02\xf4\xff"[..], 148));
    let shown = format!("\\u{{1b}}{}...", "é".repeat(44));
    assert_eq!(Rejection::parse(&bytes), Some(Rejection::new(libc::ENOMEM, shown)));

    let bytes = Rejection::new(libc::ENOMEM, "985.7 KiB ".repeat(10)).emit();
    let shown = Rejection::parse(&bytes).unwrap().reason;
    assert_eq!(shown, format!("{}985.7...", "985.7 KiB ".repeat(8)));
}

#[test]
fn immediate_data_splits_by_the_depth() {
    assert_eq!(LINUX.pack(3, 4128).emit(), 3 << 19 | 4128);
    assert_eq!(Geometry { depth: 28, ..LINUX }.unpack(27 << 23 | 5).unwrap(), (27, 5));
    assert!(Geometry { depth: 28, ..LINUX }.unpack(28 << 23).is_err());
    assert!(LINUX.unpack(131_072).is_err());
    let response = Immediate::Response { chunk: 9, errno: 28 };
    assert_eq!(
        (response.emit(), Immediate::parse(Some(0x20e0_0009)).unwrap()),
        (0x10e0_0009, response)
    );
}

#[test]
fn keys_must_cover_every_chunk_once() {
    let geometry = Geometry { depth: 4, max_io: 900, max_header: 100 };
    let parse = |lens: &[usize]| {
        let ranges: Vec<_> = lens.iter().map(|&len| Remote::new(50, len as u32, len)).collect();
        parse_info_response(&emit_info_response(&ranges), geometry)
    };
    assert_eq!(parse(&[1000, 3000]).unwrap()[3], Remote::new(2050, 3000, 1000));
    for lens in [&[][..], &[3000], &[4000, 1000], &[1500, 2500], &[4_000_000_000]] {
        assert!(parse(lens).is_err(), "{lens:?}");
    }
}

#[test]
fn a_header_stays_within_its_chunk() {
    let bytes = b"\x03\0\x20\0\0\0\x01\0\x08\x07\x06\x05\x04\x03\x02\x01\xdd\xcc\xbb\xaa\0\x10\0\0";
    let target = Some(Remote::new(0x0102_0304_0506_0708, 0xaabb_ccdd, 4096));
    let header = Header { is_write: false, message: 32, target };
    assert_eq!(Header::parse(bytes, 4128).unwrap(), header);
    assert_eq!(header.emit(&mut [0; LONGEST_HEADER]), bytes);
    for (bytes, offset) in [(&bytes[..], 4127), (bytes, 31), (&bytes[..23], 4128), (&[2], 0)] {
        assert!(Header::parse(bytes, offset).is_err());
    }
}

#[test]
fn damaged_messages_never_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let good = [
        ConnectResponse { geometry: LINUX, new_keys: false, label: Some(1) }.emit(),
        emit_info_request("name"),
        emit_info_response(&[Remote::new(u64::MAX, 1, 64 << 20)]),
    ];
    for _ in 0..20_000 {
        let mut bytes = random.choice(&good).unwrap().clone();
        for _ in 0..3 {
            let at = random.usize(..24);
            let any = random.u8(..);
            bytes[at] = random.choice([0, 1, 3, 255, any]).unwrap();
        }
        bytes.truncate(random.usize(..2 * bytes.len()));
        let geometry = ConnectResponse::parse(&bytes).map_or(LINUX, |response| response.geometry);
        if let Ok((chunk, offset)) = geometry.unpack(random.u32(..1 << 28)) {
            assert!(chunk < geometry.depth && offset < geometry.chunk());
        }
        if let Ok(chunks) = parse_info_response(&bytes, LINUX) {
            assert_eq!(chunks.len(), 512);
        }
        let _ =
            (ConnectRequest::parse(&bytes), Rejection::parse(&bytes), parse_info_request(&bytes));
        let _ = (Header::parse(&bytes, random.usize(..300)), parse_new_key(&bytes, 0));
    }
}
