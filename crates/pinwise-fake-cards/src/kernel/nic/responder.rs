//! The responder's half of a request on a connection.

use super::{
    Setback,
    keys::{Checked, Source, Unreachable},
    receives::Notice,
    wqe::Segment,
};
use crate::kernel::{
    Kernel, Result,
    abi::{
        mlx5::Syndrome,
        verbs::{access, async_event, kind},
    },
};

pub(super) enum Operation {
    Send(Source),
    Write(Segment, Source),
    Read(Segment),
    Atomic(Segment, Atomic),
}

#[derive(Clone, Copy)]
pub(super) enum Atomic {
    Add(u64),
    Swap { expected: u64, new: u64 },
}

impl Kernel {
    /// Carries out an operation on QP `number`, and returns what goes back to the requester.
    pub(super) fn respond(
        &mut self,
        number: u32,
        operation: Operation,
        notice: Option<Notice>,
    ) -> Result<Source, Setback> {
        if notice.is_some() && !self.has_receive(number)? {
            return Err(Setback::NotReady(self.qps[number].attributes.min_rnr_timer));
        }
        let mut answer = Source::Bytes(Vec::new());
        match operation {
            Operation::Send(data) => self.deliver(number, &data, notice.unwrap_or_default())?,
            Operation::Write(target, data) => {
                let sink = self.admit(number, target, access::REMOTE_WRITE)?;
                self.store(number, &data, &sink)?;
                if let Some(notice) = notice {
                    self.announce_write(number, target.len, notice)?;
                }
            }
            Operation::Read(target) => {
                answer = Source::Memory(self.admit(number, target, access::REMOTE_READ)?);
            }
            Operation::Atomic(target, atomic) => answer = self.apply(number, target, atomic)?,
        }
        Ok(answer)
    }

    /// Refuses a request. On RC that stops the responder, and on UC the request is only dropped.
    pub(super) fn refuse(&mut self, number: u32, syndrome: Syndrome) -> Setback {
        if self.qps[number].kind == kind::RC {
            let event = match syndrome {
                Syndrome::RemoteAccess => async_event::QP_ACCESS_ERR,
                _ => async_event::QP_REQ_ERR,
            };
            self.stop_with_event(number, event);
        }
        syndrome.into()
    }

    /// The memory that a request names, if both the QP and the key grant `right`.
    fn admit(&mut self, number: u32, target: Segment, right: u32) -> Result<Vec<Checked>, Setback> {
        let attributes = &self.qps[number].attributes;
        let has_room = right == access::REMOTE_WRITE || attributes.max_dest_rd_atomic != 0;
        if attributes.access & right == 0 || !has_room {
            return Err(self.refuse(number, Syndrome::RemoteInvalidRequest));
        }
        // The key of an empty request is not looked at.
        if target.len == 0 {
            return Ok(Vec::new());
        }
        match self.check_remote(number, target, right) {
            Some(memory) => Ok(vec![memory]),
            None => Err(self.refuse(number, Syndrome::RemoteAccess)),
        }
    }

    fn store(&mut self, number: u32, data: &Source, sink: &[Checked]) -> Result<(), Setback> {
        self.copy(data, sink).map_err(|side| match side {
            Unreachable::Source { .. } => Syndrome::LocalProtection.into(),
            Unreachable::Sink { has_ended: true } => Setback::NoAnswer,
            Unreachable::Sink { .. } => self.refuse(number, Syndrome::RemoteAccess),
        })
    }

    /// As on a real card, this is atomic towards other requests, and not towards processors.
    fn apply(&mut self, number: u32, target: Segment, atomic: Atomic) -> Result<Source, Setback> {
        if !target.address.is_multiple_of(8) {
            return Err(self.refuse(number, Syndrome::RemoteInvalidRequest));
        }
        let word = self.admit(number, target, access::REMOTE_ATOMIC)?;
        let bytes = match self.load(&Source::Memory(word.clone()), 0, 8) {
            Ok(bytes) => bytes,
            Err(Unreachable::Source { has_ended: true }) => return Err(Setback::NoAnswer),
            Err(_) => return Err(self.refuse(number, Syndrome::RemoteAccess)),
        };
        let old = u64::from_ne_bytes(bytes[..].try_into().expect("8 bytes were loaded"));
        let new = match atomic {
            Atomic::Add(addend) => Some(old.wrapping_add(addend)),
            Atomic::Swap { expected, new } => (old == expected).then_some(new),
        };
        if let Some(new) = new {
            self.store(number, &Source::Bytes(new.to_ne_bytes().to_vec()), &word)?;
        }
        Ok(Source::Bytes(bytes))
    }
}
