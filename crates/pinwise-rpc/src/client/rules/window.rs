//! One connection's calls in flight, and the credits that bound them (RFC 8166, section 3.3).
//!
//! A grant comes only with a reply, so calls that take long would hold back all that follow. The
//! client therefore spends its last credit on a *probe*: a call that any server answers at once.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::call::{Call, Parts};

/// How long the client does without probes after one that did not raise the grant.
const PROBE_PAUSE: Duration = Duration::from_millis(100);

/// A probe in flight.
#[derive(Clone, Copy, Debug)]
struct Probe {
    xid: u32,
    /// That of the call which it went ahead of.
    deadline: Instant,
    /// The grant that it is to raise.
    grant: u32,
}

/// What a reply is for.
pub(super) enum Answered<P: Parts> {
    Call(Call<P>),
    Probe,
}

pub(super) struct Window<P: Parts> {
    /// In the order of sending, which is roughly that of the replies. An abandoned call stays, as it
    /// holds a credit and the server may still use its chunks.
    calls: VecDeque<Call<P>>,
    /// Their XIDs in the same order, packed so that a search is quick.
    xids: VecDeque<u32>,
    probe: Option<Probe>,
    /// The server's latest grant, within `depth`.
    grant: u32,
    depth: u32,
    /// No probe is sent before this time.
    paused_until: Option<Instant>,
    /// No probe is sent until a call has been answered.
    distrusts_probes: bool,
    /// Posted receives: one for each credit in use, and perhaps one for the next.
    receives: usize,
}

impl<P: Parts> Window<P> {
    pub(super) fn new(depth: u32) -> Self {
        Self {
            calls: VecDeque::new(),
            xids: VecDeque::new(),
            probe: None,
            // Until its first reply, a connection has one credit (section 3.3.3).
            grant: 1,
            depth,
            paused_until: None,
            distrusts_probes: false,
            receives: 0,
        }
    }

    pub(super) fn grant(&self) -> u32 {
        self.grant
    }

    /// The credits in use.
    #[inline]
    pub(super) fn spent(&self) -> usize {
        self.calls.len() + usize::from(self.probe.is_some())
    }

    pub(super) fn calls_mut(&mut self) -> impl Iterator<Item = &mut Call<P>> {
        self.calls.iter_mut()
    }

    #[inline]
    pub(super) fn has_credit(&self) -> bool {
        self.spent() < self.grant as usize
    }

    /// Whether a reply with this XID is due. XIDs wrap within an hour at full speed, and a call may
    /// be in flight for longer.
    #[inline]
    pub(super) fn expects(&self, xid: u32) -> bool {
        self.xids.contains(&xid) || self.probe.is_some_and(|probe| probe.xid == xid)
    }

    /// The XID for a probe, if one should go ahead of `call`.
    #[inline]
    pub(super) fn probe_before(&self, now: Instant, call: &Call<P>) -> Option<u32> {
        let is_last_credit = self.spent() + 1 == self.grant as usize;
        let is_wanted = is_last_credit
            && self.grant < self.depth
            && self.probe.is_none()
            && !self.distrusts_probes
            && self.paused_until.is_none_or(|end| now >= end);
        // Callers count their XIDs up, so this is the one that is furthest from those in use.
        let xid = call.terms.xid ^ (1 << 31);
        (is_wanted && !self.expects(xid)).then_some(xid)
    }

    #[inline]
    pub(super) fn needs_receive(&self) -> bool {
        self.receives <= self.spent()
    }

    #[inline]
    pub(super) fn add_receive(&mut self) {
        self.receives += 1;
    }

    #[inline]
    pub(super) fn add_call(&mut self, call: Call<P>) {
        self.xids.push_back(call.terms.xid);
        self.calls.push_back(call);
    }

    pub(super) fn add_probe(&mut self, xid: u32, deadline: Instant) {
        self.probe = Some(Probe { xid, deadline, grant: self.grant });
    }

    /// Takes out what a reply is for, and takes in its grant.
    #[inline]
    pub(super) fn answer(&mut self, now: Instant, xid: u32, grant: u32) -> Option<Answered<P>> {
        // A grant of 0 would stop the connection for good.
        let grant = grant.clamp(1, self.depth);
        let answered = if let Some(probe) = self.probe.take_if(|probe| probe.xid == xid) {
            if grant <= probe.grant {
                self.paused_until = Some(now + PROBE_PAUSE);
            }
            Answered::Probe
        } else {
            let index = self.xids.iter().position(|&sent| sent == xid)?;
            self.xids.remove(index);
            self.distrusts_probes = false;
            Answered::Call(self.calls.remove(index)?)
        };
        self.grant = grant;
        self.receives -= 1;
        Some(answered)
    }

    /// Starts anew for the next connection, and returns the calls that were in flight.
    pub(super) fn reset(&mut self) -> VecDeque<Call<P>> {
        let old = std::mem::replace(self, Self::new(self.depth));
        // A server that ignores probes, or hangs up on them, must still get the calls.
        self.distrusts_probes = old.distrusts_probes || old.probe.is_some();
        old.calls
    }

    /// The probe's deadline, which may outlive its call.
    pub(super) fn probe_deadline(&self) -> Option<Instant> {
        self.probe.map(|probe| probe.deadline)
    }

    /// Whether the server has let all that is in flight pass its deadline. Only a new connection gets
    /// those credits and that memory back.
    #[inline]
    pub(super) fn is_stuck(&self, now: Instant) -> bool {
        let deadlines = self.calls.iter().map(Call::deadline);
        self.spent() > 0 && deadlines.chain(self.probe_deadline()).all(|deadline| deadline <= now)
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.calls.shrink_to_fit();
        self.xids.shrink_to_fit();
    }
}
