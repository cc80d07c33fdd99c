//! The call by which a client asks for credits.
//!
//! Only a reply carries a grant (RFC 8166, section 3.3.1), and Linux drops a message whose XID it does
//! not know before it reads the grant. So a client whose calls are slow spends its last credit on a
//! NULL call with these arguments. Any server answers that with a grant. pinwise's answers it without
//! the service, and grants what the arguments ask for.

use super::{CallHeader, Decoder};

const MAGIC: u32 = 0x7077_6372;
const HOST_PROGRESS: u32 = 1 << 31;

/// What a client says in its probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Probe {
    /// Its calls that are in flight or waiting.
    pub(crate) demand: u32,
    /// Its device [moves data only while its program runs](pinwise::Features::HOST_PROGRESS). It
    /// then takes an empty RDMA Read at any time, which Linux's siw does not.
    pub(crate) host_progress: bool,
}

impl Probe {
    /// The call's arguments.
    pub(crate) fn emit(self) -> [u8; 8] {
        let flags = if self.host_progress { HOST_PROGRESS } else { 0 };
        let word = self.demand.min(!HOST_PROGRESS) | flags;
        (u64::from(MAGIC) << 32 | u64::from(word)).to_be_bytes()
    }

    /// None if this RPC message is any other call.
    #[inline]
    pub(crate) fn parse(message: &[u8]) -> Option<Self> {
        let (call, args) = message.split_last_chunk::<8>()?;
        let args = u64::from_be_bytes(*args);
        if (args >> 32) as u32 != MAGIC {
            return None;
        }
        let mut decoder = Decoder::new(call);
        let header = CallHeader::parse(&mut decoder).ok()?;
        let word = args as u32;
        let probe =
            Self { demand: word & !HOST_PROGRESS, host_progress: word & HOST_PROGRESS != 0 };
        (header.procedure == 0 && decoder.rest().is_empty()).then_some(probe)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Auth;

    #[test]
    fn only_a_null_call_with_exactly_its_arguments_is_a_probe() {
        let call = |procedure, args: &[u8]| {
            let mut message = Vec::new();
            CallHeader::new(1, 100_003, 3, procedure).emit(&Auth::None, &mut message);
            message.extend_from_slice(args);
            Probe::parse(&message)
        };
        let probe = Probe { demand: 33, host_progress: true };
        assert_eq!(probe.emit(), *b"pwcr\x80\0\0\x21");
        assert_eq!(call(0, &probe.emit()), Some(probe));
        assert_eq!(call(1, &probe.emit()), None);
        assert_eq!(call(0, &[]), None);
        assert_eq!(call(0, &[probe.emit(); 2].concat()), None);
    }
}
