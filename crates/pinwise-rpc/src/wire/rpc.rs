//! The headers of ONC RPC calls and replies (RFC 5531, section 9).
//!
//! They are the same on every transport, so the NFS gateway uses them on TCP too.

use pinwise::{Error, ErrorKind, Result};

use super::{Auth, Decoder, Encode, auth::LONGEST_BODY};

const CALL: u32 = 0;
const REPLY: u32 = 1;
const VERSION: u32 = 2;
const ACCEPTED: u32 = 0;
const DENIED: u32 = 1;
/// An accepted reply's header, with an empty verifier.
pub(crate) const REPLY_HEADER: usize = 24;
/// Where a call's credential starts.
pub(crate) const CREDENTIAL_AT: usize = 24;

/// Whether an RPC message is a reply, and not a call.
pub(crate) fn is_reply(message: &[u8]) -> bool {
    message.get(4..8) == Some(&REPLY.to_be_bytes())
}

/// What a call asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallHeader {
    /// Pairs the call with its reply. It stays the same when the call is sent again.
    pub xid: u32,
    /// The program's number.
    pub program: u32,
    /// The program's version.
    pub version: u32,
    /// The procedure's number.
    pub procedure: u32,
}

/// A [`Client`](crate::Client) and a [`Server`](crate::Server) call these themselves. They are for
/// speaking the same RPC on another transport, such as TCP.
impl CallHeader {
    /// From its fields.
    pub fn new(xid: u32, program: u32, version: u32, procedure: u32) -> Self {
        Self { xid, program, version, procedure }
    }

    /// Appends all of a call that comes before its arguments.
    #[inline]
    pub fn emit(&self, auth: &Auth, out: &mut impl Encode) {
        let Self { xid, program, version, procedure } = *self;
        out.raw(
            [xid, CALL, VERSION, program, version, procedure].map(u32::to_be_bytes).as_flattened(),
        );
        auth.emit(out);
    }

    /// Reads up to the arguments, whatever the flavor of authentication.
    #[inline]
    pub fn parse(decoder: &mut Decoder<'_>) -> Result<Self, Refusal> {
        let mut fields = || -> Result<_> {
            let xid = decoder.u32()?;
            let kind = decoder.u32()?;
            let rpc_version = decoder.u32()?;
            let header = Self::new(xid, decoder.u32()?, decoder.u32()?, decoder.u32()?);
            skip_auth(decoder)?;
            skip_auth(decoder)?;
            Ok((kind, rpc_version, header))
        };
        match fields() {
            Ok((CALL, VERSION, header)) => Ok(header),
            Ok((CALL, ..)) => Err(Refusal::RpcVersion),
            _ => Err(Refusal::Arguments),
        }
    }
}

#[inline]
fn skip_auth(decoder: &mut Decoder<'_>) -> Result<()> {
    decoder.u32()?;
    decoder.opaque(LONGEST_BODY).map(drop)
}

/// Why a server does not run a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// It has no such program.
    Program,
    /// It has only these versions of the program.
    Version {
        /// The first that it has.
        low: u32,
        /// The last that it has.
        high: u32,
    },
    /// The program has no such procedure.
    Procedure,
    /// The arguments cannot be decoded.
    Arguments,
    /// The server itself failed, as for want of memory.
    System,
    /// The call is not of RPC version 2.
    RpcVersion,
    /// The credential will not do, with an `auth_stat`: 1 is a bad one, and 5 one that is too weak.
    Auth(u32),
}

impl Refusal {
    /// Appends the whole reply.
    pub(crate) fn emit(self, xid: u32, out: &mut impl Encode) {
        match self {
            Self::Program => emit_accepted(xid, 1, out),
            Self::Version { low, high } => emit_accepted(xid, 2, out).u32(low).u32(high),
            Self::Procedure => emit_accepted(xid, 3, out),
            Self::Arguments => emit_accepted(xid, 4, out),
            Self::System => emit_accepted(xid, 5, out),
            Self::RpcVersion => {
                out.u32(xid).u32(REPLY).u32(DENIED).u32(0).u32(VERSION).u32(VERSION)
            }
            Self::Auth(why) => out.u32(xid).u32(REPLY).u32(DENIED).u32(1).u32(why),
        };
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let (kind, what) = match refusal {
            Refusal::Program => (ErrorKind::Unsupported, "does not offer the program".into()),
            Refusal::Version { low, high } => (
                ErrorKind::Unsupported,
                format!("has only versions {low} to {high} of the program"),
            ),
            Refusal::Procedure => (ErrorKind::Unsupported, "does not have the procedure".into()),
            Refusal::Arguments => (ErrorKind::InvalidInput, "cannot decode the arguments".into()),
            Refusal::System => (ErrorKind::System, "failed to run the call (SYSTEM_ERR)".into()),
            Refusal::RpcVersion => (ErrorKind::Unsupported, "does not speak RPC version 2".into()),
            Refusal::Auth(why) => {
                let why = match why {
                    1 => "bad".into(),
                    2 => "no longer accepted".into(),
                    5 => "too weak".into(),
                    other => format!("auth_stat {other}"),
                };
                (ErrorKind::Rejected, format!("refuses the credential: {why}"))
            }
        };
        Self::new(kind, format!("the server {what}"))
    }
}

/// Appends the header of an accepted reply. A `status` of 0 is success.
#[inline]
pub(crate) fn emit_accepted<E: Encode>(xid: u32, status: u32, out: &mut E) -> &mut E {
    out.raw([xid, REPLY, ACCEPTED, 0, 0, status].map(u32::to_be_bytes).as_flattened())
}

/// Reads the header of the reply to the call `xid`, and leaves `decoder` at the results. If the server
/// has refused the call, the error names the [`Refusal`].
///
/// A [`Client`](crate::Client) does this itself. It is for replies that came another way, such as TCP.
#[inline]
pub fn accept_reply(xid: u32, decoder: &mut Decoder<'_>) -> Result<()> {
    if (decoder.u32()?, decoder.u32()?) != (xid, REPLY) {
        return Err(Error::protocol("the server's message is not the reply to this call"));
    }
    let verdict = decoder.u32()?;
    if verdict == ACCEPTED {
        skip_auth(decoder)?;
    }
    let refusal = match (verdict, decoder.u32()?) {
        (ACCEPTED, 0) => return Ok(()),
        (ACCEPTED, 1) => Refusal::Program,
        (ACCEPTED, 2) => Refusal::Version { low: decoder.u32()?, high: decoder.u32()? },
        (ACCEPTED, 3) => Refusal::Procedure,
        (ACCEPTED, 4) => Refusal::Arguments,
        (ACCEPTED, 5) => Refusal::System,
        (DENIED, 0) => Refusal::RpcVersion,
        (DENIED, 1) => Refusal::Auth(decoder.u32()?),
        (verdict, status) => {
            return Err(Error::protocol(format!(
                "the reply has the unknown status {verdict}, {status}"
            )));
        }
    };
    Err(refusal.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Credentials;

    #[test]
    fn a_call_with_a_unix_credential_has_the_form_of_the_specification() {
        let header = CallHeader::new(9, 100_003, 3, 6);
        let auth = Auth::Sys(Credentials::new("h", 10, 20, [30]));
        let words = [9, 0, 2, 100_003, 3, 6, 1, 28, 0, 1, 0x6800_0000, 10, 20, 1, 30, 0, 0];
        let golden = words.map(u32::to_be_bytes).concat();
        let mut bytes = Vec::new();
        header.emit(&auth, &mut bytes);
        assert_eq!(bytes, golden);
        let mut decoder = Decoder::new(&golden);
        assert_eq!((CallHeader::parse(&mut decoder), decoder.rest()), (Ok(header), &[][..]));
        assert_eq!(Auth::parse(&mut Decoder::new(&golden[CREDENTIAL_AT..])).unwrap(), auth);
    }

    #[test]
    fn every_refusal_reads_back_as_itself() {
        use Refusal::*;
        for refusal in [
            Program,
            Version { low: 3, high: 4 },
            Procedure,
            Arguments,
            System,
            RpcVersion,
            Auth(5),
        ] {
            let mut bytes = Vec::new();
            refusal.emit(7, &mut bytes);
            let error = accept_reply(7, &mut Decoder::new(&bytes)).unwrap_err();
            assert_eq!(error.to_string(), Error::from(refusal).to_string());
        }
    }
}
