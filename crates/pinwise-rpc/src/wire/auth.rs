//! `AUTH_NONE` and `AUTH_SYS` (RFC 5531, sections 8 and 10, and appendix A).

use pinwise::{Error, ErrorKind, Result};

use super::{Decoder, Encode, xdr::padded};

const NONE: u32 = 0;
const SYS: u32 = 1;
/// The longest body of a credential or a verifier.
pub(super) const LONGEST_BODY: usize = 400;
const LONGEST_MACHINE: usize = 255;
const MOST_GROUPS: usize = 16;

/// Who a call says that it is from. Neither kind proves anything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Auth {
    /// Nobody in particular: `AUTH_NONE`.
    #[default]
    None,
    /// A Unix user: `AUTH_SYS`.
    Sys(Credentials),
}

/// The identity of [`Auth::Sys`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// The caller's host name. On the wire it is cut to 255 bytes.
    pub machine: String,
    /// The user.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// Further groups. The first 16 are sent.
    pub groups: Vec<u32>,
}

impl Credentials {
    /// From its fields.
    pub fn new(
        machine: impl Into<String>,
        uid: u32,
        gid: u32,
        groups: impl IntoIterator<Item = u32>,
    ) -> Self {
        Self { machine: machine.into(), uid, gid, groups: groups.into_iter().collect() }
    }
}

impl Auth {
    /// Appends the credential and its empty verifier.
    pub(crate) fn emit(&self, out: &mut impl Encode) {
        match self {
            Self::None => {
                out.u32(NONE).u32(0);
            }
            Self::Sys(Credentials { machine, uid, gid, groups }) => {
                let machine = &machine[..machine.floor_char_boundary(LONGEST_MACHINE)];
                let groups = &groups[..groups.len().min(MOST_GROUPS)];
                // Five words: the stamp, the name's length, the uid, the gid and the count of groups.
                let len = 20 + padded(machine.len()) + 4 * groups.len();
                out.u32(SYS).u32(len as u32).u32(0).opaque(machine.as_bytes());
                out.u32(*uid).u32(*gid).u32(groups.len() as u32);
                for &group in groups {
                    out.u32(group);
                }
            }
        }
        out.u32(NONE).u32(0);
    }

    pub(crate) fn parse(decoder: &mut Decoder<'_>) -> Result<Self> {
        let flavor = decoder.u32()?;
        let mut body = Decoder::new(decoder.opaque(LONGEST_BODY)?);
        match flavor {
            NONE => Ok(Self::None),
            SYS => {
                let _stamp = body.u32()?;
                let machine = String::from_utf8_lossy(body.opaque(LONGEST_MACHINE)?).into_owned();
                let uid = body.u32()?;
                let gid = body.u32()?;
                let groups = (0..body.u32()?).map(|_| body.u32()).collect::<Result<_>>()?;
                Ok(Self::Sys(Credentials { machine, uid, gid, groups }))
            }
            _ => {
                let message =
                    format!("authentication flavor {flavor} is not AUTH_NONE or AUTH_SYS");
                Err(Error::new(ErrorKind::Unsupported, message))
            }
        }
    }
}
