//! RDS over InfiniBand as Linux speaks it: headers, connection data and congestion maps.
//!
//! It parses and emits, and does no I/O. Nothing here panics on what a peer sends.

use std::net::IpAddr;

use pinwise::{Error, ErrorKind, Result};

use crate::{Cookie, MAX_MESSAGE};

/// Every Send starts with a header of this length.
pub(crate) const HEADER: usize = 48;
/// The payload of every Send of a message but its last.
pub(crate) const FRAGMENT: usize = 4096;
/// The most in one Send to a pinwise that takes long fragments. With its header it fits one iWARP frame.
pub(crate) const LONG_FRAGMENT: usize = 15 * FRAGMENT;
/// A congestion map has a bit for each port.
pub(crate) const MAP: usize = 8192;

/// The payload is a congestion map. No other flag may go with it.
pub(crate) const CONGESTION_MAP: u8 = 1;
pub(crate) const ACK_REQUIRED: u8 = 2;
pub(crate) const RETRANSMITTED: u8 = 4;

/// Answers pings, and sends what no socket does.
pub(crate) const PING_PORT: u16 = 0;
/// No socket may have it, so a message to it is acknowledged and dropped.
pub(crate) const RESERVED_PORT: u16 = 1;

/// Where a header's extensions start.
const EXTENSIONS: usize = 32;
/// The kinds of extension that are used. Others are skipped.
const USED_KEY: u8 = 2;
const COOKIE: u8 = 3;
/// pinwise's own. The first is only in a congestion map's header, whose extensions Linux does not read.
/// The second goes only to a peer that has sent the first.
const TAKES_OFFERS: u8 = 0x70;
const OFFER: u8 = 0x71;
/// A flag in the byte after `TAKES_OFFERS`.
const TAKES_LONG_FRAGMENTS: u8 = 1;

/// A protocol error whose text starts with "the peer sent".
pub(crate) fn peer_sent(what: impl std::fmt::Display) -> Error {
    Error::protocol(format!("the peer sent {what}"))
}

/// The connection manager's port for an address's family.
pub(crate) fn service_port(address: IpAddr) -> u16 {
    if address.is_ipv4() { 18634 } else { 16385 }
}

pub(crate) fn service_level(tos: u8) -> u8 {
    tos & 15
}

/// A port's byte in a congestion map, and its bit there.
pub(crate) fn map_bit(port: u16) -> (usize, u8) {
    (usize::from(port / 8), 1 << (port % 8))
}

/// The `N` bytes at `at`, which the caller knows to be there.
#[inline]
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..].first_chunk().copied().unwrap_or([0; N])
}

/// The Internet checksum, in the order in which it is stored. That of a valid header is 0.
fn checksum(header: &[u8; HEADER]) -> [u8; 2] {
    let words = header.as_chunks().0.iter().map(|&word| u64::from(u32::from_ne_bytes(word)));
    let fold = |sum: u64| (sum & 0xffff) + (sum >> 16);
    (!(fold(fold(fold(words.sum()))) as u16)).to_ne_bytes()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) sequence: u64,
    pub(crate) ack: u64,
    /// Of the whole message.
    pub(crate) len: u32,
    pub(crate) source: u16,
    pub(crate) destination: u16,
    pub(crate) flags: u8,
    pub(crate) credit: u8,
    /// The receiver's key that the sender has just read or written through.
    pub(crate) used_key: Option<u32>,
    /// A region of the sender's.
    pub(crate) cookie: Option<Cookie>,
    pub(crate) offering: Offering,
}

/// What a header says of offers. One that says anything has no other extension.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Offering {
    #[default]
    Nothing,
    /// The sender fetches what it is offered. It may also take fragments of any length from [`FRAGMENT`] to
    /// [`LONG_FRAGMENT`].
    Welcome { long_fragments: bool },
    /// The rest of the message is to be read there.
    Rest { address: u64, key: u32 },
}

impl Header {
    /// Splits one Send into its header and its payload.
    pub(crate) fn parse(send: &[u8]) -> Result<(Self, &[u8])> {
        let Some((bytes, payload)) = send.split_first_chunk::<HEADER>() else {
            return Err(peer_sent(format_args!("{} bytes, and a header has {HEADER}", send.len())));
        };
        // A checksum of 0 stands for none.
        if field(bytes, 30) != [0; 2] && checksum(bytes) != [0; 2] {
            return Err(peer_sent("a header with a bad checksum"));
        }
        let mut header = Self {
            sequence: u64::from_be_bytes(field(bytes, 0)),
            ack: u64::from_be_bytes(field(bytes, 8)),
            len: u32::from_be_bytes(field(bytes, 16)),
            source: u16::from_be_bytes(field(bytes, 20)),
            destination: u16::from_be_bytes(field(bytes, 22)),
            flags: bytes[24],
            credit: bytes[25],
            used_key: None,
            cookie: None,
            offering: Offering::Nothing,
        };
        let len = header.len as usize;
        if len > MAX_MESSAGE {
            return Err(peer_sent(format_args!(
                "a length of {len}, and the limit is {MAX_MESSAGE}"
            )));
        }
        if header.flags == CONGESTION_MAP && len != MAP {
            return Err(peer_sent(format_args!("a congestion map of {len} bytes, not {MAP}")));
        }
        header.read_extensions(&bytes[EXTENSIONS..]);
        Ok((header, payload))
    }

    /// An extension states no length, so one that is unknown or cut short ends the list.
    fn read_extensions(&mut self, mut list: &[u8]) {
        self.offering = match list {
            [TAKES_OFFERS, flags, ..] => {
                Offering::Welcome { long_fragments: flags & TAKES_LONG_FRAGMENTS != 0 }
            }
            [OFFER, body @ ..] => Offering::Rest {
                address: u64::from_be_bytes(field(body, 0)),
                key: u32::from_be_bytes(field(body, 8)),
            },
            _ => Offering::Nothing,
        };
        while let [kind, rest @ ..] = list {
            let len = match *kind {
                1 | USED_KEY | 6 => 4,
                COOKIE => 8,
                5 => 2,
                _ => return,
            };
            let Some((body, rest)) = rest.split_at_checked(len) else { return };
            let word = |at| u32::from_be_bytes(field(body, at));
            match *kind {
                USED_KEY => self.used_key = Some(word(0)),
                COOKIE => self.cookie = Some(Cookie::new(word(0), word(4))),
                _ => {}
            }
            list = rest;
        }
    }

    pub(crate) fn emit(&self) -> [u8; HEADER] {
        let mut bytes = [0; HEADER];
        bytes[..8].copy_from_slice(&self.sequence.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.ack.to_be_bytes());
        bytes[16..20].copy_from_slice(&self.len.to_be_bytes());
        bytes[20..22].copy_from_slice(&self.source.to_be_bytes());
        bytes[22..24].copy_from_slice(&self.destination.to_be_bytes());
        bytes[24] = self.flags;
        bytes[25] = self.credit;
        let mut at = EXTENSIONS;
        match self.offering {
            Offering::Nothing => {}
            Offering::Welcome { long_fragments } => {
                bytes[at] = TAKES_OFFERS;
                bytes[at + 1] = if long_fragments { TAKES_LONG_FRAGMENTS } else { 0 };
            }
            Offering::Rest { address, key } => {
                bytes[at] = OFFER;
                bytes[at + 1..at + 9].copy_from_slice(&address.to_be_bytes());
                bytes[at + 9..at + 13].copy_from_slice(&key.to_be_bytes());
            }
        }
        if let Some(key) = self.used_key {
            bytes[at] = USED_KEY;
            bytes[at + 1..at + 5].copy_from_slice(&key.to_be_bytes());
            at += 5;
        }
        if let Some(cookie) = self.cookie {
            bytes[at] = COOKIE;
            bytes[at + 1..at + 5].copy_from_slice(&cookie.key().to_be_bytes());
            bytes[at + 5..at + 9].copy_from_slice(&cookie.offset().to_be_bytes());
        }
        let sum = checksum(&bytes);
        bytes[30..32].copy_from_slice(&sum);
        bytes
    }
}

/// The private data of a request to connect, and of its acceptance.
///
/// It also has room for an acknowledgement. That is left 0 and never read: after a restart it would
/// name messages that the peer has not seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PrivateData {
    pub(crate) sender: IpAddr,
    pub(crate) receiver: IpAddr,
    pub(crate) version: [u8; 2],
    pub(crate) tos: u8,
    pub(crate) credit: u32,
}

impl PrivateData {
    /// The version to ask for.
    pub(crate) const LATEST: [u8; 2] = [4, 1];
    /// What follows the two addresses.
    const TAIL: usize = 24;
    /// The minor versions of 4, as bits.
    const MINORS: u16 = 0b11;

    /// Reads it, with the highest version that both ends have.
    pub(crate) fn parse(data: &[u8], ipv6: bool) -> Result<Self> {
        let width = if ipv6 { 16 } else { 4 };
        let Some(tail) = data.get(2 * width..2 * width + Self::TAIL) else {
            let len = data.len();
            let needed = 2 * width + Self::TAIL;
            return Err(peer_sent(format_args!("{len} bytes of connection data, not {needed}")));
        };
        let address = |at| {
            if ipv6 {
                IpAddr::from(field::<16>(data, at))
            } else {
                IpAddr::from(field::<4>(data, at))
            }
        };
        let common = u16::from_be_bytes(field(tail, 2)) & Self::MINORS;
        let version = match [tail[0], tail[1]] {
            [4, _] if common != 0 => [4, common.ilog2() as u8],
            [3, 1] => [3, 1],
            [0, _] => [4, 0],
            [major, minor] => {
                let message = format!("the peer speaks RDS {major}.{minor}, not 3.1, 4.0 or 4.1");
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        };
        let credit = u32::from_be_bytes(field(tail, 16));
        Ok(Self { sender: address(0), receiver: address(width), version, tos: tail[4], credit })
    }

    pub(crate) fn emit(&self) -> Vec<u8> {
        let mut data = Vec::new();
        for address in [self.sender, self.receiver] {
            match address {
                IpAddr::V4(address) => data.extend(address.octets()),
                IpAddr::V6(address) => data.extend(address.octets()),
            }
        }
        let mut tail = [0; Self::TAIL];
        tail[..2].copy_from_slice(&self.version);
        tail[2..4].copy_from_slice(&Self::MINORS.to_be_bytes());
        tail[4] = self.tos;
        tail[16..20].copy_from_slice(&self.credit.to_be_bytes());
        data.extend(tail);
        data
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its checksum is the complement of 1 + 2 + 3 + 0x0fa0 + 0x1388 + 0x0205 + 0x0300 + 0x0012 +
    /// 0x3400 + 0x0001.
    const GOLDEN: &[u8; 51] = b"\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\x03\x0f\xa0\x13\x88\
        \x02\x05\0\0\0\0\xa3\xb9\x03\0\0\x12\x34\0\0\x01\0\0\0\0\0\0\0\0abc";

    #[test]
    fn a_header_has_one_form() {
        let header = Header {
            sequence: 1,
            ack: 2,
            len: 3,
            source: 4000,
            destination: 5000,
            flags: ACK_REQUIRED,
            credit: 5,
            used_key: None,
            cookie: Some(Cookie::new(0x1234, 256)),
            offering: Offering::Nothing,
        };
        assert_eq!(header.emit(), GOLDEN[..HEADER]);
        assert_eq!(Header::parse(GOLDEN).unwrap(), (header, &b"abc"[..]));
        let both = Header { used_key: Some(9), ..header };
        assert_eq!(Header::parse(&both.emit()).unwrap().0, both);
    }

    #[test]
    fn an_offer_has_one_form() {
        let offer = Offering::Rest { address: 0x0102_0304_0506_0708, key: 0x0a0b_0c0d };
        let golden = b"\x71\x01\x02\x03\x04\x05\x06\x07\x08\x0a\x0b\x0c\x0d";
        for (offering, bytes) in [
            (offer, &golden[..]),
            (Offering::Welcome { long_fragments: false }, b"\x70\0"),
            (Offering::Welcome { long_fragments: true }, b"\x70\x01"),
        ] {
            let header = Header { offering, ..Header::default() };
            assert!(header.emit()[EXTENSIONS..].starts_with(bytes));
            assert_eq!(Header::parse(&header.emit()).unwrap().0, header);
        }
    }

    #[test]
    fn every_flipped_bit_is_noticed_unless_there_is_no_checksum() {
        for bit in 0..HEADER * 8 {
            let mut bytes = *GOLDEN;
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(Header::parse(&bytes).unwrap_err().to_string().contains("checksum"), "{bit}");
        }
        let mut bytes = *GOLDEN;
        bytes[30..32].fill(0);
        assert!(Header::parse(&bytes).is_ok());
    }

    #[test]
    fn connection_data_has_one_form() {
        let golden = b"\xc0\0\x02\x01\xc0\0\x02\x02\x03\x01\0\x03\x08\0\0\0\
            \0\0\0\0\0\0\0\0\0\0\0\x40\0\0\0\0";
        let sender = [192, 0, 2, 1].into();
        let receiver = [192, 0, 2, 2].into();
        let private_data = PrivateData { sender, receiver, version: [3, 1], tos: 8, credit: 64 };
        assert_eq!(private_data.emit(), golden);
        assert_eq!(
            PrivateData::parse(&[&golden[..], &[0; 24]].concat(), false).unwrap(),
            private_data
        );
        assert!(PrivateData::parse(golden, true).is_err());
        let error =
            PrivateData::parse(&PrivateData { version: [5, 0], ..private_data }.emit(), false)
                .unwrap_err();
        assert!(error.to_string().contains("RDS 5.0"));

        let sender = "fd00::1".parse().unwrap();
        let receiver = "fd00::2".parse().unwrap();
        let private_data =
            PrivateData { sender, receiver, version: PrivateData::LATEST, ..private_data };
        assert_eq!(
            (private_data.emit().len(), PrivateData::parse(&private_data.emit(), true).unwrap()),
            (56, private_data)
        );
    }

    #[test]
    fn what_is_read_of_random_bytes_is_written_the_same() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut read = 0;
        for _ in 0..20_000 {
            let mut bytes: Vec<_> = (0..random.usize(40..64)).map(|_| random.u8(..8)).collect();
            bytes[16] = 0;
            bytes[30] = 0;
            bytes[31] = 0;
            if let Ok((header, _)) = Header::parse(&bytes) {
                assert_eq!(Header::parse(&header.emit()).unwrap().0, header);
                read += 1;
            }
            if let Ok(private_data) = PrivateData::parse(&bytes, false) {
                assert_eq!(
                    PrivateData::parse(&private_data.emit(), false).unwrap().tos,
                    private_data.tos
                );
            }
        }
        assert!(read > 10_000);
    }
}
