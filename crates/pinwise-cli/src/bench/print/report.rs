//! What the forms of standard output have in common.

use pinwise::Error;
use pinwise_bench::{Row, Setup};

/// Whose name the program was called by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::bench) enum Persona {
    Pinwise,
    /// Its output has nothing added, and standard error stays empty unless it fails.
    Perftest,
}

/// A form of standard output.
pub(super) trait Report {
    fn waiting(&mut self) {}
    fn connected(&mut self, setup: &Setup);
    fn measured(&mut self, setup: &Setup, row: &Row);
    fn finish(&mut self, setup: Option<&Setup>, ending: &Ending<'_>);
}

/// How a run ended.
pub(super) struct Ending<'a> {
    pub error: Option<&'a Error>,
    /// Whether either end was stopped early.
    pub cut_short: bool,
    pub notes: &'a [String],
}
