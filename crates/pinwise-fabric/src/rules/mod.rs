//! Which pairs to test, and what their results mean. Nothing here does I/O or reads a clock.

mod input;

pub use self::input::{Card, Host, Loss, Outcome, Pair, Progress, Round, Settings};
