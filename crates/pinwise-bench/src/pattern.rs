//! The bytes of `--data_validation`, which either end can compute from a message's queue pair, size
//! and number. They are written and checked in place, through a buffer on the stack.

use pinwise::{Error, Exposed, Result};

const CHUNK: usize = 1024;
/// Each copy to or from a GPU takes microseconds, however short it is.
const GPU_CHUNK: usize = 64 << 10;

/// An endless run of pseudo-random bytes.
#[derive(Clone, Copy, Debug)]
pub struct Pattern(u64);

/// SplitMix64's output function.
fn mix(n: u64) -> u64 {
    let n = n.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let n = (n ^ (n >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let n = (n ^ (n >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    n ^ (n >> 31)
}

impl Pattern {
    /// What a queue pair's buffers hold before any message.
    pub fn initial(qp: usize) -> Self {
        Self(mix(qp as u64))
    }

    /// The bytes of one message. They differ from every other message's, so a stale one is caught.
    pub(crate) fn message(qp: usize, size: usize, number: u64) -> Self {
        Self(mix(mix(Self::initial(qp).0 ^ size as u64) ^ number))
    }

    /// The same run, from `offset` on, which is a multiple of 8.
    pub(crate) fn skip(self, offset: usize) -> Self {
        Self(self.0.wrapping_add(offset as u64 / 8))
    }

    #[inline(never)]
    fn chunks<const BYTES: usize>(
        self,
        len: usize,
        mut take: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut bytes = [0; BYTES];
        let (words, _) = bytes.as_chunks_mut::<8>();
        (0..len).step_by(BYTES).try_for_each(|offset| {
            let len = BYTES.min(len - offset);
            for (word, n) in words[..len.div_ceil(8)].iter_mut().zip(0..) {
                *word = mix(self.skip(offset).0.wrapping_add(n)).to_le_bytes();
            }
            take(offset, &words.as_flattened()[..len])
        })
    }

    /// Writes its first `len` bytes to `memory`, from `at` on.
    pub fn fill(self, memory: &Exposed, at: usize, len: usize) -> Result<()> {
        let write = |offset, bytes: &[u8]| memory.write_at(at + offset, bytes);
        if len > CHUNK && memory.gpu_path().is_some() {
            self.chunks::<GPU_CHUNK>(len, write)
        } else {
            self.chunks::<CHUNK>(len, write)
        }
    }

    /// Compares `len` bytes from `at` on. With `details`, an error shows the 16 bytes from the first wrong one.
    pub fn check(self, memory: &Exposed, at: usize, len: usize, details: bool) -> Result<()> {
        if len > CHUNK && memory.gpu_path().is_some() {
            self.check_by::<GPU_CHUNK>(memory, at, len, details)
        } else {
            self.check_by::<CHUNK>(memory, at, len, details)
        }
    }

    #[inline(never)]
    fn check_by<const BYTES: usize>(
        self,
        memory: &Exposed,
        at: usize,
        len: usize,
        details: bool,
    ) -> Result<()> {
        let mut arrived = [0; BYTES];
        self.chunks::<BYTES>(len, |offset, expected| {
            let arrived = &mut arrived[..expected.len()];
            memory.read_at(at + offset, arrived)?;
            if arrived == expected {
                return Ok(());
            }
            let first = arrived.iter().zip(expected).take_while(|(a, b)| a == b).count();
            let place = offset + first;
            let is = arrived[first];
            let not = expected[first];
            let mut message = format!("byte {place} is {is:#04x}, not {not:#04x}");
            if details {
                let shown = first..arrived.len().min(first + 16);
                let found = &arrived[shown.clone()];
                let expected = &expected[shown];
                message += &format!("; from there it has {found:02x?}, not {expected:02x?}");
            }
            Err(Error::protocol(message))
        })
    }
}

#[cfg(test)]
mod tests {
    use pinwise::{Access, Buffer, Device};

    use super::*;

    #[test]
    fn any_wrong_byte_or_message_is_caught() -> Result<()> {
        let device = Device::open("soft")?;
        let memory = Buffer::from(vec![0; 4096]).expose(device.domain(), Access::empty())?;
        let pattern = Pattern::message(1, 2500, 7);
        pattern.fill(&memory, 64, 2500)?;
        pattern.skip(1032).check(&memory, 64 + 1032, 100, false)?;
        for other in [(0, 2500, 7), (1, 2501, 7), (1, 2500, 8)] {
            assert!(
                Pattern::message(other.0, other.1, other.2)
                    .check(&memory, 64, 2500, false)
                    .is_err()
            );
        }
        for place in [0, 1023, 1024, 2499] {
            let byte = memory.load_u8(64 + place)?;
            memory.store_u8(64 + place, byte ^ 1)?;
            let error = pattern.check(&memory, 64, 2500, true).unwrap_err().to_string();
            assert!(error.starts_with(&format!("byte {place} is")), "{error}");
            assert!(error.contains(&format!("it has [{:02x}", byte ^ 1)), "{error}");
            memory.store_u8(64 + place, byte)?;
        }
        pattern.check(&memory, 64, 2500, false)
    }
}
