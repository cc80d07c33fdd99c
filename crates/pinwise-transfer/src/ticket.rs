//! What a lease's owner gives its peer, as bytes or as text.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
    sync::Arc,
};

use pinwise::{Access, Error, Result};

use crate::wire::{Claim, Reader, access_from_bits, access_to_bits, put_claim};

const VERSION: u8 = 1;
const PREFIX: &str = "pinwise:";

/// The most addresses that an engine names.
pub(crate) const MAX_ADDRESSES: usize = 32;

/// The longest ticket: its fixed part, IPv6 addresses, and the checksum.
const MAX_BYTES: usize = 42 + MAX_ADDRESSES * 19 + 4;

/// The addresses of an engine, which also tell it from other peers.
pub(crate) type Addresses = Arc<[SocketAddr]>;

/// All that a peer needs to reach a [`Lease`](crate::Lease): the owner's addresses, and a secret of 127
/// random bits. Whoever has it may use the lease.
///
/// Carry it as [bytes](Self::to_bytes), 53 with one IPv4 address, or as the text of `to_string` and
/// `parse`. `Debug` leaves the secret out.
#[derive(Clone, PartialEq, Eq)]
pub struct Ticket {
    pub(crate) claim: Claim,
    pub(crate) len: u64,
    /// The size of the lease's pages, or 0 if it has none.
    pub(crate) page_bytes: u64,
    pub(crate) access: Access,
    pub(crate) addresses: Addresses,
}

impl Ticket {
    /// The bytes of the lease: the sum of its ranges.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the lease has no bytes, and so serves only for notices.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What the lease allows.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Where its owner listens.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Its binary form, which ends in a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = vec![VERSION, access_to_bits(self.access)];
        put_claim(&mut out, self.claim);
        out.extend(self.len.to_be_bytes());
        out.extend(self.page_bytes.to_be_bytes());
        for address in self.addresses.iter() {
            match address.ip() {
                IpAddr::V4(ip) => out.extend([4].into_iter().chain(ip.octets())),
                IpAddr::V6(ip) => out.extend([6].into_iter().chain(ip.octets())),
            }
            out.extend(address.port().to_be_bytes());
        }
        out.extend(crc_fast::crc32_iscsi(&out).to_be_bytes());
        out
    }

    /// Reads [`to_bytes`](Self::to_bytes)' form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_BYTES {
            return Err(damaged("it is too long"));
        }
        let (body, checksum) =
            bytes.split_last_chunk().ok_or_else(|| damaged("it is too short"))?;
        if crc_fast::crc32_iscsi(body) != u32::from_be_bytes(*checksum) {
            return Err(damaged("its checksum is wrong"));
        }
        match body.split_first() {
            Some((&VERSION, rest)) => Self::decode(rest).map_err(|_| damaged("it is malformed")),
            Some((other, _)) => {
                let message = format!("the ticket is of version {other}, and not {VERSION}");
                Err(Error::invalid_input(message)
                    .with_help("run one release of pinwise at both ends"))
            }
            None => Err(damaged("it is too short")),
        }
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let malformed = || Error::protocol("malformed");
        let mut reader = Reader(bytes);
        let access = match reader.u8()? {
            bits @ 1..=3 => access_from_bits(bits),
            _ => return Err(malformed()),
        };
        let claim = reader.claim()?;
        let len = reader.u64()?;
        let page_bytes = reader.u64()?;
        let addresses = reader.rest(|reader| {
            let ip = match reader.u8()? {
                4 => IpAddr::from(reader.array::<4>()?),
                6 => IpAddr::from(reader.array::<16>()?),
                _ => return Err(malformed()),
            };
            Ok(SocketAddr::new(ip, u16::from_be_bytes(reader.array()?)))
        })?;
        if !claim.is_secret() || !(1..=MAX_ADDRESSES).contains(&addresses.len()) {
            return Err(malformed());
        }
        Ok(Self { claim, len, page_bytes, access, addresses: addresses.into() })
    }
}

fn damaged(why: &str) -> Error {
    Error::invalid_input(format!("the ticket is damaged: {why}"))
        .with_help("pass on all that the lease's owner gave, unchanged")
}

/// `pinwise:` and the bytes in hexadecimal.
impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(PREFIX)?;
        self.to_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// Space around the text and the case of its letters do not matter.
impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let (_, digits) = text
            .split_at_checked(PREFIX.len())
            .filter(|(prefix, _)| prefix.eq_ignore_ascii_case(PREFIX))
            .ok_or_else(|| damaged("it does not start with `pinwise:`"))?;
        let digit = |byte: u8| char::from(byte).to_digit(16);
        let byte = |pair: &[u8]| Some((digit(pair[0])? << 4 | digit(*pair.get(1)?)?) as u8);
        let bytes: Option<Vec<u8>> = digits.as_bytes().chunks(2).map(byte).collect();
        Self::from_bytes(&bytes.ok_or_else(|| damaged("it is not pairs of hexadecimal digits"))?)
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket")
            .field("addresses", &self.addresses)
            .field("len", &self.len)
            .field("access", &self.access)
            .finish_non_exhaustive()
    }
}
