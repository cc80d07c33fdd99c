//! One engine with its queues, and the promises that are checked on everything that it reports.

use std::collections::{HashMap, VecDeque};

use super::{memory::Hold, *};

/// A request for a send queue; signalled unless changed.
#[derive(Clone)]
pub(crate) struct Work {
    pub(super) op: Op,
    pub(super) flags: SendFlags,
    pub(super) spans: Vec<Span>,
}

impl Work {
    pub(crate) fn new(op: Op, spans: Vec<Span>) -> Self {
        Self { op, flags: SendFlags::SIGNALLED, spans }
    }

    pub(crate) fn send(spans: Vec<Span>) -> Self {
        Self::new(Op::Send, spans)
    }

    pub(crate) fn with(self, flags: SendFlags) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    pub(crate) fn unsignalled(self) -> Self {
        Self { flags: self.flags - SendFlags::SIGNALLED, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum QpState {
    New,
    Established,
    Closed,
}

pub(crate) struct End {
    /// First, so that it is dropped before the regions that its requests hold.
    pub(crate) engine: Box<dyn Engine>,
    /// What the next queue pair is made from.
    pub(crate) spec: QpSpec,
    /// The queue pair that posts and waits refer to.
    pub(crate) qp: Qp,
    pub(crate) sent: VecDeque<Completion>,
    pub(crate) received: VecDeque<Completion>,
    pub(crate) events: Vec<Event>,
    outstanding: HashMap<u64, Vec<Hold>>,
    lives: HashMap<QpId, QpState>,
    next_id: u64,
}

impl End {
    /// An end in a domain of its own, with one queue pair whose spec `adjust` may change.
    pub(crate) fn new(adjust: impl FnOnce(&mut dyn Engine, &mut QpSpec)) -> Self {
        let mut engine = device().create_engine().unwrap();
        let mut spec = QpSpec {
            domain: device().create_domain().unwrap(),
            kind: QpKind::Reliable,
            port: subject().port,
            send_cq: engine.create_cq(1000, 0).unwrap().id,
            recv_cq: engine.create_cq(1000, 0).unwrap().id,
            srq: None,
            send_depth: 100,
            recv_depth: 100,
            send_segments: capabilities().max_segments.min(4),
            recv_segments: capabilities().max_receive_segments.min(4),
            inline: Inline::UpTo(64),
            old_post_send: false,
        };
        adjust(&mut *engine, &mut spec);
        let qp = engine.create_qp(&spec).unwrap();
        Self {
            engine,
            spec,
            qp,
            sent: VecDeque::new(),
            received: VecDeque::new(),
            events: Vec::new(),
            outstanding: HashMap::new(),
            lives: HashMap::from([(qp.id, QpState::New)]),
            // Ids use all 64 bits.
            next_id: 0xfedc_ba98_0000_0000,
        }
    }

    /// Makes another queue pair the current one, and returns the former.
    pub(crate) fn next_qp(&mut self) -> Qp {
        let qp = self.engine.create_qp(&self.spec).unwrap();
        assert_eq!(self.lives.insert(qp.id, QpState::New), None, "{qp:?} has a live id");
        std::mem::replace(&mut self.qp, qp)
    }

    pub(crate) fn destroy_qp(&mut self) {
        let id = self.qp.id;
        self.engine.destroy_qp(id).unwrap();
        self.lives.remove(&id);
        self.events.retain(|event| {
            !matches!(event, Event::Established { qp, .. } | Event::Closed { qp, .. } if *qp == id)
        });
    }

    pub(crate) fn disconnect(&mut self) {
        self.engine.disconnect(self.qp.id);
    }

    pub(crate) fn endpoints(&self) -> Endpoints {
        self.engine.endpoints(self.qp.id)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.lives[&self.qp.id] == QpState::Closed
    }

    pub(crate) fn register(&self, bytes: &[u8], options: RegionOptions) -> Memory {
        Memory::new(&*self.spec.domain, bytes, &options).unwrap()
    }

    /// Memory for this end's own requests, with no more rights than a read into it needs.
    pub(crate) fn local(&self, bytes: &[u8]) -> Memory {
        let needs_write = has(Features::READS_NEED_REMOTE_WRITE);
        self.exposed(bytes, if needs_write { Access::WRITE } else { Access::empty() })
    }

    pub(crate) fn exposed(&self, bytes: &[u8], access: Access) -> Memory {
        self.register(bytes, RegionOptions { access, ..RegionOptions::default() })
    }

    pub(crate) fn post_all(&mut self, batch: impl IntoIterator<Item = Work>) -> Vec<u64> {
        self.try_post_all(batch).unwrap()
    }

    pub(crate) fn post(&mut self, work: Work) -> u64 {
        self.post_all([work])[0]
    }

    /// Posts one receive.
    pub(crate) fn expect(&mut self, spans: Vec<Span>) -> u64 {
        self.expect_all([spans])[0]
    }

    pub(super) fn track(&mut self, holds: Vec<Hold>) -> u64 {
        self.next_id += 1;
        self.outstanding.insert(self.next_id, holds);
        self.next_id
    }

    /// Takes the events and then the completions, so that what an event promises is there.
    pub(crate) fn collect(&mut self) {
        while let Some(event) = self.engine.next_event() {
            self.check(&event);
            self.events.push(event);
        }
        let mut batch = [Completion::default(); 7];
        for (cq, queue) in
            [(self.spec.send_cq, &mut self.sent), (self.spec.recv_cq, &mut self.received)]
        {
            while let count @ 1.. = self.engine.poll(cq, &mut batch).unwrap() {
                for completion in &batch[..count] {
                    let known = self.outstanding.remove(&completion.id).is_some();
                    assert!(known, "{completion:?} is for no outstanding request");
                    queue.push_back(*completion);
                }
            }
        }
    }

    fn check(&mut self, event: &Event) {
        let (qp, now) = match event {
            Event::Established { qp, .. } => (qp, QpState::Established),
            Event::Closed { qp, .. } => (qp, QpState::Closed),
            _ => return,
        };
        let before = self.lives.insert(*qp, now);
        let in_order = before.is_some_and(|before| before != now && before != QpState::Closed);
        assert!(in_order, "{event:?} came for a queue pair in the state {before:?}");
    }

    /// Removes the first event that `pick` takes.
    pub(crate) fn take<T>(&mut self, pick: impl Fn(&Event) -> Option<T>) -> Option<T> {
        let (index, picked) = self
            .events
            .iter()
            .enumerate()
            .find_map(|(index, event)| Some((index, pick(event)?)))?;
        self.events.remove(index);
        Some(picked)
    }

    /// Removes the first request to connect.
    pub(crate) fn take_request(&mut self) -> Option<Event> {
        let index = self.events.iter().position(|event| matches!(event, Event::Request { .. }))?;
        Some(self.events.remove(index))
    }

    /// Sleeps on the descriptor, and returns whether it became readable.
    pub(crate) fn is_readable_within(&self, time: Duration) -> bool {
        use rustix::event::{PollFd, PollFlags, poll};
        let mut fds = [PollFd::from_borrowed_fd(self.engine.descriptor(), PollFlags::IN)];
        poll(&mut fds, Some(&time.try_into().unwrap())).unwrap() > 0
    }
}
