//! Counts the turns of a loop for a given time.

use std::time::{Duration, Instant};

use crate::Result;

/// Turns between two looks at the time, which would slow the shortest.
const BATCH: u64 = 4;

/// A warm-up of a quarter of its length comes first, and is not counted.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    length: Duration,
    start: Instant,
    is_warm: bool,
    turns: u64,
}

impl Clock {
    pub(crate) fn start(seconds: &str) -> Result<Self> {
        let length = Duration::try_from_secs_f64(seconds.parse()?)?;
        Ok(Self { length, start: Instant::now(), is_warm: false, turns: 0 })
    }

    /// Whether to take another turn.
    pub(crate) fn tick(&mut self) -> bool {
        if self.turns.is_multiple_of(BATCH) {
            let elapsed = self.start.elapsed();
            if self.is_warm && elapsed >= self.length {
                return false;
            }
            if !self.is_warm && self.turns > 0 && elapsed >= self.length / 4 {
                self.is_warm = true;
                self.start = Instant::now();
                self.turns = 0;
            }
        }
        self.turns += 1;
        true
    }

    /// Turns a second, until now.
    pub(crate) fn rate(&self) -> f64 {
        self.turns as f64 / self.start.elapsed().as_secs_f64()
    }

    pub(crate) fn report(&self) {
        println!("{}", self.rate());
    }
}
