//! What the fuzz target checks of the private parsers.

use crate::{
    Auth, CallHeader, Decoder, accept_reply,
    wire::{
        header::{Header, Kind, MOST_SEGMENTS},
        private_data::PrivateData,
        rpc::CREDENTIAL_AT,
    },
};

/// Whatever parses lies within its limits, and is written as it was read.
pub fn wire(bytes: &[u8]) {
    if let Ok((header, rest)) = Header::parse(bytes)
        && let Some(lists) = match &header.kind {
            Kind::Plain => Some(Box::default()),
            Kind::Inline(lists) | Kind::Long(lists) => Some(lists.clone()),
            Kind::Done | Kind::Error(_) => None,
        }
    {
        let mut again = Vec::new();
        Header::emit(header.xid, header.credits, &header.kind, &mut again);
        assert!(again.len() == lists.header_len() && [&again, rest].concat() == bytes);
        let offered = lists.writes.iter().chain(&lists.reply).flatten().count();
        assert!(lists.reads.len() + offered <= MOST_SEGMENTS);
    }
    let data = PrivateData::parse(bytes);
    assert_eq!(PrivateData::parse(&data.emit()), data);

    let credential = bytes.get(CREDENTIAL_AT..).unwrap_or_default();
    if let Ok(header) = CallHeader::parse(&mut Decoder::new(bytes))
        && let Ok(auth) = Auth::parse(&mut Decoder::new(credential))
    {
        let mut again = Vec::new();
        header.emit(&auth, &mut again);
        assert_eq!(CallHeader::parse(&mut Decoder::new(&again)), Ok(header));
    }
    if let Ok(xid) = Decoder::new(bytes).u32() {
        assert!(accept_reply(xid, &mut Decoder::new(bytes)).is_err() || bytes.len() >= 24);
    }
}
