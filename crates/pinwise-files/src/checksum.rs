//! A checksum to which zeros add nothing, so that a reading may skip holes.
//!
//! It is the sum, modulo 2^64, of `CRC-64/NVME(block) × (2 × index + 1)` over the 4 KiB blocks that are not
//! all zeros. A short block is filled up with zeros. The factor is odd, so a block's place counts and no bit
//! of its CRC is lost. RNBD's extension puts these values on the wire.

use crc_fast::{CrcAlgorithm, checksum};

use crate::holes::{BLOCK, is_zero};

/// Tells two readings of the same source apart, wherever each has found holes.
#[derive(Debug, Default)]
pub struct Checksum {
    /// Of the blocks before `index`.
    sum: u64,
    index: u64,
    /// What has come of block `index`.
    partial: Vec<u8>,
}

fn term(index: u64, block: &[u8]) -> u64 {
    if is_zero(block) {
        return 0;
    }
    checksum(CrcAlgorithm::Crc64Nvme, block).wrapping_mul(2 * index + 1)
}

impl Checksum {
    /// Takes in the next bytes.
    pub fn update(&mut self, mut bytes: &[u8]) {
        if !self.partial.is_empty() {
            let (head, rest) = bytes.split_at(bytes.len().min(BLOCK - self.partial.len()));
            self.partial.extend_from_slice(head);
            if self.partial.len() < BLOCK {
                return;
            }
            self.end_block();
            bytes = rest;
        }
        let mut blocks = bytes.chunks_exact(BLOCK);
        for block in &mut blocks {
            self.sum = self.sum.wrapping_add(term(self.index, block));
            self.index += 1;
        }
        self.partial.extend_from_slice(blocks.remainder());
    }

    /// Takes in `len` zeros, in no time.
    pub fn skip(&mut self, len: u64) {
        let end = self.partial.len() as u64 + len;
        let blocks = end / BLOCK as u64;
        if blocks > 0 {
            self.end_block();
            self.index += blocks - 1;
        }
        self.partial.resize((end % BLOCK as u64) as usize, 0);
    }

    fn end_block(&mut self) {
        self.sum = self.value();
        self.index += 1;
        self.partial.clear();
    }

    /// The sum so far. The values of parts that meet at multiples of 4 KiB add up to that of the whole.
    pub fn value(&self) -> u64 {
        let mut block = [0; BLOCK];
        block[..self.partial.len()].copy_from_slice(&self.partial);
        self.sum.wrapping_add(term(self.index, &block))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(offset: u64, bytes: &[u8]) -> u64 {
        let mut checksum = Checksum::default();
        checksum.skip(offset);
        checksum.update(bytes);
        checksum.value()
    }

    #[test]
    fn it_has_the_value_that_the_wire_format_states() {
        // The NVM Command Set Specification gives this CRC for 4 KiB of ones.
        let crc: u64 = 0xc0dd_ba73_02ec_a3ac;
        assert_eq!(of(0, &[0xff; BLOCK]), crc);
        assert_eq!(of(3 * 4096, &[0xff; BLOCK]), crc.wrapping_mul(7));
    }

    #[test]
    fn neither_pieces_nor_holes_change_it_and_any_byte_does() {
        let bytes = [vec![1; 5000], vec![0; 20_000], vec![2; 3000], vec![0; 100]].concat();
        let whole = of(0, &bytes);
        for piece in [1, 511, 4096, 9999] {
            let mut checksum = Checksum::default();
            for piece in bytes.chunks(piece) {
                if is_zero(piece) {
                    checksum.skip(piece.len() as u64);
                } else {
                    checksum.update(piece);
                }
            }
            assert_eq!(checksum.value(), whole, "{piece}");
        }
        assert_eq!(of(0, &bytes[..4096]).wrapping_add(of(4096, &bytes[4096..])), whole);
        for at in [0, 4096, 15_000, bytes.len() - 1] {
            let mut changed = bytes.clone();
            changed[at] ^= 0x80;
            assert_ne!(of(0, &changed), whole, "{at}");
        }
        assert_ne!(of(4096, &bytes), whole);
    }
}
