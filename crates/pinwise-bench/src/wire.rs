//! The records of perftest's handshake: bytes to checked values and back.
//!
//! It does no I/O. Every byte that it parses is a peer's, and is not trusted.

use std::fmt::Write;

use pinwise::{Error, ErrorKind, Gid, Mtu, Result};

/// The longest record.
pub(crate) const MAX_RECORD: usize = 512;

// One pinwise end sends another these single bytes between records. No record that follows the setup
// starts with one of them.

/// This end still runs.
pub(crate) const HEARTBEAT: u8 = 0xff;
/// This end is stopping.
pub(crate) const STOP: u8 = 0xfe;
/// This end has sent its last message.
pub(crate) const DONE: u8 = 0xfd;
/// A server that stays up gives up on this client. Its reason follows, and then the end of the stream.
/// This byte may take the place of any record after the versions.
pub(crate) const REFUSAL: u8 = 0xfc;
/// The longest reason.
pub(crate) const MAX_REFUSAL: usize = 1024;

// The bits of the byte that follows pinwise's name in its version record.

/// It can send a request, and as the end that follows it takes the work of the one that leads.
const ADAPTS: u8 = 1;
/// It is a server that stays up, and awaits a request.
const RESIDENT: u8 = 2;

/// The version record that pinwise sends.
///
/// It claims 6.06, as later versions add a parameter record whose length depends on how the peer was
/// built. Stock perftest stops reading at the first zero byte. A pinwise peer reads on, and finds its name.
pub(crate) const OUR_VERSION: [u8; 16] = *b"6.06\0pinwise\0\x01\0\0";
/// The same, from a server that stays up.
pub(crate) const RESIDENT_VERSION: [u8; 16] = *b"6.06\0pinwise\0\x03\0\0";

/// [`REFUSAL`], the message, and on a second line the help.
pub(crate) fn emit_refusal(error: &Error) -> Vec<u8> {
    let mut text = error.to_string().replace('\n', " ");
    if let Some(help) = error.help() {
        text = format!("{text}\n{help}");
    }
    [&[REFUSAL], &text.as_bytes()[..text.len().min(MAX_REFUSAL)]].concat()
}

/// Reads what follows [`REFUSAL`].
pub(crate) fn parse_refusal(bytes: &[u8]) -> Error {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_REFUSAL)]);
    let mut lines = text.splitn(2, '\n').map(pinwise_base::text::printable);
    let reason = lines.next().unwrap_or_default();
    let error = Error::new(ErrorKind::Rejected, format!("the server says: {reason}"));
    match lines.next() {
        Some(help) => error.with_help(help),
        None => error,
    }
}

/// A peer's bytes as text that is safe to print.
pub(crate) fn printable(bytes: &[u8]) -> String {
    let end = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    bytes[..end].escape_ascii().to_string()
}

fn malformed(what: &str, bytes: &[u8]) -> Error {
    let message = format!("expected perftest's {what}, but got \"{}\"", printable(bytes));
    Error::protocol(message)
}

/// What the peer says it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Version {
    /// 606 for 6.06.
    pub hundredths: u16,
    pub pinwise: bool,
    /// See [`ADAPTS`].
    pub adapts: bool,
    /// See [`RESIDENT`].
    pub is_resident: bool,
}

impl Version {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let [units @ b'0'..=b'9', b'.', tenths @ b'0'..=b'9', last @ b'0'..=b'9', 0, ref rest @ ..] =
            *bytes
        else {
            return Err(malformed("version", bytes));
        };
        let hundredths = [units, tenths, last].iter().fold(0, |n, d| n * 10 + u16::from(d - b'0'));
        let after_name = rest.strip_prefix(b"pinwise\0");
        let flags = after_name.and_then(<[u8]>::first).copied().unwrap_or(0);
        Ok(Self {
            hundredths,
            pinwise: after_name.is_some(),
            adapts: flags & ADAPTS != 0,
            is_resident: flags & RESIDENT != 0,
        })
    }

    /// The form of its key records through the connection manager.
    pub(crate) fn binary_form(self) -> KeyForm {
        if self.hundredths >= 629 { KeyForm::LongBinary } else { KeyForm::Binary }
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.pinwise {
            f.write_str("pinwise")
        } else {
            write!(f, "perftest {}.{:02}", self.hundredths / 100, self.hundredths % 100)
        }
    }
}

/// Reads a page or cache line size, which is a power of two from 8 to `most`.
pub(crate) fn parse_size(what: &str, bytes: &[u8], most: u32) -> Result<u32> {
    let size = bytes.try_into().map(u32::from_be_bytes).ok();
    size.filter(|size| size.is_power_of_two() && (8..=most).contains(size))
        .ok_or_else(|| malformed(what, bytes))
}

pub(crate) fn emit_mtu(mtu: Mtu) -> [u8; 2] {
    [b'0' + mtu.code(), 0]
}

pub(crate) fn parse_mtu(bytes: &[u8]) -> Result<Mtu> {
    let code = bytes.first().and_then(|digit| digit.checked_sub(b'0'));
    code.and_then(Mtu::from_code).ok_or_else(|| malformed("MTU", bytes))
}

/// How a key record is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyForm {
    Text,
    TextWithGid,
    Binary,
    /// From 6.29, with a second address that only its own validation uses.
    LongBinary,
}

/// A QP's address and its buffer's rkey, as one end tells the other in perftest's key record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Key {
    /// The port's LID.
    pub lid: u16,
    /// Reads and atomics that the queue pair serves at once.
    pub reads: u16,
    /// The queue pair's number.
    pub qp_number: u32,
    /// The PSN of its first packet.
    pub psn: u32,
    /// The buffer's rkey.
    pub remote_key: u32,
    /// The buffer's address.
    pub address: u64,
    /// The port's GID.
    pub gid: Option<Gid>,
}

impl Key {
    pub(crate) fn emit(&self, form: KeyForm) -> Vec<u8> {
        let Self { lid, reads, qp_number, psn, remote_key, address, gid } = *self;
        let gid = gid.unwrap_or_default().0;
        if let KeyForm::Binary | KeyForm::LongBinary = form {
            let words = [lid.into(), reads.into(), qp_number, psn, remote_key, 0];
            let second_address: &[u8] = if form == KeyForm::LongBinary { &[0; 8] } else { &[] };
            let words = words.map(u32::to_be_bytes);
            return [words.as_flattened(), &address.to_be_bytes(), second_address, &gid, &[0; 8]]
                .concat();
        }
        let mut text = format!(
            "{lid:04x}:{reads:04x}:{qp_number:06x}:{psn:06x}:{remote_key:08x}:{address:016x}:"
        );
        if form == KeyForm::TextWithGid {
            for byte in gid.iter() {
                let _ = write!(text, "{byte:02x}:");
            }
            text + "00000000:\0"
        } else {
            text + "00000000\0"
        }
        .into_bytes()
    }

    pub(crate) fn parse(bytes: &[u8], form: KeyForm) -> Result<Self> {
        let key = match form {
            KeyForm::Text | KeyForm::TextWithGid => Self::parse_text(bytes, form),
            KeyForm::Binary | KeyForm::LongBinary => Self::parse_binary(bytes, form),
        };
        // A QPN and a PSN have 24 bits.
        key.filter(|key| key.qp_number < 1 << 24 && key.psn < 1 << 24).ok_or_else(|| {
            malformed("key record", bytes)
                .with_help("give both ends the same test and options, -q, -x and -R above all")
        })
    }

    fn parse_text(bytes: &[u8], form: KeyForm) -> Option<Self> {
        let text = str::from_utf8(bytes).ok()?.strip_suffix('\0')?;
        let fields: Option<Vec<u64>> =
            text.split_terminator(':').map(|field| u64::from_str_radix(field, 16).ok()).collect();
        let [lid, reads, qp_number, psn, remote_key, address, ref gid @ .., _srq] = fields?[..]
        else {
            return None;
        };
        let gid: Vec<u8> = gid.iter().map(|&byte| byte.try_into().ok()).collect::<Option<_>>()?;
        Some(Self {
            lid: lid.try_into().ok()?,
            reads: reads.try_into().ok()?,
            qp_number: qp_number.try_into().ok()?,
            psn: psn.try_into().ok()?,
            remote_key: remote_key.try_into().ok()?,
            address,
            gid: if form == KeyForm::Text { None } else { Some(Gid(gid.try_into().ok()?)) },
        })
    }

    fn parse_binary(bytes: &[u8], form: KeyForm) -> Option<Self> {
        let word = |index: usize| Some(u32::from_be_bytes(*bytes.get(4 * index..)?.first_chunk()?));
        let gid = *bytes.get(if form == KeyForm::Binary { 32 } else { 40 }..)?.first_chunk()?;
        Some(Self {
            lid: word(0)?.try_into().ok()?,
            reads: word(1)?.try_into().ok()?,
            qp_number: word(2)?,
            psn: word(3)?,
            remote_key: word(4)?,
            address: u64::from(word(6)?) << 32 | u64::from(word(7)?),
            gid: (gid != [0; 16]).then_some(Gid(gid)),
        })
    }
}

/// The record that two pinwise ends add to the handshake: `name=value` lines, padded with zeros.
/// A name that only one end knows is ignored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PeerSettings(pub Vec<(String, String)>);

impl PeerSettings {
    pub(crate) fn emit(&self) -> Vec<u8> {
        let lines = self.0.iter().map(|(name, value)| format!("{name}={value}\n"));
        let mut bytes = lines.collect::<String>().into_bytes();
        bytes.resize(MAX_RECORD, 0);
        bytes
    }

    pub(crate) fn parse(bytes: &[u8]) -> Self {
        let pairs = bytes.split(|&byte| byte == b'\n').filter_map(|line| {
            let line = printable(line);
            line.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()))
        });
        Self(pairs.collect())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use pinwise::ErrorKind;
    use proptest::prelude::*;

    use super::*;

    const FORMS: [KeyForm; 4] =
        [KeyForm::Text, KeyForm::TextWithGid, KeyForm::Binary, KeyForm::LongBinary];

    fn key() -> Key {
        Key {
            lid: 0x12,
            reads: 0x80,
            qp_number: 0x11,
            psn: 0xab_cdef,
            remote_key: 0x2f1,
            address: 0x7f00_1234_5000,
            gid: Some(IpAddr::from([198, 18, 0, 2]).into()),
        }
    }

    #[test]
    fn keys_have_perftests_forms() {
        let head = "0012:0080:000011:abcdef:000002f1:00007f0012345000:";
        let gid = "00:00:00:00:00:00:00:00:00:00:ff:ff:c6:12:00:02:";
        let binary: &[u8] = b"\0\0\0\x12\0\0\0\x80\0\0\0\x11\0\xab\xcd\xef\0\0\x02\xf1\0\0\0\0\
            \0\0\x7f\0\x12\x34\x50\0\0\0\0\0\0\0\0\0\0\0\xff\xff\xc6\x12\0\x02\0\0\0\0\0\0\0\0";
        let golden = [
            format!("{head}00000000\0").into_bytes(),
            format!("{head}{gid}00000000:\0").into_bytes(),
            binary.to_vec(),
            [&binary[..32], &[0; 8], &binary[32..]].concat(),
        ];
        assert_eq!(golden.each_ref().map(Vec::len), [59, 108, 56, 64]);
        for (form, bytes) in FORMS.into_iter().zip(golden) {
            let key = Key { gid: key().gid.filter(|_| form != KeyForm::Text), ..key() };
            assert_eq!(key.emit(form), bytes);
            assert_eq!(Key::parse(&bytes, form).unwrap(), key);
        }
    }

    #[test]
    fn a_key_in_the_other_text_form_is_refused() {
        let error = Key::parse(&key().emit(KeyForm::TextWithGid)[..59], KeyForm::Text).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Protocol);
    }

    #[test]
    fn versions_tell_pinwise_from_perftest() {
        assert_eq!(Version::parse(&OUR_VERSION).unwrap().to_string(), "pinwise");
        let stock = Version::parse(b"6.29\0\0\0\0\0\0\0\0\0\0\0\0").unwrap();
        assert_eq!(stock.to_string(), "perftest 6.29");
        assert_eq!(stock.binary_form(), KeyForm::LongBinary);
        let error = Version::parse(b"GET /\x1b[2J\r\n").unwrap_err().to_string();
        assert!(error.ends_with(r#""GET /\x1b[2J\r\n""#), "{error}");
    }

    #[test]
    fn a_refusal_keeps_its_help_and_stays_text() {
        let sent = Error::protocol("two\nlines").with_help("\x1b[2J");
        let heard = parse_refusal(&emit_refusal(&sent)[1..]);
        assert_eq!(format!("{heard:#}"), "the server says: two lines\nhelp: \\u{1b}[2J");
    }

    #[test]
    fn sizes_from_the_peer_are_bounded() {
        assert_eq!(parse_size("page", &[0, 1, 0, 0], 1 << 18).unwrap(), 65536);
        for bad in [[0; 4], [0, 0, 0x10, 1], [0x40, 0, 0, 0]] {
            assert!(parse_size("page", &bad, 1 << 18).is_err());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn damaged_records_never_panic(form in 0..4usize, at in 0..108usize, byte: u8, len in 0..120usize) {
            let mut bytes = key().emit(FORMS[form]);
            let at = at % bytes.len();
            bytes[at] = byte;
            bytes.truncate(len);
            let _ = (Key::parse(&bytes, FORMS[form]), Version::parse(&bytes), parse_mtu(&bytes));
            for (name, value) in PeerSettings::parse(&bytes).0 {
                prop_assert!(!(name + &value).contains(char::is_control));
            }
        }
    }
}
