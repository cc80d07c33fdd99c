//! What the fuzz target checks of the private parsers.

use crate::wire::{
    frame::{self, Header, MAX_FRAME, MAX_HEADER},
    mpa::{Kind, Parsed, Startup},
    terminate::Terminate,
};

/// Whatever parses lies within its limits, and is written as it was read.
pub fn wire(bytes: &[u8]) {
    if let Ok(Some(header)) = Header::parse(bytes) {
        assert!(header.size() <= bytes.len() && header.frame_size() <= MAX_FRAME);
        let mut again = [0; MAX_HEADER];
        header.emit(&mut again);
        assert_eq!(Header::parse(&again), Ok(Some(header)));
    }
    if let Some(terminate) = Terminate::parse(bytes) {
        let mut again = Vec::new();
        terminate.append(&mut again, true);
        assert!(frame::is_intact(&again));
        let read = Terminate::parse(&again[MAX_HEADER..]).expect("a Terminate has four bytes");
        assert_eq!((read.header, read.read), (terminate.header, terminate.read));
    }
    let bytes = [b"MPA ID Rep Frame", bytes].concat();
    match Startup::parse(Kind::Reply, &bytes) {
        Ok(Parsed::Done(reply)) => {
            assert_eq!(
                Startup::parse(Kind::Reply, &reply.emit(Kind::Reply)),
                Ok(Parsed::Done(reply))
            );
        }
        Ok(Parsed::Needs(more)) => assert!(more > 0 && bytes.len() + more <= 532),
        Err(_) => {}
    }
}

/// The ends in a client's name on `shm` are written as they were read.
pub fn shm_name(bytes: &[u8]) {
    let parse = |rest: &[u8]| crate::shm::address::parse_ends(&[b"pinwise-shm/", rest].concat());
    if let Some((source, target)) = parse(bytes) {
        assert_eq!(parse(format!("{source}>{target}").as_bytes()), Some((source, target)));
    }
}
