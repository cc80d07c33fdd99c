//! Queue sizes, derived from what a protocol does and never from what the device allows.
//!
//! This is arithmetic alone: it asks no device and charges nothing.

use std::fmt;

/// Queue sizing (`ibv_qp_cap`): what a protocol asks of one QP, and why.
///
/// Give it to [`ConnectionConfig::demand`](crate::ConnectionConfig::demand). It prints as a table
/// of the sizes with their reasons.
///
/// ```
/// let demand = pinwise::Demand::new(128)
///     .sends("data write", 1)
///     .sends("response", 1)
///     .receives("request", 1)
///     .extra_sends("heartbeat", 1)
///     .extra_receives("heartbeat", 1);
/// assert_eq!((demand.send_depth(), demand.receive_depth()), (257, 129));
/// assert_eq!(
///     demand.to_string(),
///     "send queue          257 = 128 operations x (1 data write + 1 response) + 1 heartbeat\n\
///      receive queue       129 = 128 operations x (1 request) + 1 heartbeat\n\
///      completion entries  386 = one for each of those"
/// );
/// ```
#[doc(alias = "ibv_qp_cap")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Demand {
    depth: u32,
    send: Needs,
    receive: Needs,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Needs {
    /// Work requests for each operation, with their reasons.
    each: Vec<(&'static str, u32)>,
    /// Work requests for the whole connection.
    extra: Vec<(&'static str, u32)>,
}

impl Needs {
    /// Saturating, so that an absurd demand is refused by the device's limit.
    fn total(&self, depth: u32) -> u32 {
        let sum =
            |terms: &[(_, u32)]| terms.iter().fold(0, |sum: u32, term| sum.saturating_add(term.1));
        sum(&self.each).saturating_mul(depth).saturating_add(sum(&self.extra))
    }

    fn reason(&self, depth: u32) -> String {
        let term = |(why, count): &(&str, u32)| format!("{count} {why}");
        let each: Vec<_> = self.each.iter().map(term).collect();
        let operations =
            (!each.is_empty()).then(|| format!("{depth} operations x ({})", each.join(" + ")));
        let terms: Vec<_> = operations.into_iter().chain(self.extra.iter().map(term)).collect();
        if terms.is_empty() { "nothing needs one".into() } else { terms.join(" + ") }
    }
}

impl Demand {
    /// A protocol with up to `depth` operations in flight on a connection.
    pub fn new(depth: u32) -> Self {
        Self { depth, send: Needs::default(), receive: Needs::default() }
    }

    /// Each operation posts `count` requests on the send queue for this reason. A
    /// [loan](crate::Worker::lend) posts two: one to begin it and one to end it.
    pub fn sends(mut self, reason: &'static str, count: u32) -> Self {
        self.send.each.push((reason, count));
        self
    }

    /// Each operation uses `count` receives for this reason.
    pub fn receives(mut self, reason: &'static str, count: u32) -> Self {
        self.receive.each.push((reason, count));
        self
    }

    /// The connection needs `count` more send requests, whatever its depth.
    pub fn extra_sends(mut self, reason: &'static str, count: u32) -> Self {
        self.send.extra.push((reason, count));
        self
    }

    /// The connection needs `count` more receives, whatever its depth.
    pub fn extra_receives(mut self, reason: &'static str, count: u32) -> Self {
        self.receive.extra.push((reason, count));
        self
    }

    /// The send queue that never makes an operation wait.
    pub fn send_depth(&self) -> u32 {
        self.send.total(self.depth).max(1)
    }

    /// The smallest send queue that one operation, and the extras, can finish in.
    pub fn least_send_depth(&self) -> u32 {
        self.send.total(self.depth.min(1)).max(1)
    }

    /// The receive queue.
    pub fn receive_depth(&self) -> u32 {
        self.receive.total(self.depth)
    }

    /// The completion entries that are set aside for the two queues.
    fn completion_entries(&self) -> u32 {
        self.send_depth().saturating_add(self.receive_depth())
    }
}

impl fmt::Display for Demand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.completion_entries();
        let width = entries.to_string().len();
        let send = self.send.reason(self.depth);
        let receive = self.receive.reason(self.depth);
        writeln!(f, "send queue          {:width$} = {send}", self.send_depth())?;
        writeln!(f, "receive queue       {:width$} = {receive}", self.receive_depth())?;
        write!(f, "completion entries  {entries} = one for each of those")
    }
}
