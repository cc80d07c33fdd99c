//! CRC32C for processors that multiply 256 bits without carries but lack AVX-512, such as AMD's Zen
//! 3. Its `unsafe` code is for the vector instructions.
//!
//! There `crc-fast` uses 128 bits and takes twice as long, which decides a stream's rate. The
//! processor's two ways to a CRC run side by side: of every 64 bytes, the CRC instruction reduces
//! the first half to four, which are added to the second half, and that is folded by
//! multiplication.

use std::arch::x86_64::*;

/// Four lines are in progress at once, to hide the multiplier's latency.
const BLOCK: usize = 4 * LINE;
const LINE: usize = 64;
/// Below this, the fixed cost outweighs the gain.
const LEAST: usize = 4 * BLOCK;

/// x^`n` modulo Castagnoli's polynomial, with x^0 as the top bit.
const fn power(n: usize) -> i64 {
    let mut value = 1u32 << 31;
    let mut step = 0;
    while step < n {
        value = value >> 1 ^ if value & 1 == 1 { 0x82f6_3b78 } else { 0 };
        step += 1;
    }
    value as i64
}

/// What moves the low and the high half of 128 bits one block along.
const FOLD: [i64; 2] = [power(8 * BLOCK + 31), power(8 * BLOCK - 33)];

/// `None` if the bytes are few, or this is not such a processor.
#[inline]
pub(super) fn crc32c(bytes: &[u8]) -> Option<u32> {
    let suits = bytes.len() >= LEAST && is_able() && !is_x86_feature_detected!("avx512vl");
    // SAFETY: the processor has the features.
    suits.then(|| unsafe { wide(bytes) })
}

fn is_able() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("vpclmulqdq")
}

#[target_feature(enable = "avx2,vpclmulqdq")]
fn wide(bytes: &[u8]) -> u32 {
    let fold = _mm256_set_epi64x(FOLD[1], FOLD[0], FOLD[1], FOLD[0]);
    // An odd start is taken first, so that the blocks leave nothing over.
    let (start, blocks) = bytes.as_rchunks::<BLOCK>();
    let mut sums = [_mm256_setzero_si256(); 4];
    let mut seed = extend(!0, start);
    for block in blocks {
        for (sum, line) in sums.iter_mut().zip(block.as_chunks::<LINE>().0) {
            let (first, second) = line.split_at(LINE / 2);
            let first = extend(std::mem::take(&mut seed), first);
            let first = _mm256_zextsi128_si256(_mm_cvtsi32_si128(first as i32));
            // SAFETY: half a line is 256 bits.
            let next =
                _mm256_xor_si256(first, unsafe { _mm256_loadu_si256(second.as_ptr().cast()) });
            let low = _mm256_clmulepi64_epi128::<0x00>(*sum, fold);
            let high = _mm256_clmulepi64_epi128::<0x11>(*sum, fold);
            *sum = _mm256_xor_si256(_mm256_xor_si256(low, high), next);
        }
    }
    // A block of the sums, each behind half a line of zeros, has the CRC of all that came before.
    let last = sums.map(|sum| [_mm256_setzero_si256(), sum]);
    // SAFETY: both are plain bytes, and as many.
    let last: [u8; BLOCK] = unsafe { std::mem::transmute(last) };
    !extend(0, &last)
}

#[inline]
#[target_feature(enable = "sse4.2")]
fn extend(crc: u32, bytes: &[u8]) -> u32 {
    let (words, rest) = bytes.as_chunks();
    let crc = words.iter().fold(crc.into(), |crc, &it| _mm_crc32_u64(crc, u64::from_le_bytes(it)));
    rest.iter().fold(crc as u32, |crc, &byte| _mm_crc32_u8(crc, byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_library_at_every_length_and_alignment() {
        if !is_able() {
            return eprintln!("skipped: the processor lacks AVX2 or VPCLMULQDQ");
        }
        let source = pinwise_testing::pattern(3, 65_000);
        for len in (LEAST..LEAST + 2 * BLOCK).chain([64_720]) {
            let bytes = &source[len % 67..][..len];
            // SAFETY: the processor has the features.
            assert_eq!(unsafe { wide(bytes) }, crc_fast::crc32_iscsi(bytes), "{len}");
        }
    }
}
