//! The pauses between attempts to reconnect.
//!
//! It is arithmetic alone: it reads no clock and does no I/O.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

/// Exponential back-off with jitter. It has no clock: give its delays to a
/// [timer](crate::Context::set_timer), or to a simulation's.
///
/// Each delay is drawn evenly from the upper half of a window that doubles from `first` to `longest`,
/// so peers that lost their connections together do not come back together.
///
/// ```
/// # use std::time::Duration;
/// let ms = Duration::from_millis;
/// let mut backoff = pinwise_runtime::Backoff::new(ms(10), ms(1000)).seed(7);
/// assert!((ms(5)..=ms(10)).contains(&backoff.next_delay()));
/// assert!((ms(10)..=ms(20)).contains(&backoff.next_delay()));
/// ```
#[derive(Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    attempts: u32,
    random: fastrand::Rng,
}

impl Backoff {
    /// Starts with a seed of its own.
    pub fn new(first: Duration, longest: Duration) -> Self {
        let random = fastrand::Rng::with_seed(RandomState::new().hash_one(()));
        Self { first, longest, attempts: 0, random }
    }

    /// Makes the delays the same in every run of one version of this crate.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.random.seed(seed);
        self
    }

    /// Counts a failure, and says how long to wait before the next attempt.
    pub fn next_delay(&mut self) -> Duration {
        let window =
            self.first.saturating_mul(2u32.saturating_pow(self.attempts)).min(self.longest);
        self.attempts = self.attempts.saturating_add(1);
        // The jitter keeps the delay in the upper half of the window.
        window - (window / 2).mul_f64(self.random.f64())
    }

    /// Goes back to the first window. Call it once a connection has proved itself, not when it merely
    /// comes up: a peer that accepts and hangs up would be dialled at the highest rate for ever.
    pub fn reset(&mut self) {
        self.attempts = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delays(backoff: &mut Backoff) -> Vec<Duration> {
        (0..100).map(|_| backoff.next_delay()).collect()
    }

    #[test]
    fn windows_double_up_to_the_longest_and_start_again() {
        let ms = Duration::from_millis;
        let mut backoff = Backoff::new(ms(1), ms(1000)).seed(1);
        for _ in 0..2 {
            for (attempt, delay) in delays(&mut backoff).into_iter().enumerate() {
                let window = ms((1 << attempt.min(10)).min(1000));
                assert!((window / 2..=window).contains(&delay), "{attempt}: {delay:?}");
            }
            assert_eq!(backoff.attempts, 100);
            backoff.reset();
        }
    }

    #[test]
    fn only_a_seed_repeats() {
        let new = || Backoff::new(Duration::from_secs(1), Duration::MAX);
        assert_eq!(delays(&mut new().seed(5)), delays(&mut new().seed(5)));
        assert_ne!(delays(&mut new().seed(5)), delays(&mut new().seed(6)));
        assert_ne!(delays(&mut new()), delays(&mut new()));
    }
}
