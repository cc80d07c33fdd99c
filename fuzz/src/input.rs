//! The fuzzer's bytes as a series of choices.
//!
//! Low bytes choose what an honest peer would do, and so does the end of the input. So any input is a
//! conversation that gets past the checksums and magic numbers, with a few things wrong in it.

/// A byte from this up chooses to misbehave.
const ODD: u8 = 232;

pub struct Input {
    bytes: std::vec::IntoIter<u8>,
    /// How often it has chosen to misbehave. While that is 0, everything must work.
    pub faults: usize,
}

impl Input {
    pub fn new(bytes: &[u8]) -> Self {
        Self { bytes: Vec::from(bytes).into_iter(), faults: 0 }
    }

    /// The kind of the next step, below `kinds`, until the input ends.
    pub fn step(&mut self, kinds: u8) -> Option<u8> {
        self.bytes.next().map(|byte| byte % kinds)
    }

    pub fn byte(&mut self) -> u8 {
        self.bytes.next().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() & 1 == 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    /// A number up to `most`. Each order of magnitude is as likely as another.
    pub fn size(&mut self, most: usize) -> usize {
        let bits = self.byte() % 18;
        let fraction = usize::from(self.byte());
        ((256 + fraction) << bits >> 8).saturating_sub(1).min(most)
    }

    /// Up to 255 bytes as they come.
    pub fn bytes(&mut self) -> Vec<u8> {
        let len = self.byte();
        self.bytes.by_ref().take(len.into()).collect()
    }

    pub fn misbehaves(&mut self) -> bool {
        let odd = self.byte() >= ODD;
        self.faults += usize::from(odd);
        odd
    }

    /// `right`, or a number that is close to it, at an edge, or anything.
    pub fn or(&mut self, right: u64) -> u64 {
        if self.misbehaves() { self.wrong(right) } else { right }
    }

    fn wrong(&mut self, right: u64) -> u64 {
        match self.byte() % 6 {
            0 => right.wrapping_add_signed((self.byte() as i8).into()),
            1 => self.byte().into(),
            2 => !u64::from(self.byte()),
            3 => (1u64 << (self.byte() % 64)).wrapping_sub(self.flag().into()),
            4 => right ^ 1 << (self.byte() % 64),
            _ => u64::from_le_bytes([(); 8].map(|()| self.byte())),
        }
    }

    /// Perhaps spoils a message, in or after its first kilobyte. Returns whether it did.
    pub fn damage(&mut self, message: &mut Vec<u8>) -> bool {
        let before = self.faults;
        while self.misbehaves() {
            let at = usize::from(self.byte()) % (message.len() / 4 + 1) * 4;
            match (self.byte() % 8, message[at..].first_chunk_mut::<4>()) {
                (0..2, Some(word)) => {
                    *word = (self.wrong(u32::from_be_bytes(*word).into()) as u32).to_be_bytes();
                }
                (2, Some(word)) => {
                    *word = (self.wrong(u32::from_le_bytes(*word).into()) as u32).to_le_bytes();
                }
                (3..5, Some(word)) => word[usize::from(self.byte() % 4)] = self.byte(),
                (5, _) => message.truncate(at + usize::from(self.byte() % 4)),
                (6, Some(_)) => {
                    message.drain(at..at + 4);
                }
                _ => {
                    message.splice(at..at, self.bytes());
                }
            }
        }
        self.faults > before
    }
}
