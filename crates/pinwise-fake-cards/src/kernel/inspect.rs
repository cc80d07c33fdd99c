//! Answers what tests ask about the kernel's state.

use std::{
    fs,
    os::{fd::OwnedFd, unix::fs::FileExt},
    rc::Rc,
    sync::PoisonError,
};

use rustix::io::Errno;
use serde::Serialize;

use super::{
    Answer, Kernel, Result, errno,
    process::{Memory, Process, Span, shared_memory},
    verbs::KeyKind,
};
use crate::{
    control::Control,
    state::{Queue, QueuePair, Region, Ring, RingId, State},
};

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("the state is plain data")
}

fn file_of(bytes: &[u8]) -> Result<Answer> {
    let file = shared_memory(0)?;
    file.write_all_at(bytes, 0).map_err(errno)?;
    Ok(OwnedFd::from(file).into())
}

impl Kernel {
    pub(super) fn control(&mut self, process: &Rc<Process>, question: &[u8]) -> Result<Answer> {
        let answer = match serde_json::from_slice(question).map_err(|_| Errno::INVAL)? {
            Control::State => json(&self.state(process)),
            Control::Ring(id) => self.ring(id).ok_or(Errno::NOENT)?.read()?,
            Control::Inject(incident) => {
                self.inject(incident).map(|()| Vec::new()).ok_or(Errno::NODEV)?
            }
            Control::Listeners => json(&self.listeners()),
            Control::TakeFaults => {
                let mut faults = self.faults.lock().unwrap_or_else(PoisonError::into_inner);
                json(&std::mem::take(&mut *faults))
            }
        };
        file_of(&answer)
    }

    /// A process's `/proc/PID/status`, as it would be if its memory were pinned.
    pub(super) fn status(&self, pid: i32) -> Result<Answer> {
        let real = fs::read(format!("/proc/{pid}/status")).map_err(errno)?;
        let mut processes = self.contexts.values().map(|context| &context.process);
        let pinned = processes
            .find(|process| process.pid == pid)
            .map_or(0, |process| process.pinned_bytes.get());
        let own_line = format!("VmPin:\t{:8} kB\n", pinned >> 10);
        let lines = real.split_inclusive(|&byte| byte == b'\n');
        let lines =
            lines.map(|line| if line.starts_with(b"VmPin:") { own_line.as_bytes() } else { line });
        file_of(&lines.collect::<Vec<_>>().concat())
    }

    fn ring(&self, id: RingId) -> Option<&Span> {
        Some(match id {
            RingId::Send(number) => &self.qps.get(number)?.layout.send,
            RingId::Receive(number) => &self.qps.get(number)?.layout.receive,
            RingId::Shared(number) => &self.srqs.get(number)?.layout.ring,
            RingId::Completions(number) => &self.cqs.get(number)?.layout.ring,
        })
    }

    fn state(&self, process: &Process) -> State {
        let is_own = |context| self.contexts[&context].process.pid == process.pid;
        let ring = |id| Ring { len: self.ring(id).map_or(0, |span| span.len), id };
        let mut state = State {
            contexts: self.contexts.keys().filter(|&&context| is_own(context)).count(),
            domains: self.domains.values().filter(|&&context| is_own(context)).count(),
            registrations: process.registrations.get(),
            pinned_bytes: process.pinned_bytes.get(),
            wakeups: self.wakeups,
            ..State::default()
        };
        for key in self.keys.values().filter(|key| is_own(key.context)) {
            match &key.kind {
                KeyKind::Region(region) => state.regions.push(Region {
                    address: region.span.address,
                    iova: region.iova,
                    len: region.span.len,
                    access: region.access,
                    key: key.key,
                    is_dma_buf: matches!(region.span.memory, Memory::File(_)),
                }),
                KeyKind::Window(_) => state.windows += 1,
                KeyKind::Rings(_) => {}
            }
        }
        for (number, cq) in self.cqs.iter().filter(|(_, cq)| is_own(cq.context)) {
            state.completion_queues.push(Queue {
                asked: cq.asked,
                entries: cq.layout.entries,
                ring: ring(RingId::Completions(number)),
                bytes: cq.layout.footprint.bytes,
            });
        }
        for (number, srq) in self.srqs.iter().filter(|(_, srq)| is_own(srq.context)) {
            state.shared_queues.push(Queue {
                asked: srq.asked,
                entries: srq.layout.entries,
                ring: ring(RingId::Shared(number)),
                bytes: srq.layout.footprint.bytes,
            });
        }
        for (number, qp) in self.qps.iter().filter(|(_, qp)| is_own(qp.context)) {
            state.queue_pairs.push(QueuePair {
                number,
                kind: qp.kind,
                asked: qp.asked,
                attributes: qp.attributes,
                send: ring(RingId::Send(number)),
                receive: ring(RingId::Receive(number)),
                bytes: qp.layout.footprint.bytes,
            });
        }
        state
    }
}
