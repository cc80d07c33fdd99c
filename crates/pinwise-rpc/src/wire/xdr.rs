//! XDR (RFC 4506), as a bounded cursor that never allocates from a peer's length.

use pinwise::{Error, Result};

/// The zeros that bring `len` bytes to a multiple of four.
pub(crate) fn padding(len: usize) -> &'static [u8] {
    &[0; 3][..len.wrapping_neg() % 4]
}

/// `len` and its padding.
pub(crate) fn padded(len: usize) -> usize {
    len.saturating_add(padding(len).len())
}

/// Where XDR is written to. The methods chain, and do not fail.
pub trait Encode {
    /// Appends bytes that are XDR already.
    fn raw(&mut self, bytes: &[u8]) -> &mut Self;

    /// Appends an unsigned integer, which is also the form of an enumeration and of a count.
    #[inline]
    fn u32(&mut self, value: u32) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    /// Appends an unsigned hyper integer.
    #[inline]
    fn u64(&mut self, value: u64) -> &mut Self {
        self.raw(&value.to_be_bytes())
    }

    /// Appends a boolean, which is also what says whether an optional value follows.
    #[inline]
    fn bool(&mut self, value: bool) -> &mut Self {
        self.u32(value.into())
    }

    /// Appends opaque data whose length the protocol fixes, and its padding.
    #[inline]
    fn fixed(&mut self, bytes: &[u8]) -> &mut Self {
        self.raw(bytes).raw(padding(bytes.len()))
    }

    /// Appends opaque data or a string, of under 4 GiB, with its length and padding.
    #[inline]
    fn opaque(&mut self, bytes: &[u8]) -> &mut Self {
        self.u32(bytes.len() as u32).fixed(bytes)
    }
}

impl Encode for Vec<u8> {
    #[inline]
    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.extend_from_slice(bytes);
        self
    }
}

/// Reads XDR. A message that ends early or breaks a bound is a
/// [`Protocol`](pinwise::ErrorKind::Protocol) error.
#[derive(Clone, Debug)]
pub struct Decoder<'a> {
    rest: &'a [u8],
    len: usize,
    /// What the server put in the Write chunk, until [`bulk`](Self::bulk) takes it.
    placed: Option<&'a [u8]>,
}

impl<'a> Decoder<'a> {
    /// Starts at the first of `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, len: bytes.len(), placed: None }
    }

    pub(crate) fn with_placed(self, placed: Option<&'a [u8]>) -> Self {
        Self { placed, ..self }
    }

    /// How many bytes have been read.
    #[inline]
    pub fn position(&self) -> usize {
        self.len - self.rest.len()
    }

    /// What has not been read.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or_else(|| self.short_of(N))?;
        self.rest = rest;
        Ok(*bytes)
    }

    #[cold]
    fn short_of(&self, wanted: usize) -> pinwise::Error {
        let at = self.position();
        let len = self.len;
        Error::protocol(format!(
            "the message ends after {len} bytes, within a field of {wanted} at {at}"
        ))
    }

    /// An unsigned integer.
    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    /// An unsigned hyper integer.
    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    /// A boolean.
    #[inline]
    pub fn bool(&mut self) -> Result<bool> {
        match self.u32()? {
            0 => Ok(false),
            1 => Ok(true),
            other => {
                Err(Error::protocol(format!("a boolean at {} is {other}", self.position() - 4)))
            }
        }
    }

    /// Opaque data of `len` bytes. Its padding is skipped.
    #[inline]
    pub fn fixed(&mut self, len: usize) -> Result<&'a [u8]> {
        let split = self.rest.split_at_checked(padded(len));
        let (bytes, rest) = split.ok_or_else(|| self.short_of(padded(len)))?;
        self.rest = rest;
        Ok(&bytes[..len])
    }

    #[inline]
    fn length(&mut self, max: usize) -> Result<usize> {
        match self.u32()? as usize {
            len if len <= max => Ok(len),
            len => {
                let at = self.position() - 4;
                Err(Error::protocol(format!("a field at {at} has {len} bytes, and may have {max}")))
            }
        }
    }

    /// Opaque data or a string of at most `max` bytes.
    #[inline]
    pub fn opaque(&mut self, max: usize) -> Result<&'a [u8]> {
        let len = self.length(max)?;
        self.fixed(len)
    }

    /// As [`opaque`](Self::opaque), for the field that [`expect_bulk`](crate::Request::expect_bulk)
    /// was for. It is found whether it came in the message or was placed beside it.
    pub fn bulk(&mut self, max: usize) -> Result<&'a [u8]> {
        let len = self.length(max)?;
        match self.placed.take() {
            None => self.fixed(len),
            // Servers that predate RFC 8166 count the padding too.
            Some(placed) if (len..=padded(len)).contains(&placed.len()) => Ok(&placed[..len]),
            Some(placed) => Err(Error::protocol(format!(
                "the reply speaks of {len} bytes of data, and the server placed {}",
                placed.len()
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_have_the_form_of_the_specification() {
        let mut bytes = Vec::new();
        bytes.u32(7).bool(true).u64(1 << 32).opaque(b"abcde").fixed(b"z");
        let golden = b"\0\0\0\x07\0\0\0\x01\0\0\0\x01\0\0\0\0\0\0\0\x05abcde\0\0\0z\0\0\0";
        assert_eq!(bytes, golden);
        let mut decoder = Decoder::new(golden);
        assert_eq!((decoder.u32().unwrap(), decoder.bool().unwrap()), (7, true));
        assert_eq!(decoder.u64().unwrap(), 1 << 32);
        assert!(decoder.clone().opaque(4).is_err());
        assert_eq!(decoder.opaque(5).unwrap(), b"abcde");
        assert_eq!(decoder.fixed(1).unwrap(), b"z");
        assert!(decoder.u32().is_err());
    }

    #[test]
    fn placed_data_must_match_its_length() {
        let bulk = |placed| Decoder::new(&[0, 0, 0, 3]).with_placed(Some(placed)).bulk(8).ok();
        assert_eq!(bulk(b"abc"), Some(&b"abc"[..]));
        assert_eq!(bulk(b"abc\0"), Some(&b"abc"[..]));
        assert_eq!((bulk(b"ab"), bulk(b"abcde")), (None, None));
        assert!(Decoder::new(&[255; 4]).opaque(usize::MAX).is_err());
    }
}
